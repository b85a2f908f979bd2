"""`VirtualStore`: the arrays of another library, presented as a read-only zarr store.

The *source* is the file or object that holds those arrays, such as a NetCDF file or an xarray `Dataset`.

The store has format 3 and no compression. Its metadata documents are built when it is opened, and a chunk is
read from the source and serialised only when its key is requested. Of the variable-length dtypes, kind "T"
holds text and kind "O" holds bytes.
"""

import json
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Literal
from urllib.parse import quote

import numpy as np
import zarr

from codecjar import _zarr_compat as compat
from codecjar._backports import ceil_div
from codecjar._types import JSONObject
from codecjar.core.missing_values import declare_from_source
from codecjar.engine.grid import grid_positions
from codecjar.errors import CodecError, ConfigError
from codecjar.metadata.documents import UNREADABLE_FIELD
from codecjar.pipeline.steps import BytesStep, VariableLengthStep
from codecjar.sources.attributes import attributes_to_json
from codecjar.sources.variables import (
    SourceContents,
    SourceVariable,
    SourceWarning,
    UnreadableVariable,
    contiguous_chunk_shape,
    estimate_string_bytes,
)
from codecjar.spec import ArraySpec, BytesLike, parse_dtype, to_little_endian
from codecjar.stores.computed import ComputedStore
from codecjar.stores.location import join

_CHUNK_KEY = re.compile(r"(?:(.*)/)?c((?:/\d+)*)", re.DOTALL)
"""A key such as `group/array/c/0/1`. The first group is the array's path, and the second is `/0/1`."""
_ILLEGAL_NAME = re.compile(
    r"\.{0,2}|zarr\.json|\.z(array|group|attrs|metadata)|.*[\\\0\ud800-\udfff].*", re.DOTALL
)
"""The empty name, `.`, `..`, metadata file names, and names with a backslash, NUL or invalid UTF-8."""


class VirtualStore(ComputedStore):
    """A zarr store that shows the contents of a source. Unpickling it calls `opener` again.

    An array or group that zarr cannot represent is still listed, so that users can see and exclude it. Its
    metadata then has the field `UNREADABLE_FIELD`, which says why it cannot be read.

    Args:
        name: What to call the store in messages.
        opener: A top-level function that opens the source and returns its contents.
        arguments: The arguments of `opener`.

    Attributes:
        variables: The arrays that can be read, by path.
        notes: Warnings about the parts of the source that this store changes or leaves out.
        source_count: How many sources the store joins.
    """

    source_count = 1

    def __init__(self, name: str, opener: Callable[..., SourceContents], *arguments: object) -> None:
        super().__init__()
        self.name = name
        self.recipe = (opener, *arguments)
        contents = opener(*arguments)
        self._close_source = contents.close
        self.variables: dict[str, SourceVariable] = {}
        self.notes = list(contents.notes)
        self._chunk_shapes: dict[str, tuple[int, ...]] = {}
        self._documents: dict[str, bytes] = {}
        for path, attributes in contents.groups.items():
            self._add_group(path, attributes)
        for path, variable in contents.variables.items():
            self._add_array(path, variable)

    def _add_document(self, path: str, document: Mapping[str, object]) -> None:
        self._documents[join(path, "zarr.json")] = json.dumps(document).encode()

    def _convert_attributes(self, path: str, attributes: Mapping[str, object]) -> JSONObject:
        """Return a node's attributes as JSON, and record a warning for each one that changed."""
        result, warnings = attributes_to_json(attributes)
        self.notes += [SourceWarning(path, text) for text in warnings]
        return result

    def _add_group(self, path: str, attributes: Mapping[str, object]) -> None:
        document = {"zarr_format": 3, "node_type": "group"}
        legal_path = _escape_path(path)
        if legal_path == path:
            self._add_document(path, {**document, "attributes": self._convert_attributes(path, attributes)})
        else:
            self._add_document(legal_path, {**document, UNREADABLE_FIELD: vars(_illegal_name_problem(path))})

    def _add_array(self, path: str, variable: SourceVariable | UnreadableVariable) -> None:
        legal_path = _escape_path(path)
        if legal_path != path:
            variable = _illegal_name_problem(path, variable.shape)
        elif isinstance(variable, SourceVariable) and (reason := _dtype_problem(parse_dtype(variable.dtype))):
            variable = UnreadableVariable(reason, variable.shape)
        if isinstance(variable, UnreadableVariable):
            placeholder = {"zarr_format": 3, "node_type": "array", "shape": variable.shape}
            self._add_document(legal_path, {**placeholder, UNREADABLE_FIELD: vars(variable)})
            return

        dtype = _stored_dtype(variable.dtype)
        # Convert the attributes `_FillValue` and `missing_value` to the forms that they have in format 3.
        attributes, fill_value, warnings = declare_from_source(
            variable.attributes, dtype, variable.fill_value
        )
        self.notes += [SourceWarning(path, text) for text in warnings]
        # Floats default to the fill value NaN, as in xarray. A plain NumPy array, which cannot have
        # attributes and so declares no missing values, keeps zarr's default.
        if fill_value is None and dtype.kind == "f" and variable.storage.has_attributes:
            fill_value = np.nan
        self.variables[path] = variable
        self._chunk_shapes[path] = _choose_chunk_shape(variable)
        document = _array_document(
            dtype,
            shape=variable.shape,
            chunks=self._chunk_shapes[path],
            fill_value=fill_value,
            dimension_names=variable.dimensions,
        )
        self._add_document(path, {**document, "attributes": self._convert_attributes(path, attributes)})

    def __reduce__(self) -> tuple[type["VirtualStore"], tuple[object, ...]]:
        return VirtualStore, (self.name, *self.recipe)

    def __repr__(self) -> str:
        return self.name

    def close(self) -> None:
        self._close_source()
        super().close()

    def list_keys(self, prefix: str, *, with_chunks: bool) -> Iterator[str]:
        yield from (key for key in self._documents if key.startswith(prefix))
        if not with_chunks:
            return
        for path, variable in self.variables.items():
            array_prefix = f"{path}/".lstrip("/")  # empty for an array at the root
            if array_prefix.startswith(prefix):
                grid_shape = list(map(ceil_div, variable.shape, self._chunk_shapes[path]))
                yield from (join(path, "c", *map(str, position)) for position in grid_positions(grid_shape))

    def read(self, key: str) -> BytesLike | None:
        """Return a metadata document or a serialised chunk, or `None` if the key names neither."""
        match = _CHUNK_KEY.fullmatch(key)
        if match is None or (path := match[1] or "") not in self._chunk_shapes:
            return self._documents.get(key)
        variable, chunk_shape = self.variables[path], self._chunk_shapes[path]
        position = map(int, match[2].split("/")[1:])
        region = tuple(
            slice(index * chunk_length, min((index + 1) * chunk_length, length))
            for index, chunk_length, length in zip(position, chunk_shape, variable.shape, strict=True)
        )
        values = np.asarray(variable.read(region))
        # An array of objects may have been taken for text on the evidence of its first element alone.
        may_hold_other_objects = variable.dtype.kind == "T" and values.dtype.kind == "O"
        if may_hold_other_objects and not all(isinstance(item, str) for item in values.flat):
            raise ConfigError(f"{path or 'the array'} holds objects other than text: convert them first")
        chunk = values
        if values.shape != chunk_shape:  # zarr stores an edge chunk at full size
            if variable.dtype.kind == "O":
                chunk = np.full(chunk_shape, b"", object)
            else:
                chunk = np.zeros(chunk_shape, variable.dtype)
            chunk[tuple(map(slice, values.shape))] = values
        spec = ArraySpec(chunk_shape, _stored_dtype(variable.dtype))
        if spec.dtype.hasobject:
            step = VariableLengthStep("vlen-utf8" if spec.dtype.kind == "T" else "vlen-bytes")
            return step.encode_chunk(chunk, spec)
        return BytesStep(spec.dtype).encode_chunk(chunk, spec)


def _escape_path(path: str) -> str:
    """Percent-encode the names that zarr cannot have, so that they can be listed and excluded."""
    names = path.split("/") if path else []
    for index, name in enumerate(names):
        if _ILLEGAL_NAME.fullmatch(name):
            # `quote` leaves dots alone, and has no escape for the empty name, which becomes "%".
            names[index] = quote(name, errors="surrogatepass").replace(".", "%2E") or "%"
    return "/".join(names)


def _illegal_name_problem(path: str, shape: tuple[int, ...] | None = None) -> UnreadableVariable:
    return UnreadableVariable(f"zarr cannot have an array or a group called {path!r}", shape)


def parent_groups(path: str) -> Iterator[str]:
    """Yield the paths of the groups above a node, from its parent up to the root, whose path is empty."""
    while path:
        path = posixpath.dirname(path).strip("/")
        yield path


def _choose_chunk_shape(variable: SourceVariable) -> tuple[int, ...]:
    """Return the variable's own chunk shape clipped to its shape, or contiguous chunks if it has none."""
    if variable.chunks is None:
        itemsize = variable.dtype.itemsize
        if variable.dtype.hasobject:
            with suppress(CodecError):  # a damaged chunk is reported later, when it is read
                itemsize = estimate_string_bytes(variable.read, variable.shape)
        return contiguous_chunk_shape(variable.shape, itemsize)
    return tuple(max(1, min(pair)) for pair in zip(variable.chunks, variable.shape, strict=True))


def _stored_dtype(dtype: np.dtype) -> np.dtype:
    """Return a dtype as the store holds it: little-endian, and without padding between record fields."""
    if dtype.names is None:
        return to_little_endian(dtype)
    return np.dtype([(name, _stored_dtype(dtype[name])) for name in dtype.names])


@lru_cache(64)
def _dtype_problem(dtype: np.dtype) -> str | None:
    """Say why zarr cannot store a dtype, or return `None` if it can."""
    for name in dtype.names or ():
        if dtype[name].shape:
            return f"its field {name!r} holds an array of shape {dtype[name].shape}, and zarr's fields cannot"
        if dtype[name].hasobject and dtype[name].names is None:
            return f"its field {name!r} has a variable length, and zarr's fields cannot"
        if reason := _dtype_problem(dtype[name]):
            return reason
    try:
        _array_document(_stored_dtype(dtype), shape=(1,))
    except (ValueError, TypeError):
        return f"zarr has no data type for {dtype}"
    return None


def _array_document(
    dtype: np.dtype,
    *,
    shape: tuple[int, ...],
    chunks: tuple[int, ...] | Literal["auto"] = "auto",
    fill_value: object = compat.DEFAULT_FILL_VALUE,
    dimension_names: tuple[str | None, ...] | None = None,
) -> JSONObject:
    """Return the metadata of an uncompressed array, as zarr writes it for an array created in memory."""
    zarr_dtype = zarr.dtype.VariableLengthBytes() if dtype.kind == "O" else compat.as_ml_type(dtype) or dtype
    with compat.ignore_unstable_dtype_warning():
        template = zarr.create_array(
            {},
            shape=shape,
            dtype=zarr_dtype,
            chunks=chunks,
            compressors=None,
            fill_value=fill_value,
            dimension_names=dimension_names,
        )
        return compat.array_metadata_to_json(template.metadata)
