"""Encoding or decoding chunks in a batch gives the same bytes, values and errors as one at a time."""

import numpy as np
import pytest
import zarr
from zarr.codecs import TransposeCodec

import codecjar as cj

from helpers.support import CODECS, bytes_of, sample_for, zarr_arguments

CHAINS = [
    *([codec] for codec in CODECS),
    [cj.Zstd(), cj.CRC32C()],
    [cj.CRC32C(), cj.Zstd(checksum=True)],
    [cj.CRC32C("start")],
    [cj.Blosc("zstd", shuffle="bitshuffle"), cj.CRC32C()],
    [cj.BitRound(20), cj.AsType("f4"), cj.Shuffle(), cj.GZip(), cj.Adler32()],
    [cj.FixedScaleOffset(0, 4, astype="i2"), cj.Delta(), cj.Blosc("blosclz")],
]


def chunks_for(codecs):
    """Return eight chunks, of which one is of noise and one all but constant."""
    data = sample_for(codecs[0], (8, 16, 32))
    data[3] = np.random.default_rng(0).permutation(data[3].ravel()).reshape(16, 32)
    data[5] = data.max()
    return data


def create(store, codecs, data, **options):
    arguments = zarr_arguments(*codecs) | options
    return cj.create_array(store, shape=data.shape, dtype=data.dtype, chunks=(1, 16, 32), **arguments)


@pytest.mark.parametrize("codecs", CHAINS, ids=lambda codecs: "+".join(type(c).__name__ for c in codecs))
@pytest.mark.parametrize("transposed", [False, True])
def test_a_batch_gives_the_same_bytes_and_values_as_single_chunks(codecs, transposed):
    data = chunks_for(codecs)
    together, alone = {}, {}
    filters = zarr_arguments(*codecs)["filters"]
    if transposed:
        filters = [TransposeCodec(order=(2, 0, 1)), *filters]
    create(together, codecs, data, filters=filters)[...] = data
    array = create(alone, codecs, data, filters=filters)
    for row in range(len(data)):
        array[row] = data[row]
    assert bytes_of(together) == bytes_of(alone)
    np.testing.assert_array_equal(array[...], [array[row] for row in range(len(data))])
    np.testing.assert_array_equal(array[...], data)


def outcome(read):
    """Return the bytes that `read` gives, or the key of the chunk that it reports as corrupt."""
    try:
        return read().tobytes()
    except cj.CorruptDataError as error:
        return error.key


@pytest.mark.parametrize("codecs", CHAINS, ids=lambda codecs: "+".join(type(c).__name__ for c in codecs))
def test_a_damaged_chunk_has_the_same_outcome_in_a_batch_as_alone(codecs):
    data = chunks_for(codecs)
    store = {}
    rng = np.random.default_rng(0)
    array = create(store, codecs, data)
    array[...] = data
    key = "c/2/0/0"
    buffer = zarr.core.buffer.cpu.Buffer
    intact = store[key].to_bytes()
    flips = {*range(min(24, len(intact))), *rng.integers(0, len(intact), 24).tolist(), len(intact) - 1}
    damaged = [intact[:at] + bytes([intact[at] ^ 1 << at % 8]) + intact[at + 1 :] for at in flips]
    for chunk in [*damaged, b"", intact[:-1], intact[:9], intact + b"\0", intact + intact]:
        store[key] = buffer.from_bytes(chunk)
        assert outcome(lambda: array[...][2]) == outcome(lambda: array[2])
        assert outcome(lambda: array[...][3]) in (key, data[3].tobytes())


def test_blosc_chunks_of_different_kinds_decode_together():
    data = np.random.default_rng(0).integers(0, 256, (6, 4096), "u1")
    data[2:] //= 100
    stores = [{}, {}]
    for store, codec in zip(stores, [cj.Blosc("lz4"), cj.Blosc("zstd", shuffle=2)], strict=True):
        array = cj.create_array(store, data=data, chunks=(1, 4096), compressors=codec)
    stores[1]["c/3/0"] = stores[0]["c/3/0"]
    np.testing.assert_array_equal(array[...], data)
