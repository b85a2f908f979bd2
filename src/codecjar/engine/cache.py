"""`Cache`: decoded chunks and shard indexes that were used lately, within a bound on their bytes."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from codecjar.spec import Array

SHARD_INDEX_ENTRY = -1
"""The number under which a shard's index is kept."""

_OVERHEAD = 400
"""The bytes that an entry takes beside its array's data."""


class CacheEntry(NamedTuple):
    """A chunk or an index. A chunk that isn't stored has no array; an index may have its shard's version."""

    array: Array | None
    version: str | None = None


class Cache:
    """Safe to share between threads. A forked child starts with it empty.

    Attributes:
        generation: Counts the writes. What was fetched before one must not be kept after it.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.generation = capacity, 0
        self._start_afresh()
        _caches.add(self)

    def _start_afresh(self) -> None:
        self._entries: OrderedDict[tuple[str, int], tuple[CacheEntry, int]] = OrderedDict()
        self._numbers: dict[str, set[int]] = {}
        self._size, self._lock = 0, threading.Lock()

    def get(self, wanted: Iterable[tuple[str, int]]) -> list[CacheEntry | None]:
        found: list[CacheEntry | None] = []
        with self._lock:
            for name in wanted:
                if (held := self._entries.get(name)) is not None:
                    self._entries.move_to_end(name)
                found.append(held and held[0])
        return found

    def put(self, items: Iterable[tuple[tuple[str, int], CacheEntry]], generation: int) -> None:
        """Keep entries whose bytes were fetched in that generation. Their arrays must be their own."""
        sized = [(name, entry, size) for name, entry in items if (size := _size(entry)) <= self.capacity]
        with self._lock:
            for name, entry, size in sized if generation == self.generation else ():
                self._remove(name)
                while self._entries and self._size + size > self.capacity:
                    self._remove(next(iter(self._entries)))
                self._numbers.setdefault(name[0], set()).add(name[1])
                self._entries[name], self._size = (entry, size), self._size + size

    def invalidate(self, keys: Iterable[str] | None = None) -> None:
        """Drop all that came from these keys, or from any."""
        with self._lock:
            self.generation += 1
            for key in list(self._numbers) if keys is None else keys:
                for number in list(self._numbers.get(key, ())):
                    self._remove((key, number))

    def _remove(self, name: tuple[str, int]) -> None:
        if (held := self._entries.pop(name, None)) is not None:
            self._size -= held[1]
            self._numbers[name[0]].discard(name[1])
            if not self._numbers[name[0]]:
                del self._numbers[name[0]]


def _size(entry: CacheEntry) -> int:
    if entry.array is None:
        return _OVERHEAD
    texts = sum(map(len, entry.array.flat)) + 48 * entry.array.size if entry.array.dtype.hasobject else 0
    return _OVERHEAD + entry.array.nbytes + texts


_caches: weakref.WeakSet[Cache] = weakref.WeakSet()


def _after_fork() -> None:
    for cache in _caches:  # another thread may have held the lock, in the middle of a change
        cache._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
