"""Base classes that turn the private methods of zarr's that we override into names of our own."""

import threading
from typing import Any

import zarr
from zarr.storage import ZipStore

_opening_zip = threading.Lock()


class AsyncArrayBase(zarr.AsyncArray[Any]):
    """zarr calls `read_indexed` or `write_indexed` once one of its indexers has parsed a selection."""

    async def read_indexed(self, indexer: Any, prototype: Any, out: Any = None, fields: Any = None) -> Any:
        return await super()._get_selection(indexer, prototype=prototype, out=out, fields=fields)

    async def write_indexed(self, indexer: Any, value: Any, prototype: Any, fields: Any = None) -> None:
        await super()._set_selection(indexer, value, prototype=prototype, fields=fields)

    async def _get_selection(
        self, indexer: Any, *, prototype: Any, out: Any = None, fields: Any = None
    ) -> Any:
        return await self.read_indexed(indexer, prototype, out, fields)

    async def _set_selection(self, indexer: Any, value: Any, *, prototype: Any, fields: Any = None) -> None:
        await self.write_indexed(indexer, value, prototype, fields)


class GroupBase(zarr.Group):
    """All of zarr's methods ask `current_async_group` for the group that does the work."""

    def current_async_group(self) -> zarr.AsyncGroup:
        raise NotImplementedError

    @property
    def _async_group(self) -> zarr.AsyncGroup:
        return self.current_async_group()


def get_async_group(group: zarr.Group) -> zarr.AsyncGroup:
    return group._async_group


class LazyZipStore(ZipStore):
    """Opens on first use, which older zarr's does only when asked."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("_zf", "_lock") or "path" not in vars(self):
            raise AttributeError(name)
        with _opening_zip:
            if not self._is_open:
                self._sync_open()
        return vars(self)[name]
