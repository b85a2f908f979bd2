"""`info`: what a store holds, from its metadata and its listing."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from codecjar._backports import batched
from codecjar._threads import run_in_parallel
from codecjar.errors import CodecError, CorruptDataError
from codecjar.metadata.documents import codec_names
from codecjar.sources.open_source import get_source_storage, open_source
from codecjar.stores.location import StoreLocation
from codecjar.tools.dataset.array import StoredArray
from codecjar.tools.dataset.cf import get_dimension_names
from codecjar.tools.dataset.hierarchy import METADATA_KEYS, Node, walk
from codecjar.tools.dataset.listing import measure_stored_objects
from codecjar.tools.formatting import common_readers, describe_codecs
from codecjar.tools.results import Progress

_ARRAYS_AT_ONCE = 16


@dataclass(frozen=True)
class ArrayInfo:
    """One array. What cannot be known of it is `None`.

    Attributes:
        shape: Its shape.
        dtype: Its dtype.
        dimensions: The names of its axes.
        chunks: The shape of a chunk, on a regular grid.
        shards: The shape of a shard, if it has those.
        codecs: Its codecs, as text.
        nbytes: Its size in memory.
        stored_bytes: The size of its stored chunks, without the metadata.
        stored_chunks: How many chunks, or shards, are stored.
        expected_chunks: How many it has room for.
        checksum: Decoding reveals any change to its bytes.
        readers: Who can read it without codecjar.
        problem: Why it cannot be read, if it cannot.
        is_damaged: That is because its metadata is wrong.
    """

    __module__ = "codecjar"

    shape: tuple[int, ...] | None = None
    dtype: np.dtype | None = None
    dimensions: tuple[str | None, ...] | None = None
    chunks: tuple[int, ...] | None = None
    shards: tuple[int, ...] | None = None
    codecs: tuple[str, ...] = ()
    nbytes: int | None = None
    stored_bytes: int | None = None
    stored_chunks: int | None = None
    expected_chunks: int | None = None
    checksum: bool | None = None
    readers: str | None = None
    problem: str | None = None
    is_damaged: bool = False

    @property
    def ratio(self) -> float | None:
        """The size in memory divided by the stored size. `None` if nothing is stored."""
        return self.nbytes / self.stored_bytes if self.nbytes is not None and self.stored_bytes else None


def info(
    source: Any, *, progress: Progress | None = None, storage_options: Mapping[str, Any] | None = None
) -> dict[str, ArrayInfo]:
    """Describe every array, by its path. It decodes nothing, and lists those too that cannot be read.

    Args:
        source: A zarr array, group or store, a path or URL of one, an xarray object, an array of another
            library, or a NetCDF, HDF5, TIFF or `.npy` file. A lone array has the path `""`.
        progress: Called now and then with `""`, the arrays done, and their total.
        storage_options: For a URL, as in zarr.

    Raises:
        ConfigError: There is no array or group there.
    """
    with open_source(source, storage_options=storage_options) as place:
        nodes = [
            node for node in walk(place) if node.is_array or (node.problem and not node.is_consolidated_only)
        ]
        found: dict[str, ArrayInfo] = {}
        for window in batched(nodes, _ARRAYS_AT_ONCE):
            run_in_parallel(lambda node: found.update({node.path: _info_of(place, node)}), window)
            if progress:
                progress("", len(found), len(nodes))
    return {node.path: found[node.path] for node in nodes}


def _info_of(place: StoreLocation, node: Node) -> ArrayInfo:
    if node.problem:
        return ArrayInfo(problem=node.problem, is_damaged=True)
    try:
        stored = StoredArray(place, node)
        layout = stored.layout() if stored.object_count else None
    except CodecError as error:
        return replace(_unreadable(place, node, str(error)), is_damaged=isinstance(error, CorruptDataError))
    array = stored.array
    stored_chunks, stored_bytes = measure_stored_objects(stored)
    found = ArrayInfo(
        shape=array.shape,
        dtype=array.dtype,
        dimensions=tuple(get_dimension_names(node)) or None,
        chunks=array.chunks if stored.object_shape is not None else None,
        shards=array.shards if stored.object_shape is not None else None,
        nbytes=math.prod(array.shape) * array.dtype.itemsize,
        stored_bytes=stored_bytes,
        stored_chunks=stored_chunks,
        expected_chunks=stored.object_count,
    )
    if (storage := get_source_storage(place, node.path)) is not None:
        return replace(found, codecs=storage.codecs, checksum=storage.checksum, readers=storage.reader)
    checksum = None if layout is None else layout.object_chain.plan.finds_damage
    readers = common_readers(stored.codecs, node.document["zarr_format"])
    return replace(found, codecs=describe_codecs(stored.codecs), checksum=checksum, readers=readers)


def _unreadable(place: StoreLocation, node: Node, problem: str) -> ArrayInfo:
    """Return what the plain metadata and the listing show."""
    found = ArrayInfo(problem=problem)
    with suppress(TypeError, KeyError, AttributeError, ValueError):
        found = replace(found, shape=tuple(map(int, node.document["shape"])))
        found = replace(found, codecs=tuple(map(str, codec_names(node.document))))
    if place.can_list and get_source_storage(place, node.path) is None:
        sizes = (size for name, size in place.list_sizes(node.path) if name not in METADATA_KEYS)
        found = replace(found, stored_bytes=sum(sizes))
    return found
