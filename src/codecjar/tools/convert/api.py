"""`convert`: copy an array or a dataset, optionally into another format, other codecs or other chunks.

The docstring of this package describes the steps of a conversion and defines the terms.
"""

import hashlib
import math
import os
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace

import zarr

from codecjar.core.coerce import CodecsLike
from codecjar.errors import CodecWarning, ConfigError
from codecjar.handles.arguments import HasPipeline, StoreLike
from codecjar.interop.zarr_kwargs import check_zarr_format
from codecjar.sources.variables import SourceWarning
from codecjar.stores.location import StoreLocation
from codecjar.tools.archive.api import open_archive
from codecjar.tools.convert.append import Append, check_target
from codecjar.tools.convert.chunking import (
    AxisLengths,
    ChunksArgument,
    ShardsArgument,
    ShardsRequest,
    lengths_by_path,
    merge_tiny_chunks,
)
from codecjar.tools.convert.plan import Constraints, ConversionStrategy, run_stages
from codecjar.tools.convert.recording import plan_recorded_errors
from codecjar.tools.convert.report import build_report
from codecjar.tools.convert.target import TargetClaim, copy_extra_files, is_icechunk
from codecjar.tools.convert.target_metadata import RequestedChanges, plan_target_metadata
from codecjar.tools.convert.temp_store import clear_on_exit, temp_store_location
from codecjar.tools.convert.writer import WriteStatistics
from codecjar.tools.dataset import ome
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import find_lossless_paths
from codecjar.tools.dataset.hierarchy import Node, require_readable_nodes
from codecjar.tools.dataset.per_array import (
    ArraySetting,
    Bound,
    check_error_bounds,
    resolve_error_bounds,
    resolve_settings,
    without_recorded,
)
from codecjar.tools.dataset.subset import Patterns, Subset, open_subset
from codecjar.tools.executors import TaskRunner
from codecjar.tools.memory_budget import MemoryBudget
from codecjar.tools.results import Progress, Report
from codecjar.tools.suggest.api import Choice, CodecChooser


def convert(
    source: object,
    target: StoreLike | os.PathLike[str] | zarr.Group,
    *,
    concat_dim: str | int | None = None,
    append_dim: str | int | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    codecs: CodecsLike | HasPipeline | Mapping[str, CodecsLike | HasPipeline | None] | None = None,
    zarr_format: int | None = None,
    chunks: ChunksArgument | None = None,
    shards: ShardsArgument | None = None,
    max_error: Bound | Mapping[str, Bound] | None = None,
    relative_error: float | Mapping[str, float] | None = None,
    readers: str | None = None,
    prefer: str | None = None,
    progress: Progress | None = None,
    max_memory: int | str | None = None,
    temp_store: StoreLike | os.PathLike[str] | None = None,
    executor: object = None,
    storage_options: Mapping[str, object] | None = None,
    dry_run: bool = False,
) -> Report:
    """Copy an array or a whole group into zarr, keeping whatever the arguments do not change.

    The source is only read. The conversion reads each chunk once, and reads back everything that it writes.
    Chunks whose bytes need no change are copied without being decoded. The metadata is written last, so an
    unfinished target cannot be opened. To finish an interrupted conversion, run the same call again.

    If any of `max_error`, `relative_error`, `readers` and `prefer` is given, the arrays that `codecs` does
    not cover get the codecs that `suggest_all` would choose for their new chunks. An array that is stored
    within a bound records it in the attribute `codecjar_max_error`, added to any bound that its source
    records.

    Args:
        source: A zarr array, group or store, a path or URL of one, an xarray object, an array of another
            library, or a NetCDF, HDF5, TIFF or `.npy` file. With `concat_dim` or `append_dim`, it may also be
            a list of these, or a glob pattern.
        target: A path, a URL or a store. Unless you append, it must be empty, or hold an earlier run of the
            same conversion.
        concat_dim: Join the sources along this dimension, in the order of its coordinate. For arrays without
            dimension names, give the number of an axis.
        append_dim: Add the sources to the existing target along this dimension, all or nothing. The target
            keeps its codecs, chunks, packing and time units. Sources that it already holds are skipped.
        include: Paths or glob patterns of the arrays and groups to convert. Their coordinates are included.
        exclude: Paths or glob patterns of the arrays and groups to leave out.
        codecs: The new codecs, or a mapping from paths or glob patterns to codecs, such as the result of
            `suggest_all`. For an array that is not named by its exact path, a filter or serializer that
            cannot encode the array is skipped. So is a lossy codec, if the array holds coordinates, bounds,
            flags or labels.
        zarr_format: The target's format, 2 or 3. By default it is the source's.
        chunks: One length for every axis; or a shape, which applies to the arrays with that many dimensions;
            or a mapping, from dimension names to lengths and from paths or glob patterns to shapes. A length
            of -1 means the whole axis. By default the chunks are kept, except that chunks under 16 KiB in a
            source that is not zarr are merged to about 1 MiB.
        shards: The shards, in the same forms as `chunks`; or `"auto"`; or `False` for no shards.
        max_error: The absolute error allowed, in physical units: one bound for all arrays, or a mapping from
            paths or glob patterns to bounds. No value may change by more, whichever codecs its array has.
            With `append_dim`, `"recorded"` in place of a number means the bound that the target records.
        relative_error: The error allowed, as a fraction of the range of each array's values.
        readers: Who must be able to read the chosen codecs, as for `suggest_all`. By default any zarr library
            can. `"plugins"` gives the smallest result.
        prefer: `"size"` for the smallest result, or `"speed"` for the smallest among the fast codecs.
        progress: Called periodically with an array's path, the number of its chunks or shards that are done,
            and their total.
        max_memory: A number of bytes, or text such as `"2GB"`. The limit applies to this process, or to each
            task of an executor. The default is 1 GiB or a quarter of the machine's memory, whichever is
            less. It is raised if a chunk needs more.
        temp_store: Where to keep intermediate values if one pass cannot rechunk an array. The default is a
            local temporary folder.
        executor: A `concurrent.futures.Executor`, a dask `Client` or a lithops `FunctionExecutor`. By default
            the work is done by threads of this process.
        storage_options: Options for URLs, as in zarr. To give each protocol its own options, nest them:
            `{"s3": {...}}`.
        dry_run: Write nothing, and only report the stages and the codecs of each array.

    Returns:
        A `Report`. Its `changes` give each array's size before and after, its codecs and its largest error.

    Raises:
        ConfigError: The target holds other data or overlaps the source, zarr cannot hold one of the arrays,
            the sources don't fit together, the changes are impossible or need more memory, or workers cannot
            reach a store. Nothing has been written.
        CorruptDataError: A chunk that had to be decoded is damaged.
        DataLossError: The target would lose a value, or change it by more than is allowed. A target that was
            to be appended to is unchanged.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> values = np.arange(10_000).reshape(100, 100)
        >>> rows = cj.create_array("rows.zarr", data=values, chunks=(10, 100))
        >>> report = cj.convert("rows.zarr", "columns.zarr", chunks=(100, 20), codecs=cj.Zstd())
        >>> report.chunks
        5
        >>> cj.open_array("columns.zarr").chunks
        (100, 20)
    """
    if zarr_format is not None:
        check_zarr_format(zarr_format)
    budget = MemoryBudget.parse(max_memory)
    runner = TaskRunner(executor)
    subset = Subset.parse(include, exclude)
    if append_dim is not None:
        _refuse_layout_options(
            concat_dim=None if concat_dim == append_dim else concat_dim,
            codecs=codecs,
            zarr_format=zarr_format,
            chunks=chunks,
            shards=shards,
            relative_error=relative_error,
            readers=readers,
            prefer=prefer,
        )
        check_error_bounds("max_error", without_recorded(max_error))
        target_location = StoreLocation(target, writable=True, storage_options=storage_options)
        check_target(target_location)
        _check_executor_suits_target(target_location, runner)
        with open_archive(
            source, "append_dim", append_dim, subset, runner, progress, storage_options, target_location
        ) as archive:
            append = Append(
                archive,
                target_location,
                max_error,
                budget,
                runner,
                progress,
                temp_store,
                storage_options,
                dry_run,
            )
            return _warn_about(append.run())

    check_error_bounds("max_error", max_error)
    with ExitStack() as stack:
        if concat_dim is None:
            opened = stack.enter_context(open_subset(source, subset, storage_options))
            target_location = StoreLocation(target, writable=True, storage_options=storage_options)
        else:
            target_location = StoreLocation(target, writable=True, storage_options=storage_options)
            archive = stack.enter_context(
                open_archive(source, "concat_dim", concat_dim, subset, runner, progress, storage_options)
            )
            opened = archive.open_joined(target_location)
            if not is_icechunk(target_location):
                zarr_format = zarr_format or archive.first.zarr_format
        source_location, all_nodes, selected_nodes, notes = opened
        orphans = [node for node in selected_nodes if node.is_orphan]
        nodes = require_readable_nodes(node for node in selected_nodes if not node.is_orphan)
        # Every node is checked, because a node may be a symbolic link to somewhere outside the source.
        if any(source_location.overlaps(target_location, node.path) for node in all_nodes):
            raise ConfigError(f"the target {target_location} overlaps the source: choose one outside it")

        # Work out the target's metadata.
        zarr_format = _choose_target_format(target_location, zarr_format, nodes[0], runner)
        nodes = ome.translate_metadata(nodes, zarr_format)
        arrays = {node.path: StoredArray(source_location, node) for node in nodes if node.is_array}
        new_codecs = resolve_settings("codecs", codecs, [node.path for node in all_nodes if node.is_array])
        new_chunks, new_shards = _request_chunks_and_shards(arrays, chunks, shards, budget, concat_dim)
        changes = RequestedChanges(
            zarr_format,
            new_codecs,
            new_chunks,
            new_shards,
            may_consolidate=not is_icechunk(target_location),
            needs_default_keys=is_icechunk(target_location),
        )
        runner.check_workers_can_read(source_location)
        lossless_paths = find_lossless_paths(all_nodes)
        bounds = resolve_error_bounds("max_error", max_error, all_nodes, skip_categorical=False)
        chosen_bounds: dict[str, float] = {}
        if any(option is not None for option in (max_error, relative_error, readers, prefer)):
            chooser = CodecChooser(all_nodes, max_error, relative_error, readers, prefer or "size")
            choices = _choose_codecs(source_location, nodes, arrays, changes, chooser, budget, progress)
            chosen_bounds = {path: choice.bound for path, choice in choices.items()}
            chosen_codecs = {
                path: ArraySetting(choice.suggestion, is_exact_path=True, is_picked=True)
                for path, choice in choices.items()
            }
            changes = replace(changes, codecs=changes.codecs | chosen_codecs)
        planned = plan_target_metadata(source_location, nodes, arrays, changes, lossless_paths)
        # Only the planned arrays show which are lossy, so the metadata is planned again with their records.
        records, record_notes = plan_recorded_errors(arrays, planned.arrays, changes, bounds | chosen_bounds)
        if records:
            changes = replace(changes, recorded_errors=records)
            planned = plan_target_metadata(source_location, nodes, arrays, changes, lossless_paths)

        # Check the target, and decide how to convert each array.
        claim = TargetClaim(source_location, target_location, planned.files, planned.arrays)
        temp_location = temp_store_location(temp_store, _temp_name(claim, target_location), storage_options)
        if temp_location.overlaps(target_location, "") or source_location.overlaps(temp_location, ""):
            raise ConfigError("temp_store overlaps the source or the target: choose one outside both")
        strategies = {}
        for path, planned_array in planned.arrays.items():
            setting = changes.codecs.get(path)
            constraints = Constraints(
                keeps_codecs=setting is None,
                must_be_exact=path in lossless_paths and setting is not None and not setting.is_exact_path,
                max_error=bounds.get(path, math.inf),
            )
            strategies[path] = ConversionStrategy(
                arrays[path], planned_array, target_location, temp_location, budget, constraints
            )

        # Write the chunks, then the files that are not part of zarr, and the metadata last.
        if dry_run:
            statistics = {path: WriteStatistics() for path in strategies}
        else:
            statistics = _write_arrays(claim, target_location, temp_location, strategies, runner, progress)
        copied_files, skipped_files = copy_extra_files(
            source_location,
            target_location,
            [node for node in all_nodes if not (node.is_orphan or node.is_consolidated_only)],
            arrays,
            max_bytes=budget.total // 4,
            is_selected=subset.covers,
            write=not dry_run and claim.mode != "compare",
        )
        if not dry_run:
            claim.finish()
        for node in orphans:
            message = f"{node.path} seems to hold chunks without metadata, and is copied as plain files"
            notes.append(SourceWarning("", message))
        texts = list(map(str, [*notes, *planned.notes, *record_notes]))
        texts += _find_recompressed(statistics, changes)
        report = build_report(strategies, statistics, zarr_format, texts)
    return _warn_about(replace(report, copied_files=copied_files, skipped_files=skipped_files))


def _warn_about(report: Report) -> Report:
    for warning in report.warnings:
        warnings.warn(warning, CodecWarning, stacklevel=3)
    return report


def _refuse_layout_options(**options: object) -> None:
    """Raise if any of these options, which have no meaning for an append, was given."""
    if given := [name for name, value in options.items() if value is not None]:
        raise ConfigError(
            f"{' and '.join(given)} cannot be used with append_dim, since the target keeps its format, "
            'chunks and codecs. To allow an error, give max_error a number or "recorded"'
        )


def _choose_target_format(
    target: StoreLocation, requested_format: int | None, root: Node, runner: TaskRunner
) -> int:
    """Return the target's zarr format. For an Icechunk target, also check the format and the executor."""
    if not is_icechunk(target):
        return requested_format or int(root.document["zarr_format"])
    if requested_format == 2:
        raise ConfigError("Icechunk holds format 3 only: leave out zarr_format")
    _check_executor_suits_target(target, runner)
    return 3


def _check_executor_suits_target(target: StoreLocation, runner: TaskRunner) -> None:
    if is_icechunk(target) and not runner.is_in_process:
        raise ConfigError(
            "workers cannot write to an Icechunk session, as their changes would be lost: use no executor, "
            "or a ThreadPoolExecutor"
        )


def _request_chunks_and_shards(
    arrays: dict[str, StoredArray],
    chunks: ChunksArgument | None,
    shards: ShardsArgument | None,
    budget: MemoryBudget,
    concat_dim: str | int | None,
) -> tuple[dict[str, AxisLengths], dict[str, ShardsRequest]]:
    """Return the new chunks and the new shards, each by the paths of the arrays that get them."""
    new_chunks = lengths_by_path("chunks", chunks, arrays, concat_dim)
    new_shards = lengths_by_path("shards", shards, arrays, concat_dim)
    for path, array in arrays.items():
        # Tiny chunks are not merged if the caller gave a shard shape. Merged chunks might not tile those
        # shards, and chunks inside shards do not become separate files anyway.
        may_merge = path not in new_chunks and not isinstance(new_shards.get(path), tuple)
        if may_merge and (merged := merge_tiny_chunks(array, budget)) is not None:
            new_chunks[path] = merged
    return new_chunks, new_shards


def _choose_codecs(
    source: StoreLocation,
    nodes: list[Node],
    arrays: dict[str, StoredArray],
    changes: RequestedChanges,
    chooser: CodecChooser,
    budget: MemoryBudget,
    progress: Progress | None,
) -> dict[str, Choice]:
    """Choose codecs for every array that the caller gave no codecs for, and return the choices by path.

    The choice must suit the chunks, fill values and missing values that the arrays will have in the target.
    So this first plans a draft of the target in which no array has any codecs.
    """
    no_codecs = ArraySetting([], is_exact_path=True, is_picked=True)
    draft_changes = replace(changes, codecs=dict.fromkeys(arrays, no_codecs), may_consolidate=False)
    drafts = plan_target_metadata(source, nodes, arrays, draft_changes, lossless_paths=set()).arrays
    pairs = [(arrays[path], draft) for path, draft in drafts.items() if path not in changes.codecs]
    return chooser.choose_all(pairs, changes.zarr_format, progress, budget)


def _temp_name(claim: TargetClaim, target: StoreLocation) -> str | None:
    """Return a name that every run of this conversion shares, or `None` if the target has no lasting name."""
    if not target.name:
        return None
    return hashlib.sha256(f"{claim.job_id} {target.name}".encode()).hexdigest()[:16]


def _write_arrays(
    claim: TargetClaim,
    target: StoreLocation,
    temp_location: StoreLocation,
    strategies: dict[str, ConversionStrategy],
    runner: TaskRunner,
    progress: Progress | None,
) -> dict[str, WriteStatistics]:
    """Write the chunks of every array, and return what was written, by path."""
    needs_temp_store = any(len(strategy.rechunk_plan.blocks) > 1 for strategy in strategies.values())
    with clear_on_exit(temp_location) if needs_temp_store else nullcontext():
        if needs_temp_store:
            runner.check_workers_can_write(temp_location, "temp_store")
        if claim.mode != "compare":
            runner.check_workers_can_write(target, "the target")
        claim.begin()
        try:
            return {
                path: run_stages(strategy, claim.mode, runner, progress)
                for path, strategy in strategies.items()
            }
        except BaseException as error:
            claim.abort(error)
            raise


def _find_recompressed(statistics: dict[str, WriteStatistics], changes: RequestedChanges) -> list[str]:
    """Return a warning for each array whose values have changed although it kept its codecs."""
    return [
        f"{path or 'the array'} changed by up to {result.max_error:.4g}, as its lossy codecs have compressed "
        "it a second time: keep its chunks, or give it lossless codecs"
        for path, result in statistics.items()
        if result.max_error and path not in changes.codecs
    ]
