"""What only the whole chain can check: that a decoded chunk keeps its marks, and the values not written."""

from typing import Any

import numpy as np

from codecjar.core import registry
from codecjar.core.codec import Codec
from codecjar.core.missing_values import ValidRange, is_nan_or_infinite
from codecjar.core.value_checks import difference_mask, equals_sentinel, raise_data_loss
from codecjar.spec import Array
from codecjar.validation.guards import (
    bound_reason,
    exceeds_bound_mask,
    missing_value_reason,
    valid_range_reason,
)
from codecjar.validation.plan import CodecPlan, Effect


class RoundTripCheck:
    """Says when a chunk must be decoded again before it is stored, and looks at the result.

    Attributes:
        sentinels: Those that the guards of single codecs may miss.
        valid_range: The array's valid range, if those guards may miss that too.
        is_needed: Every chunk must be checked, not only one that holds old values.
        may_accumulate_error: Values that have been through these codecs once might change again.
    """

    def __init__(self, plan: CodecPlan) -> None:
        changing = [stage for stage in plan.all_stages() if stage.effect is not Effect.EXACT]
        bounded = [stage for stage in changing if stage.effect is Effect.BOUNDED]
        self._display_name = " and ".join(type(stage.codec).__name__ for stage in bounded or changing)
        self.sentinels: tuple[Any, ...] = ()
        self.valid_range: ValidRange | None = None
        if any(
            stage.effect is Effect.UNDECLARED or stage.input_context.bytes_spec is not None
            for stage in changing
        ):
            self.sentinels, self.valid_range = plan.input_context.sentinels, plan.input_context.valid_range
        elif not all(stage.input_context.has_original_values for stage in changing):
            self.sentinels = tuple(
                sentinel for sentinel in plan.input_context.sentinels if not is_nan_or_infinite(sentinel)
            )
            self.valid_range = plan.input_context.valid_range
        # A lossy codec on bytes has no guard of its own, as it never sees an array.
        is_alone = len(changing) == 1 and changing[0].input_context.has_original_values
        self._on_bytes = [
            stage.codec for stage in bounded if is_alone and stage.input_context.bytes_spec is not None
        ]
        is_strict = may_be_unreadable = False
        for stage in plan.all_stages():
            may_be_unreadable |= is_strict and stage.effect is not Effect.EXACT
            is_strict |= isinstance(stage.codec, Codec) and stage.codec._traits.refuses_some_codes
        self._spec = plan.input_context.spec
        self.is_needed = bool(self.sentinels or self.valid_range or self._on_bytes or may_be_unreadable)
        # Rounding what one of our filters has rounded changes nothing.
        only_rounds = len(changing) == 1 and all(
            registry.is_built_in(type(stage.codec)) and stage.codec._traits.output == "values"
            for stage in changing
        )
        self.may_accumulate_error = bool(bounded) and not only_rounds

    def run(self, chunk: Array, decoded: Array, kept: Array | None) -> None:
        """Raise `DataLossError` unless the marks came back, and the `kept` cells exactly."""
        for codec in self._on_bytes:
            if (wrong := exceeds_bound_mask(codec, chunk, decoded.astype(chunk.dtype), self._spec)).any():
                raise_data_loss(codec, chunk, wrong, bound_reason(decoded[wrong][0]))
        for sentinel in self.sentinels:
            was, became = (
                np.asarray(equals_sentinel(chunk, sentinel)),
                np.asarray(equals_sentinel(decoded, sentinel)),
            )
            if (wrong := np.asarray(was != became)).any():
                reason = missing_value_reason(decoded[wrong][0], is_missing=bool(was[wrong][0]))
                raise_data_loss(self._display_name, chunk, wrong, reason)
        if self.valid_range is not None:
            wrong = np.asarray(self.valid_range.excludes(chunk) != self.valid_range.excludes(decoded))
            if wrong.any():
                raise_data_loss(self._display_name, chunk, wrong, valid_range_reason(decoded[wrong][0]))
        if kept is not None and (wrong := np.asarray(kept & difference_mask(chunk, decoded))).any():
            reason = (
                f"again: it was read from this chunk and would now become {decoded[wrong][0]!s}, so errors "
                "would add up. Write whole chunks"
            )
            raise_data_loss(self._display_name, chunk, wrong, reason)
