"""What a user selects, checked and in one form: an index for each axis, or a list of points."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from zarr.errors import BoundsCheckError

from codecjar.spec import Array

Axis: TypeAlias = range | Array
"""A range that runs forwards, or an array of positions from 0 in any order."""


class OrthogonalSelection(NamedTuple):
    """Every combination of the axes' positions. `shape` is the result's, which lacks an integer's axis."""

    axes: list[Axis]
    shape: tuple[int, ...]

    def with_all_axes(self, array: Array) -> Array:
        """View the result with the axes put back that integers dropped."""
        if len(self.shape) == len(self.axes):
            return array
        return array.reshape([*map(len, self.axes), *array.shape[len(self.shape) :]])


class PointSelection(NamedTuple):
    """Cells by their coordinates, one flat array for each axis."""

    coordinates: list[Array]
    shape: tuple[int, ...]


Selection: TypeAlias = OrthogonalSelection | PointSelection


def parse_orthogonal(
    selection: Any, shape: tuple[int, ...], *, arrays: bool = True
) -> OrthogonalSelection | None:
    """Read integers, slices and, if allowed, 1-D arrays. Return `None` for anything else, which zarr refuses.

    Raises:
        IndexError: An array holds a position beyond its axis.
    """
    items = selection if type(selection) is tuple else (selection,)
    axes: list[Axis] = []
    result: list[int] = []
    spare = len(shape) - len(items) + 1
    for item in items:
        if item is Ellipsis and spare >= 0:
            skipped = shape[len(axes) : len(axes) + spare]
            axes += map(range, skipped)
            result += skipped
            spare = -1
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
            index = int(item) % length
            axes.append(range(index, index + 1))
            continue
        elif not arrays or (axis := _along_axis(item, length)) is None:
            return None
        axes.append(axis)
        result.append(len(axis))
    rest = shape[len(axes) :]
    return OrthogonalSelection([*axes, *map(range, rest)], (*result, *rest))


def parse_points(selection: Any, shape: tuple[int, ...]) -> PointSelection | None:
    """Read an array of integers for each axis, or one mask. Return `None` for anything else."""
    items = [_as_indices(item) for item in (selection if type(selection) is tuple else (selection,))]
    arrays = [item for item in items if item is not None]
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
        spread = np.broadcast_arrays(*map(_positions, arrays, shape))
    except ValueError as error:
        raise IndexError(f"the index arrays cannot be broadcast together: {error}") from None
    return PointSelection([axis.reshape(-1) for axis in spread], spread[0].shape or (1,))


def parse_like_getitem(selection: Any, shape: tuple[int, ...]) -> Selection | None:
    """Read what `array[selection]` takes: as in NumPy, several arrays together are points."""
    if (plain := parse_orthogonal(selection, shape, arrays=False)) is not None:
        return plain
    items = selection if type(selection) is tuple else (selection,)
    arrays = [item for item in items if isinstance(item, list | np.ndarray) and np.ndim(item)]
    if len(arrays) == 1 and np.ndim(arrays[0]) == 1:
        return parse_orthogonal(selection, shape)
    return parse_points(selection, shape)


def parse_blocks(
    selection: Any, shape: tuple[int, ...], edges: tuple[int, ...]
) -> OrthogonalSelection | None:
    """Read a selection of whole chunks, or shards, by their place in the grid."""
    grid = tuple(-(-length // max(edge, 1)) for length, edge in zip(shape, edges, strict=True))
    blocks = parse_orthogonal(selection, grid, arrays=False)
    ranges = [axis for axis in blocks.axes if isinstance(axis, range)] if blocks else []
    if blocks is None or any(axis.step != 1 or not axis for axis in ranges):
        return None
    axes = zip(ranges, edges, shape, strict=True)
    cells: list[Axis] = [range(axis.start * edge, min(axis.stop * edge, n)) for axis, edge, n in axes]
    return OrthogonalSelection(cells, tuple(map(len, cells)))


def _as_indices(item: object) -> Array | None:
    if not (isinstance(item, list | np.ndarray | np.integer) or type(item) is int):
        return None
    try:
        array = np.asarray(item)
    except ValueError:  # a ragged list
        return None
    if array.size == 0 and array.dtype.kind == "f":  # what NumPy makes of an empty list
        return array.astype(np.intp)
    return array if array.dtype.kind in "biu" else None


def _along_axis(item: object, length: int) -> Array | None:
    array = _as_indices(item)
    if array is None or array.ndim != 1:
        return None
    if array.dtype.kind != "b":
        return _positions(array, length)
    return np.flatnonzero(array) if len(array) == length else None


def _positions(indices: Array, length: int) -> Array:
    """Return indices as positions from 0, in an array of our own."""
    low, high = (int(indices.min()), int(indices.max())) if indices.size else (0, -1)
    if low < -length or high >= length:
        worst = low if low < -length else high
        raise BoundsCheckError(f"index {worst} is out of bounds for dimension with length {length}")
    positions = indices.astype(np.intp)
    return np.where(positions < 0, positions + length, positions) if low < 0 else positions
