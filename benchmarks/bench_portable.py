"""Compare the lossy codecs that any zarr library reads with BitRound and Blosc, at the same error bound.

Each array is encoded as one chunk. The peer is numcodecs' own BitRound, with the fewest bits that keep the
bound, and then Blosc with zstd and whichever shuffle gives less.
"""

from statistics import geometric_mean

import numcodecs
import numpy as np
from bench_sizes import RELATIVE_ERRORS, load_fields

import codecjar as cj

from harness import parse_options, print_row

READERS = "any", "zarr-python", "plugins"


def bitround_and_blosc_size(data, bound):
    for keepbits in range(24):
        codec = numcodecs.BitRound(keepbits)
        rounded = codec.decode(codec.encode(data))
        if np.nanmax(np.abs(rounded.astype("f8") - data)) <= bound:
            return min(len(numcodecs.Blosc("zstd", 5, shuffle).encode(rounded)) for shuffle in (1, 2))
    raise AssertionError("23 bits are lossless")


def suggestion_size(data, bound, readers):
    """Return the size with `suggest`'s first choice, and the names of its codecs."""
    pipeline = cj.suggest(data, max_error=bound, readers=readers)[0].pipeline
    stream = pipeline.encode(data)
    np.testing.assert_allclose(pipeline.decode(stream, data), data.astype("f8"), rtol=0, atol=bound)
    return len(stream), ", ".join(type(codec).__name__ for codec in pipeline)


def main():
    args = parse_options(__doc__)
    gains = {readers: [] for readers in READERS}
    print_row("Field", "Bound", "BitRound, Blosc", *READERS, "The choice for any", header=True)
    for name, data in load_fields(args.data):
        span = float(np.nanmax(data)) - float(np.nanmin(data))
        for relative_error in RELATIVE_ERRORS if args.only in name else ():
            peer_size = bitround_and_blosc_size(data, relative_error * span)
            results = {readers: suggestion_size(data, relative_error * span, readers) for readers in READERS}
            for readers, (size, _) in results.items():
                gains[readers].append(peer_size / size)
            sizes = [peer_size, *(size for size, _ in results.values())]
            ratios = [f"{data.nbytes / size:.1f}" for size in sizes]
            print_row(name, str(relative_error), *ratios, results["any"][1])
    for readers, values in gains.items():
        mean = geometric_mean(values)
        print(f"\n{readers} against BitRound and Blosc: geometric mean {mean:.2f}, lowest {min(values):.2f}")


if __name__ == "__main__":
    main()
