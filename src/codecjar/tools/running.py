"""`Runner`: a job's tasks on this process's threads."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from codecjar._threads import in_batches
from codecjar.stores.place import Place
from codecjar.tools.stored import windows

T = TypeVar("T")
R = TypeVar("R")


class Runner:
    def __init__(self, executor: Any) -> None:
        self._executor = executor

    def check_reach(self, *places: Place) -> None:
        pass

    def results(self, job: Callable[[T], R], items: Iterator[T], item_bytes: int) -> Iterator[R]:
        found: list[R] = []
        for window in windows(items, item_bytes):
            in_batches(lambda batch: found.extend(map(job, batch)), window, item_bytes)
            yield from found
            found.clear()
