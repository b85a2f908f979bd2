"""Describes a store in plain values, a *recipe*, for the pickle of an array or a group.

zarr's own pickles of stores hold `pathlib` paths, which don't load across Python versions. Also, writes
to an unpickled memory store are silently lost, and an unpickled zip store may overwrite the archive.

Some stores cannot be shared with another process: those in memory, and a zip file that is being written.
Their recipes carry a *reference*, with which the process that made the recipe finds the original store
again. Every other process gets a read-only snapshot, or a store that raises an error on every use.
"""

import copy
import os
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias, TypedDict

from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, ZipStore

from codecjar import _zarr_compat as compat
from codecjar.errors import ConfigError

if TYPE_CHECKING:
    from fsspec.asyn import AsyncFileSystem

_Reference: TypeAlias = tuple[str, int, str]
"""`(process token, id(store), store token)`, where a token is a random UUID.

The store needs a token as well as its `id`, because Python may reuse the `id` once the store is gone.
"""


class Recipe(TypedDict, total=False):
    """A store, or a part of a store, in plain values. Existing pickles use these keys, so they must stay.

    Attributes:
        kind: What to build, which decides the other keys. Most kinds name one of zarr's classes of store.
            The others are:

            - `"private"`: a store on fsspec's `memory://` file system, which only its own process can reach.
            - `"object"`: a store of any other class, which is pickled as it is.
            - `"mapping"`: the contents of a memory store of the kind `"object"`.
            - `"path"`: the `pathlib` root of a local store of the kind `"object"`.
        read_only: The store refuses writes.
        root: The absolute folder of a local store.
        path: The path of a zip file, of an fsspec store within its file system, or of the kind `"path"`.
        items: The contents of a memory store.
        own: The memory store is a copy made by `copy.deepcopy`, so it is writable in any process.
        loan: The `_Reference` to the original store, if there is one.
        writing: The zip file was open for writing.
        fs: The file system of an fsspec store.
        allowed: The exceptions that an fsspec store takes to mean that a key is missing.
        name: The URL of a store of the kind `"private"`, for the error message.
        store: The store of the kind `"object"`, or obstore's own store.
    """

    kind: Literal["local", "memory", "zip", "fsspec", "obstore", "private", "object", "mapping", "path"]
    read_only: bool
    root: str
    path: str
    items: dict[str, bytes]
    own: bool
    loan: _Reference | None
    writing: bool
    fs: "AsyncFileSystem"
    allowed: tuple[type[Exception], ...]
    name: str
    store: Any


_SNAPSHOT_MESSAGE = (
    "this is another process's copy of a MemoryStore, so a write would be lost: keep the array in a store on "
    "disk, or take a copy of your own with copy.deepcopy"
)
_UNFINISHED_ZIP_MESSAGE = (
    "{} is open for writing in another process, and a zip file has one writer: close its store first"
)
_PRIVATE_MEMORY_MESSAGE = "{} is in another process's memory: keep the array in a store on disk"

_referenced_stores: dict[int, tuple[weakref.ref[Store], str]] = {}
"""Each store that a recipe refers to, with its token, by the store's `id`."""

_process_token = uuid.uuid4().hex
"""Identifies this process. A process id would not do, as it may recur on another machine."""


def _renew_process_token() -> None:
    global _process_token
    _process_token = uuid.uuid4().hex


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_process_token)


def make_store_recipe(store: Store, prefix: str = "", *, allow_reference: bool = True) -> Recipe:
    """Describe a store in plain values. Paths become absolute, as a worker may run in another folder.

    Args:
        store: A store of any class.
        prefix: The path of the array or group. Of zarr's memory stores, only the keys under it are copied.
        allow_reference: Within this process, the recipe may resolve to the very same store object.
    """
    if type(store) is LocalStore:
        return {"kind": "local", "root": str(store.root.absolute()), "read_only": store.read_only}
    if isinstance(store, MemoryStore) and isinstance(compat.get_store_dict(store), dict):
        return _memory_recipe(store, prefix, _make_reference(store) if allow_reference else None)
    if isinstance(store, ZipStore) and store.path is not None:
        writing = compat.is_open(store) and not store.read_only
        reference = _make_reference(store) if allow_reference and writing else None
        return {"kind": "zip", "path": str(store.path.absolute()), "writing": writing, "loan": reference}
    if type(store) is FsspecStore:
        recipe = _fsspec_recipe(store, allow_reference=allow_reference)
        recipe["read_only"] = store.read_only
        return recipe
    if type(store) is ObjectStore:
        inner = store.store
        # The class is recognised by its name, as obstore is optional.
        if type(inner).__name__ == "LocalStore" and inner.prefix is not None:
            inner = type(inner)(os.path.abspath(inner.prefix))
        return {"kind": "obstore", "store": inner, "read_only": store.read_only}
    return _object_recipe(store, allow_reference=allow_reference)


def _memory_recipe(store: MemoryStore, prefix: str, reference: _Reference | None) -> Recipe:
    if type(store).__module__.startswith("zarr."):
        items = _copy_items(store, prefix)
        return {"kind": "memory", "items": items, "read_only": store.read_only, "loan": reference}
    # A third party's subclass keeps its class and its other attributes. Only its contents get a recipe.
    contents = StorePickleProxy({"kind": "mapping", "items": _copy_items(store, "")})
    return {"kind": "object", "store": compat.copy_with_store_dict(store, contents), "loan": reference}


def _copy_items(store: MemoryStore, prefix: str) -> dict[str, bytes]:
    """Return the keys under `prefix` with their bytes, relative to the store's own `path` if it has one."""
    # Each path gets a trailing slash, unless it is empty.
    base = f"{getattr(store, 'path', '')}/".lstrip("/")
    start = base + f"{prefix}/".lstrip("/")
    mapping = dict(compat.get_store_dict(store))  # a copy, as another thread may be writing
    return {key[len(base) :]: value.to_bytes() for key, value in mapping.items() if key.startswith(start)}


def _fsspec_recipe(store: FsspecStore, *, allow_reference: bool) -> Recipe:
    file_system = getattr(store.fs, "sync_fs", store.fs)  # zarr wraps a blocking file system in an async one
    protocols = (file_system.protocol,) if isinstance(file_system.protocol, str) else file_system.protocol
    if "memory" in protocols:
        reference = _make_reference(store) if allow_reference else None
        return {"kind": "private", "name": f"memory://{store.path}", "loan": reference}
    path = Path(store.path).absolute().as_posix() if "file" in protocols else store.path
    return {"kind": "fsspec", "fs": store.fs, "path": path, "allowed": store.allowed_exceptions}


def _object_recipe(store: Store, *, allow_reference: bool) -> Recipe:
    """Describe a store of any other class as itself, with recipes for the stores and the root it holds."""
    proxies = {
        name: StorePickleProxy(make_store_recipe(value, allow_reference=allow_reference))
        for name, value in getattr(store, "__dict__", {}).items()
        if isinstance(value, Store)
    }
    if isinstance(store, LocalStore):
        proxies["root"] = StorePickleProxy({"kind": "path", "path": str(store.root.absolute())})
    if proxies:
        store = copy.copy(store)
        vars(store).update(proxies)
    return {"kind": "object", "store": store}


def _make_reference(store: Store) -> _Reference:
    """Return a reference with which this process can find the store again, for as long as the store lives."""
    store_id = id(store)
    if store_id not in _referenced_stores:
        weak_store = weakref.ref(store, lambda _: _referenced_stores.pop(store_id, None))
        _referenced_stores.setdefault(store_id, (weak_store, uuid.uuid4().hex))  # another thread may be first
    _, store_token = _referenced_stores[store_id]
    return _process_token, store_id, store_token


def _find_referenced_store(store_id: int, store_token: str | None) -> Store | None:
    """Return the store that a reference from this process stands for, or `None` if it no longer exists."""
    if (entry := _referenced_stores.get(store_id)) is None:
        return None
    weak_store, token = entry
    return weak_store() if token == store_token else None


def _build_store(recipe: Recipe) -> Any:
    """Rebuild the store, or the part of a store, that a recipe describes. This does no I/O."""
    kind = recipe["kind"]
    process_token, store_id, store_token = recipe.get("loan") or (None, 0, None)
    is_same_process = process_token == _process_token
    if is_same_process and (original := _find_referenced_store(store_id, store_token)) is not None:
        if kind != "zip" or compat.is_open(original):
            return original
        return _FinishedZip(recipe["path"], mode="r")
    if kind == "local":
        return LocalStore(recipe["root"], read_only=recipe["read_only"])
    if kind in ("memory", "mapping"):
        mapping = {key: compat.to_buffer(data) for key, data in recipe["items"].items()}
        if not (is_same_process or recipe.get("own")):
            mapping = _Snapshot(mapping)
        return mapping if kind == "mapping" else MemoryStore(mapping, read_only=recipe["read_only"])
    if kind == "zip":
        if recipe["writing"]:
            return _Unavailable(_UNFINISHED_ZIP_MESSAGE.format(recipe["path"]))
        return _FinishedZip(recipe["path"], mode="r")
    if kind == "fsspec":
        return FsspecStore(recipe["fs"], recipe["read_only"], recipe["path"], recipe["allowed"])
    if kind == "obstore":
        return ObjectStore(recipe["store"], read_only=recipe["read_only"])
    if kind == "private":
        return _Unavailable(_PRIVATE_MEMORY_MESSAGE.format(recipe["name"]))
    if kind == "path":
        return Path(recipe["path"])
    return recipe["store"]


_build_store.__module__ = "codecjar"  # Pickles refer to it by this module, so that this file can move.


class StorePickleProxy:
    """An object that unpickles as whatever its recipe describes."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def __reduce__(self) -> tuple[Callable[[Recipe], object], tuple[Recipe]]:
        return _build_store, (self._recipe,)


class _Snapshot(dict[str, compat.Buffer]):
    """The contents of another process's memory store. It refuses writes, which that process would not see."""

    __module__ = "codecjar"

    def _refuse(self, *args: object) -> NoReturn:
        raise ConfigError(_SNAPSHOT_MESSAGE)

    __setitem__ = __delitem__ = clear = _refuse

    def setdefault(self, key: str, default: object = None) -> compat.Buffer:
        if key not in self:
            self._refuse()
        return self[key]

    def __reduce__(self) -> tuple[type["_Snapshot"], tuple[dict[str, compat.Buffer]]]:
        # By default, pickle would fill the new dict through `__setitem__`.
        return _Snapshot, (dict(self),)


class _Unavailable(MemoryStore):
    """A placeholder for a store that this process must not touch. Each use raises an error that says why."""

    def __init__(self, reason: str) -> None:
        super().__init__(_Refusing(reason))  # type: ignore[arg-type]


class _Refusing:
    """The mapping behind an `_Unavailable` store."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *args: object) -> NoReturn:
        raise ConfigError(self._reason)

    __getitem__ = __setitem__ = __delitem__ = __contains__ = __iter__ = _refuse
    keys = setdefault = clear = _refuse


class _FinishedZip(compat.LazyZipStore):
    """A zip file that is reopened for reading. It equals any other zip store for the same file.

    zarr's `__eq__` demands that the other store be of this class, which the store that was pickled is not.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ZipStore) and self.path == other.path
