"""The manual's examples run."""

import re

import numpy as np
import pytest

from codecjar.codecs.registry import built_in

from support import ROOT, run_python

EXAMPLES = ROOT / "docs" / "examples"
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_python_runs_from_top_to_bottom(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(
        "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)), "utf-8"
    )
    run_python(script, cwd=tmp_path)


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda script: script.name)
def test_an_example_runs(script, tmp_path):
    assert "equal to the original" in run_python(script, cwd=tmp_path)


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
    assert [cls for cls in built_in().values() if f"`{cls.__name__}" not in text] == []
