"""Damages chunks of every codec and decodes them, in a process with capped memory.

    PYTHONPATH=tests python -m helpers.damage_campaign TRIALS [SEED]

It ends with an error, or a crash, if damage that the format can reveal yields data, or if anything but a
`CorruptDataError` is raised. The tests run a few hundred trials a pipeline; run far more by hand.
"""

import faulthandler
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from zarr.codecs import BytesCodec, ShardingCodec

import codecjar as cj

from helpers.support import CODECS, field, sample_for

SELF_CHECKING = (cj.Zlib, cj.GZip, cj.BZ2, cj.CRC32, cj.CRC32C, cj.Adler32, cj.Fletcher32, cj.JenkinsLookup3)
EXTRA = [
    cj.Zstd(checksum=True),
    cj.Blosc("zstd", shuffle=2),
    cj.Blosc("blosclz", blocksize=256),
    cj.Blosc("zlib", clevel=0),
    cj.LZMA(format=2),
    cj.PCodec(delta_spec="try_lookback"),
    cj.ZFPY(tolerance=0.01),
    cj.ZFPY(2, rate=8),
    cj.SPERR(0.01),
    cj.BitPack("last_byte", 0, 11),
    ShardingCodec(chunk_shape=(8, 8), codecs=[BytesCodec(), cj.Zstd()]),
]
PARTLY_DECODED = [
    [],
    [cj.Blosc("lz4", clevel=1)],
    [cj.Blosc("zstd", shuffle=2, blocksize=10_000)],
    [cj.Blosc(clevel=0)],
    [cj.Blosc("lz4", clevel=1), cj.CRC32C()],
    [cj.Zstd()],
    [cj.GZip(), cj.CRC32C()],
]


def cap_memory(extra):
    """Limit the address space to its present size plus `extra` bytes, so that huge allocations fail."""
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + extra, in_use + extra))


def damaged(data, rng):
    """Return a kind of damage, and the bytes after it."""
    kind = rng.choice(["cut", "flip", "header", "header word", "noise"])
    result = bytearray(data)
    if kind == "cut":
        return kind, data[: rng.integers(len(data))]
    if kind == "flip":
        result[rng.integers(len(data))] ^= 1 << rng.integers(8)
    elif kind == "header":
        for _ in range(rng.integers(1, 4)):
            result[rng.integers(min(40, len(data)))] = rng.integers(256)
    elif kind == "header word":
        at = rng.integers(min(36, len(data) - 4))
        result[at : at + 4] = int(rng.choice([0, 1, 2**31 - 1, 2**31, 2**32 - 1])).to_bytes(4, "little")
    else:
        at = rng.integers(len(data))
        result[at:] = rng.bytes(len(data) - at)
    return kind, bytes(result)


def names_snappy(codec, data):
    """Say whether damage has made a valid Blosc header that names snappy, which numcodecs may lack."""
    return isinstance(codec, cj.Blosc) and data[2] >> 5 == 2


def attack(codecs, array, trials, rng, counts):
    """Decode `trials` damaged copies of an encoded array, and add the outcomes to `counts`.

    Wrong data is accepted only where the format has no means of detecting the damage.
    """
    pipeline, spec = cj.Pipeline(codecs), cj.ArraySpec.of(array)
    data = bytes(pipeline.encode(array))
    good = pipeline.decode(data, spec)
    last = codecs[-1]
    has_checksum = isinstance(last, SELF_CHECKING) or last in (cj.Zstd(checksum=True), cj.LZMA())
    cases = [damaged(data, rng) for _ in range(trials)]
    cases += [("swapped", bytes(pipeline.encode(other))) for other in (array[:-8], np.vstack([array, array]))]
    for kind, bad in cases:
        try:
            result = pipeline.decode(bad, spec)
        except cj.CorruptDataError:
            counts["raised"] += 1
            continue
        except cj.MissingDependencyError:
            assert names_snappy(last, bad)
            continue
        assert cj.ArraySpec.of(result) == spec
        if result.tolist() == good.tolist():
            counts["harmless"] += 1
            continue
        is_detectable = has_checksum or kind == "swapped" or (kind == "cut" and not isinstance(last, cj.ZFPY))
        assert not is_detectable, f"{pipeline} yielded wrong data after damage of kind {kind!r}: {bad.hex()}"
        counts["beyond the format"] += 1


def attack_partial_reads(codecs, trials, rng, counts):
    """Like `attack`, but read single rows of a chunk that is large enough to be decoded in part."""
    values = field((160, 1024)).round(0)
    has_checksum = bool(codecs) and isinstance(codecs[-1], SELF_CHECKING)
    with tempfile.TemporaryDirectory() as folder:
        array = cj.create_array(folder, data=values, chunks=values.shape, codecs=codecs)
        path = Path(folder, "c/0/0")
        data = path.read_bytes()
        for _ in range(trials):
            kind, bad = damaged(data, rng)
            path.write_bytes(bad)
            row = rng.integers(len(values))
            try:
                result = array[row]
            except cj.CorruptDataError:
                counts["raised"] += 1
                continue
            except cj.MissingDependencyError:
                assert names_snappy(codecs[-1], bad)
                continue
            assert kind != "cut", f"{codecs} accepted a chunk that was cut to {len(bad)} bytes"
            assert not has_checksum or bad == data, f"{codecs} accepted damage of kind {kind!r}"
            counts["harmless" if np.array_equal(result, values[row]) else "beyond the format"] += 1


def main(trials, seed=0):
    faulthandler.enable()
    rng = np.random.default_rng(seed)
    counts = Counter()
    numbers = field((24, 32))
    for codec in CODECS:  # load the libraries, and their threads, first
        cj.Pipeline(codec).encode(sample_for(codec))
    cap_memory(1 << 30)
    for codec in [*CODECS, *EXTRA]:
        array = numbers > 281 if isinstance(codec, cj.PackBits) else numbers
        if isinstance(codec, cj.Delta):
            array = array.astype("i4")
        if isinstance(codec, cj.JpegXL | cj.BitPack):
            array = (array * 9).astype("u2")
        if not isinstance(codec, cj.SPERR):  # SPERR's decoder does not validate data after the header
            attack([codec], array, trials, rng, counts)
        attack([codec, cj.CRC32C()], array, trials // 4, rng, counts)
    attack([cj.PCodec()], (numbers * 10).astype("i8") * 1000, trials, rng, counts)
    attack([cj.PCodec()], np.round(numbers.astype("f8"), 1), trials, rng, counts)
    for codecs in [cj.Shuffle()], [cj.Zlib()]:
        attack(codecs, numbers.astype("T"), trials, rng, counts)
    for codecs in PARTLY_DECODED:
        attack_partial_reads(codecs, trials // 4, rng, counts)
    print(dict(counts))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
