"""`ArraySerde`, which writes arrays as messages in a buffer, and the `ArrayPool` that it reads into."""

import mmap
import multiprocessing
import pickle
import struct
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import codecjar as cj

from helpers.worker_tasks import append_double

DTYPES = [
    "i1",
    "i2",
    "i4",
    "i8",
    "u1",
    "u2",
    "u4",
    "u8",
    "f4",
    "f8",
    "f2",
    ">i4",
    "?",
    "c16",
    "M8[s]",
    "U2",
    "u1,f8",
]


@given(
    arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(min_dims=0, min_side=0)),
    st.booleans(),
    st.integers(0, 17),
    st.booleans(),
)
def test_messages_chain_at_any_offset(array, fixed, offset, pooled):
    array = array.T
    serde = cj.ArraySerde(
        array.dtype, array.shape if fixed else None, pool=cj.ArrayPool() if pooled else None
    )
    unpickled = pickle.loads(pickle.dumps(serde))
    buffer = bytearray(offset + 2 * serde.nbytes(array))
    assert unpickled == serde
    middle = serde.append(buffer, offset, array)
    end = serde.append(buffer, middle, array)
    assert (middle - array.nbytes) % array.dtype.alignment == 0
    (first, after_first), (second, after_second) = (
        unpickled.retrieve(buffer, offset),
        unpickled.retrieve(buffer, middle),
    )
    assert (after_first, after_second) == (middle, end)
    buffer[:] = b"\xff" * len(buffer)
    for result in (
        first,
        second,
        unpickled.loads(serde.dumps(array)),
        unpickled.loads(bytearray(serde.dumps(array))),
    ):
        assert (result.dtype, result.shape, result.tobytes()) == (array.dtype, array.shape, array.tobytes())
        assert result.flags.writeable


def test_the_format_is_fixed():
    array = np.array([[1, 2, 3]], "<i4")
    data = bytes.fromhex("01000000 02000000 03000000")
    header = bytes.fromhex("02 0100000000000000 0300000000000000")
    assert cj.ArraySerde("<i4", (1, 3)).dumps(array) == data
    assert cj.ArraySerde("<i4").dumps(array) == header + bytes(3) + data
    buffer = bytearray(b"\xff" * 33)
    assert cj.ArraySerde("<i4").append(buffer, 2, array) == 32
    assert buffer == b"\xff\xff" + header + bytes(1) + data + b"\xff"


def test_shared_memory_between_processes():
    serde, memory = cj.ArraySerde("f8"), SharedMemory(create=True, size=200)
    try:
        end = serde.append(memory.buf, 3, np.arange(4.0))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(append_double, serde, memory.name, 3).result()
        assert serde.retrieve(memory.buf, end)[0].tolist() == [0, 2, 4, 6]
    finally:
        memory.close()
        memory.unlink()


def test_preprocess_and_postprocess_convert_other_objects():
    serde = pickle.loads(pickle.dumps(cj.ArraySerde("u1", preprocess=bytearray, postprocess=bytes)))
    buffer = bytearray(serde.nbytes(b"abc"))
    assert serde.append(buffer, 0, b"abc") == 12
    assert serde.retrieve(buffer, 0) == (b"abc", 12)
    assert serde.loads(serde.dumps(b"abc")) == b"abc"


@pytest.mark.parametrize(
    ("shape", "offset", "array"),
    [
        (3, 0, np.ones(4)),
        (3, 0, np.ones((1, 3))),
        (None, 0, np.ones(3, "f4")),
        (None, 0, np.ones(3, ">f8")),
        (None, 0, np.ones(7)),
        (None, 0, np.ma.ones(1)),
        (3, 41, np.ones(3)),
        (3, -24, np.ones(3)),
    ],
)
def test_a_refused_append_writes_nothing_and_holds_no_view(shape, offset, array):
    with mmap.mmap(-1, 64) as buffer:
        with pytest.raises(cj.ConfigError) as caught:
            cj.ArraySerde("f8", shape).append(buffer, offset, array)
        assert buffer[:] == bytes(64)
    assert caught.value is not None  # its traceback was alive while the buffer closed


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\x01\x05",
        b"\xff" * 4000,
        struct.pack("<BQ7x", 1, 2**60),
        struct.pack("<B2Q7x", 2, 0, 2**64 - 1),
    ],
)
@pytest.mark.parametrize("pool", [None, cj.ArrayPool()])
def test_a_header_that_claims_too_much_is_refused(data, pool):
    serde = cj.ArraySerde("f8", pool=pool)
    for read in serde.loads, lambda data: serde.retrieve(data, 0):
        with pytest.raises(cj.CorruptDataError):
            read(data)


def test_invalid_sizes_buffers_and_settings_are_refused():
    fixed = cj.ArraySerde("f8", 2)
    for mistake in (
        lambda: fixed.dumps(np.ones(3)),
        lambda: fixed.loads(bytes(8)),
        lambda: fixed.loads(bytes(24)),
        lambda: fixed.append(bytes(16), 0, np.ones(2)),
        lambda: fixed.retrieve("text", 0),
        lambda: cj.ArraySerde(object),
        lambda: cj.ArrayPool(min_size=5, max_size=3),
        lambda: cj.ArrayPool(min_size=-1),
    ):
        with pytest.raises(cj.CodecError):
            mistake()


def pooled(**settings):
    """Return a pool, and a function that retrieves an array of one value from it."""
    serde = cj.ArraySerde("i8", 100, pool=(pool := cj.ArrayPool(**settings)))
    return pool, lambda value=0: serde.loads(serde.dumps(np.full(100, value)))


def test_the_pool_reuses_only_unreferenced_arrays():
    pool, take = pooled()
    assert len({take().ctypes.data for _ in range(50)}) == len(pool) == 1
    held = [take(1), take(2)[5:][::2], memoryview(take(3)), take(4).base, take(5).view(np.recarray)]
    for _ in range(50):
        take(9)
    assert [np.frombuffer(bytes(item), "i8")[0] for item in held] == [1, 2, 3, 4, 5]


def test_the_pool_is_safe_between_threads():
    _, take = pooled(max_size=5)

    def work(_):
        for _ in range(2000):
            first, second = take(threading.get_ident()), take(1)
            assert (first[0], second[0]) == (threading.get_ident(), 1)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_the_pool_keeps_up_with_bursts_and_shrinks_after_them():
    pool, take = pooled(min_size=3)
    first = {array.ctypes.data for array in [take() for _ in range(100)]}
    for _ in range(20):
        assert {array.ctypes.data for array in [take() for _ in range(100)]} == first
    for _ in range(20):
        take()
    assert len(pool) == 3


def test_past_max_size_arrays_are_allocated_outside_the_pool():
    pool, take = pooled(max_size=3)
    assert [array[0] for array in [take(value) for value in range(9)]] == list(range(9))
    assert len(pool) == 3


def test_past_warn_size_it_warns_once_and_names_the_holders():
    _, take = pooled(warn_size=10)
    in_list = [{key: take() for key in range(6)}]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        in_list.extend(take()[1:] for _ in range(20))
    (warning,) = caught
    assert "dict (6), list (4)" in str(warning.message)


def test_the_pool_pickles_as_its_settings():
    pool, take = pooled(min_size=1, max_size=7, warn_size=9)
    take()
    unpickled = pickle.loads(pickle.dumps(pool))
    assert (repr(unpickled), len(unpickled)) == ("ArrayPool(min_size=1, max_size=7, warn_size=9)", 0)
