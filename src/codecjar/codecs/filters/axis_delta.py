"""`AxisDelta`: stores each value's difference from its neighbour along one axis."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import KW_ONLY, replace
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from codecjar._libraries import import_library
from codecjar._types import JSONObject
from codecjar.codecs.roles import ArrayArrayCodec
from codecjar.core import params
from codecjar.core.traits import IMAGECODECS, IMAGECODECS_LIBRARY, Goal
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec, BytesLike, parse_shape, to_little_endian

# Decoding can add up one slice after another in a Python loop. That beats a running sum along the axis once a
# slice has this many elements, in contiguous runs of at least `_MIN_LOOP_WIDTH`.
_MIN_LOOP_ELEMENTS = 512
_MIN_LOOP_ELEMENTS_WITH_IMAGECODECS = 8 * _MIN_LOOP_ELEMENTS
_MIN_LOOP_WIDTH = 32


class AxisDelta(
    ArrayArrayCodec,
    codec_name="axisdelta",
    stored_as="imagecodecs_delta",
    format_2_id="imagecodecs_delta",
    readers=IMAGECODECS,
    output="entangled",
):
    """Stores the differences between neighbours along one axis of a chunk.

    Use one for each axis along which the data is smooth, before a compressor or `PCodec`. It is always
    lossless: integers wrap around, and floats are treated as the integers that have the same bits.

    It is stored as `imagecodecs_delta`, which zarr-python reads with imagecodecs. codecjar needs no library.

    Attributes:
        axis: The axis of the chunk. A negative axis counts from the end.
        shape: The chunk's shape, which only format 2 stores. By default it is inferred.
        dtype: The chunk's dtype, which only format 2 stores. By default it is inferred.

    Raises:
        ConfigError: The data is neither integer nor float, lacks `axis`, or does not match `shape` or
            `dtype`.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> values = np.array([[10, 50], [11, 52]], "uint8")
        >>> list(cj.Pipeline([cj.AxisDelta(axis=0)]).encode(values))
        [10, 50, 1, 2]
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
    def normalise_stored_config(cls, config: JSONObject) -> None:
        params.parse_numbers(config, "axis", "dist")
        if config.get("dist") in (1, None):  # the distance between neighbours: imagecodecs supports only 1
            config.pop("dist", None)

    @classmethod
    def load_libraries(cls) -> None:
        _native_running_sum()

    def stored_config(self, zarr_format: int) -> JSONObject:
        config = {name: value for name, value in super().stored_config(2).items() if value is not None}
        if zarr_format == 2 and len(config) < 3:  # it needs all of axis, shape and dtype
            raise ConfigError(
                "format 2 stores the shape and dtype of a chunk with AxisDelta: use cj.create_array, or give "
                "zarr_kwargs like= and chunks=",
                codec=self._display_name,
            )
        return config | {"dist": 1}

    def for_format(self, zarr_format: int, spec: ArraySpec | None = None) -> Self:
        if zarr_format == 3 or spec is None:
            if self.shape is None and self.dtype is None:
                return self
            return replace(self, shape=None, dtype=None)
        # A spec of size 0 means that the chunk's shape is unknown.
        if self.shape is not None and spec.size in (0, math.prod(self.shape)):
            return replace(self, dtype=spec.dtype)
        return replace(self, shape=spec.shape if spec.size else None, dtype=spec.dtype)

    @classmethod
    def refinements(cls, goal: Goal) -> Iterator[Self]:
        if goal.spec.dtype.kind in "iuf":
            # The axes count from the end, so that the codecs also suit a slice of the array.
            shape = goal.spec.shape
            yield from (cls(axis) for axis in range(-len(shape), 0) if shape[axis] > 1)

    def check_spec(self, spec: ArraySpec) -> None:
        if spec.dtype.kind not in "iuf" or spec.dtype.itemsize > 8:
            message = f"AxisDelta needs integers or floats, not {spec.dtype}: leave it out"
            raise ConfigError(message, codec=self._display_name)
        if self.dtype is not None and to_little_endian(np.dtype(self.dtype)) != to_little_endian(spec.dtype):
            message = f"AxisDelta has dtype={self.dtype!r}, but the data is {spec.dtype}: leave dtype out"
            raise ConfigError(message, codec=self._display_name)
        self._normalise_axis(self.shape or spec.shape or (1,))

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if not spec.shape:
            raise ConfigError(
                "imagecodecs cannot read AxisDelta on a scalar (a 0-d array): leave it out",
                codec=self._display_name,
            )

    def adapted_to(self, spec: ArraySpec) -> Self | None:
        return self if spec.shape else None

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.shape, spec.dtype)

    def decode_unaided(self, data: BytesLike) -> Array | None:
        if self.shape is None or self.dtype is None:
            return None
        decoded: Array = self._decode_with_spec(data, ArraySpec(self.shape, self.dtype))
        return decoded

    def _normalise_axis(self, shape: tuple[int, ...]) -> int:
        """Return `axis` as a non-negative index into `shape`, or raise `ConfigError`."""
        if not -len(shape) <= self.axis < len(shape):
            message = f"AxisDelta axis must be from {-len(shape)} to {len(shape) - 1} here, not {self.axis}"
            raise ConfigError(message, codec=self._display_name)
        return self.axis % len(shape)

    def _as_slices(self, data: Array) -> Array:
        """Return the data's bits as unsigned integers of shape (leading axes, `axis`, trailing axes)."""
        shape = self.shape or data.shape or (1,)
        if math.prod(shape) != data.size:
            message = (
                f"AxisDelta has shape={shape}, not {data.shape}: for other chunks, call zarr_kwargs again"
            )
            raise ConfigError(message, codec=self._display_name)
        axis = self._normalise_axis(shape)
        native = np.ascontiguousarray(data, data.dtype.newbyteorder("="))
        lengths = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        return native.view(f"u{data.itemsize}").reshape(lengths)

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        values = self._as_slices(data)
        deltas = np.empty_like(values)
        width = values.shape[2]
        if values.size:
            # Subtract in one flat pass. Then overwrite the first slice along the axis, which has no
            # neighbour.
            np.subtract(values.ravel()[width:], values.ravel()[:-width], out=deltas.ravel()[width:])
            deltas[:, 0] = values[:, 0]
        return deltas.view(data.dtype.newbyteorder("=")).reshape(data.shape)

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        deltas = self._as_slices(data)
        if out is None or not (out.dtype.isnative and out.flags.c_contiguous):
            out = np.empty(spec.shape, spec.dtype.newbyteorder("="))
        values = np.ndarray(deltas.shape, deltas.dtype, out)
        rows, _, width = deltas.shape
        running_sum = _native_running_sum() if deltas.size else None
        min_elements = _MIN_LOOP_ELEMENTS_WITH_IMAGECODECS if running_sum else _MIN_LOOP_ELEMENTS
        if rows * width >= min_elements and width >= _MIN_LOOP_WIDTH:
            total = np.zeros((rows, width), deltas.dtype)
            for delta, value in zip(deltas.swapaxes(0, 1), values.swapaxes(0, 1), strict=True):
                value[...] = np.add(total, delta, out=total)
        elif running_sum is not None:
            running_sum(deltas, axis=1, out=values)
        else:
            np.add.accumulate(deltas, axis=1, dtype=deltas.dtype, out=values)
        return out


@cache
def _native_running_sum() -> Callable[..., Array] | None:
    """Return imagecodecs' running sum, which is several times as fast as NumPy's, if it is installed."""
    with suppress(ImportError):
        imagecodecs = import_library(IMAGECODECS_LIBRARY)
        if imagecodecs.DELTA.available:
            delta_decode: Callable[..., Array] = imagecodecs.delta_decode
            return delta_decode
    return None
