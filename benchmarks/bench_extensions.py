"""The codecs that numcodecs lacks, through `Pipeline` on one thread, beside their other library."""

from statistics import geometric_mean

import imagecodecs
import numpy as np
import skimage.data
import zarr

import codecjar as cj
from codecjar._zarr_compat import to_nd_buffer, to_zarr_spec

from harness import options, race, row

NAN_CODE = {"encode": [["NaN", -32768]], "decode": [[-32768, "NaN"]]}


def bare(name, *arguments, **keywords):
    encode, decode = (getattr(imagecodecs, f"{name}_{verb}") for verb in ("encode", "decode"))
    both = {"axis": keywords["axis"]} if "axis" in keywords else {}
    return lambda data: (lambda: encode(data, *arguments, **keywords), lambda code: decode(code, **both))


def stock(codec):
    theirs = zarr.registry.get_codec_class(codec.codec_name).from_dict(codec.to_dict())

    def calls(data):
        spec, chunk = to_zarr_spec(cj.ArraySpec.of(data)), to_nd_buffer(data)
        return lambda: theirs._encode_sync(chunk, spec), lambda code: theirs._decode_sync(code, spec)

    return calls


def cases(folder):
    """Yield a label, our codec, the peer, and chunks of about 1 MiB."""
    temperature = np.load(folder / "temperature.npy")[:160]
    geopotential, basins = np.load(folder / "geopotential.npy")[0], np.load(folder / "basins.npy")[:4]
    for bound, field in (0.02, temperature), (60, geopotential[0].astype("f4")):
        yield f"SPERR, {field.ndim}-D", cj.SPERR(bound), bare("sperr", bound, "pwe"), field
    for label, image in ("grey", skimage.data.camera()), ("colour", skimage.data.astronaut()):
        yield f"JpegXL, {label}", cj.JpegXL(), bare("jpegxl", effort=3, lossless=True), image
    for axis in range(3):
        yield f"AxisDelta({axis}), int16", cj.AxisDelta(axis), bare("delta", axis=axis), geopotential
    yield "AxisDelta(2), float32", cj.AxisDelta(2), bare("delta", axis=2), temperature
    for label, codec, data in (
        ("ScaleOffset, floats", cj.ScaleOffset(273.15, 100), temperature),
        ("ScaleOffset, integers", cj.ScaleOffset(5, 3), geopotential // 4),
        ("CastValue to int16", cj.CastValue("int16"), temperature * 100),
        ("CastValue to int16, with NaN", cj.CastValue("int16", scalar_map=NAN_CODE), basins),
        ("CastValue, float64 to 32", cj.CastValue("float32"), temperature[:80].astype("f8")),
        ("CastValue, int32 to 16", cj.CastValue("int16"), geopotential.astype("i4")),
    ):
        yield label, codec, stock(codec), data


def main():
    args, ratios = options(__doc__), []
    row("Codec", "Encode, MB/s", "÷ the peer's", "Decode, MB/s", "÷ the peer's", header=True)
    for label, codec, peer, data in (case for case in cases(args.data) if args.only in case[0]):
        pipeline, spec, (encode, decode) = cj.Pipeline(codec), cj.ArraySpec.of(data), peer(data)
        ours, theirs, cells = pipeline.encode(data), encode(), []
        for mine, other in (
            (lambda: pipeline.encode(data), encode),  # noqa: B023
            (lambda: pipeline.decode(ours, spec), lambda: decode(theirs)),  # noqa: B023
        ):
            times = race({"ours": mine, "theirs": other}, args.rounds, least=0.02)
            cells += [f"{data.nbytes / times['ours'] / 1e6:,.0f}", times["theirs"] / times["ours"]]
        ratios += cells[1::2] if isinstance(codec, cj.ArrayArrayCodec) else []
        row(label, *cells)
    if ratios:
        print(f"\nFilters: geometric mean {geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
