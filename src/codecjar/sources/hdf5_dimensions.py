"""Names for the axes of HDF5 datasets, without which xarray cannot open a zarr array.

An axis takes the name of its dimension scale, or else its label. Any other is named as netCDF names it when
xarray opens the HDF5 file itself: like a dimension of the same length in its group, or else `phony_dim_N`.
"""

import itertools
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple


class Dimensions(NamedTuple):
    """A dataset's dimension names, and attributes for what those names don't say about its scales."""

    names: tuple[str, ...]
    attributes: dict[str, Any]


class _Extent(NamedTuple):
    length: int
    is_unlimited: bool


def name_dimensions(datasets: Mapping[str, Any], groups: list[str]) -> dict[str, Dimensions]:
    """Name the axes of all datasets of a file. `groups` has each group's path before those of its members."""
    numbers = itertools.count(sum(dataset.is_scale for dataset in datasets.values()))
    members: dict[str, list[str]] = {group: [] for group in groups}
    for path in datasets:
        members[posixpath.dirname(path)].append(path)
    found = {}
    for group in _members_first(groups):
        known = {
            posixpath.basename(path): _extents(datasets[path])[0]
            for path in members[group]
            if datasets[path].is_scale and datasets[path].ndim == 1
        }
        for path in members[group]:
            found[path] = _dimensions_of(path, datasets, known, numbers)
    return found


def _members_first(groups: list[str]) -> Iterator[str]:
    """Reorder groups so that each follows its members, which is the order in which netCDF numbers them."""
    open_groups: list[str] = []
    for group in groups:
        while open_groups and open_groups[-1] != posixpath.dirname(group):
            yield open_groups.pop()
        open_groups.append(group)
    yield from reversed(open_groups)


def _extents(dataset: Any) -> list[_Extent]:
    axes = zip(dataset.shape, dataset.maxshape, strict=True)
    extents = [_Extent(length, is_unlimited=most is None) for length, most in axes]
    return extents + [_Extent(length, is_unlimited=False) for length in dataset.dtype.shape]


def _dimensions_of(
    path: str, datasets: Mapping[str, Any], known: dict[str, _Extent], numbers: Iterator[int]
) -> Dimensions:
    """`known` has the dimensions of the dataset's group so far, and gains any new ones."""
    dataset, (group, own_name) = datasets[path], posixpath.split(path)
    scales = [_scale_paths(axis) for axis in dataset.dims]
    labels = [axis.label for axis in dataset.dims]
    is_own_dimension = dataset.is_scale and dataset.ndim == 1
    names: list[str] = []
    for axis, extent in enumerate(_extents(dataset)):
        wanted = [own_name] if is_own_dimension and axis == 0 else []
        if axis < dataset.ndim:
            wanted += [*map(posixpath.basename, scales[axis][-1:]), labels[axis]]
        wanted = [name for name in wanted if name and known.get(name, extent).length == extent.length]
        wanted += [name for name, other in known.items() if other == extent and name not in names]
        names.append(wanted[0] if wanted else f"phony_dim_{next(numbers)}")
        known.setdefault(names[-1], extent)

    attributes: dict[str, Any] = {}
    pairs = zip(scales, names, strict=False)
    if any(paths and paths != [posixpath.join("/", group, name)] for paths, name in pairs):
        attributes["DIMENSION_LIST"] = scales
    if any(label and label != name for label, name in zip(labels, names, strict=False)):
        attributes["DIMENSION_LABELS"] = labels
    return Dimensions(tuple(names), attributes)


def _scale_paths(axis: Any) -> list[str]:
    with suppress(RuntimeError, KeyError, OSError):  # a scale may have been deleted without being detached
        return [scale.name for scale in axis.values() if isinstance(scale.name, str)]
    return []
