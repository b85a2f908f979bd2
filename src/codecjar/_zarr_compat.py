"""The only importer of zarr's private modules, and the home of every difference between its versions."""

import base64
import json
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, cast

import numcodecs.errors
import numpy as np
import zarr.dtype
import zarr.errors
import zarr.registry
from zarr.abc.codec import ArrayArrayCodec
from zarr.codecs import BytesCodec, ShardingCodec, TransposeCodec
from zarr.codecs._v2 import V2Codec
from zarr.core.array_spec import ArrayConfig
from zarr.core.array_spec import ArraySpec as ZarrSpec
from zarr.core.buffer import Buffer, NDBuffer, cpu, default_buffer_prototype
from zarr.core.codec_pipeline import BatchedCodecPipeline
from zarr.core.dtype import get_data_type_from_json
from zarr.core.group import GroupMetadata
from zarr.core.indexing import check_fields
from zarr.core.metadata import ArrayV2Metadata, ArrayV3Metadata
from zarr.core.sync import sync
from zarr.dtype import Int8, Int16, VariableLengthBytes, parse_dtype
from zarr.storage import WrapperStore
from zarr.storage._common import make_store_path

from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec, Bytes, derive, little_endian, notes_of

__all__ = [
    "BatchedCodecPipeline",
    "Buffer",
    "NDBuffer",
    "V2Codec",
    "ZarrSpec",
    "check_fields",
    "make_store_path",
    "sync",
]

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
def ignoring(category: type[Warning], message: str = "") -> Iterator[None]:
    """Like `warnings.catch_warnings`, which threads cannot share: they would restore each other's filters."""
    entry, filters = ("ignore", re.compile(message), category, None, 0), cast(list[Any], warnings.filters)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(entry)


def quiet_wrappers() -> AbstractContextManager[None]:
    """zarr 3.1.6 warns whenever it builds a `numcodecs.*` wrapper, even one that we are about to replace."""
    return ignoring(UserWarning, "Numcodecs codecs are not in the Zarr version 3")


def quiet_data_types() -> AbstractContextManager[None]:
    """zarr warns of a data type without a specification whenever it spells one, not just when storing."""
    return ignoring(zarr.errors.UnstableSpecificationWarning)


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


def with_inner_codecs(shard: Any, codecs: Any) -> Any:
    return replace(shard, codecs=tuple(codecs))


def shard_write_order(shard: Any) -> str:
    return str(getattr(shard, "subchunk_write_order", "morton"))


def chunk_spec(metadata: Any, config: Any, shape: tuple[int, ...]) -> ZarrSpec:
    """Return the spec that zarr passes to a pipeline for a chunk of this array."""
    config = config or ArrayConfig("C", write_empty_chunks=False)
    if metadata.zarr_format == 2:
        config = replace(config, order=metadata.order)
    return ZarrSpec(shape, metadata.dtype, metadata.fill_value, config, cpu.buffer_prototype)


def stored_chunk_shape(metadata: Any) -> tuple[int, ...] | None:
    """Return the shape of what one key holds: a shard or a chunk. `None` on a rectilinear grid."""
    return tuple(metadata.chunks) if metadata.zarr_format == 2 else regular_chunk_shape(metadata.chunk_grid)


def stored_codecs(metadata: Any) -> tuple[Any, ...]:
    if metadata.zarr_format == 2:
        return (V2Codec(filters=metadata.filters, compressor=metadata.compressor),)
    return tuple(metadata.codecs)


def needs_repair(metadata: Any) -> bool:
    """Say whether zarr read faulty metadata that it wants to correct in the store before any write."""
    return getattr(metadata, "_stored_document", None) is not None


def fills_missing_chunks(config: Any) -> bool:
    return bool(getattr(config, "read_missing_chunks", True))


def in_main_memory(prototype: Any = None) -> bool:
    """Say whether a buffer prototype, by default the configured one, is zarr's plain NumPy one."""
    return bool((prototype or default_buffer_prototype()) == cpu.buffer_prototype)


def memory_of(store: Any) -> Any:
    """Return the mapping behind a `MemoryStore`."""
    return getattr(store, "_store_dict", None)


def is_open(store: Any) -> bool:
    return bool(store._is_open)


def array_document(metadata: Any) -> dict[str, Any]:
    """Return an array's metadata as the JSON values that zarr would store, attributes included."""
    with quiet_data_types():
        files = metadata.to_buffer_dict(cpu.buffer_prototype)
    documents = {name: json.loads(buffer.to_bytes()) for name, buffer in files.items()}
    document: dict[str, Any] = documents.get("zarr.json") or {
        **documents[".zarray"],
        "attributes": documents[".zattrs"],
    }
    return document


def array_metadata(document: dict[str, Any], *, big_endian: bool = False) -> Any:
    """Parse what any supported zarr wrote as `array_document`."""
    with quiet_wrappers(), quiet_data_types():
        if document["zarr_format"] == 2:
            return ArrayV2Metadata.from_dict(document)
        document = dict(document)
        if not hasattr(zarr.dtype, "Struct"):
            document["data_type"], document["fill_value"] = _as_structured(
                document["data_type"], document["fill_value"]
            )
        if not evolve_sees_filters():
            document["codecs"] = _for_older_zarr(document["codecs"])
        rectilinear = document["chunk_grid"]["name"] == "rectilinear"
        with zarr.config.set({"array.rectilinear_chunks": True}) if rectilinear else nullcontext():
            metadata: Any = ArrayV3Metadata.from_dict(document)
            return (
                replace(metadata, data_type=replace(metadata.dtype, endianness="big"))
                if big_endian
                else metadata
            )


def _as_structured(data_type: Any, fill: Any) -> tuple[Any, Any]:
    """Respell newer zarr's `struct` and its fill value in the way that older zarr reads."""
    if not isinstance(data_type, dict) or data_type["name"] != "struct":
        return data_type, fill
    fields, memory = [], b""
    for field in data_type["configuration"]["fields"]:
        spelling, value = _as_structured(field["data_type"], fill[field["name"]])
        parsed = get_data_type_from_json(spelling, zarr_format=3)
        memory += np.array(parsed.from_json_scalar(value, zarr_format=3), parsed.to_native_dtype()).tobytes()
        fields.append([field["name"], spelling])
    return {"name": "structured", "configuration": {"fields": fields}}, base64.b64encode(memory).decode()


def _for_older_zarr(codecs: list[Any]) -> list[Any]:
    """Older zarr wants a byte order even for bytes that a filter has made, and knows no write order."""
    result = []
    for codec in codecs:
        if codec == {"name": "bytes"}:
            codec = {"name": "bytes", "configuration": {"endian": "little"}}
        elif isinstance(codec, dict) and codec["name"] == "sharding_indexed":
            config = dict(codec["configuration"])
            config.pop("subchunk_write_order", None)
            codec = {**codec, "configuration": {**config, "codecs": _for_older_zarr(config["codecs"])}}
        result.append(codec)
    return result


def group_from(store_path: Any, zarr_format: Any, attributes: Any) -> Any:
    return zarr.AsyncGroup(GroupMetadata(attributes=attributes, zarr_format=zarr_format), store_path)


def known_config(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings of an array that only a newer zarr has."""
    return {name: value for name, value in config.items() if name in ArrayConfig.__dataclass_fields__}


def grid_shape(array: Any) -> tuple[int, ...]:
    """Return how many keys an async array has along each axis."""
    edges = stored_chunk_shape(array.metadata)
    if edges is None:
        return tuple(array._chunk_grid.grid_shape)
    return tuple(-(-length // max(edge, 1)) for length, edge in zip(array.shape, edges, strict=True))


def chunk_shape_at(array: Any, coordinates: tuple[int, ...]) -> tuple[int, ...]:
    edges = stored_chunk_shape(array.metadata)
    return tuple(array._chunk_grid[coordinates].codec_shape) if edges is None else edges


def unwrapped(store: Any) -> Any:
    while isinstance(store, WrapperStore):
        store = store._store
    return store
