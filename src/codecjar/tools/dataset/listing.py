"""Which keys a store holds: each array's chunks, and the keys that belong to no array."""

import array
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from codecjar._threads import in_batches
from codecjar.engine.grid import grid_positions, spread_boxes
from codecjar.engine.shard_reading import read_checked_index, read_ranges
from codecjar.pipeline.shard import ABSENT, Shard
from codecjar.sources.open_source import storage_of
from codecjar.spec import Array, BytesLike
from codecjar.stores.location import StoreLocation, join
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.hierarchy import DOCUMENTS, Node

MOST_NAMED = 1000
"""Of one array's missing chunks or stray keys."""


def inventory_of(array: StoredArray) -> tuple[int, int | None]:
    """Return how many chunks or shards an array has stored, and their size if that is known."""
    if (storage := storage_of(array.place, array.path)) is not None:
        return array.count, storage.nbytes
    place, count, nbytes = array.place, 0, 0
    expected = (array.key(at).removeprefix(f"{array.path}/") for at in grid_positions(array.grid))
    for name, size in place.sizes(array.path, None if place.can_list else expected):
        if array.coordinates(name) is not None:
            count, nbytes = count + 1, nbytes + size
    return count, nbytes


def stored_bytes(array: StoredArray) -> int | None:
    """Return the size of an array's chunks, if that can be had without reading them."""
    if (storage := storage_of(array.place, array.path)) is not None:
        return storage.nbytes
    sizes = array.place.quick_sizes(array.path)
    return None if sizes is None else sum(size for name, size in sizes if array.coordinates(name) is not None)


def stray_in_array(array: StoredArray, most: int | None = MOST_NAMED) -> list[str]:
    if not array.place.can_list or storage_of(array.place, array.path) is not None:
        return []
    names = array.place.listing(array.path)
    stray = (name for name in names if name not in DOCUMENTS and array.coordinates(name) is None)
    return sorted(join(array.path, name) for name in itertools.islice(stray, most))


def stray_in_group(place: StoreLocation, path: str, nodes: Sequence[Node]) -> Iterator[str]:
    """Yield the keys under a group that lie in none of its members."""
    paths = {node.path for node in nodes}
    for name in place.children(path) if place.can_list else ():
        child = join(path, name)
        if name in DOCUMENTS or child in paths:
            continue
        if any(other.startswith(f"{child}/") for other in paths):  # a folder that only leads to members
            yield from stray_in_group(place, child, nodes)
        elif (first := next(inside := place.listing(child), None)) is not None:
            yield from (join(child, key) for key in itertools.chain([first], inside))
        elif _is_no_folder(place, child):
            yield child


def _is_no_folder(place: StoreLocation, key: str) -> bool:
    """zarr overlooks a pipe or a broken link."""
    folder = place.folder()
    return place.exists(key) if folder is None else not os.path.isdir(folder / key)


_MANY_CHUNKS, _MANY_BYTES = 20_000, 128 << 20
_SPARSE_SHARD = 32
"""A shard that is stored in less than this share of its size is worth a look at its index."""
_AT_ONCE = 1 << 15
_PYTHON_OBJECTS = 1024
"""The bytes that Python takes to hand on one chunk, besides the chunk's own."""


class Boxes(NamedTuple):
    """Boxes of cells, one a row: where each starts, and where it stops."""

    starts: Array
    stops: Array

    @classmethod
    def of(cls, coordinates: Array, edges: Sequence[int], shape: Sequence[int]) -> "Boxes":
        starts = coordinates * np.array(edges, np.int64)
        is_inside = (starts < np.array(shape, np.int64)).all(axis=1)
        return cls(starts[is_inside], np.minimum(starts[is_inside] + edges, shape))

    def joined(self, other: "Boxes | None") -> "Boxes":
        if other is None:
            return self
        return Boxes(np.concatenate([self.starts, other.starts]), np.concatenate([self.stops, other.stops]))

    def pairs(self, edges: Sequence[int]) -> Iterator[tuple[Array, Array]]:
        """Yield, some at a time, the numbers of boxes and the coordinates of the blocks that they meet."""
        firsts = self.starts // edges
        counts = (self.stops - 1) // edges - firsts + 1
        step = max(1, _AT_ONCE // int(counts.prod(axis=1).max(initial=1)))
        for start in range(0, len(firsts), step):
            boxes, places = spread_boxes(counts[start : start + step])
            yield boxes + start, firsts[boxes + start] + places

    def blocks(self, edges: Sequence[int]) -> Array:
        """Return the coordinates of the blocks that meet a box, in C order."""
        found, fresh = [np.empty((0, len(edges)), np.int64)], 0
        for _, coordinates in self.pairs(edges):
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


def rows_of(coordinates: Iterable[tuple[int, ...]], ndim: int) -> Array:
    return np.array(array.array("q", itertools.chain.from_iterable(coordinates)), np.int64).reshape(-1, ndim)


def tuples_of(rows: Array) -> Iterator[tuple[int, ...]]:
    return (
        tuple(row)
        for start in range(0, len(rows), _AT_ONCE)
        for row in rows[start : start + _AT_ONCE].tolist()
    )


def stored_boxes(stored: StoredArray) -> Boxes | None:
    """Return boxes that hold all that is stored, or `None` if visiting everything is as quick."""
    shape, layout = stored.array.shape, stored.layout()
    cells = math.prod(shape)
    is_large_and_sparse = (
        cells // math.prod(layout.chunk_shape) >= _MANY_CHUNKS or cells * layout.dtype.itemsize >= _MANY_BYTES
    )
    if not (is_large_and_sparse and stored.edges and stored.place.can_list):
        return None
    if stored.variable is not None:
        if (corners := stored.variable.stored_corners) is None:
            return None
        full, thin = rows_of(corners(), len(shape)) // stored.edges, list[tuple[int, ...]]()
    elif layout.shard is None or (sizes := stored.place.quick_sizes(stored.path)) is None:
        keys = rows_of(stored.listed_in(stored.place), len(shape))
        full, thin = (keys, []) if layout.shard is None else (keys[:0], list(tuples_of(keys)))
    else:
        thin, least = [], layout.shard.index_size + layout.key_bytes // _SPARSE_SHARD

        def large_ones() -> Iterator[tuple[int, ...]]:
            for name, size in sizes:
                if (at := stored.coordinates(name)) is None:
                    continue
                if size >= least:
                    yield at
                else:
                    thin.append(at)

        full = rows_of(large_ones(), len(shape))
    boxes = Boxes.of(full, stored.edges, shape)
    if layout.shard is not None and thin:
        boxes = boxes.joined(Boxes.of(_chunks_in(stored, layout.shard, thin), layout.chunk_shape, shape))
    return boxes if (boxes.stops - boxes.starts).astype(float).prod(axis=1).sum() < cells / 2 else None


def _chunks_in(stored: StoredArray, shard: Shard, keys: list[tuple[int, ...]]) -> Array:
    found = [np.empty((0, len(shard.grid)), np.int64)]

    def look(batch: list[tuple[int, ...]]) -> None:
        for at in batch:
            numbers = np.flatnonzero(index_of(stored, shard, at)[:, 0] != ABSENT)
            within = np.stack(np.unravel_index(numbers, shard.grid), axis=1)
            found.append(within + np.multiply(at, shard.grid))

    in_batches(look, keys, 1 << 17)
    return np.concatenate(found)


def stored_chunks(
    stored: StoredArray, at: tuple[int, ...], most_bytes: int
) -> Iterator[tuple[Array, list[BytesLike]]]:
    """Yield the numbers and the bytes of the chunks under one key, in runs of about `most_bytes` at most."""
    shard, key = stored.layout().shard, stored.key(at)
    if shard is None:
        if (data := stored.place.get([key])[0]) is not None:
            yield np.zeros(1, np.intp), [data]
        return
    index = index_of(stored, shard, at)
    numbers = np.flatnonzero(index[:, 0] != ABSENT)
    runs = np.cumsum(index[numbers, 1] + np.uint64(_PYTHON_OBJECTS)) // np.uint64(max(most_bytes, 1))
    for some in np.split(numbers, np.flatnonzero(np.diff(runs)) + 1) if len(numbers) else ():
        yield some, stored.place.read_with(partial(read_ranges, byte_ranges=index[some]), key)


def index_of(stored: StoredArray, shard: Shard, at: tuple[int, ...]) -> Array:
    return stored.place.read_with(lambda keys, name: read_checked_index(keys, shard, name), stored.key(at))
