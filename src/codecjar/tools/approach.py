"""How to convert one array: the cheapest kind of job, and the blocks that fit the memory."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from codecjar._threads import thread_count
from codecjar.codecs.values import has_same_bits
from codecjar.errors import CorruptDataError
from codecjar.spec import Array
from codecjar.stores.place import Place
from codecjar.tools.budget import Budget, block_bytes, task_bytes
from codecjar.tools.footprint import element_bytes, overhead_weight, text_weight, working_memory
from codecjar.tools.occupancy import Boxes, stored_boxes
from codecjar.tools.rechunking import Route, Shape, grid_of, route
from codecjar.tools.stored import StoredArray
from codecjar.tools.text import size_text

_WORTH_GROWING = 4
"""Larger blocks are faster, but in a sparse array only if they aren't many times as empty."""


@dataclass(frozen=True)
class Demands:
    """What is asked of one array.

    Attributes:
        keeps_codecs: Its codecs are the source's, perhaps in another format's spelling.
        is_exact: No value may change, whatever the codecs say of themselves.
        bound: The most that a value may change, in physical units.
    """

    keeps_codecs: bool
    is_exact: bool
    bound: float


class Approach:
    """Works out, without writing, how to make each key of the target what the source implies.

    Attributes:
        kind: `"copy"` for keys as they are, `"regroup"` for encoded chunks, `"encode"`, or `"nothing"`.
        boxes: What the source has stored, if it is sparse.
        route: The blocks of each stage, if values are encoded.
        unit: The bytes of the larger of the old and the new chunks.
        working: What the codecs need besides, for each chunk that is being coded.
        coders: How many chunks one task may code at once.
        room: The most bytes of values to hold at once.

    Raises:
        ConfigError: That cannot be done within the memory.
    """

    def __init__(
        self,
        source: StoredArray,
        planned: StoredArray,
        target: Place,
        temporary: Place,
        budget: Budget,
        demands: Demands,
    ) -> None:
        self.source, self.planned, self.place, self.temporary = source, planned, target, temporary
        self.demands, self.budget, self.shape = demands, budget, planned.array.shape
        self.kind, self.boxes, self.route = "nothing", None, Route((), ())
        if not planned.count:
            return
        # Without a fill value, the specification doesn't say what a missing chunk holds. Readers give zeros
        # in practice, which is relied on only where storing them all could take for ever.
        is_undefined = planned.array.fill_value is None and source.array.fill_value is not None
        if is_undefined and (source.array.fill_value or stored_boxes(source) is None):
            planned.write_empty_chunks()
        self.old, self.new = old, new = source.layout(), planned.layout()
        self.is_remote = source.place.is_remote or target.is_remote or temporary.is_remote
        self.same_fill = new.fill.covers(old.fill.value.reshape(1)) and not new.write_empty
        self.boxes = stored_boxes(source) if self.same_fill and planned.edges is not None else None
        text = text_weight(source, budget, math.prod(new.chunk_shape))
        self.weight = text * overhead_weight(old, new)
        self.unit = max(old.chunk_bytes, new.chunk_bytes) * text
        name = source.path or "the array"
        reason, is_chosen = f"{name} has chunks of {size_text(self.unit)}", new.chunk_bytes > old.chunk_bytes
        least = task_bytes(0, self.unit, is_remote=self.is_remote)
        self.budget = budget.at_least(least, reason, is_chosen=is_chosen)
        if new.shard is not None:
            whole = 0 if target.folder() is not None else 2 * self._largest_shard() * text
            shards = f"{name} has shards of {size_text(new.key_bytes * text)}"
            if whole:
                shards += ", and only a folder takes one in parts"
            self.budget = self.budget.at_least(whole + 4 * new.shard.index_size, shards)
        self.room = block_bytes(self.budget.total, self.unit, is_remote=self.is_remote)
        self.kind, self.working, self.coders = self._cheapest(text), 0, thread_count()
        if self.kind != "encode":
            return
        self.working = max(working_memory(old, encoding=False), working_memory(new, encoding=True))
        if self.working:
            reason += f" and codecs that take {size_text(self.working)} more to work on one"
            self.budget = self.budget.at_least(least + self.working, reason)
            self.coders = max(1, min(self.coders, self.budget.total // 2 // self.working))
            left = self.budget.total - self.coders * self.working
            self.room = block_bytes(left, self.unit, is_remote=self.is_remote)
        self.route = self._best_route()

    def _largest_shard(self) -> int:
        """Return the bytes of values in the fullest one, since nothing tells how well they will compress."""
        new = self.new
        per_shard = grid_of(new.key_shape, new.chunk_shape)
        if self.boxes is None:
            return math.prod(map(min, grid_of(self.shape, new.chunk_shape), per_shard)) * new.chunk_bytes
        keys = self.boxes.blocks(new.chunk_shape) // per_shard
        return int(np.unique(keys, axis=0, return_counts=True)[1].max(initial=0)) * new.chunk_bytes

    def _cheapest(self, text_weight: int) -> str:
        old, new, source = self.old, self.new, self.source
        if (source.edges is None) != (self.planned.edges is None):
            return "encode"
        is_alike = old.chain.signature == new.chain.signature or self._reads_the_same()
        same_keys = old.key_chain.signature == new.key_chain.signature or (
            is_alike and old.shard is new.shard is None
        )
        is_small = new.shard is None or 2 * (new.key_bytes * text_weight + new.shard.index_size) <= self.room
        if same_keys and self.same_fill and (is_small or not source.edges):
            return "copy"
        is_nested = all(max(pair) % min(pair) == 0 for pair in zip(old.key_shape, new.key_shape, strict=True))
        return "regroup" if is_alike and is_nested else "encode"

    def _reads_the_same(self) -> bool:
        """Say whether another library's codecs, spelt for the other format, read a chunk the same."""
        old, new, source = self.old, self.new, self.source
        if not self.demands.keeps_codecs or old.chain.is_native or old.chunk_shape != new.chunk_shape:
            return False
        for at in source.candidates():
            if (data := source.place.get([source.key(at)])[0]) is not None:
                for piece in [data] if old.shard is None else old.shard.split(data).values():
                    try:
                        return has_same_bits(old.chain.decode(piece), new.chain.decode(piece))
                    except CorruptDataError:
                        return False
        return False

    def _best_route(self) -> Route:
        shapes, itemsize = (self.old.chunk_shape, self.new.chunk_shape, self.new.key_shape), self.itemsize()
        plan = partial(route, self.shape, *shapes, self.room // itemsize, itemsize)
        large = plan(grow=True)
        if self.boxes is None:
            return large
        small = plan(grow=False)
        return large if self._cells_moved(large) <= _WORTH_GROWING * self._cells_moved(small) else small

    def itemsize(self) -> int:
        return element_bytes(self.new) * self.weight

    def occupied(self, edges: Shape, also: Boxes | None = None) -> Array | None:
        """Return the blocks of `edges` that hold anything of the source or of `also`. `None` means all."""
        return None if self.boxes is None else self.boxes.joined(also).blocks(edges)

    def occupied_count(self, edges: Shape, also: Boxes | None = None) -> int:
        return self.count(self.occupied(edges, also), edges)

    def _cells_moved(self, candidate: Route) -> int:
        return sum(self.occupied_count(edges) * math.prod(edges) for edges in candidate.blocks)

    def count(self, rows: Array | None, edges: Shape) -> int:
        return math.prod(grid_of(self.shape, edges)) if rows is None else len(rows)
