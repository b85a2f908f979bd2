"""`ArrayFacts`: what a pipeline knows of its array. zarr hands it little more than the spec of a chunk."""

import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import zarr

from codecjar import _zarr_compat as compat
from codecjar.codecs.flavours import listed
from codecjar.codecs.missing_values import MissingValues, value_for_masked
from codecjar.codecs.traits import Provenance
from codecjar.engine.cache import Cache
from codecjar.engine.layout import Layout
from codecjar.engine.values import storable
from codecjar.metadata.formats import plan_stored, settled
from codecjar.pipeline.binding import bind
from codecjar.spec import BytesLike
from codecjar.stores.base import DirectKeys, Keys

_KEPT_INDEX_BYTES = 4 << 20
_MOST_LAYOUTS = 256


class _MetadataNeeded(Exception):
    """A codec has asked for what only the stored metadata shows."""


@dataclass
class ArrayFacts:
    """The defaults stand for an unknown array, as inside zarr's own code for shards.

    Attributes:
        codecs: The stored codecs.
        zarr_format: 2 or 3.
        attributes: The dict in zarr's metadata, which zarr updates in place.
        key_depth: How many parts of a chunk's key follow the array's path.
        settings: The section `codecjar` of zarr's configuration, as it was when the array was opened.
        cache: The cache that the user asked for.
        indexes: The shard indexes that have a version.
    """

    codecs: Sequence[Any]
    zarr_format: int = 3
    attributes: dict[str, Any] = field(default_factory=dict)
    key_depth: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    cache: Cache | None = None
    indexes: Cache = field(default_factory=lambda: Cache(_KEPT_INDEX_BYTES))
    _layouts: dict[Any, Layout] = field(default_factory=dict)
    _stored_names: set[str] | None = None
    _last_shape: tuple[bytes, tuple[int, ...] | None] = b"", None

    @classmethod
    def of(cls, metadata: Any) -> Self:
        depth = metadata.encode_chunk_key((0,) * len(metadata.shape)).count("/") + 1
        settings = dict(zarr.config.get("codecjar", {}))
        return cls(compat.stored_codecs(metadata), metadata.zarr_format, metadata.attributes, depth, settings)

    @property
    def caches(self) -> list[Cache]:
        return [self.indexes] if self.cache is None else [self.cache]

    def travelling(self) -> dict[str, Any]:
        """Return the fields that go into the pickle of a pipeline."""
        return {name: getattr(self, name) for name in ("zarr_format", "attributes", "key_depth", "settings")}

    def storable(self, value: Any, spec: compat.ZarrSpec) -> Any:
        """Check what is assigned to the array, and put its missing value in place of masked elements."""
        dtype, fill = spec.dtype.to_native_dtype(), spec.fill_value if self.zarr_format == 2 else None
        return storable(value, dtype, lambda: value_for_masked(self.attributes, dtype, fill))

    def prefix_of(self, key: str) -> str | None:
        """Return what the keys of a chunk's array begin with."""
        if self.key_depth is None:
            return None
        return "".join(f"{part}/" for part in key.split("/")[: -self.key_depth])

    async def layout(
        self,
        spec: compat.ZarrSpec,
        keys: Keys,
        prefix: str | None,
        *,
        writing: bool,
        also_missing: MissingValues | None = None,
    ) -> Layout:
        """Return how chunks of this spec are coded.

        `also_missing` has values that a write must keep missing although the attributes don't declare them.
        """
        try:
            layout = self._layout(spec, None)
        except _MetadataNeeded:  # zarr drops the names in `.zarray` that it doesn't know
            self._stored_names = set(await _document(keys, prefix, ".zarray"))
            layout = self._layout(spec, None)
        if not writing or layout.key_chain.plan.is_exact:
            return layout
        # Anyone may have declared a missing value since the array was opened.
        if self.zarr_format == 2:
            stored, fill, has_names = await _document(keys, prefix, ".zattrs"), spec.fill_value, False
        else:
            document = await _document(keys, prefix, "zarr.json")
            stored, fill = document.get("attributes") or {}, None
            has_names = bool(document.get("dimension_names"))
        missing, dtype = also_missing or MissingValues(), spec.dtype.to_native_dtype()
        for attributes in self.attributes, stored:
            missing = missing.merged(
                MissingValues.of(attributes, dtype, format_2_fill=fill, has_dimension_names=has_names)
            )
        return self._layout(spec, missing)

    def _layout(self, spec: compat.ZarrSpec, missing: MissingValues | None) -> Layout:
        write_empty = spec.config.write_empty_chunks
        key = spec.dtype, compat.from_zarr_spec(spec), spec.config.order, write_empty, repr(missing)
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            plan = plan_stored(self.codecs, spec, self._provenance(spec.dtype.to_native_dtype()), missing)
            layout = self._layouts[key] = Layout(bind(plan), write_empty=write_empty)
        return layout

    async def as_meant(self, metadata: Any, keys: Keys, prefix: str) -> Any:
        """Return the array's metadata with what format 2 leaves ambiguous spelt out, or the same object."""
        if self.zarr_format == 3:
            return metadata
        stored = [*(metadata.filters or ()), *listed(metadata.compressor)]
        provenance = self._provenance(metadata.dtype.to_native_dtype())
        try:
            meant = [settled(codec, provenance) for codec in stored]
        except _MetadataNeeded:
            self._stored_names = set(await _document(keys, prefix, ".zarray"))
            return await self.as_meant(metadata, keys, prefix)
        if all(map(operator.is_, meant, stored)):
            return metadata
        compressor = metadata.compressor and meant.pop()
        return replace(metadata, filters=tuple(meant) or None, compressor=compressor)

    def _provenance(self, dtype: np.dtype[Any]) -> Provenance:
        def names() -> set[str]:
            if self._stored_names is None:
                raise _MetadataNeeded
            return {*self.attributes, *self._stored_names}

        return Provenance(dtype, names, self.settings)

    @property
    def document_name(self) -> str:
        """The key, under the array's path, that holds its shape."""
        return ".zarray" if self.zarr_format == 2 else "zarr.json"

    def shape_in(self, document: BytesLike | None) -> tuple[int, ...] | None:
        """Return the shape in the stored metadata, if its grid is regular."""
        text, shape = self._last_shape
        if document is not None and document != text:
            metadata = json.loads(text := bytes(document))
            is_regular = metadata.get("chunk_grid", {"name": "regular"})["name"] == "regular"
            shape = tuple(map(int, metadata["shape"])) if is_regular and "shape" in metadata else None
            self._last_shape = text, shape
        return None if document is None else shape

    def shape_reader(self, keys: Keys, prefix: str | None) -> Callable[[], tuple[int, ...] | None] | None:
        """Return a way to the array's present shape, where that costs next to nothing."""
        if prefix is None or not isinstance(keys, DirectKeys):
            return None
        return lambda: self.shape_in(keys.read(prefix + self.document_name))


async def _document(keys: Keys, prefix: str | None, name: str) -> dict[str, Any]:
    (data,) = [None] if prefix is None else await keys.get([prefix + name])
    document: dict[str, Any] = json.loads(bytes(data)) if data else {}
    return document
