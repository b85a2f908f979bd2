"""Shared file systems, simulated on a local one by what `flock(2)` says of them.

Each function takes pytest's `monkeypatch`, or anything with its `setattr`.
"""

import errno
import fcntl
import os

_FLOCK, _PREAD, _OPEN = fcntl.flock, os.pread, os.open


def refusal(code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return refuse


def without_nameless_files(patch):
    def open_file(path, flags, *args, **kwargs):
        is_nameless = flags & getattr(os, "O_TMPFILE", 0) == getattr(os, "O_TMPFILE", None)
        return (refusal(errno.EOPNOTSUPP) if is_nameless else _OPEN)(path, flags, *args, **kwargs)

    patch.setattr(os, "open", open_file)


def nfs(patch, colleagues=lambda path: False):
    """An exclusive lock needs a file that is open for writing. A colleague's files may only be read."""
    without_nameless_files(patch)
    plain_open = os.open

    def open_file(path, flags, *args, **kwargs):
        is_denied = flags & (os.O_WRONLY | os.O_RDWR) and os.path.exists(path) and colleagues(path)
        return (refusal(errno.EACCES) if is_denied else plain_open)(path, flags, *args, **kwargs)

    def flock(descriptor, operation):
        is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        (refusal(errno.EBADF) if is_read_only and operation & fcntl.LOCK_EX else _FLOCK)(
            descriptor, operation
        )

    patch.setattr(os, "open", open_file)
    patch.setattr(fcntl, "flock", flock)


def smb(patch):
    """Locks are mandatory: only the descriptor that holds one can read the file. There are no hard links."""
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
        return (refusal(errno.EACCES) if is_denied else _PREAD)(descriptor, *args)

    patch.setattr(fcntl, "flock", flock)
    patch.setattr(os, "pread", pread)
    patch.setattr(os, "link", refusal(errno.EOPNOTSUPP))
