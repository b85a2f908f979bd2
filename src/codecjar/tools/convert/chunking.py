"""The chunks and shards that `convert` gives each array."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from codecjar import _zarr_compat as compat
from codecjar.engine.grid import grow_block_shape
from codecjar.errors import ConfigError
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import get_dimension_names
from codecjar.tools.dataset.per_array import raise_unknown_name, resolve_patterns
from codecjar.tools.memory_budget import MemoryBudget, element_bytes, text_size_factor

_SHARD_BYTES, _MOST_IN_A_SHARD = 32 << 20, 4096
_TINY_CHUNK, _MERGED_CHUNK = 16 << 10, 1 << 20
_WHOLE = -1

AxisLengths = tuple[int | None, ...]
"""For each axis a length, -1 for all of it, or `None` to leave it as it is."""


def lengths_by_path(what: str, given: Any, arrays: Mapping[str, StoredArray]) -> dict[str, Any]:
    """Return the `AxisLengths` that `chunks` or `shards` asks of each array, or else `False` or `"auto"`."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        found = {path: _for_array(what, given, array, is_exact_path=False) for path, array in arrays.items()}
        if arrays and all(lengths is None for lengths in found.values()):
            raise ConfigError(f"{what}={given!r} does not have as many dimensions as any array here")
        return {path: lengths for path, lengths in found.items() if lengths is not None}
    by_dimension = {name: _length(what, value) for name, value in given.items() if _is_integer(value)}
    dimensions = {
        path: [name and name.rpartition("/")[2] for name in get_dimension_names(a.node)]
        for path, a in arrays.items()
    }
    known = {name for names in dimensions.values() for name in names if name}
    for name in by_dimension.keys() - known:
        if name in arrays:
            raise ConfigError(
                f"{what} has one length for {name!r}, which is no dimension: give that array a shape"
            )
        raise_unknown_name(what, str(name), "dimension", known)
    found = {
        path: _within(tuple(map(by_dimension.get, names)), arrays[path].array.shape)
        for path, names in dimensions.items()
        if by_dimension.keys() & set(names) and len(names) == arrays[path].array.ndim
    }
    shapes = {name: value for name, value in given.items() if name not in by_dimension}
    # Not `resolve_settings`: an array called "name" or "id" may be given "auto", and that is no codec's metadata.
    for path, setting in resolve_patterns(what, shapes, arrays).items():
        if (
            lengths := _for_array(what, setting.value, arrays[path], is_exact_path=setting.is_exact_path)
        ) is not None:
            found[path] = lengths
    return found


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _length(what: str, value: Any) -> int:
    if not _is_integer(value) or (value < 1 and value != _WHOLE):
        raise ConfigError(f"{what} needs lengths of 1 or more, or -1 for a whole axis, not {value!r}")
    return operator.index(value)


def _within(lengths: AxisLengths, shape: Sequence[int]) -> AxisLengths:
    """A length that is given for a dimension may be longer than some array's."""
    return tuple(
        _WHOLE if edge is not None and edge >= n else edge for edge, n in zip(lengths, shape, strict=True)
    )


def _for_array(what: str, given: Any, stored: StoredArray, *, is_exact_path: bool) -> Any:
    if what == "shards" and (given is False or (isinstance(given, str) and given == "auto")):
        return given
    is_shape = np.iterable(given) and not isinstance(given, str)
    lengths = tuple(_length(what, each) for each in (given if is_shape else [given]))
    lengths = lengths if is_shape else lengths * stored.array.ndim
    if len(lengths) != stored.array.ndim and is_exact_path:
        raise ConfigError(f"{what} has {given!r} for {stored.path!r}, whose shape is {stored.array.shape}")
    return lengths if len(lengths) == stored.array.ndim else None


def merge_tiny_chunks(array: StoredArray, budget: MemoryBudget) -> tuple[int, ...] | None:
    """Return chunks of about 1 MiB if an array of another format has tiny ones, as each becomes a file."""
    if (
        array.variable is None
        or array.object_count <= 1
        or (layout := array.layout()).chunk_bytes >= _TINY_CHUNK
    ):
        return None
    old, shape = layout.chunk_shape, array.array.shape
    itemsize, edges = element_bytes(layout) * text_size_factor(array, budget), list(old)
    most = min(_MERGED_CHUNK, budget.total // 8)
    if math.prod(old) * itemsize >= _TINY_CHUNK:
        return None
    # Tiles grow on all their sides, so that they stay about square. Strips and records then grow in C order.
    while growing := [axis for axis, edge in enumerate(edges) if 1 < edge < shape[axis]]:
        if 2 * math.prod(edges) * itemsize > most:
            break
        edges[min(growing, key=edges.__getitem__)] *= 2
    merged = grow_block_shape(list(map(min, edges, shape)), shape, itemsize, most)
    axes = zip(merged, old, shape, strict=True)
    return tuple(min(_evened(size, edge, length), length) for size, edge, length in axes)


def resolve_chunks_and_shards(
    old: Any, chunks: AxisLengths | None, shards: Any, zarr_format: int
) -> dict[str, Any]:
    """Return the arguments `chunks` and `shards` of `zarr.create_array`."""
    shape = [max(length, 1) for length in old.shape]
    given = chunks or (None,) * old.ndim
    kept: Any = old.chunks if None in given or not given else given
    edges: tuple[int, ...] = tuple(
        max(own, 1) if edge is None else n if edge == _WHOLE else edge
        for edge, own, n in zip(given, kept, shape, strict=True)
    )
    if zarr_format == 2 and shards not in (None, False):
        raise ConfigError("format 2 has no shards")
    if zarr_format == 2 or shards is False or not old.ndim:
        return {"chunks": edges}
    old_shards = old.shards if compat.stored_chunk_shape(old.metadata) is not None else None
    if shards == "auto":
        chunk_bytes = math.prod(edges) * old.dtype.itemsize
        sizes = grow_block_shape(
            edges, shape, old.dtype.itemsize, min(_SHARD_BYTES, _MOST_IN_A_SHARD * chunk_bytes)
        )
        sizes = tuple(_evened(size, edge, n) for size, edge, n in zip(sizes, edges, shape, strict=True))
        return {"chunks": edges} if sizes == edges else {"chunks": edges, "shards": sizes}
    if shards is None and not old_shards:
        return {"chunks": edges}
    axes = zip(shards or (None,) * old.ndim, old_shards or edges, edges, shape, strict=True)
    # What is kept, or whole, becomes the nearest that the new chunks tile.
    sizes = tuple(
        size if size not in (None, _WHOLE) else -(-(own if size is None else n) // edge) * edge
        for size, own, edge, n in axes
    )
    if any(size % edge for size, edge in zip(sizes, edges, strict=True)):
        raise ConfigError(f"chunks of {edges} do not tile shards of {sizes}")
    location = compat.enum_value(old.metadata.codecs[0].index_location) if old_shards else "end"
    return {"chunks": edges, "shards": {"shape": sizes, "index_location": location}}


def _evened(size: int, edge: int, length: int) -> int:
    """Return the least multiple of `edge` that needs no more shards along an axis than `size` does."""
    return edge * -(-length // (edge * -(-length // size)))
