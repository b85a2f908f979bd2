"""Concurrent writers lose no data, and errors, interrupts, kills and full disks leave chunks intact."""

import errno
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import codecjar as cj
from codecjar import _threads
from codecjar.stores import locking

from helpers.support import field, needs_posix, run_python
from helpers.user_codecs import AsyncOnly
from helpers.worker_tasks import write_rows

LAYOUTS = [{"chunks": (60, 8)}, {"chunks": (4, 8), "shards": (60, 8)}]


def stray_files(folder):
    """Return the files that are neither metadata nor chunks, such as leftover temporary files."""
    return [
        path
        for path in folder.rglob("*")
        if path.is_file() and path.name != "zarr.json" and not path.name.isdigit()
    ]


def check_concurrent_writes(array, pool):
    """Have three workers write interleaved rows of one chunk or shard, and check that none is lost."""
    list(pool.map(write_rows, [array] * 3, [range(start, 60, 3) for start in range(3)]))
    assert array[:, 0].tolist() == list(range(1, 61))


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS, ids=["chunk", "shard"])
@pytest.mark.parametrize("in_memory", [False, True])
def test_threads_that_write_to_one_chunk_lose_no_data(engine, layout, in_memory, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        check_concurrent_writes(
            engine.create_array({} if in_memory else tmp_path, shape=(60, 8), dtype="i4", **layout), pool
        )
    assert stray_files(tmp_path) == []


@pytest.mark.slow
@needs_posix
def test_processes_that_write_to_one_chunk_lose_no_data(engine, tmp_path):
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        for number, layout in enumerate(LAYOUTS):
            check_concurrent_writes(
                engine.create_array(tmp_path / str(number), shape=(60, 8), dtype="i4", **layout), pool
            )
    assert stray_files(tmp_path) == []


def failing_call(code):
    """Return a function that raises `OSError` with the errno `code`."""

    def call(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize("lacking", ["fcntl", "link", "O_TMPFILE", "pread", "sched_getaffinity"])
def test_works_without_each_posix_call(lacking, monkeypatch, tmp_path):
    if lacking == "fcntl":
        monkeypatch.setattr(locking, "fcntl", None)
    elif lacking == "link":
        monkeypatch.setattr(os, "link", failing_call(errno.EPERM))
    else:
        monkeypatch.delattr(os, lacking, raising=False)
    with ThreadPoolExecutor(3) as pool:
        check_concurrent_writes(
            cj.create_array(tmp_path / "a", shape=(60, 8), dtype="i4", **LAYOUTS[1]), pool
        )
    data = field((900, 300))
    array = cj.create_array(tmp_path / "b", data=data + 1, chunks=(30, 300), shards=(450, 300))
    array[...] = data
    np.testing.assert_array_equal(array[...], data)
    assert stray_files(tmp_path) == []


@needs_posix
@pytest.mark.parametrize("change", ["replace", "delete", "resize"])
def test_every_change_waits_for_the_file_lock_but_a_read_does_not(change, tmp_path):
    import fcntl

    array = cj.create_array(tmp_path, data=np.arange(1, 9), chunks=(4,))
    with ThreadPoolExecutor(1) as pool, open(tmp_path / "c/1", "rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert array[4] == 5
        if change == "resize":
            future = pool.submit(array.resize, 4)
        else:
            value = 1 if change == "replace" else 0  # Writing the fill value deletes the chunk.
            future = pool.submit(array.__setitem__, slice(4, 8), value)
        with pytest.raises(TimeoutError):
            future.result(0.3)
        assert os.path.samestat(os.fstat(held.fileno()), os.stat(tmp_path / "c/1"))
    future.result()
    assert (tmp_path / "c/1").exists() == (change == "replace")


@pytest.mark.slow
@needs_posix
def test_a_killed_writer_leaves_each_chunk_whole(tmp_path):
    array = cj.create_array(tmp_path, shape=(8, 1 << 16), chunks=(1, 1 << 16), dtype="i4", compressors=None)
    writer = "import sys, codecjar as cj\na = cj.open_array(sys.argv[1])\n"
    writer += "for i in range(1, 10**5): a[...] = i; print(flush=True)"
    for delay in 0, 0.003, 0.011:
        with subprocess.Popen([sys.executable, "-c", writer, tmp_path], stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            time.sleep(delay)
            process.kill()
        assert [len(set(row)) for row in array[...].tolist()] == [1] * 8
        array[:, 0] = array[:, 1]  # no lock is left behind


@pytest.mark.slow
@needs_posix
def test_a_full_disk_leaves_the_old_chunk(tmp_path):
    array = cj.create_array(tmp_path, data=np.ones(100_000), chunks=(50_000,))
    run_python(
        """
        import errno, resource, signal, sys, numpy as np, pytest, codecjar as cj
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        for part in slice(None), slice(1, 40_000):
            with pytest.raises(OSError, match="too large"):
                cj.open_array(sys.argv[1])[part] = np.random.default_rng(0).random(100_000)[part]
        """,
        tmp_path,
    )
    assert (array[...] == 1).all()
    assert stray_files(tmp_path) == []


@pytest.mark.slow
@needs_posix
def test_works_in_a_forked_child_after_use(tmp_path):
    run_python(
        """
        import os, sys, numpy as np, zarr, codecjar as cj
        data = np.arange(1 << 20)
        with cj.enable():
            arrays = [m.create_array(sys.argv[1], name=m.__name__, data=data, chunks=(9999,))
                      for m in (cj, zarr)]
        if os.fork() == 0:
            for array in arrays:
                array[...] = array[...] + 1
            os._exit(0)
        assert os.wait()[1] == 0
        assert all((array[...] == data + 1).all() for array in arrays)
        """,
        tmp_path,
    )


class Slow(cj.BytesBytesCodec, codec_name="tests.slow"):
    """Takes 10 ms to encode a chunk, and fails on the chunk that starts with 13."""

    def encode_chunk(self, data, spec):
        time.sleep(0.01)
        if data[0] == 13:
            raise RuntimeError("unlucky")
        return data

    def decode_chunk(self, data, spec, *, limit, out=None):
        return data


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_error_stops_the_rest_and_nothing_is_written_afterwards(engine, wrapped, tmp_path):
    store = zarr.storage.LocalStore(tmp_path)
    store = zarr.storage.WrapperStore(store) if wrapped else store
    array = engine.create_array(
        store, shape=(200, 1 << 16), chunks=(1, 1 << 16), dtype="u1", compressors=Slow()
    )
    with pytest.raises(RuntimeError, match="unlucky"):
        array[...] = np.arange(1, 201, dtype="u1")[:, None].repeat(1 << 16, 1)
    written = sorted(tmp_path.rglob("*"))
    time.sleep(0.1)
    assert sorted(tmp_path.rglob("*")) == written
    assert array.nchunks_initialized < 50


@pytest.mark.slow
@needs_posix
def test_ctrl_c_stops_the_rest_and_nothing_is_written_afterwards(tmp_path):
    run_python(
        """
        import os, pathlib, signal, sys, time, numpy as np, pytest, zarr, codecjar as cj
        calls = []
        class Interrupting(cj.BytesBytesCodec, codec_name="interrupting"):
            def encode_chunk(self, data, spec):
                calls.append(1)
                if len(calls) == 6:
                    os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.02)
                return data
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number, wrap in enumerate([lambda store: store, zarr.storage.WrapperStore] * 2):
            folder = pathlib.Path(sys.argv[1], str(number))
            array = cj.create_array(wrap(zarr.storage.LocalStore(folder)), shape=(300, 1 << 16),
                                    chunks=(1, 1 << 16), dtype="u1", compressors=Interrupting())
            calls.clear()
            with pytest.raises(KeyboardInterrupt):
                array.oindex[slice(None) if number < 2 else list(range(300))] = 1
            before = sorted(folder.rglob("*")), len(calls)
            time.sleep(0.2)
            assert (sorted(folder.rglob("*")), len(calls)) == before
            assert len(calls) < 100
        """,
        tmp_path,
    )


@pytest.mark.slow
def test_many_calling_threads_share_one_thread_pool(engine, tmp_path):
    data = field((32, 1 << 15))
    array = engine.create_array(
        tmp_path, data=data, chunks=(1, 1 << 15), shards=(8, 1 << 15), compressors=AsyncOnly()
    )
    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(lambda _: (array[...] == data).all(), range(24)))
    assert sum(thread.name.startswith("codecjar") for thread in threading.enumerate()) <= os.cpu_count()


@pytest.mark.slow
def test_the_pool_is_lazy_and_follows_max_workers():
    run_python("""
        import threading, numpy as np, zarr, codecjar as cj
        def pool_threads():
            return sum(thread.name.startswith("codecjar") for thread in threading.enumerate())
        cj.create_array({}, data=np.arange(100), chunks=(10,))[...]
        assert pool_threads() == 0
        zarr.config.set({"threading.max_workers": 1})
        cj.create_array({}, data=np.arange(1 << 20), chunks=(1 << 14,))[...]
        assert pool_threads() == 0
    """)


def test_the_pools_threads_follow_the_callers_warning_filters(monkeypatch):
    """With context-aware warnings, a thread starts with the filters of its creator, and would keep them."""
    monkeypatch.setattr(_threads, "thread_count", lambda: 2)
    both_threads = threading.Barrier(2, timeout=60)

    def warn(item):
        both_threads.wait()
        warnings.warn(f"item {item}", UserWarning, stacklevel=1)

    for _ in range(2):
        with pytest.warns(UserWarning, match="item") as caught:
            _threads.run_in_parallel(warn, range(2))
        assert len(caught) == 2
