"""Making an array of a list, a table or the like, where NumPy may change values to give them one dtype."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from codecjar.errors import DataLossError
from codecjar.spec import Array

_OWN_KINDS = {bool: "biufc", int: "iu", float: "fc", complex: "c"}
"""The kinds of array that NumPy makes without changing a value of each type."""


def as_lossless_array(given: Any, caller: str) -> Array:
    """Like `numpy.asanyarray`.

    Raises:
        DataLossError: A value would change, or lose its mask.
    """
    if isinstance(given, np.ndarray):
        return given
    made = _made_of(given)
    for old, new in _changes(given, made):
        raise DataLossError(
            f"{caller} cannot make one array of this {type(given).__name__}, as {old!r} would become {new!r} "
            f"in {made.dtype}: give its parts one at a time, or send it with codecjar.dumps",
            value=old,
        )
    return made


def compute_if_dask(given: Any) -> Any:
    """Compute a dask array. NumPy would do that too, but drop a mask that its blocks turn out to have."""
    return given.compute() if hasattr(given, "_meta") and hasattr(given, "compute") else given


def as_masked_or_none(given: Any, dtype: np.dtype | None = None) -> "np.ma.MaskedArray[Any, Any] | None":
    """Return a masked array if that is what is given, perhaps lazily or in a list, or else `None`.

    The items of a list are converted straight to `dtype`, if that is given.
    """
    if _is_masked_array(given):
        return np.ma.asarray(compute_if_dask(given))
    if not isinstance(given, list | tuple) or not _holds_masked_array(given):
        return None
    values, mask = _values_and_mask(given)
    return np.ma.masked_array(np.array(values, dtype), mask)


def _is_masked_array(given: Any) -> bool:
    return isinstance(getattr(given, "_meta", given), np.ma.MaskedArray)


def _holds_masked_array(items: Sequence[Any]) -> bool:
    """Search nested lists a level at a time, which is quick when they hold only numbers."""
    kinds = set(map(type, items)) - _OWN_KINDS.keys() - {str, bytes}
    if kinds - {list, tuple} and any(map(_is_masked_array, items)):
        return True
    lists = (item for item in items if isinstance(item, list | tuple))
    return bool(kinds) and _holds_masked_array(list(itertools.chain.from_iterable(lists)))


def _values_and_mask(given: Any) -> tuple[Any, Any]:
    """Take nested lists apart into two of the same shape."""
    if _is_masked_array(given):
        array = compute_if_dask(given)
        return array.data, np.ma.getmaskarray(array)
    if not isinstance(given, list | tuple):
        return given, np.zeros(np.shape(given), bool)
    parts = [None if item is np.ma.masked else _values_and_mask(item) for item in given]
    # The masked constant is a float64, to which NumPy would convert its neighbours. Repeat one of them.
    neighbour = next((part[0] for part in parts if part is not None), False)
    pairs = [part or (neighbour, True) for part in parts]
    return [values for values, _ in pairs], [mask for _, mask in pairs]


def has_masked_elements(masked: "np.ma.MaskedArray[Any, Any]") -> bool:
    """Like `numpy.ma.is_masked`, which fails for records."""
    return bool(np.ascontiguousarray(np.ma.getmask(masked)).view(np.uint8).any())


def has_own_pickling(array: Array) -> bool:
    """Say whether an array's type keeps more than its values."""
    hooks = "__reduce__", "__reduce_ex__", "__setstate__"
    return any(getattr(type(array), name) is not getattr(np.ndarray, name) for name in hooks)


def _made_of(given: Any) -> Array:
    made: Array = np.asanyarray(compute_if_dask(given))
    return made


def _changes_in_part(part: Any, made: Array) -> Iterator[tuple[Any, Any]]:
    """Like `_changes`, for one of several parts that have been brought to a common dtype."""
    if not hasattr(part, "__array__"):
        yield from _changes(part, made)
    elif np.ma.is_masked(own := _made_of(part)):
        yield np.ma.masked, made[np.ma.getmaskarray(own)].flat[0]
    else:
        yield from _changes(part, own)
        yield from _changed_by_cast(np.asarray(own), made) if own.dtype != made.dtype and own.size else ()


def _changes(given: Any, made: Array) -> Iterator[tuple[Any, Any]]:
    """Yield values that have changed, each with what it has become."""
    if not made.size or isinstance(getattr(given, "dtype", None), np.dtype):  # it has one dtype already
        return
    if not made.ndim:
        yield from _changed_scalar(given, made)
    elif isinstance(given, Sequence) and not isinstance(given, memoryview | bytearray):
        if not all(made.dtype.kind in _OWN_KINDS.get(kind, "") for kind in set(map(type, given))):
            for number in _worth_a_look(given, made):
                yield from _changes_in_part(given[number], made[number, ...])
    elif made.ndim == 2 and (columns := _columns(given)) is not None:
        for column, values in zip(columns, made.T, strict=False):
            yield from _changes_in_part(column, values)
    elif made.dtype.kind in "fc" and _may_be_rounded(made).any():  # a column of integers with gaps, perhaps
        names = (name for name in ("to_pylist", "tolist", "to_list") if hasattr(given, name))
        if name := next(names, None):
            yield from _changes(getattr(given, name)(), made)


def _worth_a_look(given: Sequence[Any], made: Array) -> Iterable[int]:
    if made.dtype.kind in "fc" and set(map(type, given)) <= _OWN_KINDS.keys():
        return np.flatnonzero(_may_be_rounded(made)).tolist()
    if made.dtype.kind in "SU" and made.ndim == 1:
        return (
            number for number, (old, new) in enumerate(zip(given, made.tolist(), strict=True)) if old != new
        )
    return range(len(given))


def _may_be_rounded(made: Array) -> Array:
    large: Array = np.abs(made.real) >= 2.0 ** np.finfo(made.dtype).nmant
    return large


def _columns(table: Any) -> Iterable[Any] | None:
    if hasattr(table, "iloc"):
        return (column for _, column in table.items())
    name = next(
        (name for name in ("itercolumns", "get_columns") if hasattr(table, name)), None
    )  # arrow, polars
    return None if name is None else getattr(table, name)()


def _changed_scalar(given: Any, made: Array) -> Iterator[tuple[Any, Any]]:
    if made.dtype.kind != "O" and isinstance(given, numbers.Number | str | bytes):
        is_whole = isinstance(given, int) and made.dtype.kind in "fc"
        if (int(made.real) if is_whole else made.item()) != given and (
            given == given or made.dtype.kind in "SU"
        ):
            yield given, made.item()


def _changed_by_cast(old: Array, made: Array) -> Iterator[tuple[Any, Any]]:
    if made.dtype.kind == "O" or old.shape != made.shape:
        return
    if made.dtype.kind in "SU" and old.dtype.kind != made.dtype.kind:
        yield old.flat[0], made.flat[0]
        return
    with np.errstate(all="ignore"):
        back = (made.real if made.dtype.kind == "c" != old.dtype.kind else made).astype(old.dtype)
    wrong = (back != old) & (old == old)
    if old.dtype.kind in "iu" and made.dtype.kind in "fc":  # a cast past the top may come back as the top
        wrong |= made.real >= float(np.iinfo(old.dtype).max + 1)
    yield from zip(old[wrong][:1].tolist(), made[wrong][:1].tolist(), strict=True)
