"""Metadata documents with codec objects in place of the stored names that zarr cannot look up.

zarr's parser takes an object wherever it takes a name. So this is how we open an array whose codecs only
codecjar has, without changing zarr's registries.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numcodecs
import zarr.abc.codec
from zarr.codecs import ShardingCodec, TransposeCodec

from codecjar import _zarr_compat as compat
from codecjar.codecs import registry
from codecjar.codecs.base import Codec
from codecjar.codecs.registration import lacks_numcodec, needs_our_class
from codecjar.codecs.stand_in import StandIn
from codecjar.codecs.traits import Validation
from codecjar.spec import ArraySpec


def with_codec_objects(document: dict[str, Any]) -> dict[str, Any]:
    """Prepare the metadata of an array or a group for zarr. What is malformed is left for zarr to report."""
    result = dict(document)
    consolidated = document.get("consolidated_metadata")
    if isinstance(consolidated, dict) and isinstance(members := consolidated.get("metadata"), dict):
        members = {
            path: with_codec_objects(member) if isinstance(member, dict) else member
            for path, member in members.items()
        }
        result["consolidated_metadata"] = consolidated | {"metadata": members}
    if document.get("zarr_format") == 2:
        if isinstance(document.get("filters"), list):
            result["filters"] = list(map(_format_2_codec, document["filters"]))
        if "compressor" in document:
            result["compressor"] = _format_2_codec(document["compressor"])
    elif isinstance(document.get("codecs"), list | tuple):
        result["codecs"] = _format_3_codecs(document["codecs"], compat.spec_in(document))
    return result


def _format_2_codec(stored: Any) -> Any:
    if not isinstance(stored, dict) or (cls := registry.by_id(stored.get("id", ""))) is None:
        return stored
    if lacks_numcodec(cls) and not compat.numcodecs_knows(stored["id"]):
        return StandIn(stored)
    if unknown := stored.keys() & set(cls._traits.foreign_settings):
        return numcodecs.get_codec({key: value for key, value in stored.items() if key not in unknown})
    return stored


def _format_3_codecs(codecs: Iterable[Any], array: ArraySpec | None) -> list[Any]:
    result = []
    for codec in codecs:
        if isinstance(codec, dict) and isinstance(codec.get("name"), str):
            codec = _format_3_codec(codec, array)
        result += validated([codec], array)
        if _may_change_the_spec(codec):
            array = None
    return result


def _format_3_codec(stored: dict[str, Any], array: ArraySpec | None) -> Any:
    name, config = stored["name"], stored.get("configuration")
    if (
        name == "sharding_indexed"
        and isinstance(config, dict)
        and isinstance(config.get("codecs"), list | tuple)
    ):
        return stored | {"configuration": config | {"codecs": _format_3_codecs(config["codecs"], array)}}
    cls = registry.by_format_3_name(name)
    return cls.from_dict(stored) if cls is not None and needs_our_class(cls, name) else stored


def validated(codecs: Iterable[Any], array: ArraySpec | None) -> list[Any]:
    """Return an array's codecs, with ours marked so that zarr's calls to them refuse nothing.

    That is for an array that exists, or one that has passed our own checks, which know more than zarr shows
    a codec.
    """
    result = []
    for codec in codecs:
        if isinstance(codec, Codec):
            codec = codec._with_validation(Validation(array))
        elif isinstance(codec, ShardingCodec):
            codec = compat.with_inner_codecs(codec, validated(codec.codecs, array))
        result.append(codec)
        if _may_change_the_spec(codec):
            array = None
    return result


def _may_change_the_spec(codec: Any) -> bool:
    """Say whether it may be a third-party filter, which hides the array's own spec from the next codec."""
    if isinstance(codec, dict):
        return codec.get("name") not in ("bytes", "transpose")
    return isinstance(codec, zarr.abc.codec.ArrayArrayCodec) and not isinstance(codec, Codec | TransposeCodec)


def has_unvalidated_codecs(codecs: Iterable[Any]) -> bool:
    return any(
        has_unvalidated_codecs(codec.codecs)
        if isinstance(codec, ShardingCodec)
        else isinstance(codec, Codec) and codec._validation is None
        for codec in codecs
    )


def of_existing_array(metadata: Any) -> Any:
    """Return metadata for zarr's array classes, from a stored document or from another array's metadata."""
    if isinstance(metadata, dict):
        return with_codec_objects(metadata)
    if metadata.zarr_format == 3 and has_unvalidated_codecs(metadata.codecs):
        array = compat.from_zarr_spec(compat.chunk_spec(metadata, None, metadata.shape))
        return replace(metadata, codecs=validated(metadata.codecs, array))
    return metadata
