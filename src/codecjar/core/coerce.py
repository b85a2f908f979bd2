"""Turns whatever a user gives as a codec into a codec object, and sorts lists of codecs by role.

A codec may arrive as an object from codecjar, zarr, numcodecs or a third party, or as stored metadata. Its
*role* is what it converts: a *filter* turns an array into an array, a *serializer* turns an array into bytes,
and a *bytes codec*, such as a compressor or a checksum, turns bytes into bytes.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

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

    def get_config(self) -> Mapping[str, object]: ...


CodecLike: TypeAlias = zarr.abc.codec.BaseCodec[Any, Any] | Configurable | Mapping[str, object]
"""What users may give as a codec: an object from any library, or its stored metadata."""
CodecsLike: TypeAlias = CodecLike | Iterable[CodecLike]


class CodecsByRole(NamedTuple):
    """A list of codecs, split into its three parts. `serializer` is `None` if the list has none."""

    filters: list[zarr.abc.codec.ArrayArrayCodec]
    serializer: zarr.abc.codec.ArrayBytesCodec | None
    bytes_codecs: list[zarr.abc.codec.BytesBytesCodec]


def as_codec(thing: object) -> Any:
    """Return codecjar's codec for a numcodecs codec, a zarr codec, or format 2 or 3 metadata.

    Stored values that codecjar's constructors refuse become their legal equivalents: zstd level 100 is
    read as level 22.

    Args:
        thing: A codec object, or a dict with an `"id"` (format 2) or a `"name"` (format 3).

    Returns:
        The equivalent codecjar codec. If codecjar has no class for the codec, as for a transpose, the
        result is an instance of zarr's class or of the third party's.

    Raises:
        ConfigError: `thing` is not a codec, or zarr's format 3 has no class for it.

    Examples:
        >>> import numcodecs
        >>> import codecjar as cj
        >>> cj.as_codec(numcodecs.Zlib(level=3))
        Zlib(level=3)
        >>> cj.as_codec({"name": "zstd", "configuration": {"level": 100}}).level
        22
    """
    if isinstance(thing, Codec):
        return thing
    if isinstance(thing, AnyCodec):
        return _from_zarr_codec(thing)
    if is_numcodec(thing):
        return _from_numcodec(cast("compat.Numcodec", thing))
    if isinstance(thing, Mapping) and isinstance(thing.get("id", thing.get("name")), str):
        return _from_metadata(thing)
    hint = f": call it, as in {thing.__name__}()" if isinstance(thing, type) else ""
    raise ConfigError(f"{thing!r} is not a codec, nor a dict with an 'id' or a 'name'{hint}")


def as_codec_list(codecs: object) -> list[Any]:
    """Return the items of a `codecs` argument, which may be a pipeline, a sequence, one codec or `None`.

    The items are neither checked nor converted.
    """
    if codecs is None:
        return []
    if isinstance(codecs, Iterable) and not isinstance(codecs, Mapping | str | bytes | AnyCodec):
        return list(codecs)
    return [codecs]


def split_by_role(codecs: Sequence[object]) -> CodecsByRole:
    """Split codecs into filters, a serializer and bytes codecs.

    Raises:
        ConfigError: A codec has no role, the roles are out of order, or there are two serializers.
    """
    filters: list[zarr.abc.codec.ArrayArrayCodec] = []
    serializer: zarr.abc.codec.ArrayBytesCodec | None = None
    bytes_codecs: list[zarr.abc.codec.BytesBytesCodec] = []
    for codec in codecs:
        if isinstance(codec, zarr.abc.codec.ArrayArrayCodec):
            _check_order(codec, "filter", serializer, bytes_codecs)
            filters.append(codec)
        elif isinstance(codec, zarr.abc.codec.ArrayBytesCodec):
            _check_order(codec, "serializer", serializer, bytes_codecs)
            serializer = codec
        elif isinstance(codec, zarr.abc.codec.BytesBytesCodec):
            bytes_codecs.append(codec)
        else:
            raise ConfigError(
                f"{codec!r} has no role: subclass ArrayArrayCodec, ArrayBytesCodec or BytesBytesCodec"
            )
    return CodecsByRole(filters, serializer, bytes_codecs)


def _check_order(codec: object, role: str, serializer: object, bytes_codecs: Sequence[object]) -> None:
    """Raise if `codec`, which takes an array, comes after codecs that have turned the array into bytes."""
    if serializer is not None:
        earlier = f"serializer {type(serializer).__name__}"
    elif bytes_codecs:
        earlier = f"bytes codec {type(bytes_codecs[-1]).__name__}"
    else:
        return
    raise ConfigError(
        f"the {role} {type(codec).__name__} cannot follow the {earlier}: give filters first, then at most "
        "one serializer, then compressors and checksums"
    )


def is_numcodec(codec: object) -> bool:
    """Say whether an object, and not a class, has the interface of a numcodecs codec."""
    return not isinstance(codec, type) and hasattr(codec, "codec_id") and hasattr(codec, "get_config")


def is_defined_by_metadata(codec: Any) -> bool:
    """Say whether a codec's stored metadata is enough to rebuild a codec that behaves the same.

    That is not so for a third party's subclass, or for a third party's class that reuses a known name:
    either may encode differently.
    """
    if _package_name(codec) == "imagecodecs":
        # The names that codecjar doesn't know mean nothing until someone registers imagecodecs' classes.
        name = codec.codec_id if is_numcodec(codec) else codec.to_dict()["name"]
        return registry.find_by_name(name) is not None
    return _package_name(codec) in ("zarr", "numcodecs", "codecjar")


def to_picklable_codec(codec: Any) -> Any:
    """Return what to pickle in place of a codec: the metadata of a zarr codec, or any other codec itself.

    Pickles of zarr's own codecs load only in the version of zarr that wrote them.
    """
    if type(codec) is zarr.codecs.ShardingCodec:
        metadata = thaw(codec.to_dict())
        for name in ("codecs", "index_codecs"):
            metadata["configuration"][name] = [to_picklable_codec(inner) for inner in getattr(codec, name)]
        return metadata
    return thaw(codec.to_dict()) if _package_name(codec) == "zarr" else codec


def _package_name(codec: object) -> str:
    return type(codec).__module__.partition(".")[0]


def _from_zarr_codec(codec: AnyCodec) -> AnyCodec:
    """Return the built-in equivalent of a format 3 codec, or the codec itself if there is none."""
    if not is_defined_by_metadata(codec) or isinstance(codec, compat.V2Codec):
        return codec
    metadata = compat.codec_metadata(codec)
    cls = registry.find_by_name(str(metadata["name"]))
    if cls is None or not registry.is_built_in(cls):
        return codec
    built_in: AnyCodec = cls.from_dict(metadata)
    return built_in


def _from_numcodec(codec: compat.Numcodec) -> AnyCodec:
    if registry.find_by_format_2_id(codec.codec_id) and not is_defined_by_metadata(codec):
        raise ConfigError(f"{codec!r} is not numcodecs' own {codec.codec_id}: use it in format 2")
    return _from_metadata(compat.numcodecs_config(codec))


def _from_metadata(metadata: Mapping[str, Any]) -> AnyCodec:
    """Build a codec from metadata of either format, with codecjar's class if possible, or else zarr's."""
    is_format_2 = "id" in metadata
    if is_format_2:
        name = metadata["id"]
        cls = registry.find_by_format_2_id(name) or registry.find_by_name(name)
    else:
        name = metadata["name"]
        cls = registry.find_by_name(name)
    if cls is not None:
        codec: AnyCodec = cls.from_dict(metadata)
        return codec
    if not is_format_2:
        return _build_zarr_codec(name, dict(metadata))
    config = {key: value for key, value in metadata.items() if key != "id"}
    for format_3_name in (name, f"numcodecs.{name}"):
        if compat.zarr_codec_paths(format_3_name):
            return _build_zarr_codec(format_3_name, {"name": format_3_name, "configuration": config})
    # There is no class for format 3. numcodecs is asked only in order to choose the right error.
    try:
        get_codec(metadata)
    except ValueError as error:
        raise _unknown_codec_error(name) from error
    raise ConfigError(f"numcodecs' {name!r} has no counterpart in zarr's format 3: use it in format 2")


def _build_zarr_codec(name: str, metadata: dict[str, Any]) -> AnyCodec:
    """Build a codec with the class in zarr's registry. The codecs inside a shard go through `as_codec`."""
    if not compat.zarr_codec_paths(name):
        raise _unknown_codec_error(name)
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


def _unknown_codec_error(name: str) -> ConfigError:
    message = f"there is no codec named {name!r}: check the spelling, or install or import what defines it"
    return ConfigError(message, codec=name)
