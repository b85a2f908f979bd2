"""Parsing a user's index into one of two normal forms: positions for each axis, or a list of points.

A parser returns `None` for an index that it doesn't accept. The caller can then pass the index on to zarr,
so that the user gets zarr's usual error.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from zarr.errors import BoundsCheckError

from codecjar._backports import ceil_div
from codecjar.spec import Array, Shape

Axis: TypeAlias = range | Array
"""The positions selected on one axis: an ascending range, or non-negative integers in any order."""


class OrthogonalSelection(NamedTuple):
    """Every combination of the positions that are selected on each axis.

    Attributes:
        axes: The positions on each axis of the array. An integer index becomes a range of length 1.
        shape: The shape of the result, which lacks the axes that were indexed by an integer.
    """

    axes: list[Axis]
    shape: Shape

    def with_all_axes(self, array: Array) -> Array:
        """Return a view of the caller's array with an axis of length 1 for each integer index."""
        if len(self.shape) == len(self.axes):
            return array
        return array.reshape([*map(len, self.axes), *array.shape[len(self.shape) :]])


class PointSelection(NamedTuple):
    """Single elements, selected by their coordinates.

    Attributes:
        coordinates: For each axis of the array, a flat array with the non-negative position of every point.
        shape: The shape of the result, which has one element for each point.
    """

    coordinates: list[Array]
    shape: Shape


Selection: TypeAlias = OrthogonalSelection | PointSelection


def parse_orthogonal(selection: object, shape: Shape, *, arrays: bool = True) -> OrthogonalSelection | None:
    """Parse an index of integers, slices, `...` and, if `arrays` is true, 1-d integer or boolean arrays.

    Returns:
        The selection, or `None` for any other index, including a negative step or an integer out of bounds.

    Raises:
        IndexError: An array holds a position that is out of bounds.

    Examples:
        >>> parse_orthogonal((-1, slice(2, None)), shape=(3, 5))
        OrthogonalSelection(axes=[range(2, 3), range(2, 5)], shape=(3,))
    """
    items = selection if type(selection) is tuple else (selection,)
    axes: list[Axis] = []
    result_shape: list[int] = []
    ellipsis_ndim = len(shape) - len(items) + 1  # how many axes `...` stands for, if there is one
    for item in items:
        if item is Ellipsis and ellipsis_ndim >= 0:
            skipped_lengths = shape[len(axes) : len(axes) + ellipsis_ndim]
            axes += map(range, skipped_lengths)
            result_shape += skipped_lengths
            ellipsis_ndim = -1  # a second `...` is not accepted
            continue
        if len(axes) == len(shape):
            return None
        length = shape[len(axes)]
        axis: Axis | None
        if type(item) is slice:
            try:
                axis = range(length)[item]
            except (TypeError, ValueError):
                return None
            if axis.step < 0:
                return None
        elif type(item) is int or isinstance(item, np.integer):
            if not -length <= item < length:
                return None
            position = int(item) % length
            axes.append(range(position, position + 1))
            continue
        else:
            axis = _parse_axis_array(item, length) if arrays else None
            if axis is None:
                return None
        axes.append(axis)
        result_shape.append(len(axis))
    trailing_lengths = shape[len(axes) :]
    return OrthogonalSelection([*axes, *map(range, trailing_lengths)], (*result_shape, *trailing_lengths))


def parse_points(selection: object, shape: Shape) -> PointSelection | None:
    """Parse an array of integers for each axis, or one boolean mask. Return `None` for any other index.

    Raises:
        IndexError: A position is out of bounds, or the arrays cannot be broadcast together.
    """
    items = selection if type(selection) is tuple else (selection,)
    arrays = [array for array in map(_as_index_array, items) if array is not None]
    if len(arrays) != len(items) or not shape:
        return None
    if len(arrays) == 1 and arrays[0].dtype.kind == "b":
        if arrays[0].shape != shape:
            return None
        coordinates = list(np.nonzero(arrays[0]))
        return PointSelection(coordinates, coordinates[0].shape)
    if len(arrays) != len(shape) or any(array.dtype.kind == "b" for array in arrays):
        return None
    try:
        broadcast = np.broadcast_arrays(*map(_normalise_positions, arrays, shape))
    except ValueError as error:
        raise IndexError(f"the index arrays cannot be broadcast together: {error}") from None
    # As in zarr, a point that is given as plain integers has a result of shape (1,).
    return PointSelection([axis.reshape(-1) for axis in broadcast], broadcast[0].shape or (1,))


def parse_like_getitem(selection: object, shape: Shape) -> Selection | None:
    """Parse the index of `array[selection]`. As in NumPy, several arrays together select points."""
    if (basic := parse_orthogonal(selection, shape, arrays=False)) is not None:
        return basic
    items = selection if type(selection) is tuple else (selection,)
    arrays = [item for item in items if isinstance(item, list | np.ndarray) and np.ndim(item)]
    if len(arrays) == 1 and np.ndim(arrays[0]) == 1:
        return parse_orthogonal(selection, shape)
    return parse_points(selection, shape)


def parse_blocks(selection: object, shape: Shape, block_shape: Shape) -> OrthogonalSelection | None:
    """Parse the index of `array.blocks[selection]`, which counts whole chunks or shards of `block_shape`.

    Returns:
        The elements of those blocks, or `None` unless the index is integers and non-empty slices of step 1.
    """
    grid_shape = tuple(
        ceil_div(length, max(block_length, 1))
        for length, block_length in zip(shape, block_shape, strict=True)
    )
    blocks = parse_orthogonal(selection, grid_shape, arrays=False)
    if blocks is None:
        return None
    block_ranges = [axis for axis in blocks.axes if isinstance(axis, range)]
    if any(axis.step != 1 or not axis for axis in block_ranges):
        return None
    axes: list[Axis] = [
        range(axis.start * block_length, min(axis.stop * block_length, length))
        for axis, block_length, length in zip(block_ranges, block_shape, shape, strict=True)
    ]
    return OrthogonalSelection(axes, tuple(map(len, axes)))


def _as_index_array(item: object) -> Array | None:
    """Return one item of an index as an array of integers or booleans, or `None` if it is no such thing."""
    if not (isinstance(item, list | np.ndarray | np.integer) or type(item) is int):
        return None
    try:
        array = np.asarray(item)
    except ValueError:  # a ragged list
        return None
    if array.size == 0 and array.dtype.kind == "f":  # NumPy converts an empty list to floats
        return array.astype(np.intp)
    return array if array.dtype.kind in "biu" else None


def _parse_axis_array(item: object, length: int) -> Array | None:
    """Return the positions that a 1-d array of integers or booleans selects, or `None` for anything else."""
    array = _as_index_array(item)
    if array is None or array.ndim != 1:
        return None
    if array.dtype.kind != "b":
        return _normalise_positions(array, length)
    return np.flatnonzero(array) if len(array) == length else None


def _normalise_positions(indices: Array, length: int) -> Array:
    """Check that indices are in bounds, and return a copy in which negative indices are counted from 0."""
    lowest, highest = (int(indices.min()), int(indices.max())) if indices.size else (0, -1)
    if lowest < -length or highest >= length:
        bad_index = lowest if lowest < -length else highest
        raise BoundsCheckError(f"index {bad_index} is out of bounds for dimension with length {length}")
    positions = indices.astype(np.intp)
    return np.where(positions < 0, positions + length, positions) if lowest < 0 else positions
