"""Store an array through codecjar's codecs, and read it in worker processes.

python quickstart.py [file.npy]
"""

import hashlib
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import zarr

import codecjar as cj


def load(arguments):
    if not arguments:
        hour, row, column = np.ogrid[:744, :33, :49]
        return (280 + 5 * np.sin(hour / 3.8) - row / 7 + np.cos(column / 9)).astype("float32")
    try:
        with open(arguments[0], "rb") as file:
            data = np.atleast_1d(np.lib.format.read_array(file))
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {arguments[0]} as a .npy file: {error}")
    return data


def digest(values):
    return hashlib.sha256(values.astype(values.dtype.newbyteorder("<")).tobytes()).hexdigest()[:12]


def read_rows(array, rows):
    """Runs in a worker, which got `array` by plain pickle."""
    values = array[rows]
    return values.shape, digest(values)


def main():
    data = load(sys.argv[1:])
    step = max(1, -(-len(data) // 4))
    with tempfile.TemporaryDirectory() as folder:
        array = zarr.create_array(
            folder, data=data, compressors=[cj.Shuffle(), cj.Zstd(level=3), cj.CRC32C()]
        )
        print(f"stored {data.dtype} {data.shape}: {data.nbytes:,} bytes as {array.nbytes_stored():,}")

        parts = [slice(start, min(start + step, len(data))) for start in range(0, len(data), step)]
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            results = list(pool.map(read_rows, [array] * len(parts), parts))

    for rows, (shape, found) in zip(parts, results, strict=True):
        if found != digest(data[rows]):
            sys.exit(f"rows {rows.start} to {rows.stop} differ from the original")
        print(
            f"a worker read rows {rows.start} to {rows.stop}: {shape}, sha256 {found}, equal to the original"
        )


if __name__ == "__main__":
    main()
