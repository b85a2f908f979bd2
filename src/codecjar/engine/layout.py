"""`ChunkLayout`: what one key holds, and how a stack of chunks becomes bytes and back. No I/O."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from codecjar.core.buffers import EncodedChunks, as_chunk_list
from codecjar.core.codec import Codec
from codecjar.core.value_checks import difference_mask
from codecjar.errors import CodecError, DataLossError, add_key_to_errors
from codecjar.pipeline.chain import Chain
from codecjar.pipeline.empty_chunks import FillValue
from codecjar.pipeline.shard import ShardFormat
from codecjar.spec import Array, BytesLike

SMALL_CHUNK_BYTES = 1 << 17
"""Chunks up to this size are coded several at a time."""

Extent: TypeAlias = Callable[[int], tuple[int, ...] | None]
"""Gives the shape of the part of a stack's chunk that lies inside the array, if that is known."""


class ChunkLayout:
    """A chunk under each key, or a shard of them. A shard that other codecs wrap counts as one chunk.

    Attributes:
        object_chain: Codes all that a key holds.
        shard: The shard format, if keys are read and written in parts.
        chain: Codes one chunk.
        chunk_bytes: The work that a chunk is, in bytes.
        object_bytes: Likewise for a key.
    """

    def __init__(self, chain: Chain, *, write_empty: bool) -> None:
        step = chain.serializer.step
        self.shard = (
            step if isinstance(step, ShardFormat) and not chain.filters and not chain.bytes_steps else None
        )
        self.object_chain, self.chain = chain, chain if self.shard is None else self.shard.inner
        self.object_shape, self.chunk_shape = chain.spec.shape, self.chain.spec.shape
        self.dtype = chain.spec.dtype
        self.fill, self.write_empty = FillValue(self.chain.plan), write_empty
        # A variable-length element takes far more work than its reference's few bytes suggest.
        weight = 8 if self.dtype.hasobject else 1
        self.chunk_bytes, self.object_bytes = self.chain.spec.nbytes * weight, chain.spec.nbytes * weight

    def codec_cost(self, count: int) -> int | None:
        """Return the work of coding so many chunks, in bytes. `None` if someone else's code does it."""
        if not self.object_chain.is_native:
            return None
        return count * self.chunk_bytes // (16 if self.chain.decodes_to_view else 1)

    def chunk_extents(self, key_extent: Sequence[int], numbers: Array) -> Array:
        """Return how much of some of a key's chunks lies within the part of it that has `key_extent`."""
        if self.shard is not None:
            return self.shard.chunk_extents(key_extent, numbers)
        return np.tile(np.clip(key_extent, 0, self.chunk_shape), (len(numbers), 1))

    def fill_value_chunks(self, count: int) -> Array:
        """Return a read-only stack of chunks that hold the fill value, in no memory."""
        return np.broadcast_to(self.fill.value, (count, *self.chunk_shape))

    @property
    def can_store_any_padding(self) -> bool:
        """Whether chunks are only laid out as bytes and compressed, which can neither refuse nor round."""
        plan = self.object_chain.plan
        on_values = (stage.codec for stage in plan.all_stages() if stage.input_context.bytes_spec is None)
        return plan.is_exact and not any(isinstance(codec, Codec) for codec in on_values)

    def would_expose_padding(self, piece: BytesLike, inside: Sequence[int], shown: Sequence[int]) -> bool:
        """Say whether a chunk holds made-up values between two extents, where the fill value belongs.

        Values that a shrink was told to keep are not made up. They show because the codecs could have stored
        the fill value there.
        """
        chunk, real = self.chain.decode(piece), tuple(map(slice, inside))
        padded = np.array(self.fill_value_chunks(1)[0], self.dtype)
        padded[real] = chunk[real]
        is_new = np.zeros(chunk.shape, bool)
        is_new[tuple(map(slice, shown))] = True
        is_new[real] = False
        if not difference_mask(chunk, padded)[is_new].any():
            return False
        try:
            again = self.chain.decode(self.chain.encode(padded))
        except DataLossError:
            return True
        return bool(difference_mask(again, padded)[is_new].any())

    def decode(self, pieces: EncodedChunks, name_of: Callable[[int], str]) -> Array:
        """Decode chunks into a stack, which may be read-only. An error names its chunk's key."""
        if len(pieces) > 1:
            with suppress(CodecError):  # going one by one finds the culprit
                return self.chain.decode_many(pieces)
        chunks = []
        for slot, piece in enumerate(as_chunk_list(pieces)):
            try:
                chunks.append(self.chain.decode(piece))
            except CodecError as error:
                error.key = name_of(slot)
                raise
        return chunks[0][None] if len(chunks) == 1 else np.stack(chunks)

    def encode(
        self, stack: Array, olds: Sequence[BytesLike | None], extent: Extent, name_of: Callable[[int], str]
    ) -> list[BytesLike | None]:
        """Encode a stack of chunks. One that holds only the fill value gives `None`.

        `olds` has the bytes that each chunk replaces, where some of its values came from them.
        """
        stored = range(len(stack)) if self.write_empty else self.fill.find_nonempty_chunks(stack)
        results: list[BytesLike | None] = [None] * len(stack)
        chain = self.chain
        if len(stored) > 1 and not (
            (chain.rewrite_chain is not chain or chain.round_trip.may_accumulate_error) and any(olds)
        ):
            with suppress(CodecError):  # going one by one finds the culprit, or finds that it is padding
                encoded = chain.encode_many(stack if len(stored) == len(stack) else stack[stored])
                for slot, piece in zip(stored, encoded, strict=True):
                    results[slot] = piece
                return results
        for slot in stored:
            with add_key_to_errors(name_of(slot)):
                results[slot] = self._encode_one(stack[slot, ...], olds[slot], extent, slot)
        return results

    def _encode_one(self, chunk: Array, old: BytesLike | None, extent: Extent, slot: int) -> BytesLike:
        chain, kept = self.chain if old is None else self.chain.rewrite_chain, None
        if old is not None and chain.round_trip.may_accumulate_error:
            kept = np.asarray(~difference_mask(chunk, chain.decode(old)))
        try:
            return chain.encode(chunk, kept)
        except DataLossError:
            inside = extent(slot)
            if inside is None or inside == self.chunk_shape:
                raise
        # Perhaps only the padding is at fault. The codecs may see a field, or a row in C or F order.
        real = np.zeros(chunk.shape, bool)
        real[tuple(map(slice, inside))] = True
        kept = None if kept is None else kept & real
        with suppress(DataLossError):
            nearest = (
                np.minimum(np.arange(n), last - 1) for n, last in zip(chunk.shape, inside, strict=True)
            )
            return chain.encode(chunk[np.ix_(*nearest)], kept)
        with suppress(DataLossError):
            return chain.encode(_repadded(chunk, real), kept)
        return chain.encode(_repadded(chunk.T, real.T).T, kept)


def _repadded(chunk: Array, real: Array) -> Array:
    """Give each cell beyond the array the last real value before it, which suits every codec."""
    source = np.maximum.accumulate(np.where(real.reshape(-1), np.arange(chunk.size), 0))
    return chunk.reshape(-1)[source].reshape(chunk.shape)
