"""The one routine that writes: gather a batch's values into a stack of chunks, encode that, and store it."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from codecjar._threads import raise_if_stopped, run_in_parallel
from codecjar.engine import regions
from codecjar.engine.cache import Cache
from codecjar.engine.layout import ChunkLayout
from codecjar.engine.planning import TaskBatch, split_into_batches
from codecjar.engine.tasks import ChunkTasks
from codecjar.errors import CorruptDataError, add_key_to_errors
from codecjar.pipeline.shard import ShardFormat
from codecjar.spec import Array, BytesLike
from codecjar.stores.store_io import DirectStoreIO, Payload, StoreIO


class ChunkWriter:
    """One call's writes.

    Args:
        keys: The store.
        layout: What its keys hold.
        caches: Those that must not go on serving what is replaced.
        field: The only field of a record to write.
        stored_shape: Gives the array's shape as it is now. The tasks may not know it, or know an old one.
    """

    def __init__(
        self,
        keys: StoreIO,
        layout: ChunkLayout,
        caches: Sequence[Cache] = (),
        *,
        field: str | None = None,
        stored_shape: Callable[[], tuple[int, ...] | None] | None = None,
    ) -> None:
        self._keys, self._layout, self._caches = keys, layout, caches
        self._field, self._stored_shape = field, stored_shape

    async def run(self, plans: Iterable[ChunkTasks]) -> None:
        """Store the tasks' values."""
        work = split_into_batches(plans, self._layout, is_direct=self._keys.is_direct, max_shards=1)
        await self._keys.for_each(self._write_batch, work)

    async def _write_batch(self, batch: TaskBatch) -> None:
        try:
            async with self._keys.reserve_bytes(len(batch.store_keys) * self._layout.object_bytes):
                if self._layout.shard is None:
                    await self._write_chunks(batch)
                else:
                    await self._write_shard(self._layout.shard, batch)
        finally:
            for cache in self._caches:
                cache.invalidate(batch.store_keys)

    def _covers(self, batch: TaskBatch, ids: Array) -> Array:
        return batch.tasks.covers_chunks(ids) if self._field is None else np.zeros(len(ids), bool)

    def _is_whole(self, batch: TaskBatch, ids: Array) -> Array:
        """Mark the tasks that select every cell of their chunk, even those beyond the array."""
        whole = self._covers(batch, ids)
        if whole.any() and (extents := batch.tasks.extents(ids[whole])) is not None:
            whole[whole] = (extents == self._layout.chunk_shape).all(axis=1)
        return whole

    def _stored_extents(self, batch: TaskBatch, ids: Array) -> Array | None:
        """Return the part of some chunks of one key that lies inside the array as it is now."""
        layout, shape = self._layout, self._stored_shape and self._stored_shape()
        if not shape:
            return None
        coordinates = list(map(int, re.findall("[0-9]+", batch.key_of(int(ids[0])))))[-len(shape) :]
        if not len(coordinates) == len(shape) == len(layout.chunk_shape):
            return None
        axes = zip(shape, coordinates, layout.object_shape, strict=True)
        return layout.chunk_extents([n - at * edge for n, at, edge in axes], batch.tasks.chunk_numbers[ids])

    def _outgrown(self, batch: TaskBatch, ids: Array) -> Array:
        """Of tasks that cover chunks of one key, mark those whose chunk has gained cells since."""
        own = batch.tasks.extents(ids)
        is_edge = own is not None and (own < self._layout.chunk_shape).any()
        stored = self._stored_extents(batch, ids) if is_edge else None
        return np.zeros(len(ids), bool) if stored is None else (stored > own).any(axis=1)

    async def _replace(
        self, batch: TaskBatch, items: Sequence[tuple[str, Payload | None]], at_edge: dict[str, Array]
    ) -> list[str]:
        """Replace keys, but return instead those at the edge, given with their tasks, that have grown."""
        raise_if_stopped()
        if at_edge and self._stored_shape is not None and isinstance(self._keys, DirectStoreIO):
            return self._keys.put_unless_kept(
                items, lambda name: name in at_edge and bool(self._outgrown(batch, at_edge[name]).any())
            )
        await self._keys.put(items)
        return []

    async def _write_chunks(self, batch: TaskBatch) -> None:
        keys, layout, ids = self._keys, self._layout, batch.ids
        replaced = self._covers(batch, ids)
        if replaced.any():
            chosen = ids[replaced]
            work = partial(self._encode, batch, chosen, [None] * len(chosen))
            pieces = await keys.compute(work, layout.codec_cost(len(chosen)))
            slots = np.flatnonzero(replaced).tolist()
            edges = np.flatnonzero(replaced & ~self._is_whole(batch, ids)).tolist()
            items = [(batch.store_keys[slot], piece) for slot, piece in zip(slots, pieces, strict=True)]
            at_edge = {batch.store_keys[slot]: ids[slot : slot + 1] for slot in edges}
            for name in await self._replace(batch, items, at_edge):
                replaced[at_edge[name] - ids[0]] = False

        async def update(slot: int) -> None:
            raise_if_stopped()

            def change(old: BytesLike | None) -> BytesLike | None:
                return self._encode(batch, ids[slot : slot + 1], [old])[0]

            await keys.update(batch.store_keys[slot], change, layout.codec_cost(1))

        if keys.is_direct:  # this batch is one thread's share already
            for slot in np.flatnonzero(~replaced).tolist():
                await update(slot)
        else:
            await keys.for_each(update, np.flatnonzero(~replaced).tolist())

    async def _write_shard(self, shard: ShardFormat, batch: TaskBatch) -> None:
        (name,), ids = batch.store_keys, batch.ids
        numbers, covered = batch.tasks.chunk_numbers[ids], self._covers(batch, ids)

        def rewritten(old: BytesLike | None) -> Payload | None:
            olds: list[BytesLike | None] = [None] * len(ids)
            with add_key_to_errors(name):
                stored = shard.parse(old)
            if old is not None:
                merged = ~covered
                if covered.any():
                    merged[covered] = self._outgrown(batch, ids[covered])
                for slot in np.flatnonzero(merged).tolist():
                    olds[slot] = stored.get_chunk(numbers[slot])
            return shard.rewrite(stored, numbers, self._encode(batch, ids, olds)) or None

        def change(old: BytesLike | None) -> Payload | None:
            if old is not None and self._field is None and batch.tasks.covers_shard(ids):
                with suppress(CorruptDataError):  # writing all of its values must still repair a shard
                    return rewritten(old)
                old = None
            return rewritten(old)

        work = self._layout.codec_cost(shard.count)
        if len(ids) == shard.count and covered.all():
            data = await self._keys.compute(partial(rewritten, None), work)
            if not await self._replace(batch, [(name, data)], {name: ids}):
                return
        await self._keys.update(name, change, work)  # like zarr, this keeps the chunks beyond the array's end

    def _encode(
        self, batch: TaskBatch, ids: Array, olds: Sequence[BytesLike | None]
    ) -> list[BytesLike | None]:
        """Return the new bytes of chunks that now have these, or `None` for one that need not be stored."""
        results: list[BytesLike | None] = [None] * len(ids)
        length = batch.stack_length(len(ids), self._layout)

        def encode_some(at: int) -> None:
            results[at : at + length] = self._encode_stack(
                batch, ids[at : at + length], olds[at : at + length]
            )

        run_in_parallel(encode_some, range(0, len(ids), length))
        return results

    def _encode_stack(
        self, batch: TaskBatch, ids: Array, olds: Sequence[BytesLike | None]
    ) -> list[BytesLike | None]:
        def name_of(slot: int) -> str:
            return batch.key_of(int(ids[slot]))

        def extent(slot: int) -> tuple[int, ...] | None:
            one = ids[slot : slot + 1]
            own = batch.tasks.extents(one)
            if own is None or olds[slot] is not None or (own == self._layout.chunk_shape).all():
                stored = self._stored_extents(batch, one)
                own = stored if stored is not None and stored.all() else own
            return None if own is None else tuple(own[0].tolist())

        return self._layout.encode(self._gather(batch, ids, olds, name_of), olds, extent, name_of)

    def _gather(
        self, batch: TaskBatch, ids: Array, olds: Sequence[BytesLike | None], name_of: Callable[[int], str]
    ) -> Array:
        """Return the chunks as they are to be: their old values or the fill value, under the new ones."""
        layout, tasks = self._layout, batch.tasks
        if self._field is None and (whole := tasks.stack(ids)) is not None:
            return whole.astype(layout.dtype, copy=False)
        stack = np.empty((len(ids), *layout.chunk_shape), layout.dtype)
        unset = ~self._is_whole(batch, ids)
        if slots := [slot for slot, old in enumerate(olds) if old is not None]:
            stored = [old for old in olds if old is not None]
            stack[slots], unset[slots] = layout.decode(stored, lambda at: name_of(slots[at])), False
        if unset.any():
            stack[unset] = layout.fill_value_chunks(1)
        regions.copy(tasks.regions(ids), stack if self._field is None else stack[self._field], to_stack=True)
        return stack
