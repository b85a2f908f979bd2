"""Time the engine against zarr's two pipelines, zarrs and tensorstore, on a local store, in milliseconds."""

import shutil
import tempfile
import warnings
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import tensorstore
import zarr
import zarrs  # noqa: F401  (registers its pipeline)

import codecjar as cj

from harness import MIB, enlarge, parse_options, print_row, time_interleaved

PIPELINES = {
    "enable()": "codecjar.ZarrPipeline",
    "zarr": "zarr.core.codec_pipeline.BatchedCodecPipeline",
    "zarr fused": "zarr.core.codec_pipeline.FusedCodecPipeline",
    "zarrs": "zarrs.ZarrsCodecPipeline",
}
PEERS = ["zarr", "zarr fused", "zarrs", "tensorstore"]
ATOMIC_PEERS = ["tensorstore"]
"""The peers for overwriting small files. zarrs overwrites a file in place, which is not atomic."""
ENGINES = ["codecjar", "enable()", *PEERS]


def layouts(itemsize):
    """Return the chunks, shards and compressors of each case, as arguments of `create_array`."""

    def shape(rows, nbytes):
        return rows, nbytes // rows // itemsize

    large, small = shape(512, MIB), shape(64, 16 << 10)
    return {
        "zstd, 1 MiB": {"chunks": large, "compressors": [cj.Zstd(3)]},
        "zstd, 16 KiB": {"chunks": small, "compressors": [cj.Zstd(3)]},
        "zstd, sharded": {"chunks": small, "shards": shape(1024, 4 * MIB), "compressors": [cj.Zstd(3)]},
        "blosc lz4": {"chunks": large, "compressors": [cj.Blosc("lz4")]},
        "gzip": {"chunks": large, "compressors": [cj.GZip(5)]},
        "shuffle + zlib": {"chunks": large, "compressors": [cj.Shuffle(), cj.Zlib(5)]},
    }


class TensorStore:
    """A tensorstore array with blocking reads and writes, like those of a zarr array."""

    def __init__(self, path, *, sync=False):
        url = f"file://{path}/" if isinstance(path, Path) else f"{path}/"
        spec = {"driver": "zarr3", "kvstore": url, "context": {"file_io_sync": sync}}
        self.array = tensorstore.open(spec).result()

    def __getitem__(self, selection):
        return self.array[selection].read().result()

    def __setitem__(self, selection, value):
        self.array[selection].write(value).result()


def open_with(engine, path):
    if engine == "codecjar":
        return cj.open_array(path)
    if engine == "tensorstore":
        return TensorStore(path)
    with zarr.config.set({"codec_pipeline.path": PIPELINES[engine]}):
        return zarr.open_array(path)


def measure(folder, data, layout, engines, rounds):
    """Yield each operation's name, and its time on each engine that can do it."""
    arrays = {}
    for engine in engines:
        cj.create_array(folder / engine, shape=data.shape, dtype=data.dtype, overwrite=True, **layout)
        # tensorstore cannot read `Shuffle`.
        if engine != "tensorstore" or not isinstance(layout["compressors"][0], cj.Shuffle):
            arrays[engine] = open_with(engine, folder / engine)

    def calls_by_engine(action):
        """Return, for each engine, a function that applies `action` to that engine's array."""
        return {engine: lambda array=array: action(array) for engine, array in arrays.items()}

    def delete_chunks(engine):
        shutil.rmtree(folder / engine / "c", ignore_errors=True)

    write = calls_by_engine(lambda array: array.__setitem__(..., data))
    yield "write", time_interleaved(write, rounds, min_seconds=0, before=delete_chunks)
    yield "overwrite", time_interleaved(write, rounds, min_seconds=0)
    for engine, array in arrays.items():
        assert np.array_equal(array[...], data, equal_nan=True), engine
    yield "read", time_interleaved(calls_by_engine(lambda array: array[...]), rounds, min_seconds=0)
    height, width = layout["chunks"]
    if height * width * data.itemsize < MIB:
        rng = np.random.default_rng(0)
        grid_shape = data.shape[0] // height, data.shape[1] // width
        corners = rng.integers(0, grid_shape, (300, 2)) * (height, width)
        parts = [np.s_[i : i + height, j : j + width] for i, j in corners.tolist()]
        yield (
            "300 chunks",
            time_interleaved(
                calls_by_engine(lambda array: [array[part] for part in parts]), rounds, min_seconds=0
            ),
        )


def draw(results, path):
    """Save a bar chart of codecjar's speed relative to the fastest other engine's."""
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "codecjar", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7.5, 4.6), layout="constrained")
    labels, best = list(results), [min((t[p], p) for p in PEERS if p in t) for t in results.values()]
    ratios = [seconds / times["codecjar"] for (seconds, _), times in zip(best, results.values(), strict=True)]
    bars = axes.barh(labels, ratios, color="#2a6f97")
    axes.bar_label(
        bars, [f"{ratio:.2f} x {peer}" for ratio, (_, peer) in zip(ratios, best, strict=True)], padding=3
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xlim=(0, 1.3 * max(ratios)), xlabel="codecjar's speed, as a multiple of the fastest other engine's"
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main():
    args = parse_options(
        __doc__,
        array={"default": "geopotential"},
        chart={"type": Path, "help": "draw the result in this file"},
        engines={"nargs": "+", "default": ENGINES},
    )
    warnings.simplefilter("ignore")
    data = enlarge(np.load(args.data / f"{args.array}.npy"), 32 * MIB).reshape(4096, -1)
    results, ratios = {}, {}
    print_row("Operation", *args.engines, "Fastest peer ÷ codecjar", header=True)
    for name, layout in layouts(data.itemsize).items():
        if args.only not in name:
            continue
        with tempfile.TemporaryDirectory() as folder:
            for operation, times in measure(Path(folder), data, layout, args.engines, args.rounds):
                peers = [peer for peer in PEERS if peer in times]
                if operation == "overwrite" and "16 KiB" in name:
                    peers = ATOMIC_PEERS
                ratio = min(times[peer] for peer in peers) / times["codecjar"]
                ratios.setdefault(operation == "overwrite", []).append(ratio)
                cells = [
                    f"{1000 * times[engine]:.0f}" if engine in times else "n/a" for engine in args.engines
                ]
                print_row(f"{operation}: {name}", *cells, ratio)
                if operation != "overwrite":
                    results[f"{operation}: {name}"] = times
    for overwrites, group_ratios in ratios.items():
        title = "Overwrites" if overwrites else "Writes and reads"
        print(f"\n{title}: geometric mean {geometric_mean(group_ratios):.2f}, lowest {min(group_ratios):.2f}")
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
