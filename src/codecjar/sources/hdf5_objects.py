"""The objects in an HDF5 file, and what zarr cannot take of them. The NetCDF-4 reader uses this too."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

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

H5PY = "h5py>=3.11"
DIMENSION_ATTRIBUTES = {"DIMENSION_LIST", "REFERENCE_LIST", "DIMENSION_LABELS", "CLASS", "NAME"}
"""The attributes by which HDF5 ties datasets to their dimension scales."""
NETCDF_ATTRIBUTES = {"_Netcdf4Dimid", "_Netcdf4Coordinates", "_NCProperties", "_nc3_strict"}
"""netCDF's own bookkeeping."""

_MOST_STRINGS_CHECKED = 10_000_000
_RECORD_BYTES = 1024


def walk(
    group: Any, notes: list[SourceWarning], path: str = "", above: tuple[Any, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield every group, dataset and named type with its path, a group before its members.

    zarr has no links, so they are followed. One that leads nowhere or in a circle is added to `notes`.
    """
    h5py, above = import_library(H5PY, "hdf5"), (*above, group)
    check_nesting_depth(path)
    yield path, group
    for key in group:
        member_path = join(path, key.decode("utf-8", "surrogateescape") if isinstance(key, bytes) else key)
        link_type = group.id.links.get_info(key if isinstance(key, bytes) else key.encode()).type
        try:
            member = group[key]
        except (KeyError, OSError, RuntimeError):
            if link_type == h5py.h5l.TYPE_HARD:
                raise
            notes.append(
                SourceWarning(member_path, f"this link is left out, as {_link_target(group, key)} is absent")
            )
            continue
        if not isinstance(member, h5py.Group):
            yield member_path, member
        elif member in above:
            notes.append(
                SourceWarning(member_path, "this link is left out, as it leads back to a group above it")
            )
        else:
            yield from walk(member, notes, member_path, above)


def _link_target(group: Any, key: str) -> str:
    with suppress(TypeError):  # h5py doesn't know links of a user-defined class
        link = group.get(key, getlink=True)
        return f"{link.path} in {link.filename}" if hasattr(link, "filename") else str(link.path)
    return "its target"


def is_netcdf_dimension(dataset: Any) -> bool:
    """Say whether a dataset only stands for a netCDF dimension that has no variable, and holds no data."""
    name = dataset.attrs.get("NAME") if dataset.is_scale else None
    return isinstance(name, bytes) and name.startswith(
        b"This is a netCDF dimension but not a netCDF variable"
    )


def named_type_notes(objects: dict[str, Any]) -> Iterator[SourceWarning]:
    """zarr stores a type only as part of an array, so report the named types that would vanish."""
    h5py = import_library(H5PY, "hdf5")
    named_types = {path: item for path, item in objects.items() if isinstance(item, h5py.Datatype)}
    used = [item.id.get_type() for item in objects.values() if named_types and isinstance(item, h5py.Dataset)]
    for path, named in named_types.items():
        if not any(named.id == type_id for type_id in used):
            yield SourceWarning(path, "this named type is left out, as no array has it")
        for name in named.attrs:
            yield SourceWarning(path, f"the attribute {name!r} of this named type is left out")


def find_unreadable_reason(dataset: Any, *, check_text: bool = True) -> UnreadableVariable | None:
    """Say why a dataset cannot be carried, whichever library reads it."""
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
        reason = _absent_data(dataset, ())
    if reason is None and is_text and check_text and find_missing_filter(dataset) is None:
        reason = find_invalid_utf8(dataset)
    return None if reason is None else UnreadableVariable(reason, dataset.shape)


def get_filter_names(dataset: Any) -> dict[int, str]:
    """Return the names of a dataset's filters, by their numbers."""
    settings = dataset.id.get_create_plist()
    filters = (settings.get_filter(index) for index in range(settings.get_nfilters()))
    return {code: name.decode(errors="replace").split(";")[0] or str(code) for code, _, _, name in filters}


def find_missing_filter(dataset: Any) -> int | None:
    """Return the number of a filter that the dataset needs and h5py lacks."""
    h5py = import_library(H5PY, "hdf5")
    return next((code for code in get_filter_names(dataset) if not h5py.h5z.filter_avail(code)), None)


def is_prefilled(dataset: Any) -> bool:
    """Say whether HDF5 gives a fill value for what was never written. If not, it leaves the memory as is."""
    h5py, settings = import_library(H5PY, "hdf5"), dataset.id.get_create_plist()
    has_fill_value = settings.fill_value_defined() != h5py.h5d.FILL_VALUE_UNDEFINED
    return bool(has_fill_value and settings.get_fill_time() != h5py.h5d.FILL_TIME_NEVER)


def stored_chunk_offsets(dataset: Any) -> list[tuple[int, ...]]:
    """Return where each written chunk starts. A dataset without chunks counts as one."""
    if dataset.chunks is None:
        is_written = dataset.is_virtual or dataset.external or dataset.id.get_storage_size()
        return [(0,) * dataset.ndim] if is_written else []
    corners: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(lambda chunk: corners.append(chunk.chunk_offset))
    return corners


def _absent_data(dataset: Any, above: tuple[tuple[str, str], ...]) -> str | None:
    """HDF5 gives fill values, without an error, for data that should be in another file and isn't."""
    remaining = dataset.size * dataset.id.get_type().get_size()
    for name, offset, size in dataset.external or ():
        needed = min(size, remaining)
        remaining -= needed
        prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
        location = os.path.join(prefix, name)
        if needed and (not os.path.isfile(location) or os.path.getsize(location) < offset + needed):
            return f"its values are stored in the file {name}, which is absent or too short"
    if not dataset.is_virtual:
        return None

    h5py, settings = import_library(H5PY, "hdf5"), dataset.id.get_create_plist()
    here = os.path.realpath(dataset.file.filename), dataset.name
    if here in above:
        return "it is a virtual dataset that is its own source"
    sources = {
        (settings.get_virtual_filename(index), settings.get_virtual_dsetname(index))
        for index in range(settings.get_virtual_count())
    }
    for file_name, name in sorted(sources):
        if "%b" in file_name + name:  # a numbered series, whose length HDF5 takes from what exists
            continue
        file_name, name = file_name.replace("%%", "%"), name.replace("%%", "%")
        source_file = _virtual_source_file(dataset, file_name)
        if source_file is None:
            return f"it is a virtual dataset, and its source file {file_name} is absent"
        with h5py.File(source_file, "r") as file:
            if not isinstance(source := file.get(name), h5py.Dataset):
                return f"it is a virtual dataset, and its source {name} is absent from {file_name}"
            if reason := _absent_data(source, (*above, here)):
                return reason
    return None


def _virtual_source_file(dataset: Any, name: str) -> str | None:
    """Look for a file where HDF5 does, in the same order."""
    own: str = dataset.file.filename
    if name == ".":
        return own
    folder = os.path.dirname(own)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(os.pathsep)
    relative = os.path.basename(name) if os.path.isabs(name) else name
    folders = [*filter(None, prefixes), folder, "", os.path.dirname(os.path.realpath(own))]
    candidates = [name] if os.path.isabs(name) else []
    candidates += [os.path.join(each, relative) for each in folders]
    return next(filter(import_library(H5PY, "hdf5").is_hdf5, candidates), None)


def iter_text_regions(dataset: Any) -> Iterator[Region]:
    """Cut a dataset with text into regions that are small even if its strings are long."""
    if dataset.size:
        itemsize = (
            _RECORD_BYTES
            if dataset.dtype.names
            else estimate_string_bytes(dataset.__getitem__, dataset.shape)
        )
        yield from iter_tiles(dataset.shape, contiguous_chunk_shape(dataset.shape, itemsize))


def find_invalid_utf8(dataset: Any) -> str | None:
    """Describe a string that isn't UTF-8. A very large dataset is not read for this, and fails later."""
    if dataset.size > _MOST_STRINGS_CHECKED:
        return None
    try:
        for region in iter_text_regions(dataset):
            dataset.asstr("utf-8")[region]
    except UnicodeDecodeError as error:
        return describe_invalid_utf8(error)
    except OSError:  # damage is reported by the chunk that has it
        return None
    return None


def describe_invalid_utf8(error: UnicodeDecodeError) -> str:
    return f"it holds text that is not UTF-8, as zarr's must be: {bytes(error.object[:40])!r}"


@contextmanager
def translate_errors(what: str) -> Iterator[None]:
    """Turn HDF5's errors into ours. Those of the operating system have a number, and pass."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ConfigError(f"cannot read {what}: {describe_invalid_utf8(error)}") from error
    except (OSError, KeyError, RuntimeError) as error:
        if getattr(error, "errno", None) or isinstance(error, CodecError):
            raise
        raise CorruptDataError(f"HDF5 cannot read {what}: {error}") from error
