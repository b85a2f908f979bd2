"""Time `convert(concat_dim=)` beside `xr.open_mfdataset(...).to_zarr(...)`, and show how it scales.

Each file holds one day of hourly maps. Each scaling run takes a new process, to find its peak memory.
"""

import multiprocessing
import re
import shutil
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import netCDF4
import numpy as np
import xarray as xr

import codecjar as cj

from harness import parse_options, print_row, time_interleaved

HOURS = 24
KINDS = {
    "1 variable": {},
    "4 variables": {"variable_count": 4},
    "12 variables": {"variable_count": 12},
    "1 variable, packed per file": {"packed": True},
    "1 variable, NetCDF 3": {"file_format": "NETCDF3_64BIT_OFFSET"},
}
TUNED = {"data_vars": "minimal", "coords": "minimal", "compat": "override", "join": "override"}
"""The options that xarray's manual recommends for speed. With them, it doesn't check that the grids agree."""


def write_archive(folder, maps, file_count, variable_count=1, packed=False, file_format="NETCDF4"):
    folder.mkdir()
    for day in range(file_count):
        with netCDF4.Dataset(folder / f"{day:04}.nc", "w", format=file_format) as file:
            for name, length in zip(("time", "lat", "lon"), (HOURS, *maps.shape[1:]), strict=True):
                file.createDimension(name, length)
                file.createVariable(name, "f8", [name])[:] = np.arange(length)
            file["time"].units = "hours since 2000-01-01"
            file["time"][:] = day * HOURS + np.arange(HOURS)
            for number in range(variable_count):
                values = maps[day * HOURS % len(maps) :][:HOURS] + np.float32(0.37 * (day + number))
                options = {"datatype": "i2", "fill_value": -32768} if packed else {"datatype": "f4"}
                variable = file.createVariable(f"v{number}", dimensions=["time", "lat", "lon"], **options)
                if packed:
                    variable.scale_factor = float(np.ptp(values)) / 65000
                    variable.add_offset = float(values.max() + values.min()) / 2
                variable[:] = values
    return str(folder / "*.nc")


def with_xarray(pattern, target, **options):
    with xr.open_mfdataset(pattern, **options) as dataset:
        dataset.drop_encoding().to_zarr(target)  # The first file's packing would not hold the others' values.


def stored_bytes(store):
    return sum(path.stat().st_size for path in store.rglob("*") if path.is_file())


def compare_with_xarray(folder, maps, args):
    print_row(
        "300 files with",
        "codecjar, s",
        "xarray, s",
        "÷ codecjar",
        "Tuned xarray, s",
        "÷ codecjar",
        "Size ÷ codecjar",
        header=True,
    )
    for kind, options in KINDS.items():
        if args.only not in kind:
            continue
        pattern = write_archive(folder / "files", maps, 300, **options)
        contestants = {
            "codecjar": partial(cj.convert, pattern, folder / "codecjar", concat_dim="time"),
            "xarray": partial(with_xarray, pattern, folder / "xarray"),
            "tuned": partial(with_xarray, pattern, folder / "tuned", **TUNED),
        }
        seconds = time_interleaved(
            contestants, args.rounds, before=lambda name: shutil.rmtree(folder / name, ignore_errors=True)
        )
        xr.testing.assert_equal(xr.open_zarr(folder / "codecjar"), xr.open_zarr(folder / "xarray"))
        ours, plain, tuned = seconds.values()
        size_ratio = stored_bytes(folder / "xarray") / stored_bytes(folder / "codecjar")
        print_row(kind, ours, plain, plain / ours, tuned, tuned / ours, size_ratio)
        shutil.rmtree(folder / "files")


def measure(job):
    """Return the seconds that a job takes, and the peak resident memory of this process in MB."""
    start = time.perf_counter()
    assert job().ok
    seconds = time.perf_counter() - start
    # Unlike `getrusage`, this figure doesn't include the memory of the parent process.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return seconds, round(int(kibibytes) * 1024 / 1e6)


def show_scaling(folder, maps):
    print_row("Job", "Files", "Data, MB", "Seconds", "ms a file", "Peak memory, MB", header=True)
    for count in 200, 2000:
        pattern, target = write_archive(folder / "files", maps, count + 1), folder / "store"
        *earlier, last = sorted(Path(pattern).parent.iterdir())
        chunks = {"time": 744, "lat": 20, "lon": 20}
        jobs = {
            "join": partial(cj.convert, earlier, target, concat_dim="time", chunks=chunks, max_error=0.01),
            "append one": partial(cj.convert, last, target, append_dim="time", max_error="recorded"),
            "compare": partial(cj.compare, pattern, target, concat_dim="time", max_error="recorded"),
        }
        for name, job in jobs.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, memory = process.submit(measure, job).result()
            per_file = "" if name == "append one" else 1000 * seconds / count
            print_row(name, f"{count:,}", round(count * maps[:HOURS].nbytes / 1e6), seconds, per_file, memory)
        shutil.rmtree(folder / "files")
        shutil.rmtree(target)


def main():
    args = parse_options(__doc__)
    warnings.simplefilter("ignore")
    maps = np.load(args.data / "temperature.npy")
    with tempfile.TemporaryDirectory() as folder:
        compare_with_xarray(Path(folder), maps, args)
        if args.only in "scaling":
            print()
            show_scaling(Path(folder), maps)


if __name__ == "__main__":
    main()
