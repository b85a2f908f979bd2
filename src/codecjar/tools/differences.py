"""How two nodes differ in all but their values, apart from what a change of format implies."""

import json
import re
from collections.abc import Iterator
from typing import Any

from codecjar.codecs.marks import marks_of
from codecjar.sources.opening import storage_of
from codecjar.spec import little_endian
from codecjar.tools.conventions import attributes_of, dimensions_of
from codecjar.tools.nodes import Node
from codecjar.tools.stored import StoredArray

_MIDNIGHT = re.compile(r"(?<=\d)[ T]00:00(:00(\.0*)?)?(?=$| *(Z|UTC|\+00:?00)$).*")
_LONGEST = 60


def between_groups(first: Node, second: Node, *, from_xarray: bool) -> tuple[str, ...]:
    return tuple(_attributes(attributes_of(first), attributes_of(second), from_xarray))


def between_arrays(first: StoredArray, second: StoredArray) -> tuple[str, ...]:
    a, b = first.array, second.array
    found = [f"shape {a.shape} and {b.shape}"] if a.shape != b.shape else []
    are_text = {a.dtype.kind, b.dtype.kind} in ({"T"}, {"T", "U"}, {"T", "O"})
    if little_endian(a.dtype) != little_endian(b.dtype) and not are_text:
        found.append(f"dtype {a.dtype} and {b.dtype}")
    storages = [storage for each in (first, second) if (storage := storage_of(each.place, each.path))]
    if all(storage.has_attributes for storage in storages):
        names = [tuple(dimensions_of(each.node)) for each in (first, second)]
        if names[0] != names[1] and any(map(any, names)):
            found.append(f"dimensions {names[0]} and {names[1]}")
        from_xarray = any(storage.reader == "xarray" for storage in storages)
        found += _attributes(_normalised(first, second), _normalised(second, first), from_xarray)
    return tuple(found)


def _normalised(stored: StoredArray, other: StoredArray) -> dict[str, Any]:
    """Return the attributes with the mark for missing data as a number, wherever the format keeps it."""
    array, attributes = stored.array, dict(attributes_of(stored.node))
    theirs, other_format = attributes_of(other.node), other.document["zarr_format"]
    mark = attributes.pop("_FillValue", None)
    is_format_2 = stored.document["zarr_format"] == 2
    # Format 2's fill value is a mark too. But where the other side has none, only the cells can tell.
    if (
        mark is None
        and is_format_2
        and "_ARRAY_DIMENSIONS" in attributes
        and (other_format == 2 or "_FillValue" in theirs)
    ):
        mark = array.fill_value
    if array.dtype.kind in "iufc":
        mark = [each.item() for each in marks_of([{"_FillValue": mark}], array.dtype) if each == each] or None
        if (given := attributes.get("missing_value")) is not None:
            attributes["missing_value"] = [
                each.item() for each in marks_of([{"_FillValue": given}], array.dtype)
            ]
    elif other_format == 2 and not is_format_2 and attributes.get("missing_value") == other.array.fill_value:
        attributes.pop("missing_value", None)  # where format 3 keeps the mark of text
    attributes.pop("_ARRAY_DIMENSIONS", None)
    return attributes if not mark or array.dtype.kind not in "iufc" else attributes | {"_FillValue": mark}


def _attributes(first: dict[str, Any], second: dict[str, Any], from_xarray: bool) -> Iterator[str]:
    for name in sorted(first.keys() | second.keys()):
        if name.startswith("_nczarr") or (from_xarray and name == "coordinates"):  # xarray writes that afresh
            continue
        a, b = (_comparable(name, side[name]) if name in side else None for side in (first, second))
        if a != b and not (from_xarray and name == "calendar" and None in (a, b)):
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
