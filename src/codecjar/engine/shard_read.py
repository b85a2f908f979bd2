"""One task's read from a shard, in stages, between which the caller fetches bytes in its own way."""

from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from codecjar._threads import BATCH_BYTES, for_each
from codecjar.engine.layout import Request, Task
from codecjar.engine.selection import as_ranges, bounding_box, cells, with_all_axes, within_one
from codecjar.engine.shards import Layout, ShardLayout
from codecjar.pipeline.shard import ABSENT
from codecjar.spec import Array, Bytes

Run: TypeAlias = tuple[int, int, list[tuple[int, int, int]]]
"""A range of bytes, and each wanted chunk in it: its offset, length, and position among those wanted."""

_FEW_RUNS = 4
_MOST_BRIDGED = 4 << 20


class ShardRead:
    """Call `plan` with the index, `decode` with each run's bytes, and then `finish`.

    Attributes:
        wants_all: The task touches every chunk.
    """

    def __init__(self, layout: ShardLayout, task: Task, request: Request) -> None:
        _, selection, self._place, _ = task
        self._layout, self._request = layout, request
        self._box: Array | None = None
        self._grid: Array | None = None
        self._targets: list[tuple[Any, Array]] = []
        if request.basic:
            ranges, touched = as_ranges(selection, layout.shape)[0], None
            array = with_all_axes(request.view(self._place), ranges)
        else:
            ranges, self._shifted, touched = bounding_box(selection, layout.inner.shape, layout.shape)
            array = self._box = np.empty([len(axis) for axis in ranges], layout.inner.dtype)
        if touched is None and (blocks := layout.blocks(ranges, array)):
            self._grid, self._numbers = blocks
        else:
            self._numbers = []
            for number, inside, view in layout.parts(ranges, array, touched):
                self._numbers.append(number)
                self._targets.append((inside, view))
        self.wants_all = len(self._numbers) == layout.shard.count

    def plan(self, index_bytes: Bytes, size: int | None, *, longest: int) -> list[Run]:
        """Fill in the absent chunks, and group the others into runs of at most `longest` decoded bytes."""
        shard, wanted, absent = self._layout.shard, [], []
        index = shard.read_index(index_bytes)
        for position, number in enumerate(self._numbers):
            offset, length = index.item(number, 0), index.item(number, 1)
            if offset == length == ABSENT:
                absent.append(position)
            else:
                shard.check_range(offset, length, size)
                wanted.append((offset, length, position))
        if absent:
            self._fill(absent)
        wanted.sort(key=itemgetter(0))
        most = max(1, longest // max(self._layout.inner.nbytes, 1))
        groups: list[list[tuple[int, int, int]]] = []
        stops: list[int] = []
        for piece in wanted:
            offset, length, _ = piece
            # Bridging a small gap saves a request, for at most half as many bytes again.
            if groups and offset - stops[-1] <= length // 2 and len(groups[-1]) < most:
                groups[-1].append(piece)
                stops[-1] = max(stops[-1], offset + length)
            else:
                groups.append([piece])
                stops.append(offset + length)
        return [(group[0][0], stop, group) for group, stop in zip(groups, stops, strict=True)]

    def decode(self, data: Bytes | None, run: Run) -> None:
        """Decode a run, given its bytes."""
        start, stop, pieces = run
        view, inner = memoryview(data or b""), self._layout.inner
        self._layout.shard.check_range(start, stop - start, start + len(view))
        pieces = sorted(pieces, key=itemgetter(2))
        found: list[Bytes] = [view[offset - start : offset - start + length] for offset, length, _ in pieces]
        if self._grid is None:
            inner.read_parts(found, [self._targets[piece[2]] for piece in pieces])
        else:
            index, shape = cells(self._grid, [piece[2] for piece in pieces])
            self._grid[index] = np.reshape(inner.chain.decode_many(found), shape)

    def finish(self) -> None:
        if self._box is not None:
            self._request.put(self._place, self._box[self._shifted])

    def run_blocking(self, read: Any, size: int) -> None:
        """Go through all the stages, with a function from an offset and a length to the shard's bytes."""
        shard = self._layout.shard
        runs = self.plan(read(shard.index_offset(size), shard.index_size), size, longest=BATCH_BYTES)
        if len(runs) == 1:
            self.decode(read(runs[0][0], runs[0][1] - runs[0][0]), runs[0])
        elif runs:
            each = self._layout.inner.nbytes * sum(len(run[2]) for run in runs) // len(runs)
            for_each(lambda run: self.decode(read(run[0], run[1] - run[0]), run), runs, each)
        self.finish()

    def _fill(self, positions: list[int]) -> None:
        if self._grid is not None:
            self._grid[cells(self._grid, positions)[0]] = self._layout.fill.value
            return
        for position in positions:
            self._targets[position][1][...] = self._layout.fill.value


def fewer_runs(runs: list[Run]) -> list[Run]:
    """Bridge the smallest gaps between many runs, where requests are slow. At most doubles the bytes."""
    if len(runs) <= _FEW_RUNS:
        return runs
    spare, bridged = min(sum(stop - start for start, stop, _ in runs), _MOST_BRIDGED), set()
    for gap, position in sorted((runs[i][0] - runs[i - 1][1], i) for i in range(1, len(runs))):
        if gap > 0 and (spare := spare - gap) >= 0:  # runs that touch were split for their length
            bridged.add(position)
    result: list[Run] = []
    for position, run in enumerate(runs):
        first = result.pop() if position in bridged else None
        result.append(run if first is None else (first[0], max(first[1], run[1]), first[2] + run[2]))
    return result


def read_one_chunk(layout: ShardLayout, file: Any, task: Task, request: Request) -> bool:
    """Read a basic selection from an open shard file without a plan, if it lies in a single chunk."""
    ranges, shard = as_ranges(task[1], layout.shape)[0], layout.shard
    if (one := within_one(ranges, layout.inner.shape)) is None:
        return False
    index = shard.read_index(file.read(shard.index_offset(file.size), shard.index_size))
    offset, length = index[layout.number(one[0])].tolist()
    view = with_all_axes(request.view(task[2]), ranges)
    if offset == length == ABSENT:
        view[...] = layout.fill.value
    else:
        shard.check_range(offset, length, file.size)
        layout.inner.read_part(file.read(offset, length), one[1], view)
    return True


def read_key(layout: Layout, data: Bytes | None, task: Task, request: Request) -> None:
    """Decode all of a key's bytes into the task's part of the caller's array."""
    if not isinstance(layout, ShardLayout):
        layout.read(data, task, request)
    elif data is None:
        layout.inner.read(None, task, request)
    else:
        view = memoryview(data)
        ShardRead(layout, task, request).run_blocking(
            lambda start, length: view[start : start + length], len(view)
        )
