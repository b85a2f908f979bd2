"""Packing and serialising array-likes (lists, tables, `Packed` itself) and the dtypes of ml_dtypes."""

import array
import pickle
from collections import deque

import dask.array as da
import ml_dtypes
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dask.sizeof import sizeof

import codecjar as cj

from helpers.support import field, run_python

# The smallest positive integer that float64 cannot represent.
BEYOND_FLOAT64 = 2**53 + 1
# Inputs for which `np.asarray` would silently change a value or drop a mask.
LOSSY_AS_ARRAY = {
    "table": pd.DataFrame({"id": [BEYOND_FLOAT64], "x": [0.5]}),
    "table with one name twice": pd.DataFrame([[0.5, 1], [1.5, -BEYOND_FLOAT64]], columns=["a", "a"]),
    "signed beside unsigned": pd.DataFrame({"a": np.array([2**64 - 1], "u8"), "b": [-1]}),
    "integers with a gap": pd.Series([BEYOND_FLOAT64, None], dtype="Int64"),
    "categories with a gap": pd.Categorical([BEYOND_FLOAT64, None]),
    "list": [BEYOND_FLOAT64, 0.5],
    "nested": ([1, 2], deque([0.5, BEYOND_FLOAT64])),
    "complex": [BEYOND_FLOAT64, 1j],
    "past int64": [2**63 + 1, -1],
    "arrays": [np.array([BEYOND_FLOAT64]), np.array([0.5])],
    "scalars": [np.int64(2**63 - 1), np.float32(1)],
    "number beside text": [1, "a"],
    "NaN beside text": ["a", np.nan],
    "bytes beside text": [b"a", "b"],
    "trailing zero": [b"a\0"],
    "dates of two units": [np.datetime64("3000-01-01"), np.datetime64(1, "ns")],
    "packed": [cj.pack([BEYOND_FLOAT64]), cj.pack([0.5])],
    "lazy masks": [da.ma.masked_equal(da.arange(3), 1)],
    "masks": [np.ma.array([1, 2], mask=[0, 1])] * 2,
}
EXACT_AS_ARRAY = {
    "table": pd.DataFrame({"id": [2**53, 2**62, -3], "x": [0.5, np.nan, 1e300], "n": np.uint8(3)}),
    "table with text": pd.DataFrame({"id": [BEYOND_FLOAT64], "x": [0.5], "name": ["a"]}),
    "empty table": pd.DataFrame({"id": [], "x": []}),
    "integers with a gap": pd.Series([1, None], dtype="Int64"),
    "floats with a gap": pd.Series([1e300, None], dtype="Float64"),
    "times in a zone": pd.Series(pd.date_range("2000", periods=2, tz="UTC")),
    "xarray": xr.DataArray([BEYOND_FLOAT64]),
    "dask": da.arange(9, chunks=2),
    "list": [[True, 2], [0.5, 2**60], [np.nan, np.inf]],
    "scalars": [np.float32(0.1), 0.1, np.int8(3), np.True_],
    "dates": [np.datetime64("2000-01-01"), np.datetime64("NaT", "s")],
    "objects": [BEYOND_FLOAT64, 0.5, None, 10**30],
    "text": ["a", "bcd"],
    "one text": "abc",
    "number": BEYOND_FLOAT64,
    "range": range(5),
    "buffer": array.array("d", [1e300]),
    "view": memoryview(np.ones((2, 2))),
    "nothing masked": [np.ma.array([1, 2])],
}


@pytest.mark.parametrize("given", LOSSY_AS_ARRAY.values(), ids=LOSSY_AS_ARRAY)
def test_input_that_changes_when_made_an_array_is_refused(given):
    for use in cj.pack, cj.Pipeline().encode, cj.ArraySerde("f8").dumps, lambda it: cj.convert(it, {}):
        with pytest.raises(cj.DataLossError, match=r"would become.*codecjar\.dumps"):
            use(given)
    with pytest.raises(cj.CodecError):
        cj.write_tree(cj.open_group({}), {"a": given}, [])


@pytest.mark.parametrize("given", EXACT_AS_ARRAY.values(), ids=EXACT_AS_ARRAY)
def test_other_array_likes_pack(given):
    found, expected = cj.pack(given).unpack(), np.asarray(given)
    assert (found.dtype, repr(found)) == (expected.dtype, repr(expected))


def test_what_reads_as_a_masked_array_keeps_its_mask():
    with netCDF4.Dataset("unsaved.nc", "w", diskless=True) as file:
        file.createDimension("x", 3)
        variable = file.createVariable("v", "i2", ("x",), fill_value=-1)
        variable.scale_factor = 0.5
        variable[:2] = [1.5, 2.5]
        for given in variable, da.ma.masked_equal(da.from_array(np.array([1.5, 2.5, -9])), -9):
            assert cj.pack(given).unpack().tolist() == [1.5, 2.5, None]
            for use in cj.Pipeline().encode, cj.ArraySerde("f8").dumps, cj.share:
                with pytest.raises(cj.ConfigError, match="mask"):
                    use(given)


def test_a_packed_array_reports_its_size_and_converts_to_its_values():
    packed = cj.pack(data := field((500, 400)))
    for each in packed, pickle.loads(pickle.dumps(packed, 5)), cj.pack(np.ma.masked_greater(data, 280)):
        assert 100_000 < each.nbytes <= sizeof(each) < each.nbytes + 1000
        np.testing.assert_array_equal(np.asarray(each), data, strict=True)
    np.testing.assert_array_equal(np.array(packed, "f8"), data.astype("f8"), strict=True)
    assert np.asanyarray(each).count() == (data <= 280).sum()
    with pytest.raises(ValueError, match="copy"):
        np.asarray(packed, copy=False)


TYPES = [each for each in vars(ml_dtypes).values() if isinstance(each, type) and issubclass(each, np.generic)]
DTYPES = [
    *map(np.dtype, dict.fromkeys(TYPES)),
    np.dtype([("a", "bfloat16", 2), ("b", "float8_e5m2"), ("c", "i4")]),
]


def is_identical(first, second):
    return (first.dtype, first.shape, first.tobytes()) == (second.dtype, second.shape, second.tobytes())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ml_dtypes_round_trip_through_pack_dumps_and_serde(dtype):
    data = np.random.default_rng(0).integers(0, 2, (400, 200 * dtype.itemsize), "u1").view(dtype)
    for values in data, data.T, data[::2, ::3], data[0, 0, ...]:
        for codecs in None, [cj.Shuffle(), cj.Zlib(), cj.CRC32C()], cj.Blosc():
            assert is_identical(pickle.loads(pickle.dumps(cj.pack(values, codecs))).unpack(), values)
        assert is_identical(
            pickle.loads(cj.dumps(values, [cj.BitRound(2), cj.Delta(), cj.PCodec(), cj.Zstd()])), values
        )
        for serde in cj.ArraySerde(dtype), cj.ArraySerde(dtype, values.shape, pool=cj.ArrayPool()):
            other = pickle.loads(pickle.dumps(serde))
            buffer = bytearray(serde.nbytes(values) + 1)
            other.append(buffer, 1, values)
            assert other == serde
            assert is_identical(other.loads(serde.dumps(values)), values)
            assert is_identical(serde.retrieve(buffer, 1)[0], values)
    if dtype.names:  # NumPy cannot mask such records
        return
    masked = np.ma.array(data, mask=np.eye(*data.shape, dtype=bool))
    found = pickle.loads(pickle.dumps(cj.pack(masked))).unpack()
    assert is_identical(found.data, data)
    assert is_identical(found.mask, masked.mask)
    masked.fill_value = np.ones((), dtype)
    assert pickle.loads(cj.dumps(masked)).fill_value == masked.fill_value


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_specs_of_ml_dtypes_round_trip(dtype):
    for spec in cj.ArraySpec(3, dtype), cj.ArraySpec((2, 3), dtype, np.ones((), dtype)[()]):
        copies = pickle.loads(pickle.dumps(spec)), spec.from_dict(spec.to_dict()), eval(repr(spec), vars(cj))
        assert {(each, each.dtype) for each in copies} == {(spec, dtype)}


def test_specs_of_ml_dtypes_tell_types_and_fill_values_apart():
    specs = [cj.ArraySpec(1, dtype) for dtype in (*DTYPES, "V1", "V2")]
    specs += [cj.ArraySpec(1, "bfloat16", fill) for fill in (np.nan, 0.0, -0.0, 0.1)]
    assert len(set(specs)) == len({spec.__dask_tokenize__() for spec in specs}) == len(specs)
    assert cj.ArraySpec(1, "bfloat16", np.nan) in specs
    for dtype, fill in ("int4", 9), ("uint4", -1), ("float8_e4m3fn", 1e6), ("bfloat16", 1e39):
        with pytest.raises(cj.ConfigError, match="does not fit"):
            cj.ArraySpec(1, dtype, fill)
    with pytest.raises(cj.ConfigError, match="native byte order"):
        cj.ArraySpec(1, np.dtype("bfloat16").newbyteorder())
    source = f"import codecjar as cj; print(cj.ArraySpec.from_dict({specs[-1].to_dict()}).dtype)"
    assert run_python(source) == "bfloat16\n"
