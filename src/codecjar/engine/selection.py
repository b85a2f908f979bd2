"""Selections: the plain kind that we index ourselves, and how one falls on a grid of chunks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from codecjar.spec import Array

Projection: TypeAlias = tuple[tuple[int, ...], tuple[Any, ...], tuple[Any, ...], bool]
"""A chunk's coordinates, the selection within it, that part's place in the whole, and whether the part
covers all of the chunk that lies inside the array."""


def parse_plain(selection: Any, shape: tuple[int, ...]) -> tuple[list[range], tuple[int, ...]] | None:
    """Return one range an axis and the result's shape, or `None` unless all are valid integers or slices."""
    items = selection if type(selection) is tuple else (selection,)
    ranges: list[range] = []
    result: list[int] = []
    if len(items) == len(shape):  # the usual case, a slice for every axis, is worth a short cut
        try:
            ranges = [
                range(length)[item] for item, length in zip(items, shape, strict=True) if type(item) is slice
            ]
        except (TypeError, ValueError):
            return None
        if len(ranges) == len(shape):
            return None if [axis for axis in ranges if axis.step < 0] else (ranges, tuple(map(len, ranges)))
        ranges = []
    ndim, spare = len(shape), len(shape) - len(items) + 1
    for item in items:
        if item is Ellipsis and spare >= 0:
            skipped = shape[len(ranges) : len(ranges) + spare]
            ranges += map(range, skipped)
            result += skipped
            spare = -1
        elif len(ranges) == ndim:
            return None
        elif type(item) is slice:
            try:
                axis = range(*item.indices(shape[len(ranges)]))
            except (TypeError, ValueError):
                return None
            if axis.step < 0:
                return None
            ranges.append(axis)
            result.append(len(axis))
        elif type(item) is int or isinstance(item, np.integer):
            length = shape[len(ranges)]
            if not -length <= item < length:
                return None
            index = int(item) % length
            ranges.append(range(index, index + 1))
        else:
            return None
    rest = shape[len(ranges) :]
    return [*ranges, *map(range, rest)], (*result, *rest)


def project(ranges: Sequence[range], edges: Sequence[int], shape: Sequence[int]) -> Iterator[Projection]:
    """Yield the chunks that `ranges` touch, in C order. The selections keep every axis."""
    if not ranges:
        yield (), (Ellipsis,), (Ellipsis,), True
        return
    first, *others = map(_along_axis, ranges, edges, shape)
    rest = [list(zip(*axis, strict=True)) for axis in others]
    while head := list(zip(*itertools.islice(first, 1024), strict=True)):  # the first axis may be very long
        coordinates, inside, outside, complete = (
            itertools.product(*lists) for lists in zip(head, *rest, strict=True)
        )
        yield from zip(coordinates, inside, outside, map(all, complete), strict=True)


def within_one(
    ranges: Sequence[range], edges: Sequence[int]
) -> tuple[tuple[int, ...], tuple[slice, ...]] | None:
    """If `ranges` lie in one chunk, return its coordinates and the selection there, sooner than `project`."""
    coordinates, inside = [], []
    for axis, edge in zip(ranges, edges, strict=True):
        chunk, offset = divmod(axis.start, edge)
        stop = axis[-1] - chunk * edge + 1
        if stop > edge:
            return None
        coordinates.append(chunk)
        inside.append(slice(offset, stop, axis.step))
    return (tuple(coordinates), tuple(inside)) if ranges else None


def _along_axis(wanted: range, edge: int, length: int) -> Iterator[tuple[int, slice, slice, bool]]:
    done, total, step = 0, len(wanted), wanted.step
    while done < total:
        chunk, offset = divmod(wanted[done], edge)
        count = min(total - done, (edge - offset + step - 1) // step)
        inside = slice(offset, offset + (count - 1) * step + 1, step)
        yield chunk, inside, slice(done, done + count), count == min(edge, length - chunk * edge)
        done += count


def as_blocks(array: Array, ranges: Sequence[range], edges: Sequence[int]) -> Array | None:
    """If `ranges` are made of whole chunks, view their values as a grid of chunks: grid axes first."""
    if any(
        axis.step != 1 or axis.start % edge or len(axis) % edge
        for axis, edge in zip(ranges, edges, strict=True)
    ):
        return None
    split = array.reshape(
        [n for axis, edge in zip(ranges, edges, strict=True) for n in (len(axis) // edge, edge)]
    )
    return split.transpose(
        *range(0, split.ndim, 2), *range(1, split.ndim, 2)
    )  # splitting an axis never copies


def cells(grid: Array, positions: list[int]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """Index some chunks of an `as_blocks` grid by their ascending positions. Also return the result's shape.

    A rectangle of them gets slices: NumPy then copies along the array's rows, which is faster.
    """
    ndim = grid.ndim // 2
    axes = np.unravel_index(positions, grid.shape[:ndim])
    box = [(min(values), max(values) + 1) for values in (axis.tolist() for axis in axes)]
    lengths = [stop - start for start, stop in box]
    if math.prod(lengths) == len(positions):
        return tuple(slice(*ends) for ends in box), (*lengths, *grid.shape[ndim:])
    return axes, (len(positions), *grid.shape[ndim:])


def is_basic(selection: Any) -> bool:
    return type(selection) is tuple and all(
        type(item) is slice or item is Ellipsis or isinstance(item, int | np.integer) for item in selection
    )


def is_empty(selection: Any) -> bool:
    """Say whether one of zarr's selections in a chunk, whose slices have both ends, selects nothing."""
    for item in selection if type(selection) is tuple else ():
        if type(item) is slice and item.stop is not None and item.stop <= (item.start or 0):
            return True
        if type(item) is np.ndarray and item.size == 0:
            return True
    return False


def as_ranges(selection: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[list[range], tuple[int, ...]]:
    """Return a basic selection's ranges, and the shape of its result."""
    parsed = parse_plain(selection, shape)
    if parsed is None:
        raise IndexError(f"{selection} is no selection in a chunk of shape {shape}")
    return parsed


def with_all_axes(array: Array, ranges: Sequence[range]) -> Array:
    """View a selection's result with the axes put back that its integers dropped."""
    return array if array.ndim == len(ranges) else array.reshape([len(axis) for axis in ranges])


def bounding_box(
    selection: Any, edges: tuple[int, ...], shape: tuple[int, ...]
) -> tuple[list[range], tuple[Any, ...], Array]:
    """Find the chunks that a selection with index arrays touches.

    Returns the box of whole chunks around them, the selection within that box, and a mask of the box's
    chunks that marks the touched ones.
    """
    box, strided = [], []
    shifted: list[Any] = []
    by_chunk: list[Any] = []
    items = selection if isinstance(selection, tuple) else (selection,)
    items = tuple(item for item in items if item is not Ellipsis)
    for item, edge, length in zip(
        itertools.chain(items, itertools.repeat(slice(None))), edges, shape, strict=False
    ):
        indices = np.arange(*item.indices(length)) if isinstance(item, slice) else np.asarray(item)
        indices = np.flatnonzero(indices) if indices.dtype.kind == "b" else indices.astype(np.intp)
        start = int(indices.min()) // edge * edge
        box.append(range(start, (int(indices.max()) // edge + 1) * edge))
        indices = indices - start
        if isinstance(item, slice):
            shifted.append(slice(int(indices[0]), int(indices[-1]) + 1, item.step))
            by_chunk.append(slice(None))
        else:
            shifted.append(indices)
            by_chunk.append(indices // edge)
        strided.append(np.bincount(np.ravel(indices // edge)) > 0)
    touched = np.zeros([len(axis) for axis in strided], bool)
    touched[tuple(by_chunk)] = True
    for axis, hit in enumerate(strided):  # a slice with a long step skips chunks
        touched &= hit.reshape([-1 if other == axis else 1 for other in range(touched.ndim)])
    return box, tuple(shifted), touched
