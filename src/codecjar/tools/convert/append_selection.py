"""Checks that the sources of an append continue the target, and finds those that it doesn't hold yet."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from codecjar.errors import ConfigError, DataLossError
from codecjar.sources.variables import SourceVariable
from codecjar.spec import Shape
from codecjar.tools.archive.encoding import UnstorableValue, decoded_errors, recode
from codecjar.tools.archive.joined import JoinedVariable, Segment
from codecjar.tools.archive.order import SourceCoordinate, check_sequence, read_keys, summarise_coordinate
from codecjar.tools.archive.scan import SourceSummary, find_absence
from codecjar.tools.blocks import block_region
from codecjar.tools.compare.archive import ArchiveAndStore
from codecjar.tools.compare.arrays import ArrayComparer
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import with_coordinates


def check_variables(pair: ArchiveAndStore) -> dict[str, int]:
    """Check that the sources and the target have the same variables. Return its lengths, by dimension path.

    The target may have further fixed variables, such as a mask that was added later, unless they are
    coordinates of what is appended.

    Raises:
        ConfigError: The variables don't match, or the target's own variables differ in length.
    """
    archive, store = pair.archive, pair.store
    for path in archive.variables:
        if (problem := pair.find_mismatch(path)) is not None:
            raise ConfigError(problem)
    needed = with_coordinates(set(archive.variables), store.nodes)
    lengths: dict[str, tuple[str, int]] = {}
    for path, variable in store.contents.variables.items():
        if not isinstance(variable, SourceVariable):  # It might have the dimension, and would be left behind.
            raise ConfigError(find_absence(path, store, store) or "")
        dimension_path = store.variable(path).dimension_path
        is_needed = dimension_path is not None or (
            path in needed and path not in archive.first.contents.variables
        )
        if is_needed and path not in archive.variables:
            if path in archive.first.contents.variables:
                raise ConfigError(f"{path} cannot be left out, as it must grow with the rest of {store.name}")
            raise ConfigError(f"{archive.first.name} lacks the variable {path}, which {store.name} has")
        if dimension_path is not None:
            length = pair.store_length(path)
            other_path, other_length = lengths.setdefault(dimension_path, (path, length))
            if length != other_length:
                raise ConfigError(
                    f"{path} has {length:,} steps in {store.name}, but {other_path} has {other_length:,}, "
                    "as after a failed append by another tool: resize them to the same length first"
                )
    return {dimension_path: length for dimension_path, (_, length) in lengths.items()}


class NewSourceFinder:
    """Decides which sources to append.

    Args:
        pair: The sources and the target.
        lengths: The target's lengths, by dimension path.
        tolerances: How far the target's values may be from the sources' and still count as theirs, by path.
        comparer: Compares the values.
    """

    def __init__(
        self,
        pair: ArchiveAndStore,
        lengths: Mapping[str, int],
        tolerances: Mapping[str, float],
        comparer: ArrayComparer,
    ) -> None:
        self._pair = pair
        self._archive = pair.archive
        self._lengths = lengths
        self._tolerances = tolerances
        self._comparer = comparer
        self.coordinates = [path for path in lengths if pair.store.is_coordinate(path)]

    def find(self) -> list[SourceSummary]:
        """Return the sources that the target lacks, in the order in which to append them.

        Raises:
            ConfigError: A fixed variable differs, a source doesn't follow the target's last coordinate, or
                the target has a source's steps with other values.
        """
        if (difference := self._find_difference(None, [])) is not None:
            raise ConfigError(
                f"{difference}. It lacks the dimension {self._archive.pool.dimension!r}, so it must be equal"
            )
        summaries = self._archive.summaries
        if not self.coordinates:
            return summaries[self._count_present_by_values(summaries) :]

        ranges = {
            path: summarise_coordinate(self._pair.store.variable(path))
            for path in self.coordinates
            if self._lengths[path]
        }
        is_backwards = any(
            each is not None and each.falls and not each.has_labels for each in ranges.values()
        )
        if is_backwards and not any(
            each.falls for summary in summaries for each in summary.coordinates.values()
        ):
            summaries = summaries[::-1]  # Sources of one step each were taken for increasing.
        new = self._drop_present(summaries)
        for path in self.coordinates:
            if path in ranges and ranges[path] is None:
                raise ConfigError(
                    f"{path} in {self._pair.store.name} has a missing value, so it has no last step"
                )
            sequence = self._archive.list_coordinates(path, new)
            if sequence and (stored_range := ranges.get(path)) is not None:
                read_stored = partial(read_keys, self._pair.store.variable(path))
                sequence.insert(0, SourceCoordinate(self._pair.store.name, stored_range, read_stored))
            check_sequence(path, sequence)
        return new

    def _drop_present(self, summaries: Sequence[SourceSummary]) -> list[SourceSummary]:
        """Return the sources of which the target lacks any step, and check its values for the rest."""
        located = {path: self._pair.locate(path, summaries) for path in self.coordinates}
        absent_steps = {
            summary.number: sum(map(summary.lengths.__getitem__, located)) for summary in summaries
        }
        for segments in located.values():
            for segment in segments:
                absent_steps[segment.source] -= segment.length
        for path, segments in located.items():
            present = [segment for segment in segments if not absent_steps[segment.source]]
            if (difference := self._find_difference(path, present)) is not None:
                raise ConfigError(
                    f"{difference}. That {path} is in the target already, and an append never changes it"
                )
        return [summary for summary in summaries if absent_steps[summary.number]]

    def _count_present_by_values(self, summaries: Sequence[SourceSummary]) -> int:
        """Return how many of the first sources the target holds, when no coordinate can tell.

        Equal values may be a coincidence, so only two cases count. The target ends with all the sources, as
        after the same call. Or it consists of the first sources, as when a pattern matches old and new files.
        """
        if self._ends_with(summaries):
            return len(summaries)
        lengths = dict.fromkeys(self._lengths, 0)
        for count, summary in enumerate(summaries):
            if lengths == self._lengths:
                return count if self._ends_with(summaries[:count]) else 0
            lengths = {path: length + summary.lengths[path] for path, length in lengths.items()}
        return 0

    def _ends_with(self, summaries: Sequence[SourceSummary]) -> bool:
        """Say whether the target's last steps have the sources' values."""
        for path, length in self._lengths.items():
            offset = length - sum(summary.lengths[path] for summary in summaries)
            if offset < 0 or self._find_difference(
                path, self._archive.place_in_sequence(summaries, path, offset)
            ):
                return False
        return True

    def _find_difference(self, dimension_path: str | None, segments: Sequence[Segment]) -> str | None:
        """Describe a value that the target lacks, in a dimension's variables or, for `None`, fixed ones."""
        for path, variable in self._archive.variables.items():
            if variable.dimension_path != dimension_path:
                continue
            for joined, statistics in self._pair.measure_errors(path, segments, self._comparer):
                index = statistics.first_mask_change
                worst, error = statistics.worst, statistics.max_error
                if (
                    worst is not None
                    and error > self._tolerances.get(path, 0)
                    and error > self._codec_loss(joined, worst)
                ):
                    index = worst
                if index is not None:
                    stored = self._pair.store.variable(path)
                    value = stored.read(tuple(slice(each, each + 1) for each in index))
                    return (
                        f"{joined.describe_element(self._archive.pool, index)}, where the target has "
                        f"{stored.encoding.format_value(value, (0,) * len(index))}"
                    )
        return None

    def _codec_loss(self, joined: JoinedVariable, index: Shape) -> float:
        """Return the error that the target's lossy codecs may have given the chunk with this element.

        No metadata states that, so this tries the codecs on the sources' values for the chunk.
        """
        array = StoredArray(self._pair.location, self._pair.nodes[joined.path], writing=True)
        layout = array.layout()
        if layout.object_chain.plan.is_exact:
            return 0
        region = block_region(
            np.floor_divide(index, layout.chunk_shape).tolist(), layout.chunk_shape, array.array.shape
        )
        if (axis := joined.description.axis) is not None:
            steps = region[axis]
            region[axis] = range(
                max(steps.start, joined.segments[0].offset), min(steps.stop, joined.segments[-1].stop)
            )
        encoding = self._pair.store.variable(joined.path).encoding
        values = joined.read(self._archive.pool, tuple(slice(each.start, each.stop) for each in region))
        with suppress(UnstorableValue, DataLossError):
            stored, _ = recode(values, joined.description.encoding, encoding)
            padding = [
                (0, length - len(each)) for length, each in zip(layout.chunk_shape, region, strict=True)
            ]
            chunk = np.asarray(np.pad(stored, padding, mode="edge") if padding else stored, layout.dtype)
            before, after = chunk.reshape(-1), layout.chain.decode(layout.chain.encode(chunk)).reshape(-1)
            errors = decoded_errors(before, encoding, after, encoding)
            # The errors of a codec that transforms whole chunks depend on the neighbouring values too.
            return 2 * float(errors[~encoding.missing_mask(before)].max(initial=0))
        return 0
