"""`convert_encoding`: xarray's encodings, from either zarr format or netCDF, for either zarr format."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from zarr.codecs import BytesCodec

from codecjar.codecs.checksums.fletcher32 import Fletcher32
from codecjar.codecs.compressors.shuffle import Shuffle
from codecjar.codecs.compressors.zstd import Zstd
from codecjar.core import registry
from codecjar.core.coerce import as_codec, as_codec_list, is_numcodec
from codecjar.core.missing_values import FILL_VALUE, move_text_fill_value
from codecjar.errors import ConfigError
from codecjar.interop.zarr_kwargs import check_zarr_format, zarr_kwargs
from codecjar.spec import ArraySpec
from codecjar.validation.applicable import choose_storable_fill

T = TypeVar("T")

_ZARR = ("filters", "serializer", "compressors", "compressor")
_NETCDF = (
    *("zlib", "zstd", "bzip2", "blosc", "szip", "compression", "compression_opts"),
    *("complevel", "shuffle", "blosc_shuffle", "fletcher32"),
)
_FORMAT_3_ONLY = ("shards", "fill_value", "chunk_key_encoding")


def convert_encoding(dataset: T, zarr_format: int) -> T:
    """Return a copy of an xarray `Dataset`, `DataArray` or `DataTree` for `to_zarr` in that format.

    Each variable keeps its codecs, whether they came from zarr or from netCDF. No data is loaded or copied.
    Format 2 has no shards, so there each chunk gets a key of its own.

    Raises:
        ConfigError: The format cannot express a variable's codecs.
    """
    check_zarr_format(zarr_format)
    if not (hasattr(dataset, "coords") and hasattr(dataset, "encoding")):
        raise ConfigError(f"convert_encoding takes an xarray object, not {type(dataset).__name__}")
    result: T = dataset.copy(deep=False)  # type: ignore[attr-defined]
    for name, variable in _variables(result):
        try:
            variable.encoding = _converted(variable, zarr_format)
        except ConfigError as error:
            raise ConfigError(f"variable {name!r}: {error}", codec=error.codec) from error
    return result


def _variables(item: Any) -> Iterator[tuple[Any, Any]]:
    if hasattr(type(item), "subtree"):
        for node in item.subtree:
            inherited = set(node.variables) - set(node.to_dataset(inherit=False).variables)
            yield from (pair for pair in node.variables.items() if pair[0] not in inherited)
    elif hasattr(type(item), "data_vars"):
        yield from item.variables.items()
    else:
        yield item.name, item.variable
        yield from item.coords.variables.items()


def _converted(variable: Any, zarr_format: int) -> dict[str, Any]:
    old, dtype = variable.encoding, _stored_dtype(variable)
    dropped = (*_ZARR, *_NETCDF, *(_FORMAT_3_ONLY if zarr_format == 2 else ()))
    encoding = {key: value for key, value in old.items() if key not in dropped}
    if zarr_format == 2 and dtype.kind == "T":
        encoding["dtype"] = np.dtype(object)  # or else xarray pads the strings to one length
    if isinstance(variable.attrs.get(FILL_VALUE), np.datetime64 | np.timedelta64):
        # xarray reads this from zarr's own dates, but cannot write it.
        variable.attrs = {name: value for name, value in variable.attrs.items() if name != FILL_VALUE}
    elif zarr_format == 3 and dtype.kind in "SUT":
        move_text_fill_value(encoding)
    given = {key: as_codec_list(old[key]) for key in _ZARR if key in old and not isinstance(old[key], str)}
    if given:
        compressors = given.get("compressors", given.get("compressor"))
        codecs = [*given.get("filters", ()), *given.get("serializer", ())]
        codecs = [codec for codec in codecs if not _is_automatic(codec)]
        codecs += [Zstd()] if compressors is None else compressors  # zarr's default
    elif not (codecs := _from_netcdf(old, dtype)):
        return encoding
    if zarr_format == 2:
        chunks = old.get("chunks") if isinstance(old.get("chunks"), tuple) else None
        return encoding | zarr_kwargs(codecs, ArraySpec(variable.shape, dtype), zarr_format=2, chunks=chunks)
    codecs = list(map(as_codec, codecs))
    if "fill_value" not in encoding and (fill := choose_storable_fill(codecs, dtype)) is not None:
        encoding["fill_value"] = fill
    return encoding | zarr_kwargs(codecs)


def _is_automatic(codec: Any) -> bool:
    """Say whether it is a serializer that zarr picks by itself, for the dtype that xarray ends up writing."""
    if is_numcodec(codec):
        return codec.codec_id in ("vlen-utf8", "vlen-bytes")
    return isinstance(codec, BytesCodec) or type(codec).__name__ in ("VLenUTF8Codec", "VLenBytesCodec")


def _stored_dtype(variable: Any) -> np.dtype:
    """Return the dtype that xarray will store, as far as codecs care."""
    native = variable.dtype if isinstance(variable.dtype, np.dtype) else np.dtype(object)
    dtype: np.dtype = np.dtype(variable.encoding.get("dtype", native))
    if dtype.kind in "mM" or (dtype.kind == "O" and "units" in variable.encoding):
        return np.dtype("i8")
    if native.kind in "OT" and dtype.kind in "OTU":
        return np.dtype("T")
    return native if native.kind == dtype.kind == "U" else dtype


def _from_netcdf(encoding: dict[str, Any], dtype: np.dtype) -> list[Any]:
    name = next((key for key in _NETCDF[:5] if encoding.get(key)), None) or encoding.get("compression")
    level = encoding.get("complevel") or encoding.get("compression_opts")
    level = int(level) if isinstance(level, int | np.integer) else 4  # netCDF's default
    blosc = encoding.get("blosc")
    if isinstance(blosc, dict):
        name = blosc["compressor"]
    codecs: list[Any] = [Shuffle()] if name and encoding.get("shuffle") and dtype.kind in "iufc" else []
    if name is not None:
        found = (cls.from_netcdf(str(name), level, encoding) for cls in registry.all_classes())
        if (compressor := next((codec for codec in found if codec is not None), None)) is None:
            raise ConfigError(
                f"zarr has no counterpart of netCDF's {name!r}: set the encoding's compressors instead"
            )
        codecs.append(compressor)
    return [*codecs, Fletcher32()] if encoding.get("fletcher32") else codecs
