"""`TaskRunner`: a job's tasks, on this process's threads or on the user's executor."""

import concurrent.futures as futures
import hashlib
import io
import itertools
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

from zarr.storage import MemoryStore, StorePath

from codecjar import _zarr_compat as compat
from codecjar._backports import batched
from codecjar._libraries import import_library
from codecjar._threads import raise_if_stopped, run_in_parallel, thread_count
from codecjar.errors import ConfigError
from codecjar.handles.store_recipes import StorePickleProxy, make_store_recipe
from codecjar.stores.location import StoreLocation
from codecjar.tools.dataset.hierarchy import METADATA_KEYS

T = TypeVar("T")
R = TypeVar("R")

_TASK_BYTES, _MAX_ITEMS_PER_TASK = 16 << 20, 16
"""What an executor gets as one task: enough work to repay the sending, in a message that stays small."""
_LEAST_IN_FLIGHT, _LITHOPS_IN_FLIGHT = 32, 500
_LARGEST_SOURCE = 1 << 20


class TaskRunner:
    """Runs the tasks of jobs. A job is a function of one item that pickles, and so do its results."""

    def __init__(self, executor: Any) -> None:
        packages = {cls.__module__.partition(".")[0] for cls in type(executor).__mro__}
        self._is_lithops, self._in_flight = "lithops" in packages and hasattr(executor, "get_result"), 0
        if "distributed" in packages and hasattr(executor, "get_executor"):
            self._in_flight = 2 * sum(executor.nthreads().values())
            executor = executor.get_executor(pure=False)
        if not (executor is None or self._is_lithops or isinstance(executor, futures.Executor)):
            raise ConfigError(
                "executor must be a concurrent.futures.Executor, a dask Client or a lithops "
                f"FunctionExecutor, not {type(executor).__name__}"
            )
        self._executor = executor
        self._in_flight = max(self._in_flight, 2 * getattr(executor, "_max_workers", 0), _LEAST_IN_FLIGHT)
        is_threads = (
            isinstance(executor, futures.ThreadPoolExecutor) and "Interpreter" not in type(executor).__name__
        )
        self.is_in_process = executor is None or is_threads

    def check_workers_can_read(self, *places: StoreLocation) -> None:
        """Raise unless a worker finds the same metadata in each of these sources."""
        for place in () if self.is_in_process else places:
            if (
                isinstance(compat.unwrap_store(place.store), MemoryStore)
                or len(_dumps(place, place)) > _LARGEST_SOURCE
            ):
                raise _unreachable(place, "it is in this process's memory")
            if self._probe(partial(_fingerprint, place), place) != _fingerprint(place, None):
                raise _unreachable(place, "they find something else there")

    def check_workers_can_write(self, place: StoreLocation, what: str) -> None:
        """Raise unless what a worker writes there arrives here."""
        if self.is_in_process:
            return
        key = f".codecjar-convert-{os.urandom(8).hex()}"
        try:
            self._probe(partial(_leave, place, key), place, what)
            if place.get([key])[0] is None:
                raise _unreachable(place, "what they write does not arrive here", what)
        finally:
            with suppress(Exception):
                place.put({key: None})

    def _probe(self, job: Callable[[None], R], place: StoreLocation, what: str = "the source") -> R:
        _dumps(job, place)
        try:
            found: list[R] = []
            self.run(job, [None], 0, found.append)
            return found[0]
        except Exception as error:
            raise _unreachable(place, str(error) or type(error).__name__, what) from error

    def run(
        self,
        job: Callable[[T], R],
        items: Iterable[T],
        item_bytes: int,
        take: Callable[[R], None],
        *,
        max_concurrent: int = 1 << 30,
    ) -> None:
        """Run a job on every item, and pass each result to `take`, in any order and in the calling thread.

        `items` is read as needed. However this ends, also by an error in `take`, no task is still running.
        `max_concurrent` is how many may run side by side in this process's own threads.
        """
        tasks = batched(items, max(1, min(_MAX_ITEMS_PER_TASK, _TASK_BYTES // max(item_bytes, 1))))
        if self._executor is None:
            _in_threads(job, items, take, max_concurrent)
        elif self._is_lithops:
            self._on_lithops(_dumps(job), tasks, take)
        elif self.is_in_process:
            self._on_futures(partial(_run_all, job), tasks, take)
        else:
            self._on_futures(partial(_run_pickled, _dumps(job)), tasks, take)

    def _on_futures(
        self, run: Callable[[list[T]], list[R]], tasks: Iterator[list[T]], take: Callable[[R], None]
    ) -> None:
        pending: set[futures.Future[list[R]]] = set()
        try:
            while True:
                for task in itertools.islice(tasks, self._in_flight - len(pending)):
                    pending.add(self._executor.submit(run, task))
                if not pending:
                    return
                finished, pending = futures.wait(pending, return_when=futures.FIRST_COMPLETED)
                for future in finished:
                    for result in future.result():
                        take(result)
        finally:
            # dask calls a task cancelled while it is still running, so its tasks are left to end.
            is_honest = not hasattr(self._executor, "_client")
            running = [future for future in pending if not (is_honest and future.cancel())]
            _despite_interrupts(partial(futures.wait, running))

    def _on_lithops(self, job: bytes, tasks: Iterator[list[T]], take: Callable[[Any], None]) -> None:
        executor = self._executor
        for some in batched(tasks, _LITHOPS_IN_FLIGHT):
            calls = executor.map(_run_for_lithops, [(job, task) for task in some])
            _start_idle_localhost(executor)
            outcomes = _despite_interrupts(partial(executor.get_result, calls, show_progressbar=False))
            sent = set(map(id, calls))
            executor.futures[:] = [call for call in executor.futures if id(call) not in sent]
            for outcome in map(pickle.loads, outcomes if isinstance(outcomes, list) else [outcomes]):
                if isinstance(outcome, BaseException):
                    raise outcome
                for result in outcome:
                    take(result)


def _despite_interrupts(wait: Callable[[], R]) -> R:
    """Wait for tasks that cannot be stopped. Ctrl-C is raised afterwards, or at once if it is repeated."""
    try:
        return wait()
    except KeyboardInterrupt:
        with suppress(Exception):
            wait()
        raise


def _start_idle_localhost(executor: Any) -> None:
    """lithops' localhost mode starts no workers for a job that comes before the last one's thread has ended.

    The job would then wait for ever.
    """
    environment = getattr(getattr(executor, "compute_handler", None), "env", None)
    if environment is not None and getattr(environment, "consumer_threads", None) == []:
        environment.start()


def _in_threads(
    job: Callable[[T], R], items: Iterable[T], take: Callable[[R], None], max_concurrent: int
) -> None:
    """Threads that get no task of their own help with the others'."""
    threads, found = thread_count(), list[R]()

    def work_through(window: Iterator[T]) -> None:
        for item in window:
            raise_if_stopped()
            found.append(job(item))

    for window in batched(items, max(8, 4 * threads)):
        run_in_parallel(work_through, [iter(window)] * max(1, min(threads, max_concurrent, len(window))))
        for result in found:
            take(result)
        found.clear()


def _run_all(job: Callable[[T], R], items: list[T]) -> list[R]:
    return list(map(job, items))


def _run_pickled(job: bytes, items: list[Any]) -> list[Any]:
    return _run_all(_loaded(job, os.getpid()), items)


def _run_for_lithops(job: bytes, items: list[Any]) -> bytes:
    """An error is returned, so that lithops waits for the other tasks."""
    try:
        return pickle.dumps(_run_pickled(job, items))
    except Exception as error:
        return pickle.dumps(error)


@lru_cache(2)
def _loaded(job: bytes, process: int) -> Any:
    """A worker opens a job's stores once, however many of its tasks it gets."""
    return pickle.loads(job)[0]


def _dumps(job: Any, place: StoreLocation | None = None) -> bytes:
    """Pickle a job, uniquely, so that no worker takes it for one that it has run before."""
    base: Any = pickle.Pickler
    with suppress(ImportError):
        base = import_library("cloudpickle").Pickler

    class Pickler(base):  # type: ignore[misc]
        def reducer_override(self, thing: Any) -> Any:
            if type(thing) is StoreLocation:
                store = StorePickleProxy(
                    make_store_recipe(thing.store, thing.store_path.path, allow_reference=False)
                )
                return _restore_place, (store, thing.store_path.path, thing.is_synced)
            return getattr(super(), "reducer_override", lambda _: NotImplemented)(thing)

    try:
        Pickler(buffer := io.BytesIO()).dump((job, os.urandom(8)))
    except (TypeError, AttributeError, ValueError, pickle.PicklingError) as error:
        raise ConfigError(f"{place or 'this job'} cannot be sent to workers: {error}") from error
    return buffer.getvalue()


def _restore_place(store: Any, path: str, is_synced: bool) -> StoreLocation:
    place = StoreLocation(StorePath(store, path), writable=not store.read_only)
    place.is_synced = is_synced
    return place


def _fingerprint(place: StoreLocation, _: None) -> bytes:
    return hashlib.sha256(b"".join(filter(None, place.get(list(METADATA_KEYS))))).digest()


def _leave(place: StoreLocation, key: str, _: None) -> None:
    place.put({key: b"here"})


def _unreachable(place: StoreLocation, why: str, what: str = "the source") -> ConfigError:
    return ConfigError(
        f"workers cannot reach {what}, {place} ({why}): use a shared folder or an object store"
    )
