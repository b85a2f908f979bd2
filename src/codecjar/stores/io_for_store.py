"""Chooses the implementation of `StoreIO` for a zarr store."""

from zarr.abc.store import Store
from zarr.storage import LocalStore, MemoryStore, ObjectStore

from codecjar import _zarr_compat as compat
from codecjar.stores.computed import ComputedStore, ComputedStoreIO
from codecjar.stores.local import LocalStoreIO
from codecjar.stores.memory import MemoryStoreIO
from codecjar.stores.remote import RemoteStoreIO
from codecjar.stores.store_io import DirectStoreIO, StoreIO
from codecjar.stores.versioned import ObjectStoreIO


def make_direct_io(store: Store | None, *, sync: bool = False) -> DirectStoreIO | None:
    """Return a `StoreIO` that bypasses the store's async methods, or `None` if the store has no such I/O.

    A subclass or a wrapper of `LocalStore` or `MemoryStore` gets `None`, because its methods may do something
    else. `sync` makes writes to a local store durable.
    """
    if type(store) is LocalStore:
        return LocalStoreIO(store.root, sync=sync)
    if type(store) is MemoryStore and isinstance(compat.get_store_dict(store), dict):
        return MemoryStoreIO(compat.get_store_dict(store))
    if isinstance(store, ComputedStore):
        return ComputedStoreIO(store)
    return None


def make_store_io(store: Store, *, sync: bool = False) -> StoreIO:
    """Return a new `StoreIO` for any store, to use for one call. `sync` is as for `make_direct_io`."""
    direct_io = make_direct_io(store, sync=sync)
    if direct_io is not None:
        return direct_io
    return ObjectStoreIO(store) if type(store) is ObjectStore else RemoteStoreIO(store)
