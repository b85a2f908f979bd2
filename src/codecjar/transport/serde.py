"""`ArraySerde`, which copies small arrays into and out of buffers with next to no overhead.

*Serde* is short for serialiser and deserialiser. One serialised array is called a *message*. It consists of:

1. A header, unless the serde has a fixed shape: one byte for the number of dimensions, and then each length
   as an unsigned little-endian integer of 8 bytes.
2. Zeros, up to a multiple of the dtype's alignment from the start of the buffer.
3. The elements in C order.

`dumps` and `loads` are timed in nanoseconds, so each function call counts. That is why they repeat a
little of the helpers' logic, and why `ndarray` is imported by name.
"""

import math
import struct
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from codecjar._array_likes import as_lossless_array
from codecjar.errors import ConfigError, CorruptDataError, DataLossError
from codecjar.spec import Array, Shape, parse_dtype, parse_shape
from codecjar.transport.pool import ArrayPool

_MAX_NDIM = 64  # This is NumPy's limit.
_HEADER_BY_NDIM = [struct.Struct(f"<B{ndim}Q") for ndim in range(_MAX_NDIM + 1)]
_SETTING_NAMES = "dtype", "shape", "preprocess", "postprocess", "pool"


class ArraySerde:
    """Writes arrays of one dtype into buffers and reads them back, uncompressed and without pickle.

    The dtype is not written, so the sender and the receiver must use equal serdes. A serde can be pickled.
    When a method refuses its input, it has written nothing.

    Args:
        dtype: Any dtype of fixed size. Arrays must have exactly this dtype.
        shape: If given, arrays must have this shape, and only their data is written. Otherwise each array's
            shape is written before its data.
        preprocess: A function that turns each object to be written into an array.
        postprocess: A function that turns each array that has been read into the object to return.
        pool: Supplies the memory of the arrays that are read.

    Raises:
        ConfigError: The dtype has no fixed size, or another argument is invalid.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> serde = cj.ArraySerde("int32")
        >>> array = np.arange(3, dtype="int32")
        >>> serde.loads(serde.dumps(array))
        array([0, 1, 2], dtype=int32)
        >>> buffer = bytearray(serde.nbytes(array))
        >>> end = serde.append(buffer, 0, array)
        >>> serde.retrieve(buffer, 0)
        (array([0, 1, 2], dtype=int32), 24)
    """

    __module__ = "codecjar"
    __slots__ = (
        "_alignment",
        "_dtype",
        "_fixed_nbytes",
        "_pool",
        "_postprocess",
        "_preprocess",
        "_returns_plain_copy",
        "_shape",
    )

    def __init__(
        self,
        dtype: DTypeLike,
        shape: SupportsIndex | Iterable[SupportsIndex] | None = None,
        *,
        preprocess: Callable[[Any], object] | None = None,
        postprocess: Callable[[Any], object] | None = None,
        pool: ArrayPool | None = None,
    ) -> None:
        self._dtype = parse_dtype(dtype)
        if self._dtype.hasobject or self._dtype.itemsize == 0 or self._dtype.subdtype is not None:
            raise ConfigError(
                f"ArraySerde needs a dtype of fixed size, not {self._dtype}: use pack or dumps instead"
            )
        if not all(hook is None or callable(hook) for hook in (preprocess, postprocess)):
            raise ConfigError("ArraySerde preprocess and postprocess must be functions or None")
        if pool is not None and not isinstance(pool, ArrayPool):
            raise ConfigError(f"ArraySerde pool must be an ArrayPool or None, not {pool!r}")
        self._shape = None if shape is None else parse_shape(shape)
        self._preprocess = preprocess
        self._postprocess = postprocess
        self._pool = pool
        # The rest is derived in advance, for speed. Without a fixed shape the size is -1, which matches no
        # message, so that `loads` needs only one comparison.
        self._alignment = self._dtype.alignment
        self._fixed_nbytes = -1 if self._shape is None else math.prod(self._shape) * self._dtype.itemsize
        self._returns_plain_copy = pool is None and postprocess is None

    @property
    def dtype(self) -> np.dtype:
        """The dtype of every array."""
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of every array, or `None` if it varies."""
        return self._shape

    def nbytes(self, array: object) -> int:
        """Return how much room `append` needs for an array.

        Args:
            array: The array, or an object for `preprocess`.

        Returns:
            A number of bytes that is enough at any offset, as it includes the largest possible padding.

        Raises:
            ConfigError: The array has the wrong dtype or shape, or a mask.
            DataLossError: Converting the object to an array would change a value.
        """
        values = self._to_checked_array(array)
        return len(self._pack_header(values)) + self._alignment - 1 + values.nbytes

    def append(self, buffer: object, offset: int, array: object) -> int:
        """Write an array into a buffer. Its data is aligned relative to the start of the buffer.

        Args:
            buffer: A writable, contiguous buffer, such as a `bytearray`, an `mmap` or `SharedMemory.buf`.
            offset: Where to start writing, in bytes.
            array: The array, or an object for `preprocess`.

        Returns:
            The offset just after the array, at which another can be appended.

        Raises:
            ConfigError: The array has the wrong dtype or shape, or a mask. Or the offset is negative, or the
                buffer is too small, read-only or not contiguous.
            DataLossError: Converting the object to an array would change a value.
        """
        values = self._to_checked_array(array)
        header = self._pack_header(values)
        with _view_as_bytes(buffer, offset) as view:
            start = int(offset) + len(header)
            start += -start % self._alignment  # Round up to a multiple of the alignment.
            end = start + values.nbytes
            if view.readonly:
                raise ConfigError("ArraySerde cannot append: the buffer is read-only")
            if end > len(view):
                raise ConfigError(
                    f"ArraySerde cannot append: the buffer has {len(view)} bytes, and this needs {end}"
                )
            # Write the data before the header, as the array may be a view of this same buffer.
            ndarray(values.shape, self._dtype, view, start)[...] = values
            view[offset:start] = header.ljust(start - int(offset), b"\0")
        return end

    def retrieve(self, buffer: object, offset: int) -> tuple[Any, int]:
        """Read an array that `append` has written.

        Args:
            buffer: A contiguous buffer.
            offset: The offset that was passed to `append`.

        Returns:
            A copy of the array, or what `postprocess` makes of that, and the offset of the next array.

        Raises:
            ConfigError: The offset is negative, or the buffer is not contiguous.
            CorruptDataError: The buffer holds no complete array at this offset.
        """
        with _view_as_bytes(buffer, offset) as view:
            shape, start, end = self._locate(view, int(offset))
            array = self._copy_out(shape, view, start)
        return (array if self._postprocess is None else self._postprocess(array)), end

    def dumps(self, array: object) -> bytes:
        """Serialise one array.

        Args:
            array: The array, or an object for `preprocess`.

        Returns:
            The bytes that `append` would write at offset 0.

        Raises:
            ConfigError: The array has the wrong dtype or shape, or a mask.
            DataLossError: Converting the object to an array would change a value.
        """
        # Comparing dtypes by identity is quickest. A dtype that is merely equal passes the full check.
        if type(array) is not ndarray or array.dtype is not self._dtype or self._preprocess is not None:
            array = self._to_checked_array(array)
        shape = array.shape
        if shape == self._shape:  # A serde with a fixed shape writes no header.
            return array.tobytes()
        if self._shape is not None:
            raise self._mismatch_error(array)
        header = _HEADER_BY_NDIM[len(shape)].pack(len(shape), *shape)
        return header + b"\0" * (-len(header) % self._alignment) + array.tobytes()

    def loads(self, data: object) -> Any:
        """Read the array that `dumps` has serialised.

        Args:
            data: The result of `dumps`, as `bytes` or any other contiguous buffer.

        Returns:
            A new writable array, or what `postprocess` makes of it.

        Raises:
            ConfigError: `data` is not a contiguous buffer.
            CorruptDataError: `data` does not hold exactly one array.
        """
        if type(data) is not bytes:
            with _view_as_bytes(data, 0) as view:
                return self._load_single_message(view)
        # The fast path is for a fixed shape, with neither a pool nor `postprocess`.
        if len(data) == self._fixed_nbytes and self._returns_plain_copy:
            return ndarray(self._shape, self._dtype, data).copy()  # type: ignore[arg-type]
        return self._load_single_message(data)

    def _load_single_message(self, data: bytes | memoryview) -> object:
        shape, start, end = self._locate(data, 0)
        if end != len(data):
            raise CorruptDataError(
                f"ArraySerde.loads got {len(data)} bytes, but the array ends after {end}: use retrieve to "
                "read from a larger buffer"
            )
        array = self._copy_out(shape, data, start)
        return array if self._postprocess is None else self._postprocess(array)

    def _locate(self, data: bytes | memoryview, offset: int) -> tuple[Shape, int, int]:
        """Return the shape of the message at `offset`, and where its elements start and end."""
        shape = self._shape
        if shape is None:
            try:
                header = _HEADER_BY_NDIM[data[offset]]
                shape = header.unpack_from(data, offset)[1:]  # The first item is the number of dimensions.
            except (IndexError, struct.error) as error:
                raise CorruptDataError(
                    f"ArraySerde finds no complete and valid header at offset {offset}"
                ) from error
            start = offset + header.size
            nbytes = math.prod(shape) * self._dtype.itemsize
        else:
            start = offset
            nbytes = self._fixed_nbytes
        start += -start % self._alignment  # Round up to a multiple of the alignment.
        if start + nbytes > len(data):
            raise CorruptDataError(
                f"ArraySerde needs {start + nbytes} bytes for shape {shape}, and has {len(data)}"
            )
        return shape, start, start + nbytes

    def _copy_out(self, shape: Shape, data: bytes | memoryview, start: int) -> Array:
        """Copy the elements that begin at `start` into a new array, from the pool if there is one."""
        try:
            if self._pool is None:
                return ndarray(shape, self._dtype, data, start).copy()
            array = self._pool._allocate(shape, self._dtype)
        except (ValueError, OverflowError) as error:
            # A damaged shape such as (0, 2**63) has no elements, and so passes the check of the size.
            raise CorruptDataError(f"ArraySerde cannot make an array of shape {shape}") from error
        array[...] = ndarray(shape, self._dtype, data, start)
        return array

    def _to_checked_array(self, value: object) -> Array:
        """Preprocess a value, convert it to a plain array, and check that array's dtype and shape."""
        if self._preprocess is not None:
            value = self._preprocess(value)
        array: Array = value if type(value) is ndarray else _to_plain_array(value)
        if array.dtype != self._dtype or (self._shape is not None and array.shape != self._shape):
            raise self._mismatch_error(array)
        return array

    def _mismatch_error(self, array: Array) -> ConfigError:
        expected_shape = "any shape" if self._shape is None else f"shape {self._shape}"
        return ConfigError(
            f"ArraySerde takes {self._dtype} of {expected_shape}, not {array.dtype} of shape {array.shape}"
        )

    def _pack_header(self, array: Array) -> bytes:
        return _HEADER_BY_NDIM[array.ndim].pack(array.ndim, *array.shape) if self._shape is None else b""

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self, f"_{name}") for name in _SETTING_NAMES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ArraySerde.__init__(self, **state)
        # An unpickled dtype is a new object. Restore NumPy's shared one, as `dumps` compares by identity.
        shared_dtype = np.dtype(self._dtype.type)
        if self._dtype == shared_dtype:
            self._dtype = shared_dtype

    def _comparison_key(self) -> tuple[object, ...]:
        # A pool's `repr` consists of its settings, so a serde stays equal to its unpickled copy.
        return self._dtype, self._shape, self._preprocess, self._postprocess, repr(self._pool)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ArraySerde):
            return NotImplemented
        return self._comparison_key() == other._comparison_key()

    def __hash__(self) -> int:
        return hash(self._comparison_key())

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in self.__getstate__().items() if value is not None)
        return f"ArraySerde({', '.join(settings)})"


def _to_plain_array(value: object) -> Array:
    """Convert a value to an `ndarray`, unless that would change an element or drop a mask."""
    try:
        array = as_lossless_array(value, "ArraySerde")
    except DataLossError:  # This is a ValueError too, but must keep its type.
        raise
    except ValueError as error:
        raise ConfigError(f"ArraySerde cannot make an array of this: {error}") from error
    if np.ma.isMaskedArray(value) or np.ma.is_masked(array):
        raise ConfigError("ArraySerde would drop this array's mask: send array.filled(value), or use pack")
    return np.asarray(array)


def _view_as_bytes(buffer: object, offset: int) -> memoryview:
    """Check that `offset` is valid, and return a flat view of all the bytes of a buffer.

    Use the result in a `with` statement, so that it is released even after an error. Shared memory cannot be
    closed while a view of it exists.
    """
    if not isinstance(offset, int | np.integer) or offset < 0:
        raise ConfigError(f"ArraySerde needs an offset of 0 or more, not {offset!r}")
    try:
        with memoryview(buffer) as view:  # type: ignore[arg-type]
            # `cast` can refuse a view that has no elements.
            return view.cast("B") if view.nbytes else memoryview(bytearray())
    except (TypeError, ValueError) as error:
        raise ConfigError(f"ArraySerde needs a contiguous buffer, not {type(buffer).__name__}") from error
