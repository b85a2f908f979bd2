"""Reading a shard's index and its encoded chunks from a store, for the engine and the tools alike."""

from functools import partial

import numpy as np

from codecjar.engine.byte_ranges import loads
from codecjar.errors import in_chunk
from codecjar.pipeline.shard import Shard
from codecjar.spec import Array, BytesLike
from codecjar.stores.store_io import Changed, Opened, StoreIO


async def open_shard(
    keys: StoreIO, shard: Shard, name: str, *, whole: bool = False
) -> tuple[Opened, Array] | None:
    """Open a shard and decode its index, whose entries are not checked yet. `None` if there is no shard.

    With `whole`, one request fetches all of it.
    """
    opening = keys.open_whole if whole else keys.open
    if (found := await opening(name, shard.index_size, at_start=shard.index_at_start)) is None:
        return None
    source, data = found
    with in_chunk(name):
        return source, await keys.compute(
            partial(shard.read_index, data), 0 if shard.index.is_native else None
        )


async def read_checked_index(keys: StoreIO, shard: Shard, name: str) -> Array:
    """Return a shard's index with every entry checked. A missing shard has an empty one."""
    if (found := await open_shard(keys, shard, name)) is None:
        return shard.empty_index()
    source, index = found
    with in_chunk(name):
        return shard.checked(index, source.size)


async def read_ranges(keys: StoreIO, name: str, byte_ranges: Array) -> list[BytesLike]:
    """Return the parts of a key at these offsets and lengths, such as chunks of a shard.

    Raises:
        Changed: The key has gone, or no longer holds them.
    """
    if (found := await keys.open(name, 1, at_start=False)) is None:
        raise Changed(try_ranges=True)
    count, chunks = len(byte_ranges), dict[int, BytesLike]()
    for load in loads(np.zeros(count, np.intp), byte_ranges, count, count, has_high_latency=False):
        ((_, ranges),) = load.requests
        replies = await found[0].read(ranges)
        if list(map(len, replies)) != [stop - start for start, stop in ranges]:
            raise Changed(try_ranges=True)
        chunks.update(zip(load.members.tolist(), load.pieces(replies, None), strict=True))
    return [chunks[position] for position in range(count)]
