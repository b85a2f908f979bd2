"""`max_memory`: how much memory a job may use, and how much an array's chunks really take."""

import itertools
import math
import mmap
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from codecjar._backports import ceil_div
from codecjar.core.buffers import TooLarge
from codecjar.engine.layout import ChunkLayout
from codecjar.errors import ConfigError, CorruptDataError
from codecjar.spec import Array, BytesLike
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.listing import read_encoded_chunks
from codecjar.tools.formatting import format_size

THREAD_ALLOWANCE_BYTES = 8 << 20
"""What a thread's codecs may take without being counted. The manual allows a little more, for the rest."""

_DEFAULT = 1 << 30
_LARGEST_FROM_HEAP = 4 << 20
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_COPIES = 3
"""Of a chunk while it is coded: its values, its bytes, and what they decode to."""


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes for this process, or for each task of an executor.

    Attributes:
        total: All of them.
        is_explicit: The user chose that. Otherwise it grows to what a job needs, within the machine's means.
    """

    total: int
    is_explicit: bool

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

    def require_at_least(self, needed: int, reason: str, *, can_use_smaller: bool = True) -> "MemoryBudget":
        """Return a budget with that much, or raise. `can_use_smaller` says that the call could ask for less."""
        most = min(self.total, _physical_memory()) if self.is_explicit else _physical_memory() * 3 // 4
        if needed > most:
            limit = "max_memory is" if most == self.total else "this machine can spare"
            ways = ["choose smaller ones"] * can_use_smaller + ["raise max_memory"] * (most == self.total)
            way_out = ", or ".join(ways) or "use a larger machine"
            raise ConfigError(
                f"{reason}, which needs {format_size(needed)}, and {limit} {format_size(most)}: {way_out}"
            )
        return MemoryBudget(max(self.total, needed), self.is_explicit)


def max_block_bytes(total: int, chunk_bytes: int, *, is_remote: bool) -> int:
    """Return how large a block of values may be. A remote store holds its bytes beside it."""
    return max(chunk_bytes, (total - _COPIES * chunk_bytes) * (2 if is_remote else 3) // 5)


def task_memory_bytes(block: int, chunk_bytes: int, *, is_remote: bool) -> int:
    """The reverse of `max_block_bytes`."""
    return _COPIES * chunk_bytes + max(
        chunk_bytes, block * 5 // (2 if is_remote else 3) if block > chunk_bytes else 0
    )


def empty_block(shape: Sequence[int], dtype: np.dtype) -> Array:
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


_SAMPLED_KEYS = 4
_CHUNK_OVERHEAD = 256
"""What planning and bookkeeping take for each chunk. It outweighs the values of a tiny one."""
_LEAST_SHARE = 8
"""A chunk of text is held about this many times over while it is converted."""


def text_size_factor(array: StoredArray, budget: MemoryBudget, least_elements: int = 0) -> int:
    """Return how many times as large as its layout supposes an array is. Only text can be larger.

    Under a limit that the user gave, every chunk is measured, since a few may be far larger than the rest.
    `least_elements` is the size of the smallest block that the caller holds, such as a new chunk.

    Raises:
        ConfigError: One chunk alone is too large for the limit.
    """
    layout = array.layout()
    if not layout.dtype.hasobject or array.object_shape is None:
        return 1
    keys = array.candidate_positions()
    if not budget.is_explicit:
        step = 1 if array.is_large_and_sparse(array.location) else ceil_div(array.object_count, _SAMPLED_KEYS)
        keys = itertools.islice(keys, 0, step * _SAMPLED_KEYS, step)
    limit = budget.total + THREAD_ALLOWANCE_BYTES if budget.is_explicit else None
    try:
        if array.text_sizes is None:
            largest = total = 0
            for size in _decoded_sizes(array, keys, limit):
                largest, total = max(largest, size), total + size
            array.text_sizes = largest, total
    except TooLarge:
        raise ConfigError(
            f"{array.path or 'the array'} has a chunk with more than {format_size(limit)} of text, which needs "
            f"over {format_size(_LEAST_SHARE * (limit or 0))}, and max_memory is "
            f"{format_size(budget.total)}: raise it"
        ) from None
    largest, total = array.text_sizes
    if budget.is_explicit:  # a block of many chunks holds no more than there is in all
        largest = min(largest, total // max(1, least_elements // math.prod(layout.chunk_shape)))
    return 1 + 2 * largest // layout.chunk_bytes  # it passes through Python's strings too


def _decoded_sizes(array: StoredArray, keys: Iterator[tuple[int, ...]], limit: int | None) -> Iterator[int]:
    chain = array.layout().chain

    def size(piece: BytesLike) -> int:
        try:
            return len(chain.decode_bytes_codecs(piece, limit))
        except CorruptDataError:  # the job itself will say where
            return 0

    for at in keys:
        for _, pieces in read_encoded_chunks(array, at, THREAD_ALLOWANCE_BYTES // 2):
            yield from map(size, pieces)


def overhead_factor(*layouts: ChunkLayout) -> int:
    """Return how many times as much as their values the smallest chunks of these layouts take."""
    return 1 + _CHUNK_OVERHEAD // max(1, min(layout.chunk_bytes for layout in layouts))


def working_memory(layout: ChunkLayout, *, encoding: bool) -> int:
    """Return what the codecs need to code one chunk, beyond what every thread is allowed anyway."""
    needed = layout.object_chain.plan.working_memory(encoding=False)
    if encoding:  # what is encoded is decoded again, to check it
        needed = max(needed, layout.object_chain.plan.working_memory(encoding=True))
    return max(0, needed - THREAD_ALLOWANCE_BYTES)


def element_bytes(layout: ChunkLayout) -> int:
    return max(1, layout.chunk_bytes // math.prod(layout.chunk_shape))
