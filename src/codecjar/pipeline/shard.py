"""The format of a shard: encoded chunks, and an index of their offsets and lengths."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from codecjar.errors import CorruptDataError
from codecjar.pipeline.chain import Chain
from codecjar.pipeline.fill import Fill
from codecjar.spec import Array, ArraySpec, Bytes

ABSENT = 2**64 - 1


class Shard:
    """Chunks are numbered in C order of their grid, whatever their order in the bytes."""

    TITLE = "sharding_indexed"

    def __init__(
        self, inner: Chain, index: Chain, *, index_at_start: bool, write_order: str, write_empty: bool
    ) -> None:
        assert index.size is not None
        self.inner, self.fill = inner, Fill(inner.plan)
        self.index_size, self.index_at_start, self.write_empty = index.size, index_at_start, write_empty
        self.grid = index.spec.shape[:-1]
        self.count = math.prod(self.grid)
        self.index, self._write_order = index, write_order

    def read_index(self, data: Bytes) -> Array:
        """Decode the index into one row of offset and length for each chunk."""
        if len(data) != self.index_size:
            raise self._damaged(f"its {len(data)} bytes cannot hold an index of {self.index_size}")
        return self.index.decode(data).reshape(self.count, 2)

    def index_offset(self, size: int) -> int:
        return 0 if self.index_at_start else max(size - self.index_size, 0)

    def check_range(self, offset: int, length: int, size: int | None) -> None:
        """Refuse a chunk that a shard of `size` bytes, or one of any size, cannot hold."""
        if size is None:  # don't ask a store for an absurd range
            size = min(offset + (self.inner.bound or 1 << 32), 1 << 50)
        if length == 0 or offset + length > size:
            raise self._damaged(
                f"its index puts a chunk at bytes {offset} to {offset + length}, which it lacks"
            )

    def split(self, data: Bytes) -> list[Bytes | None]:
        """Return each chunk's bytes, or `None` for one that isn't stored."""
        view, pieces = memoryview(data), list[Bytes | None]()
        index = view[self.index_offset(len(view)) :][: self.index_size]
        for offset, length in self.read_index(index).tolist():
            if offset == length == ABSENT:
                pieces.append(None)
            else:
                self.check_range(offset, length, len(view))
                pieces.append(view[offset : offset + length])
        return pieces

    def join(self, pieces: Sequence[Bytes | None]) -> Bytes:
        numbers = [number for number in self._order if pieces[number] is not None]
        stored: list[Any] = [pieces[number] for number in numbers]
        lengths = np.fromiter(map(len, stored), np.uint64, len(stored))
        index = np.full((self.count, 2), ABSENT, np.uint64)
        index[numbers, 0] = np.cumsum(lengths) - lengths + np.uint64(self.index_at_start * self.index_size)
        index[numbers, 1] = lengths
        encoded = self.index.encode(index.reshape(self.index.spec.shape))
        return b"".join([encoded, *stored] if self.index_at_start else [*stored, encoded])

    def regions(self) -> Iterator[tuple[Any, ...]]:
        """Yield each chunk's part of the shard, as an index that gives an array even with no dimensions."""
        edges = zip(self.grid, self.inner.spec.shape, strict=True)
        axes = [[slice(i * edge, (i + 1) * edge) for i in range(count)] for count, edge in edges]
        return itertools.product(*axes, [Ellipsis])

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Bytes:
        parts = (data[region] for region in self.regions())
        return self.join([None if self.omits(part) else self.inner.encode(part) for part in parts])

    def decode_chunk(self, data: Bytes, spec: ArraySpec, *, limit: int, out: Any = None) -> Array:
        result = np.empty(spec.shape, spec.dtype)
        for region, piece in zip(self.regions(), self.split(data), strict=True):
            result[region] = self.fill.value if piece is None else self.inner.decode(piece)
        return result

    def omits(self, chunk: Array) -> bool:
        return not self.write_empty and self.fill.covers(chunk)

    @cached_property
    def _order(self) -> list[int]:
        numbers = np.arange(self.count).reshape(self.grid)
        if self._write_order == "colexicographic":
            numbers = numbers.T
        elif self._write_order == "morton":  # sort by the coordinates' bits, interleaved
            coordinates = np.indices(self.grid).reshape(len(self.grid), self.count)
            keys = [
                axis >> bit & 1
                for bit in range(max(self.grid, default=0).bit_length())
                for axis in coordinates
            ]
            numbers = np.lexsort(keys) if keys else numbers
        order: list[int] = numbers.reshape(-1).tolist()
        return order

    def _damaged(self, why: str) -> CorruptDataError:
        return CorruptDataError(f"this shard is damaged: {why}", codec=self.TITLE)
