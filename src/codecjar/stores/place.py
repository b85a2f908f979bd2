"""`Place`: a path in a store, as the tools are given one, with blocking access to the keys under it."""

import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, StorePath, ZipStore

from codecjar import _zarr_compat as compat
from codecjar.errors import ConfigError
from codecjar.spec import Bytes
from codecjar.stores import durable
from codecjar.stores.choice import direct_keys, keys_of
from codecjar.stores.folder import remove_empty_folders


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


class Place:
    """Blocking access to the keys under one path, from any thread."""

    def __init__(self, given: Any, *, writable: bool) -> None:
        self.store_path: StorePath = _store_path(given, writable)
        self.store, self._prefix = self.store_path.store, self.store_path.path
        self.is_remote = direct_keys(self.store) is None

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
        start = f"{join(self._prefix, path)}/".lstrip("/")
        return (key.removeprefix(start) for key in _pages(self.store.list_prefix(start)))

    def children(self, path: str) -> list[str]:
        return sorted(set(_pages(self.store.list_dir(join(self._prefix, path)))))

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


def _store_path(given: Any, writable: bool) -> StorePath:
    if isinstance(place := getattr(given, "store_path", given), StorePath):
        return place
    if isinstance(given, os.PathLike) or (
        isinstance(given, str) and "://" not in given and "::" not in given
    ):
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
    result: StorePath = compat.sync(
        compat.make_store_path(given, mode=None if writable or not isinstance(given, str) else "r")
    )
    return result


def _pages(names: AsyncIterator[str]) -> Iterator[str]:
    async def page() -> list[str]:
        found: list[str] = []
        while len(found) < 1000 and (name := await anext(names, None)) is not None:
            found.append(name)
        return found

    while found := compat.sync(page()):
        yield from found
