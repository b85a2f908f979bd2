"""`FixedScaleOffset`: packs values into small integers."""

import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from codecjar.codecs.filters._typed_filter import TypedFilter, encode_fill_or_none
from codecjar.core import params
from codecjar.core.traits import ZARR_PYTHON, Goal
from codecjar.core.value_checks import (
    finite_nonzero_fill,
    integer_range,
    outside_bound_mask,
    outside_range_mask,
    raise_data_loss,
)
from codecjar.errors import ConfigError, DataLossError
from codecjar.spec import Array, ArraySpec

_FOR_SPECIAL_VALUES = (
    "use ScaleOffset and CastValue, with a code for it in scalar_map, or Quantize or BitRound"
)


class FixedScaleOffset(
    TypedFilter,
    codec_name="fixedscaleoffset",
    stored_as="numcodecs.fixedscaleoffset",
    format_2_id="fixedscaleoffset",
    readers=ZARR_PYTHON,
    output="codes",
    elementwise=True,
    zarrs_own_class="reads_memory_order",
):
    """Stores `round((x - offset) * scale)`. Stored as `numcodecs.fixedscaleoffset`.

    For floats the error is at most `0.5 / abs(scale) + 2 * eps * (abs(x) + abs(offset))`, where `eps` is
    that of `dtype`; with a narrower float as `astype`, 0.55 replaces the 0.5. Integers are exact if
    `abs(scale) >= 1`, and otherwise within `0.5 / abs(scale) + 1`.
    A value that `astype` cannot hold raises, as does a fill value that would not come back.

    Attributes:
        offset: The value that is stored as zero.
        scale: The stored steps in one unit of the data.
        dtype: The dtype of the data. Inferred by default.
        astype: The dtype to store, usually an integer. `dtype` by default.
    """

    offset: float
    scale: float
    dtype: DTypeLike | None = None
    astype: DTypeLike | None = None

    _dtype_kinds = "iuf"
    _dtype_kinds_description = "an integer or float dtype"

    def __post_init__(self) -> None:
        params.check_number(self, "offset")
        params.check_number(self, "scale")
        if self.scale == 0:
            params.raise_invalid(self, "scale", "a number other than zero")
        super().__post_init__()
        if self.dtype is not None and np.dtype(self.dtype).char not in "fd":
            self.declare(output="entangled")  # a changed code could decode past the end of a narrow dtype

    @classmethod
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        params.parse_numbers(config, "offset", "scale")

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        dtype = goal.spec.dtype
        margin = 2 * float(np.finfo(dtype).eps) * goal.largest if dtype.kind == "f" else 1
        if not goal.max_error or (scale := choose_scale(goal, margin=margin)) is None:
            return
        if dtype.kind == "f":  # whole numbers as floats, which can be NaN too
            yield cls(0, scale)
        elif scale <= 0.5:
            offset = int(goal.sentinels[0]) if len(goal.sentinels) == 1 else 0  # which is sure to come back
            ends = [(value - offset) * scale for value in (0, goal.low, goal.high)]
            for astype in "u2", "i2", "i4", "i8":
                low, high = integer_range(np.dtype(astype))
                if low <= min(ends) and max(ends) < high:
                    yield cls(offset, scale, astype=astype)
                    return

    def error_bound(self, data: Array, spec: ArraySpec) -> float | Array:
        before, after = self._dtypes(spec)
        half_step = 0.5 / abs(self.scale)
        if before.kind != "f":
            return 0 if abs(self.scale) >= 1 else half_step + 1
        if after.kind == "f" and after.itemsize < before.itemsize:
            half_step *= 1.1  # numcodecs decodes in the narrower type
        eps = 2 * float(np.finfo(before).eps)
        size = np.abs(np.where(np.isfinite(data), data, 0), dtype=np.float64)
        bound: Array = eps * size + (half_step + eps * abs(self.offset))
        return bound

    def check_fill_value(self, spec: ArraySpec) -> None:
        if spec.fill_value is None or encode_fill_or_none(self, spec) is not None:
            return
        way_out = "change offset, scale or astype"
        if spec.dtype.kind == "f":
            is_float = self._dtypes(spec)[1].kind == "f"
            way_out = "use fill_value=nan" if is_float else _FOR_SPECIAL_VALUES
        raise ConfigError(
            f"FixedScaleOffset cannot store fill_value {spec.fill_value!s} exactly as {self._target(spec)}: "
            + way_out,
            codec=self._display_name,
        )

    @np.errstate(all="ignore")
    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        before, after = self._dtypes(spec)
        values = np.ascontiguousarray(data, before)
        # float32 has bits to spare for 16-bit codes, as long as the parameters are far from its limits.
        tame = 1e-30 < abs(self.scale) < 1e30 and abs(self.offset) < 1e30
        narrow = before == np.float32 and after.itemsize <= 2 and tame
        codes = np.subtract(values, float(self.offset), dtype=np.float32 if narrow else np.float64)
        codes *= float(self.scale)
        np.rint(codes, out=codes)
        if after.kind != "f" and (wrong := outside_range_mask(codes, after)) is not None:
            is_finite = np.isfinite(values[wrong][0])
            way_out = "widen astype, lower scale or move offset" if is_finite else _FOR_SPECIAL_VALUES
            raise_data_loss(self, values, wrong, f"as {self._target(spec)}: {way_out}")
        stored: Array = codes.astype(after, copy=False)
        if before.kind != "f" or after.kind == "f" or before.itemsize == 2 or not tame:
            self._check_round_trip(values, stored, spec)
        if (fill := finite_nonzero_fill(spec)) is not None:
            self._check_fill_cells(values, stored, fill)
        return stored.reshape(data.shape)

    def _check_round_trip(self, values: Array, stored: Array, spec: ArraySpec) -> None:
        """Decode again, where the range alone doesn't show that the values come back."""
        bound = self.error_bound(values, spec)
        if values.dtype.kind == "f":
            wrong = outside_bound_mask(values, self._unscale(stored, values.dtype), bound)
        else:
            unscaled = self._unscale(stored, np.dtype(np.float64))
            beyond = outside_range_mask(np.trunc(unscaled), values.dtype)
            wrong = outside_bound_mask(values, unscaled.astype(values.dtype), bound)
            wrong = wrong if beyond is None else wrong | beyond
        if wrong.any():
            how = f"within its bound as {self._target(spec)}: widen astype or change scale"
            raise_data_loss(self, values, wrong, how)

    def _check_fill_cells(self, values: Array, stored: Array, fill: Any) -> None:
        cells = (values == fill).reshape(-1)
        first = int(np.argmax(cells)) if cells.size else 0
        if cells[first : first + 1].any():
            decoded = self._unscale(stored.reshape(-1)[first : first + 1], values.dtype)[0]
            if decoded != fill:
                raise DataLossError(
                    f"FixedScaleOffset cannot store the fill value {fill!s}, which would come back as "
                    f"{decoded!s}: write whole chunks without it, or {_FOR_SPECIAL_VALUES}",
                    codec=self._display_name,
                    value=fill.item(),
                )

    @np.errstate(all="ignore")
    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        return self._unscale(data.reshape(-1), self._dtypes(spec)[0]).reshape(spec.shape)

    def _unscale(self, codes: Array, dtype: np.dtype) -> Array:
        # The same arithmetic as numcodecs', so that every reader sees the same values.
        values: Array = codes / float(self.scale)
        values += float(self.offset)
        return values.astype(dtype, copy=False)

    def _target(self, spec: ArraySpec) -> str:
        after = self._dtypes(spec)[1]
        if after.kind == "f":
            return str(after)
        low, high = sorted(code / self.scale + self.offset for code in integer_range(after))
        return f"{after} (range {low} to {high})"


def choose_scale(goal: Goal, *, margin: float) -> float | None:
    """Return a scale of a few digits whose half step, with the arithmetic's `margin`, is within the bound."""
    half_step = goal.max_error - margin
    if goal.has_sentinel_in_range:
        return None
    if not max(goal.max_error / 2, 1e-300) <= half_step < 1e300:
        return None
    unit = 10.0 ** (math.floor(math.log10(0.5 / half_step)) - 3)
    return float(f"{math.ceil(0.5 / half_step / unit) * unit:.5g}")
