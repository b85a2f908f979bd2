"""Reads and writes the dict behind zarr's `MemoryStore` directly. Writers lock each key."""

from collections.abc import Callable, MutableMapping, Sequence
from functools import partial

from codecjar import _zarr_compat as compat
from codecjar.spec import BytesLike
from codecjar.stores import exit_stack
from codecjar.stores.store_io import DirectStoreIO, Payload, UpdateFunction, payload_to_bytes


class MemoryStoreIO(DirectStoreIO):
    """Direct I/O on a `MemoryStore`. Locks are named after the dict, as several stores may share one."""

    def __init__(self, mapping: MutableMapping[str, compat.Buffer]) -> None:
        self._mapping = mapping

    def read(self, key: str) -> BytesLike | None:
        buffer = self._mapping.get(key)
        return None if buffer is None else compat.from_buffer(buffer)

    async def list_keys(self, prefix: str, max_keys: int) -> list[str] | None:
        # Copy the keys first, as another thread may add one meanwhile.
        return [key for key in list(self._mapping) if key.startswith(prefix)]

    def lock_metadata(self, prefix: str) -> None:
        exit_stack.acquire_thread_lock((id(self._mapping), prefix))

    def put_unless_kept(
        self, items: Sequence[tuple[str, Payload | None]], keep: Callable[[str], bool] | None
    ) -> list[str]:
        kept_keys: list[str] = []

        def put_one(key: str, data: Payload | None) -> None:
            exit_stack.acquire_thread_lock((id(self._mapping), key))
            if keep is not None and key in self._mapping and keep(key):
                kept_keys.append(key)
            else:
                self._set_or_delete(key, data)

        for key, data in items:
            exit_stack.run_in_scope(partial(put_one, key, data))
        return kept_keys

    async def update(self, key: str, change: UpdateFunction, nbytes: int | None) -> None:
        def update_under_lock() -> None:
            exit_stack.acquire_thread_lock((id(self._mapping), key))
            self._set_or_delete(key, change(self.read(key)))

        exit_stack.run_in_scope(update_under_lock)

    def _set_or_delete(self, key: str, data: Payload | None) -> None:
        if data is not None:
            self._mapping[key] = compat.to_buffer(payload_to_bytes(data))
        elif key in self._mapping:
            del self._mapping[key]
