"""`AxisDelta`: stores each value's difference from its neighbour along one axis."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import KW_ONLY, replace
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from codecjar._libraries import import_library
from codecjar.codecs.roles import ArrayArrayCodec
from codecjar.core import params
from codecjar.core.traits import IMAGECODECS, IMAGECODECS_LIBRARY, Goal
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec, parse_shape, to_little_endian

_WORTH_A_CALL = 512
"""Cells in a slice. From there on, adding slice after slice beats NumPy's running sum."""


class AxisDelta(
    ArrayArrayCodec,
    codec_name="axisdelta",
    stored_as="imagecodecs_delta",
    format_2_id="imagecodecs_delta",
    readers=IMAGECODECS,
    output="entangled",
):
    """Stores the differences between neighbours along an axis. Stored as `imagecodecs_delta`.

    Always exact: integers wrap around, and floats count as the integers with their bits. One for each axis of
    a smooth field leaves little for the compressor. It needs no library.

    Attributes:
        axis: The axis of the chunk.
        shape: The chunk's shape, which only format 2 stores. Inferred by default.
        dtype: Likewise its dtype.
    """

    axis: int = -1
    _: KW_ONLY
    shape: tuple[int, ...] | None = None
    dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        params.check_integer(self, "axis", -64, 63)
        params.check_dtype(self, "dtype", "iuf", "an integer or float dtype")
        if self.shape is not None:
            params.set_fields(self, shape=parse_shape(self.shape))
        if self.dtype is not None:
            self.declare(input_dtype=np.dtype(self.dtype))

    @classmethod
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        params.parse_numbers(config, "axis", "dist")
        if config.get("dist") in (1, None):  # imagecodecs has no other
            config.pop("dist", None)

    @classmethod
    def load_libraries(cls) -> None:
        _native_running_sum()

    def stored_config(self, zarr_format: int) -> dict[str, Any]:
        config = {name: value for name, value in super().stored_config(2).items() if value is not None}
        if zarr_format == 2 and len(config) < 3:
            raise ConfigError(
                "format 2 stores the shape and dtype of a chunk with AxisDelta: use cj.create_array, or give "
                "zarr_kwargs like= and chunks=",
                codec=self._display_name,
            )
        return config | {"dist": 1}

    def for_format(self, zarr_format: int, spec: ArraySpec | None = None) -> Self:
        if zarr_format == 3 or spec is None:
            return (
                self if self.shape is None and self.dtype is None else replace(self, shape=None, dtype=None)
            )
        if self.shape is not None and spec.size in (0, math.prod(self.shape)):
            return replace(self, dtype=spec.dtype)
        return replace(self, shape=spec.shape if spec.size else None, dtype=spec.dtype)

    @classmethod
    def refinements(cls, goal: Goal) -> Iterator[Self]:
        if goal.spec.dtype.kind in "iuf":  # counted from the end, so that they suit a slice of the array too
            shape = goal.spec.shape
            yield from (cls(axis) for axis in range(-len(shape), 0) if shape[axis] > 1)

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.kind not in "iuf" or spec.dtype.itemsize > 8:
            message = f"AxisDelta needs integers or floats, not {spec.dtype}: leave it out"
            raise ConfigError(message, codec=self._display_name)
        if self.dtype is not None and to_little_endian(np.dtype(self.dtype)) != to_little_endian(spec.dtype):
            message = f"AxisDelta has dtype={self.dtype!r}, but the data is {spec.dtype}: leave dtype out"
            raise ConfigError(message, codec=self._display_name)
        self._axis_of(self.shape or spec.shape or (1,))

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if not spec.shape:
            raise ConfigError(
                "imagecodecs reads no AxisDelta of a scalar: leave it out", codec=self._display_name
            )

    def adapted_to(self, spec: ArraySpec) -> Self | None:
        return self if spec.shape else None

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.shape, spec.dtype)

    def decode_unaided(self, data: Any) -> Any:
        if self.shape is None or self.dtype is None:
            return None
        return self._decode_with_spec(data, ArraySpec(self.shape, self.dtype))

    def _axis_of(self, shape: tuple[int, ...]) -> int:
        if not -len(shape) <= self.axis < len(shape):
            message = f"AxisDelta axis must be from {-len(shape)} to {len(shape) - 1} here, not {self.axis}"
            raise ConfigError(message, codec=self._display_name)
        return self.axis % len(shape)

    def _as_slices(self, data: Array) -> Array:
        """Return unsigned integers in three dimensions, with the axis in the middle."""
        shape = self.shape or data.shape or (1,)
        if math.prod(shape) != data.size:
            message = (
                f"AxisDelta has shape={shape}, not {data.shape}: for other chunks, call zarr_kwargs again"
            )
            raise ConfigError(message, codec=self._display_name)
        axis, native = self._axis_of(shape), np.ascontiguousarray(data, data.dtype.newbyteorder("="))
        lengths = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        return native.view(f"u{data.itemsize}").reshape(lengths)

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        values = self._as_slices(data)
        steps, width = np.empty_like(values), values.shape[2]
        if values.size:  # one pass over all memory, and then the first slices are put right
            np.subtract(values.ravel()[width:], values.ravel()[:-width], out=steps.ravel()[width:])
            steps[:, 0] = values[:, 0]
        return steps.view(data.dtype.newbyteorder("=")).reshape(data.shape)

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        steps = self._as_slices(data)
        if out is None or not (out.dtype.isnative and out.flags.c_contiguous):
            out = np.empty(spec.shape, spec.dtype.newbyteorder("="))
        values, (rows, _, width) = np.ndarray(steps.shape, steps.dtype, out), steps.shape
        running_sum = _native_running_sum() if steps.size else None
        if rows * width >= _WORTH_A_CALL * (8 if running_sum else 1) and width >= 32:
            total = np.zeros((rows, width), steps.dtype)
            for step, value in zip(steps.swapaxes(0, 1), values.swapaxes(0, 1), strict=True):
                value[...] = np.add(total, step, out=total)
        elif running_sum is not None:
            running_sum(steps, axis=1, out=values)
        else:
            np.add.accumulate(steps, axis=1, dtype=steps.dtype, out=values)
        return out


@cache
def _native_running_sum() -> Any:
    """imagecodecs' is several times as fast as NumPy's, so it serves if it happens to be installed."""
    with suppress(ImportError):
        if (imagecodecs := import_library(IMAGECODECS_LIBRARY)).DELTA.available:
            return imagecodecs.delta_decode
    return None
