"""Tasks for selections of integers and slices, which select one box in each chunk that they touch.

A task is the work on one chunk. The base classes in `tasks` document the methods that are overridden here,
and how boxes ("parts") are sorted into tasks. The other terms are defined in `engine/__init__.py`.
"""

from collections.abc import Sequence

import numpy as np

from codecjar.engine.grid import ChunkGrid, enumerate_boxes
from codecjar.engine.regions import BoxRegions, stack_whole_chunks
from codecjar.engine.tasks import GridTasks
from codecjar.spec import Array

# The fields of a table of boxes. `BoxRegions` explains them.
CHUNK_START, SHAPE, OUT_START = range(3)


class BoxTasks(GridTasks):
    """Tasks whose parts are boxes. With several arrays, the tasks can only be read, and not written.

    Args:
        grid: The array's grid.
        chunk_coords: The coordinates of each box's chunk, with shape `(boxes, ndim)`. With a single array,
            the chunks must be distinct and in C order.
        boxes: A table of shape `(boxes, 3, ndim)`. Its middle axis is `CHUNK_START`, `SHAPE`, `OUT_START`.
        arrays: The caller's arrays, including the axes that integer indices drop.
        steps: For each of `arrays`, the step of its selection along each axis.
        array_indices: The index in `arrays` of each box's array, or `None` if there is only one array.
    """

    def __init__(
        self,
        grid: ChunkGrid,
        chunk_coords: Array,
        boxes: Array,
        arrays: Sequence[Array],
        steps: list[list[int]],
        array_indices: Array | None = None,
    ) -> None:
        super().__init__(grid, chunk_coords, distinct=array_indices is None)
        self._boxes = boxes
        self._arrays = arrays
        self._steps = steps
        self._array_indices = array_indices

    @classmethod
    def from_ranges(
        cls, grid: ChunkGrid, selections: Sequence[Sequence[range]], arrays: Sequence[Array]
    ) -> "BoxTasks":
        """Plan selections that have a non-empty range for each axis. Each has its own entry in `arrays`."""
        # The step of a range with one element is irrelevant, and may be too large for NumPy's integers.
        triples = [
            [(axis.start, axis.step if len(axis) > 1 else 1, len(axis)) for axis in selection]
            for selection in selections
        ]
        start, step, length = np.array(triples, np.intp).transpose(2, 0, 1)  # each is (selections, ndim)
        steps = step.tolist()
        # A selection has a box for every combination of the chunks that it touches along each axis.
        array_indices, nth_chunk = enumerate_boxes(chunk_counts(start, step, length, grid.chunk_shape_array))
        is_single = len(selections) == 1
        if not is_single:  # the one row of a single selection broadcasts, and need not be repeated
            start, step, length = start[array_indices], step[array_indices], length[array_indices]
        chunk_coords, chunk_starts, shapes, out_starts = intersect_with_chunk(
            start, step, length, grid.chunk_shape_array, nth_chunk
        )
        boxes = np.stack([chunk_starts, shapes, out_starts], axis=1)
        return cls(grid, chunk_coords, boxes, arrays, steps, None if is_single else array_indices)

    def regions(self, task_ids: Array) -> list[BoxRegions]:
        slots, parts = self.find_parts(task_ids)
        boxes = self._boxes[parts]
        chunk_starts, shapes, out_starts = boxes[:, CHUNK_START], boxes[:, SHAPE], boxes[:, OUT_START]
        array_indices = None if self._array_indices is None else self._array_indices[parts]
        return [BoxRegions(slots, chunk_starts, shapes, out_starts, self._arrays, self._steps, array_indices)]

    def selected_counts(self, task_ids: Array) -> Array | None:
        if self._part_starts is not None:  # some chunk has several boxes
            return None
        _, parts = self.find_parts(task_ids)
        shapes: Array = self._boxes[parts, SHAPE]
        return shapes

    def view(self, task_id: int) -> Array | None:
        if self._part_starts is not None:  # some chunk has several boxes
            return None
        part = task_id if self._part_order is None else self._part_order[task_id]
        _, shape, out_start = self._boxes[part].tolist()
        if tuple(shape) != self.grid.chunk_shape:
            return None
        array = self._arrays[0 if self._array_indices is None else self._array_indices[part]]
        axes = zip(out_start, shape, strict=True)
        view: Array = array[tuple(slice(start, start + length) for start, length in axes)]
        return view

    def stack(self, task_ids: Array) -> Array | None:
        if len(task_ids) == 1:  # a single chunk can be a view, which needs no copy
            return super().stack(task_ids)
        return stack_whole_chunks(self.regions(task_ids)[0], self.grid.chunk_shape)


def chunk_counts(start: Array, step: Array, length: Array, chunk_length: Array) -> Array:
    """Return how many chunks a range of `length` elements touches. The arguments broadcast together."""
    spanned = (start + (length - 1) * step) // chunk_length - start // chunk_length + 1
    # A step that is longer than a chunk skips chunks, and puts each element in a chunk of its own.
    counts: Array = np.minimum(spanned, length)
    return counts


def intersect_with_chunk(
    start: Array, step: Array, length: Array, chunk_length: Array, nth_chunk: Array
) -> tuple[Array, Array, Array, Array]:
    """Intersect a range with the nth chunk that it touches, along one axis. The arguments broadcast together.

    Returns:
        `(chunk, chunk_start, count, out_start)`: the chunk's coordinate, the position in the chunk of the
        first selected element, the number of selected elements in the chunk, and the number of elements
        that the range has before the chunk.

    Examples:
        With chunks of 4, `range(1, 11, 2)` selects 1 and 3, then 5 and 7, and then 9:

        >>> start, step, length, chunk_length = np.array([1, 2, 5, 4])
        >>> [each.tolist() for each in intersect_with_chunk(start, step, length, chunk_length, np.arange(3))]
        [[0, 1, 2], [1, 1, 1], [2, 2, 1], [0, 2, 4]]
    """
    chunk = start // chunk_length + nth_chunk
    if (step == 1).all():  # the usual case needs no further division
        origin = chunk * chunk_length  # the position in the array of the chunk's first element
        out_start = np.maximum(origin - start, 0)
        chunk_start = start + out_start - origin
        return chunk, chunk_start, np.minimum(length - out_start, chunk_length - chunk_start), out_start
    # With a step that is longer than a chunk, the nth chunk touched is the chunk of the nth element.
    chunk = np.where(step > chunk_length, (start + nth_chunk * step) // chunk_length, chunk)
    origin = chunk * chunk_length
    out_start = np.maximum(_range_lengths(start, origin, step), 0)
    chunk_start = start + out_start * step - origin
    count = np.minimum(length - out_start, _range_lengths(chunk_start, chunk_length, step))
    return chunk, chunk_start, count, out_start


def _range_lengths(start: Array, stop: Array, step: Array) -> Array:
    """Return `len(range(start, stop, step))` for arrays. An empty range gives zero or less."""
    lengths: Array = -((start - stop) // step)  # this rounds `(stop - start) / step` up
    return lengths
