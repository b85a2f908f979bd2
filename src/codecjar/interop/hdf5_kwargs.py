"""`hdf5_kwargs`: translates a list of codecs into the arguments of h5py."""

from collections.abc import Iterable
from typing import Any

from zarr.codecs import BytesCodec, VLenBytesCodec, VLenUTF8Codec

from codecjar._zarr_compat import enum_value
from codecjar.codecs.compressors.shuffle import Shuffle
from codecjar.core import registry
from codecjar.core.codec import Codec
from codecjar.core.coerce import AnyCodec, CodecsLike, as_codec, as_codec_list
from codecjar.errors import ConfigError
from codecjar.spec import ArraySpec, has_extension_dtype

_FILTER_ORDER = ["shuffle", "compression", "fletcher32"]
"""h5py's arguments for filters, in the order in which it applies them."""


def hdf5_kwargs(codecs: CodecsLike | None, like: object) -> dict[str, Any]:
    """Translate codecs into the keyword arguments of h5py's `create_dataset`.

    HDF5 takes `Shuffle`, then one of `Zlib`, `GZip`, `Zstd`, `Blosc`, `LZ4` and `BZ2`, then `Fletcher32`.
    The last four compressors need `hdf5plugin` (the extra `hdf5`), for writing and in every reader.

    Codecs that HDF5 cannot apply to the array are left out: all of them for a scalar, and `Fletcher32` and
    `Blosc` for variable-length data.

    Args:
        codecs: A `Pipeline`, a sequence of codecs or one codec, from any library.
        like: What will be stored: an array, a scalar, an `ArraySpec` or a dtype.

    Returns:
        The keyword arguments, such as `compression` and `shuffle`.

    Raises:
        ConfigError: HDF5 lacks the dtype or one of the codecs, or cannot apply them in this order.
        MissingDependencyError: The compressor needs `hdf5plugin`, which is not installed.

    Examples:
        >>> import numpy as np
        >>> import codecjar as cj
        >>> cj.hdf5_kwargs([cj.Shuffle(), cj.Zlib(level=5)], np.arange(100))
        {'shuffle': True, 'compression': 'gzip', 'compression_opts': 5}
    """
    spec = ArraySpec.of(like)
    if has_extension_dtype(spec.dtype):  # h5py would store it as anonymous bytes, or not at all.
        raise ConfigError(f"HDF5 has no name for {spec.dtype}: convert the array first, or use zarr format 3")
    parsed = [codec for codec in map(as_codec, as_codec_list(codecs)) if not _is_default_serializer(codec)]
    filters = _check_filters(parsed)
    if not spec.shape:
        return {}
    # HDF5 holds Unicode only with a variable length, and h5py stores Python's bytes that way too.
    if spec.dtype.kind == "U" or (spec.dtype.kind == "S" and isinstance(like, list | tuple)):
        spec = ArraySpec(spec.shape, "O")
    return {name: value for codec in filters for name, value in codec.hdf5_options(spec).items()}


def reset_shuffle_size(codecs: Iterable[AnyCodec]) -> list[AnyCodec]:
    """Remove the element size from each `Shuffle`, as HDF5 always shuffles by the array's own item size."""
    return [Shuffle() if type(codec) is Shuffle else codec for codec in codecs]


def _is_default_serializer(codec: AnyCodec) -> bool:
    """Return whether a codec only lays out the values, which HDF5 does by itself."""
    if type(codec) is BytesCodec:
        return enum_value(codec.endian) != "big"
    return type(codec) in (VLenUTF8Codec, VLenBytesCodec)


def _check_filters(codecs: Iterable[AnyCodec]) -> list[Codec]:
    """Return the codecs, or raise unless HDF5 has a filter for each and applies the filters in this order."""
    checked: list[Codec] = []
    previous_position = -1
    for codec in codecs:
        name = type(codec).__name__
        if not isinstance(codec, Codec) or codec._traits.hdf5_argument is None:
            known = ", ".join(cls.__name__ for cls in registry.all_classes() if cls._traits.hdf5_argument)
            raise ConfigError(f"HDF5 lacks {name}: it has {known}", codec=name)
        position = _FILTER_ORDER.index(codec._traits.hdf5_argument)
        if position <= previous_position:
            order = "Shuffle, then one compressor, then Fletcher32"
            raise ConfigError(f"HDF5 cannot apply {name} at this position: its order is {order}", codec=name)
        previous_position = position
        checked.append(codec)
    return checked
