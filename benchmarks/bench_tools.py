"""Time `verify` and `convert` against the loops that a user would write with plain zarr, on 16 KiB chunks."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import zarr

import codecjar as cj

from harness import ARRAY_NAMES, MIB, enlarge, parse_options, peak_mib, print_row, time_interleaved


def verify_with_zarr(source):
    array = zarr.open_array(source, mode="r")
    for index in np.ndindex(array.cdata_shape):
        array.blocks[index]


def convert_with_zarr(source, target, compressors):
    old = zarr.open_array(source, mode="r")
    new = zarr.create_array(
        target, shape=old.shape, chunks=old.chunks, dtype=old.dtype, compressors=compressors
    )
    for start in range(0, old.shape[0], old.chunks[0]):  # zarr copies a row's chunks concurrently
        new[start : start + old.chunks[0]] = old[start : start + old.chunks[0]]


def main():
    args = parse_options(__doc__)
    print_row("Array", "The first suggestion's size ÷ zarr's default", header=True)
    for name in ARRAY_NAMES:
        data = np.load(args.data / f"{name}.npy")
        suggested = zarr.create_array({}, data=data, **cj.zarr_kwargs(cj.suggest(data)[0].pipeline))
        print_row(name, suggested.nbytes_stored() / zarr.create_array({}, data=data).nbytes_stored())
    print()
    with tempfile.TemporaryDirectory() as folder:
        small, large, target = (Path(folder, name) for name in ("32", "320", "target"))
        for path in small, large:
            data = enlarge(np.load(args.data / "geopotential.npy"), int(path.name) * MIB).reshape(-1, 4096)
            cj.create_array(path, data=data, chunks=(64, 128), zarr_format=2)
        cases = {
            "verify": (cj.verify, verify_with_zarr),
            "convert to format 3": (
                lambda source: cj.convert(source, target, zarr_format=3),
                lambda source: convert_with_zarr(source, target, "auto"),
            ),
            "convert with new codecs": (
                lambda source: cj.convert(source, target, zarr_format=3, codecs=cj.Blosc("zstd", 3)),
                lambda source: convert_with_zarr(source, target, zarr.codecs.BloscCodec(clevel=3)),
            ),
        }

        def delete_target(_=None):
            shutil.rmtree(target, ignore_errors=True)

        print_row(
            "32 MiB",
            "codecjar, ms",
            "zarr loop, ms",
            "zarr ÷ codecjar",
            "Extra MiB at 32",
            "At 320",
            header=True,
        )
        for title, functions in cases.items():
            times = time_interleaved(
                {f: lambda f=f: f(small) for f in functions}, args.rounds, min_seconds=0, before=delete_target
            )
            memory = []
            for path in small, large:
                delete_target()
                memory.append(peak_mib(lambda path=path, tool=functions[0]: tool(path)))
            tool_time, loop_time = times.values()
            print_row(
                title, f"{1000 * tool_time:.0f}", f"{1000 * loop_time:.0f}", loop_time / tool_time, *memory
            )


if __name__ == "__main__":
    main()
