"""`ArrayPool`, which recycles the memory of the arrays that an `ArraySerde` returns.

The pool's memory is a set of `bytearray`s, called *buffers* here. A buffer is *in use* while an array views
it, and is *free* once a weak reference has reported that this array has gone.
"""

import gc
import math
import operator
import sys
import threading
import warnings
import weakref
from collections import Counter, deque
from typing import TypedDict

import numpy as np

from codecjar._backports import interrupt_safe
from codecjar.errors import ConfigError
from codecjar.spec import Array, Shape

_DEFAULT_MIN_SIZE = 2
_COLLECTIONS_PER_TRIM = 8
"""The pool drops its surplus buffers once in this many calls of `ArrayPool._collect`."""


class _Settings(TypedDict):
    min_size: int
    max_size: int | None
    warn_size: int | None


class ArrayPool:
    """Reuses the memory of arrays that nothing refers to any more. Give it to an `ArraySerde`.

    An array's memory returns to the pool when the array and all its views have gone, so it is never reused
    while any thread holds it. When fewer arrays are in use at a time, the pool shrinks during further use.
    Pickling a pool keeps only its settings.

    Args:
        min_size: The pool does not shrink below this many arrays.
        max_size: Beyond this many arrays, new ones are allocated as usual. `None` for no limit.
        warn_size: When more than this many arrays are in use, one `RuntimeWarning` says what kinds of object
            hold them. `None` for no warning.

    Raises:
        ConfigError: A size is not an integer of 0 or more, or `min_size` is above `max_size`.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> pool = cj.ArrayPool()
        >>> serde = cj.ArraySerde("float32", (64, 64), pool=pool)
        >>> message = serde.dumps(np.ones((64, 64), "float32"))
        >>> totals = [serde.loads(message).sum() for _ in range(100)]
        >>> len(pool)
        1
    """

    __module__ = "codecjar"

    def __init__(
        self,
        *,
        min_size: int = _DEFAULT_MIN_SIZE,
        max_size: int | None = None,
        warn_size: int | None = 10_000,
    ) -> None:
        self.min_size = _parse_size("min_size", min_size)
        self.max_size = None if max_size is None else _parse_size("max_size", max_size)
        self.warn_size = None if warn_size is None else _parse_size("warn_size", warn_size)
        # A user who sets only a small `max_size` must not get an error about the default `min_size`.
        if self.max_size is not None and self.min_size > max(self.max_size, _DEFAULT_MIN_SIZE):
            raise ConfigError(f"ArrayPool min_size {min_size} must not be above max_size {max_size}")
        self._lock = interrupt_safe(threading.RLock())
        # Each buffer in use, with the weak reference to its array. The key is the `id` of that reference.
        self._in_use: dict[int, tuple[weakref.ref[Array], bytearray]] = {}
        # The references whose arrays have gone. Their callbacks can run at any moment and must not take the
        # lock, so they only append here.
        self._dead_references: deque[weakref.ref[Array]] = deque()
        self._free: list[bytearray] = []
        # These two are counted since the pool was last trimmed.
        self._collection_count = 0
        self._peak_in_use = 0
        self._has_warned = False

    def __len__(self) -> int:
        """Return the number of arrays for which the pool has memory, whether in use or free."""
        return len(self._in_use) + len(self._free)

    def __bool__(self) -> bool:
        """Return `True`. Without this method, `__len__` would make an empty pool false."""
        return True

    def _allocate(self, shape: Shape, dtype: np.dtype) -> Array:
        """Return an array with arbitrary contents, in a free buffer if there is one of the right size."""
        nbytes = math.prod(shape) * dtype.itemsize
        with self._lock:
            if self._dead_references:
                self._collect()
            buffer = self._take_free_buffer(nbytes)
            if buffer is None:
                if self.max_size is not None and len(self) >= self.max_size:
                    if not self._free:
                        return np.empty(shape, dtype)
                    del self._free[0]  # Make room by dropping the buffer that has been free for longest.
                buffer = bytearray(nbytes)
            # As the buffer is not itself an array, every view has this array as its base and keeps it alive.
            array: Array = np.ndarray(shape, dtype, buffer)
            reference = weakref.ref(array, self._dead_references.append)
            self._in_use[id(reference)] = reference, buffer
            self._peak_in_use = max(self._peak_in_use, len(self._in_use))
            should_warn = (
                self.warn_size is not None and len(self._in_use) > self.warn_size and not self._has_warned
            )
            if should_warn:
                self._has_warned = True
        if should_warn:
            holders = self._describe_holders()
            message = f"ArrayPool has grown past {self.warn_size} arrays, which are held by: {holders}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)  # This is the caller of `retrieve`.
        return array

    def _collect(self) -> None:
        """Free the buffers whose arrays have gone, and now and then trim the pool to its recent peak."""
        while self._dead_references:
            _, buffer = self._in_use.pop(id(self._dead_references.popleft()))
            self._free.append(buffer)
        # Count collections and not allocations, so that a burst of allocations counts once, however long.
        self._collection_count += 1
        if self._collection_count == _COLLECTIONS_PER_TRIM:
            surplus = len(self) - max(self._peak_in_use, self.min_size)
            del self._free[: max(0, surplus)]
            self._collection_count = 0
            self._peak_in_use = 0

    def _take_free_buffer(self, nbytes: int) -> bytearray | None:
        """Remove and return the most recently freed buffer of exactly this size, if there is one."""
        free = self._free
        for index in range(len(free) - 1, -1, -1):
            if len(free[index]) == nbytes:
                # A user may have kept the buffer itself, through an array's `base`. Then it is only dropped.
                is_unshared = _reference_count(free, index) == _UNSHARED_REFERENCE_COUNT
                buffer = free.pop(index)
                if is_unshared:
                    return buffer
        return None

    def _describe_holders(self) -> str:
        """Search all objects for the pool's arrays, and name the commonest types that refer to them."""
        with self._lock:
            buffer_ids = {id(buffer) for _, buffer in self._in_use.values()}
        counts_by_type: Counter[str] = Counter()
        holders = gc.get_objects()
        while holders:
            holder = holders.pop()
            for item in gc.get_referents(holder):
                # `get_objects` misses untracked containers, such as a dict or a tuple of nothing but arrays.
                if type(item) in (dict, tuple) and not gc.is_tracked(item):
                    holders.append(item)
                # The buffer is the base of a pooled array, and the base of the base of a view.
                elif type(item) is np.ndarray and id(getattr(item.base, "base", item.base)) in buffer_ids:
                    counts_by_type[type(holder).__name__] += 1
        commonest = ", ".join(f"{name} ({count})" for name, count in counts_by_type.most_common(5))
        return commonest or "local variables"

    def __getstate__(self) -> _Settings:
        return {"min_size": self.min_size, "max_size": self.max_size, "warn_size": self.warn_size}

    def __setstate__(self, state: _Settings) -> None:
        ArrayPool.__init__(self, **state)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self.__getstate__().items())
        return f"ArrayPool({settings})"


def _reference_count(buffers: list[bytearray], index: int) -> int:
    return sys.getrefcount(buffers[index])


_UNSHARED_REFERENCE_COUNT = _reference_count([bytearray(1)], 0)
"""What `_reference_count` gives for a buffer that only its list holds. That depends on the interpreter."""


def _parse_size(name: str, value: int) -> int:
    """Check the argument called `name`, which may in fact be of any type, and return it as an `int`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 0:
        raise ConfigError(f"ArrayPool {name} must be an integer of 0 or more, not {value!r}")
    return operator.index(value)
