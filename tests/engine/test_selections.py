"""Selections mean the same as in NumPy, and their memory use depends only on the chunks they touch."""

import tracemalloc

import numpy as np
import pytest
import zarr
from zarr.storage import LocalStore, MemoryStore, WrapperStore

import codecjar as cj

from helpers.support import field

DATA = np.arange(1, 37 * 23 + 1).reshape(37, 23)
LAYOUTS = {"files": {"chunks": (4, 5)}, "shards": {"chunks": (4, 5), "shards": (16, 10)}}


@pytest.fixture(params=LAYOUTS)
def array(request, engine):
    return engine.create_array({}, data=DATA, **LAYOUTS[request.param])


@pytest.mark.parametrize(
    "index",
    [
        np.array([-1, 3, -37, 20]),
        np.array([30, 2, 30, 5, 2, 3, 30]),
        np.array([3, -34, 3]),
        np.array([36, 0, 17], "u1"),
        np.array([36, 0, 17], "u8"),
        np.array([36, -2, 17], "i1"),
        np.array([], int),
        [5, 4, 5],
        [],
    ],
    ids=repr,
)
def test_integer_array_indices_read_and_write_as_in_numpy(index):
    before = list(index)
    count = len(index)
    columns = np.arange(count) % 2 - 1
    values = -np.arange(count * 23).reshape(count, 23)
    for layout in LAYOUTS.values():
        array = cj.create_array({}, data=DATA, **layout)
        model = DATA.copy()
        np.testing.assert_array_equal(array[index], model[index], strict=True)
        array[index] = model[index] = values
        np.testing.assert_array_equal(array[...], model)
        array.oindex[index, [7, -1, 7]] = model[np.ix_(index, [7, -1, 7])] = values[:, :3] - 1000
        np.testing.assert_array_equal(array.oindex[index, [-1, 7, 7]], model[np.ix_(index, [-1, 7, 7])])
        if count:
            array.vindex[index, columns] = model[index, columns] = values[:, 0] - 2000
            np.testing.assert_array_equal(array.vindex[index, columns], model[index, columns])
        np.testing.assert_array_equal(array[...], model)
    assert list(index) == before


def test_the_last_of_repeated_writes_wins(array):
    rng = np.random.default_rng(0)
    model = DATA.copy()
    rows, columns = rng.integers(0, 37, 300), rng.integers(0, 23, 300)
    array.vindex[rows, columns] = model[rows, columns] = np.arange(300)
    np.testing.assert_array_equal(array[...], model)
    rows = np.sort(rows)
    array.oindex[rows, :] = model[rows] = np.arange(300 * 23).reshape(300, 23)
    np.testing.assert_array_equal(array[...], model)


def test_block_selections_address_shards_or_else_chunks(array):
    block_shape = array.shards or array.chunks
    model = DATA.copy()
    np.testing.assert_array_equal(array.blocks[1, -1], model[block_shape[0] : 2 * block_shape[0], 20:])
    array.blocks[1:, 0] = model[block_shape[0] :, : block_shape[1]] = -5
    np.testing.assert_array_equal(array[...], model)


@pytest.mark.parametrize("index", [[37], [-38], np.array([2**63], "u8"), np.ones(36, bool)], ids=repr)
def test_an_index_out_of_bounds_changes_nothing(index):
    array = cj.create_array({}, data=DATA, **LAYOUTS["shards"])
    with pytest.raises(IndexError):
        array[index]
    with pytest.raises(IndexError):
        array.oindex[index, 2] = 0
    np.testing.assert_array_equal(array[...], DATA)


@pytest.mark.slow
@pytest.mark.parametrize("shards", [None, (30, 40, 2)])
@pytest.mark.parametrize("wrap", [lambda store: store, WrapperStore], ids=["direct", "async"])
def test_selections_of_thousands_of_chunks(shards, wrap):
    model = field((150, 190, 3))
    rng = np.random.default_rng(1)
    array = cj.create_array(wrap(MemoryStore()), data=model, chunks=(3, 4, 2), shards=shards)
    for selection in np.s_[1:-1, 2:], np.s_[5::2, ::3, 1:], np.s_[:, rng.permutation(190)[:170]]:
        array[selection] = model[selection] = rng.random(model[selection].shape)
        np.testing.assert_array_equal(array[selection], model[selection])
    mask = model > 0.5
    np.testing.assert_array_equal(array.vindex[mask], model[mask])
    np.testing.assert_array_equal(array[...], model)


def peak_mib(function):
    """Call `function` and return its peak memory use in MiB."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / (1 << 20)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("wrap", [lambda store: store, WrapperStore], ids=["direct", "async"])
def test_memory_use_depends_on_the_chunks_touched_in_a_large_sparse_shard(engine, wrap, tmp_path):
    shape = (65536, 65536)
    ends = [0, 65535]
    array = engine.create_array(
        wrap(LocalStore(tmp_path)), shape=shape, chunks=(256, 256), shards=shape, dtype="f8"
    )

    def use():
        array.vindex[ends, ends] = [1, 2]
        assert array.vindex[ends, ends].tolist() == [1, 2]
        array.oindex[ends, [0]] = [[3], [4]]
        assert array.oindex[ends, ends].tolist() == array[::65535, ::65535].tolist() == [[3, 0], [4, 2]]

    assert peak_mib(use) < 16


@pytest.mark.slow
@pytest.mark.parametrize("target", [{}, {"chunks": (300, 1000)}, {"chunks": (64, 64), "shards": (512, 512)}])
def test_creating_an_array_from_another_never_loads_it_whole(target, tmp_path):
    """The source holds 256 MiB, of which less than a third may be in memory at once."""
    source = zarr.create_array(tmp_path / "a", shape=(8192, 4096), chunks=(256, 1024), dtype="f8")
    cj.open_array(source)[...] = np.arange(4096)
    with zarr.config.set({"threading.max_workers": 2}):
        assert peak_mib(lambda: cj.create_array(tmp_path / "b", data=source, **target)) < 256 / 3
    assert (cj.open_array(tmp_path / "b")[::97] == np.arange(4096)).all()


def test_an_array_cannot_be_made_over_its_own_source(tmp_path):
    source = cj.create_array(tmp_path, data=DATA)
    with pytest.raises(cj.ConfigError):
        cj.create_array(tmp_path, data=source, overwrite=True)
    np.testing.assert_array_equal(source[...], DATA)
