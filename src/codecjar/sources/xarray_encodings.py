"""Whether the `encoding` of an xarray variable can hold its values.

An encoding describes the file that a variable came from. After files are joined or values are changed it may
be stale, and xarray would then round, wrap or cut the values without an error.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from codecjar import _zarr_compat as compat
from codecjar._libraries import import_library
from codecjar._threads import run_in_parallel
from codecjar.core.missing_values import FILL_VALUE, MISSING_VALUE_ATTRIBUTES, PACKING_ATTRIBUTES
from codecjar.engine.grid import iter_tiles
from codecjar.errors import CodecError, ConfigError
from codecjar.sources import xarray_objects
from codecjar.sources.variables import Region, SourceWarning, contiguous_chunk_shape
from codecjar.sources.xarray_objects import ENCODING_ERRORS, decode_values, is_numeric, make_variable_reader
from codecjar.spec import Array

_CHANGING_VALUES = "dtype", *PACKING_ATTRIBUTES, *MISSING_VALUE_ATTRIBUTES, "_Unsigned", "_Encoding", "units"
_ROUNDING = 4 * float(np.finfo("f8").eps)


def find_lossless_encodings(
    thing: Any, is_wanted: Callable[[str], bool]
) -> tuple[dict[str, dict[str, Any]], list[SourceWarning]]:
    """Return a replacement for each encoding that would change values, by path, and a warning for each.

    Raises:
        ConfigError: No encoding can hold a variable, such as one of mixed Python objects.
    """
    replacements, notes = {}, []
    for path, variable in xarray_objects.collect_variables(thing, drop_coords=False)[0].items():
        if not is_wanted(path) or _holds(path, variable, variable.encoding):
            continue
        usable = (encoding for encoding in _alternatives(variable) if _holds(path, variable, encoding))
        if (encoding := next(usable, None)) is None:
            raise ConfigError(
                f"cannot convert {path or 'the array'}: xarray cannot store its values ({variable.dtype}) "
                f"and read them back. Change its type, or leave it out with exclude=[{path!r}]"
            )
        replacements[path] = encoding
        dropped = [f"{key}={variable.encoding[key]!s}" for key in variable.encoding if key not in encoding]
        if dropped:
            text = f"its encoding ({', '.join(dropped)}) cannot hold its values, so they are stored unpacked"
            notes.append(SourceWarning(path, text))
    return replacements, notes


def _alternatives(variable: Any) -> Iterator[dict[str, Any]]:
    plain = {key: value for key, value in variable.encoding.items() if key not in _CHANGING_VALUES}
    yield plain
    if not is_numeric(variable):  # xarray writes the gaps in text as empty strings
        yield plain | {FILL_VALUE: ""}
        yield plain | {FILL_VALUE: "<NA>"}


def _holds(path: str, variable: Any, encoding: Mapping[str, Any]) -> bool:
    if is_numeric(variable) and not _may_change_numbers(variable.dtype, encoding):
        return True
    if not variable.size:
        return True
    chunks = shape = variable.shape
    if is_numeric(variable):
        chunks = xarray_objects.get_chunk_shape(variable) or contiguous_chunk_shape(
            shape, variable.dtype.itemsize
        )
    failed: list[Region] = []
    read_part = make_variable_reader(path, variable)

    def check(region: Region) -> None:
        if failed:
            return
        part = read_part(region)
        try:
            if not _comes_back(path, part, encoding):
                failed.append(region)
        except CodecError:
            raise
        except ENCODING_ERRORS:
            failed.append(region)

    with compat.ignore_warnings(UserWarning, "Time"):  # xarray says when it changes the units of dates
        run_in_parallel(check, iter_tiles(shape, chunks))
    return not failed


def _may_change_numbers(dtype: np.dtype, encoding: Mapping[str, Any]) -> bool:
    if np.dtype(encoding.get("dtype", dtype)).newbyteorder("=") != dtype.newbyteorder("="):
        return True
    values = (encoding.get(key) for key in _CHANGING_VALUES if key not in ("dtype", "units"))
    return any(value is not None and np.any(value == value) for value in values)


def _comes_back(path: str, part: Any, encoding: Mapping[str, Any]) -> bool:
    stored = xarray_objects.encode_variable(path, part, encoding)
    original = np.asarray(part.values)
    decoded = decode_values(stored.read((slice(None),) * part.ndim), stored.attributes, original.dtype)
    # Its own attributes may still describe packing or a mask, if it was opened without decoding.
    original = decode_values(original, part.attrs, original.dtype)
    is_null = import_library("pandas").isna
    has_value = ~np.asarray(is_null(original))
    if not np.array_equal(has_value, ~np.asarray(is_null(decoded))):
        return False
    return _are_equal(original[has_value], decoded[has_value], encoding)


def _are_equal(original: Array, decoded: Array, encoding: Mapping[str, Any]) -> bool:
    if original.dtype.kind in "iu" or decoded.dtype.kind in "iu":  # NumPy would compare them as floats
        return bool(
            np.array_equal(original, decoded) and np.array_equal(decoded.astype(original.dtype), original)
        )
    if original.dtype.kind != "f" or not any(name in encoding for name in PACKING_ATTRIBUTES):
        return bool(np.array_equal(original, decoded))
    # Unpacking multiplies and adds, so the last bit of a float64 may differ.
    allowed = _ROUNDING * (np.abs(original, dtype="f8") + np.abs(encoding.get("add_offset", 0)))
    with np.errstate(all="ignore"):
        is_close = np.isfinite(original) & (np.abs(decoded - original) <= allowed)
        return bool((is_close | (decoded.astype(original.dtype) == original)).all())
