"""The lock on a file that is about to be replaced: a claim among threads, then `flock` among processes.

A replaced file is another inode, so a writer that has waited checks that it holds the current one.
"""

import errno
import os
import sys
import warnings
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from codecjar.errors import CodecRuntimeWarning
from codecjar.stores import exit_stack

if sys.platform == "win32":
    fcntl = None
else:
    import fcntl

_MOST_DOUBTS = 20
_warned: dict[str, object] = {}


class LockResult(NamedTuple):
    """What was found.

    Attributes:
        exists: There is a file.
        descriptor: The one that holds `flock`, if any does. On SMB no other can read the file.
    """

    exists: bool
    descriptor: int | None = None


def lock_file(path: str, root: str) -> LockResult:
    """Lock a file in the store at `root`, until the enclosing scope ends."""
    exit_stack.acquire_thread_lock(path)
    return _among_processes(path, root, 0)


def acquire_lock_file(path: str, root: str) -> None:
    """Lock by way of an empty file, which is there only for as long as the lock is held."""
    exit_stack.acquire_thread_lock(path)
    if fcntl is not None:
        # Its name must go while it is locked, or else a third writer could lock a new one beside a second.
        exit_stack.on_release(partial(_remove_if_free, path))
        if (descriptor := _among_processes(path, root, os.O_CREAT).descriptor) is not None:
            exit_stack.on_release(partial(_remove_if_current, descriptor, path))


def _among_processes(path: str, root: str, flags: int) -> LockResult:
    sentinel, doubts = exit_stack.depth(), 0
    while fcntl is not None:
        exit_stack.release(sentinel)
        descriptor = None
        try:
            descriptor = _open(path, flags)
            exit_stack.on_release(partial(fcntl.flock, descriptor, fcntl.LOCK_UN))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            held, named = os.fstat(descriptor), os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            doubts += descriptor is None
            # SMB cannot create a file while one of that name is still being deleted.
            if descriptor is None and not (flags and doubts < _MOST_DOUBTS):
                return LockResult(os.path.islink(path))  # a broken link has no file to lock
            continue
        except IsADirectoryError:
            break
        except OSError as error:
            doubts += 1
            if error.errno == errno.ESTALE and doubts < _MOST_DOUBTS:  # replaced from another NFS client
                continue
            exit_stack.release(sentinel)
            if error.errno != errno.ELOOP and not (flags and descriptor is None and _is_unwritable(path)):
                _warn(root, error)
            break
        # Some mounts make inode numbers up. There a file looks like itself every time, but for its number.
        is_alike = held.st_nlink and (held.st_size, held.st_mtime_ns) == (named.st_size, named.st_mtime_ns)
        doubts = doubts + 1 if is_alike else 0
        if os.path.samestat(held, named) or doubts >= _MOST_DOUBTS:
            return LockResult(True, descriptor)
    return LockResult(os.path.islink(path) or (os.path.exists(path) and not os.path.isdir(path)))


def _open(path: str, flags: int) -> int:
    try:
        return exit_stack.open_fork_safe(path, os.O_RDWR | flags)  # NFS locks only what is open for writing
    except PermissionError:
        if flags and _is_unwritable(path):
            raise
        return exit_stack.open_fork_safe(path, os.O_RDONLY | flags)


def _is_unwritable(path: str) -> bool:
    """Then the write is about to fail, and says why itself."""
    return not os.access(os.path.dirname(path), os.W_OK)


def _remove_if_current(descriptor: int, path: str) -> None:
    if os.path.samestat(os.fstat(descriptor), os.stat(path)):
        os.unlink(path)


def _remove_if_free(path: str) -> None:
    """Remove a lock file that was made but never locked, because of Ctrl-C or a refusal."""

    def remove() -> None:
        descriptor = exit_stack.open_fork_safe(path, os.O_RDWR)
        if not is_locked(descriptor, exclusively=True):
            _remove_if_current(descriptor, path)

    exit_stack.run_in_scope(remove)


def is_locked(descriptor: int, *, exclusively: bool = False) -> bool:
    """Say whether another descriptor holds the file's lock. If none does, this one may now."""
    if fcntl is None:
        return False
    with suppress(OSError):
        exit_stack.on_release(partial(fcntl.flock, descriptor, fcntl.LOCK_UN))
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusively else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _warn(root: str, error: OSError) -> None:
    if _warned.setdefault(root, token := object()) is token:
        warnings.warn(
            f"cannot lock files in {root} ({error.strerror or error}): processes are no longer protected "
            "from each other, though threads are. Give each process whole chunks or shards, and let only "
            "one append",
            CodecRuntimeWarning,
            stacklevel=1,
        )
