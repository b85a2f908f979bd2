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
from codecjar.core.coerce import as_codec_list
from codecjar.errors import ConfigError
from codecjar.handles.async_group import consolidate_metadata
from codecjar.handles.open_and_create import create_array
from codecjar.metadata import codec_arguments
from codecjar.metadata.array_metadata import ARRAY_METADATA_KEYS
from codecjar.metadata.documents import normalise_for_zarr
from codecjar.metadata.labels import ArrayConventions
from codecjar.metadata.third_party import can_store, has_third_party_codec, translate_codec
from codecjar.sources.attributes import attributes_to_strict_json, is_strict_json
from codecjar.sources.open_source import get_source_storage
from codecjar.sources.variables import SourceStorage, SourceWarning
from codecjar.sources.virtual_store import VirtualStore
from codecjar.spec import ArraySpec
from codecjar.stores.location import StoreLocation, join
from codecjar.tools.convert.chunking import AxisLengths, resolve_chunks_and_shards
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import get_attributes, get_dimension_names
from codecjar.tools.dataset.hierarchy import Node
from codecjar.tools.dataset.listing import find_stored_boxes
from codecjar.tools.dataset.ome import PYRAMID_LEVEL_KEY
from codecjar.tools.dataset.per_array import ArraySetting
from codecjar.tools.suggest.search import Suggestion
from codecjar.validation.applicable import select_applicable_codecs


@dataclass(frozen=True)
class RequestedChanges:
    """What is asked, by path. An array that a mapping lacks keeps what it has."""

    zarr_format: int
    codecs: dict[str, ArraySetting]
    chunks: dict[str, AxisLengths]
    shards: dict[str, Any]
    may_consolidate: bool
    needs_default_keys: bool


def plan_target_metadata(
    source: StoreLocation,
    nodes: list[Node],
    arrays: dict[str, StoredArray],
    changes: RequestedChanges,
    exact: set[str],
) -> tuple[dict[str, Any], list[SourceWarning]]:
    """Return a memory store's contents, which are all of the target's metadata, and what changed form in it.

    An `exact` array gets no lossy codec unless it is named.
    """
    memory: dict[str, Any] = {}
    notes: list[SourceWarning] = []
    root = nodes[0].document
    zarr_format, in_group = changes.zarr_format, not nodes[0].is_array
    for_xarray = in_group and (
        isinstance(source.store, VirtualStore)
        or any(
            get_dimension_names(array.node) and PYRAMID_LEVEL_KEY not in array.document
            for array in arrays.values()
        )
    )
    for node in nodes:
        document, own, warnings = node.document, dict[str, Any](), list[str]()
        if not node.is_array:
            attributes, warnings = attributes_to_strict_json(get_attributes(node))
            zarr.create_group(own, zarr_format=zarr_format, attributes=attributes)  # type: ignore[arg-type]
        elif (
            not any(node.path in asked for asked in (changes.codecs, changes.chunks, changes.shards))
            and get_source_storage(source, node.path) is None
            and not (changes.needs_default_keys and _has_other_keys(arrays[node.path]))
            and normalise_for_zarr(document).get("codecs")
            == document.get("codecs")  # or else zarr could not open the copy
            and zarr_format == document["zarr_format"]
            and is_strict_json(document)
            and arrays[node.path].resolve_ambiguous_metadata() is arrays[node.path].array
        ):
            names = ARRAY_METADATA_KEYS[zarr_format]
            found = zip(names, source.get([join(node.path, name) for name in names]), strict=True)
            own = {name: compat.to_buffer(bytes(data)) for name, data in found if data is not None}
        else:
            try:
                warnings = _plan_array(own, arrays[node.path], changes, for_xarray, node.path in exact)
            except (ValueError, TypeError, NotImplementedError) as error:
                raise ConfigError(f"cannot convert {node.path or 'the array'}: {error}") from error
        notes += [SourceWarning(node.path, text) for text in warnings]
        memory.update({join(node.path, name): data for name, data in own.items()})
    is_virtual = isinstance(source.store, VirtualStore)  # xarray warns without it
    if (
        changes.may_consolidate
        and in_group
        and (is_virtual or root.get("consolidated_metadata") or source.get([".zmetadata"])[0] is not None)
    ):
        with compat.ignore_warnings(zarr.errors.ZarrUserWarning), compat.ignore_unstable_dtype_warning():
            compat.sync(consolidate_metadata(memory))
    return memory, notes


def _has_other_keys(array: StoredArray) -> bool:
    return array.key((0,) * len(array.grid)) != join(array.path, "c", *"0" * len(array.grid))


def _plan_array(
    store: Any,
    stored: StoredArray,
    changes: RequestedChanges,
    for_xarray: bool,
    exact: bool,
) -> list[str]:
    """Create the array's metadata in `store`, and return warnings about its attributes."""
    old, path, zarr_format = stored.resolve_ambiguous_metadata(), stored.path, changes.zarr_format
    same_format = zarr_format == old.metadata.zarr_format
    options = {"shape": old.shape, "dtype": old.metadata.dtype, "zarr_format": zarr_format}
    options |= resolve_chunks_and_shards(old, changes.chunks.get(path), changes.shards.get(path), zarr_format)
    labels, warnings = _labels(stored, zarr_format, for_xarray)
    options |= labels
    if same_format and zarr_format == 2:
        options |= {
            "order": old.order,
            "chunk_key_encoding": {"name": "v2", "separator": old.metadata.dimension_separator},
        }
    elif same_format and not changes.needs_default_keys:
        options["chunk_key_encoding"] = old.metadata.chunk_key_encoding
    with compat.ignore_unstable_dtype_warning(), compat.ignore_numcodecs_warning():
        storage, setting = get_source_storage(stored.location, path), changes.codecs.get(path)
        if setting is None and storage is None:
            zarr.create_array(
                store, **options | codec_arguments.translate_for_copy(old, zarr_format, options["chunks"])
            )
            return warnings
        given = _usual_codecs(old.dtype, storage) if setting is None else setting.value
        codecs = [
            translate_codec(codec, zarr_format)
            for codec in as_codec_list(given.pipeline if isinstance(given, Suggestion) else given)
        ]
        if setting is not None and not setting.is_exact_path:
            spec = ArraySpec(options["chunks"], np.dtype("T") if old.dtype.hasobject else old.dtype)
            codecs = _fitting(codecs, spec, zarr_format, exact=exact)
        create_array(store, codecs=codecs, **options)
    return warnings


def _fitting(codecs: list[Any], spec: ArraySpec, zarr_format: int, *, exact: bool) -> list[Any]:
    """Return those of one list for many arrays that suit one of them."""
    if all(isinstance(codec, BytesBytesCodec) or not has_third_party_codec([codec]) for codec in codecs):
        return select_applicable_codecs(codecs, spec, exact=exact)
    if not exact and can_store(codecs, spec, zarr_format):
        return codecs
    return select_applicable_codecs(
        [codec for codec in codecs if not has_third_party_codec([codec])], spec, exact=exact
    ) or [Zstd()]


def _usual_codecs(dtype: np.dtype, storage: SourceStorage | None) -> list[Any]:
    """Return lossless codecs that any zarr library reads, for an array of another format."""
    compressor = Blosc("zstd") if dtype.kind in "iufcmM" and dtype.itemsize > 1 else Zstd()
    return [compressor, CRC32C()] if storage and "fletcher32" in storage.codecs else [compressor]


def _labels(stored: StoredArray, zarr_format: int, for_xarray: bool) -> tuple[dict[str, Any], list[str]]:
    """Return the arguments for an array's attributes, dimension names and fill value, and any warnings."""
    old, old_format = stored.array, stored.document["zarr_format"]
    attributes, warnings = missing_values.drop_nan_missing_value(get_attributes(stored.node))
    labels, options = ArrayConventions(old_format, old.dtype, old.fill_value, attributes), dict[str, Any]()
    names = [name and name.rpartition("/")[2] for name in get_dimension_names(stored.node)]
    if zarr_format == old_format == 3:
        labels = replace(labels, dimension_names=stored.document.get("dimension_names") or None)
        if stored.variable is not None or not is_strict_json(attributes.get(missing_values.FILL_VALUE)):
            labels = labels.normalise_missing_values()
    elif zarr_format != old_format and PYRAMID_LEVEL_KEY in stored.document:
        labels = labels.translate_for_ome_zarr(zarr_format, names)
        if zarr_format == 2:  # OME-Zarr 0.4 nests its keys
            options["chunk_key_encoding"] = {"name": "v2", "separator": "/"}
    elif (
        zarr_format != old_format
        and len(names) == old.ndim
        and (names or for_xarray or labels.has_dimensions_attribute)
    ):
        labels = _with_needed_fill_value(labels.translate_for_xarray(zarr_format, names), stored)
    strict, changes = attributes_to_strict_json(labels.attributes)
    options |= {
        "attributes": strict,
        "fill_value": labels.fill_value,
        "dimension_names": labels.dimension_names,
    }
    return options, [*warnings, *labels.warnings, *changes]


def _with_needed_fill_value(labels: ArrayConventions, stored: StoredArray) -> ArrayConventions:
    """Format 2 drops a fill value that masked nothing. Keep it where that would do more harm than good."""
    fill_value = stored.array.fill_value
    if labels.zarr_format == 3 or labels.fill_value is not None or fill_value is None:
        return labels
    if not stored.path and stored.variable is None:  # xarray opens no lone array
        return replace(labels, fill_value=fill_value)
    if fill_value and stored.object_count and find_stored_boxes(stored) is not None:
        warning = f"xarray will mask its fill value, {fill_value!s}, as it is too sparse to do without"
        return replace(labels, fill_value=fill_value, warnings=(warning,))
    return labels
