"""`Blosc`: shuffles and compresses a chunk in blocks."""

import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from numcodecs import blosc

from codecjar._libraries import import_hdf5plugin
from codecjar.codecs.compressors._sized_block import SizedBlockCodec, output_buffer
from codecjar.core import params
from codecjar.core.buffers import (
    BYTE,
    VARIABLE_LENGTH_BYTES,
    EncodedChunks,
    TooLarge,
    as_chunk_list,
    join_chunks,
)
from codecjar.core.traits import ANY_ZARR, Goal
from codecjar.errors import MissingDependencyError
from codecjar.spec import ArraySpec, BytesLike

T = TypeVar("T")

_BLOSC_HEADER = struct.Struct("<BBBBIII")
_ONE_BLOCK = np.dtype(
    [("format", "<u4"), ("size", "<u4"), ("block", "<u4"), ("stored", "<u4"), ("at", "<u4")]
)
_BLOSC_UNCOMPRESSED = 0x02
_BLOSC_SNAPPY = 2
_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")


class Blosc(
    SizedBlockCodec,
    codec_name="blosc",
    format_2_id="blosc",
    readers=ANY_ZARR,
    encoding_only=("cname", "clevel", "shuffle", "blocksize", "typesize"),
    hdf5_argument="compression",
):
    """Blosc: a shuffle and a compressor in one. Stored as `blosc`, which every zarr library reads.

    Attributes:
        cname: `"lz4"`, `"lz4hc"`, `"blosclz"`, `"zlib"` or `"zstd"`; `"snappy"` if numcodecs has it.
        clevel: From 0 (no compression) to 9.
        shuffle: 0 or `"noshuffle"`, 1 or `"shuffle"`, 2 or `"bitshuffle"`. -1 shuffles the bits of single
            bytes, and the bytes of anything wider.
        blocksize: The size of Blosc's inner blocks in bytes. 0 lets it choose.
        typesize: The item size to shuffle by, up to 255. Inferred by default.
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

    _max_input_bytes = 2**31 - 1 - _BLOSC_HEADER.size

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
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        params.clamp_stored(config, "clevel", 0, 9, below=5)
        params.clamp_stored(config, "blocksize", 0, 2**31 - 1)
        params.translate_stored(config, "shuffle", {"none": 0, "byte": 1, "bit": 2})  # GDAL's words
        params.parse_numbers(config, "typesize")
        if isinstance(typesize := config.get("typesize"), int) and not 1 <= typesize <= 255:
            config["typesize"] = 1

    def stored_config(self, zarr_format: int) -> dict[str, Any]:
        config = super().stored_config(zarr_format)
        if zarr_format == 3 and self.shuffle != self.AUTOSHUFFLE:
            config["shuffle"] = _SHUFFLES[int(self.shuffle)]
        return config

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if not goal.before:
            yield cls("lz4")
            if not goal.spec.dtype.hasobject:
                yield cls("zstd", shuffle="bitshuffle")
                yield from [cls("zstd")] if goal.spec.dtype.itemsize > 1 else []

    def resolve(self, spec: ArraySpec) -> Self:
        if self.typesize is not None:
            return self
        fits = not spec.dtype.hasobject and 1 <= spec.dtype.itemsize <= 255
        return replace(self, typesize=spec.dtype.itemsize if fits else 1)

    def working_memory(self, spec: ArraySpec, *, encoding: bool) -> int:
        is_thorough = encoding and self.cname == "zstd" and self.clevel >= 7
        return 18 * min(spec.nbytes, max(self.blocksize, 1 << 20)) if is_thorough else 0

    def check_spec(self, spec: ArraySpec) -> None:
        if self.cname not in blosc.list_compressors():
            message = f"Blosc: this numcodecs was built without {self.cname}. Use another build or cname"
            raise MissingDependencyError(message, codec=self._display_name)

    def hdf5_options(self, spec: ArraySpec) -> dict[str, Any]:
        if spec.dtype.hasobject:  # the filter would kill the process
            return {}
        options = {"cname": self.cname, "clevel": self.clevel, "shuffle": self.resolve(spec).shuffle}
        return dict(import_hdf5plugin("blosc").Blosc(**options))

    @classmethod
    def from_netcdf(cls, name: str, level: int, encoding: Mapping[str, Any]) -> Self | None:
        if not name.startswith("blosc_"):
            return None
        read = encoding.get("blosc")  # as xarray reports it. It writes `blosc_shuffle`
        shuffle = read["shuffle"] if isinstance(read, dict) else encoding.get("blosc_shuffle", 1)
        return cls("blosclz" if name == "blosc_lz" else name.removeprefix("blosc_"), level, shuffle)

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        self.check_size(len(data))
        codec = self.resolve(spec)
        settings = self.cname.encode(), self.clevel, codec.shuffle, self.blocksize, codec.typesize
        result: BytesLike = _call_blosc(blosc.compress, data, *settings)
        return result

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        if len(data) < _BLOSC_HEADER.size:
            raise ValueError("the header is cut short")
        version, _, flags, _, size, blocksize, stored = _BLOSC_HEADER.unpack_from(data)
        if version not in (1, 2):
            raise ValueError("it has no Blosc header")
        if not _BLOSC_HEADER.size <= stored <= len(data):
            raise ValueError(f"its header claims {stored} bytes, and it has {len(data)}")
        # A compressed chunk has a table of four bytes a block after the header.
        least = size if flags & _BLOSC_UNCOMPRESSED else 4 * -(-size // max(blocksize, 1))
        if _BLOSC_HEADER.size + least > stored or (size == 0 and stored != _BLOSC_HEADER.size):
            raise ValueError(f"{stored} bytes cannot hold the {size} that its header claims")
        if size > limit:
            raise TooLarge
        if size == 0:
            return b""
        if flags >> 5 == _BLOSC_SNAPPY and not flags & _BLOSC_UNCOMPRESSED:
            self.check_spec(spec)
        target = output_buffer(size, out)
        _call_blosc(blosc.decompress, data, target)
        return out if out is not None and len(out) == size else target.data

    def _encode_many(self, pieces: EncodedChunks) -> EncodedChunks | None:
        if not isinstance(pieces, np.ndarray) or self.typesize is None:
            return None
        settings = self.cname.encode(), self.clevel, self.shuffle, self.blocksize, self.typesize
        self.check_size(pieces.shape[1])
        return _call_blosc(lambda: [blosc.compress(piece, *settings) for piece in as_chunk_list(pieces)])

    def _decode_many(self, pieces: EncodedChunks, size: int | None) -> EncodedChunks | None:
        """Chunks of one block each, all made alike, become the blocks of one frame: one native call."""
        listed = as_chunk_list(pieces)
        lengths = np.fromiter(map(len, listed), np.int64, len(listed))
        if size is None or lengths.min() < _ONE_BLOCK.itemsize:
            return None
        heads = np.frombuffer(b"".join([piece[: _ONE_BLOCK.itemsize] for piece in listed]), _ONE_BLOCK)
        usual = (heads["size"] == size) & (heads["block"] == size) & (heads["stored"] == lengths)
        usual &= (heads["at"] == _ONE_BLOCK.itemsize) & (heads["format"] >> 16 & _BLOSC_UNCOMPRESSED == 0)
        if not usual.any():
            return None
        kind = int(heads["format"][usual.argmax()])
        usual &= heads["format"] == kind
        lengths = lengths[usual]
        alike = listed if usual.all() else [listed[slot] for slot in np.flatnonzero(usual).tolist()]
        table_end = _BLOSC_HEADER.size + 4 * len(alike)
        starts = table_end + lengths.cumsum() - lengths + _ONE_BLOCK.itemsize
        header = struct.pack("<4I", kind, size * len(alike), size, table_end + int(lengths.sum()))
        blocks = np.empty((len(alike), size), BYTE)
        _call_blosc(blosc.decompress, join_chunks(alike, header + starts.astype("<u4").tobytes()), blocks)
        if len(alike) == len(listed):
            return blocks
        out = np.empty((len(listed), size), BYTE)
        out[usual] = blocks
        for slot in np.flatnonzero(~usual).tolist():  # such as those that did not compress
            decoded = self.decode_chunk(listed[slot], VARIABLE_LENGTH_BYTES, limit=size)
            out[slot] = np.frombuffer(decoded, BYTE).reshape(size)
        return out


def _call_blosc(function: Callable[..., T], *args: Any) -> T:
    """On the main thread numcodecs takes a lock, and Ctrl-C during its work would leave that held."""
    try:
        return function(*args)
    except BaseException:
        mutex = blosc.get_mutex() if hasattr(blosc, "get_mutex") else getattr(blosc, "mutex", None)
        if mutex is not None and mutex._semlock._is_mine():
            mutex.release()
        raise
