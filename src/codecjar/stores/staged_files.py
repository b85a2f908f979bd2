"""A file's new bytes, complete before they take its name."""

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

_MOST_PARTS = 1024  # for one call of writev
_ACCESS_DENIED, _SHARING_VIOLATION = 5, 32
_PAUSES = [0.001 * 2**n for n in range(9)]

_serial = itertools.count(int.from_bytes(os.urandom(7)))


class StagedFile:
    """Whatever is left over goes when the enclosing scope ends.

    On Linux the file has no name at first, which is faster, and leaves nothing behind a killed writer.
    One that is to replace another needs a name anyway, and is quicker `named` from the start.
    """

    __slots__ = "_data", "_descriptor", "_name", "_path", "_sync"

    def __init__(self, path: str, data: Payload, *, sync: bool, named: bool = False) -> None:
        self._path, self._data, self._sync = path, data, sync
        self._name = ""
        self._descriptor = None if named else self._open_nameless()
        if self._descriptor is None:
            self._write_named()
        else:
            self._write(self._descriptor)

    def link(self) -> None:
        """Take the path, or raise `FileExistsError`."""
        if self._name or not self._link_nameless(self._path):
            os.link(self._name or self._write_named(), self._path)

    def replace(self) -> None:
        """Take the path from the file that has it. ext4 then writes the new bytes before it drops the old."""
        if not self._name and not self._link_nameless(self._new_name()):
            self._write_named()
        with_retries(partial(os.replace, self._name, self._path))

    def _open_nameless(self) -> int | None:
        if not hasattr(os, "O_TMPFILE"):
            return None
        try:
            return self._open(self._path[: self._path.rfind("/") + 1], os.O_TMPFILE)
        except OSError:  # if a named file fails too, that says why
            return None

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
        name = self._new_name()
        self._write(self._open(name, os.O_CREAT | os.O_EXCL))
        exit_stack.close_last()
        return name

    def _new_name(self) -> str:
        # The suffix is zarr's for the same thing.
        self._name = f"{self._path}.{os.getpid():x}-{next(_serial):x}.partial"
        exit_stack.on_release(partial(os.unlink, self._name))
        return self._name

    def _open(self, path: str, flags: int) -> int:
        try:
            return exit_stack.open_descriptor(path, flags | os.O_WRONLY)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            return exit_stack.open_descriptor(path, flags | os.O_WRONLY)

    def _write(self, descriptor: int) -> None:
        if isinstance(self._data, list):
            for parts in batched(self._data, _MOST_PARTS):
                done = os.writev(descriptor, parts) if len(parts) > 1 and hasattr(os, "writev") else 0
                if done < sum(map(len, parts)):
                    _write_all(
                        descriptor, memoryview(parts[0] if len(parts) == 1 else b"".join(parts))[done:]
                    )
        else:
            for part in self._data if isinstance(self._data, ByteStream) else [self._data]:
                _write_all(descriptor, part)
        if self._sync:
            sync_descriptor(descriptor)


def _write_all(descriptor: int, data: BytesLike) -> None:
    while (done := os.write(descriptor, data)) < len(data):
        data = memoryview(data)[done:]


def with_retries(change: Callable[[], None]) -> None:
    """Replace or delete a file. Windows refuses while a reader or a virus scanner has it open."""
    for pause in _PAUSES:
        try:
            return change()
        except OSError as error:
            if getattr(error, "winerror", None) not in (_ACCESS_DENIED, _SHARING_VIOLATION):
                raise
        time.sleep(pause)
    return change()
