"""codecjar's codecs under zarr's default pipeline, and other libraries' reading of what they write."""

import json
import multiprocessing
import operator
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import tensorstore
import zarr

import codecjar as cj

from helpers.support import (
    CODECS,
    NUMCODECS,
    WITHOUT_CODECJAR,
    field,
    name_of,
    run_python,
    sample_for,
    zarr_arguments,
)


def write(path, codec, shards=None):
    data = sample_for(codec, (13, 20))
    return zarr.create_array(path, data=data, chunks=(4, 10), shards=shards, **zarr_arguments(codec))


def stored_codecs(path):
    return json.loads((path / "zarr.json").read_text())["codecs"]


def test_an_array_with_a_codecjar_compressor_pickles():
    array = zarr.create_array(store={}, shape=(10, 10), dtype="f8", compressors=[cj.Zlib()])
    assert pickle.loads(pickle.dumps(array)).compressors == (cj.Zlib(),)


@pytest.mark.slow
def test_workers_read_every_codec(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for codec in CODECS:
            result = pool.submit(operator.getitem, write(tmp_path / codec.codec_name, codec), slice(None))
            np.testing.assert_array_equal(result.result(), sample_for(codec, (13, 20)))


@pytest.mark.slow
def test_zarr_reads_every_numcodecs_codec_without_codecjar(tmp_path):
    for codec in [*NUMCODECS, cj.CRC32C("start"), cj.Blosc(shuffle=-1), cj.Delta(">f8")]:
        for shards in None, (8, 20):
            path = tmp_path / f"{codec!r}{shards}".replace(">", "")
            np.save(path.with_name(path.name + ".npy"), write(path, codec, shards)[...])
    reader = """
import numpy as np, pathlib, sys, zarr
paths = list(pathlib.Path(sys.argv[1]).glob("*.npy"))
for path in paths:
    np.testing.assert_array_equal(zarr.open_array(path.with_suffix(""))[...], np.load(path), strict=True)
print(len(paths))
"""
    assert run_python(WITHOUT_CODECJAR + reader, tmp_path) == f"{2 * (len(NUMCODECS) + 3)}\n"


@pytest.mark.parametrize(
    "codec", [cj.Zstd(), cj.GZip(), cj.Blosc(), cj.Blosc(shuffle=-1), cj.CRC32C()], ids=repr
)
@pytest.mark.parametrize("shards", [None, (8, 20)])
def test_tensorstore_reads_the_codecs_of_the_zarr_specification(codec, shards, tmp_path):
    write(tmp_path, codec, shards)
    opened = tensorstore.open({"driver": "zarr3", "kvstore": tmp_path.as_uri() + "/"}).result()
    np.testing.assert_array_equal(opened.read().result(), sample_for(codec, (13, 20)))


@pytest.mark.parametrize(
    ("codec", "name", "configuration"),
    [
        (cj.Delta(), "numcodecs.delta", {"dtype": "<f4", "astype": "<f4"}),
        (cj.Quantize(digits=2), "numcodecs.quantize", {"digits": 2, "dtype": "<f4", "astype": "<f4"}),
        (cj.AsType(">f2"), "numcodecs.astype", {"encode_dtype": "<f2", "decode_dtype": "<f4"}),
        (cj.Shuffle(), "numcodecs.shuffle", {"elementsize": 4}),
        (cj.Zlib(), "numcodecs.zlib", {"level": 1}),
        (cj.Zstd(), "zstd", {"level": 0, "checksum": False}),
        (
            cj.Blosc(shuffle=-1),
            "blosc",
            {"cname": "lz4", "clevel": 5, "shuffle": "shuffle", "blocksize": 0, "typesize": 4},
        ),
    ],
    ids=name_of,
)
@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_omitted_parameters_are_inferred_from_the_array(codec, name, configuration, dtype, tmp_path):
    zarr.create_array(tmp_path, shape=8, dtype=dtype, **zarr_arguments(codec))
    assert {"name": name, "configuration": configuration} in stored_codecs(tmp_path)


def test_shuffle_takes_strings_byte_by_byte(tmp_path):
    words = np.array(["a", "bcd", "é"], "T")
    zarr.create_array(tmp_path, data=words, compressors=[cj.Shuffle(), cj.Zstd()])
    assert stored_codecs(tmp_path)[1]["configuration"] == {"elementsize": 1}
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], words)


def test_a_filter_after_another_infers_its_dtype_or_asks_for_it(tmp_path):
    data = field((40, 6))
    packing = cj.FixedScaleOffset(200, 100, astype="u2")
    options = {"shape": data.shape, "dtype": "f4", "fill_value": 200, "overwrite": True}
    array = zarr.create_array(tmp_path, filters=[packing, cj.Delta()], **options)
    if zarr.__version__.startswith("3.1."):  # Later versions tell a filter what the one before it produces.
        with pytest.raises(cj.ConfigError, match="pass dtype='<u2'"):
            array[...] = data
        assert array.nchunks_initialized == 0
        array = zarr.create_array(tmp_path, filters=[packing, cj.Delta("u2")], **options)
    array[...] = data
    np.testing.assert_allclose(zarr.open_array(tmp_path)[...], data, rtol=0, atol=0.0051)


def test_a_large_array_of_small_chunks_is_not_mistaken_for_one_chunk():
    """The whole array would exceed Blosc's limit of 2 GiB, and its size is no multiple of 3."""
    array = zarr.create_array(
        {}, shape=2**40 + 1, chunks=6, dtype="u1", compressors=[cj.Shuffle(3), cj.Blosc()]
    )
    array[:6] = 1
    array.resize(2**40 + 3)
    assert array[:7].tolist() == [1] * 6 + [0]


@pytest.mark.parametrize(
    ("codec", "reads"),
    [
        (cj.Zstd(), True),
        (cj.GZip(), True),
        (cj.Blosc(), True),
        (cj.CRC32C(), False),
        (cj.Zstd(1, True), False),
    ],
    ids=repr,
)
def test_tensorstore_reads_only_some_compressors_in_format_2(codec, reads, tmp_path):
    cj.create_array(tmp_path, data=np.arange(9), zarr_format=2, compressors=codec)
    opening = tensorstore.open({"driver": "zarr", "kvstore": tmp_path.as_uri() + "/"})
    if reads:
        assert opening.result().read().result().tolist() == list(range(9))
    else:
        with pytest.raises(ValueError, match="compressor"):
            opening.result()
