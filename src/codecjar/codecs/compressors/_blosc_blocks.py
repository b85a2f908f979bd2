"""The layout of a Blosc frame, and decoding only some of its blocks.

A *frame* is a 16-byte header, a table with the 4-byte offset of each block, and then the blocks, in any
order. Each block is compressed by itself, and all but the last decode to the same size. If the data did not
compress, the header is flagged as uncompressed and is followed directly by the data.

numcodecs decodes only whole frames. So the needed blocks are put behind a new header and table, which makes a
smaller frame.
"""

import struct
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import numpy as np
from numcodecs import blosc

from codecjar._backports import ceil_div
from codecjar._threads import run_in_parallel
from codecjar.core.buffers import BYTE
from codecjar.core.encoded_chunk import ByteRanges, EncodedChunk
from codecjar.spec import BytesLike

T = TypeVar("T")

HEADER = struct.Struct("<BBBBIII")
UNCOMPRESSED_FLAG = 0x02
_SNAPPY = 2  # the compressor's code, in the top three bits of the flags

_GROUP_BYTES = 1 << 20
"""Blocks are decoded in groups of about this size, which stay in the processor's cache."""


class Header(NamedTuple):
    """The fields of a frame's header. `size` is the decoded size, and `stored_size` that of the frame."""

    version: int
    compressor_version: int
    flags: int
    typesize: int
    size: int
    block_size: int
    stored_size: int

    @classmethod
    def parse(cls, data: BytesLike) -> Self:
        """Read and check a header, since Blosc's native code trusts it. Raise `ValueError` for damage."""
        if len(data) < HEADER.size:
            raise ValueError("the header is cut short")
        header = cls._make(HEADER.unpack_from(data))
        if header.version not in (1, 2):
            raise ValueError("it has no Blosc header")
        # The header must be followed by the uncompressed data, or at least by the table of block offsets.
        min_body_size = header.size if header.is_uncompressed else 4 * header.block_count
        if HEADER.size + min_body_size > header.stored_size or (
            header.size == 0 and header.stored_size != HEADER.size
        ):
            raise ValueError(
                f"{header.stored_size} bytes cannot hold the {header.size} that its header claims"
            )
        return header

    @property
    def is_uncompressed(self) -> bool:
        return bool(self.flags & UNCOMPRESSED_FLAG)

    @property
    def needs_snappy(self) -> bool:
        return self.flags >> 5 == _SNAPPY and not self.is_uncompressed

    @property
    def block_count(self) -> int:
        return ceil_div(self.size, self.block_size or 1)


def call_blosc(function: Callable[..., T], *args: object) -> T:
    """Call a function that uses numcodecs' Blosc, and release numcodecs' lock if the call leaves it held.

    On the main thread numcodecs takes a global lock, which a KeyboardInterrupt can leave held for ever.
    """
    try:
        return function(*args)
    except BaseException:
        mutex = blosc.get_mutex() if hasattr(blosc, "get_mutex") else getattr(blosc, "mutex", None)
        if mutex is not None and mutex._semlock._is_mine():
            mutex.release()
        raise


def decode_ranges(chunk: EncodedChunk, ranges: ByteRanges, out: memoryview) -> bool:
    """Do the work of `Blosc.decode_ranges`. An unusual frame is left to `decode_chunk`."""
    header = Header.parse(chunk.read(0, HEADER.size))
    if header.size != len(out) or header.needs_snappy or not 0 < header.block_size <= header.size:
        return False
    chunk.check_length(header.stored_size)
    if header.is_uncompressed:
        chunk.prefetch([(HEADER.size + start, HEADER.size + stop) for start, stop in ranges])
        for start, stop in ranges:
            chunk.read_into(HEADER.size + start, out[start:stop])
        return True

    table_end = HEADER.size + 4 * header.block_count
    offsets: list[int] = np.frombuffer(chunk.read(HEADER.size, table_end), "<u4").tolist()
    # A block ends where the next one in the frame begins, which need not be the next one in the table.
    boundaries = sorted(offsets)
    if boundaries[0] < table_end or boundaries[-1] >= header.stored_size:
        raise ValueError("its table puts a block outside the frame")
    boundaries.append(header.stored_size)

    def find_span(blocks: range) -> tuple[int, int]:
        starts = offsets[blocks.start : blocks.stop]
        return min(starts), boundaries[bisect_right(boundaries, max(starts))]

    def decode_group(group: _Group) -> None:
        blocks = group.blocks
        decoded_start = blocks.start * header.block_size
        size = min(blocks.stop * header.block_size, header.size) - decoded_start
        span_start, span_stop = find_span(blocks)
        prefix_size = HEADER.size + 4 * len(blocks)
        frame = np.empty(prefix_size + span_stop - span_start, BYTE).data
        HEADER.pack_into(frame, 0, *header._replace(size=size, stored_size=len(frame)))
        new_offsets = (offsets[block] - span_start + prefix_size for block in blocks)
        struct.pack_into(f"<{len(blocks)}I", frame, HEADER.size, *new_offsets)
        chunk.read_into(span_start, frame[prefix_size:])
        decoded = np.empty(size, BYTE)
        call_blosc(blosc.decompress, frame, decoded)
        view = decoded.data
        for start, stop in group.ranges:
            out[start:stop] = view[start - decoded_start : stop - decoded_start]

    groups = _group_blocks(header, ranges)
    chunk.prefetch([find_span(group.blocks) for group in groups])
    run_in_parallel(decode_group, groups)
    return True


class _Group(NamedTuple):
    """Consecutive blocks that are decoded together, and the ranges of decoded bytes to take from them."""

    blocks: range
    ranges: list[tuple[int, int]]


def _group_blocks(header: Header, ranges: ByteRanges) -> list[_Group]:
    """Return the blocks that hold any of the ranges, in groups. A range is cut where a group ends."""
    block_size = header.block_size
    max_length = max(1, _GROUP_BYTES // block_size)
    groups: list[_Group] = []
    first = end = -1  # The last group has the blocks from `first` up to, but not including, `end`.
    for start, stop in ranges:
        while start < stop:
            block = start // block_size
            if block > end or block >= first + max_length or not groups:
                first = block
                groups.append(_Group(range(0), []))
            cut = min(stop, (first + max_length) * block_size)
            groups[-1].ranges.append((start, cut))
            if (new_end := ceil_div(cut, block_size)) != end:
                end = new_end
                # Blosc refuses a frame that is smaller than its block size, as the last block alone may be.
                is_short = (first + 1) * block_size > header.size
                groups[-1] = _Group(range(first - 1 if is_short else first, end), groups[-1].ranges)
            start = cut
    return groups
