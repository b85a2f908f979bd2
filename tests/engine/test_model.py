"""Random arrays and selections behave as they do in NumPy and in zarr without codecjar (plain zarr)."""

import tempfile
from contextlib import nullcontext

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from zarr.codecs import BytesCodec, ShardingCodec, TransposeCodec
from zarr.core.buffer import cpu
from zarr.storage import LocalStore, MemoryStore, WrapperStore

import codecjar as cj

from helpers.support import bytes_of
from helpers.user_codecs import AsyncOnly, Xor

FILLS = {
    "i4": [0, 7],
    ">u2": [0, 7],
    "f8": [0, np.nan, 1.5],
    "?": [False, True],
    "U2": ["", "7"],
    "T": ["", "7"],
}
MISSING = 9


@st.composite
def layouts(draw):
    """Draw the arguments of `create_array` for a small array."""
    ndim = draw(st.integers(0, 3))

    def lengths(max_length):
        return tuple(draw(st.integers(1, max_length)) for _ in range(ndim))

    dtype = draw(st.sampled_from(list(FILLS)))
    chunks = lengths(3)
    options = {
        "shape": lengths(9),
        "dtype": dtype,
        "chunks": chunks,
        "fill_value": draw(st.sampled_from(FILLS[dtype])),
    }
    if np.dtype(dtype).kind in "iuf":
        options["attributes"] = {"missing_value": MISSING}
    options["config"] = {"write_empty_chunks": draw(st.booleans()), "order": draw(st.sampled_from("CF"))}
    kinds = ["plain", "format 2"]
    if ndim:
        kinds += ["sharded", "nested", "wrapped shard"]
    kind = draw(st.sampled_from(kinds))
    if kind == "format 2":
        options |= {
            "zarr_format": 2,
            "order": options["config"].pop("order"),
            "compressors": numcodecs.Zlib(),
        }
        if dtype in ("i4", ">u2"):
            options["filters"] = [numcodecs.Delta(dtype)]
        return options
    options["compressors"] = draw(
        st.sampled_from([None, [cj.Shuffle(), cj.Zstd()], [AsyncOnly(), Xor(), cj.CRC32C()]])
    )
    if draw(st.booleans()) and dtype != "T" and kind in ("plain", "sharded"):
        options["filters"] = [TransposeCodec(order=draw(st.permutations(range(ndim))))]
        options["serializer"] = BytesCodec(endian=draw(st.sampled_from(["little", "big"])))
    if kind in ("nested", "wrapped shard") and dtype != "T":
        options["serializer"] = ShardingCodec(chunk_shape=chunks, codecs=[BytesCodec(), cj.LZ4()])
        options["compressors"] = [cj.Zstd()]
        options["chunks"] = chunks = tuple(2 * length for length in chunks)
    if kind in ("sharded", "nested"):
        shape = tuple(length * count for length, count in zip(chunks, lengths(3), strict=True))
        options["shards"] = {"shape": shape, "index_location": draw(st.sampled_from(["start", "end"]))}
    return options


@st.composite
def selections(draw, shape, mask_fraction=0.3):
    """Return the name of an indexer, a selection for it, and the same for NumPy."""

    def index(length):
        return draw(st.integers(-length, length - 1))

    def simple(length):
        bound = st.none() | st.integers(-length, length + 1)
        if draw(st.integers(0, 3)) == 0:
            return index(length)
        return slice(draw(bound), draw(bound), draw(st.none() | st.integers(1, 4)))

    kind = draw(st.sampled_from(["basic", "basic", "orthogonal", "points", "mask"])) if shape else "basic"
    if kind == "basic":
        items = [simple(length) for length in shape]
        cut = draw(st.integers(0, len(items)))
        selection = tuple(draw(st.sampled_from([items, items[:cut], [..., *items[cut:]]])))
        return None, selection, selection
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    if kind == "mask":
        return "vindex", (mask := rng.random(shape) < mask_fraction), mask
    if kind == "points":
        points = np.unravel_index(rng.permutation(int(np.prod(shape)))[:5], shape)
        return "vindex", points, points
    items = [draw(st.sampled_from([rng.permutation(n)[:3], rng.random(n) < 0.6, simple(n)])) for n in shape]
    grid = np.ix_(*(np.atleast_1d(np.arange(n)[item]) for n, item in zip(shape, items, strict=True)))
    dropped = tuple(0 if isinstance(item, int) else slice(None) for item in items)
    return "oindex", tuple(items), tuple(axis[dropped] for axis in np.broadcast_arrays(*grid))


@pytest.mark.slow
@pytest.mark.parametrize("opened_as", ["handle", "enabled"])
@pytest.mark.parametrize("store_kind", ["memory", "local", "async"])
@given(options=layouts(), data=st.data())
def test_reads_and_writes_match_numpy_and_plain_zarr(opened_as, store_kind, options, data):
    with tempfile.TemporaryDirectory() as folder:
        stores = {"memory": MemoryStore(), "local": LocalStore(folder), "async": WrapperStore(MemoryStore())}
        store = stores[store_kind]
        with cj.enable() if opened_as == "enabled" else nullcontext():
            codecjar_array = (zarr if opened_as == "enabled" else cj).create_array(store, **options)
        model = np.full(options["shape"], options["fill_value"], options["dtype"])
        for step in range(3):
            indexer, selection, numpy_selection = data.draw(selections(model.shape))
            shape = () if data.draw(st.booleans()) else np.shape(model[numpy_selection])
            values = np.asarray(np.random.default_rng(step).choice([0, 7, 3], shape)).astype(model.dtype)
            if shape and "attributes" in options and data.draw(st.booleans()):
                values = np.ma.masked_equal(values, 3)
            (getattr(codecjar_array, indexer) if indexer else codecjar_array)[selection] = values
            model[numpy_selection] = np.ma.filled(values, MISSING)[()]
            indexer, selection, numpy_selection = data.draw(selections(model.shape))
            result = (getattr(codecjar_array, indexer) if indexer else codecjar_array)[selection]
            np.testing.assert_array_equal(result, model[numpy_selection])
            if indexer is None:
                expected = zarr.open_array(store).with_config(codecjar_array.config)[selection]
                assert type(result) is type(expected)
                if isinstance(result, np.ndarray):
                    assert (result.shape, np.isfortran(result)) == (expected.shape, np.isfortran(expected))
        np.testing.assert_array_equal(zarr.open_array(store)[...], model)


LARGE_SHAPE = (70, 90, 100)
LARGE_LAYOUTS = {
    "uncompressed": {"compressors": None},
    "transposed": {
        "filters": [TransposeCodec(order=(2, 0, 1))],
        "serializer": BytesCodec(endian="big"),
        "compressors": None,
    },
    "uncompressed shards": {"compressors": None, "shards": (96, 64, 128)},
    "blosc": {"compressors": [cj.Blosc("zstd", clevel=1, blocksize=20_000)]},
    "blosc shards": {"compressors": [cj.Blosc("lz4", clevel=1), cj.CRC32C()], "shards": (96, 64, 128)},
    "format 2": {"zarr_format": 2, "order": "F", "compressors": numcodecs.Blosc(clevel=1)},
    "zstd": {"compressors": [cj.Zstd(1)]},
    "gzip": {"compressors": [cj.GZip(1), cj.CRC32C()]},
}


@pytest.fixture(scope="module", params=LARGE_LAYOUTS)
def large_chunks(request, tmp_path_factory):
    """The values of an array whose chunks are large enough to be decoded in part, and ways to read it.

    Plain zarr writes the array. It has edge chunks, and one chunk is absent.
    """
    folder = tmp_path_factory.mktemp("large")
    model = np.arange(np.prod(LARGE_SHAPE), dtype="i4").reshape(LARGE_SHAPE)
    model[48:, :64, 64:] = 0
    zarr.create_array(folder, data=model, chunks=(48, 64, 64), **LARGE_LAYOUTS[request.param])
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    memory = {key: cpu.Buffer.from_bytes(path.read_bytes()) for key, path in files.items()}
    stores = [LocalStore(folder), MemoryStore(memory), WrapperStore(MemoryStore(memory))]
    with cj.enable():
        return model, [library.open_array(store) for store in stores for library in (cj, zarr)]


@pytest.mark.slow
@given(data=st.data())
def test_reads_from_large_chunks_match_numpy(large_chunks, data):
    model, arrays = large_chunks
    array = data.draw(st.sampled_from(arrays))
    indexer, selection, numpy_selection = data.draw(selections(LARGE_SHAPE, mask_fraction=1e-5))
    result = (getattr(array, indexer) if indexer else array)[selection]
    np.testing.assert_array_equal(result, model[numpy_selection])
    if indexer is None:
        others = [selection, np.s_[5, 60:70], np.s_[:, 3, 99]]
        for result, other in zip(cj.read_many(array, others), others, strict=True):
            np.testing.assert_array_equal(result, model[other])


@pytest.mark.parametrize("fill_value", [0.0, np.nan, 2.0])
@pytest.mark.parametrize("write_empty_chunks", [False, True])
@pytest.mark.parametrize("shards", [None, (4,)])
def test_stores_the_same_bytes_as_plain_zarr(engine, fill_value, write_empty_chunks, shards):
    options = {"shape": 11, "chunks": (2,), "shards": shards, "dtype": "f4", "fill_value": fill_value}
    options |= {"compressors": None, "config": {"write_empty_chunks": write_empty_chunks}}
    codecjar_store, zarr_store = {}, {}
    with zarr.config.set({"codec_pipeline.path": "zarr.core.codec_pipeline.BatchedCodecPipeline"}):
        zarr_array = zarr.create_array(zarr_store, **options)
    for array in engine.create_array(codecjar_store, **options), zarr_array:
        array[...] = 5
        array[...] = [0, 0, -0.0, 0, np.nan, np.nan, np.nan, np.nan, 2, 2, 2]
        array[9] = fill_value
    assert bytes_of(codecjar_store) == bytes_of(zarr_store)
