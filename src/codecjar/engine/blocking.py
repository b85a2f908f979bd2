"""Reads and writes on stores that need no event loop: zarr's own local and memory stores."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from zarr.storage import LocalStore, MemoryStore

from codecjar import _zarr_compat as compat
from codecjar._threads import in_batches, taking_turns
from codecjar.engine.files import Folder, thread_lock
from codecjar.engine.layout import ChunkLayout, Request, Task
from codecjar.engine.shard_read import ShardRead, read_key, read_one_chunk
from codecjar.engine.shards import Layout, ShardLayout
from codecjar.errors import CodecError, in_chunk
from codecjar.spec import Bytes


class Memory:
    """The keys of a memory store."""

    def __init__(self, mapping: Any) -> None:
        self._mapping = mapping

    def get(self, key: str) -> Bytes | None:
        buffer = self._mapping.get(key)
        return None if buffer is None else compat.from_buffer(buffer)

    def put(self, key: str, data: Bytes | None) -> None:
        self.update(key, lambda old: data)

    def update(self, key: str, change: Callable[[Bytes | None], Bytes | None]) -> None:
        with thread_lock((id(self._mapping), key)):
            data = change(self.get(key))
            if data is not None:  # copied, as it may view the caller's array, or a far larger allocation
                self._mapping[key] = compat.to_buffer(memoryview(data).tobytes())
            elif key in self._mapping:
                del self._mapping[key]


Keys: TypeAlias = Folder | Memory


def direct_access(store: Any) -> Keys | None:
    """Return a way past the store's own methods. A subclass or a wrapper gets none: it has its own."""
    if type(store) is LocalStore:
        return Folder(store.root)
    if type(store) is MemoryStore and isinstance(compat.memory_of(store), dict):
        return Memory(compat.memory_of(store))
    return None


def read(keys: Keys, layout: Layout, tasks: Iterable[Task], request: Request) -> set[str]:
    """Fill the request's array, and return the keys that were missing."""
    missing: set[str] = set()

    def read_batch(batch: list[Task]) -> None:
        if len(batch) > 1 and request.basic and isinstance(layout, ChunkLayout):
            batch = _read_together(keys, layout, batch, request)
        for task in batch:
            if not read_one(keys, layout, task, request) and request.notes_missing:
                missing.add(task[0])

    in_batches(read_batch, tasks, layout.nbytes)
    return missing


def _read_together(keys: Keys, layout: ChunkLayout, batch: list[Task], request: Request) -> list[Task]:
    """Read small chunks at once. Return the tasks that need a closer look: missing or damaged chunks."""
    pieces, parts, left = [], [], []
    with taking_turns():
        for task in batch:
            if (data := keys.get(task[0])) is None:
                left.append(task)
            else:
                pieces.append(data)
                parts.append((task[1], request.view(task[2])))
    try:
        layout.read_parts(pieces, parts)
    except CodecError:
        return batch
    return left


def read_one(keys: Keys, layout: Layout, task: Task, request: Request) -> bool:
    """Read one key, and say whether it was there."""
    try:
        if isinstance(layout, ShardLayout) and isinstance(keys, Folder):
            return _read_shard_file(keys, layout, task, request)
        read_key(layout, data := keys.get(task[0]), task, request)
    except CodecError as error:
        error.key = task[0]
        raise
    return data is not None


def _read_shard_file(folder: Folder, layout: ShardLayout, task: Task, request: Request) -> bool:
    file = folder.open(task[0])
    if file is None:
        read_key(layout, None, task, request)
        return False
    try:
        if not (request.basic and read_one_chunk(layout, file, task, request)):
            ShardRead(layout, task, request).run_blocking(file.read, file.size)
    finally:
        file.close()
    return True


def write(keys: Keys, layout: Layout, tasks: Iterable[Task], request: Request) -> None:
    def write_batch(batch: list[Task]) -> None:
        if len(batch) > 1 and request.basic and isinstance(layout, ChunkLayout):
            batch = _write_together(keys, layout, batch, request)
        for task in batch:
            _write_one(keys, layout, task, request)

    in_batches(write_batch, tasks, layout.nbytes)


def _write_together(keys: Keys, layout: ChunkLayout, batch: list[Task], request: Request) -> list[Task]:
    """Write small, whole chunks at once. Return the tasks that need a closer look: partial or refused."""
    names, chunks, left = [], [], []
    for task in batch:
        if task[3] and (chunk := request.view(task[2])).shape == layout.shape:
            names.append(task[0])
            chunks.append(chunk)
        else:
            left.append(task)
    try:
        encoded = layout.encode_whole(chunks)
    except CodecError:
        return batch
    for name, data in zip(names, encoded, strict=True):
        keys.put(name, data)
    return left


def _write_one(keys: Keys, layout: Layout, task: Task, request: Request) -> None:
    with in_chunk(task[0]):
        if layout.keeps_old(task, request):
            keys.update(task[0], lambda old: layout.write(old, task, request))
        else:
            keys.put(task[0], layout.write(None, task, request))
