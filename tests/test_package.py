import pickle
from importlib.metadata import distribution

import pytest

import codecjar as cj

from support import run_python


def test_importing_loads_nothing_new_and_changes_nothing():
    run_python("""
        import copy, sys, threading, zarr, numcodecs.registry
        def state():
            (known,) = (value for name, value in vars(zarr.registry).items() if "codec_registries" in name)
            registries = {name: dict(classes) for name, classes in known.items()}
            return (copy.deepcopy(zarr.config.config), threading.enumerate(), registries,
                    dict(numcodecs.registry.codec_registry))

        before, modules = state(), set(sys.modules)
        import codecjar
        codecjar.Zlib(), codecjar.ZarrPipeline
        assert state() == before
        assert {name.partition(".")[0] for name in set(sys.modules) - modules} == {"codecjar"}
    """)


def test_a_repr_evaluates_in_the_packages_namespace():
    run_python("""
        import codecjar as cj
        pipeline = cj.Pipeline([{"id": "delta"}, {"id": "zlib"}])
        assert eval(repr(pipeline), vars(cj)) == pipeline
    """)


def test_no_entry_point_takes_a_name_from_zarr():
    assert not [entry for entry in distribution("codecjar").entry_points if "codecs" in entry.group]


@pytest.mark.parametrize(
    ("module", "codec", "advice"),
    [
        ("pcodec", "PCodec", "codecjar[pcodec]"),
        ("zfpy", "ZFPY", "codecjar[zfp]"),
        ("deflate", "Zlib", "deflate"),
    ],
)
def test_a_missing_library_is_named_when_it_is_needed(module, codec, advice):
    printed = run_python(f"""
        import sys; sys.modules["{module}"] = None
        import numpy as np, codecjar as cj
        pipeline = cj.Pipeline(cj.{codec}())
        header = b"zfp\\5" + (3 | 3 << 4 | 2176 << 52).to_bytes(12, "little")
        spec = cj.ArraySpec(4, "f8")
        for use in lambda: pipeline.encode(np.ones(4)), lambda: pipeline.decode(header, spec):
            try:
                use()
            except cj.MissingDependencyError as error:
                print(error)
    """)
    assert [advice in line for line in printed.splitlines()] == [True, True]


def test_every_public_name_is_listed_and_pickles_under_its_public_path():
    for name in cj.__all__:
        value = getattr(cj, name)
        if isinstance(value, type):
            assert value.__module__ == "codecjar", name
    assert set(cj.__all__) <= set(dir(cj))


@pytest.mark.parametrize(
    ("kind", "also"),
    [
        (cj.ConfigError, ValueError),
        (cj.DataLossError, ValueError),
        (cj.CorruptDataError, ValueError),
        (cj.MissingDependencyError, ImportError),
    ],
)
def test_errors_pickle_with_their_details(kind, also):
    error = pickle.loads(pickle.dumps(kind("no", codec="Zlib", key="c/0", value=3.5)))
    assert type(error) is kind
    assert isinstance(error, cj.CodecError)
    assert isinstance(error, also)
    assert (str(error), error.codec, error.key, error.value) == ("no (in chunk 'c/0')", "Zlib", "c/0", 3.5)
