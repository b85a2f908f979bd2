"""`SPERR`, `JpegXL` and `AxisDelta`, and their compatibility with the zarr codecs of imagecodecs."""

import json
import pickle
from contextlib import nullcontext

import imagecodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import codecjar as cj

from helpers.peers import HAS_IMAGECODECS_ZARR, imagecodecs_registered, read_with_imagecodecs, read_with_zarr
from helpers.support import field, round_trip, run_python, with_checksum_if_needed, zarr_arguments

FIELD = field((13, 21, 19))
IMAGE = ((FIELD - 270) * 12).astype("u1")
CASES = [
    ([cj.SPERR(0.01)], FIELD),
    ([cj.SPERR(0.01)], FIELD[0].astype("f8")),
    ([cj.SPERR(0.01)], FIELD[0, 0]),
    ([cj.SPERR(0.01)], field((5, 6, 9, 11))),
    ([cj.JpegXL()], IMAGE[0]),
    ([cj.JpegXL(7)], IMAGE[..., :3]),
    ([cj.JpegXL()], IMAGE.astype("u2") * 257),
    ([cj.JpegXL()], (field((5, 6, 9, 11)) * 9).astype("u2")),
    ([cj.AxisDelta(), cj.Zstd()], FIELD),
    ([cj.AxisDelta(0), cj.AxisDelta(1), cj.Zstd()], (FIELD * 99).astype(">i4")),
    ([cj.AxisDelta(-2), cj.PCodec()], (FIELD * 99).astype("i2")),
]


def assert_close(result, data, codecs):
    bound = max(getattr(codec, "max_error", 0) for codec in codecs)
    np.testing.assert_allclose(result.astype("f8"), data.astype("f8"), rtol=0, atol=bound)


def chunks_for(data):
    """Return a chunk shape that leaves a partial edge chunk along each axis longer than 2."""
    return tuple(length - length // 3 for length in data.shape)


@pytest.mark.parametrize(("codecs", "data"), CASES)
@pytest.mark.parametrize(
    "layout", [{}, {"shards": 2}, {"zarr_format": 2}, {"zarr_format": 2, "order": "F"}], ids=str
)
@pytest.mark.parametrize("create", [cj.create_array, zarr.create_array])
def test_zarr_with_imagecodecs_reads_what_codecjar_writes(codecs, data, layout, create):
    store = {}
    chunks = chunks_for(data)
    zarr_format = layout.get("zarr_format", 3)
    options = cj.zarr_kwargs(with_checksum_if_needed(*codecs), data, zarr_format=zarr_format, chunks=chunks)
    options |= layout
    if "shards" in layout:
        options["shards"] = tuple(2 * length for length in chunks)
    array = create(store, data=data, fill_value=np.nan if data.dtype.kind == "f" else 0, **options)
    for result in pickle.loads(pickle.dumps(array))[...], cj.open_array(store)[...]:
        assert_close(result, data, codecs)
    np.testing.assert_array_equal(read_with_imagecodecs(store, zarr_format), result)


IMAGECODECS_CASES = [
    ("Sperr", {"level": 0.01, "mode": "pwe"}, FIELD),
    ("Sperr", {"level": 0.01, "mode": "pwe", "chunks": (4, 8, 8)}, FIELD),
    ("Sperr", {"level": 0.01, "mode": "pwe", "header": False}, FIELD[0]),
    ("Sperr", {"level": 2.0, "mode": "bpp"}, FIELD),
    ("Sperr", {"level": 3.0, "mode": "bpp"}, FIELD[0].astype("f8")),
    ("Sperr", {"level": 60.0, "mode": "psnr"}, FIELD[0]),
    ("Jpegxl", {}, IMAGE),
    ("Jpegxl", {"lossless": True, "effort": 2, "planar": True}, IMAGE[:3]),
    ("Jpegxl", {"bitspersample": 12}, IMAGE[0].astype("u2") * 16),
    ("Jpegxl", {"level": 80}, IMAGE[..., :3]),
    ("Jpegxl", {"distance": 2.0, "usecontainer": True}, IMAGE[0]),
    ("Delta", {"axis": 1}, IMAGE),
    ("Delta", {}, FIELD),
]


def write_with_imagecodecs(name, config, data, zarr_format):
    """Write `data` with the imagecodecs codec `name`. Return the store and the values that zarr reads."""
    store = {}
    chunks = chunks_for(data)
    if zarr_format == 2 and (name == "Delta" or config.get("header") is False):
        config = config | {"shape": chunks, "dtype": data.dtype.str}
    with imagecodecs_registered(zarr_format) as module:
        codec = getattr(module, name)(**config)
        options = {"filters": [codec]} if name == "Delta" or zarr_format == 2 else {"serializer": codec}
        zarr.create_array(
            store, data=data, chunks=chunks, zarr_format=zarr_format, compressors=None, **options
        )
        return store, read_with_zarr(store)


@pytest.mark.parametrize(("name", "config", "data"), IMAGECODECS_CASES)
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("registered", [False, True])
def test_codecjar_reads_and_writes_arrays_created_with_imagecodecs(
    name, config, data, zarr_format, registered
):
    store, expected = write_with_imagecodecs(name, config, data, zarr_format)
    with imagecodecs_registered(zarr_format) if registered else nullcontext():
        array = cj.open_array(store)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(array))[...], expected)
        assert cj.verify(store).ok
        with cj.enable():
            np.testing.assert_array_equal(zarr.open_array(store)[...], expected)
        array.attrs["kept"] = True
        array[...] = data[::-1]
        array.resize(data.shape)
        result = cj.open_array(store)[...]
    with imagecodecs_registered(zarr_format):
        np.testing.assert_array_equal(zarr.open_array(store)[...], result)
    assert np.abs(result[::-1].astype("f8") - data).max() <= 3 * np.abs(expected.astype("f8") - data).max()
    stored = json.dumps(cj.open_array(store).metadata.to_dict(), default=str)
    assert all(f'"{key}": {json.dumps(value)}' in stored for key, value in config.items())


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "during", "after"])
def test_no_warning_whenever_imagecodecs_registers(when, tmp_path):
    for zarr_format in 2, 3:
        options = cj.zarr_kwargs([cj.AxisDelta(), cj.JpegXL()], IMAGE, zarr_format=zarr_format)
        cj.create_array(tmp_path / str(zarr_format), data=IMAGE, zarr_format=zarr_format, **options)
    source = """
        import logging, sys, warnings, zarr, codecjar as cj, imagecodecs.numcodecs
        folder, when, has_zarr = sys.argv[1:]
        warnings.simplefilter("error")
        logging.basicConfig(stream=sys.stdout)
        def step(now, opener):
            if now == when:
                imagecodecs.numcodecs.register_codecs()
                if has_zarr == "True":
                    __import__("imagecodecs.zarr").zarr.register_codecs()
            print(len({opener(f"{folder}/{n}")[...].tobytes() for n in (2, 3)}), end="")
        step("before", cj.open_array)
        with cj.enable():
            step("during", zarr.open_array)
        step("after", zarr.open_array if has_zarr == "True" else cj.open_array)
        """
    assert run_python(source, tmp_path, when, HAS_IMAGECODECS_ZARR) == "111"


@pytest.mark.slow
def test_without_imagecodecs_only_axis_delta_works(tmp_path):
    cj.create_array(tmp_path / "delta", data=IMAGE, filters=[cj.AxisDelta()])
    cj.create_array(tmp_path / "image", data=IMAGE, serializer=cj.JpegXL())
    source = """
        import sys
        sys.modules["imagecodecs"] = None
        import codecjar as cj
        print(cj.open_array(sys.argv[1] + "/delta")[...].sum())
        try:
            cj.open_array(sys.argv[1] + "/image")[...]
        except cj.MissingDependencyError as error:
            print("codecjar[imagecodecs]" in str(error))
        """
    assert run_python(source, tmp_path).split() == [str(IMAGE.sum()), "True"]


@pytest.mark.slow
def test_a_sharded_array_created_under_enable_unpickles_in_a_new_process(tmp_path):
    with cj.enable():
        array = zarr.create_array(
            tmp_path / "a", data=IMAGE, chunks=(4, 7, 19), shards=(8, 21, 19), serializer=cj.JpegXL()
        )
    (tmp_path / "pickle").write_bytes(pickle.dumps(array))
    source = """
        import pathlib, pickle, sys, zarr
        print(pickle.loads(pathlib.Path(sys.argv[1], "pickle").read_bytes())[...].sum())
        try:
            zarr.registry.get_codec_class("imagecodecs_jpegxl")
        except (KeyError, ValueError):
            print("unregistered")
        """
    assert run_python(source, tmp_path).split() == [str(IMAGE.sum()), "unregistered"]


@given(data=st.data(), dtype=st.sampled_from(["u1", "i2", ">i4", "u8", "f2", "f4", ">f8"]))
def test_axis_delta_keeps_every_bit_and_writes_the_same_bytes_as_imagecodecs(data, dtype):
    array = data.draw(arrays.arrays(dtype, arrays.array_shapes(max_dims=4, max_side=12)))
    codec = cj.AxisDelta(data.draw(st.integers(-array.ndim, array.ndim - 1)))
    native = array.astype(dtype.lstrip(">"))
    assert round_trip(codec, array).tobytes() == array.tobytes()
    assert (
        bytes(cj.Pipeline(codec).encode(array)) == imagecodecs.delta_encode(native, axis=codec.axis).tobytes()
    )


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("has_imagecodecs", [True, False])
def test_axis_delta_on_large_chunks(axis, has_imagecodecs, monkeypatch):
    if not has_imagecodecs:
        monkeypatch.setattr("codecjar.codecs.filters.axis_delta._native_running_sum", lambda: None)
    data = np.random.default_rng(0).integers(-30000, 30000, (30, 90, 50), "i2")
    np.testing.assert_array_equal(round_trip(cj.AxisDelta(axis), data), data)


@pytest.mark.parametrize("zarr_format", [2, 3, None])
@pytest.mark.parametrize("chunks", [None, (5, 6, 7)])
def test_axis_delta_survives_conversion_between_formats_and_chunk_shapes(zarr_format, chunks):
    old = cj.create_array({}, data=IMAGE, chunks=(4, 8, 8), zarr_format=2, filters=[cj.AxisDelta(1)])
    cj.convert(old, middle := {}, zarr_format=zarr_format, chunks=chunks)
    cj.convert(middle, last := {}, zarr_format=2)
    np.testing.assert_array_equal(read_with_imagecodecs(last, 2), IMAGE)


def test_axis_delta_refuses_an_axis_out_of_range():
    with pytest.raises(cj.ConfigError, match="from -3 to 2"):
        cj.create_array({}, data=IMAGE, filters=[cj.AxisDelta(3)])


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_jpeg_xl_keeps_every_bit_of_floats_or_raises(dtype):
    noise = np.random.default_rng(0).integers(0, 256, (40, 160), "u1").view(dtype)
    assert round_trip(cj.JpegXL(), FIELD.astype(dtype)).tobytes() == FIELD.astype(dtype).tobytes()
    try:
        result = round_trip(cj.JpegXL(), noise)
    except cj.DataLossError:
        result = noise
    assert result.tobytes() == noise.tobytes()


@pytest.mark.parametrize("codec", [cj.JpegXL(), cj.SPERR(1)], ids=repr)
def test_a_stream_of_another_size_or_dtype_is_corrupt(codec):
    data = IMAGE if isinstance(codec, cj.JpegXL) else FIELD
    stream = cj.Pipeline(codec).encode(data)
    for other in data[1:], np.vstack([data, data]), data.astype(f"{data.dtype.kind}{2 * data.itemsize}"):
        with pytest.raises(cj.CorruptDataError):
            cj.Pipeline(codec).decode(stream, other)


# Shortcomings of the SPERR library that the codec works around


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sperr_keeps_its_bound_where_the_library_does_not(dtype):
    missed = 0
    for seed in range(12):
        data = field((40, 50), dtype, seed)
        bound = 1e-5 * 2.2**seed
        assert np.abs(round_trip(cj.SPERR(bound), data).astype("f8") - data).max() <= bound
        unguarded = imagecodecs.sperr_decode(imagecodecs.sperr_encode(data, bound, "pwe"))
        missed += np.abs(unguarded.astype("f8") - data).max() > bound
    assert missed or dtype == "f8"


@given(
    array=arrays.arrays(st.sampled_from(["f4", "f8"]), arrays.array_shapes(max_dims=4, max_side=10)),
    bound=st.floats(1e-280, 1e300) | st.sampled_from([1e-6, 0.01, 1]),
)
def test_sperr_keeps_its_bound_on_anything_or_raises(array, bound):
    try:
        result = round_trip(cj.SPERR(bound), array)
    except cj.DataLossError:
        largest = float(np.abs(array).max())
        assert not largest <= min(1e150, bound * 1e12)
    else:
        assert np.abs(result.astype("f8") - array).max() <= bound


@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e25), ("f4", 1e35), ("f4", 1e-35), ("f8", 1e100)])
def test_sperr_takes_values_of_any_size(dtype, size):
    data = (FIELD.astype("f8") * size).astype(dtype)
    stream = cj.Pipeline(cj.SPERR(size / 100)).encode(data)
    assert np.abs(imagecodecs.sperr_decode(stream).astype("f8") - data).max() <= size / 100
    assert len(stream) < 1.05 * len(cj.Pipeline(cj.SPERR(0.01)).encode(FIELD))


@pytest.mark.parametrize("value", [np.nan, np.inf, -9999])
@pytest.mark.parametrize("where", [np.s_[3, 4, 5], np.s_[-1, -1, -1], np.s_[6:8]], ids=str)
def test_sperr_refuses_missing_values_and_suggests_other_codecs(value, where, engine):
    data = FIELD.copy()
    data[where] = value
    with pytest.raises(cj.DataLossError, match=r"ScaleOffset, CastValue.*AxisDelta"):
        engine.create_array(
            {}, data=data, chunks=(8, 8, 8), fill_value=value, **zarr_arguments(cj.SPERR(0.1))
        )


@pytest.mark.parametrize("fill", [np.nan, -9999])
@pytest.mark.parametrize("shape", [(13,), (13, 16), (16, 15), (15, 13), (13, 9, 15), (9, 15, 9, 13)])
def test_under_zarrs_pipeline_what_looks_like_padding_comes_back_exactly(fill, shape):
    store = {}
    data = field(shape)
    array = zarr.create_array(
        store, data=data, chunks=(8,) * len(shape), fill_value=fill, **zarr_arguments(cj.SPERR(0.1))
    )
    np.testing.assert_allclose(array[...], data, rtol=0, atol=0.1)
    data[5:8] = fill
    array[...] = data
    result = read_with_imagecodecs(store) if HAS_IMAGECODECS_ZARR else cj.open_array(store)[...]
    np.testing.assert_allclose(result, data, rtol=0, atol=0.1)
    np.testing.assert_array_equal(result[5:8], data[5:8])
    data.flat[1] = fill
    with pytest.raises(cj.DataLossError):
        array[...] = data


@pytest.mark.parametrize("fill", [1e20, 9.969209968386869e36])
def test_a_huge_fill_value_can_pad_edge_chunks_under_zarrs_pipeline_in_format_2(fill):
    """These are the usual fill values of CMIP and of netCDF."""
    options = cj.zarr_kwargs([cj.SPERR(0.01), cj.CRC32C()], FIELD, zarr_format=2, chunks=(8, 21, 8))
    array = zarr.create_array({}, data=FIELD, fill_value=fill, zarr_format=2, **options)
    np.testing.assert_allclose(array[...], FIELD, rtol=0, atol=0.01)


def test_padding_of_edge_chunks_costs_little_space_on_codecjars_engine():
    def size(shape):
        options = {"chunks": (32, 32), "fill_value": np.nan, **zarr_arguments(cj.SPERR(0.01))}
        smooth = np.sin(np.add.outer(np.arange(shape[0]) / 9, np.arange(shape[1]) / 7), dtype="f4")
        return cj.create_array({}, data=smooth, **options).nbytes_stored()

    assert size((63, 61)) < 1.3 * size((64, 64))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("compressors", ["auto", None, [cj.Zstd()]], ids=str)
def test_a_new_sperr_array_needs_a_checksum(zarr_format, compressors):
    """The library cannot safely decode a damaged stream."""
    store = {}
    codec = cj.SPERR(0.1)
    with pytest.raises(cj.ConfigError, match="checksum"):
        cj.create_array(store, data=FIELD, serializer=codec, compressors=compressors, zarr_format=zarr_format)
    with pytest.raises(cj.ConfigError, match="checksum"):
        cj.zarr_kwargs(codec, zarr_format=zarr_format)
    with cj.enable(), pytest.raises(cj.ConfigError, match="checksum"):
        zarr.create_array(store, data=FIELD, serializer=codec, chunks=(4, 7, 19), shards=(8, 21, 19))
    assert not store
    cj.create_array(
        store, data=FIELD, serializer=codec, compressors=cj.Zstd(checksum=True), zarr_format=zarr_format
    )


@pytest.mark.parametrize(
    "data", [FIELD, FIELD[0], np.ones((9, 9), "f4")], ids=["volume", "slice", "constant"]
)
def test_without_a_checksum_sperrs_framing_is_checked(data):
    pipeline = cj.Pipeline(cj.SPERR(0.1))
    stream = bytes(pipeline.encode(data))
    # The length of the stream's header. The bytes changed in `counts` belong to size fields after it.
    start = 10 if data.ndim == 2 else 18
    flipped = [stream[:at] + bytes([stream[at] ^ 0x42]) + stream[at + 1 :] for at in range(start + 1)]
    counts = [stream[:at] + b"\xff" + stream[at + 1 :] for at in (start + 17, start + 21, start + 25)]
    for bad in (
        *(stream[:length] for length in (*range(min(len(stream), 45)), len(stream) - 1)),
        stream + b"0",
        *flipped,
        *counts,
    ):
        with pytest.raises(cj.CorruptDataError):
            pipeline.decode(bad, data)


def test_appending_to_a_sperr_array_leaves_existing_values_unchanged():
    array = cj.create_array(
        {}, data=FIELD[:5], chunks=(8, 21, 19), fill_value=np.nan, **zarr_arguments(cj.SPERR(0.1))
    )
    first = array[...]
    array.append(FIELD[5:])
    np.testing.assert_array_equal(array[:5], first)
    np.testing.assert_allclose(array[...], FIELD, rtol=0, atol=0.1)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("enabled", [False, True])
def test_xarray_writes_sperr_with_partial_edge_chunks(zarr_format, enabled, tmp_path):
    dataset = xr.Dataset({"t": (("z", "y", "x"), FIELD)})
    encoding = cj.zarr_kwargs(
        [cj.SPERR(0.01), cj.CRC32C()], FIELD, zarr_format=zarr_format, chunks=(8, 8, 19)
    )
    with cj.enable() if enabled else nullcontext():
        dataset.to_zarr(tmp_path, encoding={"t": encoding}, zarr_format=zarr_format, consolidated=False)
    with cj.enable():
        xr.testing.assert_allclose(xr.open_zarr(tmp_path, consolidated=False), dataset, rtol=0, atol=0.01)


@pytest.mark.slow
def test_sperr_never_crashes_on_a_chunk_with_two_values():
    source = """
        import contextlib, numpy as np, zarr, codecjar as cj
        rng, stored = np.random.default_rng(0), 0
        for number in range(1500):
            size = (2, 10, 2)[number % 3]
            dtype = "fd"[number % 2]
            values = (rng.normal(0, 10.0 ** rng.integers(-3, 14), size) + rng.choice([0, 1e6])).astype(dtype)
            bound = 10.0 ** rng.integers(-14, 1)
            codecs = {"serializer": cj.SPERR(bound), "compressors": [cj.CRC32C()]}
            with contextlib.suppress(cj.DataLossError):
                if size == 2:
                    pipeline = cj.Pipeline([cj.SPERR(bound)])
                    spec = cj.ArraySpec.of(values)
                    found = pipeline.decode(pipeline.encode(values), spec)
                elif number % 10 == 1:  # zarr's own pipeline, with two real values in the edge chunk
                    found = zarr.create_array({}, data=values, chunks=(8,), fill_value=np.nan, **codecs)[...]
                else:
                    found = cj.create_array({}, data=values, chunks=(2,), **codecs)
                    found[0] = values[0]
                assert np.abs(found[...] - values.astype("f8")).max() <= bound
                stored += 1
        print(stored)
        """
    assert int(run_python(source)) > 700


@pytest.mark.parametrize("shape", [(65536, 2, 2), (2, 70_000, 2), (2, 2, 98_302), (300, 300, 2, 2)])
def test_sperr_takes_a_volume_with_a_long_axis(shape):
    data = field(shape)
    stream = cj.Pipeline([cj.SPERR(0.01)]).encode(data)
    assert np.abs(imagecodecs.sperr_decode(stream).reshape(shape) - data).max() <= 0.01
