"""Imports what an array's reads and writes will need, when it is opened.

A process that forks while another of its threads is importing leaves the child waiting for that import.
"""

import importlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from zarr.codecs import ShardingCodec

from codecjar import _zarr_compat as compat
from codecjar.codecs import registry
from codecjar.codecs.flavours import is_numcodec, listed

_MODULES = (
    "codecjar.engine.from_zarr",
    "concurrent.futures.thread",
    "multiprocessing.synchronize",  # for numcodecs' Blosc
    "numpy.ma",
    "numpy.rec",
)
_loaded: set[Any] = set()


def load_for(codecs: Iterable[Any]) -> None:
    """A library that is missing is left for the first read or write to report."""
    if not _loaded:
        for name in _MODULES:
            with suppress(ImportError):
                importlib.import_module(name)
        _loaded.add(None)
    for codec in codecs:
        if isinstance(codec, ShardingCodec):
            load_for([*codec.codecs, *codec.index_codecs])
        elif isinstance(codec, compat.V2Codec):
            load_for([*listed(codec.filters), *listed(codec.compressor)])
        elif (kind := codec.codec_id if is_numcodec(codec) else type(codec)) not in _loaded:
            with suppress(Exception):
                ours = registry.by_name(kind if isinstance(kind, str) else codec.to_dict()["name"])
                if ours is not None:
                    ours.load_libraries()
            _loaded.add(kind)
