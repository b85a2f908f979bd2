"""One array's way from the source to the target: the cheapest kind of job, its stages, and their tasks."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from codecjar.codecs.values import has_same_bits
from codecjar.engine.grid import every_cell
from codecjar.errors import CorruptDataError
from codecjar.spec import Array
from codecjar.stores.place import Place
from codecjar.tools import jobs
from codecjar.tools.budget import Budget, block_bytes, task_bytes
from codecjar.tools.intermediate import Intermediate
from codecjar.tools.jobs import Block, Task
from codecjar.tools.occupancy import Boxes, rows_of, stored_boxes, tuples_of
from codecjar.tools.rechunking import MOST_KEYS, Route, Shape, grid_of, pieces, route
from codecjar.tools.report import Progress, Stage
from codecjar.tools.running import Runner
from codecjar.tools.sink import Done, Target
from codecjar.tools.stored import StoredArray
from codecjar.tools.text import size_text

_BATCH_BYTES, _REMOTE_BATCH_BYTES = 2 << 20, 16 << 20
_SAMPLED_CHUNKS = 4
_WORTH_GROWING = 4
"""Larger blocks are faster, but in a sparse array only if they aren't many times as empty."""


@dataclass(frozen=True)
class Demands:
    """What is asked of one array.

    Attributes:
        keeps_codecs: Its codecs are the source's, perhaps in another format's spelling.
        is_exact: No value may change, whatever the codecs say of themselves.
        bound: The most that a value may change, in physical units.
    """

    keeps_codecs: bool
    is_exact: bool
    bound: float


class _Step(NamedTuple):
    """A stage as it runs: its job, what its tasks are, and how many of those make a batch."""

    stage: Stage
    job: Callable[[Any], Done]
    tasks: Callable[[], Iterator[Any]]
    batch_length: int


class Copy:
    """Works out, without writing, how to make each key of the target what the source implies.

    Raises:
        ConfigError: That cannot be done within the memory.
    """

    def __init__(
        self,
        source: StoredArray,
        planned: StoredArray,
        target: Place,
        temporary: Place,
        budget: Budget,
        demands: Demands,
    ) -> None:
        self._source, self.planned, self._place, self._temporary = source, planned, target, temporary
        self._demands, self._budget, self._shape = demands, budget, planned.array.shape
        self.kind, self._boxes, self._route = "nothing", None, Route((), ())
        if not planned.count:
            return
        if planned.array.fill_value is None and source.array.fill_value is not None:
            planned.write_empty_chunks()  # without a fill value, what a missing chunk holds is undefined
        self._old, self._new = old, new = source.layout(), planned.layout()
        self._is_remote = source.place.is_remote or target.is_remote or temporary.is_remote
        self._same_fill = new.fill.covers(old.fill.value.reshape(1)) and not new.write_empty
        self._boxes = stored_boxes(source) if self._same_fill and planned.edges is not None else None
        self._weight = _weight_of_text(source) if old.chunk_shape != new.chunk_shape else 1
        self._unit = max(old.chunk_bytes, new.chunk_bytes) * self._weight
        name = source.path or "the array"
        reason = f"{name} has chunks of {size_text(self._unit)}"
        needed = task_bytes(0, self._unit, is_remote=self._is_remote)
        self._budget = budget.at_least(needed, reason, is_chosen=new.chunk_bytes > old.chunk_bytes)
        if new.shard is not None:
            whole = 0 if target.folder() is not None else 2 * self._largest_shard()
            reason = (
                f"{name} has shards of {size_text(new.key_bytes)}"
                + ", and only a folder takes one in parts" * bool(whole)
            )
            self._budget = self._budget.at_least(whole + 4 * new.shard.index_size, reason)
        self._room = block_bytes(self._budget.total, self._unit, is_remote=self._is_remote)
        self.kind = self._cheapest()
        if self.kind == "encode":
            self._route = self._best_route()

    def _largest_shard(self) -> int:
        """Return the bytes of values in the fullest one, since nothing tells how well they will compress."""
        new = self._new
        if self._boxes is None:
            return (
                math.prod(
                    map(min, grid_of(self._shape, new.chunk_shape), grid_of(new.key_shape, new.chunk_shape))
                )
                * new.chunk_bytes
            )
        keys = self._boxes.blocks(new.chunk_shape) // grid_of(new.key_shape, new.chunk_shape)
        return int(np.unique(keys, axis=0, return_counts=True)[1].max(initial=0)) * new.chunk_bytes

    def _cheapest(self) -> str:
        old, new, source = self._old, self._new, self._source
        if (source.edges is None) != (self.planned.edges is None):
            return "encode"
        is_alike = old.chain.signature == new.chain.signature or self._reads_the_same()
        same_keys = old.key_chain.signature == new.key_chain.signature or (
            is_alike and old.shard is new.shard is None
        )
        if (
            same_keys
            and self._same_fill
            and (new.shard is None or 2 * new.key_bytes <= self._room or not source.edges)
        ):
            return "copy"
        is_nested = all(max(pair) % min(pair) == 0 for pair in zip(old.key_shape, new.key_shape, strict=True))
        return "regroup" if is_alike and is_nested else "encode"

    def _reads_the_same(self) -> bool:
        """Say whether another library's codecs, spelt for the other format, read a chunk the same."""
        old, new, source = self._old, self._new, self._source
        if not self._demands.keeps_codecs or old.chain.is_native or old.chunk_shape != new.chunk_shape:
            return False
        for at in source.candidates():
            if (data := source.place.get([source.key(at)])[0]) is not None:
                for piece in [data] if old.shard is None else old.shard.split(data).values():
                    try:
                        return has_same_bits(old.chain.decode(piece), new.chain.decode(piece))
                    except CorruptDataError:
                        return False
        return False

    def _best_route(self) -> Route:
        old, new = self._old, self._new
        itemsize = self._itemsize()
        plan = partial(
            route,
            self._shape,
            old.chunk_shape,
            new.chunk_shape,
            new.key_shape,
            self._room // itemsize,
            itemsize,
        )
        large = plan(grow=True)
        if self._boxes is None:
            return large
        small = plan(grow=False)
        return large if self._cells_moved(large) <= _WORTH_GROWING * self._cells_moved(small) else small

    def _itemsize(self) -> int:
        return max(1, self._new.chunk_bytes // math.prod(self._new.chunk_shape)) * self._weight

    def _occupied(self, blocks: tuple[Shape, ...]) -> list[Array | None]:
        """Return, for each stage, the blocks that hold anything. `None` stands for all."""
        return [None if self._boxes is None else self._boxes.blocks(edges) for edges in blocks]

    def _cells_moved(self, candidate: Route) -> int:
        found = zip(self._occupied(candidate.blocks), candidate.blocks, strict=True)
        return sum(self._count(rows, edges) * math.prod(edges) for rows, edges in found)

    def _count(self, rows: Array | None, edges: Shape) -> int:
        return math.prod(grid_of(self._shape, edges)) if rows is None else len(rows)

    # Stages

    @property
    def needs_temporary(self) -> bool:
        return len(self._route.blocks) > 1

    def stages(self) -> tuple[Stage, ...]:
        return tuple(step.stage for step in self._steps("new"))

    def run(self, mode: str, runner: Runner, progress: Progress | None) -> Done:
        """`mode` is as for `Target`."""
        total, steps, count = Done(), self._steps(mode), self.planned.count
        for number, (stage, job, tasks, length) in enumerate(steps):
            remaining = tasks()
            batches = iter(lambda: list(itertools.islice(remaining, length)), [])  # noqa: B023
            work = stage.nbytes // max(stage.tasks, 1)
            results = runner.results(job, batches, work, at_once=self._budget.total // stage.memory)
            for finished, done in enumerate(results, 1):
                total.add(done)
                if progress:
                    share = (number + min(finished / max(stage.tasks, 1), 1)) / len(steps)
                    progress(self._source.path, round(share * count), count)
            if number > 0:
                self._temporary.clear(str(number - 1))
        return total

    def _steps(self, mode: str) -> list[_Step]:
        if self.kind == "nothing":
            return []
        # What an earlier run has stored must be looked at too.
        present = None
        if self._boxes is not None and mode != "new":
            rows = rows_of(self.planned.listed_in(self._place), len(self._shape))
            present = Boxes.of(rows, self._new.key_shape, self._shape)
        target = Target(self._place, self.planned, mode, self._room // 2)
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
        nbytes = math.prod(edges) * self._itemsize()
        most = min(_REMOTE_BATCH_BYTES if self._is_remote else _BATCH_BYTES, self._room // 2)
        keys = math.prod(grid_of(edges, self._new.key_shape))
        length = max(1, min(MOST_KEYS // keys, most // max(nbytes, 1)))
        memory = min(task_bytes(held * length, self._unit, is_remote=self._is_remote), self._budget.total)
        moved = math.prod(self._shape) * self._itemsize() if self._boxes is None else count * held
        return _Step(
            Stage(action, -(-count // length), max(memory, 1), moved, round(requests)), job, tasks, length
        )

    def _copying_step(self, target: Target, present: Boxes | None) -> _Step:
        edges, boxes = self._new.key_shape, self._boxes
        rows = None if boxes is None else (boxes.joined(present) if present else boxes).blocks(edges)
        count = self.planned.count if rows is None else len(rows)

        def tasks() -> Iterator[Shape]:
            return every_cell(self.planned.grid) if rows is None else tuples_of(rows)

        return self._step(
            "copy keys",
            jobs.CopyKeys(self._source, target),
            tasks,
            count,
            edges,
            self._new.key_bytes,
            3 * count,
        )

    def _regrouping_step(self, target: Target, present: Boxes | None) -> _Step:
        old, new = self._old, self._new
        edges, absent = tuple(map(max, old.key_shape, new.key_shape)), None
        if not self._same_fill:
            encoded = new.encode(np.array(old.absent(1), new.dtype), [None], lambda _: None, str)[0]
            absent = None if encoded is None else bytes(encoded)
        # A key that an earlier run has stored, and the source lacks, is found only by visiting all.
        is_sparse = self._boxes is not None
        most = min(self._room // 2, _REMOTE_BATCH_BYTES)
        job = jobs.Regroup(self._source, target, edges, absent, most, is_sparse)
        rows = self._occupied((old.key_shape,))[0]
        if present is not None and rows is not None and new.shard is None:
            job = replace(job, is_sparse=not self._has_strays(present))
            rows = self._boxes.joined(present).blocks(old.key_shape) if self._boxes else rows
        tasks, count = self._last_tasks(edges, old.key_shape, rows, None, present)
        held = min(math.prod(edges) * self._itemsize(), self._room)
        requests = self._count(rows, old.key_shape) + 2 * self._count(
            self._occupied((new.key_shape,))[0], new.key_shape
        )
        return self._step("regroup chunks", job, tasks, count, edges, held, requests)

    def _has_strays(self, present: Boxes) -> bool:
        assert self._boxes is not None
        edges = self._new.key_shape
        return len(self._boxes.joined(present).blocks(edges)) > len(self._boxes.blocks(edges))

    def _encoding_steps(self, target: Target, present: Boxes | None) -> list[_Step]:
        (blocks, task), shape, itemsize = self._route, self._shape, self._itemsize()
        occupied, steps, previous = self._occupied(blocks), [], None
        if present is not None and self._boxes is not None and self._new.shard is None:
            occupied[-1] = self._boxes.joined(present).blocks(blocks[-1])
        for number, (edges, rows) in enumerate(zip(blocks, occupied, strict=True)):
            reader, held, count = (
                jobs.Reader(self._source, edges, previous),
                math.prod(edges) * itemsize,
                self._count(rows, edges),
            )
            sources, before = None, self._old.key_shape if previous is None else previous.written
            if previous is not None and (earlier := occupied[number - 1]) is not None:
                sources = _sources(Boxes.of(earlier, before, shape), earlier, edges, rows)
            reads = (
                count
                * pieces(edges, before, shape)
                * (1 if previous is None and self._old.shard is None else 2)
            )
            if number < len(blocks) - 1:
                previous = Intermediate(self._temporary, number, shape, edges, blocks[number + 1])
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
                if self._new.shard is None
                else min(math.prod(task) * itemsize, max(self._room - held, held // 4))
            )
            spare = task_bytes(held, self._unit, is_remote=self._is_remote) - held
            spare = max(spare, min(self._room // 16, _BATCH_BYTES // 8))  # lets tiny chunks go in stacks
            job = jobs.Recode(
                reader,
                replace(target, held_bytes=max(waiting, min(self._room // 4, _BATCH_BYTES))),
                task,
                spare // self._weight,
                self._demands.is_exact,
                self._demands.bound,
            )
            last, tasks_count = self._last_tasks(task, edges, rows, sources, present)
            writes = 2 * self._count(self._occupied((self._new.key_shape,))[0], self._new.key_shape)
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
        found = every_cell(grid_of(self._shape, edges)) if rows is None else tuples_of(rows)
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
            return lambda: map(Task, every_cell(grid_of(self._shape, edges))), self._count(None, edges)
        owners = rows * block // edges
        order = np.lexsort(owners.T[::-1])
        boxes = Boxes.of(rows, block, self._shape)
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


def _weight_of_text(source: StoredArray) -> int:
    """Return how many times as large as its layout supposes an array is, by a sample. Only text can be."""
    layout, largest = source.layout(), 0
    if not layout.dtype.hasobject or source.edges is None:
        return 1
    step = 1 if source.is_vast(source.place) else -(-source.count // _SAMPLED_CHUNKS)
    for at in itertools.islice(source.candidates(), 0, step * _SAMPLED_CHUNKS, step):
        axes = zip(source.region(at), layout.chunk_shape, strict=True)
        values = np.asarray(source.array[tuple(slice(axis.start, axis.start + edge) for axis, edge in axes)])
        largest = max(largest, sum(len(each) for each in values.flat if isinstance(each, str | bytes)))
    return 1 + 2 * largest // layout.chunk_bytes  # it passes through Python's strings too


def _sources(boxes: Boxes, earlier: Array, edges: Shape, wanted: Array | None) -> dict[Shape, list[Shape]]:
    """Return, for the `wanted` blocks of `edges`, which of the `earlier` stage's blocks they meet."""
    found: dict[Shape, list[Shape]] = {at: [] for at in tuples_of(wanted)} if wanted is not None else {}
    for numbers, blocks in boxes.pairs(edges):
        for source, at in zip(tuples_of(earlier[numbers]), tuples_of(blocks), strict=True):
            if at in found:
                found[at].append(source)
    return found
