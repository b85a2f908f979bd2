"""The reader for a single array in memory: a NumPy array, a dask array, or anything array-like.

zarr has no masks, so the masked elements of a masked array are replaced by a *sentinel*: one value that
stands for missing data, and is declared in the attribute `_FillValue`.
"""

from typing import Any

import numpy as np

from codecjar._array_likes import as_lossless_array, has_masked_elements
from codecjar.core.missing_values import FILL_VALUE, choose_unused_value
from codecjar.errors import ConfigError, DataLossError
from codecjar.sources.dask_arrays import make_region_reader
from codecjar.sources.variables import Region, SourceContents, SourceStorage, SourceVariable
from codecjar.spec import Array


def read_array_like(array: Any) -> SourceContents:
    """Describe an array as a source with one variable. A lazy array is not computed until it is read."""
    has_shape_and_dtype = hasattr(array, "shape") and isinstance(getattr(array, "dtype", None), np.dtype)
    if not has_shape_and_dtype or np.isscalar(array):
        array = as_lossless_array(array, "codecjar")
    if any(length != length for length in array.shape):  # dask gives NaN for an unknown length
        raise ConfigError("this dask array's shape is unknown: call its compute_chunk_sizes() first")
    if np.ma.isMaskedArray(array) and not has_masked_elements(array):
        array = array.data
    # The `_meta` of a dask array is an empty array of the type of its blocks.
    is_masked = np.ma.isMaskedArray(getattr(array, "_meta", array))
    sentinel = _choose_sentinel(array) if is_masked else None

    read_masked = make_region_reader(array)

    def read(region: Region) -> Array:
        values = read_masked(region)
        if not is_masked:
            return _without_undeclared_mask(values)
        if np.ma.filled(values == sentinel, False).any():
            raise ConfigError(
                f"this masked array holds its fill_value, {sentinel!s}, as data too: set another fill_value"
            )
        filled: Array = np.ma.filled(values, sentinel)
        return filled

    storage = SourceStorage("NumPy", nbytes=array.size * array.dtype.itemsize, has_attributes=is_masked)
    attributes = {} if sentinel is None else {FILL_VALUE: sentinel}
    chunks = getattr(array, "chunksize", None)
    variable = SourceVariable(
        shape=tuple(array.shape),
        dtype=infer_stored_dtype(array),
        read=read,
        storage=storage,
        chunks=chunks,
        attributes=attributes,
    )
    return SourceContents({"": variable})


def _without_undeclared_mask(values: Array) -> Array:
    """Replace masked elements with NaN, in an array that was not known to have a mask.

    A dask array may turn out to have masked blocks when it is too late to declare a missing value.
    """
    if not isinstance(values, np.ma.MaskedArray) or not has_masked_elements(values):
        return np.asarray(values)
    if values.dtype.kind not in "fc":
        raise DataLossError(
            "this array has masked blocks but doesn't say so: wrap it in dask.array.ma.masked_array"
        )
    filled: Array = values.filled(np.nan)
    return filled


def _choose_sentinel(array: Any) -> Any:
    """Choose the value that replaces the masked elements of a NumPy or dask array."""
    if array.dtype.kind not in "iuf":
        raise ConfigError(f"zarr has no mask for {array.dtype}: pass array.filled(value)")
    with np.errstate(all="ignore"):  # NumPy's default, 999999, wraps around in a narrow dtype
        default = np.array(np.ma.default_fill_value(array.dtype)).astype(array.dtype)[()]
        fill_value = np.array(getattr(array, "_meta", array).fill_value).astype(array.dtype)[()]
    # Keep a fill value that the user chose. For a lazy array, searching for an unused value would compute it.
    if fill_value != default or not np.ma.isMaskedArray(array):
        return fill_value
    unused = choose_unused_value(array.compressed(), [array.fill_value])
    return fill_value if unused is None else unused


def infer_stored_dtype(array: Any) -> np.dtype:
    """Return the dtype to store. An array of objects is taken for text, unless its first element is bytes."""
    dtype: np.dtype = array.dtype
    if dtype.kind != "O":
        return dtype
    if array.size and isinstance(np.asarray(array[(slice(1),) * array.ndim]).item(), bytes):
        return dtype
    return np.dtype("T")
