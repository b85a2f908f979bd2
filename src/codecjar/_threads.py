"""The one thread pool: lazy, fork-safe, never pickled.

A caller always works on its own job, and the pool only helps. So no job waits for a free thread, however
many callers there are and however jobs nest.
"""

import asyncio
import ctypes
import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeVar

import zarr

from codecjar._backports import batched

T = TypeVar("T")

BATCH_BYTES = 1 << 19
"""Work of less than this stays on the calling thread."""

_in_job = ContextVar("in_job", default=False)
"""True also in a coroutine that a working thread has handed to zarr's loop and is waiting for."""


class JobStopped(BaseException):
    """Unwinds a job because the one around it has failed or been cancelled."""


def run_with_cleanup(work: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """Like `try` and `finally`, for a cleanup that may run twice. Ctrl-C in its midst cannot cut it short."""
    try:
        try:
            return work()
        finally:
            cleanup()
    except BaseException:
        cleanup()
        raise


class _Job:
    """Items that several threads work on. It shares no lock that Ctrl-C could leave held."""

    def __init__(self, parent: "_Job | None", function: Callable[[Any], Any], items: Iterator[Any]) -> None:
        self.parent, self.function, self.items = parent, function, items
        self.error: BaseException | None = None
        self.helpers: set[int] = set()
        self.has_items = True
        self.lock = threading.Lock()
        self.news: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.children: set[_Job] = set()

    def is_stopped(self) -> bool:
        return self.error is not None or (self.parent is not None and self.parent.is_stopped())

    def fail(self, error: BaseException) -> None:
        if self.error is None or isinstance(error, KeyboardInterrupt):
            self.error = error

    def unfinished_descendant(self) -> "_Job | None":
        for child in list(self.children):
            if found := child if child.has_items else child.unfinished_descendant():
                return found
        return None


class _Thread(threading.local):
    job: _Job | None = None
    in_pool = False


class _Pool:
    def __init__(self) -> None:
        self.work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.turn = threading.RLock()  # which only its owner can release
        self._threads = 0
        self._lock = threading.Lock()

    def grow(self, size: int) -> None:
        _warm_allocator()
        with self._lock, suppress(RuntimeError):  # no thread can start once the interpreter is exiting
            while self._threads < size:
                threading.Thread(target=self._serve, name=f"codecjar-{self._threads}", daemon=True).start()
                self._threads += 1

    def _serve(self) -> None:
        _thread.in_pool = True
        while True:
            self.work.get()()


@cache
def _warm_allocator() -> None:
    """Until glibc has freed one large block, it hands each batch's buffers back to the system.

    Faulting them in again for the next batch costs an eighth of a zstd write.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(16 << 20)))


_thread = _Thread()
_pool = _Pool()


def _forget_threads() -> None:
    global _pool, _thread
    _pool, _thread = _Pool(), _Thread()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def run_with_io_lock(burst: Callable[[], T]) -> T:
    """Run a burst of short calls that each release the GIL, such as reading small files.

    Two threads in such bursts spend most of their time waking each other. It is quicker for one to wait,
    unless the calls turn out to be slow, as on a network file system: so the wait is brief.
    """
    turn = _pool.turn

    def run() -> T:
        turn.acquire(timeout=0.002)
        return burst()

    def end() -> None:
        with suppress(RuntimeError):
            turn.release()

    return run_with_cleanup(run, end)


def thread_count() -> int:
    """Return how many threads may work on one job: the usable CPUs, or zarr's `max_workers` if fewer."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cpus, zarr.config.get("threading.max_workers", None) or cpus))


def run_in_batches(function: Callable[[list[T]], Any], items: Iterable[T], item_bytes: int) -> None:
    """Call `function` on lists of the items that are worth a thread's while, as `run_in_parallel` would."""
    run_in_parallel(function, batched(items, max(1, BATCH_BYTES // max(item_bytes, 1 << 12))))


def run_in_parallel(function: Callable[[T], Any], items: Iterable[T]) -> None:
    """Call `function` on every item, on several threads if there are several items. `items` is read lazily.

    The first error stops the rest. Whatever happens, no call is still running when this returns.
    """
    remaining, parent = iter(items), _thread.job
    head = list(itertools.islice(remaining, 2))
    if len(head) < 2:
        for item in head:
            function(item)
        return
    job = _Job(parent, function, itertools.chain(head, remaining))
    run_with_cleanup(partial(_work, job, is_owner=True), partial(_finish, job, _in_job.get()))
    if job.error is not None:
        raise job.error


def raise_if_stopped() -> None:
    """Give up the rest of an item's work, if its job has failed meanwhile."""
    if _thread.job is not None and _thread.job.is_stopped():
        raise JobStopped


def _announce(job: _Job) -> None:
    if (ancestor := job.parent) is not None:
        ancestor.children.add(job)
    while ancestor is not None:
        ancestor.news.put(None)
        ancestor = ancestor.parent
    helpers = thread_count() - 1
    _pool.grow(helpers + _thread.in_pool)
    for _ in range(helpers):
        _pool.work.put(partial(_help, job))


def _help(job: _Job) -> None:
    me, outer, was_in_job = threading.get_ident(), _thread.job, _in_job.get()

    def join() -> None:
        job.helpers.add(me)  # before looking, so that the owner either waits or has said that it won't
        if job.has_items:
            _work(job)

    def leave() -> None:
        _thread.job = outer
        _in_job.set(was_in_job)
        job.helpers.discard(me)
        job.news.put(None)

    run_with_cleanup(join, leave)


def _work(job: _Job, *, is_owner: bool = False) -> None:
    try:
        if is_owner:
            _announce(job)
        _thread.job = job
        _in_job.set(True)
        while _do_one(job):
            pass
    except BaseException as error:
        job.fail(error)
    job.has_items = False


def _do_one(job: _Job) -> bool:
    with job.lock:
        mine = list(itertools.islice(job.items, 1))
    if not mine:
        return False
    raise_if_stopped()
    job.function(mine.pop())
    return True


def _finish(job: _Job, was_in_job: bool) -> None:
    """Wait for a job's helpers, and meanwhile help with the jobs that they have begun."""
    if job.has_items:  # Ctrl-C came before it could be recorded
        job.fail(JobStopped())
    job.has_items, _thread.job = False, job.parent
    _in_job.set(was_in_job)
    while job.helpers:
        try:
            descendant = job.unfinished_descendant()
            job.news.get() if descendant is None else _help(descendant)
        except BaseException as interrupt:  # Ctrl-C stops the work, but must not leave it running
            job.fail(interrupt)
    if job.parent is not None:
        job.parent.children.discard(job)
    job.items, job.function = iter(()), id  # a late helper must not keep the arrays alive


async def run_in_thread(function: Callable[[], T]) -> T:
    """Run blocking work in a thread. Cancelling stops it, and waits until it has stopped."""
    if _thread.in_pool:  # a codec's own event loop: every other thread may be waiting just like this one
        return function()
    job, future = _Job(None, id, iter(())), Future[T]()

    def run() -> None:
        _thread.job, token = job, _in_job.set(True)
        try:
            if job.error is not None:
                raise JobStopped
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        finally:
            _thread.job = None
            _in_job.reset(token)

    def stop() -> None:
        job.error = JobStopped()

    if _in_job.get():  # one of the pool's threads may be waiting for this, so it must not queue behind them
        asyncio.get_running_loop().run_in_executor(None, run)
    else:
        _pool.grow(thread_count())
        _pool.work.put(run)
    return await await_shielded(asyncio.wrap_future(future), stop)


async def await_shielded(future: "asyncio.Future[T]", stop: Callable[[], None]) -> T:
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
    with closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(coroutine)
