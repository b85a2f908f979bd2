"""HDF5 files that are not NetCDF, among them anndata's `.h5ad`."""

import posixpath
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np

from codecjar._libraries import import_library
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

_CHECKING_FILTERS = {"deflate", "fletcher32"}
_SCALAR_ATTRIBUTES = {*PACKING_ATTRIBUTES, MISSING_VALUE, "units", "calendar", "coordinates", "_Unsigned"}
"""xarray needs these as scalars. netCDF shows it any array of one element as such, but zarr would not."""


def is_netcdf(path: str) -> bool:
    """Say whether an HDF5 file has any of netCDF's own attributes."""
    with translate_errors(path), import_library(H5PY, "hdf5").File(path, "r") as file:
        if {"_NCProperties", "_nc3_strict"} & set(file.attrs):
            return True
        return any("_Netcdf4Dimid" in item.attrs for _, item in objects.walk(file, []))


def read_hdf5(path: str) -> SourceContents:
    h5py = import_library(H5PY, "hdf5")
    with suppress(ImportError):
        import_library("hdf5plugin")  # which registers its filters
    with translate_errors(path), ExitStack() as on_error:
        file = on_error.enter_context(h5py.File(path, "r", rdcc_nbytes=0))  # each chunk is read once
        contents = SourceContents(close=file.close)
        _add_objects(contents, file)
        on_error.pop_all()
    return contents


def _add_objects(contents: SourceContents, file: Any) -> None:
    h5py = import_library(H5PY, "hdf5")
    found, readable = dict(objects.walk(file, contents.notes)), {}
    contents.notes.extend(objects.named_type_notes(found))
    if file.userblock_size:
        contents.notes.append(
            SourceWarning("", f"the file's user block of {file.userblock_size} bytes is left out")
        )
    for path, item in found.items():
        if isinstance(item, h5py.Group):
            contents.groups[path] = _attributes(path, item, contents.notes)
        elif not isinstance(item, h5py.Dataset) or objects.is_netcdf_dimension(item):
            continue
        elif _is_anndata_none(item):
            contents.variables[path] = _anndata_none(_attributes(path, item, contents.notes))
        elif problem := _problem(item):
            contents.variables[path] = problem
        else:
            readable[path] = item
    for path, dimensions in name_dimensions(readable, list(contents.groups)).items():
        contents.variables[path] = _variable(path, readable[path], dimensions, contents.notes)


def _problem(dataset: Any) -> UnreadableVariable | None:
    if (code := objects.find_missing_filter(dataset)) is not None:
        reason = f'HDF5 lacks the filter {code}: try pip install "codecjar[hdf5]"'
        return UnreadableVariable(reason, dataset.shape, needs_library=True)
    return objects.find_unreadable_reason(dataset)


def _is_anndata_none(dataset: Any) -> bool:
    return dataset.shape is None and str(dataset.attrs.get("encoding-type")) == "null"


def _anndata_none(attributes: dict[str, Any]) -> SourceVariable:
    """In zarr, anndata stores `None` as a boolean scalar whose value it ignores."""
    storage = SourceStorage("HDF5", nbytes=0)
    return SourceVariable((), np.dtype(bool), lambda _: np.zeros((), bool), storage, attributes=attributes)


def _attributes(path: str, item: Any, notes: list[SourceWarning]) -> dict[str, Any]:
    h5py, found = import_library(H5PY, "hdf5"), {}
    hidden = set(objects.NETCDF_ATTRIBUTES)
    if isinstance(item, h5py.Dataset):
        hidden |= objects.DIMENSION_ATTRIBUTES - {"CLASS", "NAME"}
    for name in item.attrs:
        if name in hidden:
            continue
        try:
            type_id, value = item.attrs.get_id(name).get_type(), item.attrs[name]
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
        found[name] = value
    if item.id.get_comment(b".") if isinstance(item, h5py.Group) else _has_comment(item):
        notes.append(SourceWarning(path, "its HDF5 comment is left out"))
    return found


def _has_comment(dataset: Any) -> bool:
    return isinstance(dataset.name, str) and bool(dataset.file.id.get_comment(dataset.name.encode()))


def _has_enum(dtype: np.dtype) -> bool:
    if dtype.base.names:
        return any(_has_enum(dtype.base[name]) for name in dtype.base.names)
    return import_library(H5PY, "hdf5").check_enum_dtype(dtype.base) is not None


def _variable(
    path: str, dataset: Any, dimensions: Dimensions, notes: list[SourceWarning]
) -> SourceVariable | UnreadableVariable:
    h5py, element = import_library(H5PY, "hdf5"), dataset.dtype
    attributes = _attributes(path, dataset, notes) | dimensions.attributes
    if dataset.is_scale and dimensions.names == (own_name := posixpath.basename(path),):
        # An array that is named like its dimension is a coordinate, so these say nothing more.
        del attributes["CLASS"]
        if attributes.get("NAME") in (b"", own_name.encode(errors="surrogateescape")):
            del attributes["NAME"]
    if element.kind == "S" and element.itemsize > 1 and objects.find_invalid_utf8(dataset) is None:
        attributes.setdefault("_Encoding", "utf-8")  # xarray then shows text, as it does for the HDF5 file
    if members := h5py.check_enum_dtype(element.base):
        attributes, warnings = add_enum_flags(attributes, members)
        notes += [SourceWarning(path, text) for text in warnings]
    for field in element.base.names or ():
        if _has_enum(element.base[field]):
            notes.append(
                SourceWarning(path, f"the field {field!r} keeps its numbers, but not its enum's names")
            )

    try:
        dtype, read_elements = _reader(dataset)
    except UnicodeDecodeError as error:
        return UnreadableVariable(objects.describe_invalid_utf8(error), dataset.shape)

    def read(region: Region) -> Array:
        # An element that is itself an array adds axes, which HDF5 cannot select from.
        with translate_errors(f"{dataset.name} in {dataset.file.filename}"):
            elements = read_elements(region[: dataset.ndim])
        return elements[(slice(None),) * dataset.ndim + region[dataset.ndim :]] if element.shape else elements

    filters = tuple(objects.get_filter_names(dataset).values())
    fill_value = _fill_value(dataset)
    can_list = dataset.chunks and fill_value is not None and hasattr(dataset.id, "chunk_iter")
    return SourceVariable(
        shape=(*dataset.shape, *element.shape),
        dtype=dtype,
        read=read,
        storage=SourceStorage(
            "HDF5", filters, dataset.id.get_storage_size(), bool(_CHECKING_FILTERS & set(filters))
        ),
        chunks=dataset.chunks and (*dataset.chunks, *element.shape),
        attributes=attributes,
        dimensions=dimensions.names or None,
        fill_value=fill_value,
        stored_chunk_offsets=partial(objects.stored_chunk_offsets, dataset) if can_list else None,
    )


def _fill_value(dataset: Any) -> Any:
    """Return the number that unwritten chunks hold, if the dataset defines one."""
    h5py, settings = import_library(H5PY, "hdf5"), dataset.id.get_create_plist()
    if dataset.dtype.kind not in "iuf" or settings.fill_value_defined() == h5py.h5d.FILL_VALUE_UNDEFINED:
        return None
    return dataset.fillvalue if objects.is_prefilled(dataset) else 0


def _reader(dataset: Any) -> tuple[np.dtype, Callable[[Region], Array]]:
    """Return the dtype that zarr will store, and a function that reads values of that dtype."""
    element = dataset.dtype.base
    if element.kind == "O":
        return np.dtype("T"), lambda region: np.asarray(dataset.asstr("utf-8")[region], object)
    if element.names is None:
        return np.dtype(element.str), lambda region: np.asarray(dataset[region])
    h5py = import_library(H5PY, "hdf5")
    text_fields = [
        name for name in element.names if element[name].kind == "O" and h5py.check_string_dtype(element[name])
    ]
    if not text_fields:
        return element, lambda region: np.asarray(dataset[region])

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
        [(name, f"U{widths[name]}" if name in widths else element[name]) for name in element.names]
    )
    return dtype, lambda region: read_decoded(region).astype(dtype)
