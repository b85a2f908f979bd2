"""Serves variables that are made of segments of many sources, as one read-only zarr store."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np

from codecjar.errors import DataLossError
from codecjar.sources.variables import TINY_CHUNK_BYTES, Region, SourceContents
from codecjar.sources.virtual_store import VirtualStore
from codecjar.spec import Array, Shape
from codecjar.stores.location import StoreLocation
from codecjar.tools.archive.encoding import UnstorableValue, recode
from codecjar.tools.archive.open_source import ArchiveVariable
from codecjar.tools.archive.sources import SourcePool


class Segment(NamedTuple):
    """Consecutive steps of one source, and where they lie in a joined variable.

    Attributes:
        source: The source's index in the user's list.
        start: The first step, as an index in the source.
        length: The number of steps.
        offset: The first step, as an index in the joined variable.
    """

    source: int
    start: int
    length: int
    offset: int

    @property
    def stop(self) -> int:
        """The index in the joined variable that follows the segment."""
        return self.offset + self.length


@dataclass(frozen=True)
class JoinedVariable:
    """A variable that is read from the sources of an archive. It is picklable.

    Attributes:
        path: The variable's path, which is the same in all the sources.
        description: The variable's shape, attributes and encoding. It cannot be read by itself.
        segments: Where its steps come from, in the order of their offsets. Steps that lie in no segment read
            as zeros. A fixed variable has one segment, which only names its source.
    """

    path: str
    description: ArchiveVariable
    segments: Sequence[Segment]

    @classmethod
    def of(
        cls, path: str, variable: ArchiveVariable, segments: Sequence[Segment], length: int | None = None
    ) -> "JoinedVariable":
        """Describe a variable like one of a source. If it grows, it gets `length` steps."""
        array = replace(
            variable.array, read=_refuse_to_read, stored_chunk_offsets=None, read_when_closed=None
        )
        if variable.axis is not None and length is not None:
            shape = (*array.shape[: variable.axis], length, *array.shape[variable.axis + 1 :])
            # Reading tiny chunks one at a time would be slow, and `convert` merges them anyway.
            is_tiny = array.chunks and math.prod(array.chunks) * array.dtype.itemsize < TINY_CHUNK_BYTES
            array = replace(array, shape=shape, chunks=None if is_tiny else array.chunks)
        return cls(path, replace(variable, array=array), segments)

    def read(self, pool: SourcePool, region: Region) -> Array:
        """Return the values of a region, in the common encoding."""
        axis = self.description.axis
        if axis is None:
            return self._read_from_source(pool, self.segments[0].source, region)
        start, stop = region[axis].start, region[axis].stop
        shape = [each.stop - each.start for each in region]
        dtype = self.description.encoding.dtype
        result = np.full(shape, b"", object) if dtype.kind == "O" else np.zeros(shape, dtype)
        for index in range(self._count_segments_before(start), len(self.segments)):
            segment = self.segments[index]
            if segment.offset >= stop:
                break
            low, high = max(start, segment.offset), min(stop, segment.stop)
            shift = segment.start - segment.offset
            in_source = (*region[:axis], slice(low + shift, high + shift), *region[axis + 1 :])
            values = self._read_from_source(pool, segment.source, in_source)
            if (low, high) == (start, stop):
                return values
            result[(slice(None),) * axis + (slice(low - start, high - start),)] = values
        return result

    def describe_element(self, pool: SourcePool, index: Shape) -> str:
        """Say which source an element comes from, and what value and index it has there."""
        axis = self.description.axis
        segment = self.segments[0 if axis is None else self._count_segments_before(index[axis])]
        position = list(index)
        if axis is not None:
            position[axis] += segment.start - segment.offset
        with pool.use(segment.source) as source:
            variable = source.variable(self.path)
            values = variable.read(tuple(slice(each, each + 1) for each in position))
        value = variable.encoding.format_value(values, (0,) * len(position))
        return (
            f"{self.path or 'the array'} in {source.name} has {value}{f' at {position}' if position else ''}"
        )

    def _count_segments_before(self, step: int) -> int:
        return bisect_right(self.segments, step, key=lambda segment: segment.stop)

    def _read_from_source(self, pool: SourcePool, number: int, region: Region) -> Array:
        values, encoding = pool.read(number, self.path, region)
        try:
            recoded, _ = recode(values, encoding, self.description.encoding)
        except UnstorableValue as problem:
            common = self.description.encoding
            reason = f"has no exact form in {common.dtype}, the only dtype that suits all the sources"
            if encoding.to_physical(np.asarray(values[problem.index])) in common.missing.declared:
                reason = "is the _FillValue that stands for the missing values of all the sources"
            raise DataLossError(
                f"{self.path or 'the array'} in {pool.sources[number].name} has "
                f"{encoding.format_value(values, problem.index)}, which {reason}"
            ) from None
        return recoded


def _refuse_to_read(region: Region) -> NoReturn:
    raise RuntimeError("a joined variable is read through `JoinedVariable.read`")


def open_joined_store(
    pool: SourcePool, variables: Sequence[JoinedVariable], groups: Mapping[str, Mapping[str, object]]
) -> StoreLocation:
    """Return a store with these variables, and with groups that have these attributes."""
    first, *others = pool.sources
    name = f"{first.name} and {len(others):,} more" if others else first.name
    store = VirtualStore(name, _read_joined, pool, variables, groups)
    store.source_count = len(pool.sources)
    return StoreLocation(store, writable=False)


def _read_joined(
    pool: SourcePool, variables: Sequence[JoinedVariable], groups: Mapping[str, Mapping[str, object]]
) -> SourceContents:
    contents = SourceContents(groups=dict(groups))
    for variable in variables:
        contents.variables[variable.path] = replace(
            variable.description.array, read=partial(variable.read, pool)
        )
    return contents
