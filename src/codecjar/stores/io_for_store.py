"""Which kind of `Keys` serves a zarr store."""

from zarr.abc.store import Store
from zarr.storage import LocalStore, MemoryStore, ObjectStore

from codecjar import _zarr_compat as compat
from codecjar.stores.computed import Computed, ComputedStore
from codecjar.stores.local import Folder
from codecjar.stores.memory import Memory
from codecjar.stores.remote import Remote
from codecjar.stores.store_io import DirectKeys, Keys
from codecjar.stores.versioned import Versioned


def direct_keys(store: Store | None, *, sync: bool = False) -> DirectKeys | None:
    """Return a way past the store's own methods. A subclass or a wrapper gets none: it has its own."""
    if type(store) is LocalStore:
        return Folder(store.root, sync=sync)
    if type(store) is MemoryStore and isinstance(compat.memory_of(store), dict):
        return Memory(compat.memory_of(store))
    return Computed(store) if isinstance(store, ComputedStore) else None


def keys_of(store: Store, *, sync: bool = False) -> Keys:
    """Return a store's keys, for one call."""
    return direct_keys(store, sync=sync) or (
        Versioned(store) if type(store) is ObjectStore else Remote(store)
    )
