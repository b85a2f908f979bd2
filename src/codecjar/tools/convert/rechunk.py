"""Plans the blocks in which values move from one grid of chunks to another. This is arithmetic on shapes.

A block of the first stage consists of whole chunks of the source, so that each chunk is read only once. A
task of the last stage covers whole stored objects of the target. If no block that fits in memory can do both,
there are several stages. Each stage but the last then cuts its blocks into parts and stores them, and the
next stage assembles its own blocks from those parts.

Throughout this module, `shape` is the shape of the array, and a variable such as `block`, `task` or
`source_chunk` holds the shape of that thing. The package's docstring defines the terms.
"""

import itertools
import math
from typing import NamedTuple

from codecjar._backports import ceil_div
from codecjar.engine.grid import grow_block_shape
from codecjar.spec import Shape

MAX_OBJECTS_PER_TASK = 128
"""Tasks are enlarged to at most this many stored objects. Larger ones only report progress less often."""

_EFFICIENT_BLOCK_BYTES = 4 << 20
"""In a plan of one stage, a smaller task is enlarged to about this size."""
_MAX_USEFUL_BLOCK_BYTES = 32 << 20
"""Where a block can hold whole chunks of both arrays, a block larger than this is no faster."""
_PREFERRED_STAGED_BLOCK_BYTES = 256 << 20
"""In a plan of several stages, blocks are no larger than this unless larger blocks save a stage."""

# A block is cut into more than `_MAX_SMALL_PARTS` parts only if they average `_MIN_PART_BYTES` or more.
# Otherwise a stage is added.
_MAX_SMALL_PARTS = 256
_MIN_PART_BYTES = 256 << 10
_MAX_STAGES = 12


class RechunkPlan(NamedTuple):
    """The shapes in which an array is rechunked.

    Attributes:
        blocks: The shape of the blocks of each stage.
        task_shape: What one task of the last stage covers: one block, or several that make up large shards.
    """

    blocks: tuple[Shape, ...]
    task_shape: Shape


def plan_rechunk(
    shape: Shape,
    source_chunk: Shape,
    target_chunk: Shape,
    target_object: Shape,
    max_elements: int,
    itemsize: int,
    *,
    grow: bool,
) -> RechunkPlan:
    """Return the plan with the fewest stages.

    Args:
        shape: The shape of the array.
        source_chunk: The shape of the source's chunks.
        target_chunk: The shape of the target's chunks.
        target_object: The shape of the target's shards, or of its chunks if it has no shards.
        max_elements: The most elements that a block may have.
        itemsize: The bytes of memory that one element takes.
        grow: Enlarge the blocks for speed. Otherwise they are as small as possible, which suits an array
            that is mostly empty.
    """
    source_chunk = _clip(source_chunk, shape)
    target_chunk = _clip(target_chunk, shape)
    target_object = _clip(target_object, shape)
    # These are the smallest block and the smallest task with which one stage would be enough.
    block = _common_multiple(source_chunk, target_chunk, shape)
    task = _common_multiple(source_chunk, target_object, shape)
    useful_elements = min(max_elements, max(_MAX_USEFUL_BLOCK_BYTES // itemsize, math.prod(block)))
    # A task of about one shard can be read a block at a time, so it need not be held whole just because it
    # fits. A task that spans many stored objects is either held whole or split over several stages.
    is_about_one_object = math.prod(task) <= 2 * math.prod(target_object)

    # One stage, in which a whole task fits in memory.
    if math.prod(task) <= (useful_elements if is_about_one_object else max_elements):
        task_bytes = 0  # The size to grow the task to. Zero leaves it as it is.
        if grow:
            task_elements = min(max_elements, MAX_OBJECTS_PER_TASK * math.prod(target_object))
            task_bytes = min(_EFFICIENT_BLOCK_BYTES, task_elements * itemsize)
        task = _clip(grow_block_shape(task, shape, itemsize, task_bytes), shape)
        return RechunkPlan((task if grow else block,), task)

    # One stage, in which a task fills a large shard one block at a time.
    if math.prod(block) <= max_elements and is_about_one_object:
        return RechunkPlan((_grow_to_divisor(block, task, shape, useful_elements if grow else 0),), task)

    # Several stages. Of the block sizes that need the fewest stages, the smallest wins: blocks of half the
    # memory let two tasks run at once, and smaller blocks give a cluster more tasks.
    preferred_size = min(max_elements // 2, _PREFERRED_STAGED_BLOCK_BYTES // itemsize)
    sizes = preferred_size, max_elements // 2, max_elements
    usable_sizes = [size for size in sizes if size >= max(math.prod(source_chunk), math.prod(target_chunk))]
    plans = [
        _plan_several_stages(shape, source_chunk, target_chunk, target_object, size, itemsize, grow=grow)
        for size in usable_sizes or [max_elements]
    ]
    return min(plans, key=lambda plan: len(plan.blocks))


def _plan_several_stages(
    shape: Shape,
    source_chunk: Shape,
    target_chunk: Shape,
    target_object: Shape,
    max_elements: int,
    itemsize: int,
    *,
    grow: bool,
) -> RechunkPlan:
    """Choose the first and last blocks, and add stages between them until no block has too many parts."""
    first = _grow_towards(source_chunk, target_object, shape, max_elements) if grow else source_chunk
    if math.prod(target_object) > max_elements:
        task = target_object
        last = _grow_to_divisor(target_chunk, target_object, shape, max_elements if grow else 0)
    elif grow:
        task = last = _grow_towards(target_object, first, shape, max_elements)
    else:
        task, last = target_object, target_chunk
    max_parts = max(_MAX_SMALL_PARTS, max_elements * itemsize // _MIN_PART_BYTES)
    for step_count in range(1, _MAX_STAGES):
        between = (_interpolate(first, last, step / step_count) for step in range(1, step_count))
        blocks = (first, *between, last)
        if all(
            max(mean_overlap_count(a, b, shape), mean_overlap_count(b, a, shape)) <= max_parts
            for a, b in itertools.pairwise(blocks)
        ):
            break
    return RechunkPlan(blocks, task)


def mean_overlap_count(block: Shape, other_block: Shape, shape: Shape) -> float:
    """Return how many blocks of the shape `other_block` a block of the shape `block` overlaps, on average."""
    return math.prod(
        _count_segments(length, other_length, axis_length) / ceil_div(axis_length, length)
        for length, other_length, axis_length in zip(block, other_block, shape, strict=True)
    )


def _count_segments(first_length: int, second_length: int, axis_length: int) -> int:
    """Return into how many segments two grids, with blocks of these lengths, together cut an axis."""
    shared_cuts = ceil_div(axis_length, math.lcm(first_length, second_length))
    return ceil_div(axis_length, first_length) + ceil_div(axis_length, second_length) - shared_cuts


def _clip(block: Shape, shape: Shape) -> Shape:
    return tuple(map(min, block, shape))


def _common_multiple(first: Shape, second: Shape, shape: Shape) -> Shape:
    """Return the smallest block that consists of whole blocks of both shapes."""
    return tuple(min(math.lcm(a, b), length) for a, b, length in zip(first, second, shape, strict=True))


def _grow_towards(block: Shape, other_block: Shape, shape: Shape, max_elements: int) -> Shape:
    """Return a multiple of `block` of up to `max_elements`, grown first where `other_block` is longer."""
    result = list(block)
    for goal in other_block, shape:
        # Start with the axis that is furthest from its goal. In a tie, the later axis comes first.
        for axis in sorted(range(len(shape)), key=lambda axis: (result[axis] / goal[axis], -axis)):
            factor = min(max_elements // math.prod(result), ceil_div(goal[axis], result[axis]))
            result[axis] = min(result[axis] * max(factor, 1), shape[axis])
    return tuple(result)


def _grow_to_divisor(block: Shape, whole: Shape, shape: Shape, max_elements: int) -> Shape:
    """Return a multiple of `block` of up to `max_elements` that divides `whole`.

    The result need not divide `whole` along an axis on which `whole` spans the array.
    """
    result = list(block)
    for axis in reversed(range(len(shape))):
        count = ceil_div(whole[axis], block[axis])
        factors = range(min(count, max_elements // math.prod(result)), 1, -1)
        factor = next((n for n in factors if count % n == 0 or whole[axis] == shape[axis]), 1)
        result[axis] = min(block[axis] * factor, shape[axis])
    return tuple(result)


def _interpolate(first: Shape, last: Shape, fraction: float) -> Shape:
    """Return the shape that lies `fraction` of the way from `first` to `last`, on a logarithmic scale."""
    # The small addend keeps a rounding error from turning 8 into 7.999..., which would be truncated to 7.
    return tuple(
        max(1, int(a ** (1 - fraction) * b**fraction + 1e-6)) for a, b in zip(first, last, strict=True)
    )
