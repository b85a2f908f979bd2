"""`compare`: whether two arrays or datasets hold the same, or the same within a bound."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from codecjar.engine.grid import chunk_grid_shape
from codecjar.errors import ConfigError
from codecjar.metadata.documents import find_read_error
from codecjar.sources.open_source import open_source
from codecjar.sources.variables import SourceWarning
from codecjar.sources.xarray_objects import is_xarray
from codecjar.spec import Array
from codecjar.stores.location import StoreLocation
from codecjar.tools.compare import metadata
from codecjar.tools.compare.decoded_values import compare_decoded_values, decoded_shape
from codecjar.tools.compare.statistics import ErrorStatistics, TileComparer
from codecjar.tools.dataset import ome
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.hierarchy import Node, require_readable_nodes, walk
from codecjar.tools.dataset.per_array import check_error_bounds, resolve_error_bounds
from codecjar.tools.dataset.subset import Patterns, Subset, all_paths
from codecjar.tools.executors import TaskRunner
from codecjar.tools.memory_budget import MemoryBudget
from codecjar.tools.results import Progress


@dataclass(frozen=True)
class ArrayComparison:
    """How one array differs. Errors are in physical units, over the cells that have a value on both sides.

    Attributes:
        max_error: The largest error. Infinite if the shapes differ, or text or records do.
        rms_error: The root of the mean of the squared errors.
        changed: How many values differ.
        masks_changed: How many cells are missing on one side only.
        worst: The index of the largest error, or else of the first changed mask, or `None`.
        bound: The error that is allowed.
        differences: What else differs: the shape, the dtype, the dimensions, or attributes.
    """

    __module__ = "codecjar"

    max_error: float = 0.0
    rms_error: float = 0.0
    changed: int = 0
    masks_changed: int = 0
    worst: tuple[int, ...] | None = None
    bound: float = 0.0
    differences: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.max_error <= self.bound and not self.masks_changed and not self.differences


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. A lone array has the path `""`.

    Attributes:
        arrays: The arrays that both have, by path.
        only_in_first: The paths of the arrays and groups that the second lacks.
        only_in_second: Those that the first lacks.
        groups: How the attributes of groups differ, by path.
        not_compared: Whatever a side holds that could not be compared, by name and with the reason. An array
            among these also counts as a difference. An attribute or a link does not.
    """

    __module__ = "codecjar"

    arrays: dict[str, ArrayComparison] = field(default_factory=dict)
    only_in_first: tuple[str, ...] = ()
    only_in_second: tuple[str, ...] = ()
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)
    not_compared: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether nothing differs but values, each within its bound."""
        is_alike = not (self.only_in_first or self.only_in_second or self.groups)
        return is_alike and all(array.ok for array in self.arrays.values())


def compare(
    first: Any,
    second: Any,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    max_error: float | Mapping[str, float] | None = None,
    progress: Progress | None = None,
    max_memory: int | str | None = None,
    executor: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Comparison:
    """Compare two arrays or datasets, whatever their formats, chunks and codecs, in bounded memory.

    An xarray object is compared by the values that it shows, whatever its encodings say.

    Args:
        first: Anything that `info` takes.
        second: Likewise.
        include: Paths or glob patterns of the arrays and groups to compare. Each brings its coordinates.
        exclude: Paths or glob patterns of those to leave out.
        max_error: The error allowed in physical units: one for all arrays, or a mapping from paths or glob
            patterns. Coordinates, bounds, flags and labels must be equal unless they are named. By default
            all must be.
        progress: Called now and then with an array's path, its cells done, and their total.
        max_memory: As for `convert`.
        executor: Where to do the work, as for `convert`.
        storage_options: For URLs, as in zarr.

    Raises:
        ConfigError: A name matches no array, or the chunks need more than `max_memory`.
        CorruptDataError: A chunk or metadata is damaged.
        MissingDependencyError: An array needs something that isn't installed.
    """
    subset = Subset.parse(include, exclude)
    return compare_with_error_maps(
        first, second, subset, max_error, progress, max_memory, executor, storage_options, None
    )


def compare_with_error_maps(
    first: Any,
    second: Any,
    subset: Subset,
    max_error: Any,
    progress: Progress | None,
    max_memory: int | str | None,
    executor: Any,
    storage_options: Mapping[str, Any] | None,
    maps: dict[str, tuple[Array, tuple[int, ...]]] | None,
) -> Comparison:
    """Also put a small map of each array's largest errors, and its shape, in `maps`, if that is given."""
    check_error_bounds("max_error", max_error)
    runner, budget = TaskRunner(executor), MemoryBudget.parse(max_memory)
    with ExitStack() as stack:
        places, walked = _open_both(stack, first, second, storage_options)
        subset.check(all_paths(places[0], walked[0]) | all_paths(places[1], walked[1]))
        paths = subset.select_paths(walked[0]) | subset.select_paths(walked[1])
        ours, theirs = _comparable_nodes([subset.select_nodes(nodes, paths) for nodes in walked])
        runner.check_workers_can_read(*places)
        bounds = resolve_error_bounds(
            "max_error", max_error, [*walked[1], *walked[0]], skip_categorical=False
        )
        unreadable = {
            path: find_read_error(node.document)
            for side in (ours, theirs)
            for path, node in side.items()
            if _is_unreadable(node)
        }
        shared = [path for path in ours if path in theirs and ours[path].is_array == theirs[path].is_array]
        arrays, groups = {}, {}
        for path in shared:
            if path in unreadable:
                arrays[path] = ArrayComparison(math.inf, math.inf, differences=("it could not be compared",))
            elif ours[path].is_array:
                pair = StoredArray(places[0], ours[path]), StoredArray(places[1], theirs[path])
                stored_nodes = theirs if is_xarray(first) else ours
                arrays[path] = _compared(
                    *pair, bounds.get(path, 0.0), stored_nodes, runner, budget, progress, maps
                )
            elif found := metadata.diff_groups(
                ours[path], theirs[path], from_xarray=is_xarray(first) or is_xarray(second)
            ):
                groups[path] = found
        if is_xarray(first) or is_xarray(second):
            for path, text in metadata.diff_coordinates([*ours.values()], [*theirs.values()]).items():
                groups[path] = (*groups.get(path, ()), text)
        notes = [note for place in places for note in subset.select_warnings(place, paths)]
    notes += [SourceWarning(path, str(error)) for path, error in unreadable.items()]
    return Comparison(
        arrays=arrays,
        only_in_first=tuple(sorted(ours.keys() - shared)),
        only_in_second=tuple(sorted(theirs.keys() - shared)),
        groups=groups,
        not_compared=tuple(dict.fromkeys(map(str, notes))),
    )


def _open_both(
    stack: ExitStack, first: Any, second: Any, storage_options: Mapping[str, Any] | None
) -> tuple[list[StoreLocation], list[list[Node]]]:
    """An xarray object is opened last, since a `DataArray` beside a lone array is taken as one too."""
    given, places, walked = [first, second], dict[int, StoreLocation](), dict[int, list[Node]]()
    for side in sorted(range(2), key=lambda side: is_xarray(given[side])):
        is_lone = any(nodes[0].is_array for nodes in walked.values())
        source = open_source(given[side], drop_coords=is_lone, decoded=True, storage_options=storage_options)
        places[side] = stack.enter_context(source)
        walked[side] = list(walk(places[side]))
    return [places[0], places[1]], [walked[0], walked[1]]


def _is_unreadable(node: Node) -> bool:
    """Say whether it belongs to another format and has no counterpart in zarr, whatever is installed."""
    return isinstance(find_read_error(node.document), ConfigError)


def _comparable_nodes(sides: list[list[Node]]) -> list[dict[str, Node]]:
    """Return each side's nodes by path, with OME-Zarr in one version. Raise for any that is damaged."""
    stray = [node for node in sides[0] if node.is_orphan and node in sides[1]]  # as `convert` copies them
    sides = [
        [node for node in nodes if node not in stray and not node.is_consolidated_only] for nodes in sides
    ]
    for nodes in sides:
        require_readable_nodes(node for node in nodes if not _is_unreadable(node))
    if len({nodes[0].document["zarr_format"] for nodes in sides}) > 1:
        sides = [ome.translate_metadata(nodes, 3) for nodes in sides]
    return [{node.path: node for node in nodes} for nodes in sides]


def _compared(
    first: StoredArray,
    second: StoredArray,
    bound: float,
    stored_nodes: dict[str, Node],
    runner: TaskRunner,
    budget: MemoryBudget,
    progress: Progress | None,
    maps: dict[str, tuple[Array, tuple[int, ...]]] | None,
) -> ArrayComparison:
    others, shape = metadata.diff_arrays(first, second), decoded_shape(first, second)
    if shape != decoded_shape(second, first):
        return ArrayComparison(math.inf, math.inf, bound=bound, differences=others)
    total, size = ErrorStatistics(), math.prod(shape)

    def add(tally: ErrorStatistics) -> None:
        total.add(tally)
        if progress:
            progress(first.path, total.element_count, size)

    if size and (first.is_decoded_object or second.is_decoded_object):
        for tally in compare_decoded_values(first, second, stored_nodes):
            add(tally)
    elif size:
        job = TileComparer(first, second, budget, with_maps=maps is not None)
        picture = np.full(chunk_grid_shape(shape[-2:], job.map_steps), np.nan)

        def draw_and_add(tally: ErrorStatistics) -> None:
            for corner, piece in tally.maps:
                part = picture[tuple(slice(at, at + n) for at, n in zip(corner, piece.shape, strict=True))]
                np.fmax(part, piece, out=part)
            add(tally)

        runner.run(job, job.iter_tiles(), job.tile_bytes, draw_and_add, max_concurrent=job.max_concurrent)
        if total.element_count < size:
            add(job.compare_fill_values(size - total.element_count))
        if maps is not None and shape:
            maps[first.path] = picture, shape
    worst = total.worst if total.worst is not None else total.first_mask_change
    return ArrayComparison(
        float(total.max_error), float(total.rms), total.changed, total.masks_changed, worst, bound, others
    )
