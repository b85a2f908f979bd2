"""`BitRound`: rounds floats to fewer significant bits, which compress better."""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, Self

import numpy as np

from codecjar.codecs.roles import ArrayArrayCodec
from codecjar.core import params, registry
from codecjar.core.traits import ZARR_PYTHON, ZARRS, Goal
from codecjar.core.value_checks import finite_nonzero_fill, integer_range
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec

_EXTENSION = "bitround"
_MANTISSA_BITS = {2: 10, 4: 23, 8: 52}


class BitRound(
    ArrayArrayCodec,
    codec_name="bitround",
    stored_as="numcodecs.bitround",
    also_read_as=("bitround",),
    format_2_id="bitround",
    readers=ZARR_PYTHON,
    output="values",
    elementwise=True,
    decodes_as_is=True,
    zarrs_own_class="gives_integer_bits",
):
    """Rounds floats to `keepbits` bits of mantissa. Stored as `numcodecs.bitround`.

    The error is at most `abs(x) / 2 ** (keepbits + 1)`. NaN, infinities, the fill value, subnormal numbers
    and those that would round to infinity are kept as they are.

    Built from the metadata of zarr's extension `bitround`, it also takes complex numbers, and integers, and
    stores them under that name. An integer keeps its `keepbits` highest bits: within `abs(x) / 2**keepbits`.

    Attributes:
        keepbits: From 0 to the dtype's own 10, 23 or 52.
    """

    keepbits: int

    def __post_init__(self) -> None:
        params.check_integer(self, "keepbits", 0, 52)

    @classmethod
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        params.clamp_stored(config, "keepbits", 0, 52)
        if not isinstance(config.get("keepbits", 0), int):  # decoding has no need of it
            config["keepbits"] = 52

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Any:
        codec = super().from_dict(data)
        if data.get("name") != _EXTENSION or "id" in data or not registry.is_built_in(cls):
            return codec
        keepbits = data["configuration"]["keepbits"]
        is_for_integers = type(keepbits) is int and keepbits > 52
        return _ExtensionBitRound(min(keepbits, 64) if is_for_integers else codec.keepbits)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("name") == _EXTENSION:  # as codecjar 0.2.0 pickled the extension
            object.__setattr__(self, "__class__", _ExtensionBitRound)
        type(self).__init__(self, **{key: value for key, value in state.items() if key != "name"})

    def adapted_to(self, spec: ArraySpec) -> Self | None:
        return self if spec.dtype.kind == "f" else None

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if goal.max_error and goal.spec.dtype.kind == "f":
            exponent = math.frexp(goal.largest)[1]
            keepbits = max(0, exponent - 1 - math.frexp(goal.max_error)[1])
            if keepbits < 52:
                yield cls(keepbits + (2.0 ** (exponent - keepbits - 2) > goal.max_error))

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.type not in (np.float16, np.float32, np.float64):
            message = f"BitRound needs float16, float32 or float64, not {spec.dtype}: leave it out"
            raise ConfigError(message, codec=self._display_name)
        if self.keepbits > (bits := _MANTISSA_BITS[spec.dtype.itemsize]):
            message = f"BitRound keepbits must be from 0 to {bits} for {spec.dtype}, not {self.keepbits}"
            raise ConfigError(message, codec=self._display_name)

    def error_bound(self, data: Array, spec: ArraySpec) -> float | Array:
        kind = data.dtype.kind
        if self.keepbits >= _significant_bits(data.dtype):
            return 0
        size = np.abs(data.astype(np.complex128 if kind == "c" else np.float64))
        bound: Array = size / 2 ** (self.keepbits + (kind in "fc"))
        return bound

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        if self.keepbits >= _significant_bits(data.dtype):
            return data.copy()
        values = np.ascontiguousarray(data, data.dtype if data.dtype.isnative else data.dtype.char)
        if values.dtype.kind == "f":
            return self._round_floats(values, finite_nonzero_fill(spec)).reshape(data.shape)
        if values.dtype.kind == "c":
            result = self._round_floats(values.view(values.real.dtype), None).view(values.dtype)
        else:
            result = _round_integers(values, self.keepbits)
        if (fill := finite_nonzero_fill(spec)) is not None:
            np.copyto(result, values, where=values == fill)
        return result.reshape(data.shape)

    def _round_floats(self, values: Array, fill: Any) -> Array:
        one, dropped, half, mask, twice_tiny, span = _bit_constants(values.itemsize, self.keepbits)
        bits = values.view(one.dtype)
        # Doubling drops the sign; after the subtraction, both ends of the range lie above `span`.
        result: Array = bits + bits
        result -= twice_tiny
        keep = result > span
        np.right_shift(bits, dropped, out=result)
        result &= one
        result += half
        result += bits
        result &= mask
        if fill is not None:
            keep |= values == fill
        if np.count_nonzero(keep):
            keep &= result != bits  # zeros and the usual NaN round to themselves
            if np.count_nonzero(keep):
                np.copyto(result, bits, where=keep)
        return result.view(values.dtype)

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        return data


class _ExtensionBitRound(BitRound, stored_as=_EXTENSION, readers=ZARRS):
    """zarr's extension. It stores other metadata and takes other dtypes, so it equals no plain `BitRound`."""

    def __post_init__(self) -> None:
        params.check_integer(self, "keepbits", 0, 64)

    def resolve(self, spec: ArraySpec) -> Any:
        # For a new array of floats, more libraries read numcodecs' name.
        if spec.dtype.char in "efd" and self._validation is None:
            return BitRound(min(self.keepbits, _MANTISSA_BITS[spec.dtype.itemsize]))
        return self

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.kind not in "iufcmM" or spec.dtype.char in "gG":
            super().check_spec(spec)

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if zarr_format == 2 and spec.dtype.kind != "f":
            raise ConfigError(
                f"format 2 has no BitRound of {spec.dtype}: use format 3", codec=self._display_name
            )

    @property
    def _display_name(self) -> str:
        return "BitRound"

    def __repr__(self) -> str:
        return f"BitRound.from_dict({self.to_dict()!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return BitRound.from_dict, (dict(self.to_dict()),)


def _significant_bits(dtype: np.dtype) -> int:
    """Return how many bits there are to round. Dates and durations stay as they are."""
    if dtype.kind in "fc":
        return _MANTISSA_BITS[dtype.itemsize // (2 if dtype.kind == "c" else 1)]
    return 8 * dtype.itemsize if dtype.kind in "iu" else 0


def _round_integers(values: Array, keepbits: int) -> Array:
    """Round the sizes, half to even, from their highest bit. One that would overflow is kept."""
    unsigned = np.dtype(f"u{values.itemsize}")
    sizes = np.abs(values).view(unsigned)
    smeared = sizes.copy()
    for doubling in range(values.itemsize.bit_length() + 2):
        smeared |= smeared >> (1 << doubling)
    dropped = smeared >> keepbits
    is_odd = (sizes & (dropped + 1)) != 0
    rounded = (sizes + (dropped >> 1) + (is_odd & (dropped != 0))) & ~dropped
    overflows = (sizes + (dropped >> 1) + 1 < sizes) | (rounded > integer_range(values.dtype)[1])
    result = rounded.view(values.dtype)
    return np.where(overflows, values, np.where(values < 0, -result, result))


@cache
def _bit_constants(itemsize: int, keepbits: int) -> tuple[Any, ...]:
    width, mantissa = 8 * itemsize, _MANTISSA_BITS[itemsize]
    dropped = mantissa - keepbits
    half = (1 << dropped - 1) - 1
    infinity, tiny = (1 << width - 1) - (1 << mantissa), 1 << mantissa
    largest_safe = infinity - half - 2
    constants = 1, dropped, half, (1 << width) - (1 << dropped), 2 * tiny, 2 * (largest_safe - tiny)
    return tuple(np.array(constant, f"u{itemsize}") for constant in constants)
