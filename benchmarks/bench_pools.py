"""An array to a worker and back, beside the standard pool and joblib. Both ends read every value."""

import concurrent.futures as futures
import multiprocessing

import joblib
import numpy as np

import codecjar as cj

from harness import MIB, enlarged, options, race, row

SIZES = {
    "1 KiB": 1024,
    "128 KiB": 128 << 10,
    "1 MiB": MIB,
    "32 MiB": 32 * MIB,
    "320 MiB": 320 * MIB,
}


def negated(value):
    return {name: -array for name, array in value.items()} if isinstance(value, dict) else -value


def largest(value):
    return max(array.max() for array in (value.values() if isinstance(value, dict) else [value]))


def cases(temperature):
    for name, nbytes in SIZES.items():
        yield name, enlarged(temperature, nbytes)
    data = enlarged(temperature, 32 * MIB)
    yield "1 KiB, masked", np.ma.masked_greater(enlarged(temperature, 1024), 285)
    yield "32 MiB, masked", np.ma.masked_greater(data, 285)
    yield "32 MiB, in 8 arrays", dict(enumerate(np.split(data, 8)))


def main():
    args, context = options(__doc__), multiprocessing.get_context("spawn")
    with (
        cj.ProcessPoolExecutor(2, context) as ours,
        futures.ProcessPoolExecutor(2, context) as standard,
        joblib.Parallel(2) as parallel,
    ):
        header = "codecjar, ms", "Standard, ms", "joblib, ms", "Standard ÷ codecjar", "joblib ÷ codecjar"
        row("To a worker and back", *header, header=True)
        temperature = np.load(args.data / "temperature.npy")
        for name, value in cases(temperature):
            if args.only not in name:
                continue
            trips = {
                "ours": lambda value=value: largest(ours.submit(negated, value).result()),
                "standard": lambda value=value: largest(standard.submit(negated, value).result()),
                # joblib would keep its copy of an array that it has seen, so each call gets a new view.
                "joblib": lambda value=value: largest(parallel([joblib.delayed(negated)(fresh(value))])[0]),
            }
            assert len({trip() for trip in trips.values()}) == 1
            times = race(trips, args.rounds, least=0.1)
            ratios = (times[peer] / times["ours"] for peer in ("standard", "joblib"))
            row(name, *(1000 * seconds for seconds in times.values()), *ratios)

        print()
        row("20 tasks that each read 32 MiB", "With share, ms", "Without, ms", "Without ÷ with", header=True)
        data = enlarged(temperature, 32 * MIB)
        ways = {
            "with": lambda: list(standard.map(largest, [cj.share(data)] * 20)),
            "without": lambda: list(standard.map(largest, [data] * 20)),
        }
        times = race(ways, min(args.rounds, 3), least=0)
        row("The standard pool", *(1000 * each for each in times.values()), times["without"] / times["with"])


def fresh(value):
    return {name: array[...] for name, array in value.items()} if isinstance(value, dict) else value[...]


if __name__ == "__main__":
    main()
