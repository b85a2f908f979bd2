"""Selections: the plain kind that we index ourselves, and how one falls on a grid of chunks."""

import itertools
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
    rest = [list(axis) for axis in others]  # the first stays lazy, as it may be the only one, and long
    for head in first:
        for axes in itertools.product((head,), *rest):
            coordinates, inside, outside, complete = zip(*axes, strict=True)
            yield coordinates, inside, outside, False not in complete


def _along_axis(wanted: range, edge: int, length: int) -> Iterator[tuple[int, slice, slice, bool]]:
    done, total, step = 0, len(wanted), wanted.step
    while done < total:
        chunk, offset = divmod(wanted[done], edge)
        count = min(total - done, (edge - offset + step - 1) // step)
        inside = slice(offset, offset + (count - 1) * step + 1, step)
        yield chunk, inside, slice(done, done + count), count == min(edge, length - chunk * edge)
        done += count


def is_basic(selection: Any) -> bool:
    return type(selection) is tuple and all(
        type(item) is slice or item is Ellipsis or isinstance(item, int | np.integer) for item in selection
    )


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
