"""`verify` and `convert` beside the loops that a user would write with stock zarr, on 16 KiB chunks."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import zarr

import codecjar as cj

from harness import MIB, NAMES, enlarged, extra_memory, options, race, row


def stock_verify(source):
    array = zarr.open_array(source, mode="r")
    for index in np.ndindex(array.cdata_shape):
        array.blocks[index]


def stock_convert(source, target, compressors):
    old = zarr.open_array(source, mode="r")
    new = zarr.create_array(
        target, shape=old.shape, chunks=old.chunks, dtype=old.dtype, compressors=compressors
    )
    for start in range(0, old.shape[0], old.chunks[0]):  # a row of chunks at a time, which zarr overlaps
        new[start : start + old.chunks[0]] = old[start : start + old.chunks[0]]


def main():
    args = options(__doc__)
    row("Array", "The first suggestion's size ÷ zarr's default", header=True)
    for name in NAMES:
        data = np.load(args.data / f"{name}.npy")
        ours = zarr.create_array({}, data=data, **cj.zarr_kwargs(cj.suggest(data)[0].pipeline))
        row(name, ours.nbytes_stored() / zarr.create_array({}, data=data).nbytes_stored())
    print()
    with tempfile.TemporaryDirectory() as folder:
        small, large, target = (Path(folder, name) for name in ("32", "320", "target"))
        for path in small, large:
            data = enlarged(np.load(args.data / "geopotential.npy"), int(path.name) * MIB).reshape(-1, 4096)
            cj.create_array(path, data=data, chunks=(64, 128), zarr_format=2)
        cases = {
            "verify": (cj.verify, stock_verify),
            "convert to format 3": (
                lambda source: cj.convert(source, target, zarr_format=3),
                lambda source: stock_convert(source, target, "auto"),
            ),
            "convert with new codecs": (
                lambda source: cj.convert(source, target, zarr_format=3, codecs=cj.Blosc("zstd", 3)),
                lambda source: stock_convert(source, target, zarr.codecs.BloscCodec(clevel=3)),
            ),
        }

        def empty(_=None):
            shutil.rmtree(target, ignore_errors=True)

        row(
            "32 MiB",
            "codecjar, ms",
            "Stock loop, ms",
            "Stock ÷ codecjar",
            "Extra MiB at 32",
            "At 320",
            header=True,
        )
        for title, functions in cases.items():
            times = race({f: lambda f=f: f(small) for f in functions}, args.rounds, least=0, before=empty)
            memory = []
            for path in small, large:
                empty()
                memory.append(extra_memory(lambda path=path, ours=functions[0]: ours(path)))
            ours, theirs = times.values()
            row(title, f"{1000 * ours:.0f}", f"{1000 * theirs:.0f}", theirs / ours, *memory)


if __name__ == "__main__":
    main()
