"""The fixture that checks for leaked shared-memory segments."""

import gc
import sys
import tempfile

import pytest

from helpers.pool_tasks import eventually, segments_of
from helpers.support import needs_memfd


@pytest.fixture(params=[pytest.param("anonymous", marks=needs_memfd), "files"])
def leftovers(request, tmp_path_factory, monkeypatch):
    """Run a test with anonymous and with file-backed segments, and fail if any outlives it.

    The value is a function that returns the names of the test's segments that still exist.
    """
    if sys.platform != "linux":
        pytest.skip("looks at /proc")
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("temporary")))
    monkeypatch.setattr("codecjar.transport.segments._folders", [])
    if request.param == "files":  # as on macOS
        monkeypatch.delattr("os.memfd_create", raising=False)
    gc.collect()
    before = segments_of()

    def live_segments():
        return segments_of() - before | {path.name for path in folder.glob("codecjar-*/*")}

    def all_released():
        if not live_segments():
            return True
        gc.collect()  # a reference cycle may hold one, so collect before the next poll
        return False

    yield live_segments
    assert eventually(all_released)
