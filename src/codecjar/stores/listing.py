"""The keys of a store, and their sizes, with as few requests as its library allows."""

import asyncio
import itertools
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, ZipStore

from codecjar import _zarr_compat as compat

T = TypeVar("T")

_PAGE = 1000
_REQUESTS = 64


def pages(start: Callable[[], AsyncIterator[T]]) -> Iterator[T]:
    """Run through a listing on zarr's loop. obstore's must be started there too."""
    started: list[AsyncIterator[T]] = []

    async def page() -> list[T]:
        started[:] = started or [start()]
        found: list[T] = []
        while len(found) < _PAGE and (item := await anext(started[0], None)) is not None:
            found.append(item)
        return found

    while found := compat.sync(page()):
        yield from found


def keys_under(store: Store, prefix: str) -> Iterator[str]:
    """Yield the keys that begin with a prefix, which is empty or ends in a slash, without it."""
    if type(store) is LocalStore:
        return (name for name, _ in _files(os.path.join(store.root, prefix), ""))
    keys = pages(lambda: store.list_prefix(prefix))
    return (key.removeprefix(prefix) for key in keys if not key.endswith("/"))  # folders of a zip file


def knows_sizes(store: Store) -> bool:
    """Say whether a store can tell a key's size without reading it, which zarr's base class does."""
    inner = compat.unwrapped(store)
    return isinstance(inner, ZipStore | MemoryStore) or type(inner).getsize is not Store.getsize


def sizes_under(store: Store, prefix: str) -> Iterator[tuple[str, int]]:
    """Like `keys_under`, with each key's size."""
    store = compat.unwrapped(store)
    if isinstance(store, LocalStore):
        for name, entry in _files(os.path.join(store.root, prefix), ""):
            with suppress(FileNotFoundError):
                yield name, entry.stat().st_size
    elif isinstance(store, MemoryStore):
        start = f"{getattr(store, 'path', '')}/".lstrip("/") + prefix
        items = list(compat.memory_of(store).items())
        yield from ((key.removeprefix(start), len(value)) for key, value in items if key.startswith(start))
    elif type(store) is FsspecStore:
        top = f"{store.path.rstrip('/')}/{prefix}"
        for name, details in compat.sync(store.fs._find(top.rstrip("/"), detail=True)).items():
            if name.lstrip("/").startswith(top.lstrip("/")):
                yield name.lstrip("/")[len(top.lstrip("/")) :], details["size"]
    elif type(store) is ObjectStore:
        inner: Any = store.store
        for page in inner.list(prefix or None):
            yield from ((item["path"].removeprefix(prefix), item["size"]) for item in page)
    elif isinstance(store, ZipStore):
        sizes = compat.zip_sizes(store)
        yield from (
            (name.removeprefix(prefix), size) for name, size in sizes.items() if name.startswith(prefix)
        )
    else:
        yield from sizes_of(store, prefix, keys_under(store, prefix))


def sizes_of(store: Store, prefix: str, names: Iterator[str]) -> Iterator[tuple[str, int]]:
    """Ask for keys one by one, and yield those that exist."""

    async def size(name: str) -> int | None:
        with suppress(FileNotFoundError):
            return await store.getsize(prefix + name)
        return None

    async def all_of(some: list[str]) -> list[int | None]:
        return await asyncio.gather(*map(size, some))

    while some := list(itertools.islice(names, _REQUESTS)):
        found = zip(some, compat.sync(all_of(some)), strict=True)
        yield from ((name, length) for name, length in found if length is not None)


def _files(folder: str, prefix: str) -> Iterator[tuple[str, "os.DirEntry[str]"]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                yield prefix + entry.name, entry
            elif not (entry.is_symlink() and _leads_back(entry.path, folder)):
                yield from _files(entry.path, f"{prefix}{entry.name}/")


def _leads_back(link: str, folder: str) -> bool:
    return os.path.join(os.path.realpath(folder), "").startswith(os.path.join(os.path.realpath(link), ""))
