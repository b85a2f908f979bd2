"""What happens when an array is opened on the engine: its metadata is checked, and its imports are made.

Everything that reads and writes will need is imported now, because importing later is unsafe. If a process
forks while another of its threads is importing a module, the child waits for that import for ever.
"""

import importlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from zarr.abc.store import Store
from zarr.codecs import ShardingCodec
from zarr.storage import MemoryStore

from codecjar import _zarr_compat as compat
from codecjar.core import registry
from codecjar.core.coerce import AnyCodec, as_codec_list, is_numcodec
from codecjar.metadata.formats import resolve_for_format_3
from codecjar.metadata.parsing import unvalidated_codecs
from codecjar.spec import check_axis_lengths

_LAZILY_IMPORTED_MODULES = (
    "codecjar.engine.from_zarr",
    "concurrent.futures.thread",
    "multiprocessing.synchronize",  # for numcodecs' Blosc
    "numpy.ma",
    "numpy.rec",
)
_preloaded: set[type | str | None] = set()
"""The codec classes and numcodecs ids that have been seen. `None` stands for `_LAZILY_IMPORTED_MODULES`."""


def prepare_array(metadata: compat.ZarrMetadata) -> tuple[AnyCodec, ...]:
    """Check an array's metadata, import what its codecs need, and return the codecs."""
    check_axis_lengths(metadata.shape)
    codecs = compat.stored_codecs(metadata)
    preload_imports(codecs)
    chunk_shape = compat.stored_chunk_shape(metadata)
    # Opening an array yields zarr's codec classes, so an unvalidated codec of codecjar's means that zarr is
    # creating the array. Validate it here, as older zarr shows a codec too little of the array for that.
    if chunk_shape is not None and any(
        registry.is_built_in(type(codec)) for codec in unvalidated_codecs(codecs)
    ):
        spec = compat.from_zarr_spec(compat.chunk_spec(metadata, None, chunk_shape))
        resolve_for_format_3(codecs, spec, sets_byte_order=True)
    return codecs


def is_private_memory(store: Store) -> bool:
    """Say whether a store is in this process's memory, and not in a mapping that processes share."""
    return isinstance(store, MemoryStore) and type(compat.get_store_dict(store)) is dict


def preload_imports(codecs: Iterable[Any]) -> None:
    """Import what these codecs need. If a library is missing, the first read or write reports that."""
    if not _preloaded:
        for module_name in _LAZILY_IMPORTED_MODULES:
            with suppress(ImportError):
                importlib.import_module(module_name)
        _preloaded.add(None)
    for codec in codecs:
        if isinstance(codec, ShardingCodec):
            preload_imports([*codec.codecs, *codec.index_codecs])
        elif isinstance(codec, compat.V2Codec):
            preload_imports([*as_codec_list(codec.filters), *as_codec_list(codec.compressor)])
        else:
            id_or_class = codec.codec_id if is_numcodec(codec) else type(codec)
            if id_or_class in _preloaded:
                continue
            # The engine will run codecjar's codec of the same name, so load the libraries of that codec.
            with suppress(Exception):
                name = id_or_class if isinstance(id_or_class, str) else codec.to_dict()["name"]
                codec_class = registry.find_by_name(name)
                if codec_class is not None:
                    codec_class.load_libraries()
            _preloaded.add(id_or_class)
