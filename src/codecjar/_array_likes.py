"""Converts lists, tables and other array-likes to NumPy arrays, without changing a value or losing a mask.

NumPy gives all the values of an array one dtype, and silently changes those that do not fit. For example,
`[2**53 + 1, 0.5]` becomes float64, which rounds the integer, and `[1, "a"]` becomes strings. NumPy also drops
the masks of masked arrays inside a list.

Below, `source` is the caller's object and `converted` is the array that NumPy made from it.
"""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from codecjar.errors import DataLossError
from codecjar.spec import Array

_LOSSLESS_KINDS = {bool: "biufc", int: "iu", float: "fc", complex: "c"}
"""For each type of Python number, the dtype kinds to which NumPy converts such a number without loss."""

_Changes: TypeAlias = Iterator[tuple[object, object]]
"""Pairs of an original value and the different value that it has become."""


def as_lossless_array(source: object, caller: str) -> Array:
    """Like `numpy.asanyarray`, but raise rather than change a value. `caller` is named in the message.

    Raises:
        DataLossError: A value would change, or lose its mask.
    """
    if isinstance(source, np.ndarray):
        return source
    converted = _convert(source)
    first_change = next(_find_changes(source, converted), None)
    if first_change is not None:
        old, new = first_change
        raise DataLossError(
            f"{caller} cannot make one array of this {type(source).__name__}, as {old!r} would become "
            f"{new!r} in {converted.dtype}: give its parts one at a time, or send it with codecjar.dumps",
            value=old,
        )
    return converted


def compute_if_dask(source: object) -> Any:
    """Compute a dask array, and return any other object as it is.

    `numpy.asarray` would compute a dask array too, but would drop the mask if its blocks are masked arrays.
    """
    return source.compute() if hasattr(source, "_meta") and hasattr(source, "compute") else source


def as_masked_or_none(source: object, dtype: np.dtype | None = None) -> "np.ma.MaskedArray | None":
    """Return `source` as a masked array, or `None` if it involves no masked array.

    `source` may be a masked array, a dask array with masked blocks, or nested lists that contain either. The
    items of a list are converted straight to `dtype`, if that is given.
    """
    if _is_masked_array(source):
        return np.ma.asarray(compute_if_dask(source))
    if not isinstance(source, list | tuple) or not _holds_masked_array(source):
        return None
    values, mask = _split_values_and_mask(source)
    return np.ma.masked_array(np.array(values, dtype), mask)


def _is_masked_array(source: object) -> bool:
    # A dask array's `_meta` is an empty array of the same type as its blocks.
    return isinstance(getattr(source, "_meta", source), np.ma.MaskedArray)


def _holds_masked_array(items: Sequence[object]) -> bool:
    """Search nested lists for a masked array, level by level, which is fast if they hold only numbers."""
    non_scalar_types = set(map(type, items)) - _LOSSLESS_KINDS.keys() - {str, bytes}
    if not non_scalar_types:
        return False
    if non_scalar_types - {list, tuple} and any(map(_is_masked_array, items)):
        return True
    sublists = (item for item in items if isinstance(item, list | tuple))
    return _holds_masked_array(list(itertools.chain.from_iterable(sublists)))


def _split_values_and_mask(source: Any) -> tuple[Any, Any]:
    """Split nested lists that contain masked arrays into nested lists of values, and of their masks."""
    if _is_masked_array(source):
        array = compute_if_dask(source)
        return array.data, np.ma.getmaskarray(array)
    if not isinstance(source, list | tuple):
        return source, np.zeros(np.shape(source), bool)
    parts = [None if item is np.ma.masked else _split_values_and_mask(item) for item in source]
    # `np.ma.masked` is a float64, so NumPy would convert the other items to float64. To avoid that, use the
    # value of another item in its place.
    placeholder = next((part[0] for part in parts if part is not None), False)
    pairs = [(placeholder, True) if part is None else part for part in parts]
    return [values for values, _ in pairs], [mask for _, mask in pairs]


def has_masked_elements(masked: "np.ma.MaskedArray") -> bool:
    """Like `numpy.ma.is_masked`, but also for structured dtypes, where that function fails."""
    return bool(np.ascontiguousarray(np.ma.getmask(masked)).view(np.uint8).any())


def has_own_pickling(array: Array) -> bool:
    """Say whether an array's subclass customises pickling, which suggests that it holds more than values."""
    hooks = "__reduce__", "__reduce_ex__", "__setstate__"
    return any(getattr(type(array), name) is not getattr(np.ndarray, name) for name in hooks)


def _convert(source: object) -> Array:
    converted: Array = np.asanyarray(compute_if_dask(source))
    return converted


def _find_changes(source: object, converted: Array) -> _Changes:
    """Yield values that the conversion has changed. If there are any, at least one is yielded."""
    has_numpy_dtype = isinstance(getattr(source, "dtype", None), np.dtype)
    if not converted.size or has_numpy_dtype:
        return
    if not converted.ndim:
        yield from _find_scalar_change(source, converted)
    elif isinstance(source, Sequence) and not isinstance(source, memoryview | bytearray):
        item_types = set(map(type, source))
        if not all(converted.dtype.kind in _LOSSLESS_KINDS.get(item_type, "") for item_type in item_types):
            for index in _suspect_indices(source, converted):
                yield from _find_changes_in_part(source[index], converted[index, ...])
    elif converted.ndim == 2 and (columns := _table_columns(source)) is not None:
        for column, converted_column in zip(columns, converted.T, strict=False):
            yield from _find_changes_in_part(column, converted_column)
    elif converted.dtype.kind in "fc" and _may_be_rounded(converted).any():
        # This may be a column of integers with nulls, which its library has converted to floats.
        for method in ("to_pylist", "tolist", "to_list"):
            if hasattr(source, method):
                yield from _find_changes(getattr(source, method)(), converted)
                break


def _find_changes_in_part(part: object, converted: Array) -> _Changes:
    """Like `_find_changes`, for one item or column of a source whose parts were given a common dtype."""
    if not hasattr(part, "__array__"):
        yield from _find_changes(part, converted)
        return
    part_array = _convert(part)
    if np.ma.is_masked(part_array):
        yield np.ma.masked, converted[np.ma.getmaskarray(part_array)].flat[0]
        return
    yield from _find_changes(part, part_array)
    if part_array.dtype != converted.dtype and part_array.size:
        yield from _find_cast_change(np.asarray(part_array), converted)


def _suspect_indices(source: Sequence[object], converted: Array) -> Iterable[int]:
    """Return the indices of the items that may have changed, so that the others need no slow check."""
    if converted.dtype.kind in "fc" and set(map(type, source)) <= _LOSSLESS_KINDS.keys():
        return np.flatnonzero(_may_be_rounded(converted)).tolist()
    if converted.dtype.kind in "SU" and converted.ndim == 1:
        pairs = zip(source, converted.tolist(), strict=True)
        return (index for index, (old, new) in enumerate(pairs) if old != new)
    return range(len(source))


def _may_be_rounded(converted: Array) -> Array:
    """Return a mask of the floats that are large enough to be the result of rounding an integer."""
    is_large: Array = np.abs(converted.real) >= 2.0 ** np.finfo(converted.dtype).nmant
    return is_large


def _table_columns(table: Any) -> Iterable[object] | None:
    """Return the columns of a pandas, Arrow or Polars table, or `None` for any other object."""
    if hasattr(table, "iloc"):  # pandas
        return (column for _, column in table.items())
    for method in ("itercolumns", "get_columns"):  # Arrow and Polars
        if hasattr(table, method):
            columns: Iterable[object] = getattr(table, method)()
            return columns
    return None


def _find_scalar_change(source: object, converted: Array) -> _Changes:
    """Yield a single number or string if the 0-d array `converted` holds another value."""
    if converted.dtype.kind == "O" or not isinstance(source, numbers.Number | str | bytes):
        return
    is_integer_as_float = isinstance(source, int) and converted.dtype.kind in "fc"
    new = int(converted.real) if is_integer_as_float else converted.item()
    # Only NaN is unequal to itself. It has not changed, unless it has become a string.
    if new != source and (source == source or converted.dtype.kind in "SU"):
        yield source, converted.item()


def _find_cast_change(original: Array, converted: Array) -> _Changes:
    """Yield the first value of an array that the cast to the dtype of `converted` has changed, if any."""
    old_kind, new_kind = original.dtype.kind, converted.dtype.kind
    if new_kind == "O" or original.shape != converted.shape:
        return
    if new_kind in "SU" and old_kind != new_kind:
        yield original.flat[0], converted.flat[0]
        return
    became_complex = new_kind == "c" and old_kind != "c"
    with np.errstate(all="ignore"):
        cast_back = (converted.real if became_complex else converted).astype(original.dtype)
    is_changed = (cast_back != original) & (original == original)  # The second test excludes NaN and NaT.
    if old_kind in "iu" and new_kind in "fc":
        # The largest integer may be rounded up beyond its dtype's range, and casting back may clip it to the
        # original value, which would hide the change.
        is_changed |= converted.real >= float(np.iinfo(original.dtype).max + 1)
    yield from zip(original[is_changed][:1].tolist(), converted[is_changed][:1].tolist(), strict=True)
