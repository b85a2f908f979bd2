"""The keys of zarr's `MemoryStore`."""

from collections.abc import MutableMapping, Sequence

from codecjar import _zarr_compat as compat
from codecjar.spec import Bytes
from codecjar.stores.base import Change, DirectKeys, Payload, own_bytes
from codecjar.stores.folder import thread_lock


class Memory(DirectKeys):
    def __init__(self, mapping: MutableMapping[str, compat.Buffer]) -> None:
        self._mapping = mapping

    def read(self, key: str) -> Bytes | None:
        buffer = self._mapping.get(key)
        return None if buffer is None else compat.from_buffer(buffer)

    async def get(self, keys: Sequence[str]) -> list[Bytes | None]:
        return list(map(self.read, keys))

    async def put(self, items: Sequence[tuple[str, Payload | None]]) -> None:
        for key, data in items:
            with thread_lock((id(self._mapping), key)):
                self._set(key, data)

    async def update(self, key: str, change: Change, nbytes: int | None) -> None:
        with thread_lock((id(self._mapping), key)):
            self._set(key, change(self.read(key)))

    def _set(self, key: str, data: Payload | None) -> None:
        if data is not None:
            self._mapping[key] = compat.to_buffer(own_bytes(data))
        elif key in self._mapping:
            del self._mapping[key]
