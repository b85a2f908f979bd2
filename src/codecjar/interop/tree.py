"""`write_tree`: a nested mapping into a zarr or HDF5 group, all of it or none."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import zarr

from codecjar import _zarr_compat as compat
from codecjar._array_likes import as_lossless_array, as_masked_or_none, has_masked_elements
from codecjar._libraries import import_library
from codecjar.core.coerce import split_by_role
from codecjar.errors import CodecError, ConfigError
from codecjar.handles.open_and_create import open_group
from codecjar.interop.hdf5_kwargs import hdf5_kwargs, reset_shuffle_size
from codecjar.pipeline.pipeline import Pipeline
from codecjar.spec import Array, ArraySpec
from codecjar.validation.applicable import choose_storable_fill, select_applicable_codecs

_RESERVED = {"", ".", "..", "zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata"}
_DEEPEST = 100


def write_tree(group: Any, mapping: Mapping[str, Any], codecs: Any) -> None:
    """Write nested mappings of arrays, scalars and strings as plain groups and arrays.

    Everything is checked before the first write, and a failure while writing removes what was written.
    Existing groups are added to, but nothing is overwritten.

    Args:
        group: A zarr or h5py group.
        mapping: Keys are names, or paths with `/`. Values are mappings, or anything that makes an array.
        codecs: A pipeline, a sequence or one codec. A filter or serializer is skipped for an array whose
            dtype it refuses, and for scalars.

    Raises:
        ConfigError: A key or a value cannot be stored, or its name is taken. The message has its path.
        DataLossError: A value would not come back.
    """
    if not isinstance(mapping, Mapping):
        raise ConfigError(f"write_tree takes a mapping, not {type(mapping).__name__}")
    target = _ZarrTarget(group) if isinstance(group, zarr.Group) else _HDF5Target(group)
    chosen, nodes = Pipeline(codecs).codecs, dict[str, Array | None]()
    _collect(mapping, "", nodes)
    new = {}
    for path, array in nodes.items():
        with _naming(path):
            found = None if path.rpartition("/")[0] in new else target.find(path)
            if found and (found != "group" or array is not None):
                raise ConfigError(
                    f"there is already {'an' if found == 'array' else 'a'} {found}: delete it first"
                )
            if not found:
                new[path] = array
            if array is not None:
                target.rehearse(array, _suited(chosen, array))
    written = []
    try:
        for path, array in new.items():
            with _naming(path):
                if target.find(path):  # on a file system that ignores case, say
                    raise ConfigError("this name has been taken")
                written.append(path)
                target.group.create_group(path) if array is None else target.write(
                    target.group, path, array, _suited(chosen, array)
                )
    except BaseException:
        for path in written:
            if path.rpartition("/")[0] not in new and target.find(path):
                del target.group[path]
        raise


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except CodecError as error:
        raise type(error)(f"{path!r}: {error.args[0]}", codec=error.codec, value=error.value) from error
    except (TypeError, ValueError, OverflowError) as error:
        raise ConfigError(f"{path!r} cannot be stored: {error}") from error


def _collect(mapping: Mapping[str, Any], prefix: str, nodes: dict[str, Array | None]) -> None:
    """List every group (as `None`) and array by its path, parents first."""
    for key, value in mapping.items():
        with _naming(f"{prefix}{key}"):
            if not isinstance(key, str) or _RESERVED.intersection(key.split("/")) or {"\\", "\0"} & set(key):
                raise ConfigError("a key must be a name, or names joined by '/', that stays inside the group")
            key.encode()
            if prefix.count("/") > _DEEPEST:
                raise ConfigError(f"this is more than {_DEEPEST} groups deep: does the mapping hold itself?")
            parts = key.split("/")
            for depth in range(1, len(parts) + 1):
                path = prefix + "/".join(parts[:depth])
                leaf = depth == len(parts) and not isinstance(value, Mapping)
                if path in nodes and (leaf or nodes[path] is not None):
                    raise ConfigError(f"the mapping has {path!r} twice")
                nodes[path] = _as_array(value) if leaf else None
        if isinstance(value, Mapping):
            _collect(value, f"{prefix}{key}/", nodes)


def _as_array(value: Any) -> Array:
    if (masked := as_masked_or_none(value)) is not None and has_masked_elements(masked):
        raise ConfigError("its mask would be lost: store array.filled(value), and the mask beside it")
    array, given = np.asarray(value), hasattr(value, "dtype")
    if array.dtype.kind == "O" or (array.dtype.kind in "SUfc" and not given):
        items = np.array(value, object)  # as they are, where NumPy would make text of numbers, or round them
        if array.dtype.kind in "fc":
            if any(isinstance(item, int) and item != float(item) for item in items.flat):
                raise ConfigError("no one dtype holds all of these numbers exactly")
        elif all(isinstance(item, str) for item in items.flat):
            return items.astype("T")
        elif not all(isinstance(item, bytes) for item in items.flat):
            raise ConfigError(f"this {type(value).__name__} makes no array of numbers or of strings")
        elif any(item.endswith(b"\0") for item in items.flat):
            raise ConfigError(
                "NumPy drops the zeros at the end of bytes: store numpy.frombuffer(value, 'u1')"
            )
        else:
            return items.astype("S")
    if not isinstance(value, np.ndarray):
        as_lossless_array(value, "write_tree")
    return array.view(array.dtype.str) if array.dtype.char in "qQ" else array  # zarr knows int64 as `long`


def _suited(codecs: tuple[Any, ...], array: Array) -> list[Any]:
    # A scalar has nothing to gain by a filter, and perhaps digits to lose.
    return select_applicable_codecs(codecs if array.ndim else split_by_role(codecs)[2], ArraySpec.of(array))


class _ZarrTarget:
    def __init__(self, group: zarr.Group) -> None:
        self.group: Any = open_group(group)

    def find(self, path: str) -> str | None:
        place = self.group.store_path / path
        if (node := self.group.get(path)) is not None:
            return "group" if isinstance(node, zarr.Group) else "array"
        # Consolidated metadata may be stale, and the other format's nodes aren't found at all.
        return None if compat.sync(place.is_empty()) else "folder of other data"

    def rehearse(self, array: Array, codecs: list[Any]) -> None:
        filters, serializer, _ = split_by_role(codecs)
        may_refuse_values = bool(filters) or serializer is not None or array.dtype.hasobject
        scratch = open_group({}, zarr_format=self.group.metadata.zarr_format)
        self.write(scratch, "array", array, codecs, write_data=may_refuse_values)

    def write(self, group: Any, path: str, array: Array, codecs: list[Any], write_data: bool = True) -> None:
        filters, serializer, compressors = split_by_role(codecs)
        fill = choose_storable_fill(filters, array.dtype)
        with compat.ignore_unstable_dtype_warning():
            group.create_array(
                path,
                data=array,
                filters=filters or "auto",
                serializer=serializer or "auto",
                compressors=compressors,
                write_data=write_data,
                config={"write_empty_chunks": True},  # a reader of format 2 may know no fill value
                **({} if fill is None else {"fill_value": fill}),
            )


class _HDF5Target:
    def __init__(self, group: Any) -> None:
        if not type(group).__module__.startswith("h5py") and not hasattr(group, "visititems"):
            raise ConfigError(f"write_tree takes a zarr or h5py group, not {type(group).__name__}")
        self.group, self._h5py = group, import_library("h5py>=3.11", "hdf5")

    def find(self, path: str) -> str | None:
        link = self.group.get(path, getlink=True)
        if link is None:
            return None
        if not isinstance(link, self._h5py.HardLink):
            return "link, which may lead outside the group"
        return "group" if isinstance(self.group[path], self._h5py.Group) else "array"

    def rehearse(self, array: Array, codecs: list[Any]) -> None:
        # Only strings can be refused for their values.
        sample = array if array.dtype.kind in "TU" else array[(slice(1),) * array.ndim + (...,)]
        with self._h5py.File(io.BytesIO(), "w") as scratch:
            self.write(scratch, "array", sample, codecs)

    def write(self, group: Any, path: str, array: Array, codecs: list[Any]) -> None:
        arguments = hdf5_kwargs(reset_shuffle_size(codecs), array)
        if array.dtype.kind in "TU":
            array = array.astype(object).astype(self._h5py.string_dtype())
        group.create_dataset(path, data=array, **arguments)
