"""`verify`: decodes everything in a store, and reports what is damaged or missing.

A *stored object* is what one key holds: a shard if the array is sharded, and otherwise a chunk. In an array's
`ChunkLayout`, `object_chain` is the codecs of a stored object, and `chain` is those of one chunk inside it.
"""

import itertools
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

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
from codecjar.spec import BytesLike, Shape
from codecjar.stores.location import StoreLocation
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.consistency import find_conflicting_dimensions, find_stale_consolidated_metadata
from codecjar.tools.dataset.hierarchy import Node, walk
from codecjar.tools.dataset.listing import MAX_REPORTED_KEYS, find_stray_array_keys, find_stray_group_keys
from codecjar.tools.executors import TaskRunner
from codecjar.tools.results import Progress, Report
from codecjar.validation.plan import Scope

_UNREADABLE_ERRORS: tuple[type[Exception], ...] = (
    MissingDependencyError,
    ConfigError,
    *compat.PICKLE_DISABLED_ERRORS,
)
"""The errors which mean that an array cannot be checked here, and not that it is damaged."""

# Limits on the stored objects that are fetched together. The byte limits apply to their decoded size.
_MAX_BATCH_OBJECTS = 64
_MAX_LOCAL_BATCH_BYTES = 512 << 10
_MAX_REMOTE_BATCH_BYTES = 16 << 20

Position = tuple[int, ...]


def verify(
    store: object,
    *,
    complete: bool = False,
    progress: Progress | None = None,
    executor: object = None,
    storage_options: Mapping[str, object] | None = None,
) -> Report:
    """Decode every stored chunk of an array or a group, in parallel and in bounded memory. It never writes.

    Args:
        store: Anything that `info` takes.
        complete: Count a missing chunk, even within a shard, as a failure. Note that by default zarr does not
            store chunks that hold only the fill value.
        progress: Called now and then with an array's path, the number of its chunks or shards that have been
            checked, and their total number.
        executor: A `concurrent.futures.Executor`, a dask `Client` or a lithops `FunctionExecutor`. By default
            the work is done on this process's threads.
        storage_options: Options for fsspec, if `store` is a URL.

    Returns:
        A `Report`, whose `ok` is the verdict. Damage is reported there, and is not raised.

    Raises:
        ConfigError: `store` holds no array or group, or the executor's workers cannot reach it.
        OSError: The store cannot be read. The store's other errors pass through too.

    Examples:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> import codecjar as cj
        >>> _ = cj.create_array("checked.zarr", data=np.arange(100), chunks=(25,), codecs=[cj.CRC32C()])
        >>> cj.verify("checked.zarr").ok
        True
        >>> _ = Path("checked.zarr/c/2").write_bytes(b"damaged")
        >>> list(cj.verify("checked.zarr").damaged)
        ['c/2']
    """
    runner = TaskRunner(executor)
    report = Report(complete=bool(complete))
    with ExitStack() as stack:
        try:
            location = stack.enter_context(open_source(store, storage_options=storage_options))
        except CorruptDataError as damage:  # a file of another format that is too damaged to open
            return replace(report, damaged={"": str(damage)})
        nodes = list(walk(location))
        runner.check_workers_can_read(location)
        for node in nodes:
            if node.problem:
                report.damaged[node.key] = node.problem
            elif node.is_array:
                report = replace(report, arrays=report.arrays + 1)
                report = _add_array_to_report(report, location, node, runner, progress)
            elif error := find_read_error(node.document):
                report.unreadable[node.path] = str(error)
            else:
                all_stray = find_stray_group_keys(location, node.path, nodes)
                if stray := tuple(itertools.islice(all_stray, MAX_REPORTED_KEYS)):
                    report.stray_keys[node.path] = stray
        valid_nodes = [node for node in nodes if node.key not in report.damaged]
        report.damaged.update(find_stale_consolidated_metadata(location, valid_nodes))
    return replace(
        report,
        damaged=dict(sorted(report.damaged.items())),
        warnings=tuple(find_conflicting_dimensions(valid_nodes)),
    )


def _add_array_to_report(
    report: Report, location: StoreLocation, node: Node, runner: TaskRunner, progress: Progress | None
) -> Report:
    """Check one array, and return the report with the findings added. Its dicts may be updated in place."""
    try:
        array = StoredArray(location, node)
        findings = _check_array(array, runner, progress)
    except CorruptDataError as error:
        return replace(report, damaged=report.damaged | {node.key: str(error)})
    except _UNREADABLE_ERRORS as error:
        return replace(report, unreadable=report.unreadable | {node.path: str(error)})
    report.damaged.update(findings.damaged)
    if findings.incomplete:
        report.missing_keys[node.path] = tuple(map(array.key, findings.incomplete))
    if stray := find_stray_array_keys(array):
        report.stray_keys[node.path] = tuple(stray)
    file_storage = get_source_storage(location, node.path)  # `None` for zarr, as opposed to HDF5 and the like
    unprotected = report.unprotected
    if array.object_count:
        has_checksum = (
            file_storage.checksum if file_storage else array.layout().object_chain.plan.finds_damage
        )
        if not has_checksum:
            unprotected += (node.path,)
    return replace(
        report,
        chunks=report.chunks + findings.stored,
        missing=report.missing + array.object_count - findings.stored + findings.absent_in_shards,
        unprotected=unprotected,
    )


@dataclass
class _Findings:
    """The result of checking some of an array's stored objects.

    Attributes:
        checked: The number of positions that were checked.
        stored: How many of those positions have an object in the store.
        absent_in_shards: The number of chunks that are absent from the stored shards.
        damaged: What is wrong with each damaged object, by its key.
        incomplete: The positions of the objects that are missing, and of the shards that lack a chunk.
    """

    checked: int = 0
    stored: int = 0
    absent_in_shards: int = 0
    damaged: dict[str, str] = field(default_factory=dict)
    incomplete: list[Position] = field(default_factory=list)


def _check_array(array: StoredArray, runner: TaskRunner, progress: Progress | None) -> _Findings:
    total = _Findings()
    if not array.object_count:
        return total
    # Report a missing library once, up front, even if the array has no stored chunk.
    error = array.layout().object_chain.plan.first_error(Scope.ENCODING)
    if isinstance(error, MissingDependencyError):
        raise error
    object_bytes = array.layout().object_bytes
    positions = array.candidate_positions()
    max_batch_bytes = _MAX_REMOTE_BATCH_BYTES if array.location.is_remote else _MAX_LOCAL_BATCH_BYTES
    batch_length = max(1, min(_MAX_BATCH_OBJECTS, max_batch_bytes // max(object_bytes, 1)))

    def add_to_total(findings: _Findings) -> None:
        total.checked += findings.checked
        total.stored += findings.stored
        total.absent_in_shards += findings.absent_in_shards
        total.damaged.update(findings.damaged)
        total.incomplete += findings.incomplete
        if len(total.incomplete) > 2 * MAX_REPORTED_KEYS:  # bound the memory, without sorting every time
            total.incomplete = sorted(total.incomplete)[:MAX_REPORTED_KEYS]
        if progress:
            progress(array.path, total.checked, array.object_count)

    batches = batched(positions, batch_length)
    runner.run(partial(_check_batch, array), batches, batch_length * object_bytes, add_to_total)
    if total.checked < array.object_count:  # in a large, sparse array only the listed keys were checked
        total.incomplete += _first_unlisted_positions(array)
    total.incomplete = sorted(set(total.incomplete))[:MAX_REPORTED_KEYS]
    return total


def _first_unlisted_positions(array: StoredArray) -> Iterator[Position]:
    listed = set(array.candidate_positions())
    unlisted = (position for position in grid_positions(array.grid) if position not in listed)
    return itertools.islice(unlisted, MAX_REPORTED_KEYS)


def _check_batch(array: StoredArray, positions: list[Position]) -> _Findings:
    """Fetch and decode the stored objects at these positions. This is the job that the workers run."""
    findings = _Findings(checked=len(positions))
    keys = list(map(array.key, positions))
    fetched = list(zip(positions, keys, _fetch(array.location, keys, findings.damaged), strict=True))
    absent_counts: list[int] = []  # a list, as several threads add to it

    def check(objects: list[tuple[Position, str, BytesLike | None]]) -> None:
        for position, key, data in objects:
            if data is None:
                findings.incomplete.append(position)
            elif key not in findings.damaged:
                layout = array.layout(position)
                # `extent` is the shape of the part of the object that lies inside the array. That is worked
                # out only for a regular grid. In a rectilinear grid, the whole object counts.
                if array.object_shape is None:
                    extent = layout.object_shape
                else:
                    extent = tuple(map(len, array.region(position)))
                try:
                    _decode_object(layout, data)
                    if count := _count_absent_chunks(layout.object_chain, data, extent):
                        absent_counts.append(count)
                        findings.incomplete.append(position)
                except CorruptDataError as error:
                    findings.damaged[key] = str(error)

    run_in_batches(check, fetched, array.layout().object_bytes)
    findings.absent_in_shards = sum(absent_counts)
    findings.stored = sum(1 for _, _, data in fetched if data is not None)
    return findings


def _count_absent_chunks(chain: Chain, data: BytesLike, extent: Shape) -> int:
    """Count the chunks that are absent from a shard, even if other codecs wrap it or it holds nested shards.

    Args:
        chain: The codecs of the stored object. If they include no sharding, the result is zero.
        data: The stored bytes.
        extent: The shape of the part of the shard that lies within the array. Other chunks are not counted.
    """
    shard = chain.serializer.step
    if not isinstance(shard, ShardFormat):
        return 0
    for bound_step in chain.filters:
        if isinstance(bound_step.step, TransposeStep):
            extent = tuple(extent[axis] for axis in bound_step.step.order)
    if len(extent) != len(shard.grid):  # a filter has reshaped the shard, so any chunk may hold array data
        extent = chain.serializer.spec.shape
    stored = shard.parse(chain.decode_bytes_codecs(data))
    chunk_extents = shard.chunk_extents(extent, np.arange(shard.count))  # shape (chunks, axes)
    is_inside = chunk_extents.all(axis=1)
    is_stored = stored.byte_ranges[:, 0] != ABSENT_CHUNK
    count = int(np.count_nonzero(is_inside & ~is_stored))
    if isinstance(shard.inner.serializer.step, ShardFormat):
        for number in np.flatnonzero(is_inside & is_stored).tolist():
            inner_extent = tuple(chunk_extents[number].tolist())
            count += _count_absent_chunks(shard.inner, stored.get_chunk(number) or b"", inner_extent)
    return count


def _fetch(location: StoreLocation, keys: list[str], damaged: dict[str, str]) -> list[BytesLike | None]:
    """Return the bytes at each key, or `None` for a missing key.

    A zip file, or the library for another format, may detect damage as it reads. Such a key is added to
    `damaged`, and its bytes are empty.
    """
    try:
        return location.get(keys)
    except (zipfile.BadZipFile, zlib.error, CorruptDataError) as error:
        if len(keys) > 1:  # fetch the keys one by one, to find out which are damaged
            return [data for key in keys for data in _fetch(location, [key], damaged)]
        if isinstance(error, CorruptDataError):
            damaged[keys[0]] = str(error)
        else:
            damaged[keys[0]] = f"this entry of the zip file cannot be read: {error}"
        return [b""]


def _decode_object(layout: ChunkLayout, data: BytesLike) -> None:
    """Decode a chunk, or all the chunks of a shard. For a shard, the error says how many are damaged."""
    if layout.shard is None:
        layout.chain.decode(data)
        return
    failures = []
    for number, encoded_chunk in layout.shard.split(data).items():
        try:
            layout.chain.decode(encoded_chunk)
        except CorruptDataError as error:
            failures.append((number, error))
    if failures:
        first_number, first_error = failures[0]
        raise CorruptDataError(
            f"{len(failures)} of its chunks cannot be decoded, of which the first is number {first_number}: "
            f"{first_error}"
        )
