"""A chain's links on many small chunks at once, so that Python runs once a link and not once a chunk."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from codecjar.codecs.roles import ArrayArrayCodec, BytesBytesCodec
from codecjar.core.buffers import BYTE, EncodedChunks, as_chunk_list, max_decoded_bytes
from codecjar.pipeline.steps import BoundStep, BytesStep, TransposeStep
from codecjar.spec import Array, ArraySpec, BytesLike


def encode(links: Sequence[BoundStep], stack: Array) -> list[BytesLike]:
    """Between links, the chunks are one array with a row for each, or a list."""
    chunks: Any = stack
    for link in links:
        step, is_stacked = link.step, isinstance(chunks, np.ndarray)
        if is_stacked and _is_elementwise(link):
            chunks = step.encode_chunk(chunks, _stacked(link.spec, len(stack)))
        elif is_stacked and isinstance(step, TransposeStep):
            chunks = chunks.transpose(0, *(axis + 1 for axis in step.order))
        elif is_stacked and isinstance(step, BytesStep):
            chunks = np.asarray(step.encode_chunk(chunks, _stacked(link.spec, len(stack)))).reshape(
                len(stack), -1
            )
        elif not link.takes_bytes:
            chunks = [step.encode_chunk(chunk, link.spec) for chunk in chunks]
        elif not isinstance(step, BytesBytesCodec) or (found := step._encode_many(chunks)) is None:
            chunks = [step.encode_chunk(piece, link.spec) for piece in as_chunk_list(chunks)]
        else:
            chunks = found
    return list(as_chunk_list(chunks))


def decode(links: Sequence[BoundStep], pieces: EncodedChunks) -> Array:
    """Raises whatever the links do, without saying which chunk is at fault."""
    chunks: Any = pieces
    count = len(pieces)
    for link in reversed(links):
        step, spec, limit = link.step, link.spec, max_decoded_bytes() if link.limit is None else link.limit
        if link.takes_bytes:
            size = limit if link.has_exact_size else None
            found = step._decode_many(chunks, size) if isinstance(step, BytesBytesCodec) else None
            chunks = (
                [step.decode_chunk(p, spec, limit=limit) for p in as_chunk_list(chunks)]
                if found is None
                else found
            )
            _check_sizes(chunks, size)
        elif isinstance(step, BytesStep):
            _check_sizes(chunks, limit)
            joined = chunks if isinstance(chunks, np.ndarray) else np.frombuffer(b"".join(chunks), BYTE)
            chunks = joined.view(step.dtype).reshape(count, *spec.shape)
        elif isinstance(step, TransposeStep):
            chunks = chunks.transpose(0, *(axis + 1 for axis in step.inverse))
        elif _is_elementwise(link):
            chunks = step.decode_chunk(chunks, _stacked(spec, count), limit=limit * count)
        elif not link.decodes_as_is:
            rows = chunks if link.is_filter else as_chunk_list(chunks)
            chunks = np.empty((count, *spec.shape), spec.dtype)
            for row, out in zip(rows, chunks, strict=True):
                if (result := step.decode_chunk(row, spec, limit=limit, out=out)) is not out:
                    out[...] = result
    stack: Array = chunks
    return stack


def _check_sizes(pieces: EncodedChunks, size: int | None) -> None:
    sizes = {pieces.shape[1]} if isinstance(pieces, np.ndarray) else set(map(len, pieces))
    if size is not None and sizes != {size}:
        raise ValueError("a chunk has the wrong size")


def _is_elementwise(link: BoundStep) -> bool:
    """Say whether it is a filter of ours, with no guard, that treats each cell alone."""
    return isinstance(link.step, ArrayArrayCodec) and link.step._traits.elementwise


def _stacked(spec: ArraySpec, count: int) -> ArraySpec:
    return ArraySpec((count, *spec.shape), spec.dtype, spec.fill_value)
