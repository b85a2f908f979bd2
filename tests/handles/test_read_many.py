"""`read_many`, which reads several selections while fetching and decoding each chunk only once."""

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from zarr.storage import MemoryStore

import codecjar as cj

from helpers.stores import Watched

DATA = np.arange(1, 30 * 20 + 1).reshape(30, 20)
CROPS = [np.s_[3:9, 2:8], np.s_[4:10, 3:9], np.s_[3:9, 2:8], np.s_[24:, 14:]]


def along(length):
    """Return a strategy for an integer or a slice along an axis of this length."""
    bound = st.none() | st.integers(-length, length)
    return st.integers(-length, length - 1) | st.builds(slice, bound, bound, st.none() | st.integers(1, 7))


rows = st.lists(st.integers(-30, 29), max_size=5)
selections = st.one_of(
    st.tuples(along(30), along(20)),
    along(30),
    rows,
    st.tuples(rows.filter(len), st.just(slice(2, 11))),
    st.just(([1, 29, 1], [0, -1, 0])),
    st.just(DATA % 7 == 0),
    st.just(...),
)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["i4", "T"])
@pytest.mark.parametrize("shards", [None, (8, 12)])
@given(wanted=st.lists(selections, max_size=6))
def test_equals_reading_one_by_one(dtype, shards, wanted):
    model = DATA.astype(dtype)
    array = cj.create_array({}, data=model, chunks=(4, 3), shards=shards, fill_value=model[0, 0])
    array[8:16] = model[8:16] = model[0, 0]
    for found, selection in zip(cj.read_many(array, iter(wanted)), wanted, strict=True):
        np.testing.assert_array_equal(found, np.asarray(model[selection], dtype), strict=True)


class Counting(cj.BytesBytesCodec, codec_name="tests.counting"):
    """Records every chunk that it decodes in the list `decoded`."""

    def encode_chunk(self, data, spec):
        return data

    def decode_chunk(self, data, spec, *, limit, out=None):
        decoded.append(bytes(data))
        return data


decoded = []


@pytest.mark.parametrize("shards", [None, (30, 10)])
def test_each_chunk_and_index_is_fetched_and_decoded_once(shards):
    store = Watched(MemoryStore())
    array = zarr.create_array(store, data=DATA, chunks=(10, 10), shards=shards, compressors=Counting())
    store.gets.clear()
    decoded.clear()
    cj.read_many(array, [*CROPS, ([0, 29], [0, 19]), np.s_[[1, 0], :3]])
    assert len(decoded) == 2
    assert len(store.gets) == (2 if shards is None else 4)


@pytest.mark.parametrize("make", [np.asarray, np.asfortranarray, list])
def test_results_are_written_into_out(make):
    array = cj.create_array({}, data=DATA, chunks=(4, 3))
    batch = make(np.zeros((4, 6, 6), DATA.dtype))
    found = cj.read_many(array, CROPS, out=batch)
    np.testing.assert_array_equal(batch, [DATA[crop] for crop in CROPS])
    assert all(map(np.shares_memory, found, batch))


def test_out_receives_point_selections_and_single_elements():
    array = cj.create_array({}, data=DATA, chunks=(4, 3))
    out = np.zeros((2, 4), DATA.dtype)
    cj.read_many(array, [([0, 1], [2, 3]), ([5, 6], [0, 0])], out=out[:, ::2])
    cj.read_many(array, [(0, 0), (1, 0)], out=out[:, 1])
    assert out.tolist() == [[3, 1, 24, 0], [101, 21, 121, 0]]


@pytest.mark.parametrize(
    ("wanted", "out", "error"),
    [
        ([0, 30], None, IndexError),
        ([0, "x"], None, IndexError),
        ([0, 1], np.zeros((3, 20), DATA.dtype), cj.ConfigError),
        ([0, 1], np.zeros((2, 21), DATA.dtype), cj.ConfigError),
        ([0, 1], np.zeros((2, 20), "f4"), cj.ConfigError),
        ([0, 1], np.broadcast_to(DATA[0], (2, 20)), cj.ConfigError),
    ],
)
def test_a_bad_call_reads_nothing(wanted, out, error):
    store = Watched(MemoryStore())
    with pytest.raises(error):
        cj.read_many(cj.create_array(store, data=DATA, chunks=(5, 5)), wanted, out=out)
    assert store.gets == []


def test_a_boolean_index_combined_with_a_list_selects_as_in_zarr():
    array = cj.create_array({}, data=DATA, chunks=(4, 3))
    selection = (np.arange(30) % 15 == 0, [0, 1])
    out = np.zeros((2, 2, 2), DATA.dtype)
    cj.read_many(array, [selection, np.s_[:2, :2]], out=out)
    np.testing.assert_array_equal(out, [zarr.open_array(array.store)[selection], DATA[:2, :2]])


def test_an_array_with_no_dimensions():
    assert cj.read_many(cj.create_array({}, data=np.array(4)), [(), ...]) == [4, 4]


def test_the_error_for_a_corrupt_chunk_names_its_key(tmp_path):
    array = cj.create_array(tmp_path, data=DATA, chunks=(10, 10))
    (tmp_path / "c/2/1").write_bytes(b"nonsense")
    with pytest.raises(cj.CorruptDataError, match="c/2/1"):
        cj.read_many(array, CROPS)
