"""`Quantize`: rounds floats to a number of decimal places, so that they compress better."""

import math
from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from codecjar._types import JSONObject
from codecjar.codecs.filters._fill_value import encode_fill_or_none
from codecjar.codecs.filters._typed_filter import TypedFilter
from codecjar.core import params
from codecjar.core.traits import ZARR_PYTHON, Goal
from codecjar.core.value_checks import finite_nonzero_fill, outside_bound_mask, raise_data_loss
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec

_MAX_DIGITS = 300  # keeps `10 ** digits` within the range of float64


class Quantize(
    TypedFilter,
    codec_name="quantize",
    stored_as="numcodecs.quantize",
    format_2_id="quantize",
    readers=ZARR_PYTHON,
    output="values",
    elementwise=True,
):
    """Rounds floats to multiples of a power of two, keeping at least `digits` decimal places.

    Use it before a compressor when you can accept an absolute error. For a relative error, use `BitRound`.
    The error is at most `0.5 * 10 ** -digits`. NaN, infinities and the fill value stay exact.

    It is stored as `numcodecs.quantize`, which zarr-python reads without codecjar.

    Attributes:
        digits: The decimal places to keep, from -300 to 300. A negative number keeps only the tens, the
            hundreds, and so on.
        dtype: The dtype of the data. By default it is inferred.
        astype: The float dtype to store. By default it is `dtype`. zarr without codecjar can read a different
            dtype only in format 2, so in format 3 put `AsType` after this filter instead.

    Raises:
        ConfigError: The data is not float, `astype` cannot hold the fill value, or a new array of format 3
            has an `astype` other than `dtype`.
        DataLossError: On writing, `astype` cannot hold a value within the bound.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> array = cj.create_array({}, data=np.array([3.14159, 2.71828]), filters=[cj.Quantize(digits=1)])
        >>> array[:].tolist()
        [3.125, 2.6875]
    """

    digits: int
    dtype: DTypeLike | None = None
    astype: DTypeLike | None = None

    _dtype_kinds = "f"
    _dtype_kinds_description = "a float dtype"

    def __post_init__(self) -> None:
        params.check_integer(self, "digits", -_MAX_DIGITS, _MAX_DIGITS)
        super().__post_init__()
        self.declare(decodes_as_is=self.astype is None)

    @classmethod
    def normalise_stored_config(cls, config: JSONObject) -> None:
        params.parse_numbers(config, "digits")
        if "digits" not in config:
            return
        digits = config["digits"]
        if isinstance(digits, int | float) and abs(digits) <= _MAX_DIGITS:
            config["digits"] = math.ceil(digits)
        else:  # decoding ignores `digits`, so the array can still be read
            config["digits"] = _MAX_DIGITS

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if goal.max_error and goal.spec.dtype.kind == "f":
            # Propose the fewest digits whose actual error, half of the binary step, is within the goal.
            for digits in range(-_MAX_DIGITS, _MAX_DIGITS + 1):
                if 0.5 ** (math.ceil(digits * math.log2(10)) + 1) <= goal.max_error:
                    yield cls(digits)
                    return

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
        data_dtype, stored_dtype = self._dtypes(spec)
        if zarr_format == 3 and data_dtype != stored_dtype and data_dtype.kind == "f":
            raise ConfigError(
                f"Quantize with astype={self.astype!r} writes chunks that zarr without codecjar cannot "
                f"read in format 3: leave out astype, and put AsType({self.astype!r}) after it",
                codec=self._display_name,
            )

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        data_dtype, stored_dtype = self._dtypes(spec)
        values = np.ascontiguousarray(data, data_dtype)
        exponent = math.ceil(self.digits * math.log2(10))
        try:
            result = _round_or_raise_on_overflow(values, exponent)
        except FloatingPointError:  # values that overflow in the rounding are kept as they are
            with np.errstate(all="ignore"):
                result = _round(values, exponent)
            np.copyto(result, values, where=np.isinf(result))
        if (fill := finite_nonzero_fill(spec)) is not None:
            np.copyto(result, values, where=values == fill)
        if stored_dtype != data_dtype:
            with np.errstate(all="ignore"):
                result = result.astype(stored_dtype)
                decoded = result.astype(data_dtype)
            is_lost = outside_bound_mask(values, decoded, self.error_bound(values, spec))
            if fill is not None:
                is_lost |= (values == fill) & (decoded != fill)
            if is_lost.any():
                raise_data_loss(
                    self, values, is_lost, f"to {self.digits} digits as {stored_dtype}: widen astype"
                )
        return result.reshape(data.shape)

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        with np.errstate(all="ignore"):
            return data.astype(self._dtypes(spec)[0], copy=False)


def _round(values: Array, exponent: int) -> Array:
    """Round to multiples of `2 ** -exponent`, computing in a dtype that can hold that step."""
    work_dtype = np.float64 if values.itemsize == 8 or abs(exponent) > 100 else np.float32
    result: Array = np.multiply(values, 2.0**exponent, dtype=work_dtype)
    np.rint(result, out=result)
    result *= 2.0**-exponent
    return result.astype(values.dtype, copy=False)


_round_or_raise_on_overflow = np.errstate(all="ignore", over="raise")(_round)
