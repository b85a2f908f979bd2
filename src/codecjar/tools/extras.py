"""The files in a store that aren't zarr's, such as `OME/METADATA.ome.xml`."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from codecjar.engine.encoded import read_ranges
from codecjar.stores.base import Stream
from codecjar.stores.computed import ComputedStore
from codecjar.stores.place import Place
from codecjar.tools.inventory import MOST_NAMED, stray_in_array, stray_in_group
from codecjar.tools.nodes import DOCUMENTS, Node
from codecjar.tools.stored import StoredArray
from codecjar.tools.target import icechunk_session

_LEFTOVER = re.compile(r".*(\.partial|\.codecjar-[\w-]+)", re.DOTALL)
_LIKE_A_CHUNK = re.compile(r"c([./].*)?|\d+([./].*)?", re.DOTALL)


def copy_extras(
    source: Place,
    target: Place,
    nodes: Sequence[Node],
    arrays: Mapping[str, StoredArray],
    most_bytes: int,
    is_wanted: Callable[[str], bool],
    *,
    write: bool,
) -> tuple[tuple[str, ...], dict[str, str]]:
    """Return the first of the keys that were copied, and why each of the first of the others was not.

    `nodes` are all of the source's, and `arrays` those that are converted, whose folders are searched too.
    """
    copied: list[str] = []
    skipped: dict[str, str] = {}
    for key, in_array in _extras(source, nodes, arrays):
        if not is_wanted(key):
            continue
        if _LEFTOVER.fullmatch(key):
            reason = "a writer left it behind"
        elif key.rpartition("/")[2] in DOCUMENTS or (
            in_array is not None and _LIKE_A_CHUNK.fullmatch(in_array)
        ):
            reason = "it could pass for part of an array or a group"
        elif icechunk_session(target) is not None:
            reason = "Icechunk holds no other files"
        else:
            reason = _copy(source, target, key, most_bytes) if write else ""
        if reason and len(skipped) < MOST_NAMED:
            skipped[key] = reason
        elif not reason and len(copied) < MOST_NAMED:
            copied.append(key)
    return tuple(sorted(copied)), dict(sorted(skipped.items()))


def _extras(
    source: Place, nodes: Sequence[Node], arrays: Mapping[str, StoredArray]
) -> Iterator[tuple[str, str | None]]:
    """Yield each key, with its name within its array if it lies in one."""
    for node in () if isinstance(source.store, ComputedStore) else nodes:
        if node.path in arrays:
            yield from (
                (key, key.removeprefix(f"{node.path}/")) for key in stray_in_array(arrays[node.path], None)
            )
        elif not node.is_array and not node.problem:
            yield from zip(stray_in_group(source, node.path, nodes), itertools.repeat(None))


def _copy(source: Place, target: Place, key: str, most_bytes: int) -> str:
    """Return why it could not be copied, or nothing. No such file stops a conversion."""
    try:
        folder = source.folder()
        if folder is not None and not (folder / key).is_file():
            return "it is no ordinary file"
        if (size := source.size(key)) <= most_bytes:
            target.put({key: source.get([key])[0]})
        elif target.folder() is None:
            return "it is larger than max_memory allows"
        else:
            cuts = [[start, min(most_bytes, size - start)] for start in range(0, size, most_bytes)]
            readers = [partial(read_ranges, byte_ranges=np.array([cut])) for cut in cuts]
            target.put({key: Stream(lambda: (source.read_with(read, key)[0] for read in readers))})
    except Exception as error:  # a store's library may raise anything
        return str(error) or type(error).__name__
    return ""
