"""`compare`: whether two arrays or datasets hold the same, or the same within a bound."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from codecjar.sources.datasets import is_xarray
from codecjar.sources.opening import opened
from codecjar.spec import Array
from codecjar.stores.place import Place
from codecjar.tools import differences, ome
from codecjar.tools.bounds import bounds_by_path, check_bounds
from codecjar.tools.nodes import Node, readable_nodes, walk
from codecjar.tools.report import Progress
from codecjar.tools.running import Runner
from codecjar.tools.stored import StoredArray
from codecjar.tools.tally import Tally, Tallying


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
    """

    __module__ = "codecjar"

    arrays: dict[str, ArrayComparison] = field(default_factory=dict)
    only_in_first: tuple[str, ...] = ()
    only_in_second: tuple[str, ...] = ()
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether nothing differs but values, each within its bound."""
        is_alike = not (self.only_in_first or self.only_in_second or self.groups)
        return is_alike and all(array.ok for array in self.arrays.values())


def compare(
    first: Any,
    second: Any,
    *,
    max_error: float | Mapping[str, float] | None = None,
    progress: Progress | None = None,
    executor: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Comparison:
    """Compare two arrays or datasets, whatever their formats, chunks and codecs, in bounded memory.

    Args:
        first: Anything that `info` takes.
        second: Likewise.
        max_error: The error allowed in physical units: one for all arrays, or a mapping from paths or glob
            patterns. Coordinates, bounds, flags and labels must be equal unless they are named. By default
            all must be.
        progress: Called now and then with an array's path, its cells done, and their total.
        executor: Where to do the work, as for `convert`.
        storage_options: For URLs, as in zarr.

    Raises:
        ConfigError: A name matches no array.
        CorruptDataError: A chunk or metadata is damaged.
        MissingDependencyError: An array cannot be read.
    """
    return compare_with_maps(first, second, max_error, progress, executor, storage_options, None)


def compare_with_maps(
    first: Any,
    second: Any,
    max_error: Any,
    progress: Progress | None,
    executor: Any,
    storage_options: Mapping[str, Any] | None,
    maps: dict[str, tuple[Array, tuple[int, ...]]] | None,
) -> Comparison:
    """Also put a small map of each array's largest errors, and its shape, in `maps`, if that is given."""
    check_bounds("max_error", max_error)
    with ExitStack() as stack:
        runner, given, places = Runner(executor), [first, second], dict[int, Place]()
        walked: dict[int, list[Node]] = {}
        for side in sorted(range(2), key=lambda side: is_xarray(given[side])):
            is_lone = any(found[0].is_array for found in walked.values())
            places[side] = stack.enter_context(
                opened(given[side], only_values=is_lone, storage_options=storage_options)
            )
            walked[side] = list(walk(places[side]))
        stray = [
            node for node in walked[0] if node.is_orphan and node in walked[1]
        ]  # as `convert` copies them
        nodes = {
            side: {
                node.path: node
                for node in readable_nodes(places[side], (each for each in found if each not in stray))
            }
            for side, found in walked.items()
        }
        runner.check_reach(*places.values())
        if len({found[""].document["zarr_format"] for found in nodes.values()}) > 1:
            nodes = {
                side: {node.path: node for node in ome.translated([*found.values()], 3)}
                for side, found in nodes.items()
            }
        ours, theirs = nodes[0], nodes[1]
        shared = [path for path in ours if path in theirs and ours[path].is_array == theirs[path].is_array]
        bounds = bounds_by_path("max_error", max_error, list((theirs | ours).values()), cautious=False)
        pairs = {
            path: (StoredArray(places[0], ours[path]), StoredArray(places[1], theirs[path]))
            for path in shared
            if ours[path].is_array
        }
        arrays = {
            path: _compared(*pair, bounds.get(path, 0.0), runner, progress, maps)
            for path, pair in pairs.items()
        }
    from_xarray = any(map(is_xarray, given))
    groups = {
        path: differences.between_groups(ours[path], theirs[path], from_xarray=from_xarray)
        for path in shared
        if path not in pairs
    }
    only = (tuple(sorted(side.keys() - shared)) for side in (ours, theirs))
    return Comparison(
        arrays, next(only), next(only), {path: found for path, found in groups.items() if found}
    )


def _compared(
    first: StoredArray,
    second: StoredArray,
    bound: float,
    runner: Runner,
    progress: Progress | None,
    maps: dict[str, tuple[Array, tuple[int, ...]]] | None,
) -> ArrayComparison:
    others, shape = differences.between_arrays(first, second), first.array.shape
    if shape != second.array.shape:
        return ArrayComparison(math.inf, math.inf, bound=bound, differences=others)
    total, size = Tally(), math.prod(shape)
    if size:
        job = Tallying(first, second, with_maps=maps is not None)
        picture = np.full([-(-n // step) for n, step in zip(shape[-2:], job.map_steps, strict=True)], np.nan)
        for tally in runner.results(job, job.tiles(), job.tile_bytes):
            total.add(tally)
            for corner, piece in tally.maps:
                part = picture[tuple(slice(at, at + n) for at, n in zip(corner, piece.shape, strict=True))]
                np.fmax(part, piece, out=part)
            if progress:
                progress(first.path, total.cells, size)
        if total.cells < size:
            total.add(job.of_absent(size - total.cells))
            if progress:
                progress(first.path, size, size)
        if maps is not None and shape:
            maps[first.path] = picture, shape
    worst = total.worst if total.worst is not None else total.first_mask
    return ArrayComparison(
        float(total.largest), float(total.rms), total.changed, total.masks_changed, worst, bound, others
    )
