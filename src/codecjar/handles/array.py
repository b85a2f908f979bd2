"""Our array handle: a `zarr.Array` that keeps our engine, whatever zarr's configuration says."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import zarr
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar.engine.cache import Cache
from codecjar.handles.async_array import AsyncHandle, _restore_async_array
from codecjar.handles.indexing import KINDS, finished, one_field, parse
from codecjar.stores.interrupts import interruptible


def adopt(
    array: Any, config: Any = None, place: StorePath | None = None, cache: Cache | None = None
) -> zarr.Array[Any]:
    """Return a handle for a zarr array, blocking or async, perhaps with another config, store or cache."""
    inner = getattr(array, "async_array", array)
    if any(given is not None for given in (config, place, cache)) or not isinstance(inner, AsyncHandle):
        inner = AsyncHandle(inner.metadata, place or inner.store_path, inner.config, cache, like=inner)
        inner = inner if config is None else inner.with_config(config)
    elif type(array) is zarr.Array and "__deepcopy__" in vars(array):
        return array
    # anndata goes by an array's exact type, so the methods are set on the instance, not in a subclass.
    handle = zarr.Array(inner)
    vars(handle).update({name: partial(method, inner) for name, method in _METHODS.items()})
    return handle


def _through_zarr(name: str, inner: AsyncHandle, /, *args: Any, **kwargs: Any) -> Any:
    return interruptible(getattr(zarr.Array, name), zarr.Array(inner), *args, **kwargs)


def _get(kind: str, inner: AsyncHandle, /, selection: Any = Ellipsis, **options: Any) -> Any:
    fields = options.pop("fields", None)
    selection = options.pop("mask", selection)
    access = inner.access() if not options or _are_defaults(options) else None
    if access is not None and (parsed := parse(kind, selection, access, fields)) is not None:
        keys = access.keys()
        return finished(kind, keys.run(access.read(keys, parsed)), fields)
    return _through_zarr(f"get_{kind}_selection", inner, _own_copy(selection), fields=fields, **options)


def _set(kind: str, inner: AsyncHandle, /, selection: Any = None, value: Any = None, **options: Any) -> None:
    fields = options.pop("fields", None)
    selection, value = options.pop("mask", selection), inner.storable(value, fields)
    access = inner.access(writing=True) if _are_defaults(options) else None
    if access is not None and (parsed := parse(kind, selection, access)) is not None:
        keys, field = access.keys(writing=True), one_field(fields, access.dtype)
        keys.run(access.write(keys, parsed, access.values_for(parsed, value, field), field))
    else:
        _through_zarr(f"set_{kind}_selection", inner, _own_copy(selection), value, fields=fields, **options)


def _are_defaults(options: dict[str, Any]) -> bool:
    return all(value is None for value in options.values())


def _own_copy(selection: Any) -> Any:
    """zarr 3.1.6 turns the negative positions of an index array into positive ones in place."""
    return copy.deepcopy(selection)


def _returning_handle(name: str, inner: AsyncHandle, /, *args: Any, **kwargs: Any) -> zarr.Array[Any]:
    return adopt(_through_zarr(name, inner, *args, **kwargs).async_array)


def _resize(inner: AsyncHandle, /, new_shape: Any, delete_outside_chunks: bool = True) -> None:
    if (work := inner.resize_work(new_shape, delete_outside_chunks)) is None:
        interruptible(compat.sync, inner.resize(new_shape, delete_outside_chunks))
    else:
        work[0].run(work[1])


def _append(inner: AsyncHandle, /, data: Any, axis: int = 0) -> Any:
    data = inner.storable(data)
    work = inner.append_work(data, axis)
    return _through_zarr("append", inner, data, axis) if work is None else work[0].run(work[1])


def _update_attributes(inner: AsyncHandle, /, new_attributes: dict[str, Any]) -> zarr.Array[Any]:
    if (work := inner.attributes_work(new_attributes)) is None:
        return _returning_handle("update_attributes", inner, new_attributes)
    work[0].run(work[1])
    return adopt(inner)


def _reduce(inner: AsyncHandle, protocol: int) -> Any:
    return _restore_array, (inner.state(own_copy=False),)


def _deep_copy(inner: AsyncHandle, memo: dict[int, Any]) -> Any:
    return _restore_array(copy.deepcopy(inner.state(own_copy=True), memo))


def _restore_array(state: dict[str, Any]) -> zarr.Array[Any]:
    return adopt(_restore_async_array(state))


_restore_array.__module__ = "codecjar"  # pickles name it there, so that this module can move

_METHODS: dict[str, Callable[..., Any]] = {
    **{f"get_{kind}_selection": partial(_get, kind) for kind in KINDS},
    **{f"set_{kind}_selection": partial(_set, kind) for kind in KINDS},
    "with_config": partial(_returning_handle, "with_config"),
    "update_attributes": _update_attributes,
    "resize": _resize,
    "append": _append,
    "__reduce_ex__": _reduce,
    "__deepcopy__": _deep_copy,
}
