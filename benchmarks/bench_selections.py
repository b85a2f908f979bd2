"""Time everyday selections and codecs against zarrs and tensorstore, on a local store, in milliseconds."""

import shutil
import tempfile
import warnings
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import tensorstore

import codecjar as cj

from bench_engine import ATOMIC_PEERS, TensorStore, open_with
from harness import MIB, enlarge, parse_options, print_row, time_interleaved

ENGINES = ["codecjar", "zarrs", "tensorstore"]
ZSTD = [cj.Zstd(3)]
SHARDED = {"chunks": (64, 128), "shards": (1024, 2048)}
CODEC_LISTS = {
    "zstd + CRC32C": [cj.Zstd(3), cj.CRC32C()],
    "Blosc lz4": [cj.Blosc("lz4")],
    "Blosc zstd": [cj.Blosc("zstd")],
    "gzip": [cj.GZip(5)],
    "CRC32C alone": [cj.CRC32C()],
}


def read_crops(array, crops):
    """Read several regions, in one batch if the array's engine has a way to do that."""
    if isinstance(array, TensorStore):
        with tensorstore.Batch() as batch:
            reads = [array.array[crop].read(batch=batch) for crop in crops]
        return [read.result() for read in reads]
    if isinstance(array.async_array.codec_pipeline, cj.ZarrPipeline):
        return cj.read_many(array, crops)
    return [array[crop] for crop in crops]


def read_indexed(array, kind, index):
    """Read `array.oindex[index]` or `array.vindex[index]`, as `kind` says."""
    if isinstance(array, TensorStore):
        return getattr(array.array, kind)[index].read().result()
    return getattr(array, kind)[index]


def random_crops(shape, count, length):
    """Return the selections of `count` squares at random positions."""
    corners = np.random.default_rng(0).integers(0, np.subtract(shape, length), (count, 2)).tolist()
    return [np.s_[i : i + length, j : j + length] for i, j in corners]


def jobs(data):
    """Yield each array's data, layout, codecs and jobs.

    A job is a name, a function of the array, and the result that it must return, or `None` for a write.
    """
    rng = np.random.default_rng(0)
    samples, crops = rng.permutation(4096)[:512], random_crops(data.shape, 128, 100)
    outer = tuple(np.sort(rng.permutation(4096)[:300]) for _ in range(2))
    points = tuple(rng.integers(0, 4096, (2, 20_000)))
    batch, unaligned = data[samples], np.s_[10:4000, 10:4000]
    for kind in "files", "shards":
        layout = {"chunks": (1, 4096), "shards": (512, 4096) if kind == "shards" else None}
        yield data, layout, ZSTD, [
            (f"512 shuffled samples, {kind}", lambda a: a[samples], batch),
            (f"write 512 shuffled samples, {kind}", lambda a: a.__setitem__(samples, batch), None),
            (f"all 4,096 samples, {kind}", lambda a: a[...], data),
        ]  # fmt: skip
        layout = SHARDED if kind == "shards" else {"chunks": SHARDED["chunks"]}
        yield data, layout, ZSTD, [
            (f"128 crops, {kind}", lambda a: read_crops(a, crops), [data[crop] for crop in crops]),
            (f"oindex 300 x 300, {kind}", lambda a: read_indexed(a, "oindex", outer), data[np.ix_(*outer)]),
            (f"vindex 20,000 points, {kind}", lambda a: read_indexed(a, "vindex", points), data[points]),
            (f"every 4th row and column, {kind}", lambda a: a[::4, ::4], data[::4, ::4]),
            (f"unaligned write, {kind}", lambda a: a.__setitem__(unaligned, data[unaligned]), None),
        ]  # fmt: skip
    for name, codecs in CODEC_LISTS.items():
        yield data, SHARDED, codecs, [
            (f"read: {name}, shards", lambda a: a[...], data),
            (f"write: {name}, shards", lambda a: a.__setitem__(..., data), None),
        ]  # fmt: skip
    yield data, SHARDED, [cj.Blosc("lz4")], [
        ("128 crops, Blosc lz4, shards", lambda a: read_crops(a, crops), [data[crop] for crop in crops]),
    ]  # fmt: skip
    cube = data.reshape(256, 256, 256)
    yield cube, {"chunks": (32, 32, 32), "shards": cube.shape}, ZSTD, [
        ("cube in one shard", lambda a: a[...], cube),
        ("one plane of that cube", lambda a: a[100], cube[100]),
    ]  # fmt: skip


def measure(folder, data, layout, codecs, tasks, rounds):
    """Yield each job's name, and its time on each engine."""
    arrays = {}
    for engine in ENGINES:
        cj.create_array(folder / engine, data=data, compressors=codecs, **layout)
        arrays[engine] = open_with(engine, folder / engine)
    for name, action, expected in tasks:
        calls = {engine: lambda array=array, action=action: action(array) for engine, array in arrays.items()}
        # As in bench_engine.py, a whole write goes to an empty array.
        delete_chunks = (
            (lambda engine: shutil.rmtree(folder / engine / "c", True)) if "write:" in name else None
        )
        times = time_interleaved(calls, rounds, min_seconds=0, before=delete_chunks)
        for engine, array in arrays.items():
            actual = array[...] if expected is None else action(array)
            assert np.array_equal(actual, data if expected is None else expected), (name, engine)
        yield name, times


def main():
    args = parse_options(__doc__)
    warnings.simplefilter("ignore")
    data, ratios = enlarge(np.load(args.data / "geopotential.npy"), 32 * MIB).reshape(4096, -1), []
    print_row("Job", *ENGINES, "Fastest peer ÷ codecjar", header=True)
    for values, layout, codecs, tasks in jobs(data):
        if tasks := [task for task in tasks if any(part in task[0] for part in args.only.split("|"))]:
            with tempfile.TemporaryDirectory() as folder:
                for name, times in measure(Path(folder), values, layout, codecs, tasks, args.rounds):
                    overwrites_small_files = "write" in name and name.endswith("files")
                    peers = ATOMIC_PEERS if overwrites_small_files else ENGINES[1:]
                    ratios.append(min(times[peer] for peer in peers) / times["codecjar"])
                    print_row(name, *(f"{1000 * times[engine]:.1f}" for engine in ENGINES), ratios[-1])
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
