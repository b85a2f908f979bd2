"""What earlier releases stored still opens, whole."""

import pytest

import codecjar as cj

import samples
from support import ROOT

FROZEN = sorted(path for path in (ROOT / "tests" / "frozen").iterdir() if path.is_dir())


def test_each_release_has_samples_from_both_zarr_versions():
    releases = [folder.name.partition("-")[0] for folder in FROZEN]
    assert releases.count("0.1.0") == releases.count(cj.__version__) == 2


@pytest.mark.parametrize("folder", FROZEN, ids=lambda folder: folder.name)
def test_a_frozen_release_opens(folder):
    samples.check(folder)
