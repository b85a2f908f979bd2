"""`validate_codecs`, the one function that decides what a list of codecs can do with an array.

It goes through the codecs in order, works out the input of each, and asks each to check that input. Most
problems are not raised but recorded in the plan, with the `Scope` that they rule out. Many of the rules make
sure that zarr without codecjar ("plain zarr") can read a new array.
"""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import zarr.abc.codec
from zarr.codecs import BytesCodec, ShardingCodec, TransposeCodec, VLenBytesCodec, VLenUTF8Codec

from codecjar import _zarr_compat as compat
from codecjar._types import Element
from codecjar.core import registry
from codecjar.core.buffers import VARIABLE_LENGTH_BYTES
from codecjar.core.codec import Codec
from codecjar.core.coerce import as_codec, split_by_role
from codecjar.core.missing_values import MissingValues
from codecjar.core.traits import Validation
from codecjar.core.value_checks import integer_range
from codecjar.errors import CodecError, ConfigError
from codecjar.spec import ArraySpec, is_extension_dtype, to_little_endian
from codecjar.validation.plan import (
    CodecContext,
    CodecPlan,
    Effect,
    Scope,
    Stage,
    ValidationFailure,
    encode_fill_value,
    find_changed_fills,
)

_STRING_SERIALIZERS: dict[type, tuple[str, str]] = {
    VLenUTF8Codec: ("vlen-utf8", "OTU"),
    VLenBytesCodec: ("vlen-bytes", "OSV"),
}
"""For each of zarr's variable-length serializers, its stored name and each `dtype.kind` that it takes."""

PLACEHOLDER_BYTES_SPEC = ArraySpec(0, "u1")
"""Takes the place of an array when only bytes codecs are validated: bytes of unknown length."""

_MIB = 1 << 20


def validate_codecs(
    codecs: Sequence[object],
    spec: ArraySpec,
    *,
    missing: MissingValues | None = None,
    in_format_2: bool = False,
    like: compat.ZarrSpec | None = None,
) -> CodecPlan:
    """Check codecs from any library against a chunk's spec.

    Args:
        codecs: Filters, at most one serializer, and bytes codecs, in any form that `as_codec` takes.
        spec: The chunk. A shape with a zero in it stands for an unknown shape.
        missing: The values that mean missing data.
        in_format_2: Keep the array's byte order. In format 3 the codecs see little-endian data.
        like: zarr's spec for the same chunk, if there is one. It supplies the array's configuration to the
            codecs that are called through zarr's interface.

    Returns:
        The plan. Call its `require` with the scopes that matter, to raise any failure in them.

    Raises:
        ConfigError: The codecs could not even read such a chunk.
    """
    if not in_format_2 and to_little_endian(spec.dtype) != spec.dtype:
        spec = ArraySpec(spec.shape, to_little_endian(spec.dtype), spec.fill_value)
    validator = _Validator(in_format_2=in_format_2, like=like)
    return validator.build_plan(codecs, CodecContext.start(spec, missing))


def validate_one_codec(codec: Codec, context: CodecContext) -> CodecPlan:
    """Validate a single codec, for zarr's own pipeline, which never shows a codec the whole list."""
    validator = _Validator(in_format_2=False, like=None, in_zarr_pipeline=True)
    stage = validator.build_stage(codec, context)
    return CodecPlan(context, stages=(stage,), failures=tuple(validator.failures), like=None)


def check_without_array(codecs: Sequence[object], scope: Scope, *, keeps_chunks: bool = False) -> None:
    """Raise `ConfigError` for the problems that can be found without knowing the array.

    Only the bytes codecs can be validated fully. A serializer is only checked for having the checksum that
    it may need.

    Args:
        codecs: Filters, at most one serializer, and bytes codecs.
        scope: The scopes in which the bytes codecs must have no failure.
        keeps_chunks: The new array's chunks will be copied from an existing array, still encoded, so a
            checksum cannot be demanded.
    """
    _, serializer, bytes_codecs = split_by_role(codecs)
    bytes_codecs = [codec for codec in bytes_codecs if isinstance(codec, Codec)]
    validate_codecs(bytes_codecs, PLACEHOLDER_BYTES_SPEC).require(scope)
    if isinstance(serializer, Codec) and not keeps_chunks:
        validate_codecs([serializer, *bytes_codecs], PLACEHOLDER_BYTES_SPEC).require(Scope.NEW_CHUNKS)


def check_format_2_supports(codecs: Iterable[object]) -> None:
    """Raise `ConfigError` for a format 3 codec that has no counterpart in format 2."""
    for codec in codecs:
        if not isinstance(codec, Codec) or codec._traits.format_2_id is None:
            raise ConfigError(f"format 2 cannot express {type(codec).__name__}: use zarr_format=3")


class _Validator:
    """Builds the stages of one list of codecs, and collects their failures.

    A shard's inner codecs and its index codecs each get a validator of their own.

    Args:
        in_format_2: The array is in format 2.
        like: zarr's spec for the same chunk, if there is one.
        in_zarr_pipeline: zarr's own pipeline is running the codec, and calls zarr's methods on it by itself.
        in_shard_index: The codecs encode a shard's index.
        has_later_checksum: A codec that detects damage comes after the shard that holds these codecs.
    """

    def __init__(
        self,
        *,
        in_format_2: bool,
        like: compat.ZarrSpec | None,
        in_zarr_pipeline: bool = False,
        in_shard_index: bool = False,
        has_later_checksum: bool = False,
    ) -> None:
        self._in_format_2 = in_format_2
        self._like = like
        self._in_zarr_pipeline = in_zarr_pipeline
        self._in_shard_index = in_shard_index
        self._has_later_checksum = has_later_checksum
        self._unfiltered_spec: ArraySpec | None = None  # Only `build_plan` knows the first codec's input.
        self.failures: list[ValidationFailure] = []

    def build_plan(self, codecs: Sequence[object], context: CodecContext) -> CodecPlan:
        """Validate a whole list of codecs, the first of which gets the input that `context` describes."""
        filters, serializer, bytes_codecs = split_by_role([as_codec(codec) for codec in codecs])
        self._unfiltered_spec = context.spec
        if any(isinstance(codec, Codec) and codec._traits.finds_damage for codec in bytes_codecs):
            self._has_later_checksum = True
        if (
            isinstance(serializer, Codec)
            and serializer._traits.needs_checksum
            and not self._has_later_checksum
        ):
            message = (
                f"damaged bytes can crash the decoder of {serializer._display_name}, so a new array needs a "
                "checksum after it: give compressors=[cj.CRC32C()]"
            )
            self._add_failure(Scope.NEW_CHUNKS, message, serializer)
        stages: list[Stage] = []
        for codec in (*filters, serializer, *bytes_codecs):
            stages.append(self.build_stage(codec, stages[-1].output_context if stages else context))
        self._check_zero_fill(stages)
        return CodecPlan(context, tuple(stages), tuple(self.failures), self._like)

    def _check_zero_fill(self, stages: list[Stage]) -> None:
        """Check that the filters can encode zero.

        Whenever plain zarr opens a sharded array, it passes zero through the filters in place of the array's
        real fill value.
        """
        fill: Element | None = 0
        for stage in stages:
            if not (isinstance(stage.codec, Codec) and stage.codec._traits.passes_fill):
                continue
            fill = encode_fill_value(stage.codec, stage.input_context.spec, fill)
            if fill is None:
                message = (
                    f"zarr without codecjar opens a sharded array only if {stage.codec._display_name} can "
                    "store zero: change the offset, widen the dtype, or use no shards"
                )
                self._add_failure(Scope.IN_SHARD, message, stage.codec)
                return

    def build_stage(self, codec: Any, context: CodecContext) -> Stage:
        """Validate one codec against its input. `None` stands for the default serializer."""
        # Only zarr's exact classes are known to behave as expected. A subclass counts as a third party's.
        if type(codec) is TransposeCodec:
            return self._transpose_stage(codec, context)
        if type(codec) is ShardingCodec:
            return self._shard_stage(codec, context)
        if codec is None or type(codec) in (BytesCodec, *_STRING_SERIALIZERS):
            return self._plain_serializer_stage(codec, context)
        codec = self._resolve(codec, context)
        if isinstance(codec, zarr.abc.codec.ArrayArrayCodec):
            context = self._view_as_filter_dtype(codec, context)
        effect, is_lossy = self._check(codec, context)
        if isinstance(codec, zarr.abc.codec.ArrayArrayCodec):
            output_context = self._after_filter(codec, context)
        elif isinstance(codec, zarr.abc.codec.ArrayBytesCodec):
            output_context = self._after_serializer(codec, context)
        else:
            output_context = self._after_bytes_codec(codec, context)
        return Stage(codec, context, output_context, effect, is_lossy)

    @contextmanager
    def _record_errors(self, scope: Scope) -> Iterator[None]:
        """Record a `CodecError` from the block as a failure in `scope`, instead of raising it."""
        try:
            yield
        except CodecError as error:
            self.failures.append(ValidationFailure(scope, error.with_traceback(None)))

    def _add_failure(self, scope: Scope, message: str, codec: object = None) -> None:
        display_name = None if codec is None else type(codec).__name__
        self.failures.append(ValidationFailure(scope, ConfigError(message, codec=display_name)))

    def _uses_zarrs_hook(self, codec: object, method: str) -> bool:
        """Say whether to call a method of zarr's codec interface, such as `resolve_metadata`.

        That is needed for a codec that is not a `Codec`, and for a user's `Codec` that overrides the method.
        It is never needed in zarr's own pipeline, where zarr calls the method itself.
        """
        return not self._in_zarr_pipeline and (not isinstance(codec, Codec) or _overrides(codec, method))

    def _resolve(self, codec: Any, context: CodecContext) -> object:
        """Return the codec with the fields that it infers from its input filled in."""
        if self._uses_zarrs_hook(codec, "evolve_from_array_spec"):
            if isinstance(codec, Codec):
                # The user's method may call the base class's, which would validate the codec a second time.
                # A `Validation` without an array marks the codec as already validated for every array.
                codec = codec._with_validation(Validation())
            codec = codec.evolve_from_array_spec(compat.to_zarr_spec(context.spec, self._like))
        return codec.resolve(context.bytes_spec or context.spec) if isinstance(codec, Codec) else codec

    def _check(self, codec: object, context: CodecContext) -> tuple[Effect, bool]:
        """Run a codec's own checks, and record their failures.

        Returns:
            The codec's effect on values, and whether it is lossy for this input.
        """
        # Without an error bound, a bytes codec is taken to be exact, but a filter or a serializer may not be.
        takes_array = context.bytes_spec is None
        default_effect = Effect.UNDECLARED if takes_array else Effect.EXACT
        if not isinstance(codec, Codec):
            return default_effect, False
        can_encode = self._check_encoding(codec, context)
        is_lossy = can_encode and _is_lossy(codec, context.spec)
        if is_lossy and context.entangled:
            message = (
                f"{codec._display_name} is lossy, and after Delta or a change of type its errors would have "
                "no bound: put it first"
            )
            self._add_failure(Scope.ENCODING, message, codec)
        input_spec = context.bytes_spec or context.spec
        if can_encode:
            with self._record_errors(Scope.NEW_ARRAY):
                codec.check_fill_value(input_spec)
                _check_protected_fills(codec, context)
            self._check_unfiltered_dtype(codec)
        self._check_formats(codec, input_spec)
        if is_lossy or _overrides(codec, "error_bound"):
            return Effect.BOUNDED, is_lossy
        if registry.is_built_in(type(codec)):
            return Effect.EXACT, False
        return default_effect, False

    def _check_encoding(self, codec: Codec, context: CodecContext) -> bool:
        """Say whether a codec's library is installed and it accepts its input. Record a failure if not."""
        input_spec = context.bytes_spec or context.spec
        with self._record_errors(Scope.ENCODING):
            codec._traits.import_library()
            _check_extension_dtype(codec, input_spec)
            codec.check_spec(input_spec)
            if context.is_size_known and context.bytes_spec is None:
                codec.check_shape(input_spec.shape)
            return True
        return False  # The block raised, and the error has been recorded.

    def _check_unfiltered_dtype(self, codec: Codec) -> None:
        """Check a filter against the dtype from before all filters, if zarr's class for it does that."""
        if codec._traits.zarrs_own_class != "checks_array_dtype" or self._unfiltered_spec is None:
            return
        try:
            codec.check_spec(self._unfiltered_spec)
        except ConfigError as error:
            message = (
                "zarr without codecjar would not open this array, as it also checks the codec against the "
                f"array's own dtype: {error}"
            )
            self._add_failure(Scope.FORMAT_3, message, codec)

    def _check_formats(self, codec: Codec, input_spec: ArraySpec) -> None:
        """Check that a codec can be stored, and read by other libraries, in each zarr format."""
        with self._record_errors(Scope.FORMAT_2):
            codec.check_stored(input_spec, 2)
        with self._record_errors(Scope.FORMAT_3):
            codec.check_stored(input_spec, 3)
        with self._record_errors(Scope.FORMAT_3):
            codec.to_dict()  # This raises if the codec cannot be written as metadata.

    # Filters

    def _transpose_stage(self, codec: TransposeCodec, context: CodecContext) -> Stage:
        shape = context.spec.shape
        order = list(codec.order)
        if sorted(order) != list(range(len(shape))):
            raise ConfigError(f"transpose order {codec.order} does not suit a chunk of shape {shape}")
        if self._unfiltered_spec is not None and len(order) != len(self._unfiltered_spec.shape):
            message = (
                f"TransposeCodec has {len(order)} axes but the array has {len(self._unfiltered_spec.shape)}, "
                "so zarr could not open it: put Reshape after the transpose"
            )
            self._add_failure(Scope.FORMAT_3, message, codec)
        if context.decodes_in_memory_order and order != sorted(order):
            self._add_failure(Scope.FORMAT_3, compat.MISREAD_TRANSPOSE_MESSAGE)
        return Stage(codec, context, context.reshaped(tuple(shape[axis] for axis in order)))

    def _view_as_filter_dtype(self, codec: object, context: CodecContext) -> CodecContext:
        """Return a filter's input, viewed as the dtype in the filter's configuration if that differs.

        numcodecs views the data that way without complaint, so an existing array may rely on it.
        """
        if not isinstance(codec, Codec):
            return context
        dtype = codec._traits.input_dtype
        spec = context.spec
        if dtype is None or dtype == spec.dtype or spec.dtype.hasobject or self._in_zarr_pipeline:
            return context
        if to_little_endian(dtype) == to_little_endian(spec.dtype):
            if not self._in_format_2:  # In format 3, only the serializer has a byte order.
                return context
            message = (
                f"{codec!r} differs in byte order from the data, {spec.dtype.str!r}: leave its dtype out"
            )
            self._add_failure(Scope.FORMAT_2, message, codec)
        if spec.nbytes % dtype.itemsize:
            codec.check_spec(spec)  # No view is possible, even for reading, so let the error propagate.
        with self._record_errors(Scope.NEW_ARRAY):
            codec.check_spec(spec)
        return context.viewed_as(dtype)

    def _after_filter(self, codec: Any, context: CodecContext) -> CodecContext:
        spec = context.spec
        if self._uses_zarrs_hook(codec, "resolve_metadata"):
            encoded = compat.from_zarr_spec(codec.resolve_metadata(compat.to_zarr_spec(spec, self._like)))
            return replace(context.after_filter(codec, encoded), zarr_fill=encoded.fill_value)
        try:
            encoded = codec.encoded_spec(spec)
        except ConfigError:  # The filter's output dtype cannot hold the fill value.
            encoded = codec.encoded_spec(ArraySpec(spec.shape, spec.dtype))
        # zarr chooses the serializer for the unfiltered dtype. If that has no byte order ("|", as for single
        # bytes), the serializer records none, although the filter's wider output needs one. This is checked
        # for filters that name their input dtype, such as `AsType`, or pass the fill value on (`CastValue`).
        is_checked = codec._traits.input_dtype == spec.dtype or codec._traits.passes_fill
        if is_checked and spec.dtype.byteorder == "|" and encoded.dtype.byteorder != "|":
            advice = "cj.create_array"
            if not compat.evolve_gets_filtered_dtype():
                advice = "a newer zarr with cj.create_array"
            message = (
                f"{codec._display_name} widens {spec.dtype}, for which zarr stores no byte order, so the "
                f"array could not be read back: use a wider array, or {advice}"
            )
            self._add_failure(Scope.ZARRS_BYTE_ORDER, message, codec)
        return context.after_filter(codec, encoded)

    # Serializers

    def _plain_serializer_stage(self, codec: object, context: CodecContext) -> Stage:
        """Return the stage for zarr's `bytes` codec, a variable-length codec, or `None` for the default."""
        dtype = context.spec.dtype
        if type(codec) in _STRING_SERIALIZERS or (codec is None and dtype.kind == "T"):
            name, kinds = _STRING_SERIALIZERS.get(type(codec), _STRING_SERIALIZERS[VLenUTF8Codec])
            if dtype.kind not in kinds or dtype.names:
                raise ConfigError(f"{name} needs strings, not {dtype}: leave it out", codec=name)
            return Stage(codec, context, context.after_serializer(None))
        if dtype.hasobject:
            raise ConfigError(
                f"{dtype} has no plain bytes: add zarr.codecs.VLenUTF8Codec() or VLenBytesCodec()"
            )
        return Stage(codec, context, context.after_serializer(context.spec.nbytes, raw=True))

    def _after_serializer(self, codec: object, context: CodecContext) -> CodecContext:
        spec = context.spec
        max_bytes = None
        if isinstance(codec, Codec) and codec._traits.overhead == 0:  # It writes the elements' plain bytes.
            return context.after_serializer(spec.nbytes, raw=True)
        if isinstance(codec, Codec):
            max_bytes = codec.largest_encoded_size(spec)  # type: ignore[attr-defined]
            if not spec.dtype.isnative:
                message = (
                    f"zarr without codecjar would misread {spec.dtype.str!r} through {codec._display_name} "
                    "in format 2: use format 3"
                )
                self._add_failure(Scope.FORMAT_2, message, codec)
        if max_bytes is None and not spec.dtype.hasobject:
            max_bytes = 16 * spec.nbytes + 8 * _MIB  # This is enough even for numbers written as text.
        return context.after_serializer(max_bytes)

    def _shard_stage(self, codec: ShardingCodec, context: CodecContext) -> Stage:
        shard_shape = context.spec.shape
        chunk_shape = tuple(codec.chunk_shape)
        if len(chunk_shape) != len(shard_shape) or any(map(operator.mod, shard_shape, chunk_shape)):
            raise ConfigError(f"chunks of shape {chunk_shape} do not tile a shard of shape {shard_shape}")
        inner = self._plan_inner_chunks(codec, context)

        # The index holds an offset and a length for each chunk.
        grid_shape = tuple(map(operator.floordiv, shard_shape, chunk_shape))
        index_context = CodecContext.start(ArraySpec((*grid_shape, 2), "<u8"))
        index_validator = _Validator(in_format_2=False, like=None, in_shard_index=True)
        index = index_validator.build_plan(codec.index_codecs, index_context)
        encoded_index = index.stages[-1].output_context.bytes_spec
        if encoded_index is None or encoded_index is VARIABLE_LENGTH_BYTES:
            raise ConfigError("a shard's index codecs must have a fixed size: use bytes and a checksum")

        max_chunk_bytes = inner.stages[-1].output_context.max_encoded_bytes
        max_shard_bytes = None
        if max_chunk_bytes is not None:  # The extra mebibyte allows for unused space between chunks.
            max_shard_bytes = math.prod(grid_shape) * max_chunk_bytes + encoded_index.nbytes + _MIB
        return Stage(codec, context, context.after_serializer(max_shard_bytes), inner=inner, index=index)

    def _plan_inner_chunks(self, codec: ShardingCodec, context: CodecContext) -> CodecPlan:
        """Validate the codecs inside a shard, and add their failures to those of this validator."""
        dtype = context.spec.dtype
        # Every reader fills absent chunks with the value that zarr's own codecs pass on, which may differ
        # from the fill value in `context.spec`.
        with np.errstate(all="ignore"):
            fill = None if context.zarr_fill is None else np.array(context.zarr_fill).astype(dtype)[()]
        chunk_context = replace(
            context,
            spec=ArraySpec(codec.chunk_shape, dtype, fill),
            is_size_known=True,
            decodes_in_memory_order=False,
            zarr_fill=fill,
        )
        validator = _Validator(
            in_format_2=self._in_format_2, like=self._like, has_later_checksum=self._has_later_checksum
        )
        plan = validator.build_plan(codec.codecs, chunk_context)
        # These codecs are known to be in a shard, so a failure that applies only in shards now applies.
        self.failures += [
            ValidationFailure(Scope.FORMAT_3 if scope is Scope.IN_SHARD else scope, error)
            for scope, error in plan.failures
        ]
        return plan

    # Bytes codecs

    def _after_bytes_codec(
        self, codec: zarr.abc.codec.BytesBytesCodec, context: CodecContext
    ) -> CodecContext:
        bytes_spec = context.bytes_spec
        assert bytes_spec is not None
        overhead = None
        if isinstance(codec, Codec):
            overhead = codec._traits.overhead
            if bytes_spec is not VARIABLE_LENGTH_BYTES and context.is_size_known:
                with self._record_errors(Scope.ENCODING):
                    codec.check_size(bytes_spec.nbytes)  # type: ignore[attr-defined]
        if overhead is None and self._in_shard_index and bytes_spec is not VARIABLE_LENGTH_BYTES:
            # zarr relies on `compute_encoded_size` only for a shard's index, so it is trusted only there.
            with suppress(NotImplementedError):
                size = codec.compute_encoded_size(bytes_spec.nbytes, compat.to_zarr_spec(context.spec))
                overhead = size - bytes_spec.nbytes
        return context.after_bytes_codec(overhead, is_built_in=registry.is_built_in(type(codec)))


def _check_protected_fills(codec: Codec, context: CodecContext) -> None:
    """Raise `ConfigError` if a built-in elementwise filter would change the array's fill value.

    The filter cannot check this itself, as only the context says what earlier filters made of that value.
    """
    if not (registry.is_built_in(type(codec)) and codec._traits.elementwise):
        return
    if changed_fills := find_changed_fills(codec, context):
        value, decoded = changed_fills[0]
        raise ConfigError(
            f"the fill value reaches {codec._display_name} as {value!s}, and would come back as {decoded!s}: "
            "use fill_value=nan, or give it a code of its own in a CastValue's scalar_map",
            codec=codec._display_name,
        )


def _overrides(codec: Codec, method: str) -> bool:
    """Say whether a user's class has its own version of a method."""
    owner = next(cls for cls in type(codec).__mro__ if method in vars(cls))
    return owner.__module__.partition(".")[0] not in ("codecjar", "zarr")


def _check_extension_dtype(codec: Codec, spec: ArraySpec) -> None:
    """Let a built-in codec take a dtype of ml_dtypes only if it would take opaque elements of that size.

    Its own check is not enough, as that goes by the dtype's `kind`, and some such dtypes pass for floats.
    """
    if is_extension_dtype(spec.dtype) and registry.is_built_in(type(codec)):
        try:
            codec.check_spec(ArraySpec(spec.shape, f"V{spec.dtype.itemsize}"))
        except ConfigError:
            message = f"{codec._display_name} cannot encode {spec.dtype}: leave it out, or convert the array"
            raise ConfigError(message, codec=codec._display_name) from None


def _is_lossy(codec: Codec, spec: ArraySpec) -> bool:
    """Say whether a codec's error bound is above zero for a few ordinary values of `spec.dtype`.

    A codec that raises for these values is taken to be lossy.
    """
    if type(codec).error_bound is Codec.error_bound:
        return False
    try:
        values = np.array([100, 1, 0, 7]).astype(spec.dtype)
        if spec.dtype.kind in "iu" and registry.is_built_in(type(codec)):
            # A built-in codec may clamp integers, which only the extreme values reveal.
            values = np.append(values, np.array(integer_range(spec.dtype), spec.dtype))
        # The sample has as many dimensions as a chunk, with the values along the last axis.
        shape = (1,) * (len(spec.shape) - 1) + (len(values),) if spec.shape else ()
        sample = values[: math.prod(shape)].reshape(shape)
        return bool(np.any(codec.error_bound(sample, ArraySpec(shape, spec.dtype, spec.fill_value))))
    except Exception:
        return True
