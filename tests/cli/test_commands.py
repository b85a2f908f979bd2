"""The `codecjar` command: its output, exit statuses and error messages."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import codecjar as cj
from codecjar.cli.main import main
from codecjar.tools import formatting

from helpers.support import CODECS, field, needs_posix

DATA = field((30, 40))


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run the command in a folder that has `a.npy` and `a.zarr`; return its status and both outputs."""
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", DATA)
    cj.create_array("a.zarr", data=DATA, chunks=(10, 40), zarr_format=2)
    return lambda *arguments: (main(arguments), *capsys.readouterr())


def test_the_pipeline_that_suggest_prints_is_valid_python_and_a_valid_codecs_option(run):
    status, printed, _ = run("suggest", "a.npy", "--max-error", "0.01")
    line = printed.splitlines()[-1]
    assert (status, type(eval(line))) == (0, cj.Pipeline)
    assert (
        run(
            "convert",
            "a.zarr",
            "b.zarr",
            "--zarr-format",
            "3",
            "--codecs",
            line,
            "--chunks",
            "5,8",
            "--shards",
            "40",
        )[0]
        == 0
    )
    new = cj.open_array("b.zarr")
    assert (new.chunks, new.shards) == ((5, 8), (40, 40))
    np.testing.assert_allclose(new[...], DATA, rtol=0, atol=0.01)
    for entry in json.loads(run("suggest", "a.zarr", "--json")[1]):
        assert entry["ratio"] > 0
        assert len(formatting.parse_pipeline(entry["pipeline"])) > 0


@pytest.mark.parametrize(
    "codec", [*CODECS, cj.LZMA(3, filters=[{"id": 33}]), zarr.codecs.TransposeCodec(order=(0,))], ids=repr
)
def test_any_codec_round_trips_through_formatting_and_parsing(codec):
    pipeline = cj.Pipeline(codec)
    for text in (
        formatting.format_pipeline(pipeline),
        repr(pipeline),
        f" codecs = [{formatting.format_pipeline(pipeline, 'cj.')}]",
    ):
        assert formatting.parse_pipeline(text) == pipeline


def test_exit_status_is_1_for_damage_and_2_for_an_unknown_codec(run):
    Path("a.zarr/0.0").unlink()
    status, printed, errors = run("verify", f"file://{Path('a.zarr').absolute()}")
    assert (status, errors) == (0, "")
    assert "no checksum" in printed
    assert "1 missing" in printed
    Path("a.zarr/1.0").write_text("junk")
    status, printed, _ = run("verify", "a.zarr", "--json")
    assert (status, list(json.loads(printed)["damaged"])) == (1, ["1.0"])
    assert run("convert", "a.zarr", "b.zarr", "--chunks", "7")[0] == 1
    Path("a.zarr/.zarray").write_text(Path("a.zarr/.zarray").read_text().replace("zstd", "rare"))
    for arguments in ("verify", "a.zarr"), ("convert", "a.zarr", "c.zarr"):
        status, _, errors = run(*arguments)
        assert (status, errors.count("\n")) == (2, 1)
        assert "'rare' is not installed" in errors


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["polish"],
        ["verify"],
        ["verify", "nothing"],
        ["verify", "a.zarr/0.0"],
        ["compare", "a.zarr"],
        ["compare", "a.zarr", "a.npy", "--max-error", "x"],
        ["compare", "a.zarr", "a.npy", "--plot", "a.txt"],
        ["info", "a.zarr", "--import", "no_such_module"],
        ["convert", "a.zarr", "b", "--chunks", "time=3"],
        ["verify", "nope://a"],
        ["suggest", "a.zarr/.zarray"],
        ["suggest", "a.npy", "--max-error", "-1"],
        ["convert", "a.zarr", "a.zarr"],
        ["convert", "a.zarr", "b", "--zarr-format", "4"],
        ["convert", "a.zarr", "b", "--chunks", "a,b"],
        *(
            ["convert", "a.zarr", "b", "--codecs", text]
            for text in (
                "",
                "Zstd",
                "Zstd(",
                "Zsdt()",
                "Zstd(99)",
                "Zstd(levle=1)",
                "open('b', 'w')",
                "Zstd(open('b', 'w'))",
                "Zstd(**{})",
            )
        ),
    ],
    ids=" ".join,
)
def test_a_usage_error_prints_one_line_and_exits_with_status_2(arguments, run):
    status, printed, errors = run(*arguments)
    assert (status, printed, errors.count("\n")) == (2, "", 1)
    assert errors.startswith("codecjar: ")
    assert sorted(os.listdir()) == ["a.npy", "a.zarr"]


@pytest.mark.slow
@needs_posix
def test_a_terminal_shows_progress_bars_and_escapes_array_names(tmp_path):
    import pty

    # Rich markup, the escape code that clears the screen, a newline and a right-to-left override.
    name = "[red]\x1b[2J\n\u202eé"
    cj.open_group(tmp_path).create_array(name, data=DATA)
    (tmp_path / name / "c/0/0").write_text("junk")
    controller, terminal = pty.openpty()
    with os.fdopen(controller, "rb", buffering=0) as screen:
        status = subprocess.run(
            [sys.executable, "-m", "codecjar", "verify", tmp_path], stdout=terminal, stderr=terminal
        ).returncode
        shown = screen.read(1 << 16).decode()
        os.close(terminal)
    assert status == 1
    assert "100%" in shown
    assert r"damaged: [red]\x1b[2J\n\u202eé/c/0/0" in shown
    assert "\x1b[2J" not in shown


def test_a_missing_cli_extra_gives_the_install_command():
    script = "import sys; sys.modules['click'] = None; from codecjar.cli.main import main; sys.exit(main())"
    # numcodecs imports google-crc32c, which has no extension for free-threaded Python.
    python = [sys.executable, "-W", "ignore:As the c extension couldn't be imported:RuntimeWarning"]
    result = subprocess.run([*python, "-c", script, "verify", "x"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert 'pip install "codecjar[cli]"' in result.stderr
