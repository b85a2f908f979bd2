"""`create_array`, `open_array` and `open_group`."""

from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import zarr
from zarr.storage import FsspecStore, StorePath

from codecjar import _zarr_compat as compat
from codecjar.codecs.opening import existing_array, with_our_names
from codecjar.engine.cache import Cache
from codecjar.errors import ConfigError
from codecjar.handles.array import _restore_array, adopt
from codecjar.handles.creation import create
from codecjar.handles.group import _restore_group, adopt_nodes
from codecjar.stores.listing_cache import without_cached_listings
from codecjar.stores.place import is_url


def create_array(store: Any, **options: Any) -> zarr.Array[Any]:
    """Create an array on our engine. Takes the arguments of `zarr.create_array`.

    `filters`, `serializer` and `compressors` take codecs of any flavour, in format 2 as in format 3. A zarr
    array as `data` is copied a part at a time.

    Raises:
        ConfigError: The codecs cannot take this array, or stock zarr could not read it back. The store has
            not been touched.
    """

    def place() -> Any:
        path, more = options.get("name"), options.get("storage_options")
        return compat.sync(compat.make_store_path(store, path=path, mode="a", storage_options=more))

    with without_cached_listings(_store_behind(store, options)):
        return create(partial(zarr.create_array, store), options, place, None)


def _store_behind(given: Any, options: dict[str, Any]) -> Any:
    """Return a store with the file system that zarr will use for what it is given. No request is made."""
    if isinstance(given, str) and is_url(given):
        with suppress(
            ValueError, ImportError, TypeError
        ):  # zarr knows other URLs too, or will say what is wrong
            return compat.sync(_from_url(given, options.get("storage_options")))
    return getattr(given, "store", given)


async def _from_url(url: str, storage_options: Any) -> FsspecStore:
    """fsspec keeps a file system for each thread, so this must run on zarr's loop as zarr's own call does."""
    return FsspecStore.from_url(url, storage_options)


def open_array(store: Any = None, *, cache_bytes: int = 0, **options: Any) -> zarr.Array[Any]:
    """Open an array on our engine, whoever wrote it. Takes the arguments of `zarr.open_array`.

    `store` may also be an open zarr array, which is left as it is. `mode="r"` and `config` then apply.
    With `cache_bytes`, the handle keeps up to that many bytes of decoded chunks and shard indexes. It sees
    its own writes, but not other handles' writes to what it has kept.
    """
    cache = _new_cache(cache_bytes)
    if not isinstance(store, zarr.Array | zarr.AsyncArray):
        creating = "shape" in options or options.get("mode") in ("w", "w-")
        fresh = without_cached_listings(_store_behind(store, options))
        with fresh, with_our_names(), nullcontext() if creating else existing_array():
            return adopt(zarr.open_array(store, **options), cache=cache)
    inner, config = getattr(store, "async_array", store), options.pop("config", None)
    mode, place = options.pop("mode", None), inner.store_path
    if options or mode not in (None, "r", "r+", "a"):
        raise TypeError(
            f"an open array takes only config= and mode='r', 'r+' or 'a', not {options or mode!r}"
        )
    return adopt(inner, config, _for_mode(place, mode), cache)


def _new_cache(cache_bytes: Any) -> Cache | None:
    is_number = isinstance(cache_bytes, int | float | np.number) and not isinstance(cache_bytes, bool)
    if not is_number or not 0 <= cache_bytes < 2**63:
        raise ConfigError(f"cache_bytes must be a number of bytes, or 0 for no cache, not {cache_bytes!r}")
    return Cache(int(cache_bytes)) if cache_bytes else None


def _for_mode(place: StorePath, mode: str | None) -> StorePath:
    return (
        StorePath(place.store.with_read_only(True), place.path)
        if mode == "r" and not place.read_only
        else place
    )


def open_group(store: Any = None, *, cache_bytes: int = 0, **options: Any) -> zarr.Group:
    """Open a group whose arrays are on our engine, at any depth. Takes the arguments of `zarr.open_group`.

    `store` may also be an open zarr group. `cache_bytes` is as for `open_array`, for all its arrays together.
    """
    cache = _new_cache(cache_bytes)
    if not isinstance(store, zarr.Group) or options:
        place = _for_mode(store.store_path, options.get("mode")) if isinstance(store, zarr.Group) else store
        with without_cached_listings(_store_behind(place, options)), with_our_names(), existing_array():
            store = zarr.open_group(place, **options)
    group: zarr.Group = adopt_nodes(store, cache)
    return group


def _restore(state: dict[str, Any], blocking: bool) -> Any:
    """Load a pickle of codecjar 0.1.0, which named this one function for arrays and groups."""
    if "metadata" not in state:
        return _restore_group(state)
    return _restore_array(state) if blocking else _restore_array(state).async_array
