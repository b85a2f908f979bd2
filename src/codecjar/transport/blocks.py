"""An array as blocks that are coded in parallel, each with a checksum."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from codecjar._libraries import import_library
from codecjar._threads import run_in_batches
from codecjar.codecs.checksums.crc32c import CRC32C_LIBRARY
from codecjar.core.codec import Codec
from codecjar.errors import CorruptDataError
from codecjar.pipeline.pipeline import Pipeline
from codecjar.spec import Array, ArraySpec, BytesLike, dtype_literal

_BLOCK_BYTES = 1 << 19


def choose_block_shape(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Cut along the leading axes, so that a block is contiguous and codecs still see every dimension."""
    room, edges = max(1, _BLOCK_BYTES // max(itemsize, 1)), []
    for length in reversed(shape):
        edges.append(max(1, length if length <= room else room - room % 8 or room))
        room = max(1, room // max(length, 1))
    return tuple(reversed(edges)) if 0 not in shape else tuple(max(length, 1) for length in shape)


def _regions(shape: tuple[int, ...], edges: Sequence[int]) -> list[tuple[Any, ...]]:
    axes = [
        [slice(start, start + edge) for start in range(0, max(n, 1), edge)]
        for n, edge in zip(shape, edges, strict=True)
    ]
    return list(itertools.product(*axes, [Ellipsis]))


def build_header(spec: ArraySpec, pipeline: Pipeline, extras: dict[str, Any]) -> dict[str, Any]:
    """Return all that decoding depends on as JSON values, for the checksums to cover."""
    codecs = [codec.__getstate__() if isinstance(codec, Codec) else None for codec in pipeline]
    found = {
        "shape": spec.shape,
        "dtype": dtype_literal(spec.dtype, by_name=False),
        "extras": extras,
        "codecs": codecs,
    }
    result: dict[str, Any] = json.loads(json.dumps(found, default=lambda value: None), parse_constant=str)
    return result


def check_header(header: str, expected: dict[str, Any]) -> None:
    try:
        agrees = _is_within(json.loads(header), expected)
    except ValueError:
        agrees = False
    if not agrees:
        raise CorruptDataError("this packed array is damaged: its spec or codecs differ from its header")


def _is_within(stored: Any, current: Any) -> bool:
    """Compare JSON values, allowing for the fields that a later release adds to a codec."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return all(name in current and _is_within(value, current[name]) for name, value in stored.items())
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) == len(current) and all(map(_is_within, stored, current))
    return bool(stored == current)


def encode(
    array: Array, pipeline: Pipeline, edges: Sequence[int], header: str
) -> tuple[tuple[BytesLike, ...], bytes]:
    """Return the blocks, and their checksums."""
    regions, seed = _regions(array.shape, edges), _seed(header)
    blocks: list[BytesLike] = [b""] * len(regions)
    checksums = np.zeros(len(regions), "<u4")

    def encode_blocks(numbers: list[int]) -> None:
        for number in numbers:
            blocks[number] = pipeline.encode(array[regions[number]])
            checksums[number] = _checksum(blocks[number], seed, number)

    run_in_batches(encode_blocks, range(len(regions)), array.nbytes // len(regions))
    return tuple(blocks), checksums.tobytes()


def decode(
    blocks: Sequence[BytesLike],
    checksums: bytes,
    pipeline: Pipeline,
    edges: Sequence[int],
    header: str,
    out: Array,
) -> None:
    regions, seed = _regions(out.shape, edges), _seed(header)
    if not len(regions) == len(blocks) == len(checksums) / 4:
        raise CorruptDataError(
            f"this packed array is damaged: it has {len(blocks)} blocks, not {len(regions)}"
        )
    expected = np.frombuffer(checksums, "<u4")

    def decode_blocks(numbers: list[int]) -> None:
        for number in numbers:
            if _checksum(blocks[number], seed, number) != expected[number]:
                raise CorruptDataError(f"this packed array is damaged: block {number} fails its checksum")
            part = out[regions[number]]
            pipeline.decode(blocks[number], ArraySpec(part.shape, part.dtype), out=part)

    run_in_batches(decode_blocks, range(len(regions)), out.nbytes // len(regions))


def _seed(header: str) -> int:
    return int(import_library(CRC32C_LIBRARY).crc32c(header.encode(errors="replace")))


def _checksum(block: BytesLike, seed: int, number: int) -> int:
    return int(import_library(CRC32C_LIBRARY).crc32c(block, (seed + number) % 2**32))
