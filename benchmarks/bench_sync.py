"""Time writes that are synced to disk, against tensorstore's `file_io_sync`, in milliseconds."""

import tempfile
from pathlib import Path

import numpy as np
import zarr

import codecjar as cj

from bench_engine import TensorStore, layouts
from harness import MIB, enlarge, parse_options, print_row, time_interleaved

CONTESTANTS = ["codecjar", "codecjar, synced", "tensorstore", "tensorstore, synced"]


def open_contestant(name, path):
    if "tensorstore" in name:
        return TensorStore(path, sync="synced" in name)
    with zarr.config.set({"codecjar.sync": "synced" in name}):
        return cj.open_array(path)


def main():
    args = parse_options(__doc__)
    data = enlarge(np.load(args.data / "geopotential.npy"), 32 * MIB).reshape(4096, -1)
    chosen = dict(list(layouts(data.itemsize).items())[:3])
    jobs = [(name, layout, ...) for name, layout in chosen.items()]
    jobs.append(("one chunk of 16 KiB", chosen["zstd, 16 KiB"], np.s_[:64, :128]))
    print_row("Overwrite", *CONTESTANTS, "Synced: tensorstore ÷ codecjar", header=True)
    for name, layout, part in jobs:
        with tempfile.TemporaryDirectory() as folder:
            calls = {}
            for contestant in CONTESTANTS:
                cj.create_array(path := Path(folder, str(len(calls))), data=data, **layout)
                array = open_contestant(contestant, path)
                calls[contestant] = lambda array=array, part=part: array.__setitem__(part, data[part])
            times = time_interleaved(calls, args.rounds)
            ratio = times["tensorstore, synced"] / times["codecjar, synced"]
            print_row(name, *(f"{1000 * seconds:.1f}" for seconds in times.values()), ratio)


if __name__ == "__main__":
    main()
