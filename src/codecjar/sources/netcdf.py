"""The reader for NetCDF files. It gives the values as stored, with no scaling and no masking applied.

The netCDF4 library reads the variables, apart from strings and the small variables of an archive. A NetCDF-4
file is also listed with h5py, because netCDF4 skips variables of types that it doesn't know, and doesn't tell
which parts of a variable were never written.

Below, a *variable* is netCDF4's view of an array, and a *dataset* is h5py's view of the same array.
"""

from __future__ import annotations

import math
import os
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from codecjar import _zarr_compat as compat
from codecjar._backports import ceil_div
from codecjar._libraries import import_library
from codecjar.engine.grid import positions_overlapping
from codecjar.errors import CorruptDataError, MissingDependencyError
from codecjar.sources import classic_netcdf, hdf5, hdf5_plain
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

if TYPE_CHECKING:
    import h5py
    import netCDF4

_FILTERS = "shuffle", "zlib", "zstd", "bzip2", "blosc", "szip", "fletcher32"
_CHECKSUM_FILTERS = {"zlib", "bzip2", "fletcher32"}
"""The filters that store a checksum, and so detect damage."""
_NON_COORDINATE_PREFIX = "_nc4_non_coord_"
"""netCDF puts this before the name of a variable that is named like a dimension, and isn't its coordinate."""


class _UnwrittenChunks(NamedTuple):
    """The chunks of a variable that were never written, and for which HDF5 supplies no fill value.

    Attributes:
        chunk_shape: The shape of a chunk.
        written_offsets: The index of the first element of each chunk that *was* written.
    """

    chunk_shape: tuple[int, ...]
    written_offsets: frozenset[tuple[int, ...]]

    def set_to_zero(self, values: Array, region: Region) -> None:
        """Set the unwritten parts of a region's values to zero, which is what h5py returns for them.

        netCDF returns whatever the memory held before.
        """
        ranges = [range(axis.start, axis.stop) for axis in region]
        for position in positions_overlapping(ranges, self.chunk_shape):
            offset = tuple(index * length for index, length in zip(position, self.chunk_shape, strict=True))
            if offset not in self.written_offsets:
                in_values = [
                    slice(max(start - axis.start, 0), start + length - axis.start)
                    for start, length, axis in zip(offset, self.chunk_shape, region, strict=True)
                ]
                values[tuple(in_values)] = np.zeros((), values.dtype)


class _StringDataset(NamedTuple):
    """A dataset of variable-length strings, which is read with h5py and not with netCDF.

    HDF5 shares a dataset among all the handles of its file, and remembers which handle last read its strings.
    If the user has the file open too, as in xarray, then closing that handle makes a later open crash (see
    `shared_files`). HDF5 shares nothing with a file that h5py reads through a Python file object.

    Attributes:
        file_path: The file that holds the dataset.
        name: The dataset's HDF5 path.
    """

    file_path: str
    name: str

    def read(self, region: Region, encoding: str) -> Array:
        h5py = import_library(objects.H5PY, "netcdf")
        with (
            open(self.file_path, "rb") as stream,
            objects.translate_errors(f"{self.name.lstrip('/')} in {self.file_path}"),
            h5py.File(stream, "r") as file,
        ):
            return np.asarray(file[self.name].asstr(encoding)[region], object)


class _DatasetInfo(NamedTuple):
    """What h5py knows about the dataset behind a NetCDF-4 variable.

    Attributes:
        shape: The dataset's shape. Along an unlimited dimension it may be shorter than the variable's.
        nbytes: The stored size.
        needs_plugin: Whether the dataset has a filter that is not built into HDF5.
        problem: Why the dataset cannot become a zarr array, if it cannot.
        unwritten: The chunks that netCDF would return uninitialised, if there are any.
        plain_name: The dataset's HDF5 path, if it is plain (see `hdf5_plain`).
        strings: How to read the dataset, if it holds strings of variable length.
    """

    shape: tuple[int, ...] | None
    nbytes: int
    needs_plugin: bool = False
    problem: UnreadableVariable | None = None
    unwritten: _UnwrittenChunks | None = None
    plain_name: str | None = None
    strings: _StringDataset | None = None


class _Listing(NamedTuple):
    """A NetCDF-4 file as h5py sees it. For a classic file, which is not HDF5, the listing starts empty.

    Attributes:
        datasets: The datasets, by the paths of their variables.
        attribute_names: The names of each object's attributes by path, including those that netCDF4 skips.
        notes: The warnings about the file so far.
    """

    datasets: dict[str, _DatasetInfo]
    attribute_names: dict[str, list[str]]
    notes: list[SourceWarning]


def read_netcdf(path: str) -> SourceContents:
    """Open a NetCDF file and describe its contents. The file stays open until those are closed.

    A NetCDF-4 file with broken links, or with types that netCDF4 cannot open, is read as plain HDF5.
    """
    netcdf = import_library("netCDF4", "netcdf")
    with open(path, "rb") as stream:
        is_classic = stream.read(3) == b"CDF"
    listing = _Listing(datasets={}, attribute_names={}, notes=[]) if is_classic else _list_with_h5py(path)
    if listing is None:
        return hdf5.read_hdf5(path)

    try:
        # netCDF4 warns about the variables that it skips. They are reported as unreadable below.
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
                contents.variables[name] = _probe_filters(contents.variables[name])
        on_error.pop_all()
    return contents


def _list_with_h5py(path: str) -> _Listing | None:
    """List a NetCDF-4 file. Return `None` if it has broken links, since netCDF then cannot open it."""
    h5py = import_library(objects.H5PY, "netcdf")
    listing = _Listing(datasets={}, attribute_names={}, notes=[])
    hidden = objects.NETCDF_ATTRIBUTES | objects.DIMENSION_ATTRIBUTES
    with _using_netcdf(path), objects.translate_errors(path), h5py.File(path, "r") as file:
        try:
            found = list(hdf5_plain.iter_objects(h5py.h5g.open(file.id, b"/")))
        except hdf5_plain.NotPlain:
            items = dict(objects.walk(file, listing.notes))
            if listing.notes:  # `walk` warns only about broken and circular links
                return None
            listing.notes.extend(objects.named_type_notes(items))
            found = [hdf5_plain.Hdf5Object(name, item.id, list(item.attrs)) for name, item in items.items()]
        for hdf5_path, item, attribute_names in found:
            group, name = posixpath.split(hdf5_path)
            netcdf_path = join(group, name.removeprefix(_NON_COORDINATE_PREFIX))
            if isinstance(item, h5py.h5d.DatasetID):
                if objects.is_netcdf_dimension(item):
                    continue
                if hdf5_plain.is_plain(item):
                    listing.datasets[netcdf_path] = _DatasetInfo(
                        item.shape, item.get_storage_size(), plain_name=hdf5_path
                    )
                else:
                    listing.datasets[netcdf_path] = _inspect_dataset(
                        netcdf_path, h5py.Dataset(item), listing.notes
                    )
            listing.attribute_names[netcdf_path] = [key for key in attribute_names if key not in hidden]
    return listing


def _inspect_dataset(path: str, dataset: h5py.Dataset, notes: list[SourceWarning]) -> _DatasetInfo:
    """Describe a dataset, and append a warning to `notes` if some of its values are undefined."""
    needs_plugin = not objects.get_filter_names(dataset).keys() <= hdf5_plain.BUILT_IN_FILTERS
    # netCDF4 decodes text by the attribute `_Encoding`, so text that has one need not be UTF-8.
    problem = objects.find_unreadable_reason(dataset, check_text="_Encoding" not in dataset.attrs)
    unwritten = None if problem else _find_unwritten_chunks(dataset)
    if unwritten is not None:
        text = "some of its values were never written and have no fill value, so they become zeros"
        notes.append(SourceWarning(path, text))
    strings = None
    # h5py cannot follow a virtual dataset from a Python file object.
    if not (problem or dataset.is_virtual) and dataset.dtype.kind == "O":
        strings = _StringDataset(dataset.file.filename, dataset.name)
    nbytes = dataset.id.get_storage_size()
    return _DatasetInfo(dataset.shape, nbytes, needs_plugin, problem, unwritten, strings=strings)


def _find_unwritten_chunks(dataset: h5py.Dataset) -> _UnwrittenChunks | None:
    if not dataset.size or dataset.dtype.hasobject or objects.is_prefilled(dataset):
        return None
    chunk_shape = dataset.chunks or dataset.shape
    written_offsets = frozenset(objects.stored_chunk_offsets(dataset))
    chunk_count = math.prod(map(ceil_div, dataset.shape, chunk_shape))
    return _UnwrittenChunks(chunk_shape, written_offsets) if len(written_offsets) < chunk_count else None


def _check_size(path: str) -> None:
    """Raise `CorruptDataError` if a classic file is shorter than its header says."""
    try:
        expected = classic_netcdf.expected_file_size(path)
    except EOFError:
        raise CorruptDataError(f"{path} is cut short within its header") from None
    if (size := os.path.getsize(path)) < expected:
        raise CorruptDataError(f"{path} is cut short: it has {size:,} bytes, and needs {expected:,}")


def _add_group(contents: SourceContents, group: netCDF4.Dataset, listing: _Listing, file_path: str) -> None:
    """Add a group, its variables and all groups below it to `contents`."""
    group_path = group.path.strip("/")
    contents.groups[group_path] = _read_attributes(group_path, group, listing)
    for name, variable in group.variables.items():
        path = join(group_path, name)
        dataset = listing.datasets.get(path)
        if dataset is not None and dataset.problem:
            contents.variables[path] = dataset.problem
        else:
            contents.variables[path] = _describe_variable(path, variable, listing, file_path)
    for child in group.groups.values():
        _add_group(contents, child, listing, file_path)


def _read_attributes(
    path: str, item: netCDF4.Dataset | netCDF4.Variable[Any], listing: _Listing
) -> dict[str, object]:
    """Return the attributes of a group or variable, with text as bytes. Warn about unreadable ones."""
    attributes: dict[str, object] = {}
    # `ncattrs` omits the attributes that netCDF4 cannot read, so add the names that h5py has found.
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
            attributes[name] = [text.encode("latin-1") for text in value]
        else:
            attributes[name] = value.encode("latin-1") if isinstance(value, str) else value
    return attributes


def _describe_variable(path: str, variable: Any, listing: _Listing, file_path: str) -> SourceVariable:
    """Describe a `netCDF4.Variable`, and switch off the conversions that netCDF4 applies when it reads."""
    netcdf = import_library("netCDF4", "netcdf")
    shape = variable.shape
    dataset = listing.datasets.get(path)
    variable.set_auto_maskandscale(False)
    variable.set_auto_chartostring(False)
    attributes = _read_attributes(path, variable, listing)
    is_text = variable.dtype is str
    dtype = np.dtype("T" if is_text else variable.dtype)
    if isinstance(variable.datatype, netcdf.EnumType):
        attributes, warnings = add_enum_flags(attributes, variable.datatype.enum_dict)
        listing.notes.extend(SourceWarning(path, text) for text in warnings)
    elif isinstance(variable.datatype, netcdf.CompoundType):
        dtype = variable.datatype.dtype_view  # in this view, a field of characters is one string

    def read_from_netcdf(region: Region) -> Array:
        with _using_netcdf(f"{path} in {file_path}"):
            values = np.asarray(variable[region or ...], object if is_text else None)
        return values.view(dtype) if dtype.names else values

    def read_within_dataset(region: Region) -> Array:
        """Read a region that lies inside the HDF5 dataset, with zeros for its uninitialised chunks."""
        if is_text and dataset is not None and dataset.strings is not None:
            # Fall back on netCDF, since h5py may lack a filter, and with HDF5 2.0 it cannot read the
            # unwritten chunks of strings.
            with suppress(CorruptDataError), _using_netcdf(f"{path} in {file_path}"):
                return dataset.strings.read(region, getattr(variable, "_Encoding", "utf-8"))
        values = read_from_netcdf(region)
        if dataset is not None and dataset.unwritten is not None:
            dataset.unwritten.set_to_zero(values, region)
        return values

    dataset_shape = shape if dataset is None or dataset.shape is None else dataset.shape

    def read(region: Region) -> Array:
        # A dataset may be shorter than its unlimited dimension, and netCDF (up to 4.10 at least) misplaces
        # the values of a read that passes the dataset's end. So read only what was written, and fill the rest
        # with the variable's last element, which lies past that end and so holds the fill value.
        written = tuple(
            slice(axis.start, min(axis.stop, length))
            for axis, length in zip(region, dataset_shape, strict=True)
        )
        if written == region:
            return read_within_dataset(region)
        fill = read_from_netcdf(tuple(slice(length - 1, length) for length in shape))
        values = np.broadcast_to(fill, [axis.stop - axis.start for axis in region]).copy()
        if all(axis.start < axis.stop for axis in written):
            values[tuple(slice(axis.stop - axis.start) for axis in written)] = read_within_dataset(written)
        return values

    read_when_closed = None
    if variable.group().data_model.startswith("NETCDF3"):
        read_when_closed = partial(_read_classic_variable, file_path, path)
    elif dataset is not None and dataset.plain_name is not None and dataset.shape == shape:
        read_when_closed = partial(_read_plain_variable, file_path, dataset.plain_name, dtype)
    filter_settings = variable.filters() or {}
    filters = tuple(filter(filter_settings.get, _FILTERS))
    nbytes = int(variable.size) * dtype.itemsize if dataset is None else dataset.nbytes
    chunks = variable.chunking()
    return SourceVariable(
        shape=shape,
        dtype=dtype,
        read=read,
        storage=SourceStorage("NetCDF", filters, nbytes, checksum=bool(_CHECKSUM_FILTERS & set(filters))),
        chunks=tuple(chunks) if isinstance(chunks, list) else None,
        attributes=attributes,
        dimensions=variable.dimensions,
        read_when_closed=read_when_closed,
        # This flag makes netCDF's default fill value count as missing data. As in netCDF4, that applies only
        # to numbers, and not to one-byte numbers in a variable that was created with filling turned off.
        is_netcdf=dtype.kind in "iuf" and (dtype.itemsize > 1 or variable.get_fill_value() is not None),
    )


def _read_classic_variable(file_path: str, name: str) -> Array:
    with (
        _using_netcdf(f"{name} in {file_path}"),
        import_library("netCDF4", "netcdf").Dataset(file_path) as file,
    ):
        variable = file.variables[name]
        variable.set_auto_maskandscale(False)
        variable.set_auto_chartostring(False)
        return np.asarray(variable[...])


def _read_plain_variable(file_path: str, name: str, dtype: np.dtype) -> Array:
    with _using_netcdf(file_path):
        return hdf5_plain.read_plain_dataset(file_path, name, dtype)


def _probe_filters(variable: SourceVariable | UnreadableVariable) -> SourceVariable | UnreadableVariable:
    """Return the variable, or an `UnreadableVariable` if netCDF lacks one of its filters.

    netCDF reveals that only when a value is read, so this reads the first element.
    """
    if isinstance(variable, SourceVariable) and all(variable.shape):
        try:
            variable.read(tuple(slice(0, 1) for _ in variable.shape))
        except MissingDependencyError as error:
            return UnreadableVariable(str(error), variable.shape, needs_library=True)
        except CorruptDataError:  # a damaged chunk is reported later, when it is read
            pass
    return variable


@contextmanager
def _without_chunk_cache() -> Iterator[None]:
    """Turn off netCDF's chunk cache for the files that are opened inside the block.

    Each chunk is read only once, and the cache would hold up to 64 MiB for every variable.
    """
    netcdf = import_library("netCDF4", "netcdf")
    previous_settings = netcdf.get_chunk_cache()
    netcdf.set_chunk_cache(0)
    try:
        yield
    finally:
        netcdf.set_chunk_cache(*previous_settings)


@contextmanager
def _using_netcdf(what: str) -> Iterator[None]:
    """Guard calls to netCDF, and turn its errors into codecjar's, with `what` as the name of the data.

    netCDF is not thread-safe, and xarray may be using it in another thread, so this takes xarray's lock.
    h5py may share its HDF5 library with netCDF, and so needs the same lock.
    """
    import_library(XARRAY, "netcdf")
    with import_library("xarray.backends.netCDF4_").NETCDF4_PYTHON_LOCK, translate_errors(what):
        yield
