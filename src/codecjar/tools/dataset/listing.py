"""Which keys a store holds: each array's chunks, and the keys that belong to no array."""

import array
import itertools
import math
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
"""Of one array's missing chunks or stray keys."""


def measure_stored_objects(array: StoredArray) -> tuple[int, int | None]:
    """Return how many chunks or shards an array has stored, and their size if that is known."""
    if (storage := get_source_storage(array.location, array.path)) is not None:
        return array.object_count, storage.nbytes
    location, count, nbytes = array.location, 0, 0
    expected = (array.key(at).removeprefix(f"{array.path}/") for at in grid_positions(array.grid))
    for name, size in location.list_sizes(array.path, None if location.can_list else expected):
        if array.parse_chunk_key(name) is not None:
            count, nbytes = count + 1, nbytes + size
    return count, nbytes


def get_stored_bytes(array: StoredArray) -> int | None:
    """Return the size of an array's chunks, if that can be had without reading them."""
    if (storage := get_source_storage(array.location, array.path)) is not None:
        return storage.nbytes
    sizes = array.location.list_sizes_if_cheap(array.path)
    return (
        None
        if sizes is None
        else sum(size for name, size in sizes if array.parse_chunk_key(name) is not None)
    )


def find_stray_array_keys(array: StoredArray, most: int | None = MAX_REPORTED_KEYS) -> list[str]:
    if not array.location.can_list or get_source_storage(array.location, array.path) is not None:
        return []
    names = array.location.list_keys(array.path)
    stray = (name for name in names if name not in METADATA_KEYS and array.parse_chunk_key(name) is None)
    return sorted(join(array.path, name) for name in itertools.islice(stray, most))


def find_stray_group_keys(location: StoreLocation, path: str, nodes: Sequence[Node]) -> Iterator[str]:
    """Yield the keys under a group that lie in none of its members."""
    paths = {node.path for node in nodes}
    for name in location.children(path) if location.can_list else ():
        child = join(path, name)
        if name in METADATA_KEYS or child in paths:
            continue
        if any(other.startswith(f"{child}/") for other in paths):  # a folder that only leads to members
            yield from find_stray_group_keys(location, child, nodes)
        elif (first := next(inside := location.list_keys(child), None)) is not None:
            yield from (join(child, key) for key in itertools.chain([first], inside))
        elif _is_no_folder(location, child):
            yield child


def _is_no_folder(location: StoreLocation, key: str) -> bool:
    """zarr overlooks a pipe or a broken link."""
    folder = location.local_path()
    return location.exists(key) if folder is None else not os.path.isdir(folder / key)


_MANY_CHUNKS, _MANY_BYTES = 20_000, 128 << 20
_SPARSE_SHARD = 32
"""A shard that is stored in less than this share of its size is worth a look at its index."""
_AT_ONCE = 1 << 15
_PYTHON_OBJECTS = 1024
"""The bytes that Python takes to hand on one chunk, besides the chunk's own."""


class BoundingBoxes(NamedTuple):
    """Boxes of cells, one a row: where each starts, and where it stops."""

    starts: Array
    stops: Array

    @classmethod
    def of(cls, coordinates: Array, edges: Sequence[int], shape: Sequence[int]) -> "BoundingBoxes":
        starts = coordinates * np.array(edges, np.int64)
        is_inside = (starts < np.array(shape, np.int64)).all(axis=1)
        return cls(starts[is_inside], np.minimum(starts[is_inside] + edges, shape))

    def concatenate(self, other: "BoundingBoxes | None") -> "BoundingBoxes":
        if other is None:
            return self
        return BoundingBoxes(
            np.concatenate([self.starts, other.starts]), np.concatenate([self.stops, other.stops])
        )

    def iter_overlaps(self, edges: Sequence[int]) -> Iterator[tuple[Array, Array]]:
        """Yield, some at a time, the numbers of boxes and the coordinates of the blocks that they meet."""
        firsts = self.starts // edges
        counts = (self.stops - 1) // edges - firsts + 1
        step = max(1, _AT_ONCE // int(counts.prod(axis=1).max(initial=1)))
        for start in range(0, len(firsts), step):
            boxes, places = enumerate_boxes(counts[start : start + step])
            yield boxes + start, firsts[boxes + start] + places

    def overlapping_blocks(self, edges: Sequence[int]) -> Array:
        """Return the coordinates of the blocks that meet a box, in C order."""
        found, fresh = [np.empty((0, len(edges)), np.int64)], 0
        for _, coordinates in self.iter_overlaps(edges):
            found.append(_distinct(coordinates))
            if (fresh := fresh + len(found[-1])) > len(found[0]) + _AT_ONCE:
                found, fresh = [_distinct(np.concatenate(found))], 0
        return _distinct(np.concatenate(found))


def _distinct(rows: Array) -> Array:
    rows = rows[np.lexsort(rows.T[::-1])]
    is_new = np.ones(len(rows), bool)
    is_new[1:] = (rows[1:] != rows[:-1]).any(axis=1)
    distinct: Array = rows[is_new]
    return distinct


def positions_to_array(coordinates: Iterable[tuple[int, ...]], ndim: int) -> Array:
    return np.array(array.array("q", itertools.chain.from_iterable(coordinates)), np.int64).reshape(-1, ndim)


def iter_positions(rows: Array) -> Iterator[tuple[int, ...]]:
    return (
        tuple(row)
        for start in range(0, len(rows), _AT_ONCE)
        for row in rows[start : start + _AT_ONCE].tolist()
    )


def find_stored_boxes(stored: StoredArray) -> BoundingBoxes | None:
    """Return boxes that hold all that is stored, or `None` if visiting everything is as quick."""
    shape, layout = stored.array.shape, stored.layout()
    cells = math.prod(shape)
    is_large_and_sparse = (
        cells // math.prod(layout.chunk_shape) >= _MANY_CHUNKS or cells * layout.dtype.itemsize >= _MANY_BYTES
    )
    if not (is_large_and_sparse and stored.object_shape and stored.location.can_list):
        return None
    if stored.variable is not None:
        if (corners := stored.variable.stored_chunk_offsets) is None:
            return None
        full, thin = positions_to_array(corners(), len(shape)) // stored.object_shape, list[tuple[int, ...]]()
    elif layout.shard is None or (sizes := stored.location.list_sizes_if_cheap(stored.path)) is None:
        keys = positions_to_array(stored.list_stored_positions(stored.location), len(shape))
        full, thin = (keys, []) if layout.shard is None else (keys[:0], list(iter_positions(keys)))
    else:
        thin, least = [], layout.shard.index_size + layout.object_bytes // _SPARSE_SHARD

        def large_ones() -> Iterator[tuple[int, ...]]:
            for name, size in sizes:
                if (at := stored.parse_chunk_key(name)) is None:
                    continue
                if size >= least:
                    yield at
                else:
                    thin.append(at)

        full = positions_to_array(large_ones(), len(shape))
    boxes = BoundingBoxes.of(full, stored.object_shape, shape)
    if layout.shard is not None and thin:
        boxes = boxes.concatenate(
            BoundingBoxes.of(_chunks_in(stored, layout.shard, thin), layout.chunk_shape, shape)
        )
    return boxes if (boxes.stops - boxes.starts).astype(float).prod(axis=1).sum() < cells / 2 else None


def _chunks_in(stored: StoredArray, shard: ShardFormat, keys: list[tuple[int, ...]]) -> Array:
    found = [np.empty((0, len(shard.grid)), np.int64)]

    def look(batch: list[tuple[int, ...]]) -> None:
        for at in batch:
            numbers = np.flatnonzero(index_of(stored, shard, at)[:, 0] != ABSENT_CHUNK)
            within = np.stack(np.unravel_index(numbers, shard.grid), axis=1)
            found.append(within + np.multiply(at, shard.grid))

    run_in_batches(look, keys, 1 << 17)
    return np.concatenate(found)


def read_encoded_chunks(
    stored: StoredArray, at: tuple[int, ...], most_bytes: int
) -> Iterator[tuple[Array, list[BytesLike]]]:
    """Yield the numbers and the bytes of the chunks under one key, in runs of about `most_bytes` at most."""
    shard, key = stored.layout().shard, stored.key(at)
    if shard is None:
        if (data := stored.location.get([key])[0]) is not None:
            yield np.zeros(1, np.intp), [data]
        return
    index = index_of(stored, shard, at)
    numbers = np.flatnonzero(index[:, 0] != ABSENT_CHUNK)
    runs = np.cumsum(index[numbers, 1] + np.uint64(_PYTHON_OBJECTS)) // np.uint64(max(most_bytes, 1))
    for some in np.split(numbers, np.flatnonzero(np.diff(runs)) + 1) if len(numbers) else ():
        yield some, stored.location.run_reader(partial(read_ranges, byte_ranges=index[some]), key)


def index_of(stored: StoredArray, shard: ShardFormat, at: tuple[int, ...]) -> Array:
    return stored.location.run_reader(
        lambda keys, name: read_checked_index(keys, shard, name), stored.key(at)
    )
