"""NetCDF and HDF5 sources: everything in a file is converted, reported in a warning, or refused."""

import ctypes
import os
import sys

import anndata
import h5py
import netCDF4
import numcodecs
import numpy as np
import pandas as pd
import pytest
import tensorstore
import xarray as xr
import zarr

import codecjar as cj
from codecjar.cli.main import main
from codecjar.sources.open_source import read_source_file

from helpers.source_files import assert_strict_json, convert_reporting, load, netcdf_file, walk_field
from helpers.support import run_python

BOTH_FORMATS = pytest.mark.parametrize("zarr_format", [2, 3])


def wide_integer():
    """Return a 128-bit HDF5 integer type, which NumPy lacks."""
    wide = h5py.h5t.STD_U64LE.copy()
    wide.set_size(16)
    wide.set_precision(128)
    return wide


def tagged_bytes():
    """Return a tagged opaque HDF5 type, which h5py cannot read."""
    opaque = h5py.h5t.create(h5py.h5t.OPAQUE, 4)
    opaque.set_tag(b"packet")
    return opaque


# Refused


def add_virtual_dataset(file, source_file, name="d"):
    layout = h5py.VirtualLayout((6,), "f8")
    layout[:] = h5py.VirtualSource(source_file, name, (6,))
    file.create_virtual_dataset("bad", layout)


def short_external_file(file):
    raw = f"{file.filename}.raw"
    file.create_dataset("bad", data=np.arange(6.0), external=raw)
    os.truncate(raw, 20)


def dataset_creator(type_id):
    """Return a function that creates the dataset "bad" with the HDF5 type that `type_id()` gives."""
    return lambda file: h5py.h5d.create(file.id, b"bad", type_id(), h5py.h5s.create_simple((2,)))


# The expected reason, and a function that adds such a dataset, named "bad", to a file.
UNCONVERTIBLE = {
    "source file left_behind.h5 is absent": lambda file: add_virtual_dataset(file, "left_behind.h5"),
    "source gone is absent": lambda file: add_virtual_dataset(file, ".", "gone"),
    "absent or too short": short_external_file,
    "references": lambda file: file.create_dataset("bad", (1,), h5py.ref_dtype),
    "ragged": lambda file: file.create_dataset("bad", (1,), h5py.vlen_dtype("i4")),
    "empty HDF5 dataset": lambda file: file.create_dataset("bad", data=h5py.Empty("f")),
    "field 'at' holds an array": lambda file: file.create_dataset("bad", (2,), [("at", "f8", (3,))]),
    "not UTF-8": lambda file: file.create_dataset("bad", data=[b"caf\xe9"], dtype=h5py.string_dtype("ascii")),
    "NumPy has nothing like": dataset_creator(lambda: h5py.h5t.UNIX_D32LE),
    "NumPy has nothing like its HDF5 type": dataset_creator(wide_integer),
    "h5py cannot convert": dataset_creator(tagged_bytes),
}


@pytest.mark.parametrize("reason", UNCONVERTIBLE)
def test_an_unconvertible_array_is_refused_unless_excluded(reason, tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["a_good_one"] = [1, 2]
        UNCONVERTIBLE[reason](file)
    listed = cj.info(path)
    assert (listed["a_good_one"].problem, listed["bad"].is_damaged) == (None, False)
    assert reason in listed["bad"].problem
    assert main(["info", str(path)]) == 2
    with pytest.raises(cj.ConfigError, match=rf"bad: .*{reason}.*exclude=\['bad'\]"):
        cj.convert(path, tmp_path / "b")
    assert not (tmp_path / "b").exists()

    cj.convert(path, tmp_path / "b", exclude=["bad"])
    assert {name: array[...].tolist() for name, array in zarr.open(tmp_path / "b").arrays()} == {
        "a_good_one": [1, 2]
    }
    assert cj.compare(path, tmp_path / "b", exclude=["bad"]).ok
    for other in tmp_path / "b", path:
        comparison = cj.compare(path, other)
        assert not comparison.ok
        assert [reason in text for text in comparison.not_compared] == [True]


@pytest.mark.parametrize("name", ["zarr.json", ".zattrs", "..", "a\\b"])
@pytest.mark.parametrize("is_group", [False, True])
def test_a_name_that_is_invalid_in_zarr_is_refused_unless_excluded(name, is_group, tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["good"], file[f"{name}/inner" if is_group else name] = [1], [2]
    with pytest.raises(cj.ConfigError, match="cannot have an array or a group called"):
        cj.convert(path, {})
    assert list(cj.convert(path, {}, exclude="*%*").changes) == ["good"]


def test_virtual_datasets_and_external_links_convert_if_their_sources_exist(tmp_path):
    with h5py.File(tmp_path / "part.h5", "w") as file:
        file["d"] = np.arange(6.0)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        add_virtual_dataset(file, "part.h5")
        file["linked"] = h5py.ExternalLink("part.h5", "/d")
    for source in path, path.as_uri():
        cj.convert(source, target := {})
        assert [array[...].tolist() for array in zarr.open(target).array_values()] == [list(range(6))] * 2


def test_a_variable_that_netcdf4_skips_is_not_lost(tmp_path):
    with netcdf_file(path := tmp_path / "a.nc", n=2) as file:
        file.createVariable("t", "f4", "n")[:] = 1
    with h5py.File(path, "a") as file:
        file["packet_t"] = np.dtype("V4")
        file.create_dataset("packets", data=np.array([b"abcd", b"efgh"], "V4"), dtype=file["packet_t"])
        file["packets"].dims[0].attach_scale(file["n"])
    assert "cannot read its type" in cj.info(path)["packets"].problem
    with pytest.raises(cj.ConfigError, match=r"exclude=\['packets'\]"):
        cj.convert(path, {})
    cj.convert(path, target := {}, exclude=["packets"])
    assert cj.compare(path, target).only_in_first == ("packets",)


# Reported


@pytest.mark.parametrize("suffix", ["h5", "nc"])
def test_unconvertible_links_types_and_attributes_are_named_in_warnings(suffix, tmp_path, capsys):
    with netcdf_file(tmp_path / "a.nc", x=2) as file:
        file.createVariable("t", "i4", "x")[:] = [1, 2]
    with h5py.File(path := tmp_path / f"a.{suffix}", "a") as file:
        t = file.require_dataset("t", (2,), "i4", data=[1, 2])
        file["elsewhere"] = h5py.ExternalLink("left_behind.h5", "/d")
        file["spare_t"] = np.dtype("i2,i2")
        t.attrs["pointer"] = t.ref
        t.attrs["impedance"] = 1 + 2j
        h5py.h5a.create(file.id, b"stamp", wide_integer(), h5py.h5s.create(h5py.h5s.SCALAR))
    report = convert_reporting(path, tmp_path / "b")
    names = "elsewhere", "spare_t", "pointer", "impedance", "stamp"
    assert len(report.warnings) == len(names)
    assert all(name in " ".join(report.warnings) for name in names)
    assert load(tmp_path / "b").t.values.tolist() == [1, 2]

    comparison = cj.compare(path, tmp_path / "b")
    assert (comparison.ok, comparison.not_compared) == (True, report.warnings)
    assert main(["compare", str(path), str(tmp_path / "b")]) == 0
    assert "not compared: elsewhere" in capsys.readouterr().out
    assert main(["convert", str(path), str(tmp_path / "c"), "--exclude", "elsewhere"]) == 0
    assert capsys.readouterr().err.count("codecjar: warning: ") == len(names) - 1


def test_an_attribute_that_netcdf4_cannot_read_is_left_out_with_a_warning(tmp_path):
    with netcdf_file(path := tmp_path / "a.nc", x=2) as file:
        file.createVariable("t", "i4", "x")
        file.createVLType("i4", "row")
    with h5py.File(path, "a") as file:
        rows = np.array([np.arange(2, dtype="i4"), np.arange(3, dtype="i4")], object)
        file.attrs.create("rows", rows, dtype=file["row"])
    assert list(cj.info(path)) == ["t"]
    assert "'rows' is left out" in " ".join(convert_reporting(path, {}).warnings)


def test_the_command_prints_only_codecjars_warnings(tmp_path, capsys):
    shuffle = numcodecs.Shuffle(0)
    zarr.create_array(tmp_path / "a", data=np.arange(64, dtype="i4"), zarr_format=2, filters=[shuffle])
    assert main(["convert", str(tmp_path / "a"), str(tmp_path / "b"), "--codecs", "Zstd()"]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("codecjar: warning: ")
    assert "may be wrong" in line


@BOTH_FORMATS
@pytest.mark.parametrize("kind", ["nc", "h5", "zarr"])
def test_metadata_is_strict_json(kind, zarr_format, tmp_path):
    attributes = {"missing_value": np.nan, "limits": [-np.inf, 1.5], "units": b"\xb0C"}
    path = tmp_path / f"a.{kind}"
    if kind == "nc":
        with netcdf_file(path, x=3) as file:
            file.createVariable("t", "f8", "x", fill_value=np.nan)[:] = [1, np.nan, 3]
            file["t"].setncatts(attributes)
            file.threshold = np.nan
    else:
        root = h5py.File(path, "w") if kind == "h5" else zarr.create_group(path, zarr_format=zarr_format)
        root["t"] = np.array([1, np.nan, 3])
        root["t"].attrs.update(attributes | ({"units": "\udcb0C"} if kind == "zarr" else {}))
        root.attrs["threshold"] = np.nan
        del root
    report = convert_reporting(path, target := tmp_path / "b", zarr_format=zarr_format)
    assert_strict_json(target)
    driver = {"driver": "zarr3" if zarr_format == 3 else "zarr", "kvstore": f"file://{target}/t"}
    np.testing.assert_array_equal(tensorstore.open(driver).result().read().result(), [1, np.nan, 3])
    found = zarr.open_array(target / "t").attrs
    assert (found["limits"], found["units"]) == (["-Infinity", 1.5], "\\xb0C")
    assert all(repr(name) in " ".join(report.warnings) for name in [*attributes, "threshold"])
    assert cj.compare(path, target).ok


# Converted


@pytest.mark.parametrize("kind", ["nc", "h5", "dataset"])
def test_an_enums_names_become_flags(kind, tmp_path):
    names = {"sea_ice": 7, "sea": 0, "land": 1}
    values = np.array([0, 1, 7], "u1")
    with netcdf_file(tmp_path / "a.nc", x=3) as file:
        file.createVariable("s", file.createEnumType("u1", "surface", names), "x")[:] = values
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset(
            "s", data=values, dtype=h5py.enum_dtype({"sea ice": 7, "sea": 0, "land": 1}, "u1")
        )
    source = load(tmp_path / "a.nc") if kind == "dataset" else tmp_path / f"a.{kind}"
    cj.convert(source, target := {})
    found = zarr.open(target)["s"]
    assert dict(found.attrs) == {"flag_values": [0, 1, 7], "flag_meanings": "sea land sea_ice"}
    assert found[...].tolist() == [0, 1, 7]
    assert cj.compare(source, target).ok


@BOTH_FORMATS
def test_xarray_opens_an_hdf5_files_conversion_as_it_opens_the_file(zarr_format, tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["t"] = np.ones((3, 4))
        file["square"] = np.zeros((5, 5), "i2")
        file["count"] = 0
        file["like_x"] = np.arange(4)
        file["inner/bare"] = np.eye(2, 5)
        file["inner/deep/v"] = [0, 1]
        file["names"], file["words"] = np.array([b"north", b"south"]), ["", "é"]
        file.create_dataset("packed", data=np.array([1, -1], "i2"), fillvalue=1)
        file["packed"].attrs.update(scale_factor=[0.5], _FillValue=np.array([-1], "i2"), units=[b"m"])
        for axis, name in enumerate("yx"):
            file[name] = np.arange(3.0 + axis)
            file[name].make_scale(name)
            file["t"].dims[axis].attach_scale(file[name])
    cj.convert(path, tmp_path / "b", zarr_format=zarr_format)
    for group in None, "inner", "inner/deep":
        xr.testing.assert_identical(load(tmp_path / "b", group=group), load(path, group=group))
    assert cj.compare(path, tmp_path / "b").ok
    assert cj.compare(load(path), tmp_path / "b", exclude="inner").ok


def test_dimension_scales_are_included_and_stay_exact(tmp_path):
    scales = {"grid/y": 0, "data/wavelength": 1, "data/frequency": 1}
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        data = file.create_dataset("data/t", data=walk_field(300, 400))
        for name, axis in scales.items():
            file[name] = np.cumsum(np.random.default_rng(0).uniform(0.001, 0.002, data.shape[axis]))
            file[name].make_scale()
            data.dims[axis].attach_scale(file[name])
        data.dims[1].label = "band"
        file["other"] = [1]
    report = cj.convert(path, tmp_path / "b", max_error=0.1, include=["data/t"])
    assert report.changes.keys() == {"data/t", *scales}
    assert report.changes["data/t"].max_error > 0
    with h5py.File(path) as file:
        for name in scales:
            np.testing.assert_array_equal(cj.open_array(tmp_path / "b" / name)[...], file[name])
    assert cj.open_array(tmp_path / "b/data/t").attrs["DIMENSION_LABELS"] == ["", "band"]


@pytest.mark.parametrize(
    "attributes",
    [
        {"coordinate_interpolation": "px: lin"},
        {"coordinate_interpolation": "py: px: lin"},
        {"coordinates": "py, px"},
        {"bounds_tie_points": "px"},
    ],
    ids=str,
)
def test_coordinates_that_an_attribute_names_stay_exact(attributes):
    dataset = xr.Dataset({"T": (("y", "x"), walk_field(50, 50)), "px": (("ty", "tx"), walk_field(30, 30))})
    dataset.to_zarr(source := {}, consolidated=False)
    zarr.open_array(source, path="T").attrs.update(attributes)
    report = cj.convert(source, target := {}, max_error=0.1)
    assert report.changes["T"].max_error > 0
    np.testing.assert_array_equal(cj.open_group(target)["px"][...], dataset.px)


@BOTH_FORMATS
@pytest.mark.filterwarnings("ignore:.*(string|Consolidated|zarr v2)")
def test_anndata_reads_a_converted_h5ad_file(zarr_format, tmp_path):
    names = np.rec.fromarrays([np.array(["Cd3é", "b"], object), np.array(["c", ""], object)], names="T,B")
    scores = np.rec.fromarrays([[0.5, 1], [2, np.nan]], names="T,B")
    uns = {"log1p": {"base": None}, "rank": {"names": names, "scores": scores, "method": "t-test", "n": 0}}
    obs = pd.DataFrame({"kind": pd.Categorical(["a", "b", None]), "ok": [True, False, True]}, list("xyz"))
    with anndata.settings.override(allow_write_nullable_strings=True):
        anndata.AnnData(np.eye(3, 2, dtype="f4"), obs=obs, uns=uns).write_h5ad(path := tmp_path / "a.h5ad")
    cj.convert(path, tmp_path / "b", zarr_format=zarr_format)
    old, new = anndata.read_h5ad(path), anndata.read_zarr(tmp_path / "b")
    pd.testing.assert_frame_equal(new.obs, old.obs)
    np.testing.assert_array_equal(new.X, old.X)
    assert new.uns["log1p"] == {"base": None}
    assert (new.uns["rank"]["names"].tolist(), new.uns["rank"]["method"]) == (names.tolist(), "t-test")
    np.testing.assert_array_equal(new.uns["rank"]["scores"]["B"], scores["B"])
    cj.convert(path, tmp_path / "c", zarr_format=zarr_format, exclude="obs/ok")
    assert list(anndata.read_zarr(tmp_path / "c").obs) == ["kind"]
    assert cj.compare(path, tmp_path / "b").ok


@pytest.mark.skipif(sys.platform != "linux", reason="finds HDF5 through h5py's shared library")
def test_a_dataset_with_an_undefined_fill_value_converts(tmp_path):
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    kind = h5py.h5t.NATIVE_INT32
    set_fill_value = ctypes.CDLL(h5py.h5p.__file__).H5Pset_fill_value  # h5py cannot undefine it
    set_fill_value(ctypes.c_int64(settings.id), ctypes.c_int64(kind.id), None)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        space = h5py.h5s.create_simple((3,))
        h5py.Dataset(h5py.h5d.create(file.id, b"counts", kind, space, settings))[:] = [1, 2, 3]
    cj.convert(path, target := {})
    assert zarr.open(target)["counts"][...].tolist() == [1, 2, 3]


@pytest.mark.parametrize("dtype", ["i4", str])
def test_a_variable_shorter_than_its_unlimited_dimension_is_padded_with_the_fill_value(dtype, tmp_path):
    values = np.arange(1, 10).reshape(3, 3).astype(dtype)
    with netcdf_file(path := tmp_path / "a.nc", station=3, time=None) as file:
        file.createVariable("time", "i4", "time")[:] = range(7)
        fill = "-" if dtype is str else -1
        variable = file.createVariable("v", dtype, ("station", "time"), fill_value=fill, chunksizes=(3, 2))
        variable[:, :3] = values.astype(object) if dtype is str else values
    cj.convert(path, target := {})
    assert zarr.open(target)["v"][...].tolist() == [[*row, *[fill] * 4] for row in values.tolist()]


@pytest.mark.parametrize("chunks", [None, (3, 3)])
def test_values_that_were_neither_written_nor_prefilled_become_zeros(chunks, tmp_path):
    with netcdf_file(path := tmp_path / "a.nc", y=5, x=7) as file:
        file.set_fill_off()
        file.createVariable("never", "i4", ("y", "x"))
        file.createVariable("scalar", "f8", ())
        file.createVariable("partly", "i4", ("y", "x"), chunksizes=(2, 4))[2:4, :4] = 9
        file.createVariable("whole", "i4", ("y", "x"), chunksizes=(2, 4))[:] = 42
    report = convert_reporting(path, target := {}, **({"chunks": {"y": 3, "x": 3}} if chunks else {}))
    assert sorted(text.partition(":")[0] for text in report.warnings) == ["never", "partly", "scalar"]
    with h5py.File(path) as file:
        for name in "never", "scalar", "partly", "whole":
            np.testing.assert_array_equal(zarr.open(target)[name][...], file[name][...])
    assert all(cj.compare(path, target).ok for _ in range(5))


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("record_variables", [0, 1, 2])
def test_a_classic_file_is_corrupt_only_if_truncation_reaches_its_data(format, record_variables, tmp_path):
    with netcdf_file(path := tmp_path / "a.nc", format, time=None, x=3) as file:
        file.setncatts({"variables": "t", "dimensions": [1.5, 2]})  # names that SciPy's reader trips on
        file.createVariable("fixed", "i2", "x")[:] = 257
        for number in range(record_variables):
            file.createVariable(f"r{number}", "i2", ("time", "x"))[:] = np.full((3, 3), 257)
    data = path.read_bytes()
    # Every value is 257, or 0x0101, so this finds where the data ends and the padding begins.
    end = data.rindex(b"\1\1") + 2
    for content in data + bytes(100), data[:end]:
        path.write_bytes(content)
        cj.convert(path, target := {})
        assert all((array[...] == 257).all() for array in zarr.open(target).array_values())
    path.write_bytes(data[: end - 1])
    with pytest.raises(cj.CorruptDataError, match="cut short"):
        cj.convert(path, {})


def test_tiny_chunks_are_merged_unless_chunks_are_given(tmp_path):
    with netcdf_file(path := tmp_path / "a.nc", time=None, side=2, y=64, x=64) as file:
        file.createVariable("bounds", "f8", ("time", "side"))[:] = np.arange(600.0).reshape(-1, 2)
        file.createVariable("large", "f4", ("time", "y", "x"))[:] = np.ones((300, 64, 64))
        file.createVariable("small", "i2", ("time", "y", "x"))[:] = np.ones((300, 64, 64))

    def chunks(**options):
        cj.convert(path, target := {}, **options)
        return {name: array.chunks for name, array in zarr.open(target).arrays()}

    assert chunks() == {"bounds": (300, 2), "large": (1, 64, 64), "small": (100, 64, 64)}
    assert chunks(chunks={"time": 7}, include="bounds") == {"bounds": (7, 2)}
    assert chunks(shards={"time": 7}, include="bounds") == {"bounds": (1, 2)}
    with netCDF4.Dataset(path) as file:
        cj.convert(path, target := {}, include="bounds")
        np.testing.assert_array_equal(zarr.open(target)["bounds"][...], file["bounds"][:])


def write_strings(path, start=0):
    """Write a file with strings of variable length that have a fill value, as NetCDF-4's always do."""
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("s", data=["a", "b"], dtype=h5py.string_dtype(), fillvalue="x")
    else:
        strings = np.array(["a", f"é{start}"], object)
        xr.Dataset({"s": ("time", strings)}, {"time": [start, start + 1]}).to_netcdf(path)
    return path


@pytest.mark.slow
def test_a_file_with_strings_can_be_open_for_several_jobs_at_once(tmp_path):
    script = """
        import itertools, sys
        from codecjar.sources.open_source import read_source_file

        for path, order in itertools.product(sys.argv[1:], itertools.permutations(range(3))):
            sources = [read_source_file(path) for _ in order]
            sources[order[0]].close()
            sources[order[1]].close()
            for source in read_source_file(path), sources[order[2]]:
                print(*source.variables["s"].read((slice(0, 1),)))
                source.close()
    """
    paths = write_strings(tmp_path / "strings.nc"), write_strings(tmp_path / "strings.h5")
    assert run_python(script, *paths).split() == ["a"] * 24


def test_a_file_is_closed_when_its_last_source_is_closed_or_dropped(tmp_path):
    path = write_strings(tmp_path / "strings.nc")
    first, dropped = read_source_file(str(path)), read_source_file(str(path))
    del dropped
    first.close()
    write_strings(path, start=5)  # netCDF refuses to overwrite a file that is open.
    cj.convert(path, store := {})
    assert xr.open_zarr(store).s.values.tolist() == ["a", "é5"]


@pytest.mark.slow
def test_files_with_strings_can_be_converted_while_xarray_has_them_open(tmp_path):
    script = """
        import sys
        import xarray as xr
        import codecjar as cj

        paths = sys.argv[1:]
        datasets = list(map(xr.open_dataset, paths))
        for _ in range(2):
            cj.convert(paths, store := {}, concat_dim="time")
            assert cj.compare(paths, store, concat_dim="time").ok
        assert xr.open_zarr(store).s.values.tolist() == xr.concat(datasets, "time").s.values.tolist()
    """
    run_python(script, *(write_strings(tmp_path / f"{start}.nc", start) for start in range(0, 12, 2)))


def test_strings_that_were_never_written_are_what_netcdf_reads(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "strings.nc", "w") as file:
        file.createDimension("time", None)
        file.createDimension("x", 3)
        file.createVariable("chunked", str, ["time", "x"], chunksizes=(1, 2))[2, 1] = "z"
        file.createVariable("short", str, ["time"], fill_value="NA")[1] = "b"
        file.createVariable("never", str, ["x"], fill_value="NA")
    cj.convert(path, store := {})
    assert {name: array[:].tolist() for name, array in zarr.open_group(store).arrays()} == {
        "chunked": [["", "", ""], ["", "", ""], ["", "z", ""]],
        "short": ["NA", "b", "NA"],
        "never": ["NA", "NA", "NA"],
    }
