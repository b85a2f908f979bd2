"""`ArraySpec`, which describes a chunk to a codec, and helpers that parse shapes and dtypes."""

import ast
import importlib
import math
import operator
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, SupportsIndex, TypeAlias, TypedDict

import numpy as np
from numpy.typing import DTypeLike, NDArray

from codecjar._backports import cached_property
from codecjar._types import JSONObject
from codecjar.errors import ConfigError

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
BytesLike: TypeAlias = bytes | bytearray | memoryview
"""A one-dimensional buffer of single bytes, so that `len` gives its size in bytes."""

_WIDE_DTYPES = np.dtype("int8"), np.dtype("float32")
_FIRST_EXTENSION_DTYPE_NUM = 256
"""NumPy numbers the dtypes that other libraries register from here on (`NPY_USERDEF`)."""


class _PickledSpec(TypedDict):
    shape: Shape
    dtype: np.dtype
    fill_value: object


@dataclass(frozen=True, eq=False, repr=False, init=False)
class ArraySpec:
    """The shape, dtype and fill value of an array: immutable, hashable and picklable.

    Args:
        shape: The length of each dimension.
        dtype: Anything that `numpy.dtype` takes.
        fill_value: The value of unwritten elements, which lossy codecs keep exact. `None` if there is none.
            It is converted to a scalar of `dtype`.

    Raises:
        ConfigError: The shape or the dtype is invalid, or the dtype cannot hold the fill value.

    Examples:
        >>> import codecjar as cj
        >>> spec = cj.ArraySpec((100, 200), "float32", fill_value=-999)
        >>> spec
        ArraySpec(shape=(100, 200), dtype='<f4', fill_value=-999.0)
        >>> spec.nbytes
        80000
    """

    __module__ = "codecjar"

    shape: tuple[int, ...]
    dtype: np.dtype
    fill_value: Any

    def __init__(
        self, shape: SupportsIndex | Iterable[SupportsIndex], dtype: DTypeLike, fill_value: object = None
    ) -> None:
        parsed_dtype = parse_dtype(dtype)
        # The class is frozen, and one update is faster than three calls of `object.__setattr__`. Specs are
        # made for every small call.
        vars(self).update(
            shape=parse_shape(shape), dtype=parsed_dtype, fill_value=_parse_fill(fill_value, parsed_dtype)
        )

    @classmethod
    def of(cls, array: Any) -> "ArraySpec":
        """Describe an array.

        Args:
            array: A NumPy, zarr or similar array, or anything that `numpy.asarray` takes. A dtype stands for
                an empty array of that dtype, and an `ArraySpec` is returned as it is.

        Returns:
            The spec. It has a fill value only if the array has one, as a zarr array does.
        """
        if isinstance(array, ArraySpec):
            return array
        if isinstance(array, np.dtype) or (isinstance(array, type) and issubclass(array, np.generic)):
            return ArraySpec(0, array)
        if not (hasattr(array, "shape") and hasattr(array, "dtype")):
            array = np.asarray(array)
        # A masked array's `fill_value` is only a substitute for masked elements, not a value that it holds.
        fill = None if isinstance(array, np.ndarray) else getattr(array, "fill_value", None)
        return ArraySpec(array.shape, array.dtype, fill)

    @cached_property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        """The size in memory. Variable-length elements count as their references only."""
        return self.size * self.dtype.itemsize

    def to_dict(self) -> JSONObject:
        """Return the spec as JSON values, which `from_dict` reads back.

        The fill value is given as the hexadecimal digits of its bytes, so that it is exact. For
        variable-length data it is given as a Python literal.
        """
        fill = self.fill_value
        if fill is not None:
            fill = repr(fill) if self.dtype.hasobject else np.array(fill, self.dtype).tobytes().hex()
        return {"shape": list(self.shape), "dtype": repr(dtype_literal(self.dtype)), "fill_value": fill}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Rebuild a spec.

        Args:
            data: The result of `to_dict`.

        Returns:
            A spec equal to the original.

        Raises:
            ConfigError: The shape, the dtype or the fill value is invalid.
        """
        dtype = parse_dtype(ast.literal_eval(data["dtype"]))
        fill = data["fill_value"]
        if fill is not None:
            fill = ast.literal_eval(fill) if dtype.hasobject else np.ndarray((), dtype, bytes.fromhex(fill))
        return cls(data["shape"], dtype, fill)

    @cached_property
    def _key(self) -> tuple[Shape, np.dtype, str]:
        # Fill values are compared as text, so that NaN equals NaN and -0.0 differs from 0.0.
        return self.shape, self.dtype, _literal(self.fill_value)

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, ArraySpec) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        fill = "" if self.fill_value is None else f", fill_value={_literal(self.fill_value)}"
        return f"ArraySpec(shape={self.shape}, dtype={dtype_literal(self.dtype)!r}{fill})"

    def __dask_tokenize__(self) -> str:
        return repr(self)

    def __getstate__(self) -> _PickledSpec:
        return {"shape": self.shape, "dtype": self.dtype, "fill_value": self.fill_value}

    def __setstate__(self, state: _PickledSpec) -> None:
        ArraySpec.__init__(self, **state)


def to_little_endian(dtype: np.dtype) -> np.dtype:
    """Return the little-endian form of a dtype. That is the same object if no byte order has to change."""
    if dtype.hasobject:
        return dtype
    little_endian = dtype.newbyteorder("<")
    return dtype if little_endian == dtype else little_endian


def is_extension_dtype(dtype: np.dtype) -> bool:
    """Say whether a library such as ml_dtypes defines a dtype, whose `str` and `kind` then mean nothing."""
    # NumPy's own variable-length strings (kind "T") have a high number too.
    return dtype.num >= _FIRST_EXTENSION_DTYPE_NUM and dtype.kind != "T"


def has_extension_dtype(dtype: np.dtype) -> bool:
    """Say whether a dtype is an extension dtype, or has a field of one at any depth."""
    fields = [dtype[name].base for name in dtype.names or ()]
    return is_extension_dtype(dtype) or any(map(has_extension_dtype, fields))


def widened_dtype(dtype: np.dtype) -> np.dtype:
    """Return a dtype of NumPy's own that holds every value of an extension dtype, or else `dtype` itself."""
    if not is_extension_dtype(dtype):
        return dtype
    return next((wide for wide in _WIDE_DTYPES if np.can_cast(dtype, wide)), dtype)


def parse_dtype(dtype: object) -> np.dtype:
    """Convert anything that `numpy.dtype` takes, or a name from ml_dtypes, or raise `ConfigError`."""
    try:
        parsed: np.dtype = _dtype_or_extension(dtype)
    except (TypeError, ValueError, SyntaxError) as error:
        raise ConfigError(f"{dtype!r} is not a dtype: use a NumPy dtype such as 'float32'") from error
    if is_extension_dtype(parsed) and not parsed.isnative:
        # Unpickling such a dtype would change the byte order of every array of that type.
        raise ConfigError(f"{parsed.name} works in native byte order only: convert the array first")
    # An array's variable-length strings are stored with its dtype. A fresh dtype doesn't keep them alive.
    return np.empty(0, parsed).dtype if parsed.kind == "T" else parsed


def _dtype_or_extension(dtype: Any) -> Any:
    with suppress(TypeError):
        return np.dtype(dtype)
    with suppress(ImportError):
        importlib.import_module("ml_dtypes")  # NumPy knows a name such as bfloat16 only after this import.
    return np.dtype(dtype)


def parse_shape(shape: Any) -> tuple[int, ...]:
    """Convert an integer or an iterable of integers to a shape, or raise `ConfigError`."""
    try:
        parsed = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError as error:
        raise ConfigError(f"a shape holds integers, not {shape!r}") from error
    if any(length < 0 for length in parsed):
        raise ConfigError(f"a shape cannot hold a negative length: {parsed}")
    return parsed


def check_axis_lengths(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape, or raise `ConfigError` if an axis is longer than NumPy's integers can index."""
    if any(length >= 2**63 for length in shape):
        raise ConfigError(f"the shape {shape} is too large: every length must be below 2**63")
    return shape


def dtype_literal(dtype: np.dtype, *, by_name: bool = True) -> Any:
    """Describe a dtype in plain Python values (a string, a tuple, a list or a dict) for `numpy.dtype`.

    Args:
        dtype: The dtype to describe.
        by_name: Give an extension dtype by its name, such as `"bfloat16"`. Without this it is given by its
            `str`, which `numpy.dtype` cannot turn back into the same dtype.
    """
    if dtype.subdtype is not None:
        base, shape = dtype.subdtype
        return dtype_literal(base, by_name=by_name), shape
    if by_name and is_extension_dtype(dtype):
        return dtype.name
    if dtype.names is None:
        return "T" if dtype.kind == "T" else dtype.str
    formats = [dtype_literal(dtype[name], by_name=by_name) for name in dtype.names]
    packed = list(zip(dtype.names, formats, strict=True))
    # The short form serves if the fields are packed without padding.
    with suppress(TypeError):  # The `str` of an extension dtype may not be a valid dtype at all.
        if np.dtype(packed) == dtype:
            return packed
    assert dtype.fields is not None
    offsets = [dtype.fields[name][1] for name in dtype.names]
    return {"names": list(dtype.names), "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}


def _parse_fill(fill: Any, dtype: np.dtype) -> object:
    """Convert a fill value to a scalar of `dtype`. A float may be rounded, but any other change raises."""
    if fill is None or dtype.kind == "O":
        return fill
    try:
        with np.errstate(over="raise", invalid="raise"):
            converted = np.array(fill, dtype)
        if converted.ndim or (dtype.kind in "biu" and converted.item() != fill):
            raise ValueError("it would change")
        if is_extension_dtype(dtype) and not _is_in_range(fill, converted):
            raise ValueError("it is out of range")
        if dtype.kind in "SU" and converted != np.array(fill, dtype.kind):
            raise ValueError("it is too long")
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ConfigError(f"fill_value {fill!r} does not fit dtype {dtype}: {error}") from error
    converted.flags.writeable = False  # A structured scalar is a view of this array, and must not change.
    return converted[()]


def _is_in_range(fill: Any, converted: Array) -> bool:
    """Say whether converting to an extension dtype has at most rounded. Those overflow without an error."""
    if getattr(fill, "dtype", None) == converted.dtype:
        return True
    value = converted.item()
    if isinstance(value, int):
        return bool(value == fill)
    if not (np.isfinite(fill) and np.isfinite(value)):
        return bool(value == fill or (np.isnan(value) and np.isnan(fill)))
    # A type without infinity and NaN saturates. Rounding would change a value by less than this.
    return bool(abs(fill) <= 1.5 * abs(value) or abs(fill) < 1)


def _literal(value: object) -> str:
    """Format a fill value as Python source that needs no imports."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return "'NaT'" if np.isnat(value) else repr(int(value.astype("i8")))
    if isinstance(value, np.void) and value.dtype.names is not None:
        return "(" + " ".join(f"{_literal(value[name])}," for name in value.dtype.names) + ")"
    if isinstance(value, np.ndarray):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, complex | np.complexfloating):
        return f"complex({_literal(value.real)}, {_literal(value.imag)})"
    if isinstance(value, np.longdouble):
        return repr(str(value))
    if isinstance(value, np.generic):
        value = value.item()
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)
