"""Measures the errors between two arrays of the same shape, in bounded memory.

A *tile* is a box of the arrays that one task reads from both sides. A task compares its tile one *slab* at a
time, which is a run of elements of the flattened tile. Each slab gives an `ErrorStatistics`, and these add up
to the result for the whole array.

An *error map* is a small picture of an array's last two axes. Each pixel holds the largest error among the
elements that it covers, NaN if all of them are missing, or infinity if one is missing on one side only.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from codecjar._backports import ceil_div
from codecjar._threads import thread_count
from codecjar.core.missing_values import MissingValues
from codecjar.core.value_checks import has_same_bits
from codecjar.engine.grid import grow_block_shape, positions_overlapping
from codecjar.spec import Array, Shape, widened_dtype
from codecjar.tools.blocks import block_region, read_regions
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import absolute_errors, get_attributes
from codecjar.tools.dataset.listing import find_stored_boxes, iter_positions
from codecjar.tools.formatting import format_size
from codecjar.tools.memory_budget import (
    MemoryBudget,
    element_bytes,
    overhead_factor,
    text_size_factor,
    working_memory,
)

_PREFERRED_TILE_BYTES = 2 << 20
_MAX_TILE_BYTES = 64 << 20
_SLAB_ELEMENTS = 1 << 16
"""A slab is small enough for the arithmetic on it to stay in the processor's cache."""
_MAX_MAP_PIXELS = 512
"""The most pixels that an error map has along each axis."""


class MapPatch(NamedTuple):
    """The part of an error map that one tile touches: the index of its first pixel, and its pixels."""

    corner: Shape
    pixels: Array


@dataclass
class ErrorStatistics:
    """A summary of the errors in some part of an array.

    Attributes:
        element_count: The number of elements that were compared.
        value_count: How many of these have a value on both sides.
        changed: How many of those values differ.
        masks_changed: How many elements are missing on one side only.
        max_error: The largest error.
        scaled_squares: The sum of the squares of `error / max_error`. The scaling prevents overflow.
        worst: The index of the first element with the largest error.
        first_mask_change: The index of the first element that is missing on one side only.
        map_patches: The parts of the error map that these elements touch, if a map is wanted.
    """

    element_count: int = 0
    value_count: int = 0
    changed: int = 0
    masks_changed: int = 0
    max_error: float = 0
    scaled_squares: float = 0
    worst: Shape | None = None
    first_mask_change: Shape | None = None
    map_patches: list[MapPatch] = field(default_factory=list)

    def add(self, other: "ErrorStatistics") -> None:
        """Merge in another part's statistics, except its map patches. Parts may be added in any order."""
        parts = self, other
        largest = max(self.max_error, other.max_error)
        if 0 < largest < math.inf:
            self.scaled_squares = sum(part.scaled_squares * (part.max_error / largest) ** 2 for part in parts)
        worst_indices = [part.worst for part in parts if part.max_error == largest and part.worst is not None]
        mask_indices = [part.first_mask_change for part in parts if part.first_mask_change is not None]
        self.max_error = largest
        self.worst = min(worst_indices, default=None)
        self.first_mask_change = min(mask_indices, default=None)
        self.element_count += other.element_count
        self.value_count += other.value_count
        self.changed += other.changed
        self.masks_changed += other.masks_changed

    @property
    def rms(self) -> float:
        """The root mean square of the errors."""
        if 0 < self.max_error < math.inf:
            return self.max_error * math.sqrt(self.scaled_squares / self.value_count)
        return self.max_error


def summarise_errors(
    errors: Array | None,
    is_missing: Array,
    masks_differ: Array,
    start: int,
    tile_shape: Shape,
    tile_corner: Shape,
) -> ErrorStatistics:
    """Return the statistics of one slab. The three arrays are 1-d, with an entry for each of its elements.

    Args:
        errors: The absolute errors, with zero where a value is missing, or `None` if all are zero.
        is_missing: True for the elements that are missing on at least one side.
        masks_differ: True for the elements that are missing on exactly one side.
        start: Where the slab begins in the flattened tile.
        tile_shape: The shape of the tile.
        tile_corner: The index of the tile's first element in the array.
    """

    def index_in_array(index_in_slab: np.intp) -> Shape:
        index_in_tile = np.unravel_index(start + index_in_slab, tile_shape)
        return tuple(int(index) + offset for index, offset in zip(index_in_tile, tile_corner, strict=True))

    statistics = ErrorStatistics(
        element_count=is_missing.size, value_count=is_missing.size - int(np.count_nonzero(is_missing))
    )
    if masks_differ.any():
        statistics.masks_changed = int(np.count_nonzero(masks_differ))
        statistics.first_mask_change = index_in_array(masks_differ.argmax())
    if errors is None:
        return statistics
    worst = errors.argmax()
    largest = float(errors[worst])
    if largest:
        statistics.max_error = largest
        statistics.worst = index_in_array(worst)
        statistics.changed = int(np.count_nonzero(errors != 0))
        if largest < math.inf:
            scaled = errors / largest
            statistics.scaled_squares = float(np.einsum("i,i", scaled, scaled))
    return statistics


class TileComparer:
    """The job that compares two arrays of the same shape. Each call compares one tile. It is picklable.

    A `region` means that the first array shows the sources of an archive, which cover only that region.

    Attributes:
        shape: The shape of the arrays.
        region: The part of the arrays to compare.
        tile_shape: The shape of a tile.
        tile_bytes: The memory that one side's tile takes.
        max_concurrent: How many tiles can be compared at once within the memory budget.
        pixel_shape: How many elements one pixel of the error map covers along each of the last two axes.
    """

    def __init__(
        self,
        first: StoredArray,
        second: StoredArray,
        budget: MemoryBudget,
        *,
        with_maps: bool,
        region: list[range] | None = None,
    ) -> None:
        self._sides = first, second
        self._with_maps = with_maps
        self._encodings = first.encoding, second.encoding
        self._missing = _comparable_missing_values(first, second)
        self.shape = first.array.shape
        self.region = list(map(range, self.shape)) if region is None else region
        self._is_archive = region is not None
        self.tile_shape, self.tile_bytes, self.max_concurrent = _plan_tiles(first, second, budget)
        self.pixel_shape = tuple(ceil_div(length, _MAX_MAP_PIXELS) for length in self.shape[-2:])

    def iter_tiles(self) -> Iterator[Shape]:
        """Yield the positions of the tiles to compare.

        If both arrays are sparse and their fill values agree, tiles that neither side stores are left out.
        """
        first, second = self._sides
        fill_statistics = self.compare_fill_values(1)
        if not (fill_statistics.changed or fill_statistics.masks_changed):
            first_boxes = find_stored_boxes(first)
            if first_boxes is not None and (second_boxes := find_stored_boxes(second)) is not None:
                boxes = first_boxes.concatenate(second_boxes)
                return iter_positions(boxes.overlapping_blocks(self.tile_shape))
        return positions_overlapping(self.region, self.tile_shape)

    def compare_fill_values(self, element_count: int) -> ErrorStatistics:
        """Return the statistics of `element_count` elements that hold the fill value on both sides.

        This accounts for the tiles that `iter_tiles` leaves out. It does so only if the fill values agree, so
        the counts of differences are zero, and only `element_count` and `value_count` need to be scaled.
        """
        first, second = (side.layout().fill.value.reshape(1) for side in self._sides)
        statistics, _ = self._compare_slab(first, second, start=0, tile_shape=(1,), tile_corner=(0,))
        statistics.element_count = element_count
        statistics.value_count *= element_count
        return statistics

    def __call__(self, position: Shape) -> ErrorStatistics:
        tile = block_region(position, self.tile_shape, self.shape)
        region = [
            range(max(axis.start, wanted.start), min(axis.stop, wanted.stop))
            for axis, wanted in zip(tile, self.region, strict=True)
        ]
        corner = tuple(axis.start for axis in region)
        shape = tuple(map(len, region))
        first, second = (read_regions(side.array, [region])[0].reshape(-1) for side in self._sides)
        total = ErrorStatistics()
        map_values = []
        for start in range(0, first.size, _SLAB_ELEMENTS):
            slab = slice(start, start + _SLAB_ELEMENTS)
            statistics, slab_map_values = self._compare_slab(first[slab], second[slab], start, shape, corner)
            total.add(statistics)
            if slab_map_values is not None:
                map_values.append(slab_map_values)
        if self._with_maps and shape:
            total.map_patches.append(self._reduce_to_patch(np.concatenate(map_values).reshape(shape), corner))
        return total

    def _compare_slab(
        self, first: Array, second: Array, start: int, tile_shape: Shape, tile_corner: Shape
    ) -> tuple[ErrorStatistics, Array | None]:
        """Return a slab's statistics and, if a map is wanted, what the map shows for each of its elements."""
        first, second = (values.astype(widened_dtype(values.dtype), copy=False) for values in (first, second))
        # The explicit mask covers NaN and the declared missing values, which is what xarray hides. The
        # implicit mask covers netCDF's default fill value and the values outside the valid range.
        first_missing, second_missing = self._missing
        first_mask = first_missing.explicit_mask(first)
        second_mask = second_missing.explicit_mask(second)
        is_missing = first_mask | second_mask
        masks_differ = first_mask != second_mask
        is_identical = (
            self._encodings[0] == self._encodings[1]
            and first.dtype == second.dtype
            and has_same_bits(first, second)
        )
        errors = None
        if not is_identical:
            errors = self._absolute_errors(first, second)
            np.copyto(errors, 0, where=is_missing)
        has_implicit = first_missing.has_implicit or second_missing.has_implicit
        if has_implicit and (errors is not None or masks_differ.any()):
            # Not every reader applies the implicit mask, so its values were compared as numbers above. An
            # element that is the same number on both sides has not changed, even if only one side's
            # attributes make it missing.
            may_differ = is_missing if errors is None else is_missing | (errors != 0)
            first_mask = first_mask | first_missing.implicit_mask(first)
            second_mask = second_mask | second_missing.implicit_mask(second)
            masks_differ = may_differ & (first_mask != second_mask)
        statistics = summarise_errors(errors, is_missing, masks_differ, start, tile_shape, tile_corner)
        if not self._with_maps:
            return statistics, None
        map_values = np.where(is_missing, np.nan, 0.0 if errors is None else errors)
        return statistics, np.where(masks_differ, np.inf, map_values)

    def _absolute_errors(self, first: Array, second: Array) -> Array:
        """Return the errors in physical units.

        If one side is packed and the other holds floats that xarray or an archive has unpacked, a difference
        that is only the rounding of that unpacking counts as zero.
        """
        errors = absolute_errors(first, self._encodings[0], second, self._encodings[1])
        values = first, second
        for side, other in (0, 1), (1, 0):
            is_unpacked = (
                (self._is_archive or self._sides[side].is_xarray_decoded)
                and values[side].dtype.kind == "f"
                and not self._encodings[side].is_packed
            )
            if is_unpacked and self._encodings[other].is_packed:
                np.copyto(errors, 0, where=self._encodings[other].unpacks_to(values[other], values[side]))
        return errors

    def _reduce_to_patch(self, map_values: Array, tile_corner: Shape) -> MapPatch:
        """Reduce the values for all of a tile's elements to their maximum in each pixel that they touch."""
        pixels = np.fmax.reduce(map_values.reshape(-1, *map_values.shape[-2:]), axis=0)
        corner = []
        for axis, (start, pixel_length) in enumerate(zip(tile_corner[-2:], self.pixel_shape, strict=True)):
            pixel_of_each_element = (start + np.arange(pixels.shape[axis])) // pixel_length
            pixel_starts = np.flatnonzero(np.diff(pixel_of_each_element, prepend=-1))
            pixels = np.fmax.reduceat(pixels, pixel_starts, axis)
            corner.append(start // pixel_length)
        return MapPatch(tuple(corner), pixels)


def _comparable_missing_values(first: StoredArray, second: StoredArray) -> list[MissingValues]:
    """Return what counts as missing on each side, adjusted so that a change of format is no difference."""
    sides = first, second
    missing = [side.missing_values for side in sides]
    has_same_dtype = first.array.dtype == second.array.dtype
    if not first.path and has_same_dtype and first.array.fill_value == second.array.fill_value:
        # An array that is in no group keeps its fill value in either format, but only in format 2 does that
        # value mean missing data. If nothing else declares missing values, neither side is masked.
        in_attributes = [
            MissingValues.from_attributes(get_attributes(side.node), side.array.dtype) for side in sides
        ]
        if not any(each.declared for each in in_attributes) and not all(each.declared for each in missing):
            missing = [replace(each, declared=()) for each in missing]
    if any(side.is_xarray_decoded for side in sides):
        # The values that xarray shows are the reference, and xarray masks only the declared values.
        return [MissingValues(each.declared) for each in missing]
    if has_same_dtype:
        # If one side came from netCDF, then netCDF's default fill value applies to its copy as well.
        implied = MissingValues(default_fill=missing[0].merge(missing[1]).default_fill)
        return [implied.merge(each) for each in missing]
    return missing


def _plan_tiles(first: StoredArray, second: StoredArray, budget: MemoryBudget) -> tuple[Shape, int, int]:
    """Return the shape of a tile, the bytes of one side's tile, and how many tasks fit the budget at once."""
    layouts = first.layout(), second.layout()
    text_factors = [text_size_factor(side, budget) for side in (first, second)]
    chunk_bytes = max(
        layout.chunk_bytes * factor for layout, factor in zip(layouts, text_factors, strict=True)
    )
    itemsize = max(map(element_bytes, layouts)) * max(text_factors) * overhead_factor(*layouts)
    # Besides the two tiles, decoding a chunk holds its encoded bytes, its values and the codecs' own memory.
    decoding_bytes = 2 * chunk_bytes + max(working_memory(layout, encoding=False) for layout in layouts)
    reason = f"{first.path or 'the array'} has chunks of {format_size(chunk_bytes)}"
    budget = budget.require_at_least(decoding_bytes + 2 * chunk_bytes, reason, can_use_smaller=False)
    # If a tile has several chunks, every thread may be decoding one of them.
    available_bytes = (budget.total - thread_count() * decoding_bytes) // 2
    max_bytes = min(_MAX_TILE_BYTES, max(chunk_bytes, available_bytes))
    tile_shape = _choose_tile_shape(first, second, itemsize, max_bytes)
    tile_bytes = math.prod(tile_shape) * itemsize
    return tile_shape, tile_bytes, max(1, budget.total // (2 * tile_bytes + decoding_bytes))


def _choose_tile_shape(first: StoredArray, second: StoredArray, itemsize: int, max_bytes: int) -> Shape:
    """Return a tile shape that holds whole chunks of both sides, or comes as close as `max_bytes` allows.

    A chunk that lies in several tiles is decoded once for each of them.
    """
    shape = first.array.shape
    chunk_lengths = list(zip(first.layout().chunk_shape, second.layout().chunk_shape, strict=True))
    tile = [min(math.lcm(*pair), length) for pair, length in zip(chunk_lengths, shape, strict=True)]
    if math.prod(tile) * itemsize > min(4 * _PREFERRED_TILE_BYTES, max_bytes):
        # A common multiple is too large, so take the longer of the two chunks along each axis.
        tile = [min(max(pair), length) for pair, length in zip(chunk_lengths, shape, strict=True)]
    while math.prod(tile) * itemsize > max_bytes:
        # Measure each axis in units of the shorter of the two chunk lengths. Halve the axis that is longest
        # by that measure, and round it up to whole units.
        axis = max(range(len(tile)), key=lambda axis: tile[axis] / min(*chunk_lengths[axis], shape[axis]))
        shorter_length = min(chunk_lengths[axis])
        if tile[axis] <= shorter_length:
            break
        tile[axis] = shorter_length * ceil_div(tile[axis], 2 * shorter_length)
    return grow_block_shape(tile, shape, itemsize, min(_PREFERRED_TILE_BYTES, max_bytes))
