"""Our group handle: a `zarr.Group` whose arrays and groups are ours too."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import zarr

from codecjar.codecs.opening import existing_array, with_our_names
from codecjar.engine import pickling
from codecjar.engine.arrival import anchored, arrive
from codecjar.engine.creation import create
from codecjar.engine.handle import adopt

_OPEN_NODES = (
    "__getitem__ __contains__ __iter__ __len__ get get_array get_group members nmembers keys groups "
    "group_keys group_values arrays array_keys array_values tree info_complete update_attributes"
)
_CREATE_NODES = (
    "create_hierarchy create_group require_group require_groups create_dataset require_dataset "
    "array empty zeros ones full empty_like zeros_like ones_like full_like"
)


class _SameAsGroup(type):
    """anndata looks a group's type up in a dict. `group[name]` can be changed only in a subclass."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is zarr.Group

    def __hash__(cls) -> int:
        return hash(zarr.Group)


class GroupHandle(zarr.Group, metaclass=_SameAsGroup):
    def __init__(self, group: zarr.AsyncGroup, *, unpickled: bool = False) -> None:
        group = replace(group, store_path=anchored(group.store_path))
        vars(self).update(_group=group, _process=None if unpickled else os.getpid())

    @property
    def _async_group(self) -> zarr.AsyncGroup:
        """All of zarr's methods go through this, so it is where a group notices another process."""
        state = vars(self)
        if state["_process"] != os.getpid():
            place = arrive(state["_group"].store_path, forked=state["_process"] is not None)
            state.update(_group=replace(state["_group"], store_path=place), _process=os.getpid())
        group: zarr.AsyncGroup = state["_group"]
        return group

    def require_array(self, name: str, **options: Any) -> zarr.Array[Any]:
        if name in self:
            with with_our_names(), existing_array():
                return adopt(super().require_array(name, **options))
        options.pop("exact", None)
        return self.create_array(name, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce(vars(self)["_group"], blocking=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return pickling.deep_copy(self._async_group, memo)

    def create_array(self, name: str, **options: Any) -> zarr.Array[Any]:
        def make(*, zarr_format: int, **settled: Any) -> Any:
            return zarr.Group.create_array(self, name, **settled)

        if options.get("compressor", "auto") != "auto" and options.get("compressors", "auto") == "auto":
            options["compressors"] = options.pop("compressor")  # zarr's older spelling
        return create(make, {**options, "zarr_format": self.metadata.zarr_format})


def adopt_nodes(result: Any) -> Any:
    """Replace the arrays and groups in one of zarr's results with our handles."""
    if isinstance(result, zarr.Array):
        return adopt(result)
    if isinstance(result, zarr.Group):
        return GroupHandle(result._async_group)
    if isinstance(result, Iterator):
        return (adopt_nodes(item) for item in result)
    return tuple(map(adopt_nodes, result)) if type(result) is tuple else result


def _adopting(method: Callable[..., Any], *, creates: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with with_our_names(), nullcontext() if creates else existing_array():
            result = method(*args, **kwargs)
            result = iter(list(result)) if isinstance(result, Iterator) else result  # zarr opens them lazily
        return adopt_nodes(result)

    return wrapper


for _name in f"{_OPEN_NODES} {_CREATE_NODES}".split():
    if hasattr(zarr.Group, _name):
        setattr(
            GroupHandle, _name, _adopting(getattr(zarr.Group, _name), creates=_name in _CREATE_NODES.split())
        )
