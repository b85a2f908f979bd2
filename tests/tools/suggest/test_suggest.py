"""`suggest`: the ranking of pipelines, their error bounds, missing values and who can read them."""

import itertools
import pickle
from statistics import geometric_mean

import imagecodecs
import numpy as np
import pytest
import xarray as xr
import zarr

import codecjar as cj

from helpers.peers import read_with_zarr
from helpers.stores import Watched
from helpers.support import SHARED, field, needs_shared, round_trip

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
def test_default_suggestions_are_lossless_sorted_by_ratio_and_pareto_optimal(array):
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
def test_the_bound_holds_for_outliers_outside_the_samples(dtype, rare, max_error, monkeypatch):
    monkeypatch.setattr("codecjar.tools.suggest.sampling._MAX_SAMPLES", 2)
    data = DATA.astype(dtype)
    data[33, 77] = rare
    for entry in cj.suggest(zarr.create_array({}, data=data, chunks=(1, 500)), max_error=max_error):
        result = zarr.create_array({}, data=data, **cj.zarr_kwargs(entry.pipeline))[...]
        np.testing.assert_allclose(result.astype("f8"), data.astype("f8"), rtol=0, atol=max_error)
        assert entry.error <= max_error


def test_an_error_bound_improves_the_ratio():
    assert cj.suggest(DATA, max_error=0.1)[0].ratio > 2 * cj.suggest(DATA)[0].ratio


def test_a_huge_array_is_only_sampled():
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


@pytest.mark.slow
@needs_shared
def test_beats_zarrs_default_on_real_data():
    gains = []
    for path in (SHARED / "data").glob("*.npy"):
        data = np.load(path)
        gains.append(stored_size(data) / stored_size(data, **cj.zarr_kwargs(cj.suggest(path)[0].pipeline)))
    assert len(gains) == 3
    assert min(gains) > 1
    assert geometric_mean(gains) >= 1.25


SMOOTH = (
    280 + 9 * np.sin(np.add.outer(np.add.outer(np.arange(11) / 5, np.arange(41) / 7), np.arange(53) / 9))
).astype("f4")
LAND = np.broadcast_to(np.add.outer(np.arange(41), np.arange(53)) % 60 > 45, SMOOTH.shape)


def codec_types(entry):
    return [type(codec) for codec in entry.pipeline]


def test_the_first_entry_matches_the_best_libraries():
    sperr_bytes = len(imagecodecs.sperr_encode(SMOOTH, 0.01, "pwe"))
    assert cj.suggest(SMOOTH, max_error=0.01)[0].ratio >= 0.99 * SMOOTH.nbytes / sperr_bytes
    image = np.moveaxis((SMOOTH[:3] - 270) * 12 + field((41, 53)) % 1 * 3, 0, -1).astype("u1")
    assert cj.suggest(image)[0].ratio >= image.nbytes / len(imagecodecs.jpegxl_encode(image.copy(), effort=3))


def test_it_finds_the_axis_along_which_values_change_least():
    rng = np.random.default_rng(0)
    data = rng.integers(0, 9999, (9, 1, 300)) + np.cumsum(rng.integers(0, 3, (9, 50, 300)), axis=1)
    assert [codec for codec in cj.suggest(data)[0].pipeline if isinstance(codec, cj.AxisDelta)] == [
        cj.AxisDelta(-2)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("missing_value", [np.nan, -np.inf, -9999.9, 1e20, 9.969209968386869e36, 0])
def test_missing_values_survive_packing_into_integers(missing_value, monkeypatch):
    monkeypatch.setattr(
        "codecjar.tools.suggest.search._drop_dominated", list
    )  # Round is better on this data.
    data = np.where(LAND, np.float32(missing_value), SMOOTH)
    attributes = {"_FillValue": missing_value} if np.isfinite(missing_value) else {}
    found = cj.suggest(zarr.create_array({}, data=data, attributes=attributes), max_error=0.01)
    assert any(cj.CastValue in codec_types(entry) for entry in found)
    for entry in found:
        options = {"chunks": (8, 30, 30), "fill_value": np.nan, "attributes": attributes}
        result = cj.create_array({}, data=data, **options, **cj.zarr_kwargs(entry.pipeline))[...]
        np.testing.assert_array_equal(result[LAND], data[LAND])
        assert np.abs(result[~LAND].astype("f8") - data[~LAND]).max() <= 0.01


@pytest.mark.parametrize("data", [SMOOTH, np.where(LAND, np.nan, SMOOTH)], ids=["whole", "gaps"])
def test_every_entry_works_through_xarray_and_in_format_2(data):
    dataset = xr.Dataset({"t": (("z", "y", "x"), data)})
    for entry in cj.suggest(data, max_error=0.01):
        encoding = {"t": cj.zarr_kwargs(entry.pipeline, chunks=(11, 30, 30))}
        dataset.to_zarr(store := {}, encoding=encoding, consolidated=False)
        in_format_2 = cj.create_array({}, data=data, zarr_format=2, **cj.zarr_kwargs(entry.pipeline))
        for array in cj.open_group(store)["t"], in_format_2:
            np.testing.assert_allclose(array[...], data.astype("f8"), rtol=0, atol=0.01)


def test_a_relative_error_is_a_fraction_of_the_range_without_missing_values():
    array = zarr.create_array({}, data=np.where(LAND, 1e20, SMOOTH), attributes={"missing_value": 1e20})
    bound = 0.001 * float(np.ptp(SMOOTH[~LAND]))
    for options, expected in ({}, bound), ({"max_error": 1e-3}, 1e-3):
        suggestions = cj.suggest(array, relative_error=0.001, **options)
        (rounded, *_) = (entry for entry in suggestions if isinstance(entry.pipeline.codecs[0], cj.Round))
        assert rounded.pipeline.codecs[0].max_error == pytest.approx(expected, rel=1e-6)
        assert expected / 2 < suggestions[0].error <= expected
    assert cj.suggest(np.ones((9, 9)), relative_error=0.1)[0].error == 0


@pytest.mark.parametrize(
    ("readers", "allowed"),
    [("any", {"any zarr library"}), ("zarr-python", {"any zarr library", "zarr-python"})],
)
def test_readers_limit_the_choice(readers, allowed):
    found = cj.suggest(SMOOTH, max_error=0.01, readers=readers)
    assert {entry.readers for entry in found} == allowed
    for entry in found:
        cj.create_array(store := {}, data=SMOOTH, fill_value=np.nan, **cj.zarr_kwargs(entry.pipeline))
        np.testing.assert_allclose(read_with_zarr(store), SMOOTH, rtol=0, atol=0.01)
    with pytest.raises(cj.ConfigError, match="zarr-python"):
        cj.suggest(SMOOTH, readers="everyone")


def test_a_format_2_array_gets_only_codecs_that_format_2_can_store():
    array = zarr.create_array({}, data=(SMOOTH * 99).astype("i2"), zarr_format=2)
    for entry in cj.suggest(array, max_error=5):
        assert cj.convert(array, {}, codecs=entry.pipeline).ok


@pytest.mark.parametrize("kind", ["masked", "attribute", "encoding"])
def test_missing_values_of_masked_arrays_and_xarray_are_outside_the_range(kind):
    raw = np.where(LAND, np.float32(1e20), SMOOTH)
    given = {
        "masked": np.ma.masked_values(raw, 1e20),
        "attribute": xr.DataArray(raw, attrs={"_FillValue": 1e20}),
        "encoding": xr.decode_cf(xr.DataArray(raw, attrs={"_FillValue": 1e20}).to_dataset(name="t")).t,
    }[kind]
    best = cj.suggest(given, relative_error=0.001)[0]
    # SMOOTH has a range of 18, so the bound is 0.018.
    assert 0 < best.error <= 0.018
    np.testing.assert_allclose(round_trip(best.pipeline, raw), raw, rtol=0, atol=0.018)
