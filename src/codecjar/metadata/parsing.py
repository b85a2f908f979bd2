"""Metadata documents with codec objects in place of the stored names that zarr cannot look up.

zarr's parser takes an object wherever it takes a name. So this is how we open an array whose codecs only
codecjar has, without changing zarr's registries.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numcodecs
import zarr.abc.codec
from zarr.codecs import ShardingCodec, TransposeCodec

from codecjar import _zarr_compat as compat
from codecjar.core import registry
from codecjar.core.codec import Codec
from codecjar.core.traits import Validation
from codecjar.spec import ArraySpec
from codecjar.zarr_bridge.numcodecs_adapter import NumcodecsAdapter
from codecjar.zarr_bridge.registration import needs_numcodecs_adapter, zarr_needs_codecjar_class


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
        result["codecs"] = mark_validated(
            map(_format_3_codec, document["codecs"]), compat.parse_array_spec(document)
        )
    return result


def _format_2_codec(stored: Any) -> Any:
    if not isinstance(stored, dict) or (cls := registry.find_by_format_2_id(stored.get("id", ""))) is None:
        return stored
    if needs_numcodecs_adapter(cls) and not compat.is_registered_in_numcodecs(stored["id"]):
        return NumcodecsAdapter(stored)
    if unknown := stored.keys() & registry.ignored_settings(cls):
        return numcodecs.get_codec({key: value for key, value in stored.items() if key not in unknown})
    return stored


def _format_3_codec(stored: Any) -> Any:
    if (inner := _stored_inner_codecs(stored)) is not None:
        return _with_inner_codecs(stored, map(_format_3_codec, inner))
    if not isinstance(stored, dict) or not isinstance(name := stored.get("name"), str):
        return stored
    cls = registry.find_by_format_3_name(name)
    return cls.from_dict(stored) if cls is not None and zarr_needs_codecjar_class(cls, name) else stored


def _stored_inner_codecs(stored: Any) -> Iterable[Any] | None:
    """Return the codecs in the metadata of a shard, or `None` for anything else."""
    match stored:
        case {"name": "sharding_indexed", "configuration": {"codecs": [*codecs]}}:
            return codecs
    return None


def _with_inner_codecs(shard: dict[str, Any], codecs: Iterable[Any]) -> dict[str, Any]:
    return shard | {"configuration": shard["configuration"] | {"codecs": list(codecs)}}


def mark_validated(codecs: Iterable[Any], array: ArraySpec | None) -> list[Any]:
    """Return an array's codecs, with ours marked so that zarr's calls to them refuse nothing.

    That is for an array that exists, or one that has passed our own checks, which know more than zarr shows
    a codec.
    """
    result = []
    for codec in codecs:
        if isinstance(codec, Codec):
            codec = codec._with_validation(Validation(array))
        elif isinstance(codec, ShardingCodec):
            codec = compat.with_inner_codecs(codec, mark_validated(codec.codecs, array))
        elif (inner := _stored_inner_codecs(codec)) is not None:
            codec = _with_inner_codecs(codec, mark_validated(inner, array))
        result.append(codec)
        if _may_change_the_spec(codec):
            array = None
    return result


def _may_change_the_spec(codec: Any) -> bool:
    """Say whether it may be a third-party filter, which hides the array's own spec from the next codec."""
    if isinstance(codec, dict):
        return codec.get("name") not in ("bytes", "transpose")
    return isinstance(codec, zarr.abc.codec.ArrayArrayCodec) and not isinstance(codec, Codec | TransposeCodec)


def unvalidated_codecs(codecs: Iterable[Any]) -> Iterator[Codec]:
    for codec in codecs:
        if isinstance(codec, ShardingCodec):
            yield from unvalidated_codecs(codec.codecs)
        elif isinstance(codec, Codec) and codec._validation is None:
            yield codec


def prepare_existing_metadata(metadata: Any) -> Any:
    """Return metadata for zarr's array classes, from a stored document or from another array's metadata."""
    if isinstance(metadata, dict):
        return with_codec_objects(metadata)
    if metadata.zarr_format == 3 and list(unvalidated_codecs(metadata.codecs)):
        array = compat.from_zarr_spec(compat.chunk_spec(metadata, None, metadata.shape))
        return replace(metadata, codecs=mark_validated(metadata.codecs, array))
    return metadata
