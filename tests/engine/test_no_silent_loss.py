"""No write loses data silently.

Missing values stay missing, elements outside a write keep their values, and lossless codecs keep every bit.
"""

import base64
import pickle
import struct

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from zarr.codecs import BytesCodec, ShardingCodec, TransposeCodec
from zarr.storage import LocalStore, WrapperStore

import codecjar as cj

from helpers.support import HELPERS, SHARED, field, needs_shared, run_python, zarr_arguments
from helpers.user_codecs import Creep, Negated, Snap, Steps

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

# Lossy chains that can always keep a missing value, and (below) those that may have to raise instead.
NEVER_RAISE = [
    [cj.BitRound(4)],
    [cj.Quantize(-1)],
    [cj.ZFPY(tolerance=8)],
    [cj.ZFPY(2, rate=6)],
    [Snap()],
    [TransposeCodec(order=(0,)), cj.AsType("f8"), cj.Quantize(0, "f8"), cj.BitRound(6)],
]
MAY_RAISE = [
    [cj.FixedScaleOffset(0, 0.5, astype="i4")],
    [cj.FixedScaleOffset(0, 1, astype="i4"), cj.ZFPY(tolerance=4)],
    [cj.AsType("f2")],
    [Negated(), cj.BitRound(4)],
    [Steps()],
    [Creep()],
    [cj.BitRound(4), ShardingCodec(chunk_shape=(2,), codecs=[cj.Quantize(0), BytesCodec()])],
]


def in_base64(number):
    """Encode a float as xarray stores `_FillValue` in format 3."""
    return base64.b64encode(struct.pack("<d", number)).decode()


def values_around(*sentinels):
    """Return each sentinel with three values close to it, and then some ordinary values."""
    return np.array(
        [sentinel + step for sentinel in sentinels for step in (0, 0.25, -0.5, 3)] + [1, 2, 30, 40], "f4"
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Combining a")
@pytest.mark.parametrize("codecs", NEVER_RAISE + MAY_RAISE, ids=lambda codecs: str(codecs)[:60])
@given(
    sentinels=st.lists(st.sampled_from([0, -999, -1024, 2.5, 1e20]), min_size=1, max_size=2),
    shards=st.booleans(),
)
def test_a_missing_value_round_trips_and_no_other_value_becomes_it(codecs, sentinels, shards):
    data = values_around(*sentinels)
    layout = {
        "chunks": (4,),
        "shards": (8,) if shards and not isinstance(codecs[-1], ShardingCodec) else None,
    }
    arguments = {"filters": codecs[:-1], "serializer": codecs[-1]}
    if isinstance(codecs[-1], cj.ArrayArrayCodec):
        arguments = {"filters": codecs}
    attributes = {"missing_value": sentinels}
    array = cj.create_array({}, shape=data.shape, dtype="f4", attributes=attributes, **layout, **arguments)
    try:
        array[...] = data
    except cj.DataLossError:
        assert codecs in MAY_RAISE
        return
    for sentinel in np.float32(sentinels):
        np.testing.assert_array_equal(array[...] == sentinel, data == sentinel)


@pytest.mark.parametrize(
    "attributes",
    [
        {"_FillValue": -999},
        {"_FillValue": in_base64(-999)},
        {"missing_value": [7, -999.0]},
        {"missing_value": "-999", "_FillValue": "NaN"},
        {"missing_value": [[-999], None, "n/a", {}, 1e300], "_FillValue": ""},
    ],
    ids=str,
)
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "wrap", [LocalStore, lambda path: WrapperStore(LocalStore(path))], ids=["local", "other"]
)
@pytest.mark.parametrize("setter", ["itself", "after resizing", "another handle"])
def test_a_missing_value_that_is_set_after_creation_is_respected(
    engine, attributes, zarr_format, wrap, setter, tmp_path
):
    arguments = cj.zarr_kwargs(cj.BitRound(4), np.float32, zarr_format=zarr_format)
    array = engine.create_array(
        wrap(tmp_path), name="a/b", shape=4, dtype="f4", zarr_format=zarr_format, **arguments
    )
    array[...] = 1
    unpickled = pickle.loads(pickle.dumps(array))
    if setter == "after resizing":
        array.resize(5)
    target = zarr.open_array(tmp_path / "a/b") if setter == "another handle" else array
    target.attrs.update(attributes)
    array[0] = array.vindex[[1]] = unpickled[2] = -999
    array[3] = 999
    # BitRound(4) rounds 999 to 992, and would round -999 too if it were not the missing value.
    assert array[:4].tolist() == [-999, -999, -999, 992]


def test_integer_and_complex_missing_values_are_protected():
    counts = np.array([-32767, -32766, 5, 900], "i4")
    array = cj.create_array(
        {}, data=counts, serializer=cj.ZFPY(tolerance=64), attributes={"_FillValue": -32767}
    )
    assert (array[...] == -32767).tolist() == [True, False, False, False]
    attributes = {"_FillValue": [in_base64(0.1), in_base64(-0.1)]}
    with pytest.raises(cj.DataLossError, match="value for missing data"):
        cj.create_array({}, data=np.array([1, 0.1 - 0.1j]), filters=[cj.AsType("c8")], attributes=attributes)


def test_a_third_party_lossy_codec_is_checked_for_missing_values():
    imagecodecs = pytest.importorskip("imagecodecs.numcodecs")
    image = np.random.default_rng(0).integers(0, 256, (16, 16), "u1")
    options = {"data": image, "zarr_format": 2, "compressors": imagecodecs.Jpeg(level=50)}
    cj.create_array({}, **options)
    with pytest.raises(cj.DataLossError, match="value for missing data"):
        cj.create_array({}, attributes={"missing_value": int(image[0, 0])}, **options)


@pytest.mark.slow
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("sentinel", [1e20, 280, 0])
@pytest.mark.parametrize("codec", [cj.BitRound(5), cj.Quantize(0), cj.ZFPY(tolerance=1)], ids=repr)
def test_xarrays_mask_survives_writing_appending_and_converting(zarr_format, sentinel, codec, tmp_path):
    values = field(2000) + np.float32(0.001 if sentinel else -280.001)
    values[::4] = np.nan
    dataset = xr.Dataset({"sst": ("x", values)})
    encoding = {"_FillValue": np.float32(sentinel), "chunks": (300,)}
    lossy = encoding | cj.zarr_kwargs(codec, values, zarr_format=zarr_format)
    dataset.to_zarr(tmp_path / "plain", zarr_format=zarr_format, encoding={"sst": encoding})
    with cj.enable():
        dataset.isel(x=slice(1000)).to_zarr(tmp_path / "a", zarr_format=zarr_format, encoding={"sst": lossy})
        dataset.isel(x=slice(1000, None)).to_zarr(tmp_path / "a", append_dim="x")
    for target in 2, 3:
        cj.convert(tmp_path / "plain", tmp_path / str(target), codecs=codec, zarr_format=target)
    for name in "a", "2", "3":
        result = xr.open_zarr(tmp_path / name).sst.values
        np.testing.assert_allclose(result, values, rtol=2**-6, atol=1)
        assert not np.array_equal(result, values, equal_nan=True) or isinstance(codec, cj.ZFPY)


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", ["made up", pytest.param(SHARED / "datasets/nemo_sst.nc", marks=needs_shared)]
)
def test_a_dataset_written_by_dask_workers_keeps_its_mask(source, tmp_path):
    assert run_python(HELPERS / "masked_run.py", source, tmp_path).count("mask intact") == 6


@pytest.mark.parametrize("layout", [{"chunks": (8, 30)}, {"chunks": (4, 32), "shards": (8, 64)}], ids=str)
@pytest.mark.parametrize(
    "codecs",
    [[Snap()], [Steps()], [cj.BitRound(7), cj.Quantize(0)], [cj.FixedScaleOffset(0, 3, astype="i2")]],
    ids=str,
)
def test_writing_column_by_column_gives_the_same_values_as_one_write(engine, layout, codecs):
    data = field((8, 30))
    arrays = [
        engine.create_array({}, shape=data.shape, dtype="f4", **layout, **zarr_arguments(*codecs))
        for _ in range(2)
    ]
    arrays[0][...] = data
    for column in range(30):
        arrays[1][:, column] = data[:, column]
    np.testing.assert_array_equal(arrays[1][...], arrays[0][...])


@pytest.mark.parametrize("shards", [None, (16, 8)])
@pytest.mark.parametrize("selection", [np.s_[:, 1], ([0, 1], [1, 1])], ids=["slice", "points"])
def test_a_partial_write_that_would_change_other_elements_raises(engine, shards, selection):
    data = field((7, 7))
    array = engine.create_array({}, data=data, chunks=(8, 8), shards=shards, serializer=Creep())
    with pytest.raises(cj.DataLossError, match="Write whole chunks"):
        array[selection] = 5
    np.testing.assert_array_equal(array[...], data + 1)
    array[...] = data + 1
    np.testing.assert_array_equal(array[...], data + 1 + 1)


def test_a_partial_write_that_would_make_packed_integers_drift_raises():
    codec = cj.FixedScaleOffset(0, 0.9)
    array = cj.create_array({}, data=np.arange(200), filters=[codec])
    first = array[...]
    with pytest.raises(cj.DataLossError, match="Write whole chunks"):
        array[0] = 0
    np.testing.assert_array_equal(array[...], first)


@pytest.mark.parametrize("options", [{}, {"shards": (8,)}, {"zarr_format": 2}], ids=str)
@pytest.mark.parametrize(
    ("dtype", "bits"), [("f4", 0x7F800001), (">f4", 0xFFC00000), ("f8", 0x7FF00000000007A2)]
)
# The bits are a signalling NaN, a negative NaN and R's NA.
@pytest.mark.parametrize("fill", ["usual", "the same"])
def test_a_nan_keeps_its_bits(engine, options, dtype, bits, fill, tmp_path):
    unsigned = dtype.replace("f", "u")
    data = np.full(8, bits, unsigned).view(dtype)
    data[4:] = np.nan
    fill_value = np.nan if fill == "usual" else data[0]
    engine.create_array(tmp_path / "a", data=data, chunks=(4,), fill_value=fill_value, **options)
    cj.convert(tmp_path / "a", tmp_path / "b", codecs=cj.Zlib(), chunks=2)
    for name in "a", "b":
        assert zarr.open_array(tmp_path / name)[...].astype(dtype).tobytes() == data.tobytes()
    if fill == "usual":
        assert cj.verify(tmp_path / "a").chunks == 1
