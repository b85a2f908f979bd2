"""Writes arrays to the file behind a segment of shared memory, and reads or maps its bytes back."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from io import FileIO

import numpy as np

from codecjar.spec import Array

_SLAB_BYTES = 1 << 20
_MAX_TRANSFER_BYTES = 1 << 30
"""The most that one system call is asked for. Operating systems limit a read or write to about 2 GiB."""
_HAS_POSIX_MMAP = os.name == "posix"
_MAP_FAILED = ctypes.c_void_p(-1).value


def iter_byte_slabs(array: Array) -> Iterator[Array]:
    """Yield an array's bytes in C order, as flat arrays of uint8.

    A C-contiguous array is not copied. Any other is copied in *slabs* of about `_SLAB_BYTES`, to save memory.
    """
    if array.flags.c_contiguous or array.nbytes <= _SLAB_BYTES or array.size == 1:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    elif len(array) == 1:
        yield from iter_byte_slabs(array[0, ...])
    else:
        rows_per_slab = max(1, _SLAB_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows_per_slab):
            yield from iter_byte_slabs(array[start : start + rows_per_slab])


def write(file: FileIO, array: Array) -> None:
    """Write an array's bytes in C order, at the file's current position."""
    for slab in iter_byte_slabs(array):
        _transfer_all(file.write, slab)


def read(file: FileIO, nbytes: int) -> Array:
    """Read exactly `nbytes` from the file's current position into a new array of uint8."""
    result = np.empty(nbytes, np.uint8)
    _transfer_all(file.readinto, result)
    return result


def _transfer_all(transfer: Callable[[memoryview], int | None], data: Array) -> None:
    """Call a file's `write` or `readinto` until it has covered all of `data`, a flat array of uint8."""
    remaining = data.data
    while remaining:
        count = transfer(remaining[:_MAX_TRANSFER_BYTES])
        if not count:
            raise OSError("shared memory has been cut short")
        remaining = remaining[count:]


def map_file(file: FileIO, nbytes: int, *, writable: bool) -> Array:
    """Map the first `nbytes` of a file into memory, as an array of uint8.

    The mapping is copy-on-write, so no other process ever sees a write to the array. It stays valid after
    the file is closed.
    """
    # Touching a mapped page beyond the end of the file would kill the process with SIGBUS.
    if os.fstat(file.fileno()).st_size < nbytes:
        raise OSError("shared memory has been cut short")
    if not _HAS_POSIX_MMAP:
        access = mmap.ACCESS_COPY if writable else mmap.ACCESS_READ
        return np.frombuffer(mmap.mmap(file.fileno(), nbytes, access=access), np.uint8)
    return np.asarray(_Mapping(file.fileno(), nbytes, writable=writable))


class _Mapping:
    """A private mapping that the C library makes. It is unmapped when no array refers to it any more.

    Python's `mmap` keeps a descriptor open for each mapping, so under the usual limit on descriptors a
    program could hold only about a thousand such arrays.
    """

    def __init__(self, descriptor: int, nbytes: int, *, writable: bool) -> None:
        # The pages are always writable. Some libraries write even to a read-only array, and that must not
        # crash the process.
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        libc = _libc()
        address = libc.mmap(None, nbytes, protection, mmap.MAP_PRIVATE, descriptor, 0)
        if address == _MAP_FAILED:
            error_number = ctypes.get_errno()
            raise OSError(error_number, os.strerror(error_number))
        finalizer = weakref.finalize(self, libc.munmap, address, nbytes)
        finalizer.atexit = False  # Arrays may still be in use while the interpreter exits.
        is_read_only = not writable
        self.__array_interface__ = {
            "version": 3,
            "data": (address, is_read_only),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


@cache
def _libc() -> ctypes.CDLL:
    """Return the C library, with the signatures of `mmap` and `munmap` declared."""
    libc = ctypes.CDLL(None, use_errno=True)
    address_and_length = ctypes.c_void_p, ctypes.c_size_t
    libc.munmap.argtypes = address_and_length
    # The further arguments of mmap are the protection, the flags, the descriptor and the offset.
    libc.mmap.argtypes = *address_and_length, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    libc.mmap.restype = ctypes.c_void_p
    return libc
