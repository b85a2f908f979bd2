"""The only importer of zarr's private modules, and the home of every difference between its versions."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numcodecs.errors
import numpy as np
import zarr.errors
import zarr.registry
from zarr.abc.codec import ArrayArrayCodec
from zarr.codecs import BytesCodec, ShardingCodec
from zarr.codecs._v2 import V2Codec
from zarr.core.array_spec import ArrayConfig
from zarr.core.array_spec import ArraySpec as ZarrSpec
from zarr.core.buffer import Buffer, NDBuffer, cpu
from zarr.core.metadata import ArrayV3Metadata
from zarr.dtype import Int8, Int16, VariableLengthBytes, parse_dtype

from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec, Bytes, little_endian

__all__ = ["Buffer", "NDBuffer", "V2Codec", "ZarrSpec"]

PICKLE_REFUSALS: tuple[type[Exception], ...] = tuple(
    getattr(module, name)
    for module, name in ((zarr.errors, "PickleCodecDisabledError"), (numcodecs.errors, "UnsafeDecodeError"))
    if hasattr(module, name)
)


def to_buffer(data: Bytes) -> Buffer:
    return cpu.Buffer(np.frombuffer(data, np.uint8))


def from_buffer(buffer: Buffer) -> memoryview:
    return np.ascontiguousarray(buffer.as_numpy_array()).data


def to_nd_buffer(array: Array) -> NDBuffer:
    return cpu.NDBuffer.from_numpy_array(array)


class _AnnotatedSpec(ZarrSpec):
    """zarr's spec with notes for the next codec of ours. zarr's codecs drop the notes if they change it."""

    values: ArraySpec | None = None
    stream: ArraySpec | None = None
    bound: int = 0


def from_zarr_spec(spec: ZarrSpec) -> ArraySpec:
    if isinstance(spec, _AnnotatedSpec) and spec.values is not None:
        return spec.values
    dtype = little_endian(spec.dtype.to_native_dtype())
    try:
        return ArraySpec(spec.shape, dtype, spec.fill_value)
    except ConfigError:  # zarr's filters change the dtype and leave the fill value behind
        return ArraySpec(spec.shape, dtype)


def stream_spec(spec: ZarrSpec) -> ArraySpec | None:
    """Describe the bytes at this point, if a codec of ours has made them more than the array's elements."""
    return spec.stream if isinstance(spec, _AnnotatedSpec) else None


def stream_bound(spec: ZarrSpec) -> int:
    """Return the most bytes that a serializer of ours before this point may have made, or 0."""
    return spec.bound if isinstance(spec, _AnnotatedSpec) else 0


def annotate_spec(
    like: ZarrSpec, values: ArraySpec, stream: ArraySpec | None = None, bound: int = 0
) -> ZarrSpec:
    """Return `like` as it is after a codec of ours.

    zarr's own field keeps the original fill value, as after its wrappers: a shard that follows leaves out
    chunks by that value, and must do so in the same way for a reader without codecjar.
    """
    same = little_endian(like.dtype.to_native_dtype()) == values.dtype
    dtype = like.dtype if same else _zarr_dtype(values.dtype)
    result = _AnnotatedSpec(values.shape, dtype, like.fill_value, like.config, like.prototype)
    vars(result).update(values=values, stream=stream, bound=bound or stream_bound(like))
    return result


def to_zarr_spec(spec: ArraySpec, like: ZarrSpec | None = None) -> ZarrSpec:
    """Return zarr's spec for ours. `like` supplies the configuration, and its data type if that fits."""
    same = like is not None and little_endian(like.dtype.to_native_dtype()) == little_endian(spec.dtype)
    dtype = like.dtype if like and same else _zarr_dtype(spec.dtype)
    fill = dtype.default_scalar() if spec.fill_value is None else spec.fill_value
    config = like.config if like else ArrayConfig("C", write_empty_chunks=False)
    return ZarrSpec(spec.shape, dtype, fill, config, cpu.buffer_prototype)


def _zarr_dtype(dtype: np.dtype[Any]) -> Any:
    try:
        return VariableLengthBytes() if dtype.kind == "O" else parse_dtype(dtype, zarr_format=3)
    except ValueError as error:
        raise ConfigError(f"zarr has no data type for {dtype}: convert the array first") from error


def regular_chunk_shape(chunk_grid: Any) -> tuple[int, ...] | None:
    """Return the shape of every chunk, or `None` for a rectilinear grid."""
    shape: tuple[int, ...] | None = getattr(chunk_grid, "chunk_shape", None)
    return shape


def enum_text(value: Any) -> Any:
    """Older zarr keeps options such as `endian` as enums, newer zarr as strings."""
    return getattr(value, "value", value)


def unset_blosc_options(codec: Any) -> set[str]:
    """Name the options of zarr's `BloscCodec` that hold placeholders until it meets an array."""
    return set(getattr(codec, "_tunable_attrs", ()))


def zarr_codec_paths(name: str) -> set[str]:
    """Return the import paths of the classes that zarr knows under a stored name, without loading any."""
    module = vars(zarr.registry)
    registry = (module.get("_codec_registries") or module["__codec_registries"]).get(name)
    if registry is None:
        return set()
    return {*registry, *(entry.value.replace(":", ".") for entry in registry.lazy_load_list)}


@contextmanager
def quiet_wrappers() -> Iterator[None]:
    """zarr 3.1.6 warns whenever it builds a `numcodecs.*` wrapper, even one that we are about to replace."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Numcodecs codecs are not in the Zarr version 3")
        yield


@cache
def evolve_sees_filters() -> bool:
    """Find out whether `evolve_from_array_spec` gets the dtype that the filters before it produce."""
    seen: list[Any] = []

    @dataclass(frozen=True)
    class Widen(ArrayArrayCodec):
        def evolve_from_array_spec(self, array_spec: ZarrSpec) -> Any:
            seen.append(array_spec.dtype)
            return self

        def resolve_metadata(self, chunk_spec: ZarrSpec) -> ZarrSpec:
            return replace(chunk_spec, dtype=Int16())

        def compute_encoded_size(self, input_byte_length: int, chunk_spec: ZarrSpec) -> int:
            return 2 * input_byte_length

    plain: list[Any] = [Widen(), Widen(), BytesCodec()]
    for codecs in (plain, [ShardingCodec(chunk_shape=(1,), codecs=plain)]):
        seen.clear()
        with suppress(ValueError):
            ArrayV3Metadata(
                shape=(1,),
                data_type=Int8(),
                chunk_grid={"name": "regular", "configuration": {"chunk_shape": (1,)}},
                chunk_key_encoding={"name": "default"},
                fill_value=0,
                codecs=codecs,
                attributes=None,
                dimension_names=None,
            )
        if Int16() not in seen:
            return False
    return True
