"""A read-only store whose values are made when they are asked for."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from zarr.abc.store import Store

from codecjar import _zarr_compat as compat
from codecjar.errors import ConfigError
from codecjar.spec import BytesLike
from codecjar.stores.store_io import DirectStoreIO, Payload, StoreCoroutine, UpdateFunction

T = TypeVar("T")

_READ_ONLY = "this source can only be read"


class ComputedStore(Store):
    """A subclass gives two blocking methods, and zarr's follow from them."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self) -> None:
        super().__init__(read_only=True)

    def read(self, key: str) -> BytesLike | None:
        raise NotImplementedError

    def list_keys(self, prefix: str, *, with_chunks: bool) -> Iterator[str]:
        """Yield the keys that begin with a prefix."""
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        data = await asyncio.to_thread(self.read, key)
        return None if data is None else compat.slice_byte_range(compat.to_buffer(data), byte_range)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> Any:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return await self.get(key, None) is not None

    async def set(self, key: str, value: Any) -> NoReturn:
        raise ConfigError(_READ_ONLY)

    async def delete(self, key: str) -> NoReturn:
        raise ConfigError(_READ_ONLY)

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in self.list_keys(prefix, with_chunks=True):
            yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        start = f"{prefix.rstrip('/')}/".lstrip("/")
        for name in {key[len(start) :].split("/")[0] for key in self.list_keys(start, with_chunks=False)}:
            yield name


class ComputedStoreIO(DirectStoreIO):
    """The keys of such a store."""

    def __init__(self, store: ComputedStore) -> None:
        self._store = store

    def read(self, key: str) -> BytesLike | None:
        return self._store.read(key)

    async def run_async(self, work: StoreCoroutine[T], *, run_inline: bool = False) -> T:
        """Another library makes the values. It may take long, or need the event loop itself."""
        return await super().run_async(work, run_inline=False)

    def put_unless_kept(
        self, items: Sequence[tuple[str, Payload | None]], keep: Callable[[str], bool] | None
    ) -> NoReturn:
        raise ConfigError(_READ_ONLY)

    async def update(self, key: str, change: UpdateFunction, nbytes: int | None) -> NoReturn:
        raise ConfigError(_READ_ONLY)
