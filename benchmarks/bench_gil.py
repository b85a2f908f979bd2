"""Measure how much of a one-thread read of 16 KiB chunks holds the GIL, and so how many cores can help."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import codecjar as cj

from bench_selections import CODEC_LISTS, SHARDED, ZSTD
from harness import MIB, enlarge, parse_options, print_row

READER = """
import sys, time, zarr, codecjar as cj
zarr.config.set({"threading.max_workers": 1})
array = cj.open_array(sys.argv[1])
array[...]
def reading(until=time.time() + float(sys.argv[2])):
    while time.time() < until:
        array[...]
reading()
"""


def count_samples(folder, seconds, *flags):
    """Profile `READER` with py-spy, and return how many samples fall inside its function `reading`.

    The flag `--gil` counts only the samples that hold the GIL, and `--idle` counts them all.
    """
    record = folder / "samples.txt"
    command = [Path(sys.executable).with_name("py-spy"), "record", "-r", "300", "-f", "raw", "-o", record]
    command += [*flags, "--nonblocking", "--", sys.executable, "-c", READER, folder / "array", str(seconds)]
    subprocess.run(command, capture_output=True, check=False)  # it reports its child's exit as a failure
    return sum(int(line.split()[-1]) for line in record.read_text().splitlines() if "reading (" in line)


def main():
    args = parse_options(__doc__)
    data = enlarge(np.load(args.data / "geopotential.npy"), 32 * MIB).reshape(4096, -1)
    cases = {"zstd, files": ({"chunks": SHARDED["chunks"]}, ZSTD), "zstd, shards": (SHARDED, ZSTD)}
    cases |= {f"{name}, shards": (SHARDED, codecs) for name, codecs in CODEC_LISTS.items()}
    print_row("Read", "Holds the GIL", "Ceiling, in cores", header=True)
    for name, (layout, codecs) in cases.items():
        if args.only in name:
            with tempfile.TemporaryDirectory() as folder:
                cj.create_array(f"{folder}/array", data=data, compressors=codecs, **layout)
                held, total = (count_samples(Path(folder), args.rounds, flag) for flag in ("--gil", "--idle"))
                print_row(name, f"{held / total:.0%}", f"{total / held:.0f}")


if __name__ == "__main__":
    main()
