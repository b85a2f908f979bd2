"""Where a task of `convert` puts encoded chunks: into keys of the target, each of which is read back."""

import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from codecjar.errors import ConfigError, CorruptDataError
from codecjar.pipeline.shard import ShardFormat
from codecjar.spec import BytesLike, Shape
from codecjar.stores.location import StoreLocation
from codecjar.stores.store_io import ByteStream
from codecjar.tools.dataset.array import StoredArray

_RUN_BYTES = 2 << 20
_ENTRIES_AT_ONCE = 4096


@dataclass
class WriteStatistics:
    """What tasks did.

    Attributes:
        stored: The target's keys that hold anything.
        written: Of those, the ones that weren't there already.
        nbytes: The size of the stored ones.
        max_error: The largest change to a value, in physical units.
    """

    stored: int = 0
    written: int = 0
    nbytes: int = 0
    max_error: float = 0.0

    def add(self, other: "WriteStatistics") -> None:
        self.stored += other.stored
        self.written += other.written
        self.nbytes += other.nbytes
        self.max_error = max(self.max_error, other.max_error)


@dataclass(frozen=True)
class TargetArray:
    """One array of the target.

    Attributes:
        place: Its store.
        planned: Its metadata.
        mode: `"new"` for an empty target; `"resume"` to keep the keys that are right; `"compare"` to write
            nothing, and raise unless all are.
        max_buffer_bytes: The most bytes of unfinished shards to keep in memory. More go to a temporary file.
    """

    place: StoreLocation
    planned: StoredArray
    mode: str
    max_buffer_bytes: int

    def write(self, by_coordinates: Mapping[Shape, BytesLike | None]) -> WriteStatistics:
        """Store whole keys. Threads may call this side by side."""
        wanted = {self.planned.key(at): data for at, data in by_coordinates.items()}
        present = [None] * len(wanted) if self.mode == "new" else self.place.get(list(wanted))
        changed = {
            key: data
            for (key, data), old in zip(wanted.items(), present, strict=True)
            if not _same(data, old)
        }
        del present
        if changed:
            self._check_writable(next(iter(changed)))
            self.place.put(changed)
            for (key, data), found in zip(changed.items(), self.place.get(list(changed)), strict=True):
                if not _same(data, found):
                    raise _not_as_written(key)
        stored = [data for data in wanted.values() if data is not None]
        written = sum(data is not None for data in changed.values())
        return WriteStatistics(len(stored), written, sum(map(len, stored)))

    def write_large(self, key: str, data: ByteStream, nbytes: int) -> WriteStatistics:
        """Like `write`, without ever holding all of it if the target is a folder."""
        is_there = self.mode != "new" and self.place.has_content(key, data, nbytes)
        if not is_there:
            self._check_writable(key)
            self.place.put({key: data})
            if not self.place.has_content(key, data, nbytes):
                raise _not_as_written(key)
        return WriteStatistics(1, int(not is_there), nbytes)

    def _check_writable(self, key: str) -> None:
        if self.mode == "compare":
            raise ConfigError(f"the target holds other data, in {key!r}: choose an empty one")


def _not_as_written(key: str) -> CorruptDataError:
    return CorruptDataError("the target does not hold what was written to it", key=key)


def _same(first: BytesLike | None, second: BytesLike | None) -> bool:
    return first is second or (first is not None and second is not None and bytes(first) == bytes(second))


class ChunkSink:
    """Takes one task's chunks, by their coordinates among all the array's. Shards are written at its end."""

    def __init__(self, target: TargetArray) -> None:
        self._target, self._shard, self.done = target, target.planned.layout().shard, WriteStatistics()
        # A shard may have very many chunks, so each has just its number, offset and length in a flat array.
        self._shards: dict[Shape, array[int]] = {}
        self._spool = tempfile.SpooledTemporaryFile(max(target.max_buffer_bytes, 1))  # noqa: SIM115

    def close(self) -> None:
        self._spool.close()

    def add(self, chunks: Mapping[Shape, BytesLike | None]) -> None:
        if self._shard is None:
            self.done.add(self._target.write(chunks))
            return
        for at, data in chunks.items():
            key, number = [], 0
            for index, count in zip(at, self._shard.grid, strict=True):
                key.append(index // count)
                number = number * count + index % count
            if data is not None:
                entry = number, self._spool.tell(), self._spool.write(data)
                self._shards.setdefault(tuple(key), array("q")).extend(entry)

    def finish(self, keys: Iterable[Shape]) -> WriteStatistics:
        """Write the task's shards, and see to it that those without a chunk aren't stored."""
        if self._shard is None:
            return self.done
        small: dict[Shape, BytesLike | None] = {}
        for at in keys:
            if not (chunks := self._shards.pop(at, None)):
                small[at] = None
                continue
            stream, nbytes = self._joined(self._shard, chunks)
            if nbytes > _RUN_BYTES:
                self.done.add(self._target.write_large(self._target.planned.key(at), stream, nbytes))
                continue
            small[at] = b"".join(stream)
            if sum(len(data or b"") for data in small.values()) > _RUN_BYTES:
                self.done.add(self._target.write(small))
                small = {}
        self.done.add(self._target.write(small))
        return self.done

    def _joined(self, shard: ShardFormat, entries: "array[int]") -> tuple[ByteStream, int]:
        table = np.frombuffer(entries, np.int64).reshape(-1, 3)
        table[:] = table[table[:, 0].argsort()]
        order, index = shard.lay_out_chunks(table[:, 0], table[:, 2].astype(np.uint64))

        def parts() -> Iterator[BytesLike]:
            if shard.index_at_start:
                yield index
            run = bytearray()
            for first in range(0, len(order), _ENTRIES_AT_ONCE):
                rows = table[table[:, 0].searchsorted(order[first : first + _ENTRIES_AT_ONCE])]
                for _, offset, length in rows.tolist():
                    self._spool.seek(offset)
                    run += self._spool.read(length)
                    if len(run) >= _RUN_BYTES:
                        yield run
                        run = bytearray()
            yield run
            if not shard.index_at_start:
                yield index

        return ByteStream(parts), int(table[:, 2].sum()) + len(index)
