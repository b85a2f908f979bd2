"""The metadata that `convert` will write, worked out in memory before the target is touched."""

import base64
import json
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.abc.codec import BytesBytesCodec
from zarr.codecs import BytesCodec, TransposeCodec

from codecjar import _zarr_compat as compat
from codecjar.codecs.checksums import CRC32C
from codecjar.codecs.compressors.blocks import Blosc
from codecjar.codecs.compressors.zstd import Zstd
from codecjar.codecs.fitting import fitting
from codecjar.codecs.flavours import by_role, is_numcodec, listed
from codecjar.codecs.formats import depends_on_chunks, for_format_2, for_format_3
from codecjar.codecs.opening import existing_array, with_our_names
from codecjar.errors import ConfigError
from codecjar.handles.opening import create_array
from codecjar.sources.opening import storage_of
from codecjar.sources.variables import Storage
from codecjar.sources.virtual import VirtualStore
from codecjar.spec import ArraySpec
from codecjar.stores.place import Place, join
from codecjar.tools.conventions import attributes_of
from codecjar.tools.documents import for_zarr
from codecjar.tools.foreign import any_foreign, in_format, is_foreign, takes
from codecjar.tools.grids import Lengths, new_grid
from codecjar.tools.naming import Setting
from codecjar.tools.nodes import Node
from codecjar.tools.ome import IS_LEVEL
from codecjar.tools.search import Suggestion
from codecjar.tools.stored import StoredArray

_DIMENSIONS, _MASK = "_ARRAY_DIMENSIONS", "_FillValue"


@dataclass(frozen=True)
class Changes:
    """What is asked, by path. An array that a mapping lacks keeps what it has."""

    zarr_format: int
    codecs: dict[str, Setting]
    chunks: dict[str, Lengths]
    shards: dict[str, Any]
    may_consolidate: bool
    needs_default_keys: bool


def plan(
    source: Place, nodes: list[Node], arrays: dict[str, StoredArray], changes: Changes, exact: set[str]
) -> dict[str, Any]:
    """Return a memory store's contents: all of the target's metadata.

    An `exact` array gets no lossy codec unless it is named.
    """
    memory: dict[str, Any] = {}
    root = nodes[0].document
    zarr_format, in_group = changes.zarr_format, not nodes[0].is_array
    for_xarray = in_group and any(
        (array.document.get("dimension_names") and IS_LEVEL not in array.document)
        or getattr(storage_of(source, path), "reader", None) in ("xarray", "NetCDF")
        for path, array in arrays.items()
    )
    for node in nodes:
        document, own = node.document, dict[str, Any]()
        if not node.is_array:
            zarr.create_group(own, zarr_format=zarr_format, attributes=document.get("attributes") or {})  # type: ignore[arg-type]
        elif (
            not any(node.path in asked for asked in (changes.codecs, changes.chunks, changes.shards))
            and storage_of(source, node.path) is None
            and not (changes.needs_default_keys and _has_other_keys(arrays[node.path]))
            and for_zarr(document).get("codecs")
            == document.get("codecs")  # or else zarr could not open the copy
            and zarr_format == document["zarr_format"]
            and arrays[node.path].as_meant() is arrays[node.path].array
        ):
            names = ["zarr.json"] if zarr_format == 3 else [".zarray", ".zattrs"]
            found = zip(names, source.get([join(node.path, name) for name in names]), strict=True)
            own = {name: compat.to_buffer(bytes(data)) for name, data in found if data is not None}
        else:
            try:
                _plan_array(own, arrays[node.path], changes, for_xarray, node.path in exact)
            except (ValueError, TypeError, NotImplementedError) as error:
                raise ConfigError(f"cannot convert {node.path or 'the array'}: {error}") from error
        memory.update({join(node.path, name): data for name, data in own.items()})
    is_virtual = isinstance(source.store, VirtualStore)  # xarray warns without it
    if (
        changes.may_consolidate
        and in_group
        and (is_virtual or root.get("consolidated_metadata") or source.get([".zmetadata"])[0] is not None)
    ):
        with (
            compat.ignoring(zarr.errors.ZarrUserWarning),
            compat.quiet_data_types(),
            existing_array(),
            with_our_names(),
        ):
            zarr.consolidate_metadata(memory)
    return memory


def _has_other_keys(array: StoredArray) -> bool:
    return array.key((0,) * len(array.grid)) != join(array.path, "c", *"0" * len(array.grid))


def _plan_array(
    store: Any,
    stored: StoredArray,
    changes: Changes,
    for_xarray: bool,
    exact: bool,
) -> None:
    old, path, zarr_format = stored.as_meant(), stored.path, changes.zarr_format
    same_format = zarr_format == old.metadata.zarr_format
    options = {"shape": old.shape, "dtype": old.metadata.dtype, "zarr_format": zarr_format}
    options |= new_grid(old, changes.chunks.get(path), changes.shards.get(path), zarr_format)
    is_image = IS_LEVEL in stored.document and not same_format
    options |= _labels(old, zarr_format, for_xarray) if not is_image else _image_labels(stored, zarr_format)
    if same_format and zarr_format == 2:
        options |= {
            "order": old.order,
            "chunk_key_encoding": {"name": "v2", "separator": old.metadata.dimension_separator},
        }
    elif same_format and not changes.needs_default_keys:
        options["chunk_key_encoding"] = old.metadata.chunk_key_encoding
    with compat.quiet_data_types(), with_our_names():
        storage, setting = storage_of(stored.place, path), changes.codecs.get(path)
        if setting is None and storage is None:
            with existing_array():
                zarr.create_array(store, **options | _kept_codecs(old, zarr_format, options["chunks"]))
            return
        given = _usual_codecs(old.dtype, storage) if setting is None else setting.value
        codecs = [
            in_format(codec, zarr_format)
            for codec in listed(given.pipeline if isinstance(given, Suggestion) else given)
        ]
        if setting is not None and not setting.is_named:
            spec = ArraySpec(options["chunks"], np.dtype("T") if old.dtype.hasobject else old.dtype)
            codecs = _fitting(codecs, spec, zarr_format, exact=exact)
        create_array(store, **_arguments(codecs, zarr_format), **options)


def _arguments(codecs: list[Any], zarr_format: int) -> dict[str, Any]:
    if zarr_format == 2 and any_foreign(codecs):  # numcodecs' codecs have no roles
        return {"filters": codecs[:-1] or "auto", "compressors": codecs[-1:]}
    filters, serializer, compressors = by_role(codecs)
    return {"filters": filters or "auto", "serializer": serializer or "auto", "compressors": compressors}


def _fitting(codecs: list[Any], spec: ArraySpec, zarr_format: int, *, exact: bool) -> list[Any]:
    """Return those of one list for many arrays that suit one of them."""
    if not any_foreign(codecs):
        return fitting(codecs, spec, exact=exact)
    is_on_bytes = all(isinstance(codec, BytesBytesCodec) or not any_foreign([codec]) for codec in codecs)
    if is_on_bytes:
        return fitting(codecs, spec, exact=exact)
    if not exact and takes(_arguments(codecs, zarr_format), spec, zarr_format):
        return codecs
    return fitting([codec for codec in codecs if not any_foreign([codec])], spec, exact=exact) or [Zstd()]


def _image_labels(stored: StoredArray, zarr_format: int) -> dict[str, Any]:
    """OME-Zarr 0.5 names an array's axes, and 0.4 nests its keys. Neither masks by the fill value."""
    attributes = {name: value for name, value in attributes_of(stored.node).items() if name != _DIMENSIONS}
    labels = {"attributes": attributes, "fill_value": stored.array.fill_value}
    if zarr_format == 3:
        return labels | {"dimension_names": stored.document["dimension_names"]}
    return labels | {"chunk_key_encoding": {"name": "v2", "separator": "/"}}


def _usual_codecs(dtype: np.dtype[Any], storage: Storage | None) -> list[Any]:
    """Return lossless codecs that any zarr library reads, for an array of another format."""
    compressor = Blosc("zstd") if dtype.kind in "iufcmM" and dtype.itemsize > 1 else Zstd()
    return [compressor, CRC32C()] if storage and "fletcher32" in storage.codecs else [compressor]


def _kept_codecs(old: Any, zarr_format: int, chunks: tuple[int, ...]) -> dict[str, Any]:
    """Spell the array's codecs in the format, so that its chunks' bytes stay the same wherever they can."""
    spec = ArraySpec(chunks, old.dtype)  # with no fill value: the store has lived with its own so far
    reverse = TransposeCodec(order=tuple(range(old.ndim))[::-1])
    if zarr_format == old.metadata.zarr_format == 2 and chunks != old.chunks:
        stored = [*old.filters, *old.compressors]
        if any(map(depends_on_chunks, stored)):
            stored, last = for_format_2(stored, spec), len(old.filters)
            return {"filters": stored[:last] or None, "compressors": stored[last:] or None}
    if zarr_format == old.metadata.zarr_format:
        kept = {"filters": old.filters or None, "compressors": old.compressors or None}
        return kept | ({"serializer": old.serializer} if zarr_format == 3 else {})
    if zarr_format == 2:
        codecs = [
            codec
            for codec in (*old.filters, old.serializer, *old.compressors)
            if type(codec) is not BytesCodec
        ]
        order = "F" if codecs[:1] == [reverse] else "C"
        codecs = [in_format(codec, 2) if is_foreign(codec) else codec for codec in codecs]
        stored = for_format_2(codecs[order == "F" :], spec)
        last = len(stored) - bool(old.compressors or any_foreign(codecs[-1:]))
        return {"order": order, "filters": stored[:last] or None, "compressors": stored[last:] or None}
    codecs = [in_format(codec, 3) for codec in (*old.filters, *old.compressors) if is_numcodec(codec)]
    filters, serializer, compressors = by_role(
        for_format_3(codecs, spec, sets_byte_order=compat.evolve_sees_filters())
    )
    serializer = serializer or BytesCodec(
        endian="big" if old.dtype.byteorder == ">" and not filters else "little"
    )
    filters = [reverse, *filters] if old.order == "F" and old.ndim > 1 else filters
    return {"filters": filters, "serializer": serializer, "compressors": compressors}


def _labels(old: Any, zarr_format: int, for_xarray: bool) -> dict[str, Any]:
    """Carry over the attributes, the dimension names and the fill value, which xarray keeps per format.

    In format 2 the names are an attribute, and the fill value masks data. In format 3 the names are metadata,
    and only the attribute `_FillValue` masks.
    """
    attributes, fill, dtype = json.loads(json.dumps(dict(old.attrs))), old.fill_value, old.dtype
    names = getattr(old.metadata, "dimension_names", None)
    if zarr_format == old.metadata.zarr_format:
        return {"attributes": attributes, "fill_value": fill} | ({"dimension_names": names} if names else {})
    if zarr_format == 3:
        if isinstance(names := attributes.get(_DIMENSIONS), list) and len(names) == old.ndim:
            del attributes[_DIMENSIONS]
            if fill is not None and dtype.kind in "iuf":
                encoded = (
                    base64.b64encode(struct.pack("<d", fill)).decode() if dtype.kind == "f" else int(fill)
                )
                attributes[_MASK] = encoded
            elif fill and dtype.kind in "UT":  # xarray reads no `_FillValue` of text in format 3
                attributes.setdefault("missing_value", str(fill))
            return {"attributes": attributes, "fill_value": fill, "dimension_names": names}
        return {"attributes": attributes, "fill_value": fill}
    if names or (for_xarray and not old.ndim):
        attributes[_DIMENSIONS] = list(names or ())
        if _MASK in attributes and dtype.kind in "iuf":
            mask = attributes.pop(_MASK)
            fill = (
                struct.unpack("<d", base64.b64decode(mask))[0]
                if str(mask).endswith("=")
                else dtype.type(mask)
            )
        elif for_xarray and dtype.kind in "biufcSUT" and not fill:
            fill = None  # or else every zero would be masked
    return {"attributes": attributes, "fill_value": fill}
