"""`CastValue`: the same numbers in another dtype, by zarr's extension `cast_value`."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from codecjar.codecs.filters._typed_filter import encode_fill_or_none
from codecjar.codecs.roles import ArrayArrayCodec
from codecjar.core import json_scalars, number_casts, params
from codecjar.core.number_casts import OutOfRange, can_hold_all_values
from codecjar.core.value_checks import (
    difference_mask,
    equals_sentinel,
    integer_range,
    outside_range_mask,
    raise_data_loss,
)
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec

_DIRECTIONS = "encode", "decode"
_Pairs = tuple[tuple[Any, Any], ...]


class CastValue(
    ArrayArrayCodec,
    codec_name="cast_value",
    readers="zarr-python with cast-value-rs",
    output="codes",
    elementwise=True,
    passes_fill=True,
    zarrs_own_class="checks_array_dtype",
):
    """Converts integers or floats to another such dtype, by their value. Stored as `cast_value`.

    The error is the rounding's: half a step of `data_type`, or a whole one if it has a direction. A value
    that doesn't fit raises, unless `out_of_range` says otherwise. So does one that `scalar_map` would not
    bring back, or that would be stored as a number that the map reserves.

    Attributes:
        data_type: The dtype to store.
        rounding: `"nearest-even"`, `"nearest-away"`, `"towards-zero"`, `"towards-positive"` or
            `"towards-negative"`.
        out_of_range: `"clamp"` stores the nearest end of the range (for floats an infinity), and `"wrap"` the
            low bits of an integer. Such values have no bound.
        scalar_map: Values with a code of their own, as pairs or as mappings:
            `{"encode": [["NaN", 0]], "decode": [[0, "NaN"]]}`.
    """

    data_type: DTypeLike
    rounding: str = "nearest-even"
    out_of_range: Literal["clamp", "wrap"] | None = None
    scalar_map: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        params.check_dtype(self, "data_type", "iuf", "an integer or float dtype", optional=False)
        stored = np.dtype(self.data_type).newbyteorder("=")
        params.set_fields(self, data_type=stored.name, _stored=stored)
        params.check_choice(self, "rounding", number_casts.ROUNDING_MODES)
        params.check_choice(
            self, "out_of_range", (None, "clamp") if stored.kind == "f" else (None, "clamp", "wrap")
        )
        try:
            params.set_fields(self, scalar_map=_canonical(self.scalar_map))
        except (TypeError, ValueError):
            params.raise_invalid(self, "scalar_map", 'like {"encode": [["NaN", 0]], "decode": [[0, "NaN"]]}')
        codes = [pair[1] for pair in self._pairs("encode")] + [pair[0] for pair in self._pairs("decode")]
        for code in codes:
            if json_scalars.to_numpy_scalar(stored, code) is None:
                message = f"CastValue scalar_map has the code {code!r}, which {stored} cannot hold"
                raise ConfigError(message, codec=self._display_name)
        if not all(isinstance(code, str) for code in codes):  # an error could turn a value into such a code
            self.declare(output="entangled")

    def _pairs(self, direction: str) -> _Pairs:
        return tuple((self.scalar_map or {}).get(direction, ()))

    def _dtypes(self, spec: ArraySpec) -> tuple[np.dtype, np.dtype]:
        return spec.dtype.newbyteorder("="), vars(self)["_stored"]

    def stored_config(self, zarr_format: int) -> dict[str, Any]:
        config = super().stored_config(zarr_format)
        return {name: value for name, value in config.items() if value not in (None, "nearest-even")}

    def resolve(self, spec: ArraySpec) -> Self:
        if spec.dtype.kind in "iuf" and can_hold_all_values(*self._dtypes(spec)[::-1]):
            return self.declaring(
                refuses_some_codes=spec.dtype != self._dtypes(spec)[1] and not self.out_of_range
            )
        return self

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.kind not in "iuf" or spec.dtype.itemsize > 8:
            message = f"CastValue needs integers or floats, not {spec.dtype}: leave it out"
            raise ConfigError(message, codec=self._display_name)
        _typed_map(self, spec.dtype)

    def check_fill_value(self, spec: ArraySpec) -> None:
        if spec.fill_value is not None and self.encoded_spec(spec).fill_value is None:
            raise ConfigError(
                f"CastValue cannot store the fill value (0 unless you give one), which reaches it as "
                f"{spec.fill_value!s}, in {self.data_type}: widen data_type, or map it in scalar_map, "
                'as for fill_value=nan: {"encode": [["NaN", code]], "decode": [[code, "NaN"]]}',
                codec=self._display_name,
            )

    def error_bound(self, data: Array, spec: ArraySpec) -> float | Array:
        before, after = self._dtypes(spec)
        if can_hold_all_values(after, before):
            return 0
        steps = 0.5 if self.rounding.startswith("nearest") else 1.0
        bound: float | Array = steps if before.kind == "f" else 0
        if after.kind == "f":
            limits = np.finfo(after)
            size = np.abs(data.astype(np.float64))
            bound = steps * np.maximum(size * float(limits.eps), float(limits.smallest_subnormal))
            beyond: Array | None = size > float(limits.max)
        else:
            beyond = outside_range_mask(data, after)
        return bound if self.out_of_range is None or beyond is None else np.where(beyond, np.inf, bound)

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.shape, self.data_type, encode_fill_or_none(self, spec))

    @np.errstate(all="ignore")
    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        before, after = self._dtypes(spec)
        values = np.ascontiguousarray(data, before).reshape(-1)
        encoding, decoding = _typed_map(self, before)
        try:
            stored, mapped = self._convert(values, after, encoding)
        except OutOfRange as error:
            self._refuse_range(values, error.mask)
        for (value, code), cells in mapped.items():
            if difference_mask(
                np.array([value]), self._decoded(np.array([code]), before, values[cells])
            ).any():
                how = f"as {code!s}, which would not come back as it: add that to the decode of scalar_map"
                raise_data_loss(self, values, cells, how)
        for code, value in decoding:
            wrong = equals_sentinel(stored, code)
            if wrong.any() and (wrong := wrong > equals_sentinel(values, value)).any():
                how = (
                    f"as {code!s}, which stands for {value!s} in scalar_map: choose a code that no value has"
                )
                raise_data_loss(self, values, wrong, how)
        if not can_hold_all_values(after, before) and (
            self.out_of_range or (before.kind != "f" and after.kind == "f")
        ):
            self._decoded(stored, before, values)  # a value may have left the range of its own dtype
        return stored.reshape(data.shape)

    def _decoded(self, stored: Array, dtype: np.dtype, values: Array) -> Array:
        try:
            return self._convert(stored, dtype, _typed_map(self, dtype)[1])[0]
        except OutOfRange as error:
            raise_data_loss(self, values, error.mask, f"as {self.data_type} so that it is a {dtype} again")

    def _refuse_range(self, values: Array, cells: Array) -> NoReturn:
        stored = np.dtype(self.data_type)
        if not np.isfinite(values[cells][0]):
            raise_data_loss(self, values, cells, f"as {stored}: give it a code of its own in scalar_map")
        span = "" if stored.kind == "f" else " (range {} to {})".format(*integer_range(stored))
        way_out = (
            "widen data_type, or if that is a scaled mark for missing data, give it a code in scalar_map"
        )
        raise_data_loss(self, values, cells, f"as {stored}{span}: {way_out}")

    @np.errstate(all="ignore")
    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        before, after = self._dtypes(spec)
        stored = np.asarray(data, after).reshape(-1)
        return self._convert(stored, before, _typed_map(self, before)[1])[0].reshape(spec.shape)

    def _convert(
        self, values: Array, dtype: np.dtype, pairs: _Pairs
    ) -> tuple[Array, dict[tuple[Any, Any], Array]]:
        """Return the result, and the cells of each of the map's pairs that occurs."""
        mapped = {pair: cells for pair in pairs if (cells := equals_sentinel(values, pair[0])).any()}
        rounds = values.dtype.kind == "f" and dtype.kind != "f"
        if rounds:
            values = number_casts.round_to_whole(values, self.rounding)
        elif mapped:
            values = values.copy()
        # Arithmetic on the bits is several times as fast as assigning through a mask.
        for cells in mapped.values():
            np.multiply(_bits(values), ~cells, out=_bits(values))
        if dtype.kind == "f":
            result = number_casts.to_floats(values, dtype, self.rounding, self.out_of_range)
        else:
            result = number_casts.to_integers(values, dtype, self.out_of_range)
        for (_, target), cells in mapped.items():
            np.add(_bits(result), cells * _bits(np.array([target]))[0], out=_bits(result))
        return result, mapped


def _bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def _canonical(scalar_map: Any) -> dict[str, _Pairs] | None:
    """Spell a map as pairs. Of those with one key, the first counts."""
    if scalar_map is None:
        return None
    if not isinstance(scalar_map, Mapping) or not set(scalar_map) <= set(_DIRECTIONS):
        raise TypeError
    result = {}
    for direction, given in scalar_map.items():
        pairs: dict[json_scalars.Scalar, json_scalars.Scalar] = {}
        for key, value in given.items() if isinstance(given, Mapping) else given or ():
            pairs.setdefault(json_scalars.to_json_scalar(key), json_scalars.to_json_scalar(value))
        if pairs:
            result[direction] = tuple(pairs.items())
    return result or None


def _typed_map(codec: CastValue, dtype: np.dtype) -> tuple[_Pairs, _Pairs]:
    """Return the pairs of both directions as scalars, for data of `dtype`."""
    if codec.scalar_map is None:
        return (), ()
    return _typed_pairs(codec._pairs("encode"), codec._pairs("decode"), dtype, vars(codec)["_stored"])


@lru_cache(64)
def _typed_pairs(
    encoding: _Pairs, decoding: _Pairs, before: np.dtype, after: np.dtype
) -> tuple[_Pairs, _Pairs]:
    def held(dtype: np.dtype, value: json_scalars.Scalar) -> Any:
        if (scalar := json_scalars.to_numpy_scalar(dtype, value)) is None:
            message = f"CastValue scalar_map has {value!r}, which the data's {dtype} cannot hold: remove it"
            raise ConfigError(message, codec="CastValue")
        return scalar

    def typed(pairs: _Pairs, source: np.dtype, target: np.dtype) -> _Pairs:
        found: dict[Any, Any] = {}  # two keys may be one in a narrow float
        for key, value in pairs:
            found.setdefault(held(source, key), held(target, value))
        return tuple(found.items())

    return typed(encoding, before, after), typed(decoding, after, before)
