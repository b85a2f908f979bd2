"""Time xarray on codecjar's engine, on zarr's two pipelines and on zarrs, in milliseconds."""

import tempfile
import warnings
from statistics import geometric_mean

import numpy as np
import xarray as xr
import zarr

import codecjar as cj

from bench_engine import PIPELINES
from harness import MIB, enlarge, parse_options, print_row, time_interleaved

PEERS = ["zarr", "zarr fused", "zarrs"]
DIMENSIONS = ("time", "lat", "lon")
SHAPE = (512, 128, 128)
LAYOUTS = {
    "1 MiB of maps": {"chunks": (16, 128, 128)},
    "512 KiB of series": {"chunks": (512, 16, 16)},
    "64 KiB cubes": {"chunks": (16, 32, 32)},
    "64 KiB cubes in shards": {"chunks": (16, 32, 32), "shards": (128, 128, 128)},
}


def jobs():
    """Return the selections of each job, which are read one after another."""
    random = np.random.default_rng(0)
    return {
        "50 time series": [np.s_[:, lat, lon] for lat, lon in random.integers(0, 128, (50, 2)).tolist()],
        "50 maps": random.integers(0, 512, 50).tolist(),
        "everything": [...],
    }


def open_variable(folder, engine):
    with zarr.config.set({"codec_pipeline.path": PIPELINES[engine]}):
        return xr.open_dataset(folder, engine="zarr", consolidated=False, cache=False)["t2m"]


def main():
    args = parse_options(__doc__)
    warnings.simplefilter("ignore")
    data = enlarge(np.load(args.data / "temperature.npy"), 32 * MIB).reshape(SHAPE)
    ratios = []
    print_row("Through xarray", *PIPELINES, "Fastest peer ÷ enable()", header=True)
    for layout_name, layout in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            group = cj.open_group(folder, mode="w")
            group.create_array("t2m", data=data, dimension_names=DIMENSIONS, **layout)
            variables = {engine: open_variable(folder, engine) for engine in PIPELINES}
            for job_name, parts in jobs().items():
                if args.only not in (name := f"{job_name}: {layout_name}"):
                    continue
                for variable in variables.values():
                    assert np.array_equal(variable[parts[0]].values, data[parts[0]])
                calls = {
                    engine: lambda variable=variable, parts=parts: [variable[part].values for part in parts]
                    for engine, variable in variables.items()
                }
                times = time_interleaved(calls, args.rounds, min_seconds=0)
                ratios.append(min(times[peer] for peer in PEERS) / times["enable()"])
                print_row(name, *(f"{1000 * times[engine]:.0f}" for engine in PIPELINES), ratios[-1])
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
