"""fsspec's directory cache, which we neither trust nor leave filled.

s3fs keeps every listing for ever, and asks that cache whether a key exists before it reads one. A chunk that
another process has added since would read as missing, and a partial write would then erase its other values.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from zarr.storage import FsspecStore

from codecjar import _zarr_compat as compat


def clear_listing_cache(store: object) -> None:
    """Empty the directory cache behind a store. Any store that has none is left alone."""
    store = compat.unwrap_store(store)
    file_system = store.fs if isinstance(store, FsspecStore) else None
    while file_system is not None:
        file_system.dircache.clear()
        # A chained URL, or a blocking file system under zarr, wraps the one that does the work.
        wrapped = vars(file_system).get("sync_fs") or vars(file_system).get("fs")
        file_system = wrapped if hasattr(wrapped, "dircache") else None


@contextmanager
def without_cached_listings(store: object) -> Iterator[None]:
    """For a block that lists the store, or that has zarr read it."""
    clear_listing_cache(store)
    try:
        yield
    finally:
        clear_listing_cache(store)
