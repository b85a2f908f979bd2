"""`ScaleOffset`: shifts and scales numbers within their dtype, by zarr's extension `scale_offset`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Self

import numpy as np

from codecjar.codecs.filters._typed_filter import encode_fill_or_none
from codecjar.codecs.filters.cast_value import CastValue
from codecjar.codecs.filters.fixed_scale_offset import FixedScaleOffset, choose_scale
from codecjar.codecs.roles import ArrayArrayCodec
from codecjar.core import json_scalars, params
from codecjar.core.codec import Codec
from codecjar.core.traits import Goal
from codecjar.core.value_checks import integer_range, raise_data_loss
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec


class ScaleOffset(
    ArrayArrayCodec,
    codec_name="scale_offset",
    readers="zarr-python with cast-value-rs",
    output="codes",
    elementwise=True,
    passes_fill=True,
    zarrs_own_class="checks_array_dtype",
):
    """Stores `(x - offset) * scale`, in the data's own dtype. Stored as `scale_offset`.

    Put `CastValue` after it to pack floats into integers. Integers are exact, and floats within
    `2 * eps * (abs(x) + abs(offset))`, where `eps` is their dtype's. A result that doesn't fit raises.

    Attributes:
        offset: The value that is stored as zero. For integer data, an integer.
        scale: The stored steps in one unit of the data. For integer data, an integer.
    """

    offset: float = 0
    scale: float = 1

    def __post_init__(self) -> None:
        for name in "offset", "scale":
            if type(getattr(self, name)) is not int:  # which may have more digits than a float
                params.check_number(self, name)
        if self.scale == 0:
            params.raise_invalid(self, "scale", "a number other than zero")

    @classmethod
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        for name in config.keys() & {"offset", "scale"}:
            with suppress(ValueError):
                config[name] = json_scalars.to_json_scalar(config[name])

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Sequence[Codec]]:
        if goal.max_error and goal.spec.dtype.kind == "f" and not goal.before:
            yield from _packings(goal)

    def resolve(self, spec: ArraySpec) -> Self:
        if spec.dtype.kind not in "iu":
            return self
        # A code that is changed may be no multiple of the scale.
        return self.declaring(
            refuses_some_codes=True, output="codes" if abs(self.scale) == 1 else "entangled"
        )

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.kind not in "iuf" or spec.dtype.itemsize > 8:
            message = f"ScaleOffset needs integers or floats, not {spec.dtype}: leave it out"
            raise ConfigError(message, codec=self._display_name)
        _held(self.offset, self.scale, spec.dtype)

    def check_fill_value(self, spec: ArraySpec) -> None:
        if spec.fill_value is not None and self.encoded_spec(spec).fill_value is None:
            raise ConfigError(
                f"ScaleOffset cannot store fill_value {spec.fill_value!s}, as the result would not fit "
                f"{spec.dtype}: change offset or scale"
                + (", or use fill_value=nan" * (spec.dtype.kind == "f")),
                codec=self._display_name,
            )

    def error_bound(self, data: Array, spec: ArraySpec) -> float | Array:
        if spec.dtype.kind != "f" or (self.offset, self.scale) == (0, 1):
            return 0
        limits = np.finfo(spec.dtype)
        eps, underflow = 2 * float(limits.eps), float(limits.smallest_subnormal) * (1 + 1 / abs(self.scale))
        size = np.abs(np.where(np.isfinite(data), data, 0), dtype=np.float64)
        bound: Array = eps * size + (eps * abs(self.offset) + underflow)
        return bound

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.shape, spec.dtype, encode_fill_or_none(self, spec))

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        offset, scale, is_tame = _held(self.offset, self.scale, spec.dtype)
        values = data if data.ndim else data[None]
        if spec.dtype.kind != "f":
            self._check_integers(values)
            return _scaled(values, offset, scale).reshape(data.shape)
        if is_tame:
            with suppress(FloatingPointError):
                return _scaled_strictly(values, offset, scale).reshape(data.shape)
        with np.errstate(all="ignore"):
            codes = _scaled(values, offset, scale)
            wrong = np.isinf(_unscaled(codes, offset, scale)) & np.isfinite(values)
        if wrong.any():
            raise_data_loss(self, values, wrong, f"as {spec.dtype}, where it would be infinite: lower scale")
        return codes.reshape(data.shape)

    def _check_integers(self, values: Array) -> None:
        low, high = integer_range(values.dtype)
        for value in (int(values.min()), int(values.max())) if values.size else ():
            shifted = value - int(self.offset)
            if not (low <= shifted <= high and low <= shifted * int(self.scale) <= high):
                how = f"as its code is outside the range of dtype {values.dtype} ({low} to {high})"
                raise_data_loss(self, values, values == value, f"{how}: change offset or scale")

    @np.errstate(all="ignore")
    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        offset, scale, _ = _held(self.offset, self.scale, spec.dtype)
        codes = data if data.ndim else data[None]
        if spec.dtype.kind == "f":
            result = _unscaled(codes, offset, scale, out if out is not None and out.ndim else None)
            return result if result is out else result.reshape(spec.shape)
        low, high = integer_range(spec.dtype)
        for code in (int(codes.min()), int(codes.max())) if codes.size else ():
            if not low <= code // int(scale) + int(offset) <= high:
                raise ValueError(f"it holds {code}, whose value is outside the range of dtype {spec.dtype}")
        values: Array = codes // scale if scale != 1 else codes
        if abs(int(scale)) != 1 and (values * scale != codes).any():
            raise ValueError(f"it holds a number that leaves a non-zero remainder when divided by {scale}")
        shifted: Array = values + offset
        return shifted.reshape(spec.shape)


def _scaled(values: Array, offset: Any, scale: Any) -> Array:
    codes: Array = np.subtract(values, offset, order="C") if offset else np.multiply(values, scale, order="C")
    return np.multiply(codes, scale, out=codes) if offset and scale != 1 else codes


_scaled_strictly = np.errstate(all="ignore", over="raise")(_scaled)


def _unscaled(codes: Array, offset: Any, scale: Any, out: Array | None = None) -> Array:
    values: Array = np.divide(codes, scale, out=out)
    if offset:
        values += offset
    return values


@lru_cache(64)
def _held(offset: float, scale: float, dtype: np.dtype) -> tuple[Any, Any, bool]:
    """Return both as scalars of `dtype`, and whether a finite code is sure to decode to a finite value."""
    held = json_scalars.to_numpy_scalar(dtype, offset), json_scalars.to_numpy_scalar(dtype, scale)
    if None in held or not held[1]:
        name, value = ("offset", offset) if held[0] is None else ("scale", scale)
        way_out = "widen the data first" if dtype.kind == "f" else "use an integer, or FixedScaleOffset"
        message = f"ScaleOffset computes in {dtype}, which cannot hold its {name} {value!r}: {way_out}"
        raise ConfigError(message, codec="ScaleOffset")
    if dtype.kind != "f":
        return *held, True
    largest = np.finfo(dtype).max
    with np.errstate(all="ignore"):  # both ways keep the order of values, so the ends speak for all
        ends = np.clip(_scaled(np.array([-largest, largest]), *held), -largest, largest)
        return *held, bool(np.isfinite(_unscaled(ends, *held)).all())


def merge_into_fixed_scale_offset(codecs: Sequence[Any]) -> list[Any]:
    """Format 2 has neither ScaleOffset nor CastValue, but FixedScaleOffset equals the pair from `suggest`."""
    result: list[Any] = []
    for codec in codecs:
        if result and isinstance(result[-1], ScaleOffset) and not result[-1].offset and _only_rounds(codec):
            result[-1] = FixedScaleOffset(0, result[-1].scale)
        else:
            result.append(codec)
    return result


def _only_rounds(codec: Any) -> bool:
    """Say whether a codec gives whole numbers and a code for NaN, which floats have anyway."""
    if type(codec) is not CastValue or np.dtype(codec.data_type).kind == "f":
        return False
    keeps_nan = "NaN" in dict((codec.scalar_map or {}).get("encode", ()))
    return keeps_nan and codec.rounding == "nearest-even" and codec.out_of_range is None


def _packings(goal: Goal) -> Iterator[list[Codec]]:
    """Yield filters that pack floats into integers, with a code of its own for each special value.

    There is no offset, so that zero, which is zarr's default fill value, comes back as well as NaN.
    """
    dtype = goal.spec.dtype.newbyteorder("=")
    if (scale := choose_scale(goal, margin=1.01 * float(np.finfo(dtype).eps) * goal.largest)) is None:
        return
    if (held := json_scalars.to_numpy_scalar(dtype, scale)) is None or not held:
        return
    specials, stand_ins = {"NaN", *map(json_scalars.to_json_scalar, goal.infinities)}, []
    spare = [word for word in ("-Infinity", "Infinity") if word not in specials]
    for sentinel in goal.sentinels:
        with np.errstate(all="ignore"):
            code = sentinel * held
        if code / held == sentinel:
            specials.add(json_scalars.to_json_scalar(code.item()))
        elif spare:  # scaling would change it, so it passes as an infinity
            stand_ins.append((sentinel.item(), spare[0]))
            specials.add(spare.pop(0))
        else:
            return
    first = [CastValue(dtype, scalar_map=_both_ways(stand_ins))] if stand_ins else []
    reach = goal.largest * scale * 1.001 + 2 + len(specials)
    for data_type in ("int16", "int32", "int64"):
        lowest, highest = integer_range(np.dtype(data_type))
        if reach < highest:  # the codes lie far from the data, which leaves room for other values
            pairs = list(zip(sorted(specials, key=str), range(lowest, 0), strict=False))
            yield [*first, ScaleOffset(0, scale), CastValue(data_type, scalar_map=_both_ways(pairs))]
            return


def _both_ways(pairs: Sequence[tuple[Any, Any]]) -> dict[str, Any]:
    return {"encode": list(pairs), "decode": [pair[::-1] for pair in pairs]}
