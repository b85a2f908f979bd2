"""`compare` beside the xarray expression that a user would write, on a dataset and its lossy copy."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import xarray as xr

import codecjar as cj

from harness import MIB, enlarged, extra_memory, options, race, row


def pair(folder, data, chunks):
    first, second = folder / "first", folder / "second"
    group = cj.open_group(first, mode="w")
    group.create_array("t2m", data=data, chunks=chunks, dimension_names=("time", "y", "x"), fill_value=np.nan)
    cj.convert(first, second, codecs=[cj.BitRound(14), cj.Zstd()])
    return first, second


def with_xarray(first, second, chunks):
    a, b = (xr.open_zarr(path, chunks=chunks, consolidated=False).t2m for path in (first, second))
    error = abs(a - b)
    found = xr.Dataset(
        {"max": error.max(), "square": (error**2).mean(), "masks": (a.isnull() != b.isnull()).sum()}
    )
    return float(found.compute()["max"])


def main():
    args = options(__doc__)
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
    row("Chunks", *header, header=True)
    for label, steps in ("13 KiB", 2), ("1 MiB", 162):
        memory = []
        for size in 320, 32:
            data = enlarged(temperature, size * MIB)
            data = data[: data.size // (33 * 49) * 33 * 49].reshape(-1, 33, 49)
            with tempfile.TemporaryDirectory() as folder:
                paths = pair(Path(folder), data, (steps, 33, 49))
                memory.insert(0, extra_memory(lambda: cj.compare(*paths)))  # noqa: B023
                if size == 32:
                    contestants = {
                        "ours": lambda: cj.compare(*paths).arrays["t2m"].max_error,  # noqa: B023
                        "loaded": lambda: with_xarray(*paths, None),  # noqa: B023
                        "dask": lambda: with_xarray(*paths, {"time": 648}),  # noqa: B023
                    }
                    assert len({function() for function in contestants.values()}) == 1
                    times = race(contestants, args.rounds, least=0)
        ratio = min(times["loaded"], times["dask"]) / times["ours"]
        row(label, *(round(seconds * 1000) for seconds in times.values()), ratio, *memory)


if __name__ == "__main__":
    main()
