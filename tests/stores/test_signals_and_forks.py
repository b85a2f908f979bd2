"""Interrupts, kills and forks while an array is in use.

No lock outlives its call or passes to a child process. Only Ctrl-C may leak a file descriptor, and only one
each time.
"""

import ast
import sys

import numpy as np
import pytest

import codecjar as cj

from helpers.support import HELPERS, needs_posix, run_python

pytestmark = needs_posix


@pytest.mark.parametrize("kind", ["Lock", "RLock"])
def test_ctrl_c_never_leaves_a_lock_held_by_a_with_statement(kind):
    """On Python 3.14, about half of these interrupts would leave a plain lock held."""
    run_python(
        """
        import random, signal, sys, threading
        from codecjar._backports import interrupt_safe
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        rng = random.Random(0)
        lock = interrupt_safe(getattr(threading, sys.argv[1])())
        def use_until_interrupted():
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-4))
            while True:
                with lock:
                    pass
        def is_held():
            try:
                lock.release()
            except RuntimeError:
                return False
            return True
        for _ in range(2000):
            try:
                use_until_interrupted()
            except KeyboardInterrupt:
                assert not is_held()
        with lock:
            assert is_held()
            lock.acquire()
        """,
        kind,
    )


@pytest.mark.slow
@pytest.mark.parametrize("system", ["local", "without links"])
def test_ctrl_c_at_any_moment_leaves_no_lock_or_temporary_file(system, tmp_path):
    run_python(
        """
        import faulthandler, os, pathlib, random, signal, sys, threading, time
        import codecjar as cj
        from helpers import file_systems
        from helpers.writer_campaign import is_free
        faulthandler.dump_traceback_later(100, exit=True)
        folder = pathlib.Path(sys.argv[1])
        rng = random.Random(0)
        kept = []  # Keeping each interrupt alive stops garbage collection from cleaning up after it.
        if sys.argv[2] == "without links":
            vars(os).pop("O_TMPFILE", None)
            os.link = file_systems.refusal(1)
        small = cj.create_array(folder / "small", shape=(7,), chunks=(4,), dtype="i4")
        tape = cj.create_array(folder / "tape", shape=(0,), chunks=(500,), dtype="i4")
        large = cj.create_array(folder / "large", shape=(8, 1 << 15), chunks=(1, 1 << 15),
                                shards=(4, 1 << 15), dtype="i4", compressors=cj.Blosc())
        def overwrite():
            small[...] = 1
            small[2] = 2
            small[...] = 0
            small[5] = 3
        def threaded():
            large[:, 1:] = 4
            large[...]
        def append():
            tape.append([1, 2])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for action, rounds in (overwrite, 1500), (append, 500), (threaded, 300):
            action()
            start = time.perf_counter()
            action()
            length = time.perf_counter() - start
            for _ in range(rounds):
                descriptors, interrupts = len(os.listdir("/dev/fd")), len(kept)
                try:
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, length))
                    action()
                    signal.setitimer(signal.ITIMER_REAL, 0)
                except KeyboardInterrupt as interrupt:
                    kept.append(interrupt)
                assert len(os.listdir("/dev/fd")) - descriptors <= len(kept) - interrupts, kept[-1]
                assert all(is_free(path) for path in folder.rglob("*") if path.is_file()), kept[-1]
            (other := threading.Thread(target=action)).start()
            other.join()
            action()
        files = [path for path in folder.rglob("*") if path.is_file()]
        assert all(path.name == "zarr.json" or path.name.isdigit() for path in files), files
        assert all(map(is_free, files))
        assert len(kept) > 300, len(kept)
        assert set(map(tuple, cj.open_array(folder / "tape")[...].reshape(-1, 2).tolist())) == {(1, 2)}
        """,
        tmp_path,
        system,
    )


@pytest.mark.slow
@pytest.mark.parametrize("opened_as", ["handle", "enabled", "pickled handle", "pickled enabled"])
def test_reads_and_writes_import_no_new_modules(opened_as, tmp_path):
    """An interrupt or a fork during an import could leave the module half loaded or locked."""
    run_python(
        """
        import pickle, sys, numpy as np, zarr, codecjar as cj
        from helpers.support import CODECS, sample_for, with_checksum_if_needed, zarr_arguments
        folder, opened_as = sys.argv[1:]
        for number, codec in enumerate(CODECS):
            dtype = sample_for(codec).dtype
            sharded = zarr_arguments(codec) | {"chunks": (128, 128), "shards": (256, 256)}
            version = 2 if codec._traits.format_2_id else 3
            codecs = with_checksum_if_needed(codec)
            plain = cj.zarr_kwargs(codecs, dtype, zarr_format=version, chunks=(100, 128))
            plain["zarr_format"] = version
            for name, options in enumerate([sharded, plain]):
                cj.create_array(path := f"{folder}/{number}-{name}", shape=(512, 256), dtype=dtype, **options)
                with cj.enable(), open(f"{path}/pickle", "wb") as file:
                    pickle.dump((zarr if "enabled" in opened_as else cj).open_array(path), file)
        """,
        tmp_path,
        opened_as,
    )
    imported = run_python(
        """
        import pathlib, pickle, sys, warnings, numpy as np, zarr, codecjar as cj
        warnings.simplefilter("ignore")
        opened_as = sys.argv[2]
        is_busy = False
        def report_import(event, args):
            if is_busy and event == "import":
                print(args[0])
        sys.addaudithook(report_import)
        read_many = cj.read_many
        if opened_as == "enabled":
            cj.enable()
        for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
            opener = zarr if opened_as == "enabled" else cj
            saved = (path / "pickle").read_bytes()
            array = pickle.loads(saved) if "pickled" in opened_as else opener.open_array(path)
            is_busy = True
            array[...] = 1
            array[3:9] = array.oindex[[9, 300], [1, 0]] = array.vindex[[1, 400], [2, 2]] = 1
            array[...], array[0, 0], array.oindex[[5, 1, 5], [3, 200]], array.vindex[[1], [2]]
            if "handle" in opened_as:  # any other array would be opened anew
                read_many(array, [0, ([1], [2])])
            array.append(np.ones((3, 256), array.dtype))
            array.resize((500, 256))
            is_busy = False
        """,
        tmp_path,
        opened_as,
    )
    assert imported.split() == []


@pytest.mark.slow
def test_a_child_forked_during_the_first_write_works(tmp_path):
    cj.create_array(tmp_path, shape=(64, 1 << 13), chunks=(1, 1 << 13), shards=(64, 1 << 13), dtype="i4")
    run_python(
        """
        import os, signal, sys, threading, time, codecjar as cj
        array, children = cj.open_array(sys.argv[1]), []
        (writer := threading.Thread(target=array.__setitem__, args=(slice(0, 40), 1))).start()
        for row in range(40, 52):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                array[row] = 2
                os._exit(0)
            children.append(child)
        writer.join()
        assert [os.waitpid(child, 0)[1] for child in children] == [0] * 12
        assert array[:, 0].tolist() == [1] * 40 + [2] * 12 + [0] * 12
        """,
        tmp_path,
    )


@pytest.mark.slow
@pytest.mark.parametrize("call", ["array[1] = 5", "array.append([5])"])
@pytest.mark.parametrize("moment", ["locked", "just opened"])
def test_an_idle_child_holds_none_of_its_killed_parents_locks(call, moment, tmp_path):
    cj.create_array(tmp_path, data=np.arange(4), chunks=(8,))
    run_python(
        """
        import fcntl, os, pathlib, signal, sys, codecjar as cj
        from helpers.writer_campaign import is_free
        folder, call, moment = sys.argv[1:]
        array = cj.open_array(folder)
        idle_until, alive = os.pipe()
        ready, is_ready = os.pipe()
        def fork_an_idle_child():
            if os.fork() == 0:
                os.close(alive)
                os.write(is_ready, b".")
                os.read(idle_until, 1)
                os._exit(0)
            os.read(ready, 1)
        if os.fork() == 0:
            real_open, real_flock, forks = os.open, fcntl.flock, []
            def open_file(path, flags, *args):
                descriptor = real_open(path, flags, *args)
                if moment == "just opened" and flags & os.O_RDWR and not forks:
                    forks.append(fork_an_idle_child())
                return descriptor
            def flock(descriptor, operation):
                real_flock(descriptor, operation)
                if moment == "locked":
                    fork_an_idle_child()
                os.kill(os.getpid(), signal.SIGKILL)
            os.open, fcntl.flock = open_file, flock
            exec(call)
        assert os.wait()[1] == signal.SIGKILL
        assert all(is_free(path) for path in pathlib.Path(folder).rglob("*") if path.is_file())
        exec(call)
        assert 5 in array[...] and sorted(os.listdir(folder)) == ["c", "zarr.json"]
        """,
        tmp_path,
        call,
        moment,
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it looks at locks in /proc")
def test_a_short_stress_run_of_writers_interrupts_kills_and_forks_passes():
    counts = ast.literal_eval(run_python(HELPERS / "writer_campaign.py", 6))
    assert all(counts[name] for name in ("writes", "appends", "reads", "interrupts", "kills", "forks"))
