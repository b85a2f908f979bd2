"""What is copied between a stack of chunks and the caller's arrays, and the one routine that copies it.

Every kind of selection is described as regions. Most are rows of a `BoxRegions` table, many of which are copied
with one call to NumPy. What would be too many boxes is an `IndexedRegion` region.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from codecjar.spec import Array

_FEW_BOXES = 12


class BoxRegions(NamedTuple):
    """Boxes, one a row.

    Attributes:
        slots: Each one's chunk in the stack. `None` if the boxes and the chunks pair off in order.
        inside: Where it begins in that chunk.
        counts: Its shape.
        outside: Where it begins in the caller's array.
        arrays: The caller's arrays.
        steps: For each of those, the steps that its boxes take in their chunks.
        owners: Each box's array, if there are several.
    """

    slots: Array | None
    inside: Array
    counts: Array
    outside: Array
    arrays: Sequence[Array]
    steps: Sequence[Sequence[int]]
    owners: Array | None = None


class IndexedRegion(NamedTuple):
    """Elements that a pair of NumPy indexes selects.

    Attributes:
        slots: Their chunk in the stack, or for points, each one's chunk.
        inside: The index into that chunk.
        outside: The matching index into `array`.
        array: The caller's. One with no dimensions stands for all the values to write.
        drop_axes: Axes of length one that the selection in the chunk has and `array` lacks.
    """

    slots: int | Array
    inside: Any
    outside: Any
    array: Array
    drop_axes: tuple[int, ...] = ()


Region: TypeAlias = BoxRegions | IndexedRegion


def remap_slots(region: Region, slots: Array) -> Region:
    """Return the region for a larger stack, in which its chunks have these slots."""
    if isinstance(region, BoxRegions):
        return region._replace(slots=slots if region.slots is None else slots[region.slots])
    return region._replace(slots=slots[region.slots])


def copy(regions: Iterable[Region], stack: Array, *, to_stack: bool) -> None:
    """Copy regions into a stack of chunks, or out of it."""
    for region in regions:
        if isinstance(region, IndexedRegion):
            _copy_indexed(region, stack, to_stack)
        # NumPy cannot view strings by their strides.
        elif (
            len(region.counts) <= _FEW_BOXES or region.owners is not None or region.arrays[0].dtype.hasobject
        ):
            _copy_box_by_box(region, stack, to_stack)
        else:
            _copy_shape_by_shape(region, stack, to_stack)


def _copy_indexed(region: IndexedRegion, stack: Array, to_stack: bool) -> None:
    slots, inside, outside, array, drop_axes = region
    if isinstance(slots, np.ndarray):
        chunks, inside = stack, (slots, *inside)
    else:
        chunks = stack[slots, ...]
    if not to_stack:
        values = chunks[inside]
        array[outside] = values.squeeze(drop_axes) if drop_axes else values
    elif array.ndim == 0:  # an array of objects would itself be stored as one object
        chunks[inside] = array[()] if array.dtype.hasobject else array
    else:
        values = array[outside]
        chunks[inside] = np.expand_dims(values, drop_axes) if drop_axes else values


def _copy_box_by_box(boxes: BoxRegions, stack: Array, to_stack: bool) -> None:
    slots, inside, counts, outside = boxes[:4]
    owners = [0] * len(counts) if boxes.owners is None else boxes.owners.tolist()
    steps = [boxes.steps[owner] for owner in owners]
    rows = zip(
        range(len(counts)) if slots is None else slots.tolist(),
        inside.tolist(),
        (inside + (counts - 1) * np.asarray(steps) + 1).tolist(),
        steps,
        outside.tolist(),
        (outside + counts).tolist(),
        owners,
        strict=True,
    )
    for slot, start, stop, step, begin, end, owner in rows:
        here, there = (slot, *map(slice, start, stop, step)), tuple(map(slice, begin, end))
        if to_stack:
            stack[here] = boxes.arrays[owner][there]
        else:
            boxes.arrays[owner][there] = stack[here]


def _copy_shape_by_shape(boxes: BoxRegions, stack: Array, to_stack: bool) -> None:
    """Copy all the boxes that have one shape with one call to NumPy, and so on for the other shapes."""
    slots, inside, counts, outside, (array,), (steps,), _ = boxes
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


def stack_whole_chunks(boxes: BoxRegions, edges: tuple[int, ...]) -> Array | None:
    """If the boxes are whole chunks of one array, return them as a stack, which saves copying them twice."""
    array = boxes.arrays[0]
    if array.dtype.hasobject or not (boxes.counts == edges).all():
        return None
    stack: Array = _windows(array, edges, [1] * len(edges), 0)[tuple(boxes.outside.T)]
    return stack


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
