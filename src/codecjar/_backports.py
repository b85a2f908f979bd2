"""Small helpers that some versions of Python lack, or have in a form that a fork or Ctrl-C can break."""

import functools
import itertools
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar, cast

__all__ = ["HAS_CONTEXT_AWARE_WARNINGS", "batched", "cached_property", "ceil_div", "interrupt_safe"]

HAS_CONTEXT_AWARE_WARNINGS = bool(getattr(sys.flags, "context_aware_warnings", False))
"""Whether `warnings.catch_warnings` keeps its filters in a context variable, as on free-threaded 3.14."""

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """`functools.cached_property` without a lock, as in Python 3.12 and later.

        Python 3.11's version has a lock, which a forked child could inherit in its locked state. Without the
        lock, two threads may both compute the value, but both get the value that was stored first.
        """

        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))


T = TypeVar("T")
LockT = TypeVar("LockT", bound="threading.Lock | threading.RLock")


def interrupt_safe(lock: LockT) -> LockT:
    """Return a form of a lock that Ctrl-C cannot leave held by a `with` statement.

    Python 3.14 runs signal handlers after a built-in `__enter__` has returned, but before the `with` block
    has begun, so that `__exit__` is never called (https://github.com/python/cpython/issues/148874). Earlier
    versions get the lock itself. Use only `with`, `acquire` and `release` on the result.
    """
    if sys.version_info >= (3, 14):
        return cast(LockT, _InterruptSafeLock(lock))
    return lock


class _InterruptSafeLock:
    """Wraps a lock so that no signal handler runs between acquiring it and entering the `with` block.

    CPython runs handlers when a Python function starts, when a call of a built-in function returns, and when
    a loop jumps back. It does not when a Python function returns. So `__enter__` must be written in Python,
    whereas `__exit__` must be the lock's own built-in method.
    """

    __slots__ = "__exit__", "_acquisitions", "acquire", "release"

    def __init__(self, lock: "threading.Lock | threading.RLock") -> None:
        self.acquire = lock.acquire
        self.release = lock.release
        self.__exit__ = lock.__exit__
        self._acquisitions = iter(lock.acquire, None)  # This is endless, as `acquire` never returns `None`.

    def __enter__(self) -> None:
        # A handler could run after a call of `acquire`, but not after a `for` has fetched its next item.
        for _ in self._acquisitions:
            return


def batched(items: Iterable[T], length: int) -> Iterator[list[T]]:
    """Yield lists of `length` items, the last of which may be shorter. `items` is read as needed."""
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, length)):
        yield batch


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up, exactly even for integers that a float cannot hold."""
    return -(-dividend // divisor)
