"""`StoredArray`: one array as the tools see it, with access to its stored objects and their layout.

A *stored object* is what one key of the store holds: a shard if the array is sharded, and otherwise a chunk.
A *position* is the index of a stored object in the grid of all of them, with one integer for each axis.
"""

import math
import operator
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from zarr.abc.codec import ArrayArrayCodec
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat
from codecjar._backports import cached_property
from codecjar.codecs.serializers.round import Round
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
from codecjar.spec import Shape
from codecjar.stores.computed import ComputedStore
from codecjar.stores.io_for_store import make_store_io
from codecjar.stores.location import StoreLocation, join
from codecjar.tools.dataset.cf import CFEncoding, get_attributes, get_dimension_names
from codecjar.tools.dataset.hierarchy import Node

_MIN_OBJECTS_FOR_LISTING = 100_000
"""A grid with at least this many positions is assumed to be mostly empty."""
_CHUNK_KEY_INDEX = re.compile("[0-9]{1,20}")
"""One index in a chunk's key. No 64-bit integer has more than 20 digits."""

_PickledState: TypeAlias = tuple[AsyncArrayHandle, str, Node, bool, MissingValues | None, Shape | None]


class StoredArray:
    """One array of a store, opened from metadata that has already been read.

    Args:
        location: The root of the dataset.
        node: The array's metadata, and its path below that root.
        writing: Make layouts for writing, which check that the codecs preserve missing values.
        also_missing: Further missing values to preserve, which the attributes don't declare.
        rounding: The `Round` to apply in writes, which no metadata can name.
        origin: If `node` describes only the end of a larger array, the position at which that part begins in
            the larger array's grid. It shifts the keys, and does not apply to the handle `array`.

    Attributes:
        array: The handle through which the values are read and written.
        grid: The number of stored objects along each axis.
        object_count: The number of positions in that grid, whether or not they have been written.
        object_shape: The shape of a stored object, or `None` if the grid is not regular.

    Raises:
        CorruptDataError: The metadata is malformed.
        MissingDependencyError: The array needs a codec or an extension that isn't installed.
        ConfigError: The array comes from another format, and zarr cannot represent it.
    """

    def __init__(
        self,
        location: StoreLocation,
        node: Node,
        *,
        writing: bool = False,
        also_missing: MissingValues | None = None,
        rounding: Round | None = None,
        origin: Shape | None = None,
    ) -> None:
        document = node.document
        if problem := find_read_error(document):
            raise problem
        try:
            for name in codec_names(document):
                require_codec(name, document["zarr_format"])
            metadata = compat.parse_array_metadata(with_codec_objects(normalise_for_zarr(document)))
            # The tools must read an absent chunk as the fill value, whatever the user has configured.
            config = compat.drop_unknown_config({"read_missing_chunks": True})
            inner = AsyncArrayHandle(metadata, location.store_path / node.path, config)
        except CodecError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
            # Metadata that has the right structure probably names an extension that this zarr lacks.
            if is_well_formed(document) and not isinstance(error, ArithmeticError):
                raise MissingDependencyError(f"this zarr cannot parse {node.key!r}: {error}") from error
            raise CorruptDataError(f"zarr cannot read the metadata {node.key!r}: {error}") from error
        inner.array_state.rounding = rounding
        self._set_attributes(inner, location, node, writing, also_missing, origin)

    def _set_attributes(
        self,
        inner: AsyncArrayHandle,
        location: StoreLocation,
        node: Node,
        writing: bool,
        also_missing: MissingValues | None,
        origin: Shape | None,
    ) -> None:
        """Finish building the object, whether it is being opened or unpickled."""
        self.location = location
        self.node = node
        self.path = node.path
        self.document = node.document
        self._inner = inner
        self._writing = writing
        self._also_missing = also_missing
        self.array = as_handle(inner)
        self.grid = compat.grid_shape(inner)
        self._origin = origin
        self.object_count = math.prod(self.grid)
        self.object_shape = compat.stored_chunk_shape(inner.metadata)
        self._layouts: dict[tuple[int, ...], ChunkLayout] = {}  # by the shape of the stored object
        self.text_sizes: tuple[int, int] | None = None
        """For an array of strings, the decoded size of the largest measured chunk, and of all of them.

        `tools.memory_budget` measures the chunks when it first needs to, and caches the result here.
        """

    def __getstate__(self) -> _PickledState:
        root = self.location.store_path.path
        return self._inner, root, self.node, self._writing, self._also_missing, self._origin

    def __setstate__(self, state: _PickledState) -> None:
        inner, root, node, writing, also_missing, origin = state
        location = StoreLocation(StorePath(inner.store_path.store, root), writable=False)
        self._set_attributes(inner, location, node, writing, also_missing, origin)

    @property
    def variable(self) -> SourceVariable | None:
        """The variable of another format or library behind this array, or `None` if it is really zarr."""
        return get_source_variable(self.location, self.path)

    @property
    def is_xarray_decoded(self) -> bool:
        """Whether the array is a variable of an xarray object, with the values that the user sees."""
        return self.variable is not None and self.variable.encoded_dtype is not None

    @property
    def is_xarray_non_numeric(self) -> bool:
        """Whether the array is an xarray variable of dates, durations or text, read through `variable`."""
        variable = self.variable
        return variable is not None and self.is_xarray_decoded and not is_numeric(variable)

    @cached_property
    def metadata(self) -> ArrayMetadata:
        """The parsed metadata. The attributes and names are the node's, which a tool may have added to."""
        has_names = bool(get_dimension_names(self.node))
        return replace(
            self._inner.array_state.metadata,
            attributes=get_attributes(self.node),
            has_dimension_names=has_names,
        )

    @cached_property
    def missing_values(self) -> MissingValues:
        """The values that mean "no data": those that the metadata implies, and `also_missing`."""
        missing = self.metadata.missing_values(
            is_netcdf=self.variable is not None and self.variable.is_netcdf
        )
        return missing if self._also_missing is None else self._also_missing.merge(missing)

    @cached_property
    def encoding(self) -> CFEncoding:
        """How the stored numbers map to physical units."""
        return CFEncoding.of(get_attributes(self.node), self.array.dtype)

    @property
    def codecs(self) -> list[Any]:
        """The codecs, as codecjar's classes where those exist.

        If sharding is the array's only codec, these are the codecs inside the shards.
        """
        codecs = codec_arguments.list_array_codecs(self.array)
        if self.rounding is None:
            return codecs
        position = sum(isinstance(codec, ArrayArrayCodec) for codec in codecs)
        return [*codecs[:position], self.rounding, *codecs[position:]]

    @property
    def rounding(self) -> Round | None:
        return self._inner.array_state.rounding

    def region(self, position: tuple[int, ...]) -> list[range]:
        """Return, for each axis, the indices of the elements in a stored object. The grid must be regular."""
        axes = zip(position, self.object_shape or (), self.array.shape, strict=True)
        return [
            range(index * object_length, min((index + 1) * object_length, length))
            for index, object_length, length in axes
        ]

    def parse_chunk_key(self, name: str) -> tuple[int, ...] | None:
        """Return the position for a key relative to the array's path, or `None` if it is no chunk key."""
        # Every chunk key encoding writes the indices in decimal, so extract them and check by encoding again.
        position = tuple(map(int, _CHUNK_KEY_INDEX.findall(name))) if self.grid else ()
        if len(position) != len(self.grid) or self._inner.metadata.encode_chunk_key(position) != name:
            return None
        if self._origin is not None:
            position = tuple(map(operator.sub, position, self._origin))
        return (
            position
            if all(0 <= index < count for index, count in zip(position, self.grid, strict=True))
            else None
        )

    def key(self, position: tuple[int, ...]) -> str:
        """Return the key of a stored object, relative to the root of the dataset."""
        if self._origin is not None:
            position = tuple(map(operator.add, position, self._origin))
        return join(self.path, self._inner.metadata.encode_chunk_key(position))

    def key_of_chunk(self, chunk_position: Shape) -> str:
        """Return the key of the stored object that holds a chunk, given its position among all chunks."""
        shard = self.layout().shard
        return self.key(
            chunk_position if shard is None else tuple(map(operator.floordiv, chunk_position, shard.grid))
        )

    def layout(self, position: tuple[int, ...] | None = None) -> ChunkLayout:
        """Return how a stored object is encoded. `position` matters only if the grid is not regular."""
        shape = self.object_shape or compat.chunk_shape_at(self._inner, position or (0,) * len(self.grid))
        if shape not in self._layouts:
            spec = compat.chunk_spec(self._inner.metadata, self._inner.config, shape)
            store_io = make_store_io(self.location.store)
            prefix = self._inner.prefix
            self._layouts[shape] = store_io.run(
                self._inner.array_state.layout(
                    spec, store_io, prefix, writing=self._writing, also_missing=self._also_missing
                )
            )
        return self._layouts[shape]

    def resolve_ambiguous_metadata(self) -> Any:
        """Return a handle whose metadata states what format 2 leaves ambiguous, such as a shuffle's size.

        If nothing is ambiguous, the result is `self.array` itself.
        """
        store_io = make_store_io(self.location.store)
        inner = self._inner
        metadata = store_io.run(
            inner.array_state.with_explicit_shuffle_sizes(inner.metadata, store_io, inner.prefix)
        )
        if metadata is inner.metadata:
            return self.array
        return as_handle(AsyncArrayHandle(metadata, inner.store_path))

    def enable_writing_empty_chunks(self) -> None:
        """Make later layouts store even the chunks that hold nothing but the fill value."""
        self._inner = self._inner.with_config({"write_empty_chunks": True})
        self._layouts.clear()

    def is_worth_listing(self, location: StoreLocation) -> bool:
        """Say whether to list the array's keys in `location`, rather than to request each possible key.

        Listing pays off for a very large grid, which is probably mostly empty. It saves nothing in a
        `ComputedStore`, which presents another format as zarr and lists every possible key.
        """
        return (
            self.object_count >= _MIN_OBJECTS_FOR_LISTING
            and location.can_list
            and not isinstance(location.store, ComputedStore)
        )

    def candidate_positions(self) -> Iterator[tuple[int, ...]]:
        """Return the positions at which an object may be stored. Some of them may turn out to be empty."""
        if self.is_worth_listing(self.location):
            return self.list_stored_positions(self.location)
        return grid_positions(self.grid)

    def list_stored_positions(self, location: StoreLocation) -> Iterator[tuple[int, ...]]:
        """List the keys under the array's path in `location`, and return the positions that they name."""
        positions = map(self.parse_chunk_key, location.list_keys(self.path))
        return (position for position in positions if position is not None)
