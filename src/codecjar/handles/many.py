"""`read_many`: many selections of one array in one go."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import zarr

from codecjar.engine.selection import Points, Selection, parse_like_getitem
from codecjar.errors import ConfigError
from codecjar.handles.array import adopt
from codecjar.pipeline.value import check_out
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
    handle, given = adopt(array), list(selections)
    if out is not None and len(out) != len(given):
        raise ConfigError(f"out must hold an array for each of the {len(given)} selections, not {len(out)}")
    targets = (
        None
        if out is None
        else [out[i, ...] if isinstance(out, np.ndarray) else out[i] for i in range(len(out))]
    )
    access = handle.async_array.access()  # type: ignore[attr-defined]
    if access is None:  # a rectilinear grid, say, which only zarr can index
        return _into(targets, [np.asarray(handle[selection]) for selection in given])
    parsed = [_parsed(selection, access.shape) for selection in given]
    if targets is None:
        arrays = list(map(access.new_result, parsed))
    else:
        for selection, target in zip(parsed, targets, strict=True):
            _check(target, selection.shape, access.dtype)
        arrays = [
            access.new_result(selection) if isinstance(selection, Points) else np.asarray(target)
            for selection, target in zip(parsed, targets, strict=True)
        ]
    keys = access.keys()
    keys.run(access.read_many(keys, parsed, arrays))
    for selection, target, values in zip(parsed, targets or (), arrays, strict=False):
        if isinstance(selection, Points):
            target[...] = values
    return arrays if targets is None else targets


def _parsed(selection: Any, shape: tuple[int, ...]) -> Selection:
    if (parsed := parse_like_getitem(selection, shape)) is None:
        raise IndexError(f"{selection!r} is out of bounds, or is no selection in an array of shape {shape}")
    return parsed


def _check(target: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    fits = isinstance(target, np.ndarray) and target.shape == shape and target.dtype == dtype
    if not fits or not target.flags.writeable:
        check_out(target, ArraySpec(shape, dtype))


def _into(targets: list[Array] | None, arrays: list[Array]) -> list[Array]:
    for target, values in zip(targets or (), arrays, strict=False):
        _check(target, values.shape, values.dtype)
        target[...] = values
    return arrays if targets is None else targets
