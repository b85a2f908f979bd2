"""`read_many`: reads many selections of one array together."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import zarr

from codecjar import _zarr_compat as compat
from codecjar.engine.access import ArrayIO
from codecjar.engine.selection import OrthogonalSelection, PointSelection, Selection, parse_like_getitem
from codecjar.errors import ConfigError
from codecjar.handles.array import as_handle
from codecjar.pipeline.pipeline import check_out_array
from codecjar.spec import Array, ArraySpec, Shape


def read_many(
    array: compat.ZarrArray, selections: Iterable[Any], *, out: Sequence[Array] | Array | None = None
) -> list[Array]:
    """Return `[array[s] for s in selections]`, with each chunk and shard index fetched and decoded once.

    Args:
        array: A zarr array, which need not have been opened by codecjar.
        selections: Each is anything that `array[...]` takes: integers, slices, index arrays or a mask.
        out: The arrays to fill: one for each selection, with the selection's shape and the array's dtype. It
            may also be a single array whose first axis runs over the selections, such as a training batch.

    Returns:
        A NumPy array for each selection. With `out`, these are the arrays of `out`, or views of it.

    Raises:
        IndexError: A selection is invalid. Nothing has been read then.
        ConfigError: `array` is not a zarr array, or `out` has the wrong length, shape or dtype.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> array = cj.create_array({}, data=np.arange(100), chunks=(10,))
        >>> [values.tolist() for values in cj.read_many(array, [np.s_[:3], np.s_[8:12], [5, 95]])]
        [[0, 1, 2], [8, 9, 10, 11], [5, 95]]
    """
    if not isinstance(array, zarr.Array | zarr.AsyncArray):
        raise ConfigError(
            f"read_many takes a zarr array, not {type(array).__name__}: open it with open_array"
        )
    handle = as_handle(array)
    selections = list(selections)
    targets = None if out is None else _split_out(out, len(selections))
    array_io: ArrayIO | None = handle.async_array.get_array_io()  # type: ignore[attr-defined]
    if array_io is None:  # only zarr can index this array, perhaps because its grid is rectilinear
        results = [np.asarray(handle[selection]) for selection in selections]
        if targets is None:
            return results
        for target, values in zip(targets, results, strict=True):
            _copy_into(target, values)
        return targets

    parsed = [parse_like_getitem(selection, array_io.shape) for selection in selections]
    # Nearly every selection that codecjar cannot parse is invalid. Give those to zarr first, so that zarr
    # raises its usual error before the engine reads anything.
    read_by_zarr = {
        number: np.asarray(handle[selections[number]])
        for number, selection in enumerate(parsed)
        if selection is None
    }
    results = []
    engine_selections: list[Selection] = []
    engine_results: list[Array] = []
    for number, selection in enumerate(parsed):
        if selection is None:
            results.append(read_by_zarr[number])
            continue
        if targets is not None:
            _check_target(targets[number], selection.shape, array_io.dtype)
        # The engine needs a contiguous array for points, which a target may not be.
        if targets is None or isinstance(selection, PointSelection):
            values = array_io.allocate_result(selection)
        else:
            values = np.asarray(targets[number])
        results.append(values)
        engine_selections.append(selection)
        engine_results.append(values)
    store_io = array_io.get_store_io()
    store_io.run(array_io.read_many(store_io, engine_selections, engine_results))

    if targets is None:
        return results
    for selection, target, values in zip(parsed, targets, results, strict=True):
        # Only orthogonal selections were read straight into their targets.
        if not isinstance(selection, OrthogonalSelection):
            _copy_into(target, values)
    return targets


def _split_out(out: Sequence[Array] | Array, count: int) -> list[Array]:
    """Return the array to fill for each of `count` selections."""
    if len(out) != count:
        raise ConfigError(f"out must hold an array for each of the {count} selections, not {len(out)}")
    if isinstance(out, np.ndarray):
        return [out[number, ...] for number in range(count)]  # the ellipsis gives a view, never a scalar
    return [out[number] for number in range(count)]


def _check_target(target: object, shape: Shape, dtype: np.dtype) -> None:
    """Raise unless `target` can take the values. The quick test avoids building a spec for each selection."""
    if not (
        isinstance(target, np.ndarray)
        and target.shape == shape
        and target.dtype == dtype
        and target.flags.writeable
    ):
        check_out_array(target, ArraySpec(shape, dtype))


def _copy_into(target: Array, values: Array) -> None:
    _check_target(target, values.shape, values.dtype)
    target[...] = values
