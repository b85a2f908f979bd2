"""What a reader of another format hands over: variables to read by region, groups, and warnings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from codecjar.engine.grid import grow_block_shape
from codecjar.errors import ConfigError
from codecjar.spec import Array

Region: TypeAlias = tuple[slice, ...]

_SLAB_BYTES = 1 << 20
_DEEPEST = 200
_STRING_OVERHEAD = 64


@dataclass(frozen=True)
class SourceStorage:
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
class SourceVariable:
    """An array of any library.

    Attributes:
        read: Returns a region's values. Any thread may call it.
        chunks: The regions that are cheapest to read, if it has such.
        stored_chunk_offsets: Returns where each stored chunk starts, if the others hold `fill_value`.
        is_netcdf: netCDF's default fill value means missing data here, whatever the dtype.
        encoded_dtype: Set if these are values that xarray has decoded: the dtype that it would store.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Region], Array]
    storage: SourceStorage
    chunks: tuple[int, ...] | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    dimensions: tuple[str | None, ...] | None = None
    fill_value: Any = None
    stored_chunk_offsets: Callable[[], list[tuple[int, ...]]] | None = None
    is_netcdf: bool = False
    encoded_dtype: np.dtype | None = None


@dataclass(frozen=True)
class UnreadableVariable:
    """An array that the source holds, and that cannot be read as a zarr array.

    Attributes:
        reason: Why not.
        shape: Its shape, if that is known.
        needs_library: Installing something would help.
    """

    reason: str
    shape: tuple[int, ...] | None = None
    needs_library: bool = False


class SourceWarning(NamedTuple):
    """Something at a path of the source, such as an attribute or a link, that is not carried as it is."""

    path: str
    text: str

    def __str__(self) -> str:
        return f"{self.path}: {self.text}" if self.path else self.text


@dataclass(frozen=True)
class SourceContents:
    """Everything in a source, by path. A lone array has the empty path.

    Attributes:
        variables: Its arrays.
        groups: The attributes of its groups.
        notes: All else that it holds.
        close: Closes its files.
    """

    variables: dict[str, SourceVariable | UnreadableVariable] = field(default_factory=dict)
    groups: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    notes: list[SourceWarning] = field(default_factory=list)
    close: Callable[[], None] = lambda: None


def check_nesting_depth(path: str) -> None:
    """Raise for a node that lies deeper than Python's recursion could safely follow."""
    if path.count("/") >= _DEEPEST:
        raise ConfigError(f"{path[:40]}... is nested more than {_DEEPEST} groups deep, which is the limit")


def contiguous_chunk_shape(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Return chunks for an array that has none: of equal size, and contiguous in C order."""
    lengths = [max(length, 1) for length in shape]
    edges = grow_block_shape((1,) * len(shape), lengths, max(itemsize, 1), _SLAB_BYTES)
    return tuple(-(-length // -(-length // edge)) for length, edge in zip(lengths, edges, strict=True))


def estimate_string_bytes(read: Callable[[Region], Array], shape: tuple[int, ...]) -> int:
    """Estimate the bytes that a string takes, from the first, the middle and the last."""
    longest = 0
    for share in (0, 0.5, 1) if all(shape) else ():
        corner = [int(share * (length - 1)) for length in shape]
        region = [slice(at, at + 1) for at in corner]
        strings = np.asarray(read(tuple(region)), object).flat
        longest = max(longest, *(len(each) if isinstance(each, str | bytes) else 0 for each in strings))
    return _STRING_OVERHEAD + longest


def add_enum_flags(
    attributes: Mapping[str, Any], members: Mapping[str, int]
) -> tuple[dict[str, Any], list[str]]:
    """Add an enum's names to its variable's attributes as CF flags. Also return any warnings."""
    names = sorted(members, key=members.__getitem__)
    flags: dict[str, Any] = {
        "flag_values": [int(members[name]) for name in names],
        "flag_meanings": " ".join("_".join(name.split()) for name in names),
    }
    if not flags.keys() & attributes.keys():
        return {**attributes, **flags}, []
    if all(np.array_equal(attributes.get(name, ()), value) for name, value in flags.items()):
        return dict(attributes), []
    listed = ", ".join(f"{name}={members[name]}" for name in names)
    return dict(attributes), [f"its enum's names are left out, as it has other flag attributes: {listed}"]
