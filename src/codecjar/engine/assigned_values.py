"""What a user assigns to an array, as a NumPy array with the same meaning."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from codecjar._array_likes import as_masked_or_none, compute_if_dask, has_masked_elements
from codecjar.errors import DataLossError
from codecjar.spec import Array

_HAVE_TEXT_OR_TRUTH = str, bytes, numbers.Number, np.generic, np.ndarray


def broadcast_values(value: Any, dtype: np.dtype, shape: tuple[int, ...]) -> Array:
    """Convert and broadcast what is assigned to a selection of `shape`, as NumPy would."""
    values: Array
    if not hasattr(value, "shape") or isinstance(value, np.generic):
        values = np.asarray(value, dtype)
    else:
        values = np.asarray(value)
        if values.dtype != dtype and not (values.dtype.kind in "biuf" and dtype.kind in "biufc"):
            values = values.astype(dtype)  # numbers are converted batch by batch, which cannot fail midway
    if values.shape == shape:
        return values
    spare = max(values.ndim - len(shape), 0)
    try:
        return np.broadcast_to(values.reshape(values.shape[spare:]), shape)
    except ValueError:
        message = f"could not broadcast input array from shape {values.shape} into shape {shape}"
        raise ValueError(message) from None


def make_storable(value: Any, dtype: np.dtype, missing_value: Callable[[], Any]) -> Any:
    """Return a value that NumPy converts to `dtype` without changing what it is.

    Args:
        value: What the user assigns.
        dtype: The array's dtype.
        missing_value: Returns what stands for a masked element, or `None` if nothing does.

    Raises:
        TypeError: NumPy would make NaN, text or a truth value of an object that is none of these.
        DataLossError: The array cannot hold the value's mask.
    """
    if value is None:
        raise TypeError("there is no value to store: None is not one")
    value = compute_if_dask(value)
    if dtype.kind in "biuSUT" and hasattr(value, "isna") and (is_na := np.asarray(value.isna())).any():
        value = np.ma.masked_array(np.asarray(value.astype(object)), is_na)  # pandas' missing values
    if (masked := as_masked_or_none(value, dtype)) is not None:
        value = _filled(masked, dtype, missing_value()) if has_masked_elements(masked) else masked.data
    if dtype.kind in "bSUT" and getattr(getattr(value, "dtype", None), "kind", "O") == "O":
        for kind in set(map(type, np.asarray(value, object).flat)):
            if not issubclass(kind, _HAVE_TEXT_OR_TRUTH):
                raise TypeError(f"an array of {dtype} cannot store a {kind.__name__}: convert it first")
    return value


def _filled(masked: np.ma.MaskedArray[Any, Any], dtype: np.dtype, missing_value: Any) -> Array:
    if missing_value is None:
        raise DataLossError(
            f"these values have a mask, and this array of {dtype} has no missing value to store for it: "
            "give the array a _FillValue attribute, or pass values.filled(...)"
        )
    mask = np.ma.getmaskarray(masked)
    values = np.full(masked.shape, missing_value, dtype)
    values[~mask] = masked.data[~mask]
    if (values[~mask] == missing_value).any():
        message = (
            f"{missing_value!s} is not masked here, but it is this array's missing value: declare another"
        )
        raise DataLossError(message, value=missing_value)
    return values
