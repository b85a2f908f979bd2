"""The lossy codecs, `suggest`, `convert` and `compare` all respect each convention for missing data."""

import json

import netCDF4
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import codecjar as cj
from codecjar.cli.main import main

from helpers.source_files import convert_reporting, load, netcdf_file, walk_field
from helpers.support import zarr_arguments

LAND = np.add.outer(np.arange(60), np.arange(80)) % 50 > 40
LOWEST = np.finfo("f4").min


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "u2", "i4"])
def test_netcdfs_default_fill_value_is_no_part_of_the_range(dtype, zarr_format, tmp_path):
    data = np.ma.masked_array((walk_field(60, 80) - 200) * 100, LAND).astype(dtype)
    with netcdf_file(path := tmp_path / "a.nc", y=60, x=80) as file:
        file.createVariable("t", dtype, ("y", "x"))[:] = data
    report = cj.convert(path, tmp_path / "b", relative_error={"t": 0.01}, zarr_format=zarr_format)
    found = cj.open_array(tmp_path / "b/t")[...]
    bound = 0.01 * float(np.ptp(data.compressed()))
    np.testing.assert_array_equal(found == np.array(netCDF4.default_fillvals[dtype], dtype), LAND)
    assert np.abs(found.astype("f8") - data).max() == report.changes["t"].max_error <= bound
    assert report.changes["t"].max_error > 0 or dtype[0] != "f"
    assert cj.compare(path, tmp_path / "b", max_error={"t": bound}).ok


@pytest.mark.parametrize("route", ["an exact copy", "xarray's copy", "a dataset", "one variable"])
def test_netcdfs_default_fill_value_is_recognised_in_copies_and_xarray_objects(route, tmp_path):
    data = np.ma.masked_array(walk_field(60, 80), LAND, "f4")
    with netcdf_file(path := tmp_path / "a.nc", y=60, x=80) as file:
        file.createVariable("t", "f4", ("y", "x"))[:] = data
    bound = 0.001 * np.ptp(data.compressed())
    source = tmp_path / "copy"
    if route == "one variable":
        assert 0 < cj.suggest(load(path).t, relative_error=0.001)[0].error <= bound
        return
    if route == "an exact copy":
        cj.convert(path, source)
    elif route == "xarray's copy":
        load(path).to_zarr(source, consolidated=False)
    else:
        source = load(path)
    cj.convert(source, tmp_path / "b", relative_error=0.001)
    assert 0 < np.abs(cj.open_array(tmp_path / "b/t")[...] - data).max() <= bound


def test_no_value_becomes_the_default_fill_value(tmp_path):
    with netcdf_file(path := tmp_path / "a.nc", x=3) as file:
        file.createVariable("n", "i2", "x")[:] = [-32766, 5, 9]
    with pytest.raises(cj.DataLossError, match="-32767"):
        cj.convert(path, {}, codecs={"n": cj.FixedScaleOffset(0, 1 / 7, astype="i2")}, zarr_format=2)
    cj.convert(path, target := {})
    cj.open_group(target)["n"][0] = -32767
    assert cj.compare(path, target, max_error={"n": 5}).arrays["n"].masks_changed == 1


@pytest.mark.parametrize(
    "attributes",
    [{"valid_min": 0.0}, {"valid_range": [0.0, 500.0]}, {"valid_min": 0, "valid_max": 400}],
    ids=str,
)
@pytest.mark.parametrize("readers", [None, "zarr-python"])
def test_invalid_values_stay_invalid_and_valid_ones_valid(attributes, readers, tmp_path):
    rain = np.maximum(walk_field(60, 80) - 280, 0).astype("f4")
    with netcdf_file(path := tmp_path / "a.nc", y=60, x=80) as file:
        variable = file.createVariable("rain", "f4", ("y", "x"))
        variable[:] = np.where(LAND, -9999 - (np.arange(80) % 3), rain)
        variable.setncatts(attributes)
    cj.convert(path, tmp_path / "b", relative_error=0.01, readers=readers)
    found = cj.open_array(tmp_path / "b/rain")[...]
    with netCDF4.Dataset(path) as file:
        np.testing.assert_array_equal(found < 0, file["rain"][:].mask)
    assert 0 < np.abs(found - rain)[~LAND].max() <= 0.01 * rain[~LAND].max()
    assert cj.compare(path, tmp_path / "b", max_error=0.05).ok


@given(
    codecs=st.sampled_from(
        [
            [cj.BitRound(3)],
            [cj.Quantize(0)],
            [cj.ZFPY(tolerance=2)],
            [cj.SPERR(2.0)],
            [cj.FixedScaleOffset(0, 0.5)],
            [cj.FixedScaleOffset(0, 2), cj.BitRound(3)],
        ]
    ),
    limits=st.sampled_from([(0, 100), (0.3, 99.7), (-5.2, 1e3)]),
    steps=st.lists(st.sampled_from([-30, -0.1, 0, 0.1, 7]), min_size=8, max_size=8),
)
def test_no_lossy_codec_moves_a_value_across_the_valid_range(codecs, limits, steps):
    low, high = np.float32(limits)
    data = np.add.outer([low, high], steps).astype("f4")
    options = {"fill_value": np.nan, "attributes": {"valid_range": list(limits)}} | zarr_arguments(*codecs)
    try:
        found = cj.create_array({}, data=data, **options)[...]
    except cj.DataLossError as error:
        assert "valid range" in str(error)  # noqa: PT017
        assert not isinstance(codecs[0], cj.BitRound | cj.Quantize | cj.ZFPY)
    else:
        np.testing.assert_array_equal((found < low) | (found > high), (data < low) | (data > high))


@pytest.mark.parametrize(
    ("dtype", "attributes", "values", "missing"),
    [
        ("i2", {"valid_range": [0, 10]}, [-1, 0, 10, 11], [1, 0, 0, 1]),
        ("i2", {"valid_range": [0, 10], "scale_factor": 0.5}, [-1, 0, 10, 11], [1, 0, 0, 1]),
        (
            "i2",
            {"valid_range": [100.0, 105.0], "scale_factor": 0.5, "add_offset": 100},
            [-1, 0, 10, 11],
            [1, 0, 0, 1],
        ),
        (
            "i2",
            {"valid_range": [7500.0, 32000.0], "scale_factor": 0.02},
            [0, 7500, 9000, 32001],
            [1, 0, 0, 1],
        ),
        ("i1", {"valid_range": [0, -6], "_Unsigned": "true"}, [0, 127, -6, -5], [0, 0, 0, 1]),
        ("i1", {"_FillValue": 255, "_Unsigned": "true"}, [0, 127, -2, -1], [0, 0, 0, 1]),
        ("f4", {"valid_max": 0.1}, [0.1, 0.2, -5, 0], [0, 1, 0, 0]),
        ("f4", {"valid_range": [5, 1], "valid_min": "n/a"}, [0, 3, 9, 1], [0, 0, 0, 0]),
        ("f4", {"GDAL_NODATA": "-3.40282e+38"}, [LOWEST, -3.40282e38, 0, 1], [1, 1, 0, 0]),
        ("f8", {"GDAL_NODATA": "-9999,5"}, [-9999.5, -9999, 0, 1], [1, 0, 0, 0]),
        ("u2", {}, [65535, 0, 1, 2], [0, 0, 0, 0]),
    ],
    ids=str,
)
def test_compare_knows_what_is_missing(dtype, attributes, values, missing):
    array = zarr.create_array({}, data=np.array(values, dtype), attributes=attributes, dimension_names=["x"])
    assert cj.compare(array, np.full(4, np.nan)).arrays[""].masks_changed == 4 - sum(missing)
    assert cj.compare(array, np.where(missing, np.nan, 1.0)).arrays[""].masks_changed == 0


def test_a_wrong_valid_range_does_not_hide_differences_from_compare():
    first, second = (zarr.create_array({}, data=np.array([v]), attributes={"valid_max": 0}) for v in (1, 2))
    assert cj.compare(first, second).arrays[""].max_error == 1


@pytest.mark.parametrize(
    ("text", "nodata"), [("-3.4028234663852886e+38", LOWEST), ("-3.4028235e+38", LOWEST), ("-9999", -9999)]
)
def test_a_geotiffs_nodata_value_stays_missing(text, nodata, tmp_path):
    height = np.where(LAND, nodata, walk_field(60, 80)).astype("f4")
    # 42113 is the TIFF tag GDAL_NODATA.
    tifffile.imwrite(path := tmp_path / "a.tif", height, extratags=[(42113, "s", 0, text, True)])
    zarr.create_group(tmp_path / "b")
    cj.convert(path, tmp_path / "b/height", relative_error=1e-3)
    with cj.enable():
        found = load(tmp_path / "b", consolidated=False).height.values
    np.testing.assert_array_equal(np.isnan(found), LAND)
    assert 0 < np.abs(found - height)[~LAND].max() <= 1e-3 * np.ptp(height[~LAND])


def test_an_absent_tile_holds_the_nodata_value(tmp_path):
    tiles = iter([np.ones((16, 16), "f4"), None])
    tag = (42113, "s", 0, "-3.4028234663852886e+38", True)
    tifffile.imwrite(
        path := tmp_path / "a.tif", tiles, shape=(16, 32), dtype="f4", tile=(16, 16), extratags=[tag]
    )
    with zarr.config.set({"array.read_missing_chunks": False}):
        cj.convert(path, target := {})
        assert cj.compare(path, target).ok
    for array in zarr.open_array(target), cj.open_tiff(path):
        assert array[0, 15:17].tolist() == [1, LOWEST]


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("as_dataset", [False, True])
def test_text_stays_masked(as_dataset, zarr_format, tmp_path):
    with netcdf_file(path := tmp_path / "a.nc", z=4) as file:
        file.createVariable("t", "f4", "z")[:] = 1
        file.createVariable("qc", "S1", "z", fill_value=b" ")[:2] = np.array([b"1", b"4"])
        file.createVariable("name", str, "z", fill_value="")[0] = "a"
        file.createVariable("note", str, "z")[0] = "b"
    source = load(path) if as_dataset else path
    report = convert_reporting(source, tmp_path / "b", zarr_format=zarr_format)
    masked_by_xarray = ["qc", "name", "note"] if zarr_format == 2 else ["name", "note"]
    xr.testing.assert_equal(load(tmp_path / "b")[masked_by_xarray], load(path)[masked_by_xarray])
    assert [text.partition(":")[0] for text in report.warnings] == ([] if zarr_format == 2 else ["qc"])
    assert cj.compare(source, tmp_path / "b").ok
    convert_reporting(undecoded := load(path, decode_cf=False), tmp_path / "c", zarr_format=zarr_format)
    assert cj.compare(undecoded, tmp_path / "c").ok


def test_an_attribute_and_a_fill_value_that_differ_are_both_kept(tmp_path):
    attributes = {"_ARRAY_DIMENSIONS": ["x"], "_FillValue": -9999}
    group = zarr.create_group(tmp_path / "a", zarr_format=2)
    group.create_array("v", data=np.array([5, -9999, 3], "i2"), fill_value=3, attributes=attributes)
    cj.convert(tmp_path / "a", tmp_path / "b", zarr_format=3)
    cj.convert(tmp_path / "b", tmp_path / "c", zarr_format=2)
    assert dict(zarr.open_array(tmp_path / "b/v").attrs) == {"_FillValue": -9999, "missing_value": 3}
    for name in "bc":
        np.testing.assert_array_equal(load(tmp_path / name, consolidated=False).v, [5, np.nan, np.nan])
        assert cj.compare(tmp_path / "a", tmp_path / name).ok


@pytest.mark.parametrize("path", ["v", None])
def test_converting_to_format_2_does_not_turn_the_fill_value_into_a_mask(path, tmp_path):
    zarr.create_array(tmp_path / "a", name=path, data=np.array([7, 1]), fill_value=7, dimension_names=["x"])
    cj.convert(tmp_path / "a", tmp_path / "b", zarr_format=2)
    assert cj.compare(tmp_path / "a", tmp_path / "b").ok
    assert path is None or load(tmp_path / "b", consolidated=False).v.values.tolist() == [7, 1]


def test_a_range_that_overflows_still_gives_a_bound():
    data = walk_field(40, 50)
    data[0, :2] = np.finfo("f8").max, np.finfo("f8").min
    cj.convert(data, target := {}, relative_error=1e-3)
    assert np.abs(cj.open_array(target)[...] - data).max() <= 2e-3 * data[0, 0]


def test_suggest_takes_its_bound_in_physical_units(tmp_path, capsys):
    data = np.random.default_rng(0).normal(0, 300, (64, 64)).astype("i2")
    array = zarr.create_array(tmp_path / "a", data=data, attributes={"scale_factor": 10.0})
    best = cj.suggest(array, max_error=20)[0]
    stored = cj.create_array({}, data=data, **cj.zarr_kwargs(best.pipeline))[...]
    assert 10 * np.abs(stored - data).max() == best.error == 20
    assert main(["suggest", str(tmp_path / "a"), "--max-error", "20", "--json"]) == 0
    assert max(entry["error"] for entry in json.loads(capsys.readouterr().out)) == 20
