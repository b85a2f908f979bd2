"""I/O on any zarr store through the store's own async methods, for stores whose requests may be slow.

The coroutines run on an event loop. Many requests are in flight at once, while threads encode and decode.
There are no locks: of two writers of the same object, the later one wins.
"""

import asyncio
import glob
import itertools
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Protocol, TypeVar

import zarr
from zarr.abc.store import ByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.storage import FsspecStore

from codecjar import _zarr_compat as compat
from codecjar._threads import JobStopped, await_shielded, run_in_thread
from codecjar.spec import BytesLike
from codecjar.stores.interrupts import call_interruptibly, cancel_on_interrupt
from codecjar.stores.listing_cache import clear_listing_cache, without_cached_listings
from codecjar.stores.store_io import (
    ObjectChangedError,
    ObjectPart,
    Payload,
    RangeReader,
    StoreCoroutine,
    StoreIO,
    UpdateFunction,
    payload_to_bytes,
)

T = TypeVar("T")

_ZARR_DEFAULT_CONCURRENCY = 10
_DEFAULT_CONCURRENCY = 64
"""The limit on concurrent requests while zarr's setting `async.concurrency` is at its default."""
_UNLIMITED_CONCURRENCY = 1000
"""The limit on concurrent requests when `async.concurrency` asks for no limit."""
_MAX_BYTES_IN_FLIGHT = 128 << 20
"""The limit for `reserve_bytes`: the decoded size of all chunks that one call is fetching or storing."""
_MAX_INLINE_BYTES = 1 << 16
"""Less than this is encoded or decoded on the event loop, which is quicker than handing it to a thread."""
_RANGE_ERROR_PATTERN = re.compile(
    r"\b(range|InvalidRange|416|non-partial|requested \d+\.\.\d+)\b", re.IGNORECASE
)


class AsyncStore(Protocol):
    """The methods of a zarr store that reading and writing need."""

    async def get(
        self, key: str, prototype: compat.BufferPrototype, byte_range: ByteRequest | None = None
    ) -> compat.Buffer | None: ...

    async def set(self, key: str, value: compat.Buffer) -> None: ...

    async def delete(self, key: str) -> None: ...


class RemoteStoreIO(StoreIO):
    """I/O through a store's async methods, with limits on the requests and on the bytes in flight.

    An instance serves one call. Once that call is cancelled, or its outermost `for_each` has failed, the
    instance is stopped for good: every further request raises `JobStopped`.

    Args:
        store: A zarr store, or another object with its `get`, `set` and `delete`.
        has_ranges: Whether to request byte ranges. It is switched off if the store ignores them.
    """

    is_direct = False

    def __init__(self, store: AsyncStore, *, has_ranges: bool = True) -> None:
        self._store = store
        self._has_ranges = has_ranges
        concurrency = zarr.config.get("async.concurrency")
        if concurrency == _ZARR_DEFAULT_CONCURRENCY:
            concurrency = _DEFAULT_CONCURRENCY
        self._max_requests = concurrency or _UNLIMITED_CONCURRENCY
        self._request_slots = asyncio.Semaphore(self._max_requests)
        # These three attributes are the state of `reserve_bytes`.
        self._available_bytes = _MAX_BYTES_IN_FLIGHT
        self._bytes_released = asyncio.Event()
        self._reservation_count = 0
        self._for_each_depth = 0
        self._is_stopped = False

    async def get(self, keys: Sequence[str]) -> list[BytesLike | None]:
        return await gather([self._get(key) for key in keys])

    async def put(self, items: Sequence[tuple[str, Payload | None]]) -> None:
        await gather([self._put(key, data) for key, data in items])

    async def update(self, key: str, change: UpdateFunction, nbytes: int | None) -> None:
        old_data = await self._get(key)
        await self._put(key, await self.compute(lambda: change(old_data), nbytes))

    async def list_keys(self, prefix: str, max_keys: int) -> list[str] | None:
        if not isinstance(self._store, Store) or not self._store.supports_listing:
            return None
        keys = []
        with without_cached_listings(self._store):
            async for key in self._store.list_prefix(prefix):
                keys.append(key)
                if len(keys) > max_keys:
                    return None
        return keys

    async def open(self, key: str, length: int, *, at_start: bool) -> tuple[RangeReader, BytesLike] | None:
        if self._has_ranges:
            byte_range = RangeByteRequest(0, length) if at_start else SuffixByteRequest(length)
            data = await self._get_range_or_empty(key, byte_range)
            if data is None:
                return None
            if len(data) == length:
                return RemoteRangeReader(self, key, version=None), data
            # Too many bytes mean that the server ignores ranges, so stop asking for them. With too few, the
            # object may be truncated. In either case, read the whole object.
            server_ignores_ranges = len(data) > length
            self._has_ranges = not server_ignores_ranges
        return await self.open_whole(key, length, at_start=at_start)

    async def get_part(self, key: str, start: int, stop: int) -> ObjectPart | None:
        data = await self._get_range_or_empty(key, RangeByteRequest(start, stop)) if self._has_ranges else b""
        return None if data is None else ObjectPart(data)

    def reopen(self, key: str, version: str | None) -> RangeReader | None:
        return RemoteRangeReader(self, key, version) if self._has_ranges else None

    async def get_range(self, key: str, start: int, stop: int, version: str | None) -> BytesLike:
        """Return the bytes of an object from `start` to `stop`.

        `version` is the ETag that the object had when it was opened. zarr's store interface has no ETags, so
        only the subclass `ObjectStoreIO` checks it.

        Raises:
            ObjectChangedError: The object has gone, or the store did not return exactly that many bytes.
        """
        data = await self._get_range_or_empty(key, RangeByteRequest(start, stop))
        if data is None or len(data) != stop - start:
            raise ObjectChangedError(try_ranges=False)
        return data

    async def _get_range_or_empty(self, key: str, byte_range: ByteRequest) -> BytesLike | None:
        """Like `_get`, but return no bytes if the server refuses the range."""
        try:
            return await self._get(key, byte_range)
        except Exception as error:
            if not is_range_error(error):
                raise
            return b""

    async def _get(self, key: str, byte_range: ByteRequest | None = None) -> BytesLike | None:
        async with self._request_slots:
            self._raise_if_stopped()
            clear_listing_cache(self._store)
            buffer = await self._store.get(key, prototype=compat.CPU_BUFFER_PROTOTYPE, byte_range=byte_range)
        return None if buffer is None else compat.from_buffer(buffer)

    async def _put(self, key: str, data: Payload | None) -> None:
        async with self._request_slots:
            self._raise_if_stopped()
            clear_listing_cache(self._store)
            if data is None:
                await _delete(self._store, key)
            else:
                await self._store.set(key, compat.to_buffer(payload_to_bytes(data)))

    async def for_each(self, routine: Callable[[T], StoreCoroutine[None]], items: Iterable[T]) -> None:
        remaining = iter(items)
        errors: list[BaseException] = []
        is_outermost = self._for_each_depth == 0

        async def worker(first_item: T) -> None:
            try:
                for item in itertools.chain([first_item], remaining):
                    if errors:
                        return
                    self._raise_if_stopped()
                    await routine(item)
            except BaseException as error:
                errors.append(error)
                # The caller of a nested `for_each` may recover, for example by reading a shard again.
                if is_outermost:
                    self._is_stopped = True

        self._for_each_depth += 1
        try:
            # There are more workers than requests, as some are encoding or decoding while the others wait.
            worker_count = self._max_requests + max(self._max_requests // 2, 1)
            await gather([worker(item) for item in itertools.islice(remaining, worker_count)])
        finally:
            self._for_each_depth -= 1
        _raise_root_cause(errors)

    async def compute(self, function: Callable[[], T], nbytes: int | None) -> T:
        def call_unless_stopped() -> T:
            self._raise_if_stopped()
            return function()

        if nbytes is not None and nbytes < _MAX_INLINE_BYTES:
            return call_unless_stopped()
        return await run_in_thread(call_unless_stopped)

    @asynccontextmanager
    async def reserve_bytes(self, nbytes: int) -> AsyncIterator[None]:
        # Two reservations are always granted, however large, so that computing overlaps with waiting for the
        # store. That can make the available bytes negative, and a reservation of 0 bytes must still not wait.
        while nbytes > max(self._available_bytes, 0) and self._reservation_count >= 2:
            self._bytes_released.clear()
            await self._bytes_released.wait()
        self._available_bytes -= nbytes
        self._reservation_count += 1
        try:
            yield
        finally:
            self._available_bytes += nbytes
            self._reservation_count -= 1
            self._bytes_released.set()

    def run(self, work: StoreCoroutine[T]) -> T:
        async def run_on_loop() -> T:
            try:
                with cancel_on_interrupt():
                    return await self.run_async(work)
            finally:
                work.close()  # If the work never started, Python would warn that it was never awaited.

        result: T = call_interruptibly(compat.sync, run_on_loop(), timeout=zarr.config.get("async.timeout"))
        return result

    def run_async(self, work: StoreCoroutine[T], *, run_inline: bool = False) -> Awaitable[T]:
        def stop() -> None:
            self._is_stopped = True

        # A cancelled request may carry on in a thread of the store's. So cancellation only prevents new
        # requests, and waits for those that are under way.
        return await_shielded(asyncio.ensure_future(work), stop)

    def _raise_if_stopped(self) -> None:
        if self._is_stopped:
            raise JobStopped


class RemoteRangeReader(RangeReader):
    """Reads ranges of a remote object, with one request for each range."""

    def __init__(
        self, store_io: RemoteStoreIO, key: str, version: str | None, size: int | None = None
    ) -> None:
        self._store_io = store_io
        self._key = key
        self.version = version
        self.size = size

    async def read(self, ranges: Sequence[tuple[int, int]]) -> list[BytesLike]:
        return await gather(
            [self._store_io.get_range(self._key, start, stop, self.version) for start, stop in ranges]
        )


async def _delete(store: AsyncStore, key: str) -> None:
    """Delete the object with exactly this key, if there is one.

    zarr's `FsspecStore` deletes with a function that takes the path for a glob pattern. For an array named
    `t[2]`, it would leave that array's chunk in place, and delete the chunk of the array `t2`.
    """
    if isinstance(store, FsspecStore) and not store.read_only:
        path = f"{store.path.rstrip('/')}/{key}"
        if glob.has_magic(path):
            with suppress(FileNotFoundError):
                await store.fs._rm_file(path)
            return
    await store.delete(key)


def is_range_error(error: Exception) -> bool:
    """Return whether an error means that the server refused or ignored a request for a byte range.

    This goes by the error's text, as client libraries raise the same class for a failed connection.
    """
    first_line = str(error).partition("\n")[0]
    return _RANGE_ERROR_PATTERN.search(first_line) is not None


async def gather(coroutines: Sequence[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but wait until every coroutine has ended before raising an error."""
    if len(coroutines) == 1:
        return [await coroutines[0]]
    results = await asyncio.gather(*coroutines, return_exceptions=True)
    _raise_root_cause([result for result in results if isinstance(result, BaseException)])
    return results  # type: ignore[return-value]


def _raise_root_cause(errors: list[BaseException]) -> None:
    """Raise the first error, if any. `JobStopped` comes last, as it only follows from another error."""
    for error in errors:
        if not isinstance(error, JobStopped):
            raise error
    if errors:
        raise errors[0]
