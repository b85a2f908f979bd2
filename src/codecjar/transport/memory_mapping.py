"""Arrays into a file, and a file into memory."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from io import FileIO
from typing import Any

import numpy as np

from codecjar.spec import Array

_SLAB_BYTES = 1 << 20
_HAS_POSIX_MMAP = os.name == "posix"


def iter_byte_slabs(array: Array) -> Iterator[Array]:
    """Yield an array's bytes in C order. If it isn't laid out so, only a little is copied at a time."""
    if array.flags.c_contiguous or array.nbytes <= _SLAB_BYTES or array.size == 1:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    elif len(array) == 1:
        yield from iter_byte_slabs(array[0, ...])
    else:
        step = max(1, _SLAB_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), step):
            yield from iter_byte_slabs(array[start : start + step])


def write(file: FileIO, array: Array) -> None:
    for slab in iter_byte_slabs(array):
        _transfer(file.write, slab)


def read(file: FileIO, nbytes: int) -> Array:
    _transfer(file.readinto, result := np.empty(nbytes, np.uint8))
    return result


def _transfer(call: Callable[[Any], int | None], data: Array) -> None:
    rest = data.data
    while rest:
        if not (count := call(rest[: 1 << 30])):
            raise OSError("shared memory has been cut short")
        rest = rest[count:]


def map_file(file: FileIO, nbytes: int, *, writable: bool) -> Array:
    """Return a file's first bytes without copying them. No other process ever sees a write to them."""
    if os.fstat(file.fileno()).st_size < nbytes:
        raise OSError("shared memory has been cut short")
    if not _HAS_POSIX_MMAP:
        access = mmap.ACCESS_COPY if writable else mmap.ACCESS_READ
        return np.frombuffer(mmap.mmap(file.fileno(), nbytes, access=access), np.uint8)
    return np.asarray(_Mapping(file.fileno(), nbytes, writable))


class _Mapping:
    """Python's own `mmap` keeps a descriptor open, so a program could hold only a thousand such arrays."""

    def __init__(self, descriptor: int, nbytes: int, writable: bool) -> None:
        # Even a read-only array gets written to by some libraries, and that must not crash the process.
        access, libc = mmap.PROT_READ | mmap.PROT_WRITE, _libc()
        start = libc.mmap(None, nbytes, access, mmap.MAP_PRIVATE, descriptor, 0)
        if start == ctypes.c_void_p(-1).value:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
        weakref.finalize(self, libc.munmap, start, nbytes).atexit = False
        self.__array_interface__ = {
            "version": 3,
            "data": (start, not writable),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.munmap.argtypes = region = ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes = *region, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    libc.mmap.restype = ctypes.c_void_p
    return libc
