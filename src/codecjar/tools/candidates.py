"""The pipelines that `suggest` tries: every way to string together what the codecs propose."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import zarr.abc.codec

from codecjar.codecs import registry
from codecjar.codecs.judge import judge
from codecjar.codecs.plan import Scope
from codecjar.codecs.traits import Goal
from codecjar.errors import ConfigError
from codecjar.spec import ArraySpec

_LONGEST = 6


def candidates(goal: Goal) -> Iterator[list[Any]]:
    """Yield lists that end in a compressor or a serializer. Only their first codec may be lossy."""
    spec = ArraySpec(goal.spec.shape, "T") if goal.spec.dtype.hasobject else goal.spec
    return _continuations(spec, replace(goal, spec=spec))


def _continuations(spec: ArraySpec, goal: Goal) -> Iterator[list[Any]]:
    for cls in registry.all_classes():
        for codec in cls.propose(goal):
            codecs = [*goal.before, codec]
            try:
                plan = judge(codecs, spec)
            except ConfigError:  # its role cannot follow those before it
                continue
            if plan.refusal(Scope.ENCODING) is not None:
                continue
            stage = [stage for stage in plan.stages if stage.codec is not None][-1]
            if not isinstance(codec, zarr.abc.codec.ArrayArrayCodec) and codec._traits.overhead is None:
                yield codecs
            elif len(codecs) < _LONGEST:
                reaching, lossy = (
                    stage.result.stream or stage.result.spec,
                    goal.has_lossy_before or stage.lossy,
                )
                yield from _continuations(spec, Goal(reaching, tuple(codecs), lossy))
