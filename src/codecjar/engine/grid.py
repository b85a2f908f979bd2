"""`ChunkGrid`: how an array is cut into chunks, and its chunks are gathered under keys."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from codecjar.spec import Array


class ChunkGrid:
    """A regular grid.

    Args:
        shape: The array's shape.
        chunk_shape: A chunk's shape.
        shard_shape: The shape of what one key holds: a shard, or a chunk again.
        key_at: Gives the key at some coordinates.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        edges: tuple[int, ...],
        shard_shape: tuple[int, ...],
        name: Callable[[tuple[int, ...]], str],
    ) -> None:
        self.shape, self.chunk_shape, self.shard_shape, self.key_at = shape, edges, shard_shape, name
        chunks_per_shard_axis = [
            key_edge // max(edge, 1) for key_edge, edge in zip(shard_shape, edges, strict=True)
        ]
        key_counts = tuple(-(-n // max(edge, 1)) for n, edge in zip(shape, shard_shape, strict=True))
        self.chunks_per_shard = math.prod(chunks_per_shard_axis)
        self.chunk_shape_array, self.chunks_per_shard_axis = (
            np.array(edges, np.intp),
            np.array(chunks_per_shard_axis, np.intp),
        )
        self.shape_array, self.number_strides = np.array(shape, np.intp), _strides(chunks_per_shard_axis)
        is_countable = math.prod(key_counts) * self.chunks_per_shard < 2**62
        self._key_strides = _strides(key_counts) if is_countable else None

    def sort_ranks(self, chunks: Array) -> Array:
        """Return a number for each row of chunk coordinates, which sorts them by key and then within it."""
        keys, within = np.divmod(chunks, self.chunks_per_shard_axis)
        if self._key_strides is None:
            key_ranks = np.unique(keys, axis=0, return_inverse=True)[1].reshape(-1)
        else:
            key_ranks = keys @ self._key_strides
        ranks: Array = key_ranks * self.chunks_per_shard + within @ self.number_strides
        return ranks

    def store_keys(self, chunks: Array) -> list[str]:
        """Return the key that holds each of these chunks."""
        keys = chunks if self.chunks_per_shard == 1 else chunks // self.chunks_per_shard_axis
        return list(map(self.key_at, map(tuple, keys.tolist())))

    def extents(self, chunks: Array) -> Array:
        """Return the shape of the part of each chunk that lies inside the array."""
        extents: Array = np.minimum(
            self.chunk_shape_array, self.shape_array - chunks * self.chunk_shape_array
        )
        return extents


def _strides(lengths: Sequence[int]) -> Array:
    return np.array([math.prod(lengths[axis + 1 :]) for axis in range(len(lengths))], np.intp)


def run_starts(values: Array) -> Array:
    """Return where each run of equal values begins, and then their count."""
    is_new = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=is_new[1:-1])
    return is_new.nonzero()[0]


def enumerate_groups(counts: Array) -> tuple[Array, Array]:
    """For groups of these sizes laid end to end, return each member's group and its place within it."""
    groups = np.arange(len(counts)).repeat(counts)
    return groups, np.arange(len(groups)) - (counts.cumsum() - counts)[groups]


def enumerate_boxes(counts: Array) -> tuple[Array, Array]:
    """Like `enumerate_groups` for boxes of these shapes, one a row: a member's place is its coordinates, in C order."""
    groups, places = enumerate_groups(counts.prod(axis=1))
    coordinates = np.empty((len(groups), counts.shape[1]), np.intp)
    for axis in range(counts.shape[1] - 1, 0, -1):
        places, coordinates[:, axis] = np.divmod(places, counts[:, axis][groups])
    coordinates[:, 0] = places
    return groups, coordinates


def grid_positions(counts: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Like `numpy.ndindex`, in constant memory."""
    if not counts:
        return iter([()])
    return ((*head, last) for head in grid_positions(counts[:-1]) for last in range(counts[-1]))


def chunk_grid_shape(shape: Sequence[int], edges: Sequence[int]) -> tuple[int, ...]:
    """Return how many chunks an array has along each axis."""
    return tuple(-(-length // edge) for length, edge in zip(shape, edges, strict=True))


def iter_tiles(shape: Sequence[int], edges: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Cut an array into boxes of `chunk_shape`, smaller at its far sides."""
    for cell in grid_positions([-(-length // edge) for length, edge in zip(shape, edges, strict=True)]):
        yield tuple(
            slice(i * edge, min((i + 1) * edge, n)) for i, edge, n in zip(cell, edges, shape, strict=True)
        )


def positions_overlapping(region: Sequence[range], edges: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Yield the coordinates of the boxes of `chunk_shape` that a region with steps of 1 overlaps."""
    axes = zip(region, edges, strict=True)
    return itertools.product(*(range(axis.start // edge, -(-axis.stop // edge)) for axis, edge in axes))


def grow_block_shape(
    edges: Sequence[int], shape: Sequence[int], itemsize: int, nbytes: int
) -> tuple[int, ...]:
    """Return a multiple of `chunk_shape` of about `nbytes`, long on the last axes, where memory is contiguous."""
    result = list(edges)
    for axis in reversed(range(len(result))):
        room = nbytes // max(math.prod(result) * itemsize, 1)
        result[axis] *= max(1, min(room, -(-shape[axis] // result[axis])))
    return tuple(result)
