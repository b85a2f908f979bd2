"""obstore's stores, whose replies carry an ETag. That ties a shard's chunks to the index that was read."""

from typing import Any

from zarr.storage import ObjectStore

from codecjar._libraries import import_library
from codecjar.spec import BytesLike
from codecjar.stores.remote import RemoteRangeReader, RemoteStoreIO, is_range_error
from codecjar.stores.store_io import ObjectChangedError, RangeReader

_MISSING = FileNotFoundError, IsADirectoryError, NotADirectoryError


class ObjectStoreIO(RemoteStoreIO):
    def __init__(self, store: ObjectStore[Any]) -> None:
        super().__init__(store)
        self._store, self._obstore = store.store, import_library("obstore")
        self._errors = import_library("obstore.exceptions")

    async def open(self, key: str, length: int, *, at_start: bool) -> tuple[RangeReader, BytesLike] | None:
        if self._has_ranges:
            try:
                data, meta = await self._end_of(key, length, at_start=at_start)
            except _MISSING:
                return None
            except self._errors.BaseError as error:
                if not is_range_error(error):
                    raise
                self._has_ranges = not isinstance(error, self._errors.NotSupportedError)
            else:
                if len(data) == length:
                    return RemoteRangeReader(self, key, meta["e_tag"], meta["size"]), data
        return await self.open_whole(key, length, at_start=at_start)

    async def _end_of(self, key: str, length: int, *, at_start: bool) -> tuple[BytesLike, Any]:
        try:
            return await self._request(key, {"range": (0, length) if at_start else {"suffix": length}})
        except self._errors.NotSupportedError:  # Azure has no suffix requests
            if at_start:
                raise
            size = (await self._obstore.head_async(self._store, key))["size"]
            # Had the size changed between the two requests, so would the length.
            return await self._request(key, {"range": {"offset": max(size - length, 0)}})

    async def get_range(self, key: str, start: int, stop: int, version: str | None) -> BytesLike:
        options: dict[str, Any] = {"range": (start, stop)}
        if version is not None and not version.startswith("W/"):  # a weak ETag matches no If-Match
            options["if_match"] = version
        try:
            data, meta = await self._request(key, options)
        except (self._errors.PreconditionError, *_MISSING) as error:
            raise ObjectChangedError(try_ranges=True) from error
        except self._errors.BaseError as error:
            if is_range_error(error) or "412" in str(error):
                raise ObjectChangedError(try_ranges=False) from error
            raise
        if version is not None and meta["e_tag"] != version:  # a server may ignore If-Match
            raise ObjectChangedError(try_ranges=True)
        if len(data) != stop - start:
            raise ObjectChangedError(try_ranges=False)
        return data

    async def _request(self, key: str, options: dict[str, Any]) -> tuple[BytesLike, Any]:
        async with self._requests:
            self._check_running()
            reply = await self._obstore.get_async(self._store, key, options=options)
            meta = reply.meta
            return memoryview(await reply.bytes_async()), meta
