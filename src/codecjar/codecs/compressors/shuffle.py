"""`Shuffle`: groups the bytes of equal significance, so that numbers compress better.

A shuffled chunk is a series of byte *planes*: plane `i` holds byte `i` of every element.

The end of this module deals with an element size of 0 in format 2, which netCDF and numcodecs both write,
with different meanings.
"""

import struct
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numcodecs
import numpy as np
from numcodecs import blosc

from codecjar._types import JSONObject
from codecjar._zarr_compat import evolve_gets_filtered_dtype
from codecjar.codecs.roles import BytesBytesCodec
from codecjar.core import params
from codecjar.core.buffers import BYTE, EncodedChunks, TooLarge
from codecjar.core.traits import ZARR_PYTHON, Goal
from codecjar.errors import CodecWarning, ConfigError
from codecjar.spec import Array, ArraySpec, BytesLike

T = TypeVar("T")

_ZERO_SETTING = "shuffle_elementsize_zero"
"""The setting in the `codecjar` section of `zarr.config` that says what an element size of 0 means."""
_WORD_DTYPES = {size: np.dtype(f"<u{size}") for size in (2, 4, 8)}
_BLOCK_BYTES = 1 << 18  # small enough to stay in the CPU's cache while all its planes are copied

# Decoding borrows Blosc's unshuffle: see `_unshuffle`.
_BLOSC_SIMD_WIDTHS = (2, 4, 8, 16)
_BLOSC_FRAME = struct.Struct("<BBBBIIIII")
"""Blosc's 16-byte header (see `blosc.py`), then the offset of the only block, and that block's length."""
_BLOSC_VERSION, _LZ4_VERSION = 2, 1
_SHUFFLED_UNSPLIT_LZ4 = 0x31
"""Blosc's flags for a byte shuffle (0x01), blocks that are not split (0x10), and LZ4 (0x20)."""


class Shuffle(
    BytesBytesCodec,
    codec_name="shuffle",
    stored_as="numcodecs.shuffle",
    format_2_id="shuffle",
    readers=ZARR_PYTHON,
    overhead=0,
    hdf5_argument="shuffle",
):
    """Stores the first byte of every element, then the second byte of every element, and so on.

    Put it before a compressor: numbers usually compress far better this way. It is lossless, and does not
    change the size by itself.

    It is stored as `numcodecs.shuffle`, which zarr-python reads without codecjar. For a shuffle that every
    zarr library reads, use `Blosc`.

    Attributes:
        elementsize: The size of an element in bytes. By default it is the item size of the data, or 1 for
            variable-length data.

    Raises:
        ConfigError: `elementsize` is not positive, or does not divide the length of a chunk.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> list(cj.Pipeline([cj.Shuffle()]).encode(np.array([1, 2, 3], "uint16")))
        [1, 2, 3, 0, 0, 0]
    """

    elementsize: int | None = None

    def __post_init__(self) -> None:
        params.check_integer(self, "elementsize", 1, 2**31 - 1, optional=True)

    @classmethod
    def normalise_stored_config(cls, config: JSONObject) -> None:
        params.clamp_stored(config, "elementsize", 1, 2**31 - 1)

    def stored_config(self, zarr_format: int) -> JSONObject:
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
        # Older zarr shows only the unfiltered dtype, from which the length of the input cannot be known.
        if evolve_gets_filtered_dtype():
            super().validate(shape=shape, dtype=dtype, chunk_grid=chunk_grid)

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if spec.dtype.hasobject and self.elementsize not in (None, 1):
            message = (
                f"Shuffle has elementsize={self.elementsize}, but it gets bytes of any length here, "
                "so most writes would fail: pass elementsize=1"
            )
            raise ConfigError(message, codec=self._display_name)

    def check_size(self, nbytes: int) -> None:
        if self.elementsize and nbytes % self.elementsize:
            raise ConfigError(
                f"Shuffle cannot split {nbytes} bytes into elements of {self.elementsize}: pass the "
                "elementsize of the data that reaches it (1 after a compressor), or change the chunk size",
                codec=self._display_name,
            )

    def hdf5_options(self, spec: ArraySpec) -> dict[str, object]:
        item_size = spec.dtype.itemsize
        if not spec.dtype.hasobject and self.elementsize not in (None, 1, item_size):
            message = f"HDF5 shuffles by the item size, {item_size}, not {self.elementsize}"
            raise ConfigError(f"{message}: leave out elementsize", codec=self._display_name)
        return {} if self.elementsize == 1 and item_size > 1 else {"shuffle": True}

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        width = self.elementsize or _item_size(spec)
        count, remainder = divmod(len(data), width)
        if remainder:
            self.check_size(len(data))
        if width == 1 or count < 2:
            return data
        if width not in _WORD_DTYPES:
            result: BytesLike = numcodecs.Shuffle(width).encode(np.frombuffer(data, BYTE)).data
            return result
        # NumPy vectorises a cast from a word to its low byte, but not a strided copy of bytes. So plane i
        # is made by casting the words that start i bytes into each element. For the last element those
        # words would run past the end of the data, so its bytes are copied separately.
        planes = np.empty((width, count), BYTE)
        step = _BLOCK_BYTES // width
        for start in range(0, count - 1, step):
            stop = min(start + step, count - 1)
            shape, strides = (width, stop - start), (1, width)
            planes[:, start:stop] = np.ndarray(shape, _WORD_DTYPES[width], data, start * width, strides)
        flat = planes.data.cast("B")
        flat[count - 1 :: count] = data[-width:]
        return flat

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        width = self.elementsize or _item_size(spec)
        size = len(data)
        count, remainder = divmod(size, width)
        if size > limit:
            raise TooLarge
        if remainder:
            raise ValueError(f"{size} bytes are no multiple of the element size {width}")
        if width == 1 or count < 2:
            return data
        if out is None or len(out) != size:
            out = np.empty(size, BYTE).data
        target = np.frombuffer(out, BYTE)
        if width not in _BLOSC_SIMD_WIDTHS:
            numcodecs.Shuffle(width).decode(np.frombuffer(data, BYTE), target)
        elif size <= _BLOCK_BYTES:
            _unshuffle(width, size, [data], target)
        else:
            planes = memoryview(data)
            step = _BLOCK_BYTES // width
            for start in range(0, count, step):
                length = min(step, count - start)
                plane_parts: list[BytesLike] = [
                    planes[offset : offset + length] for offset in range(start, size, count)
                ]
                _unshuffle(
                    width, length * width, plane_parts, target[start * width : (start + length) * width]
                )
        return out

    def _encode_many(self, chunks: EncodedChunks) -> EncodedChunks | None:
        width = self.elementsize or 1
        if not isinstance(chunks, np.ndarray) or width not in _WORD_DTYPES or chunks.shape[1] % width:
            return None
        words = chunks.view(_WORD_DTYPES[width])
        planes = np.empty((len(chunks), width, words.shape[1]), BYTE)
        for plane in range(width):
            planes[:, plane] = words >> (8 * plane) if plane else words
        return planes.reshape(chunks.shape)

    def _decode_many(self, chunks: EncodedChunks, size: int | None) -> EncodedChunks | None:
        width = self.elementsize or 1
        count = len(chunks)
        if not isinstance(chunks, np.ndarray) or width not in _BLOSC_SIMD_WIDTHS or chunks.shape[1] != size:
            return None
        if size is None or size % width or size < 2 * width:
            return None
        # Build a Blosc frame as `_unshuffle` does, but with one block for each chunk: the 16-byte header, a
        # table of the blocks' offsets, and then each block after its 4-byte length.
        table_end = 16 + 4 * count
        frame = np.empty(table_end + count * (size + 4), BYTE)
        frame[:4] = _BLOSC_VERSION, _LZ4_VERSION, _SHUFFLED_UNSPLIT_LZ4, width
        block_starts = range(table_end, len(frame), size + 4)
        frame[4:table_end].view("<u4")[:] = count * size, size, len(frame), *block_starts
        blocks = frame[table_end:].reshape(count, size + 4)
        blocks[:, :4] = list(size.to_bytes(4, "little"))
        blocks[:, 4:] = chunks
        out = np.empty((count, size), BYTE)
        blosc.decompress(frame, out)
        return out


def _unshuffle(width: int, size: int, parts: list[BytesLike], target: Array) -> None:
    """Unshuffle the `size` bytes that `parts` hold together into `target`.

    Blosc has a SIMD unshuffle that releases the GIL, but numcodecs does not expose it. So this wraps the
    bytes in a Blosc frame of one block. Blosc takes a block whose stored length equals its size as
    uncompressed, and only unshuffles it.
    """
    frame_size = size + 24  # the header takes 16 bytes, and the block's offset and length take 4 each
    block_offset = 20
    header = _BLOSC_FRAME.pack(
        _BLOSC_VERSION, _LZ4_VERSION, _SHUFFLED_UNSPLIT_LZ4, width, size, size, frame_size, block_offset, size
    )
    blosc.decompress(b"".join((header, *parts)), target)


def _item_size(spec: ArraySpec) -> int:
    return 1 if spec.dtype.hasobject else max(spec.dtype.itemsize, 1)


@dataclass(frozen=True)
class Provenance:
    """The evidence of which library wrote an existing array of format 2.

    Attributes:
        names: Returns the keys of the array's attributes and metadata. It may have to read the store.
        settings: The `codecjar` section of `zarr.config`, as it was when the array was opened.
    """

    names: Callable[[], set[str]]
    settings: Mapping[str, object]


def resolve_shuffle_element_size(
    codec: T, dtype: np.dtype, provenance: Provenance
) -> "T | numcodecs.Shuffle":
    """Replace a format 2 shuffle of element size 0 if its writer meant the item size.

    Other codecs are returned unchanged.
    """
    shuffle: numcodecs.Shuffle = codec
    is_ambiguous = (
        type(shuffle) is numcodecs.Shuffle and shuffle.elementsize in (0, "0") and dtype.itemsize > 1
    )
    if is_ambiguous and _zero_means_item_size(shuffle.elementsize, provenance):
        return numcodecs.Shuffle(dtype.itemsize)
    return codec


def _zero_means_item_size(stored_size: int | str, provenance: Provenance) -> bool:
    """Decide what a stored element size of 0 means, and warn if that takes a guess.

    netCDF stores 0 and shuffles by the item size, whereas numcodecs takes 0 to mean no shuffle.
    """
    if any(key.lower().startswith("_nczarr") for key in provenance.names()):
        return True
    chosen = provenance.settings.get(_ZERO_SETTING)
    if chosen is None:
        # Older netCDF stores the number as text, which numcodecs neither writes nor reads.
        chosen = "itemsize" if isinstance(stored_size, str) else "none"
        warnings.warn(
            "this array's shuffle filter has elementsize 0. To netCDF that means a shuffle by the item size, "
            "and to numcodecs it means no shuffle. The array has no _nczarr metadata to show that netCDF "
            f"wrote it. It is read as {chosen!r}, so its values may be wrong. Before opening it, call "
            f"zarr.config.set({{'codecjar.{_ZERO_SETTING}': 'itemsize'}}), or the same with 'none'",
            CodecWarning,
            stacklevel=1,
        )
    if chosen not in ("itemsize", "none"):
        message = f"zarr.config's 'codecjar.{_ZERO_SETTING}' must be 'itemsize' or 'none', not {chosen!r}"
        raise ConfigError(message, codec="Shuffle")
    return bool(chosen == "itemsize")
