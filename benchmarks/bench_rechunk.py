"""Maps to time series in 128 MB, beside xarray with dask and cubed, each in a new process. Linux only."""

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

from harness import MIB, options, row

MEMORY, EDGE, SIZES = 128_000_000, 10, (256, 2560)
PATIENCE = 8
"""A peer is stopped when it has taken this many times as long as we did."""


def make_maps(path, geopotential, nbytes):
    """Store maps as zarr does by default, each with an offset of its own."""
    maps = geopotential.reshape(-1, *geopotential.shape[-2:]).astype("f4")
    shape = (nbytes // maps[0].nbytes, *maps.shape[1:])
    array = cj.open_group(path).create_array(
        "z", shape=shape, dtype="f4", chunks=(1, *shape[1:]), dimension_names=("time", "y", "x")
    )
    for start in range(0, shape[0], 64):
        steps = np.arange(start, min(start + 64, shape[0]))
        array[start : start + 64] = maps[steps % len(maps)] + (steps * 0.37).astype("f4")[:, None, None]


# Each of these imports and starts what it needs, and returns the job to time.


def ours(source, target, executor=None):
    convert, chunks = cj.convert, {"time": -1, "y": EDGE, "x": EDGE}
    more = {"max_memory": MEMORY, "temp_store": f"{target}-between", "executor": executor}
    return lambda: convert(source, target, chunks=chunks, **more)


def warm_up():
    zarr.config.set({"threading.max_workers": 1})
    cj.convert(np.zeros(1), {})


def on_dask(workers):
    def start(source, target):
        import distributed

        client = distributed.Client(
            n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        )
        client.run(warm_up)
        return ours(source, target, client)

    return start


def with_xarray(rereads):
    def start(source, target):
        import dask.array  # noqa: F401
        import xarray as xr

        steps = zarr.open_array(f"{source}/z").shape[0]
        width = min(480, MEMORY // 4 // (steps * 4 * EDGE) // EDGE * EDGE)
        bands = {"time": -1, "y": EDGE, "x": width}

        def run():
            maps = xr.open_zarr(source, consolidated=False, chunks=bands if rereads else {"time": 32})
            encoding = {"z": {"chunks": (steps, EDGE, EDGE)}}
            maps.chunk(bands).to_zarr(target, consolidated=False, encoding=encoding)

        return run

    return start


def with_cubed(source, target):
    import cubed

    spec = cubed.Spec(work_dir=f"{target}-between", allowed_mem=MEMORY, reserved_mem=0)

    def run():
        maps = cubed.from_zarr(source, path="z", spec=spec)
        cubed.to_zarr(maps.rechunk((maps.shape[0], EDGE, EDGE)), f"{target}/z")

    return run


CONTESTANTS = {
    "codecjar": ours,
    "xarray with dask, rechunking": with_xarray(False),
    "xarray with dask, rereading": with_xarray(True),
    "cubed": with_cubed,
    "codecjar, one dask worker": on_dask(1),
    "codecjar, two dask workers": on_dask(2),
}


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def run_here(name, source, target):
    job = CONTESTANTS[name](source, target)
    idle, start = resident("VmRSS"), time.perf_counter()
    job()
    print(json.dumps([time.perf_counter() - start, resident("VmHWM") - idle]))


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
        assert new.chunks == (old.shape[0], EDGE, EDGE)
        assert np.array_equal(old[:, -15:, 95:125], new[:, -15:, 95:125])
    return json.loads(result.stdout)


def main():
    args = options(__doc__)
    names = [name for name in CONTESTANTS if name == "codecjar" or args.only in name]
    row("MiB", "Contestant", "Seconds", "÷ codecjar's", "Peak MiB over idle", header=True)
    with tempfile.TemporaryDirectory() as folder:
        for size in SIZES:
            make_maps(source := f"{folder}/maps", np.load(args.data / "geopotential.npy"), size * MIB)
            runs, timeout = {name: [] for name in names}, None
            for _ in range(args.rounds):
                for name in (name for name in names if None not in runs[name]):
                    runs[name].append(measure(name, source, folder, timeout))
                    timeout = timeout or PATIENCE * runs[name][0][0] + 10
            for name, found in runs.items():
                if None in found:
                    row(size, name, "stopped", f"> {PATIENCE}", "")
                    continue
                seconds, ours_seconds = (
                    statistics.median(run[0] for run in runs[n]) for n in (name, names[0])
                )
                peak = "" if "worker" in name else round(max(run[1] for run in found))
                row(size, name, seconds, seconds / ours_seconds, peak)
            shutil.rmtree(source)


if __name__ == "__main__":
    run_here(*sys.argv[2:]) if sys.argv[1:2] == ["--run"] else main()
