"""The buffers that codecs take and return: conversions, limits on their size, and errors in decoding."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn, TypeAlias

import numpy as np
import zarr
from numpy.typing import ArrayLike

from codecjar._zarr_compat import PICKLE_DISABLED_ERRORS
from codecjar.errors import CodecError, ConfigError, CorruptDataError
from codecjar.spec import Array, ArraySpec, BytesLike

if TYPE_CHECKING:
    from typing_extensions import Buffer

BYTE = np.dtype(np.uint8)

VARIABLE_LENGTH_BYTES = ArraySpec((), object)
"""Takes the place of a spec for bytes whose number depends on the values. Compare with it by `is`."""

EncodedChunks: TypeAlias = Sequence[BytesLike] | Array
"""The bytes of several chunks: a sequence of buffers, or a 2-D uint8 array with a row for each chunk."""

LIMIT_SETTING = "codecjar.max_decoded_bytes"
"""The key in `zarr.config` that limits how large a chunk of unknown size may become on decoding."""
_DEFAULT_MAX_DECODED_BYTES = 512 << 20


class TooLarge(Exception):
    """A decoder raises this when its output would exceed `limit` bytes.

    `raise_decoding_error` turns it into a public error, according to where the limit came from.
    """


def max_decoded_bytes() -> int:
    """Return the most bytes that a chunk of unknown size may decode to."""
    limit = zarr.config.get(LIMIT_SETTING, _DEFAULT_MAX_DECODED_BYTES)
    if not isinstance(limit, int | float) or not 0 < limit < 2**62:
        raise ConfigError(f"zarr.config's {LIMIT_SETTING!r} must be a positive number, not {limit!r}")
    return int(limit)


def raise_decoding_error(error: Exception, display_name: str, limit: int | None) -> NoReturn:
    """Raise the error that the user should see for an exception from a decoder.

    Args:
        error: What the decoder raised.
        display_name: The codec's name, for the message.
        limit: The most bytes that a valid chunk can decode to, or `None` if that is unknown and the
            decoder was given `max_decoded_bytes()`.

    Raises:
        CorruptDataError: In most cases. Errors that don't point to damage, such as `MemoryError`, and
            codecjar's own errors are raised unchanged.
        ConfigError: The chunk exceeded `max_decoded_bytes()`, which a valid chunk can do.
    """
    if isinstance(error, CodecError):
        error.codec = error.codec or display_name
    if isinstance(
        error, (CodecError, MemoryError, ImportError, NotImplementedError, *PICKLE_DISABLED_ERRORS)
    ):
        raise error
    if not isinstance(error, TooLarge):
        raise CorruptDataError(
            f"{display_name} cannot decode this chunk: {error}", codec=display_name
        ) from error
    if limit is not None:
        message = (
            f"{display_name} cannot decode this chunk: it holds more than the {limit} bytes that can fit"
        )
        raise CorruptDataError(message, codec=display_name) from error
    raise ConfigError(
        f"{display_name}: this chunk decodes to more than {max_decoded_bytes()} bytes, the limit for data of "
        f"unknown size. If you trust it, raise the limit: zarr.config.set({{{LIMIT_SETTING!r}: ...}})",
        codec=display_name,
    ) from None


def as_flat_bytes(data: "Array | Buffer") -> BytesLike:
    """View any buffer as flat bytes, copying only one that isn't contiguous."""
    if type(data) is bytes:
        return data
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1).view(BYTE).data
    view = memoryview(data)
    return view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()


class ContiguousChunks(list[BytesLike]):
    """Encoded chunks that are consecutive views of one `buffer`, and together cover all of it."""

    buffer: BytesLike


def join_chunks(chunks: Sequence[BytesLike], before: bytes = b"", after: bytes = b"") -> bytes:
    """Concatenate encoded chunks, with a prefix and a suffix."""
    if type(chunks) is ContiguousChunks:
        # Python releases the GIL while it joins large `bytes` objects, but not while it joins views.
        return b"".join((before, chunks.buffer, after))
    return b"".join((before, *chunks, after))


def as_chunk_list(chunks: EncodedChunks) -> Sequence[BytesLike]:
    """Return a buffer for each chunk. The rows of an array become views."""
    if not isinstance(chunks, np.ndarray):
        return chunks
    flat = chunks.reshape(-1).data
    size = chunks.shape[1]
    return [flat[start : start + size] for start in range(0, len(chunks) * size, size)]


def read_only(array: Array) -> Array:
    """Return a read-only view of an array."""
    view = array.view()
    view.flags.writeable = False
    return view


def conform_to_spec(array: ArrayLike, spec: ArraySpec) -> Array:
    """Give a codec's output the shape and the dtype of `spec`.

    Raises:
        ValueError: The number of elements is wrong, or the dtype differs by more than its byte order.
            Integers are accepted for dates, and anything for variable-length data.
    """
    result: Array = np.asarray(array)
    if result.size != spec.size:
        raise ValueError(f"it holds {result.size} elements where {spec.size} belong")
    if result.dtype != spec.dtype:
        if spec.dtype.kind in "mM":
            result = from_integer_bits(result, spec.dtype)
        if not np.can_cast(result.dtype, spec.dtype, "equiv") and not spec.dtype.hasobject:
            raise ValueError(f"it holds {result.dtype} where {spec.dtype} belongs")
        result = result.astype(spec.dtype, copy=False)
    return result.reshape(spec.shape)


def from_integer_bits(array: Array, dtype: np.dtype) -> Array:
    """View signed integers as the floats or dates whose bits they hold. Return any other array as it is."""
    if array.dtype.kind != "i" or dtype.kind not in "fmM" or array.itemsize != dtype.itemsize:
        return array
    return array.view(dtype.newbyteorder(array.dtype.byteorder))
