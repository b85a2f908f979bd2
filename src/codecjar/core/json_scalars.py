"""Numbers in a codec's configuration, written the way that format 3 writes a fill value.

JSON has no NaN or infinity, so these are the strings `"NaN"`, `"Infinity"` and `"-Infinity"`. A float may
also be given by its bits, as in `"0x7fc00000"`.
"""

import math
import re
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from codecjar.core.value_checks import integer_range

Scalar: TypeAlias = int | float | str

_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_HEX_FLOAT = re.compile(r"0x([0-9a-f]{4}|[0-9a-f]{8}|[0-9a-f]{16})")
"""The bits of a float16, a float32 or a float64."""


def to_json_scalar(value: object) -> Scalar:
    """Normalise a number, or a string that stands for one, so that equal numbers are stored alike.

    A whole float becomes an integer, up to 2**53, beyond which a float64 no longer holds every integer.

    Raises:
        ValueError: `value` is not a number.
    """
    if isinstance(value, str):
        if _HEX_FLOAT.fullmatch(value.lower()):
            bits = bytes.fromhex(value[2:])
            value = np.frombuffer(bits, f">f{len(bits)}").item()
        else:
            with suppress(ValueError):
                return int(value)
            value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"{value!r} is not a number")
    if isinstance(value, int):
        return value
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    return int(value) if value.is_integer() and abs(value) <= 2**53 else value


def to_numpy_scalar(dtype: np.dtype, value: Scalar) -> np.number | None:
    """Convert a result of `to_json_scalar` to a scalar of `dtype`, or return `None` if it doesn't fit.

    For a float dtype the number is rounded, and fails to fit only if it overflows.
    """
    number = _NON_FINITE[value] if isinstance(value, str) else value
    if dtype.kind != "f":
        low, high = integer_range(dtype)
        return dtype.type(number) if low <= number <= high and number == int(number) else None
    with suppress(OverflowError), np.errstate(over="ignore"):
        rounded: np.floating = dtype.type(float(number))
        return rounded if np.isfinite(rounded) or isinstance(value, str) else None
    return None
