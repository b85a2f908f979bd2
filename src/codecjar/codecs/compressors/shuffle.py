"""`Shuffle`: groups the bytes of equal significance."""

import struct
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numcodecs
import numpy as np
from numcodecs import blosc

from codecjar._zarr_compat import evolve_gets_filtered_dtype
from codecjar.codecs.roles import BytesBytesCodec
from codecjar.core import params
from codecjar.core.buffers import BYTE, EncodedChunks, TooLarge
from codecjar.core.traits import ZARR_PYTHON, Goal
from codecjar.errors import CodecWarning, ConfigError
from codecjar.spec import ArraySpec, BytesLike

_ZERO_SETTING = "shuffle_elementsize_zero"
_WORDS = {size: np.dtype(f"<u{size}") for size in (2, 4, 8)}
_BLOCK = 1 << 18  # stays in cache through all the passes
_BLOSC_FRAME = struct.Struct("<BBBBIIIII")  # the header, the offset of the only block, and its length
_SHUFFLED_UNSPLIT_LZ4 = 0x31


class Shuffle(
    BytesBytesCodec,
    codec_name="shuffle",
    stored_as="numcodecs.shuffle",
    format_2_id="shuffle",
    readers=ZARR_PYTHON,
    overhead=0,
    hdf5_argument="shuffle",
):
    """Stores every element's first byte, then every second one, and so on. Stored as `numcodecs.shuffle`.

    Put it before a compressor: numbers usually compress far better this way.

    Attributes:
        elementsize: The bytes in an element. Inferred by default, and 1 for variable-length data.
    """

    elementsize: int | None = None

    def __post_init__(self) -> None:
        params.check_integer(self, "elementsize", 1, 2**31 - 1, optional=True)

    @classmethod
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        params.clamp_stored(config, "elementsize", 1, 2**31 - 1)

    def stored_config(self, zarr_format: int) -> dict[str, Any]:
        if zarr_format == 2:
            params.require_inferred(self, "elementsize")
        return super().stored_config(zarr_format)

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if _item_size(goal.spec) > 1:
            yield cls()

    def adapted_to(self, spec: ArraySpec) -> Self | None:
        if not spec.shape and not spec.dtype.hasobject:  # a scalar
            return None
        # An element size that was meant for other data would not divide this data's length.
        return replace(self, elementsize=None) if _item_size(spec) % (self.elementsize or 1) else self

    def resolve(self, spec: ArraySpec) -> Self:
        return self if self.elementsize else replace(self, elementsize=_item_size(spec))

    def validate(self, *, shape: tuple[int, ...], dtype: Any, chunk_grid: Any) -> None:
        if evolve_gets_filtered_dtype():  # or else a filter may change the length unseen
            super().validate(shape=shape, dtype=dtype, chunk_grid=chunk_grid)

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if spec.dtype.hasobject and self.elementsize not in (None, 1):
            message = "Shuffle gets bytes of any length here, so most writes would fail: pass elementsize=1"
            raise ConfigError(message, codec=self._display_name)

    def check_size(self, nbytes: int) -> None:
        if self.elementsize and nbytes % self.elementsize:
            raise ConfigError(
                f"Shuffle cannot split {nbytes} bytes into elements of {self.elementsize}: pass the "
                "elementsize of the data that reaches it (1 after a compressor), or change the chunk size",
                codec=self._display_name,
            )

    def hdf5_options(self, spec: ArraySpec) -> dict[str, Any]:
        item_size = spec.dtype.itemsize
        if not spec.dtype.hasobject and self.elementsize not in (None, 1, item_size):
            message = f"HDF5 shuffles by the item size, {item_size}, not {self.elementsize}"
            raise ConfigError(f"{message}: leave out elementsize", codec=self._display_name)
        return {} if self.elementsize == 1 and item_size > 1 else {"shuffle": True}

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        width = self.elementsize or _item_size(spec)
        count, extra = divmod(len(data), width)
        if extra:
            self.check_size(len(data))
        if width == 1 or count < 2:
            return data
        if width not in _WORDS:
            result: BytesLike = numcodecs.Shuffle(width).encode(np.frombuffer(data, BYTE)).data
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

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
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
                pieces: list[BytesLike] = [planes[at : at + length] for at in range(start, size, count)]
                _unshuffle(width, length * width, pieces, target[start * width : (start + length) * width])
        return out

    def _encode_many(self, pieces: EncodedChunks) -> EncodedChunks | None:
        width = self.elementsize or 1
        if not isinstance(pieces, np.ndarray) or width not in _WORDS or pieces.shape[1] % width:
            return None
        words = pieces.view(_WORDS[width])
        planes = np.empty((len(pieces), width, words.shape[1]), BYTE)
        for plane in range(width):
            planes[:, plane] = words >> 8 * plane if plane else words
        return planes.reshape(pieces.shape)

    def _decode_many(self, pieces: EncodedChunks, size: int | None) -> EncodedChunks | None:
        width, count = self.elementsize or 1, len(pieces)
        if not isinstance(pieces, np.ndarray) or width not in (2, 4, 8, 16) or pieces.shape[1] != size:
            return None
        if size is None or size % width or size < 2 * width:
            return None
        # As in `_unshuffle`, with a block for each chunk.
        table_end = 16 + 4 * count
        frame = np.empty(table_end + count * (size + 4), BYTE)
        frame[:4] = 2, 1, _SHUFFLED_UNSPLIT_LZ4, width
        block_starts = range(table_end, len(frame), size + 4)
        frame[4:table_end].view("<u4")[:] = count * size, size, len(frame), *block_starts
        blocks = frame[table_end:].reshape(count, size + 4)
        blocks[:, :4], blocks[:, 4:] = list(size.to_bytes(4, "little")), pieces
        blosc.decompress(frame, out := np.empty((count, size), BYTE))
        return out


def _unshuffle(width: int, size: int, pieces: list[BytesLike], target: Any) -> None:
    """Reach Blosc's SIMD unshuffle, which releases the GIL, by framing the bytes as one stored block."""
    header = _BLOSC_FRAME.pack(2, 1, _SHUFFLED_UNSPLIT_LZ4, width, size, size, size + 24, 20, size)
    blosc.decompress(b"".join((header, *pieces)), target)


def _item_size(spec: ArraySpec) -> int:
    return 1 if spec.dtype.hasobject else max(spec.dtype.itemsize, 1)


@dataclass(frozen=True)
class Provenance:
    """What reveals who wrote an existing array of format 2.

    Attributes:
        names: Returns the names in its attributes and its metadata. It may read the store.
        settings: The section `codecjar` of zarr's configuration, as it was when the array was opened.
    """

    names: Callable[[], set[str]]
    settings: Mapping[str, Any]


def resolve_shuffle_element_size(codec: Any, dtype: np.dtype, array: Provenance) -> Any:
    """Return a stored codec of format 2, with the size that its writer meant if it is a shuffle by 0."""
    is_ambiguous = type(codec) is numcodecs.Shuffle and codec.elementsize in (0, "0") and dtype.itemsize > 1
    if is_ambiguous and _zero_means_item_size(codec.elementsize, array):
        return numcodecs.Shuffle(dtype.itemsize)
    return codec


def _zero_means_item_size(size: int | str, array: Provenance) -> bool:
    """netCDF stores an element size of 0 and shuffles by the item size. numcodecs takes 0 as no shuffle."""
    if any(key.lower().startswith("_nczarr") for key in array.names()):
        return True
    chosen = array.settings.get(_ZERO_SETTING)
    if chosen is None:
        chosen = "itemsize" if isinstance(size, str) else "none"  # numcodecs neither writes nor reads text
        warnings.warn(
            "this array's shuffle filter has elementsize 0, which netCDF writes for a shuffle by the item "
            f"size and numcodecs for none, and the array lacks netCDF's mark. It is read as {chosen!r}, so "
            f"its values may be wrong. Use zarr.config.set({{'codecjar.{_ZERO_SETTING}': 'itemsize'}})"
            " or 'none', before opening it",
            CodecWarning,
            stacklevel=1,
        )
    if chosen not in ("itemsize", "none"):
        message = f"zarr.config's 'codecjar.{_ZERO_SETTING}' must be 'itemsize' or 'none', not {chosen!r}"
        raise ConfigError(message, codec="Shuffle")
    return bool(chosen == "itemsize")
