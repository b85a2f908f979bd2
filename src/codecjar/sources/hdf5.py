"""HDF5 files that are not NetCDF."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from codecjar._libraries import library
from codecjar.errors import ConfigError, CorruptDataError, MissingDependencyError
from codecjar.sources.variables import Contents, Region, Storage, Variable
from codecjar.spec import Array

_H5PY = "h5py>=3.11"
_SCALES = {"DIMENSION_LIST", "REFERENCE_LIST", "DIMENSION_LABELS"}
"""Attributes by which HDF5 itself ties datasets to their dimensions."""
_CHECKING = {"deflate", "fletcher32"}


def is_netcdf(path: str) -> bool:
    """Say whether an HDF5 file bears one of netCDF's marks."""
    with _blaming(path), library(_H5PY, "hdf5").File(path, "r") as file:
        if {"_NCProperties", "_nc3_strict"} & set(file.attrs):
            return True
        return bool(file.visititems(lambda _, item: "_Netcdf4Dimid" in item.attrs or None))


def sizes_and_problems(path: str) -> dict[str, tuple[int | None, str | None]]:
    """Return each dataset's stored bytes, and why zarr cannot hold it."""
    h5py, sizes = library(_H5PY, "hdf5"), dict[str, tuple[int | None, str | None]]()

    def note(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            sizes[name] = item.id.get_storage_size(), _without_counterpart(item)

    with h5py.File(path, "r") as file:
        file.visititems(note)
    return sizes


def of_hdf5(path: str) -> Contents:
    h5py = library(_H5PY, "hdf5")
    with suppress(ImportError):
        library("hdf5plugin")  # which registers its filters
    with _blaming(path):
        file = h5py.File(path, "r", rdcc_nbytes=0)  # each chunk is read once
        contents = Contents({}, {}, file.close)
        _add(contents, file, "", (), path)
    return contents


def _add(contents: Contents, group: Any, prefix: str, above: tuple[Any, ...], path: str) -> None:
    """Links are followed, as zarr has none, unless they lead nowhere or in a circle."""
    h5py = library(_H5PY, "hdf5")
    contents.groups[prefix.rstrip("/")] = _attributes(group)
    for name in group:
        item = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else group.get(name)
        if isinstance(item, h5py.Dataset):
            contents.variables[prefix + name] = _variable(item, path)
        elif isinstance(item, h5py.Group) and item not in (*above, group):
            _add(contents, item, f"{prefix}{name}/", (*above, group), path)


def _attributes(item: Any) -> dict[str, Any]:
    empty = library(_H5PY, "hdf5").Empty
    found = {name: item.attrs[name] for name in item.attrs if name not in _SCALES}
    return {name: None if isinstance(value, empty) else value for name, value in found.items()}


def _without_counterpart(dataset: Any) -> str | None:
    is_text = dataset.dtype.kind == "O" and library(_H5PY, "hdf5").check_string_dtype(dataset.dtype)
    if dataset.shape is None or (dataset.dtype.hasobject and not is_text):
        return "zarr has nothing like HDF5's references, ragged arrays and empty datasets"
    return None


def _stored_corners(dataset: Any) -> list[tuple[int, ...]]:
    corners: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(lambda chunk: corners.append(chunk.chunk_offset))
    return corners


def _variable(dataset: Any, path: str) -> Variable:
    h5py, settings = library(_H5PY, "hdf5"), dataset.id.get_create_plist()
    filters = [settings.get_filter(index) for index in range(settings.get_nfilters())]
    names = tuple(name.decode(errors="replace").split(";")[0] or str(code) for code, _, _, name in filters)
    dtype, problem = dataset.dtype, _without_counterpart(dataset)
    is_text = dtype.kind == "O" and h5py.check_string_dtype(dtype) is not None
    if lacking := [code for code, *_ in filters if not h5py.h5z.filter_avail(code)]:
        problem = f'HDF5 lacks the filter {lacking[0]}: try pip install "codecjar[hdf5]"'

    def read(region: Region) -> Array:
        with _blaming(f"{dataset.name} in {path}"):
            return np.asarray(
                dataset.asstr("utf-8")[region] if is_text else dataset[region], object if is_text else None
            )

    can_list = dataset.chunks and dtype.kind in "iuf" and hasattr(dataset.id, "chunk_iter")
    shape = (*(dataset.shape or ()), *dtype.shape)
    labels = tuple(axis.label or _scale_of(axis) for axis in dataset.dims) if dataset.shape else ()
    return Variable(
        shape,
        np.dtype("T") if is_text else dtype.base if dtype.names else np.dtype(dtype.base.str),
        lambda region: read(region[: len(dataset.shape)])[(..., *region[len(dataset.shape) :])],
        Storage("HDF5", names, dataset.id.get_storage_size(), bool(_CHECKING & set(names))),
        dataset.chunks and (*dataset.chunks, *dtype.shape),
        _attributes(dataset),
        (*labels, *[None] * len(dtype.shape)) if any(labels) else None,
        dataset.fillvalue if dtype.kind in "iuf" else None,
        problem,
        partial(_stored_corners, dataset) if can_list else None,
    )


def _scale_of(axis: Any) -> str | None:
    return str(axis[0].name).rpartition("/")[2] if len(axis) else None


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    """Turn HDF5's errors into ours. Those of the system have a number, and pass."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ConfigError(f"{what} holds text that is not UTF-8, as zarr's must be: {error}") from error
    except (OSError, KeyError, RuntimeError) as error:
        if getattr(error, "errno", None) or isinstance(error, MissingDependencyError):
            raise
        raise CorruptDataError(f"HDF5 cannot read {what}: {error}") from error
