"""Trying lists of codecs on pieces of an array: all on a little of it, and then the best on more."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import zarr.abc.codec
import zarr.codecs

from codecjar.codecs.checksums.crc32c import CRC32C
from codecjar.core import registry
from codecjar.core.codec import Codec
from codecjar.core.coerce import split_by_role
from codecjar.core.missing_values import MissingValues
from codecjar.core.traits import Goal
from codecjar.core.value_checks import absolute_difference
from codecjar.errors import CodecError, ConfigError
from codecjar.metadata.formats import resolve_for_format_2, resolve_for_format_3
from codecjar.pipeline.binding import build_chain
from codecjar.pipeline.pipeline import Pipeline
from codecjar.spec import Array, ArraySpec
from codecjar.tools.formatting import common_readers, portability_rank
from codecjar.tools.suggest.sampling import shrink_samples
from codecjar.validation.plan import NEW_DATA, Scope
from codecjar.validation.validate import validate_codecs

_MOST_REFINEMENTS = 5
_WORTH_A_FILTER = 1.01
_WITHIN_REACH = 0.6
"""A list that is further behind than this on the probes is not expected to win on the samples."""


@dataclass(frozen=True)
class Suggestion:
    """A pipeline, and how it did on the sample.

    Attributes:
        pipeline: The codecs.
        ratio: The size in memory divided by the stored size.
        encode_speed: Megabytes of the array a second, on one thread.
        decode_speed: The same for decoding.
        error: The largest change to a value of the sample.
        readers: Who can read the result without codecjar.
    """

    __module__ = "codecjar"

    pipeline: Pipeline
    ratio: float
    encode_speed: float
    decode_speed: float
    error: float
    readers: str


@dataclass(frozen=True)
class CodecSearch:
    """One array's search.

    Attributes:
        goal: What the codecs are asked for.
        samples: Pieces of the array.
        fill_values: Those that every entry must work with. The first is the array's own.
        missing: The values that mean missing data.
        special_values: Values of the array that the samples may lack, and that codecs may trip over.
        scale: The size of a stored unit in physical units, in which the results give their errors.
        readers: Who must be able to read the result, if that matters.
        zarr_format: The format that must be able to store it.
        checksum: Every entry must end in one.
        only_fast: Leave out the codecs that are slow by nature.
        memory_limit: A chunk's shape, and the most working memory that the codecs may need for one.
    """

    goal: Goal
    samples: list[Array]
    fill_values: tuple[Any, ...]
    missing: MissingValues
    special_values: tuple[Any, ...] = ()
    scale: float = 1
    readers: str | None = None
    zarr_format: int = 3
    checksum: bool = False
    only_fast: bool = False
    memory_limit: tuple[tuple[int, ...], int] | None = None

    def pareto_front(self) -> list[Suggestion]:
        """Return the entries that no other beats on every count, smallest first."""
        found = self._ranked(lambda entries: [*_smallest_of_each_kind(entries), *_unbeaten(entries)])
        return list(map(self._in_physical_units, _unbeaten(found)))

    def smallest(self) -> Suggestion | None:
        """Return the smallest entry. The clock has no part in the choice."""
        found = self._ranked(_smallest_of_each_kind)
        return self._in_physical_units(found[0]) if found else None

    def _in_physical_units(self, entry: Suggestion) -> Suggestion:
        return replace(entry, error=entry.error * self.scale)

    def _ranked(self, finalists: Callable[[list[Suggestion]], list[Suggestion]]) -> list[Suggestion]:
        """Try all on the probes and then, if the samples are larger, the finalists on those."""
        probes = shrink_samples(self.samples)
        found = self._first_round(probes)
        if probes is self.samples:
            return found
        pipelines = dict.fromkeys(entry.pipeline for entry in finalists(found))
        return _by_size([entry for each in pipelines if (entry := self.measure(list(each), self.samples))])

    def _first_round(self, probes: list[Array]) -> list[Suggestion]:
        tried = [(codecs, self.measure(codecs, probes)) for codecs in candidates(self.goal)]
        ranked = sorted(
            ((codecs, entry) for codecs, entry in tried if entry), key=lambda pair: -pair[1].ratio
        )
        found, kinds = [entry for _, entry in ranked], set()
        for codecs, entry in ranked:
            filters, serializer, _ = split_by_role(codecs)
            if (kind := (*filters, serializer)) not in kinds:
                kinds.add(kind)
                found += self._refined(codecs, entry, probes)
        return _by_size(found)

    def _refined(self, codecs: list[Any], entry: Suggestion, probes: list[Array]) -> list[Suggestion]:
        """Add the filter that helps most, again and again. Return each step's entry."""
        steps = []
        for _ in range(_MOST_REFINEMENTS):
            tried = [(longer, self.measure(longer, probes)) for longer in refinements(codecs, self.goal.spec)]
            better = [
                (longer, new) for longer, new in tried if new and new.ratio > entry.ratio * _WORTH_A_FILTER
            ]
            if not better:
                break
            codecs, entry = max(better, key=lambda pair: pair[1].ratio)
            steps.append(entry)
        return steps

    def measure(self, codecs: list[Any], pieces: list[Array]) -> Suggestion | None:
        """Return how codecs do, or `None` if they are unwanted, unsuitable or not installed."""
        with suppress(CodecError):
            codecs = self._completed(codecs)
            if self._is_wanted(codecs):
                self._check_storable(codecs)
                if (entry := self._timed(codecs, pieces)).error <= self.goal.max_error:
                    return entry
        return None

    def _is_wanted(self, codecs: list[Any]) -> bool:
        ours = [codec._traits for codec in codecs if isinstance(codec, Codec)]
        return (
            (
                self.readers is None
                or portability_rank(common_readers(codecs, self.zarr_format))
                >= portability_rank(self.readers)
            )
            and (self.zarr_format == 3 or all(traits.format_2_id for traits in ours))
            and not (self.only_fast and any(traits.is_slow for traits in ours))
            and self._fits_memory(codecs)
        )

    def _fits_memory(self, codecs: list[Any]) -> bool:
        if self.memory_limit is None:
            return True
        chunk_shape, most = self.memory_limit
        plan = validate_codecs(codecs, ArraySpec(chunk_shape, self.goal.spec.dtype))
        return max(plan.working_memory(encoding=True), plan.working_memory(encoding=False)) <= most

    def _completed(self, codecs: list[Any]) -> list[Any]:
        if self.goal.spec.dtype.kind == "O" and split_by_role(codecs)[1] is None:
            is_text = all(isinstance(item, str) for sample in self.samples for item in sample.flat)
            codecs = [zarr.codecs.VLenUTF8Codec() if is_text else zarr.codecs.VLenBytesCodec(), *codecs]
        plan = validate_codecs(codecs, self.goal.spec)
        is_needed = self.checksum or plan.first_error(Scope.NEW_CHUNKS) is not None
        return [*codecs, CRC32C()] if is_needed and not plan.finds_damage else codecs

    def _check_storable(self, codecs: list[Any]) -> None:
        goal = self.goal
        for fill in self.fill_values:
            spec = ArraySpec(goal.spec.shape, goal.spec.dtype, fill)
            if self.zarr_format == 2:
                resolve_for_format_2(codecs, spec)
            else:
                resolve_for_format_3(codecs, spec, sets_byte_order=False)
        if goal.max_error:  # the samples may hold none of these. This also loads the libraries
            rare = [*self.special_values]
            if goal.has_gaps:
                rare += [*goal.sentinels, np.nan] if goal.spec.dtype.kind == "f" else goal.sentinels
            values = np.array([goal.low, goal.high, *rare], goal.spec.dtype)
            row = values.reshape(*[1] * (len(goal.spec.shape) - 1), -1)
            if self._timed(codecs, [row]).error > goal.max_error:
                raise CodecError

    def _timed(self, codecs: list[Any], pieces: list[Array]) -> Suggestion:
        chains: dict[tuple[int, ...], Any] = {}
        raw = stored = 0
        error, encoding, decoding = 0.0, 1e-9, 1e-9
        for piece in pieces:
            if piece.shape not in chains:
                spec = ArraySpec(piece.shape, piece.dtype, self.fill_values[0])
                chains[piece.shape] = build_chain(
                    validate_codecs(codecs, spec, missing=self.missing).require(NEW_DATA)
                )
            start = time.perf_counter()
            data = chains[piece.shape].encode(piece)
            middle = time.perf_counter()
            result = chains[piece.shape].decode(data)
            encoding, decoding = encoding + middle - start, decoding + time.perf_counter() - middle
            raw += sum(len(item) + 4 for item in piece.flat) if piece.dtype.hasobject else piece.nbytes
            stored += len(data)
            if self.goal.max_error:
                gaps = absolute_difference(piece, result.astype(piece.dtype, copy=False))
                error = max(error, float(np.fmax.reduce(gaps, axis=None, initial=0)))
        speeds = raw / encoding / 1e6, raw / decoding / 1e6
        return Suggestion(
            Pipeline(codecs), raw / stored, *speeds, error, common_readers(codecs, self.zarr_format)
        )


def _by_size(entries: list[Suggestion]) -> list[Suggestion]:
    return sorted(entries, key=lambda entry: (-entry.ratio, -portability_rank(entry.readers)))


def _smallest_of_each_kind(entries: list[Suggestion]) -> list[Suggestion]:
    """Larger pieces may change the order, so keep the best for each first filter and serializer too."""
    kinds: dict[Any, list[Suggestion]] = {}
    for entry in entries:
        filters, serializer, _ = split_by_role(entry.pipeline.codecs)
        if entry.ratio >= _WITHIN_REACH * entries[0].ratio:
            kinds.setdefault((*map(type, filters[:1]), type(serializer)), []).append(entry)
    return [*entries[:4], *(kind[0] for kind in kinds.values())]


def _unbeaten(entries: list[Suggestion]) -> list[Suggestion]:
    def merits(entry: Suggestion) -> tuple[float, ...]:
        return (
            entry.ratio,
            entry.encode_speed,
            entry.decode_speed,
            -entry.error,
            portability_rank(entry.readers),
        )

    def beats(one: tuple[float, ...], other: tuple[float, ...]) -> bool:
        return one != other and all(a >= b for a, b in zip(one, other, strict=True))

    return [entry for entry in entries if not any(beats(merits(other), merits(entry)) for other in entries)]


_LONGEST = 7


def candidates(goal: Goal) -> Iterator[list[Any]]:
    """Yield lists that end in a compressor or a serializer. Only their first proposal may be lossy."""
    spec = ArraySpec(goal.spec.shape, "T") if goal.spec.dtype.hasobject else goal.spec
    return _continuations(spec, replace(goal, spec=spec))


def refinements(codecs: list[Any], spec: ArraySpec) -> Iterator[list[Any]]:
    """Yield the list with one more filter after its last."""
    filters = split_by_role(codecs)[0]
    if not spec.dtype.hasobject and (goal := _goal_after(filters, spec)) is not None:
        for cls in registry.all_classes():
            yield from ([*filters, codec, *codecs[len(filters) :]] for codec in cls.refinements(goal))


def _continuations(spec: ArraySpec, goal: Goal) -> Iterator[list[Any]]:
    for cls in registry.all_classes():
        for proposal in cls.propose(goal):
            codecs = [*goal.before, *([proposal] if isinstance(proposal, Codec) else proposal)]
            if (following := _goal_after(codecs, spec)) is None:
                continue
            if (
                not isinstance(codecs[-1], zarr.abc.codec.ArrayArrayCodec)
                and codecs[-1]._traits.overhead is None
            ):
                yield codecs
            elif len(codecs) < _LONGEST:
                yield from _continuations(spec, following)


def _goal_after(codecs: list[Any], spec: ArraySpec) -> Goal | None:
    """Return what the next codec is asked for, or `None` if these cannot encode."""
    try:
        plan = validate_codecs(codecs, spec)
    except ConfigError:  # a role cannot follow those before it
        return None
    if plan.first_error(Scope.ENCODING) is not None:
        return None
    end = [plan.input_context, *(stage.output_context for stage in plan.stages if stage.codec is not None)][
        -1
    ]
    return Goal(end.bytes_spec or end.spec, tuple(codecs), any(stage.is_lossy for stage in plan.stages))
