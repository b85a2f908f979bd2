"""The base of the filters from numcodecs whose configuration names an input dtype and an output dtype."""

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from codecjar._types import JSONObject
from codecjar._zarr_compat import evolve_gets_filtered_dtype
from codecjar.codecs.filters._fill_value import encode_fill_or_none
from codecjar.codecs.roles import ArrayArrayCodec
from codecjar.core import params
from codecjar.errors import ConfigError
from codecjar.spec import ArraySpec, is_extension_dtype, to_little_endian


class TypedFilter(ArrayArrayCodec):
    """A filter with a field for the dtype of its input, and another field for the dtype of its output.

    An input dtype of `None` is inferred from the data. An output dtype of `None` means the input dtype.

    Attributes:
        _input_dtype_field: The name of the field that holds the input dtype.
        _output_dtype_field: The name of the field that holds the output dtype.
        _dtype_kinds: The values of `dtype.kind` that the filter accepts.
        _dtype_kinds_description: Those kinds in words, for error messages.
        _known_dtypes: The result of `_dtypes`, which an instance caches if its input dtype is known.
    """

    _input_dtype_field: ClassVar[str] = "dtype"
    _output_dtype_field: ClassVar[str] = "astype"
    _dtype_kinds: ClassVar[str]
    _dtype_kinds_description: ClassVar[str]
    _known_dtypes: ClassVar[tuple[np.dtype, np.dtype] | None] = None

    def __post_init__(self) -> None:
        for name in (self._input_dtype_field, self._output_dtype_field):
            params.check_dtype(self, name, self._dtype_kinds, self._dtype_kinds_description)
        input_dtype = getattr(self, self._input_dtype_field)
        # An `astype` that repeats the input dtype means the default, so the two codecs should be equal.
        if self._output_dtype_field == "astype" and getattr(self, "astype", None) == input_dtype:
            params.set_fields(self, astype=None)
        if input_dtype is not None:
            params.set_fields(self, _known_dtypes=self._dtypes(ArraySpec((), input_dtype)))
            self.declare(input_dtype=np.dtype(input_dtype))

    def _dtypes(self, spec: ArraySpec) -> tuple[np.dtype, np.dtype]:
        """Return the input dtype and the output dtype, both in this machine's byte order."""
        if self._known_dtypes is not None:
            return self._known_dtypes
        data_dtype, stored_dtype = self.input_dtype(spec), self._output_dtype(spec)
        if data_dtype.isnative and stored_dtype.isnative:
            return data_dtype, stored_dtype
        return data_dtype.newbyteorder("="), stored_dtype.newbyteorder("=")

    def input_dtype(self, spec: ArraySpec) -> np.dtype:
        """Return the input dtype that the filter was given, or else the dtype of `spec`."""
        name = getattr(self, self._input_dtype_field)
        return spec.dtype if name is None else np.dtype(name)

    def _output_dtype(self, spec: ArraySpec) -> np.dtype:
        name = getattr(self, self._output_dtype_field)
        return self.input_dtype(spec) if name is None else np.dtype(name)

    def stored_config(self, zarr_format: int) -> JSONObject:
        if zarr_format == 2:
            params.require_inferred(self, self._input_dtype_field)
        config = super().stored_config(zarr_format)
        config[self._output_dtype_field] = config[self._output_dtype_field] or config[self._input_dtype_field]
        return config

    def resolve(self, spec: ArraySpec) -> Self:
        if getattr(self, self._input_dtype_field) is None and self._accepts(spec.dtype):
            return replace(self, **{self._input_dtype_field: spec.dtype})
        return self

    def _accepts(self, dtype: np.dtype) -> bool:
        return dtype.kind in self._dtype_kinds and dtype.char not in "gG" and not is_extension_dtype(dtype)

    def for_format(self, zarr_format: int, spec: ArraySpec | None = None) -> Self:
        """Make both dtypes little-endian for format 3, where only the serializer has a byte order."""
        dtypes = {name: getattr(self, name) for name in (self._input_dtype_field, self._output_dtype_field)}
        swapped = {name: "<" + text[1:] for name, text in dtypes.items() if text and text[0] == ">"}
        return replace(self, **swapped) if swapped and zarr_format == 3 else self

    def check_spec(self, spec: ArraySpec) -> None:
        name, field = self._display_name, self._input_dtype_field
        hint = "" if evolve_gets_filtered_dtype() else f" (after another filter, this zarr needs {field}=)"
        if not self._accepts(spec.dtype):
            message = f"{name} needs {self._dtype_kinds_description}, not {spec.dtype}: leave it out{hint}"
            raise ConfigError(message, codec=name)
        if to_little_endian(self.input_dtype(spec)) != to_little_endian(spec.dtype):
            raise ConfigError(
                f"{name} has {field}={getattr(self, field)!r}, but the data that reaches it is "
                f"{spec.dtype}: pass {field}={to_little_endian(spec.dtype).str!r}{hint}",
                codec=name,
            )

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        if self._traits.input_dtype is None:  # the dtype could not be inferred, and this reports why
            self.check_spec(spec)

    def encoded_spec(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.shape, self._output_dtype(spec), encode_fill_or_none(self, spec))
