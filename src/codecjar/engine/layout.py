"""How the bytes under one key become array values and back: all of the work, and none of the I/O."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from codecjar._threads import taking_turns
from codecjar.codecs.values import differs
from codecjar.errors import DataLossError
from codecjar.pipeline.chain import Chain
from codecjar.pipeline.fill import Fill
from codecjar.spec import Array, Bytes

SMALL_CHUNK = 1 << 16
"""Chunks up to this size are coded several at a time."""

Task: TypeAlias = tuple[str, Any, Any, bool]
"""A key, the selection within its chunk or shard, that part's place in the caller's array, and whether the
part covers all of the chunk that lies inside the array."""

Extent: TypeAlias = Callable[[], tuple[int, ...] | None]
"""Gives the shape of the part of a chunk that lies inside the array, if that is known."""


@dataclass(slots=True)
class Request:
    """The caller's side of one read or write.

    Attributes:
        array: The array to fill, or the values to write. A 0-d array of values stands for all of them.
        basic: The tasks select by integers and slices alone, so their parts of `array` are views.
        drop_axes: Axes of length one that the chunks' selections have and `array` lacks.
        notes_missing: The caller wants to know which keys a read didn't find.
        field: The only field of a record to write.
        extent: Gives the shape of the part of a key's chunk that lies inside the array.
    """

    array: Array
    basic: bool
    drop_axes: tuple[int, ...] = ()
    notes_missing: bool = False
    field: str | None = None
    extent: Callable[[str], tuple[int, ...] | None] | None = None

    def view(self, place: Any) -> Array:
        """Return a basic task's part of the array, as an array even if it has no dimensions."""
        return self.array[place] if self.array.ndim else self.array

    def put(self, place: Any, values: Array) -> None:
        self.array[place] = values.squeeze(self.drop_axes) if self.drop_axes else values

    def assign(self, chunk: Array, selection: Any, place: Any) -> None:
        """Copy a task's values into its chunk."""
        target = chunk if self.field is None else chunk[self.field]
        if self.array.ndim == 0:
            target[selection] = self.array if target.ndim or not target.dtype.hasobject else self.array[()]
        else:
            values = self.array[place]
            target[selection] = np.expand_dims(values, self.drop_axes) if self.drop_axes else values

    def extent_of(self, task: Task, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        key, selection, _, complete = task
        if complete and self.basic and shape:
            return tuple(
                item.indices(length)[1] if isinstance(item, slice) else int(item) + 1
                for item, length in zip(selection, shape, strict=True)
            )
        return None if self.extent is None else self.extent(key)


class ChunkLayout:
    """One chunk under each key."""

    def __init__(self, chain: Chain, *, write_empty: bool) -> None:
        self.chain, self.fill, self.write_empty = chain, Fill(chain.plan), write_empty
        self.shape, self.dtype = chain.spec.shape, chain.spec.dtype
        # A variable-length element takes far more work than its reference's few bytes suggest.
        self.nbytes = chain.spec.nbytes * (8 if self.dtype.hasobject else 1)

    def read(self, data: Bytes | None, task: Task, request: Request) -> None:
        """Decode a key's bytes into the task's part of the caller's array."""
        _, selection, place, _ = task
        if data is None:
            request.array[place] = self.fill.value if request.array.ndim else self.fill.value[()]
        elif request.basic:
            self.read_part(data, selection, request.view(place))
        else:
            request.put(place, self.chain.decode(data)[selection])

    def read_part(self, data: Bytes, selection: Any, view: Array) -> None:
        if view.shape == self.shape:
            self.chain.decode_into(data, view)
        else:
            view[...] = self.chain.decode(data)[selection]

    def read_parts(self, pieces: list[Bytes], parts: list[tuple[Any, Array]]) -> None:
        """Decode chunks, each into a view that takes a selection of it."""
        if len(pieces) == 1 or self.nbytes > SMALL_CHUNK:
            for data, (selection, view) in zip(pieces, parts, strict=True):
                self.read_part(data, selection, view)
            return
        shape, chunks = self.shape, self.chain.decode_many(pieces)
        with taking_turns():
            for chunk, (selection, view) in zip(chunks, parts, strict=True):
                view[...] = chunk if view.shape == shape else chunk[selection]

    def encode_whole(self, chunks: list[Array]) -> list[Bytes | None]:
        """Like `encode`, for small chunks that hold no values from the store. It doesn't spare padding."""
        chunks = [chunk if chunk.dtype == self.dtype else chunk.astype(self.dtype) for chunk in chunks]
        stored = [self.write_empty or not self.fill.covers(chunk) for chunk in chunks]
        encoded = iter(self.chain.encode_many(list(itertools.compress(chunks, stored))))
        return [next(encoded) if is_stored else None for is_stored in stored]

    def keeps_old(self, task: Task, request: Request) -> bool:
        """Say whether a write needs the key's present bytes."""
        return not task[3]

    def write(self, old: Bytes | None, task: Task, request: Request) -> Bytes | None:
        """Return a key's new bytes, or `None` if it should be deleted."""
        _, selection, place, complete = task
        chunk = request.view(place) if complete and request.basic else None
        if chunk is None or chunk.shape != self.shape:
            chunk = self.load(old)
            request.assign(chunk, selection, place)
        return self.encode(chunk, lambda: request.extent_of(task, self.shape), old)

    def load(self, old: Bytes | None) -> Array:
        """Return a chunk's present values, ready to be changed."""
        if old is None:
            return self.fill.new_chunk()
        chunk = np.empty(self.shape, self.dtype)
        self.chain.decode_into(old, chunk)
        return chunk

    def encode(self, chunk: Array, extent: Extent, old: Bytes | None = None) -> Bytes | None:
        """Encode a chunk. `old` is what it replaces, if some of its values came from there."""
        if chunk.dtype != self.dtype:
            chunk = chunk.astype(self.dtype)
        if not self.write_empty and self.fill.covers(chunk):
            return None
        chain, kept = self.chain if old is None else self.chain.for_rewrite, None
        if old is not None and chain.check.may_drift:
            kept = np.asarray(~differs(chunk, chain.decode(old)))
        try:
            return chain.encode(chunk, kept)
        except DataLossError:
            inside = extent()
            if inside is None or inside == self.shape:
                raise
        # Perhaps only the padding is at fault. The codecs may run through the chunk in C or F order.
        real = np.zeros(chunk.shape, bool)
        real[tuple(map(slice, inside))] = True
        kept = None if kept is None else kept & real
        try:
            return chain.encode(_repadded(chunk, real), kept)
        except DataLossError:
            return chain.encode(_repadded(chunk.T, real.T).T, kept)


def _repadded(chunk: Array, real: Array) -> Array:
    """Give each cell beyond the array the last real value before it, which suits every codec."""
    source = np.maximum.accumulate(np.where(real.reshape(-1), np.arange(chunk.size), 0))
    return chunk.reshape(-1)[source].reshape(chunk.shape)
