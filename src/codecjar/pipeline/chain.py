"""`Chain`: a list of codecs bound to one chunk spec, ready to encode and decode.

A *step* is an object with `encode_chunk` and `decode_chunk` methods, which runs one codec. A chain holds each
step inside a `BoundStep`, which adds the spec and the size limit at that position.

The constructor works out everything that does not depend on a chunk's values, so that the methods, which run
for every chunk, do as little as possible.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from codecjar.core.buffers import (
    BYTE,
    VARIABLE_LENGTH_BYTES,
    EncodedChunks,
    TooLarge,
    as_chunk_list,
    max_decoded_bytes,
    raise_decoding_error,
)
from codecjar.errors import CorruptDataError, DataLossError
from codecjar.pipeline import batching
from codecjar.pipeline.round_trip import RoundTripCheck
from codecjar.pipeline.steps import BoundStep, BytesStep
from codecjar.spec import Array, ArraySpec, BytesLike
from codecjar.validation.plan import CodecPlan, Scope

_MIN_DIRECT_DECODE_BYTES = 1 << 16
"""For a smaller chunk, decoding straight into the caller's array takes more effort than the copy it saves."""

_Decoder: TypeAlias = tuple[Callable[..., Any], ArraySpec, int | None, bool, str]
"""A step's `decode_chunk` method, `spec`, `limit`, `has_exact_size` and `display_name`.

This is a plain tuple because it is unpacked for every step of every chunk, and a named tuple unpacks slower.
"""


class Chain:
    """Encodes and decodes chunks of one spec. A chain is safe to share between threads.

    Attributes:
        plan: The plan that this chain runs.
        spec: The spec of a chunk.
        filters: The steps from array to array, in the order of encoding.
        serializer: The step from array to bytes.
        bytes_steps: The steps from bytes to bytes, in the order of encoding.
        size: The length in bytes of every encoded chunk, or `None` if the length varies.
        bound: A length in bytes that no encoded chunk exceeds, or `None` if there is no such bound.
        signature: If two chains have equal signatures, each can decode the other's chunks.
        always_copies: True if an encoded chunk never shares memory with the array that it came from.
        is_built_in_only: True if no step runs third-party code.
        decodes_to_view: True if a decoded chunk is a view of its encoded bytes.
        rewrite_chain: The chain to use for a chunk that holds values decoded from the store, as after a
            partial write. It changes those values as little as possible. Usually it is this same chain.
        round_trip: Decides whether an encoded chunk must be decoded again and checked, and checks it.
    """

    def __init__(self, plan: CodecPlan, steps: Sequence[BoundStep]) -> None:
        self.plan = plan
        self.spec = plan.input_context.spec
        self._steps = steps
        *self.filters, self.serializer = (step for step in steps if not step.takes_bytes)
        self.bytes_steps = [step for step in steps if step.takes_bytes]

        output = plan.stages[-1].output_context
        self.bound = output.max_encoded_bytes
        self.size: int | None = None
        if output.bytes_spec is not None and output.bytes_spec is not VARIABLE_LENGTH_BYTES:
            self.size = output.bytes_spec.nbytes

        self.signature = [self.spec.shape, *(step.identity for step in steps if step.identity is not None)]
        self.is_built_in_only = all(step.is_built_in_only for step in steps)
        # A built-in serializer or bytes codec (only those have `traits`) returns new memory, except that a
        # codec that adds no bytes may return its input.
        self.always_copies = any(
            step.traits and not step.is_filter and step.traits.overhead != 0 for step in steps
        )
        self.rewrite_chain = self
        self.round_trip = RoundTripCheck(plan)
        self._cannot_encode = plan.first_error(Scope.ENCODING) is not None
        self._encoders = [(bound_step.step.encode_chunk, bound_step.spec) for bound_step in steps]

        decoding_filters = [step for step in self.filters if not step.decodes_as_is]
        self._decoders: list[_Decoder] = [
            (step.step.decode_chunk, step.spec, step.limit, step.has_exact_size, step.display_name)
            for step in reversed([*decoding_filters, self.serializer, *self.bytes_steps])
        ]
        # `decode_into` offers the caller's array to the step whose output is the decoded chunk's memory.
        # That is the last step, unless the last step merely views bytes as `_raw_dtype`.
        self._raw_dtype: np.dtype | None = None
        self._direct_decoder_index = len(self._decoders) - 1
        if isinstance(self.serializer.step, BytesStep) and not decoding_filters:
            self._raw_dtype = self.serializer.step.dtype
            self._direct_decoder_index -= 1
        self.decodes_to_view = self._raw_dtype is not None and all(
            step.decodes_as_is for step in self.bytes_steps
        )

    def encode(self, array: Array, kept: Array | None = None) -> BytesLike:
        """Encode one chunk. The result may be a view of `array`.

        Args:
            array: The chunk, with the shape of `spec`.
            kept: For a partial write, a mask of the elements that are kept from the stored chunk. They must
                come back exactly, so that rounding errors do not add up.
        """
        if self._cannot_encode:
            self.plan.require(Scope.ENCODING)
        data: Any = array  # An array until the serializer has run, and bytes from then on.
        for encode, spec in self._encoders:
            data = encode(data, spec)
        encoded: BytesLike = data
        if kept is not None or self.round_trip.is_needed:
            try:
                decoded = self.decode(encoded)
            except CorruptDataError as error:
                message = (
                    f"these codecs would store a chunk that they cannot read back ({error}): "
                    "use less lossy settings"
                )
                raise DataLossError(message, codec=error.codec) from error
            self.round_trip.run(array, decoded, kept)
        return encoded

    def encode_many(self, stack: Array) -> list[BytesLike]:
        """Encode small chunks, stacked along the first axis, with the same results as `encode`."""
        if self._cannot_encode or self.round_trip.is_needed or not self.spec.shape:
            return [self.encode(stack[index, ...]) for index in range(len(stack))]
        return batching.encode(self._steps, stack)

    def decode_many(self, encoded_chunks: EncodedChunks) -> Array:
        """Decode small chunks and stack them along a new first axis, with the same results as `decode`."""
        if self.spec.shape and self.is_built_in_only and not self.spec.dtype.hasobject:
            with suppress(Exception):  # The loop below then finds the faulty chunk and raises a clear error.
                return batching.decode(self._steps, encoded_chunks)
        stack = np.empty((len(encoded_chunks), *self.spec.shape), self.spec.dtype)
        for index, data in enumerate(as_chunk_list(encoded_chunks)):
            stack[index, ...] = self.decode(data)
        return stack

    def decode(self, data: BytesLike) -> Array:
        """Decode one chunk. The result may have either byte order, be read-only, and be a view of `data`."""
        chunk: Array = self._run_decoders(self._decoders, data)
        return chunk

    def decode_bytes_codecs(self, data: BytesLike, limit: int | None = None) -> BytesLike:
        """Undo only the bytes codecs, and return the serializer's output.

        `limit` applies where the spec does not bound the size, as for variable-length strings. A larger
        result raises `TooLarge`.
        """
        decoders = self._decoders[: len(self.bytes_steps)]
        serialized: BytesLike = self._run_decoders(decoders, data, unbounded_limit=limit)
        return serialized

    def verify_checksums(self, data: BytesLike) -> BytesLike:
        """Undo all bytes codecs but the first, which must be checksums, and return the first one's output."""
        payload: BytesLike = self._run_decoders(self._decoders[: len(self.bytes_steps) - 1], data)
        return payload

    def decode_into(self, data: BytesLike, out: Array) -> None:
        """Decode one chunk into `out`, which has the shape of `spec`, without a copy if the codecs can."""
        target: Array | memoryview | None = out
        if not out.flags.c_contiguous or self.spec.nbytes < _MIN_DIRECT_DECODE_BYTES:
            target = None
        elif self._raw_dtype is not None:  # A bytes codec will fill it, so offer its memory as bytes.
            target = np.ndarray(out.nbytes, BYTE, out).data if out.dtype == self._raw_dtype else None
        elif out.dtype != self.spec.dtype:
            target = None
        decoded = self._run_decoders(self._decoders, data, target)
        if decoded is not target:
            out[...] = decoded

    def _run_decoders(
        self,
        decoders: Sequence[_Decoder],
        data: BytesLike,
        target: Array | memoryview | None = None,
        unbounded_limit: int | None = None,
    ) -> Any:
        """Run decoders in turn, and translate their errors into codecjar's.

        Args:
            decoders: All of `_decoders`, or its first few.
            data: The encoded chunk.
            target: Memory that the step at `_direct_decoder_index` may decode straight into.
            unbounded_limit: The size limit for steps that have no limit, in place of `max_decoded_bytes()`.

        Returns:
            The last decoder's array or bytes, or `target` itself if a step has filled it.
        """
        try:
            # The handler below uses `name` and `limit` of the step that failed.
            for index, (decode, spec, limit, has_exact_size, name) in enumerate(decoders):  # noqa: B007
                max_bytes = (unbounded_limit or max_decoded_bytes()) if limit is None else limit
                if target is None or index != self._direct_decoder_index:
                    data = decode(data, spec, limit=max_bytes)
                else:
                    data = decode(data, spec, limit=max_bytes, out=target)
                    if data is target:
                        break
                if has_exact_size and len(data) != limit:
                    raise ValueError(f"it holds {len(data)} bytes, but {limit} were expected")
        except Exception as error:
            if isinstance(error, TooLarge) and limit is None and unbounded_limit is not None:
                raise  # The limit was the caller's own, so the caller decides what exceeding it means.
            raise_decoding_error(error, name, limit)
        return data
