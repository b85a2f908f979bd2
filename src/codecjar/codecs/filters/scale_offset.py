"""`ScaleOffset`: shifts and scales numbers within their dtype, as the zarr extension `scale_offset` does."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, Self, TypeVar

import numpy as np

from codecjar._types import JSONObject
from codecjar.codecs.filters._fill_value import encode_fill_or_none
from codecjar.codecs.filters._grid import Grid, divisors_for, find_grid, fit_in_float64, fit_in_own_dtype
from codecjar.codecs.filters._scale import choose_scale
from codecjar.codecs.filters.cast_value import CastValue
from codecjar.codecs.filters.fixed_scale_offset import FixedScaleOffset
from codecjar.codecs.roles import ArrayArrayCodec
from codecjar.core import json_scalars, params
from codecjar.core.codec import Codec
from codecjar.core.traits import Goal
from codecjar.core.value_checks import has_same_bits, integer_range, raise_data_loss
from codecjar.errors import ConfigError, DataLossError
from codecjar.spec import Array, ArraySpec, is_extension_dtype

T = TypeVar("T")

_MAX_EXCEPTIONS = 12
"""The most values that exact packing gives a reserved code. Each costs a pass over every chunk."""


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
        elif goal.distinct_values is not None and (filters := _pack_exactly(goal, goal.distinct_values)):
            yield filters

    def resolve(self, spec: ArraySpec) -> Self:
        if spec.dtype.kind not in "iu":
            return self
        # If a later lossy codec changed a code, the result might no longer be a multiple of the scale.
        return self.declaring(
            refuses_some_codes=True, output="codes" if abs(self.scale) == 1 else "entangled"
        )

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.kind not in "iuf" or spec.dtype.itemsize > 8 or is_extension_dtype(spec.dtype):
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

    scaling = _protect(goal.sentinels, [ScaleOffset(0, scale)], dtype, goal.infinities)
    if scaling is None:
        return
    max_code = goal.largest * scale * 1.001 + 2 + len(scaling.special_values)
    for data_type in ("int16", "int32", "int64"):
        lowest, highest = integer_range(np.dtype(data_type))
        if max_code < highest:
            # Reserve the lowest integers. They are far from the data, which leaves room for later values.
            yield scaling.cast_to(data_type, reserved_codes=range(lowest, 0))
            return


@np.errstate(all="ignore")
def pack_into_unsigned(goal: Goal) -> list[Codec] | None:
    """Return filters that pack floats into uint8 or uint16 within the goal's error, if that is possible.

    NaN, each infinity and each missing value get a reserved code just below the data's codes, since an image
    codec pays for every large jump. Zero comes back exactly, by a reserved code if it is far from the data.
    """
    dtype = goal.spec.dtype.newbyteorder("=")
    reserved_count = 2 + len(goal.infinities) + len(goal.sentinels)  # The two are for NaN and zero.
    # Subtracting the offset and scaling, and undoing both, round numbers as large as the span of all codes.
    span = goal.high - goal.low + 2 * goal.max_error * (2 * reserved_count + 3)
    margin = float(np.finfo(dtype).eps) * (1.01 * goal.largest + 2 * span)
    scale = choose_scale(goal, margin=margin)
    if scale is None or not (typed_scale := json_scalars.to_numpy_scalar(dtype, scale)):
        return None
    # Here a code counts steps from zero. There is a code to spare at each end, for rounding errors.
    low_code, high_code = math.floor(goal.low * scale) - 1, math.ceil(goal.high * scale) + 1
    if low_code - reserved_count <= 0 <= high_code:
        low_code = min(low_code, 0)  # The code of zero must not be reserved for another value.
    first_code = low_code - reserved_count
    max_code = integer_range(np.dtype("uint16"))[1]
    # The offset is a whole number of steps, so that zero lies on a step. It is left out if it is not needed.
    origin = 0 if first_code > 0 and high_code <= max_code else first_code
    offset = dtype.type(origin) / typed_scale
    if high_code - origin > max_code or not np.isfinite(offset):
        return None
    exact_values = list(goal.sentinels)
    if origin > 0 or high_code < 0:
        exact_values.append(dtype.type(0))
    scaling = _protect(exact_values, [ScaleOffset(float(offset), scale)], dtype, goal.infinities)
    if scaling is None:
        return None
    data_type = "uint8" if high_code - origin <= 255 else "uint16"
    filters = scaling.cast_to(data_type, reserved_codes=range(low_code - origin - 1, -1, -1))
    # In a narrow float, the rounding errors can exceed the spare codes.
    if not _keeps_bits(filters, np.array([0, *exact_values], dtype)):
        return None
    return filters


@np.errstate(all="ignore")
def _pack_exactly(goal: Goal, distinct: Array) -> list[Codec] | None:
    """Return filters that turn unpacked floats back into integers, if they keep every bit of every value.

    The filters treat each element separately, so a check of the distinct values holds for the whole array.
    The cast's tolerance makes later writes raise for values that are off the grid.
    """
    grid = find_grid(distinct)
    if grid is None:
        return None
    # Any of these may be the fill value, even if the array does not hold it.
    values = np.append(distinct, np.array([0, np.nan, *goal.sentinels], distinct.dtype))
    finite = np.unique(values[np.isfinite(values)])
    infinities = values[np.isinf(values)].tolist()
    for filters in _guess_exact_filters(grid):
        with suppress(ConfigError, DataLossError):
            scaled, specs = _encode(filters, finite)
            codes = np.rint(scaled)
            is_exception = _decode(filters, codes, specs) != finite
            is_exception |= (finite < grid.values[0]) | (finite > grid.values[-1])
            if is_exception.sum() > _MAX_EXCEPTIONS:
                continue
            scaling = _protect(finite[is_exception], filters, distinct.dtype, infinities)
            if scaling is None:
                continue
            low_code, high_code = codes[~is_exception][[0, -1]].tolist()
            for data_type in "int16", "int32":
                lowest, highest = integer_range(np.dtype(data_type))
                ends = [*range(lowest, lowest + 16), *range(highest, highest - 16, -1)]
                free_codes = [code for code in ends if not low_code <= code <= high_code]
                has_room = len(free_codes) >= len(scaling.special_values)
                if has_room and lowest <= low_code and high_code <= highest:
                    # Twice the largest rounding error allows for the grid's points that have not been seen.
                    tolerance = 2 * float(np.abs(scaled - codes)[~is_exception].max())
                    packing = scaling.cast_to(data_type, reserved_codes=free_codes, tolerance=tolerance)
                    if _keeps_bits(packing, values):
                        return packing
                    break
    return None


def _guess_exact_filters(grid: Grid) -> Iterator[list[Codec]]:
    """Yield filters that may decode whole numbers to exactly the grid's values. The simplest come first."""
    yield [ScaleOffset(0, float(f"{1 / grid.step:.4g}"))]  # For values that were rounded to some decimals.
    is_float32 = grid.values.dtype == np.float32
    if is_float32 and (fit := fit_in_float64(grid)):
        step, offset = fit
        yield [CastValue("float64"), ScaleOffset(offset, 1 / step)]
    if fit := fit_in_own_dtype(grid):
        step, offset = fit
        for divisors in divisors_for(step):
            *inner_scales, outer_scale = divisors
            inner = [ScaleOffset(0, scale) for scale in inner_scales]
            if is_float32:  # Decoding multiplies exactly in float64, then rounds, and then adds the offset.
                shift = [ScaleOffset(offset)] if offset else []
                yield [*shift, CastValue("float64"), ScaleOffset(0, outer_scale), *inner]
            else:
                yield [ScaleOffset(offset, outer_scale), *inner]


class _Scaling(NamedTuple):
    """Filters that scale floats, and the values in their output that need a reserved integer code."""

    filters: list[Codec]
    special_values: list[json_scalars.Scalar]

    def cast_to(
        self, data_type: str, *, reserved_codes: Iterable[int], tolerance: float | None = None
    ) -> list[Codec]:
        """Return the filters and a final cast, which uses as many of `reserved_codes` as it needs."""
        pairs = list(zip(self.special_values, reserved_codes, strict=False))
        return [*self.filters, CastValue(data_type, scalar_map=_two_way_map(pairs), tolerance=tolerance)]


def _protect(
    exact_values: Iterable[np.number], filters: list[Codec], dtype: np.dtype, infinities: Iterable[float]
) -> _Scaling | None:
    """Arrange for NaN, `infinities` and the finite `exact_values` to pass through `filters` unchanged.

    A value that scaling would change passes through as an infinity that the array does not hold. The result
    is `None` if there are too few of those.
    """
    special_values = {"NaN", *map(json_scalars.to_json_scalar, infinities)}
    unused_infinities = [name for name in ("-Infinity", "Infinity") if name not in special_values]
    substitutions = []
    for value in dict.fromkeys(exact_values):
        element = np.array([value], dtype)
        if _keeps_bits(filters, element):
            special_values.add(json_scalars.to_json_scalar(_encode(filters, element)[0].item()))
        elif unused_infinities:
            infinity = unused_infinities.pop(0)
            substitutions.append((value.item(), infinity))
            special_values.add(infinity)
        else:
            return None
    substitute = [CastValue(dtype, scalar_map=_two_way_map(substitutions))] if substitutions else []
    return _Scaling([*substitute, *filters], sorted(special_values, key=str))


def _encode(filters: Sequence[Codec], values: Array) -> tuple[Array, list[ArraySpec]]:
    """Run the filters on some values. Return the result, and the spec of each filter's input."""
    specs = []
    for codec in filters:
        assert isinstance(codec, ArrayArrayCodec)
        specs.append(ArraySpec(values.shape, values.dtype))
        values = codec.encode_chunk(values, specs[-1])
    return values, specs


def _decode(filters: Sequence[Codec], codes: Array, specs: Sequence[ArraySpec]) -> Array:
    for codec, spec in zip(reversed(filters), reversed(specs), strict=True):
        assert isinstance(codec, ArrayArrayCodec)
        codes = codec.decode_chunk(codes, spec, limit=spec.nbytes)
    return codes


def _keeps_bits(filters: Sequence[Codec], values: Array) -> bool:
    """Return whether the filters accept the values, and give every bit of them back."""
    with suppress(ConfigError, DataLossError):
        return has_same_bits(values, _decode(filters, *_encode(filters, values)))
    return False


def _two_way_map(pairs: Sequence[tuple[json_scalars.Scalar, json_scalars.Scalar]]) -> JSONObject:
    """Return a `scalar_map` that encodes each value of `pairs` as its code, and decodes it back."""
    return {"encode": list(pairs), "decode": [(code, value) for value, code in pairs]}
