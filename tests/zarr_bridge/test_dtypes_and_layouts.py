"""Every codec, dtype and memory layout under zarr's default pipeline.

Each combination is exact, stays within its bound, or is refused before a chunk is stored.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import zarr

import codecjar as cj

from helpers.error_bounds import assert_within_bound
from helpers.peers import named_reader
from helpers.support import CODECS, bytes_of, name_of, zarr_arguments

# For each codec, maps the name of an error to the dtypes that are expected to raise it.
REFUSALS = json.loads((Path(__file__).parent / "refusals.json").read_text())
DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", ">i4", "u4", "i8", "u8", "f2", "f4", ">f4", "f8", "c8", "c16"]
DTYPES += ["M8[s]", "m8[s]", "S3", "U2", "T", "i2,f4"]
LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=1)[:, ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
}


def sample_values(dtype):
    counts = np.arange(24).reshape(4, 6) * 7 % 23
    if np.dtype(dtype).kind in "fc":
        return (counts / 4 + 1).astype(dtype)
    return (counts % 2 if dtype == "?" else counts).astype(dtype)


def write_and_check(codec, data, sharded, verified_stores):
    """Write `data` and read it back. Return `None` if that works, or the name of the error that refused it.

    `verified_stores` collects the contents that were already read back correctly, so that they are skipped.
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
    if (stored := bytes_of(store)) in verified_stores:
        return None
    verified_stores.append(stored)
    assert_within_bound(codec, data, array[...])
    assert_within_bound(codec, data, cj.open_array(store)[...])
    if (other_reader := named_reader(codec)) is not None:
        assert_within_bound(codec, data, other_reader(store))
    return None


@pytest.mark.slow
@pytest.mark.parametrize("codec", CODECS, ids=name_of)
@pytest.mark.parametrize("sharded", [False, True], ids=["plain", "sharded"])
def test_every_dtype_and_layout_round_trips_or_raises_the_expected_error(codec, sharded):
    refused = {}
    for dtype in DTYPES:
        if sharded and dtype == "i2,f4" and not hasattr(zarr.dtype, "Struct"):
            continue  # this zarr cannot shard records, with any codec
        if dtype == "T" and isinstance(codec, cj.ArrayBytesCodec):
            with pytest.raises(ValueError, match=r"VLenUTF8Codec|needs"):  # zarr may object before codecjar
                zarr.create_array({}, shape=1, dtype=dtype, serializer=codec)
            continue
        # In that version, zarr's string serializer also scrambles a chunk in F order before codecjar sees it.
        layouts = [name for name in LAYOUTS if (dtype, name) != ("T", "F") or hasattr(zarr.dtype, "Struct")]
        verified_stores = []
        (result,) = {
            write_and_check(codec, LAYOUTS[name](sample_values(dtype)), sharded, verified_stores)
            for name in layouts
        }
        if result:
            refused[dtype] = result
    expected = {d: name for name, dtypes in REFUSALS.get(name_of(codec), {}).items() for d in dtypes.split()}
    if sharded and not hasattr(zarr.dtype, "Struct"):
        expected.pop("i2,f4", None)
    assert refused == expected
