"""Codecs as zarr's arguments `filters`, `serializer` and `compressors`, in each format."""

from typing import Any

import zarr.abc.codec
from zarr.codecs import BytesCodec, ShardingCodec, TransposeCodec

from codecjar import _zarr_compat as compat
from codecjar.core.coerce import AnyCodec, as_codec, as_codec_list, is_numcodec, split_by_role
from codecjar.errors import ConfigError
from codecjar.metadata.formats import (
    as_built_in_if_known,
    depends_on_chunk_shape,
    resolve_for_format_2,
    resolve_for_format_3,
)
from codecjar.metadata.parsing import mark_validated
from codecjar.metadata.third_party import has_third_party_codec, is_third_party, translate_codec
from codecjar.spec import ArraySpec
from codecjar.validation.plan import Scope
from codecjar.validation.validate import check_without_array


def split_codecs(codecs: Any) -> dict[str, Any]:
    """Turn `codecs` into zarr's arguments. Only format 2 needs to be told which is the compressor."""
    if not isinstance(codecs, AnyCodec):
        codecs = getattr(codecs, "pipeline", codecs)  # a `Suggestion`
    codecs = as_codec_list(codecs)
    if all(map(_works_on_bytes, codecs)):
        return {"compressors": codecs}
    if _works_on_bytes(codecs[-1]):
        return {"filters": codecs[:-1], "compressors": codecs[-1:]}
    return {"filters": codecs, "compressors": None}


def _works_on_bytes(codec: Any) -> bool:
    if is_numcodec(codec) and is_third_party(
        codec
    ):  # it has no role, so format 2 stores it as the compressor
        return True
    try:
        return isinstance(as_codec(codec), zarr.abc.codec.BytesBytesCodec)
    except ConfigError:  # likewise one that only numcodecs has. What is no codec is refused later
        return True


def resolve_for_new_array(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Validate and complete the arguments that were given. `model` is such an array with zarr's defaults."""
    try:
        shape = model.chunks
    except NotImplementedError:  # a rectilinear grid: each size is checked when it is first written
        shape = (0,) * model.ndim
    spec = ArraySpec(shape, model.dtype, model.fill_value)
    compressors = as_codec_list(given.get("compressors", model.compressors))
    codecs = [*as_codec_list(given.get("filters")), *as_codec_list(given.get("serializer")), *compressors]
    if model.metadata.zarr_format == 2:
        if spec.dtype.hasobject and "filters" not in given and "serializer" not in given:
            codecs = [*model.filters, *codecs]
        stored = resolve_for_format_2(codecs, spec)
        return _in_format_2(stored, len(stored) - bool(compressors)) | {"serializer": "auto"}
    in_shard = isinstance(model.metadata.codecs[0], ShardingCodec)
    resolved = resolve_for_format_3(
        codecs, spec, sets_byte_order=compat.evolve_gets_filtered_dtype(), in_shard=in_shard
    )
    filters, serializer, compressors = split_by_role(mark_validated(resolved, spec))
    if serializer is None:
        serializer = BytesCodec(endian="little") if filters and not spec.dtype.hasobject else model.serializer
    return {"filters": filters, "serializer": serializer, "compressors": compressors}


def resolve_for_plain_zarr(
    codecs: list[Any], spec: ArraySpec | None, zarr_format: int
) -> tuple[list[Any], Any, list[Any]]:
    """Return the filters, serializer and compressors for an array that zarr will create without us."""
    if zarr_format == 3 and spec is not None:
        return split_by_role(resolve_for_format_3(codecs, spec, sets_byte_order=False))
    if zarr_format == 3:
        filters, serializer, compressors = split_by_role(list(map(as_codec, codecs)))
        check_without_array([*as_codec_list(serializer), *compressors], Scope.FORMAT_3)
        return filters, serializer, compressors
    stored = resolve_for_format_2(codecs, spec)
    # zarr adds the codec for strings by itself, but only if it is given no filters.
    is_text = spec is not None and spec.dtype.hasobject
    if is_text and len(stored) <= 2 and stored[0].codec_id.startswith("vlen-"):
        stored = stored[1:]
    return stored[:-1], None, stored[-1:]


def translate_for_copy(old: Any, zarr_format: int, chunks: tuple[int, ...]) -> dict[str, Any]:
    """Express an array's codecs in a format, so that its chunks' bytes stay the same wherever they can."""
    spec = ArraySpec(chunks, old.dtype)  # with no fill value: the store has lived with its own so far
    reverse = TransposeCodec(order=tuple(range(old.ndim))[::-1])
    if zarr_format == old.metadata.zarr_format == 2 and chunks != old.chunks:
        stored = [*old.filters, *old.compressors]
        if any(map(depends_on_chunk_shape, stored)):
            return _in_format_2(resolve_for_format_2(stored, spec, keeps_chunks=True), len(old.filters))
    if zarr_format == old.metadata.zarr_format:
        kept = {"filters": old.filters or None, "compressors": old.compressors or None}
        return kept | ({"serializer": old.serializer} if zarr_format == 3 else {})
    if zarr_format == 2:
        codecs = [
            codec
            for codec in (*old.filters, old.serializer, *old.compressors)
            if type(codec) is not BytesCodec
        ]
        order = "F" if codecs[:1] == [reverse] else "C"
        codecs = [translate_codec(codec, 2) if is_third_party(codec) else codec for codec in codecs]
        stored = resolve_for_format_2(codecs[order == "F" :], spec, keeps_chunks=True)
        has_compressor = bool(old.compressors or has_third_party_codec(codecs[-1:]))
        return _in_format_2(stored, len(stored) - has_compressor) | {"order": order}
    codecs = [translate_codec(codec, 3) for codec in (*old.filters, *old.compressors) if is_numcodec(codec)]
    codecs = resolve_for_format_3(
        codecs, spec, sets_byte_order=compat.evolve_gets_filtered_dtype(), keeps_chunks=True
    )
    filters, serializer, compressors = split_by_role(mark_validated(codecs, None))
    serializer = serializer or BytesCodec(
        endian="big" if old.dtype.byteorder == ">" and not filters else "little"
    )
    filters = [reverse, *filters] if old.order == "F" and old.ndim > 1 else filters
    return {"filters": filters, "serializer": serializer, "compressors": compressors}


def list_array_codecs(array: Any) -> list[Any]:
    """Return an array's codecs as one list, ours where we have them. A plain shard is left out."""
    serializer = [array.serializer] if array.metadata.zarr_format == 3 else []
    return [*map(as_built_in_if_known, (*array.filters, *serializer, *array.compressors))]


def _in_format_2(stored: list[Any], filter_count: int) -> dict[str, Any]:
    return {"filters": stored[:filter_count] or None, "compressors": stored[filter_count:] or None}
