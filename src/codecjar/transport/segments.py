"""Shared memory that other processes of the same user can open, and that is freed however its owner ends.

A *segment* is one such piece of memory, in the form of a file. Its *owner* is the process that made it.

- On Linux a segment is a `memfd`, a file with no path, which other processes open through the owner's entry
  in `/proc`. The kernel frees it when the owner ends, and the size of `/dev/shm` is no limit.
- On Windows it is a temporary file, which the system deletes when its last handle is closed.
- Elsewhere, and on Linux as a fallback, it is a file in a private temporary folder, which a small shell
  process removes when the owner ends.

Segments are filled with `write`, and not through a memory mapping. If there is no room, `write` raises an
error, whereas writing through a mapping would kill the process with `SIGBUS`.
"""

import errno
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

from codecjar._backports import interrupt_safe
from codecjar.errors import ConfigError

# The first two flags exist only on Windows. The last two make it harmless to open a terminal or a pipe by
# mistake, which can happen if a descriptor's number in /proc is reused at just the wrong moment.
_OPEN_FLAGS = (
    getattr(os, "O_BINARY", 0)
    | getattr(os, "O_TEMPORARY", 0)
    | getattr(os, "O_NOCTTY", 0)
    | getattr(os, "O_NONBLOCK", 0)
)
_HAS_DELETE_ON_CLOSE = hasattr(os, "O_TEMPORARY")
"""Whether the system can delete a file when its last handle is closed, as Windows can."""

_CLEANUP_SCRIPT = 'exec 3<&0; (trap "" HUP INT TERM; read _ <&3; rm -rf -- "$0") &'
"""Starts a background shell that ignores signals, waits for its input to close, and removes the folder `$0`.

The input is kept as descriptor 3, because the standard input of a background job is /dev/null.
"""

_open_descriptors: set[int] = set()
"""Every descriptor that this module has open. A forked child closes them, or it would keep their memory."""
_fork_lock = interrupt_safe(threading.RLock())
"""Holds off `fork` between opening or closing a descriptor and recording that in `_open_descriptors`."""
_own_descriptors: dict[str, int] = {}
"""The open descriptors of the segments that this process owns, by name. `open_segment` reuses them."""
_folders: list[str] = []
"""The private temporary folders that this process has made. It makes another if the last is deleted."""


class SegmentAddress(NamedTuple):
    """All that another process needs in order to open a segment.

    Attributes:
        path: The path to open: a temporary file, or a descriptor of the owner's in `/proc`.
        name: A random name that never recurs, unlike a path in `/proc`.
        machine: Identifies the owner's host and container. It serves only to explain a failure to open.
    """

    path: str
    name: str
    machine: str


class Segment:
    """A new, empty segment. It lasts until it is closed or garbage-collected, or until this process ends.

    Args:
        as_file: Whether to use a temporary file even where a `memfd` is available.
        keep_open: Whether to hold a descriptor even for a temporary file, so that this process can still
            read the segment after it has run out of descriptors.

    Attributes:
        address: What to pass to `open_segment`, in any process.
        owner: The id of the process that made the segment.
        close: A function that frees the segment. It does nothing when called again, or in a forked child.

    Raises:
        OSError: No segment can be made, or `keep_open` is true and descriptors are scarce.
    """

    def __init__(self, *, as_file: bool = False, keep_open: bool = False) -> None:
        name = f"codecjar-{os.urandom(12).hex()}"
        self.owner = os.getpid()
        with _fork_lock:
            descriptor = None if as_file else _create_memfd(name)
            if descriptor is None:
                descriptor, path = _create_temporary_file(name, keep_open=keep_open)
            else:
                path = f"/proc/{self.owner}/fd/{descriptor}"
            if descriptor is not None:
                _open_descriptors.add(descriptor)
                _own_descriptors[name] = descriptor
        self.address = SegmentAddress(path, name, _machine_id())
        self.close = weakref.finalize(self, _free_segment, self.owner, self.address)
        # Don't free the segment in an exit handler, as a process pool may still be finishing its work then.
        self.close.atexit = False


def _free_segment(owner: int, address: SegmentAddress) -> None:
    if owner != os.getpid():  # A forked child has a copy of the `Segment`, but the memory is its parent's.
        return
    descriptor = _own_descriptors.pop(address.name, None)
    if descriptor is not None:
        _close(descriptor)
    if not _is_memfd(address) and not _HAS_DELETE_ON_CLOSE:
        with suppress(OSError):
            os.unlink(address.path)


def _is_memfd(address: SegmentAddress) -> bool:
    # A temporary file is named after its segment, whereas the path of a memfd ends in a descriptor's number.
    return not address.path.endswith(address.name)


def _close(descriptor: int) -> None:
    with _fork_lock:
        _open_descriptors.discard(descriptor)
        os.close(descriptor)


def _create_temporary_file(name: str, *, keep_open: bool) -> tuple[int | None, str]:
    """Create a segment's file. Return its descriptor and its path.

    The descriptor stays open if `keep_open` is true, and on Windows, where closing it would delete the file.
    Otherwise it is `None`.
    """
    path = os.path.join(tempfile.gettempdir() if _HAS_DELETE_ON_CLOSE else _private_folder(), name)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | _OPEN_FLAGS, 0o600)
    if _HAS_DELETE_ON_CLOSE or (keep_open and not _are_descriptors_scarce(descriptor)):
        return descriptor, path
    os.close(descriptor)
    if keep_open:
        os.unlink(path)
        raise OSError(errno.EMFILE, "too few descriptors are left to keep a segment open")
    return None, path


def _are_descriptors_scarce(new_descriptor: int) -> bool:
    """A new descriptor gets the lowest free number, so a high one means that half the limit is used up."""
    limit = os.sysconf("SC_OPEN_MAX")  # This is -1 if there is no limit.
    return limit > 0 and new_descriptor > limit // 2


def _create_memfd(name: str) -> int | None:
    """Return a new `memfd`, or `None` if other processes could not open one, or descriptors are scarce."""
    if sys.platform != "linux":
        return None
    try:
        # After a process has changed its user, root owns its entry in /proc. In a container, /proc may be the
        # host's, where this process has another id.
        if os.stat("/proc/self/fd").st_uid != os.geteuid() or os.readlink("/proc/self") != str(os.getpid()):
            return None
        descriptor = os.memfd_create(name)
    except (OSError, AttributeError):  # Some builds of Python lack `os.memfd_create`.
        return None
    if _are_descriptors_scarce(descriptor):
        os.close(descriptor)
        return None
    with suppress(OSError):
        os.fchmod(descriptor, 0o600)
    return descriptor


def _private_folder() -> str:
    """Return this process's folder for segments, and create it if needed. The caller holds `_fork_lock`.

    A shell removes the folder when a pipe from this process closes, which happens however the process ends.
    """
    if not _folders or not os.path.isdir(_folders[-1]):
        folder = tempfile.mkdtemp(prefix="codecjar-shared-")
        try:
            read_end, write_end = os.pipe()
        except OSError:
            os.rmdir(folder)
            raise
        _open_descriptors.add(write_end)  # This stays open for as long as the process lives.
        try:
            subprocess.call(
                ["/bin/sh", "-c", _CLEANUP_SCRIPT, folder],
                stdin=read_end,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
        except OSError:
            _close(write_end)
            os.rmdir(folder)
            raise
        finally:
            os.close(read_end)
        _folders.append(folder)
    return _folders[-1]


@contextmanager
def open_segment(address: SegmentAddress, *, writable: bool) -> Iterator[FileIO]:
    """Open a segment of any process on this machine, as a file.

    Raises:
        ConfigError: The segment has been freed, belongs to another user, or is on another machine.
    """
    own_descriptor = _own_descriptors.get(address.name)
    if own_descriptor is not None:
        yield FileIO(own_descriptor, "r+", closefd=False)
        return
    is_memfd = _is_memfd(address)
    try:
        # The owner may have closed the memfd and reused its number, for a file that must not even be opened.
        # The link in /proc contains the name of the memfd, so check that first.
        if is_memfd and address.name not in os.readlink(address.path):
            raise FileNotFoundError
        with _fork_lock:
            descriptor = os.open(address.path, (os.O_RDWR if writable else os.O_RDONLY) | _OPEN_FLAGS)
            _open_descriptors.add(descriptor)
    except (FileNotFoundError, NotADirectoryError, ProcessLookupError, PermissionError) as error:
        raise _explain_open_failure(address, error) from None
    try:
        # Check again, as the number may have been reused between the first check and the opening.
        if is_memfd and address.name not in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise _explain_open_failure(address, FileNotFoundError())
        with FileIO(descriptor, "r+" if writable else "r", closefd=False) as file:
            yield file
    finally:
        _close(descriptor)


def _explain_open_failure(address: SegmentAddress, error: OSError) -> ConfigError:
    if address.machine != _machine_id():
        host_name = address.machine.split()[0]
        return ConfigError(
            f"this shared memory is on another machine or in another container, {host_name}: send the "
            "values themselves, with numpy.asarray or codecjar.pack"
        )
    if isinstance(error, PermissionError):
        return ConfigError("this shared memory is another user's, or has expired: only its owner may open it")
    return ConfigError(
        "this reference to shared memory has expired, as the process that made it has dropped the array or "
        "ended: keep the result of share in a variable until the workers are done"
    )


@cache
def _machine_id() -> str:
    """Return the host's name and, after a space, its PID namespace, which tells containers apart."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"{platform.node() or 'unnamed'} {namespace}"


def _after_fork_in_child() -> None:
    """Forget the parent's segments and close the inherited descriptors, so that the parent can free them."""
    _fork_lock.release()
    _folders.clear()
    _own_descriptors.clear()
    _machine_id.cache_clear()
    while _open_descriptors:
        with suppress(OSError):
            os.close(_open_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_fork_lock.acquire, after_in_parent=_fork_lock.release, after_in_child=_after_fork_in_child
    )
