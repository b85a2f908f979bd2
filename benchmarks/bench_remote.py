"""Time reads over HTTP on loopback against tensorstore, in milliseconds. Each request is delayed by 30 ms."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import codecjar as cj

from bench_engine import TensorStore
from bench_selections import SHARDED, ZSTD, random_crops, read_crops
from harness import MIB, enlarge, parse_options, print_row, time_interleaved

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from helpers import http_server

CLIENTS = {"fsspec": http_server.through_fsspec, "obstore": http_server.through_obstore}
LAYOUTS = {"1 MiB": {"chunks": (512, 1024)}, "128 KiB": {"chunks": (256, 256)}, "shards": SHARDED}


@contextmanager
def serve(folder):
    """Serve a folder over HTTP from another process, and yield its URL."""
    command = [sys.executable, http_server.__file__, folder, "0.03"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()


def main():
    args = parse_options(__doc__)
    data = enlarge(np.load(args.data / "geopotential.npy"), 32 * MIB).reshape(4096, -1)
    crops, ratios = random_crops(data.shape, 40, 100), []
    jobs = {
        "whole array": (lambda array: array[...], data),
        "40 crops at once": (lambda array: read_crops(array, crops), [data[crop] for crop in crops]),
        "20 crops in turn": (lambda array: [array[c] for c in crops[:20]], [data[c] for c in crops[:20]]),
    }
    print_row("Job", *CLIENTS, "tensorstore", *(f"tensorstore ÷ {client}" for client in CLIENTS), header=True)
    with tempfile.TemporaryDirectory() as folder, serve(folder) as url:
        for number, (name, layout) in enumerate(LAYOUTS.items()):
            cj.create_array(f"{folder}/{number}", data=data, compressors=ZSTD, **layout)
            for job, (action, expected) in jobs.items():
                if args.only not in f"{job}, {name}":
                    continue
                arrays = {}

                def reopen(client, arrays=arrays, array_url=f"{url}/{number}"):
                    """Open the array afresh, so that no shard index is cached."""
                    is_codecjar = client in CLIENTS
                    opened = cj.open_array(CLIENTS[client](array_url), mode="r") if is_codecjar else None
                    arrays[client] = opened if is_codecjar else TensorStore(array_url)

                calls = {c: lambda c=c, do=action, at=arrays: do(at[c]) for c in [*CLIENTS, "tensorstore"]}
                times = time_interleaved(calls, args.rounds, min_seconds=0, before=reopen)
                assert all(np.array_equal(call(), expected) for call in calls.values())
                ratios += [times["tensorstore"] / times[client] for client in CLIENTS]
                print_row(
                    f"{job}, {name}", *(f"{1000 * t:.0f}" for t in times.values()), *ratios[-len(CLIENTS) :]
                )
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
