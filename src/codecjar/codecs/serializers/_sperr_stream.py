"""The framing of a SPERR stream. Its native decoder trusts every length in it, so they are checked here."""

import math
import struct
from typing import NamedTuple

import numpy as np

from codecjar.spec import BytesLike

_IS_PORTION, _IS_VOLUME, _IS_FLOAT32, _HAS_PARTS = 0x80, 0x40, 0x20, 0x10
_VARYING, _CONSTANT = 0x80, 0x81
_CONSTANT_PART = struct.Struct("<BQd")
"""Its kind, the number of cells, and their value."""
_VARYING_PART = struct.Struct("<Bdd")
"""Its kind, the mean, and the step of its coefficients. Those follow, and then perhaps corrections."""
_PLANES = struct.Struct("<BQ")
"""How many bit planes there are, and how many bits."""

SLICE_HEADER_BYTES = 10
MAX_PART_LENGTH = 0xFFFF


class Header(NamedTuple):
    """What a stream holds.

    Attributes:
        shape: In C order, with two or three dimensions.
        dtype: float32 or float64.
        part_shape: A volume may be cut into parts of about this shape, each with a stream of its own.
        end: Where a slice's stream begins, or a volume's table of lengths.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[np.floating]
    part_shape: tuple[int, ...]
    end: int


def read_header(data: BytesLike) -> Header:
    """Raises `ValueError` or `struct.error` for anything else."""
    version, flags = struct.unpack_from("<BB", data)
    has_parts, ndim = flags & _HAS_PARTS, 3 if flags & _IS_VOLUME else 2
    if version != 0 or flags & 0x0F or (has_parts and ndim == 2):
        raise ValueError("it has no SPERR header")
    shape = struct.unpack_from(f"<{ndim}I", data, 2)[::-1]
    part_shape = struct.unpack_from("<3H", data, 14)[::-1] if has_parts else shape
    if 0 in shape or 0 in part_shape:
        raise ValueError("its header has a length of zero")
    dtype = np.dtype("f4" if flags & _IS_FLOAT32 else "f8")
    return Header(shape, dtype, part_shape, 2 + 4 * ndim + 6 * bool(has_parts))


def build_slice_header(shape: tuple[int, ...], dtype: np.dtype[np.floating]) -> bytes:
    return struct.pack("<BBII", 0, _IS_FLOAT32 if dtype.itemsize == 4 else 0, *shape[::-1])


def part_starts(length: int, edge: int) -> range:
    """Return where the parts along an axis begin. A remainder of up to half a part joins the last one."""
    return range(0, max(length - edge // 2, 1), edge)


def parts(data: BytesLike, header: Header) -> list[tuple[int, int, int]]:
    """Return where each part's stream starts and stops, and how many cells it has, in C order."""
    if len(header.shape) == 2:
        return [(header.end, len(data), math.prod(header.shape))]
    starts = list(map(part_starts, header.shape, header.part_shape))
    count = math.prod(map(len, starts))
    if (count > 1) != bool(data[1] & _HAS_PARTS):
        raise ValueError("its header contradicts itself")
    lengths = struct.unpack_from(f"<{count}I", data, header.end)
    cuts = np.cumsum([header.end + 4 * count, *lengths]).tolist()
    if cuts[-1] != len(data):
        raise ValueError(f"it has {len(data)} bytes where its header says {cuts[-1]}")
    z, y, x = (np.diff([*axis, length]) for axis, length in zip(starts, header.shape, strict=True))
    return list(zip(cuts, cuts[1:], (z[:, None, None] * y[:, None] * x).ravel().tolist(), strict=False))


def check_parts(data: BytesLike, header: Header, *, may_be_cut: bool) -> None:
    """`may_be_cut` is for a stream at a fixed bit rate, which ends before its last bit plane does."""
    view, may_be_cut = memoryview(data), may_be_cut or bool(data[1] & _IS_PORTION)
    for start, stop, cells in parts(data, header):
        _check_part(view[start:stop], cells, may_be_cut)


def _check_part(data: memoryview, cells: int, may_be_cut: bool) -> None:
    kind, mean, step = _VARYING_PART.unpack_from(data)
    if kind == _CONSTANT and len(data) == _CONSTANT_PART.size and _CONSTANT_PART.unpack(data)[1] == cells:
        return
    if kind != _VARYING or not (math.isfinite(mean) and 0 < step < math.inf):
        raise ValueError("one of its parts has a wrong header")
    end = _VARYING_PART.size
    for _ in "coefficients", "corrections":
        planes, bits = _PLANES.unpack_from(data, end)
        # No plane takes more than three bits a cell.
        if planes > 64 or (planes == 0) != (bits == 0) or bits > 3 * (planes + 1) * (cells + 64):
            raise ValueError("one of its parts has a wrong length")
        end += _PLANES.size + (bits + 7) // 8
        if end == len(data) or (may_be_cut and end > len(data)):
            return
        if end > len(data):
            raise ValueError("the stream is cut short")
    raise ValueError("it goes on after its end")


def set_constant_part(data: bytearray, start: int, cells: int, value: float) -> None:
    """Change the value of a part that is constant."""
    _CONSTANT_PART.pack_into(data, start, _CONSTANT, cells, value)


def multiply_stream(data: BytesLike, factor: float) -> bytearray:
    """Return the stream of the same values times a power of two."""
    result = bytearray(data)
    for start, _, cells in parts(data, read_header(data)):
        kind, mean, step = _VARYING_PART.unpack_from(data, start)
        if kind == _CONSTANT:
            set_constant_part(result, start, cells, _CONSTANT_PART.unpack_from(data, start)[2] * factor)
        else:
            _VARYING_PART.pack_into(result, start, kind, mean * factor, step * factor)
    return result
