"""Converts between zarr's buffers and chunk specs and codecjar's bytes, NumPy arrays and `ArraySpec`.

zarr also has a class named `ArraySpec`, which codecjar calls `ZarrSpec`. Besides the shape, dtype and fill
value of a chunk, it holds the array's run-time configuration and a buffer prototype.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from zarr.abc.buffer import Buffer, BufferPrototype, NDBuffer
from zarr.buffer import cpu, default_buffer_prototype
from zarr.core.array_spec import ArrayConfig
from zarr.core.array_spec import ArraySpec as ZarrSpec
from zarr.dtype import VariableLengthBytes, parse_dtype

from codecjar._zarr_compat.arrays import ZarrMetadata
from codecjar._zarr_compat.ml_types import as_ml_type
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec, BytesLike, Shape, to_little_endian

if TYPE_CHECKING:
    from zarr.core.dtype.wrapper import TBaseDType, TBaseScalar, ZDType

CPU_BUFFER_PROTOTYPE = cpu.buffer_prototype
MISREAD_TRANSPOSE_MESSAGE = (
    "zarr without codecjar would misread a transpose after a filter such as Delta: put the transpose first"
)


def to_buffer(data: BytesLike) -> Buffer:
    """Wrap bytes as a zarr buffer, without a copy."""
    return cpu.Buffer(np.frombuffer(data, np.uint8))


def from_buffer(buffer: Buffer) -> memoryview:
    """Return the bytes of a zarr buffer, without a copy if they are contiguous in main memory."""
    return np.ascontiguousarray(buffer.as_numpy_array()).data


def to_nd_buffer(array: Array) -> NDBuffer:
    return cpu.NDBuffer.from_numpy_array(array)


def is_cpu_prototype(prototype: BufferPrototype | None = None) -> bool:
    """Say whether a buffer prototype, by default the configured prototype, is zarr's default for NumPy."""
    return bool((prototype or default_buffer_prototype()) == cpu.buffer_prototype)


class _UntransposableBuffer(cpu.NDBuffer):
    """A buffer that raises `ConfigError` when it is asked to reorder its axes."""

    def transpose(self, axes: Any) -> "_UntransposableBuffer":
        if list(axes) != sorted(axes):
            raise ConfigError(MISREAD_TRANSPOSE_MESSAGE)
        return super().transpose(axes)


def forbid_transpose(buffer: NDBuffer) -> NDBuffer:
    """Wrap a filter's output, so that a `TransposeCodec` after the filter raises `ConfigError`.

    This is for filters that zarr without codecjar decodes in memory order, such as `Delta`. A transpose
    after one of those would scramble the values.

    zarr does not tell a codec which codecs follow it. But `TransposeCodec` calls the `transpose` method of
    the buffer that it gets, so the buffer can object.
    """
    return _UntransposableBuffer(buffer.as_ndarray_like()) if type(buffer) is cpu.NDBuffer else buffer


def from_zarr_spec(spec: ZarrSpec) -> ArraySpec:
    """Convert zarr's spec to an `ArraySpec`, with a little-endian dtype."""
    dtype = to_little_endian(spec.dtype.to_native_dtype())
    try:
        return ArraySpec(spec.shape, dtype, spec.fill_value)
    except ConfigError:  # zarr's filters change the dtype but not the fill value, which may no longer fit.
        return ArraySpec(spec.shape, dtype)


class _ConfigWithContext(ArrayConfig):
    """An array configuration that also carries a value from one of codecjar's codecs to the next.

    zarr's codecs build a new spec for their output but reuse the configuration, so the value survives them.
    """

    context: object = None


def get_attached_context(spec: ZarrSpec) -> object:
    """Return what `attach_context` put on this spec, or on a spec that it was derived from, or `None`."""
    return spec.config.context if isinstance(spec.config, _ConfigWithContext) else None


def attach_context(like: ZarrSpec, encoded: ArraySpec, context: object) -> ZarrSpec:
    """Return zarr's spec for a filter's output, with `context` attached for the next of codecjar's codecs.

    `context` is the `CodecContext` that validation has worked out for that next codec.

    The result has the shape and dtype of `encoded`, and everything else from `like`, the spec of the filter's
    input. That includes the fill value, which zarr's wrappers of numcodecs filters leave unchanged too. A
    sharding codec that follows omits the chunks that equal this value, and it must omit the same chunks as it
    would without codecjar.
    """
    has_same_dtype = to_little_endian(like.dtype.to_native_dtype()) == encoded.dtype
    # zarr's class is frozen and its fields depend on the version, so copy them all without its constructor.
    config = object.__new__(_ConfigWithContext)
    vars(config).update(vars(like.config), context=context)
    dtype = like.dtype if has_same_dtype else _to_zarr_dtype(encoded.dtype)
    return ZarrSpec(encoded.shape, dtype, like.fill_value, config, like.prototype)


def to_zarr_spec(spec: ArraySpec, like: ZarrSpec | None = None) -> ZarrSpec:
    """Convert an `ArraySpec` to zarr's spec.

    `like` supplies the configuration. It also supplies the data type, if that matches `spec.dtype` in
    everything but byte order.
    """
    if like is not None and to_little_endian(like.dtype.to_native_dtype()) == to_little_endian(spec.dtype):
        dtype = like.dtype
    else:
        dtype = _to_zarr_dtype(spec.dtype)
    fill_value = dtype.default_scalar() if spec.fill_value is None else spec.fill_value
    config = like.config if like else ArrayConfig("C", write_empty_chunks=False)
    return ZarrSpec(spec.shape, dtype, fill_value, config, cpu.buffer_prototype)


def chunk_spec(metadata: ZarrMetadata, config: ArrayConfig | None, shape: Shape) -> ZarrSpec:
    """Return the spec that zarr would pass to a pipeline for a chunk of an array with this metadata."""
    config = config or ArrayConfig("C", write_empty_chunks=False)
    if metadata.zarr_format == 2:
        config = replace(config, order=metadata.order)
    return ZarrSpec(shape, metadata.dtype, metadata.fill_value, config, cpu.buffer_prototype)


def _to_zarr_dtype(dtype: np.dtype) -> "ZDType[TBaseDType, TBaseScalar]":
    try:
        if dtype.kind == "O":  # zarr won't guess what an object array holds. In codecjar, it holds bytes.
            return VariableLengthBytes()
        return as_ml_type(dtype) or parse_dtype(dtype, zarr_format=3)
    except ValueError as error:
        raise ConfigError(f"zarr has no data type for {dtype}: convert the array first") from error
