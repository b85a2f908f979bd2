"""TIFF files: an array, or a group of them for a pyramid or for several images."""

import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from codecjar import _zarr_compat as compat
from codecjar._libraries import import_library
from codecjar.interop.open_tiff import TIFFFILE_REQUIREMENT, get_tiff_arguments, open_tiff, translate_errors
from codecjar.sources import tiff_metadata
from codecjar.sources.variables import (
    Region,
    SourceContents,
    SourceStorage,
    SourceVariable,
    SourceWarning,
    UnreadableVariable,
)
from codecjar.spec import Array
from codecjar.stores.location import join

_LARGE_PAGE = 4 << 20
_LERC = 34887
_MOST_PAGES_COMPARED = 10_000
_SIDECAR_ENDINGS = ".aux.xml", ".msk", ".ovr"
_SIDECAR_SUFFIXES = ".tfw", ".tifw", ".wld", ".prj", ".aux"


def read_tiff(path: str) -> SourceContents:
    with (
        ExitStack() as stores,
        translate_errors(path),
        import_library(TIFFFILE_REQUIREMENT, "tiff").TiffFile(path) as file,
    ):

        def opened(**options: Any) -> Any:
            node = open_tiff(path, **options)
            stores.callback(node.store.close)
            return node

        first = opened()  # which raises for a file without pages
        stray_pages = _pages_outside_series(file)
        is_one_image = len(file.series) == 1 and not stray_pages
        contents = SourceContents() if is_one_image else SourceContents(groups={"": {}})
        for number, series in enumerate(file.series):
            node = opened(series=number) if number else first
            _add_image(contents, "" if is_one_image else str(number), node, file, series, number)
        for number, page in enumerate(stray_pages, len(file.series)):
            _add_image(contents, str(number), opened(key=page.index), file, _as_series(page), number)
        contents.notes.extend(
            SourceWarning("", text) for text in (*_sub_images_left_out(file), *_sidecars(path))
        )

        if isinstance(whole := contents.variables.get(""), SourceVariable):
            whole = replace(whole, storage=replace(whole.storage, nbytes=os.path.getsize(path)))
            contents.variables[""] = _in_slabs(whole, path, file.series[0].dataoffset, file.byteorder)
        return replace(contents, close=stores.pop_all().close)


def read_tiff_node(node: Any) -> SourceContents:
    """Describe what `open_tiff` returned, or one level of it."""
    path, options = get_tiff_arguments(node.store)
    contents, number, key = SourceContents(), options.get("series") or 0, options.get("key")
    with translate_errors(path), import_library(TIFFFILE_REQUIREMENT, "tiff").TiffFile(path) as file:
        if key is None:
            series = file.series[number]
        else:
            series = _as_series(file.pages[np.ravel(np.arange(len(file.pages))[key])[0].item()])
        _add_image(contents, "", node, file, series, number)
    return contents


def _as_series(page: Any) -> Any:
    return import_library(TIFFFILE_REQUIREMENT).TiffPageSeries([page.aspage()])


def _add_image(contents: SourceContents, path: str, node: Any, file: Any, series: Any, number: int) -> None:
    """Add one image: an array, or a group with an array for each level of its pyramid."""
    page = series.keyframe
    attributes, warnings = tiff_metadata.tag_attributes(page)
    packing, unpackable = tiff_metadata.packing_attributes(page)
    warnings += [*_later_tags_left_out(series, attributes), *unpackable]
    contents.notes.extend(SourceWarning(path, text) for text in warnings)
    attributes |= tiff_metadata.parsed_attributes(file, page)
    if isinstance(node, zarr.Array):
        axes = node.attrs.get("_ARRAY_DIMENSIONS") or getattr(node.metadata, "dimension_names", None)
        contents.variables[path] = _variable(
            node, series, page, attributes | packing, axes and _distinct(axes)
        )
        return

    # Maps are opened with xarray, which cannot take OME-Zarr's levels: they share their dimensions' names.
    is_map = file.pages.first.is_geotiff
    ome_zarr = {} if is_map else tiff_metadata.ome_zarr_attributes(series, file.ome_metadata, number)
    contents.groups[path] = attributes | ome_zarr
    for index, level in enumerate(series.levels):
        level_path, names = join(path, str(index)), _distinct(level.axes)
        if not ome_zarr and index:  # in a plain group, xarray needs one length for each name
            lengths = dict(zip(_distinct(series.axes), series.shape, strict=True))
            axes = zip(names, level.shape, strict=True)
            names = tuple(name if lengths.get(name) == length else f"{name}{index}" for name, length in axes)
        own, warnings = tiff_metadata.tag_attributes(level.keyframe) if index else ({}, [])
        contents.notes.extend(SourceWarning(level_path, text) for text in warnings)
        contents.variables[level_path] = _variable(node[str(index)], level, page, own | packing, names)


def _distinct(axes: Any) -> tuple[str, ...]:
    """tifffile calls every axis of unknown meaning Q."""
    return tuple(f"{axis}_{index}" if axis in axes[:index] else axis for index, axis in enumerate(axes))


def _variable(
    array: Any, series: Any, first_page: Any, attributes: dict[str, Any], dimensions: tuple[str, ...] | None
) -> SourceVariable | UnreadableVariable:
    if problem := _problem(series):
        return problem
    array = array.with_config(
        compat.drop_unknown_config({"read_missing_chunks": True})
    )  # a sparse file lacks tiles
    compression = series.keyframe.compression

    def read(region: Region) -> Array:
        return np.asarray(array[region])

    if compression == _LERC and array.dtype.kind == "f":
        read = _with_lerc_masks(read, series, array.shape, array.chunks)
    codecs = () if compression == 1 else (getattr(compression, "name", str(compression)).lower(),)
    return SourceVariable(
        shape=array.shape,
        dtype=array.dtype,
        read=read,
        storage=SourceStorage("TIFF", codecs, checksum=any("deflate" in name for name in codecs)),
        chunks=array.chunks,
        attributes=attributes | tiff_metadata.nodata_attributes(first_page, array.dtype),
        dimensions=dimensions,
        fill_value=array.fill_value,
    )


def _with_lerc_masks(
    read: Callable[..., Array], series: Any, shape: tuple[int, ...], chunks: tuple[int, ...]
) -> Callable[..., Array]:
    """LERC stores NaN in a mask beside the values. tifffile ignores that, and would give zeros."""
    segments = [
        (page.parent.filehandle.path, offset, length)
        for page in series
        for offset, length in zip(page.dataoffsets, page.databytecounts, strict=True)
    ]
    grid = [math.ceil(length / edge) for length, edge in zip(shape, chunks, strict=True)]
    has_interleaved_bands = series.keyframe.shaped[-1] > 1

    def read_masked(region: Region) -> Array:
        values = read(region)
        corner = [axis.start // edge for axis, edge in zip(region, chunks, strict=True)]
        path, offset, length = segments[np.ravel_multi_index(corner, grid)]
        data = np.fromfile(path, "u1", length, offset=offset)
        masks = import_library("imagecodecs", "tiff").lerc_decode(data, masks=True)[1] if length else None
        if masks is not None:
            bands = values if has_interleaved_bands else values[..., None]
            height, width = bands.shape[-3:-1]
            is_valid = np.moveaxis(masks.reshape(-1, *masks.shape[-2:]), 0, -1)[:height, :width]
            np.copyto(bands, np.nan, where=~is_valid)
        return values

    return read_masked


def _problem(series: Any) -> UnreadableVariable | None:
    """tifffile gives zeros for absent pages, and finds out that it cannot decode only when it reads."""
    page = series.keyframe
    if page.dtype is None:
        reason = f"NumPy has no type for {page.bitspersample}-bit samples of format {page.sampleformat}"
        return UnreadableVariable(reason, series.shape)
    try:
        page.decode(None, 0)
    except (ValueError, NotImplementedError) as error:
        return UnreadableVariable(
            f"tifffile cannot decode it: {error}", series.shape, "imagecodecs" in str(error)
        )
    if series.dataoffset is None and (absent := sum(each is None for each in series)):
        reason = f"{absent} of its {len(series)} pages are absent, perhaps in other files of the same set"
        return UnreadableVariable(reason, series.shape)
    return None


def _pages_outside_series(file: Any) -> list[Any]:
    """Return the pages that tifffile counts as part of no image, such as labels and thumbnails."""
    levels = [level for series in file.series for level in series.levels if not level.keyframe.is_subifd]
    if not any(series.is_multifile for series in file.series) and sum(map(len, levels)) >= len(file.pages):
        return []
    used = {page.offset for level in levels for page in level if page is not None and page.parent is file}
    return [page for page in file.pages if page.offset not in used]


def _sub_images_left_out(file: Any) -> list[str]:
    levels = [level for series in file.series for level in series.levels]
    used = {level.keyframe.offset for level in levels}
    offsets = {offset for level in levels for offset in level.keyframe.subifds or ()}
    return [
        f"the sub-image (SubIFD) at byte {offset} is left out, as tifffile counts it as part of no image"
        for offset in sorted(offsets - used)
    ]


def _sidecars(path: str) -> list[str]:
    """GDAL may keep a CRS, a mask or overviews in files beside the image."""
    names = [path + ending for ending in _SIDECAR_ENDINGS]
    names += [os.path.splitext(path)[0] + suffix for suffix in _SIDECAR_SUFFIXES]
    return [
        f"the file {os.path.basename(name)} beside it, which may hold its CRS or its mask, is left out"
        for name in filter(os.path.isfile, names)
    ]


def _later_tags_left_out(series: Any, carried: dict[str, Any]) -> list[str]:
    """Only the first page's tags become attributes. A very long stack is looked at in steps."""
    names: set[str] = set()
    for index in range(len(series) - 1, 0, -math.ceil(len(series) / _MOST_PAGES_COMPARED)):
        if (page := series[index]) is not None and not page.is_virtual and not page.parent.filehandle.closed:
            tags = tiff_metadata.tag_attributes(page.aspage())[0]
            names.update(name for name, value in tags.items() if repr(value) != repr(carried.get(name)))
    return [
        f"the tag {name!r} differs from page to page, and only the first page's is kept"
        for name in sorted(names)
    ]


def _in_slabs(whole: SourceVariable, path: str, start: int | None, order: Any) -> SourceVariable:
    """tifffile reads an uncompressed page all at once, however large, though any part of it can be had."""
    if start is None or start + math.prod(whole.shape) * whole.dtype.itemsize > os.path.getsize(path):
        return whole
    if math.prod(whole.chunks or ()) * whole.dtype.itemsize <= _LARGE_PAGE:
        return whole
    dtype = whole.dtype.newbyteorder(order)

    def read(region: Region) -> Array:
        return np.array(np.memmap(path, dtype, "r", start, whole.shape)[region], whole.dtype)

    return replace(whole, read=read, chunks=None)
