"""The blocks of a `Packed` array: encoding and decoding them in parallel, and detecting damage.

A *block* is one part of a regular grid over the array, like a chunk, except that the blocks at the edges are
smaller and are not padded. They are numbered in C order.

The *header* is JSON text that repeats all that decoding depends on. Each block's CRC-32C starts from the
header's checksum plus the block's number, so it also reveals a damaged header, and blocks out of order.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from types import EllipsisType

import numpy as np

from codecjar._libraries import import_library
from codecjar._threads import run_in_batches
from codecjar._types import JSON, JSONObject
from codecjar.codecs.checksums.crc32c import CRC32C_LIBRARY
from codecjar.core.codec import Codec
from codecjar.errors import CorruptDataError
from codecjar.pipeline.pipeline import Pipeline
from codecjar.spec import Array, ArraySpec, BytesLike, Shape, dtype_literal

_BLOCK_BYTES = 1 << 19
_CHECKSUM_DTYPE = np.dtype("<u4")


def choose_block_shape(shape: Shape, itemsize: int) -> Shape:
    """Return the shape of blocks of up to about `_BLOCK_BYTES`.

    Only leading axes are cut, so that a block of a C-ordered array is contiguous. No axis is dropped, so that
    codecs still see every dimension.
    """
    if 0 in shape:
        return as_single_block(shape)
    max_length = max(1, _BLOCK_BYTES // max(itemsize, 1))
    block_lengths = []
    for length in reversed(shape):
        if length <= max_length:
            block_lengths.append(length)
        elif max_length >= 8:
            block_lengths.append(max_length - max_length % 8)  # Cut an axis at a multiple of 8 if possible.
        else:
            block_lengths.append(max_length)
        max_length = max(1, max_length // length)
    return tuple(reversed(block_lengths))


def as_single_block(shape: Shape) -> Shape:
    """Return the block shape that covers a whole array. It has no length of 0, even if the array is empty."""
    return tuple(max(length, 1) for length in shape)


def _block_regions(shape: Shape, block_shape: Sequence[int]) -> list[tuple[slice | EllipsisType, ...]]:
    """Return the index that selects each block. An empty array has one block."""
    slices_by_axis: list[Sequence[slice | EllipsisType]] = [
        [slice(start, start + block_length) for start in range(0, max(length, 1), block_length)]
        for length, block_length in zip(shape, block_shape, strict=True)
    ]
    # With the trailing ellipsis, indexing a 0-d array gives a view and not a scalar.
    return list(itertools.product(*slices_by_axis, [Ellipsis]))


def build_header(spec: ArraySpec, pipeline: Pipeline, extras: Mapping[str, object]) -> JSONObject:
    """Return all that decoding depends on, as JSON values. Third-party codecs appear only as `None`."""
    codecs = [codec.__getstate__() if isinstance(codec, Codec) else None for codec in pipeline]
    contents = {
        "shape": spec.shape,
        "dtype": dtype_literal(spec.dtype, by_name=False),
        "extras": extras,
        "codecs": codecs,
    }
    # The round trip makes the header comparable with a stored one. Tuples become lists, whatever JSON cannot
    # hold becomes `None`, and NaN becomes a string, which is equal to itself.
    header: JSONObject = json.loads(json.dumps(contents, default=lambda value: None), parse_constant=str)
    return header


def check_header(header: str, expected: JSONObject) -> None:
    """Raise `CorruptDataError` unless the text of a stored header agrees with `build_header`'s result."""
    try:
        agrees = _is_subset(json.loads(header), expected)
    except ValueError:
        agrees = False
    if not agrees:
        raise CorruptDataError("this packed array is damaged: its spec or codecs differ from its header")


def _is_subset(stored: JSON, current: JSON) -> bool:
    """Compare JSON values. `current` may have more keys, as a later release may add a field to a codec."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return all(name in current and _is_subset(value, current[name]) for name, value in stored.items())
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) == len(current) and all(map(_is_subset, stored, current))
    return stored == current


def encode(
    array: Array, pipeline: Pipeline, block_shape: Sequence[int], header: str
) -> tuple[tuple[BytesLike, ...], bytes]:
    """Return an array's encoded blocks, and their checksums as 4 little-endian bytes each."""
    regions = _block_regions(array.shape, block_shape)
    header_checksum = _header_checksum(header)
    blocks: list[BytesLike] = [b""] * len(regions)
    checksums = np.zeros(len(regions), _CHECKSUM_DTYPE)

    def encode_blocks(numbers: list[int]) -> None:
        for number in numbers:
            blocks[number] = pipeline.encode(array[regions[number]])
            checksums[number] = _block_checksum(blocks[number], header_checksum, number)

    run_in_batches(encode_blocks, range(len(regions)), array.nbytes // len(regions))
    return tuple(blocks), checksums.tobytes()


def decode(
    blocks: Sequence[BytesLike],
    checksums: bytes,
    pipeline: Pipeline,
    block_shape: Sequence[int],
    header: str,
    out: Array,
) -> None:
    """Decode the results of `encode` into `out`. Raise `CorruptDataError` if they are damaged."""
    regions = _block_regions(out.shape, block_shape)
    header_checksum = _header_checksum(header)
    if len(checksums) != len(blocks) * _CHECKSUM_DTYPE.itemsize:
        raise CorruptDataError("this packed array is damaged: it does not have one checksum for each block")
    if len(blocks) != len(regions):
        raise CorruptDataError(
            f"this packed array is damaged: it has {len(blocks)} blocks, not {len(regions)}"
        )
    expected = np.frombuffer(checksums, _CHECKSUM_DTYPE)

    def decode_blocks(numbers: list[int]) -> None:
        for number in numbers:
            if _block_checksum(blocks[number], header_checksum, number) != expected[number]:
                raise CorruptDataError(f"this packed array is damaged: block {number} fails its checksum")
            part = out[regions[number]]
            pipeline.decode(blocks[number], ArraySpec(part.shape, part.dtype), out=part)

    run_in_batches(decode_blocks, range(len(regions)), out.nbytes // len(regions))


def _header_checksum(header: str) -> int:
    return int(import_library(CRC32C_LIBRARY).crc32c(header.encode(errors="replace")))


def _block_checksum(block: BytesLike, header_checksum: int, number: int) -> int:
    return int(import_library(CRC32C_LIBRARY).crc32c(block, (header_checksum + number) % 2**32))
