"""Which values of an array mean "no data", and how each zarr format records them.

A value is missing if it is NaN or NaT, if it equals a *sentinel* (a single value such as -999 that stands
for missing data), or if it lies outside the array's valid range. Attributes declare the sentinels and the
range, as in the CF conventions.

The checks on lossy codecs, `suggest`, `convert` and `compare` all ask `MissingValues`, so that they cannot
disagree. The rest of the module reads the attributes, and writes them in the forms that xarray understands.
"""

import base64
import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from codecjar._types import JSON, Element, JSONObject
from codecjar.errors import ConfigError
from codecjar.spec import Array, is_extension_dtype, widened_dtype

FILL_VALUE = "_FillValue"
MISSING_VALUE = "missing_value"
GDAL_NODATA = "GDAL_NODATA"
MISSING_VALUE_ATTRIBUTES = FILL_VALUE, MISSING_VALUE
PACKING_ATTRIBUTES = "scale_factor", "add_offset"
VALID_RANGE_ATTRIBUTES = "valid_range", "valid_min", "valid_max"
ENCODING_ATTRIBUTES = (
    *MISSING_VALUE_ATTRIBUTES,
    GDAL_NODATA,
    *PACKING_ATTRIBUTES,
    *VALID_RANGE_ATTRIBUTES,
    "_Unsigned",
)
"""The attributes that describe an array's stored numbers, and must change if those are recoded."""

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
    """The stored numbers that count as data. Every number outside the range is missing.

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

    declared: tuple[Element, ...] = ()
    default_fill: Any = None
    valid_range: ValidRange | None = None

    @classmethod
    def from_attributes(
        cls,
        attributes: Mapping[str, object],
        dtype: np.dtype,
        *,
        format_2_fill: object = None,
        has_dimension_names: bool = False,
        is_netcdf: bool = False,
    ) -> Self:
        """Read an array's attributes. A missing value that the dtype cannot hold is left out.

        Args:
            attributes: The attributes, as JSON or NumPy values.
            dtype: The array's dtype.
            format_2_fill: The fill value of an array in format 2. xarray, netCDF and GDAL keep `_FillValue`
                there, so it counts as missing if the attributes hold dimension names, as those tools write.
            has_dimension_names: The array names its dimensions, so its values may have come from netCDF.
            is_netcdf: The array's values are known to come from a netCDF variable.
        """
        dtype = widened_dtype(dtype)
        fill_values = parse_attribute_values(attributes.get(FILL_VALUE), dtype, attributes)
        if any(name in attributes for name in _FORMAT_2_DIMENSION_ATTRIBUTES):
            fill_values += parse_attribute_values(format_2_fill, dtype, attributes)
            has_dimension_names = True
        other_sentinels = parse_attribute_values(attributes.get(MISSING_VALUE), dtype, attributes)
        other_sentinels += parse_gdal_nodata(attributes.get(GDAL_NODATA), dtype)

        # Unless the source is known to be netCDF, its default fill value applies only where real data is
        # unlikely to hold it. Small integers use their whole range: 65535 in an image is a saturated pixel.
        is_packed = any(name in attributes for name in PACKING_ATTRIBUTES)
        is_implausible_as_data = dtype.itemsize >= 4 or (is_packed and dtype.itemsize == 2)
        may_hold_default_fill = is_netcdf or (has_dimension_names and is_implausible_as_data)
        # xarray adds a `_FillValue` of NaN to every float variable, so NaN doesn't count as having one.
        lacks_fill_value = all(map(_is_nan, fill_values))
        return cls(
            declared=_distinct([*fill_values, *other_sentinels]),
            default_fill=netcdf_default_fill(dtype) if lacks_fill_value and may_hold_default_fill else None,
            valid_range=_valid_range(attributes, dtype),
        )

    def merge(self, other: "MissingValues") -> "MissingValues":
        """Combine two descriptions of the same array.

        Where both have a default fill value or a valid range, that of `other` wins.
        """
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
        """Whether there is a default fill value or a valid range, neither of which xarray masks."""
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


def is_nan_or_infinite(value: object) -> bool:
    """Say whether a missing value is NaN or infinite, and so is protected by the error bound itself."""
    return isinstance(value, float | complex | np.inexact) and not np.isfinite(value)


def _is_nan(value: object) -> bool:
    """Say whether a value of any type is NaN or NaT, the only values that differ from themselves."""
    return bool(value != value)


def _distinct(values: Iterable[Element]) -> tuple[Element, ...]:
    """Remove duplicates, and sort. Values are compared by their `repr`, so that NaN equals NaN."""
    by_text = {repr(value): value for value in values}
    return tuple(by_text[text] for text in sorted(by_text))


def netcdf_default_fill(dtype: np.dtype) -> Element | None:
    """Return netCDF's default fill value for a dtype, or `None` if it has none."""
    number = _NETCDF_DEFAULT_FILL_VALUES.get(f"{dtype.kind}{dtype.itemsize}")
    return None if number is None else dtype.type(number)


# Reading attributes


def is_unsigned(attributes: Mapping[str, object], dtype: np.dtype) -> bool:
    """Say whether signed integers stand for unsigned ones, since classic netCDF has no unsigned types."""
    return dtype.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true"


def parse_attribute_values(
    value: object, dtype: np.dtype, attributes: Mapping[str, object] | None = None
) -> list[Any]:
    """Return those of an attribute's values that the dtype can hold, as scalars of that dtype.

    Args:
        value: The attribute: one value or several, as JSON or NumPy values. `None` gives an empty list.
        dtype: The array's dtype. For text, the results are Python's `str` or `bytes`.
        attributes: All of the array's attributes, if `_Unsigned` should be respected.
    """
    if dtype.kind in _TEXT_KINDS:
        return list(_parse_texts(value, dtype))
    if dtype.kind not in "iufc":
        return []
    scalars = []
    for number in _parse_numbers(value, dtype):
        with suppress(ValueError, OverflowError, TypeError), np.errstate(all="ignore"):
            if is_unsigned(attributes or {}, dtype) and 0 <= number < _count_bit_patterns(dtype):
                number = np.array(number, f"u{dtype.itemsize}").view(f"i{dtype.itemsize}").item()
            scalar = np.array(number, dtype)[()]
            # An integer must be exact. A float may be rounded, but must not overflow.
            fits = scalar == number if dtype.kind in "iu" else np.isfinite(scalar) == np.isfinite(number)
            if fits:
                scalars.append(scalar)
    return scalars


def _count_bit_patterns(dtype: np.dtype) -> int:
    """Return how many values an integer dtype has, such as 256 for one byte."""
    return 1 << (8 * dtype.itemsize)


def parse_gdal_nodata(text: object, dtype: np.dtype) -> list[np.number]:
    """Return the values that the text of a `GDAL_NODATA` tag stands for. The first is the literal one."""
    if isinstance(text, str):
        # Some writers use a decimal comma, or print infinity and NaN as Microsoft's C library does.
        text = text.strip(" \0").replace(",", ".").replace("1.#INF", "inf").replace("1.#QNAN", "nan")
    values = parse_attribute_values(text, dtype) if dtype.kind not in _TEXT_KINDS else []
    # The largest float32 is often printed with too few digits to give the same number back.
    if values and dtype.char == "f" and math.isclose(abs(values[0]), _FLOAT32_MAX, rel_tol=1e-5):
        values.append(np.copysign(np.float32(_FLOAT32_MAX), values[0]))
    return values


def _items(value: object) -> list[object]:
    """Return an attribute's values as a flat list of Python objects."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [item for part in value for item in _items(part)]
    return [] if value is None else [value]


def _parse_texts(value: object, dtype: np.dtype) -> Iterator[str | bytes]:
    """Yield an attribute's strings, as `bytes` for an array of bytes and as `str` otherwise.

    JSON has no bytes, so a value for an array of bytes is stored with one Latin-1 character for each byte.
    """
    for item in _items(value):
        with suppress(UnicodeError):
            if isinstance(item, str):
                yield item.encode("latin-1").rstrip(b"\0") if dtype.kind == "S" else item
            elif isinstance(item, bytes):
                yield item.rstrip(b"\0") if dtype.kind == "S" else item.decode()


def _parse_numbers(value: object, dtype: np.dtype) -> list[Any]:
    """Return an attribute's values as Python numbers, leaving out any that is not a number."""
    items = _items(value)
    parsed = [_parse_number(item) if isinstance(item, str | bytes) else item for item in items]
    numbers = [number for number in parsed if isinstance(number, int | float | complex)]
    # xarray stores a complex number as two strings.
    if dtype.kind == "c" and len(numbers) == 2 and all(isinstance(item, str) for item in items):
        return [complex(*numbers)]
    return numbers


def _parse_number(text: str | bytes) -> float | None:
    """Read a number that is written out, or that is xarray's base64 of a little-endian double."""
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return float(text)
    with suppress(ValueError, struct.error):
        number: float = struct.unpack("<d", base64.b64decode(text, validate=True))[0]
        return number
    return None


def _valid_range(attributes: Mapping[str, object], dtype: np.dtype) -> ValidRange | None:
    """Read `valid_range`, or else `valid_min` and `valid_max`. A reversed or unlimited range gives `None`."""
    if dtype.kind not in "iuf":
        return None

    def first_number(name: str, default: float) -> float:
        numbers: list[float] = _parse_numbers(attributes.get(name), dtype)
        return numbers[0] if numbers else default

    limits = _parse_numbers(attributes.get("valid_range"), dtype)
    if len(limits) != 2:
        limits = [first_number("valid_min", -math.inf), first_number("valid_max", math.inf)]
    if dtype.kind != "f" and any(name in attributes for name in PACKING_ATTRIBUTES):
        scale = first_number("scale_factor", 1) or 1  # A scale of zero cannot be divided by.
        offset = first_number("add_offset", 0)
        limits = _packed_limits(limits, scale, offset, dtype)
    unsigned = is_unsigned(attributes, dtype)
    low, high = (_range_limit(limit, dtype, unsigned=unsigned) for limit in limits)
    if (low is None and high is None) or (low is not None and high is not None and low > high):
        return None
    return ValidRange(low, high, is_unsigned=unsigned)


def _packed_limits(limits: list[float], scale: float, offset: float, dtype: np.dtype) -> list[float]:
    """Return the limits of a packed array's valid range in terms of the stored integers.

    CF asks for the limits in those terms, but many files give floats in physical units, which have to be
    packed here. Limits count as packed already if they are integers, or if they are whole-numbered floats
    that packing would move beyond the dtype's range.
    """
    finite = [limit for limit in limits if math.isfinite(limit)]
    if all(isinstance(limit, int) for limit in finite):
        return limits
    packed = sorted(float(np.rint((limit - offset) / scale)) for limit in limits)
    is_beyond_dtype = any(_count_bit_patterns(dtype) < abs(limit) < math.inf for limit in packed)
    return limits if is_beyond_dtype and all(limit == int(limit) for limit in finite) else packed


def _range_limit(limit: float, dtype: np.dtype, *, unsigned: bool) -> float | None:
    """Convert one limit of a valid range for comparison with the data. `None` means that it is no limit."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            rounded = dtype.type(limit)
        return rounded if np.isfinite(rounded) else None
    if not math.isfinite(limit):
        return None
    # With `_Unsigned`, the limit may be stored as a signed integer, just as the data is.
    return limit + _count_bit_patterns(dtype) if unsigned and limit < 0 else limit


# Writing attributes


class MissingValueMetadata(NamedTuple):
    """How a new array declares its missing values.

    Attributes:
        attributes: All of the array's attributes.
        fill_value: The array's zarr fill value.
        warnings: Messages about whatever a reader will see differently from the source.
    """

    attributes: dict[str, Any]
    fill_value: Element | None
    warnings: tuple[str, ...] = ()


def value_for_masked(
    attributes: Mapping[str, object], dtype: np.dtype, format_2_fill: object = None
) -> Element | None:
    """Return what an array stores for a masked element, or `None` if it has no missing value."""
    values: list[Element] = parse_attribute_values(attributes.get(FILL_VALUE), dtype, attributes)
    values += MissingValues.from_attributes(attributes, dtype, format_2_fill=format_2_fill).declared
    if values:
        return values[0]
    if widened_dtype(dtype).kind in "fcmM":
        nan: np.generic = np.array(["NaT" if dtype.kind in "mM" else np.nan], dtype)[0]
        return nan if nan != nan else None  # The smallest floats of ml_dtypes have no NaN.
    return None


def choose_unused_value(data: Array, preferred: Iterable[object]) -> Element | None:
    """Choose a `_FillValue` that the data doesn't hold: a `preferred` value, or else a limit of the dtype.

    The result is `None` if the data holds every candidate, or is not of an integer or float dtype.
    """
    if data.dtype.kind not in "iuf":
        return None
    limits = np.finfo(data.dtype) if data.dtype.kind == "f" else np.iinfo(data.dtype)
    extremes = [limits.max, limits.min] if data.dtype.kind == "u" else [limits.min, limits.max]
    candidates = parse_attribute_values([*preferred, *extremes], data.dtype)
    return next((value for value in candidates if not (data == value).any()), None)


def encode_fill_value_attribute(value: Any, dtype: np.dtype) -> JSON:
    """Return a `_FillValue` as JSON, in the form that xarray reads from format 3."""
    if dtype.kind == "c":
        return [encode_fill_value_attribute(part, np.dtype(float)) for part in (value.real, value.imag)]
    if dtype.kind == "f":
        return base64.b64encode(struct.pack("<d", float(value))).decode()
    return _to_json_value(value)


def _to_json_value(value: Any) -> JSON:
    """Convert a NumPy scalar to a Python value, and bytes to text with one character for each byte."""
    value = value.item() if isinstance(value, np.generic) else value
    return value.decode("latin-1") if isinstance(value, bytes) else value


def declare_from_source(
    attributes: Mapping[str, object], dtype: np.dtype, fill_value: Element | None
) -> MissingValueMetadata:
    """Convert the `_FillValue` and `missing_value` of another library's array to their forms in format 3.

    An array without a fill value also gets its `_FillValue` as the fill value, unless it holds floats.
    """
    result = dict(attributes)
    warnings = []
    if is_extension_dtype(dtype):  # Its attributes are those of a wider type, and cannot serve as fill value.
        widened = declare_from_source(attributes, widened_dtype(dtype), fill_value)
        return MissingValueMetadata(widened.attributes, fill_value, widened.warnings)
    if (declared_fill := result.pop(FILL_VALUE, None)) is not None:
        if values := parse_attribute_values(declared_fill, dtype, attributes):
            result[FILL_VALUE] = encode_fill_value_attribute(values[0], dtype)
            if fill_value is None and dtype.kind != "f":
                fill_value = values[0]
        elif not all(map(_is_nan, _items(declared_fill))):  # NaN on integers declares nothing anyway.
            warnings.append(
                f"the attribute {FILL_VALUE!r} is left out, as {declared_fill!s} is not a value of {dtype}"
            )
    if dtype.kind == "S" and (values := parse_attribute_values(result.get(MISSING_VALUE), dtype)):
        result[MISSING_VALUE] = _one_or_list(values)
    return MissingValueMetadata(result, fill_value, tuple(warnings))


def declare_in_format_3(
    attributes: Mapping[str, object], dtype: np.dtype, fill_value: Element | None, *, fill_is_missing: bool
) -> MissingValueMetadata:
    """Declare missing values for xarray in format 3, where only attributes can do that.

    `_FillValue` holds one value, so any further values are added to `missing_value`.

    Args:
        attributes: The array's attributes.
        dtype: The array's dtype.
        fill_value: The array's zarr fill value, which is returned unchanged.
        fill_is_missing: The array comes from format 2, where xarray masks the fill value.
    """
    result = dict(attributes)
    warnings = []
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
    attributes: Mapping[str, object], dtype: np.dtype, fill_value: Element | None
) -> MissingValueMetadata:
    """Declare missing values for xarray in format 2, where it masks every element equal to the fill value.

    `_FillValue` becomes the fill value. Without that attribute, the array keeps its fill value only if that
    is missing anyway, since xarray would otherwise hide valid data.
    """
    result = dict(attributes)
    if values := parse_attribute_values(attributes.get(FILL_VALUE), dtype, attributes):
        del result[FILL_VALUE]
        return MissingValueMetadata(result, values[0])
    missing_values = parse_attribute_values(attributes.get(MISSING_VALUE), dtype, attributes)
    is_missing_anyway = dtype.kind != "S" and fill_value in missing_values
    is_nan = dtype.kind in "fcmM" and _is_nan(fill_value)
    return MissingValueMetadata(result, fill_value if is_nan or is_missing_anyway else None)


def drop_nan_missing_value(attributes: Mapping[str, JSON]) -> tuple[JSONObject, list[str]]:
    """Remove NaN from `missing_value`, because JSON has no NaN and xarray fails on the text `"NaN"`.

    Returns:
        The new attributes, and a list that holds a warning if anything was removed.
    """
    result = dict(attributes)
    items = _items(attributes.get(MISSING_VALUE))
    others = [item for item in items if not _is_nan(item)]
    if len(others) == len(items):
        return result, []
    del result[MISSING_VALUE]
    if others:
        result[MISSING_VALUE] = _one_or_list(others)
    warning = f"NaN is left out of the attribute {MISSING_VALUE!r}, as JSON lacks it: NaN stays missing"
    return result, [warning]


def _one_or_list(values: Iterable[object]) -> JSON:
    """Return values as an attribute holds them: a single value by itself, and several as a list."""
    json_values: list[JSON] = list(map(_to_json_value, values))
    return json_values[0] if len(json_values) == 1 else json_values


def move_text_fill_value(encoding: dict[str, object]) -> None:
    """Move `_FillValue` to `missing_value` in the xarray encoding of a text variable, in place.

    xarray cannot write the `_FillValue` of text to format 3.

    Raises:
        ConfigError: The value is non-empty bytes, which xarray cannot mask in format 3 either way.
    """
    value = encoding.pop(FILL_VALUE, None)
    if isinstance(value, str):
        encoding[MISSING_VALUE] = str(value)
    elif value:
        raise ConfigError(f"xarray cannot mask bytes in format 3: remove the {FILL_VALUE} {value!r}")
