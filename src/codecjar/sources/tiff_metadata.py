"""A TIFF's descriptive metadata as attributes, and its pyramid as OME-Zarr."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

import numpy as np

from codecjar.core.missing_values import FILL_VALUE, GDAL_NODATA, parse_gdal_nodata

_LAYOUT_TAGS = {
    *(254, 255, 256, 257, 258, 259, 266, 273, 277, 278, 279, 284, 288, 289, 292, 293, 317),
    *(322, 323, 324, 325, 330, 339, 347, *range(512, 522), 530, 531, 32997, 32998, 50674, 50838),
}
"""The tags that say how the pixels are laid out and compressed in the file. zarr's metadata replaces them."""
_LARGEST_TAG = 1 << 20
"""For tags that aren't text, such as embedded thumbnails and offset tables."""

_AXIS_TYPES = {"T": "time", "C": "channel", "S": "channel", "Z": "space", "Y": "space", "X": "space"}
_OME_SIZES = {"X": "PhysicalSizeX", "Y": "PhysicalSizeY", "Z": "PhysicalSizeZ", "T": "TimeIncrement"}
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


def tag_attributes(page: Any) -> tuple[dict[str, Any], list[str]]:
    """Return a page's descriptive tags by their names, and a warning for each that is left out."""
    attributes, warnings = {}, []
    for tag in page.tags.values():
        if tag.code in _LAYOUT_TAGS:
            continue
        name, number = tag.name, 1
        while name in attributes:  # a tag may be repeated
            number += 1
            name = f"{tag.name}_{number}"
        if tag.valuebytecount > _LARGEST_TAG and tag.dtype != 2:  # type 2 is text
            warnings.append(f"the tag {name!r} is left out, as it holds {tag.valuebytecount:,} bytes")
        else:
            attributes[name] = tag.value
    return attributes, warnings


def parsed_attributes(file: Any, page: Any) -> dict[str, Any]:
    """Return the GeoTIFF keys and ImageJ's settings by name, since their tags are hard to read."""
    found = {}
    if page.is_geotiff:
        found["geotiff"] = page.geotiff_tags
    if page.is_imagej:
        found["imagej"] = {key: value for key, value in file.imagej_metadata.items() if np.isscalar(value)}
    return found


def packing_attributes(page: Any) -> tuple[dict[str, float], list[str]]:
    """Return GDAL's scale and offset under their CF names, which have one value for all bands."""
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


def nodata_attributes(page: Any, dtype: np.dtype) -> dict[str, Any]:
    """Return a page's `GDAL_NODATA` tag, also as the `_FillValue` that xarray masks."""
    text = page.tags.valueof(GDAL_NODATA)
    if text is None:
        return {}
    values = parse_gdal_nodata(text, dtype)
    return {GDAL_NODATA: text, FILL_VALUE: values[0]} if values else {GDAL_NODATA: text}


def ome_zarr_attributes(series: Any, ome_xml: str | None, number: int) -> dict[str, Any]:
    """Return OME-Zarr 0.5 metadata for the pyramid that is image `number`, or nothing if it cannot have any.

    OME-Zarr wants at most one axis of time, then at most one of channels, then two or three of space.
    """
    axes = series.axes
    types = [_AXIS_TYPES.get(axis) for axis in axes]
    spatial = types.count("space")
    allowed = [[], ["time"], ["channel"], ["time", "channel"]]
    if spatial not in (2, 3) or types[: len(types) - spatial] not in allowed or len(set(axes)) < len(axes):
        return {}
    if any(level.axes != axes for level in series.levels):
        return {}

    sizes, units = _physical_sizes(ome_xml, number)
    datasets = []
    for index, level in enumerate(series.levels):
        factors = _downsampling(series.shape, level.shape)
        scale = [sizes.get(axis, 1.0) * factor for axis, factor in zip(axes, factors, strict=True)]
        datasets.append(
            {"path": str(index), "coordinateTransformations": [{"type": "scale", "scale": scale}]}
        )
    described = [
        {"name": axis, "type": kind} | ({"unit": units[axis]} if axis in units else {})
        for axis, kind in zip(axes, types, strict=True)
    ]
    image = {"name": series.name or "", "axes": described, "datasets": datasets}
    return {"ome": {"version": "0.5", "multiscales": [image]}}


def _downsampling(shape: Sequence[int], reduced: Sequence[int]) -> list[float]:
    """Return each axis's factor. Lengths are rounded, so look for one whole number that explains them all."""
    axes = list(zip(shape, reduced, strict=True))
    shrunk = [(full, small) for full, small in axes if full != small]
    ratio = max(shrunk)[0] / max(shrunk)[1] if shrunk else 1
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
    for pixels in images[number : number + 1]:
        for axis, name in _OME_SIZES.items():
            unit = _OME_UNITS.get(pixels.get(f"{name}Unit", "s" if axis == "T" else "µm"))
            with suppress(ValueError):
                if unit and 0 < (size := float(pixels.get(name, ""))) < np.inf:
                    sizes[axis], units[axis] = size, unit
    return sizes, units
