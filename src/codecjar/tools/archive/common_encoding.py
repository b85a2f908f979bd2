"""Chooses one encoding for a variable whose sources have several, such that no value changes."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from codecjar.core.missing_values import ENCODING_ATTRIBUTES, VALID_RANGE_ATTRIBUTES, netcdf_default_fill
from codecjar.errors import ConfigError
from codecjar.sources.variables import SourceVariable
from codecjar.tools.archive.encoding import ValueEncoding
from codecjar.tools.archive.open_source import ArchiveVariable
from codecjar.tools.archive.time_units import UNIT_LENGTHS, TimeSpan
from codecjar.tools.dataset.datetimes import MAX_COUNT, get_unit_length

_LONGER_DATETIME_UNITS = "ns", "us", "ms", "s"
"""What to try, in this order, if the finest unit of the sources has too short a range."""


class SourceEncodings(NamedTuple):
    """How the sources store one variable.

    Attributes:
        path: The variable's path.
        first: The variable in the first source.
        encodings: The distinct encodings of all the sources.
        time_spans: For each source that has any times, its name and those times.
    """

    path: str
    first: ArchiveVariable
    encodings: Collection[ValueEncoding]
    time_spans: Sequence[tuple[str, TimeSpan]]

    @property
    def time_span(self) -> TimeSpan | None:
        """The times in all the sources, if the variable has any."""
        spans = [span for _, span in self.time_spans]
        return functools.reduce(TimeSpan.merge, spans) if spans else None

    @property
    def agree(self) -> bool:
        return all(map(self.first.encoding.has_same_numbers, self.encodings))


def choose_common_encoding(variable: SourceEncodings, *, must_unpack: bool = False) -> ArchiveVariable:
    """Return the first source's variable, changed so that it can hold the values of all the sources.

    It keeps its packing if the sources agree on that, unless `must_unpack` is true. For times that need new
    units, use `choose_common_time_encoding` instead.

    Raises:
        ConfigError: NumPy's dates or durations are too fine and too far apart for 64 bits.
    """
    first, encodings = variable.first, variable.encodings
    if variable.agree and not must_unpack:
        if len({encoding.missing.valid_range for encoding in encodings}) == 1:
            return first
        attributes = _without(first.array.attributes, VALID_RANGE_ATTRIBUTES)
        return _with_array(first, replace(first.array, attributes=attributes | _widest_range(encodings)))

    dtype = functools.reduce(np.promote_types, (encoding.physical_dtype for encoding in encodings))
    if dtype.kind in "mM":
        dtype = _choose_datetime_dtype(variable, dtype)
    if dtype.kind not in "biuf":  # Text and the like keep the missing values of the first source.
        return _with_array(first, replace(first.array, dtype=dtype))
    attributes = _without(first.array.attributes, {*ENCODING_ATTRIBUTES, "dtype"})
    attributes |= _widest_range(encodings, unpacked=True)
    if any(encoding.missing.declared for encoding in encodings):
        if dtype.kind in "iu" and dtype.itemsize == 8:  # No float holds all of these integers.
            attributes["_FillValue"] = _choose_integer_fill_value(encodings, dtype)
        else:  # The missing values become NaN.
            dtype = np.promote_types(dtype, np.float32)
    if dtype.kind == "f":
        attributes["_FillValue"] = math.nan
    return _with_array(first, replace(first.array, dtype=dtype, attributes=attributes, fill_value=None))


def _choose_integer_fill_value(encodings: Collection[ValueEncoding], dtype: np.dtype) -> int:
    """Return one `_FillValue` for 64-bit integers, whose sources have different missing values or dtypes.

    One source's missing value, such as -1, may be data in another. So unless all the sources share one, this
    is netCDF's default fill value. That lies next to a limit of the dtype, where real data hardly ever does.
    """
    declared = [
        set(encoding.to_physical(np.array(encoding.missing.declared, encoding.dtype)).tolist())
        for encoding in encodings
    ]
    shared: set[int] = set.intersection(*declared)
    return min(shared) if shared else int(np.array(netcdf_default_fill(dtype)))


def _choose_datetime_dtype(variable: SourceEncodings, finest: np.dtype) -> np.dtype:
    """Return the `finest` of the sources' time dtypes, or a coarser one if only that holds all the times."""
    span = variable.time_span
    if span is None or max(-span.earliest, span.latest) <= MAX_COUNT * get_unit_length(finest):
        return finest
    for unit in _LONGER_DATETIME_UNITS:
        dtype = np.dtype(f"{finest.kind}8[{unit}]")
        length = get_unit_length(dtype)
        is_exact = span.earliest % length == 0 and span.step % length == 0
        if is_exact and max(-span.earliest, span.latest) <= MAX_COUNT * length:
            return dtype
    raise _times_do_not_fit_error(variable)


def _times_do_not_fit_error(variable: SourceEncodings) -> ConfigError:
    extent = ""
    if variable.time_spans:
        _, earliest = min((span.earliest, name) for name, span in variable.time_spans)
        _, latest = max((span.latest, name) for name, span in variable.time_spans)
        extent = f", from the earliest in {earliest} to the latest in {latest}"
    return ConfigError(
        f"the sources have different units for {variable.path or 'the array'}, and no 64-bit number holds "
        f"all their times exactly{extent}: round the times, or give the sources the same units"
    )


def choose_common_time_encoding(family: Sequence[SourceEncodings]) -> list[ArchiveVariable]:
    """Do as `choose_common_encoding` for a time coordinate and its bounds, which must share their units.

    The first source's units and dtypes are kept if they hold every time exactly. Otherwise the times become
    64-bit integers since the same epoch, in the longest unit that suits them all.

    Raises:
        ConfigError: The times are too fine and too far apart for 64 bits.
    """
    if all(member.agree for member in family):
        return list(map(choose_common_encoding, family))
    if all(map(_fits_first_encoding, family)):
        return [member.first for member in family]
    spans = [span for member in family if (span := member.time_span) is not None]
    first_units = family[0].first.encoding.time_units
    assert first_units is not None
    for units in map(first_units.with_unit, UNIT_LENGTHS):
        if all(span.fits(units, np.dtype(np.int64)) for span in spans):
            break
    else:
        raise _times_do_not_fit_error(family[0])
    inherited = {"units": units.text, "calendar": first_units.calendar}
    variables = []
    for first in (member.first for member in family):
        attributes = _without(first.array.attributes, {*ENCODING_ATTRIBUTES, "actual_range"})
        if "units" in attributes:
            attributes["units"] = units.text
        array = replace(first.array, dtype=np.dtype(np.int64), attributes=attributes, fill_value=None)
        variables.append(replace(first, array=array, encoding=ValueEncoding.of(array, inherited)))
    return variables


def _fits_first_encoding(variable: SourceEncodings) -> bool:
    """Say whether the first source's encoding can hold the times of all the sources, and any missing ones."""
    first, span = variable.first.encoding, variable.time_span
    assert first.time_units is not None
    may_be_missing = any(encoding.missing.declared for encoding in variable.encodings)
    if (
        first.packing.is_packed
        or first.missing.valid_range
        or (may_be_missing and first.masked_value is None)
    ):
        return False
    if span is None:
        return True
    sentinels = first.time_units.to_instants(np.array(first.missing.declared, first.dtype))
    is_clear_of_sentinels = not any(span.earliest <= sentinel <= span.latest for sentinel in sentinels)
    return is_clear_of_sentinels and span.fits(first.time_units, first.dtype)


def _widest_range(encodings: Collection[ValueEncoding], *, unpacked: bool = False) -> dict[str, object]:
    """Return the attributes for a valid range that includes the valid ranges of all the encodings."""
    ends: list[float] = []
    for encoding in encodings:
        valid = encoding.missing.valid_range
        if valid is None:
            return {}
        limits = [
            -math.inf if valid.low is None else valid.low,
            math.inf if valid.high is None else valid.high,
        ]
        if unpacked and encoding.packing.is_packed:
            packing = replace(encoding.packing, is_unsigned=False)  # The limits are unsigned already.
            limits = packing.to_physical(np.array(limits), encoding.physical_dtype.type).tolist()
        ends += [limit.item() if isinstance(limit, np.generic) else limit for limit in limits]
    limits_by_name = {"valid_min": min(ends), "valid_max": max(ends)}
    return {name: limit for name, limit in limits_by_name.items() if math.isfinite(limit)}


def _without(attributes: Mapping[str, object], names: Collection[str]) -> dict[str, object]:
    return {name: value for name, value in attributes.items() if name not in names}


def _with_array(variable: ArchiveVariable, array: SourceVariable) -> ArchiveVariable:
    encoding = ValueEncoding.of(array, {}, has_float32_packing=variable.encoding.physical_dtype == np.float32)
    encoding = replace(encoding, time_units=variable.encoding.time_units)
    return replace(variable, array=array, encoding=encoding)
