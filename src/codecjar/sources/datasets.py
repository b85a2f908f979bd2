"""xarray's objects and NetCDF files, with their values as stored: packed, and with marks for gaps."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from codecjar._libraries import library
from codecjar.errors import CodecError, ConfigError, CorruptDataError, MissingDependencyError
from codecjar.sources.arrays import computed, stored_dtype
from codecjar.sources.hdf5 import sizes_and_problems
from codecjar.sources.variables import Contents, Region, Storage, Variable
from codecjar.spec import Array
from codecjar.stores.place import join

_XARRAY = "xarray>=2025.9"
_UNNAMED = "__xarray_dataarray_variable__"
_FILTERS = "shuffle", "zlib", "zstd", "bzip2", "blosc", "szip", "fletcher32"


def is_xarray(thing: Any) -> bool:
    return any(cls.__module__.startswith("xarray.") for cls in type(thing).__mro__)


def of_xarray(thing: Any, only_values: bool) -> Contents:
    """With `only_values`, a `DataArray` is one array, without its coordinates."""
    xarray = library(_XARRAY, "netcdf")
    if isinstance(thing, xarray.Variable) or (only_values and isinstance(thing, xarray.DataArray)):
        return Contents({"": _encoded(getattr(thing, "name", None), getattr(thing, "variable", thing))})
    if isinstance(thing, xarray.DataArray):
        thing = thing.to_dataset(
            name=_UNNAMED if thing.name is None or thing.name in thing.coords else thing.name
        )
    datasets = {"": thing}
    if isinstance(thing, xarray.DataTree):
        nodes = thing.subtree_with_keys
        datasets = {
            path.strip("/").removesuffix("."): node.to_dataset(inherit=node is thing) for path, node in nodes
        }
    contents = Contents({})
    for path, dataset in datasets.items():
        variables, contents.groups[path] = xarray.conventions.encode_dataset_coordinates(dataset)
        for name, variable in variables.items():
            if not isinstance(name, str) or not name or "/" in name:
                raise ConfigError(f"zarr cannot have an array called {name!r}: rename that variable")
            contents.variables[join(path, name)] = _encoded(name, variable)
    return contents


def _encoded(name: Any, variable: Any) -> Variable:
    """Encode as `to_zarr` would. Numbers go a region at a time, but dates need one unit for all."""
    encode = library("xarray.backends.zarr").encode_zarr_variable
    chunks = getattr(variable.data, "chunksize", None) if variable.chunks else None
    storage = Storage("xarray", nbytes=variable.nbytes)
    if not isinstance(variable.dtype, np.dtype) or variable.dtype.kind not in "biufc":
        return replace(_as_stored(encode(variable, name=name, zarr_format=3), storage), chunks=chunks)
    plain = variable.to_base_variable()
    model = encode(plain[(slice(0),) * plain.ndim], name=name, zarr_format=3)

    def read(region: Region) -> Array:
        with _blaming(name, None):
            part = plain[region]
            part = part.copy(deep=False, data=np.asarray(computed(part.data)))
            return np.asarray(encode(part, name=name, zarr_format=3).data)

    chunks = chunks or _chunks_in(variable)
    return Variable(
        variable.shape, model.dtype, read, storage, chunks, model.attrs, tuple(map(str, model.dims))
    )


def _chunks_in(variable: Any) -> tuple[int, ...] | None:
    chunks = variable.encoding.get("chunks") or variable.encoding.get("chunksizes")
    is_usable = isinstance(chunks, tuple | list) and len(chunks) == variable.ndim
    return tuple(chunks) if is_usable and all(isinstance(edge, int) for edge in chunks) else None


def _as_stored(variable: Any, storage: Storage, path: str | None = None) -> Variable:
    def read(region: Region) -> Array:
        with _blaming(variable.dims, path):
            return np.asarray(computed(variable[region].data))

    dimensions = tuple(map(str, variable.dims))
    is_text = variable.encoding.get("dtype") is str
    dtype = np.dtype("T") if is_text else stored_dtype(variable)
    return Variable(variable.shape, dtype, read, storage, _chunks_in(variable), variable.attrs, dimensions)


def of_netcdf(path: str) -> Contents:
    xarray = library(_XARRAY, "netcdf")
    off = "mask_and_scale", "decode_times", "decode_timedelta", "concat_characters", "decode_coords", "cache"
    options = {"engine": "netcdf4", "create_default_indexes": False, **dict.fromkeys(off, False)}
    with _blaming(None, path), warnings.catch_warnings(), _without_chunk_cache():
        warnings.simplefilter("ignore")  # of a variable that has one dimension twice, say
        datasets = xarray.open_groups(path, **options)

    def close() -> None:
        for dataset in datasets.values():
            dataset.close()

    contents, stored = Contents({}, {}, close), dict[str, tuple[int | None, str | None]]()
    with open(path, "rb") as file:
        is_classic = file.read(3) == b"CDF"
    with suppress(ImportError, OSError):
        stored = {} if is_classic else sizes_and_problems(path)
    for group, dataset in datasets.items():
        contents.groups[group := group.strip("/")] = dataset.attrs
        for name, variable in dataset.variables.items():
            codecs = tuple(each for each in _FILTERS if variable.encoding.get(each))
            nbytes, problem = stored.get(join(group, name), (variable.nbytes if is_classic else None, None))
            storage = Storage("NetCDF", codecs, nbytes, bool({"zlib", "bzip2", "fletcher32"} & set(codecs)))
            contents.variables[join(group, name)] = replace(
                _as_stored(variable, storage, path), problem=problem
            )
    if is_classic and (problem := _cut_short(path, datasets["/"].nbytes)):
        close()
        raise CorruptDataError(problem)
    return contents


@contextmanager
def _without_chunk_cache() -> Iterator[None]:
    """We read each chunk once, and netCDF would keep up to 64 MiB of every variable that is opened now."""
    netcdf = library("netCDF4", "netcdf")
    before = netcdf.get_chunk_cache()
    netcdf.set_chunk_cache(0)
    try:
        yield
    finally:
        netcdf.set_chunk_cache(*before)


def _cut_short(path: str, nbytes: int) -> str | None:
    """netCDF reads zeros past the end of a classic file. SciPy's reader misses even a few bytes."""
    problem = f"{path} is cut short: it has {os.path.getsize(path):,} bytes, and {nbytes:,} in its variables"
    if os.path.getsize(path) < nbytes:
        return problem
    with open(path, "rb") as file, suppress(ImportError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if file.read(4) in (b"CDF\x01", b"CDF\x02"):
            try:
                library("scipy.io").netcdf_file(path, mmap=True).close()
            except ValueError:
                return problem
    return None


@contextmanager
def _blaming(what: Any, path: str | None) -> Iterator[None]:
    """Turn netCDF's errors into ours. Those of the system have a positive number, and pass."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if isinstance(error, CodecError) or "NetCDF:" not in str(error):
            raise
        if "ndefined filter" in str(error):
            raise MissingDependencyError(
                f"netCDF lacks a filter that {path or what} needs: {error}"
            ) from error
        raise CorruptDataError(f"netCDF cannot read {path or what}: {error}") from error
