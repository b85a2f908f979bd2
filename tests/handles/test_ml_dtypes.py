"""The dtypes of ml_dtypes are stored under their standard names, and other libraries agree on them."""

import json
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from operator import getitem

import h5py
import ml_dtypes
import numpy as np
import pytest
import tensorstore
import xarray as xr
import zarr
import zarrista
from hypothesis import given
from hypothesis import strategies as st
from zarr.codecs import BytesCodec, TransposeCodec
from zarr.dtype import data_type_registry

import codecjar as cj
from codecjar._zarr_compat.ml_types import ML_TYPE_NAMES, MLDataType

from helpers.peers import read_with_zarrs, zarrs_array
from helpers.support import CODECS, contents, name_of, run_python, with_checksum_if_needed

NAMES = sorted(ML_TYPE_NAMES)
IN_TENSORSTORE = [name for name in NAMES if hasattr(tensorstore, name)]
IN_ZARRISTA = [name for name in NAMES if name != "float8_e4m3fn"]


def every_pattern(name):
    """Return a 2-d array with every bit pattern of a dtype, several times if there are few."""
    dtype = np.dtype(name)
    bits = (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(dtype).bits
    return (np.arange(max(2**bits, 256)) % 2**bits).astype(f"u{dtype.itemsize}").view(dtype).reshape(-1, 16)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def metadata_of(folder):
    return json.loads((folder / "zarr.json").read_text())


def in_tensorstore(folder, **options):
    metadata = options.pop("metadata", {})
    return tensorstore.open(
        {"driver": "zarr3", "kvstore": f"file://{folder}/", "metadata": metadata}, **options
    )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shards", [None, (12, 16)])
def test_every_bit_pattern_survives_a_store_and_a_pickle(tmp_path, engine, name, shards):
    values = every_pattern(name)
    chunks = (6, 8) if values.size < 1000 else (1200, 8)
    shards = shards and (2 * chunks[0], 16)
    compressors = [cj.Shuffle(), cj.Zstd()]
    array = engine.create_array(tmp_path, data=values, chunks=chunks, shards=shards, compressors=compressors)
    assert metadata_of(tmp_path)["data_type"] == name
    for each in array, engine.open_array(tmp_path), pickle.loads(pickle.dumps(array)):
        assert_same_bits(each[...], values)
        assert_same_bits(each.oindex[[1, 9], 3:], values[[1, 9], 3:])
    array[1, 1:3] = values[0, 1:3]
    array.append(values[:2])
    assert_same_bits(cj.open_array(tmp_path)[[1, -1], 1:3], values[:2, 1:3])


@given(name=st.sampled_from(NAMES), data=st.data())
def test_any_fill_value_keeps_its_bits(name, data):
    values = every_pattern(name).reshape(-1)
    fill_value = values[data.draw(st.integers(0, len(values) - 1))]
    store = {}
    cj.create_array(store, shape=(4,), chunks=(2,), dtype=name, fill_value=fill_value)[:2] = fill_value
    assert list(store) == ["zarr.json"]
    assert_same_bits(cj.open_array(store)[...], np.array([fill_value] * 4))


@pytest.mark.parametrize(
    ("name", "fill_value", "stored", "bits"),
    [
        ("bfloat16", np.nan, "NaN", 0x7FC0),
        ("bfloat16", "0x7fc1", "0x7fc1", 0x7FC1),
        ("bfloat16", -np.inf, "-Infinity", 0xFF80),
        ("float8_e4m3", np.nan, "NaN", 0x7C),
        ("float8_e4m3fnuz", np.nan, "NaN", 0x80),
        ("float8_e8m0fnu", np.nan, "NaN", 0xFF),
        ("float4_e2m1fn", -1.5, -1.5, 0b1011),
        ("int4", -8, -8, 0b1000),
    ],
)
def test_fill_values_have_the_forms_and_bits_of_the_specification(tmp_path, name, fill_value, stored, bits):
    array = cj.create_array(tmp_path, shape=(1,), dtype=name, fill_value=fill_value)
    assert metadata_of(tmp_path)["fill_value"] == stored
    assert int.from_bytes(array[...].tobytes(), "little") == bits


@pytest.mark.parametrize(
    ("name", "fill_value"),
    [
        ("float4_e2m1fn", np.nan),
        ("float4_e2m1fn", 100),
        ("float6_e2m3fn", np.inf),
        ("float8_e4m3fn", np.inf),
        ("float8_e8m0fnu", 0),
        ("uint2", 4),
        ("int4", 0.5),
    ],
)
def test_a_fill_value_that_the_type_lacks_is_refused(name, fill_value):
    with pytest.raises(cj.ConfigError, match=name):
        cj.create_array({}, shape=(1,), dtype=name, fill_value=fill_value)


@pytest.mark.parametrize("name", IN_TENSORSTORE)
def test_tensorstore_and_codecjar_read_each_others_arrays(tmp_path, name):
    values = every_pattern(name)
    shape = (2 * len(values), 16)
    cj.create_array(tmp_path / "ours", shape=shape, dtype=name, chunks=values.shape)[: len(values)] = values
    result = in_tensorstore(tmp_path / "ours").result().read().result()
    assert_same_bits(result.astype("f4"), cj.open_array(tmp_path / "ours")[...].astype("f4"))
    assert_same_bits(result[: len(values)].astype("f4"), values.astype("f4"))

    layout = tensorstore.ChunkLayout(read_chunk_shape=(8, 8), write_chunk_shape=values.shape)
    options = {"create": True, "shape": shape, "dtype": getattr(tensorstore, name), "chunk_layout": layout}
    theirs = in_tensorstore(tmp_path / "theirs", **options).result()
    theirs[: len(values)] = values
    assert_same_bits(
        cj.open_array(tmp_path / "theirs")[...].astype("f4"), theirs.read().result().astype("f4")
    )


@pytest.mark.parametrize("name", IN_ZARRISTA)
def test_zarrista_and_codecjar_read_each_others_arrays(tmp_path, name):
    values = every_pattern(name)
    cj.create_array(tmp_path, data=values, chunks=values.shape, codecs=[cj.Blosc()])
    assert_same_bits(read_with_zarrs(tmp_path), values)
    zarrs_array(tmp_path)[...] = zarrista.ArrayBytes(values[::-1].tobytes())
    assert_same_bits(cj.open_array(tmp_path)[...], values[::-1])


def test_big_endian_and_transposed_bfloat16(tmp_path):
    values = every_pattern("bfloat16")
    codecs = [TransposeCodec(order=(1, 0)), BytesCodec(endian="big")]
    cj.create_array(tmp_path, data=values, chunks=values.shape, codecs=codecs)
    assert (tmp_path / "c/0/0").read_bytes() == values.view("u2").T.astype(">u2").tobytes()
    assert_same_bits(cj.open_array(tmp_path)[...], values)
    assert in_tensorstore(tmp_path).result().read().result().tobytes() == values.tobytes()


@pytest.mark.slow
def test_dask_leaves_bfloat16_intact_after_a_big_endian_read(tmp_path):
    cj.create_array(tmp_path, data=np.array([1, 2], "bfloat16"), codecs=[BytesCodec(endian="big")])
    # This needs a process of its own, because a failure damages the dtype for good.
    script = """
        import sys, dask.array, ml_dtypes, numpy, zarr, codecjar
        unrelated = numpy.array([3, 4], ml_dtypes.bfloat16)
        with codecjar.enable():
            arrays = [zarr.open_array(sys.argv[1]), codecjar.open_array(sys.argv[1])]
        for array in arrays:
            array[0]
            lazy = dask.array.from_zarr(array)
            print(unrelated.astype("f4"), lazy.compute().astype("f4"))
    """
    assert run_python(script, tmp_path).splitlines() == ["[3. 4.] [1. 2.]"] * 2


@pytest.mark.parametrize("codecs", [[], [cj.Blosc()], [BytesCodec(endian="big")]])
def test_part_of_a_large_chunk(tmp_path, codecs):
    values = np.tile(every_pattern("bfloat16"), (1, 8))
    array = cj.create_array(tmp_path, data=values, chunks=values.shape, codecs=codecs)
    assert_same_bits(array[2040:2050], values[2040:2050])


@pytest.mark.parametrize(("name", "size"), [("bfloat16", 2), ("float8_e5m2", 1), ("int4", 1)])
def test_blosc_and_shuffle_get_the_item_size(tmp_path, engine, name, size):
    engine.create_array(tmp_path, data=every_pattern(name), compressors=[cj.Blosc()])
    assert metadata_of(tmp_path)["codecs"][1]["configuration"]["typesize"] == size
    engine.create_array(tmp_path, data=every_pattern(name), compressors=[cj.Shuffle()], overwrite=True)
    assert metadata_of(tmp_path)["codecs"][1]["configuration"]["elementsize"] == size


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "float4_e2m1fn", "int4"])
@pytest.mark.parametrize("codec", CODECS, ids=name_of)
def test_a_codec_keeps_every_bit_or_refuses_at_creation(name, codec):
    values = every_pattern(name)
    store = {}
    options = {"shape": values.shape, "dtype": name, "codecs": with_checksum_if_needed(codec)}
    if isinstance(codec, cj.BytesBytesCodec | cj.Reshape):
        cj.create_array(store, **options)[...] = values
        assert_same_bits(cj.open_array(store)[...], values)
    else:
        with pytest.raises(cj.ConfigError, match=name):
            cj.create_array(store, **options)
        assert not store


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "uint4"])
def test_format_2_and_hdf5_refuse_what_they_cannot_name(tmp_path, engine, name):
    values = every_pattern(name)
    with h5py.File(tmp_path / "file.h5", "w") as file:
        attempts = [
            lambda: engine.create_array(tmp_path / "a", data=values, zarr_format=2),
            lambda: engine.open_array(tmp_path / "b", mode="w", shape=(3,), dtype=name, zarr_format=2),
            lambda: cj.write_tree(zarr.open_group({}, zarr_format=2), {"x": values}, None),
            lambda: cj.convert(values, tmp_path / "c", zarr_format=2),
            lambda: cj.write_tree(file, {"x": values[0, 0]}, None),
            lambda: cj.write_tree(file, {"x": np.zeros(2, [("field", name)])}, None),
            lambda: cj.hdf5_kwargs([cj.Zlib()], values),
        ]
        for attempt in attempts:
            with pytest.raises(cj.ConfigError, match=f"no name for .*{name}"):
                attempt()
        assert not list(file)
    assert list(contents(tmp_path)) == ["file.h5"]


def test_a_type_without_a_standard_name_is_refused():
    with pytest.raises(ValueError, match="bfloat16"):
        cj.create_array({}, data=np.zeros(2, [("field", "bfloat16")]))


def test_zarrs_registry_changes_only_under_enable(tmp_path):
    before = dict(data_type_registry.contents)
    cj.create_array(tmp_path, data=every_pattern("int4"))
    cj.open_array(tmp_path)[...]
    assert data_type_registry.contents == before
    with pytest.raises(ValueError, match="int4"):
        zarr.open_array(tmp_path)
    first, second = cj.enable(), cj.enable()
    first.disable()
    assert zarr.open_array(tmp_path).dtype == "int4"
    second.disable()
    assert data_type_registry.contents == before


def test_a_type_that_zarr_has_itself_is_used(tmp_path, engine, monkeypatch):
    class ZarrsInt4(MLDataType):
        @classmethod
        def _from_json_v3(cls, data):
            if data != "int4":
                return MLDataType._from_json_v2(data)  # This says that the class doesn't match.
            return cls(name="int4")

    monkeypatch.setitem(data_type_registry.contents, "int4", ZarrsInt4)
    created = engine.create_array(tmp_path, data=every_pattern("int4"))
    assert {type(each.metadata.data_type) for each in (created, engine.open_array(tmp_path))} == {ZarrsInt4}


def test_a_group_opens_and_pickles_with_consolidated_metadata(tmp_path):
    values = every_pattern("bfloat16")
    cj.open_group(tmp_path).create_array("layer/weights", data=values, fill_value=np.nan)
    with cj.enable(), pytest.warns(UserWarning, match="Consolidated"):
        zarr.consolidate_metadata(tmp_path)
    for use_consolidated in True, False:
        group = pickle.loads(pickle.dumps(cj.open_group(tmp_path, use_consolidated=use_consolidated)))
        assert_same_bits(group["layer/weights"][...], values)
        assert np.isnan(dict(group["layer"].arrays())["weights"].fill_value)


@pytest.mark.slow
def test_a_worker_that_has_imported_nothing_reads_the_array(tmp_path, engine):
    values = every_pattern("bfloat16")
    array = engine.create_array(tmp_path, data=values, chunks=(1024, 16), shards=(2048, 16))
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert_same_bits(pool.submit(getitem, array, ...).result(), values)


@pytest.mark.slow
def test_without_ml_dtypes_the_error_says_what_to_install(tmp_path):
    cj.create_array(tmp_path, data=every_pattern("int4"))
    source = """
import sys
sys.modules["ml_dtypes"] = None
import codecjar as cj, zarr
with cj.enable():
    zarr.create_array({}, shape=(1,), dtype="int8")
for call in (lambda: cj.open_array(sys.argv[1]), lambda: cj.create_array({}, shape=1, dtype="bfloat16")):
    try:
        call()
    except cj.MissingDependencyError as error:
        print(error)
"""
    assert run_python(source, tmp_path).count('pip install "codecjar[ml]"') == 2


def test_masked_elements_become_nan_if_the_type_has_one():
    array = cj.create_array({}, data=np.ma.masked_array(np.ones(2, "bfloat16"), [True, False]))
    np.testing.assert_array_equal(array[...].astype("f4"), [np.nan, 1])
    with pytest.raises(cj.DataLossError, match="mask"):
        cj.create_array({}, shape=(2,), dtype="float4_e2m1fn")[...] = np.ma.masked_array(
            [1, 1], [True, False]
        )


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "float8_e8m0fnu", "float6_e2m3fn", "int4"])
def test_the_tools(tmp_path, name):
    values = every_pattern(name)
    suggestion = cj.suggest(values)[0]
    source = cj.open_group(tmp_path / "source")
    source.create_array("x", data=values, chunks=(len(values) // 4, 16), codecs=suggestion)
    jobs = {
        "copy": (tmp_path / "source", {}),
        "rechunked": (tmp_path / "source", {"chunks": (len(values), 4), "codecs": [cj.Zstd()]}),
        "suggested": (tmp_path / "source", {"codecs": cj.suggest_all(tmp_path / "source")}),
        "bounded": (tmp_path / "source", {"max_error": 0.5}),
        "xarray": (xr.Dataset({"x": (("a", "b"), values)}), {}),
    }
    for target, (origin, options) in jobs.items():
        cj.convert(origin, tmp_path / target, **options)
        assert metadata_of(tmp_path / target / "x")["data_type"] == name
        assert_same_bits(cj.open_group(tmp_path / target)["x"][...], values)
        assert cj.compare(origin, tmp_path / target).ok
        assert cj.verify(tmp_path / target).ok
    assert name in str(cj.info(tmp_path / "copy"))

    cj.convert(values, tmp_path / "array")
    changed = cj.open_array(tmp_path / "array")
    changed[0, 1] = values[0, 3]
    comparison = cj.compare(values, tmp_path / "array")
    assert not comparison.ok
    assert comparison.arrays[""].max_error == pytest.approx(float(values[0, 3]) - float(values[0, 1]), abs=0)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "int4"])
def test_every_method_of_a_group_that_creates_an_array(name):
    values = np.arange(4).astype(name)
    group, format_2_group = cj.open_group({}), cj.open_group({}, zarr_format=2)
    group["assigned"] = values
    assert_same_bits(group["assigned"][...], values)
    with pytest.raises(cj.ConfigError, match="no name for"):
        format_2_group["assigned"] = values
    for method, fill_value in {"empty": 0, "zeros": 0, "ones": 1, "full": 2}.items():
        options = {"name": "new", "overwrite": True}
        if method == "full":
            options["fill_value"] = fill_value
        expected = np.full(4, fill_value, name)
        assert_same_bits(getattr(group, method)(shape=(4,), dtype=name, **options)[...], expected)
        for model in values, group["assigned"]:
            assert_same_bits(getattr(group, f"{method}_like")(data=model, **options)[...], expected)
        with pytest.raises(cj.ConfigError, match="no name for"):
            getattr(format_2_group, method)(shape=(4,), dtype=name, **options)
    assert not list(format_2_group)


@pytest.mark.parametrize("name", NAMES)
def test_require_array_opens_an_existing_array(name):
    group = cj.open_group({})
    group.create_array("wide", shape=(2,), dtype="f8")
    for exact in False, True, False:
        assert group.require_array("x", shape=(2,), dtype=name, exact=exact).dtype == name
        with pytest.raises(TypeError, match="Incompatible dtype"):
            group.require_array("wide", shape=(2,), dtype=name, exact=exact)
    with pytest.raises(TypeError, match="Incompatible shape"):
        group.require_array("x", shape=(3,), dtype=name)


def test_a_copy_of_an_array_has_its_attributes():
    source = cj.create_array({}, data=every_pattern("int4"), attributes={"scale": 2})
    assert dict(cj.create_array({}, data=source).attrs) == {"scale": 2}
    assert dict(cj.create_array({}, data=source, attributes={}).attrs) == {}


def test_the_tools_say_that_a_reader_must_know_the_dtype(tmp_path):
    report = cj.convert(every_pattern("int4"), tmp_path, codecs=[cj.Zstd()])
    assert report.changes[""].readers == "any zarr library that supports int4"
    assert cj.info(tmp_path)[""].readers == "any zarr library that supports int4"


def test_without_ml_dtypes_a_consolidated_group_says_how_to_reach_its_other_arrays(tmp_path, monkeypatch):
    cj.convert(xr.Dataset({"x": ("t", np.ones(2, "bfloat16"))}, {"t": [1, 2]}), tmp_path)

    def import_library(requirement, extra):
        raise cj.MissingDependencyError(f"install {requirement}")

    monkeypatch.setattr("codecjar._zarr_compat.ml_types.import_library", import_library)
    with pytest.raises(cj.MissingDependencyError, match=r"ml_dtypes.*use_consolidated=False"):
        cj.open_group(tmp_path)
    assert list(cj.open_group(tmp_path, use_consolidated=False)["t"][...]) == [1, 2]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "int4"])
def test_convert_carries_a_missing_value(tmp_path, name):
    dataset = xr.Dataset({"x": ("a", np.array([1, -4, 2]).astype(name), {"_FillValue": -4})})
    assert not cj.convert(dataset, tmp_path / "first").warnings
    cj.convert(tmp_path / "first", tmp_path / "second", chunks=1)
    array = cj.open_array(tmp_path / "second/x")
    array[:] = np.ma.masked_array([1, 0, 2], [False, True, False])
    assert array[:].tolist() == [1, -4, 2]
    assert cj.compare(dataset, tmp_path / "second").ok


@pytest.mark.parametrize(
    ("name", "other"), [("float8_e5m2", "int8"), ("int4", "uint4"), ("bfloat16", "float8_e4m3fn")]
)
def test_an_archive_joins_only_the_same_dtype(tmp_path, name, other):
    first, second, target = (tmp_path / folder for folder in ("first", "second", "target"))
    cj.create_array(first, data=np.array([1, 2], name))
    cj.create_array(second, data=np.zeros(2, other))
    with pytest.raises(cj.ConfigError, match="has the dtype"):
        cj.convert([first, second], target, concat_dim=0)
    with pytest.raises(cj.ConfigError, match="has the dtype"):
        cj.convert(second, first, append_dim=0)
    cj.convert([first, first], target, concat_dim=0)
    assert in_tensorstore(target).result().read().result().tolist() == [1, 2, 1, 2]
