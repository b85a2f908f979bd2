"""What `verify` checks between the nodes of a store, each of which may be sound by itself."""

import json
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

from codecjar import _zarr_compat as compat
from codecjar.errors import CodecError
from codecjar.stores.location import StoreLocation, join
from codecjar.tools.dataset import ome
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import get_attributes, get_dimension_names
from codecjar.tools.dataset.hierarchy import Node, parse_json_object

_MOST_NAMED = 5


def find_stale_consolidated_metadata(
    location: StoreLocation, nodes: Sequence[Node]
) -> Iterator[tuple[str, str]]:
    """Yield the key of each consolidated copy that disagrees with the nodes, and how. Readers trust it."""
    for group in nodes:
        if group.is_array:
            continue
        key, copies = _consolidated_in(location, group)
        if copies is None:
            continue
        members = _members(group, nodes)
        if group.document["zarr_format"] == 2:  # which includes the group itself
            members.insert(0, group)
        stale = [
            node.path or "the root" for node in members if not _agrees(location, node, copies.get(node.path))
        ]
        if stale:
            names = ", ".join(stale[:_MOST_NAMED]) + (", ..." if len(stale) > _MOST_NAMED else "")
            yield key, f"the consolidated metadata is stale for {names}: run zarr.consolidate_metadata again"


def _members(group: Node, nodes: Sequence[Node]) -> list[Node]:
    """Return the nodes that zarr reaches from a group: those of its format, by way of groups only."""
    parents, members = {group.path}, []
    for node in sorted(nodes, key=lambda node: node.path):
        is_child = node is not group and posixpath.dirname(node.path) in parents
        if is_child and node.document["zarr_format"] == group.document["zarr_format"]:
            members.append(node)
            if not node.is_array:
                parents.add(node.path)
    return members


def _consolidated_in(location: StoreLocation, group: Node) -> tuple[str, dict[str, Any] | None]:
    """Return where a group keeps its consolidated metadata, and each node's document in it by path."""
    if group.document["zarr_format"] == 3:
        listed = _listed(group.document.get("consolidated_metadata"))
        return group.key, None if listed is None else {
            join(group.path, name): listed[name] for name in listed
        }
    key = join(group.path, ".zmetadata")
    if (
        listed := _listed(parse_json_object(location.get([key])[0]))
    ) is None:  # any damage is reported already
        return key, None
    copies = {}
    for name, document in listed.items():
        path, file_name = posixpath.split(name)
        if file_name in (".zarray", ".zgroup") and isinstance(document, dict):
            copies[join(group.path, path)] = document | {"attributes": listed.get(join(path, ".zattrs"), {})}
    return key, copies


def _listed(consolidated: Any) -> dict[str, Any] | None:
    listed = consolidated.get("metadata") if isinstance(consolidated, dict) else None
    return listed if isinstance(listed, dict) else None


def _agrees(location: StoreLocation, node: Node, copy: Any) -> bool:
    if not isinstance(copy, dict) or ("shape" in copy) != node.is_array:
        return False
    other = Node(node.path, node.key, copy)
    if not node.is_array:
        return _as_text(get_attributes(node)) == _as_text(get_attributes(other))
    if _as_text(node.document) == _as_text(copy):
        return True
    try:  # zarr spells out the defaults when it consolidates
        first, second = (
            compat.array_metadata_to_json(StoredArray(location, each).array.metadata)
            for each in (node, other)
        )
    except CodecError:
        return False
    return _as_text(first) == _as_text(second)


def _as_text(document: Any) -> str:
    return json.dumps(document, sort_keys=True)


def find_conflicting_dimensions(nodes: Sequence[Node]) -> Iterator[str]:
    """Yield a warning for each dimension whose length differs between the arrays of one group."""
    lengths: dict[tuple[str, str], dict[Any, str]] = {}
    for node in ome.translate_metadata(nodes, nodes[0].document["zarr_format"]) if nodes else ():
        shape = node.document.get("shape")
        if node.is_array and isinstance(shape, list) and ome.PYRAMID_LEVEL_KEY not in node.document:
            for name, length in zip(get_dimension_names(node), shape, strict=False):
                if isinstance(name, str) and isinstance(length, int):
                    lengths.setdefault((posixpath.dirname(node.path), name), {}).setdefault(length, node.path)
    for (_, name), found in lengths.items():
        if len(found) > 1:
            which = " and ".join(f"{length} in {path}" for length, path in found.items())
            yield f"the dimension {name!r} has the length {which}, so xarray cannot open their group"
