"""Guards against data loss: values come back exactly or within the stated bound, or the write raises."""

import re

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import codecjar as cj
from codecjar._zarr_compat import evolve_gets_filtered_dtype

from helpers.error_bounds import assert_within_bound
from helpers.support import SHARED, field, needs_shared, round_trip, zarr_arguments

FLOATS = st.sampled_from(["f2", "f4", "f8", ">f4"])
INTEGERS = st.sampled_from(["i1", "u1", "i2", "u2", "i4", ">u4", "i8", "u8"])
SHAPES = arrays.array_shapes(min_dims=0, max_dims=5, max_side=5)
# Stores 200 to 855.35 in steps of 0.01, so it can hold neither 0 nor NaN.
PACKING = cj.FixedScaleOffset(200, 100, astype="u2")


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24, dtype=">i4").reshape(4, 6),
        np.asfortranarray(np.arange(24).reshape(4, 6) ** 2),
        np.array([250, 3, 255, 0], "u1"),
        np.array([-(2**63), 2**63 - 1, 0]),
        np.array([1.5, 2.5, 1024]),
    ],
)
def test_delta_is_exact(array):
    np.testing.assert_array_equal(round_trip(cj.Delta(), array), array, strict=True)


@pytest.mark.parametrize(
    ("codec", "values", "dtype", "message"),
    [
        (cj.Delta(), [1, np.nan, 2], "f4", "nan.*Shuffle or PCodec"),
        (cj.Delta(), [1, np.inf, 2], "f4", "2.0.*Shuffle or PCodec"),
        (cj.Delta(), [1e20, 1, 2, 3], "f8", "1.0.*Shuffle or PCodec"),
        (cj.Delta(), [1, 0, 1], "?", "False.*PackBits"),
        (cj.Delta(astype="i1"), [1, 300], "i4", "300.*widen astype"),
        (
            cj.FixedScaleOffset(0, 10, astype="u1"),
            [1, 30],
            "f8",
            r"30.0 as uint8 \(range 0.0 to 25.5\): widen",
        ),
        (cj.FixedScaleOffset(0, 10, astype="u1"), [-1, 1], "f4", "-1.0.*widen"),
        (cj.FixedScaleOffset(0, 10, astype="i4"), [np.nan], "f4", "nan.*Quantize"),
        (cj.FixedScaleOffset(0, 1, astype="i8"), [2.0**63], "f8", "widen"),
        (cj.FixedScaleOffset(0, 1), [2**60 + 1], "i8", "1152921504606846977"),
        (cj.FixedScaleOffset(0, 0.01), [32767], "i2", "32767"),
        (cj.FixedScaleOffset(0, 1e10), [1e30], "f4", "1e.30"),
        (cj.AsType("i1"), [300], "i4", "300.*widen"),
        (cj.AsType("u4"), [-1], "i4", "-1.*widen"),
        (cj.AsType("f4"), [1e300], "f8", "1e.300.*widen"),
        (cj.AsType("c8"), [1e300j], "c16", "1e.300"),
        (cj.AsType("i4"), [1.5], "f8", "1.5"),
        (cj.AsType("f4"), [2**24 + 1], "i4", "16777217"),
        (cj.AsType("M8[D]"), ["2020-01-01T12"], "M8[h]", "2020-01-01T12"),
        (cj.AsType("U2"), ["abc"], "U3", "abc"),
        (cj.AsType("S3"), ["é"], "U3", "encode"),
    ],
)
def test_a_value_that_would_not_come_back_raises_before_it_is_stored(codec, values, dtype, message):
    array = zarr.create_array({}, shape=len(values), dtype=dtype, filters=[codec])
    with pytest.raises(cj.DataLossError, match=f"{type(codec).__name__} cannot store.*{message}"):
        array[...] = np.array(values, dtype)
    assert array.nchunks_initialized == 0


def test_delta_refuses_a_nan_fill_value_in_a_chunk():
    array = zarr.create_array({}, shape=4, dtype="f4", fill_value=np.nan, filters=[cj.Delta()])
    with pytest.raises(cj.DataLossError, match="nan"):
        array[:2] = 1


@pytest.mark.parametrize(
    ("codecs", "dtype", "options"),
    [
        ([cj.Delta(dtype="i4")], "f4", {}),
        ([cj.Delta(dtype="i8")], "i4", {}),
        ([cj.Delta()], "M8[s]", {}),
        ([cj.Delta(), cj.Quantize(1)], "f4", {}),
        ([cj.Delta(), cj.ZFPY(tolerance=1)], "f4", {}),
        ([cj.Quantize(1, astype="f2")], "f4", {}),
        ([cj.Quantize(1)], "i4", {}),
        ([cj.BitRound(30)], "f4", {}),
        ([cj.AsType("f4")], "f8", {"fill_value": 1e20}),
        ([cj.AsType("i2")], "u1", {}),
        ([cj.PackBits()], "i4", {}),
        ([cj.PCodec()], "u1", {}),
        ([cj.ZFPY()], "i2", {}),
        ([cj.Shuffle(8)], "u1", {}),
        ([cj.JenkinsLookup3(prefix=b"x")], "u1", {}),
        ([cj.LZMA(filters=[{"id": 33}])], "u1", {}),
        ([PACKING], "f4", {}),
        ([PACKING], "f4", {"fill_value": np.nan}),
    ],
    ids=str,
)
@pytest.mark.parametrize("shards", [None, (12,)])
def test_a_configuration_that_cannot_work_is_refused_before_any_chunk_is_stored(
    codecs, dtype, options, shards
):
    store = {}

    def create_and_write():
        array = zarr.create_array(
            store, shape=24, chunks=(6,), shards=shards, dtype=dtype, **zarr_arguments(*codecs), **options
        )
        assert not evolve_gets_filtered_dtype(), "this zarr lets the codecs refuse at creation"
        array[...] = np.ones(24, dtype)

    with pytest.raises(cj.ConfigError):
        create_and_write()
    assert set(store) <= {"zarr.json"}


def test_a_pipeline_counts_the_bytes_that_reach_shuffle():
    """48 bytes of data and 4 of checksum are not a multiple of Shuffle's element size."""
    with pytest.raises(cj.ConfigError, match="52 bytes"):
        cj.Pipeline([cj.CRC32(), cj.Shuffle(8)]).encode(np.ones(6))


@pytest.mark.parametrize("codec", [cj.Blosc(), cj.LZ4()], ids=repr)
def test_a_chunk_past_2_gib_is_refused_at_creation(codec):
    with pytest.raises(cj.ConfigError, match="2 GiB"):
        zarr.create_array({}, shape=2**30, chunks=2**28, dtype="f8", compressors=[codec])


@pytest.mark.parametrize("fill_value", [0, np.nan, 250.004, -9999])
@pytest.mark.parametrize("codec", [PACKING, cj.FixedScaleOffset(273.15, 7, astype="i1")], ids=repr)
def test_the_fixed_scale_offset_error_suggests_no_fill_value_that_looks_like_data(codec, fill_value):
    with pytest.raises(cj.ConfigError, match="CastValue") as caught:
        zarr.create_array({}, shape=4, dtype="f4", filters=[codec], fill_value=fill_value)
    assert not re.search(r"fill_value=[-\d]", str(caught.value))


@pytest.mark.parametrize(
    ("dtype", "stored", "fill_value"), [("f8", "f4", 0.1), ("f4", "u1", np.nan), ("i4", "i1", 999)]
)
def test_the_astype_error_suggests_no_fill_value_that_looks_like_data(dtype, stored, fill_value):
    with pytest.raises(cj.ConfigError) as caught:
        cj.create_array({}, shape=4, dtype=dtype, filters=[cj.AsType(stored)], fill_value=fill_value)
    assert not re.search(r"fill_value=[-\d]", str(caught.value))


@pytest.mark.parametrize(
    "codecs",
    [[cj.BitRound(6)], [cj.Quantize(-2)], [cj.ZFPY(tolerance=50)], [cj.AsType("f4"), cj.BitRound(3)]],
    ids=str,
)
def test_the_fill_value_stays_exact(codecs):
    array = zarr.create_array({}, shape=8, dtype="f8", fill_value=-9999, **zarr_arguments(*codecs))
    array[:3] = [1.234, 5, 7]
    assert array[3:].tolist() == [-9999] * 5


@pytest.mark.parametrize(
    "codec",
    [cj.Quantize(2), cj.Quantize(-37), cj.BitRound(0), cj.BitRound(5), cj.ZFPY(tolerance=0.1)],
    ids=repr,
)
def test_nans_infinities_and_extreme_floats_stay_within_the_bound(codec):
    # NaNs with unusual payloads, which careless rounding would turn into infinities or zeros.
    odd_nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], "u4").view("f4")
    largest = np.finfo("f4").max
    array = np.append(
        np.array([9.97e36, largest, -largest, np.inf, -np.inf, np.nan, 1e-45, 1.25], "f4"), odd_nans
    )
    assert_within_bound(codec, array, round_trip(codec, array))


def check_round_trip(codec, array, fill_value=None, *, may_raise):
    """Assert that a round trip stays within the codec's bound. With `may_raise`, an error passes too."""
    try:
        result = round_trip(codec, array, fill_value)
    except (cj.DataLossError, cj.ConfigError):
        if not may_raise:
            raise
    else:
        assert_within_bound(codec, array, result, fill_value)


@given(arrays.arrays(FLOATS, SHAPES), st.integers(0, 10), st.booleans())
def test_bitround_stays_within_its_bound(array, keepbits, has_fill):
    check_round_trip(cj.BitRound(keepbits), array, array.flat[0] if has_fill else None, may_raise=False)


@given(
    arrays.arrays(FLOATS, SHAPES),
    st.integers(-8, 15) | st.integers(-300, 300),
    st.none() | FLOATS,
    st.booleans(),
)
def test_quantize_stays_within_its_bound(array, digits, astype, has_fill):
    check_round_trip(
        cj.Quantize(digits, astype=astype), array, array.flat[0] if has_fill else None, may_raise=bool(astype)
    )


@given(
    arrays.arrays(FLOATS | INTEGERS, SHAPES),
    st.floats(allow_nan=False, allow_infinity=False),
    st.floats(1e-300, 1e300),
    FLOATS | INTEGERS,
)
def test_fixed_scale_offset_stays_within_its_bound_or_raises(array, offset, scale, astype):
    check_round_trip(cj.FixedScaleOffset(offset, scale, astype=astype), array, may_raise=True)


@given(
    st.data(),
    st.sampled_from(["f4", "f8"]),
    st.floats(-1e3, 1e3),
    st.floats(0.1, 100),
    st.sampled_from(["u1", "i2", "i4"]),
)
def test_fixed_scale_offset_accepts_every_value_in_its_range(data, dtype, offset, scale, astype):
    limits = np.iinfo(astype)
    codes = data.draw(arrays.arrays("f8", 9, elements=st.floats(max(limits.min, -1e9), min(limits.max, 1e9))))
    check_round_trip(
        cj.FixedScaleOffset(offset, scale, astype=astype),
        (codes / scale + offset).astype(dtype),
        may_raise=False,
    )


@given(
    arrays.arrays(FLOATS | INTEGERS, SHAPES),
    FLOATS | INTEGERS,
    st.sampled_from([cj.AsType, lambda to: cj.Delta(astype=to)]),
)
def test_dtype_conversions_stay_within_their_bound_or_raise(array, target, make):
    check_round_trip(make(target), array, may_raise=True)


@given(
    arrays.arrays(st.sampled_from(["f4", "f8", ">f8", "i4", "i8"]), SHAPES),
    st.builds(cj.ZFPY, tolerance=st.floats(0, 1e6))
    | st.builds(cj.ZFPY, st.just(2), rate=st.floats(0.01, 128))
    | st.builds(cj.ZFPY, st.just(3), precision=st.integers(0, 64)),
    st.booleans(),
)
def test_zfp_stays_within_its_bound(array, codec, has_fill):
    check_round_trip(codec, array, array.flat[0] if has_fill else None, may_raise=False)


@given(
    st.integers(1, 4),
    st.integers(-24, 0),
    st.integers(-40, 60),
    st.sampled_from(["f4", "f8"]),
    st.integers(0, 999),
)
def test_zfp_bound_on_noise_near_the_limit_of_its_precision(ndim, relative, magnitude, dtype, seed):
    noise = np.random.default_rng(seed).uniform(-1, 1, (round(4096 ** (1 / ndim)),) * ndim)
    check_round_trip(
        cj.ZFPY(tolerance=2.0 ** (magnitude + relative)),
        (noise * 2.0**magnitude).astype(dtype),
        may_raise=False,
    )


def test_zfp_still_compresses_five_dimensions():
    array = field((3, 4, 4, 8, 16))
    assert len(cj.Pipeline(cj.ZFPY(tolerance=0.1)).encode(array)) < array.nbytes / 2


@pytest.mark.parametrize(
    "name",
    [
        "made up",
        *(pytest.param(name, marks=needs_shared) for name in ("temperature", "geopotential", "basins")),
    ],
)
def test_the_guards_accept_realistic_data(name):
    if name == "made up":
        data = np.where(field((9, 50, 70), seed=1) > 285, np.nan, field((9, 50, 70)))
    else:
        data = np.load(SHARED / "data" / f"{name}.npy").astype("f4")
    chunks = tuple(length // 2 + 1 for length in data.shape)
    low, high = np.floor(np.nanmin(data)), np.nanmax(data)
    packing = cj.FixedScaleOffset(low, 65_535 / (high - low), astype="u2")
    for codec in cj.Quantize(2), cj.BitRound(9), cj.ZFPY(tolerance=0.01), packing:
        if codec is packing:  # Integer packing cannot store NaN.
            fill_value = low
            values = np.nan_to_num(data, nan=low)
        else:
            fill_value = np.nan
            values = data
        array = zarr.create_array(
            {}, data=values, chunks=chunks, fill_value=fill_value, **zarr_arguments(codec)
        )
        assert_within_bound(codec, values, array[...])


@pytest.mark.parametrize(
    ("codecs", "values", "dtype", "bound"),
    [
        ([cj.AsType("f4"), cj.BitRound(10)], [32767, -32768, 5], "i2", 16),
        ([cj.AsType("f4"), cj.Quantize(-1)], [32767, 3], "i2", 5),
        ([cj.AsType("f8"), cj.BitRound(10)], [np.finfo("f4").max], "f4", 0),
        ([cj.AsType("i4"), cj.ZFPY(tolerance=8)], [0, 900, 0, 3, 65535, 0, 65535, 7, 0, 0, 50, 1], "u2", 8),
        ([cj.AsType("f4"), cj.ZFPY(tolerance=512)], [65504, 3, 65504, 7, 65504, 65504], "f2", 512),
    ],
    ids=str,
)
def test_rounding_after_widening_still_fits_the_dtype(codecs, values, dtype, bound):
    array = np.array(values, dtype)
    assert np.abs(round_trip(codecs, array).astype("f8") - array).max() <= bound


@pytest.mark.parametrize(
    ("filters", "serializer"),
    [
        ([cj.FixedScaleOffset(200, 100, astype="i4")], cj.ZFPY(tolerance=50)),
        ([cj.FixedScaleOffset(0, 10), zarr.codecs.TransposeCodec(order=(0,)), cj.BitRound(3)], "auto"),
    ],
)
def test_the_fill_value_stays_exact_through_a_chain(filters, serializer):
    array = zarr.create_array({}, shape=4, dtype="f8", fill_value=200, filters=filters, serializer=serializer)
    array[1:3] = [281.5, 290]
    assert array[::3].tolist() == [200, 200]


@pytest.mark.parametrize("create", [zarr.create_array, cj.create_array])
@pytest.mark.parametrize(
    "filters",
    [
        [cj.Delta(), zarr.codecs.TransposeCodec(order=(1, 0))],
        [cj.FixedScaleOffset(0, 1), cj.AsType("f8"), zarr.codecs.TransposeCodec(order=(1, 0))],
        [cj.Delta(), zarr.codecs.TransposeCodec(order=(0, 1)), cj.BitRound(0)],
    ],
)
def test_chains_with_a_transpose_that_would_be_misread_are_refused(create, filters):
    with pytest.raises(cj.ConfigError):
        create({}, data=np.arange(6.0).reshape(2, 3), filters=filters)


def test_fixed_scale_offset_takes_a_narrower_float():
    check_round_trip(cj.FixedScaleOffset(0, 1000, astype="f4"), field(9999, "f8"), may_raise=False)
