"""Reads and writes the format of zarr's `sharding_indexed` codec.

A shard is the bytes of its encoded chunks, with an index at the start or the end. The index gives the offset
and length of every chunk. Here it is a uint64 array of shape `(chunk count, 2)`, and its rows are called
*byte ranges*. A chunk's *number* is its row in the index: its position in the shard's grid of chunks, counted
in C order. That need not be the order in which the chunks lie in the bytes, which is the *write order*.

A `Chain` is a list of codecs that is ready to run on chunks of one shape and dtype. Its `bound` is the most
bytes that an encoded chunk can have, or `None` if nothing limits that.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import NamedTuple, cast

import numpy as np

from codecjar._backports import cached_property
from codecjar.errors import CorruptDataError
from codecjar.pipeline.chain import Chain
from codecjar.pipeline.empty_chunks import FillValue
from codecjar.spec import Array, ArraySpec, BytesLike

ABSENT_CHUNK = 2**64 - 1
"""The offset and the length that the index gives for a chunk that is not stored."""

# If the size of a shard is unknown, a byte range beyond these limits counts as damage. That keeps a damaged
# index from causing an absurd request to a store.
_MAX_SHARD_BYTES = 1 << 50
_MAX_CHUNK_BYTES = 1 << 32  # This applies only if the codecs do not bound the size of a chunk.


class ParsedShard(NamedTuple):
    """A whole shard in memory.

    Attributes:
        data: The bytes of the shard.
        byte_ranges: The decoded index, in which every row has been checked against the length of `data`.
    """

    data: memoryview
    byte_ranges: Array

    def get_chunk(self, number: int) -> BytesLike | None:
        """Return the encoded bytes of a chunk, or `None` if the chunk is not stored."""
        offset, length = self.byte_ranges[number].tolist()
        return None if offset == ABSENT_CHUNK else self.data[offset : offset + length]

    def stored_chunk_numbers(self) -> Array:
        """Return the numbers of the chunks that are stored, in ascending order."""
        return np.flatnonzero(self.byte_ranges[:, 0] != ABSENT_CHUNK)


class ShardFormat:
    """The layout of one array's shards.

    The engine uses the methods that work on parts of a shard, so that it reads and encodes only the chunks
    that it needs. `encode_chunk` and `decode_chunk` work on a whole shard, as the serializer of a chain.

    Args:
        inner: The chain for the chunks inside a shard.
        index: The chain for the index, whose spec has the shape `(*grid, 2)`.
        index_at_start: True if the index comes before the chunks, and false if it comes after them.
        write_order: zarr's `subchunk_write_order`. Anything but `"morton"` and `"colexicographic"` gives C
            order.
        write_empty: Store even the chunks that hold nothing but the fill value.

    Attributes:
        grid: The number of chunks in a shard, along each axis.
        count: The number of chunks in a shard, in all.
        index_size: The length of the encoded index in bytes.
        fill: The value of the elements of a chunk that is not stored.
    """

    CODEC_NAME = "sharding_indexed"

    def __init__(
        self, inner: Chain, index: Chain, *, index_at_start: bool, write_order: str, write_empty: bool
    ) -> None:
        assert index.size is not None  # An encoded index has a fixed length, or it could not be found.
        self.inner = inner
        self.index = index
        self.index_at_start = index_at_start
        self.write_empty = write_empty
        self._write_order = write_order
        self.grid = index.spec.shape[:-1]
        self.count = math.prod(self.grid)
        self.index_size = index.size
        self.fill = FillValue(inner.plan)

    def read_index(self, data: BytesLike) -> Array:
        """Decode the bytes of an index into an array of shape `(count, 2)`. Its rows are not checked."""
        if len(data) != self.index_size:
            raise self._damage_error(f"its index should have {self.index_size} bytes, but has {len(data)}")
        return self.index.decode(data).reshape(self.count, 2)

    def empty_index(self) -> Array:
        """Return a new index in which no chunk is stored."""
        return np.full((self.count, 2), ABSENT_CHUNK, np.uint64)

    def check_byte_ranges(self, byte_ranges: Array, size: int | None) -> Array:
        """Apply `check_byte_range` to the stored chunks among some rows of an index, and return the rows."""
        offsets, lengths = byte_ranges[:, 0], byte_ranges[:, 1]
        if size is None:
            max_end = _MAX_SHARD_BYTES
            max_length = self.inner.bound or _MAX_CHUNK_BYTES
        else:
            max_end = max_length = size
        # The integers are unsigned. Subtracting 1 wraps a length of 0 around, so one test finds the chunks
        # that are empty or too long. The offset has a test of its own, because the sum can wrap around too.
        is_suspect = (
            (lengths - np.uint64(1) >= max_length) | (offsets > max_end) | (offsets + lengths > max_end)
        )
        if is_suspect.any():
            # `ABSENT_CHUNK` has all bits set, so the AND equals it only if both columns do.
            is_stored = (offsets & lengths) != ABSENT_CHUNK
            for offset, length in byte_ranges[is_suspect & is_stored].tolist():
                self.check_byte_range(offset, length, size)
        return byte_ranges

    def check_byte_range(self, offset: int, length: int, size: int | None) -> None:
        """Raise `CorruptDataError` if a stored chunk is empty or lies outside a shard of `size` bytes.

        If `size` is `None`, the shard's size is unknown, and only an implausible range is refused.
        """
        if size is None:
            size = min(offset + (self.inner.bound or _MAX_CHUNK_BYTES), _MAX_SHARD_BYTES)
        if length == 0 or offset + length > size:
            raise self._damage_error(
                f"its index puts a chunk at bytes {offset} to {offset + length}, "
                "which is not a valid range in the shard"
            )

    def parse(self, data: BytesLike | None) -> ParsedShard:
        """Read and check the index of a whole shard. `None` stands for a shard that is not stored."""
        if data is None:
            return ParsedShard(memoryview(b""), self.empty_index())
        view = memoryview(data)
        index = self.read_index(view[: self.index_size] if self.index_at_start else view[-self.index_size :])
        return ParsedShard(view, self.check_byte_ranges(index, len(view)))

    def split(self, data: BytesLike) -> dict[int, BytesLike]:
        """Return the encoded bytes of each chunk that a whole shard stores, by the chunk's number."""
        shard = self.parse(data)
        numbers = shard.stored_chunk_numbers()
        byte_ranges = shard.byte_ranges[numbers].tolist()
        return {
            number: shard.data[offset : offset + length]
            for number, (offset, length) in zip(numbers.tolist(), byte_ranges, strict=True)
        }

    def rewrite(
        self,
        old: ParsedShard,
        numbers: Array,
        encoded_chunks: Sequence[BytesLike | None],
        *,
        keep_if_empty: bool = False,
    ) -> list[BytesLike]:
        """Build a shard from an old shard, with some chunks replaced or removed.

        Args:
            old: The shard as it is now. Its other chunks are carried over without being decoded.
            numbers: The numbers of the chunks to change, as a 1-d array.
            encoded_chunks: For each of `numbers`, the chunk's new bytes, or `None` to remove the chunk.
            keep_if_empty: If no chunk remains, return a shard with only an index, and not an empty list.

        Returns:
            Buffers that, joined in order, are the bytes of the new shard.
        """
        positions = [position for position, chunk in enumerate(encoded_chunks) if chunk is not None]
        new_chunks = cast("list[BytesLike]", [encoded_chunks[position] for position in positions])
        new_numbers = numbers[positions]
        is_new_by_number = np.zeros(self.count, bool)
        is_new_by_number[new_numbers] = True

        # `sources` says where each chunk's bytes come from. It is the old index, except that for a new chunk
        # the first column holds the chunk's position in `new_chunks`.
        sources = np.array(old.byte_ranges, np.uint64)
        sources[numbers] = ABSENT_CHUNK
        sources[new_numbers] = np.array([np.arange(len(new_chunks)), list(map(len, new_chunks))], np.uint64).T
        stored_numbers = np.flatnonzero(sources[:, 0] != ABSENT_CHUNK)
        if not len(stored_numbers) and not keep_if_empty:
            return []
        order, encoded_index = self.lay_out_chunks(stored_numbers, sources[stored_numbers, 1])

        # Old chunks that were adjacent and stay adjacent form a run, which becomes a single buffer. Each new
        # chunk is a run of its own. `is_boundary[i]` is true if a run ends just before the i-th chunk.
        starts, lengths = sources[order].T
        stops = starts + lengths
        is_new = is_new_by_number[order]
        is_boundary = np.ones(len(order) + 1, bool)
        is_boundary[1:-1] = is_new[1:] | is_new[:-1] | (starts[1:] != stops[:-1])
        run_firsts = is_boundary[:-1].nonzero()[0]
        run_lasts = is_boundary[1:].nonzero()[0]
        runs = zip(
            is_new[run_firsts].tolist(), starts[run_firsts].tolist(), stops[run_lasts].tolist(), strict=True
        )
        parts = [
            new_chunks[start] if run_is_new else old.data[start:stop] for run_is_new, start, stop in runs
        ]
        return [encoded_index, *parts] if self.index_at_start else [*parts, encoded_index]

    def lay_out_chunks(self, numbers: Array, lengths: Array) -> tuple[Array, BytesLike]:
        """Decide where in a new shard each chunk goes.

        Args:
            numbers: The numbers of the chunks to store, in ascending order.
            lengths: The length in bytes of each of those chunks.

        Returns:
            The same numbers in write order, and the encoded index of a shard that has the chunks in that
            order, without gaps.
        """
        order = self._full_write_order if len(numbers) == self.count else self._sort_in_write_order(numbers)
        index = self.empty_index()
        index[numbers, 1] = lengths
        ordered_lengths = index[order, 1]
        first_offset = np.uint64(self.index_size if self.index_at_start else 0)
        index[order, 0] = np.cumsum(ordered_lengths) - ordered_lengths + first_offset
        return order, self.index.encode(index.reshape(self.index.spec.shape))

    def chunk_extents(self, extent: Sequence[int], numbers: Array) -> Array:
        """Return how much of each of some chunks lies inside the array.

        Args:
            extent: The shape of the part of the shard that lies inside the array.
            numbers: The numbers of the chunks.

        Returns:
            An array of shape `(len(numbers), ndim)`. Each row is the shape of the part of a chunk that lies
            inside the array, and contains a 0 if the chunk is wholly outside.
        """
        origins = np.stack(np.unravel_index(numbers, self.grid), axis=1) * self.inner.spec.shape
        extents: Array = np.clip(extent - origins, 0, self.inner.spec.shape)
        return extents

    def regions(self) -> Iterator[tuple[slice | EllipsisType, ...]]:
        """Yield the slices that select each chunk from a decoded shard, in order of chunk number.

        Each tuple ends with an ellipsis, so that it gives an array and not a scalar for a 0-d shard.
        """
        slices_by_axis = [
            [slice(i * chunk_length, (i + 1) * chunk_length) for i in range(count)]
            for count, chunk_length in zip(self.grid, self.inner.spec.shape, strict=True)
        ]
        return itertools.product(*slices_by_axis, [Ellipsis])

    def encode_chunk(self, data: Array, spec: ArraySpec) -> BytesLike:
        """Encode a whole shard."""
        chunks = (data[region] for region in self.regions())
        encoded_chunks = [
            self.inner.encode(chunk) if self.write_empty or not self.fill.matches_all(chunk) else None
            for chunk in chunks
        ]
        parts = self.rewrite(self.parse(None), np.arange(self.count), encoded_chunks, keep_if_empty=True)
        return b"".join(parts)

    def decode_chunk(self, data: BytesLike, spec: ArraySpec, *, limit: int, out: object = None) -> Array:
        """Decode a whole shard into a new array."""
        result = np.empty(spec.shape, spec.dtype)
        encoded_chunks = self.split(data)
        for number, region in enumerate(self.regions()):
            if number in encoded_chunks:
                result[region] = self.inner.decode(encoded_chunks[number])
            else:
                result[region] = self.fill.value
        return result

    @cached_property
    def _full_write_order(self) -> Array:
        """The numbers of all chunks, in write order."""
        return self._sort_in_write_order(np.arange(self.count))

    def _sort_in_write_order(self, numbers: Array) -> Array:
        sort_keys: list[Array] = [numbers]
        if self.grid and self._write_order == "colexicographic":
            sort_keys = list(np.unravel_index(numbers, self.grid))  # `lexsort` sorts by the last key first.
        elif self.count > 1 and self._write_order == "morton":
            sort_keys = [self._morton_codes(numbers)]
        ordered: Array = numbers[np.lexsort(sort_keys)]
        return ordered

    def _morton_codes(self, numbers: Array) -> Array:
        """Return each chunk's position on the Z-order curve, by interleaving the bits of its coordinates."""
        coordinates = np.unravel_index(numbers, self.grid)
        codes = np.zeros_like(numbers)
        code_bit = 0
        for bit in range(max(self.grid).bit_length()):
            for coordinate, length in zip(coordinates, self.grid, strict=True):
                if length > (1 << bit):  # A short axis runs out of bits before the others do.
                    codes = codes | (((coordinate >> bit) & 1) << code_bit)
                    code_bit += 1
        return codes

    def _damage_error(self, reason: str) -> CorruptDataError:
        return CorruptDataError(f"this shard is damaged: {reason}", codec=self.CODEC_NAME)
