"""`read_tree`: reads a zarr or HDF5 group into nested dicts. It is the inverse of `write_tree`."""

from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

import numpy as np
import zarr
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar._libraries import import_library
from codecjar._threads import run_in_parallel
from codecjar.errors import ConfigError, MissingDependencyError
from codecjar.handles.arguments import Mode
from codecjar.handles.group import GroupHandle
from codecjar.handles.open_and_create import open_group
from codecjar.spec import Array

if TYPE_CHECKING:
    import h5py


def read_tree(group: "zarr.Group | h5py.Group") -> dict[str, Any]:
    """Read everything below a group into memory, as nested dicts. Attributes are not read.

    Args:
        group: A zarr or h5py group, whichever library wrote it.

    Returns:
        A dict with an entry for each member, sorted by name. A group is another dict, and an array is a NumPy
        array. An array without axes is a `str`, `bytes`, or a NumPy scalar, which keeps the stored dtype.

    Raises:
        ConfigError: `group` is no group, an HDF5 link leads nowhere or in a circle, or a zarr group can
            neither be listed nor has consolidated metadata.
        CorruptDataError: A chunk of a zarr array is damaged.
        MissingDependencyError: An array needs a library that is not installed.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> group = cj.open_group("read_tree.zarr", mode="w")
        >>> cj.write_tree(group, {"model": {"weights": np.ones(2), "name": "tiny"}}, [cj.Zstd()])
        >>> cj.read_tree(group)
        {'model': {'name': 'tiny', 'weights': array([1., 1.])}}
    """
    if isinstance(group, zarr.Group):
        return _read_zarr(group)
    if not hasattr(group, "visititems"):
        raise ConfigError(f"read_tree takes a zarr or h5py group, not {type(group).__name__}")
    with suppress(MissingDependencyError):  # Importing it lets h5py read Zstd, Blosc, LZ4 and BZ2.
        import_library("hdf5plugin>=5", "hdf5")
    return _read_hdf5(group, ancestors=[])


def _read_zarr(group: zarr.Group) -> dict[str, Any]:
    arrays: list[tuple[dict[str, Any], str, compat.ZarrArray]] = []

    def list_members(parent: zarr.Group) -> dict[str, Any]:
        tree: dict[str, Any] = dict(sorted(parent.members()))
        for name, member in tree.items():
            if isinstance(member, zarr.Group):
                tree[name] = list_members(member)
            else:
                arrays.append((tree, name, member))
        return tree

    def read_array(item: tuple[dict[str, Any], str, compat.ZarrArray]) -> None:
        tree, name, array = item
        tree[name] = _unwrap_scalar(np.asarray(array[...], array.dtype))

    root = list_members(_open_for_listing(group))
    run_in_parallel(read_array, arrays)
    return root


def _open_for_listing(group: zarr.Group) -> zarr.Group:
    """Return a handle that finds a group's members in the store, or failing that in consolidated metadata."""
    if compat.sync(_can_list(group.store_path)):
        # Consolidated metadata lacks whatever `write_tree` has added to the group since.
        mode: Mode = "r" if group.read_only else "r+"
        return open_group(group, mode=mode, zarr_format=group.metadata.zarr_format, use_consolidated=False)
    if group.metadata.consolidated_metadata is None:
        raise ConfigError(
            f"{group.store_path} cannot be listed, so read_tree needs a group with consolidated metadata"
        )
    return GroupHandle(compat.get_async_group(group))


async def _can_list(group_path: StorePath) -> bool:
    """Say whether a listing shows any of a group's keys. A web server's is often empty, without an error."""
    store = group_path.store
    if not store.supports_listing:
        return False
    try:
        return bool([key async for key in store.list_dir(group_path.path)])
    except Exception as error:  # Each store has its own errors. Those of aiohttp have a `status`.
        if isinstance(error, PermissionError) or getattr(error, "status", None) == HTTPStatus.FORBIDDEN:
            return False
        raise


def _read_hdf5(group: "h5py.Group", ancestors: list["h5py.Group"]) -> dict[str, Any]:
    h5py = import_library("h5py>=3.11", "hdf5")
    if group in ancestors:
        raise ConfigError(f"{group.name!r} is a link to a group that holds it, so the tree has no end")
    tree: dict[str, Any] = {}
    for name in sorted(group, key=_name_as_bytes):
        try:
            member = group.get(name)
        except RuntimeError as error:  # HDF5 gives up on soft links that lead to each other.
            raise ConfigError(f"cannot follow the link {name!r} in {group.name!r}: {error}") from error
        if member is None:
            raise ConfigError(f"the link {name!r} in {group.name!r} leads nowhere")
        if isinstance(member, h5py.Group):
            tree[name] = _read_hdf5(member, [*ancestors, group])
        elif isinstance(member, h5py.Dataset):  # Anything else is a named data type, which holds no values.
            tree[name] = None if member.shape is None else _unwrap_scalar(_read_dataset(member))
    return tree


def _name_as_bytes(name: str | bytes) -> bytes:
    """Return a sort key for a member's name, which h5py gives as bytes if it is not valid UTF-8."""
    return name if isinstance(name, bytes) else name.encode()


def _read_dataset(dataset: "h5py.Dataset") -> Array:
    """Read a dataset's values. h5py returns text as bytes, so this decodes what is declared to be UTF-8."""
    string_type = import_library("h5py>=3.11", "hdf5").check_string_dtype(dataset.dtype)
    if string_type is not None and string_type.encoding == "utf-8":
        with suppress(UnicodeDecodeError):  # HDF5 does not check the declaration, so such text stays bytes.
            return np.asarray(dataset.asstr()[...], "T")
    return np.asarray(dataset[...])


def _unwrap_scalar(values: Array) -> object:
    if values.ndim:
        return values
    return values.item() if values.dtype.kind in "SUTO" else values[()]
