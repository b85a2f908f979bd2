"""What earlier releases stored still opens, whole."""

import pytest

import samples
from support import ROOT

FROZEN = sorted(path for path in (ROOT / "tests" / "frozen").iterdir() if path.is_dir())


def test_there_are_samples_from_both_zarr_versions():
    assert len(FROZEN) >= 2


@pytest.mark.parametrize("folder", FROZEN, ids=lambda folder: folder.name)
def test_a_frozen_release_opens(folder):
    samples.check(folder)
