"""Tasks for selections of integers and slices: one of them, or many that are planned together."""

from collections.abc import Sequence

import numpy as np

from codecjar.engine.grid import ChunkGrid, enumerate_boxes
from codecjar.engine.regions import BoxRegions, stack_whole_chunks
from codecjar.engine.tasks import GridTasks
from codecjar.spec import Array


class BoxTasks(GridTasks):
    """Boxes that each lie in one chunk. Those of one array may be read or written, and of several only read.

    Args:
        grid: The array's grid.
        chunks: Each box's chunk. Those of a single array are distinct, and in C order.
        rows: For each box, where it begins in its chunk, its shape, and where it begins in its array.
        arrays: The caller's arrays, with all axes.
        steps: For each of those, the steps that its boxes take in their chunks.
        owners: Each box's array, if there are several.
    """

    def __init__(
        self,
        grid: ChunkGrid,
        chunks: Array,
        rows: Array,
        arrays: Sequence[Array],
        steps: list[list[int]],
        owners: Array | None = None,
    ) -> None:
        super().__init__(grid, chunks, distinct=owners is None)
        self._rows, self._arrays, self._steps, self._owners = rows, arrays, steps, owners

    @classmethod
    def from_ranges(
        cls, grid: ChunkGrid, selections: Sequence[Sequence[range]], arrays: Sequence[Array]
    ) -> "BoxTasks":
        """Plan selections that have a range for each axis, none of them empty."""
        spelt = [
            [(a.start, a.step if len(a) > 1 else 1, len(a)) for a in selection] for selection in selections
        ]
        start, step, length = np.array(spelt, np.intp).transpose(2, 0, 1)
        steps, is_single = step.tolist(), len(selections) == 1
        owners, places = enumerate_boxes(chunk_counts(start, step, length, grid.chunk_shape_array))
        if not is_single:
            start, step, length = start[owners], step[owners], length[owners]
        chunks, *rows = intersect_with_chunk(start, step, length, grid.chunk_shape_array, places)
        return cls(grid, chunks, np.stack(rows, axis=1), arrays, steps, None if is_single else owners)

    def regions(self, ids: Array) -> list[BoxRegions]:
        slots, mentions = self.find_parts(ids)
        rows, owners = self._rows[mentions], None if self._owners is None else self._owners[mentions]
        return [BoxRegions(slots, rows[:, 0], rows[:, 1], rows[:, 2], self._arrays, self._steps, owners)]

    def selected_counts(self, ids: Array) -> Array | None:
        return self._rows[self.find_parts(ids)[1], 1] if self._firsts is None else None

    def view(self, task: int) -> Array | None:
        if self._firsts is not None:
            return None
        box = task if self._order is None else self._order[task]
        _, counts, outside = self._rows[box].tolist()
        if tuple(counts) != self.grid.chunk_shape:
            return None
        array = self._arrays[0 if self._owners is None else self._owners[box]]
        view: Array = array[tuple(slice(start, start + n) for start, n in zip(outside, counts, strict=True))]
        return view

    def stack(self, ids: Array) -> Array | None:
        if len(ids) == 1:
            return super().stack(ids)
        return stack_whole_chunks(self.regions(ids)[0], self.grid.chunk_shape)


def chunk_counts(start: Array, step: Array, length: Array, edge: Array) -> Array:
    """Return how many chunks ranges touch. A step longer than a chunk skips some."""
    spanned = (start + (length - 1) * step) // edge - start // edge + 1
    counts: Array = np.minimum(spanned, length)
    return counts


def intersect_with_chunk(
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
