"""One array's chunks, from the source to the target, a block of keys at a time."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from codecjar._threads import in_batches
from codecjar.codecs.values import differs, has_same_bits, raise_loss
from codecjar.engine.grid import cells_touched, every_cell
from codecjar.engine.layout import Layout
from codecjar.engine.single_key import decode_key, recode_keys
from codecjar.errors import ConfigError, CorruptDataError, in_chunk
from codecjar.handles.many import read_many
from codecjar.spec import Array, Bytes
from codecjar.stores.place import Place
from codecjar.tools.meaning import Meaning, errors
from codecjar.tools.report import Progress
from codecjar.tools.stored import StoredArray, windows

_LARGEST_BLOCK = 128 << 20
_MOST_REMEMBERED = 50_000


class Copy:
    """Makes each key of the target what the source implies, and reads it back.

    Args:
        source: The array to read.
        planned: The target's metadata.
        target: Where to write.
        mode: `"new"` for an empty target; `"resume"` to keep the keys that are right; `"compare"` to write
            nothing, and raise unless all are.
        exact: No value may change, whatever the codecs say of themselves.
    """

    def __init__(
        self, source: StoredArray, planned: StoredArray, target: Place, mode: str, *, exact: bool
    ) -> None:
        self._exact, self._meaning, self.largest_change = exact, Meaning.of(source.array), 0.0
        self._changes: list[float] = []
        self._source, self._planned, self._target, self._mode = source, planned, target, mode
        if planned.array.fill_value is None and source.array.fill_value is not None:
            planned.write_empty_chunks()  # without a fill value, what a missing chunk holds is undefined
        self._counts: list[Counter[str]] = []
        self._span: tuple[int, ...] = ()
        self._absent: Bytes | None = None  # what stands for a chunk that the source lacks

    def run(self, progress: Progress | None) -> Counter[str]:
        """Return how many keys were `stored`, and how many of those were `copied` or `resumed`."""
        total: Counter[str] = Counter()
        if not self._planned.count:
            return total
        work, blocks = self._choose()
        block_bytes = self._planned.layout().key_bytes * math.prod(self._span)
        for window in windows(blocks, block_bytes):
            in_batches(work, window, block_bytes)
            total += sum(self._counts, Counter())
            self._counts.clear()
            self.largest_change = max([self.largest_change, *self._changes])
            self._changes.clear()
            if progress:
                progress(self._source.path, total["done"], self._planned.count)
        return total

    def _choose(self) -> tuple[Callable[[list[tuple[int, ...]]], None], Iterator[tuple[int, ...]]]:
        """Return the cheapest way to copy, and the blocks to run it on. Set how many keys a block spans."""
        source, planned = self._source, self._planned
        old, new = source.layout(), planned.layout()
        same_fill = new.fill.covers(old.fill.value.reshape(1)) and not new.write_empty
        same_kind_of_grid = (source.edges is None) == (planned.edges is None)
        if same_kind_of_grid and same_fill and old.key_chain.signature == new.key_chain.signature:
            self._span = (1,) * len(new.key_shape)
            return self._copy_keys, source.candidates() if self._mode == "new" else self._blocks(same_fill)
        nested = all(max(pair) % min(pair) == 0 for pair in zip(old.key_shape, new.key_shape, strict=True))
        if same_kind_of_grid and nested and old.chain.signature == new.chain.signature:
            work, self._span = self._regroup, _span(old.key_shape, new)
            if not same_fill:
                self._absent = new.encode(np.array(old.absent(1), new.dtype), [None], lambda _: None, str)[0]
        else:
            work, self._span = self._recode, _span(old.chunk_shape, new)
        return work, self._blocks(same_fill)

    def _blocks(self, same_fill: bool) -> Iterator[tuple[int, ...]]:
        """Yield every block, or for a vast, sparse array only those with a key on either side."""
        source, planned = self._source, self._planned
        every = every_cell(
            tuple(-(-count // span) for count, span in zip(planned.grid, self._span, strict=True))
        )
        if not (same_fill and source.edges and planned.edges and source.is_vast(source.place)):
            return every
        size = [edge * span for edge, span in zip(planned.edges, self._span, strict=True)]
        present = () if self._mode == "new" else planned.listed_in(self._target)
        found: set[tuple[int, ...]] = set()
        for edges, keys in (source.edges, source.candidates()), (planned.edges, present):
            for at in keys:
                axes = zip(at, edges, planned.array.shape, strict=True)
                region = [
                    range(index * edge, min((index + 1) * edge, length)) for index, edge, length in axes
                ]
                found.update(cells_touched(region, size))
                if len(found) > _MOST_REMEMBERED:
                    return every
        return iter(sorted(found))

    def _keys_of(self, block: tuple[int, ...]) -> list[range]:
        axes = zip(block, self._span, self._planned.grid, strict=True)
        return [range(index * span, min((index + 1) * span, count)) for index, span, count in axes]

    def _region(self, block: tuple[int, ...]) -> list[range]:
        axes = zip(
            self._keys_of(block), self._planned.layout().key_shape, self._planned.array.shape, strict=True
        )
        return [range(keys.start * edge, min(keys.stop * edge, length)) for keys, edge, length in axes]

    def _copy_keys(self, batch: list[tuple[int, ...]]) -> None:
        found = self._source.place.get(list(map(self._source.key, batch)))
        self._store(dict(zip(map(self._planned.key, batch), found, strict=True)), decoded=False)

    def _regroup(self, batch: list[tuple[int, ...]]) -> None:
        """Move encoded chunks into or out of shards, or fill in the absent ones."""
        old, new, wanted = self._source.layout(), self._planned.layout(), {}
        shape = self._planned.array.shape
        limits = [-(-length // edge) for length, edge in zip(shape, new.chunk_shape, strict=True)]
        for block in batch:
            sources = list(cells_touched(self._region(block), old.key_shape))
            pieces: dict[tuple[int, ...], Bytes | None] = {}
            for at, data in zip(
                sources, self._source.place.get(list(map(self._source.key, sources))), strict=True
            ):
                if data is not None:
                    with in_chunk(self._source.key(at)):
                        parts = {0: data} if old.shard is None else old.shard.split(data)
                        if len(data) == 0:  # a shard's index could not tell this from a missing chunk
                            raise CorruptDataError("this chunk is empty")
                    chunks = _chunks_in(old, at)
                    pieces.update((chunks[number], part) for number, part in parts.items())
            for at in itertools.product(*self._keys_of(block)):
                parts = {
                    number: part
                    for number, chunk in enumerate(_chunks_in(new, at))
                    if all(map(int.__lt__, chunk, limits)) and (part := pieces.get(chunk) or self._absent)
                }
                joined = new.shard.join(parts) if new.shard is not None and parts else parts.get(0)
                wanted[self._planned.key(at)] = joined
        self._store(wanted, decoded=False)

    def _recode(self, batch: list[tuple[int, ...]]) -> None:
        layout, jobs = self._planned.layout(), dict[str, Array]()
        regions = list(map(self._region, batch))
        boxes = [tuple(slice(axis.start, axis.stop) for axis in region) for region in regions]
        for region, values in zip(regions, read_many(self._source.array, boxes), strict=True):
            for at in cells_touched(region, layout.key_shape):
                corner = (
                    i * edge - axis.start for i, edge, axis in zip(at, layout.key_shape, region, strict=True)
                )
                part = (
                    slice(start, start + edge) for start, edge in zip(corner, layout.key_shape, strict=True)
                )
                jobs[self._planned.key(at)] = np.asarray(values[tuple(part)], values.dtype)
        present = dict(zip(jobs, self._present(list(jobs)), strict=True))
        wanted: dict[str, Bytes | None] = {}
        for key, values in jobs.items():
            if (data := present[key]) is not None:
                with suppress(CorruptDataError):
                    if has_same_bits(values, decode_key(layout, key, data, values)):
                        wanted[key] = data
        for key, data, decoded in recode_keys(layout, {key: jobs[key] for key in jobs if key not in wanted}):
            with in_chunk(key):
                wanted[key] = data
                self._check(jobs[key], decoded)
        self._store({key: wanted[key] for key in jobs}, decoded=True, present=list(present.values()))

    def _check(self, values: Array, decoded: Array) -> None:
        """Compare what must come back exactly. A lossy codec is held to its bound as it encodes."""
        is_exact = self._planned.layout().key_chain.plan.is_exact
        if (is_exact or self._exact) and np.any(wrong := differs(values, decoded)):
            if is_exact:
                raise CorruptDataError("the new codecs do not give back what they were given")
            how = f"exactly, as {self._source.path!r} needs: a lossy codec must declare its error_bound"
            raise_loss("a codec", values, wrong, how)
        if not is_exact:
            gaps = errors(values.reshape(-1), self._meaning, decoded.reshape(-1), self._meaning)
            self._changes.append(float(gaps[differs(values, decoded).reshape(-1)].max(initial=0)))

    def _present(self, keys: list[str]) -> list[Bytes | None]:
        return [None] * len(keys) if self._mode == "new" else self._target.get(keys)

    def _store(
        self, wanted: dict[str, Bytes | None], *, decoded: bool, present: list[Bytes | None] | None = None
    ) -> None:
        present = self._present(list(wanted)) if present is None else present
        changed = {
            key: data
            for (key, data), old in zip(wanted.items(), present, strict=True)
            if not _same(data, old)
        }
        if changed:
            if self._mode == "compare":
                raise ConfigError(
                    f"the target holds other data, in {next(iter(changed))!r}: choose an empty one"
                )
            self._target.put(changed)
            for (key, data), found in zip(changed.items(), self._target.get(list(changed)), strict=True):
                if not _same(data, found):
                    raise CorruptDataError("the target does not hold what was written to it", key=key)
        stored = sum(data is not None for data in wanted.values())
        written = sum(data is not None for data in changed.values())
        self._counts.append(
            Counter(
                done=len(wanted),
                nbytes=sum(map(len, filter(None, wanted.values()))),
                stored=stored,
                resumed=stored - written,
                copied=0 if decoded else written,
            )
        )


def _same(first: Bytes | None, second: Bytes | None) -> bool:
    return first is second or (first is not None and second is not None and bytes(first) == bytes(second))


def _chunks_in(layout: Layout, at: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return the coordinates, among all the array's chunks, of those under one key."""
    grid = (1,) * len(at) if layout.shard is None else layout.shard.grid
    return list(itertools.product(*(range(i * n, (i + 1) * n) for i, n in zip(at, grid, strict=True))))


def _span(source_edges: tuple[int, ...], new: Layout) -> tuple[int, ...]:
    """Return how many of the target's keys to take at once, so as not to read the source's over and over."""
    span = [-(-theirs // ours) for theirs, ours in zip(source_edges, new.key_shape, strict=True)]
    while new.key_bytes * math.prod(span) > max(_LARGEST_BLOCK, new.key_bytes):
        span[span.index(max(span))] = (max(span) + 1) // 2
    return tuple(span)
