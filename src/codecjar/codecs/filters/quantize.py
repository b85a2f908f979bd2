"""`Quantize`: rounds floats to a number of decimal digits, which compress better."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from codecjar.codecs.filters._typed_filter import TypedFilter, encode_fill_or_none
from codecjar.core import params
from codecjar.core.traits import ZARR_PYTHON, Goal
from codecjar.core.value_checks import finite_nonzero_fill, outside_bound_mask, raise_data_loss
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec


class Quantize(
    TypedFilter,
    codec_name="quantize",
    stored_as="numcodecs.quantize",
    format_2_id="quantize",
    readers=ZARR_PYTHON,
    output="values",
    elementwise=True,
):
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

    _dtype_kinds = "f"
    _dtype_kinds_description = "a float dtype"

    def __post_init__(self) -> None:
        params.check_integer(self, "digits", -300, 300)
        super().__post_init__()
        self.declare(decodes_as_is=self.astype is None)

    @classmethod
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        params.parse_numbers(config, "digits")
        digits = config.get("digits", 0)  # decoding has no need of it
        usable = isinstance(digits, int | float) and abs(digits) <= 300
        if "digits" in config:
            config["digits"] = math.ceil(digits) if usable else 300

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if goal.max_error and goal.spec.dtype.kind == "f":
            # The grid is the first power of two that is finer than the digits.
            fine = (
                d for d in range(-300, 301) if 0.5 ** (math.ceil(d * math.log2(10)) + 1) <= goal.max_error
            )
            yield from map(cls, itertools.islice(fine, 1))

    def error_bound(self, data: Array, spec: ArraySpec) -> float:
        return 0.5 * 10.0**-self.digits

    def check_fill_value(self, spec: ArraySpec) -> None:
        if spec.fill_value is not None and encode_fill_or_none(self, spec) is None:
            raise ConfigError(
                f"Quantize cannot store fill_value {spec.fill_value!s} as {self._output_dtype(spec)}: "
                "use fill_value=nan, or leave out astype",
                codec=self._display_name,
            )

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        super().check_stored(spec, zarr_format)
        before, after = self._dtypes(spec)
        if zarr_format == 3 and before != after and before.kind == "f":
            raise ConfigError(
                f"Quantize with astype={self.astype!r} writes chunks that stock zarr cannot read in "
                f"format 3: leave out astype, and put AsType({self.astype!r}) after it",
                codec=self._display_name,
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
        if (fill := finite_nonzero_fill(spec)) is not None:
            np.copyto(result, values, where=values == fill)
        if after != before:
            with np.errstate(all="ignore"):
                result = result.astype(after)
                decoded = result.astype(before)
            wrong = outside_bound_mask(values, decoded, self.error_bound(values, spec))
            if fill is not None:
                wrong |= (values == fill) & (decoded != fill)
            if wrong.any():
                raise_data_loss(self, values, wrong, f"to {self.digits} digits as {after}: widen astype")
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
