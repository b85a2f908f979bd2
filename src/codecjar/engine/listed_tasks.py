"""Tasks that come ready made, one for each key: from zarr's indexers, or for an array with no dimensions."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from codecjar.engine.regions import IndexedRegion
from codecjar.engine.tasks import ChunkTasks
from codecjar.spec import Array


class ChunkTask(NamedTuple):
    """One chunk's part in a selection.

    Attributes:
        key: The chunk's key.
        inside: A NumPy index into the chunk.
        outside: The matching index into the caller's array.
        covers_chunk: It selects all of the chunk that lies inside the array.
    """

    key: str
    inside: Any
    outside: Any
    covers_chunk: bool


class ListedTasks(ChunkTasks):
    """Tasks with a NumPy index each.

    Args:
        tasks: They all have chunks of shape `chunk_shape`.
        chunk_shape: That shape.
        array: The caller's. One with no dimensions stands for all the values to write.
        drop_axes: Axes of length one that the selections in the chunks have and `array` lacks.
    """

    def __init__(
        self,
        tasks: Sequence[ChunkTask],
        edges: tuple[int, ...],
        array: Array,
        drop_axes: tuple[int, ...] = (),
    ) -> None:
        self._tasks, self._edges, self._array, self._drop_axes = tasks, edges, array, drop_axes
        self.chunk_numbers, self.key_starts = np.zeros(len(tasks), np.intp), np.arange(len(tasks) + 1)

    def store_keys(self, first: int, stop: int) -> list[str]:
        return [task.key for task in self._tasks[first:stop]]

    def regions(self, ids: Array) -> Iterator[IndexedRegion]:
        for slot, number in enumerate(ids.tolist()):
            task = self._tasks[number]
            yield IndexedRegion(slot, task.inside, task.outside, self._array, self._drop_axes)

    def covers_chunks(self, ids: Array) -> Array:
        return np.array([self._tasks[number].covers_chunk for number in ids.tolist()], bool)

    def selected_counts(self, ids: Array) -> Array | None:
        tasks = [self._tasks[number] for number in ids.tolist()]
        if not all(task.covers_chunk for task in tasks):
            return None
        return np.array([covered_shape(task.inside, self._edges) for task in tasks], np.intp)

    extents = selected_counts

    def view(self, task: int) -> Array | None:
        _, _, outside, covers_chunk = self._tasks[task]
        if not (covers_chunk and self._array.ndim and is_basic_index(outside)):
            return None
        view: Array = self._array[outside]
        return view if np.shape(view) == self._edges else None


def covered_shape(inside: Any, edges: tuple[int, ...]) -> tuple[int, ...]:
    """Return the part of a chunk that lies inside its array, from a selection of all of that part."""
    if not isinstance(inside, tuple) or len(inside) != len(edges):
        return edges
    axes = zip(inside, edges, strict=True)
    return tuple(item.indices(n)[1] if isinstance(item, slice) else int(np.max(item)) + 1 for item, n in axes)


def is_basic_index(index: object) -> bool:
    return type(index) is tuple and all(
        type(item) is slice or item is Ellipsis or isinstance(item, int | np.integer) for item in index
    )
