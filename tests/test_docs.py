"""The examples in the manual run, and its reference pages and figures are complete and consistent."""

import re
import shlex
import shutil
import statistics

import numpy as np
import pytest
import zarr

import codecjar as cj
from codecjar.cli.main import main
from codecjar.core.registry import built_in_classes
from codecjar.core.traits import Traits

from helpers.support import ROOT, run_python

EXAMPLES = ROOT / "docs" / "examples"
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8") and page.name != "recipes.md"
]


# Maps the title of each recipe to the text of its section.
RECIPES = dict(
    re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", (ROOT / "docs/recipes.md").read_text("utf-8"), re.M)
)


def code_in(text, language="python"):
    """Join the fenced code blocks in `language` from a Markdown text."""
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M))


def test_every_trait_and_hook_of_a_codec_is_documented():
    roles = cj.ArrayArrayCodec, cj.ArrayBytesCodec, cj.BytesBytesCodec
    codecjar_bases = [
        base for role in roles for base in role.__mro__ if base.__module__.startswith("codecjar")
    ]
    zarr_interface = {*dir(zarr.abc.codec.ArrayArrayCodec), "is_fixed_size", "to_numcodecs"}
    hooks = {
        name for base in codecjar_bases for name in vars(base) if not name.startswith("_")
    } - zarr_interface
    page = (ROOT / "docs/own-codec.md").read_text("utf-8")
    names = [*hooks, *Traits.__dataclass_fields__]
    assert [name for name in names if not re.search(rf"[`.]{name}[`(]", page)] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_code_of_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    text = page.read_text("utf-8")
    run_python(code_in(text), cwd=tmp_path)
    # These pages repeat their steps as shell commands, which write the same store again.
    if store := {"tutorial.md": "weather.zarr", "archives.md": "era5.zarr"}.get(page.name):
        monkeypatch.chdir(tmp_path)
        shutil.rmtree(store)
        assert {main(shlex.split(line)[1:]) for line in code_in(text, "console").splitlines()} == {0}


@pytest.mark.slow
@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_runs_by_itself(title, request, tmp_path, monkeypatch):
    if "S3_ENDPOINT" in (code := code_in(RECIPES[title])):
        monkeypatch.setenv("S3_ENDPOINT", request.getfixturevalue("s3"))
        for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
            monkeypatch.setenv(name, "test")
    assert "assert" in code
    run_python(code, cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda script: script.name)
def test_an_example_runs(script, tmp_path):
    assert "equal to the original" in run_python(script, cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "array", [np.float64(3), np.arange(14, dtype=">i2").reshape(2, 7).T, np.array(["a", "bc"])]
)
def test_the_quick_start_takes_a_file(array, tmp_path):
    np.save(tmp_path / "mine.npy", array)
    printed = run_python(EXAMPLES / "quickstart.py", tmp_path / "mine.npy", cwd=tmp_path)
    assert f"{array.nbytes} bytes" in printed
    assert "equal to the original" in printed


@pytest.mark.parametrize("page", ["codecs.md", "guarantees.md"])
def test_the_reference_has_every_codec(page):
    text = (ROOT / "docs" / page).read_text("utf-8")
    assert [cls for cls in built_in_classes().values() if f"`{cls.__name__}" not in text] == []


def test_the_speedups_in_the_readme_summarise_every_row_of_the_benchmarks():
    text = (ROOT / "docs/benchmarks.md").read_text("utf-8")

    def ratios(start, columns):
        """Return the numbers in the last `columns` columns of the table whose header begins with `start`."""
        rows = text[text.index(start) :].partition("\n\n")[0].splitlines()[2:]
        return [float(cell) for row in rows for cell in row.strip("| ").split("|")[-columns:]]

    kinds = [
        ratios("| Operation | codecjar | enable", 1),
        ratios("| Job | codecjar", 1),
        ratios("| Job | fsspec", 2),
        ratios("| Overwriting | codecjar", 1),
        ratios("| From one chunk", 1),
        ratios("| Through xarray", 1),
    ]
    readme = (ROOT / "README.md").read_text("utf-8")
    for found in kinds:
        assert f"| {len(found)} | {statistics.geometric_mean(found):.2f} | {min(found):.2f} |" in readme
