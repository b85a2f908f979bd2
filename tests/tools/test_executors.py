"""`convert`, `verify` and `compare` on real pools, a real dask cluster and lithops, with folders and S3."""

import json
import multiprocessing
import os
import pickle
import tempfile
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import dask.array as da
import distributed
import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr

import codecjar as cj
from codecjar.cli.main import main

from helpers.archives import assert_holds, decode_files, write_months
from helpers.stores import s3_options
from helpers.support import field, needs_posix, run_python
from helpers.user_codecs import DiesOnce

# A stack of maps (time, y, x), and options that rechunk it into time series in two stages.
MAPS = field((60, 40, 50))
SERIES = {"chunks": {"time": -1, "y": 10, "x": 10}, "max_memory": "200kB"}

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


def archive(store, **options):
    """Write `MAPS` to the array "t" of a new group, and return the store."""
    root = zarr.create_group(store, **options)
    root.create_array("t", data=MAPS, chunks=(2, 40, 50), dimension_names=("time", "y", "x"))
    return store


@pytest.fixture(scope="module")
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.Client(**options, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture
def threads():
    with ThreadPoolExecutor(3) as threads:
        yield threads


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "on_s3"), [("threads", False), ("pool", False), ("client", False), ("client", True)]
)
def test_convert_compare_and_verify_run_on_an_executor(kind, on_s3, request, tmp_path):
    options = {"storage_options": s3_options(request.getfixturevalue("s3"))} if on_s3 else {}
    old, new, temp_store = (
        f"s3://bucket/{tmp_path.name}/{name}" if on_s3 else tmp_path / name for name in "abc"
    )
    archive(old, **options)
    options["executor"] = request.getfixturevalue(kind)
    seen = []
    series = SERIES | {"max_memory": "900kB"} if on_s3 else SERIES  # fewer requests, as the server is slow
    report = cj.convert(
        old,
        new,
        codecs=cj.BitRound(12),
        temp_store=temp_store if on_s3 else None,
        progress=lambda *each: seen.append(each),
        **series,
        **options,
    )
    assert (report.chunks, len(report.changes["t"].stages), seen[-1], seen) == (
        20,
        2,
        ("t", 20, 20),
        sorted(seen),
    )
    found = cj.compare(old, new, max_error=0.05, **options)
    assert found.ok
    assert found.arrays["t"].max_error == report.changes["t"].max_error > 0
    assert cj.verify(new, complete=True, **options) == cj.Report(1, 20, unprotected=("t",), complete=True)
    assert (
        cj.convert(
            old, new, codecs=cj.BitRound(12), temp_store=temp_store if on_s3 else None, **series, **options
        ).resumed
        == 20
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "on_s3"), [(None, True), ("pool", False), ("client", False), ("client", True)]
)
def test_an_archive_is_joined_appended_to_and_compared_on_an_executor(kind, on_s3, request, tmp_path):
    paths = write_months(
        tmp_path, [5, 4, 3], own_epoch=True, each=lambda n: {"packing": (0.001 + n / 1e4, 280.0)}
    )
    earlier, last, store = paths[:2], paths[2], tmp_path / "archive.zarr"
    storage = {"storage_options": s3_options(request.getfixturevalue("s3"))} if on_s3 else {}
    if on_s3:
        folder = f"s3://bucket/{tmp_path.name}"
        file_system = fsspec.filesystem("s3", **storage["storage_options"])
        for path, name in zip(paths, ["old/a.nc", "old/b.nc", "new.nc"], strict=True):
            file_system.put_file(path, f"{folder}/{name}")
        earlier, last, store = f"{folder}/old/*.nc", f"{folder}/new.nc", f"{folder}/archive.zarr"
    options = {"executor": kind and request.getfixturevalue(kind), **storage}
    cj.convert(
        earlier,
        store,
        concat_dim="time",
        max_error={"t2m": 0.01},
        chunks={"time": 2},
        shards={"time": 4},
        **options,
    )
    assert cj.convert(last, store, append_dim="time", max_error="recorded", **options).appended_steps == 3
    assert_holds(store, paths, 0.01, **storage)
    comparison = cj.compare(earlier, store, concat_dim="time", max_error="recorded", **options)
    assert (comparison.ok, comparison.coverage) == (True, 0.75)
    report = cj.verify(store, **storage)
    assert (report.ok, report.stray_keys) == (True, {})


@pytest.mark.slow
def test_an_archive_is_joined_and_appended_to_on_lithops(tmp_path):
    paths = write_months(tmp_path, [3, 2, 2])
    source = """
        import os, sys, tempfile
        folder, store, *paths = sys.argv[1:]
        tempfile.tempdir = os.environ["TMPDIR"] = folder
        import lithops, codecjar as cj
        config = {"lithops": {"backend": "localhost", "storage": "localhost"}}
        config["localhost"] = {"runtime": sys.executable}
        with lithops.FunctionExecutor(config=config, log_level="ERROR") as executor:
            options = {"include": "t2m", "exclude": ["l*", "time_bnds"], "executor": executor}
            cj.convert(paths[:2], store, concat_dim="time", **options)
            cj.convert(paths[2], store, append_dim="time", **options)
        """
    run_python(source, tmp_path, tmp_path / "archive.zarr", *paths)
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "archive.zarr").t2m, decode_files(paths).t2m)


@pytest.mark.slow
@pytest.mark.parametrize("on_s3", [False, True])
def test_the_tools_run_on_lithops(on_s3, request, tmp_path):
    """The case without S3 also makes lithops believe that its previous job's thread is still running."""
    options = s3_options(request.getfixturevalue("s3")) if on_s3 else None
    old, new = (f"s3://bucket/{tmp_path.name}/{name}" if on_s3 else str(tmp_path / name) for name in "ab")
    archive(old, storage_options=options)
    source = """
        import json, os, sys, tempfile, threading
        old, new, options, folder = sys.argv[1:]
        tempfile.tempdir = os.environ["TMPDIR"] = folder
        import lithops, codecjar as cj
        config = {"lithops": {"backend": "localhost", "storage": "localhost"}}
        config["localhost"] = {"runtime": sys.executable}
        with lithops.FunctionExecutor(config=config, log_level="ERROR") as executor:
            if options == "null":
                assert executor.compute_handler.job_manager is None
                executor.compute_handler.job_manager = threading.current_thread()
            more = {"executor": executor, "storage_options": json.loads(options)}
            report = cj.convert(old, new, chunks=(-1, 20, 25), max_memory="800kB", **more)
            found = cj.verify(new, **more) if options != "null" else cj.compare(old, new, **more)
            print(len(report.changes["t"].stages), found.ok)
        """
    assert run_python(source, old, new, json.dumps(options), tmp_path).split() == ["2", "True"]
    np.testing.assert_array_equal(zarr.open_array(new + "/t", storage_options=options)[...], MAPS)


@pytest.mark.slow
def test_netcdf_xarray_and_dask_sources_work_in_a_process_pool(pool, tmp_path):
    xr.Dataset({"t": (("time", "y", "x"), MAPS)}).to_netcdf(path := tmp_path / "a.nc")
    with xr.open_dataset(path, chunks={"time": 9}) as lazy:
        for number, source in enumerate(
            [path, lazy, da.ones((999, 999), chunks=300).map_blocks(lambda block: block + 1)]
        ):
            cj.convert(source, tmp_path / str(number), executor=pool)
            assert cj.compare(source, tmp_path / str(number)).ok


@pytest.mark.slow
def test_a_dask_array_that_a_cluster_holds_is_a_source(client, tmp_path):
    with client.as_current():
        held = client.persist(da.from_array(MAPS, chunks=(20, 40, 50)) + 0)
        for name, executor in ("here", None), ("there", client):
            cj.convert(held, tmp_path / name, executor=executor)
            assert cj.compare(MAPS, tmp_path / name).ok


@pytest.mark.slow
def test_workers_that_all_read_from_their_own_cluster_do_not_wait_for_each_other(client, tmp_path):
    lazy = da.random.default_rng(0).random((48, 256, 256), chunks=(4, 256, 256))
    values, held = lazy.compute(scheduler="sync"), client.persist(lazy)
    dataset = xr.Dataset({"t": (("time", "y", "x"), held * 2)})
    cj.convert(dataset, tmp_path / "copy", executor=client, max_memory="16MB")
    assert cj.compare(dataset, tmp_path / "copy", executor=client).ok
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "copy/t")[...], values * 2)


def test_a_dask_array_is_read_from_its_cluster_although_no_client_is_current(client, tmp_path):
    held = client.persist(da.from_array(MAPS, chunks=(20, 40, 50)) + 0)
    cj.convert(held, tmp_path / "copy")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "copy")[...], MAPS)


@pytest.mark.slow
def test_a_dask_array_is_read_while_another_thread_imports_distributed():
    """dask imports it in whichever thread computes first, and here that thread is held up halfway."""
    run_python("""
        import sys, threading, time, dask.array as da, numpy as np, codecjar as cj
        source, halfway = da.from_array(np.arange(9), chunks=3), threading.Event()
        cj.compare(np.arange(9), np.arange(9))
        assert "distributed" not in sys.modules
        def hold_up(event, arguments):
            if event == "import" and arguments[0] == "distributed.client":
                halfway.set()
                time.sleep(1)
        sys.addaudithook(hold_up)
        threading.Thread(target=__import__, args=["distributed"]).start()
        assert halfway.wait(60)
        assert cj.compare(source, np.arange(9)).ok
    """)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pool", "client"])
def test_workers_raise_the_same_errors_as_a_local_run(kind, request, tmp_path):
    old, executor = archive(tmp_path / "a"), request.getfixturevalue(kind)
    with pytest.raises(cj.DataLossError, match="AsType") as caught:
        cj.convert(old, tmp_path / "b", codecs=cj.AsType("i2"), chunks=9, executor=executor)
    assert caught.value.key.startswith("t/c/")
    assert not list((tmp_path / "b").iterdir())
    (old / "t/c/7/0/0").write_text("junk")
    assert list(cj.verify(old, executor=executor).damaged) == ["t/c/7/0/0"]
    with pytest.raises(cj.CorruptDataError, match="t/c/7/0/0"):
        cj.convert(old, tmp_path / "b", chunks=9, executor=executor)


@pytest.mark.slow
@needs_posix
def test_after_a_worker_is_killed_dask_retries_and_a_pool_job_resumes(client, tmp_path):
    old = archive(tmp_path / "a")
    codecs = [DiesOnce(str(tmp_path / "died on dask"), os.getpid()), cj.Zstd()]
    cj.convert(old, tmp_path / "b", codecs=codecs, executor=client, **SERIES)
    codecs[0] = DiesOnce(str(tmp_path / "died in a pool"), os.getpid())
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        pytest.raises(BrokenProcessPool),
    ):
        cj.convert(old, tmp_path / "c", codecs=codecs, executor=pool, **SERIES)
    cj.convert(old, tmp_path / "c", codecs=codecs, **SERIES)
    assert len(list(tmp_path.glob("died*"))) == 2
    assert cj.compare(old, tmp_path / "b").ok
    assert cj.compare(old, tmp_path / "c").ok


class RecordingExecutor(Executor):
    """Runs each task twice from its pickle, and records message sizes and the longest queue."""

    def __init__(self):
        self.sizes = []
        self.waiting = 0
        self.max_waiting = 0
        self.threads = ThreadPoolExecutor(1)
        self.lock = threading.Lock()

    def submit(self, *call):
        def run():
            function, *arguments = pickle.loads(sent)
            function(*arguments)
            self.sizes.append(len(pickle.dumps(result := function(*arguments))))
            with self.lock:
                self.waiting -= 1
            return result

        self.sizes.append(len(sent := pickle.dumps(call)))
        with self.lock:
            self.waiting += 1
            self.max_waiting = max(self.max_waiting, self.waiting)
        return self.threads.submit(run)


def test_tasks_are_small_submitted_lazily_and_idempotent(tmp_path, monkeypatch):
    monkeypatch.setattr("codecjar.tools.executors._MAX_ITEMS_PER_TASK", 1)
    old, executor = archive(tmp_path / "a"), RecordingExecutor()
    cj.convert(
        old, tmp_path / "b", executor=executor, chunks=(-1, 5, 5), shards=(-1, 10, 10), max_memory="100kB"
    )
    executor.threads.shutdown()
    assert cj.compare(old, tmp_path / "b").ok
    assert len(executor.sizes) > 2 * 40  # two sizes for each task: the call and its result
    assert executor.max_waiting <= 32
    assert max(executor.sizes) < 6000


class RemoteExecutor(Executor):
    """Simulates a worker on a machine that lacks `folder`, by changing that path in each pickled task."""

    def __init__(self, folder):
        self.names = os.fsencode(folder), os.fsencode(folder)[:-1] + b"_"

    def submit(self, *call):
        function, *arguments = pickle.loads(pickle.dumps(call).replace(*self.names))
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


def test_a_store_that_workers_cannot_reach_is_refused_at_the_start(pool, tmp_path, monkeypatch):
    old, new = archive(tmp_path / "a"), tmp_path / "b"
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "t"))
    for what, source, target, options in [
        ("the source", archive({}), new, {"executor": pool}),
        ("the source", np.zeros(10**6), new, {"executor": pool, "chunks": None, "max_memory": None}),
        ("the target", old, {}, {"executor": pool}),
        ("temp_store", old, new, {"executor": pool, "temp_store": {}}),
        ("the source", old, new, {"executor": RemoteExecutor(old)}),
        ("the target", old, new, {"executor": RemoteExecutor(new)}),
        ("temp_store", old, new, {"executor": RemoteExecutor(tmp_path / "t")}),
    ]:
        with pytest.raises(cj.ConfigError, match=f"workers cannot reach {what}"):
            cj.convert(source, target, **SERIES | options)
        assert not list(new.glob("*"))
    with pytest.raises(cj.ConfigError, match="cannot reach"):
        cj.verify(archive({}), executor=pool)


@pytest.mark.slow
def test_the_commands_take_a_scheduler_and_print_no_secret(client, s3, tmp_path, capsys):
    options = s3_options(s3) | {"secret": "hunter2"}
    more = ["--scheduler", client.scheduler.address, "--storage-options", json.dumps(options)]
    old, new = str(archive(tmp_path / "a")), f"s3://bucket/{tmp_path.name}"
    assert main(["convert", old, new, "--chunks", "time=30", *more]) == 0
    assert main(["compare", old, new, *more]) == main(["verify", new, "--json", *more]) == 0
    assert main(["convert", old, new, *more]) == main(["info", new + "/none", *more[2:]]) == 2
    assert main(["info", new, "--storage-options", json.dumps(options)[:-1]]) == 2
    assert main(["info", s3.replace("://", "://me:hunter2@") + "/none?key=hunter2"]) == 2
    assert "hunter2" not in "".join(capsys.readouterr())
