"""Subclasses of zarr's classes that override private methods, so that no other module has to name those."""

import threading
from typing import TYPE_CHECKING, Any

import zarr
from zarr.abc.buffer import BufferPrototype, NDBuffer
from zarr.storage import ZipStore

from codecjar._backports import interrupt_safe

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from zarr.core.buffer import NDArrayLikeOrScalar
    from zarr.core.indexing import Fields, Indexer

_zip_open_lock = interrupt_safe(threading.Lock())


class AsyncArrayBase(zarr.AsyncArray[Any]):
    """An `AsyncArray` whose subclasses can intercept reads and writes.

    Once one of zarr's indexers has parsed a selection, zarr calls `read_indexed` or `write_indexed`. By
    default these do what zarr would do.
    """

    async def read_indexed(
        self,
        indexer: "Indexer",
        prototype: BufferPrototype,
        out: NDBuffer | None = None,
        fields: "Fields | None" = None,
    ) -> "NDArrayLikeOrScalar":
        return await super()._get_selection(indexer, prototype=prototype, out=out, fields=fields)

    async def write_indexed(
        self,
        indexer: "Indexer",
        value: "ArrayLike",
        prototype: BufferPrototype,
        fields: "Fields | None" = None,
    ) -> None:
        await super()._set_selection(indexer, value, prototype=prototype, fields=fields)

    async def _get_selection(
        self,
        indexer: "Indexer",
        *,
        prototype: BufferPrototype,
        out: NDBuffer | None = None,
        fields: "Fields | None" = None,
    ) -> "NDArrayLikeOrScalar":
        return await self.read_indexed(indexer, prototype, out, fields)

    async def _set_selection(
        self,
        indexer: "Indexer",
        value: "ArrayLike",
        *,
        prototype: BufferPrototype,
        fields: "Fields | None" = None,
    ) -> None:
        await self.write_indexed(indexer, value, prototype, fields)


class GroupBase(zarr.Group):
    """A `Group` whose methods all delegate to the `AsyncGroup` that `current_async_group` returns."""

    def current_async_group(self) -> zarr.AsyncGroup:
        raise NotImplementedError

    @property
    def _async_group(self) -> zarr.AsyncGroup:
        return self.current_async_group()


def get_async_group(group: zarr.Group) -> zarr.AsyncGroup:
    return group._async_group


class LazyZipStore(ZipStore):
    """A `ZipStore` that opens its file on first use. In older zarr, a `ZipStore` must be opened first."""

    def __getattr__(self, name: str) -> object:
        # Opening the store sets `_zf` and `_lock`. An instance without `path` is not initialised yet.
        if name not in ("_zf", "_lock") or "path" not in vars(self):
            raise AttributeError(name)
        with _zip_open_lock:
            if not self._is_open:
                self._sync_open()
        return vars(self)[name]
