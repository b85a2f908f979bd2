"""The reader for TIFF files. A file becomes one array, or a group if it holds a pyramid or several images.

The terms are tifffile's. A *page* is one image file directory (IFD) with its pixels. A *series* is the pages
that together form one n-dimensional image, and its *keyframe* is the page whose layout they share. A *level*
is one resolution of a pyramid. The pixels are read through `open_tiff`, and this module adds the metadata and
the checks that tifffile's own zarr store lacks.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import zarr

from codecjar import _zarr_compat as compat
from codecjar._backports import ceil_div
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

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffFrame, TiffPage, TiffPageSeries

# Values of the tag `Compression`.
_UNCOMPRESSED = 1
_LERC = 34887

_LARGE_PAGE_BYTES = 4 << 20
"""An uncompressed page of more than this size is read in parts."""
_MAX_PAGES_COMPARED = 10_000
"""The tags of at most this many pages of a series are compared with those of its first."""

# A sidecar is a file beside the image. These endings are appended to the image's name, as in `a.tif.ovr`.
_SIDECAR_ENDINGS = ".aux.xml", ".msk", ".ovr"
# These replace the image's suffix, as in `a.tfw`.
_SIDECAR_SUFFIXES = ".tfw", ".tifw", ".wld", ".prj", ".aux"


def read_tiff(path: str) -> SourceContents:
    """Describe a TIFF file. If it holds several images, their paths are "0", "1" and so on."""
    with (
        ExitStack() as stores,
        translate_errors(path),
        import_library(TIFFFILE_REQUIREMENT, "tiff").TiffFile(path) as file,
    ):

        def open_node(**options: int) -> compat.ZarrArray | zarr.Group:
            node = open_tiff(path, **options)
            stores.callback(node.store.close)
            return node

        first = open_node()  # this raises if the file has no pages
        stray_pages = _pages_outside_series(file)
        is_one_image = len(file.series) == 1 and not stray_pages
        contents = SourceContents() if is_one_image else SourceContents(groups={"": {}})
        for number, series in enumerate(file.series):
            node = open_node(series=number) if number else first
            _add_image(contents, "" if is_one_image else str(number), node, file, series, number)
        for number, page in enumerate(stray_pages, len(file.series)):
            _add_image(contents, str(number), open_node(key=page.index), file, _as_series(page), number)
        contents.notes.extend(
            SourceWarning("", text) for text in (*_sub_image_warnings(file), *_sidecar_warnings(path))
        )

        variable = contents.variables.get("")
        if isinstance(variable, SourceVariable):
            # The file is a single array, so the array's stored size is the file's.
            variable = replace(variable, storage=replace(variable.storage, nbytes=os.path.getsize(path)))
            contents.variables[""] = _memory_map_large_pages(
                variable, path, file.series[0].dataoffset, file.byteorder
            )
        return replace(contents, close=stores.pop_all().close)


def read_tiff_node(node: Any) -> SourceContents:
    """Describe the array or group that `open_tiff` returned, or one level of that group."""
    path, options = get_tiff_arguments(node.store)
    contents = SourceContents()
    number = options.get("series") or 0
    key = options.get("key")
    with translate_errors(path), import_library(TIFFFILE_REQUIREMENT, "tiff").TiffFile(path) as file:
        if key is None:
            series = file.series[number]
        else:  # `key` selects pages by an index, a slice or a list, and the first of them supplies the tags
            page_indices = np.ravel(np.arange(len(file.pages))[key])
            series = _as_series(file.pages[page_indices[0].item()])
        _add_image(contents, "", node, file, series, number)
    return contents


def _as_series(page: TiffPage | TiffFrame) -> TiffPageSeries:
    """Return a series that consists of one page."""
    series: TiffPageSeries = import_library(TIFFFILE_REQUIREMENT).TiffPageSeries([page.aspage()])
    return series


def _add_image(
    contents: SourceContents, path: str, node: Any, file: TiffFile, series: TiffPageSeries, number: int
) -> None:
    """Add one image to `contents`: an array, or a group with an array for each level of its pyramid.

    Args:
        contents: The description to add to.
        path: The path that the image gets in the zarr hierarchy.
        node: The zarr array or group that `open_tiff` returned for the image.
        file: The open TIFF file.
        series: The image in that file.
        number: The index of the image in the file.
    """
    page = series.keyframe
    attributes, warnings = tiff_metadata.tag_attributes(page)
    # The packing attributes are `scale_factor` and `add_offset`. They go on each array, and not on a group.
    packing, packing_warnings = tiff_metadata.packing_attributes(page)
    warnings += [*_differing_tag_warnings(series, attributes), *packing_warnings]
    contents.notes.extend(SourceWarning(path, text) for text in warnings)
    attributes |= tiff_metadata.parsed_attributes(file, page)
    if isinstance(node, zarr.Array):
        axes: Any = node.attrs.get("_ARRAY_DIMENSIONS") or getattr(node.metadata, "dimension_names", None)
        dimensions = _unique_axis_names(axes) if axes else axes
        contents.variables[path] = _describe_variable(node, series, page, attributes | packing, dimensions)
        return

    # A GeoTIFF gets no OME-Zarr metadata. Maps are opened with xarray, which cannot open an OME-Zarr group,
    # because its levels use the same dimension names for different lengths.
    is_map = file.pages.first.is_geotiff
    ome_zarr = {} if is_map else tiff_metadata.ome_zarr_attributes(series, file.ome_metadata, number)
    contents.groups[path] = attributes | ome_zarr
    for index, level in enumerate(series.levels):
        level_path = join(path, str(index))
        names = _unique_axis_names(level.axes)
        level_attributes: dict[str, object] = {}
        if index > 0:  # the tags of the first level are the group's attributes already
            if not ome_zarr:
                names = _rename_shrunk_axes(names, level.shape, series, index)
            level_attributes, warnings = tiff_metadata.tag_attributes(level.keyframe)
            contents.notes.extend(SourceWarning(level_path, text) for text in warnings)
        contents.variables[level_path] = _describe_variable(
            node[str(index)], level, page, level_attributes | packing, names
        )


def _rename_shrunk_axes(
    names: tuple[str, ...], level_shape: tuple[int, ...], series: TiffPageSeries, level_index: int
) -> tuple[str, ...]:
    """Append the level's index to the name of each axis whose length differs from that at full resolution.

    xarray needs each dimension name in a group to have a single length.
    """
    full_lengths = dict(zip(_unique_axis_names(series.axes), series.shape, strict=True))
    return tuple(
        name if full_lengths.get(name) == length else f"{name}{level_index}"
        for name, length in zip(names, level_shape, strict=True)
    )


def _unique_axis_names(axes: Sequence[str]) -> tuple[str, ...]:
    """Append its position to each repeated axis name. tifffile calls every axis of unknown meaning Q."""
    return tuple(f"{axis}_{index}" if axis in axes[:index] else axis for index, axis in enumerate(axes))


def _describe_variable(
    array: Any,
    series: TiffPageSeries,
    first_page: TiffPage,
    attributes: dict[str, object],
    dimensions: tuple[str, ...] | None,
) -> SourceVariable | UnreadableVariable:
    """Describe the zarr array of an image or of one level. `first_page` is the full-resolution keyframe."""
    if problem := _find_problem(series):
        return problem
    # A sparse file lacks some tiles, which must read as the fill value whatever the user has configured.
    array = array.with_config(compat.drop_unknown_config({"read_missing_chunks": True}))
    compression = series.keyframe.compression

    def read(region: Region) -> Array:
        return np.asarray(array[region])

    if compression == _LERC and array.dtype.kind == "f":
        read = _with_lerc_masks(read, series, array.shape, array.chunks)
    codecs = () if compression == _UNCOMPRESSED else (getattr(compression, "name", str(compression)).lower(),)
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
    """Wrap `read`, which must be called for one chunk at a time, so that it restores NaN.

    LERC compression stores NaN in a mask beside the values. tifffile ignores the mask, and would give zeros.
    """
    # The file, offset and length of each strip or tile of the `TiffPageSeries`, in the order of the chunks.
    segments = [
        (page.parent.filehandle.path, offset, length)
        for page in series
        for offset, length in zip(page.dataoffsets, page.databytecounts, strict=True)
    ]
    grid_shape = [ceil_div(length, chunk_length) for length, chunk_length in zip(shape, chunks, strict=True)]
    # The last axis of `shaped` counts the samples (bands) that are stored together in each pixel.
    has_interleaved_bands = series.keyframe.shaped[-1] > 1

    def read_masked(region: Region) -> Array:
        values = read(region)
        position = [axis.start // chunk_length for axis, chunk_length in zip(region, chunks, strict=True)]
        path, offset, length = segments[np.ravel_multi_index(position, grid_shape)]
        data = np.fromfile(path, "u1", length, offset=offset)
        masks = import_library("imagecodecs", "tiff").lerc_decode(data, masks=True)[1] if length else None
        if masks is not None:
            bands = values if has_interleaved_bands else values[..., None]
            # The masks have the shape (bands, height, width) or (height, width), and cover a whole tile.
            height, width = bands.shape[-3:-1]
            is_valid = np.moveaxis(masks.reshape(-1, *masks.shape[-2:]), 0, -1)[:height, :width]
            np.copyto(bands, np.nan, where=~is_valid)
        return values

    return read_masked


def _find_problem(series: TiffPageSeries) -> UnreadableVariable | None:
    """Say why an image cannot be read, or return `None` if it can.

    tifffile itself gives zeros for absent pages, and reports an unsupported compression only when it reads.
    """
    page = series.keyframe
    if page.dtype is None:
        reason = f"NumPy has no type for {page.bitspersample}-bit samples of format {page.sampleformat}"
        return UnreadableVariable(reason, series.shape)
    try:
        page.decode(None, 0)  # Decoding an empty tile reads nothing, but raises if there is no decoder.
    except (ValueError, NotImplementedError) as error:
        # Only the text of tifffile's error says that the decoder would come from imagecodecs.
        needs_library = "imagecodecs" in str(error)
        return UnreadableVariable(f"tifffile cannot decode it: {error}", series.shape, needs_library)
    # A series has a `dataoffset` only if its pixels are contiguous in the file, and so are all present.
    if series.dataoffset is None and (absent := sum(member is None for member in series)):
        reason = f"{absent} of its {len(series)} pages are absent, perhaps in other files of the same set"
        return UnreadableVariable(reason, series.shape)
    return None


def _pages_outside_series(file: TiffFile) -> list[TiffPage | TiffFrame]:
    """Return the pages that tifffile counts as part of no image, such as labels and thumbnails."""
    levels = [level for series in file.series for level in series.levels if not level.keyframe.is_subifd]
    # Counting is enough in the usual case, and avoids reading every page of a long stack.
    if not any(series.is_multifile for series in file.series) and sum(map(len, levels)) >= len(file.pages):
        return []
    used = {page.offset for level in levels for page in level if page is not None and page.parent is file}
    return [page for page in file.pages if page.offset not in used]


def _sub_image_warnings(file: TiffFile) -> list[str]:
    """Return a warning for each image nested in a page (a SubIFD) that is not a level of any series."""
    levels = [level for series in file.series for level in series.levels]
    used = {level.keyframe.offset for level in levels}
    offsets = {offset for level in levels for offset in level.keyframe.subifds or ()}
    return [
        f"the sub-image (SubIFD) at byte {offset} is left out, as tifffile counts it as part of no image"
        for offset in sorted(offsets - used)
    ]


def _sidecar_warnings(path: str) -> list[str]:
    """Return a warning for each file beside the image in which GDAL may keep a CRS, a mask or overviews."""
    names = [path + ending for ending in _SIDECAR_ENDINGS]
    names += [os.path.splitext(path)[0] + suffix for suffix in _SIDECAR_SUFFIXES]
    return [
        f"the file {os.path.basename(name)} beside it, which may hold its CRS or its mask, is left out"
        for name in filter(os.path.isfile, names)
    ]


def _differing_tag_warnings(series: TiffPageSeries, first_page_tags: dict[str, object]) -> list[str]:
    """Return a warning for each tag whose value on a later page differs from that on the first.

    Only the first page's tags become attributes. Of a very long stack, evenly spaced pages are compared.
    """
    names: set[str] = set()
    step = ceil_div(len(series), _MAX_PAGES_COMPARED)
    for index in range(len(series) - 1, 0, -step):  # backwards, so that the last page is always included
        page = series[index]
        if page is not None and not page.is_virtual and not page.parent.filehandle.closed:
            tags, _ = tiff_metadata.tag_attributes(page.aspage())
            names.update(
                name for name, value in tags.items() if repr(value) != repr(first_page_tags.get(name))
            )
    return [
        f"the tag {name!r} differs from page to page, and only the first page's is kept"
        for name in sorted(names)
    ]


def _memory_map_large_pages(
    variable: SourceVariable, path: str, data_offset: int | None, byte_order: Literal["<", ">"]
) -> SourceVariable:
    """Return a variable that reads large uncompressed pages in parts, or the same variable if it has none.

    tifffile reads such a page all at once, however large, although any part of it can be read directly.

    Args:
        variable: The only image of the file.
        path: The path of the file.
        data_offset: The offset of the pixels in the file, or `None` if they are compressed or not contiguous.
        byte_order: The byte order of the file.
    """
    nbytes = math.prod(variable.shape) * variable.dtype.itemsize
    if data_offset is None or data_offset + nbytes > os.path.getsize(path):
        return variable
    if math.prod(variable.chunks or ()) * variable.dtype.itemsize <= _LARGE_PAGE_BYTES:
        return variable
    dtype = variable.dtype.newbyteorder(byte_order)

    def read(region: Region) -> Array:
        return np.array(np.memmap(path, dtype, "r", data_offset, variable.shape)[region], variable.dtype)

    # With no chunks of its own, the variable is read in small contiguous regions.
    return replace(variable, read=read, chunks=None)
