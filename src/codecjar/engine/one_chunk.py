"""The short cuts for one chunk of a direct store, where planning would take most of the time."""

from collections.abc import Sequence

from codecjar.engine.cache import Cache
from codecjar.engine.grid import ChunkGrid
from codecjar.engine.layout import ChunkLayout
from codecjar.engine.selection import OrthogonalSelection
from codecjar.engine.shard_reading import open_shard
from codecjar.errors import CodecError
from codecjar.pipeline.shard import ABSENT_CHUNK, ShardFormat
from codecjar.spec import Array, BytesLike
from codecjar.stores.store_io import ObjectChangedError, StoreIO


async def read_one_chunk(
    keys: StoreIO, layout: ChunkLayout, grid: ChunkGrid, selection: OrthogonalSelection, out: Array
) -> bool:
    """Fill `out`, or return `False` if the selection is not a box within one chunk."""
    coordinates, inside, number = [], [], 0
    for axis, edge, key_edge in zip(selection.axes, grid.chunk_shape, grid.shard_shape, strict=True):
        if type(axis) is not range:
            return False
        chunk, offset = divmod(axis.start, edge)
        stop = axis[-1] - chunk * edge + 1
        if stop > edge:
            return False
        key, within = divmod(chunk, chunks_per_shard_axis := key_edge // edge)
        number = number * chunks_per_shard_axis + within
        coordinates.append(key)
        inside.append(slice(offset, stop, axis.step))
    name, view = grid.key_at(tuple(coordinates)), selection.with_all_axes(out)
    try:
        if layout.shard is None:
            (data,) = await keys.get([name])
        else:
            data = await _from_shard(keys, layout.shard, name, number)
        if data is None:
            view[...] = layout.fill.value
        elif view.shape == grid.chunk_shape:
            layout.chain.decode_into(data, view)
        else:
            view[...] = layout.chain.decode(data)[tuple(inside)]
    except ObjectChangedError:
        return False
    except CodecError as error:
        error.key = name
        raise
    return True


async def write_one_chunk(
    keys: StoreIO,
    layout: ChunkLayout,
    grid: ChunkGrid,
    selection: OrthogonalSelection,
    values: Array,
    caches: Sequence[Cache],
) -> bool:
    """Store `values`, or return `False` if the selection is not the whole of one unsharded chunk."""
    coordinates = []
    for axis, edge in zip(selection.axes, grid.chunk_shape, strict=True):
        if type(axis) is not range or axis.step != 1 or len(axis) != edge or axis.start % edge:
            return False
        coordinates.append(axis.start // edge)
    name = grid.key_at(tuple(coordinates))
    stack = selection.with_all_axes(values).astype(layout.dtype, copy=False)[None]
    try:
        await keys.put([(name, layout.encode(stack, [None], lambda _: None, lambda _: name)[0])])
    finally:
        for cache in caches:
            cache.invalidate([name])
    return True


async def _from_shard(keys: StoreIO, shard: ShardFormat, name: str, number: int) -> BytesLike | None:
    if (found := await open_shard(keys, shard, name)) is None:
        return None
    source, index = found
    offset, length = index[number].tolist()
    if offset == length == ABSENT_CHUNK:
        return None
    shard.check_byte_range(offset, length, source.size)
    return (await source.read([(offset, offset + length)]))[0]
