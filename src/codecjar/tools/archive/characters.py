"""Matches NetCDF's arrays of characters to a store that has strings in their place.

NetCDF 3 has no strings, so a file stores text along an extra last axis. `convert` keeps that axis, but xarray
joins the characters before it writes a store.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from codecjar.errors import ConfigError
from codecjar.sources.attributes import attributes_to_json
from codecjar.sources.variables import Region, SourceContents, SourceVariable
from codecjar.spec import Array
from codecjar.stores.location import StoreLocation
from codecjar.tools.archive.zarr_source import read_zarr
from codecjar.tools.dataset.hierarchy import Node


class StringArray(NamedTuple):
    """An array of strings in a store: its number of axes, and whether it holds bytes or else Unicode."""

    ndim: int
    holds_bytes: bool


def find_string_arrays(location: StoreLocation, nodes: Iterable[Node]) -> dict[str, StringArray]:
    """Return a store's arrays of strings, by path."""
    variables = read_zarr(location, [node for node in nodes if not node.problem]).variables
    return {
        path: StringArray(len(variable.shape), holds_bytes=variable.dtype.kind in "SO")
        for path, variable in variables.items()
        if isinstance(variable, SourceVariable) and variable.dtype.kind in "SOUT"
    }


def match_strings(contents: SourceContents, store_strings: Mapping[str, StringArray]) -> SourceContents:
    """Return a source's contents, with its characters joined wherever the store has one axis fewer."""
    variables = dict(contents.variables)
    for path, strings in store_strings.items():
        variable = variables.get(path)
        if not isinstance(variable, SourceVariable) or variable.dtype != "S1":
            continue
        if len(variable.shape) == strings.ndim + 1 and variable.shape[-1]:
            variables[path] = _join_characters(path, variable, as_bytes=strings.holds_bytes)
    return replace(contents, variables=variables)


def _join_characters(path: str, variable: SourceVariable, *, as_bytes: bool) -> SourceVariable:
    length = variable.shape[-1]
    attributes = dict(variable.attributes)
    text_encoding = "utf-8"
    if not as_bytes and "_Encoding" in attributes:
        text_encoding = str(attributes_to_json(attributes)[0]["_Encoding"])
        del attributes["_Encoding"]

    def read_strings(region: Region) -> Array:
        characters = np.ascontiguousarray(variable.read((*region, slice(0, length))))
        strings = characters.view(f"S{length}")[..., 0]
        if as_bytes:
            return strings
        try:
            return np.char.decode(strings, text_encoding)
        except (UnicodeDecodeError, LookupError) as error:
            raise ConfigError(f"{path} is text in the store, but cannot be decoded here: {error}") from None

    return replace(
        variable,
        shape=variable.shape[:-1],
        dtype=np.dtype(f"S{length}" if as_bytes else f"U{length}"),
        chunks=None if variable.chunks is None else variable.chunks[:-1],
        dimensions=None if variable.dimensions is None else variable.dimensions[:-1],
        attributes=attributes,
        fill_value=None,
        read=read_strings,
        stored_chunk_offsets=None,
        read_when_closed=None,
    )
