"""`Tasks`: the chunks that a selection touches, as arrays, and which of their regions it selects."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from codecjar.engine.grid import Grid, Sorted, spread
from codecjar.engine.regions import Indexed, Region, in_slots
from codecjar.spec import Array


class Tasks(ABC):
    """One task for each distinct chunk, those under one key together. Methods take tasks by their positions.

    Attributes:
        numbers: Each chunk's number under its key.
        key_starts: Where each key's tasks begin, and then their count.
    """

    numbers: Array
    key_starts: Array

    @abstractmethod
    def names(self, first: int, stop: int) -> list[str]:
        """Return some of the keys."""

    @abstractmethod
    def regions(self, ids: Array) -> Iterable[Region]:
        """Say what to copy between the caller's array and a stack that holds these tasks' chunks."""

    def selected(self, ids: Array) -> Array | None:
        """Return how many cells each task selects along each axis, if its cells make a grid."""
        return None

    def extents(self, ids: Array) -> Array | None:
        """Return the shape of the part of each chunk that lies inside the array, if that is known."""
        return None

    def covers_key(self, ids: Array) -> bool:
        """Say whether these, which are all of one key's tasks, select all of it that is inside the array."""
        return False

    def view(self, task: int) -> Array | None:
        """Return the part of the caller's array that is a whole chunk, if the task is just that."""
        return None

    def stack(self, ids: Array) -> Array | None:
        """Return the caller's values as a stack of chunks, if each task is just a whole chunk of them."""
        view = self.view(int(ids[0])) if len(ids) == 1 else None
        return None if view is None else view[None]

    def covers(self, ids: Array) -> Array:
        """Mark the tasks that select all of their chunk that lies inside the array."""
        selected, extents = self.selected(ids), self.extents(ids)
        if selected is None or extents is None:
            return np.zeros(len(ids), bool)
        covered: Array = (selected == extents).all(axis=1)
        return covered


class GridTasks(Tasks):
    """Tasks on a regular grid, made from mentions of its chunks: boxes or points, perhaps several each."""

    def __init__(self, grid: Grid, found: Sorted) -> None:
        self.grid, self.chunks, self._firsts = grid, found.chunks, found.firsts
        self.numbers, self.key_starts = found.numbers, found.key_starts

    def names(self, first: int, stop: int) -> list[str]:
        return self.grid.names(self.chunks[self.key_starts[first:stop]])

    def extents(self, ids: Array) -> Array:
        return self.grid.extents(self.chunks[ids])

    def covers_key(self, ids: Array) -> bool:
        grid = self.grid
        corner = self.chunks[ids[0]] // grid.per_key * grid.per_key
        inside = np.minimum(grid.per_key, -(-grid.shape_array // grid.edge_array) - corner)
        return len(ids) == math.prod(inside.tolist()) and bool(self.covers(ids).all())

    def mentions(self, ids: Array) -> tuple[Array | None, Array]:
        """Return the mentions of these tasks, each with its task's place among them (`None` for the same)."""
        if self._firsts is None:
            return None, ids
        firsts = self._firsts[ids]
        slots, places = spread(self._firsts[ids + 1] - firsts)
        return slots, firsts[slots] + places


class PointTasks(GridTasks):
    """Cells by their coordinates. Of several writes to one cell, the last wins."""

    def __init__(self, grid: Grid, coordinates: Sequence[Array], array: Array) -> None:
        chunks, inside = np.divmod(np.stack(coordinates, axis=1), grid.edge_array)
        found = grid.sort(chunks, distinct=False)
        super().__init__(grid, found)
        assert found.order is not None
        self._array, self._outside, self._inside = array, found.order, inside

    def regions(self, ids: Array) -> list[Region]:
        slots, mentions = self.mentions(ids)
        slots, outside = np.arange(len(ids)) if slots is None else slots, self._outside[mentions]
        return [Indexed(slots, self._inside[outside].T, outside, self._array)]


class MergedTasks(GridTasks):
    """Several selections on one grid, so that a chunk that they share is read once."""

    def __init__(self, parts: Sequence[GridTasks]) -> None:
        found = parts[0].grid.sort(np.concatenate([part.chunks for part in parts]), distinct=False)
        super().__init__(parts[0].grid, found)
        owners, own_ids = spread(np.array([len(part.chunks) for part in parts]))
        self._parts, self._owners, self._own_ids = parts, owners[found.order], own_ids[found.order]

    def regions(self, ids: Array) -> Iterator[Region]:
        slots, mentions = self.mentions(ids)
        slots, owners = np.arange(len(ids)) if slots is None else slots, self._owners[mentions]
        for owner in sorted(set(owners.tolist())):
            mine = owners == owner
            for region in self._parts[owner].regions(self._own_ids[mentions[mine]]):
                yield in_slots(region, slots[mine])
