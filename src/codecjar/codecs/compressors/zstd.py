"""`Zstd`: Zstandard compression.

Chunks of up to one block (128 KiB) go to the zstandard library, which can reuse a context between calls.
Larger chunks go to numcodecs, whose build measures faster on them and decodes straight into an array. The
largest are compressed by zstandard again, since only it offers zstd's own threads.

A zstd stream is a series of *frames*, and each frame is a header followed by *blocks* (RFC 8878). This codec
writes one frame whose header declares the decompressed size, but it reads any valid stream.
"""

import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numcodecs import zstd

from codecjar._backports import ceil_div
from codecjar._libraries import import_hdf5plugin, import_library
from codecjar._threads import thread_count
from codecjar._types import JSONObject
from codecjar.codecs.roles import ArrayBytesCodec, BytesBytesCodec
from codecjar.core import params
from codecjar.core.buffers import BYTE, EncodedChunks, TooLarge, as_chunk_list, join_chunks
from codecjar.core.encoded_chunk import ByteRanges, EncodedChunk
from codecjar.core.traits import ANY_ZARR, Goal
from codecjar.errors import ConfigError
from codecjar.spec import ArraySpec, BytesLike

if TYPE_CHECKING:
    from zstandard import ZstdCompressor, ZstdDecompressor

_ZSTANDARD = "zstandard>=0.23"
_MAGIC = b"\x28\xb5\x2f\xfd"
_END_MARKER_FRAME = _MAGIC + b"\x20\x01\x09\0\0\x01"  # a frame that decodes to the single byte 1
_SKIPPABLE_MAGIC = 0x184D2A5  # the upper 28 bits of a skippable frame's magic number
_MAX_HEADER_BYTES = 18
_MAX_BLOCK_BYTES = 1 << 17
_READ_STEP_BYTES = 1 << 20
_CHECKSUM_FLAG = 0b100  # a bit of the byte that follows the magic number

_MIN_THREADED_BYTES = 4 << 20
# zstd cuts a chunk into jobs for its threads. The jobs decide the output, so their size depends on the chunk
# alone, and not on the number of threads.
_MIN_JOB_BYTES = 1 << 20
_JOBS_PER_CHUNK = 32
_FULL_OVERLAP = 9
"""The value of `overlap_log` that lets each job refer to a whole window before it, which saves space."""

_compressing_threads: set[int] = set()
"""The threads that are compressing a large chunk. They share the cores between them."""


class _Contexts(threading.local):
    """The zstandard contexts that this thread used last.

    Creating a context costs as much as compressing a small chunk, and threads cannot share a context.
    """

    settings: tuple[int, bool] | None = None
    """The level and the checksum flag of `compressor`."""
    compressor: "ZstdCompressor"
    decompressor: "ZstdDecompressor | None" = None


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
    """Lossless Zstandard compression, a good first choice for most data.

    Numbers usually compress better with `Shuffle` before it.

    It is stored as `zstd`, which every zarr library reads.

    Attributes:
        level: From -131072 (fastest) to 22 (smallest). 0 means the library's default, which is 3.
        checksum: Whether to store a checksum of the content, so that reading detects damage to it.

    Raises:
        ConfigError: An argument is invalid.
        CorruptDataError: On reading, a chunk cannot be decompressed or fails its checksum.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> array = cj.create_array({}, data=np.arange(1000), compressors=[cj.Zstd(level=5, checksum=True)])
        >>> array[:3]
        array([0, 1, 2])
    """

    level: int = 0
    checksum: bool = False

    def __post_init__(self) -> None:
        params.check_integer(self, "level", -131072, 22)
        params.check_choice(self, "checksum", (False, True))
        self.declare(finds_damage=self.checksum)

    @classmethod
    def normalise_stored_config(cls, config: JSONObject) -> None:
        params.clamp_stored(config, "level", -131072, 22)
        # GDAL stores the flag as a word.
        params.translate_stored(config, "checksum", {"yes": True, "true": True, "on": True})

    @classmethod
    def propose(cls, goal: Goal) -> Iterator[Self]:
        if all(isinstance(codec, ArrayBytesCodec) for codec in goal.before):  # plain or rounded values
            yield from (cls(3), cls(15))
        elif goal.spec.dtype.itemsize == 1:  # wider elements compress better if Shuffle comes first
            if goal.has_lossy_before:
                yield cls(5)
            else:
                yield from (cls(1), cls(9))

    def working_memory(self, spec: ArraySpec, *, encoding: bool) -> int:
        if not encoding:
            return 0
        settings = import_library(_ZSTANDARD).ZstdCompressionParameters.from_level(
            self.level, source_size=spec.nbytes
        )
        context_bytes = int(settings.estimated_compression_context_size())
        if spec.nbytes < _MIN_THREADED_BYTES:
            return context_bytes
        # Each thread has a context, and buffers for the input and the output of a job and its overlap.
        job_bytes = max(_job_size(spec.nbytes), 1 << settings.window_log)
        threads = min(thread_count(), ceil_div(spec.nbytes, job_bytes))
        return threads * context_bytes + min(2 * (threads + 3) * job_bytes, 3 * spec.nbytes)

    def hdf5_options(self, spec: ArraySpec) -> dict[str, object]:
        if self.checksum:
            raise ConfigError(
                "HDF5 lacks Zstd's checksum: put Fletcher32 after it instead", codec=self._display_name
            )
        # The HDF5 filter takes the level as an unsigned integer. The options are built by hand because
        # hdf5plugin's `Zstd` class refuses a negative level before version 7.
        level = (self.level or 3) % 2**32  # 0 stands for the default level, 3
        return {"compression": import_hdf5plugin("zstd").ZSTD_ID, "compression_opts": (level,)}

    @classmethod
    def from_netcdf(cls, name: str, level: int, encoding: Mapping[str, object]) -> Self | None:
        return cls(level) if name == "zstd" else None

    def encode_chunk(self, data: BytesLike, spec: ArraySpec) -> BytesLike:
        if len(data) >= _MIN_THREADED_BYTES:
            return self._encode_with_threads(data)
        if len(data) > _MAX_BLOCK_BYTES:
            return bytes(zstd.compress(data, self.level, self.checksum))
        result: BytesLike = self._compressor().compress(data)
        return result

    def _encode_with_threads(self, data: BytesLike) -> BytesLike:
        """Compress with zstd's own threads. The bytes are the same for any number of them, including one."""
        zstandard = import_library(_ZSTANDARD)
        this_thread = threading.get_ident()
        try:
            _compressing_threads.add(this_thread)
            settings = zstandard.ZstdCompressionParameters.from_level(
                self.level,
                source_size=len(data),
                write_checksum=self.checksum,
                threads=ceil_div(thread_count(), len(_compressing_threads)),
                job_size=_job_size(len(data)),
                overlap_log=_FULL_OVERLAP,
            )
            result: BytesLike = zstandard.ZstdCompressor(compression_params=settings).compress(data)
        finally:
            _compressing_threads.discard(this_thread)
        return result

    def _encode_many(self, chunks: EncodedChunks) -> EncodedChunks | None:
        chunk_list = as_chunk_list(chunks)
        if "multi_compress_to_buffer" not in import_library(_ZSTANDARD).backend_features:
            return None
        if min(map(len, chunk_list)) == 0 or max(map(len, chunk_list)) > _MAX_BLOCK_BYTES:
            return None
        # zstandard's stubs don't say that this returns buffers, and they ask for a `list`.
        frames: Any = self._compressor().multi_compress_to_buffer(chunk_list)  # type: ignore[arg-type]
        return [memoryview(frames[i]) for i in range(len(chunk_list))]

    def _decode_many(self, chunks: EncodedChunks, size: int | None) -> EncodedChunks | None:
        chunk_list = as_chunk_list(chunks)
        if size is None or set(map(import_library(_ZSTANDARD).frame_content_size, chunk_list)) != {size}:
            return None
        # Decode all the frames in one call. A truncated frame could swallow the next frame and leave the
        # output short. To detect that, append a frame that decodes to the single byte 1, and check that this
        # byte lands at the very end of the output.
        out = np.empty(size * len(chunk_list) + 1, BYTE)
        out[-1] = 0
        zstd.decompress(join_chunks(chunk_list, after=_END_MARKER_FRAME), out)
        return out[:-1].reshape(-1, size) if out[-1] == 1 else None

    def _compressor(self) -> "ZstdCompressor":
        """Return this thread's compression context, replacing it if it has other settings."""
        settings = (self.level, self.checksum)
        if _contexts.settings != settings:
            compressor = import_library(_ZSTANDARD).ZstdCompressor(
                level=self.level, write_checksum=self.checksum
            )
            _contexts.settings, _contexts.compressor = settings, compressor
        return _contexts.compressor

    def decode_chunk(
        self, data: BytesLike, spec: ArraySpec, *, limit: int, out: BytesLike | None = None
    ) -> BytesLike:
        zstandard = import_library(_ZSTANDARD)
        decompressor = _contexts.decompressor
        if decompressor is None:
            decompressor = _contexts.decompressor = zstandard.ZstdDecompressor()
        # The usual chunk is a single frame that declares its size, and is decoded in one call. Any other
        # chunk goes to `_decode_frames`, which streams it.
        size = zstandard.frame_content_size(data)
        if 0 < size <= limit and data[:4] == _MAGIC:
            if size <= _MAX_BLOCK_BYTES:
                try:
                    result: BytesLike = decompressor.decompress(data, allow_extra_data=False)
                    return result
                except zstandard.ZstdError:
                    pass  # there are more frames, or the chunk is damaged: `_decode_frames` finds out
            elif _frame_end(data, 0) == len(data):
                if out is None or len(out) != size:
                    out = np.empty(size, BYTE).data
                zstd.decompress(data, np.frombuffer(out, BYTE))
                return out
        return _decode_frames(memoryview(data), limit)

    def decode_ranges(self, chunk: EncodedChunk, ranges: ByteRanges, out: memoryview) -> bool:
        """Decode from the start of the frame, but stop after the last range."""
        zstandard = import_library(_ZSTANDARD)
        data = chunk.read_all()
        is_one_frame = data[:4] == _MAGIC and _frame_end(data, 0) == len(data)
        # If the header declares no size, only decoding everything shows whether the chunk has the right one.
        if not is_one_frame or data[4] & _CHECKSUM_FLAG or zstandard.frame_content_size(data) != len(out):
            return False
        reader = zstandard.ZstdDecompressor(max_window_size=1 << 31).stream_reader(data)
        for start, stop in ranges:
            reader.seek(start)
            if reader.readinto(out[start:stop]) != stop - start:
                return False
        return True


def _job_size(nbytes: int) -> int:
    """Return how many bytes of a large chunk each of zstd's threads is to compress at a time."""
    return max(nbytes // _JOBS_PER_CHUNK, _MIN_JOB_BYTES)


def _decode_frames(data: memoryview, limit: int) -> BytesLike:
    """Decode any series of frames, whether or not their headers declare a size."""
    zstandard = import_library(_ZSTANDARD)
    # Streaming may allocate a large window. Use a new context, so that the thread doesn't keep that memory.
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    result = bytearray()
    start = 0
    while start < len(data):
        end = _frame_end(data, start)
        frame = data[start:end]
        start = end
        if frame[:4] != _MAGIC:  # a skippable frame
            continue
        previous_size = len(result)
        declared_size = zstandard.frame_content_size(frame)  # -1 if the header declares none
        # Each block takes at least the three bytes of its header.
        if declared_size > len(frame) // 3 * _MAX_BLOCK_BYTES:
            raise ValueError(f"a frame of {len(frame)} bytes cannot hold the {declared_size} that it claims")
        if previous_size + declared_size > limit:
            raise TooLarge
        reader = decompressor.stream_reader(frame)
        while part := reader.read(min(_READ_STEP_BYTES, limit + 1 - len(result))):
            result += part
            if len(result) > limit:
                raise TooLarge
        if declared_size >= 0 and len(result) - previous_size != declared_size:
            raise ValueError("a frame's size differs from what its header says")
    return result


def _frame_end(data: BytesLike, start: int) -> int:
    """Return the offset just after the frame that begins at `start`, by walking the frame's blocks.

    This also detects a truncated frame, which the streaming decoder would take for one that is still
    arriving.
    """
    magic = int.from_bytes(data[start : start + 4], "little")
    if magic >> 4 == _SKIPPABLE_MAGIC:
        end = start + 8 + int.from_bytes(data[start + 4 : start + 8], "little")
    elif data[start : start + 4] == _MAGIC:
        end = start + import_library(_ZSTANDARD).frame_header_size(data[start : start + _MAX_HEADER_BYTES])
        is_last_block = False
        while not is_last_block and end <= len(data):
            # In a block's header, bit 0 flags the last block, bits 1 and 2 are the type, and the rest is
            # the size. A run-length block stores only the one byte that it repeats.
            header = int.from_bytes(data[end : end + 3], "little")
            is_last_block = header & 0b001 != 0
            is_run_length = header & 0b110 == 0b010
            end += 3 + (1 if is_run_length else header >> 3)
        if data[start + 4] & _CHECKSUM_FLAG:  # a checksum follows the blocks
            end += 4
    else:
        raise ValueError(f"no zstd frame begins at byte {start}")
    if end > len(data):
        raise ValueError("the stream is cut short")
    return end
