"""`Pipeline`: a list of codecs as one immutable value, which encodes and decodes arrays in memory."""

import json
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import zarr.codecs
from numpy.typing import ArrayLike
from typing_extensions import Buffer

from codecjar._array_likes import as_lossless_array
from codecjar._backports import cached_property
from codecjar._zarr_compat import enum_value
from codecjar.core.buffers import as_flat_bytes
from codecjar.core.codec import Codec
from codecjar.core.coerce import (
    AnyCodec,
    CodecLike,
    CodecsLike,
    as_codec,
    as_codec_list,
    split_by_role,
    to_picklable_codec,
)
from codecjar.core.params import thaw
from codecjar.errors import ConfigError
from codecjar.pipeline.binding import build_chain
from codecjar.pipeline.chain import Chain
from codecjar.spec import Array, ArraySpec, BytesLike, parse_dtype
from codecjar.validation.plan import NEW_DATA
from codecjar.validation.validate import validate_codecs

_MAX_CACHED_CHAINS = 64


class _ChainCache:
    """The chains that a pipeline has built, so that its codecs are validated only once for each spec.

    Attributes:
        encoders: The chains for encoding, by the array's shape and dtype and the `spec` argument.
        decoders: The chains for decoding, by spec.
        last_decoder: The spec and the chain of the latest decode. Callers tend to pass the same spec object
            again, and testing its identity is faster than hashing it. One tuple holds both, so that a thread
            never sees a spec with another spec's chain.
    """

    def __init__(self) -> None:
        self.encoders: dict[Hashable, Chain] = {}
        self.decoders: dict[Hashable, Chain] = {}
        self.last_decoder: tuple[ArraySpec, Chain] = (None, None)  # type: ignore[assignment]


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Pipeline:
    """Codecs applied in order to one array: filters, then a serializer, then compressors and checksums.

    Without a serializer, elements are stored little-endian in C order, and NumPy's variable-length strings
    as `vlen-utf8`. A pipeline is immutable, hashable, picklable and safe to share between threads. Iterating
    over a pipeline yields its codecs.

    Args:
        codecs: One codec or a sequence of codecs. Each may be anything that `as_codec` takes: a codec from
            codecjar, zarr or numcodecs, or a codec's stored metadata.

    Attributes:
        codecs: The codecs, as `as_codec` returns them.

    Raises:
        ConfigError: An item is not a codec, or the codecs are out of order.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> pipeline = cj.Pipeline([cj.Delta(), cj.Zstd(), cj.CRC32C()])
        >>> values = np.arange(1000, dtype="int32")
        >>> data = pipeline.encode(values)
        >>> len(data) < values.nbytes
        True
        >>> pipeline.decode(data, cj.ArraySpec((1000,), "int32"))[:4]
        array([0, 1, 2, 3], dtype=int32)
    """

    __module__ = "codecjar"

    codecs: tuple[AnyCodec, ...]
    if TYPE_CHECKING:  # At run time, this annotation would make the cache a field of the dataclass.
        _cache: _ChainCache

    def __init__(self, codecs: Codec | CodecLike | Iterable[Codec | CodecLike] | None = ()) -> None:
        parsed = tuple(map(as_codec, as_codec_list(codecs)))
        split_by_role(parsed)  # This raises if the codecs are out of order.
        # The class is frozen, so plain assignment would raise.
        object.__setattr__(self, "codecs", parsed)
        object.__setattr__(self, "_cache", _ChainCache())

    def encode(self, array: ArrayLike, spec: ArraySpec | ArrayLike | None = None) -> BytesLike:
        """Encode an array into bytes.

        Args:
            array: The values, in any memory layout. They are not modified.
            spec: The array's spec. It is needed only to name a fill value that lossy codecs must keep exact.
                An array, such as a zarr array, may be given in place of its spec.

        Returns:
            The encoded bytes, which share no memory with `array`. They do not include the shape and the
            dtype, so `decode` must be told those.

        Raises:
            ConfigError: The codecs cannot take this dtype, size or fill value, `array` does not match `spec`,
                or `array` has masked elements.
            DataLossError: A value would not come back exactly, or within the bound of a lossy codec.
        """
        if type(array) is not np.ndarray:
            array = as_lossless_array(array, "a pipeline")
            if np.any(getattr(array, "mask", False)):
                raise ConfigError("a pipeline would drop this array's mask: encode array.filled(value)")
            array = np.asarray(array)
        if spec is not None and type(spec) is not ArraySpec:
            spec = ArraySpec.of(spec)
        encoders = self._cache.encoders
        chain = encoders.get((array.shape, array.dtype, spec))
        if chain is None:
            # A string dtype holds its array's strings. `parse_dtype` returns an equal dtype that holds none.
            cache_key = array.shape, parse_dtype(array.dtype), spec
            chain = self._build_encoder(array, spec)
            _add_to_cache(encoders, cache_key, chain)
        data = chain.encode(array)
        if chain.always_copies or not np.may_share_memory(array, memoryview(data)):
            return data
        return bytes(data)

    def _build_encoder(self, array: Array, spec: ArraySpec | None) -> Chain:
        spec = ArraySpec.of(array if spec is None else spec)
        if spec.shape != array.shape or not np.can_cast(array.dtype, spec.dtype, "equiv"):
            raise ConfigError(
                f"an array of shape {array.shape} and dtype {array.dtype} does not match {spec}"
            )
        return build_chain(validate_codecs(self.codecs, spec).require(NEW_DATA))

    def decode(self, data: Buffer | Array, spec: ArraySpec | ArrayLike, *, out: Array | None = None) -> Array:
        """Decode bytes into the array that `spec` describes.

        Args:
            data: The encoded bytes, as any object that supports the buffer protocol.
            spec: The shape and dtype of the array that was encoded. An array may be given in place of its
                spec.
            out: An array of that shape and dtype to decode into.

        Returns:
            The decoded array, which is `out` if that was given. Otherwise, if no codec has to change the
            bytes, the result is a view of `data`, and is read-only if `data` is.

        Raises:
            ConfigError: `out` is read-only, or has another shape or dtype than `spec`.
            CorruptDataError: The bytes are not an encoded array of this spec.
        """
        cache = self._cache
        array_spec, chain = cache.last_decoder
        if array_spec is not spec:
            array_spec = ArraySpec.of(spec)
            cached_chain = cache.decoders.get(array_spec)
            if cached_chain is not None:
                chain = cached_chain
            else:
                chain = build_chain(validate_codecs(self.codecs, array_spec))
                _add_to_cache(cache.decoders, array_spec, chain)
            cache.last_decoder = array_spec, chain
        encoded = data if type(data) is bytes else as_flat_bytes(data)
        if out is not None:
            check_out_array(out, array_spec)
            if np.may_share_memory(out, memoryview(encoded)):  # Decoding would overwrite its own input.
                encoded = bytes(encoded)
            chain.decode_into(encoded, out)
            return out
        result = chain.decode(encoded)
        # The test for identity is only a shortcut, as comparing dtypes is slower.
        if result.dtype is not array_spec.dtype and result.dtype != array_spec.dtype:
            return result.astype(array_spec.dtype)
        return result if chain.decodes_to_view or result.flags.writeable else result.copy()

    def to_dict(self) -> dict[str, Any]:
        """Describe the pipeline in JSON-compatible values, which `from_dict` reads.

        Returns:
            A dict whose only key, `"codecs"`, holds a list with each codec's format 3 metadata.

        Raises:
            ConfigError: A codec cannot be stored, because its class has no `codec_name`.

        Examples:
            >>> import codecjar as cj
            >>> pipeline = cj.Pipeline(cj.GZip(level=5))
            >>> pipeline.to_dict()
            {'codecs': [{'name': 'gzip', 'configuration': {'level': 5}}]}
            >>> cj.Pipeline.from_dict(pipeline.to_dict()) == pipeline
            True
        """
        return {"codecs": [thaw(codec.to_dict()) for codec in self.codecs]}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Build a pipeline from the stored metadata of its codecs.

        Args:
            data: The result of `to_dict`, or the format 3 metadata of an array. Only `"codecs"` is read.

        Returns:
            A pipeline of those codecs.

        Raises:
            ConfigError: A codec is unknown or has an invalid configuration, or the codecs are out of order.
        """
        return cls(data["codecs"])

    def __iter__(self) -> Iterator[AnyCodec]:
        return iter(self.codecs)

    def __len__(self) -> int:
        return len(self.codecs)

    @cached_property
    def _key(self) -> tuple[Codec | str, ...]:
        """What equality and hashing compare. zarr's codecs are not all hashable, so they appear as JSON."""
        # A little-endian `BytesCodec` is the default serializer, so it is left out of the key. But it does
        # matter after a filter that names a big-endian dtype, which `for_format(3)` would replace.
        may_be_big_endian = any(
            isinstance(codec, Codec) and codec.for_format(3) != codec for codec in self.codecs
        )
        key: list[Codec | str] = []
        for codec in self.codecs:
            is_default = type(codec) is zarr.codecs.BytesCodec and enum_value(codec.endian) != "big"
            if isinstance(codec, Codec):
                key.append(codec)
            elif may_be_big_endian or not is_default:
                key.append(json.dumps(codec.to_dict(), sort_keys=True, default=repr))
        return tuple(key)

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Pipeline) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Pipeline({[to_picklable_codec(codec) for codec in self.codecs]!r})"

    def __dask_tokenize__(self) -> list[object]:
        return ["Pipeline", *(key if isinstance(key, str) else key.__dask_tokenize__() for key in self._key)]

    def __getstate__(self) -> dict[str, CodecsLike]:
        return {"codecs": [to_picklable_codec(codec) for codec in self.codecs]}

    def __setstate__(self, state: dict[str, CodecsLike]) -> None:
        Pipeline.__init__(self, **state)


def check_out_array(out: object, spec: ArraySpec) -> None:
    """Raise `ConfigError` unless `out` is a writable NumPy array with the shape and dtype of `spec`."""
    if not isinstance(out, np.ndarray) or (out.shape, out.dtype) != (spec.shape, spec.dtype):
        actual = ArraySpec.of(out) if isinstance(out, np.ndarray) else type(out).__name__
        raise ConfigError(f"out must be an array of shape {spec.shape} and dtype {spec.dtype}, not {actual}")
    if not out.flags.writeable:
        raise ConfigError("out is read-only: pass a writable array")


def _add_to_cache(chains: dict[Hashable, Chain], key: Hashable, chain: Chain) -> None:
    """Add a chain to a cache. A full cache is simply emptied, which needs no lock between threads."""
    if len(chains) >= _MAX_CACHED_CHAINS:
        chains.clear()
    chains[key] = chain
