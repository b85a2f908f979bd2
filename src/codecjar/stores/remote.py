"""Any store, through its own async methods. Requests overlap each other and the coding."""

import asyncio
import itertools
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Protocol, TypeVar

import zarr
from zarr.abc.store import ByteRequest, RangeByteRequest, Store, SuffixByteRequest

from codecjar import _zarr_compat as compat
from codecjar._threads import JobStopped, await_shielded, run_in_thread
from codecjar.spec import BytesLike
from codecjar.stores.interrupts import call_interruptibly, cancel_on_interrupt
from codecjar.stores.listing_cache import clear_listing_cache, without_cached_listings
from codecjar.stores.store_io import (
    ObjectChangedError,
    Payload,
    RangeReader,
    StoreCoroutine,
    StoreIO,
    UpdateFunction,
    payload_to_bytes,
)

T = TypeVar("T")

_REQUESTS = 64
_ZARRS_DEFAULT_REQUESTS = 10
_BYTES_IN_FLIGHT = 128 << 20
_ABOUT_RANGE = re.compile(r"\b(range|InvalidRange|416|non-partial|requested \d+\.\.\d+)\b", re.IGNORECASE)
_INLINE_BYTES = 1 << 16  # less than this is coded sooner than it is handed to a thread


class Source(Protocol):
    """The part of a zarr store that reads and writes use."""

    async def get(self, key: str, prototype: Any, byte_range: ByteRequest | None = None) -> Any: ...

    async def set(self, key: str, value: compat.Buffer) -> None: ...

    async def delete(self, key: str) -> None: ...


class RemoteStoreIO(StoreIO):
    is_direct = False

    def __init__(self, source: Source, *, has_ranges: bool = True) -> None:
        self._source, self._has_ranges = source, has_ranges
        configured = zarr.config.get("async.concurrency")
        self._most = _REQUESTS if configured == _ZARRS_DEFAULT_REQUESTS else configured or 1000
        self._requests = asyncio.Semaphore(self._most)
        self._room, self._room_freed = _BYTES_IN_FLIGHT, asyncio.Event()
        self._holders = self._depth = 0
        self._is_stopped = False

    async def get(self, keys: Sequence[str]) -> list[BytesLike | None]:
        return await self._all([self._get(key) for key in keys])

    async def put(self, items: Sequence[tuple[str, Payload | None]]) -> None:
        await self._all([self._put(key, data) for key, data in items])

    async def update(self, key: str, change: UpdateFunction, nbytes: int | None) -> None:
        old = await self._get(key)
        await self._put(key, await self.compute(lambda: change(old), nbytes))

    async def list_keys(self, prefix: str, most: int) -> list[str] | None:
        if not isinstance(self._source, Store) or not self._source.supports_listing:
            return None
        found = []
        with without_cached_listings(self._source):
            async for key in self._source.list_prefix(prefix):
                found.append(key)
                if len(found) > most:
                    return None
        return found

    async def open(self, key: str, length: int, *, at_start: bool) -> tuple[RangeReader, BytesLike] | None:
        if self._has_ranges:
            wanted = RangeByteRequest(0, length) if at_start else SuffixByteRequest(length)
            data = await self._get_part(key, wanted)
            if data is None or len(data) == length:
                return None if data is None else (RemoteRangeReader(self, key, None), data)
            # The key is cut short, or the server ignores ranges. All of it will tell which.
            self._has_ranges = len(data) < length
        return await self.open_whole(key, length, at_start=at_start)

    def reopen(self, key: str, version: str | None) -> RangeReader | None:
        return RemoteRangeReader(self, key, version) if self._has_ranges else None

    async def get_range(self, key: str, start: int, stop: int, version: str | None) -> BytesLike:
        data = await self._get_part(key, RangeByteRequest(start, stop))
        if data is None or len(data) != stop - start:
            raise ObjectChangedError(try_ranges=False)
        return data

    async def _get_part(self, key: str, byte_range: ByteRequest) -> BytesLike | None:
        """A range that the server refuses is an empty one."""
        try:
            return await self._get(key, byte_range)
        except Exception as error:
            if not is_range_error(error):
                raise
            return b""

    async def _get(self, key: str, byte_range: ByteRequest | None = None) -> BytesLike | None:
        async with self._requests:
            self._check_running()
            clear_listing_cache(self._source)
            buffer = await self._source.get(key, prototype=compat.CPU_BUFFER_PROTOTYPE, byte_range=byte_range)
        return None if buffer is None else compat.from_buffer(buffer)

    async def _put(self, key: str, data: Payload | None) -> None:
        async with self._requests:
            self._check_running()
            clear_listing_cache(self._source)
            if data is None:
                await self._source.delete(key)
            else:
                await self._source.set(key, compat.to_buffer(payload_to_bytes(data)))

    async def _all(self, requests: list[StoreCoroutine[T]]) -> list[T]:
        """Await requests together. All have ended before the first error is raised."""
        if len(requests) == 1:
            return [await requests[0]]
        results = await asyncio.gather(*requests, return_exceptions=True)
        _raise_first([result for result in results if isinstance(result, BaseException)])
        return results  # type: ignore[return-value]

    async def for_each(self, routine: Callable[[T], StoreCoroutine[None]], items: Iterable[T]) -> None:
        remaining, errors, is_outermost = iter(items), list[BaseException](), self._depth == 0

        async def worker(first: T) -> None:
            try:
                for item in itertools.chain([first], remaining):
                    if errors:
                        return
                    self._check_running()
                    await routine(item)
            except BaseException as error:
                errors.append(error)
                self._is_stopped |= is_outermost  # an inner routine's error may yet be mended

        self._depth += 1
        try:
            width = self._most + max(self._most // 2, 1)  # some are coding while the others wait
            await self._all([worker(item) for item in itertools.islice(remaining, width)])
        finally:
            self._depth -= 1
        _raise_first(errors)

    async def compute(self, function: Callable[[], T], nbytes: int | None) -> T:
        def unless_stopped() -> T:
            self._check_running()
            return function()

        run_inline = nbytes is not None and nbytes < _INLINE_BYTES
        return unless_stopped() if run_inline else await run_in_thread(unless_stopped)

    @asynccontextmanager
    async def reserve_bytes(self, nbytes: int) -> AsyncIterator[None]:
        # Two may always hold bytes, so that coding and waiting overlap. So may a routine that needs no more.
        while nbytes > max(self._room, 0) and self._holders >= 2:
            self._room_freed.clear()
            await self._room_freed.wait()
        self._room, self._holders = self._room - nbytes, self._holders + 1
        try:
            yield
        finally:
            self._room, self._holders = self._room + nbytes, self._holders - 1
            self._room_freed.set()

    def run(self, work: StoreCoroutine[T]) -> T:
        async def on_loop() -> T:
            try:
                with cancel_on_interrupt():
                    return await self.run_async(work)
            finally:
                work.close()

        result: T = call_interruptibly(compat.sync, on_loop(), timeout=zarr.config.get("async.timeout"))
        return result

    def run_async(self, work: StoreCoroutine[T], *, run_inline: bool = False) -> Awaitable[T]:
        def stop() -> None:
            self._is_stopped = True

        # A cancelled request may carry on in its store's thread, so let those under way finish.
        return await_shielded(asyncio.ensure_future(work), stop)

    def _check_running(self) -> None:
        if self._is_stopped:
            raise JobStopped


class RemoteRangeReader(RangeReader):
    def __init__(self, keys: RemoteStoreIO, key: str, version: str | None, size: int | None = None) -> None:
        self._keys, self._key, self.version, self.size = keys, key, version, size

    async def read(self, ranges: Sequence[tuple[int, int]]) -> list[BytesLike]:
        keys = self._keys
        return await keys._all(
            [keys.get_range(self._key, start, stop, self.version) for start, stop in ranges]
        )


def is_range_error(error: Exception) -> bool:
    """Clients have no class for these that sets them apart from a failed connection."""
    return _ABOUT_RANGE.search(str(error).partition("\n")[0]) is not None


def _raise_first(errors: list[BaseException]) -> None:
    """Raise the first error that is a cause, and not a routine that gave up because of another."""
    for error in sorted(errors, key=lambda error: isinstance(error, JobStopped)):
        raise error
