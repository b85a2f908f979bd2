"""The cache of decoded chunks and shard indexes that `cache_bytes` turns on."""

import pickle
import sysconfig
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from zarr.storage import MemoryStore

import codecjar as cj

from helpers.stores import Watched
from helpers.support import field, needs_posix, run_python

DATA = field((40, 60))
layouts = pytest.mark.parametrize("shards", [None, (20, 60)])


def watched(shards, **options):
    """Return a store that records its requests, and an array in it that was opened with `options`."""
    store = Watched(MemoryStore())
    cj.create_array(store, data=DATA, chunks=(10, 10), shards=shards)
    return store, cj.open_array(store, **options)


@layouts
@pytest.mark.parametrize("options", [{}, {"cache_bytes": 1 << 20}], ids=["off", "on"])
def test_a_second_read_needs_no_request_only_with_a_cache(shards, options):
    store, array = watched(shards, **options)
    array[:15, :15].fill(0)
    store.gets.clear()
    np.testing.assert_array_equal(array[3:20:2, [19, 0]], DATA[3:20:2, [19, 0]])
    assert bool(store.gets) != bool(options)


def test_a_shards_index_is_fetched_once():
    store, array = watched((20, 60), cache_bytes=1 << 20)
    assert [array[0, 0], array[0, 30], array[15, 50]] == [DATA[0, 0], DATA[0, 30], DATA[15, 50]]
    assert len(store.gets) == 1 + 3  # the index once, and three chunks


@layouts
@pytest.mark.parametrize("in_folder", [False, True])
def test_a_cached_array_sees_its_own_writes_and_resizes(shards, in_folder, tmp_path):
    store = tmp_path if in_folder else Watched(MemoryStore())
    cj.create_array(store, shape=DATA.shape, dtype="f4", chunks=(10, 10), shards=shards)
    array = cj.open_array(store, cache_bytes=1 << 20)
    model = np.zeros_like(DATA)
    for value, selection in enumerate([np.s_[:10, :10], np.s_[5:25], ([0, 39], [1, 2]), np.s_[...]], -3):
        np.testing.assert_array_equal(array[...], model)
        array.with_config({"write_empty_chunks": False})[selection] = model[selection] = value
    array[...] = DATA
    array[...]
    array.resize((20, 60))
    array.resize((30, 60))
    array.append(DATA[:5])
    np.testing.assert_array_equal(array[...], np.concatenate([DATA[:20], DATA[:10] * 0, DATA[:5]]))


@pytest.mark.xfail(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="free-threaded Python frees an idle thread's objects late, as the manual's limits say",
    strict=False,
)
def test_the_cache_stays_within_cache_bytes(tmp_path):
    cj.create_array(tmp_path, data=field((512, 4096)), chunks=(1, 4096), shards=(64, 4096))[...]
    array = cj.open_array(tmp_path, cache_bytes=1 << 20)
    tracemalloc.start()
    array[...]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.8 < held / (1 << 20) < 1.1


@pytest.mark.slow
def test_a_thread_never_reads_what_it_has_replaced(tmp_path):
    cj.create_array(tmp_path, shape=(4, 8), chunks=(2, 8), shards=(4, 8), dtype="i4")
    array = cj.open_array(tmp_path, cache_bytes=1 << 16)

    def count(row):
        for _ in range(60):
            array[row] = array[...][row] + 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    assert (array[...] == 60).all()


def test_a_pickle_keeps_the_size_of_the_cache_but_not_its_contents(tmp_path):
    writer = cj.create_array(tmp_path, name="a", data=DATA, chunks=(10, 10))
    group = cj.open_group(tmp_path, cache_bytes=1 << 20)
    array = group["a"]
    empty = pickle.dumps(group["a"])
    array[...]
    assert pickle.dumps(array) == empty
    writer[0, 0] = 1
    copies = pickle.loads(empty), pickle.loads(pickle.dumps(group))["a"]
    assert [copy[0, 0] for copy in copies] == [1, 1]
    writer[0, 0] = 2
    assert [copy[0, 0] for copy in copies] == [1, 1]
    assert group["a"][0, 0] == DATA[0, 0]  # a group's arrays share its cache


@pytest.mark.slow
@needs_posix
def test_a_child_forked_during_reads_has_a_working_cache(tmp_path):
    cj.create_array(tmp_path, data=DATA, chunks=(2, 2))
    run_python(
        """
        import os, signal, sys, threading, codecjar as cj
        array = cj.open_array(sys.argv[1], cache_bytes=100_000)
        expected, is_running = array[...], True
        def read():
            while is_running:
                array[:4]
        (reader := threading.Thread(target=read)).start()
        try:
            for _ in range(20):
                if os.fork() == 0:
                    signal.alarm(20)
                    os._exit(0 if (array[:6] == expected[:6]).all() else 1)
                assert os.wait()[1] == 0
        finally:
            is_running = False
        """,
        tmp_path,
    )


@pytest.mark.parametrize("size", [-1, float("nan"), "1MB", True])
def test_a_bad_size_is_refused(size):
    with pytest.raises(cj.ConfigError, match="cache_bytes"):
        cj.open_array(zarr.create_array({}, data=DATA), cache_bytes=size)


@pytest.mark.parametrize("value", [7, 0, np.arange(4.0)])
def test_writing_exactly_one_chunk_replaces_what_is_cached(tmp_path, value):
    cj.create_array(tmp_path, data=np.ones((4, 8), "i4"), chunks=(1, 4))
    array = cj.open_array(tmp_path, cache_bytes=1 << 20)
    expected = np.ones((4, 8), "i4")
    array[...]
    array[2, 4:] = expected[2, 4:] = value
    np.testing.assert_array_equal(array[...], expected)
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], expected)
