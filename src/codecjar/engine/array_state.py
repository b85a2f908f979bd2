"""`ArrayState`: what a pipeline knows of its array. zarr hands it little more than the spec of a chunk."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import zarr

from codecjar import _zarr_compat as compat
from codecjar.codecs.compressors.shuffle import Provenance
from codecjar.core.missing_values import MissingValues
from codecjar.engine.assigned_values import make_storable
from codecjar.engine.cache import Cache
from codecjar.engine.layout import ChunkLayout
from codecjar.metadata.array_metadata import ArrayMetadata
from codecjar.metadata.formats import plan_existing_array, resolve_shuffle_sizes
from codecjar.pipeline.binding import build_chain
from codecjar.spec import BytesLike
from codecjar.stores.store_io import DirectStoreIO, StoreIO

_KEPT_INDEX_BYTES = 4 << 20
_MOST_LAYOUTS = 256


class _MetadataNeeded(Exception):
    """A codec has asked for what only the stored metadata shows."""


@dataclass
class ArrayState:
    """An array's metadata, with all that the engine keeps between one read or write and the next.

    Attributes:
        metadata: Its metadata.
        settings: The section `codecjar` of zarr's configuration, as it was when the array was opened.
        cache: The cache that the user asked for.
        index_cache: The shard indexes that have a version.
    """

    metadata: ArrayMetadata
    settings: dict[str, Any] = field(default_factory=dict)
    cache: Cache | None = None
    index_cache: Cache = field(default_factory=lambda: Cache(_KEPT_INDEX_BYTES))
    _layouts: dict[Any, ChunkLayout] = field(default_factory=dict)
    _stored_names: set[str] | None = None
    _last_shape: tuple[bytes, tuple[int, ...] | None] = b"", None

    @classmethod
    def of(cls, metadata: Any) -> Self:
        return cls(ArrayMetadata.of(metadata), dict(zarr.config.get("codecjar", {})))

    @property
    def caches(self) -> list[Cache]:
        return [self.index_cache] if self.cache is None else [self.cache]

    def to_pickle_state(self) -> dict[str, Any]:
        """Return the fields that go into the pickle of a pipeline."""
        fields = {name: getattr(self.metadata, name) for name in ("zarr_format", "attributes", "key_depth")}
        return fields | {"settings": self.settings}

    @classmethod
    def from_pickle_state(cls, codecs: Iterable[Any], fields: dict[str, Any]) -> Self:
        """The inverse of `to_pickle_state`. Without fields, nothing is known but the codecs."""
        known = {name: value for name, value in fields.items() if name != "settings"}
        return cls(ArrayMetadata(tuple(codecs), **known), fields.get("settings", {}))

    def make_storable(self, value: Any, spec: compat.ZarrSpec) -> Any:
        """Check what is assigned to the array, and put its missing value in place of masked elements."""
        dtype = spec.dtype.to_native_dtype()
        return make_storable(value, dtype, lambda: self.metadata.with_spec(spec).value_for_masked(dtype))

    async def layout(
        self,
        spec: compat.ZarrSpec,
        keys: StoreIO,
        prefix: str | None,
        *,
        writing: bool,
        also_missing: MissingValues | None = None,
    ) -> ChunkLayout:
        """Return how chunks of this spec are coded.

        `also_missing` has values that a write must keep missing although the attributes don't declare them.
        """
        try:
            layout = self._layout(spec, None)
        except _MetadataNeeded:  # zarr drops the names in `.zarray` that it doesn't know
            self._stored_names = set(await _document(keys, prefix, ".zarray"))
            layout = self._layout(spec, None)
        if not writing or layout.object_chain.plan.is_exact:
            return layout
        # Anyone may have declared a missing value since the array was opened.
        opened = self.metadata.with_spec(spec)
        stored = opened.with_stored_attributes(await _document(keys, prefix, opened.attributes_key))
        missing = (also_missing or MissingValues()).merge(opened.missing_values())
        missing = missing.merge(stored.missing_values())
        return self._layout(spec, missing)

    def _layout(self, spec: compat.ZarrSpec, missing: MissingValues | None) -> ChunkLayout:
        write_empty = spec.config.write_empty_chunks
        key = spec.dtype, compat.from_zarr_spec(spec), spec.config.order, write_empty, repr(missing)
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            plan = plan_existing_array(self.metadata.codecs, spec, self._provenance(), missing)
            layout = self._layouts[key] = ChunkLayout(build_chain(plan), write_empty=write_empty)
        return layout

    async def as_meant(self, metadata: Any, keys: StoreIO, prefix: str) -> Any:
        """Return the array's metadata with what format 2 leaves ambiguous spelt out, or the same object."""
        try:
            return resolve_shuffle_sizes(metadata, self._provenance())
        except _MetadataNeeded:
            self._stored_names = set(await _document(keys, prefix, ".zarray"))
            return resolve_shuffle_sizes(metadata, self._provenance())

    def _provenance(self) -> Provenance:
        def names() -> set[str]:
            if self._stored_names is None:
                raise _MetadataNeeded
            return {*self.metadata.attributes, *self._stored_names}

        return Provenance(names, self.settings)

    def parse_stored_shape(self, document: BytesLike | None) -> tuple[int, ...] | None:
        """Return the shape in the stored metadata, if its grid is regular."""
        text, shape = self._last_shape
        if document is not None and document != text:
            metadata = json.loads(text := bytes(document))
            is_regular = metadata.get("chunk_grid", {"name": "regular"})["name"] == "regular"
            shape = tuple(map(int, metadata["shape"])) if is_regular and "shape" in metadata else None
            self._last_shape = text, shape
        return None if document is None else shape

    def shape_reader(self, keys: StoreIO, prefix: str | None) -> Callable[[], tuple[int, ...] | None] | None:
        """Return a way to the array's present shape, where that costs next to nothing."""
        if prefix is None or not isinstance(keys, DirectStoreIO):
            return None
        return lambda: self.parse_stored_shape(keys.read(prefix + self.metadata.shape_key))


async def _document(keys: StoreIO, prefix: str | None, name: str) -> dict[str, Any]:
    (data,) = [None] if prefix is None else await keys.get([prefix + name])
    document: dict[str, Any] = json.loads(bytes(data)) if data else {}
    return document
