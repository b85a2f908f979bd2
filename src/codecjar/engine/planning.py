"""From selections to tasks, and from tasks to batches."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from codecjar._threads import BATCH_BYTES, thread_count
from codecjar.engine.grid import ChunkGrid
from codecjar.engine.layout import SMALL_CHUNK_BYTES, ChunkLayout
from codecjar.engine.listed_tasks import ChunkTask, ListedTasks
from codecjar.engine.orthogonal_tasks import plan_orthogonal_tasks
from codecjar.engine.selection import Axis, OrthogonalSelection, PointSelection, Selection
from codecjar.engine.slice_tasks import BoxTasks
from codecjar.engine.tasks import ChunkTasks, GridTasks, MergedTasks, PointTasks
from codecjar.spec import Array

_MOST_TASKS = 4096
"""A larger selection is planned a part at a time, so that the plan's memory stays flat."""

_FILES_A_BATCH = 64
"""Few enough that one thread has read its files before the next has tired of waiting for its turn."""
_REQUESTS_A_BATCH = 8
_LARGEST_BATCH = 8 * BATCH_BYTES
_LEAST_WORK = 1 << 12
"""What a chunk costs, in bytes of decoding, however small it is."""


class TaskBatch(NamedTuple):
    """Some whole keys of some tasks.

    Attributes:
        tasks: All of those tasks.
        store_keys: The keys.
        key_starts: Where each key's tasks begin, and then where the last one's end.
        length: How many chunks to code in one go.
    """

    tasks: ChunkTasks
    store_keys: list[str]
    key_starts: Array
    length: int

    @property
    def ids(self) -> Array:
        return np.arange(self.key_starts[0], self.key_starts[-1])

    def stack_length(self, count: int, layout: ChunkLayout) -> int:
        """Return how many of `count` chunks to code in one go, so that the stacks come out equal."""
        if layout.chunk_bytes > SMALL_CHUNK_BYTES or not count:
            return 1
        return -(-count // max(round(count / self.length), 1))

    def key_indices(self, ids: Array) -> Array:
        """Return the position of each task's key in `store_keys`."""
        return self.key_starts.searchsorted(ids, "right") - 1

    def key_of(self, task: int) -> str:
        return self.store_keys[int(self.key_starts.searchsorted(task, "right")) - 1]


def plan_tasks(grid: ChunkGrid, selection: Selection, array: Array, *, writing: bool) -> Iterator[ChunkTasks]:
    """Plan a selection that is not empty. `array` has its shape, and for points is contiguous or flat."""
    if isinstance(selection, PointSelection):
        yield _plan(grid, selection, array, writing=writing)
    elif not selection.axes:
        yield ListedTasks([ChunkTask(grid.key_at(()), ..., ..., True)], (), array)
    else:
        for axes, part in _parts(grid, selection.axes, selection.with_all_axes(array)):
            yield _plan(grid, OrthogonalSelection(axes, part.shape[: len(axes)]), part, writing=writing)


def plan_merged_tasks(
    grid: ChunkGrid, selections: Sequence[Selection], arrays: Sequence[Array]
) -> ChunkTasks:
    """Plan reading selections that are not empty, so that each chunk has one task."""
    boxes, views, parts = [], [], list[GridTasks]()
    for selection, array in zip(selections, arrays, strict=True):
        if isinstance(selection, OrthogonalSelection) and (ranges := _ranges(selection.axes)) is not None:
            boxes.append(ranges)
            views.append(selection.with_all_axes(array))
        else:
            parts.append(_plan(grid, selection, array, writing=False))
    parts += [BoxTasks.from_ranges(grid, boxes, views)] if boxes else []
    return parts[0] if len(parts) == 1 else MergedTasks(parts)


def _plan(grid: ChunkGrid, selection: Selection, array: Array, *, writing: bool) -> GridTasks:
    if isinstance(selection, PointSelection):
        flat = array.reshape(-1, *array.shape[len(selection.shape) :])
        return PointTasks(grid, selection.coordinates, flat)
    if (ranges := _ranges(selection.axes)) is not None:
        return BoxTasks.from_ranges(grid, [ranges], [selection.with_all_axes(array)])
    return plan_orthogonal_tasks(grid, selection.axes, selection.with_all_axes(array), writing=writing)


def _ranges(axes: Sequence[Axis]) -> list[range] | None:
    ranges = [axis for axis in axes if type(axis) is range]
    return ranges if len(ranges) == len(axes) else None


def _parts(grid: ChunkGrid, axes: list[Axis], array: Array) -> Iterator[tuple[list[Axis], Array]]:
    """Halve a large selection between two keys, again and again, along the axes that are ranges."""
    counts = (
        min(len(axis), axis[-1] // edge - axis[0] // edge + 1 if isinstance(axis, range) else -(-n // edge))
        for axis, edge, n in zip(axes, grid.chunk_shape, grid.shape, strict=True)
    )
    for number, axis in enumerate(axes) if math.prod(counts) > _MOST_TASKS else ():
        edge = grid.shard_shape[number]
        if isinstance(axis, range) and (first := axis[0] // edge) < (last := axis[-1] // edge):
            middle = -((axis.start - (first + last + 1) // 2 * edge) // axis.step)
            for half in slice(middle), slice(middle, None):
                halved = [*axes[:number], axis[half], *axes[number + 1 :]]
                yield from _parts(grid, halved, array[(*[slice(None)] * number, half)])
            return
    yield axes, array


def split_into_batches(
    plans: Iterable[ChunkTasks], layout: ChunkLayout, *, is_direct: bool, max_shards: int
) -> Iterator[TaskBatch]:
    """Cut tasks between keys, into batches that are long enough to be efficient and short enough to share."""
    most_chunks = _FILES_A_BATCH if is_direct else _REQUESTS_A_BATCH
    most_keys = most_chunks if layout.shard is None else max_shards
    work = max(layout.chunk_bytes, _LEAST_WORK)
    for tasks in plans:
        starts, total = tasks.key_starts, len(tasks.chunk_numbers) * work
        threads = 1 if total <= BATCH_BYTES else thread_count()
        rounds = -(-total // (threads * _LARGEST_BATCH))  # so that every thread has as many batches
        length = max(1, -(-len(tasks.chunk_numbers) // (threads * rounds)))
        length, cuts = 1 if work > BATCH_BYTES else length, [0]
        while cuts[-1] < len(starts) - 1:
            stop = int(starts.searchsorted(starts[cuts[-1]] + length - 1, "right"))
            cuts.append(min(stop, cuts[-1] + most_keys, len(starts) - 1))
        # Threads that fill neighbouring parts of a new array wait for the same pages, so they start apart.
        stride = -(-(len(cuts) - 1) // threads)
        for first in range(stride):
            for start, stop in zip(cuts[first:-1:stride], cuts[first + 1 :: stride], strict=True):
                yield TaskBatch(tasks, tasks.store_keys(start, stop), starts[start : stop + 1], length)
