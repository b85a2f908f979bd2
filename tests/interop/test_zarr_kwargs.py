"""`zarr_kwargs`, which turns a list of codecs into arguments for plain zarr (zarr without codecjar)."""

import os

import numcodecs
import numpy as np
import pytest
import zarr

import codecjar as cj

from helpers.support import NUMCODECS, name_of, run_python, sample_for
from helpers.user_codecs import Xor

MIXED = [
    numcodecs.Delta("i4"),
    {"id": "shuffle", "elementsize": 4},
    zarr.codecs.ZstdCodec(level=2),
    cj.CRC32(),
]
COUNTS = np.arange(60, dtype="i4").reshape(6, 10)


def test_codecs_are_sorted_into_filters_serializer_and_compressors():
    assert cj.zarr_kwargs(cj.Zlib()) == {"compressors": [cj.Zlib()]}
    assert cj.zarr_kwargs([]) == cj.zarr_kwargs([], zarr_format=2) == {"compressors": None}
    assert cj.zarr_kwargs(cj.Pipeline([cj.Delta(), cj.PCodec()]), COUNTS) == {
        "filters": [cj.Delta("i4")],
        "serializer": cj.PCodec(),
        "compressors": None,
    }
    assert cj.zarr_kwargs(
        [cj.Delta(), cj.Shuffle(), cj.Zlib()], cj.ArraySpec(2**40, ">i2"), zarr_format=2
    ) == {
        "filters": [numcodecs.Delta(">i2"), numcodecs.Shuffle(2)],
        "compressors": [numcodecs.Zlib()],
    }


@pytest.mark.parametrize("codec", NUMCODECS, ids=name_of)
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_plain_zarr_takes_every_codec_that_numcodecs_has(codec, zarr_format, tmp_path):
    data = sample_for(codec)
    for codecs in [codec], [codec, cj.Zlib()]:
        arguments = cj.zarr_kwargs(codecs, data, zarr_format=zarr_format)
        zarr.create_array(tmp_path, data=data, zarr_format=zarr_format, overwrite=True, **arguments)
        np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], data)


@pytest.mark.parametrize("codecs", [[], [cj.Zstd()], [cj.Shuffle(), cj.Zstd()]], ids=str)
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("dtype", "values"), [(str, ["a", "é"]), (zarr.dtype.VariableLengthBytes(), [b"a", b"\0"])]
)
def test_variable_length_text_and_bytes_round_trip(codecs, zarr_format, dtype, values):
    data = np.array(values, object)
    for create, arguments in (
        (zarr.create_array, cj.zarr_kwargs(codecs, data, zarr_format=zarr_format)),
        (cj.create_array, {"compressors": codecs}),
    ):
        array = create({}, shape=2, dtype=dtype, zarr_format=zarr_format, **arguments)
        array[...] = data
        assert zarr.open_array(array.store)[...].tolist() == values


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_create_array_takes_any_implementation_in_either_format(zarr_format):
    array = cj.create_array({}, data=COUNTS, zarr_format=zarr_format, filters=MIXED[0], compressors=MIXED[1:])
    plain = zarr.open_array(array.store)
    np.testing.assert_array_equal(plain[...], COUNTS)
    assert cj.Pipeline([*plain.filters, *plain.compressors]) == cj.Pipeline(MIXED)


@pytest.mark.parametrize(
    ("codecs", "like", "zarr_format"),
    [
        ([zarr.codecs.TransposeCodec(order=(1, 0))], COUNTS, 2),
        ([zarr.codecs.BytesCodec(endian="big")], COUNTS, 2),
        ([Xor()], COUNTS, 2),
        ([cj.Shuffle()], None, 2),
        ([cj.Zlib(), cj.Delta()], COUNTS, 2),
        ([cj.Delta("<i4")], COUNTS.astype(">i4"), 2),
        ([cj.PCodec()], COUNTS.astype(">i4"), 2),
        ([numcodecs.Base64()], COUNTS, 3),
        ([cj.BitRound(3)], COUNTS, 3),
        ([], None, 4),
    ],
)
def test_what_a_format_cannot_express_is_refused(codecs, like, zarr_format):
    with pytest.raises(cj.ConfigError):
        cj.zarr_kwargs(codecs, like, zarr_format=zarr_format)


@pytest.mark.skipif("CODECJAR_ZARR2_PYTHON" not in os.environ, reason="needs a Python with zarr 2.18")
def test_zarr_2_reads_format_2(tmp_path):
    for codec in NUMCODECS:
        for order in "CF":
            path, data = tmp_path / f"{codec.codec_name}{order}", sample_for(codec)
            cj.create_array(path, data=data, chunks=(5, 8), zarr_format=2, order=order, compressors=[codec])
            np.save(f"{path}.npy", data)
    cj.create_array(
        tmp_path / "text",
        data=np.array(["a", "é"], "T"),
        zarr_format=2,
        compressors=[cj.Shuffle(), cj.Zstd()],
    )
    printed = run_python(
        """
        import numpy as np, pathlib, sys, zarr
        paths = list(pathlib.Path(sys.argv[1]).glob("*.npy"))
        for path in paths:
            assert np.array_equal(zarr.open(str(path.with_suffix("")), mode="r")[...], np.load(path)), path
        print(zarr.__version__[:4], len(paths), zarr.open(sys.argv[1] + "/text")[...].tolist() == ["a", "é"])
        """,
        tmp_path,
        python=os.environ["CODECJAR_ZARR2_PYTHON"],
    )
    # 42 arrays: 21 codecs, each in C and in F order.
    assert printed == "2.18 42 True\n"
