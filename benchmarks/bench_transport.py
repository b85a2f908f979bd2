"""`pack` beside pickle and blosc2, `ArraySerde` beside pickle and a pipe, and where `ArrayPool` pays."""

import multiprocessing
import pickle
from multiprocessing.shared_memory import SharedMemory

import blosc2
import numpy as np

import codecjar as cj

from harness import MIB, NAMES, enlarged, extra_memory, options, race, row


def packing(args):
    ways = {
        "plain pickle": (np.asarray, np.asarray),
        "pack": (cj.pack, cj.Packed.unpack),
        "blosc2": (blosc2.pack_array2, blosc2.unpack_array2),
    }
    cells, pays = {way: [] for way in ways}, []
    for name in NAMES:
        data = enlarged(np.load(args.data / f"{name}.npy"), 32 * MIB)
        trips = {
            key: lambda way=way, data=data: way[1](pickle.loads(pickle.dumps(way[0](data), 5)))
            for key, way in ways.items()
        }
        times = race(trips, args.rounds, least=0)
        sizes = {key: len(pickle.dumps(way[0](data))) for key, way in ways.items()}
        for way in ways:
            cells[way].append(f"{1000 * times[way]:.0f} ms, {sizes[way] / MIB:.2f} MiB")
        saved, spent = sizes["plain pickle"] - sizes["pack"], times["pack"] - times["plain pickle"]
        pays.append(f"{saved / spent / 1e6:,.0f} MB/s" if spent > 0 else "any speed")
    row("32 MiB by", *NAMES, header=True)
    for way in ways:
        row(way, *cells[way])
    row("pack beats plain pickle on a link below", *pays)
    print()
    row("MiB", "Extra MiB to pack", "Extra MiB to unpack", header=True)
    for size in 32, 320:
        data = enlarged(np.load(args.data / "temperature.npy"), size * MIB)
        packed = cj.pack(data)
        row(
            size,
            extra_memory(lambda data=data: cj.pack(data)) - packed.nbytes / MIB,
            extra_memory(packed.unpack) - size,
        )


def small_arrays(rounds):
    array, fixed, free = np.ones(128), cj.ArraySerde("f8", 128), cj.ArraySerde("f8")
    trips = {
        "pickle": lambda: pickle.loads(pickle.dumps(array, 5)),
        "fixed shape": lambda: fixed.loads(fixed.dumps(array)),
        "any shape": lambda: free.loads(free.dumps(array)),
    }
    times = race(trips, 5 * rounds, least=0.1)
    row("Round trip of 1 KiB", "µs", "pickle ÷ this", header=True)
    for name, seconds in times.items():
        row(name, 1e6 * seconds, times["pickle"] / seconds)


def pools(rounds):
    row("Retrieving", "Without a pool, µs", "With, µs", "Without ÷ with", header=True)
    for kib in 1, 64, 1024, 8192, 65536:
        data = bytes(np.ones(kib * 128).data)
        serdes = {
            "without": cj.ArraySerde("f8", kib * 128),
            "with": cj.ArraySerde("f8", kib * 128, pool=cj.ArrayPool()),
        }
        times = race(
            {key: lambda serde=serde, data=data: serde.retrieve(data, 0) for key, serde in serdes.items()},
            rounds,
        )
        row(
            f"{kib:,} KiB",
            *(f"{1e6 * value:,.1f}" for value in times.values()),
            times["without"] / times["with"],
        )


def echo_memory(serde, name, asked, answered):
    memory = SharedMemory(name)
    while asked.acquire():
        serde.append(memory.buf, 0, serde.retrieve(memory.buf, 0)[0])
        answered.release()


def echo_pipe(connection):
    while True:
        connection.send(connection.recv())


def exchange(kib, rounds):
    context, array, serde = multiprocessing.get_context("spawn"), np.ones(kib * 128), cj.ArraySerde("f8")
    memory, (near, far) = SharedMemory(create=True, size=serde.nbytes(array)), context.Pipe()
    asked, answered = context.Semaphore(0), context.Semaphore(0)
    workers = [
        context.Process(target=echo_memory, args=(serde, memory.name, asked, answered)),
        context.Process(target=echo_pipe, args=(far,)),
    ]

    def through_memory():
        serde.append(memory.buf, 0, array)
        asked.release()
        answered.acquire()
        return serde.retrieve(memory.buf, 0)[0]

    def through_pipe():
        near.send(array)
        return near.recv()

    try:
        for worker in workers:
            worker.start()
        assert np.array_equal(through_memory(), through_pipe())
        times = race({"memory": through_memory, "pipe": through_pipe}, rounds, least=0.1)
        row(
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
    args = options(__doc__)
    packing(args)
    print()
    small_arrays(args.rounds)
    print()
    pools(args.rounds)
    print()
    row("To another process and back", "Shared memory, µs", "Pipe, µs", "Pipe ÷ shared memory", header=True)
    for kib in 1, 64, 1024:
        exchange(kib, args.rounds)


if __name__ == "__main__":
    main()
