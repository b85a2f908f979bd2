"""The CF conventions: which arrays are coordinates, and what an array's stored numbers measure."""

import math
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from codecjar.core.missing_values import is_unsigned
from codecjar.core.value_checks import absolute_difference, difference_mask
from codecjar.spec import Array
from codecjar.tools.dataset.hierarchy import Node

_REFERENCES = re.compile(
    "bounds|climatology|grid_mapping|formula_terms|cell_measures|geometry|nodes|node_count|part_node_count|"
    r"interior_ring|coordinate_interpolation|interpolation_parameters|tie_point_mapping|"
    r"bounds_tie_points|mesh|location_index_set|axes|DIMENSION_LIST|(\w+_)?coordinates|\w+_connectivity"
)
"""Attributes whose words name such arrays. `axes` is from NeXus, and `DIMENSION_LIST` from HDF5."""
_NAMING_BEFORE_A_COLON = "grid_mapping", "coordinate_interpolation", "axes"
"""In the others, a word that ends in a colon is a term such as "area:", and names no array."""

_SIGNS = {
    *("axis", "bounds", "climatology", "formula_terms", "grid_mapping_name", "cf_role", "compress"),
    *("sample_dimension", "instance_dimension", "_CoordinateAxisType", "flag_values", "flag_masks"),
    *("flag_meanings", "image-label"),
}
"""Attributes that only such arrays have, or arrays of flags, whose numbers are names."""

_STANDARD_NAMES = re.compile(
    r"(grid_)?(latitude|longitude)|projection_[xy]_(angular_)?coordinate|time|forecast_(period|reference_time)"
)
_UNITS = re.compile(r"degrees?_?(north|east|N|E)|\w+\s+since\s+\S.*")


def find_lossless_paths(nodes: Sequence[Node]) -> set[str]:
    """Return the paths of a group's coordinates, bounds, times, flags and the like."""
    arrays = {node.path: node for node in nodes if node.is_array and node.path}
    found = {path for path, node in arrays.items() if _describes_itself(get_attributes(node))}
    for node in nodes:
        if not node.is_array and _holds_labels(node):
            found.update(path for path in arrays if path.startswith(f"{node.path}/".lstrip("/")))
        found.update(_coordinates_of(node, arrays))
    return found


def with_coordinates(paths: set[str], nodes: Sequence[Node]) -> set[str]:
    """Add the arrays that describe those at `paths`: their coordinates, the bounds of those, and so on."""
    arrays = {node.path: node for node in nodes if node.is_array}
    found, waiting = set(paths), [path for path in paths if path in arrays]
    while waiting:
        new = set(_coordinates_of(arrays[waiting.pop()], arrays)) - found
        found |= new
        waiting += new
    return found


def _coordinates_of(node: Node, arrays: Mapping[str, Node]) -> Iterator[str]:
    group = posixpath.dirname(node.path) if node.is_array else node.path
    for name in (*get_dimension_names(node), *_names_in(get_attributes(node))):
        yield from _first(_places(str(name), group), arrays)


def is_categorical(array: Node, nodes: Sequence[Node]) -> bool:
    """Say whether its numbers may be classes or counts: integers that are neither packed nor an image's."""
    dtype = array.document.get("data_type", array.document.get("dtype"))
    if not re.fullmatch(r"u?int\d+|[<>|][iu]\d", str(dtype)) or {"scale_factor", "add_offset"} & set(
        get_attributes(array)
    ):
        return False
    parent = posixpath.dirname(array.path)
    return not any(node.path == parent and "multiscales" in _ome(node) for node in nodes)


def _ome(node: Node) -> dict[str, Any]:
    attributes = get_attributes(node)
    return attributes["ome"] if isinstance(attributes.get("ome"), dict) else attributes


def _holds_labels(group: Node) -> bool:
    return "image-label" in _ome(group) or (
        posixpath.basename(group.path) == "labels" and "labels" in _ome(group)
    )


def get_attributes(node: Node) -> dict[str, Any]:
    attributes = node.document.get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def get_dimension_names(node: Node) -> list[str | None]:
    names = node.document.get("dimension_names") or get_attributes(node).get("_ARRAY_DIMENSIONS")
    netcdf = get_attributes(node).get("_nczarr_array") or node.document.get("_nczarr_array")
    if not names and isinstance(netcdf, dict):
        names = netcdf.get("dimension_references") or netcdf.get("dimrefs")
    return names if isinstance(names, list) else []


def _describes_itself(attributes: Mapping[str, Any]) -> bool:
    return bool(
        _SIGNS.intersection(attributes)
        or attributes.get("CLASS") == "DIMENSION_SCALE"
        or _STANDARD_NAMES.fullmatch(str(attributes.get("standard_name")))
        or _UNITS.fullmatch(str(attributes.get("units")).strip())
    )


def _names_in(attributes: Mapping[str, Any]) -> Iterator[str]:
    for attribute, value in attributes.items():
        if not _REFERENCES.fullmatch(attribute):
            continue
        if isinstance(value, list):
            yield from _strings_in(value)
        elif isinstance(value, str):
            for word, colon in re.findall(r"([^\s,:]+)(:?)", value):
                if not colon or attribute in _NAMING_BEFORE_A_COLON:
                    yield word


def _strings_in(items: list[Any]) -> Iterator[str]:
    for item in items:
        if isinstance(item, list):
            yield from _strings_in(item)
        elif isinstance(item, str):
            yield item


def _places(name: str, group: str) -> Iterator[str]:
    """Yield the paths that a name may mean in a group: a path itself, a bare name the nearest one above."""
    yield posixpath.normpath(posixpath.join("/", group, name)).lstrip("/")
    while group and "/" not in name:
        group = posixpath.dirname(group)
        yield posixpath.join(group, name)


def _first(paths: Iterator[str], arrays: Mapping[str, Node]) -> list[str]:
    return [path for path in paths if path in arrays][:1]


@dataclass(frozen=True)
class CFEncoding:
    """A value in physical units is `stored * scale + offset`. The defaults stand for no packing."""

    scale: float = 1
    offset: float = 0
    is_unsigned: bool = False

    @classmethod
    def of(cls, attributes: Mapping[str, Any], dtype: np.dtype) -> Self:
        if dtype.kind not in "iuf":
            return cls()
        scale, offset = _number(attributes.get("scale_factor")), _number(attributes.get("add_offset"))
        return cls(scale or 1, offset or 0, is_unsigned(attributes, dtype))

    @property
    def is_packed(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    def stored_bound(self, bound: float, dtype: np.dtype) -> float:
        """Return how far a stored number may move, for a bound in physical units."""
        if self.is_unsigned:  # across the middle of the range, a small step in signed numbers is a leap
            return 0
        stored = min(bound / abs(self.scale), 1e300)
        if dtype.kind == "f":
            return stored if abs(self.scale) == 1 else stored * (1 - 1e-9)
        return math.floor(stored) - (math.floor(stored) * abs(self.scale) > bound)

    def to_physical(self, values: Array, precision: type[np.floating[Any]] = np.float64) -> Array:
        if self.is_unsigned:
            values = values.view(values.dtype.str.replace("i", "u"))
        if not self.is_packed:
            return values
        unpacked: Array = values.astype(precision) * precision(self.scale) + precision(self.offset)
        return unpacked

    def unpacks_to(self, values: Array, unpacked: Array) -> Array:
        """Return a mask of the stored values that give these floats, but for the rounding of the arithmetic.

        xarray unpacks in float32 if `scale_factor` is one, and JSON doesn't record whether it was.
        """
        with np.errstate(all="ignore"):
            physical = self.to_physical(values)
            rounding = 4 * np.finfo("f8").eps * (np.abs(physical) + abs(self.offset))
            matches = (np.abs(physical - unpacked) <= rounding) & np.isfinite(physical)
            matches |= physical.astype(unpacked.dtype) == unpacked
            if float(np.float32(self.scale)) == self.scale and float(np.float32(self.offset)) == self.offset:
                matches |= self.to_physical(values, np.float32) == unpacked
        return np.asarray(matches)


def absolute_errors(first: Array, ours: CFEncoding, second: Array, theirs: CFEncoding) -> Array:
    """Return how far apart two arrays are in physical units, as floats. Missing cells give anything."""
    kinds = {first.dtype.kind, second.dtype.kind}
    with np.errstate(all="ignore"):
        if not kinds <= set("biufc"):
            is_alike = len(kinds) == 1 or kinds <= set("OUT") or kinds <= set("OS")
            if not is_alike or first.dtype.names != second.dtype.names:
                return np.full(first.shape, np.inf)
            if kinds <= set("mM"):
                common = np.promote_types(first.dtype, second.dtype)
                return absolute_difference(first.astype(common), second.astype(common)).astype(np.float64)
            first, second = (
                (first.astype(object), second.astype(object)) if len(kinds) > 1 else (first, second)
            )
            return np.where(difference_mask(first, second), np.inf, 0)
        scale = 1.0
        if ours == theirs:
            scale, plain = abs(ours.scale), CFEncoding(is_unsigned=ours.is_unsigned)
            ours = theirs = plain
        first, second = ours.to_physical(first), theirs.to_physical(second)
        common = np.promote_types(first.dtype, second.dtype)
        if common.kind == "f" and any(a.dtype.kind in "iu" and a.itemsize == 8 for a in (first, second)):
            return _apart_exactly(first, second) * scale
        gaps = absolute_difference(first.astype(common, copy=False), second.astype(common, copy=False))
        gaps = gaps.astype(np.float64, copy=False)
        if common.kind in "fc" and not np.isfinite(gaps).all():  # an infinity equals itself
            gaps = np.where(first == second, 0, np.nan_to_num(gaps, nan=np.inf, posinf=np.inf))
        return gaps if scale == 1 else gaps * scale


def _apart_exactly(first: Array, second: Array) -> Array:
    """float64 cannot tell large integers apart. Python can, and compares them with floats exactly."""
    gaps = np.nan_to_num(np.abs(first.astype(np.float64) - second), nan=np.inf, posinf=np.inf)
    unsure = (gaps == 0) & (np.abs(first.astype(np.float64)) >= 2**53)
    gaps[unsure] = [
        abs(int(a) - int(b)) for a, b in zip(first[unsure].tolist(), second[unsure].tolist(), strict=True)
    ]
    result: Array = gaps
    return result


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value[0] if isinstance(value, list) and len(value) == 1 else value)):
            return number
    return None
