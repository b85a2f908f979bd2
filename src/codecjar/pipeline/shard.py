"""The format of a shard: encoded chunks, and an index of their offsets and lengths."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from codecjar._backports import cached_property
from codecjar.errors import CorruptDataError
from codecjar.pipeline.chain import Chain
from codecjar.pipeline.empty_chunks import FillValue
from codecjar.spec import Array, ArraySpec, BytesLike

ABSENT_CHUNK = 2**64 - 1


class ParsedShard(NamedTuple):
    """A shard's bytes, and its index with every entry checked."""

    data: memoryview
    byte_ranges: Array

    def get_chunk(self, number: int) -> BytesLike | None:
        offset, length = self.byte_ranges[number].tolist()
        return None if offset == ABSENT_CHUNK else self.data[offset : offset + length]

    def stored_chunk_numbers(self) -> Array:
        return np.flatnonzero(self.byte_ranges[:, 0] != ABSENT_CHUNK)


class ShardFormat:
    """Chunks are numbered in C order of their grid, whatever their order in the bytes."""

    CODEC_NAME = "sharding_indexed"

    def __init__(
        self, inner: Chain, index: Chain, *, index_at_start: bool, write_order: str, write_empty: bool
    ) -> None:
        assert index.size is not None
        self.inner, self.fill = inner, FillValue(inner.plan)
        self.index_size, self.index_at_start, self.write_empty = index.size, index_at_start, write_empty
        self.grid = index.spec.shape[:-1]
        self.count = math.prod(self.grid)
        self.index, self._write_order = index, write_order

    def read_index(self, data: BytesLike) -> Array:
        """Decode the index into one row of offset and length for each chunk."""
        if len(data) != self.index_size:
            raise self._damaged(f"its {len(data)} bytes cannot hold an index of {self.index_size}")
        return self.index.decode(data).reshape(self.count, 2)

    def check_byte_ranges(self, places: Array, size: int | None) -> Array:
        """Return rows of an index, unless `check_byte_range` refuses one of their chunks."""
        offsets, lengths = places[:, 0], places[:, 1]
        limit = 1 << 50 if size is None else size
        longest = self.inner.bound or 1 << 32 if size is None else size
        odd = (lengths - np.uint64(1) >= longest) | (offsets > limit) | (offsets + lengths > limit)
        if odd.any():
            for offset, length in places[odd & ((offsets & lengths) != ABSENT_CHUNK)].tolist():
                self.check_byte_range(offset, length, size)
        return places

    def empty_index(self) -> Array:
        return np.full((self.count, 2), ABSENT_CHUNK, np.uint64)

    def check_byte_range(self, offset: int, length: int, size: int | None) -> None:
        """Refuse a chunk that a shard of `size` bytes, or one of any size, cannot hold."""
        if size is None:  # don't ask a store for an absurd range
            size = min(offset + (self.inner.bound or 1 << 32), 1 << 50)
        if length == 0 or offset + length > size:
            raise self._damaged(
                f"its index puts a chunk at bytes {offset} to {offset + length}, which it lacks"
            )

    def parse(self, data: BytesLike | None) -> ParsedShard:
        """Read the index of a shard that is all at hand. `None` stands for an empty one."""
        if data is None:
            return ParsedShard(memoryview(b""), self.empty_index())
        view = memoryview(data)
        index = self.read_index(view[: self.index_size] if self.index_at_start else view[-self.index_size :])
        return ParsedShard(view, self.check_byte_ranges(index, len(view)))

    def split(self, data: BytesLike) -> dict[int, BytesLike]:
        """Return the bytes of each stored chunk, by its number."""
        stored = self.parse(data)
        places = zip(
            (numbers := stored.stored_chunk_numbers()).tolist(),
            stored.byte_ranges[numbers].tolist(),
            strict=True,
        )
        return {number: stored.data[offset : offset + length] for number, (offset, length) in places}

    def rewrite(
        self,
        old: ParsedShard,
        numbers: Array,
        pieces: Sequence[BytesLike | None],
        *,
        keep_if_empty: bool = False,
    ) -> list[BytesLike]:
        """Return a shard's bytes, in parts, with some chunks replaced or removed. An empty shard has none."""
        index = np.array(old.byte_ranges, np.uint64)
        index[numbers] = ABSENT_CHUNK
        new = [slot for slot, piece in enumerate(pieces) if piece is not None]
        fresh: list[Any] = [pieces[slot] for slot in new]
        is_new = np.zeros(self.count, bool)
        is_new[numbers[new]] = True
        index[numbers[new]] = np.array([np.arange(len(fresh)), list(map(len, fresh))], np.uint64).T
        present = np.flatnonzero(index[:, 0] != ABSENT_CHUNK)
        if not len(present) and not keep_if_empty:
            return []
        order, encoded = self.lay_out_chunks(present, index[present, 1])
        # A new chunk's offset is its place in `fresh`. Old neighbours that stay so are copied as one part.
        (offsets, lengths), is_new = index[order].T, is_new[order]
        begins = np.ones(len(order) + 1, bool)
        begins[1:-1] = is_new[1:] | is_new[:-1] | (offsets[1:] != (offsets + lengths)[:-1])
        firsts, lasts = begins[:-1].nonzero()[0], begins[1:].nonzero()[0]
        runs = zip(
            is_new[firsts].tolist(),
            offsets[firsts].tolist(),
            (offsets + lengths)[lasts].tolist(),
            strict=True,
        )
        parts = [fresh[start] if is_fresh else old.data[start:stop] for is_fresh, start, stop in runs]
        return [encoded, *parts] if self.index_at_start else [*parts, encoded]

    def lay_out_chunks(self, numbers: Array, lengths: Array) -> tuple[Array, BytesLike]:
        """Lay out chunks with ascending numbers: return the order of their bytes, and the encoded index."""
        order = self._order_of_all if len(numbers) == self.count else self._in_write_order(numbers)
        index = self.empty_index()
        index[numbers, 1] = lengths
        ordered = index[order, 1]
        index[order, 0] = np.cumsum(ordered) - ordered + np.uint64(self.index_at_start * self.index_size)
        return order, self.index.encode(index.reshape(self.index.spec.shape))

    def chunk_extents(self, extent: Sequence[int], numbers: Array) -> Array:
        """Return how much of some chunks lies within the part of the shard that has `extent`."""
        corners = np.stack(np.unravel_index(numbers, self.grid), axis=1) * self.inner.spec.shape
        extents: Array = np.clip(extent - corners, 0, self.inner.spec.shape)
        return extents

    def regions(self) -> Iterator[tuple[Any, ...]]:
        """Yield each chunk's part of the shard, as an index that gives an array even with no dimensions."""
        edges = zip(self.grid, self.inner.spec.shape, strict=True)
        axes = [[slice(i * edge, (i + 1) * edge) for i in range(count)] for count, edge in edges]
        return itertools.product(*axes, [Ellipsis])

    def encode_chunk(self, data: Array, spec: ArraySpec) -> BytesLike:
        parts = (data[region] for region in self.regions())
        pieces = [
            self.inner.encode(part) if self.write_empty or not self.fill.matches_all(part) else None
            for part in parts
        ]
        return b"".join(self.rewrite(self.parse(None), np.arange(self.count), pieces, keep_if_empty=True))

    def decode_chunk(self, data: BytesLike, spec: ArraySpec, *, limit: int, out: Any = None) -> Array:
        result, pieces = np.empty(spec.shape, spec.dtype), self.split(data)
        for number, region in enumerate(self.regions()):
            result[region] = self.inner.decode(pieces[number]) if number in pieces else self.fill.value
        return result

    @cached_property
    def _order_of_all(self) -> Array:
        return self._in_write_order(np.arange(self.count))

    def _in_write_order(self, numbers: Array) -> Array:
        """Sort ascending numbers as their chunks are to lie in the bytes."""
        keys: list[Array] = [numbers]
        if self.grid and self._write_order == "colexicographic":
            keys = list(np.unravel_index(numbers, self.grid))
        elif self.count > 1 and self._write_order == "morton":  # sort by the coordinates' bits, interleaved
            coordinates, code, place = np.unravel_index(numbers, self.grid), np.zeros_like(numbers), 0
            for bit in range(max(self.grid).bit_length()):
                for axis, length in zip(coordinates, self.grid, strict=True):
                    if length > 1 << bit:
                        code, place = code | (axis >> bit & 1) << place, place + 1
            keys = [code]
        ordered: Array = numbers[np.lexsort(keys)]
        return ordered

    def _damaged(self, why: str) -> CorruptDataError:
        return CorruptDataError(f"this shard is damaged: {why}", codec=self.CODEC_NAME)
