"""Numbers in a codec's configuration, spelt as format 3 spells a fill value."""

import math
import re
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from codecjar.core.value_checks import integer_range

Scalar: TypeAlias = int | float | str

_WORDS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_BITS = re.compile(r"0x([0-9a-f]{4}|[0-9a-f]{8}|[0-9a-f]{16})")


def to_json_scalar(value: Any) -> Scalar:
    """Return the one spelling of a number, or raise `ValueError`. A whole number is an integer."""
    if isinstance(value, str) and not _BITS.fullmatch(value.lower()):
        with suppress(ValueError):
            return int(value)
        value = float(value)
    elif isinstance(value, str):
        value = np.frombuffer(bytes.fromhex(value[2:]), f">f{len(value[2:]) // 2}").item()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"{value!r} is not a number")
    if isinstance(value, int):
        return value
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return int(value) if value.is_integer() and abs(value) <= 2**53 else value


def to_numpy_scalar(dtype: np.dtype, value: Scalar) -> Any:
    """Return a spelt number as a scalar of `dtype`, or `None` if that cannot hold it. A float is rounded."""
    number = _WORDS[value] if isinstance(value, str) else value
    if dtype.kind != "f":
        low, high = integer_range(dtype)
        return dtype.type(number) if low <= number <= high and number == int(number) else None
    with suppress(OverflowError), np.errstate(over="ignore"):
        held = dtype.type(float(number))
        return held if np.isfinite(held) or isinstance(value, str) else None
    return None
