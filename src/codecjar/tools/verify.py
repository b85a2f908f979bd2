"""`verify`: decode everything in a store, and say what is wrong."""

import zipfile
import zlib
from typing import Any

from codecjar import _zarr_compat as compat
from codecjar._threads import in_batches
from codecjar.codecs.plan import Scope
from codecjar.engine.layout import Layout
from codecjar.errors import ConfigError, CorruptDataError, MissingDependencyError
from codecjar.spec import Bytes
from codecjar.stores.place import Place
from codecjar.tools.nodes import walk
from codecjar.tools.report import Progress, Report
from codecjar.tools.stored import StoredArray, windows

_CANNOT_READ: tuple[type[Exception], ...] = (MissingDependencyError, ConfigError, *compat.PICKLE_REFUSALS)


def verify(store: Any, *, progress: Progress | None = None) -> Report:
    """Decode every stored chunk of an array or a group, in parallel and in bounded memory. Never writes.

    Args:
        store: A path, a URL, a zarr store, or an open array or group.
        progress: Called now and then with an array's path, its keys done, and their total.

    Raises:
        ConfigError: There is no array or group there. A store's own errors pass through.
    """
    place = Place(store, writable=False)
    arrays = chunks = missing = 0
    damaged: dict[str, str] = {}
    unreadable, unprotected = {}, []
    for node in walk(place):
        if node.problem:
            damaged[node.key] = node.problem
        elif node.is_array:
            arrays += 1
            try:
                array = StoredArray(place, node)
                stored = _check_array(array, damaged, progress)
            except CorruptDataError as error:
                damaged[node.key] = str(error)
            except _CANNOT_READ as error:
                unreadable[node.path] = str(error)
            else:
                chunks, missing = chunks + stored, missing + array.count - stored
                unprotected += (
                    [] if not array.count or array.layout().key_chain.plan.finds_damage else [node.path]
                )
    return Report(arrays, chunks, missing, dict(sorted(damaged.items())), unreadable, tuple(unprotected))


def _check_array(array: StoredArray, damaged: dict[str, str], progress: Progress | None) -> int:
    """Note what is damaged, and return the number of stored keys."""
    if not array.count:
        return 0
    found: list[int] = []
    fetched: dict[tuple[int, ...], Bytes | None] = {}
    if isinstance(refusal := array.layout().key_chain.plan.refusal(Scope.ENCODING), MissingDependencyError):
        raise refusal

    def check(batch: list[tuple[int, ...]]) -> None:
        keys = list(map(array.key, batch))
        pieces = [fetched[at] for at in batch] if array.place.is_remote else array.place.get(keys)
        for at, key, data in zip(batch, keys, pieces, strict=True):
            if data is not None and key not in damaged and (problem := _problem(array.layout(at), data)):
                damaged[key] = problem
        found.append(sum(data is not None for data in pieces))

    done = stored = 0
    for window in windows(array.candidates(), array.layout().key_bytes):
        if array.place.is_remote:  # all at once, so that the requests overlap
            fetched = dict(
                zip(window, _fetch(array.place, list(map(array.key, window)), damaged), strict=True)
            )
        in_batches(check, window, array.layout().key_bytes)
        done, stored = done + len(window), stored + sum(found)
        found.clear()
        if progress:
            progress(array.path, done, array.count)
    return stored


def _fetch(place: Place, keys: list[str], damaged: dict[str, str]) -> list[Bytes | None]:
    """Get keys, noting those that a zip file's own checks find damaged."""
    try:
        return place.get(keys)
    except (zipfile.BadZipFile, zlib.error) as error:
        if len(keys) > 1:
            return [data for key in keys for data in _fetch(place, [key], damaged)]
        damaged[keys[0]] = f"the zip file cannot give this: {error}"
        return [b""]


def _problem(layout: Layout, data: Bytes) -> str | None:
    try:
        if layout.shard is None:
            layout.chain.decode(data)
            return None
        pieces = layout.shard.split(data)
    except CorruptDataError as error:
        return str(error)
    bad = []
    for number, piece in pieces.items():
        try:
            layout.chain.decode(piece)
        except CorruptDataError as error:
            bad.append((number, error))
    return f"{len(bad)} of its chunks, first number {bad[0][0]}: {bad[0][1]}" if bad else None
