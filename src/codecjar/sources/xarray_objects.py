"""The reader for xarray's objects: `Variable`, `DataArray`, `Dataset` and `DataTree`.

An object can be presented in two ways. `read_xarray` gives the *encoded* values, as `to_zarr` would store
them: packed by `scale_factor` and `add_offset`, with fill values in place of NaN, and with dates as numbers.
`read_decoded_xarray` gives the *decoded* values, which are those that the user sees.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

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

if TYPE_CHECKING:
    from xarray import Variable

    XarrayVariable: TypeAlias = Variable[Any, Any]

XARRAY = "xarray>=2025.9"
"""The requirement to pass to `import_library`."""
ENCODING_ERRORS = ValueError, TypeError, OverflowError, NotImplementedError
"""What xarray raises for a variable that it cannot encode or decode."""
_UNNAMED = "__xarray_dataarray_variable__"
"""The name under which xarray itself stores a `DataArray` that has no usable name."""


def is_xarray(source: object) -> bool:
    """Say whether an object's class or any of its bases comes from xarray, without importing xarray."""
    return any(cls.__module__.startswith("xarray.") for cls in type(source).__mro__)


def is_numeric(variable: XarrayVariable | SourceVariable) -> bool:
    """Say whether a variable holds plain numbers or records, and not dates, text or pandas' own types."""
    return isinstance(variable.dtype, np.dtype) and variable.dtype.kind in "biufcV"


def collect_variables(
    source: Any, drop_coords: bool
) -> tuple[dict[str, XarrayVariable], dict[str, Mapping[str, object]]]:
    """Return an object's variables, and the attributes of its groups, by their paths in zarr.

    With `drop_coords`, a `DataArray` is one variable at the root, without its coordinates.
    """
    xarray = import_library(XARRAY, "netcdf")
    if isinstance(source, xarray.Variable) or (drop_coords and isinstance(source, xarray.DataArray)):
        return {"": getattr(source, "variable", source)}, {}
    if isinstance(source, xarray.DataArray):
        needs_name = source.name is None or source.name in source.coords
        source = source.to_dataset(name=_UNNAMED if needs_name else source.name)
    datasets = {"": source}
    if isinstance(source, xarray.DataTree):
        # xarray calls the top node ".", which becomes the empty path. If that node is part of a larger tree,
        # it brings along the coordinates that it inherits. The nodes below it need no copies of those.
        datasets = {
            path.strip("/").removesuffix("."): node.to_dataset(inherit=node is source)
            for path, node in source.subtree_with_keys
        }
    variables_by_path, groups = {}, {}
    for path, dataset in datasets.items():
        # As in `to_zarr`, record which variables are coordinates in attributes called `coordinates`.
        variables, groups[path] = xarray.conventions.encode_dataset_coordinates(dataset)
        for name, variable in variables.items():
            if not isinstance(name, str) or not name or "/" in name:
                raise ConfigError(f"zarr cannot have an array called {name!r}: rename that variable")
            variables_by_path[join(path, name)] = variable
    return variables_by_path, groups


def read_xarray(
    source: object, drop_coords: bool, encodings: Mapping[str, Mapping[str, object]]
) -> SourceContents:
    """Describe an xarray object with its variables encoded, as `to_zarr` would store them.

    Args:
        source: The xarray object.
        drop_coords: Present a `DataArray` as one array, without its coordinates.
        encodings: Encodings to use in place of the variables' own, by path.
    """

    def describe(path: str, variable: XarrayVariable) -> SourceVariable | UnreadableVariable:
        try:
            return encode_variable(path, variable, encodings.get(path, variable.encoding))
        except ENCODING_ERRORS as error:
            return UnreadableVariable(f"xarray cannot encode it: {error}", variable.shape)

    return _build_contents(source, drop_coords, describe)


def read_decoded_xarray(source: object, drop_coords: bool) -> SourceContents:
    """Describe an xarray object with the values that the user sees, whatever its encodings say."""
    return _build_contents(source, drop_coords, _describe_decoded)


def _build_contents(
    source: object,
    drop_coords: bool,
    describe: Callable[[str, XarrayVariable], SourceVariable | UnreadableVariable],
) -> SourceContents:
    """Collect an object's groups and variables. `describe` is called with each path and its variable."""
    variables, groups = collect_variables(source, drop_coords)
    contents = SourceContents(groups=groups)
    for path, variable in variables.items():
        described = describe(path, variable)
        # xarray keeps the members of a NetCDF enum type in the metadata of the encoding's dtype.
        enum = (getattr(variable.encoding.get("dtype"), "metadata", None) or {}).get("enum")
        if enum and isinstance(described, SourceVariable):
            attributes, warnings = add_enum_flags(described.attributes, enum)
            contents.notes.extend(SourceWarning(path, text) for text in warnings)
            described = replace(described, attributes=attributes)
        contents.variables[path] = described
    return contents


def make_variable_reader(path: str, variable: XarrayVariable) -> Callable[[Region], XarrayVariable]:
    """Return a function that gives a region of a variable, with its values in memory."""
    base = variable.to_base_variable()  # a plain `Variable`, even for an index
    # Only a variable that is backed by a chunked array, such as dask's, has `chunks`.
    read = make_region_reader(base.data) if base.chunks else lambda region: base[region].values

    def read_part(region: Region) -> XarrayVariable:
        with translate_errors(path or "the array"):
            return type(base)(base.dims, np.asarray(read(region)), base.attrs, base.encoding)

    return read_part


def _describe_decoded(path: str, variable: XarrayVariable) -> SourceVariable:
    """Describe a variable with the values that the user sees."""
    dtype = variable.dtype if isinstance(variable.dtype, np.dtype) else np.dtype(object)
    # With decode_coords="all", attributes such as `bounds` have moved to the encoding.
    reference_names = import_library("xarray.conventions").CF_RELATED_DATA
    references = {name: value for name, value in variable.encoding.items() if name in reference_names}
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


def encode_variable(path: str, variable: XarrayVariable, encoding: Mapping[str, Any]) -> SourceVariable:
    """Describe a variable as `to_zarr` would store it with the given encoding.

    Numbers are encoded one region at a time, as they are read. Anything else is encoded as a whole, because
    dates need one unit for the entire array.
    """
    chunks = get_chunk_shape(variable)
    storage = SourceStorage("xarray", nbytes=variable.nbytes)
    variable = variable.copy(deep=False)
    variable.encoding = dict(encoding)
    restored_attributes = {}
    if (missing := encoding.get(MISSING_VALUE)) is not None:
        # xarray can read several missing values, but write only one. So let it encode NaN as the `_FillValue`
        # or else as the first missing value, and put the full list back into the attributes afterwards.
        restored_attributes[MISSING_VALUE] = variable.encoding.pop(MISSING_VALUE)
        if encoding.get(FILL_VALUE) is None and np.size(missing):
            variable.encoding[MISSING_VALUE] = np.ravel(missing)[0]

    def encode(part: XarrayVariable) -> Any:
        # xarray warns that values may be lost. `xarray_encodings` checks whether they really are.
        with compat.ignore_warnings(import_library("xarray").SerializationWarning), np.errstate(all="ignore"):
            return import_library("xarray.backends.zarr").encode_zarr_variable(part, name=path, zarr_format=3)

    if is_numeric(variable):
        # Encoding an empty selection reveals the stored dtype and attributes without reading any data.
        encoded = encode(variable.to_base_variable()[(slice(0),) * variable.ndim])
        read_part = make_variable_reader(path, variable)

        def read(region: Region) -> Array:
            return np.asarray(encode(read_part(region)).data)

    else:
        encoded = encode(variable)
        read_part = make_variable_reader(path, encoded)

        def read(region: Region) -> Array:
            return np.asarray(read_part(region).data)

    return SourceVariable(
        shape=variable.shape,
        dtype=np.dtype("T") if encoded.encoding.get("dtype") is str else infer_stored_dtype(encoded),
        read=read,
        storage=storage,
        chunks=chunks,
        attributes={**encoded.attrs, **restored_attributes},
        dimensions=tuple(map(str, encoded.dims)),
        is_netcdf="original_shape" in encoding,  # only xarray's NetCDF backends set this key
    )


def get_chunk_shape(variable: XarrayVariable) -> tuple[int, ...] | None:
    """Return the shape of a variable's largest dask block, or else of the chunks in its original file."""
    if variable.chunks:
        return tuple(map(max, variable.chunks))
    chunks = variable.encoding.get("chunks") or variable.encoding.get("chunksizes")
    if not isinstance(chunks, tuple | list) or len(chunks) != variable.ndim:
        return None
    return tuple(chunks) if all(isinstance(length, int) for length in chunks) else None


def decode_values(
    values: Array, attributes: Mapping[str, object], like: np.dtype, *, join_characters: bool = False
) -> Array:
    """Decode stored values as xarray does when it opens a file.

    Args:
        values: The stored values.
        attributes: The stored attributes, such as `scale_factor`, `_FillValue` and `units`.
        like: The dtype that the result is expected to have. The values become dates or durations only if
            this is a datetime or timedelta dtype, or the object dtype, which stands for cftime's dates.
        join_characters: Join the last axis of an array of characters into strings.
    """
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
    """Turn the netCDF library's errors into codecjar's, with `what` as the name of the data.

    netCDF4 has no exception classes of its own, so its errors can be recognised only by their text.
    """
    try:
        yield
    except (OSError, RuntimeError, AttributeError) as error:
        if isinstance(error, CodecError) or "NetCDF:" not in str(error):
            raise
        if "ndefined filter" in str(error):  # "undefined", with or without a capital
            raise MissingDependencyError(f"netCDF lacks a filter that {what} needs: {error}") from error
        raise CorruptDataError(f"netCDF cannot read {what}: {error}") from error
