"""Time an array's trip to a worker and back, against the standard pool and joblib. Both ends read it all."""

import concurrent.futures as futures
import multiprocessing

import joblib
import numpy as np

import codecjar as cj

from harness import MIB, enlarge, parse_options, print_row, time_interleaved

SIZES = {
    "1 KiB": 1024,
    "128 KiB": 128 << 10,
    "1 MiB": MIB,
    "32 MiB": 32 * MIB,
    "320 MiB": 320 * MIB,
}


def negate(value):
    return {name: -array for name, array in value.items()} if isinstance(value, dict) else -value


def max_value(value):
    return max(array.max() for array in (value.values() if isinstance(value, dict) else [value]))


def cases(temperature):
    for name, nbytes in SIZES.items():
        yield name, enlarge(temperature, nbytes)
    data = enlarge(temperature, 32 * MIB)
    yield "1 KiB, masked", np.ma.masked_greater(enlarge(temperature, 1024), 285)
    yield "32 MiB, masked", np.ma.masked_greater(data, 285)
    yield "32 MiB, in 8 arrays", dict(enumerate(np.split(data, 8)))


def main():
    args, context = parse_options(__doc__), multiprocessing.get_context("spawn")
    with (
        cj.ProcessPoolExecutor(2, context) as pool,
        futures.ProcessPoolExecutor(2, context) as standard,
        joblib.Parallel(2) as parallel,
    ):
        header = "codecjar, ms", "Standard, ms", "joblib, ms", "Standard ÷ codecjar", "joblib ÷ codecjar"
        print_row("To a worker and back", *header, header=True)
        temperature = np.load(args.data / "temperature.npy")
        for name, value in cases(temperature):
            if args.only not in name:
                continue
            trips = {
                "codecjar": lambda value=value: max_value(pool.submit(negate, value).result()),
                "standard": lambda value=value: max_value(standard.submit(negate, value).result()),
                # joblib would keep its copy of an array that it has seen, so each call gets a new view.
                "joblib": lambda value=value: max_value(
                    parallel([joblib.delayed(negate)(new_view(value))])[0]
                ),
            }
            assert len({trip() for trip in trips.values()}) == 1
            times = time_interleaved(trips, args.rounds, min_seconds=0.1)
            ratios = (times[peer] / times["codecjar"] for peer in ("standard", "joblib"))
            print_row(name, *(1000 * seconds for seconds in times.values()), *ratios)

        print()
        print_row(
            "20 tasks that each read 32 MiB", "With share, ms", "Without, ms", "Without ÷ with", header=True
        )
        data = enlarge(temperature, 32 * MIB)
        contestants = {
            "with": lambda: list(standard.map(max_value, [cj.share(data)] * 20)),
            "without": lambda: list(standard.map(max_value, [data] * 20)),
        }
        times = time_interleaved(contestants, min(args.rounds, 3), min_seconds=0)
        print_row(
            "The standard pool", *(1000 * each for each in times.values()), times["without"] / times["with"]
        )


def new_view(value):
    """Return a new view of an array, or of each array in a dict."""
    return {name: array[...] for name, array in value.items()} if isinstance(value, dict) else value[...]


if __name__ == "__main__":
    main()
