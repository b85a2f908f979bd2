"""`hdf5_kwargs`: one list of codecs as the arguments of h5py."""

from typing import Any

from zarr.codecs import BytesCodec, VLenBytesCodec, VLenUTF8Codec

from codecjar._zarr_compat import enum_value
from codecjar.codecs.compressors.shuffle import Shuffle
from codecjar.core import registry
from codecjar.core.codec import Codec
from codecjar.core.coerce import as_codec, as_codec_list
from codecjar.errors import ConfigError
from codecjar.spec import ArraySpec

_ORDER = ["shuffle", "compression", "fletcher32"]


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
    spec = ArraySpec.of(like)
    parsed = [codec for codec in map(as_codec, as_codec_list(codecs)) if not _is_implied(codec)]
    _check_order(parsed)
    if not spec.shape:
        return {}
    # HDF5 holds Unicode only with a variable length, and h5py stores Python's bytes that way too.
    if spec.dtype.kind == "U" or (spec.dtype.kind == "S" and isinstance(like, list | tuple)):
        spec = ArraySpec(spec.shape, "O")
    return {name: value for codec in parsed for name, value in codec.hdf5_options(spec).items()}


def reset_shuffle_size(codecs: list[Any]) -> list[Any]:
    """Return codecs that HDF5 takes for arrays of every dtype, as it shuffles by each one's own item size."""
    return [Shuffle() if type(codec) is Shuffle else codec for codec in codecs]


def _is_implied(codec: Any) -> bool:
    if type(codec) is BytesCodec:
        return bool(enum_value(codec.endian) != "big")
    return type(codec) in (VLenUTF8Codec, VLenBytesCodec)


def _check_order(codecs: list[Any]) -> None:
    last = -1
    for codec in codecs:
        title = type(codec).__name__
        if not isinstance(codec, Codec) or codec._traits.hdf5_argument is None:
            known = ", ".join(cls.__name__ for cls in registry.all_classes() if cls._traits.hdf5_argument)
            raise ConfigError(f"HDF5 lacks {title}: it has {known}", codec=title)
        if (place := _ORDER.index(codec._traits.hdf5_argument)) <= last:
            order = "Shuffle, then one compressor, then Fletcher32"
            raise ConfigError(f"HDF5 cannot apply {title} at this place: its order is {order}", codec=title)
        last = place
