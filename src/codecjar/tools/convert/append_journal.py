"""Changes the metadata of several arrays for an append, such that a kill leaves a store that xarray opens.

A store cannot replace two documents at once, and xarray refuses a group whose arrays differ in length. But
xarray reads consolidated metadata if there is any, and that is one document. So the consolidated metadata is
written first, and a store that has none gets some until the arrays' own documents have followed.

The *journal* is a file in the target that exists while an append changes the target. It lists the new shapes
once all chunks are in place, so that the next append can finish what a killed one began.
"""

import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from codecjar._types import JSONObject
from codecjar.errors import CorruptDataError
from codecjar.metadata.array_metadata import ARRAY_METADATA_KEYS
from codecjar.sources.virtual_store import parent_groups
from codecjar.stores.location import StoreLocation, join
from codecjar.tools.convert.target import is_partial_file
from codecjar.tools.dataset.cf import get_attributes
from codecjar.tools.dataset.hierarchy import Node, parse_json_object, walk
from codecjar.tools.dataset.recorded_error import with_recorded_error

_JOURNAL = ".codecjar-append"
_GROUP_KEYS = "zarr.json", ".zgroup"
_CONSOLIDATED_KEYS = {2: ".zmetadata", 3: "zarr.json"}


class Growth(NamedTuple):
    """The change to one array's metadata. `recorded_error` is its new record, or `None` to keep the old."""

    old_shape: Sequence[int]
    shape: Sequence[int]
    recorded_error: float | None


def find_enclosing_groups(target: StoreLocation) -> list[tuple[StoreLocation, str]]:
    """Return each group above the target, with the target's path in it. The outermost group comes first."""
    groups = []
    location, path = target, ""
    while (split := location.split()) is not None:
        location, name = split
        path = join(name, path)
        try:
            if not any(location.get(list(_GROUP_KEYS))):
                break
        except OSError:  # The user may have access to nothing but the target.
            break
        groups.append((location, path))
    return groups[::-1]


def begin(target: StoreLocation) -> None:
    """Note that the target's chunks are about to change."""
    target.put({_JOURNAL: b"{}"})


def commit(target: StoreLocation, growths: Mapping[str, Growth]) -> None:
    """Give the arrays their new shapes, now that their chunks are stored."""
    nodes = [node for node in walk(target) if not node.problem]
    is_temporary = (
        len(growths) > 1 and _read_consolidated(target, "", nodes[0].document["zarr_format"]) is None
    )
    journal = {"growths": growths, "has_temporary_consolidation": is_temporary}
    target.put({_JOURNAL: json.dumps(journal).encode()})
    write_metadata(target, nodes, growths, consolidate_temporarily=is_temporary)
    target.put({_JOURNAL: None})


def recover(target: StoreLocation) -> bool:
    """Tidy up after a killed append. Return whether it had stored all its chunks, and so is now done."""
    (data,) = target.get([_JOURNAL])
    if data is None:
        return False
    journal = parse_json_object(data)
    if journal is None:
        raise CorruptDataError(f"{_JOURNAL} in {target} is damaged: delete it, and run verify")
    growths = {path: Growth(*fields) for path, fields in journal.get("growths", {}).items()}
    if growths:
        nodes = [node for node in walk(target) if not node.problem]
        write_metadata(target, nodes, growths, consolidate_temporarily=journal["has_temporary_consolidation"])
    target.delete([*filter(is_partial_file, target.list_keys()), _JOURNAL])
    return bool(growths)


def write_metadata(
    target: StoreLocation,
    nodes: Sequence[Node],
    growths: Mapping[str, Growth],
    *,
    consolidate_temporarily: bool,
) -> None:
    """Write the arrays' new metadata, and every consolidated copy of it. It does no harm to do this twice."""
    zarr_format = nodes[0].document["zarr_format"]
    documents: dict[str, JSONObject] = {}
    for node in nodes:
        growth = growths.get(node.path)
        # Any other shape means that someone has resized the array since the journal was written.
        if growth is not None and node.document.get("shape") in (list(growth.old_shape), list(growth.shape)):
            document = node.document | {"shape": list(growth.shape)}
            if growth.recorded_error is not None:
                document["attributes"] = with_recorded_error(get_attributes(node), growth.recorded_error)
            documents |= _split_into_files(Node(node.path, node.key, document))

    for location, path in find_enclosing_groups(target):
        _update_consolidated(
            location, "", zarr_format, {join(path, key): each for key, each in documents.items()}
        )
    if consolidate_temporarily:
        everything = {key: each for node in nodes for key, each in _split_into_files(node).items()}
        _write_consolidated(
            target, "", zarr_format, dict(_iter_entries(everything | documents, "", zarr_format))
        )
    for group in sorted({group for path in growths for group in parent_groups(path)}):
        _update_consolidated(target, group, zarr_format, documents)
    for key, document in documents.items():
        _put_json(target, key, document)
    if consolidate_temporarily:
        _write_consolidated(target, "", zarr_format, None)


def _split_into_files(node: Node) -> dict[str, JSONObject]:
    """Return a node's documents by key. In format 2 the attributes come first, as they hold the record."""
    if node.document["zarr_format"] == 3:
        return {node.key: node.document}
    document = dict(node.document)
    attributes = document.pop("attributes")
    attributes_key = join(node.path, ARRAY_METADATA_KEYS[2][-1])
    return {attributes_key: attributes, node.key: document} if attributes else {node.key: document}


def _iter_entries(
    documents: Mapping[str, JSONObject], group: str, zarr_format: int
) -> Iterator[tuple[str, JSONObject]]:
    """Yield the documents under a group, each with its name in the group's consolidated metadata."""
    prefix = f"{group}/".lstrip("/")
    for key, document in documents.items():
        name = key.removeprefix(prefix) if zarr_format == 2 else posixpath.dirname(key.removeprefix(prefix))
        if key.startswith(prefix) and name:
            yield name, document


def _read_consolidated(location: StoreLocation, group: str, zarr_format: int) -> dict[str, Any] | None:
    """Return the entries of a group's consolidated metadata, or `None` if it has none."""
    document = parse_json_object(location.get([join(group, _CONSOLIDATED_KEYS[zarr_format])])[0]) or {}
    if zarr_format == 3:
        document = document.get("consolidated_metadata") or {}
    entries = document.get("metadata")
    return entries if isinstance(entries, dict) else None


def _update_consolidated(
    location: StoreLocation, group: str, zarr_format: int, documents: Mapping[str, JSONObject]
) -> None:
    if entries := _read_consolidated(location, group, zarr_format):
        _write_consolidated(
            location, group, zarr_format, entries | dict(_iter_entries(documents, group, zarr_format))
        )


def _write_consolidated(
    location: StoreLocation, group: str, zarr_format: int, entries: Mapping[str, JSONObject] | None
) -> None:
    """Replace a group's consolidated metadata, or with `None`, remove it."""
    key = join(group, _CONSOLIDATED_KEYS[zarr_format])
    if zarr_format == 2 and entries is None:
        location.put({key: None})
    elif zarr_format == 2:
        _put_json(location, key, {"metadata": entries, "zarr_consolidated_format": 1})
    else:
        document = parse_json_object(location.get([key])[0]) or {}
        document.pop("consolidated_metadata", None)
        if entries is not None:
            document["consolidated_metadata"] = {
                "kind": "inline",
                "must_understand": False,
                "metadata": entries,
            }
        _put_json(location, key, document)


def _put_json(location: StoreLocation, key: str, document: Mapping[str, object]) -> None:
    location.put({key: json.dumps(document, indent=2).encode()})
