"""What an array's stored numbers measure, by the CF conventions, and how far apart two arrays are."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from codecjar.codecs.missing_values import is_unsigned
from codecjar.codecs.values import differs, distance
from codecjar.spec import Array


@dataclass(frozen=True)
class CFEncoding:
    """A value in physical units is `stored * scale + offset`. The defaults stand for no packing."""

    scale: float = 1
    offset: float = 0
    is_unsigned: bool = False

    @classmethod
    def of(cls, attributes: Mapping[str, Any], dtype: np.dtype[Any]) -> Self:
        if dtype.kind not in "iuf":
            return cls()
        scale, offset = _number(attributes.get("scale_factor")), _number(attributes.get("add_offset"))
        return cls(scale or 1, offset or 0, is_unsigned(attributes, dtype))

    @property
    def is_packed(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    def stored_bound(self, bound: float, dtype: np.dtype[Any]) -> float:
        """Return how far a stored number may move, for a bound in physical units."""
        if self.is_unsigned:  # across the middle of the range, a small step in signed numbers is a leap
            return 0
        stored = min(bound / abs(self.scale), 1e300)
        if dtype.kind == "f":
            return stored if abs(self.scale) == 1 else stored * (1 - 1e-9)
        return math.floor(stored) - (math.floor(stored) * abs(self.scale) > bound)

    def physical(self, values: Array, precision: type[np.floating[Any]] = np.float64) -> Array:
        if self.is_unsigned:
            values = values.view(values.dtype.str.replace("i", "u"))
        if not self.is_packed:
            return values
        unpacked: Array = values.astype(precision) * precision(self.scale) + precision(self.offset)
        return unpacked

    def unpacks_to(self, values: Array, unpacked: Array) -> Array:
        """Return a mask of the stored values that give these floats, but for the rounding of the arithmetic.

        xarray unpacks in float32 if `scale_factor` is one, and JSON doesn't record whether it was.
        """
        with np.errstate(all="ignore"):
            physical = self.physical(values)
            rounding = 4 * np.finfo("f8").eps * (np.abs(physical) + abs(self.offset))
            matches = (np.abs(physical - unpacked) <= rounding) & np.isfinite(physical)
            matches |= physical.astype(unpacked.dtype) == unpacked
            if float(np.float32(self.scale)) == self.scale and float(np.float32(self.offset)) == self.offset:
                matches |= self.physical(values, np.float32) == unpacked
        return np.asarray(matches)


def errors(first: Array, ours: CFEncoding, second: Array, theirs: CFEncoding) -> Array:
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
        if ours == theirs:
            scale, plain = abs(ours.scale), CFEncoding(is_unsigned=ours.is_unsigned)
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
