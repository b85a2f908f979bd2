"""Reading and changing parts of a shard without touching its other chunks."""

import math
from collections.abc import Iterator
from contextlib import suppress
from operator import mul
from typing import Any, TypeAlias

import numpy as np

from codecjar._threads import for_each
from codecjar.engine.layout import ChunkLayout, Request, Task
from codecjar.engine.selection import as_ranges, bounding_box, project, with_all_axes
from codecjar.errors import CorruptDataError
from codecjar.pipeline.chain import Chain
from codecjar.pipeline.shard import ABSENT, Shard
from codecjar.spec import Array, Bytes

Part: TypeAlias = tuple[int, Any, Array]
"""A chunk's number in its shard, the selection within it, and the array that holds those values."""

Run: TypeAlias = tuple[int, int, list[tuple[int, int, Any, Array]]]
"""A range of bytes, and the offset, length, selection and target of each wanted chunk in it."""


class ShardLayout:
    """A shard of many chunks under each key."""

    def __init__(self, chain: Chain, shard: Shard) -> None:
        self.chain, self.shard, self.shape = chain, shard, chain.spec.shape
        self.inner = ChunkLayout(shard.inner, write_empty=shard.write_empty)
        self.fill, self.nbytes = self.inner.fill, self.inner.nbytes * shard.count
        self._strides = [math.prod(shard.grid[axis + 1 :]) for axis in range(len(shard.grid))]

    def read(self, data: Bytes | None, task: Task, request: Request) -> None:
        if data is None:
            self.inner.read(None, task, request)
            return
        view, reading = memoryview(data), ShardRead(self, task, request)
        runs = reading.plan(self.shard.index_bytes(view), len(view), longest=1 << 18)
        for_each(lambda run: reading.decode(view[run[0] : run[1]], run), runs, reading.run_bytes)
        reading.finish()

    def parts(self, ranges: list[range], array: Array, touched: Array | None = None) -> Iterator[Part]:
        """Split an array that holds `ranges` of the shard among the chunks, or among the `touched` ones."""
        strides, projections = self._strides, project(ranges, self.inner.shape, self.shape)
        flags = None if touched is None else iter(touched.reshape(-1).tolist())
        for coordinates, inside, outside, _ in projections:
            if flags is None or next(flags):
                yield sum(map(mul, coordinates, strides)), inside, array[outside]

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
        _, selection, place, complete = task
        inner = self.inner
        pieces: list[Bytes | None] = [None] * self.shard.count if old is None else self.shard.split(old)
        merged = not request.basic or request.field is not None
        if merged:
            ranges, shifted, touched = bounding_box(selection, inner.shape, self.shape)
            box = np.empty([len(axis) for axis in ranges], inner.dtype)
            parts = list(self.parts(ranges, box, touched))
            for_each(lambda part: np.copyto(part[2], inner.load(pieces[part[0]])), parts, inner.nbytes)
            request.assign(box, shifted, place)
        else:
            ranges, shape = as_ranges(selection, self.shape)
            parts = list(
                self.parts(ranges, with_all_axes(np.broadcast_to(request.view(place), shape), ranges))
            )

        def write_part(part: Part) -> None:
            number, inside, chunk = part
            rewrite = merged and pieces[number] is not None
            if chunk.shape != inner.shape:
                values, chunk, rewrite = chunk, inner.load(pieces[number]), pieces[number] is not None
                chunk[inside] = values
            rewrite = rewrite and not complete
            pieces[number] = inner.encode(chunk, lambda: self._extent(number, task, request), rewrite=rewrite)

        for_each(write_part, parts, inner.nbytes)
        return None if all(piece is None for piece in pieces) else self.shard.join(pieces)

    def _extent(self, number: int, task: Task, request: Request) -> tuple[int, ...] | None:
        inside = request.extent_of(task, self.shape)
        if inside is None:
            return None
        axes = zip(inside, np.unravel_index(number, self.shard.grid), self.inner.shape, strict=True)
        return tuple(min(edge, length - int(index) * edge) for length, index, edge in axes)


class ShardRead:
    """One task's read from a shard, in stages, between which the caller fetches bytes in its own way.

    Attributes:
        wants_all: The task touches every chunk.
        run_bytes: After `plan`, about how many decoded bytes one run gives.
    """

    def __init__(self, layout: ShardLayout, task: Task, request: Request) -> None:
        _, selection, self._place, _ = task
        self._layout, self._request, self._box = layout, request, None
        if request.basic:
            ranges, _ = as_ranges(selection, layout.shape)
            self._parts = list(layout.parts(ranges, with_all_axes(request.view(self._place), ranges)))
        else:
            ranges, self._shifted, touched = bounding_box(selection, layout.inner.shape, layout.shape)
            self._box = np.empty([len(axis) for axis in ranges], layout.inner.dtype)
            self._parts = list(layout.parts(ranges, self._box, touched))
        self.wants_all = len(self._parts) == layout.shard.count
        self.run_bytes = 0

    def plan(self, index_bytes: Bytes, size: int | None, *, longest: int) -> list[Run]:
        """Fill in the absent chunks, and group the others into runs of at most `longest` decoded bytes."""
        shard, inner = self._layout.shard, self._layout.inner
        index, wanted = shard.read_index(index_bytes), []
        for number, inside, view in self._parts:
            offset, length = index.item(number, 0), index.item(number, 1)
            if offset == length == ABSENT:
                view[...] = inner.fill.value
            else:
                shard.check_range(offset, length, size)
                wanted.append((offset, length, inside, view))
        wanted.sort(key=lambda piece: piece[0])
        runs: list[Run] = []
        most = max(1, longest // max(inner.nbytes, 1))
        for piece in wanted:
            start, stop = piece[0], piece[0] + piece[1]
            # Bridging a small gap saves a request, for at most half as many bytes again.
            if runs and len(runs[-1][2]) < most and start - runs[-1][1] < piece[1] // 2 + 1:
                first, last, pieces = runs.pop()
                pieces.append(piece)
                runs.append((first, max(last, stop), pieces))
            else:
                runs.append((start, stop, [piece]))
        self.run_bytes = inner.nbytes * len(wanted) // max(len(runs), 1)
        return runs

    def decode(self, data: Bytes | None, run: Run) -> None:
        """Decode a run, given its bytes."""
        start, stop, pieces = run
        view, read_part = memoryview(data or b""), self._layout.inner.read_part
        self._layout.shard.check_range(start, stop - start, start + len(view))
        for offset, length, inside, target in pieces:
            read_part(view[offset - start : offset - start + length], inside, target)

    def finish(self) -> None:
        if self._box is not None:
            self._request.put(self._place, self._box[self._shifted])


Layout: TypeAlias = ChunkLayout | ShardLayout


def layout_for(chain: Chain, *, write_empty: bool) -> Layout:
    """A shard is read and written in parts only if no other codec wraps it."""
    step = chain.serializer.step
    if isinstance(step, Shard) and not chain.filters and not chain.on_bytes:
        return ShardLayout(chain, step)
    return ChunkLayout(chain, write_empty=write_empty)
