"""Carries `Round` for an array whose metadata cannot name it.

zarr keeps the codec objects that a new format 3 array was given, so there `Round` needs no help. But format 2
has no serializer, and `convert` opens its target from the planned metadata. In those two cases the codec is
taken out of the list at creation, kept in the array's state, and put back into the plan for each write.
"""

from collections.abc import Iterable, Sequence

import zarr.abc.codec
from zarr.codecs import BytesCodec, ShardingCodec

from codecjar import _zarr_compat as compat
from codecjar.codecs.serializers.round import Round
from codecjar.core.coerce import AnyCodec


def find_rounding(codecs: Iterable[object]) -> Round | None:
    """Return the `Round` in a list of codecs, or in a shard among them, if there is one."""
    for codec in codecs:
        if type(codec) is Round:
            return codec
        if isinstance(codec, ShardingCodec):
            return find_rounding(codec.codecs)
    return None


def with_rounding(codecs: Sequence[AnyCodec], rounding: Round | None) -> list[AnyCodec]:
    """Return an array's codecs, in format 3's terms, with the rounding put back after the filters."""
    result = list(codecs)
    if rounding is None:
        return result
    position = sum(isinstance(codec, zarr.abc.codec.ArrayArrayCodec) for codec in result)
    serializer = result[position] if position < len(result) else None
    if isinstance(serializer, ShardingCodec):
        result[position] = compat.with_inner_codecs(serializer, with_rounding(serializer.codecs, rounding))
    elif isinstance(serializer, BytesCodec):  # This is how format 3 stored the `Round`.
        result[position] = rounding
    else:  # In format 2, a third-party codec may be acting as the serializer.
        result.insert(position, rounding.as_filter())
    return result
