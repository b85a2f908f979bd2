"""Convert a TIFF file's descriptive tags to attributes, and describe its pyramid in OME-Zarr metadata."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

import numpy as np

from codecjar.core.missing_values import FILL_VALUE, GDAL_NODATA, parse_gdal_nodata

if TYPE_CHECKING:
    from tifffile import TiffPage, TiffPageSeries

_LAYOUT_TAGS = {
    *(254, 255, 256, 257, 258, 259, 266, 273, 277, 278, 279, 284, 288, 289, 292, 293, 317),
    *(322, 323, 324, 325, 330, 339, 347, *range(512, 522), 530, 531, 32997, 32998, 50674, 50838),
}
"""The codes of the tags that say how the pixels are laid out and compressed. zarr's metadata replaces them.

Examples are ImageWidth (256), Compression (259) and TileOffsets (324). `tifffile.TIFF.TAGS` names them all.
"""
_MAX_TAG_BYTES = 1 << 20
"""A larger tag, such as an embedded thumbnail or a table of offsets, is left out unless it is text."""
_ASCII_TAG_TYPE = 2

_AXIS_TYPES = {"T": "time", "C": "channel", "S": "channel", "Z": "space", "Y": "space", "X": "space"}
"""The OME-Zarr type for each of tifffile's axis codes. S is the samples of a pixel, such as RGB."""
_OME_SIZE_ATTRIBUTES = {
    "X": "PhysicalSizeX",
    "Y": "PhysicalSizeY",
    "Z": "PhysicalSizeZ",
    "T": "TimeIncrement",
}
"""The attribute of OME-XML that gives the step along each axis."""
_OME_UNITS = {
    "Å": "angstrom",
    "pm": "picometer",
    "nm": "nanometer",
    "µm": "micrometer",
    "mm": "millimeter",
    "cm": "centimeter",
    "m": "meter",
    "µs": "microsecond",
    "ms": "millisecond",
    "s": "second",
    "min": "minute",
    "h": "hour",
}
"""The OME-Zarr name for each unit symbol of OME-XML."""


def tag_attributes(page: TiffPage) -> tuple[dict[str, object], list[str]]:
    """Return a page's descriptive tags by their names, and a warning for each that is left out."""
    attributes: dict[str, object] = {}
    warnings = []
    for tag in page.tags.values():
        if tag.code in _LAYOUT_TAGS:
            continue
        name, number = tag.name, 1
        while name in attributes:  # a tag may be repeated
            number += 1
            name = f"{tag.name}_{number}"
        if tag.valuebytecount > _MAX_TAG_BYTES and tag.dtype != _ASCII_TAG_TYPE:
            warnings.append(f"the tag {name!r} is left out, as it holds {tag.valuebytecount:,} bytes")
        else:
            attributes[name] = tag.value
    return attributes, warnings


def parsed_attributes(file: Any, page: TiffPage) -> dict[str, object]:
    """Return the GeoTIFF keys and ImageJ's settings by name, since their tags are hard to read."""
    attributes: dict[str, object] = {}
    if page.is_geotiff:
        attributes["geotiff"] = page.geotiff_tags
    if page.is_imagej and file.imagej_metadata is not None:  # tifffile reads it only from the first page.
        attributes["imagej"] = {
            key: value for key, value in file.imagej_metadata.items() if np.isscalar(value)
        }
    return attributes


def packing_attributes(page: TiffPage) -> tuple[dict[str, float], list[str]]:
    """Return GDAL's scale and offset as the CF attributes `scale_factor` and `add_offset`, and any warning.

    GDAL has a value for each band, but CF has one for the whole array. If the bands differ, the result is no
    attributes and a warning.
    """
    items: list[ElementTree.Element] = []
    with suppress(ElementTree.ParseError):
        items = ElementTree.fromstring(page.tags.valueof("GDAL_METADATA") or "").findall("Item")
    attributes = {}
    for role, name, neutral in ("scale", "scale_factor", 1.0), ("offset", "add_offset", 0.0):
        values = [neutral] * page.samplesperpixel
        for item in items:
            if item.get("role") == role:
                with suppress(ValueError, IndexError):
                    values[int(item.get("sample", 0))] = float(item.text or "")
        if len(set(values)) > 1:
            return {}, [
                f"only GDAL_METADATA has its {role}, which differs by band: errors are in stored units"
            ]
        if values[0] != neutral:
            attributes[name] = values[0]
    return attributes, []


def nodata_attributes(page: TiffPage, dtype: np.dtype) -> dict[str, object]:
    """Return a page's `GDAL_NODATA` tag, also as the `_FillValue` that xarray masks."""
    text = page.tags.valueof(GDAL_NODATA)
    if text is None:
        return {}
    values = parse_gdal_nodata(text, dtype)
    return {GDAL_NODATA: text, FILL_VALUE: values[0]} if values else {GDAL_NODATA: text}


def ome_zarr_attributes(series: TiffPageSeries, ome_xml: str | None, number: int) -> dict[str, object]:
    """Return OME-Zarr 0.5 metadata for a pyramid, or an empty dict if OME-Zarr cannot describe it.

    OME-Zarr wants at most one axis of time, then at most one of channels, then two or three of space.

    Args:
        series: The image, with its levels.
        ome_xml: The OME-XML of the file, if it has any.
        number: The index of the image in the file.
    """
    axes = series.axes
    types = [_AXIS_TYPES.get(axis) for axis in axes]
    spatial_count = types.count("space")
    allowed_leading_types = [[], ["time"], ["channel"], ["time", "channel"]]
    leading_types = types[: len(types) - spatial_count]
    has_repeated_axes = len(set(axes)) < len(axes)
    if spatial_count not in (2, 3) or leading_types not in allowed_leading_types or has_repeated_axes:
        return {}
    if any(level.axes != axes for level in series.levels):
        return {}

    sizes, units = _physical_sizes(ome_xml, number)
    datasets = []
    for index, level in enumerate(series.levels):
        factors = _downsampling_factors(series.shape, level.shape)
        scale = [sizes.get(axis, 1.0) * factor for axis, factor in zip(axes, factors, strict=True)]
        datasets.append(
            {"path": str(index), "coordinateTransformations": [{"type": "scale", "scale": scale}]}
        )
    axis_entries = []
    for axis, axis_type in zip(axes, types, strict=True):
        entry = {"name": axis, "type": axis_type}
        if axis in units:
            entry["unit"] = units[axis]
        axis_entries.append(entry)
    image = {"name": series.name or "", "axes": axis_entries, "datasets": datasets}
    return {"ome": {"version": "0.5", "multiscales": [image]}}


def _downsampling_factors(shape: Sequence[int], level_shape: Sequence[int]) -> list[float]:
    """Return the factor by which each axis of a pyramid level is smaller than at full resolution.

    A level's lengths are rounded, so their ratios are inexact. This looks for one power of two, or else one
    whole number, that explains all the shrunk axes, and returns the plain ratios only if there is none.
    """
    axes = list(zip(shape, level_shape, strict=True))
    shrunk = [(full, small) for full, small in axes if full != small]
    # Rounding distorts the ratio of the longest axis least.
    longest_full, longest_small = max(shrunk, default=(1, 1))
    ratio = longest_full / longest_small
    for factor in 2.0 ** round(math.log2(ratio)), float(max(1, round(ratio))):
        if all(abs(full / factor - small) < 1 for full, small in shrunk):
            return [1.0 if full == small else factor for full, small in axes]
    return [full / small for full, small in axes]


def _physical_sizes(ome_xml: str | None, number: int) -> tuple[dict[str, float], dict[str, str]]:
    """Return the size of an element along each axis for which the OME-XML gives one, and its unit."""
    sizes, units = {}, {}
    images: Sequence[ElementTree.Element] = ()
    with suppress(ElementTree.ParseError):
        images = ElementTree.fromstring(ome_xml or "").findall("{*}Image/{*}Pixels")
    for pixels in images[number : number + 1]:  # the XML may describe fewer images than the file has
        for axis, name in _OME_SIZE_ATTRIBUTES.items():
            default_unit = "s" if axis == "T" else "µm"
            unit = _OME_UNITS.get(pixels.get(f"{name}Unit", default_unit))
            with suppress(ValueError):
                if unit and 0 < (size := float(pixels.get(name, ""))) < np.inf:
                    sizes[axis], units[axis] = size, unit
    return sizes, units
