"""`Zlib`: deflate in zlib's framing."""

import zlib
from collections.abc import Mapping
from typing import Any, Self

from codecjar.codecs.compressors._deflate import DeflateCodec, inflate, inflate_at_once
from codecjar.core.traits import ZARR_PYTHON
from codecjar.spec import ArraySpec, BytesLike


class Zlib(
    DeflateCodec,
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
        result = inflate_at_once("zlib_decompress", data, spec, limit)
        if result is None:
            result = bytearray()
            inflate(memoryview(data), zlib.MAX_WBITS, result, limit)
        return result
