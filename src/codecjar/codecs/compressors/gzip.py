"""`GZip`: deflate compression in the gzip format.

A gzip stream is one or more *members*. Each has a header, deflated data, and a trailer with the CRC-32 and
the length of the original data. Nearly every chunk is a single member, which libdeflate decodes quickly. But
libdeflate stops after the first member without saying where that ended. To be sure that no data follows, the
decoder checks that the first member's trailer occurs at the end of the stream and nowhere earlier.
"""

import itertools
import struct
import zlib
from collections.abc import Iterator
from typing import Self

import numpy as np

from codecjar._libraries import import_library
from codecjar.codecs.compressors._deflate import (
    DEFLATE_LIBRARY,
    DeflateCodec,
    inflate,
    inflate_at_once,
)
from codecjar.codecs.roles import ArrayBytesCodec
from codecjar.core.buffers import EncodedChunks, as_chunk_list, join_chunks
from codecjar.core.encoded_chunk import ByteRanges, EncodedChunk
from codecjar.core.traits import ANY_ZARR, Goal
from codecjar.spec import ArraySpec, BytesLike

_MAX_PARTIAL_FRACTION = 0.35
"""Only `zlib` can stop early, and it has less than half of libdeflate's speed."""
_GZIP_WBITS = 16 + zlib.MAX_WBITS  # adding 16 makes `zlib` use gzip's header and trailer
_HEADER_BYTES = 10
_TRAILER = struct.Struct("<II")  # the CRC-32 and the length of the original data
_MIN_MEMBER_BYTES = _HEADER_BYTES + _TRAILER.size

_MAX_PLAIN_SEARCH_BYTES = 1 << 16
"""In a longer stream, NumPy finds a pattern sooner than `bytes.find` does, and it releases the GIL."""
_MAX_CANDIDATES = 1000
"""With this many partial matches, checking each of them in Python is no longer worthwhile."""


class GZip(
    DeflateCodec, codec_name="gzip", format_2_id="gzip", readers=ANY_ZARR, hdf5_argument="compression"
):
    """Lossless deflate compression in the gzip format, which includes a CRC-32 of the data.

    Use it when the widest compatibility matters. `Zstd` is usually both faster and smaller.

    It is stored as `gzip`, which every zarr library reads.

    Attributes:
        level: From 0 (no compression) to 9 (smallest and slowest).

    Raises:
        ConfigError: `level` is out of range.
        CorruptDataError: On reading, a chunk is damaged.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> array = cj.create_array({}, data=np.arange(1000), compressors=[cj.GZip(level=5)])
        >>> array[:3]
        array([0, 1, 2])
    """

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        # It is rarely the smallest. But in format 2, nothing else is both portable and able to detect damage.
        if all(isinstance(codec, ArrayBytesCodec) for codec in goal.before):
            yield cls(7)

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        return self._compress("gzip_compress", _GZIP_WBITS, data)

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        stream = bytes(data)
        result = inflate_at_once("gzip_decompress", stream, spec, limit)
        if result is not None:
            # Look for the trailer's length field first, which usually saves computing the CRC.
            if _occurs_only_at_end(struct.pack("<I", len(result)), stream):
                return result
            trailer = _TRAILER.pack(import_library(DEFLATE_LIBRARY).crc32(result), len(result))
            if _occurs_only_at_end(trailer, stream):
                return result
        # Decode member by member. Zero bytes may pad the members.
        result = bytearray()
        position = 0
        while True:
            position += inflate(memoryview(stream)[position:], _GZIP_WBITS, result, limit)
            while stream[position : position + 1] == b"\0":
                position += 1
            if position == len(stream):
                return result

    def decode_ranges(self, chunk: EncodedChunk, ranges: ByteRanges, out: memoryview) -> bool:
        """Decompress only as far as the last range, if that is quicker and the declared size is right."""
        data = chunk.read_all()
        _, last_stop = ranges[-1]
        has_expected_length = int.from_bytes(data[-4:], "little") == len(out) % 2**32
        if not has_expected_length or last_stop > _MAX_PARTIAL_FRACTION * len(out):
            return False
        decoded = memoryview(zlib.decompressobj(_GZIP_WBITS).decompress(data, last_stop))
        if len(decoded) != last_stop:
            return False
        for start, stop in ranges:
            out[start:stop] = decoded[start:stop]
        return True

    def _decode_many(self, chunks: EncodedChunks, size: int | None) -> EncodedChunks | None:
        """Decode chunks of one member each. One search of all the chunks confirms that they are such."""
        chunk_list = as_chunk_list(chunks)
        if not size or min(map(len, chunk_list)) < _MIN_MEMBER_BYTES:
            return None
        stream = np.frombuffer(join_chunks(chunk_list), np.uint8)
        ends = np.cumsum(list(map(len, chunk_list)))
        # Find every occurrence of the trailer's length field. Start with its largest byte: that one is
        # not zero, and so is likely to be rare.
        pattern = np.array([size], "<u4").view(np.uint8)
        rarest = int(pattern.argmax())
        candidates = (stream[rarest : len(stream) - 3 + rarest] == pattern[rarest]).nonzero()[0]
        for offset, byte in enumerate(pattern):
            candidates = candidates[stream[candidates + offset] == byte]
        if not np.array_equal(candidates + 4, ends):
            return None
        return list(map(import_library(DEFLATE_LIBRARY).gzip_decompress, chunk_list, itertools.repeat(size)))


def _occurs_only_at_end(pattern: bytes, stream: bytes) -> bool:
    """Return whether `stream` ends with `pattern`, and its compressed data holds no earlier match."""
    last_start = len(stream) - len(pattern)
    if len(stream) > _MAX_PLAIN_SEARCH_BYTES:
        values = np.frombuffer(stream, np.uint8)
        matches = values[:last_start] == pattern[0]
        matches &= values[1 : last_start + 1] == pattern[1]
        candidates = matches.nonzero()[0]
        if len(candidates) < _MAX_CANDIDATES:
            return stream.endswith(pattern) and not any(
                stream.startswith(pattern, start) for start in candidates.tolist()
            )
    return stream.find(pattern, _HEADER_BYTES) == last_start
