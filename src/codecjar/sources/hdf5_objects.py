"""List the objects in an HDF5 file, and find those that zarr cannot represent.

Both the HDF5 reader and the NetCDF reader use this module, since a NetCDF-4 file is an HDF5 file.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import numpy as np

from codecjar._libraries import import_library
from codecjar.engine.grid import iter_tiles
from codecjar.errors import CodecError, ConfigError, CorruptDataError
from codecjar.sources.variables import (
    Region,
    SourceWarning,
    UnreadableVariable,
    check_nesting_depth,
    contiguous_chunk_shape,
    estimate_string_bytes,
)
from codecjar.stores.location import join

if TYPE_CHECKING:
    from h5py import Dataset, Group, HLObject
    from h5py.h5d import DatasetID

H5PY = "h5py>=3.11"
DIMENSION_ATTRIBUTES = {"DIMENSION_LIST", "REFERENCE_LIST", "DIMENSION_LABELS", "CLASS", "NAME"}
"""The attributes by which HDF5 ties datasets to their dimension scales."""
NETCDF_ATTRIBUTES = {"_Netcdf4Dimid", "_Netcdf4Coordinates", "_NCProperties", "_nc3_strict"}
"""The attributes in which the netCDF library keeps its internal records."""

_MAX_STRINGS_CHECKED = 10_000_000
_ASSUMED_RECORD_BYTES = 1024
"""A generous guess at the memory that one record with text fields takes."""


def walk(
    group: Group, notes: list[SourceWarning], path: str = "", ancestors: tuple[Group, ...] = ()
) -> Iterator[tuple[str, HLObject]]:
    """Yield every group, dataset and named type with its path, each group before its members.

    zarr has no links, so this follows them. For a link that is broken or circular, it appends a warning to
    `notes`. The arguments `path` and `ancestors` serve the recursion.
    """
    h5py = import_library(H5PY, "hdf5")
    ancestors = (*ancestors, group)
    check_nesting_depth(path)
    yield path, group
    for key in group:
        member_path = join(path, key.decode("utf-8", "surrogateescape") if isinstance(key, bytes) else key)
        link_type = group.id.links.get_info(key if isinstance(key, bytes) else key.encode()).type
        try:
            member = group[key]
        except (KeyError, OSError, RuntimeError):
            if link_type == h5py.h5l.TYPE_HARD:  # a hard link cannot dangle, so the file is damaged
                raise
            notes.append(
                SourceWarning(
                    member_path, f"this link is left out, as {_describe_link_target(group, key)} is absent"
                )
            )
            continue
        if not isinstance(member, h5py.Group):
            yield member_path, member
        elif member in ancestors:
            notes.append(
                SourceWarning(member_path, "this link is left out, as it leads back to a group above it")
            )
        else:
            yield from walk(member, notes, member_path, ancestors)


def _describe_link_target(group: Group, key: str) -> str:
    """Describe what a soft or external link points to, for a message."""
    with suppress(TypeError):  # h5py doesn't know links of a user-defined class
        link = group.get(key, getlink=True)
        return f"{link.path} in {link.filename}" if hasattr(link, "filename") else str(link.path)
    return "its target"


def is_netcdf_dimension(dataset: DatasetID) -> bool:
    """Say whether a dataset only stands for a netCDF dimension that has no variable, and holds no data."""
    h5py = import_library(H5PY, "hdf5")
    if not h5py.h5a.exists(dataset, b"NAME") or not h5py.h5ds.is_scale(dataset):
        return False
    attribute = h5py.h5a.open(dataset, b"NAME")
    if attribute.shape != () or attribute.dtype.kind != "S":
        return False
    name = np.empty((), attribute.dtype)
    attribute.read(name)
    return name.tobytes().startswith(b"This is a netCDF dimension but not a netCDF variable")


def named_type_notes(objects: dict[str, HLObject]) -> Iterator[SourceWarning]:
    """Yield a warning for each named type that no dataset uses, and for each attribute of a named type.

    HDF5 can store a type as an object with a path of its own, but zarr stores one only as part of an array.
    """
    h5py = import_library(H5PY, "hdf5")
    named_types = {path: item for path, item in objects.items() if isinstance(item, h5py.Datatype)}
    if not named_types:
        return
    used = [item.id.get_type() for item in objects.values() if isinstance(item, h5py.Dataset)]
    for path, named in named_types.items():
        if not any(named.id == type_id for type_id in used):
            yield SourceWarning(path, "this named type is left out, as no array has it")
        for name in named.attrs:
            yield SourceWarning(path, f"the attribute {name!r} of this named type is left out")


def find_unreadable_reason(dataset: Dataset, *, check_text: bool = True) -> UnreadableVariable | None:
    """Say why a dataset cannot become a zarr array, whichever library reads it, or return `None` if it can.

    With `check_text`, this reads a dataset of strings to check that they are UTF-8.
    """
    h5py = import_library(H5PY, "hdf5")
    try:
        dtype = dataset.dtype
    except (TypeError, ValueError) as error:
        return UnreadableVariable(f"NumPy has nothing like its HDF5 type ({error})", dataset.shape)
    is_text = dtype.kind == "O" and h5py.check_string_dtype(dtype) is not None
    if dataset.shape is None:
        reason: str | None = "it is an empty HDF5 dataset, which has neither a shape nor a value"
    elif dataset.id.get_type().detect_class(h5py.h5t.REFERENCE):
        reason = "it holds references to HDF5 objects, and zarr has nothing like those"
    elif h5py.h5t.find(dataset.id.get_type(), h5py.h5t.py_create(dtype)) is None:
        reason = f"h5py cannot convert its HDF5 type to {dtype}"
    elif dtype.base.kind == "O" and not is_text:
        reason = "it is ragged, with an array in each element, and zarr has nothing like that"
    else:
        reason = _find_absent_data(dataset, ancestors=())
    if reason is None and is_text and check_text and find_missing_filter(dataset) is None:
        reason = find_invalid_utf8(dataset)
    return None if reason is None else UnreadableVariable(reason, dataset.shape)


def get_filter_names(dataset: Dataset) -> dict[int, str]:
    """Return the names of a dataset's filters, by their HDF5 filter ids."""
    properties = dataset.id.get_create_plist()
    filters = (properties.get_filter(index) for index in range(properties.get_nfilters()))
    return {
        filter_id: name.decode(errors="replace").split(";")[0] or str(filter_id)
        for filter_id, _, _, name in filters
    }


def find_missing_filter(dataset: Dataset) -> int | None:
    """Return the id of a filter that the dataset needs and h5py lacks, or `None` if there is none."""
    h5py = import_library(H5PY, "hdf5")
    return next(
        (filter_id for filter_id in get_filter_names(dataset) if not h5py.h5z.filter_avail(filter_id)), None
    )


def is_prefilled(dataset: Dataset) -> bool:
    """Say whether reading an element that was never written gives the fill value.

    If not, HDF5 leaves that element of the output buffer untouched.
    """
    h5py = import_library(H5PY, "hdf5")
    properties = dataset.id.get_create_plist()
    has_fill_value = properties.fill_value_defined() != h5py.h5d.FILL_VALUE_UNDEFINED
    return bool(has_fill_value and properties.get_fill_time() != h5py.h5d.FILL_TIME_NEVER)


def stored_chunk_offsets(dataset: Dataset) -> list[tuple[int, ...]]:
    """Return the index of the first element of each written chunk. An unchunked dataset is one chunk."""
    if dataset.chunks is None:
        is_written = dataset.is_virtual or dataset.external or dataset.id.get_storage_size()
        return [(0,) * dataset.ndim] if is_written else []
    offsets: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(lambda chunk: offsets.append(chunk.chunk_offset))
    return offsets


def _find_absent_data(dataset: Dataset, ancestors: tuple[tuple[str, str], ...]) -> str | None:
    """Describe data that the dataset keeps in another file and that is not there, or return `None`.

    HDF5 itself returns fill values for such data, without an error.

    Args:
        dataset: The dataset to check.
        ancestors: The file and name of each virtual dataset through which this dataset was reached.
    """
    if reason := _find_absent_external_file(dataset):
        return reason
    return _find_absent_virtual_source(dataset, ancestors) if dataset.is_virtual else None


def _find_absent_external_file(dataset: Dataset) -> str | None:
    """Check the files of a dataset with external storage, whose raw values lie outside the HDF5 file."""
    remaining = dataset.size * dataset.id.get_type().get_size()
    for name, offset, size in dataset.external or ():
        needed = min(size, remaining)
        remaining -= needed
        prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
        location = os.path.join(prefix, name)
        if needed and (not os.path.isfile(location) or os.path.getsize(location) < offset + needed):
            return f"its values are stored in the file {name}, which is absent or too short"
    return None


def _find_absent_virtual_source(dataset: Dataset, ancestors: tuple[tuple[str, str], ...]) -> str | None:
    """Check the sources of a virtual dataset, which is assembled from other datasets."""
    h5py = import_library(H5PY, "hdf5")
    properties = dataset.id.get_create_plist()
    identity = os.path.realpath(dataset.file.filename), dataset.name
    if identity in ancestors:
        return "it is a virtual dataset that is its own source"
    sources = {
        (properties.get_virtual_filename(index), properties.get_virtual_dsetname(index))
        for index in range(properties.get_virtual_count())
    }
    for file_name, name in sorted(sources):
        if "%b" in file_name + name:  # a numbered series, whose length HDF5 takes from what exists
            continue
        file_name, name = file_name.replace("%%", "%"), name.replace("%%", "%")
        source_file = _find_virtual_source_file(dataset, file_name)
        if source_file is None:
            return f"it is a virtual dataset, and its source file {file_name} is absent"
        with h5py.File(source_file, "r") as file:
            if not isinstance(source := file.get(name), h5py.Dataset):
                return f"it is a virtual dataset, and its source {name} is absent from {file_name}"
            if reason := _find_absent_data(source, (*ancestors, identity)):
                return reason
    return None


def _find_virtual_source_file(dataset: Dataset, name: str) -> str | None:
    """Return the path of a virtual dataset's source file, searching where HDF5 does and in the same order."""
    own_path: str = dataset.file.filename
    if name == ".":  # HDF5's name for the file that holds the virtual dataset
        return own_path
    folder = os.path.dirname(own_path)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(os.pathsep)
    relative = os.path.basename(name) if os.path.isabs(name) else name
    folders = [*filter(None, prefixes), folder, "", os.path.dirname(os.path.realpath(own_path))]
    candidates = [name] if os.path.isabs(name) else []
    candidates += [os.path.join(directory, relative) for directory in folders]
    return next(filter(import_library(H5PY, "hdf5").is_hdf5, candidates), None)


def iter_text_regions(dataset: Dataset) -> Iterator[Region]:
    """Cut a dataset with text into regions that are small even if its strings are long."""
    if not dataset.size:
        return
    if dataset.dtype.names:
        itemsize = _ASSUMED_RECORD_BYTES
    else:
        itemsize = estimate_string_bytes(dataset.__getitem__, dataset.shape)
    yield from iter_tiles(dataset.shape, contiguous_chunk_shape(dataset.shape, itemsize))


def find_invalid_utf8(dataset: Dataset) -> str | None:
    """Describe the dataset's first string that is not UTF-8, or return `None` if none is found.

    A very large dataset is not checked, so any invalid text in it raises only when its chunk is read.
    """
    if dataset.size > _MAX_STRINGS_CHECKED:
        return None
    try:
        for region in iter_text_regions(dataset):
            dataset.asstr("utf-8")[region]
    except UnicodeDecodeError as error:
        return describe_invalid_utf8(error)
    except OSError:  # a damaged chunk is reported later, when it is read
        return None
    return None


def describe_invalid_utf8(error: UnicodeDecodeError) -> str:
    return f"it holds text that is not UTF-8, as zarr's must be: {bytes(error.object[:40])!r}"


@contextmanager
def translate_errors(what: str) -> Iterator[None]:
    """Turn h5py's errors into codecjar's, with `what` as the name of the file or dataset.

    An error of the operating system, which is recognised by its `errno`, passes unchanged.
    """
    try:
        yield
    except UnicodeDecodeError as error:
        raise ConfigError(f"cannot read {what}: {describe_invalid_utf8(error)}") from error
    except (OSError, KeyError, RuntimeError) as error:
        if getattr(error, "errno", None) or isinstance(error, CodecError):
            raise
        raise CorruptDataError(f"HDF5 cannot read {what}: {error}") from error
