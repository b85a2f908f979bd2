"""`ArrayPool`: memory for arrays that come and go."""

import gc
import math
import operator
import sys
import threading
import warnings
import weakref
from collections import Counter, deque
from typing import Any

import numpy as np

from codecjar.errors import ConfigError
from codecjar.spec import Array

_TURNS_A_TRIM = 8


class ArrayPool:
    """Reuses the memory of arrays that nothing refers to any more. Give it to an `ArraySerde`.

    Memory returns when its array and every view of it have gone, so it is never reused while held, by any
    thread. The pool shrinks back as it is used with less demand. It pickles as its settings.

    Args:
        min_size: It doesn't shrink below this many arrays.
        max_size: Past this many, arrays are allocated as usual. `None` for no limit.
        warn_size: Past this many, warn once, saying what kinds of object hold them.
    """

    __module__ = "codecjar"

    def __init__(
        self, *, min_size: int = 2, max_size: int | None = None, warn_size: int | None = 10_000
    ) -> None:
        self.min_size = _count("min_size", min_size)
        self.max_size = None if max_size is None else _count("max_size", max_size)
        self.warn_size = None if warn_size is None else _count("warn_size", warn_size)
        if self.max_size is not None and self.min_size > max(self.max_size, 2):  # the default may exceed it
            raise ConfigError(f"ArrayPool min_size {min_size} must not be above max_size {max_size}")
        self._lock = threading.RLock()
        self._held: dict[int, tuple[weakref.ref[Array], bytearray]] = {}
        self._released: deque[weakref.ref[Array]] = deque()  # appended to by callbacks, which cannot lock
        self._free: list[bytearray] = []
        self._turns = self._demand = 0
        self._warned = False

    def __len__(self) -> int:
        """The number of arrays in the pool, held or free."""
        return len(self._held) + len(self._free)

    def __bool__(self) -> bool:
        return True

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        with self._lock:
            if self._released:
                self._collect()
            memory = self._reuse(nbytes)
            if memory is None:
                if self.max_size is not None and len(self) >= self.max_size:
                    if not self._free:
                        return np.empty(shape, dtype)
                    del self._free[0]
                memory = bytearray(nbytes)
            # As the memory is no array, every view keeps this one alive as its base.
            array: Array = np.ndarray(shape, dtype, memory)
            reference = weakref.ref(array, self._released.append)
            self._held[id(reference)] = reference, memory
            self._demand = max(self._demand, len(self._held))
            warn = self.warn_size is not None and len(self._held) > self.warn_size and not self._warned
            self._warned |= warn
        if warn:
            message = (
                f"ArrayPool has grown past {self.warn_size} arrays, which are held by: {self._holders()}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return array

    def _collect(self) -> None:
        while self._released:
            self._free.append(self._held.pop(id(self._released.popleft()))[1])
        # Counted in turns from releasing to taking, so that a burst is one turn however long it is.
        self._turns += 1
        if self._turns == _TURNS_A_TRIM:
            del self._free[: max(0, len(self) - max(self._demand, self.min_size))]
            self._turns = self._demand = 0

    def _reuse(self, nbytes: int) -> bytearray | None:
        free = self._free
        for index in range(len(free) - 1, -1, -1):
            if len(free[index]) == nbytes:
                unheld = _references(free, index) == _UNHELD  # someone may have kept an array's `base`
                memory = free.pop(index)
                if unheld:
                    return memory
        return None

    def _holders(self) -> str:
        with self._lock:
            memory = {id(entry[1]) for entry in self._held.values()}
        kinds: Counter[str] = Counter()
        holders = gc.get_objects()
        while holders:
            holder = holders.pop()
            for item in gc.get_referents(holder):
                if type(item) in (dict, tuple) and not gc.is_tracked(item):  # as is one of arrays alone
                    holders.append(item)
                elif type(item) is np.ndarray and id(getattr(item.base, "base", item.base)) in memory:
                    kinds[type(holder).__name__] += 1
        return ", ".join(f"{kind} ({count})" for kind, count in kinds.most_common(5)) or "local variables"

    def __getstate__(self) -> dict[str, Any]:
        return {"min_size": self.min_size, "max_size": self.max_size, "warn_size": self.warn_size}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ArrayPool.__init__(self, **state)

    def __repr__(self) -> str:
        return f"ArrayPool({', '.join(f'{name}={value}' for name, value in self.__getstate__().items())})"


def _references(items: list[bytearray], index: int) -> int:
    return sys.getrefcount(items[index])


_UNHELD = _references([bytearray(1)], 0)


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 0:
        raise ConfigError(f"ArrayPool {name} must be an integer of 0 or more, not {value!r}")
    return operator.index(value)
