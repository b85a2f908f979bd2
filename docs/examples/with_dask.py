"""A dask cluster writes an array and reads it back."""

import tempfile

import dask.array as da
import numpy as np
from distributed import Client

import codecjar as cj


def main():
    data = np.random.default_rng(0).normal(280, 5, (400, 300)).astype("float32")
    with (
        tempfile.TemporaryDirectory() as folder,
        Client(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"),
    ):
        array = cj.create_array(
            folder,
            shape=data.shape,
            dtype=data.dtype,
            chunks=(50, 100),
            shards=(100, 300),
            compressors=[cj.Shuffle(), cj.Zstd()],
        )
        da.store(da.from_array(data, chunks=array.shards), array, lock=False)
        assert np.array_equal(da.from_zarr(array).compute(), data)
    print("what the cluster read is equal to the original")


if __name__ == "__main__":
    main()
