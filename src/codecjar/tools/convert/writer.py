"""Writes the encoded chunks of a conversion to the target, and reads each stored object back to check it.

A *stored object* is a shard if the array is sharded, and otherwise a chunk. `TargetArray` writes whole stored
objects. `ChunkSink` takes single chunks, and assembles them into shards if the target is sharded. The
package's docstring defines the other terms.
"""

import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from codecjar.errors import ConfigError, CorruptDataError
from codecjar.pipeline.shard import ShardFormat
from codecjar.spec import BytesLike, Shape
from codecjar.stores.location import StoreLocation
from codecjar.stores.store_io import ByteStream
from codecjar.tools.dataset.array import StoredArray

_WRITE_BYTES = 2 << 20
"""A larger shard is streamed in parts of about this size. Smaller shards are gathered up to this size."""
_MAX_ENTRIES_AT_ONCE = 4096
"""How many of a shard's chunk entries are turned into Python objects at a time, to bound their memory."""

WriteMode: TypeAlias = Literal["new", "resume", "compare"]
"""How to treat what the target already holds.

`"new"` assumes that the target is empty. `"resume"` keeps the stored objects that are already right.
`"compare"` writes nothing, and raises `ConfigError` unless every stored object is already right.
"""

BytesByPosition: TypeAlias = dict[Shape, BytesLike | None]
"""Encoded chunks or shards by their positions in the array. `None` stands for one that is not stored."""


@dataclass
class WriteStatistics:
    """What one or more tasks did.

    Attributes:
        stored: The number of their chunks or shards that are now stored in the target.
        written: How many of these had to be written, because an earlier run had not stored them.
        nbytes: The total size of the stored chunks or shards.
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
    """One array of the target, as tasks write to it.

    Attributes:
        location: The root of the target.
        planned: The array as its planned metadata describes it.
        mode: How to treat what the target already holds.
        max_buffer_bytes: The most bytes of unfinished shards to keep in memory. Beyond that, they are kept in
            a temporary file.
    """

    location: StoreLocation
    planned: StoredArray
    mode: WriteMode
    max_buffer_bytes: int

    def write(self, objects: Mapping[Shape, BytesLike | None]) -> WriteStatistics:
        """Store whole chunks or shards by position, and delete those given as `None`. This is thread-safe."""
        by_key = {self.planned.key(position): data for position, data in objects.items()}
        existing = [None] * len(by_key) if self.mode == "new" else self.location.get(list(by_key))
        changed = {
            key: data
            for (key, data), old_data in zip(by_key.items(), existing, strict=True)
            if not _have_same_bytes(data, old_data)
        }
        del existing  # Free these bytes before the new ones are read back.
        if changed:
            self._check_writable(next(iter(changed)))
            self.location.put(changed)
            for (key, data), read_back in zip(changed.items(), self.location.get(list(changed)), strict=True):
                if not _have_same_bytes(data, read_back):
                    raise _read_back_error(key)
        stored = [data for data in by_key.values() if data is not None]
        written = sum(data is not None for data in changed.values())
        return WriteStatistics(stored=len(stored), written=written, nbytes=sum(map(len, stored)))

    def write_large(self, key: str, data: ByteStream, nbytes: int) -> WriteStatistics:
        """Store one shard of `nbytes`. If the target is a local folder, it is never in memory as a whole."""
        if self.mode != "new" and self.location.has_content(key, data, nbytes):
            return WriteStatistics(stored=1, written=0, nbytes=nbytes)
        self._check_writable(key)
        self.location.put({key: data})
        if not self.location.has_content(key, data, nbytes):
            raise _read_back_error(key)
        return WriteStatistics(stored=1, written=1, nbytes=nbytes)

    def _check_writable(self, key: str) -> None:
        if self.mode == "compare":
            raise ConfigError(f"the target holds other data, in {key!r}: choose an empty one")


def _read_back_error(key: str) -> CorruptDataError:
    return CorruptDataError("the target does not hold what was written to it", key=key)


def _have_same_bytes(first: BytesLike | None, second: BytesLike | None) -> bool:
    if first is second:  # This includes two `None`s.
        return True
    return first is not None and second is not None and bytes(first) == bytes(second)


class ChunkSink:
    """Receives the encoded chunks of one or more tasks, in any order.

    If the target has no shards, chunks are written at once. Otherwise they wait in a spool, which is in
    memory or in a temporary file, until `finish` assembles and writes the shards.

    Attributes:
        statistics: What has been written so far.
    """

    def __init__(self, target: TargetArray) -> None:
        self._target = target
        self._shard_format = target.planned.layout().shard
        self.statistics = WriteStatistics()
        # For the position of each shard, three integers for each of its chunks: the chunk's number (its row
        # in the shard's index), its offset in the spool, and its length. A flat array keeps this small.
        self._entries: dict[Shape, array[int]] = {}
        # A limit of 0 would mean no limit.
        self._spool = tempfile.SpooledTemporaryFile(max(target.max_buffer_bytes, 1))  # noqa: SIM115

    def close(self) -> None:
        self._spool.close()

    def add(self, chunks: Mapping[Shape, BytesLike | None]) -> None:
        """Take encoded chunks, by their positions among all of the array's chunks."""
        if self._shard_format is None:
            self.statistics.add(self._target.write(chunks))
            return
        for position, data in chunks.items():
            shard_position = []
            chunk_number = 0
            for index, chunks_per_shard in zip(position, self._shard_format.grid, strict=True):
                shard_position.append(index // chunks_per_shard)
                chunk_number = chunk_number * chunks_per_shard + index % chunks_per_shard
            if data is not None:
                offset = self._spool.tell()
                length = self._spool.write(data)
                entries = self._entries.setdefault(tuple(shard_position), array("q"))
                entries.extend((chunk_number, offset, length))

    def finish(self, shard_positions: Iterable[Shape]) -> WriteStatistics:
        """Write the shards at these positions, and make sure that a shard with no chunks is not stored."""
        if self._shard_format is None:
            return self.statistics
        small_shards: BytesByPosition = {}
        for position in shard_positions:
            entries = self._entries.pop(position, None)
            if not entries:
                small_shards[position] = None
                continue
            stream, nbytes = self._assemble_shard(self._shard_format, entries)
            if nbytes > _WRITE_BYTES:
                key = self._target.planned.key(position)
                self.statistics.add(self._target.write_large(key, stream, nbytes))
                continue
            small_shards[position] = b"".join(stream)
            if sum(len(data or b"") for data in small_shards.values()) > _WRITE_BYTES:
                self.statistics.add(self._target.write(small_shards))
                small_shards = {}
        self.statistics.add(self._target.write(small_shards))
        return self.statistics

    def _assemble_shard(self, shard_format: ShardFormat, entries: "array[int]") -> tuple[ByteStream, int]:
        """Return a stream of a shard's bytes, which reads its chunks from the spool, and the shard's size."""
        table = np.frombuffer(entries, np.int64).reshape(-1, 3)
        table[:] = table[table[:, 0].argsort()]  # `lay_out_chunks` needs ascending chunk numbers.
        chunk_numbers, lengths = table[:, 0], table[:, 2]
        write_order, shard_index = shard_format.lay_out_chunks(chunk_numbers, lengths.astype(np.uint64))

        def iter_parts() -> Iterator[BytesLike]:
            if shard_format.index_at_start:
                yield shard_index
            part = bytearray()
            for start in range(0, len(write_order), _MAX_ENTRIES_AT_ONCE):
                rows = table[chunk_numbers.searchsorted(write_order[start : start + _MAX_ENTRIES_AT_ONCE])]
                for _, offset, length in rows.tolist():
                    self._spool.seek(offset)
                    part += self._spool.read(length)
                    if len(part) >= _WRITE_BYTES:
                        yield part
                        part = bytearray()
            yield part
            if not shard_format.index_at_start:
                yield shard_index

        return ByteStream(iter_parts), int(lengths.sum()) + len(shard_index)
