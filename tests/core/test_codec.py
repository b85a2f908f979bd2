"""User-defined codecs: their registration, configuration and pickling."""

import pickle

import numpy as np
import pytest
import zarr

import codecjar as cj
from codecjar.testing import check_codec

from helpers.support import run_python, zarr_arguments
from helpers.user_codecs import Reversed, Widen, WidenZarrsWay, Xor

SOURCE = """
import codecjar as cj
class {title}(cj.BytesBytesCodec, codec_name={name!r}):
    step: int = {step}
    def encode_chunk(self, data, spec): return bytes((byte + self.step) % 256 for byte in data)
    def decode_chunk(self, data, spec, *, limit, out=None):
        return bytes((byte - self.step) % 256 for byte in data)
"""


def define(title, name, step=1):
    """Define a codec class called `title`, registered as `name`, as if at the top level of this module."""
    namespace = {"__name__": __name__}
    exec(SOURCE.format(title=title, name=name, step=step), namespace)
    return namespace[title]


class Faster(cj.Zstd):
    """A subclass that changes a default and has no codec name of its own."""

    level: int = -3


@pytest.mark.parametrize(
    "codec", [Xor(), Xor(3, [1], {"a": [2]}), Widen(), WidenZarrsWay(), Reversed("x")], ids=repr
)
def test_a_users_codec_keeps_the_contract_and_reopens(codec, tmp_path):
    data = np.arange(24, dtype="i2").reshape(4, 6)
    check_codec(codec, data)
    zarr.create_array(tmp_path, data=data, chunks=(2, 3), **zarr_arguments(codec))
    reopened = zarr.open_array(tmp_path)
    assert codec in reopened.metadata.codecs
    np.testing.assert_array_equal(reopened[...], data)


def test_numpy_values_in_fields_are_serialised_as_plain_json():
    assert Xor(np.uint8(3), np.arange(2), {"a": np.dtype("f4")}).to_dict() == {
        "name": "tests.xor",
        "configuration": {"key": 3, "tags": [0, 1], "options": {"a": "<f4"}},
    }


@pytest.mark.parametrize("name", ["zlib", "numcodecs.zlib", "transpose", "tests.xor", "tests.async_only"])
def test_a_name_that_is_already_registered_is_refused(name):
    with pytest.raises(cj.ConfigError, match="belongs to"):
        define("Thief", name)


def test_defining_a_class_again_replaces_it():
    """This is what happens when a notebook cell is run again."""
    define("Cell", "tests.cell", 1)
    second = define("Cell", "tests.cell", 2)
    assert cj.as_codec({"name": "tests.cell"}) == second(2)
    assert zarr.registry.get_codec_class("tests.cell") is second


def test_a_local_class_is_refused_with_the_reason():
    with pytest.raises(cj.ConfigError, match="inside a function, where pickle"):

        class Local(cj.BytesBytesCodec, codec_name="tests.local"):
            pass


def test_a_subclass_without_a_name_is_not_registered():
    assert type(cj.as_codec(Faster().to_dict())) is cj.Zstd
    assert pickle.loads(pickle.dumps(Faster())) == Faster(-3)


def test_a_pickle_from_before_a_field_was_added_loads():
    # A pickle of Zstd whose state is {"level": 7}, with no `checksum`.
    old = b"ccopyreg\n__newobj__\n(ccodecjar\nZstd\ntR(dVlevel\nI7\nsb."
    assert pickle.loads(old) == cj.Zstd(7, checksum=False)


@pytest.mark.slow
def test_a_codec_defined_in_main_loads_in_another_process_with_cloudpickle(tmp_path):
    path = tmp_path / "pickle"
    run_python(
        SOURCE.format(title="Mine", name="mine", step=1)
        + "import cloudpickle, sys; open(sys.argv[1], 'wb').write(cloudpickle.dumps(cj.Pipeline(Mine(5))))",
        path,
    )
    printed = run_python(
        """
        import pickle, sys, numpy as np
        pipeline = pickle.load(open(sys.argv[1], "rb"))
        print(pipeline, pipeline.to_dict(), list(pipeline.encode(np.ones(2, "u1"))))
        """,
        path,
    )
    assert (
        printed
        == "Pipeline([Mine(step=5)]) {'codecs': [{'name': 'mine', 'configuration': {'step': 5}}]} [6, 6]\n"
    )


@pytest.mark.slow
def test_a_subclass_stays_out_of_suggest_unless_it_proposes_itself():
    printed = run_python("""
        from dataclasses import KW_ONLY
        import numpy as np, codecjar as cj

        class Keyed(cj.Zstd, codec_name="example.keyed"):
            _: KW_ONLY
            key_id: str

        class Differences(cj.AxisDelta, codec_name="example.differences"):
            _: KW_ONLY
            key_id: str

        class Proposing(cj.Zstd, codec_name="example.proposing"):
            @classmethod
            def propose(cls, goal):
                print("asked", cls.__name__)
                return ()

        class Child(Proposing, codec_name="example.child"):
            pass

        assert cj.suggest(np.arange(900, dtype="i4").reshape(30, 30))
    """)
    assert set(printed.splitlines()) == {"asked Proposing"}


class OnlyInFormat2(cj.BytesBytesCodec, format_2_id="zlib"):
    level: int = 3


def test_a_codec_without_a_name_still_has_its_numcodecs_equivalent():
    assert OnlyInFormat2().to_numcodecs().get_config() == {"id": "zlib", "level": 3}
