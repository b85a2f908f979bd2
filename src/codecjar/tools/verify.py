"""`verify`: decode everything in a store, and say what is wrong."""

import itertools
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from codecjar import _zarr_compat as compat
from codecjar._backports import batched
from codecjar._threads import run_in_batches
from codecjar.engine.grid import grid_positions
from codecjar.engine.layout import ChunkLayout
from codecjar.errors import ConfigError, CorruptDataError, MissingDependencyError
from codecjar.metadata.documents import find_read_error
from codecjar.pipeline.chain import Chain
from codecjar.pipeline.shard import ABSENT_CHUNK, ShardFormat
from codecjar.pipeline.steps import TransposeStep
from codecjar.sources.open_source import get_source_storage, open_source
from codecjar.spec import BytesLike
from codecjar.stores.location import StoreLocation
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.consistency import find_conflicting_dimensions, find_stale_consolidated_metadata
from codecjar.tools.dataset.hierarchy import Node, walk
from codecjar.tools.dataset.listing import MAX_REPORTED_KEYS, find_stray_array_keys, find_stray_group_keys
from codecjar.tools.executors import TaskRunner
from codecjar.tools.results import Progress, Report
from codecjar.validation.plan import Scope

_CANNOT_READ: tuple[type[Exception], ...] = (
    MissingDependencyError,
    ConfigError,
    *compat.PICKLE_DISABLED_ERRORS,
)

Coordinates = tuple[int, ...]


def verify(
    store: Any,
    *,
    complete: bool = False,
    progress: Progress | None = None,
    executor: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Report:
    """Decode every stored chunk of an array or a group, in parallel and in bounded memory. Never writes.

    Args:
        store: Anything that `info` takes.
        complete: A missing chunk, also one within a shard, is a fault. zarr leaves out those that hold only
            the fill value.
        progress: Called now and then with an array's path, its keys done, and their total.
        executor: Where to do the work, as for `convert`.
        storage_options: For a URL, as in zarr.

    Raises:
        ConfigError: There is no array or group there. A store's own errors pass through.
    """
    runner, report = TaskRunner(executor), Report(complete=bool(complete))
    with ExitStack() as stack:
        try:
            place = stack.enter_context(open_source(store, storage_options=storage_options))
        except CorruptDataError as damage:  # a file of another format
            return replace(report, damaged={"": str(damage)})
        nodes = list(walk(place))
        runner.check_workers_can_read(place)
        for node in nodes:
            if node.problem:
                report.damaged[node.key] = node.problem
            elif node.is_array:
                report = _with_array(replace(report, arrays=report.arrays + 1), place, node, runner, progress)
            elif error := find_read_error(node.document):
                report.unreadable[node.path] = str(error)
            elif stray := tuple(
                itertools.islice(find_stray_group_keys(place, node.path, nodes), MAX_REPORTED_KEYS)
            ):
                report.stray_keys[node.path] = stray
        sound = [node for node in nodes if node.key not in report.damaged]
        report.damaged.update(find_stale_consolidated_metadata(place, sound))
    return replace(
        report,
        damaged=dict(sorted(report.damaged.items())),
        warnings=tuple(find_conflicting_dimensions(sound)),
    )


def _with_array(
    report: Report, place: StoreLocation, node: Node, runner: TaskRunner, progress: Progress | None
) -> Report:
    try:
        array = StoredArray(place, node)
        found = _check_array(array, runner, progress)
    except CorruptDataError as error:
        return replace(report, damaged=report.damaged | {node.key: str(error)})
    except _CANNOT_READ as error:
        return replace(report, unreadable=report.unreadable | {node.path: str(error)})
    report.damaged.update(found.damaged)
    if found.lacking:
        report.missing_keys[node.path] = tuple(map(array.key, found.lacking))
    if stray := find_stray_array_keys(array):
        report.stray_keys[node.path] = tuple(stray)
    storage = get_source_storage(place, node.path)
    is_protected = not array.object_count or (
        storage.checksum if storage else array.layout().object_chain.plan.finds_damage
    )
    return replace(
        report,
        chunks=report.chunks + found.stored,
        missing=report.missing + array.object_count - found.stored + found.absent_in_shards,
        unprotected=report.unprotected + (node.path,) * (not is_protected),
    )


@dataclass
class _Found:
    """Of some keys: how many there are, how many are stored, which are damaged, and which lack a chunk."""

    done: int = 0
    stored: int = 0
    absent_in_shards: int = 0
    damaged: dict[str, str] = field(default_factory=dict)
    lacking: list[Coordinates] = field(default_factory=list)


def _check_array(array: StoredArray, runner: TaskRunner, progress: Progress | None) -> _Found:
    total = _Found()
    if not array.object_count:
        return total
    if isinstance(
        refusal := array.layout().object_chain.plan.first_error(Scope.ENCODING), MissingDependencyError
    ):
        raise refusal
    object_bytes, candidates = array.layout().object_bytes, array.candidate_positions()
    most_keys, most_bytes = (64, 16 << 20) if array.location.is_remote else (64, 1 << 19)
    length = max(1, min(most_keys, most_bytes // max(object_bytes, 1)))

    def take(found: _Found) -> None:
        total.absent_in_shards += found.absent_in_shards
        total.done, total.stored = total.done + found.done, total.stored + found.stored
        total.damaged.update(found.damaged)
        total.lacking += found.lacking
        if len(total.lacking) > 2 * MAX_REPORTED_KEYS:
            total.lacking = sorted(total.lacking)[:MAX_REPORTED_KEYS]
        if progress:
            progress(array.path, total.done, array.object_count)

    runner.run(partial(_check_keys, array), batched(candidates, length), length * object_bytes, take)
    if total.done < array.object_count:  # only what was listed has been asked for
        total.lacking += _first_unlisted(array)
    total.lacking = sorted(set(total.lacking))[:MAX_REPORTED_KEYS]
    return total


def _first_unlisted(array: StoredArray) -> Iterator[Coordinates]:
    present = set(array.candidate_positions())
    return itertools.islice((at for at in grid_positions(array.grid) if at not in present), MAX_REPORTED_KEYS)


def _check_keys(array: StoredArray, batch: list[Coordinates]) -> _Found:
    found, keys = _Found(len(batch)), list(map(array.key, batch))
    fetched = list(zip(batch, keys, _fetch(array.location, keys, found.damaged), strict=True))
    absent: list[int] = []

    def check(some: list[tuple[Coordinates, str, BytesLike | None]]) -> None:
        for at, key, data in some:
            if data is None:
                found.lacking.append(at)
            elif key not in found.damaged:
                layout = array.layout(at)
                extent = (
                    layout.object_shape if array.object_shape is None else tuple(map(len, array.region(at)))
                )
                try:
                    _decode(layout, data)
                    if count := _absent_chunks(layout.object_chain, data, extent):
                        absent.append(count)
                        found.lacking.append(at)
                except CorruptDataError as error:
                    found.damaged[key] = str(error)

    run_in_batches(check, fetched, array.layout().object_bytes)
    found.absent_in_shards = sum(absent)
    found.stored = sum(data is not None for _, _, data in fetched)
    return found


def _absent_chunks(chain: Chain, data: BytesLike, extent: tuple[int, ...]) -> int:
    """Count the chunks within `extent` that a shard lacks, even if codecs wrap it or it holds shards."""
    if not isinstance(shard := chain.serializer.step, ShardFormat):
        return 0
    for link in chain.filters:
        if isinstance(link.step, TransposeStep):
            extent = tuple(extent[axis] for axis in link.step.order)
    if len(extent) != len(shard.grid):  # a filter has reshaped it, so any chunk may hold part of the array
        extent = chain.serializer.spec.shape
    stored = shard.parse(chain.decode_bytes_codecs(data))
    extents = shard.chunk_extents(extent, np.arange(shard.count))
    is_inside, is_stored = extents.all(axis=1), stored.byte_ranges[:, 0] != ABSENT_CHUNK
    count = int(np.count_nonzero(is_inside & ~is_stored))
    if isinstance(shard.inner.serializer.step, ShardFormat):
        for number in np.flatnonzero(is_inside & is_stored).tolist():
            count += _absent_chunks(
                shard.inner, stored.get_chunk(number) or b"", tuple(extents[number].tolist())
            )
    return count


def _fetch(place: StoreLocation, keys: list[str], damaged: dict[str, str]) -> list[BytesLike | None]:
    """Get keys, noting those that a zip file's checks, or another format's library, find damaged."""
    try:
        return place.get(keys)
    except (zipfile.BadZipFile, zlib.error, CorruptDataError) as error:
        if len(keys) > 1:
            return [data for key in keys for data in _fetch(place, [key], damaged)]
        is_ours = isinstance(error, CorruptDataError)
        damaged[keys[0]] = str(error) if is_ours else f"the zip file cannot give this: {error}"
        return [b""]


def _decode(layout: ChunkLayout, data: BytesLike) -> None:
    """Decode all that a key holds. For a shard, the error says how many of its chunks are damaged."""
    if layout.shard is None:
        layout.chain.decode(data)
        return
    bad = []
    for number, piece in layout.shard.split(data).items():
        try:
            layout.chain.decode(piece)
        except CorruptDataError as error:
            bad.append((number, error))
    if bad:
        raise CorruptDataError(f"{len(bad)} of its chunks, first number {bad[0][0]}: {bad[0][1]}")
