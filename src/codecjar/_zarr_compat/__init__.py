"""The only importer of zarr's private modules, and the home of every difference between its versions."""

from zarr.codecs._v2 import V2Codec
from zarr.core.array_spec import ArraySpec as ZarrSpec
from zarr.core.buffer import Buffer, NDBuffer
from zarr.core.codec_pipeline import BatchedCodecPipeline
from zarr.core.indexing import check_fields
from zarr.core.sync import sync
from zarr.storage._common import make_store_path

from codecjar._zarr_compat.arrays import (
    chunk_shape_at,
    fills_missing_chunks,
    grid_shape,
    is_open,
    memory_of,
    needs_repair,
    regular_chunk_shape,
    stored_chunk_shape,
    stored_codecs,
    unwrapped,
)
from codecjar._zarr_compat.codecs import (
    PICKLE_REFUSALS,
    enum_text,
    evolve_sees_filters,
    shard_write_order,
    unset_blosc_options,
    with_inner_codecs,
    zarr_codec_paths,
)
from codecjar._zarr_compat.documents import array_document, array_metadata, group_from, known_config
from codecjar._zarr_compat.notices import ignoring, quiet_data_types, quiet_wrappers
from codecjar._zarr_compat.specs import (
    annotate_spec,
    check_not_transposed,
    chunk_spec,
    from_buffer,
    from_zarr_spec,
    in_main_memory,
    stream_bound,
    stream_spec,
    to_buffer,
    to_nd_buffer,
    to_zarr_spec,
)

__all__ = [
    "PICKLE_REFUSALS",
    "BatchedCodecPipeline",
    "Buffer",
    "NDBuffer",
    "V2Codec",
    "ZarrSpec",
    "annotate_spec",
    "array_document",
    "array_metadata",
    "check_fields",
    "check_not_transposed",
    "chunk_shape_at",
    "chunk_spec",
    "enum_text",
    "evolve_sees_filters",
    "fills_missing_chunks",
    "from_buffer",
    "from_zarr_spec",
    "grid_shape",
    "group_from",
    "ignoring",
    "in_main_memory",
    "is_open",
    "known_config",
    "make_store_path",
    "memory_of",
    "needs_repair",
    "quiet_data_types",
    "quiet_wrappers",
    "regular_chunk_shape",
    "shard_write_order",
    "stored_chunk_shape",
    "stored_codecs",
    "stream_bound",
    "stream_spec",
    "sync",
    "to_buffer",
    "to_nd_buffer",
    "to_zarr_spec",
    "unset_blosc_options",
    "unwrapped",
    "with_inner_codecs",
    "zarr_codec_paths",
]
