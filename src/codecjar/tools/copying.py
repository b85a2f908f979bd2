"""One array's way from the source to the target: its stages, and their tasks."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from codecjar._iteration import batched, ceil_div
from codecjar.engine.grid import every_cell
from codecjar.spec import Array
from codecjar.tools import jobs
from codecjar.tools.approach import Approach
from codecjar.tools.budget import task_bytes
from codecjar.tools.intermediate import Intermediate
from codecjar.tools.jobs import Block, Task
from codecjar.tools.occupancy import Boxes, rows_of, tuples_of
from codecjar.tools.rechunking import MOST_KEYS, Shape, grid_of, pieces
from codecjar.tools.report import Progress, Stage
from codecjar.tools.running import Runner
from codecjar.tools.sink import Done, Target

_BATCH_BYTES, _REMOTE_BATCH_BYTES = 2 << 20, 16 << 20


class _Step(NamedTuple):
    """A stage as it runs: its job, its tasks, and how many of those make a batch."""

    stage: Stage
    job: Callable[[Any], Done]
    tasks: Iterator[Any]
    batch_length: int


def stages_of(way: Approach) -> tuple[Stage, ...]:
    return tuple(step.stage for step in _steps(way, "new"))


def run_stages(way: Approach, mode: str, runner: Runner, progress: Progress | None) -> Done:
    """`mode` is as for `Target`."""
    total, steps, count = Done(), _steps(way, mode), way.planned.count

    def take(number: int, finished: Iterator[int], done: Done) -> None:
        total.add(done)
        if progress:
            share = (number + min(next(finished) / max(steps[number].stage.tasks, 1), 1)) / len(steps)
            progress(way.source.path, round(share * count), count)

    for number, (stage, job, tasks, length) in enumerate(steps):
        work = stage.nbytes // max(stage.tasks, 1)
        # Each thread's heap stays as large as it has ever been, holes included, so allow one more chunk.
        at_once = way.budget.total // (stage.memory + way.unit)
        runner.run(
            job, batched(tasks, length), work, partial(take, number, itertools.count(1)), at_once=at_once
        )
        if number > 0:
            way.temporary.clear(str(number - 1))
    return total


def _steps(way: Approach, mode: str) -> list[_Step]:
    if way.kind == "nothing":
        return []
    # What an earlier run has stored must be looked at too.
    present = None
    if way.boxes is not None and mode != "new":
        rows = rows_of(way.planned.listed_in(way.place), len(way.shape))
        present = Boxes.of(rows, way.new.key_shape, way.shape)
    target = Target(way.place, way.planned, mode, way.room // 4)
    if way.kind == "copy":
        return [_copying_step(way, target, present)]
    if way.kind == "regroup":
        return [_regrouping_step(way, target, present)]
    return _encoding_steps(way, target, present)


def _step(
    way: Approach,
    action: str,
    job: Any,
    tasks: Iterator[Any],
    count: int,
    edges: Shape,
    held: int,
    requests: float,
) -> _Step:
    """Describe a stage of `count` tasks, each over `edges`, that hold `held` bytes of values at once."""
    nbytes = math.prod(edges) * way.itemsize()
    most = min(_REMOTE_BATCH_BYTES if way.is_remote else _BATCH_BYTES, way.room // 2)
    keys = math.prod(grid_of(edges, way.new.key_shape))
    length = max(1, min(MOST_KEYS // keys, most // max(nbytes, 1)))
    memory = task_bytes(held * length, way.unit, is_remote=way.is_remote)
    memory = min(memory + way.coders * way.working, way.budget.total)
    moved = math.prod(way.shape) * way.itemsize() if way.boxes is None else count * held
    stage = Stage(action, ceil_div(count, length), max(memory, 1), moved, round(requests))
    return _Step(stage, job, tasks, length)


def _copying_step(way: Approach, target: Target, present: Boxes | None) -> _Step:
    edges = way.new.key_shape
    rows = way.occupied(edges, present)
    count = way.planned.count if rows is None else len(rows)
    tasks = every_cell(way.planned.grid) if rows is None else tuples_of(rows)
    job, held = jobs.CopyKeys(way.source, target), math.prod(edges) * way.itemsize()
    return _step(way, "copy keys", job, tasks, count, edges, held, 3 * count)


def _regrouping_step(way: Approach, target: Target, present: Boxes | None) -> _Step:
    old, new = way.old, way.new
    edges, absent = tuple(map(max, old.key_shape, new.key_shape)), None
    if not way.same_fill:
        encoded = new.encode(np.array(old.absent(1), new.dtype), [None], lambda _: None, str)[0]
        absent = None if encoded is None else bytes(encoded)
    rows, is_sparse = way.occupied(old.key_shape), way.boxes is not None
    new_keys = way.occupied_count(new.key_shape)
    if present is not None and new.shard is None:
        # A key that an earlier run has stored, and the source lacks, is found only by visiting all.
        is_sparse = way.occupied_count(new.key_shape, present) == new_keys
        rows = way.occupied(old.key_shape, present)
    most = min(way.room // 2, _REMOTE_BATCH_BYTES) // way.weight
    job = jobs.Regroup(way.source, target, edges, absent, most, is_sparse)
    tasks, count = _last_tasks(way, edges, old.key_shape, rows, None, present)
    held = min(math.prod(edges) * way.itemsize(), way.room)
    requests = way.count(rows, old.key_shape) + 2 * new_keys
    return _step(way, "regroup chunks", job, tasks, count, edges, held, requests)


def _encoding_steps(way: Approach, target: Target, present: Boxes | None) -> list[_Step]:
    (blocks, task), shape, itemsize = way.route, way.shape, way.itemsize()
    occupied = [way.occupied(edges) for edges in blocks[:-1]]
    occupied.append(way.occupied(blocks[-1], present if way.new.shard is None else None))
    steps, previous = [], None
    for number, (edges, rows) in enumerate(zip(blocks, occupied, strict=True)):
        reader = jobs.Reader(way.source, edges, previous, way.coders)
        held, count = math.prod(edges) * itemsize, way.count(rows, edges)
        sources, before = None, way.old.key_shape if previous is None else previous.written
        if previous is not None and rows is not None and (earlier := occupied[number - 1]) is not None:
            sources = _sources(Boxes.of(earlier, before, shape), earlier, edges, rows)
        reads = (
            count * pieces(edges, before, shape) * (1 if previous is None and way.old.shard is None else 2)
        )
        if number < len(blocks) - 1:
            previous = Intermediate(way.temporary, number, shape, edges, blocks[number + 1])
            passing, tasks = jobs.Pass(reader, previous), _blocks(way, edges, rows, sources)
            steps.append(
                _step(way, "to the intermediate store", passing, tasks, count, edges, held, reads + count)
            )
            continue
        # A shard that is larger than its block waits in what memory that leaves, or else in a file.
        waiting = 0
        if way.new.shard is not None:
            waiting = min(math.prod(task) * itemsize, max(way.room - held, held // 4))
        target = replace(target, held_bytes=max(waiting, min(way.room // 4, _BATCH_BYTES)))
        spare = task_bytes(held, way.unit, is_remote=way.is_remote) - held
        spare = max(spare, min(way.room // 16, _BATCH_BYTES // 8))  # lets tiny chunks go in stacks
        job = jobs.Recode(reader, target, task, spare // way.weight, way.demands.is_exact, way.demands.bound)
        last, tasks_count = _last_tasks(way, task, edges, rows, sources, present)
        writes = 2 * way.occupied_count(way.new.key_shape)
        step = _step(way, "encode", job, last, tasks_count, task, held + waiting, reads + writes)
        if rows is not None:
            step = step._replace(stage=replace(step.stage, nbytes=count * held))
        steps.append(step)
    return steps


def _blocks(
    way: Approach, edges: Shape, rows: Array | None, sources: dict[Shape, list[Shape]] | None
) -> Iterator[Block]:
    found = every_cell(grid_of(way.shape, edges)) if rows is None else tuples_of(rows)
    return (Block(at, None if sources is None else tuple(sources.get(at, ()))) for at in found)


def _last_tasks(
    way: Approach,
    edges: Shape,
    block: Shape,
    rows: Array | None,
    sources: dict[Shape, list[Shape]] | None,
    present: Boxes | None,
) -> tuple[Iterator[Task], int]:
    """Return the tasks over `edges` that hold the blocks in `rows`, or a stored key, and their number."""
    if rows is None:
        return map(Task, every_cell(grid_of(way.shape, edges))), way.count(None, edges)
    owners = rows * block // edges
    order = np.lexsort(owners.T[::-1])
    every = Boxes.of(rows, block, way.shape).joined(present).blocks(edges)

    def tasks() -> Iterator[Task]:
        pairs = zip(tuples_of(owners[order]), _blocks(way, block, rows[order], sources), strict=True)
        groups = itertools.groupby(pairs, lambda pair: pair[0])
        group = next(groups, None)
        for at in tuples_of(every):
            if group is None or group[0] != at:
                yield Task(at, ())
            else:
                yield Task(at, tuple(pair[1] for pair in group[1]))
                group = next(groups, None)

    return tasks(), len(every)


def _sources(boxes: Boxes, earlier: Array, edges: Shape, wanted: Array) -> dict[Shape, list[Shape]]:
    """Return, for the `wanted` blocks of `edges`, which of the `earlier` stage's blocks they meet."""
    found: dict[Shape, list[Shape]] = {at: [] for at in tuples_of(wanted)}
    for numbers, blocks in boxes.pairs(edges):
        for source, at in zip(tuples_of(earlier[numbers]), tuples_of(blocks), strict=True):
            if at in found:
                found[at].append(source)
    return found
