"""zarr's buffers and specs, to and from ours."""

from dataclasses import replace
from typing import Any

import numpy as np
from zarr.abc.buffer import Buffer, NDBuffer
from zarr.buffer import cpu, default_buffer_prototype
from zarr.core.array_spec import ArrayConfig
from zarr.core.array_spec import ArraySpec as ZarrSpec
from zarr.dtype import VariableLengthBytes, parse_dtype

from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec, BytesLike, to_little_endian

CPU_BUFFER_PROTOTYPE = cpu.buffer_prototype
MISREAD_TRANSPOSE_MESSAGE = (
    "stock zarr would misread a transpose after a filter such as Delta: put the transpose first"
)


def to_buffer(data: BytesLike) -> Buffer:
    return cpu.Buffer(np.frombuffer(data, np.uint8))


def from_buffer(buffer: Buffer) -> memoryview:
    return np.ascontiguousarray(buffer.as_numpy_array()).data


def to_nd_buffer(array: Array) -> NDBuffer:
    return cpu.NDBuffer.from_numpy_array(array)


def is_cpu_prototype(prototype: Any = None) -> bool:
    """Say whether a buffer prototype, by default the configured one, is zarr's plain NumPy one."""
    return bool((prototype or default_buffer_prototype()) == cpu.buffer_prototype)


class _Untransposable(cpu.NDBuffer):
    def transpose(self, axes: Any) -> Any:
        if list(axes) != sorted(axes):
            raise ConfigError(MISREAD_TRANSPOSE_MESSAGE)
        return super().transpose(axes)


def forbid_transpose(buffer: NDBuffer) -> NDBuffer:
    """Return a filter's output so that a `TransposeCodec` after it raises.

    zarr shows no codec the ones that follow it, but its transpose calls this buffer's method.
    """
    return _Untransposable(buffer.as_ndarray_like()) if type(buffer) is cpu.NDBuffer else buffer


def from_zarr_spec(spec: ZarrSpec) -> ArraySpec:
    dtype = to_little_endian(spec.dtype.to_native_dtype())
    try:
        return ArraySpec(spec.shape, dtype, spec.fill_value)
    except ConfigError:  # zarr's filters change the dtype and leave the fill value behind
        return ArraySpec(spec.shape, dtype)


class _CarryingConfig(ArrayConfig):
    """zarr's codecs build new specs but pass the configuration on, so it can carry a value past them."""

    carried: object = None


def get_attached_context(spec: ZarrSpec) -> object:
    """Return the value that `attach_context` put on this spec or on one before it, or `None`."""
    return spec.config.carried if isinstance(spec.config, _CarryingConfig) else None


def attach_context(like: ZarrSpec, values: ArraySpec, carried: object) -> ZarrSpec:
    """Return `like` with the shape and dtype of `values`, and with a value for the next codec of ours.

    zarr's own field keeps the original fill value, as after its wrappers: a shard that follows leaves out
    chunks by that value, and must do so in the same way for a reader without codecjar.
    """
    same = to_little_endian(like.dtype.to_native_dtype()) == values.dtype
    config = object.__new__(_CarryingConfig)
    vars(config).update(vars(like.config), carried=carried)
    dtype = like.dtype if same else _zarr_dtype(values.dtype)
    return ZarrSpec(values.shape, dtype, like.fill_value, config, like.prototype)


def to_zarr_spec(spec: ArraySpec, like: ZarrSpec | None = None) -> ZarrSpec:
    """Return zarr's spec for ours. `like` supplies the configuration, and its data type if that fits."""
    same = like is not None and to_little_endian(like.dtype.to_native_dtype()) == to_little_endian(spec.dtype)
    dtype = like.dtype if like and same else _zarr_dtype(spec.dtype)
    fill = dtype.default_scalar() if spec.fill_value is None else spec.fill_value
    config = like.config if like else ArrayConfig("C", write_empty_chunks=False)
    return ZarrSpec(spec.shape, dtype, fill, config, cpu.buffer_prototype)


def chunk_spec(metadata: Any, config: Any, shape: tuple[int, ...]) -> ZarrSpec:
    """Return the spec that zarr passes to a pipeline for a chunk of this array."""
    config = config or ArrayConfig("C", write_empty_chunks=False)
    if metadata.zarr_format == 2:
        config = replace(config, order=metadata.order)
    return ZarrSpec(shape, metadata.dtype, metadata.fill_value, config, cpu.buffer_prototype)


def _zarr_dtype(dtype: np.dtype) -> Any:
    try:
        return VariableLengthBytes() if dtype.kind == "O" else parse_dtype(dtype, zarr_format=3)
    except ValueError as error:
        raise ConfigError(f"zarr has no data type for {dtype}: convert the array first") from error
