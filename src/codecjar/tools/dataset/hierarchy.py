"""The arrays and groups under a place, found without zarr, which stops at the first that it cannot open."""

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
_MOST_NAMED = 5
_PART_OF_AN_ARRAY = re.compile(r"c|c?\d*(\.\d+)+|\.zattrs")


@dataclass(frozen=True)
class Node:
    """An array or a group, as far as its metadata can be read without its codecs.

    Attributes:
        key: The key of its metadata.
        document: That metadata, with the attributes.
        problem: What is wrong with it, if anything.
        is_consolidated_only: The problem lies only in consolidated metadata, which repeats what the nodes say.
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
        """It is a folder whose files are named like chunks, without metadata."""
        return self.problem is not None and self.key == self.path and not self.is_consolidated_only


def walk(location: StoreLocation, path: str = "", listed: frozenset[str] = frozenset()) -> Iterator[Node]:
    """Yield the node at `path`, then all below it. `listed` holds the paths in consolidated metadata."""
    _check_depth(location, path)
    found = dict(zip(METADATA_KEYS, location.get([join(path, name) for name in METADATA_KEYS]), strict=True))
    node = _node(path, found)
    if node is None and not path:
        raise ConfigError(f"there is no zarr array or group at {location}")
    if node is not None:
        yield node
        if node.is_array:
            return
        index = node.document.get("consolidated_metadata")
        if found[".zmetadata"] is not None and (index := parse_json_object(found[".zmetadata"])) is None:
            yield Node(
                path, join(path, ".zmetadata"), problem="this is not a JSON object", is_consolidated_only=True
            )
        names = index.get("metadata") if isinstance(index, dict) else None
        listed |= {join(path, re.sub(r"/?\.z(array|group|attrs)$", "", name)) for name in names or ()}
    children = set(location.children(path)) if location.store.supports_listing else set()
    if node is None and any(map(_PART_OF_AN_ARRAY.fullmatch, children)):
        yield Node(path, path, problem="this folder holds chunks, but no metadata")
        return
    if node is None and path in listed:
        yield Node(
            path,
            path,
            problem="the consolidated metadata lists this, but it is gone",
            is_consolidated_only=True,
        )
    if node is not None and not children and not listed:  # a true listing has at least the metadata
        raise ConfigError(f"{location} cannot be listed: give the address of each array instead")
    children |= {name.rpartition("/")[2] for name in listed if name and name.rpartition("/")[0] == path}
    for name in sorted(children.difference(METADATA_KEYS)):
        if node is None or not node.problem or not _PART_OF_AN_ARRAY.fullmatch(name):
            yield from walk(location, join(path, name), listed)


def _check_depth(location: StoreLocation, path: str) -> None:
    """Raise for a hierarchy that has no end, or that Python could not follow to its end."""
    check_nesting_depth(path)
    if (folder := location.local_path()) is not None and path and (link := folder / path).is_symlink():
        above = [os.path.realpath(folder / parent) for parent in parent_groups(path)]
        if is_circular_link(str(link), above) or os.path.islink(os.path.realpath(link)):
            raise ConfigError(f"{link} is a symbolic link in a loop, so the store has no end: remove it")


def require_readable_nodes(found: Iterable[Node]) -> list[Node]:
    """Return the arrays and groups, or raise if any is damaged or cannot be read rightly."""
    nodes = [node for node in found if not node.is_consolidated_only]
    for node in nodes:
        if node.problem:
            raise CorruptDataError(f"{node.key!r}: {node.problem}")
    errors = {node.path: error for node in nodes if (error := find_read_error(node.document))}
    if not errors:
        return nodes
    named = list(errors)[:_MOST_NAMED]
    reasons = "; ".join(f"cannot read {path or 'the source'}: {errors[path]}" for path in named)
    way_out = f"To go on without {'it' if len(named) == 1 else 'them'}, pass exclude={named} (--exclude)"
    if "" in errors:
        way_out = "That is all it holds, so exclude= would leave nothing"
    elif len(errors) > len(named):
        way_out += f", and the {len(errors) - len(named):,} others that `info` lists"
    is_installable = all(isinstance(error, MissingDependencyError) for error in errors.values())
    raise (MissingDependencyError if is_installable else ConfigError)(f"{reasons}. {way_out}")


def _node(path: str, found: dict[str, BytesLike | None]) -> Node | None:
    name = next((name for name in METADATA_KEYS[:3] if found[name] is not None), None)
    if name is None:
        return None
    key, document = join(path, name), parse_json_object(found[name])
    if document is None:
        return Node(path, key, problem="this metadata is not a JSON object")
    in_format_3 = name == "zarr.json"
    if document.get("zarr_format") != 2 + in_format_3 or (
        in_format_3 and document.get("node_type") not in ("array", "group")
    ):
        return Node(path, key, problem="this metadata describes neither an array nor a group")
    if in_format_3:
        return Node(path, key, document)
    attributes = {} if found[".zattrs"] is None else parse_json_object(found[".zattrs"])
    if attributes is None:
        return Node(path, join(path, ".zattrs"), problem="these attributes are not a JSON object")
    return Node(path, key, {**document, "attributes": attributes})


def parse_json_object(data: BytesLike | None) -> dict[str, Any] | None:
    try:
        document = json.loads(bytes(data or b""))
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None
