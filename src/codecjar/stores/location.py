"""`StoreLocation`: a path in a store, with blocking access to the keys under it, for the tools."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, StorePath, ZipStore

from codecjar import _zarr_compat as compat
from codecjar._backports import batched
from codecjar.errors import ConfigError
from codecjar.spec import BytesLike
from codecjar.stores import durability
from codecjar.stores.io_for_store import make_direct_io, make_store_io
from codecjar.stores.listing import (
    fetch_sizes,
    has_cheap_getsize,
    is_folder_marker,
    iter_listing,
    list_keys,
    list_sizes,
)
from codecjar.stores.listing_cache import clear_listing_cache, without_cached_listings
from codecjar.stores.store_io import ByteStream, ObjectChangedError, Payload, StoreCoroutine, StoreIO

_PROTOCOLS = {"s3", "s3a", "gs", "gcs", "az", "abfs", "adl", "http", "https", "ftp", "sftp", "hdfs", "file"}

_DELETES_AT_ONCE = 1000

T = TypeVar("T")
Locate = Callable[[BytesLike], list[tuple[int, int]]]


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


class StoreLocation:
    """Blocking access to the keys under one path, from any thread."""

    def __init__(
        self, given: Any, *, writable: bool, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self.store_path: StorePath = _store_path(given, writable, storage_options)
        self.store, self._prefix = self.store_path.store, self.store_path.path
        self.is_remote, self.is_synced = make_direct_io(self.store) is None, durability.is_sync_enabled()

    def __str__(self) -> str:
        return redact_url(str(self.store_path))

    @property
    def can_list(self) -> bool:
        """On the web, a listing may be empty for want of an index."""
        is_web = isinstance(self.store, ObjectStore) and type(self.store.store).__name__ == "HTTPStore"
        return self.store.supports_listing and not is_web and self._location()[0] not in ("http", "https")

    def local_path(self) -> Path | None:
        """Return where it is, if it is a plain local store."""
        return Path(self.store.root, self._prefix) if type(self.store) is LocalStore else None

    def size(self, key: str) -> int:
        clear_listing_cache(self.store)
        size: int = compat.sync(self.store.getsize(join(self._prefix, key)))
        return size

    def exists(self, key: str) -> bool:
        with without_cached_listings(self.store):
            return bool(compat.sync(self.store.exists(join(self._prefix, key))))

    def get(self, keys: list[str]) -> list[BytesLike | None]:
        store = make_store_io(self.store)
        return store.run(store.get([join(self._prefix, key) for key in keys]))

    def put(self, items: Mapping[str, Payload | None]) -> None:
        """Replace keys, or delete those given `None`."""
        compat.check_writable(self.store)
        store = make_store_io(self.store, sync=self.is_synced)
        store.run(store.put([(join(self._prefix, key), data) for key, data in items.items()]))

    def run_reader(self, routine: Callable[[StoreIO, str], StoreCoroutine[T]], key: str) -> T:
        """Run one of the engine's reading routines, which takes the store and the full name of a key."""
        store = make_store_io(self.store)
        try:
            return store.run(routine(store, join(self._prefix, key)))
        except ObjectChangedError as error:
            raise OSError(
                f"{key} in {self} has changed while it was being read, or serves no ranges"
            ) from error

    def read_indexed_ranges(self, wanted: Sequence[tuple[str, int, Locate]]) -> list[list[BytesLike] | None]:
        """For each key, read so many bytes at its end, and then the ranges that a function finds in them."""
        store = make_store_io(self.store)
        results: list[list[BytesLike] | None] = [None] * len(wanted)

        async def read(slot: int) -> None:
            key, length, locate = wanted[slot]
            if (found := await store.open(join(self._prefix, key), length, at_start=False)) is not None:
                results[slot] = await found[0].read(ranges) if (ranges := locate(found[1])) else []

        try:
            store.run(store.for_each(read, range(len(wanted))))
        except ObjectChangedError as error:
            raise OSError(f"{self} has changed while it was being read, or serves no ranges") from error
        return results

    def has_content(self, key: str, data: ByteStream, nbytes: int) -> bool:
        """Say whether a key holds these bytes. From a folder it is read a part at a time."""
        if (folder := self.local_path()) is not None:
            with suppress(FileNotFoundError), open(folder / key, "rb") as file:
                return all(file.read(len(part)) == part for part in data) and not file.read(1)
            return False
        found, start = self.get([key])[0], 0
        if found is None or len(found) != nbytes:
            return False
        return all(bytes(found[start : (start := start + len(part))]) == part for part in data)

    def clear(self, path: str = "") -> None:
        """Delete every key under a path, and the folders that held them."""
        self.delete([join(path, name) for name in self.list_keys(path)])

    def delete(self, keys: Sequence[str]) -> None:
        """Delete keys, and the folders that this leaves empty. Another chunk may need their names."""
        for some in batched(keys, _DELETES_AT_ONCE):
            self.put(dict.fromkeys(some))
        kind, parts = self._location()
        folders = {parent for key in keys for parent in Path(key).parents[:-1]} if kind == "file" else set()
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):
                Path(*parts, folder).rmdir()

    def list_keys(self, path: str = "") -> Iterator[str]:
        """Yield every key under a path, relative to it."""
        return list_keys(self.store, f"{join(self._prefix, path)}/".lstrip("/"))

    def list_sizes(self, path: str, among: Iterator[str] | None = None) -> Iterator[tuple[str, int]]:
        """Like `list_keys`, with sizes. Given names, ask for each of those instead."""
        start = f"{join(self._prefix, path)}/".lstrip("/")
        return list_sizes(self.store, start) if among is None else fetch_sizes(self.store, start, among)

    def list_sizes_if_cheap(self, path: str) -> Iterator[tuple[str, int]] | None:
        """Like `list_sizes`, unless that would mean reading every key."""
        return self.list_sizes(path) if self.can_list and has_cheap_getsize(self.store) else None

    def children(self, path: str) -> list[str]:
        names = iter_listing(self.store, lambda: self.store.list_dir(join(self._prefix, path)))
        return sorted({name for name in names if not is_folder_marker(name)})

    @property
    def name(self) -> str:
        """The same for the same place in another process."""
        kind, parts = self._location()
        return "/".join(parts) if isinstance(kind, str) else ""

    def overlaps(self, other: "StoreLocation", path: str) -> bool:
        """Say whether either of `path` here and the other place lies within the other."""
        (kind, mine), (other_kind, theirs) = self._location(path), other._location()
        return kind == other_kind and mine[: len(theirs)] == theirs[: len(mine)]

    def _location(self, path: str = "") -> tuple[Any, tuple[str, ...]]:
        store: Any = compat.unwrap_store(self.store)
        kind: Any = id(store)
        root: Any = ""
        settings: dict[str, Any] = {}
        if isinstance(store, LocalStore | ZipStore):
            kind, root = "file", getattr(store, "root", None) or getattr(store, "path", None) or str(kind)
        elif isinstance(store, MemoryStore):
            kind, root = id(compat.get_store_dict(store)), getattr(store, "path", "")
        elif isinstance(store, FsspecStore):
            file_system = getattr(store.fs, "sync_fs", store.fs)
            protocol, options = file_system.protocol, file_system.storage_options
            settings = {**options, **(options.get("client_kwargs") or {})}
            kind, root = protocol if isinstance(protocol, str) else protocol[0], store.path
        elif isinstance(store, ObjectStore):
            name, settings = type(store.store).__name__, getattr(store.store, "config", {})
            kind = {"LocalStore": "file", "S3Store": "s3", "GCSStore": "gs"}.get(name) or id(store.store)
            root = join(settings.get("bucket", ""), str(getattr(store.store, "prefix", None) or ""))
        if kind == "file":
            return kind, Path(os.path.normcase(os.path.realpath(Path(root, self._prefix, path)))).parts
        return kind, tuple(filter(None, join(_server(kind, settings), root, self._prefix, path).split("/")))


def _server(protocol: object, settings: Mapping[str, Any]) -> str:
    """Return which server a store talks to, or nothing for its protocol's usual one."""
    address = next(
        filter(None, map(settings.get, ("endpoint_url", "endpoint", "host", "account_name"))), None
    )
    if address is None and protocol == "s3":
        address = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if not isinstance(address, str):
        return ""
    parts = urlsplit(address if "://" in address else f"//{address}")
    host = "localhost" if parts.hostname in ("127.0.0.1", "::1") else parts.hostname or ""
    if host.endswith((".amazonaws.com", ".googleapis.com")):  # a bucket's name is the same in every region
        return ""
    port = parts.port or settings.get("port")
    return host if port in (None, 80, 443) else f"{host}:{port}"


def is_url(text: str) -> bool:
    return "://" in text or "::" in text


def redact_url(address: str) -> str:
    """Return a URL without the password and the query, which may be a signature."""
    return (
        re.sub(r"(?<=://)[^/@]*@|\?[^,)]*", "", address)
        if "://" in address and not address.startswith("file")
        else address
    )


def select_storage_options(url: str, options: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return a URL's storage options. Nested by protocol, they can serve URLs of several."""
    if not options:
        return None
    is_nested = all(isinstance(value, Mapping) and name in _PROTOCOLS for name, value in options.items())
    return dict(options if "::" in url or not is_nested else options.get(url.partition("://")[0], {})) or None


def _store_path(given: Any, writable: bool, storage_options: Mapping[str, Any] | None) -> StorePath:
    if isinstance(place := getattr(given, "store_path", given), StorePath):
        return place
    if isinstance(given, os.PathLike) or (isinstance(given, str) and not is_url(given)):
        path = Path(given)
        if not writable and not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        if writable and path.suffix == ".zip":
            raise ConfigError(
                f"{path} would be a folder, not a zip file: choose another name, and zip it after"
            )
        if path.is_file() and path.suffix != ".zip":
            raise ConfigError(f"{path} is a file, not a zarr store")
        if not path.is_file():  # not opened, as that would create the folder before all is checked
            return StorePath(LocalStore(path.absolute(), read_only=not writable))
        given = ZipStore(path, mode="r")
    options = select_storage_options(given, storage_options) if isinstance(given, str) else None
    mode: Any = "r" if not writable and (isinstance(given, str) or compat.is_url_pipeline(given)) else None
    result: StorePath = compat.sync(compat.make_store_path(given, mode=mode, storage_options=options))
    return result
