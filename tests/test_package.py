"""The package as a whole: side effects of importing it, optional dependencies, public names and errors."""

import ast
import graphlib
import pickle
import re
import shutil
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest

import codecjar as cj
from codecjar.core.registry import built_in_classes

from helpers.support import ROOT, run_python


@pytest.mark.slow
def test_importing_loads_no_other_package_and_changes_no_global_state():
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
        # These only give public names to classes that zarr has loaded already.
        aliases = {"zarr.abc.buffer", "zarr.buffer", "zarr.buffer.cpu", "zarr.buffer.gpu"}
        assert {name.partition(".")[0] for name in set(sys.modules) - modules - aliases} == {"codecjar"}
    """)


@pytest.mark.slow
def test_a_repr_evaluates_in_the_packages_namespace():
    run_python("""
        import codecjar as cj
        pipeline = cj.Pipeline([{"id": "delta"}, {"id": "zlib"}])
        assert eval(repr(pipeline), vars(cj)) == pipeline
    """)


def test_no_entry_point_overrides_a_codec_name_in_zarr():
    assert not [entry for entry in distribution("codecjar").entry_points if "codecs" in entry.group]


@pytest.mark.slow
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
        # A valid zfp header, so that decoding gets as far as needing the library.
        header = b"zfp\\5" + (3 | 3 << 4 | 2176 << 52).to_bytes(12, "little")
        spec = cj.ArraySpec(4, "f8")
        for use in lambda: pipeline.encode(np.ones(4)), lambda: pipeline.decode(header, spec):
            try:
                use()
            except cj.MissingDependencyError as error:
                print(error)
    """)
    assert [advice in line for line in printed.splitlines()] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "version", "codec"), [("pcodec", "0.3.6", "PCodec"), ("deflate", "0.5.0", "GZip")]
)
def test_a_library_that_is_too_old_is_named_with_its_version(module, version, codec):
    data = bytes(cj.Pipeline(getattr(cj, codec)()).encode(np.ones(4)))
    run_python(f"""
        import numpy as np, pytest, {module}, codecjar as cj
        {module}.__version__ = "{version}"
        pipeline = cj.Pipeline(cj.{codec}())
        for use in lambda: pipeline.encode(np.ones(4)), lambda: pipeline.decode({data!r}, np.ones(4)):
            with pytest.raises(cj.MissingDependencyError, match="or later, and {version} is installed"):
                use()
        assert not [entry for entry in cj.suggest(np.arange(99.0)) if "{codec}" in repr(entry.pipeline)]
    """)


def test_minimum_versions_in_the_source_match_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = project["dependencies"], *project["optional-dependencies"].values()
    declared = {requirement.partition(",")[0] for requirements in lists for requirement in requirements}
    source = "".join(path.read_text("utf-8") for path in Path(cj.__file__).parent.rglob("*.py"))
    required = set(re.findall(r'"(\w+>=[\d.]+)"', source))
    assert len(required) > 5
    assert required <= declared


def test_the_lists_of_public_names_agree():
    """`__all__`, the imports for type checkers and the lazily loaded names are the same set."""
    module = ast.parse(Path(cj.__file__).read_text("utf-8"))
    for_type_checkers = {
        alias.name: node.module
        for node in ast.walk(module)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("codecjar")
        for alias in node.names
    }
    loadable = {*cj._HOMES, *(cls.__name__ for cls in built_in_classes().values()), "testing"} - set(
        cj._IN_PICKLES
    )
    assert set(cj.__all__) == set(for_type_checkers) == loadable
    for name, home in for_type_checkers.items():
        assert getattr(__import__(home, fromlist=[name]), name) is getattr(cj, name)


@pytest.mark.slow
def test_the_package_works_from_a_zip_file(tmp_path):
    archive = shutil.make_archive(tmp_path / "package", "zip", Path(cj.__file__).parent.parent, "codecjar")
    script = (
        "import sys; sys.path.insert(0, sys.argv[1]); import codecjar as cj; print(cj.__file__, cj.LZ4())"
    )
    assert run_python(script, archive).startswith(archive)


@pytest.mark.slow
def test_there_are_no_import_cycles():
    root = Path(cj.__file__).parent
    imports = {}
    for path in root.rglob("*.py"):
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        nodes = [
            node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)
        ]
        imports[name] = set()
        for node in nodes:
            # In `from a import b`, either `a` or `a.b` may be the module that is imported.
            for alias in node.names:
                imports[name].update([node.module, f"{node.module}.{alias.name}"])
    del imports["codecjar"]  # it imports for type checkers only
    order = graphlib.TopologicalSorter({name: found & set(imports) for name, found in imports.items()})
    assert len(list(order.static_order())) == len(imports)


def test_every_public_name_is_listed_and_pickles_under_its_public_path():
    for name in cj.__all__:
        value = getattr(cj, name)
        if isinstance(value, type):
            assert value.__module__ == "codecjar", name
    assert set(cj.__all__) <= set(dir(cj))


@pytest.mark.parametrize(
    ("error_class", "builtin_base"),
    [
        (cj.ConfigError, ValueError),
        (cj.DataLossError, ValueError),
        (cj.CorruptDataError, ValueError),
        (cj.MissingDependencyError, ImportError),
    ],
)
def test_errors_pickle_with_their_details(error_class, builtin_base):
    error = pickle.loads(pickle.dumps(error_class("no", codec="Zlib", key="c/0", value=3.5)))
    assert type(error) is error_class
    assert isinstance(error, cj.CodecError)
    assert isinstance(error, builtin_base)
    assert (str(error), error.codec, error.key, error.value) == ("no (in chunk 'c/0')", "Zlib", "c/0", 3.5)
