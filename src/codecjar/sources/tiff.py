"""TIFF files: an array, or a group of them for a pyramid."""

import math
import os
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from codecjar._libraries import library
from codecjar.interop.tiff import TIFFFILE, open_tiff
from codecjar.sources.variables import Contents, Region, Storage, Variable
from codecjar.spec import Array

_LARGE_PAGE = 4 << 20


def of_tiff(path: str) -> Contents:
    node = open_tiff(path)
    with library(TIFFFILE, "tiff").TiffFile(path) as file:
        page = file.pages.first
        names = (getattr(page.compression, "name", str(page.compression)).lower(),) * (page.compression != 1)
        others, start, order = len(file.series) - 1, file.series[0].dataoffset, file.byteorder
    contents = of_tiff_node(node, Storage("TIFF", names, os.path.getsize(path), "deflate" in "".join(names)))
    if not others and start is not None and "" in contents.variables:
        contents.variables[""] = _in_slabs(contents.variables[""], path, start, order)
    if not others:
        return Contents(contents.variables, contents.groups, node.store.close)
    # Several images that are not levels of one: each gets a member of its own.
    nodes, whole = (
        [node, *(open_tiff(path, series=number + 1) for number in range(others))],
        Contents({}, {"": {}}),
    )
    for number, each in enumerate(nodes):
        part = of_tiff_node(each, Storage("TIFF", names, None, "deflate" in "".join(names)))
        whole.groups.update({f"{number}/{name}".rstrip("/"): found for name, found in part.groups.items()})
        whole.variables.update(
            {f"{number}/{name}".rstrip("/"): found for name, found in part.variables.items()}
        )
    return Contents(whole.variables, whole.groups, lambda: _close(nodes))


def _in_slabs(whole: Variable, path: str, start: int, order: Any) -> Variable:
    """tifffile reads an uncompressed page all at once, however large, though any part of it can be had."""
    is_whole = start + math.prod(whole.shape) * whole.dtype.itemsize <= os.path.getsize(path)
    if not is_whole or math.prod(whole.chunks or ()) * whole.dtype.itemsize <= _LARGE_PAGE:
        return whole
    dtype = whole.dtype.newbyteorder(order)

    def read(region: Region) -> Array:
        return np.array(np.memmap(path, dtype, "r", start, whole.shape)[region], whole.dtype)

    return replace(whole, read=read, chunks=None)


def _close(nodes: list[Any]) -> None:
    for node in nodes:
        node.store.close()


def of_tiff_node(node: Any, storage: Storage | None = None) -> Contents:
    """Describe what `open_tiff` returned."""
    storage = storage or Storage("TIFF")
    if isinstance(node, zarr.Array):
        return Contents({"": _variable(node, storage)})
    shared = Storage(storage.reader, storage.codecs, None, storage.checksum)
    return Contents({name: _variable(array, shared) for name, array in node.arrays()}, {"": dict(node.attrs)})


def _variable(array: Any, storage: Storage) -> Variable:
    attributes = dict(array.attrs)
    names = attributes.pop("_ARRAY_DIMENSIONS", None) or getattr(array.metadata, "dimension_names", None)
    return Variable(
        array.shape,
        array.dtype,
        lambda region: np.asarray(array[region]),
        storage,
        array.chunks,
        attributes,
        names and tuple(names),
        array.fill_value,
    )
