"""`AppendJob`: encodes the new steps of an array, together with the old values in its part-filled chunks.

The job writes the array's *tail*: all of it from the first stored object that the append changes. In the
tail, the old steps come first and the new steps follow. The job's source has padding in place of the old
steps.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from codecjar.codecs.serializers.round import RoundingFilter
from codecjar.core.value_checks import difference_mask
from codecjar.engine.layout import ChunkLayout
from codecjar.errors import CorruptDataError, DataLossError
from codecjar.spec import Array, BytesLike, Shape
from codecjar.tools.archive.encoding import UnstorableValue, ValueEncoding, decoded_errors, recode
from codecjar.tools.archive.joined import JoinedVariable
from codecjar.tools.archive.sources import SourcePool
from codecjar.tools.convert.tasks import ChunkValues, EncodeJob, leading_slices, stack_chunks
from codecjar.tools.convert.writer import BytesByPosition
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.listing import read_chunks_at

_SLAB_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Tail:
    """What an `AppendJob` needs to know beyond what every conversion does.

    Attributes:
        existing: The tail's stored objects in the target.
        encoding: The target's encoding.
        axis: The axis along which the array grows.
        old_length: How many of the tail's steps the target has already.
        source: The values of the tail, in the common encoding of the sources.
        pool: Opens the sources, so that an error can quote one.
        rounding_bound: The error within which to round the new values, in physical units, or 0 for none.
    """

    existing: StoredArray
    encoding: ValueEncoding
    axis: int
    old_length: int
    source: JoinedVariable
    pool: SourcePool
    rounding_bound: float


class _Chunk(NamedTuple):
    """A chunk that gets new values.

    Attributes:
        position: The chunk's position in the tail.
        old_steps: How many of its steps the target has already.
        old_bytes: The chunk as the target stores it, if it has old steps and is stored.
        source_values: The new values, in the sources' encoding.
        values: The old and the new values, in the target's encoding.
    """

    position: Shape
    old_steps: int
    old_bytes: BytesLike | None
    source_values: Array
    values: Array


@dataclass(frozen=True)
class AppendJob(EncodeJob):
    """Encodes a tail. Old values stay exactly as they are, and new ones change by at most `max_error`."""

    tail: Tail

    def _encode_stack(self, layout: ChunkLayout, chunks: list[ChunkValues]) -> tuple[BytesByPosition, float]:
        axis = self.tail.axis
        old_steps = {
            position: max(self.tail.old_length - position[axis] * layout.chunk_shape[axis], 0)
            for position, _ in chunks
        }
        old_chunks = read_chunks_at(
            self.tail.existing, [position for position in old_steps if old_steps[position]]
        )
        result: BytesByPosition = {}
        largest_error = 0.0
        for position, values in chunks:
            if old_steps[position] >= values.shape[axis]:  # A shard may hold chunks that are already full.
                result[position] = old_chunks[position]
                continue
            chunk = self._assemble(layout, position, values, old_steps[position], old_chunks.get(position))
            result[position], error = self._encode_chunk(layout, chunk)
            largest_error = max(largest_error, error)
        return result, largest_error

    def _assemble(
        self, layout: ChunkLayout, position: Shape, padded: Array, old_steps: int, old_bytes: BytesLike | None
    ) -> _Chunk:
        """Convert a chunk's new values to the target's encoding, and put its old values before them."""
        tail = self.tail
        old, new = self._split_at(old_steps)
        chunk = _Chunk(position, old_steps, old_bytes, padded[new], np.empty(padded.shape, layout.dtype))
        allowed = 0 if math.isinf(self.max_error) else self.max_error
        try:
            stored, error = recode(
                chunk.source_values, tail.source.description.encoding, tail.encoding, allowed
            )
        except UnstorableValue as problem:
            self._refuse(layout, chunk, problem.index, problem.reason)
        if tail.rounding_bound > error:
            stored = self._round(layout, stored, tail.rounding_bound - error)
        chunk.values[new] = stored
        if old_bytes is None:
            chunk.values[old] = layout.fill.value
        else:
            (decoded,) = layout.decode([old_bytes], lambda _: tail.existing.key_of_chunk(position))
            chunk.values[old] = decoded[leading_slices(padded.shape)][old]
        return chunk

    def _split_at(self, old_steps: int) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """Return the indices of the old and of the new part of a chunk."""
        earlier_axes = (slice(None),) * self.tail.axis
        return (*earlier_axes, slice(old_steps)), (*earlier_axes, slice(old_steps, None))

    def _round(self, layout: ChunkLayout, stored: Array, bound: float) -> Array:
        """Round as `Round` does. That codec cannot do it here, as it would round the old values too."""
        encoding = self.tail.encoding
        stored_bound = encoding.packing.stored_bound(bound, encoding.dtype)
        rounded = RoundingFilter(stored_bound).encode_chunk(stored, layout.chain.spec)
        for values in stored, rounded:  # No value may start or stop being missing.
            is_missing = encoding.missing_mask(values) | encoding.missing.implicit_mask(values)
            np.copyto(rounded, stored, where=is_missing)
        return rounded

    def _encode_chunk(self, layout: ChunkLayout, chunk: _Chunk) -> tuple[BytesLike | None, float]:
        """Encode a chunk and check it. Return its bytes, and the largest change to a new value."""
        extent = chunk.values.shape
        key = self.tail.existing.key_of_chunk(chunk.position)
        stack = stack_chunks(layout, [(chunk.position, chunk.values)])
        try:
            (encoded,) = layout.encode(
                stack, [chunk.old_bytes], extent_of=lambda _: extent, key_of=lambda _: key
            )
        except DataLossError as error:
            self._explain_refusal(layout, chunk, error)
        decoded = chunk.values
        if encoded is not None:
            decoded = np.asarray(layout.decode([encoded], lambda _: key)[0], layout.dtype)[
                leading_slices(extent)
            ]
        is_changed = np.asarray(difference_mask(chunk.values, decoded))
        old, new = self._split_at(chunk.old_steps)
        if is_changed.any() and layout.object_chain.plan.is_exact:
            raise CorruptDataError("the codecs should be lossless, but give back other values", key=key)
        if is_changed[old].any():
            raise self._part_filled_error(DataLossError("they would change", key=key))
        return encoded, self._measure_error(layout, chunk, np.asarray(decoded[new], self.tail.encoding.dtype))

    def _measure_error(self, layout: ChunkLayout, chunk: _Chunk, decoded: Array) -> float:
        """Return how far the decoded values are from the sources' values, or raise if that is too far."""
        source_encoding, encoding = self.tail.source.description.encoding, self.tail.encoding
        before, after = chunk.source_values.reshape(-1), decoded.reshape(-1)
        if source_encoding.has_same_numbers(encoding) and not np.any(difference_mask(before, after)):
            return 0
        largest_error = 0.0
        for start in range(0, before.size, _SLAB_ELEMENTS):
            slab = slice(start, start + _SLAB_ELEMENTS)
            errors = decoded_errors(before[slab], source_encoding, after[slab], encoding)
            errors[encoding.missing_mask(after[slab])] = (
                0  # `recode` and the codecs' guards see to the masks.
            )
            largest_error = max(largest_error, float(errors.max()))
            if largest_error > self.max_error:
                index = np.unravel_index(start + errors.argmax(), decoded.shape)
                reason = f"the target's codecs would change by {largest_error:.4g}, more than max_error"
                self._refuse(layout, chunk, tuple(map(int, index)), reason)
        return largest_error

    def _explain_refusal(self, layout: ChunkLayout, chunk: _Chunk, error: DataLossError) -> NoReturn:
        """Raise for the new value that a codec has refused.

        The codec's own message may quote a number that packing or an earlier filter has made of that value.
        So this finds the value by bisection: it is the first one without which the codecs accept the new
        values.
        """
        _, new = self._split_at(chunk.old_steps)
        new_values = chunk.values[new].reshape(-1)

        def accepts_first(count: int) -> bool:
            try:
                layout.chain.encode(np.resize(new_values[:count], layout.chunk_shape))
            except DataLossError:
                return False
            return True

        if chunk.old_steps and accepts_first(len(new_values)):
            raise self._part_filled_error(error) from error
        accepted, refused = 0, len(new_values)
        while refused - accepted > 1:
            middle = (accepted + refused) // 2
            accepted, refused = (middle, refused) if accepts_first(middle) else (accepted, middle)
        index = tuple(map(int, np.unravel_index(accepted, chunk.source_values.shape)))
        reason = f"the target's codecs cannot hold ({error.args[0]})"
        self._refuse(layout, chunk, index, reason, codec=error.codec)

    def _part_filled_error(self, cause: DataLossError) -> DataLossError:
        return DataLossError(
            f"the codecs of {self.tail.source.path or 'the target'} cannot add to a part-filled chunk and "
            f"keep the values that it has ({cause.args[0]}): convert the store to other codecs first",
            codec=cause.codec,
            key=cause.key,
        )

    def _refuse(
        self, layout: ChunkLayout, chunk: _Chunk, index: Shape, reason: str, codec: str | None = None
    ) -> NoReturn:
        """Raise for the element at an index in a chunk's new values, quoting it as its source has it."""
        in_tail = np.multiply(chunk.position, layout.chunk_shape) + index
        in_tail[self.tail.axis] += chunk.old_steps
        element = self.tail.source.describe_element(self.tail.pool, tuple(in_tail.tolist()))
        value = self.tail.source.description.encoding.to_physical(np.asarray(chunk.source_values[index]))
        raise DataLossError(
            f"{element}, which {reason}", codec=codec, value=np.asarray(value).item()
        ) from None
