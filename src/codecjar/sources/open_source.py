"""`open_source`: the one function through which the tools open their input, whatever its kind."""

import os
import posixpath
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import IO, NamedTuple

import zarr
from zarr.abc.store import Store
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar._libraries import import_library
from codecjar.errors import ConfigError, CorruptDataError
from codecjar.interop.open_tiff import is_tiff_store
from codecjar.sources import hdf5, netcdf, numpy_files, plain_arrays, tiff, xarray_objects
from codecjar.sources.shared_files import open_shared
from codecjar.sources.variables import SourceContents, SourceStorage, SourceVariable, SourceWarning
from codecjar.sources.virtual_store import VirtualStore
from codecjar.sources.xarray_encodings import find_lossless_encodings
from codecjar.stores.location import StoreLocation, is_url, redact_url, select_storage_options

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_TIFF_MAGICS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
"""The first bytes of TIFF and of BigTIFF files, each in both byte orders."""
_NETCDF_SUFFIXES = ".nc", ".nc3", ".nc4", ".cdf"
_HDF5_SUFFIXES = ".h5", ".hdf5", ".he5", ".hdf", ".h5ad", ".nxs", ".mat"
_SUFFIXES = (*_NETCDF_SUFFIXES, *_HDF5_SUFFIXES, ".tif", ".tiff", ".btf", ".svs", ".npy", ".npz")


@contextmanager
def open_source(
    source: object,
    *,
    drop_coords: bool = False,
    decoded: bool = False,
    storage_options: Mapping[str, object] | None = None,
) -> Iterator[StoreLocation]:
    """Yield the location of a read-only zarr array or group with the contents of `source`.

    A source that is not zarr is wrapped in a `VirtualStore`, whose files stay open only inside the block.

    Args:
        source: A path, URL, store, zarr array or group, xarray object or array-like.
        drop_coords: Present a `DataArray` as one array, and not as a group with its coordinates.
        decoded: Present an xarray object's values as they are, and not as its encodings would store them.
        storage_options: The options for opening a URL, as in zarr.
    """
    reader = find_reader(source, drop_coords=drop_coords, decoded=decoded, storage_options=storage_options)
    store = None if reader is None else VirtualStore(reader.name, reader.read, *reader.arguments)
    try:
        yield StoreLocation(
            source if store is None else store, writable=False, storage_options=storage_options
        )
    finally:
        if store is not None:
            store.close()


def drop_lossy_encodings(
    source: object, location: StoreLocation, is_wanted: Callable[[str], bool]
) -> StoreLocation:
    """Reopen an xarray object without the encodings that would change the values of its variables.

    Args:
        source: What the user passed.
        location: What `open_source` yielded for `source`.
        is_wanted: Says whether the variable at a path will be used. The others are not checked.

    Returns:
        A new location, or `location` itself if the source is not from xarray or needs no change.
    """
    if not xarray_objects.is_xarray(source):
        return location
    encodings, notes = find_lossless_encodings(source, is_wanted)
    if not encodings:
        return location
    drop_coords = False
    store = VirtualStore(str(location.store), xarray_objects.read_xarray, source, drop_coords, encodings)
    store.notes += notes
    return StoreLocation(store, writable=False)


def get_source_variable(location: StoreLocation, path: str) -> SourceVariable | None:
    """Return the variable behind the array at `path`, or `None` if the source is a real zarr store."""
    return location.store.variables.get(path) if isinstance(location.store, VirtualStore) else None


def get_source_storage(location: StoreLocation, path: str) -> SourceStorage | None:
    """Return how the array at `path` is stored in its own format, or `None` if that format is zarr."""
    variable = get_source_variable(location, path)
    return None if variable is None else variable.storage


def get_source_warnings(location: StoreLocation) -> list[SourceWarning]:
    """Return the warnings about the parts of a source that are changed or left out in its zarr form."""
    return location.store.notes if isinstance(location.store, VirtualStore) else []


class SourceReader(NamedTuple):
    """How to open a source that is not zarr: by `read(*arguments)`. `name` is what to call it in messages."""

    name: str
    read: Callable[..., SourceContents]
    arguments: tuple[object, ...]


def find_reader(
    source: object,
    *,
    drop_coords: bool = False,
    decoded: bool = False,
    storage_options: Mapping[str, object] | None,
) -> SourceReader | None:
    """Return the reader for a source, or `None` if it is zarr. The arguments are those of `open_source`.

    Raises:
        ConfigError: The object is no source, or is several.
    """
    if _names_several_sources(source):
        what = "a pattern" if isinstance(source, str | os.PathLike) else "a list of sources"
        raise ConfigError(
            f"this is {what}. convert and compare join several sources if you name the dimension along "
            "which they continue: pass concat_dim (--concat-dim)"
        )
    if isinstance(source, str) and is_url(source):
        is_file = _file_name(source).lower().endswith(_SUFFIXES)
        return SourceReader(redact_url(source), _read_url, (source, storage_options)) if is_file else None
    if isinstance(source, str | os.PathLike):
        path = os.path.abspath(source)
        is_file = os.path.isfile(path) and not path.endswith(".zip")
        return SourceReader(path, read_source_file, (path,)) if is_file else None
    if isinstance(source, zarr.Array | zarr.Group):
        return (
            SourceReader("the TIFF file", tiff.read_tiff_node, (source,))
            if is_tiff_store(source.store)
            else None
        )
    if xarray_objects.is_xarray(source):
        name = f"the {type(source).__name__}"
        if decoded:
            return SourceReader(name, xarray_objects.read_decoded_xarray, (source, drop_coords))
        return SourceReader(name, xarray_objects.read_xarray, (source, drop_coords, {}))
    if (
        isinstance(source, Store | StorePath | Mapping)
        or hasattr(source, "store_path")
        or compat.is_url_pipeline(source)
    ):
        return None
    if not hasattr(source, "__array__") and not isinstance(source, list | tuple | int | float | complex):
        raise ConfigError(
            f"{type(source).__name__} is not an array, group, store, path, URL or xarray object"
        )
    return SourceReader("the array", plain_arrays.read_array_like, (source,))


def is_glob_pattern(text: str) -> bool:
    """Say whether a path or a URL has wildcards, and is not simply the name of something that exists."""
    if is_url(text):  # A URL has a question mark before its query, and brackets around an IPv6 address.
        return "*" in text.partition("?")[0]
    return any(wildcard in text for wildcard in "*?[") and not os.path.lexists(text)


def _names_several_sources(source: object) -> bool:
    """Say whether an object is a pattern or a list of sources. Any other list is an array's values."""
    if isinstance(source, str | os.PathLike):
        return is_glob_pattern(str(source))
    if not isinstance(source, list | tuple) or not source:
        return False
    if isinstance(first := source[0], str):
        return (
            is_url(first)
            or first.lower().endswith((*_SUFFIXES, ".zarr"))
            or all(map(_is_file_or_store, source))
        )
    is_dataset = xarray_objects.is_xarray(first) and not hasattr(first, "dtype")
    return is_dataset or isinstance(first, os.PathLike | zarr.Group | Store | StorePath)


def _is_file_or_store(item: object) -> bool:
    names = "", "zarr.json", ".zgroup", ".zarray"
    return isinstance(item, str) and any(
        os.path.isfile(os.path.join(item, name).rstrip(os.sep)) for name in names
    )


def _file_name(url: str) -> str:
    """Return the name of the file that a URL points to, without any query.

    In an fsspec chain such as `zip://a.nc::https://host/a.zip`, the first part with a path names the file.
    """
    paths = (part.partition("://")[2] for part in url.partition("?")[0].split("::"))
    return posixpath.basename(next(filter(None, paths), ""))


def _read_url(url: str, storage_options: Mapping[str, object] | None) -> SourceContents:
    """Download a file and open the copy, which is deleted when the source is closed."""
    with ExitStack() as stack:
        return read_downloaded_file(stack.enter_context(download(url, storage_options)), stack)


def read_downloaded_file(path: str, cleanup: ExitStack) -> SourceContents:
    """Open a downloaded file, and put off what `cleanup` holds until the returned contents are closed."""
    contents = read_source_file(path)
    cleanup.callback(contents.close)
    return replace(contents, close=cleanup.pop_all().close)


@contextmanager
def download(url: str, storage_options: Mapping[str, object] | None) -> Iterator[str]:
    """Yield the path of a temporary copy of the file at a URL, or of the file itself if that is local.

    The readers of the file formats need a local path.
    """
    is_chain = "::" in url
    last_url = url.rpartition("::")[2]  # in a chain, the storage options apply to the last part
    protocol = last_url.partition("://")[0]
    options = select_storage_options(last_url, storage_options) or {}
    if protocol in ("http", "https") and "?" in last_url:
        options = {"encoded": True, **options}  # quoting a signed URL again would invalidate its signature
    # Ask for a new file system object, since a cached one may remember the file's old size.
    options = {"skip_instance_cache": True, **options}
    if is_chain:
        options = {protocol: options}
    file_system, remote_path = import_library("fsspec").url_to_fs(url, **options)
    if getattr(file_system, "local_file", False) and not is_chain:
        yield remote_path
        return
    with tempfile.TemporaryDirectory(prefix="codecjar-") as folder:
        copy = os.path.join(folder, _file_name(url).replace("\\", "_"))
        try:
            file_system.get_file(remote_path, copy)
        except FileNotFoundError:
            raise FileNotFoundError(f"{redact_url(url)} does not exist") from None
        yield copy


def read_source_file(path: str) -> SourceContents:
    """Open a local file with the reader that its first bytes call for."""
    with open(path, "rb") as file:
        header = file.read(8)
        is_hdf5 = header == _HDF5_MAGIC or _is_hdf5_after_user_block(file, path)
    if header.startswith(numpy_files.MAGIC):
        return numpy_files.read_npy(path)
    if header.startswith(b"PK") and numpy_files.is_npz(path):
        return numpy_files.read_npz(path)
    if header.startswith(_TIFF_MAGICS):
        return tiff.read_tiff(path)
    if header.startswith(b"CDF"):
        return netcdf.read_netcdf(path)
    if is_hdf5:
        return open_shared(path, _read_netcdf_or_hdf5)
    is_truncated = path.lower().endswith(_SUFFIXES) and len(header) < 8
    error_class = CorruptDataError if is_truncated else ConfigError
    raise error_class(
        f"{path} is a file, but not a NetCDF, HDF5, TIFF, .npy or .npz file, or a store named *.zip"
    )


def _is_hdf5_after_user_block(file: IO[bytes], path: str) -> bool:
    """Return whether a file is HDF5 that begins with a user block, which is a header in any other format.

    The HDF5 signature then lies at byte 512, 1024, 2048 and so on. This searches as far as 16 MiB.
    """
    if not path.lower().endswith((*_NETCDF_SUFFIXES, *_HDF5_SUFFIXES)):
        return False
    for doubling in range(16):
        file.seek(512 << doubling)
        if file.read(8) == _HDF5_MAGIC:
            return True
    return False


def _read_netcdf_or_hdf5(path: str) -> SourceContents:
    is_netcdf = path.lower().endswith(_NETCDF_SUFFIXES) or hdf5.is_netcdf(path)
    return netcdf.read_netcdf(path) if is_netcdf else hdf5.read_hdf5(path)
