"""`compare` for the dates, durations and text of an xarray object, which are not numbers until encoded.

The other side is decoded, by xarray itself. Encoding the xarray side instead would repeat any mistake that
was made when it was stored.
"""

import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from codecjar._libraries import import_library
from codecjar.core.missing_values import MISSING_VALUE_ATTRIBUTES
from codecjar.engine.grid import grow_block_shape, iter_tiles
from codecjar.sources.variables import Region
from codecjar.sources.xarray_objects import ENCODING_ERRORS, decode_values
from codecjar.spec import Array
from codecjar.tools.compare.statistics import ErrorStatistics, summarise_errors
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import get_attributes
from codecjar.tools.dataset.hierarchy import Node

_ELEMENTS_AT_ONCE = 1 << 16
_SECONDS = {"d": 86400, "h": 3600, "min": 60, "mil": 1e-3, "ms": 1e-3, "mic": 1e-6, "us": 1e-6, "n": 1e-9}
"""The length of a CF unit of time, by how its name begins."""


def decoded_shape(array: StoredArray, other: StoredArray) -> tuple[int, ...]:
    """Return an array's shape as the other side sees it: xarray joins NetCDF's characters into strings."""
    shape: tuple[int, ...] = array.array.shape
    are_characters = array.array.dtype == "S1" and len(shape) == other.array.ndim + 1
    return shape[:-1] if are_characters and other.is_decoded_object else shape


def compare_decoded_values(
    first: StoredArray, second: StoredArray, nodes: Mapping[str, Node]
) -> Iterator[ErrorStatistics]:
    """Compare two arrays a region at a time. `nodes` are those of the side that isn't xarray's."""
    ours, theirs = (first, second) if first.is_decoded_object else (second, first)
    assert ours.variable is not None
    shape, attributes = ours.variable.shape, _decoding_attributes(theirs, nodes)
    unit = str(attributes.get("units")).strip().lower()
    seconds = next((length for start, length in _SECONDS.items() if unit.startswith(start)), 1)
    for region in iter_tiles(
        shape, grow_block_shape(theirs.layout().chunk_shape[: len(shape)], shape, 1, _ELEMENTS_AT_ONCE)
    ):
        values = ours.variable.read(region)
        other, other_missing = _read_decoded(theirs, region, attributes, values.dtype)
        missing = np.asarray(import_library("pandas").isna(values)) | ours.missing_values.explicit_mask(
            values
        )
        both = ~(missing | other_missing)
        gaps = np.zeros(values.shape)
        gaps[both] = _seconds_apart(values[both], other[both]) / seconds
        masks = ~both.reshape(-1), np.reshape(missing != other_missing, -1)
        yield summarise_errors(gaps.reshape(-1), *masks, 0, values.shape, tuple(at.start for at in region))


def _decoding_attributes(array: StoredArray, nodes: Mapping[str, Node]) -> dict[str, Any]:
    """Bounds take their units from their coordinate. Missing values are left out: they are masked apart."""
    group, name = posixpath.split(array.path)
    attributes = {}
    for node in nodes.values():
        if posixpath.dirname(node.path) == group and get_attributes(node).get("bounds") == name:
            attributes = {
                key: value for key, value in get_attributes(node).items() if key in ("units", "calendar")
            }
    attributes |= get_attributes(array.node)
    return {key: value for key, value in attributes.items() if key not in MISSING_VALUE_ATTRIBUTES}


def _read_decoded(
    array: StoredArray, region: Region, attributes: dict[str, Any], like: np.dtype
) -> tuple[Array, Array]:
    """Return a region's values, decoded as xarray's dtype `like`, and a mask of the missing ones."""
    is_null = import_library("pandas").isna
    if array.variable is not None and array.is_decoded:
        values = array.variable.read(region)
        return values, np.asarray(is_null(values)) | array.missing_values.explicit_mask(values)
    stored = np.array(array.array[region], array.array.dtype)
    if stored.ndim > len(region):
        stored = decode_values(stored, {}, stored.dtype, join_characters=True)
    missing = array.missing_values.explicit_mask(stored)
    if stored.dtype.kind in "iuf":
        stored[missing] = 0  # a fill value is often no valid date
    try:
        values = decode_values(stored, attributes, like)
    except ENCODING_ERRORS:  # so it differs from anything that xarray has decoded
        values = stored
    return values, missing | np.asarray(is_null(values))


def _seconds_apart(first: Array, second: Array) -> Array:
    """Return the distances between dates or durations. Other values are equal, or infinitely far apart."""
    kinds = {first.dtype.kind, second.dtype.kind}
    if kinds in ({"m"}, {"M"}):
        seconds: Array = np.abs(first - second) / np.timedelta64(1, "s")
        return seconds
    if kinds & {"m", "M"}:
        return np.full(first.shape, np.inf)
    return np.array(list(map(_objects_apart, first.tolist(), second.tolist())), float)


def _objects_apart(first: Any, second: Any) -> float:
    try:
        return 0.0 if first == second else float(abs((first - second).total_seconds()))
    except (TypeError, AttributeError):  # text, or dates of two calendars
        return np.inf
