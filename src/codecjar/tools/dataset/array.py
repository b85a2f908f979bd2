"""A stored array as the tools see it: keys, and the layout of their bytes."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar._backports import cached_property
from codecjar.core.missing_values import MissingValues
from codecjar.engine.grid import grid_positions
from codecjar.engine.layout import ChunkLayout
from codecjar.errors import CodecError, CorruptDataError, MissingDependencyError
from codecjar.handles.array import as_handle
from codecjar.handles.async_array import AsyncArrayHandle
from codecjar.metadata import codec_arguments
from codecjar.metadata.array_metadata import ArrayMetadata
from codecjar.metadata.documents import (
    codec_names,
    find_read_error,
    is_well_formed,
    normalise_for_zarr,
    require_codec,
)
from codecjar.metadata.parsing import with_codec_objects
from codecjar.sources.open_source import get_source_variable
from codecjar.sources.variables import SourceVariable
from codecjar.sources.xarray_objects import is_numeric
from codecjar.stores.computed import ComputedStore
from codecjar.stores.io_for_store import make_store_io
from codecjar.stores.location import StoreLocation, join
from codecjar.tools.dataset.cf import CFEncoding, get_attributes, get_dimension_names
from codecjar.tools.dataset.hierarchy import Node

_WORTH_LISTING = 100_000
_NUMBERS = re.compile("[0-9]{1,20}")


class StoredArray:
    """One array of a store.

    Args:
        location: The store.
        node: The array in it.
        writing: Its layouts are for writing, and so guard the missing values.
        also_missing: What they must guard although the attributes don't declare it.

    Raises:
        CorruptDataError: Its metadata is wrong.
        MissingDependencyError: It needs a codec or an extension that isn't installed.
        ConfigError: It is an array of another format that zarr cannot hold.
    """

    def __init__(
        self,
        location: StoreLocation,
        node: Node,
        *,
        writing: bool = False,
        also_missing: MissingValues | None = None,
    ) -> None:
        document = node.document
        if problem := find_read_error(document):
            raise problem
        try:
            for name in codec_names(document):
                require_codec(name, document["zarr_format"])
            metadata = compat.parse_array_metadata(with_codec_objects(normalise_for_zarr(document)))
            config = compat.drop_unknown_config(
                {"read_missing_chunks": True}
            )  # whatever the user's arrays do
            inner = AsyncArrayHandle(metadata, location.store_path / node.path, config)
        except CodecError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
            if is_well_formed(document) and not isinstance(error, ArithmeticError):  # an extension, perhaps
                raise MissingDependencyError(f"this zarr cannot parse {node.key!r}: {error}") from error
            raise CorruptDataError(f"zarr cannot read the metadata {node.key!r}: {error}") from error
        self._adopt(inner, location, node, writing, also_missing)

    def _adopt(
        self,
        inner: Any,
        location: StoreLocation,
        node: Node,
        writing: bool,
        also_missing: MissingValues | None,
    ) -> None:
        self.location, self.node, self.path, self.document = location, node, node.path, node.document
        self._inner: AsyncArrayHandle = inner
        self._writing, self._also_missing = writing, also_missing
        self.array, self.grid = as_handle(inner), compat.grid_shape(inner)
        self.object_count, self.object_shape = math.prod(self.grid), compat.stored_chunk_shape(inner.metadata)
        self._layouts: dict[tuple[int, ...], ChunkLayout] = {}
        self.text_sizes: tuple[int, int] | None = None
        """The bytes of text in its largest chunk and in all that were measured, once someone has."""

    def __getstate__(self) -> tuple[Any, ...]:
        return self._inner, self.location.store_path.path, self.node, self._writing, self._also_missing

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        inner, root, node, *options = state
        self._adopt(
            inner, StoreLocation(StorePath(inner.store_path.store, root), writable=False), node, *options
        )

    @property
    def variable(self) -> SourceVariable | None:
        """What lies behind it, if that is not zarr."""
        return get_source_variable(self.location, self.path)

    @property
    def is_decoded(self) -> bool:
        """Whether it is a variable of an xarray object, with the values that the user sees."""
        return self.variable is not None and self.variable.encoded_dtype is not None

    @property
    def is_decoded_object(self) -> bool:
        """Whether those values are dates, durations or text, which only its `variable` can read."""
        return self.is_decoded and not is_numeric(self.variable)

    @cached_property
    def metadata(self) -> ArrayMetadata:
        """Its metadata, with the attributes and dimension names of its node, which the tools may add to."""
        has_names = bool(get_dimension_names(self.node))
        return replace(
            self._inner.facts.metadata, attributes=get_attributes(self.node), has_dimension_names=has_names
        )

    @cached_property
    def missing_values(self) -> MissingValues:
        missing = self.metadata.missing_values(
            is_netcdf=self.variable is not None and self.variable.is_netcdf
        )
        return missing if self._also_missing is None else self._also_missing.merge(missing)

    @cached_property
    def encoding(self) -> CFEncoding:
        return CFEncoding.of(get_attributes(self.node), self.array.dtype)

    @property
    def codecs(self) -> list[Any]:
        """Its codecs, as ours where we have them. Those of a plain shard stand for the shard."""
        return codec_arguments.list_array_codecs(self.array)

    def region(self, coordinates: tuple[int, ...]) -> list[range]:
        """Return the cells that a key holds, on a regular grid."""
        axes = zip(coordinates, self.object_shape or (), self.array.shape, strict=True)
        return [range(at * edge, min((at + 1) * edge, length)) for at, edge, length in axes]

    def parse_chunk_key(self, name: str) -> tuple[int, ...] | None:
        """Return which key a name under the array's path is, or `None` if it is none of them."""
        found = tuple(map(int, _NUMBERS.findall(name))) if self.grid else ()
        is_inside = len(found) == len(self.grid) and all(map(int.__lt__, found, self.grid))
        return found if is_inside and self._inner.metadata.encode_chunk_key(found) == name else None

    def key(self, coordinates: tuple[int, ...]) -> str:
        return join(self.path, self._inner.metadata.encode_chunk_key(coordinates))

    def layout(self, coordinates: tuple[int, ...] | None = None) -> ChunkLayout:
        shape = self.object_shape or compat.chunk_shape_at(self._inner, coordinates or (0,) * len(self.grid))
        if shape not in self._layouts:
            spec = compat.chunk_spec(self._inner.metadata, self._inner.config, shape)
            keys, prefix = make_store_io(self.location.store), self._inner.prefix
            self._layouts[shape] = keys.run(
                self._inner.facts.layout(
                    spec, keys, prefix, writing=self._writing, also_missing=self._also_missing
                )
            )
        return self._layouts[shape]

    def resolve_ambiguous_metadata(self) -> Any:
        """Return the array with what format 2 leaves ambiguous spelt out, or the same array."""
        keys, inner = make_store_io(self.location.store), self._inner
        metadata = keys.run(inner.facts.as_meant(inner.metadata, keys, inner.prefix))
        return (
            self.array
            if metadata is inner.metadata
            else as_handle(AsyncArrayHandle(metadata, inner.store_path))
        )

    def write_empty_chunks(self) -> None:
        self._inner = self._inner.with_config({"write_empty_chunks": True})
        self._layouts.clear()

    def is_large_and_sparse(self, location: StoreLocation) -> bool:
        """Say whether to list the keys in `location` rather than try each: a vast grid is mostly empty."""
        return (
            self.object_count >= _WORTH_LISTING
            and location.can_list
            and not isinstance(location.store, ComputedStore)
        )

    def candidate_positions(self) -> Iterator[tuple[int, ...]]:
        """Yield the coordinates of every key that may exist."""
        return (
            self.list_stored_positions(self.location)
            if self.is_large_and_sparse(self.location)
            else grid_positions(self.grid)
        )

    def list_stored_positions(self, location: StoreLocation) -> Iterator[tuple[int, ...]]:
        return (
            at for name in location.list_keys(self.path) if (at := self.parse_chunk_key(name)) is not None
        )
