"""`AsyncArrayHandle`: zarr's async array on codecjar's engine.

A handle is an array or a group that uses the engine. The `zarr.Array` that users get (see `array.py`) is a
blocking wrapper around this class.

A read or a write takes one of two paths. On the fast path, codecjar parses the selection and an `ArrayIO`
does the work. Otherwise zarr's indexers parse the selection, and zarr hands the chunks to the array's
`ZarrPipeline`.
"""

import copy
import dataclasses
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar._types import JSONObject
from codecjar.engine.access import ArrayIO
from codecjar.engine.array_state import ArrayState
from codecjar.engine.assigned_values import broadcast_values, make_storable
from codecjar.engine.cache import Cache
from codecjar.engine.resizing import Resizer
from codecjar.engine.zarr_pipeline import ZarrPipeline
from codecjar.handles import pickling
from codecjar.handles.arguments import ConfigLike
from codecjar.handles.indexing import Fields, as_zarr_result, parse_selection
from codecjar.handles.pickling import HandleState
from codecjar.handles.reopening import pin_store_path, reopen_in_this_process
from codecjar.metadata.array_metadata import ArrayMetadata
from codecjar.metadata.parsing import prepare_existing_metadata
from codecjar.spec import Shape, check_axis_lengths
from codecjar.stores.interrupts import cancel_on_interrupt
from codecjar.stores.io_for_store import make_store_io
from codecjar.stores.store_io import StoreCoroutine, StoreIO

T = TypeVar("T")
NewShape: TypeAlias = int | np.integer | Iterable[int | np.integer]


class MetadataChange(NamedTuple, Generic[T]):
    """A resize, an append or an update of attributes that is ready to run, from blocking or async code."""

    store_io: StoreIO
    coroutine: StoreCoroutine[T]

    def run(self) -> T:
        return self.store_io.run(self.coroutine)

    def run_async(self) -> Awaitable[T]:
        return self.store_io.run_async(self.coroutine)


class AsyncArrayHandle(compat.AsyncArrayBase):
    """An async zarr array that reads and writes through the engine, and that pickles as plain values.

    zarr's base class is a frozen dataclass, so its fields are replaced with `object.__setattr__`.

    Args:
        metadata: zarr's metadata object, or the stored document.
        store_path: The store, and the array's path in it.
        config: zarr's run-time settings for the array.
        cache: The cache of decoded chunks, if the user asked for one.
        like: An open array whose codecjar settings, such as `codecjar.sync`, this handle inherits.
    """

    _array_io: ArrayIO | None
    """The `ArrayIO` for the current metadata, once a read or a write has needed it."""
    _process: int | None
    """The id of the process in which the store is safe to use. `None` from unpickling until first use."""

    def __init__(
        self,
        metadata: compat.ZarrMetadata | JSONObject,
        store_path: StorePath,
        config: Any = None,
        cache: Cache | None = None,
        like: compat.ZarrAsyncArray | None = None,
    ) -> None:
        with compat.ignore_numcodecs_warning():
            super().__init__(prepare_existing_metadata(metadata), pin_store_path(store_path), config)
        if not isinstance(self.codec_pipeline, ZarrPipeline):
            pipeline = ZarrPipeline.from_array_metadata_and_store(self.metadata, store_path.store)
            object.__setattr__(self, "codec_pipeline", pipeline)
        self._array_io = None
        self._process = os.getpid()
        self.array_state.cache = cache
        if like is not None and isinstance(like.codec_pipeline, ZarrPipeline):
            self.array_state.settings |= like.codec_pipeline.array_state.settings
            self.array_state.rounding = like.codec_pipeline.array_state.rounding

    @property
    def array_state(self) -> ArrayState:
        """The array's metadata, layouts and caches, which the fast path shares with the `ZarrPipeline`."""
        assert isinstance(self.codec_pipeline, ZarrPipeline)
        return self.codec_pipeline.array_state

    @property
    def prefix(self) -> str:
        """The common prefix of this array's keys in the store."""
        return f"{self.store_path.path}/".lstrip("/")

    def with_config(self, config: ConfigLike) -> Self:
        # zarr validates the mapping, and builds the new array with `type(self)`.
        array: Self = super().with_config(config)  # type: ignore[arg-type,assignment]
        array.array_state.cache = self.array_state.cache
        array.array_state.settings = self.array_state.settings
        array.array_state.rounding = self.array_state.rounding
        return array

    # Pickling, and use in another process.

    def pickle_state(self, *, copy_memory_store: bool) -> HandleState:
        """Describe this array in plain values. With `copy_memory_store`, a memory store is not shared."""
        state = pickling.store_path_to_state(
            self.store_path, self.array_state.cache, copy_memory_store=copy_memory_store
        )
        state |= pickling.metadata_to_state(self.metadata)
        state["config"] = dataclasses.asdict(self.config)
        if self.array_state.settings:
            state["settings"] = self.array_state.settings
        if self.array_state.rounding is not None:
            state["rounding"] = self.array_state.rounding
        return state

    def __reduce__(self) -> tuple[Callable[[HandleState], "AsyncArrayHandle"], tuple[HandleState]]:
        return _restore_async_array, (self.pickle_state(copy_memory_store=False),)

    def _reopen_if_needed(self) -> None:
        """Make the store safe to use in this process, which the handle may have reached by pickle or fork."""
        if (process := self._process) != os.getpid():
            store_path = reopen_in_this_process(self.store_path, forked=process is not None)
            object.__setattr__(self, "store_path", store_path)
            self._array_io = None
            self._process = os.getpid()  # last, so that no other thread goes ahead with the old store

    @contextmanager
    def _operation(self) -> Iterator[None]:
        """Wrap an async operation: reopen the store if needed, and let Ctrl-C cancel the work."""
        self._reopen_if_needed()
        with cancel_on_interrupt():
            yield

    # Reading and writing.

    def get_array_io(self, *, writing: bool = False) -> ArrayIO | None:
        """Return the `ArrayIO` for the fast path, or `None` if the operation must go through zarr's indexers.

        zarr is needed for a rectilinear grid, for metadata that zarr wants to repair in the store, for
        buffers that are not in main memory, and for reads that must raise if a chunk is missing.
        """
        self._reopen_if_needed()
        if not writing and not compat.fills_missing_chunks(self.config):
            return None
        array_io = self._array_io
        if array_io is None or array_io.metadata is not self.metadata:
            object_shape = compat.stored_chunk_shape(self.metadata)
            if (
                object_shape is None
                or compat.needs_metadata_repair(self.metadata)
                or not compat.is_cpu_prototype()
            ):
                return None
            array_io = ArrayIO(self.metadata, self.config, self.store_path, self.array_state, object_shape)
            self._array_io = array_io
        return array_io

    def make_storable(self, value: object, field: Fields | None = None) -> Any:
        """Check an assigned value, and replace its masked elements with the array's missing value."""
        if type(value) is np.ndarray and not value.dtype.hasobject:  # the usual case, which must be quick
            return value
        dtype = compat.check_fields(field, self.dtype).base if field else self.dtype
        return make_storable(value, dtype, lambda: ArrayMetadata.of(self.metadata).value_for_masked(dtype))

    async def _read(self, kind: str, selection: Any, options: dict[str, Any]) -> Any:
        """Read a selection of one of the `SELECTION_KINDS`. `options` are the keywords of zarr's method."""
        with self._operation():
            fields = options.pop("fields", None)
            array_io = self.get_array_io() if all(value is None for value in options.values()) else None
            if (
                array_io is not None
                and (parsed := parse_selection(kind, selection, array_io, fields)) is not None
            ):
                store_io = array_io.get_store_io()
                return as_zarr_result(kind, await store_io.run_async(array_io.read(store_io, parsed)), fields)
            if kind == "basic":
                return await super().getitem(selection, **options)
            method = getattr(super(), f"get_{kind}_selection")
            # The copy is for zarr 3.1.6, which makes the negative indices of an array positive in place.
            return await method(copy.deepcopy(selection), fields=fields, **options)

    async def getitem(self, selection: object, *, prototype: compat.BufferPrototype | None = None) -> Any:
        return await self._read("basic", selection, {"prototype": prototype})

    async def get_orthogonal_selection(self, selection: object, **options: object) -> Any:
        return await self._read("orthogonal", selection, options)

    async def get_coordinate_selection(self, selection: object, **options: object) -> Any:
        return await self._read("coordinate", selection, options)

    async def get_mask_selection(self, mask: object, **options: object) -> Any:
        return await self._read("mask", mask, options)

    async def setitem(
        self, selection: Any, value: Any, prototype: compat.BufferPrototype | None = None
    ) -> None:
        value = self.make_storable(value)
        with self._operation():
            array_io = self.get_array_io(writing=True) if prototype is None else None
            if array_io is None or (parsed := parse_selection("basic", selection, array_io)) is None:
                return await super().setitem(selection, value, prototype)
            store_io = array_io.get_store_io(writing=True)
            values = array_io.prepare_values(parsed, value)
            return await store_io.run_async(array_io.write(store_io, parsed, values))

    async def read_indexed(
        self,
        indexer: Any,
        prototype: compat.BufferPrototype,
        out: compat.NDBuffer | None = None,
        fields: Fields | None = None,
    ) -> Any:
        """Read a selection that one of zarr's indexers has parsed. zarr calls this, off the fast path."""
        with self._operation():
            if not fields or out is not None:
                return await super().read_indexed(indexer, prototype, out, fields)
            # zarr casts whole records to the fields' dtype, which works only if there is one field. So read
            # whole records, and pick the fields here.
            records = await super().read_indexed(indexer, prototype)
            # Only the kind "basic" turns a 0-d result into a scalar, so use it just if zarr returned one.
            kind = "orthogonal" if isinstance(records, np.ndarray) else "basic"
            return as_zarr_result(kind, np.asarray(records), fields)

    async def write_indexed(
        self, indexer: Any, value: Any, prototype: compat.BufferPrototype, fields: Fields | None = None
    ) -> None:
        """Write a selection that one of zarr's indexers has parsed. zarr calls this, off the fast path."""
        # zarr would copy the value into all the other fields. The fast path writes single fields itself, so
        # the usual reason to get here with one is a rectilinear grid.
        if fields:
            raise NotImplementedError("on a rectilinear grid, write whole records instead of one field")
        with self._operation():
            await super().write_indexed(indexer, value, prototype)

    # Changing the metadata. Each `prepare_...` method checks its arguments and returns the change for the
    # caller to run. It returns `None` if the array has no fast path, and the caller then falls back on zarr.

    def _prepare_change(
        self, array_io: ArrayIO, change: Callable[[Resizer], StoreCoroutine[T]]
    ) -> MetadataChange[T]:
        """Arrange for `change` to be called with a `Resizer`, and to run under the array's metadata lock."""
        compat.check_writable(array_io.store)
        store_io = array_io.get_store_io(writing=True)

        def set_shape(shape: Shape) -> ArrayIO:
            compat.set_shape_in_memory(self, shape)
            for cache in self.array_state.caches:
                cache.invalidate()
            return self.get_array_io(writing=True) or array_io

        def start_under_lock() -> StoreCoroutine[T]:
            # Look at the handle's shape again, as another thread may have changed it before the lock was won.
            return change(Resizer(self.get_array_io(writing=True) or array_io, store_io, set_shape))

        return MetadataChange(store_io, store_io.with_metadata_lock(array_io.prefix, start_under_lock))

    def prepare_resize(self, new_shape: NewShape, delete_outside_chunks: bool) -> MetadataChange[None] | None:
        if (array_io := self.get_array_io(writing=True)) is None:
            return None
        shape = check_axis_lengths(compat.as_shape(new_shape))
        if len(shape) != self.ndim:
            raise ValueError(f"the new shape {shape} must have the same number of dimensions as {self.shape}")
        return self._prepare_change(
            array_io, lambda resizer: resizer.resize(shape, clear=delete_outside_chunks)
        )

    def prepare_append(self, data: object, axis: int) -> MetadataChange[Shape] | None:
        if (array_io := self.get_array_io(writing=True)) is None:
            return None
        if not -self.ndim <= axis < self.ndim:
            raise ValueError(f"an array of shape {self.shape} has no axis {axis} to append along")
        array = data if hasattr(data, "shape") else np.asarray(data, array_io.dtype)
        values = broadcast_values(array, array_io.dtype, tuple(array.shape))
        return self._prepare_change(array_io, lambda resizer: resizer.append(values, axis % self.ndim))

    def prepare_attributes_update(self, new_attributes: JSONObject) -> MetadataChange[None] | None:
        if (array_io := self.get_array_io(writing=True)) is None:
            return None
        return self._prepare_change(array_io, lambda resizer: resizer.update_attributes(dict(new_attributes)))

    async def _before_saving_metadata(self) -> None:
        """Make ambiguous codec settings of format 2 explicit, before zarr rewrites the metadata.

        The meaning of a shuffle's element size can depend on a field that netCDF adds to `.zarray`, and zarr
        drops the fields that it does not know.
        """
        metadata = await self.array_state.with_explicit_shuffle_sizes(
            self.metadata, make_store_io(self.store_path.store), self.prefix
        )
        object.__setattr__(self, "metadata", metadata)
        self.array_state.metadata = dataclasses.replace(
            self.array_state.metadata, attributes=metadata.attributes
        )

    async def update_attributes(self, new_attributes: JSONObject) -> Self:
        with self._operation():
            if (change := self.prepare_attributes_update(new_attributes)) is not None:
                await change.run_async()
                return self
            await self._before_saving_metadata()
            return await super().update_attributes(new_attributes)

    async def append(self, data: object, axis: int = 0) -> Shape:
        values = self.make_storable(data)
        with self._operation():
            if (change := self.prepare_append(values, axis)) is not None:
                return await change.run_async()
            await self._before_saving_metadata()
            return await super().append(values, axis)

    async def resize(self, new_shape: NewShape, delete_outside_chunks: bool = True) -> None:
        with self._operation():
            if (change := self.prepare_resize(new_shape, delete_outside_chunks)) is not None:
                return await change.run_async()
            await self._before_saving_metadata()
            try:
                await super().resize(new_shape, delete_outside_chunks)
            finally:
                for cache in self.array_state.caches:
                    cache.invalidate()


def _restore_async_array(state: HandleState) -> AsyncArrayHandle:
    store_path, cache = pickling.store_path_from_state(state)
    metadata = pickling.array_metadata_from_state(state)
    array = AsyncArrayHandle(metadata, store_path, compat.drop_unknown_config(state["config"]), cache)
    array.array_state.settings |= state.get("settings", {})
    array.array_state.rounding = state.get("rounding")
    array._process = None  # so that its first use checks the store
    return array


# Pickles refer to the function by this module, so that this file can move.
_restore_async_array.__module__ = "codecjar"
