"""Rechunk maps into time series in 128 MB, against xarray with dask and cubed. Linux only.

Each run has a new process, so that its peak memory can be measured.
"""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

import codecjar as cj

from harness import MIB, parse_options, print_row

MAX_MEMORY_BYTES = 128_000_000
CHUNK_LENGTH = 10
"""The length of the new chunks along y and x."""
SIZES_MIB = 256, 2560
TIMEOUT_FACTOR = 8
"""Another library is stopped when it has taken this many times as long as codecjar, plus 10 seconds."""


def make_maps(path, geopotential, nbytes):
    """Store one map per chunk, with zarr's default codecs. A different constant is added to each map."""
    maps = geopotential.reshape(-1, *geopotential.shape[-2:]).astype("f4")
    shape = (nbytes // maps[0].nbytes, *maps.shape[1:])
    array = cj.open_group(path).create_array(
        "z", shape=shape, dtype="f4", chunks=(1, *shape[1:]), dimension_names=("time", "y", "x")
    )
    for start in range(0, shape[0], 64):
        steps = np.arange(start, min(start + 64, shape[0]))
        array[start : start + 64] = maps[steps % len(maps)] + (steps * 0.37).astype("f4")[:, None, None]


# A contestant is a function of the source and target paths. It does its imports and other setup, which are
# not timed, and returns the job to time.


def with_codecjar(source, target, executor=None):
    convert, chunks = cj.convert, {"time": -1, "y": CHUNK_LENGTH, "x": CHUNK_LENGTH}
    keywords = {"max_memory": MAX_MEMORY_BYTES, "temp_store": f"{target}-between", "executor": executor}
    return lambda: convert(source, target, chunks=chunks, **keywords)


def warm_up():
    """Limit a dask worker to one thread, and have it do its imports before the timing starts."""
    zarr.config.set({"threading.max_workers": 1})
    cj.convert(np.zeros(1), {})


def on_dask(workers):
    """Return a contestant that runs codecjar on a local dask cluster with this many workers."""

    def start(source, target):
        import distributed

        client = distributed.Client(
            n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        )
        client.run(warm_up)
        return with_codecjar(source, target, client)

    return start


def with_xarray(rereads):
    """Return a contestant that uses xarray with dask.

    With `rereads`, each task reads its part of every map. Otherwise dask reads each map once, and rechunks.
    """

    def start(source, target):
        import dask.array  # noqa: F401
        import xarray as xr

        steps = zarr.open_array(f"{source}/z").shape[0]
        width = min(480, MAX_MEMORY_BYTES // 4 // (steps * 4 * CHUNK_LENGTH) // CHUNK_LENGTH * CHUNK_LENGTH)
        bands = {"time": -1, "y": CHUNK_LENGTH, "x": width}

        def run():
            maps = xr.open_zarr(source, consolidated=False, chunks=bands if rereads else {"time": 32})
            encoding = {"z": {"chunks": (steps, CHUNK_LENGTH, CHUNK_LENGTH)}}
            maps.chunk(bands).to_zarr(target, consolidated=False, encoding=encoding)

        return run

    return start


def with_cubed(source, target):
    import cubed

    spec = cubed.Spec(work_dir=f"{target}-between", allowed_mem=MAX_MEMORY_BYTES, reserved_mem=0)

    def run():
        maps = cubed.from_zarr(source, path="z", spec=spec)
        cubed.to_zarr(maps.rechunk((maps.shape[0], CHUNK_LENGTH, CHUNK_LENGTH)), f"{target}/z")

    return run


CONTESTANTS = {
    "codecjar": with_codecjar,
    "xarray with dask, rechunking": with_xarray(False),
    "xarray with dask, rereading": with_xarray(True),
    "cubed": with_cubed,
    "codecjar, one dask worker": on_dask(1),
    "codecjar, two dask workers": on_dask(2),
}


def resident_mib(field):
    """Return a memory figure of this process in MiB: `VmRSS` is the current one, and `VmHWM` the peak."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def run_here(name, source, target):
    """Run one contestant in this process, and print its seconds and its peak MiB for `measure` to read."""
    job = CONTESTANTS[name](source, target)
    idle, start = resident_mib("VmRSS"), time.perf_counter()
    job()
    print(json.dumps([time.perf_counter() - start, resident_mib("VmHWM") - idle]))


def measure(name, source, folder, timeout):
    """Return the seconds and the peak MiB over the idle process, or `None` if it takes too long."""
    os.sync()
    with tempfile.TemporaryDirectory(dir=folder) as work:
        command = [sys.executable, __file__, "--run", name, source, f"{work}/series"]
        try:
            result = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            return None
        assert not result.returncode, result.stderr
        old, new = cj.open_array(f"{source}/z"), cj.open_array(f"{work}/series/z")
        assert new.chunks == (old.shape[0], CHUNK_LENGTH, CHUNK_LENGTH)
        assert np.array_equal(old[:, -15:, 95:125], new[:, -15:, 95:125])
    return json.loads(result.stdout)


def main():
    args = parse_options(__doc__)
    names = [name for name in CONTESTANTS if name == "codecjar" or args.only in name]
    print_row("MiB", "Contestant", "Seconds", "÷ codecjar's", "Peak MiB over idle", header=True)
    with tempfile.TemporaryDirectory() as folder:
        for size in SIZES_MIB:
            make_maps(source := f"{folder}/maps", np.load(args.data / "geopotential.npy"), size * MIB)
            runs, timeout = {name: [] for name in names}, None
            for _ in range(args.rounds):
                for name in (name for name in names if None not in runs[name]):
                    runs[name].append(measure(name, source, folder, timeout))
                    timeout = timeout or TIMEOUT_FACTOR * runs[name][0][0] + 10
            for name, results in runs.items():
                if None in results:
                    print_row(size, name, "stopped", f"> {TIMEOUT_FACTOR}", "")
                    continue
                seconds, codecjar_seconds = (
                    statistics.median(run[0] for run in runs[n]) for n in (name, names[0])
                )
                peak = "" if "worker" in name else round(max(run[1] for run in results))
                print_row(size, name, seconds, seconds / codecjar_seconds, peak)
            shutil.rmtree(source)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        run_here(*sys.argv[2:])
    else:
        main()
