"""What `suggest` learns of an array: pieces from all over it, and the range of its values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from codecjar._threads import in_parallel
from codecjar.codecs.traits import Goal
from codecjar.engine.grid import grown, tiles
from codecjar.handles.many import read_many
from codecjar.spec import Array

_LARGEST_WHOLE = 6 << 20
_SAMPLE_BYTES, _LARGEST_SAMPLE = 4 << 20, 2 << 20
_PROBE_BYTES, _MOST_PROBES = 512 << 10, 4
_MOST_SAMPLES = 48
_SLAB_BYTES = 8 << 20


def samples_of(array: Any, chunks: Sequence[int] | None) -> list[Array]:
    """Return chunks from all over the array, cut down if they are large. Without chunks, it counts as one."""
    shape, itemsize = array.shape, max(array.dtype.itemsize, 1)
    if chunks is None and math.prod(shape) * itemsize <= _LARGEST_WHOLE:
        return [np.array(array[...], array.dtype, order="C")]
    size = _cut_down(np.minimum(chunks or shape, shape).tolist(), itemsize, _LARGEST_SAMPLE)
    count = min(_MOST_SAMPLES, max(2, _SAMPLE_BYTES // (math.prod(size) * itemsize)))
    regions = list(_regions(shape, chunks or size, size, count))
    found = (
        read_many(array, regions) if isinstance(array, zarr.Array) else [array[region] for region in regions]
    )
    return [np.array(piece, array.dtype, order="C") for piece in found]


def probes_of(samples: list[Array]) -> list[Array]:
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
    grid = [-(-length // edge) for length, edge in zip(shape, edges, strict=True)]
    rng, total = np.random.default_rng(0), math.prod(grid)
    for number in sorted({min(int((i + rng.random()) * total / count), total - 1) for i in range(count)}):
        region = []
        for cells, edge, length, limit in reversed(list(zip(grid, edges, size, shape, strict=True))):
            number, index = divmod(number, cells)
            start = index * edge + int(rng.integers(max(min(edge, limit - index * edge) - length, 0) + 1))
            region.append(slice(start, start + length))
        yield (*region[::-1], ...)


def with_range(goal: Goal, array: Any, chunks: Sequence[int] | None) -> Goal:
    """Add what one pass over the array shows."""
    if isinstance(array, np.ndarray) and np.isfortran(array):
        array = array.T
    edges = grown(list(chunks or (1,) * array.ndim), array.shape, array.dtype.itemsize, _SLAB_BYTES)
    ends: set[Any] = set()
    gaps: set[str] = set()

    def look_at(region: tuple[slice, ...]) -> None:
        values = np.asarray(array[(*region, ...)])
        low, high = values.min(), values.max()
        if not np.isfinite([low, high]).all() or any(low <= mark <= high for mark in goal.marks):
            is_plain = np.isfinite(values) & ~np.isin(values, goal.marks)
            gaps.update(map(str, np.unique(values[~is_plain]).tolist()))
            if not is_plain.any():
                return
            low, high = values[is_plain].min(), values[is_plain].max()
        ends.update((low.item(), high.item()))

    in_parallel(look_at, tiles(array.shape, edges))
    infinities = tuple(float(word) for word in ("-inf", "inf") if word in gaps)
    low, high = min(ends, default=0), max(ends, default=0)
    return replace(goal, low=low, high=high, infinities=infinities, has_gaps=bool(gaps))
