"""`Chain`: codecs bound to one spec, with everything worked out that doesn't depend on the values."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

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
from codecjar.spec import Array, BytesLike
from codecjar.validation.plan import CodecPlan, Scope


class Chain:
    """Encodes and decodes chunks of one spec. Safe to share between threads.

    Attributes:
        size: The length of every encoded chunk, if that is fixed.
        bound: A length that no encoded chunk exceeds, if there is one.
        signature: Equal for two chains only if each reads the other's bytes.
        always_copies: An encoded chunk never shares memory with its array.
        is_native: So are all its links.
        decodes_to_view: A decoded chunk is a view of its bytes.
        rewrite_chain: The chain for a chunk with values that were decoded from the store.
    """

    def __init__(self, plan: CodecPlan, links: Sequence[BoundStep]) -> None:
        end = plan.stages[-1].output_context
        self.plan, self.spec, self.bound, self.links = (
            plan,
            plan.input_context.spec,
            end.max_encoded_bytes,
            links,
        )
        self.size = (
            None
            if end.bytes_spec is None or end.bytes_spec is VARIABLE_LENGTH_BYTES
            else end.bytes_spec.nbytes
        )
        self.bytes_steps = [link for link in links if link.takes_bytes]
        *self.filters, self.serializer = (link for link in links if not link.takes_bytes)
        self.signature = [self.spec.shape, *(link.identity for link in links if link.identity is not None)]
        self.rewrite_chain, self.round_trip = self, RoundTripCheck(plan)
        self._cannot_encode = plan.first_error(Scope.ENCODING) is not None
        self._encoders = [(link.step.encode_chunk, link.spec) for link in links]
        active = [link for link in self.filters if not link.decodes_as_is]
        decoding = [*active, self.serializer, *self.bytes_steps][::-1]
        self._decoders = [(d.step.decode_chunk, d.spec, d.limit, d.has_exact_size, d.title) for d in decoding]
        # The step whose output is the array's memory is the one to decode straight into it.
        step = self.serializer.step
        self._raw_dtype = step.dtype if isinstance(step, BytesStep) and not active else None
        self._fills_out = len(decoding) - (1 if self._raw_dtype is None else 2)
        self.always_copies = any(
            link.traits and not link.is_filter and link.traits.overhead != 0 for link in links
        )
        self.is_native = all(link.is_native for link in links)
        self.decodes_to_view = self._raw_dtype is not None and all(
            link.decodes_as_is for link in self.bytes_steps
        )

    def encode(self, array: Array, kept: Array | None = None) -> BytesLike:
        """Encode an array of this spec's shape. The result may be a view of it.

        `kept` marks the cells that were decoded from the store, which must not change again.
        """
        if self._cannot_encode:
            self.plan.require(Scope.ENCODING)
        data: Any = array
        for encode, spec in self._encoders:
            data = encode(data, spec)
        if kept is not None or self.round_trip.is_needed:
            try:
                decoded = self.decode(data)
            except CorruptDataError as error:
                message = f"these codecs would store a chunk that they cannot read ({error}): lower the loss"
                raise DataLossError(message, codec=error.codec) from error
            self.round_trip.run(array, decoded, kept)
        return data  # type: ignore[no-any-return]

    def encode_many(self, stack: Array) -> list[BytesLike]:
        """Encode a stack of small chunks, with the same results as `encode`."""
        if self._cannot_encode or self.round_trip.is_needed or not self.spec.shape:
            return [self.encode(stack[slot, ...]) for slot in range(len(stack))]
        return batching.encode(self.links, stack)

    def decode_many(self, pieces: EncodedChunks) -> Array:
        """Decode small chunks into a stack, with the same results as `decode`."""
        if self.spec.shape and self.is_native and not self.spec.dtype.hasobject:
            with suppress(Exception):  # going one by one says what is wrong
                return batching.decode(self.links, pieces)
        stack = np.empty((len(pieces), *self.spec.shape), self.spec.dtype)
        for slot, piece in enumerate(as_chunk_list(pieces)):
            stack[slot, ...] = self.decode(piece)
        return stack

    def decode(self, data: BytesLike) -> Array:
        """Decode a chunk, in any byte order. The result may be read-only, and a view of `data`."""
        return self._run_decoders(self._decoders, data)  # type: ignore[no-any-return]

    def decode_bytes_codecs(self, data: BytesLike, limit: int | None = None) -> BytesLike:
        """Undo only the bytes codecs. Text of more than `limit` bytes raises `TooLarge`."""
        decoders = self._decoders[: len(self.bytes_steps)]
        return self._run_decoders(decoders, data, text_limit=limit)  # type: ignore[no-any-return]

    def decode_into(self, data: BytesLike, out: Array) -> None:
        """Decode a chunk into an array of this spec's shape, without a copy where the codecs can."""
        target: Any = out
        if not out.flags.c_contiguous or self.spec.nbytes < 1 << 16:  # or too small to repay the effort
            target = None
        elif self._raw_dtype is not None:
            target = np.ndarray(out.nbytes, BYTE, out).data if out.dtype == self._raw_dtype else None
        elif out.dtype != self.spec.dtype:
            target = None
        value = self._run_decoders(self._decoders, data, target)
        if value is not target:
            out[...] = value

    def _run_decoders(
        self, decoders: Sequence[Any], value: Any, target: Any = None, text_limit: int | None = None
    ) -> Any:
        """Return the last step's result, or `target` if a step has decoded straight into that memory."""
        try:
            for index, (decode, spec, limit, exact, title) in enumerate(decoders):  # noqa: B007
                bound = text_limit or max_decoded_bytes() if limit is None else limit
                if target is None or index != self._fills_out:
                    value = decode(value, spec, limit=bound)
                elif (value := decode(value, spec, limit=bound, out=target)) is target:
                    break
                if exact and len(value) != limit:
                    raise ValueError(f"it holds {len(value)} bytes where {limit} belong")
        except Exception as error:
            if isinstance(error, TooLarge) and limit is None and text_limit is not None:
                raise
            raise_decoding_error(error, title, limit)
        return value
