"""The description that the reader of each format returns: variables, groups and warnings.

A *variable* is an array of the source, as in netCDF and xarray. A *region* is a tuple with one slice of
step 1 for each axis. Paths are those of the zarr hierarchy, without a leading slash, so the root's is empty.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from zarr.abc.codec import BytesBytesCodec

from codecjar._backports import ceil_div
from codecjar._types import Element
from codecjar.engine.grid import grow_block_shape
from codecjar.errors import ConfigError
from codecjar.spec import Array

Region: TypeAlias = tuple[slice, ...]

TINY_CHUNK_BYTES = 16 << 10
"""Smaller chunks cost little inside one file, but would be slow to read and to store one by one."""
_CONTIGUOUS_CHUNK_BYTES = 1 << 20
"""The approximate size of the chunks in which an array without chunks of its own is read."""
_MAX_GROUP_DEPTH = 200
_STRING_OVERHEAD_BYTES = 64
"""Roughly the memory that a Python string in an array takes besides its characters."""


@dataclass(frozen=True)
class SourceStorage:
    """How a variable is stored in its original format.

    Attributes:
        reader: The name of the format or library that reads it, such as "HDF5" or "xarray".
        codecs: The names of the variable's compression and filters.
        nbytes: The variable's stored size, or `None` if that is unknown.
        checksum: Whether the data has a checksum that the format's library verifies when reading.
        has_attributes: Whether the format can hold attributes at all.
        compressors: If the format is zarr, the array's compressors and checksums that codecjar has.
    """

    reader: str
    codecs: tuple[str, ...] = ()
    nbytes: int | None = None
    checksum: bool = False
    has_attributes: bool = True
    compressors: tuple[BytesBytesCodec, ...] | None = None


@dataclass(frozen=True)
class SourceVariable:
    """An array of a source, which can be read one region at a time.

    Attributes:
        shape: The array's shape.
        dtype: The dtype of the values. Text of variable length has NumPy's `StringDType`.
        read: Returns the values of a region. Any thread may call it.
        storage: How the array is stored in the source.
        chunks: The shape of the regions that are cheapest to read, or `None` if the array has no chunks.
        attributes: The attributes as the source's library gives them, not yet converted to JSON.
        dimensions: The names of the axes, if the source has any.
        fill_value: The value of elements that were never written, if the source defines one.
        stored_chunk_offsets: Returns the index of the first element of each chunk that was written. It is
            set only if all other chunks hold `fill_value`.
        is_netcdf: Whether the array comes from NetCDF, so that netCDF's default fill value for the dtype
            means missing data.
        encoded_dtype: The dtype that xarray would store. It is set only if `read` returns values that
            xarray has decoded.
        read_when_closed: Returns all the values by opening the file again, if that can be done in much less
            time than it takes to open the source.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Region], Array]
    storage: SourceStorage
    chunks: tuple[int, ...] | None = None
    attributes: Mapping[str, object] = field(default_factory=dict)
    dimensions: tuple[str | None, ...] | None = None
    fill_value: Element | None = None
    stored_chunk_offsets: Callable[[], list[tuple[int, ...]]] | None = None
    is_netcdf: bool = False
    encoded_dtype: np.dtype | None = None
    read_when_closed: Callable[[], Array] | None = None


@dataclass(frozen=True)
class UnreadableVariable:
    """An array that the source holds, and that cannot be read as a zarr array.

    Attributes:
        reason: Why it cannot be read, worded to follow "cannot read <path>: ".
        shape: The array's shape, if that is known.
        needs_library: Whether installing a library would make the array readable.
    """

    reason: str
    shape: tuple[int, ...] | None = None
    needs_library: bool = False


class SourceWarning(NamedTuple):
    """A warning that part of a source, such as an attribute or a link, is changed or left out in zarr."""

    path: str
    text: str

    def __str__(self) -> str:
        return f"{self.path}: {self.text}" if self.path else self.text


@dataclass(frozen=True)
class SourceContents:
    """Everything in a source. A source that is a single array has one variable, with the empty path.

    Attributes:
        variables: The arrays, by path.
        groups: The attributes of each group, by path.
        notes: Warnings about whatever else the source holds.
        close: Closes the source's files.
    """

    variables: dict[str, SourceVariable | UnreadableVariable] = field(default_factory=dict)
    groups: dict[str, Mapping[str, object]] = field(default_factory=dict)
    notes: list[SourceWarning] = field(default_factory=list)
    close: Callable[[], None] = lambda: None


def check_nesting_depth(path: str) -> None:
    """Raise for a node that lies deeper than Python's recursion could safely follow."""
    if path.count("/") >= _MAX_GROUP_DEPTH:
        raise ConfigError(
            f"{path[:40]}... is nested more than {_MAX_GROUP_DEPTH} groups deep, which is the limit"
        )


def contiguous_chunk_shape(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Choose a chunk shape for an array that has none, such that each chunk is contiguous in C order."""
    lengths = [max(length, 1) for length in shape]
    block_shape = grow_block_shape((1,) * len(shape), lengths, max(itemsize, 1), _CONTIGUOUS_CHUNK_BYTES)
    # Keep the number of chunks along each axis, but even out their lengths, so that the last is not tiny.
    chunk_counts = map(ceil_div, lengths, block_shape)
    return tuple(map(ceil_div, lengths, chunk_counts))


def estimate_string_bytes(read: Callable[[Region], Array], shape: tuple[int, ...]) -> int:
    """Estimate the memory that one string of an array takes, from its first, middle and last elements."""
    if not all(shape):
        return _STRING_OVERHEAD_BYTES
    longest = 0
    for fraction in 0, 0.5, 1:
        position = [int(fraction * (length - 1)) for length in shape]
        region = tuple(slice(index, index + 1) for index in position)
        for element in np.asarray(read(region), object).flat:
            if isinstance(element, str | bytes):
                longest = max(longest, len(element))
    return _STRING_OVERHEAD_BYTES + longest


def add_enum_flags(
    attributes: Mapping[str, Any], members: Mapping[str, int]
) -> tuple[dict[str, object], list[str]]:
    """Record the members of an enum type as the CF attributes `flag_values` and `flag_meanings`.

    zarr has no enum types, so the names would otherwise be lost. Existing flag attributes are never replaced.

    Returns:
        The variable's new attributes, and a warning if its existing flag attributes disagree with the enum.
    """
    names = sorted(members, key=members.__getitem__)
    flags: dict[str, list[int] | str] = {
        "flag_values": [int(members[name]) for name in names],
        "flag_meanings": " ".join("_".join(name.split()) for name in names),
    }
    if not flags.keys() & attributes.keys():
        return {**attributes, **flags}, []
    if all(np.array_equal(attributes.get(name, ()), value) for name, value in flags.items()):
        return dict(attributes), []
    listed = ", ".join(f"{name}={members[name]}" for name in names)
    return dict(attributes), [f"its enum's names are left out, as it has other flag attributes: {listed}"]
