"""`convert`: copy an array or a dataset, perhaps into another format, other codecs or other chunks."""

import hashlib
import math
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from codecjar.core.missing_values import MissingValues
from codecjar.errors import CodecWarning, ConfigError
from codecjar.interop.zarr_kwargs import check_zarr_format
from codecjar.sources.variables import SourceWarning
from codecjar.stores.location import StoreLocation
from codecjar.tools.convert.chunking import AxisLengths, lengths_by_path, merge_tiny_chunks
from codecjar.tools.convert.plan import Constraints, ConversionStrategy, describe_stages, run_stages
from codecjar.tools.convert.target import TargetClaim, copy_extra_files, icechunk_session
from codecjar.tools.convert.target_metadata import RequestedChanges, plan_target_metadata
from codecjar.tools.convert.temp_store import clear_on_exit, temp_store_location
from codecjar.tools.convert.writer import WriteStatistics
from codecjar.tools.dataset import ome
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import find_lossless_paths
from codecjar.tools.dataset.hierarchy import Node, require_readable_nodes, walk
from codecjar.tools.dataset.listing import get_stored_bytes
from codecjar.tools.dataset.per_array import ArraySetting, resolve_error_bounds, resolve_settings
from codecjar.tools.dataset.subset import Patterns, Subset, open_subset
from codecjar.tools.executors import TaskRunner
from codecjar.tools.formatting import common_readers, describe_codecs
from codecjar.tools.memory_budget import MemoryBudget
from codecjar.tools.results import ArrayChange, Progress, Report
from codecjar.tools.suggest.api import CodecChooser


def convert(
    source: Any,
    target: Any,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    codecs: Any = None,
    zarr_format: int | None = None,
    chunks: Any = None,
    shards: Any = None,
    max_error: float | Mapping[str, float] | None = None,
    relative_error: float | Mapping[str, float] | None = None,
    readers: str | None = None,
    prefer: str | None = None,
    progress: Progress | None = None,
    max_memory: int | str | None = None,
    temp_store: Any = None,
    executor: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    dry_run: bool = False,
) -> Report:
    """Copy an array or a whole group, keeping whatever isn't given anew. The source is only read.

    It reads each chunk once, and reads back what it wrote. Chunks whose bytes need no change are copied as
    they are. The metadata is written last, so an unfinished target doesn't open: run the same call again.

    Args:
        source: Anything that `info` takes.
        target: A path, a URL or a store, with nothing in it.
        include: Paths or glob patterns of the arrays and groups to take. Each brings its coordinates.
        exclude: Paths or glob patterns of those to leave out.
        codecs: The new codecs, or a mapping to them from paths or glob patterns, such as `suggest_all` gives.
            For an array that isn't named by its path, a filter or serializer is skipped if it refuses the
            array, and a lossy one for coordinates, bounds and whatever else describes the grid.
        zarr_format: 2 or 3.
        chunks: One length for every axis, or a shape, for the arrays with that many dimensions. Or a mapping,
            with lengths by dimension and shapes by path or pattern. -1 is a whole axis. By default they
            are kept, except that chunks under 16 KiB of a source that isn't zarr are merged to about 1 MiB.
        shards: The same, or `"auto"`, or `False` for none.
        max_error: With this or one of the next three, the codecs that aren't given are chosen as by
            `suggest_all`, for the new chunks. No array may change by more, whatever its codecs.
        relative_error: As for `suggest_all`.
        readers: Likewise.
        prefer: Likewise.
        progress: Called now and then with an array's path, its keys done, and their total.
        max_memory: Bytes, or text such as `"2GB"`: for this process, or for each task of an executor. By
            default 1 GiB, or more if a chunk needs it.
        temp_store: Where values wait if one pass cannot rechunk them. A local temporary folder by default.
        executor: A `concurrent.futures.Executor`, a dask `Client` or a lithops `FunctionExecutor`.
        storage_options: For URLs, as in zarr. To give each protocol its own, nest them: `{"s3": {...}}`.
        dry_run: Write nothing, and only report the `stages` and the codecs.

    Raises:
        ConfigError: The target holds other data or overlaps the source, zarr cannot hold one of the arrays,
            the changes are impossible or need more memory, or workers cannot reach a store. Nothing has been
            written.
        CorruptDataError: A chunk that had to be decoded is damaged.
        DataLossError: A value would not come back from the new codecs.
    """
    if zarr_format is not None:
        check_zarr_format(zarr_format)
    budget, runner, subset = (
        MemoryBudget.parse(max_memory),
        TaskRunner(executor),
        Subset.parse(include, exclude),
    )
    with open_subset(source, subset, storage_options) as (old, all_nodes, taken, notes):
        new = StoreLocation(target, writable=True, storage_options=storage_options)
        orphans = [node for node in taken if node.is_orphan]
        nodes = require_readable_nodes(node for node in taken if not node.is_orphan)
        if any(old.overlaps(new, node.path) for node in all_nodes):  # a node may be a link to somewhere else
            raise ConfigError(f"the target {new} overlaps the source: choose one outside it")
        zarr_format = _format_for(new, zarr_format, nodes[0], runner)
        nodes = ome.translate_metadata(nodes, zarr_format)
        arrays = {node.path: StoredArray(old, node) for node in nodes if node.is_array}
        changes = RequestedChanges(
            zarr_format,
            resolve_settings("codecs", codecs, [node.path for node in all_nodes if node.is_array]),
            *_new_grids(arrays, chunks, shards, budget),
            may_consolidate=icechunk_session(new) is None,
            needs_default_keys=icechunk_session(new) is not None,
        )
        runner.check_workers_can_read(old)
        exact, bounds = find_lossless_paths(all_nodes), {}
        if any(wish is not None for wish in (max_error, relative_error, readers, prefer)):
            chooser = CodecChooser(all_nodes, max_error, relative_error, readers, prefer or "size")
            bounds = resolve_error_bounds("max_error", max_error, all_nodes, skip_categorical=False)
            changes = _with_choices(old, nodes, arrays, changes, chooser, budget, progress)
        memory, changed_form = plan_target_metadata(old, nodes, arrays, changes, exact)
        targets = _planned_arrays(memory, arrays)
        claim = TargetClaim(old, new, memory, targets)
        name = hashlib.sha256(f"{claim.job_id} {new.name}".encode()).hexdigest()[:16] if new.name else None
        temporary = temp_store_location(temp_store, name, storage_options)
        if temporary.overlaps(new, "") or old.overlaps(temporary, ""):
            raise ConfigError("temp_store overlaps the source or the target: choose one outside both")
        copies = {}
        for path, planned in targets.items():
            setting = changes.codecs.get(path)
            is_exact = path in exact and setting is not None and not setting.is_exact_path
            constraints = Constraints(setting is None, is_exact, bounds.get(path, math.inf))
            copies[path] = ConversionStrategy(arrays[path], planned, new, temporary, budget, constraints)
        results = {path: WriteStatistics() for path in copies}
        if not dry_run:
            is_staged = any(len(copy.rechunk_plan.blocks) > 1 for copy in copies.values())
            with clear_on_exit(temporary) if is_staged else nullcontext():
                if is_staged:
                    runner.check_workers_can_write(temporary, "temp_store")
                results = _run(claim, new, copies, runner, progress)
        is_writing = not dry_run and claim.mode != "compare"
        known = [node for node in all_nodes if not (node.is_orphan or node.is_consolidated_only)]
        files = copy_extra_files(old, new, known, arrays, budget.total // 4, subset.covers, write=is_writing)
        if not dry_run:
            claim.finish()
        notes += [
            SourceWarning(
                "", f"{node.path} seems to hold chunks without metadata, and is copied as plain files"
            )
            for node in orphans
        ]
        report = _report(copies, results, changes, [*notes, *changed_form])
    for warning in report.warnings:
        warnings.warn(warning, CodecWarning, stacklevel=2)
    return replace(report, copied_files=files[0], skipped_files=files[1])


def _new_grids(
    arrays: dict[str, StoredArray], chunks: Any, shards: Any, budget: MemoryBudget
) -> tuple[dict[str, AxisLengths], dict[str, Any]]:
    """Return the chunks and the shards of each array that gets new ones."""
    new_chunks = lengths_by_path("chunks", chunks, arrays)
    new_shards = lengths_by_path("shards", shards, arrays)
    for path, array in arrays.items():
        # Merged chunks might not tile the shards that were asked for, and in shards tiny ones are no files.
        is_free = path not in new_chunks and not isinstance(new_shards.get(path), tuple)
        if is_free and (merged := merge_tiny_chunks(array, budget)) is not None:
            new_chunks[path] = merged
    return new_chunks, new_shards


def _format_for(new: StoreLocation, given: int | None, root: Node, runner: TaskRunner) -> int:
    if icechunk_session(new) is None:
        return given or int(root.document["zarr_format"])
    if given == 2:
        raise ConfigError("Icechunk holds format 3 only: leave out zarr_format")
    if not runner.is_in_process:
        raise ConfigError(
            "workers cannot write to an Icechunk session, as their changes would be lost: use no executor, "
            "or a ThreadPoolExecutor"
        )
    return 3


def _planned_arrays(memory: dict[str, Any], sources: dict[str, StoredArray]) -> dict[str, StoredArray]:
    """No attribute declares netCDF's default fill value, so each array takes that over from its source."""
    planned, arrays = StoreLocation(memory, writable=False), {}
    for node in walk(planned):
        if node.is_array:
            implied = MissingValues(default_fill=sources[node.path].missing_values.default_fill)
            arrays[node.path] = StoredArray(planned, node, writing=True, also_missing=implied)
    return arrays


def _with_choices(
    old: StoreLocation,
    nodes: list[Node],
    arrays: dict[str, StoredArray],
    changes: RequestedChanges,
    chooser: CodecChooser,
    budget: MemoryBudget,
    progress: Progress | None,
) -> RequestedChanges:
    """Choose the codecs that aren't given, for the target's own chunks, fill values and marks."""
    bare = replace(changes, codecs=dict.fromkeys(arrays, ArraySetting([], True, True)), may_consolidate=False)
    models = _planned_arrays(plan_target_metadata(old, nodes, arrays, bare, set())[0], arrays)
    pairs = [(arrays[path], model) for path, model in models.items() if path not in changes.codecs]
    chosen = chooser.choose_all(pairs, changes.zarr_format, progress, budget)
    return replace(
        changes,
        codecs=changes.codecs | {path: ArraySetting(entry, True, True) for path, entry in chosen.items()},
    )


def _run(
    claim: TargetClaim,
    new: StoreLocation,
    copies: dict[str, ConversionStrategy],
    runner: TaskRunner,
    progress: Progress | None,
) -> dict[str, WriteStatistics]:
    if claim.mode != "compare":
        runner.check_workers_can_write(new, "the target")
    claim.begin()
    try:
        return {path: run_stages(copy, claim.mode, runner, progress) for path, copy in copies.items()}
    except BaseException as error:
        claim.abort(error)
        raise


def _report(
    copies: dict[str, ConversionStrategy],
    results: dict[str, WriteStatistics],
    changes: RequestedChanges,
    notes: list[SourceWarning],
) -> Report:
    unasked = [
        f"{path or 'the array'} changed by up to {done.max_error:.4g}, as its lossy codecs have compressed it a "
        "second time: keep its chunks, or give it lossless codecs"
        for path, done in results.items()
        if done.max_error and path not in changes.codecs
    ]
    planned = {path: copy.planned for path, copy in copies.items()}
    stored = sum(done.stored for done in results.values())
    return Report(
        arrays=len(copies),
        chunks=stored,
        missing=sum(array.object_count for array in planned.values()) - stored,
        unprotected=tuple(
            path
            for path, array in planned.items()
            if array.object_count and not array.layout().object_chain.plan.finds_damage
        ),
        copied=sum(done.written for path, done in results.items() if copies[path].kind != "encode"),
        resumed=sum(done.stored - done.written for done in results.values()),
        changes={
            path: ArrayChange(
                get_stored_bytes(copies[path].source),
                results[path].nbytes,
                results[path].max_error,
                describe_codecs(array.codecs),
                common_readers(array.codecs, changes.zarr_format),
                describe_stages(copies[path]),
            )
            for path, array in planned.items()
        },
        warnings=(*map(str, notes), *unasked),
    )
