"""`ArrayIO`: the way in which array handles read and write selections, without zarr's indexers."""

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
from codecjar.spec import Array, Shape
from codecjar.stores import durability
from codecjar.stores.io_for_store import make_direct_io, make_store_io
from codecjar.stores.store_io import StoreIO


class ArrayIO:
    """Reads and writes an array on a regular grid. It is valid for one version of the array's metadata.

    A caller gets a `StoreIO` from `get_store_io`, and has it run one of the coroutines here:

        store_io = array_io.get_store_io()
        values = store_io.run(array_io.read(store_io, selection))

    Args:
        metadata: zarr's metadata for the array.
        config: zarr's run-time configuration for the array.
        store_path: Where the array is stored.
        state: The array's layouts and caches, which outlast this object.
        shard_shape: The shape of a stored object: a shard, or without sharding a chunk.

    Attributes:
        prefix: What all keys of the array begin with.
        key_at: Returns the key of the stored object at the given position in the grid of stored objects.
    """

    def __init__(
        self,
        metadata: compat.ZarrMetadata,
        config: compat.ArrayConfig,
        store_path: StorePath,
        state: ArrayState,
        shard_shape: Shape,
    ) -> None:
        self.metadata = metadata
        self.store = store_path.store
        self.state = state
        self.shape: Shape = metadata.shape
        self.shard_shape = shard_shape
        self.prefix = f"{store_path.path}/".lstrip("/")
        self._spec = compat.chunk_spec(metadata, config, shard_shape)
        self.dtype = self._spec.dtype.to_native_dtype()
        self._order = self._spec.config.order
        self.key_at = compat.make_chunk_key_encoder(metadata, self.prefix)
        self._direct_io = make_direct_io(self.store)
        self._layout_and_grid: tuple[ChunkLayout, ChunkGrid] | None = None

    def get_store_io(self, *, writing: bool = False) -> StoreIO:
        """Return a `StoreIO` for one operation. For `writing`, it syncs to disk if the settings say so."""
        if writing and durability.is_sync_enabled(self.state.settings):
            return make_store_io(self.store, sync=True)
        return self._direct_io or make_store_io(self.store)

    async def layout(self, store_io: StoreIO, *, writing: bool = False) -> tuple[ChunkLayout, ChunkGrid]:
        """Return the array's layout and grid."""
        if self._layout_and_grid is None:
            layout = await self.state.layout(self._spec, store_io, self.prefix, writing=False)
            grid = ChunkGrid(self.shape, layout.chunk_shape, self.shard_shape, self.key_at)
            self._layout_and_grid = layout, grid
        layout, grid = self._layout_and_grid
        if writing and not layout.object_chain.plan.is_exact:
            # Lossy codecs must preserve the missing values that the array declares now. The cached layout is
            # for reading, and does not know them.
            return await self.state.layout(self._spec, store_io, self.prefix, writing=True), grid
        return self._layout_and_grid

    def allocate_result(self, selection: Selection) -> Array:
        """Return an uninitialised array to read a selection into."""
        # Points are read into a flat view of the result, which needs C order.
        order = "C" if isinstance(selection, PointSelection) else self._order
        return np.empty(selection.shape, self.dtype, order)

    async def read(self, store_io: StoreIO, selection: Selection) -> Array:
        """Return the selected elements in a new array."""
        out = self.allocate_result(selection)
        if not out.size:
            return out
        layout, grid = self._layout_and_grid or await self.layout(store_io)
        if (
            store_io.is_direct
            and self.state.cache is None
            and type(selection) is OrthogonalSelection
            and await read_one_chunk(store_io, layout, grid, selection, out)
        ):
            return out
        await self._make_reader(store_io, layout).run(plan_tasks(grid, selection, out, writing=False))
        return out

    async def read_many(
        self, store_io: StoreIO, selections: Sequence[Selection], arrays: Sequence[Array]
    ) -> None:
        """Read each selection into its array, fetching and decoding a chunk that they share only once.

        The array for a selection of points must be C-contiguous.
        """
        if not self.shape:
            for array in arrays:
                array[...] = await self.read(store_io, OrthogonalSelection(axes=[], shape=()))
            return
        nonempty = [index for index, array in enumerate(arrays) if array.size]
        if nonempty:
            layout, grid = await self.layout(store_io)
            tasks = plan_merged_tasks(grid, [selections[i] for i in nonempty], [arrays[i] for i in nonempty])
            await self._make_reader(store_io, layout).run([tasks])

    def _make_reader(self, store_io: StoreIO, layout: ChunkLayout) -> ChunkReader:
        return ChunkReader(store_io, layout, self.state.cache, self.state.index_cache)

    def prepare_values(self, selection: Selection, value: Any, field: str | None = None) -> Array:
        """Convert and broadcast what a user assigns to a selection, for `write`.

        Call this on the user's thread and not in a coroutine, as converting `value` may read another array.
        """
        dtype: np.dtype = self.dtype if field is None else compat.check_fields(field, self.dtype)
        shape = (*selection.shape, *dtype.shape)  # a field may itself have a shape
        if isinstance(selection, PointSelection) and field is None and self.dtype.names is None:
            if not hasattr(value, "shape"):
                value = np.asarray(value, dtype)
            if value.size == len(selection.coordinates[0]):  # zarr takes the values of points in any shape
                value = np.asarray(value).reshape(shape)
        return broadcast_values(value, dtype.base, shape)

    async def write(
        self, store_io: StoreIO, selection: Selection, values: Array, field: str | None = None
    ) -> None:
        """Store values that have the selection's shape. With `field`, change only that field."""
        if not values.size:
            return
        compat.check_writable(self.store)
        layout, grid = await self.layout(store_io, writing=True)
        caches = self.state.caches
        may_use_shortcut = store_io.is_direct and layout.shard is None and field is None and self.shape != ()
        if (
            may_use_shortcut
            and type(selection) is OrthogonalSelection
            and await write_one_chunk(store_io, layout, grid, selection, values, caches)
        ):
            return
        read_stored_shape = self.state.shape_reader(store_io, self.prefix)
        writer = ChunkWriter(store_io, layout, caches, field=field, read_stored_shape=read_stored_shape)
        await writer.run(plan_tasks(grid, selection, values, writing=True))
