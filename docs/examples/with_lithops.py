"""lithops functions read an array. In the cloud, use an object store, and add codecjar to the runtime."""

import sys
import tempfile

import lithops
import numpy as np

import codecjar as cj

CONFIG = {
    "lithops": {"backend": "localhost", "storage": "localhost", "log_level": "ERROR"},
    "localhost": {"runtime": sys.executable},
}


def read_part(array, start):
    return array[start : start + 200]


def main():
    data = np.random.default_rng(0).normal(280, 5, (400, 300)).astype("float32")
    with tempfile.TemporaryDirectory() as folder, lithops.FunctionExecutor(config=CONFIG) as executor:
        array = cj.create_array(folder, data=data, chunks=(200, 300), compressors=[cj.Shuffle(), cj.Zstd()])
        executor.map(read_part, [(array, 0), (array, 200)])
        assert np.array_equal(np.concatenate(executor.get_result(show_progressbar=False)), data)
    print("what the functions read is equal to the original")


if __name__ == "__main__":
    main()
