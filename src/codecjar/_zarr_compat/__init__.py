"""The boundary with zarr: the only importer of its private modules, and every difference between versions.

Other modules import this package as `compat`, and use only the names that it exports here. If the installed
zarr lacks something that codecjar needs, importing the package raises `MissingDependencyError`.
"""

from codecjar._zarr_compat.requirements import check_private_attributes, unsupported_zarr_error

try:
    from zarr.abc.buffer import Buffer, BufferPrototype, NDBuffer
    from zarr.abc.numcodec import Numcodec
    from zarr.codecs._v2 import V2Codec
    from zarr.core.array import DEFAULT_FILL_VALUE
    from zarr.core.array_spec import ArrayConfig
    from zarr.core.array_spec import ArraySpec as ZarrSpec
    from zarr.core.codec_pipeline import BatchedCodecPipeline
    from zarr.core.group import GroupMetadata
    from zarr.core.indexing import check_fields
    from zarr.core.metadata import ArrayV2Metadata, ArrayV3Metadata
    from zarr.core.sync import sync
    from zarr.storage._common import make_store_path

    from codecjar._zarr_compat.arrays import (
        ZarrArray,
        ZarrAsyncArray,
        ZarrFormat,
        ZarrMetadata,
        as_shape,
        check_writable,
        chunk_shape_at,
        copy_with_store_dict,
        ensure_open,
        fills_missing_chunks,
        get_store_dict,
        grid_shape,
        is_open,
        is_url_pipeline,
        make_chunk_key_encoder,
        needs_metadata_repair,
        regular_chunk_shape,
        resolve_format,
        set_shape_in_memory,
        slice_byte_range,
        stored_chunk_shape,
        stored_codecs,
        unwrap_store,
        wrapped_store,
        zip_member_sizes,
    )
    from codecjar._zarr_compat.codecs import (
        PICKLE_DISABLED_ERRORS,
        codec_metadata,
        enum_value,
        evolve_gets_filtered_dtype,
        has_sync_method,
        numcodecs_config,
        shard_write_order,
        with_inner_codecs,
    )
    from codecjar._zarr_compat.metadata_json import (
        NodeMetadata,
        array_metadata_to_json,
        consolidated_members,
        drop_unknown_config,
        make_group_metadata,
        parse_array_metadata,
        parse_array_spec,
        replace_member,
        with_placeholder_type,
    )
    from codecjar._zarr_compat.ml_types import (
        as_ml_type,
        register_ml_types,
        stored_ml_type_name,
        unregister_ml_types,
    )
    from codecjar._zarr_compat.registries import (
        is_registered_in_numcodecs,
        register_temporarily_in_format_2,
        register_temporarily_in_format_3,
        zarr_codec_paths,
    )
    from codecjar._zarr_compat.specs import (
        CPU_BUFFER_PROTOTYPE,
        MISREAD_TRANSPOSE_MESSAGE,
        attach_context,
        chunk_spec,
        forbid_transpose,
        from_buffer,
        from_zarr_spec,
        get_attached_context,
        is_cpu_prototype,
        to_buffer,
        to_nd_buffer,
        to_zarr_spec,
    )
    from codecjar._zarr_compat.subclasses import AsyncArrayBase, GroupBase, LazyZipStore, get_async_group
    from codecjar._zarr_compat.warning_filters import (
        ignore_numcodecs_warning,
        ignore_unstable_dtype_warning,
        ignore_warnings,
    )
except ImportError as error:
    raise unsupported_zarr_error(error) from error

check_private_attributes()
