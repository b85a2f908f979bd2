"""Growing, shrinking and appending, including through stale handles that remember an older shape."""

import asyncio
import json
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from zarr.storage import LocalStore, MemoryStore, WrapperStore, ZipStore

import codecjar as cj

from helpers.support import contents, field
from helpers.worker_tasks import append_runs

LAYOUTS = {
    "chunk": {"chunks": (10,)},
    "format 2": {"chunks": (10,), "zarr_format": 2},
    "shard": {"chunks": (2,), "shards": (10,)},
    "shard of one": {"chunks": (10,), "shards": (10,)},
    "shard with every chunk in use": {"chunks": (4,), "shards": (8,)},
}
layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@layouts
@pytest.mark.parametrize("value", [2, 0])
@pytest.mark.parametrize("selection", [np.s_[0:5], ..., np.arange(5)], ids=["slice", "all", "list"])
@pytest.mark.parametrize("in_memory", [False, True])
def test_a_stale_handle_erases_nothing_beyond_its_shape(
    engine, layout, value, selection, in_memory, tmp_path
):
    store = MemoryStore() if in_memory else tmp_path
    array = engine.create_array(store, name="g/7", data=np.ones(5, "i4"), **layout)
    stale = engine.open_array(store, path="g/7")
    array.append([7, 8, 9])
    stale[selection] = value
    assert array[...].tolist() == [value] * 5 + [7, 8, 9]


@pytest.mark.parametrize("shards", [None, (8, 8)])
def test_a_stale_handle_erases_nothing_after_appends_along_several_axes(engine, shards, tmp_path):
    model = field((11, 13))
    array = engine.create_array(tmp_path, data=model[:6, :7], chunks=(4, 4), shards=shards)
    stale = pickle.loads(pickle.dumps(array))
    array.append(model[6:, :7])
    array.append(model[:, 7:], axis=1)
    stale[...] = model[:6, :7] = 3
    np.testing.assert_array_equal(array[...], model)


@layouts
def test_a_stale_handle_sets_attributes_and_appends_at_the_current_end(layout, tmp_path):
    array = cj.create_array(tmp_path, data=np.ones(5, "i4"), **layout)
    stale = cj.open_array(tmp_path)
    array.append([7, 8])
    stale.attrs["units"] = "K"
    assert (zarr.open_array(tmp_path).shape, stale.shape) == ((7,), (5,))
    assert stale.append([9]) == (8,)
    assert array.append([6]) == (9,)
    zarr_array = zarr.open_array(tmp_path)
    assert (zarr_array[5:].tolist(), dict(zarr_array.attrs)) == ([7, 8, 9, 6], {"units": "K"})


def test_a_stale_handle_never_overwrites_appended_elements_with_padding(tmp_path):
    array = cj.create_array(tmp_path, data=np.full(5, 280.0), chunks=(10,), fill_value=280.0,
                            filters=[cj.FixedScaleOffset(280, 100, astype="i2")])  # fmt: skip
    # codecjar would refuse a fill value that the filter cannot store, but other writers allow it.
    document = json.loads((tmp_path / "zarr.json").read_text()) | {"fill_value": -1e9}
    (tmp_path / "zarr.json").write_text(json.dumps(document))
    array, stale = cj.open_array(tmp_path), cj.open_array(tmp_path)
    array[...] = 281
    array.append([282, 283])
    stale[1] = 284
    stale[...] = stale[...] + 1
    assert array[...].tolist() == [282, 285, 282, 282, 282, 282, 283]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [LAYOUTS["format 2"], LAYOUTS["shard"]], ids=["format 2", "shard"])
@pytest.mark.parametrize("workers", ["threads", "threads in memory", "processes"])
def test_concurrent_appends_are_neither_lost_nor_interleaved(layout, workers, tmp_path):
    store = MemoryStore() if "memory" in workers else tmp_path
    array = cj.create_array(store, shape=0, dtype="i4", **layout)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(3, spawn) if workers == "processes" else ThreadPoolExecutor(3) as pool:
        ends = list(pool.map(append_runs, [array] * 3, [range(i, 61, 3) for i in (1, 2, 3)]))
    stored = zarr.open_array(store)[...]
    assert len(stored) == 180
    assert all((stored[end - 3 : end] == value).all() for found in ends for value, end in found.items())
    assert not [name for name in contents(tmp_path) if "lock" in name]


def test_concurrent_async_appends_are_neither_lost_nor_interleaved(tmp_path):
    inner = cj.create_array(tmp_path, shape=0, chunks=(4,), dtype="i4").async_array

    async def append():
        await asyncio.gather(*(inner.append([value] * 3) for value in range(1, 21)))

    asyncio.run(append())
    assert sorted(cj.open_array(tmp_path)[...].reshape(20, 3).tolist()) == [[v] * 3 for v in range(1, 21)]


@pytest.mark.parametrize("wrap", [lambda store: store, WrapperStore], ids=["local", "other"])
@pytest.mark.parametrize(
    ("data", "axis", "error"),
    [
        (np.ones((2, 3)), 0, ValueError),
        (np.ones(2), 0, ValueError),
        (np.ones((3, 2)), 2, ValueError),
        ([["a", "b"]], 0, ValueError),
        ([[1, 1]] * 8 + [[1e9, 1]], 0, cj.DataLossError),
    ],
)
def test_a_refused_append_changes_nothing(wrap, data, axis, error, tmp_path):
    codec = cj.FixedScaleOffset(0, 1, astype="i2")
    array = cj.create_array(wrap(LocalStore(tmp_path)), data=np.ones((3, 2)), chunks=(2, 2), filters=[codec])
    before = contents(tmp_path)
    with pytest.raises(error):
        array.append(data, axis)
    assert (array.shape, contents(tmp_path)) == ((3, 2), before)


shapes = st.tuples(st.integers(0, 11), st.integers(0, 11))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda store: store, WrapperStore], ids=["direct", "other"])
@given(
    steps=st.lists(shapes, min_size=2, max_size=4),
    layout=st.sampled_from([{}, {"shards": (6, 4)}, {"zarr_format": 2}]),
    dtype=st.sampled_from(["i4", "T"]),
)
def test_elements_removed_by_shrinking_come_back_as_the_fill_value(wrap, steps, layout, dtype):
    model = np.arange(1, 73).reshape(8, 9).astype(dtype)
    fill = np.array(-1).astype(dtype)[()]
    array = cj.create_array(wrap(MemoryStore()), data=model, chunks=(3, 2), fill_value=fill, **layout)
    for shape in steps:
        array.resize(shape)
        kept = model[: shape[0], : shape[1]]
        model = np.full(shape, fill, dtype)
        model[: kept.shape[0], : kept.shape[1]] = kept
        np.testing.assert_array_equal(zarr.open_array(array.store)[...], model)


@layouts
def test_shrinking_without_delete_outside_chunks_keeps_the_elements(layout, tmp_path):
    array = cj.create_array(tmp_path, data=np.arange(1, 25), **layout)
    array.resize(5, delete_outside_chunks=False)
    array.resize(24)
    assert array[...].tolist() == list(range(1, 25))


def test_shrinking_a_lossy_array_leaves_the_remaining_elements_unchanged(tmp_path):
    array = cj.create_array(tmp_path, data=field((16, 16)), chunks=(8, 8), serializer=cj.ZFPY(tolerance=0.1))
    before = array[:6, :6]
    array.resize((6, 6))
    array.resize((9, 9))
    np.testing.assert_array_equal(array[...], np.pad(before, (0, 3)))


def test_shrinking_keeps_a_corrupt_edge_chunk_and_warns(tmp_path):
    array = cj.create_array(tmp_path, data=np.arange(1, 17), chunks=(8,))
    (tmp_path / "c/0").write_bytes(b"damaged")
    with pytest.warns(RuntimeWarning, match="will show if the array grows again: .*c/0"):
        array.resize(6)
    assert cj.open_array(tmp_path).shape == (6,)
    assert set(contents(tmp_path)) == {"zarr.json", "c/0"}


@pytest.mark.parametrize("wrap", [lambda store: store, WrapperStore], ids=["local", "other"])
@pytest.mark.parametrize(
    "layout",
    [
        {"shape": (2**40,), "chunks": (100,)},
        {"shape": (2**20, 2**20), "chunks": (10, 10), "zarr_format": 2},
        {"shape": (2**20, 2**20), "chunks": (10, 10), "shards": (1000, 1000)},
    ],
)
def test_halving_a_large_sparse_array_deletes_only_the_chunks_outside(wrap, layout, tmp_path):
    array = cj.create_array(wrap(LocalStore(tmp_path)), name="a", dtype="u1", **layout)
    neighbour = cj.create_array(
        array.store, name="a2", data=np.ones(3), zarr_format=array.metadata.zarr_format
    )
    half = array.shape[0] // 2
    points = (np.array([0, half - 1, half, 2 * half - 1]),) * array.ndim
    array.vindex[points] = 1
    array.resize((half, *array.shape[1:]))
    # Count the chunks: the names of metadata files are the only ones with a "z".
    assert sum("z" not in name for name in contents(tmp_path / "a")) == 2
    array.resize(layout["shape"])
    assert array.vindex[points].tolist() == [1, 1, 0, 0]
    assert neighbour[...].all()


def test_a_stale_handle_that_grows_one_axis_deletes_nothing_on_another(tmp_path):
    array = cj.create_array(tmp_path, data=np.ones((1, 1)), chunks=(1, 1))
    stale = cj.open_array(tmp_path)
    array.append([[7], [8]])
    stale.resize((1, 2))
    stale.resize((3, 2))
    assert stale[...].tolist() == [[1, 0], [7, 0], [8, 0]]


def test_elements_that_shrinking_could_not_clear_are_never_exposed_by_growing(tmp_path):
    array = cj.create_array(tmp_path, data=np.arange(4.0), fill_value=np.nan, filters=[cj.Delta()])
    with pytest.warns(RuntimeWarning, match="will show if the array grows again"):
        array.resize(2)
    with pytest.raises(cj.DataLossError, match="cannot grow by resize"):
        array.resize(4)
    assert zarr.open_array(tmp_path)[...].tolist() == [0, 1]


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("shards", [None, (4,)])
def test_shrinking_clears_elements_in_a_store_that_cannot_delete(shards, tmp_path):
    with ZipStore(tmp_path / "a.zip", mode="w") as store:
        array = cj.create_array(store, shape=6, dtype="i4", chunks=(4,), shards=shards)
        array[5] = 1
        array.resize(5)
        array.resize(6)
        assert not array[...].any()


@pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_attributes_add_up_in_a_consolidated_group_after_an_append(zarr_format, tmp_path):
    zarr.open_group(tmp_path, zarr_format=zarr_format).create_array("x", data=np.arange(4))
    zarr.consolidate_metadata(tmp_path)
    group = cj.open_group(tmp_path)
    group["x"].append([7, 8])
    group["x"].attrs["a"] = 1
    group["x"].update_attributes(cj.create_array({}, data=np.ones(1), attributes={"b": 2}).attrs)
    assert dict(zarr.open_array(tmp_path / "x").attrs) == {"a": 1, "b": 2}
