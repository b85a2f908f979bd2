"""Time what a worker must do: import codecjar, and read a TIFF file through `open_tiff`."""

import pickle
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile
import zarr

import codecjar as cj

from harness import MIB, enlarge, parse_options, print_row, time_interleaved

IMPORT = "import zarr, time; start = time.perf_counter(); import codecjar; print(time.perf_counter() - start)"


def main():
    args = parse_options(__doc__)
    seconds = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(args.rounds)]
    print(f"import codecjar after import zarr: {1000 * statistics.median(seconds):.0f} ms\n")
    data = enlarge(np.load(args.data / "geopotential.npy"), 32 * MIB)
    print_row("Case", "codecjar, ms", "tifffile, ms", "tifffile ÷ codecjar", header=True)

    def compare(title, call, peer_call, rounds):
        times = time_interleaved({"codecjar": call, "peer": peer_call}, rounds, min_seconds=0)
        print_row(
            title, *(f"{1000 * value:.0f}" for value in times.values()), times["peer"] / times["codecjar"]
        )

    with tempfile.TemporaryDirectory() as folder:
        for title, layout in {
            "tiled, zlib": {"tile": (256, 256), "compression": "zlib"},
            "striped": {"rowsperstrip": 32},
        }.items():
            tifffile.imwrite(path := Path(folder, f"{title}.tif"), data.reshape(4096, -1), **layout)
            with tifffile.imread(path, aszarr=True) as store:
                array, peer_array = cj.open_tiff(path), zarr.open(store, mode="r")
                compare(
                    f"read 32 MiB, {title}", lambda a=array: a[...], lambda a=peer_array: a[...], args.rounds
                )

        tifffile.imwrite(path := Path(folder, "pages.tif"), data.reshape(1024, 128, 128), compression="zlib")
        handle = pickle.dumps(cj.open_tiff(path))

        def reopen_and_read(page):
            with tifffile.imread(path, aszarr=True) as store:
                return zarr.open(store, mode="r")[page]

        compare(
            "1,000 tasks on 1,024 pages, against reopening in each",
            lambda: [pickle.loads(handle)[page] for page in range(1000)],
            lambda: [reopen_and_read(page) for page in range(1000)],
            1,
        )


if __name__ == "__main__":
    main()
