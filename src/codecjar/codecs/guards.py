"""What the filters and lossy codecs share: their input dtype, and finding values that don't come back."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from codecjar._zarr_compat import evolve_sees_filters
from codecjar.codecs import params
from codecjar.codecs.base import Codec
from codecjar.codecs.roles import ArrayArrayCodec
from codecjar.errors import ConfigError, DataLossError
from codecjar.spec import Array, ArraySpec, derive, little_endian, notes_of


class TypedFilter(ArrayArrayCodec):
    """A filter that stores the dtype it takes and the dtype it gives."""

    _takes: ClassVar[str] = "dtype"
    _gives: ClassVar[str] = "astype"
    _kinds: ClassVar[str]
    _kinds_in_words: ClassVar[str]
    _known_dtypes: ClassVar[tuple[np.dtype[Any], np.dtype[Any]] | None] = None

    is_fixed_size = True

    def _parse_dtypes(self) -> None:
        for name in (self._takes, self._gives):
            params.dtype(self, name, self._kinds, self._kinds_in_words)
        if self._gives == "astype" and getattr(self, "astype", None) == getattr(self, self._takes):
            params.put(self, astype=None)
        if (name := getattr(self, self._takes)) is not None:
            params.put(self, _known_dtypes=self._dtypes(ArraySpec((), name)))

    def _dtypes(self, spec: ArraySpec) -> tuple[np.dtype[Any], np.dtype[Any]]:
        """Return the dtypes before and after, in this machine's byte order."""
        if self._known_dtypes is not None:
            return self._known_dtypes
        before, after = self.input_dtype(spec), self._output_dtype(spec)
        if before.isnative and after.isnative:
            return before, after
        return before.newbyteorder("="), after.newbyteorder("=")

    def input_dtype(self, spec: ArraySpec) -> np.dtype[Any]:
        name = getattr(self, self._takes)
        return spec.dtype if name is None else np.dtype(name)

    def _output_dtype(self, spec: ArraySpec) -> np.dtype[Any]:
        name = getattr(self, self._gives)
        return self.input_dtype(spec) if name is None else np.dtype(name)

    def _configuration(self) -> dict[str, Any]:
        config = super()._configuration()
        config[self._gives] = config[self._gives] or config[self._takes]
        return config

    def _numcodecs_configuration(self) -> dict[str, Any]:
        self._require(self._takes)
        return self._configuration()

    def resolve(self, spec: ArraySpec) -> Self:
        dtype = spec.dtype
        if getattr(self, self._takes) is None and dtype.kind in self._kinds and dtype.char not in "gG":
            return replace(self, **{self._takes: dtype})
        return self

    def _for_format_3(self) -> Self:
        dtypes = {name: getattr(self, name) for name in (self._takes, self._gives)}
        big = {name: "<" + text[1:] for name, text in dtypes.items() if text and text[0] == ">"}
        return replace(self, **big) if big else self

    def _is_known_to_get(self, spec: ArraySpec) -> bool:
        return little_endian(self.input_dtype(spec)) == little_endian(spec.dtype)

    def check_spec(self, spec: ArraySpec) -> None:
        hint = "" if evolve_sees_filters() else f" (after another filter, this zarr needs {self._takes}=)"
        if spec.dtype.kind not in self._kinds or spec.dtype.char in "gG":
            message = f"{self._title} needs {self._kinds_in_words}, not {spec.dtype}: leave it out{hint}"
            raise ConfigError(message, codec=self._title)
        if not self._is_known_to_get(spec):
            raise ConfigError(
                f"{self._title} has {self._takes}={getattr(self, self._takes)!r}, but the data that "
                f"reaches it is {spec.dtype}: pass {self._takes}={little_endian(spec.dtype).str!r}{hint}",
                codec=self._title,
            )

    def _check_format_3(self, spec: ArraySpec, *, sets_byte_order: bool) -> None:
        single_bytes = spec.dtype.byteorder == "|" and self._is_known_to_get(spec)
        if single_bytes and self._output_dtype(spec).byteorder != "|" and not sets_byte_order:
            way_out = "cj.create_array" if evolve_sees_filters() else "a newer zarr with cj.create_array"
            raise ConfigError(
                f"{self._title} widens {spec.dtype}, for which zarr stores no byte order, so the array could "
                f"not be read back: use a wider array, or {way_out}",
                codec=self._title,
            )

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        fill = None
        if spec.fill_value is not None:
            with suppress(ConfigError):  # refusing is for `check_spec`, which existing stores are spared
                self.check_spec(spec)
                fill = self._encoded_fill(spec)
        notes = {"rounded": False, "zero_matters": special_fill(spec) is not None, **self._notes(spec)}
        return derive(spec, spec.shape, self._output_dtype(spec), fill, **notes)

    def _notes(self, spec: ArraySpec) -> dict[str, Any]:
        return {}

    def _encoded_fill(self, spec: ArraySpec) -> Any:
        try:
            return self.encode_chunk(np.full(1, spec.fill_value, spec.dtype), spec)[0]
        except DataLossError:
            return None


def refuse_after_delta(codec: Codec, spec: ArraySpec) -> None:
    if notes_of(spec).exact:
        raise ConfigError(
            f"{codec._title} is lossy, and after Delta or a change of type its errors would have no "
            "bound: put it first",
            codec=codec._title,
        )


def special_fill(spec: ArraySpec) -> Any:
    """Return the fill value if a lossy codec must look out for it: a finite number that isn't plain zero."""
    fill = spec.fill_value
    if fill is None or spec.dtype.kind not in "iufc" or (fill == 0 and not notes_of(spec).zero_matters):
        return None
    return fill if np.isfinite(fill) else None


def as_restored(values: Array, spec: ArraySpec) -> Array:
    """Return what becomes of decoded values when an `AsType` before this codec narrows them again."""
    if (origin := notes_of(spec).origin) is None:
        return values
    with np.errstate(all="ignore"):
        return values.astype(origin).astype(values.dtype)


def differs(first: Array, second: Array) -> Array:
    """Mark where two arrays differ, taking NaN and NaT as equal to themselves."""
    result: Array
    if first.dtype.names:
        fields = (differs(first[name], second[name]) for name in first.dtype.names)
        result = np.any([field.any(axis=tuple(range(first.ndim, field.ndim))) for field in fields], axis=0)
    elif first.dtype.kind == "c":
        result = differs(first.real, second.real) | differs(first.imag, second.imag)
    elif first.dtype.kind in "fmM":
        result = (first != second) & ~(np.isnan(first) & np.isnan(second))
    else:
        result = first != second
    return result


def distance(first: Array, second: Array) -> Array:
    """Return the absolute difference of two arrays of one dtype, with no overflow for integers."""
    if first.dtype.kind == "f":
        with np.errstate(over="ignore", invalid="ignore"):
            gap: Array = np.abs(np.subtract(first, second, dtype=np.float64))
        return gap
    gap = np.maximum(first, second) - np.minimum(first, second)
    return gap.view(f"u{first.itemsize}")


def outside_bound(data: Array, decoded: Array, bound: Any) -> Array:
    """Mark values that moved further than `bound`, or from or to NaN or an infinity."""
    wrong: Array = ~(distance(data, decoded) <= bound)
    return wrong & differs(data, decoded) if wrong.any() else wrong


def outside_range(values: Array, dtype: np.dtype[Any]) -> Array | None:
    """Mark whole numbers that an integer dtype cannot hold, NaN included. `None` if it holds them all."""
    if values.size == 0:
        return None
    low, high = integer_range(dtype)
    # Python compares integers with floats exactly, where NumPy would round the limit.
    if low <= values.item(values.argmin()) and values.item(values.argmax()) <= high:
        return None
    if values.dtype.kind == "f":
        wide = values.astype(np.float64)
        return ~((wide >= float(low)) & (wide < float(high + 1)))
    return (values < low) | (values > high)


def integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    bits = 8 * dtype.itemsize
    return (0, (1 << bits) - 1) if dtype.kind == "u" else (-(1 << bits - 1), (1 << bits - 1) - 1)


def lose(codec: Codec, data: Array, wrong: Array, how: str) -> NoReturn:
    """Raise for the first value of `data` that `wrong` marks."""
    value = data.reshape(-1)[np.argmax(wrong.reshape(-1))]
    detail = value if value.dtype.kind in "mM" else value.item()
    raise DataLossError(f"{codec._title} cannot store {value!s} {how}", codec=codec._title, value=detail)
