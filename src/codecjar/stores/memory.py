"""The keys of zarr's `MemoryStore`."""

from collections.abc import Callable, MutableMapping, Sequence
from functools import partial

from codecjar import _zarr_compat as compat
from codecjar.spec import BytesLike
from codecjar.stores import exit_stack
from codecjar.stores.store_io import DirectStoreIO, Payload, UpdateFunction, payload_to_bytes


class MemoryStoreIO(DirectStoreIO):
    def __init__(self, mapping: MutableMapping[str, compat.Buffer]) -> None:
        self._mapping = mapping

    def read(self, key: str) -> BytesLike | None:
        buffer = self._mapping.get(key)
        return None if buffer is None else compat.from_buffer(buffer)

    async def list_keys(self, prefix: str, most: int) -> list[str] | None:
        return [key for key in list(self._mapping) if key.startswith(prefix)]

    def lock_metadata(self, prefix: str) -> None:
        exit_stack.acquire_thread_lock((id(self._mapping), prefix))

    def put_unless_kept(
        self, items: Sequence[tuple[str, Payload | None]], keep: Callable[[str], bool] | None
    ) -> list[str]:
        def is_kept(key: str, data: Payload | None) -> bool:
            exit_stack.acquire_thread_lock((id(self._mapping), key))
            if keep is not None and key in self._mapping and keep(key):
                return True
            self._set(key, data)
            return False

        return [key for key, data in items if exit_stack.run_in_scope(partial(is_kept, key, data))]

    async def update(self, key: str, change: UpdateFunction, nbytes: int | None) -> None:
        def update() -> None:
            exit_stack.acquire_thread_lock((id(self._mapping), key))
            self._set(key, change(self.read(key)))

        exit_stack.run_in_scope(update)

    def _set(self, key: str, data: Payload | None) -> None:
        if data is not None:
            self._mapping[key] = compat.to_buffer(payload_to_bytes(data))
        elif key in self._mapping:
            del self._mapping[key]
