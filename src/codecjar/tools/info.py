"""`info`: describes the arrays in a store, from their metadata and a listing of the keys."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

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
from codecjar.tools.dataset.recorded_error import get_recorded_error
from codecjar.tools.formatting import array_readers, describe_codecs
from codecjar.tools.results import Progress

_ARRAYS_PER_BATCH = 16
"""This many arrays are described in parallel between two reports of progress."""


@dataclass(frozen=True)
class ArrayInfo:
    """What `info` found out about one array. An attribute is `None` if it cannot be known.

    Attributes:
        shape: The array's shape.
        dtype: The array's dtype.
        dimensions: The names of the axes.
        chunks: The shape of a chunk, if the chunk grid is regular.
        shards: The shape of a shard, if the array is sharded.
        codecs: The codecs, as text.
        nbytes: The size of the array in memory.
        stored_bytes: The size of the stored chunks, without the metadata.
        stored_chunks: The number of chunks, or shards, that are stored.
        expected_chunks: The number of chunks, or shards, that a fully written array has.
        checksum: Whether decoding detects any change to the stored bytes.
        readers: The software that can read the array without codecjar.
        problem: Why the array cannot be read, or `None` if it can be.
        is_damaged: Whether the problem is invalid metadata, and not, for example, a missing codec.
        max_error: The error bound that `convert` recorded when it stored the array, in physical units.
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
    max_error: float | None = None

    @property
    def ratio(self) -> float | None:
        """The size in memory divided by the stored size. `None` if nothing is stored."""
        return self.nbytes / self.stored_bytes if self.nbytes is not None and self.stored_bytes else None


def info(
    source: object, *, progress: Progress | None = None, storage_options: Mapping[str, object] | None = None
) -> dict[str, ArrayInfo]:
    """Describe every array in a store or a file, without decoding any chunk.

    Args:
        source: A zarr array, group or store, or its path or URL; an xarray object; an array of another
            library; or a NetCDF, HDF5, TIFF or `.npy` file.
        progress: Called now and then with `""`, the number of arrays done, and their total number.
        storage_options: Options for fsspec, if `source` is a URL.

    Returns:
        An `ArrayInfo` for each array, by its path. If `source` is a single array, its path is `""`. Arrays
        that cannot be read are included, with the reason in `problem`.

    Raises:
        ConfigError: `source` holds no array or group.
        FileNotFoundError: `source` is a path that does not exist.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> group = cj.open_group("described.zarr", mode="w")
        >>> _ = group.create_array("counts", data=np.arange(100), chunks=(25,), codecs=[cj.Zstd()])
        >>> counts = cj.info("described.zarr")["counts"]
        >>> counts.shape, counts.stored_chunks
        ((100,), 4)
    """
    with open_source(source, storage_options=storage_options) as location:
        # A node with damaged metadata may have been an array, so it is listed too.
        nodes = [
            node
            for node in walk(location)
            if node.is_array or (node.problem and not node.is_consolidated_only)
        ]
        by_path: dict[str, ArrayInfo] = {}

        def describe(node: Node) -> None:
            by_path[node.path] = replace(_describe_array(location, node), max_error=get_recorded_error(node))

        for batch in batched(nodes, _ARRAYS_PER_BATCH):
            run_in_parallel(describe, batch)
            if progress:
                progress("", len(by_path), len(nodes))
    return {node.path: by_path[node.path] for node in nodes}  # in the order of the walk, not of completion


def _describe_array(location: StoreLocation, node: Node) -> ArrayInfo:
    if node.problem:
        return ArrayInfo(problem=node.problem, is_damaged=True)
    try:
        stored = StoredArray(location, node)
        layout = stored.layout() if stored.object_count else None
    except CodecError as error:
        result = _describe_unreadable_array(location, node, str(error))
        return replace(result, is_damaged=isinstance(error, CorruptDataError))
    array = stored.array
    stored_chunks, stored_bytes = measure_stored_objects(stored)
    has_regular_grid = stored.object_shape is not None
    result = ArrayInfo(
        shape=array.shape,
        dtype=array.dtype,
        dimensions=tuple(get_dimension_names(node)) or None,
        chunks=array.chunks if has_regular_grid else None,
        shards=array.shards if has_regular_grid else None,
        nbytes=math.prod(array.shape) * array.dtype.itemsize,
        stored_bytes=stored_bytes,
        stored_chunks=stored_chunks,
        expected_chunks=stored.object_count,
    )
    if (storage := get_source_storage(location, node.path)) is not None:  # the source is not zarr
        return replace(result, codecs=storage.codecs, checksum=storage.checksum, readers=storage.reader)
    checksum = None if layout is None else layout.object_chain.plan.finds_damage
    readers = array_readers(stored.codecs, array.dtype, node.document["zarr_format"])
    return replace(result, codecs=describe_codecs(stored.codecs), checksum=checksum, readers=readers)


def _describe_unreadable_array(location: StoreLocation, node: Node, problem: str) -> ArrayInfo:
    """Return as much as the raw metadata document and a listing of the store reveal."""
    result = ArrayInfo(problem=problem)
    with suppress(TypeError, KeyError, AttributeError, ValueError):
        # In two steps, so that the shape is kept even if the codecs are malformed.
        result = replace(result, shape=tuple(map(int, node.document["shape"])))
        result = replace(result, codecs=tuple(map(str, codec_names(node.document))))
    if location.can_list and get_source_storage(location, node.path) is None:
        sizes = (size for name, size in location.list_sizes(node.path) if name not in METADATA_KEYS)
        result = replace(result, stored_bytes=sum(sizes))
    return result
