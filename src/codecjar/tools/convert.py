"""`convert`: copy an array or a group, perhaps into another format, other codecs or other chunks."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from codecjar.errors import ConfigError, DataLossError
from codecjar.interop.zarr_arguments import check_format
from codecjar.sources.opening import opened
from codecjar.stores.place import Place
from codecjar.tools.bounds import bounds_by_path
from codecjar.tools.choosing import Chooser
from codecjar.tools.conventions import must_stay_exact
from codecjar.tools.copying import Copy
from codecjar.tools.grids import lengths_by_path
from codecjar.tools.inventory import inventory_of
from codecjar.tools.naming import Setting, by_path
from codecjar.tools.nodes import Node, readable_nodes, walk
from codecjar.tools.planning import Changes, plan
from codecjar.tools.readers import readers_of
from codecjar.tools.report import ArrayChange, Progress, Report
from codecjar.tools.spelling import describe
from codecjar.tools.stored import StoredArray

_MARKER = ".codecjar-convert"


def convert(
    source: Any,
    target: Any,
    *,
    codecs: Any = None,
    zarr_format: int | None = None,
    chunks: Any = None,
    shards: Any = None,
    max_error: float | Mapping[str, float] | None = None,
    relative_error: float | Mapping[str, float] | None = None,
    readers: str | None = None,
    prefer: str | None = None,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Report:
    """Copy an array or a whole group, keeping whatever isn't given anew. The source is only read.

    It streams, and reads back what it wrote. Chunks whose bytes need no change are copied without decoding.
    The metadata is written last, so an unfinished target doesn't open: run the same call again to finish it.

    Args:
        source: Anything that `info` takes.
        target: A path, a URL or a store, with nothing in it.
        codecs: The new codecs, or a mapping to them from paths or glob patterns, such as `suggest_all` gives.
            For an array that isn't named by its path, a filter or serializer is skipped if it refuses the
            array, and a lossy one for coordinates, bounds and whatever else describes the grid.
        zarr_format: 2 or 3.
        chunks: One length for every axis, or a shape, for the arrays with that many dimensions. Or a mapping,
            with lengths by dimension and shapes by path or pattern. -1 is a whole axis.
        shards: The same, or `"auto"`, or `False` for none.
        max_error: With this or one of the next three, the codecs that aren't given are chosen as by
            `suggest_all`, for the new chunks. No array may change by more, whatever its codecs.
        relative_error: As for `suggest_all`.
        readers: Likewise.
        prefer: Likewise.
        progress: Called now and then with an array's path, its keys done, and their total.
        storage_options: For URLs, as in zarr.

    Raises:
        ConfigError: The target holds other data or overlaps the source, or the changes are impossible.
        CorruptDataError: A chunk that had to be decoded is damaged.
        DataLossError: A value would not come back from the new codecs.
    """
    if zarr_format is not None:
        check_format(zarr_format)
    with opened(source, storage_options=storage_options) as old:
        new = Place(target, writable=True, storage_options=storage_options)
        nodes = readable_nodes(old)  # without consolidated metadata, which is made afresh
        if any(old.overlaps(new, node.path) for node in nodes):  # a node may be a link to somewhere else
            raise ConfigError(f"the target {new} overlaps the source: choose one outside it")
        arrays = {node.path: StoredArray(old, node) for node in nodes if node.is_array}
        changes = Changes(
            zarr_format or nodes[0].document["zarr_format"],
            by_path("codecs", codecs, arrays),
            lengths_by_path("chunks", chunks, arrays),
            lengths_by_path("shards", shards, arrays),
        )
        exact, bounds = must_stay_exact(nodes), None
        if any(wish is not None for wish in (max_error, relative_error, readers, prefer)):
            chooser = Chooser(nodes, max_error, relative_error, readers, prefer or "size")
            if max_error is not None and relative_error is None:
                bounds = bounds_by_path("max_error", max_error, nodes, cautious=False)
            changes = _with_choices(old, nodes, arrays, changes, chooser, progress)
        report = _convert(
            old, new, arrays, plan(old, nodes, arrays, changes, exact), changes, exact, bounds, progress
        )
    for warning in report.warnings:
        warnings.warn(warning, UserWarning, stacklevel=2)
    return report


def _planned_arrays(memory: dict[str, Any]) -> list[StoredArray]:
    planned = Place(memory, writable=False)
    return [StoredArray(planned, node, writing=True) for node in walk(planned) if node.is_array]


def _with_choices(
    old: Place,
    nodes: list[Node],
    arrays: dict[str, StoredArray],
    changes: Changes,
    chooser: Chooser,
    progress: Progress | None,
) -> Changes:
    """Choose the codecs that aren't given, for the target's own chunks, fill values and marks."""
    bare = replace(changes, codecs=dict.fromkeys(arrays, Setting([], True, True)))
    models = _planned_arrays(plan(old, nodes, arrays, bare, set()))
    pairs = [(arrays[model.path], model.array) for model in models if model.path not in changes.codecs]
    chosen = chooser.choose_all(pairs, changes.zarr_format, progress)
    return replace(
        changes, codecs=changes.codecs | {path: Setting(entry, True, True) for path, entry in chosen.items()}
    )


def _convert(
    old: Place,
    new: Place,
    arrays: dict[str, StoredArray],
    memory: dict[str, Any],
    changes: Changes,
    exact: set[str],
    bounds: dict[str, float] | None,
    progress: Progress | None,
) -> Report:
    targets, results, unasked = _planned_arrays(memory), {}, []
    # Deepest first, and attributes before the document that they belong to: the root opens last of all.
    order = sorted(memory, key=lambda key: (-key.count("/"), key.endswith((".zarray", ".zgroup")), key))
    documents = {key: memory[key].to_bytes() for key in order}

    mode = _start(old, new, documents)
    try:
        counts = Counter[str]()
        for planned in targets:
            path, setting = planned.path, changes.codecs.get(planned.path)
            is_exact = path in exact and setting is not None and not setting.is_named
            copy = Copy(arrays[path], planned, new, mode, exact=is_exact)
            counts += (own := copy.run(progress))
            change = copy.largest_change
            if bounds is not None and change > bounds.get(path, change):
                name = path or "the array"
                raise DataLossError(f"the codecs change {name} by {change:.4g}, more than max_error")
            if change and setting is None:
                unasked.append(
                    f"{path or 'the array'} changed by up to {change:.4g}, as its lossy codecs "
                    "have compressed it a second time: keep its chunks, or give it lossless codecs"
                )
            results[path] = ArrayChange(
                inventory_of(arrays[path]).nbytes,
                own["nbytes"],
                change,
                describe(planned.codecs),
                readers_of(planned.codecs, changes.zarr_format),
            )
    except DataLossError:
        if mode == "new" and new.store.supports_deletes:  # it was empty, and this job can never finish
            new.clear()
        raise
    if mode != "compare":
        for key, data in documents.items():
            new.put({key: data})
        if new.store.supports_deletes:
            leftovers = [key for key in new.listing() if key.endswith(".partial")] if mode == "resume" else []
            new.put(dict.fromkeys([*leftovers, _MARKER]))
    return Report(
        arrays=len(targets),
        chunks=counts["stored"],
        missing=sum(array.count for array in targets) - counts["stored"],
        unprotected=tuple(
            array.path for array in targets if array.count and not array.layout().key_chain.plan.finds_damage
        ),
        copied=counts["copied"],
        resumed=counts["resumed"],
        changes=results,
        warnings=tuple(unasked),
    )


def _start(source: Place, target: Place, documents: dict[str, bytes]) -> str:
    """Claim the target, and return the mode of `Copy` that suits what it holds."""
    job = hashlib.sha256(repr((source.name, documents)).encode()).hexdigest().encode()
    marker, *present = target.get([_MARKER, *documents])
    if marker is not None and bytes(marker) == job:
        return "resume"
    if marker is not None:
        raise ConfigError(f"{target} holds part of another conversion: finish that, or delete it")
    if all(key.startswith(_MARKER) for key in target.listing()):
        if target.store.supports_deletes:
            target.put({_MARKER: job})
        return "new"
    if [data and bytes(data) for data in present] == list(documents.values()):
        return "compare"  # perhaps this very job, finished
    raise ConfigError(f"the target {target} holds other data: choose an empty one")
