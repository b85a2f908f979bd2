"""Our array handle: a `zarr.Array` that keeps our engine, whatever zarr's configuration says."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import numpy as np
import zarr
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar._threads import offload
from codecjar.codecs.opening import existing_array
from codecjar.engine import batches, blocking, pickling
from codecjar.engine.arrival import anchored, arrive
from codecjar.engine.interrupts import interruptible, stoppable
from codecjar.engine.layout import Request
from codecjar.engine.plain import PlainAccess, as_values
from codecjar.engine.selection import is_basic
from codecjar.engine.zarr_pipeline import ZarrPipeline


class AsyncHandle(zarr.AsyncArray[Any]):
    """zarr's async array, on our pipeline."""

    def __init__(self, metadata: Any, store_path: StorePath, config: Any = None) -> None:
        with existing_array():
            super().__init__(metadata, anchored(store_path), config)
            if not isinstance(self.codec_pipeline, ZarrPipeline):
                pipeline = ZarrPipeline.from_array_metadata_and_store(self.metadata, store_path.store)
                vars(self)["codec_pipeline"] = pipeline
        vars(self).update(_plain=None, _process=os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce(self, blocking=False)

    def check_on_first_use(self) -> None:
        vars(self)["_process"] = None

    def _settle(self) -> None:
        """Make the store safe to use in this process, which the handle may have reached by pickle or fork."""
        if (process := vars(self)["_process"]) != os.getpid():
            place = arrive(self.store_path, forked=process is not None)
            vars(self).update(store_path=place, _plain=None, _process=os.getpid())

    @contextmanager
    def _operation(self) -> Iterator[None]:
        self._settle()
        with stoppable(), existing_array():
            yield

    def plain(self) -> PlainAccess | None:
        """Return the fast way in, if this array has one."""
        self._settle()
        access: PlainAccess | None = self._plain  # type: ignore[attr-defined]
        if access is None or access.metadata is not self.metadata:
            edges = compat.stored_chunk_shape(self.metadata)
            usual = compat.fills_missing_chunks(self.config) and not compat.needs_repair(self.metadata)
            if edges is None or not usual or not compat.in_main_memory():
                return None
            access = vars(self)["_plain"] = PlainAccess(self, edges)
        return access

    async def _get_selection(
        self, indexer: Any, *, prototype: Any, out: Any = None, fields: Any = None
    ) -> Any:
        with self._operation():
            if not fields or out is not None:
                return await super()._get_selection(indexer, prototype=prototype, out=out, fields=fields)
            # zarr casts whole records to the fields' dtype, which works only if there is one field.
            wanted = compat.check_fields(fields, self.dtype)
            records: Any = await super()._get_selection(indexer, prototype=prototype)
            chosen = np.asarray(records)[fields if isinstance(fields, str) else list(fields)]
            chosen = chosen.astype(wanted.base)
            return chosen if isinstance(records, np.ndarray) else chosen[()]

    async def _set_selection(self, indexer: Any, value: Any, *, prototype: Any, fields: Any = None) -> None:
        with self._operation():
            if not fields:
                return await super()._set_selection(indexer, value, prototype=prototype)
            return await self._set_field(indexer, value, fields)

    async def _set_field(self, indexer: Any, value: Any, fields: Any) -> None:
        """Write one field. zarr would copy the value into all the others."""
        compat.check_fields(fields, self.dtype)
        names = [fields] if isinstance(fields, str) else list(fields)
        if len(names) > 1:
            raise IndexError("multiple fields are not supported for this operation")
        edges = compat.stored_chunk_shape(self.metadata)
        if edges is None:
            raise NotImplementedError("on a rectilinear grid, write whole records instead of one field")
        access, dtype = PlainAccess(self, edges), compat.check_fields(names[0], self.dtype)
        values = as_values(value, dtype.base, (*indexer.shape, *dtype.shape))
        tasks = [(access.key(chunk), inside, outside, False) for chunk, inside, outside, _ in indexer]
        if values.size:
            basic = is_basic(tasks[0][1]) and not indexer.drop_axes
            request = Request(values, basic, indexer.drop_axes, field=names[0], extent=access.extent)
            await batches.write_tasks(access.store, access.locate, access.layout, tasks, request)

    async def getitem(self, selection: Any, *, prototype: Any = None) -> Any:
        with self._operation():
            return await super().getitem(selection, prototype=prototype)

    async def update_attributes(self, new_attributes: dict[str, Any]) -> Self:
        with self._operation():
            return await super().update_attributes(new_attributes)

    async def setitem(self, selection: Any, value: Any, prototype: Any = None) -> None:
        with self._operation():
            await super().setitem(selection, value, prototype)

    async def append(self, data: Any, axis: int = 0) -> tuple[int, ...]:
        with self._operation():
            return await super().append(data, axis)

    async def resize(self, new_shape: Any, delete_outside_chunks: bool = True) -> None:
        self._settle()
        store, edges = self.store_path.store, compat.stored_chunk_shape(self.metadata)
        keys, old_shape = blocking.direct_access(store), self.shape
        with existing_array():
            await super().resize(new_shape, delete_outside_chunks and (keys is None or edges is None))
        if delete_outside_chunks and keys is not None and edges is not None:  # zarr's delete takes no lock
            access = PlainAccess(self, edges)
            outside = map(access.key, _chunks_lost(old_shape, self.shape, edges))
            await offload(lambda: [keys.put(key, None) for key in outside])


def _chunks_lost(old: tuple[int, ...], new: tuple[int, ...], edges: tuple[int, ...]) -> Any:
    before = [-(-length // max(edge, 1)) for length, edge in zip(old, edges, strict=True)]
    kept = [
        min(count, -(-length // max(edge, 1))) for count, length, edge in zip(before, new, edges, strict=True)
    ]
    for axis in range(len(old)):
        if kept[axis] < before[axis]:
            lost = range(kept[axis], before[axis])
            yield from itertools.product(*map(range, kept[:axis]), lost, *map(range, before[axis + 1 :]))


def adopt(array: Any, config: Any = None, place: StorePath | None = None) -> zarr.Array[Any]:
    """Return a handle for a zarr array, blocking or async, perhaps with another configuration or store."""
    inner = getattr(array, "async_array", array)
    if place is not None or not isinstance(inner, AsyncHandle):
        inner = AsyncHandle(inner.metadata, place or inner.store_path, inner.config)
        inner = inner if config is None else inner.with_config(config)
    # anndata goes by an array's exact type, so the methods are set on the instance, not in a subclass.
    handle = zarr.Array(inner)
    vars(handle).update({name: partial(method, inner) for name, method in _METHODS.items()})
    return handle


def _through_zarr(name: str, inner: AsyncHandle, /, *args: Any, **kwargs: Any) -> Any:
    return interruptible(getattr(zarr.Array, name), zarr.Array(inner), *args, **kwargs)


def _get(name: str, inner: AsyncHandle, /, selection: Any = Ellipsis, **options: Any) -> Any:
    if _are_defaults(options) and (access := inner.plain()) and (out := access.read(selection)) is not None:
        return out[()] if out.ndim == 0 and name == "get_basic_selection" else out
    return _through_zarr(name, inner, selection, **options)


def _set(name: str, inner: AsyncHandle, /, selection: Any, value: Any, **options: Any) -> None:
    if not (_are_defaults(options) and (access := inner.plain()) and access.write(selection, value)):
        _through_zarr(name, inner, selection, value, **options)


_NO_FIELDS: tuple[dict[str, Any], ...] = ({"fields": []}, {"fields": None})  # what `array[...]` passes on


def _are_defaults(options: dict[str, Any]) -> bool:
    return options in _NO_FIELDS or all(value is None for value in options.values())


def _returning_handle(name: str, inner: AsyncHandle, /, *args: Any, **kwargs: Any) -> zarr.Array[Any]:
    return adopt(_through_zarr(name, inner, *args, **kwargs))


def _reduce(inner: AsyncHandle, protocol: int) -> Any:
    return pickling.reduce(inner, blocking=True)


_METHODS: dict[str, Any] = {
    name.format(kind): partial(method, name.format(kind))
    for method, name, kinds in (
        (_get, "get_{}_selection", ("basic", "orthogonal")),
        (_set, "set_{}_selection", ("basic", "orthogonal")),
        (_through_zarr, "get_{}_selection", ("mask", "coordinate", "block")),
        (_through_zarr, "set_{}_selection", ("mask", "coordinate", "block")),
        (_through_zarr, "{}", ("append",)),
        (_returning_handle, "{}", ("with_config", "update_attributes")),
    )
    for kind in kinds
} | {"__reduce_ex__": _reduce, "__deepcopy__": pickling.deep_copy}
