"""The short cuts for one chunk of a direct store, where planning would take most of the time."""

from collections.abc import Sequence

from codecjar.engine.cache import Cache
from codecjar.engine.grid import Grid
from codecjar.engine.layout import Layout
from codecjar.engine.selection import Outer
from codecjar.engine.shard_reading import open_shard
from codecjar.errors import CodecError
from codecjar.pipeline.shard import ABSENT, Shard
from codecjar.spec import Array, BytesLike
from codecjar.stores.store_io import Changed, StoreIO


async def read_one_chunk(keys: StoreIO, layout: Layout, grid: Grid, selection: Outer, out: Array) -> bool:
    """Fill `out`, or return `False` if the selection is not a box within one chunk."""
    coordinates, inside, number = [], [], 0
    for axis, edge, key_edge in zip(selection.axes, grid.edges, grid.shard_shape, strict=True):
        if type(axis) is not range:
            return False
        chunk, offset = divmod(axis.start, edge)
        stop = axis[-1] - chunk * edge + 1
        if stop > edge:
            return False
        key, within = divmod(chunk, per_key := key_edge // edge)
        number = number * per_key + within
        coordinates.append(key)
        inside.append(slice(offset, stop, axis.step))
    name, view = grid.name(tuple(coordinates)), selection.with_all_axes(out)
    try:
        if layout.shard is None:
            (data,) = await keys.get([name])
        else:
            data = await _from_shard(keys, layout.shard, name, number)
        if data is None:
            view[...] = layout.fill.value
        elif view.shape == grid.edges:
            layout.chain.decode_into(data, view)
        else:
            view[...] = layout.chain.decode(data)[tuple(inside)]
    except Changed:
        return False
    except CodecError as error:
        error.key = name
        raise
    return True


async def write_one_chunk(
    keys: StoreIO, layout: Layout, grid: Grid, selection: Outer, values: Array, caches: Sequence[Cache]
) -> bool:
    """Store `values`, or return `False` if the selection is not the whole of one unsharded chunk."""
    coordinates = []
    for axis, edge in zip(selection.axes, grid.edges, strict=True):
        if type(axis) is not range or axis.step != 1 or len(axis) != edge or axis.start % edge:
            return False
        coordinates.append(axis.start // edge)
    name = grid.name(tuple(coordinates))
    stack = selection.with_all_axes(values).astype(layout.dtype, copy=False)[None]
    try:
        await keys.put([(name, layout.encode(stack, [None], lambda _: None, lambda _: name)[0])])
    finally:
        for cache in caches:
            cache.forget([name])
    return True


async def _from_shard(keys: StoreIO, shard: Shard, name: str, number: int) -> BytesLike | None:
    if (found := await open_shard(keys, shard, name)) is None:
        return None
    source, index = found
    offset, length = index[number].tolist()
    if offset == length == ABSENT:
        return None
    shard.check_range(offset, length, source.size)
    return (await source.read([(offset, offset + length)]))[0]
