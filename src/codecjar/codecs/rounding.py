"""`BitRound` and `Quantize`: floats with fewer significant bits, which compress better."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from codecjar.codecs import params
from codecjar.codecs.guards import (
    TypedFilter,
    as_restored,
    lose,
    outside_bound,
    refuse_after_delta,
    special_fill,
)
from codecjar.codecs.roles import ArrayArrayCodec
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec, derive

_MANTISSA_BITS = {2: 10, 4: 23, 8: 52}


class BitRound(ArrayArrayCodec, codec_name="bitround"):
    """Rounds floats to `keepbits` bits of mantissa. Stored as `numcodecs.bitround`.

    The error is at most `abs(x) / 2 ** (keepbits + 1)`. NaN, infinities, the fill value, subnormal numbers
    and those that would round to infinity are kept as they are.

    Attributes:
        keepbits: From 0 to the dtype's own 10, 23 or 52.
    """

    keepbits: int

    is_fixed_size = True
    _decodes_as_is = True

    def __post_init__(self) -> None:
        params.integer(self, "keepbits", 0, 52)

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.char not in "efd":
            message = f"BitRound needs float16, float32 or float64, not {spec.dtype}: leave it out"
            raise ConfigError(message, codec=self._title)
        if self.keepbits > (bits := _MANTISSA_BITS[spec.dtype.itemsize]):
            message = f"BitRound keepbits must be from 0 to {bits} for {spec.dtype}, not {self.keepbits}"
            raise ConfigError(message, codec=self._title)
        if self.keepbits < bits:
            refuse_after_delta(self, spec)

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        return derive(spec, spec.shape, spec.dtype, spec.fill_value, rounded=True)

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        values = np.ascontiguousarray(data, data.dtype if data.dtype.isnative else data.dtype.char)
        if self.keepbits == _MANTISSA_BITS[values.itemsize]:
            return data.copy()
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
        if (fill := special_fill(spec)) is not None:
            keep |= values == fill
        if np.count_nonzero(keep):
            keep &= result != bits  # zeros and the usual NaN round to themselves
            if np.count_nonzero(keep):
                np.copyto(result, bits, where=keep)
        return _keeping_restorable(values, result.view(values.dtype), spec).reshape(data.shape)

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        return data


def _keeping_restorable(values: Array, rounded: Array, spec: ArraySpec) -> Array:
    if (restored := as_restored(rounded, spec)) is not rounded:
        np.copyto(rounded, values, where=restored != rounded)
    return rounded


@cache
def _bit_constants(itemsize: int, keepbits: int) -> tuple[Any, ...]:
    width, mantissa = 8 * itemsize, _MANTISSA_BITS[itemsize]
    dropped = mantissa - keepbits
    half = (1 << dropped - 1) - 1
    infinity, tiny = (1 << width - 1) - (1 << mantissa), 1 << mantissa
    largest_safe = infinity - half - 2
    constants = 1, dropped, half, (1 << width) - (1 << dropped), 2 * tiny, 2 * (largest_safe - tiny)
    return tuple(np.array(constant, f"u{itemsize}") for constant in constants)


class Quantize(TypedFilter, codec_name="quantize"):
    """Rounds floats to a binary grid at least as fine as `digits` decimals. Stored as `numcodecs.quantize`.

    The error is at most `0.5 * 10 ** -digits`. NaN, infinities and the fill value stay exact.

    Attributes:
        digits: The decimal places to keep. Negative values round to tens, hundreds and so on.
        dtype: The dtype of the data. Inferred by default.
        astype: The float dtype to store. Stock zarr reads another than `dtype` in format 2 only: in
            format 3, put `AsType` after this filter.
    """

    digits: int
    dtype: DTypeLike | None = None
    astype: DTypeLike | None = None

    _kinds = "f"
    _kinds_in_words = "a float dtype"

    def __post_init__(self) -> None:
        params.integer(self, "digits", -300, 300)
        self._parse_dtypes()
        params.put(self, _decodes_as_is=self.astype is None)

    def check_spec(self, spec: ArraySpec) -> None:
        super().check_spec(spec)
        refuse_after_delta(self, spec)

    def _check_fill(self, spec: ArraySpec) -> None:
        if spec.fill_value is not None and self._encoded_fill(spec) is None:
            raise ConfigError(
                f"Quantize cannot store fill_value {spec.fill_value!s} as {self._output_dtype(spec)}: "
                "use fill_value=nan, or leave out astype",
                codec=self._title,
            )

    def _check_format_3(self, spec: ArraySpec, *, sets_byte_order: bool) -> None:
        before, after = self._dtypes(spec)
        if before != after and before.kind == "f":
            raise ConfigError(
                f"Quantize with astype={self.astype!r} writes chunks that stock zarr cannot read in "
                f"format 3: leave out astype, and put AsType({self.astype!r}) after it",
                codec=self._title,
            )

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        before, after = self._dtypes(spec)
        values = np.ascontiguousarray(data, before)
        exponent = math.ceil(self.digits * math.log2(10))
        try:
            result = _round_strictly(values, exponent)
        except FloatingPointError:
            with np.errstate(all="ignore"):
                result = _round(values, exponent)
            np.copyto(result, values, where=np.isinf(result))
        result, fill = _keeping_restorable(values, result, spec), special_fill(spec)
        if fill is not None:
            np.copyto(result, values, where=values == fill)
        if after != before:
            with np.errstate(all="ignore"):
                result = result.astype(after)
                decoded = result.astype(before)
            wrong = outside_bound(values, decoded, 0.5 * 10.0**-self.digits)
            if fill is not None:
                wrong |= (values == fill) & (decoded != fill)
            if wrong.any():
                lose(self, values, wrong, f"to {self.digits} digits as {after}: widen astype")
        return result.reshape(data.shape)

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        with np.errstate(all="ignore"):
            return data.astype(self._dtypes(spec)[0], copy=False)


def _round(values: Array, exponent: int) -> Array:
    """Round to multiples of `2 ** -exponent`, in a type that can hold that number."""
    work = np.float64 if values.itemsize == 8 or abs(exponent) > 100 else np.float32
    result: Array = np.multiply(values, 2.0**exponent, dtype=work)
    np.rint(result, out=result)
    result *= 2.0**-exponent
    return result.astype(values.dtype, copy=False)


_round_strictly = np.errstate(all="ignore", over="raise")(_round)
