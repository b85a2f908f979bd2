"""Fixtures, the Hypothesis profile and the `--slow` option that all tests share."""

import gc
import os

import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import codecjar as cj

from helpers.stores import s3_server

# Stop the S3 clients from asking the EC2 metadata service for credentials.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("CODECJAR_EXAMPLES", 100)),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take seconds each")


@given(st.none())
def start_hypothesis(value):
    """Make Hypothesis register its random generator, which must happen before `gc.freeze`.

    Hypothesis warns unless `gc.get_referrers` finds the generator's holder, and that skips frozen objects.
    """


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    start_hypothesis()
    gc.freeze()  # or every full collection walks all that was imported


@pytest.fixture(scope="session")
def s3():
    """The address of an S3 server on loopback."""
    with s3_server() as endpoint:
        yield endpoint


@pytest.fixture(params=["handle", "enabled"])
def engine(request):
    """A module whose `create_array`, `open_array` and `open_group` give arrays on codecjar's engine.

    A test that uses this runs twice: with codecjar itself, and with zarr under `cj.enable()`.
    """
    if request.param == "enabled":
        with cj.enable():
            yield zarr
    else:
        yield cj
