"""The contract that every built-in codec keeps: round trips, arguments, equality and pickling."""

import dataclasses
import inspect
import json
import lzma
import pickle
import pickletools
import time

import numcodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import codecjar as cj
from codecjar.testing import check_codec

from helpers.support import CODECS, NUMCODECS, name_of, round_trip, sample_for

VARIANTS = [
    cj.Zstd(-5, True),
    cj.GZip(0),
    cj.Blosc("zstd", 9, "bitshuffle", 256, 4),
    cj.Blosc(shuffle=-1),
    cj.LZMA(lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_DELTA, "dist": 8}, {"id": lzma.FILTER_LZMA2}]),
    cj.LZMA(lzma.FORMAT_ALONE, preset=0),
    cj.CRC32("end"),
    cj.CRC32C("start"),
    cj.JenkinsLookup3(7, b"salt"),
    cj.Shuffle(3),
    cj.Delta(">f8"),
    cj.PCodec(2, delta_spec="try_consecutive", delta_encoding_order=1),
    cj.ZFPY(tolerance=0.1),
    cj.ZFPY(2, rate=0.5),
    cj.ZFPY(3, precision=12),
]


def test_every_exported_codec_is_tested():
    exported = {value for name in cj.__all__ if hasattr(value := getattr(cj, name), "codec_name")}
    assert {type(codec) for codec in CODECS} == exported


@pytest.mark.slow
@pytest.mark.parametrize("codec", CODECS + VARIANTS, ids=repr)
def test_keeps_the_contract(codec):
    check_codec(codec, sample_for(codec))
    check_codec(codec)


@pytest.mark.parametrize("codec", CODECS, ids=name_of)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (5, 3, 2, 2, 3), (70_001,)])
@pytest.mark.parametrize("order", "<>")
def test_round_trips_any_shape_in_either_byte_order(codec, shape, order):
    array = sample_for(codec, shape)
    array = array.astype(array.dtype.newbyteorder(order))
    array.flags.writeable = False
    np.testing.assert_array_equal(round_trip(codec, array), array, strict=True)


@pytest.mark.parametrize("codec", CODECS, ids=name_of)
def test_the_result_shares_no_memory_with_the_input(codec):
    for array in sample_for(codec), sample_for(codec, ()):
        assert not np.may_share_memory(array, np.frombuffer(cj.Pipeline(codec).encode(array), "u1"))


@pytest.mark.slow
@pytest.mark.parametrize("codec", [c for c in CODECS if isinstance(c, cj.BytesBytesCodec)], ids=name_of)
@given(
    array=arrays.arrays(
        arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)
    )
)
def test_bytes_codecs_keep_every_bit(codec, array):
    assert round_trip(codec, array).tobytes() == array.tobytes()


@given(
    width=st.sampled_from([1, 2, 3, 4, 8, 12, 16]),
    count=st.sampled_from([0, 1, 2, 17, 65_536, 65_537, 140_001]),
)
def test_shuffle_writes_numcodecs_bytes(width, count):
    data = np.random.default_rng(count).integers(0, 256, width * count, "u1")
    expected = data.reshape(count, width).T.tobytes()
    assert bytes(cj.Pipeline(cj.Shuffle(width)).encode(data)) == expected
    np.testing.assert_array_equal(
        cj.Pipeline(cj.Shuffle(width)).decode(expected, cj.ArraySpec.of(data)), data
    )


@pytest.mark.parametrize("codec", NUMCODECS, ids=name_of)
def test_has_the_same_arguments_and_defaults_as_numcodecs(codec):
    bound = codec.resolve(cj.ArraySpec.of(sample_for(codec)))
    numcodecs_class = getattr(numcodecs, type(codec).__name__)
    assert type(bound.to_numcodecs()) is numcodecs_class
    assert cj.as_codec(bound.to_numcodecs()) == bound
    if numcodecs_class.__init__ is object.__init__:
        return
    expected = [
        p for p in inspect.signature(numcodecs_class).parameters.values() if p.name != "compression_kwargs"
    ]
    actual = list(inspect.signature(type(codec)).parameters.values())
    assert [p.name for p in actual] == [p.name for p in expected]
    for parameter, expected_parameter in zip(actual, expected, strict=True):
        assert parameter.default == (
            None if parameter.name in ("dtype", "decode_dtype", "elementsize") else expected_parameter.default
        )


@pytest.mark.parametrize("codec", CODECS, ids=name_of)
def test_a_pickle_holds_the_public_path_and_plain_fields(codec):
    globals_ = [arg for op, arg, _ in pickletools.genops(pickle.dumps(codec, 2)) if op.name == "GLOBAL"]
    assert globals_ == [f"codecjar {type(codec).__name__}"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        codec.level = 3


def test_equivalent_arguments_give_equal_codecs():
    assert cj.Zlib() == cj.Zlib(1) == cj.Zlib(level=np.int64(1)) != cj.GZip(1)
    assert (
        cj.Delta(dtype="<i4") == cj.Delta(dtype=np.int32) == cj.Delta(np.dtype("i4"), "int32") != cj.Delta()
    )
    assert cj.Delta("f8") != cj.Delta()
    assert cj.CRC32() == cj.CRC32("start")
    assert cj.Blosc(shuffle="shuffle") == cj.Blosc() == cj.Blosc(np.str_("lz4"))
    assert cj.Zstd(checksum=np.True_) == cj.Zstd(checksum=1)
    numpy_made = cj.FixedScaleOffset(np.float32(2), np.uint8(10), float, np.uint16)
    assert json.dumps(numpy_made.to_dict()) == json.dumps(cj.FixedScaleOffset(2, 10.0, "f8", "u2").to_dict())


@pytest.mark.parametrize(
    ("source", "allowed"),
    [
        ("Zlib(level=99)", "0 to 9"),
        ("Zlib(level='3')", "0 to 9"),
        ("Zlib(level=1.5)", "0 to 9"),
        ("Zstd(level=100)", "to 22"),
        ("Zstd(checksum='no')", "False, True"),
        ("Blosc(cname='zsdt')", "'zstd'"),
        ("Blosc(shuffle=3)", "'bitshuffle'"),
        ("BZ2(0)", "1 to 9"),
        ("LZMA(format=3)", "filter"),
        ("LZMA(preset=10)", "0 to 9"),
        ("Shuffle(0)", "1 to"),
        ("CRC32('middle')", "'start', 'end'"),
        ("Delta(dtype='nope')", "numeric"),
        ("Quantize(2, dtype='i4')", "float"),
        ("FixedScaleOffset(0, 0)", "other than zero"),
        ("FixedScaleOffset(float('nan'), 1)", "finite"),
        ("AsType(None)", "dtype"),
        ("BitRound(-1)", "0 to 52"),
        ("PCodec(delta_spec='try_consecutive')", "0 to 7"),
        ("ZFPY(rate=8)", "mode=2"),
    ],
)
def test_a_wrong_value_lists_what_is_allowed(source, allowed):
    with pytest.raises(cj.ConfigError, match=allowed):
        eval(source, vars(cj))


def test_a_wrong_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="levle"):
        cj.Zlib(levle=3)


def test_gzip_output_has_no_timestamp(monkeypatch):
    first = bytes(cj.Pipeline(cj.GZip()).encode(np.arange(9)))
    monkeypatch.setattr(time, "time", lambda: 5e8)
    assert bytes(cj.Pipeline(cj.GZip()).encode(np.arange(9))) == first
    # Bytes 4 to 7 of a gzip header are the modification time.
    assert first[4:8] == bytes(4)


@pytest.mark.parametrize("codec", [codec for codec in CODECS if codec._traits.stored_as], ids=name_of)
def test_equal_codecs_store_equal_metadata(codec):
    traits = codec._traits
    config = codec.to_dict().get("configuration", {})
    for name in traits.stored_as, *traits.also_read_as:
        read = cj.as_codec({"name": name, "configuration": config})
        assert (read == codec) == (read.to_dict() == codec.to_dict())
        assert (read == codec) == (repr(read) == repr(codec))
        for duplicate in (
            dataclasses.replace(read),
            pickle.loads(pickle.dumps(read)),
            eval(repr(read), vars(cj)),
        ):
            assert (duplicate, duplicate.to_dict()) == (read, read.to_dict())
