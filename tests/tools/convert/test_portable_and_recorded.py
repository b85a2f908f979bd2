"""`convert` chooses codecs that any library reads, and records the error bounds that it applies."""

import json

import netCDF4
import numpy as np
import pytest
import tensorstore
import xarray as xr
import zarr

import codecjar as cj
from codecjar.cli.main import main

from helpers.climate_dataset import climate
from helpers.source_files import convert_reporting, load, walk_field
from helpers.support import WITHOUT_CODECJAR, run_python

ATTRIBUTE = "codecjar_max_error"
DATA = walk_field(60, 200).astype("f4")


@pytest.fixture
def source(tmp_path):
    """A NetCDF file with a smooth field that has gaps, a packed field, and two-dimensional coordinates."""
    y, x = np.mgrid[:120, :160] / 30
    sst = np.where(np.sin(3 * x) + np.cos(2 * y) > 1.2, np.nan, 280 + 9 * np.sin(x * y)).astype("f4")
    fields = {"sst": (("y", "x"), sst), "wind": (("y", "x"), 20 * np.cos(x + y * y))}
    dataset = xr.Dataset(fields, {"lat": (("y", "x"), (y + np.sin(x) / 9).astype("f4"))})
    packing = {"dtype": "i2", "scale_factor": 0.001, "_FillValue": -32767}
    dataset.to_netcdf(path := tmp_path / "a.nc", encoding={"sst": {"_FillValue": 1e20}, "wind": packing})
    return path


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_by_default_tensorstore_reads_the_choices_and_a_bound_saves_space(source, zarr_format, tmp_path):
    bounds = {"sst": 0.05, "wind": 0.1}
    lossy = cj.convert(source, target := tmp_path / "lossy", max_error=bounds, zarr_format=zarr_format)
    exact = cj.convert(source, {}, prefer="size", zarr_format=zarr_format)
    assert not lossy.unprotected
    with netCDF4.Dataset(source) as file:
        file.set_auto_maskandscale(False)
        for name, bound in {"sst": 0.05, "wind": 100, "lat": 0}.items():
            spec = {"driver": "zarr3" if zarr_format == 3 else "zarr", "kvstore": f"file://{target / name}"}
            stored = tensorstore.open(spec).result().read().result()
            np.testing.assert_allclose(stored, file[name][...], rtol=0, atol=bound)
            assert lossy.changes[name].readers == "any zarr library"
    assert all(lossy.changes[name].bytes_after < exact.changes[name].bytes_after / 1.5 for name in bounds)
    assert load(target).sst.isnull().equals(load(source).sst.isnull())


@pytest.mark.slow
def test_xarray_opens_the_default_result_without_codecjar(source, tmp_path):
    assert main(["convert", str(source), str(tmp_path / "b"), "--max-error", "sst=0.01"]) == 0
    program = (
        "import sys, xarray as xr; difference = xr.open_zarr(sys.argv[1]) - xr.open_dataset(sys.argv[2])\n"
    )
    program += "print(float(abs(difference).sst.max()))"
    assert 0 < float(run_python(WITHOUT_CODECJAR + program, tmp_path / "b", source)) <= 0.01


@pytest.mark.slow
def test_plugins_store_less_but_leave_coordinates_portable(source, monkeypatch):
    portable = cj.suggest_all(source, max_error=0.01)
    smallest = cj.suggest_all(source, max_error=0.01, readers="plugins")
    assert {choice.readers for choice in portable.values()} == {"any zarr library"}
    assert smallest["sst"].ratio > 1.3 * portable["sst"].ratio
    assert smallest["lat"].readers == "any zarr library"
    monkeypatch.setattr("codecjar.tools.suggest.api._MAX_PORTABLE_COORDINATE_BYTES", 1000)
    assert cj.suggest_all(source, readers="plugins")["lat"].ratio > 1.3 * smallest["lat"].ratio


@pytest.mark.slow
def test_suggest_still_ranks_everything(source):
    field = xr.load_dataset(source).sst
    assert (
        cj.suggest(field, max_error=0.01)[0].pipeline
        == cj.suggest(field, max_error=0.01, readers="plugins")[0].pipeline
    )
    assert "with" in cj.suggest(field, max_error=0.01)[0].readers


@pytest.mark.slow
def test_an_array_that_is_a_tiny_share_of_the_dataset_gets_no_plugin():
    noise = np.random.default_rng(0).random((500, 1000))
    smooth = np.arange(20_000, dtype="i4").reshape(100, 200) ** 2
    dataset = xr.Dataset({"noise": (("a", "b"), noise), "smooth": (("y", "x"), smooth)})
    assert "with" in cj.suggest_all(dataset[["smooth"]], readers="plugins")["smooth"].readers
    assert cj.suggest_all(dataset, readers="plugins")["smooth"].readers == "any zarr library"


@pytest.mark.slow
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("readers", ["any", "plugins"])
def test_bounds_are_recorded_in_physical_units_and_add_up(source, readers, zarr_format, tmp_path):
    first, second, third = (tmp_path / name for name in "123")
    cj.convert(source, first, max_error={"sst": 0.01, "wind": 0.05}, readers=readers, zarr_format=zarr_format)
    cj.convert(first, second, max_error={"sst": 0.25})
    cj.convert(second, third, codecs=cj.Zstd(), chunks={"y": 50})
    for store, sst in (first, 0.01), (second, 0.26), (third, 0.26):
        expected = {"sst": sst, "wind": 0.05, "lat": None}
        assert {name: array.max_error for name, array in cj.info(store).items()} == expected
        assert cj.compare(source, store, max_error="recorded").ok
        assert not cj.compare(source, store).ok
    assert load(third).sst.attrs[ATTRIBUTE] == 0.26
    assert abs(load(third).sst - load(source).sst).max() <= 0.26
    assert not cj.compare(source, third, max_error={"wind": "recorded", "sst": 0.01}).ok
    assert cj.compare(source, third, max_error={"wind": "recorded", "sst": 0.3}).ok


def test_a_relative_bound_is_recorded_as_an_absolute_one():
    cj.convert(DATA, target := {}, relative_error=0.01)
    assert zarr.open(target).attrs[ATTRIBUTE] == pytest.approx(0.01 * np.ptp(DATA))


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"shards": {"y": 64}, "chunks": {"y": 32}}])
def test_a_round_that_is_given_as_a_codec_rounds_and_is_recorded(source, layout, tmp_path):
    report = cj.convert(source, target := tmp_path / "b", codecs=[cj.Round(2), cj.Zstd()], **layout)
    assert report.changes["sst"].codecs == ("Round(max_error=2)", "Zstd()")
    assert (load(target).sst.fillna(0) % 4 == 0).all()
    assert {name: array.max_error for name, array in cj.info(target).items()} == {
        "sst": 2,
        "wind": 0.002,
        "lat": None,
    }
    assert cj.compare(source, target, max_error="recorded").ok


def test_workers_round_too(tmp_path):
    cj.create_array(tmp_path / "a", data=DATA, chunks=(20, 200))
    with cj.ProcessPoolExecutor(1) as pool:
        cj.convert(tmp_path / "a", tmp_path / "b", codecs=[cj.Round(0.5), cj.Zstd()], executor=pool)
    np.testing.assert_array_equal(zarr.open(tmp_path / "b")[...], np.rint(DATA))


def test_the_record_never_causes_rounding():
    derived = xr.DataArray(DATA / 7, name="t", attrs={ATTRIBUTE: 0.5})
    for options in {}, {"prefer": "size"}, {"readers": "plugins"}:
        cj.convert(derived, target := {}, **options)
        np.testing.assert_array_equal(cj.open_group(target)["t"][...], derived)


def test_a_record_that_unbounded_codecs_would_make_false_is_dropped_with_a_warning():
    cj.convert(DATA, first := {}, max_error=0.01)
    report = convert_reporting(first, second := {}, codecs=cj.BitRound(3))
    assert [ATTRIBUTE in warning for warning in report.warnings] == [True]
    assert cj.info(second)[""].max_error is None


@pytest.mark.parametrize("value", ["0.1", -1, True, [1], 10**400])
def test_an_invalid_record_allows_nothing(value):
    array = zarr.create_array({}, data=DATA + 0.01, attributes={ATTRIBUTE: value})
    assert cj.info(array)[""].max_error is None
    assert not cj.compare(DATA, array, max_error="recorded").ok


def test_a_new_target_has_no_recorded_bounds_to_use():
    with pytest.raises(cj.ConfigError, match="needs an existing store"):
        cj.convert(DATA, {}, max_error="recorded")


@pytest.mark.slow
def test_the_commands_mention_plugins_and_the_record_and_print_codecs_briefly(tmp_path, capsys):
    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, capsys.readouterr().out

    climate().to_netcdf(source := tmp_path / "a.nc")
    _, printed = run("convert", source, tmp_path / "b", "--max-error", "t2m=0.01")
    assert "--readers plugins" in printed
    assert "imagecodecs" in printed
    assert "Round(0.01), " in printed
    assert "location=" not in printed
    _, printed = run("convert", source, tmp_path / "c", "--max-error", "t2m=0.01", "--readers", "plugins")
    assert "a reader needs zarr-python with" in printed
    assert "--readers plugins" not in printed

    assert "0.01" in run("info", tmp_path / "b")[1]
    listed = json.loads(run("info", tmp_path / "b", "--json")[1])["arrays"]["t2m"]
    assert (listed["max_error"], listed["codecs"][-1]) == (0.01, "CRC32C(location='end')")
    status, printed = run("compare", source, tmp_path / "b")
    assert status == 1
    assert "t2m records an error of up to 0.01" in printed
    assert run("compare", source, tmp_path / "b", "--max-error", "recorded")[0] == 0
