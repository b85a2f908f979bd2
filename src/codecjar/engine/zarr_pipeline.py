"""`ZarrPipeline`: the engine behind zarr's pipeline interface.

This is our entry point, which zarr imports whenever anyone opens an array, whether or not they use codecjar.
So importing it must never fail: it needs only `zarr.abc`, and each method imports the rest when it is called.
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
    from zarr.abc.codec import ArrayArrayCodec, ArrayBytesCodec, BytesBytesCodec, Codec
    from zarr.abc.store import Store

    from codecjar._zarr_compat import BatchedCodecPipeline, ZarrSpec
    from codecjar.engine.array_state import ArrayState

MEMORY_COPY_WARNING = (
    "writing to this process's copy of a MemoryStore: the process that made the array will not see it. "
    "Use a store on disk"
)

_ZARRS_FIELDS = "array_array_codecs", "array_bytes_codec", "bytes_bytes_codecs", "batch_size"


@dataclass
class _OpenArray:
    """What a pipeline has learnt about its array.

    Attributes:
        facts: The array's layouts and caches, once they have been needed.
        pickled_facts: What a pickle carried, from which to build `facts`.
        memory_owner: The process that owns the array's `MemoryStore`, if it is in one.
    """

    facts: ArrayState | None = None
    pickled_facts: dict[str, Any] = field(default_factory=dict)
    memory_owner: int | None = None


@dataclass(frozen=True)
class ZarrPipeline(CodecPipeline):
    """zarr's codec pipeline on our engine, with our codecs and guards in place of the stored names.

    `enable` selects it, and so does `zarr.config.set({"codec_pipeline.path": "codecjar.ZarrPipeline"})`.
    """

    __module__ = "codecjar"

    array_array_codecs: tuple[ArrayArrayCodec, ...]
    array_bytes_codec: ArrayBytesCodec
    bytes_bytes_codecs: tuple[BytesBytesCodec, ...]
    batch_size: int
    _array: _OpenArray = field(default_factory=_OpenArray, init=False, repr=False, compare=False)

    @classmethod
    def from_codecs(cls, codecs: Iterable[Codec], *, batch_size: int | None = None) -> Self:
        from codecjar._zarr_compat import BatchedCodecPipeline

        return cls(**_fields_of(BatchedCodecPipeline.from_codecs(codecs, batch_size=batch_size)))

    @classmethod
    def from_array_metadata_and_store(cls, array_metadata: Any, store: Store) -> Self:
        from codecjar.engine import startup
        from codecjar.engine.array_state import ArrayState

        pipeline = cls.from_codecs(startup.prepare_array(array_metadata))
        pipeline._array.facts = ArrayState.of(array_metadata)
        if startup.is_private_memory(store):
            pipeline._array.memory_owner = os.getpid()
        return pipeline

    @property
    def facts(self) -> ArrayState:
        """What is known of the array, with its layouts and caches."""
        if self._array.facts is None:
            from codecjar.engine.array_state import ArrayState

            self._array.facts = ArrayState.from_pickle_state(self, self._array.pickled_facts)
        return self._array.facts

    async def read(self, batch_info: Iterable[Any], out: Any, drop_axes: tuple[int, ...] = ()) -> Any:
        from codecjar.engine import from_zarr

        batch = list(batch_info)
        if not from_zarr.is_numpy_batch(batch, out):
            return await self._zarrs_own().read(batch, out, drop_axes)
        return await from_zarr.read(self.facts, batch, out.as_ndarray_like(), drop_axes)

    async def write(self, batch_info: Iterable[Any], value: Any, drop_axes: tuple[int, ...] = ()) -> None:
        from codecjar.engine import from_zarr

        batch = list(batch_info)
        if self._array.memory_owner not in (None, os.getpid()):
            warnings.warn(MEMORY_COPY_WARNING, RuntimeWarning, stacklevel=1)
        if not from_zarr.is_numpy_batch(batch, value):
            return await self._zarrs_own().write(batch, value, drop_axes)
        return await from_zarr.write(self.facts, batch, value.as_ndarray_like(), drop_axes)

    def __iter__(self) -> Iterator[Codec]:
        return iter((*self.array_array_codecs, self.array_bytes_codec, *self.bytes_bytes_codecs))

    def __getstate__(self) -> dict[str, Any]:
        return _fields_of(self) | {
            "_travelling_facts": self.facts.to_pickle_state(),
            "_memory_owner": self._array.memory_owner,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        from codecjar.engine.startup import preload_imports

        ZarrPipeline.__init__(self, **{name: state[name] for name in _ZARRS_FIELDS})
        self._array.pickled_facts = state.get("_travelling_facts", {})
        self._array.memory_owner = state.get("_memory_owner")
        preload_imports(self)

    # The rest of the interface touches no store, and is left to zarr's own pipeline.

    def _zarrs_own(self) -> BatchedCodecPipeline:
        from codecjar._zarr_compat import BatchedCodecPipeline

        return BatchedCodecPipeline(**_fields_of(self))

    def evolve_from_array_spec(self, array_spec: ZarrSpec) -> Self:
        return type(self)(**_fields_of(self._zarrs_own().evolve_from_array_spec(array_spec)))

    @property
    def supports_partial_decode(self) -> bool:
        return self._zarrs_own().supports_partial_decode

    @property
    def supports_partial_encode(self) -> bool:
        return self._zarrs_own().supports_partial_encode

    def validate(self, *, shape: tuple[int, ...], dtype: Any, chunk_grid: Any) -> None:
        self._zarrs_own().validate(shape=shape, dtype=dtype, chunk_grid=chunk_grid)

    def compute_encoded_size(self, byte_length: int, array_spec: ZarrSpec) -> int:
        return self._zarrs_own().compute_encoded_size(byte_length, array_spec)

    async def decode(self, chunk_bytes_and_specs: Iterable[Any]) -> Iterable[Any]:
        return await self._zarrs_own().decode(chunk_bytes_and_specs)

    async def encode(self, chunk_arrays_and_specs: Iterable[Any]) -> Iterable[Any]:
        return await self._zarrs_own().encode(chunk_arrays_and_specs)


def _fields_of(pipeline: CodecPipeline) -> dict[str, Any]:
    return {name: getattr(pipeline, name) for name in _ZARRS_FIELDS}


def __getattr__(name: str) -> object:
    if name != "enable":  # pickles from codecjar 0.1.0 and 0.2.0 name it in this module
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return sys.modules["codecjar"].enable
