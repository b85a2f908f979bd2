"""`ChunkTasks`: the chunks that a selection touches, and the regions that it selects in them.

A task is the work on one chunk. There is no object for a single task: the classes here keep arrays with a row
for each task, and their methods take `task_ids`, an array of positions in those rows.

The other terms (stored object, extent, region, stack, slot) are defined in `engine/__init__.py`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from codecjar.engine.grid import ChunkGrid, enumerate_groups, run_starts
from codecjar.engine.regions import IndexedRegion, Region, remap_slots
from codecjar.spec import Array


class ChunkTasks(ABC):
    """One task for each distinct chunk of a selection. The tasks of one stored object are consecutive.

    Attributes:
        chunk_numbers: For each task, the number of its chunk within its stored object.
        key_starts: The id of each stored object's first task, followed by the number of tasks. With two
            tasks in one shard and one in the next, it is `[0, 2, 3]`.
    """

    chunk_numbers: Array
    key_starts: Array

    @abstractmethod
    def store_keys(self, start: int, stop: int) -> list[str]:
        """Return the keys of the stored objects from `start` to `stop`, counted as in `key_starts`."""

    @abstractmethod
    def regions(self, task_ids: Array) -> Iterable[Region]:
        """Return what to copy between the caller's array and a stack of these tasks' chunks, in order."""

    def selected_counts(self, task_ids: Array) -> Array | None:
        """Return how many positions each task selects along each axis, with shape `(tasks, ndim)`.

        The result is `None` if that is unknown or has no meaning, as for points.
        """
        return None

    @abstractmethod
    def extents(self, task_ids: Array) -> Array | None:
        """Return the extent of each task's chunk, with shape `(tasks, ndim)`, or `None` if it is unknown."""

    def covers_shard(self, task_ids: Array) -> bool:
        """Given all tasks of one shard, say whether they select all its elements that are in the array."""
        return bool(self.covers_chunks(task_ids).all())

    def view(self, task_id: int) -> Array | None:
        """Return the task's region as a view of the caller's array if it is a whole chunk, or else `None`.

        A read can decode straight into such a view, and a write can encode straight from it.
        """
        return None

    def stack(self, task_ids: Array) -> Array | None:
        """Return the caller's values as a stack if each task selects a whole chunk, or else `None`.

        This is only a shortcut, so a subclass may return `None` for whole chunks too.
        """
        view = self.view(int(task_ids[0])) if len(task_ids) == 1 else None
        return None if view is None else view[None]

    def covers_chunks(self, task_ids: Array) -> Array:
        """Return a mask of the tasks that are known to select their chunk's whole extent."""
        selected_counts, extents = self.selected_counts(task_ids), self.extents(task_ids)
        if selected_counts is None or extents is None:
            return np.zeros(len(task_ids), bool)
        is_covered: Array = (selected_counts == extents).all(axis=1)
        return is_covered


class GridTasks(ChunkTasks):
    """Tasks on a regular grid.

    A subclass splits its selection into parts, such as boxes or points, that each lie in one chunk. This
    class sorts the parts by stored object and chunk, and makes one task of all parts in the same chunk.

    For example, parts in the chunks `[7, 2, 7]` make two tasks, for the chunks `[2, 7]`. `_part_order` is
    then `[1, 0, 2]`, and `_part_starts` is `[0, 1, 3]`.

    Args:
        grid: The array's grid.
        chunk_coords: The coordinates of each part's chunk, with shape `(parts, ndim)`.
        distinct: The parts are known to lie in different chunks, and to be in C order of those chunks.

    Attributes:
        chunk_coords: The coordinates of each task's chunk, with shape `(tasks, ndim)`.
    """

    _part_order: Array | None = None
    """The indices of the parts, sorted by task, or `None` if the parts needed no sorting."""
    _part_starts: Array | None = None
    """Where each task's parts start in `_part_order`, and then its length. `None` if each has one part."""

    def __init__(self, grid: ChunkGrid, chunk_coords: Array, *, distinct: bool) -> None:
        self.grid = grid
        self.chunk_coords = chunk_coords
        if grid.chunks_per_shard == 1 and distinct:  # each part is a task and a stored object already
            self.chunk_numbers = np.zeros(len(chunk_coords), np.intp)
            self.key_starts = np.arange(len(chunk_coords) + 1)
            return
        ranks = grid.sort_ranks(chunk_coords)  # each is `shard_rank * chunks_per_shard + chunk_number`
        # The sort is stable so that, of several writes to one element, the last still wins.
        self._part_order = ranks.argsort(kind="stable")
        first_parts = self._part_order  # the first part of each task
        if not distinct:
            part_starts = run_starts(ranks[self._part_order])
            if len(part_starts) - 1 < len(ranks):  # there are fewer chunks than parts
                self._part_starts = part_starts
                first_parts = self._part_order[part_starts[:-1]]
        shard_ranks, self.chunk_numbers = np.divmod(ranks[first_parts], grid.chunks_per_shard)
        self.chunk_coords = chunk_coords[first_parts]
        self.key_starts = run_starts(shard_ranks)

    def store_keys(self, start: int, stop: int) -> list[str]:
        return self.grid.store_keys(self.chunk_coords[self.key_starts[start:stop]])

    def extents(self, task_ids: Array) -> Array:
        return self.grid.extents(self.chunk_coords[task_ids])

    def covers_shard(self, task_ids: Array) -> bool:
        # A chunk that the selection misses has no task, so also count the shard's chunks inside the array.
        grid = self.grid
        per_shard = grid.chunks_per_shard_axis
        first_chunk = self.chunk_coords[task_ids[0]] // per_shard * per_shard
        last_chunk_of_array = (grid.shape_array - 1) // grid.chunk_shape_array
        chunks_in_array = np.minimum(per_shard, last_chunk_of_array - first_chunk + 1)
        return len(task_ids) == math.prod(chunks_in_array.tolist()) and super().covers_shard(task_ids)

    def find_parts(self, task_ids: Array) -> tuple[Array | None, Array]:
        """List the parts of these tasks.

        Returns:
            `(slots, part_indices)`, each with an entry for each part. The slot is the position of the part's
            task in `task_ids`, and `slots` is `None` if every task has one part. The index is the part's row
            in the `chunk_coords` that the constructor was given.
        """
        slots = None
        sorted_positions = task_ids
        if self._part_starts is not None:
            starts = self._part_starts[task_ids]
            slots, positions_in_task = enumerate_groups(self._part_starts[task_ids + 1] - starts)
            sorted_positions = starts[slots] + positions_in_task
        if self._part_order is None:
            return slots, sorted_positions
        return slots, self._part_order[sorted_positions]


class PointTasks(GridTasks):
    """Tasks for a selection of points, where each point is a part. The last write to an element wins.

    Args:
        grid: The array's grid.
        coordinates: For each axis, a flat array with the position of every point.
        array: The caller's array, with one entry on its first axis for each point.
    """

    def __init__(self, grid: ChunkGrid, coordinates: Sequence[Array], array: Array) -> None:
        chunk_coords, coords_in_chunk = np.divmod(np.stack(coordinates, axis=1), grid.chunk_shape_array)
        super().__init__(grid, chunk_coords, distinct=False)
        self._array = array
        self._coords_in_chunk = coords_in_chunk

    def regions(self, task_ids: Array) -> list[Region]:
        slots, points = self.find_parts(task_ids)
        if slots is None:
            slots = np.arange(len(task_ids))
        return [IndexedRegion(slots, self._coords_in_chunk[points].T, points, self._array)]


class MergedTasks(GridTasks):
    """The tasks of several plans on one grid, merged so that a chunk that the plans share is read once.

    Each task of the original plans is a part here.
    """

    def __init__(self, plans: Sequence[GridTasks]) -> None:
        super().__init__(plans[0].grid, np.concatenate([plan.chunk_coords for plan in plans]), distinct=False)
        self._plans = plans
        task_counts = np.array([len(plan.chunk_coords) for plan in plans])
        # For each part: the plan that it comes from, and its task id in that plan.
        self._plan_indices, self._original_ids = enumerate_groups(task_counts)

    def regions(self, task_ids: Array) -> Iterator[Region]:
        slots, parts = self.find_parts(task_ids)
        if slots is None:
            slots = np.arange(len(task_ids))
        plan_indices = self._plan_indices[parts]
        for plan_index in sorted(set(plan_indices.tolist())):
            is_in_plan = plan_indices == plan_index
            for region in self._plans[plan_index].regions(self._original_ids[parts[is_in_plan]]):
                yield remap_slots(region, slots[is_in_plan])
