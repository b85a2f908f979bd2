"""Freeing replaced files side by side.

Most of the time of overwriting a small file goes to freeing the old one, which waits for the disk. That
happens when its last descriptor is closed. So a batch holds on to its old files, and threads close them.
"""

import os
from contextlib import suppress

from codecjar._threads import run_in_parallel, thread_count

_MOST_OPEN = 192
"""For the whole process, which may have as few as 1,024 descriptors."""

_open: set[int] = set()


class ReplacedFiles:
    """The files that one batch is about to replace. Call `close` at its end, which is safe to do twice."""

    def __init__(self) -> None:
        self._descriptors: list[int] = []

    def hold_open(self, path: str) -> None:
        """Hold on to the file at a path, if there is one. Only Linux can do that without opening it."""
        if hasattr(os, "O_PATH") and len(_open) < _MOST_OPEN:
            with suppress(OSError):
                self._descriptors.append(os.open(path, os.O_PATH))
                _open.add(self._descriptors[-1])

    def close(self) -> None:
        _open.difference_update(self._descriptors)
        threads = min(thread_count(), len(self._descriptors))
        try:
            run_in_parallel(lambda _: self._close_remaining(), range(threads))
        finally:
            self._close_remaining()

    def _close_remaining(self) -> None:
        with suppress(IndexError):  # another thread has taken the last
            while True:
                os.close(self._descriptors.pop())


def _close_inherited() -> None:
    while _open:
        with suppress(OSError):
            os.close(_open.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
