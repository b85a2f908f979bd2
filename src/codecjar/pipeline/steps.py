"""The steps of a chain that aren't codecs of ours: zarr's simple ones, and adapters for everyone else's."""

from typing import Any, Protocol

import numpy as np
import zarr.abc.codec
from numcodecs import vlen

from codecjar import _zarr_compat as compat
from codecjar._threads import run_coroutine
from codecjar.codecs import chunks, roles
from codecjar.errors import ConfigError, DataLossError
from codecjar.spec import Array, ArraySpec, Bytes


class Step(Protocol):
    """A codec, or one of the classes here. Those have an `identity`, equal if they code alike."""

    @property
    def _title(self) -> str: ...

    def encode_chunk(self, data: Any, spec: ArraySpec) -> Any: ...

    def decode_chunk(self, data: Any, spec: ArraySpec, *, limit: int, out: Any = None) -> Any: ...


class RawBytes:
    """The elements in C order, as `dtype`."""

    _title = "bytes"

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = self.identity = dtype
        # A record may have gaps between its fields, which a plain copy leaves as they happen to be.
        self._has_gaps = dtype.names is not None and _packed_size(dtype) != dtype.itemsize

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Bytes:
        if self._has_gaps:
            data, source = np.zeros(data.shape, self.dtype), data
            data[...] = source
        return np.ndarray(spec.nbytes, chunks.BYTE, np.ascontiguousarray(data, self.dtype)).data

    def decode_chunk(self, data: Bytes, spec: ArraySpec, *, limit: int, out: Any = None) -> Array:
        if len(data) != limit:
            raise ValueError(f"it holds {len(data)} bytes where {limit} belong")
        return np.ndarray(spec.shape, self.dtype, data)


def _packed_size(dtype: np.dtype[Any]) -> int:
    if dtype.subdtype is not None:
        return _packed_size(dtype.base) * int(np.prod(dtype.shape))
    return sum(_packed_size(dtype[name]) for name in dtype.names) if dtype.names else dtype.itemsize


class VariableLength:
    """Strings or byte strings, each after its length."""

    def __init__(self, *, text: bool) -> None:
        self._title = self.identity = "vlen-utf8" if text else "vlen-bytes"
        self._codec = vlen.VLenUTF8() if text else vlen.VLenBytes()

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Bytes:
        items = np.array(data, object, order="C").reshape(-1)  # a copy, as numcodecs refuses a read-only one
        may_be_missing = data.dtype.kind == "O" or hasattr(data.dtype, "na_object")
        if may_be_missing and not set(map(type, items)) <= {str, bytes}:
            for item in items:  # numcodecs would store None and 0 as empty strings
                if not isinstance(item, str | bytes):
                    message = f"{self._title} cannot store {item!r}: replace it with a string"
                    raise DataLossError(message, codec=self._title)
        try:
            result: Bytes = self._codec.encode(items)
        except (TypeError, UnicodeError) as error:
            raise DataLossError(
                f"{self._title} cannot store these values: {error}", codec=self._title
            ) from error
        return result

    def decode_chunk(self, data: Bytes, spec: ArraySpec, *, limit: int, out: Any = None) -> Array:
        if (count := int.from_bytes(data[:4], "little")) != spec.size:
            raise ValueError(f"it holds {count} elements where {spec.size} belong")
        items: Array = self._codec.decode(np.frombuffer(data, chunks.BYTE))
        return items.astype(spec.dtype, copy=False).reshape(spec.shape)


class Transpose:
    _title = "transpose"

    def __init__(self, order: tuple[int, ...]) -> None:
        self._order, self.identity = order, None if list(order) == sorted(order) else order
        self._inverse = tuple(order.index(axis) for axis in range(len(order)))

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        return data.transpose(self._order)

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Any = None) -> Array:
        return data.transpose(self._inverse)


class Reinterpret:
    """The same memory as another dtype: what numcodecs does when a filter's dtype isn't the array's."""

    _title = "view"

    def __init__(self, encoded: ArraySpec) -> None:
        self._encoded = self.identity = encoded

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        return np.ndarray(self._encoded.shape, self._encoded.dtype, np.ascontiguousarray(data, spec.dtype))

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Any = None) -> Array:
        return np.ndarray(spec.shape, spec.dtype, np.ascontiguousarray(data, self._encoded.dtype))


class UserStep:
    """A user's subclass of our bases: its input is read-only, and its output is checked."""

    is_native = False

    def __init__(self, codec: Any, encoded: ArraySpec | None = None) -> None:
        self._title = type(codec).__name__
        self._codec = self.identity = codec
        self._encoded = encoded

    def encode_chunk(self, data: Any, spec: ArraySpec) -> Any:
        result = self._codec.encode_chunk(_protected(data, spec), spec)
        if self._encoded is None:
            return chunks.flat_bytes(result)
        return roles.checked_output(self._codec, result, self._encoded)

    def decode_chunk(self, data: Any, spec: ArraySpec, *, limit: int, out: Any = None) -> Any:
        result = self._codec.decode_chunk(_protected(data, self._encoded or spec), spec, limit=limit, out=out)
        if not isinstance(self._codec, roles.BytesBytesCodec):
            return chunks.conform(result, spec)
        if len(result := chunks.flat_bytes(result)) > limit:
            raise chunks.TooLarge
        return result


def _protected(data: Any, spec: ArraySpec) -> Any:
    if isinstance(data, np.ndarray):
        return chunks.read_only(data.astype(spec.dtype, copy=False))
    return memoryview(data).toreadonly()


class ForeignStep:
    """Any other zarr codec, run through zarr's own interface."""

    is_native = False

    def __init__(self, codec: Any, spec: compat.ZarrSpec) -> None:
        self._title = type(codec).__name__
        self._codec, self._spec, self.identity = codec, spec, (codec, spec.config.order)

    def encode_chunk(self, data: Any, spec: ArraySpec) -> Any:
        result = self._call("encode", data)
        if result is None:
            raise ConfigError(f"{self._title} produced nothing for this chunk", codec=self._title)
        return result

    def decode_chunk(self, data: Any, spec: ArraySpec, *, limit: int, out: Any = None) -> Any:
        result = self._call("decode", data)
        return (
            result if isinstance(self._codec, zarr.abc.codec.BytesBytesCodec) else self._conform(result, spec)
        )

    def _conform(self, result: Array, spec: ArraySpec) -> Array:
        # zarr converts whatever a codec decodes by assigning it, so its codecs may return any dtype.
        if result.dtype != spec.dtype and not chunks.stream_dtype_fits(result.dtype, spec):
            result = result.astype(spec.dtype)
        return chunks.conform(result, spec)

    def _call(self, verb: str, data: Any) -> Any:
        chunk = compat.to_nd_buffer(data) if isinstance(data, np.ndarray) else compat.to_buffer(data)
        if _blocks_as_well(self._codec, verb):
            result = getattr(self._codec, f"_{verb}_sync")(chunk, self._spec)
        else:
            (result,) = run_coroutine(getattr(self._codec, verb)([(chunk, self._spec)]))
        if isinstance(result, compat.NDBuffer):
            return result.as_numpy_array()
        return None if result is None else compat.from_buffer(result)


def _blocks_as_well(codec: Any, verb: str) -> bool:
    """Say whether the codec has a blocking method that no subclass's async one has superseded."""
    for cls in type(codec).__mro__:
        if f"_{verb}_sync" in vars(cls):
            return bool(getattr(codec, "_sync_capable", True))
        if f"_{verb}_single" in vars(cls) or verb in vars(cls):
            break
    return False
