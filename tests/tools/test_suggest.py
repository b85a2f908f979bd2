import itertools
import pickle
from statistics import geometric_mean

import numpy as np
import pytest
import zarr

import codecjar as cj

from stores import Watched
from support import SHARED, field, needs_shared, round_trip

DATA = field((40, 500))


def stored_size(data, **arguments):
    return zarr.create_array({}, data=data, **arguments).nbytes_stored()


@pytest.mark.parametrize(
    "array",
    [
        DATA,
        DATA.astype(">i2"),
        DATA > 280,
        DATA.astype("c8"),
        DATA[0].astype("T"),
        DATA[0].astype("U4"),
        np.arange(99).astype("M8[D]"),
        np.ones(9, "i1,f8"),
        np.array(1.5),
    ],
    ids=lambda array: str(array.dtype),
)
def test_lossless_smallest_first_and_none_beaten(array):
    found = cj.suggest(array)
    assert pickle.loads(pickle.dumps(found)) == found
    assert [entry.ratio for entry in found] == sorted((entry.ratio for entry in found), reverse=True)
    for entry in found:
        assert entry.error == 0
        np.testing.assert_array_equal(round_trip(entry.pipeline, array), array, strict=True)
    for a, b in itertools.permutations(found, 2):
        better = a.ratio >= b.ratio and a.encode_speed > b.encode_speed and a.decode_speed > b.decode_speed
        assert not (better and a.readers in (b.readers, "any zarr library"))


@pytest.mark.parametrize(
    ("dtype", "rare", "max_error"),
    [
        ("f4", 280, 0.01),
        ("f4", 3e7, 0.01),
        ("f8", np.nan, 0.5),
        ("f4", -np.inf, 30),
        ("f4", 280, 1e-7),
        ("i2", 32767, 9),
        ("f2", 65504, 1),
    ],
)
def test_the_bound_holds_on_values_that_no_sample_holds(dtype, rare, max_error, monkeypatch):
    monkeypatch.setattr("codecjar.tools.suggest._MOST_SAMPLES", 2)
    data = DATA.astype(dtype)
    data[33, 77] = rare
    for entry in cj.suggest(zarr.create_array({}, data=data, chunks=(1, 500)), max_error=max_error):
        result = zarr.create_array({}, data=data, **cj.zarr_kwargs(entry.pipeline))[...]
        np.testing.assert_allclose(result.astype("f8"), data.astype("f8"), rtol=0, atol=max_error)
        assert entry.error <= max_error


def test_a_bound_buys_space():
    assert cj.suggest(DATA, max_error=0.1)[0].ratio > 2 * cj.suggest(DATA)[0].ratio


def test_a_vast_array_is_only_sampled():
    array = zarr.create_array(
        store := Watched(zarr.storage.MemoryStore()), shape=(10**7, 10**7), chunks=(50, 50), dtype="f4"
    )
    assert cj.suggest(array)
    assert 10 < len({key for key, _ in store.gets}) < 100


@pytest.mark.parametrize(
    ("array", "max_error"),
    [(np.empty(0), None), (np.array([{}]), None), (DATA, -1), (DATA, np.nan), (__file__, None)],
)
def test_bad_input_is_refused(array, max_error):
    with pytest.raises(cj.ConfigError):
        cj.suggest(array, max_error=max_error)


@needs_shared
def test_beats_zarrs_default_on_real_data():
    gains = []
    for path in (SHARED / "data").glob("*.npy"):
        data = np.load(path)
        gains.append(stored_size(data) / stored_size(data, **cj.zarr_kwargs(cj.suggest(path)[0].pipeline)))
    assert len(gains) == 3
    assert min(gains) > 1
    assert geometric_mean(gains) >= 1.25
