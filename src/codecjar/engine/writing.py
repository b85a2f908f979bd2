"""`ChunkWriter`, the general write path: gather a batch's values into stacks, encode them, and store them.

A chunk's "extent" is the shape of its part that lies inside the array, and the rest of it is padding. The
other terms (task, plan, batch, stack, slot, stored object) are defined in `engine/__init__.py`.

A task "covers" its chunk if it selects the chunk's whole extent. It also "fills" the chunk if there is no
padding. A stored object whose chunks are all covered is replaced without being read. The rest are updated:
read, merged and written back.

Another process may have enlarged the array since this one opened it. An edge chunk that seems covered may
then hold new elements, which replacing it would erase. Where the stored shape is cheap to read, the writer
checks for such "grown" chunks, and updates them instead.
"""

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
from codecjar.spec import Array, BytesLike, Shape
from codecjar.stores.store_io import DirectStoreIO, Payload, StoreIO


class ChunkWriter:
    """Carries out the tasks of one write.

    Args:
        store_io: The store.
        layout: The layout of its stored objects.
        caches: The caches from which to drop whatever the write changes.
        field: For a structured dtype, the one field to write. The other fields keep their values.
        read_stored_shape: Returns the array's current shape in the store. The tasks may have been planned
            for an older shape, or, if they come from zarr, without any shape.
    """

    def __init__(
        self,
        store_io: StoreIO,
        layout: ChunkLayout,
        caches: Sequence[Cache] = (),
        *,
        field: str | None = None,
        read_stored_shape: Callable[[], Shape | None] | None = None,
    ) -> None:
        self._store_io = store_io
        self._layout = layout
        self._caches = caches
        self._field = field
        self._read_stored_shape = read_stored_shape

    async def run(self, plans: Iterable[ChunkTasks]) -> None:
        """Store the values in the arrays that the plans were made for."""
        batches = split_into_batches(plans, self._layout, is_direct=self._store_io.is_direct, max_shards=1)
        await self._store_io.for_each(self._write_batch, batches)

    async def _write_batch(self, batch: TaskBatch) -> None:
        try:
            async with self._store_io.reserve_bytes(len(batch.store_keys) * self._layout.object_bytes):
                if self._layout.shard is None:
                    await self._write_chunks(batch)
                else:
                    await self._write_shard(self._layout.shard, batch)
        finally:
            for cache in self._caches:
                cache.invalidate(batch.store_keys)

    def _covers_chunks(self, batch: TaskBatch, task_ids: Array) -> Array:
        """Return a mask of the tasks that cover their chunk. A write to a single field never does."""
        return batch.tasks.covers_chunks(task_ids) if self._field is None else np.zeros(len(task_ids), bool)

    def _fills_chunks(self, batch: TaskBatch, task_ids: Array) -> Array:
        """Return a mask of the tasks that cover a chunk without padding, and so set its every element."""
        fills = self._covers_chunks(batch, task_ids)
        if fills.any() and (extents := batch.tasks.extents(task_ids[fills])) is not None:
            fills[fills] = (extents == self._layout.chunk_shape).all(axis=1)
        return fills

    def _stored_extents(self, batch: TaskBatch, task_ids: Array) -> Array | None:
        """Return the extents of chunks of one stored object by the array's current shape, if it is known."""
        layout = self._layout
        shape = None if self._read_stored_shape is None else self._read_stored_shape()
        if not shape:
            return None
        # Tasks from zarr have no coordinates, so take them from the last numbers in the key.
        key = batch.key_of(int(task_ids[0]))
        object_coords = list(map(int, re.findall("[0-9]+", key)))[-len(shape) :]
        if not len(object_coords) == len(shape) == len(layout.chunk_shape):
            return None
        object_extent = [
            length - coord * object_length
            for length, coord, object_length in zip(shape, object_coords, layout.object_shape, strict=True)
        ]
        return layout.chunk_extents(object_extent, batch.tasks.chunk_numbers[task_ids])

    def _have_grown(self, batch: TaskBatch, task_ids: Array) -> Array:
        """Given tasks that cover chunks of one stored object, return a mask of those whose chunk grew."""
        planned_extents = batch.tasks.extents(task_ids)
        has_edge_chunk = planned_extents is not None and (planned_extents < self._layout.chunk_shape).any()
        stored_extents = self._stored_extents(batch, task_ids) if has_edge_chunk else None
        if stored_extents is None:
            return np.zeros(len(task_ids), bool)
        has_grown: Array = (stored_extents > planned_extents).any(axis=1)
        return has_grown

    async def _replace_unless_grown(
        self, batch: TaskBatch, items: Sequence[tuple[str, Payload | None]], edge_tasks: dict[str, Array]
    ) -> list[str]:
        """Replace stored objects, except those with a chunk that has grown.

        Args:
            batch: The batch.
            items: Each key with its new bytes, or with `None` to delete it.
            edge_tasks: The task ids, by key, of the objects that may lie on the array's edge.

        Returns:
            The keys of the objects that were left as they are. The caller must update those.
        """
        raise_if_stopped()
        if edge_tasks and self._read_stored_shape is not None and isinstance(self._store_io, DirectStoreIO):
            # The check runs under each object's lock, so no writer can add elements between it and the write.
            return self._store_io.put_unless_kept(
                items, lambda key: key in edge_tasks and bool(self._have_grown(batch, edge_tasks[key]).any())
            )
        await self._store_io.put(items)
        return []

    async def _write_chunks(self, batch: TaskBatch) -> None:
        """Write a batch of an unsharded array, in which each task has the key at the same position."""
        store_io, layout, task_ids = self._store_io, self._layout, batch.task_ids
        if len(task_ids) == 1 and self._field is None and batch.tasks.view(int(task_ids[0])) is not None:
            # A large chunk is a batch by itself. If it is filled, it has no old values or edge to look after.
            encode = partial(self._encode_stack, batch, task_ids, [None])
            (encoded,) = await store_io.compute(encode, layout.codec_cost(1))
            await self._replace_unless_grown(batch, [(batch.store_keys[0], encoded)], edge_tasks={})
            return
        is_replaced = self._covers_chunks(batch, task_ids)
        if is_replaced.any():
            covering_ids = task_ids[is_replaced]
            encode = partial(self._encode, batch, covering_ids, [None] * len(covering_ids))
            encoded_chunks = await store_io.compute(encode, layout.codec_cost(len(covering_ids)))
            slots = np.flatnonzero(is_replaced).tolist()
            items = [
                (batch.store_keys[slot], encoded) for slot, encoded in zip(slots, encoded_chunks, strict=True)
            ]
            edge_slots = np.flatnonzero(is_replaced & ~self._fills_chunks(batch, task_ids)).tolist()
            edge_tasks = {batch.store_keys[slot]: task_ids[slot : slot + 1] for slot in edge_slots}
            for grown_key in await self._replace_unless_grown(batch, items, edge_tasks):
                grown_slot = edge_tasks[grown_key] - task_ids[0]  # a batch's task ids are consecutive
                is_replaced[grown_slot] = False

        async def update_chunk(slot: int) -> None:
            raise_if_stopped()

            def merge(old_chunk: BytesLike | None) -> BytesLike | None:
                return self._encode(batch, task_ids[slot : slot + 1], [old_chunk])[0]

            await store_io.update(batch.store_keys[slot], merge, layout.codec_cost(1))

        slots_to_update = np.flatnonzero(~is_replaced).tolist()
        if store_io.is_direct:  # the other threads have batches of their own
            for slot in slots_to_update:
                await update_chunk(slot)
        else:
            await store_io.for_each(update_chunk, slots_to_update)

    async def _write_shard(self, shard: ShardFormat, batch: TaskBatch) -> None:
        """Write a batch of a sharded array, which is the tasks of one shard."""
        (key,) = batch.store_keys
        task_ids = batch.task_ids
        chunk_numbers = batch.tasks.chunk_numbers[task_ids]
        is_covered = self._covers_chunks(batch, task_ids)

        def build_shard(old_shard: BytesLike | None) -> Payload | None:
            """Return the shard's new bytes, or `None` if it has no chunks left."""
            old_chunks: list[BytesLike | None] = [None] * len(task_ids)
            with add_key_to_errors(key):
                parsed = shard.parse(old_shard)
            if old_shard is not None:
                needs_old_values = ~is_covered
                if is_covered.any():
                    needs_old_values[is_covered] = self._have_grown(batch, task_ids[is_covered])
                for slot in np.flatnonzero(needs_old_values).tolist():
                    old_chunks[slot] = parsed.get_chunk(chunk_numbers[slot])
            return shard.rewrite(parsed, chunk_numbers, self._encode(batch, task_ids, old_chunks)) or None

        def merge(old_shard: BytesLike | None) -> Payload | None:
            if old_shard is not None and self._field is None and batch.tasks.covers_shard(task_ids):
                # The old shard may hold elements beyond the shape that this writer knows, so try to keep it.
                with suppress(CorruptDataError):
                    return build_shard(old_shard)
                old_shard = None  # writing all values of a damaged shard must repair it
            return build_shard(old_shard)

        cost = self._layout.codec_cost(shard.count)
        if len(task_ids) == shard.count and is_covered.all():
            payload = await self._store_io.compute(partial(build_shard, None), cost)
            grown_keys = await self._replace_unless_grown(batch, [(key, payload)], {key: task_ids})
            if not grown_keys:
                return
        # As in zarr, an update keeps any chunks of the shard that lie beyond the end of the array.
        await self._store_io.update(key, merge, cost)

    def _encode(
        self, batch: TaskBatch, task_ids: Array, old_chunks: Sequence[BytesLike | None]
    ) -> list[BytesLike | None]:
        """Return the new bytes of each task's chunk, or `None` for a chunk that need not be stored.

        `old_chunks` has the encoded chunk that each task's values are merged into, or `None` for no merging.
        """
        results: list[BytesLike | None] = [None] * len(task_ids)
        stack_length = batch.stack_length(len(task_ids), self._layout)

        def encode_from(start: int) -> None:
            stop = start + stack_length
            results[start:stop] = self._encode_stack(batch, task_ids[start:stop], old_chunks[start:stop])

        run_in_parallel(encode_from, range(0, len(task_ids), stack_length))
        return results

    def _encode_stack(
        self, batch: TaskBatch, task_ids: Array, old_chunks: Sequence[BytesLike | None]
    ) -> list[BytesLike | None]:
        def key_of(slot: int) -> str:
            return batch.key_of(int(task_ids[slot]))

        def extent_of(slot: int) -> Shape | None:
            """Tell data from padding in a chunk that the codecs refused, so that it can be padded anew."""
            one_task = task_ids[slot : slot + 1]
            extents = batch.tasks.extents(one_task)
            # The planned extent is enough for an edge chunk without old values. Otherwise ask the store: the
            # plan may lack the extent, and old values may include elements that another process has added.
            is_edge_chunk = extents is not None and (extents != self._layout.chunk_shape).any()
            if not is_edge_chunk or old_chunks[slot] is not None:
                stored_extents = self._stored_extents(batch, one_task)
                if stored_extents is not None and stored_extents.all():  # 0 means outside the stored shape
                    extents = stored_extents
            return None if extents is None else tuple(extents[0].tolist())

        stack = self._gather(batch, task_ids, old_chunks, key_of)
        return self._layout.encode(stack, old_chunks, extent_of, key_of)

    def _gather(
        self,
        batch: TaskBatch,
        task_ids: Array,
        old_chunks: Sequence[BytesLike | None],
        key_of: Callable[[int], str],
    ) -> Array:
        """Return the stack to encode: the caller's values on top of the old values or the fill value."""
        layout, tasks = self._layout, batch.tasks
        if self._field is None and (whole_chunks := tasks.stack(task_ids)) is not None:
            return whole_chunks.astype(layout.dtype, copy=False)
        stack = np.empty((len(task_ids), *layout.chunk_shape), layout.dtype)
        needs_fill_value = ~self._fills_chunks(batch, task_ids)
        old_slots = [slot for slot, old_chunk in enumerate(old_chunks) if old_chunk is not None]
        if old_slots:
            encoded_chunks = [old_chunk for old_chunk in old_chunks if old_chunk is not None]
            stack[old_slots] = layout.decode(encoded_chunks, lambda position: key_of(old_slots[position]))
            needs_fill_value[old_slots] = False
        if needs_fill_value.any():
            stack[needs_fill_value] = layout.fill_value_chunks(1)
        target = stack if self._field is None else stack[self._field]
        regions.copy(tasks.regions(task_ids), target, to_stack=True)
        return stack
