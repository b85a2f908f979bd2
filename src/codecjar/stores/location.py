"""`StoreLocation`, through which the tools read, write and list a store, and helpers for paths and URLs."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, cast
from urllib.parse import urlsplit

from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, StoreLike, StorePath, ZipStore

from codecjar import _zarr_compat as compat
from codecjar._backports import batched
from codecjar.errors import ConfigError
from codecjar.spec import BytesLike
from codecjar.stores import durability, exit_stack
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
"""The names under which `storage_options` may hold the options of each protocol."""
_PROTOCOL_BY_OBSTORE_CLASS = {"LocalStore": "file", "S3Store": "s3", "GCSStore": "gs"}
_SERVER_SETTINGS = "endpoint_url", "endpoint", "host", "account_name"
"""The settings by which fsspec's and obstore's stores name their server, in order of precedence."""

_DELETE_BATCH_LENGTH = 1000

T = TypeVar("T")
Locate: TypeAlias = Callable[[BytesLike], list[tuple[int, int]]]
"""A function that takes the index at the end of an object, and returns the (start, stop) ranges to read."""


def join(*parts: str) -> str:
    """Join the parts of a key or of a path within a store, leaving out empty parts."""
    return "/".join(part for part in parts if part)


class _CanonicalPath(NamedTuple):
    """Where data lies, in a form that is the same for different store objects that reach the same data.

    Attributes:
        namespace: A protocol such as "file" or "s3". For a store that has none, or whose protocol is
            unknown, the `id` of the Python object that holds or reaches the data.
        parts: The components of the path, beginning with the server if it is not the protocol's default.
    """

    namespace: str | int
    parts: tuple[str, ...]


class StoreLocation:
    """Blocking access, from any thread, to the objects under one path of a store.

    The keys and paths that its methods take are relative to that path.

    Args:
        source: A local path, a URL, a zarr array or group, or anything that zarr accepts as a store.
        writable: Whether the caller is going to write. If not, a path or a URL is opened read-only.
        storage_options: Options for fsspec, if `source` is a URL. See `select_storage_options`.

    Attributes:
        store_path: The store and the path within it.
        store: The store.
        is_remote: Whether I/O goes through the store's async methods, so that requests may be slow.
        is_synced: Whether writes are made durable, as `codecjar.sync` was set when this object was made.

    Raises:
        FileNotFoundError: A local path that is only to be read does not exist.
        ConfigError: A local path is a file other than a zip file, or is a zip file that is to be written.
    """

    def __init__(
        self, source: object, *, writable: bool, storage_options: Mapping[str, object] | None = None
    ) -> None:
        self.store_path = _to_store_path(source, writable=writable, storage_options=storage_options)
        self.store = self.store_path.store
        self._prefix = self.store_path.path
        self.is_remote = make_direct_io(self.store) is None
        self.is_synced = durability.is_sync_enabled()

    def __str__(self) -> str:
        return redact_url(str(self.store_path))

    @property
    def can_list(self) -> bool:
        """Whether a listing can be trusted. A web server without index pages would list as empty."""
        if isinstance(self.store, ObjectStore) and type(self.store.store).__name__ == "HTTPStore":
            return False
        return self.store.supports_listing and self._canonical_path().namespace not in ("http", "https")

    def local_path(self) -> Path | None:
        """Return the folder of this location, or `None` if the store is not a plain `LocalStore`."""
        return Path(self.store.root, self._prefix) if type(self.store) is LocalStore else None

    def size(self, key: str) -> int:
        """Return the size of an object in bytes."""
        clear_listing_cache(self.store)
        size: int = compat.sync(self.store.getsize(join(self._prefix, key)))
        return size

    def exists(self, key: str) -> bool:
        with without_cached_listings(self.store):
            return bool(compat.sync(self.store.exists(join(self._prefix, key))))

    def get(self, keys: list[str]) -> list[BytesLike | None]:
        """Return the object under each key, or `None` where there is none."""
        store_io = make_store_io(self.store)
        return store_io.run(store_io.get([join(self._prefix, key) for key in keys]))

    def put(self, items: Mapping[str, Payload | None]) -> None:
        """Store each payload under its key. A payload of `None` deletes the key."""
        compat.check_writable(self.store)
        store_io = make_store_io(self.store, sync=self.is_synced)
        store_io.run(store_io.put([(join(self._prefix, key), data) for key, data in items.items()]))

    def run_with_metadata_lock(self, function: Callable[[], T]) -> T:
        """Call a function under the lock that protects this location's metadata. A remote store has none."""
        store_io = make_direct_io(self.store)
        if store_io is None:
            return function()

        def run_locked() -> T:
            store_io.lock_metadata(f"{self._prefix}/".lstrip("/"))
            return function()

        return exit_stack.run_in_scope(run_locked)

    def split(self) -> "tuple[StoreLocation, str] | None":
        """Return the location above this one and this one's name in it, or `None` if nothing lies above."""
        store = self.store
        if self._prefix:
            folder, name = posixpath.split(self._prefix)
            return StoreLocation(StorePath(store, folder), writable=True), name
        if type(store) is LocalStore:
            root = Path(store.root).resolve()
            return (StoreLocation(LocalStore(root.parent), writable=True), root.name) if root.name else None
        if type(store) is FsspecStore and "/" in store.path.strip("/"):
            folder, name = posixpath.split(store.path.rstrip("/"))
            return StoreLocation(FsspecStore(store.fs, path=folder), writable=True), name
        return None

    def run_reader(self, routine: Callable[[StoreIO, str], StoreCoroutine[T]], key: str) -> T:
        """Run one of the engine's reading coroutines, which is given a `StoreIO` and the full key."""
        store_io = make_store_io(self.store)
        try:
            return store_io.run(routine(store_io, join(self._prefix, key)))
        except ObjectChangedError as error:
            raise OSError(
                f"{key} in {self} has changed while it was being read, or the store does not support "
                "requests for byte ranges"
            ) from error

    def read_indexed_ranges(
        self, requests: Sequence[tuple[str, int, Locate]]
    ) -> list[list[BytesLike] | None]:
        """Read parts of objects that end with an index.

        Args:
            requests: For each object its key, the size of its index in bytes, and the function that finds
                in the index the ranges to read.

        Returns:
            For each object the bytes of those ranges, or `None` if the object does not exist.
        """
        store_io = make_store_io(self.store)
        results: list[list[BytesLike] | None] = [None] * len(requests)

        async def read_one(position: int) -> None:
            key, index_nbytes, locate = requests[position]
            opened = await store_io.open(join(self._prefix, key), index_nbytes, at_start=False)
            if opened is not None:
                reader, index = opened
                ranges = locate(index)
                results[position] = await reader.read(ranges) if ranges else []

        try:
            store_io.run(store_io.for_each(read_one, range(len(requests))))
        except ObjectChangedError as error:
            raise OSError(
                f"{self} has changed while it was being read, or the store does not support requests for "
                "byte ranges"
            ) from error
        return results

    def has_content(self, key: str, data: ByteStream, nbytes: int) -> bool:
        """Return whether an object equals `data`, which has `nbytes` bytes. A local file is read in parts."""
        folder = self.local_path()
        if folder is not None:
            with suppress(FileNotFoundError), open(folder / key, "rb") as file:
                return all(file.read(len(part)) == part for part in data) and not file.read(1)
            return False
        (stored,) = self.get([key])
        if stored is None or len(stored) != nbytes:
            return False
        start = 0
        for part in data:
            if bytes(stored[start : start + len(part)]) != part:
                return False
            start += len(part)
        return True

    def clear(self, path: str = "") -> None:
        """Delete every object under a path, and the folders that held them."""
        self.delete([join(path, name) for name in self.list_keys(path)])

    def delete(self, keys: Sequence[str]) -> None:
        """Delete objects, and the local folders that this leaves empty, as a later file may need the name."""
        for batch in batched(keys, _DELETE_BATCH_LENGTH):
            self.put(dict.fromkeys(batch))
        root = self._canonical_path()
        if root.namespace != "file":
            return
        folders = {parent for key in keys for parent in Path(key).parents[:-1]}
        for folder in sorted(folders, reverse=True):  # In this order, a folder comes before its parent.
            with suppress(OSError):  # The folder is not empty, or has gone.
                Path(*root.parts, folder).rmdir()

    def list_keys(self, path: str = "") -> Iterator[str]:
        """Yield every key under a path, relative to that path."""
        return list_keys(self.store, f"{join(self._prefix, path)}/".lstrip("/"))

    def list_sizes(self, path: str, among: Iterator[str] | None = None) -> Iterator[tuple[str, int]]:
        """Yield every key under a path, relative to that path, with the size of its object.

        If `among` is given, the store is not listed: each of those keys is requested, and skipped if missing.
        """
        prefix = f"{join(self._prefix, path)}/".lstrip("/")
        return list_sizes(self.store, prefix) if among is None else fetch_sizes(self.store, prefix, among)

    def list_sizes_if_cheap(self, path: str) -> Iterator[tuple[str, int]] | None:
        """Like `list_sizes`, but return `None` if the store cannot list, or would read every object."""
        return self.list_sizes(path) if self.can_list and has_cheap_getsize(self.store) else None

    def children(self, path: str) -> list[str]:
        """Return the sorted names of the objects and folders directly under a path."""
        names = iter_listing(self.store, lambda: self.store.list_dir(join(self._prefix, path)))
        return sorted({name for name in names if not is_folder_marker(name)})

    @property
    def name(self) -> str:
        """A name by which any process can recognise this location. Empty if there is none, as in memory."""
        canonical = self._canonical_path()
        return "/".join(canonical.parts) if isinstance(canonical.namespace, str) else ""

    def overlaps(self, other: "StoreLocation", path: str) -> bool:
        """Return whether `path` in this location is, contains or lies within the other location."""
        first = self._canonical_path(path)
        second = other._canonical_path()
        return (
            first.namespace == second.namespace
            and first.parts[: len(second.parts)] == second.parts[: len(first.parts)]
        )

    def _canonical_path(self, path: str = "") -> _CanonicalPath:
        store = compat.unwrap_store(self.store)
        namespace: str | int = id(store)
        root = ""
        settings: Mapping[str, Any] = {}
        if isinstance(store, LocalStore | ZipStore):
            namespace = "file"
            # A zip store over a file object has no path, so only its identity can tell it apart.
            root = str(getattr(store, "root", None) or getattr(store, "path", None) or id(store))
        elif isinstance(store, MemoryStore):
            namespace = id(compat.get_store_dict(store))
            root = getattr(store, "path", "")
        elif isinstance(store, FsspecStore):
            file_system = getattr(store.fs, "sync_fs", store.fs)
            protocol = file_system.protocol
            options = file_system.storage_options
            settings = {**options, **(options.get("client_kwargs") or {})}
            namespace = protocol if isinstance(protocol, str) else protocol[0]
            root = store.path
        elif isinstance(store, ObjectStore):
            settings = getattr(store.store, "config", {})
            namespace = _PROTOCOL_BY_OBSTORE_CLASS.get(type(store.store).__name__) or id(store.store)
            root = join(settings.get("bucket", ""), str(getattr(store.store, "prefix", None) or ""))
        if namespace == "file":
            real_path = os.path.normcase(os.path.realpath(Path(root, self._prefix, path)))
            return _CanonicalPath(namespace, Path(real_path).parts)
        full_path = join(_server_name(namespace, settings), root, self._prefix, path)
        return _CanonicalPath(namespace, tuple(part for part in full_path.split("/") if part))


def _server_name(protocol: str | int, settings: Mapping[str, object]) -> str:
    """Return the host and port that a store talks to, or an empty string for the protocol's default."""
    address = next((settings[name] for name in _SERVER_SETTINGS if settings.get(name)), None)
    if address is None and protocol == "s3":
        address = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if not isinstance(address, str):
        return ""
    url = urlsplit(address if "://" in address else f"//{address}")
    host = url.hostname or ""
    if host in ("127.0.0.1", "::1"):
        host = "localhost"
    if host.endswith((".amazonaws.com", ".googleapis.com")):  # A bucket's name is the same in every region.
        return ""
    port = url.port or settings.get("port")
    return host if port in (None, 80, 443) else f"{host}:{port}"


def is_url(text: str) -> bool:
    """Return whether a string is a URL or one of fsspec's chained URLs, and so not a local path."""
    return "://" in text or "::" in text


def redact_url(address: str) -> str:
    """Remove from the URLs in a text their credentials, and their query, which may hold a signature."""
    if "://" not in address or address.startswith("file"):
        return address
    return re.sub(r"(?<=://)[^/@]*@|\?[^,)]*", "", address)


def select_storage_options(url: str, options: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return the storage options that apply to a URL, or `None` if there are none.

    Options may be nested by protocol, as in `{"s3": {...}, "gs": {...}}`, so that one argument serves a
    source and a target. For a chained URL they stay nested, which is the form that fsspec expects.
    """
    if not options:
        return None
    is_nested = all(isinstance(value, Mapping) and name in _PROTOCOLS for name, value in options.items())
    if "::" in url or not is_nested:
        return dict(options)
    protocol = url.partition("://")[0]
    return dict(options.get(protocol, {})) or None


def _to_store_path(
    source: object, *, writable: bool, storage_options: Mapping[str, object] | None
) -> StorePath:
    """Turn the arguments of `StoreLocation` into a `StorePath`."""
    store_path = getattr(source, "store_path", source)
    if isinstance(store_path, StorePath):
        return store_path
    if isinstance(source, os.PathLike) or (isinstance(source, str) and not is_url(source)):
        path = Path(source)
        _check_local_path(path, writable=writable)
        if not path.is_file():
            # Opening the store would create its folder before the caller has checked its other arguments.
            return StorePath(LocalStore(path.absolute(), read_only=not writable))
        source = ZipStore(path, mode="r")
    options = select_storage_options(source, storage_options) if isinstance(source, str) else None
    mode: Literal["r"] | None = None
    if not writable and (isinstance(source, str) or compat.is_url_pipeline(source)):
        mode = "r"
    # zarr raises an error for anything that is not a store.
    return compat.sync(compat.make_store_path(cast("StoreLike", source), mode=mode, storage_options=options))


def _check_local_path(path: Path, *, writable: bool) -> None:
    if not writable and not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if writable and path.suffix == ".zip":
        raise ConfigError(
            f"{path} would be a folder, not a zip file: choose another name, and zip the folder afterwards"
        )
    if path.is_file() and path.suffix != ".zip":
        raise ConfigError(f"{path} is a file, not a zarr store")
