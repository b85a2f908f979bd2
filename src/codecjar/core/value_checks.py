"""Compares values before and after a codec, to find and report those that would not come back."""

from typing import NoReturn

import numpy as np

from codecjar.errors import DataLossError
from codecjar.spec import Array, ArraySpec, is_extension_dtype, widened_dtype


def finite_nonzero_fill(spec: ArraySpec) -> np.number | None:
    """Return the fill value if it is a finite number other than zero, and otherwise `None`.

    Only such a fill value gets special protection from lossy codecs.
    """
    fill = spec.fill_value
    if fill is None or spec.dtype.kind not in "iufc" or fill == 0:
        return None
    return fill if np.isfinite(fill) else None


def has_same_bits(first: Array, second: Array) -> bool:
    """Say whether two arrays of one dtype are the same, down to the sign of a zero and the bits of a NaN."""
    if first.dtype.kind in "fc" or is_extension_dtype(first.dtype):
        return first.tobytes() == second.astype(first.dtype, copy=False).tobytes()
    if first.dtype.names:
        return all(has_same_bits(first[name], second[name]) for name in first.dtype.names)
    return not np.any(difference_mask(first, second))


def difference_mask(first: Array, second: Array) -> Array:
    """Return a mask of the elements at which two arrays differ. NaN and NaT equal themselves here."""
    result: Array
    if first.dtype.names:
        fields = (difference_mask(first[name], second[name]) for name in first.dtype.names)
        # A field that is itself an array adds axes, which are reduced first.
        result = np.any([field.any(axis=tuple(range(first.ndim, field.ndim))) for field in fields], axis=0)
    elif first.dtype.kind == "c":
        result = difference_mask(first.real, second.real) | difference_mask(first.imag, second.imag)
    elif (wide := widened_dtype(first.dtype)) != first.dtype:
        result = difference_mask(first.astype(wide), second.astype(wide))
    elif first.dtype.kind in "fmM":
        result = (first != second) & ~(np.isnan(first) & np.isnan(second))
    else:
        result = first != second
    return result


def absolute_difference(first: Array, second: Array) -> Array:
    """Return the absolute difference of two arrays of one dtype, with no overflow for integers.

    Booleans that differ are 1 apart. Other values that are not numbers or dates are infinitely far apart.
    """
    if first.dtype.kind in "fc":
        with np.errstate(over="ignore", invalid="ignore"):
            difference: Array = np.abs(
                np.subtract(first, second, dtype=np.promote_types(first.dtype, np.float64))
            )
        return difference
    if first.dtype.kind in "mM":
        return absolute_difference(first.astype(np.int64), second.astype(np.int64))
    if first.dtype.kind not in "iu":
        return np.where(difference_mask(first, second), 1.0 if first.dtype.kind == "b" else np.inf, 0)
    # A signed difference may wrap around, but its bits are right as an unsigned integer.
    difference = np.subtract(np.maximum(first, second), np.minimum(first, second))
    return difference.view(f"u{first.itemsize}")


def outside_bound_mask(data: Array, decoded: Array, bound: float | Array) -> Array:
    """Return a mask of the values that moved further than `bound`, or from or to NaN or an infinity."""
    difference = absolute_difference(data, decoded)
    wrong: Array = np.asarray(~((difference <= bound) & (difference < np.inf)))
    # An unchanged NaN or infinity has a difference of NaN too, so compare those elements directly.
    return np.asarray(wrong & difference_mask(data, decoded)) if wrong.any() else wrong


def outside_range_mask(values: Array, dtype: np.dtype) -> Array | None:
    """Return a mask of the whole numbers, and NaNs, that an integer dtype cannot hold.

    The result is `None` if the dtype holds all the values.
    """
    if values.size == 0:
        return None
    low, high = integer_range(dtype)
    # Python compares integers with floats exactly, where NumPy would round the limit.
    if low <= values.item(values.argmin()) and values.item(values.argmax()) <= high:
        return None
    if values.dtype.kind == "f":
        wide = values.astype(np.float64)
        # `high + 1` is a power of two, which a float holds exactly, whereas `high` may be rounded up.
        return ~((wide >= float(low)) & (wide < float(high + 1)))
    # NumPy 2.0 can crash when it compares an array with an integer that the array's dtype cannot hold.
    own_low, own_high = integer_range(values.dtype)
    return (values < max(low, own_low)) | (values > min(high, own_high))


def integer_range(dtype: np.dtype) -> tuple[int, int]:
    """Return the least and the greatest value of an integer dtype, as Python integers."""
    bits = 8 * dtype.itemsize
    if dtype.kind == "u":
        return 0, (1 << bits) - 1
    return -(1 << (bits - 1)), (1 << (bits - 1)) - 1


def equals_sentinel(values: Array, sentinel: object) -> Array:
    """Return a mask of the values that equal a sentinel. A sentinel of NaN matches every NaN."""
    is_nan = sentinel != sentinel
    result: Array = np.isnan(values) if is_nan else values == sentinel
    return result


def raise_data_loss(codec: object, data: Array, wrong: Array, how: str) -> NoReturn:
    """Raise `DataLossError` for the first value that cannot be stored.

    Args:
        codec: The codec, or its name.
        data: The values that the codec was given.
        wrong: A mask of the values in `data` that cannot be stored.
        how: The rest of the message, after "<codec> cannot store <value> ".
    """
    value = np.asarray(data).reshape(-1)[np.argmax(np.asarray(wrong).reshape(-1))]
    # Dates stay NumPy scalars, since `item` turns some of them into bare integers.
    plain_value = value.item() if isinstance(value, np.generic) and value.dtype.kind not in "mM" else value
    display_name = codec if isinstance(codec, str) else type(codec).__name__
    raise DataLossError(f"{display_name} cannot store {value!s} {how}", codec=display_name, value=plain_value)
