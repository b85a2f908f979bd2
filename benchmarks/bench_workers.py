"""What a worker pays: the import, and reading a TIFF file through `open_tiff`."""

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

from harness import MIB, enlarged, options, race, row

IMPORT = "import zarr, time; start = time.perf_counter(); import codecjar; print(time.perf_counter() - start)"


def main():
    args = options(__doc__)
    seconds = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(args.rounds)]
    print(f"import codecjar after import zarr: {1000 * statistics.median(seconds):.0f} ms\n")
    data = enlarged(np.load(args.data / "geopotential.npy"), 32 * MIB)
    row("Case", "codecjar, ms", "tifffile, ms", "tifffile ÷ codecjar", header=True)

    def compare(title, ours, theirs, rounds):
        times = race({"ours": ours, "theirs": theirs}, rounds, least=0)
        row(title, *(f"{1000 * value:.0f}" for value in times.values()), times["theirs"] / times["ours"])

    with tempfile.TemporaryDirectory() as folder:
        for title, layout in {
            "tiled, zlib": {"tile": (256, 256), "compression": "zlib"},
            "striped": {"rowsperstrip": 32},
        }.items():
            tifffile.imwrite(path := Path(folder, f"{title}.tif"), data.reshape(4096, -1), **layout)
            with tifffile.imread(path, aszarr=True) as store:
                ours, theirs = cj.open_tiff(path), zarr.open(store, mode="r")
                compare(f"read 32 MiB, {title}", lambda a=ours: a[...], lambda a=theirs: a[...], args.rounds)

        tifffile.imwrite(path := Path(folder, "pages.tif"), data.reshape(1024, 128, 128), compression="zlib")
        handle = pickle.dumps(cj.open_tiff(path))

        def reopening(page):
            with tifffile.imread(path, aszarr=True) as store:
                return zarr.open(store, mode="r")[page]

        compare(
            "1,000 tasks on 1,024 pages, against reopening in each",
            lambda: [pickle.loads(handle)[page] for page in range(1000)],
            lambda: [reopening(page) for page in range(1000)],
            1,
        )


if __name__ == "__main__":
    main()
