"""A list of codecs to and from zarr's formats 2 and 3."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numcodecs
import zarr.abc.codec
from numcodecs import vlen
from zarr.codecs import BytesCodec, ShardingCodec, TransposeCodec, VLenBytesCodec, VLenUTF8Codec

from codecjar import _zarr_compat as compat
from codecjar.codecs.compressors.shuffle import Provenance, resolve_shuffle_element_size
from codecjar.codecs.filters.scale_offset import merge_into_fixed_scale_offset
from codecjar.core import registry
from codecjar.core.codec import Codec
from codecjar.core.coerce import as_codec, as_codec_list, is_defined_by_metadata, is_numcodec, split_by_role
from codecjar.core.missing_values import MissingValues
from codecjar.errors import CodecError, ConfigError
from codecjar.spec import ArraySpec
from codecjar.validation.plan import NEW_DATA, CodecPlan, Scope
from codecjar.validation.validate import (
    PLACEHOLDER_BYTES_SPEC,
    check_format_2_supports,
    check_without_array,
    validate_codecs,
)

_VARIABLE_LENGTH = {VLenUTF8Codec: vlen.VLenUTF8, VLenBytesCodec: vlen.VLenBytes}


def format_2_codecs(metadata: Any) -> list[Any]:
    """Return the filters and then the compressor of zarr's metadata of format 2, or of a `V2Codec`."""
    return [*(metadata.filters or ()), *as_codec_list(metadata.compressor)]


def plan_existing_array(
    codecs: Sequence[Any], like: compat.ZarrSpec, provenance: Provenance, missing: MissingValues | None = None
) -> CodecPlan:
    """Judge the codecs of an existing array, as zarr hands them to a pipeline."""
    if len(codecs) != 1 or type(codecs[0]) is not compat.V2Codec:
        return validate_codecs(codecs, compat.from_zarr_spec(like), missing=missing, like=like)
    dtype = like.dtype.to_native_dtype()
    stored = [resolve_shuffle_element_size(codec, dtype, provenance) for codec in format_2_codecs(codecs[0])]
    fill = like.dtype.default_scalar() if like.fill_value is None else like.fill_value  # NaT for dates
    spec = ArraySpec(like.shape, dtype, fill)
    in_format_3 = _from_format_2(stored, len(spec.shape), like.config.order)
    return validate_codecs(in_format_3, spec, missing=missing, in_format_2=True, like=like)


def plan_new_array(codecs: Sequence[Any], spec: ArraySpec, zarr_format: int) -> CodecPlan:
    """Return the plan that a new array with these codecs would run, or raise if it would be refused."""
    if zarr_format == 3:
        return validate_codecs(resolve_for_format_3(codecs, spec, sets_byte_order=True), spec)
    return validate_codecs(
        _from_format_2(resolve_for_format_2(codecs, spec), len(spec.shape), "C"), spec, in_format_2=True
    )


def resolve_shuffle_sizes(metadata: Any, provenance: Provenance) -> Any:
    """Return zarr's metadata with what format 2 leaves ambiguous made explicit, or else the same object."""
    if metadata.zarr_format == 3:
        return metadata
    stored, dtype = format_2_codecs(metadata), metadata.dtype.to_native_dtype()
    meant = [resolve_shuffle_element_size(codec, dtype, provenance) for codec in stored]
    if all(map(operator.is_, meant, stored)):
        return metadata
    compressor = metadata.compressor and meant.pop()
    return replace(metadata, filters=tuple(meant) or None, compressor=compressor)


def _from_format_2(stored: Sequence[Any], ndim: int, order: str) -> list[Any]:
    """Map format 2's codecs, which have no roles and come in any order, onto a format 3 list.

    Filters of ours at the start and bytes codecs at the end become ours. What lies between is left to zarr.
    """
    ours = [_known(codec) for codec in stored]
    first, last = 0, len(ours)
    while first < last and isinstance(ours[first], zarr.abc.codec.ArrayArrayCodec):
        first += 1
    while first < last and isinstance(ours[last - 1], zarr.abc.codec.BytesBytesCodec):
        last -= 1
    if first == last or (first + 1 == last and isinstance(ours[first], zarr.abc.codec.ArrayBytesCodec)):
        return [TransposeCodec(order=tuple(range(ndim))[::-1]), *ours] if order == "F" else ours
    first = 0 if order == "F" else first  # zarr's own code must then see the array as it lies in memory
    return [*ours[:first], compat.V2Codec(filters=tuple(stored[first:last]), compressor=None), *ours[last:]]


def _known(codec: Any) -> Any:
    """Return our codec for one of numcodecs' own, or `None`."""
    if not is_numcodec(codec):
        return codec
    known = registry.find_by_format_2_id(codec.codec_id) or type(codec) in _VARIABLE_LENGTH.values()
    return as_codec(codec) if known and is_defined_by_metadata(codec) else None


def as_built_in_if_known(codec: Any) -> Any:
    """Return our codec for a stored one of either format, or the codec itself if we have none."""
    with suppress(CodecError):
        if not is_numcodec(codec) or (
            registry.find_by_format_2_id(codec.codec_id) and is_defined_by_metadata(codec)
        ):
            return as_codec(codec)
    return codec


def resolve_for_format_3(
    codecs: Sequence[Any],
    spec: ArraySpec,
    *,
    sets_byte_order: bool,
    in_shard: bool = False,
    keeps_chunks: bool = False,
) -> list[Any]:
    """Return the codecs for a new array with chunks of `spec`, filled in and with every check passed.

    `sets_byte_order` says that the caller will choose a serializer that suits the filtered dtype.
    `keeps_chunks` says that the array only takes over the chunks of an existing one.
    """
    parsed = list(map(_in_format_3, codecs))
    filters, serializer, on_bytes = split_by_role(parsed)
    if serializer is None and spec.dtype.kind == "O":  # zarr's only objects are byte strings
        parsed = [*filters, VLenBytesCodec(), *on_bytes]
    scope = _new_array(keeps_chunks) | Scope.FORMAT_3
    scope |= Scope.IN_SHARD if in_shard else scope
    return (
        validate_codecs(parsed, spec)
        .require(scope if sets_byte_order else scope | Scope.ZARRS_BYTE_ORDER)
        .codecs
    )


def _new_array(keeps_chunks: bool) -> Scope:
    return NEW_DATA if keeps_chunks else NEW_DATA | Scope.NEW_CHUNKS


def _in_format_3(thing: Any) -> Any:
    codec = as_codec(thing)
    if type(codec) is ShardingCodec:
        return compat.with_inner_codecs(codec, map(_in_format_3, codec.codecs))
    return codec.for_format(3) if isinstance(codec, Codec) else codec


def resolve_for_format_2(
    codecs: Sequence[Any], spec: ArraySpec | None, *, keeps_chunks: bool = False
) -> list[Any]:
    """Return numcodecs' codecs for a new array. Given a spec, fill them in and check them."""
    given = [codec if is_numcodec(codec) else as_codec(codec) for codec in map(_from_dict, codecs)]
    given = [codec for codec in merge_into_fixed_scale_offset(given) if not _is_implied(codec)]
    given = [_VARIABLE_LENGTH[type(codec)]() if type(codec) in _VARIABLE_LENGTH else codec for codec in given]
    check_format_2_supports(codec for codec in given if not is_numcodec(codec))
    ours = [_known(codec) for codec in given]
    if spec is not None and spec.dtype.hasobject and None not in ours and split_by_role(ours)[1] is None:
        given.insert(0, vlen.VLenBytes() if spec.dtype.kind == "O" else vlen.VLenUTF8())
        ours.insert(0, _known(given[0]))
    try:
        split_by_role([codec for codec in ours if codec is not None])
    except ConfigError:
        if spec is not None and not all(map(is_numcodec, given)):
            raise
    else:  # numcodecs takes its own codecs in any order, and those have nothing to fill in
        ours = _validated_in_format_2(ours, spec, keeps_chunks)
    return [
        old
        if is_numcodec(old) and (not depends_on_chunk_shape(new) or new == _known(old))
        else new.to_numcodecs()
        for old, new in zip(given, ours, strict=True)
    ]


def depends_on_chunk_shape(codec: Any) -> bool:
    """Say whether format 2 stores something of the array's chunks in a codec's configuration."""
    ours = as_built_in_if_known(codec) if is_numcodec(codec) else codec
    small, large = ArraySpec(1, "u1"), ArraySpec(2, "u1")
    return isinstance(ours, Codec) and ours.for_format(2, small) != ours.for_format(2, large)


def _validated_in_format_2(codecs: list[Any], spec: ArraySpec | None, keeps_chunks: bool) -> list[Any]:
    known = 0 if spec is None else next((i for i, codec in enumerate(codecs) if codec is None), len(codecs))
    head = []
    if spec is not None and known:
        # What follows a codec that we don't know may well be a checksum.
        scope = _new_array(keeps_chunks or known < len(codecs)) | Scope.FORMAT_2
        head = [
            stage.codec.for_format(2, stage.input_context.spec)
            if isinstance(stage.codec, Codec)
            else stage.codec
            for stage in validate_codecs(codecs[:known], spec, in_format_2=True).require(scope).stages
            if stage.codec is not None
        ]
    rest = codecs[known:]
    check_without_array(
        [codec for codec in rest if codec is not None], Scope.FORMAT_2, keeps_chunks=keeps_chunks
    )
    if spec is not None:  # nothing says what an unknown codec produces, so it is taken for bytes
        on_bytes = zarr.abc.codec.BytesBytesCodec
        rest = [
            c.resolve(PLACEHOLDER_BYTES_SPEC) if isinstance(c, Codec) and isinstance(c, on_bytes) else c
            for c in rest
        ]
    return [*head, *rest]


def _from_dict(codec: Any) -> Any:
    """Build a codec that only format 2 has from its metadata."""
    if not isinstance(codec, dict) or "id" not in codec or registry.find_by_name(codec["id"]) is not None:
        return codec
    with suppress(ValueError):
        return numcodecs.get_codec(codec)
    raise ConfigError(f"there is no codec with the id {codec['id']!r}: install what defines it")


def _is_implied(codec: Any) -> bool:
    return type(codec) is BytesCodec and compat.enum_value(codec.endian) != "big"
