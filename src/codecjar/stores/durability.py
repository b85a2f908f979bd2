"""The setting `codecjar.sync`, which makes writes to a local store survive a power failure.

Syncing a file's contents is not enough. Its name is an entry in a folder, which must be synced too, and so
must each folder above that one.
"""

import errno
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress

import zarr

from codecjar.errors import ConfigError
from codecjar.stores import exit_stack

if sys.platform == "darwin":
    import fcntl

_METADATA_FILE_NAMES = "zarr.json", ".zarray", ".zgroup", ".zattrs"


def is_sync_enabled(settings: Mapping[str, object] | None = None) -> bool:
    """Return whether `codecjar.sync` is on now, or was on in the `settings` with which an array was opened.

    Raises:
        ConfigError: The setting is not a boolean.
    """
    values = zarr.config.get("codecjar.sync", False), (settings or {}).get("sync", False)
    for value in values:
        if value not in (True, False, None):
            raise ConfigError(f"the setting codecjar.sync must be True or False, not {value!r}")
    return any(values)


def sync_descriptor(descriptor: int) -> None:
    """Wait until an open file or folder is on the disk."""
    if sys.platform == "darwin":
        # On macOS, fsync goes only as far as the drive's cache. It is the fallback if F_FULLFSYNC fails.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


class DirectorySyncer:
    """Syncs the folders that one call writes to, in the store at `root`, and the folders above them."""

    def __init__(self, root: str) -> None:
        self._root = root
        # The folders whose metadata files, and whose own entries in their parents, have been synced.
        self._durable_folders: set[str] = set()

    def sync(self, paths: Iterable[str]) -> None:
        """Make the names of these files durable, along with the metadata that is needed to read them."""
        for folder in {os.path.dirname(path) for path in paths}:
            sync_path(folder)
            self._sync_ancestors(folder)

    def _sync_ancestors(self, folder: str) -> None:
        """Walk up to the mount point, syncing each folder's parent and, within the store, its metadata."""
        while folder not in self._durable_folders and not os.path.ismount(folder):
            if os.path.join(folder, "").startswith(self._root):
                for name in _METADATA_FILE_NAMES:
                    sync_path(os.path.join(folder, name))
            parent = os.path.dirname(folder)
            sync_path(parent)
            self._durable_folders.add(folder)
            folder = parent


def sync_path(path: str) -> None:
    """Sync a file or a folder. Do nothing if it does not exist, or if the system cannot sync it."""
    # Windows syncs only a file that is open for writing.
    flags = os.O_RDWR if os.name == "nt" else os.O_RDONLY
    try:
        exit_stack.run_in_scope(lambda: sync_descriptor(exit_stack.open_descriptor(path, flags)))
    except (FileNotFoundError, NotADirectoryError, PermissionError):  # Windows cannot open a folder.
        pass
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EBADF):  # Some file systems cannot sync a folder.
            raise
