"""`ArraySpec`: what a codec knows about a chunk."""

import ast
import importlib
import math
import operator
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from codecjar._backports import cached_property
from codecjar.errors import ConfigError

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
BytesLike: TypeAlias = bytes | bytearray | memoryview
"""Flat bytes: `len` counts them."""

_FIRST_EXTENSION = 256


@dataclass(frozen=True, eq=False, repr=False, init=False)
class ArraySpec:
    """The shape, dtype and fill value of an array: immutable, hashable and picklable.

    Args:
        shape: The length of each dimension.
        dtype: Anything that `numpy.dtype` takes.
        fill_value: The value of unwritten cells, which lossy codecs keep exact. `None` if there is none.
    """

    __module__ = "codecjar"

    shape: tuple[int, ...]
    dtype: np.dtype
    fill_value: Any

    def __init__(
        self, shape: SupportsIndex | Iterable[SupportsIndex], dtype: DTypeLike, fill_value: Any = None
    ) -> None:
        parsed = parse_dtype(dtype)
        vars(self).update(shape=parse_shape(shape), dtype=parsed, fill_value=_parse_fill(fill_value, parsed))

    @classmethod
    def of(cls, array: Any) -> "ArraySpec":
        """Describe a NumPy, zarr or similar array. Only a zarr array brings a fill value."""
        if isinstance(array, ArraySpec):
            return array
        if isinstance(array, np.dtype) or (isinstance(array, type) and issubclass(array, np.generic)):
            return ArraySpec(0, array)  # a dtype stands for an empty array of it
        if not (hasattr(array, "shape") and hasattr(array, "dtype")):
            array = np.asarray(array)
        # A masked array's `fill_value` is how it prints gaps, not a value that it holds.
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

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-compatible values that `from_dict` reads."""
        fill = self.fill_value
        if fill is not None:
            fill = repr(fill) if self.dtype.hasobject else np.array(fill, self.dtype).tobytes().hex()
        return {"shape": list(self.shape), "dtype": repr(dtype_literal(self.dtype)), "fill_value": fill}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Rebuild a spec from the result of `to_dict`."""
        dtype, fill = parse_dtype(ast.literal_eval(data["dtype"])), data["fill_value"]
        if fill is not None:
            fill = ast.literal_eval(fill) if dtype.hasobject else np.ndarray((), dtype, bytes.fromhex(fill))
        return cls(data["shape"], dtype, fill)

    @cached_property
    def _key(self) -> tuple[Any, ...]:
        # By spelling, so that NaN equals NaN and -0.0 differs from 0.0.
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

    def __getstate__(self) -> dict[str, Any]:
        return {"shape": self.shape, "dtype": self.dtype, "fill_value": self.fill_value}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ArraySpec.__init__(self, **state)


def to_little_endian(dtype: np.dtype) -> np.dtype:
    if dtype.hasobject or (little := dtype.newbyteorder("<")) == dtype:
        return dtype
    return little


def is_extension_dtype(dtype: np.dtype) -> bool:
    """Say whether another library defines it, as ml_dtypes does. Its `str` and `kind` then mean nothing."""
    return dtype.num >= _FIRST_EXTENSION and dtype.kind != "T"


def parse_dtype(dtype: Any) -> np.dtype:
    try:
        parsed: np.dtype = _dtype_or_extension(dtype)
    except (TypeError, ValueError, SyntaxError) as error:
        raise ConfigError(f"{dtype!r} is not a dtype: use a NumPy dtype such as 'float32'") from error
    if (
        is_extension_dtype(parsed) and not parsed.isnative
    ):  # unpickling it would swap every array of that type
        raise ConfigError(f"{parsed.name} works in native byte order only: convert the array first")
    # An array's variable-length strings live in its dtype, so keeping that would keep them all.
    return np.empty(0, parsed).dtype if parsed.kind == "T" else parsed


def _dtype_or_extension(dtype: Any) -> Any:
    with suppress(TypeError):
        return np.dtype(dtype)
    with suppress(ImportError):
        importlib.import_module("ml_dtypes")  # NumPy knows a name such as bfloat16 only after this
    return np.dtype(dtype)


def parse_shape(shape: Any) -> tuple[int, ...]:
    try:
        parsed = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError as error:
        raise ConfigError(f"a shape holds integers, not {shape!r}") from error
    if any(length < 0 for length in parsed):
        raise ConfigError(f"a shape cannot hold a negative length: {parsed}")
    return parsed


def check_axis_lengths(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return an array's shape, unless an axis is longer than NumPy's integers can index."""
    if any(length >= 2**63 for length in shape):
        raise ConfigError(f"the shape {shape} is too large: every length must be below 2**63")
    return shape


def dtype_literal(dtype: np.dtype, *, by_name: bool = True) -> Any:
    """Spell a dtype in plain values that `numpy.dtype` reads back. An extension needs `by_name` for that."""
    if dtype.subdtype is not None:
        return dtype_literal(dtype.subdtype[0], by_name=by_name), dtype.subdtype[1]
    if by_name and is_extension_dtype(dtype):
        return dtype.name
    if dtype.names is None:
        return "T" if dtype.kind == "T" else dtype.str
    formats = [dtype_literal(dtype[name], by_name=by_name) for name in dtype.names]
    packed = list(zip(dtype.names, formats, strict=True))
    with suppress(TypeError):  # not by name, an extension's spelling may be no dtype at all
        if np.dtype(packed) == dtype:
            return packed
    assert dtype.fields is not None
    offsets = [dtype.fields[name][1] for name in dtype.names]
    return {"names": list(dtype.names), "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}


def _parse_fill(fill: Any, dtype: np.dtype) -> Any:
    if fill is None or dtype.kind == "O":
        return fill
    try:
        with np.errstate(over="raise", invalid="raise"):
            held = np.array(fill, dtype)
        if held.ndim or (dtype.kind in "biu" and held.item() != fill):
            raise ValueError("it would change")
        if is_extension_dtype(dtype) and (
            held.item() != fill if isinstance(held.item(), int) else np.isfinite(fill) > np.isfinite(held)
        ):
            raise ValueError("it is out of range")
        if dtype.kind in "SU" and held != np.array(fill, dtype.kind):
            raise ValueError("it is too long")
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ConfigError(f"fill_value {fill!r} does not fit dtype {dtype}: {error}") from error
    held.flags.writeable = False  # a record scalar is a view of this array
    return held[()]


def _literal(value: Any) -> str:
    """Spell a fill value as Python source that needs no imports."""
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
