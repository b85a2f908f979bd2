"""`ArrayState`: what the engine remembers about an open array.

With each read or write, zarr passes a pipeline little more than the spec of a chunk. The engine also needs
the array's attributes and key format, and keeps layouts and caches from one call to the next.

The terms (stored object, layout, direct store) are defined in `engine/__init__.py`.
"""

import json
import uuid
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import zarr

from codecjar import _zarr_compat as compat
from codecjar._types import JSONObject
from codecjar.codecs.compressors.shuffle import Provenance
from codecjar.codecs.serializers.round import Round
from codecjar.core.coerce import AnyCodec
from codecjar.core.missing_values import MissingValues
from codecjar.engine.assigned_values import make_storable
from codecjar.engine.cache import Cache
from codecjar.engine.layout import ChunkLayout
from codecjar.metadata.array_metadata import ArrayMetadata
from codecjar.metadata.formats import plan_existing_array, resolve_shuffle_sizes
from codecjar.pipeline.binding import build_chain
from codecjar.spec import Array, BytesLike, Shape
from codecjar.stores.store_io import DirectStoreIO, StoreIO

_INDEX_CACHE_BYTES = 4 << 20
_MAX_LAYOUTS = 256
"""Limits the layouts that are remembered, as a rectilinear grid needs one for each shape of chunk."""


class _StoredMetadataNeeded(Exception):
    """Resolving the codecs needs the field names in `.zarray`, which have not been read yet.

    netCDF marks its arrays with extra fields there, which decide what a shuffle with element size 0 means.
    zarr drops those fields when it parses the document. The code that needs them is synchronous, so it
    raises this, and its asynchronous caller reads the document and tries again.
    """


@dataclass
class ArrayState:
    """An array's metadata, with everything that the engine keeps between one read or write and the next.

    Several methods take a `prefix`, which all keys of the array begin with. It is `None` if the array's
    location is unknown, as when zarr's sharding codec runs the pipeline on the chunks inside a shard.

    Attributes:
        metadata: The parts of the array's metadata that resizing doesn't change.
        settings: The `codecjar` section of zarr's configuration, as it was when the array was opened.
        rounding: The `Round` to apply in writes, if the metadata cannot hold it. Set it before any write.
        cache: The cache for chunks and shard indexes, if the user has asked for one.
        index_cache: The cache for versioned shard indexes, which is used when there is no `cache`.
    """

    metadata: ArrayMetadata
    settings: dict[str, object] = field(default_factory=dict)
    rounding: Round | None = None
    cache: Cache | None = None
    index_cache: Cache = field(default_factory=lambda: Cache(_INDEX_CACHE_BYTES))
    _layouts: dict[Hashable, ChunkLayout] = field(default_factory=dict)
    _zarray_field_names: set[str] | None = None
    # The document that `parse_stored_shape` saw last, and its shape. One tuple, so that threads see a pair.
    _last_parsed_shape: tuple[bytes, Shape | None] = b"", None

    @classmethod
    def of(cls, metadata: compat.ZarrMetadata) -> Self:
        """Return the state for an array that is being opened with this metadata."""
        return cls(ArrayMetadata.of(metadata), dict(zarr.config.get("codecjar", {})))

    @property
    def caches(self) -> list[Cache]:
        """The caches that are in use, which a write must invalidate."""
        return [self.index_cache] if self.cache is None else [self.cache]

    def __dask_tokenize__(self) -> str:
        """Return a new token each time, since a write may have changed the array's values.

        Without this method, dask would pickle and unpickle each field to hash it. A layout may hold
        big-endian bfloat16, and unpickling that dtype swaps the bytes of every bfloat16 array in the process.
        """
        return uuid.uuid4().hex

    def to_pickle_state(self) -> dict[str, object]:
        """Return the fields that go into the pickle of a `ZarrPipeline`."""
        fields: dict[str, object] = {
            "zarr_format": self.metadata.zarr_format,
            "attributes": self.metadata.attributes,
            "key_depth": self.metadata.key_depth,
            "settings": self.settings,
        }
        return fields if self.rounding is None else fields | {"rounding": self.rounding}

    @classmethod
    def from_pickle_state(cls, codecs: Iterable[AnyCodec], fields: dict[str, Any]) -> Self:
        """Undo `to_pickle_state`. With empty `fields`, the state knows nothing but the codecs."""
        metadata_fields = dict(fields)
        settings = metadata_fields.pop("settings", {})
        rounding = metadata_fields.pop("rounding", None)
        return cls(ArrayMetadata(tuple(codecs), **metadata_fields), settings, rounding)

    def make_storable(self, value: Array, spec: compat.ZarrSpec) -> object:
        """Check what is assigned to the array, and put its missing value in place of masked elements."""
        dtype = spec.dtype.to_native_dtype()
        return make_storable(value, dtype, lambda: self.metadata.with_spec(spec).value_for_masked(dtype))

    async def layout(
        self,
        spec: compat.ZarrSpec,
        store_io: StoreIO,
        prefix: str | None,
        *,
        writing: bool,
        also_missing: MissingValues | None = None,
    ) -> ChunkLayout:
        """Return the layout of the array's stored objects.

        Args:
            spec: The spec of a stored object.
            store_io: The store, from which metadata is read if necessary.
            prefix: What all keys of the array begin with, if that is known.
            writing: Whether the layout is for a write. Lossy codecs are then given the missing values, which
                they must preserve.
            also_missing: More missing values for a write to preserve, which the attributes don't declare.
        """
        try:
            layout = self._get_or_build_layout(spec, missing=None)
        except _StoredMetadataNeeded:
            self._zarray_field_names = set(await _read_document(store_io, prefix, ".zarray"))
            layout = self._get_or_build_layout(spec, missing=None)
        if not writing or layout.object_chain.plan.is_exact:
            return layout
        # Another handle or process may have declared a missing value since the array was opened.
        opened = self.metadata.with_spec(spec)
        stored = opened.with_stored_attributes(await _read_document(store_io, prefix, opened.attributes_key))
        missing = (also_missing or MissingValues()).merge(opened.missing_values())
        missing = missing.merge(stored.missing_values())
        return self._get_or_build_layout(spec, missing)

    def _get_or_build_layout(self, spec: compat.ZarrSpec, missing: MissingValues | None) -> ChunkLayout:
        write_empty = spec.config.write_empty_chunks
        # zarr's own spec is no use as a key: in some versions it is unhashable, or unequal to itself.
        key = spec.dtype, compat.from_zarr_spec(spec), spec.config.order, write_empty, repr(missing)
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            plan = plan_existing_array(self.metadata.codecs, spec, self._provenance(), missing, self.rounding)
            layout = self._layouts[key] = ChunkLayout(build_chain(plan), write_empty=write_empty)
        return layout

    async def with_explicit_shuffle_sizes(
        self, metadata: compat.ZarrMetadata, store_io: StoreIO, prefix: str
    ) -> compat.ZarrMetadata:
        """Return the metadata with an ambiguous shuffle size of format 2 replaced by what its writer meant.

        If nothing needs to change, the result is the same object.
        """
        try:
            return resolve_shuffle_sizes(metadata, self._provenance())
        except _StoredMetadataNeeded:
            self._zarray_field_names = set(await _read_document(store_io, prefix, ".zarray"))
            return resolve_shuffle_sizes(metadata, self._provenance())

    def _provenance(self) -> Provenance:
        """Return the clues to which library wrote the array. They may raise `_StoredMetadataNeeded`."""

        def get_names() -> set[str]:
            if self._zarray_field_names is None:
                raise _StoredMetadataNeeded
            return {*self.metadata.attributes, *self._zarray_field_names}

        return Provenance(get_names, self.settings)

    def parse_stored_shape(self, document: BytesLike | None) -> Shape | None:
        """Return the shape in a metadata document, or `None` without a document or a regular grid."""
        if document is None:
            return None
        last_document, shape = self._last_parsed_shape
        if document != last_document:
            document = bytes(document)
            metadata = json.loads(document)
            is_regular = metadata.get("chunk_grid", {"name": "regular"})["name"] == "regular"
            shape = tuple(map(int, metadata["shape"])) if is_regular and "shape" in metadata else None
            self._last_parsed_shape = document, shape
        return shape

    def shape_reader(self, store_io: StoreIO, prefix: str | None) -> Callable[[], Shape | None] | None:
        """Return a function that reads the array's current shape, or `None` unless the store is direct."""
        if prefix is None or not isinstance(store_io, DirectStoreIO):
            return None
        return lambda: self.parse_stored_shape(store_io.read(prefix + self.metadata.shape_key))


async def _read_document(store_io: StoreIO, prefix: str | None, name: str) -> JSONObject:
    """Return one of the array's metadata documents. It is empty if it is missing or `prefix` is unknown."""
    if prefix is None:
        return {}
    (data,) = await store_io.get([prefix + name])
    document: JSONObject = json.loads(bytes(data)) if data else {}
    return document
