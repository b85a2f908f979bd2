"""Wrappers that run one codec of a plan, and check what the codec cannot or may not check itself.

- `UsersCodec` protects a user's codec's input from changes, and checks the form of its output.
- `_LossGuard` decodes each chunk that a lossy codec encodes, and checks that no protected value has changed.
- `_IntegerBitsFallback` reads floats that zarr without codecjar has stored as integers.

Only the last two count as *guards* in the names of this module's functions.
"""

from contextlib import suppress
from typing import Any, Protocol

import numpy as np
import zarr.abc.codec

from codecjar._types import Element
from codecjar.core import buffers, registry
from codecjar.core.codec import Codec
from codecjar.core.missing_values import is_nan_or_infinite
from codecjar.core.value_checks import (
    difference_mask,
    equals_sentinel,
    finite_nonzero_fill,
    outside_bound_mask,
    raise_data_loss,
)
from codecjar.errors import CodecError, ConfigError, DataLossError
from codecjar.spec import Array, ArraySpec, BytesLike
from codecjar.validation.plan import Effect, Stage, find_changed_fills


class ChunkCodec(Protocol):
    """A codec, or a wrapper that runs a codec. Whether `data` is an array or bytes depends on its role."""

    def encode_chunk(self, data: Any, spec: ArraySpec) -> Any: ...

    def decode_chunk(self, data: Any, spec: ArraySpec, *, limit: int, out: Any = None) -> Any: ...


def wrap_with_guards(stage: Stage) -> ChunkCodec:
    """Return the `Codec` of a stage with all the checks that it needs. Most codecs need no wrapper."""
    step = wrap_without_guards(stage)
    context = stage.input_context
    if stage.effect is Effect.BOUNDED and context.bytes_spec is None:
        guard = _LossGuard(stage, step)
        if guard.is_needed:
            step = guard
    if context.may_be_integers and isinstance(stage.codec, zarr.abc.codec.ArrayBytesCodec):
        step = _IntegerBitsFallback(step)
    return step


def wrap_without_guards(stage: Stage) -> ChunkCodec:
    """Return the `Codec` of a stage without checks of the values. A user's codec is still wrapped."""
    step: ChunkCodec = stage.codec
    return step if registry.is_built_in(type(step)) else UsersCodec(stage)


class UsersCodec:
    """Runs a user's subclass of `Codec`: makes its input read-only, and checks the form of its output."""

    def __init__(self, stage: Stage) -> None:
        self._codec = stage.codec
        self._takes_bytes = stage.input_context.bytes_spec is not None
        is_filter = stage.output_context.bytes_spec is None
        self._encoded_spec = stage.output_context.spec if is_filter else None

    def encode_chunk(self, data: Array | BytesLike, spec: ArraySpec) -> Array | BytesLike:
        result = self._codec.encode_chunk(_read_only(data, spec), spec)
        if self._encoded_spec is None:
            return buffers.as_flat_bytes(result)
        try:
            return buffers.conform_to_spec(result, self._encoded_spec)
        except ValueError as error:  # If it were stored, the chunk could not be read back.
            display_name = self._codec._display_name
            message = f"{display_name}.encode_chunk returned the wrong array: {error}. Override encoded_spec"
            raise ConfigError(message, codec=display_name) from error

    def decode_chunk(
        self, data: Array | BytesLike, spec: ArraySpec, *, limit: int, out: Array | BytesLike | None = None
    ) -> Array | BytesLike:
        data = _read_only(data, self._encoded_spec or spec)
        result = self._codec.decode_chunk(data, spec, limit=limit, out=out)
        if not self._takes_bytes:
            return buffers.conform_to_spec(result, spec)
        decoded_bytes = buffers.as_flat_bytes(result)
        if len(decoded_bytes) > limit:
            raise buffers.TooLarge
        return decoded_bytes


def _read_only(data: Array | BytesLike, spec: ArraySpec) -> Array | BytesLike:
    if isinstance(data, np.ndarray):
        return buffers.read_only(data.astype(spec.dtype, copy=False))
    return memoryview(data).toreadonly()


class _IntegerBitsFallback:
    """Runs a serializer that follows a filter with `zarrs_own_class="gives_integer_bits"`, like `BitRound`.

    zarr's own class for that filter passes floats on as integers with the same bits, so a chunk that zarr
    wrote may hold integers. If a chunk cannot be decoded as floats, it is decoded as integers.
    """

    def __init__(self, step: ChunkCodec) -> None:
        self._step = step
        self.encode_chunk = step.encode_chunk

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: Array | None = None
    ) -> object:
        try:
            return self._step.decode_chunk(data, spec, limit=limit, out=out)
        except (ValueError, RuntimeError) as error:
            if isinstance(error, CodecError) or spec.dtype.kind != "f":
                raise
        integer_spec = ArraySpec(spec.shape, f"i{spec.dtype.itemsize}")
        return buffers.from_integer_bits(self._step.decode_chunk(data, integer_spec, limit=limit), spec.dtype)


class _LossGuard:
    """Runs a lossy codec, and decodes each chunk again to check it.

    If a value would change in a way that is not allowed, the guard tries another encoding, or else raises
    `DataLossError`.

    A built-in codec keeps its error bound, and its spec's fill value, by itself. But it doesn't know what
    the earlier codecs did, or which values the array's attributes declare missing, so the guard checks
    those. For a user's codec the guard checks everything.

    Attributes:
        is_needed: False if there is nothing to check, so that the codec can run without the guard.
    """

    def __init__(self, stage: Stage, step: ChunkCodec) -> None:
        self._stage = stage
        self._step = step
        self.decode_chunk = step.decode_chunk

        context = stage.input_context
        is_built_in = registry.is_built_in(type(stage.codec))
        self._checks_bound = context.widened_from is not None or not is_built_in
        if is_built_in and stage.codec._traits.elementwise and context.widened_from is None:
            # An elementwise filter treats a value alike in every chunk, so one trial shows which are safe.
            self._fills = [value for value, _ in find_changed_fills(stage.codec, context)]
        else:
            # A built-in codec protects the fill value of its own spec, so only a user's codec needs that one.
            spec_fill = finite_nonzero_fill(context.spec)
            self._fills = [value for value in context.protected_fills if value != spec_fill]
            if not is_built_in and spec_fill is not None:
                self._fills.insert(0, spec_fill)
        self._sentinels = [sentinel for sentinel in context.sentinels if not is_nan_or_infinite(sentinel)]
        self._valid_range = context.valid_range
        self.is_needed = bool(self._checks_bound or self._fills or self._sentinels or self._valid_range)

    def encode_chunk(self, data: Array, spec: ArraySpec) -> object:
        encoded = self._step.encode_chunk(data, spec)
        decoded = self._decode(encoded, spec)
        violations = self._find_violations(data, decoded, spec)
        to_repair = violations
        if self._valid_range is not None:
            # An invalid value is often a code such as -999. It is allowed to change as long as it stays
            # invalid, but keep it exact if the codec has a way to.
            to_repair = violations | (self._valid_range.excludes(data) & (data != decoded))
        if not to_repair.any():
            return encoded
        repaired = self._repair(data, encoded, to_repair, spec)
        if repaired is not None and not self._find_violations(data, self._decode(repaired, spec), spec).any():
            return repaired
        if violations.any():
            first = int(np.argmax(violations.reshape(-1)))
            reason = self._explain(data.reshape(-1)[first], decoded.reshape(-1)[first])
            raise_data_loss(self._stage.codec, data, violations, reason)
        return encoded

    def _decode(self, encoded: object, spec: ArraySpec) -> Array:
        """Decode a chunk, with any rounding that an earlier filter will add when a reader decodes it."""
        decoded: Array = self._step.decode_chunk(encoded, spec, limit=spec.nbytes)
        narrow_dtype = self._stage.input_context.widened_from
        if narrow_dtype is None:
            return decoded
        with np.errstate(all="ignore"):  # The filter that widened these values will narrow them again.
            return decoded.astype(narrow_dtype).astype(decoded.dtype)

    def _find_violations(self, data: Array, decoded: Array, spec: ArraySpec) -> Array:
        """Return a mask of the elements that have changed in a way that is not allowed."""
        masks = [(data == value) & (decoded != value) for value in self._fills]
        masks += [
            equals_sentinel(data, sentinel) != equals_sentinel(decoded, sentinel)
            for sentinel in self._sentinels
        ]
        if self._valid_range is not None:
            masks.append(self._valid_range.excludes(data) != self._valid_range.excludes(decoded))
        if self._stage.input_context.entangled:
            # Validation allowed the codec here only because its bound was zero, so nothing may change.
            masks.append(difference_mask(data, decoded))
        elif self._checks_bound:
            masks.append(exceeds_bound_mask(self._stage.codec, data, decoded, spec))
        return np.asarray(masks[0] if len(masks) == 1 else np.logical_or.reduce(masks))

    def _repair(self, data: Array, encoded: object, to_repair: Array, spec: ArraySpec) -> object:
        """Return another encoding of `data` to try, or `None` if there is none.

        This is the output of the codec's `lossless_twin`, if it has one. Otherwise, for a filter that gives
        values rather than codes, it is `encoded` with the original values wherever `to_repair` is true.
        """
        stage = self._stage
        if (lossless := stage.codec.lossless_twin()) is not None:
            with suppress(DataLossError):
                lossless_stage = Stage(lossless, stage.input_context, stage.output_context)
                return wrap_without_guards(lossless_stage).encode_chunk(data, spec)
            return None
        output = stage.codec._traits.output
        if not isinstance(encoded, np.ndarray) or encoded.shape != data.shape:
            return None
        if output == "values" or (output is None and encoded.dtype == data.dtype):
            with np.errstate(all="ignore"):
                return np.where(to_repair, data.astype(encoded.dtype, copy=False), encoded)
        return None

    def _explain(self, value: Element, decoded: Element) -> str:
        """Complete the message "<codec> cannot store <value> ..." for a value that would become `decoded`."""
        if value in self._sentinels or decoded in self._sentinels:
            return missing_value_reason(decoded, is_missing=value in self._sentinels)
        if self._valid_range is not None:
            was_invalid, is_invalid = self._valid_range.excludes(np.array([value, decoded]))
            if was_invalid != is_invalid:
                return valid_range_reason(decoded)
        if value in self._fills:
            return (
                f"(the fill value), which would come back as {decoded!s}: use fill_value=nan, or other codecs"
            )
        return bound_reason(decoded)


def exceeds_bound_mask(codec: Codec, data: Array, decoded: Array, spec: ArraySpec) -> Array:
    """Return a mask of the values that a codec has changed by more than its `error_bound`."""
    bound = codec.error_bound(buffers.read_only(data), spec)
    if data.dtype.kind in "fc" and not registry.is_built_in(type(codec)) and np.any(bound):
        # A user's bound rarely allows for the rounding of the arithmetic that decodes.
        bound = bound + 2 * float(np.finfo(data.dtype).eps) * np.abs(data).astype(np.float64)
    return outside_bound_mask(data, decoded, bound)


def bound_reason(decoded: object) -> str:
    """Complete the message for a value that would change by more than the codec's error bound."""
    return f"within its bound, as it would come back as {decoded!s}: use another codec for such values"


def valid_range_reason(decoded: object) -> str:
    """Complete the message for a value that would enter or leave the array's valid range."""
    return (
        f"because it would come back as {decoded!s}, on the other side of the array's valid range, and "
        "values outside that range are missing: use other codecs, or change valid_min and valid_max"
    )


def missing_value_reason(decoded: object, *, is_missing: bool) -> str:
    """Complete the message for a value that would start or stop meaning missing data."""
    advice = "choose a _FillValue that the codecs keep and that is far from the data, or other codecs"
    if is_missing:
        return f"(the value for missing data), which would come back as {decoded!s}: {advice}"
    return f"because it would come back as {decoded!s}, the value for missing data: {advice}"
