"""The batches that zarr's indexers hand to a pipeline, as tasks for the engine."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar.engine.array_state import ArrayState
from codecjar.engine.grid import ChunkGrid
from codecjar.engine.layout import ChunkLayout
from codecjar.engine.listed_tasks import ChunkTask, ListedTasks, covered_shape, is_basic_index
from codecjar.engine.planning import plan_tasks
from codecjar.engine.reading import ChunkReader
from codecjar.engine.selection import Selection, parse_orthogonal, parse_points
from codecjar.engine.tasks import ChunkTasks
from codecjar.engine.writing import ChunkWriter
from codecjar.errors import DataLossError
from codecjar.spec import Array
from codecjar.stores import durability
from codecjar.stores.io_for_store import make_store_io
from codecjar.stores.remote import RemoteStoreIO
from codecjar.stores.store_io import StoreIO

_BRIEF_BYTES = 1 << 18
_PRESENT, _MISSING = {"status": "present"}, {"status": "missing"}


def is_numpy_batch(batch: list[Any], buffer: compat.NDBuffer) -> bool:
    """Say whether the data is NumPy's. Anything else, such as a GPU's, is left to zarr."""
    return (
        bool(batch)
        and compat.is_cpu_prototype(batch[0][1].prototype)
        and isinstance(buffer.as_ndarray_like(), np.ndarray)
    )


async def read(
    facts: ArrayState, batch: list[Any], out: Array, drop_axes: tuple[int, ...]
) -> tuple[Any, ...]:
    call, missing = _Call(facts, batch), set[str]()
    await call.open_store(writing=False)
    for spec, tasks in call.groups:
        layout = await facts.layout(spec, call.keys, call.prefix, writing=False)
        # The cache cannot say which keys were missing, and inside zarr's shards the keys are made up.
        cached = call.prefix is not None and compat.fills_missing_chunks(spec.config)
        reading = ChunkReader(call.keys, layout, *((facts.cache, facts.index_cache) if cached else ()))
        parts: list[tuple[Any, Array]] = []
        run_inline = layout.object_chain.is_native and len(tasks) * layout.object_bytes <= _BRIEF_BYTES
        await call.keys.run_async(
            reading.run(_plans(layout, tasks, out, drop_axes, parts)), run_inline=run_inline
        )
        for outside, part in parts:
            out[outside] = part
        missing |= reading.missing
    return tuple(_MISSING if name in missing else _PRESENT for name in call.names)


async def write(facts: ArrayState, batch: list[Any], value: Array, drop_axes: tuple[int, ...]) -> None:
    batch = [item for item in batch if not _is_empty(item[2])]  # older zarr hands those on
    if not batch:
        return
    value = facts.make_storable(value, batch[0][1])
    call, value = _Call(facts, batch, sync=durability.is_sync_enabled(facts.settings)), np.asarray(value)
    await call.open_store(writing=True)
    for spec, given in call.groups:
        layout = await facts.layout(spec, call.keys, call.prefix, writing=True)
        tasks = given if value.ndim == 0 else list(map(_in_callers_order, given))
        plans = partial(_plans, layout, tasks, value, drop_axes, None)
        stored_shape = facts.shape_reader(call.keys, call.prefix)
        try:
            writing = ChunkWriter(call.keys, layout, facts.caches, stored_shape=stored_shape)
            await call.keys.run_async(writing.run(plans()))
        except DataLossError:  # perhaps only for the padding of an edge chunk, which the shape shows
            if stored_shape is not None or call.prefix is None:
                raise
            keys = call.fresh_io()
            (document,) = await keys.get([call.prefix + facts.metadata.shape_key])
            shape = facts.parse_stored_shape(document)
            if not shape or not any(n % edge for n, edge in zip(shape, layout.object_shape, strict=False)):
                raise
            informed = ChunkWriter(
                keys, layout, facts.caches, stored_shape=partial(facts.parse_stored_shape, document)
            )
            await keys.run_async(informed.run(plans()))


class _Call:
    """Where a batch's chunks are: in a store, or in a shard that zarr's own code is working on."""

    def __init__(self, facts: ArrayState, batch: list[Any], *, sync: bool = False) -> None:
        store = getattr(batch[0][0], "store", None)
        in_one_store = all(type(item[0]) is StorePath and item[0].store is store for item in batch)
        self._store, self._batch, self._sync = store if in_one_store else None, batch, sync
        self.names = [item[0].path if in_one_store else str(i) for i, item in enumerate(batch)]
        self.keys, self.prefix = (
            self.fresh_io(),
            facts.metadata.array_prefix(self.names[0]) if in_one_store else None,
        )
        # The shape of a chunk varies on a rectilinear grid.
        groups: dict[tuple[int, ...], tuple[compat.ZarrSpec, list[ChunkTask]]] = {}
        for name, (_, spec, inside, outside, complete) in zip(self.names, batch, strict=True):
            groups.setdefault(spec.shape, (spec, []))[1].append(ChunkTask(name, inside, outside, complete))
        self.groups = list(groups.values())

    def fresh_io(self) -> StoreIO:
        if self._store is not None:
            return make_store_io(self._store, sync=self._sync)
        return RemoteStoreIO(_Getters([item[0] for item in self._batch]), has_ranges=False)

    async def open_store(self, *, writing: bool) -> None:
        if self._store is not None and self.keys.is_direct:
            await compat.ensure_open(self._store)
            if writing:
                compat.check_writable(self._store)


class _Getters:
    """zarr's getters and setters as a store, whose keys are their positions."""

    def __init__(self, places: Sequence[Any]) -> None:
        self._places = places

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        return await self._places[int(key)].get(prototype=prototype, byte_range=byte_range)

    async def set(self, key: str, value: compat.Buffer) -> None:
        await self._places[int(key)].set(value)

    async def delete(self, key: str) -> None:
        await self._places[int(key)].delete()


def _plans(
    layout: ChunkLayout,
    tasks: list[ChunkTask],
    array: Array,
    drop_axes: tuple[int, ...],
    parts: list[tuple[Any, Array]] | None,
) -> Iterator[ChunkTasks]:
    """zarr selects within keys, so a shard's selection is planned again among its chunks.

    Where its part of the array is no view, a read fills another array, which is added to `parts`.
    """
    if layout.shard is None or not layout.object_shape:
        yield ListedTasks(tasks, layout.chunk_shape, array, drop_axes)
        return
    for task in tasks:
        shape = covered_shape(task.inside, layout.object_shape) if task.covers_chunk else layout.object_shape
        grid = ChunkGrid(shape, layout.chunk_shape, layout.object_shape, lambda _, key=task.key: key)  # type: ignore[misc]
        selection = _within_shard(task, shape)
        if 0 in selection.shape:
            continue
        if parts is None:
            part = np.broadcast_to(array, selection.shape) if array.ndim == 0 else array[task.outside]
        elif is_basic_index(task.outside):
            part = array[(*task.outside, ...)]
        else:
            part = np.empty(selection.shape, array.dtype)
            parts.append((task.outside, part))
        yield from plan_tasks(
            grid, selection, np.asarray(part).reshape(selection.shape), writing=parts is None
        )


def _within_shard(task: ChunkTask, shape: tuple[int, ...]) -> Selection:
    selection: Selection | None
    if isinstance(task.outside, tuple):  # an outer selection, whose arrays zarr has shaped to broadcast
        flat = tuple(item.reshape(-1) if isinstance(item, np.ndarray) else item for item in task.inside)
        selection = parse_orthogonal(flat, shape)
        if selection is not None and len(task.outside) < len(selection.shape):  # zarr made arrays of integers
            lengths = (
                np.size(item) if not isinstance(item, slice) else item.stop - item.start
                for item in task.outside
            )
            selection = selection._replace(shape=tuple(lengths))
    else:
        selection = parse_points(tuple(task.inside), shape)
    if selection is None:
        raise IndexError(f"{task.inside} is no selection in a shard of shape {shape}")
    return selection


def _in_callers_order(task: ChunkTask) -> ChunkTask:
    """zarr sorts positions by chunk, not stably. Of repeated ones, the last that the caller gave must win."""
    inside, outside = task.inside, task.outside
    if isinstance(outside, np.ndarray):
        order = outside.argsort()
        return task._replace(inside=tuple(axis[order] for axis in inside), outside=outside[order])
    if not isinstance(outside, tuple) or is_basic_index(outside):
        return task
    inside, outside = list(inside), list(outside)
    # Axes that zarr has dropped from the result hold one position, so those with several pair off in order.
    for at, item in enumerate(outside):
        if isinstance(item, np.ndarray) and (np.diff(item.reshape(-1)) < 0).any():
            several = [i for i, index in enumerate(inside) if _length(index) > 1]
            axis = several[sum(_length(index) > 1 for index in outside[:at])]
            order = item.reshape(-1).argsort()
            inside[axis] = inside[axis].reshape(-1)[order].reshape(inside[axis].shape)
            outside[at] = item.reshape(-1)[order].reshape(item.shape)
    return task._replace(inside=tuple(inside), outside=tuple(outside))


def _length(index: Any) -> int:
    """Count the positions in one of zarr's indices along an axis, whose slices have both ends."""
    if isinstance(index, slice):
        return len(range(index.start or 0, index.stop, index.step or 1))
    return int(np.count_nonzero(index) if np.asarray(index).dtype.kind == "b" else np.size(index))


def _is_empty(selection: Any) -> bool:
    return type(selection) is tuple and any(
        (type(item) is np.ndarray or (type(item) is slice and item.stop is not None)) and _length(item) == 0
        for item in selection
    )
