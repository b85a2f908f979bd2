"""The values that an array's attributes declare to mean missing data."""

import base64
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

_ATTRIBUTES = "_FillValue", "missing_value"
_MASKS_BY_FILL_VALUE = "_ARRAY_DIMENSIONS", "_nczarr_array"


def marks_of(
    versions: Sequence[Mapping[str, Any]], dtype: np.dtype[Any], format_2_fill: Any = None
) -> tuple[Any, ...]:
    """Return the marks in any version of the attributes, as scalars of `dtype`.

    One that the dtype cannot hold marks no cell, and is left out.
    In format 2, xarray, netCDF and GDAL store `_FillValue` as the fill value, which is then a mark too.
    """
    if dtype.kind not in "iufc":
        return ()
    given = [attributes.get(name) for attributes in versions for name in _ATTRIBUTES]
    if any(name in attributes for attributes in versions for name in _MASKS_BY_FILL_VALUE):
        given.append(format_2_fill)
    found = {}
    for number in (number for value in given for number in _numbers(value, dtype)):
        with suppress(ValueError, OverflowError, TypeError), np.errstate(all="ignore"):
            mark = np.array(number, dtype)[()]
            if mark == number if dtype.kind in "iu" else np.isfinite(mark) == np.isfinite(number):
                found[repr(mark)] = mark
    return tuple(found[spelling] for spelling in sorted(found))


def _numbers(value: Any, dtype: np.dtype[Any]) -> Iterator[Any]:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        parts = [number for item in value for number in _numbers(item, dtype)]
        # xarray spells a complex number as two texts.
        is_pair = dtype.kind == "c" and len(parts) == 2 and all(isinstance(item, str) for item in value)
        yield from [complex(*parts)] if is_pair else parts
    elif isinstance(value, str):
        if (number := parse_mark(value)) is not None:
            yield number
    elif isinstance(value, int | float | complex):
        yield value


def parse_mark(text: str) -> float | None:
    """Read a number that is spelt out, or that is xarray's base64 of a little-endian double."""
    for parse in int, float, lambda text: struct.unpack("<d", base64.b64decode(text, validate=True))[0]:
        with suppress(ValueError, struct.error):
            number: float = parse(text)
            return number
    return None
