"""Two small helpers that Python 3.11 lacks."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batched(items: Iterable[T], length: int) -> Iterator[list[T]]:
    """Yield lists of `length` items, the last of which may be shorter. `items` is read as needed."""
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, length)):
        yield batch


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up, exactly even for integers that a float cannot hold."""
    return -(-dividend // divisor)
