"""Tasks that need no planning, because each comes with its key and its NumPy indices.

They come from zarr's indexers, or stand for the single chunk of a 0-d array. The base class in `tasks`
documents the methods, and `engine/__init__.py` defines the terms.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from codecjar.engine.regions import IndexedRegion, is_basic_index
from codecjar.engine.tasks import ChunkTasks
from codecjar.spec import Array, Shape


class ChunkTask(NamedTuple):
    """What a selection takes from one stored object, in the form that zarr's indexers produce.

    Attributes:
        key: The key of the stored object.
        chunk_selection: A NumPy index into the decoded object.
        out_selection: The matching index into the caller's array.
        covers_chunk: Whether all of the object's elements that lie inside the array are selected.
    """

    key: str
    chunk_selection: Any
    out_selection: Any
    covers_chunk: bool


class ListedTasks(ChunkTasks):
    """A list of `ChunkTask`, each for a stored object that is a single chunk.

    Args:
        tasks: The tasks.
        chunk_shape: The shape of all their chunks.
        array: The caller's array. In a write, a 0-d array is one value for all selected elements.
        drop_axes: Axes of length 1 that the selections in the chunks have and `array` lacks.
    """

    def __init__(
        self, tasks: Sequence[ChunkTask], chunk_shape: Shape, array: Array, drop_axes: tuple[int, ...] = ()
    ) -> None:
        self._tasks = tasks
        self._chunk_shape = chunk_shape
        self._array = array
        self._drop_axes = drop_axes
        self.chunk_numbers = np.zeros(len(tasks), np.intp)
        self.key_starts = np.arange(len(tasks) + 1)

    def store_keys(self, start: int, stop: int) -> list[str]:
        return [task.key for task in self._tasks[start:stop]]

    def regions(self, task_ids: Array) -> Iterator[IndexedRegion]:
        for slot, task_id in enumerate(task_ids.tolist()):
            task = self._tasks[task_id]
            yield IndexedRegion(slot, task.chunk_selection, task.out_selection, self._array, self._drop_axes)

    def covers_chunks(self, task_ids: Array) -> Array:
        return np.array([self._tasks[task_id].covers_chunk for task_id in task_ids.tolist()], bool)

    def selected_counts(self, task_ids: Array) -> Array | None:
        tasks = [self._tasks[task_id] for task_id in task_ids.tolist()]
        if not all(task.covers_chunk for task in tasks):
            return None
        return np.array([covered_shape(task.chunk_selection, self._chunk_shape) for task in tasks], np.intp)

    # zarr doesn't pass the array's shape, so only a selection that covers its chunk reveals the extent.
    extents = selected_counts

    def view(self, task_id: int) -> Array | None:
        task = self._tasks[task_id]
        if not (task.covers_chunk and self._array.ndim and is_basic_index(task.out_selection)):
            return None
        view: Array = self._array[task.out_selection]
        return view if np.shape(view) == self._chunk_shape else None


def covered_shape(chunk_selection: object, chunk_shape: Shape) -> Shape:
    """Return a chunk's extent, given a selection of all of the chunk that lies inside the array.

    Examples:
        >>> covered_shape((slice(0, 10), slice(0, 3)), chunk_shape=(10, 10))
        (10, 3)
    """
    if not isinstance(chunk_selection, tuple) or len(chunk_selection) != len(chunk_shape):
        return chunk_shape
    extent = []
    for item, chunk_length in zip(chunk_selection, chunk_shape, strict=True):
        if isinstance(item, slice):
            _, stop, _ = item.indices(chunk_length)
        else:
            stop = int(np.max(item)) + 1
        extent.append(stop)
    return tuple(extent)
