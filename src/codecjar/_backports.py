"""Small helpers that Python 3.11 lacks, or has in a form that is unsafe after a fork."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

__all__ = ["batched", "cached_property", "ceil_div"]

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


def batched(items: Iterable[T], length: int) -> Iterator[list[T]]:
    """Yield lists of `length` items, the last of which may be shorter. `items` is read as needed."""
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, length)):
        yield batch


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up, exactly even for integers that a float cannot hold."""
    return -(-dividend // divisor)
