"""Time `compare` against the equivalent xarray expression, on a dataset and its lossy copy."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import xarray as xr

import codecjar as cj

from harness import MIB, enlarge, parse_options, peak_mib, print_row, time_interleaved


def write_original_and_copy(folder, data, chunks):
    """Store the data and a lossy copy of it, and return their paths."""
    first, second = folder / "first", folder / "second"
    group = cj.open_group(first, mode="w")
    group.create_array("t2m", data=data, chunks=chunks, dimension_names=("time", "y", "x"), fill_value=np.nan)
    cj.convert(first, second, codecs=[cj.BitRound(14), cj.Zstd()])
    return first, second


def compare_with_xarray(first, second, chunks):
    """Compute with xarray the statistics that `compare` reports, and return the largest error."""
    a, b = (xr.open_zarr(path, chunks=chunks, consolidated=False).t2m for path in (first, second))
    error = abs(a - b)
    statistics = xr.Dataset(
        {"max": error.max(), "square": (error**2).mean(), "masks": (a.isnull() != b.isnull()).sum()}
    )
    return float(statistics.compute()["max"])


def main():
    args = parse_options(__doc__)
    warnings.simplefilter("ignore")
    temperature = np.load(args.data / "temperature.npy")
    header = (
        "codecjar, ms",
        "xarray, ms",
        "xarray with dask, ms",
        "Faster ÷ codecjar",
        "Extra MiB at 32",
        "At 320",
    )
    print_row("Chunks", *header, header=True)
    for label, steps in ("13 KiB", 2), ("1 MiB", 162):
        memory = []
        for size in 320, 32:
            data = enlarge(temperature, size * MIB)
            data = data[: data.size // (33 * 49) * 33 * 49].reshape(-1, 33, 49)
            with tempfile.TemporaryDirectory() as folder:
                paths = write_original_and_copy(Path(folder), data, (steps, 33, 49))
                memory.insert(0, peak_mib(lambda: cj.compare(*paths)))  # noqa: B023
                if size == 32:
                    contestants = {
                        "codecjar": lambda: cj.compare(*paths).arrays["t2m"].max_error,  # noqa: B023
                        "loaded": lambda: compare_with_xarray(*paths, None),  # noqa: B023
                        "dask": lambda: compare_with_xarray(*paths, {"time": 648}),  # noqa: B023
                    }
                    assert len({function() for function in contestants.values()}) == 1
                    times = time_interleaved(contestants, args.rounds, min_seconds=0)
        ratio = min(times["loaded"], times["dask"]) / times["codecjar"]
        print_row(label, *(round(seconds * 1000) for seconds in times.values()), ratio, *memory)


if __name__ == "__main__":
    main()
