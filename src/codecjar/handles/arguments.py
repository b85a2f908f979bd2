"""The types of the arguments of `create_array`, `open_array` and `open_group`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypedDict

import zarr.storage

from codecjar import _zarr_compat as compat
from codecjar.core.coerce import CodecLike

if TYPE_CHECKING:
    from numpy.typing import DTypeLike
    from zarr.dtype import ZDType

    from codecjar.pipeline.pipeline import Pipeline


class HasPipeline(Protocol):
    """An object that supplies codecs through its `pipeline` attribute, as a `Suggestion` does."""

    @property
    def pipeline(self) -> "Pipeline": ...


StoreLike: TypeAlias = zarr.storage.StoreLike
ShapeLike: TypeAlias = int | Sequence[int]
Mode: TypeAlias = Literal["r", "r+", "a", "w", "w-"]
ZarrDTypeLike: TypeAlias = "DTypeLike | ZDType[Any, Any] | Mapping[str, object]"
"""A NumPy dtype, one of zarr's data types, or the stored metadata of a data type."""
ConfigLike: TypeAlias = compat.ArrayConfig | Mapping[str, object]
"""An array's run-time settings, such as `{"write_empty_chunks": True}`."""


class OpenArrayOptions(TypedDict, total=False):
    """The arguments that `zarr.open_array` passes on to `zarr.create` if it has to create the array."""

    shape: ShapeLike
    chunks: ShapeLike | bool | None
    chunk_shape: ShapeLike | None
    dtype: "ZarrDTypeLike | None"
    fill_value: object
    order: Literal["C", "F"] | None
    codecs: Iterable[CodecLike] | None
    filters: Iterable[CodecLike] | None
    compressor: CodecLike | Literal["auto"] | None
    attributes: Mapping[str, object] | None
    dimension_names: Iterable[str | None] | None
    dimension_separator: Literal[".", "/"] | None
    chunk_key_encoding: object
    write_empty_chunks: bool | None


class OpenGroupOptions(TypedDict, total=False):
    """The obsolete arguments from zarr-python 2 that `zarr.open_group` still accepts."""

    cache_attrs: bool | None
    chunk_store: StoreLike | None
    meta_array: object
    synchronizer: object
    zarr_version: Literal[2, 3] | None
