"""Write source files with their own libraries, and read conversions of them without codecjar."""

import json
import warnings
from contextlib import contextmanager
from pathlib import Path

import netCDF4
import numpy as np
import xarray as xr

import codecjar as cj


@contextmanager
def netcdf_file(path, format="NETCDF4", **dimensions):
    """Create a NetCDF file with the given dimension lengths, and yield it open."""
    with netCDF4.Dataset(path, "w", format=format) as file:
        for name, length in dimensions.items():
            file.createDimension(name, length)
        yield file


def walk_field(*shape):
    """Return smooth values of about 280, with a range of a few units."""
    return 280 + np.cumsum(np.random.default_rng(0).normal(0, 0.1, shape), axis=-1)


def convert_reporting(source, target, **options):
    """Convert, and check that the Python warnings are those of the report."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        report = cj.convert(source, target, **options)
    codecjar_warnings = [
        str(each.message) for each in caught if each.category.__module__.startswith("codecjar")
    ]
    assert codecjar_warnings == list(report.warnings)
    return report


def load(path, **options):
    """Load a file or a store with xarray. Its notices about odd fill values are no concern here."""
    engine = {"engine": "zarr", "chunks": None} if Path(path).is_dir() else {"engine": "netcdf4"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xr.SerializationWarning)
        return xr.load_dataset(path, **engine | options)


def assert_strict_json(folder):
    """Check that no metadata document has a bare NaN or Infinity, or text that is not valid Unicode."""

    def refuse(constant):
        raise AssertionError(f"a bare {constant}")

    documents = [path for path in folder.rglob("*") if path.name == "zarr.json" or path.name.startswith(".z")]
    assert documents
    for path in documents:
        json.dumps(json.loads(path.read_bytes(), parse_constant=refuse), ensure_ascii=False).encode()
