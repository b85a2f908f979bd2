"""`FixedScaleOffset`: packs values into small integers."""

from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from codecjar._types import JSONObject
from codecjar.codecs.filters._fill_value import encode_fill_or_none
from codecjar.codecs.filters._scale import choose_scale
from codecjar.codecs.filters._typed_filter import TypedFilter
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

_SPECIAL_VALUE_ADVICE = (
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
    """Stores `round((x - offset) * scale)`, usually as small integers.

    Use it to pack data of a known range, such as temperatures in steps of 0.01 into int16. An integer
    `astype` cannot hold NaN or infinities. For such data, use `ScaleOffset` and `CastValue`.

    For floats, the error is at most `0.5 / abs(scale) + 2 * eps * (abs(x) + abs(offset))`, where `eps` is
    that of `dtype`. If `astype` is a narrower float, 0.55 replaces the 0.5. Integers are exact if
    `abs(scale) >= 1`, and are otherwise within `0.5 / abs(scale) + 1`.

    It is stored as `numcodecs.fixedscaleoffset`, which zarr-python reads without codecjar.

    Attributes:
        offset: The value that is stored as zero.
        scale: The number of stored steps in one unit of the data. It must not be zero.
        dtype: The dtype of the data. By default it is inferred.
        astype: The dtype to store, usually an integer. By default it is `dtype`.

    Raises:
        ConfigError: The data is neither integer nor float, or the fill value would not come back exactly.
        DataLossError: On writing, `astype` cannot hold a value within the bound.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> codec = cj.FixedScaleOffset(offset=0, scale=10, astype="int16")
        >>> cj.create_array({}, data=np.array([21.34, -5.07]), filters=[codec])[:].tolist()
        [21.3, -5.1]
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
            # Integers and float16 have a narrow range. If a later lossy codec changed a code, the result
            # could decode to a value outside that range.
            self.declare(output="entangled")

    @classmethod
    def normalise_stored_config(cls, config: JSONObject) -> None:
        params.parse_numbers(config, "offset", "scale")

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        dtype = goal.spec.dtype
        # Reserve the part of `error_bound` that comes on top of half a step.
        margin = 2 * float(np.finfo(dtype).eps) * goal.largest if dtype.kind == "f" else 1
        if not goal.max_error or (scale := choose_scale(goal, margin=margin)) is None:
            return
        if dtype.kind == "f":  # store the whole numbers as floats, so that NaN can be stored too
            yield cls(0, scale)
        elif scale <= 0.5:  # Each code then stands for at least two integers.
            # The offset always comes back exactly, so a single missing value makes a good offset.
            offset = int(goal.sentinels[0]) if len(goal.sentinels) == 1 else 0
            extreme_codes = [(value - offset) * scale for value in (0, goal.low, goal.high)]
            for astype in "u2", "i2", "i4", "i8":
                low, high = integer_range(np.dtype(astype))
                if low <= min(extreme_codes) and max(extreme_codes) < high:
                    yield cls(offset, scale, astype=astype)
                    return

    def error_bound(self, data: Array, spec: ArraySpec) -> float | Array:
        data_dtype, stored_dtype = self._dtypes(spec)
        half_step = 0.5 / abs(self.scale)
        if data_dtype.kind != "f":
            return 0 if abs(self.scale) >= 1 else half_step + 1
        if stored_dtype.kind == "f" and stored_dtype.itemsize < data_dtype.itemsize:
            half_step *= 1.1  # numcodecs decodes in the narrower type
        relative_error = 2 * float(np.finfo(data_dtype).eps)
        magnitude = np.abs(np.where(np.isfinite(data), data, 0), dtype=np.float64)
        bound: Array = relative_error * magnitude + (half_step + relative_error * abs(self.offset))
        return bound

    def check_fill_value(self, spec: ArraySpec) -> None:
        if spec.fill_value is None or encode_fill_or_none(self, spec) is not None:
            return
        advice = "change offset, scale or astype"
        if spec.dtype.kind == "f":
            is_float = self._dtypes(spec)[1].kind == "f"
            advice = "use fill_value=nan" if is_float else _SPECIAL_VALUE_ADVICE
        raise ConfigError(
            f"FixedScaleOffset cannot store fill_value {spec.fill_value!s} exactly as "
            f"{self._describe_stored_dtype(spec)}: {advice}",
            codec=self._display_name,
        )

    @np.errstate(all="ignore")
    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        data_dtype, stored_dtype = self._dtypes(spec)
        values = np.ascontiguousarray(data, data_dtype)
        # float32 has bits to spare for 16-bit codes, as long as the parameters are far from its limits.
        is_safe_from_overflow = 1e-30 < abs(self.scale) < 1e30 and abs(self.offset) < 1e30
        use_float32 = data_dtype == np.float32 and stored_dtype.itemsize <= 2 and is_safe_from_overflow
        codes = np.subtract(values, float(self.offset), dtype=np.float32 if use_float32 else np.float64)
        codes *= float(self.scale)
        np.rint(codes, out=codes)
        if stored_dtype.kind != "f" and (is_lost := outside_range_mask(codes, stored_dtype)) is not None:
            is_finite = np.isfinite(values[is_lost][0])
            advice = "widen astype, lower scale or move offset" if is_finite else _SPECIAL_VALUE_ADVICE
            raise_data_loss(self, values, is_lost, f"as {self._describe_stored_dtype(spec)}: {advice}")
        stored: Array = codes.astype(stored_dtype, copy=False)
        # The range check above is enough only for ordinary parameters that pack float32 or float64 into
        # integers.
        if (
            data_dtype.kind != "f"
            or stored_dtype.kind == "f"
            or data_dtype.itemsize == 2
            or not is_safe_from_overflow
        ):
            self._check_round_trip(values, stored, spec)
        if (fill := finite_nonzero_fill(spec)) is not None:
            self._check_fill_elements(values, stored, fill)
        return stored.reshape(data.shape)

    def _check_round_trip(self, values: Array, stored: Array, spec: ArraySpec) -> None:
        """Decode the codes and check the bound, for dtypes where a check of the range is not enough."""
        bound = self.error_bound(values, spec)
        if values.dtype.kind == "f":
            is_lost = outside_bound_mask(values, self._unscale(stored, values.dtype), bound)
        else:
            unscaled = self._unscale(stored, np.dtype(np.float64))
            out_of_range = outside_range_mask(np.trunc(unscaled), values.dtype)
            is_lost = outside_bound_mask(values, unscaled.astype(values.dtype), bound)
            if out_of_range is not None:
                is_lost = is_lost | out_of_range
        if is_lost.any():
            reason = f"within its bound as {self._describe_stored_dtype(spec)}: widen astype or change scale"
            raise_data_loss(self, values, is_lost, reason)

    def _check_fill_elements(self, values: Array, stored: Array, fill: np.generic) -> None:
        """Raise if the chunk holds the fill value, and its code does not decode to exactly that value."""
        is_fill = (values == fill).reshape(-1)
        # All such elements have the same code, so check the first. A slice works for an empty chunk too.
        first = int(np.argmax(is_fill)) if is_fill.size else 0
        if is_fill[first : first + 1].any():
            decoded = self._unscale(stored.reshape(-1)[first : first + 1], values.dtype)[0]
            if decoded != fill:
                raise DataLossError(
                    f"FixedScaleOffset cannot store the fill value {fill!s}, which would come back as "
                    f"{decoded!s}: write whole chunks without it, or {_SPECIAL_VALUE_ADVICE}",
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

    def _describe_stored_dtype(self, spec: ArraySpec) -> str:
        """Name the stored dtype for a message. For integers, add the range of values that fit."""
        stored_dtype = self._dtypes(spec)[1]
        if stored_dtype.kind == "f":
            return str(stored_dtype)
        low, high = sorted(code / self.scale + self.offset for code in integer_range(stored_dtype))
        return f"{stored_dtype} (range {low} to {high})"
