"""`Archive`: many sources that have been checked against each other, and can be read as one."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from codecjar.errors import ConfigError
from codecjar.sources.open_source import find_reader
from codecjar.sources.variables import SourceVariable, SourceWarning
from codecjar.sources.virtual_store import parent_groups
from codecjar.stores.location import StoreLocation, is_url
from codecjar.tools.archive.characters import find_string_arrays
from codecjar.tools.archive.common_encoding import (
    SourceEncodings,
    choose_common_encoding,
    choose_common_time_encoding,
)
from codecjar.tools.archive.joined import JoinedVariable, Segment, open_joined_store
from codecjar.tools.archive.open_source import ArchiveVariable, Dimension, OpenSource
from codecjar.tools.archive.order import SourceCoordinate, check_sequence, sort_ranges, to_keys
from codecjar.tools.archive.scan import Mismatch, SourceScanner, SourceSummary
from codecjar.tools.archive.sources import SourcePool, list_sources
from codecjar.tools.dataset.cf import get_attributes
from codecjar.tools.dataset.hierarchy import walk
from codecjar.tools.dataset.per_array import raise_unknown_name
from codecjar.tools.dataset.recorded_error import with_recorded_error
from codecjar.tools.dataset.subset import Source, Subset
from codecjar.tools.executors import TaskRunner
from codecjar.tools.results import Progress

SCAN_LABEL = "checking sources"
"""What the progress callback gets in place of an array's path, while the sources are scanned."""
_MAX_ATTRIBUTES_NAMED = 50


@contextmanager
def open_archive(
    sources: object,
    option: str,
    dimension: object,
    subset: Subset,
    runner: TaskRunner,
    progress: Progress | None,
    storage_options: Mapping[str, object] | None,
    store: StoreLocation | None = None,
) -> Iterator["Archive"]:
    """Scan the sources, and yield them as an archive that can be read until the block ends.

    `option` is the name of the argument that gave `dimension`, for error messages. `store` is the store to
    append to or to compare with, if any. The patterns of `subset` must each match a path of some source, or
    of that store.
    """
    is_axis = isinstance(dimension, int) and not isinstance(dimension, bool) and dimension >= 0
    if not isinstance(dimension, str | int) or not (is_axis or isinstance(dimension, str)):
        raise ConfigError(
            f"{option} must be the name of a dimension or the number of an axis, not {dimension!r}"
        )
    store_nodes = [] if store is None else list(walk(store))
    store_strings = {} if store is None else find_string_arrays(store, store_nodes)
    named_sources = list_sources(sources, storage_options)
    pool = SourcePool(named_sources, dimension, storage_options, store_strings, keeps_downloads=True)
    with closing(pool):
        with pool.use(0) as first:
            _check_dimension(option, dimension, first, subset)
            paths = {node.path for node in (*store_nodes, *first.nodes)}
        summaries = _scan(pool, subset, runner, progress)
        subset.check(paths.union(*(summary.named_paths for summary in summaries)))
        order = _order_by_coordinate(summaries)
        with pool.use(order[0].number) as first:
            yield Archive(pool, order, first, subset.select_paths(first.nodes), storage_options)


def _check_dimension(option: str, dimension: Dimension, source: OpenSource, subset: Subset) -> None:
    """Raise unless one of the selected variables has the dimension."""
    variables = [source.contents.variables.get(path) for path in subset.select_paths(source.nodes)]
    arrays = [variable for variable in variables if isinstance(variable, SourceVariable)]
    if not arrays:  # The scan will say what is wrong with the variables or with the patterns.
        return
    names = {name for array in arrays for name in array.dimensions or () if name}
    if isinstance(dimension, int):
        if all(len(array.shape) <= dimension for array in arrays):
            raise ConfigError(f"{option} is {dimension}, but no array in {source.name} has such an axis")
    elif not names:
        raise ConfigError(
            f"{option} is {dimension!r}, but {source.name} has no names for its dimensions: give the number "
            "of an axis"
        )
    elif dimension not in names:
        raise_unknown_name(option, dimension, f"dimension of {source.name}", names)


def _scan(
    pool: SourcePool, subset: Subset, runner: TaskRunner, progress: Progress | None
) -> list[SourceSummary]:
    """Return the summary of each source, in the order of the user's list."""
    summaries: list[SourceSummary] = []

    def record(summary: SourceSummary) -> None:
        summaries.append(summary)
        if progress:
            progress(SCAN_LABEL, len(summaries), len(pool.sources))

    if not all(isinstance(named.source, str) for named in pool.sources):  # Objects may be costly to send.
        runner = TaskRunner(None)
    # The libraries that read local files take turns anyway, so more threads would gain nothing.
    is_local = not any(isinstance(named.source, str) and is_url(named.source) for named in pool.sources)
    scanner = SourceScanner(pool, subset)
    runner.run(scanner, range(len(pool.sources)), 0, record, max_concurrent=1 if is_local else 4)
    return sorted(summaries, key=lambda summary: summary.number)


def _order_by_coordinate(summaries: list[SourceSummary]) -> list[SourceSummary]:
    """Sort the sources by the topmost coordinate. Those without any value of it come last."""
    paths = {path for summary in summaries for path in summary.coordinates}
    if not paths:
        return summaries
    path = min(paths, key=lambda each: (each.count("/"), each))
    placed = [summary for summary in summaries if path in summary.coordinates]
    order = sort_ranges([summary.coordinates[path] for summary in placed])
    return [placed[index] for index in order] + [each for each in summaries if path not in each.coordinates]


class Archive:
    """The sources of an archive, after the scan.

    Attributes:
        pool: Opens the sources.
        summaries: What the scan found in each source, in the order of their coordinate.
        first: The first source in that order, which gives the attributes.
        paths: The selected variables and groups of that source.
        mismatches: Why some variables cannot be joined. For each such variable, this has the first reason.
        variables: The variables that can be joined, as the first source has them, by path.
    """

    def __init__(
        self,
        pool: SourcePool,
        summaries: list[SourceSummary],
        first: OpenSource,
        paths: set[str],
        storage_options: Mapping[str, object] | None,
    ) -> None:
        self.pool = pool
        self.summaries = summaries
        self.first = first
        self.paths = paths
        self._storage_options = storage_options
        self.mismatches: dict[str, Mismatch] = {}
        for summary in summaries:
            for mismatch in summary.mismatches:
                self.mismatches.setdefault(mismatch.path, mismatch)
        self.variables = {
            path: first.variable(path)
            for path in first.contents.variables
            if path in paths and path not in self.mismatches
        }

    @property
    def notes(self) -> list[SourceWarning]:
        """The warnings about all the sources, each once."""
        return list(dict.fromkeys(note for summary in self.summaries for note in summary.notes))

    @property
    def differing_attributes(self) -> set[str]:
        return {name for summary in self.summaries for name in summary.differing_attributes}

    def check(self, target: StoreLocation) -> None:
        """Raise `ConfigError` unless every variable can be joined, and the target overlaps no source."""
        for mismatch in self.mismatches.values():
            raise ConfigError(mismatch.text)
        for name, source in self.pool.sources:
            if find_reader(source, storage_options=self._storage_options) is None:
                location = StoreLocation(source, writable=False, storage_options=self._storage_options)
                if location.overlaps(target, ""):
                    raise ConfigError(
                        f"the target {target} overlaps the source {name}: choose one outside it"
                    )

    def list_coordinates(self, path: str, summaries: Sequence[SourceSummary]) -> list[SourceCoordinate]:
        """Return one coordinate of each of these sources, unless it is empty there."""
        return [
            SourceCoordinate(
                summary.name, summary.coordinates[path], functools.partial(self.read_keys, summary, path)
            )
            for summary in summaries
            if path in summary.coordinates
        ]

    def read_keys(self, summary: SourceSummary, path: str) -> list[Any]:
        """Return the keys (see `order`) of one source's coordinate."""
        return to_keys(*self.pool.read(summary.number, path, (slice(0, summary.lengths[path]),)))

    def find_earliest_time(self, path: str) -> int | None:
        span = self.collect_encodings(path, self.summaries).time_span
        return None if span is None else span.earliest

    def common_variable(
        self, path: str, summaries: Sequence[SourceSummary], *, must_unpack: bool = False
    ) -> ArchiveVariable:
        """Return a variable with an encoding that holds its values in all of these sources."""
        variable = self.variables[path]
        if variable.encoding.time_units is None or variable.axis is None:
            common = choose_common_encoding(self.collect_encodings(path, summaries), must_unpack=must_unpack)
        else:
            coordinate = variable.bounds_of or path
            family = [
                each
                for each, member in sorted(self.variables.items(), key=lambda item: item[0] != coordinate)
                if coordinate in (each, member.bounds_of)
                and member.axis is not None
                and member.encoding.time_units is not None
            ]
            members = [self.collect_encodings(each, summaries) for each in family]
            common = choose_common_time_encoding(members)[family.index(path)]

        recorded = max(
            (each.recorded_errors[path] for each in summaries if path in each.recorded_errors), default=None
        )
        storage = common.array.storage
        if variable.axis is not None:
            sizes = [summary.stored_bytes[path] for summary in summaries]
            storage = replace(storage, nbytes=None if None in sizes else sum(filter(None, sizes)))
        attributes = with_recorded_error(common.array.attributes, recorded)
        return replace(common, array=replace(common.array, attributes=attributes, storage=storage))

    def collect_encodings(self, path: str, summaries: Sequence[SourceSummary]) -> SourceEncodings:
        first = self.variables[path]
        encodings = {first.encoding, *(each.encodings[path] for each in summaries if path in each.encodings)}
        spans = [(each.name, each.time_spans[path]) for each in summaries if path in each.time_spans]
        return SourceEncodings(path, first, encodings, spans)

    def join(self, summaries: Sequence[SourceSummary], offsets: Mapping[str, int]) -> list[JoinedVariable]:
        """Return the variables at the paths in `offsets`, each with these sources one after another.

        A growing variable begins with as many steps of padding as `offsets` gives for it.
        """
        shared_segments: dict[tuple[str, int], list[Segment]] = {}  # Sharing them keeps pickles small.
        variables = []
        for path, offset in offsets.items():
            common = self.common_variable(path, summaries)
            if common.dimension_path is None:
                variables.append(JoinedVariable.of(path, common, [self.first_segment]))
                continue
            if (segments := shared_segments.get((common.dimension_path, offset))) is None:
                segments = self.place_in_sequence(summaries, common.dimension_path, offset)
                shared_segments[common.dimension_path, offset] = segments
            length = segments[-1].stop if segments else offset
            variables.append(JoinedVariable.of(path, common, segments, length))
        return variables

    @staticmethod
    def place_in_sequence(
        summaries: Sequence[SourceSummary], dimension_path: str, offset: int
    ) -> list[Segment]:
        """Return segments that put these sources one after another, beginning at `offset`."""
        lengths = [summary.lengths[dimension_path] for summary in summaries]
        offsets = itertools.accumulate(lengths, initial=offset)
        return [
            Segment(summary.number, 0, length, start)
            for summary, length, start in zip(summaries, lengths, offsets, strict=False)
            if length
        ]

    @property
    def first_segment(self) -> Segment:
        """The segment from which fixed variables are read."""
        return Segment(self.summaries[0].number, start=0, length=0, offset=0)

    def open_store(self, variables: Sequence[JoinedVariable]) -> StoreLocation:
        """Return a store with just these variables, and the groups above them without their attributes."""
        groups: dict[str, Mapping[str, object]] = {
            group: {} for variable in variables for group in parent_groups(variable.path)
        }
        return open_joined_store(self.pool, variables, groups)

    def open_joined(self, target: StoreLocation) -> Source:
        """Check the sources, and return them joined into the source of a conversion to `target`."""
        self.check(target)
        for path in filter(self.first.is_coordinate, self.variables):
            check_sequence(path, self.list_coordinates(path, self.summaries))
        variables = self.join(self.summaries, dict.fromkeys(self.variables, 0))
        nodes = [node for node in self.first.nodes if node.path in self.paths and not node.is_array]
        location = open_joined_store(
            self.pool, variables, {node.path: get_attributes(node) for node in nodes}
        )
        notes = self.notes
        if differing := self.differing_attributes:
            text = f"the attributes come from {self.first.name}, and other sources differ in "
            notes.append(SourceWarning("", text + format_attribute_names(differing)))
        joined_nodes = list(walk(location))
        return Source(location, all_nodes=joined_nodes, nodes=joined_nodes, notes=notes)


def format_attribute_names(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:_MAX_ATTRIBUTES_NAMED])
    return (
        shown
        if len(names) <= _MAX_ATTRIBUTES_NAMED
        else f"{shown} and {len(names) - _MAX_ATTRIBUTES_NAMED} more"
    )
