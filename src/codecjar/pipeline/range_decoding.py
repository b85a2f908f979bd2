"""`RangeDecoder`: decodes only some bytes of a chunk, for the chains that allow it. It does no I/O itself.

The *plain bytes* of a chunk are its elements one after another, as the serializer `bytes` writes them.
Decoding fills in some ranges of a buffer of that size, and leaves the rest of it undefined. The system gives
such a buffer real memory only where it is written to.
"""

import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from codecjar._threads import run_in_parallel
from codecjar.codecs.roles import BytesBytesCodec
from codecjar.core.buffers import BYTE, raise_decoding_error
from codecjar.core.encoded_chunk import ByteRanges, EncodedChunk, require_length
from codecjar.pipeline.chain import Chain
from codecjar.pipeline.steps import BoundStep, BytesStep, TransposeStep
from codecjar.spec import Array, BytesLike

_MIN_MAPPED_BYTES = 8 << 20
"""NumPy would give a larger buffer huge pages, and writing one byte makes the system clear a whole page."""
_SHORT_RANGE_BYTES = 1 << 12
"""For ranges shorter than this, the calls take longer than an extra copy."""
_PARALLEL_READ_BYTES = 2 << 20
"""Longer ranges of an uncompressed chunk are read by several threads, which share the cost of page faults."""


class RangeDecoder:
    """Decodes parts of a chain's chunks. Use `of` to make one.

    Attributes:
        dtype: The dtype of the plain bytes.
        strides: For each axis of a chunk, how many plain bytes lie between one element and the next.
        is_transposed: Whether the plain bytes are in another order than C order.
        nbytes: The number of plain bytes.
        is_uncompressed: Whether a stored chunk is its plain bytes.
        needs_whole_chunk: Whether there is a checksum, for which all the stored bytes must be read.
    """

    def __init__(self, chain: Chain, dtype: np.dtype, compressor: BytesBytesCodec | None) -> None:
        self._chain = chain
        self._compressor = compressor
        self.dtype = dtype
        self.nbytes = chain.spec.nbytes
        self.is_uncompressed = compressor is None
        self.needs_whole_chunk = len(chain.bytes_steps) > 1
        stored_shape = chain.serializer.spec.shape
        strides = [dtype.itemsize * math.prod(stored_shape[axis + 1 :]) for axis in range(len(stored_shape))]
        self.strides = tuple(strides)
        for bound_step in reversed(chain.filters):
            if isinstance(bound_step.step, TransposeStep):
                self.strides = tuple(self.strides[axis] for axis in bound_step.step.inverse)
        self.is_transposed = list(self.strides) != strides or stored_shape != chain.spec.shape

    @classmethod
    def of(cls, chain: Chain) -> "RangeDecoder | None":
        """Return a decoder for a chain, or `None` if its chunks can only be decoded whole.

        The chain may have transposes and filters that only round, then plain bytes, and then optionally a
        compressor that has `decode_ranges`, followed by any checksums.
        """
        serializer = chain.serializer.step
        if (
            not isinstance(serializer, BytesStep)
            or not chain.spec.shape
            or not all(map(_keeps_elements, chain.filters))
        ):
            return None
        if not chain.bytes_steps:
            return cls(chain, serializer.dtype, compressor=None)
        first, *later = chain.bytes_steps
        compressor = first.identity
        if not isinstance(compressor, BytesBytesCodec) or not _can_decode_ranges(type(compressor)):
            return None
        if not all(bound_step.decodes_as_is for bound_step in later):
            return None
        # A compressor's own checksum covers all the decoded bytes, so it may be skipped only for another one.
        if compressor._traits.finds_damage and not later:
            return None
        return cls(chain, serializer.dtype, compressor)

    def decode(self, chunk: EncodedChunk, ranges: ByteRanges) -> Array:
        """Return an array of the chunk's shape, in which only the elements within the ranges are defined.

        The ranges are of plain bytes. They must be in ascending order, and must not overlap.
        """
        if self.needs_whole_chunk:
            chunk = EncodedChunk(self._chain.verify_checksums(chunk.read_all()))
        buffer: BytesLike
        if self._compressor is None and type(chunk) is EncodedChunk:  # It is in memory, so a view is enough.
            return self._chain.decode(chunk.read_all())
        if self.nbytes < _MIN_MAPPED_BYTES:
            buffer = np.empty(self.nbytes, BYTE).data
        else:
            buffer = memoryview(mmap.mmap(-1, self.nbytes, access=mmap.ACCESS_COPY))
        if self._compressor is None:
            with self._reading_uncompressed(chunk, ranges):
                for start, stop in ranges:
                    _read_into(chunk, start, buffer[start:stop])
        else:
            buffer = self._decompress(self._compressor, chunk, ranges, buffer)
        return np.ndarray(self._chain.spec.shape, self.dtype, buffer, strides=self.strides)

    def read_packed(self, chunk: EncodedChunk, ranges: ByteRanges, out: memoryview) -> None:
        """Fill `out` with ranges of an uncompressed chunk, one after another."""
        with self._reading_uncompressed(chunk, ranges):
            if len(out) < len(ranges) * _SHORT_RANGE_BYTES:
                out[:] = chunk._read_joined(ranges)
                return
            position = 0
            for start, stop in ranges:
                _read_into(chunk, start, out[position : position + stop - start])
                position += stop - start

    @contextmanager
    def _reading_uncompressed(self, chunk: EncodedChunk, ranges: ByteRanges) -> Iterator[None]:
        """Check the chunk's length, announce the ranges, and report a wrong length as damage."""
        try:
            chunk.check_length(self.nbytes, exact=True)
            chunk.prefetch([(ranges[0][0], ranges[-1][1])])
            yield
        except ValueError as error:
            raise_decoding_error(error, "bytes", self.nbytes)

    def _decompress(
        self, compressor: BytesBytesCodec, chunk: EncodedChunk, ranges: ByteRanges, out: memoryview
    ) -> BytesLike:
        bound_step = self._chain.bytes_steps[0]
        try:
            if compressor.decode_ranges(chunk, ranges, out):
                return out
            decoded: BytesLike = bound_step.step.decode_chunk(
                chunk.read_all(), bound_step.spec, limit=self.nbytes
            )
            require_length(len(decoded), self.nbytes, exact=True)
        except OSError:  # The store has failed, which says nothing about the chunk.
            raise
        except Exception as error:
            raise_decoding_error(error, bound_step.display_name, self.nbytes)
        return decoded


def _read_into(chunk: EncodedChunk, start: int, out: memoryview) -> None:
    if len(out) < 2 * _PARALLEL_READ_BYTES:
        chunk.read_into(start, out)
        return

    def read_piece(offset: int) -> None:
        chunk.read_into(start + offset, out[offset : offset + _PARALLEL_READ_BYTES])

    run_in_parallel(read_piece, range(0, len(out), _PARALLEL_READ_BYTES))


def _keeps_elements(bound_step: BoundStep) -> bool:
    return bound_step.decodes_as_is or isinstance(bound_step.step, TransposeStep)


def _can_decode_ranges(codec_class: type[BytesBytesCodec]) -> bool:
    """Say whether a class has the hook. An inherited one doesn't count if `decode_chunk` is overridden."""
    for base in codec_class.__mro__:
        if "decode_ranges" in vars(base):
            return base is not BytesBytesCodec
        if "decode_chunk" in vars(base):
            return False
    return False
