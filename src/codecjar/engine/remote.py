"""Reads and writes through a store's own async methods. Requests overlap each other and the coding."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.buffer import cpu
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar._threads import offload, to_the_end
from codecjar.engine.layout import Request, Task
from codecjar.engine.shard_read import Run, ShardRead, fewer_runs, read_key
from codecjar.engine.shards import Layout, ShardLayout
from codecjar.errors import in_chunk
from codecjar.spec import Bytes

T = TypeVar("T")

_INLINE_BYTES = 1 << 16  # less than this is coded sooner than it is handed to a thread
_INLINE_COPY_BYTES = 1 << 20  # the same where coding is only a copy
_LONGEST_RUN = 16 << 20


class Transfer:
    """One read or write.

    Args:
        locate: Gives zarr's getter and setter for a key.
    """

    def __init__(self, locate: Callable[[str], Any], layout: Layout, request: Request) -> None:
        self._locate, self._layout, self._request = locate, layout, request
        self._concurrency = zarr.config.get("async.concurrency") or 1000
        self._slots = asyncio.Semaphore(self._concurrency)
        self._error: BaseException | None = None
        self._missing: set[str] = set()

    async def read(self, tasks: Iterable[Task]) -> set[str]:
        """Fill the request's array, and return the keys that were missing."""
        await self._run(self._read_one, tasks)
        return self._missing

    async def write(self, tasks: Iterable[Task]) -> None:
        await self._run(self._write_one, tasks)

    async def _run(self, function: Callable[[Task], Awaitable[None]], tasks: Iterable[Task]) -> None:
        async def naming_key(task: Task) -> None:
            with in_chunk(task[0]):
                await function(task)

        def stop() -> None:
            self._error = asyncio.CancelledError()

        # A cancelled request may carry on in its store's thread, so let those under way finish.
        await to_the_end(asyncio.ensure_future(self._each(naming_key, tasks)), stop)

    async def _each(self, function: Callable[[T], Awaitable[None]], items: Iterable[T]) -> None:
        """Await `function` on every item. The first error stops the rest, and nothing outlives this call."""
        running: set[asyncio.Future[None]] = set()
        most = self._concurrency + max(self._concurrency // 2, 1)  # some are coding while the others wait
        room = asyncio.Semaphore(most)

        async def guarded(item: T) -> None:
            try:
                await function(item)
            except BaseException as error:
                self._error = self._error or error
            finally:
                room.release()

        for item in items:
            await room.acquire()
            if self._error is not None:
                break
            running.add(future := asyncio.ensure_future(guarded(item)))
            future.add_done_callback(running.discard)
        if running:
            await asyncio.wait(running)
        if self._error is not None:
            raise self._error

    async def _read_one(self, task: Task) -> None:
        layout, request, place = self._layout, self._request, self._locate(task[0])
        if isinstance(layout, ShardLayout) and isinstance(place, StorePath) and not task[3]:
            reading = ShardRead(layout, task, request)
            if not reading.wants_all:
                await self._read_ranges(layout, reading, task, place)
                return
        data = await self._get(place)
        if data is None:
            self._missing.add(task[0])
        await self._code(lambda: read_key(layout, data, task, request), layout.nbytes)

    async def _read_ranges(self, layout: ShardLayout, reading: ShardRead, task: Task, place: Any) -> None:
        size = layout.shard.index_size
        index = await self._get(
            place, RangeByteRequest(0, size) if layout.shard.index_at_start else SuffixByteRequest(size)
        )
        if index is None:
            self._missing.add(task[0])
            read_key(layout, None, task, self._request)
            return

        async def read_run(run: Run) -> None:
            with in_chunk(task[0]):
                data = await self._get(place, RangeByteRequest(run[0], run[1]))
                await self._code(lambda: reading.decode(data, run), layout.inner.nbytes * len(run[2]))

        await self._each(read_run, fewer_runs(reading.plan(index, None, longest=_LONGEST_RUN)))
        reading.finish()

    async def _write_one(self, task: Task) -> None:
        layout, place = self._layout, self._locate(task[0])
        old = await self._get(place) if layout.keeps_old(task, self._request) else None
        data = await self._code(lambda: layout.write(old, task, self._request), layout.nbytes)
        async with self._slots:
            if self._error is None:
                # Copied unless it is immutable: it may view the caller's array, and the store may keep it.
                await (place.delete() if data is None else place.set(compat.to_buffer(bytes(data))))

    async def _get(self, place: Any, byte_range: Any = None) -> Bytes | None:
        async with self._slots:
            buffer = await place.get(prototype=cpu.buffer_prototype, byte_range=byte_range)
        return None if buffer is None else compat.from_buffer(buffer)

    async def _code(self, work: Callable[[], T], nbytes: int) -> T:
        if self._error is not None:
            raise self._error
        chain = self._layout.chain
        small = nbytes < (_INLINE_COPY_BYTES if chain.only_views else _INLINE_BYTES)
        return work() if small and chain.is_native else await offload(work)
