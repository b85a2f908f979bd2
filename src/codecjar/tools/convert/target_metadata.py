"""Builds the metadata that `convert` will write, in memory and before the target is touched.

An array that does not change keeps its metadata files byte for byte. Every other array, and every group,
is created anew in a memory store, so that the usual checks on a new array apply to it.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import zarr
from zarr.abc.codec import BytesBytesCodec

from codecjar import _zarr_compat as compat
from codecjar.codecs.checksums.crc32c import CRC32C
from codecjar.codecs.compressors.blosc import Blosc
from codecjar.codecs.compressors.zstd import Zstd
from codecjar.codecs.serializers.round import Round
from codecjar.core import missing_values
from codecjar.core.coerce import CodecLike, as_codec_list
from codecjar.core.missing_values import MissingValues
from codecjar.errors import ConfigError
from codecjar.handles.async_group import consolidate_metadata
from codecjar.handles.open_and_create import create_array
from codecjar.metadata import codec_arguments
from codecjar.metadata.array_metadata import ARRAY_METADATA_KEYS
from codecjar.metadata.documents import normalise_for_zarr
from codecjar.metadata.labels import ArrayConventions
from codecjar.metadata.rounding import find_rounding
from codecjar.metadata.third_party import can_store, has_third_party_codec, translate_codec
from codecjar.sources.attributes import attributes_to_strict_json, is_strict_json
from codecjar.sources.open_source import get_source_storage
from codecjar.sources.variables import SourceStorage, SourceWarning
from codecjar.sources.virtual_store import VirtualStore
from codecjar.spec import ArraySpec, widened_dtype
from codecjar.stores.location import StoreLocation, join
from codecjar.tools.convert.chunking import (
    AxisLengths,
    ShardsRequest,
    resolve_chunks_and_shards,
)
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import get_attributes, get_dimension_names, short_dimension_names
from codecjar.tools.dataset.hierarchy import Node, walk
from codecjar.tools.dataset.listing import find_stored_boxes
from codecjar.tools.dataset.ome import PYRAMID_LEVEL_KEY
from codecjar.tools.dataset.per_array import ArraySetting
from codecjar.tools.dataset.recorded_error import with_recorded_error
from codecjar.tools.suggest.search import Suggestion
from codecjar.validation.applicable import select_applicable_codecs

MetadataFiles: TypeAlias = dict[str, compat.Buffer]
"""Metadata documents by key. zarr accepts such a dictionary as a memory store."""


@dataclass(frozen=True)
class RequestedChanges:
    """How the target is to differ from the source. An array that a mapping lacks keeps what it has.

    Attributes:
        zarr_format: The target's format.
        codecs: The new codecs, by path.
        chunks: The new chunks, by path.
        shards: The new shards, by path.
        may_consolidate: The target may get consolidated metadata.
        needs_default_keys: The target accepts only format 3's default chunk keys, such as `c/0/0`.
        recorded_errors: The error bounds to record, by path. `None` removes an array's record.
    """

    zarr_format: int
    codecs: dict[str, ArraySetting]
    chunks: dict[str, AxisLengths]
    shards: dict[str, ShardsRequest]
    may_consolidate: bool
    needs_default_keys: bool
    recorded_errors: dict[str, float | None] = field(default_factory=dict)


class TargetMetadata(NamedTuple):
    """The planned metadata of a conversion's target.

    Attributes:
        files: The documents, by key.
        arrays: The arrays that these documents describe, by path, ready to encode chunks.
        notes: Warnings about values that the metadata cannot keep as they were.
    """

    files: MetadataFiles
    arrays: dict[str, StoredArray]
    notes: list[SourceWarning]


def plan_target_metadata(
    source: StoreLocation,
    nodes: list[Node],
    arrays: dict[str, StoredArray],
    changes: RequestedChanges,
    lossless_paths: set[str],
) -> TargetMetadata:
    """Return all of the target's metadata.

    Args:
        source: The source of the conversion.
        nodes: The arrays and groups to convert, with the root first.
        arrays: The arrays among `nodes`, by path.
        changes: How the target is to differ from the source.
        lossless_paths: The arrays that get a lossy codec only if the caller named them by their exact path.
    """
    metadata: MetadataFiles = {}
    notes: list[SourceWarning] = []
    roundings: dict[str, Round | None] = {}
    root = nodes[0]
    for_xarray = not root.is_array and _is_xarray_dataset(source, arrays)
    for node in nodes:
        files: MetadataFiles = {}
        warnings: list[str] = []
        if not node.is_array:
            attributes, warnings = attributes_to_strict_json(get_attributes(node))
            zarr.create_group(files, zarr_format=changes.zarr_format, attributes=attributes)  # type: ignore[arg-type]
        elif _can_keep_metadata(arrays[node.path], changes):
            files = _read_metadata_files(source, node.path, changes.zarr_format)
        else:
            is_lossless = node.path in lossless_paths
            try:
                warnings, roundings[node.path] = _create_array_metadata(
                    files, arrays[node.path], changes, for_xarray=for_xarray, is_lossless=is_lossless
                )
            except (ValueError, TypeError, NotImplementedError) as error:
                raise ConfigError(f"cannot convert {node.path or 'the array'}: {error}") from error
        notes += [SourceWarning(node.path, text) for text in warnings]
        metadata.update({join(node.path, name): data for name, data in files.items()})
    if changes.may_consolidate and not root.is_array and _should_consolidate(source, root):
        with compat.ignore_warnings(zarr.errors.ZarrUserWarning), compat.ignore_unstable_dtype_warning():
            compat.sync(consolidate_metadata(metadata))
    return TargetMetadata(metadata, _open_planned_arrays(metadata, arrays, roundings), notes)


def _open_planned_arrays(
    metadata: MetadataFiles, sources: dict[str, StoredArray], roundings: dict[str, Round | None]
) -> dict[str, StoredArray]:
    location = StoreLocation(metadata, writable=False)
    arrays = {}
    for node in walk(location):
        if node.is_array:
            # No attribute declares netCDF's default fill value, so the array inherits it from its source.
            implied = MissingValues(default_fill=sources[node.path].missing_values.default_fill)
            arrays[node.path] = StoredArray(
                location, node, writing=True, also_missing=implied, rounding=roundings.get(node.path)
            )
    return arrays


def _is_xarray_dataset(source: StoreLocation, arrays: dict[str, StoredArray]) -> bool:
    """Return whether the source is not zarr, or has an array with named dimensions that is not OME-Zarr."""
    return isinstance(source.store, VirtualStore) or any(
        get_dimension_names(array.node) and PYRAMID_LEVEL_KEY not in array.document
        for array in arrays.values()
    )


def _should_consolidate(source: StoreLocation, root: Node) -> bool:
    """Return whether the source has consolidated metadata, or is not zarr. xarray warns if there is none."""
    return (
        isinstance(source.store, VirtualStore)
        or bool(root.document.get("consolidated_metadata"))
        or source.get([".zmetadata"])[0] is not None
    )


def _can_keep_metadata(array: StoredArray, changes: RequestedChanges) -> bool:
    """Return whether the array's metadata files can be copied byte for byte."""
    document = array.document
    return (
        not any(array.path in requests for requests in (changes.codecs, changes.chunks, changes.shards))
        and get_source_storage(array.location, array.path) is None
        and (not changes.needs_default_keys or _has_default_keys(array))
        # If the codecs have to be normalised, zarr could not open an unchanged copy.
        and normalise_for_zarr(document).get("codecs") == document.get("codecs")
        and changes.zarr_format == document["zarr_format"]
        and is_strict_json(document)
        and array.resolve_ambiguous_metadata() is array.array
    )


def _has_default_keys(array: StoredArray) -> bool:
    ndim = len(array.grid)
    return array.key((0,) * ndim) == join(array.path, "c", *["0"] * ndim)


def _read_metadata_files(source: StoreLocation, path: str, zarr_format: int) -> MetadataFiles:
    names = ARRAY_METADATA_KEYS[zarr_format]
    contents = source.get([join(path, name) for name in names])
    return {
        name: compat.to_buffer(bytes(data))
        for name, data in zip(names, contents, strict=True)
        if data is not None
    }


def _create_array_metadata(
    files: MetadataFiles,
    stored: StoredArray,
    changes: RequestedChanges,
    *,
    for_xarray: bool,
    is_lossless: bool,
) -> tuple[list[str], Round | None]:
    """Create one array's new metadata in `files`. Return warnings about its attributes, and its `Round`."""
    source = stored.resolve_ambiguous_metadata()
    path, zarr_format = stored.path, changes.zarr_format
    chunking = resolve_chunks_and_shards(
        source, changes.chunks.get(path), changes.shards.get(path), zarr_format
    )
    convention_options, warnings = _translate_conventions(stored, zarr_format, for_xarray=for_xarray)
    options: dict[str, Any] = {
        "shape": source.shape,
        "dtype": compat.as_ml_type(source.dtype, zarr_format) or source.metadata.dtype,
        "zarr_format": zarr_format,
        **chunking,
        **convention_options,
    }
    if path in changes.recorded_errors:
        options["attributes"] = with_recorded_error(options["attributes"], changes.recorded_errors[path])
    is_same_format = zarr_format == source.metadata.zarr_format
    if is_same_format and zarr_format == 2:
        options["order"] = source.order
        options["chunk_key_encoding"] = {"name": "v2", "separator": source.metadata.dimension_separator}
    elif is_same_format and not changes.needs_default_keys:
        options["chunk_key_encoding"] = source.metadata.chunk_key_encoding

    with compat.ignore_unstable_dtype_warning(), compat.ignore_numcodecs_warning():
        storage = get_source_storage(stored.location, path)
        setting = changes.codecs.get(path)
        if setting is None and storage is None:  # The source is zarr, and the array keeps its codecs.
            options |= codec_arguments.translate_for_copy(source, zarr_format, chunking["chunks"])
            zarr.create_array(files, **options)
            return warnings, None
        requested = _default_codecs(source.dtype, storage) if setting is None else setting.value
        if isinstance(requested, Suggestion):
            requested = requested.pipeline
        codecs = [translate_codec(codec, zarr_format) for codec in as_codec_list(requested)]
        if setting is not None and not setting.is_exact_path:
            spec = ArraySpec(chunking["chunks"], np.dtype("T") if source.dtype.hasobject else source.dtype)
            codecs = _select_suitable_codecs(codecs, spec, zarr_format, is_lossless=is_lossless)
        create_array(files, codecs=codecs, **options)
    return warnings, find_rounding(codecs)


def _default_codecs(dtype: np.dtype, storage: SourceStorage | None) -> list[CodecLike]:
    """Return lossless codecs for an array that is not simply copied from zarr.

    The sources of an archive keep their compressors if they are zarr. Otherwise any zarr library reads the
    codecs.
    """
    if storage and storage.compressors is not None:
        return list(storage.compressors)
    compressor = Blosc("zstd") if widened_dtype(dtype).kind in "iufcmM" and dtype.itemsize > 1 else Zstd()
    if storage and "fletcher32" in storage.codecs:  # The source has a checksum, so the target gets one too.
        return [compressor, CRC32C()]
    return [compressor]


def _select_suitable_codecs(
    codecs: list[CodecLike], spec: ArraySpec, zarr_format: int, *, is_lossless: bool
) -> list[CodecLike]:
    """From a list of codecs that was given for many arrays, return the codecs that suit one array."""
    if all(isinstance(codec, BytesBytesCodec) or not has_third_party_codec([codec]) for codec in codecs):
        return select_applicable_codecs(codecs, spec, exact=is_lossless)
    # A third-party filter or serializer does not say what it accepts or whether it is lossy. So the list is
    # either used whole, or used without any of its third-party codecs.
    if not is_lossless and can_store(codecs, spec, zarr_format):
        return codecs
    known_codecs = [codec for codec in codecs if not has_third_party_codec([codec])]
    return select_applicable_codecs(known_codecs, spec, exact=is_lossless) or [Zstd()]


def _translate_conventions(
    stored: StoredArray, zarr_format: int, *, for_xarray: bool
) -> tuple[dict[str, object], list[str]]:
    """Express an array's attributes, dimension names and fill value in the target's format.

    Returns:
        The corresponding arguments of `create_array`, and warnings about whatever had to change.
    """
    source, source_format = stored.array, stored.document["zarr_format"]
    attributes, warnings = missing_values.drop_nan_missing_value(get_attributes(stored.node))
    conventions = ArrayConventions(source_format, source.dtype, source.fill_value, attributes)
    names = short_dimension_names(stored.node)
    options: dict[str, object] = {}
    if zarr_format == source_format == 3:
        conventions = replace(conventions, dimension_names=stored.document.get("dimension_names") or None)
        if stored.variable is not None or not is_strict_json(attributes.get(missing_values.FILL_VALUE)):
            conventions = conventions.normalise_missing_values()
    elif zarr_format != source_format and PYRAMID_LEVEL_KEY in stored.document:
        conventions = conventions.translate_for_ome_zarr(zarr_format, names)
        if zarr_format == 2:  # OME-Zarr 0.4 stores its chunks in nested folders.
            options["chunk_key_encoding"] = {"name": "v2", "separator": "/"}
    elif (
        zarr_format != source_format
        and len(names) == source.ndim
        and (names or for_xarray or conventions.has_dimensions_attribute)
    ):
        conventions = _restore_needed_fill_value(conventions.translate_for_xarray(zarr_format, names), stored)
    strict_attributes, json_warnings = attributes_to_strict_json(conventions.attributes)
    options |= {
        "attributes": strict_attributes,
        "fill_value": conventions.fill_value,
        "dimension_names": conventions.dimension_names,
    }
    return options, [*warnings, *conventions.warnings, *json_warnings]


def _restore_needed_fill_value(conventions: ArrayConventions, stored: StoredArray) -> ArrayConventions:
    """Put back a fill value that the translation to format 2 dropped, where dropping it does more harm.

    In format 2, xarray masks the elements that equal the fill value. So the translation drops a fill value
    that did not mean missing data in the source. The price is that every chunk must then be stored.
    """
    fill_value = stored.array.fill_value
    if conventions.zarr_format == 3 or conventions.fill_value is not None or fill_value is None:
        return conventions
    if not stored.path and stored.variable is None:  # xarray cannot open an array that is in no group.
        return replace(conventions, fill_value=fill_value)
    if fill_value and stored.object_count and find_stored_boxes(stored) is not None:
        warning = f"xarray will mask its fill value, {fill_value!s}, as it is too sparse to do without"
        return replace(conventions, fill_value=fill_value, warnings=(warning,))
    return conventions
