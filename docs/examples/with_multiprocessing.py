"""Worker processes write one array, a shard each."""

import multiprocessing
import tempfile

import numpy as np

import codecjar as cj


def write_part(array, rows, values):
    array[rows] = values


def main():
    data = np.random.default_rng(0).normal(280, 5, (400, 300)).astype("float32")
    with tempfile.TemporaryDirectory() as folder:
        array = cj.create_array(
            folder,
            shape=data.shape,
            dtype=data.dtype,
            chunks=(50, 100),
            shards=(100, 300),
            compressors=[cj.Shuffle(), cj.Zstd()],
        )
        parts = [slice(start, start + 100) for start in range(0, 400, 100)]
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            pool.starmap(write_part, [(array, rows, data[rows]) for rows in parts])
        assert np.array_equal(array[...], data)
    print("what the workers wrote is equal to the original")


if __name__ == "__main__":
    main()
