"""`TaskRunner`: runs the work of a tool on this process's threads, or on the user's executor.

A *job* is a function of one *item*, such as a batch of chunks. A *task* is a list of items that an executor
gets in one call. For workers in other processes, the job, the items and the results must all pickle.

`convert` uses "task" for a smaller unit, the work on one region. Its items are batches of such regions.

dask and lithops are optional, so their executors are recognised by their modules and attributes.
"""

import concurrent.futures as futures
import hashlib
import io
import itertools
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

from zarr.abc.store import Store
from zarr.storage import MemoryStore, StorePath

from codecjar import _zarr_compat as compat
from codecjar._backports import batched
from codecjar._libraries import import_library
from codecjar._threads import raise_if_stopped, run_alone, run_in_parallel, thread_count
from codecjar.errors import ConfigError
from codecjar.handles.store_recipes import StorePickleProxy, make_store_recipe
from codecjar.sources.virtual_store import VirtualStore
from codecjar.stores.location import StoreLocation
from codecjar.tools.dataset.hierarchy import METADATA_KEYS

T = TypeVar("T")
R = TypeVar("R")

# A task should be enough work to repay the cost of sending it, in a message that stays small.
_TASK_BYTES = 16 << 20
_MAX_ITEMS_PER_TASK = 16

_MIN_TASKS_IN_FLIGHT = 32
"""An executor is given twice as many tasks at a time as it has workers, but at least this many."""
_LITHOPS_TASKS_PER_MAP = 500
# A source with a larger pickle than this, plus an allowance for each file that it joins, is taken to hold its
# data in memory.
_MAX_PICKLED_SOURCE_BYTES = 1 << 20
_MAX_PICKLED_BYTES_PER_FILE = 4 << 10


class TaskRunner:
    """Runs jobs, with the same behaviour on every kind of executor.

    Args:
        executor: A `concurrent.futures.Executor`, a dask `Client`, a lithops `FunctionExecutor`, or `None`
            for codecjar's own threads.

    Attributes:
        is_in_process: The workers share this process's memory, so nothing needs to be pickled.
    """

    def __init__(self, executor: Any) -> None:
        packages = {cls.__module__.partition(".")[0] for cls in type(executor).__mro__}
        self._is_lithops = "lithops" in packages and hasattr(executor, "get_result")
        dask_threads = 0
        if "distributed" in packages and hasattr(executor, "get_executor"):
            dask_threads = sum(executor.nthreads().values())
            executor = executor.get_executor(pure=False)
        if not (executor is None or self._is_lithops or isinstance(executor, futures.Executor)):
            raise ConfigError(
                "executor must be a concurrent.futures.Executor, a dask Client or a lithops "
                f"FunctionExecutor, not {type(executor).__name__}"
            )
        self._executor = executor
        worker_count = max(dask_threads, getattr(executor, "_max_workers", 0))
        self._max_in_flight = max(2 * worker_count, _MIN_TASKS_IN_FLIGHT)
        # `InterpreterPoolExecutor` is a subclass of `ThreadPoolExecutor`, but its workers share no objects.
        is_thread_pool = (
            isinstance(executor, futures.ThreadPoolExecutor) and "Interpreter" not in type(executor).__name__
        )
        self.is_in_process = executor is None or is_thread_pool

    def check_workers_can_read(self, *locations: StoreLocation) -> None:
        """Raise unless a worker finds the same metadata in each of these sources as this process does."""
        if self.is_in_process:
            return
        for location in locations:
            file_count = location.store.source_count if isinstance(location.store, VirtualStore) else 1
            max_bytes = _MAX_PICKLED_SOURCE_BYTES + (file_count - 1) * _MAX_PICKLED_BYTES_PER_FILE
            if (
                isinstance(compat.unwrap_store(location.store), MemoryStore)
                or len(_pickle_job(location, named_in_error=location)) > max_bytes
            ):
                raise _unreachable_error(location, "it is in this process's memory")
            seen_by_worker = self._run_probe(partial(_hash_metadata, location), location)
            if seen_by_worker != _hash_metadata(location, None):
                raise _unreachable_error(location, "they find something else there")

    def check_workers_can_write(self, location: StoreLocation, description: str) -> None:
        """Raise unless this process sees what a worker writes. `description` names the store in the error."""
        if self.is_in_process:
            return
        key = f".codecjar-convert-{os.urandom(8).hex()}"
        try:
            self._run_probe(partial(_write_marker, location, key), location, description)
            if location.get([key])[0] is None:
                raise _unreachable_error(location, "what they write does not arrive here", description)
        finally:
            with suppress(Exception):
                location.put({key: None})

    def _run_probe(
        self, job: Callable[[None], R], location: StoreLocation, description: str = "the source"
    ) -> R:
        """Run a job once on a worker. Report any failure as the workers being unable to reach `location`."""
        # Pickle first, so that a store that does not pickle gets its own error.
        _pickle_job(job, named_in_error=location)
        try:
            results: list[R] = []
            self.run(job, [None], 0, results.append)
            return results[0]
        except Exception as error:
            raise _unreachable_error(location, str(error) or type(error).__name__, description) from error

    def run(
        self,
        job: Callable[[T], R],
        items: Iterable[T],
        item_bytes: int,
        on_result: Callable[[R], None],
        *,
        max_concurrent: int = 1 << 30,
    ) -> None:
        """Run a job on every item. However this ends, even by an error, no task is still running afterwards.

        Args:
            job: The function to call with each item.
            items: The items, which are consumed lazily.
            item_bytes: About how much data the job handles for one item. It decides the size of a task.
            on_result: Called with each result, in any order, in the calling thread.
            max_concurrent: How many items may be processed at once. It applies only without an executor.
        """
        items_per_task = max(1, min(_MAX_ITEMS_PER_TASK, _TASK_BYTES // max(item_bytes, 1)))
        tasks = batched(items, items_per_task)
        if self._executor is None:
            _run_in_threads(job, items, on_result, max_concurrent)
        elif self._is_lithops:
            self._run_on_lithops(_pickle_job(job), tasks, on_result)
        elif self.is_in_process:
            self._run_on_futures(partial(_run_task, job), tasks, on_result)
        else:
            self._run_on_futures(partial(_run_pickled_task, _pickle_job(job)), tasks, on_result)

    def _run_on_futures(
        self, run_task: Callable[[list[T]], list[R]], tasks: Iterator[list[T]], on_result: Callable[[R], None]
    ) -> None:
        pending: set[futures.Future[list[R]]] = set()
        try:
            while True:
                for task in itertools.islice(tasks, self._max_in_flight - len(pending)):
                    pending.add(self._executor.submit(run_task, task))
                if not pending:
                    return
                finished, pending = futures.wait(pending, return_when=futures.FIRST_COMPLETED)
                for future in finished:
                    for result in future.result():
                        on_result(result)
        finally:
            # dask reports a task as cancelled while it is still running, so its tasks are left to finish.
            is_dask = hasattr(self._executor, "_client")
            running = [future for future in pending if is_dask or not future.cancel()]
            _wait_despite_interrupt(partial(futures.wait, running))

    def _run_on_lithops(
        self, pickled_job: bytes, tasks: Iterator[list[T]], on_result: Callable[[R], None]
    ) -> None:
        executor = self._executor
        for batch in batched(tasks, _LITHOPS_TASKS_PER_MAP):
            calls = executor.map(_run_lithops_task, [(pickled_job, task) for task in batch])
            _start_idle_localhost(executor)
            outcomes = _wait_despite_interrupt(partial(executor.get_result, calls, show_progressbar=False))
            # The executor keeps a list of all its calls. Remove these, and leave the user's own.
            call_ids = set(map(id, calls))
            executor.futures[:] = [call for call in executor.futures if id(call) not in call_ids]
            if not isinstance(outcomes, list):
                outcomes = [outcomes]
            for outcome in map(pickle.loads, outcomes):
                if isinstance(outcome, BaseException):
                    raise outcome
                for result in outcome:
                    on_result(result)


def _wait_despite_interrupt(wait: Callable[[], R]) -> R:
    """Wait for tasks that cannot be stopped. Ctrl-C is raised afterwards, or at once if it is repeated."""
    try:
        return wait()
    except KeyboardInterrupt:
        with suppress(Exception):
            wait()
        raise


def _start_idle_localhost(executor: object) -> None:
    """Start the workers of lithops' localhost mode if none is running.

    That mode starts no workers for a `map` that comes before the thread of the previous `map` has ended, and
    the call would then wait for ever.
    """
    environment = getattr(getattr(executor, "compute_handler", None), "env", None)
    if environment is not None and getattr(environment, "consumer_threads", None) == []:
        environment.start()


def _run_in_threads(
    job: Callable[[T], R], items: Iterable[T], on_result: Callable[[R], None], max_concurrent: int
) -> None:
    """Run a job on codecjar's threads, a batch of items at a time, and pass the results on after each batch.

    Threads that get no item of their own help with the parallel work inside the other threads' items.
    """
    threads = thread_count()
    results: list[R] = []

    def consume(shared_items: Iterator[T]) -> None:
        for item in shared_items:
            raise_if_stopped()
            results.append(job(item))

    for batch in batched(items, max(8, 4 * threads)):
        consumer_count = max(1, min(threads, max_concurrent, len(batch)))
        run_in_parallel(consume, [iter(batch)] * consumer_count)  # all consumers draw from one iterator
        for result in results:
            on_result(result)
        results.clear()


def _run_task(job: Callable[[T], R], items: list[T]) -> list[R]:
    return list(map(job, items))


def _run_pickled_task(pickled_job: bytes, items: list[T]) -> list[R]:
    job, waits_for_cluster = _load_job(pickled_job, os.getpid())
    if waits_for_cluster:
        # While a task waits for other tasks, dask frees its place on the worker, but only if it waits on the
        # worker's own thread. If helper threads waited, every worker could end up waiting for the others.
        return run_alone(partial(_run_task, job, items))
    return _run_task(job, items)


def _run_lithops_task(job: bytes, items: list[T]) -> bytes:
    """Return the pickled results or the pickled error. If this raised, lithops would not await the rest."""
    try:
        results: list[object] = _run_pickled_task(job, items)
        return pickle.dumps(results)
    except Exception as error:
        return pickle.dumps(error)


@lru_cache(maxsize=2)
def _load_job(pickled_job: bytes, process_id: int) -> tuple[Callable[..., Any], bool]:
    """Unpickle a job, and tell whether it reads data that a dask cluster holds.

    The cache lets a worker open the job's stores once, however many tasks it gets. `process_id` is only part
    of the cache's key, so that a forked child does not use its parent's stores.
    """
    buffer = io.BytesIO(pickled_job)
    job = pickle.load(buffer)
    has_dask_futures, _nonce = pickle.load(buffer)
    return job, has_dask_futures


def _pickle_job(job: object, named_in_error: StoreLocation | None = None) -> bytes:
    """Pickle a job, with cloudpickle if that is installed. Raise `ConfigError` if that fails.

    Random bytes are added, so that no worker mistakes the job for an equal one in the cache of `_load_job`.
    """
    base: type[pickle.Pickler] = pickle.Pickler
    with suppress(ImportError):
        base = import_library("cloudpickle").Pickler
    dask_future_type = getattr(sys.modules.get("distributed"), "Future", None)

    class Pickler(base):  # type: ignore[valid-type,misc]
        has_dask_futures = False

        def reducer_override(self, value: object) -> object:
            if type(value) is dask_future_type:
                self.has_dask_futures = True
            if type(value) is StoreLocation:  # Send a recipe from which the worker reopens the store.
                path = value.store_path.path
                store = StorePickleProxy(make_store_recipe(value.store, path, allow_reference=False))
                return _restore_location, (store, path, value.is_synced)
            inherited = getattr(super(), "reducer_override", None)
            return NotImplemented if inherited is None else inherited(value)

    buffer = io.BytesIO()
    pickler = Pickler(buffer)
    try:
        pickler.dump(job)
    except (TypeError, AttributeError, ValueError, pickle.PicklingError) as error:
        raise ConfigError(f"{named_in_error or 'this job'} cannot be sent to workers: {error}") from error
    pickle.dump((pickler.has_dask_futures, os.urandom(8)), buffer)
    return buffer.getvalue()


def _restore_location(store: Store, path: str, is_synced: bool) -> StoreLocation:
    location = StoreLocation(StorePath(store, path), writable=not store.read_only)
    location.is_synced = is_synced  # the caller's setting, which the worker's configuration may lack
    return location


def _hash_metadata(location: StoreLocation, _item: None) -> bytes:
    """A job that returns a hash of the metadata at the root of `location`."""
    documents = location.get(list(METADATA_KEYS))
    return hashlib.sha256(b"".join(filter(None, documents))).digest()


def _write_marker(location: StoreLocation, key: str, _item: None) -> None:
    """A job that writes a probe file for the calling process to look for."""
    location.put({key: b"here"})


def _unreachable_error(location: StoreLocation, reason: str, description: str = "the source") -> ConfigError:
    return ConfigError(
        f"workers cannot reach {description}, {location} ({reason}): use a shared folder or an object store"
    )
