"""Fast, picklable array codecs for zarr, which raise an error rather than lose data silently.

Examples:
    >>> import numpy as np
    >>> import codecjar as cj
    >>> array = cj.create_array("example.zarr", data=np.arange(6), codecs=[cj.Delta(), cj.Zstd()])
    >>> cj.open_array("example.zarr")[:3]
    array([0, 1, 2])
"""

# Importing this package must be fast, so `__getattr__` below imports each name on first use. zarr imports
# the package even for users who never use codecjar, to list its codec pipeline, and a serverless worker pays
# for the import on every cold start.

import importlib
from types import FunctionType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from codecjar import testing
    from codecjar.codecs.checksums.adler32 import Adler32
    from codecjar.codecs.checksums.crc32 import CRC32
    from codecjar.codecs.checksums.crc32c import CRC32C
    from codecjar.codecs.checksums.fletcher32 import Fletcher32
    from codecjar.codecs.checksums.jenkins_lookup3 import JenkinsLookup3
    from codecjar.codecs.compressors.blosc import Blosc
    from codecjar.codecs.compressors.bz2 import BZ2
    from codecjar.codecs.compressors.gzip import GZip
    from codecjar.codecs.compressors.lz4 import LZ4
    from codecjar.codecs.compressors.lzma import LZMA
    from codecjar.codecs.compressors.shuffle import Shuffle
    from codecjar.codecs.compressors.zlib import Zlib
    from codecjar.codecs.compressors.zstd import Zstd
    from codecjar.codecs.filters.astype import AsType
    from codecjar.codecs.filters.axis_delta import AxisDelta
    from codecjar.codecs.filters.bitround import BitRound
    from codecjar.codecs.filters.cast_value import CastValue
    from codecjar.codecs.filters.delta import Delta
    from codecjar.codecs.filters.fixed_scale_offset import FixedScaleOffset
    from codecjar.codecs.filters.packbits import PackBits
    from codecjar.codecs.filters.quantize import Quantize
    from codecjar.codecs.filters.reshape import Reshape
    from codecjar.codecs.filters.scale_offset import ScaleOffset
    from codecjar.codecs.roles import ArrayArrayCodec, ArrayBytesCodec, BytesBytesCodec
    from codecjar.codecs.serializers.bitpack import BitPack
    from codecjar.codecs.serializers.jpegxl import JpegXL
    from codecjar.codecs.serializers.pcodec import PCodec
    from codecjar.codecs.serializers.round import Round
    from codecjar.codecs.serializers.sperr import SPERR
    from codecjar.codecs.serializers.zfpy import ZFPY
    from codecjar.core.codec import Codec
    from codecjar.core.coerce import as_codec
    from codecjar.core.encoded_chunk import EncodedChunk
    from codecjar.core.traits import Goal
    from codecjar.engine.enabling import enable
    from codecjar.engine.zarr_pipeline import ZarrPipeline
    from codecjar.errors import (
        CodecError,
        ConfigError,
        CorruptDataError,
        DataLossError,
        MissingDependencyError,
    )
    from codecjar.handles.open_and_create import create_array, open_array, open_group
    from codecjar.handles.read_many import read_many
    from codecjar.interop.convert_encoding import convert_encoding
    from codecjar.interop.hdf5_kwargs import hdf5_kwargs
    from codecjar.interop.open_tiff import open_tiff
    from codecjar.interop.read_tree import read_tree
    from codecjar.interop.reopen_store import ReopenStore
    from codecjar.interop.tree import write_tree
    from codecjar.interop.zarr_kwargs import zarr_kwargs
    from codecjar.pipeline.pipeline import Pipeline
    from codecjar.spec import ArraySpec, BytesLike
    from codecjar.tools.compare.api import compare
    from codecjar.tools.compare.results import ArrayComparison, Comparison
    from codecjar.tools.convert.api import convert
    from codecjar.tools.info import ArrayInfo, info
    from codecjar.tools.results import ArrayChange, Report, Stage
    from codecjar.tools.suggest.api import suggest, suggest_all
    from codecjar.tools.suggest.search import Suggestion
    from codecjar.tools.verify import verify
    from codecjar.transport.executor import ProcessPoolExecutor
    from codecjar.transport.packed import Packed, dumps, pack
    from codecjar.transport.pool import ArrayPool
    from codecjar.transport.serde import ArraySerde
    from codecjar.transport.sharing import share

__version__ = "0.3.0"

__all__ = [
    "BZ2",
    "CRC32",
    "CRC32C",
    "LZ4",
    "LZMA",
    "SPERR",
    "ZFPY",
    "Adler32",
    "ArrayArrayCodec",
    "ArrayBytesCodec",
    "ArrayChange",
    "ArrayComparison",
    "ArrayInfo",
    "ArrayPool",
    "ArraySerde",
    "ArraySpec",
    "AsType",
    "AxisDelta",
    "BitPack",
    "BitRound",
    "Blosc",
    "BytesBytesCodec",
    "BytesLike",
    "CastValue",
    "Codec",
    "CodecError",
    "Comparison",
    "ConfigError",
    "CorruptDataError",
    "DataLossError",
    "Delta",
    "EncodedChunk",
    "FixedScaleOffset",
    "Fletcher32",
    "GZip",
    "Goal",
    "JenkinsLookup3",
    "JpegXL",
    "MissingDependencyError",
    "PCodec",
    "PackBits",
    "Packed",
    "Pipeline",
    "ProcessPoolExecutor",
    "Quantize",
    "ReopenStore",
    "Report",
    "Reshape",
    "Round",
    "ScaleOffset",
    "Shuffle",
    "Stage",
    "Suggestion",
    "ZarrPipeline",
    "Zlib",
    "Zstd",
    "as_codec",
    "compare",
    "convert",
    "convert_encoding",
    "create_array",
    "dumps",
    "enable",
    "hdf5_kwargs",
    "info",
    "open_array",
    "open_group",
    "open_tiff",
    "pack",
    "read_many",
    "read_tree",
    "share",
    "suggest",
    "suggest_all",
    "testing",
    "verify",
    "write_tree",
    "zarr_kwargs",
]

# The public names, by the module that defines them. The built-in codecs are found through their registry.
_MODULES = {
    "core.codec": ["Codec"],
    "core.coerce": ["as_codec"],
    "core.encoded_chunk": ["EncodedChunk"],
    "codecs.roles": ["ArrayArrayCodec", "ArrayBytesCodec", "BytesBytesCodec"],
    "core.traits": ["Goal"],
    "handles.read_many": ["read_many"],
    "handles.open_and_create": ["create_array", "open_array", "open_group"],
    "engine.enabling": ["enable"],
    "engine.zarr_pipeline": ["ZarrPipeline"],
    "errors": ["CodecError", "ConfigError", "CorruptDataError", "DataLossError", "MissingDependencyError"],
    "interop.convert_encoding": ["convert_encoding"],
    "interop.hdf5_kwargs": ["hdf5_kwargs"],
    "interop.reopen_store": ["ReopenStore"],
    "interop.open_tiff": ["open_tiff"],
    "interop.read_tree": ["read_tree"],
    "interop.tree": ["write_tree"],
    "interop.zarr_kwargs": ["zarr_kwargs"],
    "pipeline.pipeline": ["Pipeline"],
    "spec": ["ArraySpec", "BytesLike"],
    "tools.convert.api": ["convert"],
    "tools.compare.api": ["compare"],
    "tools.compare.results": ["ArrayComparison", "Comparison"],
    "tools.info": ["ArrayInfo", "info"],
    "tools.results": ["ArrayChange", "Report", "Stage"],
    "tools.suggest.search": ["Suggestion"],
    "tools.suggest.api": ["suggest", "suggest_all"],
    "tools.verify": ["verify"],
    "transport.executor": ["ProcessPoolExecutor"],
    "transport.packed": ["Packed", "dumps", "pack"],
    "transport.pool": ["ArrayPool"],
    "transport.serde": ["ArraySerde"],
    "transport.sharing": ["share"],
}
# Private names, with their modules. Stored pickles refer to these as `codecjar.<name>`, so they must stay.
_IN_PICKLES = {
    "FrozenDict": "core.params",
    "NumcodecsAdapter": "zarr_bridge.numcodecs_adapter",
    "SharedArray": "transport.sharing",
    "StandIn": "zarr_bridge.numcodecs_adapter",
    "_InheritedMemory": "handles.reopening",
    "_Snapshot": "handles.store_recipes",
    "_open_shared": "transport.sharing",
    "_restore_data_type": "_zarr_compat.ml_types",
    "_restore_metadata": "zarr_bridge.registration",
    "_build_store": "handles.store_recipes",
    "_open_tiff_store": "interop.open_tiff",
    "_restore": "handles.open_and_create",
    "_restore_array": "handles.array",
    "_restore_async_array": "handles.async_array",
    "_restore_group": "handles.group",
}
# The module of every name that is not a built-in codec.
_HOMES = {name: module for module, names in _MODULES.items() for name in names} | _IN_PICKLES
# The `repr` of a codec or a pipeline may name any of these, and any built-in codec. So they all load at once,
# and `eval` finds them in the package's namespace.
_LOADED_WITH_CODECS = [
    name
    for name, module in _HOMES.items()
    if module.startswith(("core", "codecs", "pipeline", "spec", "zarr_bridge"))
]

if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept misspelt names.

    def __getattr__(name: str) -> object:
        if name == "testing":
            return importlib.import_module("codecjar.testing")
        if name not in _HOMES and name not in __all__:
            raise AttributeError(f"module 'codecjar' has no attribute {name!r}")
        if name in _HOMES and name not in _LOADED_WITH_CODECS:
            _load(name)
        else:
            _load_codecs()
        return globals()[name]


def _load(name: str) -> None:
    """Import a name of `_HOMES` into this package's namespace."""
    value = getattr(importlib.import_module(f"codecjar.{_HOMES[name]}"), name)
    globals()[name] = value
    if isinstance(value, FunctionType):
        # Pickles then refer to the function as `codecjar.<name>`, so the module that defines it may move.
        value.__module__ = "codecjar"


def _load_codecs() -> None:
    """Import all the built-in codecs, and the names that load with them, into this package's namespace."""
    for name in _LOADED_WITH_CODECS:
        _load(name)
    classes = importlib.import_module("codecjar.core.registry").built_in_classes()
    globals().update({cls.__name__: cls for cls in classes.values()})


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
