"""`ZarrCodec`, which implements zarr's codec interface so that zarr's own pipeline can run a codecjar codec.

That pipeline gives a codec a spec, but tells it nothing about the other codecs. So each codec is validated
alone, and attaches its output's `CodecContext` to the spec that zarr passes on to the next codec.

codecjar's engine and `Pipeline` see the whole list of codecs, and call `encode_chunk` and `decode_chunk`
directly.

zarr calls the same methods whether it creates an array or opens one, but some checks apply only to new
arrays. They are skipped if the codec's `_validation` is set, which means that the array exists already or has
passed codecjar's own validation.
"""

import asyncio
from dataclasses import replace
from typing import Any, Protocol, Self

import numpy as np
import zarr.abc.codec

from codecjar import _zarr_compat as compat
from codecjar._types import JSONObject
from codecjar._zarr_compat import Buffer, NDBuffer, Numcodec, ZarrSpec
from codecjar.core import buffers
from codecjar.core.codec import Codec
from codecjar.errors import DataLossError
from codecjar.spec import Array, ArraySpec, BytesLike, to_little_endian
from codecjar.validation.guards import wrap_with_guards
from codecjar.validation.plan import NEW_DATA, CodecContext, CodecPlan, Scope, Stage, encode_fill_value
from codecjar.validation.validate import validate_codecs, validate_one_codec
from codecjar.zarr_bridge.numcodecs_adapter import NumcodecsAdapter
from codecjar.zarr_bridge.registration import (
    RegisteringMetadata,
    needs_numcodecs_adapter,
    zarr_needs_codecjar_class,
)

_MAX_CACHED_PLANS = 16
"""A codec keeps a plan for each input that it has seen, and forgets them all when it has this many."""

_MIB = 1 << 20


class _ZarrDataType(Protocol):
    """The part of zarr's `ZDType` that `ZarrCodec.validate` uses."""

    def to_native_dtype(self) -> np.dtype: ...


class ZarrCodec(Codec):
    """Derives zarr's codec methods from a codec's `encode_chunk`, `decode_chunk` and traits."""

    is_fixed_size = False  # Part of zarr's interface: whether the output's size is independent of the values.

    def __init_subclass__(cls, *, codec_name: str | None = None, **keywords: object) -> None:
        super().__init_subclass__(codec_name=codec_name, **keywords)
        if keywords.get("overhead") is not None or keywords.get("output") is not None:
            cls.is_fixed_size = True

    def to_dict(self) -> dict[str, Any]:
        metadata = super().to_dict()
        if zarr_needs_codecjar_class(type(self), metadata["name"]):
            # zarr pickles a shard's codecs as their metadata, and must find this class to unpickle them.
            return RegisteringMetadata(metadata)
        return metadata

    def _build_numcodec(self, config: JSONObject) -> Numcodec:
        if needs_numcodecs_adapter(type(self)):  # numcodecs has no class for this codec.
            return NumcodecsAdapter(config)
        return super()._build_numcodec(config)

    def evolve_from_array_spec(self, array_spec: ZarrSpec) -> Self:
        """Fill in the inferred fields, and validate the codec. zarr calls this for an array's metadata.

        Args:
            array_spec: zarr's description of the codec's input, which may have the whole array's shape.

        Returns:
            The completed codec.

        Raises:
            ConfigError: The codec doesn't suit a new array of this kind.
        """
        context = self._input_context(array_spec)
        codec = self.resolve(context.bytes_spec or context.spec).for_format(3)
        if self._validation is not None and self._validation.covers(context.array):
            codec = codec._with_validation(self._validation)
        else:
            codec = codec._with_validation(None)
            scope = Scope.FORMAT_3 | Scope.ZARRS_BYTE_ORDER
            # Older zarr gives every codec the unfiltered dtype, which may not be the codec's true input.
            # The checks that depend on the dtype then wait until the first chunk is encoded.
            if compat.evolve_gets_filtered_dtype() or _declares_dtype(codec, context.spec):
                scope |= NEW_DATA
            validate_one_codec(codec, context).require(scope)
        if context.bytes_spec is not None:
            # Only `validate` learns the chunk's shape, but zarr also calls it with the unfiltered dtype.
            # Remember the codec's true input, so that `validate` can tell the calls apart.
            codec = codec._equal_codec_with(_evolved_context=context)
        return codec

    def validate(self, *, shape: tuple[int, ...], dtype: _ZarrDataType, chunk_grid: object) -> None:
        """Check that a bytes codec can encode chunks of this size. zarr calls this for an array's metadata.

        Args:
            shape: The array's shape.
            dtype: zarr's data type, from before or after the filters.
            chunk_grid: zarr's chunk grid.

        Raises:
            ConfigError: The codec cannot encode the number of bytes in a chunk.
        """
        chunk_shape = compat.regular_chunk_shape(chunk_grid)
        numpy_dtype = to_little_endian(dtype.to_native_dtype())
        if not isinstance(self, zarr.abc.codec.BytesBytesCodec) or chunk_shape is None or self._validation:
            return
        # `_evolved_context` may be absent inside a shard. If `evolve_from_array_spec` returns codecs that
        # equal the originals, zarr keeps the originals.
        array = ArraySpec(shape, numpy_dtype)
        context = vars(self).get("_evolved_context") or CodecContext(array, array, bytes_spec=array)
        if context.bytes_spec is None or context.bytes_spec.dtype.hasobject:
            return  # The number of bytes depends on the values.
        is_true_input = (context.spec.shape, context.spec.dtype) == (shape, numpy_dtype)
        if is_true_input and len(shape) == len(chunk_shape):
            overhead = context.bytes_spec.nbytes - context.spec.nbytes
            chunk_nbytes = ArraySpec(chunk_shape, numpy_dtype).nbytes
            self.check_size(chunk_nbytes + overhead)  # type: ignore[attr-defined]

    def resolve_metadata(self, chunk_spec: ZarrSpec) -> ZarrSpec:
        """Describe the codec's output to zarr.

        Args:
            chunk_spec: zarr's description of the codec's input.

        Returns:
            zarr's description of the output, with a `CodecContext` attached for the next codec.
        """
        stage = self._get_plan(chunk_spec).stages[0]
        if self._traits.passes_fill:
            fill = encode_fill_value(stage.codec, stage.input_context.spec, chunk_spec.fill_value)
            if fill is None:  # The filter refuses the fill value, but zarr needs some value.
                fill = np.zeros(1, stage.output_context.spec.dtype)[0]
            chunk_spec = replace(chunk_spec, fill_value=fill)
        output_context = replace(stage.output_context, zarr_fill=chunk_spec.fill_value)
        return compat.attach_context(chunk_spec, output_context.spec, output_context)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ZarrSpec) -> int:
        """Tell zarr the size of the codec's output.

        Args:
            input_byte_length: The size of the input in bytes.
            chunk_spec: zarr's description of the input.

        Returns:
            The size of the output in bytes.

        Raises:
            NotImplementedError: The size depends on the values.
        """
        if isinstance(self, zarr.abc.codec.ArrayArrayCodec):
            return compat.from_zarr_spec(self.resolve_metadata(chunk_spec)).nbytes
        if self._traits.overhead is None:
            raise NotImplementedError(f"the size of {self._display_name}'s output depends on the values")
        return input_byte_length + self._traits.overhead

    def encode_with_padding(self, data: Array, spec: ArraySpec) -> Array | BytesLike | None:
        """Try another way to encode a chunk for which `encode_chunk` raised `DataLossError`.

        zarr pads an edge chunk with the fill value, and its own pipeline doesn't say which elements are
        padding. Override this if the codec can still encode a chunk that ends in the fill value.

        Args:
            data: The input that `encode_chunk` was given.
            spec: The spec that `encode_chunk` was given.

        Returns:
            The encoded chunk, or `None` to let the `DataLossError` propagate.
        """
        return None

    def decode_unaided(self, data: BytesLike) -> Array | BytesLike | None:
        """Decode a chunk without a spec, as zarr's own pipeline must in format 2.

        Args:
            data: The encoded bytes.

        Returns:
            The decoded chunk, or `None` if the codec cannot decode without a spec.
        """
        return None

    def _encode_in_format_2(self, values: Array) -> Array | bytes:
        """Encode for `NumcodecsAdapter`, to which zarr's own pipeline passes a chunk and nothing else."""
        spec = ArraySpec.of(values)
        plan = validate_codecs([self], spec, in_format_2=True).require(Scope.ENCODING | Scope.FORMAT_2)
        result = _encode_padded(plan.stages[0], values)
        return result.astype(spec.dtype, copy=False) if isinstance(result, np.ndarray) else bytes(result)

    def _decode_with_spec(self, data: Array | BytesLike, spec: ArraySpec) -> Array:
        """Help `decode_unaided` to decode, once it has worked out a spec from the bytes or the fields."""
        if spec.nbytes > buffers.max_decoded_bytes():
            raise buffers.TooLarge
        if isinstance(self, zarr.abc.codec.ArrayArrayCodec):
            data = np.frombuffer(data, spec.dtype).reshape(spec.shape)
        decoded: Array = self.decode_chunk(data, spec, limit=spec.nbytes)  # type: ignore[attr-defined]
        return decoded.astype(spec.dtype, copy=False)

    def _input_context(self, chunk_spec: ZarrSpec) -> CodecContext:
        """Work out the codec's input from zarr's spec, and the context that an earlier codec attached."""
        spec = compat.from_zarr_spec(chunk_spec)
        attached = compat.get_attached_context(chunk_spec)
        if not isinstance(attached, CodecContext):
            context = CodecContext.start(spec)
        elif attached.spec.dtype == spec.dtype and attached.zarr_fill is chunk_spec.fill_value:
            # `is` shows that no codec has replaced the fill value, and unlike `==` it works for NaN.
            context = attached.reshaped(spec.shape)
        else:  # A filter from another library has changed the dtype or the fill value since.
            context = attached.after_filter(None, spec)
        if isinstance(self, zarr.abc.codec.BytesBytesCodec) and context.bytes_spec is None:
            context = context.after_serializer(None, raw=not spec.dtype.hasobject)
        # The shape may be that of the whole array, and a codec from another library may have come between.
        return replace(context, is_size_known=False)

    def _get_plan(self, chunk_spec: ZarrSpec) -> CodecPlan:
        """Return the plan of this codec alone. Plans are cached, since zarr needs one for every chunk."""
        context = self._input_context(chunk_spec)
        # The cache is not a field, so it plays no part in the frozen codec's equality or its pickle.
        plans: dict[CodecContext, CodecPlan] = vars(self).setdefault("_plans", {})
        if (plan := plans.get(context)) is None:
            if len(plans) >= _MAX_CACHED_PLANS:
                plans.clear()
            codec = self.resolve(context.bytes_spec or context.spec).for_format(3)
            plan = plans[context] = validate_one_codec(codec, context)
        return plan

    def _get_stage(self, plan: CodecPlan, chunk_spec: ZarrSpec) -> Stage:
        """Return the plan's stage, with the output that a user's `resolve_metadata` describes, if any."""
        stage = plan.stages[0]
        is_filter = stage.output_context.bytes_spec is None
        if is_filter and type(self).resolve_metadata is not ZarrCodec.resolve_metadata:
            encoded = compat.from_zarr_spec(self.resolve_metadata(chunk_spec))
            return replace(stage, output_context=replace(stage.output_context, spec=encoded))
        return stage

    def _encode_sync(self, chunk_data: Buffer | NDBuffer, chunk_spec: ZarrSpec) -> Buffer | NDBuffer:
        plan = self._get_plan(chunk_spec)
        # Unless the codec is marked as validated, repeat the checks for a new array, because older zarr ran
        # them without knowing the true input.
        if self._validation:
            plan.require(Scope.ENCODING)
        elif plan.input_context.after_third_party:
            plan.require(NEW_DATA)  # The input is only a guess, which is too little for the format's checks.
        else:
            plan.require(NEW_DATA | Scope.FORMAT_3)
        stage = self._get_stage(plan, chunk_spec)
        result = _encode_padded(stage, _unwrap_buffer(chunk_data, stage.input_context.spec))
        if stage.output_context.bytes_spec is not None:
            return chunk_spec.prototype.buffer.from_bytes(buffers.as_flat_bytes(result))
        buffer = chunk_spec.prototype.nd_buffer.from_numpy_array(
            buffers.conform_to_spec(result, stage.output_context.spec)
        )
        return compat.forbid_transpose(buffer) if stage.output_context.decodes_in_memory_order else buffer

    def _decode_sync(self, chunk_data: Buffer | NDBuffer, chunk_spec: ZarrSpec) -> Buffer | NDBuffer:
        stage = self._get_stage(self._get_plan(chunk_spec), chunk_spec)
        context = stage.input_context
        spec = context.spec
        limit = None if spec.dtype.hasobject else spec.nbytes
        if limit is not None and context.bytes_spec is not None:
            # Codecs from other libraries may have enlarged the bytes unnoticed, so the limit is generous.
            limit = max(4 * limit, context.max_encoded_bytes or 0) + 2 * _MIB
        try:
            data = _unwrap_buffer(chunk_data, stage.output_context.spec)
            result = wrap_with_guards(stage).decode_chunk(
                data, spec, limit=buffers.max_decoded_bytes() if limit is None else limit
            )
            if context.bytes_spec is not None:
                return chunk_spec.prototype.buffer.from_bytes(buffers.as_flat_bytes(result))
            return chunk_spec.prototype.nd_buffer.from_numpy_array(buffers.conform_to_spec(result, spec))
        except Exception as error:
            buffers.raise_decoding_error(error, self._display_name, limit)

    async def _encode_single(self, chunk_data: Buffer | NDBuffer, chunk_spec: ZarrSpec) -> Any:
        return await asyncio.to_thread(self._encode_sync, chunk_data, chunk_spec)

    async def _decode_single(self, chunk_data: Buffer | NDBuffer, chunk_spec: ZarrSpec) -> Any:
        return await asyncio.to_thread(self._decode_sync, chunk_data, chunk_spec)


def _encode_padded(stage: Stage, data: Array | BytesLike) -> Array | BytesLike:
    """Encode a chunk that zarr may have padded with the fill value."""
    try:
        encoded: Array | BytesLike = wrap_with_guards(stage).encode_chunk(data, stage.input_context.spec)
    except DataLossError:
        encoded = stage.codec.encode_with_padding(data, stage.input_context.spec)
        if encoded is None:
            raise
    return encoded


def _declares_dtype(codec: Codec, spec: ArraySpec) -> bool:
    """Say whether a filter's own configuration confirms that `spec` has its input dtype."""
    dtype = codec._traits.input_dtype
    return dtype is not None and to_little_endian(dtype) == spec.dtype


def _unwrap_buffer(chunk: Buffer | NDBuffer, spec: ArraySpec) -> Array | BytesLike:
    """Return the contents of one of zarr's buffers as read-only bytes, or as a read-only array of `spec`."""
    if isinstance(chunk, Buffer):
        return compat.from_buffer(chunk).toreadonly()
    # zarr's own BitRound passes floats on as integers with the same bits.
    array = buffers.from_integer_bits(np.asarray(chunk.as_numpy_array()), spec.dtype)
    return buffers.read_only(buffers.conform_to_spec(array, spec))
