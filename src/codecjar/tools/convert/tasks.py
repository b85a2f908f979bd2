"""The jobs of `convert`, each of which performs the tasks of one kind of stage.

- `CopyJob` copies stored objects unchanged.
- `ReshardJob` moves encoded chunks into or out of shards. `plan` calls this method `"regroup"`.
- `IntermediateJob` stores blocks of values for the next stage of a rechunking.
- `EncodeJob` encodes blocks of values as the target's chunks.

A job is picklable, so that an executor can send it to workers. Each task writes whole stored objects that no
other task touches, and it does no harm if an executor runs a task twice. The package's docstring defines
the terms.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from types import EllipsisType
from typing import NamedTuple, TypeAlias

import numpy as np

from codecjar._backports import batched
from codecjar._threads import raise_if_stopped, run_in_parallel, thread_count
from codecjar.core.value_checks import difference_mask, raise_data_loss
from codecjar.engine.grid import positions_overlapping
from codecjar.engine.layout import ChunkLayout
from codecjar.errors import CorruptDataError, DataLossError, add_key_to_errors
from codecjar.spec import Array, BytesLike, Shape
from codecjar.tools.blocks import block_region, overlap_slices, read_regions
from codecjar.tools.convert.temp_store import IntermediateArray
from codecjar.tools.convert.writer import BytesByPosition, ChunkSink, TargetArray, WriteStatistics
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import absolute_errors
from codecjar.tools.dataset.listing import read_encoded_chunks
from codecjar.tools.memory_budget import element_bytes, empty_block, working_memory

# Small chunks are encoded several at a time, as a *stack*: an array of the shape `(count, *chunk_shape)`.
_MAX_STACK_BYTES = 1 << 20
_MAX_REMOTE_STACK_BYTES = 8 << 20
_MAX_CHUNKS_PER_STACK = 256

# These limit what `ReshardJob` holds at once, since every chunk costs some Python objects, however small.
_MAX_OBJECTS_PER_FETCH = 256
_MAX_CHUNKS_AT_ONCE = 4096

_SLAB_ELEMENTS = 1 << 16
"""Errors are measured on this many elements at a time, which keeps the temporary arrays small."""

ChunkValues: TypeAlias = tuple[Shape, Array]
"""A chunk's position and its values. At the array's boundary, the values are smaller than a whole chunk."""


class Block(NamedTuple):
    """One block of a stage.

    Attributes:
        position: The block's position in the grid of this stage's blocks.
        sources: In a sparse array, the positions of the previous stage's stored blocks that overlap this
            block. `None` means all the blocks that overlap it.
    """

    position: Shape
    sources: tuple[Shape, ...] | None = None


class Task(NamedTuple):
    """One task of the last stage.

    Attributes:
        position: The task's position in the grid of tasks.
        blocks: In a sparse array, the task's blocks that hold any data. `None` means all of its blocks. For
            a `ReshardJob`, the blocks are the source's stored objects.
    """

    position: Shape
    blocks: tuple[Block, ...] | None = None


@dataclass(frozen=True)
class CopyJob:
    """Copies chunks or shards byte for byte. A task is the position of one stored object."""

    source: StoredArray
    target: TargetArray

    def __call__(self, batch: Sequence[Shape]) -> WriteStatistics:
        objects = self.source.location.get(list(map(self.source.key, batch)))
        return self.target.write(dict(zip(batch, objects, strict=True)))


@dataclass(frozen=True)
class ReshardJob:
    """Moves encoded chunks into shards, out of shards or between shards, without decoding them.

    Attributes:
        source: The array to read.
        target: The array to write.
        task_shape: What one task covers, which is whole stored objects of both arrays.
        absent_chunk: What to store for a chunk that the source lacks: the source's fill value, encoded, or
            `None` if the target can leave the chunk out too.
        max_fetch_bytes: About how many bytes to fetch at once.
        is_sparse: Skip the chunks that are absent from the source's shards, instead of writing
            `absent_chunk` for each of them.
    """

    source: StoredArray
    target: TargetArray
    task_shape: Shape
    absent_chunk: bytes | None
    max_fetch_bytes: int
    is_sparse: bool

    def __call__(self, batch: Sequence[Task]) -> WriteStatistics:
        statistics = WriteStatistics()
        for task in batch:
            raise_if_stopped()
            statistics.add(self._run_task(task))
        return statistics

    def _run_task(self, task: Task) -> WriteStatistics:
        source_layout = self.source.layout()
        target_layout = self.target.planned.layout()
        region = block_region(task.position, self.task_shape, self.source.array.shape)
        if task.blocks is None:
            object_positions = positions_overlapping(region, source_layout.object_shape)
        else:
            object_positions = (block.position for block in task.blocks)
        fetch_count = max(1, min(_MAX_OBJECTS_PER_FETCH, self.max_fetch_bytes // source_layout.object_bytes))
        with closing(ChunkSink(self.target)) as sink:
            for positions in batched(object_positions, fetch_count):
                for chunks in self._read_chunks(source_layout, positions):
                    sink.add(chunks)
            # The sink is given every shard of the region, so that it can delete those that got no chunks.
            return sink.finish(positions_overlapping(region, target_layout.object_shape))

    def _read_chunks(self, layout: ChunkLayout, object_positions: list[Shape]) -> Iterator[BytesByPosition]:
        """Yield the encoded chunks in some stored objects of the source, a limited number at a time."""
        source, shard_format = self.source, layout.shard
        if shard_format is not None and layout.object_bytes > self.max_fetch_bytes:
            # Such a large shard comes in a batch of its own, and is read in parts.
            (position,) = object_positions
            parts = read_encoded_chunks(source, position, self.max_fetch_bytes)
            yield from self._chunks_of_object(layout, position, parts)
            return
        chunks: BytesByPosition = {}
        objects = source.location.get(list(map(source.key, object_positions)))
        for position, data in zip(object_positions, objects, strict=True):
            with add_key_to_errors(source.key(position)):
                if data is None:
                    by_flat_index: dict[int, BytesLike] = {}
                elif len(data) == 0:
                    # In a shard's index, a chunk of no bytes could not be told from a missing chunk.
                    raise CorruptDataError("this chunk is empty")
                elif shard_format is None:
                    by_flat_index = {0: data}
                else:
                    by_flat_index = shard_format.split(data)
            stored = np.array(list(by_flat_index), np.intp), list(by_flat_index.values())
            for more_chunks in self._chunks_of_object(layout, position, [stored]):
                chunks |= more_chunks
            if len(chunks) >= _MAX_CHUNKS_AT_ONCE:
                yield chunks
                chunks = {}
        yield chunks

    def _chunks_of_object(
        self, layout: ChunkLayout, object_position: Shape, stored: Iterable[tuple[Array, list[BytesLike]]]
    ) -> Iterator[BytesByPosition]:
        """Yield the chunks of one stored object by their positions: first the stored ones, then the absent.

        `stored` gives the stored chunks in batches. A batch is a 1-d array of the chunks' indices within the
        object, counted in C order, and a list of their bytes. Chunks that lie outside the array are dropped.
        """
        grid = (1,) * len(object_position) if layout.shard is None else layout.shard.grid

        def by_position(flat_indices: Array, encoded_chunks: Iterable[BytesLike | None]) -> BytesByPosition:
            if layout.shard is None:  # The object is a single chunk, so there is one index or none.
                return {object_position: next(iter(encoded_chunks), None)} if len(flat_indices) else {}
            within_shard = np.stack(np.unravel_index(flat_indices, grid), axis=1)
            positions = within_shard + np.multiply(object_position, grid)
            is_inside = (positions * layout.chunk_shape < self.source.array.shape).all(axis=1)
            pairs = zip(map(tuple, positions.tolist()), encoded_chunks, strict=False)
            return dict(itertools.compress(pairs, is_inside))

        is_absent = np.ones(math.prod(grid), bool)
        for flat_indices, encoded_chunks in stored:
            is_absent[flat_indices] = False
            yield by_position(flat_indices, encoded_chunks)
        if layout.shard is None or not self.is_sparse:
            absent_indices = np.flatnonzero(is_absent)
            for start in range(0, len(absent_indices), _MAX_CHUNKS_AT_ONCE):
                flat_indices = absent_indices[start : start + _MAX_CHUNKS_AT_ONCE]
                yield by_position(flat_indices, itertools.repeat(self.absent_chunk))


@dataclass(frozen=True)
class BlockReader:
    """Reads the values of one stage's blocks, from the source or from what the previous stage stored.

    Attributes:
        source: The array that is converted.
        block_shape: The shape of this stage's blocks.
        previous: What the previous stage stored, or `None` in the first stage.
        max_parallel_chunks: How many chunks there is enough memory to encode or decode at once.
    """

    source: StoredArray
    block_shape: Shape
    previous: IntermediateArray | None
    max_parallel_chunks: int

    def region(self, block: Block) -> list[range]:
        return block_region(block.position, self.block_shape, self.source.array.shape)

    def read(self, blocks: Sequence[Block]) -> list[Array]:
        raise_if_stopped()
        array, layout = self.source.array, self.source.layout()
        if self.previous is not None:
            return [self.previous.get(block.position, block.sources, layout.fill) for block in blocks]
        regions = list(map(self.region, blocks))
        if self.max_parallel_chunks >= thread_count() or not working_memory(layout, encoding=False):
            return read_regions(array, regions)
        # The codecs need too much memory for every thread to decode at once, so read a few chunks at a time.
        results = [empty_block(list(map(len, region)), array.dtype) for region in regions]
        for region, result in zip(regions, results, strict=True):
            for batch in batched(positions_overlapping(region, layout.chunk_shape), self.max_parallel_chunks):
                chunk_regions = [block_region(each, layout.chunk_shape, array.shape) for each in batch]
                for chunk, values in zip(chunk_regions, read_regions(array, chunk_regions), strict=True):
                    result[overlap_slices(chunk, region)] = values[overlap_slices(region, chunk)]
        return results


@dataclass(frozen=True)
class IntermediateJob:
    """Reads blocks and stores them in the intermediate store for the next stage. A task is one block."""

    reader: BlockReader
    output: IntermediateArray

    def __call__(self, batch: Sequence[Block]) -> WriteStatistics:
        for block, values in zip(batch, self.reader.read(batch), strict=True):
            self.output.put(block.position, values, self.reader.source.layout().fill)
        return WriteStatistics()


@dataclass(frozen=True)
class EncodeJob:
    """Encodes values as the target's chunks, and decodes every chunk again to check it.

    Attributes:
        reader: Gives the values.
        target: The array to write.
        task_shape: What one task covers, which is whole stored objects of the target.
        spare_bytes: How much memory a task may use besides its block.
        must_be_exact: No value may change, whatever error the codecs declare.
        max_error: The most that a value may change, in physical units.
    """

    reader: BlockReader
    target: TargetArray
    task_shape: Shape
    spare_bytes: int
    must_be_exact: bool
    max_error: float

    def __call__(self, batch: Sequence[Task]) -> WriteStatistics:
        shape = self.reader.source.array.shape
        layout = self.target.planned.layout()
        regions = [block_region(task.position, self.task_shape, shape) for task in batch]
        all_blocks = itertools.chain.from_iterable(map(self._blocks_of_task, batch, regions))
        block_bytes = math.prod(self.reader.block_shape) * element_bytes(layout)
        blocks_at_once = max(1, min(_MAX_STACK_BYTES, self.spare_bytes) // block_bytes)
        with closing(ChunkSink(self.target)) as sink:
            for blocks in batched(all_blocks, blocks_at_once):
                self._encode_blocks(blocks, sink)
            return sink.finish(
                position
                for region in regions
                for position in positions_overlapping(region, layout.object_shape)
            )

    def _blocks_of_task(self, task: Task, region: list[range]) -> Iterable[Block]:
        if task.blocks is not None:
            return task.blocks
        return map(Block, positions_overlapping(region, self.reader.block_shape))

    def _encode_blocks(self, blocks: list[Block], sink: ChunkSink) -> None:
        """Read blocks, cut them into chunks, encode stacks of those in parallel, and give them to `sink`."""
        shape = self.reader.source.array.shape
        layout = self.target.planned.layout()
        chunks = (
            (position, values[overlap_slices(block_region(position, layout.chunk_shape, shape), region)])
            for region, values in zip(map(self.reader.region, blocks), self.reader.read(blocks), strict=True)
            for position in positions_overlapping(region, layout.chunk_shape)
        )
        stack_length, stacks_at_once = self._stack_limits(layout)
        results: list[tuple[BytesByPosition, WriteStatistics]] = []

        def encode(stack: list[ChunkValues]) -> None:
            encoded_chunks, largest_error = self._encode_stack(layout, stack)
            statistics = WriteStatistics(max_error=largest_error)
            if layout.shard is None:  # Each chunk is a stored object, so this thread can write it at once.
                statistics.add(self.target.write(encoded_chunks))
                encoded_chunks = {}
            results.append((encoded_chunks, statistics))

        for stacks in batched(batched(chunks, stack_length), stacks_at_once):
            run_in_parallel(encode, stacks)
            while results:  # The sink is not thread-safe, so only this thread feeds it.
                encoded_chunks, statistics = results.pop()
                sink.statistics.add(statistics)
                sink.add(encoded_chunks)

    def _stack_limits(self, layout: ChunkLayout) -> tuple[int, int]:
        """Return how many chunks go in a stack, and how many stacks to encode at once."""
        stack_bytes = _MAX_REMOTE_STACK_BYTES if self.target.location.is_remote else _MAX_STACK_BYTES
        stack_bytes = min(stack_bytes, self.spare_bytes // 8)
        stack_length = max(1, min(_MAX_CHUNKS_PER_STACK, stack_bytes // layout.chunk_bytes))
        max_stacks = self.reader.max_parallel_chunks
        if max_stacks >= thread_count():  # Memory does not limit the threads, so give each several stacks.
            max_stacks = 4 * thread_count()
        # Allow four times a stack's size, since its encoded and decoded copies are held beside it.
        stacks_in_memory = self.spare_bytes // (4 * stack_length * layout.chunk_bytes)
        return stack_length, max(1, min(max_stacks, stacks_in_memory))

    def _encode_stack(self, layout: ChunkLayout, chunks: list[ChunkValues]) -> tuple[BytesByPosition, float]:
        """Encode chunks and check them. Return their bytes, and the largest change to a value.

        A *slot* is the index of a chunk in `chunks`, and so in the stack.
        """

        def key_of(slot: int) -> str:
            position, _ = chunks[slot]
            return self.target.planned.key_of_chunk(position)

        def extent_of(slot: int) -> Shape:
            _, values = chunks[slot]
            return values.shape

        stack = stack_chunks(layout, chunks)
        # Every chunk is written whole, so no values come from an earlier version of it.
        encoded = layout.encode(stack, old_chunks=[None] * len(chunks), extent_of=extent_of, key_of=key_of)
        stored_slots = [slot for slot, data in enumerate(encoded) if data is not None]
        largest_error = 0.0
        if stored_slots:
            decoded = layout.decode(
                [data for data in encoded if data is not None], lambda index: key_of(stored_slots[index])
            )
            all_stored = len(stored_slots) == len(stack)
            if not _is_certainly_identical(stack if all_stored else stack[stored_slots], decoded):
                for slot, decoded_chunk in zip(stored_slots, decoded, strict=True):
                    without_padding = leading_slices(extent_of(slot))
                    with add_key_to_errors(key_of(slot)):
                        before = np.asarray(stack[slot], layout.dtype)[without_padding]
                        after = np.asarray(decoded_chunk, layout.dtype)[without_padding]
                        largest_error = max(largest_error, self._check_change(layout, before, after))
        return {position: data for (position, _), data in zip(chunks, encoded, strict=True)}, largest_error

    def _check_change(self, layout: ChunkLayout, values: Array, decoded: Array) -> float:
        """Return the largest change to a value in physical units, or raise if the change is not allowed.

        This does not check a lossy codec's own error bound, which the codec enforces as it encodes.
        """
        is_changed = np.asarray(difference_mask(values, decoded))
        if not is_changed.any():
            return 0
        path = self.reader.source.path
        if layout.object_chain.plan.is_exact:
            raise CorruptDataError(
                "the new codecs should be lossless, but decoding gives other values than were encoded"
            )
        if self.must_be_exact:
            explanation = f"exactly, as {path!r} needs: a lossy codec must declare its error_bound"
            raise_data_loss("a codec", values, is_changed, explanation)
        encoding = self.reader.source.encoding
        values, decoded, is_changed = values.reshape(-1), decoded.reshape(-1), is_changed.reshape(-1)
        largest_error = 0.0
        for start in range(0, values.size, _SLAB_ELEMENTS):
            slab = slice(start, start + _SLAB_ELEMENTS)
            errors = absolute_errors(values[slab], encoding, decoded[slab], encoding)
            largest_error = max(largest_error, float(errors[is_changed[slab]].max(initial=0)))
        if largest_error > self.max_error:
            raise DataLossError(
                f"the codecs change {path or 'the array'} by {largest_error:.4g}, more than max_error: "
                "raise max_error, or give more accurate codecs"
            )
        return largest_error


def stack_chunks(layout: ChunkLayout, chunks: list[ChunkValues]) -> Array:
    """Return the chunks' values as a stack. Chunks at the array's boundary are padded with the fill value."""
    _, first_values = chunks[0]
    if len(chunks) == 1 and first_values.shape == layout.chunk_shape:  # Avoid copying a large chunk.
        return np.asarray(first_values, layout.dtype, order="C")[None]
    stack = np.empty((len(chunks), *layout.chunk_shape), layout.dtype)
    for slot, (_, values) in enumerate(chunks):
        if values.shape == layout.chunk_shape:
            stack[slot, ...] = values
        else:
            stack[slot, ...] = layout.fill.value
            stack[slot, ...][leading_slices(values.shape)] = values
    return stack


def leading_slices(extent: Shape) -> tuple[slice | EllipsisType, ...]:
    """Return the index of the first `extent` elements along each axis.

    The index ends in an ellipsis so that it gives an array, and not a scalar, when there are no dimensions.
    """
    return (*map(slice, extent), ...)


def _is_certainly_identical(stack: Array, decoded: Array) -> bool:
    """Return whether all bits are equal. For dtypes that cannot be compared quickly, this returns false."""
    if stack.dtype != decoded.dtype or stack.dtype.kind not in "biufmM" or stack.itemsize > 8:
        return False
    unsigned = f"u{stack.itemsize}"
    return bool(np.array_equal(stack.view(unsigned), decoded.view(unsigned)))
