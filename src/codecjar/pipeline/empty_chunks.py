"""Recognises empty chunks: chunks that hold nothing but the fill value, which zarr does not store."""

import numpy as np

from codecjar.spec import Array
from codecjar.validation.plan import CodecPlan

_MAX_UNSCREENED_CHUNKS = 4
"""In a stack of more chunks than this, the first elements of all chunks are compared in one NumPy call."""


class FillValue:
    """The fill value of a plan's chunks, with fast tests for whether a chunk holds nothing else.

    Attributes:
        value: The fill value as a 0-d array. If the spec has no fill value, this is the dtype's zero.
    """

    def __init__(self, plan: CodecPlan) -> None:
        spec = plan.input_context.spec
        self.value: Array = np.zeros((), spec.dtype)
        if spec.fill_value is not None:
            self.value[()] = spec.fill_value
        # Comparing Python scalars is faster than calling NumPy. Only some dtypes have a suitable scalar.
        self._scalar: object = self.value.item() if spec.dtype.kind in "biufSUT" else None
        self._is_nan = spec.dtype.kind == "f" and bool(np.isnan(self.value))
        self._matches_any_nan = self._is_nan and any(stage.is_lossy for stage in plan.all_stages())
        # zarr's metadata records every NaN as the standard NaN. If the fill value is a NaN with other bits,
        # the next reader would get the standard NaN for an omitted chunk, so no chunk may be omitted.
        self._survives_in_metadata = spec.dtype.kind not in "fc" or all(
            part == part  # Only NaN is unequal to itself.
            or part.tobytes() == np.array(np.nan, part.dtype).tobytes()
            for part in (self.value[()].real, self.value[()].imag)
        )

    def find_nonempty_chunks(self, stack: Array) -> list[int]:
        """Return the indices, along a stack's first axis, of the chunks that are not empty."""
        maybe_empty = list(range(len(stack)))
        if len(stack) > _MAX_UNSCREENED_CHUNKS and stack.size and stack.dtype.kind in "biuf":
            # For most chunks, the first element already shows that they are not empty.
            first_of_each: tuple[slice | int, ...] = (slice(None), *[0] * (stack.ndim - 1))
            first_elements = stack[first_of_each]
            starts_with_fill = np.isnan(first_elements) if self._is_nan else first_elements == self.value
            maybe_empty = np.flatnonzero(starts_with_fill).tolist()
        empty = {index for index in maybe_empty if self.matches_all(stack[index, ...])}
        return [index for index in range(len(stack)) if index not in empty]

    def matches_all(self, chunk: Array) -> bool:
        """Say whether every element of a chunk has the same bits as the fill value.

        Under a lossy codec, a fill value of NaN matches any NaN, whatever its bits.
        """
        if chunk.size == 0:
            return True
        # For most chunks, the first element already shows that they are not empty.
        first = chunk.item(0) if self._scalar is not None else None
        if self._is_nan:
            if first == first:  # Only NaN is unequal to itself.
                return False
        elif first != self._scalar:
            return False

        if self._matches_any_nan:
            return bool(np.isnan(chunk).all())
        if not self._survives_in_metadata:
            return False
        dtype = self.value.dtype
        if dtype.hasobject:
            fill = self.value.item()
            return all(type(element) is type(fill) and element == fill for element in chunk.flat)
        if dtype.kind in "biuSU":
            return bool((chunk == self.value).all())
        # Compare bits and not values, so that NaN and NaT match themselves and -0.0 does not match 0.0.
        bits_dtype = f"u{dtype.itemsize}" if dtype.itemsize in (1, 2, 4, 8) else f"V{dtype.itemsize}"
        chunk_bits = chunk.astype(dtype, copy=False).view(bits_dtype)
        fill_bits = self.value.view(bits_dtype)
        return bool(chunk_bits.flat[0] == fill_bits and (chunk_bits == fill_bits).all())
