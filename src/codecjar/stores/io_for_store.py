"""Which kind of `StoreIO` serves a zarr store."""

from zarr.abc.store import Store
from zarr.storage import LocalStore, MemoryStore, ObjectStore

from codecjar import _zarr_compat as compat
from codecjar.stores.computed import Computed, ComputedStore
from codecjar.stores.local import Folder
from codecjar.stores.memory import Memory
from codecjar.stores.remote import Remote
from codecjar.stores.store_io import DirectStoreIO, StoreIO
from codecjar.stores.versioned import Versioned


def direct_io_for(store: Store | None, *, sync: bool = False) -> DirectStoreIO | None:
    """Return a way past the store's own methods. A subclass or a wrapper gets none: it has its own."""
    if type(store) is LocalStore:
        return Folder(store.root, sync=sync)
    if type(store) is MemoryStore and isinstance(compat.memory_of(store), dict):
        return Memory(compat.memory_of(store))
    return Computed(store) if isinstance(store, ComputedStore) else None


def io_for(store: Store, *, sync: bool = False) -> StoreIO:
    """Return a store's keys, for one call."""
    return direct_io_for(store, sync=sync) or (
        Versioned(store) if type(store) is ObjectStore else Remote(store)
    )
