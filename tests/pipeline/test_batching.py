"""Chunks that are coded together get the bytes, the values and the errors that they get alone."""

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
def test_same_bytes_and_values(codecs, transposed):
    data, together, alone = chunks_for(codecs), {}, {}
    filters = [TransposeCodec(order=(2, 0, 1))] * transposed + zarr_arguments(*codecs)["filters"]
    create(together, codecs, data, filters=filters)[...] = data
    array = create(alone, codecs, data, filters=filters)
    for row in range(len(data)):
        array[row] = data[row]
    assert bytes_of(together) == bytes_of(alone)
    np.testing.assert_array_equal(array[...], [array[row] for row in range(len(data))])
    np.testing.assert_array_equal(array[...], data)


def outcome(read):
    try:
        return read().tobytes()
    except cj.CorruptDataError as error:
        return error.key


@pytest.mark.parametrize("codecs", CHAINS, ids=lambda codecs: "+".join(type(c).__name__ for c in codecs))
def test_same_outcome_for_damage(codecs):
    data, store, rng = chunks_for(codecs), {}, np.random.default_rng(0)
    array = create(store, codecs, data)
    array[...] = data
    key, buffer = "c/2/0/0", zarr.core.buffer.cpu.Buffer
    sound = store[key].to_bytes()
    flips = {*range(min(24, len(sound))), *rng.integers(0, len(sound), 24).tolist(), len(sound) - 1}
    damaged = [sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :] for at in flips]
    for piece in [*damaged, b"", sound[:-1], sound[:9], sound + b"\0", sound + sound]:
        store[key] = buffer.from_bytes(piece)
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
