"""Converts zarr's metadata objects to and from JSON values, so that any supported zarr reads any other's.

A handle may be pickled under one version of zarr and loaded under another. The versions write some metadata
differently, so parsing first rewrites a document into the form that the installed zarr reads.
"""

import base64
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
import zarr.dtype
from zarr.buffer import cpu
from zarr.codecs import ShardingCodec
from zarr.core.array_spec import ArrayConfig
from zarr.core.dtype import get_data_type_from_json
from zarr.core.group import ConsolidatedMetadata, GroupMetadata
from zarr.core.metadata import ArrayV2Metadata, ArrayV3Metadata, v3

from codecjar._types import JSONObject
from codecjar._zarr_compat.arrays import ZarrFormat, ZarrMetadata
from codecjar._zarr_compat.ml_types import find_ml_type, stored_ml_type_name
from codecjar._zarr_compat.warning_filters import ignore_numcodecs_warning, ignore_unstable_dtype_warning
from codecjar.spec import ArraySpec

T = TypeVar("T")

NodeMetadata: TypeAlias = ZarrMetadata | GroupMetadata
"""zarr's metadata object for an array or a group."""


def array_metadata_to_json(metadata: ZarrMetadata) -> JSONObject:
    """Return an array's metadata as the JSON values that zarr would store, attributes included."""
    with ignore_unstable_dtype_warning():
        buffers = metadata.to_buffer_dict(cpu.buffer_prototype)
    documents = {key: json.loads(buffer.to_bytes()) for key, buffer in buffers.items()}
    if metadata.zarr_format == 2:
        return {**documents[".zarray"], "attributes": documents[".zattrs"]}
    return dict(documents["zarr.json"])


def parse_array_metadata(document: dict[str, Any], *, big_endian: bool = False) -> ZarrMetadata:
    """Build zarr's metadata object from the result of `array_metadata_to_json` under any supported zarr.

    Args:
        document: The metadata. A codec may be given as an object in place of its JSON.
        big_endian: Give a format 3 array a big-endian dtype in memory, which its JSON cannot express.
    """
    with ignore_numcodecs_warning(), ignore_unstable_dtype_warning():
        if document["zarr_format"] == 2:
            return ArrayV2Metadata.from_dict(document)
        document = dict(document)
        if not hasattr(zarr.dtype, "Struct"):
            document["data_type"], document["fill_value"] = _struct_to_structured(
                document["data_type"], document["fill_value"]
            )
        document["codecs"] = _adapt_codecs(document["codecs"])
        if document["chunk_grid"]["name"] == "rectilinear":
            document["chunk_grid"] = _parse_rectilinear_grid(document["chunk_grid"])
        metadata = ArrayV3Metadata.from_dict(with_placeholder_type(document))
        if (name := stored_ml_type_name(document["data_type"])) is not None:
            ml_type = find_ml_type(name)
            fill_value = ml_type.from_json_scalar(document["fill_value"], zarr_format=3)
            metadata = replace(metadata, data_type=ml_type, fill_value=fill_value, codecs=document["codecs"])
        if big_endian:
            data_type = replace(metadata.dtype, endianness="big")  # type: ignore[call-arg]
            return replace(metadata, data_type=data_type)
        return metadata


def with_placeholder_type(document: dict[str, Any]) -> dict[str, Any]:
    """If an array has a type of ml_dtypes, which zarr cannot look up, return metadata for uint8 instead.

    zarr can then parse and check all the rest. Only `parse_array_metadata` gives the real metadata.
    """
    if stored_ml_type_name(document.get("data_type")) is None:
        return document
    return document | {"data_type": "uint8", "fill_value": 0, "codecs": [{"name": "bytes"}]}


def _parse_rectilinear_grid(stored: JSONObject) -> object:
    """Parse a rectilinear grid even if zarr's configuration disables such grids, as it does by default.

    A worker process that loads a pickled handle usually has the default configuration.
    """
    cls = getattr(v3, "RectilinearChunkGridMetadata", None)
    if cls is None:
        return stored  # zarr will report that it does not know this grid.
    if hasattr(v3, "RectilinearChunksDisabledError"):
        return cls.from_dict(stored)
    # In zarr 3.2 and 3.3 the constructor checks the configuration, so it must be bypassed. Calling
    # `from_dict` with `dict` as its class returns the constructor's arguments, which are the frozen fields.
    grid = object.__new__(cls)
    for name, value in cls.from_dict.__func__(dict, stored).items():
        object.__setattr__(grid, name, value)
    return grid


def parse_array_spec(document: Mapping[str, Any]) -> ArraySpec | None:
    """Return the spec of a whole array from its format 3 metadata, or `None` if zarr cannot parse that."""
    try:
        name = stored_ml_type_name(document["data_type"])
        dtype = find_ml_type(name) if name else get_data_type_from_json(document["data_type"], zarr_format=3)
        fill_value = dtype.from_json_scalar(document["fill_value"], zarr_format=3)
        return ArraySpec(document["shape"], dtype.to_native_dtype(), fill_value)
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return None


def _struct_to_structured(data_type: Any, fill_value: Any) -> tuple[Any, Any]:
    """Rewrite newer zarr's `struct` data type and its fill value as the `structured` type of older zarr.

    The fill value of a `struct` is an object with a value for each field. That of a `structured` type is the
    record's bytes in base64. Any other data type comes back as it is.
    """
    if not isinstance(data_type, dict) or data_type["name"] != "struct":
        return data_type, fill_value
    fields = []
    fill_bytes = b""
    for field in data_type["configuration"]["fields"]:
        field_type, field_fill = _struct_to_structured(field["data_type"], fill_value[field["name"]])
        zarr_dtype = get_data_type_from_json(field_type, zarr_format=3)
        scalar = zarr_dtype.from_json_scalar(field_fill, zarr_format=3)
        fill_bytes += np.array(scalar, zarr_dtype.to_native_dtype()).tobytes()
        fields.append([field["name"], field_type])
    structured = {"name": "structured", "configuration": {"fields": fields}}
    return structured, base64.b64encode(fill_bytes).decode()


def _adapt_codecs(codecs: list[object]) -> list[object]:
    """Rewrite a list of format 3 codecs, and those inside shards, so that the installed zarr accepts them.

    Each version of zarr omits the byte order of a `bytes` codec in some case where another version requires
    it. Older versions also reject a shard's `subchunk_write_order`.
    """
    adapted = []
    for codec in codecs:
        if codec == {"name": "bytes"}:
            codec = {"name": "bytes", "configuration": {"endian": "little"}}
        elif isinstance(codec, dict) and codec["name"] == "sharding_indexed":
            config = dict(codec["configuration"])
            if "subchunk_write_order" not in ShardingCodec.__dataclass_fields__:
                config.pop("subchunk_write_order", None)
            codec = {**codec, "configuration": {**config, "codecs": _adapt_codecs(config["codecs"])}}
        adapted.append(codec)
    return adapted


def make_group_metadata(
    zarr_format: ZarrFormat, attributes: JSONObject, members: dict[str, NodeMetadata] | None
) -> GroupMetadata:
    """Build a group's metadata. `members` is the consolidated metadata of its children by name, if any."""
    consolidated = None if members is None else ConsolidatedMetadata(metadata=members)
    return GroupMetadata(attributes=attributes, zarr_format=zarr_format, consolidated_metadata=consolidated)


def consolidated_members(metadata: GroupMetadata) -> dict[str, NodeMetadata] | None:
    """Return the metadata of a group's children by name, or `None` if the group is not consolidated."""
    if metadata.consolidated_metadata is None:
        return None
    return dict(metadata.consolidated_metadata.metadata)


def replace_member(metadata: Any, path: str, member: NodeMetadata) -> None:
    """Change a descendant's entry in a group's consolidated metadata, in place."""
    *parents, name = path.split("/")
    for parent in parents:
        metadata = metadata.consolidated_metadata.metadata[parent]
    metadata.consolidated_metadata.metadata[name] = member


def drop_unknown_config(config: Mapping[str, T]) -> dict[str, T]:
    """Return an array's run-time configuration without the settings that the installed zarr lacks."""
    return {name: value for name, value in config.items() if name in ArrayConfig.__dataclass_fields__}
