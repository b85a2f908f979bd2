"""Opens an HDF5 or NetCDF-4 file only once in a process, however many sources read it at the same time.

HDF5 can crash the process if a file that holds strings is open several times, and is opened again after one
of those handles was closed (https://github.com/HDFGroup/hdf5/issues/5359). A worker would do just that, since
each of its jobs opens the sources for itself.

A worker also drops its jobs without closing their sources. Such a file is closed here when the next file is
opened or closed. The garbage collector would close it on any thread, and without taking netCDF's lock.
"""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakSet

from codecjar._backports import interrupt_safe
from codecjar.sources.variables import SourceContents


class _FileVersion(NamedTuple):
    """Tells a file from all others, and from what it was before it was changed or replaced."""

    real_path: str
    inode: int
    size: int
    modified_ns: int


class _User:
    """One source's claim on an open file. It ends with `close`, or when the source is garbage collected."""

    def __init__(self, users: "WeakSet[_User]") -> None:
        self._users = users
        users.add(self)

    def close(self) -> None:
        with _lock:
            self._users.discard(self)
            _close_unused_files()


@dataclass(frozen=True)
class _OpenFile:
    contents: SourceContents
    users: WeakSet[_User] = field(default_factory=WeakSet)


_open_files: dict[_FileVersion, _OpenFile] = {}
_lock = interrupt_safe(threading.Lock())


def open_shared(path: str, read: Callable[[str], SourceContents]) -> SourceContents:
    """Return a file's contents, and call `read` only if the file is not open already.

    The file stays open until every caller has closed its contents.
    """
    status = os.stat(path)
    version = _FileVersion(os.path.realpath(path), status.st_ino, status.st_size, status.st_mtime_ns)
    with _lock:
        _close_unused_files()
        if version not in _open_files:
            _open_files[version] = _OpenFile(read(path))
        file = _open_files[version]
        user = _User(file.users)
    # Callers add notes of their own, so each gets its own list.
    return replace(file.contents, notes=list(file.contents.notes), close=user.close)


def _close_unused_files() -> None:
    for version in [version for version, file in _open_files.items() if not file.users]:
        _open_files.pop(version).contents.close()


def _renew_lock() -> None:
    """Give a forked child its own lock, as another thread may have held the parent's.

    The child goes on sharing the files that it has inherited, because they are open in it too.
    """
    global _lock
    _lock = interrupt_safe(threading.Lock())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
