"""The checks for data loss and corruption apply to any store that codecjar opens, whoever wrote it."""

import pickle

import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import numcodecs as wrappers

import codecjar as cj

from helpers.support import field

PACKING = {"offset": 200, "scale": 100, "dtype": "f4", "astype": "u2"}
LAYOUTS = [{}, {"shards": (8, 8)}, {"zarr_format": 2}, {"zarr_format": 2, "order": "F"}]


def create_with_plain_zarr(path, name, parameters, layout, **options):
    """Make an array as someone without codecjar would."""
    codec = getattr(numcodecs if "zarr_format" in layout else wrappers, name)(**parameters)
    with zarr.config.set({"codec_pipeline.path": "zarr.core.codec_pipeline.BatchedCodecPipeline"}):
        return zarr.create_array(
            path, shape=(10, 7), chunks=(4, 4), dtype="f4", filters=[codec], **layout, **options
        )


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_an_existing_store_is_guarded_and_errors_name_the_key(engine, layout, tmp_path):
    create_with_plain_zarr(tmp_path, "FixedScaleOffset", PACKING, layout, fill_value=200)[...] = 280
    array = pickle.loads(pickle.dumps(engine.open_array(tmp_path, mode="r+")))
    key = "0.0" if "zarr_format" in layout else "c/0/0"
    with pytest.raises(cj.DataLossError, match=key) as caught:
        array[0, 0] = 900
    assert (caught.value.key, caught.value.value, array[0, 0]) == (key, 900, 280)
    (tmp_path / key).write_bytes((tmp_path / key).read_bytes()[:-3])
    for use in lambda: array[...], lambda: array[[0], [0]], lambda: array.__setitem__((0, 0), 250):
        with pytest.raises(cj.CorruptDataError, match=key):
            use()
    array[:8] = 250
    assert array[0, 0] == 250


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(
    ("name", "parameters", "fill_value"),
    [
        ("FixedScaleOffset", PACKING, 0),
        ("FixedScaleOffset", PACKING, np.nan),
        ("Delta", {"dtype": "f4"}, np.nan),
    ],
)
def test_a_fill_value_that_cannot_be_encoded_is_allowed_in_the_padding_of_edge_chunks(
    engine, layout, name, parameters, fill_value, tmp_path
):
    create_with_plain_zarr(tmp_path, name, parameters, layout, fill_value=fill_value)
    array = engine.open_array(tmp_path, mode="r+")
    data = np.round(field((14, 7)))
    with pytest.raises(cj.DataLossError):
        array[0, 0] = 280  # elements inside the array would hold the fill value
    array[:, :4] = data[:10, :4]
    array.oindex[list(range(10)), 4:] = data[:10, 4:]
    array.append(data[10:])
    array[13, 6] = data[13, 6] = 270
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], data)


@pytest.mark.parametrize("shards", [None, (8,)])
@pytest.mark.parametrize(
    "codecs",
    [
        {"filters": [cj.Delta("i4")]},
        {"filters": [cj.Delta(), cj.BitRound(3)]},
        {"filters": [cj.FixedScaleOffset(**PACKING)]},
        {"filters": [cj.PackBits()]},
        {"filters": [cj.Quantize(1, astype="f2")]},
        {"compressors": [cj.CRC32(), cj.Shuffle(8)]},
    ],
    ids=str,
)
def test_invalid_codecs_are_refused_at_creation_with_every_zarr_version(engine, codecs, shards):
    store = {}
    with pytest.raises(cj.ConfigError):
        engine.create_array(store, shape=16, chunks=(4,), shards=shards, dtype="f4", **codecs)
    assert not store


def test_a_refused_creation_overwrites_nothing(tmp_path):
    cj.create_array(tmp_path, data=np.arange(3))
    with pytest.raises(cj.ConfigError):
        cj.create_array(tmp_path, data=np.arange(3), filters=[cj.BitRound(3)], overwrite=True)
    assert zarr.open_array(tmp_path)[...].tolist() == [0, 1, 2]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_codec_infers_its_parameters_from_its_own_input(layout, tmp_path):
    data = field((10, 7))
    filters = [cj.FixedScaleOffset(200, 100, astype="u2"), cj.Delta()]
    array = cj.create_array(
        tmp_path,
        data=data,
        chunks=(4, 4),
        fill_value=200,
        filters=filters,
        compressors=[cj.Shuffle(), cj.Zlib()],
        **layout,
    )
    assert [cj.as_codec(codec) for codec in (*array.filters, *array.compressors)][1:3] == [
        cj.Delta("u2"),
        cj.Shuffle(2),
    ]
    np.testing.assert_allclose(zarr.open_array(tmp_path)[...], data, rtol=0, atol=0.0051)


@pytest.mark.parametrize("shards", [None, (16, 32)])
def test_lossy_errors_do_not_add_up_over_partial_writes(engine, shards):
    data = field((16, 16)) + np.random.default_rng(0).normal(0, 3, (16, 16)).astype("f4")
    array = engine.create_array(
        {}, data=data, chunks=(16, 16), shards=shards, serializer=cj.ZFPY(tolerance=0.5)
    )
    first = array[...]
    for value in range(20):
        array[0, 0] = value * 1000
    np.testing.assert_array_equal(array[1:], first[1:])


@pytest.mark.parametrize("at", ["start", "end"])
def test_an_invalid_entry_in_a_shard_index_is_reported_as_corrupt(engine, at, tmp_path):
    sharding = zarr.codecs.ShardingCodec(
        chunk_shape=(2,), index_codecs=[zarr.codecs.BytesCodec()], index_location=at
    )
    array = engine.create_array(
        tmp_path, data=np.arange(4), chunks=(4,), serializer=sharding, compressors=None
    )
    good = (tmp_path / "c/0").read_bytes()
    # Each entry is an offset and a length. The index has two entries, of 16 bytes each.
    for entry in (0, 2**40), (2**64 - 1, 16), (2**63, 2**63), (0, 0):
        bad = bytearray(good)
        position = 0 if at == "start" else len(good) - 32
        bad[position : position + 16] = np.array(entry, "<u8").tobytes()
        (tmp_path / "c/0").write_bytes(bad)
        for reader in array, engine.open_array(zarr.storage.WrapperStore(array.store)):
            with pytest.raises(cj.CorruptDataError):
                reader[:2]


@pytest.mark.parametrize("codec", [cj.Zstd(), cj.Zstd(7, checksum=True)], ids=repr)
def test_small_chunks_encoded_in_a_batch_get_the_same_bytes_as_alone(codec, tmp_path):
    data = field((8, 500))
    cj.create_array(tmp_path, data=data, chunks=(1, 500), compressors=codec)
    for index, values in enumerate(data):
        assert (tmp_path / f"c/{index}/0").read_bytes() == bytes(cj.Pipeline(codec).encode(values))


def test_a_truncated_chunk_is_not_completed_by_the_next_chunk_in_its_batch(tmp_path):
    data = np.stack([np.random.default_rng(0).integers(0, 256, 500, "u1"), np.ones(500, "u1")])
    array = cj.create_array(tmp_path, data=data, chunks=(1, 500), compressors=cj.Zstd())
    first, second = tmp_path / "c/0/0", tmp_path / "c/1/0"
    first.write_bytes(first.read_bytes()[: -second.stat().st_size])
    with pytest.raises(cj.CorruptDataError, match="c/0/0"):
        array[...]
