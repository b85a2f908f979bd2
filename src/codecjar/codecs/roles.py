"""The three roles of a codec. Each asks for one blocking pair of methods."""

import zarr.abc.codec

from codecjar.core.buffers import EncodedChunks
from codecjar.spec import Array, ArraySpec, BytesLike
from codecjar.zarr_bridge.zarr_codec import ZarrCodec


class ArrayArrayCodec(ZarrCodec, zarr.abc.codec.ArrayArrayCodec):
    """A filter: turns an array into another array."""

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        """Return the filtered array. `data` has `spec`'s shape, in any layout, and must not be modified."""
        raise NotImplementedError(f"{self._display_name} must define encode_chunk")

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        """Return the array of `spec` that `data` was made from. Filling and returning `out` is optional."""
        raise NotImplementedError(f"{self._display_name} must define decode_chunk")

    def working_memory(self, spec: ArraySpec, *, encoding: bool) -> int:
        """NumPy's arithmetic makes a temporary array or two, often of float64."""
        return 2 * spec.nbytes

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        """Describe what `encode_chunk` returns. Override this if the dtype or the shape changes."""
        return spec


class ArrayBytesCodec(ZarrCodec, zarr.abc.codec.ArrayBytesCodec):
    """A serializer: turns an array into bytes."""

    def encode_chunk(self, data: Array, spec: ArraySpec) -> BytesLike:
        """Return the bytes. `data` has `spec`'s shape, in any layout, and must not be modified."""
        raise NotImplementedError(f"{self._display_name} must define encode_chunk")

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: Array | None = None
    ) -> Array:
        """Return the array of `spec` that `data` was made from. Filling and returning `out` is optional."""
        raise NotImplementedError(f"{self._display_name} must define decode_chunk")

    def largest_encoded_size(self, spec: ArraySpec) -> int | None:
        """Return a size that no chunk of `spec` exceeds once encoded, if there is one."""
        return None


class BytesBytesCodec(ZarrCodec, zarr.abc.codec.BytesBytesCodec):
    """A compressor, a checksum or another transform of bytes."""

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        """Return the encoded bytes. `spec` describes the array that `data` came from."""
        raise NotImplementedError(f"{self._display_name} must define encode_chunk")

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        """Return the original bytes, at most `limit` of them. Filling and returning `out` is optional."""
        raise NotImplementedError(f"{self._display_name} must define decode_chunk")

    def check_size(self, nbytes: int) -> None:
        """Raise `ConfigError` if this codec cannot encode input of this length."""

    def _encode_many(self, pieces: EncodedChunks) -> EncodedChunks | None:
        """Encode small chunks in one native call, if there is one: threads then wait less for the GIL."""
        return None

    def _decode_many(self, pieces: EncodedChunks, size: int | None) -> EncodedChunks | None:
        """Likewise decode small chunks, to `size` bytes each if that is known. Damage may raise."""
        return None
