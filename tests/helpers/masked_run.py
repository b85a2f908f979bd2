"""Writes a masked dataset through xarray with lossy codecs, from dask's worker processes.

PYTHONPATH=tests python -m helpers.masked_run NETCDF_FILE|"made up" FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import xarray as xr
from distributed import Client

import codecjar as cj

from helpers.support import field


def load(source):
    """Load a NetCDF file or, for "made up", a synthetic sea temperature with NaN over land."""
    if source != "made up":
        return xr.open_dataset(source, engine="h5netcdf", decode_times=False).load()
    values = field((1, 330, 360)) - 270
    values[:, 50:200, 100:250] = np.nan
    return xr.Dataset({"tos": (("time_counter", "y", "x"), values, {}, {"_FillValue": np.float32(1e20)})})


def main(source, folder):
    dataset = load(source)
    assert dataset.tos.isnull().any()
    # ZFPY stores chunks with missing values exactly, so make chunks small enough that some have none.
    chunked = dataset.chunk({"y": 192}).assign(tos=dataset.tos.variable.chunk({"y": 64, "x": 64}))
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        for zarr_format in 2, 3:
            for codec in cj.BitRound(10), cj.Quantize(1), cj.ZFPY(tolerance=0.05):
                path = Path(folder, f"{codec.codec_name}{zarr_format}")
                arguments = cj.zarr_kwargs([codec, cj.Zstd()], dataset.tos, zarr_format=zarr_format)
                with cj.enable():
                    chunked.to_zarr(
                        path,
                        zarr_format=zarr_format,
                        encoding={"tos": {"_FillValue": np.float32(1e20), **arguments}},
                    )
                result = xr.open_zarr(path, decode_times=False).load()
                np.testing.assert_allclose(result.tos, dataset.tos, rtol=0, atol=0.05)
                assert not result.tos.equals(dataset.tos)
                xr.testing.assert_equal(result.drop_vars("tos"), dataset.drop_vars("tos"))
                print("mask intact")


if __name__ == "__main__":
    main(*sys.argv[1:])
