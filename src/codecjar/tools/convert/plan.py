"""Decides how one array is converted, and runs the stages of that conversion.

`ConversionStrategy` chooses the cheapest method that fits in memory. From a strategy, the functions in the
second half of this module build the stages, each with its job and its tasks. `describe_stages` reports these
stages, and `run_stages` runs them.

A *stage* is one pass over the array, and is divided into *tasks*, each of which covers one region. A task
holds one or more *blocks* of decoded values in memory. A stage's *job* is the function that performs its
tasks, a *batch* of them in each call. The package's docstring defines the other terms.

For a sparse array, the blocks to visit are given as an integer array of the shape `(count, ndim)`, with the
position of one block in each row. `None` in place of such an array means every block of the grid. The boxes
called `existing` are the regions that the target already holds. They must be visited too, because an earlier
run may have stored something there that the source lacks.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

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
from codecjar.tools.convert.writer import TargetArray, WriteMode, WriteStatistics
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

_MAX_SPARSE_OVERHEAD = 4
"""Large blocks are faster, but in a sparse array they also cover more empty space.

They are used unless they cover more than this many times as many elements as the smallest blocks would.
"""

# Small tasks are batched up to about this many bytes of values. A remote store gets larger batches, so that
# more requests are in flight at once.
_BATCH_BYTES = 2 << 20
_REMOTE_BATCH_BYTES = 16 << 20

_TaskT = TypeVar("_TaskT")
_Method: TypeAlias = Literal["nothing", "copy", "regroup", "encode"]
_SourceBlocks: TypeAlias = dict[Shape, list[Shape]]
"""For the position of each block of a stage, the positions of the previous stage's blocks that overlap it."""


@dataclass(frozen=True)
class Constraints:
    """What the conversion of one array must respect.

    Attributes:
        keeps_codecs: The target has the source's codecs, although perhaps translated to the other format.
        must_be_exact: No value may change, whatever error the codecs declare.
        max_error: The most that a value may change, in physical units.
        encode_job: Makes the job to use in place of `EncodeJob`. If it is given, every value must pass
            through that job, so no chunk is just copied.
    """

    keeps_codecs: bool
    must_be_exact: bool
    max_error: float
    encode_job: Callable[..., EncodeJob] | None = None


class ConversionStrategy:
    """How one array is converted. Creating a strategy may read the source, but writes nothing.

    Args:
        source: The array to convert.
        planned: The array in the target, as its planned metadata describes it.
        target_location: The root of the target.
        temp_location: The conversion's folder in `temp_store`, which is the intermediate store.
        budget: The memory that may be used. Unless the user set it, it is raised to what the chunks need.
        constraints: What the conversion must respect.

    Attributes:
        method: `"copy"` copies stored objects unchanged, `"regroup"` moves encoded chunks into other stored
            objects, and `"encode"` decodes and encodes the values. `"nothing"` is for an array with no
            chunks, and then only `stored_boxes` and `rechunk_plan` of the attributes below are set.
        stored_boxes: The parts of the source that are stored, if only those need to be visited.
        rechunk_plan: The block shape of each stage. The plan is empty unless the method is `"encode"`.
        source_layout: How the source's chunks are encoded and stored.
        target_layout: How the target's chunks are encoded and stored.
        is_remote: Whether the source, the target or the intermediate store is remote.
        has_same_fill: A chunk that the source lacks can be left out of the target too.
        memory_factor: How many times more memory the values take than the layout says, because of long
            strings or the bookkeeping for tiny chunks.
        chunk_bytes: The memory that a chunk of the source or of the target takes, whichever is larger.
        max_block_bytes: The most bytes of values that a task may hold at once.
        codec_memory: The working memory that the codecs need for each chunk that they are working on.
        max_parallel_chunks: How many chunks one task may encode or decode at once.

    Raises:
        ConfigError: The array cannot be converted within the memory budget.
    """

    def __init__(
        self,
        source: StoredArray,
        planned: StoredArray,
        target_location: StoreLocation,
        temp_location: StoreLocation,
        budget: MemoryBudget,
        constraints: Constraints,
    ) -> None:
        self.source = source
        self.planned = planned
        self.target_location = target_location
        self.temp_location = temp_location
        self.budget = budget
        self.constraints = constraints
        self.shape = planned.array.shape
        self.method: _Method = "nothing"
        self.stored_boxes: BoundingBoxes | None = None
        self.rechunk_plan = RechunkPlan(blocks=(), task_shape=())
        if not planned.object_count:
            return

        # If the target has no fill value, the specification does not say what a missing chunk holds, so every
        # chunk must be stored. The exception is a sparse source whose fill value is zero: storing all of its
        # chunks could take for ever, and in practice readers return zeros for a missing chunk.
        loses_fill_value = planned.array.fill_value is None and source.array.fill_value is not None
        if loses_fill_value and (source.array.fill_value or find_stored_boxes(source) is None):
            planned.enable_writing_empty_chunks()
        self.source_layout = old = source.layout()
        self.target_layout = new = planned.layout()
        self.is_remote = source.location.is_remote or target_location.is_remote or temp_location.is_remote
        self.has_same_fill = (
            constraints.encode_job is None
            and new.fill.matches_all(old.fill.value.reshape(1))
            and not new.write_empty
        )
        if self.has_same_fill and planned.object_shape is not None:
            self.stored_boxes = find_stored_boxes(source)

        text_factor = text_size_factor(source, budget, math.prod(new.chunk_shape))
        self.memory_factor = text_factor * overhead_factor(old, new)
        self.chunk_bytes = max(old.chunk_bytes, new.chunk_bytes) * text_factor
        self._require_memory_for_chunks()
        self._require_memory_for_shards(text_factor)
        self.max_block_bytes = max_block_bytes(self.budget.total, self.chunk_bytes, is_remote=self.is_remote)
        self.codec_memory = 0
        self.max_parallel_chunks = thread_count()
        self.method = self._choose_method(text_factor)
        if self.method == "encode":
            self._reserve_memory_for_codecs()
            self.rechunk_plan = self._choose_rechunk_plan()

    def itemsize(self) -> int:
        """Return the bytes of memory to allow for each element."""
        return max(map(element_bytes, (self.source_layout, self.target_layout))) * self.memory_factor

    def occupied_blocks(self, block_shape: Shape, more_boxes: BoundingBoxes | None = None) -> Array | None:
        """Return the positions of the blocks that overlap stored data or `more_boxes`, or `None` for all."""
        if self.stored_boxes is None:
            return None
        return self.stored_boxes.concatenate(more_boxes).overlapping_blocks(block_shape)

    def count_occupied_blocks(self, block_shape: Shape, more_boxes: BoundingBoxes | None = None) -> int:
        return self.count_blocks(self.occupied_blocks(block_shape, more_boxes), block_shape)

    def count_blocks(self, positions: Array | None, block_shape: Shape) -> int:
        """Return the number of `positions`, or of all the blocks in the array if that is `None`."""
        return math.prod(chunk_grid_shape(self.shape, block_shape)) if positions is None else len(positions)

    def _describe_chunks(self) -> str:
        return f"{self.source.path or 'the array'} has chunks of {format_size(self.chunk_bytes)}"

    def _min_task_bytes(self) -> int:
        return task_memory_bytes(0, self.chunk_bytes, is_remote=self.is_remote)

    def _require_memory_for_chunks(self) -> None:
        # Asking for smaller chunks helps only if the target's chunks are the larger ones.
        can_use_smaller = self.target_layout.chunk_bytes > self.source_layout.chunk_bytes
        self.budget = self.budget.require_at_least(
            self._min_task_bytes(), self._describe_chunks(), can_use_smaller=can_use_smaller
        )

    def _require_memory_for_shards(self, text_factor: int) -> None:
        """Require memory for a shard's index and, unless the target is a local folder, for a whole shard."""
        layout = self.target_layout
        if layout.shard is None:
            return
        shard_bytes = 0
        if self.target_location.local_path() is None:  # Allow for two copies of the whole shard.
            shard_bytes = 2 * self._largest_shard_bytes() * text_factor
        name = self.source.path or "the array"
        reason = f"{name} has shards of {format_size(layout.object_bytes * text_factor)}"
        if shard_bytes:
            reason += " that must be held whole (only a folder can be written to in parts)"
        # Besides the index itself, assembling a shard takes several integers for each of its chunks.
        bookkeeping_bytes = 4 * layout.shard.index_size
        self.budget = self.budget.require_at_least(shard_bytes + bookkeeping_bytes, reason)

    def _largest_shard_bytes(self) -> int:
        """Return the uncompressed size of the target's fullest shard. Its compressed size is not known."""
        layout = self.target_layout
        chunks_per_shard = chunk_grid_shape(layout.object_shape, layout.chunk_shape)
        if self.stored_boxes is None:
            chunks_in_array = chunk_grid_shape(self.shape, layout.chunk_shape)
            return math.prod(map(min, chunks_in_array, chunks_per_shard)) * layout.chunk_bytes
        shard_of_each_chunk = self.stored_boxes.overlapping_blocks(layout.chunk_shape) // chunks_per_shard
        _, chunk_counts = np.unique(shard_of_each_chunk, axis=0, return_counts=True)
        return int(chunk_counts.max(initial=0)) * layout.chunk_bytes

    def _reserve_memory_for_codecs(self) -> None:
        """If the codecs need much working memory, take it from the blocks and limit the parallel chunks."""
        self.codec_memory = max(
            working_memory(self.source_layout, encoding=False),
            working_memory(self.target_layout, encoding=True),
        )
        if not self.codec_memory:
            return
        codec_size = format_size(self.codec_memory)
        reason = f"{self._describe_chunks()} and codecs that take {codec_size} of working memory for each"
        self.budget = self.budget.require_at_least(self._min_task_bytes() + self.codec_memory, reason)
        chunks_in_half_the_budget = self.budget.total // 2 // self.codec_memory
        self.max_parallel_chunks = max(1, min(self.max_parallel_chunks, chunks_in_half_the_budget))
        remaining_bytes = self.budget.total - self.max_parallel_chunks * self.codec_memory
        self.max_block_bytes = max_block_bytes(remaining_bytes, self.chunk_bytes, is_remote=self.is_remote)

    def _choose_method(self, text_factor: int) -> _Method:
        """Return the cheapest method that gives the right bytes."""
        old, new = self.source_layout, self.target_layout
        if self.constraints.encode_job is not None:
            return "encode"
        # An array has no `object_shape` if its grid of chunks is irregular.
        if (self.source.object_shape is None) != (self.planned.object_shape is None):
            return "encode"
        # `chain` has the codecs of one chunk, and `object_chain` those of a whole stored object, including
        # any sharding. Two chains with equal signatures can decode each other's bytes.
        has_same_chunks = old.chain.signature == new.chain.signature or self._translated_codecs_agree()
        has_same_objects = old.object_chain.signature == new.object_chain.signature or (
            has_same_chunks and old.shard is None and new.shard is None
        )
        # Copying holds a whole stored object and what is read back. Regrouping can work on parts of a shard.
        fits_in_memory = (
            new.shard is None
            or 2 * (new.object_bytes * text_factor + new.shard.index_size) <= self.max_block_bytes
        )
        is_irregular_or_scalar = not self.source.object_shape
        if has_same_objects and self.has_same_fill and (fits_in_memory or is_irregular_or_scalar):
            return "copy"
        objects_nest = all(
            max(lengths) % min(lengths) == 0
            for lengths in zip(old.object_shape, new.object_shape, strict=True)
        )
        return "regroup" if has_same_chunks and objects_nest else "encode"

    def _translated_codecs_agree(self) -> bool:
        """Return whether third-party codecs, translated to the other format, decode a chunk the same way.

        The two lists of codecs cannot be compared directly, so this tries both on the first stored chunk.
        """
        old, new, source = self.source_layout, self.target_layout, self.source
        has_third_party = not old.chain.is_built_in_only
        if not self.constraints.keeps_codecs or not has_third_party or old.chunk_shape != new.chunk_shape:
            return False
        for position in source.candidate_positions():
            data = source.location.get([source.key(position)])[0]
            if data is None:
                continue
            encoded_chunks = [data] if old.shard is None else list(old.shard.split(data).values())
            if encoded_chunks:
                chunk = encoded_chunks[0]
                try:
                    return has_same_bits(old.chain.decode(chunk), new.chain.decode(chunk))
                except CorruptDataError:
                    return False
        return False

    def _choose_rechunk_plan(self) -> RechunkPlan:
        itemsize = self.itemsize()
        make_plan = partial(
            plan_rechunk,
            self.shape,
            source_chunk=self._source_chunk_for_planning(),
            target_chunk=self.target_layout.chunk_shape,
            target_object=self.target_layout.object_shape,
            max_elements=self.max_block_bytes // itemsize,
            itemsize=itemsize,
        )
        large_blocks = make_plan(grow=True)
        if self.stored_boxes is None:
            return large_blocks
        small_blocks = make_plan(grow=False)
        if self._elements_moved(large_blocks) <= _MAX_SPARSE_OVERHEAD * self._elements_moved(small_blocks):
            return large_blocks
        return small_blocks

    def _source_chunk_for_planning(self) -> Shape:
        """Return the shape of which a block must hold whole multiples, to read each source chunk only once.

        A source without chunks of its own is cheap to read across the chunks that it has been given. So its
        shape is rounded up to whole chunks of the target, which spares the blocks a large common multiple.
        """
        chunk_shape = self.source_layout.chunk_shape
        if self.source.variable is None or self.source.variable.chunks is not None:
            return chunk_shape
        pairs = zip(chunk_shape, self.target_layout.chunk_shape, strict=True)
        rounded = tuple(ceil_div(length, target_length) * target_length for length, target_length in pairs)
        fits = math.prod(map(min, rounded, self.shape)) * self.itemsize() <= self.max_block_bytes
        return rounded if fits else chunk_shape

    def _elements_moved(self, plan: RechunkPlan) -> int:
        return sum(self.count_occupied_blocks(block) * math.prod(block) for block in plan.blocks)


class _RunnableStage(NamedTuple):
    """A stage with all that is needed to run it. The type of its tasks depends on its job.

    Attributes:
        description: The stage as the report shows it. Its field `tasks` counts the batches.
        job: Performs one batch of tasks.
        tasks: Yields the tasks lazily, since there may be millions.
        batch_length: How many tasks make a batch.
    """

    description: Stage
    job: Callable[[Sequence[Any]], WriteStatistics]
    tasks: Iterator[object]
    batch_length: int


def describe_stages(strategy: ConversionStrategy) -> tuple[Stage, ...]:
    """Return the stages that it takes to convert the array into an empty target."""
    return tuple(stage.description for stage in _build_stages(strategy, "new"))


def run_stages(
    strategy: ConversionStrategy, mode: WriteMode, runner: TaskRunner, progress: Progress | None
) -> WriteStatistics:
    """Convert one array, and return what was written."""
    total = WriteStatistics()
    stages = _build_stages(strategy, mode)
    object_count = strategy.planned.object_count

    def record_batch(stage_number: int, batch_counter: Iterator[int], statistics: WriteStatistics) -> None:
        total.add(statistics)
        if progress:
            # Progress is reported in stored objects, and every stage counts for an equal share of them.
            batch_count = max(stages[stage_number].description.tasks, 1)
            fraction_of_stage = min(next(batch_counter) / batch_count, 1)
            fraction = (stage_number + fraction_of_stage) / len(stages)
            progress(strategy.source.path, round(fraction * object_count), object_count)

    for stage_number, (description, job, tasks, batch_length) in enumerate(stages):
        batch_bytes = description.nbytes // max(description.tasks, 1)
        # The allocator keeps memory that a thread has freed, so allow one extra chunk for each thread.
        max_concurrent = strategy.budget.total // (description.memory + strategy.chunk_bytes)
        runner.run(
            job,
            batched(tasks, batch_length),
            batch_bytes,
            partial(record_batch, stage_number, itertools.count(1)),
            max_concurrent=max_concurrent,
        )
        if stage_number > 0:  # What the previous stage stored has now been read.
            strategy.temp_location.clear(str(stage_number - 1))
    return total


def _build_stages(strategy: ConversionStrategy, mode: WriteMode) -> list[_RunnableStage]:
    if strategy.method == "nothing":
        return []
    existing = None
    if strategy.stored_boxes is not None and mode != "new":
        stored_positions = strategy.planned.list_stored_positions(strategy.target_location)
        positions = positions_to_array(stored_positions, len(strategy.shape))
        existing = BoundingBoxes.of(positions, strategy.target_layout.object_shape, strategy.shape)
    target = TargetArray(
        strategy.target_location, strategy.planned, mode, max_buffer_bytes=strategy.max_block_bytes // 4
    )
    if strategy.method == "copy":
        return [_build_copy_stage(strategy, target, existing)]
    if strategy.method == "regroup":
        return [_build_regroup_stage(strategy, target, existing)]
    return _build_encode_stages(strategy, target, existing)


def _build_copy_stage(
    strategy: ConversionStrategy, target: TargetArray, existing: BoundingBoxes | None
) -> _RunnableStage:
    object_shape = strategy.target_layout.object_shape
    positions = strategy.occupied_blocks(object_shape, existing)
    if positions is None:
        tasks = grid_positions(strategy.planned.grid)
        task_count = strategy.planned.object_count
    else:
        tasks = iter_positions(positions)
        task_count = len(positions)
    return _make_stage(
        strategy,
        "copy keys",
        CopyJob(strategy.source, target),
        tasks,
        task_count=task_count,
        task_shape=object_shape,
        held_bytes=math.prod(object_shape) * strategy.itemsize(),
        requests=3 * task_count,  # Each object is read, written and read back.
    )


def _build_regroup_stage(
    strategy: ConversionStrategy, target: TargetArray, existing: BoundingBoxes | None
) -> _RunnableStage:
    old, new = strategy.source_layout, strategy.target_layout
    task_shape = tuple(map(max, old.object_shape, new.object_shape))
    absent_chunk = None
    if not strategy.has_same_fill:
        fill_chunk = np.array(old.fill_value_chunks(1), new.dtype)
        # This chunk replaces no earlier one, and has no position from which to take an extent or a key.
        (encoded,) = new.encode(fill_chunk, old_chunks=[None], extent_of=lambda _: None, key_of=str)
        absent_chunk = None if encoded is None else bytes(encoded)
    source_positions = strategy.occupied_blocks(old.object_shape)
    is_sparse = strategy.stored_boxes is not None
    target_object_count = strategy.count_occupied_blocks(new.object_shape)
    if existing is not None and new.shard is None:
        # If the target holds a chunk that the source lacks, the job has to visit the absent chunks too.
        is_sparse = strategy.count_occupied_blocks(new.object_shape, existing) == target_object_count
        source_positions = strategy.occupied_blocks(old.object_shape, existing)
    max_fetch_bytes = min(strategy.max_block_bytes // 2, _REMOTE_BATCH_BYTES) // strategy.memory_factor
    tasks, task_count = _group_into_tasks(
        strategy, task_shape, old.object_shape, source_positions, sources=None, existing=existing
    )
    return _make_stage(
        strategy,
        "regroup chunks",
        ReshardJob(strategy.source, target, task_shape, absent_chunk, max_fetch_bytes, is_sparse),
        tasks,
        task_count=task_count,
        task_shape=task_shape,
        held_bytes=min(math.prod(task_shape) * strategy.itemsize(), strategy.max_block_bytes),
        requests=strategy.count_blocks(source_positions, old.object_shape) + 2 * target_object_count,
    )


class _StageInput(NamedTuple):
    """What a stage of the method `"encode"` reads.

    Attributes:
        reader: Reads the stage's blocks.
        positions: The positions of the blocks to visit, or `None` for all.
        sources: Which of the previous stage's blocks each block needs, if the array is sparse.
        block_count: The number of blocks to visit.
        block_bytes: The memory that one block takes.
        requests: About how many requests it takes to read all the blocks.
    """

    reader: BlockReader
    positions: Array | None
    sources: _SourceBlocks | None
    block_count: int
    block_bytes: int
    requests: float


def _build_encode_stages(
    strategy: ConversionStrategy, target: TargetArray, existing: BoundingBoxes | None
) -> list[_RunnableStage]:
    """Return the stages that write to the intermediate store, if any, and then the stage that encodes."""
    block_shapes = strategy.rechunk_plan.blocks
    stages = []
    previous: IntermediateArray | None = None
    previous_positions = None
    for stage_number, (block_shape, next_block_shape) in enumerate(itertools.pairwise(block_shapes)):
        positions = strategy.occupied_blocks(block_shape)
        stage_input = _plan_input(strategy, block_shape, positions, previous, previous_positions)
        output = IntermediateArray(
            strategy.temp_location, stage_number, strategy.shape, block_shape, next_block_shape
        )
        stages.append(_build_intermediate_stage(strategy, stage_input, output))
        previous, previous_positions = output, positions
    # An existing shard is rewritten or deleted as a whole by its task. An existing chunk is only replaced if
    # its block is visited.
    existing_chunks = existing if strategy.target_layout.shard is None else None
    positions = strategy.occupied_blocks(block_shapes[-1], existing_chunks)
    stage_input = _plan_input(strategy, block_shapes[-1], positions, previous, previous_positions)
    return [*stages, _build_final_stage(strategy, stage_input, target, existing)]


def _plan_input(
    strategy: ConversionStrategy,
    block_shape: Shape,
    positions: Array | None,
    previous: IntermediateArray | None,
    previous_positions: Array | None,
) -> _StageInput:
    """Describe reading the blocks at `positions` from `previous`, or from the source if that is `None`."""
    stored_shape = strategy.source_layout.object_shape if previous is None else previous.write_block_shape
    sources = None
    if positions is not None and previous_positions is not None:
        sources = _find_source_blocks(
            positions, block_shape, previous_positions, stored_shape, strategy.shape
        )
    block_count = strategy.count_blocks(positions, block_shape)
    # A shard or an intermediate block takes one request for its index and another for its data.
    requests_per_object = 1 if previous is None and strategy.source_layout.shard is None else 2
    objects_per_block = mean_overlap_count(block_shape, stored_shape, strategy.shape)
    return _StageInput(
        reader=BlockReader(strategy.source, block_shape, previous, strategy.max_parallel_chunks),
        positions=positions,
        sources=sources,
        block_count=block_count,
        block_bytes=math.prod(block_shape) * strategy.itemsize(),
        requests=block_count * objects_per_block * requests_per_object,
    )


def _build_intermediate_stage(
    strategy: ConversionStrategy, stage_input: _StageInput, output: IntermediateArray
) -> _RunnableStage:
    block_shape = stage_input.reader.block_shape
    return _make_stage(
        strategy,
        "to the intermediate store",
        IntermediateJob(stage_input.reader, output),
        _iter_blocks(strategy, block_shape, stage_input.positions, stage_input.sources),
        task_count=stage_input.block_count,
        task_shape=block_shape,
        held_bytes=stage_input.block_bytes,
        requests=stage_input.requests + stage_input.block_count,
    )


def _build_final_stage(
    strategy: ConversionStrategy,
    stage_input: _StageInput,
    target: TargetArray,
    existing: BoundingBoxes | None,
) -> _RunnableStage:
    """Return the stage that encodes values and writes them to the target."""
    task_shape = strategy.rechunk_plan.task_shape
    block_bytes, max_bytes = stage_input.block_bytes, strategy.max_block_bytes
    # The chunks of an unfinished shard wait in the memory that the block leaves free, or else in a file.
    buffer_bytes = 0
    if strategy.target_layout.shard is not None:
        task_bytes = math.prod(task_shape) * strategy.itemsize()
        free_bytes = max(max_bytes - block_bytes, block_bytes // 4)
        buffer_bytes = min(task_bytes, free_bytes)
    task_memory = task_memory_bytes(block_bytes, strategy.chunk_bytes, is_remote=strategy.is_remote)
    # Even a task with a tiny block gets some spare memory, so that it can encode many tiny chunks at a time.
    min_spare_bytes = min(max_bytes // 16, _BATCH_BYTES // 8)
    spare_bytes = max(task_memory - block_bytes, min_spare_bytes)
    make_job = strategy.constraints.encode_job or EncodeJob
    job = make_job(
        stage_input.reader,
        replace(target, max_buffer_bytes=max(buffer_bytes, min(max_bytes // 4, _BATCH_BYTES))),
        task_shape,
        spare_bytes=spare_bytes // strategy.memory_factor,
        must_be_exact=strategy.constraints.must_be_exact,
        max_error=strategy.constraints.max_error,
    )
    tasks, task_count = _group_into_tasks(
        strategy,
        task_shape,
        stage_input.reader.block_shape,
        stage_input.positions,
        sources=stage_input.sources,
        existing=existing,
    )
    # Each stored object is written and read back.
    write_requests = 2 * strategy.count_occupied_blocks(strategy.target_layout.object_shape)
    stage = _make_stage(
        strategy,
        "encode",
        job,
        tasks,
        task_count=task_count,
        task_shape=task_shape,
        held_bytes=block_bytes + buffer_bytes,
        requests=stage_input.requests + write_requests,
    )
    if stage_input.positions is None:
        return stage
    # In a sparse array, the values that move are those of the occupied blocks, and not of whole tasks.
    moved_bytes = stage_input.block_count * block_bytes
    return stage._replace(description=replace(stage.description, nbytes=moved_bytes))


def _make_stage(
    strategy: ConversionStrategy,
    action: str,
    job: Callable[[Sequence[_TaskT]], WriteStatistics],
    tasks: Iterator[_TaskT],
    *,
    task_count: int,
    task_shape: Shape,
    held_bytes: int,
    requests: float,
) -> _RunnableStage:
    """Choose how many tasks go in a batch, and estimate what the stage costs.

    Args:
        strategy: How the array is converted.
        action: The stage's name in the report.
        job: Performs one batch of tasks.
        tasks: The tasks.
        task_count: The number of tasks.
        task_shape: The shape of the region that one task covers.
        held_bytes: The bytes of values that one task holds at once.
        requests: About how many requests the whole stage makes of its stores.
    """
    task_bytes = math.prod(task_shape) * strategy.itemsize()
    batch_bytes = _REMOTE_BATCH_BYTES if strategy.is_remote else _BATCH_BYTES
    batch_bytes = min(batch_bytes, strategy.max_block_bytes // 2)
    objects_per_task = math.prod(chunk_grid_shape(task_shape, strategy.target_layout.object_shape))
    batch_length = max(1, min(MAX_OBJECTS_PER_TASK // objects_per_task, batch_bytes // max(task_bytes, 1)))
    memory = task_memory_bytes(held_bytes * batch_length, strategy.chunk_bytes, is_remote=strategy.is_remote)
    memory = min(memory + strategy.max_parallel_chunks * strategy.codec_memory, strategy.budget.total)
    if strategy.stored_boxes is None:
        moved_bytes = math.prod(strategy.shape) * strategy.itemsize()
    else:
        moved_bytes = task_count * held_bytes
    description = Stage(
        action,
        tasks=ceil_div(task_count, batch_length),
        memory=max(memory, 1),
        nbytes=moved_bytes,
        requests=round(requests),
    )
    return _RunnableStage(description, job, tasks, batch_length)


def _group_into_tasks(
    strategy: ConversionStrategy,
    task_shape: Shape,
    block_shape: Shape,
    block_positions: Array | None,
    *,
    sources: _SourceBlocks | None,
    existing: BoundingBoxes | None,
) -> tuple[Iterator[Task], int]:
    """Return the tasks of the last stage, and their number.

    In a sparse array, there is a task wherever there is a block in `block_positions`. There is also a task
    wherever the target already holds something (`existing`), even if that task has no blocks.
    """
    if block_positions is None:
        grid = chunk_grid_shape(strategy.shape, task_shape)
        return map(Task, grid_positions(grid)), math.prod(grid)
    task_of_each_block = block_positions * block_shape // task_shape
    order = np.lexsort(task_of_each_block.T[::-1])  # Sorts the blocks by their tasks, in C order.
    boxes = BoundingBoxes.of(block_positions, block_shape, strategy.shape).concatenate(existing)
    task_positions = boxes.overlapping_blocks(task_shape)

    def iter_tasks() -> Iterator[Task]:
        # The tasks and the groups of blocks are both in C order, so one pass can match them up.
        blocks = _iter_blocks(strategy, block_shape, block_positions[order], sources)
        pairs = zip(iter_positions(task_of_each_block[order]), blocks, strict=True)
        groups = itertools.groupby(pairs, lambda pair: pair[0])
        group_position, group = next(groups, (None, ()))
        for position in iter_positions(task_positions):
            if position == group_position:
                yield Task(position, tuple(block for _, block in group))
                group_position, group = next(groups, (None, ()))
            else:
                yield Task(position, blocks=())

    return iter_tasks(), len(task_positions)


def _iter_blocks(
    strategy: ConversionStrategy, block_shape: Shape, positions: Array | None, sources: _SourceBlocks | None
) -> Iterator[Block]:
    if positions is None:
        each_position = grid_positions(chunk_grid_shape(strategy.shape, block_shape))
    else:
        each_position = iter_positions(positions)
    if sources is None:
        return map(Block, each_position)
    return (Block(position, tuple(sources.get(position, ()))) for position in each_position)


def _find_source_blocks(
    positions: Array, block_shape: Shape, previous_positions: Array, previous_shape: Shape, shape: Shape
) -> _SourceBlocks:
    """Return, for each block at `positions`, the blocks at `previous_positions` that overlap it."""
    previous_boxes = BoundingBoxes.of(previous_positions, previous_shape, shape)
    sources: _SourceBlocks = {position: [] for position in iter_positions(positions)}
    for box_numbers, overlapped in previous_boxes.iter_overlaps(block_shape):
        pairs = zip(iter_positions(previous_positions[box_numbers]), iter_positions(overlapped), strict=True)
        for source, position in pairs:
            if position in sources:
                sources[position].append(source)
    return sources
