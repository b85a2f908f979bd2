"""`write_tree`: writes a nested mapping into a zarr or HDF5 group, either completely or not at all.

The mapping is first flattened to *nodes*: a dict from each path to an array, or to `None` for a group. A
*target* hides the differences between zarr and h5py.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import zarr

from codecjar import _zarr_compat as compat
from codecjar._array_likes import as_lossless_array, as_masked_or_none, has_masked_elements
from codecjar._libraries import import_library
from codecjar.core.coerce import AnyCodec, CodecsLike, split_by_role
from codecjar.errors import CodecError, ConfigError
from codecjar.handles.group import GroupHandle
from codecjar.handles.open_and_create import open_group
from codecjar.interop.hdf5_kwargs import hdf5_kwargs, reset_shuffle_size
from codecjar.pipeline.pipeline import Pipeline
from codecjar.spec import Array, ArraySpec
from codecjar.stores.location import StoreLocation
from codecjar.validation.applicable import choose_storable_fill, select_applicable_codecs

if TYPE_CHECKING:
    import h5py

_RESERVED_NAMES = {"", ".", "..", "zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata"}
_MAX_DEPTH = 100

_Nodes: TypeAlias = dict[str, Array | None]
_Target: TypeAlias = "_ZarrTarget | _HDF5Target"


def write_tree(
    group: "zarr.Group | h5py.Group", mapping: Mapping[str, object], codecs: CodecsLike | None
) -> None:
    """Write nested mappings of arrays, scalars and strings as plain groups and arrays.

    Everything is checked before the first write, and a failure while writing removes what was written.
    Existing groups are added to, but nothing is overwritten.

    Args:
        group: A zarr or h5py group.
        mapping: Each key is a name, or a path with `/`. Each value is another mapping, or anything that NumPy
            converts to an array.
        codecs: A `Pipeline`, a sequence of codecs or one codec. A filter or a serializer is skipped for
            scalars, and for arrays of a dtype that it cannot encode.

    Raises:
        ConfigError: A key or a value cannot be stored, or its name is taken. The message gives its path.
        DataLossError: A value would not be read back as it was given.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> group = cj.open_group("tree.zarr", mode="w")
        >>> cj.write_tree(group, {"model": {"weights": np.ones(3), "epoch": 7}}, [cj.Zstd()])
        >>> group["model/weights"][...].tolist()
        [1.0, 1.0, 1.0]
    """
    if not isinstance(mapping, Mapping):
        raise ConfigError(f"write_tree takes a mapping, not {type(mapping).__name__}")
    target = _ZarrTarget(group) if isinstance(group, zarr.Group) else _HDF5Target(group)
    parsed_codecs = Pipeline(codecs).codecs
    nodes: _Nodes = {}
    _flatten(mapping, "", nodes)
    new_nodes = _check_nodes(target, nodes, parsed_codecs)
    _write_nodes(target, new_nodes, parsed_codecs)


def _check_nodes(target: _Target, nodes: _Nodes, codecs: Sequence[AnyCodec]) -> _Nodes:
    """Raise unless every node can be written. Return the nodes without the groups that exist already."""
    new_nodes: _Nodes = {}
    for path, array in nodes.items():
        with _add_path_to_errors(path):
            # A group that is yet to be created has no members, so the store need not be asked.
            existing = None if _parent(path) in new_nodes else target.describe_existing(path)
            if existing is None:
                new_nodes[path] = array
            elif existing != "group" or array is not None:
                article = "an" if existing == "array" else "a"
                raise ConfigError(f"there is already {article} {existing}: delete it first")
            if array is not None:
                target.dry_run(array, _select_codecs(codecs, array))
    return new_nodes


def _write_nodes(target: _Target, nodes: _Nodes, codecs: Sequence[AnyCodec]) -> None:
    """Write nodes that do not exist yet. On any failure, remove them again."""
    started = []
    try:
        for path, array in nodes.items():
            with _add_path_to_errors(path):
                # Two of the new names may collide, for example on a file system that ignores case.
                if target.describe_existing(path):
                    raise ConfigError("this name has been taken")
                started.append(path)
                if array is None:
                    target.group.create_group(path)
                else:
                    target.write(target.group, path, array, _select_codecs(codecs, array))
    except BaseException:
        for path in started:
            # Delete only the topmost new nodes, since deleting a group also deletes its members.
            if _parent(path) not in nodes and target.describe_existing(path):
                target.delete(path)
        raise


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


@contextmanager
def _add_path_to_errors(path: str) -> Iterator[None]:
    """Put a node's path in the message of an error, and turn other libraries' errors into `ConfigError`."""
    try:
        yield
    except CodecError as error:
        raise type(error)(f"{path!r}: {error.args[0]}", codec=error.codec, value=error.value) from error
    except (TypeError, ValueError, OverflowError) as error:
        raise ConfigError(f"{path!r} cannot be stored: {error}") from error


def _flatten(mapping: Mapping[str, object], prefix: str, nodes: _Nodes) -> None:
    """Add every group and array of a nested mapping to `nodes`, parents first."""
    for key, value in mapping.items():
        with _add_path_to_errors(f"{prefix}{key}"):
            _check_key(key)
            if prefix.count("/") > _MAX_DEPTH:
                raise ConfigError(
                    f"this is more than {_MAX_DEPTH} groups deep: does the mapping hold itself?"
                )
            parts = key.split("/")
            for depth in range(1, len(parts) + 1):
                path = prefix + "/".join(parts[:depth])
                is_array = depth == len(parts) and not isinstance(value, Mapping)
                if path in nodes and (is_array or nodes[path] is not None):
                    raise ConfigError(f"the mapping has {path!r} twice")
                nodes[path] = _as_array(value) if is_array else None
        if isinstance(value, Mapping):
            _flatten(value, f"{prefix}{key}/", nodes)


def _check_key(key: object) -> None:
    if not isinstance(key, str) or _RESERVED_NAMES.intersection(key.split("/")) or "\\" in key or "\0" in key:
        raise ConfigError("a key must be a name, or names joined by '/', that stays inside the group")
    key.encode()  # raises for a lone surrogate, which UTF-8 cannot hold


def _as_array(value: object) -> Array:
    """Convert a value to an array, or raise if the conversion would lose anything."""
    if (masked := as_masked_or_none(value)) is not None and has_masked_elements(masked):
        raise ConfigError("its mask would be lost: store array.filled(value), and the mask beside it")
    array = np.asarray(value)
    # From a mixed list, NumPy may make text (kinds S and U) out of numbers, or floats (f and c) out of
    # integers. In that case, and for an array of objects, check the original items.
    may_be_coerced = array.dtype.kind in "SUfc" and not hasattr(value, "dtype")
    if array.dtype.kind == "O" or may_be_coerced:
        items = np.array(value, object)
        if array.dtype.kind not in "fc":
            return _as_string_array(items, type(value).__name__)
        if any(isinstance(item, int) and item != float(item) for item in items.flat):
            raise ConfigError("no one dtype holds all of these numbers exactly")
    if not isinstance(value, np.ndarray):
        as_lossless_array(value, "write_tree")  # called only for its checks
    # NumPy can have two types of 64-bit integer, C's `long` and `long long` ("q" and "Q"), and zarr knows
    # only one. A dtype string such as "<i8" gives that one.
    if array.dtype.char in "qQ":
        return array.view(array.dtype.str)
    return array


def _as_string_array(items: Array, type_name: str) -> Array:
    """Convert an array of Python objects that are all `str` or all `bytes`, or raise."""
    if all(isinstance(item, str) for item in items.flat):
        return items.astype("T")
    if not all(isinstance(item, bytes) for item in items.flat):
        raise ConfigError(f"this {type_name} makes no array of numbers or of strings")
    if any(item.endswith(b"\0") for item in items.flat):
        raise ConfigError("NumPy drops the zeros at the end of bytes: store numpy.frombuffer(value, 'u1')")
    return items.astype("S")


def _select_codecs(codecs: Sequence[AnyCodec], array: Array) -> list[AnyCodec]:
    """Return the codecs that can encode this array."""
    if not array.ndim:  # A scalar gains nothing from a filter or a serializer, and might lose digits.
        _, _, codecs = split_by_role(codecs)
    return select_applicable_codecs(codecs, ArraySpec.of(array))


class _ZarrTarget:
    """A zarr group that a tree is written into."""

    def __init__(self, group: zarr.Group) -> None:
        self.group = open_group(group)

    def describe_existing(self, path: str) -> str | None:
        """Return `"group"`, `"array"` or other words for what is at a path, or `None` if the path is free."""
        store_path = self.group.store_path / path
        if (node := self.group.get(path)) is not None:
            return "group" if isinstance(node, zarr.Group) else "array"
        # Ask the store too. `get` misses a node that stale consolidated metadata omits, and a node whose
        # zarr format (2 or 3) is not the group's.
        return None if compat.sync(store_path.is_empty()) else "folder of other data"

    def delete(self, path: str) -> None:
        """Delete a node key by key. Through fsspec, zarr's `del` would take its name for a glob pattern."""
        StoreLocation(self.group.store_path, writable=True).clear(path)

    def dry_run(self, array: Array, codecs: list[AnyCodec]) -> None:
        """Write an array to memory, to raise any error that the real write would."""
        filters, serializer, _ = split_by_role(codecs)
        may_refuse_values = bool(filters) or serializer is not None or array.dtype.hasobject
        scratch = open_group({}, zarr_format=self.group.metadata.zarr_format)
        self.write(scratch, "array", array, codecs, write_data=may_refuse_values)

    def write(
        self, group: GroupHandle, path: str, array: Array, codecs: list[AnyCodec], *, write_data: bool = True
    ) -> None:
        filters, serializer, compressors = split_by_role(codecs)
        fill_value = choose_storable_fill(filters, array.dtype)
        fill_argument = {} if fill_value is None else {"fill_value": fill_value}
        with compat.ignore_unstable_dtype_warning():
            group.create_array(
                path,
                data=array,
                filters=filters or "auto",
                serializer=serializer or "auto",
                compressors=compressors,
                write_data=write_data,
                # In format 2 the fill value may be null, which leaves an absent chunk undefined.
                config={"write_empty_chunks": True},
                **fill_argument,
            )


class _HDF5Target:
    """An h5py group that a tree is written into. The methods correspond to those of `_ZarrTarget`."""

    def __init__(self, group: "h5py.Group") -> None:
        if not type(group).__module__.startswith("h5py") and not hasattr(group, "visititems"):
            raise ConfigError(f"write_tree takes a zarr or h5py group, not {type(group).__name__}")
        self.group = group
        self._h5py = import_library("h5py>=3.11", "hdf5")

    def describe_existing(self, path: str) -> str | None:
        link = self.group.get(path, getlink=True)
        if link is None:
            return None
        if not isinstance(link, self._h5py.HardLink):
            return "link, which may lead outside the group"
        return "group" if isinstance(self.group[path], self._h5py.Group) else "array"

    def delete(self, path: str) -> None:
        del self.group[path]

    def dry_run(self, array: Array, codecs: list[AnyCodec]) -> None:
        # Only strings can be refused for their values, so one element of any other array is enough.
        first_element = (slice(1),) * array.ndim + (...,)  # the ellipsis keeps a 0-d array an array
        sample = array if array.dtype.kind in "TU" else array[first_element]
        with self._h5py.File(io.BytesIO(), "w") as scratch:
            self.write(scratch, "array", sample, codecs)

    def write(self, group: "h5py.Group", path: str, array: Array, codecs: list[AnyCodec]) -> None:
        arguments = hdf5_kwargs(reset_shuffle_size(codecs), array)
        if array.dtype.kind in "TU":
            array = array.astype(object).astype(self._h5py.string_dtype())
        group.create_dataset(path, data=array, **arguments)
