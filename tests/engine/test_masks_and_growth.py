"""Masked data, partial writes and growing arrays.

Masked elements are stored as missing values, and an element that was never written shows the fill value.
"""

import asyncio
import os

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import codecjar as cj

from helpers.support import bytes_of, contents, field, zarr_arguments

MASK = [False, True, False]


def masked(dtype, values=(1, 2, 3)):
    """Return three values, of which the middle one is masked."""
    return np.ma.masked_array(np.array(values).astype(dtype), MASK)


def assign(method, array, values):
    """Write `values` to the whole of `array` by the given method."""
    if method == "append":
        array.resize(0)
        array.append(values)
    elif method == "async":
        asyncio.run(array.async_array.setitem(..., values))
    elif method == "points":
        array.vindex[[0, 1, 2]] = values
    elif method == "enabled":
        with cj.enable():
            zarr.open_array(array.store)[...] = values
    elif method == "one by one":
        for index, value in enumerate(values):
            array[index] = value
    else:
        array[...] = {"dask": da.from_array, "list": list, "slice": np.ma.asarray}[method](values)


@pytest.mark.parametrize(
    "method", ["slice", "points", "append", "async", "enabled", "one by one", "dask", "list"]
)
@pytest.mark.parametrize(
    ("dtype", "attributes", "expected"),
    [
        ("f4", {}, [1, np.nan, 3]),
        ("f4", {"missing_value": -999}, [1, -999, 3]),
        ("i2", {"_FillValue": -1, "missing_value": -2}, [1, -1, 3]),
        ("i2", {}, None),
    ],
)
def test_masked_elements_become_the_missing_value(method, dtype, attributes, expected):
    array = cj.create_array(store := {}, shape=3, dtype=dtype, attributes=attributes)
    if expected is None:
        with pytest.raises(cj.DataLossError, match="no missing value"):
            assign(method, array, masked("i4"))
    else:
        assign(method, array, masked("i4"))
        np.testing.assert_array_equal(zarr.open_array(store)[...], expected)


@pytest.mark.parametrize(
    ("data", "options", "expected", "attributes"),
    [
        (masked("f8"), {}, [1, np.nan, 3], {}),
        (masked("M8[s]"), {}, np.array([1, "NaT", 3], "M8[s]"), {}),
        (masked("i4"), {}, [1, 999999, 3], {"_FillValue": 999999}),
        (masked("i4"), {"fill_value": -1}, [1, -1, 3], {"_FillValue": -1}),
        (masked("u1", [63, 2, 255]), {}, [63, 0, 255], {"_FillValue": 0}),
        (masked("U1"), {"attributes": {"missing_value": ""}}, ["1", "", "3"], {"missing_value": ""}),
        (np.ma.masked_array([True, False], [False, False]), {}, [True, False], {}),
    ],
)
def test_create_array_keeps_a_mask(data, options, expected, attributes):
    cj.create_array(store := {}, data=data, **options)
    np.testing.assert_array_equal(zarr.open_array(store)[...], expected)
    assert dict(zarr.open_array(store).attrs) == attributes


def test_a_mask_that_cannot_be_kept_is_refused_before_the_store_is_touched():
    for data, options in (masked("?"), {}), (masked("i2"), {"attributes": {"_FillValue": 3}}):
        with pytest.raises(cj.DataLossError):
            cj.create_array(store := {}, data=data, **options)
        assert not store


def test_the_masked_constant_in_a_list_does_not_round_the_other_values():
    array = cj.create_array(store := {}, shape=(2, 2), dtype="i8", attributes={"_FillValue": -1})
    array[...] = [[2**60 + 1, np.ma.masked], [np.ma.masked, np.ma.masked]]
    assert zarr.open_array(store)[...].tolist() == [[2**60 + 1, -1], [-1, -1]]
    with pytest.raises(OverflowError):
        cj.create_array({}, shape=2, dtype="i1", attributes={"_FillValue": -1})[:] = [300, np.ma.masked]


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_xarray_sees_a_mask_in_format_2(dtype, tmp_path):
    group = cj.open_group(tmp_path, zarr_format=2)
    group.create_array("a", data=masked(dtype, [0, 1, 2]), attributes={"_ARRAY_DIMENSIONS": ["x"]})
    with xr.open_zarr(tmp_path, consolidated=False) as dataset:
        np.testing.assert_array_equal(dataset.a, [0, np.nan, 2])


def test_masked_blocks_in_a_dask_array_of_plain_type_are_kept_or_refused():
    def lazy(dtype):
        return da.concatenate(
            [da.ones(2, dtype=dtype), da.from_delayed(dask.delayed(masked)(dtype), (3,), dtype)]
        )

    cj.create_array(assigned := {}, shape=5, dtype="f8")[:] = lazy("f8")
    cj.convert(lazy("f8"), converted := {})
    for store in assigned, converted:
        np.testing.assert_array_equal(zarr.open_array(store)[...], [1, 1, 1, np.nan, 3])
    with pytest.raises(cj.DataLossError, match="masked blocks"):
        cj.convert(lazy("i4"), {})


@pytest.mark.parametrize(
    ("values", "pandas_dtype", "dtype", "missing"),
    [([2**60 + 1, None], "Int64", "i8", -1), (["a", None], "string", "T", "?"), ([7, np.nan], "f8", "u1", 0)],
)
def test_pandas_missing_values_are_a_mask(values, pandas_dtype, dtype, missing):
    series = pd.Series(values, dtype=pandas_dtype)
    cj.create_array(store := {}, shape=2, dtype=dtype, attributes={"missing_value": missing})[:] = series
    assert zarr.open_array(store)[...].tolist() == [values[0], missing]
    with pytest.raises(cj.DataLossError, match="no missing value"):
        cj.create_array({}, shape=2, dtype=dtype)[:] = series


@pytest.mark.parametrize("value", [True, "a"])
def test_a_list_of_arrays_without_dimensions_is_plain_data(value):
    cj.create_array(store := {}, shape=2, dtype=np.array(value).dtype)[:] = [np.array(value)] * 2
    assert zarr.open_array(store)[...].tolist() == [value] * 2


def test_a_group_keeps_a_mask_too():
    cj.open_group(store := {})["a"] = masked("f4")
    np.testing.assert_array_equal(zarr.open_array(store, path="a")[...], [1, np.nan, 3])


def test_an_empty_mask_is_plain_data():
    plain = np.ma.masked_array([999999, 2], [False, False])
    cj.convert(plain, store := {})
    assert (zarr.open_array(store)[...].tolist(), dict(zarr.open_array(store).attrs)) == ([999999, 2], {})


@pytest.mark.parametrize("dtype", ["f8", "?", "T", "U9"])
def test_assigning_none_or_an_arbitrary_object_is_a_type_error(dtype):
    array = cj.create_array(store := {}, data=np.ones(3, dtype))
    before = bytes_of(store)
    calls = [
        lambda: array.set_basic_selection(slice(2)),
        lambda: array.set_orthogonal_selection([0]),
        lambda: array.set_mask_selection(mask=np.ones(3, bool)),
        lambda: array.__setitem__(0, None),
        lambda: array.__setitem__(0, {"a": 1}),
        lambda: array.__setitem__(..., [object()] * 3),
        lambda: array.append(None),
    ]
    for call in calls:
        with pytest.raises(TypeError):
            call()
    assert bytes_of(store) == before


CODECS = [
    [cj.SPERR(0.01)],
    [cj.ZFPY(tolerance=0.5)],
    [cj.Delta()],
    [cj.BitRound(7), cj.SPERR(1.5)],
    [cj.Quantize(0), cj.SPERR(0.6)],
    [cj.Quantize(0), cj.ZFPY(tolerance=4)],
    [cj.AsType("f4"), cj.BitRound(9), cj.ZFPY(tolerance=1)],
    [cj.BitRound(9), cj.Quantize(0)],
    [cj.FixedScaleOffset(0, 4), cj.ZFPY(tolerance=2)],
]


@pytest.mark.slow
@given(
    codecs=st.sampled_from(CODECS),
    fill=st.sampled_from([0, np.nan, -9999]),
    shards=st.sampled_from([None, (16, 8)]),
    steps=st.lists(
        st.tuples(st.sampled_from(["write", "grow"]), st.integers(0, 9), st.integers(0, 9)), max_size=3
    ),
)
def test_writing_or_growing_leaves_all_other_elements_unchanged_or_raises(codecs, fill, shards, steps):
    data = np.round(field((12, 10), "f8") * 64) / 64
    options = {"chunks": (8, 8), "shards": shards, "fill_value": fill} | zarr_arguments(*codecs)
    array = cj.create_array({}, data=data, **options)
    for action, row, column in steps:
        expected = array[...]
        try:
            if action == "write":
                array[row, column] = 281
                expected[row, column] = array[row, column]
            else:
                array.resize((array.shape[0] + row, array.shape[1] + column))
                expected = np.pad(expected, [(0, row), (0, column)], constant_values=fill)
        except cj.DataLossError:
            pass
        np.testing.assert_array_equal(cj.open_array(array.store)[...], expected)


def test_a_resize_and_a_partial_write_succeed_when_lossy_codecs_can_keep_the_old_values():
    data = field((12, 10), "f8")
    array = cj.create_array(
        {}, data=data, chunks=(8, 8), **zarr_arguments(cj.Quantize(0), cj.ZFPY(tolerance=4))
    )
    expected = np.pad(array[...], [(0, 3), (0, 3)])
    array.resize((15, 13))
    array[0, 0] = expected[0, 0] = 280.125
    np.testing.assert_array_equal(zarr.open_array(array.store)[...], expected)


def test_growing_raises_if_the_new_elements_cannot_hold_the_fill_value():
    array = cj.create_array({}, data=np.arange(5.0), chunks=(4,), fill_value=np.nan, filters=[cj.Delta()])
    with pytest.raises(cj.DataLossError, match=r"cannot grow.*c/1"):
        array.resize(6)
    assert array.append([5, 6]) == zarr.open_array(array.store).shape == (7,)


def test_a_chunk_is_replaced_by_a_rename(tmp_path, monkeypatch):
    array = cj.create_array(tmp_path, data=np.ones(300), chunks=(1,))
    renamed = []
    replace = os.replace

    def record_replace(old, new):
        renamed.append(new)
        replace(old, new)

    monkeypatch.setattr(os, "replace", record_replace)
    array[...] = 2
    assert len(set(renamed)) == 300 == len(contents(tmp_path)) - 1
    assert (zarr.open_array(tmp_path)[...] == 2).all()


@pytest.mark.parametrize("length", [2**63, 2**70])
def test_a_length_that_numpy_cannot_index_is_refused_everywhere(length):
    with pytest.raises(cj.ConfigError, match=r"2\*\*63"):
        cj.create_array(store := {}, shape=(length, 2), chunks=(9, 2), dtype="f4")
    assert not store
    with pytest.raises(cj.ConfigError, match=r"2\*\*63"):
        cj.create_array(store, shape=9, dtype="f4").resize(length)
    text = store["zarr.json"].to_bytes().replace(b"9", str(length).encode(), 1)
    store["zarr.json"] = type(store["zarr.json"]).from_bytes(text)
    assert "2**63" in cj.info(store)[""].problem
    assert "2**63" in cj.verify(store).unreadable[""]
    for call in lambda: cj.open_array(store), lambda: cj.convert(store, {}), lambda: cj.compare(store, store):
        with pytest.raises(cj.ConfigError, match=r"2\*\*63"):
            call()
