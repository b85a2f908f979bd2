"""`PartialRead`: reads some elements of a large chunk without fetching or decoding all of it.

From a local file or from memory, the codec reads whichever bytes it needs. From a remote store, they are
fetched in rounds (see `remote_chunk`), but only if that saves more than the extra round trips cost.

The other terms (region, direct store) are defined in `engine/__init__.py`.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import numpy as np

from codecjar.core.buffers import BYTE
from codecjar.core.encoded_chunk import ByteRanges, EncodedChunk, require_length
from codecjar.engine import regions
from codecjar.engine.layout import ChunkLayout
from codecjar.engine.needed_ranges import find_needed_ranges
from codecjar.engine.remote_chunk import FetchRange, decode_in_rounds
from codecjar.pipeline.range_decoding import RangeDecoder
from codecjar.spec import BytesLike
from codecjar.stores.local_files import FileRangeReader
from codecjar.stores.store_io import InMemoryRangeReader, ObjectPart, RangeReader, StoreIO

_MAX_DECODED_FRACTION = 0.6
"""For more of a compressed chunk than this, it is quicker to decode it whole, straight into the result."""
_MIN_SAVED_BYTES = 1 << 18
_SAVED_BYTES_PER_ROUND_TRIP = 3 << 20
"""The decoded bytes that an extra round trip must save: 30 ms at 50 MB/s, if the data compresses twofold."""


class PartialRead:
    """The read of some regions from one chunk. Use `plan` to make one."""

    def __init__(
        self, layout: ChunkLayout, decoder: RangeDecoder, wanted: Sequence[regions.Region], ranges: ByteRanges
    ) -> None:
        self._layout = layout
        self._decoder = decoder
        self._regions = wanted
        self._ranges = ranges

    @classmethod
    def plan(cls, layout: ChunkLayout, wanted: Sequence[regions.Region]) -> "PartialRead | None":
        """Return the read for regions of one chunk, or `None` if it is better to decode the chunk whole."""
        decoder = layout.range_decoder
        if decoder is None:
            return None
        wanted = [regions.simplify(region) for region in wanted]
        ranges = find_needed_ranges(wanted, layout.chunk_shape, decoder.strides, decoder.dtype.itemsize)
        if not ranges:
            return None
        if not decoder.is_uncompressed and _total_length(ranges) > _MAX_DECODED_FRACTION * decoder.nbytes:
            return None
        return cls(layout, decoder, wanted, ranges)

    async def from_object(self, store_io: StoreIO, key: str) -> bool:
        """Read from a chunk that is stored under a key of its own. Return false if there is no such key."""
        if store_io.is_direct:
            opened = await store_io.open(key, 0, at_start=True)
            if opened is not None:
                reader, _ = opened
                assert reader.size is not None
                await self.from_shard(store_io, reader, 0, reader.size)
            return opened is not None

        async def fetch_whole() -> BytesLike | None:
            return (await store_io.get([key]))[0]

        fetch = partial(store_io.get_part, key)
        return await self._from_remote(
            store_io, fetch, fetch_whole, has_versions=store_io.has_versions, has_sizes=store_io.has_versions
        )

    async def from_shard(self, store_io: StoreIO, reader: RangeReader, offset: int, length: int) -> None:
        """Read from the chunk that takes `length` bytes from `offset` on, in an object that is open."""
        if isinstance(reader, FileRangeReader):
            self._deliver(_ChunkInFile(reader, offset, length))
            return

        async def fetch_whole() -> BytesLike:
            return (await reader.read([(offset, offset + length)]))[0]

        async def fetch(start: int, stop: int) -> ObjectPart:
            stop = min(stop, length)
            (data,) = await reader.read([(offset + start, offset + stop)]) if start < stop else [b""]
            return ObjectPart(data, reader.version, length)

        if isinstance(reader, InMemoryRangeReader):
            await self._deliver_in_thread(store_io, EncodedChunk(await fetch_whole()))
        else:
            await self._from_remote(
                store_io, fetch, fetch_whole, has_versions=reader.version is not None, has_sizes=True
            )

    async def _from_remote(
        self,
        store_io: StoreIO,
        fetch: FetchRange,
        fetch_whole: Callable[[], Awaitable[BytesLike | None]],
        *,
        has_versions: bool,
        has_sizes: bool,
    ) -> bool:
        span = self._ranges[-1][1] - self._ranges[0][0]  # Each round makes one request, for all its ranges.
        if self._are_ranges_worthwhile(span, has_versions=has_versions):
            async with store_io.reserve_bytes(span):
                if await decode_in_rounds(
                    partial(self._deliver_in_thread, store_io), fetch, has_sizes=has_sizes
                ):
                    return True
        async with store_io.reserve_bytes(self._decoder.nbytes):
            data = await fetch_whole()
            if data is not None:
                await self._deliver_in_thread(store_io, EncodedChunk(data))
        return data is not None

    def _are_ranges_worthwhile(self, span: int, *, has_versions: bool) -> bool:
        decoder = self._decoder
        if decoder.needs_whole_chunk:
            return False
        extra_round_trips = 0
        if not decoder.is_uncompressed:  # The header comes first. Without versions, it is checked again last.
            extra_round_trips = 1 if has_versions else 2
        return decoder.nbytes - span > _MIN_SAVED_BYTES + extra_round_trips * _SAVED_BYTES_PER_ROUND_TRIP

    async def _deliver_in_thread(self, store_io: StoreIO, chunk: EncodedChunk) -> None:
        await store_io.compute(partial(self._deliver, chunk), self._layout.codec_cost(1))

    def _deliver(self, chunk: EncodedChunk) -> None:
        """Decode the ranges, and copy the regions to the caller's arrays."""
        decoder = self._decoder
        if decoder.is_uncompressed and (target := self._find_direct_target()) is not None:
            decoder.read_packed(chunk, self._ranges, target)
        else:
            regions.copy(self._regions, decoder.decode(chunk, self._ranges)[None], to_stack=False)

    def _find_direct_target(self) -> memoryview | None:
        """Return the memory of the caller's array, if it is to hold just the ranges, one after another."""
        if len(self._regions) > 1 or self._decoder.is_transposed:
            return None
        view = regions.view_of_box(self._regions[0])
        if view is None or view.nbytes != _total_length(self._ranges) or view.dtype != self._decoder.dtype:
            return None
        return np.ndarray(view.nbytes, BYTE, view).data if view.flags.c_contiguous else None


def _total_length(ranges: ByteRanges) -> int:
    return sum(stop - start for start, stop in ranges)


class _ChunkInFile(EncodedChunk):
    """A chunk in an open file, which may be a shard."""

    def __init__(self, file: FileRangeReader, offset: int, length: int) -> None:
        self._file = file
        self._offset = offset
        self._length = length

    def read(self, start: int, stop: int) -> BytesLike:
        self.check_length(stop)
        data = self._file.read_range(self._offset + start, self._offset + stop)
        require_length(start + len(data), stop, exact=False)  # Someone may have cut the file short meanwhile.
        return data

    def read_into(self, start: int, out: memoryview) -> None:
        stop = start + len(out)
        if stop > self._length or self._file.read_into(self._offset + start, out) != len(out):
            out[:] = self.read(start, stop)

    def _read_joined(self, ranges: ByteRanges) -> BytesLike:
        self.check_length(ranges[-1][1])
        data = self._file.read_joined([(self._offset + start, self._offset + stop) for start, stop in ranges])
        return data if len(data) == _total_length(ranges) else super()._read_joined(ranges)

    def read_all(self) -> BytesLike:
        return self.read(0, self._length)

    def check_length(self, length: int, *, exact: bool = False) -> None:
        require_length(self._length, length, exact=exact)
