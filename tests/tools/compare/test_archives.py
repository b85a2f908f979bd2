"""`compare(sources, store, concat_dim=)`, on stores that xarray wrote."""

import pickle

import numpy as np
import pytest
import xarray as xr
import zarr

import codecjar as cj

from helpers.archives import edit_file, temperatures, write_month, write_months

PACKINGS = [(0.001, 280.0), (0.00123, 279.5), (0.0007, 281.25)]


@pytest.fixture
def paths(tmp_path):
    return write_months(tmp_path, [6, 5, 9], each=lambda number: {"packing": PACKINGS[number], "run": number})


@pytest.fixture(params=[2, 3])
def store(request, paths):
    """The files as unpacked floats, with other time units."""
    joined = xr.concat(map(xr.load_dataset, paths), "time", data_vars="minimal").drop_encoding()
    joined.time_bnds.encoding = {"dtype": "f8"}
    joined.time.encoding = {"units": "minutes since 1990-01-01", "dtype": "f8"}
    joined.to_zarr(
        store := {}, zarr_format=request.param, encoding={"t2m": {"chunks": (4, 3, 8)}}, consolidated=False
    )
    return store


def test_other_packing_time_units_and_attributes_are_no_difference(paths, store):
    comparison = cj.compare(paths[::-1], store, concat_dim="time")
    assert (comparison.ok, comparison.coverage) == (True, 1)
    assert set(comparison.arrays) == {"t2m", "time", "time_bnds", "lat", "lon", "mask"}
    assert comparison.not_compared == ("attributes that differ from the store's: run",)
    assert pickle.loads(pickle.dumps(comparison)) == comparison


def test_some_sources_cover_a_part_of_the_store(paths, store, tmp_path):
    assert cj.compare(paths[1], store, concat_dim="time").covered_steps == 5
    comparison = cj.compare([paths[2], paths[0], paths[0]], store, concat_dim="time")
    assert (comparison.ok, comparison.covered_steps, comparison.store_steps) == (True, 15, 20)
    every_third = xr.load_dataset(paths[2]).isel(time=slice(None, None, -3))
    assert cj.compare(every_third, store, concat_dim="time").coverage == 3 / 20


@pytest.mark.parametrize(("name", "index"), [("t2m", (7, 2, 3)), ("time_bnds", (7, 1)), ("mask", (1, 1))])
def test_a_changed_value_is_found_at_its_index_in_the_store(paths, store, name, index):
    zarr.open_array(store, path=name)[index] += 0.5
    for sources in paths, paths[1]:
        comparison = cj.compare(sources, store, concat_dim="time")
        assert [path for path, array in comparison.arrays.items() if not array.ok] == [name]
        found = comparison.arrays[name]
        assert (found.changed, found.worst, found.max_error) == (1, index, pytest.approx(0.5, 1e-4))
    assert cj.compare(paths[0], store, concat_dim="time").ok == (name != "mask")
    assert cj.compare(paths, store, concat_dim="time", max_error={name: 0.51}).ok


def test_a_changed_mask_is_a_difference(paths, store):
    zarr.open_array(store, path="t2m")[7, 2, 3] = np.nan
    found = cj.compare(paths, store, concat_dim="time", max_error=100).arrays["t2m"]
    assert (found.ok, found.masks_changed, found.worst) == (False, 1, (7, 2, 3))


def test_a_source_that_the_store_lacks_is_a_difference(paths, store, tmp_path):
    later = write_month(tmp_path / "later.nc", 20, 4)
    partly = write_month(tmp_path / "partly.nc", 18, 3, packing=PACKINGS[2])
    comparison = cj.compare([*paths, later, partly], store, concat_dim="time")
    assert (comparison.ok, comparison.coverage) == (False, 1)
    assert comparison.absent_steps == {str(later): 4, str(partly): 1}
    assert all(array.ok for array in comparison.arrays.values())
    alone = cj.compare(later, store, concat_dim="time")
    assert (alone.ok, alone.coverage) == (False, 0)


@pytest.mark.parametrize(
    ("change", "path", "text"),
    [
        (lambda file: file["t2m"].setncattr("units", "degC"), "t2m", "the units 'degC'"),
        (lambda file: file["time"].setncattr("calendar", "noleap"), "time", "the calendar 'noleap'"),
        (lambda file: file["time"].setncattr("calendar", "noleap"), "t2m", "its coordinate time"),
    ],
)
def test_what_would_keep_a_file_from_being_joined_is_a_difference(paths, store, change, path, text):
    edit_file(paths[1], change)
    for sources in paths, paths[1]:
        comparison = cj.compare(sources, store, concat_dim="time")
        assert not comparison.ok
        assert text in comparison.arrays[path].differences[0]


def test_a_variable_on_one_side_is_a_difference_unless_it_is_excluded(paths, store):
    zarr.open_group(store).create_array("added", shape=(), dtype="f4")
    edit_file(paths[0], lambda file: file.createVariable("extra", "f4"))
    comparison = cj.compare(paths[0], store, concat_dim="time")
    assert (comparison.ok, comparison.only_in_first, comparison.only_in_second) == (
        False,
        ("extra",),
        ("added",),
    )
    assert (
        "lacks the variable extra"
        in cj.compare(paths, store, concat_dim="time").arrays["extra"].differences[0]
    )
    assert cj.compare(paths, store, concat_dim="time", exclude=["extra", "added"]).ok


def test_floats_are_compared_with_a_packed_store(paths):
    cj.convert(paths[1], store := {})
    unpacked = xr.load_dataset(paths[1]).drop_encoding()
    assert cj.compare(unpacked, store, concat_dim="time").ok
    exact = unpacked.assign(t2m=unpacked.t2m.copy(data=temperatures(6, 5)))
    assert 1e-4 < cj.compare(exact, store, concat_dim="time").arrays["t2m"].max_error <= 0.00123 / 2


def test_sources_without_a_coordinate_are_compared_from_the_start():
    store = zarr.create_array({}, data=np.arange(5))
    assert cj.compare([np.arange(2), np.arange(2, 4)], store, concat_dim=0).coverage == 0.8
    assert not cj.compare([np.arange(2, 4), np.arange(2)], store, concat_dim=0).ok
    assert cj.compare([np.arange(4), np.arange(4, 7)], store, concat_dim=0).absent_steps == {"sources[1]": 2}
