"""Reading a shard's index and its encoded chunks from a store, for the engine and the tools alike."""

from functools import partial

import numpy as np

from codecjar.engine.byte_ranges import plan_range_batches
from codecjar.errors import add_key_to_errors
from codecjar.pipeline.shard import ShardFormat
from codecjar.spec import Array, BytesLike
from codecjar.stores.store_io import ObjectChangedError, RangeReader, StoreIO


async def open_shard(
    keys: StoreIO, shard: ShardFormat, name: str, *, whole: bool = False
) -> tuple[RangeReader, Array] | None:
    """Open a shard and decode its index, whose entries are not checked yet. `None` if there is no shard.

    With `whole`, one request fetches all of it.
    """
    opening = keys.open_whole if whole else keys.open
    if (found := await opening(name, shard.index_size, at_start=shard.index_at_start)) is None:
        return None
    source, data = found
    with add_key_to_errors(name):
        return source, await keys.compute(
            partial(shard.read_index, data), 0 if shard.index.is_native else None
        )


async def read_checked_index(keys: StoreIO, shard: ShardFormat, name: str) -> Array:
    """Return a shard's index with every entry checked. A missing shard has an empty one."""
    if (found := await open_shard(keys, shard, name)) is None:
        return shard.empty_index()
    source, index = found
    with add_key_to_errors(name):
        return shard.check_byte_ranges(index, source.size)


async def read_ranges(keys: StoreIO, name: str, byte_ranges: Array) -> list[BytesLike]:
    """Return the parts of a key at these offsets and lengths, such as chunks of a shard.

    Raises:
        ObjectChangedError: The key has gone, or no longer holds them.
    """
    if (found := await keys.open(name, 1, at_start=False)) is None:
        raise ObjectChangedError(try_ranges=True)
    count, chunks = len(byte_ranges), dict[int, BytesLike]()
    for load in plan_range_batches(
        np.zeros(count, np.intp), byte_ranges, count, count, has_high_latency=False
    ):
        ((_, ranges),) = load.requests
        replies = await found[0].read(ranges)
        if list(map(len, replies)) != [stop - start for start, stop in ranges]:
            raise ObjectChangedError(try_ranges=True)
        chunks.update(zip(load.chunk_indices.tolist(), load.split_replies(replies, None), strict=True))
    return [chunks[position] for position in range(count)]
