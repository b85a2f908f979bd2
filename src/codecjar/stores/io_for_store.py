"""Which kind of `StoreIO` serves a zarr store."""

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
    """Return a way past the store's own methods. A subclass or a wrapper gets none: it has its own."""
    if type(store) is LocalStore:
        return LocalStoreIO(store.root, sync=sync)
    if type(store) is MemoryStore and isinstance(compat.get_store_dict(store), dict):
        return MemoryStoreIO(compat.get_store_dict(store))
    return ComputedStoreIO(store) if isinstance(store, ComputedStore) else None


def make_store_io(store: Store, *, sync: bool = False) -> StoreIO:
    """Return a store's keys, for one call."""
    return make_direct_io(store, sync=sync) or (
        ObjectStoreIO(store) if type(store) is ObjectStore else RemoteStoreIO(store)
    )
