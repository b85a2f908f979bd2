"""Shortcuts for reading or writing one chunk of a direct store, where planning would take most of the time.

A direct store is one that the engine accesses without an event loop, such as a local directory or memory.

Each function returns `False` if it doesn't apply to the selection. The caller then takes the general path.
"""

from collections.abc import Sequence

from codecjar.engine.cache import Cache
from codecjar.engine.grid import ChunkGrid
from codecjar.engine.layout import ChunkLayout
from codecjar.engine.partial_reading import PartialRead
from codecjar.engine.regions import IndexedRegion
from codecjar.engine.selection import OrthogonalSelection
from codecjar.engine.shard_reading import open_shard
from codecjar.errors import CodecError
from codecjar.pipeline.shard import ABSENT_CHUNK, ShardFormat
from codecjar.spec import Array
from codecjar.stores.store_io import ObjectChangedError, RangeReader, StoreIO


async def read_one_chunk(
    store_io: StoreIO, layout: ChunkLayout, grid: ChunkGrid, selection: OrthogonalSelection, out: Array
) -> bool:
    """Fill `out` and return `True`, if the selection is a box within one chunk."""
    shard_coords, chunk_selection = [], []
    chunk_number = 0
    axes = zip(selection.axes, grid.chunk_shape, grid.shard_shape, strict=True)
    for axis, chunk_length, shard_length in axes:
        if type(axis) is not range:
            return False
        chunk_coord, start = divmod(axis.start, chunk_length)
        stop = axis[-1] - chunk_coord * chunk_length + 1
        if stop > chunk_length:
            return False
        chunks_per_shard = shard_length // chunk_length
        shard_coord, coord_in_shard = divmod(chunk_coord, chunks_per_shard)
        chunk_number = chunk_number * chunks_per_shard + coord_in_shard
        shard_coords.append(shard_coord)
        chunk_selection.append(slice(start, stop, axis.step))

    key = grid.key_at(tuple(shard_coords))
    view = selection.with_all_axes(out)
    in_chunk = tuple(chunk_selection)
    try:
        partial_read = None
        decoder = layout.range_decoder
        if decoder is not None and (decoder.is_uncompressed or not _covers_chunk(grid, selection)):
            partial_read = PartialRead.plan(layout, [IndexedRegion(0, in_chunk, (...,), view)])
        encoded = None
        if layout.shard is not None:
            if (located := await _locate_in_shard(store_io, layout.shard, key, chunk_number)) is not None:
                reader, offset, length = located
                if partial_read is not None:
                    await partial_read.from_shard(store_io, reader, offset, length)
                    return True
                (encoded,) = await reader.read([(offset, offset + length)])
        elif partial_read is None:
            (encoded,) = await store_io.get([key])
        elif await partial_read.from_object(store_io, key):
            return True
        if encoded is None:
            view[...] = layout.fill.value
        elif view.shape == grid.chunk_shape:
            layout.chain.decode_into(encoded, view)
        else:
            view[...] = layout.chain.decode(encoded)[in_chunk]
    except ObjectChangedError:  # the general path knows how to try again
        return False
    except CodecError as error:
        error.key = key
        raise
    return True


async def write_one_chunk(
    store_io: StoreIO,
    layout: ChunkLayout,
    grid: ChunkGrid,
    selection: OrthogonalSelection,
    values: Array,
    caches: Sequence[Cache],
) -> bool:
    """Store `values` and return `True`, if the selection is exactly one chunk. The array has no shards."""
    chunk_coords = []
    for axis, chunk_length in zip(selection.axes, grid.chunk_shape, strict=True):
        if type(axis) is not range or axis.step != 1:
            return False
        if len(axis) != chunk_length or axis.start % chunk_length:
            return False
        chunk_coords.append(axis.start // chunk_length)

    key = grid.key_at(tuple(chunk_coords))
    stack = selection.with_all_axes(values).astype(layout.dtype, copy=False)[None]
    try:
        (encoded,) = layout.encode(stack, old_chunks=[None], extent_of=lambda _: None, key_of=lambda _: key)
        await store_io.put([(key, encoded)])
    finally:
        for cache in caches:
            cache.invalidate([key])
    return True


def _covers_chunk(grid: ChunkGrid, selection: OrthogonalSelection) -> bool:
    """Say whether a box within one chunk selects all of the chunk that lies inside the array."""
    return all(
        len(axis) == min(chunk_length, length - axis[0] // chunk_length * chunk_length)
        for axis, chunk_length, length in zip(selection.axes, grid.chunk_shape, grid.shape, strict=True)
    )


async def _locate_in_shard(
    store_io: StoreIO, shard: ShardFormat, key: str, chunk_number: int
) -> tuple[RangeReader, int, int] | None:
    """Return the open shard, and a chunk's offset and length in it. `None` if either isn't stored."""
    opened = await open_shard(store_io, shard, key)
    if opened is None:
        return None
    reader, index = opened
    offset, length = index[chunk_number].tolist()
    if offset == length == ABSENT_CHUNK:
        return None
    shard.check_byte_range(offset, length, reader.size)
    return reader, offset, length
