"""The result of validation: what reaches each codec of a list, and what the list cannot be used for."""

import enum
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from codecjar import _zarr_compat as compat
from codecjar.core.buffers import BYTE, VARIABLE_LENGTH_BYTES
from codecjar.core.codec import Codec
from codecjar.core.missing_values import MissingValues, ValidRange
from codecjar.core.traits import Traits
from codecjar.core.value_checks import finite_nonzero_fill
from codecjar.errors import CodecError
from codecjar.spec import ArraySpec


@dataclass(frozen=True)
class CodecContext:
    """What reaches a codec.

    Attributes:
        array: What reached the first codec.
        spec: The array at this point or, once it is bytes, the array that they were made from.
        bytes_spec: The bytes, once there are any: as `spec` while they are its elements, else as single bytes.
        max_encoded_bytes: The most bytes that there can be, if anything bounds them.
        is_size_known: `spec.shape` is a chunk's, not a whole array's or a placeholder.
        after_third_party: A bytes codec that doesn't state its size came before, so `bytes_spec` is only a guess.
        protected_fills: Values that must come back exactly, because they stand for the array's fill value.
        sentinels: Values that stand for missing data. They must come back, and no other may become one.
        valid_range: Values outside it are missing, so none may enter or leave it. Only with `has_original_values`.
        has_original_values: The numbers here are still the array's own, so `sentinels` are sure to be all there are.
        entangled: An error made from here on would grow without bound on decoding.
        widened_from: The dtype that these values were widened from, and must still fit.
        may_be_integers: Stock zarr may have stored these floats as integers with the same bits.
        decodes_in_memory_order: Stock zarr decodes an earlier filter by memory order.
        zarr_fill: The fill value that zarr's own codecs pass on, which absent chunks of a shard hold.
    """

    array: ArraySpec
    spec: ArraySpec
    bytes_spec: ArraySpec | None = None
    max_encoded_bytes: int | None = None
    is_size_known: bool = True
    after_third_party: bool = False
    protected_fills: tuple[Any, ...] = ()
    sentinels: tuple[Any, ...] = ()
    valid_range: ValidRange | None = None
    has_original_values: bool = True
    entangled: bool = False
    widened_from: np.dtype | None = None
    may_be_integers: bool = False
    decodes_in_memory_order: bool = False
    zarr_fill: Any = field(default=None, compare=False)

    @classmethod
    def start(cls, spec: ArraySpec, missing: MissingValues | None = None) -> "CodecContext":
        """Return what reaches the first codec. A shape with a zero in it stands for an unknown one."""
        kept = () if (fill := finite_nonzero_fill(spec)) is None else (fill,)
        missing = missing or MissingValues()
        return cls(
            spec,
            spec,
            is_size_known=spec.size > 0,
            protected_fills=kept,
            sentinels=missing.sentinels,
            valid_range=missing.valid_range,
            zarr_fill=spec.fill_value,
        )

    def reshaped(self, shape: tuple[int, ...]) -> "CodecContext":
        return replace(self, spec=ArraySpec(shape, self.spec.dtype, self.spec.fill_value))

    def viewed_as(self, dtype: np.dtype) -> "CodecContext":
        """Return the flow of the same memory as another dtype."""
        same_size = dtype.itemsize == self.spec.dtype.itemsize
        spec = ArraySpec(self.spec.shape if same_size else self.spec.nbytes // dtype.itemsize, dtype)
        return replace(
            self,
            spec=spec,
            protected_fills=(),
            sentinels=(),
            valid_range=None,
            has_original_values=False,
            entangled=True,
        )

    def after_filter(self, codec: object, encoded: ArraySpec) -> "CodecContext":
        """Return the flow after a filter that gives `encoded`. One that isn't ours declares nothing."""
        traits = codec._traits if isinstance(codec, Codec) else Traits()
        before, after, output = self.spec.dtype, encoded.dtype, traits.output
        origin = self.widened_from
        if output == "values" and origin is None and not np.can_cast(after, before):
            origin = before
        if output is None:  # it is likelier to leave the marks alone than not, and the chain checks them
            kept = (encoded.fill_value,) if self.protected_fills and encoded.fill_value is not None else ()
            sentinels = self.sentinels if after.kind in "iufc" else ()
        else:
            kept, sentinels = (
                self._through(codec, values, after) for values in (self.protected_fills, self.sentinels)
            )
        untouched = output is None or (before == after and traits.input_dtype is None)
        return replace(
            self,
            spec=encoded,
            protected_fills=kept,
            sentinels=sentinels,
            valid_range=self.valid_range if output == "values" else None,
            has_original_values=self.has_original_values and output == "values",
            # A code that is changed could decode to a value beyond the dtype that it was widened from.
            entangled=self.entangled or output == "entangled" or (output == "codes" and origin is not None),
            widened_from=None if output == "codes" else origin,
            may_be_integers=traits.zarrs_own_class == "gives_integer_bits"
            or (self.may_be_integers and untouched),
            decodes_in_memory_order=self.decodes_in_memory_order
            or traits.zarrs_own_class == "reads_memory_order",
            zarr_fill=encode_fill_value(codec, self.spec, self.zarr_fill)
            if traits.passes_fill
            else self.zarr_fill,
        )

    def _through(self, codec: Any, values: tuple[Any, ...], dtype: np.dtype) -> tuple[Any, ...]:
        """Return what a filter makes of special values. One that it refuses cannot reach later codecs."""
        results: list[Any] = []
        for value in values if codec._traits.output != "entangled" else ():
            with suppress(TypeError, ValueError), np.errstate(all="ignore"):
                cell = np.array([value]).astype(self.spec.dtype)
                if codec._traits.output == "codes":
                    cell = codec.encode_chunk(cell, ArraySpec(1, cell.dtype))
                results.append(cell.astype(dtype)[0])
        return tuple(results)

    def after_serializer(self, bound: int | None, *, raw: bool = False) -> "CodecContext":
        """Return the flow after a serializer. A `raw` one gives the elements' own bytes."""
        return replace(self, bytes_spec=self.spec if raw else VARIABLE_LENGTH_BYTES, max_encoded_bytes=bound)

    def after_bytes_codec(self, overhead: int | None, *, is_ours: bool) -> "CodecContext":
        assert self.bytes_spec is not None
        if overhead is not None and self.bytes_spec is not VARIABLE_LENGTH_BYTES:
            stream = ArraySpec(self.bytes_spec.nbytes + overhead, BYTE)
            return replace(self, bytes_spec=stream, max_encoded_bytes=stream.nbytes)
        bound = self.max_encoded_bytes
        if bound is not None:  # room for another writer's padding, or for a stranger's codec
            bound = 2 * bound + (1 << 20) if is_ours else 8 * bound + (8 << 20)
        return replace(
            self,
            bytes_spec=VARIABLE_LENGTH_BYTES,
            max_encoded_bytes=bound,
            after_third_party=self.bytes_spec is not VARIABLE_LENGTH_BYTES and not is_ours,
        )


def encode_fill_value(codec: Any, spec: ArraySpec, fill: Any) -> Any:
    """Return what a filter makes of a fill value, or `None` if it refuses it."""
    with suppress(TypeError, ValueError), np.errstate(all="ignore"):
        cell = ArraySpec(1, spec.dtype, None if fill is None else np.array(fill).astype(spec.dtype))
        return codec.encoded_spec(cell).fill_value
    return None


def find_changed_fills(codec: Any, source: CodecContext) -> list[tuple[Any, Any]]:
    """Return each value that must be kept and that a filter on single cells changes, with what it becomes."""
    found, spec = [], ArraySpec(1, source.spec.dtype, source.spec.fill_value)
    for value in source.protected_fills:
        with suppress(ValueError):  # the filter refuses it by itself
            code = codec.encode_chunk(np.full(1, value, spec.dtype), spec)
            if (back := codec.decode_chunk(code, spec, limit=spec.nbytes)[0]) != value and value == value:
                found.append((value, back))
    return found


class Scope(enum.Flag):
    """What a refusal rules out. None stops a read."""

    ENCODING = enum.auto()
    NEW_ARRAY = enum.auto()
    FORMAT_2 = enum.auto()
    FORMAT_3 = enum.auto()
    ZARRS_BYTE_ORDER = enum.auto()
    """A new array of format 3 whose serializer zarr chooses, which it does by the unfiltered dtype."""
    IN_SHARD = enum.auto()
    """A new array whose shards are to hold these codecs."""
    NEW_CHUNKS = enum.auto()
    """A new array of either format, unless it only takes over the chunks of an existing one."""


NEW_DATA = Scope.ENCODING | Scope.NEW_ARRAY


class ValidationFailure(NamedTuple):
    scope: Scope
    error: CodecError


class Effect(enum.Enum):
    """What a codec does to values."""

    EXACT = enum.auto()
    BOUNDED = enum.auto()
    """It has an `error_bound` of its own."""
    UNDECLARED = enum.auto()
    """It is someone else's code on arrays, and says nothing."""


@dataclass(frozen=True)
class Stage:
    """One codec of a plan.

    Attributes:
        codec: The codec with its inferred fields filled in. `None` for the serializer that a list implies.
        input_context: What reaches it.
        output_context: What it gives.
        effect: What it does to values.
        is_lossy: Its bound is not zero here.
        inner: For a shard, the plan of its chunks.
        index: For a shard, the plan of its index.
    """

    codec: Any
    input_context: CodecContext
    output_context: CodecContext
    effect: Effect = Effect.EXACT
    is_lossy: bool = False
    inner: "CodecPlan | None" = None
    index: "CodecPlan | None" = None


@dataclass(frozen=True)
class CodecPlan:
    """What `validate_codecs` returns.

    Attributes:
        input_context: What reaches the first codec.
        stages: The codecs in order, with one serializer among them.
        failures: Those of all stages, shards' included.
        like: zarr's spec for the same chunk, if there is one.
    """

    input_context: CodecContext
    stages: tuple[Stage, ...]
    failures: tuple[ValidationFailure, ...]
    like: compat.ZarrSpec | None

    def first_error(self, scope: Scope) -> CodecError | None:
        """Return the first refusal in any of these scopes, as an error that is new for each caller."""
        error = next((refusal.error for refusal in self.failures if refusal.scope & scope), None)
        return None if error is None else type(error)(*error.args, codec=error.codec)

    def require(self, scope: Scope) -> "CodecPlan":
        """Raise the first refusal in any of these scopes."""
        if (error := self.first_error(scope)) is not None:
            raise error
        return self

    @property
    def codecs(self) -> list[Any]:
        """The codecs that were given, with their inferred fields filled in, inside shards too."""
        return [
            stage.codec if stage.inner is None else compat.with_inner_codecs(stage.codec, stage.inner.codecs)
            for stage in self.stages
            if stage.codec is not None
        ]

    def all_stages(self) -> Iterator[Stage]:
        """Yield the stages that values pass through, those inside shards included."""
        for stage in self.stages:
            yield from [stage] if stage.inner is None else stage.inner.all_stages()

    def working_memory(self, *, encoding: bool) -> int:
        """Return the most that any codec needs for itself while it encodes, or decodes, one chunk."""
        stages = (stage for stage in self.all_stages() if isinstance(stage.codec, Codec))
        return max(
            (stage.codec.working_memory(stage.input_context.spec, encoding=encoding) for stage in stages),
            default=0,
        )

    @property
    def is_exact(self) -> bool:
        """Whether every codec is known to give back the very same values."""
        return all(stage.effect is Effect.EXACT for stage in self.all_stages())

    @property
    def finds_damage(self) -> bool:
        """Whether decoding reveals any change to a chunk's values."""
        return any(isinstance(s.codec, Codec) and s.codec._traits.finds_damage for s in self.all_stages())
