"""Each codec beside numcodecs', on one thread. Ratios above 1 mean that ours is faster, or larger."""

from statistics import geometric_mean

import numpy as np

import codecjar as cj

from harness import MIB, NAMES, enlarged, options, race, row

COMPRESSORS = [cj.Zlib(5), cj.GZip(5), cj.Zstd(), cj.Blosc(), cj.LZ4(), cj.BZ2(), cj.LZMA()]
OTHERS = [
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
    for codec in OTHERS:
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
    ours, theirs = cj.Pipeline(codecs), [codec.resolve(spec).to_numcodecs() for codec in codecs]

    def encode(data):
        for codec in theirs:
            data = codec.encode(data)
        return data

    def decode(data):
        for codec in reversed(theirs):
            data = codec.decode(data)
        return np.frombuffer(data, spec.dtype).reshape(spec.shape)

    def each(function, items, *arguments):
        def run():
            for item in items:
                function(item, *arguments)

        return run

    mine, other = [bytes(ours.encode(c)) for c in chunks], [bytes(memoryview(encode(c))) for c in chunks]
    encoding = race({"ours": each(ours.encode, chunks), "theirs": each(encode, chunks)}, rounds)
    decoding = race({"ours": each(ours.decode, mine, spec), "theirs": each(decode, other)}, rounds)
    size = sum(map(len, mine)) / sum(map(len, other))
    return encoding["theirs"] / encoding["ours"], decoding["theirs"] / decoding["ours"], size


def guard_cost(codecs, chunk, rounds):
    """Return how much longer a write through a filter and Zstd takes than the same with no guards."""
    spec, plain = cj.ArraySpec.of(chunk), cj.Pipeline(cj.Zstd())
    ours, unguarded = cj.Pipeline([*codecs, cj.Zstd()]), codecs[0].resolve(spec).to_numcodecs()
    times = race(
        {"ours": lambda: ours.encode(chunk), "theirs": lambda: plain.encode(unguarded.encode(chunk))}, rounds
    )
    return times["ours"] / times["theirs"]


def main():
    args = options(__doc__)
    rows, guards = {}, {}
    for name in NAMES:
        for title, codecs, data in cases(np.load(args.data / f"{name}.npy")):
            if args.only in title:
                large = enlarged(data, MIB) if data.dtype.kind != "b" else np.resize(data, MIB)
                small = list(large.reshape(64, -1)[::8])
                results = *compare(codecs, [large], args.rounds), *compare(codecs, small, args.rounds)
                rows.setdefault(title, []).append(results)
                if isinstance(codecs[0], cj.ArrayArrayCodec):
                    guards.setdefault(title, []).append(guard_cost(codecs, large, args.rounds))
    row(
        "Codec",
        "Encode, 1 MiB",
        "Decode, 1 MiB",
        "Encode, 16 KiB",
        "Decode, 16 KiB",
        "Largest size",
        header=True,
    )
    for title, results in rows.items():
        columns = list(zip(*results, strict=True))
        row(title, *(geometric_mean(columns[i]) for i in (0, 1, 3, 4)), f"{max(columns[2] + columns[5]):.3f}")
    print()
    row("Filter, then Zstd", "Time with guards ÷ without", "Worst array", header=True)
    for title, costs in guards.items():
        row(title, geometric_mean(costs), max(costs))


if __name__ == "__main__":
    main()
