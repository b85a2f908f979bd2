"""The codecs from zarr's extension registry, compared with zarr's and zarrs' implementations.

They are `CastValue`, `ScaleOffset`, `Reshape`, `BitPack` and the codec stored as "bitround".
"""

import json
import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import codecjar as cj
from codecjar.core.number_casts import ROUNDING_MODES

from helpers.error_bounds import assert_within_bound
from helpers.peers import HAS_CAST_VALUE, needs_cast_value, read_with_zarr, read_with_zarrs, write_with_zarrs
from helpers.support import field, round_trip, run_python, zarr_arguments

NUMBERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
NAN_AS_ZERO = {"encode": [["NaN", 0]], "decode": [[0, "NaN"]]}
WITH_NANS = np.where(field((13, 20), seed=1) > 283, np.nan, field((13, 20)))
PACKING = [cj.ScaleOffset(200, 100), cj.CastValue("uint16", scalar_map=NAN_AS_ZERO)]
BYTES = {"name": "bytes", "configuration": {"endian": "little"}}


def expected_cast(value, dtype, rounding, out_of_range):
    """Cast `value` as the specification says, in exact arithmetic. Return `None` if that is an error."""
    dtype = np.dtype(dtype)
    if not math.isfinite(value):
        return value if dtype.kind == "f" else None
    exact = Fraction(value)
    step = Fraction(1)  # the spacing of the target dtype's values around `value`
    if dtype.kind == "f" and value:
        limits = np.finfo(dtype)
        size = abs(exact)
        exponent = size.numerator.bit_length() - size.denominator.bit_length()
        if Fraction(2) ** exponent > size:
            exponent -= 1
        step = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    steps = exact / step
    rounded_steps = {
        "nearest-even": round(steps),
        "towards-zero": math.trunc(steps),
        "towards-positive": math.ceil(steps),
        "towards-negative": math.floor(steps),
        "nearest-away": math.floor(abs(steps) + Fraction(1, 2)) * (1 if steps > 0 else -1),
    }
    result = step * rounded_steps[rounding]
    if dtype.kind == "f":
        low, high = -float(np.finfo(dtype).max), float(np.finfo(dtype).max)
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if low <= result <= high:
        return result
    if out_of_range == "wrap":
        return (result - low) % (high - low + 1) + low
    if out_of_range == "clamp":
        return math.copysign(math.inf, value) if dtype.kind == "f" else min(max(result, low), high)
    return None


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ROUNDING_MODES)
@pytest.mark.parametrize("source", NUMBERS)
def test_cast_value_follows_the_specification(source, rounding):
    # Values around each power of two at which some dtype runs out of range or precision.
    boundaries = [
        sign * (2**bits + Fraction(step, 2))
        for bits in (0, 1, 7, 8, 11, 15, 16, 24, 25, 31, 32, 53, 54, 63, 64, 128)
        for step in (-2, -1, 0, 1, 2, 4, 6)
        for sign in (1, -1)
    ]
    if np.dtype(source).kind == "f":
        with np.errstate(over="ignore"):
            values = np.array(
                [
                    *map(float, boundaries),
                    65504,  # the largest float16
                    65519,
                    65520,  # the first value that rounds to infinity in float16
                    0.49999999999999994,  # the largest float64 below 0.5
                    0.1,
                    1e-7,
                    2**-25,  # half of the smallest float16
                    1e-46,
                    3.4028235e38,  # the largest float32
                    np.nan,
                ]
            ).astype(source)
    else:
        values = np.array(
            [int(n) for n in boundaries if np.iinfo(source).min <= n <= np.iinfo(source).max], source
        )
    for target in NUMBERS:
        policies = [None, "clamp"]
        if target[0] != "f":  # Only integers can wrap around.
            policies.append("wrap")
        for out_of_range in policies:
            pipeline = cj.Pipeline(cj.CastValue(target, rounding, out_of_range))
            for value in np.unique(values):
                code = expected_cast(value.item(), target, rounding, out_of_range)
                if code is None:
                    decoded = None
                elif out_of_range == "wrap" and source[0] == "f":
                    decoded = expected_cast(code, source, rounding, None)
                else:
                    decoded = expected_cast(code, source, rounding, out_of_range)
                if decoded is None:
                    with pytest.raises(cj.DataLossError):
                        pipeline.encode(value[None])
                    continue
                stored = pipeline.encode(value[None])
                found = np.frombuffer(stored, target).item(), pipeline.decode(stored, value[None]).item()
                assert found == (code, decoded) or value != value, (value, target, out_of_range)


@given(
    array=arrays.arrays(st.sampled_from(NUMBERS), 5),
    codec=st.builds(cj.CastValue, st.sampled_from(NUMBERS), st.sampled_from(ROUNDING_MODES))
    | st.builds(cj.ScaleOffset, st.integers(0, 100), st.sampled_from([1, 2, 3, 100]))
    | st.builds(cj.ScaleOffset, st.floats(-1e4, 1e4), st.floats(1e-3, 1e4)),
)
def test_cast_value_and_scale_offset_stay_within_their_bound_or_raise(array, codec):
    try:
        result = round_trip(codec, array)
    except cj.ConfigError:
        assert isinstance(codec, cj.ScaleOffset)
        assert array.dtype.kind != "f"
    except cj.DataLossError:
        assert np.any(array != 0) or getattr(codec, "offset", 0)  # zero fits every dtype
    else:
        assert_within_bound(codec, array, result)


ZARR_CASES = [
    ([cj.ScaleOffset(-10, 100), PACKING[1]], WITH_NANS, np.nan),
    ([cj.ScaleOffset(-10, 100), PACKING[1]], WITH_NANS.astype("f8"), np.nan),
    ([cj.ScaleOffset(273.15, 100), cj.CastValue("int16", "nearest-away")], field((13, 20)), 0),
    ([cj.ScaleOffset(5, 0.1)], WITH_NANS, 0),
    ([cj.ScaleOffset(100), cj.CastValue("int8")], field((13, 20)).astype("i2") - 90, 100),
    ([cj.ScaleOffset(3, -7)], field((13, 20)).astype("i8"), 0),
    ([cj.CastValue("int8", "towards-zero", "wrap")], field((13, 20)), 0),
    ([cj.CastValue("uint8", out_of_range="clamp")], field((13, 20)).astype("i4") - 25, 0),
    ([cj.CastValue("float16", "towards-negative")], WITH_NANS, np.nan),
]


@needs_cast_value
@pytest.mark.parametrize(("filters", "data", "fill"), ZARR_CASES)
@pytest.mark.parametrize("shards", [None, (8, 20)])
def test_codecjar_stores_the_same_values_as_the_codecs_in_zarr(filters, data, fill, shards):
    options = {
        "shape": data.shape,
        "dtype": data.dtype,
        "chunks": (4, 10),
        "shards": shards,
        "fill_value": fill,
    }
    zarr_codecs = [
        zarr.registry.get_codec_class(codec.codec_name).from_dict(codec.to_dict()) for codec in filters
    ]
    assert list(map(cj.as_codec, zarr_codecs)) == filters
    stores = {}, {}, {}
    for store, create, codecs in zip(
        stores,
        (zarr.create_array, zarr.create_array, cj.create_array),
        (zarr_codecs, filters, filters),
        strict=True,
    ):
        create(store, filters=codecs, compressors=None, **options)[:11] = data[:11]
    expected = read_with_zarr(stores[0])
    for store in stores:
        np.testing.assert_array_equal(read_with_zarr(store), expected)
        np.testing.assert_array_equal(cj.open_array(store)[...], expected)


@pytest.mark.slow
@pytest.mark.parametrize(("filters", "data", "fill"), ZARR_CASES)
def test_cast_value_and_scale_offset_arrays_reopen_and_take_partial_writes(filters, data, fill, engine):
    store = {}
    engine.create_array(
        store, shape=data.shape, dtype=data.dtype, chunks=(8, 8), fill_value=fill, filters=filters
    )
    for row, values in enumerate(data):
        engine.open_array(store)[row] = values
    np.testing.assert_array_equal(engine.open_array(store)[...], round_trip(filters, data))


@needs_cast_value
def test_filters_before_a_shard_pass_on_their_fill_value():
    store = {}
    shard = zarr.codecs.ShardingCodec(chunk_shape=(2, 10))
    options = {
        "chunks": (8, 20),
        "fill_value": np.nan,
        "filters": PACKING,
        "serializer": shard,
        "compressors": None,
    }
    for create in cj.create_array, zarr.create_array:
        create(store, shape=WITH_NANS.shape, dtype="f4", overwrite=True, **options)[:3] = WITH_NANS[:3]
        for result in read_with_zarr(store), cj.open_array(store)[...]:
            np.testing.assert_allclose(
                result, np.where(np.arange(13)[:, None] < 3, WITH_NANS, np.nan), atol=0.006
            )


@pytest.mark.slow
def test_cast_value_and_scale_offset_need_no_optional_library(tmp_path):
    source = """
        import pickle, sys
        sys.modules["cast_value_rs"] = sys.modules["imagecodecs"] = None
        import numpy as np, zarr, codecjar as cj
        codes = {"encode": {"NaN": 0}, "decode": {0: "NaN"}}
        filters = [cj.ScaleOffset(-1, 2), cj.CastValue("uint8", scalar_map=codes)]
        data = np.array([2.5, np.nan, 7, 9])
        cj.create_array(sys.argv[1], data=data, chunks=(1,), shards=(2,), fill_value=np.nan, filters=filters)
        with cj.enable():
            enabled = zarr.open_array(sys.argv[1])
        for array in cj.open_array(sys.argv[1]), enabled:
            np.testing.assert_array_equal(pickle.loads(pickle.dumps(array))[...], data)
        print(cj.verify(sys.argv[1]).ok)
        """
    assert run_python(source, tmp_path) == "True\n"
    if HAS_CAST_VALUE:
        assert zarr.registry.get_codec_class("cast_value") is zarr.codecs.CastValue


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (200.004, "stands for nan"),
        (199, "range 0 to 65535"),
        (900, "range 0 to 65535"),
        (np.inf, "scalar_map"),
    ],
)
@pytest.mark.parametrize("create", [cj.create_array, zarr.create_array])
def test_a_value_that_is_out_of_range_or_would_get_the_code_of_nan_raises(value, message, create):
    with pytest.raises(cj.DataLossError, match=message):
        create({}, data=np.array([250, np.nan, value], "f4"), fill_value=np.nan, filters=PACKING)


@pytest.mark.parametrize("data", [[250, 300.004], [250, 300.123]], ids=["becomes one", "is one"])
def test_a_write_raises_if_a_value_would_become_or_stop_being_the_missing_value(data):
    sentinel = 300 if data[1] < 300.1 else 300.123
    with pytest.raises(cj.DataLossError, match="value for missing"):
        cj.create_array(
            {}, data=np.array(data), fill_value=np.nan, filters=PACKING, attributes={"_FillValue": sentinel}
        )


def test_a_scalar_map_without_a_decode_entry_refuses_the_mapped_value():
    codec = cj.CastValue("uint8", scalar_map={"encode": [[float("nan"), 0]]})
    assert round_trip(codec, np.array([0.0, 3])).tolist() == [0, 3]
    with pytest.raises(cj.DataLossError, match="decode"):
        round_trip(codec, np.array([np.nan]))


def test_equivalent_scalar_maps_give_equal_codecs():
    # The hexadecimal strings are the bits of a float32: NaN here, and 1.0 below.
    equivalent_maps = [
        {"encode": {np.nan: 0.0}, "decode": {0: np.float32("nan")}},
        {"decode": [(0, "0x7fc00000"), (0, 5)], "encode": [("NaN", 0)]},
    ]
    assert {cj.CastValue(np.uint16, scalar_map=scalar_map) for scalar_map in equivalent_maps} == {PACKING[1]}
    assert PACKING[1].to_dict()["configuration"] == {"data_type": "uint16", "scalar_map": NAN_AS_ZERO}
    assert cj.as_codec({"name": "scale_offset"}) == cj.as_codec(
        {"name": "scale_offset", "configuration": {"scale": "0x3f800000"}}
    )


@pytest.mark.parametrize(
    ("filters", "dtype", "fill", "message"),
    [
        (PACKING, "f4", 0, "fill value"),
        (PACKING, "f4", 250.004, "would come back"),
        ([cj.CastValue("int8")], "f4", np.nan, "scalar_map"),
        ([cj.CastValue("int8")], "f4", 1.5, "would come back"),
        ([cj.ScaleOffset(0.5)], "i4", 0, "integer"),
        ([cj.ScaleOffset(9)], "u2", 0, "fill_value"),
        ([cj.ScaleOffset(0, 1e9)], "f2", 0, "cannot hold"),
        ([PACKING[1]], "i4", 1, "NaN"),
        ([*PACKING, cj.CastValue("uint8", out_of_range="clamp")], "f4", np.nan, "no bound"),
        ([cj.ScaleOffset(0, 7), cj.CastValue("uint8", out_of_range="clamp")], "i4", 0, "no bound"),
        ([cj.CastValue("float32"), cj.ScaleOffset(0, 0.5)], "i2", 0, "zarr without codecjar"),
    ],
)
def test_what_cannot_work_is_refused_at_creation(filters, dtype, fill, message):
    with pytest.raises(cj.ConfigError, match=message):
        cj.create_array({}, shape=4, dtype=dtype, fill_value=fill, filters=filters)


@pytest.mark.parametrize("dtype", ["f4", ">f8"])
def test_a_sharded_array_is_refused_unless_its_filters_can_store_zero(dtype):
    """Without a code for zero, zarr without codecjar could not use the array."""
    options = {"data": WITH_NANS.astype(dtype), "chunks": (4, 10), "fill_value": np.nan, "filters": PACKING}
    for module in cj, zarr:
        with cj.enable(), pytest.raises(cj.ConfigError, match="can store zero"):
            module.create_array({}, shards=(8, 20), **options)
    np.testing.assert_allclose(cj.create_array(store := {}, **options)[...], WITH_NANS, atol=0.006)
    read = read_with_zarr if HAS_CAST_VALUE else cj.open_array
    np.testing.assert_allclose(read(store)[...], WITH_NANS, atol=0.006)


def test_a_lossy_serializer_raises_rather_than_store_what_cast_value_cannot_decode():
    data = np.tile(np.array([0, 65535, 65535, 0, 65535], "u2"), (9, 3))
    with pytest.raises(cj.DataLossError, match="cannot read"):
        round_trip([cj.CastValue("float32"), cj.SPERR(900)], data)


# Compatibility with zarrs, the Rust implementation

INTEGERS = (field((13, 20)) * 7).astype("u2")
SIGNED = INTEGERS.astype("i2") - 1960
ZARRS_CASES = [
    ([cj.Reshape([-1])], INTEGERS),
    ([cj.Reshape([[0, 1]])], INTEGERS),
    ([cj.Reshape([[0], 1, -1])], INTEGERS),
    ([cj.Reshape([5, 7]), zarr.codecs.TransposeCodec(order=(1, 0))], INTEGERS),
    ([cj.BitPack()], INTEGERS > 1960),
    ([cj.BitPack("first_byte")], INTEGERS > 1960),
    ([cj.BitPack("last_byte", last_bit=10)], INTEGERS),
    ([cj.BitPack(first_bit=3, last_bit=13)], INTEGERS << 3),
    ([cj.BitPack(first_bit=1, last_bit=9)], SIGNED * 2),
    ([cj.BitPack(last_bit=2)], (SIGNED % 8 - 4).astype("i1")),
    ([cj.BitPack(last_bit=60)], SIGNED.astype("i8") << 50),
    ([cj.BitPack(last_bit=12)], INTEGERS.astype("u8")),
    ([cj.BitPack(first_bit=12)], SIGNED.astype("f4")),
    ([cj.BitPack("first_byte", 12)], (SIGNED * (1 - 2j)).astype("c8")),
]


@pytest.mark.parametrize(("codecs", "data"), ZARRS_CASES)
def test_codecjar_stores_the_same_bytes_as_zarrs(codecs, data, tmp_path, engine):
    chunks = (5, 7)
    if getattr(codecs[0], "first_bit", 0):  # zarrs ignores first_bit when it reads a part of a chunk
        data = data[:10, :14].copy()
    options = {"filters": codecs} if isinstance(codecs[0], cj.Reshape) else {"serializer": codecs[0]}
    engine.create_array(tmp_path / "codecjar", data=data, chunks=chunks, compressors=None, **options)
    stored = json.loads((tmp_path / "codecjar/zarr.json").read_text())["codecs"]
    write_with_zarrs(tmp_path / "zarrs", data, chunks, stored)
    np.testing.assert_array_equal(read_with_zarrs(tmp_path / "codecjar"), data, strict=True)
    np.testing.assert_array_equal(engine.open_array(tmp_path / "zarrs")[...], data, strict=True)
    assert (tmp_path / "codecjar/c/1/1").read_bytes() == (tmp_path / "zarrs/c/1/1").read_bytes()


@given(data=st.data(), dtype=st.sampled_from(NUMBERS[:8]), size=st.integers(1, 20))
def test_bit_pack_keeps_exactly_what_fits(data, dtype, size):
    first = data.draw(st.integers(0, np.iinfo(dtype).bits - 1))
    count = data.draw(st.integers(1, np.iinfo(dtype).bits - first))
    low = -(1 << count - 1) if dtype[0] == "i" else 0
    codes = data.draw(st.lists(st.integers(low, low + (1 << count) - 1), min_size=size, max_size=size))
    pipeline = cj.Pipeline(cj.BitPack("none", first, first + count - 1))
    array = np.array([c << first for c in codes], dtype)
    expected = sum(code % (1 << count) << count * at for at, code in enumerate(codes))
    assert bytes(pipeline.encode(array)) == expected.to_bytes(math.ceil(size * count / 8), "little")
    np.testing.assert_array_equal(round_trip(pipeline, array), array)
    unrepresentable = [(low - 1) << first, (low + (1 << count)) << first]
    if first > 0:
        unrepresentable.append(1)  # Its only bit lies below the first one that is kept.
    for outside in unrepresentable:
        if np.iinfo(dtype).min <= outside <= np.iinfo(dtype).max:
            with pytest.raises(cj.DataLossError, match=f"bits {first} to"):
                pipeline.encode(np.append(array, np.array(outside, dtype)))


@pytest.mark.parametrize(
    ("codec", "dtype"), [(cj.BitPack(last_bit=11), "i4"), (cj.BitPack("first_byte"), "u2")]
)
def test_an_array_that_zarrs_would_misread_cannot_be_created_but_can_be_opened(codec, dtype, tmp_path):
    data = SIGNED.astype(dtype)
    with pytest.raises(cj.ConfigError, match="zarrs"):
        cj.create_array({}, data=data, serializer=codec)
    write_with_zarrs(tmp_path, data, data.shape, [codec.to_dict()])
    np.testing.assert_array_equal(cj.open_array(tmp_path)[...], data)
    cj.open_array(tmp_path)[...] = data
    with pytest.raises(Exception, match=r"not equal|size of a decoded"):
        np.testing.assert_array_equal(read_with_zarrs(tmp_path), data)


@pytest.mark.parametrize(
    "shape", [[7], [3, -1], [[1], [0]], [[0, 2]], [[1], 4], [-1, -1], [0], "ab"], ids=str
)
def test_reshape_refuses_a_shape_that_does_not_fit_the_chunk(shape):
    with pytest.raises(cj.ConfigError, match="Reshape"):
        cj.create_array({}, shape=(9, 9), chunks=(4, 5), dtype="u1", filters=[cj.Reshape(shape)])


def test_a_transpose_after_a_reshape_that_adds_axes_is_refused_in_a_zarr_array():
    """zarr could not open such an array. A standalone `Pipeline` has no such limit."""
    filters = [cj.Reshape([2, 2, -1]), zarr.codecs.TransposeCodec(order=(2, 0, 1))]
    np.testing.assert_array_equal(round_trip(filters, INTEGERS), INTEGERS)
    with pytest.raises(cj.ConfigError, match="put Reshape after the transpose"):
        cj.create_array({}, data=INTEGERS, filters=filters)


def test_reshape_applies_to_each_chunk_or_to_a_whole_packed_array():
    array = zarr.create_array({}, data=INTEGERS, chunks=(4, 5), **zarr_arguments(cj.Reshape([2, 10])))
    np.testing.assert_array_equal(array[...], INTEGERS)
    large = field((1000, 600))
    np.testing.assert_array_equal(
        cj.pack(large, [cj.Reshape([600, 10, 100]), cj.AxisDelta(1)]).unpack(), large
    )


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16", "u1", "i2", "u4", "i8"])
@pytest.mark.parametrize("keepbits", [3, 60])
def test_an_array_that_zarrs_wrote_with_bitround_is_read_and_written_alike(dtype, keepbits, tmp_path, engine):
    data = ((field((13, 20)) - 269) * (5 + 2j if dtype[0] == "c" else 5)).astype(dtype)
    codecs = [{"name": "bitround", "configuration": {"keepbits": keepbits}}, BYTES]
    write_with_zarrs(tmp_path, data, (5, 7), codecs)
    expected = read_with_zarrs(tmp_path)
    array = pickle.loads(pickle.dumps(engine.open_array(tmp_path)))
    np.testing.assert_array_equal(array[...], expected, strict=True)
    array[...] = data[::-1]
    array.attrs["kept"] = True
    assert json.loads((tmp_path / "zarr.json").read_text())["codecs"][0] == codecs[0]
    np.testing.assert_array_equal(read_with_zarrs(tmp_path), expected[::-1])


@given(array=arrays.arrays(st.sampled_from(NUMBERS[:8]), 8), keepbits=st.integers(1, 64))
def test_rounded_integers_keep_their_bound(array, keepbits):
    codec = cj.as_codec({"name": "bitround", "configuration": {"keepbits": keepbits}})
    result = round_trip(pickle.loads(pickle.dumps(codec)), array)
    assert all(abs(a - b) << keepbits <= abs(a) for a, b in zip(array.tolist(), result.tolist(), strict=True))
    np.testing.assert_array_equal(round_trip(codec, result), result)
