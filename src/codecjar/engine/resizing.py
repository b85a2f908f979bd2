"""`Resizer`: resizing an array, appending to it, and updating its attributes.

Unlike zarr, these operations start from the metadata in the store, so they don't undo what other handles have
changed. They also ensure that, after an array has grown, its new elements read as the fill value:

- Shrinking deletes the stored objects beyond the new shape, and resets the cut-off part of edge chunks.
- Growing first checks the padding of the edge chunks, which may not be the fill value (see
  `ChunkLayout.would_expose_padding`).

A "stored object" is a shard, or without sharding a chunk, and `shard_shape` is its shape in both cases. Its
"extent" is the shape of its part that lies inside the array, and the rest of it is padding.
"""

import itertools
import json
import math
import operator
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import TypeAlias, cast

import numpy as np
import zarr

from codecjar import _zarr_compat as compat
from codecjar._backports import batched, ceil_div
from codecjar._types import JSONObject
from codecjar.engine.access import ArrayIO
from codecjar.engine.layout import ChunkLayout
from codecjar.engine.selection import Axis, OrthogonalSelection
from codecjar.errors import CorruptDataError, DataLossError, add_key_to_errors
from codecjar.spec import Array, BytesLike, Shape
from codecjar.stores.store_io import Payload, StoreIO, payload_to_bytes

_Position: TypeAlias = tuple[int, ...]
"""The coordinates of a stored object in the array's grid of stored objects."""

_MAX_KEYS_WITHOUT_LISTING = 1000
"""If a resize affects more keys than this, it tries listing the store, as few of the keys may exist."""
_MAX_LISTING_LIMIT = 1 << 62
"""Keeps the limit for a listing within a 64-bit integer, however large the grid is."""
_DELETES_PER_BATCH = 64
_ASSUMED_CHUNKS_PER_OBJECT = 1 << 10
"""A generous guess, for estimating the work of rewriting a stored object."""


class Resizer:
    """Carries out one change to an array's metadata. Run its coroutines under `StoreIO.with_metadata_lock`.

    Args:
        array_io: The array as its handle knows it, which may be out of date.
        store_io: The array's store.
        set_handle_shape: Changes the handle's shape in memory, and returns the handle's new `ArrayIO`.
    """

    def __init__(
        self, array_io: ArrayIO, store_io: StoreIO, set_handle_shape: Callable[[Shape], ArrayIO]
    ) -> None:
        self._array_io = array_io
        self._store_io = store_io
        self._set_handle_shape = set_handle_shape
        self._metadata_key = array_io.prefix + array_io.state.metadata.shape_key
        self._document: JSONObject = {}

    async def resize(self, shape: Shape, *, clear: bool) -> None:
        """Give the array a new shape. With `clear`, erase the elements that are cut off."""
        handle_shape = self._array_io.shape
        stored_shape = await self._refresh_shape()
        # Only elements beyond `kept_shape` are erased. It exceeds `shape` where another handle has added
        # elements that the caller knows nothing about, along an axis that the caller doesn't mean to shorten.
        kept_shape = tuple(
            new_length if new_length < handle_length else max(new_length, stored_length)
            for new_length, handle_length, stored_length in zip(
                shape, handle_shape, stored_shape, strict=True
            )
        )
        await self._repair_padding(shape)
        errors = await self._clear_beyond(kept_shape) if clear else []
        await self._save_shape(shape)
        if errors:
            warnings.warn(
                f"the elements beyond the new shape could not be erased from {len(errors)} of the chunks or "
                f"shards, and will show if the array grows again: {errors[0]}",
                RuntimeWarning,
                stacklevel=1,
            )

    async def append(self, values: Array, axis: int) -> Shape:
        """Append values along a non-negative axis, and return the new shape. On failure, try to undo it."""
        old_shape = await self._refresh_shape()
        other_lengths = old_shape[:axis] + old_shape[axis + 1 :]
        if other_lengths != values.shape[:axis] + values.shape[axis + 1 :] or values.ndim != len(old_shape):
            raise ValueError(
                f"shape of data to append is not compatible with the array: {values.shape} and {old_shape} "
                f"must match on every axis but {axis}"
            )
        new_shape = (*old_shape[:axis], old_shape[axis] + values.shape[axis], *old_shape[axis + 1 :])
        region: list[Axis] = [range(length) for length in new_shape]
        region[axis] = range(old_shape[axis], new_shape[axis])
        try:
            # Save the shape first, so that a writer with the old shape can see that edge chunks have grown.
            await self._save_shape(new_shape)
            await self._array_io.write(self._store_io, OrthogonalSelection(region, values.shape), values)
        except BaseException:
            # After an error, a remote `StoreIO` refuses further requests, so the undoing needs a new one.
            self._store_io = self._array_io.get_store_io(writing=True)
            with suppress(Exception):
                if await self._refresh_shape() == new_shape:
                    await self._clear_beyond(old_shape)
                    await self._save_shape(old_shape)
            raise
        return new_shape

    async def update_attributes(self, new_attributes: JSONObject) -> None:
        """Store the handle's attributes, updated with these.

        zarr's own method would also store the handle's shape, which may be out of date.
        """
        await self._read_document()
        array_io = self._array_io
        attributes = array_io.metadata.attributes
        metadata = array_io.state.metadata
        document = metadata.attributes_document(self._document, attributes | new_attributes)
        await self._store_io.put_metadata(array_io.prefix + metadata.attributes_key, _to_json(document))
        attributes.update(new_attributes)

    async def _read_document(self) -> None:
        """Read the metadata document that holds the array's shape into `_document`."""
        (data,) = await self._store_io.get([self._metadata_key])
        if not data:  # the array exists only in consolidated metadata
            documents = self._array_io.metadata.to_buffer_dict(compat.CPU_BUFFER_PROTOTYPE)
            data = compat.from_buffer(documents[self._array_io.state.metadata.shape_key])
        self._document = json.loads(bytes(data))

    async def _refresh_shape(self) -> Shape:
        """Give the handle the shape that is in the store, and return that shape."""
        await self._read_document()
        shape = tuple(map(int, cast("list[int]", self._document["shape"])))
        if len(shape) != len(self._array_io.shape):
            raise ValueError(f"this array has been replaced by one of shape {shape}: open it again")
        self._update_handle(shape)
        return shape

    async def _save_shape(self, shape: Shape) -> None:
        """Store a new shape, and keep the rest of the document, which other handles or tools may have set."""
        document = self._document | {"shape": list(shape)}
        await self._store_io.put_metadata(self._metadata_key, _to_json(document))
        self._update_handle(shape)

    def _update_handle(self, shape: Shape) -> None:
        if shape != self._array_io.shape:
            self._array_io = self._set_handle_shape(shape)

    async def _repair_padding(self, new_shape: Shape) -> None:
        """Before the array grows, put the fill value in any padding that would show other values.

        Raises:
            DataLossError: The codecs cannot store the fill value there.
        """
        array_io, store_io = self._array_io, self._store_io
        old_shape = array_io.shape
        layout, _ = await array_io.layout(store_io, writing=True)
        # Of the new elements, only those in the padding of the old edge chunks can be stored already.
        padded_shape = tuple(
            min(new_length, ceil_div(old_length, chunk_length) * chunk_length)
            for old_length, new_length, chunk_length in zip(
                old_shape, new_shape, layout.chunk_shape, strict=True
            )
        )
        exposes_nothing = 0 in padded_shape or all(map(operator.le, padded_shape, old_shape))
        if layout.can_store_any_padding or exposes_nothing:
            return

        async def repair(position: _Position) -> None:
            key = array_io.key_at(position)
            old_extent = _object_extent(old_shape, array_io.shard_shape, position)
            new_extent = _object_extent(padded_shape, array_io.shard_shape, position)
            (data,) = await store_io.get([key])
            cost = layout.codec_cost(_ASSUMED_CHUNKS_PER_OBJECT)
            check = partial(_exposes_padding, layout, key, old_extent, new_extent, data)
            if await store_io.compute(check, cost):
                may_delete = array_io.store.supports_deletes
                repad = partial(_repad_object, layout, key, old_extent, new_extent, may_delete=may_delete)
                await store_io.update(key, repad, cost)

        common_shape = tuple(map(min, old_shape, padded_shape))
        await store_io.for_each(repair, await self._find_objects_between(common_shape, padded_shape))

    async def _clear_beyond(self, shape: Shape) -> list[Exception]:
        """Delete the stored objects outside `shape`, and reset what lies beyond it in those on its edge.

        Returns:
            The error of each edge object that could not be decoded or encoded, and so was left as it is.
        """
        array_io, store_io = self._array_io, self._store_io
        errors: list[Exception] = []
        if all(new >= old for new, old in zip(shape, array_io.shape, strict=True)) or 0 in array_io.shape:
            return errors
        layout, _ = await array_io.layout(store_io, writing=True)

        async def clear(positions: list[_Position]) -> None:
            extents = {
                array_io.key_at(position): _object_extent(shape, array_io.shard_shape, position)
                for position in positions
            }
            await store_io.put([(key, None) for key, extent in extents.items() if min(extent) <= 0])
            for key, extent in extents.items():
                if min(extent) > 0:
                    may_delete = array_io.store.supports_deletes
                    trim = partial(_trim_object, layout, key, extent, may_delete=may_delete)
                    try:
                        await store_io.update(key, trim, layout.codec_cost(_ASSUMED_CHUNKS_PER_OBJECT))
                    except (DataLossError, CorruptDataError) as error:
                        errors.append(error)

        affected = await self._find_objects_between(shape, array_io.shape)
        batch_length = _DELETES_PER_BATCH if store_io.is_direct else 1
        try:
            await store_io.for_each(clear, batched(affected, batch_length))
        finally:
            for cache in array_io.state.caches:
                cache.invalidate()
        return errors

    async def _find_objects_between(self, inner_shape: Shape, outer_shape: Shape) -> Iterator[_Position]:
        """Find the stored objects with elements that are inside `outer_shape` but outside `inner_shape`.

        If there are many and the store can be listed quickly, those that don't exist are left out.
        """
        array_io = self._array_io
        # The objects wanted are those in a grid of `outer_counts`, but not in its corner of `inner_counts`.
        outer_counts, inner_counts = [], []
        for outer, inner, shard_length in zip(outer_shape, inner_shape, array_io.shard_shape, strict=True):
            outer_count = ceil_div(outer, shard_length)
            outer_counts.append(outer_count)
            inner_counts.append(outer_count if inner >= outer else inner // shard_length)
        count = math.prod(outer_counts) - math.prod(inner_counts)

        listed_keys = None
        if count > _MAX_KEYS_WITHOUT_LISTING:
            listed_keys = await self._store_io.list_keys(array_io.prefix, min(count, _MAX_LISTING_LIMIT))
        if listed_keys is None:
            return _positions_outside_corner(outer_counts, inner_counts)

        ndim = len(inner_shape)
        # The last numbers in a key are its position, provided that `key_at` gives the same key again.
        candidates = ((key, tuple(map(int, re.findall("[0-9]+", key)[-ndim:]))) for key in listed_keys)
        return (
            position
            for key, position in candidates
            if len(position) == ndim
            and array_io.key_at(position) == key
            and any(map(operator.ge, position, inner_counts))
            and all(map(operator.lt, position, outer_counts))
        )


def _to_json(document: Mapping[str, object]) -> bytes:
    return json.dumps(document, indent=zarr.config.get("json_indent")).encode()


def _positions_outside_corner(grid_shape: list[int], corner_shape: list[int]) -> Iterator[_Position]:
    """Yield each position of a grid that lies outside the box of `corner_shape` at the grid's origin."""
    for axis in range(len(grid_shape)):
        # These are the positions for which `axis` is the first axis on which they are outside the corner.
        ranges = [
            *map(range, corner_shape[:axis]),
            range(corner_shape[axis], grid_shape[axis]),
            *map(range, grid_shape[axis + 1 :]),
        ]
        if all(ranges):  # `product` would expand the other ranges in memory, even if one range is empty
            yield from itertools.product(*ranges)


def _object_extent(shape: Shape, object_shape: Shape, position: _Position) -> Shape:
    """Return a stored object's extent in an array of `shape`. A length of 0 or less means it is outside."""
    return tuple(
        min(object_length, length - index * object_length)
        for length, object_length, index in zip(shape, object_shape, position, strict=True)
    )


def _exposes_padding(
    layout: ChunkLayout, key: str, old_extent: Shape, new_extent: Shape, data: BytesLike | None
) -> bool:
    """Say whether growing a stored object's extent would reveal padding other than the fill value."""
    if data is None:
        return False
    with add_key_to_errors(key):
        encoded_chunks = {0: data} if layout.shard is None else layout.shard.split(data)
        chunk_numbers = np.fromiter(encoded_chunks, np.intp, len(encoded_chunks))
        old_extents = layout.chunk_extents(old_extent, chunk_numbers).tolist()
        new_extents = layout.chunk_extents(new_extent, chunk_numbers).tolist()
        for encoded, old, new in zip(encoded_chunks.values(), old_extents, new_extents, strict=True):
            is_growing_edge_chunk = min(old) > 0 and any(map(operator.gt, new, old))
            if is_growing_edge_chunk and layout.would_expose_padding(encoded, old, new):
                return True
    return False


def _repad_object(
    layout: ChunkLayout,
    key: str,
    old_extent: Shape,
    new_extent: Shape,
    data: BytesLike | None,
    *,
    may_delete: bool,
) -> Payload | None:
    """Like `_trim_object`, but raise `DataLossError` unless the padding then really is the fill value."""
    with suppress(DataLossError):
        payload = _trim_object(layout, key, old_extent, data, may_delete=may_delete)
        new_data = None if payload is None else payload_to_bytes(payload)
        if not _exposes_padding(layout, key, old_extent, new_extent, new_data):
            return payload
    raise DataLossError(
        f"this array cannot grow by resize: its codecs cannot store its fill value, {layout.fill.value!s}, "
        "beside the values at its edge, so the new elements would show other values. Convert it to other "
        "codecs first",
        key=key,
    )


def _trim_object(
    layout: ChunkLayout, key: str, extent: Shape, data: BytesLike | None, *, may_delete: bool
) -> Payload | None:
    """Return a stored object's bytes with the fill value in every element beyond `extent`.

    If nothing but the fill value remains and `may_delete` is true, return `None`, which deletes the object.
    """
    if data is None:
        return None
    shard = layout.shard
    if shard is None:
        trimmed = _trim_chunk(layout, key, extent, data)
        if trimmed is None and not may_delete:
            return layout.chain.encode(np.array(layout.fill_value_chunks(1)[0]))
        return trimmed

    with add_key_to_errors(key):
        parsed = shard.parse(data)
    chunk_numbers = parsed.stored_chunk_numbers()
    extents = layout.chunk_extents(extent, chunk_numbers)
    is_cut = (extents < layout.chunk_shape).any(axis=1)
    cut_numbers = chunk_numbers[is_cut]
    trimmed_chunks = [
        _trim_chunk(layout, key, tuple(chunk_extent), parsed.get_chunk(number)) if min(chunk_extent) else None
        for number, chunk_extent in zip(cut_numbers.tolist(), extents[is_cut].tolist(), strict=True)
    ]
    return shard.rewrite(parsed, cut_numbers, trimmed_chunks, keep_if_empty=not may_delete) or None


def _trim_chunk(layout: ChunkLayout, key: str, extent: Shape, encoded: BytesLike | None) -> BytesLike | None:
    """Encode a stored chunk again with the fill value beyond `extent`. `None` if it need not be stored."""
    assert encoded is not None
    stack = np.array(layout.fill_value_chunks(1), layout.dtype)
    kept_region = tuple(map(slice, (1, *extent)))  # the first axis is the stack's, of length 1
    stack[kept_region] = layout.decode([encoded], lambda _: key)[kept_region]
    # Give no extent. Otherwise, if the codecs refused the fill value, `encode` would pad with other values.
    return layout.encode(stack, old_chunks=[encoded], extent_of=lambda _: None, key_of=lambda _: key)[0]
