"""Stores and pickles with known contents: written by one version, checked by another.

To freeze a release, run this once under each supported zarr:

    PYTHONPATH=tests python -m helpers.samples tests/frozen/NAME

`check` must go on passing for every frozen folder, so add to it, and change nothing that it expects.
"""

import contextlib
import copy
import pickle
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import zarr

import codecjar as cj

from helpers.support import zarr_arguments

NUMBERS = (np.arange(240).reshape(12, 20) * 7 % 97 + 1) / 4
RECORD = np.dtype([("name", "U3"), ("at", [("x", "f4"), ("y", "i2")])])
CODECS = [
    *(
        cls()
        for cls in (
            cj.Zlib,
            cj.GZip,
            cj.Zstd,
            cj.Blosc,
            cj.LZ4,
            cj.BZ2,
            cj.LZMA,
            cj.Shuffle,
            cj.PCodec,
            cj.ZFPY,
        )
    ),
    *(
        cls()
        for cls in (cj.CRC32, cj.CRC32C, cj.Adler32, cj.Fletcher32, cj.JenkinsLookup3, cj.Delta, cj.PackBits)
    ),
    cj.BitRound(9),
    cj.Quantize(2),
    cj.FixedScaleOffset(0, 4, astype="u1"),
    cj.AsType("f4"),
]
VALUES = [
    *CODECS,
    cj.Pipeline([zarr.codecs.TransposeCodec(order=(1, 0)), cj.Delta(), cj.Shuffle(), cj.Zstd(3)]),
    cj.ArraySpec((3, 4), ">f4", np.nan),
    cj.ArraySpec(2, RECORD, ("é", (np.nan, 7))),
    cj.ArraySpec(2, "T", "none"),
]
ARRAYS = {
    **{
        codec.codec_name: (NUMBERS > 9 if codec == cj.PackBits() else NUMBERS, zarr_arguments(codec))
        for codec in CODECS
    },
    "sharded": (
        NUMBERS,
        {"chunks": (5, 10), "shards": (10, 20), "filters": [cj.FixedScaleOffset(0, 4, astype="u1")]},
    ),
    "format2": (
        NUMBERS.astype(">f4"),
        {"zarr_format": 2, "order": "F", "filters": [cj.Delta()], "fill_value": 1},
    ),
    "records": (
        np.array([("ab", (1.5, 2))] * 3, RECORD),
        {"chunks": (2,), "shards": (4,), "fill_value": ("é", (0.5, 7))},
    ),
    "strings": (np.array(["a", "é"], "T"), {"compressors": [cj.Shuffle(), cj.Zlib()]}),
    "dates": (np.array(["2020-01-01", "NaT"], "M8[s]"), {}),
}


PACKED = [
    np.arange(200_000, dtype=">i4").reshape(400, 500).T // 999,
    np.ma.masked_greater(NUMBERS, 9),
    np.array([None, "a"]),
]
SERDE = cj.ArraySerde("f8", pool=cj.ArrayPool(max_size=3))

# Since 0.2.0
CODES = {"encode": [["NaN", -32768]], "decode": [[-32768, "NaN"]]}
GAPS, COUNTS = np.where(NUMBERS > 20, np.nan, NUMBERS).astype("f4"), (NUMBERS * 4).astype("u2")
LATER_ARRAYS = {
    "sperr": (NUMBERS, [cj.SPERR(0.01), cj.CRC32C()], (2, 3)),
    "jpegxl": (COUNTS, [cj.JpegXL(5)], (2, 3)),
    "axis_delta": (COUNTS, [cj.AxisDelta(0), cj.Zstd()], (2, 3)),
    "cast_value": (GAPS, [cj.ScaleOffset(0, 4), cj.CastValue("int16", scalar_map=CODES)], (3,)),
    "bitpack": (COUNTS, [cj.Reshape([-1]), cj.BitPack(last_bit=6)], (3,)),
}
LATER_STORES = {
    f"{name}-{zarr_format}.zarr": (data, codecs, zarr_format)
    for name, (data, codecs, formats) in LATER_ARRAYS.items()
    for zarr_format in formats
}
BFLOAT = NUMBERS.astype(ml_dtypes.bfloat16)
LATER_VALUES = [
    *(cj.Pipeline(codecs) for _, codecs, _ in LATER_ARRAYS.values()),
    cj.ArraySpec(3, ml_dtypes.bfloat16, 1.5),
    cj.ArraySerde(ml_dtypes.float8_e5m2),
]


def write_later(folder):
    handles = {}
    for name, (data, codecs, zarr_format) in LATER_STORES.items():
        arguments = cj.zarr_kwargs(codecs, data, zarr_format=zarr_format, chunks=data.shape)
        for store in folder / name, {}:
            array = cj.create_array(store, data=data, zarr_format=zarr_format, **arguments)
        handles[name] = cj.open_array(array.store, cache_bytes=9999)
    report = cj.convert(NUMBERS, store := {}, codecs=cj.Quantize(0))
    results = report, cj.compare(NUMBERS, store), cj.info(store), cj.suggest_all(store)
    later = LATER_VALUES, handles, results, cj.pack(BFLOAT), cj.ArraySerde(BFLOAT.dtype).dumps(BFLOAT)
    (folder / "later.pickle").write_bytes(pickle.dumps(later))


def check_later(folder):
    values, handles, results, packed, message = pickle.loads((folder / "later.pickle").read_bytes())
    assert values == LATER_VALUES
    for name, (data, _, _) in LATER_STORES.items():
        for array in handles[name], cj.open_array(folder / name, mode="r"):
            np.testing.assert_allclose(array[...], data, rtol=0, atol=0.01 * ("sperr" in name), strict=True)
    report, comparison, listed, choices = results
    assert report.changes[""].max_error == comparison.arrays[""].max_error == 0.5
    assert (report.changes[""].stages[0].tasks, listed[""].shape, choices[""].error) == (1, NUMBERS.shape, 0)
    for array in packed.unpack(), cj.ArraySerde(BFLOAT.dtype).loads(message):
        assert (array.dtype, array.tolist()) == (BFLOAT.dtype, BFLOAT.tolist())


# Since 0.3.0
ML_ARRAYS = {
    "bfloat16": (BFLOAT, {"chunks": (5, 10), "shards": (10, 20), "fill_value": np.nan}),
    "float8": (NUMBERS.astype("float8_e4m3fn"), {"codecs": [cj.Blosc(), cj.CRC32C()]}),
    "int4": ((COUNTS % 8).astype("int4"), {"fill_value": -1}),
}
VALUES_0_3 = [cj.Round(0.5), cj.Pipeline([cj.Round(0.5), cj.Zstd()]), cj.CastValue("int16", tolerance=0.25)]
ROUNDED = np.round(NUMBERS + 0.1)


def write_0_3(folder):
    handles = {}
    for name, (data, options) in ML_ARRAYS.items():
        for store in folder / f"{name}.zarr", {}:
            handles[name] = cj.create_array(store, data=data, **options)
    for zarr_format in 2, 3:
        options = {"data": NUMBERS + 0.1, "codecs": [cj.Round(0.5), cj.Zstd()], "zarr_format": zarr_format}
        for store in folder / f"round-{zarr_format}.zarr", {}:
            handles[f"round-{zarr_format}"] = cj.create_array(store, **options)
    cj.write_tree(cj.open_group(folder / "tree.zarr"), {"layer": {"w": BFLOAT}, "name": "é"}, [cj.Zstd()])

    parts = [cj.open_group({}) for _ in range(3)]
    for number, part in enumerate(parts):
        rows = slice(4 * number, 4 * number + 4)
        part.create_array("time", data=np.arange(12)[rows], dimension_names=["time"])
        part.create_array("x", data=NUMBERS[rows], dimension_names=["time", "y"])
    archive = folder / "archive.zarr"
    cj.convert(parts[:2], archive, concat_dim="time", max_error=0.5)
    report = cj.convert(parts[2], archive, append_dim="time", max_error="recorded")
    results = (
        report,
        cj.compare(parts[1:], archive, concat_dim="time", max_error="recorded"),
        cj.info(archive),
    )
    data_type = handles["bfloat16"].metadata.data_type  # The pickle of one of zarr's own arrays holds this.
    (folder / "0.3.pickle").write_bytes(pickle.dumps((VALUES_0_3, handles, results, data_type)))


def check_0_3(folder):
    values, handles, results, data_type = pickle.loads((folder / "0.3.pickle").read_bytes())
    assert values == VALUES_0_3
    assert data_type.to_native_dtype() == BFLOAT.dtype
    expected = {name: data for name, (data, _) in ML_ARRAYS.items()} | {
        "round-2": ROUNDED,
        "round-3": ROUNDED,
    }
    for name, data in expected.items():
        for array in handles[name], cj.open_array(folder / f"{name}.zarr", mode="r"):
            assert (array.dtype, array[...].tolist()) == (data.dtype, data.tolist())
    for name in "round-2", "round-3":
        writable = copy.deepcopy(handles[name])
        writable[0, 0] = 7.3
        assert writable[0, 0] == 7  # A pickled handle goes on rounding.
    tree = cj.read_tree(cj.open_group(folder / "tree.zarr", mode="r"))
    assert (tree["name"], tree["layer"]["w"].tolist()) == ("é", BFLOAT.tolist())

    report, comparison, listed = results
    assert "x" in report.changes
    assert (comparison.ok, comparison.covered_steps, comparison.store_steps) == (True, 8, 12)
    assert listed["x"].max_error == cj.info(folder / "archive.zarr")["x"].max_error == 0.5
    np.testing.assert_allclose(
        zarr.open_array(folder / "archive.zarr/x", mode="r"), NUMBERS, rtol=0, atol=0.5
    )


def write(folder):
    write_later(folder)
    write_0_3(folder)
    (folder / "packed.pickle").write_bytes(
        pickle.dumps([*map(cj.pack, PACKED), cj.pack(NUMBERS, VALUES[-4])])
    )
    (folder / "dumps.pickle").write_bytes(cj.dumps({"a": PACKED[0]}))
    (folder / "serde.pickle").write_bytes(pickle.dumps((SERDE, SERDE.dumps(NUMBERS))))
    handles = {
        name: cj.create_array({}, data=data, attributes={"name": name}, **options)
        for name, (data, options) in ARRAYS.items()
    }
    for name in "sharded", "format2", "strings":
        cj.create_array(folder / f"{name}.zarr", data=ARRAYS[name][0], **ARRAYS[name][1])
    with zarr.storage.ZipStore(folder / "archive.zip", mode="w") as store:
        zipped = cj.create_array(store, data=NUMBERS)
    group = cj.open_group({})
    group.create_array("a/b", data=NUMBERS)
    # Protocol 0 keeps a path on a line of its own, so that it can be made relative.
    on_disk = pickle.dumps([cj.open_array(folder / "sharded.zarr"), zipped], 0)
    (folder / "on_disk.pickle").write_bytes(on_disk.replace(f"{folder.absolute()}/".encode(), b""))
    (folder / "handles.pickle").write_bytes(pickle.dumps((handles, group)))
    (folder / "values.pickle").write_bytes(pickle.dumps(VALUES))


def check(folder):
    def load(name):
        return pickle.loads((folder / f"{name}.pickle").read_bytes())

    if not folder.name.startswith("0.1.0"):
        check_later(folder)
    if not folder.name.startswith(("0.1.0", "0.2.0")):
        check_0_3(folder)
    assert load("values") == VALUES
    for packed, array in zip(load("packed"), [*PACKED, NUMBERS], strict=True):
        assert (packed.unpack().dtype, packed.unpack().tolist()) == (array.dtype, array.tolist())
    np.testing.assert_array_equal(load("dumps")["a"], PACKED[0])
    serde, message = load("serde")
    assert (serde, serde.loads(message).tolist()) == (SERDE, NUMBERS.tolist())
    handles, group = load("handles")
    assert list(handles) == list(ARRAYS)
    for name, array in handles.items():
        np.testing.assert_array_equal(array[...], ARRAYS[name][0], strict=True)
        assert array.attrs["name"] == name
    assert handles["records"].fill_value.item() == ("é", (0.5, 7))
    for name in "sharded", "format2", "strings":
        np.testing.assert_array_equal(cj.open_array(folder / f"{name}.zarr", mode="r")[...], ARRAYS[name][0])
    with contextlib.chdir(folder):
        for array in group["a/b"], *load("on_disk"):
            np.testing.assert_array_equal(array[...], NUMBERS)


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir()
    write(target)
