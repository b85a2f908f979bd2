"""Chunks that hold nothing but the fill value, which zarr doesn't store."""

from typing import Any

import numpy as np

from codecjar.spec import Array
from codecjar.validation.plan import CodecPlan


class FillValue:
    """A plan's fill value. Without one, unwritten cells read as the dtype's zero."""

    def __init__(self, plan: CodecPlan) -> None:
        spec = plan.input_context.spec
        self.value: Array = np.zeros((), spec.dtype)
        if spec.fill_value is not None:
            self.value[()] = spec.fill_value
        self._item: Any = self.value.item() if spec.dtype.kind in "biufSUT" else None
        self._is_nan = spec.dtype.kind == "f" and bool(np.isnan(self.value))
        self._any_nan = self._is_nan and any(stage.is_lossy for stage in plan.all_stages())
        # zarr stores any NaN as the usual one, which is what a missing chunk holds for the next reader.
        self._is_storable = spec.dtype.kind not in "fc" or all(
            part == part or part.tobytes() == np.array(np.nan, part.dtype).tobytes()
            for part in (self.value[()].real, self.value[()].imag)
        )

    def find_nonempty_chunks(self, stack: Array) -> list[int]:
        """Return the positions of the chunks in a stack that hold anything but the fill value."""
        suspects = list(range(len(stack)))
        if len(stack) > 4 and stack.size and stack.dtype.kind in "biuf":  # their first cells settle most
            first: Any = slice(None), *[0] * (stack.ndim - 1)
            firsts = stack[first]
            suspects = np.flatnonzero(np.isnan(firsts) if self._is_nan else firsts == self.value).tolist()
        covered = {slot for slot in suspects if self.matches_all(stack[slot, ...])}
        return [slot for slot in range(len(stack)) if slot not in covered]

    def matches_all(self, chunk: Array) -> bool:
        """Say whether every cell has the fill value's bits. Under a lossy codec, any NaN counts as NaN."""
        if chunk.size == 0:
            return True
        first = chunk.item(0) if self._item is not None else None
        if first == first if self._is_nan else first != self._item:  # settles most chunks
            return False
        if self._any_nan:
            return bool(np.isnan(chunk).all())
        if not self._is_storable:
            return False
        dtype = self.value.dtype
        if dtype.hasobject:
            item = self.value.item()
            return all(type(cell) is type(item) and cell == item for cell in chunk.flat)
        if dtype.kind in "biuSU":
            return bool((chunk == self.value).all())
        bits = f"u{dtype.itemsize}" if dtype.itemsize in (1, 2, 4, 8) else f"V{dtype.itemsize}"
        cells, fill = chunk.astype(dtype, copy=False).view(bits), self.value.view(bits)
        return bool(cells.flat[0] == fill and (cells == fill).all())
