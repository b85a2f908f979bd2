"""`StoreIO`: what the engine and the tools ask of a store.

Its methods are coroutines, so that one routine serves every store. Those of a folder and of memory never
suspend: they run to their end on whichever thread calls them, with no event loop.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any, TypeAlias, TypeVar

from codecjar._threads import run_in_parallel, run_in_thread
from codecjar.spec import BytesLike
from codecjar.stores import exit_stack

T = TypeVar("T")
StoreCoroutine: TypeAlias = Coroutine[Any, Any, T]


class ByteStream:
    """Bytes that are made a part at a time, afresh for each pass, so that a file never needs all at once."""

    def __init__(self, parts: Callable[[], Iterable[BytesLike]]) -> None:
        self._parts = parts

    def __iter__(self) -> Iterator[BytesLike]:
        return iter(self._parts())


Payload: TypeAlias = BytesLike | list[BytesLike] | ByteStream
"""Bytes to store, perhaps in parts, which a file can take without their being joined first."""
UpdateFunction: TypeAlias = Callable[[BytesLike | None], Payload | None]


def payload_to_bytes(payload: Payload) -> bytes:
    """Return a payload as bytes to keep: it may view the caller's array, or a far larger allocation."""
    return b"".join(payload) if isinstance(payload, list | ByteStream) else bytes(payload)


class ObjectChangedError(Exception):
    """A range could not be had from the version of a key that was opened. Open the key again."""

    def __init__(self, *, try_ranges: bool) -> None:
        super().__init__()
        self.try_ranges = try_ranges


class RangeReader(ABC):
    """One version of a key, to read ranges from until the routine that opened it ends.

    Attributes:
        size: Its length, if that is known.
        version: What the store calls this version, if it has versions.
    """

    size: int | None = None
    version: str | None = None

    @abstractmethod
    async def read(self, ranges: Sequence[tuple[int, int]]) -> list[BytesLike]:
        """Return the bytes from each start to its stop: fewer only if `size` says that there are no more."""


class Whole(RangeReader):
    """A key whose bytes are all at hand."""

    def __init__(self, data: BytesLike) -> None:
        self._data, self.size = memoryview(data), len(data)

    async def read(self, ranges: Sequence[tuple[int, int]]) -> list[BytesLike]:
        return [self._data[start:stop] for start, stop in ranges]


def prefix_or_suffix_range(size: int, length: int, *, at_start: bool) -> tuple[int, int]:
    return (0, min(length, size)) if at_start else (max(size - length, 0), size)


class StoreIO(ABC):
    """A store's bytes, for the length of one call.

    Attributes:
        is_direct: Nothing here suspends, and a request costs next to nothing.
    """

    is_direct: bool

    @abstractmethod
    async def get(self, keys: Sequence[str]) -> list[BytesLike | None]: ...

    @abstractmethod
    async def put(self, items: Sequence[tuple[str, Payload | None]]) -> None:
        """Replace keys whatever they hold, or delete those that are given `None`."""

    @abstractmethod
    async def update(self, key: str, change: UpdateFunction, nbytes: int | None) -> None:
        """Replace a key with a function of what it holds, which is `nbytes` of work and may run again."""

    async def put_metadata(self, key: str, data: BytesLike) -> None:
        """Replace a key of metadata, under `with_metadata_lock`."""
        await self.put([(key, data)])

    async def list_keys(self, prefix: str, most: int) -> list[str] | None:
        """Return the keys that begin with a prefix. `None` if that is impossible, or slower than `most`."""
        return None

    async def with_metadata_lock(self, prefix: str, routine: Callable[[], StoreCoroutine[T]]) -> T:
        """Run a routine that changes an array's metadata, alone if the store can see to that."""
        return await routine()

    def make_durable(self, prefix: str, *, with_contents: bool = False) -> None:  # noqa: B027
        """Get a node that zarr has written onto the disk, if these keys sync what they write."""

    async def open(self, key: str, length: int, *, at_start: bool) -> tuple[RangeReader, BytesLike] | None:
        """Open a key, and read `length` bytes at its start or its end."""
        return await self.open_whole(key, length, at_start=at_start)

    async def open_whole(
        self, key: str, length: int, *, at_start: bool
    ) -> tuple[RangeReader, BytesLike] | None:
        """Like `open`, with one request for all of it."""
        (data,) = await self.get([key])
        if data is None:
            return None
        start, stop = prefix_or_suffix_range(len(data), length, at_start=at_start)
        return Whole(data), memoryview(data)[start:stop]

    def reopen(self, key: str, version: str | None) -> RangeReader | None:
        """Open a key again with no request, where requests are dear."""
        return None

    @abstractmethod
    async def for_each(self, routine: Callable[[T], StoreCoroutine[None]], items: Iterable[T]) -> None:
        """Run a routine on every item, side by side. An error stops the rest. None outlives this."""

    @abstractmethod
    async def compute(self, function: Callable[[], T], nbytes: int | None) -> T:
        """Run blocking work on so many bytes, or on `None` if it may take any time."""

    def reserve_bytes(self, nbytes: int) -> AbstractAsyncContextManager[None]:
        """Wait until this many more bytes may be in flight."""
        return nullcontext()

    @abstractmethod
    def run(self, work: StoreCoroutine[T]) -> T:
        """Run a routine from a caller that blocks."""

    @abstractmethod
    def run_async(self, work: StoreCoroutine[T], *, run_inline: bool = False) -> Awaitable[T]:
        """Run a routine from an event loop. Unless it `run_inline`, it must not block that loop."""


class DirectStoreIO(StoreIO):
    """A store that is reached past zarr's own methods, in threads."""

    is_direct = True

    @abstractmethod
    def read(self, key: str) -> BytesLike | None: ...

    @abstractmethod
    def put_unless_kept(
        self, items: Sequence[tuple[str, Payload | None]], keep: Callable[[str], bool] | None
    ) -> list[str]:
        """Like `put`, but ask `keep` about each existing key under its lock. Return those that it kept."""

    def lock_metadata(self, prefix: str) -> None:
        """Take the lock on an array's metadata, until the enclosing scope ends."""

    async def get(self, keys: Sequence[str]) -> list[BytesLike | None]:
        return list(map(self.read, keys))

    async def put(self, items: Sequence[tuple[str, Payload | None]]) -> None:
        self.put_unless_kept(items, None)

    async def with_metadata_lock(self, prefix: str, routine: Callable[[], StoreCoroutine[T]]) -> T:
        def locked() -> T:
            self.lock_metadata(prefix)
            return self.run(routine())

        return exit_stack.run_in_scope(locked)

    async def for_each(self, routine: Callable[[T], StoreCoroutine[None]], items: Iterable[T]) -> None:
        run_in_parallel(lambda item: self.run(routine(item)), items)

    async def compute(self, function: Callable[[], T], nbytes: int | None) -> T:
        return function()

    def run(self, work: StoreCoroutine[T]) -> T:
        return exit_stack.run_in_scope(partial(_to_its_end, work))

    async def run_async(self, work: StoreCoroutine[T], *, run_inline: bool = False) -> T:
        try:
            return self.run(work) if run_inline else await run_in_thread(lambda: self.run(work))
        finally:
            work.close()


def _to_its_end(work: StoreCoroutine[T]) -> T:
    try:
        work.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise RuntimeError("a routine on a direct store has suspended")
