"""The group handle: a `zarr.Group` whose arrays and subgroups are handles too.

A handle is an array or a group that reads and writes through codecjar's engine, and that pickles safely.

Most of the group's methods are zarr's own, wrapped by `_wrap_method` and installed at the end of this module.
"""

import copy
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from codecjar import _zarr_compat as compat
from codecjar._array_likes import as_masked_or_none, has_masked_elements
from codecjar.engine.cache import Cache
from codecjar.errors import DataLossError
from codecjar.handles import pickling
from codecjar.handles.array import as_handle
from codecjar.handles.async_group import AsyncGroup
from codecjar.handles.creation import create_validated_array
from codecjar.handles.pickling import HandleState
from codecjar.handles.reopening import pin_store_path, reopen_in_this_process
from codecjar.stores import durability
from codecjar.stores.io_for_store import make_store_io
from codecjar.stores.listing_cache import without_cached_listings

# The methods of `zarr.Group` that are wrapped. Some exist only in some versions of zarr.
_METHODS_THAT_KEEP_MEMBERS = (
    "__getitem__ __contains__ __iter__ __len__ get get_array get_group members nmembers keys groups "
    "group_keys group_values arrays array_keys array_values tree info_complete update_attributes"
)
_METHODS_THAT_CHANGE_MEMBERS = (
    "__setitem__ __delitem__ create_hierarchy create_group require_group require_groups create_dataset "
    "require_dataset array empty zeros ones full empty_like zeros_like ones_like full_like"
)
_METHODS_THAT_TAKE_DATA = "__setitem__", "array", "create_dataset", "require_dataset"
_METHODS_THAT_TAKE_A_DTYPE = (
    *("array", "create_dataset", "empty", "zeros", "ones", "full"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
)


class _SameAsGroup(type):
    """A metaclass that makes a class compare and hash equal to `zarr.Group`.

    anndata looks a group's exact type up in a dict, and so rejects subclasses. But the group handle has to be
    a subclass, because Python looks up the method behind `group[name]` on the class, not on the instance.
    """

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is zarr.Group

    def __hash__(cls) -> int:
        return hash(zarr.Group)


class GroupHandle(compat.GroupBase, metaclass=_SameAsGroup):
    """A `zarr.Group` that returns handles for its members, and that pickles as plain values.

    Args:
        group: The group to wrap.
        cache: The cache of decoded chunks that all the group's arrays share.
        unpickled: The group comes from a pickle, so its first use checks that the store is usable here.
    """

    def __init__(
        self, group: zarr.AsyncGroup, cache: Cache | None = None, *, unpickled: bool = False
    ) -> None:
        # zarr's base class is a frozen dataclass, but that forbids only assignments to its own fields.
        self._group = AsyncGroup(group.metadata, pin_store_path(group.store_path))
        self._cache = cache
        # The id of the process in which the store is known to be safe to use.
        self._process = None if unpickled else os.getpid()

    def current_async_group(self) -> zarr.AsyncGroup:
        """Return the async group, after reopening its store if this is the first use in this process.

        zarr's methods all reach the store through this method (see `compat.GroupBase`).
        """
        if self._process != os.getpid():
            store_path = reopen_in_this_process(self._group.store_path, forked=self._process is not None)
            self._group = replace(self._group, store_path=store_path)
            self._process = os.getpid()
        return self._group

    def create_array(self, name: str, **options: Any) -> compat.ZarrArray:
        """Create an array in this group.

        Args:
            name: The array's path, relative to the group.
            **options: The keywords of `codecjar.create_array`. The array always has the group's format.

        Returns:
            A handle for the new array.

        Raises:
            ConfigError: The codecs are invalid for this array. The store has not been touched.
        """

        def create(*, zarr_format: int, **validated: Any) -> compat.ZarrArray:
            # Validation needs `zarr_format`, but zarr's method does not take it.
            return zarr.Group.create_array(self, name, **validated)

        if options.get("compressor", "auto") != "auto" and options.get("compressors", "auto") == "auto":
            options["compressors"] = options.pop("compressor")  # zarr's older name for the argument
        options["zarr_format"] = self.metadata.zarr_format
        with without_cached_listings(self.store):
            return create_validated_array(create, options, lambda: self.store_path / name, self._cache)

    def require_array(self, name: str, **options: Any) -> compat.ZarrArray:
        """Open an array as `zarr.Group.require_array` does, or call `create_array` if there is none."""
        if name in self:
            if (ml_type := compat.as_ml_type(options.get("dtype"))) is not None:
                # zarr cannot look this dtype up, so compare it here, and give zarr one that will pass.
                _check_required_dtype(
                    self[name], ml_type.to_native_dtype(), exact=options.get("exact", False)
                )
                options.update(dtype="float64", exact=False)
            return as_handle(super().require_array(name, **options), cache=self._cache)
        options.pop("exact", None)  # this only says how to compare the dtype of an existing array
        return self.create_array(name, **options)

    def _pickle_state(self, *, copy_memory_store: bool) -> HandleState:
        group = self._group
        state = pickling.store_path_to_state(
            group.store_path, self._cache, copy_memory_store=copy_memory_store
        )
        return state | pickling.metadata_to_state(group.metadata)

    def __reduce__(self) -> tuple[Callable[[HandleState], "GroupHandle"], tuple[HandleState]]:
        return _restore_group, (self._pickle_state(copy_memory_store=False),)

    def __deepcopy__(self, memo: dict[int, object]) -> "GroupHandle":
        return _restore_group(copy.deepcopy(self._pickle_state(copy_memory_store=True), memo))


def _check_required_dtype(member: object, dtype: np.dtype, *, exact: bool) -> None:
    """Raise the error of `zarr.Group.require_array` if a member is an array whose dtype does not fit."""
    if not isinstance(member, zarr.Array):
        return
    if member.dtype != dtype and (exact or not np.can_cast(member.dtype, dtype)):
        raise TypeError(f"Incompatible dtype ({member.dtype} vs {dtype})")


def _restore_group(state: HandleState) -> GroupHandle:
    store_path, cache = pickling.store_path_from_state(state)
    group = zarr.AsyncGroup(pickling.group_metadata_from_state(state), store_path)
    return GroupHandle(group, cache, unpickled=True)


_restore_group.__module__ = "codecjar"  # Pickles refer to it by this module, so that this file can move.


def wrap_nodes_as_handles(result: object, cache: Cache | None = None) -> Any:
    """Replace zarr's arrays and groups with handles in a result, also inside iterators and tuples."""
    if isinstance(result, zarr.Array):
        return as_handle(result, cache=cache)
    if isinstance(result, zarr.Group):
        return GroupHandle(compat.get_async_group(result), cache)
    if isinstance(result, Iterator):
        return (wrap_nodes_as_handles(item, cache) for item in result)
    if type(result) is tuple:
        return tuple(wrap_nodes_as_handles(item, cache) for item in result)
    return result


def _make_durable(group: GroupHandle, name: str | None) -> None:
    """Flush to disk what zarr has written: the group's metadata and, given a name, all of that member."""
    store_io = make_store_io(group.store, sync=True)
    prefix = f"{group.path}/".lstrip("/")
    store_io.make_durable(prefix)
    if name is not None:
        store_io.make_durable(f"{prefix}{name.strip('/')}/", with_contents=True)


def _wrap_method(method: Callable[..., object], *, changes_members: bool) -> Callable[..., object]:
    """Wrap a method of `zarr.Group` so that it returns handles and leaves no stale cache.

    zarr would drop the mask of a masked array. So if the data has masked elements, `group[name] = data` goes
    to `create_array`, which stores them as missing values, and the other methods raise `DataLossError`.

    zarr cannot look up the dtypes of ml_dtypes either. With one of those, `group[name] = data` also goes to
    `create_array`, and the other methods get a finished data type.
    """

    @functools.wraps(method)
    def wrapper(group: GroupHandle, /, *args: Any, **kwargs: Any) -> object:
        cache = getattr(group, "_cache", None)  # A plain `zarr.Group` has none.
        if method.__name__ in _METHODS_THAT_TAKE_DATA:
            masked = (as_masked_or_none(value) for value in (*args, kwargs.get("data")))
            if any(value is not None and has_masked_elements(value) for value in masked):
                if method.__name__ != "__setitem__":
                    raise DataLossError(f"zarr's {method.__name__} would drop this mask: use create_array")
                name, data = args[0], args[1]
                return group.create_array(name, data=data, overwrite=True)
        if method.__name__ == "__setitem__" and isinstance(group, GroupHandle):
            name, data = args
            if compat.as_ml_type(getattr(data, "dtype", None)) is not None:
                return group.create_array(name, data=data, overwrite=True)
        if method.__name__ in _METHODS_THAT_TAKE_A_DTYPE:
            dtype = kwargs.get("dtype", getattr(kwargs.get("data"), "dtype", None))
            if (ml_type := compat.as_ml_type(dtype, group.metadata.zarr_format)) is not None:
                kwargs["dtype"] = ml_type
        try:
            with without_cached_listings(group.store), compat.ignore_numcodecs_warning():
                result = method(group, *args, **kwargs)
                if isinstance(result, Iterator):  # zarr opens members lazily, and must do so in this block
                    result = iter(list(result))
        finally:
            if changes_members and cache is not None:  # a new array may have replaced a cached array
                cache.invalidate()
        if (changes_members or method.__name__ == "update_attributes") and durability.is_sync_enabled():
            _make_durable(group, args[0] if args and isinstance(args[0], str) else kwargs.get("name"))
        return wrap_nodes_as_handles(result, cache)

    return wrapper


def _install_wrapped_methods(names: str, *, changes_members: bool) -> None:
    for name in names.split():
        if hasattr(zarr.Group, name):
            method = _wrap_method(getattr(zarr.Group, name), changes_members=changes_members)
            setattr(GroupHandle, name, method)


_install_wrapped_methods(_METHODS_THAT_KEEP_MEMBERS, changes_members=False)
_install_wrapped_methods(_METHODS_THAT_CHANGE_MEMBERS, changes_members=True)
