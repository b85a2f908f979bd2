"""Parsing and editing the framing of a SPERR stream.

SPERR's native decoder trusts every length in a stream, so this module checks them first.

A stream holds either a *slice* (two dimensions) or a *volume* (three). A volume may be cut into *parts*,
which SPERR calls chunks, and which are compressed independently. A volume's header is followed by a table of
the parts' lengths in bytes, and then by the parts. A slice is a single part, and has no table.
"""

import math
import struct
from typing import NamedTuple

import numpy as np

from codecjar.spec import BytesLike

# The flags in the header's second byte.
_IS_PORTION = 0x80  # the stream was truncated on purpose
_IS_VOLUME = 0x40
_IS_FLOAT32 = 0x20
_HAS_PARTS = 0x10
_UNUSED_FLAGS = 0x0F

# The kinds of part, as a part's first byte gives them.
_VARYING, _CONSTANT = 0x80, 0x81
_CONSTANT_PART = struct.Struct("<BQd")
"""A whole part whose elements are all equal: its kind, the number of elements, and their value."""
_VARYING_PART = struct.Struct("<Bdd")
"""The start of any other part: its kind, its mean, and the quantisation step of its wavelet coefficients.

A section with the coefficients follows, and optionally a second section with corrections for outliers.
"""
_PLANES = struct.Struct("<BQ")
"""The start of a section: the number of bit planes, and the number of bits that follow."""

SLICE_HEADER_BYTES = 10
MAX_PART_LENGTH = 0xFFFF  # the header stores a part's lengths in 16 bits


class Header(NamedTuple):
    """The header of a stream.

    Attributes:
        shape: The shape of the data in C order, with two or three dimensions.
        dtype: float32 or float64.
        part_shape: The nominal shape of a part. It equals `shape` if there is only one part.
        nbytes: The length of the header. A slice's only part, or a volume's table, begins there.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[np.floating]
    part_shape: tuple[int, ...]
    nbytes: int


def read_header(data: BytesLike) -> Header:
    """Parse the start of a stream. Raise `ValueError` or `struct.error` if that is not a valid header."""
    version, flags = struct.unpack_from("<BB", data)
    has_parts = flags & _HAS_PARTS
    ndim = 3 if flags & _IS_VOLUME else 2
    if version != 0 or flags & _UNUSED_FLAGS or (has_parts and ndim == 2):
        raise ValueError("it has no SPERR header")
    # The header lists the last axis first.
    shape = struct.unpack_from(f"<{ndim}I", data, 2)[::-1]
    nbytes = 2 + 4 * ndim
    part_shape = shape
    if has_parts:
        part_shape = struct.unpack_from("<3H", data, nbytes)[::-1]
        nbytes += 6
    if 0 in shape or 0 in part_shape:
        raise ValueError("its header has a length of zero")
    dtype = np.dtype("f4" if flags & _IS_FLOAT32 else "f8")
    return Header(shape, dtype, part_shape, nbytes)


def build_slice_header(shape: tuple[int, ...], dtype: np.dtype[np.floating]) -> bytes:
    return struct.pack("<BBII", 0, _IS_FLOAT32 if dtype.itemsize == 4 else 0, *shape[::-1])


def part_starts(length: int, part_length: int) -> range:
    """Return where the parts along an axis begin. A remainder of up to half a part joins the last one."""
    return range(0, max(length - part_length // 2, 1), part_length)


def locate_parts(data: BytesLike, header: Header) -> list[tuple[int, int, int]]:
    """Return each part's start offset, stop offset and number of elements. The parts are in C order."""
    if len(header.shape) == 2:
        return [(header.nbytes, len(data), math.prod(header.shape))]
    starts = list(map(part_starts, header.shape, header.part_shape))
    count = math.prod(map(len, starts))
    if (count > 1) != bool(data[1] & _HAS_PARTS):
        raise ValueError("its header contradicts itself")
    lengths = struct.unpack_from(f"<{count}I", data, header.nbytes)
    offsets = np.cumsum([header.nbytes + 4 * count, *lengths]).tolist()
    if offsets[-1] != len(data):
        raise ValueError(f"it has {len(data)} bytes where its header says {offsets[-1]}")
    # The lengths of the parts along each axis. Their outer product gives the size of every part.
    z, y, x = (np.diff([*axis, length]) for axis, length in zip(starts, header.shape, strict=True))
    sizes = (z[:, None, None] * y[:, None] * x).ravel().tolist()
    return list(zip(offsets, offsets[1:], sizes, strict=False))


def check_parts(data: BytesLike, header: Header, *, may_be_truncated: bool) -> None:
    """Raise `ValueError` or `struct.error` unless the lengths in every part are consistent.

    Args:
        data: The whole stream.
        header: Its parsed header.
        may_be_truncated: Allow a part to end before its last bit plane, as it does at a fixed bit rate.
    """
    view = memoryview(data)
    may_be_truncated = may_be_truncated or bool(data[1] & _IS_PORTION)
    for start, stop, size in locate_parts(data, header):
        _check_part(view[start:stop], size, may_be_truncated)


def _check_part(data: memoryview, size: int, may_be_truncated: bool) -> None:
    kind, mean, step = _VARYING_PART.unpack_from(data)
    if kind == _CONSTANT and len(data) == _CONSTANT_PART.size:
        _, stored_size, _ = _CONSTANT_PART.unpack(data)
        if stored_size == size:
            return
    if kind != _VARYING or not (math.isfinite(mean) and 0 < step < math.inf):
        raise ValueError("one of its parts has a wrong header")
    position = _VARYING_PART.size
    for _ in "coefficients", "corrections":
        planes, bits = _PLANES.unpack_from(data, position)
        # No plane takes more than three bits for each element.
        if planes > 64 or (planes == 0) != (bits == 0) or bits > 3 * (planes + 1) * (size + 64):
            raise ValueError("one of its parts has a wrong length")
        position += _PLANES.size + (bits + 7) // 8
        if position == len(data) or (may_be_truncated and position > len(data)):
            return
        if position > len(data):
            raise ValueError("the stream is cut short")
    raise ValueError("one of its parts has extra bytes after its end")


def set_constant_part(data: bytearray, start: int, size: int, value: float) -> None:
    """Change the value of the constant part of `size` elements that begins at byte `start`."""
    _CONSTANT_PART.pack_into(data, start, _CONSTANT, size, value)


def multiply_stream(data: BytesLike, factor: float) -> bytearray:
    """Return a stream that decodes to the values of `data` times `factor`, which is a power of two."""
    result = bytearray(data)
    for start, _, size in locate_parts(data, read_header(data)):
        kind, mean, step = _VARYING_PART.unpack_from(data, start)
        if kind == _CONSTANT:
            _, _, value = _CONSTANT_PART.unpack_from(data, start)
            set_constant_part(result, start, size, value * factor)
        else:
            _VARYING_PART.pack_into(result, start, kind, mean * factor, step * factor)
    return result
