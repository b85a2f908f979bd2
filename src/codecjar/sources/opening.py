"""`opened`: the one way in which the tools open what they are given."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import zarr
from zarr.abc.store import Store
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar._libraries import library
from codecjar.errors import ConfigError, CorruptDataError, MissingDependencyError
from codecjar.interop.tiff import is_tiff_store
from codecjar.sources import arrays, datasets, hdf5, tiff
from codecjar.sources.variables import Contents, Storage
from codecjar.sources.virtual import VirtualStore
from codecjar.stores.place import Place, is_url, options_for, without_secrets

_HDF5 = b"\x89HDF\r\n\x1a\n"
_NETCDF_SUFFIXES = ".nc", ".nc4", ".cdf"
_SUFFIXES = (*_NETCDF_SUFFIXES, ".h5", ".hdf5", ".he5", ".tif", ".tiff", ".npy")


@contextmanager
def opened(
    given: Any, *, only_values: bool = False, storage_options: Mapping[str, Any] | None = None
) -> Iterator[Place]:
    """Yield the place of a zarr array or group that holds the same. A file stays open for the block only.

    With `only_values`, a `DataArray` is one array, not a group with its coordinates.
    """
    store = _virtual(given, only_values, storage_options)
    try:
        yield Place(given if store is None else store, writable=False, storage_options=storage_options)
    finally:
        if store is not None:
            store.close()


def storage_of(place: Place, path: str) -> Storage | None:
    """Return how an array is stored, if that is not as zarr."""
    return place.store.contents.variables[path].storage if isinstance(place.store, VirtualStore) else None


def _virtual(given: Any, only_values: bool, storage_options: Mapping[str, Any] | None) -> VirtualStore | None:
    if isinstance(given, str) and is_url(given):
        is_file = given.partition("?")[0].lower().endswith(_SUFFIXES)
        return VirtualStore(without_secrets(given), _of_url, given, storage_options) if is_file else None
    if isinstance(given, str | os.PathLike):
        path = os.path.abspath(given)
        is_file = os.path.isfile(path) and not path.endswith(".zip")
        return VirtualStore(path, of_file, path) if is_file else None
    if isinstance(given, zarr.Array | zarr.Group):
        return VirtualStore("the TIFF file", tiff.of_tiff_node, given) if is_tiff_store(given.store) else None
    if datasets.is_xarray(given):
        return VirtualStore(f"the {type(given).__name__}", datasets.of_xarray, given, only_values)
    if (
        isinstance(given, Store | StorePath | Mapping)
        or hasattr(given, "store_path")
        or compat.is_url_pipeline(given)
    ):
        return None
    if not hasattr(given, "__array__") and not isinstance(given, list | tuple | int | float | complex):
        raise ConfigError(f"{type(given).__name__} is no array, group, store, path, URL or xarray object")
    return VirtualStore("the array", arrays.of_array, given)


def of_file(path: str) -> Contents:
    return _reader_of(path)(path)


def _of_url(url: str, storage_options: Mapping[str, Any] | None) -> Contents:
    """These libraries read local files, so fsspec fetches a copy, which it removes at exit."""
    protocol = url.partition("://")[0].rpartition("::")[2]
    own = options_for(url.rpartition("::")[2], storage_options)
    options = {protocol: own} if own else {}
    return of_file(library("fsspec").open_local(f"simplecache::{url}", **options))


def _reader_of(path: str) -> Callable[[str], Contents]:
    with open(path, "rb") as file:
        start = file.read(8)
        for offset in (512 << doubling for doubling in range(8)):  # HDF5 may follow a block of the user's
            file.seek(offset)
            start = (
                _HDF5 if path.lower().endswith((*_SUFFIXES[:6], ".mat")) and file.read(8) == _HDF5 else start
            )
    if start.startswith(b"\x93NUMPY"):
        return arrays.of_npy
    if start[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
        return tiff.of_tiff
    if start.startswith(b"CDF") or (start == _HDF5 and _is_netcdf(path)):
        return datasets.of_netcdf
    if start == _HDF5:
        return hdf5.of_hdf5
    kind = CorruptDataError if path.lower().endswith(_SUFFIXES) and len(start) < 8 else ConfigError
    raise kind(f"{path} is a file, but not a NetCDF, HDF5, TIFF, .npy or zip file")


def _is_netcdf(path: str) -> bool:
    try:
        return hdf5.is_netcdf(path) or path.lower().endswith(_NETCDF_SUFFIXES)
    except MissingDependencyError:
        if not path.lower().endswith(_NETCDF_SUFFIXES):
            raise
        return True
