"""The public functions `create_array`, `open_array` and `open_group`, which mirror zarr's."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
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
    ConfigLike,
    HasPipeline,
    Mode,
    OpenArrayOptions,
    OpenGroupOptions,
    ShapeLike,
    StoreLike,
    ZarrDTypeLike,
)
from codecjar.handles.array import _restore_array, as_handle
from codecjar.handles.async_array import AsyncArrayHandle
from codecjar.handles.async_group import AsyncGroup
from codecjar.handles.creation import create_validated_array, use_ml_type
from codecjar.handles.group import GroupHandle, _restore_group
from codecjar.handles.pickling import HandleState
from codecjar.stores.listing_cache import without_cached_listings
from codecjar.stores.location import is_url


def create_array(
    store: StoreLike,
    *,
    name: str | None = None,
    shape: ShapeLike | None = None,
    dtype: "ZarrDTypeLike | None" = None,
    data: object = None,
    chunks: ShapeLike | Sequence[ShapeLike] | Literal["auto"] = "auto",
    shards: ShapeLike | Sequence[ShapeLike] | Mapping[str, object] | Literal["auto"] | None = None,
    codecs: CodecsLike | HasPipeline | None = None,
    filters: CodecsLike | Literal["auto"] | None = "auto",
    compressors: CodecsLike | Literal["auto"] | None = "auto",
    serializer: CodecLike | Literal["auto"] | None = "auto",
    fill_value: object = compat.DEFAULT_FILL_VALUE,
    order: Literal["C", "F"] | None = None,
    zarr_format: Literal[2, 3] | None = 3,
    attributes: Mapping[str, object] | None = None,
    chunk_key_encoding: object = None,
    dimension_names: Iterable[str | None] | None = None,
    storage_options: dict[str, Any] | None = None,
    overwrite: bool = False,
    config: ConfigLike | None = None,
    write_data: bool = True,
) -> compat.ZarrArray:
    """Create a zarr array that reads and writes through codecjar's engine.

    The arguments are those of `zarr.create_array`, plus `codecs`. Codecs may come from codecjar, zarr,
    numcodecs or another library, in format 2 as in format 3.

    Args:
        store: A store, a path or a URL.
        name: The array's path within the store. By default the array is at the root.
        shape: The array's shape. Leave it out if you give `data`.
        dtype: The array's data type. Leave it out if you give `data`.
        data: The initial values. A zarr array is copied in blocks, so it need not fit in memory. The masked
            elements of a masked array are stored as a missing value.
        chunks: The shape of a chunk.
        shards: The shape of a shard, or `None` for no sharding.
        codecs: A list of codecs, a `Pipeline` or a `Suggestion`, in place of the next three arguments. No
            default compressor is added.
        filters: The codecs that transform a chunk's values.
        compressors: The codecs that transform a chunk's bytes.
        serializer: The codec that turns a chunk's values into bytes.
        fill_value: The value of elements that were never written.
        order: The memory order of a stored chunk, in format 2.
        zarr_format: 2 or 3.
        attributes: The array's attributes.
        chunk_key_encoding: How the position of a chunk becomes its key in the store.
        dimension_names: The names of the axes, in format 3.
        storage_options: Options for fsspec, if `store` is a URL.
        overwrite: Replace an array or a group that exists at the path.
        config: zarr's run-time settings for the array, such as `{"write_empty_chunks": True}`.
        write_data: If false, `data` only describes the array, and its values are not stored.

    Returns:
        A `zarr.Array` that can be pickled.

    Raises:
        ConfigError: The codecs cannot encode this array, or zarr without codecjar could not read it back, or
            `codecs` is combined with `filters`, `serializer` or `compressors`. The store has not been
            touched.
        DataLossError: The codecs would change a value of `data` by more than they promise.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> array = cj.create_array(
        ...     "created.zarr", data=np.arange(100), chunks=(25,), codecs=[cj.Delta(), cj.Zstd()]
        ... )
        >>> array[10:13].tolist()
        [10, 11, 12]
    """
    options: dict[str, object] = {
        "name": name,
        "shape": shape,
        "dtype": dtype,
        "data": data,
        "chunks": chunks,
        "shards": shards,
        "codecs": codecs,
        "filters": filters,
        "compressors": compressors,
        "serializer": serializer,
        "order": order,
        "zarr_format": zarr_format,
        "attributes": attributes,
        "chunk_key_encoding": chunk_key_encoding,
        "dimension_names": dimension_names,
        "storage_options": storage_options,
        "overwrite": overwrite,
        "config": config,
        "write_data": write_data,
    }
    if fill_value is not compat.DEFAULT_FILL_VALUE:
        options["fill_value"] = fill_value
    get_store_path = partial(_open_store_path, store, name, "a", storage_options)
    with without_cached_listings(_peek_at_store(store, storage_options)):
        return create_validated_array(partial(zarr.create_array, store), options, get_store_path, cache=None)


def open_array(
    store: StoreLike | compat.ZarrArray | compat.ZarrAsyncArray | None = None,
    *,
    mode: Mode | None = None,
    path: str | None = None,
    zarr_format: Literal[2, 3] | None = None,
    storage_options: dict[str, Any] | None = None,
    config: ConfigLike | None = None,
    cache_bytes: int = 0,
    **creation: Unpack[OpenArrayOptions],
) -> compat.ZarrArray:
    """Open a zarr array, whichever library wrote it, so that it reads and writes through codecjar's engine.

    The arguments are those of `zarr.open_array`, plus `cache_bytes`.

    Args:
        store: A store, a path or a URL. It may also be an open zarr array, which is left unchanged. Then only
            `config`, `cache_bytes` and the modes `"r"`, `"r+"` and `"a"` are allowed.
        mode: As in zarr: `"r"` reads, `"r+"` also writes, `"a"` also creates a missing array, `"w"` replaces
            what exists, and `"w-"` creates.
        path: The array's path within the store.
        zarr_format: 2 or 3. By default the format is detected.
        storage_options: Options for fsspec, if `store` is a URL.
        config: zarr's run-time settings for the array, such as `{"write_empty_chunks": True}`.
        cache_bytes: Cache up to this many bytes of decoded chunks and shard indexes. The result sees its own
            writes, but not what others write to a chunk that it has cached.
        **creation: The arguments of `zarr.create`, for use if the array has to be created.

    Returns:
        A `zarr.Array` that can be pickled.

    Raises:
        FileNotFoundError: There is no array, and the mode does not allow creating one.
        ConfigError: `cache_bytes` is not a number of bytes.
        TypeError: `store` is an open array, and an argument does not apply to it.

    Examples:
        >>> import numpy as np
        >>> import zarr
        >>> import codecjar as cj
        >>> _ = zarr.create_array("opened.zarr", data=np.arange(100), chunks=(25,))
        >>> cj.open_array("opened.zarr", mode="r")[-2:].tolist()
        [98, 99]
    """
    cache = _make_cache(cache_bytes)
    if isinstance(store, zarr.Array | zarr.AsyncArray):
        unusable = _without_none(path=path, zarr_format=zarr_format, storage_options=storage_options)
        unusable.update(creation)
        if unusable or mode not in (None, "r", "r+", "a"):
            raise TypeError(
                f"an open array takes only config= and mode='r', 'r+' or 'a', not {unusable or mode!r}"
            )
        inner = store.async_array if isinstance(store, zarr.Array) else store
        return as_handle(inner, config, _apply_read_only_mode(inner.store_path, mode), cache)

    with without_cached_listings(_peek_at_store(store, storage_options)), compat.ignore_numcodecs_warning():
        zarr_format = compat.resolve_format(store, zarr_format)
        store_path = _open_store_path(store, path, mode, storage_options)
        options = _without_none(zarr_format=zarr_format, config=config)
        options.update(creation)
        use_ml_type(options)
        if mode == "w":
            return as_handle(zarr.create(store=store_path, overwrite=True, **options), cache=cache)
        try:
            existing = compat.sync(AsyncArrayHandle.open(store_path, zarr_format))
        except FileNotFoundError:  # depending on the mode, zarr creates the array or raises its usual error
            return as_handle(zarr.open_array(store_path, **_without_none(mode=mode), **options), cache=cache)
        if "write_empty_chunks" in creation:
            message = "write_empty_chunks= is ignored for an existing array: put it in config="
            warnings.warn(message, ZarrRuntimeWarning, stacklevel=2)
        return as_handle(existing, config, cache=cache)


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
    """Open or create a zarr group whose arrays, at any depth, read and write through codecjar's engine.

    The arguments are those of `zarr.open_group`, plus `cache_bytes`.

    Args:
        store: A store, a path, a URL or an open zarr group.
        mode: As in zarr: `"r"` reads, `"r+"` also writes, `"a"` also creates a missing group, `"w"` replaces
            what exists, and `"w-"` creates a group but fails if one exists.
        path: The group's path within the store.
        zarr_format: 2 or 3. By default the format of an existing group is detected.
        attributes: The attributes of the group, if it is created.
        use_consolidated: Whether to use consolidated metadata. By default it is used if there is any.
        storage_options: Options for fsspec, if `store` is a URL.
        cache_bytes: As for `open_array`. All the group's arrays share one cache of this size.
        **obsolete: The arguments from zarr-python 2 that `zarr.open_group` still accepts.

    Returns:
        A `zarr.Group` that can be pickled. Its `create_array` method takes `codecs` too.

    Raises:
        FileNotFoundError: There is no group, and the mode does not allow creating one.
        ConfigError: `cache_bytes` is not a number of bytes.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> group = cj.open_group("group.zarr", mode="w")
        >>> _ = group.create_array("counts", data=np.arange(4), codecs=[cj.Zstd()])
        >>> group["counts"][...].tolist()
        [0, 1, 2, 3]
    """
    cache = _make_cache(cache_bytes)
    if isinstance(store, zarr.Group):
        options = _without_none(
            zarr_format=zarr_format, attributes=attributes, use_consolidated=use_consolidated
        )
        if mode == "a" and not (options or path or obsolete):
            return GroupHandle(compat.get_async_group(store), cache)
        store = _apply_read_only_mode(store.store_path, mode)
    if obsolete:  # On a throwaway group, let zarr warn of the arguments that it ignores and refuse the rest.
        zarr.open_group({}, **_without_none(**obsolete))
    with without_cached_listings(_peek_at_store(store, storage_options)):
        zarr_format = compat.resolve_format(store, zarr_format or obsolete.get("zarr_version"))
        store_path = _open_store_path(store, path, mode, storage_options)
        if mode in ("r", "r+", "a"):
            with suppress(FileNotFoundError):
                existing = compat.sync(AsyncGroup.open(store_path, zarr_format, use_consolidated))
                return GroupHandle(existing, cache)
        if mode not in ("a", "w", "w-"):
            raise GroupNotFoundError(f"No group found in store {store!r} at path {store_path.path!r}")
        created = zarr.open_group(store_path, mode=mode, zarr_format=zarr_format, attributes=attributes)
        return GroupHandle(compat.get_async_group(created), cache)


def _open_store_path(
    store: StoreLike | None, path: str | None, mode: Mode | None, storage_options: dict[str, object] | None
) -> StorePath:
    """Open a store as zarr does. The mode `"w"` deletes what is at the path."""
    return compat.sync(compat.make_store_path(store, path=path, mode=mode, storage_options=storage_options))


def _peek_at_store(store: StoreLike | None, storage_options: dict[str, object] | None) -> object:
    """Return a store on the file system that zarr will use, so that its listing cache can be cleared.

    No request is made. An argument that leads to no store, such as a local path, is returned unchanged.
    """
    if isinstance(store, str) and is_url(store):
        # If fsspec cannot open the URL, zarr either has another way or will report the error itself.
        with suppress(ValueError, ImportError, TypeError):
            return compat.sync(_make_fsspec_store(store, storage_options))
    return getattr(store, "store", store)


async def _make_fsspec_store(url: str, storage_options: dict[str, object] | None) -> FsspecStore:
    """Open a URL. Run this on zarr's loop, as zarr does, since fsspec keeps a file system for each thread."""
    return FsspecStore.from_url(url, storage_options)


def _without_none(**arguments: object) -> dict[str, Any]:
    """Leave out the arguments that are `None`, so that zarr applies its own defaults."""
    return {name: value for name, value in arguments.items() if value is not None}


def _make_cache(cache_bytes: float) -> Cache | None:
    is_number = isinstance(cache_bytes, int | float | np.number) and not isinstance(cache_bytes, bool)
    if not is_number or not 0 <= cache_bytes < 2**63:
        raise ConfigError(f"cache_bytes must be a number of bytes, or 0 for no cache, not {cache_bytes!r}")
    return Cache(int(cache_bytes)) if cache_bytes else None


def _apply_read_only_mode(store_path: StorePath, mode: Mode | None) -> StorePath:
    """Return a read-only view for the mode `"r"`. Other modes leave the store as it is."""
    if mode == "r" and not store_path.read_only:
        return StorePath(store_path.store.with_read_only(True), store_path.path)
    return store_path


def _restore(state: HandleState, blocking: bool) -> GroupHandle | compat.ZarrArray | compat.ZarrAsyncArray:
    """Load a pickle from codecjar 0.1.0, which refers to this one function for both arrays and groups."""
    if "metadata" not in state:
        return _restore_group(state)
    array = _restore_array(state)
    return array if blocking else array.async_array
