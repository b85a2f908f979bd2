"""`read_many`: many selections of one array in one go."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import zarr

from codecjar.engine.selection import OrthogonalSelection, PointSelection, parse_like_getitem
from codecjar.errors import ConfigError
from codecjar.handles.array import as_handle
from codecjar.pipeline.pipeline import check_out_array
from codecjar.spec import Array, ArraySpec


def read_many(
    array: zarr.Array[Any], selections: Iterable[Any], *, out: Sequence[Array] | Array | None = None
) -> list[Array]:
    """Return `[array[s] for s in selections]`, with each chunk and shard index fetched and decoded once.

    Args:
        array: Any zarr array.
        selections: Each is what `array[...]` takes: integers, slices, index arrays or a mask.
        out: An array for each selection, of its shape and the array's dtype, to fill and return. One array
            with a further first axis will do, as a batch for a model has.

    Raises:
        IndexError: A selection is invalid. Nothing has been read then.
        ConfigError: `out` does not fit.
    """
    if not isinstance(array, zarr.Array | zarr.AsyncArray):
        raise ConfigError(
            f"read_many takes a zarr array, not {type(array).__name__}: open it with open_array"
        )
    handle, given = as_handle(array), list(selections)
    if out is not None and len(out) != len(given):
        raise ConfigError(f"out must hold an array for each of the {len(given)} selections, not {len(out)}")
    targets = None
    if out is not None:
        targets = [out[i, ...] if isinstance(out, np.ndarray) else out[i] for i in range(len(out))]
    access = handle.async_array.get_access()  # type: ignore[attr-defined]
    if access is None:  # a rectilinear grid, say, which only zarr can index
        return _into(targets, [np.asarray(handle[selection]) for selection in given])
    parsed = [parse_like_getitem(selection, access.shape) for selection in given]
    # zarr refuses nearly all that we cannot parse, in its own words.
    by_zarr = {at: np.asarray(handle[given[at]]) for at, ours in enumerate(parsed) if ours is None}
    results = []
    for at, ours in enumerate(parsed):
        if ours is None:
            results.append(by_zarr[at])
        elif targets is None:
            results.append(access.allocate_result(ours))
        else:
            _check(targets[at], ours.shape, access.dtype)
            results.append(
                access.allocate_result(ours) if isinstance(ours, PointSelection) else np.asarray(targets[at])
            )
    wanted = [(ours, values) for ours, values in zip(parsed, results, strict=True) if ours is not None]
    keys = access.get_store_io()
    keys.run(access.read_many(keys, [ours for ours, _ in wanted], [values for _, values in wanted]))
    for ours, target, values in zip(parsed, targets or (), results, strict=False):
        if not isinstance(ours, OrthogonalSelection):
            _into([target], [values])
    return results if targets is None else targets


def _check(target: Any, shape: tuple[int, ...], dtype: np.dtype) -> None:
    fits = isinstance(target, np.ndarray) and target.shape == shape and target.dtype == dtype
    if not fits or not target.flags.writeable:
        check_out_array(target, ArraySpec(shape, dtype))


def _into(targets: list[Array] | None, arrays: list[Array]) -> list[Array]:
    for target, values in zip(targets or (), arrays, strict=False):
        _check(target, values.shape, values.dtype)
        target[...] = values
    return arrays if targets is None else targets
