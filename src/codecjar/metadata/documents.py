"""Examines the stored metadata of an array or a group before zarr parses it.

These functions tell metadata that is malformed from metadata that needs something which is not installed, and
rewrite valid metadata that zarr's parser would refuse. The documents come straight from a store, so their
fields may hold anything.

Format 3 calls a data type, a chunk grid, a codec and the like an *extension*. An extension is an object with
a `name`, or just that name as a shorthand. A reader may ignore it if it says `"must_understand": false`.
"""

import importlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeGuard

from codecjar import _zarr_compat as compat
from codecjar._types import JSON, JSONObject
from codecjar.core import registry
from codecjar.errors import CodecError, ConfigError, MissingDependencyError

UNREADABLE_FIELD = "codecjar_cannot_read"
"""A field that codecjar puts in the metadata of a source file's variable that zarr cannot represent.

It holds the fields of an `UnreadableVariable`, which say why the variable cannot be read.
"""

# The fields that format 3 defines.
_COMMON_FIELDS = {"zarr_format", "node_type", "attributes"}
_REQUIRED_ARRAY_FIELDS = {"shape", "data_type", "chunk_grid", "chunk_key_encoding", "fill_value", "codecs"}
_KNOWN_FIELDS = {
    "group": {*_COMMON_FIELDS, "consolidated_metadata"},
    "array": {*_COMMON_FIELDS, *_REQUIRED_ARRAY_FIELDS, "dimension_names", "storage_transformers"},
}


def find_read_error(document: JSONObject) -> CodecError | None:
    """Return the error for an array or group that needs a feature which codecjar lacks, or `None`."""
    problem = document.get(UNREADABLE_FIELD)
    if isinstance(problem, dict):
        error_class = MissingDependencyError if problem["needs_library"] else ConfigError
        return error_class(problem["reason"])
    reason = _describe_unknown_extension(document)
    return None if reason is None else MissingDependencyError(reason)


def _describe_unknown_extension(document: dict[str, Any]) -> str | None:
    """Describe the first unknown field or storage transformer that a reader must not ignore, if any."""
    if document.get("zarr_format") != 3:
        return None
    if document["node_type"] == "array" and not is_well_formed(document):
        return None  # This is damage, which parsing reports.
    for name in sorted(document.keys() - _KNOWN_FIELDS[document["node_type"]]):
        if not _is_optional(document[name]):
            return f"its metadata has the unknown field {name!r}, which a reader must understand"
    transformers = document.get("storage_transformers")
    if isinstance(transformers, list):
        for transformer in transformers:
            if not _is_optional(transformer):
                return f"it has the unknown storage transformer {_expand(transformer).get('name')!r}"
    return None


def _is_optional(extension: object) -> bool:
    return isinstance(extension, dict) and extension.get("must_understand") is False


def is_well_formed(document: JSONObject) -> bool:
    """Say whether an array's metadata has all its fields, each with the right JSON type.

    This does not check whether the codecs, the data type and other extensions that it names are known.
    """
    shape = document.get("shape")
    if not _is_shape(shape, min_length=0):
        return False
    if document["zarr_format"] == 2:
        return _is_well_formed_in_format_2(document, ndim=len(shape))
    return _is_well_formed_in_format_3(document, ndim=len(shape))


def _is_well_formed_in_format_2(document: JSONObject, ndim: int) -> bool:
    codecs = _format_2_codecs(document)
    chunk_shape = document.get("chunks")
    return (
        isinstance(document.get("dtype"), str | list)
        and document.get("order") in ("C", "F")
        and all(codec is None or (isinstance(codec, dict) and "id" in codec) for codec in codecs)
        and _is_shape(chunk_shape, min_length=1)
        and len(chunk_shape) == ndim
    )


def _is_well_formed_in_format_3(document: JSONObject, ndim: int) -> bool:
    codecs = document.get("codecs", [])
    if not (document.keys() >= _REQUIRED_ARRAY_FIELDS and isinstance(codecs, list) and codecs):
        return False
    extensions = [document["data_type"], document["chunk_grid"], document["chunk_key_encoding"], *codecs]
    if not all(isinstance(_expand(extension).get("name"), str) for extension in extensions):
        return False
    grid = _expand(document["chunk_grid"])
    chunk_shape = (grid.get("configuration") or {}).get("chunk_shape")
    return grid["name"] != "regular" or (_is_shape(chunk_shape, min_length=1) and len(chunk_shape) == ndim)


def _format_2_codecs(document: Mapping[str, Any]) -> list[Any]:
    """Return the filters and then the compressor, which is `None` if the array has no compressor."""
    return [*(document.get("filters") or ()), document.get("compressor")]


def _is_shape(value: object, *, min_length: int) -> TypeGuard[list[int]]:
    """Say whether a JSON value is a list of integers that are all at least `min_length`."""
    return isinstance(value, list) and all(type(length) is int and length >= min_length for length in value)


def normalise_for_zarr(document: JSONObject) -> JSONObject:
    """Return an array's metadata in the form that zarr's parser needs.

    Shorthands are expanded, and the fields that a reader may ignore are dropped. Call `find_read_error`
    first, as in format 3 this also drops unknown fields that a reader must understand.
    """
    if document.get("zarr_format") != 3:
        return {
            name: value
            for name, value in document.items()
            if name != "dimension_names" and not _is_optional(value)
        }
    result = {name: value for name, value in document.items() if name in _KNOWN_FIELDS["array"]}
    result.pop("storage_transformers", None)
    for name in result.keys() & {"chunk_grid", "chunk_key_encoding"}:
        result[name] = _expand(result[name])
    data_type = result.get("data_type")
    if isinstance(data_type, dict) and not data_type.get("configuration"):
        result["data_type"] = data_type.get("name")  # For such a data type, zarr reads only the shorthand.
    return _expand_codecs(result)


def _expand_codecs(parent: Mapping[str, Any]) -> JSONObject:
    """Expand the codecs in an array's metadata or a shard's configuration, and in any shards inside."""
    result = dict(parent)
    for name in parent.keys() & {"codecs", "index_codecs"}:
        result[name] = list(map(_expand, parent[name]))
        for codec in result[name]:
            if codec.get("name") == "sharding_indexed":
                codec["configuration"] = _expand_codecs(codec["configuration"])
    return result


def _expand(extension: JSON) -> dict[str, Any]:
    """Return an extension as a new object, even if it was only a name, and without `must_understand`."""
    if not isinstance(extension, dict):
        return {"name": extension}
    return {name: value for name, value in extension.items() if name != "must_understand"}


def codec_names(document: Mapping[str, Any]) -> Iterator[str]:
    """Yield the name or id of every codec in an array's metadata, including the codecs inside shards."""
    if document.get("zarr_format") == 2:
        yield from (codec["id"] for codec in _format_2_codecs(document) if codec)
        return
    for codec in map(_expand, [*document.get("codecs", ()), *document.get("index_codecs", ())]):
        yield codec["name"]
        if codec["name"] == "sharding_indexed":
            yield from codec_names(codec["configuration"])


def require_codec(name: str, zarr_format: int) -> None:
    """Raise `MissingDependencyError` unless a codec of this name is available in this format.

    imagecodecs does not register its codecs by itself, so this registers one of them when it is needed.
    """
    if not _is_installed(name, zarr_format) and name.startswith("imagecodecs_"):
        module_name = "imagecodecs.numcodecs" if zarr_format == 2 else "imagecodecs.zarr"
        with suppress(ImportError, ValueError):
            importlib.import_module(module_name).register_codecs(codecs=[name])
    if not _is_installed(name, zarr_format):
        raise MissingDependencyError(f"the codec {name!r} is not installed", codec=name)


def _is_installed(name: str, zarr_format: int) -> bool:
    if zarr_format == 2:
        return compat.is_registered_in_numcodecs(name) or registry.find_by_format_2_id(name) is not None
    return bool(compat.zarr_codec_paths(name)) or registry.find_by_name(name) is not None
