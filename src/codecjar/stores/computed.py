"""A read-only zarr store whose objects are computed on demand, such as the chunks of a netCDF file."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import NoReturn, TypeVar

from zarr.abc.store import ByteRequest, Store

from codecjar import _zarr_compat as compat
from codecjar.errors import ConfigError
from codecjar.spec import BytesLike
from codecjar.stores.store_io import DirectStoreIO, Payload, StoreCoroutine, UpdateFunction

T = TypeVar("T")

_READ_ONLY_MESSAGE = "this source can only be read: convert it to a zarr store in order to change it"


class ComputedStore(Store):
    """The base class of read-only stores that compute their objects.

    A subclass implements two blocking methods, `read` and `list_keys`. This class derives zarr's
    asynchronous interface from them.
    """

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self) -> None:
        super().__init__(read_only=True)

    def read(self, key: str) -> BytesLike | None:
        """Compute the object under a key, or return `None` if there is no such key."""
        raise NotImplementedError

    def list_keys(self, prefix: str, *, with_chunks: bool) -> Iterator[str]:
        """Yield the keys that begin with a prefix: those of metadata, and of chunks too if `with_chunks`."""
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    async def get(
        self, key: str, prototype: compat.BufferPrototype | None, byte_range: ByteRequest | None = None
    ) -> compat.Buffer | None:
        data = await asyncio.to_thread(self.read, key)
        if data is None:
            return None
        buffer: compat.Buffer | None = compat.slice_byte_range(compat.to_buffer(data), byte_range)
        return buffer

    async def get_partial_values(
        self, prototype: compat.BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[compat.Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return await self.get(key, prototype=None) is not None

    async def set(self, key: str, value: compat.Buffer) -> NoReturn:
        raise ConfigError(_READ_ONLY_MESSAGE)

    async def delete(self, key: str) -> NoReturn:
        raise ConfigError(_READ_ONLY_MESSAGE)

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in self.list_keys(prefix, with_chunks=True):
            yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        folder = f"{prefix.rstrip('/')}/".lstrip("/")
        keys = self.list_keys(folder, with_chunks=False)
        for name in {key[len(folder) :].split("/")[0] for key in keys}:
            yield name


class ComputedStoreIO(DirectStoreIO):
    """Reads a `ComputedStore` through its blocking `read` method, and refuses every write."""

    def __init__(self, store: ComputedStore) -> None:
        self._store = store

    def read(self, key: str) -> BytesLike | None:
        return self._store.read(key)

    async def run_async(self, work: StoreCoroutine[T], *, run_inline: bool = False) -> T:
        """Run `work` in a thread, even if `run_inline` is true.

        A third-party library computes the objects. It may take long, or need the event loop itself.
        """
        return await super().run_async(work, run_inline=False)

    def put_unless_kept(
        self, items: Sequence[tuple[str, Payload | None]], keep: Callable[[str], bool] | None
    ) -> NoReturn:
        raise ConfigError(_READ_ONLY_MESSAGE)

    async def update(self, key: str, change: UpdateFunction, nbytes: int | None) -> NoReturn:
        raise ConfigError(_READ_ONLY_MESSAGE)
