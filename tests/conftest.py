import os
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
