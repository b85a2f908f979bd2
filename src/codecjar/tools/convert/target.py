"""The target of a conversion as a whole: claiming it, copying other files, and finishing it."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from codecjar import _zarr_compat as compat
from codecjar.engine.shard_reading import read_ranges
from codecjar.errors import ConfigError, DataLossError
from codecjar.sources.virtual_store import parent_groups
from codecjar.stores.computed import ComputedStore
from codecjar.stores.location import StoreLocation
from codecjar.stores.store_io import ByteStream
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.hierarchy import METADATA_KEYS, Node
from codecjar.tools.dataset.listing import MAX_REPORTED_KEYS, find_stray_array_keys, find_stray_group_keys

_MARKER = ".codecjar-convert"
_ROOT = "zarr.json"
_PARTIAL = re.compile(r"(.*)\.[0-9a-f-]+\.partial", re.DOTALL)
_CHUNK_NAME = re.compile(r"(.*/)?(c|(c\.)?[0-9.]+)", re.DOTALL)


def icechunk_session(place: StoreLocation) -> Any:
    """Return the session, if it is Icechunk's store. That holds nothing but the keys of format 3."""
    store: Any = compat.unwrap_store(place.store)
    return store.session if type(store).__module__.startswith("icechunk.") else None


class TargetClaim:
    """One job's hold on a target.

    Args:
        source: What is converted.
        target: Where to.
        memory: The target's metadata, by key.
        arrays: The arrays that it describes, by path.

    Attributes:
        job_id: The same for the same source and the same metadata.
        mode: What suits what the target holds, as for `TargetArray`.

    Raises:
        ConfigError: It holds something else.
    """

    def __init__(
        self,
        source: StoreLocation,
        target: StoreLocation,
        memory: Mapping[str, Any],
        arrays: Mapping[str, StoredArray],
    ) -> None:
        self._arrays = arrays
        self._target, self._session = target, icechunk_session(target)
        # Deepest first, and attributes before the document that they belong to: the root opens last of all.
        order = sorted(memory, key=lambda key: (-key.count("/"), key.endswith((".zarray", ".zgroup")), key))
        self._documents = {key: memory[key].to_bytes() for key in order}
        self.job_id = hashlib.sha256(repr((source.name, self._documents)).encode()).hexdigest()
        self._has_marker = target.store.supports_deletes and self._session is None
        if target.store.read_only:
            raise ConfigError(f"the target {target} is read-only")
        self.mode = self._mode()

    def _mode(self) -> str:
        target = self._target
        if (marker := self._marker()) == self.job_id:
            return "resume"
        if marker is not None:
            raise ConfigError(f"{target} holds part of another conversion: finish that, or delete it")
        if self._is_empty():
            return "new"
        present = [data and _parsed(data) for data in target.get(list(self._documents))]
        if present != list(map(_parsed, self._documents.values())):
            raise ConfigError(f"the target {target} holds other data: choose an empty one")
        return "compare"  # perhaps it is this very job, finished

    def _marker(self) -> Any:
        """Icechunk takes no other file, so there it is an attribute of the root."""
        data = self._target.get([_MARKER if self._session is None else _ROOT])[0]
        if data is None or self._session is None:
            return None if data is None else bytes(data).decode(errors="replace")
        return json.loads(bytes(data)).get("attributes", {}).get(_MARKER)

    def _is_empty(self) -> bool:
        target = self._target
        if self._session is not None and target.store_path.path:  # it lists no path that isn't a node
            return not any(target.get(list(self._documents)))
        return all(key.startswith(_MARKER) for key in target.list_keys())

    def begin(self) -> None:
        if self.mode == "new" and self._has_marker:
            self._target.put({_MARKER: self.job_id.encode()})
        elif self.mode == "new" and self._session is not None:
            # Icechunk takes no chunk before its array. Nobody else sees any of it until the commit.
            root = json.loads(self._documents[_ROOT])
            root["attributes"] = root.get("attributes", {}) | {_MARKER: self.job_id}
            for key in reversed(self._documents):
                self._target.put({key: json.dumps(root).encode() if key == _ROOT else self._documents[key]})

    def abort(self, error: BaseException) -> None:
        """See to it that a job that can never finish, or has written nothing, blocks no other."""
        if self.mode == "compare" or not self._target.store.supports_deletes:
            return
        if isinstance(error, DataLossError) or (isinstance(error, ConfigError) and self.mode == "new"):
            if self._session is None:
                self._target.delete(list(filter(self._is_ours, self._target.list_keys())))
            for key in () if self._session is None else self._documents:  # an array takes its chunks along
                self._target.put({key: None})
        elif self._has_marker:
            with suppress(Exception):  # the store may be what has failed
                if self._is_empty():
                    self._target.delete(list(filter(self._is_ours, self._target.list_keys())))

    def _is_ours(self, key: str) -> bool:
        """Say whether this job writes that key. Someone else may have put files in the target meanwhile."""
        return key == _MARKER or self._is_leftover(key) or self._is_chunk(key)

    def _is_chunk(self, key: str) -> bool:
        folders = (path for path in parent_groups(key) if path in self._arrays)
        return any(
            self._arrays[path].parse_chunk_key(key.removeprefix(f"{path}/")) is not None for path in folders
        )

    def _is_leftover(self, key: str) -> bool:
        """Say whether a killed run left it: a worker's probe, or a file that had not yet got its name."""
        if (partial := _PARTIAL.fullmatch(key)) is None:
            return key.startswith(f"{_MARKER}-")
        return (
            partial[1] == _MARKER or partial[1] in self._documents or bool(_CHUNK_NAME.fullmatch(partial[1]))
        )

    def finish(self) -> None:
        if self.mode == "compare":
            return
        for key in self._documents if self._session is None else [_ROOT]:
            self._target.put({key: self._documents[key]})
        if self._has_marker:
            listing = self._target.list_keys() if self.mode == "resume" else ()
            self._target.put(dict.fromkeys([*filter(self._is_leftover, listing), _MARKER]))


def _parsed(data: Any) -> str | None:
    try:
        return json.dumps(json.loads(bytes(data)), sort_keys=True)
    except ValueError:
        return None


_LEFTOVER = re.compile(r".*(\.partial|\.codecjar-[\w-]+)", re.DOTALL)
_LIKE_A_CHUNK = re.compile(r"c([./].*)?|\d+([./].*)?", re.DOTALL)


def copy_extra_files(
    source: StoreLocation,
    target: StoreLocation,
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
        elif key.rpartition("/")[2] in METADATA_KEYS or (
            in_array is not None and _LIKE_A_CHUNK.fullmatch(in_array)
        ):
            reason = "it could pass for part of an array or a group"
        elif icechunk_session(target) is not None:
            reason = "Icechunk holds no other files"
        else:
            reason = _copy(source, target, key, most_bytes) if write else ""
        if reason and len(skipped) < MAX_REPORTED_KEYS:
            skipped[key] = reason
        elif not reason and len(copied) < MAX_REPORTED_KEYS:
            copied.append(key)
    return tuple(sorted(copied)), dict(sorted(skipped.items()))


def _extras(
    source: StoreLocation, nodes: Sequence[Node], arrays: Mapping[str, StoredArray]
) -> Iterator[tuple[str, str | None]]:
    """Yield each key, with its name within its array if it lies in one."""
    for node in () if isinstance(source.store, ComputedStore) else nodes:
        if node.path in arrays:
            yield from (
                (key, key.removeprefix(f"{node.path}/"))
                for key in find_stray_array_keys(arrays[node.path], None)
            )
        elif not node.is_array and not node.problem:
            yield from zip(find_stray_group_keys(source, node.path, nodes), itertools.repeat(None))


def _copy(source: StoreLocation, target: StoreLocation, key: str, most_bytes: int) -> str:
    """Return why it could not be copied, or nothing. No such file stops a conversion."""
    try:
        folder = source.local_path()
        if folder is not None and not (folder / key).is_file():
            return "it is no ordinary file"
        if (size := source.size(key)) <= most_bytes:
            target.put({key: source.get([key])[0]})
        elif target.local_path() is None:
            return "it is larger than max_memory allows"
        else:
            cuts = [[start, min(most_bytes, size - start)] for start in range(0, size, most_bytes)]
            readers = [partial(read_ranges, byte_ranges=np.array([cut])) for cut in cuts]
            target.put({key: ByteStream(lambda: (source.run_reader(read, key)[0] for read in readers))})
    except Exception as error:  # a store's library may raise anything
        return str(error) or type(error).__name__
    return ""
