"""`Pipeline`, which encodes and decodes a NumPy array without a zarr store."""

import asyncio
import copy
import dataclasses
import json
import pickle

import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import BytesCodec, ShardingCodec, TransposeCodec, VLenBytesCodec, VLenUTF8Codec

import codecjar as cj

from helpers.support import field, round_trip
from helpers.user_codecs import AsyncOnly, Xor

CHAINS = [
    [],
    [cj.Delta(), cj.Shuffle(), cj.Zstd(), cj.CRC32C()],
    [TransposeCodec(order=(1, 0)), cj.Delta(), BytesCodec(endian="big"), cj.Blosc()],
    [ShardingCodec(chunk_shape=(2, 3), codecs=[cj.Delta(), BytesCodec(), cj.Zlib()], index_location="start")],
    [cj.PCodec(), cj.Shuffle(), AsyncOnly(), Xor()],
    [cj.CRC32(), cj.Shuffle(), cj.LZ4(), cj.GZip()],
]


@pytest.mark.parametrize("codecs", CHAINS)
def test_a_copied_or_serialised_pipeline_is_equal_and_writes_the_same_bytes(codecs):
    pipeline = cj.Pipeline(codecs)
    data = np.arange(24).reshape(4, 6)
    before = pickle.dumps(pipeline)
    encoded = bytes(pipeline.encode(data))
    np.testing.assert_array_equal(pipeline.decode(encoded, cj.ArraySpec.of(data)), data)
    assert pickle.dumps(pipeline) == before
    assert b"zarr" not in before
    duplicates = [pickle.loads(pickle.dumps(pipeline, protocol)) for protocol in range(6)]
    duplicates += [
        copy.copy(pipeline),
        copy.deepcopy(pipeline),
        dataclasses.replace(pipeline),
        cj.Pipeline(pipeline),
    ]
    duplicates.append(eval(repr(pipeline), {**vars(cj), "Xor": Xor, "AsyncOnly": AsyncOnly}))
    duplicates.append(cj.Pipeline.from_dict(json.loads(json.dumps(pipeline.to_dict()))))
    for duplicate in duplicates:
        assert duplicate == pipeline
        assert hash(duplicate) == hash(pipeline)
        assert bytes(duplicate.encode(data)) == encoded


@pytest.mark.parametrize("codecs", CHAINS[2:4])
def test_writes_the_bytes_that_zarr_does(codecs):
    data = np.arange(1, 25).reshape(4, 6)
    store = {}
    zarr.create(data.shape, chunks=data.shape, dtype=data.dtype, store=store, codecs=codecs)[...] = data
    assert bytes(cj.Pipeline(codecs).encode(data)) == store["c/0/0"].to_bytes()


def test_equivalent_codec_lists_give_equal_pipelines():
    assert (
        cj.Pipeline(cj.Zlib()) == cj.Pipeline([BytesCodec(), numcodecs.Zlib()]) == cj.Pipeline({"id": "zlib"})
    )
    assert cj.Pipeline(cj.Zlib()) != cj.Pipeline([BytesCodec(endian="big"), cj.Zlib()])


@pytest.mark.parametrize(
    "codecs",
    [[cj.Zlib(), cj.Delta()], [cj.PCodec(), cj.Delta()], [cj.Zlib(), cj.ZFPY()], [cj.PCodec(), cj.ZFPY()]],
)
def test_the_order_is_checked(codecs):
    with pytest.raises(cj.ConfigError, match="cannot follow"):
        cj.Pipeline(codecs)


@pytest.mark.parametrize(
    ("serializer", "array"),
    [
        ([], np.array([["a", ""], ["é", "long" * 9]], "T").T),
        ([VLenUTF8Codec()], np.array(["a", "é"], object)),
        ([VLenBytesCodec()], np.array([b"a\0", b""], object)),
    ],
)
def test_variable_length_data_round_trips(serializer, array):
    np.testing.assert_array_equal(
        round_trip([*serializer, cj.Shuffle(), cj.Zstd()], array), array, strict=True
    )


def test_objects_are_not_stored_as_pointers_or_dropped():
    with pytest.raises(cj.ConfigError, match="VLenUTF8Codec"):
        cj.Pipeline().encode(np.array(["a"], object))
    with pytest.raises(cj.DataLossError, match="None"):
        cj.Pipeline(VLenUTF8Codec()).encode(np.array(["a", None], object))
    with pytest.raises(cj.ConfigError, match="mask"):
        cj.Pipeline().encode(np.ma.masked_equal([1, 2], 2))


@pytest.mark.parametrize(
    "codecs", [[], [cj.Zstd()], [cj.Shuffle(), cj.LZ4()], [cj.Delta(), cj.Blosc()], [cj.CRC32C()]]
)
@pytest.mark.parametrize(
    "layout", [np.empty_like, lambda a: np.empty_like(a, order="F"), lambda a: np.tile(a, 2)[:, ::2]]
)
@pytest.mark.parametrize("dtype", ["<i4", ">i4"])
def test_decodes_into_out(codecs, layout, dtype):
    data = field((300, 200), dtype)
    pipeline = cj.Pipeline(codecs)
    out = layout(data).astype(dtype, copy=False)
    out[...] = 0
    assert pipeline.decode(pipeline.encode(data), cj.ArraySpec.of(data), out=out) is out
    np.testing.assert_array_equal(out, data)


def test_a_mismatched_spec_or_out_is_refused():
    with pytest.raises(cj.ConfigError, match="does not match"):
        cj.Pipeline().encode(np.ones(3), cj.ArraySpec(3, "f4"))
    with pytest.raises(cj.ConfigError, match="out must be"):
        cj.Pipeline().decode(bytes(12), cj.ArraySpec(3, "f4"), out=np.empty(3))


def test_an_async_codec_can_be_called_synchronously_inside_a_running_event_loop():
    async def main():
        return round_trip(AsyncOnly(), np.arange(5))

    assert asyncio.run(main()).tolist() == [0, 1, 2, 3, 4]


def test_an_array_serves_as_the_spec():
    data = np.array([1.234, -9999])
    pipeline = cj.Pipeline(cj.BitRound(3))
    assert bytes(pipeline.encode(data, data)) == bytes(pipeline.encode(data))
    like = zarr.create_array({}, shape=2, dtype="f8", fill_value=-9999)
    assert pipeline.decode(pipeline.encode(data, like), data).tolist() == [1.25, -9999]


def test_an_explicit_bytes_codec_affects_equality_only_after_a_big_endian_filter():
    assert cj.Pipeline(cj.Delta(">i4")) != cj.Pipeline([cj.Delta(">i4"), BytesCodec()])
    # This field only looks like a big-endian dtype in the repr.
    assert cj.Pipeline(Xor(tags=["'>"])) == cj.Pipeline([BytesCodec(), Xor(tags=["'>"])])
