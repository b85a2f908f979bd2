"""`ChunkLayout`: what a stored object holds, and how stacks of chunks are encoded and decoded. No I/O.

A stored object is the chunk or shard under one key. Its "extent", like a chunk's, is the shape of its part
that lies inside the array, and the rest of it is "padding". The other terms (stack, slot, chunk number) are
defined in `engine/__init__.py`.
"""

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
from codecjar.pipeline.range_decoding import RangeDecoder
from codecjar.pipeline.shard import ShardFormat
from codecjar.spec import Array, BytesLike, Shape

SMALL_CHUNK_BYTES = 1 << 17
"""Chunks up to this size are encoded and decoded several at a time."""

_MIN_PARTLY_DECODED_BYTES = 1 << 19
"""A smaller compressed chunk has only a block or two, so there is little to gain by decoding a part."""
_VARIABLE_LENGTH_WEIGHT = 8
"""A variable-length element takes far more work than the few bytes of its reference suggest."""
_UNCOMPRESSED_SPEEDUP = 16
"""Chunks that only need copying count as this many times less work than chunks that need decoding."""

ExtentLookup: TypeAlias = Callable[[int], Shape | None]
"""Returns the extent of the chunk in a slot of a stack, or `None` if the extent is unknown."""


class ChunkLayout:
    """Whether an array's stored objects are chunks or shards, and the codecs for them.

    If there are codecs before or after the sharding codec, a shard cannot be accessed in parts. It then
    counts as one chunk.

    Args:
        chain: The codecs of a stored object.
        write_empty: Whether to store chunks that hold only the fill value.

    Attributes:
        object_chain: The codecs of a whole stored object.
        chain: The codecs of one chunk. Without sharding, this is `object_chain`.
        shard: The shard format, or `None` if each stored object counts as one chunk.
        chunk_bytes: The decoded size of a chunk, as a measure of work: variable-length elements count extra.
        object_bytes: The same measure for a stored object.
        range_decoder: Decodes parts of a chunk, if the codecs allow that and the chunks are large enough.
    """

    def __init__(self, chain: Chain, *, write_empty: bool) -> None:
        serializer = chain.serializer.step
        self.shard: ShardFormat | None = None
        if isinstance(serializer, ShardFormat) and not chain.filters and not chain.bytes_steps:
            self.shard = serializer
        self.object_chain = chain
        self.chain = chain if self.shard is None else self.shard.inner
        self.object_shape = chain.spec.shape
        self.chunk_shape = self.chain.spec.shape
        self.dtype = chain.spec.dtype
        self.fill = FillValue(self.chain.plan)
        self.write_empty = write_empty
        weight = _VARIABLE_LENGTH_WEIGHT if self.dtype.hasobject else 1
        self.chunk_bytes = self.chain.spec.nbytes * weight
        self.object_bytes = chain.spec.nbytes * weight
        min_bytes = _MIN_PARTLY_DECODED_BYTES if self.chain.bytes_steps else SMALL_CHUNK_BYTES + 1
        self.range_decoder = RangeDecoder.of(self.chain) if self.chunk_bytes >= min_bytes else None

    def codec_cost(self, count: int) -> int | None:
        """Estimate the work of encoding or decoding `count` chunks, in bytes, for `StoreIO.compute`.

        The result is `None` if a third-party codec is involved, since that may take any time.
        """
        if not self.object_chain.is_built_in_only:
            return None
        return count * self.chunk_bytes // (_UNCOMPRESSED_SPEEDUP if self.chain.decodes_to_view else 1)

    def chunk_extents(self, object_extent: Sequence[int], chunk_numbers: Array) -> Array:
        """Return the extents of some chunks of a stored object, one in each row, given the object's extent.

        The lengths in `object_extent` may be negative or exceed the object's shape, as this clips them.
        """
        if self.shard is not None:
            return self.shard.chunk_extents(object_extent, chunk_numbers)
        return np.tile(np.clip(object_extent, 0, self.chunk_shape), (len(chunk_numbers), 1))

    def fill_value_chunks(self, count: int) -> Array:
        """Return a stack of chunks that hold the fill value, as a read-only view that takes no memory."""
        return np.broadcast_to(self.fill.value, (count, *self.chunk_shape))

    @property
    def can_store_any_padding(self) -> bool:
        """Whether chunks are only serialised and compressed, so that no value is refused or rounded."""
        plan = self.object_chain.plan
        # The filters and the serializer: the stages whose input is still an array, and not yet bytes.
        array_codecs = (stage.codec for stage in plan.all_stages() if stage.input_context.bytes_spec is None)
        # `Codec` is the base class of codecjar's codecs, which may refuse values even if they are exact.
        # zarr's transpose and `bytes` codecs are not instances of it.
        return plan.is_exact and not any(isinstance(codec, Codec) for codec in array_codecs)

    def would_expose_padding(
        self, encoded: BytesLike, old_extent: Sequence[int], new_extent: Sequence[int]
    ) -> bool:
        """Say whether growing an edge chunk's extent would reveal padding that `encode` has made up.

        `encode` pads a chunk with copies of its own values when the codecs cannot store the fill value there.
        Those copies must never become visible. Values that were left behind by shrinking the array with
        `delete_outside_chunks=False` may become visible. The two cases are told apart by trying whether the
        codecs could have stored the fill value.
        """
        chunk = self.chain.decode(encoded)
        old_region = tuple(map(slice, old_extent))
        padded = np.array(self.fill_value_chunks(1)[0], self.dtype)
        padded[old_region] = chunk[old_region]
        is_exposed = np.zeros(chunk.shape, bool)
        is_exposed[tuple(map(slice, new_extent))] = True
        is_exposed[old_region] = False
        if not difference_mask(chunk, padded)[is_exposed].any():
            return False
        try:
            round_tripped = self.chain.decode(self.chain.encode(padded))
        except DataLossError:
            return True
        return bool(difference_mask(round_tripped, padded)[is_exposed].any())

    def decode(self, encoded_chunks: EncodedChunks, key_of: Callable[[int], str]) -> Array:
        """Decode chunks into a stack, which may be read-only. `key_of` gives a slot's key, for errors."""
        if len(encoded_chunks) > 1:
            with suppress(CodecError):  # the loop below finds out which chunk is at fault
                return self.chain.decode_many(encoded_chunks)
        chunks = []
        for slot, encoded in enumerate(as_chunk_list(encoded_chunks)):
            try:
                chunks.append(self.chain.decode(encoded))
            except CodecError as error:
                error.key = key_of(slot)
                raise
        return chunks[0][None] if len(chunks) == 1 else np.stack(chunks)

    def encode(
        self,
        stack: Array,
        old_chunks: Sequence[BytesLike | None],
        extent_of: ExtentLookup,
        key_of: Callable[[int], str],
    ) -> list[BytesLike | None]:
        """Encode a stack of chunks.

        Args:
            stack: The chunks.
            old_chunks: For each slot, the encoded chunk from which some of its values were decoded, or `None`
                if all its values are new. Lossy codecs must not add more error to the old values.
            extent_of: Gives the extent of the chunk in a slot. It is called only if encoding the chunk fails.
            key_of: Gives the key of the chunk in a slot, for errors.

        Returns:
            The bytes of each chunk, or `None` for a chunk that holds only the fill value and is left out.
        """
        slots_to_store = range(len(stack)) if self.write_empty else self.fill.find_nonempty_chunks(stack)
        results: list[BytesLike | None] = [None] * len(stack)
        chain = self.chain
        # Rounding old values a second time could add to their error. To prevent that, `_encode_one` may
        # switch to other codecs (`rewrite_chain`), or have the codecs check for added error.
        old_values_matter = chain.rewrite_chain is not chain or chain.round_trip.may_accumulate_error
        if len(slots_to_store) > 1 and not (old_values_matter and any(old_chunks)):
            with suppress(CodecError):  # the loop below finds the chunk at fault, and tries other padding
                chunks = stack if len(slots_to_store) == len(stack) else stack[slots_to_store]
                for slot, encoded in zip(slots_to_store, chain.encode_many(chunks), strict=True):
                    results[slot] = encoded
                return results
        for slot in slots_to_store:
            with add_key_to_errors(key_of(slot)):
                results[slot] = self._encode_one(stack[slot, ...], old_chunks[slot], extent_of, slot)
        return results

    def _encode_one(
        self, chunk: Array, old_chunk: BytesLike | None, extent_of: ExtentLookup, slot: int
    ) -> BytesLike:
        """Encode one chunk. If the codecs refuse an edge chunk, try again with other padding."""
        chain = self.chain if old_chunk is None else self.chain.rewrite_chain
        is_unchanged = None
        if old_chunk is not None and chain.round_trip.may_accumulate_error:
            is_unchanged = np.asarray(~difference_mask(chunk, chain.decode(old_chunk)))
        try:
            return chain.encode(chunk, is_unchanged)
        except DataLossError:
            extent = extent_of(slot)
            if extent is None or extent == self.chunk_shape:
                raise

        # Perhaps the codecs refuse only the padding. The best padding depends on whether they see the chunk
        # as a grid or as one long row. So make three attempts, which pad with the nearest value within the
        # extent, with the previous such value in C order, and with the previous one in Fortran order.
        is_in_extent = np.zeros(chunk.shape, bool)
        is_in_extent[tuple(map(slice, extent))] = True
        if is_unchanged is not None:
            is_unchanged = is_unchanged & is_in_extent
        with suppress(DataLossError):
            nearest_positions = (
                np.minimum(np.arange(length), stop - 1)
                for length, stop in zip(chunk.shape, extent, strict=True)
            )
            return chain.encode(chunk[np.ix_(*nearest_positions)], is_unchanged)
        with suppress(DataLossError):
            return chain.encode(_pad_with_previous(chunk, is_in_extent), is_unchanged)
        return chain.encode(_pad_with_previous(chunk.T, is_in_extent.T).T, is_unchanged)


def _pad_with_previous(chunk: Array, is_in_extent: Array) -> Array:
    """Return a copy in which each padding element repeats the last non-padding value before it in C order."""
    # Each element's own flat index, or for padding the highest index so far that is not padding.
    sources = np.maximum.accumulate(np.where(is_in_extent.reshape(-1), np.arange(chunk.size), 0))
    return chunk.reshape(-1)[sources].reshape(chunk.shape)
