"""The keys of zarr's `MemoryStore`."""

from collections.abc import Callable, MutableMapping, Sequence
from functools import partial

from codecjar import _zarr_compat as compat
from codecjar.spec import BytesLike
from codecjar.stores import exit_stack
from codecjar.stores.store_io import Change, DirectStoreIO, Payload, own_bytes


class Memory(DirectStoreIO):
    def __init__(self, mapping: MutableMapping[str, compat.Buffer]) -> None:
        self._mapping = mapping

    def read(self, key: str) -> BytesLike | None:
        buffer = self._mapping.get(key)
        return None if buffer is None else compat.from_buffer(buffer)

    async def listing(self, prefix: str, most: int) -> list[str] | None:
        return [key for key in list(self._mapping) if key.startswith(prefix)]

    def exclude_others(self, prefix: str) -> None:
        exit_stack.claim((id(self._mapping), prefix))

    def replace_unless(
        self, items: Sequence[tuple[str, Payload | None]], keep: Callable[[str], bool] | None
    ) -> list[str]:
        def is_kept(key: str, data: Payload | None) -> bool:
            exit_stack.claim((id(self._mapping), key))
            if keep is not None and key in self._mapping and keep(key):
                return True
            self._set(key, data)
            return False

        return [key for key, data in items if exit_stack.scope(partial(is_kept, key, data))]

    async def update(self, key: str, change: Change, nbytes: int | None) -> None:
        def update() -> None:
            exit_stack.claim((id(self._mapping), key))
            self._set(key, change(self.read(key)))

        exit_stack.scope(update)

    def _set(self, key: str, data: Payload | None) -> None:
        if data is not None:
            self._mapping[key] = compat.to_buffer(own_bytes(data))
        elif key in self._mapping:
            del self._mapping[key]
