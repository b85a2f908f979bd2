"""Converting what a user assigns to an array into a NumPy array, without changing what the values mean."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from codecjar._array_likes import as_masked_or_none, compute_if_dask, has_masked_elements
from codecjar.errors import DataLossError
from codecjar.spec import Array, Shape

_TYPES_FOR_TEXT_AND_BOOL = str, bytes, numbers.Number, np.generic, np.ndarray
"""What an array of strings or booleans accepts. NumPy would silently call `str` or `bool` on anything."""


def broadcast_values(value: object, dtype: np.dtype, shape: Shape) -> Array:
    """Convert and broadcast what is assigned to a selection of `shape`, as NumPy's assignment would.

    An array of numbers may keep its own dtype. That conversion cannot fail halfway through a write, so it is
    left to each batch, which saves a copy of the whole array.
    """
    values: Array
    if not hasattr(value, "shape") or isinstance(value, np.generic):
        values = np.asarray(value, dtype)
    else:
        values = np.asarray(value)
        if values.dtype != dtype and not (values.dtype.kind in "biuf" and dtype.kind in "biufc"):
            values = values.astype(dtype)
    if values.shape == shape:
        return values
    extra_ndim = max(values.ndim - len(shape), 0)  # NumPy allows extra leading axes of length 1
    try:
        return np.broadcast_to(values.reshape(values.shape[extra_ndim:]), shape)
    except ValueError:
        message = f"could not broadcast input array from shape {values.shape} into shape {shape}"
        raise ValueError(message) from None


def make_storable(value: Any, dtype: np.dtype, get_missing_value: Callable[[], object]) -> Any:
    """Return a value that NumPy can convert to `dtype` without changing its meaning.

    A dask array is computed, and masked elements and pandas' missing values become the array's missing value.

    Args:
        value: What the user assigns.
        dtype: The array's dtype.
        get_missing_value: Returns what to store for a masked element, or `None` if the array has nothing for
            that. It is called only if some element is masked.

    Raises:
        TypeError: The value is `None`, or holds objects that NumPy would silently turn into text or booleans.
        DataLossError: The array cannot represent the value's mask.
    """
    if value is None:
        raise TypeError("there is no value to store: an array cannot be assigned None")
    value = compute_if_dask(value)
    # Integers, booleans and strings have no NaN to which pandas could convert its missing values.
    if dtype.kind in "biuSUT" and hasattr(value, "isna"):
        is_missing = np.asarray(value.isna())
        if is_missing.any():
            value = np.ma.masked_array(np.asarray(value.astype(object)), is_missing)
    if (masked := as_masked_or_none(value, dtype)) is not None:
        if has_masked_elements(masked):
            value = _fill_masked(masked, dtype, get_missing_value())
        else:
            value = masked.data
    # A value without a dtype, such as a list, may hold any objects, just as an array of dtype "O" may.
    if dtype.kind in "bSUT" and getattr(getattr(value, "dtype", None), "kind", "O") == "O":
        for element_type in set(map(type, np.asarray(value, object).flat)):
            if not issubclass(element_type, _TYPES_FOR_TEXT_AND_BOOL):
                raise TypeError(
                    f"an array of {dtype} cannot store a {element_type.__name__}: convert it first"
                )
    return value


def _fill_masked(masked: "np.ma.MaskedArray", dtype: np.dtype, missing_value: object) -> Array:
    """Return an array of `dtype` with `missing_value` at the masked elements, and only at those."""
    if missing_value is None:
        raise DataLossError(
            f"these values have a mask, and this array of {dtype} has no missing value to store for it: "
            "give the array a _FillValue attribute, or pass values.filled(...)"
        )
    mask = np.ma.getmaskarray(masked)
    values = np.full(masked.shape, missing_value, dtype)
    values[~mask] = masked.data[~mask]
    if (values[~mask] == missing_value).any():
        raise DataLossError(
            f"{missing_value!s} is not masked here, but it is this array's missing value: declare another "
            "missing value in the array's _FillValue attribute",
            value=missing_value,
        )
    return values
