"""`Shuffle`: groups the bytes of equal significance."""

import struct
from dataclasses import replace
from typing import Any, Self

import numcodecs
import numpy as np
from numcodecs import blosc

from codecjar._zarr_compat import evolve_sees_filters
from codecjar.codecs import params
from codecjar.codecs.chunks import BYTE, TooLarge
from codecjar.codecs.roles import BytesBytesCodec
from codecjar.errors import ConfigError
from codecjar.spec import ArraySpec, Bytes

_WORDS = {size: np.dtype(f"<u{size}") for size in (2, 4, 8)}
_BLOCK = 1 << 18  # stays in cache through all the passes
_BLOSC_FRAME = struct.Struct("<BBBBIIIII")  # the header, the offset of the only block, and its length
_SHUFFLED_UNSPLIT_LZ4 = 0x31


class Shuffle(BytesBytesCodec, codec_name="shuffle"):
    """Stores every element's first byte, then every second one, and so on. Stored as `numcodecs.shuffle`.

    Put it before a compressor: numbers usually compress far better this way.

    Attributes:
        elementsize: The bytes in an element. Inferred by default, and 1 for variable-length data.
    """

    elementsize: int | None = None

    is_fixed_size = True
    _overhead = 0

    def __post_init__(self) -> None:
        params.integer(self, "elementsize", 1, 2**31 - 1, optional=True)

    @classmethod
    def _legalise(cls, config: dict[str, Any]) -> None:
        params.clamp(config, "elementsize", 1, 2**31 - 1)

    def _numcodecs_configuration(self) -> dict[str, Any]:
        self._require("elementsize")
        return self._configuration()

    def resolve(self, spec: ArraySpec) -> Self:
        return self if self.elementsize else replace(self, elementsize=_item_size(spec))

    def validate(self, *, shape: tuple[int, ...], dtype: Any, chunk_grid: Any) -> None:
        if evolve_sees_filters():  # or else a filter may change the length unseen
            super().validate(shape=shape, dtype=dtype, chunk_grid=chunk_grid)

    def _check_format_3(self, spec: ArraySpec, *, sets_byte_order: bool) -> None:
        if spec.dtype.hasobject and self.elementsize != 1:
            message = "Shuffle gets bytes of any length here, so most writes would fail: pass elementsize=1"
            raise ConfigError(message, codec=self._title)

    def _check_size(self, nbytes: int) -> None:
        if self.elementsize and nbytes % self.elementsize:
            raise ConfigError(
                f"Shuffle cannot split {nbytes} bytes into elements of {self.elementsize}: pass the "
                "elementsize of the data that reaches it (1 after a compressor), or change the chunk size",
                codec=self._title,
            )

    def encode_chunk(self, data: Bytes, spec: ArraySpec) -> Bytes:
        width = self.elementsize or _item_size(spec)
        count, extra = divmod(len(data), width)
        if extra:
            self._check_size(len(data))
        if width == 1 or count < 2:
            return data
        if width not in _WORDS:
            result: Bytes = numcodecs.Shuffle(width).encode(np.frombuffer(data, BYTE)).data
            return result
        # Narrowing a word to its low byte is vectorised where a strided copy isn't. Row i of the source
        # reads the words i bytes further on, so the last element, which would overrun, is copied apart.
        planes = np.empty((width, count), BYTE)
        step = _BLOCK // width
        for start in range(0, count - 1, step):
            stop = min(start + step, count - 1)
            shape, strides = (width, stop - start), (1, width)
            planes[:, start:stop] = np.ndarray(shape, _WORDS[width], data, start * width, strides)
        flat = planes.data.cast("B")
        flat[count - 1 :: count] = data[-width:]
        return flat

    def decode_chunk(self, data: Bytes, spec: ArraySpec, *, limit: int, out: Bytes | None = None) -> Bytes:
        width = self.elementsize or _item_size(spec)
        size = len(data)
        count, extra = divmod(size, width)
        if size > limit:
            raise TooLarge
        if extra:
            raise ValueError(f"{size} bytes are no multiple of the element size {width}")
        if width == 1 or count < 2:
            return data
        if out is None or len(out) != size:
            out = np.empty(size, BYTE).data
        target = np.frombuffer(out, BYTE)
        if width not in (2, 4, 8, 16):
            numcodecs.Shuffle(width).decode(np.frombuffer(data, BYTE), target)
        elif size <= _BLOCK:
            _unshuffle(width, size, [data], target)
        else:
            planes, step = memoryview(data), _BLOCK // width
            for start in range(0, count, step):
                length = min(step, count - start)
                pieces: list[Bytes] = [planes[at : at + length] for at in range(start, size, count)]
                _unshuffle(width, length * width, pieces, target[start * width : (start + length) * width])
        return out


def _unshuffle(width: int, size: int, pieces: list[Bytes], target: Any) -> None:
    """Reach Blosc's SIMD unshuffle, which releases the GIL, by framing the bytes as one stored block."""
    header = _BLOSC_FRAME.pack(2, 1, _SHUFFLED_UNSPLIT_LZ4, width, size, size, size + 24, 20, size)
    blosc.decompress(b"".join((header, *pieces)), target)


def _item_size(spec: ArraySpec) -> int:
    return 1 if spec.dtype.hasobject else max(spec.dtype.itemsize, 1)
