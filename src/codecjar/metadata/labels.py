"""An array's attributes, dimension names and fill value, translated between the formats.

xarray keeps these differently in each. In format 2 the names are an attribute, and the fill value masks
data. In format 3 the names are metadata, and only attributes mask.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from codecjar.core import missing_values

_DIMENSIONS = "_ARRAY_DIMENSIONS"


@dataclass(frozen=True)
class ArrayConventions:
    """What an array's metadata says about the meaning of its values.

    Attributes:
        zarr_format: The format whose conventions the other fields follow.
        dtype: The array's dtype.
        fill_value: Its fill value.
        attributes: Its attributes.
        dimension_names: The field of format 3.
        warnings: What has changed form on the way here.
    """

    zarr_format: int
    dtype: np.dtype
    fill_value: Any
    attributes: dict[str, Any]
    dimension_names: list[str | None] | None = None
    warnings: tuple[str, ...] = ()

    def translate_for_xarray(self, zarr_format: int, names: list[str | None]) -> "ArrayConventions":
        """Return the labels in the other format, so that xarray sees the same names and missing values."""
        if zarr_format == 2:
            attributes = self.attributes | {_DIMENSIONS: names}
            declared = missing_values.declare_in_format_2(attributes, self.dtype, self.fill_value)
            return replace(self, zarr_format=2, dimension_names=None)._declaring(declared)
        declared = missing_values.declare_in_format_3(
            self._without_names(), self.dtype, self.fill_value, fill_is_missing=True
        )
        return replace(self, zarr_format=3, dimension_names=names)._declaring(declared)

    def translate_for_ome_zarr(self, zarr_format: int, names: list[str | None]) -> "ArrayConventions":
        """OME-Zarr 0.5, in format 3, names an array's axes. Neither version masks by the fill value."""
        return replace(
            self,
            zarr_format=zarr_format,
            attributes=self._without_names(),
            dimension_names=names if zarr_format == 3 else None,
        )

    def normalise_missing_values(self) -> "ArrayConventions":
        """Return labels of format 3 with the missing values in the form that xarray reads."""
        return self._declaring(
            missing_values.declare_in_format_3(
                self.attributes, self.dtype, self.fill_value, fill_is_missing=False
            )
        )

    @property
    def has_dimensions_attribute(self) -> bool:
        return _DIMENSIONS in self.attributes

    def _without_names(self) -> dict[str, Any]:
        return {name: value for name, value in self.attributes.items() if name != _DIMENSIONS}

    def _declaring(self, declared: missing_values.MissingValueMetadata) -> "ArrayConventions":
        return replace(
            self,
            attributes=declared.attributes,
            fill_value=declared.fill_value,
            warnings=(*self.warnings, *declared.warnings),
        )
