"""New arrays: every check passes before the store is touched."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import zarr

from codecjar import _zarr_compat as compat
from codecjar._array_likes import as_masked_or_none, has_masked_elements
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
from codecjar.metadata import codec_arguments
from codecjar.spec import check_axis_lengths, parse_shape
from codecjar.stores import durability
from codecjar.stores.io_for_store import make_store_io
from codecjar.stores.location import StoreLocation

_SLAB, _LARGEST_SLAB = 16 << 20, 64 << 20
_DECIDES_THE_CHUNKS = ("shape", "dtype", "data", "chunks", "shards", "fill_value", "zarr_format", "order")
_CODEC_ARGUMENTS = ("filters", "serializer", "compressors")


def create_validated_array(
    make: Callable[..., Any], options: dict[str, Any], place: Callable[[], Any], cache: Cache | None
) -> zarr.Array[Any]:
    """Create an array with `make`, which takes the keywords of `zarr.create_array`, and store its data.

    `place` gives where it will be, and `cache` is the one that it is to use.
    """
    data, write_data = options.get("data"), options.pop("write_data", True)
    if options.get("shape") is not None:
        check_axis_lengths(parse_shape(options["shape"]))
    if (masked := as_masked_or_none(data)) is not None:
        data = options["data"] = _without_mask(masked, options)
    is_stored = isinstance(data, zarr.Array)
    may_erase = is_stored and write_data and options.get("overwrite")
    if may_erase and StoreLocation(data, writable=False).overlaps(StoreLocation(place(), writable=False), ""):
        raise ConfigError(
            "the new array would overwrite its own data before reading it: pass data=array[...]"
        )
    given = {name: options.get(name, "auto") for name in _CODEC_ARGUMENTS}
    given = {name: value for name, value in given.items() if not (isinstance(value, str) and value == "auto")}
    if (codecs := options.pop("codecs", None)) is not None:
        if given:
            raise ConfigError(f"codecs= takes the place of {' and '.join(given)}: give one or the other")
        given = codec_arguments.split_codecs(codecs)
    if given:
        options.update(codec_arguments.resolve_for_new_array(_rehearsal(options), given))
    with compat.ignore_numcodecs_warning():
        array = as_handle(make(**options, write_data=False), cache=cache)
    if cache is not None:  # another array may have stood here
        cache.invalidate()
    if durability.is_sync_enabled():
        make_store_io(array.store, sync=True).make_durable(f"{array.path}/".lstrip("/"))
    if data is not None and write_data:
        _copy(as_handle(data), array) if is_stored else array.set_basic_selection(..., data)
    return array


def _without_mask(masked: np.ma.MaskedArray[Any, Any], options: dict[str, Any]) -> Any:
    """Return the values with a missing value for the masked ones. One may be declared in `options`."""
    if not has_masked_elements(masked):
        return masked.data
    model, attributes = _rehearsal(options | {"data": masked.data}), dict(options.get("attributes") or {})
    is_format_2 = model.metadata.zarr_format == 2
    missing = value_for_masked(attributes, model.dtype, options.get("fill_value") if is_format_2 else None)
    if missing is None:
        missing = choose_unused_value(masked.compressed(), [options.get("fill_value"), masked.fill_value])
        if missing is not None:
            options["attributes"] = attributes | {
                FILL_VALUE: encode_fill_value_attribute(missing, model.dtype)
            }
    if is_format_2 and missing is not None:  # there xarray masks by the fill value
        options.setdefault("fill_value", missing)
    return make_storable(masked, model.dtype, lambda: missing)


def _copy(source: zarr.Array[Any], target: zarr.Array[Any]) -> None:
    """Copy a slab at a time. A slab is whole keys of the target, and spans the source's if that fits."""
    ours = compat.stored_chunk_shape(target.metadata)
    if ours is None:  # a rectilinear grid
        ours = (1,) * target.ndim
    theirs = source.chunks if compat.stored_chunk_shape(source.metadata) is not None else ours
    itemsize = target.dtype.itemsize * (8 if target.dtype.hasobject else 1)
    edges = [
        max(edge, 1) * -(-max(other, 1) // max(edge, 1)) for edge, other in zip(ours, theirs, strict=True)
    ]
    while math.prod(edges) * itemsize > _LARGEST_SLAB and edges != list(ours):
        axis = max(range(len(edges)), key=lambda axis: edges[axis] // ours[axis])
        edges[axis] = ours[axis] * (edges[axis] // ours[axis] // 2)
    for region in iter_tiles(target.shape, grow_block_shape(edges, target.shape, itemsize, _SLAB)):
        target.set_basic_selection(region, source.get_basic_selection(region))


def _rehearsal(options: dict[str, Any]) -> Any:
    """Let zarr settle the dtype, the fill value and the chunks, on an array that is thrown away."""
    with (
        compat.ignore_warnings(zarr.errors.ZarrUserWarning),
        compat.ignore_unstable_dtype_warning(),
    ):  # the real one warns again
        settled = {name: options[name] for name in _DECIDES_THE_CHUNKS if name in options}
        return zarr.create_array({}, write_data=False, **settled)
