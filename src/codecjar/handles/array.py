"""The blocking array handle: a `zarr.Array` that uses codecjar's engine, whatever zarr's configuration says.

anndata dispatches on the exact type of an array and rejects subclasses. So a handle is a plain `zarr.Array`
around an `AsyncArrayHandle`, with the functions in `_METHODS` set on the instance in place of zarr's methods.
Each function tries the engine first, and falls back on zarr's method for what the engine does not cover.

A pickle of one of those methods refers to the function by its name here, so do not rename the functions.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import zarr
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar._types import JSONObject
from codecjar.engine.cache import Cache
from codecjar.handles.arguments import ConfigLike
from codecjar.handles.async_array import AsyncArrayHandle, NewShape, _restore_async_array
from codecjar.handles.indexing import SELECTION_KINDS, as_zarr_result, parse_selection, parse_single_field
from codecjar.handles.pickling import HandleState
from codecjar.spec import Shape
from codecjar.stores.interrupts import call_interruptibly


def as_handle(
    array: compat.ZarrArray | compat.ZarrAsyncArray,
    config: ConfigLike | None = None,
    store_path: StorePath | None = None,
    cache: Cache | None = None,
) -> compat.ZarrArray:
    """Return a blocking handle for a zarr array, which is left unchanged.

    Args:
        array: A blocking or an async array. If it is a blocking handle already, and no other argument is
            given, it is returned itself.
        config: Run-time settings in place of the array's own.
        store_path: A store and path in place of the array's own.
        cache: The cache of decoded chunks for the new handle.
    """
    inner = array.async_array if hasattr(array, "async_array") else array
    has_overrides = config is not None or store_path is not None or cache is not None
    if has_overrides or not isinstance(inner, AsyncArrayHandle):
        store_path = store_path or inner.store_path
        inner = AsyncArrayHandle(inner.metadata, store_path, inner.config, cache, like=inner)
        if config is not None:
            inner = inner.with_config(config)
    elif type(array) is zarr.Array and "__deepcopy__" in vars(array):  # it has the methods already
        return array
    handle = zarr.Array(inner)
    vars(handle).update({name: partial(method, inner) for name, method in _METHODS.items()})
    return handle


def _through_zarr(name: str, inner: AsyncArrayHandle, /, *args: object, **kwargs: object) -> Any:
    """Call zarr's own method of this name, in such a way that Ctrl-C stops its work."""
    return call_interruptibly(getattr(zarr.Array, name), zarr.Array(inner), *args, **kwargs)


def _get(kind: str, inner: AsyncArrayHandle, /, selection: object = Ellipsis, **options: Any) -> object:
    """Implement `get_<kind>_selection`."""
    fields = options.pop("fields", None)
    selection = options.pop("mask", selection)  # the name of the argument in `get_mask_selection`
    array_io = inner.get_array_io() if not options or _are_defaults(options) else None
    if array_io is not None and (parsed := parse_selection(kind, selection, array_io, fields)) is not None:
        store_io = array_io.get_store_io()
        return as_zarr_result(kind, store_io.run(array_io.read(store_io, parsed)), fields)
    return _through_zarr(f"get_{kind}_selection", inner, _own_copy(selection), fields=fields, **options)


def _set(
    kind: str, inner: AsyncArrayHandle, /, selection: object = None, value: object = None, **options: Any
) -> None:
    """Implement `set_<kind>_selection`."""
    fields = options.pop("fields", None)
    selection = options.pop("mask", selection)  # the name of the argument in `set_mask_selection`
    value = inner.make_storable(value, fields)
    array_io = inner.get_array_io(writing=True) if _are_defaults(options) else None
    if array_io is not None and (parsed := parse_selection(kind, selection, array_io)) is not None:
        store_io = array_io.get_store_io(writing=True)
        field = parse_single_field(fields, array_io.dtype)
        store_io.run(array_io.write(store_io, parsed, array_io.prepare_values(parsed, value, field), field))
    else:
        _through_zarr(f"set_{kind}_selection", inner, _own_copy(selection), value, fields=fields, **options)


def _are_defaults(options: Mapping[str, object]) -> bool:
    """Return whether the caller set none of the options that only zarr handles, such as `out`."""
    return all(value is None for value in options.values())


def _own_copy(selection: object) -> object:
    """Copy a selection, because zarr 3.1.6 makes the negative indices of an index array positive in place."""
    return copy.deepcopy(selection)


def _returning_handle(
    name: str, inner: AsyncArrayHandle, /, *args: object, **kwargs: object
) -> compat.ZarrArray:
    """Call a method of zarr's that returns a new array, and wrap that array as a handle."""
    return as_handle(_through_zarr(name, inner, *args, **kwargs).async_array)


def _resize(inner: AsyncArrayHandle, /, new_shape: NewShape, delete_outside_chunks: bool = True) -> None:
    change = inner.prepare_resize(new_shape, delete_outside_chunks)
    if change is None:
        call_interruptibly(compat.sync, inner.resize(new_shape, delete_outside_chunks))
    else:
        change.run()


def _append(inner: AsyncArrayHandle, /, data: object, axis: int = 0) -> Shape:
    data = inner.make_storable(data)
    change = inner.prepare_append(data, axis)
    new_shape: Shape = _through_zarr("append", inner, data, axis) if change is None else change.run()
    return new_shape


def _update_attributes(inner: AsyncArrayHandle, /, new_attributes: JSONObject) -> compat.ZarrArray:
    change = inner.prepare_attributes_update(new_attributes)
    if change is None:
        return _returning_handle("update_attributes", inner, new_attributes)
    change.run()
    return as_handle(inner)


def _reduce(
    inner: AsyncArrayHandle, protocol: int
) -> tuple[Callable[[HandleState], compat.ZarrArray], tuple[HandleState]]:
    return _restore_array, (inner.pickle_state(copy_memory_store=False),)


def _deep_copy(inner: AsyncArrayHandle, memo: dict[int, object]) -> compat.ZarrArray:
    return _restore_array(copy.deepcopy(inner.pickle_state(copy_memory_store=True), memo))


def _restore_array(state: HandleState) -> compat.ZarrArray:
    return as_handle(_restore_async_array(state))


_restore_array.__module__ = "codecjar"  # Pickles refer to it by this module, so that this file can move.

_METHODS: dict[str, Callable[..., object]] = {
    **{f"get_{kind}_selection": partial(_get, kind) for kind in SELECTION_KINDS},
    **{f"set_{kind}_selection": partial(_set, kind) for kind in SELECTION_KINDS},
    "with_config": partial(_returning_handle, "with_config"),
    "update_attributes": _update_attributes,
    "resize": _resize,
    "append": _append,
    "__reduce_ex__": _reduce,
    "__deepcopy__": _deep_copy,
}
