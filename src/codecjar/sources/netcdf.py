"""NetCDF files, with their values as stored: packed, and with fill values in the gaps.

netCDF4 reads the variables. It skips those of types that it doesn't know, so h5py lists a NetCDF-4 file too.
"""

import math
import os
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from codecjar import _zarr_compat as compat
from codecjar._libraries import import_library
from codecjar.engine.grid import positions_overlapping
from codecjar.errors import CorruptDataError, MissingDependencyError
from codecjar.sources import classic_netcdf, hdf5
from codecjar.sources import hdf5_objects as objects
from codecjar.sources.variables import (
    Region,
    SourceContents,
    SourceStorage,
    SourceVariable,
    SourceWarning,
    UnreadableVariable,
    add_enum_flags,
)
from codecjar.sources.xarray_objects import XARRAY, translate_errors
from codecjar.spec import Array
from codecjar.stores.location import join

_FILTERS = "shuffle", "zlib", "zstd", "bzip2", "blosc", "szip", "fletcher32"
_CHECKING_FILTERS = {"zlib", "bzip2", "fletcher32"}
_BUILT_IN_HDF5_FILTERS = {1, 2, 3}
_RENAMED = "_nc4_non_coord_"
"""netCDF puts this before the name of a variable that is named like a dimension, and isn't its coordinate."""


class _Gaps(NamedTuple):
    """The chunks of a variable that were neither written nor prefilled, given by those that were written."""

    chunk_shape: tuple[int, ...]
    written_corners: frozenset[tuple[int, ...]]

    def clear(self, values: Array, region: Region) -> None:
        """Put zeros there, as h5py does. netCDF returns whatever the memory held before."""
        for position in positions_overlapping([range(at.start, at.stop) for at in region], self.chunk_shape):
            corner = tuple(index * length for index, length in zip(position, self.chunk_shape, strict=True))
            if corner not in self.written_corners:
                axes = zip(corner, self.chunk_shape, region, strict=True)
                part = [
                    slice(max(start - at.start, 0), start + length - at.start) for start, length, at in axes
                ]
                values[tuple(part)] = np.zeros((), values.dtype)


class _Dataset(NamedTuple):
    """What h5py knows about the dataset behind a NetCDF-4 variable."""

    shape: tuple[int, ...] | None
    nbytes: int
    needs_plugin: bool
    problem: UnreadableVariable | None
    gaps: _Gaps | None


class _Listing(NamedTuple):
    """A NetCDF-4 file as h5py sees it, by path."""

    datasets: dict[str, _Dataset]
    attribute_names: dict[str, list[str]]
    notes: list[SourceWarning]


def read_netcdf(path: str) -> SourceContents:
    netcdf = import_library("netCDF4", "netcdf")
    with open(path, "rb") as stream:
        is_classic = stream.read(3) == b"CDF"
    listing = _Listing({}, {}, []) if is_classic else _list_with_h5py(path)
    if listing is None:
        return hdf5.read_hdf5(path)

    try:
        with _using_netcdf(path), _without_chunk_cache(), compat.ignore_warnings(UserWarning, "WARNING: "):
            file = netcdf.Dataset(path)
    except TypeError:  # netCDF4 gives up on the whole file for some nested types
        return hdf5.read_hdf5(path)

    with ExitStack() as on_error:

        def close() -> None:
            with _using_netcdf(path):
                if file.isopen():
                    file.close()

        on_error.callback(close)
        if is_classic:
            _check_size(path)
        contents = SourceContents(notes=listing.notes, close=close)
        with _using_netcdf(path):
            _add_group(contents, file, listing, path)
        for name, dataset in listing.datasets.items():
            if name not in contents.variables:
                unknown = UnreadableVariable("the netCDF4 library cannot read its type", dataset.shape)
                contents.variables[name] = dataset.problem or unknown
            elif dataset.needs_plugin:
                contents.variables[name] = _with_filters_checked(contents.variables[name])
        on_error.pop_all()
    return contents


def _list_with_h5py(path: str) -> _Listing | None:
    """Return `None` if the file has broken links, since netCDF then cannot open it."""
    h5py, listing = import_library(objects.H5PY, "netcdf"), _Listing({}, {}, [])
    with objects.translate_errors(path), h5py.File(path, "r") as file:
        found = dict(objects.walk(file, listing.notes))
        if listing.notes:
            return None
        listing.notes.extend(objects.named_type_notes(found))
        for hdf5_path, item in found.items():
            group, name = posixpath.split(hdf5_path)
            name = join(group, name.removeprefix(_RENAMED))
            hidden = objects.NETCDF_ATTRIBUTES | objects.DIMENSION_ATTRIBUTES
            if isinstance(item, h5py.Dataset):
                if objects.is_netcdf_dimension(item):
                    continue
                needs_plugin = not objects.get_filter_names(item).keys() <= _BUILT_IN_HDF5_FILTERS
                problem = objects.find_unreadable_reason(item, check_text="_Encoding" not in item.attrs)
                gaps = None if problem else _find_gaps(item)
                if gaps is not None:
                    text = (
                        "some of its values were never written and have no fill value, so they become zeros"
                    )
                    listing.notes.append(SourceWarning(name, text))
                listing.datasets[name] = _Dataset(
                    item.shape, item.id.get_storage_size(), needs_plugin, problem, gaps
                )
            listing.attribute_names[name] = [key for key in item.attrs if key not in hidden]
    return listing


def _find_gaps(dataset: Any) -> _Gaps | None:
    if not dataset.size or dataset.dtype.hasobject or objects.is_prefilled(dataset):
        return None
    chunk_shape, corners = dataset.chunks or dataset.shape, frozenset(objects.stored_chunk_offsets(dataset))
    count = math.prod(
        math.ceil(length / chunk) for length, chunk in zip(dataset.shape, chunk_shape, strict=True)
    )
    return _Gaps(chunk_shape, corners) if len(corners) < count else None


def _check_size(path: str) -> None:
    try:
        expected = classic_netcdf.expected_file_size(path)
    except EOFError:
        raise CorruptDataError(f"{path} is cut short within its header") from None
    if (size := os.path.getsize(path)) < expected:
        raise CorruptDataError(f"{path} is cut short: it has {size:,} bytes, and needs {expected:,}")


def _add_group(contents: SourceContents, group: Any, listing: _Listing, file_path: str) -> None:
    path = group.path.strip("/")
    contents.groups[path] = _attributes(path, group, listing)
    for name, variable in group.variables.items():
        dataset = listing.datasets.get(join(path, name))
        if dataset is not None and dataset.problem:
            contents.variables[join(path, name)] = dataset.problem
        else:
            contents.variables[join(path, name)] = _variable(join(path, name), variable, listing, file_path)
    for child in group.groups.values():
        _add_group(contents, child, listing, file_path)


def _attributes(path: str, item: Any, listing: _Listing) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in dict.fromkeys([*item.ncattrs(), *listing.attribute_names.get(path, ())]):
        try:
            # Latin-1 hands over the bytes as they are. By default netCDF4 replaces those that aren't UTF-8.
            value = item.getncattr(name, encoding="latin-1")
        except (KeyError, AttributeError, TypeError):
            listing.notes.append(
                SourceWarning(path, f"the attribute {name!r} is left out, as netCDF4 cannot read its type")
            )
            continue
        if isinstance(value, list):
            found[name] = [text.encode("latin-1") for text in value]
        else:
            found[name] = value.encode("latin-1") if isinstance(value, str) else value
    return found


def _variable(path: str, variable: Any, listing: _Listing, file_path: str) -> SourceVariable:
    netcdf, shape, dataset = import_library("netCDF4", "netcdf"), variable.shape, listing.datasets.get(path)
    variable.set_auto_maskandscale(False)
    variable.set_auto_chartostring(False)
    attributes, is_text = _attributes(path, variable, listing), variable.dtype is str
    dtype = np.dtype("T" if is_text else variable.dtype)
    if isinstance(variable.datatype, netcdf.EnumType):
        attributes, warnings = add_enum_flags(attributes, variable.datatype.enum_dict)
        listing.notes.extend(SourceWarning(path, text) for text in warnings)
    elif isinstance(variable.datatype, netcdf.CompoundType):
        dtype = variable.datatype.dtype_view  # in which an array of characters is one string

    def read_from_netcdf(region: Region) -> Array:
        with _using_netcdf(f"{path} in {file_path}"):
            values = np.asarray(variable[region or ...], object if is_text else None)
        return values.view(dtype) if dtype.names else values

    def read_within_dataset(region: Region) -> Array:
        values = read_from_netcdf(region)
        if dataset is not None and dataset.gaps is not None:
            dataset.gaps.clear(values, region)
        return values

    written_shape = shape if dataset is None or dataset.shape is None else dataset.shape

    def read(region: Region) -> Array:
        # A variable may be shorter than its unlimited dimension, and netCDF (to 4.10 at least) jumbles a read
        # that passes its end. So read only what was written, and take the rest from its last element.
        written = tuple(slice(at.start, min(at.stop, n)) for at, n in zip(region, written_shape, strict=True))
        if written == region:
            return read_within_dataset(region)
        unwritten = read_from_netcdf(tuple(slice(length - 1, length) for length in shape))
        values = np.broadcast_to(unwritten, [at.stop - at.start for at in region]).copy()
        if all(at.start < at.stop for at in written):
            values[tuple(slice(at.stop - at.start) for at in written)] = read_within_dataset(written)
        return values

    filters = tuple(name for name in _FILTERS if (variable.filters() or {}).get(name))
    nbytes = int(variable.size) * dtype.itemsize if dataset is None else dataset.nbytes
    chunks = variable.chunking()
    return SourceVariable(
        shape=shape,
        dtype=dtype,
        read=read,
        storage=SourceStorage("NetCDF", filters, nbytes, checksum=bool(_CHECKING_FILTERS & set(filters))),
        chunks=tuple(chunks) if isinstance(chunks, list) else None,
        attributes=attributes,
        dimensions=variable.dimensions,
        # netCDF4 takes the default fill value of a byte for data if the variable isn't prefilled.
        is_netcdf=dtype.kind in "iuf" and (dtype.itemsize > 1 or variable.get_fill_value() is not None),
    )


def _with_filters_checked(
    variable: SourceVariable | UnreadableVariable,
) -> SourceVariable | UnreadableVariable:
    """netCDF reveals that it lacks a filter only when a value is read."""
    if isinstance(variable, SourceVariable) and all(variable.shape):
        try:
            variable.read(tuple(slice(0, 1) for _ in variable.shape))
        except MissingDependencyError as error:
            return UnreadableVariable(str(error), variable.shape, needs_library=True)
        except CorruptDataError:  # damage is reported by the chunk that has it
            pass
    return variable


@contextmanager
def _without_chunk_cache() -> Iterator[None]:
    """We read each chunk once, and netCDF would keep up to 64 MiB of every variable that is opened now."""
    netcdf = import_library("netCDF4", "netcdf")
    before = netcdf.get_chunk_cache()
    netcdf.set_chunk_cache(0)
    try:
        yield
    finally:
        netcdf.set_chunk_cache(*before)


@contextmanager
def _using_netcdf(what: str) -> Iterator[None]:
    """Call netCDF, and turn its errors into ours. It isn't thread-safe, so this shares xarray's lock."""
    import_library(XARRAY, "netcdf")
    with import_library("xarray.backends.netCDF4_").NETCDF4_PYTHON_LOCK, translate_errors(what):
        yield
