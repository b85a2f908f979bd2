"""What crosses a codec's boundary: the forms of a chunk, the limits on its size, and its damage."""

from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
import zarr

from codecjar._zarr_compat import PICKLE_DISABLED_ERRORS
from codecjar.errors import CodecError, ConfigError, CorruptDataError
from codecjar.spec import Array, ArraySpec, BytesLike

BYTE = np.dtype(np.uint8)

VARIABLE_LENGTH_BYTES = ArraySpec((), object)
"""Describes bytes whose length depends on the values."""

EncodedChunks: TypeAlias = Sequence[BytesLike] | Array
"""The bytes of several chunks: a list, or an array of bytes with a row for each."""

LIMIT_SETTING = "codecjar.max_decoded_bytes"
_DEFAULT_LIMIT = 512 << 20


class TooLarge(Exception):
    """A stream holds more than `limit` bytes. Whether that is damage depends on where the limit came from."""


def max_decoded_bytes() -> int:
    """Return the most bytes that a chunk of unknown size may decode to."""
    limit = zarr.config.get(LIMIT_SETTING, _DEFAULT_LIMIT)
    if not isinstance(limit, int | float) or not 0 < limit < 2**62:
        raise ConfigError(f"zarr.config's {LIMIT_SETTING!r} must be a positive number, not {limit!r}")
    return int(limit)


def raise_decoding_error(error: Exception, title: str, limit: int | None) -> NoReturn:
    """Raise what a decoder's failure means. `limit` is `None` where the configured limit applied."""
    if isinstance(error, CodecError):
        error.codec = error.codec or title
    if isinstance(
        error, (CodecError, MemoryError, ImportError, NotImplementedError, *PICKLE_DISABLED_ERRORS)
    ):
        raise error
    if not isinstance(error, TooLarge):
        raise CorruptDataError(f"{title} cannot decode this chunk: {error}", codec=title) from error
    if limit is not None:
        message = f"{title} cannot decode this chunk: it holds more than the {limit} bytes that can fit"
        raise CorruptDataError(message, codec=title) from error
    raise ConfigError(
        f"{title}: this chunk decodes to more than {max_decoded_bytes()} bytes, the limit for data of "
        f"unknown size. If you trust it, raise the limit: zarr.config.set({{{LIMIT_SETTING!r}: ...}})",
        codec=title,
    ) from None


def as_flat_bytes(data: Any) -> BytesLike:
    """View any buffer as flat bytes, copying only one that isn't contiguous."""
    if type(data) is bytes:
        return data
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1).view(BYTE).data
    view = memoryview(data)
    return view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()


class ContiguousChunks(list[BytesLike]):
    """Pieces that, end to end, are all of `buffer`."""

    buffer: BytesLike


def join_chunks(pieces: Sequence[BytesLike], before: bytes = b"", after: bytes = b"") -> bytes:
    """Python lets go of the GIL while it joins large `bytes`, but not views of them."""
    return b"".join(
        (before, pieces.buffer, after) if type(pieces) is ContiguousChunks else (before, *pieces, after)
    )


def as_chunk_list(chunks: EncodedChunks) -> Sequence[BytesLike]:
    if not isinstance(chunks, np.ndarray):
        return chunks
    flat, size = chunks.reshape(-1).data, chunks.shape[1]
    return [flat[start : start + size] for start in range(0, len(chunks) * size, size)]


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def conform_to_spec(array: Any, spec: ArraySpec) -> Array:
    """Give an array that another codec produced the shape and dtype that `spec` promises."""
    found: Array = np.asarray(array)
    if found.size != spec.size:
        raise ValueError(f"it holds {found.size} elements where {spec.size} belong")
    if found.dtype != spec.dtype:
        if spec.dtype.kind in "mM":
            found = from_integer_bits(found, spec.dtype)
        if not np.can_cast(found.dtype, spec.dtype, "equiv") and not spec.dtype.hasobject:
            raise ValueError(f"it holds {found.dtype} where {spec.dtype} belongs")
        found = found.astype(spec.dtype, copy=False)
    return found.reshape(spec.shape)


def from_integer_bits(array: Array, dtype: np.dtype) -> Array:
    """View signed integers as the floats or dates whose bits they hold. Return any other array as it is."""
    if array.dtype.kind != "i" or dtype.kind not in "fmM" or array.itemsize != dtype.itemsize:
        return array
    return array.view(dtype.newbyteorder(array.dtype.byteorder))
