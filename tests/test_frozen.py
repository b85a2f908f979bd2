"""The stores and pickles that earlier releases wrote can still be read, and their examples still run."""

import contextlib
import pickle
import shlex
import shutil

import pytest

import codecjar as cj
from codecjar.cli.main import main

from helpers import samples
from helpers.stores import s3_server
from helpers.support import ROOT, run_python

FROZEN = sorted(path for path in (ROOT / "tests" / "frozen").iterdir() if path.is_dir())
EXAMPLES = sorted((ROOT / "tests" / "frozen_manuals").glob("*/*.py.txt"))


def test_each_release_has_samples_from_both_zarr_versions():
    releases = [folder.name.partition("-")[0] for folder in FROZEN]
    assert releases.count("0.1.0") == releases.count("0.2.0") == releases.count(cj.__version__) == 2


@pytest.mark.parametrize("folder", FROZEN, ids=lambda folder: folder.name)
def test_a_frozen_release_opens(folder):
    samples.check(folder)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_old_pickle_that_names_a_moved_module_loads_in_a_new_process(release):
    folder = ROOT / "tests" / "frozen_references" / release
    source = """
        import pathlib, pickle, sys

        def load(name):
            return pickle.loads(pathlib.Path(sys.argv[1], f"{name}.pickle").read_bytes())

        assert load("parameters") == ({"id": 33, "preset": 1},)
        for name in "snapshot", "inherited":
            assert load(name)["c/0"].to_bytes() == bytes(range(4))
        functions = {name: pickle.loads(data) for name, data in load("functions").items()}
        assert len(functions) >= 15
        assert all(function is getattr(sys.modules["codecjar"], name) for name, function in functions.items())
    """
    run_python(source, folder)


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_an_example_from_an_earlier_manual_runs(example, tmp_path, monkeypatch):
    program = source = example.read_text("utf-8")
    if (
        "__main__" in source
    ):  # The others were written for a notebook, and their workers must not import them.
        program = shutil.copy(example, tmp_path / "example.py")
    with contextlib.ExitStack() as stack:
        if "S3_ENDPOINT" in source:  # It needs a server of its own, as today's recipe writes the same name.
            monkeypatch.setenv("S3_ENDPOINT", stack.enter_context(s3_server()))
            for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
                monkeypatch.setenv(name, "test")
        run_python(program, cwd=tmp_path)  # This fails if the program does, which asserts its own results.
    if example.name == "tutorial.py.txt":
        monkeypatch.chdir(tmp_path)
        shutil.rmtree("weather.zarr")
        commands = example.with_name("tutorial.commands.txt").read_text("utf-8").splitlines()
        assert [main(shlex.split(command)[1:]) for command in commands] == [0, 0]


def test_a_new_pickle_names_only_the_top_level_package():
    """Internal modules can then be moved without breaking users' pickles."""
    public = [getattr(cj, name) for name in cj.__all__ if name not in ("testing", "BytesLike")]
    parameters = cj.LZMA(format=3, filters=[{"id": 33}]).filters
    assert b"codecjar." not in pickle.dumps([public, parameters])
