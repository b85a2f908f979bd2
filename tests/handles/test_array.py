"""Handles, and arrays opened under `cj.enable()`, behave like any other zarr array.

A handle is an array or a group from one of codecjar's functions. "Plain zarr" is zarr without codecjar.
"""

import asyncio
import pickle

import anndata
import dask.array
import numcodecs
import numpy as np
import pytest
import xarray
import zarr
import zarr.buffer

import codecjar as cj
from codecjar._zarr_compat import PICKLE_DISABLED_ERRORS

from helpers.support import field, run_python

RECORDS = np.array([("a", "bcd"), ("é", ""), ("", "")] * 5, [("a", "U4"), ("b", "U4")])


def uses_codecjar_engine(array):
    return isinstance(array.async_array.codec_pipeline, cj.ZarrPipeline)


def test_a_handle_keeps_the_engine(tmp_path):
    array = cj.create_array(tmp_path, data=np.arange(10), chunks=(4,))
    others = [
        array.with_config({"order": "F"}),
        array.update_attributes({"a": 1}),
        pickle.loads(pickle.dumps(array)),
    ]
    others += [cj.open_array(tmp_path), cj.open_array(zarr.open_array(tmp_path))]
    for other in array, *others:
        assert type(other) is zarr.Array
        assert uses_codecjar_engine(other)
        assert other[3:6].tolist() == [3, 4, 5]
    assert not uses_codecjar_engine(zarr.open_array(tmp_path))


@pytest.mark.parametrize("shards", [None, (8, 4)])
def test_resize_and_append(engine, shards, tmp_path):
    data = field((20, 6))
    array = engine.create_array(tmp_path, data=data[:7], chunks=(4, 4), shards=shards)
    assert array.append(data[7:]) == (20, 6)
    np.testing.assert_array_equal(array[...], data)
    array.resize((8, 4))
    assert len(list(tmp_path.glob("c/*/*"))) == (1 if shards else 2)
    array.resize((9, 5))
    np.testing.assert_array_equal(array[...], np.pad(data[:8, :4], (0, 1)))


def test_a_shard_keeps_elements_beyond_the_array_as_in_plain_zarr(engine):
    array = engine.create_array({}, data=np.arange(1, 5), chunks=(1,), shards=(4,))
    zarr.core.sync.sync(array.async_array.resize(2, delete_outside_chunks=False))
    array[:] = 9
    array.resize(4)
    assert array[:].tolist() == [9, 9, 3, 4]


def test_enable_is_scoped_and_nests():
    def new():
        return zarr.create_array({}, shape=1, dtype="u1")

    with cj.enable():
        cj.enable().disable()
        inside = new()
    assert uses_codecjar_engine(inside)
    assert uses_codecjar_engine(pickle.loads(pickle.dumps(inside)))
    assert not uses_codecjar_engine(new())


@pytest.mark.slow
def test_zarrs_configuration_finds_the_pipeline_without_an_import():
    run_python("""
        import sys, threading, zarr
        zarr.create_array({}, shape=1, dtype="u1")
        assert not [thread for thread in threading.enumerate() if "codecjar" in thread.name]
        assert "codecjar.engine.layout" not in sys.modules
        zarr.config.set({"codec_pipeline.path": "codecjar.ZarrPipeline"})
        array = zarr.create_array({}, shape=1, dtype="u1")
        assert repr(type(array.async_array.codec_pipeline)) == "<class 'codecjar.ZarrPipeline'>"
    """)


def test_every_array_from_a_group_handle_uses_codecjars_engine(tmp_path):
    group = cj.open_group(tmp_path, mode="w")
    made = group.create_group("a").create_array("b", data=np.arange(4), compressors=numcodecs.Zlib())
    group = pickle.loads(pickle.dumps(cj.open_group(tmp_path)))
    found = [
        made,
        group["a/b"],
        group["a"].get("b"),
        dict(group.members(None))["a/b"],
        *group["a"].array_values(),
    ]
    found.append(group.require_array("a/b", shape=(4,), dtype="i8"))
    for array in found:
        assert uses_codecjar_engine(array)
        assert array[...].tolist() == [0, 1, 2, 3]
    assert isinstance(group, zarr.Group)


def test_dask_xarray_and_anndata_accept_handles(tmp_path):
    data = field((12, 6))
    group = cj.open_group(tmp_path)
    array = group.create_array("x", data=data, chunks=(5, 6))
    np.testing.assert_array_equal(dask.array.from_zarr(array), data)
    np.testing.assert_array_equal(xarray.DataArray(array), data)
    anndata.io.write_elem(group, "copy", array)
    np.testing.assert_array_equal(anndata.io.read_elem(group["copy"]), data)


@pytest.mark.parametrize(
    "values", [RECORDS, np.array(42.5), np.array("text", "T")], ids=["records", "0-d", "0-d string"]
)
@pytest.mark.filterwarnings("ignore:Automatic shard shape")
def test_records_and_scalars_in_shards(engine, values, tmp_path):
    array = engine.open_group(tmp_path).create_array(
        "a", shape=values.shape, dtype=values.dtype, shards="auto"
    )
    array[...] = values
    assert array.shards is not None
    np.testing.assert_array_equal(cj.open_array(tmp_path / "a")[...], values)


@pytest.mark.parametrize("options", [{}, {"shards": (4,)}, {"zarr_format": 2}])
def test_one_field_reads_and_writes(options):
    model = np.array([(i, i / 2) for i in range(7)], "i2,f8")
    array = cj.create_array({}, data=model, chunks=(2,), **options)
    array["f1", 1:6] = model["f1"][1:6] = 9.5
    array.vindex["f0", [6, 0]] = model["f0"][[6, 0]] = [-1, -2]
    np.testing.assert_array_equal(array[...], model)
    np.testing.assert_array_equal(array["f0"], model["f0"], strict=True)
    assert array["f1", "f0", 2:4].tolist() == [(9.5, 2), (9.5, 3)]


def test_concurrent_writes_through_the_async_api_lose_no_data(engine, tmp_path):
    array = engine.create_array(tmp_path, shape=(300, 500), chunks=(100, 250), dtype="f4").async_array
    data = field((300, 500))

    async def main():
        await asyncio.gather(*(array.setitem(np.s_[i : i + 30], data[i : i + 30]) for i in range(0, 300, 30)))
        return await array.getitem(...)

    np.testing.assert_array_equal(asyncio.run(main()), data)


def test_block_selections_out_buffers_and_index_errors_work_as_in_zarr():
    data = field((6, 4))
    array = cj.create_array({}, data=data, chunks=(2, 2), shards=(2, 4))
    np.testing.assert_array_equal(array.blocks[1], data[2:4])
    out = zarr.buffer.cpu.NDBuffer.from_numpy_array(np.zeros((2, 4), "f4"))
    array.get_basic_selection(np.s_[1:3], out=out)
    np.testing.assert_array_equal(out.as_numpy_array(), data[1:3])
    for selection in 6, (0, 0, 0), np.s_[::-1], np.s_[..., ...], 1.5:
        with pytest.raises(IndexError):
            array[selection]
    with pytest.raises(ValueError, match="broadcast"):
        array[:2] = np.ones((3, 4))
    array[:] = np.arange(4)
    assert array[5].tolist() == [0, 1, 2, 3]


@pytest.mark.skipif(not hasattr(zarr.errors, "ChunkNotFoundError"), reason="this zarr has neither")
def test_missing_chunks_and_rectilinear_grids(engine):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        array = engine.create_array(
            {}, shape=6, chunks=[[1, 2, 3]], dtype="i4", filters=[cj.Delta()], compressors=cj.Blosc()
        )
    array[:3] = 4
    assert array[...].tolist() == [4, 4, 4, 0, 0, 0]
    with pytest.raises(zarr.errors.ChunkNotFoundError):
        array.with_config({"read_missing_chunks": False})[...]


@pytest.mark.filterwarnings("ignore:The Pickle codec is deprecated")
def test_the_pickle_codec_stays_disabled_for_decoding(engine):
    array = engine.create_array({}, data=np.arange(3), zarr_format=2, filters=[numcodecs.Pickle()])
    with pytest.raises(PICKLE_DISABLED_ERRORS):
        array[...]


@pytest.mark.parametrize(
    ("dtype", "filters"),
    [
        ("f4", [numcodecs.Delta("i4")]),
        (">i4", [numcodecs.Delta("<i4")]),
        ("i4", [numcodecs.Delta("i8")]),
        ("M8[s]", [numcodecs.Delta("i8")]),
        ("f8", [numcodecs.Quantize(1, "f8", "f2"), numcodecs.Shuffle(2)]),
        ("i4", [numcodecs.Shuffle(4), numcodecs.Delta("u1")]),
        ("i4", [numcodecs.Delta("i4"), numcodecs.Base64()]),
        ("i4", [numcodecs.JSON()]),
        ("U2", [numcodecs.Categorize([str(i) for i in range(24)], "U2")]),
        ("f4", [numcodecs.PCodec()]),
    ],
    ids=str,
)
@pytest.mark.parametrize("order", "CF")
def test_format_2_with_numcodecs_filters_agrees_with_plain_zarr(dtype, filters, order):
    if order == "F" and filters in ([numcodecs.Delta("i8")], [numcodecs.JSON()]) and dtype == "i4":
        pytest.skip("plain zarr cannot write this itself")
    data = np.arange(24).reshape(4, 6).astype(dtype)
    zarr_array = zarr.create_array({}, data=data, chunks=(2, 4), zarr_format=2, filters=filters, order=order)
    expected = zarr_array[...]
    handle = cj.open_array(zarr_array)
    np.testing.assert_array_equal(handle[...], expected)
    handle[1:] = data[:3]
    written = zarr_array[...]
    zarr_array[1:] = data[:3]
    np.testing.assert_array_equal(written[1:], zarr_array[1:])


@pytest.mark.parametrize(
    "selection", [..., np.s_[8:40, 16:], np.s_[:8, 4:12], np.s_[5:], np.s_[::2]], ids=str
)
def test_blocks_of_small_chunks_in_a_shard(engine, selection, tmp_path):
    model = field((48, 36)).astype("i2")
    model[8:20, :12] = 0
    array = engine.create_array(tmp_path, data=model, chunks=(4, 4), shards=(24, 20), config={"order": "F"})
    np.testing.assert_array_equal(array[selection], model[selection])
    array[selection] = model[selection] = model[selection] + 0.5
    array[8:16, 8:16] = model[8:16, 8:16] = 3
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], model)


@pytest.mark.parametrize("dtype", ["M8[D]", "m8[s]", "f4", "U2"])
def test_format_2_without_a_fill_value_agrees_with_plain_zarr(dtype):
    zarr_array = zarr.create_array({}, shape=4, chunks=(2,), dtype=dtype, fill_value=None, zarr_format=2)
    handle = cj.open_array(zarr_array)
    np.testing.assert_array_equal(handle[...], zarr_array[...])
    handle[:2] = np.zeros(2, dtype)
    np.testing.assert_array_equal(zarr_array[:2], np.zeros(2, dtype))


def test_byte_strings_in_shards_and_strings_after_a_filter(engine):
    array = engine.create_array({}, shape=4, chunks=(2,), shards=(4,), dtype=zarr.dtype.VariableLengthBytes())
    array[:] = np.array([b"a\0"] * 4, object)
    assert array[:].tolist() == [b"a\0"] * 4
    words = np.array([["a", "b"]], "T")
    array = engine.create_array({}, data=words, filters=[zarr.codecs.TransposeCodec(order=(1, 0))])
    assert array[...].tolist() == words.tolist()


def test_an_open_group_can_be_made_read_only_and_requires_arrays_with_any_codec(tmp_path):
    group = cj.open_group(tmp_path, zarr_format=2)
    for _ in range(2):
        assert uses_codecjar_engine(
            group.require_array("a", shape=(2,), dtype="i4", compressors=[cj.Shuffle(), cj.Zlib()])
        )
    with pytest.raises(ValueError, match="read-only"):
        cj.open_group(group, mode="r")["a"][0] = 9


@pytest.mark.parametrize("dtype", ["S3", "V3"])
def test_bytes_of_a_fixed_length_through_vlen_bytes(engine, dtype):
    data = np.array([b"abc", b"d\0\0", b"\0e\0", b"fgh", b"i"], dtype)
    array = engine.create_array(store := {}, data=data, chunks=(2,), serializer=zarr.codecs.VLenBytesCodec())
    array[2] = data[2] = data[1]
    np.testing.assert_array_equal(array[...], data, strict=True)
    np.testing.assert_array_equal(zarr.open_array(store)[...], data, strict=True)


@pytest.mark.skipif(not hasattr(zarr.storage, "URLPipeline"), reason="needs zarr 3.5")
def test_a_url_pipeline_is_a_store_for_handles_and_tools(tmp_path):
    old, new = (zarr.storage.URLPipeline.from_url(f"{(tmp_path / name).as_uri()}|zarr3:x") for name in "ab")
    with pytest.raises(FileNotFoundError):
        cj.verify(old)
    assert not list(tmp_path.iterdir())
    cj.create_array(old, data=np.arange(9), compressors=cj.Zstd())
    cj.convert(old, new, chunks=2)
    assert (cj.compare(old, new).ok, cj.verify(new).chunks, cj.open_array(new)[8]) == (True, 5, 8)
