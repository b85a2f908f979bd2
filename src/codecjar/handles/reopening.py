"""A handle's first use in another process, which it reached by a pickle or a fork."""

import os
import pickle
import warnings
from collections.abc import Iterator, MutableMapping
from typing import Any

from zarr.abc.store import Store
from zarr.storage import LocalStore, MemoryStore, ObjectStore, StorePath

from codecjar import _zarr_compat as compat
from codecjar.engine.zarr_pipeline import MEMORY_COPY_WARNING
from codecjar.errors import ConfigError
from codecjar.handles.store_recipes import StorePickleProxy, make_store_recipe

_inherited: list[Store] = []
"""Kept alive, as collecting a zip store would close it, and so write to the parent's file."""

_obstore_process: list[int] = []
"""The process that first used obstore, whose runtime's threads a forked child lacks."""


def pin_store_path(place: StorePath) -> StorePath:
    """Return the place for a handle that has just been opened: the working directory may change later."""
    store = place.store
    if type(store) is LocalStore and not store.root.is_absolute():
        return StorePath(LocalStore(store.root.absolute(), read_only=store.read_only), place.path)
    if isinstance(compat.unwrap_store(store), ObjectStore) and not _obstore_process:
        _obstore_process.append(os.getpid())
    return place


def reopen_in_this_process(place: StorePath, *, forked: bool) -> StorePath:
    """Return a place that is safe to use in this process, or raise if there is none."""
    store = place.store
    if isinstance(compat.unwrap_store(store), ObjectStore) and _obstore_process != [os.getpid()]:
        raise ConfigError(
            "obstore would hang after a fork: start workers by spawn or forkserver, or use fsspec"
        )
    if type(store) is LocalStore and not forked and not (store.root / place.path).is_dir():
        # Every chunk would read as missing, and writes would land where nobody looks for them.
        raise FileNotFoundError(f"{store.root / place.path} is not on this machine, or was removed")
    return StorePath(_unshared(store), place.path) if forked else place


def _unshared(store: Store) -> Store:
    """Return a store that shares no open file or connection with the parent process."""
    if type(store) is MemoryStore and type(compat.get_store_dict(store)) is dict:
        return MemoryStore(_InheritedMemory(compat.get_store_dict(store)), read_only=store.read_only)
    if isinstance(store, LocalStore | MemoryStore):
        return store
    try:
        rebuilt: Store = pickle.loads(
            pickle.dumps(StorePickleProxy(make_store_recipe(store, allow_reference=False)))
        )
    except (TypeError, AttributeError, pickle.PicklingError):  # it has no recipe: the inherited one must do
        return store
    _inherited.append(store)
    return rebuilt


class _InheritedMemory(MutableMapping[str, Any]):
    """A child may well mean to change only its own copy, so this warns rather than refuses."""

    __module__ = "codecjar"

    def __init__(self, items: dict[str, Any]) -> None:
        self._items = items

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __setitem__(self, key: str, value: Any) -> None:
        warnings.warn(MEMORY_COPY_WARNING, RuntimeWarning, stacklevel=1)
        self._items[key] = value

    def __delitem__(self, key: str) -> None:
        warnings.warn(MEMORY_COPY_WARNING, RuntimeWarning, stacklevel=1)
        del self._items[key]
