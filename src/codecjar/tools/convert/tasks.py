"""The tasks of `convert`. A job pickles, and each of its tasks owns whole keys and may run twice."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from codecjar._backports import batched
from codecjar._threads import raise_if_stopped, run_in_parallel, thread_count
from codecjar.core.value_checks import difference_mask, raise_data_loss
from codecjar.engine.grid import positions_overlapping
from codecjar.engine.layout import ChunkLayout
from codecjar.errors import CorruptDataError, DataLossError, add_key_to_errors
from codecjar.spec import Array, BytesLike, Shape
from codecjar.tools.convert.temp_store import IntermediateArray, block_region, overlap_slices, read_regions
from codecjar.tools.convert.writer import ChunkSink, TargetArray, WriteStatistics
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import absolute_errors
from codecjar.tools.dataset.listing import read_encoded_chunks
from codecjar.tools.memory_budget import element_bytes, empty_block, working_memory

_STACK_BYTES, _REMOTE_STACK_BYTES, _MOST_IN_A_STACK = 1 << 20, 8 << 20, 256
_MOST_MOVED_AT_ONCE = 4096
_SLAB_CELLS = 1 << 16


class Block(NamedTuple):
    """A block's coordinates, and those of the previous stage's that hold anything of it. `None` means all."""

    at: Shape
    sources: tuple[Shape, ...] | None = None


class Task(NamedTuple):
    """A task of the last stage, and those of its blocks that hold anything. `None` means all."""

    at: Shape
    blocks: tuple[Block, ...] | None = None


@dataclass(frozen=True)
class CopyJob:
    """Copies keys as they are."""

    source: StoredArray
    target: TargetArray

    def __call__(self, batch: Sequence[Shape]) -> WriteStatistics:
        found = self.source.location.get(list(map(self.source.key, batch)))
        return self.target.write(dict(zip(batch, found, strict=True)))


@dataclass(frozen=True)
class ReshardJob:
    """Moves encoded chunks into or out of shards.

    Attributes:
        edges: What one task covers: whole keys of both.
        absent: What stands for a chunk that the source lacks.
        most_bytes: How much to fetch at once.
        is_sparse: Only the keys that are stored matter.
    """

    source: StoredArray
    target: TargetArray
    edges: Shape
    absent: bytes | None
    most_bytes: int
    is_sparse: bool

    def __call__(self, batch: Sequence[Task]) -> WriteStatistics:
        done = WriteStatistics()
        for task in batch:
            raise_if_stopped()
            done.add(self._run(task))
        return done

    def _run(self, task: Task) -> WriteStatistics:
        old, new, shape = self.source.layout(), self.target.planned.layout(), self.source.array.shape
        region = block_region(task.at, self.edges, shape)
        keys = (
            positions_overlapping(region, old.object_shape)
            if task.blocks is None
            else (at for at, _ in task.blocks)
        )
        with closing(ChunkSink(self.target)) as sink:
            for some in batched(keys, max(1, min(256, self.most_bytes // old.object_bytes))):
                for chunks in self._chunks(old, some):
                    sink.add(chunks)
            return sink.finish(positions_overlapping(region, new.object_shape))

    def _chunks(self, old: ChunkLayout, keys: list[Shape]) -> Iterator[dict[Shape, BytesLike | None]]:
        source, shard = self.source, old.shard
        if shard is not None and old.object_bytes > self.most_bytes:
            (at,) = keys
            yield from self._in_key(old, at, read_encoded_chunks(source, at, self.most_bytes))
            return
        chunks: dict[Shape, BytesLike | None] = {}
        for at, data in zip(keys, source.location.get(list(map(source.key, keys))), strict=True):
            with add_key_to_errors(source.key(at)):
                # A shard's index could not tell an empty chunk from a missing one.
                if data is not None and len(data) == 0:
                    raise CorruptDataError("this chunk is empty")
                pieces = {} if data is None else {0: data} if shard is None else shard.split(data)
            for some in self._in_key(old, at, [(np.array(list(pieces), np.intp), list(pieces.values()))]):
                chunks |= some
            if len(chunks) >= _MOST_MOVED_AT_ONCE:
                yield chunks
                chunks = {}
        yield chunks

    def _in_key(
        self, old: ChunkLayout, at: Shape, stored: Iterable[tuple[Array, list[BytesLike]]]
    ) -> Iterator[dict[Shape, BytesLike | None]]:
        """Yield a key's stored chunks by their coordinates, some at a time, and then the absent ones."""
        grid = (1,) * len(at) if old.shard is None else old.shard.grid

        def by_coordinates(
            numbers: Array, pieces: Iterable[BytesLike | None]
        ) -> dict[Shape, BytesLike | None]:
            if old.shard is None:
                return dict.fromkeys([at] * len(numbers), next(iter(pieces), None))
            chunks = np.stack(np.unravel_index(numbers, grid), axis=1) + np.multiply(at, grid)
            is_inside = (chunks * old.chunk_shape < self.source.array.shape).all(axis=1)
            pairs = zip(map(tuple, chunks.tolist()), pieces, strict=False)
            return dict(itertools.compress(pairs, is_inside))

        is_absent = np.ones(math.prod(grid), bool)
        for numbers, pieces in stored:
            is_absent[numbers] = False
            yield by_coordinates(numbers, pieces)
        if old.shard is None or not self.is_sparse:
            absent = np.flatnonzero(is_absent)
            for start in range(0, len(absent), _MOST_MOVED_AT_ONCE):
                yield by_coordinates(
                    absent[start : start + _MOST_MOVED_AT_ONCE], itertools.repeat(self.absent)
                )


@dataclass(frozen=True)
class BlockReader:
    """Gives the values of blocks of `edges`, from the source or from the stage before.

    `coders` is how many chunks there is memory to code at once.
    """

    source: StoredArray
    edges: Shape
    previous: IntermediateArray | None
    coders: int

    def region(self, block: Block) -> list[range]:
        return block_region(block.at, self.edges, self.source.array.shape)

    def read(self, blocks: Sequence[Block]) -> list[Array]:
        raise_if_stopped()
        if self.previous is not None:
            return [self.previous.get(block.at, block.sources, self.source.layout().fill) for block in blocks]
        array, layout = self.source.array, self.source.layout()
        regions = list(map(self.region, blocks))
        if self.coders >= thread_count() or not working_memory(layout, encoding=False):
            return read_regions(array, regions)
        results = [empty_block(list(map(len, region)), array.dtype) for region in regions]
        for region, result in zip(regions, results, strict=True):
            for some in batched(positions_overlapping(region, layout.chunk_shape), self.coders):
                chunks = [block_region(at, layout.chunk_shape, array.shape) for at in some]
                for chunk, values in zip(chunks, read_regions(array, chunks), strict=True):
                    result[overlap_slices(chunk, region)] = values[overlap_slices(region, chunk)]
        return results


@dataclass(frozen=True)
class IntermediateJob:
    """Stores blocks for the next stage."""

    reader: BlockReader
    following: IntermediateArray

    def __call__(self, batch: Sequence[Block]) -> WriteStatistics:
        for block, values in zip(batch, self.reader.read(batch), strict=True):
            self.following.put(block.at, values, self.reader.source.layout().fill)
        return WriteStatistics()


@dataclass(frozen=True)
class EncodeJob:
    """Encodes values as the target's chunks, and decodes them again to check.

    Attributes:
        edges: What one task covers.
        spare_bytes: How much memory there is beside a block.
        is_exact: No value may change, whatever the codecs say of themselves.
        bound: The most that a value may change, in physical units.
    """

    reader: BlockReader
    target: TargetArray
    edges: Shape
    spare_bytes: int
    is_exact: bool
    bound: float

    def __call__(self, batch: Sequence[Task]) -> WriteStatistics:
        shape, layout = self.reader.source.array.shape, self.target.planned.layout()
        regions = [block_region(task.at, self.edges, shape) for task in batch]
        blocks = (
            block
            for task, region in zip(batch, regions, strict=True)
            for block in (
                map(Block, positions_overlapping(region, self.reader.edges))
                if task.blocks is None
                else task.blocks
            )
        )
        block_bytes = math.prod(self.reader.edges) * element_bytes(layout)
        with closing(ChunkSink(self.target)) as sink:
            for some in batched(blocks, max(1, min(_STACK_BYTES, self.spare_bytes) // block_bytes)):
                self._encode(some, sink)
            return sink.finish(
                at for region in regions for at in positions_overlapping(region, layout.object_shape)
            )

    def _encode(self, blocks: list[Block], sink: ChunkSink) -> None:
        layout, shape = self.target.planned.layout(), self.reader.source.array.shape
        chunks = (
            (at, values[overlap_slices(block_region(at, layout.chunk_shape, shape), region)])
            for region, values in zip(map(self.reader.region, blocks), self.reader.read(blocks), strict=True)
            for at in positions_overlapping(region, layout.chunk_shape)
        )
        most = _REMOTE_STACK_BYTES if self.target.place.is_remote else _STACK_BYTES
        length = max(1, min(_MOST_IN_A_STACK, min(most, self.spare_bytes // 8) // layout.chunk_bytes))
        most_stacks = 4 * thread_count() if self.reader.coders >= thread_count() else self.reader.coders
        at_once = max(1, min(most_stacks, self.spare_bytes // (4 * length * layout.chunk_bytes)))
        results: list[tuple[dict[Shape, BytesLike | None], WriteStatistics]] = []

        def encode(stack: list[tuple[Shape, Array]]) -> None:
            encoded, change = self._encode_stack(layout, stack)
            done = WriteStatistics(max_error=change)
            if layout.shard is None:  # each chunk is a key of its own, so this thread can store it
                done.add(self.target.write(encoded))
                encoded = {}
            results.append((encoded, done))

        for window in batched(batched(chunks, length), at_once):
            run_in_parallel(encode, window)
            while results:
                encoded, done = results.pop()
                sink.done.add(done)
                sink.add(encoded)

    def _encode_stack(
        self, layout: ChunkLayout, chunks: list[tuple[Shape, Array]]
    ) -> tuple[dict[Shape, BytesLike | None], float]:
        grid = (1,) * len(layout.chunk_shape) if layout.shard is None else layout.shard.grid

        def name_of(slot: int) -> str:
            return self.target.planned.key(
                tuple(at // n for at, n in zip(chunks[slot][0], grid, strict=True))
            )

        cells: list[Any] = [(*map(slice, values.shape), ...) for _, values in chunks]
        if len(chunks) == 1 and chunks[0][1].shape == layout.chunk_shape:  # a large chunk is worth no copy
            stack = np.asarray(chunks[0][1], layout.dtype, order="C")[None]
        else:
            stack = np.empty((len(chunks), *layout.chunk_shape), layout.dtype)
            for slot, (_, values) in enumerate(chunks):
                if values.shape != layout.chunk_shape:
                    stack[slot, ...] = layout.fill.value
                stack[slot, ...][cells[slot]] = values
        pieces = layout.encode(stack, [None] * len(chunks), lambda slot: chunks[slot][1].shape, name_of)
        slots, change = [slot for slot, piece in enumerate(pieces) if piece is not None], 0.0
        if slots:
            decoded = layout.decode(
                [piece for piece in pieces if piece is not None], lambda at: name_of(slots[at])
            )
            if not _is_same(stack if len(slots) == len(stack) else stack[slots], decoded):
                for slot, found in zip(slots, decoded, strict=True):
                    with add_key_to_errors(name_of(slot)):
                        pair = (np.asarray(each, layout.dtype)[cells[slot]] for each in (stack[slot], found))
                        change = max(change, self._change(layout, *pair))
        return {at: piece for (at, _), piece in zip(chunks, pieces, strict=True)}, change

    def _change(self, layout: ChunkLayout, values: Array, decoded: Array) -> float:
        """Return the largest change, if any is allowed. A lossy codec keeps its own bound as it encodes."""
        if not (wrong := np.asarray(difference_mask(values, decoded))).any():
            return 0
        name = self.reader.source.path
        if layout.object_chain.plan.is_exact:
            raise CorruptDataError("the new codecs do not give back what they were given")
        if self.is_exact:
            why = f"exactly, as {name!r} needs: a lossy codec must declare its error_bound"
            raise_data_loss("a codec", values, wrong, why)
        encoding, change = self.reader.source.encoding, 0.0
        values, decoded, wrong = values.reshape(-1), decoded.reshape(-1), wrong.reshape(-1)
        for part in (slice(start, start + _SLAB_CELLS) for start in range(0, values.size, _SLAB_CELLS)):
            gaps = absolute_errors(values[part], encoding, decoded[part], encoding)
            change = max(change, float(gaps[wrong[part]].max(initial=0)))
        if change > self.bound:
            raise DataLossError(
                f"the codecs change {name or 'the array'} by {change:.4g}, more than max_error"
            )
        return change


def _is_same(stack: Array, decoded: Array) -> bool:
    """Say quickly whether all bits came back."""
    if stack.dtype != decoded.dtype or stack.dtype.kind not in "biufmM" or stack.itemsize > 8:
        return False
    bits = f"u{stack.itemsize}"
    return bool(np.array_equal(stack.view(bits), decoded.view(bits)))
