"""Picklable, guarded and fast array codecs for zarr."""

import importlib
from typing import TYPE_CHECKING, Any

from codecjar.codecs.base import Codec
from codecjar.codecs.blocks import LZ4, Blosc
from codecjar.codecs.casting import AsType, PackBits
from codecjar.codecs.checksums import CRC32, CRC32C, Adler32, Fletcher32, JenkinsLookup3
from codecjar.codecs.deflate import GZip, Zlib
from codecjar.codecs.delta import Delta
from codecjar.codecs.flavours import as_codec
from codecjar.codecs.pcodec import PCodec
from codecjar.codecs.roles import ArrayArrayCodec, ArrayBytesCodec, BytesBytesCodec
from codecjar.codecs.rounding import BitRound, Quantize
from codecjar.codecs.scaling import FixedScaleOffset
from codecjar.codecs.shuffle import Shuffle
from codecjar.codecs.streams import BZ2, LZMA
from codecjar.codecs.zfp import ZFPY
from codecjar.codecs.zstd import Zstd
from codecjar.errors import CodecError, ConfigError, CorruptDataError, DataLossError, MissingDependencyError
from codecjar.spec import ArraySpec

if TYPE_CHECKING:
    from codecjar import testing
    from codecjar.engine.opening import create_array, open_array, open_group
    from codecjar.engine.zarr_pipeline import ZarrPipeline, enable
    from codecjar.interop.reopen import ReopenStore
    from codecjar.interop.tiff import open_tiff
    from codecjar.pipeline.value import Pipeline
    from codecjar.transport.packed import Packed, dumps, pack
    from codecjar.transport.pool import ArrayPool
    from codecjar.transport.serde import ArraySerde

__version__ = "0.1.0"

__all__ = [
    "BZ2",
    "CRC32",
    "CRC32C",
    "LZ4",
    "LZMA",
    "ZFPY",
    "Adler32",
    "ArrayArrayCodec",
    "ArrayBytesCodec",
    "ArrayPool",
    "ArraySerde",
    "ArraySpec",
    "AsType",
    "BitRound",
    "Blosc",
    "BytesBytesCodec",
    "Codec",
    "CodecError",
    "ConfigError",
    "CorruptDataError",
    "DataLossError",
    "Delta",
    "FixedScaleOffset",
    "Fletcher32",
    "GZip",
    "JenkinsLookup3",
    "MissingDependencyError",
    "PCodec",
    "PackBits",
    "Packed",
    "Pipeline",
    "Quantize",
    "ReopenStore",
    "Shuffle",
    "ZarrPipeline",
    "Zlib",
    "Zstd",
    "as_codec",
    "create_array",
    "dumps",
    "enable",
    "open_array",
    "open_group",
    "open_tiff",
    "pack",
    "testing",
]

# zarr imports this package for all its users, to list our pipeline. The rest loads on first use.
_LAZY = {
    "Pipeline": "pipeline.value",
    "Packed": "transport.packed",
    "pack": "transport.packed",
    "dumps": "transport.packed",
    "ArrayPool": "transport.pool",
    "ArraySerde": "transport.serde",
    "ReopenStore": "interop.reopen",
    "open_tiff": "interop.tiff",
    # Not public, but named in pickles, so here for ever.
    "_build_store": "engine.store_recipes",
    "_open_tiff_store": "interop.tiff",
    "_restore": "engine.pickling",
    "ZarrPipeline": "engine.zarr_pipeline",
    "enable": "engine.zarr_pipeline",
    "create_array": "engine.opening",
    "open_array": "engine.opening",
    "open_group": "engine.opening",
}

if not TYPE_CHECKING:  # so that type checkers still report a misspelt name

    def __getattr__(name: str) -> Any:
        if name == "testing":
            return importlib.import_module("codecjar.testing")
        if name not in _LAZY:
            raise AttributeError(f"module 'codecjar' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"codecjar.{_LAZY[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
