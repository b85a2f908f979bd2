"""`include` and `exclude`: which arrays and groups of a source a job takes."""

import fnmatch
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeAlias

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
    """Paths or glob patterns. One that matches a group also matches everything in it.

    Attributes:
        include: What to take, or `None` for everything.
        exclude: What to leave out, even if it is included.
    """

    include: tuple[str, ...] | None
    exclude: tuple[str, ...]

    @classmethod
    def parse(cls, include: Patterns, exclude: Patterns) -> Self:
        included = None if include is None else _patterns("include", include)
        if included == ():
            raise ConfigError("include is empty, so nothing would be taken: leave it out to take everything")
        return cls(included, () if exclude is None else _patterns("exclude", exclude))

    def check(self, paths: Collection[str]) -> None:
        """Raise for a pattern that matches none of the paths, since it is probably mistyped."""
        for option, patterns in ("include", self.include or ()), ("exclude", self.exclude):
            for pattern in patterns:
                if not any(_matches(path, [pattern]) for path in paths):
                    raise_unknown_name(option, pattern, "array or group", paths)

    def covers(self, path: str) -> bool:
        """Say whether the patterns themselves take a path, or a file's key."""
        return (self.include is None or _matches(path, self.include)) and not _matches(path, self.exclude)

    def select_paths(self, nodes: Sequence[Node]) -> set[str]:
        """Return the paths to take: those covered, their coordinates, and the groups above them."""
        paths = {node.path for node in nodes if self.covers(node.path)}
        if self.include is not None:
            paths = {path for path in with_coordinates(paths, nodes) if not _matches(path, self.exclude)}
        return paths.union([""], *map(parent_groups, paths))

    def select_nodes(self, nodes: Sequence[Node], paths: Collection[str]) -> list[Node]:
        """Return the nodes at these paths. Their attributes no longer list the members that are left out."""
        taken = [node for node in nodes if node.path in paths]
        if len(taken) == len(nodes):
            return taken
        return [_without_absent_columns(node, paths) for node in ome.drop_absent_members(taken)]

    def select_warnings(self, location: StoreLocation, paths: Collection[str]) -> list[SourceWarning]:
        return [
            note for note in get_source_warnings(location) if note.path in paths or self.covers(note.path)
        ]


def _without_absent_columns(node: Node, paths: Collection[str]) -> Node:
    """anndata cannot read a table that lacks one of the columns that it lists."""
    attributes = get_attributes(node)
    if not isinstance(columns := attributes.get("column-order"), list):
        return node
    present = [name for name in columns if join(node.path, str(name)) in paths]
    return replace(node, document=node.document | {"attributes": attributes | {"column-order": present}})


def _patterns(option: str, given: str | Iterable[str]) -> tuple[str, ...]:
    patterns = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError(f"{option} must be a list of paths or glob patterns, not {given!r}")
    return tuple(pattern.strip("/") for pattern in patterns)


def _matches(path: str, patterns: Sequence[str]) -> bool:
    candidates = [each for each in (path, *parent_groups(path)) if each]
    return any(
        each == pattern or fnmatch.fnmatchcase(each, pattern) for each in candidates for pattern in patterns
    )


def all_paths(location: StoreLocation, nodes: Sequence[Node]) -> set[str]:
    """Return every path that a pattern may name, among them those of links that lead nowhere."""
    return {node.path for node in nodes} | {note.path for note in get_source_warnings(location)}


class Source(NamedTuple):
    """An opened source.

    Attributes:
        location: Where it is read.
        all_nodes: All of its arrays and groups.
        nodes: Those that the job takes.
        notes: What these hold that cannot be carried.
    """

    location: StoreLocation
    all_nodes: list[Node]
    nodes: list[Node]
    notes: list[SourceWarning]


@contextmanager
def open_subset(given: Any, subset: Subset, storage_options: Mapping[str, Any] | None) -> Iterator[Source]:
    """Open a source whose values are to be stored. An xarray encoding that would change them is dropped."""
    with open_source(given, storage_options=storage_options) as location:
        nodes = list(walk(location))
        subset.check(all_paths(location, nodes))
        paths = subset.select_paths(nodes)
        if (safe := drop_lossy_encodings(given, location, paths.__contains__)) is not location:
            nodes = list(walk(safe))
        yield Source(safe, nodes, subset.select_nodes(nodes, paths), subset.select_warnings(safe, paths))
