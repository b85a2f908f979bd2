import gc
import sys
import tempfile

import pytest

from helpers.pool_tasks import eventually, segments_of


@pytest.fixture(params=["anonymous", "files"])
def leftovers(request, tmp_path_factory, monkeypatch):
    """Runs a test on both kinds of segment. It returns those that exist, and none may outlive the test."""
    if sys.platform != "linux":
        pytest.skip("looks at /proc")
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("temporary")))
    monkeypatch.setattr("codecjar.transport.segments._folders", [])
    if request.param == "files":  # as on macOS
        monkeypatch.delattr("os.memfd_create")
    gc.collect()
    before = segments_of()

    def found():
        return segments_of() - before | {path.name for path in folder.glob("codecjar-*/*")}

    yield found
    assert eventually(lambda: not found() or (gc.collect() and False))
