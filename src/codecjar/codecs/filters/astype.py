"""`AsType`: stores the same values in another dtype."""

import numpy as np
from numpy.typing import DTypeLike

from codecjar.codecs.filters._typed_filter import TypedFilter, encode_fill_or_none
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

_CONVERTIBLE = ("biuf", "c", "Mi", "mi", "SU")


class AsType(
    TypedFilter,
    codec_name="astype",
    stored_as="numcodecs.astype",
    format_2_id="astype",
    readers=ZARR_PYTHON,
    output="values",
    elementwise=True,
):
    """Stores the values in another dtype. Stored as `numcodecs.astype`.

    A float goes to the nearest narrower float, and raises if that is infinite. Every other conversion is
    exact or raises. The fill value must convert exactly.

    Attributes:
        encode_dtype: The dtype to store.
        decode_dtype: The dtype of the data. Inferred by default.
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
            self.declare(output="entangled")  # no bound on numbers says anything about dates or booleans

    def check_spec(self, spec: ArraySpec) -> None:
        super().check_spec(spec)
        before, after = self._dtypes(spec)
        if not any(before.kind in kinds and after.kind in kinds for kinds in _CONVERTIBLE):
            message = f"AsType cannot convert {before} to {after} and back: choose a dtype of the same kind"
            raise ConfigError(message, codec=self._display_name)

    def error_bound(self, data: Array, spec: ArraySpec) -> float | Array:
        before, after = self._dtypes(spec)
        if not _rounds(before, after):
            return 0
        limits, parts = np.finfo(after), 2 if after.kind == "c" else 1
        bound: Array = np.abs(data).astype(np.float64) * (float(limits.eps) / 2)
        return np.maximum(bound, float(limits.smallest_subnormal) / 2) * parts

    def check_fill_value(self, spec: ArraySpec) -> None:
        if spec.fill_value is None or encode_fill_or_none(self, spec) is not None:
            return
        before, after = self._dtypes(spec)
        way_out = (
            "use fill_value=nan, or widen encode_dtype" if _rounds(before, after) else "widen encode_dtype"
        )
        if before.kind == "f" and after.kind in "iu":
            way_out = "use CastValue, with a code for it in scalar_map"
        message = f"AsType cannot store fill_value {spec.fill_value!s} exactly as {after}: {way_out}"
        raise ConfigError(message, codec=self._display_name)

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        before, after = self._dtypes(spec)
        if before.kind == after.kind and before.kind in "fc":
            return self._to_float(data, spec, after)
        if after.kind in "iu" and before.kind in "iuf":
            if (wrong := outside_range_mask(data, after)) is not None:
                low, high = integer_range(after)
                raise_data_loss(self, data, wrong, f"as {after} (range {low} to {high}): widen encode_dtype")
            if before.kind != "f":
                return data.astype(after)
        try:
            with np.errstate(all="ignore"):
                stored = data.astype(after)
                wrong = difference_mask(data, stored.astype(before))
        except (UnicodeError, OverflowError) as error:
            message = f"AsType cannot store these values as {after} ({error}): leave it out"
            raise DataLossError(message, codec=self._display_name) from error
        if before.kind in "iu" and after.kind == "f":  # converting back from beyond the range is undefined
            beyond = outside_range_mask(stored, before)
            wrong = wrong if beyond is None else wrong | beyond
        if np.any(wrong):
            raise_data_loss(self, data, wrong, f"exactly as {after}: widen encode_dtype, or round first")
        return stored

    def _to_float(self, data: Array, spec: ArraySpec, after: np.dtype) -> Array:
        try:
            stored = _cast_strictly(data, after)
        except FloatingPointError:
            with np.errstate(all="ignore"):
                stored = data.astype(after)
            wrong = (np.isinf(stored.real) > np.isinf(data.real)) | (
                np.isinf(stored.imag) > np.isinf(data.imag)
            )
            raise_data_loss(self, data, wrong, f"as {after}, where it is infinite: widen encode_dtype")
        if (fill := finite_nonzero_fill(spec)) is not None and np.any(
            wrong := (data == fill) & (stored != fill)
        ):
            raise_data_loss(self, data, wrong, f"(the fill value) exactly as {after}: widen encode_dtype")
        return stored

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        return _cast(data, self.input_dtype(spec))


def _rounds(before: np.dtype, after: np.dtype) -> bool:
    return before.kind == after.kind and before.kind in "fc" and after.itemsize < before.itemsize


_cast = np.errstate(all="ignore")(np.ndarray.astype)
_cast_strictly = np.errstate(all="ignore", over="raise")(np.ndarray.astype)
