"""Makes a handle's store safe on its first use in another process, which it reached by a pickle or a fork."""

import os
import pickle
import warnings
from collections.abc import Iterator, MutableMapping

from zarr.abc.store import Store
from zarr.storage import LocalStore, MemoryStore, ObjectStore, StorePath

from codecjar import _zarr_compat as compat
from codecjar.engine.zarr_pipeline import MEMORY_COPY_WARNING
from codecjar.errors import ConfigError
from codecjar.handles.store_recipes import StorePickleProxy, make_store_recipe

_inherited_stores: list[Store] = []
"""The parent's stores, kept alive in a forked child. Garbage collection would close a zip store, and closing
it writes to the parent's file."""

_obstore_process: int | None = None
"""The id of the process that first used obstore. A forked child lacks the threads of obstore's runtime."""


def pin_store_path(store_path: StorePath) -> StorePath:
    """Return the store path for a newly opened handle to keep, and note the first use of obstore.

    A relative local path becomes absolute, since the working directory may change later.
    """
    global _obstore_process
    store = store_path.store
    if type(store) is LocalStore and not store.root.is_absolute():
        return StorePath(LocalStore(store.root.absolute(), read_only=store.read_only), store_path.path)
    if isinstance(compat.unwrap_store(store), ObjectStore) and _obstore_process is None:
        _obstore_process = os.getpid()
    return store_path


def reopen_in_this_process(store_path: StorePath, *, forked: bool) -> StorePath:
    """Return a store path that is safe to use in this process.

    Args:
        store_path: The handle's store and path.
        forked: The handle was inherited through a fork. Otherwise it was unpickled.

    Raises:
        ConfigError: The store uses obstore, and this process was forked after obstore's first use.
        FileNotFoundError: An unpickled handle refers to a local folder that does not exist here.
    """
    store = store_path.store
    if isinstance(compat.unwrap_store(store), ObjectStore) and _obstore_process != os.getpid():
        raise ConfigError(
            "obstore would hang after a fork: start workers by spawn or forkserver, or use fsspec"
        )
    if type(store) is LocalStore and not forked and not (store.root / store_path.path).is_dir():
        # Every chunk would read as missing, and writes would land where nobody looks for them.
        raise FileNotFoundError(f"{store.root / store_path.path} is not on this machine, or was removed")
    return StorePath(_detach_from_parent(store), store_path.path) if forked else store_path


def _detach_from_parent(store: Store) -> Store:
    """Return a store that shares no open file or connection with the parent process."""
    if type(store) is MemoryStore and type(compat.get_store_dict(store)) is dict:
        return MemoryStore(_InheritedMemory(compat.get_store_dict(store)), read_only=store.read_only)
    if isinstance(store, LocalStore | MemoryStore):
        return store
    try:
        # A round trip through pickle makes the store open its own files and connections.
        proxy = StorePickleProxy(make_store_recipe(store, allow_reference=False))
        rebuilt: Store = pickle.loads(pickle.dumps(proxy))
    except (TypeError, AttributeError, pickle.PicklingError):  # the inherited store is all there is
        return store
    _inherited_stores.append(store)
    return rebuilt


class _InheritedMemory(MutableMapping[str, compat.Buffer]):
    """A forked child's copy of the contents of a memory store. It warns that the parent won't see a write.

    It does not refuse the write, as the child may well mean to change only its own copy.
    """

    __module__ = "codecjar"  # Pickles refer to the class by this module, so that this file can move.

    def __init__(self, items: dict[str, compat.Buffer]) -> None:
        self._items = items

    def __getitem__(self, key: str) -> compat.Buffer:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __setitem__(self, key: str, value: compat.Buffer) -> None:
        warnings.warn(MEMORY_COPY_WARNING, RuntimeWarning, stacklevel=1)
        self._items[key] = value

    def __delitem__(self, key: str) -> None:
        warnings.warn(MEMORY_COPY_WARNING, RuntimeWarning, stacklevel=1)
        del self._items[key]
