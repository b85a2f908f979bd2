"""`max_memory` against resident memory, the cost of sparse and dask sources, and jobs that end early."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

import codecjar as cj

from helpers.stores import Watched
from helpers.support import contents, field, needs_posix, run_python

OVERHEAD_MIB = 2 * 10
"""What the manual allows beyond `max_memory`: 10 MiB for each of two threads."""

# Prints the growth of resident memory, in MiB, during `convert` and during `compare`. Writing 5 to clear_refs
# resets the kernel's peak (VmHWM).
MEASURE = """
    import ctypes, re, sys, numpy as np, h5py, imagecodecs, zarr, codecjar as cj
    def resident(name):
        return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
    def growth(call):
        ctypes.CDLL(None).malloc_trim(0)
        open("/proc/self/clear_refs", "w").write("5")
        before = resident("VmRSS")
        call()
        return resident("VmHWM") - before
    zarr.config.set({"threading.max_workers": 2})
    cj.convert(np.random.default_rng(0).random((99, 99)), {}, max_error=0.1)
    source, limit = sys.argv[1], int(sys.argv[2]) << 20
    print(growth(lambda: cj.convert(source, "target", max_memory=limit, **eval(f"dict({sys.argv[3]})"))))
    print(growth(lambda: cj.compare(source, "target", max_memory=limit)))
    """


def text(path, **options):
    """Only a few chunks in the middle have long strings."""
    array = cj.create_array(path, shape=6000, chunks=(100,), dtype=str, **options)
    array[...] = "short"
    for start in range(100, 1400, 100):
        array[start : start + 100] = "x" * 20_000


def text_in_hdf5(path):
    with h5py.File(path, "w") as file:
        file["t"] = np.array(["y" * 20_000] * 4000, object)


def tiny_chunks(path, shards):
    data = np.random.default_rng(0).integers(1, 99, (8000, 400), "u1")
    cj.create_array(path, data=data, chunks=(4, 4), shards=shards, compressors=None)


def large_chunks(path, *codecs):
    cj.create_array(path, data=field((4, 1024, 1024)), chunks=(1, 1024, 1024), **cj.zarr_kwargs(codecs))


def maps(path):
    data = np.random.default_rng(0).random((1000, 192, 192), "f4")
    cj.create_array(path, data=data, chunks=(1, 192, 192), compressors=None)


# A function that writes the source, `max_memory` in MiB, and the source text of arguments for `convert`.
JOBS = {
    "text": (text, 32, "codecs=cj.LZ4()"),
    "text in shards": (lambda path: text(path, shards=(3000,)), 32, "chunks=7, shards=False"),
    "text, choosing codecs": (text, 32, "prefer='speed'"),
    "text in HDF5": (text_in_hdf5, 16, ""),
    "into a shard of 200,000 chunks": (lambda path: tiny_chunks(path, (40, 400)), 16, "shards=(-1, 400)"),
    "out of one": (lambda path: tiny_chunks(path, (8000, 400)), 16, "chunks=100, shards=False"),
    "to SPERR": (large_chunks, 90, "codecs=[cj.SPERR(0.01), cj.CRC32C()]"),
    "from SPERR": (lambda path: large_chunks(path, cj.SPERR(0.01), cj.CRC32C()), 64, "codecs=cj.LZ4()"),
    "choosing lossy codecs": (large_chunks, 24, "max_error=0.01"),
    "rechunking": (maps, 32, "chunks=(-1, 32, 32)"),
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory from /proc")
@pytest.mark.parametrize("job", JOBS)
def test_resident_memory_keeps_to_the_limit(job, tmp_path):
    make, limit, options = JOBS[job]
    make(tmp_path / "source")
    growths = run_python(MEASURE, "source", limit, options, cwd=tmp_path).split()
    assert max(map(int, growths)) <= limit + OVERHEAD_MIB


def test_a_job_that_exceeds_max_memory_is_refused_with_the_amount_needed(tmp_path):
    large_chunks(tmp_path / "a")
    for codecs in [cj.SPERR(0.01), cj.CRC32C()], [cj.LZMA(preset=9)], [cj.Zstd(22)]:
        with pytest.raises(
            cj.ConfigError, match=r"codecs that take .* needs \d+(\.\d)? MB, and max_memory is 40 MB"
        ):
            cj.convert(tmp_path / "a", tmp_path / "b", codecs=codecs, max_memory="40MB")
    with pytest.raises(cj.ConfigError, match=r"needs 16\.8 MB"):
        cj.compare(tmp_path / "a", tmp_path / "a", max_memory="9MB")
    cj.create_array(tmp_path / "text", data=np.array(["x" * 100_000] * 100, "T"))
    with pytest.raises(cj.ConfigError, match="of text, which needs"):
        cj.convert(tmp_path / "text", tmp_path / "b", max_memory="1MB")
    assert not (tmp_path / "b").exists()


def test_one_chunk_in_a_large_shard_costs_only_that_chunk(tmp_path):
    source = cj.create_array(
        tmp_path / "a", shape=(8192, 8192), chunks=(256, 256), shards=(8192, 8192), dtype="f8"
    )
    source[0, 0] = 1
    (stage,) = cj.convert(tmp_path / "a", tmp_path / "b", codecs=cj.Blosc()).changes[""].stages
    assert stage.nbytes == 256 * 256 * 8
    assert zarr.open_array(tmp_path / "b")[0, :2].tolist() == [1, 0]


@pytest.mark.parametrize("fill", [np.nan, 0])
def test_a_bound_on_a_sparse_array_reads_only_what_is_stored(fill):
    array = cj.create_array({}, shape=(10**6, 10**6), chunks=(100, 100), dtype="f4", fill_value=fill)
    for number in range(5):
        array[number * 9000 : number * 9000 + 100, :100] = field((100, 100), seed=number)
    report = cj.convert(watched := Watched(array.store, delay=0), target := {}, relative_error=0.001)
    assert len(watched.gets) < 50
    # The data spans 270 to 290. A fill value of 0 counts as data and widens that range.
    assert 0 < report.changes[""].max_error <= 0.001 * (290 if fill == 0 else 20)
    np.testing.assert_allclose(cj.open_array(target)[9000, 98:102], array[9000, 98:102], atol=0.29)


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: xr.DataArray(array, name="v")])
def test_a_dask_graph_is_prepared_once_and_its_shared_results_are_kept(wrap, monkeypatch):
    values = field((200, 8))
    loaded = []
    cull_calls = []

    def load(row):
        loaded.append(row)
        return values[row : row + 1]

    rows = da.concatenate([da.from_delayed(dask.delayed(load)(row), (1, 8), "f4") for row in range(200)])
    cull = dask.highlevelgraph.HighLevelGraph.cull

    def counting_cull(*args):
        cull_calls.append(1)
        return cull(*args)

    monkeypatch.setattr(dask.highlevelgraph.HighLevelGraph, "cull", counting_cull)
    (path,) = cj.convert(wrap(rows - rows.mean(0)), target := {}).changes
    np.testing.assert_allclose(zarr.open_array(target, path=path)[...], values - values.mean(0), atol=1e-3)
    assert len(cull_calls) < 10
    assert len(loaded) < 20 * 200


def test_a_cumulative_sum_is_not_recomputed_for_each_block():
    values = field((100, 8), "f8")
    loaded = []

    def load(row):
        loaded.append(row)
        return values[row : row + 1]

    rows = da.concatenate([da.from_delayed(dask.delayed(load)(row), (1, 8), "f8") for row in range(100)])
    cj.convert(rows.cumsum(0), target := {})
    np.testing.assert_allclose(zarr.open_array(target)[...], values.cumsum(0))
    assert len(loaded) < 5 * 100


def test_one_chunk_of_long_text_does_not_inflate_the_estimate_for_all():
    text = np.array(["x"] * 39_500 + ["y" * 4000] * 500, "T")
    zarr.create_array(source := {}, data=text, chunks=(500,))
    cj.convert(source, target := {}, chunks=(40_000,), max_memory="64MiB")
    np.testing.assert_array_equal(zarr.open_array(target)[...], text)


def test_irregular_dask_chunks_convert():
    values = np.ma.masked_greater(field((10, 9)), 280.5)
    cj.convert(da.from_array(values, chunks=((1, 5, 4), (7, 2))), target := {})
    np.testing.assert_array_equal(zarr.open_array(target)[...], values.filled())


# Ending early


@pytest.mark.parametrize("tool", ["convert", "verify", "compare"])
def test_no_task_outlives_a_cancelled_call(tool, tmp_path):
    class Recording(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            def delayed():
                time.sleep(0.02)
                return function(*arguments)

            submitted.append(super().submit(delayed))
            return submitted[-1]

    def cancel(*_):
        raise KeyboardInterrupt

    submitted = []
    source = tmp_path / "a"
    cj.create_array(source, data=np.ones((1000, 128, 128), "f4"), chunks=(1, 128, 128))
    staged = {"chunks": (-1, 8, 8), "max_memory": "2MB", "temp_store": tmp_path / "between"}
    arguments = {"convert": (source, tmp_path / "b"), "verify": (source,), "compare": (source, source)}[tool]
    with Recording(1) as pool:
        with pytest.raises(KeyboardInterrupt) as keeps_the_frames_alive:
            getattr(cj, tool)(
                *arguments, executor=pool, progress=cancel, **staged if tool == "convert" else {}
            )
        assert len(submitted) > 1
        assert all(future.done() for future in submitted), keeps_the_frames_alive
    assert not (tmp_path / "between").exists()


def test_a_failed_or_resumed_job_deletes_only_its_own_files(tmp_path):
    zarr.create_group(source := {}).create_array("a", data=np.arange(600), chunks=(1,))
    user_files = {"notes.txt": b"1", "a/c/readme": b"2", "draft.partial": b"3"}

    def add_files(*_):
        for name, data in user_files.items():
            (target / name).write_bytes(data)

    def add_files_and_stop(*_):
        add_files()
        raise KeyboardInterrupt

    target = tmp_path / "failed"
    zarr.open_group(source).create_array("b", data=np.array([2**40]))
    with pytest.raises(cj.DataLossError):
        cj.convert(source, target, codecs=cj.AsType("i2"), progress=add_files)
    assert contents(target) == user_files

    target = tmp_path / "resumed"
    with pytest.raises(KeyboardInterrupt):
        cj.convert(source, target, progress=add_files_and_stop)
    (target / "a/c/7.1f-2e.partial").touch()
    cj.convert(source, target)
    assert {
        name: data for name, data in contents(target).items() if name in user_files or "partial" in name
    } == user_files


# Very deep or cyclic hierarchies

TOOLS = cj.info, cj.verify, cj.suggest_all, lambda s: cj.convert(s, {}), lambda s: cj.compare(s, s)


@pytest.mark.slow
def test_a_thousand_nested_groups_are_refused(tmp_path):
    group = zarr.core.buffer.cpu.Buffer.from_bytes(
        json.dumps({"zarr_format": 3, "node_type": "group"}).encode()
    )
    store = {"g/" * depth + "zarr.json": group for depth in range(1000)}
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_group("g/" * 1000)
    for tool in TOOLS:
        for source in store, path:
            with pytest.raises(cj.ConfigError, match="more than 200 groups deep"):
                tool(source)


@needs_posix
@pytest.mark.parametrize(
    "links", [{"a/up": "..", "a/again": ".."}, {"a/x": "../b", "b/y": "../a"}, {"me": "me"}], ids=str
)
def test_a_loop_of_symbolic_links_is_refused(links, tmp_path):
    root = zarr.create_group(tmp_path)
    root.create_group("a")
    root.create_group("b")
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    for tool in TOOLS:
        with pytest.raises(cj.ConfigError, match="symbolic link in a loop"):
            tool(tmp_path)
