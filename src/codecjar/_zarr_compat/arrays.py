"""The insides of zarr's arrays and stores."""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

import zarr.storage
from zarr.codecs._v2 import V2Codec
from zarr.core.chunk_key_encodings import DefaultChunkKeyEncoding, V2ChunkKeyEncoding
from zarr.core.common import parse_shapelike
from zarr.core.metadata import ArrayV2Metadata, ArrayV3Metadata
from zarr.core.sync import sync
from zarr.storage import WrapperStore
from zarr.storage._utils import _normalize_byte_range_index

from codecjar._zarr_compat.requirements import ZARR_REPAIRS_METADATA

ZarrArray: TypeAlias = zarr.Array[Any]
ZarrAsyncArray: TypeAlias = zarr.AsyncArray[Any]
ZarrMetadata: TypeAlias = ArrayV2Metadata | ArrayV3Metadata


def slice_byte_range(whole: Any, byte_range: Any) -> Any:
    """Answer a request for a range from all of a key's buffer, or with `None` if there is none."""
    if whole is None or byte_range is None:
        return whole
    start, stop = _normalize_byte_range_index(whole, byte_range)
    return whole[max(start, 0) : stop]


def is_url_pipeline(thing: Any) -> bool:
    return isinstance(thing, getattr(zarr.storage, "URLPipeline", ()))


def resolve_format(store: Any, zarr_format: Any) -> Any:
    """Return the format that the caller asks for, or that a URL pipeline of newer zarr's names."""
    if not is_url_pipeline(store):
        return zarr_format
    from zarr.storage._common import resolve_zarr_format

    return resolve_zarr_format(store, zarr_format)


def regular_chunk_shape(chunk_grid: Any) -> tuple[int, ...] | None:
    """Return the shape of every chunk, or `None` for a rectilinear grid."""
    shape: tuple[int, ...] | None = getattr(chunk_grid, "chunk_shape", None)
    return shape


def stored_chunk_shape(metadata: Any) -> tuple[int, ...] | None:
    """Return the shape of what one key holds: a shard or a chunk. `None` on a rectilinear grid."""
    return tuple(metadata.chunks) if metadata.zarr_format == 2 else regular_chunk_shape(metadata.chunk_grid)


def stored_codecs(metadata: Any) -> tuple[Any, ...]:
    if metadata.zarr_format == 2:
        return (V2Codec(filters=metadata.filters, compressor=metadata.compressor),)
    return tuple(metadata.codecs)


def needs_metadata_repair(metadata: Any) -> bool:
    """Say whether zarr read faulty metadata that it wants to correct in the store before any write."""
    return ZARR_REPAIRS_METADATA and metadata._stored_document is not None


def fills_missing_chunks(config: Any) -> bool:
    return bool(getattr(config, "read_missing_chunks", True))


def get_store_dict(store: Any) -> Any:
    """Return the mapping behind a `MemoryStore`."""
    return store._store_dict


def copy_with_store_dict(store: Any, mapping: object) -> Any:
    """Return a copy of a `MemoryStore` with another mapping behind it."""
    twin = copy.copy(store)
    twin._store_dict = mapping
    return twin


def is_open(store: Any) -> bool:
    return bool(store._is_open)


async def ensure_open(store: Any) -> None:
    await store._ensure_open()


def check_writable(store: Any) -> None:
    store._check_writable()


def make_chunk_key_encoder(metadata: Any, prefix: str) -> Callable[[tuple[int, ...]], str]:
    """Return the function from coordinates to a key. For zarr's own encodings it is a quicker equal."""
    encoding, ndim = getattr(metadata, "chunk_key_encoding", None), len(metadata.shape)
    if ndim and (encoding is None or type(encoding) in (DefaultChunkKeyEncoding, V2ChunkKeyEncoding)):
        template: str = prefix.replace("%", "%%") + metadata.encode_chunk_key((0,) * ndim).replace("0", "%d")
        return template.__mod__
    return lambda coordinates: prefix + metadata.encode_chunk_key(coordinates)


def grid_shape(array: Any) -> tuple[int, ...]:
    """Return how many keys an async array has along each axis."""
    edges = stored_chunk_shape(array.metadata)
    if edges is None:
        return tuple(array._chunk_grid.grid_shape)
    return tuple(-(-length // max(edge, 1)) for length, edge in zip(array.shape, edges, strict=True))


def chunk_shape_at(array: Any, coordinates: tuple[int, ...]) -> tuple[int, ...]:
    edges = stored_chunk_shape(array.metadata)
    return tuple(array._chunk_grid[coordinates].codec_shape) if edges is None else edges


def set_shape_in_memory(array: Any, shape: tuple[int, ...]) -> None:
    """Give an async array another shape, and store nothing."""
    state = {"metadata": array.metadata.update_shape(shape)}
    vars(state["metadata"])["attributes"] = array.metadata.attributes  # a group may hold the same dict
    if "_chunk_grid" in vars(array):
        state["_chunk_grid"] = type(array._chunk_grid).from_metadata(state["metadata"])
    vars(array).update(state)


def as_shape(given: Any) -> tuple[int, ...]:
    return tuple(map(int, parse_shapelike(given)))


def wrapped_store(wrapper: WrapperStore[Any]) -> Any:
    return wrapper._store


def unwrap_store(store: Any) -> Any:
    while isinstance(store, WrapperStore):
        store = wrapped_store(store)
    return store


def zip_member_sizes(store: Any) -> dict[str, int]:
    """Return the size of each member of a zip store, as it lies in the file."""
    sync(store._ensure_open())
    return {item.filename: item.compress_size for item in store._zf.infolist() if not item.is_dir()}
