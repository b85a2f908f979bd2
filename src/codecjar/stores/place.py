"""`Place`: a path in a store, as the tools are given one, with blocking access to the keys under it."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, StorePath, ZipStore

from codecjar import _zarr_compat as compat
from codecjar.errors import ConfigError
from codecjar.spec import Bytes
from codecjar.stores import durable
from codecjar.stores.choice import direct_keys, keys_of
from codecjar.stores.folder import remove_empty_folders
from codecjar.stores.listing import keys_under, pages, sizes_of, sizes_under


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


class Place:
    """Blocking access to the keys under one path, from any thread."""

    def __init__(
        self, given: Any, *, writable: bool, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self.store_path: StorePath = _store_path(given, writable, storage_options)
        self.store, self._prefix = self.store_path.store, self.store_path.path
        self.is_remote = direct_keys(self.store) is None

    def __str__(self) -> str:
        return without_secrets(str(self.store_path))

    @property
    def can_list(self) -> bool:
        """On the web, a listing may be empty for want of an index."""
        return self.store.supports_listing and not (
            self._location()[0] in ("http", "https") or _is_web(self.store)
        )

    def exists(self, key: str) -> bool:
        return bool(compat.sync(self.store.exists(join(self._prefix, key))))

    def get(self, keys: list[str]) -> list[Bytes | None]:
        store = keys_of(self.store)
        return store.run(store.get([join(self._prefix, key) for key in keys]))

    def put(self, items: dict[str, Bytes | None]) -> None:
        """Replace keys, or delete those given `None`."""
        compat.check_writable(self.store)
        store = keys_of(self.store, sync=durable.is_wanted())
        store.run(store.put([(join(self._prefix, key), data) for key, data in items.items()]))

    def clear(self) -> None:
        """Delete every key, and the folders that held them."""
        self.put(dict.fromkeys(self.listing()))
        kind, parts = self._location()
        if kind == "file":
            remove_empty_folders(Path(*parts))

    def listing(self, path: str = "") -> Iterator[str]:
        """Yield every key under a path, relative to it."""
        return keys_under(self.store, f"{join(self._prefix, path)}/".lstrip("/"))

    def sizes(self, path: str, among: Iterator[str] | None = None) -> Iterator[tuple[str, int]]:
        """Like `listing`, with sizes. Given names, ask for each of those instead."""
        start = f"{join(self._prefix, path)}/".lstrip("/")
        return sizes_under(self.store, start) if among is None else sizes_of(self.store, start, among)

    def children(self, path: str) -> list[str]:
        return sorted({name for name in pages(lambda: self.store.list_dir(join(self._prefix, path))) if name})

    @property
    def name(self) -> str:
        """The same for the same place in another process."""
        kind, parts = self._location()
        return "/".join(parts) if isinstance(kind, str) else ""

    def overlaps(self, other: "Place", path: str) -> bool:
        """Say whether either of `path` here and the other place lies within the other."""
        (kind, mine), (other_kind, theirs) = self._location(path), other._location()
        return kind == other_kind and mine[: len(theirs)] == theirs[: len(mine)]

    def _location(self, path: str = "") -> tuple[Any, tuple[str, ...]]:
        store: Any = compat.unwrapped(self.store)
        kind: Any = id(store)
        root: Any = ""
        if isinstance(store, LocalStore | ZipStore):
            kind, root = "file", getattr(store, "root", None) or getattr(store, "path", None) or str(kind)
        elif isinstance(store, MemoryStore):
            kind, root = id(compat.memory_of(store)), getattr(store, "path", "")
        elif isinstance(store, FsspecStore):
            protocol = getattr(store.fs, "sync_fs", store.fs).protocol
            kind, root = protocol if isinstance(protocol, str) else protocol[0], store.path
        elif isinstance(store, ObjectStore):
            name, config = type(store.store).__name__, getattr(store.store, "config", {})
            kind = {"LocalStore": "file", "S3Store": "s3", "GCSStore": "gs"}.get(name) or id(store.store)
            root = join(config.get("bucket", ""), str(getattr(store.store, "prefix", None) or ""))
        if kind == "file":
            return kind, Path(os.path.normcase(os.path.realpath(Path(root, self._prefix, path)))).parts
        return kind, tuple(filter(None, join(root, self._prefix, path).split("/")))


def is_url(text: str) -> bool:
    return "://" in text or "::" in text


def without_secrets(address: str) -> str:
    """Return a URL without the password and the query, which may be a signature."""
    return (
        re.sub(r"(?<=://)[^/@]*@|\?[^,)]*", "", address)
        if "://" in address and not address.startswith("file")
        else address
    )


def _is_web(store: Any) -> bool:
    return isinstance(store, ObjectStore) and type(store.store).__name__ == "HTTPStore"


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
    options = dict(storage_options) if storage_options and isinstance(given, str) else None
    mode: Any = None if writable or not isinstance(given, str) else "r"
    result: StorePath = compat.sync(compat.make_store_path(given, mode=mode, storage_options=options))
    return result
