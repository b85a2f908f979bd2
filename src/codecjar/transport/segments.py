"""Memory that other processes of this user can open, and that goes when its owner does.

On Linux a segment has no name: it is a `memfd`, which others open through the owner's entry in `/proc`. So
the kernel frees it however its owner ends, and the size of `/dev/shm` is no limit. Elsewhere it is a file in
a private temporary folder. It is filled with `write`, which fails with an error where a store through a
mapping would be a `SIGBUS`.
"""

import os
import platform
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from io import FileIO
from typing import NamedTuple

from codecjar.errors import ConfigError

_FLAGS = sum(getattr(os, name, 0) for name in ("O_BINARY", "O_TEMPORARY", "O_NOCTTY", "O_NONBLOCK"))
_HAS_DELETE_ON_CLOSE = hasattr(os, "O_TEMPORARY")
"""Windows deletes such a file when its last handle is closed."""
_JANITOR = 'exec 3<&0; (trap "" HUP INT TERM; read _ <&3; rm -rf -- "$0") &'

_descriptors: set[int] = set()
"""All that this module has open. A forked child closes them, or it would keep their memory for its life."""
_no_fork = threading.RLock()
"""Held from opening or closing a descriptor until that set says so."""
_held: dict[str, int] = {}
"""This process's own segments, by name. It needs no further descriptor to use one."""
_folders: list[str] = []


class SegmentAddress(NamedTuple):
    """Where a segment is. Its `name` is random, and never recurs."""

    path: str
    name: str
    machine: str


class Segment:
    """An empty segment, which lasts until it is closed or collected, or until this process ends.

    Raises:
        OSError: None can be made.
    """

    def __init__(self, *, as_file: bool = False) -> None:
        name, self.owner = f"codecjar-{os.urandom(12).hex()}", os.getpid()
        with _no_fork:
            descriptor = None if as_file else _anonymous(name)
            path = f"/proc/{self.owner}/fd/{descriptor}"
            if descriptor is None:
                descriptor, path = _temporary_file(name)
            if descriptor is not None:
                _descriptors.add(descriptor)
                _held[name] = descriptor
        self.address = SegmentAddress(path, name, _machine_id())
        self.close = weakref.finalize(self, _release, self.owner, self.address)
        self.close.atexit = False  # a pool may still be finishing its work then


def _release(owner: int, address: SegmentAddress) -> None:
    if owner != os.getpid():
        return
    if (descriptor := _held.pop(address.name, None)) is not None:
        _close(descriptor)
    else:
        with suppress(OSError):
            os.unlink(address.path)


def _close(descriptor: int) -> None:
    with _no_fork:
        _descriptors.discard(descriptor)
        os.close(descriptor)


def _temporary_file(name: str) -> tuple[int | None, str]:
    path = os.path.join(tempfile.gettempdir() if _HAS_DELETE_ON_CLOSE else _private_folder(), name)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | _FLAGS, 0o600)
    if _HAS_DELETE_ON_CLOSE:
        return descriptor, path
    os.close(descriptor)
    return None, path


def _anonymous(name: str) -> int | None:
    """Return a `memfd`, if others could open it and this process has descriptors to spare."""
    if sys.platform != "linux":
        return None
    try:
        # After a change of user, root owns the entry. In a container, /proc may be the host's.
        if os.stat("/proc/self/fd").st_uid != os.geteuid() or os.readlink("/proc/self") != str(os.getpid()):
            return None
        descriptor = os.memfd_create(name)
    except (OSError, AttributeError):
        return None
    if descriptor > os.sysconf("SC_OPEN_MAX") // 2:
        os.close(descriptor)
        return None
    with suppress(OSError):
        os.fchmod(descriptor, 0o600)
    return descriptor


def _private_folder() -> str:
    """Return this process's folder. A shell waits for a pipe from here to close, and then removes it."""
    if not _folders or not os.path.isdir(_folders[-1]):
        folder, (near, far) = tempfile.mkdtemp(prefix="codecjar-shared-"), os.pipe()[::-1]
        _descriptors.add(near)
        try:
            quiet = subprocess.DEVNULL
            command = ["/bin/sh", "-c", _JANITOR, folder]
            subprocess.call(command, stdin=far, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True)
        except OSError:
            _close(near)
            os.rmdir(folder)
            raise
        finally:
            os.close(far)
        _folders.append(folder)
    return _folders[-1]


@contextmanager
def open_segment(address: SegmentAddress, *, writable: bool) -> Iterator[FileIO]:
    """Open a segment of any process on this machine.

    Raises:
        ConfigError: It has gone, is another user's, or is on another machine.
    """
    if (own := _held.get(address.name)) is not None:
        yield FileIO(own, "r+", closefd=False)
        return
    is_anonymous = not address.path.endswith(address.name)
    try:
        # The owner may have reused the number, for a file that it would be wrong even to open.
        if is_anonymous and address.name not in os.readlink(address.path):
            raise FileNotFoundError
        with _no_fork:
            descriptor = os.open(address.path, (os.O_RDWR if writable else os.O_RDONLY) | _FLAGS)
            _descriptors.add(descriptor)
    except (FileNotFoundError, NotADirectoryError, ProcessLookupError, PermissionError) as error:
        raise _out_of_reach(address, error) from None
    try:
        if is_anonymous and address.name not in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise _out_of_reach(address, FileNotFoundError())
        with FileIO(descriptor, "r+" if writable else "r", closefd=False) as file:
            yield file
    finally:
        _close(descriptor)


def _out_of_reach(address: SegmentAddress, error: OSError) -> ConfigError:
    if address.machine != _machine_id():
        return ConfigError(
            f"this shared memory is on another machine or in another container, {address.machine.split()[0]}"
            ": send the values themselves, with numpy.asarray or codecjar.pack"
        )
    if isinstance(error, PermissionError):
        return ConfigError("this shared memory is another user's, or has expired: only its owner may open it")
    return ConfigError(
        "this reference to shared memory has expired, as its owner has let go of it or ended: keep the "
        "result of share until the workers are done"
    )


@cache
def _machine_id() -> str:
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"{platform.node() or 'unnamed'} {namespace}"


def _forget_parent() -> None:
    _no_fork.release()
    _folders.clear()
    _held.clear()
    _machine_id.cache_clear()
    while _descriptors:
        with suppress(OSError):
            os.close(_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_forget_parent
    )
