"""`max_memory`: how much a conversion may hold, and how much of that is left for values."""

import math
import mmap
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from codecjar.errors import ConfigError
from codecjar.spec import Array
from codecjar.tools.text import size_text

THREAD_ALLOWANCE = 8 << 20
"""What a thread's codecs may take without being counted. The manual allows a little more, for the rest."""

_DEFAULT = 1 << 30
_LARGEST_FROM_HEAP = 4 << 20
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_COPIES = 3
"""Of a chunk while it is coded: its values, its bytes, and what they decode to."""


@dataclass(frozen=True)
class Budget:
    """The bytes for this process, or for each task of an executor.

    Attributes:
        total: All of them.
        is_given: The user chose that. Otherwise it grows to what a job needs, within the machine's means.
    """

    total: int
    is_given: bool

    @classmethod
    def parse(cls, given: Any) -> Self:
        if given is None:
            return cls(min(_DEFAULT, _physical_memory() // 4), False)
        nbytes = given
        if isinstance(given, str) and (match := _SIZE.fullmatch(given)):
            power = "_kmgt".index((match[2] or "_").lower())
            nbytes = float(match[1]) * (1024 if match[3] else 1000) ** power
        if (
            isinstance(nbytes, bool)
            or not isinstance(nbytes, int | float | np.number)
            or not 1 <= nbytes < 2**63
        ):
            raise ConfigError(f'max_memory must be a number of bytes, or text such as "2GB", not {given!r}')
        return cls(int(nbytes), True)

    def at_least(self, needed: int, reason: str, *, is_chosen: bool = True) -> "Budget":
        """Return a budget with that much, or raise. `is_chosen` says that the call could ask for less."""
        most = min(self.total, _physical_memory()) if self.is_given else _physical_memory() * 3 // 4
        if needed > most:
            limit = "max_memory is" if most == self.total else "this machine can spare"
            ways = ["choose smaller ones"] * is_chosen + ["raise max_memory"] * (most == self.total)
            way_out = ", or ".join(ways) or "use a larger machine"
            raise ConfigError(
                f"{reason}, which needs {size_text(needed)}, and {limit} {size_text(most)}: {way_out}"
            )
        return Budget(max(self.total, needed), self.is_given)


def block_bytes(total: int, chunk_bytes: int, *, is_remote: bool) -> int:
    """Return how large a block of values may be. A remote store holds its bytes beside it."""
    return max(chunk_bytes, (total - _COPIES * chunk_bytes) * (2 if is_remote else 3) // 5)


def task_bytes(block: int, chunk_bytes: int, *, is_remote: bool) -> int:
    """The reverse of `block_bytes`."""
    return _COPIES * chunk_bytes + max(
        chunk_bytes, block * 5 // (2 if is_remote else 3) if block > chunk_bytes else 0
    )


def empty_block(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Like `numpy.empty`, but a large block goes straight back to the system when it is freed.

    The C library would keep it for the thread that had it, and over many tasks those add up.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes <= _LARGEST_FROM_HEAP or dtype.hasobject:
        return np.empty(shape, dtype)
    memory = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # on Linux, large pages spare most of the page faults
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


def _physical_memory() -> int:
    with suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return 16 << 30
