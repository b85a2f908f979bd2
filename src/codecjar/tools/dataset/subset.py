"""The options `include` and `exclude`, which select the arrays and groups that a tool works on."""

import fnmatch
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeAlias

from codecjar.errors import ConfigError
from codecjar.sources.open_source import drop_lossy_encodings, get_source_warnings, open_source
from codecjar.sources.variables import SourceWarning
from codecjar.sources.virtual_store import parent_groups
from codecjar.stores.location import StoreLocation, join
from codecjar.tools.dataset import ome
from codecjar.tools.dataset.cf import get_attributes, with_coordinates
from codecjar.tools.dataset.hierarchy import Node, walk
from codecjar.tools.dataset.per_array import raise_unknown_name

Patterns: TypeAlias = str | Iterable[str] | None


@dataclass(frozen=True)
class Subset:
    """A selection by paths or glob patterns. A pattern that matches a group also matches everything in it.

    Attributes:
        include: The patterns to select, or `None` for everything.
        exclude: The patterns to leave out, even if they are included.
    """

    include: tuple[str, ...] | None
    exclude: tuple[str, ...]

    @classmethod
    def parse(cls, include: Patterns, exclude: Patterns) -> Self:
        """Check and normalise the user's arguments, each of which is one pattern, several, or `None`."""
        included = None if include is None else _parse_patterns("include", include)
        if included == ():
            raise ConfigError(
                "include is empty, so nothing would be selected: leave it out to select everything"
            )
        return cls(included, () if exclude is None else _parse_patterns("exclude", exclude))

    def check(self, paths: Collection[str]) -> None:
        """Raise for a pattern that matches none of the paths, since it is probably mistyped."""
        for option, patterns in ("include", self.include or ()), ("exclude", self.exclude):
            for pattern in patterns:
                if not any(_matches(path, [pattern]) for path in paths):
                    raise_unknown_name(option, pattern, "array or group", paths)

    def covers(self, path: str) -> bool:
        """Say whether the patterns select a path or a key. `select_paths` also adds coordinates."""
        return (self.include is None or _matches(path, self.include)) and not _matches(path, self.exclude)

    def select_paths(self, nodes: Sequence[Node]) -> set[str]:
        """Return the paths that the patterns select, with their coordinates and the groups above them."""
        paths = {node.path for node in nodes if self.covers(node.path)}
        if self.include is not None:
            paths = {path for path in with_coordinates(paths, nodes) if not _matches(path, self.exclude)}
        return paths.union([""], *map(parent_groups, paths))

    def select_nodes(self, nodes: Sequence[Node], paths: Collection[str]) -> list[Node]:
        """Return the nodes at these paths. Their attributes no longer list the members that are left out."""
        selected = [node for node in nodes if node.path in paths]
        if len(selected) == len(nodes):
            return selected
        return [_without_absent_columns(node, paths) for node in ome.drop_absent_members(selected)]

    def select_warnings(self, location: StoreLocation, paths: Collection[str]) -> list[SourceWarning]:
        """Return the warnings about the selected nodes, and about other selected paths such as links."""
        return [
            note for note in get_source_warnings(location) if note.path in paths or self.covers(note.path)
        ]


def _without_absent_columns(node: Node, paths: Collection[str]) -> Node:
    """Remove the columns that are not among `paths` from an anndata table's list of columns.

    anndata cannot read a table that lacks one of the columns that it lists.
    """
    attributes = get_attributes(node)
    if not isinstance(columns := attributes.get("column-order"), list):
        return node
    present = [name for name in columns if join(node.path, str(name)) in paths]
    return replace(node, document=node.document | {"attributes": attributes | {"column-order": present}})


def _parse_patterns(option: str, value: str | Iterable[str]) -> tuple[str, ...]:
    patterns = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError(f"{option} must be a list of paths or glob patterns, not {value!r}")
    return tuple(pattern.strip("/") for pattern in patterns)


def _matches(path: str, patterns: Sequence[str]) -> bool:
    """Say whether any pattern matches the path, or one of the groups above it other than the root."""
    candidates = [name for name in (path, *parent_groups(path)) if name]
    return any(
        name == pattern or fnmatch.fnmatchcase(name, pattern) for name in candidates for pattern in patterns
    )


def all_paths(location: StoreLocation, nodes: Sequence[Node]) -> set[str]:
    """Return every path that a pattern may name, including any with only a warning, such as a broken link."""
    return {node.path for node in nodes} | {note.path for note in get_source_warnings(location)}


class Source(NamedTuple):
    """An opened source, and the part of it that is selected.

    Attributes:
        location: The source as a zarr store.
        all_nodes: All of the source's arrays and groups.
        nodes: The selected arrays and groups.
        notes: Warnings about whatever in the selection is changed or left out in zarr.
    """

    location: StoreLocation
    all_nodes: list[Node]
    nodes: list[Node]
    notes: list[SourceWarning]


@contextmanager
def open_subset(
    source: object, subset: Subset, storage_options: Mapping[str, object] | None
) -> Iterator[Source]:
    """Open a source whose selected arrays are to be stored, and drop their lossy xarray encodings."""
    with open_source(source, storage_options=storage_options) as location:
        nodes = list(walk(location))
        subset.check(all_paths(location, nodes))
        paths = subset.select_paths(nodes)
        lossless = drop_lossy_encodings(source, location, paths.__contains__)
        if lossless is not location:
            nodes = list(walk(lossless))
        yield Source(
            location=lossless,
            all_nodes=nodes,
            nodes=subset.select_nodes(nodes, paths),
            notes=subset.select_warnings(lossless, paths),
        )
