"""Translates an array's attributes, dimension names and fill value between zarr's formats 2 and 3.

xarray's conventions differ between the formats. In format 2, the dimension names are an attribute, and
elements equal to the fill value count as missing. In format 3, the names are a field of the metadata, and
only attributes such as `_FillValue` say which values are missing.
"""

from dataclasses import dataclass, replace

import numpy as np

from codecjar._types import Element, JSONObject
from codecjar.core import missing_values

_DIMENSIONS_ATTRIBUTE = "_ARRAY_DIMENSIONS"


@dataclass(frozen=True)
class ArrayConventions:
    """What an array's metadata says about the meaning of its values.

    Attributes:
        zarr_format: The format whose conventions the other fields follow.
        dtype: The array's dtype.
        fill_value: The array's zarr fill value.
        attributes: The array's attributes.
        dimension_names: The `dimension_names` field, which only format 3 has.
        warnings: Messages for the user about what a reader will see differently after the translation.
    """

    zarr_format: int
    dtype: np.dtype
    fill_value: Element | None
    attributes: JSONObject
    dimension_names: list[str | None] | None = None
    warnings: tuple[str, ...] = ()

    def translate_for_xarray(self, zarr_format: int, names: list[str | None]) -> "ArrayConventions":
        """Translate to the other format, so that xarray sees the same dimension names and missing values."""
        if zarr_format == 2:
            attributes = self.attributes | {_DIMENSIONS_ATTRIBUTE: names}
            declared = missing_values.declare_in_format_2(attributes, self.dtype, self.fill_value)
            return replace(self, zarr_format=2, dimension_names=None)._with_missing_values(declared)
        declared = missing_values.declare_in_format_3(
            self._attributes_without_names(), self.dtype, self.fill_value, fill_is_missing=True
        )
        return replace(self, zarr_format=3, dimension_names=names)._with_missing_values(declared)

    def translate_for_ome_zarr(self, zarr_format: int, names: list[str | None]) -> "ArrayConventions":
        """Translate one level of an OME-Zarr image to the other format.

        OME-Zarr 0.5, which uses format 3, has dimension names in each array's metadata. No version treats the
        fill value as missing data, so the fill value needs no translation.
        """
        return replace(
            self,
            zarr_format=zarr_format,
            attributes=self._attributes_without_names(),
            dimension_names=names if zarr_format == 3 else None,
        )

    def normalise_missing_values(self) -> "ArrayConventions":
        """Rewrite the missing-value attributes of a format 3 array in the form that xarray reads."""
        declared = missing_values.declare_in_format_3(
            self.attributes, self.dtype, self.fill_value, fill_is_missing=False
        )
        return self._with_missing_values(declared)

    @property
    def has_dimensions_attribute(self) -> bool:
        return _DIMENSIONS_ATTRIBUTE in self.attributes

    def _attributes_without_names(self) -> JSONObject:
        return {name: value for name, value in self.attributes.items() if name != _DIMENSIONS_ATTRIBUTE}

    def _with_missing_values(self, declared: missing_values.MissingValueMetadata) -> "ArrayConventions":
        return replace(
            self,
            attributes=declared.attributes,
            fill_value=declared.fill_value,
            warnings=(*self.warnings, *declared.warnings),
        )
