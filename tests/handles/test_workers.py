"""Arrays with every codec work in multiprocessing, Dask and Lithops workers."""

import multiprocessing

import pytest

from helpers.support import CODECS, HELPERS, run_python

# What helpers/worker_run.py prints: a count of arrays, then the codec, key and value of a worker's error.
EXPECTED = f"{2 * len(CODECS) + 3} FixedScaleOffset c/1/0 1000000000.0"
METHODS = multiprocessing.get_all_start_methods()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [*METHODS, *(f"{method} pool" for method in METHODS), "dask", "lithops"])
def test_every_codec_in_every_kind_of_worker(workers, tmp_path):
    assert EXPECTED in run_python(HELPERS / "worker_run.py", workers, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["lithops", METHODS[0]])
def test_with_the_array_in_s3(workers, s3, tmp_path):
    assert EXPECTED in run_python(HELPERS / "worker_run.py", workers, tmp_path, s3)
