"""What Zlib and GZip share. Both run on libdeflate."""

import zlib
from typing import Any

from codecjar._libraries import import_library
from codecjar.codecs.roles import BytesBytesCodec
from codecjar.core import params
from codecjar.core.buffers import TooLarge
from codecjar.spec import ArraySpec, BytesLike

DEFLATE_LIBRARY = "deflate>=0.8"

_LARGEST = 2**31 - 1  # the binding keeps sizes in 32 bits
INFLATE_STEP_BYTES = 1 << 16


class DeflateCodec(BytesBytesCodec, needs=DEFLATE_LIBRARY, encoding_only=("level",), finds_damage=True):
    level: int = 1

    def __post_init__(self) -> None:
        params.check_integer(self, "level", 0, 9)

    @classmethod
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        params.clamp_stored(config, "level", 0, 9, below=6)

    def hdf5_options(self, spec: ArraySpec) -> dict[str, Any]:
        return {"compression": "gzip", "compression_opts": self.level}

    def _compress(self, function: str, wbits: int, data: BytesLike) -> BytesLike:
        if len(data) <= _LARGEST:
            try:
                result: BytesLike = getattr(import_library(DEFLATE_LIBRARY), function)(data, self.level)
                return result
            except ValueError:
                if self.level:  # deflate 0.8.0 lacks level 0
                    raise
        return zlib.compress(data, self.level, wbits)


def inflate_at_once(function: str, data: BytesLike, spec: ArraySpec, limit: int) -> bytearray | None:
    """Decode with libdeflate, which needs room up front. `None` means damage or too little room."""
    deflate = import_library(DEFLATE_LIBRARY)
    room = min(limit, max(spec.nbytes + 64, 8 * len(data)))
    if not 0 < room <= _LARGEST:
        return None
    try:
        result: bytearray = getattr(deflate, function)(data, room)
    except deflate.DeflateError:
        return None
    return result


def inflate(data: memoryview, wbits: int, result: bytearray, limit: int) -> int:
    """Append one stream to `result`, and return how many bytes of `data` it took."""
    inflater = zlib.decompressobj(wbits)
    for start in range(0, len(data), INFLATE_STEP_BYTES):
        piece = data[start : start + INFLATE_STEP_BYTES]
        result += inflater.decompress(piece, limit + 1 - len(result))
        if len(result) > limit:
            raise TooLarge
        if inflater.eof:
            return start + len(piece) - len(inflater.unused_data)
    raise ValueError("the stream is cut short")
