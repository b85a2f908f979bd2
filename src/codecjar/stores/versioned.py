"""I/O on zarr's `ObjectStore`, which calls obstore directly in order to see the ETag of each reply.

Reading part of a shard takes one request for its index and more for its chunks. Requiring the same ETag in
all of them ensures that the chunks come from the version of the shard that the index describes.
"""

from typing import TYPE_CHECKING, Any

from zarr.storage import ObjectStore

from codecjar._libraries import import_library
from codecjar.spec import BytesLike
from codecjar.stores.remote import RemoteRangeReader, RemoteStoreIO, is_range_error
from codecjar.stores.store_io import ObjectChangedError, ObjectPart, RangeReader

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta

_MISSING_OBJECT_ERRORS = FileNotFoundError, IsADirectoryError, NotADirectoryError


class ObjectStoreIO(RemoteStoreIO):
    """A `RemoteStoreIO` whose range readers notice when their object has been replaced."""

    has_versions = True

    def __init__(self, store: ObjectStore[Any]) -> None:
        super().__init__(store)
        self._obstore_store = store.store
        self._obstore = import_library("obstore")
        self._exceptions = import_library("obstore.exceptions")

    async def open(self, key: str, length: int, *, at_start: bool) -> tuple[RangeReader, BytesLike] | None:
        if self._has_ranges:
            try:
                data, meta = await self._get_prefix_or_suffix(key, length, at_start=at_start)
            except _MISSING_OBJECT_ERRORS:
                return None
            except self._exceptions.BaseError as error:
                if not is_range_error(error):
                    raise
                self._has_ranges = not isinstance(error, self._exceptions.NotSupportedError)
            else:
                if len(data) == length:
                    return RemoteRangeReader(self, key, version=meta["e_tag"], size=meta["size"]), data
        return await self.open_whole(key, length, at_start=at_start)

    async def _get_prefix_or_suffix(
        self, key: str, length: int, *, at_start: bool
    ) -> "tuple[BytesLike, ObjectMeta]":
        try:
            return await self._request(key, {"range": (0, length) if at_start else {"suffix": length}})
        except self._exceptions.NotSupportedError:  # Azure has no suffix requests.
            if at_start:
                raise
            size = (await self._obstore.head_async(self._obstore_store, key))["size"]
            # Read to the end. If the size changes between the two requests, the reply has the wrong length,
            # which the caller notices.
            return await self._request(key, {"range": {"offset": max(size - length, 0)}})

    async def get_part(self, key: str, start: int, stop: int) -> ObjectPart | None:
        try:
            data, meta = await self._request(key, {"range": (start, stop)})
        except _MISSING_OBJECT_ERRORS:
            return None
        except self._exceptions.BaseError as error:
            if not is_range_error(error):
                raise
            return ObjectPart(b"")
        return ObjectPart(data, meta["e_tag"], meta["size"])

    async def get_range(self, key: str, start: int, stop: int, version: str | None) -> BytesLike:
        options: GetOptions = {"range": (start, stop)}
        if version is not None and not version.startswith("W/"):  # A weak ETag never satisfies If-Match.
            options["if_match"] = version
        try:
            data, meta = await self._request(key, options)
        except (self._exceptions.PreconditionError, *_MISSING_OBJECT_ERRORS) as error:
            raise ObjectChangedError(try_ranges=True) from error
        except self._exceptions.BaseError as error:
            # Status 412 is a failed precondition. If obstore raises a generic error, only its text says so.
            if is_range_error(error) or "412" in str(error):
                raise ObjectChangedError(try_ranges=False) from error
            raise
        if version is not None and meta["e_tag"] != version:  # A server may ignore If-Match.
            raise ObjectChangedError(try_ranges=True)
        if len(data) != stop - start:
            raise ObjectChangedError(try_ranges=False)
        return data

    async def _request(self, key: str, options: "GetOptions") -> "tuple[BytesLike, ObjectMeta]":
        async with self._request_slots:
            self._raise_if_stopped()
            reply = await self._obstore.get_async(self._obstore_store, key, options=options)
            meta = reply.meta
            return memoryview(await reply.bytes_async()), meta
