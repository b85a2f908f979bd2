"""Works out which of a chunk's plain bytes hold the elements of some regions.

The plain bytes are the chunk's elements one after another (see `pipeline.range_decoding`). The result may
include bytes that are not needed, since one long range is often cheaper than many short ones.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from codecjar.engine.regions import BoxRegions, Region
from codecjar.spec import Array, Shape

_MAX_GAP_BYTES = 1 << 13
"""Ranges that lie this close together are merged. Copying the gap costs about as much as one more read."""
_MAX_RANGES = 2048
_MAX_BOXES = 16
"""Of more boxes than this, each gets only one range, from its first element to its last."""


def find_needed_ranges(
    regions: Sequence[Region], chunk_shape: Shape, strides: Shape, itemsize: int
) -> list[tuple[int, int]]:
    """Return ranges of bytes, ascending and apart from each other, that cover regions of one chunk.

    Examples:
        One column of a chunk with four long rows takes one short range in each row:

        >>> from codecjar.engine.regions import IndexedRegion
        >>> column = IndexedRegion(0, (slice(1, 3), 5), ..., np.empty(2))
        >>> find_needed_ranges([column], (4, 10_000), strides=(10_000, 1), itemsize=1)
        [(10005, 10006), (20005, 20006)]
    """
    ranges: list[tuple[int, int]] = []
    selection_count = 0
    for region in regions:
        if isinstance(region, BoxRegions):
            steps = np.asarray(region.steps)[0 if region.array_indices is None else region.array_indices]
            lasts = region.chunk_starts + (region.shapes - 1) * steps
            if len(lasts) > _MAX_BOXES:
                ranges += _merge(region.chunk_starts @ strides, lasts @ strides + itemsize)
            else:
                rows = (
                    region.chunk_starts.tolist(),
                    (lasts + 1).tolist(),
                    np.broadcast_to(steps, lasts.shape).tolist(),
                )
                for box in zip(*rows, strict=True):
                    ranges += _cover_product(list(map(range, *box)), strides, itemsize)
            selection_count += len(lasts)
        elif isinstance(region.slots, np.ndarray):  # points
            starts = np.asarray(strides) @ region.chunk_selection
            ranges += _merge(starts, starts + itemsize)
            selection_count += 1
        else:
            ranges += _cover_product(
                _positions_by_axis(region.chunk_selection, chunk_shape), strides, itemsize
            )
            selection_count += 1
    if selection_count > 1 and ranges:
        starts, stops = np.array(ranges).T
        return _merge(starts, stops)
    return ranges


def _positions_by_axis(index: Any, chunk_shape: Shape) -> list[Sequence[int]]:
    """Return the ascending positions that a NumPy index selects on each axis. Points give a superset."""
    if type(index) is not tuple or len(index) != len(chunk_shape):
        return list(map(range, chunk_shape))
    axes: list[Sequence[int]] = []
    for item, length in zip(index, chunk_shape, strict=True):
        if type(item) is slice:
            axes.append(range(length)[item])
        elif isinstance(item, int | np.integer):
            axes.append([range(length)[item]])
        elif isinstance(item, np.ndarray) and item.dtype.kind in "iu":
            axes.append(np.unique(item % length).tolist())
        elif isinstance(item, np.ndarray) and item.size == length:  # a mask
            axes.append(np.flatnonzero(item).tolist())
        else:
            return list(map(range, chunk_shape))
    return axes


def _cover_product(axes: list[Sequence[int]], strides: Shape, itemsize: int) -> list[tuple[int, int]]:
    """Cover every combination of the positions on each axis.

    The axes are taken from the outermost in memory to the innermost. Each one splits every range into one for
    each of its positions, for as long as that leaves gaps which are worth skipping.
    """
    if not all(axes):
        return []
    starts = [sum(axis[0] * stride for axis, stride in zip(axes, strides, strict=True))]
    length = itemsize + sum((axis[-1] - axis[0]) * stride for axis, stride in zip(axes, strides, strict=True))
    for stride, axis in sorted(zip(strides, axes, strict=True), key=operator.itemgetter(0), reverse=True):
        if len(axis) == 1:
            continue
        span = (axis[-1] - axis[0]) * stride
        mean_gap = span // (len(axis) - 1) - (length - span)
        if mean_gap <= _MAX_GAP_BYTES or len(starts) * len(axis) > _MAX_RANGES:
            break
        offsets = [(position - axis[0]) * stride for position in axis]
        starts = [start + offset for start in starts for offset in offsets]
        length -= span
    return [(start, start + length) for start in starts]


def _merge(starts: Array, stops: Array) -> list[tuple[int, int]]:
    """Sort ranges, and join those that overlap or are close."""
    order = starts.argsort()
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    breaks = np.flatnonzero(starts[1:] - stops[:-1] > _MAX_GAP_BYTES)
    merged_starts = [int(starts[0]), *starts[breaks + 1].tolist()]
    merged_stops = [*stops[breaks].tolist(), int(stops[-1])]
    return list(zip(merged_starts, merged_stops, strict=True))
