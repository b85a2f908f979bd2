"""What `suggest` learns of an array: pieces from all over it, and the range of its values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import zarr

from codecjar._threads import thread_count
from codecjar.core.missing_values import MissingValues, ValidRange
from codecjar.core.traits import Goal
from codecjar.engine.grid import chunk_grid_shape, grow_block_shape, iter_tiles
from codecjar.handles.read_many import read_many
from codecjar.spec import Array, ArraySpec
from codecjar.tools.dataset.listing import BoundingBoxes, iter_positions
from codecjar.tools.executors import TaskRunner

_LARGEST_WHOLE = 6 << 20
_SAMPLE_BYTES, _LARGEST_SAMPLE = 4 << 20, 2 << 20
_PROBE_BYTES, _MOST_PROBES = 512 << 10, 4
_MAX_SAMPLES = 48
_SLAB_BYTES = 8 << 20
_SEARCH_BYTES_AN_ELEMENT = 128
"""The hungriest codec, with the arrays in which its errors are measured."""


def sample_chunks(
    array: Any, chunks: Sequence[int] | None, stored: BoundingBoxes | None, memory: int, itemsize: int
) -> list[Array]:
    """Return chunks from all over the array, cut down if they are large. Without chunks, it counts as one.

    Args:
        array: A NumPy or zarr array.
        chunks: The chunks that the codecs will get.
        stored: Where it has anything stored, if it is sparse.
        memory: What trying codecs on the samples may take.
        itemsize: What an element takes, with its text if it is a string.
    """
    shape, most_elements = array.shape, max(memory // (_SEARCH_BYTES_AN_ELEMENT + 4 * itemsize), 1)
    if chunks is None and math.prod(shape) <= min(_LARGEST_WHOLE // itemsize, most_elements):
        return [np.array(array[...], array.dtype, order="C")]
    largest = min(_LARGEST_SAMPLE, most_elements * itemsize)
    size = _cut_down(np.minimum(chunks or shape, shape).tolist(), itemsize, largest)
    count = min(_MAX_SAMPLES, max(2, min(_SAMPLE_BYTES, memory // 8) // (math.prod(size) * itemsize)))
    if stored is None or not len(stored.starts):
        regions = list(_regions(shape, chunks or size, size, count))
    else:
        corners = stored.starts[np.unique(np.linspace(0, len(stored.starts) - 1, count).astype(int))]
        starts = np.minimum(corners, np.subtract(shape, size)).tolist()
        regions = [tuple(slice(at, at + n) for at, n in zip(start, size, strict=True)) for start in starts]
    found = (
        read_many(array, regions) if isinstance(array, zarr.Array) else [array[region] for region in regions]
    )
    return [np.array(piece, array.dtype, order="C") for piece in found]


def shrink_samples(samples: list[Array]) -> list[Array]:
    """Return less of the samples, for a first round. If they are little already, return the same list."""
    if sum(sample.nbytes for sample in samples) <= 2 * _PROBE_BYTES:
        return samples
    probes, step = [], max(1, len(samples) * samples[0].nbytes // _PROBE_BYTES)
    chosen = samples[:: min(step, max(1, len(samples) // _MOST_PROBES))]
    count = max(1, _MOST_PROBES // len(chosen))
    for sample in chosen:
        size = _cut_down(sample.shape, sample.itemsize, _PROBE_BYTES // _MOST_PROBES)
        probes += [sample[region].copy() for region in _regions(sample.shape, size, size, count)]
    return probes


def _cut_down(shape: Sequence[int], itemsize: int, most: int) -> list[int]:
    """Halve the longest axis, since some codecs gain from every axis."""
    size = list(shape)
    while math.prod(size) * itemsize > most and max(size, default=1) > 1:
        size[size.index(max(size))] = (max(size) + 1) // 2
    return size


def _regions(shape: Sequence[int], edges: Sequence[int], size: Sequence[int], count: int) -> Iterator[Any]:
    """Yield one from each equal stretch of a grid, at random within it, so as not to follow an axis."""
    grid = chunk_grid_shape(shape, edges)
    rng, total = np.random.default_rng(0), math.prod(grid)
    for number in sorted({min(int((i + rng.random()) * total / count), total - 1) for i in range(count)}):
        region = []
        for cells, edge, length, limit in reversed(list(zip(grid, edges, size, shape, strict=True))):
            number, index = divmod(number, cells)
            start = index * edge + int(rng.integers(max(min(edge, limit - index * edge) - length, 0) + 1))
            region.append(slice(start, start + length))
        yield (*region[::-1], ...)


@dataclass(frozen=True)
class ValueSummary:
    """What one pass over an array shows.

    Attributes:
        low: Its least finite value that isn't missing.
        high: Its greatest.
        special_values: The other values that it holds: NaN, infinities and missing ones. Of those outside its
            valid range, which may be many, these are only the farthest and the nearest on each side.
    """

    low: float
    high: float
    special_values: tuple[Any, ...]

    def goal(self, spec: ArraySpec, max_error: float, missing: MissingValues) -> Goal:
        """Return what to ask of the codecs."""
        finite = [value for value in self.special_values if np.isfinite(value)]
        sentinels = {value for value in missing.declared if np.isfinite(value)} | set(finite)
        if missing.default_fill is not None and self.low <= float(missing.default_fill) <= self.high:
            sentinels.add(missing.default_fill)
        reach = np.array([self.low - max_error, self.high + max_error])
        may_leave_range = missing.valid_range is not None and missing.valid_range.excludes(reach).any()
        return Goal(
            spec,
            max_error=max_error,
            low=self.low,
            high=self.high,
            sentinels=tuple(sorted(sentinels)),
            infinities=tuple(float(value) for value in self.special_values if np.isinf(value)),
            has_gaps=bool(self.special_values),
            borders_missing=bool(may_leave_range)
            or any(reach[0] <= float(value) <= reach[1] for value in missing.sentinels),
        )


def scan_values(
    array: Any,
    chunks: Sequence[int] | None,
    stored: BoundingBoxes | None,
    missing: MissingValues,
    memory: int,
) -> ValueSummary:
    """Look at every value. The arguments are those of `sample_chunks`, but `chunks` are the array's own."""
    if isinstance(array, np.ndarray) and np.isfortran(array):
        array = array.T
    slab_bytes = 0 if stored is not None else min(_SLAB_BYTES, memory // (4 * thread_count()))
    edges = grow_block_shape(list(chunks or (1,) * array.ndim), array.shape, array.dtype.itemsize, slab_bytes)
    ends: set[Any] = set()
    special: dict[str, Any] = {}
    invalid: set[Any] = set()

    def look_at(values: Array) -> None:
        extremes = np.array([values.min(), values.max()])
        has_sentinel = any(extremes[0] <= value <= extremes[1] for value in missing.sentinels)
        if has_sentinel or missing.valid_range or not np.isfinite(extremes).all():
            is_special = ~np.isfinite(values) | np.isin(values, missing.sentinels)
            special.update({str(value): value for value in np.unique(values[is_special])})
            values = values[~is_special]
            if missing.valid_range is not None:
                is_invalid = missing.valid_range.excludes(values)
                invalid.update(_ends_on_each_side(values[is_invalid], missing.valid_range))
                values = values[~is_invalid]
            if not values.size:
                return
            extremes = np.array([values.min(), values.max()])
        ends.update(extremes.tolist())

    def look_at_region(region: tuple[slice, ...]) -> None:
        look_at(np.asarray(array[(*region, ...)]))

    regions = iter_tiles(array.shape, edges)
    if stored is not None:
        look_at(np.full(1, array.fill_value or 0, array.dtype))
        corners = (np.multiply(at, edges).tolist() for at in iter_positions(stored.overlapping_blocks(edges)))
        regions = (
            tuple(slice(at, at + n) for at, n in zip(corner, edges, strict=True)) for corner in corners
        )
    slab_bytes = math.prod(edges) * array.dtype.itemsize
    TaskRunner(None).run(
        look_at_region, regions, slab_bytes, lambda _: None, max_concurrent=memory // (4 * slab_bytes)
    )
    special_values = [special[text] for text in sorted(special)]
    if missing.valid_range is not None:
        special_values += sorted(
            _ends_on_each_side(np.array(list(invalid), array.dtype), missing.valid_range)
        )
    return ValueSummary(min(ends, default=0), max(ends, default=0), tuple(special_values))


def _ends_on_each_side(invalid: Array, valid_range: ValidRange) -> set[Any]:
    is_below = replace(valid_range, high=None).excludes(invalid)
    sides = invalid[is_below], invalid[~is_below]
    return {end for side in sides if side.size for end in (side.min(), side.max())}
