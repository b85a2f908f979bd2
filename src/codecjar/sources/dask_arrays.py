"""Reading a dask array a region at a time, in time that follows the region and not the whole graph."""

import itertools
import sys
import threading
from bisect import bisect_left, bisect_right
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from codecjar._libraries import import_library
from codecjar.sources.variables import Region
from codecjar.spec import Array

_LEAST_KEPT_BYTES = 4 << 20


def make_region_reader(array: Any) -> Callable[[Region], Array]:
    """Return a function that gives the values of a region of any array, masked if they are."""
    if hasattr(array, "__dask_graph__") and hasattr(array, "numblocks"):
        return _DaskReader(array)
    return lambda region: np.asanyarray(array[(*region, ...)])


class _DaskReader:
    """Computes in the calling thread, as the tools have their own threads.

    dask's own `array[region].compute()` walks the whole graph each time. This prepares the graph once.
    """

    def __init__(self, array: Any) -> None:
        self._array, self._lock = array, threading.Lock()
        self._starts = [list(itertools.accumulate(lengths, initial=0)) for lengths in array.chunks]
        self._graph: dict[Hashable, Any] | None = None
        self._needs: dict[Hashable, set[Hashable]] = {}
        self._users: Counter[Hashable] = Counter()
        self._kept: OrderedDict[Hashable, Any] = OrderedDict()
        self._room = max(_LEAST_KEPT_BYTES, 2 * int(np.prod(array.chunksize)) * array.dtype.itemsize)
        self._is_on_cluster = False

    def __call__(self, region: Region) -> Array:
        graph = self._prepared()
        bounds = [axis.indices(length)[:2] for axis, length in zip(region, self._array.shape, strict=True)]
        if self._is_on_cluster or any(start >= stop for start, stop in bounds):
            computed: Array = self._array[region].compute(scheduler=None if self._is_on_cluster else "sync")
            return np.asanyarray(computed)

        axes = zip(bounds, self._starts, strict=True)
        numbers = [
            range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
            for (start, stop), starts in axes
        ]
        result: Array | None = None
        for block in itertools.product(*numbers):
            values: Array = np.asanyarray(self._compute(graph, (self._array.name, *block)))
            inside, outside = [], []
            for (start, stop), starts, number in zip(bounds, self._starts, block, strict=True):
                low, high = max(start, starts[number]), min(stop, starts[number + 1])
                inside.append(slice(low - starts[number], high - starts[number]))
                outside.append(slice(low - start, high - start))
            if all(len(axis) == 1 for axis in numbers):
                return values[tuple(inside)] if inside else values
            if result is None:
                result = np.empty([stop - start for start, stop in bounds], values.dtype)
            if np.ma.isMaskedArray(values):
                result = np.ma.asarray(result)
            result[tuple(outside)] = values[tuple(inside)]
        assert result is not None
        return result

    def _prepared(self) -> dict[Hashable, Any]:
        with self._lock:
            if self._graph is None:
                # No future exists until distributed is imported, which another thread may be doing.
                futures_of = getattr(sys.modules.get("distributed"), "futures_of", None)
                self._is_on_cluster = futures_of is not None and bool(futures_of(self._array))
                graph = {}
                if not self._is_on_cluster:
                    (self._array,) = import_library("dask").optimize(self._array)
                    graph = dict(self._array.__dask_graph__())
                self._needs = {key: import_library("dask.core").get_dependencies(graph, key) for key in graph}
                self._users = Counter(itertools.chain.from_iterable(self._needs.values()))
                self._graph = graph
            return self._graph

    def _compute(self, graph: dict[Hashable, Any], key: Hashable) -> Any:
        needed, waiting = {}, [key]
        with self._lock:
            while waiting:
                if (each := waiting.pop()) in self._kept:
                    self._kept.move_to_end(each)
                    needed[each] = self._kept[each]
                elif each not in needed:
                    needed[each] = graph[each]
                    waiting += self._needs[each]
        return import_library("dask.local").get_sync(
            needed, key, callbacks=[(None, None, None, self._keep, None)]
        )

    def _keep(self, key: Hashable, result: Any, *_: object) -> None:
        """After each task, keep a result that others need too: a mean, say, or a running sum."""
        if self._users[key] < 2 or not isinstance(result, np.ndarray | np.generic):
            return
        with self._lock:
            if key not in self._kept and result.nbytes <= self._room + sum(
                each.nbytes for each in self._kept.values()
            ):
                self._kept[key] = result
                self._room -= result.nbytes
                while self._room < 0:
                    self._room += self._kept.popitem(last=False)[1].nbytes
