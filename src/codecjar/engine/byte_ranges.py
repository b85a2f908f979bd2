"""The wanted chunks of some shards as ranges of bytes to fetch: neighbours in one run, runs in loads."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from codecjar.core.buffers import ContiguousChunks, EncodedChunks
from codecjar.spec import Array, BytesLike

MAX_REQUEST_BYTES = 16 << 20
"""The most decoded bytes that one request to a remote store is for."""

_FEW_RUNS = 4
_MOST_BRIDGED = 4 << 20


class RangeBatch(NamedTuple):
    """Runs that are fetched and decoded together.

    Attributes:
        chunk_indices: Their chunks, by their positions among the wanted ones.
        requests: Each shard's position, and its ranges.
        spans: For each chunk, its run, and where it starts and stops in that.
    """

    chunk_indices: Array
    requests: list[tuple[int, list[tuple[int, int]]]]
    spans: list[list[int]]

    def split_replies(self, replies: Sequence[BytesLike], size: int | None) -> EncodedChunks:
        """Cut the replies into chunks. If all have one `size`, the rows of an array spare a copy."""
        starts, stops = self.spans[1:]
        if len(replies) > 1 or starts[1:] != stops[:-1] or stops[-1] != len(replies[0]):
            views = [memoryview(reply) for reply in replies]
            return [views[run][start:stop] for run, start, stop in zip(*self.spans, strict=True)]
        if size and stops == [*range(size, stops[-1] + 1, size)]:
            return np.frombuffer(replies[0], np.uint8).reshape(-1, size)
        pieces = ContiguousChunks(map(memoryview(replies[0]).__getitem__, map(slice, starts, stops)))
        pieces.buffer = replies[0]
        return pieces


def plan_range_batches(
    owners: Array, places: Array, length: int, longest: int, *, has_high_latency: bool
) -> Iterator[RangeBatch]:
    """Group chunks into runs of at most `longest`, and those into loads of about `length` chunks or one run.

    Args:
        owners: Each chunk's shard, in ascending order.
        places: Each chunk's offset and length.
    """
    if not len(owners):
        return
    order = np.lexsort((places[:, 0], owners))
    owners, (starts, sizes) = owners[order], places[order].astype(np.int64).T
    stops = starts + sizes
    gaps = starts[1:] - stops[:-1]
    # Bridging a small gap saves a request, for at most half as many bytes again.
    begins = np.ones(len(order), bool)
    begins[1:] = (gaps > sizes[1:] // 2) | (owners[1:] != owners[:-1])
    if has_high_latency and np.count_nonzero(begins) > _FEW_RUNS:
        _bridge(begins, gaps, min(int(sizes.sum()), _MOST_BRIDGED))
    begins[::longest] = True
    firsts, run_of = begins.nonzero()[0], begins.cumsum() - 1
    run_starts = starts[firsts]
    ranges = list(zip(run_starts.tolist(), np.maximum.reduceat(stops, firsts).tolist(), strict=True))
    spans = np.stack([run_of, starts - run_starts[run_of], stops - run_starts[run_of]])
    run_owners, bounds, first = owners[firsts].tolist(), np.append(firsts, len(order)), 0
    while first < len(firsts):
        stop = max(int(bounds.searchsorted(bounds[first] + length, "right")) - 1, first + 1)
        requests: dict[int, list[tuple[int, int]]] = {}
        for owner, span in zip(run_owners[first:stop], ranges[first:stop], strict=True):
            requests.setdefault(owner, []).append(span)
        members = slice(bounds[first], bounds[stop])
        spans[0, members] -= first
        yield RangeBatch(order[members], list(requests.items()), spans[:, members].tolist())
        first = stop


def _bridge(begins: Array, gaps: Array, spare: int) -> None:
    """Join the runs of one shard across their smallest gaps, as far as `spare` bytes allow."""
    breaks = begins[1:].nonzero()[0]
    breaks = breaks[gaps[breaks].argsort(kind="stable")]
    begins[1:][breaks[gaps[breaks].cumsum() <= spare]] = False
