"""Chunk files in a local folder: replaced whole, under a lock that readers don't take.

The lock is `flock` on the chunk's own file, so there are no lock files. A replaced file is another inode,
so a writer that has waited checks that it holds the current one. A missing chunk has nothing to lock: it is
created by a hard link, which fails if another writer got there first.
"""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from codecjar._threads import taking_turns
from codecjar.spec import Bytes
from codecjar.stores.base import Change, DirectKeys, Opened, Payload, end_range
from codecjar.stores.staging import BINARY, UNSUPPORTED, Staged

if sys.platform == "win32":
    fcntl = None
else:
    import fcntl

_MISSING = FileNotFoundError, NotADirectoryError, IsADirectoryError


class _ProcessLocks:
    """Locks between this process's threads, for where the system offers nothing better."""

    def reset(self) -> None:
        self.by_name = [threading.Lock() for _ in range(251)]
        self.creating, self.seeking = threading.Lock(), threading.Lock()


_process_locks = _ProcessLocks()
_process_locks.reset()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process_locks.reset)


def thread_lock(name: object) -> threading.Lock:
    return _process_locks.by_name[hash(name) % len(_process_locks.by_name)]


class OpenFile(Opened):
    """One version of a file, which stays the same even if the path is replaced."""

    size: int

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.size = os.lseek(descriptor, 0, os.SEEK_END)

    async def read(self, ranges: Sequence[tuple[int, int]]) -> list[Bytes]:
        if len(ranges) == 1:
            return [self.read_range(ranges[0][0], ranges[0][1] - ranges[0][0])]
        with taking_turns():
            return [self.read_range(start, stop - start) for start, stop in ranges]

    def read_range(self, start: int, length: int) -> bytes:
        data = self._read_some(start, length)
        while len(data) < length and (more := self._read_some(start + len(data), length - len(data))):
            data += more
        return data

    def _read_some(self, start: int, length: int) -> bytes:
        if hasattr(os, "pread"):
            return os.pread(self._descriptor, min(length, 1 << 30), start)
        with _process_locks.seeking:
            os.lseek(self._descriptor, start, os.SEEK_SET)
            return os.read(self._descriptor, min(length, 1 << 30))

    def close(self) -> None:
        os.close(self._descriptor)


class Folder(DirectKeys):
    """The keys of a local store."""

    def __init__(self, root: os.PathLike[str]) -> None:
        self._root = os.path.join(root, "")

    async def get(self, keys: Sequence[str]) -> list[Bytes | None]:
        if len(keys) == 1:
            return [self.read(keys[0])]
        with taking_turns():
            return list(map(self.read, keys))

    async def open(self, key: str, length: int, *, at_start: bool) -> tuple[Opened, Bytes] | None:
        if (file := self._open(key)) is None:
            return None
        try:
            start, stop = end_range(file.size, length, at_start=at_start)
            return file, file.read_range(start, stop - start)
        except BaseException:
            file.close()
            raise

    async def put(self, items: Sequence[tuple[str, Payload | None]]) -> None:
        for key, data in items:
            self._put(key, data)

    def _open(self, key: str) -> OpenFile | None:
        try:
            descriptor = os.open(self._root + key, os.O_RDONLY | BINARY)
        except _MISSING:
            return None
        try:
            return OpenFile(descriptor)
        except BaseException:
            os.close(descriptor)
            raise

    def read(self, key: str) -> Bytes | None:
        if (file := self._open(key)) is None:
            return None
        try:
            return file.read_range(0, file.size)
        except _MISSING:
            return None
        finally:
            file.close()

    def _put(self, key: str, data: Payload | None) -> None:
        """Replace a key whatever it holds, or delete it."""
        path = self._root + key
        if data is None:
            with self._locked(path) as exists:
                if exists:
                    os.unlink(path)
            return
        with Staged(path, data) as staged:
            while not self._create(staged, path):
                with self._locked(path) as exists:
                    if exists:
                        staged.swap()
                        return

    async def update(self, key: str, change: Change, nbytes: int | None) -> None:
        """Replace a key with a function of what it holds. `change` may be called more than once."""
        path = self._root + key
        while True:
            with self._locked(path) as exists:
                data = change(self.read(key) if exists else None)
                if data is None:
                    if exists:
                        os.unlink(path)
                    return
                with Staged(path, data) as staged:
                    if exists:
                        staged.replace()
                    if exists or self._create(staged, path):
                        return

    def _create(self, staged: Staged, path: str) -> bool:
        """Give the staged file its name, if that is free."""
        try:
            staged.link()
        except FileExistsError:
            return False
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            with _process_locks.creating:  # this file system has no hard links
                if os.path.lexists(path):
                    return False
                staged.replace()
        return True

    @contextmanager
    def _locked(self, path: str) -> Iterator[bool]:
        """Lock the file at `path`, and say whether there is one."""
        while fcntl is not None:
            try:
                descriptor = _open_for_lock(path)
            except _MISSING:
                if os.path.islink(path):  # a broken link, which has no file to lock
                    break
                yield False
                return
            try:
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                except OSError as error:
                    if error.errno in UNSUPPORTED:
                        break
                    raise
                try:
                    if _is_current(descriptor, path):
                        yield True
                        return
                finally:
                    fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing won't do: a forked child shares the lock
            finally:
                os.close(descriptor)
        with thread_lock(os.path.abspath(path)):
            yield os.path.lexists(path)


def _open_for_lock(path: str) -> int:
    try:
        return os.open(path, os.O_RDWR)  # NFS locks only what is open for writing
    except PermissionError:
        return os.open(path, os.O_RDONLY)


def _is_current(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False
