"""codecjar's only thread pool. Its threads start on first use, and a forked child gets a fresh pool.

A *job* is one call of `run_in_parallel`: a function, and the items to call it on. The calling thread is the
job's *owner*, and always works on the items itself. The pool's threads only join in, as *helpers*. So a job
never waits for a free thread, however many callers there are. That also holds for a *nested* job, which the
function of another job has started.

A `KeyboardInterrupt` can arrive between any two statements of the main thread. This module is written so that
it then leaves no lock held and no helper running.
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
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import Any, TypeVar

import zarr

from codecjar._backports import HAS_CONTEXT_AWARE_WARNINGS, batched, interrupt_safe

T = TypeVar("T")

BATCH_BYTES = 1 << 19
"""The least amount of data that is worth handing to another thread. Less stays on the calling thread."""

_MIN_ITEM_BYTES = 1 << 12
"""A smaller item counts as this size when batches are formed, as every item has a fixed overhead."""

_IO_LOCK_TIMEOUT_SECONDS = 0.002

_in_job = ContextVar("in_job", default=False)
"""True while a thread works on a job. Unlike `_this_thread.job`, a context variable also reaches a coroutine
that such a thread runs on zarr's event loop, which is in another thread."""


class JobStopped(BaseException):
    """Unwinds the work on a job, because that job or a job around it has failed or been cancelled."""


def run_with_cleanup(work: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """Call `work` and then `cleanup`, like `try` and `finally`, even if Ctrl-C interrupts `cleanup`.

    After any exception, `cleanup` is called a second time, so that must be harmless.
    """
    try:
        try:
            return work()
        finally:
            cleanup()
    except BaseException:
        cleanup()
        raise


class _Job:
    """A function and the items to call it on, which several threads share.

    The threads coordinate through sets and a `SimpleQueue`. Unlike `threading.Condition` and its relatives,
    those have no lock in Python code that Ctrl-C could leave held.

    Attributes:
        parent: The job whose function started this job, if any.
        children: The nested jobs that are running.
        error: The exception that stopped the job, if any.
        helpers: The ids of the threads that are helping, which the owner must wait for.
        has_items: False once no thread should start on another item.
        items_lock: Lets only one thread at a time advance `items`.
        wakeups: Wakes the waiting owner when a helper leaves or a nested job starts.
    """

    def __init__(
        self, parent: "_Job | None", function: Callable[[Any], object], items: Iterator[object]
    ) -> None:
        self.parent = parent
        self.function = function
        self.items = items
        self.error: BaseException | None = None
        self.helpers: set[int] = set()
        self.has_items = True
        self.items_lock = interrupt_safe(threading.Lock())
        self.wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.children: set[_Job] = set()

    def is_stopped(self) -> bool:
        return self.error is not None or (self.parent is not None and self.parent.is_stopped())

    def fail(self, error: BaseException) -> None:
        """Stop the job. The first error is the one to report, except that Ctrl-C overrides any other."""
        if self.error is None or isinstance(error, KeyboardInterrupt):
            self.error = error

    def unfinished_descendant(self) -> "_Job | None":
        """Return a job, nested in this job at any depth, that still has items to work on."""
        for child in list(self.children):  # Other threads may change the set meanwhile.
            descendant = child if child.has_items else child.unfinished_descendant()
            if descendant is not None:
                return descendant
        return None


class _ThreadState(threading.local):
    """The current thread's job, whether the thread belongs to the pool, and whether it is in `run_alone`."""

    job: _Job | None = None
    in_pool = False
    works_alone = False


class _Pool:
    """Daemon threads that call whatever is put on the `tasks` queue."""

    def __init__(self) -> None:
        self.tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # Only the thread that holds an `RLock` can release it, which `run_with_io_lock` relies on.
        self.io_lock = threading.RLock()
        self._size = 0
        self._grow_lock = interrupt_safe(threading.Lock())

    def grow(self, size: int) -> None:
        """Start threads until there are at least `size`."""
        _warm_allocator()
        # Starting a thread raises `RuntimeError` once the interpreter is exiting.
        with self._grow_lock, suppress(RuntimeError):
            while self._size < size:
                threading.Thread(target=self._serve, name=f"codecjar-{self._size}", daemon=True).start()
                self._size += 1

    def _serve(self) -> None:
        _this_thread.in_pool = True
        while True:
            # A variable for the task would keep its arrays alive while this thread is idle.
            self.tasks.get()()


@cache
def _warm_allocator() -> None:
    """Allocate and free one large block, so that glibc keeps freed buffers for reuse.

    Until glibc has freed a large block, it returns each batch's buffers to the operating system. The page
    faults for the next batch's buffers then take an eighth of the time of a zstd write.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(16 << 20)))


_this_thread = _ThreadState()
_pool = _Pool()


def _reset_after_fork() -> None:
    """Start afresh in a forked child, which has none of the pool's threads and may inherit held locks."""
    global _pool, _this_thread
    _pool = _Pool()
    _this_thread = _ThreadState()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def run_with_io_lock(burst: Callable[[], T]) -> T:
    """Run a burst of short calls that each release the GIL, such as reads of small files.

    Two threads that run such bursts at once spend most of their time waking each other, so it is faster for
    one thread to wait for the other. That is not so if the calls turn out to be slow, as on a network file
    system. So a thread waits only briefly for the lock, and then goes ahead without it.
    """
    io_lock = _pool.io_lock

    def acquire_and_run() -> T:
        io_lock.acquire(timeout=_IO_LOCK_TIMEOUT_SECONDS)
        return burst()

    def release() -> None:
        with suppress(RuntimeError):  # This thread did not get the lock, or has already released it.
            io_lock.release()

    return run_with_cleanup(acquire_and_run, release)


def thread_count() -> int:
    """Return how many threads may work on one job: the usable CPUs, or zarr's `max_workers` if fewer."""
    if _this_thread.works_alone:
        return 1
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else (os.cpu_count() or 1)
    max_workers: int = zarr.config.get("threading.max_workers", None) or cpus
    return max(1, min(cpus, max_workers))


def run_alone(work: Callable[[], T]) -> T:
    """Call `work`, and let no helper join the jobs that it starts."""
    worked_alone = _this_thread.works_alone
    _this_thread.works_alone = True
    try:
        return work()
    finally:
        _this_thread.works_alone = worked_alone


def run_in_batches(function: Callable[[list[T]], object], items: Iterable[T], item_bytes: int) -> None:
    """Like `run_in_parallel`, but call `function` on lists of items that have about `BATCH_BYTES` in all."""
    batch_length = max(1, BATCH_BYTES // max(item_bytes, _MIN_ITEM_BYTES))
    run_in_parallel(function, batched(items, batch_length))


def run_in_parallel(function: Callable[[T], object], items: Iterable[T]) -> None:
    """Call `function` on every item, on several threads if there are several items. `items` is read lazily.

    The first error stops the remaining items and is raised here. Whether this returns or raises, no call of
    `function` is still running.
    """
    remaining = iter(items)
    parent = _this_thread.job
    first_items = list(itertools.islice(remaining, 2))
    if len(first_items) < 2:
        for item in first_items:
            function(item)
        return
    job = _Job(parent, function, itertools.chain(first_items, remaining))
    run_with_cleanup(partial(_work_on, job, is_owner=True), partial(_finish, job, _in_job.get()))
    if job.error is not None:
        raise job.error


def raise_if_stopped() -> None:
    """Raise `JobStopped` if this thread's job has failed or been cancelled. Long work should call this."""
    if _this_thread.job is not None and _this_thread.job.is_stopped():
        raise JobStopped


def _request_helpers(job: _Job) -> None:
    """Offer a new job to the pool's threads, and to the waiting owners of the jobs around it."""
    if job.parent is not None:
        job.parent.children.add(job)
    ancestor = job.parent
    while ancestor is not None:
        ancestor.wakeups.put(None)
        ancestor = ancestor.parent
    helper_count = thread_count() - 1
    # If the owner is one of the pool's threads, it cannot also be a helper.
    _pool.grow(helper_count + 1 if _this_thread.in_pool else helper_count)
    for _ in range(helper_count):
        _pool.tasks.put(_with_callers_warning_filters(partial(_help_with, job)))


def _with_callers_warning_filters(task: Callable[[], None]) -> Callable[[], None]:
    """Prepare a task for another thread, so that this thread's `warnings.catch_warnings` applies to it.

    With context-aware warnings, a pool's thread would otherwise keep the filters of whoever started it.
    """
    if HAS_CONTEXT_AWARE_WARNINGS:
        return partial(copy_context().run, task)
    return task


def _help_with(job: _Job) -> None:
    """Work on another thread's job until it has no items left, which may already be the case."""
    thread_id = threading.get_ident()
    outer_job = _this_thread.job
    was_in_job = _in_job.get()

    def join() -> None:
        # Register before testing `has_items`. The owner clears that flag before it looks for helpers, so
        # either the owner waits for this thread, or this thread sees that it must not start.
        job.helpers.add(thread_id)
        if job.has_items:
            _work_on(job)

    def leave() -> None:
        _this_thread.job = outer_job
        _in_job.set(was_in_job)
        job.helpers.discard(thread_id)
        job.wakeups.put(None)

    run_with_cleanup(join, leave)


def _work_on(job: _Job, *, is_owner: bool = False) -> None:
    """Process a job's items until none is left or the job stops. An exception is recorded in the job."""
    try:
        if is_owner:
            _request_helpers(job)
        _this_thread.job = job
        _in_job.set(True)
        while _process_next_item(job):
            pass
    except BaseException as error:
        job.fail(error)
    job.has_items = False


def _process_next_item(job: _Job) -> bool:
    """Call the job's function on its next item. Return false if there was no item left."""
    with job.items_lock:
        taken = list(itertools.islice(job.items, 1))  # A list, because even `None` may be an item.
    if not taken:
        return False
    raise_if_stopped()
    job.function(taken.pop())
    return True


def _finish(job: _Job, was_in_job: bool) -> None:
    """Wait, as a job's owner, until its helpers have left. Meanwhile help with the jobs that they start."""
    if job.has_items:  # Ctrl-C made the owner leave `_work_on` early, so the helpers must be told to stop.
        job.fail(JobStopped())
    job.has_items = False
    _this_thread.job = job.parent
    _in_job.set(was_in_job)
    while job.helpers:
        try:
            descendant = job.unfinished_descendant()
            if descendant is None:
                job.wakeups.get()
            else:
                _help_with(descendant)
        except BaseException as interrupt:  # After Ctrl-C, stop the job but still wait for its helpers.
            job.fail(interrupt)
    if job.parent is not None:
        job.parent.children.discard(job)
    # Requests for help may still be in the pool's queue. They must not keep the caller's arrays alive.
    job.items = iter(())
    job.function = _do_nothing


def _do_nothing(item: object) -> None:
    """The function of a job that has no items."""


async def run_in_thread(function: Callable[[], T]) -> T:
    """Run blocking work in another thread, and return its result.

    Cancelling stops the jobs that `function` has started, and waits until `function` has ended.
    """
    if _this_thread.in_pool:
        # One of the pool's threads is running an event loop for a third-party codec. All the other threads
        # may be doing the same, so waiting for one of them could deadlock.
        return function()
    # This job has no items. It is the parent of the jobs that `function` starts, so failing it stops them.
    job = _Job(None, _do_nothing, iter(()))
    future = Future[T]()

    def run() -> None:
        token = _in_job.set(True)
        _this_thread.job = job
        try:
            if job.error is not None:
                raise JobStopped
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        finally:
            _this_thread.job = None
            _in_job.reset(token)

    def stop() -> None:
        job.error = JobStopped()

    if _in_job.get():  # The pool's threads may be waiting for this call, so it must not wait for them.
        asyncio.get_running_loop().run_in_executor(None, _with_callers_warning_filters(run))
    else:
        _pool.grow(thread_count())
        _pool.tasks.put(_with_callers_warning_filters(run))
    return await await_shielded(asyncio.wrap_future(future), stop)


async def await_shielded(future: "asyncio.Future[T]", stop: Callable[[], None]) -> T:
    """Await a future. On cancellation, call `stop`, wait until the future is done, and only then re-raise."""
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        stop()
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        if not future.cancelled():
            future.exception()  # asyncio would log an exception that was never retrieved.
        raise


def run_coroutine(coroutine: Coroutine[object, None, T]) -> T:
    """Run a coroutine on a new event loop, and return its result.

    Using zarr's loop could deadlock, because that loop may itself be waiting for the caller.
    """
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # This thread already runs a loop, as in a notebook, and a thread can run only one.
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(lambda: run_coroutine(coroutine)).result()
    with closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(coroutine)
