"""`ReopenStore`: a store that pickles as the recipe for opening it."""

import asyncio
import atexit
import hashlib
import inspect
import io
import os
import pickle
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

from zarr.abc.store import Store
from zarr.storage import ZipStore

from codecjar import _zarr_compat as compat
from codecjar._threads import run_coroutine
from codecjar.errors import ConfigError
from codecjar.stores.listing_cache import without_cached_listings

_MOST_OPEN = 64


class _Opened:
    """One recipe's store in this process, and how many requests are using it."""

    def __init__(self) -> None:
        self.store: Store | None = None
        self.opening = threading.Lock()
        self.users = 0
        self.retired = False


class _Registry:
    """The open stores, least recently used first. They outlive their handles, as tasks come one by one."""

    def __init__(self) -> None:
        self._entries: dict[bytes, _Opened] = {}
        self._lock = threading.Lock()
        self._inherited: list[Any] = []

    def forget(self) -> None:
        """Start afresh in a forked child. Keep the parent's stores, as collecting them would close them."""
        self._inherited.append(self._entries)
        self._entries, self._lock = {}, threading.Lock()

    def take(self, key: bytes) -> _Opened:
        with self._lock:
            entry = self._entries[key] = self._entries.pop(key) if key in self._entries else _Opened()
            entry.users += 1
            oldest = next(iter(self._entries)) if len(self._entries) > _MOST_OPEN else None
        if oldest is not None:
            self.close(oldest)
        return entry

    def give_back(self, entry: _Opened) -> None:
        with self._lock:
            entry.users -= 1
            unused = entry.retired and not entry.users
        if unused and entry.store is not None:
            entry.store.close()

    def close(self, key: bytes) -> None:
        """Close a store as soon as no request is using it."""
        with self._lock:
            if (entry := self._entries.pop(key, None)) is None:
                return
            entry.retired = True
            entry.users += 1
        self.give_back(entry)

    def close_all(self) -> None:
        for key in list(self._entries):
            self.close(key)


_registry = _Registry()
atexit.register(_registry.close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_registry.forget)


class ReopenStore(Store):
    """Makes a store that holds an open file, a lock or a connection picklable.

    It pickles as its recipe. Each process calls `opener(*args, **kwargs)` once, on first use, however many
    copies arrive, and a forked child calls it afresh. The store is closed by `close()`, at exit, or when 64
    others have been used since; the next use opens it again.

    Args:
        opener: Returns a zarr store. A top-level function or class that is safe to call again and again.
        args: Its positional arguments. Make paths absolute.
        kwargs: Its keyword arguments.
        read_only: Refuse writes, whatever the opened store allows.

    Raises:
        ConfigError: The recipe cannot be pickled.
    """

    __module__ = "codecjar"

    supports_writes = supports_deletes = supports_listing = True

    def __init__(
        self,
        opener: Callable[..., Any],
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        read_only: bool = False,
    ) -> None:
        super().__init__(read_only=read_only)
        if not callable(opener) or isinstance(args, str | bytes | os.PathLike):
            raise ConfigError("ReopenStore takes a function that opens a store, and a tuple of its arguments")
        self._recipe = opener, tuple(args), dict(sorted((kwargs or {}).items()))
        if (
            isinstance(opener, type)
            and issubclass(opener, ZipStore)
            and self._recipe[2].get("mode", "r") != "r"
        ):
            raise ConfigError("every process would open this zip for writing, and ruin it: pass mode='r'")
        self._key = _identity(self._recipe)

    def __getstate__(self) -> dict[str, Any]:
        opener, args, kwargs = self._recipe
        return {
            "opener": opener,
            "args": args,
            "kwargs": kwargs,
            "read_only": self.read_only,
            "key": self._key,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Store.__init__(self, read_only=state["read_only"])
        self._recipe = state["opener"], state["args"], state["kwargs"]
        self._key = state["key"]  # cloudpickle may have rebuilt an opener that `pickle` cannot name here

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReopenStore) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        opener, args, kwargs = self._recipe
        return f"ReopenStore({getattr(opener, '__qualname__', opener)}, {args!r}, {kwargs!r})"

    def with_read_only(self, read_only: bool = False) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        Store.__init__(twin, read_only=read_only)
        return twin

    def close(self) -> None:
        """Close what this process opened, for all its copies of this store."""
        _registry.close(self._key)
        super().close()

    @asynccontextmanager
    async def _store(self) -> AsyncIterator[Store]:
        entry = _registry.take(self._key)
        try:
            # In a thread, as the opener may block, or use zarr itself.
            store = (
                entry.store if entry.store is not None else await asyncio.to_thread(self._open_once, entry)
            )
            with without_cached_listings(store):
                yield store
        finally:
            _registry.give_back(entry)

    def _open_once(self, entry: _Opened) -> Store:
        with entry.opening:
            if entry.store is None:
                opener, args, kwargs = self._recipe
                store = opener(*args, **kwargs)
                store = run_coroutine(store) if inspect.iscoroutine(store) else store
                if not isinstance(store, Store):
                    raise ConfigError(
                        f"{self!r}: the opener must return a zarr store, not {type(store).__name__}"
                    )
                run_coroutine(compat.ensure_open(store))
                entry.store = store
            return entry.store

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        async with self._store() as store:
            if byte_range is not None:
                # zarr asks for parts of uncompressed chunks, and some stores, as tifffile's, have no ranges.
                with suppress(NotImplementedError):
                    return await store.get(key, prototype, byte_range)
            return compat.slice_byte_range(await store.get(key, prototype), byte_range)

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> Any:
        async with self._store() as store:
            return await store.get_partial_values(prototype, key_ranges)

    async def exists(self, key: str) -> bool:
        async with self._store() as store:
            return await store.exists(key)

    async def getsize(self, key: str) -> int:
        async with self._store() as store:
            return await store.getsize(key)

    async def set(self, key: str, value: Any) -> None:
        compat.check_writable(self)
        async with self._store() as store:
            await store.set(key, value)

    async def delete(self, key: str) -> None:
        compat.check_writable(self)
        async with self._store() as store:
            await store.delete(key)

    def list(self) -> AsyncIterator[str]:
        return self._listing(lambda store: store.list())

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        return self._listing(lambda store: store.list_prefix(prefix))

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return self._listing(lambda store: store.list_dir(prefix))

    async def _listing(self, names: Callable[[Store], AsyncIterator[str]]) -> AsyncIterator[str]:
        async with self._store() as store:
            async for name in names(store):
                yield name


def _identity(recipe: Any) -> bytes:
    """Return bytes that are the same for equal recipes."""
    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.fast = True  # without the memo, which depends on which equal objects are identical
    try:
        pickler.dump(recipe)
    except Exception as error:
        raise ConfigError(
            f"ReopenStore cannot pickle its opener or arguments ({error}): use a function from the top "
            "level of a module, and plain arguments"
        ) from error
    return hashlib.sha256(buffer.getvalue()).digest()
