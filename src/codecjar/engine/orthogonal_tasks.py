"""Tasks for orthogonal selections that have an array of positions on at least one axis.

Each axis is split into runs by itself. A run is a slice within one chunk: a range makes one run in each chunk
that it touches, and an array makes a run of length 1 for each of its positions. Every combination of one run
from each axis is then a box.

The other terms (task, box, slot, caller's array) are defined in `engine/__init__.py`.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from codecjar.engine.grid import ChunkGrid, enumerate_groups, run_starts
from codecjar.engine.regions import BoxRegions, IndexedRegion, Region
from codecjar.engine.selection import Axis
from codecjar.engine.slice_tasks import (
    CHUNK_START,
    OUT_START,
    SHAPE,
    BoxTasks,
    chunk_counts,
    intersect_with_chunk,
)
from codecjar.engine.tasks import GridTasks
from codecjar.spec import Array

_MAX_BOXES_PER_CHUNK = 256
"""Above this average, indexing each chunk with the arrays of positions is faster than listing the boxes."""


class _AxisRuns:
    """The selection along one axis as runs, sorted by chunk.

    For example, with chunks of 4, the positions `[9, 1, 2]` give:

        chunks       [0, 2]
        first_runs   [0, 2, 3]
        runs         [[1, 2, 1],    where each run starts in its chunk
                      [1, 1, 1],    its length
                      [1, 2, 0]]    where it starts in the caller's array

    Args:
        axis: The selected positions.
        chunk_length: The length of a chunk along this axis.
        last_only: Of a position that is repeated, keep only the last occurrence.

    Attributes:
        chunks: The coordinates of the chunks that the selection touches, in ascending order.
        first_runs: The index of the first run in each of `chunks`, followed by the number of runs.
        runs: A table of shape `(3, runs)`. Its first axis is `CHUNK_START`, `SHAPE`, `OUT_START`.
        runs_per_chunk: How many runs each of `chunks` has.
        selected_counts: How many positions are selected in each of `chunks`.
        step: The step within a run.
    """

    def __init__(self, axis: Axis, chunk_length: int, *, last_only: bool) -> None:
        self.is_range = isinstance(axis, range)
        self.step = 1
        if isinstance(axis, range):
            self.step = axis.step if len(axis) > 1 else 1
            # The two functions below are vectorised, so they take these numbers as 0-d arrays.
            start, step, length = map(np.array, (axis.start, self.step, len(axis)))
            chunk_length_array = np.array(chunk_length)
            nth_chunk = np.arange(int(chunk_counts(start, step, length, chunk_length_array)))
            chunk_of_run, chunk_starts, lengths, out_starts = intersect_with_chunk(
                start, step, length, chunk_length_array, nth_chunk
            )
        else:
            out_starts = axis.argsort(kind="stable")
            if last_only:
                # The stable sort has put equal positions side by side, in the caller's order.
                last_occurrences = run_starts(axis[out_starts])[1:] - 1
                out_starts = out_starts[last_occurrences]
            chunk_of_run, chunk_starts = np.divmod(axis[out_starts], chunk_length)
            lengths = np.ones_like(chunk_starts)
        self.runs = np.stack([chunk_starts, lengths, out_starts])
        self.first_runs = run_starts(chunk_of_run)
        self.chunks = chunk_of_run[self.first_runs[:-1]]
        self.runs_per_chunk = np.diff(self.first_runs)
        self.selected_counts = self.runs[SHAPE] if self.is_range else self.runs_per_chunk

    def selections_in_chunk(self, nth_chunk: int) -> tuple[slice | Array, slice | Array]:
        """Return the index into the nth of `chunks`, and the matching index into the caller's array."""
        runs = self.runs[:, self.first_runs[nth_chunk] : self.first_runs[nth_chunk + 1]]
        chunk_starts, lengths, out_starts = runs
        if not self.is_range:
            return chunk_starts, out_starts
        chunk_start, length, out_start = int(chunk_starts[0]), int(lengths[0]), int(out_starts[0])
        chunk_stop = chunk_start + (length - 1) * self.step + 1
        return slice(chunk_start, chunk_stop, self.step), slice(out_start, out_start + length)


def plan_orthogonal_tasks(grid: ChunkGrid, axes: Sequence[Axis], array: Array, *, writing: bool) -> GridTasks:
    """Plan an orthogonal selection. When `writing`, only the last occurrence of a repeated position counts.

    `array` is the caller's array, including the axes that integer indices drop.
    """
    axis_runs = [
        _AxisRuns(axis, chunk_length, last_only=writing)
        for axis, chunk_length in zip(axes, grid.chunk_shape, strict=True)
    ]
    # The selection touches every combination of the axes' chunks, and each is a column of `nth_chunks`.
    nth_chunks = np.indices([len(axis.chunks) for axis in axis_runs]).reshape(len(axes), -1)
    chunk_coords = np.stack(
        [axis.chunks[nth] for axis, nth in zip(axis_runs, nth_chunks, strict=True)], axis=1
    )
    some_chunk_has_several_boxes = any(axis.runs.shape[1] > len(axis.chunks) for axis in axis_runs)
    if some_chunk_has_several_boxes:
        return _OrthogonalTasks(grid, chunk_coords, axis_runs, nth_chunks, array)
    # Each chunk has a single box, as when the selection picks samples that are stored one to a chunk.
    boxes = np.stack([axis.runs.T[nth] for axis, nth in zip(axis_runs, nth_chunks, strict=True)], axis=2)
    return BoxTasks(grid, chunk_coords, boxes, [array], [[axis.step for axis in axis_runs]])


class _OrthogonalTasks(GridTasks):
    """Tasks whose chunks may have several boxes. The boxes are listed only for the tasks being copied.

    Args:
        grid: The array's grid.
        chunk_coords: The coordinates of the chunks, distinct and in C order, with shape `(chunks, ndim)`.
        axes: The runs along each axis.
        nth_chunks: The same chunks as indices into each axis's `chunks`, with shape `(ndim, chunks)`.
        array: The caller's array.
    """

    def __init__(
        self, grid: ChunkGrid, chunk_coords: Array, axes: list[_AxisRuns], nth_chunks: Array, array: Array
    ) -> None:
        super().__init__(grid, chunk_coords, distinct=True)
        self._axes = axes
        self._array = array
        self._nth_chunks = nth_chunks if self._part_order is None else nth_chunks[:, self._part_order]
        box_count = math.prod(axis.runs.shape[1] for axis in axes)
        self._has_many_boxes = box_count > _MAX_BOXES_PER_CHUNK * len(chunk_coords)

    def regions(self, task_ids: Array) -> Iterator[Region]:
        nth_chunks = self._nth_chunks[:, task_ids]
        # Boxes of variable-length strings would be copied one by one (see `regions.copy`), so list none.
        if not (self._has_many_boxes or self._array.dtype.hasobject):
            yield self._list_boxes(nth_chunks)
            return
        for slot, nth_chunk in enumerate(nth_chunks.T.tolist()):
            pairs = map(_AxisRuns.selections_in_chunk, self._axes, nth_chunk)
            chunk_selection, out_selection = zip(*pairs, strict=True)
            yield IndexedRegion(slot, _outer_index(chunk_selection), _outer_index(out_selection), self._array)

    def _list_boxes(self, nth_chunks: Array) -> BoxRegions:
        """List every box of the chunks that are the columns of `nth_chunks`."""
        # Start with one entry for each chunk. Then, axis by axis, repeat each entry once for every run that
        # its chunk has on that axis. In the end there is one entry for each box.
        slots = np.arange(nth_chunks.shape[1])
        runs_by_axis: list[Array] = []  # for each axis so far, the index of each entry's run
        for axis, nth in zip(self._axes, nth_chunks, strict=True):
            repeated, run_in_chunk = enumerate_groups(axis.runs_per_chunk[nth][slots])
            slots = slots[repeated]
            runs_by_axis = [run_indices[repeated] for run_indices in runs_by_axis]
            runs_by_axis.append(axis.first_runs[nth][slots] + run_in_chunk)

        table = np.empty((3, len(runs_by_axis), len(slots)), np.intp)
        for axis_index, (axis, run_indices) in enumerate(zip(self._axes, runs_by_axis, strict=True)):
            # Nothing needs clipping. "clip" only avoids the extra copy that `take` makes in its default mode.
            axis.runs.take(run_indices, axis=1, out=table[:, axis_index], mode="clip")
        steps = [axis.step for axis in self._axes]
        return BoxRegions(
            slots, table[CHUNK_START].T, table[SHAPE].T, table[OUT_START].T, [self._array], [steps]
        )

    def selected_counts(self, task_ids: Array) -> Array:
        axes = zip(self._axes, self._nth_chunks[:, task_ids], strict=True)
        return np.stack([axis.selected_counts[nth] for axis, nth in axes], axis=1)


def _outer_index(index: Sequence[slice | Array]) -> tuple[slice | Array, ...]:
    """Reshape the arrays in an index so that NumPy selects every combination of their positions."""
    arrays = iter(np.ix_(*(item for item in index if not isinstance(item, slice))))
    return tuple(item if isinstance(item, slice) else next(arrays) for item in index)
