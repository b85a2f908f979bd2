"""Time the engine on one thread and on all cores, in milliseconds. Run it with and without the GIL."""

import sys
import tempfile

import numpy as np
import zarr

import codecjar as cj

from harness import MIB, enlarge, parse_options, print_row, time_interleaved

FILES = {"chunks": (64, 128)}
SHARDS = {"chunks": (64, 128), "shards": (1024, 2048)}


def jobs(data):
    """Yield each job's name, layout and codec, and its function of the array."""
    corners = np.random.default_rng(0).integers(0, 3996, (128, 2)).tolist()
    crops = [np.s_[i : i + 100, j : j + 100] for i, j in corners]
    yield "read: zstd, files", FILES, cj.Zstd(3), lambda array: array[...]
    yield "read: zstd, shards", SHARDS, cj.Zstd(3), lambda array: array[...]
    yield "read: Blosc lz4, files", FILES, cj.Blosc("lz4"), lambda array: array[...]
    yield "128 crops: Blosc lz4, shards", SHARDS, cj.Blosc("lz4"), lambda array: cj.read_many(array, crops)
    yield "write: Blosc lz4, shards", SHARDS, cj.Blosc("lz4"), lambda array: array.__setitem__(..., data)


def main():
    args = parse_options(__doc__)
    data = enlarge(np.load(args.data / "geopotential.npy"), 32 * MIB).reshape(4096, -1)
    print_row("Job", "One thread", "All cores", "Speed-up", header=True)
    for name, layout, codec, job in jobs(data):
        with tempfile.TemporaryDirectory() as folder:
            array = cj.create_array(folder, data=data, codecs=[codec], **layout)

            def run(max_workers, job=job, array=array):
                with zarr.config.set({"threading.max_workers": max_workers}):
                    job(array)

            times = time_interleaved({"one": lambda: run(1), "all": lambda: run(None)}, args.rounds)
        print_row(name, *(f"{1000 * seconds:.1f}" for seconds in times.values()), times["one"] / times["all"])
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    print(f"\nPython {sys.version.split()[0]}, {'with' if has_gil else 'without'} the GIL")


if __name__ == "__main__":
    main()
