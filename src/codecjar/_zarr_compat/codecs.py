"""Access to the private and version-dependent parts of zarr's and numcodecs' codec classes."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from typing import Any, Literal, Self

import numcodecs.errors
import zarr.errors
from zarr.abc.codec import ArrayArrayCodec
from zarr.abc.codec import Codec as ZarrCodec
from zarr.codecs import BloscCodec, BytesCodec, ShardingCodec
from zarr.core.array_spec import ArraySpec as ZarrSpec
from zarr.core.metadata import ArrayV3Metadata
from zarr.dtype import Int8, Int16

from codecjar._types import JSONObject

PICKLE_DISABLED_ERRORS: tuple[type[Exception], ...] = tuple(
    getattr(module, name)
    for module, name in ((zarr.errors, "PickleCodecDisabledError"), (numcodecs.errors, "UnsafeDecodeError"))
    if hasattr(module, name)
)
"""The errors with which newer zarr and numcodecs refuse to unpickle a chunk. They do not mean damage."""

_BLOSC_INFERRED_SETTINGS = {"typesize": None, "shuffle": -1}
"""For each setting that zarr's `BloscCodec` can infer, the value that means "infer it from the dtype"."""


def enum_value(value: Enum | str | None) -> str | None:
    """Return an option such as `endian` as a string. Older zarr has enums, and newer zarr strings."""
    return value.value if isinstance(value, Enum) else value


def codec_metadata(codec: ZarrCodec) -> dict[str, Any]:
    """Return the format 3 metadata of one of zarr's codecs.

    Until a `BloscCodec` is part of an array, it holds placeholders for the settings that the user left out.
    The result says that those settings are still to be inferred.
    """
    metadata: dict[str, Any] = codec.to_dict()
    if isinstance(codec, BloscCodec):
        for name in codec._tunable_attrs:
            metadata["configuration"][name] = _BLOSC_INFERRED_SETTINGS[name]
    return metadata


def has_sync_method(codec: ZarrCodec, verb: Literal["encode", "decode"]) -> bool:
    """Say whether a codec's `_encode_sync` or `_decode_sync` may be called in place of its async method.

    That is not so if a subclass overrides only the async method, as the inherited blocking method would then
    bypass the subclass's code.
    """
    for cls in type(codec).__mro__:
        if f"_{verb}_sync" in vars(cls):
            return bool(getattr(codec, "_sync_capable", True))  # zarr documents this default.
        if f"_{verb}_single" in vars(cls) or verb in vars(cls):
            break
    return False


def numcodecs_config(codec: Any) -> JSONObject:
    """Return a numcodecs codec's configuration, including the `typesize` that `numcodecs.Blosc` omits."""
    config: JSONObject = codec.get_config()
    if hasattr(codec, "_typesize"):
        return config | {"typesize": codec._typesize}
    return config


def with_inner_codecs(shard: ShardingCodec, codecs: Iterable[ZarrCodec]) -> ShardingCodec:
    """Return a copy of a sharding codec that encodes its chunks with `codecs`."""
    return replace(shard, codecs=tuple(codecs))


def shard_write_order(shard: ShardingCodec) -> str:
    """Return the order in which a shard's chunks are written. Older zarr always uses Morton order."""
    return str(getattr(shard, "subchunk_write_order", "morton"))


@cache
def evolve_gets_filtered_dtype() -> bool:
    """Say whether zarr passes `evolve_from_array_spec` the dtype that the preceding filters produce.

    Older zarr passes the array's own dtype to every codec. To find out, this builds the metadata of an int8
    array with two filters that widen to int16, without and with shards, and records what the filters get.
    """
    seen_dtypes: list[object] = []

    @dataclass(frozen=True)
    class Widen(ArrayArrayCodec):
        def evolve_from_array_spec(self, array_spec: ZarrSpec) -> Self:
            seen_dtypes.append(array_spec.dtype)
            return self

        def resolve_metadata(self, chunk_spec: ZarrSpec) -> ZarrSpec:
            return replace(chunk_spec, dtype=Int16())

        def compute_encoded_size(self, input_byte_length: int, chunk_spec: ZarrSpec) -> int:
            return 2 * input_byte_length

    unsharded: list[ZarrCodec] = [Widen(), Widen(), BytesCodec()]
    sharded: list[ZarrCodec] = [ShardingCodec(chunk_shape=(1,), codecs=unsharded)]
    for codecs in (unsharded, sharded):
        seen_dtypes.clear()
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
        if Int16() not in seen_dtypes:
            return False
    return True
