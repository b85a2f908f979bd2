"""A stored array as the tools see it: keys, and the layout of their bytes."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from codecjar import _zarr_compat as compat
from codecjar.codecs import registry
from codecjar.codecs.opening import existing_array, with_our_names
from codecjar.engine.grid import every_cell
from codecjar.engine.layout import Layout
from codecjar.errors import CodecError, CorruptDataError, MissingDependencyError
from codecjar.handles.array import adopt
from codecjar.handles.async_array import AsyncHandle
from codecjar.stores.choice import keys_of
from codecjar.stores.place import Place, join
from codecjar.tools.nodes import Node

_WORTH_LISTING = 100_000


class StoredArray:
    """Raises `MissingDependencyError` for an unknown codec, and `CorruptDataError` for bad metadata."""

    def __init__(self, place: Place, node: Node, *, writing: bool = False) -> None:
        self.place, self.path, self._writing = place, node.path, writing
        self.document = node.document
        try:
            if unknown := [
                name for name in _codec_names(self.document) if not _is_installed(name, self.document)
            ]:
                raise MissingDependencyError(f"the codec {unknown[0]!r} is not installed", codec=unknown[0])
            with existing_array(), with_our_names():
                metadata = compat.array_metadata(self.document)
            self._inner: Any = AsyncHandle(metadata, place.store_path / node.path)
        except CodecError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
            if "No Zarr data type found" in str(error):  # an extension, most likely
                raise MissingDependencyError(f"its data type is not installed: {error}") from error
            raise CorruptDataError(f"zarr cannot read the metadata {node.key!r}: {error}") from error
        self.array, self.grid = adopt(self._inner), compat.grid_shape(self._inner)
        self.count, self.edges = math.prod(self.grid), compat.stored_chunk_shape(metadata)
        self._layouts: dict[tuple[int, ...], Layout] = {}

    def key(self, coordinates: tuple[int, ...]) -> str:
        return join(self.path, self._inner.metadata.encode_chunk_key(coordinates))

    def layout(self, coordinates: tuple[int, ...] | None = None) -> Layout:
        shape = self.edges or compat.chunk_shape_at(self._inner, coordinates or (0,) * len(self.grid))
        if shape not in self._layouts:
            spec = compat.chunk_spec(self._inner.metadata, self._inner.config, shape)
            keys, prefix = keys_of(self.place.store), self._inner.prefix
            self._layouts[shape] = keys.run(
                self._inner.facts.layout(spec, keys, prefix, writing=self._writing)
            )
        return self._layouts[shape]

    def as_meant(self) -> Any:
        """Return the array with what format 2 leaves ambiguous spelt out, or the same array."""
        keys, inner = keys_of(self.place.store), self._inner
        metadata = keys.run(inner.facts.as_meant(inner.metadata, keys, inner.prefix))
        return self.array if metadata is inner.metadata else adopt(AsyncHandle(metadata, inner.store_path))

    def write_empty_chunks(self) -> None:
        self._inner = self._inner.with_config({"write_empty_chunks": True})
        self._layouts.clear()

    def is_vast(self, place: Place) -> bool:
        """Say whether to list the keys in `place` rather than try each: a vast grid is mostly empty."""
        web = str(place.store_path).startswith("http")  # where a listing may be empty for want of an index
        return self.count >= _WORTH_LISTING and place.store.supports_listing and not web

    def candidates(self) -> Iterator[tuple[int, ...]]:
        """Yield the coordinates of every key that may exist."""
        return self.listed_in(self.place) if self.is_vast(self.place) else every_cell(self.grid)

    def listed_in(self, place: Place) -> Iterator[tuple[int, ...]]:
        for name in place.listing(self.path):
            found = tuple(map(int, re.findall(r"\d+", name)))
            inside = len(found) == len(self.grid) and all(map(int.__lt__, found, self.grid))
            if inside and self.key(found) == join(self.path, name):
                yield found


def windows(items: Iterator[Any], item_bytes: int) -> Iterator[list[Any]]:
    """Cut work into lists that are small enough to hold, and long enough to keep every thread busy."""
    length = max(2, min(1024, (32 << 20) // max(item_bytes, 1)))
    while window := list(itertools.islice(items, length)):
        yield window


def _codec_names(document: dict[str, Any]) -> Iterator[str]:
    if document.get("zarr_format") == 2:
        yield from (
            codec["id"] for codec in [*(document.get("filters") or ()), document.get("compressor")] if codec
        )
        return
    for codec in [*document.get("codecs", ()), *document.get("index_codecs", ())]:
        yield (name := codec if isinstance(codec, str) else codec["name"])
        if name == "sharding_indexed":
            yield from _codec_names(codec["configuration"])


def _is_installed(name: str, document: dict[str, Any]) -> bool:
    if document.get("zarr_format") == 2:
        return compat.numcodecs_knows(name) or registry.by_id(name) is not None
    return bool(compat.zarr_codec_paths(name)) or registry.by_name(name) is not None
