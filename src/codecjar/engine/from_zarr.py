"""Running the reads and writes that zarr's own indexers pass to `ZarrPipeline`.

zarr passes a list with one `BatchItem` for each stored object that a selection touches. In this module,
"batch" means that list, as it does in zarr, and not a `TaskBatch`. The items become tasks for the same
`ChunkReader` and `ChunkWriter` that codecjar's array handles use.

The other terms (stored object, task, plan, layout, direct store) are defined in `engine/__init__.py`.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from zarr.abc.store import ByteRequest, ByteSetter, Store
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar.engine.array_state import ArrayState
from codecjar.engine.grid import ChunkGrid
from codecjar.engine.layout import ChunkLayout
from codecjar.engine.listed_tasks import ChunkTask, ListedTasks, covered_shape
from codecjar.engine.planning import max_task_count, plan_merged_tasks, plan_tasks
from codecjar.engine.reading import ChunkReader
from codecjar.engine.regions import is_basic_index
from codecjar.engine.selection import Selection, parse_orthogonal, parse_points
from codecjar.engine.tasks import ChunkTasks
from codecjar.engine.writing import ChunkWriter
from codecjar.errors import DataLossError
from codecjar.spec import Array, Shape
from codecjar.stores import durability
from codecjar.stores.io_for_store import make_store_io
from codecjar.stores.remote import RemoteStoreIO
from codecjar.stores.store_io import StoreIO

if TYPE_CHECKING:
    from zarr.abc.codec import GetResult

BatchItem: TypeAlias = tuple[Any, compat.ZarrSpec, Any, Any, bool]
"""A `ByteGetter` or `ByteSetter` for a stored object, its spec, and the last three fields of `ChunkTask`."""

_MAX_INLINE_BYTES = 1 << 18
"""A read up to this size from a direct store is brief enough to run on zarr's event loop, with no thread."""

_MAX_MERGED_CHUNKS_PER_SHARD = 32
"""With more, a plan for each shard is quicker, since its boxes can all be copied at once."""

_PRESENT: "GetResult" = {"status": "present"}
_MISSING: "GetResult" = {"status": "missing"}


def as_numpy_or_none(batch: list[BatchItem], buffer: compat.NDBuffer) -> Array | None:
    """Return the NumPy array in `buffer`, or `None` to leave the batch to zarr, as for data on a GPU."""
    if not batch or not compat.is_cpu_prototype(_first_spec(batch).prototype):
        return None
    array: object = buffer.as_ndarray_like()
    return array if isinstance(array, np.ndarray) else None


async def read(
    state: ArrayState, batch: list[BatchItem], out: Array, drop_axes: tuple[int, ...]
) -> tuple["GetResult", ...]:
    """Read a batch into `out`, and return for each item whether its stored object exists."""
    parsed = _ParsedBatch(state, batch)
    await parsed.open_store(writing=False)
    missing_keys: set[str] = set()
    for spec, tasks in parsed.tasks_by_spec:
        layout = await state.layout(spec, parsed.store_io, parsed.prefix, writing=False)
        # The caches are no use if the keys are made up, or if zarr must be told which keys are missing.
        if parsed.prefix is not None and compat.fills_missing_chunks(spec.config):
            reader = ChunkReader(parsed.store_io, layout, state.cache, state.index_cache)
        else:
            reader = ChunkReader(parsed.store_io, layout)
        pending_copies: list[_PendingCopy] = []
        plans = _plan(layout, tasks, out, drop_axes, pending_copies)
        run_inline = (
            layout.object_chain.is_built_in_only and len(tasks) * layout.object_bytes <= _MAX_INLINE_BYTES
        )
        await parsed.store_io.run_async(reader.run(plans), run_inline=run_inline)
        for task, values in pending_copies:
            out[task.out_selection] = values
        missing_keys |= reader.missing_keys
    return tuple(_MISSING if key in missing_keys else _PRESENT for key in parsed.store_keys)


async def write(state: ArrayState, batch: list[BatchItem], value: Array, drop_axes: tuple[int, ...]) -> None:
    """Write `value` to a batch. A 0-d `value` is one value for all selected elements."""
    batch = [item for item in batch if not _selects_nothing(item)]  # older zarr passes such items on
    if not batch:
        return
    storable = state.make_storable(value, _first_spec(batch))
    parsed = _ParsedBatch(state, batch, sync=durability.is_sync_enabled(state.settings))
    values = np.asarray(storable)
    await parsed.open_store(writing=True)
    for spec, tasks in parsed.tasks_by_spec:
        layout = await state.layout(spec, parsed.store_io, parsed.prefix, writing=True)
        if values.ndim:
            tasks = list(map(_restore_callers_order, tasks))
        make_plans = partial(_plan, layout, tasks, values, drop_axes, pending_copies=None)
        read_stored_shape = state.shape_reader(parsed.store_io, parsed.prefix)
        try:
            writer = ChunkWriter(parsed.store_io, layout, state.caches, read_stored_shape=read_stored_shape)
            await parsed.store_io.run_async(writer.run(make_plans()))
        except DataLossError:
            # The codecs may have refused only the padding of an edge chunk, which the writer cannot tell
            # from data without the array's shape. If it lacked the shape, fetch that and try once more.
            if read_stored_shape is not None or parsed.prefix is None:
                raise
            store_io = parsed.make_store_io()  # after an error, a remote `StoreIO` refuses further requests
            (document,) = await store_io.get([parsed.prefix + state.metadata.shape_key])
            shape = state.parse_stored_shape(document)
            if not shape or not _has_padding(shape, layout.object_shape):
                raise
            read_stored_shape = partial(state.parse_stored_shape, document)
            writer = ChunkWriter(store_io, layout, state.caches, read_stored_shape=read_stored_shape)
            await store_io.run_async(writer.run(make_plans()))


class _ParsedBatch:
    """A batch from zarr as tasks, with a `StoreIO` for their stored objects.

    Usually all items are paths in one store. When they are not, as when zarr's sharding codec runs the
    pipeline on the chunks inside a shard, each item gets a made-up key: its position in the batch.

    Attributes:
        store_keys: The key of each item.
        store_io: Reads and writes those keys.
        prefix: What all keys of the array begin with. It is `None` if the keys are made up, or it is unknown.
        tasks_by_spec: The tasks, grouped by the shape of their chunks, which varies on a rectilinear grid.
    """

    def __init__(self, state: ArrayState, batch: list[BatchItem], *, sync: bool = False) -> None:
        self._accessors = [accessor for accessor, _, _, _, _ in batch]
        self._sync = sync
        self._store: Store | None = None
        self.prefix: str | None = None
        store = getattr(self._accessors[0], "store", None)
        if all(type(accessor) is StorePath and accessor.store is store for accessor in self._accessors):
            self._store = store
            self.store_keys = [accessor.path for accessor in self._accessors]
            self.prefix = state.metadata.array_prefix(self.store_keys[0])
        else:
            self.store_keys = [str(position) for position in range(len(batch))]
        self.store_io = self.make_store_io()

        groups: dict[Shape, tuple[compat.ZarrSpec, list[ChunkTask]]] = {}
        for key, item in zip(self.store_keys, batch, strict=True):
            _, spec, chunk_selection, out_selection, covers_chunk = item
            _, tasks = groups.setdefault(spec.shape, (spec, []))
            tasks.append(ChunkTask(key, chunk_selection, out_selection, covers_chunk))
        self.tasks_by_spec = list(groups.values())

    def make_store_io(self) -> StoreIO:
        if self._store is not None:
            return make_store_io(self._store, sync=self._sync)
        return RemoteStoreIO(_AccessorStore(self._accessors), has_ranges=False)

    async def open_store(self, *, writing: bool) -> None:
        """Do the checks that a store's own methods would do, since direct access bypasses those methods."""
        if self._store is not None and self.store_io.is_direct:
            await compat.ensure_open(self._store)
            if writing:
                compat.check_writable(self._store)


class _AccessorStore:
    """Presents a list of zarr's byte getters or setters as a store, whose keys are their positions."""

    def __init__(self, accessors: Sequence[ByteSetter]) -> None:
        self._accessors = accessors

    async def get(
        self, key: str, prototype: compat.BufferPrototype, byte_range: ByteRequest | None = None
    ) -> compat.Buffer | None:
        return await self._accessors[int(key)].get(prototype=prototype, byte_range=byte_range)

    async def set(self, key: str, value: compat.Buffer) -> None:
        await self._accessors[int(key)].set(value)

    async def delete(self, key: str) -> None:
        await self._accessors[int(key)].delete()


class _PendingCopy(NamedTuple):
    """A temporary array that a task is read into, and that must afterwards be copied to the result."""

    task: ChunkTask
    values: Array


def _plan(
    layout: ChunkLayout,
    tasks: list[ChunkTask],
    array: Array,
    drop_axes: tuple[int, ...],
    pending_copies: list[_PendingCopy] | None,
) -> Iterator[ChunkTasks]:
    """Yield the plans for zarr's tasks.

    zarr splits a selection only by stored object. So each shard is treated as a small array of its own, and
    the selection within it is planned again to find its chunks.

    Args:
        layout: The layout of the stored objects.
        tasks: One task for each stored object.
        array: The caller's array.
        drop_axes: Axes of length 1 that the selections in the objects have and `array` lacks.
        pending_copies: `None` for a write. For a read, a list to which an entry is added for each shard
            whose part of `array` is not a view, as with an index array.
    """
    if layout.shard is None or not layout.object_shape:
        yield ListedTasks(tasks, layout.chunk_shape, array, drop_axes)
        return
    if pending_copies is not None and (merged := _plan_small_read(layout, tasks, array)) is not None:
        yield merged
        return
    for task in tasks:
        shape = layout.object_shape
        if task.covers_chunk:
            shape = covered_shape(task.chunk_selection, layout.object_shape)
        grid = ChunkGrid(shape, layout.chunk_shape, layout.object_shape, partial(_constant_key, task.key))
        selection = _parse_shard_selection(task, shape)
        if 0 in selection.shape:
            continue
        if pending_copies is None:
            values = np.broadcast_to(array, selection.shape) if array.ndim == 0 else array[task.out_selection]
        elif is_basic_index(task.out_selection):
            values = array[(*task.out_selection, ...)]  # with `...`, even a single element is a view
        else:
            values = np.empty(selection.shape, array.dtype)
            pending_copies.append(_PendingCopy(task, values))
        values = np.asarray(values).reshape(selection.shape)
        yield from plan_tasks(grid, selection, values, writing=pending_copies is None)


def _plan_small_read(layout: ChunkLayout, tasks: list[ChunkTask], array: Array) -> ChunkTasks | None:
    """Return one plan for a read of a few chunks from each of several shards, or `None` for any other read.

    Planning each shard by itself would take longer than decoding those chunks. So the shards are treated as
    one array, in which they follow each other along the first axis.
    """
    if len(tasks) < 2 or not all(is_basic_index(task.out_selection) for task in tasks):
        return None
    if layout.range_decoder is not None and any(task.covers_chunk for task in tasks):
        return None  # Only a shard's own plan knows the array's edge, and so which chunks are read in full.
    shard_length, *other_lengths = layout.object_shape
    shape = (shard_length * len(tasks), *other_lengths)
    grid = ChunkGrid(shape, layout.chunk_shape, layout.object_shape, lambda coords: tasks[coords[0]].key)
    selections, views = [], []
    for position, task in enumerate(tasks):
        selection = parse_orthogonal(task.chunk_selection, layout.object_shape, arrays=False)
        if selection is None or not 0 < max_task_count(grid, selection.axes) <= _MAX_MERGED_CHUNKS_PER_SHARD:
            return None
        first_axis, *other_axes = selection.axes
        assert isinstance(first_axis, range)
        offset = position * shard_length
        moved_axis = range(first_axis.start + offset, first_axis.stop + offset, first_axis.step)
        selections.append(selection._replace(axes=[moved_axis, *other_axes]))
        views.append(array[(*task.out_selection, ...)].reshape(selection.shape))
    return plan_merged_tasks(grid, selections, views)


def _constant_key(key: str, coordinates: tuple[int, ...]) -> str:
    """The `key_at` of a grid that has a single shard."""
    return key


def _parse_shard_selection(task: ChunkTask, shape: Shape) -> Selection:
    """Convert zarr's NumPy index into a shard of `shape` to a `Selection`."""
    selection: Selection | None
    if isinstance(task.out_selection, tuple):
        # The selection is orthogonal. zarr has reshaped its arrays to broadcast, like `np.ix_`: undo that.
        flat_index = tuple(
            item.reshape(-1) if isinstance(item, np.ndarray) else item for item in task.chunk_selection
        )
        selection = parse_orthogonal(flat_index, shape)
        if selection is not None and len(task.out_selection) < len(selection.shape):
            # zarr has turned integer indices into arrays, but the caller's array still lacks their axes.
            out_shape = tuple(
                item.stop - item.start if isinstance(item, slice) else np.size(item)
                for item in task.out_selection
            )
            selection = selection._replace(shape=out_shape)
    else:
        selection = parse_points(tuple(task.chunk_selection), shape)
    if selection is None:
        raise IndexError(f"{task.chunk_selection} is not a valid selection in a shard of shape {shape}")
    return selection


def _restore_callers_order(task: ChunkTask) -> ChunkTask:
    """Put a task's positions back in the order in which the user gave them.

    If a write repeats a position, its last value must win. But zarr sorts positions by chunk with an unstable
    sort. Sorting both selections by `out_selection` undoes that.
    """
    chunk_selection, out_selection = task.chunk_selection, task.out_selection
    if isinstance(out_selection, np.ndarray):  # points
        order = out_selection.argsort()
        chunk_selection = tuple(axis[order] for axis in chunk_selection)
        return task._replace(chunk_selection=chunk_selection, out_selection=out_selection[order])
    if not isinstance(out_selection, tuple) or is_basic_index(out_selection):
        return task

    chunk_selection, out_selection = list(chunk_selection), list(out_selection)
    for out_axis, out_index in enumerate(out_selection):
        if isinstance(out_index, np.ndarray) and (np.diff(out_index.reshape(-1)) < 0).any():
            # Find the matching axis of the chunk. Axes that the caller's array lacks select one position, so
            # the axes that select several positions pair off in order.
            long_axes = [axis for axis, index in enumerate(chunk_selection) if _count_positions(index) > 1]
            earlier_long_axes = [index for index in out_selection[:out_axis] if _count_positions(index) > 1]
            chunk_axis = long_axes[len(earlier_long_axes)]
            chunk_index = chunk_selection[chunk_axis]
            order = out_index.reshape(-1).argsort()
            chunk_selection[chunk_axis] = chunk_index.reshape(-1)[order].reshape(chunk_index.shape)
            out_selection[out_axis] = out_index.reshape(-1)[order].reshape(out_index.shape)
    return task._replace(chunk_selection=tuple(chunk_selection), out_selection=tuple(out_selection))


def _count_positions(index: slice | int | Array) -> int:
    """Count the positions that zarr's index along one axis selects. A slice must have a `stop`."""
    if isinstance(index, slice):
        return len(range(index.start or 0, index.stop, index.step or 1))
    return int(np.count_nonzero(index) if np.asarray(index).dtype.kind == "b" else np.size(index))


def _selects_nothing(item: BatchItem) -> bool:
    _, _, chunk_selection, _, _ = item
    if type(chunk_selection) is not tuple:
        return False
    for index in chunk_selection:
        is_countable = type(index) is np.ndarray or (type(index) is slice and index.stop is not None)
        if is_countable and _count_positions(index) == 0:
            return True
    return False


def _first_spec(batch: list[BatchItem]) -> compat.ZarrSpec:
    _, spec, _, _, _ = batch[0]
    return spec


def _has_padding(shape: Shape, object_shape: Shape) -> bool:
    """Say whether the stored objects on the array's edge reach beyond the array."""
    return any(length % object_length for length, object_length in zip(shape, object_shape, strict=False))
