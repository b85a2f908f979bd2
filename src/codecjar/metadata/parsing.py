"""Metadata documents with codec objects in place of the stored names that zarr cannot look up.

zarr's parser takes an object wherever it takes a name. So this is how we open an array whose codecs only
codecjar has, without changing zarr's registries.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numcodecs
import numpy as np
import zarr.abc.codec
from zarr.codecs import ShardingCodec

from codecjar import _zarr_compat as compat
from codecjar.codecs import registry
from codecjar.codecs.base import Codec
from codecjar.codecs.registration import lacks_numcodec, needs_our_class
from codecjar.codecs.stand_in import StandIn
from codecjar.codecs.traits import Validation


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
        codecs = list(map(_format_3_codec, document["codecs"]))
        result["codecs"] = validated(codecs, compat.dtype_in(document))
    return result


def _format_2_codec(stored: Any) -> Any:
    if not isinstance(stored, dict) or (cls := registry.by_id(stored.get("id", ""))) is None:
        return stored
    if lacks_numcodec(cls) and not compat.numcodecs_knows(stored["id"]):
        return StandIn(stored)
    if unknown := stored.keys() & set(cls._traits.foreign_settings):
        return numcodecs.get_codec({key: value for key, value in stored.items() if key not in unknown})
    return stored


def _format_3_codec(stored: Any) -> Any:
    if not isinstance(stored, dict) or not isinstance(name := stored.get("name"), str):
        return stored
    config = stored.get("configuration")
    if name == "sharding_indexed" and isinstance(config, dict):
        inner = config.get("codecs")
        if isinstance(inner, list | tuple):
            codecs = validated(map(_format_3_codec, inner), None)
            return stored | {"configuration": config | {"codecs": codecs}}
    cls = registry.by_format_3_name(name)
    return cls.from_dict(stored) if cls is not None and needs_our_class(cls, name) else stored


def validated(codecs: Iterable[Any], dtype: np.dtype[Any] | None) -> list[Any]:
    """Return an array's codecs, with ours marked so that zarr's calls to them refuse nothing.

    That is for an array that exists, or one that has passed our own checks, which know more than zarr shows
    a codec. `dtype` is the array's, if it is known.
    """
    result = []
    for codec in codecs:
        if isinstance(codec, Codec):
            codec = codec._with_validation(Validation(dtype))
        elif isinstance(codec, ShardingCodec) and has_unvalidated_codecs(codec.codecs):
            codec = compat.with_inner_codecs(codec, validated(codec.codecs, dtype))
        if not isinstance(codec, zarr.abc.codec.ArrayBytesCodec | zarr.abc.codec.BytesBytesCodec):
            dtype = None  # after a filter, zarr's versions differ in which dtype they show
        result.append(codec)
    return result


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
        return replace(metadata, codecs=validated(metadata.codecs, metadata.dtype.to_native_dtype()))
    return metadata
