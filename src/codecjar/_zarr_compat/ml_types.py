"""zarr data types for the small numbers of machine learning, such as bfloat16, which `ml_dtypes` provides.

Their names and the forms of their fill values are those of `zarr-developers/zarr-extensions`. A type of fewer
than 8 bits takes a byte for each element.

zarr finds data types in a registry, which only `enable` may change. At all other times, codecjar hands zarr a
finished `MLDataType`. If zarr's registry has a type under one of these names, that one is used instead.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np
import zarr.dtype
import zarr.errors
from zarr.core.dtype.common import HasEndianness, HasItemSize
from zarr.dtype import ZDType, data_type_registry, parse_dtype

from codecjar._libraries import import_library
from codecjar._types import JSON
from codecjar.errors import ConfigError
from codecjar.spec import ArraySpec, is_extension_dtype, widened_dtype

ZarrDataType: TypeAlias = "ZDType[Any, Any]"

ML_TYPE_NAMES = frozenset(
    {
        "bfloat16",
        "float8_e3m4",
        "float8_e4m3",
        "float8_e4m3b11fnuz",
        "float8_e4m3fn",  # zarr-extensions lacks this one, but tensorstore stores it under this name.
        "float8_e4m3fnuz",
        "float8_e5m2",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
        "float6_e2m3fn",
        "float6_e3m2fn",
        "float4_e2m1fn",
        "int2",
        "int4",
        "uint2",
        "uint4",
    }
)
_NoMatchError: Any = (
    getattr(zarr.errors, "DataTypeValidationError", None) or zarr.dtype.DataTypeValidationError
)
"""Tells zarr's registry to try its next class. Newer versions of zarr have moved it to `zarr.errors`."""
_REGISTRY_KEY = "codecjar.ml_types"
_SPECIAL_VALUES = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


@dataclass(frozen=True, kw_only=True)
class MLDataType(ZDType[Any, Any], HasItemSize):
    """One of the types in `ML_TYPE_NAMES`. In zarr's registry, this one class stands for all of them."""

    _zarr_v3_name: ClassVar[str] = _REGISTRY_KEY
    name: str

    def __reduce__(self) -> tuple[Callable[[str], ZarrDataType], tuple[str]]:
        return _restore_data_type, (self.name,)

    @classmethod
    def from_native_dtype(cls, dtype: Any) -> Any:
        return cls._from_json_v3(dtype.name if is_extension_dtype(dtype) else None)

    @classmethod
    def _from_json_v3(cls, data: object) -> Any:
        name = stored_ml_type_name(data)
        if name is None or name in data_type_registry.contents:
            raise _NoMatchError(f"{data!r} is none of codecjar's data types")
        return find_ml_type(name)

    @classmethod
    def _from_json_v2(cls, data: object) -> Any:
        raise _NoMatchError("format 2 has none of codecjar's data types")

    def to_native_dtype(self) -> np.dtype:
        return np.dtype(self.name)

    def to_json(self, zarr_format: int) -> Any:
        check_format(self.name, zarr_format)
        return self.name

    @property
    def item_size(self) -> int:
        return np.dtype(self.name).itemsize

    def _check_scalar(self, data: object) -> bool:
        return isinstance(data, int | float | np.generic)

    def cast_scalar(self, data: object) -> Any:
        if isinstance(data, str):
            return self.from_json_scalar(data, zarr_format=3)
        return ArraySpec((), self.name, data).fill_value  # This refuses a value that the type lacks.

    def default_scalar(self) -> Any:
        """Return the element whose bits are all 0. That is zero, if the type has a zero."""
        return self._from_bits(0)

    def from_json_scalar(self, data: object, *, zarr_format: int) -> Any:
        if widened_dtype(np.dtype(self.name)).kind == "f" and isinstance(data, str):
            if data in _SPECIAL_VALUES:
                return self.cast_scalar(_SPECIAL_VALUES[data])
            if re.fullmatch(f"0x[0-9a-fA-F]{{{2 * self.item_size}}}", data):
                return self._from_bits(int(data, 16))
        if isinstance(data, bool) or not isinstance(data, int | float):
            raise ConfigError(f"{data!r} is no fill value for {self.name}")
        return self.cast_scalar(data)

    def to_json_scalar(self, data: object, *, zarr_format: int) -> JSON:
        """Return a number or the name of a special value, or the bits in hexadecimal for any other NaN."""
        check_format(self.name, zarr_format)
        scalar = np.array(self.cast_scalar(data))
        number: int | float = scalar.astype(widened_dtype(scalar.dtype)).item()
        if math.isfinite(number):
            return number
        if math.isinf(number):
            return "Infinity" if number > 0 else "-Infinity"
        if scalar.tobytes() == np.array(math.nan, self.name).tobytes():
            return "NaN"
        return f"0x{scalar.view(f'u{self.item_size}').item():0{2 * self.item_size}x}"

    def _from_bits(self, bits: int) -> Any:
        return np.array(bits, f"u{self.item_size}").view(self.name)[()]


@dataclass(frozen=True, kw_only=True)
class _TwoByteDataType(MLDataType, HasEndianness):
    """bfloat16. zarr stores a byte order only for a data type that inherits from `HasEndianness`."""

    def to_native_dtype(self) -> np.dtype:
        dtype = np.dtype(self.name)
        return dtype.newbyteorder(">") if self.endianness == "big" else dtype


def stored_ml_type_name(data_type: object) -> str | None:
    """Return the name in the `data_type` field of an array's metadata, if it is one of `ML_TYPE_NAMES`."""
    if isinstance(data_type, dict) and not data_type.get("configuration"):
        data_type = data_type.get("name")
    return data_type if isinstance(data_type, str) and data_type in ML_TYPE_NAMES else None


def find_ml_type(name: str) -> ZarrDataType:
    """Return the data type for one of `ML_TYPE_NAMES`. Raise `MissingDependencyError` without ml_dtypes."""
    import_library("ml_dtypes>=0.5", "ml")
    if name in data_type_registry.contents:
        return parse_dtype(name, zarr_format=3)
    return _TwoByteDataType(name=name) if name == "bfloat16" else MLDataType(name=name)


def as_ml_type(dtype: object, zarr_format: int = 3) -> "ZarrDataType | None":
    """Return the data type for a `dtype` argument that means one of `ML_TYPE_NAMES`, and otherwise `None`.

    Raises:
        ConfigError: The format has no name for this dtype of ml_dtypes.
    """
    name = dtype.name if isinstance(dtype, MLDataType) else stored_ml_type_name(dtype)
    if isinstance(dtype, type) and issubclass(dtype, np.generic) and dtype.__module__ != "numpy":
        dtype = np.dtype(dtype)
    if isinstance(dtype, np.dtype) and is_extension_dtype(dtype):
        name = dtype.name
        if name not in ML_TYPE_NAMES:
            raise ConfigError(f"zarr has no data type for {name}: convert the array first")
    if name is None:
        return None
    check_format(name, zarr_format)
    return find_ml_type(name)


def check_format(name: str, zarr_format: int) -> None:
    if zarr_format == 2:
        raise ConfigError(f"zarr format 2 has no name for {name}: use format 3, or convert the array first")


def register_ml_types() -> None:
    """Let zarr find these data types by itself, until `unregister_ml_types` is called."""
    data_type_registry.register(_REGISTRY_KEY, MLDataType)


def unregister_ml_types() -> None:
    data_type_registry.contents.pop(_REGISTRY_KEY, None)


def _restore_data_type(name: str) -> ZarrDataType:
    return find_ml_type(name)


_restore_data_type.__module__ = "codecjar"  # Pickles refer to it by this module, so that this file can move.
