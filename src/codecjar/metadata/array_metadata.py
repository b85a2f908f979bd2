"""`ArrayMetadata`: a view of one array's metadata that is the same for zarr's formats 2 and 3."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from codecjar import _zarr_compat as compat
from codecjar._types import Element, JSONObject
from codecjar.core.coerce import AnyCodec
from codecjar.core.missing_values import MissingValues, value_for_masked

ARRAY_METADATA_KEYS = {2: (".zarray", ".zattrs"), 3: ("zarr.json",)}
"""For each zarr format, the store keys of an array's metadata, relative to the array's path.

The first key holds the array's shape, and the last key holds its attributes.
"""


@dataclass(frozen=True)
class ArrayMetadata:
    """The parts of an array's metadata that stay the same when the array is resized.

    The engine and the tools use this class so that they need not distinguish the formats. The defaults are
    for cases in which zarr gives a pipeline nothing but the codecs, as its `ShardingCodec` does.

    Attributes:
        codecs: The stored codecs, as zarr hands them to a pipeline.
        zarr_format: 2 or 3.
        attributes: The same dict as in zarr's metadata object, which zarr updates in place.
        key_depth: The number of slash-separated parts in a chunk's key after the array's path, such as 3
            for `c/0/1`. It is `None` if unknown.
        dtype: The dtype of the elements.
        fill_value: The value of elements that were never written.
        has_dimension_names: True if the array has format 3's `dimension_names` field.
    """

    codecs: tuple[AnyCodec, ...]
    zarr_format: int = 3
    attributes: JSONObject = field(default_factory=dict)
    key_depth: int | None = None
    dtype: np.dtype = field(default_factory=lambda: np.dtype("V"))
    fill_value: Element | None = None
    has_dimension_names: bool = False

    @classmethod
    def of(cls, metadata: compat.ZarrMetadata) -> Self:
        """Build an instance from zarr's metadata object of either format."""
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
        """The key of the document that holds the shape, relative to the array's path."""
        return ARRAY_METADATA_KEYS[self.zarr_format][0]

    @property
    def attributes_key(self) -> str:
        """The key of the document that holds the attributes, relative to the array's path."""
        return ARRAY_METADATA_KEYS[self.zarr_format][-1]

    def with_stored_attributes(self, document: Mapping[str, Any]) -> Self:
        """Return a copy with the attributes in `document`, which was read from `attributes_key`."""
        if self.zarr_format == 2:
            return replace(self, attributes=dict(document))
        has_names = bool(document.get("dimension_names"))
        return replace(self, attributes=document.get("attributes") or {}, has_dimension_names=has_names)

    def attributes_document(self, array_document: JSONObject, attributes: JSONObject) -> JSONObject:
        """Return the document to store at `attributes_key`, given the current document at `shape_key`."""
        return attributes if self.zarr_format == 2 else array_document | {"attributes": attributes}

    def array_prefix(self, key: str) -> str | None:
        """Return the prefix of all the array's keys, given one chunk's key, or `None` if it is unknown."""
        if self.key_depth is None:
            return None
        return "".join(f"{part}/" for part in key.split("/")[: -self.key_depth])

    @property
    def masking_fill_value(self) -> Element | None:
        """The fill value if xarray treats it as missing data, which it does only in format 2, or `None`."""
        return self.fill_value if self.zarr_format == 2 else None

    def missing_values(self, *, is_netcdf: bool = False) -> MissingValues:
        """Return the values that stand for missing data, according to the attributes and the fill value."""
        return MissingValues.from_attributes(
            self.attributes,
            self.dtype,
            format_2_fill=self.masking_fill_value,
            has_dimension_names=self.has_dimension_names,
            is_netcdf=is_netcdf,
        )

    def value_for_masked(self, dtype: np.dtype) -> Element | None:
        """Return the value to store for a masked element, or `None` if the array has no missing value.

        `dtype` is the array's dtype, or the dtype of one field if only that field of a record is written.
        """
        value: Element | None = value_for_masked(self.attributes, dtype, self.masking_fill_value)
        return value
