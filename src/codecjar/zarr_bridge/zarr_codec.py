"""Our codecs under zarr's own pipeline, which shows a codec its spec and nothing of the other codecs.

So each of our codecs leaves its `CodecContext` on the spec for the next one, and is validated alone.
"""

import asyncio
from dataclasses import replace
from typing import Any, Self

import numpy as np
import zarr.abc.codec

from codecjar import _zarr_compat as compat
from codecjar._zarr_compat import Buffer, NDBuffer, ZarrSpec
from codecjar.core import buffers
from codecjar.core.codec import Codec
from codecjar.errors import DataLossError
from codecjar.spec import Array, ArraySpec, to_little_endian
from codecjar.validation.guards import wrap_with_guards
from codecjar.validation.plan import NEW_DATA, CodecContext, CodecPlan, Scope, Stage, encode_fill_value
from codecjar.validation.validate import validate_codecs, validate_one_codec
from codecjar.zarr_bridge.numcodecs_adapter import NumcodecsAdapter
from codecjar.zarr_bridge.registration import (
    RegisteringMetadata,
    needs_numcodecs_adapter,
    zarr_needs_codecjar_class,
)

_MOST_PLANS = 16


class ZarrCodec(Codec):
    """zarr's methods, derived from a codec's blocking pair and from what it declares."""

    is_fixed_size = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if keywords.get("overhead") is not None or keywords.get("output") is not None:
            cls.is_fixed_size = True

    def to_dict(self) -> dict[str, Any]:
        metadata = super().to_dict()
        return (
            RegisteringMetadata(metadata)
            if zarr_needs_codecjar_class(type(self), metadata["name"])
            else metadata
        )

    def _build_numcodec(self, config: dict[str, Any]) -> Any:
        return (
            NumcodecsAdapter(config)
            if needs_numcodecs_adapter(type(self))
            else super()._build_numcodec(config)
        )

    def evolve_from_array_spec(self, array_spec: ZarrSpec) -> Self:
        source = self._source(array_spec)
        codec = self.resolve(source.bytes_spec or source.spec).for_format(3)
        if self._validation is not None and self._validation.covers(source.array):
            codec = codec._with_validation(self._validation)
        else:
            codec = codec._with_validation(None)
            # Older zarr gives every codec the unfiltered dtype, so its true input may be another.
            sure = compat.evolve_gets_filtered_dtype() or _declares_dtype(codec, source.spec)
            scope = Scope.FORMAT_3 | Scope.ZARRS_BYTE_ORDER
            validate_one_codec(codec, source).require(scope | NEW_DATA if sure else scope)
        if source.bytes_spec is not None:
            # Only `validate` learns the chunk's shape, and zarr also calls it with the unfiltered dtype.
            # Note what reaches this codec, so that it can tell the calls apart.
            codec = codec._equal_codec_with(_reached_by=source)
        return codec

    def validate(self, *, shape: tuple[int, ...], dtype: Any, chunk_grid: Any) -> None:
        chunk_shape, native = (
            compat.regular_chunk_shape(chunk_grid),
            to_little_endian(dtype.to_native_dtype()),
        )
        if not isinstance(self, zarr.abc.codec.BytesBytesCodec) or chunk_shape is None or self._validation:
            return
        # A shard keeps its codecs as they were given if evolving left them equal, and so without the note.
        array = ArraySpec(shape, native)
        source = vars(self).get("_reached_by") or CodecContext(array, array, bytes_spec=array)
        if source.bytes_spec is None or source.bytes_spec.dtype.hasobject:
            return
        if (source.spec.shape, source.spec.dtype) == (shape, native) and len(shape) == len(chunk_shape):
            added = source.bytes_spec.nbytes - source.spec.nbytes
            self.check_size(ArraySpec(chunk_shape, native).nbytes + added)  # type: ignore[attr-defined]

    def resolve_metadata(self, chunk_spec: ZarrSpec) -> ZarrSpec:
        stage = self._plan(chunk_spec).stages[0]
        if self._traits.passes_fill:
            fill = encode_fill_value(stage.codec, stage.input_context.spec, chunk_spec.fill_value)
            chunk_spec = replace(
                chunk_spec,
                fill_value=np.zeros((), stage.output_context.spec.dtype)[()] if fill is None else fill,
            )
        result = replace(stage.output_context, zarr_fill=chunk_spec.fill_value)
        return compat.attach_context(chunk_spec, result.spec, result)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ZarrSpec) -> int:
        if isinstance(self, zarr.abc.codec.ArrayArrayCodec):
            return compat.from_zarr_spec(self.resolve_metadata(chunk_spec)).nbytes
        if self._traits.overhead is None:
            raise NotImplementedError(f"the size of {self._display_name}'s output depends on the values")
        return input_byte_length + self._traits.overhead

    def encode_with_padding(self, data: Any, spec: ArraySpec) -> Any:
        """Encode a chunk that was refused, if it ends in the fill value and there is a way to keep that.

        zarr pads a chunk at the array's edge, and its own pipeline doesn't say which cells are padding.
        """
        return None

    def decode_unaided(self, data: Any) -> Any:
        """Decode bytes without a spec, as format 2 passes none. Return `None` if that is impossible."""
        return None

    def _encode_in_format_2(self, values: Array) -> Any:
        """Encode for `NumcodecsAdapter`, to which zarr's own pipeline passes a chunk and nothing else."""
        spec = ArraySpec.of(values)
        plan = validate_codecs([self], spec, in_format_2=True).require(Scope.ENCODING | Scope.FORMAT_2)
        result = _encode_padded(plan.stages[0], values)
        return result.astype(spec.dtype, copy=False) if isinstance(result, np.ndarray) else bytes(result)

    def _decode_with_spec(self, data: Any, spec: ArraySpec) -> Any:
        """For `decode_unaided`, with a spec that the bytes or the fields have revealed."""
        if spec.nbytes > buffers.max_decoded_bytes():
            raise buffers.TooLarge
        if isinstance(self, zarr.abc.codec.ArrayArrayCodec):
            data = np.frombuffer(data, spec.dtype).reshape(spec.shape)
        decoded = self.decode_chunk(data, spec, limit=spec.nbytes)  # type: ignore[attr-defined]
        return decoded.astype(spec.dtype, copy=False)

    def _source(self, chunk_spec: ZarrSpec) -> CodecContext:
        spec, carried = compat.from_zarr_spec(chunk_spec), compat.get_attached_context(chunk_spec)
        if not isinstance(carried, CodecContext):
            source = CodecContext.start(spec)
        elif carried.spec.dtype == spec.dtype and carried.zarr_fill is chunk_spec.fill_value:
            source = carried.reshaped(spec.shape)
        else:  # a filter that isn't ours came between
            source = carried.after_filter(None, spec)
        if isinstance(self, zarr.abc.codec.BytesBytesCodec) and source.bytes_spec is None:
            source = source.after_serializer(None, raw=not spec.dtype.hasobject)
        return replace(source, is_size_known=False)  # the shape may be the array's, or a codec unseen

    def _plan(self, chunk_spec: ZarrSpec) -> CodecPlan:
        source = self._source(chunk_spec)
        plans: dict[CodecContext, CodecPlan] = vars(self).setdefault("_plans", {})
        if (plan := plans.get(source)) is None:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            codec = self.resolve(source.bytes_spec or source.spec).for_format(3)
            plan = plans[source] = validate_one_codec(codec, source)
        return plan

    def _stage(self, plan: CodecPlan, chunk_spec: ZarrSpec) -> Stage:
        stage = plan.stages[0]
        if (
            stage.output_context.bytes_spec is None
            and type(self).resolve_metadata is not ZarrCodec.resolve_metadata
        ):
            encoded = compat.from_zarr_spec(self.resolve_metadata(chunk_spec))  # a user's, in zarr's way
            return replace(stage, output_context=replace(stage.output_context, spec=encoded))
        return stage

    def _encode_sync(self, chunk_data: Buffer | NDBuffer, chunk_spec: ZarrSpec) -> Any:
        # The checks of creation again: older zarr ran them without knowing the true input.
        plan = self._plan(chunk_spec)
        scope = NEW_DATA if plan.input_context.after_third_party else NEW_DATA | Scope.FORMAT_3
        plan.require(Scope.ENCODING if self._validation else scope)
        stage = self._stage(plan, chunk_spec)
        result = _encode_padded(stage, _from_zarr(chunk_data, stage.input_context.spec))
        if stage.output_context.bytes_spec is not None:
            return chunk_spec.prototype.buffer.from_bytes(buffers.as_flat_bytes(result))
        buffer = chunk_spec.prototype.nd_buffer.from_numpy_array(
            buffers.conform_to_spec(result, stage.output_context.spec)
        )
        return compat.forbid_transpose(buffer) if stage.output_context.decodes_in_memory_order else buffer

    def _decode_sync(self, chunk_data: Buffer | NDBuffer, chunk_spec: ZarrSpec) -> Any:
        stage = self._stage(self._plan(chunk_spec), chunk_spec)
        source, spec = stage.input_context, stage.input_context.spec
        limit = None if spec.dtype.hasobject else spec.nbytes
        if limit is not None and source.bytes_spec is not None:  # unseen codecs before it may add to the size
            limit = max(4 * limit, source.max_encoded_bytes or 0) + (2 << 20)
        try:
            data = _from_zarr(chunk_data, stage.output_context.spec)
            result = wrap_with_guards(stage).decode_chunk(
                data, spec, limit=buffers.max_decoded_bytes() if limit is None else limit
            )
            if source.bytes_spec is not None:
                return chunk_spec.prototype.buffer.from_bytes(buffers.as_flat_bytes(result))
            return chunk_spec.prototype.nd_buffer.from_numpy_array(buffers.conform_to_spec(result, spec))
        except Exception as error:
            buffers.raise_decoding_error(error, self._display_name, limit)

    async def _encode_single(self, chunk_data: Any, chunk_spec: ZarrSpec) -> Any:
        return await asyncio.to_thread(self._encode_sync, chunk_data, chunk_spec)

    async def _decode_single(self, chunk_data: Any, chunk_spec: ZarrSpec) -> Any:
        return await asyncio.to_thread(self._decode_sync, chunk_data, chunk_spec)


def _encode_padded(stage: Stage, data: Any) -> Any:
    """Encode a chunk that zarr may have padded with the fill value."""
    try:
        return wrap_with_guards(stage).encode_chunk(data, stage.input_context.spec)
    except DataLossError:
        if (result := stage.codec.encode_with_padding(data, stage.input_context.spec)) is None:
            raise
        return result


def _declares_dtype(codec: Codec, spec: ArraySpec) -> bool:
    dtype = codec._traits.input_dtype
    return dtype is not None and to_little_endian(dtype) == spec.dtype


def _from_zarr(chunk: Buffer | NDBuffer, spec: ArraySpec) -> Any:
    if isinstance(chunk, Buffer):
        return compat.from_buffer(chunk).toreadonly()
    # zarr's own BitRound hands on the floats' bits.
    array = buffers.from_integer_bits(np.asarray(chunk.as_numpy_array()), spec.dtype)
    return buffers.read_only(buffers.conform_to_spec(array, spec))
