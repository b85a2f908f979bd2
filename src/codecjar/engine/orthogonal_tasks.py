"""Tasks for selections with an array of positions on some axes."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from codecjar.engine import slice_tasks
from codecjar.engine.grid import ChunkGrid, enumerate_groups, run_starts
from codecjar.engine.regions import BoxRegions, IndexedRegion, Region
from codecjar.engine.selection import Axis
from codecjar.engine.tasks import GridTasks
from codecjar.spec import Array

_MANY_PIECES = 256
"""With more than this in a chunk, indexing each chunk by itself is quicker than listing the pieces."""


class _Runs:
    """One axis as runs of cells, sorted by chunk: a range has one in each chunk, an array one for each cell.

    Attributes:
        chunks: The chunks that it touches.
        firsts: Where each one's runs begin, and then their count.
        rows: For each run, where it begins in its chunk, its length, and where it begins in the result.
    """

    def __init__(self, axis: Axis, edge: int, *, last_only: bool) -> None:
        self.step, self.is_range = 1, isinstance(axis, range)
        if isinstance(axis, range):
            self.step = axis.step if len(axis) > 1 else 1
            ends = [np.array(value) for value in (axis.start, self.step, len(axis), edge)]
            places = np.arange(int(slice_tasks.chunk_counts(*ends)))
            chunks, *rows = slice_tasks.intersect_with_chunk(ends[0], ends[1], ends[2], ends[3], places)
        else:
            outside = axis.argsort(kind="stable")
            if last_only:
                outside = outside[run_starts(axis[outside])[1:] - 1]
            chunks, inside = np.divmod(axis[outside], edge)
            rows = [inside, np.ones_like(inside), outside]
        self.rows, self.firsts = np.stack(rows), run_starts(chunks)
        self.chunks, self.lengths = chunks[self.firsts[:-1]], np.diff(self.firsts)
        self.selected_counts = self.rows[1] if self.is_range else self.lengths

    def indices(self, place: int) -> tuple[slice | Array, slice | Array]:
        """Return the index into one of its chunks, and the matching one into the result."""
        inside, counts, outside = self.rows[:, self.firsts[place] : self.firsts[place + 1]]
        if not self.is_range:
            return inside, outside
        start, count, begin = int(inside[0]), int(counts[0]), int(outside[0])
        return slice(start, start + (count - 1) * self.step + 1, self.step), slice(begin, begin + count)


def plan_orthogonal_tasks(grid: ChunkGrid, axes: Sequence[Axis], array: Array, *, writing: bool) -> GridTasks:
    """When `writing`, only the last mention of a repeated position counts."""
    runs = [_Runs(axis, edge, last_only=writing) for axis, edge in zip(axes, grid.chunk_shape, strict=True)]
    places = np.indices([len(axis.chunks) for axis in runs]).reshape(len(axes), -1)
    chunks = np.stack([axis.chunks[place] for axis, place in zip(runs, places, strict=True)], axis=1)
    if any(len(axis.chunks) < axis.rows.shape[1] for axis in runs):
        return _OuterTasks(grid, chunks, runs, places, array)
    # Each chunk has one box, as when samples are picked that have a chunk each.
    rows = np.stack([axis.rows.T[place] for axis, place in zip(runs, places, strict=True)], axis=2)
    return slice_tasks.BoxTasks(grid, chunks, rows, [array], [[axis.step for axis in runs]])


class _OuterTasks(GridTasks):
    def __init__(
        self, grid: ChunkGrid, chunks: Array, axes: list[_Runs], places: Array, array: Array
    ) -> None:
        super().__init__(grid, chunks, distinct=True)
        self._axes, self._array = axes, array
        self._places = places if self._order is None else places[:, self._order]
        self._is_dense = math.prod(axis.rows.shape[1] for axis in axes) > _MANY_PIECES * len(chunks)

    def regions(self, ids: Array) -> Iterator[Region]:
        places = self._places[:, ids]
        if self._is_dense or self._array.dtype.hasobject:
            for slot, place in enumerate(places.T.tolist()):
                inside, outside = zip(*map(_Runs.indices, self._axes, place), strict=True)
                yield IndexedRegion(slot, _outer_index(inside), _outer_index(outside), self._array)
            return
        # List the pieces an axis at a time: each so far is repeated for every run of its chunk on the next.
        slots, runs = np.arange(len(ids)), list[Array]()
        for axis, place in zip(self._axes, places, strict=True):
            copies, within = enumerate_groups(axis.lengths[place][slots])
            slots, runs = slots[copies], [run[copies] for run in runs]
            runs.append(axis.firsts[place][slots] + within)
        rows = np.empty((3, len(runs), len(slots)), np.intp)
        for number, (axis, run) in enumerate(zip(self._axes, runs, strict=True)):
            axis.rows.take(run, axis=1, out=rows[:, number], mode="clip")
        yield BoxRegions(
            slots, rows[0].T, rows[1].T, rows[2].T, [self._array], [[axis.step for axis in self._axes]]
        )

    def selected_counts(self, ids: Array) -> Array:
        pairs = zip(self._axes, self._places[:, ids], strict=True)
        return np.stack([axis.selected_counts[place] for axis, place in pairs], axis=1)


def _outer_index(index: Sequence[slice | Array]) -> tuple[slice | Array, ...]:
    """Return an index that selects every combination of its arrays' positions."""
    arrays = iter(np.ix_(*(item for item in index if not isinstance(item, slice))))
    return tuple(item if isinstance(item, slice) else next(arrays) for item in index)
