"""Changing an array's stored shape, and with it what its chunks hold."""

import itertools
import json
import math
import operator
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import zarr

from codecjar import _zarr_compat as compat
from codecjar._backports import batched
from codecjar.engine.access import ArrayIO
from codecjar.engine.layout import ChunkLayout
from codecjar.engine.selection import OrthogonalSelection
from codecjar.errors import CorruptDataError, DataLossError, add_key_to_errors
from codecjar.spec import Array, BytesLike, Shape
from codecjar.stores.store_io import Payload, StoreIO, payload_to_bytes

_FEW_KEYS = 1000
_DELETES_A_BATCH = 64


class Resizer:
    """One call's change of shape. Its routines must run under `StoreIO.with_metadata_lock`.

    Args:
        access: The array as its handle knows it, which may be out of date.
        get_store_io: Its store.
        adopt: Gives the handle a shape, and returns its new `ArrayIO`.
    """

    def __init__(self, access: ArrayIO, keys: StoreIO, adopt: Callable[[Shape], ArrayIO]) -> None:
        self._access, self._keys, self._adopt = access, keys, adopt
        self._key = access.prefix + access.facts.metadata.shape_key
        self._document: dict[str, Any] = {}

    async def _read_document(self) -> None:
        (data,) = await self._keys.get([self._key])
        if not data:  # only consolidated metadata knows of the array
            documents = self._access.metadata.to_buffer_dict(compat.CPU_BUFFER_PROTOTYPE)
            data = compat.from_buffer(documents[self._access.facts.metadata.shape_key])
        self._document = json.loads(bytes(data))

    async def _catch_up(self) -> Shape:
        """Take on the stored shape, and return it."""
        await self._read_document()
        shape = tuple(map(int, self._document["shape"]))
        if len(shape) != len(self._access.shape):
            raise ValueError(f"this array has been replaced by one of shape {shape}: open it again")
        self._become(shape)
        return shape

    async def resize(self, shape: Shape, *, clear: bool) -> None:
        known, stored = self._access.shape, await self._catch_up()
        # Cells that the caller knew nothing of are cleared only along an axis that it means to shorten.
        kept = tuple(
            new if new < old else max(new, n) for new, old, n in zip(shape, known, stored, strict=True)
        )
        await self._pad_with_fill_value(shape)
        uncleared = await self._clear_beyond(kept) if clear else []
        await self._save(shape)
        if uncleared:
            warnings.warn(
                f"the cells beyond the new shape stay in {len(uncleared)} of the chunks or shards, and will "
                f"show if the array grows again: {uncleared[0]}",
                RuntimeWarning,
                stacklevel=1,
            )

    async def append(self, values: Array, axis: int) -> Shape:
        old = await self._catch_up()
        others, given = (shape[:axis] + shape[axis + 1 :] for shape in (old, values.shape))
        if others != given or values.ndim != len(old):
            raise ValueError(
                f"shape of data to append is not compatible with the array: {values.shape} and {old} must "
                f"match on every axis but {axis}"
            )
        shape = (*old[:axis], old[axis] + values.shape[axis], *old[axis + 1 :])
        region = [range(n) if at != axis else range(old[at], n) for at, n in enumerate(shape)]
        try:
            await self._save(shape)  # first, so that a writer with the old shape learns of the new cells
            await self._access.write(self._keys, OrthogonalSelection(list(region), values.shape), values)
        except BaseException:
            self._keys = self._access.get_store_io(writing=True)  # an error has stopped the others
            with suppress(Exception):
                if await self._catch_up() == shape:
                    await self._clear_beyond(old)
                    await self._save(old)
            raise
        return shape

    async def update_attributes(self, new: dict[str, Any]) -> None:
        """Store the handle's attributes with these. zarr would store the handle's old shape too."""
        await self._read_document()
        access = self._access
        attributes = access.metadata.attributes
        metadata = access.facts.metadata
        text = _as_json(metadata.attributes_document(self._document, attributes | new))
        await self._keys.put_metadata(access.prefix + metadata.attributes_key, text)
        attributes.update(new)

    def _become(self, shape: Shape) -> None:
        if shape != self._access.shape:
            self._access = self._adopt(shape)

    async def _save(self, shape: Shape) -> None:
        """Change nothing else: another handle may have set attributes, or another tool fields of its own."""
        await self._keys.put_metadata(self._key, _as_json(self._document | {"shape": list(shape)}))
        self._become(shape)

    async def _pad_with_fill_value(self, shape: Shape) -> None:
        """Before growing, mend the chunks on the edge that are padded with other values, or raise."""
        access, keys = self._access, self._keys
        layout, _ = await access.layout(keys, writing=True)
        axes = zip(access.shape, shape, layout.chunk_shape, strict=True)
        # Only the rest of the chunks on the old edge can be stored already.
        reach = tuple(min(new, -(-old // edge) * edge) for old, new, edge in axes)
        if layout.can_store_any_padding or 0 in reach or all(map(operator.le, reach, access.shape)):
            return

        async def check(at: Shape) -> None:
            key = access.key_at(at)
            old, new = (_extent(each, access.shard_shape, at) for each in (access.shape, reach))
            data, work = (await keys.get([key]))[0], layout.codec_cost(1 << 10)
            if await keys.compute(partial(_shows_padding, layout, key, old, new, data), work):
                await keys.update(
                    key, partial(_repadded, layout, key, old, new, access.store.supports_deletes), work
                )

        await keys.for_each(check, await self._keys_between(tuple(map(min, access.shape, reach)), reach))

    async def _clear_beyond(self, shape: Shape) -> list[Exception]:
        """Delete the keys outside a shape, and fill the rest of those on its edge. Return what hindered."""
        access, keys, errors = self._access, self._keys, list[Exception]()
        if all(new >= old for new, old in zip(shape, access.shape, strict=True)) or 0 in access.shape:
            return errors
        layout, _ = await access.layout(keys, writing=True)

        async def clear(batch: list[Shape]) -> None:
            extents = {access.key_at(at): _extent(shape, access.shard_shape, at) for at in batch}
            await keys.put([(key, None) for key, extent in extents.items() if min(extent) <= 0])
            for key, extent in extents.items():
                if min(extent) > 0:
                    try:
                        await keys.update(
                            key,
                            partial(_cut, layout, key, extent, access.store.supports_deletes),
                            layout.codec_cost(1 << 10),
                        )
                    except (DataLossError, CorruptDataError) as error:
                        errors.append(error)

        affected = await self._keys_between(shape, access.shape)
        length = _DELETES_A_BATCH if keys.is_direct else 1
        try:
            await keys.for_each(clear, batched(affected, length))
        finally:
            for cache in access.facts.caches:
                cache.invalidate()
        return errors

    async def _keys_between(self, shape: Shape, larger: Shape) -> Iterator[Shape]:
        """Find the keys with cells in only the larger shape, by the grid or a listing if that is shorter."""
        access = self._access
        axes = list(zip(larger, shape, access.shard_shape, strict=True))
        counts = [-(-old // edge) for old, _, edge in axes]
        whole = [-(-old // edge) if new >= old else new // edge for old, new, edge in axes]
        count = math.prod(counts) - math.prod(whole)
        stored = await self._keys.list_keys(access.prefix, min(count, 1 << 62)) if count > _FEW_KEYS else None
        if stored is None:
            return itertools.chain.from_iterable(
                _product([*map(range, whole[:axis]), range(whole[axis], n), *map(range, counts[axis + 1 :])])
                for axis, n in enumerate(counts)
            )
        found = ((key, tuple(map(int, re.findall("[0-9]+", key)[-len(shape) :]))) for key in stored)
        return (
            at
            for key, at in found
            if len(at) == len(shape)
            and access.key_at(at) == key
            and any(map(int.__ge__, at, whole))
            and all(map(int.__lt__, at, counts))
        )


def _as_json(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=zarr.config.get("json_indent")).encode()


def _product(ranges: list[range]) -> Iterator[Shape]:
    return itertools.product(*ranges) if all(ranges) else iter(())  # which would list the others first


def _extent(shape: Shape, edges: Shape, at: Shape) -> Shape:
    return tuple(min(edge, n - i * edge) for n, edge, i in zip(shape, edges, at, strict=True))


def _shows_padding(layout: ChunkLayout, key: str, old: Shape, new: Shape, data: BytesLike | None) -> bool:
    """`old` and `new` are the parts of the key that lie inside the array now, and after it has grown."""
    if data is None:
        return False
    with add_key_to_errors(key):
        pieces = {0: data} if layout.shard is None else layout.shard.split(data)
        numbers = np.fromiter(pieces, np.intp, len(pieces))
        extents = (layout.chunk_extents(each, numbers).tolist() for each in (old, new))
        return any(
            min(inside)
            and any(map(operator.gt, shown, inside))
            and layout.would_expose_padding(piece, inside, shown)
            for piece, inside, shown in zip(pieces.values(), *extents, strict=True)
        )


def _repadded(
    layout: ChunkLayout, key: str, old: Shape, new: Shape, may_go: bool, data: BytesLike | None
) -> Payload | None:
    with suppress(DataLossError):
        mended = _cut(layout, key, old, may_go, data)
        if not _shows_padding(layout, key, old, new, None if mended is None else payload_to_bytes(mended)):
            return mended
    raise DataLossError(
        f"this array cannot grow by resize: its codecs cannot store its fill value, {layout.fill.value!s}, "
        "beside the values at its edge, so the new elements would show other values. Convert it to other "
        "codecs first",
        key=key,
    )


def _cut(layout: ChunkLayout, key: str, extent: Shape, may_go: bool, old: BytesLike | None) -> Payload | None:
    """Return a key's bytes with the fill value in every cell beyond `extent`."""
    if old is None:
        return None
    if (shard := layout.shard) is None:
        data = _cut_chunk(layout, key, extent, old)
        return (
            data
            if data is not None or may_go
            else layout.chain.encode(np.array(layout.fill_value_chunks(1)[0]))
        )
    with add_key_to_errors(key):
        stored = shard.parse(old)
    numbers = stored.stored_chunk_numbers()
    extents = layout.chunk_extents(extent, numbers)
    is_cut = (extents < layout.chunk_shape).any(axis=1)
    pieces = [
        _cut_chunk(layout, key, tuple(inside), stored.get_chunk(number)) if min(inside) else None
        for number, inside in zip(numbers[is_cut].tolist(), extents[is_cut].tolist(), strict=True)
    ]
    return shard.rewrite(stored, numbers[is_cut], pieces, keep_if_empty=not may_go) or None


def _cut_chunk(layout: ChunkLayout, key: str, extent: Shape, old: BytesLike | None) -> BytesLike | None:
    assert old is not None
    stack = np.array(layout.fill_value_chunks(1), layout.dtype)
    inside = tuple(map(slice, (1, *extent)))
    stack[inside] = layout.decode([old], lambda _: key)[inside]
    return layout.encode(stack, [old], lambda _: None, lambda _: key)[0]
