"""`convert(sources, target, concat_dim=)`, checked with xarray and netCDF4."""

import os
import pickle
import tempfile

import fsspec
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from fsspec.implementations.memory import MemoryFileSystem

import codecjar as cj
from codecjar.cli.main import main
from codecjar.errors import CodecWarning
from codecjar.tools.archive import downloads

from helpers.archives import (
    assert_holds,
    decode_files,
    decode_store,
    edit_file,
    temperatures,
    write_month,
    write_months,
)
from helpers.support import SHARED, contents, needs_shared

PACKINGS = [(0.001, 280.0), (0.00123, 279.5), (0.0007, 281.25)]


@pytest.fixture
def target(tmp_path):
    return tmp_path / "joined.zarr"


def series(times, values=None, **attributes):
    values = np.arange(len(times)) + 10.0 * hash(str(times)) % 1000 if values is None else values
    return xr.Dataset({"u": ("time", values, attributes)}, {"time": times})


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_64BIT_OFFSET"])
def test_files_are_joined_in_the_order_of_their_coordinate(tmp_path, target, zarr_format, file_format):
    paths = write_months(tmp_path, [5, 1, 7, 4], file_format=file_format)
    shuffled = [paths[2], paths[0], str(paths[3]), paths[1]]
    report = cj.convert(
        shuffled, target, concat_dim="time", zarr_format=zarr_format, chunks={"time": 4, "lat": 4}
    )
    assert_holds(target, paths)
    assert decode_store(target).attrs == {"title": "weather"}
    assert zarr.open_array(target / "t2m").chunks == (4, 4, 8)
    assert not report.warnings
    assert cj.verify(target).ok


def test_a_pattern_gives_files_without_a_coordinate_in_the_order_of_their_numbers(tmp_path, target):
    for number in 10, 9, 1:
        xr.Dataset({"u": ("time", [number, number])}).to_netcdf(tmp_path / f"run{number}.nc")
    cj.convert(tmp_path / "run*.nc", target, concat_dim="time")
    assert xr.open_zarr(target).u.values.tolist() == [1, 1, 9, 9, 10, 10]
    cj.convert([tmp_path / "run10.nc", tmp_path / "run[19].nc"], store := {}, concat_dim="time")
    assert xr.open_zarr(store).u.values.tolist() == [10, 10, 1, 1, 9, 9]
    with pytest.raises(cj.ConfigError, match="nothing matches"):
        cj.convert(tmp_path / "walk*.nc", {}, concat_dim="time")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([[5, 4], [9, 7], [2]], [9, 7, 5, 4, 2]),
        ([[3], [1], [2]], [1, 2, 3]),
        ([[2, 2], [], [0, 1]], [0, 1, 2, 2]),
        ([["c", "d"], ["b", "a"]], ["b", "a", "c", "d"]),
        ([["b", "z"], ["a", "c"]], ["b", "z", "a", "c"]),
        ([[7, 1, 5], [2, 9]], [7, 1, 5, 2, 9]),
        ([[0.75], [0, 1 // 2]], [0, 0, 0.75]),
    ],
    ids=[
        "decreasing",
        "single steps",
        "repeats and empty",
        "text",
        "interleaved text",
        "ids",
        "mixed dtypes",
    ],
)
def test_every_kind_of_coordinate_keeps_its_values_beside_it(given, expected):
    sources = [series(times) for times in given]
    cj.convert(sources, store := {}, concat_dim="time")
    joined = xr.open_zarr(store)
    assert joined.time.values.tolist() == expected
    pairs = [pair for source in sources for pair in zip(source.time.values, source.u.values, strict=True)]
    assert sorted(zip(joined.time.values, joined.u.values, strict=True)) == sorted(pairs)
    assert cj.compare(sources, store, concat_dim="time").ok


def test_several_sources_need_concat_dim(tmp_path, target, capsys):
    paths = write_months(tmp_path, [2, 2])
    cj.convert(paths[0], tmp_path / "first")
    lists = paths, list(map(str, paths)), ["absent.nc"], [str(tmp_path / "first")], [series([0]), series([1])]
    for sources in *lists, str(tmp_path / "*.nc"):
        with pytest.raises(cj.ConfigError, match="concat_dim"):
            cj.convert(sources, target)
    assert main(["convert", *map(str, paths), str(target)]) == 2
    assert "--concat-dim" in capsys.readouterr().err
    assert not target.exists()
    cj.convert(["apple", "pear"], target)
    assert zarr.open_array(target)[:].tolist() == ["apple", "pear"]


def test_a_packing_that_all_files_share_is_kept(tmp_path, target):
    paths = write_months(tmp_path, [3, 4], packing=PACKINGS[1])
    cj.convert(paths, target, concat_dim="time")
    stored = zarr.open_array(target / "t2m")
    assert (stored.dtype, stored.attrs["scale_factor"]) == ("i2", 0.00123)
    assert_holds(target, paths)


@pytest.mark.slow
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ([{"packing": packing} for packing in PACKINGS], "f8"),
        ([{"packing": np.array(packing, "f4")} for packing in PACKINGS], "f4"),
        ([{"packing": PACKINGS[0]}, {}, {"packing": np.array(PACKINGS[1], "f4")}], "f8"),
        ([{"packing": PACKINGS[0], "fill_value": value} for value in (-32768, 32767, -32767)], "f8"),
        ([{"fill_value": value} for value in (1e20, -999, np.nan)], "f4"),
        ([{"dtype": dtype} for dtype in ("f4", "f8", "f4")], "f8"),
        ([{"dtype": "i2", "fill_value": value} for value in (-1, 0, -1)], "f4"),
    ],
    ids=["packing", "float32 packing", "some packed", "packed fill", "fill", "dtype", "integer fill"],
)
def test_each_file_is_decoded_with_its_own_encoding(tmp_path, target, options, dtype, zarr_format):
    paths = write_months(tmp_path, [3, 4, 2], each=options.__getitem__)
    cj.convert(paths, target, concat_dim="time", zarr_format=zarr_format, chunks={"time": 5})
    assert_holds(target, paths)
    stored = zarr.open_array(target / "t2m")
    assert stored.dtype == dtype
    assert not {"scale_factor", "add_offset"} & set(stored.attrs)
    assert cj.compare(paths, target, concat_dim="time").ok
    assert all(cj.compare(path, target, concat_dim="time").ok for path in paths)


def test_what_netcdf_masks_in_one_file_stays_missing(tmp_path, target):
    paths = write_months(
        tmp_path, [3, 4, 2], fill_value=None, each=lambda number: {"packing": PACKINGS[number]}
    )
    edit_file(paths[1], lambda file: file["t2m"].setncattr("valid_range", np.array([-3000, 4000], "i2")))
    cj.convert(paths, target, concat_dim="time")
    expected = []
    for path in paths:
        with netCDF4.Dataset(path) as file:
            expected.append(file["t2m"][:].filled(np.nan))
    assert np.isnan(expected[1]).sum() > np.isnan(temperatures(3, 4)).sum()
    np.testing.assert_array_equal(xr.open_zarr(target).t2m, np.concatenate(expected))


def test_the_valid_range_grows_to_hold_every_file(tmp_path, target):
    paths = write_months(tmp_path, [3, 3])
    for path, limits in zip(paths, [(200, 290), (270, 350)], strict=True):
        edit_file(
            path, lambda file, limits=limits: file["t2m"].setncattr("valid_range", np.array(limits, "f4"))
        )
    cj.convert(paths, target, concat_dim="time")
    attributes = dict(zarr.open_array(target / "t2m").attrs)
    assert (attributes["valid_min"], attributes["valid_max"], attributes.get("valid_range")) == (
        200,
        350,
        None,
    )


def test_unsigned_bytes_and_wider_integers_become_one_integer_dtype():
    unsigned = series([0, 1], np.array([-1, 5], "i1"), _Unsigned="true")
    cj.convert([unsigned, series([2], np.array([-300], "i2"))], store := {}, concat_dim="time")
    assert (xr.open_zarr(store).u.values.tolist(), xr.open_zarr(store).u.dtype) == ([255, 5, -300], "i2")


def test_integers_that_no_common_dtype_holds_are_refused(target):
    sources = [series([0], np.array([2**60 + 1])), series([1], np.array([0.5]))]
    with pytest.raises(cj.DataLossError, match=rf"sources\[0\] has {2**60 + 1}"):
        cj.convert(sources, target, concat_dim="time")
    assert not contents(target)


def write_ids(path, start, values, dtype, fill_value):
    """Write a file whose "id" has these values and then a missing one."""
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", len(values) + 1)
        file.createVariable("time", "i4", ["time"])[:] = start + np.arange(len(values) + 1)
        file.createVariable("id", dtype, ["time"], fill_value=fill_value)[:-1] = np.array(values, dtype)
    return path


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("dtypes", "fill_values", "expected_fill"),
    [
        (["i8", "i8"], [7, 8], -(2**63) + 2),
        (["u8", "u8"], [7, 8], 2**64 - 2),
        (["i8", "i8"], [None, 8], -(2**63) + 2),
        (["i8", "i2"], [-9, -9], -9),
    ],
)
def test_64_bit_integers_with_different_missing_values_stay_exact(
    tmp_path, target, dtypes, fill_values, expected_fill, zarr_format
):
    large = 2**60 + 1
    paths = [
        write_ids(tmp_path / "a.nc", 0, [large, 8], dtypes[0], fill_values[0]),
        write_ids(tmp_path / "b.nc", 3, [7], dtypes[1], fill_values[1]),
        write_ids(tmp_path / "c.nc", 5, [large + 2], dtypes[0], 5),
        write_ids(tmp_path / "d.nc", 7, [5], dtypes[0], 6),
    ]
    cj.convert(paths[:2], target, concat_dim="time", zarr_format=zarr_format)
    cj.convert(paths[2:], target, append_dim="time")
    expected = [large, 8, None, 7, None, large + 2, None, 5, None]
    stored = zarr.open_array(target / "id")[:].tolist()
    assert stored == [expected_fill if value is None else value for value in expected]
    assert xr.open_zarr(target).id.isnull().values.tolist() == [value is None for value in expected]
    assert cj.compare(paths, target, concat_dim="time").ok
    zarr.open_array(target / "id")[0] = large + 1
    assert not cj.compare(paths, target, concat_dim="time").ok


def test_a_valid_integer_never_becomes_the_common_fill_value(tmp_path, target):
    paths = [
        write_ids(tmp_path / "a.nc", 0, [1], "i8", 7),
        write_ids(tmp_path / "b.nc", 2, [-(2**63) + 2], "i8", 8),
    ]
    with pytest.raises(cj.DataLossError, match=rf"b\.nc has {-(2**63) + 2}, which is the _FillValue"):
        cj.convert(paths, target, concat_dim="time")
    assert not contents(target)


def test_attributes_come_from_the_first_and_one_warning_names_those_that_differ(tmp_path, target):
    paths = write_months(
        tmp_path, [2, 2, 2], each=lambda number: {"history": f"run {number}", "nothing": np.nan}
    )
    edit_file(paths[2], lambda file: file["t2m"].setncattr("comment", "corrected"))
    with pytest.warns(CodecWarning) as caught:
        cj.convert(paths[::-1], target, concat_dim="time")
    (message,) = (str(warning.message) for warning in caught if "differ" in str(warning.message))
    assert message.endswith("0.nc, and other sources differ in history, t2m:comment")
    assert xr.open_zarr(target).attrs["history"] == "run 0"


def rewrite(path, change):
    change(xr.load_dataset(path, decode_cf=False)).to_netcdf(path)


FAULTS = {
    "overlaps": lambda path: write_month(path, 2, 3),
    "another grid": lambda path: rewrite(path, lambda dataset: dataset.isel(lon=slice(4))),
    r"lat lacks the dimension 'time'.* at \[0\] .* has 51.0": lambda path: edit_file(
        path, lambda file: file["lat"].__setitem__(0, 51)
    ),
    "mask lacks the dimension": lambda path: edit_file(
        path, lambda file: file["mask"].__setitem__((2, 2), np.nan)
    ),
    "the units 'degC'": lambda path: edit_file(path, lambda file: file["t2m"].setncattr("units", "degC")),
    "the units none": lambda path: edit_file(path, lambda file: file["time"].delncattr("units")),
    "the calendar 'noleap'": lambda path: write_month(path, 3, 3, calendar="noleap"),
    "lacks the variable t2m": lambda path: rewrite(path, lambda dataset: dataset.drop_vars("t2m")),
    "lacks the variable extra": lambda path: rewrite(path, lambda dataset: dataset.assign(extra=1)),
    "the dimensions": lambda path: rewrite(
        path, lambda dataset: dataset.transpose("time", "lon", "lat", "nv")
    ),
    "the dtype": lambda path: rewrite(path, lambda dataset: dataset.assign(mask=dataset.mask.astype(str))),
    "decreases": lambda path: rewrite(path, lambda dataset: dataset.isel(time=slice(None, None, -1))),
    "has a missing value": lambda path: edit_file(
        path, lambda file: file["time"].__setitem__(1, np.ma.masked)
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_file_that_does_not_fit_is_refused_by_name_before_anything_is_written(tmp_path, target, message):
    paths = write_months(tmp_path, [3, 3, 3])
    FAULTS[message](paths[1])
    with pytest.raises(cj.ConfigError, match=message) as caught:
        cj.convert(paths, target, concat_dim="time")
    assert str(paths[1]) in str(caught.value)
    assert not target.exists()


def test_a_damaged_or_absent_file_is_refused_by_name(tmp_path, target):
    paths = write_months(tmp_path, [3, 3], file_format="NETCDF3_CLASSIC")
    os.truncate(paths[1], paths[1].stat().st_size - 100)
    with pytest.raises(cj.CorruptDataError, match=r"3\.nc is cut short"):
        cj.convert(paths, target, concat_dim="time")
    with pytest.raises(FileNotFoundError, match=r"absent\.nc"):
        cj.convert([paths[0], tmp_path / "absent.nc"], target, concat_dim="time")
    assert not target.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concat_dim": "tiem"}, "did you mean 'time'"),
        ({"concat_dim": 5}, "no array in .* has such an axis"),
        ({"concat_dim": 1.5}, "must be the name of a dimension"),
        ({"concat_dim": "time", "include": "t3m"}, "did you mean 't2m'"),
        ({"concat_dim": "time", "max_error": "recorded"}, "needs an existing store"),
    ],
)
def test_wrong_arguments_are_refused(tmp_path, options, message):
    with pytest.raises(cj.ConfigError, match=message):
        cj.convert(write_months(tmp_path, [1, 1]), {}, **options)


def test_a_variable_that_does_not_fit_can_be_left_out(tmp_path, target):
    paths = write_months(tmp_path, [3, 3])
    rewrite(paths[1], lambda dataset: dataset.assign(extra=1, mask=dataset.mask + 1))
    cj.convert(paths, target, concat_dim="time", exclude=["extra", "mask"])
    cj.convert(paths, included := {}, concat_dim="time", include="t2m")
    for store in target, included:
        assert set(xr.open_zarr(store).variables) == {"t2m", "time", "time_bnds", "lat", "lon"}
        assert cj.compare(paths, store, concat_dim="time", include="t2m").ok


def test_sources_of_different_kinds_can_be_mixed(tmp_path, target):
    paths = write_months(tmp_path, [3, 4, 2, 2], each=lambda number: {"packing": PACKINGS[number % 3]})
    xr.load_dataset(paths[1]).to_zarr(tmp_path / "2.zarr", zarr_format=2)
    cj.convert(paths[2], group := {})
    sources = [paths[0], tmp_path / "2.zarr", zarr.open_group(group), xr.load_dataset(paths[3])]
    cj.convert(sources, target, concat_dim="time")
    assert_holds(target, paths)
    with pytest.raises(cj.ConfigError, match="overlaps the source"):
        cj.convert(sources, tmp_path / "2.zarr" / "inner", concat_dim="time")


def test_zarr_sources_keep_their_format_and_compressors_and_the_largest_record(tmp_path, target):
    for path, bound in zip(write_months(tmp_path, [3, 3]), [0.1, 0.5], strict=True):
        cj.convert(
            path, path.with_suffix(".zarr"), zarr_format=2, codecs={"t2m": [cj.Round(bound), cj.Zlib(3)]}
        )
    cj.convert([tmp_path / "0.zarr", tmp_path / "3.zarr"], target, concat_dim="time")
    stored = zarr.open_array(target / "t2m")
    assert stored.metadata.compressor.get_config() == {"id": "zlib", "level": 3}
    assert stored.attrs["codecjar_max_error"] == 0.5


def test_arrays_without_dimension_names_are_joined_by_axis(tmp_path):
    parts = [np.arange(6).reshape(2, 3), np.ones((2, 1), "f4"), np.full((2, 2), 7, ">i2")]
    np.save(tmp_path / "last.npy", parts[2])
    sources = [parts[0], zarr.create_array({}, data=parts[1]), tmp_path / "last.npy"]
    cj.convert(sources, store := {}, concat_dim=1)
    np.testing.assert_array_equal(zarr.open_array(store)[...], np.concatenate(parts, 1))
    assert cj.compare(sources, store, concat_dim=1).ok
    with pytest.raises(cj.ConfigError, match="number of an axis"):
        cj.convert(sources, {}, concat_dim="time")


def test_hdf5_files_are_joined_with_their_text_and_records(tmp_path, target):
    records = np.array([(1, 2.5), (3, 4.5), (5, 6.5)], [("id", "i4"), ("x", "f8")])
    for name, rows, words in ("a", records[:2], ["one", "twö"]), ("b", records[2:], ["three"]):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["run/rows"], file["run/words"], file["run/codes"] = rows, words, np.char.encode(words)
    assert main(["convert", str(tmp_path / "*.h5"), str(target), "--concat-dim", "0"]) == 0
    group = zarr.open_group(target)["run"]
    np.testing.assert_array_equal(group["rows"][:], records)
    assert group["words"][:].tolist() == ["one", "twö", "three"]
    assert group["codes"][:].tolist() == [b"one", "twö".encode(), b"three"]


def test_files_with_a_scalar_coordinate_are_stacked(tmp_path, target):
    whole = xr.load_dataset(write_month(tmp_path / "whole.nc", 0, 3)).drop_vars("mask")
    for step in range(3):
        whole.isel(time=step).to_netcdf(tmp_path / f"step{2 - step}.nc", unlimited_dims=[])
    cj.convert(tmp_path / "step*.nc", target, concat_dim="time")
    xr.testing.assert_equal(xr.open_zarr(target), whole)


def test_each_group_may_have_its_own_steps(target):
    def tree(start):
        groups = {"/": xr.Dataset(), "daily": series([start]), "hourly": series(start + np.arange(3) / 3)}
        return xr.DataTree.from_dict(groups | {"daily/derived": xr.Dataset({"v": ("time", [start * 2])})})

    cj.convert([tree(1), tree(0)], target, concat_dim="time")
    cj.convert(tree(2), target, append_dim="time")
    joined = xr.open_datatree(target, engine="zarr")
    assert joined["daily/derived"].v.values.tolist() == [0, 2, 4]
    np.testing.assert_allclose(joined["hourly"].time, np.arange(9) / 3)
    assert cj.compare([tree(0), tree(1), tree(2)], target, concat_dim="time").ok


def test_the_dimension_need_not_come_first(tmp_path, target):
    paths = write_months(tmp_path, [3, 4, 5])
    for path in paths:
        rewrite(path, lambda dataset: dataset.transpose("lat", "time", ...))
    cj.convert(paths[:2], target, concat_dim="time", chunks={"time": 2, "lat": 4}, shards={"time": 4})
    cj.convert(paths[2], target, append_dim="time")
    assert_holds(target, paths)


def test_a_chunk_may_be_longer_than_the_archive_is_so_far(tmp_path, target):
    cj.convert(write_months(tmp_path, [3]), target, concat_dim="time", chunks={"time": 744, "lat": 40})
    assert zarr.open_array(target / "t2m").chunks == (744, 6, 8)


def test_an_archive_is_rechunked_in_stages_within_a_bound_and_resumed(tmp_path, target):
    paths = write_months(tmp_path, [400, 500, 300], each=lambda number: {"packing": PACKINGS[number]})
    for path in paths:
        dataset = xr.load_dataset(path, decode_cf=False)
        dataset.to_netcdf(path, encoding={"t2m": {"chunksizes": (50, 6, 8)}}, unlimited_dims=[])
    options = {
        "concat_dim": "time",
        "chunks": {"t2m": (-1, 2, 2)},
        "max_error": {"t2m": 0.01},
        "max_memory": "250kB",
    }

    def interrupt(path, done, total):
        if path == "t2m" and done > total * 0.7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cj.convert(paths, target, progress=interrupt, **options)
    report = cj.convert(paths, target, **options)
    assert len(report.changes["t2m"].stages) == 2
    assert report.resumed > 5
    assert pickle.loads(pickle.dumps(report)) == report
    assert_holds(target, paths, 0.01)
    assert cj.info(target)["t2m"].max_error == 0.01


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_only_a_few_files_are_open_at_a_time(tmp_path, target, monkeypatch):
    paths = write_months(tmp_path, [2] * 30)
    counts = []

    def count_open_files():
        links = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
        return sum(link.startswith(str(tmp_path)) and link.endswith(".nc") for link in links)

    def open_and_count(path, open_dataset=netCDF4.Dataset):
        counts.append(count_open_files())
        return open_dataset(path)

    seen = []
    with monkeypatch.context() as patch:
        patch.setattr(netCDF4, "Dataset", open_and_count)
        cj.convert(paths, target, concat_dim="time", progress=lambda *each: seen.append(each))
    assert 0 < max(counts) <= 8
    assert count_open_files() == 0
    assert seen[:30] == [("checking sources", number, 30) for number in range(1, 31)]
    assert ("t2m", 1, 1) in seen[30:]


@pytest.mark.slow
@pytest.mark.parametrize("kept_files", [8, 2])
def test_files_at_urls_are_downloaded_once_as_far_as_there_is_room(tmp_path, target, monkeypatch, kept_files):
    paths = write_months(tmp_path, [1] * 8)
    memory = fsspec.filesystem("memory")
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    for path in paths:
        memory.pipe(f"/archive/{path.name}", path.read_bytes())
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(downloads, "_MAX_KEPT_BYTES", kept_files * max(path.stat().st_size for path in paths))
    downloaded = []

    def get_file(self, remote_path, local_path):
        downloaded.append(remote_path)
        with open(local_path, "wb") as file:
            file.write(self.cat_file(remote_path))

    monkeypatch.setattr(MemoryFileSystem, "get_file", get_file)
    cj.convert("memory://archive/*.nc", target, concat_dim="time")
    assert_holds(target, paths)
    once = [path for path in downloaded if downloaded.count(path) == 1]
    assert len(once) >= kept_files
    assert (len(downloaded) == len(paths)) == (kept_files == len(paths))
    assert not list(folder.iterdir())


def test_a_file_that_changes_after_the_scan_is_noticed(tmp_path, target):
    paths = write_months(tmp_path, [3] * 8)

    def shorten_a_file(path, done, total):
        if path == "checking sources" and done == total:
            write_month(paths[2], 6, 2)

    with pytest.raises(OSError, match=r"6\.nc has changed"):
        cj.convert(paths, target, concat_dim="time", progress=shorten_a_file)


@needs_shared
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "dimension"), [("eraint_uvz", "level"), ("hybrid_height", "grid_latitude")])
def test_real_files_come_together_again(tmp_path, target, name, dimension):
    whole = xr.load_dataset(SHARED / "datasets" / f"{name}.nc", decode_cf=False)
    for variable in whole.values():  # xarray would write a NaN `_FillValue` of packed data as 0.
        variable.attrs.pop("_FillValue", None)
    for number, part in enumerate([slice(2, None), slice(1, 2), slice(1)]):
        whole.isel({dimension: part}).to_netcdf(tmp_path / f"{number}.nc")
    cj.convert(tmp_path / "*.nc", target, concat_dim=dimension)
    xr.testing.assert_equal(xr.open_zarr(target), xr.decode_cf(whole))


@pytest.mark.slow
def test_the_commands_join_append_and_compare(tmp_path, target, capsys):
    *earlier, last = write_months(
        tmp_path, [5, 4, 6], own_epoch=True, each=lambda n: {"packing": PACKINGS[n]}
    )
    earlier, store = list(map(str, earlier)), str(target)
    options = ["--max-error", "t2m=0.01", "--chunks", "time=4,lat=3,lon=4"]
    assert main(["convert", *earlier, store, "--concat-dim", "time", *options]) == 0
    recorded = ["--max-error", "recorded"]
    assert main(["compare", *earlier, str(last), store, "--concat-dim", "time", *recorded]) == 1
    assert f"the store lacks 6 steps of {last}" in capsys.readouterr().out
    for expected, more in (
        ("6 steps would be", ["--dry-run"]),
        ("6 steps appended", []),
        ("nothing was appended", []),
    ):
        assert main(["convert", str(last), store, "--append-dim", "time", *recorded, *more]) == 0
        assert expected in capsys.readouterr().out
    assert main(["compare", *earlier, str(last), store, "--concat-dim", "time", *recorded]) == 0
    assert "cover 15 of the store's 15 steps (100%)" in capsys.readouterr().out
    plot = ["--plot", str(tmp_path / "errors.png")]
    assert main(["compare", str(last), store, "--concat-dim", "time", *recorded, "--json", *plot]) == 0
    assert '"coverage": 0.4' in capsys.readouterr().out
    assert_holds(target, [*earlier, last], 0.01)
    assert not np.array_equal(decode_store(target).t2m[9:], decode_files([last]).t2m, equal_nan=True)


def test_a_scalar_coordinate_that_differs_is_refused_with_a_way_out():
    sources = [xr.Dataset({"u": 1.0 * day}, {"time": day, "valid_time": day + 1}) for day in (1, 2)]
    with pytest.raises(cj.ConfigError, match=r"valid_time lacks the dimension.*exclude=\['valid_time'\]"):
        cj.convert(sources, {}, concat_dim="time")
    cj.convert(sources, store := {}, concat_dim="time", exclude=["valid_time"])
    assert xr.open_zarr(store).u.values.tolist() == [1, 2]


@pytest.mark.parametrize(
    "collect",
    [np.array, lambda paths: np.sort(list(map(str, paths))), lambda paths: dict(enumerate(paths)).values()],
    ids=["array of paths", "array of text", "values of a dict"],
)
def test_other_collections_of_paths_count_as_lists(tmp_path, target, collect):
    paths = write_months(tmp_path, [2, 3])
    cj.convert(collect(paths), target, concat_dim="time")
    assert_holds(target, paths)
