"""Builds the `filters`, `serializer` and `compressors` arguments of `zarr.create_array`, for either format.

In format 3, the three arguments are the codecs from array to array, from array to bytes, and from bytes to
bytes. Format 2 has no such roles: it stores a list of filters, which may be of any kind, and at most one
compressor.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import zarr.abc.codec
from zarr.codecs import BytesCodec, ShardingCodec, TransposeCodec

from codecjar import _zarr_compat as compat
from codecjar.core.coerce import AnyCodec, as_codec, as_codec_list, is_numcodec, split_by_role
from codecjar.errors import ConfigError
from codecjar.metadata.formats import (
    StoredCodec,
    as_built_in_if_known,
    depends_on_chunk_shape,
    resolve_for_format_2,
    resolve_for_format_3,
)
from codecjar.metadata.parsing import mark_validated
from codecjar.metadata.rounding import find_rounding
from codecjar.metadata.third_party import has_third_party_codec, is_third_party, translate_codec
from codecjar.spec import ArraySpec, Shape
from codecjar.validation.plan import Scope
from codecjar.validation.validate import check_without_array


def split_codecs(codecs: object) -> dict[str, object]:
    """Turn a `codecs` argument into `filters` and `compressors`, as input for `resolve_for_new_array`.

    The split only tells format 2 which codec is the compressor. For format 3, `resolve_for_new_array` joins
    the lists again and sorts the codecs by their roles.
    """
    if not isinstance(codecs, AnyCodec):
        codecs = getattr(codecs, "pipeline", codecs)  # A `Suggestion` stands for its pipeline.
    codec_list = as_codec_list(codecs)
    if all(map(_may_be_compressor, codec_list)):
        return {"compressors": codec_list}
    if _may_be_compressor(codec_list[-1]):
        return {"filters": codec_list[:-1], "compressors": codec_list[-1:]}
    return {"filters": codec_list, "compressors": None}


def _may_be_compressor(codec: object) -> bool:
    """Say whether a codec is a bytes codec, or has no known role so that format 2 may take it for one."""
    if is_numcodec(codec) and is_third_party(codec):
        return True
    try:
        return isinstance(as_codec(codec), zarr.abc.codec.BytesBytesCodec)
    except ConfigError:  # Either only numcodecs has this codec, or it is no codec and is refused later.
        return True


def resolve_for_new_array(model: compat.ZarrArray, arguments: Mapping[str, object]) -> dict[str, object]:
    """Validate the codecs for a new array, and fill in what the user left out.

    Args:
        model: An array like the new array, but with zarr's default codecs.
        arguments: Those of `filters`, `serializer` and `compressors` that the user gave.

    Returns:
        All three arguments, ready for zarr.
    """
    try:
        chunk_shape = model.chunks
    except NotImplementedError:  # On a rectilinear grid, each chunk shape is checked when first written.
        chunk_shape = (0,) * model.ndim
    spec = ArraySpec(chunk_shape, model.dtype, model.fill_value)
    compressors = as_codec_list(arguments.get("compressors", model.compressors))
    codecs = [
        *as_codec_list(arguments.get("filters")),
        *as_codec_list(arguments.get("serializer")),
        *compressors,
    ]
    if model.metadata.zarr_format == 2:
        if spec.dtype.hasobject and "filters" not in arguments and "serializer" not in arguments:
            codecs = [*model.filters, *codecs]  # zarr's default filter is what serializes the strings.
        stored = resolve_for_format_2(codecs, spec)
        filter_count = len(stored) - 1 if compressors else len(stored)
        return _format_2_arguments(stored, filter_count) | {"serializer": "auto"}

    in_shard = isinstance(model.metadata.codecs[0], ShardingCodec)
    resolved = resolve_for_format_3(
        codecs, spec, sets_byte_order=compat.evolve_gets_filtered_dtype(), in_shard=in_shard
    )
    filters, serializer, bytes_codecs = split_by_role(mark_validated(resolved, spec))
    if serializer is None:
        # zarr's default serializer suits the array's dtype, which may differ from the filters' output.
        serializer = BytesCodec(endian="little") if filters and not spec.dtype.hasobject else model.serializer
    return {"filters": filters, "serializer": serializer, "compressors": bytes_codecs}


def resolve_for_plain_zarr(
    codecs: Sequence[object], spec: ArraySpec | None, zarr_format: int
) -> tuple[list[Any], Any, list[Any]]:
    """Return the filters, serializer and compressors for an array that zarr will create without codecjar.

    `spec` describes a chunk. Without it, only the checks that hold for any array are made. The serializer is
    `None` if zarr should choose it, and always in format 2.
    """
    if zarr_format == 3 and spec is not None:
        return split_by_role(resolve_for_format_3(codecs, spec, sets_byte_order=False))
    if zarr_format == 3:
        filters, serializer, compressors = split_by_role(list(map(as_codec, codecs)))
        check_without_array([*as_codec_list(serializer), *compressors], Scope.FORMAT_3)
        return filters, serializer, compressors
    if find_rounding(codecs) is not None:
        raise ConfigError(
            "in format 2, only codecjar's own arrays can round: use cj.create_array, or zarr_format=3",
            codec="Round",
        )
    stored = resolve_for_format_2(codecs, spec)
    # zarr adds the codec for strings by itself, but only if it is given no filters.
    is_text = spec is not None and spec.dtype.hasobject
    if is_text and len(stored) <= 2 and stored[0].codec_id.startswith("vlen-"):
        stored = stored[1:]
    return stored[:-1], None, stored[-1:]


def translate_for_copy(source: compat.ZarrArray, zarr_format: int, chunk_shape: Shape) -> dict[str, Any]:
    """Return the arguments that give a copy of an array the same codecs, in either format.

    Wherever possible, the copy's codecs produce the same bytes as the source's, so that chunks can be copied
    without being decoded.
    """
    # The spec has no fill value, so that a fill value which the source already has is not refused now.
    spec = ArraySpec(chunk_shape, source.dtype)
    if zarr_format == source.metadata.zarr_format:
        return _copy_in_same_format(source, spec, chunk_shape)
    if zarr_format == 2:
        return _copy_from_format_3_to_2(source, spec)
    return _copy_from_format_2_to_3(source, spec)


def _copy_in_same_format(source: compat.ZarrArray, spec: ArraySpec, chunk_shape: Shape) -> dict[str, object]:
    if source.metadata.zarr_format == 2 and chunk_shape != source.chunks:
        stored = [*source.filters, *source.compressors]
        if any(map(depends_on_chunk_shape, stored)):
            resolved = resolve_for_format_2(stored, spec, keeps_chunks=True)
            return _format_2_arguments(resolved, len(source.filters))
    arguments: dict[str, object] = {
        "filters": source.filters or None,
        "compressors": source.compressors or None,
    }
    if source.metadata.zarr_format == 3:
        arguments["serializer"] = source.serializer
    return arguments


def _copy_from_format_3_to_2(source: compat.ZarrArray, spec: ArraySpec) -> dict[str, object]:
    # Format 2 has neither a `bytes` codec nor a transpose. It can express a reversal of the axes as order F.
    all_codecs = (*source.filters, source.serializer, *source.compressors)
    codecs = [codec for codec in all_codecs if type(codec) is not BytesCodec]
    order = "F" if codecs[:1] == [_reverse_axes(source.ndim)] else "C"
    translated = [translate_codec(codec, 2) if is_third_party(codec) else codec for codec in codecs]
    stored = resolve_for_format_2(translated[1:] if order == "F" else translated, spec, keeps_chunks=True)
    has_compressor = source.compressors or has_third_party_codec(translated[-1:])
    filter_count = len(stored) - 1 if has_compressor else len(stored)
    return _format_2_arguments(stored, filter_count) | {"order": order}


def _copy_from_format_2_to_3(source: compat.ZarrArray, spec: ArraySpec) -> dict[str, object]:
    stored = (*source.filters, *source.compressors)
    translated = [translate_codec(codec, 3) for codec in stored if is_numcodec(codec)]
    resolved = resolve_for_format_3(
        translated, spec, sets_byte_order=compat.evolve_gets_filtered_dtype(), keeps_chunks=True
    )
    filters, serializer, compressors = split_by_role(mark_validated(resolved, None))
    # In format 3, the serializer holds the byte order, and a transpose takes the place of order F.
    if not serializer:
        serializer = BytesCodec(endian="big" if source.dtype.byteorder == ">" and not filters else "little")
    if source.order == "F" and source.ndim > 1:
        filters = [_reverse_axes(source.ndim), *filters]
    return {"filters": filters, "serializer": serializer, "compressors": compressors}


def _reverse_axes(ndim: int) -> TransposeCodec:
    return TransposeCodec(order=tuple(reversed(range(ndim))))


def list_array_codecs(array: compat.ZarrArray) -> list[StoredCodec]:
    """Return an array's codecs as one list, with codecjar's classes where it has them.

    If a sharding codec is the array's only codec, the list has the codecs inside the shards.
    """
    serializers = [array.serializer] if array.metadata.zarr_format == 3 else []
    return [as_built_in_if_known(codec) for codec in (*array.filters, *serializers, *array.compressors)]


def _format_2_arguments(stored: Sequence[compat.Numcodec], filter_count: int) -> dict[str, object]:
    return {"filters": stored[:filter_count] or None, "compressors": stored[filter_count:] or None}
