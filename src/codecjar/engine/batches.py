"""Runs the batches that zarr hands to a pipeline."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar._threads import offload
from codecjar.engine import blocking
from codecjar.engine.extents import extent, stored_shape
from codecjar.engine.layout import Request, Task
from codecjar.engine.remote import Transfer
from codecjar.engine.selection import is_basic, is_empty
from codecjar.engine.shards import Layout
from codecjar.errors import DataLossError
from codecjar.spec import Array

_INLINE_BYTES = 1 << 18
_PRESENT, _MISSING = {"status": "present"}, {"status": "missing"}


def suits(batch: list[Any], buffer: Any) -> bool:
    """Say whether the data is NumPy's. Anything else, such as a GPU's, is left to zarr."""
    return (
        bool(batch)
        and compat.in_main_memory(batch[0][1].prototype)
        and isinstance(buffer.as_ndarray_like(), np.ndarray)
    )


async def read(pipeline: Any, batch: list[Any], out: Array, drop_axes: tuple[int, ...]) -> tuple[Any, ...]:
    missing: set[str] = set()
    places = _Places(batch)
    request = Request(out, _is_basic(batch, drop_axes), tuple(drop_axes), notes_missing=True)
    for layout, tasks in await places.by_layout(pipeline, writing=False):
        if places.keys is None:
            missing |= await Transfer(places.locate, layout, request).read(tasks)
            continue
        await places.store._ensure_open()
        work = partial(blocking.read, places.keys, layout, tasks, request)
        small = len(tasks) * layout.nbytes <= _INLINE_BYTES and layout.chain.is_native
        missing |= work() if small else await offload(work)
    return tuple(_MISSING if name in missing else _PRESENT for name in places.names)


async def write(pipeline: Any, batch: list[Any], value: Array, drop_axes: tuple[int, ...]) -> None:
    batch = [item for item in batch if not is_empty(item[2])]  # older zarr hands those on
    if not batch:
        return
    places = _Places(batch)
    request = Request(np.asarray(value), _is_basic(batch, drop_axes), tuple(drop_axes))
    for layout, tasks in await places.by_layout(pipeline, writing=True):
        try:
            await write_tasks(places.store, places.locate, layout, tasks, request)
        except DataLossError as error:
            shape = places.store and error.key and await stored_shape(places.store, error.key)
            if not shape or extent(str(error.key), layout.shape, shape) in (None, layout.shape):
                raise
            informed = replace(request, extent=partial(extent, edges=layout.shape, shape=shape))
            await write_tasks(places.store, places.locate, layout, tasks, informed)


async def write_tasks(
    store: Any, locate: Callable[[str], Any], layout: Layout, tasks: Any, request: Request
) -> None:
    keys = blocking.direct_access(store)
    if keys is None:
        await Transfer(locate, layout, request).write(tasks)
    else:
        await store._ensure_open()
        store._check_writable()
        await offload(partial(blocking.write, keys, layout, tasks, request))  # a lock may keep it waiting


def _is_basic(batch: list[Any], drop_axes: tuple[int, ...]) -> bool:
    # One indexer made them all, so they are all of a kind.
    return not drop_axes and is_basic(batch[0][2]) and is_basic(batch[0][3])


class _Places:
    """Where a batch's chunks are: in a store, or in a shard that zarr's own code is working on."""

    def __init__(self, batch: list[Any]) -> None:
        self._batch = batch
        store = getattr(batch[0][0], "store", None)
        in_one_store = all(type(item[0]) is StorePath and item[0].store is store for item in batch)
        self.store: Any = store if in_one_store else None
        self.keys = blocking.direct_access(self.store)
        self.names = [item[0].path if in_one_store else f"#{i}" for i, item in enumerate(batch)]
        self.locate = {name: item[0] for name, item in zip(self.names, batch, strict=True)}.__getitem__

    async def by_layout(self, pipeline: Any, *, writing: bool) -> list[tuple[Layout, list[Task]]]:
        """Group the tasks by the shape of their chunks, which varies on a rectilinear grid."""
        groups: dict[tuple[int, ...], tuple[compat.ZarrSpec, list[Task]]] = {}
        for name, (_, spec, selection, place, complete) in zip(self.names, self._batch, strict=True):
            groups.setdefault(spec.shape, (spec, []))[1].append((name, selection, place, complete))
        array = pipeline.facts.array_of(self._batch[0][0])
        return [
            (await asyncio.to_thread(pipeline.layout, spec, array, writing=writing), tasks)
            for spec, tasks in groups.values()
        ]
