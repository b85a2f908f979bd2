"""Local stores on awkward file systems: NFS, SMB, Windows, and those without locks or hard links.

A write that succeeds in zarr without codecjar also succeeds with it, and no write waits for a lock that
nobody holds.
"""

import errno
import itertools
import multiprocessing
import os
import stat
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import codecjar as cj

from helpers.support import contents
from helpers.worker_tasks import write_rows

fcntl = pytest.importorskip("fcntl")
file_systems = pytest.importorskip("helpers.file_systems")
failing_call = file_systems.refusal
ENOTSUPP = 524  # Linux's internal "not supported", which some network file systems return

layouts = pytest.mark.parametrize(
    "layout", [{"chunks": (60, 8)}, {"chunks": (4, 8), "shards": (60, 8)}], ids=["chunk", "shard"]
)


def use_from_threads(array):
    """Overwrite, share a chunk among writers while reading it, append and delete."""
    array[...] = 5
    array[...] = 7
    with ThreadPoolExecutor(4) as pool:
        reads = pool.submit(
            lambda: [array[59, 0] for _ in range(60)] + [array[...][59, 0] for _ in range(60)]
        )
        # `write_rows` also writes zeros, which in the watched row would look like a missing chunk.
        writes = pool.map(write_rows, [array] * 3, [range(start, 59, 3) for start in range(3)])
        array[59] = 60
        list(writes)
        assert set(map(int, reads.result())) <= {7, 60}
        assert array[:, 0].tolist() == list(range(1, 61))
        list(pool.map(cj.open_array(array).append, np.arange(1, 13).repeat(8).reshape(12, 1, 8)))
    assert sorted(cj.open_array(array.store)[60:, 0].tolist()) == list(range(1, 13))
    cj.open_array(array.store)[...] = 0
    assert list(contents(array.store.root)) == ["zarr.json"]


@pytest.mark.slow
@layouts
@pytest.mark.parametrize("code", [ENOTSUPP, errno.ENOSYS, errno.ENOLCK, errno.EIO, errno.ESTALE])
def test_if_flock_fails_threads_are_still_safe_and_one_warning_is_given(layout, code, monkeypatch, tmp_path):
    monkeypatch.setattr(fcntl, "flock", failing_call(code))
    with pytest.warns(RuntimeWarning, match="processes are no longer") as caught:
        use_from_threads(cj.create_array(tmp_path, shape=(60, 8), dtype="i4", **layout))
    assert len(caught) == 1


@pytest.mark.slow
@layouts
@pytest.mark.parametrize("system", [file_systems.nfs, file_systems.smb])
def test_file_locks_work_on_nfs_and_smb(engine, layout, system, monkeypatch, tmp_path):
    system(monkeypatch)
    use_from_threads(engine.create_array(tmp_path, shape=(60, 8), dtype="i4", **layout))


@pytest.mark.slow
@layouts
def test_a_chunk_owned_by_another_user_on_nfs_is_written_with_one_warning(
    engine, layout, monkeypatch, tmp_path
):
    array = engine.create_array(tmp_path, shape=(60, 8), dtype="i4", **layout)
    turns = itertools.count()
    file_systems.nfs(monkeypatch, colleagues=lambda path: "/c/" in path and next(turns) % 2 == 0)
    with pytest.warns(RuntimeWarning, match="processes are no longer") as caught:
        use_from_threads(array)
    assert len(caught) == 1


def test_a_chunk_that_cannot_be_opened_can_still_be_replaced(monkeypatch, tmp_path):
    array = cj.create_array(tmp_path, data=np.ones(4))
    plain_open = os.open
    with monkeypatch.context() as patch:
        denied = failing_call(errno.EACCES)

        def open_all_but_the_chunk(path, *args):
            if path.endswith("c/0"):
                return denied(path, *args)
            return plain_open(path, *args)

        patch.setattr(os, "open", open_all_but_the_chunk)
        with pytest.warns(RuntimeWarning, match="cannot lock"):
            array[...] = 2
        with pytest.raises(PermissionError):
            array[0] = 3
    assert array[...].tolist() == [2] * 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("code", [errno.EPERM, errno.EACCES, ENOTSUPP])
def test_processes_create_one_chunk_safely_without_hard_links(code, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "link", failing_call(code))
    array = cj.create_array(tmp_path, shape=(3, 400), chunks=(3, 2), dtype="i4")
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        list(pool.map(write_rows, [array] * 3, [[0], [1], [2]]))
    assert (array[...] == [[1], [2], [3]]).all()
    assert len(contents(tmp_path)) == 201  # 200 chunks and zarr.json


@pytest.mark.slow
def test_a_reader_waits_for_as_long_as_a_mandatory_lock_is_held(monkeypatch, tmp_path):
    file_systems.smb(monkeypatch)
    array = cj.create_array(tmp_path, data=np.arange(8), chunks=(2,), shards=(8,))
    with ThreadPoolExecutor(1) as pool, open(tmp_path / "c/0", "r+b") as held:
        fcntl.flock(held.fileno(), fcntl.LOCK_EX)
        future = pool.submit(lambda: array[3])
        with pytest.raises(TimeoutError):
            future.result(1.5)
        fcntl.flock(held.fileno(), fcntl.LOCK_UN)
        assert future.result() == 3


def test_the_metadata_is_never_locked_against_readers(monkeypatch, tmp_path):
    array = cj.create_array(tmp_path, data=np.arange(8))
    real = fcntl.flock
    locked = []

    def flock(descriptor, operation):
        locked.append(os.path.samestat(os.fstat(descriptor), os.stat(tmp_path / "zarr.json")))
        real(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    array.append([1])
    array.attrs["units"] = "K"
    assert set(locked) == {False}


@pytest.mark.slow
def test_a_read_that_is_permanently_denied_raises(monkeypatch, tmp_path):
    array = cj.create_array(tmp_path, data=np.arange(8))
    monkeypatch.setattr(os, "pread", failing_call(errno.EACCES))
    with pytest.raises(PermissionError):
        array[3]


@layouts
@pytest.mark.parametrize("call", ["pread", "fstat"])
def test_a_stale_nfs_handle_is_opened_again(layout, call, monkeypatch, tmp_path):
    array = cj.create_array(tmp_path, data=np.ones((60, 8)), **layout)
    real = getattr(os, call)
    calls = []

    def stale_at_first(*args):
        calls.append(args)
        if len(calls) == 1:
            return failing_call(errno.ESTALE)(*args)
        return real(*args)

    monkeypatch.setattr(os, call, stale_at_first)
    array[0] = 2
    if call == "pread":
        calls.clear()
    assert array[:2, 0].tolist() == [2, 1]
    assert len(calls) > 1


def test_writes_work_where_inode_numbers_are_not_stable(monkeypatch, tmp_path):
    array = cj.create_array(tmp_path, data=np.ones(4))
    monkeypatch.setattr(os.path, "samestat", lambda first, second: False)
    array[0] = 2
    array.append([3])
    assert array[...].tolist() == [2, 1, 1, 1, 3]


@pytest.mark.parametrize(
    ("code", "failures", "succeeds"), [(5, 3, True), (32, 3, True), (5, 99, False), (2, 1, False)]
)
@pytest.mark.parametrize("value", [0, 2], ids=["delete", "replace"])
def test_transient_windows_errors_are_retried_a_limited_number_of_times(
    code, failures, succeeds, value, monkeypatch, tmp_path
):
    """Windows error 5 is "access denied", 32 is "sharing violation" and 2 is "file not found"."""
    array = cj.create_array(tmp_path, data=np.ones(4))
    name = "replace" if value else "unlink"
    real = getattr(os, name)
    tries = itertools.count()

    def busy(*paths):
        if next(tries) >= failures:
            return real(*paths)
        error = PermissionError(errno.EACCES, "Access is denied")
        error.winerror = code
        raise error

    monkeypatch.setattr("codecjar.stores.locking.fcntl", None)
    monkeypatch.setattr(os, name, busy)
    if succeeds:
        array[...] = value
    else:
        with pytest.raises(PermissionError):
            array[...] = value
    assert array[...].tolist() == [value if succeeds else 1] * 4
    assert set(contents(tmp_path)) <= {"zarr.json", "c/0"}


@layouts
@pytest.mark.parametrize("selection", [..., 0])
@pytest.mark.parametrize("system", [lambda patch: None, file_systems.smb], ids=["local", "smb"])
def test_a_directory_at_a_chunks_key_is_never_overwritten_or_deleted(
    engine, layout, selection, system, monkeypatch, tmp_path
):
    system(monkeypatch)
    array = engine.create_array(tmp_path, shape=(60, 8), dtype="i4", **layout)
    (tmp_path / "c/0/0").mkdir(parents=True)
    (tmp_path / "c/0/0/notes").write_text("mine")
    with pytest.raises(IsADirectoryError, match="c/0/0"):
        array[selection] = 1
    array[selection] = 0
    assert not array[...].any()
    assert set(contents(tmp_path)) == {"zarr.json", "c/0/0/notes"}


@pytest.mark.parametrize("target", ["elsewhere", "nowhere", "c/0"])
@pytest.mark.parametrize("value", [0, 2])
def test_a_link_at_a_chunks_key_is_replaced(target, value, tmp_path):
    array = cj.create_array(tmp_path, data=np.ones(4))
    original = (tmp_path / "c/0").rename(tmp_path / "elsewhere").read_bytes()
    (tmp_path / "c/0").symlink_to(tmp_path / target)
    array[...] = value
    assert array[...].tolist() == [value] * 4
    assert (tmp_path / "elsewhere").read_bytes() == original


def test_a_refused_conversion_leaves_no_folders(tmp_path):
    data = np.arange(64.0).reshape(8, 8)
    data[-1, -1] = 1e9
    cj.create_array(tmp_path / "old", data=data, chunks=(1, 1))
    with pytest.raises(cj.DataLossError):
        cj.convert(tmp_path / "old", tmp_path / "new", codecs=[cj.FixedScaleOffset(0, 1, astype="i2")])
    assert list((tmp_path / "new").iterdir()) == []


class TestSync:
    """With the setting `codecjar.sync`, a call returns only once its changes have been flushed to disk."""

    @pytest.fixture
    def synced(self, monkeypatch):
        """Map the inode of each synced file to `None`, and of each synced folder to its entries then."""
        found = {}
        real = os.fsync
        lock = threading.Lock()

        def fsync(descriptor):
            status = os.fstat(descriptor)
            is_folder = stat.S_ISDIR(status.st_mode)
            with lock:  # or else one thread's older listing could overwrite another's newer one
                listing = {e.name: e.inode() for e in os.scandir(descriptor)} if is_folder else None
                found[status.st_ino] = listing
            real(descriptor)

        monkeypatch.setattr(os, "fsync", fsync)
        monkeypatch.delattr(fcntl, "F_FULLFSYNC", raising=False)
        return found

    def check(self, synced, top):
        """Assert that every file and non-empty folder under `top` was synced, as was its directory entry."""
        for path in top.rglob("*"):
            if not path.is_dir() or any(path.iterdir()):
                assert path.stat().st_ino in synced, path
                assert synced[path.parent.stat().st_ino][path.name] == path.stat().st_ino, path

    @layouts
    @pytest.mark.parametrize("zarr_format", [2, 3])
    def test_every_write_is_on_disk_when_it_returns(self, engine, layout, zarr_format, synced, tmp_path):
        options = {"chunks": layout["chunks"]} if zarr_format == 2 else layout
        with zarr.config.set({"codecjar.sync": True}):
            array = engine.create_array(
                tmp_path / "x/y", name="g/a", shape=(100, 16), dtype="i4", zarr_format=zarr_format, **options
            )
        for selection, value in (..., 1), (..., 2), (3, 4), (np.s_[:60, :8], 0):
            array[selection] = value
            self.check(synced, tmp_path)
        # The last write deleted the first chunk, and that was synced too.
        if zarr_format == 2:
            listed = itertools.chain.from_iterable(filter(None, synced.values()))
            assert "0.0" not in listed
        else:
            assert "0" not in synced[(tmp_path / "x/y/g/a/c/0").stat().st_ino]

    def test_metadata_changes_and_conversions_are_synced(self, synced, tmp_path):
        with zarr.config.set({"codecjar.sync": True}):
            array = cj.create_array(tmp_path / "a", shape=5, chunks=(4,), dtype="i4")
            for step in (
                lambda: None,
                lambda: array.append([1, 2]),
                lambda: array.attrs.update(units="K"),
                lambda: array.resize(6),
                lambda: cj.convert(array, tmp_path / "b"),
                lambda: cj.open_group(tmp_path / "g").create_group("in/deep"),
                lambda: cj.open_group(tmp_path / "g").__setitem__("x", np.arange(1, 5)),
                lambda: cj.open_group(tmp_path / "g").attrs.update(a=1),
            ):
                step()
                self.check(synced, tmp_path)

    def test_is_off_by_default(self, synced, tmp_path):
        cj.create_array(tmp_path, data=np.arange(5)).append([1])
        assert synced == {}

    def test_a_failure_leaves_the_old_chunk(self, monkeypatch, tmp_path):
        array = cj.create_array(tmp_path, data=np.arange(5))
        monkeypatch.setattr(os, "fsync", failing_call(errno.EIO))
        with zarr.config.set({"codecjar.sync": True}), pytest.raises(OSError, match="Input/output"):
            array[...] = 9
        assert array[...].tolist() == list(range(5))

    def test_a_bad_value_is_refused(self, tmp_path):
        array = cj.create_array(tmp_path, data=np.arange(5))
        with zarr.config.set({"codecjar.sync": "no"}), pytest.raises(cj.ConfigError, match=r"codecjar\.sync"):
            array[...] = 9
