"""The target of a conversion as a whole: claiming it, finishing it, and copying files that are not zarr's.

While a conversion runs, the target holds a *marker* with the conversion's job id. A later call uses the
marker to tell its own unfinished work from someone else's data. The marker is normally a file. Icechunk
accepts only the keys of zarr format 3, so there the marker is an attribute of the root.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from codecjar import _zarr_compat as compat
from codecjar.engine.shard_reading import read_ranges
from codecjar.errors import ConfigError, DataLossError
from codecjar.sources.virtual_store import parent_groups
from codecjar.spec import BytesLike
from codecjar.stores.computed import ComputedStore
from codecjar.stores.location import StoreLocation
from codecjar.stores.store_io import ByteStream
from codecjar.tools.convert.target_metadata import MetadataFiles
from codecjar.tools.convert.writer import WriteMode
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.hierarchy import METADATA_KEYS, OWN_FILE_PREFIX, Node
from codecjar.tools.dataset.listing import MAX_REPORTED_KEYS, find_stray_array_keys, find_stray_group_keys

_MARKER = ".codecjar-convert"
_ROOT_DOCUMENT = "zarr.json"

_PARTIAL_FILE = re.compile(r"(.*)\.[0-9a-f-]+\.partial", re.DOTALL)
"""A file that was being written and was never renamed. The group captures the key that it was meant for."""
_CHUNK_KEY = re.compile(r"(.*/)?(c|(c\.)?[0-9.]+)", re.DOTALL)
"""A key whose last part is that of a chunk, in either zarr format and with either separator."""
_WRITER_LEFTOVER = re.compile(r".*(\.partial|\.codecjar-[\w-]+)", re.DOTALL)
"""A temporary file that some writer left in the source."""
_CHUNK_LIKE_NAME = re.compile(r"c([./].*)?|\d+([./].*)?", re.DOTALL)
"""A name within an array's folder that could collide with a chunk of the converted array."""


def is_icechunk(location: StoreLocation) -> bool:
    """Return whether the store belongs to an Icechunk session, without importing icechunk."""
    return type(compat.unwrap_store(location.store)).__module__.startswith("icechunk.")


class TargetClaim:
    """One conversion's claim on its target. Creating the claim only reads the target.

    Call `begin` before writing any chunks, and afterwards `finish`, or `abort` if the writing failed.

    Args:
        source: The source of the conversion.
        target: The target of the conversion.
        metadata: The planned metadata of the target, by key.
        arrays: The arrays that this metadata describes, by path.

    Attributes:
        job_id: A hash of the source's name and the planned metadata, which identifies the conversion.
        mode: `"new"` if the target is empty, `"resume"` if it has this conversion's marker, and `"compare"`
            if it already has the planned metadata. In the last mode the target is only checked.

    Raises:
        ConfigError: The target is read-only, or holds other data.
    """

    def __init__(
        self,
        source: StoreLocation,
        target: StoreLocation,
        metadata: MetadataFiles,
        arrays: Mapping[str, StoredArray],
    ) -> None:
        self._arrays = arrays
        self._target = target
        self._is_icechunk = is_icechunk(target)
        # The deepest documents are written first, and `.zattrs` before its `.zarray` or `.zgroup`. So the
        # root cannot be opened until everything under it is complete.
        order = sorted(metadata, key=lambda key: (-key.count("/"), key.endswith((".zarray", ".zgroup")), key))
        self._documents = {key: metadata[key].to_bytes() for key in order}
        roundings = {path: array.rounding for path, array in arrays.items() if array.rounding is not None}
        job = (source.name, self._documents, roundings) if roundings else (source.name, self._documents)
        self.job_id = hashlib.sha256(repr(job).encode()).hexdigest()
        self._uses_marker_file = target.store.supports_deletes and not self._is_icechunk
        if target.store.read_only:
            raise ConfigError(f"the target {target} is read-only")
        self.mode = self._choose_mode()

    def begin(self) -> None:
        """Put the marker in a new target."""
        if self.mode != "new":
            return
        if self._uses_marker_file:
            self._target.put({_MARKER: self.job_id.encode()})
        elif self._is_icechunk:
            # Icechunk accepts no chunk before its array exists, so the metadata is written first here. That
            # is safe because nobody else sees the session's changes until they are committed.
            root = json.loads(self._documents[_ROOT_DOCUMENT])
            root["attributes"] = root.get("attributes", {}) | {_MARKER: self.job_id}
            for key in reversed(self._documents):  # Groups come before their members.
                data = json.dumps(root).encode() if key == _ROOT_DOCUMENT else self._documents[key]
                self._target.put({key: data})

    def finish(self) -> None:
        """Write the metadata, and remove the marker and whatever an interrupted run left behind."""
        if self.mode == "compare":
            return
        # In Icechunk, `begin` has written every document, and rewriting the root's removes the marker.
        document_keys = [_ROOT_DOCUMENT] if self._is_icechunk else list(self._documents)
        for key in document_keys:
            self._target.put({key: self._documents[key]})
        if self._uses_marker_file:
            leftovers = []
            if self.mode == "resume":
                leftovers = [key for key in self._target.list_keys() if self._is_leftover(key)]
            self._target.put(dict.fromkeys([*leftovers, _MARKER], None))  # A value of `None` deletes the key.

    def abort(self, error: BaseException) -> None:
        """Clear the target if the conversion can never finish or has written nothing.

        It can never finish after a `DataLossError`, or after a `ConfigError` in a new target, since the same
        call would fail again. Its marker would then keep every other conversion out of the target. In all
        other cases the target is left as it is, so that the same call can resume.
        """
        if self.mode == "compare" or not self._target.store.supports_deletes:
            return
        if isinstance(error, DataLossError) or (isinstance(error, ConfigError) and self.mode == "new"):
            if self._is_icechunk:
                for key in self._documents:  # Deleting an array's metadata deletes its chunks too.
                    self._target.put({key: None})
            else:
                self._delete_own_keys()
        elif self._uses_marker_file:
            with suppress(Exception):  # The store itself may be what failed.
                if self._is_empty():
                    self._delete_own_keys()

    def _choose_mode(self) -> WriteMode:
        target = self._target
        marker = self._read_marker()
        if marker == self.job_id:
            return "resume"
        if marker is not None:
            raise ConfigError(f"{target} holds part of another conversion: finish that, or delete it")
        if self._is_empty():
            return "new"
        existing = [_normalise_json(data) if data else data for data in target.get(list(self._documents))]
        if existing != list(map(_normalise_json, self._documents.values())):
            raise ConfigError(f"the target {target} holds other data: choose an empty one")
        # The metadata matches, so the target may be the finished result of this very conversion.
        return "compare"

    def _read_marker(self) -> object:
        """Return the job id in the target's marker, or `None` if there is no marker."""
        data = self._target.get([_ROOT_DOCUMENT if self._is_icechunk else _MARKER])[0]
        if data is None:
            return None
        if self._is_icechunk:
            return json.loads(bytes(data)).get("attributes", {}).get(_MARKER)
        return bytes(data).decode(errors="replace")

    def _is_empty(self) -> bool:
        """Return whether the target holds nothing, apart from a marker and the workers' probe files."""
        target = self._target
        if self._is_icechunk and target.store_path.path:
            # Icechunk cannot list a path at which there is no array or group.
            return not any(target.get(list(self._documents)))
        return all(key.startswith(_MARKER) for key in target.list_keys())

    def _delete_own_keys(self) -> None:
        """Delete the keys that this conversion writes. Someone else may have added other files meanwhile."""
        self._target.delete(
            [
                key
                for key in self._target.list_keys()
                if key == _MARKER or self._is_leftover(key) or self._is_chunk_key(key)
            ]
        )

    def _is_chunk_key(self, key: str) -> bool:
        return any(
            self._arrays[path].parse_chunk_key(key.removeprefix(f"{path}/")) is not None
            for path in parent_groups(key)
            if path in self._arrays
        )

    def _is_leftover(self, key: str) -> bool:
        """Return whether a killed run left this key behind.

        A leftover is a partly written file, or the probe file that a worker writes to show that it can reach
        the target (see `TaskRunner.check_workers_can_write`).
        """
        return key.startswith(f"{_MARKER}-") or is_partial_file(key)


def is_partial_file(key: str) -> bool:
    """Return whether a key is a chunk, metadata or a marker that a writer did not finish."""
    match = _PARTIAL_FILE.fullmatch(key)
    if match is None:
        return False
    name = match[1].rpartition("/")[2]
    return name in METADATA_KEYS or name.startswith(OWN_FILE_PREFIX) or bool(_CHUNK_KEY.fullmatch(match[1]))


def _normalise_json(data: BytesLike) -> str | None:
    """Return JSON text in a form that ignores spacing and the order of keys, or `None` if it is invalid."""
    try:
        return json.dumps(json.loads(bytes(data)), sort_keys=True)
    except ValueError:
        return None


def copy_extra_files(
    source: StoreLocation,
    target: StoreLocation,
    nodes: Sequence[Node],
    arrays: Mapping[str, StoredArray],
    *,
    max_bytes: int,
    is_selected: Callable[[str], bool],
    write: bool,
) -> tuple[tuple[str, ...], dict[str, str]]:
    """Copy the source's files that are neither metadata nor chunks, such as a README.

    Args:
        source: The source of the conversion.
        target: The target of the conversion.
        nodes: All of the source's arrays and groups.
        arrays: The arrays that are converted, by path. Their folders are searched as well as the groups'.
        max_bytes: The most bytes of a file to hold in memory at once.
        is_selected: Tells whether `include` and `exclude` select a key.
        write: If false, only report what would be copied.

    Returns:
        The keys that were copied, and a mapping from the keys that were skipped to the reasons. Each has at
        most `MAX_REPORTED_KEYS` entries.
    """
    copied: list[str] = []
    skipped: dict[str, str] = {}
    for key, name_in_array in _find_extra_files(source, nodes, arrays):
        if not is_selected(key):
            continue
        is_chunk_like = name_in_array is not None and _CHUNK_LIKE_NAME.fullmatch(name_in_array)
        reason = None
        if _WRITER_LEFTOVER.fullmatch(key):
            reason = "it is a temporary file that a writer left behind"
        elif key.rpartition("/")[2] in METADATA_KEYS or is_chunk_like:
            reason = "it could be mistaken for a chunk or for metadata"
        elif is_icechunk(target):
            reason = "Icechunk holds only chunks and metadata"
        elif write:
            reason = _copy_file(source, target, key, max_bytes)
        if reason and len(skipped) < MAX_REPORTED_KEYS:
            skipped[key] = reason
        elif not reason and len(copied) < MAX_REPORTED_KEYS:
            copied.append(key)
    return tuple(sorted(copied)), dict(sorted(skipped.items()))


def _find_extra_files(
    source: StoreLocation, nodes: Sequence[Node], arrays: Mapping[str, StoredArray]
) -> Iterator[tuple[str, str | None]]:
    """Yield the key of each extra file, with its name relative to the array that it lies in, or `None`."""
    if isinstance(source.store, ComputedStore):
        return
    for node in nodes:
        if node.path in arrays:
            for key in find_stray_array_keys(arrays[node.path], max_count=None):
                yield key, key.removeprefix(f"{node.path}/")
        elif not node.is_array and not node.problem:
            for key in find_stray_group_keys(source, node.path, nodes):
                yield key, None


def _copy_file(source: StoreLocation, target: StoreLocation, key: str, max_bytes: int) -> str | None:
    """Copy one file and return `None`, or return why that failed. An extra file never stops a conversion."""
    try:
        folder = source.local_path()
        if folder is not None and not (folder / key).is_file():
            return "it is not a regular file"
        size = source.size(key)
        if size <= max_bytes:
            target.put({key: source.get([key])[0]})
        elif target.local_path() is None:  # Only a local folder can be written to a part at a time.
            return "it is larger than max_memory allows"
        else:
            readers = [
                partial(read_ranges, byte_ranges=np.array([[offset, min(max_bytes, size - offset)]]))
                for offset in range(0, size, max_bytes)
            ]
            target.put({key: ByteStream(lambda: (source.run_reader(read, key)[0] for read in readers))})
    except Exception as error:  # The library behind a store may raise any kind of exception.
        return str(error) or type(error).__name__
    return None
