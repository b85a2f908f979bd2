"""Time the engine on ten times the data, and on S3 with 20 ms of latency added to every request."""

import asyncio
import sys
import tempfile
from pathlib import Path

import numpy as np
import zarr
from zarr.storage import WrapperStore

import codecjar as cj

from bench_engine import layouts
from harness import MIB, enlarge, parse_options, peak_mib, print_row, time_interleaved

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from helpers.stores import fsspec_store, s3_server


class HighLatencyStore(WrapperStore):
    """A store that delays each read and write by 20 ms."""

    async def get(self, key, prototype, byte_range=None):
        await asyncio.sleep(0.02)
        return await self._store.get(key, prototype, byte_range)

    async def set(self, key, value):
        await asyncio.sleep(0.02)
        await self._store.set(key, value)

    async def get_ranges(self, *args, **kwargs):  # through `get`, so that these wait too
        async for group in zarr.abc.store.Store.get_ranges(self, *args, **kwargs):
            yield group


def measure_scaling(source, name, layout, rounds):
    """Print how the time and memory of a write and a read grow from 32 MiB to 320 MiB."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = {size: enlarge(source, size * MIB).reshape(-1, 4096) for size in (32, 320)}
        arrays = {
            size: cj.create_array(f"{folder}/{size}", data=data, **layout) for size, data in sizes.items()
        }
        for operation, action in {
            "write": lambda size: arrays[size].__setitem__(..., sizes[size]),
            "read": lambda size: arrays[size][...],
        }.items():
            calls = {size: lambda size=size, action=action: action(size) for size in sizes}
            times = time_interleaved(calls, rounds, min_seconds=0)
            # The array that a read returns does not count as extra memory.
            memory = [peak_mib(call) - (operation == "read") * size for size, call in calls.items()]
            print_row(f"{operation}: {name}", times[320] / times[32], *(f"{mib:.1f}" for mib in memory))


def measure_on_s3(endpoint, data, name, layout, rounds):
    """Print the times of codecjar and zarr on the local S3 server at `endpoint`."""
    store = HighLatencyStore(fsspec_store(endpoint, name.replace(" ", "")))
    arrays = {"codecjar": cj.create_array(store, data=data, **layout), "zarr": zarr.open_array(store)}
    for operation, action in {
        "write": lambda array: array.__setitem__(..., data),
        "read": lambda array: array[...],
        "read a part": lambda array: array[100:700, 300:1500],
    }.items():
        times = time_interleaved(
            {key: lambda a=array, action=action: action(a) for key, array in arrays.items()},
            rounds,
            min_seconds=0,
        )
        print_row(
            f"{operation}: {name}",
            *(f"{1000 * seconds:.0f}" for seconds in times.values()),
            times["zarr"] / times["codecjar"],
        )


def main():
    args = parse_options(__doc__)
    source = np.load(args.data / "geopotential.npy")
    chosen = dict(list(layouts(source.itemsize).items())[:3])
    print_row("Operation", "Time, 320 MiB ÷ 32 MiB", "Extra MiB at 32", "Extra MiB at 320", header=True)
    for name, layout in chosen.items():
        measure_scaling(source, name, layout, args.rounds)
    print()
    print_row("Operation on S3", "codecjar, ms", "zarr, ms", "zarr ÷ codecjar", header=True)
    with s3_server() as endpoint:
        for name, layout in chosen.items():
            data = enlarge(source, (4 if "KiB" in name else 32) * MIB).reshape(-1, 4096)
            measure_on_s3(endpoint, data, name, layout, args.rounds)


if __name__ == "__main__":
    main()
