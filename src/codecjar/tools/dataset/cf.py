"""The CF conventions: which arrays must stay exact, and what an array's stored numbers measure.

The first part finds the arrays that describe or classify the data: coordinates, bounds, grid mappings, flags
and the like. A general error bound is not applied to those. Besides CF it knows the equivalents in UGRID,
NeXus, HDF5 and OME-Zarr. The second part, from `CFEncoding` on, converts packed numbers to physical units and
measures errors in those units.
"""

import math
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from codecjar.core.missing_values import PACKING_ATTRIBUTES, is_unsigned
from codecjar.core.value_checks import absolute_difference, difference_mask
from codecjar.spec import Array
from codecjar.tools.dataset.datetimes import measure_distances
from codecjar.tools.dataset.hierarchy import Node

_REFERENCE_ATTRIBUTES = re.compile(
    "bounds|climatology|grid_mapping|formula_terms|cell_measures|geometry|nodes|node_count|part_node_count|"
    r"interior_ring|coordinate_interpolation|interpolation_parameters|tie_point_mapping|"
    r"bounds_tie_points|mesh|location_index_set|axes|DIMENSION_LIST|(\w+_)?coordinates|\w+_connectivity"
)
"""The attributes whose values name other arrays. `axes` is from NeXus, and `DIMENSION_LIST` from HDF5."""
_NAMING_BEFORE_A_COLON = "grid_mapping", "coordinate_interpolation", "axes"
"""The attributes in which even a word before a colon names an array.

In the other reference attributes, such a word is a keyword, like "area:" in `cell_measures`.
"""

_LOSSLESS_MARKER_ATTRIBUTES = {
    *("axis", "bounds", "climatology", "formula_terms", "grid_mapping_name", "cf_role", "compress"),
    *("sample_dimension", "instance_dimension", "_CoordinateAxisType", "flag_values", "flag_masks"),
    *("flag_meanings", "image-label"),
}
"""The attributes that mark their own array as a coordinate or the like, or as flags or labels."""

_COORDINATE_STANDARD_NAMES = re.compile(
    r"(grid_)?(latitude|longitude)|projection_[xy]_(angular_)?coordinate|time|"
    r"forecast_(period|reference_time)"
)
_COORDINATE_UNITS = re.compile(r"degrees?_?(north|east|N|E)|\w+\s+since\s+\S.*")


def get_attributes(node: Node) -> dict[str, Any]:
    """Return a node's attributes, or an empty dict if they are absent or malformed."""
    attributes = node.document.get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def get_dimension_names(node: Node) -> list[str | None]:
    """Return an array's dimension names as format 3, xarray or NCZarr records them, or else an empty list."""
    names = node.document.get("dimension_names") or get_attributes(node).get("_ARRAY_DIMENSIONS")
    nczarr = get_attributes(node).get("_nczarr_array") or node.document.get("_nczarr_array")
    if not names and isinstance(nczarr, dict):
        names = nczarr.get("dimension_references") or nczarr.get("dimrefs")
    return names if isinstance(names, list) else []


def short_dimension_names(node: Node) -> list[str | None]:
    """Return an array's dimension names without the paths of their groups: `/grid/x` becomes `x`."""
    return [name.rpartition("/")[2] if name else name for name in get_dimension_names(node)]


# Which arrays must stay exact


def find_lossless_paths(nodes: Sequence[Node]) -> set[str]:
    """Return the paths of the arrays that must stay exact: coordinates, bounds, times, flags and labels."""
    arrays = {node.path: node for node in nodes if node.is_array and node.path}
    lossless = {path for path, node in arrays.items() if _is_coordinate_or_flags(get_attributes(node))}
    for node in nodes:
        if not node.is_array and _holds_labels(node):
            lossless.update(path for path in arrays if path.startswith(f"{node.path}/".lstrip("/")))
        lossless.update(_iter_referenced_paths(node, arrays))
    return lossless


def with_coordinates(paths: set[str], nodes: Sequence[Node]) -> set[str]:
    """Return `paths` together with their coordinates, the bounds of those coordinates, and so on."""
    arrays = {node.path: node for node in nodes if node.is_array}
    result = set(paths)
    pending = [path for path in paths if path in arrays]
    while pending:
        new_paths = set(_iter_referenced_paths(arrays[pending.pop()], arrays)) - result
        result |= new_paths
        pending += new_paths
    return result


def is_categorical(array: Node, nodes: Sequence[Node]) -> bool:
    """Say whether an array may hold classes or counts: integers that are neither packed nor image pixels."""
    dtype = array.document.get("data_type", array.document.get("dtype"))
    is_integer = re.fullmatch(r"u?int\d+|[<>|][iu]\d", str(dtype))  # as named in format 3 or in format 2
    if not is_integer or any(name in get_attributes(array) for name in PACKING_ATTRIBUTES):
        return False
    parent = posixpath.dirname(array.path)
    return not any(node.path == parent and "multiscales" in _get_ome_attributes(node) for node in nodes)


def _is_coordinate_or_flags(attributes: Mapping[str, object]) -> bool:
    """Say whether an array's own attributes show that it must stay exact."""
    return bool(
        _LOSSLESS_MARKER_ATTRIBUTES.intersection(attributes)
        or attributes.get("CLASS") == "DIMENSION_SCALE"
        or _COORDINATE_STANDARD_NAMES.fullmatch(str(attributes.get("standard_name")))
        or _COORDINATE_UNITS.fullmatch(str(attributes.get("units")).strip())
    )


def _holds_labels(group: Node) -> bool:
    """Say whether a group is an OME-Zarr label image, or the group `labels` that contains such images."""
    ome = _get_ome_attributes(group)
    return "image-label" in ome or (posixpath.basename(group.path) == "labels" and "labels" in ome)


def _get_ome_attributes(node: Node) -> Mapping[str, object]:
    """Return the attributes under "ome" (OME-Zarr 0.5) if there are any, and otherwise all of them (0.4)."""
    attributes = get_attributes(node)
    ome = attributes.get("ome")
    return ome if isinstance(ome, dict) else attributes


def _iter_referenced_paths(node: Node, arrays: Mapping[str, Node]) -> Iterator[str]:
    """Yield the paths of the arrays that a node names, as its dimensions or in its attributes."""
    group = posixpath.dirname(node.path) if node.is_array else node.path
    for name in (*get_dimension_names(node), *_iter_referenced_names(get_attributes(node))):
        for path in _iter_candidate_paths(str(name), group):
            if path in arrays:
                yield path
                break


def _iter_referenced_names(attributes: Mapping[str, object]) -> Iterator[str]:
    """Yield the words in these attributes that may be the names of arrays."""
    for attribute, value in attributes.items():
        if not _REFERENCE_ATTRIBUTES.fullmatch(attribute):
            continue
        if isinstance(value, list):
            yield from _iter_nested_strings(value)
        elif isinstance(value, str):
            for word, colon in re.findall(r"([^\s,:]+)(:?)", value):
                if not colon or attribute in _NAMING_BEFORE_A_COLON:
                    yield word


def _iter_nested_strings(items: Sequence[object]) -> Iterator[str]:
    for item in items:
        if isinstance(item, list):
            yield from _iter_nested_strings(item)
        elif isinstance(item, str):
            yield item


def _iter_candidate_paths(name: str, group: str) -> Iterator[str]:
    """Yield the paths that a name may refer to from within a group, in the order in which CF searches them.

    A name with a slash is an absolute or relative path. A bare name is sought in the group, and then in each
    group above it.
    """
    yield posixpath.normpath(posixpath.join("/", group, name)).lstrip("/")
    while group and "/" not in name:
        group = posixpath.dirname(group)
        yield posixpath.join(group, name)


# What the stored numbers measure


@dataclass(frozen=True)
class CFEncoding:
    """How an array's numbers are packed: a value in physical units is `stored * scale + offset`.

    The defaults stand for no packing.

    Attributes:
        scale: The attribute `scale_factor`.
        offset: The attribute `add_offset`.
        is_unsigned: Whether the array's signed integers stand for unsigned ones, as `_Unsigned` declares.
    """

    scale: float = 1
    offset: float = 0
    is_unsigned: bool = False

    @classmethod
    def of(cls, attributes: Mapping[str, object], dtype: np.dtype) -> Self:
        """Read the packing from an array's attributes. Unusable values, and a scale of 0, are ignored."""
        if dtype.kind not in "iuf":
            return cls()
        scale = _parse_finite_number(attributes.get("scale_factor"))
        offset = _parse_finite_number(attributes.get("add_offset"))
        return cls(scale or 1, offset or 0, is_unsigned(attributes, dtype))

    @property
    def is_packed(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    def stored_bound(self, bound: float, dtype: np.dtype) -> float:
        """Return how far a stored number may move, for a bound in physical units."""
        # No error is safe with `_Unsigned`. Codecs see the signed numbers, so they might change -1 to 0,
        # which turns the largest unsigned value into the smallest.
        if self.is_unsigned:
            return 0
        stored = min(bound / abs(self.scale), 1e300)  # the division may overflow to infinity
        if dtype.kind == "f":
            # Leave a margin for the rounding of the multiplication by the scale.
            return stored if abs(self.scale) == 1 else stored * (1 - 1e-9)
        steps = math.floor(stored)
        if steps * abs(self.scale) > bound:  # the division was rounded up to a whole number
            return steps - 1
        return steps

    def to_physical(self, values: Array, precision: type[np.floating] = np.float64) -> Array:
        """Return stored values in physical units. Packed values are unpacked to the dtype `precision`."""
        if self.is_unsigned:
            values = values.view(values.dtype.str.replace("i", "u"))
        if not self.is_packed:
            return values
        unpacked: Array = values.astype(precision) * precision(self.scale) + precision(self.offset)
        return unpacked

    def unpacks_to(self, values: Array, unpacked: Array) -> Array:
        """Return a mask of the stored `values` that unpack to the floats `unpacked`, up to rounding.

        xarray unpacks in float32 if `scale_factor` is a float32. JSON doesn't record whether it was, so this
        accepts the result of either precision.
        """
        with np.errstate(all="ignore"):
            physical = self.to_physical(values)
            rounding = 4 * np.finfo("f8").eps * (np.abs(physical) + abs(self.offset))
            matches = (np.abs(physical - unpacked) <= rounding) & np.isfinite(physical)
            matches |= physical.astype(unpacked.dtype) == unpacked
            if float(np.float32(self.scale)) == self.scale and float(np.float32(self.offset)) == self.offset:
                matches |= self.to_physical(values, np.float32) == unpacked
        return np.asarray(matches)


def absolute_errors(
    first: Array, first_encoding: CFEncoding, second: Array, second_encoding: CFEncoding
) -> Array:
    """Return the absolute difference between two arrays of stored values, as floats in physical units.

    Values that have no distance, such as strings, differ by 0 or by infinity. The result is meaningless for
    missing values, which the caller must mask.
    """
    kinds = {first.dtype.kind, second.dtype.kind}
    with np.errstate(all="ignore"):
        if not kinds <= set("biufc"):
            return _non_numeric_errors(first, second, kinds)
        scale = 1.0
        if first_encoding == second_encoding:
            # Subtract the stored numbers and scale the difference, which avoids the rounding of unpacking.
            scale = abs(first_encoding.scale)
            first_encoding = second_encoding = CFEncoding(is_unsigned=first_encoding.is_unsigned)
        first, second = first_encoding.to_physical(first), second_encoding.to_physical(second)
        common = np.promote_types(first.dtype, second.dtype)
        if common.kind == "f" and any(
            values.dtype.kind in "iu" and values.itemsize == 8 for values in (first, second)
        ):
            return _large_integer_errors(first, second) * scale
        errors = absolute_difference(first.astype(common, copy=False), second.astype(common, copy=False))
        errors = errors.astype(np.float64, copy=False)
        if common.kind in "fc" and not np.isfinite(errors).all():
            # Equal infinities subtract to NaN, but their error is 0. Any other NaN is an infinite error.
            errors = np.where(first == second, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))
        return errors if scale == 1 else errors * scale


def _non_numeric_errors(first: Array, second: Array, kinds: Set[str]) -> Array:
    """Compare dates, durations, text or records. `kinds` holds the kinds of the two dtypes."""
    is_comparable = len(kinds) == 1 or kinds <= set("OUT") or kinds <= set("OS")
    if not is_comparable or first.dtype.names != second.dtype.names:
        return np.full(first.shape, np.inf)
    if kinds <= set("mM"):
        return measure_distances(first, second)
    if len(kinds) > 1:
        first, second = first.astype(object), second.astype(object)
    return np.where(difference_mask(first, second), np.inf, 0)


def _large_integer_errors(first: Array, second: Array) -> Array:
    """Compare 64-bit integers with numbers of another dtype, where NumPy would convert both to float64.

    From 2**53 on, float64 cannot tell neighbouring integers apart. So where two such values seem equal, this
    subtracts them again as Python integers.
    """
    errors: Array = np.nan_to_num(np.abs(first.astype(np.float64) - second), nan=np.inf, posinf=np.inf)
    unsure = (errors == 0) & (np.abs(first.astype(np.float64)) >= 2**53)
    errors[unsure] = [
        abs(int(a) - int(b)) for a, b in zip(first[unsure].tolist(), second[unsure].tolist(), strict=True)
    ]
    return errors


def _parse_finite_number(value: Any) -> float | None:
    """Return an attribute, or its only item, as a finite float. Return `None` if it is no such number."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    return None
