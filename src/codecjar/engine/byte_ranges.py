"""Planning the byte ranges to fetch for some of the chunks in shards.

Chunks that lie close together in a shard are merged into a run, which is fetched as one byte range. Runs are
then grouped into a `RangeBatch`, whose chunks are decoded together.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from codecjar.core.buffers import ContiguousChunks, EncodedChunks
from codecjar.spec import Array, BytesLike

MAX_REQUEST_BYTES = 16 << 20
"""The most that one request to a remote store asks for, measured by the decoded size of its chunks."""

_MAX_RUNS_WITHOUT_BRIDGING = 4
"""With more runs than this, a store with high latency is also asked for larger gaps between chunks."""
_MAX_BRIDGED_BYTES = 4 << 20
"""The most unwanted bytes that are fetched for those larger gaps."""


class RangeBatch(NamedTuple):
    """Runs that are fetched and decoded together.

    Attributes:
        chunk_indices: The chunks in these runs, as indices into the arrays given to `plan_range_batches`.
        requests: For each shard, its index and the `(start, stop)` of each of its runs.
        spans: Three lists with an entry for each chunk: the index of the chunk's run within this batch, and
            the offsets at which the chunk starts and stops in that run.
    """

    chunk_indices: Array
    requests: list[tuple[int, list[tuple[int, int]]]]
    spans: list[list[int]]

    def split_replies(self, replies: Sequence[BytesLike], encoded_size: int | None) -> EncodedChunks:
        """Cut the fetched runs into encoded chunks, in the order of `chunk_indices`, without copying.

        Args:
            replies: The bytes of each run.
            encoded_size: The size of every encoded chunk, if the codecs make it fixed.
        """
        runs, starts, stops = self.spans
        fills_one_reply = len(replies) <= 1 and starts[1:] == stops[:-1] and stops[-1] == len(replies[0])
        if not fills_one_reply:
            views = [memoryview(reply) for reply in replies]
            return [views[run][start:stop] for run, start, stop in zip(runs, starts, stops, strict=True)]
        # Both forms below let codecs use the reply as it is, without joining the chunks again. If every chunk
        # has the expected size, it becomes a row of a 2-d array.
        if encoded_size and stops == [*range(encoded_size, stops[-1] + 1, encoded_size)]:
            return np.frombuffer(replies[0], np.uint8).reshape(-1, encoded_size)
        chunks = ContiguousChunks(map(memoryview(replies[0]).__getitem__, map(slice, starts, stops)))
        chunks.buffer = replies[0]
        return chunks


def plan_range_batches(
    shard_indices: Array,
    byte_ranges: Array,
    batch_length: int,
    max_run_length: int,
    *,
    has_high_latency: bool,
) -> Iterator[RangeBatch]:
    """Merge chunks into runs, and group the runs into batches.

    Args:
        shard_indices: A number for each chunk's shard, in ascending order.
        byte_ranges: Each chunk's offset and length in its shard, with shape `(chunks, 2)`.
        batch_length: The most chunks in a batch. A run that is longer makes a batch by itself.
        max_run_length: The most chunks in a run.
        has_high_latency: Whether to fetch more unwanted bytes in order to make fewer requests. If true, all
            chunks must lie in the same shard.

    Examples:
        Two neighbouring chunks share a request, and a distant chunk gets its own:

        >>> byte_ranges = np.array([[10, 10], [500, 10], [0, 10]])
        >>> (batch,) = plan_range_batches(np.zeros(3, int), byte_ranges, 3, 3, has_high_latency=False)
        >>> batch.chunk_indices.tolist(), batch.requests
        ([2, 0, 1], [(0, [(0, 20), (500, 510)])])
    """
    if not len(shard_indices):
        return
    # From here on, the chunks are sorted by shard and then by offset.
    order = np.lexsort((byte_ranges[:, 0], shard_indices))
    shard_indices = shard_indices[order]
    starts, sizes = byte_ranges[order].astype(np.int64).T
    stops = starts + sizes

    gaps = starts[1:] - stops[:-1]
    is_first_in_run = np.ones(len(order), bool)
    # To save a request, a run continues across a gap of up to half the size of the chunk that follows.
    is_first_in_run[1:] = (gaps > sizes[1:] // 2) | (shard_indices[1:] != shard_indices[:-1])
    if has_high_latency and np.count_nonzero(is_first_in_run) > _MAX_RUNS_WITHOUT_BRIDGING:
        _bridge_smallest_gaps(is_first_in_run, gaps, min(int(sizes.sum()), _MAX_BRIDGED_BYTES))
    is_first_in_run[::max_run_length] = True

    first_chunks = is_first_in_run.nonzero()[0]  # the first chunk of each run
    run_of_chunk = is_first_in_run.cumsum() - 1
    run_offsets = starts[first_chunks]
    run_stops = np.maximum.reduceat(stops, first_chunks)  # the highest stop in each run
    run_ranges = list(zip(run_offsets.tolist(), run_stops.tolist(), strict=True))
    run_shards = shard_indices[first_chunks].tolist()
    spans = np.stack([run_of_chunk, starts - run_offsets[run_of_chunk], stops - run_offsets[run_of_chunk]])

    run_bounds = np.append(first_chunks, len(order))
    first_run = 0
    while first_run < len(first_chunks):
        # Take as many whole runs as fit in `batch_length` chunks, but at least one.
        stop_run = int(run_bounds.searchsorted(run_bounds[first_run] + batch_length, "right")) - 1
        stop_run = max(stop_run, first_run + 1)
        runs = slice(first_run, stop_run)
        requests: dict[int, list[tuple[int, int]]] = {}
        for shard_index, run_range in zip(run_shards[runs], run_ranges[runs], strict=True):
            requests.setdefault(shard_index, []).append(run_range)
        chunks = slice(run_bounds[first_run], run_bounds[stop_run])
        spans[0, chunks] -= first_run  # a batch counts its runs from 0
        yield RangeBatch(order[chunks], list(requests.items()), spans[:, chunks].tolist())
        first_run = stop_run


def _bridge_smallest_gaps(is_first_in_run: Array, gaps: Array, max_bytes: int) -> None:
    """Join runs across their smallest gaps, up to `max_bytes` in all. This changes `is_first_in_run`.

    `gaps[i]` is the number of bytes between chunk `i` and the next. All chunks must lie in the same shard.
    """
    breaks = is_first_in_run[1:].nonzero()[0]
    breaks = breaks[gaps[breaks].argsort(kind="stable")]
    is_first_in_run[1:][breaks[gaps[breaks].cumsum() <= max_bytes]] = False
