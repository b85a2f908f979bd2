"""Decoding raises for a damaged chunk, and accepts every valid stream, however unusual its framing."""

import ast
import bz2
import gzip
import io
import lzma
import struct
import sys
import zlib

import numcodecs
import numpy as np
import pytest
import zarr
import zstandard

import codecjar as cj

from helpers.support import CODECS, HELPERS, field, name_of, run_python, sample_for, zarr_arguments

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory from /proc")
DATA = field(80_000)
RAW = DATA.tobytes()
SPEC = cj.ArraySpec.of(DATA)
HALVES = RAW[:160_000], RAW[160_000:]
# A skippable zstd frame: its magic number, its length and three bytes of content.
SKIPPABLE = struct.pack("<II", 0x184D2A53, 3) + b"abc"


def unsized_zstd(data, **parameters):
    """Compress as a stream, so that the frame's header does not state the decoded size."""
    stream = zstandard.ZstdCompressor(
        compression_params=zstandard.ZstdCompressionParameters(**parameters)
    ).compressobj()
    return stream.compress(data) + stream.flush()


def named_gzip(data):
    """Compress with a file name in the gzip header."""
    with gzip.GzipFile("name.bin", "wb", fileobj=(buffer := io.BytesIO())) as file:
        file.write(data)
    return buffer.getvalue()


VALID = {
    "gzip members": (cj.GZip(), lambda: b"".join(map(gzip.compress, HALVES))),
    "gzip, empty members": (cj.GZip(), lambda: b"".join(map(gzip.compress, [b"", RAW, b""]))),
    "gzip, zeros between and after": (
        cj.GZip(),
        lambda: b"".join(gzip.compress(h) + bytes(9) for h in HALVES),
    ),
    "gzip, file name": (cj.GZip(), lambda: named_gzip(RAW)),
    "zlib, small window": (cj.Zlib(), lambda: zlib.compress(RAW, wbits=9)),
    "zlib, padded": (cj.Zlib(), lambda: zlib.compress(RAW) + bytes(7)),
    "zstd frames": (cj.Zstd(), lambda: b"".join(map(zstandard.compress, HALVES))),
    "zstd, small first frame": (
        cj.Zstd(),
        lambda: b"".join(map(zstandard.compress, [RAW[:9], b"", RAW[9:]])),
    ),
    "zstd, no size": (cj.Zstd(), lambda: unsized_zstd(RAW, write_checksum=True)),
    "zstd, long window": (cj.Zstd(), lambda: unsized_zstd(RAW, window_log=29)),
    "zstd, skippable": (cj.Zstd(), lambda: SKIPPABLE + zstandard.compress(RAW) + SKIPPABLE),
    "bz2 streams": (cj.BZ2(), lambda: b"".join(map(bz2.compress, HALVES)) + bytes(3)),
    "xz streams, padded": (
        cj.LZMA(),
        lambda: b"".join(lzma.compress(h, preset=0) + bytes(8) for h in HALVES),
    ),
    "lzma alone": (cj.LZMA(2), lambda: lzma.compress(RAW, lzma.FORMAT_ALONE)),
    "blosc, padded": (cj.Blosc(), lambda: numcodecs.Blosc().encode(DATA) + bytes(16)),
    "pcodec, padded": (cj.PCodec(), lambda: numcodecs.PCodec().encode(DATA) + bytes(8)),
    "zfp, another shape": (cj.ZFPY(), lambda: numcodecs.ZFPY().encode(DATA.reshape(200, 400)) + bytes(3)),
}


@pytest.mark.parametrize(("codec", "stream"), VALID.values(), ids=VALID)
def test_every_valid_stream_reads_whole(codec, stream):
    np.testing.assert_array_equal(cj.Pipeline(codec).decode(stream(), SPEC), DATA)


@pytest.mark.parametrize("codec", [cj.GZip(), cj.Zstd(), cj.BZ2(), cj.LZMA(preset=0)], ids=name_of)
@pytest.mark.parametrize("size", [100, 80_000])
def test_a_stream_that_decodes_to_more_than_the_chunk_is_corrupt(codec, size):
    data = bytes(cj.Pipeline(codec).encode(DATA[:size]))
    with pytest.raises(cj.CorruptDataError, match="more than"):
        cj.Pipeline(codec).decode(data + data, cj.ArraySpec(size, "f4"))


@pytest.mark.parametrize(
    "stream",
    [unsized_zstd(RAW, write_checksum=True), zstandard.ZstdCompressor(write_checksum=True).compress(RAW)],
    ids=["unsized", "sized"],
)
def test_a_zstd_stream_truncated_within_its_checksum_is_corrupt(stream):
    with pytest.raises(cj.CorruptDataError, match="cut short"):
        cj.Pipeline(cj.Zstd()).decode(stream[:-2], SPEC)


@pytest.mark.parametrize("serializer", [cj.PCodec(), cj.ZFPY()], ids=name_of)
def test_integer_streams_are_floats_only_after_bitround(serializer):
    """numcodecs' BitRound hands integers to the serializer, so such streams are valid after it."""
    store = {}
    created = zarr.create_array(
        store, shape=DATA.shape, dtype="f4", **zarr_arguments(cj.BitRound(9), serializer)
    )
    zarr.open_array(store)[...] = DATA
    expected = zarr.open_array(store)[...]
    np.testing.assert_array_equal(created[...], expected)
    integers = serializer.to_numcodecs().encode(expected.view("i4"))
    np.testing.assert_array_equal(cj.Pipeline([cj.BitRound(9), serializer]).decode(integers, SPEC), expected)
    with pytest.raises(cj.CorruptDataError):
        cj.Pipeline(serializer).decode(integers, SPEC)


@pytest.mark.parametrize(
    "codec", [c for c in CODECS if not isinstance(c, cj.ArrayArrayCodec | cj.Shuffle)], ids=name_of
)
def test_an_error_under_zarrs_pipeline_names_the_codec_and_keeps_the_cause(codec):
    store = {}
    arguments = zarr_arguments(codec)
    if isinstance(codec, cj.SPERR):
        arguments["compressors"] = None  # Otherwise the checksum would find the damage first.
    array = zarr.create_array(store, data=sample_for(codec), **arguments)
    store["c/0/0"] = store["c/0/0"][:9]
    with pytest.raises(cj.CorruptDataError, match=name_of(codec)) as caught:
        array[...]
    assert caught.value.codec == name_of(codec)
    assert caught.value.__cause__ is not None


@pytest.mark.parametrize(
    "codec", [cj.Zlib(), cj.GZip(), cj.Zstd(), cj.Blosc(), cj.LZ4(), cj.BZ2(), cj.LZMA()], ids=name_of
)
def test_data_of_unknown_size_has_a_settable_limit(codec):
    words = np.array(["x" * 500_000] * 2, "T")
    pipeline = cj.Pipeline(codec)
    data = pipeline.encode(words)
    np.testing.assert_array_equal(pipeline.decode(data, cj.ArraySpec.of(words)), words)
    with (
        zarr.config.set({"codecjar.max_decoded_bytes": 10**6}),
        pytest.raises(cj.ConfigError, match="max_decoded_bytes"),
    ):
        pipeline.decode(data, cj.ArraySpec.of(words))


@pytest.mark.slow
@needs_linux
def test_a_decompression_bomb_is_refused_in_little_memory(tmp_path):
    zeros = np.zeros(1 << 27, "u1")
    for codec in cj.Zlib(), cj.GZip(), cj.Zstd(), cj.Blosc(), cj.LZ4(), cj.BZ2(), cj.LZMA(preset=0):
        data = bytes(cj.Pipeline(codec).encode(zeros))
        (tmp_path / f"{codec!r}").write_bytes(data * 16)
    (tmp_path / "Zstd(level=1)").write_bytes(unsized_zstd(zeros, window_log=27) * 16)
    (tmp_path / "PCodec()").write_bytes(cj.Pipeline(cj.PCodec()).encode(zeros.view("f8")))
    printed = run_python(
        """
        import pathlib, re, sys, zarr.buffer, codecjar as cj
        from helpers.support import zarr_arguments
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
        paths = list(pathlib.Path(sys.argv[1]).iterdir())
        for path in paths:  # Import the libraries first, so that only the decoding is measured.
            zarr.create_array({}, shape=9, dtype="f8", **zarr_arguments(eval("cj." + path.name)))[...] = 1
        before, refused = peak(), 0
        for path in paths:
            codec, data, store = eval("cj." + path.name), path.read_bytes(), {}
            array = zarr.create_array(store, shape=1000, dtype="f8", **zarr_arguments(codec))
            store["c/0"] = zarr.buffer.cpu.Buffer.from_bytes(data)
            for read in lambda: array[...], lambda: cj.Pipeline(codec).decode(data, cj.ArraySpec.of(array)):
                try:
                    read()
                except cj.CorruptDataError:
                    refused += 1
        print(refused, peak() - before)
        """,
        tmp_path,
    )
    assert int(printed.split()[0]) == 18  # nine files, each read in two ways
    assert float(printed.split()[1]) < 48  # MiB


@pytest.mark.slow
@needs_linux
def test_a_short_fuzzing_run_with_damaged_chunks_passes():
    counts = ast.literal_eval(run_python(HELPERS / "damage_campaign.py", 300))
    assert counts["raised"] > counts["beyond the format"] > 0


@pytest.mark.skipif("snappy" in numcodecs.blosc.list_compressors(), reason="this numcodecs has snappy")
def test_a_blosc_frame_that_needs_snappy_reports_a_missing_dependency():
    data = np.zeros(1000, "u1")
    pipeline = cj.Pipeline(cj.Blosc("lz4"))
    frame = bytearray(pipeline.encode(data))
    frame[2] = frame[2] & 0x1F | 2 << 5  # the top three bits of the flags name the compressor
    with pytest.raises(cj.MissingDependencyError, match="snappy"):
        pipeline.decode(frame, cj.ArraySpec.of(data))
