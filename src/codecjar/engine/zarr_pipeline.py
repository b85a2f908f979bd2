"""`ZarrPipeline`: the engine behind zarr's `CodecPipeline` interface.

This module is codecjar's entry point, which zarr imports whenever anyone opens an array, whether or not they
use codecjar. Importing it must therefore never fail. It imports only the standard library and `zarr.abc`, and
each method imports what else it needs when it is called.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from zarr.abc.codec import CodecPipeline

if TYPE_CHECKING:
    from zarr.abc.codec import ArrayArrayCodec, ArrayBytesCodec, BytesBytesCodec, Codec, GetResult
    from zarr.abc.store import Store

    from codecjar._zarr_compat import BatchedCodecPipeline, Buffer, NDBuffer, ZarrMetadata, ZarrSpec
    from codecjar.engine.array_state import ArrayState
    from codecjar.engine.from_zarr import BatchItem

MEMORY_COPY_WARNING = (
    "writing to this process's copy of a MemoryStore: the process that made the array will not see it. "
    "Use a store on disk"
)

_SHARED_FIELDS = "array_array_codecs", "array_bytes_codec", "bytes_bytes_codecs", "batch_size"
"""The fields that `ZarrPipeline` has in common with zarr's `BatchedCodecPipeline`."""


@dataclass
class _OpenArray:
    """What a pipeline knows about its array. It is a separate object because the pipeline is frozen.

    Attributes:
        state: The array's metadata, layouts and caches, or `None` until they are first needed.
        pickled_state: The result of `ArrayState.to_pickle_state`, if the pipeline was unpickled.
        memory_owner: The id of the process that owns the array's `MemoryStore`, if the array is in one.
    """

    state: ArrayState | None = None
    pickled_state: dict[str, object] = field(default_factory=dict)
    memory_owner: int | None = None


@dataclass(frozen=True)
class ZarrPipeline(CodecPipeline):
    """A codec pipeline for zarr that reads and writes with codecjar's engine.

    It runs codecjar's implementation of each stored codec that has one, with codecjar's checks against data
    loss. zarr creates the pipeline and calls its methods; you only select it, with `enable` or through
    zarr's configuration. The attributes are those of zarr's default pipeline.

    Examples:
        >>> import zarr
        >>> import codecjar as cj
        >>> with zarr.config.set({"codec_pipeline.path": "codecjar.ZarrPipeline"}):
        ...     array = zarr.create_array({}, shape=(4,), dtype="int32")
        >>> isinstance(array.async_array.codec_pipeline, cj.ZarrPipeline)
        True
    """

    __module__ = "codecjar"  # zarr's configuration and pickles name the class by its module

    array_array_codecs: tuple[ArrayArrayCodec, ...]
    array_bytes_codec: ArrayBytesCodec
    bytes_bytes_codecs: tuple[BytesBytesCodec, ...]
    batch_size: int
    _array: _OpenArray = field(default_factory=_OpenArray, init=False, repr=False, compare=False)

    @classmethod
    def from_codecs(cls, codecs: Iterable[Codec], *, batch_size: int | None = None) -> Self:
        """Return a pipeline that knows only its codecs, such as zarr makes for the chunks inside a shard.

        Args:
            codecs: The codecs, in the order of encoding.
            batch_size: As in zarr's default pipeline. It affects only the work that is left to that pipeline.
        """
        from codecjar._zarr_compat import BatchedCodecPipeline

        return cls(**_shared_fields(BatchedCodecPipeline.from_codecs(codecs, batch_size=batch_size)))

    @classmethod
    def from_array_metadata_and_store(cls, array_metadata: ZarrMetadata, store: Store) -> Self:
        """Return the pipeline for an array that zarr is opening or creating.

        Args:
            array_metadata: The array's metadata.
            store: The store that holds the array.

        Raises:
            ConfigError: The array's shape or its codecs are invalid.
        """
        from codecjar.engine import startup
        from codecjar.engine.array_state import ArrayState

        pipeline = cls.from_codecs(startup.prepare_array(array_metadata))
        pipeline._array.state = ArrayState.of(array_metadata)
        if startup.is_private_memory(store):
            pipeline._array.memory_owner = os.getpid()
        return pipeline

    @property
    def array_state(self) -> ArrayState:
        """The array's `ArrayState`, for codecjar's internal use: its metadata, layouts and caches."""
        if self._array.state is None:
            from codecjar.engine.array_state import ArrayState

            self._array.state = ArrayState.from_pickle_state(self, self._array.pickled_state)
        return self._array.state

    async def read(
        self, batch_info: Iterable[BatchItem], out: NDBuffer, drop_axes: tuple[int, ...] = ()
    ) -> tuple[GetResult, ...]:
        """Read selections from chunks or shards into `out`.

        Args:
            batch_info: For each chunk or shard: its `ByteGetter`, its spec, the selection in it, the matching
                selection in `out`, and whether all of it is selected.
            out: The buffer to fill. If it doesn't hold a NumPy array, zarr's default pipeline does the read.
            drop_axes: Axes of length 1 that the selections in the chunks have and `out` lacks.

        Returns:
            For each chunk or shard, whether it was present in the store or missing.

        Raises:
            CorruptDataError: A chunk or shard is damaged.
        """
        from codecjar.engine import from_zarr

        batch = list(batch_info)
        array = from_zarr.as_numpy_or_none(batch, out)
        if array is None:
            return await self._default_pipeline().read(batch, out, drop_axes)
        return await from_zarr.read(self.array_state, batch, array, drop_axes)

    async def write(
        self, batch_info: Iterable[BatchItem], value: NDBuffer, drop_axes: tuple[int, ...] = ()
    ) -> None:
        """Write `value` to selections in chunks or shards.

        Args:
            batch_info: As for `read`, with a `ByteSetter` for each chunk or shard.
            value: The values. If they are not a NumPy array, zarr's default pipeline does the write.
            drop_axes: Axes of length 1 that the selections in the chunks have and `value` lacks.

        Raises:
            DataLossError: The codecs cannot store the values exactly, or within their stated error bound.
            CorruptDataError: A chunk or shard that is only partly overwritten is damaged.
        """
        from codecjar.engine import from_zarr

        batch = list(batch_info)
        if self._array.memory_owner not in (None, os.getpid()):
            warnings.warn(MEMORY_COPY_WARNING, RuntimeWarning, stacklevel=1)
        array = from_zarr.as_numpy_or_none(batch, value)
        if array is None:
            return await self._default_pipeline().write(batch, value, drop_axes)
        return await from_zarr.write(self.array_state, batch, array, drop_axes)

    def __iter__(self) -> Iterator[Codec]:
        return iter((*self.array_array_codecs, self.array_bytes_codec, *self.bytes_bytes_codecs))

    def __getattr__(self, name: str) -> object:
        """Offer `read_batch` and the like. Up to codecjar 0.2.0 they were inherited from zarr's pipeline."""
        if not name.endswith("_batch"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._default_pipeline(), name)

    def __getstate__(self) -> dict[str, object]:
        # Existing pickles use these keys, so they must not be renamed.
        return _shared_fields(self) | {
            "_travelling_facts": self.array_state.to_pickle_state(),
            "_memory_owner": self._array.memory_owner,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        from codecjar.engine.startup import preload_imports

        ZarrPipeline.__init__(self, **{name: state[name] for name in _SHARED_FIELDS})
        self._array.pickled_state = state.get("_travelling_facts", {})
        self._array.memory_owner = state.get("_memory_owner")
        preload_imports(self)

    # The rest of the interface touches no store, and is left to zarr's default pipeline.

    def _default_pipeline(self) -> BatchedCodecPipeline:
        from codecjar._zarr_compat import BatchedCodecPipeline

        return BatchedCodecPipeline(**_shared_fields(self))

    def evolve_from_array_spec(self, array_spec: ZarrSpec) -> Self:
        """Return a pipeline whose codecs have filled in the parameters that they infer from `array_spec`."""
        return type(self)(**_shared_fields(self._default_pipeline().evolve_from_array_spec(array_spec)))

    @property
    def supports_partial_decode(self) -> bool:
        """Whether the codecs can decode part of a stored object, as they can with sharding."""
        return self._default_pipeline().supports_partial_decode

    @property
    def supports_partial_encode(self) -> bool:
        """Whether the codecs can encode part of a stored object, as they can with sharding."""
        return self._default_pipeline().supports_partial_encode

    def validate(self, *, shape: tuple[int, ...], dtype: Any, chunk_grid: Any) -> None:
        """Have each codec check the array's shape, zarr data type and chunk grid, and raise if it objects."""
        self._default_pipeline().validate(shape=shape, dtype=dtype, chunk_grid=chunk_grid)

    def compute_encoded_size(self, byte_length: int, array_spec: ZarrSpec) -> int:
        """Return the encoded size of a chunk that has `byte_length` bytes and this spec.

        Raises:
            NotImplementedError: The size depends on the values, as it does with a compressor.
        """
        return self._default_pipeline().compute_encoded_size(byte_length, array_spec)

    async def decode(
        self, chunk_bytes_and_specs: Iterable[tuple[Buffer | None, ZarrSpec]]
    ) -> Iterable[NDBuffer | None]:
        """Decode chunks, each given with its spec, with zarr's default pipeline. `None` stays `None`."""
        return await self._default_pipeline().decode(chunk_bytes_and_specs)

    async def encode(
        self, chunk_arrays_and_specs: Iterable[tuple[NDBuffer | None, ZarrSpec]]
    ) -> Iterable[Buffer | None]:
        """Encode chunks, each given with its spec, with zarr's default pipeline. `None` stays `None`."""
        return await self._default_pipeline().encode(chunk_arrays_and_specs)


def _shared_fields(pipeline: CodecPipeline) -> dict[str, Any]:
    return {name: getattr(pipeline, name) for name in _SHARED_FIELDS}


def __getattr__(name: str) -> object:
    """Provide `enable`, which pickles from codecjar 0.1.0 and 0.2.0 look for in this module."""
    if name != "enable":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return sys.modules["codecjar"].enable
