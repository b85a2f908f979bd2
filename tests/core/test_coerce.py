"""Converting codecs and configurations from zarr and numcodecs, and exchanging chunks with numcodecs."""

import json

import numcodecs
import numpy as np
import pytest
import zarr.codecs
import zarr.codecs.numcodecs

import codecjar as cj

from helpers.support import NUMCODECS, SHARED, name_of, needs_shared, sample_for


@pytest.mark.parametrize(
    ("make_codec_like", "expected"),
    [
        (lambda: numcodecs.Zlib(3), cj.Zlib(3)),
        (lambda: numcodecs.Blosc(typesize=4), cj.Blosc(typesize=4)),
        (lambda: zarr.codecs.numcodecs.Delta(dtype="int32"), cj.Delta("i4")),
        (zarr.codecs.numcodecs.Shuffle, cj.Shuffle()),
        (zarr.codecs.Crc32cCodec, cj.CRC32C()),
        (zarr.codecs.GzipCodec, cj.GZip(5)),
        (zarr.codecs.BloscCodec, cj.Blosc("zstd", shuffle=-1)),
        (numcodecs.VLenUTF8, zarr.codecs.VLenUTF8Codec()),
        (lambda: {"id": "zstd", "level": 100}, cj.Zstd(22)),
        (lambda: {"id": "gzip", "level": -1}, cj.GZip(6)),
        (lambda: {"id": "shuffle", "elementsize": 0}, cj.Shuffle(1)),
        (lambda: {"id": "zfpy", "mode": 4, "rate": 8, "compression_kwargs": {}}, cj.ZFPY()),
        (lambda: {"name": "numcodecs.zstd", "configuration": {"level": 2}}, cj.Zstd(2)),
        (lambda: {"name": "zlib"}, cj.Zlib()),
        (
            lambda: {"name": "transpose", "configuration": {"order": [0]}},
            zarr.codecs.TransposeCodec(order=[0]),
        ),
    ],
)
def test_as_codec_accepts_zarr_codecs_numcodecs_codecs_and_dicts(make_codec_like, expected):
    assert cj.as_codec(make_codec_like()) == expected


@pytest.mark.parametrize(
    "value",
    [
        3,
        "zlib",
        cj.Zlib,
        {},
        {"id": "nope"},
        {"name": "nope"},
        {"id": "zlib", "levle": 1},
        numcodecs.Base64(),
    ],
)
def test_as_codec_refuses_what_it_cannot_convert(value):
    with pytest.raises(cj.ConfigError):
        cj.as_codec(value)


def test_to_numcodecs_asks_for_what_it_cannot_infer():
    with pytest.raises(cj.ConfigError, match="dtype="):
        cj.Delta().to_numcodecs()


@pytest.mark.parametrize("codec", NUMCODECS, ids=name_of)
def test_numcodecs_and_codecjar_read_each_others_chunks(codec):
    array = sample_for(codec)
    numcodecs_codec = codec.resolve(cj.ArraySpec.of(array)).to_numcodecs()
    np.testing.assert_array_equal(
        cj.Pipeline(codec).decode(numcodecs_codec.encode(array), cj.ArraySpec.of(array)), array
    )
    assert (
        bytes(memoryview(numcodecs_codec.decode(bytes(cj.Pipeline(codec).encode(array))))) == array.tobytes()
    )


def test_reads_what_numcodecs_wrote_with_a_big_endian_filter():
    array = np.arange(300, dtype=">i4") ** 2
    numcodecs_codec = numcodecs.Delta(">i4")
    array = array.astype(">i4")
    np.testing.assert_array_equal(
        cj.Pipeline(numcodecs_codec).decode(numcodecs_codec.encode(array), cj.ArraySpec.of(array)), array
    )


@pytest.mark.slow
@needs_shared
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_reads_the_chunks_of_past_numcodecs_releases():
    paths = sorted((SHARED / "numcodecs-fixtures").rglob("encoded.*.dat"))
    assert len(paths) == 952
    for path in paths:
        config = json.loads((path.parent / "config.json").read_text())
        array = np.load(path.parent.parent / f"array.{path.name.split('.')[1]}.npy")
        array = array.T if np.isfortran(array) else array
        expected = array.tobytes()
        # These codecs may be lossy, so compare with what numcodecs decodes.
        if config["id"] in ("astype", "delta", "fixedscaleoffset", "quantize", "zfpy"):
            expected = numcodecs.get_codec(config).decode(path.read_bytes()).tobytes()
        result = cj.Pipeline([cj.as_codec(config)]).decode(path.read_bytes(), cj.ArraySpec.of(array))
        assert result.tobytes() == expected, path
