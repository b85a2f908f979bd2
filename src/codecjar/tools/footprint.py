"""How much memory an array's chunks really take, which their shape and dtype alone don't say."""

import itertools
import math
from collections.abc import Iterator

from codecjar._iteration import ceil_div
from codecjar.codecs.chunks import TooLarge
from codecjar.engine.layout import Layout
from codecjar.errors import ConfigError, CorruptDataError
from codecjar.spec import BytesLike
from codecjar.tools.budget import THREAD_ALLOWANCE, Budget
from codecjar.tools.occupancy import stored_chunks
from codecjar.tools.stored import StoredArray
from codecjar.tools.text import size_text

_SAMPLED_KEYS = 4
_CHUNK_OVERHEAD = 256
"""What planning and bookkeeping take for each chunk. It outweighs the values of a tiny one."""
_LEAST_SHARE = 8
"""A chunk of text is held about this many times over while it is converted."""


def text_weight(array: StoredArray, budget: Budget, least_elements: int = 0) -> int:
    """Return how many times as large as its layout supposes an array is. Only text can be larger.

    Under a limit that the user gave, every chunk is measured, since a few may be far larger than the rest.
    `least_elements` is the size of the smallest block that the caller holds, such as a new chunk.

    Raises:
        ConfigError: One chunk alone is too large for the limit.
    """
    layout = array.layout()
    if not layout.dtype.hasobject or array.edges is None:
        return 1
    keys = array.candidates()
    if not budget.is_given:
        step = 1 if array.is_vast(array.place) else ceil_div(array.count, _SAMPLED_KEYS)
        keys = itertools.islice(keys, 0, step * _SAMPLED_KEYS, step)
    limit = budget.total + THREAD_ALLOWANCE if budget.is_given else None
    try:
        if array.text_sizes is None:
            largest = total = 0
            for size in _decoded_sizes(array, keys, limit):
                largest, total = max(largest, size), total + size
            array.text_sizes = largest, total
    except TooLarge:
        raise ConfigError(
            f"{array.path or 'the array'} has a chunk with more than {size_text(limit)} of text, which needs "
            f"over {size_text(_LEAST_SHARE * (limit or 0))}, and max_memory is "
            f"{size_text(budget.total)}: raise it"
        ) from None
    largest, total = array.text_sizes
    if budget.is_given:  # a block of many chunks holds no more than there is in all
        largest = min(largest, total // max(1, least_elements // math.prod(layout.chunk_shape)))
    return 1 + 2 * largest // layout.chunk_bytes  # it passes through Python's strings too


def _decoded_sizes(array: StoredArray, keys: Iterator[tuple[int, ...]], limit: int | None) -> Iterator[int]:
    chain = array.layout().chain

    def size(piece: BytesLike) -> int:
        try:
            return len(chain.serializer_bytes(piece, limit))
        except CorruptDataError:  # the job itself will say where
            return 0

    for at in keys:
        for _, pieces in stored_chunks(array, at, THREAD_ALLOWANCE // 2):
            yield from map(size, pieces)


def overhead_weight(*layouts: Layout) -> int:
    """Return how many times as much as their values the smallest chunks of these layouts take."""
    return 1 + _CHUNK_OVERHEAD // max(1, min(layout.chunk_bytes for layout in layouts))


def working_memory(layout: Layout, *, encoding: bool) -> int:
    """Return what the codecs need to code one chunk, beyond what every thread is allowed anyway."""
    needed = layout.key_chain.plan.working_memory(encoding=False)
    if encoding:  # what is encoded is decoded again, to check it
        needed = max(needed, layout.key_chain.plan.working_memory(encoding=True))
    return max(0, needed - THREAD_ALLOWANCE)


def element_bytes(layout: Layout) -> int:
    return max(1, layout.chunk_bytes // math.prod(layout.chunk_shape))
