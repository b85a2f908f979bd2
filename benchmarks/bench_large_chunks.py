"""Time reading a plane, a crop and a time series from one large chunk, and writing such a chunk, in ms."""

import tempfile
import warnings
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import codecjar as cj

from bench_engine import open_with
from harness import MIB, enlarge, parse_options, print_row, time_interleaved

ENGINES = ["codecjar", "enable()", "zarrs", "tensorstore"]
PEERS = ["zarrs", "tensorstore"]
SHAPES = {4: (128, 128, 128), 32: (256, 256, 256)}
"""The shape of a chunk of int16, by its size in MiB."""
CODEC_LISTS = {
    "uncompressed": [],
    "Blosc lz4": [cj.Blosc("lz4")],
    "Blosc zstd": [cj.Blosc("zstd")],
    "Blosc lz4 + CRC32C": [cj.Blosc("lz4"), cj.CRC32C()],
    "zstd": [cj.Zstd(3)],
}


def selections(length):
    """Return four selections of each kind, spread evenly through a cube. A crop is a quarter of each axis."""
    positions = range(length // 8, length, length // 4)
    half = length // 8
    return {
        "plane": [np.s_[index] for index in positions],
        "crop": [(slice(index - half, index + half),) * 3 for index in positions],
        "series": [np.s_[:, index, index] for index in positions],
    }


def report(name, times, count=1):
    ratio = min(times[peer] for peer in PEERS) / times["codecjar"]
    print_row(name, *(f"{1000 * times[engine] / count:.3g}" for engine in ENGINES), ratio)
    return ratio


def main():
    args = parse_options(__doc__)
    warnings.simplefilter("ignore")
    ratios = []
    print_row("From one chunk", *ENGINES, "Fastest peer ÷ codecjar", header=True)
    for size, shape in SHAPES.items():
        data = enlarge(np.load(args.data / "geopotential.npy"), size * MIB).reshape(shape)
        for codecs_name, codecs in CODEC_LISTS.items():
            with tempfile.TemporaryDirectory() as folder:
                cj.create_array(folder, data=data, chunks=shape, codecs=codecs)
                arrays = {engine: open_with(engine, Path(folder)) for engine in ENGINES}
                for kind, parts in selections(shape[0]).items():
                    if args.only not in (name := f"{kind}: {size} MiB, {codecs_name}"):
                        continue
                    for array in arrays.values():
                        assert all(np.array_equal(array[part], data[part]) for part in parts)
                    calls = {
                        engine: lambda array=array, parts=parts: [array[part] for part in parts]
                        for engine, array in arrays.items()
                    }
                    ratios.append(report(name, time_interleaved(calls, args.rounds), len(parts)))
    if ratios:
        print(f"\nGeometric mean {geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}\n")

    print_row("A whole chunk of 32 MiB", *ENGINES, "Fastest peer ÷ codecjar", header=True)
    jobs = {
        "read: uncompressed": lambda array: array[...],
        "write: zstd": lambda array: array.__setitem__(..., data),
    }
    for name, job in jobs.items():
        if args.only in name:
            with tempfile.TemporaryDirectory() as folder:
                cj.create_array(folder, data=data, chunks=data.shape, codecs=CODEC_LISTS[name.split(": ")[1]])
                arrays = {engine: open_with(engine, Path(folder)) for engine in ENGINES}
                calls = {engine: lambda array=array, job=job: job(array) for engine, array in arrays.items()}
                report(name, time_interleaved(calls, args.rounds))


if __name__ == "__main__":
    main()
