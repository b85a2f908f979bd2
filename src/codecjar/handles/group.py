"""Our group handle: a `zarr.Group` whose arrays and groups are ours too."""

import copy
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import zarr

from codecjar import _zarr_compat as compat
from codecjar._array_likes import as_masked_or_none, has_masked_elements
from codecjar.engine.cache import Cache
from codecjar.errors import DataLossError
from codecjar.handles import pickling
from codecjar.handles.array import as_handle
from codecjar.handles.async_group import AsyncGroup
from codecjar.handles.creation import create_validated_array
from codecjar.handles.reopening import pin_store_path, reopen_in_this_process
from codecjar.stores import durability
from codecjar.stores.io_for_store import make_store_io
from codecjar.stores.listing_cache import without_cached_listings

_OPEN_NODES = (
    "__getitem__ __contains__ __iter__ __len__ get get_array get_group members nmembers keys groups "
    "group_keys group_values arrays array_keys array_values tree info_complete update_attributes"
)
_CHANGE_NODES = (
    "__setitem__ __delitem__ create_hierarchy create_group require_group require_groups create_dataset "
    "require_dataset array empty zeros ones full empty_like zeros_like ones_like full_like"
)
_STORE_DATA = "__setitem__", "array", "create_dataset", "require_dataset"


class _SameAsGroup(type):
    """anndata looks a group's type up in a dict. `group[name]` can be changed only in a subclass."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is zarr.Group

    def __hash__(cls) -> int:
        return hash(zarr.Group)


class GroupHandle(compat.GroupBase, metaclass=_SameAsGroup):
    def __init__(
        self, group: zarr.AsyncGroup, cache: Cache | None = None, *, unpickled: bool = False
    ) -> None:
        group = AsyncGroup(group.metadata, pin_store_path(group.store_path))
        vars(self).update(_group=group, _cache=cache, _process=None if unpickled else os.getpid())

    def current_async_group(self) -> zarr.AsyncGroup:
        """All of zarr's methods go through this, so it is where a group notices another process."""
        state = vars(self)
        if state["_process"] != os.getpid():
            place = reopen_in_this_process(state["_group"].store_path, forked=state["_process"] is not None)
            state.update(_group=replace(state["_group"], store_path=place), _process=os.getpid())
        group: zarr.AsyncGroup = state["_group"]
        return group

    def require_array(self, name: str, **options: Any) -> zarr.Array[Any]:
        if name in self:
            return as_handle(super().require_array(name, **options), cache=cache_of(self))
        options.pop("exact", None)
        return self.create_array(name, **options)

    def _state(self, *, copy_memory_store: bool) -> dict[str, Any]:
        group = vars(self)["_group"]
        place = pickling.store_path_to_state(
            group.store_path, cache_of(self), copy_memory_store=copy_memory_store
        )
        return place | pickling.metadata_to_state(group.metadata)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_group, (self._state(copy_memory_store=False),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _restore_group(copy.deepcopy(self._state(copy_memory_store=True), memo))

    def create_array(self, name: str, **options: Any) -> zarr.Array[Any]:
        """Create an array in this group, with the arguments of `codecjar.create_array`."""

        def make(*, zarr_format: int, **settled: Any) -> Any:
            return zarr.Group.create_array(self, name, **settled)

        if options.get("compressor", "auto") != "auto" and options.get("compressors", "auto") == "auto":
            options["compressors"] = options.pop("compressor")  # zarr's older spelling
        options |= {"zarr_format": self.metadata.zarr_format}
        with without_cached_listings(self.store):
            return create_validated_array(make, options, lambda: self.store_path / name, cache_of(self))


def _restore_group(state: dict[str, Any]) -> GroupHandle:
    place, cache = pickling.store_path_from_state(state)
    return GroupHandle(zarr.AsyncGroup(pickling.metadata_from_state(state), place), cache, unpickled=True)


_restore_group.__module__ = "codecjar"  # pickles name it there, so that this module can move


def cache_of(group: zarr.Group) -> Cache | None:
    """Return the cache that a group's arrays share."""
    cache: Cache | None = vars(group).get("_cache")
    return cache


def wrap_nodes_as_handles(result: Any, cache: Cache | None = None) -> Any:
    """Replace the arrays and groups in one of zarr's results with our handles."""
    if isinstance(result, zarr.Array):
        return as_handle(result, cache=cache)
    if isinstance(result, zarr.Group):
        return GroupHandle(compat.get_async_group(result), cache)
    if isinstance(result, Iterator):
        return (wrap_nodes_as_handles(item, cache) for item in result)
    return tuple(wrap_nodes_as_handles(item, cache) for item in result) if type(result) is tuple else result


def _make_durable(group: GroupHandle, name: str | None) -> None:
    """zarr has written a node itself: the group's own metadata, or the member with this name and its data."""
    keys, prefix = make_store_io(group.store, sync=True), f"{group.path}/".lstrip("/")
    keys.make_durable(prefix)
    if name is not None:
        keys.make_durable(f"{prefix}{name.strip('/')}/", with_contents=True)


def _adopting(method: Callable[..., Any], *, changes: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(group: GroupHandle, /, *args: Any, **kwargs: Any) -> Any:
        cache = cache_of(group)
        if method.__name__ in _STORE_DATA:
            masked = (as_masked_or_none(value) for value in (*args, kwargs.get("data")))
            if any(value is not None and has_masked_elements(value) for value in masked):
                if method.__name__ != "__setitem__":
                    raise DataLossError(f"zarr's {method.__name__} would drop this mask: use create_array")
                return group.create_array(args[0], data=args[1], overwrite=True)
        try:
            with without_cached_listings(group.store), compat.ignore_numcodecs_warning():
                result = method(group, *args, **kwargs)
                result = iter(list(result)) if isinstance(result, Iterator) else result  # zarr opens lazily
        finally:
            if changes and cache is not None:  # another array may now stand where one stood
                cache.invalidate()
        if (changes or method.__name__ == "update_attributes") and durability.is_sync_enabled():
            _make_durable(group, args[0] if args and isinstance(args[0], str) else kwargs.get("name"))
        return wrap_nodes_as_handles(result, cache)

    return wrapper


for _names, _changes in (_OPEN_NODES, False), (_CHANGE_NODES, True):
    for _name in _names.split():
        if hasattr(zarr.Group, _name):
            setattr(GroupHandle, _name, _adopting(getattr(zarr.Group, _name), changes=_changes))
