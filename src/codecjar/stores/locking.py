"""The locks that keep writers of a local file from losing each other's changes.

A writer first takes a lock among the threads of its process, and then `flock` among processes. Where `flock`
is unavailable, as on Windows and some network file systems, only threads are protected from each other.

`flock` locks an inode, and replacing a file puts another inode at its path. So a writer that has waited for
the lock checks that the file it holds is still the one at the path, and starts again if not.

There is no function to unlock: a lock lasts until the enclosing "scope", a call of `exit_stack.run_in_scope`,
ends. Each cleanup is registered before the step that it undoes, so that Ctrl-C between the two cannot leave a
lock held.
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

_MAX_INCONCLUSIVE_TRIES = 20
"""How often to try for a lock when a failure may be a quirk of the file system, and not another writer."""

_warned_roots: dict[str, object] = {}
"""The keys are the roots of the stores about which `_warn_once` has warned."""


class LockResult(NamedTuple):
    """The outcome of locking a file.

    Attributes:
        exists: Whether there is a file at the path.
        descriptor: The descriptor that holds `flock`, or `None` if that lock could not be taken. On SMB, no
            other descriptor can read the file while it is locked.
    """

    exists: bool
    descriptor: int | None = None


def lock_existing_file(path: str, root: str) -> LockResult:
    """Lock the file at `path`, if there is one. `root` is the store's folder, for the sake of warnings."""
    exit_stack.acquire_thread_lock(path)
    return _lock_among_processes(path, root, create=False)


def create_lock_file(path: str, root: str) -> None:
    """Create and lock an empty file at `path`, which is removed when the lock is released."""
    exit_stack.acquire_thread_lock(path)
    if fcntl is None:
        return
    # The file must be removed only while it is locked. Otherwise a second writer could lock it just before
    # its removal, and a third would then create and lock a new file at the same time. Cleanups run in
    # reverse order, so `_remove_if_current` runs before the unlocking, and `_remove_if_unlocked` after it.
    exit_stack.on_release(partial(_remove_if_unlocked, path))
    descriptor = _lock_among_processes(path, root, create=True).descriptor
    if descriptor is not None:
        exit_stack.on_release(partial(_remove_if_current, descriptor, path))


def _lock_among_processes(path: str, root: str, *, create: bool) -> LockResult:
    """Take `flock` on the file that is now at `path`, creating it if `create` is true."""
    start_depth = exit_stack.depth()
    # One limit covers three quirks that could make the loop endless: those of SMB, NFS and inodes, below.
    inconclusive_tries = 0
    while fcntl is not None:  # Without `fcntl` the loop is skipped. With it, each pass is one try.
        exit_stack.release(start_depth)  # Unlock and close the file of the previous try.
        descriptor = None
        try:
            descriptor = _open_for_locking(path, create=create)
            # Unlock explicitly, because closing would not unlock while a forked child has a copy open.
            exit_stack.on_release(partial(fcntl.flock, descriptor, fcntl.LOCK_UN))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            locked_stat = os.fstat(descriptor)
            current_stat = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            if descriptor is not None:  # The file was deleted while this writer waited for the lock.
                continue
            inconclusive_tries += 1
            # SMB cannot create a file while another of the same name is still being deleted.
            if create and inconclusive_tries < _MAX_INCONCLUSIVE_TRIES:
                continue
            return LockResult(exists=os.path.islink(path))  # A broken link exists, but has no file to lock.
        except IsADirectoryError:
            break
        except OSError as error:
            inconclusive_tries += 1
            # ESTALE means that another NFS client has replaced the file.
            if error.errno == errno.ESTALE and inconclusive_tries < _MAX_INCONCLUSIVE_TRIES:
                continue
            exit_stack.release(start_depth)
            # A circular link has no file to lock. In a read-only folder, the write is about to fail with an
            # error of its own. Neither says that the file system lacks locks.
            is_circular_link = error.errno == errno.ELOOP
            could_not_create = create and descriptor is None
            if not (is_circular_link or (could_not_create and _is_unwritable(path))):
                _warn_once(root, error)
            break
        # Some mounts invent inode numbers, so `samestat` never holds. There the locked file is accepted once
        # it has matched the current one in size and modification time on many tries in a row.
        if (
            locked_stat.st_nlink
            and locked_stat.st_size == current_stat.st_size
            and locked_stat.st_mtime_ns == current_stat.st_mtime_ns
        ):
            inconclusive_tries += 1
        else:
            inconclusive_tries = 0
        if os.path.samestat(locked_stat, current_stat) or inconclusive_tries >= _MAX_INCONCLUSIVE_TRIES:
            return LockResult(exists=True, descriptor=descriptor)
    return LockResult(exists=os.path.islink(path) or (os.path.exists(path) and not os.path.isdir(path)))


def _open_for_locking(path: str, *, create: bool) -> int:
    """Open a file for writing, which an exclusive lock needs on NFS. Open a read-only file for reading."""
    flags = os.O_CREAT if create else 0
    try:
        return exit_stack.open_fork_safe(path, os.O_RDWR | flags)
    except PermissionError:
        if create and _is_unwritable(path):
            raise
        return exit_stack.open_fork_safe(path, os.O_RDONLY | flags)


def _is_unwritable(path: str) -> bool:
    """Return whether this user is denied writing to the folder that holds `path`."""
    return not os.access(os.path.dirname(path), os.W_OK)


def _remove_if_current(descriptor: int, path: str) -> None:
    """Remove the file at `path` if it is the one that `descriptor` has open, and not another writer's."""
    if os.path.samestat(os.fstat(descriptor), os.stat(path)):
        os.unlink(path)


def _remove_if_unlocked(path: str) -> None:
    """Remove a lock file that was created but never locked, because of Ctrl-C or because `flock` failed."""

    def remove() -> None:
        descriptor = exit_stack.open_fork_safe(path, os.O_RDWR)
        if not is_locked(descriptor, exclusively=True):
            _remove_if_current(descriptor, path)

    exit_stack.run_in_scope(remove)


def is_locked(descriptor: int, *, exclusively: bool = False) -> bool:
    """Return whether another descriptor holds the lock on a file.

    The test is an attempt to take the lock, as a shared lock or `exclusively`. If that succeeds,
    `descriptor` holds the lock until the enclosing scope ends.
    """
    if fcntl is None:
        return False
    with suppress(OSError):
        exit_stack.on_release(partial(fcntl.flock, descriptor, fcntl.LOCK_UN))
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusively else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _warn_once(root: str, error: OSError) -> None:
    """Warn, once for each store, that its files cannot be locked."""
    # `setdefault` is atomic, so only the first of several threads finds its own token there.
    token = object()
    if _warned_roots.setdefault(root, token) is token:
        warnings.warn(
            f"cannot lock files in {root} ({error.strerror or error}): processes are no longer protected "
            "from each other, though threads are. Give each process whole chunks or shards, and let only "
            "one append",
            CodecRuntimeWarning,
            stacklevel=1,
        )
