"""Puts the sources of an archive in order by their coordinate, and finds their steps in a store.

A coordinate's values are compared as *keys*: Python values that don't depend on the encoding. The key of a
time is its instant (see `time_units`).
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from codecjar.errors import ConfigError
from codecjar.spec import Array
from codecjar.tools.archive.encoding import ValueEncoding
from codecjar.tools.archive.open_source import ArchiveVariable


class CoordinateRange(NamedTuple):
    """The extremes and the order of one source's coordinate.

    Times that are in no order count as neither rising nor falling, and their `ends` are their extremes.

    Attributes:
        low: The smallest key.
        high: The largest key.
        rises: Whether any key is larger than the one before it.
        falls: Whether any key is smaller than the one before it.
        ends: The first and the last value, as stored.
        encoding: How the values are stored.
    """

    low: Any
    high: Any
    rises: bool
    falls: bool
    ends: Array
    encoding: ValueEncoding

    @property
    def description(self) -> str:
        """The first and the last value, for messages."""
        return " to ".join(dict.fromkeys(self.encoding.format_value(self.ends, (index,)) for index in (0, 1)))

    @property
    def has_labels(self) -> bool:
        """Whether the values only name their steps, as station ids do, and need not follow each other."""
        return (self.rises and self.falls) or isinstance(self.low, str | bytes)


def read_keys(coordinate: ArchiveVariable) -> list[Any]:
    """Return the keys of a whole coordinate. A missing value has the key `None`."""
    return to_keys(coordinate.read((slice(0, coordinate.array.shape[0]),)), coordinate.encoding)


def to_keys(values: Array, encoding: ValueEncoding) -> list[Any]:
    if encoding.has_times:
        instants = encoding.to_instants(values)
        instants[~encoding.has_time_mask(values)] = None
        return list(instants)
    plain = encoding.to_physical(values).tolist()
    return [
        None if is_missing else key
        for key, is_missing in zip(plain, encoding.missing_mask(values), strict=True)
    ]


def summarise_coordinate(coordinate: ArchiveVariable) -> CoordinateRange | None:
    """Return the range of a coordinate that is not empty, or `None` if it has a missing value."""
    values = coordinate.read((slice(0, coordinate.array.shape[0]),))
    keys = to_keys(values, coordinate.encoding)
    if any(key is None for key in keys):
        return None
    low, high = min(keys), max(keys)
    rises, falls = any(map(operator.lt, keys, keys[1:])), any(map(operator.gt, keys, keys[1:]))
    ends = values[[0, -1]]
    # Times are never labels, so they must still follow those of other sources.
    if coordinate.encoding.has_times and rises and falls:
        rises = falls = False
        ends = values[[keys.index(low), keys.index(high)]]
    return CoordinateRange(low, high, rises=rises, falls=falls, ends=ends, encoding=coordinate.encoding)


def is_descending(ranges: Sequence[CoordinateRange]) -> bool:
    return any(each.falls for each in ranges) and not any(each.rises for each in ranges)


def sort_ranges(ranges: Sequence[CoordinateRange]) -> list[int]:
    """Return the indices of the ranges in their order. If labels are interleaved, the given order stays."""
    order = sorted(range(len(ranges)), key=lambda index: ranges[index].low)
    is_disjoint = all(ranges[first].high < ranges[second].low for first, second in itertools.pairwise(order))
    if not is_disjoint and any(each.has_labels for each in ranges):
        return list(range(len(ranges)))
    return order[::-1] if is_descending(ranges) else order


class SourceCoordinate(NamedTuple):
    """A source's name, the range of its coordinate, and a function that reads the coordinate's keys."""

    name: str
    range: CoordinateRange
    read_keys: Callable[[], list[Any]]


def check_sequence(path: str, sequence: Sequence[SourceCoordinate]) -> None:
    """Raise `ConfigError` unless each coordinate follows the one before it, or has labels of its own."""
    if any(each.range.has_labels for each in sequence):
        owners: dict[object, SourceCoordinate] = {}
        for each in sequence:
            for key in each.read_keys():
                if (owner := owners.setdefault(key, each)) is not each:
                    raise ConfigError(f"{each.name} overlaps {owner.name}: both have {path} {key!r}")
        return

    rising = next((each.name for each in sequence if each.range.rises), None)
    falling = next((each.name for each in sequence if each.range.falls), None)
    if rising is not None and falling is not None:
        raise ConfigError(f"{path} decreases in {falling}, but increases in {rising}: reverse one of them")
    for (earlier_name, earlier, _), (name, later, _) in itertools.pairwise(sequence):
        follows = later.low > earlier.high if falling is None else later.high < earlier.low
        if not follows:
            is_overlap = later.low <= earlier.high and earlier.low <= later.high
            raise ConfigError(
                f"{name} {'overlaps' if is_overlap else 'does not follow'} {earlier_name}: its {path} is "
                f"{later.description}, and that of {earlier_name} is {earlier.description}"
            )


class CoordinateIndex:
    """Finds where the steps of a source lie in a store, by their coordinate."""

    def __init__(self, keys: list[Any]) -> None:
        self._keys = keys
        self._first_positions: dict[object, int] = {}
        for position, key in enumerate(keys):
            self._first_positions.setdefault(key, position)

    def locate(self, keys: list[Any]) -> Iterator[tuple[range, int]]:
        """Yield each run of a source's steps that the store has in the same order, with its start there."""
        start = 0
        while start < len(keys):
            offset = self._first_positions.get(keys[start])
            if offset is None:
                start += 1
                continue
            limit = min(len(keys) - start, len(self._keys) - offset)
            count = next((n for n in range(limit) if keys[start + n] != self._keys[offset + n]), limit)
            yield range(start, start + count), offset
            start += count
