"""Runs a list of codecs on many small chunks at once.

A *step* runs one codec. The filters come first, then the serializer (`BytesStep` is zarr's `bytes`), and then
the steps that take bytes, such as compressors. `steps.BoundStep` adds what is known about a step's input.

For small chunks, Python's overhead for each call outweighs the work. So wherever a step allows it, the step
is called once for all the chunks. Between steps, the chunks are either a list, or a stack: one array with a
chunk (or a chunk's bytes) at each index of its first axis.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from codecjar.codecs.roles import ArrayArrayCodec, BytesBytesCodec
from codecjar.core.buffers import BYTE, EncodedChunks, as_chunk_list, max_decoded_bytes
from codecjar.pipeline.steps import BoundStep, BytesStep, TransposeStep
from codecjar.spec import Array, ArraySpec, BytesLike


def encode(bound_steps: Sequence[BoundStep], stack: Array) -> list[BytesLike]:
    """Encode a stack of shape `(count, *chunk_shape)`, and return the bytes of each chunk."""
    count = len(stack)
    chunks: Any = stack  # A stack or a list, of arrays or of bytes, depending on the last step.
    for bound_step in bound_steps:
        step, spec = bound_step.step, bound_step.spec
        is_stacked = isinstance(chunks, np.ndarray)
        if is_stacked and _is_elementwise(bound_step):
            chunks = step.encode_chunk(chunks, _stack_spec(spec, count))
        elif is_stacked and isinstance(step, TransposeStep):
            chunks = chunks.transpose(0, *(axis + 1 for axis in step.order))
        elif is_stacked and isinstance(step, BytesStep):
            all_bytes = step.encode_chunk(chunks, _stack_spec(spec, count))
            chunks = np.asarray(all_bytes).reshape(count, -1)
        elif not bound_step.takes_bytes:
            chunks = [step.encode_chunk(chunk, spec) for chunk in chunks]
        else:
            encoded = step._encode_many(chunks) if isinstance(step, BytesBytesCodec) else None
            if encoded is None:
                encoded = [step.encode_chunk(data, spec) for data in as_chunk_list(chunks)]
            chunks = encoded
    return list(as_chunk_list(chunks))


def decode(bound_steps: Sequence[BoundStep], encoded_chunks: EncodedChunks) -> Array:
    """Decode chunks into a stack of shape `(count, *chunk_shape)`.

    A step's error is raised as it is, not as a `CorruptDataError`, and does not say which chunk is at fault.
    After an error, the caller should decode the chunks one by one.
    """
    count = len(encoded_chunks)
    chunks: Any = encoded_chunks  # Bytes until the serializer has run, and a stack of arrays from then on.
    for bound_step in reversed(bound_steps):
        step, spec = bound_step.step, bound_step.spec
        limit = max_decoded_bytes() if bound_step.limit is None else bound_step.limit
        if bound_step.takes_bytes:
            exact_size = limit if bound_step.has_exact_size else None
            decoded = step._decode_many(chunks, exact_size) if isinstance(step, BytesBytesCodec) else None
            if decoded is None:
                decoded = [step.decode_chunk(data, spec, limit=limit) for data in as_chunk_list(chunks)]
            chunks = decoded
            _check_sizes(chunks, exact_size)
        elif isinstance(step, BytesStep):
            _check_sizes(chunks, limit)
            joined = chunks if isinstance(chunks, np.ndarray) else np.frombuffer(b"".join(chunks), BYTE)
            chunks = joined.view(step.dtype).reshape(count, *spec.shape)
        elif isinstance(step, TransposeStep):
            chunks = chunks.transpose(0, *(axis + 1 for axis in step.inverse))
        elif _is_elementwise(bound_step):
            chunks = step.decode_chunk(chunks, _stack_spec(spec, count), limit=limit * count)
        elif not bound_step.decodes_as_is:  # A filter whose decoding changes nothing is skipped.
            inputs = chunks if bound_step.is_filter else as_chunk_list(chunks)
            chunks = np.empty((count, *spec.shape), spec.dtype)
            for data, out in zip(inputs, chunks, strict=True):
                result = step.decode_chunk(data, spec, limit=limit, out=out)
                if result is not out:
                    out[...] = result
    stack: Array = chunks
    return stack


def _check_sizes(chunks: EncodedChunks, expected_size: int | None) -> None:
    """Raise `ValueError` unless every chunk has `expected_size` bytes. `None` allows any size."""
    sizes = {chunks.shape[1]} if isinstance(chunks, np.ndarray) else set(map(len, chunks))
    if expected_size is not None and sizes != {expected_size}:
        raise ValueError("a chunk has the wrong size")


def _is_elementwise(bound_step: BoundStep) -> bool:
    """Say whether a step is a filter that treats each element on its own, and so can take a whole stack.

    A filter that is wrapped in a guard (a check against data loss) does not qualify, as the wrapper is not an
    `ArrayArrayCodec`.
    """
    return isinstance(bound_step.step, ArrayArrayCodec) and bound_step.step._traits.elementwise


def _stack_spec(spec: ArraySpec, count: int) -> ArraySpec:
    return ArraySpec((count, *spec.shape), spec.dtype, spec.fill_value)
