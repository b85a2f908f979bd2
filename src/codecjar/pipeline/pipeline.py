"""`Pipeline`: a list of codecs as one value."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import zarr.codecs

from codecjar._array_likes import as_lossless_array
from codecjar._backports import cached_property
from codecjar._zarr_compat import enum_value
from codecjar.core.buffers import as_flat_bytes
from codecjar.core.codec import Codec
from codecjar.core.coerce import as_codec, as_codec_list, split_by_role, to_picklable_codec
from codecjar.core.params import thaw
from codecjar.errors import ConfigError
from codecjar.pipeline.binding import build_chain
from codecjar.pipeline.chain import Chain
from codecjar.spec import Array, ArraySpec, BytesLike, parse_dtype
from codecjar.validation.plan import NEW_DATA
from codecjar.validation.validate import validate_codecs

_MOST_CHAINS = 64


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Pipeline:
    """Codecs applied in order to one array: filters, then a serializer, then compressors and checksums.

    Without a serializer, elements are stored little-endian in C order, and NumPy's variable-length strings
    as `vlen-utf8`. A pipeline is immutable, hashable, picklable and safe to share between threads.

    Args:
        codecs: One codec or a sequence, of any flavour that `as_codec` takes.

    Raises:
        ConfigError: The codecs are out of order.
    """

    __module__ = "codecjar"

    codecs: tuple[Any, ...]

    def __init__(self, codecs: Any = ()) -> None:
        parsed = tuple(map(as_codec, as_codec_list(codecs)))
        split_by_role(parsed)
        vars(self).update(codecs=parsed, _encoders={}, _decoders={}, _last=(None, None))

    def encode(self, array: Any, spec: Any = None) -> BytesLike:
        """Encode an array of any layout into flat bytes.

        Args:
            array: The values. They are not modified, and the result shares no memory with them.
            spec: The array's spec, if it has a fill value that lossy codecs must keep exact. An array
                stands for its spec.

        Raises:
            ConfigError: The codecs cannot take this dtype, size or fill value.
            DataLossError: A value would not come back.
        """
        if type(array) is not np.ndarray:
            array = as_lossless_array(array, "a pipeline")
            if np.any(getattr(array, "mask", False)):
                raise ConfigError("a pipeline would drop this array's mask: encode array.filled(value)")
            array = np.asarray(array)
        if spec is not None and type(spec) is not ArraySpec:
            spec = ArraySpec.of(spec)
        encoders: dict[Any, Chain] = self._encoders  # type: ignore[attr-defined]
        chain = encoders.get((array.shape, array.dtype, spec)) or _remember(
            encoders, (array.shape, parse_dtype(array.dtype), spec), self._encoder(array, spec)
        )
        data = chain.encode(array)
        return (
            data if chain.always_copies or not np.may_share_memory(array, memoryview(data)) else bytes(data)
        )

    def _encoder(self, array: Array, spec: ArraySpec | None) -> Chain:
        spec = ArraySpec.of(array if spec is None else spec)
        if spec.shape != array.shape or not np.can_cast(array.dtype, spec.dtype, "equiv"):
            raise ConfigError(
                f"an array of shape {array.shape} and dtype {array.dtype} does not match {spec}"
            )
        return build_chain(validate_codecs(self.codecs, spec).require(NEW_DATA))

    def decode(self, data: Any, spec: Any, *, out: Array | None = None) -> Array:
        """Decode bytes into the array that `spec` describes.

        Args:
            data: Any buffer. Where no codec has to change its bytes, the result is a view of it.
            spec: The shape and dtype of the array that was encoded. An array stands for its spec.
            out: An array of that shape and dtype to fill and return.

        Raises:
            CorruptDataError: The bytes are not an encoded array of this spec.
        """
        last: tuple[ArraySpec, Chain] = self._last  # type: ignore[attr-defined]
        if last[0] is not spec:
            spec, decoders = ArraySpec.of(spec), vars(self)["_decoders"]
            chain = decoders.get(spec) or _remember(
                decoders, spec, build_chain(validate_codecs(self.codecs, spec))
            )
            last = vars(self)["_last"] = spec, chain
        chain = last[1]
        if type(data) is not bytes:
            data = as_flat_bytes(data)
        if out is not None:
            check_out_array(out, spec)
            chain.decode_into(bytes(data) if np.may_share_memory(out, memoryview(data)) else data, out)
            return out
        result = chain.decode(data)
        if result.dtype is not spec.dtype and result.dtype != spec.dtype:
            return result.astype(spec.dtype)
        return result if chain.decodes_to_view or result.flags.writeable else result.copy()

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-compatible values that `from_dict` reads: each codec's format 3 metadata."""
        return {"codecs": [thaw(codec.to_dict()) for codec in self.codecs]}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Rebuild a pipeline from the result of `to_dict`, or from an array's format 3 metadata."""
        return cls(data["codecs"])

    def __iter__(self) -> Iterator[Any]:
        return iter(self.codecs)

    def __len__(self) -> int:
        return len(self.codecs)

    @cached_property
    def _key(self) -> tuple[Any, ...]:
        # zarr's codecs aren't all hashable, and spelling out the usual serializer changes nothing.
        big_endian = any(isinstance(codec, Codec) and codec.for_format(3) != codec for codec in self.codecs)
        return tuple(
            codec if isinstance(codec, Codec) else json.dumps(codec.to_dict(), sort_keys=True, default=repr)
            for codec in self.codecs
            if big_endian or type(codec) is not zarr.codecs.BytesCodec or enum_value(codec.endian) == "big"
        )

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Pipeline) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Pipeline({[to_picklable_codec(codec) for codec in self.codecs]!r})"

    def __dask_tokenize__(self) -> list[Any]:
        return ["Pipeline", *(key if isinstance(key, str) else key.__dask_tokenize__() for key in self._key)]

    def __getstate__(self) -> dict[str, Any]:
        return {"codecs": [to_picklable_codec(codec) for codec in self.codecs]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Pipeline.__init__(self, **state)


def check_out_array(out: Any, spec: ArraySpec) -> None:
    if not isinstance(out, np.ndarray) or (out.shape, out.dtype) != (spec.shape, spec.dtype):
        found = ArraySpec.of(out) if isinstance(out, np.ndarray) else type(out).__name__
        raise ConfigError(f"out must be an array of shape {spec.shape} and dtype {spec.dtype}, not {found}")
    if not out.flags.writeable:
        raise ConfigError("out is read-only: pass a writable array")


def _remember(chains: dict[Any, Chain], key: Any, chain: Chain) -> Chain:
    if len(chains) >= _MOST_CHAINS:
        chains.clear()
    chains[key] = chain
    return chain
