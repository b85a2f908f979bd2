"""What the benchmarks share: real data, interleaved timing, and Markdown tables."""

import argparse
import os
import random
import statistics
import time
import tracemalloc
from pathlib import Path

import numpy as np

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

MIB = 1 << 20
NAMES = ("temperature", "geopotential", "basins")


def options(description, **extra):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="a folder with " + ", ".join(f"{name}.npy" for name in NAMES))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="", help="run just the rows whose name holds this text")
    for name, arguments in extra.items():
        parser.add_argument(f"--{name}", **arguments)
    return parser.parse_args()


def enlarged(array, nbytes):
    """Join copies with a different offset each, so that no compressor profits from the repetition."""
    copies = -(-nbytes // array.nbytes)
    step = 0.37 if array.dtype.kind == "f" else 7
    joined = np.concatenate(
        [array.reshape(-1) + np.array(i * step).astype(array.dtype) for i in range(copies)]
    )
    return joined[: nbytes // array.itemsize]


def race(contestants, rounds, *, least=0.005, before=None):
    """Return each contestant's median seconds a call. They take turns, so that noise hits all alike."""

    def run(name, calls):
        if before:
            before(name)
        function, start = contestants[name], time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) / calls

    calls = {name: 1 + int(least / max(run(name, 1), 1e-6)) for name in contestants}
    times = {name: [] for name in contestants}
    order = random.Random(0)  # a fixed order would have each always follow the same other
    for _ in range(rounds):
        for name in order.sample(list(contestants), len(contestants)):
            times[name].append(run(name, calls[name]))
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def row(*cells, header=False):
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |",
        flush=True,
    )
    if header:
        row(*["---"] * len(cells))


def extra_memory(function):
    """Return the most MiB that Python and NumPy had allocated during a call, its result included."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / MIB
    finally:
        tracemalloc.stop()
