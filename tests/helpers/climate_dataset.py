"""A small dataset with what real ones have: packing, masks, coordinates, bounds, flags, text and dates."""

import numpy as np
import xarray as xr

import codecjar as cj

from helpers.support import field


def climate(steps=12):
    """Return the dataset, with `steps` time steps on a 30 x 40 grid."""
    shape = (steps, 30, 40)
    dimensions = ("time", "lat", "lon")
    wave = np.sin(np.add.outer(np.add.outer(np.arange(steps) / 5, np.arange(30) / 7), np.arange(40) / 9))
    land = np.add.outer(np.arange(30), np.arange(40)) % 45 > 33
    latitude = np.linspace(-60.123, 60.123, 30)
    dataset = xr.Dataset(
        {
            "t2m": (dimensions, (280 + 9 * wave + field(shape) % 0.1).astype("f4"), {"units": "K"}),
            "sst": (dimensions, np.where(land, np.nan, 285 + 4 * wave).astype("f4")),
            "u10": (dimensions, np.round(12 * wave, 3)),
            "u100": (dimensions, 20 * wave),
            "region": (dimensions[1:], (np.arange(1200).reshape(30, 40) * 7 % 900).astype("i2")),
            "quality": (dimensions[1:], land.astype("f4") * 1.37, {"flag_values": [0, 1.37]}),
            "lat_bnds": (("lat", "side"), latitude[:, None] + [-2.01, 2.01]),
            "station": ("site", np.array(["Århus", "", "Oslo"], object)),
            "is_land": (dimensions[1:], land),
            "height": ((), 2.5),
        },
        {
            "time": xr.date_range("2000-01-01", periods=steps, freq="D", calendar="360_day", use_cftime=True),
            "lat": ("lat", latitude, {"bounds": "lat_bnds"}),
            "lon": np.linspace(0, 350.77, 40, dtype="f4"),
            "altitude": (dimensions[1:], field((30, 40))),
        },
        {"title": "made up", "levels": [1, 2]},
    )
    dataset.sst.encoding = {"_FillValue": np.float32(1e20)}
    dataset.u10.encoding = {"dtype": "i2", "scale_factor": 0.001, "add_offset": 0.0, "_FillValue": -32767}
    return dataset


def written(path, zarr_format, dataset=None):
    """Write a dataset (by default `climate()`) with one chunk per time step, and return `path`."""
    dataset = climate() if dataset is None else dataset
    for variable in dataset.data_vars.values():
        if variable.ndim == 3:
            variable.encoding |= {"chunks": (1, 30, 40)}
    dataset.to_zarr(path, zarr_format=zarr_format, consolidated=False)
    return path


def reopened(store, **options):
    """Load a store with xarray, with codecjar enabled."""
    with cj.enable():
        return xr.open_zarr(store, consolidated=False, chunks=None, **options).load()
