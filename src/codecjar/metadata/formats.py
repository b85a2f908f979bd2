"""Converts lists of codecs to and from zarr's formats 2 and 3.

Validation and chains work on format 3 codecs, each of which has a role: filter, serializer or bytes codec.
Format 2 stores numcodecs codecs, which have no roles and may come in any order. So a format 2 list is first
mapped to its format 3 *equivalents*. A codec that has no equivalent is *unknown*, and zarr has to run it.

To *resolve* a list is to validate it for a new array, and to fill in the fields that its codecs infer.
"""

import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias, cast

import numcodecs
import zarr.abc.codec
from numcodecs import vlen
from zarr.codecs import BytesCodec, ShardingCodec, TransposeCodec, VLenBytesCodec, VLenUTF8Codec

from codecjar import _zarr_compat as compat
from codecjar.codecs.compressors.shuffle import Provenance, resolve_shuffle_element_size
from codecjar.codecs.filters.scale_offset import merge_into_fixed_scale_offset
from codecjar.codecs.serializers.round import Round
from codecjar.core import registry
from codecjar.core.codec import Codec
from codecjar.core.coerce import (
    AnyCodec,
    as_codec,
    as_codec_list,
    is_defined_by_metadata,
    is_numcodec,
    split_by_role,
)
from codecjar.core.missing_values import MissingValues
from codecjar.errors import CodecError, ConfigError
from codecjar.metadata.rounding import find_rounding, with_rounding
from codecjar.spec import ArraySpec
from codecjar.validation.plan import NEW_DATA, CodecPlan, Scope
from codecjar.validation.validate import (
    PLACEHOLDER_BYTES_SPEC,
    check_format_2_supports,
    check_without_array,
    validate_codecs,
)

StoredCodec: TypeAlias = AnyCodec | compat.Numcodec
"""A codec object of either format."""

_VLEN_CODECS = {VLenUTF8Codec: vlen.VLenUTF8, VLenBytesCodec: vlen.VLenBytes}
"""zarr's serializers for variable-length strings, each with its numcodecs class for format 2."""


def format_2_codecs(metadata: compat.ArrayV2Metadata | compat.V2Codec) -> list[compat.Numcodec]:
    """Return the filters and then the compressor of format 2 metadata, or of zarr's `V2Codec`."""
    return [*(metadata.filters or ()), *as_codec_list(metadata.compressor)]


def plan_existing_array(
    codecs: Sequence[AnyCodec],
    like: compat.ZarrSpec,
    provenance: Provenance,
    missing: MissingValues | None = None,
    rounding: Round | None = None,
) -> CodecPlan:
    """Validate the codecs of an existing array of either format, and return their plan.

    Args:
        codecs: The codecs as zarr hands them to a pipeline. In format 2 that is a single `V2Codec`.
        like: zarr's spec for a chunk.
        provenance: Clues to which library wrote the array. They decide what a shuffle with an `elementsize`
            of 0 means, on which netCDF and numcodecs disagree.
        missing: The values that stand for missing data in the array.
        rounding: The array's `Round`, if `codecs` cannot show it.
    """
    if len(codecs) != 1 or type(codecs[0]) is not compat.V2Codec:
        codecs = with_rounding(codecs, rounding)
        return validate_codecs(codecs, compat.from_zarr_spec(like), missing=missing, like=like)
    dtype = like.dtype.to_native_dtype()
    stored = [resolve_shuffle_element_size(codec, dtype, provenance) for codec in format_2_codecs(codecs[0])]
    # Without a fill value, zarr reads the data type's default, which for dates is NaT and not zero.
    fill_value = like.dtype.default_scalar() if like.fill_value is None else like.fill_value
    spec = ArraySpec(like.shape, dtype, fill_value)
    in_format_3 = with_rounding(_map_to_format_3(stored, len(spec.shape), like.config.order), rounding)
    return validate_codecs(in_format_3, spec, missing=missing, in_format_2=True, like=like)


def plan_new_array(codecs: Sequence[object], spec: ArraySpec, zarr_format: int) -> CodecPlan:
    """Return the plan that a new array with these codecs would run, or raise if it would be refused."""
    if zarr_format == 3:
        return validate_codecs(resolve_for_format_3(codecs, spec, sets_byte_order=True), spec)
    stored = resolve_for_format_2(codecs, spec)
    return validate_codecs(_map_to_format_3(stored, len(spec.shape), "C"), spec, in_format_2=True)


def resolve_shuffle_sizes(metadata: compat.ZarrMetadata, provenance: Provenance) -> compat.ZarrMetadata:
    """Replace the ambiguous size 0 of a format 2 shuffle by the element size that its writer meant.

    If nothing has to change, the result is the very same metadata object.
    """
    if metadata.zarr_format == 3:
        return metadata
    stored = format_2_codecs(metadata)
    dtype = metadata.dtype.to_native_dtype()
    resolved = [resolve_shuffle_element_size(codec, dtype, provenance) for codec in stored]
    if all(map(operator.is_, resolved, stored)):
        return metadata
    compressor = resolved.pop() if metadata.compressor else metadata.compressor
    return replace(metadata, filters=tuple(resolved) or None, compressor=compressor)


def _map_to_format_3(stored: Sequence[compat.Numcodec], ndim: int, order: str) -> list[AnyCodec]:
    """Return a list of format 3 codecs that reads and writes the same chunks as a format 2 list.

    The known filters at the start and the known bytes codecs at the end become their equivalents. If anything
    but a single known serializer lies between them, zarr's `V2Codec` runs that part, as the serializer.
    """
    equivalents = [_equivalent_or_none(codec) for codec in stored]
    start, stop = 0, len(equivalents)
    while start < stop and isinstance(equivalents[start], zarr.abc.codec.ArrayArrayCodec):
        start += 1
    while start < stop and isinstance(equivalents[stop - 1], zarr.abc.codec.BytesBytesCodec):
        stop -= 1
    if start == stop or (
        start + 1 == stop and isinstance(equivalents[start], zarr.abc.codec.ArrayBytesCodec)
    ):
        if order == "F":
            return [TransposeCodec(order=tuple(reversed(range(ndim)))), *equivalents]
        return equivalents
    if order == "F":  # `V2Codec` applies the memory order itself, so it must run the leading filters too.
        start = 0
    run_by_zarr = compat.V2Codec(filters=tuple(stored[start:stop]), compressor=None)
    return [*equivalents[:start], run_by_zarr, *equivalents[stop:]]


def _equivalent_or_none(codec: Any) -> Any:
    """Return a numcodecs codec's format 3 equivalent, or `None`. Any other codec comes back as it is.

    A third party's subclass of a known codec has no equivalent, since it may encode differently.
    """
    if not is_numcodec(codec):
        return codec
    is_known = registry.find_by_format_2_id(codec.codec_id) or type(codec) in _VLEN_CODECS.values()
    return as_codec(codec) if is_known and is_defined_by_metadata(codec) else None


def as_built_in_if_known(codec: Any) -> Any:
    """Return codecjar's equivalent of a codec of either format, or the codec itself if there is none."""
    with suppress(CodecError):
        if not is_numcodec(codec):
            return as_codec(codec)
        if registry.find_by_format_2_id(codec.codec_id) and is_defined_by_metadata(codec):
            return as_codec(codec)
    return codec


def resolve_for_format_3(
    codecs: Sequence[object],
    spec: ArraySpec,
    *,
    sets_byte_order: bool,
    in_shard: bool = False,
    keeps_chunks: bool = False,
) -> list[AnyCodec]:
    """Validate the codecs for a new format 3 array, and return them with their inferred fields filled in.

    Args:
        codecs: Anything that `as_codec` takes, in order.
        spec: The spec of a chunk.
        sets_byte_order: True if the caller will choose a serializer that suits the filters' output dtype, and
            false if it leaves the choice to zarr.
        in_shard: True if the codecs will be inside a sharding codec.
        keeps_chunks: True if the new array's chunks will be copied, still encoded, from an existing array.
    """
    parsed = list(map(_as_format_3_codec, codecs))
    filters, serializer, bytes_codecs = split_by_role(parsed)
    if serializer is None and spec.dtype.kind == "O":  # The only objects that zarr stores are byte strings.
        parsed = [*filters, VLenBytesCodec(), *bytes_codecs]
    scope = _new_array_scope(keeps_chunks=keeps_chunks) | Scope.FORMAT_3
    if in_shard:
        scope |= Scope.IN_SHARD
    if not sets_byte_order:
        scope |= Scope.ZARRS_BYTE_ORDER
    return validate_codecs(parsed, spec).require(scope).codecs


def _new_array_scope(*, keeps_chunks: bool) -> Scope:
    """Return the scopes of the validation errors that prevent a new array, in either format."""
    return NEW_DATA if keeps_chunks else NEW_DATA | Scope.NEW_CHUNKS


def _as_format_3_codec(codec_like: object) -> AnyCodec:
    codec: AnyCodec = as_codec(codec_like)
    if type(codec) is ShardingCodec:
        return compat.with_inner_codecs(codec, map(_as_format_3_codec, codec.codecs))
    return codec.for_format(3) if isinstance(codec, Codec) else codec


def resolve_for_format_2(
    codecs: Sequence[object], spec: ArraySpec | None, *, keeps_chunks: bool = False
) -> list[compat.Numcodec]:
    """Validate the codecs for a new format 2 array, and return the numcodecs codecs to store.

    Args:
        codecs: Codecs from any library, or their metadata, in order.
        spec: The spec of a chunk. Without it, no field is filled in, and only the checks that hold for any
            array are made.
        keeps_chunks: True if the new array's chunks will be copied, still encoded, from an existing array.
    """
    built = map(_build_if_unknown, codecs)
    parsed: list[Any] = [codec if is_numcodec(codec) else as_codec(codec) for codec in built]
    # Format 2 lacks `ScaleOffset` and `CastValue`, has no `bytes` codec, and uses numcodecs' string codecs.
    parsed = [codec for codec in merge_into_fixed_scale_offset(parsed) if not _is_default_serializer(codec)]
    parsed = [_VLEN_CODECS[type(codec)]() if type(codec) in _VLEN_CODECS else codec for codec in parsed]
    rounding = find_rounding(parsed)
    check_format_2_supports(codec for codec in parsed if not is_numcodec(codec) and codec is not rounding)
    equivalents = [_equivalent_or_none(codec) for codec in parsed]
    if rounding is not None and None in equivalents and parsed[0] is not rounding:
        raise ConfigError(
            "in format 2, Round must come first in a list with third-party codecs", codec="Round"
        )

    # Strings need a serializer. If the list has an unknown codec, that may be the serializer.
    if spec is not None and spec.dtype.hasobject and None not in equivalents:
        _, serializer, _ = split_by_role(equivalents)
        if serializer is None:
            parsed.insert(0, vlen.VLenBytes() if spec.dtype.kind == "O" else vlen.VLenUTF8())
            equivalents.insert(0, _equivalent_or_none(parsed[0]))

    try:
        split_by_role([codec for codec in equivalents if codec is not None])
    except ConfigError:
        # numcodecs takes its own codecs in any order, and they have no fields to fill in.
        if spec is not None and not all(map(is_numcodec, parsed)):
            raise
    else:
        equivalents = _validate_for_format_2(equivalents, spec, keeps_chunks=keeps_chunks)

    stored = []
    for original, resolved in zip(parsed, equivalents, strict=True):
        if original is rounding:  # Format 2 stores nothing for it, so the caller has to keep it.
            continue
        # Keep the user's own numcodecs object, unless it describes chunks of another shape.
        is_up_to_date = is_numcodec(original) and (
            not depends_on_chunk_shape(resolved) or resolved == _equivalent_or_none(original)
        )
        stored.append(original if is_up_to_date else resolved.to_numcodecs())
    return stored


def depends_on_chunk_shape(codec: object) -> bool:
    """Say whether a codec's format 2 configuration includes the chunk shape, by trying two shapes."""
    equivalent = as_built_in_if_known(codec) if is_numcodec(codec) else codec
    small, large = ArraySpec(1, "u1"), ArraySpec(2, "u1")
    if not isinstance(equivalent, Codec):
        return False
    return equivalent.for_format(2, small) != equivalent.for_format(2, large)


def _validate_for_format_2(
    codecs: list[AnyCodec | None], spec: ArraySpec | None, *, keeps_chunks: bool
) -> list[AnyCodec | None]:
    """Validate the equivalents of a format 2 list, and fill in their fields. `None` is an unknown codec.

    Nothing says what an unknown codec produces, so only the codecs before the first unknown codec can be
    validated against `spec`. The rest get the checks that hold for any array.
    """
    leading: list[AnyCodec] = []
    if spec is not None:
        for codec in codecs:
            if codec is None:
                break
            leading.append(codec)
    rest = codecs[len(leading) :]

    resolved: list[AnyCodec | None] = []
    if spec is not None and leading:
        # A codec may require a checksum after it, which may well be in the rest of the list. `keeps_chunks`
        # turns that one check off.
        scope = _new_array_scope(keeps_chunks=keeps_chunks or bool(rest)) | Scope.FORMAT_2
        for stage in validate_codecs(leading, spec, in_format_2=True).require(scope).stages:
            if isinstance(stage.codec, Codec):
                resolved.append(cast(AnyCodec, stage.codec.for_format(2, stage.input_context.spec)))
            elif stage.codec is not None:  # `None` is the default serializer, which the plan has added.
                resolved.append(stage.codec)

    known_rest = [codec for codec in rest if codec is not None]
    check_without_array(known_rest, Scope.FORMAT_2, keeps_chunks=keeps_chunks)
    for codec in rest:
        if (
            spec is not None
            and isinstance(codec, Codec)
            and isinstance(codec, zarr.abc.codec.BytesBytesCodec)
        ):
            resolved.append(codec.resolve(PLACEHOLDER_BYTES_SPEC))  # Its input is taken to be plain bytes.
        else:
            resolved.append(codec)
    return resolved


def _build_if_unknown(codec: object) -> object:
    """Have numcodecs build a codec from format 2 metadata, if codecjar has no class for its id."""
    if not isinstance(codec, dict) or "id" not in codec or registry.find_by_name(codec["id"]) is not None:
        return codec
    with suppress(ValueError):
        return numcodecs.get_codec(codec)
    raise ConfigError(f"there is no codec with the id {codec['id']!r}: install the library that defines it")


def _is_default_serializer(codec: object) -> bool:
    """Say whether a codec is a `BytesCodec` that is not big-endian, which format 2 does not need to store."""
    return type(codec) is BytesCodec and compat.enum_value(codec.endian) != "big"
