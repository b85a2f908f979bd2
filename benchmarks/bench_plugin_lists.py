"""Measure what three lists of codecs, which need a plug-in to read, add to `suggest`'s first choice.

Each array is encoded as one chunk. The CT slice comes from the packages pydicom and pydicom-data.
"""

import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pydicom.data
import xarray as xr

import codecjar as cj

from harness import parse_options, print_row, time_interleaved


def load_cases(folder):
    """Yield the name of each row, its array, and its error bound as a fraction of the range."""

    def load_variable(file, name):
        with xr.open_dataset(folder.parent / "datasets" / file, decode_times=False) as dataset:
            return dataset[name].values.squeeze()

    sea = load_variable("nemo_sst.nc", "tos")
    for relative_error in 0.01, 0.001, 0.0001:
        yield f"quantised: sea surface temperature, {relative_error}", sea, relative_error
    for name in "basins", "temperature":
        yield f"quantised: {name}, 0.001", np.load(folder / f"{name}.npy"), 0.001
    for name, file in ("CT", "693_UNCR.dcm"), ("small CT", "CT_small.dcm"):
        path = pydicom.data.get_testdata_file(file, download=False)
        yield f"shifted: {name}", pydicom.dcmread(path).pixel_array, None
    yield "shifted: geopotential", np.load(folder / "geopotential.npy"), None
    for name, variable in ("geopotential", "z"), ("wind", "u"):
        for dtype in "float64", "float32":
            yield f"repacked: {name}, {dtype}", load_variable("eraint_uvz.nc", variable).astype(dtype), None


@contextmanager
def without_the_lists():
    """Let JpegXL propose only itself, and let no array look packed."""
    propose = cj.JpegXL.propose
    with (
        mock.patch.object(cj.JpegXL, "propose", lambda goal: [c for c in propose(goal) if len(c) == 1]),
        mock.patch("codecjar.tools.suggest.api.looks_packed", return_value=False),
    ):
        yield


def compare(name, data, relative_error, rounds):
    """Print one row, after checking what both choices decode to."""
    pipelines = {}

    def search(key):
        pipelines[key] = cj.suggest(data, relative_error=relative_error)[0].pipeline

    searches = {"without": without_the_lists()(partial(search, "without")), "with": partial(search, "with")}
    search_seconds = time_interleaved(searches, rounds)
    sizes, decoders = {}, {}
    for key, pipeline in pipelines.items():
        stream = pipeline.encode(data)
        sizes[key], decoders[key] = len(stream), partial(pipeline.decode, stream, cj.ArraySpec.of(data))
        if relative_error is None:
            assert decoders[key]().tobytes() == data.tobytes()
        else:  # This also checks that the NaNs are where they were.
            bound = relative_error * (float(np.nanmax(data)) - float(np.nanmin(data)))
            np.testing.assert_allclose(decoders[key](), data.astype("f8"), rtol=0, atol=bound)
    decode_seconds = time_interleaved(decoders, 3 * rounds)
    print_row(
        name,
        *(f"{sizes[key]:,}" for key in searches),
        sizes["without"] / sizes["with"],
        *(f"{data.nbytes / decode_seconds[key] / 1e6:,.0f}" for key in searches),
        search_seconds["with"] / search_seconds["without"],
        ", ".join(type(codec).__name__ for codec in pipelines["with"]),
    )


def main():
    args = parse_options(__doc__)
    warnings.simplefilter("ignore", xr.SerializationWarning)
    print_row(
        "List and data",
        "Bytes without",
        "Bytes with",
        "Without ÷ with",
        "Decode without, MB/s",
        "Decode with, MB/s",
        "Search time, with ÷ without",
        "Choice with",
        header=True,
    )
    for name, data, relative_error in load_cases(args.data):
        if args.only in name:
            compare(name, data, relative_error, args.rounds)


if __name__ == "__main__":
    main()
