"""`Blosc`: shuffles and compresses a chunk in blocks. `_blosc_blocks` describes its format."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numcodecs import blosc

from codecjar._libraries import import_hdf5plugin
from codecjar._types import JSONObject
from codecjar.codecs.compressors import _blosc_blocks
from codecjar.codecs.compressors._blosc_blocks import HEADER, UNCOMPRESSED_FLAG, Header, call_blosc
from codecjar.codecs.compressors._sized_block import SizedBlockCodec, output_buffer
from codecjar.codecs.roles import ArrayBytesCodec
from codecjar.core import params
from codecjar.core.buffers import (
    BYTE,
    VARIABLE_LENGTH_BYTES,
    EncodedChunks,
    TooLarge,
    as_chunk_list,
    join_chunks,
)
from codecjar.core.encoded_chunk import ByteRanges, EncodedChunk
from codecjar.core.traits import ANY_ZARR, Goal
from codecjar.errors import MissingDependencyError
from codecjar.spec import ArraySpec, BytesLike

_SINGLE_BLOCK_PREFIX = np.dtype(
    [
        ("format", "<u4"),
        ("size", "<u4"),
        ("block_size", "<u4"),
        ("stored_size", "<u4"),
        ("block_offset", "<u4"),
    ]
)
"""The header and the table of a frame with one block. `format` is the header's first four bytes."""
_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")  # format 3's names for the modes 0, 1 and 2


class Blosc(
    SizedBlockCodec,
    codec_name="blosc",
    format_2_id="blosc",
    readers=ANY_ZARR,
    encoding_only=("cname", "clevel", "shuffle", "blocksize", "typesize"),
    hdf5_argument="compression",
):
    """Lossless compression with a built-in byte or bit shuffle, which suits numbers.

    The defaults are very fast, and `cname="zstd"` compresses more. The format has no checksum, so add
    `CRC32C` to detect all damage.

    It is stored as `blosc`, which every zarr library reads.

    Attributes:
        cname: The compressor: `"lz4"`, `"lz4hc"`, `"blosclz"`, `"zlib"` or `"zstd"`. `"snappy"` works only if
            numcodecs was built with it.
        clevel: From 0 (no compression) to 9.
        shuffle: 0 or `"noshuffle"`, 1 or `"shuffle"`, 2 or `"bitshuffle"`. -1 chooses a bit shuffle for
            elements of one byte, and a byte shuffle for wider elements.
        blocksize: The size of Blosc's inner blocks in bytes. With 0, Blosc chooses.
        typesize: The item size to shuffle by, from 1 to 255. By default it is inferred from the data.

    Raises:
        ConfigError: An argument is invalid, or a chunk is larger than about 2 GiB.
        MissingDependencyError: numcodecs was built without the compressor `cname`.
        CorruptDataError: On reading, a chunk cannot be decompressed.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> codec = cj.Blosc("zstd", clevel=3, shuffle="bitshuffle")
        >>> array = cj.create_array({}, data=np.arange(1000, dtype="int32"), compressors=[codec])
        >>> array.compressors[0].typesize
        4
    """

    cname: str = "lz4"
    clevel: int = 5
    shuffle: int | str = 1
    blocksize: int = 0
    typesize: int | None = None

    AUTOSHUFFLE: ClassVar[int] = -1
    NOSHUFFLE: ClassVar[int] = 0
    SHUFFLE: ClassVar[int] = 1
    BITSHUFFLE: ClassVar[int] = 2

    _max_input_bytes = 2**31 - 1 - HEADER.size

    def __post_init__(self) -> None:
        params.check_choice(self, "cname", ("lz4", "lz4hc", "blosclz", "zlib", "zstd", "snappy"))
        params.check_integer(self, "clevel", 0, 9)
        params.check_choice(self, "shuffle", (-1, 0, 1, 2, *_SHUFFLES))
        params.check_integer(self, "blocksize", 0, 2**31 - 1)
        params.check_integer(self, "typesize", 1, 255, optional=True)
        if isinstance(self.shuffle, str):
            params.set_fields(self, shuffle=_SHUFFLES.index(self.shuffle))
        if self.shuffle == self.AUTOSHUFFLE and self.typesize is not None:
            params.set_fields(self, shuffle=self.BITSHUFFLE if self.typesize == 1 else self.SHUFFLE)

    @classmethod
    def normalise_stored_config(cls, config: JSONObject) -> None:
        params.clamp_stored(config, "clevel", 0, 9, below=5)
        params.clamp_stored(config, "blocksize", 0, 2**31 - 1)
        params.translate_stored(config, "shuffle", {"none": 0, "byte": 1, "bit": 2})  # as GDAL stores it
        params.parse_numbers(config, "typesize")
        if isinstance(typesize := config.get("typesize"), int) and not 1 <= typesize <= 255:
            config["typesize"] = 1

    def stored_config(self, zarr_format: int) -> JSONObject:
        config = super().stored_config(zarr_format)
        if zarr_format == 3 and self.shuffle != self.AUTOSHUFFLE:
            config["shuffle"] = _SHUFFLES[int(self.shuffle)]
        return config

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        # Blosc shuffles by itself, so it is tried on an array's own bytes, which may have been rounded.
        if all(isinstance(codec, ArrayBytesCodec) for codec in goal.before):
            yield cls("lz4")
            if not goal.spec.dtype.hasobject:
                yield cls("zstd", shuffle="bitshuffle")
                if goal.spec.dtype.itemsize > 1:
                    yield cls("zstd")

    def resolve(self, spec: ArraySpec) -> Self:
        if self.typesize is not None:
            return self
        fits = not spec.dtype.hasobject and 1 <= spec.dtype.itemsize <= 255
        return replace(self, typesize=spec.dtype.itemsize if fits else 1)

    def working_memory(self, spec: ArraySpec, *, encoding: bool) -> int:
        is_high_zstd_level = encoding and self.cname == "zstd" and self.clevel >= 7
        return 18 * min(spec.nbytes, max(self.blocksize, 1 << 20)) if is_high_zstd_level else 0

    def check_spec(self, spec: ArraySpec) -> None:
        if self.cname not in blosc.list_compressors():
            message = f"Blosc: this numcodecs was built without {self.cname}. Use another build or cname"
            raise MissingDependencyError(message, codec=self._display_name)

    def hdf5_options(self, spec: ArraySpec) -> dict[str, object]:
        if spec.dtype.hasobject:  # HDF5's Blosc filter crashes the process on variable-length data
            return {}
        options = {"cname": self.cname, "clevel": self.clevel, "shuffle": self.resolve(spec).shuffle}
        return dict(import_hdf5plugin("blosc").Blosc(**options))

    @classmethod
    def from_netcdf(cls, name: str, level: int, encoding: Mapping[str, Any]) -> Self | None:
        if not name.startswith("blosc_"):
            return None
        # xarray reports the shuffle of a file that it has read under `blosc`, but takes it as
        # `blosc_shuffle` for writing.
        reported = encoding.get("blosc")
        shuffle = reported["shuffle"] if isinstance(reported, dict) else encoding.get("blosc_shuffle", 1)
        return cls("blosclz" if name == "blosc_lz" else name.removeprefix("blosc_"), level, shuffle)

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        self.check_size(len(data))
        codec = self.resolve(spec)
        settings = self.cname.encode(), self.clevel, codec.shuffle, self.blocksize, codec.typesize
        result: BytesLike = call_blosc(blosc.compress, data, *settings)
        return result

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        header = Header.parse(data)
        if header.stored_size > len(data):
            raise ValueError(f"its header claims {header.stored_size} bytes, and it has {len(data)}")
        size = header.size
        if size > limit:
            raise TooLarge
        if size == 0:
            return b""
        if header.needs_snappy:
            replace(self, cname="snappy").check_spec(spec)  # The header, not `cname`, names the compressor.
        target = output_buffer(size, out)
        call_blosc(blosc.decompress, data, target)
        return out if out is not None and len(out) == size else target.data

    def decode_ranges(self, chunk: EncodedChunk, ranges: ByteRanges, out: memoryview) -> bool:
        return _blosc_blocks.decode_ranges(chunk, ranges, out)

    def _encode_many(self, chunks: EncodedChunks) -> EncodedChunks | None:
        if not isinstance(chunks, np.ndarray) or self.typesize is None:
            return None
        settings = self.cname.encode(), self.clevel, self.shuffle, self.blocksize, self.typesize
        self.check_size(chunks.shape[1])
        return call_blosc(lambda: [blosc.compress(chunk, *settings) for chunk in as_chunk_list(chunks)])

    def _decode_many(self, chunks: EncodedChunks, size: int | None) -> EncodedChunks | None:
        """Merge the chunks into one frame with a block for each, so that one native call decodes them.

        Only compressed chunks of a single block, all with the same format, can be merged. The others are
        decoded one by one.
        """
        chunk_list = as_chunk_list(chunks)
        lengths = np.fromiter(map(len, chunk_list), np.int64, len(chunk_list))
        prefix_size = _SINGLE_BLOCK_PREFIX.itemsize
        if size is None or lengths.min() < prefix_size:
            return None
        headers = np.frombuffer(b"".join([chunk[:prefix_size] for chunk in chunk_list]), _SINGLE_BLOCK_PREFIX)
        can_merge = (headers["size"] == size) & (headers["block_size"] == size)
        can_merge &= (headers["stored_size"] == lengths) & (headers["block_offset"] == prefix_size)
        can_merge &= ((headers["format"] >> 16) & UNCOMPRESSED_FLAG) == 0  # the flags are the third byte
        if not can_merge.any():
            return None
        common_format = int(headers["format"][can_merge.argmax()])
        can_merge &= headers["format"] == common_format
        lengths = lengths[can_merge]
        merged = (
            chunk_list if can_merge.all() else [chunk_list[i] for i in np.flatnonzero(can_merge).tolist()]
        )

        # The chunks are copied whole. The new table of offsets skips each chunk's own header.
        table_end = HEADER.size + 4 * len(merged)
        block_offsets = table_end + lengths.cumsum() - lengths + prefix_size
        header = struct.pack("<4I", common_format, size * len(merged), size, table_end + int(lengths.sum()))
        blocks = np.empty((len(merged), size), BYTE)
        call_blosc(
            blosc.decompress, join_chunks(merged, header + block_offsets.astype("<u4").tobytes()), blocks
        )
        if len(merged) == len(chunk_list):
            return blocks

        out = np.empty((len(chunk_list), size), BYTE)
        out[can_merge] = blocks
        for i in np.flatnonzero(~can_merge).tolist():  # for example, the chunks that did not compress
            decoded = self.decode_chunk(chunk_list[i], VARIABLE_LENGTH_BYTES, limit=size)
            out[i] = np.frombuffer(decoded, BYTE).reshape(size)
        return out
