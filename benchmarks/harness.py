"""What the benchmarks share: real data, interleaved timing, and Markdown tables."""

import argparse
import os
import random
import statistics
import time
import tracemalloc
from pathlib import Path

import numpy as np

# Keep S3 clients from asking the EC2 metadata service for credentials.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

MIB = 1 << 20
ARRAY_NAMES = ("temperature", "geopotential", "basins")


def parse_options(description, **extra):
    """Parse the command line. Each keyword adds an option, and holds the arguments of `add_argument`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "data", type=Path, help="a folder with " + ", ".join(f"{name}.npy" for name in ARRAY_NAMES)
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="", help="run just the rows whose name holds this text")
    for name, arguments in extra.items():
        parser.add_argument(f"--{name}", **arguments)
    return parser.parse_args()


def enlarge(array, nbytes):
    """Repeat an array's values to make a flat array of `nbytes`.

    A different constant is added to each copy, so that no compressor profits from the repetition.
    """
    copies = -(-nbytes // array.nbytes)
    step = 0.37 if array.dtype.kind == "f" else 7
    joined = np.concatenate(
        [array.reshape(-1) + np.array(i * step).astype(array.dtype) for i in range(copies)]
    )
    return joined[: nbytes // array.itemsize]


def time_interleaved(contestants, rounds, *, min_seconds=0.005, before=None):
    """Time several functions, and return the median seconds per call of each, by name.

    The functions take turns, so that noise on the machine affects them all alike.

    Args:
        contestants: The functions to time, by name. They take no arguments.
        rounds: How many timings to take of each.
        min_seconds: A quick function is called repeatedly, so that one timing lasts about this long.
        before: Called with the function's name before each timing, and not timed itself.
    """

    def run(name, calls):
        if before:
            before(name)
        function, start = contestants[name], time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) / calls

    calls = {name: 1 + int(min_seconds / max(run(name, 1), 1e-6)) for name in contestants}
    times = {name: [] for name in contestants}
    order = random.Random(0)  # shuffle, so that a function doesn't always run after the same one
    for _ in range(rounds):
        for name in order.sample(list(contestants), len(contestants)):
            times[name].append(run(name, calls[name]))
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def print_row(*cells, header=False):
    """Print one row of a Markdown table. A header is followed by the row of dashes."""
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |",
        flush=True,
    )
    if header:
        print_row(*["---"] * len(cells))


def peak_mib(function):
    """Return the peak MiB that Python and NumPy allocate during a call, including its result."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / MIB
    finally:
        tracemalloc.stop()
