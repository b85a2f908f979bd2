"""`Chain`: codecs bound to one spec, with everything worked out that doesn't depend on the values."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from codecjar.codecs.base import Codec
from codecjar.codecs.chunks import BYTE, configured_limit, raise_decoding_error
from codecjar.codecs.roles import BytesBytesCodec
from codecjar.codecs.shuffle import Shuffle
from codecjar.errors import CodecError
from codecjar.pipeline.steps import RawBytes, Step
from codecjar.spec import Array, ArraySpec, Bytes


@dataclass(frozen=True)
class Stage:
    """One step, and what reaches it when encoding."""

    step: Step
    spec: ArraySpec
    limit: int | None
    """The most bytes that can reach it. `None` if nothing bounds them."""
    exact: bool = False
    """For a step on bytes: exactly `limit` of them do."""


class Chain:
    """Encodes and decodes chunks of one spec. Safe to share between threads.

    Attributes:
        size: The length of every encoded chunk, if that is fixed.
        bound: A length that no encoded chunk exceeds, if there is one.
        always_copies: An encoded chunk never shares memory with its array.
        is_native: No step runs someone else's code, which might need an event loop or take long.
        only_views: A decoded chunk is a view of its bytes.
        refusal: Why these stored codecs can only read.
        for_rewrite: The chain for a chunk with values that were decoded from the store.
    """

    def __init__(
        self,
        spec: ArraySpec,
        filters: Sequence[Stage],
        serializer: Stage,
        on_bytes: Sequence[Stage],
        *,
        size: int | None,
        bound: int | None,
        refusal: CodecError | None,
    ) -> None:
        self.spec, self.size, self.bound, self.refusal = spec, size, bound, refusal
        self.filters, self.serializer, self.on_bytes = filters, serializer, on_bytes
        self.for_rewrite = self
        self._encoders = [
            (stage.step.encode_chunk, stage.spec) for stage in (*filters, serializer, *on_bytes)
        ]
        active = [stage for stage in filters if not getattr(stage.step, "_decodes_as_is", False)]
        stages = [*active, serializer, *on_bytes][::-1]
        self._decoders = [(s.step.decode_chunk, s.spec, s.limit, s.exact, s.step._title) for s in stages]
        # The step whose output is the array's memory is the one to decode straight into it.
        step = serializer.step
        self._raw_dtype = step.dtype if isinstance(step, RawBytes) and not active else None
        self._fills_out = len(stages) - (1 if self._raw_dtype is None else 2)
        self.always_copies = any(
            isinstance(stage.step, Codec) and not isinstance(stage.step, Shuffle)
            for stage in (*filters, *stages)
        )
        self.is_native: bool = all(getattr(stage.step, "is_native", True) for stage in (*filters, *stages))
        self.only_views = self._raw_dtype is not None and all(
            getattr(stage.step, "_decodes_as_view", False) for stage in on_bytes
        )

    def encode(self, array: Array) -> Bytes:
        """Encode an array of this spec's shape. The result may be a view of it."""
        if self.refusal is not None:
            raise type(self.refusal)(*self.refusal.args, codec=self.refusal.codec)
        data: Any = array
        for encode, spec in self._encoders:
            data = encode(data, spec)
        return data  # type: ignore[no-any-return]

    def encode_many(self, arrays: list[Array]) -> list[Bytes]:
        """Encode small chunks, with the same results as `encode`."""
        last = self.on_bytes[-1].step if self.on_bytes else None
        if not isinstance(last, BytesBytesCodec) or self.refusal is not None or len(arrays) < 2:
            return [self.encode(array) for array in arrays]
        pieces: list[Any] = arrays
        for encode, spec in self._encoders[:-1]:
            pieces = [encode(piece, spec) for piece in pieces]
        return last._encode_many(pieces) or [
            last.encode_chunk(piece, self.on_bytes[-1].spec) for piece in pieces
        ]

    def decode_many(self, pieces: list[Bytes]) -> Array | list[Array]:
        """Decode small chunks, with the same results as `decode`."""
        codec = self.on_bytes[0].step if len(self.on_bytes) == 1 else None
        if isinstance(codec, BytesBytesCodec) and self._raw_dtype is not None and self.spec.shape:
            with suppress(Exception):  # going one by one finds the culprit, and says what is wrong with it
                if (joined := codec._decode_many(pieces, self.spec.nbytes)) is not None:
                    return np.ndarray((len(pieces), *self.spec.shape), self._raw_dtype, joined)
        return [self.decode(piece) for piece in pieces]

    def decode(self, data: Bytes) -> Array:
        """Decode a chunk, in any byte order. The result may be read-only, and a view of `data`."""
        value: Any = data
        try:
            for decode, spec, limit, exact, title in self._decoders:  # noqa: B007
                value = decode(value, spec, limit=configured_limit() if limit is None else limit)
                if exact and len(value) != limit:
                    raise ValueError(f"it holds {len(value)} bytes where {limit} belong")
        except Exception as error:
            raise_decoding_error(error, title, limit)
        return value  # type: ignore[no-any-return]

    def decode_into(self, data: Bytes, out: Array) -> None:
        """Decode a chunk into an array of this spec's shape, without a copy where the codecs can."""
        target: Any = out
        if not out.flags.c_contiguous or self.spec.nbytes < 1 << 16:  # or too small to repay the effort
            target = None
        elif self._raw_dtype is not None:
            target = np.ndarray(out.nbytes, BYTE, out).data if out.dtype == self._raw_dtype else None
        elif out.dtype != self.spec.dtype:
            target = None
        if target is None:
            out[...] = self.decode(data)
            return
        value: Any = data
        try:
            for index, (decode, spec, limit, exact, title) in enumerate(self._decoders):  # noqa: B007
                bound = configured_limit() if limit is None else limit
                value = decode(value, spec, limit=bound, out=target if index == self._fills_out else None)
                if value is target:
                    return
                if exact and len(value) != limit:
                    raise ValueError(f"it holds {len(value)} bytes where {limit} belong")
        except Exception as error:
            raise_decoding_error(error, title, limit)
        out[...] = value
