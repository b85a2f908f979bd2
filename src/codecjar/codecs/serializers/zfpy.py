"""`ZFPY`: zfp, with every lossy chunk checked and every header read before native code sees it."""

import math
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from codecjar.codecs.roles import ArrayBytesCodec
from codecjar.core import params
from codecjar.core.buffers import BYTE
from codecjar.core.traits import Goal
from codecjar.core.value_checks import absolute_difference, finite_nonzero_fill
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec, BytesLike

_RATE, _PRECISION, _ACCURACY = 2, 3, 4
_OPTIONS = {_RATE: "rate", _PRECISION: "precision", _ACCURACY: "tolerance"}
_DTYPES = tuple(map(np.dtype, ("i4", "i8", "f4", "f8")))  # in the order of the header's codes
_MAGIC = b"zfp\x05"
_SHAPE_BITS = 48
_BLOCK_HEADER_BITS = 19
_LARGEST_KEPT_PADDING = 8 << 20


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
    """zfp, for smooth arrays of float32, float64, int32 or int64. Stored as `numcodecs.zfpy`.

    Lossless by default. With a `tolerance`, that is the most that any value changes. `rate` and `precision`
    fix the size instead, and promise only that no error exceeds the chunk's largest magnitude. A chunk that
    would miss its bound, or change a NaN, an infinity or the fill value, is stored losslessly.
    Needs the extra `zfp`, in every reader too.

    Attributes:
        mode: 4 (`zfpy.mode_fixed_accuracy`), 2 (`mode_fixed_rate`) or 3 (`mode_fixed_precision`).
        tolerance: The absolute error, for mode 4. -1 is lossless.
        rate: The stored bits a value, for mode 2. -1 is lossless.
        precision: The bit planes to keep, for mode 3. -1 is lossless.
    """

    mode: int = _ACCURACY
    tolerance: float = -1
    rate: float = -1
    precision: int = -1

    def __post_init__(self) -> None:
        params.check_choice(self, "mode", tuple(_OPTIONS))
        params.check_number(self, "tolerance")
        params.check_number(self, "rate")
        params.check_integer(self, "precision", -1, 64)
        if self.tolerance < 0 and self.tolerance != -1:
            params.raise_invalid(self, "tolerance", "zero or more, or -1 for lossless")
        if not 0 < self.rate <= 128 and self.rate != -1:
            params.raise_invalid(self, "rate", "above 0 and at most 128, or -1 for lossless")
        for mode, name in _OPTIONS.items():
            if mode != self.mode and getattr(self, name) != -1:
                message = f"ZFPY ignores {name} in mode {self.mode}: pass mode={mode} with it"
                raise ConfigError(message, codec=self._display_name)

    @classmethod
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        config.pop("compression_kwargs", None)
        params.parse_numbers(config, "mode", *_OPTIONS.values())
        mode = config.get("mode", _ACCURACY)
        for option, name in _OPTIONS.items():
            value = config.get(name)
            if option != mode or not isinstance(value, int | float) or value < 0:
                config[name] = -1
        params.clamp_stored(config, "precision", -1, 64)

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if goal.max_error and not goal.before and goal.spec.dtype.kind == "f":
            yield cls(tolerance=goal.max_error)

    @property
    def _is_lossy(self) -> bool:
        return bool(getattr(self, _OPTIONS[self.mode]) != -1)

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
        return 2 * _largest_stream(_stream_shape(spec.shape), 8) + (1 << 16)

    def encode_chunk(self, data: Array, spec: ArraySpec) -> BytesLike:
        if data.size == 0:  # zfp has no header for that
            return b""
        zfpy = self._traits.import_library()
        dtype = np.dtype(f"{data.dtype.kind}{data.itemsize}")
        values = np.require(data, dtype, ["C", "A"]).view(dtype).reshape(_stream_shape(data.shape))
        if self._is_lossy:
            largest = max(-values.min().item(), values.max().item())
            if math.isfinite(largest):
                stream = zfpy.compress_numpy(values, **self._option(values.ndim))
                if self._is_surely_within(values, largest, spec):
                    return bytes(stream)
                decoded = zfpy.decompress_numpy(stream + bytes(8))
                if _is_within(values, decoded, self.tolerance if self.mode == _ACCURACY else largest, spec):
                    return bytes(stream)
        return bytes(zfpy.compress_numpy(values))

    def _is_surely_within(self, values: Array, largest: float, spec: ArraySpec) -> bool:
        """Say whether the tolerance holds by construction, which spares decoding the chunk to find out.

        The bit planes that zfp drops cost at most 2/3 * (15/16) ** ndim of the tolerance: 5/8 or less.
        Its integer transform adds rounding errors in proportion to the largest value, which the inverse
        magnifies by up to 15/4 an axis. Those must fit in a quarter of the tolerance.
        """
        if self.mode != _ACCURACY or values.dtype.kind != "f" or self.tolerance < 1e-20 or largest > 1e30:
            return False
        transform = 16 * values.ndim * 3.75**values.ndim * 2.0 ** (2 - 8 * values.itemsize)
        if 2 * largest * (transform + float(np.finfo(values.dtype).eps)) > self.tolerance / 4:
            return False
        fill = finite_nonzero_fill(spec)
        return fill is None or not (values == fill).any()

    def _option(self, ndim: int) -> dict[str, Any]:
        if self.mode == _RATE:  # zfpy overruns its buffer if a block has no room for its exponent
            return {"rate": max(self.rate, 12 / 4**ndim)}
        return {_OPTIONS[self.mode]: getattr(self, _OPTIONS[self.mode])}

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: Array | None = None
    ) -> Array:
        if spec.size == 0 and len(data) == 0:
            return np.empty(spec.shape, spec.dtype)
        dtype, shape, block_bits = _read_header(data)
        if math.prod(shape) != spec.size or dtype.str[1:] != spec.dtype.str[1:]:
            raise ValueError(f"it holds {dtype} of shape {shape} where {spec.dtype} of {spec.shape} belongs")
        if 96 + _blocks(shape) * block_bits > 8 * len(data):
            raise ValueError("the stream is cut short")
        # zfp reads on without looking for the end, so give it as much as any stream could ask for.
        size = max(len(data), _largest_stream(shape, dtype.itemsize) + _blocks(shape) * block_bits // 8)
        return _decompress_padded(self._traits.import_library(), data, size).reshape(spec.shape)


class _Padding(threading.local):
    zeros: Array = np.zeros(0, BYTE)


_padding = _Padding()


def _decompress_padded(zfpy: Any, data: BytesLike, size: int) -> Array:
    """Decode from `size` bytes. Each thread keeps a small buffer: a new one costs up to a tenth more."""
    padded, _padding.zeros = _padding.zeros, _Padding.zeros
    padded = padded if len(padded) >= size else np.zeros(size, BYTE)
    padded.data[: len(data)] = data
    result: Array = zfpy.decompress_numpy(padded)
    if len(padded) <= _LARGEST_KEPT_PADDING:
        padded[: len(data)] = 0
        _padding.zeros = padded
    return result


def _is_within(values: Array, decoded: Array, bound: float, spec: ArraySpec) -> bool:
    fill = finite_nonzero_fill(spec)
    if fill is not None and ((values == fill) & (decoded != fill)).any():
        return False
    return bool(absolute_difference(values, decoded).max().item() <= bound)


def _stream_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Merge leading dimensions until the header can hold the shape. Readers reshape what they decode."""
    if len(shape) > 4:
        shape = tuple(length for length in shape if length != 1)
    shape = shape or (1,)
    while len(shape) > 4 or (len(shape) > 1 and max(shape) > 1 << _SHAPE_BITS // len(shape)):
        shape = (shape[0] * shape[1], *shape[2:])
    return shape


def _blocks(shape: tuple[int, ...]) -> int:
    return math.prod(-(-length // 4) for length in shape)


def _largest_stream(shape: tuple[int, ...], itemsize: int) -> int:
    values = int(4 ** len(shape))
    return 32 + _blocks(shape) * (_BLOCK_HEADER_BITS + 64 + values * (8 * itemsize + 2)) // 8


def _read_header(data: BytesLike) -> tuple[np.dtype, tuple[int, ...], int]:
    """Return a stream's dtype, its shape, and the fewest bits that each of its blocks takes."""
    if len(data) < 12 or data[:4] != _MAGIC:
        raise ValueError("it has no zfp header")
    bits = int.from_bytes(data[4:19], "little")
    ndim = (bits >> 2 & 3) + 1
    width = _SHAPE_BITS // ndim
    shape = tuple((bits >> 4 + width * axis & (1 << width) - 1) + 1 for axis in reversed(range(ndim)))
    mode = bits >> 52 & 0xFFF
    fixed_rate_bits = mode + 1 if mode < 2048 else 1
    return _DTYPES[bits & 3], shape, (bits >> 64 & 0x7FFF) + 1 if mode == 0xFFF else fixed_rate_bits
