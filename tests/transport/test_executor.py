"""`cj.ProcessPoolExecutor`, which sends arrays through shared memory, with real workers."""

import concurrent.futures as futures
import inspect
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

import codecjar as cj
from codecjar.transport.segments import Segment
from codecjar.transport.shared_memory_pickle import SharedMemoryPickler, load_message

from helpers.pool_tasks import (
    Holder,
    add_one_in_place,
    die,
    echo,
    eventually,
    fail,
    segments_of,
    share_here,
    wait_for,
)
from helpers.support import child_environment, field, needs_memfd, needs_posix, run_python

LARGE = field((700, 1001))
READ_ONLY = LARGE.copy()
READ_ONLY.flags.writeable = False
ARRAYS = {
    "C": LARGE,
    "F": LARGE.T,
    "strided": LARGE[::-2, ::2],
    "one long strided row": LARGE.reshape(1, -1)[:, ::2],
    "broadcast": np.broadcast_to(np.arange(3), (90_000, 3)),
    "read-only": READ_ONLY,
    "small and read-only": READ_ONLY[0],
    "empty": np.empty((0, 10**9), "i2"),
    "0-d": np.array("é" * 100_000),
    "big-endian": LARGE.astype(">f8"),
    "dates": np.arange(200_000).astype("M8[D]"),
    "bfloat16": LARGE.astype(ml_dtypes.bfloat16),
    "records": np.ones(90_000, np.dtype([("a", "u1"), ("b", ">f8", 2)], align=True)),
    "strings": np.array(["a", "é" * 30] * 40_000, "T"),
    "objects": np.array([*range(150_000), None]),
    "masked": np.ma.masked_greater(LARGE, 285),
    "recarray": np.ones(90_000, "i4,f8").view(np.recarray),
}

pytestmark = [needs_posix, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]


def new_pool(method="fork", workers=1, **options):
    return cj.ProcessPoolExecutor(workers, multiprocessing.get_context(method), **options)


@pytest.fixture
def pipe_sizes(monkeypatch):
    """The sizes of the messages that this process sends and receives through pipes."""
    sizes = []
    send = Connection._send_bytes
    receive = Connection._recv_bytes

    def sending(self, data):
        sizes.append(len(data))
        return send(self, data)

    def receiving(self, *arguments):
        sizes.append(len((data := receive(self, *arguments)).getvalue()))
        return data

    monkeypatch.setattr(Connection, "_send_bytes", sending)
    monkeypatch.setattr(Connection, "_recv_bytes", receiving)
    return sizes


def check_arrays(pool):
    """Send each of `ARRAYS` to a worker and back. It must be unchanged, writable and aligned."""
    for (name, array), result in zip(ARRAYS.items(), pool.map(echo, ARRAYS.values()), strict=True):
        found = type(result), result.dtype, result.shape, result.flags.fnc, result.flags.writeable
        assert found == (type(array), array.dtype, array.shape, array.flags.fnc, True), name
        assert result.flags.aligned
        assert np.array_equal(np.asarray(result), np.asarray(array)), name
        assert np.array_equal(np.ma.getmask(result), np.ma.getmask(array))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_every_kind_of_array_arrives_as_if_pickled_and_avoids_the_pipe(method, leftovers, pipe_sizes):
    with new_pool(method) as pool:
        check_arrays(pool)
    assert len(pipe_sizes) > 2 * len(ARRAYS)
    assert max(pipe_sizes) < 10_000


def test_buffers_are_found_wherever_they_are_nested(leftovers, pipe_sizes):
    table = pd.DataFrame({"id": np.arange(99_999) + 2**53, "x": 0.5, "name": "a"})
    table["when"] = pd.date_range("2000", periods=len(table), freq="s", tz="UTC")
    dataset = xr.Dataset({"t": (("y", "x"), LARGE), "u": (("x", "y"), LARGE.T + 1)}, {"x": np.arange(1001)})
    others = [LARGE.tobytes(), bytearray(LARGE), "é" * 200_000, [row.tolist() for row in LARGE[:99]]]
    with new_pool() as pool:
        given = {"table": table, "dataset": dataset, "twice": [LARGE, LARGE], "others": others}
        result = pool.submit(echo, value=given).result()
        assert pool.submit(echo, cj.pack(LARGE)).result().unpack().tobytes() == others[0]
        held = [each.data for each in pool.map(echo, map(Holder, [*others[:2], LARGE]))]
    assert ([*map(type, held[:2])], {*map(bytes, held)}) == ([bytes, bytearray], {others[0]})
    pd.testing.assert_frame_equal(result["table"], table)
    xr.testing.assert_identical(result["dataset"], dataset)
    assert result["twice"][0] is result["twice"][1]
    assert [(type(each), each) for each in result["others"]] == [(type(each), each) for each in others]
    result["table"].iloc[0, 1] = result["dataset"].t[0, 0] = 7
    assert max(pipe_sizes) < 10_000


@settings(max_examples=60)
@given(arrays.arrays(arrays.nested_dtypes(max_leaves=3), arrays.array_shapes(min_dims=0, min_side=0)))
def test_any_dtype_and_layout_round_trips_with_and_without_a_segment(array):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("codecjar.transport.shared_memory_pickle._MIN_OUT_OF_BAND_BYTES", 1)
        patch.setattr("codecjar.transport.shared_memory_pickle._MIN_SEGMENT_BYTES", 1)
        patch.setattr("codecjar.transport.memory_mapping._SLAB_BYTES", 7)
        sent = [array, array.T, np.flip(array)[...] if array.ndim else array]
        segment = Segment()
        for address in segment.address, None:
            message = SharedMemoryPickler(sent).to_message(lambda: address)  # noqa: B023
            found = load_message(message, max_mapped_parts=1 + array.size % 9)
            for old, new in zip(sent, found, strict=True):
                assert (new.dtype, new.shape, new.tobytes()) == (old.dtype, old.shape, old.tobytes())


def test_values_are_private_to_their_receiver(leftovers):
    with new_pool(workers=2) as pool:
        first, second = pool.map(add_one_in_place, [READ_ONLY, READ_ONLY])
    first[:] = 0
    child = multiprocessing.get_context("fork").Process(target=add_one_in_place, args=(second,))
    child.start()
    child.join()
    assert child.exitcode == 0
    np.testing.assert_array_equal(second, LARGE + 1)


def test_results_hold_no_descriptor_and_no_memory_but_their_own(leftovers):
    with new_pool() as pool:
        kept = [result[1] for result in pool.map(echo, [(LARGE, LARGE[:99])] * 5)]
        assert eventually(lambda: len(leftovers()) <= 3)  # the empty ones for the next results
        before = len(os.listdir("/proc/self/fd"))
        kept += pool.map(echo, [LARGE[:99]] * 60)
        assert len(os.listdir("/proc/self/fd")) <= before + 6
    assert all(np.array_equal(each, LARGE[:99]) for each in kept)


def test_nothing_is_left_after_errors_and_cancelling(leftovers, tmp_path):
    with new_pool() as pool:
        failed = pool.submit(fail, LARGE)
        unsendable, unreturnable = pool.submit(echo, [LARGE, lambda: 0]), pool.submit(memoryview, LARGE)
        waiting = [pool.submit(wait_for, tmp_path / "go", LARGE) for _ in range(30)]
        assert all(future.cancel() for future in waiting[5:])
        assert len(leftovers()) <= 8
        (tmp_path / "go").touch()
    assert "raise KeyError" in str(failed.exception().__cause__)
    assert all(
        "pickle" in str(each.exception()) or "local" in str(each.exception())
        for each in (unsendable, unreturnable)
    )
    del waiting[:5]
    assert eventually(lambda: not leftovers())


def test_nothing_is_left_after_a_worker_is_killed(leftovers):
    with new_pool(workers=2) as pool:
        broken = [pool.submit(die, LARGE)]
        with pytest.raises(BrokenProcessPool):
            broken[0].result()
    assert eventually(lambda: not leftovers())


def test_a_result_outlives_its_worker(leftovers):
    with new_pool("forkserver", max_tasks_per_child=1) as pool:
        results = [pool.submit(echo, LARGE).result(), pool.submit(share_here, 99_999).result()]
    np.testing.assert_array_equal(results[0], LARGE)
    np.testing.assert_array_equal(results[1], np.arange(1, 99_999))


# A process that owns segments and has tasks pending. It prints its worker's id and waits to be killed.
OWNER = """
    import glob, os, sys, time, multiprocessing, numpy as np, codecjar as cj
    from helpers import pool_tasks
    if sys.argv[1] == "files":
        vars(os).pop("memfd_create", None)
    pool = cj.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    worker, shared = pool.submit(os.getpid).result(), cj.share(np.ones(10**6))
    pool.submit(pool_tasks.describe, shared).result()
    waiting = [pool.submit(time.sleep, 60), pool.submit(len, np.ones(10**6))]
    files = os.environ["TMPDIR"] + "/*/*"
    assert pool_tasks.eventually(lambda: len(glob.glob(files) or pool_tasks.segments_of()) > 3)
    print(worker, flush=True)
    time.sleep(60)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc")
@pytest.mark.parametrize("kind", [pytest.param("anonymous", marks=needs_memfd), "files"])
def test_nothing_is_left_after_the_owner_is_killed(kind, tmp_path):
    environment = child_environment() | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", inspect.cleandoc(OWNER), kind]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as owner:
        worker = int(owner.stdout.readline())
        try:
            assert segments_of(owner.pid)
            assert bool(list(tmp_path.iterdir())) == (kind == "files")
            owner.kill()
            assert eventually(lambda: not list(tmp_path.iterdir()) and not segments_of(worker))
            assert not list(Path("/dev/shm").glob("*codecjar*"))
        finally:
            owner.kill()
            os.kill(worker, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_full_shared_memory_falls_back_to_the_pipe_silently(method, tmp_path):
    (script := tmp_path / "script.py").write_text(
        inspect.cleandoc("""
        import multiprocessing, resource, sys, numpy as np, codecjar as cj
        if __name__ == "__main__":
            data, context = np.arange(10**6), multiprocessing.get_context(sys.argv[1])
            kept = cj.share(data)
            for max_bytes in resource.RLIM_INFINITY, 100_000:
                resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
                with cj.ProcessPoolExecutor(1, context) as pool:
                    assert (pool.submit(np.add, data, kept).result() == 2 * data).all()
            last = cj.ProcessPoolExecutor(1, context).submit(np.add, data, kept)
            last.add_done_callback(lambda future: print(future.result()[-1]))
        """)
    )
    result = subprocess.run([sys.executable, "-W", "error", script, method], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "1999998\n", "")


def test_it_works_without_any_shared_memory_or_mapping(monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(28, "No space left on device")

    for name in "memory_mapping.map_file", "executor.Segment":
        monkeypatch.setattr(f"codecjar.transport.{name}", refuse)
        with new_pool() as pool:
            check_arrays(pool)


@pytest.mark.parametrize("kind", [pytest.param("anonymous", marks=needs_memfd), "files"])
@pytest.mark.parametrize("already_open", [0, 50])
def test_a_process_that_has_run_out_of_descriptors_still_gets_its_results(kind, already_open):
    script = """
        import contextlib, os, resource, sys, numpy as np, codecjar as cj
        if sys.argv[1] == "files":
            vars(os).pop("memfd_create", None)
        resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99))
        for _ in range(int(sys.argv[2])):
            os.dup(0)
        with cj.ProcessPoolExecutor(1) as pool:
            list(pool.map(abs, range(9)))
            with contextlib.suppress(OSError):
                while os.dup(0):
                    pass
            assert all(pool.submit(np.negative, np.ones(10**5)).result()[-1] == -1 for _ in range(9))
    """
    run_python(script, kind, already_open)


@pytest.mark.slow
def test_a_fork_in_the_midst_of_calls_keeps_none_of_their_descriptors(leftovers):
    def holds_a_segment():
        return any("codecjar-" in str(entry.resolve()) for entry in Path("/proc/self/fd").iterdir())

    statuses = []
    with new_pool("forkserver") as pool:
        pool.submit(os.getpid).result()
        calls = [pool.submit(len, LARGE[:120]) for _ in range(3000)]
        for _ in range(20):
            if not (child := os.fork()):
                os._exit(holds_a_segment())
            statuses.append(os.waitpid(child, 0)[1])
        for call in calls:
            futures.Future.cancel(call)
    assert statuses == [0] * 20


def test_the_windows_code_path_works(monkeypatch, tmp_path):
    monkeypatch.delattr("os.memfd_create", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("codecjar.transport.segments._HAS_DELETE_ON_CLOSE", True)
    monkeypatch.setattr("codecjar.transport.memory_mapping._HAS_POSIX_MMAP", False)
    with new_pool() as pool:
        check_arrays(pool)
        assert pool.submit(np.sum, cj.share(np.arange(9))).result() == 36


def test_it_behaves_like_the_standard_executor(leftovers):
    def defaults(cls):
        return [(each.name, each.kind, each.default) for each in inspect.signature(cls).parameters.values()]

    assert defaults(cj.ProcessPoolExecutor) == defaults(futures.ProcessPoolExecutor)
    receiver, sender = multiprocessing.Pipe()
    with new_pool(workers=2, initializer=os.chdir, initargs=("/",)) as pool, receiver, sender:
        assert isinstance(pool, futures.ProcessPoolExecutor)
        assert pool.submit(os.getcwd).result() == "/"
        assert pool.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
        assert list(pool.map(np.sum, np.ones((9, 9000)), chunksize=4)) == [9000] * 9
        pool.submit(Connection.send, sender, "multiprocessing's own reducers hold")
        assert receiver.recv().endswith("hold")
        sums = []
        threads = [
            threading.Thread(
                target=lambda n=n: sums.extend(each[-1] for each in pool.map(echo, [np.full(99_999, n)] * 9))
            )
            for n in range(4)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sorted(sums) == sorted([0, 1, 2, 3] * 9)
    with pytest.raises(RuntimeError, match="shutdown"):
        pool.submit(echo, 1)


def test_other_pools_pickle_as_before_and_workers_need_not_import_zarr():
    run_python("""
        import sys, numpy as np
        from multiprocessing.reduction import ForkingPickler
        before = bytes(ForkingPickler.dumps(data := np.arange(10**5)))
        import codecjar as cj
        with cj.ProcessPoolExecutor(1) as pool:
            pool.submit(np.add, data, cj.share(data)).result()
        assert bytes(ForkingPickler.dumps(data)) == before and "zarr" not in sys.modules
    """)
    assert pickle.loads(pickle.dumps(cj.ProcessPoolExecutor)) is cj.ProcessPoolExecutor


def test_a_small_read_only_array_arrives_writable():
    """From Python 3.14 the standard pool's pickles would keep it read-only."""
    small = np.arange(4.0)
    small.flags.writeable = False
    with cj.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(add_one_in_place, small).result()
        assert pool.submit(np.broadcast_to, 1.0, 3).result().flags.writeable
