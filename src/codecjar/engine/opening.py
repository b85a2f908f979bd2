"""`create_array`, `open_array` and `open_group`."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import zarr
from zarr.storage import StorePath

from codecjar.codecs.opening import existing_array, with_our_names
from codecjar.engine.creation import create
from codecjar.engine.group import adopt_nodes
from codecjar.engine.handle import adopt


def create_array(store: Any, **options: Any) -> zarr.Array[Any]:
    """Create an array on our engine. Takes the arguments of `zarr.create_array`.

    `filters`, `serializer` and `compressors` take codecs of any flavour, in format 2 as in format 3.

    Raises:
        ConfigError: The codecs cannot take this array, or stock zarr could not read it back. The store has
            not been touched.
    """
    return create(partial(zarr.create_array, store), options)


def open_array(store: Any = None, **options: Any) -> zarr.Array[Any]:
    """Open an array on our engine, whoever wrote it. Takes the arguments of `zarr.open_array`.

    `store` may also be an open zarr array, which is left as it is. `mode="r"` and `config` then apply.
    """
    if not isinstance(store, zarr.Array | zarr.AsyncArray):
        creating = "shape" in options or options.get("mode") in ("w", "w-")
        with with_our_names(), nullcontext() if creating else existing_array():
            return adopt(zarr.open_array(store, **options))
    inner, config = getattr(store, "async_array", store), options.pop("config", None)
    mode, place = options.pop("mode", None), inner.store_path
    if options or mode not in (None, "r", "r+", "a"):
        raise TypeError(
            f"an open array takes only config= and mode='r', 'r+' or 'a', not {options or mode!r}"
        )
    return adopt(inner, config, _for_mode(place, mode))


def _for_mode(place: StorePath, mode: str | None) -> StorePath:
    return (
        StorePath(place.store.with_read_only(True), place.path)
        if mode == "r" and not place.read_only
        else place
    )


def open_group(store: Any = None, **options: Any) -> zarr.Group:
    """Open a group whose arrays are on our engine, at any depth. Takes the arguments of `zarr.open_group`.

    `store` may also be an open zarr group.
    """
    if not isinstance(store, zarr.Group) or options:
        place = _for_mode(store.store_path, options.get("mode")) if isinstance(store, zarr.Group) else store
        with with_our_names(), existing_array():
            store = zarr.open_group(place, **options)
    group: zarr.Group = adopt_nodes(store)
    return group
