"""Translates zarr's five kinds of selection, and its `fields` argument, for the engine."""

from typing import TypeAlias

import numpy as np

from codecjar import _zarr_compat as compat
from codecjar._types import Element
from codecjar.engine.access import ArrayIO
from codecjar.engine.selection import Selection, parse_blocks, parse_orthogonal, parse_points
from codecjar.spec import Array

SELECTION_KINDS = "basic", "orthogonal", "coordinate", "mask", "block"
"""For each kind, a zarr array has the methods `get_<kind>_selection` and `set_<kind>_selection`."""

Fields: TypeAlias = str | list[str] | tuple[str, ...]
"""The names of one or more fields of a structured dtype."""


def parse_selection(
    kind: str, selection: object, array_io: ArrayIO, fields: Fields | None = None
) -> Selection | None:
    """Parse a selection of one of the `SELECTION_KINDS`, and check that the array has the `fields`.

    Return `None` to leave the selection to zarr. Most such selections are invalid, and the user then gets
    zarr's usual error.
    """
    shape = array_io.shape
    if fields:
        compat.check_fields(fields, array_io.dtype)
    if kind == "orthogonal":
        return parse_orthogonal(selection, shape)
    if kind == "block":
        return parse_blocks(selection, shape, array_io.shard_shape)
    items = selection if type(selection) is tuple else (selection,)
    if kind != "basic":
        # A mask selection must be one boolean array, and a coordinate selection must not be.
        is_mask = len(items) == 1 and np.asarray(items[0]).dtype.kind == "b"
        return parse_points(selection, shape) if is_mask == (kind == "mask") else None
    # zarr's `__getitem__` classes an empty list, and a list beside an ellipsis, as basic selections. NumPy
    # accepts both, so allow an index array in those two cases.
    others = [item for item in items if type(item) is not slice and item is not Ellipsis]
    is_lone_array = len(others) == 1 and (any(item is Ellipsis for item in items) or np.size(others[0]) == 0)
    return parse_orthogonal(selection, shape, arrays=is_lone_array)


def as_zarr_result(kind: str, result: Array, fields: Fields | None) -> Array | Element:
    """Turn the values read into zarr's result: only the `fields`, and a scalar for a 0-d basic selection."""
    if fields:
        dtype = compat.check_fields(fields, result.dtype)
        result = result[fields if isinstance(fields, str) else list(fields)].astype(dtype.base)
    return result[()] if result.ndim == 0 and kind == "basic" else result


def parse_single_field(fields: Fields | None, dtype: np.dtype) -> str | None:
    """Return the name of the field that a write assigns, or `None` if it assigns whole elements."""
    if not fields:
        return None
    compat.check_fields(fields, dtype)
    names = [fields] if isinstance(fields, str) else list(fields)
    if len(names) > 1:
        raise IndexError("multiple fields are not supported for this operation")
    return names[0]
