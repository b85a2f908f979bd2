"""The keys of a store, and their sizes, with as few requests as its library allows."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, ZipStore

from codecjar import _zarr_compat as compat
from codecjar._backports import batched
from codecjar.stores.listing_cache import clear_listing_cache, without_cached_listings

T = TypeVar("T")

_PAGE = 1000
_REQUESTS = 64


def iter_listing(store: Store, start: Callable[[], AsyncIterator[T]]) -> Iterator[T]:
    """Run through a listing on zarr's loop. obstore's must be started there too."""
    started: list[AsyncIterator[T]] = []

    async def page() -> list[T]:
        started[:] = started or [start()]
        found: list[T] = []
        with without_cached_listings(store):
            while len(found) < _PAGE and (item := await anext(started[0], None)) is not None:
                found.append(item)
        return found

    while found := compat.sync(page()):
        yield from found


def list_keys(store: Store, prefix: str) -> Iterator[str]:
    """Yield the keys that begin with a prefix, which is empty or ends in a slash, without it."""
    if type(store) is LocalStore:
        return (name for name, _ in walk_files(os.path.join(store.root, prefix)))
    if type(store) is ObjectStore:
        return (name for name, _ in list_sizes(store, prefix))
    names = (key.removeprefix(prefix) for key in iter_listing(store, lambda: store.list_prefix(prefix)))
    return (name for name in names if not is_folder_marker(name))


def is_folder_marker(name: str) -> bool:
    """Say whether a listed name is one of the empty keys by which consoles and zip files show a folder."""
    return not name or name.endswith(("/", "_$folder$"))


def has_cheap_getsize(store: Store) -> bool:
    """Say whether a store can tell a key's size without reading it, which zarr's base class does."""
    inner = compat.unwrap_store(store)
    return isinstance(inner, ZipStore | MemoryStore) or type(inner).getsize is not Store.getsize


def list_sizes(store: Store, prefix: str) -> Iterator[tuple[str, int]]:
    """Like `list_keys`, with each key's size."""
    listed = _listed_sizes(compat.unwrap_store(store), prefix)
    return ((name, size) for name, size in listed if not is_folder_marker(name))


def _listed_sizes(store: Store, prefix: str) -> Iterator[tuple[str, int]]:
    if isinstance(store, LocalStore):
        for name, entry in walk_files(os.path.join(store.root, prefix)):
            with suppress(FileNotFoundError):
                yield name, entry.stat().st_size
    elif isinstance(store, MemoryStore):
        start = f"{getattr(store, 'path', '')}/".lstrip("/") + prefix
        items = list(compat.get_store_dict(store).items())
        yield from ((key.removeprefix(start), len(value)) for key, value in items if key.startswith(start))
    elif type(store) is FsspecStore:
        top = f"{store.path.rstrip('/')}/{prefix}"
        with without_cached_listings(store):
            found = compat.sync(store.fs._find(top.rstrip("/"), detail=True))
        for name, details in found.items():
            if name.lstrip("/").startswith(top.lstrip("/")):
                yield name.lstrip("/")[len(top.lstrip("/")) :], details["size"]
    elif type(store) is ObjectStore:
        inner: Any = store.store
        for page in inner.list(prefix or None):
            sizes = {item["path"].removeprefix(prefix): item["size"] for item in page}
            yield from ((name, size) for name, size in sizes.items() if size)
            # obstore drops the slash that ends a folder marker, so ask whether each empty key really exists.
            yield from fetch_sizes(store, prefix, (name for name, size in sizes.items() if name and not size))
    elif isinstance(store, ZipStore):
        sizes = compat.zip_member_sizes(store)
        yield from (
            (name.removeprefix(prefix), size) for name, size in sizes.items() if name.startswith(prefix)
        )
    else:
        yield from fetch_sizes(store, prefix, list_keys(store, prefix))


def fetch_sizes(store: Store, prefix: str, names: Iterator[str]) -> Iterator[tuple[str, int]]:
    """Ask for keys one by one, and yield those that exist."""

    async def size(name: str) -> int | None:
        with suppress(FileNotFoundError):
            clear_listing_cache(store)
            return await store.getsize(prefix + name)
        return None

    async def all_of(some: list[str]) -> list[int | None]:
        return await asyncio.gather(*map(size, some))

    for some in batched(names, _REQUESTS):
        found = zip(some, compat.sync(all_of(some)), strict=True)
        yield from ((name, length) for name, length in found if length is not None)


def walk_files(top: str) -> Iterator[tuple[str, "os.DirEntry[str]"]]:
    """Yield every file under a folder, with its relative name. Links are followed, unless in a circle."""
    waiting: list[tuple[str, str, tuple[str, ...]]] = [(top, "", (os.path.realpath(top),))]
    while waiting:
        folder, prefix, entered = waiting.pop()
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
            for entry in entries:
                if not (os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()):
                    yield prefix + entry.name, entry
                elif not entry.is_symlink():
                    waiting.append((entry.path, f"{prefix}{entry.name}/", entered))
                elif not is_circular_link(entry.path, inside := (*entered, os.path.realpath(folder))):
                    waiting.append((entry.path, f"{prefix}{entry.name}/", inside))


def is_circular_link(link: str, folders: Iterable[str]) -> bool:
    """Say whether a link leads to one of these real paths, or to a folder above one."""
    target = os.path.join(os.path.realpath(link), "")
    return any(os.path.join(folder, "").startswith(target) for folder in folders)
