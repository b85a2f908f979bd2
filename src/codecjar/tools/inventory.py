"""Which keys a store holds: each array's chunks, and those that belong to nothing."""

import itertools
import os
from collections.abc import Iterator, Sequence

from codecjar.engine.grid import every_cell
from codecjar.sources.opening import storage_of
from codecjar.stores.place import Place, join
from codecjar.tools.nodes import DOCUMENTS, Node
from codecjar.tools.stored import StoredArray

MOST_NAMED = 1000
"""Of one array's missing chunks or stray keys."""


def inventory_of(array: StoredArray) -> tuple[int, int | None]:
    """Return how many chunks or shards an array has stored, and their size if that is known."""
    if (storage := storage_of(array.place, array.path)) is not None:
        return array.count, storage.nbytes
    place, count, nbytes = array.place, 0, 0
    expected = (array.key(at).removeprefix(f"{array.path}/") for at in every_cell(array.grid))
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


def stray_in_group(place: Place, path: str, nodes: Sequence[Node]) -> Iterator[str]:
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


def _is_no_folder(place: Place, key: str) -> bool:
    """zarr overlooks a pipe or a broken link."""
    folder = place.folder()
    return place.exists(key) if folder is None else not os.path.isdir(folder / key)
