"""Which values of an array mean "no data", and how each zarr format records them.

The guards, `suggest`, `convert` and `compare` all ask `MissingValues`, so that they cannot disagree.
"""

import base64
import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from codecjar.errors import ConfigError
from codecjar.spec import Array

FILL_VALUE, MISSING_VALUE, GDAL_NODATA = "_FillValue", "missing_value", "GDAL_NODATA"
MISSING_VALUE_ATTRIBUTES = FILL_VALUE, MISSING_VALUE
PACKING_ATTRIBUTES = "scale_factor", "add_offset"

_FORMAT_2_DIMENSION_ATTRIBUTES = "_ARRAY_DIMENSIONS", "_nczarr_array"
_NETCDF_DEFAULT_FILL_VALUES = {
    "i1": -127,
    "u1": 255,
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}
_FLOAT32_MAX = float(np.finfo("f4").max)
_TEXT_KINDS = "SUT"


@dataclass(frozen=True)
class ValidRange:
    """The stored numbers that count as data. Any number outside the range is missing.

    Attributes:
        low: The least valid number, or `None` if there is no lower limit.
        high: The greatest valid number, or `None` if there is no upper limit.
        is_unsigned: The array's signed integers stand for unsigned ones, as `_Unsigned` declares.
    """

    low: float | None = None
    high: float | None = None
    is_unsigned: bool = False

    def excludes(self, values: Array) -> Array:
        """Return a mask of the values outside the range."""
        if self.is_unsigned and values.dtype.kind == "i":
            values = values.view(values.dtype.str.replace("i", "u"))
        outside = np.zeros(values.shape, bool)
        if self.low is not None:
            outside |= values < self.low
        if self.high is not None:
            outside |= values > self.high
        return outside


@dataclass(frozen=True)
class MissingValues:
    """The values of one array that mean "no data", besides NaN and NaT.

    Attributes:
        declared: The values that `_FillValue`, `missing_value` and `GDAL_NODATA` name, in the array's dtype.
        default_fill: netCDF's default fill value, if it applies to the array. netCDF writes it for masked
            and unwritten elements of a variable without a `_FillValue`.
        valid_range: What `valid_min`, `valid_max` and `valid_range` declare, if anything.
    """

    declared: tuple[Any, ...] = ()
    default_fill: Any = None
    valid_range: ValidRange | None = None

    @classmethod
    def from_attributes(
        cls,
        attributes: Mapping[str, Any],
        dtype: np.dtype,
        *,
        format_2_fill: Any = None,
        has_dimension_names: bool = False,
        is_netcdf: bool = False,
    ) -> Self:
        """Read an array's attributes. A value that the dtype cannot hold marks nothing, and is left out.

        Args:
            attributes: The attributes, as JSON or NumPy values.
            dtype: The array's dtype.
            format_2_fill: The fill value of an array in format 2. xarray, netCDF and GDAL keep `_FillValue`
                there, so it is missing too if the attributes hold their dimension names.
            has_dimension_names: The array names its dimensions, so its values may have come from netCDF.
            is_netcdf: Its values are known to come from a netCDF variable.
        """
        fill_values = parse_attribute_values(attributes.get(FILL_VALUE), dtype, attributes)
        if any(name in attributes for name in _FORMAT_2_DIMENSION_ATTRIBUTES):
            fill_values += parse_attribute_values(format_2_fill, dtype, attributes)
            has_dimension_names = True
        others = parse_attribute_values(attributes.get(MISSING_VALUE), dtype, attributes)
        others += parse_gdal_nodata(attributes.get(GDAL_NODATA), dtype)

        # Small integers use their whole range: 65535 in an image is a saturated pixel, and no gap.
        is_packed = any(name in attributes for name in PACKING_ATTRIBUTES)
        is_implausible_as_data = dtype.itemsize >= 4 or (is_packed and dtype.itemsize == 2)
        default_fill = None
        # xarray adds a `_FillValue` of NaN to every float variable, so that one doesn't count.
        if all(map(_is_nan, fill_values)) and (is_netcdf or (has_dimension_names and is_implausible_as_data)):
            default_fill = _default_fill_value(dtype)
        return cls(_distinct([*fill_values, *others]), default_fill, _valid_range(attributes, dtype))

    def merge(self, other: "MissingValues") -> "MissingValues":
        """Add another description of the same array. Where both have a valid range, the other's holds."""
        return MissingValues(
            _distinct([*self.declared, *other.declared]),
            self.default_fill if other.default_fill is None else other.default_fill,
            other.valid_range or self.valid_range,
        )

    @property
    def sentinels(self) -> tuple[Any, ...]:
        """The single values that are missing: the declared ones, and the default fill value."""
        return self.declared if self.default_fill is None else _distinct([*self.declared, self.default_fill])

    @property
    def has_implicit(self) -> bool:
        """Whether any value is missing without being named by an attribute."""
        return self.default_fill is not None or self.valid_range is not None

    def explicit_mask(self, values: Array) -> Array:
        """Return a mask of NaN, NaT and the declared values. xarray hides exactly these."""
        mask = np.asarray(np.isnan(values)) if values.dtype.kind in "fcmM" else np.zeros(values.shape, bool)
        for value in self.declared:
            if not _is_nan(value):
                mask |= values == value
        return mask

    def implicit_mask(self, values: Array) -> Array:
        """Return a mask of the default fill value and of invalid values. xarray shows these as numbers."""
        mask = np.zeros(values.shape, bool) if self.valid_range is None else self.valid_range.excludes(values)
        if self.default_fill is not None:
            mask |= values == self.default_fill
        return mask


def is_nan_or_infinite(value: Any) -> bool:
    """Say whether a missing value is one that every error bound keeps by itself."""
    return isinstance(value, float | complex | np.inexact) and not np.isfinite(value)


def _is_nan(value: Any) -> bool:
    return bool(value != value)


def _distinct(values: Iterable[Any]) -> tuple[Any, ...]:
    by_text = {repr(value): value for value in values}
    return tuple(by_text[text] for text in sorted(by_text))


def _default_fill_value(dtype: np.dtype) -> Any:
    number = _NETCDF_DEFAULT_FILL_VALUES.get(f"{dtype.kind}{dtype.itemsize}")
    return None if number is None else dtype.type(number)


# Reading attributes


def is_unsigned(attributes: Mapping[str, Any], dtype: np.dtype) -> bool:
    """Say whether signed integers stand for unsigned ones, as classic NetCDF needs."""
    return dtype.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true"


def parse_attribute_values(
    value: Any, dtype: np.dtype, attributes: Mapping[str, Any] | None = None
) -> list[Any]:
    """Return those of an attribute's values that the dtype can hold, as scalars of that dtype."""
    if dtype.kind in _TEXT_KINDS:
        return list(_texts(value, dtype))
    if dtype.kind not in "iufc":
        return []
    found = []
    for number in _numbers(value, dtype):
        with suppress(ValueError, OverflowError, TypeError), np.errstate(all="ignore"):
            if is_unsigned(attributes or {}, dtype) and 0 <= number < 1 << 8 * dtype.itemsize:
                number = np.array(number, f"u{dtype.itemsize}").view(f"i{dtype.itemsize}").item()
            held = np.array(number, dtype)[()]
            fits = held == number if dtype.kind in "iu" else np.isfinite(held) == np.isfinite(number)
            if fits:
                found.append(held)
    return found


def parse_gdal_nodata(text: Any, dtype: np.dtype) -> list[Any]:
    """Return the values that the text of a `GDAL_NODATA` tag stands for. The first is the literal one."""
    if isinstance(text, str):
        # Some writers use a decimal comma, or the spellings of Microsoft's C library.
        text = text.strip(" \0").replace(",", ".").replace("1.#INF", "inf").replace("1.#QNAN", "nan")
    values = parse_attribute_values(text, dtype) if dtype.kind not in _TEXT_KINDS else []
    # The largest float32 is often printed with too few digits to give the same number back.
    if values and dtype.char == "f" and math.isclose(abs(values[0]), _FLOAT32_MAX, rel_tol=1e-5):
        values.append(np.copysign(np.float32(_FLOAT32_MAX), values[0]))
    return values


def _items(value: Any) -> list[Any]:
    """Return an attribute's values as a flat list of Python objects."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [item for part in value for item in _items(part)]
    return [] if value is None else [value]


def _texts(value: Any, dtype: np.dtype) -> Iterator[str | bytes]:
    """JSON has no bytes, so a value for an array of bytes has one character for each byte."""
    for item in _items(value):
        with suppress(UnicodeError):
            if isinstance(item, str):
                yield item.encode("latin-1").rstrip(b"\0") if dtype.kind == "S" else item
            elif isinstance(item, bytes):
                yield item.rstrip(b"\0") if dtype.kind == "S" else item.decode()


def _numbers(value: Any, dtype: np.dtype) -> list[Any]:
    items = _items(value)
    parsed = [_parse_number(item) if isinstance(item, str | bytes) else item for item in items]
    numbers = [number for number in parsed if isinstance(number, int | float | complex)]
    # xarray stores a complex number as two strings.
    if dtype.kind == "c" and len(numbers) == 2 and all(isinstance(item, str) for item in items):
        return [complex(*numbers)]
    return numbers


def _parse_number(text: str | bytes) -> float | None:
    """Read a number that is written out, or that is xarray's base64 of a little-endian double."""
    for parse in int, float, lambda text: struct.unpack("<d", base64.b64decode(text, validate=True))[0]:
        with suppress(ValueError, struct.error):
            number: float = parse(text)
            return number
    return None


def _valid_range(attributes: Mapping[str, Any], dtype: np.dtype) -> ValidRange | None:
    if dtype.kind not in "iuf":
        return None

    def numbers(name: str) -> list[float]:
        return _numbers(attributes.get(name), dtype)

    limits = numbers("valid_range")
    if len(limits) != 2:
        limits = [*(numbers("valid_min") or [-math.inf])[:1], *(numbers("valid_max") or [math.inf])[:1]]
    if dtype.kind != "f" and any(name in attributes for name in PACKING_ATTRIBUTES):
        scale, offset = (numbers("scale_factor") or [1])[0] or 1, (numbers("add_offset") or [0])[0]
        limits = _packed_limits(limits, scale, offset, dtype)
    unsigned = is_unsigned(attributes, dtype)
    low, high = (_range_limit(limit, dtype, unsigned=unsigned) for limit in limits)
    if (low is None and high is None) or (low is not None and high is not None and low > high):
        return None
    return ValidRange(low, high, unsigned)


def _packed_limits(limits: list[float], scale: float, offset: float, dtype: np.dtype) -> list[float]:
    """Return a range as packed integers. CF wants it so, but many files give it as unpacked floats."""
    finite = [limit for limit in limits if math.isfinite(limit)]
    if all(isinstance(limit, int) for limit in finite):
        return limits
    packed = sorted(float(np.rint((limit - offset) / scale)) for limit in limits)
    is_out_of_reach = any(1 << 8 * dtype.itemsize < abs(limit) < math.inf for limit in packed)
    return limits if is_out_of_reach and all(limit == int(limit) for limit in finite) else packed


def _range_limit(limit: float, dtype: np.dtype, *, unsigned: bool) -> Any:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            held = dtype.type(limit)
        return held if np.isfinite(held) else None
    if not math.isfinite(limit):
        return None
    return limit + (1 << 8 * dtype.itemsize) if unsigned and limit < 0 else limit


# Writing attributes


class MissingValueMetadata(NamedTuple):
    """How a new array declares its missing values.

    Attributes:
        attributes: All of its attributes.
        fill_value: Its zarr fill value.
        warnings: What a reader will see differently.
    """

    attributes: dict[str, Any]
    fill_value: Any
    warnings: tuple[str, ...] = ()


def value_for_masked(attributes: Mapping[str, Any], dtype: np.dtype, format_2_fill: Any = None) -> Any:
    """Return what an array stores for a masked element, or `None` if it has no missing value."""
    values = parse_attribute_values(attributes.get(FILL_VALUE), dtype, attributes)
    values += MissingValues.from_attributes(attributes, dtype, format_2_fill=format_2_fill).declared
    if values:
        return values[0]
    return np.array("NaT" if dtype.kind in "mM" else np.nan, dtype)[()] if dtype.kind in "fcmM" else None


def choose_unused_value(data: Array, preferred: Iterable[Any]) -> Any:
    """Choose a `_FillValue` for numbers: a preferred one or an extreme one, that the data doesn't hold."""
    if data.dtype.kind not in "iuf":
        return None
    limits = np.finfo(data.dtype) if data.dtype.kind == "f" else np.iinfo(data.dtype)
    extremes = [limits.max, limits.min] if data.dtype.kind == "u" else [limits.min, limits.max]
    candidates = parse_attribute_values([*preferred, *extremes], data.dtype)
    return next((value for value in candidates if not (data == value).any()), None)


def encode_fill_value_attribute(value: Any, dtype: np.dtype) -> Any:
    """Return a `_FillValue` as JSON, in the form that xarray reads from format 3."""
    if dtype.kind == "c":
        return [encode_fill_value_attribute(part, np.dtype(float)) for part in (value.real, value.imag)]
    if dtype.kind == "f":
        return base64.b64encode(struct.pack("<d", float(value))).decode()
    return _plain(value)


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return value.decode("latin-1") if isinstance(value, bytes) else value


def declare_from_source(
    attributes: Mapping[str, Any], dtype: np.dtype, fill_value: Any
) -> MissingValueMetadata:
    """Give the `_FillValue` and `missing_value` of another library's array the forms of format 3."""
    result, warnings = dict(attributes), []
    if (given := result.pop(FILL_VALUE, None)) is not None:
        if values := parse_attribute_values(given, dtype, attributes):
            result[FILL_VALUE] = encode_fill_value_attribute(values[0], dtype)
            if fill_value is None and dtype.kind != "f":
                fill_value = values[0]
        elif not all(map(_is_nan, _items(given))):  # NaN in an array of integers declares nothing
            warnings.append(f"the attribute {FILL_VALUE!r} is left out, as {given!s} is no value of {dtype}")
    if dtype.kind == "S" and (values := parse_attribute_values(result.get(MISSING_VALUE), dtype)):
        result[MISSING_VALUE] = _one_or_list(values)
    return MissingValueMetadata(result, fill_value, tuple(warnings))


def declare_in_format_3(
    attributes: Mapping[str, Any], dtype: np.dtype, fill_value: Any, *, fill_is_missing: bool
) -> MissingValueMetadata:
    """Declare missing values for xarray in format 3, where only attributes can do that.

    `fill_is_missing` says that the array comes from format 2, where xarray masks the fill value.
    """
    result, warnings = dict(attributes), []
    values = parse_attribute_values(attributes.get(FILL_VALUE), dtype, attributes)
    if fill_is_missing:
        values += parse_attribute_values(fill_value, dtype)
    if values and dtype.kind not in _TEXT_KINDS:
        result[FILL_VALUE] = encode_fill_value_attribute(values[0], dtype)
        values = [value for value in values[1:] if value != values[0] and not _is_nan(value)]
    elif values:  # xarray 2026.9 and earlier cannot open a group in which text has a `_FillValue`
        result.pop(FILL_VALUE, None)
        if dtype.kind == "S":
            warnings.append(
                f"its {FILL_VALUE} {values[0]!r} is stored as {MISSING_VALUE}, but xarray masks bytes "
                "only in format 2: pass zarr_format=2 if that matters"
            )
    if values and dtype.kind != "c":
        others = parse_attribute_values(attributes.get(MISSING_VALUE), dtype, attributes)
        result[MISSING_VALUE] = _one_or_list(_distinct([*others, *values]))
    return MissingValueMetadata(result, fill_value, tuple(warnings))


def declare_in_format_2(
    attributes: Mapping[str, Any], dtype: np.dtype, fill_value: Any
) -> MissingValueMetadata:
    """Declare missing values for xarray in format 2, where it masks every element equal to the fill value."""
    result = dict(attributes)
    if values := parse_attribute_values(attributes.get(FILL_VALUE), dtype, attributes):
        del result[FILL_VALUE]
        return MissingValueMetadata(result, values[0])
    missing_values = parse_attribute_values(attributes.get(MISSING_VALUE), dtype, attributes)
    is_missing_anyway = dtype.kind != "S" and fill_value in missing_values
    is_nan = dtype.kind in "fcmM" and _is_nan(fill_value)
    return MissingValueMetadata(result, fill_value if is_nan or is_missing_anyway else None)


def drop_nan_missing_value(attributes: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Remove NaN from `missing_value`, with a warning. JSON lacks it, and xarray trips over it as text."""
    result, items = dict(attributes), _items(attributes.get(MISSING_VALUE))
    others = [item for item in items if not _is_nan(item)]
    if len(others) == len(items):
        return result, []
    del result[MISSING_VALUE]
    if others:
        result[MISSING_VALUE] = _one_or_list(others)
    return result, [
        f"NaN is left out of the attribute {MISSING_VALUE!r}, as JSON lacks it: NaN stays missing"
    ]


def _one_or_list(values: Iterable[Any]) -> Any:
    plain = list(map(_plain, values))
    return plain[0] if len(plain) == 1 else plain


def move_text_fill_value(encoding: dict[str, Any]) -> None:
    """Change a text variable's xarray encoding, since xarray cannot write its `_FillValue` to format 3."""
    value = encoding.pop(FILL_VALUE, None)
    if isinstance(value, str):
        encoding[MISSING_VALUE] = str(value)
    elif value:
        raise ConfigError(f"xarray cannot mask bytes in format 3: remove the {FILL_VALUE} {value!r}")
