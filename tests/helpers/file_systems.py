"""Shared file systems, simulated on a local one according to the `flock(2)` manual page.

Each function takes pytest's `monkeypatch`, or anything with its `setattr`.
"""

import errno
import fcntl
import os

_FLOCK = fcntl.flock
_PREAD = os.pread
_OPEN = os.open


def refusal(code):
    """Return a function that always raises `OSError` with this errno."""

    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return refuse


def without_nameless_files(patch):
    """Simulate a file system that does not support `O_TMPFILE`."""

    def open_file(path, flags, *args, **kwargs):
        is_nameless = flags & getattr(os, "O_TMPFILE", 0) == getattr(os, "O_TMPFILE", None)
        if is_nameless:
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
        return _OPEN(path, flags, *args, **kwargs)

    patch.setattr(os, "open", open_file)


def nfs(patch, colleagues=lambda path: False):
    """Simulate NFS, where an exclusive lock needs a file that is open for writing.

    `colleagues(path)` says whether a file belongs to another user, and so is read-only.
    """
    without_nameless_files(patch)
    plain_open = os.open

    def open_file(path, flags, *args, **kwargs):
        is_denied = flags & (os.O_WRONLY | os.O_RDWR) and os.path.exists(path) and colleagues(path)
        if is_denied:
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return plain_open(path, flags, *args, **kwargs)

    def flock(descriptor, operation):
        is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if is_read_only and operation & fcntl.LOCK_EX:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        _FLOCK(descriptor, operation)

    patch.setattr(os, "open", open_file)
    patch.setattr(fcntl, "flock", flock)


def smb(patch):
    """Simulate SMB: there are no hard links, and only the descriptor that holds a lock can read the file."""
    without_nameless_files(patch)
    holders = {}

    def flock(descriptor, operation):
        inode = os.fstat(descriptor).st_ino
        if operation & fcntl.LOCK_UN and holders.get(inode) == descriptor:
            del holders[inode]
        _FLOCK(descriptor, operation)
        if operation & fcntl.LOCK_EX:
            holders[inode] = descriptor

    def pread(descriptor, *args):
        is_denied = holders.get(os.fstat(descriptor).st_ino, descriptor) != descriptor
        if is_denied:
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return _PREAD(descriptor, *args)

    patch.setattr(fcntl, "flock", flock)
    patch.setattr(os, "pread", pread)
    patch.setattr(os, "link", refusal(errno.EOPNOTSUPP))
