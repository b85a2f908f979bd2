"""Checks each source of an archive against the first, and notes what joining needs to know about it."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from codecjar.core.missing_values import ENCODING_ATTRIBUTES
from codecjar.core.value_checks import has_same_bits
from codecjar.errors import MissingDependencyError
from codecjar.sources.variables import Region, SourceVariable, SourceWarning, UnreadableVariable
from codecjar.spec import Array, is_extension_dtype
from codecjar.tools.archive.encoding import ValueEncoding, decoded_errors
from codecjar.tools.archive.open_source import ArchiveVariable, OpenSource, name_source_in_errors
from codecjar.tools.archive.order import CoordinateRange, summarise_coordinate
from codecjar.tools.archive.sources import SourcePool
from codecjar.tools.archive.time_units import TimeSpan, get_calendar
from codecjar.tools.dataset.cf import get_attributes
from codecjar.tools.dataset.recorded_error import RECORDED_ERROR_ATTRIBUTE, largest_recorded_errors
from codecjar.tools.dataset.subset import Subset

_MAX_CACHED_ELEMENTS = 1 << 14
"""A fixed variable of the first source is read only once if it is this small, as most coordinates are."""
_KINDS_OF_VALUE = {"biuf": "numbers", "c": "complex numbers", "UT": "text", "SO": "bytes", "M": "dates"}
_RECONCILED_ATTRIBUTES = {*ENCODING_ATTRIBUTES, RECORDED_ERROR_ATTRIBUTE}
"""The attributes for which joining finds a value that is right for all the sources."""


class Mismatch(NamedTuple):
    """Why a variable cannot be joined. The text is a whole message, which names the source."""

    path: str
    text: str


@dataclass
class SourceSummary:
    """What the scan found in one source.

    Attributes:
        number: The source's index in the user's list.
        name: What to call the source in messages.
        lengths: The number of steps, by dimension path.
        coordinates: The range of each coordinate that is not empty, by dimension path.
        encodings: The encoding of each growing variable, by path.
        time_spans: The times in each growing variable that has any, by path.
        stored_bytes: The stored size of each growing variable, by path, if it is known.
        recorded_errors: The error bounds that variables record, by path.
        mismatches: Whatever keeps this source from being joined to the first.
        differing_attributes: The attributes that differ from those of the first, as `path:name`.
        notes: Warnings about whatever in the source is changed or left out in zarr.
        named_paths: The paths that `include` and `exclude` may name, apart from those of the first source.
    """

    number: int
    name: str
    lengths: dict[str, int] = field(default_factory=dict)
    coordinates: dict[str, CoordinateRange] = field(default_factory=dict)
    encodings: dict[str, ValueEncoding] = field(default_factory=dict)
    time_spans: dict[str, TimeSpan] = field(default_factory=dict)
    stored_bytes: dict[str, int | None] = field(default_factory=dict)
    recorded_errors: dict[str, float] = field(default_factory=dict)
    mismatches: list[Mismatch] = field(default_factory=list)
    differing_attributes: list[str] = field(default_factory=list)
    notes: list[SourceWarning] = field(default_factory=list)
    named_paths: list[str] = field(default_factory=list)


class SourceScanner:
    """The job that scans an archive. Each call summarises the source with a given number. It is picklable."""

    def __init__(self, pool: SourcePool, subset: Subset) -> None:
        self._pool = pool
        self._subset = subset
        self._loaded: dict[str, ArchiveVariable] = {}

    def __call__(self, number: int) -> SourceSummary:
        with self._pool.use(0) as first, self._pool.use(number) as source, name_source_in_errors(source.name):
            summary = SourceSummary(
                number, source.name, recorded_errors=largest_recorded_errors(source.nodes)
            )
            paths = self._subset.select_paths(source.nodes)
            first_paths = self._subset.select_paths(first.nodes)
            for path in sorted(paths | first_paths):
                if path in source.contents.variables or path in first.contents.variables:
                    self._scan_variable(path, source, first, summary)
            summary.differing_attributes = find_differing_attributes(source, first, paths & first_paths)
            notes = source.contents.notes
            summary.notes = [note for note in notes if note.path in paths or self._subset.covers(note.path)]
            own_paths = {node.path for node in source.nodes} | {note.path for note in notes}
            summary.named_paths = list(own_paths - {node.path for node in first.nodes})
        return summary

    def _scan_variable(
        self, path: str, source: OpenSource, first: OpenSource, summary: SourceSummary
    ) -> None:
        problem = find_absence(path, source, first) or find_absence(path, first, source)
        if problem is None:
            variable = source.variable(path)
            if source.is_coordinate(path):  # Its values are needed more than once.
                variable = variable.loaded()
            span = None if variable.axis is None else _find_time_span(variable)
            problem = find_mismatch(path, source, first, None if span is None else span.earliest)
            if problem is None and variable.axis is not None:
                problem = _add_growing_variable(path, variable, source, summary, span)
                self._pool.remember_if_small(summary.number, path, variable)
            elif problem is None and source is not first:
                problem = self._compare_fixed_values(path, source, first)
        if problem is not None:
            summary.mismatches.append(Mismatch(path, problem))

    def _compare_fixed_values(self, path: str, source: OpenSource, first: OpenSource) -> str | None:
        """Describe the first value in which a fixed variable differs from the first source's, if any."""
        variable, expected = source.variable(path), first.variable(path)
        for region in variable.iter_tiles():
            values, expected_values = variable.read(region), self._read_expected(path, expected, region)
            if variable.encoding == expected.encoding and has_same_bits(values, expected_values):
                continue
            differs = _difference_mask(values, variable.encoding, expected_values, expected.encoding)
            if differs.any():
                index = tuple(map(int, np.unravel_index(differs.argmax(), values.shape)))
                position = [axis.start + offset for axis, offset in zip(region, index, strict=True)]
                where = f" at {position}" if position else ""
                return (
                    f"{path} lacks the dimension {self._pool.dimension!r}, so all sources must agree on it, "
                    f"but{where} {source.name} has {variable.encoding.format_value(values, index)} and "
                    f"{first.name} has {expected.encoding.format_value(expected_values, index)}. "
                    + _advise_excluding(path)
                )
        return None

    def _read_expected(self, path: str, variable: ArchiveVariable, region: Region) -> Array:
        if math.prod(variable.array.shape) <= _MAX_CACHED_ELEMENTS:
            if path not in self._loaded:
                self._loaded[path] = variable.loaded()
            variable = self._loaded[path]
        return variable.read(region)


def _difference_mask(
    first: Array, first_encoding: ValueEncoding, second: Array, second_encoding: ValueEncoding
) -> Array:
    """Return a flat mask of the elements whose decoded values differ, or that only one side lacks."""
    first, second = first.reshape(-1), second.reshape(-1)
    first_mask, second_mask = first_encoding.missing_mask(first), second_encoding.missing_mask(second)
    differs = decoded_errors(first, first_encoding, second, second_encoding) != 0
    return np.asarray(np.where(first_mask | second_mask, first_mask != second_mask, differs))


def _add_growing_variable(
    path: str, variable: ArchiveVariable, source: OpenSource, summary: SourceSummary, span: TimeSpan | None
) -> str | None:
    """Enter a variable in the summary, or describe why it cannot be joined."""
    assert variable.axis is not None
    assert variable.dimension_path is not None
    length = variable.array.shape[variable.axis]
    expected_length = summary.lengths.setdefault(variable.dimension_path, length)
    if length != expected_length:
        return f"{path} in {source.name} has {length} steps, where other variables have {expected_length}"
    summary.encodings[path] = variable.encoding
    summary.stored_bytes[path] = variable.array.storage.nbytes
    if span is not None:
        summary.time_spans[path] = span
    if length and path == variable.dimension_path and source.is_coordinate(path):
        coordinate = summarise_coordinate(variable)
        if coordinate is None:
            return f"{path} in {source.name} has a missing value, so its steps cannot be put in order"
        summary.coordinates[path] = coordinate
    return None


def _find_time_span(variable: ArchiveVariable) -> TimeSpan | None:
    """Summarise a variable's times. The result is `None` if it has none."""
    if not variable.encoding.has_times:
        return None
    total = None
    for region in variable.iter_tiles():
        values = variable.read(region).reshape(-1)
        values = values[variable.encoding.has_time_mask(values)]
        if len(values):
            span = TimeSpan.of(variable.encoding.to_instants(values))
            total = span if total is None else total.merge(span)
    return total


def find_absence(path: str, source: OpenSource, other: OpenSource) -> str | None:
    """Describe why `source` cannot supply a variable that it or `other` has. Return `None` if it can.

    Raises:
        MissingDependencyError: The variable needs a library that is not installed.
    """
    variable = source.contents.variables.get(path)
    advice = _advise_excluding(path)
    if variable is None and not path:
        return f"{source.name} is a group, and {other.name} is a single array"
    if variable is None:
        return f"{source.name} lacks the variable {path}, which {other.name} has. {advice}"
    if isinstance(variable, UnreadableVariable):
        text = f"cannot read {path or 'the array'} in {source.name}: {variable.reason}. {advice}"
        if variable.needs_library:
            raise MissingDependencyError(text)
        return text
    return None


def _advise_excluding(path: str) -> str:
    return f"To go on without it, pass exclude=[{path!r}] (--exclude)"


def find_mismatch(path: str, source: OpenSource, other: OpenSource, earliest: int | None) -> str | None:
    """Describe how a variable of two sources differs in its grid, its kind of values, or its units.

    `earliest` is the first of the variable's times in `source`, if it has any.
    """
    variable, expected = source.variable(path), other.variable(path)

    def describe(aspect: str, value: object, expected_value: object) -> str:
        name = path or "the array"
        return f"{name} has {aspect} {value} in {source.name}, but {expected_value} in {other.name}"

    names, expected_names = variable.array.dimensions, expected.array.dimensions
    is_joined_by_name = isinstance(source.dimension, str)
    if (is_joined_by_name and (names or ()) != (expected_names or ())) or variable.axis != expected.axis:
        return describe("the dimensions", names, expected_names)
    if _fixed_lengths(variable) != _fixed_lengths(expected):
        return describe("another grid: the shape", variable.array.shape, expected.array.shape)
    if _kind_of_value(variable.array) != _kind_of_value(expected.array):
        return describe("the dtype", variable.array.dtype, expected.array.dtype)

    attributes, expected_attributes = variable.array.attributes, expected.array.attributes
    times, expected_times = variable.encoding.time_units, expected.encoding.time_units
    if times is not None and expected_times is not None:
        if times.has_same_dates(expected_times, earliest):
            return None
        return describe("the calendar", repr(times.calendar), repr(expected_times.calendar))
    if get_calendar(attributes) != get_calendar(expected_attributes):
        return describe(
            "the calendar", repr(get_calendar(attributes)), repr(get_calendar(expected_attributes))
        )
    units, expected_units = _get_units(variable), _get_units(expected)
    return None if units == expected_units else describe("the units", units, expected_units)


def _fixed_lengths(variable: ArchiveVariable) -> list[int]:
    return [length for axis, length in enumerate(variable.array.shape) if axis != variable.axis]


def _kind_of_value(array: SourceVariable) -> object:
    """Return something that is equal for two dtypes if one dtype can hold the values of both."""
    # NumPy's promotion loses values of ml_dtypes: it takes float8_e5m2 to hold every int8, for example.
    if is_extension_dtype(array.dtype):
        return array.dtype.name
    if array.dtype.names:
        return [(name, array.dtype[name].newbyteorder("=")) for name in array.dtype.names]
    return next(
        (name for kinds, name in _KINDS_OF_VALUE.items() if array.dtype.kind in kinds), array.dtype.kind
    )


def _get_units(variable: ArchiveVariable) -> str:
    """Return a variable's units as text. Bounds have those of their coordinate, which is checked itself."""
    if variable.encoding.time_units is not None:
        return repr(variable.encoding.time_units.text)
    units = None if variable.bounds_of is not None else variable.array.attributes.get("units")
    return "none" if units is None else repr(str(units).strip())


def find_differing_attributes(source: OpenSource, other: OpenSource, paths: set[str]) -> list[str]:
    """Return, as `path:name`, the attributes in which two sources differ, other than those of encodings."""
    other_nodes = {node.path: node for node in other.nodes}
    differing = []
    for node in source.nodes:
        if node.path in paths and node.path in other_nodes:
            names = _iter_differing_names(get_attributes(node), get_attributes(other_nodes[node.path]))
            # If the units or the calendars differ in more than their spelling, that is a mismatch.
            ignored = {*_RECONCILED_ATTRIBUTES, "units", "calendar"} if node.is_array else set()
            differing += [f"{node.path}:{name}".lstrip(":") for name in names if name not in ignored]
    return differing


def _iter_differing_names(first: Mapping[str, object], second: Mapping[str, object]) -> Iterator[str]:
    for name in first.keys() | second.keys():
        value, other_value = first.get(name), second.get(name)
        # As JSON, NaN equals itself.
        if value != other_value and json.dumps(value, sort_keys=True) != json.dumps(
            other_value, sort_keys=True
        ):
            yield name
