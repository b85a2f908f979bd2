"""What an array's or a group's metadata asks of a reader, judged before zarr parses it."""

import importlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from codecjar import _zarr_compat as compat
from codecjar.core import registry
from codecjar.errors import CodecError, ConfigError, MissingDependencyError

UNREADABLE_FIELD = "codecjar_cannot_read"
"""The field of a node's metadata that says why it cannot be read: the fields of an `UnreadableVariable`."""

_COMMON = {"zarr_format", "node_type", "attributes"}
_OF_ARRAYS = {"shape", "data_type", "chunk_grid", "chunk_key_encoding", "fill_value", "codecs"}
_KNOWN = {
    "group": {*_COMMON, "consolidated_metadata"},
    "array": {*_COMMON, *_OF_ARRAYS, "dimension_names", "storage_transformers"},
}


def find_read_error(document: dict[str, Any]) -> CodecError | None:
    """Return the error for a node that cannot be read rightly, or `None` if it can be."""
    if isinstance(
        problem := document.get(UNREADABLE_FIELD), dict
    ):  # from another format, with no counterpart in zarr
        return (MissingDependencyError if problem["needs_library"] else ConfigError)(problem["reason"])
    reason = _not_understood(document)
    return None if reason is None else MissingDependencyError(reason)


def _not_understood(document: dict[str, Any]) -> str | None:
    """Say what a reader must understand, and we don't, in order to read this node rightly."""
    if document.get("zarr_format") != 3 or (
        document["node_type"] == "array" and not is_well_formed(document)
    ):
        return None
    for name in sorted(document.keys() - _KNOWN[document["node_type"]]):
        if not _is_optional(document[name]):
            return f"its metadata has the unknown field {name!r}, which a reader must understand"
    transformers = document.get("storage_transformers")
    for transformer in transformers if isinstance(transformers, list) else ():
        if not _is_optional(transformer):
            return f"it has the unknown storage transformer {_spelt_out(transformer).get('name')!r}"
    return None


def _is_optional(extension: Any) -> bool:
    return isinstance(extension, dict) and extension.get("must_understand") is False


def is_well_formed(document: dict[str, Any]) -> bool:
    """Say whether an array's metadata has all its parts, each of the right kind, whatever they name."""
    shape = document.get("shape")
    if not _are_lengths(shape, 0):
        return False
    if document["zarr_format"] == 2:
        chunks, codecs = document.get("chunks"), _format_2_codecs(document)
        is_sound = isinstance(document.get("dtype"), str | list) and document.get("order") in ("C", "F")
        is_sound &= all(codec is None or (isinstance(codec, dict) and "id" in codec) for codec in codecs)
        return is_sound and _are_lengths(chunks, 1) and len(chunks) == len(shape)  # type: ignore[arg-type]
    codecs = document.get("codecs", [])
    if not (document.keys() >= _OF_ARRAYS and isinstance(codecs, list) and codecs):
        return False
    parts = [document["data_type"], document["chunk_grid"], document["chunk_key_encoding"], *codecs]
    if not all(isinstance(_spelt_out(part).get("name"), str) for part in parts):
        return False
    grid = _spelt_out(document["chunk_grid"])
    chunks = (grid.get("configuration") or {}).get("chunk_shape")
    return grid["name"] != "regular" or (_are_lengths(chunks, 1) and len(chunks) == len(shape))  # type: ignore[arg-type]


def _format_2_codecs(document: dict[str, Any]) -> list[Any]:
    return [*(document.get("filters") or ()), document.get("compressor")]


def _are_lengths(lengths: Any, least: int) -> bool:
    return isinstance(lengths, list) and all(type(length) is int and length >= least for length in lengths)


def normalise_for_zarr(document: dict[str, Any]) -> dict[str, Any]:
    """Return an array's metadata with the specification's short forms spelt out, as zarr needs them."""
    if document.get("zarr_format") != 3:
        return {
            name: value
            for name, value in document.items()
            if name != "dimension_names" and not _is_optional(value)
        }
    result = {name: value for name, value in document.items() if name in _KNOWN["array"]}
    result.pop("storage_transformers", None)  # any that are left may be ignored
    for name in result.keys() & {"chunk_grid", "chunk_key_encoding"}:
        result[name] = _spelt_out(result[name])
    if isinstance(data_type := result.get("data_type"), dict) and not data_type.get("configuration"):
        result["data_type"] = data_type.get("name")
    return _with_codecs_spelt_out(result)


def _with_codecs_spelt_out(holder: dict[str, Any]) -> dict[str, Any]:
    result = dict(holder)
    for name in holder.keys() & {"codecs", "index_codecs"}:
        result[name] = list(map(_spelt_out, holder[name]))
        for codec in result[name]:
            if codec.get("name") == "sharding_indexed":
                codec["configuration"] = _with_codecs_spelt_out(codec["configuration"])
    return result


def _spelt_out(extension: Any) -> dict[str, Any]:
    if not isinstance(extension, dict):
        return {"name": extension}
    return {name: value for name, value in extension.items() if name != "must_understand"}


def codec_names(document: dict[str, Any]) -> Iterator[str]:
    if document.get("zarr_format") == 2:
        yield from (codec["id"] for codec in _format_2_codecs(document) if codec)
        return
    for codec in map(_spelt_out, [*document.get("codecs", ()), *document.get("index_codecs", ())]):
        yield codec["name"]
        if codec["name"] == "sharding_indexed":
            yield from codec_names(codec["configuration"])


def require_codec(name: str, zarr_format: int) -> None:
    """imagecodecs registers nothing by itself, so one of its codecs is registered when a store needs it."""
    if not _is_installed(name, zarr_format) and name.startswith("imagecodecs_"):
        with suppress(ImportError, ValueError):
            module = importlib.import_module(
                "imagecodecs.numcodecs" if zarr_format == 2 else "imagecodecs.zarr"
            )
            module.register_codecs(codecs=[name])
    if not _is_installed(name, zarr_format):
        message = f"the codec {name!r} is not installed"
        raise MissingDependencyError(message, codec=name)


def _is_installed(name: str, zarr_format: int) -> bool:
    if zarr_format == 2:
        return compat.is_registered_in_numcodecs(name) or registry.find_by_format_2_id(name) is not None
    return bool(compat.zarr_codec_paths(name)) or registry.find_by_name(name) is not None
