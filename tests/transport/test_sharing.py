"""`cj.share`: read-only arrays in shared memory that pickle as a reference."""

import copy
import multiprocessing
import os
import pickle
import stat
from concurrent.futures import ProcessPoolExecutor

import distributed
import joblib
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import codecjar as cj

from helpers.pool_tasks import describe, echo, eventually, segments_of, wait_for
from helpers.support import field, needs_posix, run_python

DATA = field((300, 200))

pytestmark = [needs_posix, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]


def pickled_by_reference(array, protocol=5):
    """Pickle and unpickle an array, and check that the pickle is too small to hold the data."""
    message = pickle.dumps(array, protocol)
    assert len(message) < 1500
    return pickle.loads(message)


@pytest.mark.slow
@pytest.mark.parametrize(
    "array",
    [
        DATA,
        DATA.T,
        DATA[::-2, ::3],
        DATA.astype(">f8"),
        DATA.astype(ml_dtypes.bfloat16),
        np.arange(9999).astype("M8[s]"),
        np.ones(999, np.dtype([("a", "u1"), ("b", "f8", 2)], align=True)),
        np.array(2.5),
        np.empty((0, 5)),
        [[1, 2], [3, 4]],
    ],
    ids=lambda array: f"{np.asarray(array).dtype} {np.shape(array)}",
)
def test_it_is_a_read_only_copy_that_pickles_as_a_reference(array, leftovers):
    shared, array = cj.share(array), np.asarray(array)
    for found in shared, *(pickled_by_reference(shared, protocol) for protocol in range(6) if array.size):
        assert (found.dtype, found.shape, found.flags.fnc) == (array.dtype, array.shape, array.flags.fnc)
        assert np.array_equal(found, array)
        assert not np.shares_memory(found, array)
        with pytest.raises(ValueError, match="read-only"):
            found[...] = array
    if array.size:
        assert cj.share(shared) is shared
        with pytest.raises(ValueError, match="WRITEABLE"):
            shared.flags.writeable = True


@given(data=st.data())
def test_any_view_pickles_as_a_reference(data):
    plain = np.arange(6000).reshape(10, 20, 30)
    index = data.draw(arrays.basic_indices(plain.shape, allow_newaxis=True))
    np.testing.assert_array_equal(pickled_by_reference(cj.share(plain)[index].T), plain[index].T, strict=True)


# Expressions that return a view of `a`, and (RESULTS) expressions that return a new array.
VIEWS = """a.T; a.reshape(-1); a.ravel(); a.view("u1"); a.diagonal(); a.real; np.flip(a); np.split(a, 3)[1]
    np.broadcast_to(a, (2, 300, 200)); np.lib.stride_tricks.sliding_window_view(a, 3, 0); np.moveaxis(a, 0, 1)
    next(iter(a[None])); a.astype("f4", copy=False); np.asanyarray(a)"""
RESULTS = """a + 1; -a; a > 280; a @ a.T; np.sin(a); divmod(a, 2)[1]; a.sum(0); a.mean(0); a.std(0); a.max(1)
    a.copy(); a.astype("f8"); a[[1, 2]]; a[a > 280]; a.T.reshape(-1); a.T.ravel(); a.flatten(); a.round(1)
    a.argsort(); a.argmax(0); a.cumsum(0); a.take([1], 0); a.repeat(2); a.dot(a.T)
    a.nonzero()[0]; a.byteswap(); a.all(0); a[None].trace(); np.sort(a); np.concatenate([a, a])
    np.where(a > 280, a, 0); np.unique(a); np.median(a, 0); np.diff(a); np.copy(a, subok=True)
    np.linalg.qr(a).Q; np.fft.rfft(a); np.nan_to_num(a); np.tile(a, 2); np.einsum("ij->i", a)
    np.zeros_like(a); np.add.reduce(a); a.clip(0, 280); np.roll(a, 1)
    np.add.outer(a[0], a[1]); np.array(a); np.gradient(a)[0]; copy.copy(a); copy.deepcopy(a)"""


def evaluate_on_shared(expressions):
    """Yield each expression and its result for a shared `a`, checked against a plain array's."""
    shared = cj.share(DATA)
    for text in expressions.replace("\n", ";").split(";"):
        found, expected = (eval(text.strip(), {"a": a, "np": np, "copy": copy}) for a in (shared, DATA))
        np.testing.assert_array_equal(found, expected, text, strict=True)
        yield text, found


def test_numpys_views_stay_references():
    for text, view in evaluate_on_shared(VIEWS):
        assert np.array_equal(pickled_by_reference(view), view), text


def test_what_is_computed_is_an_ordinary_array():
    assert not [
        text
        for text, found in evaluate_on_shared(RESULTS)
        if type(found) is not np.ndarray or not found.flags.writeable
    ]
    shared = cj.share(DATA)
    out = np.zeros_like(DATA)
    assert [type(each) for each in (shared.sum(), shared[1, 2], shared[1, 2, ...] + 1)] == [np.float32] * 3
    assert np.add(shared, 1, out=out) is out
    masked = shared + np.ma.masked_greater(DATA, 280)
    assert pickle.loads(pickle.dumps(masked)).count() == (DATA <= 280).sum() < DATA.size


def test_any_pool_on_this_machine_can_use_it(leftovers):
    shared = cj.share(DATA)
    context = multiprocessing.get_context("forkserver")
    views = [shared, shared[5:, ::-3]]
    expected = [("SharedArray", False, describe(view)[2]) for view in views]
    with context.Pool(1) as pool:
        assert pool.map(describe, views) == expected
    for cls in ProcessPoolExecutor, cj.ProcessPoolExecutor:
        with cls(1, context) as pool:
            assert list(pool.map(describe, views)) == expected
            assert np.shares_memory(pool.submit(echo, views[1]).result(), shared)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_dask_and_joblib_can_use_it():
    shared = cj.share(field((2000, 200)))
    expected = describe(shared)
    with distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        assert client.submit(describe, shared).result() == expected
    assert joblib.Parallel(2)([joblib.delayed(describe)(shared)]) == [expected]
    joblib.externals.loky.get_reusable_executor().shutdown()


def test_a_reference_expires_when_the_owner_drops_its_last_view(leftovers):
    view = np.asarray(shared := cj.share(DATA))[5]
    message = pickle.dumps(shared)
    del shared
    assert np.array_equal(pickle.loads(message), DATA)
    del view
    assert not leftovers()
    other = cj.share(DATA + 1)  # which may well get the same descriptor
    with pytest.raises(cj.ConfigError, match="has expired"):
        pickle.loads(message)
    del other
    ended = f"""
        import os, pickle, codecjar as cj
        if not {hasattr(os, "memfd_create")}:
            vars(os).pop("memfd_create", None)
        kept = cj.share([1, 2])
        print(pickle.dumps(kept).hex(), kept._memory.address.path)
    """
    reference, path = run_python(ended).strip().split(maxsplit=1)
    if not hasattr(os, "memfd_create"):  # A shell removes the file, a moment after its owner has ended.
        assert eventually(lambda: not os.path.exists(path))
    with pytest.raises(cj.ConfigError, match="has expired"):
        pickle.loads(bytes.fromhex(reference))


def test_an_expired_reference_is_an_error_of_the_task_and_hangs_no_pool(leftovers, tmp_path):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(wait_for, (tmp_path / "go", None))
        expired_task = pool.apply_async(np.sum, (cj.share(DATA),))
        pool.apply_async(os.getpid)  # the pool holds on to the last task that it has sent
        assert eventually(lambda: not leftovers())
        (tmp_path / "go").touch()
        with pytest.raises(cj.ConfigError, match="has expired"):
            expired_task.get(60)
    sender, receiver = multiprocessing.Pipe()
    sender.send(cj.share(DATA))
    result = receiver.recv()
    for use in (
        np.asarray,
        np.sum,
        len,
        abs,
        float,
        pickle.dumps,
        lambda a: a[0],
        lambda a: 1 + a,
        lambda a: a.shape,
    ):
        with pytest.raises(cj.ConfigError, match="has expired"):
            use(result)


def test_unpickling_on_another_machine_gives_a_clear_error(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("codecjar.transport.segments._machine_id", lambda: "elsewhere 1")
        message = pickle.dumps(cj.share(DATA))
    with pytest.raises(cj.ConfigError, match=r"another machine.*elsewhere"):
        pickle.loads(message)


def test_only_the_same_user_can_open_it(leftovers):
    shared = cj.share(DATA)
    assert stat.S_IMODE(os.stat(shared._memory.address.path).st_mode) == 0o600


def test_a_forked_child_neither_frees_it_nor_keeps_it(leftovers):
    held = [cj.share(DATA)]
    if not (child := os.fork()):
        total, before = held[0].sum(), segments_of()
        held.clear()
        os._exit(int(total != DATA.sum() or len(before - segments_of()) != 1))
    assert os.waitpid(child, 0)[1] == 0
    assert (
        run_python(f"import pickle; print(pickle.loads({pickle.dumps(held[0])!r}).shape)") == "(300, 200)\n"
    )


def test_sharing_survives_running_out_of_descriptors_and_of_space():
    run_python("""
        import os, pickle, resource, numpy as np, pytest, codecjar as cj
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        held = [cj.share(np.full(999, n)) for n in range(200)]
        assert all(len(pickle.dumps(each)) < 999 and each[-1] == n for n, each in enumerate(held))
        resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))
        with pytest.warns(RuntimeWarning, match="no room"):
            last = cj.share(np.arange(9999))
        assert pickle.loads(pickle.dumps(last))[-1] == 9998 and not last.flags.writeable
    """)


def test_pack_and_dumps_take_its_values():
    shared = cj.share(DATA)
    masked = np.ma.array(shared, mask=DATA > 280)
    messages = pickle.dumps(cj.pack(shared)), cj.dumps([shared, shared[0], masked])
    del shared, masked
    for found in pickle.loads(messages[0]).unpack(), *pickle.loads(messages[1]):
        np.testing.assert_array_equal(np.asarray(found), DATA if found.ndim == 2 else DATA[0])
        assert found.flags.writeable


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([None]), "fixed size"),
        (np.array(["a"], "T"), "fixed size"),
        (np.ma.masked_greater(DATA, 280), "its mask"),
        (pd.DataFrame({"id": [2**53 + 1], "x": [0.5]}), "would become"),
    ],
    ids=["objects", "strings", "masked", "table"],
)
def test_what_would_be_lost_is_refused(array, message):
    with pytest.raises(cj.CodecError, match=message):
        cj.share(array)
