"""`Zstd`. Small chunks go to the zstandard library, which can reuse a context.

Larger ones go to numcodecs, whose build measures faster on them and decodes straight into an array.
"""

import threading
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from numcodecs import zstd

from codecjar._libraries import import_hdf5plugin, import_library
from codecjar.codecs.roles import BytesBytesCodec
from codecjar.core import params
from codecjar.core.buffers import BYTE, EncodedChunks, TooLarge, as_chunk_list, join_chunks
from codecjar.core.traits import ANY_ZARR, Goal
from codecjar.errors import ConfigError
from codecjar.spec import ArraySpec, BytesLike

_ZSTANDARD = "zstandard>=0.23"
_MAGIC = b"\x28\xb5\x2f\xfd"
_FRAME_OF_ONE = _MAGIC + b"\x20\x01\x09\0\0\x01"  # holds the single byte 1
_SKIPPABLE_MAGIC = 0x184D2A5  # the low four bits are free
_LARGEST_BLOCK = 1 << 17
_PIECE = 1 << 20


class _Contexts(threading.local):
    """Making a context costs as much as coding a small chunk, so each thread keeps its last ones."""

    settings: tuple[int, bool] | None = None
    compressor: Any = None
    decompressor: Any = None


_contexts = _Contexts()


class Zstd(
    BytesBytesCodec,
    codec_name="zstd",
    format_2_id="zstd",
    readers=ANY_ZARR,
    needs=_ZSTANDARD,
    encoding_only=("level", "checksum"),
    hdf5_argument="compression",
):
    """Zstandard. Stored as `zstd`, which every zarr library reads.

    Attributes:
        level: From -131072 (fastest) to 22 (smallest). 0 is the library's default, 3.
        checksum: Store a checksum of the content, so that any damage is found.
    """

    level: int = 0
    checksum: bool = False

    def __post_init__(self) -> None:
        params.check_integer(self, "level", -131072, 22)
        params.check_choice(self, "checksum", (False, True))
        self.declare(finds_damage=self.checksum)

    @classmethod
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        params.clamp_stored(config, "level", -131072, 22)
        params.translate_stored(
            config, "checksum", dict.fromkeys(("yes", "true", "on"), True)
        )  # GDAL's words

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if not goal.before:
            yield from (cls(3), cls(15))
        elif goal.spec.dtype.itemsize == 1:  # anything wider is better shuffled first
            yield from [cls(5)] if goal.has_lossy_before else [cls(1), cls(9)]

    def working_memory(self, spec: ArraySpec, *, encoding: bool) -> int:
        if not encoding:
            return 0
        settings = import_library(_ZSTANDARD).ZstdCompressionParameters.from_level(
            self.level, source_size=spec.nbytes
        )
        return int(settings.estimated_compression_context_size())

    def hdf5_options(self, spec: ArraySpec) -> dict[str, Any]:
        if self.checksum:
            raise ConfigError(
                "HDF5 lacks Zstd's checksum: put Fletcher32 after it instead", codec=self._display_name
            )
        # The filter takes its level unsigned. Before hdf5plugin 7, its class refuses a negative one.
        level = (self.level or 3) % 2**32
        return {"compression": import_hdf5plugin("zstd").ZSTD_ID, "compression_opts": (level,)}

    @classmethod
    def from_netcdf(cls, name: str, level: int, encoding: Mapping[str, Any]) -> Self | None:
        return cls(level) if name == "zstd" else None

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        if len(data) > _LARGEST_BLOCK:
            return bytes(zstd.compress(data, self.level, self.checksum))
        result: BytesLike = self._compressor().compress(data)
        return result

    def _encode_many(self, pieces: EncodedChunks) -> EncodedChunks | None:
        listed = as_chunk_list(pieces)
        has_batches = "multi_compress_to_buffer" in import_library(_ZSTANDARD).backend_features
        if not has_batches or not 0 < min(map(len, listed)) <= max(map(len, listed)) <= _LARGEST_BLOCK:
            return None
        frames = self._compressor().multi_compress_to_buffer(listed)
        return [memoryview(frames[i]) for i in range(len(listed))]

    def _decode_many(self, pieces: EncodedChunks, size: int | None) -> EncodedChunks | None:
        listed = as_chunk_list(pieces)
        if size is None or set(map(import_library(_ZSTANDARD).frame_content_size, listed)) != {size}:
            return None
        # A cut frame could swallow the next. A last frame of our own must land at the very end.
        out = np.empty(size * len(listed) + 1, BYTE)
        out[-1] = 0
        zstd.decompress(join_chunks(listed, after=_FRAME_OF_ONE), out)
        return out[:-1].reshape(-1, size) if out[-1] == 1 else None

    def _compressor(self) -> Any:
        contexts, settings = _contexts, (self.level, self.checksum)
        if contexts.settings != settings:
            new = import_library(_ZSTANDARD).ZstdCompressor(level=self.level, write_checksum=self.checksum)
            contexts.settings, contexts.compressor = settings, new
        return contexts.compressor

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        zstandard = import_library(_ZSTANDARD)
        decompressor = _contexts.decompressor
        if decompressor is None:
            decompressor = _contexts.decompressor = zstandard.ZstdDecompressor()
        size = zstandard.frame_content_size(data)
        if 0 < size <= limit and data[:4] == _MAGIC:
            if size <= _LARGEST_BLOCK:
                try:
                    result: BytesLike = decompressor.decompress(data, allow_extra_data=False)
                    return result
                except zstandard.ZstdError:
                    pass  # more frames, or damage: the general path tells which
            elif _frame_end(data, 0) == len(data):
                if out is None or len(out) != size:
                    out = np.empty(size, BYTE).data
                zstd.decompress(data, np.frombuffer(out, BYTE))
                return out
        return _decode_frames(memoryview(data), limit)


def _decode_frames(data: memoryview, limit: int) -> BytesLike:
    """Decode any series of frames, with or without stated sizes."""
    zstandard = import_library(_ZSTANDARD)
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # its window must not outlive the call
    result, start = bytearray(), 0
    while start < len(data):
        end = _frame_end(data, start)
        frame, start, before = data[start:end], end, len(result)
        if frame[:4] != _MAGIC:
            continue
        stated = zstandard.frame_content_size(frame)
        if stated > len(frame) // 3 * _LARGEST_BLOCK:
            raise ValueError(f"a frame of {len(frame)} bytes cannot hold the {stated} that it claims")
        if before + stated > limit:
            raise TooLarge
        reader = decompressor.stream_reader(frame)
        while piece := reader.read(min(_PIECE, limit + 1 - len(result))):
            result += piece
            if len(result) > limit:
                raise TooLarge
        if stated >= 0 and len(result) - before != stated:
            raise ValueError("a frame's size differs from what its header says")
    return result


def _frame_end(data: BytesLike, start: int) -> int:
    """Walk one frame's blocks (RFC 8878). The streaming decoder takes a cut frame for an unfinished one."""
    magic = int.from_bytes(data[start : start + 4], "little")
    if magic >> 4 == _SKIPPABLE_MAGIC:
        end = start + 8 + int.from_bytes(data[start + 4 : start + 8], "little")
    elif data[start : start + 4] == _MAGIC:
        end = start + import_library(_ZSTANDARD).frame_header_size(data[start : start + 18])
        last = 0
        while not last and end <= len(data):
            header = int.from_bytes(data[end : end + 3], "little")
            last, is_run = header & 1, header & 6 == 2
            end += 3 + (1 if is_run else header >> 3)
        end += data[start + 4] & 4  # the flag for a checksum equals its length
    else:
        raise ValueError(f"no zstd frame begins at byte {start}")
    if end > len(data):
        raise ValueError("the stream is cut short")
    return end
