"""`Cache`: recently used decoded chunks and shard indexes, up to a limit on their total size."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from codecjar._backports import interrupt_safe
from codecjar.spec import Array

CacheKey: TypeAlias = tuple[str, int]
"""The key of a stored object, and the number of a chunk within that object."""

SHARD_INDEX_ENTRY = -1
"""Takes the place of the chunk number in the `CacheKey` of a shard's index."""

_ENTRY_OVERHEAD_BYTES = 400
"""An estimate of the memory that an entry takes apart from its array's data."""
_STRING_OVERHEAD_BYTES = 48
"""An estimate of the memory that a variable-length element takes apart from its contents."""


class CacheEntry(NamedTuple):
    """A decoded chunk or shard index.

    Attributes:
        array: The chunk or the index. `None` records that the chunk isn't stored.
        version: For an index, the version of its shard, if the store has versions.
    """

    array: Array | None
    version: str | None = None


class Cache:
    """A least-recently-used cache that threads can share. In a forked child it starts out empty.

    Attributes:
        capacity: The limit on the total size of the entries, in bytes.
        generation: Counts the calls of `invalidate`. A reader notes it before fetching and passes it to
            `put`, so that data that was fetched before a write is not cached after that write.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.generation = 0
        self._reset()
        _caches.add(self)

    def _reset(self) -> None:
        # Each entry with its size in bytes, the least recently used first.
        self._entries: OrderedDict[CacheKey, tuple[CacheEntry, int]] = OrderedDict()
        # The chunk numbers that are cached for each stored object, so that `invalidate` needs no search.
        self._chunk_numbers: dict[str, set[int]] = {}
        self._total_bytes = 0
        self._lock = interrupt_safe(threading.Lock())

    def get(self, cache_keys: Iterable[CacheKey]) -> list[CacheEntry | None]:
        """Return the entry for each key, or `None` where the cache has none."""
        entries: list[CacheEntry | None] = []
        with self._lock:
            for cache_key in cache_keys:
                entry = None
                if (sized_entry := self._entries.get(cache_key)) is not None:
                    self._entries.move_to_end(cache_key)
                    entry, _ = sized_entry
                entries.append(entry)
        return entries

    def put(self, items: Iterable[tuple[CacheKey, CacheEntry]], generation: int) -> None:
        """Add entries, unless the cache has been invalidated since they were fetched in `generation`.

        The cache keeps the arrays as they are, so they must not share memory with anything else.
        """
        sized_items = [
            (cache_key, entry, nbytes)
            for cache_key, entry in items
            if (nbytes := _entry_bytes(entry)) <= self.capacity
        ]
        with self._lock:
            if generation != self.generation:
                return
            for cache_key, entry, nbytes in sized_items:
                self._remove(cache_key)
                while self._entries and self._total_bytes + nbytes > self.capacity:
                    self._remove(next(iter(self._entries)))
                store_key, chunk_number = cache_key
                self._chunk_numbers.setdefault(store_key, set()).add(chunk_number)
                self._entries[cache_key] = entry, nbytes
                self._total_bytes += nbytes

    def invalidate(self, store_keys: Iterable[str] | None = None) -> None:
        """Drop the entries that came from these stored objects, or all entries if none are given."""
        with self._lock:
            self.generation += 1
            if store_keys is None:
                store_keys = list(self._chunk_numbers)
            for store_key in store_keys:
                for chunk_number in list(self._chunk_numbers.get(store_key, ())):
                    self._remove((store_key, chunk_number))

    def _remove(self, cache_key: CacheKey) -> None:
        if (sized_entry := self._entries.pop(cache_key, None)) is not None:
            _, nbytes = sized_entry
            self._total_bytes -= nbytes
            store_key, chunk_number = cache_key
            self._chunk_numbers[store_key].discard(chunk_number)
            if not self._chunk_numbers[store_key]:
                del self._chunk_numbers[store_key]


def _entry_bytes(entry: CacheEntry) -> int:
    array = entry.array
    if array is None:
        return _ENTRY_OVERHEAD_BYTES
    nbytes = _ENTRY_OVERHEAD_BYTES + array.nbytes
    if array.dtype.hasobject:  # `array.nbytes` leaves out the strings themselves
        nbytes += sum(map(len, array.flat)) + _STRING_OVERHEAD_BYTES * array.size
    return nbytes


_caches: weakref.WeakSet[Cache] = weakref.WeakSet()


def _reset_caches_after_fork() -> None:
    # Another thread of the parent may have held a cache's lock, in the middle of a change.
    for cache in _caches:
        cache._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_caches_after_fork)
