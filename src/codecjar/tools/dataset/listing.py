"""Find out what a store holds, without decoding any chunk.

The module has four parts: the size of an array's stored objects, the *stray* keys that belong to no array,
the parts of a sparse array that are stored, and reading encoded chunks. A *stored object* is a chunk or a
shard, and a *position* is an index into a grid. Many positions are held as an integer array of shape
`(count, ndim)`.

A source in another format, such as netCDF, is presented as a zarr store whose chunks are computed on demand.
For its arrays, `get_source_storage` and `StoredArray.variable` describe what the file really stores. For a
zarr array, both give `None`.
"""

import array
import itertools
import math
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from codecjar._threads import run_in_batches
from codecjar.engine.grid import enumerate_boxes, grid_positions
from codecjar.engine.shard_reading import read_checked_index, read_ranges
from codecjar.pipeline.shard import ABSENT_CHUNK, ShardFormat
from codecjar.sources.open_source import get_source_storage
from codecjar.spec import Array, BytesLike
from codecjar.stores.location import StoreLocation, join
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.hierarchy import METADATA_KEYS, Node

MAX_REPORTED_KEYS = 1000
"""The most missing chunks or stray keys that are reported for one array."""

# An array with at least this many chunks or bytes is worth listing, to find the parts that are stored.
_MANY_CHUNKS = 20_000
_MANY_BYTES = 128 << 20
_SPARSE_SHARD_RATIO = 32
"""A shard this many times smaller than its decoded size may be mostly empty, so its index is read."""
_INDEX_READ_COST_BYTES = 1 << 17
"""The work of reading one shard's index, in bytes, from which `run_in_batches` sizes its batches."""
_POSITIONS_PER_BATCH = 1 << 15
"""How many positions are expanded at a time, which limits the memory that they take."""
_CHUNK_OVERHEAD_BYTES = 1024
"""An allowance for the Python objects that accompany each encoded chunk in memory."""


# Stored sizes


def measure_stored_objects(array: StoredArray) -> tuple[int, int | None]:
    """Return how many chunks or shards an array has stored, and their total size if that is known."""
    if (storage := get_source_storage(array.location, array.path)) is not None:
        return array.object_count, storage.nbytes
    location = array.location
    count = nbytes = 0
    # A store that cannot be listed is asked for each possible key.
    possible_names = (
        array.key(position).removeprefix(f"{array.path}/") for position in grid_positions(array.grid)
    )
    for name, size in location.list_sizes(array.path, None if location.can_list else possible_names):
        if array.parse_chunk_key(name) is not None:
            count += 1
            nbytes += size
    return count, nbytes


def get_stored_bytes(array: StoredArray) -> int | None:
    """Return the total size of an array's stored objects, or `None` if finding it would mean reading them."""
    if (storage := get_source_storage(array.location, array.path)) is not None:
        return storage.nbytes
    sizes = array.location.list_sizes_if_cheap(array.path)
    if sizes is None:
        return None
    return sum(size for name, size in sizes if array.parse_chunk_key(name) is not None)


# Stray keys


def find_stray_array_keys(array: StoredArray, max_count: int | None = MAX_REPORTED_KEYS) -> list[str]:
    """Return up to `max_count` keys under an array's path that are neither metadata nor stored objects."""
    if not array.location.can_list or get_source_storage(array.location, array.path) is not None:
        return []
    names = array.location.list_keys(array.path)
    stray = (name for name in names if name not in METADATA_KEYS and array.parse_chunk_key(name) is None)
    return sorted(join(array.path, name) for name in itertools.islice(stray, max_count))


def find_stray_group_keys(location: StoreLocation, path: str, nodes: Sequence[Node]) -> Iterator[str]:
    """Yield the keys under a group that lie in none of its members."""
    if not location.can_list:
        return
    paths = {node.path for node in nodes}
    for name in location.children(path):
        child = join(path, name)
        if name in METADATA_KEYS or child in paths:
            continue
        if any(other.startswith(f"{child}/") for other in paths):  # a folder that only leads to members
            yield from find_stray_group_keys(location, child, nodes)
            continue
        keys_inside = location.list_keys(child)
        first = next(keys_inside, None)
        if first is not None:
            yield from (join(child, key) for key in itertools.chain([first], keys_inside))
        elif _is_file(location, child):
            yield child


def _is_file(location: StoreLocation, key: str) -> bool:
    """Say whether a key is anything but a folder. zarr's `exists` overlooks pipes and broken links."""
    folder = location.local_path()
    return location.exists(key) if folder is None else not os.path.isdir(folder / key)


# The stored parts of a sparse array


def positions_to_array(positions: Iterable[tuple[int, ...]], ndim: int) -> Array:
    """Collect positions into an array of shape `(count, ndim)`, without holding them all as tuples."""
    return np.array(array.array("q", itertools.chain.from_iterable(positions)), np.int64).reshape(-1, ndim)


def iter_positions(rows: Array) -> Iterator[tuple[int, ...]]:
    """Return the rows of an array of positions as tuples, which are made one batch at a time."""
    return (
        tuple(row)
        for start in range(0, len(rows), _POSITIONS_PER_BATCH)
        for row in rows[start : start + _POSITIONS_PER_BATCH].tolist()
    )


def _unique_rows(rows: Array) -> Array:
    """Return the distinct rows of an array of positions, sorted in C order."""
    rows = rows[np.lexsort(rows.T[::-1])]
    is_new = np.ones(len(rows), bool)
    is_new[1:] = (rows[1:] != rows[:-1]).any(axis=1)
    unique: Array = rows[is_new]
    return unique


class BoundingBoxes(NamedTuple):
    """A set of rectangular regions of an array. Both fields have the shape `(box count, ndim)`.

    A *block* in the methods below is one tile of a regular grid over the array, such as a chunk or a shard.

    Attributes:
        starts: The index of each box's first element.
        stops: The index just past each box's last element.
    """

    starts: Array
    stops: Array

    @classmethod
    def of(cls, positions: Array, block_shape: Sequence[int], shape: Sequence[int]) -> "BoundingBoxes":
        """Return the blocks at `positions` as boxes, clipped to an array of `shape`, without empty ones."""
        starts = positions * np.array(block_shape, np.int64)
        is_inside = (starts < np.array(shape, np.int64)).all(axis=1)
        return cls(starts[is_inside], np.minimum(starts[is_inside] + block_shape, shape))

    def concatenate(self, other: "BoundingBoxes | None") -> "BoundingBoxes":
        if other is None:
            return self
        return BoundingBoxes(
            np.concatenate([self.starts, other.starts]), np.concatenate([self.stops, other.stops])
        )

    def iter_overlaps(self, block_shape: Sequence[int]) -> Iterator[tuple[Array, Array]]:
        """Yield, in batches, every pair of a box and a block that overlap.

        A batch of `n` pairs is the indices of the boxes, of shape `(n,)`, and the positions of the blocks, of
        shape `(n, ndim)`.
        """
        first_blocks = self.starts // block_shape
        block_counts = (self.stops - 1) // block_shape - first_blocks + 1
        boxes_per_batch = max(1, _POSITIONS_PER_BATCH // int(block_counts.prod(axis=1).max(initial=1)))
        for start in range(0, len(first_blocks), boxes_per_batch):
            box_indices, offsets = enumerate_boxes(block_counts[start : start + boxes_per_batch])
            yield box_indices + start, first_blocks[box_indices + start] + offsets

    def overlapping_blocks(self, block_shape: Sequence[int]) -> Array:
        """Return the positions of the blocks that overlap any box, each once and in C order."""
        parts = [np.empty((0, len(block_shape)), np.int64)]
        unmerged_count = 0
        for _, positions in self.iter_overlaps(block_shape):
            parts.append(_unique_rows(positions))
            unmerged_count += len(parts[-1])
            # Batches may repeat each other's blocks. Merging them only when they outnumber the merged part
            # limits both the memory and the time spent on sorting.
            if unmerged_count > len(parts[0]) + _POSITIONS_PER_BATCH:
                parts = [_unique_rows(np.concatenate(parts))]
                unmerged_count = 0
        return _unique_rows(np.concatenate(parts))


def find_stored_boxes(stored: StoredArray) -> BoundingBoxes | None:
    """Return boxes that cover all that is stored of a large, sparse array. The rest holds the fill value.

    The result is `None` if the caller should visit the whole array: because it is small, because at least
    half of it is stored, or because its stored parts cannot be listed.
    """
    shape = stored.array.shape
    layout = stored.layout()
    element_count = math.prod(shape)
    is_large = (
        element_count // math.prod(layout.chunk_shape) >= _MANY_CHUNKS
        or element_count * layout.dtype.itemsize >= _MANY_BYTES
    )
    if not (is_large and stored.object_shape and stored.location.can_list):
        return None

    # Each of `whole_objects` becomes one box. A sparse shard becomes one box for each chunk that it holds.
    sparse_shards: list[tuple[int, ...]] = []
    if stored.variable is not None:
        list_offsets = stored.variable.stored_chunk_offsets
        if list_offsets is None:
            return None
        whole_objects = positions_to_array(list_offsets(), len(shape)) // stored.object_shape
    elif layout.shard is None:
        whole_objects = positions_to_array(stored.list_stored_positions(stored.location), len(shape))
    else:
        min_full_bytes = layout.shard.index_size + layout.object_bytes // _SPARSE_SHARD_RATIO
        whole_objects, sparse_shards = _classify_shards(stored, min_full_bytes)

    boxes = BoundingBoxes.of(whole_objects, stored.object_shape, shape)
    if layout.shard is not None and sparse_shards:
        chunk_positions = _find_stored_chunks(stored, layout.shard, sparse_shards)
        boxes = boxes.concatenate(BoundingBoxes.of(chunk_positions, layout.chunk_shape, shape))
    covered_count = (boxes.stops - boxes.starts).astype(float).prod(axis=1).sum()
    return boxes if covered_count < element_count / 2 else None


def _classify_shards(stored: StoredArray, min_full_bytes: int) -> tuple[Array, list[tuple[int, ...]]]:
    """Return the positions of the shards that count as full, and of those whose index is worth reading.

    A shard counts as full if it has at least `min_full_bytes`. If the store doesn't list sizes, none does.
    """
    ndim = len(stored.array.shape)
    sizes = stored.location.list_sizes_if_cheap(stored.path)
    if sizes is None:
        positions = positions_to_array(stored.list_stored_positions(stored.location), ndim)
        no_positions = positions[:0]
        return no_positions, list(iter_positions(positions))

    sparse_shards = []

    def iter_full_shards() -> Iterator[tuple[int, ...]]:
        for name, size in sizes:
            position = stored.parse_chunk_key(name)
            if position is None:
                continue
            if size >= min_full_bytes:
                yield position
            else:
                sparse_shards.append(position)

    full_shards = positions_to_array(iter_full_shards(), ndim)
    return full_shards, sparse_shards


def _find_stored_chunks(
    stored: StoredArray, shard: ShardFormat, shard_positions: list[tuple[int, ...]]
) -> Array:
    """Read the indexes of these shards, and return their chunks' positions in the whole array's grid."""
    parts = [np.empty((0, len(shard.grid)), np.int64)]

    def read_indexes(batch: list[tuple[int, ...]]) -> None:
        for position in batch:
            chunk_numbers = np.flatnonzero(_read_shard_index(stored, shard, position)[:, 0] != ABSENT_CHUNK)
            within_shard = np.stack(np.unravel_index(chunk_numbers, shard.grid), axis=1)
            parts.append(within_shard + np.multiply(position, shard.grid))

    run_in_batches(read_indexes, shard_positions, _INDEX_READ_COST_BYTES)
    return np.concatenate(parts)


# Reading encoded chunks


def read_encoded_chunks(
    stored: StoredArray, position: tuple[int, ...], max_bytes: int
) -> Iterator[tuple[Array, list[BytesLike]]]:
    """Yield the chunks of one stored object without decoding them, in batches of roughly `max_bytes`.

    Each batch is the chunks' numbers within the shard, counted in C order, and the bytes of each. Without
    sharding there is one chunk, with the number 0. Absent chunks are skipped.
    """
    shard = stored.layout().shard
    key = stored.key(position)
    if shard is None:
        if (data := stored.location.get([key])[0]) is not None:
            yield np.zeros(1, np.intp), [data]
        return
    index = _read_shard_index(stored, shard, position)
    chunk_numbers = np.flatnonzero(index[:, 0] != ABSENT_CHUNK)
    if not len(chunk_numbers):
        return
    running_bytes = np.cumsum(index[chunk_numbers, 1] + np.uint64(_CHUNK_OVERHEAD_BYTES))
    batch_numbers = running_bytes // np.uint64(max(max_bytes, 1))
    for batch in np.split(chunk_numbers, np.flatnonzero(np.diff(batch_numbers)) + 1):
        yield batch, stored.location.run_reader(partial(read_ranges, byte_ranges=index[batch]), key)


def read_chunks_at(
    stored: StoredArray, positions: Sequence[tuple[int, ...]]
) -> dict[tuple[int, ...], BytesLike | None]:
    """Return the encoded chunks at these positions in the grid of chunks. An absent one is `None`."""
    shard = stored.layout().shard
    if shard is None:
        return dict(zip(positions, stored.location.get(list(map(stored.key, positions))), strict=True))
    chunks: dict[tuple[int, ...], BytesLike | None] = dict.fromkeys(positions)
    by_shard: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
    for position in positions:
        by_shard.setdefault(tuple(map(operator.floordiv, position, shard.grid)), []).append(position)
    for shard_position, members in by_shard.items():
        chunk_numbers = np.ravel_multi_index(tuple(np.transpose(members)), shard.grid, mode="wrap")
        byte_ranges = _read_shard_index(stored, shard, shard_position)[chunk_numbers]
        is_stored = byte_ranges[:, 0] != ABSENT_CHUNK
        if is_stored.any():
            read = partial(read_ranges, byte_ranges=byte_ranges[is_stored])
            data = stored.location.run_reader(read, stored.key(shard_position))
            chunks.update(zip(itertools.compress(members, is_stored), data, strict=True))
    return chunks


def _read_shard_index(stored: StoredArray, shard: ShardFormat, position: tuple[int, ...]) -> Array:
    """Read a shard's index, which has a row with the offset and the length of each chunk, in C order."""
    return stored.location.run_reader(
        lambda store_io, name: read_checked_index(store_io, shard, name), stored.key(position)
    )
