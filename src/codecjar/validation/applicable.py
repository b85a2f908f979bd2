"""One list of codecs for many arrays: which of them suit each."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from codecjar.core.codec import Codec
from codecjar.core.coerce import split_by_role
from codecjar.core.value_checks import integer_range
from codecjar.errors import CodecError, ConfigError
from codecjar.spec import ArraySpec
from codecjar.validation.plan import NEW_DATA, CodecPlan, Effect, Scope
from codecjar.validation.validate import validate_codecs


def select_applicable_codecs(codecs: Sequence[Any], spec: ArraySpec, *, exact: bool = False) -> list[Any]:
    """Return the codecs without the filters and serializers that refuse what would reach them.

    With `exact`, also leave out those that may change values, and the filters meant for their output.
    """
    filters, serializer, on_bytes = split_by_role(codecs)
    kept: list[Any] = []
    for codec in filters:
        if (plan := _plan_with(kept, codec, spec)) is not None:
            if exact and _may_change_values(plan):
                break
            kept.append(_adapted(codec, plan))
    if serializer is not None and (plan := _plan_with(kept, serializer, spec)) is not None:
        kept += [] if exact and _may_change_values(plan) else [_adapted(serializer, plan)]
    for codec in on_bytes:
        # Strings get their serializer from the caller. Until then they are judged as any other text.
        plan = validate_codecs(
            [*kept, codec], ArraySpec(spec.shape, "T") if spec.dtype.hasobject and not kept else spec
        )
        if (adapted := _adapted(codec, plan)) is not None and not (exact and _may_change_values(plan)):
            kept.append(adapted)
    return kept


def _plan_with(kept: list[Any], codec: Any, spec: ArraySpec) -> CodecPlan | None:
    with suppress(ConfigError):
        plan = validate_codecs([*kept, codec], spec).require(NEW_DATA)
        return None if _adapted(codec, plan) is None else plan
    return None


def _adapted(codec: Any, plan: CodecPlan) -> Any:
    """Ask the last codec of a plan for its form that suits what reaches it."""
    source = [stage for stage in plan.stages if stage.codec is not None][-1].input_context
    return codec.adapted_to(source.bytes_spec or source.spec) if isinstance(codec, Codec) else codec


def _may_change_values(plan: CodecPlan) -> bool:
    """A codec on our bases is exact unless it has a bound. Anyone else's cannot say."""
    return any(
        stage.effect is Effect.BOUNDED
        or (stage.effect is Effect.UNDECLARED and not isinstance(stage.codec, Codec))
        for stage in plan.all_stages()
    )


def choose_storable_fill(codecs: Sequence[Any], dtype: np.dtype) -> Any:
    """Return a fill value for an array that has no need of one: `None` if any will do.

    Filters that pack numbers into integers take few. Of those, this is the nearest to zero.
    """
    filters, zero = split_by_role(codecs)[0], ArraySpec(1, dtype, 0 if dtype.kind in "iuf" else None)
    filters = [codec.for_format(3) for codec in filters if isinstance(codec, Codec)]
    try:
        plan = validate_codecs(filters, zero)
    except ConfigError:
        return None
    typed = [stage for stage in plan.stages if stage.codec and stage.codec._traits.input_dtype is not None]
    packing = next((stage for stage in typed if stage.codec._traits.output in ("codes", "entangled")), None)
    if packing is None or zero.fill_value is None:
        return None
    candidates = [zero.fill_value, np.nan]
    if packing.output_context.spec.dtype.kind in "iu":
        codes = np.array(
            [*integer_range(packing.output_context.spec.dtype), 0, 1], packing.output_context.spec.dtype
        )
        values = packing.codec.decode_chunk(codes, ArraySpec(4, packing.input_context.spec.dtype), limit=64)
        candidates[1:1] = sorted(values.tolist(), key=abs)
    for fill in candidates:
        with suppress(CodecError):
            if (
                validate_codecs(filters, spec := ArraySpec(1, dtype, fill)).first_error(Scope.NEW_ARRAY)
                is None
            ):
                return spec.fill_value
    return None
