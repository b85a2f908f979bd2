"""Find the arrays and groups of a store by reading their metadata documents directly.

zarr's own traversal stops at the first node that it cannot open, whereas the tools must report every such
node and go on. A *node* is an array or a group, or something that should be one and is damaged.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from codecjar.errors import ConfigError, CorruptDataError, MissingDependencyError
from codecjar.metadata.documents import find_read_error
from codecjar.sources.variables import check_nesting_depth
from codecjar.sources.virtual_store import parent_groups
from codecjar.spec import BytesLike
from codecjar.stores.listing import is_circular_link
from codecjar.stores.location import StoreLocation, join

METADATA_KEYS = "zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata"
OWN_FILE_PREFIX = ".codecjar-"
"""How the names of codecjar's markers, locks and temporary folders begin. They are never nodes."""
_NODE_METADATA_KEYS = "zarr.json", ".zarray", ".zgroup"
"""The keys that make a folder an array or a group. If it has several, the first counts."""
_MAX_PATHS_IN_MESSAGE = 5
_PART_OF_AN_ARRAY = re.compile(r"c|c?\d*(\.\d+)+|\.zattrs")
"""The names, such as `c`, `c.0.1` and `0.1`, which suggest that their folder once was an array."""


@dataclass(frozen=True)
class Node:
    """An array or a group, as far as its metadata can be read without its codecs.

    Attributes:
        path: The node's path below the root of the dataset, which has the empty path.
        key: The key of the node's metadata, or the node's path if it has no metadata.
        document: The metadata as JSON. In format 2 too, the attributes are in its field "attributes".
        problem: What is wrong with the metadata, if anything. `document` is then empty.
        is_consolidated_only: Whether the problem lies only in the consolidated metadata, which is a copy of
            the nodes' own, so that no data is affected.
    """

    path: str
    key: str
    document: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    is_consolidated_only: bool = False

    @property
    def is_array(self) -> bool:
        return self.document.get("node_type") == "array" or self.key.endswith(".zarray")

    @property
    def is_orphan(self) -> bool:
        """Whether the node is a folder without metadata, whose files are named like chunks."""
        return self.problem is not None and self.key == self.path and not self.is_consolidated_only


def walk(
    location: StoreLocation, path: str = "", consolidated_paths: frozenset[str] = frozenset()
) -> Iterator[Node]:
    """Yield the node at `path` and then all nodes below it, depth first and in the order of their names.

    Damaged metadata doesn't raise, but gives a node with a `problem`.

    Args:
        location: The root of the dataset.
        path: Where to start, relative to that root.
        consolidated_paths: The paths that the consolidated metadata of the groups above lists. They are
            visited too, which is how members are found in a store that cannot be listed.

    Raises:
        ConfigError: The root has no metadata, a group cannot be listed, or the hierarchy is too deep.
    """
    _check_depth(location, path)
    files = dict(zip(METADATA_KEYS, location.get([join(path, name) for name in METADATA_KEYS]), strict=True))
    node = _parse_node(path, files)
    if node is None and not path:
        raise ConfigError(f"there is no zarr array or group at {location}")
    if node is not None:
        yield node
        if node.is_array:
            return
        consolidated = node.document.get("consolidated_metadata")
        if files[".zmetadata"] is not None:
            consolidated = parse_json_object(files[".zmetadata"])
            if consolidated is None:
                key = join(path, ".zmetadata")
                yield Node(path, key, problem="this is not a JSON object", is_consolidated_only=True)
        consolidated_paths |= _paths_in_consolidated(path, consolidated)

    children = set(location.children(path)) if location.store.supports_listing else set()
    if node is None and any(map(_PART_OF_AN_ARRAY.fullmatch, children)):
        yield Node(path, key=path, problem="this folder holds chunks, but no metadata")
        return
    if node is None and path in consolidated_paths:
        problem = "the consolidated metadata lists this, but it is gone"
        yield Node(path, key=path, problem=problem, is_consolidated_only=True)
    # A listing shows at least the group's own metadata, so an empty one means that listing does not work.
    if node is not None and not children and not consolidated_paths:
        raise ConfigError(f"{location} cannot be listed: give the address of each array instead")

    for consolidated_path in consolidated_paths:
        parent, _, name = consolidated_path.rpartition("/")
        if consolidated_path and parent == path:
            children.add(name)
    # A node with damaged metadata may be an array, whose chunks must not be taken for members.
    may_be_array = node is not None and bool(node.problem)
    for name in sorted(children.difference(METADATA_KEYS)):
        if not (name.startswith(OWN_FILE_PREFIX) or (may_be_array and _PART_OF_AN_ARRAY.fullmatch(name))):
            yield from walk(location, join(path, name), consolidated_paths)


def _paths_in_consolidated(group_path: str, consolidated: object) -> set[str]:
    """Return the node paths in a group's consolidated metadata, which in format 2 lists metadata keys."""
    names = consolidated.get("metadata") if isinstance(consolidated, dict) else None
    return {join(group_path, re.sub(r"/?\.z(array|group|attrs)$", "", name)) for name in names or ()}


def _check_depth(location: StoreLocation, path: str) -> None:
    """Raise for a hierarchy that is too deep, or that is endless because of a loop of symbolic links."""
    check_nesting_depth(path)
    folder = location.local_path()
    if folder is None or not path:
        return
    link = folder / path
    if link.is_symlink():
        ancestors = [os.path.realpath(folder / parent) for parent in parent_groups(path)]
        # `realpath` leaves a link unresolved if it leads back to itself.
        if is_circular_link(str(link), ancestors) or os.path.islink(os.path.realpath(link)):
            raise ConfigError(f"{link} is a symbolic link in a loop, so the store has no end: remove it")


def require_readable_nodes(all_nodes: Iterable[Node]) -> list[Node]:
    """Return the arrays and groups, after checking that all of them can be read correctly.

    Problems that lie only in consolidated metadata are ignored.

    Raises:
        CorruptDataError: A node's metadata is damaged.
        MissingDependencyError: Some nodes cannot be read, and each needs something that isn't installed.
        ConfigError: A node cannot be read for another reason.
    """
    nodes = [node for node in all_nodes if not node.is_consolidated_only]
    for node in nodes:
        if node.problem:
            raise CorruptDataError(f"{node.key!r}: {node.problem}")
    errors = {node.path: error for node in nodes if (error := find_read_error(node.document))}
    if not errors:
        return nodes
    named = list(errors)[:_MAX_PATHS_IN_MESSAGE]
    reasons = "; ".join(f"cannot read {path or 'the source'}: {errors[path]}" for path in named)
    advice = f"To go on without {'it' if len(named) == 1 else 'them'}, pass exclude={named} (--exclude)"
    if "" in errors:
        advice = "That is all it holds, so exclude= would leave nothing"
    elif len(errors) > len(named):
        advice += f", and the {len(errors) - len(named):,} others that `info` lists"
    is_installable = all(isinstance(error, MissingDependencyError) for error in errors.values())
    error_class = MissingDependencyError if is_installable else ConfigError
    raise error_class(f"{reasons}. {advice}")


def _parse_node(path: str, files: dict[str, BytesLike | None]) -> Node | None:
    """Build a node from the contents of its `METADATA_KEYS`. Return `None` if the path has no metadata."""
    name = next((name for name in _NODE_METADATA_KEYS if files[name] is not None), None)
    if name is None:
        return None
    key = join(path, name)
    document = parse_json_object(files[name])
    if document is None:
        return Node(path, key, problem="this metadata is not a JSON object")
    zarr_format = 3 if name == "zarr.json" else 2
    has_node_type = zarr_format == 2 or document.get("node_type") in ("array", "group")
    if document.get("zarr_format") != zarr_format or not has_node_type:
        return Node(path, key, problem="this metadata describes neither an array nor a group")
    if zarr_format == 3:
        return Node(path, key, document)
    attributes = {} if files[".zattrs"] is None else parse_json_object(files[".zattrs"])
    if attributes is None:
        return Node(path, join(path, ".zattrs"), problem="these attributes are not a JSON object")
    return Node(path, key, {**document, "attributes": attributes})


def parse_json_object(data: BytesLike | None) -> dict[str, Any] | None:
    """Parse a JSON object. Return `None` if the data is absent, invalid, or some other JSON value."""
    try:
        document = json.loads(bytes(data or b""))
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None
