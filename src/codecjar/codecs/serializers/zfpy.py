"""`ZFPY`: compression of smooth arrays with zfp.

zfp splits an array into blocks of four elements along each axis. It does not always keep its tolerance, so
the encoder verifies each lossy chunk. Its decoder trusts the stream, so each header is checked first.
"""

import math
import threading
from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType
from typing import Self

import numpy as np

from codecjar._types import JSONObject
from codecjar.codecs.roles import ArrayBytesCodec
from codecjar.core import params
from codecjar.core.buffers import BYTE
from codecjar.core.traits import Goal
from codecjar.core.value_checks import absolute_difference, finite_nonzero_fill
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec, BytesLike

_RATE, _PRECISION, _ACCURACY = 2, 3, 4
_OPTION_BY_MODE = {_RATE: "rate", _PRECISION: "precision", _ACCURACY: "tolerance"}
_DTYPES = tuple(map(np.dtype, ("i4", "i8", "f4", "f8")))  # in the order of the header's codes
_MAGIC = b"zfp\x05"
_HEADER_BITS = 96  # in its short form
_SHAPE_BITS = 48  # the header divides these equally among the axes
_BLOCK_HEADER_BITS = 19  # the most that a block needs before its values
_MAX_CACHED_BUFFER_BYTES = 8 << 20


class ZFPY(
    ArrayBytesCodec,
    codec_name="zfpy",
    stored_as="numcodecs.zfpy",
    format_2_id="zfpy",
    readers="zarr-python with zfpy",
    needs="zfpy>=1.0.1",
    extra="zfp",
    is_slow=True,
    encoding_only=("mode", "tolerance", "rate", "precision"),
):
    """Lossless or lossy compression with zfp, for smooth arrays of float32, float64, int32 or int64.

    It is lossless by default. With a `tolerance`, no value changes by more than that. `rate` and `precision`
    limit the size instead, and promise only that no error exceeds the largest magnitude in the chunk. A chunk
    is stored losslessly if it would miss its bound, or if a NaN, an infinity or the fill value would change.

    It is stored as `numcodecs.zfpy`, which zarr-python reads if zfpy is installed. codecjar needs that
    library too: install `codecjar[zfp]`.

    Attributes:
        mode: 4 (`zfpy.mode_fixed_accuracy`), 2 (`mode_fixed_rate`) or 3 (`mode_fixed_precision`).
        tolerance: The maximum absolute error, for mode 4. -1 means lossless.
        rate: The number of stored bits for each value, for mode 2. -1 means lossless.
        precision: The number of bit planes to keep, for mode 3. -1 means lossless.

    Raises:
        ConfigError: An argument is invalid or belongs to another mode, or the dtype is not supported.
        MissingDependencyError: zfpy is not installed.
        CorruptDataError: On reading, a chunk has the wrong header or is too short for it.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> values = np.sin(np.arange(1000) / 50)
        >>> array = cj.create_array({}, data=values, serializer=cj.ZFPY(tolerance=0.01), compressors=None)
        >>> bool(np.abs(array[:] - values).max() <= 0.01)
        True
    """

    mode: int = _ACCURACY
    tolerance: float = -1
    rate: float = -1
    precision: int = -1

    def __post_init__(self) -> None:
        params.check_choice(self, "mode", tuple(_OPTION_BY_MODE))
        params.check_number(self, "tolerance")
        params.check_number(self, "rate")
        params.check_integer(self, "precision", -1, 64)
        if self.tolerance < 0 and self.tolerance != -1:
            params.raise_invalid(self, "tolerance", "zero or more, or -1 for lossless")
        if not 0 < self.rate <= 128 and self.rate != -1:
            params.raise_invalid(self, "rate", "above 0 and at most 128, or -1 for lossless")
        for mode, name in _OPTION_BY_MODE.items():
            if mode != self.mode and getattr(self, name) != -1:
                message = f"ZFPY ignores {name} in mode {self.mode}: pass mode={mode} with it"
                raise ConfigError(message, codec=self._display_name)

    @classmethod
    def normalise_stored_config(cls, config: JSONObject) -> None:
        config.pop("compression_kwargs", None)  # an argument of numcodecs' class, which has no field here
        params.parse_numbers(config, "mode", *_OPTION_BY_MODE.values())
        stored_mode = config.get("mode", _ACCURACY)
        for mode, name in _OPTION_BY_MODE.items():
            value = config.get(name)
            if mode != stored_mode or not isinstance(value, int | float) or value < 0:
                config[name] = -1
        params.clamp_stored(config, "precision", -1, 64)

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if goal.max_error and not goal.before and goal.spec.dtype.kind == "f":
            yield cls(tolerance=goal.max_error)

    @property
    def _is_lossy(self) -> bool:
        return bool(getattr(self, _OPTION_BY_MODE[self.mode]) != -1)

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.kind not in "if" or spec.dtype.itemsize not in (4, 8):
            message = f"ZFPY needs float32, float64, int32 or int64, not {spec.dtype}: use PCodec or Zstd"
            raise ConfigError(message, codec=self._display_name)

    def error_bound(self, data: Array, spec: ArraySpec) -> float:
        if not self._is_lossy or self.mode == _ACCURACY:
            return max(self.tolerance, 0)
        return float(np.abs(data[np.isfinite(data)], dtype=np.float64).max(initial=0))

    def lossless_twin(self) -> Self:
        return replace(self, tolerance=-1, rate=-1, precision=-1)

    def largest_encoded_size(self, spec: ArraySpec) -> int:
        return 2 * _max_stream_bytes(_stream_shape(spec.shape), itemsize=8) + (1 << 16)

    def encode_chunk(self, data: Array, spec: ArraySpec) -> BytesLike:
        if data.size == 0:  # zfp's header cannot describe an empty array
            return b""
        zfpy = self._traits.import_library()
        dtype = np.dtype(f"{data.dtype.kind}{data.itemsize}")
        values = np.require(data, dtype, ["C", "A"]).view(dtype).reshape(_stream_shape(data.shape))
        if self._is_lossy:
            largest = max(-values.min().item(), values.max().item())
            if math.isfinite(largest):
                stream = zfpy.compress_numpy(values, **self._lossy_options(values.ndim))
                if self._is_surely_within(values, largest, spec):
                    return bytes(stream)
                decoded = zfpy.decompress_numpy(stream + bytes(8))  # zfp reads whole 64-bit words
                if _is_within(values, decoded, self.tolerance if self.mode == _ACCURACY else largest, spec):
                    return bytes(stream)
        return bytes(zfpy.compress_numpy(values))  # without options, zfp is lossless

    def _is_surely_within(self, values: Array, largest: float, spec: ArraySpec) -> bool:
        """Return whether the tolerance provably holds, so that the chunk need not be decoded to check.

        The bit planes that zfp drops cost at most `2/3 * (15/16) ** ndim` of the tolerance, which is 5/8 or
        less. zfp's integer transform adds rounding errors in proportion to `largest`, the largest magnitude
        in the chunk. The inverse transform magnifies those by up to 15/4 for each axis. They must fit in a
        quarter of the tolerance.
        """
        if self.mode != _ACCURACY or values.dtype.kind != "f":
            return False
        # That proof ignores underflow and overflow, so stay well away from the limits of float32.
        if self.tolerance < 1e-20 or largest > 1e30:
            return False
        # zfp turns a block into integers of the dtype's width, less two bits. `integer_step` is the value of
        # their last bit, relative to the power of two above the block's values, which is at most
        # `2 * largest`. Allow 16 such steps of rounding for each axis, and `eps` for the return to floats.
        integer_step = 2.0 ** (2 - 8 * values.itemsize)
        transform_error = 16 * values.ndim * 3.75**values.ndim * integer_step
        if 2 * largest * (transform_error + float(np.finfo(values.dtype).eps)) > self.tolerance / 4:
            return False
        fill = finite_nonzero_fill(spec)
        return fill is None or not (values == fill).any()

    def _lossy_options(self, ndim: int) -> dict[str, float]:
        """Return the keyword argument for `zfpy.compress_numpy` that selects this codec's mode."""
        if self.mode == _RATE:
            # zfpy overruns its buffer if a block, which has `4**ndim` values, has no room for its exponent.
            # That takes up to 12 bits: a flag, and the 11 bits of a float64's exponent.
            return {"rate": max(self.rate, 12 / 4**ndim)}
        return {_OPTION_BY_MODE[self.mode]: getattr(self, _OPTION_BY_MODE[self.mode])}

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: Array | None = None
    ) -> Array:
        if spec.size == 0 and len(data) == 0:
            return np.empty(spec.shape, spec.dtype)
        dtype, shape, min_block_bits = _read_header(data)
        is_same_type = dtype.str[1:] == spec.dtype.str[1:]  # the first character is the byte order
        if math.prod(shape) != spec.size or not is_same_type:
            raise ValueError(f"it holds {dtype} of shape {shape} instead of {spec.dtype} of {spec.shape}")
        if _HEADER_BITS + _count_blocks(shape) * min_block_bits > 8 * len(data):
            raise ValueError("the stream is cut short")
        # zfp never checks for the end of its input, so pad that to the most that any stream could read.
        size = max(
            len(data), _max_stream_bytes(shape, dtype.itemsize) + _count_blocks(shape) * min_block_bits // 8
        )
        return _decompress_padded(self._traits.import_library(), data, size).reshape(spec.shape)


class _PaddingBuffer(threading.local):
    """This thread's reusable buffer for `_decompress_padded`. It holds only zeros between calls."""

    zeros: Array = np.zeros(0, BYTE)


_padding = _PaddingBuffer()


def _decompress_padded(zfpy: ModuleType, data: BytesLike, size: int) -> Array:
    """Decompress `data` from a buffer that is padded with zeros to at least `size` bytes.

    Each thread reuses its buffer if that is small, because a new buffer adds up to a tenth to the time.
    """
    # Take the buffer out of the cache, so that an exception cannot leave it there with data in it.
    padded = _padding.zeros
    _padding.zeros = _PaddingBuffer.zeros  # the empty default
    if len(padded) < size:
        padded = np.zeros(size, BYTE)
    padded.data[: len(data)] = data
    result: Array = zfpy.decompress_numpy(padded)
    if len(padded) <= _MAX_CACHED_BUFFER_BYTES:
        padded[: len(data)] = 0
        _padding.zeros = padded
    return result


def _is_within(values: Array, decoded: Array, bound: float, spec: ArraySpec) -> bool:
    """Return whether every decoded value is within `bound`, and the fill value is unchanged."""
    fill = finite_nonzero_fill(spec)
    if fill is not None and ((values == fill) & (decoded != fill)).any():
        return False
    return bool(absolute_difference(values, decoded).max().item() <= bound)


def _stream_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Merge leading axes until zfp's header can hold the shape. Readers reshape what they decode."""
    if len(shape) > 4:
        shape = tuple(length for length in shape if length != 1)
    shape = shape or (1,)
    while len(shape) > 4 or (len(shape) > 1 and max(shape) > 1 << (_SHAPE_BITS // len(shape))):
        shape = (shape[0] * shape[1], *shape[2:])
    return shape


def _count_blocks(shape: tuple[int, ...]) -> int:
    return math.prod((length + 3) // 4 for length in shape)


def _max_stream_bytes(shape: tuple[int, ...], itemsize: int) -> int:
    """Return an upper bound on the size of a stream, apart from the padding of a fixed rate."""
    values_per_block = int(4 ** len(shape))
    # Allow each value 2 bits beyond its width, each block a spare 64-bit word, and the header 32 bytes.
    max_block_bits = _BLOCK_HEADER_BITS + 64 + values_per_block * (8 * itemsize + 2)
    return 32 + _count_blocks(shape) * max_block_bits // 8


def _read_header(data: BytesLike) -> tuple[np.dtype, tuple[int, ...], int]:
    """Return a stream's dtype, its shape, and the minimum number of bits in each of its blocks."""
    if len(data) < _HEADER_BITS // 8 or data[:4] != _MAGIC:
        raise ValueError("it has no zfp header")
    # After the magic number come 2 bits for the dtype, 2 for the number of axes, 48 for the shape (last axis
    # first), and 12 for the mode. Each count is stored as one less than its value.
    bits = int.from_bytes(data[4:19], "little")
    ndim = ((bits >> 2) & 3) + 1
    width = _SHAPE_BITS // ndim
    length_mask = (1 << width) - 1
    shape = tuple(((bits >> (4 + width * axis)) & length_mask) + 1 for axis in reversed(range(ndim)))
    mode = (bits >> 52) & 0xFFF
    if mode == 0xFFF:  # the long form of the header, which states the minimum in its next 15 bits
        min_block_bits = ((bits >> 64) & 0x7FFF) + 1
    elif mode < 2048:  # a fixed rate
        min_block_bits = mode + 1
    else:
        min_block_bits = 1
    return _DTYPES[bits & 3], shape, min_block_bits
