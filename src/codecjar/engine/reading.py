"""The one routine that reads: fetch a batch's bytes, decode them into a stack, and scatter that."""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from codecjar._threads import run_in_parallel
from codecjar.core.buffers import EncodedChunks, as_chunk_list
from codecjar.engine import byte_ranges, regions
from codecjar.engine.cache import SHARD_INDEX_ENTRY, Cache, CacheEntry
from codecjar.engine.layout import ChunkLayout
from codecjar.engine.planning import TaskBatch, split_into_batches
from codecjar.engine.shard_reading import open_shard
from codecjar.engine.tasks import ChunkTasks
from codecjar.errors import CorruptDataError, add_key_to_errors
from codecjar.pipeline.shard import ABSENT_CHUNK, ShardFormat
from codecjar.spec import Array, BytesLike
from codecjar.stores.store_io import ObjectChangedError, RangeReader, StoreIO

_ATTEMPTS_BY_RANGE = 4
_LARGEST_WHOLE_SHARD = 32 << 20
_OPEN_FILES = 16


class ChunkReader:
    """One call's reads.

    Args:
        keys: The store.
        layout: What its keys hold.
        cache: Where the user wants chunks and indexes kept, if anywhere.
        index_cache: Where to keep the indexes that have a version, which are safe to keep unasked.

    Attributes:
        missing: The keys that were not there.
    """

    def __init__(
        self, keys: StoreIO, layout: ChunkLayout, cache: Cache | None = None, indexes: Cache | None = None
    ) -> None:
        self._keys, self._layout, self._cache, self._indexes = keys, layout, cache, cache or indexes
        self._generation = 0 if self._indexes is None else self._indexes.generation
        self.missing: set[str] = set()

    async def run(self, plans: Iterable[ChunkTasks]) -> None:
        """Fill the tasks' arrays."""
        is_direct = self._keys.is_direct
        work = split_into_batches(
            plans, self._layout, is_direct=is_direct, max_shards=_OPEN_FILES if is_direct else 1
        )
        await self._keys.for_each(self._read_batch, work)

    async def _read_batch(self, batch: TaskBatch) -> None:
        ids = batch.ids if self._cache is None else self._not_cached(batch, self._cache)
        if not len(ids):
            return
        if self._layout.shard is not None:
            await self._read_shards(self._layout.shard, batch, ids)
            return
        names = (
            batch.store_keys if len(ids) == len(batch.store_keys) else list(map(batch.key_of, ids.tolist()))
        )
        async with self._keys.reserve_bytes(len(ids) * self._layout.chunk_bytes):
            pieces = await self._keys.get(names)
            await self._keys.compute(
                lambda: self._deliver(batch, ids, pieces), self._layout.codec_cost(len(ids))
            )

    def _not_cached(self, batch: TaskBatch, cache: Cache) -> Array:
        """Serve the tasks whose chunks are in the cache, and return the others."""
        ids = batch.ids
        entries = cache.get(_cache_names(batch, ids))
        for task, entry in enumerate(entries):
            if entry is not None:
                stack = self._layout.fill_value_chunks(1) if entry.array is None else entry.array[None]
                regions.copy(batch.tasks.regions(ids[task : task + 1]), stack, to_stack=False)
        return ids[[entry is None for entry in entries]]

    def _deliver(self, batch: TaskBatch, ids: Array, pieces: Sequence[BytesLike | None]) -> None:
        """Decode chunks, and copy their selected cells to the caller's array."""
        present = [piece for piece in pieces if piece is not None]
        if len(present) < len(pieces):
            is_absent = np.array([piece is None for piece in pieces])
            self.missing.update(map(batch.key_of, ids[is_absent].tolist()))
            self._deliver_absent(batch, ids[is_absent])
            ids = ids[~is_absent]
        self._deliver_present(batch, ids, present)

    def _deliver_present(self, batch: TaskBatch, ids: Array, present: EncodedChunks) -> None:
        length = batch.stack_length(len(ids), self._layout)
        if length == len(ids):
            self._deliver_stack(batch, ids, present)
            return
        run_in_parallel(
            lambda at: self._deliver_stack(batch, ids[at : at + length], present[at : at + length]),
            range(0, len(ids), length),
        )

    def _deliver_stack(self, batch: TaskBatch, ids: Array, pieces: EncodedChunks) -> None:
        layout = self._layout
        if len(ids) == 1 and self._cache is None and (view := batch.tasks.view(int(ids[0]))) is not None:
            with add_key_to_errors(batch.key_of(int(ids[0]))):
                layout.chain.decode_into(as_chunk_list(pieces)[0], view)
            return
        stack = layout.decode(pieces, lambda slot: batch.key_of(int(ids[slot])))
        regions.copy(batch.tasks.regions(ids), stack, to_stack=False)
        if self._cache is not None and layout.chunk_bytes <= self._cache.capacity:
            entries = (CacheEntry(stack[slot, ...].copy()) for slot in range(len(ids)))
            self._cache.put(zip(_cache_names(batch, ids), entries, strict=True), self._generation)

    def _deliver_absent(self, batch: TaskBatch, ids: Array) -> None:
        for at in range(0, len(ids), batch.length):
            some = ids[at : at + batch.length]
            regions.copy(batch.tasks.regions(some), self._layout.fill_value_chunks(len(some)), to_stack=False)
        if self._cache is not None:
            self._cache.put(((name, CacheEntry(None)) for name in _cache_names(batch, ids)), self._generation)

    # Shards

    async def _read_shards(self, shard: ShardFormat, batch: TaskBatch, ids: Array) -> None:
        """Read from shards, again if one changes on the way. The last resort is one request for all of it."""
        small = self._layout.object_bytes <= _LARGEST_WHOLE_SHARD
        whole = not self._keys.is_direct and small and len(ids) == shard.count
        for attempt in range(_ATTEMPTS_BY_RANGE):
            if whole:
                break
            try:
                return await self._read_ranges(shard, batch, ids, whole=False, may_reuse=attempt == 0)
            except ObjectChangedError as change:
                whole = not change.try_ranges
        async with self._keys.reserve_bytes(self._layout.object_bytes):
            await self._read_ranges(shard, batch, ids, whole=True, may_reuse=False)

    async def _read_ranges(
        self, shard: ShardFormat, batch: TaskBatch, ids: Array, *, whole: bool, may_reuse: bool
    ) -> None:
        opened: dict[int, RangeReader] = {}
        bounds = ids.searchsorted(batch.key_starts).tolist()
        places = np.full((len(ids), 2), ABSENT_CHUNK, np.uint64)
        reused = False
        try:
            for owner, (start, stop) in enumerate(itertools.pairwise(bounds)):
                if start == stop:  # the cache has served all of this shard's chunks
                    continue
                name, numbers = batch.store_keys[owner], batch.tasks.chunk_numbers[ids[start:stop]]
                kept = self._kept_index(name, numbers) if may_reuse else None
                reused |= kept is not None and kept[0].version is None
                if found := kept or await self._fetch_index(shard, name, whole=whole):
                    opened[owner], index = found
                    with add_key_to_errors(name):
                        places[start:stop] = shard.check_byte_ranges(index[numbers], opened[owner].size)
            await self._load(batch, ids, places, opened, whole=whole)
        except CorruptDataError as error:
            if reused:  # someone else may have rewritten the shard since
                raise ObjectChangedError(try_ranges=True) from error
            raise

    def _kept_index(self, name: str, numbers: Array) -> tuple[RangeReader, Array] | None:
        if self._indexes is None or self._keys.is_direct:
            return None
        (entry,) = self._indexes.get([(name, SHARD_INDEX_ENTRY)])
        if entry is None or entry.array is None:
            return None
        if self._cache is None and (entry.array[numbers, 0] == ABSENT_CHUNK).all():
            return None  # no request would follow to show that the index still holds
        source = self._keys.reopen(name, entry.version)
        return None if source is None else (source, entry.array)

    async def _fetch_index(
        self, shard: ShardFormat, name: str, *, whole: bool
    ) -> tuple[RangeReader, Array] | None:
        found = await open_shard(self._keys, shard, name, whole=whole)
        if found is None:
            self.missing.add(name)
            return None
        source, index = found
        if self._indexes is not None and not self._keys.is_direct and (self._cache or source.version):
            self._indexes.put(
                [((name, SHARD_INDEX_ENTRY), CacheEntry(index.copy(), source.version))], self._generation
            )
        return source, index

    async def _load(
        self, batch: TaskBatch, ids: Array, places: Array, opened: dict[int, RangeReader], *, whole: bool
    ) -> None:
        """Fetch and deliver the chunks at these places. `opened` has the shards by their place in `batch`."""
        layout, keys = self._layout, self._keys
        owners, is_absent = batch.key_indices(ids), places[:, 0] == ABSENT_CHUNK
        if is_absent.any():
            await keys.compute(
                partial(self._deliver_absent, batch, ids[is_absent]), layout.codec_cost(len(ids))
            )
            ids, places, owners = ids[~is_absent], places[~is_absent], owners[~is_absent]

        async def load(part: byte_ranges.RangeBatch) -> None:
            replies: list[BytesLike] = []
            async with keys.reserve_bytes(0 if whole else len(part.chunk_indices) * layout.chunk_bytes):
                for owner, ranges in part.requests:
                    replies += await opened[owner].read(ranges)
                pieces = part.split_replies(replies, layout.chain.size)
                await keys.compute(
                    lambda: self._deliver_present(batch, ids[part.chunk_indices], pieces),
                    layout.codec_cost(len(pieces)),
                )

        is_dear, length = not (keys.is_direct or whole), batch.stack_length(len(ids), layout)
        longest = max(byte_ranges.MAX_REQUEST_BYTES // max(layout.chunk_bytes, 1), 1) if is_dear else length
        await keys.for_each(
            load, byte_ranges.plan_range_batches(owners, places, length, longest, has_high_latency=is_dear)
        )


def _cache_names(batch: TaskBatch, ids: Array) -> list[tuple[str, int]]:
    names = map(batch.store_keys.__getitem__, batch.key_indices(ids).tolist())
    return list(zip(names, batch.tasks.chunk_numbers[ids].tolist(), strict=True))
