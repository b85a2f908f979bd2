"""`as_codec`: codecs of every flavour, and the metadata that stands for them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import zarr.abc.codec
import zarr.codecs
from numcodecs import get_codec
from zarr.registry import get_codec_class

from codecjar import _zarr_compat as compat
from codecjar.core import registry
from codecjar.core.codec import Codec
from codecjar.core.params import thaw
from codecjar.errors import CodecError, ConfigError

AnyCodec: TypeAlias = (
    zarr.abc.codec.ArrayArrayCodec | zarr.abc.codec.ArrayBytesCodec | zarr.abc.codec.BytesBytesCodec
)
"""A codec of format 3: one of codecjar's, one of zarr's, or a third party's."""


class Configurable(Protocol):
    """A codec from numcodecs, as far as a type checker can tell: that library has no type hints."""

    def get_config(self) -> dict[str, Any]: ...


CodecLike: TypeAlias = zarr.abc.codec.BaseCodec[Any, Any] | Configurable | Mapping[str, Any]
"""What users may give as a codec: an object from any library, or its stored metadata."""
CodecsLike: TypeAlias = CodecLike | Iterable[CodecLike]

_ROLES = zarr.abc.codec.ArrayArrayCodec, zarr.abc.codec.ArrayBytesCodec, zarr.abc.codec.BytesBytesCodec
_ROLE_NAMES = "filter", "serializer", "bytes codec"


def as_codec(thing: Any) -> Any:
    """Return our codec for a numcodecs codec, a zarr codec, or format 2 or 3 metadata.

    A zarr codec that we have no class for, such as a transpose, comes back as zarr's. Stored values that
    our constructors refuse become their legal equivalents: zstd level 100 is level 22.

    Raises:
        ConfigError: `thing` is no codec, or one that zarr's format 3 has no class for.
    """
    if isinstance(thing, Codec):
        return thing
    if isinstance(thing, AnyCodec):
        return _from_zarr(thing)
    if is_numcodec(thing):
        if registry.find_by_format_2_id(thing.codec_id) and not is_defined_by_metadata(thing):
            raise ConfigError(f"{thing!r} is not numcodecs' own {thing.codec_id}: use it in format 2")
        return _from_metadata(compat.numcodecs_config(thing))
    if isinstance(thing, Mapping) and isinstance(thing.get("id", thing.get("name")), str):
        return _from_metadata(thing)
    hint = f": call it, as in {thing.__name__}()" if isinstance(thing, type) else ""
    raise ConfigError(f"{thing!r} is not a codec, nor a dict with an 'id' or a 'name'{hint}")


def as_codec_list(codecs: Any) -> list[Any]:
    """Return the items of a `codecs` argument: a pipeline, a sequence, one codec or `None`."""
    if codecs is None:
        return []
    if isinstance(codecs, Iterable) and not isinstance(codecs, Mapping | str | bytes | AnyCodec):
        return list(codecs)
    return [codecs]


def split_by_role(codecs: Sequence[Any]) -> tuple[list[Any], Any, list[Any]]:
    """Split codecs into filters, a serializer or `None`, and bytes codecs, checking their order."""
    groups: tuple[list[Any], ...] = [], [], []
    for codec in codecs:
        role = next((role for role, base in enumerate(_ROLES) if isinstance(codec, base)), None)
        if role is None:
            raise ConfigError(
                f"{codec!r} has no role: subclass ArrayArrayCodec, ArrayBytesCodec or BytesBytesCodec"
            )
        for later in range(1 if role < 2 else 3, 3):
            if groups[later]:
                raise ConfigError(
                    f"the {_ROLE_NAMES[role]} {type(codec).__name__} cannot follow the {_ROLE_NAMES[later]} "
                    f"{type(groups[later][-1]).__name__}: give filters first, then at most one serializer, "
                    "then compressors and checksums"
                )
        groups[role].append(codec)
    return groups[0], next(iter(groups[1]), None), groups[2]


def is_numcodec(thing: Any) -> bool:
    return not isinstance(thing, type) and hasattr(thing, "codec_id") and hasattr(thing, "get_config")


def is_defined_by_metadata(codec: Any) -> bool:
    """Say whether a codec's stored name tells all about it. A subclass or a namesake may code differently."""
    if _package(codec) == "imagecodecs":  # its other names mean nothing until someone registers them
        return (
            registry.find_by_name(codec.codec_id if is_numcodec(codec) else codec.to_dict()["name"])
            is not None
        )
    return _package(codec) in ("zarr", "numcodecs", "codecjar")


def to_picklable_codec(codec: Any) -> Any:
    """Return what stands for a codec in a pickle. zarr's own load in one version only: use metadata."""
    if type(codec) is zarr.codecs.ShardingCodec:
        metadata = thaw(codec.to_dict())
        for name in ("codecs", "index_codecs"):
            metadata["configuration"][name] = [to_picklable_codec(inner) for inner in getattr(codec, name)]
        return metadata
    return thaw(codec.to_dict()) if _package(codec) == "zarr" else codec


def _package(codec: Any) -> str:
    return type(codec).__module__.partition(".")[0]


def _from_zarr(codec: Any) -> Any:
    if not is_defined_by_metadata(codec) or isinstance(codec, compat.V2Codec):
        return codec
    metadata = compat.codec_metadata(codec)
    cls = registry.find_by_name(metadata["name"])
    return codec if cls is None or not registry.is_built_in(cls) else cls.from_dict(metadata)


def _from_metadata(metadata: Mapping[str, Any]) -> Any:
    name = metadata["id"] if "id" in metadata else metadata["name"]
    if (
        cls := ("id" in metadata and registry.find_by_format_2_id(name)) or registry.find_by_name(name)
    ) is not None:
        return cls.from_dict(metadata)
    if "id" not in metadata:
        return _zarr_codec(dict(metadata))
    config = {key: value for key, value in metadata.items() if key != "id"}
    for spelling in (name, f"numcodecs.{name}"):
        if compat.zarr_codec_paths(spelling):
            return _zarr_codec({"name": spelling, "configuration": config})
    try:
        get_codec(metadata)
    except ValueError as error:
        raise _unknown(name) from error
    raise ConfigError(f"numcodecs' {name!r} has no counterpart in zarr's format 3: use it in format 2")


def _zarr_codec(metadata: dict[str, Any]) -> Any:
    name = metadata["name"]
    if not compat.zarr_codec_paths(name):
        raise _unknown(name)
    try:
        if name == "sharding_indexed":
            config = metadata["configuration"]
            metadata["configuration"] = {**config, "codecs": list(map(as_codec, config["codecs"]))}
        with compat.ignore_numcodecs_warning():
            return get_codec_class(name).from_dict(metadata)
    except CodecError:
        raise
    except (TypeError, ValueError, KeyError) as error:
        raise ConfigError(f"zarr cannot build {name!r} from its metadata: {error}", codec=name) from error


def _unknown(name: str) -> ConfigError:
    message = f"there is no codec named {name!r}: check the spelling, or install or import what defines it"
    return ConfigError(message, codec=name)
