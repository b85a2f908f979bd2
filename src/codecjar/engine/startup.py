"""What happens when an array is opened on our engine: it is checked, and all that it will need is imported.

Importing later is unsafe. A process that forks while another of its threads is importing leaves the child
waiting for that import.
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
from codecjar.core.coerce import as_codec_list, is_numcodec
from codecjar.metadata.formats import resolve_for_format_3
from codecjar.metadata.parsing import unvalidated_codecs
from codecjar.spec import check_axis_lengths

_MODULES = (
    "codecjar.engine.from_zarr",
    "concurrent.futures.thread",
    "multiprocessing.synchronize",  # for numcodecs' Blosc
    "numpy.ma",
    "numpy.rec",
)
_loaded: set[Any] = set()


def prepare_array(metadata: Any) -> tuple[Any, ...]:
    """Check an array's metadata, import what it needs, and return its codecs."""
    check_axis_lengths(metadata.shape)
    codecs = compat.stored_codecs(metadata)
    preload_imports(codecs)
    shape = compat.stored_chunk_shape(metadata)
    # Opening yields zarr's classes, so ours mean a new array. Older zarr showed them too little to validate.
    if shape is not None and any(registry.is_built_in(type(codec)) for codec in unvalidated_codecs(codecs)):
        spec = compat.from_zarr_spec(compat.chunk_spec(metadata, None, shape))
        resolve_for_format_3(codecs, spec, sets_byte_order=True)
    return codecs


def is_private_memory(store: Store) -> bool:
    """Say whether a store is in this process's memory, and not in a mapping that processes share."""
    return isinstance(store, MemoryStore) and type(compat.get_store_dict(store)) is dict


def preload_imports(codecs: Iterable[Any]) -> None:
    """Import what codecs need. A library that is missing is left for the first read or write to report."""
    if not _loaded:
        for name in _MODULES:
            with suppress(ImportError):
                importlib.import_module(name)
        _loaded.add(None)
    for codec in codecs:
        if isinstance(codec, ShardingCodec):
            preload_imports([*codec.codecs, *codec.index_codecs])
        elif isinstance(codec, compat.V2Codec):
            preload_imports([*as_codec_list(codec.filters), *as_codec_list(codec.compressor)])
        elif (kind := codec.codec_id if is_numcodec(codec) else type(codec)) not in _loaded:
            with suppress(Exception):
                ours = registry.find_by_name(kind if isinstance(kind, str) else codec.to_dict()["name"])
                if ours is not None:
                    ours.load_libraries()
            _loaded.add(kind)
