"""The reader for HDF5 files that are not NetCDF, among them anndata's `.h5ad`."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from codecjar._libraries import import_library
from codecjar._types import Element
from codecjar.core.missing_values import MISSING_VALUE, PACKING_ATTRIBUTES
from codecjar.sources import hdf5_objects as objects
from codecjar.sources.hdf5_dimensions import Dimensions, name_dimensions
from codecjar.sources.hdf5_objects import H5PY, translate_errors
from codecjar.sources.variables import (
    Region,
    SourceContents,
    SourceStorage,
    SourceVariable,
    SourceWarning,
    UnreadableVariable,
    add_enum_flags,
)
from codecjar.spec import Array

if TYPE_CHECKING:
    from h5py import Dataset, File, Group

_CHECKSUM_FILTERS = {"deflate", "fletcher32"}
"""The filters that store a checksum, and so detect damage."""
_SCALAR_ATTRIBUTES = {*PACKING_ATTRIBUTES, MISSING_VALUE, "units", "calendar", "coordinates", "_Unsigned"}
"""The attributes that xarray needs as scalars.

netCDF presents any attribute of one element as a scalar, but in zarr it would stay a list.
"""


def is_netcdf(path: str) -> bool:
    """Say whether an HDF5 file has any of netCDF's own attributes."""
    with translate_errors(path), import_library(H5PY, "hdf5").File(path, "r") as file:
        if {"_NCProperties", "_nc3_strict"} & set(file.attrs):
            return True
        return any("_Netcdf4Dimid" in item.attrs for _, item in objects.walk(file, []))


def read_hdf5(path: str) -> SourceContents:
    """Open an HDF5 file and describe its contents. The file stays open until those are closed."""
    h5py = import_library(H5PY, "hdf5")
    with suppress(ImportError):
        import_library("hdf5plugin")  # importing it registers its filters with HDF5
    with translate_errors(path), ExitStack() as on_error:
        # Each chunk is read only once, so a chunk cache would just take memory.
        file = on_error.enter_context(h5py.File(path, "r", rdcc_nbytes=0))
        contents = SourceContents(close=file.close)
        _add_objects(contents, file)
        on_error.pop_all()
    return contents


def _add_objects(contents: SourceContents, file: File) -> None:
    """Add all groups and datasets of an open file to `contents`."""
    h5py = import_library(H5PY, "hdf5")
    items = dict(objects.walk(file, contents.notes))
    contents.notes.extend(objects.named_type_notes(items))
    if file.userblock_size:
        contents.notes.append(
            SourceWarning("", f"the file's user block of {file.userblock_size} bytes is left out")
        )
    readable = {}
    for path, item in items.items():
        if isinstance(item, h5py.Group):
            contents.groups[path] = _read_attributes(path, item, contents.notes)
        elif not isinstance(item, h5py.Dataset) or objects.is_netcdf_dimension(item.id):
            continue
        elif _is_anndata_none(item):
            contents.variables[path] = _describe_anndata_none(_read_attributes(path, item, contents.notes))
        elif problem := _find_problem(item):
            contents.variables[path] = problem
        else:
            readable[path] = item
    for path, dimensions in name_dimensions(readable, list(contents.groups)).items():
        contents.variables[path] = _describe_variable(path, readable[path], dimensions, contents.notes)


def _find_problem(dataset: Dataset) -> UnreadableVariable | None:
    """Say why a dataset cannot be read with h5py or stored in zarr, or return `None` if it can."""
    if (filter_id := objects.find_missing_filter(dataset)) is not None:
        reason = f'HDF5 lacks the filter {filter_id}: try pip install "codecjar[hdf5]"'
        return UnreadableVariable(reason, dataset.shape, needs_library=True)
    return objects.find_unreadable_reason(dataset)


def _is_anndata_none(dataset: Dataset) -> bool:
    """Say whether a dataset is the empty one with which anndata represents `None`."""
    return dataset.shape is None and str(dataset.attrs.get("encoding-type")) == "null"


def _describe_anndata_none(attributes: dict[str, object]) -> SourceVariable:
    """Return anndata's zarr form of `None`, which is a boolean scalar whose value anndata ignores."""
    storage = SourceStorage("HDF5", nbytes=0)
    return SourceVariable((), np.dtype(bool), lambda _: np.zeros((), bool), storage, attributes=attributes)


def _read_attributes(path: str, item: Dataset | Group, notes: list[SourceWarning]) -> dict[str, object]:
    """Return an object's attributes, and append a warning to `notes` for each that is changed or left out."""
    h5py = import_library(H5PY, "hdf5")
    attributes: dict[str, object] = {}
    hidden = set(objects.NETCDF_ATTRIBUTES)
    if isinstance(item, h5py.Dataset):
        # `name_dimensions` replaces these. `_variable_attributes` decides about `CLASS` and `NAME`.
        hidden |= objects.DIMENSION_ATTRIBUTES - {"CLASS", "NAME"}
    for name in item.attrs:
        if name in hidden:
            continue
        try:
            type_id = item.attrs.get_id(name).get_type()
            value = item.attrs[name]
        except (TypeError, ValueError, OSError) as error:
            notes.append(
                SourceWarning(path, f"the attribute {name!r} is left out, as h5py cannot read it: {error}")
            )
            continue
        if type_id.detect_class(h5py.h5t.REFERENCE):
            notes.append(
                SourceWarning(path, f"the attribute {name!r} is left out, as it refers to HDF5 objects")
            )
            continue
        if _has_enum(type_id.dtype):
            notes.append(
                SourceWarning(path, f"the attribute {name!r} keeps its numbers, but not its enum's names")
            )
        if isinstance(value, h5py.Empty):
            value = "" if h5py.check_string_dtype(value.dtype) else None
        elif name in _SCALAR_ATTRIBUTES and isinstance(value, np.ndarray) and value.size == 1:
            value = value.flat[0]
        attributes[name] = value
    if _has_comment(item):
        notes.append(SourceWarning(path, "its HDF5 comment is left out"))
    return attributes


def _has_comment(item: Dataset | Group) -> bool:
    if isinstance(item, import_library(H5PY, "hdf5").Group):
        return bool(item.id.get_comment(b"."))
    # h5py gives a name as bytes if it is not UTF-8.
    return isinstance(item.name, str) and bool(item.file.id.get_comment(item.name.encode()))


def _has_enum(dtype: np.dtype) -> bool:
    """Say whether a dtype, or any of its fields, is an HDF5 enum."""
    if dtype.base.names:
        return any(_has_enum(dtype.base[name]) for name in dtype.base.names)
    return import_library(H5PY, "hdf5").check_enum_dtype(dtype.base) is not None


def _variable_attributes(
    path: str, dataset: Dataset, dimensions: Dimensions, notes: list[SourceWarning]
) -> dict[str, object]:
    """Return a dataset's attributes, together with those that describe its dimensions and its type."""
    h5py = import_library(H5PY, "hdf5")
    element_dtype = dataset.dtype
    own_name = posixpath.basename(path)
    attributes = _read_attributes(path, dataset, notes) | dimensions.attributes
    if dataset.is_scale and dimensions.names == (own_name,):
        # An array that is named like its dimension is a coordinate, so `CLASS` and `NAME` add nothing.
        del attributes["CLASS"]
        if attributes.get("NAME") in (b"", own_name.encode(errors="surrogateescape")):
            del attributes["NAME"]
    if (
        element_dtype.kind == "S"
        and element_dtype.itemsize > 1
        and objects.find_invalid_utf8(dataset) is None
    ):
        attributes.setdefault("_Encoding", "utf-8")  # xarray then shows text, as it does for the HDF5 file
    if members := h5py.check_enum_dtype(element_dtype.base):
        attributes, warnings = add_enum_flags(attributes, members)
        notes += [SourceWarning(path, text) for text in warnings]
    for field in element_dtype.base.names or ():
        if _has_enum(element_dtype.base[field]):
            notes.append(
                SourceWarning(path, f"the field {field!r} keeps its numbers, but not its enum's names")
            )
    return attributes


def _describe_variable(
    path: str, dataset: Dataset, dimensions: Dimensions, notes: list[SourceWarning]
) -> SourceVariable | UnreadableVariable:
    """Describe a dataset. If each element is itself an array, the element's axes follow the dataset's."""
    element_shape = dataset.dtype.shape
    attributes = _variable_attributes(path, dataset, dimensions, notes)
    try:
        dtype, read_elements = _make_reader(dataset)
    except UnicodeDecodeError as error:
        return UnreadableVariable(objects.describe_invalid_utf8(error), dataset.shape)

    def read(region: Region) -> Array:
        with translate_errors(f"{dataset.name} in {dataset.file.filename}"):
            elements = read_elements(region[: dataset.ndim])
        if element_shape:  # HDF5 cannot select along the axes of an element, so NumPy does
            elements = elements[(slice(None),) * dataset.ndim + region[dataset.ndim :]]
        return elements

    filters = tuple(objects.get_filter_names(dataset).values())
    fill_value = _get_fill_value(dataset)
    can_list_chunks = dataset.chunks and fill_value is not None and hasattr(dataset.id, "chunk_iter")
    return SourceVariable(
        shape=(*dataset.shape, *element_shape),
        dtype=dtype,
        read=read,
        storage=SourceStorage(
            "HDF5",
            codecs=filters,
            nbytes=dataset.id.get_storage_size(),
            checksum=bool(_CHECKSUM_FILTERS & set(filters)),
        ),
        chunks=(*dataset.chunks, *element_shape) if dataset.chunks else None,
        attributes=attributes,
        dimensions=dimensions.names or None,
        fill_value=fill_value,
        stored_chunk_offsets=partial(objects.stored_chunk_offsets, dataset) if can_list_chunks else None,
    )


def _get_fill_value(dataset: Dataset) -> Element | None:
    """Return the number that unwritten chunks hold, if the dataset defines one."""
    h5py = import_library(H5PY, "hdf5")
    properties = dataset.id.get_create_plist()
    if dataset.dtype.kind not in "iuf" or properties.fill_value_defined() == h5py.h5d.FILL_VALUE_UNDEFINED:
        return None
    # Where HDF5 doesn't apply the fill value, h5py returns the zeros with which it allocated the result.
    return dataset.fillvalue if objects.is_prefilled(dataset) else 0


def _make_reader(dataset: Dataset) -> tuple[np.dtype, Callable[[Region], Array]]:
    """Return the dtype that zarr will store, and a function that reads values of that dtype."""
    element_dtype = dataset.dtype.base
    if element_dtype.kind == "O":  # variable-length text, as other objects were found unreadable earlier
        return np.dtype("T"), lambda region: np.asarray(dataset.asstr("utf-8")[region], object)
    if element_dtype.names is None:  # going through `str` drops h5py's metadata, such as an enum's names
        return np.dtype(element_dtype.str), lambda region: np.asarray(dataset[region])
    h5py = import_library(H5PY, "hdf5")
    text_fields = [
        name
        for name in element_dtype.names
        if element_dtype[name].kind == "O" and h5py.check_string_dtype(element_dtype[name])
    ]
    if not text_fields:
        return element_dtype, lambda region: np.asarray(dataset[region])

    # zarr's fields have a fixed size, so text gets the width of its longest value, as in anndata's stores.
    decode = np.frompyfunc(bytes.decode, 1, 1)

    def read_decoded(region: Region) -> Array:
        records = np.array(dataset[region])
        for name in text_fields:
            records[name] = decode(records[name])
        return records

    widths = dict.fromkeys(text_fields, 1)
    for region in objects.iter_text_regions(dataset):
        records = read_decoded(region)
        widths = {name: max(width, *map(len, records[name].flat)) for name, width in widths.items()}
    dtype = np.dtype(
        [
            (name, f"U{widths[name]}" if name in widths else element_dtype[name])
            for name in element_dtype.names
        ]
    )
    return dtype, lambda region: read_decoded(region).astype(dtype)
