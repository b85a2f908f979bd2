"""`ReopenStore`: a store that pickles as the recipe for opening it.

A *recipe* is a function that opens a store, with its arguments. A `ReopenStore` holds only the recipe. The
opened stores are kept in one registry for each process, so that all copies of a `ReopenStore` share them.
"""

import asyncio
import atexit
import builtins
import hashlib
import inspect
import io
import os
import pickle
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple, Self, TypedDict

from zarr.abc.store import ByteRequest, Store
from zarr.storage import ZipStore

from codecjar import _zarr_compat as compat
from codecjar._backports import interrupt_safe
from codecjar._threads import run_coroutine
from codecjar.errors import ConfigError
from codecjar.stores.listing_cache import without_cached_listings

_MAX_OPEN_STORES = 64


class _Recipe(NamedTuple):
    opener: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]


class _PickleState(TypedDict):
    """A pickled `ReopenStore`. `key` is the hash of its recipe, and so its key in the registry."""

    opener: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    read_only: bool
    key: bytes


class _Entry:
    """The store that one recipe has opened in this process.

    Attributes:
        store: The store, or `None` until a request has opened it.
        open_lock: Held while the store is being opened, so that it is opened only once.
        users: How many requests are using the store.
        is_evicted: The entry has left the registry, so its last user must close the store.
    """

    def __init__(self) -> None:
        self.store: Store | None = None
        self.open_lock = interrupt_safe(threading.Lock())
        self.users = 0
        self.is_evicted = False


class _Registry:
    """The open stores, by the hash of their recipes, least recently used first.

    A store stays open after its last `ReopenStore` is gone, as a worker's next task brings another copy.
    """

    def __init__(self) -> None:
        self._entries: dict[bytes, _Entry] = {}
        self._lock = interrupt_safe(threading.Lock())
        self._inherited: list[dict[bytes, _Entry]] = []  # only keeps a parent process's stores alive

    def reset_after_fork(self) -> None:
        """Start afresh in a forked child. Keep the parent's stores, as collecting them would close them."""
        self._inherited.append(self._entries)
        self._entries = {}
        self._lock = interrupt_safe(threading.Lock())

    def acquire(self, key: bytes) -> _Entry:
        """Return the entry for a recipe. Its store stays open until the caller has called `release`."""
        with self._lock:
            entry = self._entries.pop(key) if key in self._entries else _Entry()
            self._entries[key] = entry  # at the end, as the most recently used
            entry.users += 1
            oldest = next(iter(self._entries)) if len(self._entries) > _MAX_OPEN_STORES else None
        if oldest is not None:
            self.close(oldest)
        return entry

    def release(self, entry: _Entry) -> None:
        with self._lock:
            entry.users -= 1
            should_close = entry.is_evicted and not entry.users
        if should_close and entry.store is not None:
            entry.store.close()

    def close(self, key: bytes) -> None:
        """Close a store as soon as no request is using it."""
        with self._lock:
            if (entry := self._entries.pop(key, None)) is None:
                return
            entry.is_evicted = True
            entry.users += 1  # count as a user, so that `release` closes the store if there is no other
        self.release(entry)

    def close_all(self) -> None:
        for key in list(self._entries):
            self.close(key)


_registry = _Registry()
atexit.register(_registry.close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_registry.reset_after_fork)


class ReopenStore(Store):
    """A picklable wrapper for a store that holds an open file, a lock or a connection.

    Only `opener` and its arguments are pickled. Each process calls `opener(*args, **kwargs)` once, on first
    use, however many copies of the wrapper it receives. A forked child calls it afresh. The opened store is
    closed by `close()`, at exit, or when 64 others have been used since. The next use opens it again.

    The methods are those of `zarr.abc.store.Store`, and they forward to the opened store.

    Args:
        opener: Returns a zarr store. It must be a top-level function or class that is safe to call
            repeatedly, and it may be async.
        args: The positional arguments of `opener`. Make paths absolute.
        kwargs: The keyword arguments of `opener`.
        read_only: Refuse writes, whatever the opened store allows.

    Raises:
        ConfigError: `opener` or its arguments cannot be pickled, or would open a zip file for writing.

    Examples:
        >>> import os, pickle
        >>> import numpy as np
        >>> from zarr.storage import ZipStore
        >>> import codecjar as cj
        >>> with ZipStore("data.zip", mode="w") as archive:
        ...     _ = cj.create_array(archive, data=np.arange(4))
        >>> store = cj.ReopenStore(ZipStore, (os.path.abspath("data.zip"),), {"mode": "r"}, read_only=True)
        >>> cj.open_array(pickle.loads(pickle.dumps(store)), mode="r")[...].tolist()
        [0, 1, 2, 3]
        >>> store.close()
    """

    __module__ = "codecjar"

    supports_writes = supports_deletes = supports_listing = True

    def __init__(
        self,
        opener: Callable[..., object],
        args: Iterable[object] = (),
        kwargs: Mapping[str, object] | None = None,
        *,
        read_only: bool = False,
    ) -> None:
        super().__init__(read_only=read_only)
        if not callable(opener) or isinstance(args, str | bytes | os.PathLike):
            raise ConfigError("ReopenStore takes a function that opens a store, and a tuple of its arguments")
        self._recipe = _Recipe(opener, tuple(args), dict(sorted((kwargs or {}).items())))
        opens_zip = isinstance(opener, type) and issubclass(opener, ZipStore)
        if opens_zip and self._recipe.kwargs.get("mode", "r") != "r":
            raise ConfigError("every process would open this zip for writing, and ruin it: pass mode='r'")
        self._key = _hash_recipe(self._recipe)

    def __getstate__(self) -> _PickleState:
        opener, args, kwargs = self._recipe
        return {
            "opener": opener,
            "args": args,
            "kwargs": kwargs,
            "read_only": self.read_only,
            "key": self._key,
        }

    def __setstate__(self, state: _PickleState) -> None:
        Store.__init__(self, read_only=state["read_only"])
        self._recipe = _Recipe(state["opener"], state["args"], state["kwargs"])
        # The hash is not computed again: cloudpickle may have rebuilt an opener that `pickle` cannot name.
        self._key = state["key"]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReopenStore) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        opener, args, kwargs = self._recipe
        return f"ReopenStore({getattr(opener, '__qualname__', opener)}, {args!r}, {kwargs!r})"

    def with_read_only(self, read_only: bool = False) -> Self:
        """Return a copy that refuses writes, or allows them. Both share the opened store."""
        result = object.__new__(type(self))
        vars(result).update(vars(self))
        Store.__init__(result, read_only=read_only)
        return result

    def close(self) -> None:
        """Close the store that this process has opened, for all copies of this wrapper in the process."""
        _registry.close(self._key)
        super().close()

    @asynccontextmanager
    async def _store(self) -> AsyncIterator[Store]:
        """Yield the opened store, and keep it open for the duration of one request."""
        entry = _registry.acquire(self._key)
        try:
            store = entry.store
            if store is None:  # Open it in a thread, as the opener may block, or use zarr itself.
                store = await asyncio.to_thread(self._open_once, entry)
            # A stale listing in fsspec's cache would hide the keys that other processes have added.
            with without_cached_listings(store):
                yield store
        finally:
            _registry.release(entry)

    def _open_once(self, entry: _Entry) -> Store:
        with entry.open_lock:
            if entry.store is None:
                opener, args, kwargs = self._recipe
                store = opener(*args, **kwargs)
                if inspect.iscoroutine(store):
                    store = run_coroutine(store)
                if not isinstance(store, Store):
                    raise ConfigError(
                        f"{self!r}: the opener must return a zarr store, not {type(store).__name__}"
                    )
                run_coroutine(compat.ensure_open(store))
                entry.store = store
            return entry.store

    async def get(
        self, key: str, prototype: compat.BufferPrototype, byte_range: ByteRequest | None = None
    ) -> compat.Buffer | None:
        async with self._store() as store:
            if byte_range is not None:
                # zarr asks for parts of uncompressed chunks, but some stores, such as tifffile's, cannot
                # read a range. For those, read the whole value and slice it.
                with suppress(NotImplementedError):
                    return await store.get(key, prototype, byte_range)
            return compat.slice_byte_range(await store.get(key, prototype), byte_range)

    async def get_partial_values(
        self, prototype: compat.BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> builtins.list[compat.Buffer | None]:
        async with self._store() as store:
            return await store.get_partial_values(prototype, key_ranges)

    async def exists(self, key: str) -> bool:
        async with self._store() as store:
            return await store.exists(key)

    async def getsize(self, key: str) -> int:
        async with self._store() as store:
            return await store.getsize(key)

    async def set(self, key: str, value: compat.Buffer) -> None:
        compat.check_writable(self)
        async with self._store() as store:
            await store.set(key, value)

    async def delete(self, key: str) -> None:
        compat.check_writable(self)
        async with self._store() as store:
            await store.delete(key)

    def list(self) -> AsyncIterator[str]:
        return self._iter_listing(lambda store: store.list())

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        return self._iter_listing(lambda store: store.list_prefix(prefix))

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return self._iter_listing(lambda store: store.list_dir(prefix))

    async def _iter_listing(self, list_names: Callable[[Store], AsyncIterator[str]]) -> AsyncIterator[str]:
        async with self._store() as store:
            async for name in list_names(store):
                yield name


def _hash_recipe(recipe: _Recipe) -> bytes:
    """Return a hash that is the same for equal recipes, or raise if the recipe cannot be pickled."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    # Turn off pickle's memo. It writes a repeated object as a back-reference, so `(a, a)` and
    # `(a, copy_of_a)` would get different hashes.
    pickler.fast = True
    try:
        pickler.dump(tuple(recipe))  # A plain tuple, so that the hash does not depend on the class's name.
    except Exception as error:
        raise ConfigError(
            f"ReopenStore cannot pickle its opener or arguments ({error}): use a function from the top "
            "level of a module, and plain arguments"
        ) from error
    return hashlib.sha256(buffer.getvalue()).digest()
