"""`VirtualStore`: another library's arrays, as a zarr store of format 3 without compression."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import zarr

from codecjar import _zarr_compat as compat
from codecjar.codecs.marks import marks_of
from codecjar.engine.grid import every_cell
from codecjar.errors import ConfigError
from codecjar.pipeline.steps import RawBytes, VariableLength
from codecjar.sources.variables import Contents, Variable, as_json, slabs, spelt_mark
from codecjar.spec import ArraySpec, Bytes, little_endian
from codecjar.stores.computed import ComputedStore
from codecjar.stores.place import join

PROBLEM = "codecjar_cannot_read"
"""The field of an array's metadata that says why it cannot be read."""

_CHUNK_KEY = re.compile(r"(?:(.*)/)?c((?:/\d+)*)", re.DOTALL)


class VirtualStore(ComputedStore):
    """It pickles as the call that opened it.

    Args:
        name: What to call it in messages.
        opener: A top-level function that returns the contents.
        arguments: Its arguments.
    """

    def __init__(self, name: str, opener: Callable[..., Contents], *arguments: Any) -> None:
        super().__init__()
        self.name, self.recipe = name, (opener, *arguments)
        self.contents = opener(*arguments)
        self._chunks = {path: _chunks_of(variable) for path, variable in self.contents.variables.items()}
        self._documents: dict[str, bytes] = {}
        for path, attributes in self.contents.groups.items():
            self._add(path, {"zarr_format": 3, "node_type": "group", "attributes": as_json(attributes)})
        for path, variable in self.contents.variables.items():
            self._add(path, _document(variable, self._chunks[path]))

    def _add(self, path: str, document: dict[str, Any]) -> None:
        if {".", "..", "zarr.json"} & set(path.split("/")):
            raise ConfigError(
                f"zarr cannot have an array or a group called {path!r}: rename it in {self.name}"
            )
        self._documents[join(path, "zarr.json")] = json.dumps(document).encode()

    def __reduce__(self) -> tuple[Any, ...]:
        return VirtualStore, (self.name, *self.recipe)

    def __repr__(self) -> str:
        return self.name

    def close(self) -> None:
        self.contents.close()
        super().close()

    def names(self, prefix: str, *, with_chunks: bool) -> Iterator[str]:
        yield from (key for key in self._documents if key.startswith(prefix))
        for path, variable in self.contents.variables.items() if with_chunks else ():
            if f"{path}/".lstrip("/").startswith(prefix):
                grid = [
                    -(-length // edge)
                    for length, edge in zip(variable.shape, self._chunks[path], strict=True)
                ]
                yield from (join(path, "c", *map(str, at)) for at in every_cell(grid))

    def read(self, key: str) -> Bytes | None:
        if (match := _CHUNK_KEY.fullmatch(key)) is None or (path := match[1] or "") not in self._chunks:
            return self._documents.get(key)
        variable, edges = self.contents.variables[path], self._chunks[path]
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
        spec = ArraySpec(edges, little_endian(variable.dtype))
        if spec.dtype.hasobject:
            return VariableLength("vlen-utf8" if spec.dtype.kind == "T" else "vlen-bytes").encode_chunk(
                chunk, spec
            )
        return RawBytes(_packed(spec.dtype)).encode_chunk(chunk, ArraySpec(edges, _packed(spec.dtype)))


def _chunks_of(variable: Variable) -> tuple[int, ...]:
    if variable.chunks is None:
        return slabs(variable.shape, variable.dtype.itemsize)
    return tuple(max(1, min(pair)) for pair in zip(variable.chunks, variable.shape, strict=True))


def _packed(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """zarr's records have no gaps between their fields."""
    return dtype if dtype.names is None else np.dtype([(name, _packed(dtype[name])) for name in dtype.names])


def _document(variable: Variable, chunks: tuple[int, ...]) -> dict[str, Any]:
    attributes, dtype, fill = (
        dict(variable.attributes),
        _packed(little_endian(variable.dtype)),
        variable.fill_value,
    )
    if (mark := attributes.pop("_FillValue", None)) is not None:
        marks = marks_of(
            [{"_FillValue": mark}], dtype
        )  # none if it is no value of the dtype, as NaN in integers
        if marks:
            attributes["_FillValue"] = spelt_mark(marks[0], dtype)
            fill = fill if fill is not None or dtype.kind == "f" else marks[0]
        elif dtype.kind in "UT" and isinstance(mark, str) and mark:  # xarray reads no `_FillValue` of text
            attributes.setdefault("missing_value", mark)
    if fill is None and dtype.kind == "f" and variable.storage.has_attributes:
        fill = np.nan
    try:
        if variable.problem:
            raise ValueError(variable.problem)
        with compat.quiet_data_types():
            model = zarr.create_array(
                {},
                shape=variable.shape,
                chunks=chunks,
                dtype=zarr.dtype.VariableLengthBytes() if dtype.kind == "O" else dtype,
                fill_value=fill,
                compressors=None,
                attributes=as_json(attributes),
                dimension_names=variable.dimensions,
            )
            return compat.array_document(model.metadata)
    except (ValueError, TypeError) as error:
        reason = (
            variable.problem or f"zarr has no data type for {variable.dtype} ({str(error).splitlines()[0]})"
        )
        return {"zarr_format": 3, "node_type": "array", "shape": variable.shape, PROBLEM: reason}
