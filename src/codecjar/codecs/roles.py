"""The base classes for the three roles of a codec: filter, serializer, and bytes-to-bytes codec.

A subclass implements two synchronous methods, `encode_chunk` and `decode_chunk`. The base classes derive
zarr's asynchronous interface from these.
"""

import zarr.abc.codec

from codecjar.core.buffers import EncodedChunks
from codecjar.core.encoded_chunk import ByteRanges, EncodedChunk
from codecjar.spec import Array, ArraySpec, BytesLike
from codecjar.zarr_bridge.zarr_codec import ZarrCodec


class ArrayArrayCodec(ZarrCodec, zarr.abc.codec.ArrayArrayCodec):
    """The base class of filters, which turn an array into another array.

    Declare the parameters as annotated fields, and implement `encode_chunk` and `decode_chunk`. If the filter
    changes the dtype or the shape, override `encoded_spec`. If it is lossy, override `error_bound`.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> class Invert(cj.ArrayArrayCodec):
        ...     def encode_chunk(self, data, spec):
        ...         return ~data
        ...
        ...     def decode_chunk(self, data, spec, *, limit, out=None):
        ...         return ~data
        >>> list(cj.Pipeline([Invert()]).encode(np.array([0, 1], "uint8")))
        [255, 254]
    """

    def encode_chunk(self, data: Array, spec: ArraySpec) -> Array:
        """Filter one chunk.

        Args:
            data: The chunk, in any memory layout. It must not be modified.
            spec: The shape, dtype and fill value of `data`.

        Returns:
            The filtered array, as `encoded_spec` describes it.

        Raises:
            DataLossError: A value would not be decoded within the codec's error bound.
        """
        raise NotImplementedError(f"{self._display_name} must define encode_chunk")

    def decode_chunk(self, data: Array, spec: ArraySpec, *, limit: int, out: Array | None = None) -> Array:
        """Undo `encode_chunk`.

        Args:
            data: The filtered array.
            spec: The shape, dtype and fill value of the original chunk.
            limit: The maximum size of the result in bytes.
            out: An array that the codec may fill and return, to save a copy. The codec may also ignore it.

        Returns:
            The chunk, as `spec` describes it.

        Raises:
            ValueError: The data is damaged. codecjar reports this to the user as `CorruptDataError`.
        """
        raise NotImplementedError(f"{self._display_name} must define decode_chunk")

    def working_memory(self, spec: ArraySpec, *, encoding: bool) -> int:
        """Estimate the temporary memory in bytes. NumPy's arithmetic usually makes an array or two."""
        return 2 * spec.nbytes

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        """Describe the result of `encode_chunk`. Override this if the filter changes the dtype or the shape.

        Args:
            spec: The shape, dtype and fill value of the filter's input.

        Returns:
            The spec that the next codec receives.
        """
        return spec


class ArrayBytesCodec(ZarrCodec, zarr.abc.codec.ArrayBytesCodec):
    """The base class of serializers, which turn an array into bytes.

    Declare the parameters as annotated fields, and implement `encode_chunk` and `decode_chunk`. If the
    serializer is lossy, override `error_bound`.
    """

    def encode_chunk(self, data: Array, spec: ArraySpec) -> BytesLike:
        """Serialize one chunk.

        Args:
            data: The chunk, in any memory layout. It must not be modified.
            spec: The shape, dtype and fill value of `data`.

        Returns:
            The encoded bytes.

        Raises:
            DataLossError: A value would not be decoded within the codec's error bound.
        """
        raise NotImplementedError(f"{self._display_name} must define encode_chunk")

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: Array | None = None
    ) -> Array:
        """Undo `encode_chunk`.

        Args:
            data: The encoded bytes.
            spec: The shape, dtype and fill value of the original chunk.
            limit: The maximum size of the result in bytes.
            out: An array that the codec may fill and return, to save a copy. The codec may also ignore it.

        Returns:
            The chunk, as `spec` describes it.

        Raises:
            ValueError: The data is damaged. codecjar reports this to the user as `CorruptDataError`.
        """
        raise NotImplementedError(f"{self._display_name} must define decode_chunk")

    def largest_encoded_size(self, spec: ArraySpec) -> int | None:
        """Return an upper bound on the size of an encoded chunk.

        The bound limits how much data a compressor after this serializer may decompress.

        Args:
            spec: The shape and dtype of the chunk.

        Returns:
            The bound in bytes, or `None` if there is no bound.
        """
        return None


class BytesBytesCodec(ZarrCodec, zarr.abc.codec.BytesBytesCodec):
    """The base class of compressors, checksums and other codecs that turn bytes into bytes.

    Declare the parameters as annotated fields, and implement `encode_chunk` and `decode_chunk`.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> class Xor(cj.BytesBytesCodec):
        ...     key: int = 1
        ...
        ...     def encode_chunk(self, data, spec):
        ...         return bytes(byte ^ self.key for byte in data)
        ...
        ...     def decode_chunk(self, data, spec, *, limit, out=None):
        ...         return self.encode_chunk(data, spec)
        >>> list(cj.Pipeline([Xor(key=8)]).encode(np.array([0, 1], "uint8")))
        [8, 9]
    """

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        """Encode the bytes of one chunk.

        Args:
            data: The bytes. They must not be modified.
            spec: The shape and dtype of the array that the bytes came from.

        Returns:
            The encoded bytes.
        """
        raise NotImplementedError(f"{self._display_name} must define encode_chunk")

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        """Undo `encode_chunk`.

        Args:
            data: The encoded bytes.
            spec: The shape and dtype of the array that the original bytes came from.
            limit: The maximum size of the result in bytes. A decompressor should raise once it exceeds
                this, so that a damaged chunk cannot exhaust the memory.
            out: A buffer that the codec may fill and return, to save a copy. The codec may also ignore it.

        Returns:
            The original bytes.

        Raises:
            ValueError: The data is damaged. codecjar reports this to the user as `CorruptDataError`.
        """
        raise NotImplementedError(f"{self._display_name} must define decode_chunk")

    def decode_ranges(self, chunk: EncodedChunk, ranges: ByteRanges, out: memoryview) -> bool:
        """Decode only some bytes of a large chunk. Override this if that can be quicker than `decode_chunk`.

        It is called only if this codec directly follows plain bytes, and only checksums follow it.

        Args:
            chunk: The encoded bytes, of which the codec should read only what it needs.
            ranges: The start and the stop of each range of original bytes that is needed, in ascending order.
            out: A buffer with the size of all the original bytes, in which to fill in at least these ranges.

        Returns:
            Whether the ranges were decoded. If not, as by default, `decode_chunk` decodes the whole chunk.

        Raises:
            ValueError: The data is damaged. codecjar reports this to the user as `CorruptDataError`.
        """
        return False

    def check_size(self, nbytes: int) -> None:
        """Check that this codec can encode input of a given length. By default every length is accepted.

        Args:
            nbytes: The length of the input in bytes.

        Raises:
            ConfigError: The codec cannot encode input of this length.
        """

    def _encode_many(self, chunks: EncodedChunks) -> EncodedChunks | None:
        """Encode many small chunks with few native calls, so that threads wait less for the GIL.

        Returns:
            The encoded chunks, or `None` to make the caller encode them one by one.
        """
        return None

    def _decode_many(self, chunks: EncodedChunks, size: int | None) -> EncodedChunks | None:
        """Decode many small chunks with few native calls. A damaged chunk may raise any exception.

        Args:
            chunks: The encoded chunks.
            size: The decoded size of every chunk in bytes, or `None` if that is unknown.

        Returns:
            The decoded chunks, or `None` to make the caller decode them one by one.
        """
        return None
