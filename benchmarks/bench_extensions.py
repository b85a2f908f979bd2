"""Time the codecs that numcodecs lacks against imagecodecs or zarr, through `Pipeline` on one thread."""

from statistics import geometric_mean

import imagecodecs
import numpy as np
import skimage.data
import zarr

import codecjar as cj
from codecjar._zarr_compat import to_nd_buffer, to_zarr_spec

from harness import parse_options, print_row, time_interleaved

NAN_SCALAR_MAP = {"encode": [["NaN", -32768]], "decode": [[-32768, "NaN"]]}


def imagecodecs_peer(name, *arguments, **keywords):
    """Return a peer that calls imagecodecs directly. See `cases` for what a peer is."""
    encode, decode = (getattr(imagecodecs, f"{name}_{verb}") for verb in ("encode", "decode"))
    decode_keywords = {"axis": keywords["axis"]} if "axis" in keywords else {}
    return lambda data: (
        lambda: encode(data, *arguments, **keywords),
        lambda stream: decode(stream, **decode_keywords),
    )


def zarr_peer(codec):
    """Return a peer that runs zarr's implementation of a codec. See `cases` for what a peer is."""
    zarr_codec = zarr.registry.get_codec_class(codec.codec_name).from_dict(codec.to_dict())

    def calls(data):
        spec, chunk = to_zarr_spec(cj.ArraySpec.of(data)), to_nd_buffer(data)
        return lambda: zarr_codec._encode_sync(chunk, spec), lambda stream: zarr_codec._decode_sync(
            stream, spec
        )

    return calls


def cases(folder):
    """Yield a label, codecjar's codec, the peer to compare it with, and a chunk of about 1 MiB.

    A *peer* is a function that takes the chunk and returns the other library's `encode()` and
    `decode(encoded)`.
    """
    temperature = np.load(folder / "temperature.npy")[:160]
    geopotential, basins = np.load(folder / "geopotential.npy")[0], np.load(folder / "basins.npy")[:4]
    for bound, field in (0.02, temperature), (60, geopotential[0].astype("f4")):
        yield f"SPERR, {field.ndim}-D", cj.SPERR(bound), imagecodecs_peer("sperr", bound, "pwe"), field
    for label, image in ("grey", skimage.data.camera()), ("colour", skimage.data.astronaut()):
        yield f"JpegXL, {label}", cj.JpegXL(), imagecodecs_peer("jpegxl", effort=3, lossless=True), image
    for axis in range(3):
        yield (
            f"AxisDelta({axis}), int16",
            cj.AxisDelta(axis),
            imagecodecs_peer("delta", axis=axis),
            geopotential,
        )
    yield "AxisDelta(2), float32", cj.AxisDelta(2), imagecodecs_peer("delta", axis=2), temperature
    for label, codec, data in (
        ("ScaleOffset, floats", cj.ScaleOffset(273.15, 100), temperature),
        ("ScaleOffset, integers", cj.ScaleOffset(5, 3), geopotential // 4),
        ("CastValue to int16", cj.CastValue("int16"), temperature * 100),
        ("CastValue to int16, with NaN", cj.CastValue("int16", scalar_map=NAN_SCALAR_MAP), basins),
        ("CastValue, float64 to 32", cj.CastValue("float32"), temperature[:80].astype("f8")),
        ("CastValue, int32 to 16", cj.CastValue("int16"), geopotential.astype("i4")),
    ):
        yield label, codec, zarr_peer(codec), data


def main():
    args, ratios = parse_options(__doc__), []
    print_row("Codec", "Encode, MB/s", "÷ the peer's", "Decode, MB/s", "÷ the peer's", header=True)
    for label, codec, peer, data in (case for case in cases(args.data) if args.only in case[0]):
        pipeline, spec, (encode, decode) = cj.Pipeline(codec), cj.ArraySpec.of(data), peer(data)
        encoded, peer_encoded, cells = pipeline.encode(data), encode(), []
        for call, peer_call in (
            (lambda: pipeline.encode(data), encode),  # noqa: B023
            (lambda: pipeline.decode(encoded, spec), lambda: decode(peer_encoded)),  # noqa: B023
        ):
            times = time_interleaved({"codecjar": call, "peer": peer_call}, args.rounds, min_seconds=0.02)
            cells += [f"{data.nbytes / times['codecjar'] / 1e6:,.0f}", times["peer"] / times["codecjar"]]
        ratios += cells[1::2] if isinstance(codec, cj.ArrayArrayCodec) else []
        print_row(label, *cells)
    if ratios:
        print(f"\nFilters: geometric mean {geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
