"""Compares the dates, durations and text of an xarray object, which are not numbers until they are encoded.

The other side's stored values are decoded for the comparison, by xarray itself. Encoding the xarray side
instead would repeat any mistake that was made when it was stored, and so hide that mistake.
"""

import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from codecjar._libraries import import_library
from codecjar._types import JSONObject
from codecjar.core.missing_values import MISSING_VALUE_ATTRIBUTES
from codecjar.engine.grid import grow_block_shape, iter_tiles
from codecjar.sources.variables import Region
from codecjar.sources.xarray_objects import ENCODING_ERRORS, decode_values
from codecjar.spec import Array, Shape
from codecjar.tools.compare.statistics import ErrorStatistics, summarise_errors
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import get_attributes
from codecjar.tools.dataset.hierarchy import Node

_TILE_ELEMENTS = 1 << 16
_SECONDS_PER_UNIT = {
    "d": 86400,
    "h": 3600,
    "min": 60,
    "mil": 1e-3,
    "ms": 1e-3,
    "mic": 1e-6,
    "us": 1e-6,
    "n": 1e-9,
}
"""The length of a CF unit of time, by the beginning of its name. Other units are taken for seconds."""


def decoded_shape(array: StoredArray, other: StoredArray) -> Shape:
    """Return the shape with which `array` is compared to `other`.

    NetCDF stores strings as characters along an extra last axis. If `other` is an xarray variable in which
    those characters are joined into strings, that axis does not count.
    """
    shape: Shape = array.array.shape
    holds_characters = array.array.dtype == "S1" and len(shape) == other.array.ndim + 1
    return shape[:-1] if holds_characters and other.is_xarray_non_numeric else shape


def compare_decoded_values(
    first: StoredArray, second: StoredArray, stored_nodes: Mapping[str, Node]
) -> Iterator[ErrorStatistics]:
    """Yield the statistics of each tile. Errors in dates and durations are in the stored side's `units`.

    Args:
        first: One of the arrays. At least one of the two is an xarray variable of dates, durations or text.
        second: The other array.
        stored_nodes: The nodes of the side that is not an xarray object, by path.
    """
    decoded, stored = (first, second) if first.is_xarray_non_numeric else (second, first)
    assert decoded.variable is not None
    shape = decoded.variable.shape
    attributes = _decoding_attributes(stored, stored_nodes)
    units = str(attributes.get("units")).strip().lower()
    seconds_per_unit = next(
        (seconds for prefix, seconds in _SECONDS_PER_UNIT.items() if units.startswith(prefix)), 1
    )
    # With an item size of 1, the limit in bytes is a limit in elements.
    tile_shape = grow_block_shape(stored.layout().chunk_shape[: len(shape)], shape, 1, _TILE_ELEMENTS)
    for region in iter_tiles(shape, tile_shape):
        values = decoded.variable.read(region)
        other_values, other_mask = _read_and_decode(stored, region, attributes, values.dtype)
        mask = _null_mask(values) | decoded.missing_values.explicit_mask(values)
        has_both = ~(mask | other_mask)
        errors = np.zeros(values.shape)
        errors[has_both] = _seconds_apart(values[has_both], other_values[has_both]) / seconds_per_unit
        yield summarise_errors(
            errors.reshape(-1),
            is_missing=~has_both.reshape(-1),
            masks_differ=np.reshape(mask != other_mask, -1),
            start=0,
            tile_shape=values.shape,
            tile_corner=tuple(axis.start for axis in region),
        )


def _decoding_attributes(array: StoredArray, nodes: Mapping[str, Node]) -> JSONObject:
    """Return the attributes with which xarray is to decode a stored array.

    An array of bounds inherits the units and the calendar of its coordinate, as CF prescribes. The attributes
    for missing values are left out, because those values are masked separately.
    """
    group, name = posixpath.split(array.path)
    attributes: JSONObject = {}
    for node in nodes.values():
        if posixpath.dirname(node.path) == group and get_attributes(node).get("bounds") == name:
            attributes = {
                key: value for key, value in get_attributes(node).items() if key in ("units", "calendar")
            }
    attributes |= get_attributes(array.node)
    return {key: value for key, value in attributes.items() if key not in MISSING_VALUE_ATTRIBUTES}


def _read_and_decode(
    array: StoredArray, region: Region, attributes: JSONObject, decoded_dtype: np.dtype
) -> tuple[Array, Array]:
    """Return a region's values, decoded to match `decoded_dtype`, and a mask of the missing values."""
    if array.variable is not None and array.is_xarray_decoded:
        values = array.variable.read(region)
        return values, _null_mask(values) | array.missing_values.explicit_mask(values)
    stored = np.array(array.array[region], array.array.dtype)
    if stored.ndim > len(region):
        stored = decode_values(stored, {}, stored.dtype, join_characters=True)
    mask = array.missing_values.explicit_mask(stored)
    if stored.dtype.kind in "iuf":
        stored[mask] = 0  # A fill value is often not a valid date, and would make the decoding fail.
    try:
        values = decode_values(stored, attributes, decoded_dtype)
    except ENCODING_ERRORS:  # The undecoded values will then count as different from the decoded side's.
        values = stored
    return values, mask | _null_mask(values)


def _null_mask(values: Array) -> Array:
    """Return a mask of NaN, NaT and `None`. pandas is installed wherever xarray is."""
    return np.asarray(import_library("pandas").isna(values))


def _seconds_apart(first: Array, second: Array) -> Array:
    """Return the distances between dates or durations. Other values are equal, or infinitely far apart."""
    kinds = {first.dtype.kind, second.dtype.kind}
    if kinds in ({"m"}, {"M"}):
        seconds: Array = np.abs(first - second) / np.timedelta64(1, "s")
        return seconds
    if kinds & {"m", "M"}:
        return np.full(first.shape, np.inf)
    return np.array(list(map(_seconds_between_objects, first.tolist(), second.tolist())), float)


def _seconds_between_objects(first: Any, second: Any) -> float:
    """Return the distance between two Python objects of any type, such as cftime dates or strings."""
    try:
        return 0.0 if first == second else float(abs((first - second).total_seconds()))
    except (TypeError, AttributeError):  # They are text, or dates in different calendars.
        return np.inf
