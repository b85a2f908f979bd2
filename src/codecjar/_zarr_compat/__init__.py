"""The only importer of zarr's private modules, and the home of every difference between its versions."""

from codecjar._zarr_compat.requirements import check_private_attributes, unsupported_zarr

try:
    from zarr.abc.buffer import Buffer, NDBuffer
    from zarr.codecs._v2 import V2Codec
    from zarr.core.array import DEFAULT_FILL_VALUE
    from zarr.core.array_spec import ArraySpec as ZarrSpec
    from zarr.core.codec_pipeline import BatchedCodecPipeline
    from zarr.core.indexing import check_fields
    from zarr.core.sync import sync
    from zarr.storage._common import make_store_path

    from codecjar._zarr_compat.arrays import (
        as_shape,
        check_writable,
        chunk_shape_at,
        ensure_open,
        fills_missing_chunks,
        format_to_open,
        grid_shape,
        is_open,
        is_url_pipeline,
        key_namer,
        memory_of,
        needs_repair,
        part_of,
        regular_chunk_shape,
        stored_chunk_shape,
        stored_codecs,
        take_shape,
        unwrapped,
        with_memory,
        wrapped_store,
        zip_sizes,
    )
    from codecjar._zarr_compat.codecs import (
        PICKLE_REFUSALS,
        blocks_as_well,
        codec_metadata,
        enum_text,
        evolve_sees_filters,
        numcodecs_config,
        shard_write_order,
        with_inner_codecs,
    )
    from codecjar._zarr_compat.metadata_json import (
        array_document,
        array_metadata,
        consolidated_members,
        group_metadata,
        known_config,
        spec_in,
    )
    from codecjar._zarr_compat.registries import (
        numcodecs_knows,
        register_temporarily_in_format_2,
        register_temporarily_in_format_3,
        zarr_codec_paths,
    )
    from codecjar._zarr_compat.specs import (
        MISREAD_TRANSPOSE,
        PROTOTYPE,
        carried_by,
        carrying,
        chunk_spec,
        from_buffer,
        from_zarr_spec,
        in_main_memory,
        refusing_transposes,
        to_buffer,
        to_nd_buffer,
        to_zarr_spec,
    )
    from codecjar._zarr_compat.subclasses import AsyncArrayBase, GroupBase, LazyZipStore, async_group_of
    from codecjar._zarr_compat.warning_filters import ignoring, quiet_data_types, quiet_wrappers
except ImportError as error:
    raise unsupported_zarr(error) from error

check_private_attributes()
