"""Tasks for selections of integers and slices: one of them, or many that are planned together."""

from collections.abc import Sequence

import numpy as np

from codecjar.engine import pieces
from codecjar.engine.grid import Grid, spread_boxes
from codecjar.engine.tasks import GridTasks
from codecjar.spec import Array


class BoxTasks(GridTasks):
    """One selection may be read or written, and several only read.

    Args:
        grid: The array's grid.
        boxes: For each selection, a range for each axis. None is empty.
        arrays: For each selection, the caller's array, with all axes.
    """

    def __init__(self, grid: Grid, boxes: Sequence[Sequence[range]], arrays: Sequence[Array]) -> None:
        spelt = [
            [(axis.start, axis.step if len(axis) > 1 else 1, len(axis)) for axis in box] for box in boxes
        ]
        start, step, length = np.array(spelt, np.intp).transpose(2, 0, 1)
        self._steps = step.tolist()
        owners, places = spread_boxes(chunk_counts(start, step, length, grid.edge_array))
        if len(boxes) > 1:
            start, step, length = start[owners], step[owners], length[owners]
        chunks, inside, counts, outside = cut(start, step, length, grid.edge_array, places)
        found = grid.sort(chunks, distinct=len(boxes) == 1)
        super().__init__(grid, found)
        rows = np.stack([inside, counts, outside])
        self._rows, self._owners = (
            (rows, owners) if found.order is None else (rows[:, found.order], owners[found.order])
        )
        self._arrays = arrays

    def copy(self, ids: Array, stack: Array, *, to_stack: bool) -> None:
        slots, mentions = self.mentions(ids)
        boxes = pieces.Pieces(slots, *self._rows.take(mentions, axis=1))
        if len(self._arrays) == 1:
            pieces.copy(boxes, self._steps[0], self._arrays[0], stack, to_stack=to_stack)
            return
        owners = self._owners[mentions].tolist()
        steps, arrays = [self._steps[owner] for owner in owners], [self._arrays[owner] for owner in owners]
        pieces.copy_each(boxes, steps, arrays, stack, to_stack=to_stack)

    def selected(self, ids: Array) -> Array | None:
        return self._rows[1, ids] if self._firsts is None else None

    def view(self, task: int) -> Array | None:
        if self._firsts is not None:
            return None
        _, counts, outside = self._rows[:, task].tolist()
        if tuple(counts) != self.grid.edges:
            return None
        array = self._arrays[self._owners[task]]
        view: Array = array[tuple(slice(start, start + n) for start, n in zip(outside, counts, strict=True))]
        return view


def chunk_counts(start: Array, step: Array, length: Array, edge: Array) -> Array:
    """Return how many chunks ranges touch. A step longer than a chunk skips some."""
    spanned = (start + (length - 1) * step) // edge - start // edge + 1
    counts: Array = np.minimum(spanned, length)
    return counts


def cut(
    start: Array, step: Array, length: Array, edge: Array, place: Array
) -> tuple[Array, Array, Array, Array]:
    """For the `place`th chunk that a range touches, return that chunk and the range's part in it.

    The part is where it begins in the chunk, its length, and where it begins in the range.
    """
    chunk = start // edge + place
    if (step == 1).all():  # the usual case needs no further division
        corner = chunk * edge
        outside = np.maximum(corner - start, 0)
        inside = start + outside - corner
        return chunk, inside, np.minimum(length - outside, edge - inside), outside
    chunk = np.where(step > edge, (start + place * step) // edge, chunk)
    outside = np.maximum(-((start - chunk * edge) // step), 0)
    inside = start + outside * step - chunk * edge
    return chunk, inside, np.minimum(length - outside, -((inside - edge) // step)), outside
