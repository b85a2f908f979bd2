"""Reads and writes on stores that need no event loop: zarr's own local and memory stores."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from zarr.storage import LocalStore, MemoryStore

from codecjar import _zarr_compat as compat
from codecjar._threads import for_each
from codecjar.engine.files import Folder, thread_lock
from codecjar.engine.layout import Request, Task
from codecjar.engine.shards import Layout, ShardLayout, ShardRead
from codecjar.errors import CodecError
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

    def read_one(task: Task) -> None:
        try:
            if isinstance(layout, ShardLayout) and isinstance(keys, Folder):
                found = _read_shard_file(keys, layout, task, request)
            else:
                layout.read(data := keys.get(task[0]), task, request)
                found = data is not None
        except CodecError as error:
            error.key = task[0]
            raise
        if not found and request.notes_missing:
            missing.add(task[0])

    for_each(read_one, tasks, layout.nbytes)
    return missing


def _read_shard_file(folder: Folder, layout: ShardLayout, task: Task, request: Request) -> bool:
    file = folder.open(task[0])
    if file is None:
        layout.read(None, task, request)
        return False
    try:
        shard, reading = layout.shard, ShardRead(layout, task, request)
        start = 0 if shard.index_at_start else max(file.size - shard.index_size, 0)
        runs = reading.plan(file.read(start, shard.index_size), file.size, longest=1 << 18)
        for_each(lambda run: reading.decode(file.read(run[0], run[1] - run[0]), run), runs, reading.run_bytes)
        reading.finish()
    finally:
        file.close()
    return True


def write(keys: Keys, layout: Layout, tasks: Iterable[Task], request: Request) -> None:
    def write_one(task: Task) -> None:
        try:
            if layout.keeps_old(task, request):
                keys.update(task[0], lambda old: layout.write(old, task, request))
            else:
                keys.put(task[0], layout.write(None, task, request))
        except CodecError as error:
            error.key = task[0]
            raise

    for_each(write_one, tasks, layout.nbytes)
