"""`Zlib` and `GZip`, on libdeflate."""

import itertools
import struct
import zlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from codecjar._libraries import library
from codecjar.codecs import params
from codecjar.codecs.chunks import Pieces, TooLarge, as_list, joined
from codecjar.codecs.roles import BytesBytesCodec
from codecjar.codecs.traits import ANY_ZARR, ZARR_PYTHON
from codecjar.spec import ArraySpec, BytesLike

DEFLATE = "deflate>=0.8"

_LARGEST = 2**31 - 1  # the binding keeps sizes in 32 bits
_PIECE = 1 << 16
_SMALLEST_MEMBER = 18
_GZIP = 16 + zlib.MAX_WBITS
_TRAILER = struct.Struct("<II")


class _Deflate(BytesBytesCodec, needs=DEFLATE, encoding_only=("level",), finds_damage=True):
    level: int = 1

    def __post_init__(self) -> None:
        params.integer(self, "level", 0, 9)

    @classmethod
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        params.clamp(config, "level", 0, 9, below=6)

    def hdf5_options(self, spec: ArraySpec) -> dict[str, Any]:
        return {"compression": "gzip", "compression_opts": self.level}

    def _compress(self, function: str, wbits: int, data: BytesLike) -> BytesLike:
        if len(data) <= _LARGEST:
            try:
                result: BytesLike = getattr(library(DEFLATE), function)(data, self.level)
                return result
            except ValueError:
                if self.level:  # deflate 0.8.0 lacks level 0
                    raise
        return zlib.compress(data, self.level, wbits)


class Zlib(
    _Deflate,
    codec_name="zlib",
    stored_as="numcodecs.zlib",
    format_2_id="zlib",
    readers=ZARR_PYTHON,
    hdf5_argument="compression",
):
    """Deflate in a zlib frame, which carries an Adler-32 checksum. Stored as `numcodecs.zlib`.

    Attributes:
        level: From 0 (no compression) to 9.
    """

    @classmethod
    def from_netcdf(cls, name: str, level: int, encoding: Mapping[str, Any]) -> Self | None:
        return cls(level) if name in ("zlib", "gzip") else None

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        return self._compress("zlib_compress", zlib.MAX_WBITS, data)

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        result = _inflate_at_once("zlib_decompress", data, spec, limit)
        if result is None:
            result = bytearray()
            _inflate(memoryview(data), zlib.MAX_WBITS, result, limit)
        return result


class GZip(_Deflate, codec_name="gzip", format_2_id="gzip", readers=ANY_ZARR, hdf5_argument="compression"):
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
        result = _inflate_at_once("gzip_decompress", stream, spec, limit)
        if result is not None:
            # libdeflate stops after one member, and doesn't say where. Its trailer shows the place.
            if _occurs_only_at_end(struct.pack("<I", len(result)), stream):
                return result
            trailer = _TRAILER.pack(library(DEFLATE).crc32(result), len(result))
            if _occurs_only_at_end(trailer, stream):
                return result
        result, position = bytearray(), 0
        while True:
            position += _inflate(memoryview(stream)[position:], _GZIP, result, limit)
            while stream[position : position + 1] == b"\0":
                position += 1
            if position == len(stream):
                return result

    def _decode_many(self, pieces: Pieces, size: int | None) -> Pieces | None:
        """As in `decode_chunk`, each must have its length only at its end. One search serves them all."""
        listed = as_list(pieces)
        if not size or min(map(len, listed)) < _SMALLEST_MEMBER:
            return None
        stream, ends = np.frombuffer(joined(listed), np.uint8), np.cumsum(list(map(len, listed)))
        pattern = np.array([size], "<u4").view(np.uint8)
        rarest = int(pattern.argmax())
        found = (stream[rarest : len(stream) - 3 + rarest] == pattern[rarest]).nonzero()[0]
        for offset, byte in enumerate(pattern):
            found = found[stream[found + offset] == byte]
        if not np.array_equal(found + 4, ends):
            return None
        return list(map(library(DEFLATE).gzip_decompress, listed, itertools.repeat(size)))


def _occurs_only_at_end(pattern: bytes, stream: bytes) -> bool:
    last = len(stream) - len(pattern)
    if len(stream) > _PIECE:  # NumPy finds the few candidates sooner than `find` does, and releases the GIL
        values = np.frombuffer(stream, np.uint8)
        matches = values[:last] == pattern[0]
        matches &= values[1 : last + 1] == pattern[1]
        if len(candidates := matches.nonzero()[0]) < 1000:
            return stream.endswith(pattern) and not any(
                stream.startswith(pattern, at) for at in candidates.tolist()
            )
    return stream.find(pattern, 10) == last


def _inflate_at_once(function: str, data: BytesLike, spec: ArraySpec, limit: int) -> bytearray | None:
    """Decode with libdeflate, which needs room up front. `None` means damage or too little room."""
    deflate = library(DEFLATE)
    room = min(limit, max(spec.nbytes + 64, 8 * len(data)))
    if not 0 < room <= _LARGEST:
        return None
    try:
        result: bytearray = getattr(deflate, function)(data, room)
    except deflate.DeflateError:
        return None
    return result


def _inflate(data: memoryview, wbits: int, result: bytearray, limit: int) -> int:
    """Append one stream to `result`, and return how many bytes of `data` it took."""
    inflater = zlib.decompressobj(wbits)
    for start in range(0, len(data), _PIECE):
        piece = data[start : start + _PIECE]
        result += inflater.decompress(piece, limit + 1 - len(result))
        if len(result) > limit:
            raise TooLarge
        if inflater.eof:
            return start + len(piece) - len(inflater.unused_data)
    raise ValueError("the stream is cut short")
