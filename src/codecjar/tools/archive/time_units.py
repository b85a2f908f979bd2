"""CF's units of time, such as "hours since 2000-01-01", and exact conversion between them.

An *instant* is a Python integer: the nanoseconds since the start of day 0 of the calendar. Arrays of instants
have the object dtype, since they don't fit 64 bits. For a duration, the instant is just its length.

A variable with one of NumPy's time dtypes has no such units. Its instants are the attoseconds of
`dataset.datetimes`. The two kinds never meet, since the scan refuses to join such dtypes with numbers.
"""

import datetime
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from codecjar import _zarr_compat as compat
from codecjar._libraries import import_library
from codecjar.core.value_checks import integer_range
from codecjar.spec import Array

_SECOND = 10**9
_DAY = 86400 * _SECOND
UNIT_LENGTHS = {
    "days": _DAY,
    "hours": 3600 * _SECOND,
    "minutes": 60 * _SECOND,
    "seconds": _SECOND,
    "milliseconds": 10**6,
    "microseconds": 10**3,
    "nanoseconds": 1,
}
"""The nanoseconds in each unit that xarray reads, from the longest unit to the shortest."""
_UNIT_ABBREVIATIONS = {
    "days": ("d",),
    "hours": ("h", "hr", "hrs"),
    "minutes": ("min", "mins"),
    "seconds": ("s", "sec", "secs"),
    "milliseconds": ("ms", "msec", "msecs", "millisec", "millisecs"),
    "microseconds": ("us", "microsec", "microsecs"),
    "nanoseconds": ("ns",),
}
_UNIT_LENGTH_BY_NAME = {
    name: length
    for unit, length in UNIT_LENGTHS.items()
    for name in (unit, unit.removesuffix("s"), *_UNIT_ABBREVIATIONS[unit])
}
_CALENDAR_ALIASES = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_GREGORIAN_CALENDARS = {"standard", "proleptic_gregorian"}
_GREGORIAN_REFORM = 2_299_161 * _DAY
"""15 October 1582. From then on, the two Gregorian calendars give an instant the same date."""
_MAX_FORMATTED_DAY = 10**8
"""cftime overflows on much later days, such as an undeclared fill value of 1e20 would give."""
_REFERENCE_DATE = re.compile(
    r"(?P<year>[+-]?\d+)-(?P<month>\d\d?)-(?P<day>\d\d?)"
    r"(?:(?:T| +)(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?(?:\.\d*)?))?)?)?"
    r"(?: +00?:00)?"  # This is how the files of the ARM programme write UTC.
    r" *(?:Z|UTC|GMT)? *(?:(?P<zone_sign>[+-])(?P<zone_hour>\d\d?)(?::?(?P<zone_minute>\d\d))?)?"
)


@dataclass(frozen=True)
class TimeUnits:
    """How numbers stand for dates or durations. Units are equal if they give each number the same instant.

    Attributes:
        unit_length: The nanoseconds in one unit.
        epoch: The instant that the number 0 stands for.
        calendar: The calendar's usual name, or `None` for durations.
        text: The attribute `units`.
    """

    unit_length: int
    epoch: int
    calendar: str | None = field(compare=False)
    text: str = field(compare=False)

    @classmethod
    def of(cls, attributes: Mapping[str, object]) -> "TimeUnits | None":
        """Read a variable's attributes. The result is `None` unless they give its numbers an exact time.

        Months and years have no fixed length, so their numbers count as ordinary numbers with other units.
        """
        text = str(attributes.get("units")).strip()
        if str(attributes.get("dtype")).startswith("timedelta64"):  # This is how xarray marks durations.
            unit_length = _UNIT_LENGTH_BY_NAME.get(text)
            return None if unit_length is None else cls(unit_length, 0, None, text)
        return _parse_date_units(text, get_calendar(attributes)) if " since " in text.lower() else None

    def with_unit(self, unit: str) -> Self:
        """Return units with the same epoch, that count in one of `UNIT_LENGTHS`."""
        text = " ".join([unit, *self.text.split(maxsplit=1)[1:]])
        return replace(self, unit_length=UNIT_LENGTHS[unit], text=text)

    def has_same_dates(self, other: "TimeUnits", earliest: int | None) -> bool:
        """Say whether both calendars agree on the date of every instant from `earliest` on."""
        if {self.calendar, other.calendar} == _GREGORIAN_CALENDARS:
            return earliest is None or earliest >= _GREGORIAN_REFORM
        return self.calendar == other.calendar

    def to_instants(self, numbers: Array) -> Array:
        """Return the instants for a 1-d array of finite numbers.

        A float can rarely hold a time exactly: one hour is 0.041666... days. So it stands for the roundest
        instant, in whole seconds, milliseconds or microseconds, that lies within its last bit.
        """
        if numbers.dtype.kind != "f":
            return np.asarray(numbers.astype(object) * self.unit_length + self.epoch)
        numbers = numbers.astype(np.float64)
        whole_units = np.trunc(numbers)
        instants = np.array(list(map(int, whole_units.tolist())), object) * self.unit_length + self.epoch
        if np.array_equal(whole_units, numbers):
            return np.asarray(instants)
        remainders = (numbers - whole_units) * self.unit_length
        tolerance = np.spacing(np.abs(numbers)) * self.unit_length
        # Only cftime reads the other calendars, and it resolves microseconds.
        finest = 1 if self.calendar in (None, *_GREGORIAN_CALENDARS) else 10**3
        rounded = np.rint(remainders / finest) * finest
        for resolution in 10**3, 10**6, _SECOND:
            candidates = np.rint(remainders / resolution) * resolution
            rounded = np.where(np.abs(candidates - remainders) <= tolerance, candidates, rounded)
        return np.asarray(instants + rounded.astype(np.int64).astype(object))

    def to_numbers(self, instants: Array, *, as_integers: bool) -> Array:
        """Return the numbers nearest to some instants: as float64, or else as int64 within its range."""
        elapsed = instants - self.epoch
        if not as_integers:
            return np.asarray(elapsed / self.unit_length, np.float64)
        nearest = (elapsed + self.unit_length // 2) // self.unit_length
        return np.asarray(np.clip(nearest, *integer_range(np.dtype(np.int64))), np.int64)

    def format_instant(self, instant: int) -> str:
        """Return an instant as a date and time, or as a duration."""
        if self.calendar is None:
            return f"{instant / _SECOND} seconds"
        day, nanoseconds = divmod(instant, _DAY)
        if abs(day) > _MAX_FORMATTED_DAY:
            return "a time beyond any calendar"
        with compat.ignore_warnings(UserWarning):  # cftime warns about years before 1.
            date = import_library("cftime", "netcdf").datetime.fromordinal(day, calendar=self.calendar)
        time = datetime.datetime.min + datetime.timedelta(microseconds=nanoseconds // 1000)
        return f"{date.year:04}-{date.month:02}-{date.day:02} {time.time()}"


def get_calendar(attributes: Mapping[str, object]) -> str:
    """Return the usual name of a variable's calendar."""
    name = str(attributes.get("calendar", "standard")).strip().lower()
    return _CALENDAR_ALIASES.get(name, name)


@lru_cache(256)
def _parse_date_units(text: str, calendar: str) -> TimeUnits | None:
    unit, reference = re.split(r" +since +", text, maxsplit=1, flags=re.IGNORECASE)
    unit_length = _UNIT_LENGTH_BY_NAME.get(unit.lower())
    if calendar == "360_day" and unit.lower() in ("month", "months"):
        unit_length = 30 * _DAY
    match = _REFERENCE_DATE.fullmatch(reference)
    if unit_length is None or match is None:
        return None
    fields = match.groupdict("0")
    cftime = import_library("cftime", "netcdf")
    try:
        with compat.ignore_warnings(UserWarning):  # cftime warns about years before 1.
            date = cftime.datetime(
                *(int(fields[name]) for name in ("year", "month", "day")), calendar=calendar
            )
            day = date.toordinal()
    except ValueError:  # The calendar is unknown, or lacks this date.
        return None
    zone_minutes = 60 * int(fields["zone_hour"]) + int(fields["zone_minute"])
    minutes = 60 * int(fields["hour"]) + int(fields["minute"])
    minutes += zone_minutes if fields["zone_sign"] == "-" else -zone_minutes
    seconds = 60 * minutes + Fraction(fields["second"])
    return TimeUnits(unit_length, int(day) * _DAY + round(seconds * _SECOND), calendar, text)


class TimeSpan(NamedTuple):
    """A summary of some instants, from which to tell whether given units can hold them all.

    Attributes:
        earliest: The first instant.
        latest: The last instant.
        step: The longest duration that divides the distance between any two instants, or 0 if all are equal.
    """

    earliest: int
    latest: int
    step: int

    @classmethod
    def of(cls, instants: Array) -> Self:
        """Summarise a 1-d array of instants that is not empty."""
        earliest = instants.min()
        return cls(earliest, instants.max(), math.gcd(*(instants - earliest).tolist()))

    def merge(self, other: "TimeSpan") -> "TimeSpan":
        step = math.gcd(self.step, other.step, self.earliest - other.earliest)
        return TimeSpan(min(self.earliest, other.earliest), max(self.latest, other.latest), step)

    def fits(self, units: TimeUnits, dtype: np.dtype) -> bool:
        """Say whether each instant, in these units, is a number that the dtype holds with no rounding."""
        low, high = (Fraction(each - units.epoch, units.unit_length) for each in (self.earliest, self.latest))
        denominator = math.lcm(low.denominator, Fraction(self.step, units.unit_length).denominator)
        if dtype.kind != "f":
            lowest, highest = integer_range(dtype)
            return denominator == 1 and lowest < low and high <= highest
        is_binary_fraction = denominator.bit_count() == 1
        return is_binary_fraction and max(-low, high) * denominator <= 2 << int(np.finfo(dtype).nmant)
