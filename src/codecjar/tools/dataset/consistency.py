"""The checks of `verify` that compare the nodes of a store, each of which may be valid by itself."""

import json
import posixpath
from collections.abc import Iterator, Sequence

from codecjar import _zarr_compat as compat
from codecjar._types import JSONObject
from codecjar.errors import CodecError
from codecjar.stores.location import StoreLocation, join
from codecjar.tools.dataset import ome
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import get_attributes, get_dimension_names
from codecjar.tools.dataset.hierarchy import Node, parse_json_object

_MAX_PATHS_IN_MESSAGE = 5


def find_stale_consolidated_metadata(
    location: StoreLocation, nodes: Sequence[Node]
) -> Iterator[tuple[str, str]]:
    """Yield a key and a message for each group whose consolidated metadata disagrees with its members' own.

    Readers use consolidated metadata without checking it, so a stale copy makes them misread the dataset.
    """
    for group in nodes:
        if group.is_array:
            continue
        key, copies = _read_consolidated(location, group)
        if copies is None:
            continue
        members = _find_members(group, nodes)
        if group.document["zarr_format"] == 2:  # `.zmetadata` describes the group itself too
            members.insert(0, group)
        stale = [
            node.path or "the root"
            for node in members
            if not _is_up_to_date(location, node, copies.get(node.path))
        ]
        if stale:
            names = ", ".join(stale[:_MAX_PATHS_IN_MESSAGE])
            if len(stale) > _MAX_PATHS_IN_MESSAGE:
                names += ", ..."
            yield key, f"the consolidated metadata is stale for {names}: run zarr.consolidate_metadata again"


def _find_members(group: Node, nodes: Sequence[Node]) -> list[Node]:
    """Return the nodes that zarr finds below a group: those of its format whose parents are all groups."""
    parents = {group.path}
    members = []
    for node in sorted(nodes, key=lambda node: node.path):
        is_child = node is not group and posixpath.dirname(node.path) in parents
        if is_child and node.document["zarr_format"] == group.document["zarr_format"]:
            members.append(node)
            if not node.is_array:
                parents.add(node.path)
    return members


def _read_consolidated(location: StoreLocation, group: Node) -> tuple[str, JSONObject | None]:
    """Return the key of a group's consolidated metadata, and the document that it holds for each path.

    The documents have the form of `Node.document`. They are `None` if the group is not consolidated, or if
    its consolidated metadata is damaged, which `walk` reports.
    """
    if group.document["zarr_format"] == 3:
        entries = _get_entries(group.document.get("consolidated_metadata"))
        if entries is None:
            return group.key, None
        return group.key, {join(group.path, name): document for name, document in entries.items()}

    key = join(group.path, ".zmetadata")
    entries = _get_entries(parse_json_object(location.get([key])[0]))
    if entries is None:
        return key, None
    copies: JSONObject = {}
    for name, document in entries.items():
        path, file_name = posixpath.split(name)
        if file_name in (".zarray", ".zgroup") and isinstance(document, dict):
            copies[join(group.path, path)] = document | {"attributes": entries.get(join(path, ".zattrs"), {})}
    return key, copies


def _get_entries(consolidated: object) -> JSONObject | None:
    entries = consolidated.get("metadata") if isinstance(consolidated, dict) else None
    return entries if isinstance(entries, dict) else None


def _is_up_to_date(location: StoreLocation, node: Node, copy: object) -> bool:
    """Say whether the consolidated copy of a node's metadata means the same as the node's own."""
    if not isinstance(copy, dict) or ("shape" in copy) != node.is_array:
        return False
    other = Node(node.path, node.key, copy)
    if not node.is_array:
        return _canonical_json(get_attributes(node)) == _canonical_json(get_attributes(other))
    if _canonical_json(node.document) == _canonical_json(copy):
        return True
    try:  # zarr fills in defaults when it consolidates, so compare both documents after parsing them
        first, second = (
            compat.array_metadata_to_json(StoredArray(location, version).array.metadata)
            for version in (node, other)
        )
    except CodecError:
        return False
    return _canonical_json(first) == _canonical_json(second)


def _canonical_json(document: object) -> str:
    """Serialise a document for comparison. As text, NaN equals itself, and the order of keys is ignored."""
    return json.dumps(document, sort_keys=True)


def find_conflicting_dimensions(nodes: Sequence[Node]) -> Iterator[str]:
    """Yield a warning for each dimension whose length differs between the arrays of one group."""
    if not nodes:
        return
    # For each group and dimension name, the lengths that occur, each with the first array that has it.
    lengths: dict[tuple[str, str], dict[int, str]] = {}
    # The levels of an OME-Zarr pyramid are meant to share their dimension names, so they are skipped.
    for node in ome.translate_metadata(nodes, nodes[0].document["zarr_format"]):
        shape = node.document.get("shape")
        if node.is_array and isinstance(shape, list) and ome.PYRAMID_LEVEL_KEY not in node.document:
            for name, length in zip(get_dimension_names(node), shape, strict=False):
                if isinstance(name, str) and isinstance(length, int):
                    lengths.setdefault((posixpath.dirname(node.path), name), {}).setdefault(length, node.path)
    for (_, name), path_by_length in lengths.items():
        if len(path_by_length) > 1:
            conflict = " and ".join(f"{length} in {path}" for length, path in path_by_length.items())
            yield f"the dimension {name!r} has the length {conflict}, so xarray cannot open their group"
