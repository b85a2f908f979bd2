"""One array's way from the source to the target: its stages, and their tasks."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from codecjar._iteration import batched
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
    """A stage as it runs: its job, what its tasks are, and how many of those make a batch."""

    stage: Stage
    job: Callable[[Any], Done]
    tasks: Callable[[], Iterator[Any]]
    batch_length: int


class Copy:
    """Describes or runs the stages that an approach implies."""

    def __init__(self, approach: Approach) -> None:
        self._way, self.planned, self.kind = approach, approach.planned, approach.kind

    @property
    def needs_temporary(self) -> bool:
        return len(self._way.route.blocks) > 1

    def stages(self) -> tuple[Stage, ...]:
        return tuple(step.stage for step in self._steps("new"))

    def run(self, mode: str, runner: Runner, progress: Progress | None) -> Done:
        """`mode` is as for `Target`."""
        total, steps, count = Done(), self._steps(mode), self.planned.count

        def take(number: int, finished: Iterator[int], done: Done) -> None:
            total.add(done)
            if progress:
                share = (number + min(next(finished) / max(steps[number].stage.tasks, 1), 1)) / len(steps)
                progress(self._way.source.path, round(share * count), count)

        for number, (stage, job, tasks, length) in enumerate(steps):
            work = stage.nbytes // max(stage.tasks, 1)
            # Each thread's heap stays as large as it has ever been, holes included, so allow one more chunk.
            at_once = self._way.budget.total // (stage.memory + self._way.unit)
            runner.run(
                job,
                batched(tasks(), length),
                work,
                partial(take, number, itertools.count(1)),
                at_once=at_once,
            )
            if number > 0:
                self._way.temporary.clear(str(number - 1))
        return total

    def _steps(self, mode: str) -> list[_Step]:
        if self.kind == "nothing":
            return []
        # What an earlier run has stored must be looked at too.
        present = None
        if self._way.boxes is not None and mode != "new":
            rows = rows_of(self.planned.listed_in(self._way.place), len(self._way.shape))
            present = Boxes.of(rows, self._way.new.key_shape, self._way.shape)
        target = Target(self._way.place, self.planned, mode, self._way.room // 4)
        if self.kind == "encode":
            return self._encoding_steps(target, present)
        return [
            self._copying_step(target, present)
            if self.kind == "copy"
            else self._regrouping_step(target, present)
        ]

    def _step(
        self,
        action: str,
        job: Any,
        tasks: Callable[[], Iterator[Any]],
        count: int,
        edges: Shape,
        held: int,
        requests: float,
    ) -> _Step:
        """Describe a stage of `count` tasks, each over `edges`, that hold `held` bytes of values at once."""
        nbytes = math.prod(edges) * self._way.itemsize()
        most = min(_REMOTE_BATCH_BYTES if self._way.is_remote else _BATCH_BYTES, self._way.room // 2)
        keys = math.prod(grid_of(edges, self._way.new.key_shape))
        length = max(1, min(MOST_KEYS // keys, most // max(nbytes, 1)))
        memory = task_bytes(held * length, self._way.unit, is_remote=self._way.is_remote)
        memory = min(memory + self._way.coders * self._way.working, self._way.budget.total)
        moved = math.prod(self._way.shape) * self._way.itemsize() if self._way.boxes is None else count * held
        return _Step(
            Stage(action, -(-count // length), max(memory, 1), moved, round(requests)), job, tasks, length
        )

    def _copying_step(self, target: Target, present: Boxes | None) -> _Step:
        edges, boxes = self._way.new.key_shape, self._way.boxes
        rows = None if boxes is None else (boxes.joined(present) if present else boxes).blocks(edges)
        count = self.planned.count if rows is None else len(rows)

        def tasks() -> Iterator[Shape]:
            return every_cell(self.planned.grid) if rows is None else tuples_of(rows)

        return self._step(
            "copy keys",
            jobs.CopyKeys(self._way.source, target),
            tasks,
            count,
            edges,
            math.prod(edges) * self._way.itemsize(),
            3 * count,
        )

    def _regrouping_step(self, target: Target, present: Boxes | None) -> _Step:
        old, new = self._way.old, self._way.new
        edges, absent = tuple(map(max, old.key_shape, new.key_shape)), None
        if not self._way.same_fill:
            encoded = new.encode(np.array(old.absent(1), new.dtype), [None], lambda _: None, str)[0]
            absent = None if encoded is None else bytes(encoded)
        # A key that an earlier run has stored, and the source lacks, is found only by visiting all.
        is_sparse = self._way.boxes is not None
        most = min(self._way.room // 2, _REMOTE_BATCH_BYTES) // self._way.weight
        job = jobs.Regroup(self._way.source, target, edges, absent, most, is_sparse)
        rows = self._way.occupied((old.key_shape,))[0]
        if present is not None and rows is not None and new.shard is None:
            job = replace(job, is_sparse=not self._has_strays(present))
            rows = self._way.boxes.joined(present).blocks(old.key_shape) if self._way.boxes else rows
        tasks, count = self._last_tasks(edges, old.key_shape, rows, None, present)
        held = min(math.prod(edges) * self._way.itemsize(), self._way.room)
        requests = self._way.count(rows, old.key_shape) + 2 * self._way.count(
            self._way.occupied((new.key_shape,))[0], new.key_shape
        )
        return self._step("regroup chunks", job, tasks, count, edges, held, requests)

    def _has_strays(self, present: Boxes) -> bool:
        assert self._way.boxes is not None
        edges = self._way.new.key_shape
        return len(self._way.boxes.joined(present).blocks(edges)) > len(self._way.boxes.blocks(edges))

    def _encoding_steps(self, target: Target, present: Boxes | None) -> list[_Step]:
        (blocks, task), shape, itemsize = self._way.route, self._way.shape, self._way.itemsize()
        occupied, steps, previous = self._way.occupied(blocks), [], None
        if present is not None and self._way.boxes is not None and self._way.new.shard is None:
            occupied[-1] = self._way.boxes.joined(present).blocks(blocks[-1])
        for number, (edges, rows) in enumerate(zip(blocks, occupied, strict=True)):
            reader, held, count = (
                jobs.Reader(self._way.source, edges, previous, self._way.coders),
                math.prod(edges) * itemsize,
                self._way.count(rows, edges),
            )
            sources, before = None, self._way.old.key_shape if previous is None else previous.written
            if previous is not None and (earlier := occupied[number - 1]) is not None:
                sources = _sources(Boxes.of(earlier, before, shape), earlier, edges, rows)
            reads = (
                count
                * pieces(edges, before, shape)
                * (1 if previous is None and self._way.old.shard is None else 2)
            )
            if number < len(blocks) - 1:
                previous = Intermediate(self._way.temporary, number, shape, edges, blocks[number + 1])
                tasks = partial(self._blocks, edges, rows, sources)
                steps.append(
                    self._step(
                        "to the intermediate store",
                        jobs.Pass(reader, previous),
                        tasks,
                        count,
                        edges,
                        held,
                        reads + count,
                    )
                )
                continue
            # A shard that is larger than its block waits in what memory that leaves, or else in a file.
            waiting = (
                0
                if self._way.new.shard is None
                else min(math.prod(task) * itemsize, max(self._way.room - held, held // 4))
            )
            spare = task_bytes(held, self._way.unit, is_remote=self._way.is_remote) - held
            spare = max(spare, min(self._way.room // 16, _BATCH_BYTES // 8))  # lets tiny chunks go in stacks
            job = jobs.Recode(
                reader,
                replace(target, held_bytes=max(waiting, min(self._way.room // 4, _BATCH_BYTES))),
                task,
                spare // self._way.weight,
                self._way.demands.is_exact,
                self._way.demands.bound,
            )
            last, tasks_count = self._last_tasks(task, edges, rows, sources, present)
            writes = 2 * self._way.count(
                self._way.occupied((self._way.new.key_shape,))[0], self._way.new.key_shape
            )
            step = self._step("encode", job, last, tasks_count, task, held + waiting, reads + writes)
            steps.append(
                step._replace(
                    stage=replace(step.stage, nbytes=step.stage.nbytes if rows is None else count * held)
                )
            )
        return steps

    def _blocks(
        self, edges: Shape, rows: Array | None, sources: dict[Shape, list[Shape]] | None
    ) -> Iterator[Block]:
        found = every_cell(grid_of(self._way.shape, edges)) if rows is None else tuples_of(rows)
        return (Block(at, None if sources is None else tuple(sources.get(at, ()))) for at in found)

    def _last_tasks(
        self,
        edges: Shape,
        block: Shape,
        rows: Array | None,
        sources: dict[Shape, list[Shape]] | None,
        present: Boxes | None,
    ) -> tuple[Callable[[], Iterator[Task]], int]:
        """Return the tasks over `edges` that hold the blocks in `rows`, or a stored key, and their number."""
        if rows is None:
            return lambda: map(Task, every_cell(grid_of(self._way.shape, edges))), self._way.count(
                None, edges
            )
        owners = rows * block // edges
        order = np.lexsort(owners.T[::-1])
        boxes = Boxes.of(rows, block, self._way.shape)
        every = (boxes.joined(present) if present else boxes).blocks(edges)

        def tasks() -> Iterator[Task]:
            pairs = zip(tuples_of(owners[order]), self._blocks(block, rows[order], sources), strict=True)
            groups = itertools.groupby(pairs, lambda pair: pair[0])
            group = next(groups, None)
            for at in tuples_of(every):
                if group is None or group[0] != at:
                    yield Task(at, ())
                else:
                    yield Task(at, tuple(pair[1] for pair in group[1]))
                    group = next(groups, None)

        return tasks, len(every)


def _sources(boxes: Boxes, earlier: Array, edges: Shape, wanted: Array | None) -> dict[Shape, list[Shape]]:
    """Return, for the `wanted` blocks of `edges`, which of the `earlier` stage's blocks they meet."""
    found: dict[Shape, list[Shape]] = {at: [] for at in tuples_of(wanted)} if wanted is not None else {}
    for numbers, blocks in boxes.pairs(edges):
        for source, at in zip(tuples_of(earlier[numbers]), tuples_of(blocks), strict=True):
            if at in found:
                found[at].append(source)
    return found
