"""`Round`: a lossy serializer whose chunks every zarr library reads.

Rounded numbers are still ordinary numbers, so the stored metadata names only zarr's `bytes` codec. That has
two consequences for the rest of codecjar. The rounding lives in the open array and not in the store. And a
chain runs `Round` as two steps, `RoundingFilter` and then plain bytes, so that it decodes as quickly as an
array that was never rounded.
"""

import copy
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from codecjar._types import JSON
from codecjar.codecs.roles import ArrayArrayCodec, ArrayBytesCodec
from codecjar.core import params
from codecjar.core.buffers import as_flat_bytes
from codecjar.core.traits import ANY_ZARR, Goal
from codecjar.core.value_checks import finite_nonzero_fill
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec, BytesLike

_MAX_FLOAT32_EXPONENT = 100
"""Up to this, both `2 ** exponent` and its inverse are normal float32 numbers."""


class Round(ArrayBytesCodec, codec_name="round", stored_as=None, readers=ANY_ZARR, overhead=0):
    """Rounds numbers within an absolute error, and stores them as plain bytes that any zarr library reads.

    Each value becomes a multiple of the largest power of two that keeps it within `max_error`. Its low bits
    are then zero, so put a compressor such as `Blosc` after this serializer. Rounding a second time changes
    nothing, so partial writes and appends are safe.

    NaN, infinities, the fill value and missing values stay exact. So does any value that would round to one
    of those, or beyond the range of its dtype.

    The array's metadata has zarr's `bytes` codec in format 3, and nothing in format 2. So only the array that
    was created with `Round`, and its pickles, go on rounding. A reopened array stores exact values.

    Attributes:
        max_error: The most that a value may change. Integers change only if it is at least 1.

    Raises:
        ConfigError: `max_error` is negative, or the data is neither integers nor floats.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> array = cj.create_array({}, data=np.array([3.14159, 2.71828]), codecs=[cj.Round(0.1), cj.Blosc()])
        >>> array[:].tolist()
        [3.125, 2.75]
    """

    max_error: float

    def __post_init__(self) -> None:
        params.check_number(self, "max_error")
        if self.max_error < 0:
            params.raise_invalid(self, "max_error", "a number of 0 or more")

    def to_dict(self) -> dict[str, Any]:
        return _BytesMetadata(self)

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if not goal.before and _changes_values(goal.max_error, goal.spec.dtype):
            yield cls(goal.max_error)

    def as_filter(self) -> "RoundingFilter":
        """Return the filter that does this codec's rounding, and leaves the bytes to another serializer."""
        return RoundingFilter(self.max_error)

    def check_spec(self, spec: ArraySpec) -> None:
        self.as_filter().check_spec(spec)

    def error_bound(self, data: Array, spec: ArraySpec) -> float:
        return self.as_filter().error_bound(data, spec)

    def lossless_twin(self) -> Self:
        return type(self)(0)

    def largest_encoded_size(self, spec: ArraySpec) -> int:
        return spec.nbytes

    def encode_chunk(self, data: Array, spec: ArraySpec) -> BytesLike:
        rounded = self.as_filter().encode_chunk(data, spec)
        return as_flat_bytes(np.ascontiguousarray(rounded, spec.dtype))

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: Array | None = None
    ) -> Array:
        if len(data) != spec.nbytes:
            raise ValueError(f"it holds {len(data)} bytes where {spec.nbytes} belong")
        return np.frombuffer(data, spec.dtype).reshape(spec.shape)


class RoundingFilter(ArrayArrayCodec, output="values", elementwise=True, decodes_as_is=True):
    """The rounding of `Round`, as a filter. It is never stored, and its result is always a new array."""

    max_error: float

    @property
    def _display_name(self) -> str:
        return "Round"

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.kind not in "iuf" or spec.dtype.itemsize > 8:
            message = f"Round needs integers or floats, not {spec.dtype}: leave it out"
            raise ConfigError(message, codec=self._display_name)

    def error_bound(self, data: Array, spec: ArraySpec) -> float:
        return self.max_error if _changes_values(self.max_error, spec.dtype) else 0

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        values = np.ascontiguousarray(data, spec.dtype.newbyteorder("="))
        if not _changes_values(self.max_error, spec.dtype):
            return values.reshape(data.shape).copy()
        # The step is 2 ** exponent, the largest power of two whose half is within the bound.
        _, exponent = math.frexp(self.max_error)
        rounded = (
            _round_floats(values, exponent) if values.dtype.kind == "f" else _round_integers(values, exponent)
        )
        if (fill := finite_nonzero_fill(spec)) is not None:
            np.copyto(rounded, values, where=(values == fill) | (rounded == fill))
        return rounded.reshape(data.shape)

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        return data


class _BytesMetadata(dict[str, JSON]):
    """The metadata of zarr's `bytes` codec, which turns back into the `Round` that it came from in a pickle.

    zarr pickles a sharding codec as the metadata of its inner codecs, and accepts codec objects in their
    place. Without this class, a sharded array would stop rounding as soon as it was sent to a worker.
    """

    def __init__(self, codec: Round) -> None:
        super().__init__(name="bytes", configuration={"endian": "little"})
        self._codec = codec

    def __reduce__(self) -> tuple[object, ...]:
        return copy.copy, (self._codec,)

    def __copy__(self) -> dict[str, JSON]:
        return dict(self)

    def __deepcopy__(self, memo: dict[int, object]) -> dict[str, JSON]:
        return copy.deepcopy(dict(self), memo)


def _changes_values(max_error: float, dtype: np.dtype) -> bool:
    """Say whether a bound is wide enough for rounding to change any value of a dtype."""
    if dtype.kind in "iu":
        return max_error >= 1
    return dtype.kind == "f" and max_error > 0


@np.errstate(all="ignore")
def _round_floats(values: Array, exponent: int) -> Array:
    """Round to multiples of `2 ** exponent`, with ties to even. Scaling by a power of two is exact."""
    if abs(exponent) <= _MAX_FLOAT32_EXPONENT:
        scaled = np.multiply(values, 2.0**-exponent, dtype=np.promote_types(values.dtype, np.float32))
        np.rint(scaled, out=scaled)
        scaled *= 2.0**exponent
    else:
        scaled = np.ldexp(np.rint(np.ldexp(values.astype(np.float64), -exponent)), exponent)
    scaled += 0  # This turns -0.0 into 0.0, so that the sign of what was rounded away costs no space.
    rounded: Array = scaled.astype(values.dtype, copy=False)
    is_finite = np.isfinite(rounded)
    if not is_finite.all():  # Keep the bits of every NaN, and the values that overflowed.
        np.copyto(rounded, values, where=~is_finite)
    return rounded


def _round_integers(values: Array, exponent: int) -> Array:
    """Round to multiples of `2 ** exponent`, with ties to even, for an exponent of at least 1."""
    exponent = min(exponent, 8 * values.itemsize - 1)
    half_step = 1 << (exponent - 1)
    # Add just under half a step, or exactly half if the multiple below is odd, and clear the low bits.
    rounded: Array = (values >> exponent) & 1
    rounded += half_step - 1
    rounded += values
    rounded >>= exponent
    rounded <<= exponent
    # The highest values would wrap around. The lowest signed ones often stand for missing data, which zarr's
    # own pipeline would not tell a codec. So both stay as they are.
    limits = np.iinfo(values.dtype)
    is_extreme = values > limits.max - half_step
    if limits.min < 0:
        is_extreme |= values <= limits.min + half_step
    np.copyto(rounded, values, where=is_extreme)
    return rounded
