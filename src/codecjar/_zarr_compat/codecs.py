"""zarr's codec classes, their registry, and how it treats a codec."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numcodecs.errors
import zarr.errors
from zarr.abc.codec import ArrayArrayCodec
from zarr.codecs import BloscCodec, BytesCodec, ShardingCodec
from zarr.core.array_spec import ArraySpec as ZarrSpec
from zarr.core.metadata import ArrayV3Metadata
from zarr.dtype import Int8, Int16

PICKLE_DISABLED_ERRORS: tuple[type[Exception], ...] = tuple(
    getattr(module, name)
    for module, name in ((zarr.errors, "PickleCodecDisabledError"), (numcodecs.errors, "UnsafeDecodeError"))
    if hasattr(module, name)
)


def enum_value(value: Any) -> Any:
    """Older zarr keeps options such as `endian` as enums, newer zarr as strings."""
    return getattr(value, "value", value)


def codec_metadata(codec: Any) -> dict[str, Any]:
    """Return the metadata of one of zarr's codecs, without the placeholders of an unused one."""
    metadata: dict[str, Any] = codec.to_dict()
    if isinstance(codec, BloscCodec):
        for name in codec._tunable_attrs:
            metadata["configuration"][name] = {"typesize": None, "shuffle": -1}[name]
    return metadata


def has_sync_method(codec: Any, verb: str) -> bool:
    """Say whether a codec has a blocking `encode` or `decode` that no subclass's async one has superseded."""
    for cls in type(codec).__mro__:
        if f"_{verb}_sync" in vars(cls):
            return bool(getattr(codec, "_sync_capable", True))  # zarr documents this default
        if f"_{verb}_single" in vars(cls) or verb in vars(cls):
            break
    return False


def numcodecs_config(codec: Any) -> dict[str, Any]:
    """Return a numcodecs codec's configuration, with the item size that its Blosc leaves out."""
    config: dict[str, Any] = codec.get_config()
    return config | {"typesize": codec._typesize} if hasattr(codec, "_typesize") else config


def with_inner_codecs(shard: Any, codecs: Any) -> Any:
    return replace(shard, codecs=tuple(codecs))


def shard_write_order(shard: Any) -> str:
    return str(getattr(shard, "subchunk_write_order", "morton"))


@cache
def evolve_gets_filtered_dtype() -> bool:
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
