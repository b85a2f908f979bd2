"""zarr's five kinds of selection, and its fields, in the engine's terms."""

from typing import Any

import numpy as np

from codecjar import _zarr_compat as compat
from codecjar.engine.access import ArrayIO
from codecjar.engine.selection import Selection, parse_blocks, parse_orthogonal, parse_points
from codecjar.spec import Array

SELECTION_KINDS = "basic", "orthogonal", "coordinate", "mask", "block"


def parse_selection(kind: str, selection: Any, access: ArrayIO, fields: Any = None) -> Selection | None:
    """Return `None` for what we leave to zarr, which is mostly to refuse in its own words."""
    shape = access.shape
    if fields:
        compat.check_fields(fields, access.dtype)
    if kind == "orthogonal":
        return parse_orthogonal(selection, shape)
    if kind == "block":
        return parse_blocks(selection, shape, access.shard_shape)
    items = selection if type(selection) is tuple else (selection,)
    if kind != "basic":
        is_mask = len(items) == 1 and np.asarray(items[0]).dtype.kind == "b"
        return parse_points(selection, shape) if is_mask == (kind == "mask") else None
    # zarr's `array[...]` sends an empty list here, and a list beside an ellipsis. NumPy takes both.
    others = [item for item in items if type(item) is not slice and item is not Ellipsis]
    is_lone_array = len(others) == 1 and (any(item is Ellipsis for item in items) or np.size(others[0]) == 0)
    return parse_orthogonal(selection, shape, arrays=is_lone_array)


def as_zarr_result(kind: str, result: Array, fields: Any) -> Any:
    """Return what zarr would for a selection of whole records or other values."""
    if fields:
        wanted = compat.check_fields(fields, result.dtype)
        result = result[fields if isinstance(fields, str) else list(fields)].astype(wanted.base)
    return result[()] if result.ndim == 0 and kind == "basic" else result


def parse_single_field(fields: Any, dtype: np.dtype) -> str | None:
    if not fields:
        return None
    compat.check_fields(fields, dtype)
    names: list[str] = [fields] if isinstance(fields, str) else list(fields)
    if len(names) > 1:
        raise IndexError("multiple fields are not supported for this operation")
    return names[0]
