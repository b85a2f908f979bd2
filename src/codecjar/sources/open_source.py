"""`open_source`: the one way in which the tools open what they are given."""

import os
import posixpath
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import IO, Any

import zarr
from zarr.abc.store import Store
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar._libraries import import_library
from codecjar.errors import ConfigError, CorruptDataError
from codecjar.interop.open_tiff import is_tiff_store
from codecjar.sources import hdf5, netcdf, numpy_files, plain_arrays, tiff, xarray_objects
from codecjar.sources.variables import SourceContents, SourceStorage, SourceVariable, SourceWarning
from codecjar.sources.virtual_store import VirtualStore
from codecjar.sources.xarray_encodings import find_lossless_encodings
from codecjar.stores.location import StoreLocation, is_url, redact_url, select_storage_options

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_TIFF_MAGICS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_NETCDF_SUFFIXES = ".nc", ".nc3", ".nc4", ".cdf"
_HDF5_SUFFIXES = ".h5", ".hdf5", ".he5", ".hdf", ".h5ad", ".nxs", ".mat"
_SUFFIXES = (*_NETCDF_SUFFIXES, *_HDF5_SUFFIXES, ".tif", ".tiff", ".btf", ".svs", ".npy", ".npz")


@contextmanager
def open_source(
    given: Any,
    *,
    drop_coords: bool = False,
    decoded: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[StoreLocation]:
    """Yield the place of a zarr array or group that holds the same. A file stays open for the block only.

    Args:
        given: Anything that the tools take.
        drop_coords: A `DataArray` is one array, not a group with its coordinates.
        decoded: Show an xarray object's values as they are, and not as its encodings would store them.
        storage_options: For a URL, as in zarr.
    """
    store = _virtual(given, drop_coords, decoded, storage_options)
    try:
        yield StoreLocation(
            given if store is None else store, writable=False, storage_options=storage_options
        )
    finally:
        if store is not None:
            store.close()


def drop_lossy_encodings(
    given: Any, location: StoreLocation, is_wanted: Callable[[str], bool]
) -> StoreLocation:
    """Return an opened source again, without any xarray encoding that would change a wanted array."""
    if not xarray_objects.is_xarray(given):
        return location
    encodings, notes = find_lossless_encodings(given, is_wanted)
    if not encodings:
        return location
    store = VirtualStore(str(location.store), xarray_objects.read_xarray, given, False, encodings)
    store.notes += notes
    return StoreLocation(store, writable=False)


def get_source_variable(location: StoreLocation, path: str) -> SourceVariable | None:
    """Return what lies behind an array, if that is not zarr."""
    return location.store.variables.get(path) if isinstance(location.store, VirtualStore) else None


def get_source_storage(location: StoreLocation, path: str) -> SourceStorage | None:
    """Return how an array is stored, if that is not as zarr."""
    return None if (variable := get_source_variable(location, path)) is None else variable.storage


def get_source_warnings(location: StoreLocation) -> list[SourceWarning]:
    """Return what a source holds besides the arrays, groups and attributes that the tools see."""
    return location.store.notes if isinstance(location.store, VirtualStore) else []


def _virtual(
    given: Any, drop_coords: bool, decoded: bool, storage_options: Mapping[str, Any] | None
) -> VirtualStore | None:
    if isinstance(given, str) and is_url(given):
        is_file = _file_name(given).lower().endswith(_SUFFIXES)
        return VirtualStore(redact_url(given), _of_url, given, storage_options) if is_file else None
    if isinstance(given, str | os.PathLike):
        path = os.path.abspath(given)
        is_file = os.path.isfile(path) and not path.endswith(".zip")
        return VirtualStore(path, read_source_file, path) if is_file else None
    if isinstance(given, zarr.Array | zarr.Group):
        return (
            VirtualStore("the TIFF file", tiff.read_tiff_node, given) if is_tiff_store(given.store) else None
        )
    if xarray_objects.is_xarray(given):
        name = f"the {type(given).__name__}"
        if decoded:
            return VirtualStore(name, xarray_objects.read_decoded_xarray, given, drop_coords)
        return VirtualStore(name, xarray_objects.read_xarray, given, drop_coords, {})
    if (
        isinstance(given, Store | StorePath | Mapping)
        or hasattr(given, "store_path")
        or compat.is_url_pipeline(given)
    ):
        return None
    if not hasattr(given, "__array__") and not isinstance(given, list | tuple | int | float | complex):
        raise ConfigError(f"{type(given).__name__} is no array, group, store, path, URL or xarray object")
    return VirtualStore("the array", plain_arrays.read_array_like, given)


def _file_name(url: str) -> str:
    """In a chain such as `zip://a.nc::https://host/a.zip`, the first part that has a path names the file."""
    paths = (part.partition("://")[2] for part in url.partition("?")[0].split("::"))
    return posixpath.basename(next(filter(None, paths), ""))


def _of_url(url: str, storage_options: Mapping[str, Any] | None) -> SourceContents:
    """These libraries read local files, so fetch a copy that lasts until the source is closed."""
    last = url.rpartition("::")[2]
    protocol, options = last.partition("://")[0], select_storage_options(last, storage_options) or {}
    if protocol in ("http", "https") and "?" in last:
        options = {"encoded": True, **options}  # quoting a signature again would invalidate it
    # A file system of our own, as a shared one may remember the file's old size.
    options = {"skip_instance_cache": True, **options}
    file_system, remote = import_library("fsspec").url_to_fs(
        url, **({protocol: options} if "::" in url else options)
    )
    if getattr(file_system, "local_file", False) and "::" not in url:
        return read_source_file(remote)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="codecjar-"))
        copy = os.path.join(folder, _file_name(url).replace("\\", "_"))
        try:
            file_system.get_file(remote, copy)
        except FileNotFoundError:
            raise FileNotFoundError(f"{redact_url(url)} does not exist") from None
        contents = read_source_file(copy)
        stack.callback(contents.close)
        return replace(contents, close=stack.pop_all().close)


def read_source_file(path: str) -> SourceContents:
    with open(path, "rb") as file:
        start = file.read(8)
        is_hdf5 = start == _HDF5_MAGIC or _is_hdf5_after_user_block(file, path)
    if start.startswith(numpy_files.MAGIC):
        return numpy_files.read_npy(path)
    if start.startswith(b"PK") and numpy_files.is_npz(path):
        return numpy_files.read_npz(path)
    if start.startswith(_TIFF_MAGICS):
        return tiff.read_tiff(path)
    if start.startswith(b"CDF") or (is_hdf5 and _is_netcdf(path)):
        return netcdf.read_netcdf(path)
    if is_hdf5:
        return hdf5.read_hdf5(path)
    kind = CorruptDataError if path.lower().endswith(_SUFFIXES) and len(start) < 8 else ConfigError
    raise kind(f"{path} is a file, but not a NetCDF, HDF5, TIFF, .npy or .npz file, or a store named *.zip")


def _is_hdf5_after_user_block(file: IO[bytes], path: str) -> bool:
    """HDF5 may begin at 512 bytes, or at twice that, and so on, after a header of the user's."""
    if not path.lower().endswith((*_NETCDF_SUFFIXES, *_HDF5_SUFFIXES)):
        return False
    for doubling in range(16):
        file.seek(512 << doubling)
        if file.read(8) == _HDF5_MAGIC:
            return True
    return False


def _is_netcdf(path: str) -> bool:
    return path.lower().endswith(_NETCDF_SUFFIXES) or hdf5.is_netcdf(path)
