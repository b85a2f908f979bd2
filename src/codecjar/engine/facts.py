"""What a pipeline knows of its array beyond the spec of a chunk, which is all that zarr hands it."""

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import zarr
from zarr.storage import StorePath

from codecjar import _zarr_compat as compat

if TYPE_CHECKING:
    from codecjar.codecs.traits import Provenance


@dataclass(frozen=True)
class ArrayFacts:
    """The defaults stand for an unknown array.

    Attributes:
        zarr_format: 2 or 3.
        attributes: The dict in zarr's metadata, which zarr updates in place.
        key_depth: How many parts of a chunk's key follow the array's path.
        settings: The section `codecjar` of zarr's configuration, as it was when the array was opened.
    """

    zarr_format: int = 3
    attributes: dict[str, Any] = field(default_factory=dict)
    key_depth: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, metadata: Any) -> Self:
        depth = metadata.encode_chunk_key((0,) * len(metadata.shape)).count("/") + 1
        return cls(metadata.zarr_format, metadata.attributes, depth, dict(zarr.config.get("codecjar", {})))

    def array_of(self, chunk: object) -> StorePath | None:
        """Return the place of the array that a chunk belongs to."""
        if not isinstance(chunk, StorePath) or self.key_depth is None:
            return None
        return StorePath(chunk.store, "/".join(chunk.path.split("/")[: -self.key_depth]))

    def marks(self, spec: compat.ZarrSpec, array: StorePath | None) -> tuple[Any, ...]:
        """Return the marks for missing data. The store is asked too, as anyone may have set one since."""
        from codecjar.codecs.marks import marks_of

        in_format_2 = self.zarr_format == 2
        stored = (
            _document(array, ".zattrs") if in_format_2 else _document(array, "zarr.json").get("attributes")
        )
        fill, dtype = spec.fill_value if in_format_2 else None, spec.dtype.to_native_dtype()
        return marks_of([self.attributes, stored or {}], dtype, fill)

    def provenance(self, spec: compat.ZarrSpec, array: StorePath | None) -> "Provenance":
        from codecjar.codecs.traits import Provenance

        def keys() -> set[str]:  # zarr drops the keys of `.zarray` that it doesn't know
            return {*self.attributes, *_document(array, ".zarray")}

        return Provenance(spec.dtype.to_native_dtype(), keys, self.settings)


def _document(array: StorePath | None, name: str) -> dict[str, Any]:
    from codecjar.engine.blocking import direct_access

    if array is None:
        return {}
    if (keys := direct_access(array.store)) is not None:
        data = keys.get((array / name).path)
    else:
        buffer = compat.sync((array / name).get(compat.PROTOTYPE))
        data = None if buffer is None else buffer.to_bytes()
    document: dict[str, Any] = json.loads(bytes(data)) if data else {}
    return document
