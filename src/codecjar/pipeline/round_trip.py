"""Checks a chunk by decoding it again before it is stored, where the guards of single codecs cannot suffice.

A guard (see `validation.guards`) compares the input and output of one lossy codec. Some losses show only when
the original chunk is compared with the result of the whole chain. This module checks for those.

A *sentinel* is a value, such as -999, that stands for missing data.
"""

import numpy as np

from codecjar._types import Element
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
    """Decides whether a plan's chunks must be decoded again before they are stored, and checks the result.

    Attributes:
        sentinels: The array's sentinels that the guards of single codecs may fail to protect.
        valid_range: The array's valid range, if those guards may fail to protect it.
        is_needed: True if every chunk must be checked, and not only a chunk that holds previously stored
            values.
        may_accumulate_error: True if values that have been through these codecs once might change again when
            they are encoded a second time.
    """

    def __init__(self, plan: CodecPlan) -> None:
        context = plan.input_context
        inexact = [stage for stage in plan.all_stages() if stage.effect is not Effect.EXACT]
        bounded = [stage for stage in inexact if stage.effect is Effect.BOUNDED]
        self._spec = context.spec
        self._display_name = " and ".join(type(stage.codec).__name__ for stage in bounded or inexact)

        self.sentinels: tuple[Element, ...] = ()
        self.valid_range: ValidRange | None = None
        has_unguarded_stage = any(
            stage.effect is Effect.UNDECLARED or stage.input_context.bytes_spec is not None
            for stage in inexact
        )
        if has_unguarded_stage:
            self.sentinels = context.sentinels
            self.valid_range = context.valid_range
        elif not all(stage.input_context.has_original_values for stage in inexact):
            # A guard sees numbers that an earlier filter has transformed. It still protects NaN and infinity.
            self.sentinels = tuple(value for value in context.sentinels if not is_nan_or_infinite(value))
            self.valid_range = context.valid_range

        # A lossy bytes codec has no guard, as it never sees an array. Its bound can be checked here, provided
        # that no other codec changes the values.
        self._lossy_bytes_codecs: list[Codec] = []
        if len(inexact) == 1 and inexact[0].input_context.has_original_values:
            self._lossy_bytes_codecs = [
                stage.codec for stage in bounded if stage.input_context.bytes_spec is not None
            ]

        self.is_needed = bool(
            self.sentinels or self.valid_range or self._lossy_bytes_codecs or _may_be_undecodable(plan)
        )

        # A built-in filter that only rounds leaves the values that it has already rounded unchanged.
        only_rounds = len(inexact) == 1 and all(
            registry.is_built_in(type(stage.codec)) and stage.codec._traits.output == "values"
            for stage in inexact
        )
        self.may_accumulate_error = bool(bounded) and not only_rounds

    def run(self, chunk: Array, decoded: Array, kept: Array | None) -> None:
        """Compare a chunk with the result of encoding and decoding it.

        Args:
            chunk: The values to be stored.
            decoded: The values that a reader would get.
            kept: A boolean array of the same shape, which is true for elements that must come back exactly.

        Raises:
            DataLossError: An element exceeds the error bound of a bytes codec, starts or stops counting as
                missing, or changes although `kept` selects it.
        """
        for codec in self._lossy_bytes_codecs:
            wrong = exceeds_bound_mask(codec, chunk, decoded.astype(chunk.dtype), self._spec)
            if wrong.any():
                raise_data_loss(codec, chunk, wrong, bound_reason(decoded[wrong][0]))
        for sentinel in self.sentinels:
            missing_before = np.asarray(equals_sentinel(chunk, sentinel))
            missing_after = np.asarray(equals_sentinel(decoded, sentinel))
            wrong = np.asarray(missing_before != missing_after)
            if wrong.any():
                reason = missing_value_reason(decoded[wrong][0], is_missing=bool(missing_before[wrong][0]))
                raise_data_loss(self._display_name, chunk, wrong, reason)
        if self.valid_range is not None:
            wrong = np.asarray(self.valid_range.excludes(chunk) != self.valid_range.excludes(decoded))
            if wrong.any():
                raise_data_loss(self._display_name, chunk, wrong, valid_range_reason(decoded[wrong][0]))
        if kept is not None:
            wrong = np.asarray(kept & difference_mask(chunk, decoded))
            if wrong.any():
                reason = (
                    f"again: it was read from this chunk and would now become {decoded[wrong][0]!s}, so "
                    "errors would add up. Write whole chunks"
                )
                raise_data_loss(self._display_name, chunk, wrong, reason)


def _may_be_undecodable(plan: CodecPlan) -> bool:
    """Say whether a codec may change the output of an earlier filter into numbers that the filter rejects."""
    follows_strict_filter = False
    for stage in plan.all_stages():
        if follows_strict_filter and stage.effect is not Effect.EXACT:
            return True
        if isinstance(stage.codec, Codec) and stage.codec._traits.refuses_some_codes:
            follows_strict_filter = True
    return False
