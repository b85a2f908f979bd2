"""The three roles of a codec. Each derives zarr's methods from one blocking pair."""

import asyncio
import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, Self

import numpy as np
import zarr.abc.codec

from codecjar import _zarr_compat as compat
from codecjar._zarr_compat import Buffer, NDBuffer, ZarrSpec
from codecjar.codecs import chunks
from codecjar.codecs.base import Codec
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec, Bytes, derive, little_endian

_existing = ContextVar("existing", default=False)


@contextmanager
def existing_array() -> Iterator[None]:
    """Let zarr rebuild the metadata of an array that exists, without the refusals meant for new ones."""
    token = _existing.set(True)
    try:
        yield
    finally:
        _existing.reset(token)


def is_existing_array() -> bool:
    return _existing.get()


class ZarrCodec(Codec):
    """What the roles share when zarr's own pipeline runs them."""

    is_fixed_size = False

    def evolve_from_array_spec(self, array_spec: ZarrSpec) -> Self:
        spec = self._input_spec(array_spec)
        codec = self.resolve(spec)._for_format_3()
        if not _existing.get():
            codec.to_dict()
            codec._check_storable()
            codec._check_format_3(spec, sets_byte_order=False)
            if compat.evolve_sees_filters() or codec._is_known_to_get(spec):
                codec.check_spec(spec)
                codec._check_fill(spec)
        return codec

    def _input_spec(self, chunk_spec: ZarrSpec) -> ArraySpec:
        return compat.from_zarr_spec(chunk_spec)

    def _is_known_to_get(self, spec: ArraySpec) -> bool:
        """Say whether `spec` must be this codec's input, even if unseen filters come before it."""
        return False

    def _ready_to_encode(self, chunk_spec: ZarrSpec) -> Self:
        """Repeat the checks of creation, which older zarr ran without knowing the true input."""
        spec = self._input_spec(chunk_spec)
        codec = self.resolve(spec)
        codec.check_spec(spec)
        codec._check_fill(spec)
        return codec

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ZarrSpec) -> int:
        raise NotImplementedError(f"the size of {self._title}'s output depends on the values")

    def _encode_sync(self, chunk_data: Any, chunk_spec: ZarrSpec) -> Any:
        raise NotImplementedError

    def _decode(self, chunk_data: Any, chunk_spec: ZarrSpec, spec: ArraySpec, limit: int) -> Any:
        raise NotImplementedError

    def _decode_sync(self, chunk_data: Any, chunk_spec: ZarrSpec) -> Any:
        spec = compat.from_zarr_spec(chunk_spec)
        limit = None if spec.dtype.hasobject else self._limit_under_zarr(spec, chunk_spec)
        codec = self.resolve(self._input_spec(chunk_spec))
        try:
            bound = chunks.configured_limit() if limit is None else limit
            return codec._decode(chunk_data, chunk_spec, spec, bound)
        except Exception as error:
            chunks.raise_decoding_error(error, self._title, limit)

    def _limit_under_zarr(self, spec: ArraySpec, chunk_spec: ZarrSpec) -> int:
        return spec.nbytes

    async def _encode_single(self, chunk_data: Any, chunk_spec: ZarrSpec) -> Any:
        return await asyncio.to_thread(self._encode_sync, chunk_data, chunk_spec)

    async def _decode_single(self, chunk_data: Any, chunk_spec: ZarrSpec) -> Any:
        return await asyncio.to_thread(self._decode_sync, chunk_data, chunk_spec)


class ArrayArrayCodec(ZarrCodec, zarr.abc.codec.ArrayArrayCodec):
    """A filter: turns an array into another array."""

    _decodes_as_is = False

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        """Return the filtered array. `data` has `spec`'s shape, in any layout, and must not be modified."""
        raise NotImplementedError(f"{self._title} must define encode_chunk")

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        """Return the array of `spec` that `data` was made from. Filling and returning `out` is optional."""
        raise NotImplementedError(f"{self._title} must define decode_chunk")

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        """Describe what `encode_chunk` returns. Override this if the dtype or the shape changes."""
        return spec

    def resolve_metadata(self, chunk_spec: ZarrSpec) -> ZarrSpec:
        spec = compat.from_zarr_spec(chunk_spec)
        return compat.annotate_spec(chunk_spec, self.resolve(spec)._for_format_3().encoded_spec(spec))

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ZarrSpec) -> int:
        return compat.from_zarr_spec(self.resolve_metadata(chunk_spec)).nbytes

    def _encode_sync(self, chunk_data: NDBuffer, chunk_spec: ZarrSpec) -> NDBuffer:
        spec = compat.from_zarr_spec(chunk_spec)
        result = self._ready_to_encode(chunk_spec).encode_chunk(_from_zarr(chunk_data, spec), spec)
        result = checked_output(self, result, compat.from_zarr_spec(self.resolve_metadata(chunk_spec)))
        return chunk_spec.prototype.nd_buffer.from_numpy_array(result)

    def _decode(self, chunk_data: NDBuffer, chunk_spec: ZarrSpec, spec: ArraySpec, limit: int) -> NDBuffer:
        data = _from_zarr(chunk_data, compat.from_zarr_spec(self.resolve_metadata(chunk_spec)))
        result = chunks.conform(self.decode_chunk(data, spec, limit=limit), spec)
        return chunk_spec.prototype.nd_buffer.from_numpy_array(result)


class ArrayBytesCodec(ZarrCodec, zarr.abc.codec.ArrayBytesCodec):
    """A serializer: turns an array into bytes."""

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Bytes:
        """Return the bytes. `data` has `spec`'s shape, in any layout, and must not be modified."""
        raise NotImplementedError(f"{self._title} must define encode_chunk")

    def decode_chunk(self, data: Bytes, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        """Return the array of `spec` that `data` was made from. Filling and returning `out` is optional."""
        raise NotImplementedError(f"{self._title} must define decode_chunk")

    def _size_bound(self, spec: ArraySpec) -> int | None:
        """Return a size that no chunk of `spec` exceeds once encoded, if there is one."""
        return None

    def resolve_metadata(self, chunk_spec: ZarrSpec) -> ZarrSpec:
        spec = compat.from_zarr_spec(chunk_spec)
        return compat.annotate_spec(chunk_spec, spec, chunks.UNSIZED, self._size_bound(spec) or 0)

    def _encode_sync(self, chunk_data: NDBuffer, chunk_spec: ZarrSpec) -> Buffer:
        spec = compat.from_zarr_spec(chunk_spec)
        result = self._ready_to_encode(chunk_spec).encode_chunk(_from_zarr(chunk_data, spec), spec)
        return _to_zarr(result, chunk_spec)

    def _decode(self, chunk_data: Buffer, chunk_spec: ZarrSpec, spec: ArraySpec, limit: int) -> NDBuffer:
        result = self.decode_chunk(compat.from_buffer(chunk_data).toreadonly(), spec, limit=limit)
        return chunk_spec.prototype.nd_buffer.from_numpy_array(chunks.conform(result, spec))


class BytesBytesCodec(ZarrCodec, zarr.abc.codec.BytesBytesCodec):
    """A compressor, a checksum or another transform of bytes."""

    _overhead: ClassVar[int | None] = None
    """How many bytes encoding adds, where that is fixed."""

    def encode_chunk(self, data: Bytes, spec: ArraySpec) -> Bytes:
        """Return the encoded bytes. `spec` describes the array that `data` came from."""
        raise NotImplementedError(f"{self._title} must define encode_chunk")

    def decode_chunk(self, data: Bytes, spec: ArraySpec, *, limit: int, out: Bytes | None = None) -> Bytes:
        """Return the original bytes, at most `limit` of them. Filling and returning `out` is optional."""
        raise NotImplementedError(f"{self._title} must define decode_chunk")

    def _check_size(self, nbytes: int) -> None:
        """Refuse input of this length."""

    def _encode_many(self, pieces: list[Bytes]) -> list[Bytes] | None:
        """Encode small chunks in one native call, if there is one: threads then wait less for the GIL."""
        return None

    def _decode_many(self, pieces: list[Bytes], size: int) -> Array | None:
        """Likewise decode small chunks of `size` bytes each, into one array of bytes."""
        return None

    def _encoded_stream(self, stream: ArraySpec) -> ArraySpec:
        """Describe the output, which the next codec sees as single bytes."""
        if self._overhead is None or stream.dtype.hasobject:
            return chunks.UNSIZED
        return ArraySpec(stream.nbytes + self._overhead, chunks.BYTE)

    def _input_spec(self, chunk_spec: ZarrSpec) -> ArraySpec:
        return compat.stream_spec(chunk_spec) or compat.from_zarr_spec(chunk_spec)

    def resolve_metadata(self, chunk_spec: ZarrSpec) -> ZarrSpec:
        stream = self._encoded_stream(self._input_spec(chunk_spec))
        return compat.annotate_spec(chunk_spec, compat.from_zarr_spec(chunk_spec), stream)

    def evolve_from_array_spec(self, array_spec: ZarrSpec) -> Self:
        # Only `validate` learns the chunk's shape, and zarr also calls it with the unfiltered dtype.
        # Note what reaches this codec, so that it can tell the calls apart.
        codec = copy.copy(super().evolve_from_array_spec(array_spec))
        vars(codec)["_reached_by"] = compat.from_zarr_spec(array_spec), compat.stream_spec(array_spec)
        return codec

    def validate(self, *, shape: tuple[int, ...], dtype: Any, chunk_grid: Any) -> None:
        chunk_shape = compat.regular_chunk_shape(chunk_grid)
        native = little_endian(dtype.to_native_dtype())
        if chunk_shape is None or native.hasobject or _existing.get():
            return
        values, stream = vars(self).get("_reached_by") or (ArraySpec(shape, native), None)
        if (values.shape, values.dtype) != (shape, native) or len(shape) != len(chunk_shape):
            return
        if stream is None or not stream.dtype.hasobject:
            added = 0 if stream is None else stream.nbytes - values.nbytes
            self._check_size(ArraySpec(chunk_shape, native).nbytes + added)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ZarrSpec) -> int:
        if self._overhead is None:
            return super().compute_encoded_size(input_byte_length, chunk_spec)
        return input_byte_length + self._overhead

    def _limit_under_zarr(self, spec: ArraySpec, chunk_spec: ZarrSpec) -> int:
        # zarr doesn't say which codecs come before this one, and some of them add to the size.
        return max(4 * spec.nbytes, compat.stream_bound(chunk_spec)) + (2 << 20)

    def _encode_sync(self, chunk_data: Buffer, chunk_spec: ZarrSpec) -> Buffer:
        data, spec = compat.from_buffer(chunk_data).toreadonly(), compat.from_zarr_spec(chunk_spec)
        return _to_zarr(self._ready_to_encode(chunk_spec).encode_chunk(data, spec), chunk_spec)

    def _decode(self, chunk_data: Buffer, chunk_spec: ZarrSpec, spec: ArraySpec, limit: int) -> Buffer:
        data = compat.from_buffer(chunk_data).toreadonly()
        return _to_zarr(self.decode_chunk(data, spec, limit=limit), chunk_spec)


def checked_output(codec: Codec, result: Any, spec: ArraySpec) -> Array:
    """Refuse a filter's output if it isn't what the filter said, since it could not be read back."""
    try:
        return chunks.conform(result, spec)
    except ValueError as error:
        message = f"{codec._title}.encode_chunk returned the wrong array: {error}. Override encoded_spec"
        raise ConfigError(message, codec=codec._title) from error


def _from_zarr(chunk: NDBuffer, spec: ArraySpec) -> Array:
    array: Array = np.asarray(chunk.as_numpy_array())
    if array.dtype.kind == "i" and spec.dtype.kind == "f":  # zarr's BitRound hands on the floats' bits
        spec = derive(spec, spec.shape, spec.dtype, None, rounded=True)
    return chunks.read_only(chunks.conform(array, spec))


def _to_zarr(data: Any, chunk_spec: ZarrSpec) -> Buffer:
    return chunk_spec.prototype.buffer.from_bytes(chunks.flat_bytes(data))
