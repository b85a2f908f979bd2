"""What a reader of another format hands over: variables to read by region, and groups."""

import base64
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from codecjar.engine.grid import grown
from codecjar.spec import Array

Region: TypeAlias = tuple[Any, ...]

_SLAB_BYTES = 1 << 20


@dataclass(frozen=True)
class Storage:
    """How a variable is stored in its own format.

    Attributes:
        reader: What reads that format.
        codecs: The names of its compression and filters.
        nbytes: Its stored size, if the format tells.
        checksum: It has a checksum that its library checks.
        has_attributes: The format has attributes at all.
    """

    reader: str
    codecs: tuple[str, ...] = ()
    nbytes: int | None = None
    checksum: bool = False
    has_attributes: bool = True


@dataclass(frozen=True)
class Variable:
    """An array of any library.

    Attributes:
        read: Returns a region's values. Any thread may call it.
        chunks: The regions that are cheapest to read, if it has such.
        problem: Why it cannot be read as a zarr array, if it cannot.
        stored_corners: Returns where each stored chunk starts, if the others hold `fill_value`.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Region], Array]
    storage: Storage
    chunks: tuple[int, ...] | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    dimensions: tuple[str | None, ...] | None = None
    fill_value: Any = None
    problem: str | None = None
    stored_corners: Callable[[], list[tuple[int, ...]]] | None = None


@dataclass(frozen=True)
class Contents:
    """Variables, and the attributes of groups, by path. A lone array has the empty path."""

    variables: dict[str, Variable]
    groups: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    close: Callable[[], None] = lambda: None


def slabs(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Return chunks for an array that has none: of equal size, and contiguous in C order."""
    lengths = [max(length, 1) for length in shape]
    edges = grown((1,) * len(shape), lengths, max(itemsize, 1), _SLAB_BYTES)
    return tuple(-(-length // -(-length // edge)) for length, edge in zip(lengths, edges, strict=True))


def as_json(value: Any) -> Any:
    """Return an attribute as JSON values. What has no such form becomes text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.astype(str).tolist() if value.dtype.kind in "mM" else value.tolist()
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    return value if value is None or isinstance(value, str | int | float) else str(value)


def spelt_mark(mark: Any, dtype: np.dtype[Any]) -> Any:
    """Return a `_FillValue` as xarray spells it in format 3, or `None` if it has no spelling there."""
    if dtype.kind == "c":
        return [spelt_mark(part, np.dtype(float)) for part in (complex(mark).real, complex(mark).imag)]
    if dtype.kind == "f":
        return base64.b64encode(struct.pack("<d", float(mark))).decode()
    return dtype.type(mark).item() if dtype.kind in "iub" else None
