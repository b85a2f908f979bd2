"""Speeds up overwriting many small files, by freeing the old files in parallel.

Most of the time of overwriting a small file goes to freeing the old file, which waits for the disk. The
system frees a file only when its last descriptor is closed. So a batch of writes keeps a descriptor of each
file that it replaces, and at its end several threads close them.
"""

import os
from contextlib import suppress

from codecjar._threads import run_in_parallel, thread_count

_MAX_HELD_DESCRIPTORS = 192
"""The limit for the whole process, which may be allowed as few as 1,024 descriptors."""

_held_descriptors: set[int] = set()
"""The descriptors of all batches, so that they can be counted, and so that a forked child can close them."""


class ReplacedFiles:
    """The files that one batch of writes replaces. Call `close` at its end, which is safe to do twice."""

    def __init__(self) -> None:
        self._descriptors: list[int] = []

    def hold_open(self, path: str) -> None:
        """Keep the file at `path`, if there is one, from being freed before `close`.

        This does nothing except on Linux, where `O_PATH` refers to a file without really opening it.
        """
        if hasattr(os, "O_PATH") and len(_held_descriptors) < _MAX_HELD_DESCRIPTORS:
            with suppress(OSError):
                self._descriptors.append(os.open(path, os.O_PATH))
                _held_descriptors.add(self._descriptors[-1])

    def close(self) -> None:
        # Unregister the descriptors before closing them. Otherwise a child that is forked in between would
        # close numbers that have been reused.
        _held_descriptors.difference_update(self._descriptors)
        threads = min(thread_count(), len(self._descriptors))
        try:
            run_in_parallel(lambda _: self._close_remaining(), range(threads))
        finally:
            self._close_remaining()

    def _close_remaining(self) -> None:
        # Several threads run this at once. `pop` is atomic, and raises IndexError when none are left.
        with suppress(IndexError):
            while True:
                os.close(self._descriptors.pop())


def _close_inherited() -> None:
    while _held_descriptors:
        with suppress(OSError):
            os.close(_held_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
