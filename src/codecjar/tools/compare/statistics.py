"""The errors between two arrays, summed up a tile at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from codecjar._threads import thread_count
from codecjar.core.missing_values import MissingValues
from codecjar.core.value_checks import has_same_bits
from codecjar.engine.grid import chunk_grid_shape, grid_positions, grow_block_shape
from codecjar.spec import Array
from codecjar.tools.convert.temp_store import block_region, read_regions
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

_TILE_BYTES, _LARGEST_TILE = 2 << 20, 64 << 20
_SLAB_CELLS = 1 << 16
"""Few enough for the arithmetic to stay in the processor's cache."""
_MAP_PIXELS = 512


@dataclass
class ErrorStatistics:
    """What has been seen so far.

    Attributes:
        element_count: All that were looked at.
        count: Those that have a value on both sides.
        changed: Of those, the ones that differ.
        masks_changed: The cells that are missing on one side only.
        max_error: The largest error.
        squares: The sum of the squared errors, in units of the largest, so that it cannot overflow.
        worst: The index of the first cell with the largest error.
        first_mask_change: The index of the first cell whose mask changed.
        maps: Pieces of a picture: their corners, and the largest errors there. NaN stands for missing cells,
            and infinity for a changed mask.
    """

    element_count: int = 0
    count: int = 0
    changed: int = 0
    masks_changed: int = 0
    max_error: float = 0
    squares: float = 0
    worst: tuple[int, ...] | None = None
    first_mask_change: tuple[int, ...] | None = None
    maps: list[tuple[tuple[int, ...], Array]] = field(default_factory=list)

    def add(self, other: "ErrorStatistics") -> None:
        """Take in all but the maps. The result doesn't depend on the order."""
        largest = max(self.max_error, other.max_error)
        if 0 < largest < math.inf:
            self.squares = sum(each.squares * (each.max_error / largest) ** 2 for each in (self, other))
        ties = [each.worst for each in (self, other) if each.max_error == largest and each.worst is not None]
        masks = [each.first_mask_change for each in (self, other) if each.first_mask_change is not None]
        self.max_error, self.worst, self.first_mask_change = (
            largest,
            min(ties, default=None),
            min(masks, default=None),
        )
        self.element_count += other.element_count
        self.count += other.count
        self.changed += other.changed
        self.masks_changed += other.masks_changed

    @property
    def rms(self) -> float:
        is_plain = 0 < self.max_error < math.inf
        return self.max_error * math.sqrt(self.squares / self.count) if is_plain else self.max_error


def summarise_errors(
    gaps: Array | None,
    no_value: Array,
    masks_differ: Array,
    start: int,
    shape: tuple[int, ...],
    corner: tuple[int, ...],
) -> ErrorStatistics:
    """Sum up a flat run of a tile's elements.

    Args:
        gaps: Their errors, or `None` if all are zero.
        no_value: A mask of those that lack a value on either side.
        masks_differ: A mask of those that are missing on one side only.
        start: Where the run begins in the flattened tile.
        shape: The tile's shape.
        corner: Where the tile begins in the array.
    """

    def index(number: np.intp) -> tuple[int, ...]:
        within = np.unravel_index(start + number, shape)
        return tuple(int(at) + base for at, base in zip(within, corner, strict=True))

    tally = ErrorStatistics(
        element_count=no_value.size, count=no_value.size - int(np.count_nonzero(no_value))
    )
    if masks_differ.any():
        tally.masks_changed = int(np.count_nonzero(masks_differ))
        tally.first_mask_change = index(masks_differ.argmax())
    if gaps is not None and (largest := float(gaps[worst := gaps.argmax()])):
        tally.max_error, tally.worst, tally.changed = largest, index(worst), int(np.count_nonzero(gaps != 0))
        if largest < math.inf:
            shares = gaps / largest
            tally.squares = float(np.einsum("i,i", shares, shares))
    return tally


class TileComparer:
    """Compares two arrays of one shape. It pickles, so that workers can take tiles."""

    def __init__(
        self, first: StoredArray, second: StoredArray, budget: MemoryBudget, *, with_maps: bool
    ) -> None:
        self._sides, self._with_maps = (first, second), with_maps
        self._encodings = first.encoding, second.encoding
        self._missing = _missing_values(first, second)
        self.shape = first.array.shape
        self.edges, self.tile_bytes, self.max_concurrent = _tiling(first, second, budget)
        self.map_steps = tuple(-(-length // _MAP_PIXELS) for length in self.shape[-2:])

    def iter_tiles(self) -> Iterator[tuple[int, ...]]:
        """Yield the tiles to compare. Those left out hold nothing but fill values that mean the same."""
        absent = self.compare_fill_values(1)
        if not (absent.changed or absent.masks_changed):
            first = find_stored_boxes(self._sides[0])
            if first is not None and (second := find_stored_boxes(self._sides[1])) is not None:
                return iter_positions(first.concatenate(second).overlapping_blocks(self.edges))
        return grid_positions(chunk_grid_shape(self.shape, self.edges))

    def compare_fill_values(self, cells: int) -> ErrorStatistics:
        """Return the tally of so many cells that neither side stores."""
        first, second = (side.layout().fill.value.reshape(1) for side in self._sides)
        tally = self._of_cells(first, second, 0, (1,), (0,))[0]
        tally.element_count, tally.count = cells, tally.count * cells
        return tally

    def __call__(self, tile: tuple[int, ...]) -> ErrorStatistics:
        region = block_region(tile, self.edges, self.shape)
        corner, shape = tuple(axis.start for axis in region), tuple(map(len, region))
        first, second = (read_regions(side.array, [region])[0].reshape(-1) for side in self._sides)
        total, pictures = ErrorStatistics(), []
        for start in range(0, first.size, _SLAB_CELLS):
            part = slice(start, start + _SLAB_CELLS)
            tally, picture = self._of_cells(first[part], second[part], start, shape, corner)
            total.add(tally)
            pictures.append(picture)
        if self._with_maps and shape:
            total.maps.append(self._map(np.concatenate(pictures).reshape(shape), corner))
        return total

    def _of_cells(
        self, first: Array, second: Array, start: int, shape: tuple[int, ...], corner: tuple[int, ...]
    ) -> tuple[ErrorStatistics, Any]:
        """Compare flat runs of a tile's elements. Also return their errors, if maps are wanted."""
        our_missing, their_missing = self._missing
        ours, theirs = our_missing.explicit_mask(first), their_missing.explicit_mask(second)
        no_value, masks_differ = ours | theirs, ours != theirs
        is_same = (
            self._encodings[0] == self._encodings[1]
            and first.dtype == second.dtype
            and has_same_bits(first, second)
        )
        gaps = None if is_same else self._errors(first, second)
        if gaps is not None:
            np.copyto(gaps, 0, where=no_value)
        if (gaps is not None or masks_differ.any()) and any(each.has_implicit for each in self._missing):
            # Not every reader hides invalid values, so they are compared as numbers too. One that is the
            # same number on both sides has not changed, whatever each side's attributes make of it.
            may_differ = no_value if gaps is None else no_value | (gaps != 0)
            masks_differ = may_differ & (
                (ours | our_missing.implicit_mask(first)) != (theirs | their_missing.implicit_mask(second))
            )
        tally = summarise_errors(gaps, no_value, masks_differ, start, shape, corner)
        if not self._with_maps:
            return tally, None
        return tally, np.where(
            masks_differ, np.inf, np.where(no_value, np.nan, 0.0 if gaps is None else gaps)
        )

    def _errors(self, first: Array, second: Array) -> Array:
        gaps = absolute_errors(first, self._encodings[0], second, self._encodings[1])
        values = first, second
        for side, other in (0, 1), (1, 0):
            is_unpacked = (
                self._sides[side].is_decoded
                and values[side].dtype.kind == "f"
                and not self._encodings[side].is_packed
            )
            if is_unpacked and self._encodings[other].is_packed:
                np.copyto(gaps, 0, where=self._encodings[other].unpacks_to(values[other], values[side]))
        return gaps

    def _map(self, gaps: Array, corner: tuple[int, ...]) -> tuple[tuple[int, ...], Array]:
        """Reduce a tile to the pixels that it touches, along the last two axes."""
        picture = np.fmax.reduce(gaps.reshape(-1, *gaps.shape[-2:]), axis=0)
        for axis, (start, step) in enumerate(zip(corner[-2:], self.map_steps, strict=True)):
            pixels = (start + np.arange(picture.shape[axis])) // step
            picture = np.fmax.reduceat(picture, np.flatnonzero(np.diff(pixels, prepend=-1)), axis)
        return tuple(start // step for start, step in zip(corner[-2:], self.map_steps, strict=True)), picture


def _missing_values(first: StoredArray, second: StoredArray) -> list[MissingValues]:
    """Return what counts as missing on each side."""
    sides = first, second
    found = [side.missing_values for side in sides]
    is_alike = first.array.dtype == second.array.dtype
    if not first.path and is_alike and first.array.fill_value == second.array.fill_value:
        # A lone array keeps its fill value in any format. That it masks only in format 2 is no difference.
        in_attributes = [
            MissingValues.from_attributes(get_attributes(side.node), side.array.dtype) for side in sides
        ]
        if not any(each.declared for each in in_attributes) and not all(each.declared for each in found):
            found = [replace(each, declared=()) for each in found]
    if any(side.is_decoded for side in sides):  # xarray's values are the truth, and it masks only these
        return [MissingValues(each.declared) for each in found]
    if is_alike:  # perhaps only one side knows that they came from netCDF
        implied = MissingValues(default_fill=found[0].merge(found[1]).default_fill)
        return [implied.merge(each) for each in found]
    return found


def _tiling(
    first: StoredArray, second: StoredArray, budget: MemoryBudget
) -> tuple[tuple[int, ...], int, int]:
    """Return the shape of a tile, the bytes of one side's, and how many fit the budget at once."""
    layouts = first.layout(), second.layout()
    weights = [text_size_factor(side, budget) for side in (first, second)]
    chunk_bytes = max(layout.chunk_bytes * weight for layout, weight in zip(layouts, weights, strict=True))
    itemsize = max(map(element_bytes, layouts)) * max(weights) * overhead_factor(*layouts)
    # A chunk's bytes and its values, beside the two tiles.
    decoding = 2 * chunk_bytes + max(working_memory(layout, encoding=False) for layout in layouts)
    reason = f"{first.path or 'the array'} has chunks of {format_size(chunk_bytes)}"
    total = budget.require_at_least(decoding + 2 * chunk_bytes, reason, can_use_smaller=False).total
    # Several threads may decode the chunks of one tile, if it has several.
    most = max(min(chunk_bytes, _LARGEST_TILE), min(_LARGEST_TILE, (total - thread_count() * decoding) // 2))
    edges = _tile_shape(first, second, itemsize, most)
    tile_bytes = math.prod(edges) * itemsize
    return edges, tile_bytes, max(1, total // (2 * tile_bytes + decoding))


def _tile_shape(first: StoredArray, second: StoredArray, itemsize: int, most: int) -> tuple[int, ...]:
    """Return a tile that holds whole chunks of both, or as nearly as `most` bytes allow."""
    shape = first.array.shape
    pairs = list(zip(first.layout().chunk_shape, second.layout().chunk_shape, strict=True))
    edges = [min(math.lcm(*pair), length) for pair, length in zip(pairs, shape, strict=True)]
    if math.prod(edges) * itemsize > min(4 * _TILE_BYTES, most):
        edges = [min(max(pair), length) for pair, length in zip(pairs, shape, strict=True)]
    while math.prod(edges) * itemsize > most:
        axis = max(range(len(edges)), key=lambda axis: edges[axis] / min(*pairs[axis], shape[axis]))
        if edges[axis] <= (least := min(pairs[axis])):
            break
        edges[axis] = least * -(-edges[axis] // (2 * least))
    return grow_block_shape(edges, shape, itemsize, min(_TILE_BYTES, most))
