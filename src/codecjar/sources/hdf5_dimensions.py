"""Names for the axes of HDF5 datasets, without which xarray cannot open a zarr array.

A *dimension scale* is a dataset that HDF5 attaches to an axis of another dataset, like a coordinate. An axis
takes the name of its dimension scale (the last, if it has several), or else its label. Any other axis gets
the name that netCDF would give it if xarray opened the HDF5 file directly: that of a dimension of the same
length in its group, or else `phony_dim_N`.
"""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from h5py import Dataset
    from h5py._hl.dims import DimensionProxy


class Dimensions(NamedTuple):
    """The dimensions of one dataset.

    Attributes:
        names: The name of each axis.
        attributes: `DIMENSION_LIST` (the paths of each axis's scales) and `DIMENSION_LABELS`, each only if
            it holds something that the names don't already say.
    """

    names: tuple[str, ...]
    attributes: dict[str, object]


class _Extent(NamedTuple):
    """What two unnamed axes must have in common for netCDF to treat them as one dimension."""

    length: int
    is_unlimited: bool


def name_dimensions(datasets: Mapping[str, Dataset], groups: list[str]) -> dict[str, Dimensions]:
    """Return the dimensions of all the datasets of a file, by path.

    Args:
        datasets: The datasets, by path.
        groups: The paths of all groups, depth first, with each group before its subgroups.
    """
    # netCDF gives the lowest numbers to the dimensions that have a scale, so `phony_dim_N` starts after them.
    phony_numbers = itertools.count(sum(dataset.is_scale for dataset in datasets.values()))
    members: dict[str, list[str]] = {group: [] for group in groups}
    for path in datasets:
        members[posixpath.dirname(path)].append(path)
    dimensions = {}
    for group in _iter_subgroups_first(groups):
        group_dimensions = {
            posixpath.basename(path): _get_extents(datasets[path])[0]
            for path in members[group]
            if datasets[path].is_scale and datasets[path].ndim == 1
        }
        for path in members[group]:
            dimensions[path] = _name_axes(path, datasets[path], group_dimensions, phony_numbers)
    return dimensions


def _iter_subgroups_first(groups: list[str]) -> Iterator[str]:
    """Yield each group after its subgroups, which is the order in which netCDF numbers their dimensions."""
    open_groups: list[str] = []
    for group in groups:
        while open_groups and open_groups[-1] != posixpath.dirname(group):
            yield open_groups.pop()
        open_groups.append(group)
    yield from reversed(open_groups)


def _get_extents(dataset: Dataset) -> list[_Extent]:
    """Return the extent of each axis. If each element is itself an array, its axes come last."""
    axes = zip(dataset.shape, dataset.maxshape, strict=True)
    extents = [_Extent(length, is_unlimited=max_length is None) for length, max_length in axes]
    return extents + [_Extent(length, is_unlimited=False) for length in dataset.dtype.shape]


def _name_axes(
    path: str, dataset: Dataset, group_dimensions: dict[str, _Extent], phony_numbers: Iterator[int]
) -> Dimensions:
    """Name the axes of one dataset, and add any new names to `group_dimensions`."""
    group, dataset_name = posixpath.split(path)
    scales = [_get_scale_paths(axis) for axis in dataset.dims]
    labels = [axis.label for axis in dataset.dims]
    is_1d_scale = dataset.is_scale and dataset.ndim == 1
    names: list[str] = []
    for axis, extent in enumerate(_get_extents(dataset)):
        # List the possible names, with the best first.
        candidates = [dataset_name] if is_1d_scale and axis == 0 else []
        if axis < dataset.ndim:
            if scales[axis]:
                candidates.append(posixpath.basename(scales[axis][-1]))
            candidates.append(labels[axis])
        # Within a group, one name cannot stand for two lengths.
        candidates = [
            name for name in candidates if name and group_dimensions.get(name, extent).length == extent.length
        ]
        candidates += [
            name for name, other in group_dimensions.items() if other == extent and name not in names
        ]
        names.append(candidates[0] if candidates else f"phony_dim_{next(phony_numbers)}")
        group_dimensions.setdefault(names[-1], extent)

    attributes: dict[str, object] = {}
    # `names` can be longer than `scales` and `labels`, as it includes the axes of an array-valued element.
    scales_and_names = zip(scales, names, strict=False)
    if any(paths and paths != [posixpath.join("/", group, name)] for paths, name in scales_and_names):
        attributes["DIMENSION_LIST"] = scales
    if any(label and label != name for label, name in zip(labels, names, strict=False)):
        attributes["DIMENSION_LABELS"] = labels
    return Dimensions(tuple(names), attributes)


def _get_scale_paths(axis: DimensionProxy) -> list[str]:
    """Return the absolute paths of the dimension scales that are attached to an axis."""
    with suppress(RuntimeError, KeyError, OSError):  # a scale may have been deleted without being detached
        return [scale.name for scale in axis.values() if isinstance(scale.name, str)]
    return []
