"""`zarr_kwargs`: one list of codecs as the arguments of stock zarr."""

from typing import Any

import numpy as np
import zarr

from codecjar.core.coerce import as_codec_list
from codecjar.errors import ConfigError
from codecjar.metadata.codec_arguments import resolve_for_plain_zarr
from codecjar.metadata.formats import depends_on_chunk_shape
from codecjar.spec import ArraySpec


def zarr_kwargs(codecs: Any, like: Any = None, *, zarr_format: int = 3, chunks: Any = None) -> dict[str, Any]:
    """Return `compressors`, and `filters` and `serializer` if there are any, for `zarr.create_array`.

    They also serve as an xarray encoding, and as anndata's `dataset_kwargs`. In format 2 they are numcodecs'
    codecs: the last is the compressor, and the others are filters.

    Args:
        codecs: A pipeline, a sequence or one codec, of any flavour.
        like: An array or a spec that supplies the dtype. Format 2 needs it for codecs that infer theirs.
        zarr_format: 2 or 3.
        chunks: The chunks' shape, which is then among the results. Format 2 stores it with `AxisDelta`,
            and then by default it is that of `like`, or zarr's choice for its shape.

    Raises:
        ConfigError: The format cannot express the codecs, or they cannot take that dtype.
    """
    check_zarr_format(zarr_format)
    given, spec = as_codec_list(codecs), None if like is None else _chunk_like(like)
    if chunks is None and zarr_format == 2 and like is not None and any(map(depends_on_chunk_shape, given)):
        chunks = _usual_chunks(like)
    if spec is not None and chunks is not None:
        spec = ArraySpec(chunks, spec.dtype, spec.fill_value)
    filters, serializer, compressors = resolve_for_plain_zarr(given, spec, zarr_format)
    arguments: dict[str, Any] = {"filters": filters} if filters else {}
    if serializer is not None:
        arguments["serializer"] = serializer
    if chunks is not None:
        arguments["chunks"] = chunks
    return arguments | {"compressors": compressors or None}


def check_zarr_format(zarr_format: Any) -> None:
    if zarr_format not in (2, 3):
        raise ConfigError(f"zarr_format must be 2 or 3, not {zarr_format!r}")


def _chunk_like(like: Any) -> ArraySpec:
    """Describe a chunk of `like`, of unknown size. NumPy objects are taken for text unless they are bytes."""
    spec = ArraySpec.of(like)
    unknown = (0,) * len(spec.shape)
    if spec.dtype.kind == "O":
        first = like.flat[0] if isinstance(like, np.ndarray) and like.size else spec.fill_value
        return ArraySpec(unknown, "O" if isinstance(first, bytes) else "T")
    return ArraySpec(unknown, spec.dtype, spec.fill_value)


def _usual_chunks(like: Any) -> tuple[int, ...] | None:
    spec = ArraySpec.of(like)
    if (chunks := getattr(like, "chunks", None)) and isinstance(chunks[0], tuple):  # dask's
        return tuple(lengths[0] for lengths in chunks)
    if isinstance(like, zarr.Array) or not spec.size or spec.dtype.kind not in "iuf":
        return like.chunks if isinstance(like, zarr.Array) else None
    return zarr.create_array({}, shape=spec.shape, dtype=spec.dtype).chunks
