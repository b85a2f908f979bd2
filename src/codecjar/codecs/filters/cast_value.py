"""`CastValue`: converts numbers to another dtype, as the zarr extension `cast_value` specifies."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal, NoReturn, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from codecjar._types import JSONObject
from codecjar.codecs.filters._fill_value import encode_fill_or_none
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

_JSONPairs: TypeAlias = tuple[tuple[json_scalars.Scalar, json_scalars.Scalar], ...]
"""One direction of a `scalar_map`, as it is stored: pairs of a source and a target."""
_Pair: TypeAlias = tuple[np.generic, np.generic]
_Pairs: TypeAlias = tuple[_Pair, ...]
"""One direction of a `scalar_map`, with each source and target converted to its dtype."""


class CastValue(
    ArrayArrayCodec,
    codec_name="cast_value",
    readers="zarr-python with cast-value-rs",
    output="codes",
    elementwise=True,
    passes_fill=True,
    zarrs_own_class="checks_array_dtype",
):
    """Converts integers or floats to another integer or float dtype, with a choice of rounding.

    Use it after `ScaleOffset` to pack floats into integers. `scalar_map` can reserve a code for NaN, or for
    any other value that must come back exactly.

    The error is at most half a step of `data_type` when rounding to the nearest value, and a whole step when
    rounding in a direction. Values that `out_of_range` clamps or wraps have no bound.

    It is stored as the format 3 extension `cast_value`, which zarr-python 3.4 reads with cast-value-rs.

    Attributes:
        data_type: The dtype to store.
        rounding: `"nearest-even"`, `"nearest-away"`, `"towards-zero"`, `"towards-positive"` or
            `"towards-negative"`.
        out_of_range: What to do with a value that `data_type` cannot hold. `None` raises. `"clamp"` stores
            the nearest end of the range, which for a float dtype is an infinity. `"wrap"` stores the low
            bits, and needs an integer dtype.
        scalar_map: Reserved codes for particular values. Give each direction as pairs or as a mapping:
            `{"encode": [["NaN", 0]], "decode": [[0, "NaN"]]}`.
        tolerance: If given, floats that become integers must already be this close to whole numbers. The
            specification has no such setting, so it is not stored, and a reopened array rounds any value.

    Raises:
        ConfigError: An argument is invalid, the data is neither integer nor float, or the fill value cannot
            be stored.
        DataLossError: On writing, a value is out of range or exceeds `tolerance`, `scalar_map` would not
            decode it back, or it would be stored as a code that is reserved for another value.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> codec = cj.CastValue("uint8", scalar_map={"encode": [["NaN", 255]], "decode": [[255, "NaN"]]})
        >>> cj.create_array({}, data=np.array([1.4, np.nan]), filters=[codec])[:].tolist()
        [1.0, nan]
    """

    data_type: DTypeLike
    rounding: str = "nearest-even"
    out_of_range: Literal["clamp", "wrap"] | None = None
    scalar_map: Mapping[str, Any] | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.tolerance is not None:
            params.check_number(self, "tolerance")
            if self.tolerance < 0:
                params.raise_invalid(self, "tolerance", "a number of 0 or more")
        params.check_dtype(self, "data_type", "iuf", "an integer or float dtype", optional=False)
        stored = np.dtype(self.data_type).newbyteorder("=")
        params.set_fields(self, data_type=stored.name, _stored=stored)
        params.check_choice(self, "rounding", number_casts.ROUNDING_MODES)
        params.check_choice(
            self, "out_of_range", (None, "clamp") if stored.kind == "f" else (None, "clamp", "wrap")
        )
        try:
            params.set_fields(self, scalar_map=_normalise_scalar_map(self.scalar_map))
        except (TypeError, ValueError):
            params.raise_invalid(self, "scalar_map", 'like {"encode": [["NaN", 0]], "decode": [[0, "NaN"]]}')
        codes = [code for _, code in self._pairs("encode")] + [code for code, _ in self._pairs("decode")]
        for code in codes:
            if json_scalars.to_numpy_scalar(stored, code) is None:
                message = f"CastValue scalar_map has the code {code!r}, which {stored} cannot hold"
                raise ConfigError(message, codec=self._display_name)
        # A later lossy codec could turn a value into a finite reserved code. The codes that are not finite
        # are held as strings, such as "NaN".
        if not all(isinstance(code, str) for code in codes):
            self.declare(output="entangled")

    def _pairs(self, direction: str) -> _JSONPairs:
        return tuple((self.scalar_map or {}).get(direction, ()))

    def _dtypes(self, spec: ArraySpec) -> tuple[np.dtype, np.dtype]:
        """Return the dtype of the data and the stored dtype, both in this machine's byte order."""
        return spec.dtype.newbyteorder("="), vars(self)["_stored"]

    def stored_config(self, zarr_format: int) -> JSONObject:
        config = super().stored_config(zarr_format)
        del config["tolerance"]
        return {name: value for name, value in config.items() if value not in (None, "nearest-even")}

    def resolve(self, spec: ArraySpec) -> Self:
        if spec.dtype.kind not in "iuf":
            return self
        data_dtype, stored_dtype = self._dtypes(spec)
        if not can_hold_all_values(stored_dtype, data_dtype):
            return self
        # A wider stored dtype has codes that are out of range for the data's dtype.
        return self.declaring(refuses_some_codes=spec.dtype != stored_dtype and not self.out_of_range)

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.kind not in "iuf" or spec.dtype.itemsize > 8:
            message = f"CastValue needs integers or floats, not {spec.dtype}: leave it out"
            raise ConfigError(message, codec=self._display_name)
        _typed_map(self, spec.dtype)  # raises if the dtype cannot hold a value of the map

    def check_fill_value(self, spec: ArraySpec) -> None:
        if spec.fill_value is not None and self.encoded_spec(spec).fill_value is None:
            raise ConfigError(
                f"CastValue cannot store the fill value (0 unless you give one), which reaches it as "
                f"{spec.fill_value!s}, in {self.data_type}: widen data_type, or map it in scalar_map, "
                'as for fill_value=nan: {"encode": [["NaN", code]], "decode": [[code, "NaN"]]}',
                codec=self._display_name,
            )

    def error_bound(self, data: Array, spec: ArraySpec) -> float | Array:
        data_dtype, stored_dtype = self._dtypes(spec)
        if can_hold_all_values(stored_dtype, data_dtype):
            return 0
        steps = 0.5 if self.rounding.startswith("nearest") else 1.0
        bound: float | Array = steps if data_dtype.kind == "f" else 0
        if stored_dtype.kind == "f":
            limits = np.finfo(stored_dtype)
            magnitude = np.abs(data.astype(np.float64))
            bound = steps * np.maximum(magnitude * float(limits.eps), float(limits.smallest_subnormal))
            is_out_of_range: Array | None = magnitude > float(limits.max)
        else:
            is_out_of_range = outside_range_mask(data, stored_dtype)
        return (
            bound
            if self.out_of_range is None or is_out_of_range is None
            else np.where(is_out_of_range, np.inf, bound)
        )

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.shape, self.data_type, encode_fill_or_none(self, spec))

    @np.errstate(all="ignore")
    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        data_dtype, stored_dtype = self._dtypes(spec)
        values = np.ascontiguousarray(data, data_dtype).reshape(-1)
        encoding, decoding = _typed_map(self, data_dtype)
        try:
            stored, mapped = self._convert(values, stored_dtype, encoding)
        except OutOfRange as error:
            self._raise_out_of_range(values, error.mask)

        if self.tolerance is not None and data_dtype.kind == "f" and stored_dtype.kind != "f":
            is_fractional = np.abs(values - np.rint(values)) > self.tolerance
            for mask in mapped.values():
                is_fractional &= ~mask
            if is_fractional.any():
                reason = "without rounding it by more than its tolerance: choose codecs for this data"
                raise_data_loss(self, values, is_fractional, reason)

        # Each mapped value must decode back to itself.
        for (value, code), mask in mapped.items():
            decoded = self._decode_or_raise(np.array([code]), data_dtype, values[mask])
            if difference_mask(np.array([value]), decoded).any():
                reason = f"as {code!s}, which would decode to another value: add it to scalar_map's 'decode'"
                raise_data_loss(self, values, mask, reason)

        # No other value may be stored as a reserved code.
        for code, value in decoding:
            has_code = equals_sentinel(stored, code)
            if has_code.any():
                collides = has_code > equals_sentinel(values, value)  # `a & ~b`, in one pass
                if collides.any():
                    advice = "choose a code that no value has"
                    reason = f"as {code!s}, which stands for {value!s} in scalar_map: {advice}"
                    raise_data_loss(self, values, collides, reason)

        # Clamping, wrapping, or rounding an integer to a float can leave the range of the data's own dtype.
        may_leave_range = self.out_of_range or (data_dtype.kind != "f" and stored_dtype.kind == "f")
        if may_leave_range and not can_hold_all_values(stored_dtype, data_dtype):
            self._decode_or_raise(stored, data_dtype, values)
        return stored.reshape(data.shape)

    def _decode_or_raise(self, stored: Array, dtype: np.dtype, values: Array) -> Array:
        """Decode `stored` to `dtype`. If a code is out of range, raise for its original in `values`."""
        try:
            return self._convert(stored, dtype, _typed_map(self, dtype)[1])[0]
        except OutOfRange as error:
            reason = f"as {self.data_type}, because it would no longer fit {dtype} on decoding"
            raise_data_loss(self, values, error.mask, reason)

    def _raise_out_of_range(self, values: Array, mask: Array) -> NoReturn:
        stored = np.dtype(self.data_type)
        if not np.isfinite(values[mask][0]):
            raise_data_loss(self, values, mask, f"as {stored}: give it a code of its own in scalar_map")
        span = "" if stored.kind == "f" else " (range {} to {})".format(*integer_range(stored))
        advice = "widen data_type, or if that is a scaled missing value, give it a code in scalar_map"
        raise_data_loss(self, values, mask, f"as {stored}{span}: {advice}")

    @np.errstate(all="ignore")
    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        data_dtype, stored_dtype = self._dtypes(spec)
        stored = np.asarray(data, stored_dtype).reshape(-1)
        return self._convert(stored, data_dtype, _typed_map(self, data_dtype)[1])[0].reshape(spec.shape)

    def _convert(self, values: Array, dtype: np.dtype, pairs: _Pairs) -> tuple[Array, dict[_Pair, Array]]:
        """Convert flat `values` to `dtype`, in either direction, applying that direction's `pairs`.

        Returns:
            The converted array, and for each pair whose source occurs in `values`, a mask of where it occurs.

        Raises:
            OutOfRange: `dtype` cannot hold a value that is not mapped.
        """
        mapped = {}
        for source, target in pairs:
            mask = equals_sentinel(values, source)
            if mask.any():
                mapped[source, target] = mask
        if values.dtype.kind == "f" and dtype.kind != "f":
            values = number_casts.round_to_whole(values, self.rounding)
        elif mapped:
            values = values.copy()
        # Zero the mapped elements so that they convert safely, and add their targets afterwards.
        # Arithmetic on the bits is several times as fast as assigning through a mask.
        for mask in mapped.values():
            np.multiply(_bits(values), ~mask, out=_bits(values))
        if dtype.kind == "f":
            result = number_casts.to_floats(values, dtype, self.rounding, self.out_of_range)
        else:
            result = number_casts.to_integers(values, dtype, self.out_of_range)
        for (_, target), mask in mapped.items():
            np.add(_bits(result), mask * _bits(np.array([target]))[0], out=_bits(result))
        return result, mapped


def _bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def _normalise_scalar_map(scalar_map: object) -> dict[str, _JSONPairs] | None:
    """Return a map with each direction as pairs of JSON scalars, or `None` if it is empty.

    If a source is repeated, its first pair counts. A malformed map raises `TypeError` or `ValueError`.
    """
    if scalar_map is None:
        return None
    if not isinstance(scalar_map, Mapping) or not set(scalar_map) <= set(_DIRECTIONS):
        raise TypeError
    result = {}
    for direction, entries in scalar_map.items():
        if isinstance(entries, Mapping):
            entries = entries.items()
        pairs: dict[json_scalars.Scalar, json_scalars.Scalar] = {}
        for source, target in entries or ():
            pairs.setdefault(json_scalars.to_json_scalar(source), json_scalars.to_json_scalar(target))
        if pairs:
            result[direction] = tuple(pairs.items())
    return result or None


def _typed_map(codec: CastValue, dtype: np.dtype) -> tuple[_Pairs, _Pairs]:
    """Return the codec's encoding pairs and decoding pairs as NumPy scalars, for data of `dtype`."""
    if codec.scalar_map is None:
        return (), ()
    return _typed_pairs(codec._pairs("encode"), codec._pairs("decode"), dtype, vars(codec)["_stored"])


@lru_cache(64)
def _typed_pairs(
    encoding: _JSONPairs, decoding: _JSONPairs, data_dtype: np.dtype, stored_dtype: np.dtype
) -> tuple[_Pairs, _Pairs]:
    def to_scalar(dtype: np.dtype, value: json_scalars.Scalar) -> np.generic:
        scalar: np.generic | None = json_scalars.to_numpy_scalar(dtype, value)
        if scalar is None:
            message = f"CastValue scalar_map has {value!r}, which the data's {dtype} cannot hold: remove it"
            raise ConfigError(message, codec="CastValue")
        return scalar

    def convert(pairs: _JSONPairs, source_dtype: np.dtype, target_dtype: np.dtype) -> _Pairs:
        targets: dict[np.generic, np.generic] = {}  # two sources may become equal in a narrow float
        for source, target in pairs:
            targets.setdefault(to_scalar(source_dtype, source), to_scalar(target_dtype, target))
        return tuple(targets.items())

    return convert(encoding, data_dtype, stored_dtype), convert(decoding, stored_dtype, data_dtype)
