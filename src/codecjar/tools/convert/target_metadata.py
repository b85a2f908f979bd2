"""The metadata that `convert` will write, worked out in memory before the target is touched."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import zarr
from zarr.abc.codec import BytesBytesCodec

from codecjar import _zarr_compat as compat
from codecjar.codecs.checksums.crc32c import CRC32C
from codecjar.codecs.compressors.blosc import Blosc
from codecjar.codecs.compressors.zstd import Zstd
from codecjar.core import missing_values
from codecjar.core.coerce import listed
from codecjar.errors import ConfigError
from codecjar.handles.async_group import consolidate
from codecjar.handles.open_and_create import create_array
from codecjar.metadata import codec_arguments
from codecjar.metadata.array_metadata import ARRAY_KEYS
from codecjar.metadata.documents import for_zarr
from codecjar.metadata.labels import Labels
from codecjar.metadata.third_party import any_third_party, can_store, in_format
from codecjar.sources.attributes import as_strict_json, is_strict_json
from codecjar.sources.open_source import storage_of
from codecjar.sources.variables import Note, Storage
from codecjar.sources.virtual_store import VirtualStore
from codecjar.spec import ArraySpec
from codecjar.stores.location import StoreLocation, join
from codecjar.tools.convert.chunking import Lengths, new_grid
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import attributes_of, dimensions_of
from codecjar.tools.dataset.hierarchy import Node
from codecjar.tools.dataset.listing import stored_boxes
from codecjar.tools.dataset.ome import IS_LEVEL
from codecjar.tools.dataset.per_array import Setting
from codecjar.tools.suggest.search import Suggestion
from codecjar.validation.applicable import fitting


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
    source: StoreLocation,
    nodes: list[Node],
    arrays: dict[str, StoredArray],
    changes: Changes,
    exact: set[str],
) -> tuple[dict[str, Any], list[Note]]:
    """Return a memory store's contents, which are all of the target's metadata, and what changed form in it.

    An `exact` array gets no lossy codec unless it is named.
    """
    memory: dict[str, Any] = {}
    notes: list[Note] = []
    root = nodes[0].document
    zarr_format, in_group = changes.zarr_format, not nodes[0].is_array
    for_xarray = in_group and (
        isinstance(source.store, VirtualStore)
        or any(dimensions_of(array.node) and IS_LEVEL not in array.document for array in arrays.values())
    )
    for node in nodes:
        document, own, warnings = node.document, dict[str, Any](), list[str]()
        if not node.is_array:
            attributes, warnings = as_strict_json(attributes_of(node))
            zarr.create_group(own, zarr_format=zarr_format, attributes=attributes)  # type: ignore[arg-type]
        elif (
            not any(node.path in asked for asked in (changes.codecs, changes.chunks, changes.shards))
            and storage_of(source, node.path) is None
            and not (changes.needs_default_keys and _has_other_keys(arrays[node.path]))
            and for_zarr(document).get("codecs")
            == document.get("codecs")  # or else zarr could not open the copy
            and zarr_format == document["zarr_format"]
            and is_strict_json(document)
            and arrays[node.path].as_meant() is arrays[node.path].array
        ):
            names = ARRAY_KEYS[zarr_format]
            found = zip(names, source.get([join(node.path, name) for name in names]), strict=True)
            own = {name: compat.to_buffer(bytes(data)) for name, data in found if data is not None}
        else:
            try:
                warnings = _plan_array(own, arrays[node.path], changes, for_xarray, node.path in exact)
            except (ValueError, TypeError, NotImplementedError) as error:
                raise ConfigError(f"cannot convert {node.path or 'the array'}: {error}") from error
        notes += [Note(node.path, text) for text in warnings]
        memory.update({join(node.path, name): data for name, data in own.items()})
    is_virtual = isinstance(source.store, VirtualStore)  # xarray warns without it
    if (
        changes.may_consolidate
        and in_group
        and (is_virtual or root.get("consolidated_metadata") or source.get([".zmetadata"])[0] is not None)
    ):
        with compat.ignoring(zarr.errors.ZarrUserWarning), compat.quiet_data_types():
            compat.sync(consolidate(memory))
    return memory, notes


def _has_other_keys(array: StoredArray) -> bool:
    return array.key((0,) * len(array.grid)) != join(array.path, "c", *"0" * len(array.grid))


def _plan_array(
    store: Any,
    stored: StoredArray,
    changes: Changes,
    for_xarray: bool,
    exact: bool,
) -> list[str]:
    """Create the array's metadata in `store`, and return warnings about its attributes."""
    old, path, zarr_format = stored.as_meant(), stored.path, changes.zarr_format
    same_format = zarr_format == old.metadata.zarr_format
    options = {"shape": old.shape, "dtype": old.metadata.dtype, "zarr_format": zarr_format}
    options |= new_grid(old, changes.chunks.get(path), changes.shards.get(path), zarr_format)
    labels, warnings = _labels(stored, zarr_format, for_xarray)
    options |= labels
    if same_format and zarr_format == 2:
        options |= {
            "order": old.order,
            "chunk_key_encoding": {"name": "v2", "separator": old.metadata.dimension_separator},
        }
    elif same_format and not changes.needs_default_keys:
        options["chunk_key_encoding"] = old.metadata.chunk_key_encoding
    with compat.quiet_data_types(), compat.quiet_wrappers():
        storage, setting = storage_of(stored.place, path), changes.codecs.get(path)
        if setting is None and storage is None:
            zarr.create_array(
                store, **options | codec_arguments.for_copy(old, zarr_format, options["chunks"])
            )
            return warnings
        given = _usual_codecs(old.dtype, storage) if setting is None else setting.value
        codecs = [
            in_format(codec, zarr_format)
            for codec in listed(given.pipeline if isinstance(given, Suggestion) else given)
        ]
        if setting is not None and not setting.is_named:
            spec = ArraySpec(options["chunks"], np.dtype("T") if old.dtype.hasobject else old.dtype)
            codecs = _fitting(codecs, spec, zarr_format, exact=exact)
        create_array(store, codecs=codecs, **options)
    return warnings


def _fitting(codecs: list[Any], spec: ArraySpec, zarr_format: int, *, exact: bool) -> list[Any]:
    """Return those of one list for many arrays that suit one of them."""
    if all(isinstance(codec, BytesBytesCodec) or not any_third_party([codec]) for codec in codecs):
        return fitting(codecs, spec, exact=exact)
    if not exact and can_store(codecs, spec, zarr_format):
        return codecs
    return fitting([codec for codec in codecs if not any_third_party([codec])], spec, exact=exact) or [Zstd()]


def _usual_codecs(dtype: np.dtype[Any], storage: Storage | None) -> list[Any]:
    """Return lossless codecs that any zarr library reads, for an array of another format."""
    compressor = Blosc("zstd") if dtype.kind in "iufcmM" and dtype.itemsize > 1 else Zstd()
    return [compressor, CRC32C()] if storage and "fletcher32" in storage.codecs else [compressor]


def _labels(stored: StoredArray, zarr_format: int, for_xarray: bool) -> tuple[dict[str, Any], list[str]]:
    """Return the arguments for an array's attributes, dimension names and fill value, and any warnings."""
    old, old_format = stored.array, stored.document["zarr_format"]
    attributes, warnings = missing_values.without_nan(attributes_of(stored.node))
    labels, options = Labels(old_format, old.dtype, old.fill_value, attributes), dict[str, Any]()
    names = [name and name.rpartition("/")[2] for name in dimensions_of(stored.node)]
    if zarr_format == old_format == 3:
        labels = replace(labels, dimension_names=stored.document.get("dimension_names") or None)
        if stored.variable is not None or not is_strict_json(attributes.get(missing_values.FILL_VALUE)):
            labels = labels.normalised()
    elif zarr_format != old_format and IS_LEVEL in stored.document:
        labels = labels.for_ome_zarr(zarr_format, names)
        if zarr_format == 2:  # OME-Zarr 0.4 nests its keys
            options["chunk_key_encoding"] = {"name": "v2", "separator": "/"}
    elif (
        zarr_format != old_format
        and len(names) == old.ndim
        and (names or for_xarray or labels.has_names_attribute)
    ):
        labels = _with_needed_fill_value(labels.for_xarray(zarr_format, names), stored)
    strict, changes = as_strict_json(labels.attributes)
    options |= {
        "attributes": strict,
        "fill_value": labels.fill_value,
        "dimension_names": labels.dimension_names,
    }
    return options, [*warnings, *labels.warnings, *changes]


def _with_needed_fill_value(labels: Labels, stored: StoredArray) -> Labels:
    """Format 2 drops a fill value that masked nothing. Keep it where that would do more harm than good."""
    fill_value = stored.array.fill_value
    if labels.zarr_format == 3 or labels.fill_value is not None or fill_value is None:
        return labels
    if not stored.path and stored.variable is None:  # xarray opens no lone array
        return replace(labels, fill_value=fill_value)
    if fill_value and stored.count and stored_boxes(stored) is not None:
        warning = f"xarray will mask its fill value, {fill_value!s}, as it is too sparse to do without"
        return replace(labels, fill_value=fill_value, warnings=(warning,))
    return labels
