"""Reads what `suggest` needs to know about an array: samples from all over it, and facts about its values.

A *sample* is a chunk of the array, or a part of a chunk if chunks are large. A *probe* is a smaller part of a
sample. The search tries every candidate on the probes, and only the best candidates on the samples.
"""

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import TypeAlias

import numpy as np
import zarr

from codecjar import _zarr_compat as compat
from codecjar._backports import ceil_div, interrupt_safe
from codecjar._threads import thread_count
from codecjar.codecs.filters._grid import MAX_GRID_POINTS, find_grid
from codecjar.core.missing_values import MissingValues, ValidRange
from codecjar.core.traits import Goal
from codecjar.engine.grid import chunk_grid_shape, grow_block_shape, iter_tiles
from codecjar.handles.read_many import read_many
from codecjar.spec import Array, ArraySpec
from codecjar.tools.dataset.listing import BoundingBoxes, iter_positions
from codecjar.tools.executors import TaskRunner

_MAX_WHOLE_ARRAY_BYTES = 6 << 20
"""An array without chunks is used whole, as the only sample, up to this size."""
_TOTAL_SAMPLE_BYTES = 4 << 20
_MAX_SAMPLE_BYTES = 2 << 20
_MAX_SAMPLES = 48
_TOTAL_PROBE_BYTES = 512 << 10
_PROBE_COUNT = 4
_MAX_SCAN_BLOCK_BYTES = 8 << 20
_MAX_DISTINCT_VALUES = MAX_GRID_POINTS + 16
"""Packed data may also hold a few values that are not on its grid, such as NaN."""
_SEARCH_BYTES_PER_ELEMENT = 128
"""The working memory of the most demanding codec, together with the arrays in which errors are measured."""

_Selection: TypeAlias = tuple[slice | EllipsisType, ...]


def sample_chunks(
    array: Array | compat.ZarrArray,
    chunk_shape: Sequence[int] | None,
    stored_boxes: BoundingBoxes | None,
    memory: int,
    itemsize: int,
) -> list[Array]:
    """Return samples from all over the array, as C-ordered copies. The same array gives the same samples.

    Args:
        array: The array to sample.
        chunk_shape: The shape of the chunks that the codecs will get. `None` treats the array as one chunk.
        stored_boxes: The parts of the array that are stored, if it is sparse. Samples are taken from these.
        memory: How many bytes the search may take when it tries codecs on the samples.
        itemsize: The bytes that one element takes, including its text if it is a string.
    """
    shape = array.shape
    max_elements = max(memory // (_SEARCH_BYTES_PER_ELEMENT + 4 * itemsize), 1)
    if chunk_shape is None and math.prod(shape) <= min(_MAX_WHOLE_ARRAY_BYTES // itemsize, max_elements):
        return [np.array(array[...], array.dtype, order="C")]
    max_bytes = min(_MAX_SAMPLE_BYTES, max_elements * itemsize)
    sample_shape = _shrink_shape(np.minimum(chunk_shape or shape, shape).tolist(), itemsize, max_bytes)
    total_bytes = min(_TOTAL_SAMPLE_BYTES, memory // 8)
    count = min(_MAX_SAMPLES, max(2, total_bytes // (math.prod(sample_shape) * itemsize)))
    if stored_boxes is None or not len(stored_boxes.starts):
        selections = list(_spread_selections(shape, chunk_shape or sample_shape, sample_shape, count))
    else:
        box_numbers = np.unique(np.linspace(0, len(stored_boxes.starts) - 1, count).astype(int))
        # A sample is moved back where it would otherwise reach beyond the array.
        corners = np.minimum(stored_boxes.starts[box_numbers], np.subtract(shape, sample_shape)).tolist()
        selections = [_box_slices(corner, sample_shape) for corner in corners]
    if isinstance(array, zarr.Array):
        samples = read_many(array, selections)
    else:
        samples = [array[selection] for selection in selections]
    return [np.array(sample, array.dtype, order="C") for sample in samples]


def shrink_samples(samples: list[Array]) -> list[Array]:
    """Return probes for the first round of a search. If the samples are small, return the very same list."""
    if sum(sample.nbytes for sample in samples) <= 2 * _TOTAL_PROBE_BYTES:
        return samples
    # Take every n-th sample: few enough to fit in the total size, but at least as many as there are probes.
    step_for_size = len(samples) * samples[0].nbytes // _TOTAL_PROBE_BYTES
    step_for_count = len(samples) // _PROBE_COUNT
    chosen = samples[:: max(1, min(step_for_size, step_for_count))]
    probes_per_sample = max(1, _PROBE_COUNT // len(chosen))
    probes = []
    for sample in chosen:
        probe_shape = _shrink_shape(sample.shape, sample.itemsize, _TOTAL_PROBE_BYTES // _PROBE_COUNT)
        for selection in _spread_selections(sample.shape, probe_shape, probe_shape, probes_per_sample):
            probes.append(sample[selection].copy())
    return probes


def _shrink_shape(shape: Sequence[int], itemsize: int, max_bytes: int) -> list[int]:
    """Halve the longest axis until the shape fits. That keeps all axes, which some codecs make use of."""
    lengths = list(shape)
    while math.prod(lengths) * itemsize > max_bytes and max(lengths, default=1) > 1:
        longest = max(lengths)
        lengths[lengths.index(longest)] = ceil_div(longest, 2)
    return lengths


def _spread_selections(
    shape: Sequence[int], chunk_shape: Sequence[int], sample_shape: Sequence[int], count: int
) -> Iterator[_Selection]:
    """Yield up to `count` selections of `sample_shape`, each within a different chunk.

    The chunks, in C order, are divided into `count` equal runs, and one is picked at random from each run.
    Evenly spaced picks could all lie at the same index of some axis. The seed is fixed.
    """
    grid = chunk_grid_shape(shape, chunk_shape)
    chunk_count = math.prod(grid)
    rng = np.random.default_rng(0)
    picks = {min(int((run + rng.random()) * chunk_count / count), chunk_count - 1) for run in range(count)}
    axes = list(zip(grid, chunk_shape, sample_shape, shape, strict=True))
    for flat_index in sorted(picks):
        slices = []
        for grid_length, chunk_length, sample_length, axis_length in reversed(axes):
            flat_index, index = divmod(flat_index, grid_length)
            chunk_start = index * chunk_length
            max_offset = max(min(chunk_length, axis_length - chunk_start) - sample_length, 0)
            start = chunk_start + int(rng.integers(max_offset + 1))
            slices.append(slice(start, start + sample_length))
        yield (*reversed(slices), ...)


def _box_slices(corner: Sequence[int], box_shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + length) for start, length in zip(corner, box_shape, strict=True))


@dataclass(frozen=True)
class ValueSummary:
    """What one pass over a numeric array shows.

    Attributes:
        low: The smallest finite value that is not missing.
        high: The largest finite value that is not missing.
        special_values: The other values that the array holds: NaN, infinities and missing values. There may
            be many values outside the valid range, so only the extremes on each side of it are listed.
    """

    low: float
    high: float
    special_values: tuple[np.number, ...]

    def goal(self, spec: ArraySpec, max_error: float, missing: MissingValues) -> Goal:
        """Return what to ask of lossy codecs for this array. `max_error` is in stored units."""
        sentinels = {value for value in missing.declared if np.isfinite(value)}
        sentinels |= {value for value in self.special_values if np.isfinite(value)}
        if missing.default_fill is not None and self.low <= float(missing.default_fill) <= self.high:
            sentinels.add(missing.default_fill)
        # After decoding, a value may lie anywhere between these limits.
        limits = np.array([self.low - max_error, self.high + max_error])
        lowest, highest = limits
        may_become_invalid = missing.valid_range is not None and missing.valid_range.excludes(limits).any()
        may_become_sentinel = any(lowest <= float(value) <= highest for value in missing.sentinels)
        return Goal(
            spec,
            max_error=max_error,
            low=self.low,
            high=self.high,
            sentinels=tuple(sorted(sentinels)),
            infinities=tuple(float(value) for value in self.special_values if np.isinf(value)),
            has_gaps=bool(self.special_values),
            borders_missing=bool(may_become_invalid) or may_become_sentinel,
        )


def scan_values(
    array: Array | compat.ZarrArray,
    chunk_shape: Sequence[int] | None,
    stored_boxes: BoundingBoxes | None,
    missing: MissingValues,
    memory: int,
) -> ValueSummary:
    """Read every value of a numeric array, a block at a time and in parallel.

    Args:
        array: The array to scan.
        chunk_shape: The array's own chunks, if it has any. A block consists of whole chunks.
        stored_boxes: The parts of the array that are stored, if it is sparse. Only these are read.
        missing: The values that do not count towards the range.
        memory: How many bytes the scan may take.
    """
    scanner = _ValueScanner(missing)
    _scan_blocks(array, chunk_shape, stored_boxes, memory, scanner.add)
    return scanner.summarise(array.dtype)


def looks_packed(samples: Sequence[Array]) -> bool:
    """Return whether the samples are floats that are evenly spaced, as if unpacked from small integers."""
    if samples[0].dtype.char not in "fd":
        return False
    scanner = _DistinctValueScanner(samples[0].dtype)
    for sample in samples:
        scanner.add(sample)
    distinct = scanner.result()
    return distinct is not None and find_grid(distinct) is not None


def scan_distinct_values(
    array: Array | compat.ZarrArray,
    chunk_shape: Sequence[int] | None,
    stored_boxes: BoundingBoxes | None,
    memory: int,
) -> Array | None:
    """Return each bit pattern of a float array once, or `None` if there are too many for packed data.

    The arguments are those of `scan_values`. The scan stops as soon as it has found too many.
    """
    scanner = _DistinctValueScanner(array.dtype)
    _scan_blocks(array, chunk_shape, stored_boxes, memory, scanner.add, is_done=scanner.has_too_many)
    return scanner.result()


class _DistinctValueScanner:
    """Collects the bit patterns of floats. Several threads may call `add` at once."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype = dtype.newbyteorder("=")
        self._bits: Array = np.empty(0, f"u{dtype.itemsize}")
        self._lock = interrupt_safe(threading.Lock())

    def has_too_many(self) -> bool:
        return len(self._bits) > _MAX_DISTINCT_VALUES

    def add(self, values: Array) -> None:
        if self.has_too_many():
            return
        bits = _sorted_distinct(values.astype(self._dtype, copy=False).view(self._bits.dtype))
        with self._lock:
            self._bits = _sorted_distinct(np.append(self._bits, bits[: _MAX_DISTINCT_VALUES + 1]))

    def result(self) -> Array | None:
        return None if self.has_too_many() else self._bits.view(self._dtype)


def _sorted_distinct(integers: Array) -> Array:
    """Do the same as `np.unique`, whose hash table is far slower than sorting if most values differ."""
    ordered = np.sort(integers, axis=None)
    distinct: Array = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    return distinct


def _scan_blocks(
    array: Array | compat.ZarrArray,
    chunk_shape: Sequence[int] | None,
    stored_boxes: BoundingBoxes | None,
    memory: int,
    add: Callable[[Array], None],
    is_done: Callable[[], bool] = lambda: False,
) -> None:
    """Call `add` with each block of the array, from several threads, until `is_done` returns true."""
    if isinstance(array, np.ndarray) and np.isfortran(array):
        array = array.T  # This makes the blocks contiguous in memory.
    # In a sparse array a block is a single chunk, since a larger block might be mostly empty.
    max_bytes = 0 if stored_boxes is not None else min(_MAX_SCAN_BLOCK_BYTES, memory // (4 * thread_count()))
    itemsize = array.dtype.itemsize
    block_shape = grow_block_shape(list(chunk_shape or (1,) * array.ndim), array.shape, itemsize, max_bytes)

    def scan_block(slices: tuple[slice, ...]) -> None:
        selection: _Selection = (*slices, ...)
        add(np.asarray(array[selection]))

    if stored_boxes is None:
        blocks = iter_tiles(array.shape, block_shape)
    else:
        assert isinstance(array, zarr.Array)
        add(np.full(1, array.fill_value or 0, array.dtype))  # This stands for all that is not stored.
        positions = iter_positions(stored_boxes.overlapping_blocks(block_shape))
        blocks = (_box_slices(np.multiply(each, block_shape).tolist(), block_shape) for each in positions)
    block_bytes = math.prod(block_shape) * itemsize
    max_concurrent = memory // (4 * block_bytes)
    needed = itertools.takewhile(lambda _: not is_done(), blocks)
    TaskRunner(None).run(scan_block, needed, block_bytes, lambda _: None, max_concurrent=max_concurrent)


class _ValueScanner:
    """Collects the extremes and the special values of blocks. Several threads may call `add` at once."""

    def __init__(self, missing: MissingValues) -> None:
        self._missing = missing
        self._valid_extremes: set[float] = set()
        self._invalid_extremes: set[np.number] = set()
        # The keys are the values as text, because a set would keep every NaN as a separate member.
        self._special_values: dict[str, np.number] = {}

    def add(self, values: Array) -> None:
        missing = self._missing
        extremes = np.array([values.min(), values.max()])
        may_hold_sentinel = any(extremes[0] <= value <= extremes[1] for value in missing.sentinels)
        if may_hold_sentinel or missing.valid_range or not np.isfinite(extremes).all():
            is_special = ~np.isfinite(values) | np.isin(values, missing.sentinels)
            self._special_values.update({str(value): value for value in np.unique(values[is_special])})
            values = values[~is_special]
            if missing.valid_range is not None:
                is_invalid = missing.valid_range.excludes(values)
                self._invalid_extremes.update(_extremes_on_each_side(values[is_invalid], missing.valid_range))
                values = values[~is_invalid]
            if not values.size:
                return
            extremes = np.array([values.min(), values.max()])
        self._valid_extremes.update(extremes.tolist())

    def summarise(self, dtype: np.dtype) -> ValueSummary:
        special_values = [self._special_values[text] for text in sorted(self._special_values)]
        if self._missing.valid_range is not None:
            invalid = np.array(list(self._invalid_extremes), dtype)
            special_values += sorted(_extremes_on_each_side(invalid, self._missing.valid_range))
        return ValueSummary(
            low=min(self._valid_extremes, default=0),
            high=max(self._valid_extremes, default=0),
            special_values=tuple(special_values),
        )


def _extremes_on_each_side(invalid: Array, valid_range: ValidRange) -> set[np.number]:
    """Return the minimum and maximum of the invalid values below the valid range, and of those above it."""
    is_below = replace(valid_range, high=None).excludes(invalid)
    sides = invalid[is_below], invalid[~is_below]
    return {extreme for side in sides if side.size for extreme in (side.min(), side.max())}
