"""`ArrayMetadata`: one array's metadata in our own terms, which are the same for both formats."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from codecjar import _zarr_compat as compat
from codecjar.core.missing_values import MissingValues, value_for_masked

ARRAY_METADATA_KEYS = {2: (".zarray", ".zattrs"), 3: ("zarr.json",)}
"""By format, the keys under an array's path. The first holds its shape, and the last its attributes."""


@dataclass(frozen=True)
class ArrayMetadata:
    """What stays the same when an array is resized. The engine and the tools ask this, and not the format.

    The defaults stand for an array of which zarr has shown only the codecs, as inside its code for shards.

    Attributes:
        codecs: The stored codecs, as zarr hands them to a pipeline.
        zarr_format: 2 or 3.
        attributes: The dict in zarr's own metadata, which zarr updates in place.
        key_depth: How many parts of a chunk's key follow the array's path.
        dtype: The dtype of the elements.
        fill_value: What the chunks that were never written hold.
        has_dimension_names: The array names its dimensions, other than in its attributes.
    """

    codecs: tuple[Any, ...]
    zarr_format: int = 3
    attributes: dict[str, Any] = field(default_factory=dict)
    key_depth: int | None = None
    dtype: np.dtype = field(default_factory=lambda: np.dtype("V"))
    fill_value: Any = None
    has_dimension_names: bool = False

    @classmethod
    def of(cls, metadata: Any) -> Self:
        """Read one of zarr's metadata objects."""
        return cls(
            codecs=compat.stored_codecs(metadata),
            zarr_format=metadata.zarr_format,
            attributes=metadata.attributes,
            key_depth=metadata.encode_chunk_key((0,) * len(metadata.shape)).count("/") + 1,
            dtype=metadata.dtype.to_native_dtype(),
            fill_value=metadata.fill_value,
            has_dimension_names=metadata.zarr_format == 3 and bool(metadata.dimension_names),
        )

    def with_spec(self, spec: compat.ZarrSpec) -> Self:
        """Return a copy with the dtype and the fill value that zarr passes to a pipeline."""
        return replace(self, dtype=spec.dtype.to_native_dtype(), fill_value=spec.fill_value)

    @property
    def shape_key(self) -> str:
        return ARRAY_METADATA_KEYS[self.zarr_format][0]

    @property
    def attributes_key(self) -> str:
        return ARRAY_METADATA_KEYS[self.zarr_format][-1]

    def with_stored_attributes(self, document: Mapping[str, Any]) -> Self:
        """Return a copy with the attributes in `document`, which was read from `attributes_key`."""
        if self.zarr_format == 2:
            return replace(self, attributes=dict(document))
        has_names = bool(document.get("dimension_names"))
        return replace(self, attributes=document.get("attributes") or {}, has_dimension_names=has_names)

    def attributes_document(self, array: dict[str, Any], attributes: dict[str, Any]) -> dict[str, Any]:
        """Return what to store at `attributes_key`. `array` is the document at `shape_key`."""
        return attributes if self.zarr_format == 2 else array | {"attributes": attributes}

    def array_prefix(self, key: str) -> str | None:
        """Return what all keys of the array begin with, given one chunk's key."""
        if self.key_depth is None:
            return None
        return "".join(f"{part}/" for part in key.split("/")[: -self.key_depth])

    @property
    def masking_fill_value(self) -> Any:
        """The fill value in format 2, where xarray masks by it. `None` in format 3, where it doesn't."""
        return self.fill_value if self.zarr_format == 2 else None

    def missing_values(self, *, is_netcdf: bool = False) -> MissingValues:
        return MissingValues.from_attributes(
            self.attributes,
            self.dtype,
            format_2_fill=self.masking_fill_value,
            has_dimension_names=self.has_dimension_names,
            is_netcdf=is_netcdf,
        )

    def value_for_masked(self, dtype: np.dtype) -> Any:
        """Return what to store for a masked element of `dtype`: the array's own, or one field's."""
        return value_for_masked(self.attributes, dtype, self.masking_fill_value)
