"""`convert_encoding`, and writing with codecjar's codecs through xarray and anndata."""

import copy
from contextlib import nullcontext

import anndata
import dask
import dask.array
import hdf5plugin
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr

import codecjar as cj

from helpers.support import field

pytestmark = [
    pytest.mark.filterwarnings("ignore:Consolidated metadata"),
    pytest.mark.filterwarnings("ignore:Automatic shard shape"),
    pytest.mark.filterwarnings("ignore:Writing zarr v2 data"),
    pytest.mark.filterwarnings("ignore:variable None has data in the form of a dask array"),
]
CODECS = [cj.Shuffle(), cj.Zlib(5)]


def weather():
    values = np.round(field((6, 10)).astype("f8"), 2)
    values[0, :3] = np.nan
    return xr.Dataset(
        {
            "t": (
                ("time", "x"),
                values,
                {},
                {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -9999},
            ),
            "raw": (("time", "x"), values.astype("f4")),
            "count": ("x", np.arange(10, dtype="i4")),
            "wet": ("x", np.arange(10) % 2 == 0),
            "station": ("x", np.array([f"é{i}" * i for i in range(10)], object)),
        },
        coords={"time": pd.date_range("2020-01-01", periods=6, freq="h"), "x": np.arange(10.0)},
    )


def codecs_of(path, name):
    """Return the filters and compressors of a stored array that have a codecjar equivalent."""
    array = zarr.open_array(path / name)
    found = [cj.as_codec(codec) for codec in (*array.filters, *array.compressors)]
    return [codec for codec in found if isinstance(codec, cj.Codec)]


def refuse_to_compute(*args, **kwargs):
    """A dask scheduler that fails the test if anything is computed."""
    raise AssertionError("data was loaded")


@pytest.mark.slow
@pytest.mark.parametrize(("source", "target"), [(2, 3), (3, 2), (2, 2), (3, 3)])
@pytest.mark.parametrize("chunks", [None, {}], ids=["lazy", "dask"])
def test_convert_encoding_keeps_codecs_between_formats_without_loading_data(source, target, chunks, tmp_path):
    original = weather()
    codecs_by_name = {
        "raw": [cj.Quantize(3), *CODECS],
        "count": [cj.Delta(), cj.Blosc()],
        "station": CODECS,
        "x": [],
        "wet": [cj.Zstd(4)],
    }
    encoding = {
        name: cj.zarr_kwargs(codecs, original[name], zarr_format=source)
        for name, codecs in codecs_by_name.items()
    }
    if source == 3:
        encoding["raw"] |= {"chunks": (3, 5), "shards": (6, 10) if chunks is None else (3, 5)}
    original.to_zarr(tmp_path / "a", zarr_format=source, encoding=encoding)
    opened = xr.open_zarr(tmp_path / "a", chunks=chunks)
    before = {name: copy.copy(variable.encoding) for name, variable in opened.variables.items()}
    with dask.config.set(scheduler=refuse_to_compute):
        converted = cj.convert_encoding(opened, target)
    assert not converted["raw"].variable._in_memory
    assert all(variable.encoding.keys() == before[name].keys() for name, variable in opened.variables.items())
    converted.to_zarr(tmp_path / "b", zarr_format=target)
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "b"), opened)
    for name in opened.variables:
        expected, found = codecs_of(tmp_path / "a", name), codecs_of(tmp_path / "b", name)
        assert [c.to_numcodecs() for c in found] == [c.to_numcodecs() for c in expected]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_convert_encoding_translates_netcdf_compression(zarr_format, tmp_path):
    original = weather()
    for name in "t", "raw", "time":
        original[name].encoding |= {"zlib": True, "complevel": 7, "shuffle": name != "raw"}
    original.to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
    with xr.open_dataset(tmp_path / "a.nc", engine="h5netcdf") as opened:
        cj.convert_encoding(opened, zarr_format).to_zarr(tmp_path / "b", zarr_format=zarr_format)
        xr.testing.assert_equal(xr.open_zarr(tmp_path / "b"), opened)
    assert codecs_of(tmp_path / "b", "t") == [cj.Shuffle(2), cj.Zlib(7)]
    assert codecs_of(tmp_path / "b", "raw") == [cj.Zlib(7)]
    assert codecs_of(tmp_path / "b", "time") == [cj.Shuffle(8), cj.Zlib(7)]


def test_convert_encoding_takes_a_data_array_and_a_tree(tmp_path):
    tree = xr.DataTree.from_dict({"/": weather(), "/child": weather()[["raw"]]})
    tree.to_zarr(tmp_path / "a", zarr_format=2)
    opened = xr.open_datatree(tmp_path / "a", engine="zarr")
    cj.convert_encoding(opened, 3).to_zarr(tmp_path / "b", zarr_format=3)
    xr.testing.assert_identical(xr.open_datatree(tmp_path / "b", engine="zarr"), opened)
    cj.convert_encoding(opened["t"], 3).to_zarr(tmp_path / "c", zarr_format=3)
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "c")["t"], opened["t"])
    for variable in opened["x"], opened["child/raw"]:
        assert not isinstance(variable.encoding["compressors"][0], cj.Codec)


@pytest.mark.parametrize("offset", [0, 200])
def test_a_packing_filter_gets_a_fill_value_that_it_can_hold(offset, tmp_path):
    original = xr.Dataset({"t": ("x", np.linspace(250, 300, 6))})
    packing = cj.zarr_kwargs(
        [cj.FixedScaleOffset(offset, 100, astype="u2"), cj.Zlib()], original["t"], zarr_format=2
    )
    original.to_zarr(tmp_path / "a", zarr_format=2, encoding={"t": packing})
    cj.convert_encoding(xr.open_zarr(tmp_path / "a"), 3).to_zarr(tmp_path / "b", zarr_format=3)
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "b"), original)


def test_an_unconvertible_encoding_is_refused_with_the_variables_name():
    dataset = weather()
    dataset["raw"].encoding["filters"] = [zarr.codecs.TransposeCodec(order=(1, 0))]
    with pytest.raises(cj.ConfigError, match="'raw'"):
        cj.convert_encoding(dataset, 2)


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("with_dask", [False, True])
def test_xarray_writes_with_codecjars_codecs(enabled, with_dask, tmp_path):
    original = weather()
    encoding = {"raw": {"compressors": CODECS}, "count": {"filters": [cj.Delta()], "serializer": cj.PCodec()}}
    with cj.enable() if enabled else nullcontext():
        (original.chunk(time=2) if with_dask else original).to_zarr(
            tmp_path, zarr_format=3, encoding=encoding
        )
        xr.testing.assert_allclose(xr.open_zarr(tmp_path, chunks={} if with_dask else None), original)
    assert codecs_of(tmp_path, "raw") == [cj.Shuffle(4), cj.Zlib(5)]


@pytest.mark.slow
@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("kind", ["sparse", "dask", "handle"])
def test_anndata_writes_with_codecjars_codecs(enabled, zarr_format, kind, tmp_path):
    values = np.where(field((20, 8)) > 281, field((20, 8)), 0)
    make = {
        "sparse": scipy.sparse.csr_matrix,
        "dask": lambda x: dask.array.from_array(x, (5, 8)),
        "handle": lambda x: cj.create_array({}, data=x),
    }
    records = np.array([("a", "bc"), ("d", "")], [("a", "U4"), ("b", "U4")])
    original = anndata.AnnData(
        make[kind](values),
        obs=pd.DataFrame(
            {"kind": pd.Categorical(list("ab") * 10)}, index=pd.Index(list(map(str, range(20))), dtype=object)
        ),
        layers={"sparse": scipy.sparse.csc_matrix(values)},
        uns={"records": records, "scalar": np.array(42)},
    )
    arguments = cj.zarr_kwargs(CODECS if zarr_format == 3 else cj.Zlib(5), zarr_format=zarr_format)
    if enabled and zarr_format == 3 and kind != "dask":
        arguments["shards"] = "auto"
    if zarr_format == 2:
        arguments["shards"] = None  # or else anndata may ask for shards, which this format lacks
    with (
        cj.enable() if enabled else nullcontext(),
        anndata.settings.override(allow_write_nullable_strings=True),
    ):
        anndata.io.write_elem(
            zarr.open_group(tmp_path, zarr_format=zarr_format), "/", original, dataset_kwargs=arguments
        )
        result = anndata.read_zarr(tmp_path)
    np.testing.assert_array_equal(result.X.toarray() if kind == "sparse" else result.X, values)
    np.testing.assert_array_equal(result.layers["sparse"].toarray(), values)
    assert result.obs["kind"].tolist() == list("ab") * 10
    assert (result.uns["records"].tolist(), result.uns["scalar"]) == (records.tolist(), 42)
    assert codecs_of(tmp_path, "layers/sparse/data")[-1] == cj.Zlib(5)


@pytest.mark.parametrize(
    "values",
    [
        np.array(["", "ab"], "T"),
        np.array(["", "ab"]),
        np.array([b"c", b"ab"]),
        np.array(["NaT", "2020"], "M8[s]"),
    ],
    ids=str,
)
def test_convert_encoding_handles_zarrs_default_fill_values_for_text_and_dates(values, tmp_path):
    group = zarr.open_group(tmp_path / "a", zarr_format=2)
    group.create_array("v", data=values, attributes={"_ARRAY_DIMENSIONS": ["x"]})
    opened = xr.open_zarr(tmp_path / "a", consolidated=False, chunks=None)
    cj.convert_encoding(opened, 3).to_zarr(tmp_path / "b", zarr_format=3)
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "b").load(), opened.load())


def test_hdf5_plugin_compression_is_carried_over(tmp_path):
    xr.Dataset({"v": ("x", np.arange(99.0))}).to_netcdf(
        tmp_path / "a.nc", engine="h5netcdf", encoding={"v": dict(hdf5plugin.Zstd(9))}
    )
    with xr.open_dataset(tmp_path / "a.nc", engine="h5netcdf") as opened:
        assert cj.convert_encoding(opened, 3)["v"].encoding["compressors"] == [cj.Zstd(9)]
