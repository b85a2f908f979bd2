"""`cj.pack` and `cj.dumps`: compressed, checksummed pickles of arrays."""

import copy
import pickle

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis.extra import numpy as arrays

import codecjar as cj
from codecjar.core.value_checks import difference_mask

from helpers.support import field, run_python

LARGE = field((700, 1001))


class Plain(np.ndarray):
    pass


class Tagged(np.ndarray):
    """A subclass with its own `__reduce__`, which carries an extra attribute."""

    def __reduce__(self):
        return tagged, (np.asarray(self), self.tag)


def tagged(values, tag):
    array = values.view(Tagged)
    array.tag = tag
    return array


ARRAYS = {
    "C": LARGE,
    "F": LARGE.T,
    "strided": LARGE[::-2, ::3],
    "one long row": LARGE.reshape(1, -1),
    "broadcast": np.broadcast_to(np.arange(3), (9000, 3)),
    "0-d": np.array(2.5),
    "empty": np.empty((0, 10**9), "i2"),
    "big-endian": LARGE.astype(">f8"),
    "dates": np.arange(20_000).astype("M8[D]"),
    "records": np.ones(9000, np.dtype([("a", "u1"), ("b", ">f8", 2)], align=True)),
    "no bytes": np.zeros(4, []),
    "unicode": np.array(["é" * 300, ""] * 99),
    "strings": np.array(["a", None] * 5000, np.dtypes.StringDType(na_object=None)),
    "objects": np.array([{"a": 1}, None] * 5000),
    "masked": np.ma.masked_greater(LARGE, 285),
    "masked, no mask": np.ma.array(LARGE, fill_value=-1, hard_mask=True),
    "masked records": np.ma.array(np.ones(2, "i2,f4"), mask=[(0, 1), (1, 0)]),
    "recarray": np.ones(9000, "i4,f8").view(np.recarray),
    "subclass": LARGE.view(Plain),
    "own pickling": tagged(LARGE, "kelvin"),
}


def assert_same(result, array):
    assert (type(result), result.dtype, result.shape) == (type(array), array.dtype, array.shape)
    assert result.flags.writeable
    np.testing.assert_array_equal(np.asarray(result), np.asarray(array))
    for name in "mask", "fill_value", "tag":
        np.testing.assert_array_equal(getattr(result, name, None), getattr(array, name, None))


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_any_array_that_numpy_can_pickle_round_trips(array):
    packed = cj.pack(array)
    for duplicate in (
        copy.deepcopy(packed),
        *(pickle.loads(pickle.dumps(packed, protocol)) for protocol in range(6)),
    ):
        assert duplicate == packed
        assert hash(duplicate) == hash(packed)
        assert_same(duplicate.unpack(), array)
    assert np.isfortran(packed.unpack()) == np.isfortran(array)
    # float32 has 23 mantissa bits, so this BitRound is lossless.
    codecs = [cj.Zstd()] if array.dtype != "f4" else [cj.BitRound(23), cj.Zstd()]
    assert_same(pickle.loads(cj.dumps(array, codecs)), array)


@given(
    arrays.arrays(
        arrays.nested_dtypes(max_leaves=3, max_itemsize=64), arrays.array_shapes(min_dims=0, min_side=0)
    )
)
def test_any_dtype_round_trips(array):
    result = cj.pack(array).unpack()
    assert (result.dtype, result.shape) == (array.dtype, array.shape)
    assert not np.any(difference_mask(result, array))


@pytest.mark.parametrize("name", ["C", "F", "big-endian", "objects", "masked", "0-d"])
def test_unpack_fills_out_and_refuses_an_unsuitable_one(name):
    array = ARRAYS[name]
    out = np.zeros_like(array, order="C")
    if np.ma.isMaskedArray(out):
        out.mask = True
    assert cj.pack(array).unpack(out=out) is out
    assert out.tolist() == array.tolist()
    with pytest.raises(cj.ConfigError, match="out"):
        cj.pack(array).unpack(out=np.empty(array.shape, array.dtype if name == "masked" else "i1"))


@pytest.mark.parametrize(
    "codecs", [[], cj.PCodec(), [zarr.codecs.TransposeCodec(order=(1, 0)), cj.LZ4()], cj.ZFPY(tolerance=0.1)]
)
def test_any_codecs_pack_a_copy_of_the_array(codecs):
    array = LARGE.copy()
    packed = cj.pack(array, codecs)
    array[...] = 0
    np.testing.assert_allclose(packed.unpack(), LARGE, rtol=0, atol=0.1 if isinstance(codecs, cj.ZFPY) else 0)


@pytest.mark.parametrize("kind", ["noise", "few values"])
def test_the_default_suits_the_data(kind):
    array = np.random.default_rng(0).integers(0, 2**32 if kind == "noise" else 5, (1100, 2000), "u4")[:, ::2]
    packed = cj.pack(array)
    assert type(packed.pipeline.codecs[-1]) is (cj.Blosc if kind == "noise" else cj.Zstd)
    np.testing.assert_array_equal(packed.unpack(), array)


def test_noise_costs_under_one_percent():
    noise = np.random.default_rng(0).integers(0, 2**64, 1 << 14, "u8")
    assert len(pickle.dumps(cj.pack(noise))) < 1.01 * noise.nbytes


def out_of_band(packed):
    """Pickle with protocol 5, and return the pickle and mutable copies of its out-of-band buffers."""
    buffers = []
    return pickle.dumps(packed, 5, buffer_callback=buffers.append), [bytearray(buffer) for buffer in buffers]


def test_blocks_are_pickled_out_of_band():
    header, buffers = out_of_band(cj.pack(np.tile(LARGE, 3)))
    assert len(header) < 2000
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(pickle.loads(header, buffers=buffers), 2)).unpack(), np.tile(LARGE, 3)
    )


@pytest.mark.parametrize("damage", ["flip", "cut", "swap", "parameter", "dtype"])
def test_damage_in_transit_is_found_whatever_the_codecs(damage):
    header, buffers = out_of_band(cj.pack(LARGE, cj.FixedScaleOffset(200, 77, astype="u2")))
    if damage == "flip":
        buffers[2][99] ^= 4
    elif damage == "cut":
        del buffers[-1][-2:]
    elif damage == "swap":
        buffers[:2] = buffers[1], buffers[0]
    else:
        # In a pickle, b"KM" is the integer 77 (the scale) and b"KL" is 76.
        old, new = (b"KM", b"KL") if damage == "parameter" else (b"\x02f4", b"\x02i4")
        assert header.count(old) == 1
        header = header.replace(old, new)
    with pytest.raises(cj.CorruptDataError):
        pickle.loads(header, buffers=buffers).unpack()


@pytest.mark.slow
def test_an_array_over_2_gib_round_trips():
    run_python("""
        import numpy as np, codecjar as cj
        array = np.zeros((1 << 31) + 5, "u1")
        array[-3:] = 7
        result = cj.pack(array, cj.LZ4()).unpack()
        assert result.shape == array.shape
        assert result[-4:].tolist() == [0, 7, 7, 7] and np.count_nonzero(result) == 3
    """)


def test_dumps_packs_large_arrays_and_keeps_identity():
    large, small = np.zeros(1 << 13), np.zeros((1 << 13) - 1)
    small.flags.writeable = False
    data = cj.dumps({"a": large, "b": np.array([None, large], object), "c": small})
    assert small.nbytes < len(data) < small.nbytes + 2000
    result = pickle.loads(data)
    assert result["a"] is result["b"][1]
    assert result["a"].flags.writeable
    assert result["c"].flags.writeable


def test_dumps_skips_a_filter_that_refuses_the_dtype_but_not_a_loss():
    counts = np.arange(50_000)
    rounded, same = pickle.loads(cj.dumps([LARGE, counts], [cj.BitRound(3), cj.Zstd()]))
    assert set(np.unique(rounded)) == {256, 288}
    np.testing.assert_array_equal(same, counts)
    with pytest.raises(cj.DataLossError):
        cj.dumps(counts, cj.AsType("i1"))
    for array in counts, ARRAYS["objects"]:
        with pytest.raises(cj.ConfigError):
            cj.pack(array, cj.BitRound(3))


def test_a_mask_and_a_fill_value_are_part_of_the_value_and_of_the_checksums():
    packed = cj.pack(np.ma.array([1.0, 2.0], mask=[0, 1], fill_value=-9999))
    assert packed != cj.pack(np.ma.array([1.0, 2.0], mask=[1, 0], fill_value=-9999))
    data = pickle.dumps(packed)
    for old, new in (b"\x04mask", b"\x04lask"), (np.float64(-9999).tobytes(), np.float64(-9487).tobytes()):
        assert data.count(old) == 1
        with pytest.raises(cj.CorruptDataError):
            pickle.loads(data.replace(old, new)).unpack()
