"""Every tool works on every kind of source, and `verify` reports damaged or unsupported ones."""

import json
import os
import pickle
import shutil
import sys

import dask.array as da
import h5py
import imagecodecs.numcodecs
import netCDF4
import numpy as np
import obstore.store
import pytest
import tifffile
import xarray as xr
import zarr

import codecjar as cj
from codecjar.cli.main import main

from helpers.climate_dataset import climate, written
from helpers.peers import HAS_IMAGECODECS_ZARR
from helpers.stores import Watched, fsspec_store
from helpers.support import field, run_python

DATA = (field((6, 64, 48)) * 99).astype("u2")


def tiff(path, data=DATA, **options):
    tifffile.imwrite(path, data, photometric="minisblack", **options)
    return path


def hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("a", data=DATA, chunks=(2, 30, 30), compression="gzip")
    return path


def npy(path):
    np.save(path, np.asfortranarray(DATA.astype(">u2")))
    return path


def group(store):
    zarr.create_group(store).create_array("a", data=DATA, chunks=(2, 30, 30))
    return store


def zipped(folder):
    return shutil.make_archive(str(folder / "z"), "zip", group(folder / "z"))


def netcdf(path, **options):
    xr.Dataset({"a": (("z", "y", "x"), DATA.astype("i4"))}).to_netcdf(path, **options)
    return path


SOURCES = {
    "NumPy": lambda folder: DATA,
    "dask": lambda folder: da.from_array(DATA, chunks=(4, 30, 48)),
    "npy": lambda folder: npy(folder / "a.npy"),
    "TIFF": lambda folder: tiff(folder / "a.tif", tile=(32, 32), compression="zlib"),
    "open TIFF": lambda folder: cj.open_tiff(tiff(folder / "a.tif", compression="zlib")),
    "HDF5": lambda folder: hdf5(folder / "a.dat"),
    "HDF5 by URL": lambda folder: hdf5(folder / "a.h5").as_uri(),
    "NetCDF 3": lambda folder: netcdf(folder / "a.nc", format="NETCDF3_CLASSIC"),
    "NetCDF 4": lambda folder: netcdf(folder / "a", engine="h5netcdf"),
    "DataArray": lambda folder: xr.DataArray(DATA, name="a"),
    "Dataset": lambda folder: xr.Dataset({"a": (("z", "y", "x"), DATA)}).chunk(z=4),
    "zip": zipped,
    "URL": lambda folder: group(folder / "a").as_uri(),
    "obstore": lambda folder: group(zarr.storage.ObjectStore(obstore.store.LocalStore(folder, mkdir=True))),
    "open group": lambda folder: zarr.open_group(group({})),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SOURCES)
def test_every_tool_accepts_the_source(kind, tmp_path):
    source = SOURCES[kind](tmp_path)
    ((path, listed),) = cj.info(source).items()
    assert (listed.shape, listed.stored_chunks) == (DATA.shape, listed.expected_chunks)
    assert listed.stored_bytes or kind == "open TIFF"
    report = cj.verify(source, complete=True)
    assert (report.ok, report.stray_keys) == (True, {})
    assert cj.suggest_all(source)[path].ratio > 1.2
    assert path or cj.suggest(source)[0].ratio > 1.2
    changes = cj.convert(source, target := {}).changes
    assert changes[path].bytes_after < 0.95 * DATA.nbytes * listed.dtype.itemsize / 2
    np.testing.assert_array_equal(zarr.open_array(target, path=path)[...], DATA)
    assert cj.compare(source, target).ok
    zarr.open_array(target, path=path)[5, 63, 47] += 3
    assert cj.compare(target, source).arrays[path].worst == (5, 63, 47)


@pytest.mark.slow
def test_info_on_s3_lists_and_decodes_nothing(s3, tmp_path):
    store = fsspec_store(s3, tmp_path.name)
    root = zarr.create_group(store)
    root.create_array(
        "a", shape=(9, 9), chunks=(2, 2), shards=(4, 4), dtype="f4", compressors=[cj.Zlib(), cj.CRC32C()]
    )[:5] = 1
    root.create_array("ab", shape=3, dtype="u1")
    found = cj.info(store)
    assert found["a"] == cj.ArrayInfo(
        (9, 9),
        np.dtype("f4"),
        None,
        (2, 2),
        (4, 4),
        ("Zlib()", "CRC32C(location='end')"),
        324,
        found["a"].stored_bytes,
        6,
        9,
        True,
        "zarr-python",
    )
    assert (found["ab"].ratio, found["ab"].checksum, found["ab"].readers) == (None, False, "any zarr library")
    assert found["a"].ratio == 324 / found["a"].stored_bytes
    watched = Watched(store)
    assert cj.info(watched) == pickle.loads(pickle.dumps(found))
    assert not watched.gets
    cj.verify(watched)  # This does read the chunks, which shows that the wrapper would have seen them.
    assert watched.gets


@pytest.mark.slow
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_64BIT", "object", "lazy", "dask"])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_xarray_opens_the_result_equal_to_the_original(kind, zarr_format, tmp_path):
    climate().to_netcdf(path := tmp_path / "a.nc", format=kind if kind.isupper() else "NETCDF4")
    with xr.open_dataset(path, chunks={"time": 5} if kind == "dask" else None) as original:
        if kind.isupper():  # a NetCDF format
            source = path
        elif kind == "object":
            source = climate()
        else:
            source = original
        cj.convert(source, tmp_path / "new", zarr_format=zarr_format)
        with xr.open_zarr(tmp_path / "new", chunks=None) as result:
            xr.testing.assert_identical(result, original)
            assert (result.u10.encoding["dtype"], result.sst.encoding["_FillValue"]) == (
                "i2",
                pytest.approx(1e20),
            )
        assert cj.compare(source, tmp_path / "new").ok


@pytest.mark.parametrize("as_file", [True, False])
def test_groups_are_kept(as_file, tmp_path):
    dataset = climate(2)
    tree = xr.DataTree.from_dict({"/": dataset[["t2m"]], "/sea/surface": dataset[["sst"]], "/empty": None})
    tree.to_netcdf(tmp_path / "a.nc")
    cj.convert(tmp_path / "a.nc" if as_file else tree, tmp_path / "new")
    xr.testing.assert_identical(xr.open_datatree(tmp_path / "new", engine="zarr", chunks=None), tree)


def test_hdf5_text_scalars_and_records_convert_but_broken_links_and_ragged_arrays_do_not(tmp_path):
    records = np.array([(1, 2.5)], np.dtype([("a", "u1"), ("b", "f8")], align=True))
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["deep/text"] = ["é", "b"]
        file["scalar"] = 1.5
        file["records"] = records
        file["none"] = np.empty((0, 2))
        file["deep/loop"], file["nowhere"] = h5py.SoftLink("/deep"), h5py.SoftLink("/gone")
        file.create_dataset("sparse", (9,), "i2", chunks=(2,), fillvalue=7)[0] = 1
        file["sparse"].attrs.update(unit=np.bytes_(b"m"), steps=np.arange(2), nothing=h5py.Empty("f"))
    with pytest.warns(UserWarning, match="this link is left out"):
        report = cj.convert(path, target := {})
    assert [text.partition(":")[0] for text in report.warnings] == ["deep/loop", "nowhere"]
    root = zarr.open_group(target)
    assert (root["deep/text"][...].tolist(), root["scalar"][()], root["records"][...].tolist()) == (
        ["é", "b"],
        1.5,
        [(1, 2.5)],
    )
    assert (root["sparse"][:3].tolist(), dict(root["sparse"].attrs)) == (
        [1, 7, 7],
        {"unit": "m", "steps": [0, 1], "nothing": None},
    )
    with h5py.File(path, "a") as file:
        file.create_dataset("ragged", (1,), h5py.vlen_dtype("i4"))
    assert list(cj.verify(path).unreadable) == ["ragged"]
    with pytest.raises(cj.ConfigError, match="ragged"):
        cj.convert(path, {})


def test_a_masked_array_keeps_its_mask():
    cj.convert(masked := np.ma.masked_greater(field(99), 280), target := {})
    assert cj.compare(target, masked.filled(np.nan)).ok
    assert not cj.compare(target, masked.data).ok


def test_info_lists_every_image_and_level_of_a_tiff(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        writer.write(DATA[0], subifds=1, tile=(16, 16))
        writer.write(DATA[0, ::2, ::2], subfiletype=1, tile=(16, 16))
        writer.write(DATA[1, :9].astype("f4"))
    assert {name: each.shape for name, each in cj.info(path).items()} == {
        "0/0": (64, 48),
        "0/1": (32, 24),
        "1": (9, 48),
    }
    assert cj.verify(path).ok


# Problems that `verify` must report


@pytest.mark.parametrize(
    "options",
    [
        {"tile": (32, 32), "compression": "zlib"},
        {},
        {"imagej": True},
        {"imagej": True, "truncate": True},
        {"truncate": True},
        {"ome": True},
        {"metadata": None, "compression": "lzw"},
        {"data": DATA[0], "tile": (16, 16)},
    ],
    ids=lambda options: " ".join(options),
)
@pytest.mark.parametrize("fraction", [0.001, 0.5, 0.9])
def test_a_truncated_tiff_is_corrupt(options, fraction, tmp_path):
    path = tiff(tmp_path / "a.tif", **options)
    assert cj.verify(path).ok
    os.truncate(path, max(8, int(fraction * path.stat().st_size)))
    assert cj.verify(path).damaged
    for read in lambda: cj.open_tiff(path)[...], lambda: cj.convert(path, {}):
        with pytest.raises(cj.CorruptDataError):
            read()


@pytest.mark.parametrize("kind", ["TIFF", "HDF5", "NetCDF 4"])
def test_a_damaged_tile_or_chunk_is_reported(kind, tmp_path):
    path = (
        netcdf(tmp_path / "a.nc", encoding={"a": {"zlib": True}})
        if kind == "NetCDF 4"
        else SOURCES[kind](tmp_path)
    )
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4 : len(data) * 3 // 4 + 40] = bytes(40)
    path.write_bytes(data)
    report = cj.verify(path)
    assert (len(report.damaged), report.unprotected) == (1, ())
    assert kind != "TIFF" or cj.verify(cj.open_tiff(path)).damaged == report.damaged
    with pytest.raises(cj.CorruptDataError):
        cj.compare(path, path)


@pytest.mark.parametrize("kind", ["npy", "HDF5", "NetCDF 3", "NetCDF 4"])
@pytest.mark.parametrize("lost", [8, 9000])
def test_other_truncated_files_give_exit_status_1(kind, lost, tmp_path):
    os.truncate(path := SOURCES[kind](tmp_path), path.stat().st_size - lost)
    assert main(["verify", str(path)]) == main(["convert", str(path), str(tmp_path / "new")]) == 1


def edit_metadata(path, **changes):
    document = path / "zarr.json"
    document.write_text(json.dumps(json.loads(document.read_text()) | changes))


@pytest.mark.parametrize(
    ("node", "changes"),
    [
        ("a", {"storage_transformers": [{"name": "elsewhere"}]}),
        ("a", {"shift": {"must_understand": True}}),
        ("a", {"shift": 3}),
        ("", {"shift": {"name": "x"}}),
        ("a", {"data_type": "float8_e5m2x"}),
        ("a", {"data_type": {"name": "fancy", "configuration": {"bits": 3}}}),
        ("a", {"chunk_key_encoding": {"name": "hashed"}}),
        ("a", {"chunk_grid": {"name": "curved", "configuration": {}}}),
    ],
    ids=str,
)
def test_unknown_metadata_extensions_make_a_node_unreadable(node, changes, tmp_path):
    edit_metadata(group(tmp_path / "old") / node, **changes)
    report = cj.verify(tmp_path / "old")
    assert (report.ok, report.damaged, list(report.unreadable)) == (False, {}, [node])
    assert not node or (
        cj.info(tmp_path / "old")[node].problem and main(["info", str(tmp_path / "old")]) == 2
    )
    for arguments in {}, {"chunks": 9}:
        with pytest.raises(cj.MissingDependencyError):
            cj.convert(tmp_path / "old", tmp_path / "new", **arguments)
    assert not (tmp_path / "new").exists()


def test_short_forms_and_optional_fields_are_read(tmp_path):
    cj.create_array(
        old := tmp_path / "old", data=DATA, chunks=(2, 32, 48), shards=(6, 64, 48), compressors=cj.CRC32C()
    )
    shard = json.loads((old / "zarr.json").read_text())["codecs"][0]
    shard["configuration"]["codecs"][1] = shard["configuration"]["index_codecs"][1] = "crc32c"
    edit_metadata(
        old,
        codecs=[shard | {"must_understand": True}],
        chunk_key_encoding="default",
        note={"must_understand": False},
    )
    assert cj.verify(old).ok
    cj.convert(old, new := {})
    np.testing.assert_array_equal(zarr.open_array(new)[...], DATA)


@pytest.mark.slow
def test_the_command_finds_imagecodecs_itself_but_needs_import_for_user_codecs(tmp_path):
    zarr.create_array(tmp_path / "2", data=DATA[0], zarr_format=2, compressors=imagecodecs.numcodecs.Png())
    if HAS_IMAGECODECS_ZARR:
        png = pytest.importorskip("imagecodecs.zarr").Png()
        zarr.create_array(tmp_path / "3", data=DATA[0], serializer=png, compressors=None)
    cj.create_array(
        tmp_path / "own", data=DATA, filters=[pytest.importorskip("helpers.user_codecs").Negated()]
    )
    source = """
        import sys
        from codecjar.cli.main import main
        calls = [[name] for name in sys.argv[1:]] + [["own"], ["own", "--import", "helpers.user_codecs"]]
        print([main(["verify", *call]) for call in calls])
        """
    names = ["2", "3"] if HAS_IMAGECODECS_ZARR else ["2"]
    assert run_python(source, *names, cwd=tmp_path).splitlines()[-1] == str([0] * len(names) + [2, 0])


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_missing_chunks_and_stray_keys_are_named(zarr_format, tmp_path, capsys):
    written(tmp_path, zarr_format)
    lost = "t2m/4.0.0" if zarr_format == 2 else "t2m/c/4/0/0"
    (tmp_path / lost).rename(tmp_path / (lost[:-1] + "9"))
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").touch()
    for complete in False, True:
        report = cj.verify(tmp_path, complete=complete)
        assert (report.ok, report.missing_keys) == (not complete, {"t2m": (lost,)})
        assert report.stray_keys == {"": ("notes/a.txt",), "t2m": (lost[:-1] + "9",)}
        flags = ["--complete"] if complete else []
        assert main(["verify", str(tmp_path), *flags]) == (1 if complete else 0)
        assert f"missing in t2m: {lost}" in capsys.readouterr().out


def test_a_chunk_that_a_shard_lacks_is_missing_too():
    array = zarr.create_array({}, data=np.ones(10), chunks=(2,), shards=(8,))
    assert cj.verify(array, complete=True).ok
    array[2:4] = 0
    assert cj.verify(array, complete=True).missing_keys == {"": ("c/0",)}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory from /proc")
def test_files_keep_to_max_memory(tmp_path):
    data = (np.arange(80 << 18, dtype="f4") % 1013).reshape(80, 512, 512)
    np.save(tmp_path / "F.npy", data.T)
    tiff(tmp_path / "page.tif", data.reshape(-1, 4096), byteorder=">")
    encoding = {name: {"zlib": True, "complevel": 1, "chunksizes": (1, 512, 512)} for name in "abcd"}
    parts = zip("abcd", np.split(data, 4), strict=True)
    xr.Dataset({name: (tuple("tyx"), part) for name, part in parts}).to_netcdf(
        tmp_path / "many.nc", encoding=encoding
    )
    source = """
        import re, netCDF4, h5py, tifffile, xarray, zarr, codecjar as cj
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        zarr.config.set({"threading.max_workers": 2})
        names = "F.npy", "page.tif", "many.nc"
        list(map(cj.info, names))
        idle = peak()
        for name in names:
            cj.convert(name, name + ".zarr", codecs=cj.LZ4(), max_memory="16MB")
        print(peak() - idle)
        """
    # The growth of peak memory in MiB. Each file holds 80 MiB of data.
    assert int(run_python(source, cwd=tmp_path)) < 60
    np.testing.assert_array_equal(cj.open_array(tmp_path / "F.npy.zarr")[...], data.T)
    np.testing.assert_array_equal(cj.open_array(tmp_path / "page.tif.zarr")[...], data.reshape(-1, 4096))


def test_a_huge_sparse_hdf5_dataset_costs_only_its_stored_chunks(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", (2**20, 2**20), "f4", chunks=(256, 256), fillvalue=7)[5, -1] = 1
    assert cj.convert(path, tmp_path / "b", chunks=100).chunks == 1
    assert cj.open_array(tmp_path / "b/v")[4:6, -1].tolist() == [7, 1]
    assert cj.compare(path, tmp_path / "b").ok


def test_ragged_arrays_and_text_of_unknown_encoding_are_named(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 1)
        file.createVariable("v", file.createVLType("i4", "ragged"), ("x",))[0] = np.arange(3, dtype="i4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=[b"caf\xe9"], dtype=h5py.string_dtype("ascii"))
    for name, word in ("a.nc", "ragged"), ("a.h5", "UTF-8"):
        assert word in cj.verify(tmp_path / name).unreadable["v"]
        with pytest.raises(cj.CodecError, match=word):
            cj.convert(tmp_path / name, tmp_path / "b")
        assert not list(tmp_path.glob("b/*"))


def test_scalars_alone_open_in_xarray_in_format_2(tmp_path):
    cj.convert(dataset := xr.Dataset({"v": 0.0, "n": 0}), tmp_path, zarr_format=2)
    xr.testing.assert_identical(xr.open_zarr(tmp_path, chunks=None), dataset)
