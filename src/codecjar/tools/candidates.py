"""The pipelines that `suggest` tries: every way to string together what the codecs propose."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import zarr.abc.codec

from codecjar.codecs import registry
from codecjar.codecs.base import Codec
from codecjar.codecs.flavours import by_role
from codecjar.codecs.judge import judge
from codecjar.codecs.plan import Scope
from codecjar.codecs.traits import Goal
from codecjar.errors import ConfigError
from codecjar.spec import ArraySpec

_LONGEST = 7


def candidates(goal: Goal) -> Iterator[list[Any]]:
    """Yield lists that end in a compressor or a serializer. Only their first proposal may be lossy."""
    spec = ArraySpec(goal.spec.shape, "T") if goal.spec.dtype.hasobject else goal.spec
    return _continuations(spec, replace(goal, spec=spec))


def refinements(codecs: list[Any], spec: ArraySpec) -> Iterator[list[Any]]:
    """Yield the list with one more filter after its last."""
    filters = by_role(codecs)[0]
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
        plan = judge(codecs, spec)
    except ConfigError:  # a role cannot follow those before it
        return None
    if plan.refusal(Scope.ENCODING) is not None:
        return None
    end = [plan.source, *(stage.result for stage in plan.stages if stage.codec is not None)][-1]
    return Goal(end.stream or end.spec, tuple(codecs), any(stage.lossy for stage in plan.stages))
