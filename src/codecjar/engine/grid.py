"""Arithmetic on regular grids: which chunks an array has, and which shard and key each chunk belongs to.

`ChunkGrid` serves the engine. The functions below it also serve the tools, which cut arrays into tiles.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from codecjar._backports import ceil_div
from codecjar.spec import Array, Shape

_MAX_NUMBERED_CHUNKS = 2**62
"""A grid with fewer chunks than this can number them all in 64-bit integers without overflow."""


class ChunkGrid:
    """The regular grid of an array's chunks, and their grouping into shards.

    The methods take `chunk_coords`, an integer array of shape `(count, ndim)` with one chunk in each row.

    Args:
        shape: The array's shape.
        chunk_shape: The shape of a chunk.
        shard_shape: The shape of a stored object. Without sharding, it equals `chunk_shape`.
        key_at: Returns the key of the stored object at the given position in the grid of stored objects.

    Attributes:
        chunks_per_shard: How many chunks a stored object has. It is 1 without sharding.
        chunks_per_shard_axis: How many chunks a stored object has along each axis.
    """

    def __init__(
        self, shape: Shape, chunk_shape: Shape, shard_shape: Shape, key_at: Callable[[tuple[int, ...]], str]
    ) -> None:
        self.shape = shape
        self.chunk_shape = chunk_shape
        self.shard_shape = shard_shape
        self.key_at = key_at
        self.shape_array = np.array(shape, np.intp)
        self.chunk_shape_array = np.array(chunk_shape, np.intp)

        # An empty array may have chunks of length 0, which `max` keeps out of the divisions.
        chunks_per_shard_axis = [
            shard_length // max(chunk_length, 1)
            for shard_length, chunk_length in zip(shard_shape, chunk_shape, strict=True)
        ]
        shard_grid_shape = tuple(
            ceil_div(length, max(shard_length, 1))
            for length, shard_length in zip(shape, shard_shape, strict=True)
        )
        self.chunks_per_shard = math.prod(chunks_per_shard_axis)
        self.chunks_per_shard_axis = np.array(chunks_per_shard_axis, np.intp)
        self._chunk_number_strides = _c_order_strides(chunks_per_shard_axis)
        can_number_all = math.prod(shard_grid_shape) * self.chunks_per_shard < _MAX_NUMBERED_CHUNKS
        self._shard_strides = _c_order_strides(shard_grid_shape) if can_number_all else None

    def sort_ranks(self, chunk_coords: Array) -> Array:
        """Return an integer for each chunk that sorts the chunks by shard, and then by chunk number.

        The integer is `shard_rank * chunks_per_shard + chunk_number`, where shards are ranked in C order.
        """
        shard_coords, coords_in_shard = np.divmod(chunk_coords, self.chunks_per_shard_axis)
        if self._shard_strides is None:  # the grid is too large to number, so rank only these shards
            shard_ranks = np.unique(shard_coords, axis=0, return_inverse=True)[1].reshape(-1)
        else:
            shard_ranks = shard_coords @ self._shard_strides
        ranks: Array = shard_ranks * self.chunks_per_shard + coords_in_shard @ self._chunk_number_strides
        return ranks

    def store_keys(self, chunk_coords: Array) -> list[str]:
        """Return the key of the stored object that holds each of these chunks."""
        coords = chunk_coords if self.chunks_per_shard == 1 else chunk_coords // self.chunks_per_shard_axis
        return list(map(self.key_at, map(tuple, coords.tolist())))

    def extents(self, chunk_coords: Array) -> Array:
        """Return, in one row for each chunk, the shape of its part that lies inside the array."""
        extents: Array = np.minimum(
            self.chunk_shape_array, self.shape_array - chunk_coords * self.chunk_shape_array
        )
        return extents


def _c_order_strides(shape: Sequence[int]) -> Array:
    """Return the weights that turn coordinates into a flat index: `[12, 4, 1]` for the shape `(2, 3, 4)`."""
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.intp)


def run_starts(values: Array) -> Array:
    """Return the index at which each run of equal values starts, followed by `len(values)`.

    So run `i` is `values[starts[i] : starts[i + 1]]`.

    Examples:
        >>> run_starts(np.array([5, 5, 7, 9, 9])).tolist()
        [0, 2, 3, 5]
    """
    starts_run = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=starts_run[1:-1])
    return starts_run.nonzero()[0]


def enumerate_groups(sizes: Array) -> tuple[Array, Array]:
    """List the members of groups of these sizes: each member's group, and its position within that group.

    This is the vectorised form of `for group, size in enumerate(sizes): for position in range(size)`.

    Examples:
        >>> groups, positions = enumerate_groups(np.array([2, 3]))
        >>> groups.tolist(), positions.tolist()
        ([0, 0, 1, 1, 1], [0, 1, 0, 1, 2])
    """
    groups = np.arange(len(sizes)).repeat(sizes)
    return groups, np.arange(len(groups)) - (sizes.cumsum() - sizes)[groups]


def enumerate_boxes(shapes: Array) -> tuple[Array, Array]:
    """List the positions in several boxes: each position's box, and its coordinates within that box.

    `shapes` has the shape of one box in each row. This is the vectorised form of
    `for box, shape in enumerate(shapes): for coordinates in np.ndindex(shape)`.

    Examples:
        >>> boxes, coordinates = enumerate_boxes(np.array([[1, 2], [2, 1]]))
        >>> boxes.tolist(), coordinates.tolist()
        ([0, 0, 1, 1], [[0, 0], [0, 1], [0, 0], [1, 0]])
    """
    boxes, flat_indices = enumerate_groups(shapes.prod(axis=1))
    coordinates = np.empty((len(boxes), shapes.shape[1]), np.intp)
    for axis in range(shapes.shape[1] - 1, 0, -1):
        flat_indices, coordinates[:, axis] = np.divmod(flat_indices, shapes[:, axis][boxes])
    coordinates[:, 0] = flat_indices
    return boxes, coordinates


def grid_positions(grid_shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Iterate over all positions of a grid in C order, like `numpy.ndindex` but in constant memory."""
    if not grid_shape:
        return iter([()])
    return ((*head, last) for head in grid_positions(grid_shape[:-1]) for last in range(grid_shape[-1]))


def chunk_grid_shape(shape: Sequence[int], chunk_shape: Sequence[int]) -> Shape:
    """Return how many chunks an array has along each axis."""
    axes = zip(shape, chunk_shape, strict=True)
    return tuple(ceil_div(length, chunk_length) for length, chunk_length in axes)


def iter_tiles(shape: Sequence[int], tile_shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Yield the slices that cut an array into tiles, in C order. The last tile on an axis may be shorter."""
    for position in grid_positions(chunk_grid_shape(shape, tile_shape)):
        yield tuple(
            slice(index * tile_length, min((index + 1) * tile_length, length))
            for index, tile_length, length in zip(position, tile_shape, shape, strict=True)
        )


def positions_overlapping(region: Sequence[range], chunk_shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Iterate over the coordinates of the chunks that a region overlaps. Its ranges must have a step of 1."""
    chunk_ranges = (
        range(axis.start // chunk_length, ceil_div(axis.stop, chunk_length))
        for axis, chunk_length in zip(region, chunk_shape, strict=True)
    )
    return itertools.product(*chunk_ranges)


def grow_block_shape(chunk_shape: Sequence[int], shape: Sequence[int], itemsize: int, nbytes: int) -> Shape:
    """Return the shape of a block of whole chunks that takes up to `nbytes`, but has at least one chunk.

    The block grows along the last axes first, where memory is contiguous, and stops growing along an axis
    once it covers the array's `shape` there.

    Examples:
        >>> grow_block_shape((10, 10), (100, 30), itemsize=1, nbytes=700)
        (20, 30)
    """
    block_shape = list(chunk_shape)
    for axis in reversed(range(len(block_shape))):
        max_factor = nbytes // max(math.prod(block_shape) * itemsize, 1)
        block_shape[axis] *= max(1, min(max_factor, ceil_div(shape[axis], block_shape[axis])))
    return tuple(block_shape)
