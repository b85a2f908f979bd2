"""`ScaleOffset`: shifts and scales numbers within their dtype, as the zarr extension `scale_offset` does."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Self, TypeVar

import numpy as np

from codecjar._types import JSONObject
from codecjar.codecs.filters._fill_value import encode_fill_or_none
from codecjar.codecs.filters._scale import choose_scale
from codecjar.codecs.filters.cast_value import CastValue
from codecjar.codecs.filters.fixed_scale_offset import FixedScaleOffset
from codecjar.codecs.roles import ArrayArrayCodec
from codecjar.core import json_scalars, params
from codecjar.core.codec import Codec
from codecjar.core.traits import Goal
from codecjar.core.value_checks import integer_range, raise_data_loss
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec

T = TypeVar("T")


class ScaleOffset(
    ArrayArrayCodec,
    codec_name="scale_offset",
    readers="zarr-python with cast-value-rs",
    output="codes",
    elementwise=True,
    passes_fill=True,
    zarrs_own_class="checks_array_dtype",
):
    """Stores `(x - offset) * scale` in the data's own dtype, without rounding to whole numbers.

    Put `CastValue` after it to pack floats into integers. Unlike `FixedScaleOffset`, that pair can store NaN.

    Integers are exact. Floats are within `2 * eps * (abs(x) + abs(offset))`, where `eps` is that of their
    dtype, plus a tiny allowance for underflow.

    It is stored as the format 3 extension `scale_offset`, which zarr-python 3.4 reads without codecjar.

    Attributes:
        offset: The value that is stored as zero. For integer data it must be an integer.
        scale: The number of stored steps in one unit of the data. It must not be zero, and for integer data
            it must be an integer.

    Raises:
        ConfigError: The data is neither integer nor float, or its dtype cannot hold `offset`, `scale` or the
            scaled fill value.
        DataLossError: On writing, a scaled value does not fit the dtype.
        CorruptDataError: On reading, a stored integer is not the code of any value.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> filters = [cj.ScaleOffset(scale=10), cj.CastValue("int16")]
        >>> cj.create_array({}, data=np.array([21.34, -5.07]), filters=filters)[:].tolist()
        [21.3, -5.1]
    """

    offset: float = 0
    scale: float = 1

    def __post_init__(self) -> None:
        for name in "offset", "scale":
            if type(getattr(self, name)) is not int:  # an integer may have more digits than a float can hold
                params.check_number(self, name)
        if self.scale == 0:
            params.raise_invalid(self, "scale", "a number other than zero")

    @classmethod
    def normalise_stored_config(cls, config: JSONObject) -> None:
        for name in config.keys() & {"offset", "scale"}:
            with suppress(ValueError):
                config[name] = json_scalars.to_json_scalar(config[name])

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Sequence[Codec]]:
        if goal.max_error and goal.spec.dtype.kind == "f" and not goal.before:
            yield from _propose_packing(goal)

    def resolve(self, spec: ArraySpec) -> Self:
        if spec.dtype.kind not in "iu":
            return self
        # If a later lossy codec changed a code, the result might no longer be a multiple of the scale.
        return self.declaring(
            refuses_some_codes=True, output="codes" if abs(self.scale) == 1 else "entangled"
        )

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.kind not in "iuf" or spec.dtype.itemsize > 8:
            message = f"ScaleOffset needs integers or floats, not {spec.dtype}: leave it out"
            raise ConfigError(message, codec=self._display_name)
        _cast_parameters(self.offset, self.scale, spec.dtype)

    def check_fill_value(self, spec: ArraySpec) -> None:
        if spec.fill_value is not None and self.encoded_spec(spec).fill_value is None:
            advice = "change offset or scale"
            if spec.dtype.kind == "f":
                advice += ", or use fill_value=nan"
            raise ConfigError(
                f"ScaleOffset cannot store fill_value {spec.fill_value!s}, as the result would not fit "
                f"{spec.dtype}: {advice}",
                codec=self._display_name,
            )

    def error_bound(self, data: Array, spec: ArraySpec) -> float | Array:
        if spec.dtype.kind != "f" or (self.offset, self.scale) == (0, 1):
            return 0
        limits = np.finfo(spec.dtype)
        relative_error = 2 * float(limits.eps)
        underflow = float(limits.smallest_subnormal) * (1 + 1 / abs(self.scale))
        magnitude = np.abs(np.where(np.isfinite(data), data, 0), dtype=np.float64)
        bound: Array = relative_error * magnitude + (relative_error * abs(self.offset) + underflow)
        return bound

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.shape, spec.dtype, encode_fill_or_none(self, spec))

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        offset, scale, is_safe_from_overflow = _cast_parameters(self.offset, self.scale, spec.dtype)
        values = data if data.ndim else data[None]  # arithmetic on a 0-d array would give a scalar
        if spec.dtype.kind != "f":
            self._check_integers(values)
            return _scale(values, offset, scale).reshape(data.shape)
        if is_safe_from_overflow:
            with suppress(FloatingPointError):
                return _scale_or_raise_on_overflow(values, offset, scale).reshape(data.shape)
        with np.errstate(all="ignore"):
            codes = _scale(values, offset, scale)
            overflows = np.isinf(_unscale(codes, offset, scale)) & np.isfinite(values)
        if overflows.any():
            raise_data_loss(
                self, values, overflows, f"as {spec.dtype}, where it would be infinite: lower scale"
            )
        return codes.reshape(data.shape)

    def _check_integers(self, values: Array) -> None:
        """Raise if shifting or scaling an integer would overflow. Only the extremes need checking."""
        if not values.size:
            return
        low, high = integer_range(values.dtype)
        for value in int(values.min()), int(values.max()):
            shifted = value - int(self.offset)
            if not (low <= shifted <= high and low <= shifted * int(self.scale) <= high):
                reason = f"as its code is outside the range of dtype {values.dtype} ({low} to {high})"
                raise_data_loss(self, values, values == value, f"{reason}: change offset or scale")

    @np.errstate(all="ignore")
    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        offset, scale, _ = _cast_parameters(self.offset, self.scale, spec.dtype)
        codes = data if data.ndim else data[None]
        if spec.dtype.kind == "f":
            result = _unscale(codes, offset, scale, out if out is not None and out.ndim else None)
            return result if result is out else result.reshape(spec.shape)
        low, high = integer_range(spec.dtype)
        if codes.size:
            for code in int(codes.min()), int(codes.max()):
                if not low <= code // int(scale) + int(offset) <= high:
                    message = f"it holds {code}, whose value is outside the range of dtype {spec.dtype}"
                    raise ValueError(message)
        values: Array = codes // scale if scale != 1 else codes
        if abs(int(scale)) != 1 and (values * scale != codes).any():
            raise ValueError(f"it holds a number that leaves a non-zero remainder when divided by {scale}")
        shifted: Array = values + offset
        return shifted.reshape(spec.shape)


def _scale(values: Array, offset: np.number, scale: np.number) -> Array:
    """Return `(values - offset) * scale` as a new array in C order, in as few passes as possible."""
    codes: Array
    if not offset:
        codes = np.multiply(values, scale, order="C")
        return codes
    codes = np.subtract(values, offset, order="C")
    if scale != 1:
        np.multiply(codes, scale, out=codes)
    return codes


_scale_or_raise_on_overflow = np.errstate(all="ignore", over="raise")(_scale)


def _unscale(codes: Array, offset: np.number, scale: np.number, out: Array | None = None) -> Array:
    values: Array = np.divide(codes, scale, out=out)
    if offset:
        values += offset
    return values


@lru_cache(64)
def _cast_parameters(offset: float, scale: float, dtype: np.dtype) -> tuple[np.number, np.number, bool]:
    """Convert the offset and the scale to the data's dtype, or raise `ConfigError`.

    Returns:
        The offset, the scale, and whether every finite code is sure to decode to a finite value.
    """
    typed_offset = json_scalars.to_numpy_scalar(dtype, offset)
    typed_scale = json_scalars.to_numpy_scalar(dtype, scale)
    if typed_offset is None or typed_scale is None or not typed_scale:
        name, value = ("offset", offset) if typed_offset is None else ("scale", scale)
        advice = "widen the data first" if dtype.kind == "f" else "use an integer, or FixedScaleOffset"
        message = f"ScaleOffset computes in {dtype}, which cannot hold its {name} {value!r}: {advice}"
        raise ConfigError(message, codec="ScaleOffset")
    if dtype.kind != "f":
        return typed_offset, typed_scale, True
    largest = np.finfo(dtype).max
    # Scaling and unscaling are monotonic, so it is enough to try the two extremes.
    with np.errstate(all="ignore"):
        codes = np.clip(_scale(np.array([-largest, largest]), typed_offset, typed_scale), -largest, largest)
        is_safe_from_overflow = bool(np.isfinite(_unscale(codes, typed_offset, typed_scale)).all())
    return typed_offset, typed_scale, is_safe_from_overflow


def merge_into_fixed_scale_offset(codecs: Sequence[T]) -> list[T | FixedScaleOffset]:
    """Replace each ScaleOffset and CastValue pair that `suggest` proposes with one FixedScaleOffset.

    Format 2 has neither codec of the pair. FixedScaleOffset rounds the values in the same way, but keeps the
    whole numbers as floats, so that it can still store NaN.
    """
    result: list[T | FixedScaleOffset] = []
    for codec in codecs:
        previous = result[-1] if result else None
        if isinstance(previous, ScaleOffset) and not previous.offset and _only_rounds(codec):
            result[-1] = FixedScaleOffset(0, previous.scale)
        else:
            result.append(codec)
    return result


def _only_rounds(codec: object) -> bool:
    """Return whether `codec` is a CastValue that just rounds to the nearest integer, with a code for NaN."""
    if type(codec) is not CastValue or np.dtype(codec.data_type).kind == "f":
        return False
    keeps_nan = "NaN" in dict(codec._pairs("encode"))
    return keeps_nan and codec.rounding == "nearest-even" and codec.out_of_range is None


def _propose_packing(goal: Goal) -> Iterator[list[Codec]]:
    """Yield at most one list of filters that packs floats into integers within the goal's error.

    NaN, each infinity and each missing value get a reserved integer code. There is no offset, so that zero,
    which is zarr's default fill value, comes back exactly too.
    """
    dtype = goal.spec.dtype.newbyteorder("=")
    scale = choose_scale(goal, margin=1.01 * float(np.finfo(dtype).eps) * goal.largest)
    if scale is None:
        return
    typed_scale = json_scalars.to_numpy_scalar(dtype, scale)
    if not typed_scale:  # the scale overflows or underflows the dtype
        return

    # The values that need a reserved code, as they are after scaling.
    special_values = {"NaN", *map(json_scalars.to_json_scalar, goal.infinities)}
    unused_infinities = [name for name in ("-Infinity", "Infinity") if name not in special_values]
    substitutions = []
    for sentinel in goal.sentinels:
        with np.errstate(all="ignore"):
            scaled = sentinel * typed_scale
        if scaled / typed_scale == sentinel:
            special_values.add(json_scalars.to_json_scalar(scaled.item()))
        elif unused_infinities:
            # Scaling would change this missing value, so it passes through ScaleOffset as an infinity.
            infinity = unused_infinities.pop(0)
            substitutions.append((sentinel.item(), infinity))
            special_values.add(infinity)
        else:
            return
    substitute = [CastValue(dtype, scalar_map=_two_way_map(substitutions))] if substitutions else []

    max_code = goal.largest * scale * 1.001 + 2 + len(special_values)
    for data_type in ("int16", "int32", "int64"):
        lowest, highest = integer_range(np.dtype(data_type))
        if max_code < highest:
            # Reserve the lowest integers. They are far from the data, which leaves room for later values.
            pairs = list(zip(sorted(special_values, key=str), range(lowest, 0), strict=False))
            yield [*substitute, ScaleOffset(0, scale), CastValue(data_type, scalar_map=_two_way_map(pairs))]
            return


def _two_way_map(pairs: Sequence[tuple[json_scalars.Scalar, json_scalars.Scalar]]) -> JSONObject:
    """Return a `scalar_map` that encodes each value of `pairs` as its code, and decodes it back."""
    return {"encode": list(pairs), "decode": [(code, value) for value, code in pairs]}
