"""Finding the values that don't come back."""

from typing import Any, NoReturn

import numpy as np

from codecjar.errors import DataLossError
from codecjar.spec import Array, ArraySpec


def finite_nonzero_fill(spec: ArraySpec) -> Any:
    """Return the fill value if a lossy codec must look out for it: a finite number other than zero."""
    fill = spec.fill_value
    if fill is None or spec.dtype.kind not in "iufc" or fill == 0:
        return None
    return fill if np.isfinite(fill) else None


def has_same_bits(first: Array, second: Array) -> bool:
    """Say whether two arrays of one dtype are the same, down to the sign of a zero and the bits of a NaN."""
    if first.dtype.kind in "fc":
        return first.tobytes() == second.astype(first.dtype, copy=False).tobytes()
    if first.dtype.names:
        return all(has_same_bits(first[name], second[name]) for name in first.dtype.names)
    return not np.any(difference_mask(first, second))


def difference_mask(first: Array, second: Array) -> Array:
    """Mark where two arrays differ, taking NaN and NaT as equal to themselves."""
    result: Array
    if first.dtype.names:
        fields = (difference_mask(first[name], second[name]) for name in first.dtype.names)
        result = np.any([field.any(axis=tuple(range(first.ndim, field.ndim))) for field in fields], axis=0)
    elif first.dtype.kind == "c":
        result = difference_mask(first.real, second.real) | difference_mask(first.imag, second.imag)
    elif first.dtype.kind in "fmM":
        result = (first != second) & ~(np.isnan(first) & np.isnan(second))
    else:
        result = first != second
    return result


def absolute_difference(first: Array, second: Array) -> Array:
    """Return the absolute difference of two arrays of one dtype, with no overflow for integers."""
    if first.dtype.kind in "fc":
        with np.errstate(over="ignore", invalid="ignore"):
            gap: Array = np.abs(np.subtract(first, second, dtype=np.promote_types(first.dtype, np.float64)))
        return gap
    if first.dtype.kind in "mM":
        return absolute_difference(first.astype(np.int64), second.astype(np.int64))
    if first.dtype.kind not in "iu":
        return np.where(difference_mask(first, second), 1.0 if first.dtype.kind == "b" else np.inf, 0)
    gap = np.subtract(np.maximum(first, second), np.minimum(first, second))
    return gap.view(f"u{first.itemsize}")


def outside_bound_mask(data: Array, decoded: Array, bound: Any) -> Array:
    """Mark values that moved further than `bound`, or from or to NaN or an infinity."""
    gap = absolute_difference(data, decoded)
    wrong: Array = np.asarray(~((gap <= bound) & (gap < np.inf)))
    return np.asarray(wrong & difference_mask(data, decoded)) if wrong.any() else wrong


def outside_range_mask(values: Array, dtype: np.dtype) -> Array | None:
    """Mark whole numbers that an integer dtype cannot hold, NaN included. `None` if it holds them all."""
    if values.size == 0:
        return None
    low, high = integer_range(dtype)
    # Python compares integers with floats exactly, where NumPy would round the limit.
    if low <= values.item(values.argmin()) and values.item(values.argmax()) <= high:
        return None
    if values.dtype.kind == "f":
        wide = values.astype(np.float64)
        return ~((wide >= float(low)) & (wide < float(high + 1)))
    return (values < low) | (values > high)


def integer_range(dtype: np.dtype) -> tuple[int, int]:
    bits = 8 * dtype.itemsize
    return (0, (1 << bits) - 1) if dtype.kind == "u" else (-(1 << bits - 1), (1 << bits - 1) - 1)


def equals_sentinel(values: Array, sentinel: Any) -> Array:
    result: Array = np.isnan(values) if sentinel != sentinel else values == sentinel
    return result


def raise_data_loss(codec: object, data: Array, wrong: Array, how: str) -> NoReturn:
    """Raise `DataLossError` for the first value of `data` that `wrong` marks."""
    value = np.asarray(data).reshape(-1)[np.argmax(np.asarray(wrong).reshape(-1))]
    detail = value.item() if isinstance(value, np.generic) and value.dtype.kind not in "mM" else value
    title = codec if isinstance(codec, str) else type(codec).__name__
    raise DataLossError(f"{title} cannot store {value!s} {how}", codec=title, value=detail)
