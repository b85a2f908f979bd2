"""`convert_encoding`: translates xarray's encodings from netCDF or either zarr format to either zarr format.

xarray is optional, so its objects are recognised by their attributes and it is never imported here.
"""

from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
from zarr.codecs import BytesCodec

from codecjar.codecs.checksums.fletcher32 import Fletcher32
from codecjar.codecs.compressors.shuffle import Shuffle
from codecjar.codecs.compressors.zstd import Zstd
from codecjar.core import registry
from codecjar.core.coerce import CodecLike, as_codec, as_codec_list, is_numcodec
from codecjar.core.missing_values import FILL_VALUE, move_text_fill_value
from codecjar.errors import ConfigError
from codecjar.interop.zarr_kwargs import check_zarr_format, zarr_kwargs
from codecjar.spec import ArraySpec
from codecjar.validation.applicable import choose_storable_fill

if TYPE_CHECKING:
    import xarray

    _Variable: TypeAlias = xarray.Variable[Any, Any]

T = TypeVar("T")

# The keys of an encoding that describe codecs, or that only one format understands.
_ZARR_CODEC_KEYS = ("filters", "serializer", "compressors", "compressor")
_NETCDF_COMPRESSOR_KEYS = ("zlib", "zstd", "bzip2", "blosc", "szip")
_NETCDF_CODEC_KEYS = (
    *_NETCDF_COMPRESSOR_KEYS,
    "compression",
    "compression_opts",
    "complevel",
    "shuffle",
    "blosc_shuffle",
    "fletcher32",
)
_FORMAT_3_KEYS = ("shards", "fill_value", "chunk_key_encoding")

_NETCDF_DEFAULT_LEVEL = 4


def convert_encoding(dataset: T, zarr_format: int) -> T:
    """Translate the encodings of an xarray object, so that `to_zarr` can write it in the given format.

    Each variable keeps its codecs, whether they came from zarr or from netCDF. Format 2 has no shards, so in
    that format each chunk is stored separately.

    Args:
        dataset: An xarray `Dataset`, `DataArray` or `DataTree`. It is not modified.
        zarr_format: 2 or 3.

    Returns:
        A shallow copy with the new encodings. No data is loaded or copied.

    Raises:
        ConfigError: The format cannot express a variable's codecs, or an argument is invalid.

    Examples:
        >>> import xarray as xr
        >>> import codecjar as cj
        >>> dataset = xr.Dataset({"t": ("x", [1.0, 2.0, 3.0])})
        >>> dataset["t"].encoding = {"zlib": True, "complevel": 5}  # as read from a netCDF file
        >>> cj.convert_encoding(dataset, 2)["t"].encoding["compressors"]
        [Zlib(level=5)]
    """
    check_zarr_format(zarr_format)
    if not (hasattr(dataset, "coords") and hasattr(dataset, "encoding")):
        raise ConfigError(f"convert_encoding takes an xarray object, not {type(dataset).__name__}")
    result: T = dataset.copy(deep=False)  # type: ignore[attr-defined]
    for name, variable in _iter_variables(result):
        try:
            variable.encoding = _convert_variable(variable, zarr_format)
        except ConfigError as error:
            raise ConfigError(f"variable {name!r}: {error}", codec=error.codec) from error
    return result


def _iter_variables(container: Any) -> Iterator[tuple[Hashable, "_Variable"]]:
    """Yield the name and the variable of everything in an xarray object, coordinates included."""
    # Ask the class, because an instance also offers its variables and attributes as Python attributes.
    if hasattr(type(container), "subtree"):  # a DataTree
        for node in container.subtree:
            inherited = set(node.variables) - set(node.to_dataset(inherit=False).variables)
            for name, variable in node.variables.items():
                if name not in inherited:
                    yield name, variable
    elif hasattr(type(container), "data_vars"):  # a Dataset
        yield from container.variables.items()
    else:  # a DataArray
        yield container.name, container.variable
        yield from container.coords.variables.items()


def _convert_variable(variable: "_Variable", zarr_format: int) -> dict[str, object]:
    """Return a variable's new encoding. This may also remove a `_FillValue` from its attributes."""
    old = variable.encoding
    dtype = _stored_dtype(variable)
    dropped = {*_ZARR_CODEC_KEYS, *_NETCDF_CODEC_KEYS}
    if zarr_format == 2:
        dropped.update(_FORMAT_3_KEYS)
    encoding = {key: value for key, value in old.items() if key not in dropped}
    if zarr_format == 2 and dtype.kind == "T":
        encoding["dtype"] = np.dtype(object)  # or else xarray pads the strings to one length
    if isinstance(variable.attrs.get(FILL_VALUE), np.datetime64 | np.timedelta64):
        # xarray sets this attribute when it reads an array of zarr's datetime types, but cannot write it.
        variable.attrs = {name: value for name, value in variable.attrs.items() if name != FILL_VALUE}
    elif zarr_format == 3 and dtype.kind in "SUT":
        move_text_fill_value(encoding)

    codecs = _codecs_from_zarr(old)
    if codecs is None:
        codecs = _codecs_from_netcdf(old, dtype)
        if not codecs:
            return encoding
    if zarr_format == 2:
        chunks = old.get("chunks") if isinstance(old.get("chunks"), tuple) else None
        return encoding | zarr_kwargs(codecs, ArraySpec(variable.shape, dtype), zarr_format=2, chunks=chunks)
    parsed = list(map(as_codec, codecs))
    if "fill_value" not in encoding and (fill_value := choose_storable_fill(parsed, dtype)) is not None:
        encoding["fill_value"] = fill_value
    return encoding | zarr_kwargs(parsed)


def _stored_dtype(variable: "_Variable") -> np.dtype:
    """Return the dtype that xarray will store, as far as it matters to codecs."""
    native = variable.dtype if isinstance(variable.dtype, np.dtype) else np.dtype(object)
    dtype: np.dtype = np.dtype(variable.encoding.get("dtype", native))
    if dtype.kind in "mM" or (dtype.kind == "O" and "units" in variable.encoding):  # dates and durations
        return np.dtype("i8")
    if native.kind in "OT" and dtype.kind in "OTU":  # strings of variable length
        return np.dtype("T")
    # For fixed-width text, take the width of the values in memory, and not the one in the encoding.
    return native if native.kind == dtype.kind == "U" else dtype


def _codecs_from_zarr(encoding: Mapping[str, object]) -> list[CodecLike] | None:
    """Return the codecs of an encoding that came from zarr, or `None` if it names none."""
    by_key = {
        key: as_codec_list(encoding[key])
        for key in _ZARR_CODEC_KEYS
        if key in encoding and not isinstance(encoding[key], str)  # a string is "auto"
    }
    if not by_key:
        return None
    array_codecs = [*by_key.get("filters", ()), *by_key.get("serializer", ())]
    codecs: list[CodecLike] = [codec for codec in array_codecs if not _is_default_serializer(codec)]
    compressors = by_key.get("compressors", by_key.get("compressor"))
    if compressors is None:
        return [*codecs, Zstd()]  # zarr's default compressor
    return [*codecs, *compressors]


def _is_default_serializer(codec: Any) -> bool:
    """Return whether zarr picks this serializer by itself, to suit the dtype that xarray ends up writing."""
    if is_numcodec(codec):
        return codec.codec_id in ("vlen-utf8", "vlen-bytes")
    return isinstance(codec, BytesCodec) or type(codec).__name__ in ("VLenUTF8Codec", "VLenBytesCodec")


def _codecs_from_netcdf(encoding: dict[str, Any], dtype: np.dtype) -> list[CodecLike]:
    """Return the codecs that correspond to the compression settings of netCDF4 or h5netcdf."""
    name = next((key for key in _NETCDF_COMPRESSOR_KEYS if encoding.get(key)), encoding.get("compression"))
    level = encoding.get("complevel") or encoding.get("compression_opts")
    level = int(level) if isinstance(level, int | np.integer) else _NETCDF_DEFAULT_LEVEL
    blosc = encoding.get("blosc")
    if isinstance(blosc, dict):
        name = blosc["compressor"]
    codecs: list[CodecLike] = []
    if name and encoding.get("shuffle") and dtype.kind in "iufc":
        codecs.append(Shuffle())
    if name is not None:
        codecs.append(_find_netcdf_compressor(name, level, encoding))
    if encoding.get("fletcher32"):
        codecs.append(Fletcher32())
    return codecs


def _find_netcdf_compressor(name: object, level: int, encoding: dict[str, object]) -> CodecLike:
    for cls in registry.all_classes():
        codec: CodecLike | None = cls.from_netcdf(str(name), level, encoding)
        if codec is not None:
            return codec
    raise ConfigError(f"zarr has no counterpart of netCDF's {name!r}: set the encoding's compressors instead")
