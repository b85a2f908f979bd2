"""Lists the keys of a store, and the sizes of its objects, with as few requests as its library allows.

In this module a `prefix` is empty or ends in a slash, and a *name* is a key without the prefix.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, ZipStore

from codecjar import _zarr_compat as compat
from codecjar._backports import batched
from codecjar.stores.listing_cache import clear_listing_cache, without_cached_listings

T = TypeVar("T")

_PAGE_LENGTH = 1000
"""How many items of a listing are fetched in one visit to zarr's event loop."""
_MAX_CONCURRENT_REQUESTS = 64


def iter_listing(store: Store, start_listing: Callable[[], AsyncIterator[T]]) -> Iterator[T]:
    """Iterate from blocking code over an asynchronous listing, which runs on zarr's event loop.

    The listing is given as a function because obstore's must also be started on that loop.
    """
    listing: AsyncIterator[T] | None = None

    async def fetch_page() -> list[T]:
        nonlocal listing
        if listing is None:
            listing = start_listing()
        items: list[T] = []
        with without_cached_listings(store):
            while len(items) < _PAGE_LENGTH and (item := await anext(listing, None)) is not None:
                items.append(item)
        return items

    while page := compat.sync(fetch_page()):
        yield from page


def list_keys(store: Store, prefix: str) -> Iterator[str]:
    """Yield the name of every object under a prefix."""
    if type(store) is LocalStore:
        return (name for name, _ in walk_files(os.path.join(store.root, prefix)))
    if type(store) is ObjectStore:  # Only the sizes tell obstore's folder markers from objects.
        return (name for name, _ in list_sizes(store, prefix))
    names = (key.removeprefix(prefix) for key in iter_listing(store, lambda: store.list_prefix(prefix)))
    return (name for name in names if not is_folder_marker(name))


def is_folder_marker(name: str) -> bool:
    """Return whether a name is that of an empty object by which web consoles and zip files show a folder."""
    return not name or name.endswith(("/", "_$folder$"))


def has_cheap_getsize(store: Store) -> bool:
    """Return whether a store can tell an object's size without reading it, as `Store.getsize` would."""
    inner = compat.unwrap_store(store)
    return isinstance(inner, ZipStore | MemoryStore) or type(inner).getsize is not Store.getsize


def list_sizes(store: Store, prefix: str) -> Iterator[tuple[str, int]]:
    """Yield the name and the size in bytes of every object under a prefix."""
    sizes = _list_sizes_with_markers(compat.unwrap_store(store), prefix)
    return ((name, size) for name, size in sizes if not is_folder_marker(name))


def _list_sizes_with_markers(store: Store, prefix: str) -> Iterator[tuple[str, int]]:
    """Like `list_sizes`, for a store that is not a wrapper. The result may include folder markers."""
    if isinstance(store, LocalStore):
        for name, entry in walk_files(os.path.join(store.root, prefix)):
            with suppress(FileNotFoundError):  # The file has been deleted since it was listed.
                yield name, entry.stat().st_size
    elif isinstance(store, MemoryStore):
        full_prefix = f"{getattr(store, 'path', '')}/".lstrip("/") + prefix
        for key, buffer in list(compat.get_store_dict(store).items()):
            if key.startswith(full_prefix):
                yield key.removeprefix(full_prefix), len(buffer)
    elif type(store) is FsspecStore:
        yield from _list_fsspec_sizes(store, prefix)
    elif type(store) is ObjectStore:
        for page in store.store.list(prefix or None):
            sizes = {item["path"].removeprefix(prefix): item["size"] for item in page}
            yield from ((name, size) for name, size in sizes.items() if size)
            # obstore drops the slash that ends a folder marker, so ask whether each empty key really exists.
            yield from fetch_sizes(store, prefix, (name for name, size in sizes.items() if name and not size))
    elif isinstance(store, ZipStore):
        for key, size in compat.zip_member_sizes(store).items():
            if key.startswith(prefix):
                yield key.removeprefix(prefix), size
    else:
        yield from fetch_sizes(store, prefix, list_keys(store, prefix))


def _list_fsspec_sizes(store: FsspecStore, prefix: str) -> Iterator[tuple[str, int]]:
    folder = f"{store.path.rstrip('/')}/{prefix}"
    with without_cached_listings(store):
        details_by_path = compat.sync(store.fs._find(folder.rstrip("/"), detail=True))
    # The listed paths may differ from the store's path by a leading slash.
    full_prefix = folder.lstrip("/")
    for path, details in details_by_path.items():
        key = path.lstrip("/")
        if key.startswith(full_prefix):
            yield key.removeprefix(full_prefix), details["size"]


def fetch_sizes(store: Store, prefix: str, names: Iterator[str]) -> Iterator[tuple[str, int]]:
    """Request the size of each named object, without listing. Yield the name and size of those that exist."""

    async def fetch_size(name: str) -> int | None:
        with suppress(FileNotFoundError):
            clear_listing_cache(store)
            return await store.getsize(prefix + name)
        return None

    async def fetch_batch(batch: list[str]) -> list[int | None]:
        return await asyncio.gather(*map(fetch_size, batch))

    for batch in batched(names, _MAX_CONCURRENT_REQUESTS):
        for name, size in zip(batch, compat.sync(fetch_batch(batch)), strict=True):
            if size is not None:
                yield name, size


def walk_files(root: str) -> Iterator[tuple[str, "os.DirEntry[str]"]]:
    """Yield the relative name and the directory entry of every file under a folder.

    Symbolic links to folders are followed, unless they are circular.
    """
    # Each item holds a folder, the prefix of its files' names, and the real paths to which a link must not
    # lead back: the root, and each folder from which a link was followed on the way here.
    pending: list[tuple[str, str, tuple[str, ...]]] = [(root, "", (os.path.realpath(root),))]
    while pending:
        folder, prefix, ancestors = pending.pop()
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
            for entry in entries:
                is_folder = os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()
                if not is_folder:
                    yield prefix + entry.name, entry
                elif not entry.is_symlink():
                    pending.append((entry.path, f"{prefix}{entry.name}/", ancestors))
                else:
                    link_ancestors = (*ancestors, os.path.realpath(folder))
                    if not is_circular_link(entry.path, link_ancestors):
                        pending.append((entry.path, f"{prefix}{entry.name}/", link_ancestors))


def is_circular_link(link: str, folders: Iterable[str]) -> bool:
    """Return whether a link leads to one of `folders`, which are real paths, or to a folder above one."""
    target = os.path.join(os.path.realpath(link), "")
    return any(os.path.join(folder, "").startswith(target) for folder in folders)
