"""The errors between two arrays, summed up a tile at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from codecjar.codecs.values import has_same_bits
from codecjar.engine.grid import every_cell, grown
from codecjar.spec import Array
from codecjar.tools.meaning import Meaning, errors
from codecjar.tools.occupancy import stored_boxes, tuples_of
from codecjar.tools.rechunking import grid_of
from codecjar.tools.stored import StoredArray

_TILE_BYTES, _LARGEST_TILE = 2 << 20, 64 << 20
_SLAB_CELLS = 1 << 16
"""Few enough for the arithmetic to stay in the processor's cache."""
_MAP_PIXELS = 512


@dataclass
class Tally:
    """What has been seen so far.

    Attributes:
        cells: All that were looked at.
        count: Those that have a value on both sides.
        changed: Of those, the ones that differ.
        masks_changed: The cells that are missing on one side only.
        largest: The largest error.
        squares: The sum of the squared errors, in units of the largest, so that it cannot overflow.
        worst: The index of the first cell with the largest error.
        first_mask: The index of the first cell whose mask changed.
        maps: Pieces of a picture: their corners, and the largest errors there. NaN stands for missing cells,
            and infinity for a changed mask.
    """

    cells: int = 0
    count: int = 0
    changed: int = 0
    masks_changed: int = 0
    largest: float = 0
    squares: float = 0
    worst: tuple[int, ...] | None = None
    first_mask: tuple[int, ...] | None = None
    maps: list[tuple[tuple[int, ...], Array]] = field(default_factory=list)

    def add(self, other: "Tally") -> None:
        """Take in all but the maps. The result doesn't depend on the order."""
        largest = max(self.largest, other.largest)
        if 0 < largest < math.inf:
            self.squares = sum(each.squares * (each.largest / largest) ** 2 for each in (self, other))
        ties = [each.worst for each in (self, other) if each.largest == largest and each.worst is not None]
        masks = [each.first_mask for each in (self, other) if each.first_mask is not None]
        self.largest, self.worst, self.first_mask = largest, min(ties, default=None), min(masks, default=None)
        self.cells, self.count = self.cells + other.cells, self.count + other.count
        self.changed, self.masks_changed = (
            self.changed + other.changed,
            self.masks_changed + other.masks_changed,
        )

    @property
    def rms(self) -> float:
        is_plain = 0 < self.largest < math.inf
        return self.largest * math.sqrt(self.squares / self.count) if is_plain else self.largest


class Tallying:
    """Compares two arrays of one shape. It pickles, so that workers can take tiles."""

    def __init__(self, first: StoredArray, second: StoredArray, *, with_maps: bool = False) -> None:
        self._sides, self._with_maps = (first, second), with_maps
        self._meanings = Meaning.of(first.array), Meaning.of(second.array)
        self.shape, self.edges = first.array.shape, _tile_shape(first, second)
        self.tile_bytes = math.prod(self.edges) * first.array.dtype.itemsize
        self.map_steps = tuple(-(-length // _MAP_PIXELS) for length in self.shape[-2:])

    def tiles(self) -> Iterator[tuple[int, ...]]:
        """Yield the tiles to compare. Those left out hold nothing but fill values that mean the same."""
        absent = self.of_absent(1)
        if not (absent.changed or absent.masks_changed):
            first = stored_boxes(self._sides[0])
            if first is not None and (second := stored_boxes(self._sides[1])) is not None:
                return tuples_of(first.joined(second).blocks(self.edges))
        return every_cell(grid_of(self.shape, self.edges))

    def of_absent(self, cells: int) -> Tally:
        """Return the tally of so many cells that neither side stores."""
        first, second = (side.layout().fill.value.reshape(1) for side in self._sides)
        tally = self._of_cells(first, second, 0, (1,), (0,))[0]
        tally.cells, tally.count = cells, tally.count * cells
        return tally

    def __call__(self, tile: tuple[int, ...]) -> Tally:
        corner = tuple(at * edge for at, edge in zip(tile, self.edges, strict=True))
        region: Any = tuple(
            slice(start, start + edge) for start, edge in zip(corner, self.edges, strict=True)
        )
        first, second = (np.asarray(side.array[(*region, ...)], side.array.dtype) for side in self._sides)
        total, shape, pictures = Tally(), first.shape, []
        first, second = first.reshape(-1), second.reshape(-1)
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
    ) -> tuple[Tally, Any]:
        def index(number: Any) -> tuple[int, ...]:
            return tuple(
                int(at) + base
                for at, base in zip(np.unravel_index(start + number, shape), corner, strict=True)
            )

        tally, (ours, theirs) = Tally(first.size, first.size), self._meanings
        masks = [
            mask for mask in (ours.missing(first), theirs.missing(second)) if mask is not None and mask.any()
        ]
        either = masks[0] | masks[-1] if masks else None
        only_one = masks[0] ^ masks[1] if len(masks) == 2 else either
        if either is not None and only_one is not None:
            tally.count -= int(np.count_nonzero(either))
            tally.masks_changed = int(np.count_nonzero(only_one))
            tally.first_mask = index(only_one.argmax()) if tally.masks_changed else None
        is_same = repr(ours) == repr(theirs) and first.dtype == second.dtype and has_same_bits(first, second)
        if is_same and not self._with_maps:
            return tally, None
        gaps = errors(first, ours, second, theirs)
        if either is not None:
            np.copyto(gaps, 0, where=either)
        if largest := float(gaps[worst := gaps.argmax()]):
            tally.largest, tally.worst, tally.changed = (
                largest,
                index(worst),
                int(np.count_nonzero(gaps != 0)),
            )
            if largest < math.inf:
                shares = gaps / largest
                tally.squares = float(np.einsum("i,i", shares, shares))
        if self._with_maps and either is not None and only_one is not None:
            gaps = np.where(only_one, np.inf, np.where(either, np.nan, gaps))
        return tally, gaps

    def _map(self, gaps: Array, corner: tuple[int, ...]) -> tuple[tuple[int, ...], Array]:
        """Reduce a tile to the pixels that it touches, along the last two axes."""
        picture = np.fmax.reduce(gaps.reshape(-1, *gaps.shape[-2:]), axis=0)
        for axis, (start, step) in enumerate(zip(corner[-2:], self.map_steps, strict=True)):
            pixels = (start + np.arange(picture.shape[axis])) // step
            picture = np.fmax.reduceat(picture, np.flatnonzero(np.diff(pixels, prepend=-1)), axis)
        return tuple(start // step for start, step in zip(corner[-2:], self.map_steps, strict=True)), picture


def _tile_shape(first: StoredArray, second: StoredArray) -> tuple[int, ...]:
    """Return a tile that holds whole chunks of both, or as nearly as memory allows."""
    shape, itemsize = first.array.shape, max(first.array.dtype.itemsize, second.array.dtype.itemsize, 1)
    pairs = list(zip(first.layout().chunk_shape, second.layout().chunk_shape, strict=True))
    edges = [min(math.lcm(*pair), length) for pair, length in zip(pairs, shape, strict=True)]
    if math.prod(edges) * itemsize > 4 * _TILE_BYTES:
        edges = [min(max(pair), length) for pair, length in zip(pairs, shape, strict=True)]
    while math.prod(edges) * itemsize > _LARGEST_TILE:
        axis = max(range(len(edges)), key=lambda axis: edges[axis] / min(*pairs[axis], shape[axis]))
        if edges[axis] <= (least := min(pairs[axis])):
            break
        edges[axis] = least * -(-edges[axis] // (2 * least))
    return grown(edges, shape, itemsize, _TILE_BYTES)
