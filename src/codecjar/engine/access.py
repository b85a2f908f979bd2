"""`ArrayIO`: reads and writes of one array by selection, past zarr's indexers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar.engine.array_state import ArrayState
from codecjar.engine.assigned_values import broadcast_values
from codecjar.engine.grid import ChunkGrid
from codecjar.engine.layout import ChunkLayout
from codecjar.engine.one_chunk import read_one_chunk, write_one_chunk
from codecjar.engine.planning import plan_merged_tasks, plan_tasks
from codecjar.engine.reading import ChunkReader
from codecjar.engine.selection import OrthogonalSelection, PointSelection, Selection
from codecjar.engine.writing import ChunkWriter
from codecjar.spec import Array
from codecjar.stores import durability
from codecjar.stores.io_for_store import make_direct_io, make_store_io
from codecjar.stores.store_io import StoreIO


class ArrayIO:
    """What one array's reads and writes have in common. It holds for one version of the metadata.

    A caller takes `get_store_io()`, and has them run one of the routines here.
    """

    def __init__(
        self, metadata: Any, config: Any, place: StorePath, facts: ArrayState, edges: tuple[int, ...]
    ) -> None:
        self.metadata, self.store, self.facts = metadata, place.store, facts
        self.shape: tuple[int, ...] = metadata.shape
        self.shard_shape, self.prefix = edges, f"{place.path}/".lstrip("/")
        self._spec = compat.chunk_spec(metadata, config, edges)
        self.dtype, self._order = self._spec.dtype.to_native_dtype(), self._spec.config.order
        self.key_at = compat.make_chunk_key_encoder(metadata, self.prefix)
        self._direct = make_direct_io(self.store)
        self._known: tuple[ChunkLayout, ChunkGrid] | None = None

    def get_store_io(self, *, writing: bool = False) -> StoreIO:
        if writing and durability.is_sync_enabled(self.facts.settings):
            return make_store_io(self.store, sync=True)
        return self._direct or make_store_io(self.store)

    async def layout(self, keys: StoreIO, *, writing: bool = False) -> tuple[ChunkLayout, ChunkGrid]:
        if self._known is None:
            layout = await self.facts.layout(self._spec, keys, self.prefix, writing=False)
            self._known = layout, ChunkGrid(self.shape, layout.chunk_shape, self.shard_shape, self.key_at)
        layout, grid = self._known
        if writing and not layout.object_chain.plan.is_exact:
            return await self.facts.layout(self._spec, keys, self.prefix, writing=True), grid
        return self._known

    def allocate_result(self, selection: Selection) -> Array:
        return np.empty(
            selection.shape, self.dtype, "C" if isinstance(selection, PointSelection) else self._order
        )

    async def read(self, keys: StoreIO, selection: Selection) -> Array:
        out = self.allocate_result(selection)
        if out.size:
            layout, grid = self._known or await self.layout(keys)
            is_simple = keys.is_direct and self.facts.cache is None and type(selection) is OrthogonalSelection
            if not (is_simple and await read_one_chunk(keys, layout, grid, selection, out)):  # type: ignore[arg-type]
                await self._reading(keys, layout).run(plan_tasks(grid, selection, out, writing=False))
        return out

    async def read_many(
        self, keys: StoreIO, selections: Sequence[Selection], arrays: Sequence[Array]
    ) -> None:
        """Fill an array for each selection. One for points must be contiguous."""
        wanted = [number for number, array in enumerate(arrays) if array.size]
        if not self.shape:
            for array in arrays:
                array[...] = await self.read(keys, OrthogonalSelection([], ()))
        elif wanted:
            layout, grid = await self.layout(keys)
            tasks = plan_merged_tasks(grid, [selections[i] for i in wanted], [arrays[i] for i in wanted])
            await self._reading(keys, layout).run([tasks])

    def _reading(self, keys: StoreIO, layout: ChunkLayout) -> ChunkReader:
        return ChunkReader(keys, layout, self.facts.cache, self.facts.index_cache)

    def prepare_values(self, selection: Selection, value: Any, field: str | None = None) -> Array:
        """Convert what is assigned. This is for the caller's thread, as it may read another array."""
        dtype: np.dtype = self.dtype if field is None else compat.check_fields(field, self.dtype)
        shape = (*selection.shape, *dtype.shape)
        if isinstance(selection, PointSelection) and field is None and self.dtype.names is None:
            value = value if hasattr(value, "shape") else np.asarray(value, dtype)
            if value.size == len(selection.coordinates[0]):  # zarr takes the values of points in any shape
                value = np.asarray(value).reshape(shape)
        return broadcast_values(value, dtype.base, shape)

    async def write(
        self, keys: StoreIO, selection: Selection, values: Array, field: str | None = None
    ) -> None:
        if values.size:
            compat.check_writable(self.store)
            layout, grid = await self.layout(keys, writing=True)
            caches = self.facts.caches
            if (
                type(selection) is OrthogonalSelection
                and (keys.is_direct and layout.shard is None and field is None and self.shape)
                and await write_one_chunk(keys, layout, grid, selection, values, caches)
            ):
                return
            stored_shape = self.facts.shape_reader(keys, self.prefix)
            writing = ChunkWriter(keys, layout, caches, field=field, stored_shape=stored_shape)
            await writing.run(plan_tasks(grid, selection, values, writing=True))
