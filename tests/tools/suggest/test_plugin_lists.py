"""The lists that need a plug-in to read: floats or signed integers as JPEG XL, and exact repacking."""

import pickle

import numpy as np
import pytest
import xarray as xr
import zarr

import codecjar as cj

from helpers.peers import HAS_CAST_VALUE, needs_cast_value, read_with_imagecodecs, read_with_zarr
from helpers.stores import Watched
from helpers.support import field, round_trip

ROWS, COLUMNS = np.mgrid[:90, :120]
WAVES = np.sin(ROWS / 9 + np.cos(COLUMNS / 13)) * np.cos(COLUMNS / 17)
LAND = np.sin(ROWS / 5) + np.cos(COLUMNS / 7 + ROWS / 11) > 0.7
CODES = np.rint(32000 * WAVES + np.random.default_rng(0).normal(0, 9, WAVES.shape)).astype("i2")
SCALE, OFFSET = 0.0012345678912345677, 271.3456789123457


def uses(entry, codec_class):
    return any(isinstance(codec, codec_class) for codec in entry.pipeline)


@pytest.fixture
def suggest_with(monkeypatch):
    """Return a function that gives the smallest suggestion with a codec, even if others are better."""
    monkeypatch.setattr("codecjar.tools.suggest.search._drop_dominated", list)

    def suggest(codec_class, data, **options):
        return next((entry for entry in cj.suggest(data, **options) if uses(entry, codec_class)), None)

    return suggest


def write(entry, data, **options):
    """Store the data in chunks that overhang its edges, and return the store."""
    chunks = tuple(length * 2 // 3 + 1 for length in data.shape)
    cj.create_array(store := {}, data=data, chunks=chunks, codecs=entry, **options)
    return store


def assert_same_bits(result, data):
    assert result.astype(data.dtype).tobytes() == data.tobytes()


def unpack(dtype, scale=SCALE, offset=OFFSET, codes=CODES):
    return codes.astype(dtype) * np.array(scale, dtype) + np.array(offset, dtype)


# Quantised floats


def test_jpegxl_comes_first_for_a_field_with_nan():
    assert uses(cj.suggest(np.where(LAND, np.nan, 280 + 9 * WAVES), max_error=0.05)[0], cj.JpegXL)


@pytest.mark.slow
@pytest.mark.parametrize("missing", [np.nan, np.inf, -999, 1e20, 9.969209968386869e36])
@pytest.mark.parametrize(
    ("dtype", "centre", "max_error"),
    [("f4", 0, 0.1), ("f4", 280, 0.01), (">f4", -280, 0.1), ("f8", 1e6, 0.001), ("f4", 9.3, 0.1)],
)
def test_quantising_keeps_missing_values_and_zero(suggest_with, dtype, centre, max_error, missing):
    data = np.where(LAND, missing, centre + 9 * WAVES).astype(dtype)
    attributes = {"missing_value": missing} if np.isfinite(missing) else {}
    entry = suggest_with(
        cj.JpegXL, zarr.create_array({}, data=data, attributes=attributes), max_error=max_error
    )
    for fill_value in np.nan, 0:
        data[0, :5] = fill_value
        store = write(entry, data, fill_value=fill_value, attributes=attributes)
        result = cj.open_array(store)[...]
        np.testing.assert_allclose(result, data.astype("f8"), rtol=0, atol=max_error)
        np.testing.assert_array_equal(result[LAND], data[LAND])
        np.testing.assert_array_equal(result[0, :5], fill_value)
        if HAS_CAST_VALUE:
            np.testing.assert_array_equal(read_with_imagecodecs(store), result)


@pytest.mark.parametrize(("max_error", "stored"), [(0.1, "uint8"), (0.001, "uint16"), (1e-5, None)])
def test_quantising_takes_the_narrowest_dtype(suggest_with, max_error, stored):
    entry = suggest_with(cj.JpegXL, 9 * WAVES, max_error=max_error)
    assert (entry and entry.pipeline.codecs[-2].data_type) == stored


def test_quantising_keeps_its_bound_for_every_float16():
    every = np.arange(1 << 16, dtype="u2").view("f2")
    data = every[np.isfinite(every)]
    data = data[np.abs(data) <= 6]
    for max_error in np.geomspace(0.1, 10, 50):
        goal = cj.Goal(cj.ArraySpec((9, 9), "f2"), max_error=max_error, low=-6, high=6)
        for *filters, _ in cj.JpegXL.propose(goal):
            assert np.abs(round_trip(filters, data).astype("f8") - data).max() <= max_error


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [
        np.full((9, 9), 3.5),
        np.zeros((9, 9), "f4"),
        np.full((9, 9), np.nan),
        WAVES.reshape(-1),
        WAVES.reshape(3, 4, 30, 30),
        WAVES.astype("f2"),
        np.where(LAND, 1e20, WAVES),
        np.where(LAND, -999, unpack("f4")),
        np.where(LAND, -1.7e308, 1.7e308),
        np.array(1.5),
        unpack("f8", 0.01, 273.15),  # No division repeats a multiplication by 0.01.
    ],
    ids=["constant", "zero", "nan", "1d", "4d", "f2", "1e20", "-999", "huge", "0d", "hundredths"],
)
@pytest.mark.parametrize("max_error", [None, 0.01])
def test_every_suggestion_converts_unusual_floats(data, max_error):
    for entry in cj.suggest(data, max_error=max_error):
        report = cj.convert(zarr.create_array({}, data=data), store := {}, codecs=entry)
        assert report.ok
        np.testing.assert_allclose(cj.open_array(store)[...], data.astype("f8"), rtol=0, atol=max_error or 0)


# Signed integers


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("shape", [(90, 120), (3, 4, 30, 30)])
@pytest.mark.parametrize("dtype", ["i1", "i2", ">i2"])
def test_signed_images_are_shifted_exactly(suggest_with, dtype, shape, zarr_format):
    data = (100 * WAVES).astype(dtype).reshape(shape)
    entry = suggest_with(cj.JpegXL, data, zarr_format=zarr_format)
    if entry is None:  # Plain zarr would misread big-endian values in format 2.
        assert (dtype, zarr_format) == (">i2", 2)
        return
    data.flat[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max  # The search has not seen these.
    store = write(entry, data, zarr_format=zarr_format, fill_value=-7)
    assert_same_bits(cj.open_array(store)[...], data)
    assert_same_bits(read_with_imagecodecs(store, zarr_format), data)


@pytest.mark.parametrize("data", [CODES.astype("i4"), CODES.reshape(-1)], ids=["int32", "1d"])
def test_jpegxl_is_not_offered_for_what_is_no_image(suggest_with, data):
    assert suggest_with(cj.JpegXL, data) is None


# Floats that were unpacked from integers

UNPACKED = {
    "float64": unpack("f8"),
    "float32": unpack("f4"),
    "narrowed": unpack("f8").astype("f4"),
    "big-endian": unpack("f8").astype(">f8"),
    "no offset": unpack("f4", 0.01, 0),
    "small offset": unpack("f8", 1.7250274674967954, 12.3456789),
    "negative scale": unpack("f8", -1.7250274674967954, 66825.5),
    "unsigned": unpack("f4", codes=CODES.astype("i4") + 32500),
    "sparse codes": unpack("f8", codes=np.rint(CODES // 23 * 23.4)),
    "decimals": np.round(20 + 9 * WAVES, 2),
    "1d": unpack("f4").reshape(-1),
    "4d": unpack("f8").reshape(2, 3, 15, 120),
    **{f"with {value}": np.where(LAND, value, unpack("f4")) for value in (np.nan, -np.inf, -999, 1e20, 0)},
}


@pytest.mark.slow
@pytest.mark.parametrize("data", UNPACKED.values(), ids=UNPACKED)
def test_unpacked_floats_are_repacked_exactly(suggest_with, data):
    entry = suggest_with(cj.ScaleOffset, data)
    assert entry.error == 0
    report = cj.convert(zarr.create_array({}, data=data), store := {}, codecs=entry)
    assert report.ok
    assert_same_bits(cj.open_array(store)[...], data)
    for fill_value in np.nan, 0:
        data = data.copy()
        data.flat[:5] = fill_value
        store = write(entry, data, fill_value=fill_value)
        assert_same_bits(cj.open_array(store)[...], data)
        if HAS_CAST_VALUE:
            assert_same_bits(read_with_imagecodecs(store), data)


@needs_cast_value
def test_what_xarray_unpacks_is_repacked_for_plain_zarr():
    attributes = {"scale_factor": SCALE, "add_offset": OFFSET, "_FillValue": -32767}
    packed = xr.Dataset({"t": (("y", "x"), np.where(LAND, -32767, CODES), attributes)})
    variable = xr.decode_cf(packed).t
    entry = next(
        entry
        for entry in cj.suggest(variable)
        if uses(entry, cj.ScaleOffset) and "imagecodecs" not in entry.readers
    )
    assert_same_bits(read_with_zarr(write(entry, variable.values, shards=(122, 162))), variable.values)


@pytest.mark.parametrize(
    "rare", [np.nextafter(OFFSET, 0), OFFSET + SCALE / 3, 1e300, 5e-324, -0.0, -np.nan, np.inf]
)
def test_a_value_outside_the_samples_is_never_changed(rare, monkeypatch):
    monkeypatch.setattr("codecjar.tools.suggest.sampling._MAX_SAMPLES", 2)
    data = unpack("f8")
    data[33, 77] = rare
    source = zarr.create_array({}, data=data, chunks=(10, 120))
    for entry in cj.suggest(source):
        report = cj.convert(source, store := {}, codecs=entry)
        assert report.ok
        assert_same_bits(cj.open_array(store)[...], data)


@pytest.mark.parametrize("name", ["float64", "float32", "narrowed", "decimals"])
@pytest.mark.parametrize("library", [cj, zarr])
def test_repacking_refuses_later_values_that_are_off_the_grid(suggest_with, name, library):
    data = UNPACKED[name]
    entry = pickle.loads(pickle.dumps(suggest_with(cj.ScaleOffset, data)))
    array = library.create_array({}, data=data, **cj.zarr_kwargs(entry.pipeline))
    with pytest.raises(cj.DataLossError, match="tolerance"):
        array[...] = data + np.array(SCALE / 3, data.dtype)
    assert_same_bits(array[...], data)
    assert "tolerance" not in str(array.metadata.to_dict())


def test_without_a_bound_convert_stores_no_codec_that_would_round_later_values():
    cj.convert(UNPACKED["float64"], store := {}, readers="plugins")
    array = cj.open_array(store, mode="r+")
    array[...] = WAVES
    assert_same_bits(array[...], WAVES)


def test_repacking_keeps_the_fill_value_of_a_sparse_array(suggest_with):
    source = zarr.create_array({}, shape=(900, 120), chunks=(90, 120), dtype="f4", fill_value=-999.9)
    source[:80] = unpack("f4")[:80]
    entry = suggest_with(cj.ScaleOffset, source)
    assert_same_bits(round_trip(entry.pipeline, source[...], source.fill_value), source[...])


def test_floats_that_do_not_look_packed_are_only_sampled():
    store = Watched(zarr.storage.MemoryStore())
    array = zarr.create_array(store, data=field((300, 100)), chunks=(1, 100))
    assert not any(uses(entry, cj.ScaleOffset) for entry in cj.suggest(array))
    assert len({key for key, _ in store.gets}) < 100


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_choices_for_a_dataset_keep_unpacked_floats_and_coordinates_exact(zarr_format):
    dataset = xr.Dataset({"t": ("x", unpack("f8").reshape(-1))}, {"x": np.arange(CODES.size) * SCALE})
    dataset.to_zarr(source := {}, zarr_format=zarr_format, consolidated=False)
    report = cj.convert(source, store := {}, codecs=cj.suggest_all(source, readers="plugins"))
    assert report.ok
    for name in "t", "x":
        assert_same_bits(cj.open_group(store)[name][...], dataset[name].values)
