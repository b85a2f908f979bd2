"""`VirtualStore`: another library's arrays, as a zarr store of format 3 without compression."""

import json
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import numpy as np
import zarr

from codecjar import _zarr_compat as compat
from codecjar._backports import ceil_div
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
_ILLEGAL_NAME = re.compile(
    r"\.{0,2}|zarr\.json|\.z(array|group|attrs|metadata)|.*[\\\0\ud800-\udfff].*", re.DOTALL
)


class VirtualStore(ComputedStore):
    """It pickles as the call that opened it.

    Args:
        name: What to call it in messages.
        opener: A top-level function that returns the contents.
        arguments: Its arguments.

    Attributes:
        variables: The arrays that can be read, by path.
        notes: What the source holds, and this store doesn't show as it is.
    """

    def __init__(self, name: str, opener: Callable[..., SourceContents], *arguments: Any) -> None:
        super().__init__()
        self.name, self.recipe = name, (opener, *arguments)
        contents = opener(*arguments)
        self._close_source = contents.close
        self.variables: dict[str, SourceVariable] = {}
        self.notes = list(contents.notes)
        self._chunks: dict[str, tuple[int, ...]] = {}
        self._documents: dict[str, bytes] = {}
        for path, attributes in contents.groups.items():
            document = {"zarr_format": 3, "node_type": "group"}
            if (legal := _legal_path(path)) == path:
                self._add(path, {**document, "attributes": self._as_json(path, attributes)})
            else:
                self._add(legal, {**document, UNREADABLE_FIELD: vars(_name_problem(path))})
        for path, variable in contents.variables.items():
            self._add_array(path, variable)

    def _add(self, path: str, document: dict[str, Any]) -> None:
        self._documents[join(path, "zarr.json")] = json.dumps(document).encode()

    def _as_json(self, path: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
        result, warnings = attributes_to_json(attributes)
        self.notes += [SourceWarning(path, text) for text in warnings]
        return result

    def _add_array(self, path: str, variable: SourceVariable | UnreadableVariable) -> None:
        if (legal := _legal_path(path)) != path:
            variable = _name_problem(path, variable.shape)
        elif isinstance(variable, SourceVariable) and (reason := _dtype_problem(parse_dtype(variable.dtype))):
            variable = UnreadableVariable(reason, variable.shape)
        if isinstance(variable, UnreadableVariable):
            document = {"zarr_format": 3, "node_type": "array", "shape": variable.shape}
            self._add(legal, {**document, UNREADABLE_FIELD: vars(variable)})
            return

        dtype = _stored_dtype(variable.dtype)
        attributes, fill_value, warnings = declare_from_source(
            variable.attributes, dtype, variable.fill_value
        )
        self.notes += [SourceWarning(path, text) for text in warnings]
        if fill_value is None and dtype.kind == "f" and variable.storage.has_attributes:
            fill_value = np.nan
        self.variables[path], self._chunks[path] = variable, _chunks_of(variable)
        document = _array_document(
            dtype,
            shape=variable.shape,
            chunks=self._chunks[path],
            fill_value=fill_value,
            dimension_names=variable.dimensions,
        )
        self._add(path, {**document, "attributes": self._as_json(path, attributes)})

    def __reduce__(self) -> tuple[Any, ...]:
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
            if f"{path}/".lstrip("/").startswith(prefix):
                grid = list(map(ceil_div, variable.shape, self._chunks[path]))
                yield from (join(path, "c", *map(str, at)) for at in grid_positions(grid))

    def read(self, key: str) -> BytesLike | None:
        if (match := _CHUNK_KEY.fullmatch(key)) is None or (path := match[1] or "") not in self._chunks:
            return self._documents.get(key)
        variable, edges = self.variables[path], self._chunks[path]
        axes = zip(map(int, match[2].split("/")[1:]), edges, variable.shape, strict=True)
        region = tuple(slice(at * edge, min((at + 1) * edge, length)) for at, edge, length in axes)
        chunk = values = np.asarray(variable.read(region))
        may_be_anything = variable.dtype.kind == "T" and values.dtype.kind == "O"
        if may_be_anything and not all(isinstance(item, str) for item in values.flat):
            raise ConfigError(f"{path or 'the array'} holds objects other than text: convert them first")
        if values.shape != edges:
            chunk = (
                np.zeros(edges, variable.dtype) if variable.dtype.kind != "O" else np.full(edges, b"", object)
            )
            chunk[tuple(map(slice, values.shape))] = values
        spec = ArraySpec(edges, _stored_dtype(variable.dtype))
        if spec.dtype.hasobject:
            return VariableLengthStep("vlen-utf8" if spec.dtype.kind == "T" else "vlen-bytes").encode_chunk(
                chunk, spec
            )
        return BytesStep(spec.dtype).encode_chunk(chunk, spec)


def _legal_path(path: str) -> str:
    """Percent-encode the names that zarr cannot have, so that they can be listed and excluded."""
    names = path.split("/") if path else []
    for index, name in enumerate(names):
        if _ILLEGAL_NAME.fullmatch(name):
            names[index] = quote(name, errors="surrogatepass").replace(".", "%2E") or "%"
    return "/".join(names)


def _name_problem(path: str, shape: tuple[int, ...] | None = None) -> UnreadableVariable:
    return UnreadableVariable(f"zarr cannot have an array or a group called {path!r}", shape)


def parent_groups(path: str) -> Iterator[str]:
    """Yield the paths of the groups above a node, nearest first, down to the root's empty one."""
    while path:
        path = posixpath.dirname(path).strip("/")
        yield path


def _chunks_of(variable: SourceVariable) -> tuple[int, ...]:
    if variable.chunks is None:
        itemsize = variable.dtype.itemsize
        if variable.dtype.hasobject:
            with suppress(CodecError):  # damage is reported by the chunk that has it
                itemsize = estimate_string_bytes(variable.read, variable.shape)
        return contiguous_chunk_shape(variable.shape, itemsize)
    return tuple(max(1, min(pair)) for pair in zip(variable.chunks, variable.shape, strict=True))


def _stored_dtype(dtype: np.dtype) -> np.dtype:
    """Format 3 is little-endian, and its records have no gaps between their fields."""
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


def _array_document(dtype: np.dtype, **options: Any) -> dict[str, Any]:
    zarr_dtype = zarr.dtype.VariableLengthBytes() if dtype.kind == "O" else dtype
    with compat.ignore_unstable_dtype_warning():
        model = zarr.create_array({}, dtype=zarr_dtype, compressors=None, **options)
        return compat.array_metadata_to_json(model.metadata)
