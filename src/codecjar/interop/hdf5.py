"""`hdf5_kwargs`: one list of codecs as the arguments of h5py."""

from typing import Any

from zarr.codecs import BytesCodec, VLenBytesCodec, VLenUTF8Codec

from codecjar._libraries import library
from codecjar._zarr_compat import enum_text
from codecjar.codecs.checksums import Fletcher32
from codecjar.codecs.compressors.blocks import LZ4, Blosc
from codecjar.codecs.compressors.deflate import GZip, Zlib
from codecjar.codecs.compressors.shuffle import Shuffle
from codecjar.codecs.compressors.streams import BZ2
from codecjar.codecs.compressors.zstd import Zstd
from codecjar.codecs.flavours import as_codec, listed
from codecjar.errors import ConfigError
from codecjar.spec import ArraySpec

_PLACES: dict[type, int] = {
    Shuffle: 0,
    **dict.fromkeys((Zlib, GZip, Zstd, Blosc, LZ4, BZ2), 1),
    Fletcher32: 2,
}


def hdf5_kwargs(codecs: Any, like: Any) -> dict[str, Any]:
    """Return the arguments of h5py's `create_dataset` for an array like `like`.

    HDF5 takes `Shuffle`, then one of `Zlib`, `GZip`, `Zstd`, `Blosc`, `LZ4` and `BZ2`, then `Fletcher32`.
    The last four compressors need `hdf5plugin` (extra `hdf5`), in every reader too. What the array cannot
    take is left out: everything for a scalar, and `Fletcher32` and `Blosc` for variable-length data.

    Args:
        codecs: A pipeline, a sequence or one codec, of any flavour.
        like: An array, a scalar, a spec or a dtype.

    Raises:
        ConfigError: HDF5 lacks one of the codecs, or their order.
    """
    spec, parsed = (
        ArraySpec.of(like),
        [codec for codec in map(as_codec, listed(codecs)) if not _is_implied(codec)],
    )
    _check_order(parsed)
    variable = spec.dtype.hasobject or spec.dtype.kind == "U"  # HDF5 has no other way to hold Unicode
    variable |= spec.dtype.kind == "S" and isinstance(like, list | tuple)  # as h5py stores Python's bytes
    arguments: dict[str, Any] = {}
    for codec in parsed if spec.shape else ():
        if isinstance(codec, Shuffle):
            if not variable and codec.elementsize not in (None, 1, spec.dtype.itemsize):
                message = f"HDF5 shuffles by the item size, {spec.dtype.itemsize}, not {codec.elementsize}"
                raise ConfigError(f"{message}: leave out elementsize", codec="Shuffle")
            arguments.update({} if codec.elementsize == 1 and spec.dtype.itemsize > 1 else {"shuffle": True})
        elif variable and isinstance(codec, Fletcher32 | Blosc):
            continue  # HDF5 refuses the first, and the second kills the process
        elif isinstance(codec, Fletcher32):
            arguments["fletcher32"] = True
        else:
            arguments.update(_compression(codec, spec))
    return arguments


def for_any_item_size(codecs: list[Any]) -> list[Any]:
    """Return codecs that HDF5 takes for arrays of every dtype, as it shuffles by each one's own item size."""
    return [Shuffle() if type(codec) is Shuffle else codec for codec in codecs]


def _is_implied(codec: Any) -> bool:
    if type(codec) is BytesCodec:
        return bool(enum_text(codec.endian) != "big")
    return type(codec) in (VLenUTF8Codec, VLenBytesCodec)


def _check_order(codecs: list[Any]) -> None:
    last = -1
    for codec in codecs:
        title, place = type(codec).__name__, _PLACES.get(type(codec))
        if place is None or (isinstance(codec, Zstd) and codec.checksum):
            lacking = f"{title}'s checksum" if place else title
            known = ", ".join(kind.__name__ for kind in _PLACES)
            raise ConfigError(f"HDF5 lacks {lacking}: it has {known}", codec=title)
        if place <= last:
            order = "Shuffle, then one compressor, then Fletcher32"
            raise ConfigError(f"HDF5 cannot apply {title} at this place: its order is {order}", codec=title)
        last = place


def _compression(codec: Any, spec: ArraySpec) -> dict[str, Any]:
    if isinstance(codec, Zlib | GZip):
        return {"compression": "gzip", "compression_opts": codec.level}
    plugin = library("hdf5plugin>=5", "hdf5")
    name = "bzip2" if isinstance(codec, BZ2) else codec.codec_name
    # After `import netCDF4`, h5py finds that library's plugins first, and cannot use them all.
    if plugin.get_config().registered_filters.get(name) == "unknown":
        plugin.register(name, force=True)
    if isinstance(codec, Zstd):
        # The filter takes its level unsigned. Before hdf5plugin 7, its class refuses a negative one.
        return {"compression": plugin.ZSTD_ID, "compression_opts": ((codec.level or 3) % 2**32,)}
    if isinstance(codec, Blosc):
        return dict(plugin.Blosc(cname=codec.cname, clevel=codec.clevel, shuffle=codec.resolve(spec).shuffle))
    return dict(plugin.BZip2(blocksize=codec.level) if isinstance(codec, BZ2) else plugin.LZ4())
