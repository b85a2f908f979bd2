"""Compare the size from `suggest`'s first choice with SPERR, SZ3, ZFP and JPEG XL, called directly.

Each array is encoded as one chunk.
"""

import time
import warnings
from pathlib import Path
from statistics import geometric_mean

import imagecodecs
import numpy as np
import skimage.data
import xarray as xr
import zfpy

import codecjar as cj

from harness import ARRAY_NAMES, parse_options, print_row

RELATIVE_ERRORS = 0.01, 0.001, 0.0001
"""The error bounds, as fractions of the range of each field's values."""
PICTURES = "camera", "moon", "coins", "cell", "astronaut", "coffee", "immunohistochemistry"
VARIABLES = {
    "wind": ("eraint_uvz.nc", "u"),
    "potential temperature": ("hybrid_height.nc", "air_potential_temperature"),
    "sea surface temperature": ("nemo_sst.nc", "tos"),
}
COLOURS = {"codecjar": "#2a6f97", "SPERR": "#e07a1f", "SZ3": "#5a9e4b", "ZFP": "#888888"}


def load_fields(folder):
    for name in ARRAY_NAMES:
        yield name, np.load(folder / f"{name}.npy").astype("f4")
    for name, (file, variable) in VARIABLES.items():
        with xr.open_dataset(folder.parent / "datasets" / file, decode_times=False) as dataset:
            yield name, dataset[variable].values.astype("f4").squeeze()


def encode_with_peers(data, bound):
    """Yield each other library's name, its encoded bytes, and what they decode to. Only SZ3 takes NaN."""
    volume = np.ascontiguousarray(data.reshape(-1, *data.shape[-2:]).squeeze())
    stream = imagecodecs.sz3_encode(volume, mode="abs", abs=bound)
    yield "SZ3", stream, imagecodecs.sz3_decode(stream, shape=volume.shape, dtype=volume.dtype)
    if np.isfinite(data).all():
        stream = imagecodecs.sperr_encode(volume, bound, "pwe")
        yield "SPERR", stream, imagecodecs.sperr_decode(stream)
        stream = zfpy.compress_numpy(volume, tolerance=bound)
        yield "ZFP", stream, zfpy.decompress_numpy(stream)


def encode_with_suggestion(data, **bound):
    """Return the encoded bytes, the decoded array, the codecs' names and the seconds that `suggest` took."""
    start = time.perf_counter()
    pipeline = cj.suggest(data, **bound)[0].pipeline
    seconds, stream = time.perf_counter() - start, pipeline.encode(data)
    names = ", ".join(type(codec).__name__ for codec in pipeline)
    return stream, pipeline.decode(stream, cj.ArraySpec.of(data)), names, seconds


def compare_lossy(args):
    """Print the compression ratios of the fields. Return (error, bits per value) points for `draw`."""
    curves, gains, longest = {}, {"SPERR": [], "SZ3": []}, 0
    print_row("Field", "Bound", "codecjar", "SPERR", "SZ3", "ZFP", "codecjar's choice", header=True)
    for name, data in load_fields(args.data):
        span = float(np.nanmax(data)) - float(np.nanmin(data))
        for relative_error in RELATIVE_ERRORS if args.only in name else ():
            stream, result, chosen, seconds = encode_with_suggestion(data, relative_error=relative_error)
            # This also checks that the NaNs are where they were.
            np.testing.assert_allclose(result, data.astype("f8"), rtol=0, atol=relative_error * span)
            ratios, cells, longest = {}, {}, max(longest, seconds)
            for library, encoded, decoded in (
                ("codecjar", stream, result),
                *encode_with_peers(data, relative_error * span),
            ):
                error = np.nanmax(np.abs(decoded.reshape(data.shape).astype("f8") - data)) / span
                ratios[library] = data.nbytes / len(encoded)
                cells[library] = f"{ratios[library]:.1f}"
                if error > relative_error:  # an asterisk marks an exceeded bound
                    cells[library] += "*"
                curves.setdefault(name, {}).setdefault(library, []).append((error, 32 / ratios[library]))
            rival = "SPERR" if "SPERR" in ratios else "SZ3"
            gains[rival].append(ratios["codecjar"] / ratios[rival])
            print_row(name, str(relative_error), *(cells.get(library, "n/a") for library in COLOURS), chosen)
    for rival, values in gains.items():
        if values:
            print(f"\nAgainst {rival}: geometric mean {geometric_mean(values):.3f}, lowest {min(values):.3f}")
    print(f"\nThe longest search took {longest:.1f} s\n")
    return curves


def compare_lossless(args):
    """Print the compression ratios of the pictures."""
    gains = []
    print_row("Picture", "codecjar", "JPEG XL", "codecjar's choice", header=True)
    for name in (name for name in PICTURES if args.only in name):
        image = getattr(skimage.data, name)()
        stream, result, chosen, _ = encode_with_suggestion(image)
        np.testing.assert_array_equal(result, image)
        peer_stream = imagecodecs.jpegxl_encode(image, effort=3, lossless=True)
        gains.append(len(peer_stream) / len(stream))
        print_row(name, image.nbytes / len(stream), image.nbytes / len(peer_stream), chosen)
    if gains:
        print(f"\nAgainst JPEG XL: geometric mean {geometric_mean(gains):.3f}, lowest {min(gains):.3f}")


def draw(curves, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "codecjar", "font.size": 9})
    figure, grid = plt.subplots(2, 3, figsize=(9, 5.4), layout="constrained", sharex=True)
    for axes, (name, lines) in zip(grid.flat, curves.items(), strict=False):
        for library, points in lines.items():
            errors, bits = zip(*points, strict=True)
            style = (
                {"linewidth": 3.5, "marker": "o"}
                if library == "codecjar"
                else {"marker": ".", "linestyle": "--"}
            )
            axes.plot(np.maximum(errors, 1e-5), bits, color=COLOURS[library], label=library, **style)
        axes.set(title=name, xscale="log", ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    grid.flat[0].legend(frameon=False)
    figure.supxlabel("Largest error, as a share of the range (anything less is drawn at 0.00001)")
    figure.supylabel("Stored bits a value")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main():
    args = parse_options(
        __doc__, chart={"type": Path, "nargs": "*", "default": [], "help": "draw in these files"}
    )
    warnings.simplefilter("ignore", xr.SerializationWarning)
    curves = compare_lossy(args)
    compare_lossless(args)
    for path in args.chart:
        draw(curves, path)


if __name__ == "__main__":
    main()
