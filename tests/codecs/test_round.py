"""`Round` keeps its bound and every special value, and stores arrays that other libraries read unaided."""

import copy
import json
import math
import pickle
from fractions import Fraction

import numcodecs
import numpy as np
import pytest
import tensorstore
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import codecjar as cj
from codecjar.core import registry

from helpers.support import bytes_of, field, round_trip

DATA = field((20, 30))
ROUNDED = np.rint(DATA * 8) / 8  # 1/8 is the largest power of two whose half is within 0.1
LAYOUTS = {
    "format 2": {"zarr_format": 2, "chunks": (8, 7)},
    "format 2, order F": {"zarr_format": 2, "chunks": (8, 7), "order": "F"},
    "format 3": {"chunks": (8, 7)},
    "shards": {"chunks": (4, 5), "shards": (8, 10)},
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
format_3_layouts = pytest.mark.parametrize("layout", [LAYOUTS["format 3"], LAYOUTS["shards"]])


def read_with_tensorstore(path):
    driver = "zarr3" if (path / "zarr.json").exists() else "zarr"
    return tensorstore.open({"driver": driver, "kvstore": f"file://{path}"}).result().read().result()


@given(
    npst.arrays(npst.integer_dtypes() | npst.unsigned_integer_dtypes() | npst.floating_dtypes(), 20),
    st.floats(0, allow_infinity=False) | st.floats(0, 300),
)
def test_each_value_is_within_the_bound_and_rounding_twice_changes_nothing(values, max_error):
    if values.dtype.kind == "f":
        limits = np.finfo(values.dtype)
        values[:3] = limits.min, limits.max, limits.smallest_subnormal
    else:
        limits = np.iinfo(values.dtype)
        values[:3] = limits.min, limits.max, limits.max - 1
    rounded = round_trip([cj.Round(max_error)], values)
    assert round_trip([cj.Round(max_error)], rounded).tobytes() == rounded.tobytes()
    is_finite = np.isfinite(values)
    assert rounded[~is_finite].tobytes() == values[~is_finite].tobytes()
    for old, new in zip(values[is_finite].tolist(), rounded[is_finite].tolist(), strict=True):
        assert abs(Fraction(old) - Fraction(new)) <= Fraction(max_error)


@pytest.mark.parametrize(("max_error", "step"), [(0.01, 2**-6), (0.25, 0.5), (0.2499, 0.25), (1, 2), (7, 8)])
def test_the_step_is_the_largest_power_of_two_within_the_bound(max_error, step):
    floats, integers = np.linspace(-50, 50, 999), np.arange(-50, 50, dtype="i1")
    assert round_trip([cj.Round(max_error)], floats).tolist() == (np.rint(floats / step) * step).tolist()
    assert round_trip([cj.Round(max_error)], integers).tolist() == (np.rint(integers / step) * step).tolist()


@every_layout
@pytest.mark.parametrize("dtype", ["f4", ">f8"])
def test_the_store_is_that_of_an_array_of_rounded_values(layout, dtype, tmp_path):
    cj.create_array(ours := {}, data=DATA.astype(dtype), codecs=[cj.Round(0.1), cj.Blosc()], **layout)
    cj.create_array(plain := {}, data=ROUNDED.astype(dtype), codecs=[cj.Blosc()], **layout)
    assert bytes_of(ours) == bytes_of(plain)
    cj.create_array(tmp_path, data=DATA.astype(dtype), serializer=cj.Round(0.1), **layout)
    np.testing.assert_array_equal(read_with_tensorstore(tmp_path), ROUNDED)


@every_layout
def test_pickles_and_copies_of_a_handle_go_on_rounding_but_a_reopened_array_does_not(layout, tmp_path):
    array = cj.create_array(tmp_path, shape=DATA.shape, dtype="f4", codecs=cj.Round(0.1), **layout)
    array.attrs["units"] = "K"
    handles = [pickle.loads(pickle.dumps(array)), copy.deepcopy(array), array.with_config({"order": "C"})]
    for handle in *handles, cj.open_array(array, cache_bytes=9999):
        handle[...] = DATA
        np.testing.assert_array_equal(read_with_tensorstore(tmp_path), ROUNDED)
        cj.open_array(tmp_path)[...] = DATA
        np.testing.assert_array_equal(read_with_tensorstore(tmp_path), DATA)


@every_layout
def test_partial_writes_and_appends_leave_earlier_values_alone(layout):
    array = cj.open_group({}, zarr_format=layout.get("zarr_format", 3)).create_array(
        "a", data=DATA[:5], codecs=cj.Round(0.1), **{k: v for k, v in layout.items() if k != "zarr_format"}
    )
    array.append(DATA[5:])
    array[3:11, 4] = DATA[3:11, 4]
    np.testing.assert_array_equal(array[...], ROUNDED)


@format_3_layouts
def test_it_rounds_in_zarrs_own_arrays_and_in_their_pickles(layout, tmp_path):
    array = zarr.create_array(tmp_path, shape=DATA.shape, dtype="f4", serializer=cj.Round(0.1), **layout)
    array[:9] = DATA[:9]
    pickle.loads(pickle.dumps(array))[9:] = DATA[9:]
    np.testing.assert_array_equal(array[...], ROUNDED)
    np.testing.assert_array_equal(read_with_tensorstore(tmp_path), ROUNDED)
    assert "round" not in json.dumps(copy.deepcopy(array.metadata.to_dict()), default=str).lower()


@format_3_layouts
@pytest.mark.parametrize("use_dask", [False, True])
def test_it_rounds_as_an_xarray_encoding(layout, use_dask, tmp_path):
    dataset = xr.Dataset({"t": (("y", "x"), np.where(DATA > 289, np.nan, DATA))})
    encoding = {"t": {"serializer": cj.Round(0.1), **layout}}
    source = dataset.chunk(y=8) if use_dask else dataset
    source.to_zarr(tmp_path, encoding=encoding, zarr_format=3, consolidated=False)
    np.testing.assert_array_equal(
        read_with_tensorstore(tmp_path / "t"), np.where(DATA > 289, np.nan, ROUNDED)
    )


@every_layout
@pytest.mark.parametrize("dtype", ["i2", "f4"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fill_value": -999}, [-999, -1000, -1000, 8]),
        ({"fill_value": -1000}, [-999, -1000, -1001, 8]),
        ({"attributes": {"_FillValue": -999}}, [-999, -1000, -1000, 8]),
        ({"attributes": {"missing_value": -1000}}, [-999, -1000, -1001, 8]),
        ({"attributes": {"valid_range": [-999, 7]}}, [-999, -1000, -1001, 7]),
    ],
)
def test_missing_values_stay_exact_and_no_value_becomes_one(layout, dtype, options, expected):
    values = np.array([[-999, -1000, -1001, 7]], dtype)
    array = cj.create_array({}, data=values, codecs=cj.Round(5), **options, **layout)
    assert array[...].tolist() == [expected]


@pytest.mark.parametrize("missing", [-32768, -32767, 32767])
def test_the_usual_missing_integers_survive_even_where_no_codec_is_told_of_them(missing, tmp_path):
    dataset = xr.Dataset({"t": ("x", [np.nan, -32766.0, 5.0, 32766.0])})
    encoding = {"t": {"serializer": cj.Round(2), "dtype": "i2", "_FillValue": missing}}
    dataset.to_zarr(tmp_path, encoding=encoding, zarr_format=3, consolidated=False)
    np.testing.assert_array_equal(xr.open_zarr(tmp_path, consolidated=False).t, [np.nan, -32766, 4, 32766])


def test_it_rounds_before_a_third_party_compressor_in_format_2():
    array = cj.create_array({}, data=DATA, codecs=[cj.Round(0.1), numcodecs.Base64()], zarr_format=2)
    np.testing.assert_array_equal(zarr.open_array(array.store)[...], ROUNDED)


def test_it_takes_the_name_bytes_in_no_registry():
    with cj.enable():
        assert zarr.registry.get_codec_class("bytes") is zarr.codecs.BytesCodec
    assert registry.find_by_name("bytes") is None
    assert type(cj.as_codec(cj.Round(1).to_dict())) is zarr.codecs.BytesCodec


@pytest.mark.parametrize("max_error", [-1, math.nan, math.inf, "0.1", None, True])
def test_a_bound_that_is_no_finite_number_is_refused(max_error):
    with pytest.raises(cj.ConfigError, match="max_error"):
        cj.Round(max_error)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_what_it_cannot_do_is_refused_at_creation(zarr_format):
    for dtype in "c8", "bool", "M8[s]":
        with pytest.raises(cj.ConfigError, match="integers or floats"):
            cj.create_array({}, shape=1, dtype=dtype, codecs=cj.Round(1), zarr_format=zarr_format)
    with pytest.raises(cj.ConfigError, match="no bound"):
        cj.create_array({}, shape=1, dtype="i4", codecs=[cj.Delta(), cj.Round(1)], zarr_format=zarr_format)


def test_plain_zarr_is_never_given_format_2_arguments_that_would_not_round():
    with pytest.raises(cj.ConfigError, match="create_array"):
        cj.zarr_kwargs([cj.Round(1), cj.Zstd()], DATA, zarr_format=2)
