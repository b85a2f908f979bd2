"""The one thread pool: lazy, fork-safe, never pickled.

A caller always works on its own job, and the pool only helps. So no job waits for a free thread, however
many callers there are and however jobs nest.
"""

import asyncio
import itertools
import os
import queue
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import zarr

T = TypeVar("T")

BATCH_BYTES = 1 << 19
"""The work that a thread takes at a time. Less than this stays on the calling thread."""


class Stopped(BaseException):
    """Unwinds a job because the one around it has failed or been cancelled."""


class _Job:
    def __init__(self, parent: "_Job | None") -> None:
        self.parent = parent
        self.error: BaseException | None = None
        self.helpers = 0
        self.closed = False
        self.lock = threading.Lock()
        self.idle = threading.Condition()

    def is_stopped(self) -> bool:
        return self.error is not None or (self.parent is not None and self.parent.is_stopped())


class _Thread(threading.local):
    job: _Job | None = None
    in_pool = False


class _Pool:
    def __init__(self) -> None:
        self.work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.turn = threading.Lock()
        self._threads = 0
        self._lock = threading.Lock()

    def grow(self, size: int) -> None:
        with self._lock, suppress(RuntimeError):  # no thread can start once the interpreter is exiting
            if not self._threads:
                # Until glibc has freed one large block, it hands each chunk's buffers back to the system
                # and faults them in again for the next, which costs an eighth of a zstd write.
                np.empty(16 << 20, np.uint8)
            while self._threads < size:
                threading.Thread(target=self._serve, name=f"codecjar-{self._threads}", daemon=True).start()
                self._threads += 1

    def _serve(self) -> None:
        _thread.in_pool = True
        while True:
            self.work.get()()


_thread = _Thread()
_pool = _Pool()


def _forget_threads() -> None:
    global _pool, _thread
    _pool, _thread = _Pool(), _Thread()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


@contextmanager
def taking_turns() -> Iterator[None]:
    """Wrap a burst of short calls that each release the GIL, such as reading small files.

    Two threads in such bursts spend most of their time waking each other. It is quicker for one to wait,
    unless the calls turn out to be slow, as on a network file system: so the wait is brief.
    """
    turn = _pool.turn
    mine = turn.acquire(timeout=0.002)
    try:
        yield
    finally:
        if mine:
            turn.release()


def thread_count() -> int:
    """Return how many threads may work on one job: the usable CPUs, or zarr's `max_workers` if fewer."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cpus, zarr.config.get("threading.max_workers", None) or cpus))


def for_each(function: Callable[[T], Any], items: Iterable[T], item_bytes: int) -> None:
    """Call `function` on every item, as `in_batches` would."""
    in_batches(lambda batch: [function(item) for item in batch], items, item_bytes)


def in_batches(function: Callable[[list[T]], Any], items: Iterable[T], item_bytes: int) -> None:
    """Call `function` on batches of the items, in parallel if there are several. `items` is read lazily.

    The first error stops the rest. Whatever happens, no call is still running when this returns.
    """
    remaining, batch = iter(items), max(1, BATCH_BYTES // max(item_bytes, 1 << 12))
    head = list(itertools.islice(remaining, batch + 1))
    if len(head) <= batch:
        function(head)
        return
    remaining, job = itertools.chain(head, remaining), _Job(_thread.job)

    def help_out() -> None:
        with job.idle:
            if job.closed:
                return
            job.helpers += 1
        try:
            _work(job, function, remaining, batch)
        finally:
            with job.idle:
                job.helpers -= 1
                job.idle.notify()

    try:
        helpers = thread_count() - 1
        _pool.grow(helpers + _thread.in_pool)
        for _ in range(helpers):
            _pool.work.put(help_out)
        _work(job, function, remaining, batch)
    except BaseException as error:
        job.error = error
    _wait_for_helpers(job)
    if job.error is not None:
        raise job.error


def _work(job: _Job, function: Callable[[list[T]], Any], items: Iterator[T], batch: int) -> None:
    outer, _thread.job = _thread.job, job
    try:
        while True:
            with job.lock:
                mine = list(itertools.islice(items, batch))
            if not mine:
                return
            if job.is_stopped():
                raise Stopped
            function(mine)
    except BaseException as error:
        if job.error is None or isinstance(error, KeyboardInterrupt):
            job.error = error
    finally:
        _thread.job = outer


def _wait_for_helpers(job: _Job) -> None:
    while True:
        try:
            with job.idle:
                job.closed = True
                job.idle.wait_for(lambda: job.helpers == 0)
            return
        except BaseException as interrupt:  # Ctrl-C stops the work, but must not leave it running
            job.error = interrupt


async def offload(function: Callable[[], T]) -> T:
    """Run blocking work in the pool. Cancelling stops it, and waits until it has stopped."""
    if _thread.in_pool:  # a codec's own event loop: every other thread may be waiting just like this one
        return function()
    job, future = _Job(None), Future[T]()

    def run() -> None:
        _thread.job = job
        try:
            if job.error is not None:
                raise Stopped
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        finally:
            _thread.job = None

    def stop() -> None:
        job.error = Stopped()

    _pool.grow(thread_count())
    _pool.work.put(run)
    return await to_the_end(asyncio.wrap_future(future), stop)


async def to_the_end(future: "asyncio.Future[T]", stop: Callable[[], None]) -> T:
    """Await a future. If cancelled, call `stop` and still wait for the future before passing that on."""
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        stop()
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        if not future.cancelled():
            future.exception()  # seen, so that asyncio doesn't log it
        raise


def run_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on a loop of its own. zarr's loop may be the one that is waiting for us."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook's, say, and a thread can run only one
        with ThreadPoolExecutor(1) as helper:
            return helper.submit(lambda: run_coroutine(coroutine)).result()
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        loop.close()
