"""`ArrayComparer`: runs the comparison of two arrays' values, and reports its progress."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from codecjar.engine.grid import chunk_grid_shape
from codecjar.spec import Array, Shape
from codecjar.tools.compare import metadata
from codecjar.tools.compare.decoded_values import compare_decoded_values, decoded_shape
from codecjar.tools.compare.results import ArrayComparison
from codecjar.tools.compare.statistics import ErrorStatistics, TileComparer
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.hierarchy import Node
from codecjar.tools.executors import TaskRunner
from codecjar.tools.memory_budget import MemoryBudget
from codecjar.tools.results import Progress

ErrorMaps: TypeAlias = dict[str, tuple[Array, Shape]]
"""For each array's path, its error map (see `statistics`) and the array's shape."""


@dataclass(frozen=True)
class ArrayComparer:
    """Compares pairs of arrays, with the settings that all pairs of one call share.

    Attributes:
        runner: Runs the tasks.
        budget: The memory that may be used.
        progress: The user's callback.
        maps: Receives the error maps, if any are wanted.
    """

    runner: TaskRunner
    budget: MemoryBudget
    progress: Progress | None
    maps: ErrorMaps | None

    def compare(
        self, first: StoredArray, second: StoredArray, bound: float, stored_nodes: dict[str, Node]
    ) -> ArrayComparison:
        """Compare metadata and values. `stored_nodes` are the nodes of the side that is not from xarray."""
        differences = metadata.diff_arrays(first, second)
        shape = decoded_shape(first, second)
        if shape != decoded_shape(second, first):
            return ArrayComparison(
                max_error=math.inf, rms_error=math.inf, bound=bound, differences=differences
            )
        total = ErrorStatistics()
        if math.prod(shape) and (first.is_xarray_non_numeric or second.is_xarray_non_numeric):
            for statistics in compare_decoded_values(first, second, stored_nodes):
                self._record(first.path, total, statistics, math.prod(shape))
        elif math.prod(shape):
            total = self.measure_errors(first, second)
        return summarise_comparison(total, bound, differences)

    def measure_errors(
        self, first: StoredArray, second: StoredArray, region: list[range] | None = None
    ) -> ErrorStatistics:
        """Compare the values of two arrays of one shape, which are not empty.

        A `region` means that `first` shows the sources of an archive, which cover only that part of `second`.
        """
        job = TileComparer(first, second, self.budget, with_maps=self.maps is not None, region=region)
        shape = job.shape
        size = math.prod(map(len, job.region))
        total = ErrorStatistics()
        error_map = np.full(chunk_grid_shape(shape[-2:], job.pixel_shape), np.nan)
        if self.maps is not None and shape:
            error_map, _ = self.maps.setdefault(first.path, (error_map, shape))

        def record_tile(statistics: ErrorStatistics) -> None:
            for corner, pixels in statistics.map_patches:
                axes = zip(corner, pixels.shape, strict=True)
                covered = error_map[tuple(slice(start, start + length) for start, length in axes)]
                np.fmax(covered, pixels, out=covered)
            self._record(first.path, total, statistics, size)

        self.runner.run(job, job.iter_tiles(), job.tile_bytes, record_tile, max_concurrent=job.max_concurrent)
        if total.element_count < size:  # The tiles that neither side stores were skipped.
            self._record(first.path, total, job.compare_fill_values(size - total.element_count), size)
        return total

    def _record(self, path: str, total: ErrorStatistics, statistics: ErrorStatistics, size: int) -> None:
        total.add(statistics)
        if self.progress:
            self.progress(path, total.element_count, size)


def summarise_comparison(
    total: ErrorStatistics, bound: float, differences: tuple[str, ...]
) -> ArrayComparison:
    return ArrayComparison(
        max_error=float(total.max_error),
        rms_error=float(total.rms),
        changed=total.changed,
        masks_changed=total.masks_changed,
        worst=total.worst if total.worst is not None else total.first_mask_change,
        bound=bound,
        differences=differences,
    )
