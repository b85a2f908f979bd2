"""Generates lists of codecs, measures them on samples of an array, and ranks the results.

The search has no list of codecs of its own. It asks each registered codec class what it proposes.

It works on *samples*, which are chunks from all over the array, and on *probes*, which are small parts of the
samples and so quicker to encode (see `sampling`).

1. The *candidates* are built by letting the classes propose one codec after another (`Codec.propose`), until
   a list ends in a compressor or a serializer. Each candidate is measured on the probes.
2. For each combination of filters and serializer, the best candidate is *refined*: more filters are added
   (`Codec.refinements`) for as long as they help.
3. The *finalists*, which are the most promising results, are measured again on the full samples.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import zarr.abc.codec
import zarr.codecs

from codecjar._types import Element
from codecjar.codecs.checksums.crc32c import CRC32C
from codecjar.codecs.serializers.round import Round
from codecjar.core import registry
from codecjar.core.codec import Codec
from codecjar.core.coerce import AnyCodec, split_by_role
from codecjar.core.missing_values import MissingValues
from codecjar.core.traits import Goal
from codecjar.core.value_checks import absolute_difference
from codecjar.errors import CodecError, ConfigError
from codecjar.metadata.formats import resolve_for_format_2, resolve_for_format_3
from codecjar.pipeline.binding import build_chain
from codecjar.pipeline.chain import Chain
from codecjar.pipeline.pipeline import Pipeline
from codecjar.spec import Array, ArraySpec, Shape, is_extension_dtype
from codecjar.tools.formatting import common_readers, portability_rank
from codecjar.tools.suggest.sampling import shrink_samples
from codecjar.validation.plan import NEW_DATA, Scope
from codecjar.validation.validate import validate_codecs

_MAX_CANDIDATE_LENGTH = 7
_MAX_REFINEMENTS = 5
_MIN_FILTER_GAIN = 1.01
"""A refinement is kept only if it multiplies the compression ratio by more than this."""
_OVERALL_FINALISTS = 4
"""This many of the best results on the probes become finalists, however alike they are."""
_MIN_FINALIST_SHARE = 0.6
"""A result with less than this share of the best ratio on the probes is not expected to win on samples."""


@dataclass(frozen=True)
class Suggestion:
    """A pipeline, and how it performed on samples of an array. It can be passed as `codecs`.

    Attributes:
        pipeline: The codecs.
        ratio: The compression ratio: the size in memory divided by the stored size.
        encode_speed: How many megabytes of the array one thread encodes in a second.
        decode_speed: How many megabytes of the array one thread decodes in a second.
        error: The largest change to a value of the samples, in physical units.
        readers: The software that can read the result without codecjar, such as `"any zarr library"` or
            `"zarr-python"`.
    """

    __module__ = "codecjar"

    pipeline: Pipeline
    ratio: float
    encode_speed: float
    decode_speed: float
    error: float
    readers: str


class MemoryLimit(NamedTuple):
    """The most working memory that the codecs may need for one chunk of the given shape."""

    chunk_shape: Shape
    max_bytes: int


class _Trial(NamedTuple):
    """A list of codecs as it was generated, and its result. The result's pipeline may have more codecs."""

    codecs: list[AnyCodec]
    result: Suggestion


@dataclass(frozen=True)
class CodecSearch:
    """The search for one array's codecs. It holds samples, and does not read the array again.

    Attributes:
        goal: What the codecs are asked to achieve. Its error bound is in stored units.
        samples: Parts of the array.
        fill_values: The fill values that every suggestion must work with. The first is the array's own.
        missing: The values that mean missing data.
        special_values: Values of the array that the samples may lack and that a codec may mishandle, such as
            NaN.
        scale: The size of a stored unit in physical units, in which the results give their errors.
        readers: Who must be able to read the result, or `None` if that does not matter.
        zarr_format: The format that must be able to store the codecs.
        checksum: Every suggestion must detect damage. A checksum is appended to those that do not.
        only_fast: Leave out the codecs that declare themselves slow.
        memory_limit: Leave out the codecs that need more working memory than this.
    """

    goal: Goal
    samples: list[Array]
    fill_values: tuple[Element | None, ...]
    missing: MissingValues
    special_values: tuple[Element, ...] = ()
    scale: float = 1
    readers: str | None = None
    zarr_format: int = 3
    checksum: bool = False
    only_fast: bool = False
    memory_limit: MemoryLimit | None = None

    def pareto_front(self) -> list[Suggestion]:
        """Return the suggestions that no other is better than in every respect, smallest first."""
        results = self._run(lambda probed: [*_finalists_by_size(probed), *_drop_dominated(probed)])
        return list(map(self._to_physical_units, _drop_dominated(results)))

    def shortlist(self) -> list[Suggestion]:
        """Return the smallest suggestion, and then each that is the smallest with fewer drawbacks.

        Timing plays no part in this choice.
        """
        results = self._run(lambda results: [*_finalists_by_size(results), *_best_by_drawbacks(results)])
        return list(map(self._to_physical_units, _best_by_drawbacks(results)))

    def _to_physical_units(self, result: Suggestion) -> Suggestion:
        return replace(result, error=result.error * self.scale)

    def _run(self, select_finalists: Callable[[list[Suggestion]], list[Suggestion]]) -> list[Suggestion]:
        """Try all candidates on the probes, then the finalists on the samples. Return the smallest first."""
        probes = shrink_samples(self.samples)
        results = self._first_round(probes)
        if probes is self.samples:  # The samples were small enough to serve as the probes.
            return results
        pipelines = dict.fromkeys(result.pipeline for result in select_finalists(results))
        trials = self._try_each(map(list, pipelines), self.samples)
        return _sort_by_size([trial.result for trial in trials])

    def _first_round(self, probes: list[Array]) -> list[Suggestion]:
        """Measure every candidate, and refine the best for each combination of filters and serializer."""
        trials = self._try_each(_generate_candidates(self.goal), probes)
        trials.sort(key=lambda trial: -trial.result.ratio)
        results = [trial.result for trial in trials]
        refined_combinations = set()
        for trial in trials:
            filters, serializer, _ = split_by_role(trial.codecs)
            if filters and isinstance(serializer, Codec) and serializer._traits.is_slow:
                continue  # It was proposed with the filters that suit it, and each further trial is costly.
            combination = (*filters, serializer)
            if combination not in refined_combinations:
                refined_combinations.add(combination)
                results += self._refine(trial, probes)
        return _sort_by_size(results)

    def _refine(self, best: _Trial, probes: list[Array]) -> list[Suggestion]:
        """Repeatedly add the filter that helps most, and return the result of each step."""
        results = []
        for _ in range(_MAX_REFINEMENTS):
            trials = self._try_each(_generate_refinements(best.codecs, self.goal.spec), probes)
            better = [trial for trial in trials if trial.result.ratio > best.result.ratio * _MIN_FILTER_GAIN]
            if not better:
                break
            best = max(better, key=lambda trial: trial.result.ratio)
            results.append(best.result)
        return results

    def _try_each(self, codec_lists: Iterator[list[AnyCodec]], samples: list[Array]) -> list[_Trial]:
        """Measure lists of codecs, and return the trials of those that are usable."""
        return [_Trial(codecs, result) for codecs in codec_lists if (result := self._try(codecs, samples))]

    def _try(self, codecs: list[AnyCodec], samples: list[Array]) -> Suggestion | None:
        """Return how codecs perform, or `None` if they are not allowed, not suitable or not installed."""
        with suppress(CodecError):
            codecs = self._add_required_codecs(codecs)
            if not self._is_allowed(codecs):
                return None
            self._check_storable(codecs)
            if self.goal.max_error and self._measure_error_on_extremes(codecs) > self.goal.max_error:
                return None
            result = self._measure(codecs, samples)
            if result.error <= self.goal.max_error:
                return result
        return None

    def _add_required_codecs(self, codecs: list[AnyCodec]) -> list[AnyCodec]:
        """Add a serializer for an array of objects, and a checksum where one is requested or needed."""
        if self.goal.spec.dtype.kind == "O":
            _, serializer, _ = split_by_role(codecs)
            if serializer is None:
                is_text = all(isinstance(item, str) for sample in self.samples for item in sample.flat)
                codecs = [zarr.codecs.VLenUTF8Codec() if is_text else zarr.codecs.VLenBytesCodec(), *codecs]
        plan = validate_codecs(codecs, self.goal.spec)
        # A serializer whose decoder can crash on damaged bytes is accepted only with a checksum after it.
        needs_checksum = self.checksum or plan.first_error(Scope.NEW_CHUNKS) is not None
        return [*codecs, CRC32C()] if needs_checksum and not plan.finds_damage else codecs

    def _is_allowed(self, codecs: list[AnyCodec]) -> bool:
        """Return whether codecs meet the limits on readers, format, speed and memory."""
        if self.readers is not None:
            readers = common_readers(codecs, self.zarr_format)
            if portability_rank(readers) < portability_rank(self.readers):
                return False
        all_traits = [codec._traits for codec in codecs if isinstance(codec, Codec)]
        stored = [codec for codec in codecs if isinstance(codec, Codec) and not isinstance(codec, Round)]
        if self.zarr_format == 2 and not all(codec._traits.format_2_id for codec in stored):
            return False
        if self.only_fast and any(traits.is_slow for traits in all_traits):
            return False
        if self.memory_limit is None:
            return True
        plan = validate_codecs(codecs, ArraySpec(self.memory_limit.chunk_shape, self.goal.spec.dtype))
        needed_bytes = max(plan.working_memory(encoding=True), plan.working_memory(encoding=False))
        return needed_bytes <= self.memory_limit.max_bytes

    def _check_storable(self, codecs: list[AnyCodec]) -> None:
        """Raise `CodecError` unless the format can store these codecs, with each of the fill values."""
        for fill_value in self.fill_values:
            spec = ArraySpec(self.goal.spec.shape, self.goal.spec.dtype, fill_value)
            if self.zarr_format == 2:
                resolve_for_format_2(codecs, spec)
            else:
                resolve_for_format_3(codecs, spec, sets_byte_order=False)

    def _measure_error_on_extremes(self, codecs: list[AnyCodec]) -> float:
        """Return the largest error on the array's extreme and special values, which the samples may lack.

        This also loads the codecs' libraries, so that the timing on the samples does not include that.
        """
        goal = self.goal
        values = [goal.low, goal.high, *self.special_values]
        if goal.has_gaps:  # The array holds NaN, an infinity or a missing value.
            values += goal.sentinels
            if goal.spec.dtype.kind == "f":
                values.append(np.nan)
        leading_axes = (1,) * (len(goal.spec.shape) - 1)
        return self._measure(codecs, [np.array(values, goal.spec.dtype).reshape(*leading_axes, -1)]).error

    def _measure(self, codecs: list[AnyCodec], samples: list[Array]) -> Suggestion:
        """Encode and decode each sample, and return the totals. The error is in stored units."""
        chains: dict[Shape, Chain] = {}
        raw_bytes = stored_bytes = 0
        encode_seconds = decode_seconds = 1e-9  # This is not zero, because the speeds divide by it.
        largest_error = 0.0
        for sample in samples:
            if sample.shape not in chains:
                spec = ArraySpec(sample.shape, sample.dtype, self.fill_values[0])
                plan = validate_codecs(codecs, spec, missing=self.missing).require(NEW_DATA)
                chains[sample.shape] = build_chain(plan)
            chain = chains[sample.shape]
            start_time = time.perf_counter()
            encoded = chain.encode(sample)
            encoded_time = time.perf_counter()
            decoded = chain.decode(encoded)
            decode_seconds += time.perf_counter() - encoded_time
            encode_seconds += encoded_time - start_time
            if sample.dtype.hasobject:  # A string is serialised with a length of four bytes.
                raw_bytes += sum(len(item) + 4 for item in sample.flat)
            else:
                raw_bytes += sample.nbytes
            stored_bytes += len(encoded)
            if self.goal.max_error:
                errors = absolute_difference(sample, decoded.astype(sample.dtype, copy=False))
                largest_error = max(largest_error, float(np.fmax.reduce(errors, axis=None, initial=0)))
        return Suggestion(
            Pipeline(codecs),
            ratio=raw_bytes / stored_bytes,
            encode_speed=raw_bytes / encode_seconds / 1e6,
            decode_speed=raw_bytes / decode_seconds / 1e6,
            error=largest_error,
            readers=common_readers(codecs, self.zarr_format),
        )


def _generate_candidates(goal: Goal) -> Iterator[list[AnyCodec]]:
    """Yield lists that end in a compressor or a serializer. Only a list's first proposal may be lossy."""
    # An array of objects is treated as NumPy strings ("T"). Its serializer is added when a list is tried.
    spec = ArraySpec(goal.spec.shape, "T") if goal.spec.dtype.hasobject else goal.spec
    if is_extension_dtype(spec.dtype):  # The codecs know only its size, and must not mistake it for a float.
        spec = ArraySpec(spec.shape, f"V{spec.dtype.itemsize}")
    return _extend_candidates(spec, replace(goal, spec=spec))


def _extend_candidates(spec: ArraySpec, goal: Goal) -> Iterator[list[AnyCodec]]:
    """Yield the candidates that begin with `goal.before`. `spec` describes the input of the whole list."""
    for codec_class in registry.all_classes():
        for proposal in codec_class.propose(goal):
            codecs = [*goal.before, *([proposal] if isinstance(proposal, Codec) else proposal)]
            next_goal = _goal_after(codecs, spec)
            if next_goal is None:
                continue
            # Neither a filter nor a codec with a fixed overhead, such as a shuffle, compresses anything.
            last = codecs[-1]
            if not isinstance(last, zarr.abc.codec.ArrayArrayCodec) and last._traits.overhead is None:
                yield codecs
            elif len(codecs) < _MAX_CANDIDATE_LENGTH:
                yield from _extend_candidates(spec, next_goal)


def _generate_refinements(codecs: list[AnyCodec], spec: ArraySpec) -> Iterator[list[AnyCodec]]:
    """Yield copies of `codecs`, each with one more filter after the present filters."""
    filters, _, _ = split_by_role(codecs)
    goal = None if spec.dtype.hasobject else _goal_after(filters, spec)
    if goal is None:
        return
    for codec_class in registry.all_classes():
        for new_filter in codec_class.refinements(goal):
            yield [*filters, new_filter, *codecs[len(filters) :]]


def _goal_after(codecs: Sequence[AnyCodec], spec: ArraySpec) -> Goal | None:
    """Return the goal for a codec that follows `codecs`, or `None` if they cannot encode such an array.

    The goal allows no error, so at most one proposal in a list is lossy.
    """
    try:
        plan = validate_codecs(codecs, spec)
    except ConfigError:  # The codecs are in an impossible order, such as a filter after a serializer.
        return None
    if plan.first_error(Scope.ENCODING) is not None:
        return None
    # Find what the last of `codecs` produces. A stage without a codec is the default serializer, which does
    # not count, because a filter may still follow. `bytes_spec` is `None` until a serializer has run.
    context = plan.input_context
    for stage in plan.stages:
        if stage.codec is not None:
            context = stage.output_context
    return Goal(
        context.bytes_spec or context.spec,
        before=tuple(codecs),
        has_lossy_before=any(stage.is_lossy for stage in plan.stages),
    )


def _sort_by_size(results: list[Suggestion]) -> list[Suggestion]:
    """Sort the smallest first. Among equal sizes, the result that more libraries can read comes first."""
    return sorted(results, key=lambda result: (-result.ratio, -portability_rank(result.readers)))


def _finalists_by_size(results: list[Suggestion]) -> list[Suggestion]:
    """From results that are sorted by size, return those that might be the smallest on the full samples.

    Larger samples may change the order. So besides the best overall, this keeps the best result for each
    combination of the first filter's class and the serializer's class.
    """
    best_by_classes: dict[tuple[type, ...], Suggestion] = {}
    for result in results:
        filters, serializer, _ = split_by_role(result.pipeline.codecs)
        if result.ratio >= _MIN_FINALIST_SHARE * results[0].ratio:
            best_by_classes.setdefault((*map(type, filters[:1]), type(serializer)), result)
    return [*results[:_OVERALL_FINALISTS], *best_by_classes.values()]


def count_drawbacks(suggestion: Suggestion) -> int:
    """Count what speaks against a suggestion: each codec, each slow one again, and each demand on readers."""
    traits = [codec._traits for codec in suggestion.pipeline if isinstance(codec, Codec)]
    # Every suggestion for a dataset detects damage, so a separate checksum is not held against it.
    codec_count = sum(not (each.finds_damage and each.overhead) for each in traits)
    return codec_count + sum(each.is_slow for each in traits) - portability_rank(suggestion.readers)


def _best_by_drawbacks(results: list[Suggestion]) -> list[Suggestion]:
    """From results that are sorted by size, return each that has fewer drawbacks than all before it."""
    best: list[Suggestion] = []
    for result in results:
        if not best or count_drawbacks(result) < count_drawbacks(best[-1]):
            best.append(result)
    return best


def _drop_dominated(results: list[Suggestion]) -> list[Suggestion]:
    """Drop each result that another result matches in every respect and surpasses in at least one."""

    def scores(result: Suggestion) -> tuple[float, ...]:
        portability = portability_rank(result.readers)
        return result.ratio, result.encode_speed, result.decode_speed, -result.error, portability

    def dominates(first: tuple[float, ...], second: tuple[float, ...]) -> bool:
        return first != second and all(a >= b for a, b in zip(first, second, strict=True))

    return [
        result for result in results if not any(dominates(scores(other), scores(result)) for other in results)
    ]
