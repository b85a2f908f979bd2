"""`AsType`: stores the same values in another dtype."""

import numpy as np
from numpy.typing import DTypeLike

from codecjar.codecs.filters._fill_value import encode_fill_or_none
from codecjar.codecs.filters._typed_filter import TypedFilter
from codecjar.core import params
from codecjar.core.traits import ZARR_PYTHON
from codecjar.core.value_checks import (
    difference_mask,
    finite_nonzero_fill,
    integer_range,
    outside_range_mask,
    raise_data_loss,
)
from codecjar.errors import ConfigError, DataLossError
from codecjar.spec import Array, ArraySpec

_CONVERTIBLE_KINDS = ("biuf", "c", "Mi", "mi", "SU")
"""Groups of `dtype.kind`. A conversion is allowed if one group has both the input and the output kind."""

_cast = np.errstate(all="ignore")(np.ndarray.astype)
_cast_or_raise_on_overflow = np.errstate(all="ignore", over="raise")(np.ndarray.astype)


class AsType(
    TypedFilter,
    codec_name="astype",
    stored_as="numcodecs.astype",
    format_2_id="astype",
    readers=ZARR_PYTHON,
    output="values",
    elementwise=True,
):
    """Stores the values in another dtype, usually a narrower one.

    A conversion to a narrower float rounds to the nearest value. The error is then at most
    `abs(x) * eps / 2`, where `eps` is that of `encode_dtype`, or half of its smallest subnormal number if
    that is more. The bound is doubled for complex numbers. Every other conversion is exact, or raises. To
    round floats to integers, use `CastValue`.

    It is stored as `numcodecs.astype`, which zarr-python reads without codecjar.

    Attributes:
        encode_dtype: The dtype to store.
        decode_dtype: The dtype of the data. By default it is inferred.

    Raises:
        ConfigError: The two dtypes cannot be converted, or the fill value would not convert exactly.
        DataLossError: On writing, a float would overflow, or a value of another conversion would change.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> values = np.array([1, 2, 300], "int64")
        >>> len(cj.Pipeline([cj.AsType("int16")]).encode(values))
        6
    """

    encode_dtype: DTypeLike
    decode_dtype: DTypeLike | None = None

    _input_dtype_field = "decode_dtype"
    _output_dtype_field = "encode_dtype"
    _dtype_kinds = "biufcmMSU"
    _dtype_kinds_description = "a numeric, date or fixed-length string dtype"

    def __post_init__(self) -> None:
        params.check_dtype(
            self, "encode_dtype", self._dtype_kinds, self._dtype_kinds_description, optional=False
        )
        super().__post_init__()
        if self.decode_dtype is not None and np.dtype(self.decode_dtype).kind not in "iufc":
            # A later lossy codec's bound on the stored numbers would mean nothing for dates or booleans.
            self.declare(output="entangled")

    def check_spec(self, spec: ArraySpec) -> None:
        super().check_spec(spec)
        data_dtype, stored_dtype = self._dtypes(spec)
        if not any(data_dtype.kind in kinds and stored_dtype.kind in kinds for kinds in _CONVERTIBLE_KINDS):
            message = (
                f"AsType cannot convert {data_dtype} to {stored_dtype} and back: "
                "choose a dtype of the same kind"
            )
            raise ConfigError(message, codec=self._display_name)

    def error_bound(self, data: Array, spec: ArraySpec) -> float | Array:
        data_dtype, stored_dtype = self._dtypes(spec)
        if not _narrows_floats(data_dtype, stored_dtype):
            return 0
        limits = np.finfo(stored_dtype)
        components = 2 if stored_dtype.kind == "c" else 1
        bound: Array = np.abs(data).astype(np.float64) * (float(limits.eps) / 2)
        return np.maximum(bound, float(limits.smallest_subnormal) / 2) * components

    def check_fill_value(self, spec: ArraySpec) -> None:
        if spec.fill_value is None or encode_fill_or_none(self, spec) is not None:
            return
        data_dtype, stored_dtype = self._dtypes(spec)
        if data_dtype.kind == "f" and stored_dtype.kind in "iu":
            advice = "use CastValue, with a code for it in scalar_map"
        elif _narrows_floats(data_dtype, stored_dtype):
            advice = "use fill_value=nan, or widen encode_dtype"
        else:
            advice = "widen encode_dtype"
        message = f"AsType cannot store fill_value {spec.fill_value!s} exactly as {stored_dtype}: {advice}"
        raise ConfigError(message, codec=self._display_name)

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        data_dtype, stored_dtype = self._dtypes(spec)
        if data_dtype.kind == stored_dtype.kind and data_dtype.kind in "fc":
            return self._convert_floats(data, spec, stored_dtype)
        if stored_dtype.kind in "iu" and data_dtype.kind in "iuf":
            if (is_lost := outside_range_mask(data, stored_dtype)) is not None:
                low, high = integer_range(stored_dtype)
                raise_data_loss(
                    self, data, is_lost, f"as {stored_dtype} (range {low} to {high}): widen encode_dtype"
                )
            if data_dtype.kind != "f":
                return data.astype(stored_dtype)
        try:  # for the remaining conversions, only converting back shows whether they are exact
            with np.errstate(all="ignore"):
                stored = data.astype(stored_dtype)
                is_lost = difference_mask(data, stored.astype(data_dtype))
        except (UnicodeError, OverflowError) as error:
            message = f"AsType cannot store these values as {stored_dtype} ({error}): leave it out"
            raise DataLossError(message, codec=self._display_name) from error
        if data_dtype.kind in "iu" and stored_dtype.kind == "f":
            # An integer may round to a float beyond its dtype's range, and converting that back is undefined.
            out_of_range = outside_range_mask(stored, data_dtype)
            if out_of_range is not None:
                is_lost = is_lost | out_of_range
        if np.any(is_lost):
            raise_data_loss(
                self, data, is_lost, f"exactly as {stored_dtype}: widen encode_dtype, or round first"
            )
        return stored

    def _convert_floats(self, data: Array, spec: ArraySpec, dtype: np.dtype) -> Array:
        """Convert real or complex floats to `dtype`. Raise if one overflows, or if the fill value changes."""
        try:
            stored = _cast_or_raise_on_overflow(data, dtype)
        except FloatingPointError:
            with np.errstate(all="ignore"):
                stored = data.astype(dtype)
            overflows = np.isinf(stored.real) & ~np.isinf(data.real)
            overflows |= np.isinf(stored.imag) & ~np.isinf(data.imag)
            raise_data_loss(self, data, overflows, f"as {dtype}, where it is infinite: widen encode_dtype")
        if (fill := finite_nonzero_fill(spec)) is not None:
            is_lost = (data == fill) & (stored != fill)
            if np.any(is_lost):
                reason = f"(the fill value) exactly as {dtype}: widen encode_dtype"
                raise_data_loss(self, data, is_lost, reason)
        return stored

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        return _cast(data, self.input_dtype(spec))


def _narrows_floats(data_dtype: np.dtype, stored_dtype: np.dtype) -> bool:
    return (
        data_dtype.kind == stored_dtype.kind
        and data_dtype.kind in "fc"
        and stored_dtype.itemsize < data_dtype.itemsize
    )
