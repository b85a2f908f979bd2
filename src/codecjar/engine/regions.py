"""Regions: the elements to copy between a stack of chunks and the caller's arrays. `copy` copies them.

A stack is an array of shape `(count, *chunk_shape)`, and a chunk's slot is its index on the first axis. The
caller's array is the result of a read or the values of a write. Names that begin with `out` refer to it.

Every kind of selection is described as regions. Most are boxes, listed in a `BoxRegions` table so that one
call to NumPy can copy many of them. An `IndexedRegion` holds the rest: points (as in `vindex`), selections
that would make too many boxes, and selections that come from zarr's indexers.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from codecjar._threads import run_with_io_lock
from codecjar.spec import Array, Shape

_MAX_BOXES_COPIED_SINGLY = 12
"""Up to this many boxes are copied in a Python loop, as they would not repay setting up a vectorised copy."""


class BoxRegions(NamedTuple):
    """A table of boxes, each of which lies within one chunk. The index arrays have a row for each box.

    A box may be strided in its chunk, but is always a slice of step 1 in the caller's array. In one
    dimension, reading a box means:

        array[out_start : out_start + length] = stack[slot, chunk_start::step][:length]

    Attributes:
        slots: The slot of each box's chunk in the stack, or `None` if box `i` lies in chunk `i`.
        chunk_starts: Where each box starts in its chunk, with shape `(boxes, ndim)`.
        shapes: How many elements each box has along each axis, with shape `(boxes, ndim)`.
        out_starts: Where each box starts in the caller's array, with shape `(boxes, ndim)`.
        arrays: The caller's arrays. There are several when several selections are read together.
        steps: For each of `arrays`, the step of its selection along each axis.
        array_indices: The index in `arrays` of each box's array, or `None` if there is only one array.
    """

    slots: Array | None
    chunk_starts: Array
    shapes: Array
    out_starts: Array
    arrays: Sequence[Array]
    steps: Sequence[Sequence[int]]
    array_indices: Array | None = None


class IndexedRegion(NamedTuple):
    """Elements that a pair of NumPy indices selects: `array[out_selection] = chunk[chunk_selection]`.

    Attributes:
        slots: The chunk's slot in the stack. For points, an array with the slot of each point's chunk.
        chunk_selection: A NumPy index into the chunk. For points, their coordinates in their chunks, with
            shape `(ndim, points)`.
        out_selection: The matching index into `array`.
        array: The caller's array. In a write, a 0-d array is one value for all selected elements.
        drop_axes: Axes of length 1 that the selection in the chunk has and `array` lacks.
    """

    slots: int | Array
    chunk_selection: Any
    out_selection: Any
    array: Array
    drop_axes: tuple[int, ...] = ()


Region: TypeAlias = BoxRegions | IndexedRegion


def remap_slots(region: Region, new_slots: Array) -> Region:
    """Return the same region for a larger stack, in which the chunk from slot `i` is at `new_slots[i]`."""
    if isinstance(region, BoxRegions):
        return region._replace(slots=new_slots if region.slots is None else new_slots[region.slots])
    return region._replace(slots=new_slots[region.slots])


def simplify(region: Region) -> Region:
    """Turn a table of just one box into an `IndexedRegion`, which is quicker. Others stay as they are."""
    if not isinstance(region, BoxRegions) or len(region.shapes) != 1:
        return region
    array_index = 0 if region.array_indices is None else int(region.array_indices[0])
    shape = region.shapes[0].tolist()
    in_chunk = zip(region.chunk_starts[0].tolist(), shape, region.steps[array_index], strict=True)
    in_array = zip(region.out_starts[0].tolist(), shape, strict=True)
    return IndexedRegion(
        0 if region.slots is None else int(region.slots[0]),
        tuple(slice(start, start + (length - 1) * step + 1, step) for start, length, step in in_chunk),
        tuple(slice(start, start + length) for start, length in in_array),
        region.arrays[array_index],
    )


def view_of_box(region: Region) -> Array | None:
    """Return a region's part of the caller's array as a view, or `None` unless both indices are basic."""
    if isinstance(region, BoxRegions) or not (
        is_basic_index(region.chunk_selection) and is_basic_index(region.out_selection)
    ):
        return None
    view = region.array[region.out_selection]
    return view if isinstance(view, np.ndarray) else None


def is_basic_index(index: object) -> bool:
    """Say whether an index is a tuple of slices, integers and `...`, for which NumPy makes no copy."""
    return type(index) is tuple and all(
        type(item) is slice or item is Ellipsis or isinstance(item, int | np.integer) for item in index
    )


def copy(regions: Iterable[Region], stack: Array, *, to_stack: bool) -> None:
    """Copy regions from the caller's arrays to a stack of chunks (`to_stack`), or the other way round."""
    for region in regions:
        if isinstance(region, IndexedRegion):
            _copy_indexed(region, stack, to_stack)
        elif len(region.shapes) <= _MAX_BOXES_COPIED_SINGLY:
            _copy_box_by_box(region, stack, to_stack)
        elif region.array_indices is not None or region.arrays[0].dtype.hasobject:
            # NumPy cannot view several arrays, or variable-length strings, as one set of windows. It releases
            # the GIL for each of these short copies, which is slow if two threads do so at once.
            run_with_io_lock(partial(_copy_box_by_box, region, stack, to_stack))
        else:
            _copy_shape_by_shape(region, stack, to_stack)


def _copy_indexed(region: IndexedRegion, stack: Array, to_stack: bool) -> None:
    slots, chunk_selection, out_selection, array, drop_axes = region
    if isinstance(slots, np.ndarray):  # for points, the slot is one more coordinate
        chunks = stack
        chunk_selection = (slots, *chunk_selection)
    else:
        chunks = stack[slots, ...]
    if not to_stack:
        values = chunks[chunk_selection]
        array[out_selection] = values.squeeze(drop_axes) if drop_axes else values
    elif array.ndim == 0:
        # Unwrap an object, or NumPy would store the 0-d array itself as the element.
        chunks[chunk_selection] = array[()] if array.dtype.hasobject else array
    else:
        values = array[out_selection]
        chunks[chunk_selection] = np.expand_dims(values, drop_axes) if drop_axes else values


def _copy_box_by_box(boxes: BoxRegions, stack: Array, to_stack: bool) -> None:
    """Copy each box with a slice assignment of its own."""
    count = len(boxes.shapes)
    array_indices = np.zeros(count, np.intp) if boxes.array_indices is None else boxes.array_indices
    steps = np.asarray(boxes.steps)[array_indices]
    chunk_stops = boxes.chunk_starts + (boxes.shapes - 1) * steps + 1
    slots = range(count) if boxes.slots is None else boxes.slots.tolist()
    rows = zip(
        map(boxes.arrays.__getitem__, array_indices.tolist()),
        zip(*_slices_by_axis(boxes.out_starts, boxes.out_starts + boxes.shapes), strict=True),
        zip(slots, *_slices_by_axis(boxes.chunk_starts, chunk_stops, steps), strict=True),
        strict=True,
    )
    for array, out_selection, stack_selection in rows:
        if to_stack:
            stack[stack_selection] = array[out_selection]
        else:
            array[out_selection] = stack[stack_selection]


def _slices_by_axis(*tables: Array) -> list[Iterator[slice]]:
    """Given the boxes' starts, stops and perhaps steps, return for each axis the slice of every box."""
    columns_by_axis = zip(*(table.T.tolist() for table in tables), strict=True)
    return [map(slice, *columns) for columns in columns_by_axis]


def _copy_shape_by_shape(boxes: BoxRegions, stack: Array, to_stack: bool) -> None:
    """Copy all boxes of the same shape with one assignment, and repeat that for each shape that occurs.

    Both sides are viewed as sliding windows of the boxes' shape. Indexing such a view with the boxes' starts
    selects all the boxes at once. The boxes must all belong to one array.
    """
    slots, chunk_starts, shapes, out_starts, (array,), (steps,), _ = boxes
    while True:
        box_shape = shapes[0].tolist()
        has_shape = (shapes == shapes[0]).all(axis=1)
        is_last_shape = bool(has_shape.all())
        # `slots` stays `None` only if the boxes are exactly the stack's chunks, which then need no indexing.
        # The stack has further axes after the chunk's if it is a view of a field that has a shape.
        if slots is None and not (is_last_shape and tuple(box_shape) == stack.shape[1 : len(box_shape) + 1]):
            slots = np.arange(len(shapes))
        rows = slice(None) if is_last_shape else has_shape

        out_windows = _sliding_windows(array, box_shape, [1] * len(box_shape), first_axis=0)
        out_selection = tuple(out_starts[rows].T)
        stack_selection: slice | tuple[Array, ...]
        if slots is None:
            stack_windows = stack
            stack_selection = slice(None)
        else:
            stack_windows = _sliding_windows(stack, box_shape, steps, first_axis=1)
            stack_selection = (slots[rows], *chunk_starts[rows].T)
        if to_stack:
            stack_windows[stack_selection] = out_windows[out_selection]
        else:
            out_windows[out_selection] = stack_windows[stack_selection]

        if is_last_shape:
            return
        assert slots is not None
        remaining = ~has_shape
        slots, shapes = slots[remaining], shapes[remaining]
        chunk_starts, out_starts = chunk_starts[remaining], out_starts[remaining]


def stack_whole_chunks(boxes: BoxRegions, chunk_shape: Shape) -> Array | None:
    """Gather boxes of one array straight into a new stack, or return `None` unless all are whole chunks.

    `copy` would gather them into a temporary array first, and so copy the values twice.
    """
    array = boxes.arrays[0]
    if array.dtype.hasobject or not (boxes.shapes == chunk_shape).all():
        return None
    windows = _sliding_windows(array, chunk_shape, [1] * len(chunk_shape), first_axis=0)
    stack: Array = windows[tuple(boxes.out_starts.T)]
    return stack


def _sliding_windows(array: Array, box_shape: Sequence[int], steps: Sequence[int], first_axis: int) -> Array:
    """Return a view that, indexed by where a box starts in `array`, gives that box.

    This is like NumPy's `sliding_window_view`, but a window may have steps. The boxes span the axes from
    `first_axis` on. Axes before and after those stay as they are.

    Examples:
        >>> _sliding_windows(np.arange(5), box_shape=[2], steps=[2], first_axis=0).tolist()
        [[0, 2], [1, 3], [2, 4]]
    """
    stop_axis = first_axis + len(box_shape)
    lengths, strides = array.shape[first_axis:stop_axis], array.strides[first_axis:stop_axis]
    window_counts = [
        length - (box_length - 1) * step
        for length, box_length, step in zip(lengths, box_shape, steps, strict=True)
    ]
    box_strides = [stride * step for stride, step in zip(strides, steps, strict=True)]
    view_shape = (*array.shape[:first_axis], *window_counts, *box_shape, *array.shape[stop_axis:])
    view_strides = (*array.strides[:stop_axis], *box_strides, *array.strides[stop_axis:])
    if array.flags.c_contiguous:  # the constructor is several times as fast as `as_strided`
        return np.ndarray(view_shape, array.dtype, array, 0, view_strides)
    return as_strided(array, view_shape, view_strides)
