"""Chunks that hold nothing but the fill value, which zarr doesn't store."""

from typing import Any

import numpy as np

from codecjar.spec import Array, ArraySpec


class Fill:
    """A spec's fill value. Without one, unwritten cells read as the dtype's zero."""

    def __init__(self, spec: ArraySpec) -> None:
        self._spec = spec
        self.value: Array = np.zeros((), spec.dtype)
        if spec.fill_value is not None:
            self.value[()] = spec.fill_value
        self._item: Any = self.value.item() if spec.dtype.kind in "biufSUT" else None
        self._is_nan = spec.dtype.kind == "f" and bool(np.isnan(self.value))

    def new_chunk(self) -> Array:
        chunk = np.empty(self._spec.shape, self._spec.dtype)
        chunk[...] = self.value
        return chunk

    def covers(self, chunk: Array) -> bool:
        """Say whether every cell is the fill value. Any NaN counts as NaN, and -0.0 is not 0.0."""
        if chunk.size == 0:
            return True
        if self._is_nan:
            first = chunk.item(0)
            return bool(first != first and np.isnan(chunk).all())
        if self._item is not None and chunk.item(0) != self._item:  # settles most chunks
            return False
        dtype = self._spec.dtype
        if dtype.hasobject:
            item = self.value.item()
            return all(type(cell) is type(item) and cell == item for cell in chunk.flat)
        if dtype.kind in "biuSU":
            return bool((chunk == self.value).all())
        bits = f"u{dtype.itemsize}" if dtype.itemsize in (1, 2, 4, 8) else f"V{dtype.itemsize}"
        cells, fill = chunk.astype(dtype, copy=False).view(bits), self.value.view(bits)
        return bool(cells.flat[0] == fill and (cells == fill).all())
