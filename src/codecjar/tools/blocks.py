"""Regions of an array, and reading them. A *region* is a box of elements, with a `range` for each axis."""

from collections.abc import Sequence
from types import EllipsisType

from codecjar import _zarr_compat as compat
from codecjar.handles.read_many import read_many
from codecjar.spec import Array
from codecjar.tools.memory_budget import empty_block


def block_region(position: Sequence[int], block_shape: Sequence[int], shape: Sequence[int]) -> list[range]:
    """Return the elements that the block at `position` covers in an array of `shape`, as a range per axis."""
    return [
        range(index * length, min((index + 1) * length, axis_length))
        for index, length, axis_length in zip(position, block_shape, shape, strict=True)
    ]


def overlap_slices(region: Sequence[range], outer: Sequence[range]) -> tuple[slice | EllipsisType, ...]:
    """Return the index that selects, from the values of the region `outer`, its overlap with `region`.

    The index ends in an ellipsis so that it gives an array, and not a scalar, when there are no dimensions.
    """
    slices = (
        slice(max(axis.start - outer_axis.start, 0), min(axis.stop, outer_axis.stop) - outer_axis.start)
        for axis, outer_axis in zip(region, outer, strict=True)
    )
    return (*slices, ...)


def read_regions(array: compat.ZarrArray, regions: Sequence[Sequence[range]]) -> list[Array]:
    """Read regions of a zarr array, into memory that goes back to the system when it is freed."""
    selections = (tuple(slice(axis.start, axis.stop) for axis in region) for region in regions)
    results = [empty_block(list(map(len, region)), array.dtype) for region in regions]
    return read_many(array, selections, out=results)
