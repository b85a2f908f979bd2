"""Reading a local file, which takes no lock."""

import errno
import os
import time
from collections.abc import Sequence
from functools import partial

from codecjar._threads import run_with_io_lock
from codecjar.spec import BytesLike
from codecjar.stores import exit_stack, locking
from codecjar.stores.store_io import ObjectChangedError, RangeReader

_MOST_AT_ONCE = 1 << 30
_LONGEST_PAUSE = 0.02
_TRIES_WITHOUT_A_LOCK = 60


class FileRangeReader(RangeReader):
    """One version of a file, which stays the same even if the path is replaced."""

    size: int

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.size = os.lseek(descriptor, 0, os.SEEK_END)

    async def read(self, ranges: Sequence[tuple[int, int]]) -> list[BytesLike]:
        if len(ranges) == 1:
            return [self.read_range(*ranges[0])]
        return run_with_io_lock(lambda: [self.read_range(start, stop) for start, stop in ranges])

    def read_range(self, start: int, stop: int) -> bytes:
        data = self._read_some(start, stop - start)
        while (at := start + len(data)) < stop and (more := self._read_some(at, stop - at)):
            data += more
        return data

    def _read_some(self, start: int, length: int) -> bytes:
        pause, tries = 0.0002, 0
        while True:
            try:
                if hasattr(os, "pread"):
                    return os.pread(self._descriptor, min(length, _MOST_AT_ONCE), start)
                return exit_stack.run_in_scope(
                    partial(self._seek_and_read, start, min(length, _MOST_AT_ONCE))
                )
            except PermissionError:  # on SMB a writer's lock keeps readers out too
                tries = (
                    0 if exit_stack.run_in_scope(partial(locking.is_locked, self._descriptor)) else tries + 1
                )
                if tries >= _TRIES_WITHOUT_A_LOCK:
                    raise
            except OSError as error:
                if error.errno in (errno.ESTALE, errno.ENOENT):  # a server has let a replaced file go
                    raise ObjectChangedError(try_ranges=True) from error
                raise
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    def _seek_and_read(self, start: int, length: int) -> bytes:
        exit_stack.acquire_thread_lock(self)
        os.lseek(self._descriptor, start, os.SEEK_SET)
        return os.read(self._descriptor, length)
