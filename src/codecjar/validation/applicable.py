"""Adapts one list of codecs to each of many arrays, such as the variables of a dataset."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from codecjar._types import Element
from codecjar.core.codec import Codec
from codecjar.core.coerce import AnyCodec, split_by_role
from codecjar.core.value_checks import integer_range
from codecjar.errors import CodecError, ConfigError
from codecjar.spec import ArraySpec
from codecjar.validation.plan import NEW_DATA, CodecPlan, Effect, Scope, Stage
from codecjar.validation.validate import validate_codecs


def select_applicable_codecs(codecs: Sequence[object], spec: ArraySpec, *, exact: bool = False) -> list[Any]:
    """Return the codecs that suit an array, each as its `adapted_to` method gives it.

    A filter or a serializer that cannot encode its input is left out, and so is any codec whose `adapted_to`
    returns `None`.

    Args:
        codecs: Filters, at most one serializer, and bytes codecs.
        spec: The array, or one of its chunks.
        exact: Also leave out the codecs that may change values. The filters after such a filter are left
            out as well, since they were chosen for its output.
    """
    filters, serializer, bytes_codecs = split_by_role(codecs)
    selected: list[AnyCodec] = []
    for array_filter in filters:
        if (plan := _plan_if_applicable(selected, array_filter, spec)) is not None:
            if exact and _may_change_values(plan):
                break
            selected.append(_adapt_last_codec(array_filter, plan))
    if serializer is not None:
        plan = _plan_if_applicable(selected, serializer, spec)
        if plan is not None and not (exact and _may_change_values(plan)):
            selected.append(_adapt_last_codec(serializer, plan))
    for bytes_codec in bytes_codecs:
        # An object array has no default serializer, and the caller adds one later. Until then, validate
        # against NumPy's variable-length strings, which have one.
        lacks_serializer = spec.dtype.hasobject and not selected
        input_spec = ArraySpec(spec.shape, "T") if lacks_serializer else spec
        plan = validate_codecs([*selected, bytes_codec], input_spec)
        adapted = _adapt_last_codec(bytes_codec, plan)
        if adapted is not None and not (exact and _may_change_values(plan)):
            selected.append(adapted)
    return selected


def _plan_if_applicable(earlier: list[AnyCodec], codec: AnyCodec, spec: ArraySpec) -> CodecPlan | None:
    """Return the plan for `codec` after the `earlier` codecs, or `None` if it should be left out."""
    with suppress(ConfigError):
        plan = validate_codecs([*earlier, codec], spec).require(NEW_DATA)
        return None if _adapt_last_codec(codec, plan) is None else plan
    return None


def _adapt_last_codec(codec: object, plan: CodecPlan) -> Any:
    """Return `codec`, the last codec of `plan`, as adapted to its input, or `None` if it opts out."""
    context = [stage for stage in plan.stages if stage.codec is not None][-1].input_context
    return codec.adapted_to(context.bytes_spec or context.spec) if isinstance(codec, Codec) else codec


def _may_change_values(plan: CodecPlan) -> bool:
    """Say whether any codec of a plan may be lossy.

    A subclass of `Codec` counts as exact unless it has an error bound. Other filters and serializers have
    no way to say, so they count as lossy.
    """
    return any(
        stage.effect is Effect.BOUNDED
        or (stage.effect is Effect.UNDECLARED and not isinstance(stage.codec, Codec))
        for stage in plan.all_stages()
    )


def choose_storable_fill(codecs: Sequence[object], dtype: np.dtype) -> Element | None:
    """Choose a fill value that the filters can store, for an array whose fill value doesn't matter.

    A filter that packs numbers into integers stores only some values exactly, and zero may not be among
    them. This tries zero, then a few values that the filter decodes to, nearest to zero first, and then NaN.

    Returns:
        The fill value. `None` if the filters don't restrict it, or if they refuse every candidate.
    """
    all_filters = split_by_role(codecs).filters
    zero_spec = ArraySpec(1, dtype, 0 if dtype.kind in "iuf" else None)
    filters = [codec.for_format(3) for codec in all_filters if isinstance(codec, Codec)]
    try:
        plan = validate_codecs(filters, zero_spec)
    except ConfigError:
        return None
    packing_stage = next(filter(_is_packing_filter, plan.stages), None)
    if packing_stage is None or zero_spec.fill_value is None:
        return None
    for fill in [zero_spec.fill_value, *_decode_sample_codes(packing_stage), np.nan]:
        with suppress(CodecError):
            spec = ArraySpec(1, dtype, fill)
            if validate_codecs(filters, spec).first_error(Scope.NEW_ARRAY) is None:
                storable_fill: Element = spec.fill_value
                return storable_fill
    return None


def _is_packing_filter(stage: Stage) -> bool:
    """Say whether a stage is a filter with a stored dtype that replaces the values with other numbers."""
    if not stage.codec:
        return False
    traits = stage.codec._traits
    return traits.input_dtype is not None and traits.output in ("codes", "entangled")


def _decode_sample_codes(stage: Stage) -> list[float]:
    """Return what a packing filter decodes 0, 1 and its two extreme integer codes to, smallest size first."""
    code_dtype = stage.output_context.spec.dtype
    if code_dtype.kind not in "iu":
        return []
    codes = np.array([*integer_range(code_dtype), 0, 1], code_dtype)
    decoded_spec = ArraySpec(len(codes), stage.input_context.spec.dtype)
    values = stage.codec.decode_chunk(codes, decoded_spec, limit=64)  # Four elements of up to 16 bytes.
    return sorted(values.tolist(), key=abs)
