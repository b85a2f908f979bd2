"""The result of validating a list of codecs against an array.

A `CodecPlan` has one `Stage` for each codec. A stage holds the `CodecContext` of the codec's input and of its
output, which says what the data looks like at that point and which values must not change.

The plan also lists every `ValidationFailure`, each with the `Scope` that it rules out. Codecs that must not
be used for a new array may still have to read an existing array, so each caller asks the plan only about the
scopes that concern it.

A filter's trait `output` says what it produces: *values* (the same numbers, perhaps rounded), *codes* (one
number that stands for each value, such as a scaled integer), or *entangled* numbers (such as running
differences, in which an error would grow on decoding).
"""

import enum
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from codecjar import _zarr_compat as compat
from codecjar._types import Element
from codecjar.core.buffers import BYTE, VARIABLE_LENGTH_BYTES
from codecjar.core.codec import Codec
from codecjar.core.coerce import AnyCodec
from codecjar.core.missing_values import MissingValues, ValidRange
from codecjar.core.traits import Traits
from codecjar.core.value_checks import finite_nonzero_fill
from codecjar.errors import CodecError
from codecjar.spec import ArraySpec

_MIB = 1 << 20


@dataclass(frozen=True)
class CodecContext:
    """Describes the data at one point in a list of codecs: before the first, between two, or after the last.

    "Plain zarr" means zarr without codecjar.

    Attributes:
        array: The input of the first codec.
        spec: The array at this point. After the serializer, the array that the bytes were made from.
        bytes_spec: `None` before the serializer. After it, this equals `spec` while the bytes are just the
            array's elements, describes a 1-D array of bytes while their number is known, and is
            `VARIABLE_LENGTH_BYTES` otherwise.
        max_encoded_bytes: An upper bound on the number of bytes, if there is one.
        is_size_known: True if `spec.shape` is a chunk's shape, and not a whole array's or a placeholder.
        after_third_party: True if the previous codec is a third-party bytes codec that was given a known
            number of bytes and doesn't state the size of its output. `bytes_spec` is then only a guess.
        protected_fills: What the earlier filters have made of the array's fill value, which must come back
            exactly. It has at most one item. Only a finite fill value other than zero is protected this way.
        sentinels: Values that stand for missing data. Each must come back exactly, and no other value may
            turn into a sentinel.
        valid_range: The range outside which values are missing, so that no value may enter or leave it.
            It is set only while `has_original_values` is true.
        has_original_values: True if the numbers here are still the array's own, rather than codes for them.
            Only then is `sentinels` sure to be complete.
        entangled: True if an error made from here on could grow without bound on decoding, as after `Delta`.
        widened_from: The narrower dtype that a filter converted these values from. Decoding converts them
            back, so they must still fit it.
        may_be_integers: True if plain zarr may have stored these floats as integers with the same bits.
        decodes_in_memory_order: True if plain zarr decodes an earlier filter in memory order, so that a
            transpose here would scramble the values.
        zarr_fill: The fill value that zarr's own codecs pass on, which the absent chunks of a shard hold.
    """

    array: ArraySpec
    spec: ArraySpec
    bytes_spec: ArraySpec | None = None
    max_encoded_bytes: int | None = None
    is_size_known: bool = True
    after_third_party: bool = False
    protected_fills: tuple[Element, ...] = ()
    sentinels: tuple[Element, ...] = ()
    valid_range: ValidRange | None = None
    has_original_values: bool = True
    entangled: bool = False
    widened_from: np.dtype | None = None
    may_be_integers: bool = False
    decodes_in_memory_order: bool = False
    zarr_fill: object = field(default=None, compare=False)

    @classmethod
    def start(cls, spec: ArraySpec, missing: MissingValues | None = None) -> "CodecContext":
        """Return the context of the first codec. A shape with a zero in it stands for an unknown shape."""
        fill = finite_nonzero_fill(spec)
        missing = missing or MissingValues()
        return cls(
            array=spec,
            spec=spec,
            is_size_known=spec.size > 0,
            protected_fills=() if fill is None else (fill,),
            sentinels=missing.sentinels,
            valid_range=missing.valid_range,
            zarr_fill=spec.fill_value,
        )

    def reshaped(self, shape: tuple[int, ...]) -> "CodecContext":
        """Return the context of the same values in another shape."""
        return replace(self, spec=ArraySpec(shape, self.spec.dtype, self.spec.fill_value))

    def viewed_as(self, dtype: np.dtype) -> "CodecContext":
        """Return the context after the memory is viewed as another dtype, which makes other numbers of it."""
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
        """Return the context after a filter.

        Args:
            codec: The filter. If it is not a `Codec`, it is taken to declare no traits.
            encoded: The array that the filter produces.
        """
        traits = codec._traits if isinstance(codec, Codec) else Traits()
        output = traits.output
        input_dtype, output_dtype = self.spec.dtype, encoded.dtype

        widened_from = self.widened_from
        if output == "values" and widened_from is None and not np.can_cast(output_dtype, input_dtype):
            widened_from = input_dtype
        # After widening, a code that is changed could decode to a value that the narrower dtype cannot hold.
        entangles = output == "entangled" or (output == "codes" and widened_from is not None)

        protected_fills: tuple[Element, ...] = ()
        if output is None:
            # A filter that doesn't declare its output most likely leaves the missing values alone. This is
            # only a guess, so the pipeline checks them again.
            if self.protected_fills and encoded.fill_value is not None:
                protected_fills = (encoded.fill_value,)
            sentinels = self.sentinels if output_dtype.kind in "iufc" else ()
        else:
            protected_fills = self._encode_special_values(codec, self.protected_fills, output_dtype)
            sentinels = self._encode_special_values(codec, self.sentinels, output_dtype)

        zarr_fill = self.zarr_fill
        if traits.passes_fill:
            zarr_fill = encode_fill_value(codec, self.spec, zarr_fill)

        # Integer bits from an earlier filter can get past this filter, unless it sets a dtype of its own.
        passes_dtype_on = output is None or (input_dtype == output_dtype and traits.input_dtype is None)
        gives_integer_bits = traits.zarrs_own_class == "gives_integer_bits"
        reads_memory_order = traits.zarrs_own_class == "reads_memory_order"
        return replace(
            self,
            spec=encoded,
            protected_fills=protected_fills,
            sentinels=sentinels,
            valid_range=self.valid_range if output == "values" else None,
            has_original_values=self.has_original_values and output == "values",
            entangled=self.entangled or entangles,
            widened_from=None if output == "codes" else widened_from,
            may_be_integers=gives_integer_bits or (self.may_be_integers and passes_dtype_on),
            decodes_in_memory_order=self.decodes_in_memory_order or reads_memory_order,
            zarr_fill=zarr_fill,
        )

    def _encode_special_values(
        self, codec: Any, values: tuple[Element, ...], output_dtype: np.dtype
    ) -> tuple[Element, ...]:
        """Return what a filter turns fill values or sentinels into.

        A value that the filter refuses is left out, since it cannot reach the later codecs.
        """
        if codec._traits.output == "entangled":
            return ()
        encoded_values: list[Element] = []
        for value in values:
            with suppress(TypeError, ValueError), np.errstate(all="ignore"):
                element = np.array([value]).astype(self.spec.dtype)
                if codec._traits.output == "codes":
                    element = codec.encode_chunk(element, ArraySpec(1, element.dtype))
                encoded_values.append(element.astype(output_dtype)[0])
        return tuple(encoded_values)

    def after_serializer(self, max_bytes: int | None, *, raw: bool = False) -> "CodecContext":
        """Return the context after a serializer.

        Args:
            max_bytes: An upper bound on the size of the serializer's output, if there is one.
            raw: True if the output is just the bytes of the elements.
        """
        bytes_spec = self.spec if raw else VARIABLE_LENGTH_BYTES
        return replace(self, bytes_spec=bytes_spec, max_encoded_bytes=max_bytes)

    def after_bytes_codec(self, overhead: int | None, *, is_built_in: bool) -> "CodecContext":
        """Return the context after a bytes codec that adds `overhead` bytes, or an unknown number."""
        assert self.bytes_spec is not None
        if overhead is not None and self.bytes_spec is not VARIABLE_LENGTH_BYTES:
            bytes_spec = ArraySpec(self.bytes_spec.nbytes + overhead, BYTE)
            return replace(self, bytes_spec=bytes_spec, max_encoded_bytes=bytes_spec.nbytes)
        max_bytes = self.max_encoded_bytes
        if max_bytes is not None:
            # The bound must never reject a valid chunk, so it leaves room for another writer's padding, and
            # more room for a third-party codec, which may expand its input.
            max_bytes = 2 * max_bytes + _MIB if is_built_in else 8 * max_bytes + 8 * _MIB
        return replace(
            self,
            bytes_spec=VARIABLE_LENGTH_BYTES,
            max_encoded_bytes=max_bytes,
            after_third_party=self.bytes_spec is not VARIABLE_LENGTH_BYTES and not is_built_in,
        )


def encode_fill_value(codec: Any, spec: ArraySpec, fill: object) -> Element | None:
    """Return what a filter on arrays of `spec` turns a fill value into, or `None` if it refuses the value."""
    with suppress(TypeError, ValueError), np.errstate(all="ignore"):
        element_spec = ArraySpec(1, spec.dtype, None if fill is None else np.array(fill).astype(spec.dtype))
        encoded_fill: Element | None = codec.encoded_spec(element_spec).fill_value
        return encoded_fill
    return None


def find_changed_fills(codec: Any, context: CodecContext) -> list[tuple[Element, Element]]:
    """Find the protected fill values that an elementwise filter would not give back exactly.

    Returns:
        A pair for each such value: the value, and what it is after encoding and decoding.
    """
    changed = []
    spec = ArraySpec(1, context.spec.dtype, context.spec.fill_value)
    for value in context.protected_fills:
        with suppress(ValueError):  # A filter that raises for the value cannot change it silently.
            encoded = codec.encode_chunk(np.full(1, value, spec.dtype), spec)
            decoded = codec.decode_chunk(encoded, spec, limit=spec.nbytes)[0]
            is_nan = value != value
            if decoded != value and not is_nan:
                changed.append((value, decoded))
    return changed


class Scope(enum.Flag):
    """The use of a list of codecs that a validation failure rules out. Reading is always allowed."""

    ENCODING = enum.auto()
    """Encoding any chunk, even for an existing array."""
    NEW_ARRAY = enum.auto()
    """A new array of either format."""
    FORMAT_2 = enum.auto()
    """A new array of format 2."""
    FORMAT_3 = enum.auto()
    """A new array of format 3."""
    ZARRS_BYTE_ORDER = enum.auto()
    """A new array of format 3 for which zarr chooses the serializer, going by the unfiltered dtype."""
    IN_SHARD = enum.auto()
    """A new array whose shards are to hold these codecs."""
    NEW_CHUNKS = enum.auto()
    """A new array of either format, unless its chunks are copied, still encoded, from an existing array."""


NEW_DATA = Scope.ENCODING | Scope.NEW_ARRAY
"""The scopes that matter whenever codecs are chosen for new data, whatever the format."""


class ValidationFailure(NamedTuple):
    """A problem with a list of codecs, and the error to raise if they are used within `scope`."""

    scope: Scope
    error: CodecError


class Effect(enum.Enum):
    """What a codec does to values."""

    EXACT = enum.auto()
    """The codec gives back the very same values."""
    BOUNDED = enum.auto()
    """The codec may change values, within the limit that its `error_bound` states."""
    UNDECLARED = enum.auto()
    """The codec is a filter or a serializer that is not built in, and states no error bound."""


@dataclass(frozen=True)
class Stage:
    """One codec of a plan.

    Attributes:
        codec: The codec, from any library, with its inferred fields filled in. It is `None` for the default
            serializer, in a list that names no serializer.
        input_context: The data that the codec encodes.
        output_context: The data that the codec produces.
        effect: What the codec does to values.
        is_lossy: True if the codec's error bound is not zero for this input.
        inner: For a sharding codec, the plan for the chunks inside a shard.
        index: For a sharding codec, the plan for a shard's index.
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
    """A list of codecs as it applies to one kind of chunk. `validate_codecs` returns this.

    Attributes:
        input_context: The data that the first codec encodes.
        stages: The codecs in order, with one serializer among them.
        failures: The validation failures of all stages, including the stages inside shards.
        like: zarr's spec for the same chunk, if there is one.
    """

    input_context: CodecContext
    stages: tuple[Stage, ...]
    failures: tuple[ValidationFailure, ...]
    like: compat.ZarrSpec | None

    def first_error(self, scope: Scope) -> CodecError | None:
        """Return the error of the first failure in any of these scopes, or `None`.

        Plans are cached and shared, so each caller gets a copy of the error to raise.
        """
        error = next((failure.error for failure in self.failures if failure.scope & scope), None)
        return None if error is None else type(error)(*error.args, codec=error.codec)

    def require(self, scope: Scope) -> "CodecPlan":
        """Raise the error of the first failure in any of these scopes. Return the plan if there is none."""
        if (error := self.first_error(scope)) is not None:
            raise error
        return self

    @property
    def codecs(self) -> list[AnyCodec]:
        """The codecs that were given, with their inferred fields filled in, inside shards too."""
        return [
            stage.codec if stage.inner is None else compat.with_inner_codecs(stage.codec, stage.inner.codecs)
            for stage in self.stages
            if stage.codec is not None
        ]

    def all_stages(self) -> Iterator[Stage]:
        """Yield the stages that values pass through. A shard's stage is replaced by its inner stages."""
        for stage in self.stages:
            if stage.inner is None:
                yield stage
            else:
                yield from stage.inner.all_stages()

    def working_memory(self, *, encoding: bool) -> int:
        """Return the most temporary bytes that any of the codecs needs to encode, or decode, one chunk."""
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
        """Whether some codec, such as a checksum, detects damage to a chunk when it decodes."""
        return any(
            isinstance(stage.codec, Codec) and stage.codec._traits.finds_damage for stage in self.all_stages()
        )
