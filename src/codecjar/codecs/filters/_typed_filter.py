"""The base of numcodecs' filters that store the dtype they take and the dtype they give."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from codecjar._zarr_compat import evolve_gets_filtered_dtype
from codecjar.codecs.roles import ArrayArrayCodec
from codecjar.core import params
from codecjar.errors import ConfigError, DataLossError
from codecjar.spec import ArraySpec, to_little_endian


class TypedFilter(ArrayArrayCodec):
    """A subclass names its two fields and the kinds of dtype it takes."""

    _input_dtype_field: ClassVar[str] = "dtype"
    _output_dtype_field: ClassVar[str] = "astype"
    _dtype_kinds: ClassVar[str]
    _dtype_kinds_description: ClassVar[str]
    _known_dtypes: ClassVar[tuple[np.dtype, np.dtype] | None] = None

    def __post_init__(self) -> None:
        for name in (self._input_dtype_field, self._output_dtype_field):
            params.check_dtype(self, name, self._dtype_kinds, self._dtype_kinds_description)
        if self._output_dtype_field == "astype" and getattr(self, "astype", None) == getattr(
            self, self._input_dtype_field
        ):
            params.set_fields(self, astype=None)
        if (name := getattr(self, self._input_dtype_field)) is not None:
            params.set_fields(self, _known_dtypes=self._dtypes(ArraySpec((), name)))
            self.declare(input_dtype=np.dtype(name))

    def _dtypes(self, spec: ArraySpec) -> tuple[np.dtype, np.dtype]:
        """Return the dtypes before and after, in this machine's byte order."""
        if self._known_dtypes is not None:
            return self._known_dtypes
        before, after = self.input_dtype(spec), self._output_dtype(spec)
        if before.isnative and after.isnative:
            return before, after
        return before.newbyteorder("="), after.newbyteorder("=")

    def input_dtype(self, spec: ArraySpec) -> np.dtype:
        name = getattr(self, self._input_dtype_field)
        return spec.dtype if name is None else np.dtype(name)

    def _output_dtype(self, spec: ArraySpec) -> np.dtype:
        name = getattr(self, self._output_dtype_field)
        return self.input_dtype(spec) if name is None else np.dtype(name)

    def stored_config(self, zarr_format: int) -> dict[str, Any]:
        if zarr_format == 2:
            params.require_inferred(self, self._input_dtype_field)
        config = super().stored_config(zarr_format)
        config[self._output_dtype_field] = config[self._output_dtype_field] or config[self._input_dtype_field]
        return config

    def resolve(self, spec: ArraySpec) -> Self:
        dtype = spec.dtype
        if (
            getattr(self, self._input_dtype_field) is None
            and dtype.kind in self._dtype_kinds
            and dtype.char not in "gG"
        ):
            return replace(self, **{self._input_dtype_field: dtype})
        return self

    def for_format(self, zarr_format: int, spec: ArraySpec | None = None) -> Self:
        """In format 3, only the serializer has a byte order."""
        dtypes = {name: getattr(self, name) for name in (self._input_dtype_field, self._output_dtype_field)}
        big = {name: "<" + text[1:] for name, text in dtypes.items() if text and text[0] == ">"}
        return replace(self, **big) if big and zarr_format == 3 else self

    def check_spec(self, spec: ArraySpec) -> None:
        hint = (
            ""
            if evolve_gets_filtered_dtype()
            else f" (after another filter, this zarr needs {self._input_dtype_field}=)"
        )
        if spec.dtype.kind not in self._dtype_kinds or spec.dtype.char in "gG":
            message = f"{self._display_name} needs {self._dtype_kinds_description}, not {spec.dtype}: leave it out{hint}"
            raise ConfigError(message, codec=self._display_name)
        if to_little_endian(self.input_dtype(spec)) != to_little_endian(spec.dtype):
            raise ConfigError(
                f"{self._display_name} has {self._input_dtype_field}={getattr(self, self._input_dtype_field)!r}, but the data that "
                f"reaches it is {spec.dtype}: pass {self._input_dtype_field}={to_little_endian(spec.dtype).str!r}{hint}",
                codec=self._display_name,
            )

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if self._traits.input_dtype is None:  # it could not be inferred, so ask for it
            self.check_spec(spec)

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.shape, self._output_dtype(spec), encode_fill_or_none(self, spec))


def encode_fill_or_none(codec: ArrayArrayCodec, spec: ArraySpec) -> Any:
    """Return what a filter stores the fill value as, or `None` if there is none or it would not come back."""
    if spec.fill_value is not None:
        with suppress(ConfigError, DataLossError):  # existing arrays are spared refusals
            codec.check_spec(spec)
            return codec.encode_chunk(np.full(1, spec.fill_value, spec.dtype), spec)[0]
    return None
