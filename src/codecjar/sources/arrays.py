"""Arrays without a container: NumPy's, dask's and their like."""

import sys
from typing import Any

import numpy as np

from codecjar._array_likes import as_array
from codecjar.codecs.missing_values import FILL_VALUE
from codecjar.errors import ConfigError
from codecjar.sources.variables import Contents, Region, Storage, Variable
from codecjar.spec import Array


def of_array(array: Any) -> Contents:
    if not (hasattr(array, "shape") and isinstance(getattr(array, "dtype", None), np.dtype)) or np.isscalar(
        array
    ):
        array = as_array(array, "codecjar")
    if any(length != length for length in array.shape):
        raise ConfigError("this dask array's shape is unknown: call its compute_chunk_sizes() first")
    is_masked = np.ma.isMaskedArray(getattr(array, "_meta", array))
    mark = _mark_for(array) if is_masked else None

    def read(region: Region) -> Array:
        values = computed(array[(*region, ...)])
        if not is_masked:
            return np.asarray(values)
        if np.ma.filled(values == mark, False).any():
            raise ConfigError(f"this masked array holds its fill_value, {mark!s}, as data too: set another")
        filled: Array = np.ma.filled(values, mark)
        return filled

    storage = Storage("NumPy", nbytes=array.size * array.dtype.itemsize, has_attributes=is_masked)
    attributes = {} if mark is None else {FILL_VALUE: mark}
    chunks = getattr(array, "chunksize", None)
    return Contents(
        {"": Variable(tuple(array.shape), stored_dtype(array), read, storage, chunks, attributes)}
    )


def _mark_for(array: Any) -> Any:
    if array.dtype.kind not in "iuf":
        raise ConfigError(f"zarr has no mask for {array.dtype}: pass array.filled(value)")
    with np.errstate(all="ignore"):  # NumPy's usual one, 999999, wraps around in a narrow dtype
        return np.array(getattr(array, "_meta", array).fill_value).astype(array.dtype)[()]


def computed(values: Any) -> Any:
    """Compute a dask array in this thread, as the tools have their own, unless a cluster holds its parts."""
    if not hasattr(values, "__dask_graph__"):
        return values
    # No future exists until distributed is imported, and another thread may be halfway through that.
    futures_of = getattr(sys.modules.get("distributed"), "futures_of", None)
    is_persisted = futures_of is not None and futures_of(values)
    return values.compute(scheduler=None if is_persisted else "synchronous")


def stored_dtype(array: Any) -> np.dtype[Any]:
    """Objects are taken for text, unless the first is bytes."""
    dtype: np.dtype[Any] = array.dtype
    if dtype.kind != "O" or (
        array.size and isinstance(np.asarray(array[(slice(1),) * array.ndim]).item(), bytes)
    ):
        return dtype
    return np.dtype("T")
