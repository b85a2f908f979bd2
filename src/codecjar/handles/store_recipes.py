"""Stores as plain values, for a handle's pickle.

zarr's own pickles of stores hold `pathlib` paths, which don't load across Python versions. They also let a
copy of a memory store swallow writes, and a copy of a zip store overwrite the archive.
"""

import copy
import os
import uuid
import weakref
from pathlib import Path
from typing import Any, NoReturn

from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, ZipStore

from codecjar import _zarr_compat as compat
from codecjar.errors import ConfigError

Recipe = dict[str, Any]

_IN_MEMORY = (
    "this is another process's copy of a MemoryStore, so a write would be lost: keep the array in a store on "
    "disk, or take a copy of your own with copy.deepcopy"
)
_UNFINISHED = (
    "{} is open for writing in another process, and a zip file has one writer: close its store first"
)
_PRIVATE = "{} is in another process's memory: keep the array in a store on disk"

_lent: dict[int, tuple[weakref.ref[Store], str]] = {}
"""Stores that cannot leave this process, by id, with the token under which their pickles find them again."""


def make_store_recipe(store: Store, prefix: str = "", *, allow_reference: bool = True) -> Recipe:
    """Describe a store, of which only keys under `prefix` matter.

    Args:
        store: Any store.
        prefix: The path of the array or group.
        allow_reference: Within this process, the recipe may stand for the very same store.
    """
    common = {"read_only": store.read_only}
    if type(store) is LocalStore:
        return {"kind": "local", "root": str(store.root.absolute()), **common}
    if isinstance(store, MemoryStore) and isinstance(compat.get_store_dict(store), dict):
        loan = _token_for_this_process(store, allow_reference)
        if type(store).__module__.startswith("zarr."):
            return {"kind": "memory", "items": _items(store, prefix), **common, **loan}
        twin = compat.copy_with_store_dict(
            store, StorePickleProxy({"kind": "mapping", "items": _items(store, "")})
        )
        return {"kind": "object", "store": twin, **loan}
    if isinstance(store, ZipStore) and store.path is not None:
        writing = compat.is_open(store) and not store.read_only
        loan = _token_for_this_process(store, allow_reference and writing)
        return {"kind": "zip", "path": str(store.path.absolute()), "writing": writing, **loan}
    if type(store) is FsspecStore:
        return _fsspec_recipe(store, allow_reference) | common
    if type(store) is ObjectStore:
        inner: Any = store.store
        if type(inner).__name__ == "LocalStore" and inner.prefix is not None:
            inner = type(inner)(os.path.abspath(inner.prefix))
        return {"kind": "obstore", "store": inner, **common}
    parts = {
        name: value for name, value in getattr(store, "__dict__", {}).items() if isinstance(value, Store)
    }
    changes: dict[str, Any] = {
        name: StorePickleProxy(make_store_recipe(part, allow_reference=allow_reference))
        for name, part in parts.items()
    }
    if isinstance(store, LocalStore):
        changes["root"] = StorePickleProxy({"kind": "path", "path": str(store.root.absolute())})
    if changes:
        store = copy.copy(store)
        vars(store).update(changes)
    return {"kind": "object", "store": store}


def _fsspec_recipe(store: FsspecStore, allow_reference: bool) -> Recipe:
    inner, path = getattr(store.fs, "sync_fs", store.fs), store.path
    protocols = (inner.protocol,) if isinstance(inner.protocol, str) else inner.protocol
    if "memory" in protocols:
        return {
            "kind": "private",
            "name": f"memory://{path}",
            **_token_for_this_process(store, allow_reference),
        }
    path = Path(path).absolute().as_posix() if "file" in protocols else path
    return {"kind": "fsspec", "fs": store.fs, "path": path, "allowed": store.allowed_exceptions}


def _items(store: Any, prefix: str) -> dict[str, bytes]:
    base = f"{getattr(store, 'path', '')}/".lstrip("/")
    start, mapping = base + f"{prefix}/".lstrip("/"), dict(compat.get_store_dict(store))
    return {key[len(base) :]: value.to_bytes() for key, value in mapping.items() if key.startswith(start)}


def _token_for_this_process(store: Store, allow_reference: bool) -> Recipe:
    if not allow_reference:
        return {"loan": None}
    key = id(store)
    if key not in _lent:
        _lent.setdefault(key, (weakref.ref(store, lambda _: _lent.pop(key, None)), uuid.uuid4().hex))
    return {"loan": (_process[0], key, _lent[key][1])}


_process = [uuid.uuid4().hex]  # a process id may recur on another machine
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _process.__setitem__(0, uuid.uuid4().hex))


def _build_store(recipe: Recipe) -> Any:
    """Rebuild what a recipe describes, with no I/O."""
    kind = recipe["kind"]
    process, key, token = recipe.get("loan") or (None, 0, None)
    at_home = process == _process[0]
    if at_home and (entry := _lent.get(key)) and entry[1] == token and (original := entry[0]()) is not None:
        if kind != "zip" or compat.is_open(original):
            return original
        return _FinishedZip(recipe["path"], mode="r")
    if kind == "local":
        return LocalStore(recipe["root"], read_only=recipe["read_only"])
    if kind in ("memory", "mapping"):
        mapping = {key: compat.to_buffer(data) for key, data in recipe["items"].items()}
        mapping = mapping if at_home or recipe.get("own") else _Snapshot(mapping)
        return mapping if kind == "mapping" else MemoryStore(mapping, read_only=recipe["read_only"])
    if kind == "zip":
        if recipe["writing"]:
            return _Unavailable(_UNFINISHED.format(recipe["path"]))
        return _FinishedZip(recipe["path"], mode="r")
    if kind == "fsspec":
        return FsspecStore(recipe["fs"], recipe["read_only"], recipe["path"], recipe["allowed"])
    if kind == "obstore":
        return ObjectStore(recipe["store"], read_only=recipe["read_only"])
    if kind == "private":
        return _Unavailable(_PRIVATE.format(recipe["name"]))
    return Path(recipe["path"]) if kind == "path" else recipe["store"]


_build_store.__module__ = "codecjar"  # pickles name it there, so that this module can move


class StorePickleProxy:
    """Unpickles as what its recipe describes."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return _build_store, (self._recipe,)


class _Snapshot(dict[str, Any]):
    __module__ = "codecjar"

    def _refuse(self, *args: Any) -> NoReturn:
        raise ConfigError(_IN_MEMORY)

    __setitem__ = __delitem__ = clear = _refuse

    def setdefault(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else self._refuse()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Snapshot, (dict(self),)


class _Unavailable(MemoryStore):
    """Stands in for a store that this process must not touch. Any use says why."""

    def __init__(self, reason: str) -> None:
        super().__init__(_Refusing(reason))  # type: ignore[arg-type]


class _Refusing:
    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *args: Any) -> NoReturn:
        raise ConfigError(self._reason)

    __getitem__ = __setitem__ = __delitem__ = __contains__ = __iter__ = _refuse
    keys = setdefault = clear = _refuse


class _FinishedZip(compat.LazyZipStore):
    def __eq__(self, other: object) -> bool:
        return isinstance(other, ZipStore) and self.path == other.path
