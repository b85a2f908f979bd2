"""Compares the sources of an archive with the parts of a store that have their coordinates.

The sources are only ever decoded here. Nothing is packed or rounded as `convert` would do it, so a mistake in
that cannot hide itself. `tools.archive` defines the terms.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from codecjar.spec import Array
from codecjar.stores.location import StoreLocation
from codecjar.tools.archive.api import Archive, format_attribute_names
from codecjar.tools.archive.encoding import decoded_errors
from codecjar.tools.archive.joined import JoinedVariable, Segment
from codecjar.tools.archive.open_source import OpenSource
from codecjar.tools.archive.order import CoordinateIndex, read_keys
from codecjar.tools.archive.scan import SourceSummary, find_absence, find_differing_attributes, find_mismatch
from codecjar.tools.archive.zarr_source import read_zarr
from codecjar.tools.compare.arrays import ArrayComparer, summarise_comparison
from codecjar.tools.compare.results import ArrayComparison, Comparison
from codecjar.tools.compare.statistics import ErrorStatistics, summarise_errors
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.hierarchy import Node, walk
from codecjar.tools.dataset.recorded_error import largest_recorded_errors
from codecjar.tools.dataset.subset import Subset

_TIME_TILE_ELEMENTS = 1 << 16


class ArchiveAndStore:
    """An archive beside a store that holds, or is to hold, its steps.

    Args:
        archive: The sources.
        location: The store.
        nodes: All of the store's arrays and groups.

    Attributes:
        store: The store, described like a source.
    """

    def __init__(self, archive: Archive, location: StoreLocation, nodes: Sequence[Node]) -> None:
        self.archive = archive
        self.location = location
        self.nodes = {node.path: node for node in nodes}
        self.store = OpenSource(str(location), read_zarr(location, nodes), archive.pool.dimension)
        self._summaries = {summary.number: summary for summary in archive.summaries}
        # JSON doesn't say that a scale was float32. The same numbers must still give the same coordinate.
        for path, variable in archive.variables.items():
            if self.store.is_coordinate(path):
                self.store.unpack_like(path, variable.encoding)

    def find_mismatch(self, path: str) -> str | None:
        """Describe how one of the archive's variables differs from the store's in its grid or its units."""
        first = self.archive.first
        problem = find_absence(path, self.store, first)
        problem = problem or find_mismatch(path, first, self.store, self.archive.find_earliest_time(path))
        if problem is not None:
            return problem
        dimension_path = self.archive.variables[path].dimension_path
        store_dimension_path = self.store.variable(path).dimension_path
        if dimension_path != store_dimension_path:
            return (
                f"{path} has the coordinate {dimension_path} in {first.name}, but {store_dimension_path} in "
                f"{self.store.name}"
            )
        return None

    def store_length(self, path: str) -> int:
        """Return how many steps a growing variable has in the store."""
        variable = self.store.variable(path)
        assert variable.axis is not None
        return variable.array.shape[variable.axis]

    def locate(self, coordinate: str, summaries: Sequence[SourceSummary]) -> list[Segment]:
        """Return the segments of these sources whose values of a coordinate the store has, in its order."""
        index = CoordinateIndex(read_keys(self.store.variable(coordinate)))
        segments = [
            Segment(summary.number, steps.start, len(steps), offset)
            for summary in summaries
            if summary.lengths.get(coordinate)
            for steps, offset in index.locate(self.archive.read_keys(summary, coordinate))
        ]
        return sorted(segments, key=lambda segment: segment.offset)

    def measure_errors(
        self, path: str, segments: Sequence[Segment], comparer: ArrayComparer
    ) -> Iterator[tuple[JoinedVariable, ErrorStatistics]]:
        """Compare a variable with the store. A fixed variable needs no `segments`.

        Yields:
            For each run of segments that follow one another: the variable with those segments at their places
            in the store, and the errors in that part.
        """
        stored = self.store.variable(path)
        whole = list(map(range, stored.array.shape))
        runs = [[self.archive.first_segment]] if stored.axis is None else _split_into_runs(segments)
        for run in runs:
            summaries = [self._summaries[segment.source] for segment in run]
            # Values that the store holds unpacked were unpacked in the source's own precision.
            must_unpack = any(
                encoding.packing.is_packed and encoding.packing != stored.encoding.packing
                for encoding in self.archive.collect_encodings(path, summaries).encodings
            )
            common = self.archive.common_variable(path, summaries, must_unpack=must_unpack)
            region = list(whole)
            if stored.axis is None:
                joined = JoinedVariable.of(path, common, run)
            else:
                joined = JoinedVariable.of(path, common, run, self.store_length(path))
                region[stored.axis] = range(run[0].offset, run[-1].stop)
            if not all(region):
                continue
            if stored.encoding.time_units is not None:
                yield joined, self._measure_time_errors(joined, region)
                continue
            view = self.archive.open_store([joined])
            first = StoredArray(view, next(walk(view, path)))
            yield joined, comparer.measure_errors(first, StoredArray(self.location, self.nodes[path]), region)

    def _measure_time_errors(self, joined: JoinedVariable, region: list[range]) -> ErrorStatistics:
        """Compare times as instants, whatever their units. The errors are in the store's units."""
        stored = self.store.variable(joined.path)
        encodings = joined.description.encoding, stored.encoding
        total = ErrorStatistics()
        for tile in _split_first_axis(region):
            first: Array = joined.read(self.archive.pool, tile)
            sides = first.reshape(-1), stored.read(tile).reshape(-1)
            first_mask, second_mask = (
                ~encoding.has_time_mask(values) for encoding, values in zip(encodings, sides, strict=True)
            )
            is_missing = first_mask | second_mask
            errors = np.where(is_missing, 0, decoded_errors(sides[0], encodings[0], sides[1], encodings[1]))
            corner = tuple(axis.start for axis in tile)
            total.add(summarise_errors(errors, is_missing, first_mask != second_mask, 0, first.shape, corner))
        return total


def _split_into_runs(segments: Sequence[Segment]) -> list[list[Segment]]:
    runs: list[list[Segment]] = []
    for segment in segments:
        if runs and runs[-1][-1].stop == segment.offset:
            runs[-1].append(segment)
        else:
            runs.append([segment])
    return runs


def _split_first_axis(region: list[range]) -> Iterator[tuple[slice, ...]]:
    slices = [slice(axis.start, axis.stop) for axis in region]
    if not region:
        yield ()
        return
    length = max(1, _TIME_TILE_ELEMENTS // math.prod(map(len, region[1:])))
    for start in region[0][::length]:
        yield slice(start, min(start + length, region[0].stop)), *slices[1:]


def compare_archive(
    pair: ArchiveAndStore, subset: Subset, bounds: Mapping[str, float], comparer: ArrayComparer
) -> Comparison:
    """Compare every source with its part of the store. `bounds` are the errors allowed, by path."""
    archive, store = pair.archive, pair.store
    store_paths = subset.select_paths(store.nodes)
    problems = {path: mismatch.text for path, mismatch in archive.mismatches.items()}
    shared = [path for path in archive.variables if path in store.contents.variables]
    problems |= {path: problem for path in shared if (problem := pair.find_mismatch(path))}

    # Find each source's steps in the store, once for each dimension.
    segments: dict[str | None, list[Segment]] = {None: []}
    store_lengths: dict[str, int] = {}
    for path in shared:
        dimension_path = archive.variables[path].dimension_path
        if dimension_path is None or path in problems:
            continue
        if dimension_path in problems:
            problems[path] = f"it cannot be compared, because its coordinate {dimension_path} cannot"
            continue
        length = pair.store_length(path)
        if store_lengths.setdefault(dimension_path, length) != length:
            problems[path] = f"it has {length:,} steps in the store, and other variables have another number"
        elif dimension_path not in segments:
            segments[dimension_path] = _place_sources(pair, dimension_path, length)

    recorded_errors = largest_recorded_errors(pair.nodes.values())
    arrays = {}
    for path in sorted({*shared, *problems}):
        bound = bounds.get(path, 0.0)
        if path in problems:
            result = ArrayComparison(math.inf, math.inf, bound=bound, differences=(problems[path],))
        else:
            total = ErrorStatistics()
            for _, statistics in pair.measure_errors(
                path, segments[archive.variables[path].dimension_path], comparer
            ):
                total.add(statistics)
            result = summarise_comparison(total, bound, differences=())
        arrays[path] = replace(result, recorded_error=recorded_errors.get(path))

    not_compared = list(map(str, archive.notes))
    differing = archive.differing_attributes.union(
        find_differing_attributes(archive.first, store, archive.paths & store_paths)
    )
    if differing:
        not_compared.append(f"attributes that differ from the store's: {format_attribute_names(differing)}")
    return Comparison(
        arrays=arrays,
        only_in_first=tuple(sorted(archive.paths - store_paths - arrays.keys())),
        only_in_second=tuple(sorted(store_paths - archive.paths - arrays.keys())),
        not_compared=tuple(not_compared),
        absent_steps=_count_absent_steps(archive, {path: segments[path] for path in store_lengths}),
        covered_steps=sum(_count_covered_steps(segments[path]) for path in store_lengths),
        store_steps=sum(store_lengths.values()),
    )


def _place_sources(pair: ArchiveAndStore, dimension_path: str, store_length: int) -> list[Segment]:
    """Return the segments that the store has. Without a coordinate, they lie in order from its start."""
    archive = pair.archive
    if dimension_path in archive.variables and pair.store.is_coordinate(dimension_path):
        return pair.locate(dimension_path, archive.summaries)
    return [
        segment._replace(length=min(segment.length, store_length - segment.offset))
        for segment in archive.place_in_sequence(archive.summaries, dimension_path, offset=0)
        if segment.offset < store_length
    ]


def _count_absent_steps(archive: Archive, segments: Mapping[str, list[Segment]]) -> dict[str, int]:
    """Return, by the name of each source that the store doesn't hold in full, how many steps it lacks."""
    absent = {
        summary.number: sum(summary.lengths[path] for path in segments) for summary in archive.summaries
    }
    for segment in itertools.chain.from_iterable(segments.values()):
        absent[segment.source] -= segment.length
    return {summary.name: absent[summary.number] for summary in archive.summaries if absent[summary.number]}


def _count_covered_steps(segments: Sequence[Segment]) -> int:
    """Count the steps in any of these segments, which are in the order of their offsets and may overlap."""
    count = reached = 0
    for segment in segments:
        count += max(segment.stop - max(segment.offset, reached), 0)
        reached = max(reached, segment.stop)
    return count
