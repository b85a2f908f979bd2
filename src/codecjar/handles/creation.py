"""Creating an array and storing its initial data. The arguments are validated before the store is touched."""

import copy
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import zarr
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar._array_likes import as_masked_or_none, has_masked_elements
from codecjar._backports import ceil_div
from codecjar.codecs.serializers.round import Round
from codecjar.core.coerce import as_codec_list
from codecjar.core.missing_values import (
    FILL_VALUE,
    choose_unused_value,
    encode_fill_value_attribute,
    value_for_masked,
)
from codecjar.engine.assigned_values import make_storable
from codecjar.engine.cache import Cache
from codecjar.engine.grid import grow_block_shape, iter_tiles
from codecjar.errors import ConfigError
from codecjar.handles.array import as_handle
from codecjar.handles.async_array import AsyncArrayHandle
from codecjar.metadata import codec_arguments
from codecjar.metadata.rounding import find_rounding
from codecjar.spec import check_axis_lengths, parse_shape
from codecjar.stores import durability
from codecjar.stores.io_for_store import make_store_io
from codecjar.stores.location import StoreLocation

_BLOCK_BYTES = 16 << 20
"""A copy from another zarr array moves about this much at a time."""
_MAX_BLOCK_BYTES = 64 << 20
"""A block may grow to this size in order to span a whole chunk or shard of the source."""

_DRY_RUN_ARGUMENTS = ("shape", "dtype", "data", "chunks", "shards", "fill_value", "zarr_format", "order")
"""The arguments of `zarr.create_array` that determine the shape, dtype and fill value of the chunks."""
_CODEC_ARGUMENTS = ("filters", "serializer", "compressors")


def create_validated_array(
    create: Callable[..., compat.ZarrArray],
    options: dict[str, Any],
    get_store_path: Callable[[], StorePath],
    cache: Cache | None,
) -> compat.ZarrArray:
    """Validate the arguments, create an array, store its data, and return a handle.

    Args:
        create: Creates the array. It takes the keywords of `zarr.create_array`.
        options: The keywords of `codecjar.create_array`. The dict is modified.
        get_store_path: Returns where the array will be. It is called only if needed, as it opens the store.
        cache: The cache of decoded chunks for the new handle.
    """
    data = options.get("data")
    write_data = options.pop("write_data", True)
    if options.get("shape") is not None:
        check_axis_lengths(parse_shape(options["shape"]))
    if (masked := as_masked_or_none(data)) is not None:
        data = options["data"] = _fill_masked_elements(masked, options)
    use_ml_type(options)
    if isinstance(data, zarr.Array) and write_data and options.get("overwrite"):
        source = StoreLocation(data, writable=False)
        if source.overlaps(StoreLocation(get_store_path(), writable=False), ""):
            raise ConfigError(
                "the new array would overwrite its own data before reading it: pass data=array[...]"
            )
    rounding = _resolve_codec_arguments(options)

    with compat.ignore_numcodecs_warning():
        array = as_handle(create(**options, write_data=False), cache=cache)
    if array.metadata.zarr_format == 2:  # Its metadata has no place for the codec.
        cast(AsyncArrayHandle, array.async_array).array_state.rounding = rounding
    if cache is not None:  # it may hold chunks of an earlier array at the same path
        cache.invalidate()
    if durability.is_sync_enabled():
        make_store_io(array.store, sync=True).make_durable(f"{array.path}/".lstrip("/"))
    if data is not None and write_data:
        if isinstance(data, zarr.Array):
            _copy_in_blocks(as_handle(data), array)
        else:
            array.set_basic_selection(..., data)
    return array


def use_ml_type(options: dict[str, Any]) -> None:
    """If the arguments for a new array ask for a type of ml_dtypes, give zarr the data type that it lacks."""
    data = options.get("data")
    dtype = options.get("dtype") if data is None else getattr(data, "dtype", None)
    ml_type = compat.as_ml_type(dtype, options.get("zarr_format") or zarr.config.get("default_zarr_format"))
    if ml_type is None:
        return
    if data is None:
        options["dtype"] = ml_type
    elif options.get("shape") is None and options.get("dtype") is None:  # Otherwise zarr raises an error.
        options.update(data=None, shape=data.shape, dtype=ml_type)
        if isinstance(data, zarr.Array):  # zarr would take these from the array.
            options.setdefault("fill_value", data.fill_value)
            if options.get("attributes") is None:
                options["attributes"] = copy.deepcopy(dict(data.attrs))
            if options.get("dimension_names") is None:
                options["dimension_names"] = getattr(data.metadata, "dimension_names", None)


def _resolve_codec_arguments(options: dict[str, Any]) -> Round | None:
    """Validate the codecs in `options`, and replace them with the arguments that zarr needs.

    Returns:
        The `Round` among them, if there is one.
    """
    explicit = {}
    for name in _CODEC_ARGUMENTS:
        value = options.get(name, "auto")
        if not (isinstance(value, str) and value == "auto"):
            explicit[name] = value
    if (codecs := options.pop("codecs", None)) is not None:
        if explicit:
            raise ConfigError(f"codecs= takes the place of {' and '.join(explicit)}: give one or the other")
        explicit = codec_arguments.split_codecs(codecs)
    # An argument may be an iterator, which can be read only once.
    lists = {name: as_codec_list(value) for name, value in explicit.items()}
    if lists:
        options.update(codec_arguments.resolve_for_new_array(_dry_run(options), lists))
    return find_rounding(itertools.chain.from_iterable(lists.values()))


def _fill_masked_elements(masked: np.ma.MaskedArray, options: dict[str, Any]) -> object:
    """Return the data of a masked array, with a missing value in place of each masked element.

    If `options` declare no missing value, one that the data does not use is chosen and added to `options`.
    """
    if not has_masked_elements(masked):
        return masked.data
    model = _dry_run(options | {"data": masked.data})
    attributes = dict(options.get("attributes") or {})
    is_format_2 = model.metadata.zarr_format == 2
    sentinel = value_for_masked(attributes, model.dtype, options.get("fill_value") if is_format_2 else None)
    if sentinel is None:
        sentinel = choose_unused_value(masked.compressed(), [options.get("fill_value"), masked.fill_value])
        if sentinel is not None:
            attributes[FILL_VALUE] = encode_fill_value_attribute(sentinel, model.dtype)
            options["attributes"] = attributes
    if is_format_2 and sentinel is not None:  # in format 2, xarray masks by the array's fill value
        options.setdefault("fill_value", sentinel)
    return make_storable(masked, model.dtype, lambda: sentinel)


def _copy_in_blocks(source: compat.ZarrArray, target: compat.ZarrArray) -> None:
    """Copy an array in bounded memory.

    A block consists of whole chunks or shards of the target, so that none is written twice. If memory allows,
    a block is also at least as large as a chunk of the source, so that few are decoded repeatedly.
    """
    target_unit = compat.stored_chunk_shape(target.metadata)
    if target_unit is None:  # a rectilinear grid
        target_unit = (1,) * target.ndim
    source_unit = source.chunks if compat.stored_chunk_shape(source.metadata) is not None else target_unit
    itemsize = target.dtype.itemsize
    if target.dtype.hasobject:  # a rough allowance for variable-length data, which `itemsize` leaves out
        itemsize *= 8

    block_shape = []
    for target_length, source_length in zip(target_unit, source_unit, strict=True):
        step = max(target_length, 1)
        block_shape.append(step * ceil_div(max(source_length, 1), step))
    while math.prod(block_shape) * itemsize > _MAX_BLOCK_BYTES and block_shape != list(target_unit):
        # Halve the axis that spans the most chunks or shards of the target.
        axis = max(range(len(block_shape)), key=lambda axis: block_shape[axis] // target_unit[axis])
        block_shape[axis] = target_unit[axis] * (block_shape[axis] // target_unit[axis] // 2)

    tile_shape = grow_block_shape(block_shape, target.shape, itemsize, _BLOCK_BYTES)
    for region in iter_tiles(target.shape, tile_shape):
        target.set_basic_selection(region, source.get_basic_selection(region))


def _dry_run(options: Mapping[str, Any]) -> compat.ZarrArray:
    """Create a throwaway array in memory, to learn which dtype, fill value and chunks zarr will choose."""
    # Creating the real array gives the same warnings again.
    with compat.ignore_warnings(zarr.errors.ZarrUserWarning), compat.ignore_unstable_dtype_warning():
        arguments = {name: options[name] for name in _DRY_RUN_ARGUMENTS if name in options}
        use_ml_type(arguments)
        return zarr.create_array({}, write_data=False, **arguments)
