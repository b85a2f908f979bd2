import gc
import os
import zlib
from collections import Counter
from contextlib import nullcontext

import pytest
import zarr
from hypothesis import HealthCheck, settings

import codecjar as cj

from stores import s3_server

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("CODECJAR_EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--half", type=int, choices=[1, 2], help="of the slow tests' cases, run only this half")


def pytest_collection_modifyitems(config, items):
    """Deal out each slow test's cases, by a count of bits so that both halves get some of every parameter."""
    if half := config.getoption("--half"):
        seen, kept, left = Counter(), [], []
        for item in items:
            test = item.nodeid.partition("[")[0]
            its_half = 1 + (zlib.crc32(test.encode()) + seen[test].bit_count()) % 2
            seen[test] += 1
            (left if item.get_closest_marker("slow") and its_half != half else kept).append(item)
        items[:] = kept
        config.hook.pytest_deselected(items=left)
    gc.freeze()  # or every full collection walks all that was imported


@pytest.fixture(scope="session")
def s3():
    """The address of an S3 server on loopback."""
    with s3_server() as endpoint:
        yield endpoint


@pytest.fixture(params=["handle", "enabled"])
def engine(request):
    """The module whose `create_array`, `open_array` and `open_group` give arrays on our engine."""
    with cj.enable() if request.param == "enabled" else nullcontext():
        yield zarr if request.param == "enabled" else cj
