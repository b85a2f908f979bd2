"""Reading a shard's index and its encoded chunks from a store, for both the engine and the tools.

A decoded index is an array of shape `(chunks, 2)`, with the offset and length of each chunk by its number.
"""

from functools import partial

import numpy as np

from codecjar.engine.byte_ranges import plan_range_batches
from codecjar.errors import add_key_to_errors
from codecjar.pipeline.shard import ShardFormat
from codecjar.spec import Array, BytesLike
from codecjar.stores.store_io import ObjectChangedError, RangeReader, StoreIO


async def open_shard(
    store_io: StoreIO, shard: ShardFormat, key: str, *, whole: bool = False
) -> tuple[RangeReader, Array] | None:
    """Open a shard and decode its index. With `whole`, fetch the entire shard in one request.

    Returns:
        A reader for the shard's bytes, and the index, whose entries the caller must still check. The result
        is `None` if the shard doesn't exist.
    """
    open_object = store_io.open_whole if whole else store_io.open
    opened = await open_object(key, shard.index_size, at_start=shard.index_at_start)
    if opened is None:
        return None
    reader, encoded_index = opened
    cost = 0 if shard.index.is_built_in_only else None  # a third-party codec may take any time
    with add_key_to_errors(key):
        return reader, await store_io.compute(partial(shard.read_index, encoded_index), cost)


async def read_checked_index(store_io: StoreIO, shard: ShardFormat, key: str) -> Array:
    """Return a shard's index with every entry checked. If the shard is missing, all chunks are absent."""
    opened = await open_shard(store_io, shard, key)
    if opened is None:
        return shard.empty_index()
    reader, index = opened
    with add_key_to_errors(key):
        return shard.check_byte_ranges(index, reader.size)


async def read_ranges(store_io: StoreIO, key: str, byte_ranges: Array) -> list[BytesLike]:
    """Return parts of a stored object, such as chunks of a shard, given as rows of offset and length.

    Raises:
        ObjectChangedError: The object has been deleted, or is now too short for the ranges.
    """
    opened = await store_io.open(key, 1, at_start=False)  # opening always reads, so ask for just one byte
    if opened is None:
        raise ObjectChangedError(try_ranges=True)
    reader, _ = opened
    count = len(byte_ranges)
    batches = plan_range_batches(
        np.zeros(count, np.intp),
        byte_ranges,
        batch_length=count,
        max_run_length=count,
        has_high_latency=False,
    )
    parts: dict[int, BytesLike] = {}
    for batch in batches:
        ((_, ranges),) = batch.requests
        replies = await reader.read(ranges)
        if list(map(len, replies)) != [stop - start for start, stop in ranges]:
            raise ObjectChangedError(try_ranges=True)
        parts.update(zip(batch.chunk_indices.tolist(), batch.split_replies(replies, None), strict=True))
    return [parts[position] for position in range(count)]
