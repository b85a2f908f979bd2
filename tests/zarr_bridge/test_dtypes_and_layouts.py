"""Every codec, dtype and layout in stock zarr arrays: exact, within its bound, or refused early."""

import json
from pathlib import Path

import numpy as np
import pytest
import zarr

import codecjar as cj

from helpers.error_bounds import assert_within_bound
from helpers.peers import named_reader
from helpers.support import CODECS, bytes_of, name_of, zarr_arguments

REFUSALS = json.loads((Path(__file__).parent / "refusals.json").read_text())
DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", ">i4", "u4", "i8", "u8", "f2", "f4", ">f4", "f8", "c8", "c16"]
DTYPES += ["M8[s]", "m8[s]", "S3", "U2", "T", "i2,f4"]
LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=1)[:, ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
}


def values(dtype):
    counts = np.arange(24).reshape(4, 6) * 7 % 23
    if np.dtype(dtype).kind in "fc":
        return (counts / 4 + 1).astype(dtype)
    return (counts % 2 if dtype == "?" else counts).astype(dtype)


def outcome(codec, data, sharded, sound):
    """Return `None` for a cell that works, or the name of its refusal.

    `sound` gathers the stores that have been read back as these values, which need no second reading.
    """
    store = {}
    options = {"chunks": (2, 6), "shards": (4, 6)} if sharded else {"chunks": data.shape}
    try:
        array = zarr.create_array(
            store, shape=data.shape, dtype=data.dtype, **options, **zarr_arguments(codec)
        )
        array[...] = data
    except (cj.ConfigError, cj.DataLossError) as error:
        assert set(store) <= {"zarr.json"}
        return type(error).__name__
    if (stored := bytes_of(store)) in sound:
        return None
    sound.append(stored)
    assert_within_bound(codec, data, array[...])
    assert_within_bound(codec, data, cj.open_array(store)[...])
    if (theirs := named_reader(codec)) is not None:
        assert_within_bound(codec, data, theirs(store))
    return None


@pytest.mark.slow
@pytest.mark.parametrize("codec", CODECS, ids=name_of)
@pytest.mark.parametrize("sharded", [False, True], ids=["plain", "sharded"])
def test_every_cell(codec, sharded):
    refused = {}
    for dtype in DTYPES:
        if sharded and dtype == "i2,f4" and not hasattr(zarr.dtype, "Struct"):
            continue  # this zarr cannot shard records, with any codec
        if dtype == "T" and isinstance(codec, cj.ArrayBytesCodec):
            with pytest.raises(ValueError, match=r"VLenUTF8Codec|needs"):  # zarr may object before we do
                zarr.create_array({}, shape=1, dtype=dtype, serializer=codec)
            continue
        # That zarr's own string serializer also scrambles a chunk in F order, before any codec of ours.
        layouts = [name for name in LAYOUTS if (dtype, name) != ("T", "F") or hasattr(zarr.dtype, "Struct")]
        sound = []
        (result,) = {outcome(codec, LAYOUTS[name](values(dtype)), sharded, sound) for name in layouts}
        if result:
            refused[dtype] = result
    expected = {d: name for name, dtypes in REFUSALS.get(name_of(codec), {}).items() for d in dtypes.split()}
    if sharded and not hasattr(zarr.dtype, "Struct"):
        expected.pop("i2,f4", None)
    assert refused == expected
