"""Keeps fsspec's directory cache empty, so that neither codecjar nor later readers see a stale listing.

s3fs keeps every listing for ever, and asks that cache whether a key exists before it reads the key. A chunk
that another process has added since the listing would read as missing, and a partial write to that chunk
would then erase its other values.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from zarr.storage import FsspecStore

from codecjar import _zarr_compat as compat


def clear_listing_cache(store: object) -> None:
    """Empty the directory cache behind a store. Do nothing if the store does not use fsspec."""
    store = compat.unwrap_store(store)
    file_system = store.fs if isinstance(store, FsspecStore) else None
    while file_system is not None:
        file_system.dircache.clear()
        # File systems can be nested: zarr wraps a blocking one (`sync_fs`), and so does a chained URL (`fs`).
        wrapped = vars(file_system).get("sync_fs") or vars(file_system).get("fs")
        file_system = wrapped if hasattr(wrapped, "dircache") else None


@contextmanager
def without_cached_listings(store: object) -> Iterator[None]:
    """Empty the directory cache before and after a block that lists a store, or has zarr read from it."""
    clear_listing_cache(store)
    try:
        yield
    finally:
        clear_listing_cache(store)
