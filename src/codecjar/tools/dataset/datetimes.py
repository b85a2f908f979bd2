"""Exact arithmetic on NumPy's `datetime64` and `timedelta64` values of different units.

NumPy converts both sides to the finer unit, whose range may be too short: nanoseconds end in the year 2262.
Depending on its version, NumPy then raises `OverflowError` or silently gives another date. So this module
counts in Python integers of attoseconds, which is NumPy's finest unit. Dates count from the start of 1970.
"""

import numpy as np

from codecjar.core.value_checks import absolute_difference
from codecjar.spec import Array

_SECOND = 10**18
_DAY = 86400 * _SECOND
_AVERAGE_YEAR = 31_556_952 * _SECOND
_UNIT_LENGTHS = {
    "Y": _AVERAGE_YEAR,
    "M": _AVERAGE_YEAR // 12,
    "W": 7 * _DAY,
    "D": _DAY,
    "h": 3600 * _SECOND,
    "m": 60 * _SECOND,
    "s": _SECOND,
    "ms": 10**15,
    "us": 10**12,
    "ns": 10**9,
    "ps": 10**6,
    "fs": 10**3,
    "as": 1,
    "generic": 1,
}
MAX_COUNT = 2**63 - 1
"""A dtype holds up to this many of its units, with either sign. The one number that remains is NaT."""


def get_unit_length(dtype: np.dtype) -> int:
    """Return the attoseconds in a dtype's unit. For months and years, that is an average."""
    unit, count = np.datetime_data(dtype)
    return count * _UNIT_LENGTHS[unit]


def to_attoseconds(values: Array) -> Array:
    """Return 1-d dates or durations as an array of Python integers. NaT gives 0."""
    if _counts_calendar_months(values.dtype):
        values = values.astype("M8[D]")
    counts = np.where(np.isnat(values), 0, values.astype(np.int64))
    return np.asarray(counts.astype(object) * get_unit_length(values.dtype))


def convert_unit(values: Array, dtype: np.dtype) -> Array:
    """Return 1-d values in another unit, rounded down. Those beyond its range become its nearest end."""
    if _is_within_range(values, dtype):
        return values.astype(dtype)
    counts = np.clip(to_attoseconds(values) // get_unit_length(dtype), -MAX_COUNT, MAX_COUNT)
    converted: Array = counts.astype(np.int64).astype(dtype)
    converted[np.isnat(values)] = "NaT"
    return converted


def measure_distances(first: Array, second: Array) -> Array:
    """Return how far apart the values of two arrays are, as floats in the finer of their units."""
    common = np.promote_types(first.dtype, second.dtype)
    if _is_within_range(first, common) and _is_within_range(second, common):
        return absolute_difference(first.astype(common), second.astype(common)).astype(np.float64)
    distances = np.abs(to_attoseconds(first.reshape(-1)) - to_attoseconds(second.reshape(-1)))
    return np.asarray(distances / get_unit_length(common), np.float64).reshape(first.shape)


def _is_within_range(values: Array, dtype: np.dtype) -> bool:
    """Say whether NumPy can convert the values to a dtype without an overflow."""
    if values.dtype == dtype:
        return True
    present = values[~np.isnat(values)]
    if not present.size:
        return True
    extremes = to_attoseconds(present[[present.argmin(), present.argmax()]])
    return bool(np.abs(extremes).max() <= MAX_COUNT * get_unit_length(dtype))


def _counts_calendar_months(dtype: np.dtype) -> bool:
    """Say whether a dtype holds dates as whole months or years, which differ in length."""
    return dtype.kind == "M" and np.datetime_data(dtype)[0] in ("Y", "M")
