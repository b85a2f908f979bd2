"""Turning selections into tasks, and cutting tasks into batches. A "plan" is one `ChunkTasks` object.

The other terms (task, batch, stack, stored object, direct store) are defined in `engine/__init__.py`.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from codecjar._backports import ceil_div
from codecjar._threads import BATCH_BYTES, thread_count
from codecjar.engine.grid import ChunkGrid
from codecjar.engine.layout import SMALL_CHUNK_BYTES, ChunkLayout
from codecjar.engine.listed_tasks import ChunkTask, ListedTasks
from codecjar.engine.orthogonal_tasks import plan_orthogonal_tasks
from codecjar.engine.selection import Axis, OrthogonalSelection, PointSelection, Selection
from codecjar.engine.slice_tasks import BoxTasks
from codecjar.engine.tasks import ChunkTasks, GridTasks, MergedTasks, PointTasks
from codecjar.spec import Array

_MAX_TASKS_PER_PLAN = 4096
"""A larger selection is split into several plans where possible, so that planning needs bounded memory."""

_MAX_FILES_PER_BATCH = 64
"""Keeps a batch of file reads shorter than the 2 ms timeout of the I/O lock (see `run_with_io_lock`)."""
_MAX_REQUESTS_PER_BATCH = 8
_MAX_BATCH_BYTES = 8 * BATCH_BYTES
_MIN_CHUNK_COST_BYTES = 1 << 12
"""However small a chunk is, handling it counts as much as decoding this many bytes."""


class TaskBatch(NamedTuple):
    """All tasks of some consecutive stored objects of a plan.

    Attributes:
        tasks: The whole plan, to which the task ids refer.
        store_keys: The keys of the batch's stored objects.
        key_starts: The id of each stored object's first task, followed by the id after the batch's last task.
        target_length: About how many chunks to encode or decode at a time. A batch with a large shard may
            have many more tasks than this.
    """

    tasks: ChunkTasks
    store_keys: list[str]
    key_starts: Array
    target_length: int

    @property
    def task_ids(self) -> Array:
        return np.arange(self.key_starts[0], self.key_starts[-1])

    def stack_length(self, count: int, layout: ChunkLayout) -> int:
        """Return how many of `count` chunks to put in each stack, so that the stacks are about equal."""
        if layout.chunk_bytes > SMALL_CHUNK_BYTES or not count:
            return 1
        stack_count = max(round(count / self.target_length), 1)
        return ceil_div(count, stack_count)

    def key_indices(self, task_ids: Array) -> Array:
        """Return the index in `store_keys` of each task's key."""
        return self.key_starts.searchsorted(task_ids, "right") - 1

    def key_of(self, task_id: int) -> str:
        """Return the key of the stored object that holds a task's chunk."""
        return self.store_keys[int(self.key_starts.searchsorted(task_id, "right")) - 1]


def plan_tasks(grid: ChunkGrid, selection: Selection, array: Array, *, writing: bool) -> Iterator[ChunkTasks]:
    """Yield the plans for a non-empty selection. No two of them touch the same stored object.

    `array` is the caller's array, with the selection's shape. To read points into it, it must be contiguous
    or 1-d, so that flattening it gives a view.
    """
    if isinstance(selection, PointSelection):
        yield _make_plan(grid, selection, array, writing=writing)
    elif not selection.axes:  # a 0-d array
        task = ChunkTask(grid.key_at(()), chunk_selection=..., out_selection=..., covers_chunk=True)
        yield ListedTasks([task], (), array)
    else:
        for axes, view in _split_large_selection(grid, selection.axes, selection.with_all_axes(array)):
            yield _make_plan(grid, OrthogonalSelection(axes, view.shape[: len(axes)]), view, writing=writing)


def plan_merged_tasks(
    grid: ChunkGrid, selections: Sequence[Selection], arrays: Sequence[Array]
) -> ChunkTasks:
    """Return one plan for reading several non-empty selections, in which each chunk has only one task."""
    plans: list[GridTasks] = []
    # Selections that have only ranges are planned together, in one vectorised pass.
    range_selections, range_arrays = [], []
    for selection, array in zip(selections, arrays, strict=True):
        if isinstance(selection, OrthogonalSelection) and (ranges := _as_ranges(selection.axes)) is not None:
            range_selections.append(ranges)
            range_arrays.append(selection.with_all_axes(array))
        else:
            plans.append(_make_plan(grid, selection, array, writing=False))
    if range_selections:
        plans.append(BoxTasks.from_ranges(grid, range_selections, range_arrays))
    return plans[0] if len(plans) == 1 else MergedTasks(plans)


def _make_plan(grid: ChunkGrid, selection: Selection, array: Array, *, writing: bool) -> GridTasks:
    if isinstance(selection, PointSelection):
        flat_array = array.reshape(-1, *array.shape[len(selection.shape) :])
        return PointTasks(grid, selection.coordinates, flat_array)
    if (ranges := _as_ranges(selection.axes)) is not None:
        return BoxTasks.from_ranges(grid, [ranges], [selection.with_all_axes(array)])
    return plan_orthogonal_tasks(grid, selection.axes, selection.with_all_axes(array), writing=writing)


def _as_ranges(axes: Sequence[Axis]) -> list[range] | None:
    """Return the axes if they are all ranges, or else `None`."""
    ranges = [axis for axis in axes if type(axis) is range]
    return ranges if len(ranges) == len(axes) else None


def _split_large_selection(
    grid: ChunkGrid, axes: list[Axis], array: Array
) -> Iterator[tuple[list[Axis], Array]]:
    """Halve a selection recursively until it has few enough tasks. Yield each piece with its view of `array`.

    A cut lies on a boundary between stored objects, along the first axis that is a range and crosses such a
    boundary. A selection without such an axis stays whole, however large it is.
    """
    if max_task_count(grid, axes) > _MAX_TASKS_PER_PLAN:
        for axis_index, axis in enumerate(axes):
            if not isinstance(axis, range):
                continue
            shard_length = grid.shard_shape[axis_index]
            first_shard, last_shard = axis[0] // shard_length, axis[-1] // shard_length
            if first_shard < last_shard:
                boundary = (first_shard + last_shard + 1) // 2 * shard_length
                count_before = ceil_div(boundary - axis.start, axis.step)
                leading_axes = [slice(None)] * axis_index
                for half in slice(count_before), slice(count_before, None):
                    half_axes = [*axes[:axis_index], axis[half], *axes[axis_index + 1 :]]
                    yield from _split_large_selection(grid, half_axes, array[(*leading_axes, half)])
                return
    yield axes, array


def max_task_count(grid: ChunkGrid, axes: list[Axis]) -> int:
    """Return an upper bound on the number of chunks that an orthogonal selection touches."""
    count = 1
    for axis, chunk_length, length in zip(axes, grid.chunk_shape, grid.shape, strict=True):
        if isinstance(axis, range) and axis:
            spanned = axis[-1] // chunk_length - axis[0] // chunk_length + 1
        else:
            spanned = ceil_div(length, chunk_length)
        count *= min(len(axis), spanned)
    return count


def split_into_batches(
    plans: Iterable[ChunkTasks], layout: ChunkLayout, *, is_direct: bool, max_shards: int
) -> Iterator[TaskBatch]:
    """Cut plans into batches that are long enough to be efficient and short enough to share among threads.

    Args:
        plans: The tasks. Those of one stored object always stay in one batch.
        layout: The layout of the stored objects.
        is_direct: Whether the store is a direct store.
        max_shards: The most shards in a batch, if the array is sharded.
    """
    if layout.shard is not None:
        max_objects = max_shards
    else:
        max_objects = _MAX_FILES_PER_BATCH if is_direct else _MAX_REQUESTS_PER_BATCH
    chunk_cost = max(layout.chunk_bytes, _MIN_CHUNK_COST_BYTES)
    for tasks in plans:
        key_starts = tasks.key_starts
        task_count = len(tasks.chunk_numbers)
        total_cost = task_count * chunk_cost
        threads = 1 if total_cost <= BATCH_BYTES else thread_count()
        # Aim for the same number of batches for every thread.
        batches_per_thread = ceil_div(total_cost, threads * _MAX_BATCH_BYTES)
        target_length = max(1, ceil_div(task_count, threads * batches_per_thread))
        if chunk_cost > BATCH_BYTES:
            target_length = 1

        # Batch `i` has the stored objects from `cuts[i]` to `cuts[i + 1]`. It ends with the object in which
        # it reaches `target_length` tasks, unless it reaches `max_objects` first.
        object_count = len(key_starts) - 1
        cuts = [0]
        while cuts[-1] < object_count:
            last_task = key_starts[cuts[-1]] + target_length - 1
            stop = int(key_starts.searchsorted(last_task, "right"))
            cuts.append(min(stop, cuts[-1] + max_objects, object_count))

        # Threads that fill neighbouring parts of a new array wait for the same page faults. So batches that
        # run at the same time lie far apart: 6 batches for 2 threads come in the order 0, 3, 1, 4, 2, 5.
        stride = ceil_div(len(cuts) - 1, threads)
        for offset in range(stride):
            for start, stop in zip(cuts[offset:-1:stride], cuts[offset + 1 :: stride], strict=True):
                keys = tasks.store_keys(start, stop)
                yield TaskBatch(tasks, keys, key_starts[start : stop + 1], target_length)
