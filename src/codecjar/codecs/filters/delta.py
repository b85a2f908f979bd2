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
    """Stores the first value and then the differences, in C order. Stored as `numcodecs.delta`.

    Exact, or the write raises. Integers always fit unless `astype` is narrower. Differences of floats are
    often inexact by nature: use `Shuffle` or `PCodec` for those.

    Attributes:
        dtype: The dtype of the data. Inferred by default.
        astype: The dtype of the stored differences. `dtype` by default.
    """

    dtype: DTypeLike | None = None
    astype: DTypeLike | None = None

    _dtype_kinds = "biufcm"
    _dtype_kinds_description = "a numeric dtype"

    def check_spec(self, spec: ArraySpec) -> None:
        super().check_spec(spec)
        before, after = self._dtypes(spec)
        if before != after and not (before.kind in "iuf" and after.kind in "iuf"):
            message = f"Delta cannot store differences of {before} as {after}: leave out astype"
            raise ConfigError(message, codec=self._display_name)

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.shape, self._output_dtype(spec))

    def adapted_to(self, spec: ArraySpec) -> Self | None:
        return None if spec.dtype.kind == "b" else self  # it takes booleans only until a False follows a True

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if goal.spec.dtype.kind in "iu" and len(goal.before) == goal.has_lossy_before:
            yield cls(goal.spec.dtype if goal.before else None)

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        before, after = self._dtypes(spec)
        values = np.ascontiguousarray(data, before).reshape(-1)
        steps = np.empty_like(values)
        steps[:1] = values[:1]
        if before.kind in "iu":
            np.subtract(values[1:], values[:-1], out=steps[1:])
            if before == after:
                return steps.reshape(data.shape)
        with np.errstate(all="ignore"):
            if before.kind not in "iu":
                (np.not_equal if before.kind == "b" else np.subtract)(values[1:], values[:-1], out=steps[1:])
            stored = steps.astype(after, copy=False)
            if before.kind in "iu" and after.kind in "iu":
                wrong = stored.astype(before) != steps
            else:
                wrong = _missed(values, stored)
        if wrong.any():
            raise_data_loss(self, values, wrong, self._way_out(before, after))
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
    def _way_out(before: np.dtype[np.generic], after: np.dtype[np.generic]) -> str:
        if before.kind in "iu":
            return f"because the step to it does not fit {after}: widen astype, or leave it out"
        if before.kind == "b":
            return "because numcodecs cannot sum booleans back up: use PackBits instead"
        return (
            f"exactly, because the step to it is not exact in {after}: use Shuffle or PCodec instead, "
            "or put FixedScaleOffset with an integer astype before Delta"
        )


def _missed(values: Array, steps: Array) -> Array:
    """Mark the values that summing the steps doesn't reproduce bit for bit."""
    sums = np.empty_like(values)
    if steps.dtype == values.dtype:  # the first miss shows without the slow running sum
        sums[:1] = steps[:1]
        np.add(values[:-1], steps[1:], out=sums[1:])
    else:
        np.cumsum(steps, out=sums)
    bits = f"u{min(values.itemsize, 8)}"
    wrong: Array = sums.view(bits) != values.view(bits)
    if values.itemsize > 8:
        wrong = wrong[::2] | wrong[1::2]
    return wrong | np.isnan(values) if values.dtype.kind in "fc" else wrong
