"""xarray objects as sources: their decoded values are kept, even where their encodings would change them."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import codecjar as cj

from helpers.climate_dataset import climate
from helpers.source_files import convert_reporting, load, netcdf_file

PACKING = {"dtype": "i2", "scale_factor": 20 / 65000, "_FillValue": -32767}
DAYS = np.array(["2000-01-01", "2000-01-02T06", "NaT"], "M8[ns]")


@pytest.mark.parametrize("max_error", [None, 0.01])
def test_files_with_different_packing_are_not_forced_into_the_first_ones(max_error, tmp_path):
    for name, low in ("winter", 250.0), ("summer", 290.0):
        dataset = xr.Dataset({"t": (("time", "x"), low + np.linspace(0, 20, 8)[None])}, {"time": [low]})
        dataset.to_netcdf(tmp_path / f"{name}.nc", encoding={"t": PACKING | {"add_offset": low + 10}})
    with xr.open_mfdataset([tmp_path / "winter.nc", tmp_path / "summer.nc"]) as both:
        (warning,) = convert_reporting(both, tmp_path / "b", max_error=max_error).warnings
        assert warning.startswith("t: its encoding")
        assert both.t.encoding["dtype"] == "i2"
        with cj.enable():
            assert np.abs(load(tmp_path / "b").t - both.t).max() <= (max_error or 0)
        assert cj.compare(both, tmp_path / "b", max_error=max_error).ok

        # xarray itself applies the first file's packing, so the second file's values overflow.
        both.to_zarr(wrapped := {}, consolidated=False)
        assert cj.compare(both, wrapped, max_error=0.01).arrays["t"].max_error > 20


UNFIT_ENCODINGS = {
    "rounding": ([1.2345, 2], {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1}),
    "a narrower float": ([0.1, 2], {"dtype": "f4"}),
    "a narrower integer": ([300, 2], {"dtype": "u1"}),
    "a large integer as a float": ([2**53 + 1, 2], {"dtype": "f8"}),
    "NaN as an integer": ([np.nan, 2], {"dtype": "i4"}),
    "data that equals the fill value": ([-999.0, np.nan], {"_FillValue": -999.0}),
    "dates that overflow": (
        DAYS[:2] + np.timedelta64(9000, "D"),
        {"dtype": "i2", "units": "hours since 1900-01-01"},
    ),
    "dates as float32": (DAYS + np.timedelta64(1, "s"), {"dtype": "f4", "units": "seconds since 1900-01-01"}),
}


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("kind", UNFIT_ENCODINGS)
def test_an_encoding_that_cannot_hold_the_values_is_not_applied(kind, lazy, zarr_format, tmp_path):
    values, encoding = UNFIT_ENCODINGS[kind]
    dataset = xr.Dataset({"v": xr.Variable("x", values, encoding=encoding)})
    source = dataset.chunk(x=1) if lazy else dataset
    (warning,) = convert_reporting(source, tmp_path, zarr_format=zarr_format).warnings
    assert warning.startswith("v: its encoding")
    xr.testing.assert_identical(load(tmp_path), dataset)
    assert cj.compare(source, tmp_path).ok


def test_missing_text_stays_missing_and_mixed_objects_are_refused(tmp_path):
    dataset = xr.Dataset({"name": ("x", np.array(["", np.nan], object))})
    cj.convert(dataset, tmp_path)
    xr.testing.assert_identical(load(tmp_path), dataset)
    dataset["mixed"] = "x", np.array(["a", 1], object)
    with pytest.raises(cj.ConfigError, match=r"exclude=\['mixed'\]"):
        cj.convert(dataset, {})
    assert list(cj.convert(dataset, {}, exclude=["mixed"]).changes) == ["name"]


@pytest.fixture
def awkward_file(tmp_path):
    """A NetCDF file with a calendar, bounds, characters, packing, two fill values and `_Unsigned`."""
    with netcdf_file(path := tmp_path / "a.nc", time=3, side=2, letters=4) as file:
        time = file.createVariable("time", "f8", "time")
        time[:] = [0.5, 1.5, 2.5]
        time.setncatts({"units": "days since 1850-1-1", "calendar": "noleap", "bounds": "time_bounds"})
        file.createVariable("time_bounds", "f8", ("time", "side"))[:] = [[0, 1], [1, 2], [2, 3]]
        file.createVariable("station", "S1", ("time", "letters"))[:] = (
            np.array([b"abc", b"", b"defg"]).view("S1").reshape(3, 4)
        )
        variables = {
            "single": ("i2", -1, {"scale_factor": np.float32(0.01), "add_offset": np.float32(273.15)}),
            "two_fills": ("f4", -1, {"missing_value": np.float32(77)}),
            "unsigned": ("i1", -1, {"_Unsigned": "true"}),
            "seen": ("i4", -1, {"units": "hours since 2000-01-01"}),
        }
        for name, (dtype, fill, attributes) in variables.items():
            variable = file.createVariable(name, dtype, "time", fill_value=fill)
            variable[:] = [-100, -1, 77]
            variable.setncatts(attributes)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("options", [{}, {"decode_cf": False}, {"decode_coords": "all"}], ids=str)
def test_every_exact_conversion_compares_equal(options, zarr_format, awkward_file, tmp_path):
    dataset = load(awkward_file, **options)
    for name, source in ("of the file", awkward_file), ("of the dataset", dataset):
        cj.convert(source, target := tmp_path / name, zarr_format=zarr_format)
        assert zarr.open_array(target / "single").dtype == "i2"
        found, expected = load(target), load(awkward_file)
        xr.testing.assert_allclose(found.single, expected.single, rtol=2e-7)  # JSON has no float32
        xr.testing.assert_equal(found.drop_vars("single"), expected.drop_vars("single"))
        for pair in (dataset, target), (target, dataset), (dataset, awkward_file), (dataset, dataset):
            assert cj.compare(*pair).ok, (name, cj.compare(*pair))


@pytest.mark.parametrize(
    ("name", "index", "value", "error", "masks"),
    [
        ("time", 1, 1.75, 0.25, 0),
        ("time_bounds", (2, 1), 4, 1, 0),
        ("seen", 0, -97, 3, 0),
        ("seen", 1, 0, 0, 1),
        ("station", (2, 3), b"x", np.inf, 0),
        ("single", 2, 78, pytest.approx(0.01, rel=1e-2), 0),
        ("unsigned", 0, -101, 1, 0),
    ],
)
def test_compare_sees_a_change_to_any_kind_of_variable(name, index, value, error, masks, awkward_file):
    cj.convert(awkward_file, target := {})
    zarr.open_array(target, path=name)[index] = value
    found = cj.compare(load(awkward_file), target).arrays
    assert (found[name].max_error, found[name].masks_changed) == (error, masks)
    assert [path for path, each in found.items() if not each.ok] == [name]


def test_dates_are_compared_after_decoding():
    dataset = xr.Dataset(
        {"when": ("x", DAYS), "span": ("x", DAYS - DAYS[0]), "kind": ("x", pd.array(["a", "b", "c"]))}
    )
    encoding = {"when": {"units": "hours since 1999-01-01"}}
    dataset.assign(kind=("x", ["a", "b", "c"])).to_zarr(store := {}, encoding=encoding, consolidated=False)
    assert cj.compare(dataset, store).ok
    zarr.open_array(store, path="when").attrs["units"] = "hours since 1999-01-02"
    assert cj.compare(dataset, store).arrays["when"].max_error == 24


def test_a_coordinate_that_has_become_data_is_a_difference():
    dataset = xr.Dataset({"t": ("x", [1.0, 2])}, {"height": 2.0})
    dataset.reset_coords().to_zarr(store := {}, consolidated=False)
    assert cj.compare(dataset, store).groups == {"": ("a coordinate on one side only: height",)}


# include and exclude


def converted_paths(source, **options):
    """Convert, check the result against the source, and return the paths of the converted arrays."""
    report = cj.convert(source, target := {}, **options)
    assert cj.compare(
        source, target, **{key: options[key] for key in options.keys() & {"include", "exclude"}}
    ).ok
    assert {key.rpartition("/")[0] for key in target if "/c" not in key} >= report.changes.keys()
    assert not report.copied_files
    return set(report.changes)


@pytest.mark.parametrize("kind", ["object", "file", "store"])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_an_included_variable_brings_its_coordinates(kind, tmp_path):
    source = tree = xr.DataTree.from_dict(
        {"/": climate(2), "/sea/ice": xr.Dataset({"h": ("lon", np.ones(40))})}
    )
    if kind == "file":
        tree.to_netcdf(source := tmp_path / "a")
    elif kind == "store":
        tree.to_zarr(source := tmp_path / "a")
    coordinates = {"time", "lat", "lat_bnds", "lon", "altitude"}
    assert converted_paths(source, include=["t2m"]) == {"t2m", *coordinates}
    assert converted_paths(source, include=["u1*"], exclude=["u100", "altitude"]) == {"u10", *coordinates} - {
        "altitude"
    }
    assert converted_paths(source, include=["/sea/"]) == {"sea/ice/h", "lon"}
    assert converted_paths(source, exclude=["sea", "[a-t]*"], codecs={"t2m": cj.Zstd()}) == {"u10", "u100"}
    assert cj.suggest_all(source, include="height").keys() == {"height"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": ["t2n"]}, "did you mean 't2m'"),
        ({"exclude": "x*"}, "matches no"),
        ({"include": []}, "empty"),
        ({"exclude": [3]}, "list of paths"),
    ],
)
def test_a_pattern_that_matches_nothing_is_refused(options, message):
    for tool in cj.convert, cj.compare:
        with pytest.raises(cj.ConfigError, match=message):
            tool(climate(2), {} if tool is cj.convert else climate(2), **options)


def test_a_damaged_array_can_be_excluded(tmp_path):
    climate(2).to_zarr(tmp_path, consolidated=False)
    (tmp_path / "sst/zarr.json").write_text("{")
    assert "sst" not in converted_paths(tmp_path, exclude=["sst"])
