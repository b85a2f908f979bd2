"""Copies boxes between a stack of chunks and the caller's array, many with one call to NumPy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from codecjar.spec import Array

_FEW = 12


class Pieces(NamedTuple):
    """Boxes, one a row.

    Attributes:
        slots: Each one's chunk in the stack. `None` if the boxes and the chunks pair off in order.
        inside: Where it begins in that chunk.
        counts: Its shape.
        outside: Where it begins in the caller's array.
    """

    slots: Array | None
    inside: Array
    counts: Array
    outside: Array


def copy(pieces: Pieces, steps: Sequence[int], array: Array, stack: Array, *, to_stack: bool) -> None:
    """Copy the boxes one way or the other. In a chunk they take every `steps`th cell."""
    slots, inside, counts, outside = pieces
    if len(counts) <= _FEW or array.dtype.hasobject:  # NumPy cannot view strings by their strides
        copy_each(pieces, [steps] * len(counts), [array] * len(counts), stack, to_stack=to_stack)
        return
    while True:
        size = counts[0].tolist()
        alike = (counts == counts[0]).all(axis=1)
        is_last = bool(alike.all())
        if slots is None and not (is_last and tuple(size) == stack.shape[1 : len(size) + 1]):
            slots = np.arange(len(counts))
        chosen = slice(None) if is_last else alike
        there, at = _windows(array, size, [1] * len(size), 0), tuple(outside[chosen].T)
        within: Any
        here, within = stack, slice(None)
        if slots is not None:
            here, within = _windows(stack, size, steps, 1), (slots[chosen], *inside[chosen].T)
        if to_stack:
            here[within] = there[at]
        else:
            there[at] = here[within]
        if is_last or slots is None:
            return
        rest = ~alike
        slots, inside, counts, outside = slots[rest], inside[rest], counts[rest], outside[rest]


def whole_chunks(pieces: Pieces, edges: tuple[int, ...], array: Array) -> Array | None:
    """If the boxes are whole chunks, return them as a stack. That saves copying them into one."""
    if array.dtype.hasobject or not (pieces.counts == edges).all():
        return None
    stack: Array = _windows(array, edges, [1] * len(edges), 0)[tuple(pieces.outside.T)]
    return stack


def copy_each(
    pieces: Pieces, steps: Sequence[Sequence[int]], arrays: Sequence[Array], stack: Array, *, to_stack: bool
) -> None:
    """Like `copy`, a box at a time, so that each may have steps and an array of its own."""
    slots, inside, counts, outside = pieces
    rows = zip(
        range(len(counts)) if slots is None else slots.tolist(),
        inside.tolist(),
        (inside + (counts - 1) * np.asarray(steps) + 1).tolist(),
        steps,
        outside.tolist(),
        (outside + counts).tolist(),
        arrays,
        strict=True,
    )
    for slot, start, stop, step, begin, end, array in rows:
        here, there = (slot, *map(slice, start, stop, step)), tuple(map(slice, begin, end))
        if to_stack:
            stack[here] = array[there]
        else:
            array[there] = stack[here]


def _windows(array: Array, size: Sequence[int], steps: Sequence[int], lead: int) -> Array:
    """View every box of `size` in an array, by where it begins. The first `lead` axes stay as they are."""
    end = lead + len(size)
    lengths, strides = array.shape[lead:end], array.strides[lead:end]
    places = [n - (count - 1) * step for n, count, step in zip(lengths, size, steps, strict=True)]
    within = [stride * step for stride, step in zip(strides, steps, strict=True)]
    shape = *array.shape[:lead], *places, *size, *array.shape[end:]
    strides = *array.strides[:end], *within, *array.strides[end:]
    if array.flags.c_contiguous:  # several times as quick
        return np.ndarray(shape, array.dtype, array, 0, strides)
    return as_strided(array, shape, strides)
