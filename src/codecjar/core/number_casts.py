"""Numbers from one dtype to another by their value, with a choice of rounding."""

import numpy as np

from codecjar.core.value_checks import integer_range, outside_range_mask
from codecjar.spec import Array

ROUNDING_MODES = "nearest-even", "towards-zero", "towards-positive", "towards-negative", "nearest-away"


class OutOfRange(ValueError):
    """`mask` marks the values that the dtype cannot hold."""

    def __init__(self, dtype: np.dtype, mask: Array) -> None:
        super().__init__(f"it holds a value that {dtype} cannot")
        self.mask = mask


def can_hold_all_values(target: np.dtype, source: np.dtype) -> bool:
    """Say whether every value of `source` is one of `target`."""
    if source.kind in "iu" and target.kind == "f":  # NumPy calls int64 to float64 safe
        return source.itemsize < target.itemsize
    return bool(np.can_cast(source, target))


def round_to_whole(values: Array, rounding: str) -> Array:
    """Return floats rounded to whole numbers, in a new array."""
    result: Array
    if rounding != "nearest-away":
        result = (np.rint, np.trunc, np.ceil, np.floor)[ROUNDING_MODES.index(rounding)](values)
    else:  # with exactly a half, the sum for the float just below it would be rounded up
        result = np.copysign(np.nextafter(values.dtype.type(0.5), 0), values)
        result += values
        np.trunc(result, out=result)
    return result


def to_integers(values: Array, dtype: np.dtype, out_of_range: str | None) -> Array:
    """Convert integers, or floats that are whole."""
    if can_hold_all_values(dtype, values.dtype) or (beyond := outside_range_mask(values, dtype)) is None:
        return values.astype(dtype)
    if out_of_range is None:
        raise OutOfRange(dtype, beyond)
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        raise OutOfRange(dtype, ~finite)
    if out_of_range == "wrap":
        return _modulo_2_64(values).astype(dtype)
    result, (low, high) = values.astype(dtype), integer_range(dtype)
    np.copyto(result, np.where(values > 0, dtype.type(high), dtype.type(low)), where=beyond)
    return result


def to_floats(values: Array, dtype: np.dtype, rounding: str, out_of_range: str | None) -> Array:
    """Convert any numbers. Clamping gives an infinity."""
    if can_hold_all_values(dtype, values.dtype):
        return values.astype(dtype)
    if rounding == "nearest-even":
        try:
            with np.errstate(over="raise"):
                return values.astype(dtype)
        except FloatingPointError:
            pass
    result = _rounded(values, dtype, rounding)
    if out_of_range != "clamp" and (beyond := np.isinf(result) & np.isfinite(values)).any():
        raise OutOfRange(dtype, beyond)
    return result


def _rounded(values: Array, dtype: np.dtype, rounding: str) -> Array:
    """Start from the nearest float, and step to the one on the value's other side where the rounding asks."""
    nearest = values.astype(dtype)
    if rounding == "nearest-even":
        return nearest
    # Up to the next power of two, a value lies between the largest float and what counts as beyond it.
    limits = np.finfo(dtype)
    is_near = np.abs(values.astype(np.float64)) / 2 < 2.0 ** (limits.maxexp - 1)
    nearest = np.where(is_near, np.clip(nearest, limits.min, limits.max), nearest)
    if values.dtype.kind == "f":
        rest = values - nearest
    else:
        rest = (values.astype(np.uint64) - _modulo_2_64(np.where(is_near, nearest, 0))).view(np.int64)
    other = np.nextafter(nearest, np.where(rest > 0, np.inf, -np.inf).astype(dtype))
    if rounding == "nearest-away":
        gap = np.abs(nearest - np.nextafter(nearest, dtype.type(0)))  # what stands in for the last one
        gap = np.where(np.isinf(other), gap, np.abs(other - nearest)).astype(np.float64)
        steps = ((rest > 0) == (values > 0)) & (2 * np.abs(rest) >= gap)
    elif rounding == "towards-zero":
        steps = (rest > 0) != (values > 0)
    else:
        steps = (rest > 0) == (rounding == "towards-positive")
    return np.where(steps & (rest != 0) & is_near, other, nearest)


def _modulo_2_64(values: Array) -> Array:
    if values.dtype.kind != "f":
        return values.astype(np.uint64)
    sizes = np.fmod(np.abs(values, dtype=np.float64), 2.0**64).astype(np.uint64)
    return np.where(values < 0, -sizes, sizes)
