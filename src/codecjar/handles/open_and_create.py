"""`create_array`, `open_array` and `open_group`."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Unpack

import numpy as np
import zarr
from zarr.errors import GroupNotFoundError, ZarrRuntimeWarning
from zarr.storage import FsspecStore, StorePath

from codecjar import _zarr_compat as compat
from codecjar.core.coerce import CodecLike, CodecsLike
from codecjar.engine.cache import Cache
from codecjar.errors import ConfigError
from codecjar.handles.arguments import (
    HasPipeline,
    Mode,
    OpenArrayOptions,
    OpenGroupOptions,
    ShapeLike,
    StoreLike,
)
from codecjar.handles.array import _restore_array, as_handle
from codecjar.handles.async_array import AsyncArrayHandle
from codecjar.handles.async_group import AsyncGroup
from codecjar.handles.creation import create_validated_array
from codecjar.handles.group import GroupHandle, _restore_group
from codecjar.stores.listing_cache import without_cached_listings
from codecjar.stores.location import is_url


def create_array(
    store: StoreLike,
    *,
    name: str | None = None,
    shape: ShapeLike | None = None,
    dtype: Any = None,
    data: Any = None,
    chunks: ShapeLike | Sequence[ShapeLike] | Literal["auto"] = "auto",
    shards: ShapeLike | Sequence[ShapeLike] | dict[str, Any] | Literal["auto"] | None = None,
    codecs: CodecsLike | HasPipeline | None = None,
    filters: CodecsLike | Literal["auto"] | None = "auto",
    compressors: CodecsLike | Literal["auto"] | None = "auto",
    serializer: CodecLike | Literal["auto"] | None = "auto",
    fill_value: Any = compat.DEFAULT_FILL_VALUE,
    order: Literal["C", "F"] | None = None,
    zarr_format: Literal[2, 3] | None = 3,
    attributes: dict[str, Any] | None = None,
    chunk_key_encoding: Any = None,
    dimension_names: Iterable[str | None] | None = None,
    storage_options: dict[str, Any] | None = None,
    overwrite: bool = False,
    config: Any = None,
    write_data: bool = True,
) -> zarr.Array[Any]:
    """Create an array on our engine. The arguments are those of `zarr.create_array`, and `codecs`.

    `codecs` is a list, a `Pipeline` or a `Suggestion`. It is all that the array uses: no default compressor
    is added. `filters`, `serializer` and `compressors` give the same in three parts, as zarr does. Each takes
    codecs from any library, in format 2 as in format 3. A zarr array as `data` is copied a part at a time.

    Raises:
        ConfigError: The codecs cannot take this array, or stock zarr could not read it back, or `codecs` is
            given beside one of its three parts. The store has not been touched.
    """
    options = dict(locals())  # the arguments, as nothing else has been assigned yet
    del options["store"]
    if fill_value is compat.DEFAULT_FILL_VALUE:
        del options["fill_value"]
    place = partial(_place, store, name, "a", storage_options)
    with without_cached_listings(_store_behind(store, storage_options)):
        return create_validated_array(partial(zarr.create_array, store), options, place, None)


def _place(store: Any, path: str | None, mode: Mode | None, storage_options: Any) -> StorePath:
    """Open a store as zarr does. The mode `"w"` deletes what is at the path."""
    return compat.sync(compat.make_store_path(store, path=path, mode=mode, storage_options=storage_options))


def _store_behind(given: Any, storage_options: dict[str, Any] | None) -> Any:
    """Return a store with the file system that zarr will use for what it is given. No request is made."""
    if isinstance(given, str) and is_url(given):
        # zarr knows other URLs too, or will say what is wrong.
        with suppress(ValueError, ImportError, TypeError):
            return compat.sync(_from_url(given, storage_options))
    return getattr(given, "store", given)


async def _from_url(url: str, storage_options: Any) -> FsspecStore:
    """fsspec keeps a file system for each thread, so this must run on zarr's loop as zarr's own call does."""
    return FsspecStore.from_url(url, storage_options)


def open_array(
    store: StoreLike | zarr.Array[Any] | zarr.AsyncArray[Any] | None = None,
    *,
    mode: Mode | None = None,
    path: str | None = None,
    zarr_format: Literal[2, 3] | None = None,
    storage_options: dict[str, Any] | None = None,
    config: Any = None,
    cache_bytes: int = 0,
    **creation: Unpack[OpenArrayOptions],
) -> zarr.Array[Any]:
    """Open an array on our engine, whoever wrote it. Takes the arguments of `zarr.open_array`.

    `store` may also be an open zarr array, which is left as it is. `mode="r"` and `config` then apply.
    With `cache_bytes`, the handle keeps up to that many bytes of decoded chunks and shard indexes. It sees
    its own writes, but not other handles' writes to what it has kept.
    """
    cache = _new_cache(cache_bytes)
    options = _given(path=path, zarr_format=zarr_format, storage_options=storage_options)
    options.update(creation)
    if not isinstance(store, zarr.Array | zarr.AsyncArray):
        with (
            without_cached_listings(_store_behind(store, storage_options)),
            compat.ignore_numcodecs_warning(),
        ):
            zarr_format = compat.resolve_format(store, zarr_format)
            place = _place(store, path, mode, storage_options)
            options = _given(zarr_format=zarr_format, config=config) | dict(creation)
            if mode == "w":
                return as_handle(zarr.create(store=place, overwrite=True, **options), cache=cache)
            try:
                existing = compat.sync(AsyncArrayHandle.open(place, zarr_format))
            except FileNotFoundError:  # zarr creates the array, or says that there is none
                return as_handle(zarr.open_array(place, **_given(mode=mode), **options), cache=cache)
            if "write_empty_chunks" in creation:
                message = "write_empty_chunks= is ignored for an existing array: put it in config="
                warnings.warn(message, ZarrRuntimeWarning, stacklevel=2)
            return as_handle(existing, config, cache=cache)
    if options or mode not in (None, "r", "r+", "a"):
        raise TypeError(
            f"an open array takes only config= and mode='r', 'r+' or 'a', not {options or mode!r}"
        )
    inner = store.async_array if isinstance(store, zarr.Array) else store
    return as_handle(inner, config, _for_mode(inner.store_path, mode), cache)


def _given(**arguments: Any) -> dict[str, Any]:
    """Leave out the arguments that are `None`, so that zarr applies its own defaults."""
    return {name: value for name, value in arguments.items() if value is not None}


def _new_cache(cache_bytes: Any) -> Cache | None:
    is_number = isinstance(cache_bytes, int | float | np.number) and not isinstance(cache_bytes, bool)
    if not is_number or not 0 <= cache_bytes < 2**63:
        raise ConfigError(f"cache_bytes must be a number of bytes, or 0 for no cache, not {cache_bytes!r}")
    return Cache(int(cache_bytes)) if cache_bytes else None


def _for_mode(place: StorePath, mode: str | None) -> StorePath:
    if mode == "r" and not place.read_only:
        return StorePath(place.store.with_read_only(True), place.path)
    return place


def open_group(
    store: StoreLike | zarr.Group | None = None,
    *,
    mode: Mode = "a",
    path: str | None = None,
    zarr_format: Literal[2, 3] | None = None,
    attributes: dict[str, Any] | None = None,
    use_consolidated: bool | str | None = None,
    storage_options: dict[str, Any] | None = None,
    cache_bytes: int = 0,
    **obsolete: Unpack[OpenGroupOptions],
) -> GroupHandle:
    """Open a group whose arrays are on our engine, at any depth. Takes the arguments of `zarr.open_group`.

    `store` may also be an open zarr group. `cache_bytes` is as for `open_array`, for all its arrays together.
    """
    cache = _new_cache(cache_bytes)
    options = _given(zarr_format=zarr_format, attributes=attributes, use_consolidated=use_consolidated)
    if isinstance(store, zarr.Group):
        if mode == "a" and not (options or path or obsolete):
            return GroupHandle(compat.get_async_group(store), cache)
        store = _for_mode(store.store_path, mode)
    if obsolete:  # zarr warns of those that it ignores, and refuses the others
        zarr.open_group({}, **_given(**obsolete))
    with without_cached_listings(_store_behind(store, storage_options)):
        zarr_format = compat.resolve_format(store, zarr_format or obsolete.get("zarr_version"))
        place = _place(store, path, mode, storage_options)
        if mode in ("r", "r+", "a"):
            with suppress(FileNotFoundError):
                return GroupHandle(compat.sync(AsyncGroup.open(place, zarr_format, use_consolidated)), cache)
        if mode not in ("a", "w", "w-"):
            raise GroupNotFoundError(f"No group found in store {store!r} at path {place.path!r}")
        created = zarr.open_group(place, mode=mode, zarr_format=zarr_format, attributes=attributes)
        return GroupHandle(compat.get_async_group(created), cache)


def _restore(state: dict[str, Any], blocking: bool) -> Any:
    """Load a pickle of codecjar 0.1.0, which named this one function for arrays and groups."""
    if "metadata" not in state:
        return _restore_group(state)
    return _restore_array(state) if blocking else _restore_array(state).async_array
