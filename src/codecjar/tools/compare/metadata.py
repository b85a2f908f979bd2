"""Describes how two arrays or groups differ in everything except their values.

A difference does not count if it only reflects how each format, or xarray, represents the same thing. For
example, format 2 keeps the dimension names in an attribute, and xarray removes `scale_factor` from the
attributes when it unpacks the values.
"""

import json
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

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
from codecjar.tools.dataset.recorded_error import RECORDED_ERROR_ATTRIBUTE

_MIDNIGHT_UTC = re.compile(r"(?<=\d)[ T]00:00(:00(\.0*)?)?(?=$| *(Z|UTC|\+00:?00)$).*")
"""The time of day in units such as "days since 2000-01-01 00:00:00 UTC", which mean the same without it."""
_MAX_SHOWN_CHARACTERS = 60
_CONSUMED_BY_XARRAY = {
    *PACKING_ATTRIBUTES,
    *MISSING_VALUE_ATTRIBUTES,
    "_Unsigned",
    "dtype",
    "_Encoding",
    "least_significant_digit",
}
"""xarray applies these attributes when it decodes, and no longer shows them."""


def diff_groups(first: Node, second: Node, *, from_xarray: bool) -> tuple[str, ...]:
    """Describe how the attributes of two groups differ. With `from_xarray`, a side comes from xarray."""
    ignored = ["coordinates"] if from_xarray else []  # `diff_coordinates` covers this attribute.
    return tuple(_diff_attributes(get_attributes(first), get_attributes(second), ignored))


def diff_coordinates(first: Sequence[Node], second: Sequence[Node]) -> dict[str, str]:
    """Describe, by group, which arrays xarray takes for coordinates on one side and for data on the other.

    xarray regenerates the `coordinates` attributes whenever it writes a dataset. So they cannot be compared
    one by one, but only as the set of all arrays that any of them names.
    """
    on_one_side = _find_auxiliary_coordinates(first) ^ _find_auxiliary_coordinates(second)
    shared_paths = {node.path for node in first} & {node.path for node in second}
    by_group: dict[str, list[str]] = {}
    for path in sorted(on_one_side & shared_paths):
        group, name = posixpath.split(path)
        by_group.setdefault(group, []).append(name)
    return {group: f"a coordinate on one side only: {', '.join(names)}" for group, names in by_group.items()}


def diff_arrays(first: StoredArray, second: StoredArray) -> tuple[str, ...]:
    """Describe how two arrays differ in their shapes, dtypes, dimension names and attributes."""
    differences = []
    first_shape, second_shape = decoded_shape(first, second), decoded_shape(second, first)
    if first_shape != second_shape:
        differences.append(f"shape {first_shape} and {second_shape}")
    if not _have_equivalent_dtypes(first, second):
        differences.append(f"dtype {first.array.dtype} and {second.array.dtype}")
    # A source such as a NumPy array cannot have names or attributes, so their absence is no difference.
    if any(side.variable and not side.variable.storage.has_attributes for side in (first, second)):
        return tuple(differences)

    first_names = _dimension_names(first, len(first_shape))
    second_names = _dimension_names(second, len(second_shape))
    if first_names != second_names and (any(first_names) or any(second_names)):
        differences.append(f"dimensions {first_names} and {second_names}")
    # The record describes how the values differ, and those are compared directly.
    ignored = {RECORDED_ERROR_ATTRIBUTE, *_ignored_attributes(first, second)}
    differences += _diff_attributes(_normalise_attributes(first), _normalise_attributes(second), ignored)
    return tuple(differences)


def _find_auxiliary_coordinates(nodes: Sequence[Node]) -> set[str]:
    """Return the paths that any `coordinates` attribute names, except those of dimension coordinates."""
    named: set[str] = set()
    dimensions: set[str] = set()
    for node in nodes:
        group = posixpath.dirname(node.path) if node.is_array else node.path
        named.update(join(group, name) for name in str(get_attributes(node).get("coordinates", "")).split())
        dimensions.update(join(group, name or "") for name in get_dimension_names(node))
    return named - dimensions


def _dimension_names(array: StoredArray, ndim: int) -> tuple[str | None, ...]:
    """Return the names of the first `ndim` dimensions, without the paths of their groups."""
    return tuple(name.rpartition("/")[2] if name else name for name in get_dimension_names(array.node)[:ndim])


def _have_equivalent_dtypes(first: StoredArray, second: StoredArray) -> bool:
    """Return whether the dtypes differ at most by byte order, kind of string, or xarray's decoding."""
    first_dtype, second_dtype = first.array.dtype, second.array.dtype
    if to_little_endian(first_dtype) == to_little_endian(second_dtype):
        return True
    if {first_dtype.kind, second_dtype.kind} in ({"T"}, {"T", "U"}, {"T", "O"}):
        return True
    return _may_be_stored_as(first, second) or _may_be_stored_as(second, first)


def _may_be_stored_as(decoded: StoredArray, stored: StoredArray) -> bool:
    """Return whether `decoded` is an xarray variable whose encoding explains the dtype of `stored`."""
    if decoded.is_xarray_non_numeric:  # For dates and text, comparing the values reveals any real difference.
        return True
    if decoded.variable is None or decoded.variable.encoded_dtype is None or stored.is_xarray_decoded:
        return False
    if to_little_endian(decoded.variable.encoded_dtype) == to_little_endian(stored.array.dtype):
        return True
    attributes = get_attributes(stored.node)
    if decoded.array.dtype.kind == "f":  # xarray decodes packed or masked integers to floats.
        return stored.encoding.is_packed or (
            stored.array.dtype.kind in "iu" and bool(stored.missing_values.declared)
        )
    return "_Unsigned" in attributes or attributes.get("dtype") == "bool"


def _ignored_attributes(first: StoredArray, second: StoredArray) -> set[str]:
    """Return the names of the attributes in which these two arrays may differ."""
    ignored = {"_ARRAY_DIMENSIONS"}
    if _declare_same_missing_values(first, second):
        ignored.update(MISSING_VALUE_ATTRIBUTES)
    for side, other in (first, second), (second, first):
        if side.is_xarray_decoded:
            ignored.add("coordinates")
        if side.is_xarray_decoded and not other.is_xarray_decoded:
            consumed = _CONSUMED_BY_XARRAY | ({"units", "calendar"} if side.is_xarray_non_numeric else set())
            ignored |= consumed - get_attributes(side.node).keys()
    return ignored


def _declare_same_missing_values(first: StoredArray, second: StoredArray) -> bool:
    """Return whether the same values are declared missing, by whichever attribute or fill value."""

    def declared_as_text(missing: MissingValues) -> set[str]:
        return {str(value) for value in missing.declared if not _is_nan(value)}

    if declared_as_text(first.missing_values) == declared_as_text(second.missing_values):
        return True
    # In format 2 the fill value itself declares a missing value. If that is the only difference between the
    # sides, then comparing their masks shows whether it matters.
    if first.metadata.zarr_format == second.metadata.zarr_format:
        return False
    return not any(
        declared_as_text(MissingValues.from_attributes(get_attributes(side.node), side.array.dtype))
        for side in (first, second)
    )


def _is_nan(value: object) -> bool:
    """Return whether a value of any type is NaN or NaT, which are the only values unequal to themselves."""
    return value != value


def _normalise_attributes(array: StoredArray) -> dict[str, object]:
    """Return the attributes with `_FillValue` as a plain value, wherever and however the format keeps it.

    A `_FillValue` of NaN is left out, since NaN is missing whether or not it is declared.
    """
    attributes: dict[str, object] = dict(get_attributes(array.node))
    fill_value = attributes.pop(FILL_VALUE, None)
    if fill_value is None and array.metadata.has_dimension_names:
        fill_value = array.metadata.masking_fill_value
    parsed = parse_attribute_values(fill_value, array.array.dtype)
    if parsed and not _is_nan(value := parsed[0]):
        attributes[FILL_VALUE] = value.item() if hasattr(value, "item") else value
    return attributes


def _diff_attributes(
    first: Mapping[str, object], second: Mapping[str, object], ignored: Collection[str]
) -> Iterator[str]:
    """Yield a description of each attribute that differs. NCZarr's own bookkeeping is skipped."""
    first_json, _ = attributes_to_strict_json(first)
    second_json, _ = attributes_to_strict_json(second)
    for name in sorted(first_json.keys() | second_json.keys()):
        if name.startswith("_nczarr") or name in ignored:
            continue
        if _canonical_text(first_json, name) != _canonical_text(second_json, name):
            yield f"attribute {name!r}: {_describe(first_json, name)} and {_describe(second_json, name)}"


def _canonical_text(attributes: Mapping[str, object], name: str) -> str | None:
    """Return an attribute as text that is equal for equivalent values, or `None` if it is absent."""
    if name not in attributes:
        return None
    value = attributes[name]
    if name == "units" and isinstance(value, str) and " since " in value:
        value = _MIDNIGHT_UTC.sub("", value).replace("T", " ")
    elif name == "coordinates" and isinstance(value, str):
        value = sorted(value.split())
    # The round trip through JSON turns 1.0 into 1, however deeply it is nested.
    value = json.loads(json.dumps(value, default=str), parse_float=_parse_number)
    return json.dumps(value, sort_keys=True)


def _parse_number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _describe(attributes: Mapping[str, object], name: str) -> str:
    """Return an attribute's value for a message, shortened if it is long."""
    text = repr(attributes[name]) if name in attributes else "none"
    return text if len(text) <= _MAX_SHOWN_CHARACTERS else text[: _MAX_SHOWN_CHARACTERS - 3] + "..."
