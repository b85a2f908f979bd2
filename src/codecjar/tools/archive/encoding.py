"""`ValueEncoding`: how a variable's stored numbers stand for its values, and conversion between encodings."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from codecjar._types import Element
from codecjar.core.missing_values import ENCODING_ATTRIBUTES, MissingValues, value_for_masked
from codecjar.core.value_checks import integer_range
from codecjar.sources.variables import SourceVariable
from codecjar.spec import Array, Shape
from codecjar.tools.archive.time_units import TimeUnits
from codecjar.tools.dataset.cf import CFEncoding, absolute_errors
from codecjar.tools.dataset.datetimes import convert_unit, to_attoseconds

_SLAB_ELEMENTS = 1 << 16
"""Values are converted this many at a time, which keeps the temporary arrays small."""
_RELEVANT_ATTRIBUTES = *ENCODING_ATTRIBUTES, "units", "calendar", "dtype"
_NOT_A_TIME = np.iinfo(np.int64).min
"""What xarray stores for a missing date or duration, without declaring it."""


class UnstorableValue(Exception):
    """An encoding cannot hold a value. The caller knows which source the value is from, and reports it.

    Attributes:
        index: The value's index in the array that was being converted.
        reason: Why it cannot be stored, worded to follow "which".
    """

    def __init__(self, index: Shape, reason: str) -> None:
        super().__init__(index, reason)
        self.index = index
        self.reason = reason


@dataclass(frozen=True)
class ValueEncoding:
    """How one variable of one source is stored, as the CF conventions describe it.

    Attributes:
        dtype: The stored dtype, in this machine's byte order.
        packing: The scale and the offset.
        missing: The missing values, apart from NaN.
        time_units: The units, if the values are dates or durations.
        physical_dtype: The dtype of the values after unpacking.
        masked_value: What to store for a missing value, or `None` if there is no way to store one.
    """

    dtype: np.dtype
    packing: CFEncoding
    missing: MissingValues
    time_units: TimeUnits | None
    physical_dtype: np.dtype
    masked_value: Element | None = field(compare=False)

    @staticmethod
    def of(
        variable: SourceVariable, inherited: Mapping[str, object], *, has_float32_packing: bool = False
    ) -> "ValueEncoding":
        """Read a variable's encoding.

        Args:
            variable: The variable, with its attributes as JSON.
            inherited: If the variable holds bounds, the units and the calendar of its coordinate.
            has_float32_packing: Its scale and offset were float32 before they became JSON.
        """
        attributes = {**inherited, **variable.attributes}
        relevant = {name: attributes[name] for name in _RELEVANT_ATTRIBUTES if name in attributes}
        return _parse_encoding(
            json.dumps(relevant),
            variable.dtype,
            bool(variable.dimensions),
            variable.is_netcdf,
            has_float32_packing,
        )

    def has_same_numbers(self, other: "ValueEncoding") -> bool:
        """Say whether each stored number means the same in both encodings, apart from their valid ranges."""
        return (
            self.dtype == other.dtype
            and self.packing == other.packing
            and self.time_units == other.time_units
            and self.missing.declared == other.missing.declared
        )

    def missing_mask(self, stored: Array) -> Array:
        """Return a mask of the values that xarray shows as NaN or NaT."""
        mask = self.missing.explicit_mask(stored)
        if self.time_units is not None and self.dtype == np.int64:
            mask |= stored == _NOT_A_TIME
        return mask

    def to_physical(self, stored: Array) -> Array:
        with np.errstate(all="ignore"):
            return self.packing.to_physical(stored, self.physical_dtype.type)

    @property
    def has_times(self) -> bool:
        """Whether the values are dates or durations, either by their units or by their dtype."""
        return self.time_units is not None or self.dtype.kind in "mM"

    def has_time_mask(self, stored: Array) -> Array:
        """Return a mask of the numbers that stand for an instant, in a variable that has times."""
        is_missing = self.missing_mask(stored) | self.missing.implicit_mask(stored)
        return np.asarray(np.isfinite(stored) & ~is_missing)

    def to_instants(self, stored: Array) -> Array:
        """Return the instants (see `time_units`) for 1-d values. A missing one gives an arbitrary instant."""
        if self.time_units is None:
            return to_attoseconds(stored)
        physical = self.to_physical(stored)
        return self.time_units.to_instants(np.where(self.has_time_mask(stored), physical, 0))

    def format_value(self, stored: Array, index: Shape) -> str:
        """Return one value as its user knows it: unpacked, and with its date if it is a time."""
        element = np.array([stored[index]], stored.dtype)
        if self.missing_mask(element)[0]:
            return "a missing value"
        (value,) = self.to_physical(element)
        if self.time_units is None or not self.has_time_mask(element)[0]:
            return repr(str(value)) if self.dtype.kind in "UT" else str(value)
        date = self.time_units.format_instant(self.to_instants(element)[0])
        return f"{date} ({value!s} {self.time_units.text})"


@lru_cache(256)
def _parse_encoding(
    attributes_text: str,
    dtype: np.dtype,
    has_dimension_names: bool,
    is_netcdf: bool,
    has_float32_packing: bool,
) -> ValueEncoding:
    """Do the work of `ValueEncoding.of`. It is cached, as most files have the same encodings."""
    attributes = json.loads(attributes_text)
    dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
    packing = CFEncoding.of(attributes, dtype)
    physical_dtype = np.dtype(f"u{dtype.itemsize}") if packing.is_unsigned else dtype
    if packing.is_packed:  # xarray and netCDF4 unpack in the precision of the attributes, if that is enough.
        physical_dtype = np.dtype("f4" if has_float32_packing and np.can_cast(dtype, np.float32) else "f8")
    missing = MissingValues.from_attributes(
        attributes, dtype, has_dimension_names=has_dimension_names, is_netcdf=is_netcdf
    )
    time_units = TimeUnits.of(attributes) if dtype.kind in "iuf" else None
    masked_value = value_for_masked(attributes, dtype)
    if masked_value is None and time_units is not None and dtype == np.int64:
        masked_value = np.int64(_NOT_A_TIME)
    return ValueEncoding(
        dtype=dtype,
        packing=packing,
        missing=replace(missing, declared=tuple(value for value in missing.declared if value == value)),
        time_units=time_units,
        physical_dtype=physical_dtype,
        masked_value=masked_value,
    )


def decoded_errors(
    first: Array, first_encoding: ValueEncoding, second: Array, second_encoding: ValueEncoding
) -> Array:
    """Return how far apart the values of two 1-d arrays are, in the physical units of the second.

    A difference that is only the rounding of unpacking counts as zero. The result is meaningless for missing
    values, which the caller must mask.
    """
    first_packing, second_packing = first_encoding.packing, second_encoding.packing
    if second_encoding.time_units is not None and first_encoding.time_units != second_encoding.time_units:
        nanoseconds = first_encoding.to_instants(first) - second_encoding.to_instants(second)
        return np.asarray(np.abs(nanoseconds) / second_encoding.time_units.unit_length, np.float64)
    if first_packing == second_packing:
        return absolute_errors(first, first_packing, second, second_packing)
    physical = first_encoding.to_physical(first)
    errors = absolute_errors(physical, CFEncoding(), second, second_packing)
    if second_packing.is_packed:
        floats = physical if physical.dtype.kind == "f" else physical.astype(np.float64)
        errors[second_packing.unpacks_to(second, floats)] = 0
    return errors


def recode(
    values: Array, source: ValueEncoding, target: ValueEncoding, max_error: float = 0
) -> tuple[Array, float]:
    """Return the numbers that stand for the same values in another encoding, and the largest change.

    Raises:
        UnstorableValue: A value would change by more than `max_error`, or would start or stop being missing.
    """
    if source.has_same_numbers(target) and source.missing.valid_range == target.missing.valid_range:
        return values, 0.0
    flat = values.reshape(-1)
    result = np.empty(flat.shape, target.dtype)
    largest_error = 0.0
    for start in range(0, flat.size, _SLAB_ELEMENTS):
        slab = slice(start, start + _SLAB_ELEMENTS)
        try:
            result[slab], error = _recode_slab(flat[slab], source, target, max_error)
        except UnstorableValue as problem:
            index = np.unravel_index(start + problem.index[0], values.shape)
            raise UnstorableValue(tuple(map(int, index)), problem.reason) from None
        largest_error = max(largest_error, error)
    return result.reshape(values.shape), largest_error


@np.errstate(all="ignore")
def _recode_slab(
    values: Array, source: ValueEncoding, target: ValueEncoding, max_error: float
) -> tuple[Array, float]:
    stored = _nearest_numbers(values, source, target)
    errors = decoded_errors(values, source, stored, target)

    # A default fill value or an invalid number keeps its number if that leaves it missing, or if the target
    # cannot mark it. Otherwise it becomes the target's missing value.
    is_implicit = source.missing.implicit_mask(values)
    may_keep_number = target.missing.implicit_mask(stored) | (target.masked_value is None)
    is_masked = source.missing_mask(values) | (is_implicit & ~(may_keep_number & (errors == 0)))
    errors[is_masked] = 0
    if (is_changed := errors > max_error).any():
        raise UnstorableValue((int(is_changed.argmax()),), _explain_error(errors[is_changed][0], target))

    becomes_missing = target.missing_mask(stored)
    if target.missing.valid_range is not None:
        becomes_missing |= target.missing.valid_range.excludes(stored)
    becomes_missing &= ~(is_masked | is_implicit)
    if becomes_missing.any():
        reason = "the target would take for a missing value, by its _FillValue, missing_value or valid range"
        raise UnstorableValue((int(becomes_missing.argmax()),), reason)

    if is_masked.any():
        if target.masked_value is None:
            reason = f"the target cannot hold, as it has no _FillValue for its {target.dtype}"
            raise UnstorableValue((int(is_masked.argmax()),), reason)
        stored[is_masked] = target.masked_value
    return stored, float(errors.max())


def _nearest_numbers(values: Array, source: ValueEncoding, target: ValueEncoding) -> Array:
    """Return, as a new array, the target's numbers that come nearest to the values."""
    if target.dtype.kind in "mM":
        return convert_unit(values, target.dtype)
    packing = target.packing
    if target.time_units is not None and source.time_units != target.time_units:
        as_integers = target.physical_dtype.kind != "f"
        numbers = target.time_units.to_numbers(source.to_instants(values), as_integers=as_integers)
    elif source.packing == packing and source.dtype == target.dtype:
        return values.astype(target.dtype)
    else:
        numbers = source.to_physical(values)
    if packing.is_packed:
        numbers = (numbers.astype(np.float64) - packing.offset) / packing.scale
    if target.dtype.kind not in "iu":
        return numbers.astype(target.dtype)
    integer_dtype = _integer_dtype(target)
    if numbers.dtype.kind == "f":
        numbers = np.clip(np.rint(np.nan_to_num(numbers.astype(np.float64))), *integer_range(integer_dtype))
    return numbers.astype(integer_dtype).view(target.dtype)


def _integer_dtype(encoding: ValueEncoding) -> np.dtype:
    """Return the dtype that an encoding's integers really have, which `_Unsigned` may change."""
    return np.dtype(f"u{encoding.dtype.itemsize}") if encoding.packing.is_unsigned else encoding.dtype


def _explain_error(error: float, target: ValueEncoding) -> str:
    """Say why the nearest number of an encoding is `error` away from a value, and what to do about it."""
    if target.time_units is not None:
        return f"the target's {target.dtype} in {target.time_units.text} cannot hold exactly"
    packing = target.packing
    if target.dtype.kind in "iu" and error > abs(packing.scale) * 0.500001:
        low, high = sorted(
            end * packing.scale + packing.offset for end in integer_range(_integer_dtype(target))
        )
        return f"lies outside the range of the target's {target.dtype}, from {low:.8g} to {high:.8g}"
    if target.dtype.kind in "iu":
        return (
            f"the target's {target.dtype} would change by {error:.4g}, as it has steps of "
            f"{abs(packing.scale):.8g}. To allow that, give a max_error of at least half a step"
        )
    if np.isfinite(error) and target.dtype.kind in "fc":
        return (
            f"the target's {target.dtype} would change by {error:.4g}. To allow that, give a larger max_error"
        )
    return f"the target's {target.dtype} cannot hold"
