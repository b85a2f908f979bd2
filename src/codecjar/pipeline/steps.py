"""The steps of a chain: how one is described, zarr's simple codecs, and an adapter for all others."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import zarr.abc.codec
from numcodecs import vlen

from codecjar import _zarr_compat as compat
from codecjar._threads import run_coroutine
from codecjar.core import buffers
from codecjar.core.traits import Traits
from codecjar.errors import ConfigError, DataLossError
from codecjar.spec import Array, ArraySpec, BytesLike
from codecjar.validation.guards import ChunkCodec


@dataclass(frozen=True)
class BoundStep:
    """One step of a chain.

    Attributes:
        step: What runs.
        title: Its name in errors.
        spec: The array that reaches it when encoding, or that its bytes were made from.
        limit: The most bytes that can reach it. `None` if nothing bounds them.
        identity: Equal for two links that code alike. `None` for one that changes nothing.
        is_filter: It comes before the serializer.
        takes_bytes: It comes after the serializer.
        has_exact_size: Exactly `limit` bytes reach it.
        is_native: It runs none of someone else's code, which might need an event loop or take long.
        traits: What it declares, if it is one of our own codecs.
    """

    step: ChunkCodec
    title: str
    spec: ArraySpec
    limit: int | None
    identity: object
    is_filter: bool = True
    takes_bytes: bool = False
    has_exact_size: bool = False
    is_native: bool = True
    traits: Traits | None = None

    @property
    def decodes_as_is(self) -> bool:
        return self.traits is not None and self.traits.decodes_as_is


class BytesStep:
    """The elements in C order, as `dtype`."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        # A record may have gaps between its fields, which a plain copy leaves as they happen to be.
        self._has_gaps = dtype.names is not None and _packed_size(dtype) != dtype.itemsize

    def encode_chunk(self, data: Array, spec: ArraySpec) -> BytesLike:
        if self._has_gaps:
            data, source = np.zeros(data.shape, self.dtype), data
            data[...] = source
        return np.ndarray(spec.nbytes, buffers.BYTE, np.ascontiguousarray(data, self.dtype)).data

    def decode_chunk(self, data: BytesLike, spec: ArraySpec, *, limit: int, out: Any = None) -> Array:
        if len(data) != limit:
            raise ValueError(f"it holds {len(data)} bytes where {limit} belong")
        return np.ndarray(spec.shape, self.dtype, data)


def _packed_size(dtype: np.dtype) -> int:
    if dtype.subdtype is not None:
        return _packed_size(dtype.base) * int(np.prod(dtype.shape))
    return sum(_packed_size(dtype[name]) for name in dtype.names) if dtype.names else dtype.itemsize


class VariableLengthStep:
    """Strings or byte strings, each after its length."""

    def __init__(self, name: str) -> None:
        self._display_name, self._codec = name, vlen.VLenUTF8() if name == "vlen-utf8" else vlen.VLenBytes()

    def encode_chunk(self, data: Array, spec: ArraySpec) -> BytesLike:
        items = np.array(data, object, order="C").reshape(-1)  # a copy, as numcodecs refuses a read-only one
        may_be_missing = data.dtype.kind == "O" or hasattr(data.dtype, "na_object")
        if may_be_missing and not set(map(type, items)) <= {str, bytes}:
            for item in items:  # numcodecs would store None and 0 as empty strings
                if not isinstance(item, str | bytes):
                    message = f"{self._display_name} cannot store {item!r}: replace it with a string"
                    raise DataLossError(message, codec=self._display_name)
        try:
            result: BytesLike = self._codec.encode(items)
        except (TypeError, UnicodeError) as error:
            raise DataLossError(
                f"{self._display_name} cannot store these values: {error}", codec=self._display_name
            ) from error
        return result

    def decode_chunk(self, data: BytesLike, spec: ArraySpec, *, limit: int, out: Any = None) -> Array:
        if (count := int.from_bytes(data[:4], "little")) != spec.size:
            raise ValueError(f"it holds {count} elements where {spec.size} belong")
        items: Array = self._codec.decode(np.frombuffer(data, buffers.BYTE))
        return items.astype(spec.dtype, copy=False).reshape(spec.shape)


class TransposeStep:
    def __init__(self, order: tuple[int, ...]) -> None:
        self.order = order
        self.inverse = tuple(order.index(axis) for axis in range(len(order)))

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        return data.transpose(self.order)

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Any = None) -> Array:
        return data.transpose(self.inverse)


class ReinterpretStep:
    """The same memory as another dtype: what numcodecs does when a filter's dtype isn't the array's."""

    def __init__(self, encoded: ArraySpec) -> None:
        self._encoded = encoded

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        return np.ndarray(self._encoded.shape, self._encoded.dtype, np.ascontiguousarray(data, spec.dtype))

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Any = None) -> Array:
        return np.ndarray(spec.shape, spec.dtype, np.ascontiguousarray(data, self._encoded.dtype))


class ThirdPartyStep:
    """Any other zarr codec, run through zarr's own interface."""

    def __init__(self, codec: Any, spec: compat.ZarrSpec, *, may_be_integers: bool) -> None:
        self._display_name, self._codec, self._spec = type(codec).__name__, codec, spec
        self._may_be_integers = may_be_integers

    def encode_chunk(self, data: Any, spec: ArraySpec) -> Any:
        result = self._call("encode", data)
        if result is None:
            raise ConfigError(
                f"{self._display_name} produced nothing for this chunk", codec=self._display_name
            )
        return result

    def decode_chunk(self, data: Any, spec: ArraySpec, *, limit: int, out: Any = None) -> Any:
        result = self._call("decode", data)
        if isinstance(self._codec, zarr.abc.codec.BytesBytesCodec):
            return result
        if self._may_be_integers or spec.dtype.kind in "mM":
            result = buffers.from_integer_bits(result, spec.dtype)
        # zarr converts whatever a codec decodes by assigning it, so its codecs may return any dtype.
        result = result.astype(spec.dtype, copy=False)
        return buffers.conform_to_spec(result, spec)

    def _call(self, verb: Literal["encode", "decode"], data: Any) -> Any:
        chunk = compat.to_nd_buffer(data) if isinstance(data, np.ndarray) else compat.to_buffer(data)
        if compat.has_sync_method(self._codec, verb):
            result = getattr(self._codec, f"_{verb}_sync")(chunk, self._spec)
        else:
            (result,) = run_coroutine(getattr(self._codec, verb)([(chunk, self._spec)]))
        if isinstance(result, compat.NDBuffer):
            return result.as_numpy_array()
        return None if result is None else compat.from_buffer(result)
