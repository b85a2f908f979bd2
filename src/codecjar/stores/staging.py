"""A file's new bytes, complete on disk before they take its name."""

import ctypes
import errno
import itertools
import os
import sys
from contextlib import suppress
from functools import cache
from typing import Any, Self

from codecjar.stores.base import Payload

BINARY = getattr(os, "O_BINARY", 0)
UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EPERM, errno.EINVAL}

_MOST_PARTS = 1024  # for one call of writev
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_serial = itertools.count(int.from_bytes(os.urandom(7)))


class Staged:
    """Use it in a `with` block, which removes whatever is left over.

    On Linux the file has no name at first, which is faster, and leaves nothing behind a killed writer.
    """

    __slots__ = "_data", "_descriptor", "_name", "_path"

    def __init__(self, path: str, data: Payload) -> None:
        self._path, self._data = path, data
        self._descriptor: int | None = None
        self._name: str | None = None

    def __enter__(self) -> Self:
        try:
            if not self._write_nameless():
                self._write_named()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *details: object) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        if self._name is not None:
            with suppress(FileNotFoundError):
                os.unlink(self._name)

    def link(self) -> None:
        """Take the path, or raise `FileExistsError`."""
        if self._name is not None or not self._link_nameless(self._path):
            os.link(self._name or self._write_named(), self._path)

    def replace(self) -> None:
        """Take the path from the file that has it."""
        os.replace(self._named(), self._path)
        self._name = None

    def swap(self) -> None:
        """Like `replace`, for when the old bytes are of no further use.

        ext4 flushes a file that is renamed over another, so that a power cut cannot cost the old one. That
        takes longer than all the rest of a write. An exchange is as atomic, and is treated like a new file.
        """
        exchange, name = _renameat2(), os.fsencode(self._named())
        if not exchange or exchange(_AT_FDCWD, name, _AT_FDCWD, os.fsencode(self._path), _RENAME_EXCHANGE):
            self.replace()

    def _named(self) -> str:
        if self._name is None:
            self._name = self._new_name()
            if not self._link_nameless(self._name):
                return self._write_named()
        return self._name

    def _write_nameless(self) -> bool:
        if not hasattr(os, "O_TMPFILE"):
            return False
        try:
            self._descriptor = self._open(self._path.rpartition("/")[0] or "/", os.O_TMPFILE)
        except OSError as error:
            if error.errno in UNSUPPORTED or error.errno == errno.EISDIR:
                return False
            raise
        self._write(self._descriptor)
        return True

    def _link_nameless(self, target: str) -> bool:
        try:
            # The directory is ignored, but passing one makes Python follow the link in /proc.
            os.link(f"/proc/self/fd/{self._descriptor}", target, src_dir_fd=self._descriptor)
        except FileExistsError:
            raise
        except OSError:  # no /proc, say
            return False
        return True

    def _write_named(self) -> str:
        self._name = self._new_name()
        descriptor = self._open(self._name, os.O_CREAT | os.O_EXCL)
        try:
            self._write(descriptor)
        finally:
            os.close(descriptor)
        return self._name

    def _new_name(self) -> str:
        return f"{self._path}.{os.getpid():x}-{next(_serial):x}.partial"  # zarr's suffix for the same thing

    def _open(self, path: str, flags: int) -> int:
        flags |= os.O_WRONLY | BINARY
        try:
            return os.open(path, flags, 0o666)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            return os.open(path, flags, 0o666)

    def _write(self, descriptor: int) -> None:
        parts = self._data if isinstance(self._data, list) else [self._data]
        for start in range(0, len(parts), _MOST_PARTS):
            some = parts[start : start + _MOST_PARTS]
            done = os.writev(descriptor, some) if len(some) > 1 and hasattr(os, "writev") else 0
            if done < sum(map(len, some)):
                rest = memoryview(some[0] if len(some) == 1 else b"".join(some))[done:]
                while rest:
                    rest = rest[os.write(descriptor, rest) :]


@cache
def _renameat2() -> Any:
    return getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
