"""Works out the chunks and shards that `convert` gives each array.

`lengths_by_path` turns the caller's `chunks` or `shards` argument into a request for each array, and
`merge_tiny_chunks` makes a request for an array that the caller said nothing about.
`resolve_chunks_and_shards` then turns one array's requests into actual shapes.
"""

import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NotRequired, SupportsIndex, TypeAlias, TypedDict, TypeGuard, cast, overload

import numpy as np
from zarr.codecs import ShardingCodec

from codecjar import _zarr_compat as compat
from codecjar._backports import ceil_div
from codecjar.engine.grid import grow_block_shape
from codecjar.errors import ConfigError
from codecjar.sources.variables import TINY_CHUNK_BYTES
from codecjar.spec import Shape
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import short_dimension_names
from codecjar.tools.dataset.per_array import raise_unknown_name, resolve_patterns
from codecjar.tools.memory_budget import MemoryBudget, element_bytes, text_size_factor

# `shards="auto"` makes the largest shards that stay within both of these limits, before compression.
_AUTO_SHARD_BYTES = 32 << 20
_MAX_CHUNKS_PER_AUTO_SHARD = 4096
_MERGED_CHUNK_BYTES = 1 << 20
"""In a source that is not zarr, tiny chunks are merged to about this size."""
_WHOLE_AXIS = -1

# The keys of a mapping are left open because xarray types its dimension names as `Hashable`.
ChunksArgument: TypeAlias = SupportsIndex | Iterable[SupportsIndex] | Mapping[Any, object]
ShardsArgument: TypeAlias = ChunksArgument | Literal["auto", False]

AxisLengths: TypeAlias = tuple[int | None, ...]
"""For each axis: a length, -1 for the whole axis, or `None` to keep the present length."""
ShardsRequest: TypeAlias = AxisLengths | Literal["auto", False]
"""The shards that are requested for one array. `False` means no shards."""


class ChunkingOptions(TypedDict):
    """The arguments `chunks` and `shards` of `zarr.create_array`."""

    chunks: Shape
    shards: NotRequired[Shape | dict[str, object]]


@overload
def lengths_by_path(
    argument: Literal["chunks"], value: object, arrays: Mapping[str, StoredArray], growing: object
) -> dict[str, AxisLengths]: ...
@overload
def lengths_by_path(
    argument: Literal["shards"], value: object, arrays: Mapping[str, StoredArray], growing: object
) -> dict[str, ShardsRequest]: ...
def lengths_by_path(
    argument: str, value: object, arrays: Mapping[str, StoredArray], growing: object
) -> Mapping[str, ShardsRequest]:
    """Return what the caller requests for each array, by path. Arrays with no request are left out.

    Args:
        argument: The name of the argument of `convert`.
        value: What the caller passed for that argument.
        arrays: The arrays that are converted, by path.
        growing: The dimension along which sources are joined, or `None`.
    """
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        parsed = {
            path: _parse_request(argument, value, array, is_exact_path=False)
            for path, array in arrays.items()
        }
        if arrays and all(request is None for request in parsed.values()):
            raise ConfigError(f"{argument}={value!r} does not have as many dimensions as any array here")
        return {path: request for path, request in parsed.items() if request is not None}

    # An integer is the length for a dimension. Other entries are for paths or patterns, and take precedence.
    by_dimension = {name: _parse_length(argument, each) for name, each in value.items() if _is_integer(each)}
    requests = _requests_from_dimensions(argument, by_dimension, arrays, growing)
    by_pattern = {name: each for name, each in value.items() if name not in by_dimension}
    # This avoids `resolve_settings`, which would take `{"name": "auto"}` for a codec's metadata, although
    # here it sets the shards of an array called "name".
    for path, setting in resolve_patterns(argument, by_pattern, arrays).items():
        request = _parse_request(argument, setting.value, arrays[path], is_exact_path=setting.is_exact_path)
        if request is not None:
            requests[path] = request
    return requests


def _requests_from_dimensions(
    argument: str, by_dimension: Mapping[str | None, int], arrays: Mapping[str, StoredArray], growing: object
) -> dict[str, ShardsRequest]:
    """Return the lengths for each array that has any of the dimensions in `by_dimension`."""
    dimensions = {path: short_dimension_names(array.node) for path, array in arrays.items()}
    known_names = {name for names in dimensions.values() for name in names if name}
    for name in by_dimension.keys() - known_names:
        if name in arrays:
            raise ConfigError(
                f"{argument} has a single length for {name!r}, which is an array and not a dimension: "
                "give that array a shape"
            )
        raise_unknown_name(argument, str(name), "dimension", known_names)

    def limit(name: str | None, axis_length: int) -> int | None:
        """A length that covers its whole axis becomes -1, unless appends are likely to lengthen that axis."""
        length = by_dimension.get(name)
        return _WHOLE_AXIS if length is not None and length >= axis_length and name != growing else length

    return {
        path: tuple(map(limit, names, arrays[path].array.shape))
        for path, names in dimensions.items()
        if by_dimension.keys() & set(names) and len(names) == arrays[path].array.ndim
    }


def _parse_request(
    argument: str, value: object, stored: StoredArray, *, is_exact_path: bool
) -> ShardsRequest | None:
    """Return what `value` requests for one array, or `None` if it has another number of dimensions.

    With `is_exact_path`, the caller named this very array, so the wrong number of dimensions is an error.
    """
    if argument == "shards":
        if value is False:
            return False
        if isinstance(value, str) and value == "auto":
            return "auto"
    if np.iterable(value) and not isinstance(value, str):
        lengths = tuple(_parse_length(argument, each) for each in value)
    else:
        lengths = (_parse_length(argument, value),) * stored.array.ndim
    if len(lengths) == stored.array.ndim:
        return lengths
    if is_exact_path:
        raise ConfigError(
            f"{argument} has {value!r} for {stored.path!r}, whose shape is {stored.array.shape}: "
            "give one length for each axis"
        )
    return None


def _parse_length(argument: str, value: object) -> int:
    if not _is_integer(value) or (value < 1 and value != _WHOLE_AXIS):
        raise ConfigError(f"{argument} needs lengths of 1 or more, or -1 for a whole axis, not {value!r}")
    return operator.index(value)


def _is_integer(value: object) -> TypeGuard[int | np.integer]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def merge_tiny_chunks(array: StoredArray, budget: MemoryBudget) -> Shape | None:
    """Return a chunk shape of about 1 MiB if the array is not zarr and has tiny chunks, or else `None`.

    Tiny chunks cost little inside one HDF5 or TIFF file, but in zarr each of them would become a file.
    """
    if array.variable is None or array.object_count <= 1:
        return None
    layout = array.layout()
    if layout.chunk_bytes >= TINY_CHUNK_BYTES:
        return None
    old_chunk_shape, shape = layout.chunk_shape, array.array.shape
    itemsize = element_bytes(layout) * text_size_factor(array, budget)
    if math.prod(old_chunk_shape) * itemsize >= TINY_CHUNK_BYTES:  # Long strings make it large enough.
        return None
    max_bytes = min(_MERGED_CHUNK_BYTES, budget.total // 8)
    # Double the shortest side again and again, so that tiles stay about square. Axes on which a chunk has
    # length 1, as in strips and records, grow only afterwards, starting with the last axis.
    lengths = list(old_chunk_shape)
    while growing_axes := [axis for axis, length in enumerate(lengths) if 1 < length < shape[axis]]:
        if 2 * math.prod(lengths) * itemsize > max_bytes:
            break
        lengths[min(growing_axes, key=lengths.__getitem__)] *= 2
    merged = grow_block_shape(list(map(min, lengths, shape)), shape, itemsize, max_bytes)
    return tuple(
        min(_even_out(length, chunk_length, axis_length), axis_length)
        for length, chunk_length, axis_length in zip(merged, old_chunk_shape, shape, strict=True)
    )


def resolve_chunks_and_shards(
    source: compat.ZarrArray, chunks: AxisLengths | None, shards: ShardsRequest | None, zarr_format: int
) -> ChunkingOptions:
    """Return the chunks and shards for a copy of `source`. A request of `None` keeps what the source has."""
    shape = tuple(max(length, 1) for length in source.shape)
    chunk_shape = _resolve_chunk_shape(source, chunks or (None,) * source.ndim, shape)
    if zarr_format == 2 and shards not in (None, False):
        raise ConfigError("format 2 has no shards: leave out shards, or pass zarr_format=3")
    if zarr_format == 2 or shards is False or not source.ndim:
        return {"chunks": chunk_shape}
    is_regular = compat.stored_chunk_shape(source.metadata) is not None
    old_shard_shape = source.shards if is_regular else None
    if shards == "auto":
        shard_shape = _auto_shard_shape(chunk_shape, shape, source.dtype.itemsize)
        if shard_shape == chunk_shape:
            return {"chunks": chunk_shape}
        return {"chunks": chunk_shape, "shards": shard_shape}
    if shards is None and not old_shard_shape:
        return {"chunks": chunk_shape}
    shard_shape = _resolve_shard_shape(
        shards or (None,) * source.ndim, old_shard_shape or chunk_shape, chunk_shape, shape
    )
    index_location = _get_index_location(source) if old_shard_shape else "end"
    return {"chunks": chunk_shape, "shards": {"shape": shard_shape, "index_location": index_location}}


def _get_index_location(sharded: compat.ZarrArray) -> str | None:
    """Return whether a sharded array has the index at the `"start"` or at the `"end"` of each shard."""
    metadata = cast("compat.ArrayV3Metadata", sharded.metadata)
    return compat.enum_value(cast("ShardingCodec", metadata.codecs[0]).index_location)


def _resolve_chunk_shape(source: compat.ZarrArray, requested: AxisLengths, shape: Shape) -> Shape:
    # An irregular grid has no chunk shape, so `source.chunks` is read only if a length is to be kept.
    old_chunk_shape = source.chunks if None in requested or not requested else shape
    lengths = []
    for length, old_length, axis_length in zip(requested, old_chunk_shape, shape, strict=True):
        if length is None:
            lengths.append(max(old_length, 1))
        elif length == _WHOLE_AXIS:
            lengths.append(axis_length)
        else:
            lengths.append(length)
    return tuple(lengths)


def _resolve_shard_shape(requested: AxisLengths, old_shape: Shape, chunk_shape: Shape, shape: Shape) -> Shape:
    """Return the shard shape. Lengths that are kept, or span an axis, are rounded up to whole chunks."""
    lengths = []
    axes = zip(requested, old_shape, chunk_shape, shape, strict=True)
    for length, old_length, chunk_length, axis_length in axes:
        if length is None:
            lengths.append(ceil_div(old_length, chunk_length) * chunk_length)
        elif length == _WHOLE_AXIS:
            lengths.append(ceil_div(axis_length, chunk_length) * chunk_length)
        else:
            lengths.append(length)
    shard_shape = tuple(lengths)
    if any(length % chunk_length for length, chunk_length in zip(shard_shape, chunk_shape, strict=True)):
        raise ConfigError(
            f"chunks of {chunk_shape} do not tile shards of {shard_shape}: make each length of the shards a "
            "multiple of the chunks' length"
        )
    return shard_shape


def _auto_shard_shape(chunk_shape: Shape, shape: Shape, itemsize: int) -> Shape:
    max_bytes = min(_AUTO_SHARD_BYTES, _MAX_CHUNKS_PER_AUTO_SHARD * math.prod(chunk_shape) * itemsize)
    largest = grow_block_shape(chunk_shape, shape, itemsize, max_bytes)
    return tuple(
        _even_out(length, chunk_length, axis_length)
        for length, chunk_length, axis_length in zip(largest, chunk_shape, shape, strict=True)
    )


def _even_out(length: int, chunk_length: int, axis_length: int) -> int:
    """Return the smallest multiple of `chunk_length` that cuts an axis into no more parts than `length` does.

    This avoids a last part that is nearly empty: on an axis of 100 with chunks of 10, 90 becomes 50.
    """
    part_count = ceil_div(axis_length, length)
    return chunk_length * ceil_div(axis_length, chunk_length * part_count)
