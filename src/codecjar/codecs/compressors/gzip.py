"""`GZip`: deflate in gzip's framing."""

import itertools
import struct
import zlib

import numpy as np

from codecjar._libraries import import_library
from codecjar.codecs.compressors._deflate import (
    DEFLATE_LIBRARY,
    INFLATE_STEP_BYTES,
    DeflateCodec,
    inflate,
    inflate_at_once,
)
from codecjar.core.buffers import EncodedChunks, as_chunk_list, join_chunks
from codecjar.core.traits import ANY_ZARR
from codecjar.spec import ArraySpec, BytesLike

_SMALLEST_MEMBER = 18
_GZIP = 16 + zlib.MAX_WBITS
_TRAILER = struct.Struct("<II")


class GZip(
    DeflateCodec, codec_name="gzip", format_2_id="gzip", readers=ANY_ZARR, hdf5_argument="compression"
):
    """Deflate in a gzip frame, which carries a CRC-32. Stored as `gzip`, which every zarr library reads.

    Attributes:
        level: From 0 (no compression) to 9.
    """

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        return self._compress("gzip_compress", _GZIP, data)

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        stream = bytes(data)
        result = inflate_at_once("gzip_decompress", stream, spec, limit)
        if result is not None:
            # libdeflate stops after one member, and doesn't say where. Its trailer shows the place.
            if _occurs_only_at_end(struct.pack("<I", len(result)), stream):
                return result
            trailer = _TRAILER.pack(import_library(DEFLATE_LIBRARY).crc32(result), len(result))
            if _occurs_only_at_end(trailer, stream):
                return result
        result, position = bytearray(), 0
        while True:
            position += inflate(memoryview(stream)[position:], _GZIP, result, limit)
            while stream[position : position + 1] == b"\0":
                position += 1
            if position == len(stream):
                return result

    def _decode_many(self, pieces: EncodedChunks, size: int | None) -> EncodedChunks | None:
        """As in `decode_chunk`, each must have its length only at its end. One search serves them all."""
        listed = as_chunk_list(pieces)
        if not size or min(map(len, listed)) < _SMALLEST_MEMBER:
            return None
        stream, ends = np.frombuffer(join_chunks(listed), np.uint8), np.cumsum(list(map(len, listed)))
        pattern = np.array([size], "<u4").view(np.uint8)
        rarest = int(pattern.argmax())
        found = (stream[rarest : len(stream) - 3 + rarest] == pattern[rarest]).nonzero()[0]
        for offset, byte in enumerate(pattern):
            found = found[stream[found + offset] == byte]
        if not np.array_equal(found + 4, ends):
            return None
        return list(map(import_library(DEFLATE_LIBRARY).gzip_decompress, listed, itertools.repeat(size)))


def _occurs_only_at_end(pattern: bytes, stream: bytes) -> bool:
    last = len(stream) - len(pattern)
    if (
        len(stream) > INFLATE_STEP_BYTES
    ):  # NumPy finds the few candidates sooner than `find` does, and releases the GIL
        values = np.frombuffer(stream, np.uint8)
        matches = values[:last] == pattern[0]
        matches &= values[1 : last + 1] == pattern[1]
        if len(candidates := matches.nonzero()[0]) < 1000:
            return stream.endswith(pattern) and not any(
                stream.startswith(pattern, at) for at in candidates.tolist()
            )
    return stream.find(pattern, 10) == last
