"""The steps that a chain is made of.

A step is any object with the `encode_chunk` and `decode_chunk` methods of `ChunkCodec`. codecjar's codecs are
steps already. This module has steps that do the work of zarr's simple codecs (`bytes`, `vlen-utf8`,
`vlen-bytes` and `transpose`), and an adapter for any other zarr codec. `BoundStep` pairs a step with the
facts about its position in one chain.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import zarr.abc.codec
from numcodecs import vlen

from codecjar import _zarr_compat as compat
from codecjar._threads import run_coroutine
from codecjar.core import buffers
from codecjar.core.coerce import AnyCodec
from codecjar.core.traits import Traits
from codecjar.errors import ConfigError, DataLossError
from codecjar.spec import Array, ArraySpec, BytesLike
from codecjar.validation.guards import ChunkCodec


@dataclass(frozen=True)
class BoundStep:
    """One step of a chain, with what is known about its input. "Input" means the input when encoding.

    Attributes:
        step: The object that encodes and decodes.
        display_name: The step's name in error messages.
        spec: The spec of the input array or, for a bytes codec, of the array that was serialized.
        limit: The largest possible size of the input in bytes, or `None` if nothing bounds it.
        identity: A value that is equal for two steps that encode and decode in the same way. It is `None` for
            a step that changes nothing.
        is_filter: True if the step comes before the serializer.
        takes_bytes: True if the step comes after the serializer.
        has_exact_size: True if the input is always exactly `limit` bytes.
        is_built_in_only: True if the step runs no third-party code, which might need an event loop or take
            long.
        traits: The codec's traits if it is a built-in codec, and otherwise `None`.
    """

    step: ChunkCodec
    display_name: str
    spec: ArraySpec
    limit: int | None
    identity: object
    is_filter: bool = True
    takes_bytes: bool = False
    has_exact_size: bool = False
    is_built_in_only: bool = True
    traits: Traits | None = None

    @property
    def decodes_as_is(self) -> bool:
        """True for a filter whose decoding changes nothing, or a bytes codec whose decoding only trims."""
        return self.traits is not None and self.traits.decodes_as_is


class BytesStep:
    """zarr's `bytes` serializer: the elements in C order, with the byte order of `dtype`."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self._has_padding = dtype.names is not None and _size_without_padding(dtype) != dtype.itemsize

    def encode_chunk(self, data: Array, spec: ArraySpec) -> BytesLike:
        if self._has_padding:  # The padding between a record's fields may hold anything, so store zeros.
            zero_padded = np.zeros(data.shape, self.dtype)
            zero_padded[...] = data
            data = zero_padded
        return np.ndarray(spec.nbytes, buffers.BYTE, np.ascontiguousarray(data, self.dtype)).data

    def decode_chunk(self, data: BytesLike, spec: ArraySpec, *, limit: int, out: object = None) -> Array:
        if len(data) != limit:
            raise ValueError(f"it holds {len(data)} bytes, but {limit} were expected")
        return np.ndarray(spec.shape, self.dtype, data)


def _size_without_padding(dtype: np.dtype) -> int:
    """Return the number of bytes of an element that hold data, in records nested to any depth."""
    if dtype.subdtype is not None:
        return _size_without_padding(dtype.base) * int(np.prod(dtype.shape))
    if dtype.names:
        return sum(_size_without_padding(dtype[name]) for name in dtype.names)
    return dtype.itemsize


class VariableLengthStep:
    """zarr's `vlen-utf8` and `vlen-bytes` serializers: a 4-byte count, then each string after its length."""

    def __init__(self, name: Literal["vlen-utf8", "vlen-bytes"]) -> None:
        self._display_name = name
        self._codec = vlen.VLenUTF8() if name == "vlen-utf8" else vlen.VLenBytes()

    def encode_chunk(self, data: Array, spec: ArraySpec) -> BytesLike:
        # This makes a copy, because numcodecs refuses a read-only array.
        items = np.array(data, object, order="C").reshape(-1)
        may_hold_non_strings = data.dtype.kind == "O" or hasattr(data.dtype, "na_object")
        if may_hold_non_strings and not set(map(type, items)) <= {str, bytes}:
            for item in items:
                if not isinstance(item, str | bytes):  # numcodecs would store None and 0 as empty strings.
                    message = f"{self._display_name} cannot store {item!r}: replace it with a string"
                    raise DataLossError(message, codec=self._display_name)
        try:
            encoded: BytesLike = self._codec.encode(items)
        except (TypeError, UnicodeError) as error:
            message = f"{self._display_name} cannot store these values: {error}"
            raise DataLossError(message, codec=self._display_name) from error
        return encoded

    def decode_chunk(self, data: BytesLike, spec: ArraySpec, *, limit: int, out: object = None) -> Array:
        count = int.from_bytes(data[:4], "little")
        if count != spec.size:
            raise ValueError(f"it holds {count} elements, but {spec.size} were expected")
        items: Array = self._codec.decode(np.frombuffer(data, buffers.BYTE))
        return items.astype(spec.dtype, copy=False).reshape(spec.shape)


class TransposeStep:
    """zarr's `transpose` filter. Encoding permutes the axes by `order`, and decoding by `inverse`."""

    def __init__(self, order: tuple[int, ...]) -> None:
        self.order = order
        self.inverse = tuple(order.index(axis) for axis in range(len(order)))

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        return data.transpose(self.order)

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: object = None) -> Array:
        return data.transpose(self.inverse)


class ReinterpretStep:
    """Views an array's memory as another dtype, as numcodecs does if a filter's dtype is not the array's."""

    def __init__(self, encoded_spec: ArraySpec) -> None:
        self._encoded_spec = encoded_spec

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        memory = np.ascontiguousarray(data, spec.dtype)
        return np.ndarray(self._encoded_spec.shape, self._encoded_spec.dtype, memory)

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: object = None) -> Array:
        memory = np.ascontiguousarray(data, self._encoded_spec.dtype)
        return np.ndarray(spec.shape, spec.dtype, memory)


class ThirdPartyStep:
    """Runs any other zarr codec through zarr's own codec interface.

    Args:
        codec: A filter, a serializer or a bytes codec.
        spec: zarr's spec for the chunk that reaches the codec.
        may_be_integers: True if zarr without codecjar may have stored the chunk's floats as integers with the
            same bits.
    """

    def __init__(self, codec: AnyCodec, spec: compat.ZarrSpec, *, may_be_integers: bool) -> None:
        self._display_name = type(codec).__name__
        self._codec = codec
        self._spec = spec
        self._may_be_integers = may_be_integers

    def encode_chunk(self, data: Array | BytesLike, spec: ArraySpec) -> Array | BytesLike:
        encoded: Array | BytesLike | None = self._call("encode", data)
        if encoded is None:
            message = f"{self._display_name} produced nothing for this chunk"
            raise ConfigError(message, codec=self._display_name)
        return encoded

    def decode_chunk(
        self, data: Array | BytesLike, spec: ArraySpec, *, limit: int, out: object = None
    ) -> Array | BytesLike:
        if isinstance(self._codec, zarr.abc.codec.BytesBytesCodec):
            decoded_bytes: BytesLike = self._call("decode", data)
            return decoded_bytes
        decoded: Array = self._call("decode", data)
        if self._may_be_integers or spec.dtype.kind in "mM":
            decoded = buffers.from_integer_bits(decoded, spec.dtype)
        # zarr assigns a decoded chunk to its output array, which converts it. So codecs may return any dtype.
        decoded = decoded.astype(spec.dtype, copy=False)
        return buffers.conform_to_spec(decoded, spec)

    def _call(self, verb: Literal["encode", "decode"], data: Array | BytesLike) -> Any:
        """Encode or decode one chunk. The result is an array, bytes or `None`, as the codec decides."""
        buffer = compat.to_nd_buffer(data) if isinstance(data, np.ndarray) else compat.to_buffer(data)
        if compat.has_sync_method(self._codec, verb):
            result = getattr(self._codec, f"_{verb}_sync")(buffer, self._spec)
        else:
            (result,) = run_coroutine(getattr(self._codec, verb)([(buffer, self._spec)]))
        if isinstance(result, compat.NDBuffer):
            return result.as_numpy_array()
        return None if result is None else compat.from_buffer(result)
