"""Access to the private and version-dependent parts of zarr's arrays, array metadata and stores.

A *rectilinear* chunk grid, which only newer versions of zarr have, is a grid whose chunks differ in shape.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any, Literal, SupportsIndex, TypeAlias, TypeVar

import zarr.storage
from zarr.abc.buffer import Buffer
from zarr.abc.codec import Codec as ZarrCodec
from zarr.abc.store import ByteRequest, Store
from zarr.codecs._v2 import V2Codec
from zarr.core.array_spec import ArrayConfig
from zarr.core.chunk_key_encodings import DefaultChunkKeyEncoding, V2ChunkKeyEncoding
from zarr.core.common import parse_shapelike
from zarr.core.metadata import ArrayV2Metadata, ArrayV3Metadata
from zarr.core.sync import sync
from zarr.storage import MemoryStore, WrapperStore, ZipStore
from zarr.storage._utils import _normalize_byte_range_index

from codecjar._backports import ceil_div
from codecjar._zarr_compat.requirements import ZARR_REPAIRS_METADATA
from codecjar.spec import Shape

ZarrArray: TypeAlias = zarr.Array[Any]
ZarrAsyncArray: TypeAlias = zarr.AsyncArray[Any]
ZarrMetadata: TypeAlias = ArrayV2Metadata | ArrayV3Metadata
ZarrFormat: TypeAlias = Literal[2, 3]

T = TypeVar("T")
StoreT = TypeVar("StoreT", bound=Store)
MemoryStoreT = TypeVar("MemoryStoreT", bound=MemoryStore)


def slice_byte_range(whole: Buffer | None, byte_range: ByteRequest | None) -> Buffer | None:
    """Answer a store's range request from the whole stored object, which is `None` if the key is missing."""
    if whole is None or byte_range is None:
        return whole
    start, stop = _normalize_byte_range_index(whole, byte_range)
    return whole[max(start, 0) : stop]


def is_url_pipeline(store: object) -> bool:
    """Say whether a `store` argument is a `URLPipeline`, a class that only newer versions of zarr have."""
    return isinstance(store, getattr(zarr.storage, "URLPipeline", ()))


def resolve_format(store: Any, zarr_format: ZarrFormat | None) -> ZarrFormat | None:
    """Return the zarr format that the caller asks for, or that `store` names if it is a `URLPipeline`."""
    if not is_url_pipeline(store):
        return zarr_format
    from zarr.storage._common import resolve_zarr_format

    return resolve_zarr_format(store, zarr_format)


def regular_chunk_shape(chunk_grid: object) -> Shape | None:
    """Return the shape of every chunk of a regular grid, or `None` for a rectilinear grid."""
    shape: Shape | None = getattr(chunk_grid, "chunk_shape", None)
    return shape


def stored_chunk_shape(metadata: ZarrMetadata) -> Shape | None:
    """Return the shape of each stored object (shard or chunk), or `None` for a rectilinear grid."""
    return tuple(metadata.chunks) if metadata.zarr_format == 2 else regular_chunk_shape(metadata.chunk_grid)


def stored_codecs(metadata: ZarrMetadata) -> tuple[ZarrCodec, ...]:
    """Return an array's codecs as zarr passes them to a pipeline. In format 2 that is a single `V2Codec`."""
    if metadata.zarr_format == 2:
        return (V2Codec(filters=metadata.filters, compressor=metadata.compressor),)
    return tuple(metadata.codecs)


def needs_metadata_repair(metadata: ZarrMetadata) -> bool:
    """Say whether zarr read faulty metadata, which it wants to correct in the store before any write."""
    return ZARR_REPAIRS_METADATA and metadata._stored_document is not None


def fills_missing_chunks(config: ArrayConfig) -> bool:
    """Say whether a chunk that is not stored reads as the fill value. Newer zarr can raise instead."""
    return bool(getattr(config, "read_missing_chunks", True))


def get_store_dict(store: MemoryStore) -> Any:
    """Return the mapping in which a `MemoryStore` keeps its data."""
    return store._store_dict


def copy_with_store_dict(store: MemoryStoreT, mapping: object) -> MemoryStoreT:
    """Return a copy of a `MemoryStore` whose data is `mapping`, which may be a proxy for pickling."""
    copied = copy.copy(store)
    copied._store_dict = mapping  # type: ignore[assignment]
    return copied


def is_open(store: Store) -> bool:
    return bool(store._is_open)


async def ensure_open(store: Store) -> None:
    await store._ensure_open()


def check_writable(store: Store) -> None:
    """Raise zarr's own error if the store is read-only."""
    store._check_writable()


def make_chunk_key_encoder(metadata: ZarrMetadata, prefix: str) -> Callable[[tuple[int, ...]], str]:
    """Return a function that maps a position in the chunk grid to its store key, which begins with `prefix`.

    For zarr's built-in key encodings the function fills in a template such as `"c/%d/%d"`, which gives the
    same keys as `encode_chunk_key` and is faster.
    """
    encoding = getattr(metadata, "chunk_key_encoding", None)  # Format 2 has none.
    ndim = len(metadata.shape)
    if ndim and (encoding is None or type(encoding) in (DefaultChunkKeyEncoding, V2ChunkKeyEncoding)):
        first_key = metadata.encode_chunk_key((0,) * ndim)
        template = prefix.replace("%", "%%") + first_key.replace("0", "%d")
        return template.__mod__
    return lambda coordinates: prefix + metadata.encode_chunk_key(coordinates)


def grid_shape(array: ZarrAsyncArray) -> Shape:
    """Return how many stored objects (shards or chunks) the array has room for along each axis."""
    chunk_shape = stored_chunk_shape(array.metadata)
    if chunk_shape is None:
        return tuple(array._chunk_grid.grid_shape)
    return tuple(
        ceil_div(length, max(chunk_length, 1))
        for length, chunk_length in zip(array.shape, chunk_shape, strict=True)
    )


def chunk_shape_at(array: ZarrAsyncArray, coordinates: tuple[int, ...]) -> Shape:
    """Return the shape of the stored object at a position in the chunk grid, which may be rectilinear."""
    chunk_shape = stored_chunk_shape(array.metadata)
    if chunk_shape is not None:
        return chunk_shape
    return tuple(array._chunk_grid[coordinates].codec_shape)  # type: ignore[union-attr]


def set_shape_in_memory(array: ZarrAsyncArray, shape: Shape) -> None:
    """Change the shape of an array object, without writing anything to its store."""
    metadata = array.metadata.update_shape(shape)
    # zarr's metadata is frozen. Keep the very same dict of attributes, because a group may share it.
    object.__setattr__(metadata, "attributes", array.metadata.attributes)
    state = {"metadata": metadata}
    if "_chunk_grid" in vars(array):  # Newer zarr derives this object from the shape.
        state["_chunk_grid"] = type(array._chunk_grid).from_metadata(metadata)
    # The array is frozen too. A single update keeps other threads from seeing one field without the other.
    vars(array).update(state)


def as_shape(shape: SupportsIndex | Iterable[SupportsIndex]) -> Shape:
    """Parse a shape argument as zarr does, with zarr's errors, into a tuple of Python integers."""
    return tuple(map(int, parse_shapelike(shape)))  # type: ignore[arg-type]


def wrapped_store(wrapper: WrapperStore[StoreT]) -> StoreT:
    """Return the store directly inside a `WrapperStore`."""
    return wrapper._store


def unwrap_store(store: T) -> T | Store:
    """Return the store inside any number of nested `WrapperStore`s. Any other object comes back as it is."""
    while isinstance(store, WrapperStore):
        store = wrapped_store(store)
    return store


def zip_member_sizes(store: ZipStore) -> dict[str, int]:
    """Return the number of bytes that each member of a zip store takes up in the file, by key."""
    sync(store._ensure_open())
    return {item.filename: item.compress_size for item in store._zf.infolist() if not item.is_dir()}
