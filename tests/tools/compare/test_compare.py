"""`compare`: its error statistics, the differences that it lists, and its cost."""

import json
import pickle
import tracemalloc

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import codecjar as cj
from codecjar.cli.main import main

from helpers.climate_dataset import climate, written
from helpers.support import field


def in_memory_array(data, **options):
    return zarr.create_array({}, data=np.asarray(data), **options)


@pytest.mark.slow
@given(data=st.data(), shape=arrays.array_shapes(min_dims=0, max_side=7))
def test_error_statistics_match_numpy(data, shape):
    values = st.sampled_from([0, 1, 2.5, -7, np.nan, -999])
    first, second = (data.draw(arrays.arrays("f4", shape, elements=values)) for _ in range(2))
    chunks = [tuple(data.draw(st.integers(1, length)) for length in shape) for _ in range(2)]
    pair = (
        in_memory_array(each, chunks=chunk_shape, attributes={"missing_value": -999})
        for each, chunk_shape in zip((first, second), chunks, strict=True)
    )
    found = cj.compare(*pair, max_error=2).arrays[""]
    masks = [np.isnan(each) | (each == -999) for each in (first, second)]
    errors = np.where(masks[0] | masks[1], np.nan, np.abs(first - second))
    valid = errors[~np.isnan(errors)]
    assert (found.changed, found.masks_changed) == ((valid > 0).sum(), (masks[0] != masks[1]).sum())
    assert found.max_error == valid.max(initial=0)
    assert found.rms_error == pytest.approx(np.sqrt(np.mean(valid**2)) if valid.size else 0)
    assert found.ok == (found.max_error <= 2 and not found.masks_changed)
    if found.changed:
        assert found.worst == np.unravel_index(np.nanargmax(errors), shape)


@pytest.mark.parametrize(
    ("first", "second", "error"),
    [
        (np.array([2**63 - 1]), np.array([2**63 - 2]), 1),
        (np.array([2**53 + 1]), np.array([2.0**53]), 1),
        (np.array([2**64 - 1], "u8"), np.array([-1]), 2.0**64),
        (np.array([0, 255], "u1"), np.array([255, 255], "u1"), 255),
        (np.array([np.inf, 1]), np.array([np.inf, 1]), 0),
        (np.array([np.inf, 1]), np.array([-np.inf, 1]), np.inf),
        (np.array([1e300, 0]), np.array([-1e300, 0]), 2e300),
        (np.array([1 + 1j]), np.array([4 + 5j]), 5),
        (np.array([True, False]), np.array([True, True]), 1),
        (np.array(["2000", "NaT"], "M8[D]"), np.array(["2001", "NaT"], "M8[D]"), 366),
        (np.array(["a", "b"], "T"), np.array(["a", "b"]), 0),
        (np.array(["a", "b"], "T"), np.array(["a", "c"], "T"), np.inf),
        (np.array(["1"]), np.array([1]), np.inf),
        (np.array([(1, np.nan)], "i2,f4"), np.array([(1, np.nan)], "i2,f4"), 0),
        (np.array([1.5], ">f4"), np.array([1.5], "<f4"), 0),
        (np.empty((0, 3)), np.empty((0, 3)), 0),
    ],
)
def test_max_error_is_right_for_any_dtype(first, second, error):
    comparison = cj.compare(first, in_memory_array(second))
    assert (comparison.arrays[""].max_error, comparison.ok) == (error, error == 0)


def test_errors_are_in_physical_units_even_if_the_packing_differs():
    first = in_memory_array(
        np.array([10, 20, -1], "i2"), attributes={"scale_factor": 0.5, "add_offset": 100, "_FillValue": -1}
    )
    found = cj.compare(first, in_memory_array([105, 110.25, np.nan])).arrays[""]
    assert (found.max_error, found.masks_changed, found.worst) == (0.25, 0, (1,))
    assert [text.split()[0] for text in found.differences] == ["dtype", "attribute", "attribute", "attribute"]


@pytest.mark.parametrize("formats", [(2, 3), (3, 2)])
def test_a_change_of_format_is_no_difference(formats, tmp_path):
    first, second = (written(tmp_path / str(number), number) for number in formats)
    cj.convert(first, third := {}, zarr_format=formats[1], chunks=5)
    for other in second, third, climate():
        comparison = cj.compare(first, other)
        assert comparison.ok, comparison
    assert pickle.loads(pickle.dumps(comparison)) == comparison


@pytest.mark.slow
def test_differences_in_members_metadata_and_masks_are_listed(tmp_path, capsys):
    changed = climate().drop_vars("u100").rename_dims(site="place").assign(extra=1).isel(side=[0])
    changed["region"] = changed.region.astype("i4")
    changed["lon"] = changed.lon + 0.001
    changed.t2m.attrs["units"] = "\x1b[31mC"
    changed.attrs["title"] = "other"
    changed.sst[2, 3, 4] = np.nan
    paths = str(written(tmp_path / "a", 2)), str(written(tmp_path / "b", 3, changed))
    found = cj.compare(*paths, max_error=1)
    assert (found.only_in_first, found.only_in_second) == (("u100",), ("extra",))
    assert found.groups == {"": ("attribute 'title': 'made up' and 'other'",)}
    assert {path: each.differences for path, each in found.arrays.items() if not each.ok} == {
        "lat_bnds": ("shape (30, 2) and (30, 1)",),
        "lon": (),
        "region": ("dtype int16 and int32",),
        "sst": (),
        "station": ("dimensions ('site',) and ('place',)",),
        "t2m": ("attribute 'units': 'K' and '\\x1b[31mC'",),
    }
    assert (found.arrays["sst"].masks_changed, found.arrays["sst"].worst) == (1, (2, 3, 4))
    assert cj.compare(*paths, max_error={"lon": 0.01}).arrays["lon"].ok
    assert main(["compare", *paths, "--plot", str(tmp_path / "map.png")]) == 1
    assert "only in the first: u100" in capsys.readouterr().out
    assert main(["compare", *paths, "--json"]) == 1
    assert (
        json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["arrays"]["lat_bnds"]["max_error"]
        == "Infinity"
    )


def test_an_array_is_not_a_group():
    assert not cj.compare(in_memory_array([1]), zarr.create_group({})).ok


def test_damage_is_an_error_and_not_a_difference():
    zarr.create_array(store := {}, data=field(99))
    store["c/0"] = store["c/0"][:9]
    with pytest.raises(cj.CorruptDataError, match="c/0"):
        cj.compare(field(99), store)


def test_huge_sparse_arrays_cost_only_their_stored_chunks():
    pair = [
        zarr.create_array({}, shape=(2**20, 2**20), chunks=(length, length), dtype="f4")
        for length in (100, 64)
    ]
    pair[0][5, 7] = pair[1][5, 7] = 3
    pair[1][999_999, 12] = 2**20
    found = cj.compare(*pair).arrays[""]
    assert (found.worst, found.changed, found.rms_error) == ((999_999, 12), 1, 1)


def test_peak_memory_is_under_half_the_size_of_the_data(tmp_path):
    data = np.tile(field((100, 1000)), (160, 1))
    pair = [
        cj.create_array(tmp_path / str(rows), data=data, chunks=(rows, 500), compressors=None)
        for rows in (100, 160)
    ]
    tracemalloc.start()
    try:
        with zarr.config.set({"threading.max_workers": 2}):
            assert cj.compare(*pair).ok
        assert tracemalloc.get_traced_memory()[1] < data.nbytes / 2
    finally:
        tracemalloc.stop()
