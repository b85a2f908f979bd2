"""Time `pack` against pickle and blosc2, `ArraySerde` against pickle and a pipe, and `ArrayPool`."""

import multiprocessing
import pickle
from multiprocessing.shared_memory import SharedMemory

import blosc2
import numpy as np

import codecjar as cj

from harness import ARRAY_NAMES, MIB, enlarge, parse_options, peak_mib, print_row, time_interleaved


def measure_packing(args):
    """Print the time and size of packing, pickling, unpickling and unpacking, and then the extra memory."""
    # Each method is a function that packs an array, and one that unpacks it.
    methods = {
        "plain pickle": (np.asarray, np.asarray),
        "pack": (cj.pack, cj.Packed.unpack),
        "blosc2": (blosc2.pack_array2, blosc2.unpack_array2),
    }
    cells, break_even_speeds = {method: [] for method in methods}, []
    for name in ARRAY_NAMES:
        data = enlarge(np.load(args.data / f"{name}.npy"), 32 * MIB)
        trips = {
            key: lambda method=method, data=data: method[1](pickle.loads(pickle.dumps(method[0](data), 5)))
            for key, method in methods.items()
        }
        times = time_interleaved(trips, args.rounds, min_seconds=0)
        sizes = {key: len(pickle.dumps(method[0](data))) for key, method in methods.items()}
        for method in methods:
            cells[method].append(f"{1000 * times[method]:.0f} ms, {sizes[method] / MIB:.2f} MiB")
        # Packing is worthwhile if the link needs longer for the saved bytes than packing takes.
        saved, spent = sizes["plain pickle"] - sizes["pack"], times["pack"] - times["plain pickle"]
        break_even_speeds.append(f"{saved / spent / 1e6:,.0f} MB/s" if spent > 0 else "any speed")
    print_row("32 MiB by", *ARRAY_NAMES, header=True)
    for method in methods:
        print_row(method, *cells[method])
    print_row("pack beats plain pickle on a link below", *break_even_speeds)
    print()
    print_row("MiB", "Extra MiB to pack", "Extra MiB to unpack", header=True)
    for size in 32, 320:
        data = enlarge(np.load(args.data / "temperature.npy"), size * MIB)
        packed = cj.pack(data)
        print_row(
            size,
            peak_mib(lambda data=data: cj.pack(data)) - packed.nbytes / MIB,
            peak_mib(packed.unpack) - size,
        )


def measure_small_arrays(rounds):
    """Print the time to serialise and load 1 KiB, with pickle and with `ArraySerde`."""
    array, fixed_shape, any_shape = np.ones(128), cj.ArraySerde("f8", 128), cj.ArraySerde("f8")
    trips = {
        "pickle": lambda: pickle.loads(pickle.dumps(array, 5)),
        "fixed shape": lambda: fixed_shape.loads(fixed_shape.dumps(array)),
        "any shape": lambda: any_shape.loads(any_shape.dumps(array)),
    }
    times = time_interleaved(trips, 5 * rounds, min_seconds=0.1)
    print_row("Round trip of 1 KiB", "µs", "pickle ÷ this", header=True)
    for name, seconds in times.items():
        print_row(name, 1e6 * seconds, times["pickle"] / seconds)


def measure_array_pool(rounds):
    """Print the time to retrieve arrays of several sizes, with and without an `ArrayPool`."""
    print_row("Retrieving", "Without a pool, µs", "With, µs", "Without ÷ with", header=True)
    for kib in 1, 64, 1024, 8192, 65536:
        data = bytes(np.ones(kib * 128).data)
        serdes = {
            "without": cj.ArraySerde("f8", kib * 128),
            "with": cj.ArraySerde("f8", kib * 128, pool=cj.ArrayPool()),
        }
        times = time_interleaved(
            {key: lambda serde=serde, data=data: serde.retrieve(data, 0) for key, serde in serdes.items()},
            rounds,
        )
        print_row(
            f"{kib:,} KiB",
            *(f"{1e6 * value:,.1f}" for value in times.values()),
            times["without"] / times["with"],
        )


def echo_memory(serde, name, asked, answered):
    """In a worker, read each array from shared memory and write it back. Two semaphores signal the turns."""
    memory = SharedMemory(name)
    while asked.acquire():
        serde.append(memory.buf, 0, serde.retrieve(memory.buf, 0)[0])
        answered.release()


def echo_pipe(connection):
    while True:
        connection.send(connection.recv())


def measure_exchange(kib, rounds):
    """Print the time to send an array to another process and back, through shared memory and a pipe."""
    context, array, serde = multiprocessing.get_context("spawn"), np.ones(kib * 128), cj.ArraySerde("f8")
    memory, (parent_end, worker_end) = SharedMemory(create=True, size=serde.nbytes(array)), context.Pipe()
    asked, answered = context.Semaphore(0), context.Semaphore(0)
    workers = [
        context.Process(target=echo_memory, args=(serde, memory.name, asked, answered)),
        context.Process(target=echo_pipe, args=(worker_end,)),
    ]

    def through_memory():
        serde.append(memory.buf, 0, array)
        asked.release()
        answered.acquire()
        return serde.retrieve(memory.buf, 0)[0]

    def through_pipe():
        parent_end.send(array)
        return parent_end.recv()

    try:
        for worker in workers:
            worker.start()
        assert np.array_equal(through_memory(), through_pipe())
        times = time_interleaved({"memory": through_memory, "pipe": through_pipe}, rounds, min_seconds=0.1)
        print_row(
            f"{kib:,} KiB",
            *(f"{1e6 * value:.0f}" for value in times.values()),
            times["pipe"] / times["memory"],
        )
    finally:
        for worker in workers:
            worker.kill()
        memory.close()
        memory.unlink()


def main():
    args = parse_options(__doc__)
    measure_packing(args)
    print()
    measure_small_arrays(args.rounds)
    print()
    measure_array_pool(args.rounds)
    print()
    print_row(
        "To another process and back", "Shared memory, µs", "Pipe, µs", "Pipe ÷ shared memory", header=True
    )
    for kib in 1, 64, 1024:
        measure_exchange(kib, args.rounds)


if __name__ == "__main__":
    main()
