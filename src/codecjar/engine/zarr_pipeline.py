"""`ZarrPipeline`: the engine behind zarr's pipeline interface, and `enable`, which makes it the default."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

import zarr
from zarr.codecs import ShardingCodec
from zarr.registry import register_pipeline
from zarr.storage import MemoryStore

from codecjar import _zarr_compat as compat
from codecjar.codecs.registry import is_built_in

if TYPE_CHECKING:
    from codecjar.engine.facts import ArrayFacts

_SETTING = "codec_pipeline.path"

COPY_WARNING = (
    "writing to this process's copy of a MemoryStore: the process that made the array will not see it. "
    "Use a store on disk"
)


class ZarrPipeline(compat.BatchedCodecPipeline):
    """zarr's codec pipeline on our engine, with our codecs and guards in place of the stored names.

    `enable` selects it, and so does `zarr.config.set({"codec_pipeline.path": "codecjar.ZarrPipeline"})`.
    """

    # zarr imports this module for all its users, so the engine itself is imported when an array is opened.

    __module__ = "codecjar"

    @classmethod
    def from_array_metadata_and_store(cls, array_metadata: Any, store: Any) -> Self:
        from codecjar.engine.facts import ArrayFacts
        from codecjar.engine.loading import load_for
        from codecjar.spec import check_lengths

        check_lengths(array_metadata.shape)
        codecs = compat.stored_codecs(array_metadata)
        load_for(codecs)
        shape = compat.stored_chunk_shape(array_metadata)
        # Opening yields zarr's classes, so ours mean a new array. Older zarr showed them too little to judge.
        if shape is not None and _holds_ours(codecs):
            from codecjar.codecs.formats import for_format_3
            from codecjar.codecs.opening import is_existing_array

            if not is_existing_array():
                spec = compat.from_zarr_spec(compat.chunk_spec(array_metadata, None, shape))
                for_format_3(codecs, spec, sets_byte_order=True)
        pipeline = cls.from_codecs(codecs)
        vars(pipeline)["_facts"] = ArrayFacts.of(array_metadata)
        if isinstance(store, MemoryStore) and type(compat.memory_of(store)) is dict:  # not a shared mapping
            vars(pipeline)["_memory_owner"] = os.getpid()
        return pipeline

    @property
    def facts(self) -> ArrayFacts:
        """What is known of the array, with its layouts and caches."""
        from codecjar.engine.facts import ArrayFacts

        state = vars(self)
        if "_facts" not in state:
            state["_facts"] = ArrayFacts(list(self), **state.pop("_travelling_facts", {}))
        facts: ArrayFacts = state["_facts"]
        return facts

    async def read(self, batch_info: Iterable[Any], out: Any, drop_axes: tuple[int, ...] = ()) -> Any:
        from codecjar.engine import from_zarr

        batch = list(batch_info)
        if not from_zarr.suits(batch, out):
            return await super().read(batch, out, drop_axes)
        return await from_zarr.read(self.facts, batch, out.as_ndarray_like(), drop_axes)

    async def write(self, batch_info: Iterable[Any], value: Any, drop_axes: tuple[int, ...] = ()) -> None:
        from codecjar.engine import from_zarr

        batch = list(batch_info)
        if vars(self).get("_memory_owner", os.getpid()) != os.getpid():
            warnings.warn(COPY_WARNING, RuntimeWarning, stacklevel=1)
        if not from_zarr.suits(batch, value):
            return await super().write(batch, value, drop_axes)
        return await from_zarr.write(self.facts, batch, value.as_ndarray_like(), drop_axes)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_facts"}
        return state | {"_travelling_facts": self.facts.travelling()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from codecjar.engine.loading import load_for

        vars(self).update(state)
        load_for(self)


def _holds_ours(codecs: Iterable[Any]) -> bool:
    from codecjar.codecs.opening import is_stored

    return any(
        _holds_ours(codec.codecs)
        if isinstance(codec, ShardingCodec)
        else is_built_in(type(codec)) and not is_stored(codec)
        for codec in codecs
    )


class Enabled:
    """What `enable` returns: a context manager, or call `disable`."""

    def __init__(self, previous: str) -> None:
        from codecjar.codecs.opening import loan

        self._previous: str | None = previous
        self._loan = loan
        loan.begin()

    def disable(self) -> None:
        """Give new arrays the pipeline that they would have had. Open arrays keep ours."""
        previous, self._previous = self._previous, None
        if previous is not None:
            zarr.config.set({_SETTING: previous})
            self._loan.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.disable()


def enable() -> Enabled:
    """Put every array that this process opens from now on on our engine, whoever opens it.

    Use it in a `with` block, or call `disable()` on the result. An array keeps the engine after that, and
    takes it along when it is pickled.
    """
    register_pipeline(ZarrPipeline)
    enabled = Enabled(zarr.config.get(_SETTING))
    zarr.config.set({_SETTING: "codecjar.ZarrPipeline"})
    return enabled
