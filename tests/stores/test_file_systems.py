"""A write that succeeds in stock zarr succeeds with us, and none waits for a lock that nobody is using."""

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
refusal = file_systems.refusal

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
        list(pool.map(write_rows, [array] * 3, [range(start, 60, 3) for start in range(3)]))
        assert set(map(int, reads.result())) <= {7, 60}
        assert array[:, 0].tolist() == list(range(1, 61))
        list(pool.map(cj.open_array(array).append, np.arange(1, 13).repeat(8).reshape(12, 1, 8)))
    assert sorted(cj.open_array(array.store)[60:, 0].tolist()) == list(range(1, 13))
    cj.open_array(array.store)[...] = 0
    assert list(contents(array.store.root)) == ["zarr.json"]


@pytest.mark.slow
@layouts
@pytest.mark.parametrize("code", [524, errno.ENOSYS, errno.ENOLCK, errno.EIO, errno.ESTALE])
def test_any_refusal_of_flock_leaves_the_thread_lock_and_one_warning(layout, code, monkeypatch, tmp_path):
    monkeypatch.setattr(fcntl, "flock", refusal(code))
    with pytest.warns(RuntimeWarning, match="processes are no longer") as caught:
        use_from_threads(cj.create_array(tmp_path, shape=(60, 8), dtype="i4", **layout))
    assert len(caught) == 1


@pytest.mark.slow
@layouts
@pytest.mark.parametrize("system", [file_systems.nfs, file_systems.smb])
def test_nfs_and_smb_keep_their_locks(engine, layout, system, monkeypatch, tmp_path):
    system(monkeypatch)
    use_from_threads(engine.create_array(tmp_path, shape=(60, 8), dtype="i4", **layout))


@pytest.mark.slow
@layouts
def test_a_colleagues_chunk_on_nfs(engine, layout, monkeypatch, tmp_path):
    array, turns = engine.create_array(tmp_path, shape=(60, 8), dtype="i4", **layout), itertools.count()
    file_systems.nfs(monkeypatch, colleagues=lambda path: "/c/" in path and next(turns) % 2 == 0)
    with pytest.warns(RuntimeWarning, match="processes are no longer") as caught:
        use_from_threads(array)
    assert len(caught) == 1


def test_a_chunk_that_cannot_be_opened_can_still_be_replaced(monkeypatch, tmp_path):
    array, plain_open = cj.create_array(tmp_path, data=np.ones(4)), os.open
    with monkeypatch.context() as patch:
        denied = refusal(errno.EACCES)
        patch.setattr(os, "open", lambda p, *args: (denied if p.endswith("c/0") else plain_open)(p, *args))
        with pytest.warns(RuntimeWarning, match="cannot lock"):
            array[...] = 2
        with pytest.raises(PermissionError):
            array[0] = 3
    assert array[...].tolist() == [2] * 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("code", [errno.EPERM, errno.EACCES, 524])
def test_processes_create_one_chunk_safely_without_hard_links(code, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "link", refusal(code))
    array = cj.create_array(tmp_path, shape=(3, 400), chunks=(3, 2), dtype="i4")
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        list(pool.map(write_rows, [array] * 3, [[0], [1], [2]]))
    assert (array[...] == [[1], [2], [3]]).all()
    assert len(contents(tmp_path)) == 201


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
    array, real, locked = cj.create_array(tmp_path, data=np.arange(8)), fcntl.flock, []

    def flock(descriptor, operation):
        locked.append(os.path.samestat(os.fstat(descriptor), os.stat(tmp_path / "zarr.json")))
        real(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    array.append([1])
    array.attrs["units"] = "K"
    assert set(locked) == {False}


def test_a_read_that_is_denied_for_good_raises(monkeypatch, tmp_path):
    array = cj.create_array(tmp_path, data=np.arange(8))
    monkeypatch.setattr(os, "pread", refusal(errno.EACCES))
    with pytest.raises(PermissionError):
        array[3]


@layouts
@pytest.mark.parametrize("call", ["pread", "fstat"])
def test_a_stale_nfs_handle_is_opened_again(layout, call, monkeypatch, tmp_path):
    array, real, calls = cj.create_array(tmp_path, data=np.ones((60, 8)), **layout), getattr(os, call), []

    def stale_at_first(*args):
        calls.append(args)
        return (refusal(errno.ESTALE) if len(calls) == 1 else real)(*args)

    monkeypatch.setattr(os, call, stale_at_first)
    array[0] = 2
    if call == "pread":
        calls.clear()
    assert array[:2, 0].tolist() == [2, 1]


def test_inode_numbers_that_are_made_up(monkeypatch, tmp_path):
    array = cj.create_array(tmp_path, data=np.ones(4))
    monkeypatch.setattr(os.path, "samestat", lambda first, second: False)
    array[0] = 2
    array.append([3])
    assert array[...].tolist() == [2, 1, 1, 1, 3]


@pytest.mark.parametrize(
    ("code", "failures", "succeeds"), [(5, 3, True), (32, 3, True), (5, 99, False), (2, 1, False)]
)
@pytest.mark.parametrize("value", [0, 2], ids=["delete", "replace"])
def test_windows_refuses_now_and_then(code, failures, succeeds, value, monkeypatch, tmp_path):
    array, name = cj.create_array(tmp_path, data=np.ones(4)), "replace" if value else "unlink"
    real, tries = getattr(os, name), itertools.count()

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
def test_a_folder_at_a_chunks_key(engine, layout, selection, system, monkeypatch, tmp_path):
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
    @pytest.fixture
    def synced(self, monkeypatch):
        """The inode of all that has been synced, with what a folder listed at the time."""
        found, real, lock = {}, os.fsync, threading.Lock()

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
        for path in top.rglob("*"):
            if not path.is_dir() or any(path.iterdir()):
                assert path.stat().st_ino in synced, path
                assert synced[path.parent.stat().st_ino][path.name] == path.stat().st_ino, path

    @layouts
    @pytest.mark.parametrize("zarr_format", [2, 3])
    def test_what_returns_is_on_the_disk(self, engine, layout, zarr_format, synced, tmp_path):
        options = {"chunks": layout["chunks"]} if zarr_format == 2 else layout
        with zarr.config.set({"codecjar.sync": True}):
            array = engine.create_array(
                tmp_path / "x/y", name="g/a", shape=(100, 16), dtype="i4", zarr_format=zarr_format, **options
            )
        for selection, value in (..., 1), (..., 2), (3, 4), (np.s_[:60, :8], 0):
            array[selection] = value
            self.check(synced, tmp_path)
        listed = itertools.chain.from_iterable(filter(None, synced.values()))
        assert (
            ("0.0" not in listed)
            if zarr_format == 2
            else "0" not in synced[(tmp_path / "x/y/g/a/c/0").stat().st_ino]
        )

    def test_metadata_and_conversions_too(self, synced, tmp_path):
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
        monkeypatch.setattr(os, "fsync", refusal(errno.EIO))
        with zarr.config.set({"codecjar.sync": True}), pytest.raises(OSError, match="Input/output"):
            array[...] = 9
        assert array[...].tolist() == list(range(5))

    def test_a_bad_value_is_refused(self, tmp_path):
        array = cj.create_array(tmp_path, data=np.arange(5))
        with zarr.config.set({"codecjar.sync": "no"}), pytest.raises(cj.ConfigError, match=r"codecjar\.sync"):
            array[...] = 9
