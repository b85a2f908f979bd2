"""Describes a zarr array or group as the readers of other formats do, so that an archive can mix them."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from zarr.abc.codec import BytesBytesCodec

from codecjar.core.codec import Codec
from codecjar.core.registry import is_built_in
from codecjar.errors import ConfigError, CorruptDataError, MissingDependencyError
from codecjar.metadata.labels import ArrayConventions
from codecjar.sources.variables import (
    Region,
    SourceContents,
    SourceStorage,
    SourceVariable,
    UnreadableVariable,
)
from codecjar.spec import Array
from codecjar.stores.location import StoreLocation
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import get_attributes, short_dimension_names
from codecjar.tools.dataset.hierarchy import Node


def read_zarr(location: StoreLocation, nodes: Sequence[Node]) -> SourceContents:
    """Describe the arrays and groups of a store, with their attributes in the forms of format 3.

    Raises:
        CorruptDataError: A node's metadata is damaged.
    """
    contents = SourceContents()
    for node in nodes:
        if node.is_consolidated_only:
            continue
        if node.problem:
            raise CorruptDataError(f"{node.key!r}: {node.problem}")
        if not node.is_array:
            contents.groups[node.path] = get_attributes(node)
            continue
        try:
            contents.variables[node.path] = _describe_array(StoredArray(location, node))
        except (ConfigError, MissingDependencyError) as error:
            needs_library = isinstance(error, MissingDependencyError)
            contents.variables[node.path] = UnreadableVariable(str(error), needs_library=needs_library)
    return contents


def _describe_array(stored: StoredArray) -> SourceVariable:
    array = stored.array
    names = short_dimension_names(stored.node)
    has_names = len(names) == array.ndim and (bool(names) or bool(stored.path))
    attributes = get_attributes(stored.node)
    if stored.document["zarr_format"] == 2 and has_names:
        conventions = ArrayConventions(2, array.dtype, array.fill_value, attributes)
        attributes = conventions.translate_for_xarray(3, names).attributes
    compressors = tuple(
        codec
        for codec in stored.codecs
        if isinstance(codec, BytesBytesCodec) and isinstance(codec, Codec) and is_built_in(type(codec))
    )
    return SourceVariable(
        shape=array.shape,
        dtype=array.dtype,
        read=partial(_read_region, stored),
        storage=SourceStorage("zarr", compressors=compressors),
        chunks=None if stored.object_shape is None else array.chunks,
        attributes=attributes,
        dimensions=tuple(names) if has_names else None,
        fill_value=array.fill_value,
    )


def _read_region(stored: StoredArray, region: Region) -> Array:
    return np.asarray(stored.array[region], stored.array.dtype)
