"""The types of the arguments of `create_array`, `open_array` and `open_group`."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypedDict

import zarr.abc.codec
import zarr.storage

from codecjar.core.coerce import CodecLike

if TYPE_CHECKING:
    from codecjar.pipeline.pipeline import Pipeline


class HasPipeline(Protocol):
    """A `Suggestion`."""

    @property
    def pipeline(self) -> "Pipeline": ...


StoreLike: TypeAlias = zarr.storage.StoreLike
ShapeLike: TypeAlias = int | Sequence[int]
Mode: TypeAlias = Literal["r", "r+", "a", "w", "w-"]


class OpenArrayOptions(TypedDict, total=False):
    """What `zarr.open_array` passes on to `zarr.create`, if it has to create the array."""

    shape: ShapeLike
    chunks: ShapeLike | bool | None
    chunk_shape: ShapeLike | None
    dtype: Any
    fill_value: Any
    order: Literal["C", "F"] | None
    codecs: Iterable[CodecLike] | None
    filters: Iterable[CodecLike] | None
    compressor: CodecLike | Literal["auto"] | None
    attributes: dict[str, Any] | None
    dimension_names: Iterable[str | None] | None
    dimension_separator: Literal[".", "/"] | None
    chunk_key_encoding: Any
    write_empty_chunks: bool | None


class OpenGroupOptions(TypedDict, total=False):
    """The arguments that `zarr.open_group` still accepts from zarr 2."""

    cache_attrs: bool | None
    chunk_store: Any
    meta_array: Any
    synchronizer: Any
    zarr_version: Literal[2, 3] | None
