"""`compare`: whether two arrays or datasets hold the same data, exactly or within an error bound."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from codecjar.errors import ConfigError
from codecjar.metadata.documents import find_read_error
from codecjar.sources.open_source import open_source
from codecjar.sources.variables import SourceWarning
from codecjar.sources.xarray_objects import is_xarray
from codecjar.stores.location import StoreLocation
from codecjar.tools.archive.api import open_archive
from codecjar.tools.compare import metadata
from codecjar.tools.compare.archive import ArchiveAndStore, compare_archive
from codecjar.tools.compare.arrays import ArrayComparer, ErrorMaps
from codecjar.tools.compare.results import ArrayComparison, Comparison
from codecjar.tools.dataset import ome
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.hierarchy import Node, require_readable_nodes, walk
from codecjar.tools.dataset.per_array import (
    Bound,
    check_error_bounds,
    resolve_recorded_or_given_bounds,
    without_recorded,
)
from codecjar.tools.dataset.recorded_error import largest_recorded_errors
from codecjar.tools.dataset.subset import Patterns, Subset, all_paths
from codecjar.tools.executors import TaskRunner
from codecjar.tools.memory_budget import MemoryBudget
from codecjar.tools.results import Progress


def compare(
    first: object,
    second: object,
    *,
    concat_dim: str | int | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    max_error: Bound | Mapping[str, Bound] | None = None,
    progress: Progress | None = None,
    max_memory: int | str | None = None,
    executor: object = None,
    storage_options: Mapping[str, object] | None = None,
) -> Comparison:
    """Compare two arrays or datasets, whatever their formats, chunks and codecs, in bounded memory.

    An xarray object is compared by the values that it shows, whatever its encodings say.

    Args:
        first: A zarr array, group or store, a path or URL of one, an xarray object, an array of another
            library, or a NetCDF, HDF5, TIFF or `.npy` file.
        second: The other side, in any of the same forms.
        concat_dim: The dimension along which several sources continue one another. `first` is then a list of
            sources, a glob pattern or one source, and each is compared with the part of `second` that has its
            coordinates. Only decoded values count, so dtypes, packing and time units may differ.
        include: Paths or glob patterns of the arrays and groups to compare. Their coordinates are included.
        exclude: Paths or glob patterns of the arrays and groups to leave out.
        max_error: The absolute error allowed, in physical units: one bound for all arrays, or a mapping from
            paths or glob patterns to bounds. Coordinates, bounds, flags and labels must be equal unless they
            are named. `"recorded"` in place of a number means the bound that `convert` recorded in the array.
            By default all values must be equal.
        progress: Called periodically with an array's path, the number of its elements that are done, and
            their total.
        max_memory: A number of bytes, or text such as `"2GB"`, as for `convert`.
        executor: A `concurrent.futures.Executor`, a dask `Client` or a lithops `FunctionExecutor`. By default
            the work is done by threads of this process.
        storage_options: Options for URLs, as in zarr.

    Returns:
        A `Comparison`, whose `ok` gives the verdict. A difference never raises an exception.

    Raises:
        ConfigError: A path or pattern matches no array, or the chunks need more than `max_memory`.
        CorruptDataError: A chunk or a metadata document is damaged.
        MissingDependencyError: An array needs a codec or a library that is not installed.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> original = np.array([1.0, 2.0, 3.0])
        >>> rounded = np.array([1.0, 2.25, 3.0])
        >>> comparison = cj.compare(original, rounded)
        >>> comparison.ok, comparison.arrays[""].max_error, comparison.arrays[""].worst
        (False, 0.25, (1,))
        >>> cj.compare(original, rounded, max_error=0.5).ok
        True
    """
    subset = Subset.parse(include, exclude)
    return compare_with_error_maps(
        first,
        second,
        subset,
        max_error,
        progress,
        max_memory,
        executor,
        storage_options,
        concat_dim,
        maps=None,
    )


def compare_with_error_maps(
    first: object,
    second: object,
    subset: Subset,
    max_error: Bound | Mapping[str, Bound] | None,
    progress: Progress | None,
    max_memory: int | str | None,
    executor: object,
    storage_options: Mapping[str, object] | None,
    concat_dim: str | int | None,
    maps: ErrorMaps | None,
) -> Comparison:
    """Do the work of `compare`. If `maps` is given, also fill it with error maps, for plotting."""
    check_error_bounds("max_error", without_recorded(max_error))
    runner = TaskRunner(executor)
    budget = MemoryBudget.parse(max_memory)
    comparer = ArrayComparer(runner, budget, progress, maps)
    if concat_dim is not None:
        with open_source(second, storage_options=storage_options) as location:
            nodes = [node for node in walk(location) if not node.is_consolidated_only]
            runner.check_workers_can_read(location)
            with open_archive(
                first, "concat_dim", concat_dim, subset, runner, progress, storage_options, location
            ) as archive:
                bounds = resolve_recorded_or_given_bounds(
                    "max_error", max_error, [*nodes, *archive.first.nodes]
                )
                return compare_archive(ArchiveAndStore(archive, location, nodes), subset, bounds, comparer)
    has_xarray = is_xarray(first) or is_xarray(second)
    with ExitStack() as stack:
        first_side, second_side = sides = _open_sides(stack, first, second, storage_options)
        subset.check(
            all_paths(first_side.location, first_side.nodes)
            | all_paths(second_side.location, second_side.nodes)
        )
        paths = subset.select_paths(first_side.nodes) | subset.select_paths(second_side.nodes)
        first_nodes, second_nodes = _comparable_nodes(
            subset.select_nodes(first_side.nodes, paths), subset.select_nodes(second_side.nodes, paths)
        )
        runner.check_workers_can_read(first_side.location, second_side.location)
        all_nodes = [*second_side.nodes, *first_side.nodes]
        bounds = resolve_recorded_or_given_bounds("max_error", max_error, all_nodes)
        recorded_errors = largest_recorded_errors(all_nodes)
        unsupported = {
            node.path: find_read_error(node.document)
            for node in (*first_nodes.values(), *second_nodes.values())
            if _is_unsupported(node)
        }
        # An array and a group with the same path do not match, so each counts as being on one side only.
        shared_paths = [
            path
            for path, node in first_nodes.items()
            if path in second_nodes and node.is_array == second_nodes[path].is_array
        ]
        stored_nodes = second_nodes if is_xarray(first) else first_nodes  # The side that is not from xarray.
        arrays: dict[str, ArrayComparison] = {}
        groups: dict[str, tuple[str, ...]] = {}
        for path in shared_paths:
            first_node, second_node = first_nodes[path], second_nodes[path]
            if path in unsupported:
                arrays[path] = ArrayComparison(
                    max_error=math.inf, rms_error=math.inf, differences=("it could not be compared",)
                )
            elif first_node.is_array:
                result = comparer.compare(
                    StoredArray(first_side.location, first_node),
                    StoredArray(second_side.location, second_node),
                    bounds.get(path, 0.0),
                    stored_nodes,
                )
                arrays[path] = replace(result, recorded_error=recorded_errors.get(path))
            elif differences := metadata.diff_groups(first_node, second_node, from_xarray=has_xarray):
                groups[path] = differences
        if has_xarray:
            by_group = metadata.diff_coordinates(list(first_nodes.values()), list(second_nodes.values()))
            for path, difference in by_group.items():
                groups[path] = (*groups.get(path, ()), difference)
        notes = [note for side in sides for note in subset.select_warnings(side.location, paths)]
    notes += [SourceWarning(path, str(error)) for path, error in unsupported.items()]
    return Comparison(
        arrays=arrays,
        only_in_first=tuple(sorted(first_nodes.keys() - shared_paths)),
        only_in_second=tuple(sorted(second_nodes.keys() - shared_paths)),
        groups=groups,
        not_compared=tuple(dict.fromkeys(map(str, notes))),
    )


class _Side(NamedTuple):
    """One opened side of a comparison, with all of its arrays and groups. The root is the first node."""

    location: StoreLocation
    nodes: list[Node]


def _open_sides(
    stack: ExitStack, first: object, second: object, storage_options: Mapping[str, object] | None
) -> tuple[_Side, _Side]:
    """Open both sides, which stay open until `stack` is closed.

    A `DataArray` normally opens as a group with its coordinates, but it opens as a single array if the other
    side is one. So an xarray object is opened after the other side.
    """

    def open_side(source: object, *, drop_coords: bool) -> _Side:
        opened = open_source(source, drop_coords=drop_coords, decoded=True, storage_options=storage_options)
        location = stack.enter_context(opened)
        return _Side(location, list(walk(location)))

    if is_xarray(first) and not is_xarray(second):
        second_side = open_side(second, drop_coords=False)
        first_side = open_side(first, drop_coords=second_side.nodes[0].is_array)
    else:
        first_side = open_side(first, drop_coords=False)
        second_side = open_side(second, drop_coords=first_side.nodes[0].is_array)
    return first_side, second_side


def _is_unsupported(node: Node) -> bool:
    """Return whether the node comes from another format and zarr cannot hold it, whatever is installed."""
    return isinstance(find_read_error(node.document), ConfigError)


def _comparable_nodes(first: list[Node], second: list[Node]) -> list[dict[str, Node]]:
    """Return each side's nodes by path, with OME-Zarr metadata in one version. Raise if a node is damaged."""
    # `convert` copies a folder of chunks without metadata as plain files, so both sides may have it.
    shared_orphans = [node for node in first if node.is_orphan and node in second]
    sides = [
        [node for node in nodes if node not in shared_orphans and not node.is_consolidated_only]
        for nodes in (first, second)
    ]
    for nodes in sides:
        require_readable_nodes(node for node in nodes if not _is_unsupported(node))
    if len({nodes[0].document["zarr_format"] for nodes in sides}) > 1:
        sides = [ome.translate_metadata(nodes, 3) for nodes in sides]
    return [{node.path: node for node in nodes} for nodes in sides]
