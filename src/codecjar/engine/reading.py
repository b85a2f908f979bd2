"""`ChunkReader`, the general read path: fetch a batch's bytes, decode them, and copy the selected elements.

To "deliver" a task is to put its elements into the caller's array. A chunk is "absent" if it isn't stored.
The other terms (task, plan, batch, stack, slot, direct store) are defined in `engine/__init__.py`.
"""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from codecjar._threads import run_in_parallel
from codecjar.core.buffers import EncodedChunks, as_chunk_list
from codecjar.engine import regions
from codecjar.engine.byte_ranges import MAX_REQUEST_BYTES, RangeBatch, plan_range_batches
from codecjar.engine.cache import SHARD_INDEX_ENTRY, Cache, CacheEntry, CacheKey
from codecjar.engine.layout import ChunkLayout
from codecjar.engine.partial_reading import PartialRead
from codecjar.engine.planning import TaskBatch, split_into_batches
from codecjar.engine.shard_reading import open_shard
from codecjar.engine.tasks import ChunkTasks
from codecjar.errors import CorruptDataError, add_key_to_errors
from codecjar.pipeline.shard import ABSENT_CHUNK, ShardFormat
from codecjar.spec import Array, BytesLike
from codecjar.stores.store_io import ObjectChangedError, RangeReader, StoreIO

_MAX_RANGE_ATTEMPTS = 4
"""How often to try reading byte ranges of a shard that keeps changing, before fetching it whole."""
_MAX_WHOLE_SHARD_BYTES = 32 << 20
"""A remote shard up to this decoded size is fetched in one request if all its chunks are wanted."""
_MAX_OPEN_SHARDS = 16
"""The most shards in one batch on a direct store. Their files stay open until the batch ends."""


class ChunkReader:
    """Carries out the tasks of one read.

    Args:
        store_io: The store.
        layout: The layout of its stored objects.
        cache: The cache for chunks and shard indexes, if the user has asked for one.
        index_cache: The cache for shard indexes when there is no `cache`. It takes only the indexes of
            shards that have a version, such as an ETag. Those are safe to reuse, because each request for
            chunks checks the version, and fails if the shard has been rewritten.

    Attributes:
        missing_keys: The keys that turned out not to exist in the store.
    """

    def __init__(
        self,
        store_io: StoreIO,
        layout: ChunkLayout,
        cache: Cache | None = None,
        index_cache: Cache | None = None,
    ) -> None:
        self._store_io = store_io
        self._layout = layout
        self._cache = cache
        self._index_cache = cache or index_cache
        # The cache ignores what this read puts in it if a write has invalidated the cache since this point.
        self._generation = 0 if self._index_cache is None else self._index_cache.generation
        self.missing_keys: set[str] = set()
        # The cache takes only whole chunks, so it comes first if it can hold any.
        self._may_read_partly = layout.range_decoder is not None and (
            cache is None or cache.capacity < layout.chunk_bytes
        )

    async def run(self, plans: Iterable[ChunkTasks]) -> None:
        """Read the plans' chunks into the arrays that the plans were made for."""
        is_direct = self._store_io.is_direct
        # `_read_shards` and `plan_range_batches` rely on a remote batch having only one shard.
        max_shards = _MAX_OPEN_SHARDS if is_direct else 1
        batches = split_into_batches(plans, self._layout, is_direct=is_direct, max_shards=max_shards)
        await self._store_io.for_each(self._read_batch, batches)

    async def _read_batch(self, batch: TaskBatch) -> None:
        task_ids = batch.task_ids if self._cache is None else self._deliver_cached(batch, self._cache)
        if not len(task_ids):
            return
        if self._layout.shard is not None:
            await self._read_shards(self._layout.shard, batch, task_ids)
            return
        if self._may_read_partly and not len(task_ids := await self._read_objects_partly(batch, task_ids)):
            return
        if len(task_ids) == len(batch.store_keys):
            keys = batch.store_keys
        else:
            keys = list(map(batch.key_of, task_ids.tolist()))
        async with self._store_io.reserve_bytes(len(task_ids) * self._layout.chunk_bytes):
            encoded_chunks = await self._store_io.get(keys)
            await self._store_io.compute(
                lambda: self._deliver(batch, task_ids, encoded_chunks), self._layout.codec_cost(len(task_ids))
            )

    def _plan_partial_reads(self, batch: TaskBatch, task_ids: Array) -> dict[int, PartialRead]:
        """Return a read for each task that needs only part of its chunk, by its position in `task_ids`."""
        decoder = self._layout.range_decoder
        assert decoder is not None
        reads = {}
        for position, task_id in enumerate(task_ids.tolist()):
            one_task = task_ids[position : position + 1]
            # Only an uncompressed chunk gains anything if all of it is needed: it needs no buffer in between.
            # A compressed one is decoded with any padding, since damage may show only at the stream's end.
            if decoder.is_uncompressed or (
                batch.tasks.view(task_id) is None and not batch.tasks.covers_chunks(one_task)[0]
            ):
                wanted = list(batch.tasks.regions(one_task))
                if (read := PartialRead.plan(self._layout, wanted)) is not None:
                    reads[position] = read
        return reads

    async def _read_objects_partly(self, batch: TaskBatch, task_ids: Array) -> Array:
        """Deliver the tasks of an unsharded array that need only parts, and return the ids of the others."""
        reads = self._plan_partial_reads(batch, task_ids)
        if not reads:
            return task_ids
        is_left = np.ones(len(task_ids), bool)

        async def read_one(position: int) -> None:
            key = batch.key_of(int(task_ids[position]))
            # If a network file system has dropped the open file, the chunk is left to be read whole.
            with suppress(ObjectChangedError), add_key_to_errors(key):
                if not await reads[position].from_object(self._store_io, key):
                    self.missing_keys.add(key)
                    self._deliver_absent(batch, task_ids[position : position + 1])
                is_left[position] = False

        await self._store_io.for_each(read_one, reads)
        left: Array = task_ids[is_left]
        return left

    def _deliver_cached(self, batch: TaskBatch, cache: Cache) -> Array:
        """Deliver the tasks whose chunks are in the cache, and return the ids of the other tasks."""
        task_ids = batch.task_ids
        entries = cache.get(_cache_keys(batch, task_ids))
        for position, entry in enumerate(entries):
            if entry is not None:  # an entry without an array records that the chunk is absent
                stack = self._layout.fill_value_chunks(1) if entry.array is None else entry.array[None]
                regions.copy(batch.tasks.regions(task_ids[position : position + 1]), stack, to_stack=False)
        return task_ids[[entry is None for entry in entries]]

    def _deliver(self, batch: TaskBatch, task_ids: Array, encoded_chunks: Sequence[BytesLike | None]) -> None:
        """Deliver tasks of an unsharded array, given each task's encoded chunk, or `None` if it is absent."""
        present_chunks = [encoded for encoded in encoded_chunks if encoded is not None]
        if len(present_chunks) < len(encoded_chunks):
            is_absent = np.array([encoded is None for encoded in encoded_chunks])
            self.missing_keys.update(map(batch.key_of, task_ids[is_absent].tolist()))
            self._deliver_absent(batch, task_ids[is_absent])
            task_ids = task_ids[~is_absent]
        self._deliver_present(batch, task_ids, present_chunks)

    def _deliver_present(self, batch: TaskBatch, task_ids: Array, encoded_chunks: EncodedChunks) -> None:
        """Divide encoded chunks into stacks, and deliver the stacks in parallel."""
        stack_length = batch.stack_length(len(task_ids), self._layout)
        if stack_length == len(task_ids):
            self._deliver_stack(batch, task_ids, encoded_chunks)
            return

        def deliver_from(start: int) -> None:
            stop = start + stack_length
            self._deliver_stack(batch, task_ids[start:stop], encoded_chunks[start:stop])

        run_in_parallel(deliver_from, range(0, len(task_ids), stack_length))

    def _deliver_stack(self, batch: TaskBatch, task_ids: Array, encoded_chunks: EncodedChunks) -> None:
        """Decode chunks into one stack, copy their selected elements, and add the chunks to the cache."""
        layout = self._layout
        if len(task_ids) == 1 and self._cache is None:
            task_id = int(task_ids[0])
            if (view := batch.tasks.view(task_id)) is not None:  # a whole chunk needs no stack in between
                with add_key_to_errors(batch.key_of(task_id)):
                    layout.chain.decode_into(as_chunk_list(encoded_chunks)[0], view)
                return
        stack = layout.decode(encoded_chunks, lambda slot: batch.key_of(int(task_ids[slot])))
        regions.copy(batch.tasks.regions(task_ids), stack, to_stack=False)
        if self._cache is not None and layout.chunk_bytes <= self._cache.capacity:
            entries = (CacheEntry(stack[slot, ...].copy()) for slot in range(len(task_ids)))
            self._cache.put(zip(_cache_keys(batch, task_ids), entries, strict=True), self._generation)

    def _deliver_absent(self, batch: TaskBatch, task_ids: Array) -> None:
        """Deliver the fill value for these tasks, and record in the cache that their chunks are absent."""
        for start in range(0, len(task_ids), batch.target_length):
            stack_ids = task_ids[start : start + batch.target_length]
            stack = self._layout.fill_value_chunks(len(stack_ids))
            regions.copy(batch.tasks.regions(stack_ids), stack, to_stack=False)
        if self._cache is not None:
            items = ((cache_key, CacheEntry(None)) for cache_key in _cache_keys(batch, task_ids))
            self._cache.put(items, self._generation)

    # Shards

    async def _read_shards(self, shard: ShardFormat, batch: TaskBatch, task_ids: Array) -> None:
        """Read tasks from shards, and start again if another writer changes a shard meanwhile.

        The last resort is to fetch each shard whole, as a single request cannot mix two versions.
        """
        is_small = self._layout.object_bytes <= _MAX_WHOLE_SHARD_BYTES
        fetch_whole = not self._store_io.is_direct and is_small and len(task_ids) == shard.count
        for attempt in range(_MAX_RANGE_ATTEMPTS):
            if fetch_whole:
                break
            try:
                await self._try_read_shards(shard, batch, task_ids, whole=False, may_use_cache=attempt == 0)
                return
            except ObjectChangedError as error:
                fetch_whole = not error.try_ranges  # the store may be unable to serve ranges at all
        async with self._store_io.reserve_bytes(self._layout.object_bytes):
            await self._try_read_shards(shard, batch, task_ids, whole=True, may_use_cache=False)

    async def _try_read_shards(
        self, shard: ShardFormat, batch: TaskBatch, task_ids: Array, *, whole: bool, may_use_cache: bool
    ) -> None:
        """Look up the tasks' chunks in their shards' indexes, and then fetch and deliver them.

        Args:
            shard: The shard format.
            batch: The batch.
            task_ids: The tasks of the batch that remain to be read, in ascending order.
            whole: Whether to fetch each shard in one request.
            may_use_cache: Whether a cached index may be used.

        Raises:
            ObjectChangedError: A shard has changed since its index was read, or may have.
        """
        readers: dict[int, RangeReader] = {}
        byte_ranges = np.full((len(task_ids), 2), ABSENT_CHUNK, np.uint64)
        shard_bounds = task_ids.searchsorted(batch.key_starts).tolist()  # each shard's slice of `task_ids`
        used_unversioned_index = False
        try:
            for key_index, (start, stop) in enumerate(itertools.pairwise(shard_bounds)):
                if start == stop:  # the cache has served all of this shard's tasks
                    continue
                key = batch.store_keys[key_index]
                chunk_numbers = batch.tasks.chunk_numbers[task_ids[start:stop]]
                cached = self._open_with_cached_index(key, chunk_numbers) if may_use_cache else None
                opened = cached or await self._open_and_cache_index(shard, key, whole=whole)
                if opened is None:
                    continue
                reader, index = opened
                readers[key_index] = reader
                if cached is not None and reader.version is None:
                    used_unversioned_index = True
                with add_key_to_errors(key):
                    byte_ranges[start:stop] = shard.check_byte_ranges(index[chunk_numbers], reader.size)
            await self._fetch_and_deliver(batch, task_ids, byte_ranges, readers, whole=whole)
        except CorruptDataError as error:
            if used_unversioned_index:  # the shard may be intact, but rewritten since its index was cached
                raise ObjectChangedError(try_ranges=True) from error
            raise

    def _open_with_cached_index(self, key: str, chunk_numbers: Array) -> tuple[RangeReader, Array] | None:
        """Return a shard's reader and index without a request, or `None` if the index must be fetched."""
        if self._index_cache is None or self._store_io.is_direct:
            return None
        (entry,) = self._index_cache.get([(key, SHARD_INDEX_ENTRY)])
        if entry is None or entry.array is None:
            return None
        if self._cache is None and (entry.array[chunk_numbers, 0] == ABSENT_CHUNK).all():
            return None  # no chunk would be requested, so nothing would reveal that the index is stale
        reader = self._store_io.reopen(key, entry.version)
        return None if reader is None else (reader, entry.array)

    async def _open_and_cache_index(
        self, shard: ShardFormat, key: str, *, whole: bool
    ) -> tuple[RangeReader, Array] | None:
        """Return a shard's reader and its freshly fetched index, or `None` if the shard doesn't exist."""
        opened = await open_shard(self._store_io, shard, key, whole=whole)
        if opened is None:
            self.missing_keys.add(key)
            return None
        reader, index = opened
        # An index without a version can go stale unnoticed, which only the user's own cache may risk.
        may_cache = self._cache is not None or bool(reader.version)
        if may_cache and self._index_cache is not None and not self._store_io.is_direct:
            entry = CacheEntry(index.copy(), reader.version)
            self._index_cache.put([((key, SHARD_INDEX_ENTRY), entry)], self._generation)
        return reader, index

    async def _fetch_and_deliver(
        self,
        batch: TaskBatch,
        task_ids: Array,
        byte_ranges: Array,
        readers: dict[int, RangeReader],
        *,
        whole: bool,
    ) -> None:
        """Fetch chunks from shards that are open, and deliver them.

        Args:
            batch: The batch.
            task_ids: The tasks to deliver.
            byte_ranges: The offset and length of each task's chunk, or `ABSENT_CHUNK`, in one row each.
            readers: The open shards, by the index of their key in `batch.store_keys`.
            whole: Whether the readers hold their whole shards in memory already.
        """
        layout, store_io = self._layout, self._store_io
        key_indices = batch.key_indices(task_ids)
        is_absent = byte_ranges[:, 0] == ABSENT_CHUNK
        if is_absent.any():
            await store_io.compute(
                partial(self._deliver_absent, batch, task_ids[is_absent]), layout.codec_cost(len(task_ids))
            )
            is_present = ~is_absent
            task_ids = task_ids[is_present]
            byte_ranges = byte_ranges[is_present]
            key_indices = key_indices[is_present]

        if self._may_read_partly and (reads := self._plan_partial_reads(batch, task_ids)):

            async def read_partly(position: int) -> None:
                key_index = int(key_indices[position])
                with add_key_to_errors(batch.store_keys[key_index]):
                    await reads[position].from_shard(
                        store_io, readers[key_index], *byte_ranges[position].tolist()
                    )

            await store_io.for_each(read_partly, reads)
            task_ids, byte_ranges, key_indices = (
                np.delete(column, list(reads), axis=0) for column in (task_ids, byte_ranges, key_indices)
            )

        async def read_range_batch(range_batch: RangeBatch) -> None:
            replies: list[BytesLike] = []
            chunk_indices = range_batch.chunk_indices
            # For a whole shard, `_read_shards` has reserved the memory already.
            async with store_io.reserve_bytes(0 if whole else len(chunk_indices) * layout.chunk_bytes):
                for key_index, ranges in range_batch.requests:
                    replies += await readers[key_index].read(ranges)
                encoded_chunks = range_batch.split_replies(replies, layout.chain.size)
                await store_io.compute(
                    lambda: self._deliver_present(batch, task_ids[chunk_indices], encoded_chunks),
                    layout.codec_cost(len(encoded_chunks)),
                )

        has_high_latency = not (store_io.is_direct or whole)
        stack_length = batch.stack_length(len(task_ids), layout)
        # A run is neighbouring chunks that are fetched as one byte range. Where requests are slow, make runs
        # as long as a request may be. Elsewhere, fetch one stack at a time, so that threads share the work.
        if has_high_latency:
            max_run_length = max(MAX_REQUEST_BYTES // max(layout.chunk_bytes, 1), 1)
        else:
            max_run_length = stack_length
        range_batches = plan_range_batches(
            key_indices, byte_ranges, stack_length, max_run_length, has_high_latency=has_high_latency
        )
        await store_io.for_each(read_range_batch, range_batches)


def _cache_keys(batch: TaskBatch, task_ids: Array) -> list[CacheKey]:
    store_keys = map(batch.store_keys.__getitem__, batch.key_indices(task_ids).tolist())
    return list(zip(store_keys, batch.tasks.chunk_numbers[task_ids].tolist(), strict=True))
