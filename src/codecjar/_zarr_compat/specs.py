"""zarr's buffers and specs, to and from ours."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
from zarr.codecs import TransposeCodec
from zarr.core.array_spec import ArrayConfig
from zarr.core.array_spec import ArraySpec as ZarrSpec
from zarr.core.buffer import Buffer, NDBuffer, cpu, default_buffer_prototype
from zarr.dtype import VariableLengthBytes, parse_dtype

from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec, Bytes, derive, little_endian, notes_of


def to_buffer(data: Bytes) -> Buffer:
    return cpu.Buffer(np.frombuffer(data, np.uint8))


def from_buffer(buffer: Buffer) -> memoryview:
    return np.ascontiguousarray(buffer.as_numpy_array()).data


def to_nd_buffer(array: Array) -> NDBuffer:
    return cpu.NDBuffer.from_numpy_array(array)


def in_main_memory(prototype: Any = None) -> bool:
    """Say whether a buffer prototype, by default the configured one, is zarr's plain NumPy one."""
    return bool((prototype or default_buffer_prototype()) == cpu.buffer_prototype)


class _AnnotatedConfig(ArrayConfig):
    """Carries notes to the next codec of ours. The configuration is what every codec of zarr's passes on."""

    values: ArraySpec | None = None
    zarr_fill: Any = None
    stream: ArraySpec | None = None
    bound: int = 0


class _FlattenedSpec(ZarrSpec):
    """The spec after a filter that stock zarr would misread if a transpose followed."""

    @property
    def ndim(self) -> int:
        # zarr shows no codec the ones after it. But a transpose asks for this, and that gives it away.
        check_not_transposed(sys._getframe(1).f_locals.get("self"))
        return len(self.shape)


def check_not_transposed(codec: Any) -> None:
    if isinstance(codec, TransposeCodec) and list(codec.order) != sorted(codec.order):
        raise ConfigError(
            "stock zarr would misread a transpose after Delta or FixedScaleOffset: put it first"
        )


def from_zarr_spec(spec: ZarrSpec) -> ArraySpec:
    dtype, fill = little_endian(spec.dtype.to_native_dtype()), spec.fill_value
    noted = getattr(spec.config, "values", None) or ArraySpec((), dtype)
    if noted.dtype == dtype and getattr(spec.config, "zarr_fill", None) is fill:
        fill = noted.fill_value
    try:
        return derive(noted, spec.shape, dtype, fill)
    except ConfigError:  # zarr's filters change the dtype and leave the fill value behind
        return derive(noted, spec.shape, dtype, None)


def stream_spec(spec: ZarrSpec) -> ArraySpec | None:
    """Describe the bytes at this point, if a codec of ours has made them more than the array's elements."""
    return getattr(spec.config, "stream", None)


def stream_bound(spec: ZarrSpec) -> int:
    """Return the most bytes that a serializer of ours before this point may have made, or 0."""
    return getattr(spec.config, "bound", 0)


def annotate_spec(
    like: ZarrSpec, values: ArraySpec, stream: ArraySpec | None = None, bound: int = 0
) -> ZarrSpec:
    """Return `like` as it is after a codec of ours.

    zarr's own field keeps the original fill value, as after its wrappers: a shard that follows leaves out
    chunks by that value, and must do so in the same way for a reader without codecjar.
    """
    same = little_endian(like.dtype.to_native_dtype()) == values.dtype
    config = object.__new__(_AnnotatedConfig)
    vars(config).update(vars(like.config), values=values, zarr_fill=like.fill_value)
    vars(config).update(stream=stream, bound=bound or stream_bound(like))
    kind = _FlattenedSpec if notes_of(values).flattened else ZarrSpec
    dtype = like.dtype if same else _zarr_dtype(values.dtype)
    return kind(values.shape, dtype, like.fill_value, config, like.prototype)


def to_zarr_spec(spec: ArraySpec, like: ZarrSpec | None = None) -> ZarrSpec:
    """Return zarr's spec for ours. `like` supplies the configuration, and its data type if that fits."""
    same = like is not None and little_endian(like.dtype.to_native_dtype()) == little_endian(spec.dtype)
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


def _zarr_dtype(dtype: np.dtype[Any]) -> Any:
    try:
        return VariableLengthBytes() if dtype.kind == "O" else parse_dtype(dtype, zarr_format=3)
    except ValueError as error:
        raise ConfigError(f"zarr has no data type for {dtype}: convert the array first") from error
