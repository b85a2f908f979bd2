"""A shard as a grid of chunks, of which a write changes only those that it touches."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import mul
from typing import Any, TypeAlias

import numpy as np

from codecjar._threads import for_each, in_batches
from codecjar.engine.layout import SMALL_CHUNK, ChunkLayout, Request, Task
from codecjar.engine.selection import as_blocks, as_ranges, bounding_box, cells, project, with_all_axes
from codecjar.errors import CorruptDataError
from codecjar.pipeline.chain import Chain
from codecjar.pipeline.shard import Shard
from codecjar.spec import Array, Bytes

Part: TypeAlias = tuple[int, Any, Array]
"""A chunk's number in its shard, the selection within it, and the array that holds those values."""


class ShardLayout:
    """A shard of many chunks under each key."""

    def __init__(self, chain: Chain, shard: Shard) -> None:
        self.chain, self.shard, self.shape = chain, shard, chain.spec.shape
        self.inner = ChunkLayout(shard.inner, write_empty=shard.write_empty)
        self.fill, self.nbytes = self.inner.fill, self.inner.nbytes * shard.count
        self._strides = [math.prod(shard.grid[axis + 1 :]) for axis in range(len(shard.grid))]

    def number(self, coordinates: tuple[int, ...]) -> int:
        return int(sum(map(mul, coordinates, self._strides)))

    def parts(self, ranges: list[range], array: Array, touched: Array | None = None) -> Iterator[Part]:
        """Split an array that holds `ranges` of the shard among the chunks, or among the `touched` ones."""
        projections = project(ranges, self.inner.shape, self.shape)
        flags = None if touched is None else iter(touched.reshape(-1).tolist())
        for coordinates, inside, outside, _ in projections:
            if flags is None or next(flags):
                yield self.number(coordinates), inside, array[outside]

    def blocks(self, ranges: list[range], array: Array) -> tuple[Array, list[int]] | None:
        """For several whole, small chunks: view the array as a grid of them, and number them in the shard.

        One NumPy call then moves a whole batch, where `parts` takes several steps for each chunk.
        """
        edges = self.inner.shape
        if (
            self.inner.nbytes > SMALL_CHUNK
            or array.size <= self.inner.chain.spec.size
            or array.dtype.hasobject
        ):
            return None
        if (grid := as_blocks(array, ranges, edges)) is None:
            return None
        box = [
            np.arange(axis.start // edge, axis.stop // edge) for axis, edge in zip(ranges, edges, strict=True)
        ]
        return grid, np.ravel_multi_index(np.ix_(*box), self.shard.grid).reshape(-1).tolist()

    def keeps_old(self, task: Task, request: Request) -> bool:
        # Like zarr, keep what a shard holds beyond the array's end: it comes back if the array grows again.
        return not task[3] or request.extent_of(task, self.shape) != self.shape

    def write(self, old: Bytes | None, task: Task, request: Request) -> Bytes | None:
        if old is not None and task[3]:
            with suppress(CorruptDataError):  # writing all of its values must still repair a shard
                return self._write(old, task, request)
            old = None
        return self._write(old, task, request)

    def _write(self, old: Bytes | None, task: Task, request: Request) -> Bytes | None:
        _, selection, place, _ = task
        inner = self.inner
        pieces: list[Bytes | None] = [None] * self.shard.count if old is None else self.shard.split(old)
        if request.basic and request.field is None:
            ranges, shape = as_ranges(selection, self.shape)
            values = with_all_axes(np.broadcast_to(request.view(place), shape), ranges)
            if blocks := self.blocks(ranges, values):
                self._write_blocks(pieces, *blocks)
            else:
                self._write_parts(pieces, self.parts(ranges, values), task, request, merged=False)
        else:
            ranges, shifted, touched = bounding_box(selection, inner.shape, self.shape)
            box = np.empty([len(axis) for axis in ranges], inner.dtype)
            parts = list(self.parts(ranges, box, touched))
            for_each(lambda part: np.copyto(part[2], inner.load(pieces[part[0]])), parts, inner.nbytes)
            request.assign(box, shifted, place)
            self._write_parts(pieces, parts, task, request, merged=True)
        return None if all(piece is None for piece in pieces) else self.shard.join(pieces)

    def _write_blocks(self, pieces: list[Bytes | None], grid: Array, numbers: list[int]) -> None:
        def write_batch(positions: list[int]) -> None:
            chunks = np.ascontiguousarray(grid[cells(grid, positions)[0]]).reshape(-1, *self.inner.shape)
            for position, piece in zip(positions, self.inner.encode_whole(list(chunks)), strict=True):
                pieces[numbers[position]] = piece

        in_batches(write_batch, range(len(numbers)), self.inner.nbytes)

    def _write_parts(
        self, pieces: list[Bytes | None], parts: Iterable[Part], task: Task, request: Request, *, merged: bool
    ) -> None:
        """Encode parts into `pieces`. `merged` says that they already include the chunks' present values."""
        inner = self.inner

        def write_part(part: Part) -> None:
            number, inside, chunk = part
            partial = chunk.shape != inner.shape
            if partial:
                values, chunk = chunk, inner.load(pieces[number])
                chunk[inside] = values
            old = pieces[number] if (partial or merged) and not task[3] else None
            pieces[number] = inner.encode(chunk, lambda: self._extent(number, task, request), old)

        for_each(write_part, parts, inner.nbytes)

    def _extent(self, number: int, task: Task, request: Request) -> tuple[int, ...] | None:
        inside = request.extent_of(task, self.shape)
        if inside is None:
            return None
        axes = zip(inside, np.unravel_index(number, self.shard.grid), self.inner.shape, strict=True)
        return tuple(min(edge, length - int(index) * edge) for length, index, edge in axes)


Layout: TypeAlias = ChunkLayout | ShardLayout


def layout_for(chain: Chain, *, write_empty: bool) -> Layout:
    """A shard is read and written in parts only if no other codec wraps it."""
    step = chain.serializer.step
    if isinstance(step, Shard) and not chain.filters and not chain.on_bytes:
        return ShardLayout(chain, step)
    return ChunkLayout(chain, write_empty=write_empty)
