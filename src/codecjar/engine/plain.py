"""Plain selections on our handles, which skip zarr's indexer and, where the store allows, its event loop."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar.engine import blocking
from codecjar.engine.extents import extent
from codecjar.engine.interrupts import interruptible, stoppable
from codecjar.engine.layout import Request, Task
from codecjar.engine.remote import Transfer
from codecjar.engine.selection import parse_plain, project, with_all_axes, within_one
from codecjar.spec import Array


class PlainAccess:
    """What one array's reads and writes have in common. It holds for one version of the metadata."""

    def __init__(self, array: Any, edges: tuple[int, ...]) -> None:
        self.metadata, self.store = array.metadata, array.store_path.store
        spec = compat.chunk_spec(self.metadata, array.config, edges)
        self._layout_of = partial(array.codec_pipeline.layout, spec, array.store_path)
        self.layout = self._layout_of()
        self._is_exact = self.layout.chain.plan.is_exact
        self.dtype, self._order = spec.dtype.to_native_dtype(), spec.config.order
        self._prefix = f"{array.store_path.path}/".lstrip("/")
        self._keys = blocking.direct_access(self.store)
        self.locate = partial(StorePath, self.store)
        self.extent = partial(extent, edges=edges, shape=self.metadata.shape)

    def key(self, coordinates: tuple[int, ...]) -> str:
        return self._prefix + self.metadata.encode_chunk_key(coordinates)  # type: ignore[no-any-return]

    def read(self, selection: Any) -> Array | None:
        """Return the selection's values, or `None` if it isn't a plain one."""
        if (parsed := parse_plain(selection, self.metadata.shape)) is None:
            return None
        ranges, shape = parsed
        out = np.empty(shape, self.dtype, self._order)
        if out.size:
            request = Request(with_all_axes(out, ranges), True)
            if self._keys is None:
                self._on_loop(Transfer(self.locate, self.layout, request).read(self._tasks(ranges)))
            elif one := within_one(ranges, self.layout.shape):
                blocking.read_one(self._keys, self.layout, (self.key(one[0]), one[1], ..., False), request)
            else:
                blocking.read(self._keys, self.layout, self._tasks(ranges), request)
        return out

    def write(self, selection: Any, value: Any) -> bool:
        """Store the values, or return `False` if the selection isn't a plain one."""
        if (parsed := parse_plain(selection, self.metadata.shape)) is None:
            return False
        ranges, shape = parsed
        values = as_values(value, self.dtype, shape)
        if values.size:
            self.store._check_writable()
            request = Request(with_all_axes(values, ranges), True, extent=self.extent)
            layout = self.layout if self._is_exact else self._layout_of(writing=True)
            if self._keys is None:
                self._on_loop(Transfer(self.locate, layout, request).write(self._tasks(ranges)))
            else:
                blocking.write(self._keys, layout, self._tasks(ranges), request)
        return True

    def _tasks(self, ranges: list[range]) -> Iterator[Task]:
        prefix, encode = self._prefix, self.metadata.encode_chunk_key
        for coordinates, inside, outside, complete in project(ranges, self.layout.shape, self.metadata.shape):
            yield prefix + encode(coordinates), inside, outside, complete

    @staticmethod
    def _on_loop(work: Any) -> None:
        async def run() -> None:
            try:
                with stoppable():
                    await work
            finally:
                work.close()

        interruptible(compat.sync, run())


def as_values(value: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """Convert and broadcast what is assigned to a selection of `shape`, as NumPy would."""
    values: Array
    if not hasattr(value, "shape") or isinstance(value, np.generic):
        values = np.asarray(value, dtype)
    else:
        values = np.asarray(value)
        if values.dtype != dtype and not (values.dtype.kind in "biuf" and dtype.kind in "biufc"):
            values = values.astype(dtype)  # numbers are converted chunk by chunk, which cannot fail midway
    if values.shape == shape:
        return values
    spare = max(values.ndim - len(shape), 0)
    try:
        return np.broadcast_to(values.reshape(values.shape[spare:]), shape)
    except ValueError:
        message = f"could not broadcast input array from shape {values.shape} into shape {shape}"
        raise ValueError(message) from None
