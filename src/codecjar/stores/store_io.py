"""`StoreIO`, the interface through which the engine and the tools read and write a store.

Its methods are coroutines, so that the code that reads or writes chunks is written once for every store.
There are two families of implementation:

- A `DirectStoreIO` bypasses the store's async methods, and uses its files or its dict directly. Its
  coroutines never suspend: they run to their end on whichever thread calls them, with no event loop.
  Concurrency comes from threads.
- A `RemoteStoreIO` awaits the store's own methods on an event loop.

A caller builds a coroutine out of the methods of one `StoreIO`, and passes it to `run` or `run_async` of the
same `StoreIO`, which know how to drive it. A parameter named `work` is such a coroutine, and one named
`routine` is a function that returns one.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from codecjar._threads import run_in_parallel, run_in_thread
from codecjar.spec import BytesLike
from codecjar.stores import exit_stack

T = TypeVar("T")
StoreCoroutine: TypeAlias = Coroutine[Any, Any, T]
"""A coroutine that awaits only the methods of a `StoreIO` and of its readers, and returns a `T`."""


class ByteStream:
    """Bytes that are produced a part at a time, so that a large file need not be in memory all at once.

    Args:
        make_parts: Returns the parts. It is called anew for each iteration over the stream.
    """

    def __init__(self, make_parts: Callable[[], Iterable[BytesLike]]) -> None:
        self._make_parts = make_parts

    def __iter__(self) -> Iterator[BytesLike]:
        return iter(self._make_parts())


Payload: TypeAlias = BytesLike | list[BytesLike] | ByteStream
"""The bytes of one object to store. If they are in parts, a local file is written without joining them."""
UpdateFunction: TypeAlias = Callable[[BytesLike | None], Payload | None]
"""Takes an object's old bytes, or `None` if it is missing. Returns its new bytes, or `None` to delete it."""


def payload_to_bytes(payload: Payload) -> bytes:
    """Return a payload as `bytes`, which a store can safely keep.

    The payload itself may be a view of the caller's array, or of a far larger allocation.
    """
    return b"".join(payload) if isinstance(payload, list | ByteStream) else bytes(payload)


class ObjectChangedError(OSError):
    """A byte range could not be read from the version of an object that was opened, so open it again.

    Attributes:
        try_ranges: Whether to request ranges again. If false, the store may be unable to serve them, and the
            caller should read the whole object.
    """

    def __init__(self, *, try_ranges: bool) -> None:
        super().__init__()
        self.try_ranges = try_ranges


class ObjectPart(NamedTuple):
    """A range of an object's bytes, with the object's version and size if the store tells them."""

    data: BytesLike
    version: str | None = None
    size: int | None = None


class RangeReader(ABC):
    """Reads byte ranges of one object. It can be used until the coroutine that opened it ends.

    Attributes:
        size: The object's size in bytes, if that is known.
        version: The store's name for this version of the object, such as an ETag, if it has one.
    """

    size: int | None = None
    version: str | None = None

    @abstractmethod
    async def read(self, ranges: Sequence[tuple[int, int]]) -> list[BytesLike]:
        """Return the bytes of each (start, stop) range. A result is short only if the range ends past `size`.

        Raises:
            ObjectChangedError: The object seems to have changed since it was opened.
        """


class InMemoryRangeReader(RangeReader):
    """Serves ranges of an object that has already been read in full."""

    def __init__(self, data: BytesLike) -> None:
        self._data = memoryview(data)
        self.size = len(data)

    async def read(self, ranges: Sequence[tuple[int, int]]) -> list[BytesLike]:
        return [self._data[start:stop] for start, stop in ranges]


def prefix_or_suffix_range(size: int, length: int, *, at_start: bool) -> tuple[int, int]:
    """Return the start and stop of the first or the last `length` bytes of an object of `size` bytes."""
    return (0, min(length, size)) if at_start else (max(size - length, 0), size)


class StoreIO(ABC):
    """Reads and writes the objects of one store. An instance serves one call, such as one read of an array.

    Attributes:
        is_direct: Whether this is a `DirectStoreIO`, whose coroutines never suspend and whose requests have
            next to no latency.
        has_versions: Whether `get_part` gives the version and the size of the object.
    """

    is_direct: bool
    has_versions = False

    @abstractmethod
    async def get(self, keys: Sequence[str]) -> list[BytesLike | None]:
        """Return the object under each key, or `None` where there is none."""

    @abstractmethod
    async def put(self, items: Sequence[tuple[str, Payload | None]]) -> None:
        """Store each payload under its key, whatever was there. A payload of `None` deletes the key."""

    @abstractmethod
    async def update(self, key: str, change: UpdateFunction, nbytes: int | None) -> None:
        """Read an object, pass it to `change` and store the result, under a lock if the store has locks.

        `change` may be called again if another writer gets in between. `nbytes` is as for `compute`.
        """

    async def get_part(self, key: str, start: int, stop: int) -> ObjectPart | None:
        """Request a range of an object. The result is `None` if the object is missing.

        The reply is short if the object ends sooner, and empty if the store refuses the range. A store that
        ignores ranges, as this default does, replies with the whole object.
        """
        (data,) = await self.get([key])
        return None if data is None else ObjectPart(data)

    async def put_metadata(self, key: str, data: BytesLike) -> None:
        """Store a metadata document. Call this only within `with_metadata_lock`."""
        await self.put([(key, data)])

    async def list_keys(self, prefix: str, max_keys: int) -> list[str] | None:
        """Return the full keys that begin with a prefix.

        The result is `None` if the store cannot list, or gives up on finding more than `max_keys` keys.
        """
        return None

    async def with_metadata_lock(self, prefix: str, routine: Callable[[], StoreCoroutine[T]]) -> T:
        """Run a routine that changes the metadata of the array at `prefix`, under a lock if possible."""
        return await routine()

    def make_durable(self, prefix: str, *, with_contents: bool = False) -> None:  # noqa: B027
        """Sync to the disk the metadata that zarr has written for the array or group at `prefix`.

        `with_contents` also syncs every file below it. This does nothing except in a `LocalStoreIO` that was
        made with `sync=True`.
        """

    async def open(self, key: str, length: int, *, at_start: bool) -> tuple[RangeReader, BytesLike] | None:
        """Open an object, and read its first or last `length` bytes, such as a shard index.

        Returns:
            A reader and those bytes, which are fewer if the object is shorter. `None` if it is missing.
        """
        return await self.open_whole(key, length, at_start=at_start)

    async def open_whole(
        self, key: str, length: int, *, at_start: bool
    ) -> tuple[RangeReader, BytesLike] | None:
        """Like `open`, but read the whole object with one request, and serve its ranges from memory."""
        (data,) = await self.get([key])
        if data is None:
            return None
        start, stop = prefix_or_suffix_range(len(data), length, at_start=at_start)
        return InMemoryRangeReader(data), memoryview(data)[start:stop]

    def reopen(self, key: str, version: str | None) -> RangeReader | None:
        """Return a reader for an object that was opened earlier, without making a request.

        Only a remote store that serves byte ranges can do this. Otherwise the result is `None`, and the
        caller must use `open`.
        """
        return None

    @abstractmethod
    async def for_each(self, routine: Callable[[T], StoreCoroutine[None]], items: Iterable[T]) -> None:
        """Run a routine on every item, concurrently.

        After an error, no further item is started. No routine is still running when this returns or raises.
        """

    @abstractmethod
    async def compute(self, function: Callable[[], T], nbytes: int | None) -> T:
        """Call a blocking function, such as a decoder, in a thread if it would hold up an event loop.

        `nbytes` estimates how long the call takes, as the amount of data that it works on. `None` means that
        there is no estimate, so the call is treated as slow.
        """

    def reserve_bytes(self, nbytes: int) -> AbstractAsyncContextManager[None]:
        """Return a context manager that bounds memory: it waits until `nbytes` more may be in flight."""
        return nullcontext()

    @abstractmethod
    def run(self, work: StoreCoroutine[T]) -> T:
        """Run a coroutine from blocking code, and return its result."""

    @abstractmethod
    def run_async(self, work: StoreCoroutine[T], *, run_inline: bool = False) -> Awaitable[T]:
        """Run a coroutine from an event loop without blocking that loop, unless `run_inline` allows it to."""


class DirectStoreIO(StoreIO):
    """I/O that bypasses the store's async methods. It blocks, and works in parallel by using threads."""

    is_direct = True

    @abstractmethod
    def read(self, key: str) -> BytesLike | None:
        """Return the object under a key, or `None` if there is none."""

    @abstractmethod
    def put_unless_kept(
        self, items: Sequence[tuple[str, Payload | None]], keep: Callable[[str], bool] | None
    ) -> list[str]:
        """Like `put`, but leave alone each existing object for whose key `keep` returns true.

        `keep` is called while that object is locked. The result lists the keys that were left alone.
        """

    def lock_metadata(self, prefix: str) -> None:
        """Lock the metadata of the array at `prefix`, until the enclosing scope of `exit_stack` ends."""

    async def get(self, keys: Sequence[str]) -> list[BytesLike | None]:
        return list(map(self.read, keys))

    async def put(self, items: Sequence[tuple[str, Payload | None]]) -> None:
        self.put_unless_kept(items, keep=None)

    async def with_metadata_lock(self, prefix: str, routine: Callable[[], StoreCoroutine[T]]) -> T:
        def run_locked() -> T:
            self.lock_metadata(prefix)
            return self.run(routine())

        return exit_stack.run_in_scope(run_locked)

    async def for_each(self, routine: Callable[[T], StoreCoroutine[None]], items: Iterable[T]) -> None:
        run_in_parallel(lambda item: self.run(routine(item)), items)

    async def compute(self, function: Callable[[], T], nbytes: int | None) -> T:
        return function()

    def run(self, work: StoreCoroutine[T]) -> T:
        return exit_stack.run_in_scope(partial(_run_without_event_loop, work))

    async def run_async(self, work: StoreCoroutine[T], *, run_inline: bool = False) -> T:
        try:
            return self.run(work) if run_inline else await run_in_thread(lambda: self.run(work))
        finally:
            work.close()  # If the work never started, Python would warn that it was never awaited.


def _run_without_event_loop(work: StoreCoroutine[T]) -> T:
    """Run a coroutine that never suspends. Its first step is also its last, and delivers its result."""
    try:
        work.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("a coroutine that runs on a DirectStoreIO has suspended, but it has no event loop")
