"""What the setting `codecjar.sync` does: it gets files, and the folders that lead to them, onto the disk."""

import errno
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import zarr

from codecjar.errors import ConfigError
from codecjar.stores import exit_stack

if sys.platform == "darwin":
    import fcntl

_DOCUMENTS = "zarr.json", ".zarray", ".zgroup", ".zattrs"


def is_sync_enabled(settings: Mapping[str, Any] | None = None) -> bool:
    """Say whether it is on now, or was in the `settings` with which an array was opened."""
    values = zarr.config.get("codecjar.sync", False), (settings or {}).get("sync", False)
    for value in values:
        if value not in (True, False, None):
            raise ConfigError(f"the setting codecjar.sync must be True or False, not {value!r}")
    return any(values)


def sync_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":  # whose fsync stops at the drive's cache
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


class DirectorySyncer:
    """The folders that one call writes to, in the store at `root`."""

    def __init__(self, root: str) -> None:
        self._root, self._reachable = root, set[str]()

    def sync(self, paths: Iterable[str]) -> None:
        """Make the names of these files durable, with the metadata without which they mean nothing."""
        for folder in {os.path.dirname(path) for path in paths}:
            sync_path(folder)
            while folder not in self._reachable and not os.path.ismount(folder):
                for name in _DOCUMENTS if os.path.join(folder, "").startswith(self._root) else ():
                    sync_path(os.path.join(folder, name))
                sync_path(parent := os.path.dirname(folder))
                self._reachable.add(folder)
                folder = parent


def sync_path(path: str) -> None:
    flags = os.O_RDWR if os.name == "nt" else os.O_RDONLY
    try:
        exit_stack.run_in_scope(lambda: sync_descriptor(exit_stack.open_descriptor(path, flags)))
    except (FileNotFoundError, NotADirectoryError, PermissionError):  # Windows cannot open a folder
        pass
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EBADF):  # nor can every file system sync one
            raise
