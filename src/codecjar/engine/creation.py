"""New arrays: every check passes before the store is touched."""

from collections.abc import Callable
from typing import Any

import zarr
from zarr.codecs import BytesCodec

from codecjar import _zarr_compat as compat
from codecjar.codecs.flavours import by_role, listed
from codecjar.codecs.formats import for_format_2, for_format_3
from codecjar.codecs.opening import existing_array, with_our_names
from codecjar.engine.handle import adopt
from codecjar.spec import ArraySpec

_DECIDES_THE_CHUNKS = ("shape", "dtype", "data", "chunks", "shards", "fill_value", "zarr_format", "order")
_CODEC_ARGUMENTS = ("filters", "serializer", "compressors")


def create(make: Callable[..., Any], options: dict[str, Any]) -> zarr.Array[Any]:
    """Create an array with `make`, which takes the keywords of `zarr.create_array`, and store its data."""
    data, write_data = options.get("data"), options.pop("write_data", True)
    given = {name: options.get(name, "auto") for name in _CODEC_ARGUMENTS}
    given = {name: value for name, value in given.items() if not (isinstance(value, str) and value == "auto")}
    if given:
        options.update(_codec_arguments(_rehearsal(options), given))
    # Our checks knew the true chunk and dtype, which zarr's calls to the codecs don't.
    with existing_array(), with_our_names():
        array = adopt(make(**options, write_data=False))
    if data is not None and write_data:
        array[...] = data
    return array


def _rehearsal(options: dict[str, Any]) -> Any:
    """Let zarr settle the dtype, the fill value and the chunks, on an array that is thrown away."""
    with compat.ignoring(zarr.errors.ZarrUserWarning), compat.quiet_data_types():  # the real one warns again
        settled = {name: options[name] for name in _DECIDES_THE_CHUNKS if name in options}
        return zarr.create_array({}, write_data=False, **settled)


def _codec_arguments(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    try:
        shape = model.chunks
    except NotImplementedError:  # a rectilinear grid: each size is checked when it is first written
        shape = (0,) * model.ndim
    spec = ArraySpec(shape, model.dtype, model.fill_value)
    compressors = listed(given.get("compressors", model.compressors))
    codecs = [*listed(given.get("filters")), *listed(given.get("serializer")), *compressors]
    if model.metadata.zarr_format == 2:
        if spec.dtype.hasobject and "filters" not in given and "serializer" not in given:
            codecs = [*model.filters, *codecs]
        stored = for_format_2(codecs, spec)
        last = len(stored) - bool(compressors)
        return {"filters": stored[:last] or None, "serializer": "auto", "compressors": stored[last:] or None}
    resolved = for_format_3(codecs, spec, sets_byte_order=compat.evolve_sees_filters())
    filters, serializer, compressors = by_role(resolved)
    if serializer is None:
        serializer = BytesCodec(endian="little") if filters and not spec.dtype.hasobject else model.serializer
    return {"filters": filters, "serializer": serializer, "compressors": compressors}
