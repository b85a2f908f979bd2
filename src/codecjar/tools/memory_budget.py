"""The `max_memory` argument of the tools, and estimates of how much memory their work takes.

A *block* is the region of an array, usually several chunks, whose values a task holds in memory at once.
"""

import itertools
import math
import mmap
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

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
"""The memory that each thread's codecs may use outside the budget.

The documentation promises a slightly larger figure, to leave room for a thread's other needs.
"""

_DEFAULT_BUDGET_BYTES = 1 << 30
_ASSUMED_PHYSICAL_BYTES = 16 << 30
"""The size of the machine's memory, where the system does not report it."""
_MAX_HEAP_BLOCK_BYTES = 4 << 20
"""`empty_block` takes a larger block directly from the system, and not from the C library's heap."""
_SIZE_PATTERN = re.compile(
    r"\s*(?P<number>\d+\.?\d*(?:e\d+)?)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?\s*", re.IGNORECASE
)
_PREFIX_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}

_CHUNK_COPIES = 3
"""While a chunk is encoded, memory holds its values, its bytes, and the values decoded again as a check."""
_CHUNK_OVERHEAD_BYTES = 256
"""The memory that planning and bookkeeping take for each chunk. It outweighs the values of a tiny chunk."""
_TEXT_COPIES = 8
"""A chunk of text is held about this many times over while it is converted. Used only in an error."""
_SAMPLED_OBJECTS = 4
"""Without a limit from the user, the size of text is estimated from this many chunks or shards."""


@dataclass(frozen=True)
class MemoryBudget:
    """The memory that this process, or each task on an executor, may use.

    Attributes:
        total: The number of bytes.
        is_explicit: The user set this limit. Otherwise the budget grows to what the work needs, as far as
            the machine's memory allows.
    """

    total: int
    is_explicit: bool

    @classmethod
    def parse(cls, max_memory: object) -> Self:
        """Parse a number of bytes, text such as `"2GB"` or `"512 MiB"`, or `None` for the default."""
        if max_memory is None:
            return cls(min(_DEFAULT_BUDGET_BYTES, _physical_memory() // 4), is_explicit=False)
        nbytes = max_memory
        if isinstance(max_memory, str) and (match := _SIZE_PATTERN.fullmatch(max_memory)):
            base = 1024 if match["binary"] else 1000
            nbytes = float(match["number"]) * base ** _PREFIX_POWERS[(match["prefix"] or "").lower()]
        if (
            isinstance(nbytes, bool)
            or not isinstance(nbytes, int | float | np.number)
            or not 1 <= nbytes < 2**63
        ):
            raise ConfigError(
                f'max_memory must be a number of bytes, or text such as "2GB", not {max_memory!r}'
            )
        return cls(int(nbytes), is_explicit=True)

    def require_at_least(self, needed: int, reason: str, *, can_use_smaller: bool = True) -> "MemoryBudget":
        """Return a budget of at least `needed` bytes.

        Args:
            needed: The number of bytes.
            reason: What needs the memory. The error message starts with this.
            can_use_smaller: The user could choose smaller chunks or shards, so the message advises that.

        Raises:
            ConfigError: The user's limit, or the machine's memory, is too small.
        """
        available = min(self.total, _physical_memory()) if self.is_explicit else _physical_memory() * 3 // 4
        if needed <= available:
            return MemoryBudget(max(self.total, needed), self.is_explicit)
        remedies = []
        if can_use_smaller:
            remedies.append("choose smaller ones")
        if available == self.total:  # The limit is the user's, and not the machine's.
            limit = "max_memory is"
            remedies.append("raise max_memory")
        else:
            limit = "this machine can spare"
        advice = ", or ".join(remedies) or "use a larger machine"
        raise ConfigError(
            f"{reason}, which needs {format_size(needed)}, and {limit} {format_size(available)}: {advice}"
        )


def max_block_bytes(total: int, chunk_bytes: int, *, is_remote: bool) -> int:
    """Return the size of the largest block that fits in `total` bytes. A block is at least one chunk.

    The block gets three fifths of what is left after encoding one chunk. With a remote store it gets only two
    fifths, because the encoded bytes are held in memory beside the block.
    """
    fifths = 2 if is_remote else 3
    return max(chunk_bytes, (total - _CHUNK_COPIES * chunk_bytes) * fifths // 5)


def task_memory_bytes(block_bytes: int, chunk_bytes: int, *, is_remote: bool) -> int:
    """Return the memory that a task needs for a block of this size. It inverts `max_block_bytes`."""
    encoding_bytes = _CHUNK_COPIES * chunk_bytes
    if block_bytes <= chunk_bytes:
        return encoding_bytes + chunk_bytes
    fifths = 2 if is_remote else 3
    return encoding_bytes + block_bytes * 5 // fifths


def empty_block(shape: Sequence[int], dtype: np.dtype) -> Array:
    """Like `numpy.empty`, but a large block goes straight back to the system when it is freed.

    The C library would keep freed memory for the thread that allocated it, which adds up over many tasks.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes <= _MAX_HEAP_BLOCK_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    memory = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # on Linux, huge pages avoid most of the page faults
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


def _physical_memory() -> int:
    with suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return _ASSUMED_PHYSICAL_BYTES


def text_size_factor(array: StoredArray, budget: MemoryBudget, min_block_elements: int = 0) -> int:
    """Return by what factor an array's chunks take more memory than `layout.chunk_bytes` says.

    The factor is 1 except for variable-length text, whose size can only be measured by reading chunks.

    Args:
        array: The array. The measurements are kept in its `text_sizes`, for later calls.
        budget: If the user set the limit, every chunk is measured, since a few may be far larger than the
            rest. Otherwise a sample is measured.
        min_block_elements: The number of elements in the smallest block that the caller will hold, such as
            a chunk of the target.

    Raises:
        ConfigError: One chunk alone is too large for the limit.
    """
    layout = array.layout()
    if not layout.dtype.hasobject or array.object_shape is None:
        return 1
    positions = array.candidate_positions()
    if not budget.is_explicit:
        # The positions of a sparse array come from a listing of unknown length, so take the first few.
        is_listed = array.is_worth_listing(array.location)
        step = 1 if is_listed else ceil_div(array.object_count, _SAMPLED_OBJECTS)
        positions = itertools.islice(positions, 0, step * _SAMPLED_OBJECTS, step)
    limit = budget.total + THREAD_ALLOWANCE_BYTES if budget.is_explicit else None
    try:
        if array.text_sizes is None:
            largest = total = 0
            for size in _iter_decompressed_sizes(array, positions, limit):
                largest = max(largest, size)
                total += size
            array.text_sizes = largest, total
    except TooLarge:
        raise ConfigError(
            f"{array.path or 'the array'} has a chunk with more than {format_size(limit)} of text, which "
            f"needs over {format_size(_TEXT_COPIES * (limit or 0))}, and max_memory is "
            f"{format_size(budget.total)}: raise it"
        ) from None
    largest, total = array.text_sizes
    if budget.is_explicit:  # A block of many chunks cannot hold more text than the whole array has.
        chunks_per_block = max(1, min_block_elements // math.prod(layout.chunk_shape))
        largest = min(largest, total // chunks_per_block)
    return 1 + 2 * largest // layout.chunk_bytes  # twice, as the text also passes through Python's strings


def _iter_decompressed_sizes(
    array: StoredArray, positions: Iterator[tuple[int, ...]], limit: int | None
) -> Iterator[int]:
    """Yield the decompressed size of each chunk stored at these positions. Raise `TooLarge` above `limit`."""
    chain = array.layout().chain

    def decompressed_size(encoded: BytesLike) -> int:
        try:
            return len(chain.decode_bytes_codecs(encoded, limit))
        except CorruptDataError:  # the tool reports the damage, with its key, when it reads this chunk
            return 0

    for position in positions:
        for _, encoded_chunks in read_encoded_chunks(array, position, THREAD_ALLOWANCE_BYTES // 2):
            yield from map(decompressed_size, encoded_chunks)


def overhead_factor(*layouts: ChunkLayout) -> int:
    """Return by what factor bookkeeping multiplies the memory of the smallest chunks of these layouts."""
    return 1 + _CHUNK_OVERHEAD_BYTES // max(1, min(layout.chunk_bytes for layout in layouts))


def working_memory(layout: ChunkLayout, *, encoding: bool) -> int:
    """Return the bytes that the codecs need for one chunk, beyond `THREAD_ALLOWANCE_BYTES`."""
    needed = layout.object_chain.plan.working_memory(encoding=False)
    if encoding:  # decoding still counts, as an encoded chunk is decoded again to check it
        needed = max(needed, layout.object_chain.plan.working_memory(encoding=True))
    return max(0, needed - THREAD_ALLOWANCE_BYTES)


def element_bytes(layout: ChunkLayout) -> int:
    """Return the bytes for each element that `layout.chunk_bytes` assumes."""
    return max(1, layout.chunk_bytes // math.prod(layout.chunk_shape))
