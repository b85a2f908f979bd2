"""xarray's objects: encoded as `to_zarr` would store them, or with the values that the user sees."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from codecjar import _zarr_compat as compat
from codecjar._libraries import import_library
from codecjar.core.missing_values import FILL_VALUE, MISSING_VALUE
from codecjar.errors import CodecError, ConfigError, CorruptDataError, MissingDependencyError
from codecjar.sources.dask_arrays import make_region_reader
from codecjar.sources.plain_arrays import infer_stored_dtype
from codecjar.sources.variables import (
    Region,
    SourceContents,
    SourceStorage,
    SourceVariable,
    SourceWarning,
    UnreadableVariable,
    add_enum_flags,
)
from codecjar.spec import Array
from codecjar.stores.location import join

XARRAY = "xarray>=2025.9"
ENCODING_ERRORS = ValueError, TypeError, OverflowError, NotImplementedError
"""What xarray raises for a variable that it cannot encode or decode."""
_UNNAMED = "__xarray_dataarray_variable__"


def is_xarray(thing: Any) -> bool:
    return any(cls.__module__.startswith("xarray.") for cls in type(thing).__mro__)


def is_numeric(variable: Any) -> bool:
    """Say whether it holds plain numbers or records, and not dates, text or pandas' own types."""
    return isinstance(variable.dtype, np.dtype) and variable.dtype.kind in "biufcV"


def collect_variables(thing: Any, drop_coords: bool) -> tuple[dict[str, Any], dict[str, Mapping[str, Any]]]:
    """Return an object's variables, and the attributes of its groups, by their paths in zarr."""
    xarray = import_library(XARRAY, "netcdf")
    if isinstance(thing, xarray.Variable) or (drop_coords and isinstance(thing, xarray.DataArray)):
        return {"": getattr(thing, "variable", thing)}, {}
    if isinstance(thing, xarray.DataArray):
        thing = thing.to_dataset(
            name=_UNNAMED if thing.name is None or thing.name in thing.coords else thing.name
        )
    datasets = {"": thing}
    if isinstance(thing, xarray.DataTree):
        datasets = {
            path.strip("/").removesuffix("."): node.to_dataset(inherit=node is thing)
            for path, node in thing.subtree_with_keys
        }
    found, groups = {}, {}
    for path, dataset in datasets.items():
        variables, groups[path] = xarray.conventions.encode_dataset_coordinates(dataset)
        for name, variable in variables.items():
            if not isinstance(name, str) or not name or "/" in name:
                raise ConfigError(f"zarr cannot have an array called {name!r}: rename that variable")
            found[join(path, name)] = variable
    return found, groups


def read_xarray(thing: Any, drop_coords: bool, encodings: Mapping[str, dict[str, Any]]) -> SourceContents:
    """Show the variables as stored. `encodings` replaces the encoding of some, by path.

    With `drop_coords`, a `DataArray` is one array, without its coordinates.
    """

    def describe(path: str, variable: Any) -> SourceVariable | UnreadableVariable:
        try:
            return encode_variable(path, variable, encodings.get(path, variable.encoding))
        except ENCODING_ERRORS as error:
            return UnreadableVariable(f"xarray cannot encode it: {error}", variable.shape)

    return _contents(thing, drop_coords, describe)


def read_decoded_xarray(thing: Any, drop_coords: bool) -> SourceContents:
    """Show the variables with the values that the user sees, whatever their encodings say."""
    return _contents(thing, drop_coords, _decoded)


def _contents(
    thing: Any, drop_coords: bool, describe: Callable[[str, Any], SourceVariable | UnreadableVariable]
) -> SourceContents:
    variables, groups = collect_variables(thing, drop_coords)
    contents = SourceContents(groups=groups)
    for path, variable in variables.items():
        found = describe(path, variable)
        enum = (getattr(variable.encoding.get("dtype"), "metadata", None) or {}).get("enum")
        if enum and isinstance(found, SourceVariable):
            attributes, warnings = add_enum_flags(found.attributes, enum)
            contents.notes.extend(SourceWarning(path, text) for text in warnings)
            found = replace(found, attributes=attributes)
        contents.variables[path] = found
    return contents


def make_variable_reader(path: str, variable: Any) -> Callable[[Region], Any]:
    """Return a function that gives a region of a variable, with its values in memory."""
    plain = variable.to_base_variable()
    read = make_region_reader(plain.data) if plain.chunks else lambda region: plain[region].values

    def read_part(region: Region) -> Any:
        with translate_errors(path or "the array"):
            return type(plain)(plain.dims, np.asarray(read(region)), plain.attrs, plain.encoding)

    return read_part


def _decoded(path: str, variable: Any) -> SourceVariable:
    dtype = variable.dtype if isinstance(variable.dtype, np.dtype) else np.dtype(object)
    # With decode_coords="all", attributes such as `bounds` have moved to the encoding.
    moved = import_library("xarray.conventions").CF_RELATED_DATA
    references = {name: value for name, value in variable.encoding.items() if name in moved}
    read_part = make_variable_reader(path, variable)
    return SourceVariable(
        shape=variable.shape,
        dtype=dtype,
        read=lambda region: np.asarray(read_part(region).values),
        storage=SourceStorage("xarray", nbytes=variable.nbytes),
        chunks=get_chunk_shape(variable),
        attributes={**variable.attrs, **references},
        dimensions=tuple(map(str, variable.dims)),
        encoded_dtype=np.dtype(variable.encoding.get("dtype", dtype)) if is_numeric(variable) else dtype,
    )


def encode_variable(path: str, variable: Any, encoding: Mapping[str, Any]) -> SourceVariable:
    """Encode as `to_zarr` would. Numbers go a region at a time, but dates need one unit for all."""
    chunks, storage = get_chunk_shape(variable), SourceStorage("xarray", nbytes=variable.nbytes)
    variable = variable.copy(deep=False)
    variable.encoding, kept = dict(encoding), {}
    if (missing := encoding.get(MISSING_VALUE)) is not None:
        # xarray reads several missing values, but writes only one. NaN becomes that one, and all are kept.
        kept[MISSING_VALUE] = variable.encoding.pop(MISSING_VALUE)
        if encoding.get(FILL_VALUE) is None and np.size(missing):
            variable.encoding[MISSING_VALUE] = np.ravel(missing)[0]

    def encode(part: Any) -> Any:
        # `convert` checks that the values come back, which is all that xarray's warnings are about.
        with compat.ignore_warnings(import_library("xarray").SerializationWarning), np.errstate(all="ignore"):
            return import_library("xarray.backends.zarr").encode_zarr_variable(part, name=path, zarr_format=3)

    if is_numeric(variable):
        model = encode(variable.to_base_variable()[(slice(0),) * variable.ndim])
        read_part = make_variable_reader(path, variable)

        def read(region: Region) -> Array:
            return np.asarray(encode(read_part(region)).data)

    else:
        model = encode(variable)
        read_part = make_variable_reader(path, model)

        def read(region: Region) -> Array:
            return np.asarray(read_part(region).data)

    return SourceVariable(
        shape=variable.shape,
        dtype=np.dtype("T") if model.encoding.get("dtype") is str else infer_stored_dtype(model),
        read=read,
        storage=storage,
        chunks=chunks,
        attributes={**model.attrs, **kept},
        dimensions=tuple(map(str, model.dims)),
        is_netcdf="original_shape" in encoding,  # which only xarray's netCDF readers set
    )


def get_chunk_shape(variable: Any) -> tuple[int, ...] | None:
    """Return dask's chunks, or else those of the file that the variable came from."""
    if variable.chunks:
        return tuple(map(max, variable.chunks))
    chunks = variable.encoding.get("chunks") or variable.encoding.get("chunksizes")
    is_usable = isinstance(chunks, tuple | list) and len(chunks) == variable.ndim
    return tuple(chunks) if is_usable and all(isinstance(edge, int) for edge in chunks) else None


def decode_values(
    values: Array, attributes: Mapping[str, Any], like: np.dtype, *, join_characters: bool = False
) -> Array:
    """Decode stored values with xarray, as dates or durations only if `like` is a dtype of those."""
    xarray = import_library(XARRAY, "netcdf")
    times = durations = False
    if like.kind == "O":
        times = xarray.coders.CFDatetimeCoder(use_cftime=True)
    elif like.kind == "M":
        times = xarray.coders.CFDatetimeCoder(time_unit=np.datetime_data(like)[0])
    elif like.kind == "m":
        durations = xarray.coders.CFTimedeltaCoder(np.datetime_data(like)[0], decode_via_units=True)
    variable = xarray.Variable([f"axis {axis}" for axis in range(values.ndim)], values, dict(attributes))
    with compat.ignore_warnings(xarray.SerializationWarning), np.errstate(all="ignore"):
        decoded = xarray.conventions.decode_cf_variable(
            "", variable, stack_char_dim=join_characters, decode_times=times, decode_timedelta=durations
        )
        return np.asarray(decoded.values)


@contextmanager
def translate_errors(what: str) -> Iterator[None]:
    """Turn netCDF's errors into ours. It has no classes for them, only a prefix in the message."""
    try:
        yield
    except (OSError, RuntimeError, AttributeError) as error:
        if isinstance(error, CodecError) or "NetCDF:" not in str(error):
            raise
        if "ndefined filter" in str(error):
            raise MissingDependencyError(f"netCDF lacks a filter that {what} needs: {error}") from error
        raise CorruptDataError(f"netCDF cannot read {what}: {error}") from error
