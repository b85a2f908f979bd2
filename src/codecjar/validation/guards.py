"""Runs one codec of a plan, with the checks that it cannot be trusted to make, or lacks the facts for."""

from contextlib import suppress
from typing import Any, Protocol

import numpy as np
import zarr.abc.codec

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
from codecjar.spec import Array, ArraySpec
from codecjar.validation.plan import Effect, Stage, find_changed_fills


class ChunkCodec(Protocol):
    """A codec, or something that runs one."""

    def encode_chunk(self, data: Any, spec: ArraySpec) -> Any: ...

    def decode_chunk(self, data: Any, spec: ArraySpec, *, limit: int, out: Any = None) -> Any: ...


def wrap_with_guards(stage: Stage) -> ChunkCodec:
    """Return what runs a stage with a codec on our bases. Usually that is the codec itself."""
    step, source = wrap_without_guards(stage), stage.input_context
    if stage.effect is Effect.BOUNDED and source.bytes_spec is None:
        guard = _Guard(stage, step)
        step = guard if guard.has_work else step
    if source.may_be_integers and isinstance(stage.codec, zarr.abc.codec.ArrayBytesCodec):
        step = _OrAsIntegers(step)
    return step


def wrap_without_guards(stage: Stage) -> ChunkCodec:
    step: ChunkCodec = stage.codec
    return step if registry.is_built_in(type(step)) else UsersCodec(stage)


class UsersCodec:
    """A user's subclass of our bases: its input is read-only, and its output is checked."""

    def __init__(self, stage: Stage) -> None:
        self._codec, self._on_bytes = stage.codec, stage.input_context.bytes_spec is not None
        self._encoded = stage.output_context.spec if stage.output_context.bytes_spec is None else None

    def encode_chunk(self, data: Any, spec: ArraySpec) -> Any:
        result = self._codec.encode_chunk(_read_only(data, spec), spec)
        if self._encoded is None:
            return buffers.as_flat_bytes(result)
        try:
            return buffers.conform_to_spec(result, self._encoded)
        except ValueError as error:  # it could not be read back
            title = self._codec._display_name
            message = f"{title}.encode_chunk returned the wrong array: {error}. Override encoded_spec"
            raise ConfigError(message, codec=title) from error

    def decode_chunk(self, data: Any, spec: ArraySpec, *, limit: int, out: Any = None) -> Any:
        result = self._codec.decode_chunk(_read_only(data, self._encoded or spec), spec, limit=limit, out=out)
        if not self._on_bytes:
            return buffers.conform_to_spec(result, spec)
        if len(result := buffers.as_flat_bytes(result)) > limit:
            raise buffers.TooLarge
        return result


def _read_only(data: Any, spec: ArraySpec) -> Any:
    if isinstance(data, np.ndarray):
        return buffers.read_only(data.astype(spec.dtype, copy=False))
    return memoryview(data).toreadonly()


class _OrAsIntegers:
    """A serializer after a filter whose stock version hands on the floats' bits as integers."""

    def __init__(self, step: ChunkCodec) -> None:
        self._step, self.encode_chunk = step, step.encode_chunk

    def decode_chunk(self, data: Any, spec: ArraySpec, *, limit: int, out: Any = None) -> Any:
        try:
            return self._step.decode_chunk(data, spec, limit=limit, out=out)
        except (ValueError, RuntimeError) as error:
            if isinstance(error, CodecError) or spec.dtype.kind != "f":
                raise
        bits = ArraySpec(spec.shape, f"i{spec.dtype.itemsize}")
        return buffers.from_integer_bits(self._step.decode_chunk(data, bits, limit=limit), spec.dtype)


class _Guard:
    """Decodes what a lossy codec encoded. If a value is spoilt, it finds another encoding, or raises.

    Our own codecs keep their bound and their spec's fill value by themselves. What the codecs before them
    did, and what the array's attributes say, they don't know.
    """

    def __init__(self, stage: Stage, step: ChunkCodec) -> None:
        self._stage, self._step, self.decode_chunk = stage, step, step.decode_chunk
        source, fill = stage.input_context, finite_nonzero_fill(stage.input_context.spec)
        self._is_ours = registry.is_built_in(type(stage.codec))
        self._checks_bound = source.widened_from is not None or not self._is_ours
        kept = [value for value in source.protected_fills if value != fill]
        self._kept = kept if self._is_ours or fill is None else [fill, *kept]
        if self._is_ours and stage.codec._traits.elementwise and source.widened_from is None:
            self._kept = [value for value, _ in find_changed_fills(stage.codec, source)]
        self._sentinels = [sentinel for sentinel in source.sentinels if not is_nan_or_infinite(sentinel)]
        self._valid_range = source.valid_range
        self.has_work = bool(self._checks_bound or self._kept or self._sentinels or self._valid_range)

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Any:
        encoded = self._step.encode_chunk(data, spec)
        decoded = self._decoded(encoded, spec)
        wrong = unwanted = self._spoilt(data, decoded, spec)
        if self._valid_range is not None:
            # An invalid value is often a code such as -999, so keep it exact if the codec has a way to.
            unwanted = wrong | (self._valid_range.excludes(data) & (data != decoded))
        if not unwanted.any():
            return encoded
        mended = self._mended(data, encoded, unwanted, spec)
        if mended is not None and not self._spoilt(data, self._decoded(mended, spec), spec).any():
            return mended
        if wrong.any():
            first = int(np.argmax(wrong.reshape(-1)))
            reason = self._reason(data.reshape(-1)[first], decoded.reshape(-1)[first])
            raise_data_loss(self._stage.codec, data, wrong, reason)
        return encoded

    def _decoded(self, encoded: Any, spec: ArraySpec) -> Array:
        decoded: Array = self._step.decode_chunk(encoded, spec, limit=spec.nbytes)
        if (origin := self._stage.input_context.widened_from) is None:
            return decoded
        with np.errstate(all="ignore"):  # the filter that widened these values will narrow them again
            return decoded.astype(origin).astype(decoded.dtype)

    def _spoilt(self, data: Array, decoded: Array, spec: ArraySpec) -> Array:
        found = [(data == value) & (decoded != value) for value in self._kept]
        found += [
            equals_sentinel(data, sentinel) != equals_sentinel(decoded, sentinel)
            for sentinel in self._sentinels
        ]
        if self._valid_range is not None:
            found.append(self._valid_range.excludes(data) != self._valid_range.excludes(decoded))
        if self._stage.input_context.entangled:  # its bound was zero when it was judged
            found.append(difference_mask(data, decoded))
        elif self._checks_bound:
            found.append(exceeds_bound_mask(self._stage.codec, data, decoded, spec))
        return np.asarray(found[0] if len(found) == 1 else np.logical_or.reduce(found))

    def _mended(self, data: Array, encoded: Any, wrong: Array, spec: ArraySpec) -> Any:
        """Return another encoding to try: the lossless twin's, or one with the spoilt cells as given."""
        stage = self._stage
        if (twin := stage.codec.lossless_twin()) is not None:
            with suppress(DataLossError):
                return wrap_without_guards(
                    Stage(twin, stage.input_context, stage.output_context)
                ).encode_chunk(data, spec)
            return None
        output = stage.codec._traits.output
        if not isinstance(encoded, np.ndarray) or encoded.shape != data.shape:
            return None
        if output == "values" or (output is None and encoded.dtype == data.dtype):
            with np.errstate(all="ignore"):
                return np.where(wrong, data.astype(encoded.dtype, copy=False), encoded)
        return None

    def _reason(self, value: Any, decoded: Any) -> str:
        if value in self._sentinels or decoded in self._sentinels:
            return missing_value_reason(decoded, is_missing=value in self._sentinels)
        if self._valid_range is not None:
            was_invalid, is_invalid = self._valid_range.excludes(np.array([value, decoded]))
            if was_invalid != is_invalid:
                return valid_range_reason(decoded)
        if value in self._kept:
            return (
                f"(the fill value), which would come back as {decoded!s}: use fill_value=nan, or other codecs"
            )
        return bound_reason(decoded)


def exceeds_bound_mask(codec: Codec, data: Array, decoded: Array, spec: ArraySpec) -> Array:
    bound = codec.error_bound(buffers.read_only(data), spec)
    if data.dtype.kind in "fc" and not registry.is_built_in(type(codec)) and np.any(bound):
        # A user's bound rarely allows for the rounding of the arithmetic that decodes.
        bound = bound + 2 * float(np.finfo(data.dtype).eps) * np.abs(data).astype(np.float64)
    return outside_bound_mask(data, decoded, bound)


def bound_reason(decoded: Any) -> str:
    return f"within its bound, as it would come back as {decoded!s}: use another codec for such values"


def valid_range_reason(decoded: Any) -> str:
    """Complete the message for a value that would enter or leave the array's valid range."""
    return (
        f"because it would come back as {decoded!s}, on the other side of the array's valid range, and "
        "values outside that range are missing: use other codecs, or change valid_min and valid_max"
    )


def missing_value_reason(decoded: Any, *, is_missing: bool) -> str:
    """Complete the message for a value that would start or stop meaning missing data."""
    way_out = "choose a _FillValue that the codecs keep and that is far from the data, or other codecs"
    if is_missing:
        return f"(the mark for missing data), which would come back as {decoded!s}: {way_out}"
    return f"because it would come back as {decoded!s}, the mark for missing data: {way_out}"
