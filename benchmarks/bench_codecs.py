"""Compare each codec with numcodecs' on one thread. Above 1, codecjar is faster, or its output is larger."""

from statistics import geometric_mean

import numpy as np

import codecjar as cj

from harness import ARRAY_NAMES, MIB, enlarge, parse_options, print_row, time_interleaved

COMPRESSORS = [cj.Zlib(5), cj.GZip(5), cj.Zstd(), cj.Blosc(), cj.LZ4(), cj.BZ2(), cj.LZMA()]
OTHER_CODECS = [
    cj.Shuffle(),
    cj.CRC32(),
    cj.CRC32C(),
    cj.Adler32(),
    cj.Fletcher32(),
    cj.JenkinsLookup3(),
    cj.PCodec(),
]


def cases(array):
    """Yield each row's name, its codecs, and the data in a form that they take."""
    floats = array if array.dtype.kind == "f" else array.astype("f4")
    finite = np.nan_to_num(floats)
    low, high = float(finite.min()), float(finite.max())
    for codec in COMPRESSORS:
        yield type(codec).__name__, [cj.Shuffle(array.itemsize), codec.resolve(cj.ArraySpec((), "u1"))], array
    for codec in OTHER_CODECS:
        yield type(codec).__name__, [codec], array
    yield "ZFPY", [cj.ZFPY()], floats
    yield "ZFPY, lossy", [cj.ZFPY(tolerance=0.01)], finite
    yield "Delta", [cj.Delta()], array.view(f"i{array.itemsize}")
    yield "BitRound", [cj.BitRound(9)], floats
    yield "Quantize", [cj.Quantize(2)], floats
    yield "FixedScaleOffset", [cj.FixedScaleOffset(low, 65_000 / (high - low), astype="u2")], finite
    yield "AsType", [cj.AsType("f4")], array.astype("f8")
    yield "PackBits", [cj.PackBits()], finite > np.median(finite)


def compare(codecs, chunks, rounds):
    """Return the ratios of encoding speed, decoding speed and size over some chunks."""
    spec = cj.ArraySpec.of(chunks[0])
    pipeline, peer_codecs = cj.Pipeline(codecs), [codec.resolve(spec).to_numcodecs() for codec in codecs]

    def encode(data):
        for codec in peer_codecs:
            data = codec.encode(data)
        return data

    def decode(data):
        for codec in reversed(peer_codecs):
            data = codec.decode(data)
        return np.frombuffer(data, spec.dtype).reshape(spec.shape)

    def loop_over(function, items, *arguments):
        """Return a function that calls `function` on every item."""

        def run():
            for item in items:
                function(item, *arguments)

        return run

    encoded, peer_encoded = (
        [bytes(pipeline.encode(c)) for c in chunks],
        [bytes(memoryview(encode(c))) for c in chunks],
    )
    encoding = time_interleaved(
        {"codecjar": loop_over(pipeline.encode, chunks), "peer": loop_over(encode, chunks)}, rounds
    )
    decoding = time_interleaved(
        {"codecjar": loop_over(pipeline.decode, encoded, spec), "peer": loop_over(decode, peer_encoded)},
        rounds,
    )
    size = sum(map(len, encoded)) / sum(map(len, peer_encoded))
    return encoding["peer"] / encoding["codecjar"], decoding["peer"] / decoding["codecjar"], size


def measure_check_cost(codecs, chunk, rounds):
    """Return the time to encode with a filter and Zstd, as a multiple of that with numcodecs' filter.

    The difference is the cost of codecjar's checks for data loss, which the table calls guards.
    """
    spec, plain = cj.ArraySpec.of(chunk), cj.Pipeline(cj.Zstd())
    pipeline, unchecked = cj.Pipeline([*codecs, cj.Zstd()]), codecs[0].resolve(spec).to_numcodecs()
    times = time_interleaved(
        {"codecjar": lambda: pipeline.encode(chunk), "peer": lambda: plain.encode(unchecked.encode(chunk))},
        rounds,
    )
    return times["codecjar"] / times["peer"]


def main():
    args = parse_options(__doc__)
    rows, check_costs = {}, {}
    for name in ARRAY_NAMES:
        for title, codecs, data in cases(np.load(args.data / f"{name}.npy")):
            if args.only in title:
                large = enlarge(data, MIB) if data.dtype.kind != "b" else np.resize(data, MIB)
                small = list(large.reshape(64, -1)[::8])
                results = *compare(codecs, [large], args.rounds), *compare(codecs, small, args.rounds)
                rows.setdefault(title, []).append(results)
                if isinstance(codecs[0], cj.ArrayArrayCodec):
                    check_costs.setdefault(title, []).append(measure_check_cost(codecs, large, args.rounds))
    print_row(
        "Codec",
        "Encode, 1 MiB",
        "Decode, 1 MiB",
        "Encode, 16 KiB",
        "Decode, 16 KiB",
        "Largest size",
        header=True,
    )
    for title, results in rows.items():
        # The columns are encoding, decoding and size for the large chunk, and then for the small ones.
        columns = list(zip(*results, strict=True))
        print_row(
            title, *(geometric_mean(columns[i]) for i in (0, 1, 3, 4)), f"{max(columns[2] + columns[5]):.3f}"
        )
    print()
    print_row("Filter, then Zstd", "Time with guards ÷ without", "Worst array", header=True)
    for title, costs in check_costs.items():
        print_row(title, geometric_mean(costs), max(costs))


if __name__ == "__main__":
    main()
