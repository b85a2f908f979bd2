"""Validation of codec lists: every function that takes one accepts and refuses the same lists.

"Plain zarr" means zarr with its default codec pipeline.
"""

import pickle
import shutil
from dataclasses import replace

import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import TransposeCodec

import codecjar as cj
from codecjar._zarr_compat import evolve_gets_filtered_dtype
from codecjar.testing import check_codec

from helpers.error_bounds import stated_bound
from helpers.support import CODECS, ROOT, field, name_of, round_trip, run_python, sample_for, zarr_arguments
from helpers.user_codecs import Creep, Keep, Negated, Snap, Steps, WidenZarrsWay, Xor

DATA = np.round(field((8, 8), "f8"))


def create_under_enable(codecs, **options):
    with cj.enable():
        return zarr.create_array({}, shape=DATA.shape, dtype="f8", **zarr_arguments(*codecs), **options)


def write_with_plain_zarr(codecs, **options):
    """Create an array and write to it, because older zarr lets a codec object only at the first write."""
    array = zarr.create_array({}, shape=DATA.shape, dtype="f8", **zarr_arguments(*codecs), **options)
    assert not evolve_gets_filtered_dtype(), "this zarr lets the codecs refuse at creation"
    array[...] = DATA


CALLERS = {
    "pipeline": lambda codecs: cj.Pipeline(codecs).encode(DATA),
    "pack": lambda codecs: cj.pack(DATA, codecs),
    "handle": lambda codecs: cj.create_array({}, shape=DATA.shape, dtype="f8", **zarr_arguments(*codecs)),
    "zarr_kwargs": lambda codecs: cj.zarr_kwargs(codecs, DATA),
    "convert": lambda codecs: cj.convert(zarr.create_array({}, data=DATA), {}, codecs=codecs),
    "enable": create_under_enable,
    "enable, sharded": lambda codecs: create_under_enable(codecs, chunks=(4, 4), shards=(8, 8)),
    "plain": write_with_plain_zarr,
    "plain, sharded": lambda codecs: write_with_plain_zarr(codecs, chunks=(4, 4), shards=(8, 8)),
}


@pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
@pytest.mark.parametrize(
    "codecs",
    [
        [cj.Delta(), Keep(), cj.Quantize(0)],
        [cj.Delta(), Negated(), TransposeCodec(order=(0, 1)), cj.BitRound(3)],
        [cj.Delta(), Snap()],
        [cj.Delta(), Keep(), Creep()],
        [cj.Delta(), Keep(), cj.ZFPY(tolerance=1)],
    ],
    ids=str,
)
def test_a_lossy_codec_anywhere_after_delta_is_refused(caller, codecs):
    """Decoding sums the differences, so their errors would add up without bound."""
    with pytest.raises(cj.ConfigError, match="after Delta"):
        caller(codecs)


def test_a_filter_that_uses_zarrs_metadata_hook_does_not_hide_a_lossy_codec_after_delta():
    with pytest.raises(cj.ConfigError, match="after Delta"):
        zarr.create_array({}, data=DATA.astype("i2"), filters=[cj.Delta(), WidenZarrsWay(), Snap()])


def test_a_codec_with_a_bound_of_zero_may_follow_delta():
    np.testing.assert_array_equal(round_trip([cj.Delta(), Snap(0)], DATA), DATA)


class LossyWhenLarge(Keep, codec_name="tests.lossy_when_large"):
    """Is exact for values up to 1000, and rounds larger ones down to a multiple of 8."""

    def error_bound(self, data, spec):
        return np.where(abs(data) > 1000, 8, 0)

    def encode_chunk(self, data, spec):
        return np.where(abs(data) > 1000, data // 8 * 8, data)


def test_a_codec_that_is_lossy_only_for_some_values_loses_nothing_after_delta():
    values = np.cumsum(np.full(99, 1007))
    np.testing.assert_array_equal(round_trip([cj.Delta(), LossyWhenLarge()], values), values)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("shuffle", [cj.Shuffle(4), numcodecs.Shuffle(4)], ids=["codecjar", "numcodecs"])
def test_a_shuffle_after_a_compressor_is_refused_in_both_formats(zarr_format, shuffle):
    codecs = [cj.Zstd(), shuffle]
    for use in (
        lambda: cj.create_array({}, shape=8, dtype="f4", zarr_format=zarr_format, compressors=codecs),
        lambda: cj.zarr_kwargs(codecs, DATA, zarr_format=zarr_format),
        lambda: cj.zarr_kwargs(codecs, zarr_format=zarr_format),
        lambda: cj.convert(zarr.create_array({}, data=DATA), {}, codecs=codecs, zarr_format=zarr_format),
    ):
        with pytest.raises(cj.ConfigError, match="elementsize=1"):
            use()


@pytest.mark.parametrize("fill_value", [0, np.nan, 0.5])
@pytest.mark.parametrize("create", [cj.create_array, zarr.create_array])
def test_a_users_filter_may_replace_the_dtype_in_its_spec(create, fill_value):
    array = create({}, data=DATA, filters=[cj.BitRound(20), Steps()], fill_value=fill_value)
    assert abs(array[...] - DATA).max() <= 2


def test_a_transpose_that_plain_zarr_would_misread_stores_nothing():
    store = {}
    with pytest.raises(cj.ConfigError, match="transpose"):
        zarr.create_array(store, data=DATA, filters=[cj.Delta(), Keep(), TransposeCodec(order=(1, 0))])
    assert set(store) <= {"zarr.json"}


@pytest.mark.parametrize("codec", [*CODECS, cj.ZFPY(tolerance=0.5), cj.ZFPY(2, rate=4)], ids=name_of)
def test_the_declared_bound_matches_the_manual(codec):
    data = sample_for(codec)
    np.testing.assert_allclose(codec.error_bound(data, cj.ArraySpec.of(data)), stated_bound(codec, data))


@pytest.mark.parametrize("codec", [Snap(), Steps(), Creep()], ids=name_of)
def test_a_users_lossy_codec_keeps_the_contract_and_its_fill_value_or_raises(codec):
    check_codec(codec, DATA)
    data = np.array([1.0, -9999, 7])
    if isinstance(codec, Snap):
        assert round_trip(codec, data, -9999).tolist() == [0, -9999, 8]
    else:
        with pytest.raises(cj.DataLossError, match="the fill value"):
            round_trip(codec, data, -9999)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("create", [cj.create_array, zarr.create_array])
def test_a_users_codec_that_misses_its_bound_raises(create, value):
    with pytest.raises(cj.DataLossError, match="Steps cannot store"):
        create({}, data=np.array([1, value]), filters=[Steps()])


class Truncates(cj.BytesBytesCodec, codec_name="tests.truncates"):
    """Keeps only the top 16 bits of each float64, and declares `bound` as its error."""

    bound: float

    def error_bound(self, data, spec):
        return self.bound

    def encode_chunk(self, data, spec):
        return np.frombuffer(data, "u8") >> 48 << 48

    def decode_chunk(self, data, spec, *, limit, out=None):
        return data


def test_a_lossy_bytes_codec_is_held_to_its_bound_too():
    assert 0 < abs(round_trip(Truncates(16), DATA) - DATA).max() <= 16
    with pytest.raises(cj.DataLossError, match="within its bound"):
        cj.create_array({}, data=DATA, chunks=(2, 2), compressors=Truncates(0.1))


def test_a_shuffle_after_a_users_codec_of_unstated_size_works():
    array = zarr.create_array({}, data=DATA, compressors=[Xor(), cj.Shuffle()])
    np.testing.assert_array_equal(array[...], DATA)


@pytest.mark.parametrize("create", [cj.create_array, zarr.create_array])
def test_a_refused_dtype_is_named_at_creation_whatever_the_fill_value(create):
    with pytest.raises(cj.ConfigError, match="needs an integer or float dtype"):
        create({}, shape=4, dtype="c8", fill_value=7, filters=[cj.FixedScaleOffset(0, 10, astype="i4")])


def test_delta_is_skipped_for_boolean_arrays_in_a_tree():
    arrays = {"flags": np.resize([True, False], 1 << 17), "counts": np.arange(1 << 15)}
    codecs = [cj.Delta(), cj.Zstd()]
    source = zarr.open_group({})
    tree = zarr.open_group({})
    for name, values in arrays.items():
        source.create_array(name, data=values)
    cj.convert(source, target := {}, codecs=codecs)
    cj.write_tree(tree, arrays, codecs)
    for result in zarr.open_group(target), tree, pickle.loads(cj.dumps(arrays, codecs)):
        for name, values in arrays.items():
            np.testing.assert_array_equal(result[name][...], values)
    assert [len(zarr.open_group(target)[name].filters) for name in arrays] == [0, 1]


def test_a_codec_is_given_specs_that_equal_a_plain_array_spec():
    seen = []

    def encoded_spec(self, spec):
        seen.append(spec)
        return replace(spec)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Keep, "encoded_spec", encoded_spec)
        round_trip([cj.BitRound(3), Keep()], DATA)
    assert set(seen) == {cj.ArraySpec.of(DATA)}


NEW_CODEC_SOURCE = '''
import numpy as np
from codecjar.codecs.roles import BytesBytesCodec

class Halve(BytesBytesCodec, codec_name="halve", stored_as="example_halve", format_2_id="example_halve",
            readers="the example", finds_damage=True):
    """Takes only data whose halves are the same."""
    key: int = 1
    @classmethod
    def propose(cls, goal):
        return [] if goal.before else [cls()]
    def encode_chunk(self, data, spec):
        return bytes(data)[: len(data) // 2]
    def decode_chunk(self, data, spec, *, limit, out=None):
        return bytes(data) * 2
'''


@pytest.mark.slow
def test_a_new_built_in_codec_needs_one_file_and_may_have_a_name_unknown_to_zarr(tmp_path):
    shutil.copytree(ROOT / "src" / "codecjar", tmp_path / "codecjar")
    (tmp_path / "codecjar/codecs/compressors/halve.py").write_text(NEW_CODEC_SOURCE)
    run_python(
        """
        import pickle, warnings, numcodecs.registry, numpy as np, pytest, zarr, codecjar as cj
        warnings.filterwarnings("error", category=zarr.errors.ZarrUserWarning, message="Codec")
        data = np.tile(np.random.default_rng(0).integers(0, 256, 500, "u1"), 2)
        halve = cj.as_codec({"name": "example_halve"})
        for options in {"shards": (2000,)}, {"zarr_format": 2}:
            store = {}
            group = cj.open_group(store, zarr_format=options.pop("zarr_format", 3))
            array = group.create_array("a", data=data, chunks=(1000,), compressors=halve, **options)
            with pytest.raises((KeyError, ValueError)):
                zarr.open_array(store, path="a", mode="r")
            with cj.enable():
                zarr.consolidate_metadata(store)
                enabled = zarr.open_group(store)["a"]
            group = cj.open_group(store)
            assert list(group) == ["a"]
            cj.convert(store, copy := {}, chunks=1000, codecs=[halve, cj.Zstd()])
            array = pickle.loads(pickle.dumps(array))
            for found in enabled, group["a"], cj.open_array(copy, path="a"), array:
                assert (found[...] == data).all()
            assert cj.verify(store).ok and not cj.verify(store).unprotected
        assert "example_halve" not in numcodecs.registry.codec_registry
        assert any(entry.readers == "the example" for entry in cj.suggest(data))
        """,
        cwd=tmp_path,
    )
