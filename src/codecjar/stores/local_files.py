"""Reads byte ranges of a local file. Readers take no lock, as writers replace files and never change them."""

import errno
import os
import time
from collections.abc import Sequence
from functools import partial

from codecjar._threads import run_with_io_lock
from codecjar.spec import BytesLike
from codecjar.stores import exit_stack, locking
from codecjar.stores.store_io import ObjectChangedError, RangeReader

_MAX_READ_BYTES = 1 << 30
"""The most that one system call is asked for. Operating systems limit a read to about 2 GiB."""
_FIRST_PAUSE_SECONDS = 0.0004
_MAX_PAUSE_SECONDS = 0.02
_MAX_UNEXPLAINED_DENIALS = 60
"""After this many denied reads in a row with no writer's lock to explain them, the error is raised."""


class FileRangeReader(RangeReader):
    """Reads an open file, whose contents stay the same even if another file takes its path."""

    size: int

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.size = os.lseek(descriptor, 0, os.SEEK_END)

    async def read(self, ranges: Sequence[tuple[int, int]]) -> list[BytesLike]:
        if len(ranges) == 1:
            return [self.read_range(*ranges[0])]
        return run_with_io_lock(lambda: [self.read_range(start, stop) for start, stop in ranges])

    def read_range(self, start: int, stop: int) -> bytes:
        """Return the bytes from `start` to `stop`, or fewer if the file ends before that.

        Raises:
            ObjectChangedError: The file was replaced, and a network file system has discarded the old one.
        """
        data = self._read_up_to(start, stop - start)
        while (position := start + len(data)) < stop:
            more = self._read_up_to(position, stop - position)
            if not more:
                break
            data += more
        return data

    def read_into(self, start: int, out: memoryview) -> int:
        """Try to fill `out` with one system call, and return how many bytes that gave.

        If it gives too few, use `read_range`, which works on every system and deals with errors.
        """
        try:
            return os.preadv(self._descriptor, [out], start)
        except (AttributeError, OSError):
            return 0

    def read_joined(self, ranges: Sequence[tuple[int, int]]) -> bytes:
        """Try to read each of many short ranges with one system call, and join them.

        If the result is too short, use `read_range`, as for `read_into`.
        """
        try:
            return b"".join([os.pread(self._descriptor, stop - start, start) for start, stop in ranges])
        except (AttributeError, OSError):
            return b""

    def _read_up_to(self, start: int, length: int) -> bytes:
        """Make one successful read, which may return fewer than `length` bytes."""
        pause = _FIRST_PAUSE_SECONDS
        unexplained_denials = 0
        while True:
            try:
                if hasattr(os, "pread"):
                    return os.pread(self._descriptor, min(length, _MAX_READ_BYTES), start)
                return exit_stack.run_in_scope(
                    partial(self._seek_and_read, start, min(length, _MAX_READ_BYTES))
                )
            except PermissionError:
                # On SMB a writer's lock keeps readers out too, so wait for as long as the file is locked.
                if exit_stack.run_in_scope(partial(locking.is_locked, self._descriptor)):
                    unexplained_denials = 0
                else:
                    unexplained_denials += 1
                if unexplained_denials >= _MAX_UNEXPLAINED_DENIALS:
                    raise
            except OSError as error:
                if error.errno in (errno.ESTALE, errno.ENOENT):
                    raise ObjectChangedError(try_ranges=True) from error
                raise
            time.sleep(pause)
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)

    def _seek_and_read(self, start: int, length: int) -> bytes:
        """Stand in for `os.pread`, which Windows lacks. Threads share the position, so take a lock."""
        exit_stack.acquire_thread_lock(self)
        os.lseek(self._descriptor, start, os.SEEK_SET)
        return os.read(self._descriptor, length)
