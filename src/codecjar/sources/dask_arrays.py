"""Read a dask array one region at a time, at a cost that depends on the region and not on the whole graph."""

import itertools
import sys
import threading
from bisect import bisect_left, bisect_right
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from codecjar._backports import interrupt_safe
from codecjar._libraries import import_library
from codecjar.sources.variables import Region
from codecjar.spec import Array

_MIN_CACHE_BYTES = 4 << 20


def make_region_reader(array: Any) -> Callable[[Region], Array]:
    """Return a function that reads a region of a dask array or any other array. It keeps any mask."""
    if hasattr(array, "__dask_graph__") and hasattr(array, "numblocks"):
        return _DaskReader(array)
    return lambda region: np.asanyarray(array[(*region, ...)])


class _DaskReader:
    """Computes regions of a dask array in the calling thread, since the tools run their own threads.

    dask's `array[region].compute()` walks the whole graph on each call. This class optimises the graph once,
    and then runs only the tasks that a region's blocks need. It caches the results that several tasks share,
    such as a mean or a running sum, so that they are not computed again for every block.

    An array whose data already lies on a `distributed` cluster is left to that cluster's scheduler.
    """

    def __init__(self, array: Any) -> None:
        self._array = array
        self._lock = interrupt_safe(threading.Lock())
        # For each axis, the index at which each block starts, followed by the length of the axis.
        self._block_starts = [list(itertools.accumulate(lengths, initial=0)) for lengths in array.chunks]
        self._graph: dict[Hashable, object] | None = None
        self._dependencies: dict[Hashable, set[Hashable]] = {}
        self._dependent_counts: Counter[Hashable] = Counter()
        self._cache: OrderedDict[Hashable, Array | np.generic] = OrderedDict()  # least recently used first
        block_bytes = int(np.prod(array.chunksize)) * array.dtype.itemsize
        self._free_cache_bytes = max(_MIN_CACHE_BYTES, 2 * block_bytes)
        self._futures: list[Any] = []  # for the parts of the array that lie on a cluster

    def __call__(self, region: Region) -> Array:
        graph = self._get_graph()
        bounds = [axis.indices(length)[:2] for axis, length in zip(region, self._array.shape, strict=True)]
        if self._futures or any(start >= stop for start, stop in bounds):
            # Left to itself, dask would use the current thread's client, which may be none or another one.
            scheduler = self._futures[0].client if self._futures else "sync"
            computed: Array = self._array[region].compute(scheduler=scheduler)
            return np.asanyarray(computed)

        # For each axis, the indices of the blocks that overlap the region.
        block_ranges = [
            range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
            for (start, stop), starts in zip(bounds, self._block_starts, strict=True)
        ]
        result: Array | None = None
        for block in itertools.product(*block_ranges):
            values: Array = np.asanyarray(self._compute(graph, (self._array.name, *block)))
            in_block, in_result = [], []
            for (start, stop), starts, index in zip(bounds, self._block_starts, block, strict=True):
                low, high = max(start, starts[index]), min(stop, starts[index + 1])
                in_block.append(slice(low - starts[index], high - starts[index]))
                in_result.append(slice(low - start, high - start))
            if all(len(indices) == 1 for indices in block_ranges):  # one block needs no copy
                return values[tuple(in_block)] if in_block else values
            if result is None:
                result = np.empty([stop - start for start, stop in bounds], values.dtype)
            if np.ma.isMaskedArray(values):
                result = np.ma.asarray(result)
            result[tuple(in_result)] = values[tuple(in_block)]
        assert result is not None
        return result

    def _get_graph(self) -> dict[Hashable, object]:
        """Return the optimised task graph, which the first call prepares. On a cluster it is empty."""
        with self._lock:
            if self._graph is None:
                # No future exists until distributed is imported, which another thread may still be doing.
                futures_of = getattr(sys.modules.get("distributed"), "futures_of", None)
                self._futures = [] if futures_of is None else futures_of(self._array)
                graph: dict[Hashable, object] = {}
                if not self._futures:
                    (self._array,) = import_library("dask").optimize(self._array)
                    graph = dict(self._array.__dask_graph__())
                self._dependencies = {
                    key: import_library("dask.core").get_dependencies(graph, key) for key in graph
                }
                self._dependent_counts = Counter(itertools.chain.from_iterable(self._dependencies.values()))
                self._graph = graph
            return self._graph

    def _compute(self, graph: dict[Hashable, object], key: Hashable) -> object:
        """Run one task and the tasks that it depends on, with cached results in place of their tasks."""
        subgraph: dict[Hashable, object] = {}
        pending = [key]
        with self._lock:
            while pending:
                task_key = pending.pop()
                if task_key in self._cache:
                    self._cache.move_to_end(task_key)
                    subgraph[task_key] = self._cache[task_key]
                elif task_key not in subgraph:
                    subgraph[task_key] = graph[task_key]
                    pending += self._dependencies[task_key]
        # dask's callbacks are a tuple of (start, start_state, pretask, posttask, finish).
        callbacks = [(None, None, None, self._cache_if_shared, None)]
        return import_library("dask.local").get_sync(subgraph, key, callbacks=callbacks)

    def _cache_if_shared(self, key: Hashable, result: object, *_: object) -> None:
        """Cache the result of a finished task if at least two tasks depend on it, and it fits."""
        if self._dependent_counts[key] < 2 or not isinstance(result, np.ndarray | np.generic):
            return
        with self._lock:
            if key in self._cache:
                return
            capacity = self._free_cache_bytes + sum(cached.nbytes for cached in self._cache.values())
            if result.nbytes <= capacity:
                self._cache[key] = result
                self._free_cache_bytes -= result.nbytes
                while self._free_cache_bytes < 0:
                    _key, evicted = self._cache.popitem(last=False)
                    self._free_cache_bytes += evicted.nbytes
