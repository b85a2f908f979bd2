"""Third-party codecs in either format, where each is looked up by its own name."""

import inspect
from collections.abc import Sequence
from typing import Any

import numcodecs
import numpy as np
from zarr.registry import get_codec_class

from codecjar.core.codec import Codec
from codecjar.core.coerce import as_codec, is_defined_by_metadata, is_numcodec
from codecjar.errors import ConfigError, MissingDependencyError
from codecjar.metadata.documents import require_codec
from codecjar.metadata.formats import plan_new_array
from codecjar.pipeline.binding import build_chain
from codecjar.spec import ArraySpec

_LARGEST_TRIAL = 64


def is_third_party(codec: Any) -> bool:
    return not isinstance(codec, Codec | dict) and not is_defined_by_metadata(codec)


def translate_codec(codec: Any, zarr_format: int) -> Any:
    """Return a codec as that format takes it. Another library's is looked up there by its own name."""
    if isinstance(codec, dict) and (name := str(codec.get("id", codec.get("name")))).startswith(
        "imagecodecs_"
    ):
        require_codec(name, 2 if "id" in codec else 3)
        codec = numcodecs.get_codec(codec) if "id" in codec and not _is_ours(codec) else codec
    if zarr_format == 2 and is_numcodec(codec) and not _is_ours(codec):
        require_codec(codec.codec_id, 2)
        return codec
    if not (is_numcodec(codec) and is_third_party(codec)):
        codec = as_codec(codec)
    if not is_third_party(codec):
        return codec
    if is_numcodec(codec):
        name, config = codec.codec_id, codec.get_config()
    else:
        metadata = codec.to_dict()
        name, config = metadata["name"], metadata.get("configuration") or {}
        if zarr_format == 3:
            require_codec(name, 3)
            return codec
    try:
        require_codec(name, zarr_format)
    except MissingDependencyError:
        raise ConfigError(f"{name} has no counterpart in format {zarr_format}: give other codecs") from None
    cls = get_codec_class(name) if zarr_format == 3 else numcodecs.registry.codec_registry[name]
    taken = inspect.signature(cls).parameters  # what is left out here, the check of each chunk reveals
    return cls(**{key: value for key, value in config.items() if value is not None and key in taken})


def _is_ours(codec: Any) -> bool:
    try:
        return isinstance(as_codec(codec), Codec)
    except ConfigError:
        return False


def can_store(codecs: Sequence[Any], spec: ArraySpec, zarr_format: int) -> bool:
    """Say whether codecs suit such a chunk. Third-party ones declare nothing, so their plan is also run."""
    spec = ArraySpec([min(length, _LARGEST_TRIAL) for length in spec.shape], spec.dtype)
    try:
        chain = build_chain(plan_new_array(codecs, spec, zarr_format))
        chain.decode(chain.encode(np.ones(spec.shape, chain.spec.dtype)))
    except Exception:
        return False
    return True


def has_third_party_codec(codecs: Sequence[Any]) -> bool:
    return any(is_third_party(codec) or is_numcodec(codec) for codec in codecs)
