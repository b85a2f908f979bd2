"""What an array's stored numbers mean: which are missing, and what the others measure."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from codecjar.codecs.marks import marks_of
from codecjar.codecs.values import differs, distance
from codecjar.spec import Array


@dataclass(frozen=True)
class Meaning:
    """A value in physical units is `stored * scale + offset`, unless it is NaN or one of the marks."""

    marks: tuple[Any, ...] = ()
    scale: float = 1
    offset: float = 0
    is_unsigned: bool = False

    @classmethod
    def of(cls, array: Any) -> Self:
        """Read it from a zarr array's attributes."""
        attributes = array.attrs.asdict()
        marks = marks_of(
            [attributes], array.dtype, array.fill_value if array.metadata.zarr_format == 2 else None
        )
        if array.dtype.kind not in "iuf":
            return cls(marks)
        scale, offset = _number(attributes.get("scale_factor")), _number(attributes.get("add_offset"))
        is_unsigned = array.dtype.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true"
        return cls(marks, scale or 1, offset or 0, is_unsigned)

    def stored_bound(self, bound: float, dtype: np.dtype[Any]) -> float:
        """Return how far a stored number may move, for a bound in physical units."""
        if self.is_unsigned:  # across the middle of the range, a small step in signed numbers is a leap
            return 0
        stored = min(bound / abs(self.scale), 1e300)
        if dtype.kind == "f":
            return stored if abs(self.scale) == 1 else stored * (1 - 1e-9)
        return math.floor(stored) - (math.floor(stored) * abs(self.scale) > bound)

    def missing(self, values: Array) -> Array | None:
        """Mark the cells without a value. `None` if the dtype has no way to say that."""
        found = np.isnan(values) if values.dtype.kind in "fcmM" else None
        for mark in self.marks:
            if mark == mark:
                found = values == mark if found is None else found | (values == mark)
        return found

    def physical(self, values: Array) -> Array:
        values = values.view(values.dtype.str.replace("i", "u")) if self.is_unsigned else values
        return (
            values if (self.scale, self.offset) == (1, 0) else values * np.float64(self.scale) + self.offset
        )


def errors(first: Array, ours: Meaning, second: Array, theirs: Meaning) -> Array:
    """Return how far apart two arrays are in physical units, as floats. Missing cells give anything."""
    kinds = {first.dtype.kind, second.dtype.kind}
    with np.errstate(all="ignore"):
        if not kinds <= set("biufc"):
            is_alike = len(kinds) == 1 or kinds <= set("OUT") or kinds <= set("OS")
            if not is_alike or first.dtype.names != second.dtype.names:
                return np.full(first.shape, np.inf)
            if kinds <= set("mM"):
                common = np.promote_types(first.dtype, second.dtype)
                return distance(first.astype(common), second.astype(common)).astype(np.float64)
            first, second = (
                (first.astype(object), second.astype(object)) if len(kinds) > 1 else (first, second)
            )
            return np.where(differs(first, second), np.inf, 0)
        scale = 1.0
        if (ours.scale, ours.offset, ours.is_unsigned) == (theirs.scale, theirs.offset, theirs.is_unsigned):
            scale, plain = abs(ours.scale), Meaning(is_unsigned=ours.is_unsigned)
            ours = theirs = plain
        first, second = ours.physical(first), theirs.physical(second)
        common = np.promote_types(first.dtype, second.dtype)
        if common.kind == "f" and any(a.dtype.kind in "iu" and a.itemsize == 8 for a in (first, second)):
            return _apart_exactly(first, second) * scale
        gaps = distance(first.astype(common, copy=False), second.astype(common, copy=False))
        gaps = gaps.astype(np.float64, copy=False)
        if common.kind in "fc" and not np.isfinite(gaps).all():  # an infinity equals itself
            gaps = np.where(first == second, 0, np.nan_to_num(gaps, nan=np.inf, posinf=np.inf))
        return gaps if scale == 1 else gaps * scale


def _apart_exactly(first: Array, second: Array) -> Array:
    """float64 cannot tell large integers apart. Python can, and compares them with floats exactly."""
    gaps = np.nan_to_num(np.abs(first.astype(np.float64) - second), nan=np.inf, posinf=np.inf)
    unsure = (gaps == 0) & (np.abs(first.astype(np.float64)) >= 2**53)
    gaps[unsure] = [
        abs(int(a) - int(b)) for a, b in zip(first[unsure].tolist(), second[unsure].tolist(), strict=True)
    ]
    result: Array = gaps
    return result


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value[0] if isinstance(value, list) and len(value) == 1 else value)):
            return number
    return None
