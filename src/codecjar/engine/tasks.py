"""`ChunkTasks`: the chunks that a selection touches, as arrays, and which of their regions it selects."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from codecjar.engine.grid import ChunkGrid, enumerate_groups, run_starts
from codecjar.engine.regions import IndexedRegion, Region, remap_slots
from codecjar.spec import Array


class ChunkTasks(ABC):
    """One task for each distinct chunk, those under one key together. Methods take tasks by their positions.

    Attributes:
        chunk_numbers: Each chunk's number under its key.
        key_starts: Where each key's tasks begin, and then their count.
    """

    chunk_numbers: Array
    key_starts: Array

    @abstractmethod
    def store_keys(self, first: int, stop: int) -> list[str]:
        """Return some of the keys."""

    @abstractmethod
    def regions(self, ids: Array) -> Iterable[Region]:
        """Say what to copy between the caller's array and a stack that holds these tasks' chunks."""

    def selected_counts(self, ids: Array) -> Array | None:
        """Return how many cells each task selects along each axis, if its cells make a grid."""
        return None

    @abstractmethod
    def extents(self, ids: Array) -> Array | None:
        """Return the shape of the part of each chunk that lies inside the array, if that is known."""

    def covers_shard(self, ids: Array) -> bool:
        """Say whether these, which are all of one key's tasks, select all of it that is inside the array."""
        return bool(self.covers_chunks(ids).all())

    def view(self, task: int) -> Array | None:
        """Return the part of the caller's array that is a whole chunk, if the task is just that."""
        return None

    def stack(self, ids: Array) -> Array | None:
        """Return the caller's values as a stack of chunks, if each task is just a whole chunk of them."""
        view = self.view(int(ids[0])) if len(ids) == 1 else None
        return None if view is None else view[None]

    def covers_chunks(self, ids: Array) -> Array:
        """Mark the tasks that select all of their chunk that lies inside the array."""
        selected, extents = self.selected_counts(ids), self.extents(ids)
        if selected is None or extents is None:
            return np.zeros(len(ids), bool)
        covered: Array = (selected == extents).all(axis=1)
        return covered


class GridTasks(ChunkTasks):
    """Tasks on a regular grid, made from mentions of its chunks: boxes or points, perhaps several each.

    Args:
        grid: The array's grid.
        chunks: The coordinates of each mention's chunk.
        distinct: They are in C order, and hold no chunk twice.

    Attributes:
        chunks: The coordinates of each task's chunk.
    """

    _order: Array | None = None
    """The mentions in the order of the tasks, unless they were in it. Those of one chunk keep theirs."""
    _firsts: Array | None = None
    """Where each task's mentions begin in that order, and then their count. `None` if each has one."""

    def __init__(self, grid: ChunkGrid, chunks: Array, *, distinct: bool) -> None:
        self.grid, self.chunks = grid, chunks
        if grid.chunks_per_shard == 1 and distinct:
            self.chunk_numbers, self.key_starts = np.zeros(len(chunks), np.intp), np.arange(len(chunks) + 1)
            return
        ranks = grid.sort_ranks(chunks)
        self._order = picked = ranks.argsort(kind="stable")
        if not distinct and len(starts := run_starts(ranks[picked])) <= len(ranks):
            self._firsts, picked = starts, picked[starts[:-1]]
        key_ranks, self.chunk_numbers = np.divmod(ranks[picked], grid.chunks_per_shard)
        self.chunks, self.key_starts = chunks[picked], run_starts(key_ranks)

    def store_keys(self, first: int, stop: int) -> list[str]:
        return self.grid.store_keys(self.chunks[self.key_starts[first:stop]])

    def extents(self, ids: Array) -> Array:
        return self.grid.extents(self.chunks[ids])

    def covers_shard(self, ids: Array) -> bool:
        grid = self.grid
        corner = self.chunks[ids[0]] // grid.chunks_per_shard_axis * grid.chunks_per_shard_axis
        inside = np.minimum(
            grid.chunks_per_shard_axis, -(-grid.shape_array // grid.chunk_shape_array) - corner
        )
        return len(ids) == math.prod(inside.tolist()) and super().covers_shard(ids)

    def find_parts(self, ids: Array) -> tuple[Array | None, Array]:
        """Return the mentions of these tasks, each with its task's place among them (`None` for the same).

        A mention is given as its position among the chunks that these tasks were made from.
        """
        slots, found = None, ids
        if self._firsts is not None:
            firsts = self._firsts[ids]
            slots, places = enumerate_groups(self._firsts[ids + 1] - firsts)
            found = firsts[slots] + places
        return slots, found if self._order is None else self._order[found]


class PointTasks(GridTasks):
    """Cells by their coordinates. Of several writes to one cell, the last wins."""

    def __init__(self, grid: ChunkGrid, coordinates: Sequence[Array], array: Array) -> None:
        chunks, inside = np.divmod(np.stack(coordinates, axis=1), grid.chunk_shape_array)
        super().__init__(grid, chunks, distinct=False)
        self._array, self._inside = array, inside

    def regions(self, ids: Array) -> list[Region]:
        slots, outside = self.find_parts(ids)
        slots = np.arange(len(ids)) if slots is None else slots
        return [IndexedRegion(slots, self._inside[outside].T, outside, self._array)]


class MergedTasks(GridTasks):
    """Several selections on one grid, so that a chunk that they share is read once."""

    def __init__(self, parts: Sequence[GridTasks]) -> None:
        super().__init__(parts[0].grid, np.concatenate([part.chunks for part in parts]), distinct=False)
        self._parts = parts
        self._owners, self._own_ids = enumerate_groups(np.array([len(part.chunks) for part in parts]))

    def regions(self, ids: Array) -> Iterator[Region]:
        slots, mentions = self.find_parts(ids)
        slots, owners = np.arange(len(ids)) if slots is None else slots, self._owners[mentions]
        for owner in sorted(set(owners.tolist())):
            mine = owners == owner
            for region in self._parts[owner].regions(self._own_ids[mentions[mine]]):
                yield remap_slots(region, slots[mine])
