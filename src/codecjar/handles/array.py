"""Our array handle: a `zarr.Array` that keeps our engine, whatever zarr's configuration says."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import zarr
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar.engine.cache import Cache
from codecjar.handles.async_array import AsyncArrayHandle, _restore_async_array
from codecjar.handles.indexing import SELECTION_KINDS, as_zarr_result, parse_selection, parse_single_field
from codecjar.stores.interrupts import call_interruptibly


def as_handle(
    array: Any, config: Any = None, place: StorePath | None = None, cache: Cache | None = None
) -> zarr.Array[Any]:
    """Return a handle for a zarr array, blocking or async, perhaps with another config, store or cache."""
    inner = getattr(array, "async_array", array)
    if any(given is not None for given in (config, place, cache)) or not isinstance(inner, AsyncArrayHandle):
        inner = AsyncArrayHandle(inner.metadata, place or inner.store_path, inner.config, cache, like=inner)
        inner = inner if config is None else inner.with_config(config)
    elif type(array) is zarr.Array and "__deepcopy__" in vars(array):
        return array
    # anndata goes by an array's exact type, so the methods are set on the instance, not in a subclass.
    handle = zarr.Array(inner)
    vars(handle).update({name: partial(method, inner) for name, method in _METHODS.items()})
    return handle


def _through_zarr(name: str, inner: AsyncArrayHandle, /, *args: Any, **kwargs: Any) -> Any:
    return call_interruptibly(getattr(zarr.Array, name), zarr.Array(inner), *args, **kwargs)


def _get(kind: str, inner: AsyncArrayHandle, /, selection: Any = Ellipsis, **options: Any) -> Any:
    fields = options.pop("fields", None)
    selection = options.pop("mask", selection)
    access = inner.get_access() if not options or _are_defaults(options) else None
    if access is not None and (parsed := parse_selection(kind, selection, access, fields)) is not None:
        keys = access.get_store_io()
        return as_zarr_result(kind, keys.run(access.read(keys, parsed)), fields)
    return _through_zarr(f"get_{kind}_selection", inner, _own_copy(selection), fields=fields, **options)


def _set(
    kind: str, inner: AsyncArrayHandle, /, selection: Any = None, value: Any = None, **options: Any
) -> None:
    fields = options.pop("fields", None)
    selection, value = options.pop("mask", selection), inner.make_storable(value, fields)
    access = inner.get_access(writing=True) if _are_defaults(options) else None
    if access is not None and (parsed := parse_selection(kind, selection, access)) is not None:
        keys, field = access.get_store_io(writing=True), parse_single_field(fields, access.dtype)
        keys.run(access.write(keys, parsed, access.prepare_values(parsed, value, field), field))
    else:
        _through_zarr(f"set_{kind}_selection", inner, _own_copy(selection), value, fields=fields, **options)


def _are_defaults(options: dict[str, Any]) -> bool:
    return all(value is None for value in options.values())


def _own_copy(selection: Any) -> Any:
    """zarr 3.1.6 turns the negative positions of an index array into positive ones in place."""
    return copy.deepcopy(selection)


def _returning_handle(name: str, inner: AsyncArrayHandle, /, *args: Any, **kwargs: Any) -> zarr.Array[Any]:
    return as_handle(_through_zarr(name, inner, *args, **kwargs).async_array)


def _resize(inner: AsyncArrayHandle, /, new_shape: Any, delete_outside_chunks: bool = True) -> None:
    if (work := inner.prepare_resize(new_shape, delete_outside_chunks)) is None:
        call_interruptibly(compat.sync, inner.resize(new_shape, delete_outside_chunks))
    else:
        work[0].run(work[1])


def _append(inner: AsyncArrayHandle, /, data: Any, axis: int = 0) -> Any:
    data = inner.make_storable(data)
    work = inner.prepare_append(data, axis)
    return _through_zarr("append", inner, data, axis) if work is None else work[0].run(work[1])


def _update_attributes(inner: AsyncArrayHandle, /, new_attributes: dict[str, Any]) -> zarr.Array[Any]:
    if (work := inner.prepare_attributes_update(new_attributes)) is None:
        return _returning_handle("update_attributes", inner, new_attributes)
    work[0].run(work[1])
    return as_handle(inner)


def _reduce(inner: AsyncArrayHandle, protocol: int) -> Any:
    return _restore_array, (inner.pickle_state(copy_memory_store=False),)


def _deep_copy(inner: AsyncArrayHandle, memo: dict[int, Any]) -> Any:
    return _restore_array(copy.deepcopy(inner.pickle_state(copy_memory_store=True), memo))


def _restore_array(state: dict[str, Any]) -> zarr.Array[Any]:
    return as_handle(_restore_async_array(state))


_restore_array.__module__ = "codecjar"  # pickles name it there, so that this module can move

_METHODS: dict[str, Callable[..., Any]] = {
    **{f"get_{kind}_selection": partial(_get, kind) for kind in SELECTION_KINDS},
    **{f"set_{kind}_selection": partial(_set, kind) for kind in SELECTION_KINDS},
    "with_config": partial(_returning_handle, "with_config"),
    "update_attributes": _update_attributes,
    "resize": _resize,
    "append": _append,
    "__reduce_ex__": _reduce,
    "__deepcopy__": _deep_copy,
}
