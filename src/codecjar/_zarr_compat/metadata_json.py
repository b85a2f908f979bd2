"""Metadata as JSON that every supported zarr reads."""

import base64
import json
from dataclasses import replace
from typing import Any

import numpy as np
import zarr.dtype
from zarr.buffer import cpu
from zarr.codecs import ShardingCodec
from zarr.core.array_spec import ArrayConfig
from zarr.core.dtype import get_data_type_from_json
from zarr.core.group import ConsolidatedMetadata, GroupMetadata
from zarr.core.metadata import ArrayV2Metadata, ArrayV3Metadata, v3

from codecjar._zarr_compat.warning_filters import ignore_numcodecs_warning, ignore_unstable_dtype_warning
from codecjar.spec import ArraySpec


def array_metadata_to_json(metadata: Any) -> dict[str, Any]:
    """Return an array's metadata as the JSON values that zarr would store, attributes included."""
    with ignore_unstable_dtype_warning():
        files = metadata.to_buffer_dict(cpu.buffer_prototype)
    documents = {name: json.loads(buffer.to_bytes()) for name, buffer in files.items()}
    if metadata.zarr_format == 2:
        return {**documents[".zarray"], "attributes": documents[".zattrs"]}
    return dict(documents["zarr.json"])


def parse_array_metadata(document: dict[str, Any], *, big_endian: bool = False) -> Any:
    """Parse what any supported zarr wrote as `array_metadata_to_json`."""
    with ignore_numcodecs_warning(), ignore_unstable_dtype_warning():
        if document["zarr_format"] == 2:
            return ArrayV2Metadata.from_dict(document)
        document = dict(document)
        if not hasattr(zarr.dtype, "Struct"):
            document["data_type"], document["fill_value"] = _as_structured(
                document["data_type"], document["fill_value"]
            )
        document["codecs"] = _for_this_zarr(document["codecs"])
        if document["chunk_grid"]["name"] == "rectilinear":
            document["chunk_grid"] = _rectilinear_grid(document["chunk_grid"])
        metadata: Any = ArrayV3Metadata.from_dict(document)
        return (
            replace(metadata, data_type=replace(metadata.dtype, endianness="big")) if big_endian else metadata
        )


def _rectilinear_grid(stored: dict[str, Any]) -> Any:
    """Parse this grid whether or not zarr's configuration enables it, which a worker's usually doesn't."""
    cls = getattr(v3, "RectilinearChunkGridMetadata", None)
    if cls is None:
        return stored  # zarr will say that it doesn't know the name
    if hasattr(v3, "RectilinearChunksDisabledError"):
        return cls.from_dict(stored)
    # In zarr 3.2 and 3.3 the constructor checks the configuration, so collect its arguments and skip it.
    grid = object.__new__(cls)
    vars(grid).update(cls.from_dict.__func__(dict, stored))
    return grid


def parse_array_spec(document: dict[str, Any]) -> ArraySpec | None:
    """Return the spec of an array from its metadata of format 3, or `None` if this zarr cannot parse that."""
    try:
        dtype = get_data_type_from_json(document["data_type"], zarr_format=3)
        fill_value = dtype.from_json_scalar(document["fill_value"], zarr_format=3)
        return ArraySpec(document["shape"], dtype.to_native_dtype(), fill_value)
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return None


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


def _for_this_zarr(codecs: list[Any]) -> list[Any]:
    """Each zarr leaves out a byte order where another wants one, and older ones know no write order."""
    result = []
    for codec in codecs:
        if codec == {"name": "bytes"}:
            codec = {"name": "bytes", "configuration": {"endian": "little"}}
        elif isinstance(codec, dict) and codec["name"] == "sharding_indexed":
            config = dict(codec["configuration"])
            if "subchunk_write_order" not in ShardingCodec.__dataclass_fields__:
                config.pop("subchunk_write_order", None)
            codec = {**codec, "configuration": {**config, "codecs": _for_this_zarr(config["codecs"])}}
        result.append(codec)
    return result


def make_group_metadata(zarr_format: Any, attributes: Any, members: dict[str, Any] | None) -> Any:
    """Return a group's metadata. `members` has that of its children, if it is consolidated."""
    consolidated = None if members is None else ConsolidatedMetadata(metadata=members)
    return GroupMetadata(attributes=attributes, zarr_format=zarr_format, consolidated_metadata=consolidated)


def consolidated_members(metadata: Any) -> dict[str, Any] | None:
    """Return the metadata of a group's children, if it is consolidated."""
    return None if metadata.consolidated_metadata is None else dict(metadata.consolidated_metadata.metadata)


def drop_unknown_config(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings of an array that only a newer zarr has."""
    return {name: value for name, value in config.items() if name in ArrayConfig.__dataclass_fields__}
