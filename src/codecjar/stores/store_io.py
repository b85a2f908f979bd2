"""`StoreIO`: what the engine and the tools ask of a store.

Its methods are coroutines, so that one routine serves every store. Those of a folder and of memory never
suspend: they run to their end on whichever thread calls them, with no event loop.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any, TypeAlias, TypeVar

from codecjar._threads import in_parallel, offload
from codecjar.spec import BytesLike
from codecjar.stores import exit_stack

T = TypeVar("T")
Work: TypeAlias = Coroutine[Any, Any, T]


class Stream:
    """Bytes that are made a part at a time, afresh for each pass, so that a file never needs all at once."""

    def __init__(self, parts: Callable[[], Iterable[BytesLike]]) -> None:
        self._parts = parts

    def __iter__(self) -> Iterator[BytesLike]:
        return iter(self._parts())


Payload: TypeAlias = BytesLike | list[BytesLike] | Stream
"""Bytes to store, perhaps in parts, which a file can take without their being joined first."""
Change: TypeAlias = Callable[[BytesLike | None], Payload | None]


def own_bytes(payload: Payload) -> bytes:
    """Return a payload as bytes to keep: it may view the caller's array, or a far larger allocation."""
    return b"".join(payload) if isinstance(payload, list | Stream) else bytes(payload)


class Changed(Exception):
    """A range could not be had from the version of a key that was opened. Open the key again."""

    def __init__(self, *, try_ranges: bool) -> None:
        super().__init__()
        self.try_ranges = try_ranges


class Opened(ABC):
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


class Whole(Opened):
    """A key whose bytes are all at hand."""

    def __init__(self, data: BytesLike) -> None:
        self._data, self.size = memoryview(data), len(data)

    async def read(self, ranges: Sequence[tuple[int, int]]) -> list[BytesLike]:
        return [self._data[start:stop] for start, stop in ranges]


def end_range(size: int, length: int, *, at_start: bool) -> tuple[int, int]:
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
    async def update(self, key: str, change: Change, nbytes: int | None) -> None:
        """Replace a key with a function of what it holds, which is `nbytes` of work and may run again."""

    async def rewrite(self, key: str, data: BytesLike) -> None:
        """Replace a key of metadata, under `exclusively`."""
        await self.put([(key, data)])

    async def listing(self, prefix: str, most: int) -> list[str] | None:
        """Return the keys that begin with a prefix. `None` if that is impossible, or slower than `most`."""
        return None

    async def exclusively(self, prefix: str, routine: Callable[[], Work[T]]) -> T:
        """Run a routine that changes an array's metadata, alone if the store can see to that."""
        return await routine()

    def make_durable(self, prefix: str, *, with_contents: bool = False) -> None:  # noqa: B027
        """Get a node that zarr has written onto the disk, if these keys sync what they write."""

    async def open(self, key: str, length: int, *, at_start: bool) -> tuple[Opened, BytesLike] | None:
        """Open a key, and read `length` bytes at its start or its end."""
        return await self.open_whole(key, length, at_start=at_start)

    async def open_whole(self, key: str, length: int, *, at_start: bool) -> tuple[Opened, BytesLike] | None:
        """Like `open`, with one request for all of it."""
        (data,) = await self.get([key])
        if data is None:
            return None
        start, stop = end_range(len(data), length, at_start=at_start)
        return Whole(data), memoryview(data)[start:stop]

    def reopen(self, key: str, version: str | None) -> Opened | None:
        """Open a key again with no request, where requests are dear."""
        return None

    @abstractmethod
    async def each(self, routine: Callable[[T], Work[None]], items: Iterable[T]) -> None:
        """Run a routine on every item, side by side. An error stops the rest. None outlives this."""

    @abstractmethod
    async def compute(self, function: Callable[[], T], nbytes: int | None) -> T:
        """Run blocking work on so many bytes, or on `None` if it may take any time."""

    def holding(self, nbytes: int) -> AbstractAsyncContextManager[None]:
        """Wait until this many more bytes may be in flight."""
        return nullcontext()

    @abstractmethod
    def run(self, work: Work[T]) -> T:
        """Run a routine from a caller that blocks."""

    @abstractmethod
    def run_async(self, work: Work[T], *, is_brief: bool = False) -> Awaitable[T]:
        """Run a routine from an event loop. Unless it `is_brief`, it must not block that loop."""


class DirectStoreIO(StoreIO):
    """A store that is reached past zarr's own methods, in threads."""

    is_direct = True

    @abstractmethod
    def read(self, key: str) -> BytesLike | None: ...

    @abstractmethod
    def replace_unless(
        self, items: Sequence[tuple[str, Payload | None]], keep: Callable[[str], bool] | None
    ) -> list[str]:
        """Like `put`, but ask `keep` about each existing key under its lock. Return those that it kept."""

    def exclude_others(self, prefix: str) -> None:
        """Take the lock on an array's metadata, until the enclosing scope ends."""

    async def get(self, keys: Sequence[str]) -> list[BytesLike | None]:
        return list(map(self.read, keys))

    async def put(self, items: Sequence[tuple[str, Payload | None]]) -> None:
        self.replace_unless(items, None)

    async def exclusively(self, prefix: str, routine: Callable[[], Work[T]]) -> T:
        def locked() -> T:
            self.exclude_others(prefix)
            return self.run(routine())

        return exit_stack.scope(locked)

    async def each(self, routine: Callable[[T], Work[None]], items: Iterable[T]) -> None:
        in_parallel(lambda item: self.run(routine(item)), items)

    async def compute(self, function: Callable[[], T], nbytes: int | None) -> T:
        return function()

    def run(self, work: Work[T]) -> T:
        return exit_stack.scope(partial(_to_its_end, work))

    async def run_async(self, work: Work[T], *, is_brief: bool = False) -> T:
        try:
            return self.run(work) if is_brief else await offload(lambda: self.run(work))
        finally:
            work.close()


def _to_its_end(work: Work[T]) -> T:
    try:
        work.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise RuntimeError("a routine on a direct store has suspended")
