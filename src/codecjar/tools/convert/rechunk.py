"""The blocks in which values go from one grid of chunks to another. This is arithmetic on shapes alone.

A block of the first stage is whole chunks of the source, so that each is read once. A task of the last stage
is whole keys of the target. If no block can be both, each stage but the last stores its blocks in pieces, and
the next stage puts its own together from those.
"""

import itertools
import math
from typing import NamedTuple

from codecjar.engine.grid import grow_block_shape
from codecjar.spec import Shape

MAX_OBJECTS_PER_TASK = 128
"""In a task that could be smaller. More would gain nothing, and make progress coarse."""
_EFFICIENT_BLOCK = 4 << 20
_USEFUL_BLOCK = 32 << 20
_LARGE_BLOCK = 256 << 20
_LEAST_PIECE, _MAX_SMALL_PARTS = 256 << 10, 256
"""A block is cut into more pieces than that only if they are as large as that. Otherwise a stage is added."""


class RechunkPlan(NamedTuple):
    """The shapes of the blocks.

    Attributes:
        blocks: For each stage, what is held in memory at once.
        task: What one task of the last stage covers: one block, or several that make up large shards.
    """

    blocks: tuple[Shape, ...]
    task: Shape


def plan_rechunk(
    shape: Shape, source: Shape, chunk: Shape, key: Shape, most_cells: int, itemsize: int, *, grow: bool
) -> RechunkPlan:
    """Return the fewest stages from chunks of `source` to keys that hold chunks, in blocks of `most_cells`.

    Without `grow` the blocks are as small as can be, which suits an array that is mostly empty.
    """
    source, chunk, key = (tuple(map(min, edges, shape)) for edges in (source, chunk, key))
    block, task = _common(source, chunk, shape), _common(source, key, shape)
    # Where a block can hold whole chunks of both, a larger one than this is no faster.
    useful_cells = min(most_cells, max(_USEFUL_BLOCK // itemsize, math.prod(block)))
    is_one_key = math.prod(task) <= 2 * math.prod(key)
    if math.prod(task) <= (useful_cells if is_one_key else most_cells):
        nbytes = (
            min(_EFFICIENT_BLOCK, min(most_cells, MAX_OBJECTS_PER_TASK * math.prod(key)) * itemsize) * grow
        )
        task = tuple(map(min, grow_block_shape(task, shape, itemsize, nbytes), shape))
        return RechunkPlan((task if grow else block,), task)
    if math.prod(block) <= most_cells and is_one_key:
        return RechunkPlan((_dividing(block, task, shape, useful_cells * grow),), task)
    # Half the memory lets two tasks overlap, and smaller blocks give a cluster more tasks.
    sizes = min(most_cells // 2, _LARGE_BLOCK // itemsize), most_cells // 2, most_cells
    fitting = [size for size in sizes if size >= max(math.prod(source), math.prod(chunk))]
    options = [_staged(shape, source, chunk, key, size, itemsize, grow) for size in fitting or [most_cells]]
    return min(options, key=lambda option: len(option.blocks))


def _staged(
    shape: Shape, source: Shape, chunk: Shape, key: Shape, most: int, itemsize: int, grow: bool
) -> RechunkPlan:
    first = _towards(source, key, shape, most) if grow else source
    if math.prod(key) <= most:
        task = _towards(key, first, shape, most) if grow else key
        last = task if grow else chunk
    else:
        last, task = _dividing(chunk, key, shape, most * grow), key
    limit = max(_MAX_SMALL_PARTS, most * itemsize // _LEAST_PIECE)
    for steps in range(1, 12):
        between = (_between(first, last, step / steps) for step in range(1, steps))
        blocks = (first, *between, last)
        if all(
            max(mean_overlap_count(a, b, shape), mean_overlap_count(b, a, shape)) <= limit
            for a, b in itertools.pairwise(blocks)
        ):
            break
    return RechunkPlan(blocks, task)


def mean_overlap_count(block: Shape, following: Shape, shape: Shape) -> float:
    """Return how many blocks of one shape a block of another meets, on average."""
    counts = (
        _segments(a, b, length) / -(-length // a)
        for a, b, length in zip(block, following, shape, strict=True)
    )
    return math.prod(counts)


def _segments(first: int, second: int, length: int) -> int:
    """Return into how many parts two grids together cut an axis."""
    return -(-length // first) + -(-length // second) - -(-length // math.lcm(first, second))


def _common(first: Shape, second: Shape, shape: Shape) -> Shape:
    return tuple(min(math.lcm(a, b), length) for a, b, length in zip(first, second, shape, strict=True))


def _towards(edges: Shape, other: Shape, shape: Shape, most: int) -> Shape:
    """Return a multiple of `edges` that fills the room, first along the axes on which `other` is longer."""
    result = list(edges)
    for goal in other, shape:
        for axis in sorted(range(len(shape)), key=lambda axis: (result[axis] / goal[axis], -axis)):
            factor = min(most // math.prod(result), -(-goal[axis] // result[axis]))
            result[axis] = min(result[axis] * max(factor, 1), shape[axis])
    return tuple(result)


def _dividing(unit: Shape, whole: Shape, shape: Shape, most: int) -> Shape:
    """Return a multiple of `unit` that fills the room, and divides `whole` unless that spans the array."""
    result = list(unit)
    for axis in reversed(range(len(shape))):
        count = -(-whole[axis] // unit[axis])
        factors = range(min(count, most // math.prod(result)), 1, -1)
        factor = next((n for n in factors if count % n == 0 or whole[axis] == shape[axis]), 1)
        result[axis] = min(unit[axis] * factor, shape[axis])
    return tuple(result)


def _between(first: Shape, last: Shape, share: float) -> Shape:
    return tuple(max(1, int(a ** (1 - share) * b**share + 1e-6)) for a, b in zip(first, last, strict=True))
