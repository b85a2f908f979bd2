"""Pickling, copying and forking array and group handles, with each kind of store."""

import copy
import os
import pickle
import pickletools
import shutil
import zipfile

import numpy as np
import pytest
import zarr
from zarr.storage import LocalStore, MemoryStore, WrapperStore, ZipStore

import codecjar as cj

from helpers.http_server import Server, through_fsspec
from helpers.stores import fsspec_store, obstore_store
from helpers.support import needs_posix, run_python

DATA = np.arange(1, 13)  # Its sum is 78, which the worker prints.
# Loads a pickled array, and prints the result or the error of a read, a write and an attribute write.
WORKER = """
import os, pickle, sys, codecjar as cj
array = pickle.load(open(sys.argv[1], "rb"))
for action in lambda: array[...].sum(), lambda: array.__setitem__(0, 101), lambda: array.attrs.update(a=1):
    try:
        print(action())
    except Exception as error:
        print(type(error).__name__, error)
if "obstore" in sys.modules:  # its threads can abort an interpreter that exits just as a request completes
    sys.stdout.flush()
    os._exit(0)
"""


def in_worker(array, tmp_path):
    """Return what a read, a write and an attribute write give in another process and folder."""
    (tmp_path / "pickle").write_bytes(pickle.dumps(array))
    return run_python(WORKER, tmp_path / "pickle", cwd=tmp_path.parent).splitlines()


@pytest.mark.parametrize("options", [{}, {"shards": (8,)}, {"zarr_format": 2}])
@pytest.mark.parametrize("dtype", ["<i4", ">i4"])
def test_a_pickle_is_small_and_plain_and_loads_without_io(options, dtype, tmp_path):
    codecs = {"filters": [cj.Delta()], "compressors": [cj.Shuffle(), cj.Zstd(), cj.CRC32C()]}
    array = cj.create_array(
        tmp_path / "a", data=DATA.astype(dtype), chunks=(4,), attributes={"k": [1]}, **codecs, **options
    )
    array = array.with_config({"write_empty_chunks": True})
    data = pickle.dumps(array, 2)
    assert len(data) < 2000
    assert {arg.split()[0] for op, arg, _ in pickletools.genops(data) if op.name == "GLOBAL"} == {"codecjar"}
    shutil.move(tmp_path / "a", tmp_path / "b")
    unpickled = pickle.loads(data)
    assert (unpickled.metadata, unpickled.config, unpickled.store) == (
        array.metadata,
        array.config,
        array.store,
    )
    for use in lambda: unpickled[...], lambda: unpickled[[0]], lambda: unpickled.__setitem__(0, 1):
        with pytest.raises(FileNotFoundError, match="not on this machine"):
            use()
    assert not (tmp_path / "a").exists()


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [str, lambda path: WrapperStore(LocalStore(path))])
def test_a_relative_path_means_the_same_in_a_worker(wrap, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    array = cj.create_array(wrap("relative"), data=DATA)
    assert in_worker(array, tmp_path) == ["78", "None", "None"]
    assert array[0] == 101


@pytest.mark.slow
@pytest.mark.parametrize("make", [fsspec_store, obstore_store])
def test_an_array_on_s3_is_read_and_written_in_a_worker(make, s3, tmp_path):
    array = cj.create_array(make(s3, tmp_path.name), data=DATA)
    assert in_worker(array, tmp_path) == ["78", "None", "None"]
    assert array[0] == 101


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda store: store, WrapperStore])
def test_a_memory_store_reads_in_a_worker_and_refuses_writes(wrap, tmp_path):
    read, *writes = in_worker(cj.create_array(wrap(MemoryStore()), name="a/b", data=DATA), tmp_path)
    assert read == "78"
    assert [line.startswith("ConfigError") and "would be lost" in line for line in writes] == [True, True]


@pytest.mark.slow
def test_a_memory_url_never_reads_as_empty_in_a_worker(tmp_path):
    read, write, _ = in_worker(cj.create_array(f"memory://{tmp_path.name}", data=DATA), tmp_path)
    assert read == "78" or "another process" in read
    assert "another process" in write


def test_within_a_process_a_pickle_is_the_same_memory_and_a_deep_copy_is_not():
    array = cj.create_array({}, data=DATA)
    pickle.loads(pickle.dumps(array))[0] = 50
    deep_copy = copy.deepcopy(array)
    deep_copy[1] = 60
    assert (array[:2].tolist(), deep_copy[:2].tolist()) == ([50, 2], [50, 60])


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda store: store, WrapperStore])
def test_a_zip_is_safe_while_it_is_written_and_reads_once_finished(wrap, tmp_path):
    with ZipStore(tmp_path / "a.zip", mode="w") as store:
        array = cj.create_array(wrap(store), shape=12, chunks=(6,), dtype="i8")
        array[:6] = DATA[:6]
        assert ["open for writing" in line for line in in_worker(array, tmp_path)] == [True] * 3
        pickle.loads(pickle.dumps(array))[6:] = DATA[6:]
    read, write, _ = in_worker(array, tmp_path)
    assert read == "78"
    assert "read-only" in write
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert (archive.testzip(), sorted(archive.namelist())) == (None, ["c/0", "c/1", "zarr.json"])


@pytest.mark.slow
@needs_posix
def test_a_forked_child_cannot_harm_what_it_inherits(tmp_path):
    run_python(
        """
        import os, sys, numpy as np, pytest, zarr, codecjar as cj
        data = np.random.default_rng(0).random(20_000)
        def zipped(name, mode):
            return zarr.storage.ZipStore(f"{sys.argv[1]}/{name}", mode=mode)
        with zipped("done", "w") as store:
            cj.create_array(store, data=data, chunks=(100,))
        done = cj.open_array(zipped("done", "r"), mode="r")
        writing = cj.create_array(zipped("open", "w"), data=data)
        memory = cj.create_array({}, data=data)
        with cj.enable():
            enabled = zarr.create_array({}, data=data)
        child = os.fork()
        assert all((done[...] == data).all() for _ in range(5))
        if child == 0:
            with pytest.raises(cj.ConfigError, match="open for writing"):
                writing[...] = 1
            for array in memory, enabled:
                with pytest.warns(RuntimeWarning, match="will not see it"):
                    array[0] = 1
            os._exit(0)
        assert os.wait()[1] == 0
        writing.store.close()
        assert (zarr.open_array(zipped("open", "r"), mode="r")[...] == data).all()
        """,
        tmp_path,
    )


@pytest.mark.skipif(
    "CODECJAR_OTHER_PYTHON" not in os.environ, reason="needs a second Python, with another zarr"
)
def test_pickles_load_under_the_other_python_and_zarr(tmp_path):
    from helpers import samples

    samples.write(tmp_path)
    printed = run_python(
        "import pathlib, sys, zarr; from helpers import samples\n"
        "samples.check(pathlib.Path(sys.argv[1])); print(zarr.__version__)",
        tmp_path,
        python=os.environ["CODECJAR_OTHER_PYTHON"],
    )
    assert printed.strip() != zarr.__version__


def test_a_shallow_copy_is_the_same_array():
    group = cj.open_group({})
    array = group.create_array("a", data=DATA)
    copy.copy(array)[0] = copy.copy(group)["a"][1] = 50
    assert array[:3].tolist() == [50, 50, 3]


def test_a_group_keeps_its_folder_and_notices_its_absence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    group = cj.open_group("relative")
    group.create_group("a")
    monkeypatch.chdir(tmp_path.parent)
    data = pickle.dumps(group)
    assert list(pickle.loads(data)) == ["a"]
    shutil.rmtree(tmp_path / "relative")
    unpickled = pickle.loads(data)
    with pytest.raises(FileNotFoundError):
        list(unpickled)


@pytest.mark.slow
@needs_posix
def test_a_forked_child_gets_errors_or_warnings_from_unsafe_groups_and_obstore(tmp_path):
    run_python(
        """
        import os, pickle, sys, numpy as np, obstore, pytest, zarr, codecjar as cj
        store = zarr.storage.ZipStore(f"{sys.argv[1]}/a.zip", mode="w")
        zipped, memory = cj.open_group(store, mode="w"), cj.open_group({})
        for group in zipped, memory:
            group.create_array("a", data=np.arange(4))
        remote = cj.create_array(zarr.storage.ObjectStore(obstore.store.LocalStore(sys.argv[1])), name="o",
                                 data=np.arange(4))
        if os.fork() == 0:
            with pytest.raises(cj.ConfigError, match="open for writing"):
                zipped.create_array("b", data=np.arange(9999))
            for change in lambda: memory["a"].__setitem__(0, 5), lambda: memory.attrs.update(k=1):
                with pytest.warns(RuntimeWarning, match="will not see it"):
                    change()
            for array in remote, pickle.loads(pickle.dumps(remote)):
                with pytest.raises(cj.ConfigError, match="after a fork"):
                    array[...]
            os._exit(0)
        assert os.wait()[1] == 0
        store.close()
        assert list(zarr.open_group(zarr.storage.ZipStore(store.path), mode="r")) == ["a"]
        """,
        tmp_path,
    )


@pytest.mark.slow
def test_an_array_unpickles_in_a_worker_that_has_not_registered_its_format_2_codec(tmp_path):
    run_python(
        """
        import pickle, sys, imagecodecs.numcodecs as image_codecs, numpy as np, codecjar as cj
        image_codecs.register_codecs(verbose=False)
        data = np.arange(1, 13, dtype="u1").reshape(3, 4)
        array = cj.create_array(sys.argv[1] + "/a", data=data, zarr_format=2, compressors=image_codecs.Png())
        pickle.dump(pickle.loads(pickle.dumps(array)), open(sys.argv[1] + "/pickle", "wb"))
        """,
        tmp_path,
    )
    assert run_python(WORKER, tmp_path / "pickle").split() == ["78", "None", "None"]


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")
def test_a_group_keeps_its_consolidated_metadata(zarr_format, tmp_path):
    cj.open_group(tmp_path, mode="w", zarr_format=zarr_format).create_array("in/a", data=np.arange(5))
    zarr.consolidate_metadata(tmp_path)
    with Server(tmp_path) as server:  # which cannot list
        group = cj.open_group(through_fsspec(server.url), mode="r")
        assert [name for name, _ in pickle.loads(pickle.dumps(group)).members(None)] == ["in", "in/a"]
        inner = pickle.loads(pickle.dumps(group["in"]))
        assert [array[...].tolist() for _, array in inner.arrays()] == [[0, 1, 2, 3, 4]]
