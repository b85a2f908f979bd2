"""`ArraySerde`: small arrays in and out of buffers, with next to no overhead."""

import math
import struct
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from codecjar._array_likes import as_lossless_array
from codecjar.errors import ConfigError, CorruptDataError, DataLossError
from codecjar.spec import Array, parse_dtype, parse_shape
from codecjar.transport.pool import ArrayPool

_HEADERS = [struct.Struct(f"<B{ndim}Q") for ndim in range(65)]
_FIELDS = "dtype", "shape", "preprocess", "postprocess", "pool"


class ArraySerde:
    """Writes arrays of one dtype into buffers and reads them back, uncompressed. Picklable.

    A wrong array or a buffer that is too small is a `ConfigError`, and a message that doesn't fit its buffer
    a `CorruptDataError`. Nothing is written or allocated then.

    Args:
        dtype: Any dtype of fixed size. Arrays must have exactly this one.
        shape: If given, arrays must have it, and only their data is written. Otherwise it goes first.
        preprocess: Turns the object that is passed in into the array to send.
        postprocess: Turns a retrieved array into the object to return.
        pool: Where retrieved arrays get their memory.
    """

    __module__ = "codecjar"
    __slots__ = "_alignment", "_dtype", "_nbytes", "_pool", "_postprocess", "_preprocess", "_shape", "_simple"

    def __init__(
        self,
        dtype: DTypeLike,
        shape: SupportsIndex | Iterable[SupportsIndex] | None = None,
        *,
        preprocess: Callable[[Any], Any] | None = None,
        postprocess: Callable[[Any], Any] | None = None,
        pool: ArrayPool | None = None,
    ) -> None:
        self._dtype = parsed = parse_dtype(dtype)
        if parsed.hasobject or parsed.itemsize == 0 or parsed.subdtype is not None:
            raise ConfigError(
                f"ArraySerde needs a dtype of fixed size, not {parsed}: use pack or dumps instead"
            )
        if not all(hook is None or callable(hook) for hook in (preprocess, postprocess)):
            raise ConfigError("ArraySerde preprocess and postprocess must be functions or None")
        if pool is not None and not isinstance(pool, ArrayPool):
            raise ConfigError(f"ArraySerde pool must be an ArrayPool or None, not {pool!r}")
        self._shape = None if shape is None else parse_shape(shape)
        self._preprocess, self._postprocess, self._pool = preprocess, postprocess, pool
        self._alignment = parsed.alignment
        self._nbytes = -1 if self._shape is None else math.prod(self._shape) * parsed.itemsize
        self._simple = pool is None and postprocess is None

    @property
    def dtype(self) -> np.dtype:
        """The dtype of every array."""
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of every array, or `None` if it varies."""
        return self._shape

    def nbytes(self, array: Any) -> int:
        """Return the most bytes that `append` can take for this array, at any offset."""
        values = self._checked(array)
        return len(self._header(values)) + self._alignment - 1 + values.nbytes

    def append(self, buffer: Any, offset: int, array: Any) -> int:
        """Write an array at `offset`, its data aligned from the buffer's start. Return the next offset."""
        values = self._checked(array)
        header = self._header(values)
        with _bytes_of(buffer, offset) as view:
            start = int(offset) + len(header)
            start += -start % self._alignment
            end = start + values.nbytes
            if view.readonly or end > len(view):
                problem = "is read-only" if view.readonly else f"has {len(view)} bytes, and this needs {end}"
                raise ConfigError(f"ArraySerde cannot append: the buffer {problem}")
            ndarray(values.shape, self._dtype, view, start)[...] = values
            view[offset:start] = header.ljust(start - int(offset), b"\0")
        return end

    def retrieve(self, buffer: Any, offset: int) -> tuple[Any, int]:
        """Return a copy of the array that was appended at `offset`, and the next offset."""
        with _bytes_of(buffer, offset) as view:
            shape, start, end = self._locate(view, int(offset))
            array = self._copy(shape, view, start)
        return (array if self._postprocess is None else self._postprocess(array)), end

    def dumps(self, array: Any) -> bytes:
        """Return the bytes that `append` would write at offset 0."""
        if type(array) is not ndarray or array.dtype is not self._dtype or self._preprocess is not None:
            array = self._checked(array)
        shape = array.shape
        if shape == self._shape:
            return array.tobytes()  # type: ignore[no-any-return]
        if self._shape is not None:
            raise self._mismatch(array)
        header = _HEADERS[len(shape)].pack(len(shape), *shape)
        return header + b"\0" * (-len(header) % self._alignment) + array.tobytes()  # type: ignore[no-any-return]

    def loads(self, data: Any) -> Any:
        """Return the array in the result of `dumps`."""
        if type(data) is not bytes:
            with _bytes_of(data, 0) as view:
                return self._whole(view)
        if len(data) == self._nbytes and self._simple:
            return ndarray(self._shape, self._dtype, data).copy()  # type: ignore[arg-type]
        return self._whole(data)

    def _whole(self, data: bytes | memoryview) -> Any:
        shape, start, end = self._locate(data, 0)
        if end != len(data):
            raise CorruptDataError(f"ArraySerde got {len(data)} bytes for a message of {end}: use retrieve")
        array = self._copy(shape, data, start)
        return array if self._postprocess is None else self._postprocess(array)

    def _locate(self, data: bytes | memoryview, offset: int) -> tuple[tuple[int, ...], int, int]:
        """Return a message's shape, and where its data starts and ends."""
        shape, start, nbytes = self._shape, offset, self._nbytes
        if shape is None:
            try:
                header = _HEADERS[data[offset]]
                shape = header.unpack_from(data, offset)[1:]
            except (IndexError, struct.error) as error:
                raise CorruptDataError(f"ArraySerde finds no whole header at offset {offset}") from error
            start, nbytes = offset + header.size, math.prod(shape) * self._dtype.itemsize
        start += -start % self._alignment
        if start + nbytes > len(data):
            raise CorruptDataError(
                f"ArraySerde needs {start + nbytes} bytes for shape {shape}, and has {len(data)}"
            )
        return shape, start, start + nbytes

    def _copy(self, shape: tuple[int, ...], data: bytes | memoryview, start: int) -> Array:
        try:
            if self._pool is None:
                return ndarray(shape, self._dtype, data, start).copy()
            array = self._pool._allocate(shape, self._dtype)
        except (ValueError, OverflowError) as error:  # no elements, but absurd lengths
            raise CorruptDataError(f"ArraySerde cannot make an array of shape {shape}") from error
        array[...] = ndarray(shape, self._dtype, data, start)
        return array

    def _checked(self, given: Any) -> Array:
        given = given if self._preprocess is None else self._preprocess(given)
        array: Array = given if type(given) is ndarray else _plain_array(given)
        if array.dtype != self._dtype or (self._shape is not None and array.shape != self._shape):
            raise self._mismatch(array)
        return array

    def _mismatch(self, array: Array) -> ConfigError:
        wanted = f"{self._dtype} of {'any shape' if self._shape is None else f'shape {self._shape}'}"
        return ConfigError(f"ArraySerde takes {wanted}, not {array.dtype} of shape {array.shape}")

    def _header(self, array: Array) -> bytes:
        return _HEADERS[array.ndim].pack(array.ndim, *array.shape) if self._shape is None else b""

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, f"_{name}") for name in _FIELDS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ArraySerde.__init__(self, **state)
        if self._dtype == (usual := np.dtype(self._dtype.type)):  # `dumps` goes by identity first
            self._dtype = usual

    def _key(self) -> tuple[Any, ...]:
        return self._dtype, self._shape, self._preprocess, self._postprocess, repr(self._pool)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, ArraySerde) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in self.__getstate__().items() if value is not None)
        return f"ArraySerde({', '.join(settings)})"


def _plain_array(given: Any) -> Array:
    try:
        array = as_lossless_array(given, "ArraySerde")
    except DataLossError:
        raise
    except ValueError as error:
        raise ConfigError(f"ArraySerde cannot make an array of this: {error}") from error
    if np.ma.isMaskedArray(given) or np.ma.is_masked(array):
        raise ConfigError("ArraySerde would drop this array's mask: send array.filled(value), or use pack")
    return np.asarray(array)


def _bytes_of(buffer: Any, offset: int) -> memoryview:
    """View a buffer as bytes. Release the view even on errors: shared memory cannot close while it lives."""
    if not isinstance(offset, int | np.integer) or offset < 0:
        raise ConfigError(f"ArraySerde needs an offset of 0 or more, not {offset!r}")
    try:
        with memoryview(buffer) as view:
            return view.cast("B") if view.nbytes else memoryview(bytearray())
    except (TypeError, ValueError) as error:
        raise ConfigError(f"ArraySerde needs a contiguous buffer, not {type(buffer).__name__}") from error
