"""Check that the `encoding` of an xarray variable preserves its values, and replace it if it doesn't.

An encoding describes the file that a variable came from. After files are joined or values are changed it may
be stale, and xarray would then round, wrap or cut the values without an error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from codecjar.sources.xarray_objects import XarrayVariable

_VALUE_KEYS = "dtype", *PACKING_ATTRIBUTES, *MISSING_VALUE_ATTRIBUTES, "_Unsigned", "_Encoding", "units"
"""The keys of an encoding that affect the stored values, as opposed to their chunks or compression."""
_ROUNDING_ERROR = 4 * float(np.finfo("f8").eps)
"""The relative error that the float64 arithmetic of packing and unpacking may cause."""


def find_lossless_encodings(
    source: object, is_wanted: Callable[[str], bool]
) -> tuple[dict[str, dict[str, object]], list[SourceWarning]]:
    """Return a replacement for each encoding that would change values, by path, and a warning for each.

    Args:
        source: An xarray object.
        is_wanted: Says whether the variable at a path will be used. The others are not checked.

    Raises:
        ConfigError: No encoding can hold a variable, such as one of mixed Python objects.
    """
    replacements, notes = {}, []
    variables, _ = xarray_objects.collect_variables(source, drop_coords=False)
    for path, variable in variables.items():
        if not is_wanted(path) or _is_lossless(path, variable, variable.encoding):
            continue
        usable = (
            encoding
            for encoding in _alternative_encodings(variable)
            if _is_lossless(path, variable, encoding)
        )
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


def _alternative_encodings(variable: XarrayVariable) -> Iterator[dict[str, object]]:
    """Yield the encodings to try in place of the variable's own, with the simplest first."""
    plain = {key: value for key, value in variable.encoding.items() if key not in _VALUE_KEYS}
    yield plain
    if not is_numeric(variable):  # without a fill value, xarray would store missing text as empty strings
        yield plain | {FILL_VALUE: ""}
        yield plain | {FILL_VALUE: "<NA>"}


def _is_lossless(path: str, variable: XarrayVariable, encoding: Mapping[str, object]) -> bool:
    """Say whether all of a variable's values survive being encoded and decoded. This may read them all."""
    if is_numeric(variable) and not _may_change_numbers(variable.dtype, encoding):
        return True
    if not variable.size:
        return True
    shape = variable.shape
    if is_numeric(variable):
        itemsize = variable.dtype.itemsize
        chunks = xarray_objects.get_chunk_shape(variable) or contiguous_chunk_shape(shape, itemsize)
    else:  # dates and text are encoded as a whole, so they must be checked as a whole
        chunks = shape
    failed_regions: list[Region] = []
    read_part = make_variable_reader(path, variable)

    def check(region: Region) -> None:
        if failed_regions:
            return
        part = read_part(region)
        try:
            if not _round_trips(path, part, encoding):
                failed_regions.append(region)
        except CodecError:
            raise
        except ENCODING_ERRORS:
            failed_regions.append(region)

    with compat.ignore_warnings(UserWarning, "Time"):  # xarray warns when it changes the units of dates
        run_in_parallel(check, iter_tiles(shape, chunks))
    return not failed_regions


def _may_change_numbers(dtype: np.dtype, encoding: Mapping[str, Any]) -> bool:
    """Say whether an encoding casts, packs or masks numbers. If it doesn't, no value needs checking."""
    if np.dtype(encoding.get("dtype", dtype)).newbyteorder("=") != dtype.newbyteorder("="):
        return True
    values = (encoding.get(key) for key in _VALUE_KEYS if key not in ("dtype", "units"))
    # NaN is the only value that is unequal to itself, and a fill value of NaN changes nothing.
    return any(value is not None and np.any(value == value) for value in values)


def _round_trips(path: str, part: XarrayVariable, encoding: Mapping[str, object]) -> bool:
    """Encode and decode one part of a variable, and say whether its values and its mask are unchanged."""
    stored = xarray_objects.encode_variable(path, part, encoding)
    original = np.asarray(part.values)
    decoded = decode_values(stored.read((slice(None),) * part.ndim), stored.attributes, original.dtype)
    # If the variable was opened without decoding, its attributes still describe its packing or mask.
    original = decode_values(original, part.attrs, original.dtype)
    is_null = import_library("pandas").isna
    has_value = ~np.asarray(is_null(original))
    if not np.array_equal(has_value, ~np.asarray(is_null(decoded))):
        return False
    return _are_equal(original[has_value], decoded[has_value], encoding)


def _are_equal(original: Array, decoded: Array, encoding: Mapping[str, Any]) -> bool:
    """Compare values exactly, except that packed floats may differ by the rounding of the arithmetic."""
    if original.dtype.kind in "iu" or decoded.dtype.kind in "iu":
        # NumPy may compare these as floats, which is inexact, so compare in the original dtype too.
        return bool(
            np.array_equal(original, decoded) and np.array_equal(decoded.astype(original.dtype), original)
        )
    if original.dtype.kind != "f" or not any(name in encoding for name in PACKING_ATTRIBUTES):
        return bool(np.array_equal(original, decoded))
    # Unpacking multiplies and adds, so the last bit of a float64 may differ.
    tolerance = _ROUNDING_ERROR * (np.abs(original, dtype="f8") + np.abs(encoding.get("add_offset", 0)))
    with np.errstate(all="ignore"):
        is_close = np.isfinite(original) & (np.abs(decoded - original) <= tolerance)
        return bool((is_close | (decoded.astype(original.dtype) == original)).all())
