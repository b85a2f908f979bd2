"""Prepares metadata for zarr's parser, by putting codec objects in place of the names that zarr lacks.

zarr's parser takes a codec object wherever it takes a codec's JSON. That lets codecjar open an array whose
codecs only codecjar has, without changing zarr's registries. Whatever is malformed is passed on unchanged,
for zarr to report.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numcodecs
import zarr.abc.codec
from zarr.codecs import ShardingCodec, TransposeCodec

from codecjar import _zarr_compat as compat
from codecjar.core import registry
from codecjar.core.codec import Codec
from codecjar.core.traits import Validation
from codecjar.errors import MissingDependencyError
from codecjar.spec import ArraySpec
from codecjar.zarr_bridge.numcodecs_adapter import NumcodecsAdapter
from codecjar.zarr_bridge.registration import needs_numcodecs_adapter, zarr_needs_codecjar_class


def with_codec_objects(document: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of an array's metadata, or of a group's consolidated metadata, that zarr can parse."""
    result = dict(document)
    consolidated = document.get("consolidated_metadata")
    if isinstance(consolidated, dict) and isinstance(consolidated.get("metadata"), dict):
        members = {
            path: with_codec_objects(member) if isinstance(member, dict) else member
            for path, member in consolidated["metadata"].items()
        }
        result["consolidated_metadata"] = consolidated | {"metadata": members}
    if document.get("zarr_format") == 2:
        if isinstance(document.get("filters"), list):
            result["filters"] = list(map(_prepare_format_2_codec, document["filters"]))
        if "compressor" in document:
            result["compressor"] = _prepare_format_2_codec(document["compressor"])
    elif isinstance(document.get("codecs"), list | tuple):
        codecs = map(_prepare_format_3_codec, document["codecs"])
        result["codecs"] = mark_validated(codecs, compat.parse_array_spec(document))
    return result


def _prepare_format_2_codec(stored: object) -> object:
    """Return a codec object if numcodecs cannot build one from this configuration, or else `stored`."""
    if not isinstance(stored, dict):
        return stored
    cls = registry.find_by_format_2_id(stored.get("id", ""))
    if cls is None:
        return stored
    if needs_numcodecs_adapter(cls) and not compat.is_registered_in_numcodecs(stored["id"]):
        return NumcodecsAdapter(stored)
    # Another writer may have stored settings that decoding does not need, and that numcodecs would refuse.
    if ignored := stored.keys() & registry.ignored_settings(cls):
        return numcodecs.get_codec({key: value for key, value in stored.items() if key not in ignored})
    return stored


def _prepare_format_3_codec(stored: object) -> object:
    """Return a codec object if zarr needs codecjar's class to read this codec, or else the codec's JSON."""
    inner_codecs = _stored_inner_codecs(stored)
    if inner_codecs is not None:
        return _with_inner_codecs(stored, map(_prepare_format_3_codec, inner_codecs))
    if not isinstance(stored, dict):
        return stored
    name = stored.get("name")
    if not isinstance(name, str):
        return stored
    cls = registry.find_by_format_3_name(name)
    return cls.from_dict(stored) if cls is not None and zarr_needs_codecjar_class(cls, name) else stored


def _stored_inner_codecs(stored: object) -> Iterable[object] | None:
    """Return the codecs inside the JSON of a sharding codec, or `None` for anything else."""
    match stored:
        case {"name": "sharding_indexed", "configuration": {"codecs": [*codecs]}}:
            return codecs
    return None


def _with_inner_codecs(shard: Any, codecs: Iterable[object]) -> object:
    """Return a copy of the JSON of a sharding codec, with other codecs inside."""
    return shard | {"configuration": shard["configuration"] | {"codecs": list(codecs)}}


def mark_validated(codecs: Iterable[object], array_spec: ArraySpec | None) -> list[Any]:
    """Return an array's codecs, with codecjar's marked so that they pass when zarr validates them.

    This is for an array that already exists, and so must stay readable, or that has passed codecjar's own
    validation, which knows more about the array than zarr tells a codec.

    Args:
        codecs: Codec objects or their JSON. Sharding codecs are searched too.
        array_spec: The array to which the mark applies, so that a codec that is reused for a different array
            is checked again. With `None`, the mark applies to any array.
    """
    result = []
    for codec in codecs:
        if isinstance(codec, Codec):
            codec = codec._with_validation(Validation(array_spec))
        elif isinstance(codec, ShardingCodec):
            codec = compat.with_inner_codecs(codec, mark_validated(codec.codecs, array_spec))
        elif (inner_codecs := _stored_inner_codecs(codec)) is not None:
            codec = _with_inner_codecs(codec, mark_validated(inner_codecs, array_spec))
        result.append(codec)
        if _may_hide_array_spec(codec):
            array_spec = None
    return result


def _may_hide_array_spec(codec: object) -> bool:
    """Say whether a codec may be a third-party filter, after which codecs cannot recognise their array."""
    if isinstance(codec, dict):
        return codec.get("name") not in ("bytes", "transpose")
    return isinstance(codec, zarr.abc.codec.ArrayArrayCodec) and not isinstance(codec, Codec | TransposeCodec)


def unvalidated_codecs(codecs: Iterable[object]) -> Iterator[Codec]:
    """Yield those of codecjar's codecs, inside shards too, that `mark_validated` has not marked."""
    for codec in codecs:
        if isinstance(codec, ShardingCodec):
            yield from unvalidated_codecs(codec.codecs)
        elif isinstance(codec, Codec) and codec._validation is None:
            yield codec


def parse_group(
    document: dict[str, Any], parse_with_zarr: Callable[[dict[str, Any]], zarr.AsyncGroup]
) -> zarr.AsyncGroup:
    """Have zarr parse a group's metadata, and then parse the consolidated arrays whose data type it lacks."""
    try:
        document = with_codec_objects(document)
    except MissingDependencyError as error:
        raise MissingDependencyError(
            f"{error}. To use only the group's other arrays, open it with use_consolidated=False"
        ) from error
    members: dict[str, Any] = {}
    match document:
        case {"consolidated_metadata": {"metadata": dict(members)} as consolidated}:
            placeholders = {
                path: compat.with_placeholder_type(member) if isinstance(member, dict) else member
                for path, member in members.items()
            }
            document["consolidated_metadata"] = consolidated | {"metadata": placeholders}
    group = parse_with_zarr(document)
    for path, member in members.items():
        if compat.stored_ml_type_name(member.get("data_type")) is not None:
            compat.replace_member(group.metadata, path, compat.parse_array_metadata(member))
    return group


def prepare_existing_metadata(metadata: Any) -> Any:
    """Prepare an existing array's metadata for the constructor of zarr's `AsyncArray`.

    `metadata` is a stored document or zarr's metadata object, and the constructor takes either.
    """
    if isinstance(metadata, dict):
        document = with_codec_objects(metadata)
        has_ml_type = compat.stored_ml_type_name(document.get("data_type")) is not None
        # zarr's constructor refuses storage transformers, but only in a document.
        if has_ml_type and not document.get("storage_transformers"):
            return compat.parse_array_metadata(document)
        return compat.with_placeholder_type(document)
    if metadata.zarr_format == 3 and list(unvalidated_codecs(metadata.codecs)):
        array_spec = compat.from_zarr_spec(compat.chunk_spec(metadata, None, metadata.shape))
        return replace(metadata, codecs=mark_validated(metadata.codecs, array_spec))
    return metadata
