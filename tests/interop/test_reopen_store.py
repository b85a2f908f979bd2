"""`ReopenStore` and `open_tiff`: stores that pickle as a call that reopens them in each process."""

import gc
import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync

import codecjar as cj
from codecjar.sources.open_source import open_source

from helpers.support import needs_posix, run_python
from helpers.worker_tasks import open_logged, read_row

IMAGE = np.random.default_rng(0).integers(0, 999, (3, 70, 90), "u2")


@pytest.fixture
def logged(tmp_path):
    """A store, and a function that lists what has been done to it."""
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        zarr.create_array(store, data=IMAGE[0], chunks=(1, 90))
    (log := tmp_path / "log").touch()
    with cj.ReopenStore(open_logged, (str(tmp_path / "a.zip"),), {"log": str(log)}) as store:
        yield store, lambda: log.read_text().splitlines()


def test_opens_lazily_once_and_closes(logged):
    store, events = logged
    assert pickle.loads(pickle.dumps(store)) == store
    assert events() == []
    data = pickle.dumps(cj.open_array(store, mode="r"))
    store.close()
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(
            list(pool.map(lambda row: pickle.loads(data)[row], range(70))), IMAGE[0]
        )
    gc.collect()
    store.close()
    assert [event.split()[0] for event in events()] == ["open", "close"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_each_worker_opens_it_once(logged, method):
    store, events = logged
    array = zarr.open(store, mode="r")
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        np.testing.assert_array_equal(list(pool.map(read_row, [array] * 70, range(70))), IMAGE[0])
    opens = [event for event in events() if event.startswith("open")]
    assert 2 <= len(opens) == len(set(opens)) <= 3


def test_writes_and_lists(tmp_path):
    with cj.ReopenStore(zarr.storage.LocalStore, (tmp_path,)) as store:
        cj.open_group(store).create_array("a", data=IMAGE)
        assert list(cj.open_group(store, mode="r")) == ["a"]
        with pytest.raises(ValueError, match="read-only"):
            cj.open_array(store, path="a", mode="r")[0] = 1
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "a")[...], IMAGE)


def test_an_invalid_opener_or_invalid_arguments_are_refused():
    for arguments in (lambda: None,), (dict, (x for x in [lambda: None])), (dict, "path"), ("dict",):
        with pytest.raises(cj.ConfigError):
            cj.ReopenStore(*arguments)
    with pytest.raises(cj.ConfigError, match="must return a zarr store"):
        zarr.open(cj.ReopenStore(dict), mode="r")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rowsperstrip": 16, "compression": "zlib"},
        {"tile": (32, 32), "compression": "lzw"},
        {"ome": True},
        {"byteorder": ">"},
    ],
    ids=str,
)
def test_a_tiff_is_a_picklable_read_only_array(options, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, photometric="minisblack", **options)
    array = pickle.loads(pickle.dumps(cj.open_tiff(tmp_path / "a.tif")))
    np.testing.assert_array_equal(array[...], IMAGE)
    np.testing.assert_array_equal(cj.open_tiff(tmp_path / "a.tif", key=1)[60:, 5], IMAGE[1, 60:, 5])
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1


@pytest.mark.parametrize("kind", ["tifffile", "open_tiff", "another source"])
def test_stores_that_generate_whole_chunks_serve_byte_ranges(kind, tmp_path):
    tifffile.imwrite(path := str(tmp_path / "a.tif"), IMAGE[0], tile=(16, 16))
    with (
        open_source(IMAGE[0]) as store_path,
        cj.ReopenStore(tifffile.imread, (path,), {"aszarr": True}) as plain,
    ):
        store = {
            "tifffile": plain,
            "open_tiff": cj.open_tiff(path).store,
            "another source": store_path.store,
        }[kind]
        array = zarr.open_array(store, mode="r")
        np.testing.assert_array_equal(array[17:19, 3], IMAGE[0, 17:19, 3])
        key = array.metadata.encode_chunk_key((0, 0))
        prototype = default_buffer_prototype()
        whole = sync(store.get(key, prototype)).to_bytes()
        for wanted, part in [
            (RangeByteRequest(3, 9), whole[3:9]),
            (OffsetByteRequest(5), whole[5:]),
            (SuffixByteRequest(4), whole[-4:]),
            (SuffixByteRequest(len(whole) + 1), whole),
        ]:
            assert sync(store.get(key, prototype, wanted)).to_bytes() == part


def test_open_tiff_selects_series_and_pyramid_levels(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        writer.write(IMAGE[0], subifds=1, tile=(16, 16))
        writer.write(IMAGE[0, ::2, ::2], subfiletype=1, tile=(16, 16))
        writer.write(IMAGE[1, :9])
    pyramid = pickle.loads(pickle.dumps(cj.open_tiff(tmp_path / "a.ome.tif")))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(pyramid["1"]))[...], IMAGE[0, ::2, ::2])
    np.testing.assert_array_equal(cj.open_tiff(tmp_path / "a.ome.tif", level=0)[...], IMAGE[0])
    np.testing.assert_array_equal(cj.open_tiff(tmp_path / "a.ome.tif", series=1)[...], IMAGE[1, :9])


@pytest.mark.slow
def test_a_changed_or_missing_tiff_is_an_error_in_the_worker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("a.tif", IMAGE[0])
    array = cj.open_tiff("a.tif")
    monkeypatch.chdir(tmp_path.parent)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        np.testing.assert_array_equal(pool.submit(read_row, array, 3).result(), IMAGE[0, 3])
        tifffile.imwrite(tmp_path / "a.tif", IMAGE[1])
        with pytest.raises(cj.ConfigError, match=r"a\.tif has changed"):
            pool.submit(read_row, array, 3).result()
        os.remove(tmp_path / "a.tif")
        with pytest.raises(FileNotFoundError, match=r"a\.tif"):
            pool.submit(read_row, array, 3).result()


@pytest.mark.slow
@needs_posix
def test_a_fork_shares_no_file_position(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", IMAGE[0], rowsperstrip=1)
    run_python(
        """
        import os, sys, tifffile, codecjar as cj
        array, expected = cj.open_tiff(sys.argv[1]), tifffile.imread(sys.argv[1])
        array[0]
        child = os.fork()
        same = all((array[...] == expected).all() for _ in range(30))
        os._exit(not same or (child and os.wait()[1] != 0))
        """,
        tmp_path / "a.tif",
    )


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="lists open files through /proc")
def test_many_files_do_not_stay_open(tmp_path):
    def open_files():
        return sum(tmp_path.name in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())

    arrays = []
    for number in range(80):
        tifffile.imwrite(tmp_path / f"{number}.tif", IMAGE[0])
        arrays.append(cj.open_tiff(tmp_path / f"{number}.tif"))
        assert arrays[-1][0, 0] == IMAGE[0, 0, 0]
    assert 0 < open_files() <= 64
    assert arrays[0][0, 0] == IMAGE[0, 0, 0]
    for array in arrays:
        array.store.close()
    assert open_files() == 0


def test_an_opener_that_would_empty_a_zip_is_refused(tmp_path):
    with pytest.raises(cj.ConfigError, match="mode='r'"):
        cj.ReopenStore(zarr.storage.ZipStore, (tmp_path / "a.zip",), {"mode": "w"})
