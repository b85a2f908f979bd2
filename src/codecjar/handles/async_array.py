"""`AsyncArrayHandle`: zarr's async array on our engine. It is also what a blocking handle holds."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import numpy as np
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar.engine.access import ArrayIO
from codecjar.engine.array_state import ArrayState
from codecjar.engine.assigned_values import broadcast_values, make_storable
from codecjar.engine.cache import Cache
from codecjar.engine.resizing import Resizer
from codecjar.engine.zarr_pipeline import ZarrPipeline
from codecjar.handles import pickling
from codecjar.handles.indexing import as_zarr_result, parse_selection
from codecjar.handles.reopening import pin_store_path, reopen_in_this_process
from codecjar.metadata.array_metadata import ArrayMetadata
from codecjar.metadata.parsing import prepare_existing_metadata
from codecjar.spec import check_axis_lengths
from codecjar.stores.interrupts import cancel_on_interrupt
from codecjar.stores.io_for_store import make_store_io
from codecjar.stores.store_io import StoreCoroutine, StoreIO

T = TypeVar("T")


class AsyncArrayHandle(compat.AsyncArrayBase):
    """`like` is the array that this one is made from, whose settings it keeps."""

    def __init__(
        self,
        metadata: Any,
        store_path: StorePath,
        config: Any = None,
        cache: Cache | None = None,
        like: Any = None,
    ) -> None:
        with compat.ignore_numcodecs_warning():
            super().__init__(prepare_existing_metadata(metadata), pin_store_path(store_path), config)
        if not isinstance(self.codec_pipeline, ZarrPipeline):
            pipeline = ZarrPipeline.from_array_metadata_and_store(self.metadata, store_path.store)
            vars(self)["codec_pipeline"] = pipeline
        vars(self).update(_access=None, _process=os.getpid())
        self.facts.cache = cache
        if like is not None and isinstance(like.codec_pipeline, ZarrPipeline):
            self.facts.settings |= like.codec_pipeline.facts.settings

    @property
    def facts(self) -> ArrayState:
        assert isinstance(self.codec_pipeline, ZarrPipeline)
        return self.codec_pipeline.facts

    @property
    def prefix(self) -> str:
        """What this array's keys begin with."""
        return f"{self.store_path.path}/".lstrip("/")

    async def _before_saving_metadata(self) -> None:
        """zarr will drop netCDF's mark from `.zarray`, so the codecs must say what they mean without it."""
        metadata = await self.facts.as_meant(self.metadata, make_store_io(self.store_path.store), self.prefix)
        vars(self)["metadata"] = metadata
        self.facts.metadata = dataclasses.replace(self.facts.metadata, attributes=metadata.attributes)

    def pickle_state(self, *, copy_memory_store: bool) -> dict[str, Any]:
        """Describe this array in plain values."""
        state = pickling.store_path_to_state(
            self.store_path, self.facts.cache, copy_memory_store=copy_memory_store
        )
        state |= pickling.metadata_to_state(self.metadata) | {"config": dataclasses.asdict(self.config)}
        return state | {"settings": self.facts.settings} if self.facts.settings else state

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_async_array, (self.pickle_state(copy_memory_store=False),)

    def _settle(self) -> None:
        """Make the store safe to use in this process, which the handle may have reached by pickle or fork."""
        if (process := vars(self)["_process"]) != os.getpid():
            place = reopen_in_this_process(self.store_path, forked=process is not None)
            vars(self).update(store_path=place, _access=None, _process=os.getpid())

    @contextmanager
    def _operation(self) -> Iterator[None]:
        self._settle()
        with cancel_on_interrupt():
            yield

    def get_access(self, *, writing: bool = False) -> ArrayIO | None:
        """Return the way past zarr's indexers, if this array has one."""
        self._settle()
        if not writing and not compat.fills_missing_chunks(self.config):
            return None
        access: ArrayIO | None = vars(self)["_access"]
        if access is None or access.metadata is not self.metadata:
            edges = compat.stored_chunk_shape(self.metadata)
            if edges is None or compat.needs_metadata_repair(self.metadata) or not compat.is_cpu_prototype():
                return None
            access = vars(self)["_access"] = ArrayIO(
                self.metadata, self.config, self.store_path, self.facts, edges
            )
        return access

    def make_storable(self, value: Any, field: Any = None) -> Any:
        """Check what is assigned, and put the array's missing value in place of masked elements."""
        if type(value) is np.ndarray and not value.dtype.hasobject:  # the usual case, and it must be quick
            return value
        dtype = compat.check_fields(field, self.dtype).base if field else self.dtype
        return make_storable(value, dtype, lambda: ArrayMetadata.of(self.metadata).value_for_masked(dtype))

    def with_config(self, config: Any) -> Self:
        twin: Any = super().with_config(config)
        twin.facts.cache, twin.facts.settings = self.facts.cache, self.facts.settings
        return twin  # type: ignore[no-any-return]

    async def _read(self, kind: str, selection: Any, options: dict[str, Any]) -> Any:
        with self._operation():
            fields = options.pop("fields", None)
            access = self.get_access() if all(value is None for value in options.values()) else None
            if (
                access is not None
                and (parsed := parse_selection(kind, selection, access, fields)) is not None
            ):
                keys = access.get_store_io()
                return as_zarr_result(kind, await keys.run_async(access.read(keys, parsed)), fields)
            if kind == "basic":
                return await super().getitem(selection, **options)
            method = getattr(super(), f"get_{kind}_selection")
            return await method(copy.deepcopy(selection), fields=fields, **options)

    async def getitem(self, selection: Any, *, prototype: Any = None) -> Any:
        return await self._read("basic", selection, {"prototype": prototype})

    async def get_orthogonal_selection(self, selection: Any, **options: Any) -> Any:
        return await self._read("orthogonal", selection, options)

    async def get_coordinate_selection(self, selection: Any, **options: Any) -> Any:
        return await self._read("coordinate", selection, options)

    async def get_mask_selection(self, mask: Any, **options: Any) -> Any:
        return await self._read("mask", mask, options)

    async def setitem(self, selection: Any, value: Any, prototype: Any = None) -> None:
        value = self.make_storable(value)
        with self._operation():
            access = self.get_access(writing=True) if prototype is None else None
            if access is None or (parsed := parse_selection("basic", selection, access)) is None:
                return await super().setitem(selection, value, prototype)
            keys = access.get_store_io(writing=True)
            return await keys.run_async(access.write(keys, parsed, access.prepare_values(parsed, value)))

    async def read_indexed(self, indexer: Any, prototype: Any, out: Any = None, fields: Any = None) -> Any:
        with self._operation():
            if not fields or out is not None:
                return await super().read_indexed(indexer, prototype, out, fields)
            # zarr casts whole records to the fields' dtype, which works only if there is one field.
            records = await super().read_indexed(indexer, prototype)
            kind = "orthogonal" if isinstance(records, np.ndarray) else "basic"
            return as_zarr_result(kind, np.asarray(records), fields)

    async def write_indexed(self, indexer: Any, value: Any, prototype: Any, fields: Any = None) -> None:
        if fields:  # zarr would copy the value into all the other fields
            raise NotImplementedError("on a rectilinear grid, write whole records instead of one field")
        with self._operation():
            await super().write_indexed(indexer, value, prototype)

    # Changing the metadata. Each `…_work` returns `None` for an array that only zarr can index.

    def _alone(
        self, access: ArrayIO, routine: Callable[[Resizer], StoreCoroutine[T]]
    ) -> tuple[StoreIO, StoreCoroutine[T]]:
        def adopt(shape: tuple[int, ...]) -> ArrayIO:
            compat.set_shape_in_memory(self, shape)
            for cache in self.facts.caches:
                cache.invalidate()
            return self.get_access(writing=True) or access

        compat.check_writable(access.store)
        keys = access.get_store_io(writing=True)
        # The handle's shape is looked at under the lock, as other threads may be changing it.
        return keys, keys.with_metadata_lock(
            access.prefix, lambda: routine(Resizer(self.get_access(writing=True) or access, keys, adopt))
        )

    def prepare_resize(
        self, new_shape: Any, delete_outside_chunks: bool
    ) -> tuple[StoreIO, StoreCoroutine[None]] | None:
        if (access := self.get_access(writing=True)) is None:
            return None
        shape = check_axis_lengths(compat.as_shape(new_shape))
        if len(shape) != self.ndim:
            raise ValueError(f"the new shape {shape} must have the same number of dimensions as {self.shape}")
        return self._alone(access, lambda resizing: resizing.resize(shape, clear=delete_outside_chunks))

    def prepare_append(self, data: Any, axis: int) -> tuple[StoreIO, StoreCoroutine[tuple[int, ...]]] | None:
        if (access := self.get_access(writing=True)) is None:
            return None
        if not -self.ndim <= axis < self.ndim:
            raise ValueError(f"an array of shape {self.shape} has no axis {axis} to append along")
        data = data if hasattr(data, "shape") else np.asarray(data, access.dtype)
        values = broadcast_values(data, access.dtype, tuple(data.shape))
        return self._alone(access, lambda resizing: resizing.append(values, axis % self.ndim))

    def prepare_attributes_update(
        self, new_attributes: dict[str, Any]
    ) -> tuple[StoreIO, StoreCoroutine[None]] | None:
        if (access := self.get_access(writing=True)) is None:
            return None
        return self._alone(access, lambda resizing: resizing.update_attributes(dict(new_attributes)))

    async def update_attributes(self, new_attributes: dict[str, Any]) -> Self:
        with self._operation():
            if (work := self.prepare_attributes_update(new_attributes)) is not None:
                await work[0].run_async(work[1])
                return self
            await self._before_saving_metadata()
            return await super().update_attributes(new_attributes)

    async def append(self, data: Any, axis: int = 0) -> tuple[int, ...]:
        data = self.make_storable(data)
        with self._operation():
            if (work := self.prepare_append(data, axis)) is not None:
                return await work[0].run_async(work[1])
            await self._before_saving_metadata()
            return await super().append(data, axis)

    async def resize(self, new_shape: Any, delete_outside_chunks: bool = True) -> None:
        with self._operation():
            if (work := self.prepare_resize(new_shape, delete_outside_chunks)) is not None:
                return await work[0].run_async(work[1])
            await self._before_saving_metadata()
            try:
                await super().resize(new_shape, delete_outside_chunks)
            finally:
                for cache in self.facts.caches:
                    cache.invalidate()


def _restore_async_array(state: dict[str, Any]) -> AsyncArrayHandle:
    place, cache = pickling.store_path_from_state(state)
    array = AsyncArrayHandle(
        pickling.metadata_from_state(state), place, compat.drop_unknown_config(state["config"]), cache
    )
    array.facts.settings |= state.get("settings", {})
    vars(array)["_process"] = None  # so that its first use checks the store
    return array


_restore_async_array.__module__ = "codecjar"  # pickles name it there, so that this module can move
