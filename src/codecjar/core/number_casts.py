"""Converts numbers to another dtype by value, with a choice of rounding, as `CastValue` specifies.

`rounding` is one of `ROUNDING_MODES`. `out_of_range` says what happens to a value that the new dtype cannot
hold: `"clamp"` limits it, `"wrap"` takes it modulo the range of an integer dtype, and `None` raises.
"""

import numpy as np

from codecjar.core.value_checks import integer_range, outside_range_mask
from codecjar.spec import Array

ROUNDING_MODES = "nearest-even", "towards-zero", "towards-positive", "towards-negative", "nearest-away"
_NUMPY_ROUNDING = {
    "nearest-even": np.rint,
    "towards-zero": np.trunc,
    "towards-positive": np.ceil,
    "towards-negative": np.floor,
}


class OutOfRange(ValueError):
    """The new dtype cannot hold some of the values. `mask` is true for each of them."""

    def __init__(self, dtype: np.dtype, mask: Array) -> None:
        super().__init__(f"it holds a value that {dtype} cannot")
        self.mask = mask


def can_hold_all_values(target: np.dtype, source: np.dtype) -> bool:
    """Say whether every value of `source` converts to `target` exactly."""
    if source.kind in "iu" and target.kind == "f":  # NumPy calls int64 to float64 safe, though it rounds.
        return source.itemsize < target.itemsize
    return bool(np.can_cast(source, target))


def round_to_whole(values: Array, rounding: str) -> Array:
    """Return floats rounded to whole numbers, in a new array."""
    result: Array
    if rounding != "nearest-away":
        result = _NUMPY_ROUNDING[rounding](values)
    else:
        # Add just under a half, and truncate. With exactly a half, the sum for the largest float below 0.5
        # would be rounded up to 1.
        result = np.copysign(np.nextafter(values.dtype.type(0.5), 0), values)
        result += values
        np.trunc(result, out=result)
    return result


def to_integers(values: Array, dtype: np.dtype, out_of_range: str | None) -> Array:
    """Convert integers, or floats that are whole, to an integer dtype.

    Raises:
        OutOfRange: A value doesn't fit and `out_of_range` is `None`, or a value is NaN or infinite.
    """
    if can_hold_all_values(dtype, values.dtype):
        return values.astype(dtype)
    beyond = outside_range_mask(values, dtype)
    if beyond is None:
        return values.astype(dtype)
    if out_of_range is None:
        raise OutOfRange(dtype, beyond)
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        raise OutOfRange(dtype, ~finite)
    if out_of_range == "wrap":
        return _modulo_2_64(values).astype(dtype)
    low, high = integer_range(dtype)
    result = values.astype(dtype)
    np.copyto(result, np.where(values > 0, dtype.type(high), dtype.type(low)), where=beyond)
    return result


def to_floats(values: Array, dtype: np.dtype, rounding: str, out_of_range: str | None) -> Array:
    """Convert integers or floats to a float dtype. A value that is clamped becomes an infinity.

    Raises:
        OutOfRange: A finite value would become infinite, and `out_of_range` is not `"clamp"`.
    """
    if can_hold_all_values(dtype, values.dtype):
        return values.astype(dtype)
    if rounding == "nearest-even":
        try:
            with np.errstate(over="raise"):
                return values.astype(dtype)
        except FloatingPointError:
            pass  # Some value overflows. The slower code below finds out which.
    result = _round_to_floats(values, dtype, rounding)
    if out_of_range != "clamp" and (beyond := np.isinf(result) & np.isfinite(values)).any():
        raise OutOfRange(dtype, beyond)
    return result


def _round_to_floats(values: Array, dtype: np.dtype, rounding: str) -> Array:
    """Convert to a float dtype in any rounding mode, although NumPy only rounds to the nearest.

    A value that is not exact lies between two floats: the nearest, and a neighbour on the value's other
    side. The rounding mode decides between them.
    """
    nearest = values.astype(dtype)
    if rounding == "nearest-even":
        return nearest
    # A value beyond the largest float, but below the next power of two, lies between that float and
    # infinity, and may round to either. Both sides of the comparison are halved so that neither overflows.
    limits = np.finfo(dtype)
    is_roundable = np.abs(values.astype(np.float64)) / 2 < 2.0 ** (limits.maxexp - 1)
    nearest = np.where(is_roundable, np.clip(nearest, limits.min, limits.max), nearest)
    if values.dtype.kind == "f":
        remainder = values - nearest
    else:
        # Subtract as integers, since a float64 cannot hold every 64-bit integer.
        nearest_integers = _modulo_2_64(np.where(is_roundable, nearest, 0))
        remainder = (values.astype(np.uint64) - nearest_integers).view(np.int64)
    neighbour = np.nextafter(nearest, np.where(remainder > 0, np.inf, -np.inf).astype(dtype))
    if rounding == "nearest-away":
        # Where the neighbour is infinite, the spacing just below the largest float is used instead.
        spacing = np.abs(nearest - np.nextafter(nearest, dtype.type(0)))
        spacing = np.where(np.isinf(neighbour), spacing, np.abs(neighbour - nearest)).astype(np.float64)
        use_neighbour = ((remainder > 0) == (values > 0)) & (2 * np.abs(remainder) >= spacing)
    elif rounding == "towards-zero":
        use_neighbour = (remainder > 0) != (values > 0)
    else:
        use_neighbour = (remainder > 0) == (rounding == "towards-positive")
    return np.where(use_neighbour & (remainder != 0) & is_roundable, neighbour, nearest)


def _modulo_2_64(values: Array) -> Array:
    """Return whole numbers modulo 2**64, as uint64. NumPy's cast is undefined for a float out of range."""
    if values.dtype.kind != "f":
        return values.astype(np.uint64)
    magnitudes = np.fmod(np.abs(values, dtype=np.float64), 2.0**64).astype(np.uint64)
    return np.where(values < 0, -magnitudes, magnitudes)
