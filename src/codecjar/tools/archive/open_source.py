"""`OpenSource`: one source of an archive, of whatever kind, with each variable's encoding and axis."""

import posixpath
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from codecjar._backports import cached_property
from codecjar.core.missing_values import PACKING_ATTRIBUTES, declare_from_source
from codecjar.engine.grid import grow_block_shape, iter_tiles
from codecjar.errors import CodecError, ConfigError
from codecjar.sources import xarray_objects
from codecjar.sources.attributes import attributes_to_json
from codecjar.sources.open_source import find_reader
from codecjar.sources.variables import Region, SourceContents, SourceVariable, SourceWarning
from codecjar.sources.virtual_store import parent_groups
from codecjar.sources.xarray_encodings import find_lossless_encodings
from codecjar.spec import Array
from codecjar.stores.location import StoreLocation, is_url, join
from codecjar.tools.archive.characters import StringArray, match_strings
from codecjar.tools.archive.downloads import Downloads
from codecjar.tools.archive.encoding import ValueEncoding
from codecjar.tools.archive.zarr_source import read_zarr
from codecjar.tools.dataset.cf import find_lossless_paths
from codecjar.tools.dataset.hierarchy import Node, walk

Dimension: TypeAlias = str | int
"""The name of a dimension, or the number of an axis in arrays that have no names for them."""

_TILE_BYTES = 1 << 20
_BOUNDS_ATTRIBUTES = "bounds", "climatology"


@dataclass(frozen=True)
class ArchiveVariable:
    """A variable, with what an archive needs to know about it.

    Attributes:
        array: The variable, with its attributes as JSON.
        encoding: How its values are stored.
        axis: The axis along which it grows, or `None` if it is fixed.
        dimension_path: The dimension along which it grows, or `None` if it is fixed.
        bounds_of: The path of the coordinate whose bounds it holds, if it does.
    """

    array: SourceVariable
    encoding: ValueEncoding
    axis: int | None
    dimension_path: str | None
    bounds_of: str | None

    def iter_tiles(self) -> Iterator[Region]:
        """Yield regions that cover the variable, and are each a few whole chunks."""
        array = self.array
        if all(array.shape):
            chunk_shape = tuple(map(min, array.chunks or (1,) * len(array.shape), array.shape))
            tile_shape = grow_block_shape(chunk_shape, array.shape, max(array.dtype.itemsize, 1), _TILE_BYTES)
            yield from iter_tiles(array.shape, tile_shape)

    def read(self, region: Region) -> Array:
        """Return the stored values of a region, in the encoding's dtype."""
        return np.asarray(self.array.read(region), self.encoding.dtype)

    def loaded(self) -> "ArchiveVariable":
        """Return this variable with all its values in memory."""
        values = self.read(tuple(slice(0, length) for length in self.array.shape))
        return replace(self, array=replace(self.array, read=values.__getitem__))


class OpenSource:
    """The contents of one source. Call `close` when they are no longer needed.

    Attributes:
        name: What to call the source in messages.
        contents: What the source's reader found.
        zarr_format: The source's format, if it is zarr.
    """

    def __init__(
        self, name: str, contents: SourceContents, dimension: Dimension, zarr_format: int | None = None
    ) -> None:
        self.name = name
        self.contents = contents
        self.zarr_format = zarr_format
        self.dimension = dimension
        self._variables: dict[str, ArchiveVariable] = {}

    def close(self) -> None:
        self.contents.close()

    @cached_property
    def nodes(self) -> list[Node]:
        """The groups and variables, with just enough metadata to follow their references to each other."""
        nodes = [
            Node(path, path, {"node_type": "group", "attributes": attributes_to_json(attributes)[0]})
            for path, attributes in self.contents.groups.items()
        ]
        for path, variable in self.contents.variables.items():
            document: dict[str, object] = {"node_type": "array"}
            if isinstance(variable, SourceVariable):
                document["attributes"] = attributes_to_json(variable.attributes)[0]
                document["dimension_names"] = list(variable.dimensions or ())
            nodes.append(Node(path, path, document))
        return nodes

    def variable(self, path: str) -> ArchiveVariable:
        """Return a variable that `contents` has and that can be read."""
        if path not in self._variables:
            self._variables[path] = self._describe(path)
        return self._variables[path]

    def unpack_like(self, path: str, other: ValueEncoding) -> None:
        """Unpack a variable in the precision of `other` from now on, if both have the same packing."""
        variable = self.variable(path)
        if variable.encoding.dtype == other.dtype and variable.encoding.packing == other.packing:
            encoding = replace(variable.encoding, physical_dtype=other.physical_dtype)
            self._variables[path] = replace(variable, encoding=encoding)

    def is_coordinate(self, path: str) -> bool:
        """Say whether there is a variable at a dimension path, with only that dimension."""
        variable = self.contents.variables.get(path)
        return isinstance(variable, SourceVariable) and variable.dimensions == (self.dimension,)

    def _describe(self, path: str) -> ArchiveVariable:
        array = self.contents.variables[path]
        assert isinstance(array, SourceVariable)
        bounds_of = self._coordinate_by_bounds.get(path)
        inherited = {}
        if bounds_of is not None and isinstance(parent := self.contents.variables[bounds_of], SourceVariable):
            units = {
                name: parent.attributes[name] for name in ("units", "calendar") if name in parent.attributes
            }
            inherited = attributes_to_json(units)[0]

        attributes, fill_value, warnings = declare_from_source(
            array.attributes, array.dtype, array.fill_value
        )
        json_attributes, json_warnings = attributes_to_json(attributes)
        self.contents.notes.extend(SourceWarning(path, text) for text in (*warnings, *json_warnings))
        # JSON doesn't tell float32 from float64, so look at the original attributes for that.
        packing = [attributes[name] for name in PACKING_ATTRIBUTES if name in attributes]
        has_float32_packing = all(np.asarray(value).dtype == np.float32 for value in packing)
        array = replace(array, attributes=json_attributes, fill_value=fill_value)
        encoding = ValueEncoding.of(array, inherited, has_float32_packing=has_float32_packing)
        axis = self._find_axis(path, array)
        return ArchiveVariable(
            array=array,
            encoding=encoding,
            axis=axis,
            dimension_path=None if axis is None else self._find_dimension_path(path),
            bounds_of=bounds_of,
        )

    @cached_property
    def _coordinate_by_bounds(self) -> dict[str, str]:
        """For the path of each array of bounds, the path of its coordinate."""
        return {
            join(
                posixpath.dirname(path), name.decode(errors="replace") if isinstance(name, bytes) else name
            ): path
            for path, variable in self.contents.variables.items()
            if isinstance(variable, SourceVariable)
            for name in map(variable.attributes.get, _BOUNDS_ATTRIBUTES)
            if isinstance(name, str | bytes)
        }

    def _find_axis(self, path: str, array: SourceVariable) -> int | None:
        if isinstance(self.dimension, int):
            return self.dimension if self.dimension < len(array.shape) else None
        axes = [axis for axis, name in enumerate(array.dimensions or ()) if name == self.dimension]
        if len(axes) > 1:
            raise ConfigError(
                f"{path} in {self.name} has the dimension {self.dimension!r} twice, so it cannot grow along "
                f"it: leave it out with exclude=[{path!r}]"
            )
        return axes[0] if axes else None

    def _find_dimension_path(self, path: str) -> str:
        """Return the path of the nearest coordinate, in the variable's group or in a group above it."""
        if isinstance(self.dimension, int):  # Nothing says that two arrays share this axis.
            return f"{path}[axis {self.dimension}]"
        candidates = [join(group, self.dimension) for group in parent_groups(path)] or [self.dimension]
        return next(filter(self.is_coordinate, candidates), candidates[0])


@contextmanager
def name_source_in_errors(name: str) -> Iterator[None]:
    """Make sure that a codecjar error raised in the block says which source it is about."""
    try:
        yield
    except CodecError as error:
        if posixpath.basename(name) not in str(error):
            error.args = (f"{name}: {error.args[0]}",)
        raise


def open_archive_source(
    name: str,
    source: object,
    dimension: Dimension,
    storage_options: Mapping[str, object] | None,
    store_strings: Mapping[str, StringArray],
    downloads: Downloads,
) -> OpenSource:
    """Open anything that `convert` takes as a source.

    `store_strings` describes, by path, the arrays of strings in the store that the source is to match.
    """
    zarr_format = None
    with name_source_in_errors(name):
        if xarray_objects.is_xarray(source):
            encodings, notes = find_lossless_encodings(source, lambda _path: True)
            contents = xarray_objects.read_xarray(source, drop_coords=False, encodings=encodings)
            contents.notes.extend(notes)
        elif (reader := find_reader(source, storage_options=storage_options)) is not None:
            if isinstance(source, str) and is_url(source):
                contents = downloads.read(source)
            else:
                contents = reader.read(*reader.arguments)
        else:
            location = StoreLocation(source, writable=False, storage_options=storage_options)
            nodes = list(walk(location))
            contents = read_zarr(location, nodes)
            zarr_format = nodes[0].document["zarr_format"]
    with ExitStack() as on_error:
        on_error.callback(contents.close)
        if isinstance(dimension, str) and _has_scalar_coordinate(contents, dimension):
            contents = _add_dimension(OpenSource(name, contents, dimension), dimension)
        contents = match_strings(contents, store_strings)
        on_error.pop_all()
    return OpenSource(name, contents, dimension, zarr_format)


def _has_scalar_coordinate(contents: SourceContents, dimension: str) -> bool:
    variable = contents.variables.get(dimension)
    return isinstance(variable, SourceVariable) and not variable.shape


def _add_dimension(source: OpenSource, dimension: str) -> SourceContents:
    """Turn a scalar coordinate into a dimension of length 1, as for a file that holds one time step.

    The coordinate, its bounds and the data get the new axis. The other coordinates stay as they are.
    """

    def read_with_axis(variable: SourceVariable, region: Region) -> Array:
        return np.asarray(variable.read(region[1:]))[np.newaxis][region[0]]

    coordinates = find_lossless_paths(source.nodes)
    variables = dict(source.contents.variables)
    for path, variable in variables.items():
        if isinstance(variable, SourceVariable) and (
            path not in coordinates or dimension in (path, source.variable(path).bounds_of)
        ):
            variables[path] = replace(
                variable,
                shape=(1, *variable.shape),
                chunks=None if variable.chunks is None else (1, *variable.chunks),
                dimensions=(dimension, *(variable.dimensions or ())),
                read=partial(read_with_axis, variable),
                read_when_closed=None,
            )
    return replace(source.contents, variables=variables)
