"""Atomic writes: a file's new contents are written in full to a *staged* file, which then takes its path."""

import itertools
import os
import time
from collections.abc import Callable
from functools import partial

from codecjar._backports import batched
from codecjar.spec import BytesLike
from codecjar.stores import exit_stack
from codecjar.stores.durability import sync_descriptor
from codecjar.stores.store_io import ByteStream, Payload

_MAX_WRITEV_PARTS = 1024
"""The number of buffers that one call of `os.writev` accepts (`IOV_MAX`)."""

# Two of Windows' error codes.
_ERROR_ACCESS_DENIED = 5
_ERROR_SHARING_VIOLATION = 32
_RETRY_PAUSES_SECONDS = [0.001 * 2**n for n in range(9)]  # About half a second in all.

_temporary_numbers = itertools.count(int.from_bytes(os.urandom(7)))
"""Makes temporary names unique. The start is random, as processes on two machines may have the same id."""


class StagedFile:
    """A complete file that is waiting to be put at its path, by `link` or `replace`.

    The constructor writes the file. Its descriptor and its temporary name are released when the enclosing
    scope of `exit_stack` ends.

    On Linux the file has no name at first (`O_TMPFILE`). That is faster for creating a file, and leaves
    nothing behind if the writer is killed. Elsewhere the file has a temporary name beside its path.

    Args:
        path: Where the file is to go. Missing folders are created.
        data: The contents.
        sync: Whether to wait until the contents are on the disk.
        named: Whether to give the file a temporary name from the start. That is quicker if it is going to
            replace another file, for which it needs a name anyway.
    """

    __slots__ = "_data", "_descriptor", "_path", "_sync", "_temporary_path"

    def __init__(self, path: str, data: Payload, *, sync: bool, named: bool = False) -> None:
        self._path = path
        self._data = data
        self._sync = sync
        self._temporary_path = ""  # This is empty while the file has no temporary name.
        self._descriptor = None if named else self._open_nameless()
        if self._descriptor is None:
            self._write_named()
        else:
            self._write(self._descriptor)

    def link(self) -> None:
        """Put the file at its path by a hard link.

        Raises:
            FileExistsError: There is a file at the path.
            OSError: The file system has no hard links, for example.
        """
        if not self._temporary_path:
            if self._link_nameless(self._path):
                return
            self._write_named()
        os.link(self._temporary_path, self._path)

    def replace(self) -> None:
        """Put the file at its path by renaming, in place of any file that is there.

        On such a rename, ext4 writes the new contents to the disk before it drops the old.
        """
        if not self._temporary_path and not self._link_nameless(self._choose_temporary_path()):
            self._write_named()
        with_retries(partial(os.replace, self._temporary_path, self._path))
        self._temporary_path = ""

    def _open_nameless(self) -> int | None:
        """Open a file without a name in the path's folder, or return `None` if that is not possible."""
        if not hasattr(os, "O_TMPFILE"):
            return None
        try:
            return self._open(self._path[: self._path.rfind("/") + 1], os.O_TMPFILE)
        except OSError:  # The caller tries a named file next, which reports any lasting error.
            return None

    def _link_nameless(self, target: str) -> bool:
        """Give the nameless file the name `target`. Return `False` if this system cannot do that."""
        try:
            # `src_dir_fd` is ignored for an absolute path, but makes Python follow the link in /proc.
            os.link(f"/proc/self/fd/{self._descriptor}", target, src_dir_fd=self._descriptor)
        except FileExistsError:
            raise
        except OSError:  # For example, /proc is not mounted.
            return False
        return True

    def _write_named(self) -> None:
        """Write the contents to a new file with a temporary name, and close that file."""
        self._write(self._open(self._choose_temporary_path(), os.O_CREAT | os.O_EXCL))
        exit_stack.close_last()

    def _choose_temporary_path(self) -> str:
        """Choose a new temporary path. Its removal is registered first, so that Ctrl-C leaves no file."""
        # zarr gives its own temporary files the same suffix.
        self._temporary_path = f"{self._path}.{os.getpid():x}-{next(_temporary_numbers):x}.partial"
        exit_stack.on_release(self._remove_temporary_name)
        return self._temporary_path

    def _remove_temporary_name(self) -> None:
        if self._temporary_path:
            os.unlink(self._temporary_path)

    def _open(self, path: str, flags: int) -> int:
        try:
            return exit_stack.open_descriptor(path, flags | os.O_WRONLY)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            return exit_stack.open_descriptor(path, flags | os.O_WRONLY)

    def _write(self, descriptor: int) -> None:
        if isinstance(self._data, list):
            for parts in batched(self._data, _MAX_WRITEV_PARTS):
                written = os.writev(descriptor, parts) if len(parts) > 1 and hasattr(os, "writev") else 0
                if written < sum(map(len, parts)):  # `writev` was not used, or has stopped early.
                    joined = parts[0] if len(parts) == 1 else b"".join(parts)
                    _write_all(descriptor, memoryview(joined)[written:])
        elif isinstance(self._data, ByteStream):
            for part in self._data:
                _write_all(descriptor, part)
        else:
            _write_all(descriptor, self._data)
        if self._sync:
            sync_descriptor(descriptor)


def _write_all(descriptor: int, data: BytesLike) -> None:
    while (written := os.write(descriptor, data)) < len(data):
        data = memoryview(data)[written:]


def with_retries(operation: Callable[[], None]) -> None:
    """Call a function that replaces or deletes a file, and retry for a while if Windows refuses.

    Windows refuses for as long as a reader or a virus scanner has the file open.
    """
    for pause in _RETRY_PAUSES_SECONDS:
        try:
            return operation()
        except OSError as error:
            if getattr(error, "winerror", None) not in (_ERROR_ACCESS_DENIED, _ERROR_SHARING_VIOLATION):
                raise
        time.sleep(pause)
    return operation()
