"""`Delta`: stores each value's difference from the one before."""

from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from codecjar.codecs.filters._typed_filter import TypedFilter
from codecjar.core.traits import ZARR_PYTHON, Goal
from codecjar.core.value_checks import raise_data_loss
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec


class Delta(
    TypedFilter,
    codec_name="delta",
    stored_as="numcodecs.delta",
    format_2_id="delta",
    readers=ZARR_PYTHON,
    output="entangled",
    zarrs_own_class="reads_memory_order",
):
    """Stores the first value of a chunk, and then each value's difference from the one before, in C order.

    Use it before a compressor for integers that change slowly, such as timestamps or sorted indices. It is
    lossless, or else the write raises. Integers always come back unless `astype` is narrower than `dtype`.
    Differences of floats are often inexact, so use `Shuffle`, `AxisDelta` or `PCodec` for floats.

    It is stored as `numcodecs.delta`, which zarr-python reads without codecjar.

    Attributes:
        dtype: The dtype of the data. By default it is inferred.
        astype: The dtype of the stored differences. By default it is `dtype`.

    Raises:
        ConfigError: The data is not numeric, or does not match `dtype` or `astype`.
        DataLossError: On writing, summing the stored differences would not give a value back exactly.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> list(cj.Pipeline([cj.Delta()]).encode(np.array([100, 101, 103], "uint8")))
        [100, 1, 2]
    """

    dtype: DTypeLike | None = None
    astype: DTypeLike | None = None

    _dtype_kinds = "biufcm"
    _dtype_kinds_description = "a numeric dtype"

    def check_spec(self, spec: ArraySpec) -> None:
        super().check_spec(spec)
        data_dtype, stored_dtype = self._dtypes(spec)
        if data_dtype != stored_dtype and not (data_dtype.kind in "iuf" and stored_dtype.kind in "iuf"):
            message = f"Delta cannot store differences of {data_dtype} as {stored_dtype}: leave out astype"
            raise ConfigError(message, codec=self._display_name)

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.shape, self._output_dtype(spec))

    def adapted_to(self, spec: ArraySpec) -> Self | None:
        # The running sum of booleans cannot go back to False, so most boolean data would raise.
        return None if spec.dtype.kind == "b" else self

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        # Delta is tried as the first codec, or directly after a single lossy filter.
        position = 1 if goal.has_lossy_before else 0
        if goal.spec.dtype.kind in "iu" and len(goal.before) == position:
            yield cls(goal.spec.dtype if goal.before else None)

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        data_dtype, stored_dtype = self._dtypes(spec)
        values = np.ascontiguousarray(data, data_dtype).reshape(-1)
        deltas = np.empty_like(values)
        deltas[:1] = values[:1]
        if data_dtype.kind in "iu":
            np.subtract(values[1:], values[:-1], out=deltas[1:])
            if data_dtype == stored_dtype:  # an overflow wraps around, and wraps back on decoding
                return deltas.reshape(data.shape)
        with np.errstate(all="ignore"):
            if data_dtype.kind == "b":
                np.not_equal(values[1:], values[:-1], out=deltas[1:])
            elif data_dtype.kind not in "iu":
                np.subtract(values[1:], values[:-1], out=deltas[1:])
            stored = deltas.astype(stored_dtype, copy=False)
            if data_dtype.kind in "iu" and stored_dtype.kind in "iu":
                is_lost = stored.astype(data_dtype) != deltas
            else:
                is_lost = _inexact_mask(values, stored)
        if is_lost.any():
            raise_data_loss(self, values, is_lost, self._explain_loss(data_dtype, stored_dtype))
        return stored.reshape(data.shape)

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        dtype = self._dtypes(spec)[0]
        if out is None or out.dtype != dtype or not out.flags.c_contiguous:
            out = np.empty(spec.shape, dtype)
        if dtype.kind in "iu" and data.dtype.kind in "iu":
            np.add.accumulate(data.reshape(-1), dtype=dtype, out=out.reshape(-1))
        else:
            with np.errstate(all="ignore"):
                np.cumsum(data.reshape(-1), out=out.reshape(-1))
        return out

    @staticmethod
    def _explain_loss(data_dtype: np.dtype, stored_dtype: np.dtype) -> str:
        """Return the end of the message "Delta cannot store <value> ...": the reason, and what to do."""
        if data_dtype.kind in "iu":
            return (
                f"because its difference from the previous value does not fit {stored_dtype}: "
                "widen astype, or leave it out"
            )
        if data_dtype.kind == "b":
            return "because numcodecs cannot restore booleans from their differences: use PackBits instead"
        return (
            f"exactly, because its difference from the previous value is not exact in {stored_dtype}: use "
            "Shuffle or PCodec instead, or put FixedScaleOffset with an integer astype before Delta"
        )


def _inexact_mask(values: Array, deltas: Array) -> Array:
    """Return a mask of the values that summing `deltas` does not reproduce bit for bit, and of any NaN.

    The mask is reliable up to its first true element, which is the one that the caller reports.
    """
    sums = np.empty_like(values)
    if deltas.dtype == values.dtype:
        # Up to the first mismatch, the running sum equals the previous value. That avoids a slow `cumsum`.
        sums[:1] = deltas[:1]
        np.add(values[:-1], deltas[1:], out=sums[1:])
    else:
        np.cumsum(deltas, out=sums)
    bits = f"u{min(values.itemsize, 8)}"
    is_lost: Array = sums.view(bits) != values.view(bits)
    if values.itemsize > 8:  # a complex128 was compared as two halves
        is_lost = is_lost[::2] | is_lost[1::2]
    return is_lost | np.isnan(values) if values.dtype.kind in "fc" else is_lost
