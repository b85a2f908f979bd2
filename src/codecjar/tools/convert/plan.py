"""How one array is converted: the cheapest strategy that fits the memory, and its stages."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from codecjar._backports import batched, ceil_div
from codecjar._threads import thread_count
from codecjar.core.value_checks import has_same_bits
from codecjar.engine.grid import chunk_grid_shape, grid_positions
from codecjar.errors import CorruptDataError
from codecjar.spec import Array, Shape
from codecjar.stores.location import StoreLocation
from codecjar.tools.convert.rechunk import MAX_OBJECTS_PER_TASK, RechunkPlan, mean_overlap_count, plan_rechunk
from codecjar.tools.convert.tasks import (
    Block,
    BlockReader,
    CopyJob,
    EncodeJob,
    IntermediateJob,
    ReshardJob,
    Task,
)
from codecjar.tools.convert.temp_store import IntermediateArray
from codecjar.tools.convert.writer import TargetArray, WriteStatistics
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.listing import (
    BoundingBoxes,
    find_stored_boxes,
    iter_positions,
    positions_to_array,
)
from codecjar.tools.executors import TaskRunner
from codecjar.tools.formatting import format_size
from codecjar.tools.memory_budget import (
    MemoryBudget,
    element_bytes,
    max_block_bytes,
    overhead_factor,
    task_memory_bytes,
    text_size_factor,
    working_memory,
)
from codecjar.tools.results import Progress, Stage

_WORTH_GROWING = 4
"""Larger blocks are faster, but in a sparse array only if they aren't many times as empty."""


@dataclass(frozen=True)
class Constraints:
    """What is asked of one array.

    Attributes:
        keeps_codecs: Its codecs are the source's, perhaps in another format's spelling.
        is_exact: No value may change, whatever the codecs say of themselves.
        bound: The most that a value may change, in physical units.
    """

    keeps_codecs: bool
    is_exact: bool
    bound: float


class ConversionStrategy:
    """Works out, without writing, how to make each key of the target what the source implies.

    Attributes:
        kind: `"copy"` for keys as they are, `"regroup"` for encoded chunks, `"encode"`, or `"nothing"`.
        boxes: What the source has stored, if it is sparse.
        rechunk_plan: The blocks of each stage, if values are encoded.
        unit: The bytes of the larger of the old and the new chunks.
        working: What the codecs need besides, for each chunk that is being coded.
        coders: How many chunks one task may code at once.
        room: The most bytes of values to hold at once.

    Raises:
        ConfigError: That cannot be done within the memory.
    """

    def __init__(
        self,
        source: StoredArray,
        planned: StoredArray,
        target: StoreLocation,
        temporary: StoreLocation,
        budget: MemoryBudget,
        constraints: Constraints,
    ) -> None:
        self.source, self.planned, self.place, self.temporary = source, planned, target, temporary
        self.constraints, self.budget, self.shape = constraints, budget, planned.array.shape
        self.kind, self.boxes, self.rechunk_plan = "nothing", None, RechunkPlan((), ())
        if not planned.object_count:
            return
        # Without a fill value, the specification doesn't say what a missing chunk holds. Readers give zeros
        # in practice, which is relied on only where storing them all could take for ever.
        is_undefined = planned.array.fill_value is None and source.array.fill_value is not None
        if is_undefined and (source.array.fill_value or find_stored_boxes(source) is None):
            planned.write_empty_chunks()
        self.old, self.new = old, new = source.layout(), planned.layout()
        self.is_remote = source.location.is_remote or target.is_remote or temporary.is_remote
        self.same_fill = new.fill.matches_all(old.fill.value.reshape(1)) and not new.write_empty
        self.boxes = (
            find_stored_boxes(source) if self.same_fill and planned.object_shape is not None else None
        )
        text = text_size_factor(source, budget, math.prod(new.chunk_shape))
        self.weight = text * overhead_factor(old, new)
        self.unit = max(old.chunk_bytes, new.chunk_bytes) * text
        name = source.path or "the array"
        reason, can_use_smaller = (
            f"{name} has chunks of {format_size(self.unit)}",
            new.chunk_bytes > old.chunk_bytes,
        )
        least = task_memory_bytes(0, self.unit, is_remote=self.is_remote)
        self.budget = budget.require_at_least(least, reason, can_use_smaller=can_use_smaller)
        if new.shard is not None:
            whole = 0 if target.local_path() is not None else 2 * self._largest_shard() * text
            shards = f"{name} has shards of {format_size(new.object_bytes * text)}"
            if whole:
                shards += ", and only a folder takes one in parts"
            self.budget = self.budget.require_at_least(whole + 4 * new.shard.index_size, shards)
        self.room = max_block_bytes(self.budget.total, self.unit, is_remote=self.is_remote)
        self.kind, self.working, self.coders = self._cheapest(text), 0, thread_count()
        if self.kind != "encode":
            return
        self.working = max(working_memory(old, encoding=False), working_memory(new, encoding=True))
        if self.working:
            reason += f" and codecs that take {format_size(self.working)} more to work on one"
            self.budget = self.budget.require_at_least(least + self.working, reason)
            self.coders = max(1, min(self.coders, self.budget.total // 2 // self.working))
            left = self.budget.total - self.coders * self.working
            self.room = max_block_bytes(left, self.unit, is_remote=self.is_remote)
        self.rechunk_plan = self._best_route()

    def _largest_shard(self) -> int:
        """Return the bytes of values in the fullest one, since nothing tells how well they will compress."""
        new = self.new
        per_shard = chunk_grid_shape(new.object_shape, new.chunk_shape)
        if self.boxes is None:
            return (
                math.prod(map(min, chunk_grid_shape(self.shape, new.chunk_shape), per_shard))
                * new.chunk_bytes
            )
        keys = self.boxes.overlapping_blocks(new.chunk_shape) // per_shard
        return int(np.unique(keys, axis=0, return_counts=True)[1].max(initial=0)) * new.chunk_bytes

    def _cheapest(self, text_size_factor: int) -> str:
        old, new, source = self.old, self.new, self.source
        if (source.object_shape is None) != (self.planned.object_shape is None):
            return "encode"
        is_alike = old.chain.signature == new.chain.signature or self._reads_the_same()
        same_keys = old.object_chain.signature == new.object_chain.signature or (
            is_alike and old.shard is new.shard is None
        )
        is_small = (
            new.shard is None or 2 * (new.object_bytes * text_size_factor + new.shard.index_size) <= self.room
        )
        if same_keys and self.same_fill and (is_small or not source.object_shape):
            return "copy"
        is_nested = all(
            max(pair) % min(pair) == 0 for pair in zip(old.object_shape, new.object_shape, strict=True)
        )
        return "regroup" if is_alike and is_nested else "encode"

    def _reads_the_same(self) -> bool:
        """Say whether another library's codecs, spelt for the other format, read a chunk the same."""
        old, new, source = self.old, self.new, self.source
        if not self.constraints.keeps_codecs or old.chain.is_native or old.chunk_shape != new.chunk_shape:
            return False
        for at in source.candidate_positions():
            if (data := source.location.get([source.key(at)])[0]) is not None:
                for piece in [data] if old.shard is None else old.shard.split(data).values():
                    try:
                        return has_same_bits(old.chain.decode(piece), new.chain.decode(piece))
                    except CorruptDataError:
                        return False
        return False

    def _best_route(self) -> RechunkPlan:
        shapes, itemsize = (
            (self.old.chunk_shape, self.new.chunk_shape, self.new.object_shape),
            self.itemsize(),
        )
        plan = partial(plan_rechunk, self.shape, *shapes, self.room // itemsize, itemsize)
        large = plan(grow=True)
        if self.boxes is None:
            return large
        small = plan(grow=False)
        return large if self._cells_moved(large) <= _WORTH_GROWING * self._cells_moved(small) else small

    def itemsize(self) -> int:
        return element_bytes(self.new) * self.weight

    def occupied(self, edges: Shape, also: BoundingBoxes | None = None) -> Array | None:
        """Return the blocks of `object_shape` that hold anything of the source or of `also`. `None` means all."""
        return None if self.boxes is None else self.boxes.concatenate(also).overlapping_blocks(edges)

    def occupied_count(self, edges: Shape, also: BoundingBoxes | None = None) -> int:
        return self.count(self.occupied(edges, also), edges)

    def _cells_moved(self, candidate: RechunkPlan) -> int:
        return sum(self.occupied_count(edges) * math.prod(edges) for edges in candidate.blocks)

    def count(self, rows: Array | None, edges: Shape) -> int:
        return math.prod(chunk_grid_shape(self.shape, edges)) if rows is None else len(rows)


_BATCH_BYTES, _REMOTE_BATCH_BYTES = 2 << 20, 16 << 20


class _Step(NamedTuple):
    """A stage as it runs: its job, its tasks, and how many of those make a batch."""

    stage: Stage
    job: Callable[[Any], WriteStatistics]
    tasks: Iterator[Any]
    batch_length: int


def describe_stages(way: ConversionStrategy) -> tuple[Stage, ...]:
    return tuple(step.stage for step in _steps(way, "new"))


def run_stages(
    way: ConversionStrategy, mode: str, runner: TaskRunner, progress: Progress | None
) -> WriteStatistics:
    """`mode` is as for `TargetArray`."""
    total, steps, count = WriteStatistics(), _steps(way, mode), way.planned.object_count

    def take(number: int, finished: Iterator[int], done: WriteStatistics) -> None:
        total.add(done)
        if progress:
            share = (number + min(next(finished) / max(steps[number].stage.tasks, 1), 1)) / len(steps)
            progress(way.source.path, round(share * count), count)

    for number, (stage, job, tasks, length) in enumerate(steps):
        work = stage.nbytes // max(stage.tasks, 1)
        # Each thread's heap stays as large as it has ever been, holes included, so allow one more chunk.
        max_concurrent = way.budget.total // (stage.memory + way.unit)
        runner.run(
            job,
            batched(tasks, length),
            work,
            partial(take, number, itertools.count(1)),
            max_concurrent=max_concurrent,
        )
        if number > 0:
            way.temporary.clear(str(number - 1))
    return total


def _steps(way: ConversionStrategy, mode: str) -> list[_Step]:
    if way.kind == "nothing":
        return []
    # What an earlier run has stored must be looked at too.
    present = None
    if way.boxes is not None and mode != "new":
        rows = positions_to_array(way.planned.list_stored_positions(way.place), len(way.shape))
        present = BoundingBoxes.of(rows, way.new.object_shape, way.shape)
    target = TargetArray(way.place, way.planned, mode, way.room // 4)
    if way.kind == "copy":
        return [_copying_step(way, target, present)]
    if way.kind == "regroup":
        return [_regrouping_step(way, target, present)]
    return _encoding_steps(way, target, present)


def _step(
    way: ConversionStrategy,
    action: str,
    job: Any,
    tasks: Iterator[Any],
    count: int,
    edges: Shape,
    held: int,
    requests: float,
) -> _Step:
    """Describe a stage of `count` tasks, each over `object_shape`, that hold `held` bytes of values at once."""
    nbytes = math.prod(edges) * way.itemsize()
    most = min(_REMOTE_BATCH_BYTES if way.is_remote else _BATCH_BYTES, way.room // 2)
    keys = math.prod(chunk_grid_shape(edges, way.new.object_shape))
    length = max(1, min(MAX_OBJECTS_PER_TASK // keys, most // max(nbytes, 1)))
    memory = task_memory_bytes(held * length, way.unit, is_remote=way.is_remote)
    memory = min(memory + way.coders * way.working, way.budget.total)
    moved = math.prod(way.shape) * way.itemsize() if way.boxes is None else count * held
    stage = Stage(action, ceil_div(count, length), max(memory, 1), moved, round(requests))
    return _Step(stage, job, tasks, length)


def _copying_step(way: ConversionStrategy, target: TargetArray, present: BoundingBoxes | None) -> _Step:
    edges = way.new.object_shape
    rows = way.occupied(edges, present)
    count = way.planned.object_count if rows is None else len(rows)
    tasks = grid_positions(way.planned.grid) if rows is None else iter_positions(rows)
    job, held = CopyJob(way.source, target), math.prod(edges) * way.itemsize()
    return _step(way, "copy keys", job, tasks, count, edges, held, 3 * count)


def _regrouping_step(way: ConversionStrategy, target: TargetArray, present: BoundingBoxes | None) -> _Step:
    old, new = way.old, way.new
    edges, absent = tuple(map(max, old.object_shape, new.object_shape)), None
    if not way.same_fill:
        encoded = new.encode(np.array(old.fill_value_chunks(1), new.dtype), [None], lambda _: None, str)[0]
        absent = None if encoded is None else bytes(encoded)
    rows, is_sparse = way.occupied(old.object_shape), way.boxes is not None
    new_keys = way.occupied_count(new.object_shape)
    if present is not None and new.shard is None:
        # A key that an earlier run has stored, and the source lacks, is found only by visiting all.
        is_sparse = way.occupied_count(new.object_shape, present) == new_keys
        rows = way.occupied(old.object_shape, present)
    most = min(way.room // 2, _REMOTE_BATCH_BYTES) // way.weight
    job = ReshardJob(way.source, target, edges, absent, most, is_sparse)
    tasks, count = _last_tasks(way, edges, old.object_shape, rows, None, present)
    held = min(math.prod(edges) * way.itemsize(), way.room)
    requests = way.count(rows, old.object_shape) + 2 * new_keys
    return _step(way, "regroup chunks", job, tasks, count, edges, held, requests)


def _encoding_steps(
    way: ConversionStrategy, target: TargetArray, present: BoundingBoxes | None
) -> list[_Step]:
    (blocks, task), shape, itemsize = way.rechunk_plan, way.shape, way.itemsize()
    occupied = [way.occupied(edges) for edges in blocks[:-1]]
    occupied.append(way.occupied(blocks[-1], present if way.new.shard is None else None))
    steps, previous = [], None
    for number, (edges, rows) in enumerate(zip(blocks, occupied, strict=True)):
        reader = BlockReader(way.source, edges, previous, way.coders)
        held, count = math.prod(edges) * itemsize, way.count(rows, edges)
        sources, before = None, way.old.object_shape if previous is None else previous.write_block_shape
        if previous is not None and rows is not None and (earlier := occupied[number - 1]) is not None:
            sources = _sources(BoundingBoxes.of(earlier, before, shape), earlier, edges, rows)
        reads = (
            count
            * mean_overlap_count(edges, before, shape)
            * (1 if previous is None and way.old.shard is None else 2)
        )
        if number < len(blocks) - 1:
            previous = IntermediateArray(way.temporary, number, shape, edges, blocks[number + 1])
            passing, tasks = IntermediateJob(reader, previous), _blocks(way, edges, rows, sources)
            steps.append(
                _step(way, "to the intermediate store", passing, tasks, count, edges, held, reads + count)
            )
            continue
        # A shard that is larger than its block waits in what memory that leaves, or else in a file.
        waiting = 0
        if way.new.shard is not None:
            waiting = min(math.prod(task) * itemsize, max(way.room - held, held // 4))
        target = replace(target, max_buffer_bytes=max(waiting, min(way.room // 4, _BATCH_BYTES)))
        spare = task_memory_bytes(held, way.unit, is_remote=way.is_remote) - held
        spare = max(spare, min(way.room // 16, _BATCH_BYTES // 8))  # lets tiny chunks go in stacks
        job = EncodeJob(
            reader, target, task, spare // way.weight, way.constraints.is_exact, way.constraints.bound
        )
        last, tasks_count = _last_tasks(way, task, edges, rows, sources, present)
        writes = 2 * way.occupied_count(way.new.object_shape)
        step = _step(way, "encode", job, last, tasks_count, task, held + waiting, reads + writes)
        if rows is not None:
            step = step._replace(stage=replace(step.stage, nbytes=count * held))
        steps.append(step)
    return steps


def _blocks(
    way: ConversionStrategy, edges: Shape, rows: Array | None, sources: dict[Shape, list[Shape]] | None
) -> Iterator[Block]:
    found = grid_positions(chunk_grid_shape(way.shape, edges)) if rows is None else iter_positions(rows)
    return (Block(at, None if sources is None else tuple(sources.get(at, ()))) for at in found)


def _last_tasks(
    way: ConversionStrategy,
    edges: Shape,
    block: Shape,
    rows: Array | None,
    sources: dict[Shape, list[Shape]] | None,
    present: BoundingBoxes | None,
) -> tuple[Iterator[Task], int]:
    """Return the tasks over `object_shape` that hold the blocks in `rows`, or a stored key, and their number."""
    if rows is None:
        return map(Task, grid_positions(chunk_grid_shape(way.shape, edges))), way.count(None, edges)
    owners = rows * block // edges
    order = np.lexsort(owners.T[::-1])
    every = BoundingBoxes.of(rows, block, way.shape).concatenate(present).overlapping_blocks(edges)

    def tasks() -> Iterator[Task]:
        pairs = zip(iter_positions(owners[order]), _blocks(way, block, rows[order], sources), strict=True)
        groups = itertools.groupby(pairs, lambda pair: pair[0])
        group = next(groups, None)
        for at in iter_positions(every):
            if group is None or group[0] != at:
                yield Task(at, ())
            else:
                yield Task(at, tuple(pair[1] for pair in group[1]))
                group = next(groups, None)

    return tasks(), len(every)


def _sources(boxes: BoundingBoxes, earlier: Array, edges: Shape, wanted: Array) -> dict[Shape, list[Shape]]:
    """Return, for the `wanted` blocks of `object_shape`, which of the `earlier` stage's blocks they meet."""
    found: dict[Shape, list[Shape]] = {at: [] for at in iter_positions(wanted)}
    for numbers, blocks in boxes.iter_overlaps(edges):
        for source, at in zip(iter_positions(earlier[numbers]), iter_positions(blocks), strict=True):
            if at in found:
                found[at].append(source)
    return found
