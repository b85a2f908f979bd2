"""`zarr_kwargs`: translates a list of codecs into the arguments of zarr's own functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import zarr

from codecjar.core.coerce import CodecsLike, as_codec_list
from codecjar.errors import ConfigError
from codecjar.metadata.codec_arguments import resolve_for_plain_zarr
from codecjar.metadata.formats import depends_on_chunk_shape
from codecjar.spec import ArraySpec, Shape


def zarr_kwargs(
    codecs: CodecsLike | None,
    like: object = None,
    *,
    zarr_format: int = 3,
    chunks: int | Sequence[int] | None = None,
) -> dict[str, Any]:
    """Translate codecs into the keyword arguments of `zarr.create_array`.

    The result also serves as an xarray encoding, and as anndata's `dataset_kwargs`. In format 2 it holds
    numcodecs' codecs: the last is the compressor, and the others are filters.

    Args:
        codecs: A `Pipeline`, a sequence of codecs or one codec, from any library.
        like: An array or an `ArraySpec` that supplies the dtype. Format 2 needs it for codecs that would
            otherwise infer their dtype from the array.
        zarr_format: 2 or 3.
        chunks: The shape of a chunk, which is then part of the result. In format 2, `AxisDelta` stores this
            shape, so it then defaults to the chunks of `like`, or to zarr's choice for the shape of `like`.

    Returns:
        A dict with `compressors`, and with `filters`, `serializer` and `chunks` if there are any.

    Raises:
        ConfigError: The format cannot express the codecs, or the codecs cannot encode that dtype.

    Examples:
        >>> import numpy as np
        >>> import zarr
        >>> import codecjar as cj
        >>> values = np.arange(100)
        >>> arguments = cj.zarr_kwargs([cj.Delta(), cj.Zstd()], like=values, zarr_format=2)
        >>> sorted(arguments)
        ['compressors', 'filters']
        >>> zarr.create_array({}, data=values, zarr_format=2, **arguments)[:3].tolist()
        [0, 1, 2]
    """
    check_zarr_format(zarr_format)
    codec_list = as_codec_list(codecs)
    spec = None
    if like is not None:
        spec = _chunk_spec_of_unknown_size(like)
        if chunks is None and zarr_format == 2 and any(map(depends_on_chunk_shape, codec_list)):
            chunks = _default_chunk_shape(like)
        if chunks is not None:
            spec = ArraySpec(chunks, spec.dtype, spec.fill_value)
    filters, serializer, compressors = resolve_for_plain_zarr(codec_list, spec, zarr_format)
    arguments: dict[str, object] = {}
    if filters:
        arguments["filters"] = filters
    if serializer is not None:
        arguments["serializer"] = serializer
    if chunks is not None:
        arguments["chunks"] = chunks
    arguments["compressors"] = compressors or None
    return arguments


def check_zarr_format(zarr_format: object) -> None:
    if zarr_format not in (2, 3):
        raise ConfigError(f"zarr_format must be 2 or 3, not {zarr_format!r}")


def _chunk_spec_of_unknown_size(like: object) -> ArraySpec:
    """Describe a chunk of `like`. Each axis has the length zero, which stands for an unknown length.

    An array of Python objects is taken to hold strings, unless its first element is `bytes`.
    """
    spec = ArraySpec.of(like)
    unknown_shape = (0,) * len(spec.shape)
    if spec.dtype.kind == "O":
        first = like.flat[0] if isinstance(like, np.ndarray) and like.size else spec.fill_value
        return ArraySpec(unknown_shape, "O" if isinstance(first, bytes) else "T")
    return ArraySpec(unknown_shape, spec.dtype, spec.fill_value)


def _default_chunk_shape(like: object) -> Shape | None:
    """Return the chunk shape of a dask or zarr array, or else zarr's choice for a non-empty numeric array."""
    spec = ArraySpec.of(like)
    chunks = getattr(like, "chunks", None)
    if chunks and isinstance(chunks[0], tuple):  # dask lists the length of every chunk along each axis
        return tuple(lengths[0] for lengths in chunks)
    if isinstance(like, zarr.Array):
        return like.chunks
    if not spec.size or spec.dtype.kind not in "iuf":
        return None
    return zarr.create_array({}, shape=spec.shape, dtype=spec.dtype).chunks
