"""How two nodes differ in all but their values, apart from what a change of format implies."""

import json
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from codecjar.core.missing_values import (
    FILL_VALUE,
    MISSING_VALUE_ATTRIBUTES,
    PACKING_ATTRIBUTES,
    MissingValues,
    parse_attribute_values,
)
from codecjar.sources.attributes import attributes_to_strict_json
from codecjar.spec import to_little_endian
from codecjar.stores.location import join
from codecjar.tools.compare.decoded_values import decoded_shape
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import get_attributes, get_dimension_names
from codecjar.tools.dataset.hierarchy import Node

_MIDNIGHT = re.compile(r"(?<=\d)[ T]00:00(:00(\.0*)?)?(?=$| *(Z|UTC|\+00:?00)$).*")
_LONGEST = 60
_USED_UP_BY_XARRAY = {
    *PACKING_ATTRIBUTES,
    *MISSING_VALUE_ATTRIBUTES,
    "_Unsigned",
    "dtype",
    "_Encoding",
    "least_significant_digit",
}
"""xarray applies these attributes when it decodes, and no longer shows them."""


def diff_groups(first: Node, second: Node, *, from_xarray: bool) -> tuple[str, ...]:
    ignored = ["coordinates"] if from_xarray else []  # xarray writes that afresh
    return tuple(_attributes(get_attributes(first), get_attributes(second), ignored))


def diff_coordinates(first: Sequence[Node], second: Sequence[Node]) -> dict[str, str]:
    """Say, by group, which arrays xarray takes for coordinates on one side and for data on the other.

    xarray writes the attribute `coordinates` afresh, so only what all of them add up to can be compared.
    """
    sides = [_auxiliary_coordinates(nodes) for nodes in (first, second)]
    shared = {node.path for node in first} & {node.path for node in second}
    found: dict[str, list[str]] = {}
    for path in sorted((sides[0] ^ sides[1]) & shared):
        found.setdefault(posixpath.dirname(path), []).append(posixpath.basename(path))
    return {group: f"a coordinate on one side only: {', '.join(names)}" for group, names in found.items()}


def _auxiliary_coordinates(nodes: Sequence[Node]) -> set[str]:
    listed, dimensions = set[str](), set[str]()
    for node in nodes:
        group = posixpath.dirname(node.path) if node.is_array else node.path
        listed.update(join(group, name) for name in str(get_attributes(node).get("coordinates", "")).split())
        dimensions.update(join(group, name or "") for name in get_dimension_names(node))
    return listed - dimensions


def diff_arrays(first: StoredArray, second: StoredArray) -> tuple[str, ...]:
    found = []
    shapes = decoded_shape(first, second), decoded_shape(second, first)
    if shapes[0] != shapes[1]:
        found.append(f"shape {shapes[0]} and {shapes[1]}")
    if not _have_same_dtype(first, second):
        found.append(f"dtype {first.array.dtype} and {second.array.dtype}")
    if any(side.variable and not side.variable.storage.has_attributes for side in (first, second)):
        return tuple(found)

    names = [_dimensions(side, len(shape)) for side, shape in zip((first, second), shapes, strict=True)]
    if names[0] != names[1] and any(map(any, names)):
        found.append(f"dimensions {names[0]} and {names[1]}")
    ignored = {"_ARRAY_DIMENSIONS"}
    if _declare_the_same(first, second):
        ignored.update(MISSING_VALUE_ATTRIBUTES)
    for side, other in (first, second), (second, first):
        if side.is_decoded:
            ignored.add("coordinates")
        if side.is_decoded and not other.is_decoded:
            used_up = _USED_UP_BY_XARRAY | ({"units", "calendar"} if side.is_decoded_object else set())
            ignored |= used_up - get_attributes(side.node).keys()
    return (*found, *_attributes(_shown_attributes(first), _shown_attributes(second), ignored))


def _dimensions(array: StoredArray, ndim: int) -> tuple[str | None, ...]:
    return tuple(name and name.rpartition("/")[2] for name in get_dimension_names(array.node)[:ndim])


def _have_same_dtype(first: StoredArray, second: StoredArray) -> bool:
    a, b = first.array.dtype, second.array.dtype
    if to_little_endian(a) == to_little_endian(b) or {a.kind, b.kind} in ({"T"}, {"T", "U"}, {"T", "O"}):
        return True
    return _may_be_stored_as(first, second) or _may_be_stored_as(second, first)


def _may_be_stored_as(decoded: StoredArray, stored: StoredArray) -> bool:
    """Say whether one side is an xarray variable whose encoding explains the other side's dtype."""
    if decoded.is_decoded_object:  # then the values show any difference
        return True
    if decoded.variable is None or decoded.variable.encoded_dtype is None or stored.is_decoded:
        return False
    if to_little_endian(decoded.variable.encoded_dtype) == to_little_endian(stored.array.dtype):
        return True
    attributes = get_attributes(stored.node)
    if decoded.array.dtype.kind == "f":  # xarray makes floats of packed or masked integers
        return stored.encoding.is_packed or (
            stored.array.dtype.kind in "iu" and bool(stored.missing_values.declared)
        )
    return "_Unsigned" in attributes or attributes.get("dtype") == "bool"


def _declare_the_same(first: StoredArray, second: StoredArray) -> bool:
    """Say whether the same values are declared missing, by whichever attribute or fill value."""

    def values(missing: MissingValues) -> set[str]:
        return {str(value) for value in missing.declared if value == value}

    if values(first.missing_values) == values(second.missing_values):
        return True
    # Format 2 must have some fill value. If that is the only difference, the masks show whether it matters.
    in_attributes = (
        MissingValues.from_attributes(get_attributes(side.node), side.array.dtype) for side in (first, second)
    )
    formats = {side.metadata.zarr_format for side in (first, second)}
    return len(formats) == 2 and not any(map(values, in_attributes))


def _shown_attributes(array: StoredArray) -> dict[str, Any]:
    """Return the attributes with `_FillValue` as a plain value, wherever and however the format keeps it."""
    attributes = dict(get_attributes(array.node))
    given = attributes.get(FILL_VALUE)
    if given is None and array.metadata.has_dimension_names:
        given = array.metadata.masking_fill_value
    attributes.pop(FILL_VALUE, None)
    for value in parse_attribute_values(given, array.array.dtype)[:1]:
        if value == value:
            attributes[FILL_VALUE] = value.item() if hasattr(value, "item") else value
    return attributes


def _attributes(first: dict[str, Any], second: dict[str, Any], ignored: Collection[str]) -> Iterator[str]:
    first, second = attributes_to_strict_json(first)[0], attributes_to_strict_json(second)[0]
    for name in sorted(first.keys() | second.keys()):
        if name.startswith("_nczarr") or name in ignored:
            continue
        a, b = (_comparable(name, side[name]) if name in side else None for side in (first, second))
        if a != b:
            yield f"attribute {name!r}: {_shown(first, name)} and {_shown(second, name)}"


def _comparable(name: str, value: Any) -> str:
    if name == "units" and isinstance(value, str) and " since " in value:
        value = _MIDNIGHT.sub("", value).replace("T", " ")
    elif name == "coordinates" and isinstance(value, str):
        value = sorted(value.split())
    return json.dumps(json.loads(json.dumps(value, default=str), parse_float=_plain), sort_keys=True)


def _plain(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _shown(attributes: dict[str, Any], name: str) -> str:
    text = repr(attributes[name]) if name in attributes else "none"
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."
