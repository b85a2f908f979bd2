"""What `Zlib` and `GZip` share.

Both use libdeflate, through the `deflate` package, because it is faster than the standard library's `zlib`.
libdeflate works only on whole buffers, so `zlib` remains as the fallback: for very large chunks, for output
of unexpected size, and to find out what is wrong with a damaged stream.
"""

import zlib

from codecjar._libraries import import_library
from codecjar._types import JSONObject
from codecjar.codecs.roles import BytesBytesCodec
from codecjar.core import params
from codecjar.core.buffers import TooLarge
from codecjar.spec import ArraySpec, BytesLike

DEFLATE_LIBRARY = "deflate>=0.8"

_MAX_LIBDEFLATE_BYTES = 2**31 - 1  # the `deflate` package keeps sizes in 32 bits
_INFLATE_STEP_BYTES = 1 << 16


class DeflateCodec(BytesBytesCodec, needs=DEFLATE_LIBRARY, encoding_only=("level",), finds_damage=True):
    """The base of `Zlib` and `GZip`, which differ only in what surrounds the deflate stream."""

    level: int = 1

    def __post_init__(self) -> None:
        params.check_integer(self, "level", 0, 9)

    @classmethod
    def normalise_stored_config(cls, config: JSONObject) -> None:
        # To zlib, the level -1 means its default, which is 6.
        params.clamp_stored(config, "level", 0, 9, below=6)

    def hdf5_options(self, spec: ArraySpec) -> dict[str, object]:
        return {"compression": "gzip", "compression_opts": self.level}

    def _compress(self, function_name: str, wbits: int, data: BytesLike) -> BytesLike:
        """Compress with the named function of `deflate`, or else with `zlib` and these `wbits`."""
        if len(data) <= _MAX_LIBDEFLATE_BYTES:
            try:
                result: BytesLike = getattr(import_library(DEFLATE_LIBRARY), function_name)(data, self.level)
                return result
            except ValueError:
                if self.level:  # deflate 0.8.0 lacks level 0
                    raise
        return zlib.compress(data, self.level, wbits)


def inflate_at_once(function_name: str, data: BytesLike, spec: ArraySpec, limit: int) -> bytearray | None:
    """Decompress in one call to the named function of the `deflate` package.

    libdeflate needs the size of its output buffer in advance, so this guesses a size from `spec` and `data`.

    Returns:
        The decompressed bytes, or `None` if the stream is damaged or the guess was too small. The caller then
        falls back on `inflate`.
    """
    deflate = import_library(DEFLATE_LIBRARY)
    capacity = min(limit, max(spec.nbytes + 64, 8 * len(data)))
    if not 0 < capacity <= _MAX_LIBDEFLATE_BYTES:
        return None
    try:
        result: bytearray = getattr(deflate, function_name)(data, capacity)
    except deflate.DeflateError:
        return None
    return result


def inflate(data: memoryview, wbits: int, result: bytearray, limit: int) -> int:
    """Decompress one stream with `zlib`, append it to `result`, and return the number of bytes consumed.

    Raises:
        TooLarge: `result` would grow beyond `limit` bytes.
    """
    inflater = zlib.decompressobj(wbits)
    for start in range(0, len(data), _INFLATE_STEP_BYTES):
        part = data[start : start + _INFLATE_STEP_BYTES]
        result += inflater.decompress(part, limit + 1 - len(result))
        if len(result) > limit:
            raise TooLarge
        if inflater.eof:
            return start + len(part) - len(inflater.unused_data)
    raise ValueError("the stream is cut short")
