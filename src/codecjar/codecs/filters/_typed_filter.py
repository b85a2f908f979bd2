"""The base of numcodecs' filters that store the dtype they take and the dtype they give."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from codecjar._zarr_compat import evolve_sees_filters
from codecjar.codecs.roles import ArrayArrayCodec
from codecjar.core import params
from codecjar.errors import ConfigError, DataLossError
from codecjar.spec import ArraySpec, little_endian


class TypedFilter(ArrayArrayCodec):
    """A subclass names its two fields and the kinds of dtype it takes."""

    _takes: ClassVar[str] = "dtype"
    _gives: ClassVar[str] = "astype"
    _kinds: ClassVar[str]
    _kinds_in_words: ClassVar[str]
    _known_dtypes: ClassVar[tuple[np.dtype[Any], np.dtype[Any]] | None] = None

    def __post_init__(self) -> None:
        for name in (self._takes, self._gives):
            params.dtype(self, name, self._kinds, self._kinds_in_words)
        if self._gives == "astype" and getattr(self, "astype", None) == getattr(self, self._takes):
            params.put(self, astype=None)
        if (name := getattr(self, self._takes)) is not None:
            params.put(self, _known_dtypes=self._dtypes(ArraySpec((), name)))
            self.declare(input_dtype=np.dtype(name))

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

    def stored_config(self, zarr_format: int) -> dict[str, Any]:
        if zarr_format == 2:
            params.require(self, self._takes)
        config = super().stored_config(zarr_format)
        config[self._gives] = config[self._gives] or config[self._takes]
        return config

    def resolve(self, spec: ArraySpec) -> Self:
        dtype = spec.dtype
        if getattr(self, self._takes) is None and dtype.kind in self._kinds and dtype.char not in "gG":
            return replace(self, **{self._takes: dtype})
        return self

    def for_format(self, zarr_format: int, spec: ArraySpec | None = None) -> Self:
        """In format 3, only the serializer has a byte order."""
        dtypes = {name: getattr(self, name) for name in (self._takes, self._gives)}
        big = {name: "<" + text[1:] for name, text in dtypes.items() if text and text[0] == ">"}
        return replace(self, **big) if big and zarr_format == 3 else self

    def check_spec(self, spec: ArraySpec) -> None:
        hint = "" if evolve_sees_filters() else f" (after another filter, this zarr needs {self._takes}=)"
        if spec.dtype.kind not in self._kinds or spec.dtype.char in "gG":
            message = f"{self._title} needs {self._kinds_in_words}, not {spec.dtype}: leave it out{hint}"
            raise ConfigError(message, codec=self._title)
        if little_endian(self.input_dtype(spec)) != little_endian(spec.dtype):
            raise ConfigError(
                f"{self._title} has {self._takes}={getattr(self, self._takes)!r}, but the data that "
                f"reaches it is {spec.dtype}: pass {self._takes}={little_endian(spec.dtype).str!r}{hint}",
                codec=self._title,
            )

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if self._traits.input_dtype is None:  # it could not be inferred, so ask for it
            self.check_spec(spec)

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.shape, self._output_dtype(spec), stored_fill(self, spec))


def stored_fill(codec: ArrayArrayCodec, spec: ArraySpec) -> Any:
    """Return what a filter stores the fill value as, or `None` if there is none or it would not come back."""
    if spec.fill_value is not None:
        with suppress(ConfigError, DataLossError):  # existing arrays are spared refusals
            codec.check_spec(spec)
            return codec.encode_chunk(np.full(1, spec.fill_value, spec.dtype), spec)[0]
    return None
