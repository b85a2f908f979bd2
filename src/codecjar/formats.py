"""A list of codecs to and from zarr's formats 2 and 3."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import zarr.abc.codec
import zarr.codecs
from numcodecs import vlen

from codecjar import _zarr_compat as compat
from codecjar.codecs import registry
from codecjar.codecs.base import Codec
from codecjar.codecs.flavours import as_codec, is_numcodec, listed
from codecjar.codecs.guards import TypedFilter
from codecjar.codecs.scaling import FixedScaleOffset
from codecjar.errors import ConfigError
from codecjar.pipeline.binding import Binder, by_role
from codecjar.pipeline.chain import Chain
from codecjar.spec import ArraySpec, notes_of

_VARIABLE_LENGTH = {zarr.codecs.VLenUTF8Codec: vlen.VLenUTF8, zarr.codecs.VLenBytesCodec: vlen.VLenBytes}


def bind_stored(codecs: Sequence[Any], like: compat.ZarrSpec) -> Chain:
    """Bind the codecs of an existing array, as zarr hands them to a pipeline."""
    if len(codecs) == 1 and type(codecs[0]) is compat.V2Codec:
        stored = [*(codecs[0].filters or ()), *listed(codecs[0].compressor)]
        fill = like.dtype.default_scalar() if like.fill_value is None else like.fill_value  # NaT for dates
        spec = ArraySpec(like.shape, like.dtype.to_native_dtype(), fill)
        in_format_3 = _from_format_2(stored, len(spec.shape), like.config.order)
        return Binder(strict=False, as_in_memory=True, like=like).bind(in_format_3, spec)
    return Binder(strict=False, like=like).bind(codecs, compat.from_zarr_spec(like))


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
        reverse = zarr.codecs.TransposeCodec(order=tuple(range(ndim))[::-1])
        return [reverse, *ours] if order == "F" else ours
    first = 0 if order == "F" else first  # zarr's own code must then see the array as it lies in memory
    return [*ours[:first], compat.V2Codec(filters=tuple(stored[first:last]), compressor=None), *ours[last:]]


def _known(codec: Any) -> Any:
    """Return our codec for one of numcodecs' own, or `None`."""
    if not is_numcodec(codec):
        return codec
    known = codec.codec_id in registry.built_in() or type(codec) in _VARIABLE_LENGTH.values()
    return as_codec(codec) if known and type(codec).__module__.startswith("numcodecs.") else None


def for_format_3(codecs: Sequence[Any], spec: ArraySpec, *, sets_byte_order: bool) -> list[Any]:
    """Return the codecs for a new array with chunks of `spec`, filled in and with every check passed."""
    parsed = [c._for_format_3() if isinstance(c, Codec) else c for c in map(as_codec, codecs)]
    filters, serializer, on_bytes = by_role(parsed)
    if serializer is None and spec.dtype.kind == "O":  # zarr's only objects are byte strings
        parsed = [*filters, zarr.codecs.VLenBytesCodec(), *on_bytes]
    binder = Binder(strict=True)
    binder.bind(parsed, spec)
    result = []
    for codec, reaching in binder.resolved:
        if isinstance(codec, Codec):
            _check_storable(codec)
            codec._check_format_3(reaching, sets_byte_order=sets_byte_order)
        elif notes_of(reaching).flattened and isinstance(codec, zarr.codecs.TransposeCodec):
            compat.check_not_transposed(codec)
        elif type(codec) is zarr.codecs.ShardingCodec:
            inner = ArraySpec(codec.chunk_shape, reaching.dtype, reaching.fill_value)
            codec = compat.with_inner_codecs(
                codec, for_format_3(codec.codecs, inner, sets_byte_order=sets_byte_order)
            )
        result.append(codec)
    return result


def for_format_2(codecs: Sequence[Any], spec: ArraySpec | None) -> list[Any]:
    """Return numcodecs' codecs for a new array. Given a spec, fill them in and check them."""
    given = [codec if is_numcodec(codec) else _expressible(codec) for codec in map(_from_dict, codecs)]
    given = [codec for codec in given if codec is not None]
    ours = [_known(codec) for codec in given]
    if spec is not None and spec.dtype.hasobject and None not in ours and by_role(ours)[1] is None:
        given.insert(0, vlen.VLenBytes() if spec.dtype.kind == "O" else vlen.VLenUTF8())
        ours.insert(0, _known(given[0]))
    if spec is not None:
        ours = _resolved_in_format_2(ours, spec, has_ours=not all(map(is_numcodec, given)))
    return [old if is_numcodec(old) else _to_numcodecs(new) for old, new in zip(given, ours, strict=True)]


def _resolved_in_format_2(codecs: list[Any], spec: ArraySpec, *, has_ours: bool) -> list[Any]:
    try:
        by_role([codec for codec in codecs if codec is not None])
    except ConfigError:
        if has_ours:
            raise
        return codecs  # numcodecs takes any order, and there is nothing to fill in
    known = next((i for i, codec in enumerate(codecs) if codec is None), len(codecs))
    if known == 0 and spec.dtype.hasobject:
        resolved = []
    else:
        binder = Binder(strict=True, as_in_memory=True)
        binder.bind(codecs[:known], spec)
        resolved = [_in_memory_order(codec, reaching) for codec, reaching in binder.resolved]
    # Nothing says what an unknown codec produces.
    single_bytes = ArraySpec((), "u1")
    rest = [
        c.resolve(single_bytes) if isinstance(c, Codec) and not isinstance(c, TypedFilter) else c
        for c in codecs[known:]
    ]
    return [*resolved, *rest]


def _in_memory_order(codec: Any, spec: ArraySpec) -> Any:
    """Refuse a byte order that numcodecs, which views memory and converts nothing, would misread."""
    if isinstance(codec, TypedFilter) and codec.input_dtype(spec) != spec.dtype:
        message = f"{codec!r} differs in byte order from the data, {spec.dtype.str!r}: leave its dtype out"
        raise ConfigError(message, codec=codec._title)
    if (
        isinstance(codec, Codec)
        and isinstance(codec, zarr.abc.codec.ArrayBytesCodec)
        and not spec.dtype.isnative
    ):
        message = (
            f"stock zarr would misread {spec.dtype.str!r} through {codec._title} in format 2: use format 3"
        )
        raise ConfigError(message, codec=codec._title)
    return codec


def _from_dict(codec: Any) -> Any:
    """Build a codec that only format 2 has from its metadata."""
    if isinstance(codec, dict) and "id" in codec and registry.lookup(codec["id"]) is None:
        from numcodecs import get_codec

        try:
            return get_codec(codec)
        except ValueError as error:
            raise ConfigError(
                f"there is no codec with the id {codec['id']!r}: install what defines it"
            ) from error
    return codec


def _expressible(thing: Any) -> Any:
    """Return the codec if format 2 can hold it, or `None` for one that it implies."""
    codec = as_codec(thing)
    if type(codec) is zarr.codecs.BytesCodec and compat.enum_text(codec.endian) != "big":
        return None
    if type(codec) in _VARIABLE_LENGTH:
        return _VARIABLE_LENGTH[type(codec)]()
    if not isinstance(codec, Codec) or getattr(codec, "codec_name", None) not in registry.built_in():
        raise ConfigError(f"format 2 cannot express {type(codec).__name__}: use zarr_format=3")
    return codec


def _to_numcodecs(codec: Codec) -> Any:
    _check_storable(codec)
    return codec.to_numcodecs()


def usable_fill(codecs: Sequence[Any], dtype: np.dtype[Any]) -> Any:
    """Return a fill value for an array that has no need of one: `None` if any will do."""
    for codec in codecs:
        if isinstance(codec, FixedScaleOffset) and dtype.kind in "iuf":
            zero = ArraySpec((), dtype, 0)
            return zero.fill_value if codec._encoded_fill(zero) is not None else codec._usable_fill(zero)
    return None


def _check_storable(codec: Codec) -> None:
    codec.to_dict()
    codec._check_storable()
